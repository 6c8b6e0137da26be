"""Default fits of small random samples of public tables, beside statsmodels on their good rows.

The tables are those of ``real_data``, without the censored ones. A sample is used only if it has
six rows to a coefficient, determines them all, and can be fitted by statsmodels. A fit is *off* if
a coefficient is over two of the usual fit's robust errors away.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
from printing import heading, row, run
from real_data import Regression, listed_regressions, load, usual_fit

import mmd_scale as ms

FAMILIES = ("normal", "gamma", "poisson")
SIZES = (50, 150)
ROWS_TO_A_COEFFICIENT = 6
#: The shares of the responses that are made 10 to 100 times the largest. A share of 0 is one row.
WILD_SHARES = (None, 0.0, 0.1)


def samples(regression: Regression, rows: int, count: int) -> Iterator[Regression]:
    """Yield up to ``count`` random samples of a regression's rows."""
    rng, columns = np.random.default_rng(rows), regression.design.shape[1]
    if len(regression.y) <= rows or ROWS_TO_A_COEFFICIENT * columns > rows:
        return
    for _ in range(count):
        chosen = rng.choice(len(regression.y), rows, replace=False)
        sample = regression._replace(design=regression.design[chosen], y=regression.y[chosen])
        informative = (np.arange(rows) >= rows / 10) & (
            (sample.y > 0) | (sample.family != "poisson")
        )
        if np.linalg.matrix_rank(sample.design[informative]) == columns:
            yield sample


def are_off(tables: list[Regression], share: float | None) -> np.ndarray:
    """Return which of some samples of one regression are off, with their first rows made wild."""
    rows = len(tables[0].y)
    bad = 0 if share is None else max(round(share * rows), 1)
    y = np.array([each.y for each in tables])
    factors = np.random.default_rng(0).uniform(10, 100, (len(y), bad))
    y[:, :bad] = np.round(factors * np.abs(y).max(axis=1, keepdims=True))
    x = np.vstack([each.design[:, 1:] for each in tables])
    by = np.arange(len(y)).repeat(rows)
    fits = ms.fit_groups(y.ravel(), tables[0].family, by=by, covariates=x, serial=False)
    off = []
    for ours, table in zip(np.c_[fits["intercept"], fits["coef"]], tables, strict=True):
        with contextlib.suppress(ValueError):  # which statsmodels raises if its steps diverge
            usual, errors = usual_fit(table, np.arange(rows) >= bad)
            off.append(not np.abs((ours - usual) / errors).max() <= 2)
    return np.array(off)


def small_samples(count: int | None = None, each_size: int = 5) -> None:
    regressions = [load(line) for line in listed_regressions()[:count]]
    heading(
        "family",
        "rows",
        "samples",
        "as published, % off",
        "one wild response, % off",
        "a tenth wild, % off",
    )
    for family in FAMILIES:
        of_family = [
            each for each in regressions if each.family == family and each.censored is None
        ]
        for rows in SIZES:
            drawn = [list(samples(each, rows, each_size)) for each in of_family]
            drawn = [tables for tables in drawn if tables]
            if drawn:
                off = [
                    np.hstack([are_off(tables, share) for tables in drawn]) for share in WILD_SHARES
                ]
                row(family, rows, len(off[0]), *(round(100 * each.mean(), 1) for each in off))


if __name__ == "__main__":
    run(small_samples)
