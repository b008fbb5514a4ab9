"""Ridge read-outs: HᵀH or a tall-skinny QR, one decomposition, and PRESS."""
