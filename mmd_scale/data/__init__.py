"""Rows in memory, in Dask or as a weighted summary, and the readers of files."""
