"""The test of a fitted law, by a bootstrap that refits.

Everything is in the features of landmarks drawn from that law. A sample is then one short vector,
and a row that is far from the law has features of 0, which a mass under 1 accounts for.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmd_scale.data.rows import Block, Cleaner, Rows
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.estimation.solving import bounded
from mmd_scale.hypothesis_tests.two_sample_test import Outcome
from mmd_scale.kernels.landmarks import Landmarks
from mmd_scale.objectives.objective import Objective
from mmd_scale.objectives.witness import Witness
from mmd_scale.runtime import execution
from mmd_scale.simulation.exploring import mean_features
from mmd_scale.types import Array

_LONGEST = 8192  # rows of a bootstrap sample, by when n times the statistic has its limiting law
_BATCH, _ITERATIONS = 64, 12
_GAIN = 0.05  # of the statistic, under which a last step's gain is taken on trust


@dataclass(frozen=True)
class Refitter:
    """``offset`` is what the model's own approximation misses of its mean features."""

    objective: Objective
    landmarks: Landmarks
    theta: Array
    movable: Array
    offset: Array | float = 0.0

    def law(self, theta: Array) -> Array:
        """The mean features and their slopes, (feature, 1 + p), at a mass of 1."""
        with np.errstate(all="ignore"):
            terms = self.objective.criterion.rows(theta, self.landmarks.points, True)
        features = self.landmarks.whitening @ terms[1]
        features[:, 0] += self.offset
        return features

    def _linear(self, law: Array, observed: Array) -> tuple[float, float, Array]:
        """The squared distance now; that after a Gauss-Newton step; and the step."""
        free, mean = self.objective.contamination.estimated, law[:, 0]
        mass = max(mean @ observed / (mean @ mean + 1e-300), 0.05) if free else 1.0
        basis, gap = law * np.r_[free, mass * self.movable], observed - mass * mean
        step = np.linalg.lstsq(basis, gap, 1e-5)[0]
        return float(gap @ gap), float(np.sum((gap - basis @ step) ** 2)), step[1:]

    def distance(self, first: Array, observed: Array) -> float:
        """Squared, from some mean features to the law that fits them best."""
        theta, length = self.theta, 1.0
        now, after, step = self._linear(first, observed)
        for _ in range(_ITERATIONS):
            if now - after <= _GAIN * after or np.abs(step).max() < 0.01:
                return after
            trial = theta + length * step / max(np.abs(step).max(), 1.0)
            law = self.law(trial)
            if np.isfinite(law).all() and (linear_part := self._linear(law, observed))[0] < now:
                theta, (now, after, step), length = trial, linear_part, min(2 * length, 1.0)
            else:
                length /= 3
        return now


def bootstrap_test(estimate: Estimate, replicates: int, seed: int) -> Outcome:
    estimate = bounded(estimate)
    problem, rng = estimate.problem, np.random.default_rng([seed, 0x60F])
    model, n = problem.model, problem.data.count
    theta = problem.contamination.without_share(estimate.theta)
    mass = 1 - float(problem.contamination.share(estimate.theta))
    drawn = model.simulated(theta, np.empty((4096, 0)), rng)
    marks = Landmarks.among(model.units.kernel, drawn, rng)
    refitter = Refitter(problem.objective().on_nothing(), marks, theta, ~model.space.integer)
    centre, length = mass * refitter.law(theta)[:, 0], min(n, _LONGEST)

    draw = functools.partial(_samples, refitter, mass, length, seed)
    batches = [(range(i, min(i + _BATCH, replicates)),) for i in range(0, replicates, _BATCH)]
    noise, samples = 0.0, np.empty(0)
    if problem.variance.plain or model.numerics.random:
        samples = _mapped("bootstrap-samples", draw, batches)
    if model.numerics.random:  # the samples know the law better than the model's few points do
        offset, noise = (samples.mean(axis=0) - centre) / mass, n / (length * replicates)
        refitter, centre = replace(refitter, offset=offset), centre + mass * offset
    if problem.variance.plain:
        gaps = (samples - centre) * np.sqrt(length / n)
    else:  # no model says how such rows vary, so they must say it themselves
        spread = problem.variance.measured(marks.of, problem.every_row().rows, np.eye(len(centre)))
        gaps = rng.multivariate_normal(0 * centre, spread.covariance / n, replicates, method="eigh")
    both = np.vstack([mean_features(marks, problem.rows), centre + gaps * np.sqrt(1 + noise)])
    refit = functools.partial(_distances, refitter, refitter.law(theta))
    values = n * _mapped(
        "bootstrap-fits", refit, [(x,) for x in np.array_split(both, len(batches))]
    )

    units = model.units
    cleaner = Cleaner(centre=units.centre, scale=units.bandwidth)
    function = functools.partial(_witness, refitter, mass, problem.rows, cleaner)
    samples_shown = problem.data.subsample, units.centre + units.bandwidth * drawn
    witness = Witness(function, units.kernel, units.bandwidth, samples_shown)
    pvalue = float((values >= values[0] * (1 - 1e-9)).mean())
    return Outcome(float(values[0]), pvalue, witness, replicates, [problem.data], [])


def _mapped(label: str, work: functools.partial[Array], batches: list[tuple[Any]]) -> Array:
    """Over a cluster, if there is one. Threads would only take turns."""
    if execution.client():
        return execution.map_reduce(label, work, batches, np.concatenate)
    return np.concatenate([work(*each) for each in batches])


def _samples(refitter: Refitter, mass: float, length: int, seed: int, numbers: range) -> Array:
    """The mean features of samples from the fitted law, with its share of the rows far away."""
    samples = []
    for number in numbers:
        rng = np.random.default_rng([seed, 0x60F, 1 + number])
        x = refitter.objective.criterion.model.simulated(refitter.theta, np.empty((length, 0)), rng)
        samples.append(refitter.landmarks.total(x[rng.random(length) < mass]) / length)
    return np.array(samples)


def _distances(refitter: Refitter, first: Array, samples: Array) -> Array:
    return np.array([refitter.distance(first, observed) for observed in samples])


def _witness(refitter: Refitter, mass: float, rows: Rows, cleaner: Cleaner, points: Array) -> Array:
    x, criterion = cleaner.standardise(points), refitter.objective.criterion
    observed = rows.reduce(functools.partial(_field, refitter.landmarks, x), "witness")
    return observed / rows.total_weight - mass * criterion.rows(refitter.theta, x, False)[1, :, 0]


def _field(landmarks: Landmarks, x: Array, block: Block) -> Array:
    return landmarks.kernel.field(x, block.x, block.weight)[:, 0]
