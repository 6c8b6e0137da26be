"""The usual estimators of a regression: maximum likelihood or REML, Huber's, and the median's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import splu

from mmd_scale import differences
from mmd_scale.arrays import MAD_TO_DEVIATION, TINY
from mmd_scale.matrices import inverse_of_positive
from mmd_scale.regression.likelihood import log_likelihoods
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import Split
from mmd_scale.types import Array

# Huber's threshold, which is 95% efficient on normal noise. It is in robust deviations: the
# residuals' median absolute value, scaled to estimate a normal law's standard deviation.
_HUBER = 1.345
_MOST_STEPS = 200  # of reweighting, a limit on the time where it converges slowly
_TOLERANCE = 1e-5  # in robust deviations: a residual, or a change of the fit, that counts as 0
# The step of the Hessian's differences, as a share of a coordinate's size or of 1. It is longer
# than a gradient's, since the loss's rounding error is divided by its square.
_RELATIVE_STEP = 1e-3
# The bound on |log(a random term's standard deviation in the response / the noise's)|. That is a
# factor of 8,000, which is as good as 0 or infinity.
_LARGEST_LOG_RATIO = 9


def maximum_likelihood(model: Regression, rows: Split, start: Array) -> tuple[Array, Array]:
    """Return the maximum-likelihood theta and its covariance, for standardised rows.

    Both are NaN if no law at the start could give some row. Otherwise theta is where the search
    stops, even if the likelihood has no maximum.
    """

    def loss(theta: Array) -> float:
        laws = model.laws_at(model.etas(theta[None], rows), rows)
        logs = log_likelihoods(laws, rows)
        return float(np.nan_to_num(-logs.mean(), nan=np.inf, posinf=np.inf))

    with np.errstate(all="ignore"):
        if not np.isfinite(loss(start)):  # a row lies outside the support
            return start * np.nan, np.full((len(start),) * 2, np.nan)
        # Outliers make the loss huge at the start. Its arcsinh, which grows as a logarithm and has
        # the same minimum, keeps the first steps short.
        theta = optimize.minimize(
            lambda theta: np.arcsinh(loss(theta)), start, jac="3-point", tol=1e-8
        ).x
        hessian = _hessian(loss, theta)
    return theta, inverse_of_positive(hessian) / len(rows.y)


def _hessian(loss: Callable[[Array], float], theta: Array) -> Array:
    """Return a loss's Hessian, as the central differences of its central differences."""
    steps = _RELATIVE_STEP * np.maximum(np.abs(theta), 1)

    def slopes(function: Callable[[Array], Any], at: Array) -> Array:
        after_steps = [function(point) for point in differences.stencil(at, steps)[1:]]
        return differences.slopes(np.array(after_steps), steps)

    return slopes(lambda point: slopes(loss, point), theta)


def huber(x: Array, y: Array) -> tuple[Array, float]:
    """Return Huber's estimate of the coefficients, and the residuals' robust deviation."""
    return _reweighted(x, y, lambda scores: 1 / np.maximum(scores / _HUBER, 1))


def median(x: Array, y: Array) -> tuple[Array, float]:
    """Return the coefficients of least absolute residuals, and the residuals' robust deviation."""
    return _reweighted(x, y, lambda scores: 1 / np.maximum(scores, _TOLERANCE))


def _reweighted(x: Array, y: Array, weigh: Callable[[Array], Array]) -> tuple[Array, float]:
    """Return coefficients and a robust deviation, by iteratively reweighted least squares.

    ``weigh`` gives each row's weight from its absolute residual, in robust deviations.
    """
    basis, to_coefficients = _orthonormal(x)
    root_weights, fitted = np.ones(len(y)), np.full(len(y), np.inf)
    for _ in range(_MOST_STEPS):
        coordinates = np.linalg.lstsq(basis * root_weights[:, None], y * root_weights)[0]
        before, fitted = fitted, basis @ coordinates
        scale = MAD_TO_DEVIATION * float(np.median(np.abs(y - fitted))) + TINY
        root_weights = np.sqrt(weigh(np.abs(y - fitted) / scale))
        if np.abs(fitted - before).max() < _TOLERANCE * scale:
            break
    return to_coefficients @ coordinates, scale


def _orthonormal(x: Array) -> tuple[Array, Array]:
    """Return an orthonormal basis of x's columns, and the matrix from its coordinates to x's.

    A fit in that basis keeps its digits, whatever the columns' units and means.
    """
    sizes = _column_sizes(x)
    left, singular, right = np.linalg.svd(x / sizes, full_matrices=False)
    rounding = np.finfo(float).eps * len(x) * singular.max(initial=0)
    kept = singular > rounding
    return left[:, kept], right[kept].T / singular[kept] / sizes[:, None]


def _column_sizes(x: Array) -> Array:
    """Return each column's root mean square, or 1 for a column of zeros."""
    sizes = np.sqrt(np.mean(x**2, axis=0))
    return np.where(sizes > 0, sizes, 1.0)


def restricted_maximum_likelihood(
    x: Array, y: Array, factors: Sequence[tuple[Array, Array]]
) -> tuple[Array, Array, float, Array]:
    """Return a mixed model's coefficients, their errors, its scale and its deviations, by REML.

    Each factor is a pair: its rows' levels as codes from 0, and the columns (rows, terms) that its
    effects multiply. The effects are independent. The scale is the standard deviation of the noise,
    and the deviations are those of each factor's terms in turn.
    """
    basis, to_coefficients = _orthonormal(x)
    n, p = basis.shape
    term_sizes = np.concatenate([_column_sizes(columns) for _, columns in factors])
    z_by_term = [
        sparse.csc_array((column, (np.arange(n), codes)))
        for codes, columns in factors
        for column in (columns / _column_sizes(columns)).T
    ]
    z = sparse.hstack(z_by_term, "csc")  # the random effects' design matrix
    level_counts = [each.shape[1] for each in z_by_term]
    # Least squares is taken out first, or a large mean of y would cancel in the sums of squares.
    least_squares = basis.T @ y
    xy = np.c_[basis, y - basis @ least_squares]
    z_z, z_xy, xy_xy = z.T @ z, z.T @ xy, xy.T @ xy

    def profiled(log_ratios: Array) -> tuple[float, Array, Array, float]:
        """Return the deviance, the coordinates, (X' V^-1 X)^-1 and the residual variance.

        ``log_ratios`` has the logarithm of each term's deviation over the scale. V is y's
        covariance over the residual variance, and X is the basis.
        """
        ratios = sparse.diags_array(np.repeat(np.exp(log_ratios), level_counts))
        lu = splu(sparse.csc_array(ratios @ z_z @ ratios + sparse.eye_array(sum(level_counts))))
        # This is [X y]' V^-1 [X y], by Woodbury's identity.
        gram = xy_xy - (ratios @ z_xy).T @ lu.solve(ratios @ z_xy)
        inverse = np.linalg.pinv(gram[:p, :p], hermitian=True)
        variance = (gram[p, p] - gram[p, :p] @ inverse @ gram[:p, p]) / (n - p)
        log_determinants = np.log(np.abs(lu.U.diagonal())).sum()
        log_determinants += np.linalg.slogdet(gram[:p, :p])[1]
        deviance = log_determinants + (n - p) * np.log(variance)
        return deviance, inverse @ gram[:p, p], inverse, variance

    start = np.zeros(len(z_by_term))
    best_log_ratios = optimize.minimize(
        lambda log_ratios: profiled(log_ratios)[0],
        start,
        method="Nelder-Mead",
        bounds=[(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)] * len(start),
        options={"initial_simplex": np.vstack([start, np.eye(len(start))])},
    ).x
    _, coordinates, inverse, variance = profiled(best_log_ratios)
    covariance = variance * to_coefficients @ inverse @ to_coefficients.T
    return (
        to_coefficients @ (least_squares + coordinates),
        np.sqrt(np.diag(covariance)),
        variance**0.5,
        np.exp(best_log_ratios) * variance**0.5 / term_sizes,
    )
