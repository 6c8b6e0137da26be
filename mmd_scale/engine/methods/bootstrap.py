"""The posterior bootstrap: each draw minimises the loss under Dirichlet weights on the rows."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmd_scale.data.rows import Cleaner
from mmd_scale.engine.estimation import Estimate
from mmd_scale.engine.posterior import Method, Posterior
from mmd_scale.inference.descent import Minima
from mmd_scale.inference.lattice import minimise
from mmd_scale.notes import note
from mmd_scale.objectives.resampled import Resampled
from mmd_scale.runtime import execution
from mmd_scale.types import Array, Chains

_TOO_NARROW = 1.15  # errors that should be this much larger give intervals that cover 91%
_BATCH = 500  # draws, whose work dwarfs a task's cost


class PosteriorBootstrap(Method):
    name, options = "bootstrap", ()

    def prepare(self, found: Estimate, seed: int, **options: Any) -> Posterior:
        widening = found.smallness.widening
        return Posterior(
            found=found,
            method=self.name,
            sampler=Bootstrap.of(found, seed),
            seed=seed,
            notes=[note("bootstrap-few-rows", widening=widening)] * (widening > _TOO_NARROW),
        )


@dataclass(frozen=True)
class Bootstrap:
    losses: Resampled
    starts: Array
    integer: Array
    inverse: Array | None
    tolerance: float
    name = "posterior bootstrap"
    independent = True

    @classmethod
    def of(cls, found: Estimate, seed: int) -> Bootstrap:
        problem, noisy, local = found.problem, None, found.local
        objective, frame = problem.objective(), problem.model.frame
        if problem.summary and problem.data.d == 1:
            noisy = Cleaner(centre=frame.centre, scale=frame.bandwidth)(
                problem.summary.positive_points()
            )
        elif problem.summary:
            rows = problem.data.kept().standardised(frame.centre, frame.bandwidth)
            objective = replace(objective, rows=rows)
        starts = np.vstack([found.theta, found.rivals.thetas[_contenders(found)][:3]])
        inverse = None if local.undetermined.any() or len(starts) > 1 else local.inverse
        # A draw lies about tr(H Sigma) above the minimum, so this ends within 1% of an error.
        typical = np.trace(local.at.hessian @ local.covariance) / len(found.theta)
        tolerance = max(1e-4 * typical / max(abs(local.at.value), 1e-300), 1e-15)
        losses = Resampled(objective, seed, noisy)
        return cls(losses, starts, problem.space.integer, inverse, tolerance)

    def run(self, rngs: Mapping[int, np.random.Generator], draws: int) -> Chains:
        """Batches of draws are tasks where the rows are few; otherwise every pass serves all."""
        numbers = (np.array(list(rngs))[:, None] * 2**32 + np.arange(draws)).ravel()
        if self.losses.local:
            batches = [(numbers[i : i + _BATCH],) for i in range(0, len(numbers), _BATCH)]
            solve = functools.partial(_alone, self)
            found = execution.map_reduce("bootstrap-draws", solve, batches, np.concatenate)
        else:
            found = self._solve(numbers)
        found = found.reshape(len(rngs), draws, -1)
        return Chains(found[..., :-1], {"converged": found[..., -1] > 0})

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
