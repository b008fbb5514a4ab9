"""A weight for each identifier, where an identifier settles the target."""
