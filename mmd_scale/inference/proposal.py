"""A mixture of Student-t laws, fitted to a posterior by importance-weighted EM."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from mmd_scale.types import Array


@dataclass(frozen=True)
class Mixture:
    """A mixture of multivariate Student-t laws, with ``freedom`` degrees of freedom each.

    Component j keeps at least ``floors[j]`` of the mass, and does not move if that is positive.
    Such components are defensive: they cover the prior's plateau and the modes found by search.
    """

    shares: Array
    means: Array
    covariances: Array
    freedom: Array
    floors: Array

    @cached_property
    def factors(self) -> Array:
        """Return the Cholesky factor of each component's scale matrix."""
        return np.linalg.cholesky(self.covariances)

    def draw(self, size: int, rng: np.random.Generator) -> Array:
        """Return draws of shape (size, p)."""
        components = np.searchsorted(np.cumsum(self.shares)[:-1], rng.random(size))
        freedom = self.freedom[components]
        z = rng.standard_normal((size, self.means.shape[1]))
        z *= np.sqrt(freedom / rng.chisquare(freedom))[:, None]
        for j in np.unique(components):
            z[components == j] = self.means[j] + z[components == j] @ self.factors[j].T
        return z

    def _log_parts(self, z: Array) -> Array:
        """Return the log of each component's share times its density, shape (component, point)."""
        p, nu = z.shape[1], self.freedom
        whitened = (z - self.means[:, None]) @ np.linalg.inv(self.factors).mT
        log_volume = np.log(np.diagonal(self.factors, axis1=1, axis2=2)).sum(axis=1)
        log_height = np.log(self.shares) - log_volume + gammaln((nu + p) / 2) - gammaln(nu / 2)
        log_height -= p / 2 * np.log(nu * np.pi)
        squares = np.einsum("knp,knp->kn", whitened, whitened)
        return log_height[:, None] - (nu[:, None] + p) / 2 * np.log1p(squares / nu[:, None])

    def log_density(self, z: Array) -> Array:
        """Return the normalised log density at each row of z."""
        parts = self._log_parts(z)
        top = parts.max(axis=0)
        return top + np.log(np.exp(parts - top).sum(axis=0))

    def refitted(self, z: Array, weights: Array) -> Mixture:
        """Return the mixture after one EM step, which is shorter where the weights are uneven."""
        responsibilities = self._responsibilities(z, weights)
        mass = responsibilities.sum(axis=1)
        p = z.shape[1]
        means, covariances = self.means.copy(), self.covariances.copy()
        for j in np.flatnonzero((self.floors == 0) & (mass > 1e-6)):
            w = responsibilities[j] / mass[j]
            trust = 1 / (1 + (p + 2) * (w @ w))
            mean = w @ z
            means[j] += trust * (mean - means[j])
            covariances[j] += trust * (((z - mean).T * w) @ (z - mean) - covariances[j])
        return replace(self.reweighed(z, weights), means=means, covariances=covariances)

    def reweighed(self, z: Array, weights: Array) -> Mixture:
        """Return the mixture after an EM step for the shares alone."""
        shares = np.maximum(
            self._responsibilities(z, weights).sum(axis=1), np.maximum(self.floors, 1e-4)
        )
        return replace(self, shares=shares / shares.sum())

    def _responsibilities(self, z: Array, weights: Array) -> Array:
        """Return each point's weight split among the components, shape (component, point)."""
        parts = self._log_parts(z)
        densities = np.exp(parts - parts.max(axis=0))
        return densities * (weights / densities.sum(axis=0))

    def extended(self, z: Array, weights: Array) -> Mixture:
        """Return the mixture with a new component around the point of the largest weight."""
        heaviest = weights.argmax()
        owner = self._log_parts(z[[heaviest]]).argmax()
        return Mixture(
            # Enough of the mass for the next pilot to judge it.
            np.r_[0.85 * self.shares, 0.15],
            np.vstack([self.means, z[heaviest]]),
            np.concatenate([self.covariances, self.covariances[[owner]] / 2]),
            np.r_[self.freedom, self.freedom[0]],
            np.r_[self.floors, 0.0],
        )


def covering(
    normals: list[tuple[Array, Array]], masses: Array, prior_draws: Array, shallow: bool = False
) -> Mixture:
    """Return a first proposal that covers every mode and the prior.

    Each mode has a component that adapts and a wider one that stays. A ``shallow`` posterior also
    has mass on the slopes between its modes and the plateau, so it gets still wider ones too.
    """
    means, covariances = (np.array(column) for column in zip(*normals, strict=True))
    count, p = means.shape
    low, middle, high = np.quantile(prior_draws, [0.16, 0.5, 0.84], axis=0)
    wide = np.diag(np.maximum((high - low) / 2, 1e-9) ** 2)
    # A fifth is shared equally, since the masses are only normal approximations.
    masses = 0.8 * masses / masses.sum() + 0.2 / count
    # Falling with p, since in many dimensions a slightly wider law already lies elsewhere.
    widenings = [1 + 4 / p, 1 + 24 / p, 1 + 200 / p] if shallow else [1 + 4 / p]
    # The defensive components bound the importance weights, and cost 5% to 26% of the proposals.
    floors = np.r_[
        np.tile(masses, len(widenings)) * (0.06 if shallow else 0.03), 0.02 + 0.06 * shallow
    ]
    shares = np.r_[masses * (0.6 if shallow else 0.9), 1.5 * floors]
    return Mixture(
        shares / shares.sum(),
        np.vstack([means] * (1 + len(widenings)) + [middle]),
        np.concatenate([factor * covariances for factor in (1, *widenings)] + [wide[None]]),
        np.r_[np.full(count, 6.0 + 4 * p), np.full(len(floors), 3.0 + p / 2)],
        np.r_[np.zeros(count), floors],
    )


def normalised(log_weights: Array) -> Array:
    """Return weights that add up to 1, from their logarithms up to a constant."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def efficiency(weights: Array) -> float:
    """Return the effective sample size of normalised weights, as a share of their number."""
    return float(1 / (weights @ weights) / len(weights))
