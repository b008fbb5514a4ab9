"""A fitted hidden layer: rows in, H out."""
