"""Covariances, many curves, drift and posteriors, each timed beside another tool."""

from functools import partial

import curves
import jax
import numpy as np
import posterior_cases
import posteriors
from printing import heading, power_of_ten, row, run
from rejections import mixed_table
from scipy import optimize
from sklearn.covariance import MinCovDet
from timing import best, timed

import mmd_scale as ms
from mmd_scale.inference.diagnostics import mixing


def covariances(columns: int) -> list[float]:
    x = np.random.default_rng(0).normal(size=(2000, columns)) @ (np.eye(columns) + 0.3)
    theirs = partial(MinCovDet(random_state=0).fit, x)
    return best(partial(ms.fit, x, "mvnormal"), theirs, repeats=1)


def many_curves(count: int) -> list[float]:
    responses, _ = curves.drawn_curves(count, deviations=20)
    options = {"p0": list(curves.START.values()), "method": "trf", "loss": "soft_l1"}
    one_curve = partial(optimize.curve_fit, curves.logistic, curves.DOSES, maxfev=9999, **options)
    curves.fit_curves(responses[:2])
    ours, _ = timed(lambda: curves.fit_curves(responses))
    theirs, _ = timed(lambda: [one_curve(y) for y in responses])
    return [ours, theirs]


def drift(rows: int) -> list[float]:
    before, after = (mixed_table(np.random.default_rng(seed), rows, 30) for seed in (0, 1))
    return best(
        lambda: ms.mmd_test(before, after, nan_policy="keep"),
        lambda: (before.describe(include="all"), after.describe(include="all")),
        repeats=1,
    )


def effective_draws(draws: int) -> list[float]:
    """Return each tool's seconds for 1,000 effective draws of a logistic regression.

    NUTS compiles its program in each process, and that time counts.
    """
    case = posterior_cases.CASES["logistic, 50 rows"]
    case = case._replace(covariates=lambda rng: rng.normal(size=(1000, 9)))
    x, y, _ = posteriors.simulated(case, 0, {"intercept": 0.0, "coef": np.full(9, 0.3)})
    case.sample(x, y, draws=draws)
    ours, tree = timed(lambda: case.sample(x, y, draws=draws))

    def by_nuts() -> np.ndarray:
        sampler = posteriors.nuts(case.program, draws)
        sampler.run(jax.random.key(0), x, y)
        chains = sampler.get_samples(group_by_chain=True).values()
        return np.dstack([np.reshape(values, (4, draws, -1)) for values in chains])

    theirs, chains = timed(by_nuts)
    return [1000 * ours / float(tree.attrs["ess_bulk"]), 1000 * theirs / mixing(chains).ess_bulk]


def times(shrink: int = 1) -> None:
    heading("other work", "beside", "our seconds", "its seconds")
    for columns in (10, 40):
        work = f"`mvnormal`, 2,000 × {columns}"
        row(work, "scikit-learn's `MinCovDet`", *covariances(columns))
    count, rows = 1000 // shrink, 10**6 // shrink
    row(f"{count:,} curves by group", "a loop over SciPy's `soft_l1`", *many_curves(count))
    row(f"`mmd_test` of two tables, {power_of_ten(rows)} × 30", "pandas' `describe`", *drift(rows))
    work = "1,000 effective draws, logistic, 1,000 × 9"
    row(work, "NumPyro's NUTS, with its compiling", *effective_draws(1000 // shrink))


if __name__ == "__main__":
    run(times)
