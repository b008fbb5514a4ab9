"""Piecewise linear main effects of the columns that have a monotone constraint."""
