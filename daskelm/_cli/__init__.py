"""The ``daskelm`` command line.

`main` declares the commands and their options, and `actions` turns the options into the jobs of the
package `jobs`, which do the work. `cluster` chooses where they run, `display` shows their progress,
and `failures` words their errors.
"""
