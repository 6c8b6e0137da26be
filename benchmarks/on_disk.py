"""Large zarr stores in TMPDIR, and the time of work on them beside that of Dask's mean."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import dask.array as da
from timing import peak_megabytes, timed

from mmd_scale.runtime import cluster

CHUNK = 2**22  # numbers


class Measured(NamedTuple):
    seconds: float
    seconds_of_mean: float
    worker_megabytes: float
    result: Any


@contextlib.contextmanager
def stored(*arrays: da.Array) -> Iterator[list[da.Array]]:
    """Yield the arrays as read from zarr stores, which are deleted afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        needed = sum(array.nbytes for array in arrays)
        if shutil.disk_usage(folder).free < needed:
            raise OSError(f"this benchmark needs {needed / 1e9:.0f} GB free in TMPDIR")
        paths = [f"{folder}/{k}.zarr" for k in range(len(arrays))]
        pairs = zip(arrays, paths, strict=True)
        da.compute(*(array.to_zarr(path, compute=False) for array, path in pairs))
        os.sync()  # or the disk would still be writing while the work is timed
        yield [da.from_zarr(path) for path in paths]


def contaminated(rows: int, columns: int = 1, seed: int = 0) -> da.Array:
    """Return standard normal rows, of which a tenth are moved by 50."""
    rng, chunk_rows = da.random.default_rng(seed), CHUNK // columns
    x = rng.standard_normal((rows, columns), chunks=(chunk_rows, columns))
    x += 50 * (rng.random((rows, 1), chunks=(chunk_rows, 1)) < 0.1)
    return x if columns > 1 else x[:, 0]


def beside_mean(work: Callable[..., Any], *arrays: da.Array) -> Measured:
    """Time ``work(*arrays)`` and the arrays' means on two new workers.

    Both run first on a few chunks, so that the workers' imports are not timed.
    """

    def means(*parts: da.Array) -> None:
        da.compute(*(part.mean(axis=0) for part in parts))

    first_chunks = [array.blocks[:4] for array in arrays]
    with cluster.local(2) as client:
        means(*first_chunks)
        work(*first_chunks)
        seconds_of_mean, _ = timed(lambda: means(*arrays))
        with peak_megabytes(*client.run(os.getpid).values()) as peak:
            seconds, result = timed(lambda: work(*arrays))
    return Measured(seconds, seconds_of_mean, peak[0], result)
