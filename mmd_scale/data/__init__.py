"""Rows of data: in memory, in Dask or as a weighted summary."""
