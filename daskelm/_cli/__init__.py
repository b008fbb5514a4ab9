"""The ``daskelm`` command line.

`main` declares the commands, and `options` declares the options that several share. The work is
done by `train`, `predict`, `models` and `data`. Each of those first checks the options and the
output's location, so that a mistake shows before a cluster is started or any rows are read.
`cluster` chooses where the commands run, `display` shows their progress and results, and `failures`
words their errors.
"""
