"""One pass over the rows of a model with effects, which adds up their terms by level.

A row's effects are not known exactly. So its terms are averaged over a normal law for their sum,
as in a Gaussian variational approximation. That gives REML for normal rows under a wide kernel.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mmd_scale.data.rows import Block, Rows
from mmd_scale.regression.basis import rate_of
from mmd_scale.regression.effects import Membership
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.lines import linked_responses, on_the_link
from mmd_scale.regression.model import Split
from mmd_scale.regression.row_terms import Comparison, RowTerms
from mmd_scale.regression.scores_metric import Rung, ScoresRegression
from mmd_scale.types import Array

_NODES = (0.0, 2 / 3), (-(3**0.5), 1 / 6), (3**0.5, 1 / 6)  # Gauss and Hermite's, with masses
_TILE = 2**15  # rows
_MOST_LEVERAGE = 0.95  # of a row in its own effects, which leaves a scale's equation some slope


class Factor(NamedTuple):
    """One factor's effects as they stand, for covariates that are multiplied by a ``basis``.

    ``variances`` are each level's share in the variance of a fitted value. A level's rows count
    by its ``trust``, and its prior by its ``weights`` too.
    """

    basis: Array
    values: Array
    variances: Array
    covariance: Array
    weights: Array
    trust: Array


class LevelSums(NamedTuple):
    """For the levels that have some ``keys``, their rows' sums side by side."""

    keys: Array
    sums: Array

    @classmethod
    def merged(cls, parts: Sequence[LevelSums]) -> LevelSums:
        keys, sums = (np.concatenate(each) for each in zip(*parts, strict=True))
        keys, adding = _adding(keys, np.ones((len(keys), 1)))
        return cls(keys, adding @ sums)


class Tallies(NamedTuple):
    """Sums of the scores and the closeness, of the information, and of the rows' weights.

    ``levels`` has each factor's sums. For each effect they are its score; its information with
    the level's effects and with theta; and the level's rows and their closeness. ``pairs`` has the
    information between the effects of each two factors.
    """

    scores: Array
    information: Array
    weight: float
    levels: list[LevelSums]
    pairs: list[Any]


@dataclass(frozen=True)
class Point:
    """The state at which rows are compared with their laws.

    Without a ``rung`` the terms are Huber's, for residuals of some ``scale`` on the first link.
    Weights are divided by their ``unit``, and ``stretch`` makes up for theta's degrees of freedom.
    """

    model: ScoresRegression
    theta: Array
    factors: Sequence[Factor]
    unit: float
    rung: Rung | None = None
    scale: float = 1.0
    stretch: float = 1.0
    memory: dict[Any, Any] = field(default_factory=dict)

    def members(self, rows: Split) -> list[Membership]:
        pairs = zip(rows.members, self.factors, strict=True)
        return [Membership(own.levels, own.covariates @ each.basis) for own, each in pairs]

    def tallies(self, rows: Rows) -> Tallies:
        return rows.reduce(self._of_block, "effects", _added, packed=True)  # type: ignore[no-any-return]

    def _of_block(self, block: Block) -> Tallies | None:
        firsts = range(0, len(block.x), _TILE)
        return _added([View(self, block.cut(slice(k, k + _TILE))).tallies() for k in firsts])


@dataclass(frozen=True)
class View:
    """Some standardised rows at a point."""

    point: Point
    block: Block

    @cached_property
    def plain(self) -> Equations:
        return Equations(self.point.model, self.block)

    @cached_property
    def members(self) -> list[Membership]:
        return self.point.members(self.plain.rows)

    @property
    def _by_factor(self) -> Iterator[tuple[Membership, Factor]]:
        return zip(self.members, self.point.factors, strict=True)

    @cached_property
    def trust(self) -> Array:
        found = np.ones(len(self.block.x))
        for rows, each in self._by_factor:
            found = found * each.trust.take(rows.levels)
        return found

    @cached_property
    def etas(self) -> list[Array]:
        first, *others = self.point.model.etas(self.point.theta[None], self.plain.rows)
        return [first + sum(rows.times(each.values) for rows, each in self._by_factor), *others]

    @cached_property
    def variance(self) -> Array:
        """Of each row's sum of effects."""
        found = sum(rows.variance(each.variances) for rows, each in self._by_factor)
        return np.maximum(found + np.zeros(len(self.block.x)), 0)

    @cached_property
    def _compared(self) -> list[tuple[Comparison, float]]:
        point, (first, *others) = self.point, self.etas
        found = []
        assert point.rung
        widening = 1 + _self_pull(point.rung.width) * point.model.continuous
        for node, mass in _NODES if point.factors else [(0.0, 1.0)]:
            etas = [first + node * np.sqrt(widening * self.variance), *others]
            own = Comparison(point.model, self.plain.rows, etas, point.stretch, point.memory)
            found.append((own, mass))
        return found

    def terms(self, rung: Rung, slopes: bool = False) -> RowTerms:
        """Return the rows' terms on a rung, averaged over their effects."""
        sums: list[Any] = [0.0, 0.0, 0.0]
        for compared, mass in self._compared:
            for k, each in enumerate(compared.terms(rung.width, slopes=slopes)):
                sums[k] = None if each is None else sums[k] + mass * each
        lines, own_slopes, information = sums
        if self.point.model.continuous:
            lines[0] /= self.point.stretch
        if ((say := self.plain.leverage_weights(rung)) < 1).any():
            lines[:-1], information = lines[:-1] * say, information * say
            own_slopes = own_slopes * say if slopes else None
        return RowTerms(lines, own_slopes, information)

    def leverages(self, terms: RowTerms) -> Array:
        """Return each row's share in its own effects."""
        assert terms.information is not None
        return np.minimum(self.variance * terms.information[0, 0, 0], _MOST_LEVERAGE)

    @cached_property
    def residuals(self) -> Array:
        """On the first predictor's scale, and NaN for a row that has none."""
        model, rows = self.point.model, self.plain.rows
        found = linked_responses(model, rows) - self.etas[0][0]
        return np.where(on_the_link(model, rows), found, np.nan)

    def huber_terms(self) -> RowTerms:
        """A row's weight falls with its distance from the bulk of the covariates."""
        model, scale = self.point.model, np.asarray(self.point.scale)
        if model.family.discrete:
            scale = np.maximum(scale, (np.abs(self.plain.rows.y) + 0.5) ** -0.5)
        size = sum(each.any() for each in model.moving)
        lines = np.zeros((size + 1, 1, len(self.block.x)))
        information = np.zeros((size, *lines[:-1].shape))
        weights = np.clip(self.plain.squared_radii[0], 1, 1e100) ** -2.0
        information[0, 0] = np.nan_to_num(weights / scale / np.maximum(abs(self.residuals), scale))
        lines[0], lines[-1] = information[0, 0] * np.nan_to_num(self.residuals), 1.0
        return RowTerms(lines, None, information)

    def tallies(self) -> Tallies:
        point = self.point
        terms = self.terms(point.rung) if point.rung else self.huber_terms()
        lines, information = terms.lines, terms.information
        assert information is not None
        if point.factors:  # what a row spends on its effects says nothing of the other parameters
            left = np.sqrt(1 - self.leverages(terms))
            information[1:] *= left
            information[:, 1:] *= left
        plain = self.block.weights / point.unit
        weights = plain * self.trust
        equations = replace(self.plain, block=self.block._replace(weight=weights))
        vars(equations)["rows"] = self.plain.rows
        information *= weights
        levels = []
        for rows in self.members:
            keys, adding = _adding(rows.levels, rows.covariates)
            own = [lines[0, 0] * weights, rows.covariates * information[0, 0, 0, :, None]]
            sums = [adding @ np.column_stack(own), equations.by_level(adding, information[0])]
            places = adding.indices[:: rows.covariates.shape[1]] // rows.covariates.shape[1]
            counts = (np.bincount(places, each) for each in (plain, plain * lines[-1, 0]))
            levels.append(LevelSums(keys, np.c_[np.hstack(sums).reshape(len(keys), -1), *counts]))
        pairs = [
            _between(first, second, information[0, 0, 0])
            for first, second in itertools.combinations(self._by_factor, 2)
        ]
        totals = equations.total(lines)[0], equations.matrix(information)[0]
        return Tallies(*totals, float(weights.sum()), levels, pairs)


def _self_pull(width: float) -> float:
    """Return the share of an effect's variance that makes up for a kernel's steep middle.

    A central row pulls its own effect harder than under a likelihood, and so looks too near. This
    takes that bias out of a normal law's scale, to first order in the leverage.
    """
    rate = rate_of(width)
    return (2 - 3 * rate / (1 + 2 * rate) + rate / (1 + rate)) * (1 + rate) - 2


def _adding(levels: Array, covariates: Array) -> tuple[Array, Any]:
    """Return the different levels, and the matrix that sums rows by level times each covariate."""
    import pandas as pd

    (codes, keys), (count, width) = pd.factorize(levels), covariates.shape
    places = (codes[:, None] * width + np.arange(width)).ravel()
    entries = covariates.ravel(), places, np.arange(count + 1) * width
    return keys, sparse.csc_array(entries, (len(keys) * width, count))


def _between(first: tuple[Membership, Factor], second: Any, information: Array) -> Any:
    """Return the information between two factors' effects, as coordinates that may repeat."""
    (left, a), (right, b) = first, second
    values = left.covariates[:, :, None] * (right.covariates * information[:, None])[:, None]
    rows, columns = (
        own.levels[:, None] * own.covariates.shape[1] + np.arange(own.covariates.shape[1])
        for own in (left, right)
    )
    places = (each.ravel() for each in np.broadcast_arrays(rows[:, :, None], columns[:, None]))
    return sparse.coo_array((values.ravel(), tuple(places)), (a.values.size, b.values.size))


def _added(parts: Sequence[Tallies | None]) -> Tallies | None:
    if len(tallies := [each for each in parts if each]) < 2:
        return tallies[0] if tallies else None
    scores, information, weight, levels, pairs = zip(*tallies, strict=True)
    levels_added = [LevelSums.merged(each) for each in zip(*levels, strict=True)]
    pairs_added = [_sum_of(each) for each in zip(*pairs, strict=True)]
    return Tallies(sum(scores), sum(information), sum(weight), levels_added, pairs_added)  # type: ignore[arg-type]


def _sum_of(matrices: Sequence[Any]) -> Any:
    """Equal coordinates are added where that is worth a sort, so memory follows the pairs."""
    values, rows, columns = (
        np.concatenate(each) for each in zip(*((m.data, *m.coords) for m in matrices), strict=True)
    )
    total = sparse.coo_array((values, (rows, columns)), matrices[0].shape)
    return total.tocsr().tocoo() if len(values) > 32 * _TILE else total
