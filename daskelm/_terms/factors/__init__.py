"""The term of factor neurons: a factorisation machine, for pairs of columns with many levels.

Start with `term`, which scores rows, and `stage`, which fits it.
"""
