"""Kernels: the loops over NumPy arrays that numba compiles, and wrappers of BLAS and LAPACK."""
