"""The time of a fit beside that of the usual tool: python benchmarks/peers.py [NAME ...]

A tenth of our rows are spoilt, and the peer gets clean ones.
"""

import functools
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import optimize, special, stats
from timing import best, heading, row

import mmd_scale as ms

#: What is fitted, the peer's name, our call, and the peer's.
Line = tuple[str, str, Callable[[], object], Callable[[], object]]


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


def large() -> Iterator[Line]:
    from glum import GeneralizedLinearRegressor

    for family, theirs in {"poisson": "poisson", "gamma": "gamma", "bernoulli": "binomial"}.items():
        x, y, spoilt = regression(family, 5 * 10**6, 10)
        peer = functools.partial(GeneralizedLinearRegressor(family=theirs, alpha=0).fit, x, y)
        ours = functools.partial(ms.fit, spoilt, family, covariates=x)
        yield f"{family}, 5·10⁶ rows and 10 covariates", "glum", ours, peer
    x, y, spoilt = regression("normal", 10**6, 10)
    ours = functools.partial(ms.fit, spoilt, covariates=x)
    yield "linear, 10⁶ × 10", "statsmodels' OLS", ours, lambda: sm.OLS(y, sm.add_constant(x)).fit()


def absorbed() -> Iterator[Line]:
    import pyfixest

    x, y, spoilt = regression("normal", 10**6, 2)
    rng = np.random.default_rng(1)
    firm, week = rng.integers(50_000, size=len(y)), rng.integers(500, size=len(y))
    effects = rng.normal(size=50_000)[firm] + rng.normal(size=500)[week]
    columns = {"y": y + effects, "spoilt": spoilt + effects, "firm": firm, "week": week}
    table = pd.DataFrame(x, columns=["a", "b"]).assign(**columns)
    yield (
        "10⁶ rows, absorbed factors of 50,000 and 500 levels, clustered",
        "pyfixest",
        lambda: ms.fit(table, formula="spoilt ~ a + b", absorb=["firm", "week"], clusters="firm"),
        lambda: pyfixest.feols("y ~ a + b | firm + week", table, vcov={"CRV1": "firm"}),
    )


def small() -> Iterator[Line]:
    x, y, spoilt = regression("normal", 200, 5)
    design, ours = sm.add_constant(x), functools.partial(ms.fit, spoilt, covariates=x)
    yield "linear, 200 × 5", "statsmodels' `RLM`", ours, lambda: sm.RLM(y, design).fit()
    _, counts, spoilt = regression("poisson", 200, 5)
    ours = functools.partial(ms.fit, spoilt, "poisson", covariates=x)
    poisson = sm.families.Poisson()
    yield (
        "Poisson, 200 × 5",
        "statsmodels' `GLM`",
        ours,
        lambda: sm.GLM(counts, design, poisson).fit(),
    )
    _, amounts, spoilt = regression("gamma", 200, 50)
    ours = functools.partial(ms.fit, spoilt, "gamma")
    yield "a gamma law, 200 rows", "SciPy's `fit`", ours, lambda: stats.gamma.fit(amounts)

    def rate(dose: np.ndarray, top: float, half: float) -> np.ndarray:
        return top * dose / (half + dose)

    doses = np.repeat(np.geomspace(0.02, 2, 12), 4)
    rates = np.random.default_rng(0).normal(rate(doses, 210, 0.07), 8) * (np.arange(48) % 10 > 0)
    arguments = rate, doses, rates, [100, 1]
    yield (
        "one curve, 48 points",
        "SciPy's `curve_fit` with `soft_l1`",
        lambda: ms.curve_fit(*arguments),
        lambda: optimize.curve_fit(*arguments, method="trf", loss="soft_l1"),
    )


def groups() -> Iterator[Line]:
    x, y, spoilt = regression("normal", 10**5, 2)
    by, pairs = np.arange(10**5) // 100, zip(np.split(y, 1000), np.split(x, 1000), strict=True)
    models = [(responses, sm.add_constant(rows)) for responses, rows in pairs]
    yield (
        "1,000 regressions by group",
        "a loop over `RLM`",
        lambda: ms.fit_groups(spoilt, by=by, covariates=x),
        lambda: [sm.RLM(*each).fit() for each in models],
    )


def process() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        x, _, spoilt = regression("normal", 200, 1)
        file = Path(folder, "small.csv")
        pd.DataFrame({"x": x[:, 0], "y": spoilt}).to_csv(file, index=False)
        run = functools.partial(subprocess.run, check=True, capture_output=True)
        yield (
            "`mmd-scale fit` on a small file, as a whole process",
            "importing pandas and `scipy.stats`",
            lambda: run([sys.executable, "-m", "mmd_scale", "fit", file, "--formula", "y ~ x"]),
            lambda: run([sys.executable, "-c", "import pandas, scipy.stats"]),
        )


def mixed() -> None:
    """Print the median over the classic examples. R's time includes reading the table."""
    import real_levels

    examples = [each for each, _ in real_levels.cases("as published") if len(each.table) < 1000]
    theirs = [each["seconds"][0] for each in real_levels.lme4_fits(examples)]
    fits = (
        functools.partial(ms.fit, each.table, each.family, formula=each.formula)
        for each in examples
    )
    ours = best(*fits, repeats=1, warm=False)
    ratio = float(np.median(np.divide(ours, theirs)))
    work = "classic mixed models of under 1,000 rows, the median"
    row(work, "lme4", float(np.median(ours)), float(np.median(theirs)), ratio)


PARTS = {part.__name__: part for part in (large, absorbed, small, groups, process)}


def main(names: list[str]) -> None:
    heading("work", "peer", "our seconds", "the peer's", "ratio")
    for name in names:
        if name == "mixed":
            mixed()
            continue
        for work, peer, *calls in PARTS[name]():
            ours, theirs = best(*calls, repeats=10 if name == "small" else 1)
            row(work, peer, ours, theirs, ours / theirs)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        main(sys.argv[1:] or [*PARTS, "mixed"])
