"""The minimiser of the loss on all the rows, and its uncertainty."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mmd_scale.arrays import take_each
from mmd_scale.engine.estimation.search import Refined, as_function, refine, search
from mmd_scale.engine.estimation.small_sample import SmallSampleCorrection, corrected
from mmd_scale.engine.problem import MANY_ROWS, Problem
from mmd_scale.engine.simulation.exploring import explored
from mmd_scale.inference import lattice
from mmd_scale.inference.calibration import Calibration, calibrate
from mmd_scale.inference.descent import Minima, distinct
from mmd_scale.inference.newton import QuadraticApproximation, polish
from mmd_scale.inference.proposal import normalised
from mmd_scale.inference.surrogate import Surrogate, polish_in_few_passes
from mmd_scale.objectives.objective import Objective
from mmd_scale.objectives.score_table import scorer
from mmd_scale.objectives.variance import ScoreCovariance, ratios
from mmd_scale.types import Array, Loss

LOG_THOUSAND = 7


@dataclass(frozen=True)
class Estimate:
    """``theta`` may have a negative contamination, which a posterior's prior then cuts off.

    ``rivals`` are the other minima, with their losses less theta's. ``steps`` are the plausible
    values of integer parameters, likewise. ``error`` is the covariance of the numerical error.
    ``spread`` is what weighted or dependent rows make of J, and is already in ``local``.

    Inside the engine every array has a first axis of groups. ``take(k)`` gives one group's estimate
    without it, and ``take(None)`` adds it again.
    """

    problem: Problem
    theta: Array
    local: QuadraticApproximation
    converged: Any
    error: Array
    rivals: Minima
    small_sample: SmallSampleCorrection
    spread: ScoreCovariance | None = None
    steps: Minima | None = None

    def take(self, which: Any) -> Estimate:
        """Return the estimate of some groups."""
        rivals = take_each(self.rivals, which)
        if rivals.values.ndim == 1:
            rivals = take_each(rivals, np.isfinite(rivals.values))
        return replace(
            self,
            problem=self.problem.take(which),
            theta=self.theta[which],
            local=self.local.take(which),
            converged=np.asarray(self.converged)[which],
            error=self.error[which],
            rivals=rivals,
            small_sample=take_each(self.small_sample, which),
        )

    @cached_property
    def calibration(self) -> Calibration | None:
        """Of one group. Where J rests on few clusters, a posterior is as wide as a t interval."""
        if self.theta.ndim > 1:
            assert len(self.theta) == 1
            return self.take(0).calibration
        at, integer = self.local.at, self.problem.space.integer
        used = ~integer & ~self.local.undetermined
        if integer.all():  # whole steps show the curvature
            at, used = self.problem.objective().curvature(self.theta, np.eye(len(integer))), integer
        spread = at.score_covariance
        if self.spread:  # fewer groups than parameters leave directions in which J is 0
            spread = self.spread.widening**2 * spread
            if self.spread.groups and len(self.spread.groups[0].keys) <= 2 * len(spread):
                spread = spread + 0.01 * self.spread.independent
        found = calibrate(at.hessian, spread, self.local.n, used)
        return Calibration(found.alpha if found else self.local.n) if integer.any() else found

    @cached_property
    def effects(self) -> Array:
        """Each coordinate's variance, over that from as many independent and unweighted rows."""
        if self.spread is None:
            return np.ones(self.theta.shape[-1])
        inverse = self.local.inverse.reshape(self.spread.covariance.shape)
        own = ratios(self.spread.covariance, self.spread.independent, inverse)
        return own * self.local.n / self.spread.rows

    @property
    def covariance(self) -> Array:
        total = self.local.covariance + self.error
        if self.steps is None or self.calibration is None:
            return total
        weights = normalised(-self.calibration.alpha * self.steps.values)
        gaps = self.steps.thetas - weights @ self.steps.thetas
        return total + (gaps.T * weights) @ gaps

    @property
    def explained(self) -> Any:
        """B / A: the share of the rows that the model accounts for."""
        a, b = self.local.at.terms.T
        return b / np.where(a > 0, a, np.inf)

    @property
    def kind_of_errors(self) -> str:
        variance, groups = self.problem.variance, iter(self.spread.groups if self.spread else ())
        kinds = []
        if variance.clustered:
            keys, _, folded = next(groups)
            kinds.append(
                f"in clusters, dealt into {len(keys):,} folds"
                if folded
                else f"in {len(keys):,} clusters"
            )
        if self.spread and variance.plain:
            kinds.append("that depend on each other as the simulator's do")
        kinds += ["in serial order"] * bool(variance.stretches)
        rows = "weighted rows" if variance.weighted else "rows"
        return f"{rows} {' and '.join(kinds)}" if kinds else f"independent {rows}"

    @property
    def labels(self) -> Array:
        """What messages call each coordinate."""
        own = self.problem.model.labels(self.problem.data.columns)
        return np.array([*own, *self.problem.space.labels[len(own) :]], object)

    def names(self, which: Array) -> str:
        return ", ".join(dict.fromkeys(self.labels[which]))

    @cached_property
    def bounded(self) -> Estimate:
        """One group's estimate, ``within_bounds``."""
        if self.problem.contamination.share(self.theta) >= 0:
            return self
        ((_, found),) = within_bounds(self.take(None))
        return found.take(0)

    def could_be_best(self, rivals: Minima, errors: float) -> Array:
        """Return which of one group's rivals are behind by under so many standard errors."""
        objective, sample = self.problem.small_objective(), self.problem.rows.subsample[:1024]
        own = objective.by_row(self.theta, sample)
        spreads = [(objective.by_row(theta, sample) - own).std() for theta in rivals.thetas]
        return rivals.values < errors * np.array(spreads) / np.sqrt(self.local.n)

    def close_rivals(self, alpha: float) -> Minima:
        """The other minima that could hold a thousandth of the posterior.

        A descent that stopped within an error of the estimate found no other minimum.
        """
        close = alpha * self.rivals.values < LOG_THOUSAND + len(self.theta)
        close &= np.array(
            [self.local.in_errors(t - self.theta) > 1 for t in self.rivals.thetas], bool
        )
        return Minima(*(a[close] for a in self.rivals))


#: The places of some of a problem's groups, and their estimate.
Part = tuple[Array, Estimate]


def estimate(problem: Problem) -> Estimate:
    """Return the estimate of a problem that is not stacked."""
    ((_, found),) = estimate_groups(problem)
    return found.take(0)


def estimate_groups(problem: Problem) -> Iterator[Part]:
    """Yield every group's estimate: a search on few points, and then Newton steps on all.

    Groups come in several parts where some need finer numerics than others.
    """
    problem, minima = search(explored(problem))
    for refined in refine(problem, minima.thetas[:, 0]):
        found, own = _polished(refined), take_each(minima, refined.groups)
        if not problem.small:
            found, own = _ranked_on_all_rows(problem, found, own)
        if problem.summary:
            found = _with_a_fine_summary(found)
        own = own._replace(values=own.values - own.values[:, :1])
        yield refined.groups, _with_steps(replace(found, rivals=take_each(own, np.s_[:, 1:])))


def within_bounds(found: Estimate) -> Iterator[Part]:
    """Yield the groups as they are, or with a negative contamination set to 0 and fitted again.

    The contamination keeps the standard error that it had when free.
    """
    contamination = found.problem.contamination
    if not (negative := contamination.share(found.theta) < 0).all():
        yield np.flatnonzero(~negative), found.take(~negative) if negative.any() else found
    if not negative.any():
        return
    found = found.take(negative)
    problem, held = found.problem, contamination.coordinate(found.theta.shape[1])
    start, movable = contamination.clipped(found.theta), found.local.movable & ~held
    loss: Loss = problem.objective()
    if (pilot := _pilot(problem)) and np.abs(start - found.theta).max() < 0.05:
        loss = Surrogate.around(found.local.take(0), pilot)
    elif problem.small or not problem.objective().criterion.closed:
        function = as_function(problem.small_objective(), np.arange(len(start)))
        free = QuadraticApproximation(found.local.at, movable, found.local.n)
        inverse = np.where(free.determined[:, None, None], free.inverse, np.eye(len(held)))
        integer = problem.space.integer
        start = lattice.minimise(
            function, start, integer, movable, inverse, 1e-10, iterations=60
        ).thetas
    theta, local, converged = polish(loss, start, movable)
    error = found.error + found.local.covariance * np.outer(held, held)
    local, correction = corrected(problem, local, found.spread)
    changes = {"converged": converged, "error": error, "small_sample": correction}
    yield np.flatnonzero(negative), replace(found, theta=theta, local=local, **changes)


def _ranked_on_all_rows(
    problem: Problem, first: Estimate, minima: Minima
) -> tuple[Estimate, Minima]:
    """Finish up to three minima of one group, which are too close for a subsample to rank."""
    (thetas,), (values,), _ = minima
    close = np.flatnonzero(values - values[0] < 0.1 * abs(values[0]))[1:3]
    found = [first, *(_finished(problem, thetas[[place]]) for place in close)]
    for place, each in zip([0, *close], found, strict=True):
        thetas[place] = each.theta[0]
        values[place] = values[0] + each.local.at.value[0] - first.local.at.value[0]
    return min(found, key=lambda each: each.local.at.value[0]), distinct(minima)


def _with_a_fine_summary(found: Estimate) -> Estimate:
    """Return the estimate again, if its summary is too coarse for the posterior's alpha."""
    problem = found.problem
    needed = problem.alpha or (found.calibration or Calibration(problem.rows.count)).alpha
    finer = problem.good_for(needed)
    return found if finer is problem else _finished(finer, found.theta)


def _finished(problem: Problem, theta: Array) -> Estimate:
    (refined,) = refine(problem, theta)
    return _polished(refined)


def _polished(refined: Refined) -> Estimate:
    """Return the estimate after Newton steps on all the rows, as yet without rivals."""
    _, problem, theta, guide, error = refined
    objective, integer = problem.objective(), problem.space.integer
    if integer.any() and not problem.small:
        theta = lattice.minimise(as_function(objective), theta, integer).thetas
    if (pilot := _pilot(problem)) and (half := problem.pilot_objective(slice(None, None, 2))):
        one, near, ended = polish_in_few_passes(objective, pilot, half, theta[0], ~integer)
        theta, local, converged = one[None], near.take(None), np.array([ended])
    elif problem.small and not objective.roughness:  # the guide is the loss itself
        theta, local, converged = polish(objective, theta, ~integer, known=guide)
    else:
        theta, local, converged = polish(objective, theta, ~integer, guide)
    spread = None if problem.stacked else _of_the_model(problem, objective, local.take(0))
    if not problem.variance.plain:
        whole = problem.every_row()
        spread = problem.variance.measured(scorer(whole, theta[0]), whole.rows, local.inverse[0])
    local, correction = corrected(problem, local, spread)
    none = Minima(theta[:, None][:, :0], theta[:, :0], converged[:, None][:, :0])
    return Estimate(problem, theta, local, converged, error, none, correction, spread)


def _of_the_model(
    problem: Problem, objective: Objective, local: QuadraticApproximation
) -> ScoreCovariance | None:
    """Where the model itself says how its rows depend on each other."""
    theta, (a, b), share = local.at.theta, local.at.terms, problem.contamination
    mass, kept = 1 - float(share.share(theta)), float(np.clip(b / max(a, 1e-300), 0.05, 1))
    if (found := objective.criterion.own_spread(share.own(theta), mass, kept)) is None:
        return None
    own, plain = (each[: len(theta), : len(theta)] for each in found)
    return ScoreCovariance(own, plain, local.n, np.inf, [])


def _pilot(problem: Problem) -> Objective | None:
    """Where it can save passes."""
    if problem.rows.size <= MANY_ROWS or problem.rule.asked is False:
        return None
    pilot = problem.pilot_objective()
    return pilot if pilot and not pilot.roughness and not problem.space.integer.any() else None


def _with_steps(found: Estimate) -> Estimate:
    """Return the estimate with the plausible values of any whole numbers, which are its rivals."""
    if not (integer := found.problem.space.integer).any():
        return found
    one, function = found.take(0), as_function(found.problem.objective())
    assert one.calibration
    value, depth = one.local.at.value, (LOG_THOUSAND + 1) / one.calibration.alpha
    inverse = one.local.inverse if one.local.determined else None
    steps = lattice.flood(function, one.theta, value, integer, depth, inverse)
    steps = steps._replace(values=steps.values - value)
    converged = found.converged & (steps.values.min() > -depth / 4)  # two errors away
    return replace(
        found, steps=steps, rivals=take_each(found.rivals, np.s_[:, :0]), converged=converged
    )
