"""The minimiser of the loss on all the rows, its uncertainty, and what is doubtful about it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mmd_scale.api.problem import Problem
from mmd_scale.api.search import as_function, refine, search
from mmd_scale.api.small_sample import widened
from mmd_scale.inference import lattice
from mmd_scale.inference.calibration import Calibration, calibrate
from mmd_scale.inference.descent import Minima, distinct
from mmd_scale.inference.newton import Local, polish
from mmd_scale.inference.proposal import normalised
from mmd_scale.types import Array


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
    def doubts(self) -> list[str]:
        return [*self.faults, *self.problem.cautions]

    @property
    def faults(self) -> list[str]:
        """Why this may be no minimum."""
        labels, doubts = np.array(self.problem.space.labels, object), []
        if self.problem.design and self.problem.data.columns and "coef" in labels:
            labels[labels == "coef"] = [f"coef[{name}]" for name in self.problem.data.columns]
        if self.explained < 0.05 or self.local.at.terms[1] < 0.02 * self.problem.closeness:
            doubts.append(
                "the fit lies on a plateau of the loss: the model has almost no mass near the "
                "rows. Check the model, its fixed values or start, and the bandwidth"
            )
        elif self.local.loose.any():
            doubts.append(
                f"the loss is flat in {', '.join(dict.fromkeys(labels[self.local.loose]))}: "
                "the fit has run to a bound or a plateau, or the data cannot tell its values "
                "apart. Fix it, or try another model or bandwidth"
            )
        elif not self.converged:
            name = labels[np.abs(self.local.step).argmax()]
            doubts.append(f"the fit did not converge: {name} still moves, perhaps to a bound")
        if self.steps is not None and len(self.steps.values) >= lattice.MOST_POINTS:
            names = ", ".join(labels[self.problem.space.integer])
            doubts.append(f"the data hardly determines {names}, so standard errors are too small")
        return doubts

    def close_rivals(self, alpha: float) -> Minima:
        """The other minima that could hold a thousandth of the posterior."""
        close = alpha * self.rivals.values < 7 + len(self.theta)
        return Minima(*(a[close] for a in self.rivals))


def estimate(problem: Problem, alpha: float | None = None, summary: bool | None = None) -> Estimate:
    """Search on few points, then Newton steps on all. The summary ends up good for alpha."""
    problem, minima = search(problem)
    found = _finish(problem, minima.thetas[0])
    if found.problem.small_objective().rows is not problem.rows:
        # A subsample cannot rank minima whose losses are this close.
        close = np.flatnonzero(minima.values - minima.values[0] < 0.1 * abs(minima.values[0]))
        others = [_finish(problem, theta) for theta in minima.thetas[close[1:3]]]
        for index, each in zip(close, [found, *others], strict=False):
            minima.thetas[index] = each.theta
            minima.values[index] = minima.values[0] + each.local.at.value - found.local.at.value
        found = min([found, *others], key=lambda each: each.local.at.value)
    minima = distinct(minima)
    rivals = Minima(*(a[1:] for a in minima._replace(values=minima.values - minima.values[0])))
    needed = alpha or (found.calibration.alpha if found.calibration else problem.rows.n)
    if (finer := found.problem.good_for(needed, summary)) is not found.problem:
        found = _finish(finer, found.theta)
    return _with_steps(replace(found, rivals=rivals))


def _finish(problem: Problem, theta: Array) -> Estimate:
    problem, theta, guide, error = refine(problem, theta)
    objective, integer = problem.objective(), problem.space.integer
    if integer.any() and problem.small_objective().rows is not objective.rows:
        theta = lattice.minimise(as_function(objective), theta[None], integer).thetas[0]
    theta, local, converged = polish(objective, theta, ~integer, guide)
    local = widened(problem, local)
    at, used = local.at, ~integer & ~local.loose
    if integer.all():  # whole steps show the curvature
        at, used = objective.curvature(theta, np.eye(len(theta))), integer
    calibration = calibrate(at.hessian, at.scatter, objective.n, used)
    if calibration and integer.any():
        calibration = Calibration(calibration.alpha)
    none = Minima(np.empty((0, len(theta))), np.empty(0), np.empty(0, bool))
    return Estimate(problem, theta, local, converged, error, calibration, none)


def _with_steps(found: Estimate) -> Estimate:
    integer, objective = found.problem.space.integer, found.problem.objective()
    if not integer.any():
        return found
    calibration = found.calibration or Calibration(float(objective.n))
    value, depth = found.local.at.value, 8 / calibration.alpha
    steps = lattice.flood(as_function(objective), found.theta, value, integer, depth)
    steps = steps._replace(values=steps.values - value)
    return replace(
        found, calibration=calibration, steps=steps, rivals=Minima(*(a[:0] for a in steps))
    )


def within_bounds(found: Estimate) -> Estimate:
    """The estimate with a negative contamination set to 0, and the rest fitted again.

    The contamination keeps the standard error that it had when free.
    """
    if not found.problem.contaminated or found.theta[-1] >= 0:
        return found
    problem = found.problem
    movable = np.r_[found.local.movable[:-1], False]
    start = np.r_[found.theta[:-1], 0.0]
    function = as_function(problem.small_objective())
    start = lattice.minimise(function, start[None], problem.space.integer, movable).thetas[0]
    theta, local, converged = polish(problem.objective(), start, movable)
    local, error = widened(problem, local), found.error.copy()
    error[-1, -1] += found.local.covariance[-1, -1]
    return replace(found, theta=theta, local=local, converged=converged, error=error)
