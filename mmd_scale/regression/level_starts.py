"""The start of a line beside many levels: a factor's columns, random or absorbed effects, smooths.

No small random subset of the rows holds every level. So, as in Maronna and Yohai's M-S estimate, a
convex loss places the levels, and a high-breakdown search the *dense* columns, which can have
leverage. Only the weighted least squares differs between the kinds of level.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from mmd_scale.arrays import MAD_TO_DEVIATION, TINY, median, quantiles, thinning
from mmd_scale.regression.bulk import BULK_ROWS, Bulk, falling_weights
from mmd_scale.regression.starts import FAR, differs, solved_with_ridge
from mmd_scale.regression.ties import Ties
from mmd_scale.types import Array

#: From the sizes of residuals, in their scale, to the rows' weights in least squares.
Weighting = Callable[[Array], Array]
#: From sets of dense columns and of responses, to some fits of each set, best first.
DenseSearch = Callable[[Array, Array], Array]

_MOST_FITS = 25  # three or four are usual. Each brings a far level three times as near.
_SETTLED = 0.3  # scales, by which a step may still move the fitted values of all but a few rows
_SHRINKING = 0.7  # a fall of the scale to this share shows that the fit has not settled
_RIVAL_FITS = 4  # with Gaussian weights, after which rival starts are compared
_CLEARLY = 0.85  # of the scale of Huber's fit, under which a rival's is not smaller by chance
_SEARCHED_ROWS = 4096  # as many as a subsample has
_LEAST_LEFT = 0.3  # of a row's noise in its residual, under which it says little of the scale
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
    """Return which columns are dense, from how many of so many rows are not 0 in each."""
    return nonzero_counts > rows / 2


def robust_scale(residuals: Array, unspent: Array, ties: Ties) -> float | None:
    """Return the residuals' robust deviation, as it would be had each row not been fitted.

    ``unspent`` is the share of each row's noise that is left in its residual. If no row has enough
    left, the result is None. Ties cannot take it to 0.
    """
    telling = unspent >= _LEAST_LEFT
    if not telling.any():
        return None
    sizes = np.abs(residuals) / np.sqrt(np.maximum(unspent, _LEAST_LEFT))
    beside_ties = ties.nearest_others(sizes[None], 1.0 * telling[None])[0]
    return float(max(MAD_TO_DEVIATION * median(sizes[telling]), beside_ties, ties.step[0] / 2))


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
    return min(fits, key=lambda fit: fit.scale * (_CLEARLY if fit is fits[0] else 1))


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
    searched = thinning(len(columns), _SEARCHED_ROWS)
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
    """The ``coefficients`` of a sparse design x, in which the levels are columns, for responses z.

    The rows have weights ``by_leverage`` in the dense columns, which are at ``places``.
    The fit leaves the ``unspent`` share of the rows' noise in their residuals. No prior holds a
    level back, so ``largest_level_move`` stays 0.
    """

    x: Any
    z: Array
    ties: Ties
    places: Array
    by_leverage: Array
    coefficients: Array
    unspent: float = 1.0
    largest_level_move: float = 0.0

    @classmethod
    def flat(cls, x: Any, z: Array) -> SparseFit:
        """Return the fit whose coefficients are all 0."""
        places = np.flatnonzero(dense_columns((x != 0).sum(axis=0), len(z)))
        columns = np.clip(x[:, places].toarray(), -FAR, FAR)
        bulk = Bulk.of(columns[None, thinning(len(z), BULK_ROWS)])
        by_leverage = np.maximum(
            falling_weights(bulk.squared_radii(columns[None])[0]), _WEIGHT_FLOOR
        )
        ties = Ties.of(z[None], np.ones((1, len(z))))
        return cls(x, z, ties, places, by_leverage, np.zeros(x.shape[1]))

    @property
    def dense(self) -> Array:
        return self.coefficients[self.places]

    @cached_property
    def residuals(self) -> Array:
        return self.z - self.x @ self.coefficients

    @cached_property
    def scale(self) -> float:
        return robust_scale(self.residuals, np.full(len(self.z), self.unspent), self.ties) or TINY

    def reweighted(self, weighting: Weighting) -> Self:
        weighted = self.x.T * (self.by_leverage * weighting(np.abs(self.residuals) / self.scale))
        coefficients = solved_with_ridge((weighted @ self.x).toarray(), weighted @ self.z)
        unspent = max(1 - len(coefficients) / len(self.z), _LEAST_LEFT)
        return replace(self, coefficients=coefficients, unspent=unspent)

    def with_dense(self, coefficients: Array) -> Self:
        changed = self.coefficients.copy()
        changed[self.places] = coefficients
        return replace(self, coefficients=changed)
