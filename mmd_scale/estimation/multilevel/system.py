"""The linear system of one step of Fisher's scoring, in theta and in all the effects."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import TINY, outer, times_vector
from mmd_scale.estimation.multilevel.elimination import Elimination
from mmd_scale.estimation.multilevel.passes import LevelSums, Tallies
from mmd_scale.estimation.multilevel.point import Factor, Point
from mmd_scale.inference.components import LevelEvidence
from mmd_scale.inference.fixed_point import Slopes, inverse_for_a_step
from mmd_scale.inference.level_shapes import nonlinear_covariances
from mmd_scale.matrices import inverse_blocks, inverse_of_positive
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.types import Array

#: An absorbed level has no prior. This share of its information keeps a step finite where two
#: factors could trade their effects.
RIDGE = 1e-9
# The ridge also covers this share of the mean information, for a level that has none of its own.
_RIDGE_FLOOR = 1e-3
_LEAST_LEVERAGE = 1e-6  # of a level's rows together, under which it is too small to divide by


class SmoothTerm(NamedTuple):
    """A smooth's coefficients: the indices in theta of all its ``columns`` and the ``penalised``.

    Those of the latter, times their ``units``, have a normal prior with one variance.
    """

    name: str
    columns: Array
    penalised: Array
    units: Array


def smooth_terms(model: ScoresRegression) -> list[SmoothTerm]:
    """Return the ``SmoothTerm`` of each smooth in the model's formulas."""
    smooths = []
    labels = np.array(model.space.labels)
    for k, (predictor, moving) in enumerate(zip(model.predictors, model.moving, strict=True)):
        if not predictor.design:
            continue
        for name, columns, penalised, _ in predictor.design.smooths:
            if not moving[1 + columns].all():
                raise ValueError(f"fixed names a coefficient of the smooth {name}, which it cannot")
            places = np.flatnonzero(labels == predictor.coef)[0] + np.cumsum(moving[1:]) - 1
            units = (
                model.predictor_units[0, k] / model.units.bandwidth[predictor.columns][penalised]
            )
            name = f"{predictor.coef.removesuffix('_coef')}: {name}" if k else name
            smooths.append(SmoothTerm(name, places[columns], places[penalised], units))
    return smooths


class FactorSums(NamedTuple):
    """The sums of all the levels of one factor, and the precision of each level's ``prior``.

    The effects' ``score`` has the shape (levels, terms). Their ``information`` with each other is
    (levels, terms, terms), and their ``cross`` information with theta is (levels, terms, p).
    ``rows`` and ``closeness`` are each level's sums of its rows' weights and of their closeness.
    """

    score: Array
    information: Array
    cross: Array
    rows: Array
    closeness: Array
    prior: Array

    @classmethod
    def of(cls, level_sums: LevelSums, factor: Factor, absorbed: bool) -> FactorSums:
        """Return the sums for every level of a factor, with its prior's pull in the score."""
        levels, width = factor.values.shape
        every_level = level_sums.for_every_level(levels)
        rows, closeness = every_level[:, -2], every_level[:, -1]
        by_term = every_level[:, :-2].reshape(levels, width, -1)
        score = by_term[..., 0]
        information = by_term[..., 1 : 1 + width]
        cross = by_term[..., 1 + width :]
        if absorbed:
            prior = RIDGE * (information + _RIDGE_FLOOR * information.mean())
        else:
            multiples = factor.prior_weights * factor.counted
            prior = multiples[:, None, None] * np.linalg.inv(factor.covariance)
            score = score - times_vector(prior, factor.values)
        return cls(score, information, cross, rows, closeness, prior)


@dataclass(frozen=True)
class System:
    """The linear equations of a scoring step at a ``point``, from the ``tallies`` of its rows.

    The effects are eliminated first, which leaves a small dense system in theta.
    ``penalty`` is the precision of each coordinate's prior. Those that are ``held`` do not move.
    """

    point: Point
    tallies: Tallies
    penalty: Array
    held: Array

    @cached_property
    def factor_sums(self) -> list[FactorSums]:
        """Each factor's sums and prior."""
        parts = self.tallies.levels, self.point.factors, self.point.model.groupings
        return [
            FactorSums.of(sums, factor, grouping.absorbed)
            for sums, factor, grouping in zip(*parts, strict=True)
        ]

    @cached_property
    def elimination(self) -> Elimination:
        """The solver of the effects' own sparse block: their information plus their priors'."""
        information = [each.information for each in self.factor_sums]
        priors = [each.prior for each in self.factor_sums]
        pairs = itertools.combinations(range(len(priors)), 2)
        return Elimination(information, priors, dict(zip(pairs, self.tallies.pairs, strict=True)))

    @cached_property
    def _reduced(self) -> tuple[list[Array], Array]:
        """Each factor's solutions, (levels, terms, p + 1), and the Schur complement, (p, p + 1).

        In both, the first p columns belong to theta's coordinates, and the last to the score.
        """
        score = self.tallies.scores[:-1] - self.penalty * self.point.theta
        dense = np.c_[self.tallies.information + np.diag(self.penalty), score]
        if not self.factor_sums:
            return [], dense
        sides = [np.dstack([each.cross, each.score]) for each in self.factor_sums]
        solutions = self.elimination.solve(sides)
        mean_move = sum(
            np.tensordot(shift, side, 2)
            for shift, side in zip(self._mean_shift, sides, strict=True)
        )
        for solution, shift in zip(solutions, self._mean_shift, strict=True):
            solution -= shift[..., None] * mean_move
        explained = sum(
            np.tensordot(side[..., :-1], solution, ([0, 1], [0, 1]))
            for side, solution in zip(sides, solutions, strict=True)
        )
        return solutions, dense - explained

    @cached_property
    def common_shift(self) -> Array:
        """The move of theta that does what a rise of 1 in every effect does, or 0 if none can.

        It raises the intercept, or lowers all the cuts of an ordinal model.
        """
        model = self.point.model
        signs = dict.fromkeys(model.family.cuts, -1.0) or {0: 1.0}
        shift = np.zeros(model.space.size)
        if all(model.moving[k][0] for k in signs):
            for k, sign in signs.items():
                place = model.space.labels.index(model.predictors[k].intercept)
                shift[place] = sign / model.predictor_units[0, k]
        return shift

    @property
    def centred_factor(self) -> int | None:
        """The index of the absorbed factor whose mean effect is held, to identify theta.

        It is None if no factor is absorbed, or if theta has no ``common_shift``.
        """
        absorbed = (k for k, each in enumerate(self.point.model.groupings) if each.absorbed)
        return next(absorbed, None) if self.common_shift.any() else None

    @cached_property
    def _mean_shift(self) -> list[Array]:
        """How each factor's effects move, (levels, terms), with the absorbed effects' mean.

        The move is for one standard error of that mean, and the random effects make up for most of
        it. Holding the mean takes this move out of the effects. It is 0 if no mean is held.
        """
        if self.centred_factor is None:
            return [np.zeros(each.score.shape) for each in self.factor_sums]
        level_weights = [
            sums.cross @ self.common_shift[:, None] * grouping.absorbed
            for sums, grouping in zip(self.factor_sums, self.point.model.groupings, strict=True)
        ]
        moves = self.elimination.solve(level_weights)
        variance = sum(np.vdot(*pair) for pair in zip(level_weights, moves, strict=True))
        return [each[..., 0] / np.sqrt(variance) for each in moves]

    @property
    def loadings(self) -> list[Array]:
        """How fast each effect falls as theta rises, of shape (levels, terms, p)."""
        return [each[..., :-1] for each in self._reduced[0]]

    @cached_property
    def information(self) -> Array:
        """Theta's information with the effects following it, and 0 where theta is held."""
        information = self._reduced[1][:, :-1] * outer(~self.held, ~self.held)
        return (information + information.T) / 2

    @cached_property
    def covariance(self) -> Array:
        """The inverse of ``information``, and 0 where theta is held.

        Far from the root an observed information need not be positive. It is then raised towards
        what it would be were the further predictors not tied to the first one and its effects.
        """
        if not self.point.observed_information:
            free = outer(~self.held, ~self.held)
            return inverse_of_positive(self.information + np.diag(self.held)) * free
        is_first = self.point.model.owners == 0
        of_further = np.abs(np.diag(self.tallies.information) + self.penalty) * ~is_first
        untied = self.information * outer(is_first, is_first) + np.diag(of_further)
        weight = self.tallies.weight
        score = self._reduced[1][None, :, -1] / weight
        slopes = Slopes(
            score, self.information[None] / weight, untied[None] / weight, np.zeros(1, bool)
        )
        return inverse_for_a_step(slopes, self.held[None])[0] / weight

    @cached_property
    def integrated_covariance(self) -> Array:
        """The covariance of the coordinates that are integrated out when variances are estimated.

        They are the smooths' penalised coefficients, and for a continuous response all those of the
        first predictor too, as in REML. The other coordinates are taken as known, as in maximum
        likelihood, and have zeros here. Absorbed effects are integrated out, and so are the
        coordinates that hold their mean.
        """
        model = self.point.model
        integrated = (self.penalty > 0) | ((model.owners == 0) & model.continuous)
        if self.centred_factor is not None:
            integrated |= self.common_shift != 0
        known = ~integrated & ~self.held
        with_known = self.covariance[:, known]
        explained = with_known @ inverse_of_positive(with_known[known]) @ with_known.T
        return (self.covariance - explained) * outer(integrated, integrated)

    @cached_property
    def prior_information(self) -> Array:
        """The part of theta's information that comes from the random effects and the smooths."""
        return self._from_priors([np.ones(1)] * len(self.factor_sums))

    @property
    def prior_variance(self) -> Array:
        """The priors' part of the variance of theta's score, in which a weight counts squared."""
        return self._from_priors([each.sampling_weights for each in self.point.factors])

    def _from_priors(self, multiples: Sequence[Array]) -> Array:
        """Return the priors' information on theta, with each random level's times a multiple."""
        total = np.diag(self.penalty)
        parts = self.loadings, self.factor_sums, self.point.model.groupings, multiples
        for loadings, sums, grouping, multiple in zip(*parts, strict=True):
            if not grouping.absorbed:
                pulls = multiple[:, None, None] * sums.prior @ loadings
                total += np.tensordot(loadings, pulls, ([0, 1], [0, 1]))
        return total

    @cached_property
    def step(self) -> Array:
        """The step of Fisher's scoring in theta."""
        return self.covariance @ self._reduced[1][:, -1]

    @cached_property
    def effect_steps(self) -> list[Array]:
        """The steps of each factor's effects, of shape (levels, terms)."""
        return [each[..., -1] - each[..., :-1] @ self.step for each in self._reduced[0]]

    @cached_property
    def covariances_given_theta(self) -> list[Array]:
        """The covariance of each level's effects, were theta known."""
        if not self.factor_sums:
            return []
        pairs = zip(self.elimination.diagonal(), self._mean_shift, strict=True)
        return [covariance - outer(shift, shift) for covariance, shift in pairs]

    def marginal(self, k: int, covariance: Array) -> Array:
        """Return the covariance of each level's effects in factor k, given theta's covariance.

        Each level is taken as if it counted once.
        """
        loadings = self.loadings[k]
        counted = self.point.factors[k].counted[:, None, None]
        moved = (loadings.reshape(-1, len(covariance)) @ covariance).reshape(loadings.shape)
        return counted * (
            self.covariances_given_theta[k] + np.einsum("jap,jbp->jab", moved, loadings)
        )

    def evidence(self, k: int, share: Array | float) -> tuple[LevelEvidence, Array]:
        """Return the rows' evidence on each level of factor k, after a share of its step.

        With it comes the rows' precision for each level, given the coarser effects. A long step
        overshoots, so the rows' estimate then lies only that share of the way from the effects.
        """
        factor = self.point.factors[k]
        counted = factor.counted[:, None, None]
        prior = self.factor_sums[k].prior
        precision, pull = LevelEvidence.of(
            factor.values + self.effect_steps[k],
            self.marginal(k, self.integrated_covariance),
            prior / counted,
        )
        as_they_stand = times_vector(precision, factor.values)
        of_the_rows = LevelEvidence(precision, share * pull + (1 - share) * as_they_stand)
        return of_the_rows, (self.elimination.conditional(k) - prior) / counted

    @cached_property
    def freedoms(self) -> list[Array]:
        """For each factor, the degrees of freedom that each of its levels takes from its rows."""
        pairs = zip(self.covariances_given_theta, self.factor_sums, strict=True)
        freedoms = [
            covariance.shape[1] - np.einsum("jab,jba->j", covariance, each.prior)
            for covariance, each in pairs
        ]
        k = self.centred_factor
        if k is not None:
            freedoms[k] -= 1 / len(freedoms[k])
        return [np.maximum(each, 0) for each in freedoms]

    def fitted_variances(self, k: int) -> Array:
        """Return each level's part in the variance of its fitted values: (levels, terms, terms).

        It is the variance that the level's effects would have alone, scaled so that the rows'
        leverages add up to the level's degrees of freedom.
        """
        sums = self.factor_sums[k]
        alone = inverse_blocks(sums.information + sums.prior)
        leverages = np.einsum("jab,jba->j", alone, sums.information)
        ratios = np.minimum(self.freedoms[k] / np.maximum(leverages, _LEAST_LEVERAGE), 1)
        ratios = np.where(leverages > _LEAST_LEVERAGE, ratios, 1)
        return alone * (ratios * self.point.factors[k].counted)[:, None, None]

    @property
    def node_sums(self) -> Array:
        """The tallies' sums at the nodes, of shape (levels, 1 + further predictors, nodes).

        Each level is taken as if it counted once.
        """
        assert self.point.shapes
        levels, nodes = self.point.shapes.masses.shape
        every_level = self.tallies.node_sums[0].for_every_level(levels)
        weights = self.point.factors[self.point.shapes.factor].sampling_weights
        return every_level.reshape(levels, -1, nodes) / weights[:, None, None]

    def without_missing_information(self) -> System:
        """Return the system without the information that Louis's formula calls missing.

        That is the variance of the further predictors' scores over the effects' posterior.
        Elimination takes out the part that is linear in an effect, and this takes out the rest.
        """
        point = self.point
        model = self.point.model
        if not (point.shapes and point.observed_information):
            return self
        counted = point.factors[point.shapes.factor].counted
        by_level = nonlinear_covariances(
            self.node_sums[:, 1:], point.shapes.masses, point.shapes.grid
        )
        # The shapes move a level's rows together, which the effects of other factors do not. So
        # only this factor's share of the random effects' degrees of freedom counts.
        freedoms = np.array([each.sum() for each in self.freedoms])
        random = [not grouping.absorbed for grouping in model.groupings]
        factor_share = freedoms[point.shapes.factor] / (freedoms[random].sum() + TINY)
        missing = factor_share * np.tensordot(counted, by_level, 1)
        labels = np.array(model.space.labels)
        further = np.unique(model.owners)[1:]
        steps = [
            (labels == model.predictors[k].intercept) * model.predictor_units[0, k] for k in further
        ]
        intercepts = np.reshape(steps, (len(further), len(labels)))
        information = self.tallies.information - intercepts.T @ missing @ intercepts
        return replace(self, tallies=self.tallies._replace(information=information))

    @cached_property
    def _freedom_by_column(self) -> Array:
        """The degrees of freedom of each coordinate of theta, which are 1 without a penalty."""
        return 1 - np.diag(self.covariance) * self.penalty

    @property
    def penalised_freedom(self) -> float:
        """The degrees of freedom that the penalised coefficients of all the smooths take."""
        return float(self._freedom_by_column.sum(where=self.penalty > 0))

    def smooth_freedoms(self, smooths: Sequence[SmoothTerm]) -> dict[str, float]:
        """Return each smooth's effective degrees of freedom."""
        return {each.name: float(self._freedom_by_column[each.columns].sum()) for each in smooths}
