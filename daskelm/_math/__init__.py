"""Arrays in, arrays out: compiled kernels, losses and minimisers."""
