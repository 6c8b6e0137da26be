"""The Gaussian q that minimises alpha E_q L + KL(q || prior)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from mmd_scale.inference.target import Target
from mmd_scale.types import Array, Chains

# The search works in the units of the normal approximation, where a gradient is a distance from the
# optimum in standard deviations. It aims to come this near.
_AIM = 2e-3
_CONVERGED = 0.1  # and it has converged if it stops this near, which hardly changes an interval
_MOST_STEPS = 300  # of L-BFGS, where some tens are usual
_LOG_SCALES = -12, 12  # bounds on the log of each of q's deviations, so that no step overflows
_LEAST_PAIRS = 32  # of mirrored draws, to which each dimension adds two
# A draw's log density counts as no further than this under the mean's, so the cost stays finite.
_LOWEST_LOG_RATIO = -1e12


@dataclass(frozen=True)
class Variational:
    """A Gaussian q in z, with covariance ``factor @ factor.T``, and the trace of its objective."""

    target: Target
    mean: Array
    factor: Array
    trace: Array
    converged: bool
    name = "variational"
    independent = True

    def run(self, rngs: Mapping[int, np.random.Generator], draws: int) -> Chains:
        """Return independent draws of theta from q, as a chain for each generator."""
        noise = np.array([rng.standard_normal((draws, len(self.mean))) for rng in rngs.values()])
        return self.target.in_theta(Chains(self.mean + noise @ self.factor.T, {}))

    def log_weights(self, target: Target, size: int, rng: np.random.Generator) -> Array:
        """Return the log ratio of the posterior to q, up to a constant, at new draws from q.

        It takes one pass.
        """
        noise = rng.standard_normal((size, len(self.mean)))
        return target.log_density(self.mean + noise @ self.factor.T) + 0.5 * (noise**2).sum(axis=1)


def _balanced_noise(p: int, rng: np.random.Generator) -> Array:
    """Return normal draws that are mirrored and whitened, and so are exact for a quadratic loss."""
    noise = rng.standard_normal((_LEAST_PAIRS + 2 * p, p))
    noise = np.vstack([noise, -noise])
    return noise @ np.linalg.inv(np.linalg.cholesky(noise.T @ noise / len(noise))).T


def approximate(
    target: Target, mean: Array, covariance: Array, full_rank: bool, rng: np.random.Generator
) -> Variational:
    """Return the variational Gaussian, fitted by L-BFGS from a normal approximation.

    It works in that approximation's units. The reparameterised draws stay fixed, so that stopping
    is a test of the gradient. Unless it is ``full_rank``, the Gaussian has a diagonal covariance.
    """
    p = len(mean)
    noise = _balanced_noise(p, rng)
    unit = np.linalg.cholesky(covariance)
    shape = unit if full_rank else np.diag(np.diag(np.linalg.inv(covariance)) ** -0.5)
    # A mean-field q has no entries below the diagonal, and the offset -p selects none.
    below = np.tril_indices(p, -1 if full_rank else -p)
    log_density_at_mean = target.log_density(mean[None])[0]

    def unpack(packed: Array) -> tuple[Array, Array]:
        """Return q's mean and factor, from a shift, a log diagonal and the entries below it."""
        factor = np.diag(np.exp(packed[p : 2 * p]))
        factor[below] = packed[2 * p :]
        return mean + unit @ packed[:p], shape @ factor

    def cost(packed: Array) -> tuple[float, Array]:
        """Return minus the evidence lower bound, up to a constant, and its gradient."""
        centre, factor = unpack(packed)
        density, slope = target.gradient(centre + noise @ factor.T)
        by_factor = shape.T @ slope.T @ noise / len(noise)
        log_diagonal = packed[p : 2 * p]
        by_log_diagonal = np.diag(by_factor) * np.exp(log_diagonal) + 1
        log_ratios = np.maximum(density - log_density_at_mean, _LOWEST_LOG_RATIO)
        elbo = log_ratios.mean() + log_diagonal.sum()
        return -elbo, -np.r_[slope.mean(axis=0) @ unit, by_log_diagonal, by_factor[below]]

    start = np.zeros(2 * p + len(below[0]))
    trace = [cost(start)[0]]
    optimum = minimize(
        cost,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=[_LOG_SCALES if p <= i < 2 * p else (None, None) for i in range(len(start))],
        callback=lambda intermediate_result: trace.append(intermediate_result.fun),
        options={"gtol": _AIM, "ftol": 1e-10, "maxiter": _MOST_STEPS},
    )
    converged = bool(np.abs(optimum.jac).max() < _CONVERGED)
    return Variational(target, *unpack(optimum.x), np.array(trace), converged)
