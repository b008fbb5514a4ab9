"""Turning a user's arrays, frames, zarr arrays and xarray variables into aligned blocks of rows."""
