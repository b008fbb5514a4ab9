"""A weight for each value of an identifier column whose values validation holds out whole."""
