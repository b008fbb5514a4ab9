"""Blocks of rows from any container, and passes over them on Dask."""
