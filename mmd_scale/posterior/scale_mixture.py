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

    They are of the gaps from the ``centre`` after a ``whitening``. As a loss it is minus the log
    density over ``n``.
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
        extra = size - estimate.by_variance.moves.shape[1]  # for any contamination
        slopes = np.pad(estimate.by_variance.slopes, [(0, 0), (0, extra), (0, extra)])
        moves = np.pad(estimate.by_variance.moves, [(0, 0), (0, extra)])
        estimates, noises, freedoms = np.vstack([each.spreads for each in effects]).T
        totals = estimates + noises
        ratios = (deviations**2 + noises) / totals  # of a level's variance, to that at the estimate

        given_the_variances = estimate.calibrated_covariance - moves.T @ moves
        if np.linalg.eigvalsh(given_the_variances)[0] <= 0:
            given_the_variances = estimate.calibrated_covariance
            moves = np.zeros_like(moves)
        whitening = np.linalg.inv(np.linalg.cholesky(given_the_variances))
        # Each term's share of theta's covariance, which grows in proportion to its ratio.
        shares = whitening @ (slopes * totals[:, None, None]) @ whitening.T
        # Unequal weights give axes that tell the terms apart, along which each share is diagonal.
        axes = np.linalg.eigh(np.tensordot(1.0 + np.arange(len(shares)), shares, 1))[1]
        shares = np.einsum("ak,tab,bk->tk", axes, shares, axes, optimize=True)
        shares /= np.maximum(shares.sum(axis=0), 1.0)
        whitening = axes.T @ whitening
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
