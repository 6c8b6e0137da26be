"""Results in zarr stores."""
