"""The usual estimators of a regression: maximum likelihood, Huber's, and that of the median."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import splu

from mmd_scale.arrays import inverse_of_positive
from mmd_scale.families.row_laws import normal_mass
from mmd_scale.regression.model import Regression, Split
from mmd_scale.regression.observations import normal_scores, seen_exactly
from mmd_scale.types import Array

_HUBER = 1.345  # robust deviations, at which it is 95% efficient on normal noise
_STEPS = 200


def likeliest(model: Regression, rows: Split, start: Array) -> tuple[Array, Array]:
    """Return theta and its covariance, for standardised rows. Without a maximum they are NaN."""
    exact = seen_exactly(rows)

    def loss(theta: Array) -> float:
        laws = model.laws_at(model.etas(theta[None], rows), rows)
        logs = model.family.log_density(rows.y, laws.values, rows.trials)
        if not np.all(exact):
            logs = np.where(exact, logs, np.log(normal_mass(*normal_scores(laws, rows)) + 1e-300))  # type: ignore[arg-type]
        return float(np.nan_to_num(-logs.mean(), nan=np.inf, posinf=np.inf))

    with np.errstate(all="ignore"):
        if not np.isfinite(loss(start)):  # a row lies outside the support
            return start * np.nan, np.full((len(start),) * 2, np.nan)
        # Outliers make the loss huge at the start, and its logarithm tames the first steps.
        theta = optimize.minimize(
            lambda theta: np.arcsinh(loss(theta)), start, jac="3-point", tol=1e-8
        ).x
        steps = np.eye(len(theta)) * 1e-3 * np.maximum(np.abs(theta), 1)
        corners = [
            [
                loss(theta + a + b)
                - loss(theta + a - b)
                - loss(theta - a + b)
                + loss(theta - a - b)
                for b in steps
            ]
            for a in steps
        ]
    hessian = np.array(corners) / (4 * np.outer(np.diag(steps), np.diag(steps)))
    return theta, inverse_of_positive(hessian) / len(rows.y)


def huber(x: Array, y: Array) -> tuple[Array, float]:
    """Return the coefficients, and the residuals' robust deviation."""
    return _reweighted(x, y, lambda scores: 1 / np.maximum(scores / _HUBER, 1))


def median(x: Array, y: Array) -> tuple[Array, float]:
    """Return the same for the least absolute residuals."""
    return _reweighted(x, y, lambda scores: 1 / np.maximum(scores, 1e-5))


def _reweighted(x: Array, y: Array, weigh: Callable[[Array], Array]) -> tuple[Array, float]:
    roots, fitted = np.ones(len(y)), np.full(len(y), np.inf)
    for _ in range(_STEPS):
        coefficients = np.linalg.lstsq(x * roots[:, None], y * roots)[0]
        before, fitted = fitted, x @ coefficients
        scale = 1.4826 * float(np.median(np.abs(y - fitted))) + 1e-300
        roots = np.sqrt(weigh(np.abs(y - fitted) / scale))
        if np.abs(fitted - before).max() < 1e-5 * scale:
            break
    return coefficients, scale


def restricted_likeliest(
    x: Array, y: Array, factors: Sequence[tuple[Array, Array]]
) -> tuple[Array, Array, float, Array]:
    """Return a mixed model's coefficients, their errors, its scale and its deviations, by REML.

    Each factor is its rows' levels and what its effects multiply. The effects are independent.
    """
    n, p = x.shape
    blocks = [
        sparse.csc_array((column, (np.arange(n), codes)))
        for codes, each in factors
        for column in each.T
    ]
    z, sizes = sparse.hstack(blocks, "csc"), [each.shape[1] for each in blocks]
    both = np.c_[x, y]
    inner, cross, plain = z.T @ z, z.T @ both, both.T @ both

    def profiled(logs: Array) -> tuple[float, Array, Array, float]:
        ratios = sparse.diags_array(np.repeat(np.exp(logs), sizes))
        factor = splu(sparse.csc_array(ratios @ inner @ ratios + sparse.eye_array(sum(sizes))))
        left = plain - (ratios @ cross).T @ factor.solve(ratios @ cross)
        inverse = np.linalg.pinv(left[:p, :p], hermitian=True)
        variance = (left[p, p] - left[p, :p] @ inverse @ left[:p, p]) / (n - p)
        volume = np.log(np.abs(factor.U.diagonal())).sum() + np.linalg.slogdet(left[:p, :p])[1]
        return volume + (n - p) * np.log(variance), inverse @ left[:p, p], inverse, variance

    start = np.zeros(len(blocks))
    logs = optimize.minimize(
        lambda log_ratios: profiled(log_ratios)[0],
        start,
        method="Nelder-Mead",
        bounds=[(-9, 9)] * len(start),
        options={"initial_simplex": np.vstack([start, np.eye(len(start))])},
    ).x
    _, coefficients, inverse, variance = profiled(logs)
    return (
        coefficients,
        np.sqrt(variance * np.diag(inverse)),
        variance**0.5,
        np.exp(logs) * variance**0.5,
    )
