"""Where work runs and where data lives: Dask, clusters, progress and filesystems."""
