"""Each row's terms in a model with effects.

A row's effects are not known exactly. So its terms are averaged over a law for their sum. A normal
law gives REML for normal rows. For counts and censored rows, the law takes the shape of the finest
factor's posterior, which gives maximum likelihood if that is the only factor.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mmd_scale.arrays import without_nan
from mmd_scale.data.rows import Block
from mmd_scale.estimation.multilevel.point import Factor, Point
from mmd_scale.inference.level_shapes import FEW_NODES, MANY_NODES
from mmd_scale.regression.basis import rate_of
from mmd_scale.regression.effects import Membership
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.likelihood import log_likelihoods
from mmd_scale.regression.lines import linked_responses, on_the_link
from mmd_scale.regression.row_terms import Comparison, RowTerms
from mmd_scale.regression.scores_metric import Rung
from mmd_scale.types import Array

_MOST_LEVERAGE = 0.95  # of a row in its own effects, which leaves a scale's equation some slope
_MOST_SPENT = 0.99  # of the rows' noise, which leaves a scale something to go by
_SHARP = 1e-3  # the deviation of effects, in their unit, over which a score is a straight line


@dataclass(frozen=True)
class View:
    """Some standardised rows at a point. Any ``chosen`` ones stand for those that it keeps."""

    point: Point
    block: Block
    chosen: Array | None = None

    @cached_property
    def plain(self) -> Equations:
        """The rows' equations under the model without any effects."""
        return Equations(self.point.model, self.block)

    @cached_property
    def members(self) -> list[Membership]:
        return self.point.members(self.plain.rows)

    @property
    def by_factor(self) -> Iterator[tuple[Membership, Factor]]:
        return zip(self.members, self.point.factors, strict=True)

    @cached_property
    def trust(self) -> Array:
        """Each row's weight from its levels: the product of their trust."""
        trust = np.ones(len(self.block.x))
        for members, factor in self.by_factor:
            trust = trust * factor.trust.take(members.levels)
        return trust

    @cached_property
    def etas(self) -> list[Array]:
        """Each predictor's values, with the rows' effects added to the first."""
        first, *others = self.point.model.etas(self.point.theta[None], self.plain.rows)
        effects = sum(members.times(factor.values) for members, factor in self.by_factor)
        return [first + effects, *others]

    @cached_property
    def _variances(self) -> list[Array]:
        """The variance of each factor's effects in each row."""
        return [
            np.maximum(members.variance(factor.variances), 0) for members, factor in self.by_factor
        ]

    @cached_property
    def variance(self) -> Array:
        """The variance of each row's sum of effects."""
        return sum(self._variances, np.zeros(len(self.block.x)))

    @cached_property
    def random_variance(self) -> Array:
        """The part of ``variance`` that comes from the random effects."""
        pairs = zip(self._variances, self.point.model.groupings, strict=True)
        return sum(
            (variance for variance, grouping in pairs if not grouping.absorbed),
            np.zeros(len(self.block.x)),
        )

    @cached_property
    def kept(self) -> Array:
        """Which rows the top rung keeps."""
        assert self.point.judged
        return self.point.judged.kept(self.block) if self.chosen is None else self.chosen

    @cached_property
    def _deviation(self) -> Array:
        """The standard deviation of the law over which each row's terms are averaged.

        Under a likelihood, absorbed effects are coefficients like any others, and have no such law.
        """
        point = self.point
        assert point.rung
        if point.on_top or point.model.binary:
            return np.sqrt(self.random_variance)
        return np.sqrt((1 + _self_pull(point.rung.width) * point.model.continuous) * self.variance)

    @cached_property
    def _nodes(self) -> tuple[Array, Array]:
        """The quadrature nodes of the effects' law, and their masses, which may differ by row."""
        shapes = self.point.shapes
        if shapes:
            return MANY_NODES[0], shapes.masses.take(self.members[shapes.factor].levels, axis=0).T
        return FEW_NODES if self._deviation.any() else (np.zeros(1), np.ones(1))

    @property
    def _stretch(self) -> float:
        """The factor that makes up for the leverage under a kernel. The top rung has 1."""
        if self.point.on_top or not self.point.model.continuous:
            return 1.0
        return (1 - min(self.point.leverage, 0.5)) ** -0.5

    @cached_property
    def _compared(self) -> list[Comparison]:
        """The rows' comparison with their laws, at each node of the effects' law."""
        point = self.point
        rows = self.plain.rows
        first, *others = self.etas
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
        weights = self.plain.leverage_weights(rung)
        if (weights < 1).any():
            lines[:-1] = lines[:-1] * weights
            information = information * weights
            own_slopes = own_slopes * weights if slopes else None
        return RowTerms(lines, own_slopes, information)

    @cached_property
    def _likelihood_terms_by_node(self) -> list[RowTerms]:
        spent = min(self.point.leverage + self.point.absorbed_leverage, _MOST_SPENT)
        return [each.likelihood_terms(np.array([spent])) for each in self._compared]

    def _likelihood_terms(self) -> RowTerms:
        """Return the top rung's terms averaged over the effects, and 0 for rows left out."""
        point = self.point
        nodes, masses = self._nodes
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
        apart = np.flatnonzero(~self.kept)
        for each in (lines, slopes, information):
            each[..., apart] = 0.0
        return RowTerms(lines, slopes, information)

    def leverages(self, terms: RowTerms) -> Array:
        """Return each row's share in its own effects."""
        assert terms.information is not None
        return np.minimum(self.variance * terms.information[0, 0, 0], _MOST_LEVERAGE)

    @cached_property
    def residuals(self) -> Array:
        """The residuals on the first predictor's scale, with NaN for a row that has none."""
        model = self.point.model
        rows = self.plain.rows
        residuals = linked_responses(model, rows) - self.etas[0][0]
        lowest, highest = self.point.uncoded
        usable = on_the_link(model, rows) & (rows.y >= lowest) & (rows.y <= highest)
        return np.where(usable, residuals, np.nan)

    def huber_terms(self) -> RowTerms:
        """Return the rows' terms in Huber's regression on the first link's scale.

        A row's weight falls with its distance from the bulk of the covariates.
        """
        model = self.point.model
        scale = np.asarray(self.point.scale)
        if model.family.discrete:
            scale = np.maximum(scale, (np.abs(self.plain.rows.y) + 0.5) ** -0.5)
        size = sum(each.any() for each in model.moving)
        lines = np.zeros((size + 1, 1, len(self.block.x)))
        information = np.zeros((size, *lines[:-1].shape))
        weights = np.clip(self.plain.squared_radii[0], 1, 1e100) ** -2.0
        information[0, 0] = without_nan(weights / scale / np.maximum(abs(self.residuals), scale))
        lines[0] = information[0, 0] * without_nan(self.residuals)
        lines[-1] = 1.0
        return RowTerms(lines, None, information)

    def profiles(self) -> Array:
        """Return each row's log likelihood at each node, and then its further scores there."""
        with np.errstate(all="ignore"):
            logs = np.vstack([log_likelihoods(each.laws, each.rows) for each in self._compared]).T
        scores = np.array([each.lines[1:-1, 0] for each in self._likelihood_terms_by_node])
        values = np.c_[logs, scores.T.reshape(len(logs), -1)]
        usable = self.kept & np.isfinite(values).all(axis=1)
        return np.where(usable[:, None], values, 0.0)


def _averaged(by_node: Sequence[RowTerms], masses: Array) -> list[Any]:
    """Return the mean of each of the terms' arrays over the nodes."""
    return [
        None if arrays[0] is None else functools.reduce(np.add, map(np.multiply, masses, arrays))
        for arrays in zip(*by_node, strict=True)
    ]


def _self_pull(width: float) -> float:
    """Return the share of an effect's variance that makes up for a kernel's steep middle.

    A central row pulls its own effect harder than under a likelihood, and so looks too near. This
    takes that bias out of a normal law's scale, to first order in the leverage.
    """
    rate = rate_of(width)
    return (2 - 3 * rate / (1 + 2 * rate) + rate / (1 + rate)) * (1 + rate) - 2
