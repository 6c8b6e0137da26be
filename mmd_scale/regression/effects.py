"""What a fit has found of the effects of a factor's levels, in the user's units."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mmd_scale.arrays import times_vector
from mmd_scale.design.groupings import NEW, Grouping
from mmd_scale.inference.components import Spread
from mmd_scale.types import Array, SparseArray

#: A level whose outlier score is above this is left out of a fit.
OUTLYING = 0.99
# Terms are tied if their correlations have an eigenvalue under this, as two have from 0.99.
_TIED = 0.01


class Effects(NamedTuple):
    """The fitted effects of one factor. A *term* is its intercept or one of its slopes."""

    #: The effects, of shape (levels, terms), and the standard error of each.
    values: Array
    errors: Array
    #: A number from 0 to 1 for each level, or NaN for a level without rows.
    outlier_scores: Array
    #: The covariance (levels, terms, terms) of each level's effects, given the coefficients.
    variances: Array
    #: Minus the effects' derivatives in the first predictor's intercept and coefficients, whose
    #: estimates are the ``centre``.
    loadings: Array
    centre: Array
    #: The covariance (terms, terms) of a new level's effects.
    covariance: Array
    #: A row for each term, with the fields of its ``Spread``.
    spreads: Array
    #: A row for each correlated pair: its estimate, and the error of its Fisher transform.
    correlations: Array

    @classmethod
    def restored(cls, state: Sequence[Any]) -> Effects:
        return cls(*(np.array(each, float) for each in state))

    @classmethod
    def known(cls, values: Array, variances: Array) -> Effects:
        """Return effects that have only values and variances, as they do while being fitted."""
        empty = np.zeros(0)
        return cls(values, empty, empty, variances, empty, empty, empty, empty, empty)

    @property
    def has_tied_terms(self) -> bool:
        """Whether the terms are all but perfectly correlated, as with the slope of a year.

        A posterior's draws of their deviations and correlations are then too rough to keep that
        tie, so effects are drawn under the fitted covariance.
        """
        counted = ~(self.outlier_scores > OUTLYING)
        covariance = self.covariance + self.variances.mean(axis=0, where=counted[:, None, None])
        sizes = np.sqrt(np.diag(covariance))
        correlations = covariance / np.outer(sizes, sizes)
        return bool(np.linalg.eigvalsh(correlations)[0] < _TIED)

    def drawn(self, coefficients: Array, rng: np.random.Generator) -> Array:
        """Return a draw of the values, given one of the intercept and the coefficients."""
        sizes, axes = np.linalg.eigh(self.variances)
        noise = times_vector(axes, np.sqrt(np.abs(sizes)) * rng.standard_normal(sizes.shape))
        return self.values - self.loadings @ (coefficients - self.centre) + noise


class Membership(NamedTuple):
    """Some rows' ``levels`` of one factor, and the covariates that a level's effects multiply."""

    levels: Array
    covariates: Array

    @property
    def new(self) -> Array:
        """Which rows have a level that the fit has not seen."""
        return self.levels == NEW

    def indicators(self, levels: int) -> SparseArray:
        """Return a sparse matrix that marks each row's level of ``levels``. None may be new."""
        count = len(self.levels)
        return sparse.csr_array((np.ones(count), (np.arange(count), self.levels)), (count, levels))

    def times(self, values: Array) -> Array:
        """Return each row's covariates times its level's values, and 0 for a new level."""
        row_values = values.take(self.levels, axis=0)
        products = np.einsum("rq,rq...->r...", self.covariates, row_values)
        products[np.flatnonzero(self.new)] *= 0
        return products

    def variance(self, by_level: Array, of_new: Array | None = None) -> Array:
        """Return the variance of each row's sum of effects, from each level's covariance.

        ``by_level`` has the shape (levels, terms, terms). ``of_new`` is the covariance for a level
        that the fit has not seen, and is needed if any row has one.
        """
        row_covariances = by_level.take(self.levels, axis=0)
        if of_new is not None:
            row_covariances[self.new] = of_new
        return np.einsum("ra,rab,rb->r", self.covariates, row_covariances, self.covariates)


def memberships(groupings: Sequence[Grouping], columns: Array) -> list[Membership]:
    """Return each grouping's membership, from its columns, which lie one after another."""
    ends = np.cumsum([0, *(each.width for each in groupings)])
    pairs = zip(groupings, ends, ends[1:], strict=False)
    return [Membership(*each.taken_apart(columns[:, start:end])) for each, start, end in pairs]


def correlated_pairs(grouping: Grouping) -> list[tuple[int, int]]:
    """Return the pairs of a factor's terms whose effects may be correlated."""
    return [(a, b) for block in grouping.blocks for a in block for b in block if a < b]


def component_names(groupings: Sequence[Grouping]) -> Mapping[str, list[str]]:
    """Return the labels of the standard deviations and of the correlations, as draws have them."""
    names: dict[str, list[str]] = {"sd": [], "correlation": []}
    for each in groupings:
        if each.absorbed:
            continue
        terms = each.terms
        names["sd"] += [each.name if t == "intercept" else f"{t} | {each.name}" for t in terms]
        pairs = correlated_pairs(each)
        names["correlation"] += [f"{terms[a]}, {terms[b]} | {each.name}" for a, b in pairs]
    return {name: labels for name, labels in names.items() if labels}


def covariances(groupings: Sequence[Grouping], values: Mapping[str, Array]) -> list[Array | None]:
    """Return each random factor's covariances (draws, terms, terms), from "sd" and "correlation".

    An absorbed factor has None.
    """
    by_factor: list[Array | None] = []
    deviations = iter(values["sd"].T if "sd" in values else ())
    correlations = iter(values["correlation"].T if "correlation" in values else ())
    for grouping in groupings:
        if grouping.absorbed:
            by_factor.append(None)
            continue
        scales: Array = np.column_stack([next(deviations) for _ in grouping.terms])
        matrices = np.tile(np.eye(scales.shape[1]), (len(scales), 1, 1))
        for a, b in correlated_pairs(grouping):
            matrices[:, a, b] = matrices[:, b, a] = next(correlations)
        sizes, axes = np.linalg.eigh(matrices)  # separate correlations may be indefinite
        matrices = axes * np.maximum(sizes, 0)[:, None] @ axes.mT
        by_factor.append(matrices * scales[:, None] * scales[..., None])
    return by_factor


def spreads_of(effects: Sequence[Effects]) -> list[Spread]:
    """Return the ``Spread`` of every term of every factor, in one list."""
    return [Spread(*row) for each in effects for row in each.spreads]
