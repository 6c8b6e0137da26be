"""The start of a line beside many levels: a factor's columns, random or absorbed effects, smooths.

No small random subset of the rows holds every level. So, as in Maronna and Yohai's M-S estimate, a
convex loss places the levels, and a high-breakdown search fits the *dense* columns: those that are
nonzero in most rows, and so can have leverage. Each kind of level has its own ``LevelFit``.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from mmd_scale.arrays import MAD_TO_DEVIATION, TINY, median, quantiles, thinning
from mmd_scale.data.survey import SUBSAMPLE
from mmd_scale.regression.bulk import BULK_ROWS, Bulk, falling_weights
from mmd_scale.regression.starts import FAR, differs, solved_with_ridge
from mmd_scale.regression.ties import Ties
from mmd_scale.types import Array, SparseArray

#: A function from absolute residuals, over their scale, to the rows' weights in least squares.
Weighting = Callable[[Array], Array]
#: A function from designs (sets, rows, columns) and responses (sets, rows) to the coefficients of
#: several fits (sets, fits, columns), best first.
DenseSearch = Callable[[Array, Array], Array]

# Reweighted fits towards Huber's. Three or four are usual, and each cuts a far level's error to a
# third.
_MOST_FITS = 25
# Huber's fit has settled once a step moves 99% of the fitted values by less than this many scales,
_SETTLED = 0.3
# and the scale stays above this share of what it was before the step.
_SHRINKING = 0.7
_RIVAL_FITS = 4  # steps with Gaussian weights that every start takes before they are compared
# A rival replaces Huber's fit only if its scale is under this share of Huber's, lest chance decide.
_RIVAL_SCALE_RATIO = 0.85
# A residual says little of the scale if it keeps less than this share of its row's noise variance.
_LEAST_LEFT = 0.3
# The floor under a row's weight, which keeps a level determined even if all its rows are far.
_WEIGHT_FLOOR = 1e-6


class LevelFit(Protocol):
    """A linear fit with many levels, as a sample of its rows shows it."""

    @property
    def dense(self) -> Array:
        """The coefficients of the dense columns."""

    @property
    def residuals(self) -> Array:
        """The residuals of the sample."""

    @property
    def scale(self) -> float:
        """The residuals' robust deviation."""

    @property
    def largest_level_move(self) -> float:
        """The longest last step of a level that a prior holds back, relative to its effect."""

    def reweighted(self, weighting: Weighting) -> Self:
        """Return the fit of weighted least squares, with weights from these residuals."""

    def with_dense(self, coefficients: Array) -> Self:
        """Return the fit with other coefficients of the dense columns, and the same levels."""


Fit = TypeVar("Fit", bound=LevelFit)


def huber_weights(sizes: Array) -> Array:
    """Return weights under which a far row pulls no harder than one that lies a scale out."""
    return 1 / np.maximum(sizes, 1)


def gaussian_weights(sizes: Array) -> Array:
    """Return weights under which a far row does not pull. Their floor places a far level."""
    squares = np.minimum(sizes / 2, 1e50) ** 2
    return np.exp(-squares) + _WEIGHT_FLOOR / (1 + squares)


def dense_columns(nonzero_counts: Array, rows: int) -> Array:
    """Return which columns are nonzero in more than half of the ``rows``."""
    return nonzero_counts > rows / 2


def robust_scale(residuals: Array, unspent: Array, ties: Ties) -> float | None:
    """Return the residuals' robust standard deviation, as if each row had been left out.

    ``unspent`` is the share of each row's noise variance that is left in its residual: 1 minus its
    leverage. If no row has enough left, the result is None. Ties cannot take it to 0.
    """
    informative = unspent >= _LEAST_LEFT
    if not informative.any():
        return None
    sizes = np.abs(residuals) / np.sqrt(np.maximum(unspent, _LEAST_LEFT))
    untied_spread = ties.nearest_others(sizes[None], 1.0 * informative[None])[0]
    return float(
        max(MAD_TO_DEVIATION * median(sizes[informative]), untied_spread, ties.step[0] / 2)
    )


def by_levels(flat: Fit, columns: Array, search: DenseSearch) -> Fit:
    """Return a robust fit, from one whose levels are all 0.

    ``columns`` are the dense ones of the fit's sample.
    """
    huber = _huber_fit(flat)
    rivals = _rivals(huber, flat, columns, search) if columns.shape[1] else []
    if not rivals:
        return huber
    fits = [huber, *rivals]
    for _ in range(_RIVAL_FITS):
        fits = [fit.reweighted(gaussian_weights) for fit in fits]
    return min(fits, key=lambda fit: fit.scale * (_RIVAL_SCALE_RATIO if fit is fits[0] else 1))


def _huber_fit(fit: Fit) -> Fit:
    """Return Huber's regression, from any fit."""
    for _ in range(_MOST_FITS):
        before, fit = fit, fit.reweighted(huber_weights)
        units = np.maximum(np.abs(fit.residuals), fit.scale)  # a far row need not settle so finely
        moved = float(quantiles(np.abs(fit.residuals - before.residuals) / units, 0.99))
        if max(moved, fit.largest_level_move) < _SETTLED and fit.scale > _SHRINKING * before.scale:
            break
    return fit


def _rivals(huber: Fit, flat: Fit, columns: Array, search: DenseSearch) -> list[Fit]:
    """Return the search's fits of the dense columns that differ from Huber's, and are closer.

    Bad rows may have moved the levels, so the search is made with them and without them.
    """
    searched = thinning(len(columns), SUBSAMPLE)
    responses = np.array([fit.residuals + columns @ fit.dense for fit in (huber, flat)])
    candidates = search(np.array([columns[searched]] * 2), responses[:, searched])
    rivals = list[Fit]()
    for fit, its_candidates in zip((huber, flat), candidates, strict=True):
        for rival in map(fit.with_dense, its_candidates[:2]):
            changes = np.array([columns @ (rival.dense - each.dense) for each in (huber, *rivals)])
            if rival.scale < huber.scale and differs(changes, rival.residuals).all():
                rivals.append(rival)
    return rivals


@dataclass(frozen=True)
class SparseFit:
    """The ``coefficients`` of a sparse design x, in which the levels are columns, for responses y.

    ``dense_places`` are the indices of the dense columns, and ``leverage_weights`` discount the
    rows that are remote in those. The residuals keep the ``unspent`` share of the noise variance.
    No prior holds a level back, so ``largest_level_move`` stays 0.
    """

    x: Any
    y: Array
    ties: Ties
    dense_places: Array
    leverage_weights: Array
    coefficients: Array
    unspent: float = 1.0
    largest_level_move: float = 0.0

    @classmethod
    def flat(cls, x: SparseArray, y: Array) -> SparseFit:
        """Return the fit whose coefficients are all 0."""
        dense_places = np.flatnonzero(dense_columns((x != 0).sum(axis=0), len(y)))
        columns = np.clip(x[:, dense_places].toarray(), -FAR, FAR)
        bulk = Bulk.of(columns[None, thinning(len(y), BULK_ROWS)])
        leverage_weights = np.maximum(
            falling_weights(bulk.squared_radii(columns[None])[0]), _WEIGHT_FLOOR
        )
        ties = Ties.of(y[None])
        return cls(x, y, ties, dense_places, leverage_weights, np.zeros(x.shape[1]))

    @property
    def dense(self) -> Array:
        return self.coefficients[self.dense_places]

    @cached_property
    def residuals(self) -> Array:
        return self.y - self.x @ self.coefficients

    @cached_property
    def scale(self) -> float:
        return robust_scale(self.residuals, np.full(len(self.y), self.unspent), self.ties) or TINY

    def reweighted(self, weighting: Weighting) -> Self:
        weighted = self.x.T * (
            self.leverage_weights * weighting(np.abs(self.residuals) / self.scale)
        )
        coefficients = solved_with_ridge((weighted @ self.x).toarray(), weighted @ self.y)
        unspent = max(1 - len(coefficients) / len(self.y), _LEAST_LEFT)
        return replace(self, coefficients=coefficients, unspent=unspent)

    def with_dense(self, coefficients: Array) -> Self:
        changed = self.coefficients.copy()
        changed[self.dense_places] = coefficients
        return replace(self, coefficients=changed)
