"""Spares the garbage collector in each Python process that has this folder on its PYTHONPATH.

The tests start many short processes. Each would spend over a quarter of its time in searching the
objects of Prefect, Dask and SciPy for cycles, while it imports them and again when it exits.
"""

import atexit
import gc

# Python's own threshold of 700 new objects starts a search hundreds of times within one import.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
