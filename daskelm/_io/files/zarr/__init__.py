"""Reading zarr stores: those of ``daskelm convert``, and those of xarray."""
