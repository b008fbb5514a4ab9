"""The term of tile neurons: many overlapping grids over a few columns each, with a weight per cell.

A *term* is one of the parts whose scores add up to a model's. Start with `term`, which scores rows,
and `stage`, which fits it.
"""
