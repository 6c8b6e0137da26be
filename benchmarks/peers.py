"""The time of a fit beside that of the usual tool. It needs R, and 10 GB in TMPDIR.

A tenth of our rows are spoilt, and the peer gets clean ones. For a trial, ``only=small,mixed``
chooses some of the ``LINES``, and ``shrink=100`` divides the large sizes.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import numpy as np
import on_disk
import pandas as pd
import real_levels
import statsmodels.api as sm
from growth import compiling, growth
from printing import heading, power_of_ten, row, run
from scipy import optimize, special, stats
from timing import best

import mmd_scale as ms


class Line(NamedTuple):
    """What is fitted, the peer's name, each one's seconds, and the memory of any Dask worker."""

    work: str
    peer: str
    seconds: float
    peer_seconds: float
    worker_megabytes: float | str = ""


def regression(family: str, n: int, columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return covariates, clean responses, and those of which a tenth are spoilt."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, columns))
    eta = 1 + x.sum(axis=1) / columns
    draw = {
        "normal": lambda: rng.normal(eta),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "gamma": lambda: rng.gamma(3, np.exp(eta) / 3),
        "bernoulli": lambda: rng.binomial(1, special.expit(eta)),
    }
    y = 1.0 * draw[family]()
    bad = (rng.random(n) < 0.1) & (family != "bernoulli")
    return x, y, np.where(bad, 100 * y + 1000, y)


def large(shrink: int) -> Iterator[Line]:
    from glum import GeneralizedLinearRegressor

    rows = 5 * 10**6 // shrink
    for name, family, their_family in (
        ("Poisson", "poisson", "poisson"),
        ("gamma", "gamma", "gamma"),
        ("logistic", "bernoulli", "binomial"),
    ):
        x, y, spoilt = regression(family, rows, 10)
        ours = partial(ms.fit, spoilt, family, covariates=x)
        theirs = partial(GeneralizedLinearRegressor(family=their_family, alpha=0).fit, x, y)
        yield Line(f"{name}, {power_of_ten(rows)} × 10", "glum", *best(ours, theirs, repeats=1))

    x, y, spoilt = regression("normal", 10**6 // shrink, 10)
    ours = partial(ms.fit, spoilt, covariates=x)
    seconds = best(ours, lambda: sm.OLS(y, sm.add_constant(x)).fit(), repeats=2)
    yield Line(f"linear, {power_of_ten(len(y))} × 10", "statsmodels' OLS", *seconds)


def absorbed(shrink: int) -> Iterator[Line]:
    import pyfixest

    rows, firms = 10**6 // shrink, 50_000 // shrink
    x, y, spoilt = regression("normal", rows, 2)
    rng = np.random.default_rng(1)
    firm, week = rng.integers(firms, size=rows), rng.integers(500, size=rows)
    effects = rng.normal(size=firms)[firm] + rng.normal(size=500)[week]
    columns = {"y": y + effects, "spoilt": spoilt + effects, "firm": firm, "week": week}
    table = pd.DataFrame(x, columns=["a", "b"]).assign(**columns)
    seconds = best(
        lambda: ms.fit(table, formula="spoilt ~ a + b", absorb=["firm", "week"], clusters="firm"),
        lambda: pyfixest.feols("y ~ a + b | firm + week", table, vcov={"CRV1": "firm"}),
        repeats=1,
    )
    work = f"{power_of_ten(rows)} rows, absorbed factors of {firms:,} and 500 levels, clustered"
    yield Line(work, "pyfixest", *seconds)


def small(shrink: int) -> Iterator[Line]:
    quickest = partial(best, repeats=max(20 // shrink, 1))
    x, y, spoilt = regression("normal", 200, 5)
    design, ours = sm.add_constant(x), partial(ms.fit, spoilt, covariates=x)
    seconds = quickest(ours, lambda: sm.RLM(y, design).fit())
    yield Line("linear, 200 × 5", "statsmodels' `RLM`", *seconds)

    _, counts, spoilt = regression("poisson", 200, 5)
    ours = partial(ms.fit, spoilt, "poisson", covariates=x)
    seconds = quickest(ours, lambda: sm.GLM(counts, design, sm.families.Poisson()).fit())
    yield Line("Poisson, 200 × 5", "statsmodels' `GLM`", *seconds)

    _, amounts, spoilt = regression("gamma", 200, 50)
    seconds = quickest(partial(ms.fit, spoilt, "gamma"), partial(stats.gamma.fit, amounts))
    yield Line("a gamma law, 200 rows", "SciPy's `fit`", *seconds)

    def rate(dose: np.ndarray, top: float, half: float) -> np.ndarray:
        return top * dose / (half + dose)

    doses = np.repeat(np.geomspace(0.02, 2, 12), 4)
    rates = np.random.default_rng(0).normal(rate(doses, 210, 0.07), 8)
    rates[::10] = 0
    arguments = rate, doses, rates, [100, 1]
    seconds = quickest(
        lambda: ms.curve_fit(*arguments),
        lambda: optimize.curve_fit(*arguments, method="trf", loss="soft_l1"),
    )
    yield Line("one curve, 48 points", "SciPy's `curve_fit` with `soft_l1`", *seconds)


def mixed(shrink: int) -> Iterator[Line]:
    """Yield the example whose ratio is the median. R's clock covers its call of lme4 alone."""
    examples = [each for each in real_levels.listed_examples() if each.tool == "lme4"]
    examples = [each for each in examples if len(each.table) < 1000][::shrink]
    theirs = [result["seconds"][0] for result in real_levels.fits_in_r(examples, repeats=3)]
    fits = (partial(ms.fit, each.table, each.family, formula=each.formula) for each in examples)
    ours = best(*fits, repeats=2)
    median = np.argsort(np.divide(ours, theirs))[len(examples) // 2]
    work = f"the median of {len(examples)} mixed models of under 1,000 rows"
    yield Line(work, "lme4", ours[median], theirs[median])


def groups(shrink: int) -> Iterator[Line]:
    count = 1000 // shrink
    x, y, spoilt = regression("normal", 100 * count, 2)
    pairs = zip(np.split(y, count), np.split(x, count), strict=True)
    models = [(responses, sm.add_constant(rows)) for responses, rows in pairs]
    seconds = best(
        lambda: ms.fit_groups(spoilt, by=np.arange(len(y)) // 100, covariates=x),
        lambda: [sm.RLM(*each).fit() for each in models],
        repeats=1,
    )
    yield Line(f"{count:,} regressions by group", "a loop over `RLM`", *seconds)


def zarr(shrink: int) -> Iterator[Line]:
    def line(work: str, call: Callable[..., object], *arrays: da.Array) -> Line:
        seconds, seconds_of_mean, megabytes, _ = on_disk.beside_mean(call, *arrays)
        return Line(work, "Dask's mean", seconds, seconds_of_mean, megabytes)

    rng, rows, chunk_rows = da.random.default_rng(5), 10**8 // shrink, on_disk.CHUNK // 10
    x = rng.standard_normal((rows, 10), chunks=(chunk_rows, 10))
    bad = rng.random(rows, chunks=chunk_rows) < 0.1
    y = x.sum(axis=1) + rng.standard_normal(rows, chunks=chunk_rows) + 50 * bad
    events = 1.0 * (rng.logistic(size=rows, chunks=chunk_rows) < x.mean(axis=1))
    size = f"{power_of_ten(rows)} × 10 in zarr"
    with on_disk.stored(x, y, events) as (x, y, events):
        yield line(f"linear, {size}", lambda y, x: ms.fit(y, covariates=x), y, x)
        yield line(
            f"logistic, {size}", lambda y, x: ms.fit(y, "bernoulli", covariates=x), events, x
        )
    with on_disk.stored(on_disk.contaminated(rows // 10, 20)) as (wide,):
        yield line(f"`sample`, {power_of_ten(rows // 10)} × 20 in zarr", ms.sample, wide)


def process(shrink: int) -> Iterator[Line]:
    python = partial(subprocess.run, check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as folder:
        x, _, spoilt = regression("normal", 200, 1)
        file = Path(folder, "small.csv")
        pd.DataFrame({"x": x[:, 0], "y": spoilt}).to_csv(file, index=False)
        seconds = best(
            lambda: python([sys.executable, "-m", "mmd_scale", "fit", file, "--formula", "y ~ x"]),
            lambda: python([sys.executable, "-c", "import pandas, scipy.stats"]),
            repeats=max(3 // shrink, 1),
        )
    work = "`mmd-scale fit` on a small file, as a whole process"
    yield Line(work, "importing pandas and `scipy.stats`", *seconds)


LINES = {each.__name__: each for each in (large, absorbed, small, mixed, groups, zarr, process)}


def times(only: str = "", shrink: int = 1) -> None:
    heading("work", "peer", "our seconds", "the peer's", "ratio", "a worker's peak, MB")
    for name in only.split(",") if only else LINES:
        for work, peer, ours, theirs, megabytes in LINES[name](shrink):
            row(work, peer, ours, theirs, ours / theirs, megabytes)


if __name__ == "__main__":
    run(times, growth, compiling)
