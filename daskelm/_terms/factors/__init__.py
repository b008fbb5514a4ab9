"""Factor neurons: an effect and a short vector per level, for pairs never seen together."""
