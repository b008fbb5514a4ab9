"""The solvers of the linear read-out."""
