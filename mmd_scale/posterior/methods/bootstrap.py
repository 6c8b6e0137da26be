"""The posterior bootstrap: each draw minimises the loss under Dirichlet weights on the rows."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmd_scale.arrays import TINY, cuts
from mmd_scale.data.rows import Cleaner
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference.descent import Minima
from mmd_scale.inference.lattice import minimise
from mmd_scale.notes import note
from mmd_scale.objectives.resampled import Resampled, group_weights
from mmd_scale.objectives.variance import ClusterSums
from mmd_scale.posterior.base import Method, Posterior
from mmd_scale.runtime import execution
from mmd_scale.types import Array, Chains

# A rival minimum that is this many standard errors worse is best in under 1 of 4,000 resamples.
_CONTENDING = 3.5
_MOST_RIVALS = 3  # each is one more minimisation for every draw
_TOO_NARROW = 1.15  # errors that should be this much larger give intervals that cover 91%
_BATCH = 500  # draws, whose work dwarfs a task's cost
# A move of one standard error in one of p coordinates raises the loss by about tr(H Sigma) / 2p. A
# search that ends within this share of twice that ends within 1.4% of a standard error.
_TOLERANCE = 1e-4


class PosteriorBootstrap(Method):
    """The method "bootstrap", which takes neither a prior nor alpha."""

    name = "bootstrap"
    options = ()

    def prepare(self, estimate: Estimate, seed: int, **options: Any) -> Posterior:
        widening = estimate.small_sample.widening
        problem = estimate.problem
        many_grouped_rows = (
            problem.variance.grouped and not Resampled(problem.every_row(), seed).local
        )
        one_step = many_grouped_rows and estimate.local.movable.all()
        sampler = OneStep.of(estimate, seed) if one_step else Bootstrap.of(estimate, seed)
        notes = [note("bootstrap-few-rows", widening=widening)] if widening > _TOO_NARROW else []
        return Posterior(
            estimate=estimate, method=self.name, sampler=sampler, seed=seed, notes=notes
        )


def _widening_for_groups(estimate: Estimate) -> float:
    """Return the factor that widens the draws of grouped rows, or 1 for other rows.

    Here a group is a cluster, or a stretch of a series. Dirichlet weights on G of them give
    (G - 1) / (G + 1) of the variance, and no t tails.
    """
    if not (estimate.score_covariance and estimate.score_covariance.groups):
        return 1.0
    return estimate.score_covariance.widening * (1 + 2 / estimate.score_covariance.freedom) ** 0.5


@dataclass(frozen=True)
class OneStep:
    """A sampler for many rows in groups: a draw is one Newton step, from the groups' sums.

    The groups are clusters or stretches of a series. Each step starts at the estimate ``theta``.
    ``inverse`` is the inverse Hessian there, times the factor that widens the draws.
    """

    theta: Array
    groups: ClusterSums
    inverse: Array
    seed: int

    name = "posterior bootstrap, by one Newton step"
    independent = True

    @classmethod
    def of(cls, estimate: Estimate, seed: int) -> OneStep:
        """Return the sampler around an estimate whose scores were summed by group."""
        assert estimate.score_covariance
        inverse = estimate.local.inverse * _widening_for_groups(estimate)
        return cls(estimate.theta, estimate.score_covariance.groups[0], inverse, seed)

    def run(self, rngs: Mapping[int, np.random.Generator], draws: int) -> Chains:
        """Return independent draws of theta, as a chain for each number in ``rngs``."""
        numbers = _draw_numbers(rngs, draws)
        keys, sums, _ = self.groups
        batches = cuts(len(numbers), len(keys))
        totals = np.concatenate(
            [group_weights(self.seed, numbers[cut], keys) @ sums for cut in batches]
        )
        mean_scores = totals[:, 2:] / totals[:, :1]  # the weighted scores, over the weights
        thetas = self.theta - mean_scores @ self.inverse
        return Chains(thetas.reshape(len(rngs), draws, -1), {})


def _draw_numbers(rngs: Mapping[int, np.random.Generator], draws: int) -> Array:
    """Return a distinct number for each draw of each chain, which settles that draw's weights."""
    chain_numbers = np.array(list(rngs))[:, None]
    return (chain_numbers * 2**32 + np.arange(draws)).ravel()  # no chain has 2**32 draws


@dataclass(frozen=True)
class Bootstrap:
    """A sampler that minimises the reweighted loss anew for each draw.

    The first of the ``starts`` is the estimate, and ``inverse`` is any inverse Hessian there.
    ``integer`` marks the whole-number coordinates. The draws are widened by the factor ``stretch``.
    A search ends where its predicted gain is under ``tolerance`` of the loss.
    """

    losses: Resampled
    starts: Array
    integer: Array
    inverse: Array | None
    tolerance: float
    stretch: float
    name = "posterior bootstrap"
    independent = True

    @classmethod
    def of(cls, estimate: Estimate, seed: int) -> Bootstrap:
        """Return the sampler that starts each draw from the estimate and from its close rivals."""
        problem, local = estimate.problem, estimate.local
        summary_points = None
        objective, units = problem.objective(), problem.model.units
        if problem.summary and problem.data.d == 1 and problem.variance.plain:
            standardise = Cleaner(centre=units.centre, scale=units.bandwidth)
            summary_points = standardise(problem.summary.positive_points())
        elif problem.rule.rows_gone:
            raise ValueError("method='bootstrap' needs the rows, or a summary of one column")
        elif problem.summary:
            rows = problem.data.persisted().standardised(units.centre, units.bandwidth)
            objective = replace(objective, rows=rows)
        contending = estimate.could_be_best(estimate.rivals, _CONTENDING)
        starts = np.vstack([estimate.theta, estimate.rivals.thetas[contending][:_MOST_RIVALS]])
        inverse = None if local.undetermined.any() or len(starts) > 1 else local.inverse
        typical_rise = np.trace(local.at.hessian @ estimate.sandwich) / len(estimate.theta)
        # A gain of under 1e-15 of the loss would be lost in rounding.
        tolerance = max(_TOLERANCE * typical_rise / max(abs(local.at.value), TINY), 1e-15)
        losses = Resampled(objective, seed, summary_points, problem.variance)
        stretch = _widening_for_groups(estimate)
        return cls(losses, starts, problem.space.integer, inverse, tolerance, stretch)

    def run(self, rngs: Mapping[int, np.random.Generator], draws: int) -> Chains:
        """Return independent draws of theta, as a chain for each number in ``rngs``.

        Where the rows are few, each batch of draws is a task. Otherwise every pass serves all
        draws.
        """
        numbers = _draw_numbers(rngs, draws)
        if self.losses.local:
            batches = [(numbers[i : i + _BATCH],) for i in range(0, len(numbers), _BATCH)]
            solve = functools.partial(_solve_serially, self)
            solutions = execution.map_reduce("bootstrap-draws", solve, batches, np.concatenate)
        else:
            solutions = self._solve(numbers)
        solutions = solutions.reshape(len(rngs), draws, -1)
        thetas, converged = solutions[..., :-1], solutions[..., -1] > 0
        if self.stretch > 1:
            thetas = self.starts[0] + self.stretch * (thetas - self.starts[0])
        return Chains(thetas, {"converged": converged})

    def _solve(self, numbers: Array) -> Array:
        """Return each draw's minimiser, and in a last column whether it converged."""
        function = self.losses.function(numbers)

        def from_starts(
            starts: Array, draw_of_start: Array, movable: Array | None = None
        ) -> Minima:
            inverse = self.inverse
            if inverse is not None and movable is not None:
                # The Schur complement is the inverse Hessian with that one coordinate held.
                (row,) = inverse[~movable]
                inverse = inverse - np.outer(row, row) / row[~movable]
            arguments = self.integer, movable, inverse, self.tolerance
            return minimise(lambda at, i: function(at, draw_of_start[i]), starts, *arguments)

        count, starts_per_draw = len(numbers), len(self.starts)
        draw_of_start = np.repeat(np.arange(count), starts_per_draw)
        minima = from_starts(np.tile(self.starts, (count, 1)), draw_of_start)
        best_starts = minima.values.reshape(count, starts_per_draw).argmin(axis=1)
        best = starts_per_draw * np.arange(count) + best_starts
        thetas, settled = minima.thetas[best], minima.settled[best]
        contamination = self.losses.objective.contamination
        negative = np.flatnonzero(contamination.share(thetas) < 0)
        if len(negative):  # these are solved again, with the contamination held at 0
            movable = ~contamination.coordinate(thetas.shape[1])
            on_bound = from_starts(contamination.clipped(thetas[negative]), negative, movable)
            thetas[negative], settled[negative] = on_bound.thetas, on_bound.settled
        return np.column_stack([thetas, settled])


def _solve_serially(bootstrap: Bootstrap, numbers: Array) -> Array:
    with execution.serial():
        return bootstrap._solve(numbers)
