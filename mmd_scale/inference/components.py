"""The covariance of a factor's random effects, from what the rows say of each level.

Given all the other levels, a level's rows amount to one observation of its effects, with a known
precision. The covariance solves the equations of REML for the levels that do not stand apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from mmd_scale.arrays import TINY, outer, times_vector
from mmd_scale.matrices import inverse_blocks, whitening
from mmd_scale.types import Array

# While it is fitted, a variance stays over this share of that of a level's estimate, so that the
# prior has a finite precision.
_FLOOR = 1e-7
# A final variance under this share is reported as 0. A smooth with fewer degrees of freedom than
# this is a straight line already, and its variance falls no further.
_NEGLIGIBLE = 1e-3
_TO_THE_EDGE = 0.9  # the share of the way that one step takes a variance towards 0
# The steps that are tried in the logarithm of a smooth's variance: from a tenth of it to 100 times.
_LOG_FACTORS = 0.1 * np.arange(-23, 47)
# A rise of 1 in that logarithm counts as a step of at least this many standard errors. From a
# straight line even a long rise is slight in errors, and the fit would stop too early.
_ERRORS_PER_RISE = 0.02


class LevelEvidence(NamedTuple):
    """What each level's rows say of its effects, as a normal likelihood in its natural parameters.

    ``precision`` (levels, terms, terms) is that of the rows' estimate, and ``pull`` (levels, terms)
    is that precision times the estimate.
    """

    precision: Array
    pull: Array

    @classmethod
    def of(cls, means: Array, variances: Array, prior: Array) -> LevelEvidence:
        """Return the levels' evidence, from the effects' posterior and their prior's precision."""
        total_precision = inverse_blocks(variances)
        return cls(total_precision - prior, times_vector(total_precision, means))

    def with_added_covariance(self, covariance: Array) -> LevelEvidence:
        """Return the evidence once the effects' ``covariance`` is added to each estimate's."""
        shrink = inverse_blocks(np.eye(len(covariance)) + self.precision @ covariance)
        return LevelEvidence(shrink @ self.precision, times_vector(shrink, self.pull))


class Judgement(NamedTuple):
    """Each level's squared Mahalanobis distance and weight, and REML's equations for a covariance.

    The covariance is a sum of the ``basis`` matrices, and the ``gradient`` and the ``information``
    are twice the log likelihood's, in their coefficients. ``precision`` is the inverse of a typical
    level's spread around 0, which is the effects' covariance plus that of the level's estimate.
    """

    distances: Array
    weights: Array
    basis: Array
    gradient: Array
    information: Array
    precision: Array

    @property
    def error_covariance(self) -> Array:
        """The sampling covariance of the coefficients of the ``basis``."""
        return 2 * np.linalg.pinv(self.information, hermitian=True)

    @property
    def step(self) -> Array:
        """The step of Fisher's scoring in the coefficients of the ``basis``."""
        return self.error_covariance @ self.gradient / 2


def distances(
    evidence: LevelEvidence, conditional: Array, covariance: Array, least_precision: float
) -> Array:
    """Return each level's squared distance from 0, in the spread of its estimate.

    An estimate that is less precise than ``least_precision`` is too far from normal to be judged by
    its own error, so that much is added to every level's precision. ``conditional`` is as in
    ``judge``, and here only sets the size of a ridge.
    """
    pull = evidence.with_added_covariance(covariance).pull
    least = least_precision + 1e-6 * abs(np.trace(conditional.mean(axis=0))) + TINY
    spread = covariance + inverse_blocks(evidence.precision + least * np.eye(len(covariance)))
    return np.abs(np.vecdot(pull, times_vector(spread, pull)))


def judge(
    evidence: LevelEvidence,
    conditional: Array,
    covariance: Array,
    blocks: Sequence[Array],
    distances: Array,
    weights: Array,
) -> Judgement:
    """Return the judgement of a covariance, whose entries outside some ``blocks`` are 0.

    ``conditional`` is each level's precision were coarser effects known, from which follows how
    much the levels' equations repeat each other.
    """
    width = len(covariance)
    precision, pull = evidence.with_added_covariance(covariance)
    conditional_precision = (
        LevelEvidence(conditional, pull).with_added_covariance(covariance).precision
    )
    basis = _basis(blocks, width)
    observed_less_expected = (pull.T * weights) @ pull - np.tensordot(weights, precision, 1)
    products = np.tensordot(precision * weights[:, None, None], conditional_precision, (0, 0))
    information = np.einsum("abcd,kbc,lda->kl", products, basis, basis)
    typical = np.tensordot(weights, conditional_precision, 1) / max(weights.sum(), TINY)
    gradient = np.tensordot(basis, observed_less_expected, 2)
    information = (information + information.T) / 2
    return Judgement(distances, weights, basis, gradient, information, typical)


def _basis(blocks: Sequence[Array], width: int) -> Array:
    """Return a symmetric matrix of 0s and 1s for each variance and covariance in the blocks."""
    unit = np.eye(width)
    pairs = [(a, b) for block in blocks for a in block for b in block if a <= b]
    return np.array(
        [np.maximum(outer(unit[a], unit[b]), outer(unit[b], unit[a])) for a, b in pairs]
    )


def stepped_covariance(
    judgement: Judgement, covariance: Array, blocks: Sequence[Array]
) -> tuple[Array, Array]:
    """Return the covariance after a step of Fisher's scoring, and that step in standard errors.

    A step that would leave the positive matrices goes most of the way to the nearest of them.
    """
    wanted = _after_a_full_step(judgement, covariance, blocks)
    allowed = _with_small_eigenvalues_replaced(wanted, judgement.precision, blocks, _FLOOR, _FLOOR)
    if not np.allclose(allowed, wanted, rtol=1e-9, atol=1e-12 * np.abs(wanted).max()):
        allowed = _TO_THE_EDGE * allowed + (1 - _TO_THE_EDGE) * covariance
    entry_counts = judgement.basis.sum(axis=(1, 2))
    step_taken = np.tensordot(judgement.basis, allowed - covariance, 2) / entry_counts
    return allowed, whitening(judgement.error_covariance) @ step_taken


def final_covariance(judgement: Judgement, covariance: Array, blocks: Sequence[Array]) -> Array:
    """Return the covariance after a last step, with 0 in any direction of negligible variance."""
    wanted = _after_a_full_step(judgement, covariance, blocks)
    return _with_small_eigenvalues_replaced(wanted, judgement.precision, blocks, _NEGLIGIBLE, 0.0)


def _after_a_full_step(judgement: Judgement, covariance: Array, blocks: Sequence[Array]) -> Array:
    """Return the covariance after the best step that leaves no uncorrelated variance negative.

    Cutting one off afterwards would leave the others making up for a negative variance.
    """
    step = judgement.step
    uncorrelated = [block[0] for block in blocks if len(block) == 1]
    lowest = np.full(len(step), -np.inf)
    lowest[judgement.basis[:, uncorrelated, uncorrelated].argmax(axis=0)] = -covariance[
        uncorrelated, uncorrelated
    ]
    if len(step) > 1 and (step < lowest).any():
        from scipy.optimize import lsq_linear

        root = np.linalg.inv(whitening(judgement.information)).T
        step = lsq_linear(root, root @ step, (lowest, np.inf), method="bvls").x
    return covariance + np.tensordot(step, judgement.basis, 1)


def _with_small_eigenvalues_replaced(
    covariance: Array, precision: Array, blocks: Sequence[Array], limit: float, value: float
) -> Array:
    """Return the covariance with each eigenvalue under ``limit`` replaced by ``value``.

    The eigenvalues are those of each block, in the units of the ``precision``.
    """
    floored = np.zeros(covariance.shape)
    for block in blocks:
        places = np.ix_(block, block)
        white = whitening(precision[places])
        inverse = np.linalg.inv(white)
        eigenvalues, axes = np.linalg.eigh(inverse.T @ covariance[places] @ inverse)
        floored[places] = (
            white.T @ (axes * np.where(eigenvalues < limit, value, eigenvalues)) @ axes.T @ white
        )
    return floored


def smoothness_step(coefficients: Array, covariance: Array, variance: float) -> tuple[float, float]:
    """Return a smooth's next variance, and that step in standard errors.

    The penalised ``coefficients`` have the prior ``variance`` and the posterior ``covariance``. The
    step goes to the nearest peak of the marginal likelihood, given the other smooths' variances.
    """
    # Along each axis, the posterior keeps a share of the prior's variance. The rest is its freedom.
    kept_shares, axes = np.linalg.eigh(covariance / variance)
    kept_shares = np.clip(kept_shares, TINY, 1)
    freedoms = 1 - kept_shares
    squares = (coefficients @ axes) ** 2 / variance
    factors = np.exp(_LOG_FACTORS)[:, None]
    divisors = kept_shares + factors * freedoms
    # Twice the slope of the log likelihood in the log variance, at each multiple of the variance.
    slopes = (factors * (squares / divisors - freedoms) / divisors).sum(axis=1)
    step = _nearest_peak(_LOG_FACTORS, slopes)
    if freedoms.sum() < _NEGLIGIBLE:
        step = max(step, 0.0)
    in_errors = abs(step) * (freedoms @ freedoms / 2) ** 0.5
    return variance * float(np.exp(step)), max(in_errors, _ERRORS_PER_RISE * step)


def _nearest_peak(grid: Array, slopes: Array) -> float:
    """Return where a climb from 0 ends, given a function's ``slopes`` on a grid through 0."""
    uphill = np.sign(slopes[grid == 0][0]) or 1.0
    ahead = np.flatnonzero(uphill * grid >= 0)[:: int(uphill)]
    past_the_peak = np.flatnonzero(uphill * slopes[ahead] < 0)
    if not len(past_the_peak):
        return float(grid[ahead[-1]])
    before, after = ahead[past_the_peak[0] - 1], ahead[past_the_peak[0]]
    share = slopes[before] / (slopes[before] - slopes[after])
    return float(grid[before] + share * (grid[after] - grid[before]))


class Spread(NamedTuple):
    """What is known of one variance, as of a mean square in an analysis of variance.

    ``noise`` is the sampling variance of a level's estimate. The ``estimate`` plus the noise is
    taken as a multiple of a chi-squared with some degrees of ``freedom``.
    """

    estimate: float
    noise: float
    freedom: float

    def ends(self, level: float) -> Array:
        """Return the interval of the standard deviation."""
        chances = np.array([1 - level, 1 + level]) / 2
        totals = (self.estimate + self.noise) * self.freedom / special.chdtri(self.freedom, chances)
        return np.sqrt(np.maximum(totals - self.noise, 0))

    def log_likelihood(self, deviations: Array) -> Array:
        """Return the log likelihood of each standard deviation, up to a constant."""
        ratios = (self.estimate + self.noise) / (deviations**2 + self.noise)
        return self.freedom / 2 * (np.log(ratios) - ratios)
