"""The term of tile neurons: many overlapping grids over a few columns each, with a weight per cell.

Start with `term`, which scores rows, and `stage`, which fits it.
"""
