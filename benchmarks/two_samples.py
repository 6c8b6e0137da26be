"""mmd_test: its level, its power and its speed. And an incremental refit beside a full one."""

import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
from scipy import signal
from timing import best, heading, row, timed

import mmd_scale as ms
from mmd_scale.files.source import opened
from mmd_scale.jobs import running
from mmd_scale.jobs.config import RefitJob
from mmd_scale.monitoring import refits
from mmd_scale.monitoring.history import Entry
from mmd_scale.runtime import execution


def normal(rng, n):
    return rng.normal(size=n)


def series(rng, n):
    return signal.lfilter([1], [1, -0.8], rng.normal(size=n + 50))[50:]


LEVELS = [  # the law, the sizes, the options and the number of tests
    ("normal", normal, 20, 20, {}, 3000),
    ("normal", normal, 20, 2000, {}, 1500),
    ("normal", normal, 1000, 1000, {}, 1500),
    ("normal", normal, 300, 10**5, {"bandwidth": 1}, 1500),
    ("normal", normal, 10**6, 10**6, {"bandwidth": 1}, 1000),
    ("5 columns", lambda rng, n: rng.normal(size=(n, 5)), 300, 600, {}, 1500),
    ("90% zeros", lambda rng, n: rng.poisson(0.1, n), 100, 400, {}, 1500),
    ("AR(0.8)", series, 1000, 1000, {"serial": True}, 1500),
    ("AR(0.8)", series, 10**4, 3 * 10**4, {"serial": True, "bandwidth": 2}, 1500),
    ("against a summary", normal, 1000, 30_000, {"bandwidth": 1}, 1500),
]


def level():
    rng = np.random.default_rng(0)
    heading("law", "n", "m", "options", "tests", "rejected %", "warned %")
    for name, draw, n, m, options, count in LEVELS:
        hold = ms.summarize if "summary" in name else np.asarray
        with execution.serial():
            tests = [
                ms.mmd_test(draw(rng, n), hold(draw(rng, m)), seed=k, **{"serial": False} | options)
                for k in range(count)
            ]
        shares = np.mean([(each.pvalue <= 0.05, bool(each.notes)) for each in tests], axis=0)
        row(name, n, m, options, count, *100 * shares)


def by_numpy(x, y, bandwidth, rng):
    """A Gram matrix, and all 999 permutations in one matrix product."""
    z = np.vstack([x, y]) / bandwidth
    gram, norms = 2 * z @ z.T.copy(), (z * z).sum(axis=1)
    gram -= norms
    gram -= norms[:, None]
    signs = np.tile(np.r_[np.full(len(x), 1 / len(x)), np.full(len(y), -1 / len(y))], (1000, 1))
    signs[1:] = rng.permuted(signs[1:], axis=1)
    found = np.vecdot(signs @ np.exp(gram, out=gram), signs)
    return (found >= found[0]).mean()


def power():
    rng, p = np.random.default_rng(0), []
    for k in range(400):
        x, y = rng.normal(size=(600, 5)), rng.normal(0.08, size=(600, 5))
        ours = [ms.mmd_test(x, y, bandwidth=g, seed=k, serial=False).pvalue for g in (3, None)]
        p.append([by_numpy(x, y, 3, rng), *ours])
    print("power at 5%: permuted rows, folds, ladder", (np.array(p) <= 0.05).mean(axis=0))


def speed():
    from hyppo.ksample import MMD

    rng = np.random.default_rng(0)
    for shape in ((10**4, 5), (10**6, 1), (10**6, 2), (10**7, 1)):
        x, y = rng.normal(size=(2, *shape))
        calls = (ms.mmd2, 3), (ms.mmd_test, 3), (ms.mmd_test, None)
        times = best(*(partial(call, x, y, bandwidth=g) for call, g in calls))
        print(shape, "mmd2 {:.3f} s, test {:.3f} s, ladder {:.3f} s".format(*times))
    x, y = rng.normal(size=(2, 10**4, 5))
    MMD().test(x[:50], y[:50])
    for name, call in {
        "NumPy": lambda: by_numpy(x, y, 3, rng),
        "hyppo, on 3,000 rows a side, by its chi-squared shortcut": lambda: MMD().test(
            x[:3000], y[:3000]
        ),
    }.items():
        start = time.perf_counter()
        call()
        print(f"{name}: {time.perf_counter() - start:.2f} s")
    x, y = (da.random.default_rng(k).normal(size=10**8, chunks=2**21) for k in (1, 2))
    tests = (partial(ms.mmd_test, x, y, bandwidth=g) for g in (1, None))
    times = best(lambda: dask.compute(x.mean(), y.mean()), *tests, repeats=2, warm=False)
    print("1e8 rows a side: means {:.2f} s, test {:.2f} s, ladder {:.2f} s".format(*times))


def refit():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "days").mkdir()
        (folder / "job.toml").write_text('incremental = true\n[data]\npath = "days"')
        job = RefitJob.load(folder / "job.toml")

        def day(k):
            table = pd.DataFrame({"x": rng.normal(size=10**6)})
            table.to_parquet(folder / f"days/{k}.parquet", use_dictionary=False)

        def full():
            with opened(job.data.path, job.request) as source:
                Entry(job, None).with_posterior(source)

        for k in range(364):
            day(k)
        for label in ("first incremental refit", "after one new day"):
            start = time.perf_counter()
            read = refits.refit(running.Runner(), job, f"{folder}/history.zarr").facts["files_read"]
            print(f"{label}: {time.perf_counter() - start:.2f} s, {read} files of 1e6 rows read")
            day(364)
        print(f"full refit: {timed(full)[0]:.2f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ms.MMDWarning)
    for part in sys.argv[1:] or ("level", "power", "speed", "refit"):
        globals()[part]()
