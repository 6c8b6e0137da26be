"""Joint priors as densities of theta, against a Jacobian by differences and known means."""

import numpy as np
import pytest
from reference import assert_mean
from scipy import stats

from mmd_scale.models.parameters import Boxed, Covariance, Rounded, Simplex, Space
from mmd_scale.models.priors import Prior

UNITS, SCALE = np.array([2.0, 30.0]), np.array([[3.0, 10.0], [10.0, 900.0]])
CASES = {
    "dirichlet": (Simplex("p", (3,), lower=0.0), stats.dirichlet([2.0, 5.0, 3.0]), np.s_[:2]),
    "invwishart": (
        Covariance("p", (2, 2), lower=0.0, unit=np.outer(UNITS, UNITS), spread=np.array([0.5, 2])),
        stats.invwishart(9, SCALE),
        np.tril_indices(2),
    ),
}


def test_a_prior_for_one_entry_is_in_the_users_units():
    placing = {"origin": np.array([100.0, 7.0]), "spread": np.array([3.0, 0.2])}
    space = Space([Boxed("b", (2,), ends=(-np.inf, np.inf), **placing)])
    law = stats.norm(6, 0.5)
    prior = Prior(space, {"b[1]": law}, np.zeros(2), ["b[0]", "b[1]"])
    thetas = np.c_[np.zeros(5), np.arange(5)]
    expected = law.logpdf(space.to_user(thetas)["b"][:, 1])
    np.testing.assert_allclose(prior.log_density(thetas), expected)
    assert space.values_at(prior.middle)["b"][1] == pytest.approx(6, abs=0.15)


def test_a_prior_that_reaches_beyond_many_bounds_is_truncated():
    space = Space([Boxed("b", (10,), ends=(0.0, np.inf))])
    prior = Prior(space, {"b": stats.norm(0, 10)}, np.ones(10))
    assert stats.kstest(prior.draws.ravel(), stats.halfnorm(0, 10).cdf).pvalue > 0.01


def test_a_simulators_whole_number_takes_a_discrete_prior():
    space, law = Space([Rounded("k", (), -0.5, 3.5)]), stats.binom(3, 0.3)
    thetas = np.linspace(-12, 12, 4001)[:, None]
    densities = np.exp(Prior(space, {"k": law}, np.zeros(1)).log_density(thetas))
    masses = np.bincount(space.to_user(thetas)["k"].astype(int), densities)
    np.testing.assert_allclose(masses / masses.sum(), law.pmf(range(4)), rtol=0.02)


@pytest.mark.parametrize(("parameter", "law", "entries"), CASES.values(), ids=CASES)
def test_density_and_draws(parameter, law, entries):
    space, rng = Space([parameter]), np.random.default_rng(0)
    prior = Prior(space, {"p": law}, np.zeros(space.size))

    def value(theta):
        return space.values_at(theta)["p"]

    def expected(theta):
        steps = 1e-6 * np.eye(space.size)
        jacobian = [(value(theta + h) - value(theta - h))[entries] / 2e-6 for h in steps]
        return law.logpdf(value(theta)) + np.linalg.slogdet(jacobian)[1]

    thetas = 0.5 * rng.normal(size=(20, space.size))
    assert np.ptp(prior.log_density(thetas) - list(map(expected, thetas))) < 1e-6
    drawn = space.to_user(prior.draw(4000, rng))["p"].reshape(4, 1000, -1)
    for k, mean in enumerate(np.ravel(law.mean())):
        assert_mean(drawn[..., k], mean)
