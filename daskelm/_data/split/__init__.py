"""Dividing the rows into training and validation rows."""
