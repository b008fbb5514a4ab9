"""Columns as small whole numbers, called codes, by which the model looks up weights."""
