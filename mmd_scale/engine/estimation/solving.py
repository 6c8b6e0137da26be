"""The minimiser of the loss on all the rows, and its uncertainty."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mmd_scale.engine.estimation.search import as_function, refine, search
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
    """

    problem: Problem
    theta: Array
    local: QuadraticApproximation
    converged: bool
    error: Array
    rivals: Minima
    small_sample: SmallSampleCorrection
    spread: ScoreCovariance | None = None
    steps: Minima | None = None

    @cached_property
    def calibration(self) -> Calibration | None:
        """Where J rests on few groups, a posterior is as wide as a t interval."""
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
            return np.ones(len(self.theta))
        own = ratios(self.spread.covariance, self.spread.independent, self.local.inverse)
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
    def explained(self) -> float:
        """B / A: the share of the rows that the model accounts for."""
        a, b = self.local.at.terms
        return float(b / a) if a > 0 else 0.0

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
        """The estimate with a negative contamination set to 0, and the rest fitted again.

        The contamination keeps the standard error that it had when free.
        """
        problem, contamination = self.problem, self.problem.contamination
        if contamination.share(self.theta) >= 0:
            return self
        held = contamination.coordinate(len(self.theta))
        start, movable = contamination.clipped(self.theta), self.local.movable & ~held
        loss: Loss = problem.objective()
        if (pilot := _pilot(problem)) and np.abs(start - self.theta).max() < 0.05:
            loss = Surrogate.around(self.local, pilot)
        elif problem.small or not problem.objective().criterion.closed:
            function, integer = as_function(problem.small_objective()), problem.space.integer
            start = lattice.minimise(
                function, start[None], integer, movable, None, 1e-10, iterations=60
            ).thetas[0]
        theta, local, converged = polish(loss, start, movable)
        error = self.error + self.local.covariance * np.outer(held, held)
        local, small_sample = corrected(problem, local, self.spread)
        return replace(
            self,
            theta=theta,
            local=local,
            converged=converged,
            error=error,
            small_sample=small_sample,
        )

    def close_rivals(self, alpha: float) -> Minima:
        """The other minima that could hold a thousandth of the posterior.

        A descent that stopped within an error of the estimate found no other minimum.
        """
        close = alpha * self.rivals.values < LOG_THOUSAND + len(self.theta)
        close &= np.array(
            [self.local.in_errors(t - self.theta) > 1 for t in self.rivals.thetas], bool
        )
        return Minima(*(a[close] for a in self.rivals))


def estimate(problem: Problem) -> Estimate:
    """Search on few points, then Newton steps on all. The summary ends up good for alpha."""
    problem, minima = search(explored(problem))
    found = _finish(problem, minima.thetas[0])
    if not problem.small:
        # A subsample cannot rank minima whose losses are this close.
        close = np.flatnonzero(minima.values - minima.values[0] < 0.1 * abs(minima.values[0]))
        others = [_finish(problem, theta) for theta in minima.thetas[close[1:3]]]
        for index, each in zip(close, [found, *others], strict=False):
            minima.thetas[index] = each.theta
            minima.values[index] = minima.values[0] + each.local.at.value - found.local.at.value
        found = min([found, *others], key=lambda each: each.local.at.value)
    minima = distinct(minima)
    rivals = Minima(*(a[1:] for a in minima._replace(values=minima.values - minima.values[0])))
    if problem.summary:
        needed = problem.alpha or (found.calibration or Calibration(problem.rows.count)).alpha
        if (finer := found.problem.good_for(needed)) is not found.problem:
            found = _finish(finer, found.theta)
    return _with_steps(replace(found, rivals=rivals))


def _finish(problem: Problem, theta: Array) -> Estimate:
    problem, theta, guide, error = refine(problem, theta)
    objective, integer = problem.objective(), problem.space.integer
    if integer.any() and not problem.small:
        theta = lattice.minimise(as_function(objective), theta[None], integer).thetas[0]
    if (pilot := _pilot(problem)) and (half := problem.pilot_objective(slice(None, None, 2))):
        theta, local, converged = polish_in_few_passes(objective, pilot, half, theta, ~integer)
    elif problem.small and objective.criterion.closed:  # the guide is the loss itself
        theta, local, converged = polish(objective, theta, ~integer, known=guide)
    else:
        theta, local, converged = polish(objective, theta, ~integer, guide)
    spread = _of_the_model(problem, objective, local)
    if not problem.variance.plain:
        whole = problem.every_row()
        spread = problem.variance.measured(scorer(whole, theta), whole.rows, local.inverse)
    local, small_sample = corrected(problem, local, spread)
    none = Minima(np.empty((0, len(theta))), np.empty(0), np.empty(0, bool))
    return Estimate(problem, theta, local, converged, error, none, small_sample, spread)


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
    integer, objective = found.problem.space.integer, found.problem.objective()
    if not integer.any():
        return found
    assert found.calibration
    value, depth = found.local.at.value, (LOG_THOUSAND + 1) / found.calibration.alpha
    inverse = None if found.local.undetermined.any() else found.local.inverse
    steps = lattice.flood(as_function(objective), found.theta, value, integer, depth, inverse)
    steps = steps._replace(values=steps.values - value)
    converged = found.converged and bool(steps.values.min() > -depth / 4)  # two errors away
    return replace(found, steps=steps, rivals=Minima(*(a[:0] for a in steps)), converged=converged)
