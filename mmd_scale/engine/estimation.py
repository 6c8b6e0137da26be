"""The minimiser of the loss on all the rows, and its uncertainty."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mmd_scale.engine.problem import Problem
from mmd_scale.engine.search import as_function, refine, search
from mmd_scale.engine.small_sample import Smallness, corrected
from mmd_scale.inference import lattice
from mmd_scale.inference.calibration import Calibration, calibrate
from mmd_scale.inference.descent import Minima, distinct
from mmd_scale.inference.newton import Local, polish
from mmd_scale.inference.proposal import normalised
from mmd_scale.types import Array

_LOG_THOUSAND = 7


@dataclass(frozen=True)
class Estimate:
    """``theta`` may have a negative contamination, which a posterior's prior then cuts off.

    ``rivals`` are the other minima, with their losses less theta's. ``steps`` are the plausible
    values of integer parameters, likewise. ``error`` is the covariance of the numerical error.
    """

    problem: Problem
    theta: Array
    local: Local
    converged: bool
    error: Array
    calibration: Calibration | None
    rivals: Minima
    smallness: Smallness
    steps: Minima | None = None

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
        function = as_function(problem.small_objective())
        start = lattice.minimise(function, start[None], problem.space.integer, movable).thetas[0]
        theta, local, converged = polish(problem.objective(), start, movable)
        error = self.error + self.local.covariance * np.outer(held, held)
        local, smallness = corrected(problem, local)
        return replace(
            self, theta=theta, local=local, converged=converged, error=error, smallness=smallness
        )

    def close_rivals(self, alpha: float) -> Minima:
        """The other minima that could hold a thousandth of the posterior.

        A descent that stopped within an error of the estimate found no other minimum.
        """
        close = alpha * self.rivals.values < _LOG_THOUSAND + len(self.theta)
        close &= np.array(
            [self.local.in_errors(t - self.theta) > 1 for t in self.rivals.thetas], bool
        )
        return Minima(*(a[close] for a in self.rivals))


def estimate(problem: Problem) -> Estimate:
    """Search on few points, then Newton steps on all. The summary ends up good for alpha."""
    problem, minima = search(problem)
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
    needed = problem.alpha or (found.calibration.alpha if found.calibration else problem.rows.count)
    if (finer := found.problem.good_for(needed)) is not found.problem:
        found = _finish(finer, found.theta)
    return _with_steps(replace(found, rivals=rivals))


def _finish(problem: Problem, theta: Array) -> Estimate:
    problem, theta, guide, error = refine(problem, theta)
    objective, integer = problem.objective(), problem.space.integer
    if integer.any() and not problem.small:
        theta = lattice.minimise(as_function(objective), theta[None], integer).thetas[0]
    theta, local, converged = polish(objective, theta, ~integer, guide)
    local, smallness = corrected(problem, local)
    at, used = local.at, ~integer & ~local.undetermined
    if integer.all():  # whole steps show the curvature
        at, used = objective.curvature(theta, np.eye(len(theta))), integer
    calibration = calibrate(at.hessian, at.score_covariance, objective.n, used)
    if calibration and integer.any():
        calibration = Calibration(calibration.alpha)
    none = Minima(np.empty((0, len(theta))), np.empty(0), np.empty(0, bool))
    return Estimate(problem, theta, local, converged, error, calibration, none, smallness)


def _with_steps(found: Estimate) -> Estimate:
    integer, objective = found.problem.space.integer, found.problem.objective()
    if not integer.any():
        return found
    calibration = found.calibration or Calibration(float(objective.n))
    value, depth = found.local.at.value, (_LOG_THOUSAND + 1) / calibration.alpha
    inverse = None if found.local.undetermined.any() else found.local.inverse
    steps = lattice.flood(as_function(objective), found.theta, value, integer, depth, inverse)
    steps = steps._replace(values=steps.values - value)
    return replace(
        found, calibration=calibration, steps=steps, rivals=Minima(*(a[:0] for a in steps))
    )
