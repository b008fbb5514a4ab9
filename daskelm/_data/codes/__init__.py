"""Columns as small whole numbers, called codes, which the model's tiles and factors read."""
