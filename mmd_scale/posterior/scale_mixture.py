"""The likelihood of a multilevel model's theta: a normal law for each value of the variances.

Larger variances of the effects leave the coefficients less certain, and for counts they also move
them. Mixing over the variances gives theta's long tails, and ties each draw to its variances.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from mmd_scale.arrays import cuts
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.regression.effects import Effects
from mmd_scale.types import Array


@dataclass(frozen=True)
class ScaleMixture:
    """Equally likely normal laws, whose ``means`` and ``variances`` have the shape (laws, p).

    They are laws of ``whitening @ (theta - centre)``, whose coordinates are independent under each.
    As a ``SampledLoss``, the mixture is minus its log density divided by the number of rows, ``n``.
    """

    centre: Array
    whitening: Array
    means: Array
    variances: Array
    n: int

    cheap = True
    roughness = 0.0

    @classmethod
    def of(cls, estimate: Estimate, effects: Sequence[Effects], deviations: Array) -> ScaleMixture:
        """Return the mixture with a law for each row of ``deviations``, of shape (laws, terms).

        Those are standard deviations of the random terms, whose fitted ``effects`` are given.
        """
        assert estimate.by_variance
        size = len(estimate.theta)
        padding = (0, size - estimate.by_variance.moves.shape[1])  # a zero for any contamination
        slopes = np.pad(estimate.by_variance.slopes, [(0, 0), padding, padding])
        moves = np.pad(estimate.by_variance.moves, [(0, 0), padding])
        fitted_variances, noises, freedoms = np.vstack([each.spreads for each in effects]).T
        # The variance of a level's own estimate is that of the effects plus its sampling noise.
        totals = fitted_variances + noises
        ratios = (deviations**2 + noises) / totals  # that variance under each law, over the fitted

        given_the_variances = estimate.calibrated_covariance - moves.T @ moves
        if np.linalg.eigvalsh(given_the_variances)[0] <= 0:
            given_the_variances = estimate.calibrated_covariance
            moves = np.zeros_like(moves)
        whitening, shares = _whitening_and_shares(
            given_the_variances, slopes * totals[:, None, None]
        )
        # The logarithm of an estimated variance has the standard error sqrt(2 / freedom).
        standardised_log_ratios = np.log(ratios) * np.sqrt(freedoms / 2)
        means = standardised_log_ratios @ moves @ whitening.T
        variances = 1 + (ratios - 1) @ shares
        return cls(estimate.theta, whitening, means, variances, estimate.local.n)

    def _whitened(self, thetas: Array) -> Array:
        return (thetas - self.centre) @ self.whitening.T

    def log_densities(self, thetas: Array) -> Array:
        """Return each law's log density up to one constant, of shape (thetas, laws)."""
        gaps, precisions = self._whitened(thetas), 1 / self.variances
        constants = (self.means**2 * precisions + np.log(self.variances)).sum(axis=1)
        return gaps @ (self.means * precisions).T - (gaps**2 @ precisions.T + constants) / 2

    def value(self, thetas: Array) -> Array:
        """Return the loss at each theta."""
        batches = (self.log_densities(thetas[cut]) for cut in cuts(len(thetas), len(self.means)))
        return -np.concatenate([logsumexp(logs, axis=1) for logs in batches]) / self.n

    def gradient(self, thetas: Array) -> tuple[Array, Array]:
        """Return the loss and its gradient at each theta."""
        logs = self.log_densities(thetas)
        responsibilities = softmax(logs, axis=1)
        slopes = self._whitened(thetas) * (responsibilities @ (1 / self.variances))
        slopes -= responsibilities @ (self.means / self.variances)
        return -logsumexp(logs, axis=1) / self.n, slopes @ self.whitening / self.n

    @property
    def hessian(self) -> Array:
        """The loss's Hessian at the variances' estimates."""
        return self.whitening.T @ self.whitening / self.n


def _whitening_and_shares(covariance: Array, parts: Array) -> tuple[Array, Array]:
    """Return a whitening of theta's covariance, and each term's share of each whitened variance.

    ``parts``, of shape (terms, p, p), are what the random terms add to the covariance. The shares
    have the shape (terms, p). The whitening is rotated so as to make the parts nearly diagonal.
    """
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    whitened_parts = whitening @ parts @ whitening.T
    # In a sum with unequal weights, the eigenvectors tell the terms apart.
    weights = 1.0 + np.arange(len(parts))
    axes = np.linalg.eigh(np.tensordot(weights, whitened_parts, 1)).eigenvectors
    shares = np.einsum("ak,tab,bk->tk", axes, whitened_parts, axes, optimize=True)
    shares /= np.maximum(shares.sum(axis=0), 1.0)
    return axes.T @ whitening, shares
