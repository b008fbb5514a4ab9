"""Reading the rows of zarr arrays."""
