"""One pass over the rows of a model with effects, which adds up their terms by level.

A row's effects are not known exactly. So its terms are averaged over a law for their sum. A normal
law gives REML for normal rows. For counts and censored rows, the law takes the shape of the finest
factor's posterior, which gives maximum likelihood if that is the only factor.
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
from mmd_scale.inference.level_shapes import FEW_NODES, MANY_NODES
from mmd_scale.regression.basis import rate_of
from mmd_scale.regression.effects import Effects, Membership
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.likelihood import log_likelihoods
from mmd_scale.regression.lines import linked_responses, on_the_link
from mmd_scale.regression.model import Split
from mmd_scale.regression.row_terms import Comparison, RowTerms
from mmd_scale.regression.scores_metric import Rung, ScoresRegression
from mmd_scale.types import Array

_TILE = 2**15  # rows
_MOST_LEVERAGE = 0.95  # of a row in its own effects, which leaves a scale's equation some slope
_SHARP = 1e-3  # the deviation of effects, in their unit, over which a score is a straight line


class Factor(NamedTuple):
    """One factor's effects as they stand, for covariates that are multiplied by a ``basis``.

    ``variances`` are each level's share in the variance of a fitted value. A level's rows count
    by its ``trust``, and its prior by its ``weights`` too. Its ``masses`` are the part of its rows'
    sampling weights that they share, which makes the level count more and its rows no more precise.
    """

    basis: Array
    values: Array
    variances: Array
    covariance: Array
    weights: Array
    trust: Array
    masses: Array

    @property
    def counted(self) -> Array:
        """How many times each level counts."""
        return self.trust * self.masses


class LevelSums(NamedTuple):
    """For the levels that have some ``keys``, their rows' sums side by side."""

    keys: Array
    sums: Array

    @classmethod
    def merged(cls, parts: Sequence[LevelSums]) -> LevelSums:
        keys, sums = (np.concatenate(each) for each in zip(*parts, strict=True))
        keys, adding = _adding(keys, np.ones((len(keys), 1)))
        return cls(keys, adding @ sums)

    @classmethod
    def merged_by_factor(cls, parts: Sequence[Sequence[LevelSums]]) -> list[LevelSums]:
        return [cls.merged(each) for each in zip(*parts, strict=True)]


class Tallies(NamedTuple):
    """Sums of the scores and the closeness, of the information, and of the rows' weights.

    ``levels`` has each factor's sums. For each effect they are its score; its information with
    the level's effects and with theta; and the level's rows and their closeness. ``pairs`` has the
    information between the effects of each two factors. If a factor has shapes, ``profiles`` holds
    its levels' log likelihoods at the nodes, and then their scores in each further predictor.
    """

    scores: Array
    information: Array
    weight: float
    levels: list[LevelSums]
    pairs: list[Any]
    profiles: list[LevelSums]


class Shapes(NamedTuple):
    """The place of one ``factor``, and the ``masses`` of each level's posterior on the nodes."""

    factor: int
    masses: Array


class Judged(NamedTuple):
    """A fit with its effects and its attachment, by which the top rung's rows are chosen."""

    model: ScoresRegression
    theta: Array

    def kept(self, block: Block) -> Array:
        equations = Equations(self.model, block)
        return equations.attached(equations.compared(self.theta[None]))[0]


@dataclass(frozen=True)
class Point:
    """The state at which rows are compared with their laws.

    Without a ``rung`` the terms are Huber's, for residuals of some ``scale`` on the first link.
    Weights are divided by their ``unit``. ``leverage`` is the mean share of a row's noise that is
    taken by what the terms are not averaged over.
    """

    model: ScoresRegression
    theta: Array
    factors: Sequence[Factor]
    unit: float
    rung: Rung | None = None
    scale: float = 1.0
    leverage: float = 0.0
    judged: Judged | None = None
    shapes: Shapes | None = None
    memory: dict[Any, Any] = field(default_factory=dict)

    @property
    def on_top(self) -> bool:
        return self.rung is not None and self.rung.flat

    @property
    def observed_information(self) -> bool:
        """Whether the rows' curvature serves, since censoring ties the scale to the effects."""
        return self.on_top and self.model.specification.censored

    def with_effects(self) -> ScoresRegression:
        """Return the model as a plain regression, whose offsets are the effects as they stand."""
        effects = [
            Effects.known(each.values @ each.basis.T, each.basis @ each.variances @ each.basis.T)
            for each in self.factors
        ]
        return self.model.changed(effects=effects)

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
    def _variances(self) -> list[Array]:
        """Those of each factor's effects in each row."""
        return [np.maximum(rows.variance(each.variances), 0) for rows, each in self._by_factor]

    @cached_property
    def variance(self) -> Array:
        """Of each row's sum of effects."""
        return sum(self._variances, np.zeros(len(self.block.x)))

    @cached_property
    def random_variance(self) -> Array:
        """The part of that which comes from the random effects."""
        pairs = zip(self._variances, self.point.model.groupings, strict=True)
        return sum((own for own, each in pairs if not each.absorbed), np.zeros(len(self.block.x)))

    @cached_property
    def kept(self) -> Array:
        """Which rows the top rung keeps."""
        assert self.point.judged
        return self.point.judged.kept(self.block)

    @cached_property
    def _deviation(self) -> Array:
        """That of the law over which each row's terms are averaged.

        On the top rung absorbed effects are coefficients like any others, and have no such law.
        """
        point = self.point
        assert point.rung
        if point.on_top:
            return np.sqrt(self.random_variance)
        return np.sqrt((1 + _self_pull(point.rung.width) * point.model.continuous) * self.variance)

    @cached_property
    def _nodes(self) -> tuple[Array, Array]:
        """The nodes of that law, and their masses, which may differ by row."""
        if shapes := self.point.shapes:
            return MANY_NODES[0], shapes.masses.take(self.members[shapes.factor].levels, axis=0).T
        return FEW_NODES if self._deviation.any() else (np.zeros(1), np.ones(1))

    @property
    def _stretch(self) -> float:
        """What makes up for the leverage under a kernel."""
        return 1.0 if self.point.on_top else (1 - min(self.point.leverage, 0.5)) ** -0.5

    @cached_property
    def _compared(self) -> list[Comparison]:
        point, rows, (first, *others) = self.point, self.plain.rows, self.etas
        by_node = ([first + node * self._deviation, *others] for node in self._nodes[0])
        return [
            Comparison(point.model, rows, each, self._stretch, point.memory) for each in by_node
        ]

    def terms(self, rung: Rung, slopes: bool = False) -> RowTerms:
        """Return the rows' terms on a rung, averaged over their effects."""
        if rung.flat:
            return self._likelihood_terms()
        by_node = [each.terms(rung.width, slopes=slopes) for each in self._compared]
        lines, own_slopes, information = _averaged(by_node, self._nodes[1])
        lines[0] /= self._stretch
        if ((weights := self.plain.leverage_weights(rung)) < 1).any():
            lines[:-1], information = lines[:-1] * weights, information * weights
            own_slopes = own_slopes * weights if slopes else None
        return RowTerms(lines, own_slopes, information)

    @cached_property
    def _likelihood_terms_by_node(self) -> list[RowTerms]:
        return [each.likelihood_terms(np.array([self.point.leverage])) for each in self._compared]

    def _likelihood_terms(self) -> RowTerms:
        point, (nodes, masses) = self.point, self._nodes
        by_node = self._likelihood_terms_by_node
        with np.errstate(all="ignore"):
            lines, slopes, information = _averaged(by_node, masses)
            if point.observed_information:
                information = slopes[:-1].copy()
            if point.shapes:
                # By Stein's identity, these slopes of the scores give the posterior its variance.
                parts = zip(nodes, masses, by_node, strict=True)
                falls = -sum(node * mass * terms.lines[:-1] for node, mass, terms in parts)
                vague = self._deviation > _SHARP * point.model.steps[0, 0]
                first = np.where(vague, falls / self._deviation, information[0])
                information[0], information[:, 0] = first, first
        information[0, 0] = np.maximum(information[0, 0], 0)
        return RowTerms(*(np.where(self.kept, each, 0.0) for each in (lines, slopes, information)))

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
        # What a row spends on its effects says nothing of the other parameters. Observed
        # information shows that loss as their tie to the effects.
        if point.factors and not point.observed_information:
            left = 1 - self.leverages(terms)
            information[1:, 1:] *= left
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
        return Tallies(*totals, float(weights.sum()), levels, pairs, self._profiles(plain))

    def _profiles(self, weights: Array) -> list[LevelSums]:
        """Return each shaped level's log likelihood at each node, and its further scores there."""
        if not self.point.shapes:
            return []
        with np.errstate(all="ignore"):
            logs = np.vstack([log_likelihoods(each.laws, each.rows) for each in self._compared]).T
        scores = np.array([each.lines[1:-1, 0] for each in self._likelihood_terms_by_node])
        sums = np.c_[logs, scores.T.reshape(len(logs), -1)]
        usable = self.kept & np.isfinite(sums).all(axis=1)
        sums = np.where(usable[:, None], sums, 0.0) * weights[:, None]
        levels = self.members[self.point.shapes.factor].levels
        return [LevelSums.merged([LevelSums(levels, sums)])]


def _averaged(by_node: Sequence[RowTerms], masses: Array) -> list[Any]:
    """Return the mean of each of the terms' arrays over the nodes."""
    return [
        None if arrays[0] is None else sum(map(np.multiply, masses, arrays))
        for arrays in zip(*by_node, strict=True)
    ]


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
    scores, information, weight, levels, pairs, profiles = zip(*tallies, strict=True)
    return Tallies(
        np.sum(scores, axis=0),
        np.sum(information, axis=0),
        sum(weight),
        LevelSums.merged_by_factor(levels),
        [_sum_of(each) for each in zip(*pairs, strict=True)],
        LevelSums.merged_by_factor(profiles),
    )


def _sum_of(matrices: Sequence[Any]) -> Any:
    """Equal coordinates are added where that is worth a sort, so memory follows the pairs."""
    values, rows, columns = (
        np.concatenate(each) for each in zip(*((m.data, *m.coords) for m in matrices), strict=True)
    )
    total = sparse.coo_array((values, (rows, columns)), matrices[0].shape)
    return total.tocsr().tocoo() if len(values) > 32 * _TILE else total
