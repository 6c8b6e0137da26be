"""A posterior that is ready to be drawn from: any chain, anywhere, from its number alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from mmd_scale.api.bootstrap import Bootstrap
from mmd_scale.api.estimation import Estimate
from mmd_scale.api.search import canonical
from mmd_scale.inference import hamiltonian, metropolis, variational
from mmd_scale.inference.calibration import Calibration
from mmd_scale.inference.diagnostics import pareto_k
from mmd_scale.inference.newton import measure
from mmd_scale.inference.proposal import covering, normalised
from mmd_scale.inference.target import Target
from mmd_scale.models.priors import Prior
from mmd_scale.types import Array, Chains

METHODS = ("mcmc", "vi", "bootstrap")
APPROXIMATIONS = ("full-rank", "mean-field")
_POOR = 0.08  # the efficiency under which no thinning makes up for the proposal


class Sampler(Protocol):
    @property
    def name(self) -> str: ...
    def run(self, rngs: list[np.random.Generator], draws: int) -> Chains: ...


@dataclass(frozen=True)
class Posterior:
    found: Estimate
    method: str
    sampler: Sampler | Bootstrap
    target: Target | None
    seed: int
    doubts: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    def run(self, chains: Sequence[int], draws: int) -> Chains:
        """Thetas, with the model's numerical error added as noise."""
        rngs = [np.random.default_rng([self.seed, 0xC4, chain]) for chain in chains]
        if isinstance(self.sampler, Bootstrap):
            z, stats = self.sampler.run(chains, draws)
        else:
            z, stats = self.sampler.run(rngs, draws)
        thetas = z.reshape(-1, z.shape[2])
        if self.target:
            thetas = self.target.theta(thetas)[0]
        local, error = self.found.local, self.found.error
        if local.in_errors(np.sqrt(np.diag(error))) > 0.02:
            values, axes = np.linalg.eigh(error)
            noise = np.concatenate([rng.standard_normal((draws, len(error))) for rng in rngs])
            thetas = thetas + noise @ (axes * np.sqrt(np.abs(values))).T
            if self.target:
                thetas = np.clip(thetas, self.target.prior.lower, self.target.prior.upper)
            elif self.found.problem.contaminated:
                thetas[:, -1] = np.clip(thetas[:, -1], 0, 1)
        return Chains(canonical(self.found.problem, thetas).reshape(z.shape), stats)

    def by_gradients(self) -> Posterior | None:
        """The same posterior under Hamiltonian chains, where those are the untried way."""
        if (
            not isinstance(self.sampler, metropolis.Independence)
            or not self.found.local.movable.all()
        ):
            return None
        rng = np.random.default_rng([self.seed, 0x4A])
        sampler = hamiltonian.adapt(self.sampler.target, self.sampler.proposal, rng)
        return replace(self, sampler=sampler)


def prepare(
    found: Estimate,
    method: str,
    seed: int,
    laws: dict[str, Any] | None = None,
    alpha: float | None = None,
    approximation: str = "full-rank",
) -> Posterior:
    """Calibrate, and adapt a sampler."""
    doubts = found.doubts if alpha is None else []
    if method == "bootstrap":
        return Posterior(found, method, Bootstrap.of(found, seed), None, seed, doubts)
    calibration = Calibration(alpha) if alpha else _calibration(found, doubts)
    prior = Prior(found.problem.space, laws or {}, found.theta)
    objective, hessian = found.problem.objective(), found.local.at.hessian
    target = Target.around(objective, prior, calibration, found.theta, hessian)
    rng = np.random.default_rng([seed, 0xAD])
    normals, masses = _modes(found, target, prior)
    if method == "vi":
        return _variational(found, target, normals, masses, approximation, seed, doubts)
    # A model that spreads out without end has a loss of 0, and a posterior may reach that far.
    shallow = -calibration.alpha * found.local.at.value < 30 and found.steps is None
    proposal = covering(normals, masses, target.z(prior.draws), shallow)
    sampler = metropolis.adapt(target, proposal, rng, shallow)
    posterior = Posterior(found, method, sampler, target, seed, doubts)
    return (posterior.by_gradients() if sampler.efficiency < _POOR else None) or posterior


def _calibration(found: Estimate, doubts: list[str]) -> Calibration:
    if found.calibration is None:
        doubts.append(
            "alpha cannot be calibrated, as the rows' gradients or the loss's curvature are "
            "singular. It is set to n, so the intervals have no known coverage"
        )
        return Calibration(float(found.local.n))
    if len(found.close_rivals(found.calibration.alpha).values):
        doubts.append(
            "the loss has another minimum that fits almost as well. alpha is calibrated at the "
            "best one only, and no parameter is corrected on its own"
        )
        return Calibration(found.calibration.alpha)
    return found.calibration


def _modes(found: Estimate, target: Target, prior: Prior) -> tuple[list[Any], Array]:
    """A normal law at each minimum that may matter, and its rough share of the posterior."""
    alpha, local = target.calibration.alpha, found.local
    modes = [(found.theta, 0.0, local.at.hessian)]
    rivals = found.rivals if not prior.plain else found.close_rivals(alpha)
    if found.steps is not None:
        order = np.argsort(found.steps.values)[:60]
        # The loss is a staircase in an integer coordinate, and a step's variance is 1/12.
        hessian = local.at.hessian * np.outer(local.movable, local.movable)
        hessian += np.diag(~local.movable * 12 / alpha)
        modes = [(found.steps.thetas[i], found.steps.values[i], hessian) for i in order]
    elif target.calibration.correction is None:
        small = found.problem.small_objective()
        for theta, value in zip(rivals.thetas[:6], rivals.values, strict=False):
            modes.append((theta, value, measure(small, theta, local.movable).at.hessian))
    normals = [target.normal_near(theta, hessian) for theta, _, hessian in modes]
    means, covariances = (np.array(each) for each in zip(*normals, strict=True))
    logs = target.log_prior(means) + np.linalg.slogdet(covariances)[1] / 2
    logs = np.maximum(logs, -1e300) - alpha * np.array([value for _, value, _ in modes])
    return normals, normalised(logs)


def _variational(
    found: Estimate,
    target: Target,
    normals: list[Any],
    masses: Array,
    approximation: str,
    seed: int,
    doubts: list[str],
) -> Posterior:
    rng, local, quick = np.random.default_rng([seed, 0x71]), found.local, target
    narrow = target.calibration.alpha > 1e3 and not local.loose.any()
    if not target.loss.cheap and narrow and masses.argmax() == 0:
        batch = found.problem.small_objective()
        own = measure(batch, local.at.theta, local.movable, local).at
        quick = replace(target, loss=variational.Minibatch(batch, own, local.at, local.n))
    mean, covariance = normals[masses.argmax()]
    q = variational.approximate(quick, mean, covariance, approximation == "full-rank", rng)
    k, poor = pareto_k(q.log_weights(target, 500, rng))
    if not q.converged:
        doubts.append("the variational optimiser did not converge: use method='mcmc'")
    if poor:
        doubts.append(f"the variational fit is poor (Pareto k is {k:.2f}): use method='mcmc'")
    if masses.max() < 0.99:
        doubts.append("the posterior has several modes, and q covers one: use method='mcmc'")
    elif not poor and _plateau_share(quick, q) > 0.01:
        doubts.append("q misses the posterior's mass far from its mode: use method='mcmc'")
    facts = {"pareto_k": k, "approximation": approximation}
    return Posterior(found, "vi", q, target, seed, doubts, facts)


def _plateau_share(target: Target, q: variational.Variational) -> float:
    """The posterior's mass beyond q's reach, by importance sampling from a cover of both."""
    assert isinstance(target.prior, Prior)
    if isinstance(target.loss, variational.Minibatch):
        return 0.0
    cover = covering([(q.mean, q.factor @ q.factor.T)], np.ones(1), target.z(target.prior.draws))
    cover = replace(cover, shares=np.array([0.3, 0.2, 0.5]))
    z = cover.draw(160, np.random.default_rng(0))
    weights = normalised(target.log_density(z) - cover.log_density(z))
    distance = np.linalg.norm(np.linalg.solve(q.factor, (z - q.mean).T), axis=0)
    return float(weights[distance > 6 + np.sqrt(len(q.mean))].sum())
