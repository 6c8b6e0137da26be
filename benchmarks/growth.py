"""How the time of a fit grows with its size, and what compiling adds to a first fit.

These are parts of ``peers``.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from printing import heading, row
from timing import best, timed

import mmd_scale as ms


def grouped_table(levels: int, rows_a_level: int) -> pd.DataFrame:
    """Return a table whose response y has an effect for each level g, and a tenth of codes."""
    rng, g = np.random.default_rng(0), np.arange(levels).repeat(rows_a_level)
    x, z = rng.normal(size=len(g)), rng.random(len(g))
    y = rng.normal(x + np.sin(6 * z) + rng.normal(size=levels)[g])
    y[rng.random(len(g)) < 0.1] = 9999
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": pd.Categorical(g)})


def by_rows(rows: int) -> Callable[[], object]:
    return partial(ms.fit, grouped_table(1, rows), formula="y ~ x + z")


def by_levels(levels: int) -> Callable[[], object]:
    return partial(ms.fit, grouped_table(levels, 10), formula="y ~ x + (1 | g)")


def by_smooths(smooths: int) -> Callable[[], object]:
    return partial(ms.fit, grouped_table(smooths, 100), formula="y ~ x + s(z, by=g)")


def by_groups(groups: int) -> Callable[[], object]:
    return partial(ms.fit_groups, grouped_table(groups, 100), formula="y ~ x + z", by="g")


#: What grows, the function that makes a call of a given size, and the smaller size.
GROWING = [
    ("rows of a linear regression", by_rows, 10**6),
    ("random intercepts, of 10 rows each", by_levels, 2000),
    ("smooths in `s(z, by=g)`, of 100 rows each", by_smooths, 4),
    ("regressions by group, of 100 rows each", by_groups, 300),
]
FIRST_FITS = {
    "a gamma law, 10⁴ rows": "ms.fit(rng.gamma(3, size=10**4), 'gamma')",
    "Poisson regression, 10⁴ × 5": (
        "ms.fit(rng.poisson(3, 10**4), 'poisson', covariates=rng.normal(size=(10**4, 5)))"
    ),
}


def growth(shrink: int = 1) -> None:
    heading("what grows", "from", "seconds", "at ten times that", "ratio")
    for name, call_of_size, usual_size in GROWING:
        size = max(usual_size // shrink, 2)
        (smaller,) = best(call_of_size(size), repeats=2)
        larger, _ = timed(call_of_size(10 * size))
        row(name, size, smaller, larger, larger / smaller)


def compiling() -> None:
    """Each fit runs twice as a whole process, with a cache folder that starts empty."""
    heading("first fit", "empty cache, seconds", "filled cache", "compiling")
    for name, call in FIRST_FITS.items():
        code = f"import numpy as np, mmd_scale as ms; rng = np.random.default_rng(0); {call}"
        with tempfile.TemporaryDirectory() as cache:
            command, environment = [sys.executable, "-c", code], {"NUMBA_CACHE_DIR": cache}
            process = partial(subprocess.run, command, env=os.environ | environment, check=True)
            first, second = best(process, process, repeats=1, warm=False)
        row(name, f"{first:.1f}", f"{second:.1f}", f"{first - second:.1f}")
