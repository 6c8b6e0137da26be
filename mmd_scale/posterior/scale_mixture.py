"""The likelihood of a multilevel model's theta: a normal law for each value of the variances.

Larger variances of the effects leave the coefficients less certain, and for counts they also move
them. Mixing over the variances gives theta's long tails, and ties each draw to its variances.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from mmd_scale.arrays import cuts
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.regression.model import Regression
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
    def of(cls, estimate: Estimate, deviations: Array) -> ScaleMixture:
        """Return it for some standard deviations of the random terms, of shape (laws, terms)."""
        assert estimate.by_variance
        size = len(estimate.theta)
        extra = size - estimate.by_variance.moves.shape[1]  # for any contamination
        slopes = np.pad(estimate.by_variance.slopes, [(0, 0), (0, extra), (0, extra)])
        moves = np.pad(estimate.by_variance.moves, [(0, 0), (0, extra)])
        model = estimate.problem.model
        assert isinstance(model, Regression)
        estimates, noises, freedoms = np.vstack([each.spreads for each in model.effects]).T
        totals = estimates + noises
        ratios = (deviations**2 + noises) / totals

        given_the_variances = estimate.calibrated_covariance - moves.T @ moves
        if np.linalg.eigvalsh(given_the_variances)[0] <= 0:
            given_the_variances, moves = estimate.calibrated_covariance, 0 * moves
        whitening = np.linalg.inv(np.linalg.cholesky(given_the_variances))
        shares = whitening @ (slopes * totals[:, None, None]) @ whitening.T
        # Unequal weights give axes that tell the terms apart, along which each share is diagonal.
        axes = np.linalg.eigh(np.tensordot(1.0 + np.arange(len(shares)), shares, 1))[1]
        shares = np.einsum("ak,tab,bk->tk", axes, shares, axes, optimize=True)
        shares /= np.maximum(shares.sum(axis=0), 1.0)
        whitening = axes.T @ whitening
        in_errors = np.log(ratios) * np.sqrt(freedoms / 2)
        means, variances = in_errors @ moves @ whitening.T, 1 + (ratios - 1) @ shares
        return cls(estimate.theta, whitening, means, variances, estimate.local.n)

    def _gaps(self, thetas: Array) -> Array:
        return (thetas - self.centre) @ self.whitening.T

    def log_densities(self, thetas: Array) -> Array:
        """Return each law's log density up to one constant, of shape (thetas, laws)."""
        gaps, precisions = self._gaps(thetas), 1 / self.variances
        constants = (self.means**2 * precisions + np.log(self.variances)).sum(axis=1)
        return gaps @ (self.means * precisions).T - (gaps**2 @ precisions.T + constants) / 2

    def value(self, thetas: Array) -> Array:
        batches = (self.log_densities(thetas[cut]) for cut in cuts(len(thetas), len(self.means)))
        return -np.concatenate([logsumexp(logs, axis=1) for logs in batches]) / self.n

    def gradient(self, thetas: Array) -> tuple[Array, Array]:
        logs = self.log_densities(thetas)
        chances = softmax(logs, axis=1)
        slopes = self._gaps(thetas) * (chances @ (1 / self.variances))
        slopes -= chances @ (self.means / self.variances)
        return -logsumexp(logs, axis=1) / self.n, slopes @ self.whitening / self.n

    @property
    def hessian(self) -> Array:
        """The loss's Hessian at the variances' estimates."""
        return self.whitening.T @ self.whitening / self.n
