"""Tile neurons: millions of sparse ones, of which a row lights one per tiling.

`kernels` is imported only where it is used, because numba takes a while to load.
"""
