"""Writing the commands' outputs: predictions, forecasts and converted zarr stores."""
