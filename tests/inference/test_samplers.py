from dataclasses import replace

import numpy as np
import pytest
from known_targets import COVARIANCE, MEAN, FlatPrior, banana, quadratic, target
from reference import assert_mean
from scipy import stats

from mmd_scale.inference import hamiltonian, metropolis, variational
from mmd_scale.inference.proposal import covering


def rngs(count=4):
    return {chain: np.random.default_rng(chain) for chain in range(count)}


def adapted(kind, *arguments):
    (density, hessian), rng = target(*arguments), np.random.default_rng(0)
    normal = density.normal_near(density.centre, hessian)
    proposal = covering([normal], np.ones(1), 10 * rng.normal(size=(100, 2)))
    first = metropolis.adapt(density, proposal, rng, False)
    return first if kind == "metropolis" else hamiltonian.adapt(density, first.proposal, rng)


@pytest.mark.parametrize("kind", ["metropolis", "hamiltonian"])
def test_chains_have_a_bananas_moments(kind):
    x, y = np.moveaxis(adapted(kind, banana, [0, 0]).run(rngs(), 800).draws, -1, 0)
    for values, expected in [(x, 0), (x * x, 1), (y, 0.5), ((y - x * x / 2) ** 2, 1)]:
        assert_mean(values, expected)


@pytest.mark.parametrize("kind", ["metropolis", "hamiltonian"])
def test_chains_keep_to_a_bound(kind):
    sampler = adapted(kind, quadratic, MEAN, FlatPrior([1.5, -np.inf]))
    x = sampler.run(rngs(), 500).draws[..., 0]
    assert x.min() >= 1.5
    assert_mean(x, stats.truncnorm(0.5, np.inf, loc=1).mean())


def test_hamiltonian_chains_report_their_divergences():
    sampler = adapted("hamiltonian", quadratic, MEAN)
    assert not sampler.run(rngs(2), 50).stats["diverging"].any()
    # Leapfrog steps on a normal law are unstable from 2 standard deviations on.
    assert replace(sampler, step=20.0).run(rngs(2), 50).stats["diverging"].all()


@pytest.mark.parametrize("full_rank", [True, False])
def test_the_variational_fit_of_a_normal_law(full_rank):
    density, rng = target(quadratic, MEAN)[0], np.random.default_rng(0)
    q = variational.approximate(density, np.zeros(2), 3 * np.eye(2), full_rank, rng)
    expected = COVARIANCE if full_rank else np.diag(1 / np.diag(np.linalg.inv(COVARIANCE)))
    assert q.converged and q.mean == pytest.approx(MEAN, abs=5e-3)
    np.testing.assert_allclose(q.factor @ q.factor.T, expected, atol=1e-2)
