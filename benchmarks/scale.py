"""Large zarr stores on two workers, beside Dask's mean. It needs 18 GB in TMPDIR."""

import functools
import os
import tempfile

import arviz_stats
import dask.array as da
import numpy as np
from timing import best, heading, peak_megabytes, row, timed

import mmd_scale as ms
from mmd_scale.runtime import cluster

CHUNK = 2**22


def stored(array: da.Array, folder: str) -> da.Array:
    path = tempfile.mkdtemp(dir=folder)
    array.to_zarr(path, overwrite=True)
    return da.from_zarr(path)


def contaminated(n: int, seed: int, d: int = 1) -> da.Array:
    rng, rows = da.random.default_rng(seed), CHUNK // d
    x = rng.standard_normal((n, d), chunks=(rows, d))
    return x + 50 * (rng.random((n, 1), chunks=(rows, 1)) < 0.05)


def posterior(folder: str, n: int) -> None:
    with cluster.local(2):
        x = stored(contaminated(n, 0)[:, 0], folder)
    with cluster.local(2) as client:  # fresh workers, so that the memory is the posterior's own
        for bandwidth in (1.5, "robust"):
            draw = functools.partial(ms.sample, x, bandwidth=bandwidth)
            with peak_megabytes(*client.run(os.getpid).values()) as peak:
                passes = draw().attrs["passes"]
            own, mean = best(draw, x.mean().compute, repeats=2)
            row(f"{n:.0e}", bandwidth, passes, own, mean, own / mean, peak[0])


def others(folder: str) -> None:
    x, y = (stored(contaminated(10**8, seed)[:, 0], folder) for seed in (1, 2))
    heading("work on 10⁸ rows", "seconds", "beside", "its seconds", "ratio")
    own, means = best(lambda: ms.mmd2(x, y), lambda: da.compute(x.mean(), y.mean()))
    row("`mmd2`", own, "the two means", means, own / means)
    z = stored(da.random.default_rng(3).gamma(3.0, 2.0, 10**8, chunks=CHUNK), folder)
    gamma, normal = best(lambda: ms.fit(z, "gamma"), lambda: ms.fit(z))
    row("gamma `fit`", gamma, "normal `fit`", normal, gamma / normal)

    wide = stored(contaminated(10**7, 4, 20), folder)
    seconds, tree = timed(lambda: ms.sample(wide))
    ess = arviz_stats.ess(tree.posterior.to_dataset())
    heading("work", "passes", "seconds", "least bulk ESS")
    row(
        "`sample`, 10⁷ × 20",
        tree.attrs["passes"],
        seconds,
        min(float(v.min()) for v in ess.values()),
    )


def regression(folder: str, n: int) -> None:
    with cluster.local(2):
        rng, rows = da.random.default_rng(5), CHUNK // 10
        x = stored(rng.standard_normal((n, 10), chunks=(rows, 10), dtype="float32"), folder)
        noise = rng.standard_normal(n, chunks=rows) + 50 * (rng.random(n, chunks=rows) < 0.1)
        y = stored(x.sum(axis=1) + noise, folder)
    with cluster.local(2) as client, peak_megabytes(*client.run(os.getpid).values()) as peak:
        seconds, fit = timed(lambda: ms.fit(y, covariates=x))
    off = np.abs((fit.params["coef"] - 1) / fit.stderr["coef"]).max()
    row(f"{n:.0e}", fit.passes, seconds, peak[0], off)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        heading(
            "rows", "bandwidth", "passes", "`sample`, s", "mean, s", "ratio", "worker's peak, MB"
        )
        for n in (10**8, 10**9):
            posterior(folder, n)
    with tempfile.TemporaryDirectory() as folder:
        with cluster.local(2):
            others(folder)
        heading(
            "rows, 10 covariates", "passes", "seconds", "worker's peak, MB", "worst error / s.e."
        )
        for n in (3 * 10**7, 10**8):
            regression(folder, n)
