"""Kernels: the loops over NumPy arrays that numba compiles."""
