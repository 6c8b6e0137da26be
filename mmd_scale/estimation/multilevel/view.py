"""Each row's terms in a model with effects.

A row's effects are not known exactly. So its terms are averaged over a law for their sum. A normal
law gives REML for normal rows. For counts and censored rows, the law takes the shape of the finest
factor's posterior, which gives maximum likelihood if that is the only factor. The nodes of that
law lie along the axis that a plain regression has for its groups.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mmd_scale.arrays import TINY, times_vector
from mmd_scale.data.rows import Block
from mmd_scale.estimation.multilevel.point import Factor, Point
from mmd_scale.inference.level_shapes import normal_grid
from mmd_scale.regression.basis import rate_of
from mmd_scale.regression.bulk import falling_weights
from mmd_scale.regression.effects import Membership
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.likelihood import log_likelihoods
from mmd_scale.regression.lines import linked_responses
from mmd_scale.regression.row_terms import Comparison, RowTerms
from mmd_scale.regression.scores_metric import Rung
from mmd_scale.types import Array

# A row's leverage on its own effects counts as at most this, so a scale keeps some information.
_MOST_LEVERAGE = 0.95
# Theta and the absorbed effects take at most this share of the rows' degrees of freedom, likewise.
_MOST_SPENT = 0.99
# Where effects have a standard deviation under this, in the first predictor's unit, the nodes lie
# too close together to give a slope, and the row's own information serves.
_LEAST_DEVIATION = 1e-3


@dataclass(frozen=True)
class View:
    """The standardised rows of a ``block``, with their effects and their terms at a ``point``.

    ``known_kept`` is a mask of the rows that the top rung keeps. If it is None, the point's
    ``judged`` fit decides that.
    """

    point: Point
    block: Block
    known_kept: Array | None = None

    @cached_property
    def plain_equations(self) -> Equations:
        """The rows' equations under the model without any effects."""
        return Equations(self.point.model, self.block)

    @cached_property
    def members(self) -> list[Membership]:
        return self.point.members(self.plain_equations.rows)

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
        first, *others = self.point.model.etas(self.point.theta[None], self.plain_equations.rows)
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
    def absorbed_variance(self) -> Array:
        """The absorbed effects' part of ``variance``, for a row of the unit weight."""
        total = np.zeros(len(self.block.x))
        parts = zip(self._variances, self.by_factor, self.point.model.groupings, strict=True)
        for variance, (members, factor), grouping in parts:
            if grouping.absorbed:
                total += variance / factor.sampling_weights.take(members.levels)
        return total

    @cached_property
    def kept(self) -> Array:
        """Which rows the top rung keeps."""
        assert self.point.judged
        return self.point.judged.kept(self.block) if self.known_kept is None else self.known_kept

    @cached_property
    def _deviation(self) -> Array:
        """The standard deviation of the law over which each row's terms are averaged.

        Under a likelihood, absorbed effects are coefficients like any others, and have no such law.
        """
        point = self.point
        assert point.rung
        if point.on_top or point.shapes or point.model.categorical:
            return np.sqrt(self.random_variance)
        return np.sqrt((1 + _self_pull(point.rung.width) * point.model.continuous) * self.variance)

    @cached_property
    def _quadrature(self) -> tuple[Array, Array]:
        """The nodes of each row's law of effects, in its deviation, and their masses.

        Both have the shape (nodes, rows or 1). Three nodes are exact for normal rows.
        """
        shapes = self.point.shapes
        if not shapes:
            nodes, masses = normal_grid(3 if self._deviation.any() else 1)
            return nodes, masses[:, None]
        members = self.members[shapes.factor]
        roots = self.point.shape_roots.take(members.levels, axis=0)
        directions = times_vector(roots.mT, members.covariates)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True) + TINY
        return shapes.grid.nodes @ directions.T, shapes.masses.take(members.levels, axis=0).T

    @property
    def _stretch(self) -> float:
        """The factor 1 / sqrt(1 - leverage), which undoes the shrinking of residuals by the fit.

        It is 1 for counts, and on the top rung, whose terms allow for the leverage themselves.
        """
        if self.point.on_top or not self.point.model.continuous:
            return 1.0
        return (1 - min(self.point.leverage, 0.5)) ** -0.5

    @cached_property
    def _compared(self) -> Comparison:
        """The rows' comparison with their laws, at each node of the effects' law."""
        point = self.point
        first, *others = self.etas
        etas = [first + self._quadrature[0] * self._deviation, *others]
        return Comparison(point.model, self.plain_equations.rows, etas, self._stretch, point.memory)

    def terms_by_node(self, rung: Rung, slopes: bool = False) -> RowTerms:
        """Return the rows' terms at each node. A kernel's have ``slopes`` only if they are used."""
        point = self.point
        if not rung.is_top:
            return self._compared.terms(rung.width, slopes=slopes or point.observed_information)
        spent = min(point.leverage + point.absorbed_leverage, _MOST_SPENT)
        return self._compared.likelihood_terms(np.array([spent]))

    def averaged(self, by_node: RowTerms, rung: Rung) -> RowTerms:
        """Return the rows' terms averaged over their effects, with 0 for any that are left out."""
        point = self.point
        contributions, slopes, information = map(self._mean, by_node)
        if point.observed_information:
            information = slopes[:-1].copy()
        if point.shapes:
            # By Stein's identity, these slopes of the scores give the posterior its variance.
            with np.errstate(all="ignore"):
                stein_slopes = self._mean(-self._quadrature[0] * by_node.pulls) / self._deviation
            spread_out = self._deviation > _LEAST_DEVIATION * point.model.predictor_units[0, 0]
            first_row = np.where(spread_out, stein_slopes, information[0])
            information[0], information[:, 0] = first_row, first_row
        information[0, 0] = np.maximum(information[0, 0], 0)
        terms = RowTerms(contributions, slopes, information)
        if not rung.is_top:
            contributions[0] /= self._stretch
            return self.plain_equations.weighted_by_leverage(terms, rung)
        apart = np.flatnonzero(~self.kept)
        for each in (contributions, slopes, information):
            each[..., apart] = 0.0
        return terms

    def _mean(self, by_node: Array | None) -> Any:
        """Return the mean of an array (..., nodes, rows) as (..., 1, rows). None stays None."""
        if by_node is None or by_node.shape[-2] == 1:
            return by_node
        return np.einsum("...nr,nr->...r", by_node, self._quadrature[1])[..., None, :]

    def leverages(self, terms: RowTerms) -> Array:
        """Return each row's leverage on its own effects, of shape (rows,)."""
        assert terms.information is not None
        return np.minimum(self.variance * terms.information[0, 0, 0], _MOST_LEVERAGE)

    @property
    def residuals(self) -> Array:
        """The residuals on the first predictor's scale."""
        return linked_responses(self.point.model, self.plain_equations.rows) - self.etas[0][0]

    def least_squares_terms(self) -> RowTerms:
        """Return the rows' terms in the start's weighted least squares.

        A row's weight falls with its distance from the bulk of the covariates.
        """
        assert self.point.least_squares
        usable, weighting, scale = self.point.least_squares
        model = self.point.model
        rows = self.plain_equations.rows
        used = usable.rows(model, rows)[0]
        residuals = np.where(used, self.residuals, 0.0)
        scales = np.asarray(scale)
        if model.family.discrete:  # the logarithm of a small count is noisier
            scales = np.maximum(scale, (np.abs(rows.y) + 0.5) ** -0.5)
        predictors = sum(each.any() for each in model.moving)
        contributions = np.zeros((predictors + 1, 1, len(self.block.x)))
        information = np.zeros((predictors, *contributions[:-1].shape))
        by_covariates = used * falling_weights(self.plain_equations.squared_radii[0])
        information[0, 0] = by_covariates * weighting(np.abs(residuals) / scales) / scales**2
        contributions[0] = information[0, 0] * residuals
        contributions[-1] = used
        return RowTerms(contributions, None, information)

    def values_at_nodes(self, by_node: RowTerms, closeness: Array) -> Array:
        """Return each row's log likelihood at each node, and then its further scores there.

        The shape is (rows, (1 + further predictors) * nodes). A row whose ``closeness`` is under 1
        counts only that much.
        """
        with np.errstate(all="ignore"):
            logs = log_likelihoods(self._compared.laws, self._compared.rows)
            values = np.vstack([logs, *by_node.contributions[1:-1]]) * np.minimum(closeness, 1)
        return np.where(np.isfinite(values).all(axis=0), values, 0.0).T


def _self_pull(width: float) -> float:
    """Return the share by which an effect's variance is raised under a kernel of some width.

    A central row pulls its own effect harder than under a likelihood, and so looks too near. This
    takes that bias out of a normal law's scale, to first order in the leverage.
    """
    rate = rate_of(width)
    return (2 - 3 * rate / (1 + 2 * rate) + rate / (1 + rate)) * (1 + rate) - 2
