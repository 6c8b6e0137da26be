"""The posterior bootstrap: each draw minimises the loss under Dirichlet weights on the rows."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmd_scale.data.rows import Cleaner
from mmd_scale.engine.estimation.solving import Estimate
from mmd_scale.engine.posterior.base import Method, Posterior
from mmd_scale.inference.descent import Minima
from mmd_scale.inference.lattice import minimise
from mmd_scale.notes import note
from mmd_scale.objectives.criterion import cuts
from mmd_scale.objectives.resampled import Resampled, group_weights
from mmd_scale.objectives.variance import Groups
from mmd_scale.runtime import execution
from mmd_scale.types import Array, Chains

_TOO_NARROW = 1.15  # errors that should be this much larger give intervals that cover 91%
_BATCH = 500  # draws, whose work dwarfs a task's cost


class PosteriorBootstrap(Method):
    name, options = "bootstrap", ()

    def prepare(self, found: Estimate, seed: int, **options: Any) -> Posterior:
        widening = found.small_sample.widening
        many = (
            found.problem.variance.grouped and not Resampled(found.problem.every_row(), seed).local
        )
        return Posterior(
            found=found,
            method=self.name,
            sampler=OneStep.of(found, seed)
            if many and found.local.movable.all()
            else Bootstrap.of(found, seed),
            seed=seed,
            notes=[note("bootstrap-few-rows", widening=widening)] * (widening > _TOO_NARROW),
        )


def _stretch(found: Estimate) -> float:
    """Dirichlet weights on G groups give (G - 1) / (G + 1) of the variance, and no t tails."""
    if not (found.spread and found.spread.groups):
        return 1.0
    return found.spread.widening * (1 + 2 / found.spread.freedom) ** 0.5


@dataclass(frozen=True)
class OneStep:
    """For many rows in groups: one Newton step under the weights, from the groups' sums."""

    theta: Array
    groups: Groups
    inverse: Array
    seed: int

    name = "posterior bootstrap, by one Newton step"
    independent = True

    @classmethod
    def of(cls, found: Estimate, seed: int) -> OneStep:
        assert found.spread
        return cls(found.theta, found.spread.groups[0], found.local.inverse * _stretch(found), seed)

    def run(self, rngs: Mapping[int, np.random.Generator], draws: int) -> Chains:
        numbers, (keys, sums, _) = _numbers(rngs, draws), self.groups
        totals = np.concatenate(
            [
                group_weights(self.seed, numbers[cut], keys) @ sums
                for cut in cuts(len(numbers), len(keys))
            ]
        )
        thetas = self.theta - totals[:, 2:] / totals[:, :1] @ self.inverse
        return Chains(thetas.reshape(len(rngs), draws, -1), {})


def _numbers(rngs: Mapping[int, np.random.Generator], draws: int) -> Array:
    return (np.array(list(rngs))[:, None] * 2**32 + np.arange(draws)).ravel()


@dataclass(frozen=True)
class Bootstrap:
    losses: Resampled
    starts: Array
    integer: Array
    inverse: Array | None
    tolerance: float
    stretch: float
    name = "posterior bootstrap"
    independent = True

    @classmethod
    def of(cls, found: Estimate, seed: int) -> Bootstrap:
        problem, noisy, local = found.problem, None, found.local
        objective, units = problem.objective(), problem.model.units
        if problem.summary and problem.data.d == 1 and problem.variance.plain:
            noisy = Cleaner(centre=units.centre, scale=units.bandwidth)(
                problem.summary.positive_points()
            )
        elif problem.rule.rows_gone:
            raise ValueError("method='bootstrap' needs the rows, or a summary of one column")
        elif problem.summary:
            rows = problem.data.kept().standardised(units.centre, units.bandwidth)
            objective = replace(objective, rows=rows)
        starts = np.vstack([found.theta, found.rivals.thetas[_contenders(found)][:3]])
        inverse = None if local.undetermined.any() or len(starts) > 1 else local.inverse
        # A draw lies about tr(H Sigma) above the minimum, so this ends within 1% of an error.
        typical = np.trace(local.at.hessian @ local.covariance) / len(found.theta)
        tolerance = max(1e-4 * typical / max(abs(local.at.value), 1e-300), 1e-15)
        losses = Resampled(objective, seed, noisy, problem.variance)
        return cls(losses, starts, problem.space.integer, inverse, tolerance, _stretch(found))

    def run(self, rngs: Mapping[int, np.random.Generator], draws: int) -> Chains:
        """Batches of draws are tasks where the rows are few; otherwise every pass serves all."""
        numbers = _numbers(rngs, draws)
        if self.losses.local:
            batches = [(numbers[i : i + _BATCH],) for i in range(0, len(numbers), _BATCH)]
            solve = functools.partial(_alone, self)
            found = execution.map_reduce("bootstrap-draws", solve, batches, np.concatenate)
        else:
            found = self._solve(numbers)
        found = found.reshape(len(rngs), draws, -1)
        thetas = found[..., :-1]
        if self.stretch > 1:
            thetas = self.starts[0] + self.stretch * (thetas - self.starts[0])
        return Chains(thetas, {"converged": found[..., -1] > 0})

    def _solve(self, numbers: Array) -> Array:
        """Each draw's minimiser, and in a last column whether it converged."""
        function = self.losses.function(numbers)

        def from_starts(starts: Array, owners: Array, movable: Array | None = None) -> Minima:
            inverse = self.inverse
            if inverse is not None and movable is not None:  # given the one that is held
                (row,) = inverse[~movable]
                inverse = inverse - np.outer(row, row) / row[~movable]
            arguments = self.integer, movable, inverse, self.tolerance
            return minimise(lambda at, i: function(at, owners[i]), starts, *arguments)

        count, tries = len(numbers), len(self.starts)
        found = from_starts(np.tile(self.starts, (count, 1)), np.repeat(np.arange(count), tries))
        best = found.values.reshape(count, tries).argmin(axis=1) + tries * np.arange(count)
        thetas, settled = found.thetas[best], found.settled[best]
        contamination = self.losses.objective.contamination
        if len(low := np.flatnonzero(contamination.share(thetas) < 0)):
            movable = ~contamination.coordinate(thetas.shape[1])
            again = from_starts(contamination.clipped(thetas[low]), low, movable)
            thetas[low], settled[low] = again.thetas, again.settled
        return np.column_stack([thetas, settled])


def _contenders(found: Estimate) -> Array:
    """The rivals that some weights would make the best: those under 3.5 errors behind."""
    small, sample = found.problem.small_objective(), found.problem.rows.subsample[:1024]
    own = small.by_row(found.theta, sample)
    spreads = [(small.by_row(theta, sample) - own).std() for theta in found.rivals.thetas]
    return found.rivals.values < 3.5 * np.array(spreads) / np.sqrt(found.local.n)


def _alone(bootstrap: Bootstrap, numbers: Array) -> Array:
    with execution.serial():
        return bootstrap._solve(numbers)
