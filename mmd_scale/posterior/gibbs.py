"""The density exp(-alpha L) times the prior, calibrated, and normal laws at its modes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference.calibration import Calibration
from mmd_scale.inference.newton import measure
from mmd_scale.inference.proposal import normalised
from mmd_scale.inference.target import Target
from mmd_scale.models.priors import Prior
from mmd_scale.notes import Note, note
from mmd_scale.objectives.contamination import CONTAMINATION
from mmd_scale.posterior.scale_mixture import ScaleMixture
from mmd_scale.types import Array, SampledLoss

# Each mode is a component of the proposal, whose cost grows with their number.
_MOST_INTEGER_VALUES = 60  # the values of integer parameters that get a mode, the best first
_MOST_RIVALS = 6  # the other minima of the loss that get one
# A law that spreads out without end has a loss of 0: the plateau. Unless the log posterior is this
# far under its peak there, the plateau's great volume can hold some of the mass. At this depth
# it would need e^30, or 10^13, times the peak's volume.
_SHALLOW = 30


class Gibbs(NamedTuple):
    """A posterior's density, the ``target``, with what a sampler needs to cover it.

    ``normals`` are a mean and a covariance at each mode, and ``masses`` their rough shares. They
    and the ``prior_draws`` are in the target's unbounded coordinates. The posterior is ``shallow``
    if the loss's plateau may hold some of its mass.
    """

    target: Target
    normals: list[tuple[Array, Array]]
    masses: Array
    prior_draws: Array
    notes: list[Note]
    shallow: bool = False

    @classmethod
    def of(
        cls, estimate: Estimate, laws: Mapping[str, Any] | None, loss: SampledLoss | None = None
    ) -> Gibbs:
        """Return the density under the prior ``laws``, on every row or on a surrogate ``loss``."""
        problem = estimate.problem
        calibration, notes = _calibration(estimate)
        laws = {**problem.model.prior, **(laws or {})}
        if problem.alpha or CONTAMINATION in laws:  # the user has specified this posterior exactly
            space = problem.space
        else:
            # On clean rows the contamination is at its bound of 0, and a posterior that is cut
            # there misplaces the other parameters. So it may be negative, and is clipped later.
            space = problem.contamination.space(problem.model.space, least=-1.0)
        prior = Prior(space, laws, estimate.theta, list(estimate.labels))
        if isinstance(loss, ScaleMixture):  # which is calibrated as it stands
            target = Target.around(loss, prior, Calibration(loss.n), estimate.theta, loss.hessian)
            normal = target.normal_near(estimate.theta, loss.hessian)
            return cls(target, [normal], np.ones(1), target.z(prior.draws), [])
        hessian = estimate.local.at.hessian
        target = Target.around(
            loss or problem.objective(), prior, calibration, estimate.theta, hessian
        )
        plateau_depth = -calibration.alpha * estimate.local.at.value
        shallow = plateau_depth < _SHALLOW and estimate.integer_minima is None
        normals, masses = _modes(estimate, target, prior)
        return cls(target, normals, masses, target.z(prior.draws), notes, shallow)


def _calibration(estimate: Estimate) -> tuple[Calibration, list[Note]]:
    """Return the alpha and any linear map that give the posterior its spread, with any notes."""
    if estimate.problem.alpha:
        return Calibration(estimate.problem.alpha), []
    if estimate.calibration is None:
        return Calibration(float(estimate.local.n)), [note("uncalibrated")]
    if len(estimate.close_rivals(estimate.calibration.alpha).values):
        return Calibration(estimate.calibration.alpha), [note("calibrated-at-one-minimum")]
    return estimate.calibration, []


def _modes(estimate: Estimate, target: Target, prior: Prior) -> tuple[list[Any], Array]:
    """Return a normal law at each minimum that may matter, and their shares of the posterior."""
    alpha, local = target.calibration.alpha, estimate.local
    # Each mode is a theta, its loss less the estimate's, and its Hessian.
    modes = [(estimate.theta, 0.0, local.at.hessian)]
    rivals = estimate.rivals if not prior.plain else estimate.close_rivals(alpha)
    if estimate.integer_minima is not None:
        order = np.argsort(estimate.integer_minima.values)[:_MOST_INTEGER_VALUES]
        # The loss is a staircase in an integer coordinate, and a step's variance is 1/12.
        hessian = local.at.hessian * np.outer(local.movable, local.movable)
        hessian += np.diag(~local.movable * 12 / alpha)
        modes = [
            (estimate.integer_minima.thetas[i], estimate.integer_minima.values[i], hessian)
            for i in order
        ]
    elif target.calibration.correction is None:
        on_the_subsample = estimate.problem.small_objective()
        for theta, value in zip(rivals.thetas[:_MOST_RIVALS], rivals.values, strict=False):
            modes.append((theta, value, measure(on_the_subsample, theta, local.movable).at.hessian))
    normals = [target.normal_near(theta, hessian) for theta, _, hessian in modes]
    means, covariances = (np.array(each) for each in zip(*normals, strict=True))
    # Laplace's approximation. The floor keeps the shares defined if the prior excludes every mode.
    log_prior_masses = target.log_prior(means) + np.linalg.slogdet(covariances).logabsdet / 2
    losses = np.array([value for _, value, _ in modes])
    log_masses = np.maximum(log_prior_masses, -1e300) - alpha * losses
    return normals, normalised(log_masses)
