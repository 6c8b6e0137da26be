"""Hamiltonian Monte Carlo, for posteriors that no mixture fits. One pass moves every chain."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from mmd_scale.inference.metropolis import Independence
from mmd_scale.inference.proposal import Mixture
from mmd_scale.inference.target import Target
from mmd_scale.types import Array, Chains

_WARM_UP = 100  # chains start from the proposal, so near the posterior
# With a fitted metric, a trajectory of this length crosses the posterior. The most leaps bound
# its cost where the step must be tiny.
_LENGTH, _FEWEST_LEAPS, _MOST_LEAPS = 3.0, 6, 32
_DIVERGENCE = 1000.0  # the error in energy from which Stan, too, calls a trajectory divergent
_ACCEPTANCE = 0.8  # the chance of acceptance that tuning aims at; it is Stan's default too
# Steps vary from this multiple of the typical one to 1 more, so that no trajectory is periodic.
_SHORTEST_STEP = 0.3
# Tuning runs a chain for each dimension, within these limits, or the fewest where a pass is dear.
_FEWEST_CHAINS, _MOST_CHAINS = 6, 32
# The moves in each window of tuning, and the first of them whose positions set the metric.
_MOVES, _SETTLED = 60, 20
_OLD_METRIC = 20  # in an update, the last metric weighs as much as so many draws per dimension
_TIGHT = 0.4  # a low quantile of the chains' acceptance, so that the step suits tight places
_GAIN_POWER = 0.6  # Robbins and Monro's gains must fall by a power between 0.5 and 1
#: Positions, their log densities, and the gradients of those.
State = tuple[Array, Array, Array]


@dataclass(frozen=True)
class Hamiltonian:
    """A sampler that follows each trajectory with an independence step, to cross between modes.

    ``factor`` is the Cholesky factor of the metric, which is the inverse of the mass matrix and
    approximates the posterior's covariance. ``step`` is the typical leapfrog step in its units.
    """

    target: Target
    proposal: Mixture
    factor: Array
    step: float
    name = "Hamiltonian Monte Carlo"
    independent = False

    def run(self, rngs: Mapping[int, np.random.Generator], draws: int) -> Chains:
        """Return a chain of thetas for each generator, less the warm-up."""
        generators = list(rngs.values())
        state = self._start(generators)
        history = []
        for _ in range(_WARM_UP + draws):
            state, *diagnostics = self._move(state, generators)
            history.append((*state[:2], *diagnostics))
        z, *stats = (np.stack(a, axis=1) for a in zip(*history[_WARM_UP:], strict=True))
        names = "lp", "acceptance_rate", "diverging"
        return self.target.in_theta(Chains(z, dict(zip(names, stats, strict=True))))

    def _start(self, rngs: list[np.random.Generator]) -> State:
        """Return each chain's first state, from a short run of independence Metropolis."""
        z = Independence(self.target, self.proposal, 1.0).walk(rngs, 1).draws[:, 0]
        return (z, *self.target.gradient(z))

    @np.errstate(invalid="ignore", over="ignore")  # a trajectory may diverge
    def _move(self, state: State, rngs: list[np.random.Generator]) -> tuple[State, Array, Array]:
        """Return the next state, each trajectory's chance of acceptance, and if it diverged."""
        z, density, slope = state
        momentum = np.array([rng.standard_normal(z.shape[1]) for rng in rngs])
        uniforms = np.array([rng.random(3) for rng in rngs])
        step = self.step * (_SHORTEST_STEP + uniforms[:, :1])
        log_joint = density - 0.5 * (momentum**2).sum(axis=1)
        for _ in range(np.clip(round(_LENGTH / self.step), _FEWEST_LEAPS, _MOST_LEAPS)):
            momentum = momentum + step / 2 * (slope @ self.factor)
            z = np.clip(np.nan_to_num(z + step * (momentum @ self.factor.T)), -1e9, 1e9)
            losses, slope = self.target.loss_and_slope(z)
            momentum = momentum + step / 2 * (slope @ self.factor)
        density = self.target.log_prior(z) - self.target.calibration.alpha * losses
        gain = density - 0.5 * (momentum**2).sum(axis=1) - log_joint
        chance = np.nan_to_num(np.exp(np.minimum(gain, 0)))
        state = _select_state(uniforms[:, 1] < chance, (z, density, slope), state)

        proposed = np.concatenate([self.proposal.draw(1, rng) for rng in rngs])
        jump = (proposed, *self.target.gradient(proposed))
        new_log_weight, old_log_weight = (
            s[1] - self.proposal.log_density(s[0]) for s in (jump, state)
        )
        return (
            _select_state(new_log_weight > old_log_weight + np.log1p(-uniforms[:, 2]), jump, state),
            chance,
            ~(gain > -_DIVERGENCE),
        )


def _select_state(take: Array, new: State, old: State) -> State:
    """Return the new state for the chains where ``take`` is true, and the old one for the rest."""
    z, density, slope = (np.where(take, a.T, b.T).T for a, b in zip(new, old, strict=True))
    return z, density, slope


def adapt(target: Target, proposal: Mixture, rng: np.random.Generator) -> Hamiltonian:
    """Return a sampler whose step is tuned to the acceptance, and its metric to the draws.

    The step is tuned in each of three windows, and the metric between them.
    """
    p = proposal.means.shape[1]
    chains = np.clip(p, _FEWEST_CHAINS, _MOST_CHAINS) if target.loss.cheap else _FEWEST_CHAINS
    rngs = rng.spawn(chains)
    first_step = 0.5 * p**-0.25  # as the best step falls with the dimension, for a normal law
    sampler = Hamiltonian(target, proposal, proposal.factors[0], first_step)
    sampler, state, positions = _with_a_tuned_step(sampler, sampler._start(rngs), rngs)
    for _ in range(2):
        sampler, state, positions = _with_a_tuned_step(
            _with_metric(sampler, positions), state, rngs
        )
    return sampler


def _with_a_tuned_step(
    sampler: Hamiltonian, state: State, rngs: list[np.random.Generator]
) -> tuple[Hamiltonian, State, Array]:
    """Return the sampler after a window of tuning, its last state, and its later positions."""
    positions = []
    for i in range(_MOVES):
        state, chances, _ = sampler._move(state, rngs)
        gain = 3 / (3 + i) ** _GAIN_POWER
        step = sampler.step * np.exp((np.quantile(chances, _TIGHT) - _ACCEPTANCE) * gain)
        sampler = replace(sampler, step=min(step, 1.0))
        positions.append(state[0])
    return sampler, state, np.concatenate(positions[_SETTLED:])


def _with_metric(sampler: Hamiltonian, positions: Array) -> Hamiltonian:
    """Return the sampler with its metric moved towards the covariance of some positions."""
    count, p = positions.shape
    trust = count / (count + _OLD_METRIC * p)
    old_metric = sampler.factor @ sampler.factor.T
    metric = trust * np.cov(positions.T).reshape(p, p) + (1 - trust) * old_metric
    return replace(sampler, factor=np.linalg.cholesky(metric))
