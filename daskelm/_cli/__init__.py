"""The ``daskelm`` command line.

`main` declares the commands, with the shared ones of their `options`. The work is done by `train`,
`predict`, `models` and `data`, each of which first checks the options and the output's location, so
that a mistake shows before a cluster is started or any rows are read. `cluster` chooses where they
run, `display` shows their progress and results, and `failures` words their errors.
"""
