"""Large zarr stores on two workers, beside Dask's mean. It needs 18 GB in TMPDIR.

python benchmarks/scale.py [columns] [regressions] [options] [in_memory]
"""

import functools
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from timing import best, heading, peak_megabytes, row

import mmd_scale as ms
from mmd_scale.runtime import cluster

CHUNK = 2**22
COLUMNS = "work", "passes", "seconds", "means, s", "ratio", "a worker's peak, MB"


def stored(folder: str, *arrays: da.Array) -> list[da.Array]:
    paths = [tempfile.mkdtemp(dir=folder) for _ in arrays]
    with cluster.local(2):
        writes = zip(arrays, paths, strict=True)
        da.compute(*(a.to_zarr(path, overwrite=True, compute=False) for a, path in writes))
    return [da.from_zarr(path) for path in paths]


def contaminated(n: int, seed: int, d: int = 1) -> da.Array:
    rng, rows = da.random.default_rng(seed), CHUNK // d
    x = rng.standard_normal((n, d), chunks=(rows, d))
    x += 50 * (rng.random((n, 1), chunks=(rows, 1)) < 0.05)
    return x if d > 1 else x[:, 0]


def beside_means(arrays: list[da.Array], works: dict[str, Callable[[], Any]]) -> None:
    """On fresh workers, so that the memory is the work's own."""
    with cluster.local(2) as client:
        for name, work in works.items():
            with peak_megabytes(*client.run(os.getpid).values()) as peak:
                result = work()
            passes = getattr(result, "passes", getattr(result, "attrs", {}).get("passes", ""))
            means = functools.partial(da.compute, *(a.mean(axis=0) for a in arrays))
            own, theirs = best(work, means, repeats=1, warm=False)
            row(name, passes, own, theirs, own / theirs, peak[0])


def columns(folder: str) -> None:
    heading(*COLUMNS)
    for power in (8, 9):
        (x,) = stored(folder, contaminated(10**power, 0))
        beside_means([x], {f"`sample`, 10^{power} rows": functools.partial(ms.sample, x)})
    wide = stored(folder, contaminated(10**7, 4, 20))
    beside_means(wide, {"`sample`, 10^7 × 20": lambda: ms.sample(*wide)})
    small = da.random.default_rng(0).standard_normal(2 * 10**7, chunks=1000)
    beside_means([small], {"`fit`, 20,000 chunks of 1,000 rows": lambda: ms.fit(small)})


def options(folder: str) -> None:
    heading(*COLUMNS)
    rng = da.random.default_rng(3)
    x, y, z, labels = stored(
        folder,
        contaminated(10**8, 1),
        contaminated(10**8, 2),
        rng.gamma(3.0, 2.0, 10**8, chunks=CHUNK),
        rng.integers(0, 1000, 10**8, chunks=CHUNK),
    )
    beside_means(
        [x],
        {
            "`fit`, 10^8 rows": lambda: ms.fit(x),
            "with `serial=False`": lambda: ms.fit(x, serial=False),
            "with `serial=True`": lambda: ms.fit(x, serial=True),
        },
    )
    beside_means([x, labels], {"with 1,000 `clusters`": lambda: ms.fit(x, clusters=labels)})
    beside_means([x, z], {"with `weights`": lambda: ms.fit(x, weights=z)})
    beside_means([z], {"gamma `fit`, 10^8 rows": lambda: ms.fit(z, "gamma")})
    beside_means([x, y], {"`mmd2`, 10^8 rows a side": lambda: ms.mmd2(x, y)})


def regressions(folder: str) -> None:
    heading(*COLUMNS)
    for power in (7, 8):
        rng, rows, n = da.random.default_rng(5), CHUNK // 10, 10**power
        x = rng.standard_normal((n, 10), chunks=(rows, 10))
        noise = rng.standard_normal(n, chunks=rows) + 50 * (rng.random(n, chunks=rows) < 0.1)
        events = 1.0 * (rng.logistic(size=n, chunks=rows) < x.mean(axis=1))
        x, y, events = stored(folder, x, x.sum(axis=1) + noise, events)
        for name, model, own in (("linear", "normal", y), ("logistic", "bernoulli", events)):
            works = {
                f"{name} `{f.__name__}`, 10^{power} × 10": functools.partial(
                    f, own, model, covariates=x
                )
                for f in (ms.fit, ms.sample)
            }
            beside_means([x, own], works)


def in_memory(folder: str) -> None:
    from glum import GeneralizedLinearRegressor
    from sklearn.covariance import MinCovDet

    heading("work", "seconds", "beside", "its seconds", "ratio")
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10**7, 10))
    y = rng.poisson(np.exp(1 + x.mean(axis=1)))
    *own, glum = best(
        *(functools.partial(f, y, "poisson", covariates=x) for f in (ms.fit, ms.sample)),
        lambda: GeneralizedLinearRegressor(family="poisson", alpha=0).fit(x, y),
        repeats=1,
    )
    for name, seconds in zip(("fit", "sample"), own, strict=True):
        row(f"Poisson `{name}`, 10^7 × 10", seconds, "glum", glum, seconds / glum)
    for n, d in ((2000, 10), (2000, 20), (2000, 40), (10**5, 10)):
        x = rng.normal(size=(n, d)) @ (np.eye(d) + 0.3)
        seconds, theirs = best(
            functools.partial(ms.fit, x, "mvnormal"),
            functools.partial(MinCovDet(random_state=0).fit, x),
            repeats=1,
        )
        row(f"`mvnormal`, {n:,} × {d}", seconds, "MinCovDet", theirs, seconds / theirs)


if __name__ == "__main__":
    for part in (columns, options, regressions, in_memory):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as folder:
                part(folder)
