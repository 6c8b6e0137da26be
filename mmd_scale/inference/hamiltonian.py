"""Hamiltonian Monte Carlo, for posteriors that no mixture fits. One pass moves every chain."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mmd_scale.inference.metropolis import Independence
from mmd_scale.inference.proposal import Mixture
from mmd_scale.inference.target import Target
from mmd_scale.types import Array, Chains

_WARM_UP = 100  # chains start from the proposal, so near the posterior
_LENGTH = 3.0  # of a trajectory, in the posterior's standard deviations, which about crosses it
_FEWEST_LEAPS = 6  # leapfrog steps to a trajectory, however long they are
_MOST_LEAPS = 32  # which bounds a trajectory's cost where the step must be tiny
_DIVERGENCE = 1000.0  # the error in energy from which Stan, too, calls a trajectory divergent
_ACCEPTANCE = 0.8  # the chance of acceptance that tuning aims at; it is Stan's default too
# Steps vary from this multiple of the typical one to 1 more, so that no trajectory is periodic.
_SHORTEST_STEP = 0.3
# Tuning runs a chain for each dimension, within these limits, or the fewest where a pass is dear.
_FEWEST_CHAINS, _MOST_CHAINS = 6, 32
_WINDOW_MOVES = 60  # the moves in each window of tuning
_UNSETTLED_MOVES = 20  # the first this many are left out of the metric, as the step is settling
_OLD_METRIC = 20  # in an update, the last metric weighs as much as this many draws per dimension
# Tuning looks at this low quantile of the chains' acceptance, so that the step suits narrow places.
_ACCEPTANCE_QUANTILE = 0.4
_GAIN_POWER = 0.6  # Robbins and Monro's gains must fall by a power between 0.5 and 1


class State(NamedTuple):
    """Each chain's position ``z``, its log ``density``, and the ``slope`` of that in z."""

    z: Array
    density: Array
    slope: Array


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
            state, chances, diverged = self._move(state, generators)
            history.append((state.z, state.density, chances, diverged))
        z, *stats = (np.stack(each, axis=1) for each in zip(*history[_WARM_UP:], strict=True))
        names = "lp", "acceptance_rate", "diverging"
        return self.target.in_theta(Chains(z, dict(zip(names, stats, strict=True))))

    def _start(self, rngs: list[np.random.Generator]) -> State:
        """Return each chain's first state, from a short run of independence Metropolis."""
        z = Independence(self.target, self.proposal, 1.0).walk(rngs, 1).draws[:, 0]
        return State(z, *self.target.gradient(z))

    @np.errstate(invalid="ignore", over="ignore")  # a trajectory may diverge
    def _move(self, state: State, rngs: list[np.random.Generator]) -> tuple[State, Array, Array]:
        """Return the next state, each trajectory's chance of acceptance, and if it diverged."""
        z, density, slope = state
        momentum = np.array([rng.standard_normal(z.shape[1]) for rng in rngs])
        for_step, for_trajectory, for_jump = np.array([rng.random(3) for rng in rngs]).T
        step = self.step * (_SHORTEST_STEP + for_step[:, None])
        log_joint = density - 0.5 * (momentum**2).sum(axis=1)
        for _ in range(np.clip(round(_LENGTH / self.step), _FEWEST_LEAPS, _MOST_LEAPS)):
            momentum = momentum + step / 2 * (slope @ self.factor)
            z = np.clip(np.nan_to_num(z + step * (momentum @ self.factor.T)), -1e9, 1e9)
            losses, slope = self.target.loss_and_slope(z)
            momentum = momentum + step / 2 * (slope @ self.factor)
        density = self.target.log_prior(z) - self.target.calibration.alpha * losses
        log_ratio = density - 0.5 * (momentum**2).sum(axis=1) - log_joint
        chance = np.nan_to_num(np.exp(np.minimum(log_ratio, 0)))
        state = _select_state(for_trajectory < chance, State(z, density, slope), state)
        diverged = ~(log_ratio > -_DIVERGENCE)
        return self._after_a_jump(state, rngs, for_jump), chance, diverged

    def _after_a_jump(
        self, state: State, rngs: list[np.random.Generator], uniforms: Array
    ) -> State:
        """Return the state after an independence Metropolis step, which ``uniforms`` decide."""
        proposed = np.concatenate([self.proposal.draw(1, rng) for rng in rngs])
        jump = State(proposed, *self.target.gradient(proposed))
        new_log_weight, old_log_weight = (
            each.density - self.proposal.log_density(each.z) for each in (jump, state)
        )
        return _select_state(new_log_weight > old_log_weight + np.log1p(-uniforms), jump, state)


def _select_state(take: Array, new: State, old: State) -> State:
    """Return the new state for the chains where ``take`` is true, and the old one for the rest."""
    return State(*(np.where(take, a.T, b.T).T for a, b in zip(new, old, strict=True)))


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
    for i in range(_WINDOW_MOVES):
        state, chances, _ = sampler._move(state, rngs)
        gain = 3 / (3 + i) ** _GAIN_POWER
        acceptance = np.quantile(chances, _ACCEPTANCE_QUANTILE)
        step = sampler.step * np.exp((acceptance - _ACCEPTANCE) * gain)
        sampler = replace(sampler, step=min(step, 1.0))
        positions.append(state.z)
    return sampler, state, np.concatenate(positions[_UNSETTLED_MOVES:])


def _with_metric(sampler: Hamiltonian, positions: Array) -> Hamiltonian:
    """Return the sampler with its metric moved towards the covariance of some positions."""
    count, p = positions.shape
    new_share = count / (count + _OLD_METRIC * p)
    old_metric = sampler.factor @ sampler.factor.T
    metric = new_share * np.cov(positions.T).reshape(p, p) + (1 - new_share) * old_metric
    return replace(sampler, factor=np.linalg.cholesky(metric))
