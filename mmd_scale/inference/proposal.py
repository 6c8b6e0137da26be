"""A mixture of Student-t laws, fitted to a posterior by importance-weighted EM."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from mmd_scale.types import Array

_LEAST_SHARE = 1e-4  # of any component, so that it can grow again
_NEW_SHARE = 0.15  # of a new component: enough for the next batch of draws to judge it
# This share of the modes' mass is split equally among them, since their masses are approximations.
_EQUAL_SHARE = 0.2
# The probabilities at which a normal law has its mean, and one standard deviation to either side.
_ONE_DEVIATION = [0.16, 0.5, 0.84]
_LEAST_MASS_TO_MOVE = 1e-6  # of the weights, under which an EM step leaves a component in place


class _Cover(NamedTuple):
    """How a first proposal shares its mass.

    The modes' own components start with the ``adapting`` share. For each of the ``widenings``, a
    mode has a defensive one whose variance is 1 + widening / p times as large, since in many
    dimensions a slightly wider law already lies elsewhere. Each such set keeps a ``floor`` of the
    mass, and the prior's component a ``prior_floor``.
    """

    adapting: float
    widenings: tuple[float, ...]
    floor: float
    prior_floor: float


# The defensive components bound the importance weights, and cost 5% or 26% of the proposals.
_DEEP = _Cover(adapting=0.9, widenings=(4,), floor=0.03, prior_floor=0.02)
_SHALLOW = _Cover(adapting=0.6, widenings=(4, 24, 200), floor=0.06, prior_floor=0.08)


@dataclass(frozen=True)
class Mixture:
    """A mixture of multivariate Student-t laws, with ``freedom`` degrees of freedom each.

    ``covariances`` are the laws' scale matrices, which are smaller than their true covariances.
    Component j keeps about ``floors[j]`` of the mass or more, and stays put if that is positive.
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
        for j in np.flatnonzero((self.floors == 0) & (mass > _LEAST_MASS_TO_MOVE)):
            w = responsibilities[j] / mass[j]
            # With m = 1 / (w @ w) effective points, this is m / (m + p + 2) of the full step.
            step_share = 1 / (1 + (p + 2) * (w @ w))
            mean = w @ z
            means[j] += step_share * (mean - means[j])
            covariances[j] += step_share * (((z - mean).T * w) @ (z - mean) - covariances[j])
        return replace(self.reweighed(z, weights), means=means, covariances=covariances)

    def reweighed(self, z: Array, weights: Array) -> Mixture:
        """Return the mixture after an EM step for the shares alone."""
        shares = np.maximum(
            self._responsibilities(z, weights).sum(axis=1), np.maximum(self.floors, _LEAST_SHARE)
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
            np.r_[(1 - _NEW_SHARE) * self.shares, _NEW_SHARE],
            np.vstack([self.means, z[heaviest]]),
            np.concatenate([self.covariances, self.covariances[[owner]] / 2]),
            np.r_[self.freedom, self.freedom[0]],
            np.r_[self.floors, 0.0],
        )


def covering(
    normals: list[tuple[Array, Array]], masses: Array, prior_draws: Array, shallow: bool = False
) -> Mixture:
    """Return a first proposal that covers every mode and the prior.

    ``normals`` has each mode's mean and covariance, and ``masses`` its approximate posterior mass.
    Each mode has a component that adapts and a wider one that stays. A ``shallow`` posterior also
    has mass on the slopes between its modes and the plateau, so it gets still wider ones too.
    """
    means, covariances = (np.array(column) for column in zip(*normals, strict=True))
    count, p = means.shape
    low, middle, high = np.quantile(prior_draws, _ONE_DEVIATION, axis=0)
    prior_covariance = np.diag(np.maximum((high - low) / 2, 1e-9) ** 2)
    masses = (1 - _EQUAL_SHARE) * masses / masses.sum() + _EQUAL_SHARE / count
    cover = _SHALLOW if shallow else _DEEP
    widenings = [1 + each / p for each in cover.widenings]
    floors = np.r_[np.tile(masses, len(widenings)) * cover.floor, cover.prior_floor]
    shares = np.r_[masses * cover.adapting, 1.5 * floors]  # which start a little over their floors
    # A t law needs more degrees of freedom to be near a normal one, the more dimensions it has. The
    # defensive components get fewer, so that their tails are heavy.
    freedom = np.r_[np.full(count, 6.0 + 4 * p), np.full(len(floors), 3.0 + p / 2)]
    return Mixture(
        shares / shares.sum(),
        np.vstack([means] * (1 + len(widenings)) + [middle]),
        np.concatenate(
            [factor * covariances for factor in (1, *widenings)] + [prior_covariance[None]]
        ),
        freedom,
        np.r_[np.zeros(count), floors],
    )


def normalised(log_weights: Array) -> Array:
    """Return weights that add up to 1, from their logarithms up to a constant."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def efficiency(weights: Array) -> float:
    """Return the effective sample size of normalised weights, as a share of their number."""
    return float(1 / (weights @ weights) / len(weights))
