"""The test of a fitted law, by a bootstrap that refits.

A row's *features* are its kernel values at some landmarks drawn from that law, whitened as in
Nyström's method. A sample is then one short vector of mean features, and an MMD is a Euclidean
distance. A far row has features of 0, so the law is given a *mass* under 1 if there are outliers.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmd_scale.arrays import TINY
from mmd_scale.data.rows import Block, Cleaner, Rows
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.estimation.solving import bounded
from mmd_scale.hypothesis_tests.two_sample_test import Outcome
from mmd_scale.kernels.landmarks import Landmarks
from mmd_scale.objectives.objective import Objective
from mmd_scale.objectives.variance import by_values
from mmd_scale.objectives.witness import Witness
from mmd_scale.problems.problem import Problem
from mmd_scale.runtime import execution
from mmd_scale.simulation.exploring import mean_features
from mmd_scale.types import Array

# The most rows of a bootstrap sample. With this many, n times the statistic has its limiting law.
_LONGEST = 8192
_BATCH = 64  # bootstrap samples in one task, enough to outweigh the task's own cost
_ITERATIONS = 12  # the most Gauss-Newton steps of a refit, which starts close to its answer
# A refit ends when a step would lower the statistic by under this share. That step is not checked.
_GAIN = 0.05
_SHORT_STEP = 0.01  # it also ends at such a step in theta, which moves a law by 1% of its spread
_LEAST_MASS = 0.05  # of the law in a refit, since at 0 its theta would have no effect
_LEAST_SINGULAR = 1e-5  # a refit ignores a direction with under this share of the strongest effect
_LAW_DRAWS = 4096  # among which the landmarks are chosen; as many as a subsample has
#: Beside the user's seed, this arbitrary number starts the stream of a test of fit.
STREAM = 0x60F


@dataclass(frozen=True)
class Refitter:
    """Refits the model to a bootstrap sample's mean features, starting from ``theta``.

    Only the ``movable`` coordinates change. ``offset`` is what the model's own approximation misses
    of its mean features.
    """

    objective: Objective
    landmarks: Landmarks
    theta: Array
    movable: Array
    offset: Array | float = 0.0

    def law(self, theta: Array) -> Array:
        """Return the law's mean features and their slopes at a mass of 1, as (feature, 1 + p)."""
        with np.errstate(all="ignore"):
            _, kernel_means = self.objective.criterion.rows(
                theta, self.landmarks.points, gradient=True
            )
        features = self.landmarks.whitening @ kernel_means
        features[:, 0] += self.offset
        return features

    def _gauss_newton(self, law: Array, observed: Array) -> tuple[float, float, Array]:
        """Return the squared distance now, that after a Gauss-Newton step, and theta's step."""
        mass_is_free = self.objective.contamination.estimated
        mean = law[:, 0]
        mass = max(mean @ observed / (mean @ mean + TINY), _LEAST_MASS) if mass_is_free else 1.0
        # The derivatives in the mass and then in theta, with zeros for whatever is held.
        jacobian = law * np.r_[mass_is_free, mass * self.movable]
        gap = observed - mass * mean
        step = np.linalg.lstsq(jacobian, gap, _LEAST_SINGULAR)[0]
        return float(gap @ gap), float(np.sum((gap - jacobian @ step) ** 2)), step[1:]

    def distance(self, law_at_start: Array, observed: Array) -> float:
        """Return the squared distance from ``observed`` mean features to the best-fitting law.

        ``law_at_start`` is the result of ``law`` at the starting theta.
        """
        theta, length = self.theta, 1.0
        now, after, step = self._gauss_newton(law_at_start, observed)
        for _ in range(_ITERATIONS):
            if now - after <= _GAIN * after or np.abs(step).max() < _SHORT_STEP:
                return after
            # No coordinate moves by more than 1, and a step that fails is shortened.
            trial = theta + length * step / max(np.abs(step).max(), 1.0)
            law = self.law(trial)
            at_trial = self._gauss_newton(law, observed) if np.isfinite(law).all() else None
            if at_trial and at_trial[0] < now:
                theta = trial
                now, after, step = at_trial
                length = min(2 * length, 1.0)
            else:
                length /= 3
        return now


def bootstrap_test(estimate: Estimate, replicates: int, seed: int) -> Outcome:
    """Return the outcome of testing the rows against their fitted law, refitting each sample."""
    estimate = bounded(estimate)
    problem = estimate.problem
    rng = np.random.default_rng([seed, STREAM])
    model, n = problem.model, problem.data.count
    theta = problem.contamination.without_share(estimate.theta)
    mass = 1 - float(problem.contamination.share(estimate.theta))
    drawn = model.simulated(theta, np.empty((_LAW_DRAWS, 0)), rng)
    landmarks = Landmarks.among(model.units.kernel, drawn, rng)
    refitter = Refitter(problem.objective().on_nothing(), landmarks, theta, ~model.space.integer)
    batch_count = math.ceil(replicates / _BATCH)
    refitter, replicated = _replicated(problem, refitter, mass, replicates, seed, rng)
    samples = np.vstack([mean_features(landmarks, problem.rows), replicated])  # the data's first
    refit = functools.partial(_distances, refitter, refitter.law(theta))
    batches = [(batch,) for batch in np.array_split(samples, batch_count)]
    statistics = n * _mapped("bootstrap-fits", refit, batches)

    units = model.units
    cleaner = Cleaner(centre=units.centre, scale=units.bandwidth)
    function = functools.partial(_witness, refitter, mass, problem.rows, cleaner)
    samples_shown = problem.data.subsample, units.centre + units.bandwidth * drawn
    witness = Witness(function, units.kernel, units.bandwidth, samples_shown)
    pvalue = float((statistics >= statistics[0] * (1 - 1e-9)).mean())  # ties count
    return Outcome(float(statistics[0]), pvalue, witness, replicates, [problem.data], [])


def _replicated(
    problem: Problem,
    refitter: Refitter,
    mass: float,
    replicates: int,
    seed: int,
    rng: np.random.Generator,
) -> tuple[Refitter, Array]:
    """Return the refitter with any offset, and the mean features of samples like the data.

    Those have the shape (replicates, features). The samples are from the fitted law of this mass.
    """
    n, is_simulated = problem.data.count, problem.model.numerics.random
    centre = mass * refitter.law(refitter.theta)[:, 0]
    length = min(n, _LONGEST)
    samples = np.empty(0)
    if problem.variance.plain or is_simulated:
        draw = functools.partial(_samples, refitter, mass, length, seed)
        batches = [(range(i, min(i + _BATCH, replicates)),) for i in range(0, replicates, _BATCH)]
        samples = _mapped("bootstrap-samples", draw, batches)
    offset_variance = 0.0  # as a share of the variance of the data's mean features
    if is_simulated:  # the samples know the law better than the model's few points do
        offset = (samples.mean(axis=0) - centre) / mass
        offset_variance = n / (length * replicates)
        refitter = replace(refitter, offset=offset)
        centre = centre + mass * offset
    if problem.variance.plain:
        deviations = (samples - centre) * np.sqrt(length / n)
    else:  # weighted or dependent rows: normal draws, with the covariance that the rows show
        rows = problem.every_row().rows
        spread = problem.variance.measured(
            by_values(refitter.landmarks.of), rows, np.eye(len(centre))
        )
        deviations = rng.multivariate_normal(
            np.zeros_like(centre), spread.covariance / n, replicates, method="eigh"
        )
    return refitter, centre + deviations * np.sqrt(1 + offset_variance)


def _mapped(label: str, work: functools.partial[Array], batches: list[tuple[Any]]) -> Array:
    """Return the batches' results joined, computed on a cluster if there is one.

    Otherwise they are computed one after another, since threads would only take turns.
    """
    if execution.client():
        return execution.map_reduce(label, work, batches, np.concatenate)
    return np.concatenate([work(*each) for each in batches])


def _samples(refitter: Refitter, mass: float, length: int, seed: int, numbers: range) -> Array:
    """Return the mean features of samples from the fitted law, with 1 - mass of them far away."""
    samples = []
    for number in numbers:
        rng = np.random.default_rng([seed, STREAM, 1 + number])
        x = refitter.objective.criterion.model.simulated(refitter.theta, np.empty((length, 0)), rng)
        samples.append(refitter.landmarks.total(x[rng.random(length) < mass]) / length)
    return np.array(samples)


def _distances(refitter: Refitter, law_at_start: Array, samples: Array) -> Array:
    """Return each sample's squared distance from the law that fits it best."""
    return np.array([refitter.distance(law_at_start, observed) for observed in samples])


def _witness(refitter: Refitter, mass: float, rows: Rows, cleaner: Cleaner, points: Array) -> Array:
    """Return at each point the kernel's mean over the rows, less that under the fitted law."""
    x = cleaner.standardise(points)
    criterion = refitter.objective.criterion
    observed = rows.reduce(functools.partial(_kernel_sums, refitter.landmarks, x), "witness")
    return (
        observed / rows.total_weight
        - mass * criterion.rows(refitter.theta, x, gradient=False)[1, :, 0]
    )


def _kernel_sums(landmarks: Landmarks, x: Array, block: Block) -> Array:
    """Return the kernel's weighted sum over a block's rows, at each point of x."""
    return landmarks.kernel.field(x, block.x, block.weight)[:, 0]
