"""Kernels: the loops over NumPy arrays that numba compiles, and thin wrappers of BLAS and LAPACK.

Importing this package compiles the kernels that nearly every fit needs, or loads them from the
cache on disk. They are imported together here so that the wait is reported only once.
"""

from daskelm._math.kernels.compiling import report_compiling

with report_compiling("its kernels"):
    from daskelm._math.kernels import columns, neurons, press  # noqa: F401
