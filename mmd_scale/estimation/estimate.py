"""An estimate of theta for each group, with all that its uncertainty rests on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.arrays import diagonal, take_each
from mmd_scale.estimation.small_sample import SmallSampleCorrection
from mmd_scale.inference.calibration import Calibration, calibrate
from mmd_scale.inference.descent import Minima
from mmd_scale.inference.newton import QuadraticApproximation
from mmd_scale.inference.proposal import normalised
from mmd_scale.matrices import sandwiched
from mmd_scale.notes import Note
from mmd_scale.objectives.variance import ScoreCovariance, variance_ratios
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array, Curvature

#: About log(1000): a log posterior that is so much lower holds a thousandth of the mass.
LOG_THOUSAND = 7
# With few clusters, this share of independent rows' covariance is added, so that it has an inverse.
_LEAST_VARIANCE = 0.01
_COMPARED_ROWS = 1024  # which give the spread of a difference in losses to about 2%


@dataclass(frozen=True)
class Findings:
    """What a pass has found of a group's rows.

    ``outside`` counts the rows outside the support. ``events`` counts those whose response was seen
    exactly, or between two finite ends. The ``notes`` are on rows that were left out, and on any
    effects and smooths.
    """

    outside: int
    events: int
    notes: list[Note]


class ByVariance(NamedTuple):
    """How theta depends on the variance of each random term.

    ``slopes``, of shape (terms, p, p), are the derivatives of theta's covariance in those
    variances. ``moves``, of shape (terms, p), are theta's changes when each rises by one standard
    error.
    """

    slopes: Array
    moves: Array


@dataclass(frozen=True)
class Estimate:
    """The fitted theta of a problem, with its covariance and the loss around it.

    ``theta`` may have a negative contamination, which a posterior's prior then cuts off. ``local``
    is the quadratic approximation of the loss there, and ``converged`` has a flag for each group.

    ``rivals`` are the other minima, with their losses less theta's. ``integer_minima`` are the
    plausible values of integer parameters, likewise. ``error`` is the covariance of the numerical
    error. ``sandwich`` is that of the rows' noise, corrected as ``small_sample`` says.
    ``score_covariance`` is the covariance of the rows' gradients where they are weighted or
    dependent, and otherwise None.

    Inside the engine every array has a first axis of groups. ``take(k)`` gives one group's estimate
    without it, and ``take(None)`` adds it again.
    """

    problem: Problem
    theta: Array
    local: QuadraticApproximation
    sandwich: Array
    converged: Any
    error: Array
    rivals: Minima
    small_sample: SmallSampleCorrection
    score_covariance: ScoreCovariance | None = None
    integer_minima: Minima | None = None
    #: For each group, the ``Findings`` of an estimation that looks at each row.
    findings: Array | None = None
    #: Whether the rows alone give no estimate, so that this is the centre of a posterior.
    by_prior: bool = False
    by_variance: ByVariance | None = None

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
            sandwich=self.sandwich[which],
            converged=np.asarray(self.converged)[which],
            error=self.error[which],
            rivals=rivals,
            findings=None if self.findings is None else self.findings[which, ...],
            small_sample=take_each(self.small_sample, which),
        )

    @cached_property
    def calibration(self) -> Calibration | None:
        """The calibration that gives one group's posterior its ``calibrated_covariance``.

        It is None where ``calibrate`` finds none, as it may if the covariance is singular.
        """
        if self.theta.ndim > 1:
            assert len(self.theta) == 1
            return self.take(0).calibration
        integer = self.problem.space.integer
        used = integer if integer.all() else ~integer & ~self.local.undetermined
        calibration = calibrate(self._curvature.hessian, self.calibrated_covariance, used)
        if integer.any():
            return Calibration(calibration.alpha if calibration else self.local.n)
        return calibration

    @cached_property
    def _curvature(self) -> Curvature:
        """The loss's curvature at theta, over whole steps if all parameters are integers."""
        integer = self.problem.space.integer
        if integer.all():
            return self.problem.objective().curvature(self.theta, np.eye(len(integer)))
        return self.local.at

    @cached_property
    def calibrated_covariance(self) -> Array:
        """The covariance of one group's posterior, given the variances of any random effects."""
        covariance = self.sandwich
        n = self.local.n
        curvature = self._curvature
        if self.problem.space.integer.all():
            inverse = np.linalg.pinv(curvature.hessian)
            covariance = sandwiched(inverse, curvature.score_covariance) / n
        if self.score_covariance:
            covariance = self.score_covariance.widening**2 * covariance
            # Fewer clusters than parameters leave directions without any variance.
            if self.score_covariance.groups and len(
                self.score_covariance.groups[0].keys
            ) <= 2 * len(covariance):
                independent = sandwiched(self.local.inverse, self.score_covariance.independent) / n
                covariance = covariance + _LEAST_VARIANCE * independent
        return covariance

    def in_errors(self, moves: Array) -> Any:
        """Return the largest coordinate of a move in theta, in standard errors."""
        return (np.abs(moves) / np.sqrt(np.abs(diagonal(self.sandwich)) + 1e-20)).max(axis=-1)

    @cached_property
    def design_effects(self) -> Array:
        """The design effects: each variance over that from as many independent, unweighted rows."""
        if self.score_covariance is None:
            return np.ones(self.theta.shape[-1])
        inverse = self.local.inverse.reshape(self.score_covariance.covariance.shape)
        ratios = variance_ratios(
            self.score_covariance.covariance, self.score_covariance.independent, inverse
        )
        return ratios * self.local.n / self.score_covariance.rows

    @property
    def covariance(self) -> Array:
        """Theta's whole covariance: the sandwich, the numerical error, and integers' spread."""
        total = self.sandwich + self.error
        if self.integer_minima is None or self.calibration is None:
            return total
        weights = normalised(-self.calibration.alpha * self.integer_minima.values)
        gaps = self.integer_minima.thetas - weights @ self.integer_minima.thetas
        return total + (gaps.T * weights) @ gaps

    @property
    def explained(self) -> Any:
        """The share of the rows that the model accounts for, which is B / A of the loss's terms.

        A is the kernel's mean between two draws from the law, and B that between a draw and a row.
        """
        a, b = self.local.at.terms.T
        return b / np.where(a > 0, a, np.inf)

    @property
    def kind_of_errors(self) -> str:
        """The rows that the errors assume, in words, such as "rows in 40 clusters"."""
        variance = self.problem.variance
        groups = iter(self.score_covariance.groups if self.score_covariance else ())
        kinds = []
        for _ in range(variance.clustered + variance.two_way):
            keys, _, folded = next(groups)
            kinds.append(
                f"in clusters, dealt into {len(keys):,} folds"
                if folded
                else f"in {len(keys):,} clusters"
            )
        if self.score_covariance and variance.plain:
            kinds.append("that depend on each other as the simulator's do")
        if variance.stretches:
            kinds.append("in serial order")
        model = self.problem.model
        if isinstance(model, Regression) and not kinds:
            random = [each.name for each in model.groupings if not each.absorbed]
            if random:
                kinds.append(f"that share the random effects of {' and '.join(random)}")
        rows = "weighted rows" if variance.weighted else "rows"
        return f"{rows} {' and '.join(kinds)}" if kinds else f"independent {rows}"

    @property
    def labels(self) -> Array:
        """What messages call each coordinate."""
        model_labels = self.problem.model.labels(self.problem.data.columns)
        return np.array([*model_labels, *self.problem.space.labels[len(model_labels) :]], object)

    def names(self, which: Array) -> str:
        """Return the distinct labels of some coordinates, joined by commas."""
        return ", ".join(dict.fromkeys(self.labels[which]))

    def could_be_best(self, rivals: Minima, errors: float) -> Array:
        """Return a mask of one group's rivals whose loss may be the least, but for sampling noise.

        Their loss exceeds the estimate's by under ``errors`` standard errors of that difference.
        """
        objective = self.problem.small_objective()
        sample = self.problem.rows.subsample[:_COMPARED_ROWS]
        row_losses = objective.by_row(self.theta, sample)
        spreads = [(objective.by_row(theta, sample) - row_losses).std() for theta in rivals.thetas]
        return rivals.values < errors * np.array(spreads) / np.sqrt(self.local.n)

    def close_rivals(self, alpha: float) -> Minima:
        """Return the other minima that could hold a thousandth of the posterior.

        A descent that stopped within an error of the estimate found no other minimum.
        """
        close = alpha * self.rivals.values < LOG_THOUSAND + len(self.theta)
        close &= np.array([self.in_errors(t - self.theta) > 1 for t in self.rivals.thetas], bool)
        return Minima(*(a[close] for a in self.rivals))


#: The places of some of a problem's groups, and their estimate.
Part = tuple[Array, Estimate]
