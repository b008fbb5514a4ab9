"""Cutting any input into blocks of rows, and running passes over those blocks on Dask."""
