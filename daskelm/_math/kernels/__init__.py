"""The compiled loops of the dense path: arrays in, arrays out."""

from daskelm._math.kernels.compiling import reported

with reported("its kernels"):
    from daskelm._math.kernels import (  # noqa: F401
        columns,
        errors,
        neurons,
    )
