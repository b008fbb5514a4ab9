"""The term of factor neurons: a factorisation machine, for pairs of columns with many levels.

A *term* is one of the parts whose scores add up to a model's. Start with `term`, which scores rows,
and `stage`, which fits it.
"""
