"""The compiled loops of the dense path: arrays in, arrays out."""

from daskelm._kernels.compiling import reported

with reported("its kernels"):
    from daskelm._kernels import columns, errors, neurons, products  # noqa: F401
