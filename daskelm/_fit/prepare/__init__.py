"""What a fit settles about its rows before any term is fitted."""
