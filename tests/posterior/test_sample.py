"""Posteriors against quadrature. Every tolerance is a multiple of the Monte Carlo error."""

import numpy as np
import pandas as pd
import pytest
from reference import (
    assert_mean,
    assert_moments,
    asymptotic_errors,
    contaminated,
    grid_posterior,
    newcomb,
    vector,
)
from scipy import stats

import mmd_scale as ms
from mmd_scale.inference.diagnostics import mixing
from mmd_scale.posterior.methods import mcmc
from mmd_scale.posterior.sampling import Sampling
from mmd_scale.problems.settings import Settings

NEWCOMB = {
    "fixed": {"scale": 5},
    "bandwidth": 5,
    "alpha": 132,
    "prior": {"loc": stats.norm(25, 10)},
}


def test_newcomb_reference():
    tree = ms.sample(newcomb(), **NEWCOMB)
    assert tree.posterior["loc"].dims == ("chain", "draw")
    assert tree.posterior["loc"].shape == (4, 1000)
    assert_mean(tree.posterior["loc"], 27.4515)
    assert_mean((tree.posterior["loc"] - 27.4515) ** 2, 0.7253**2)
    assert tree.attrs["alpha"] == 132
    assert "calibration" not in tree


def test_arviz_reads_the_result():
    import arviz_stats

    table = arviz_stats.summary(ms.sample(contaminated(300, 0.1, d=2)))
    assert list(table.index) == ["loc[0]", "loc[1]", "scale"]


def test_a_law_with_a_whole_parameter_has_predictive_draws(rng):
    counts = rng.binomial(10, 0.3, 100)
    draws = ms.sample(counts, "binom", fixed={"n": 10}, predictive=True, draws=200)
    assert draws.posterior_predictive["y"].mean() == pytest.approx(counts.mean(), abs=0.1)


def test_the_predictive_draws_of_classes_have_the_response_s_name(rng):
    table = pd.DataFrame({"x": rng.normal(size=80), "paid": rng.choice(["no", "yes"], 80)})
    draws = ms.sample(table, "bernoulli", formula="paid ~ x", draws=200)
    assert draws.observed_data["paid"].values.tolist() == (table["paid"] == "yes").tolist()


@pytest.mark.parametrize("gradients", [False, True])
def test_two_parameters_with_bounded_priors(gradients, monkeypatch):
    monkeypatch.setattr(mcmc, "_POOR", 2.0 if gradients else 0.0)
    x, prior = contaminated(30, 0.1), {"loc": stats.uniform(0, 2), "scale": stats.gamma(2)}
    locs, scales = np.arange(0.005, 2, 0.01), np.arange(0.02, 12, 0.04)
    masses = grid_posterior(x, locs, scales, 1.5, 40, lambda _, s: prior["scale"].logpdf(s))
    tree = ms.sample(x, bandwidth=1.5, alpha=40, prior=prior, draws=400)
    assert ("Hamiltonian" in tree.attrs["sampler"]) == gradients
    assert_moments(tree.posterior["loc"], locs, masses.sum(axis=1))
    assert_moments(tree.posterior["scale"], scales, masses.sum(axis=0))


@pytest.mark.parametrize(("n", "epsilon", "alpha"), [(5, 0, 4), (40, 0.45, 30), (400, 0.49, 200)])
def test_plateaus_and_second_modes_get_their_mass(n, epsilon, alpha):
    x, law, locs = contaminated(n, epsilon, at=20), stats.norm(0, 30), np.arange(-150, 150, 0.02)
    masses = grid_posterior(x, locs, [1.0], 2**0.5, alpha, lambda m, _: law.logpdf(m))[:, 0]
    draws = ms.sample(x, fixed={"scale": 1}, alpha=alpha, prior={"loc": law}).posterior["loc"]
    for region in (lambda m: abs(m) < 3, lambda m: m > 17):
        assert 0.005 < masses[region(locs)].sum() < 0.995
        assert_mean(region(draws), masses[region(locs)].sum())


@pytest.mark.parametrize("alpha", [6, 60])
def test_a_hard_posterior_in_two_dimensions(alpha):
    x, prior = contaminated(40, 0.45, at=15), {"loc": stats.norm(0, 15), "scale": stats.lognorm(1)}
    locs, logs = np.arange(-70, 70, 0.125) + 0.0625, np.arange(-4.5, 5, 0.1) + 0.05
    masses = grid_posterior(
        x, locs, np.exp(logs), 1.5, alpha, lambda m, s: -((m / 15) ** 2 + np.log(s) ** 2) / 2
    )
    drawn = ms.sample(x, bandwidth=1.5, alpha=alpha, prior=prior).posterior
    assert_mean(drawn["loc"] > 10, masses[locs > 10].sum())
    assert_mean(abs(drawn["loc"]) < 3, masses[abs(locs) < 3].sum())
    assert_moments(np.log(drawn["scale"]), logs, masses.sum(axis=0))


@pytest.mark.parametrize("method", ["mcmc", "vi"])
def test_a_second_mode_is_never_passed_over_in_silence(method):
    x = contaminated(100, 0, at=30)
    with pytest.warns(ms.MMDWarning, match="minimum|modes"):
        tree = ms.sample(np.r_[x, x + 30], fixed={"scale": 1}, method=method)
    if method == "mcmc":
        assert 0.2 < (tree.posterior["loc"] > 15).mean() < 0.8


@pytest.mark.parametrize("method", ["mcmc", "vi", "bootstrap"])
@pytest.mark.parametrize("n", [2500, 50_000])
def test_every_parameter_has_its_sandwich_spread(method, n):
    x, options = contaminated(n, 0.1), {"estimate_contamination": True}
    found, tree = ms.fit(x, **options), ms.sample(x, method=method, draws=500, **options)
    for name, draws in tree.posterior.items():
        assert_mean(((draws - draws.mean()) / found.stderr[name]) ** 2, 1)
        assert abs(draws.mean() - found.params[name]) < 0.2 * found.stderr[name]
    if method != "bootstrap":
        assert np.linalg.det(tree["calibration/correction"].values) == pytest.approx(1)


@pytest.mark.parametrize("method", ["mcmc", "vi", "bootstrap"])
@pytest.mark.parametrize(
    ("model", "truth"), [("gamma", {"a": 3, "scale": 2}), ("poisson", {"mu": 4})]
)
def test_posteriors_are_centred_and_as_wide_as_the_estimators_error(method, model, truth):
    repeats, family, n = 20, getattr(stats, model), 2000
    errors = asymptotic_errors(family, truth, 4.0, n)
    offsets, widths = np.empty((2, repeats, len(truth)))
    for seed in range(repeats):
        x = family.rvs(**truth, size=n, random_state=seed)
        drawn = ms.sample(x, model, bandwidth=4, method=method, chains=1, draws=200, seed=seed)
        draws = np.array([drawn.posterior[name][0] for name in truth])
        offsets[seed] = (draws.mean(axis=1) - list(truth.values())) / errors
        widths[seed] = draws.std(axis=1, ddof=1) / errors
    assert (abs(offsets.mean(axis=0)) < 3.5 / repeats**0.5).all()
    allowed = 3.5 * widths.std(axis=0, ddof=1) / repeats**0.5
    assert (abs(widths.mean(axis=0) - 1) < allowed).all() and (allowed < 0.1).all()


@pytest.mark.parametrize(("factor", "offset"), [(1e-9, 0), (1e9, 0), (1, 1.7e9)])
def test_units_change_no_draw(factor, offset):
    x = (contaminated(200, 0.1) + offset) - offset
    plain, moved = (ms.sample(data).posterior["loc"] for data in (x, x * factor + offset))
    assert (moved.values - offset) / factor == pytest.approx(plain.values, abs=1e-4)


@pytest.mark.parametrize("method", ["mcmc", "vi", "bootstrap"])
def test_a_chain_depends_on_the_seed_and_its_number_alone(method):
    def chains(seed, numbers):
        posterior = Sampling(method=method).posterior(newcomb(), Settings(seed=seed))
        return posterior.run(numbers, 50).draws

    assert chains(0, [0, 1, 2])[2] == pytest.approx(chains(0, [2])[0], abs=1e-10)
    assert not np.allclose(chains(0, [2]), chains(1, [2]))


def test_variational_fit_minimises_the_talks_objective():
    from reference import normal_loss
    from scipy import optimize

    nodes, weights = np.polynomial.hermite_e.hermegauss(30)

    def objective(v):
        locs = v[0] + np.exp(v[1]) * nodes
        each = [132 * normal_loss(newcomb(), m, 5, 5).mean() + (m - 25) ** 2 / 200 for m in locs]
        return weights @ each / weights.sum() - v[1]

    mean, log_sd = optimize.minimize(objective, [27, 0]).x
    tree = ms.sample(newcomb(), method="vi", **NEWCOMB)
    assert_mean(tree.posterior["loc"], mean)
    assert_mean((tree.posterior["loc"] - mean) ** 2, np.exp(2 * log_sd))
    assert (np.diff(tree["variational/objective"]) <= 0).all()


def test_mean_field_warns_of_the_correlation_that_it_misses():
    x = stats.gamma(9).rvs(500, random_state=0)
    with pytest.warns(ms.MMDWarning, match="Pareto k"):
        narrow = ms.sample(x, "gamma", method="vi", approximation="mean-field")
    assert (
        narrow.posterior["a"].std() < 0.5 * ms.sample(x, "gamma", method="vi").posterior["a"].std()
    )


def test_variational_minibatches_take_few_passes():
    x = contaminated(100_000, 0.1, d=5)
    tree, found = ms.sample(x, method="vi"), ms.fit(x)
    assert tree.attrs["passes"] <= found.passes + 1
    assert_mean(((tree.posterior["scale"] - found.params["scale"]) / found.stderr["scale"]) ** 2, 1)


def test_bootstrap_against_direct_minimisation():
    from reference import normal_loss

    x, locs = newcomb(), np.arange(23, 32, 0.005)
    losses = np.array([normal_loss(x, loc, 5, 5) for loc in locs])
    direct = locs[(losses @ np.random.default_rng(1).dirichlet(np.ones(66), 4000).T).argmin(axis=0)]
    drawn = ms.sample(x, fixed={"scale": 5}, bandwidth=5, method="bootstrap").posterior["loc"]
    assert stats.ks_2samp(direct, drawn.values.ravel()).pvalue > 1e-4


@pytest.mark.parametrize("summary", [None, False])
def test_bootstrap_ignores_the_chunks(summary, client):
    import dask.array as da

    x, options = contaminated(70_000, 0.1), {"method": "bootstrap", "draws": 10, "summary": summary}
    a, b = (ms.sample(da.from_array(x, chunks=size), **options) for size in (9000, 31_000))
    assert a.posterior["loc"].values == pytest.approx(b.posterior["loc"].values, abs=1e-9)
    assert a.attrs["passes"] <= 10


def test_forty_percent_contamination_is_estimated():
    found = ms.fit(contaminated(200_000, 0.4), estimate_contamination=True)
    assert found.params["scale"] == pytest.approx(1, abs=0.02)
    assert found.params["contamination"] == pytest.approx(0.4, abs=0.01)
    assert "unexplained" not in repr(found)


@pytest.mark.parametrize("method", ["mcmc", "bootstrap"])
def test_contamination_at_its_bound(method):
    x = np.random.default_rng(0).uniform(size=1000)  # lighter tails than the model's
    found = ms.fit(x, estimate_contamination=True)
    assert found.params["contamination"] == 0
    assert found.converged
    assert vector(found.params)[:2] == pytest.approx(vector(ms.fit(x).params), abs=1e-6)
    share = ms.sample(x, estimate_contamination=True, method=method).posterior["contamination"]
    assert 0 <= share.min() <= share.max() < 0.05


def test_outlier_scores():
    import dask.array as da

    x = np.r_[contaminated(300, 0.1, at=4), np.nan]
    found = ms.fit(x, nan_policy="omit")
    loc, s2, g2 = found.params["loc"], found.params["scale"] ** 2, found.bandwidth**2
    ratio = np.sqrt((g2 + 4 * s2) / (g2 + 2 * s2)) * np.exp(-((x - loc) ** 2) / (g2 + 2 * s2))
    lazy = found.outlier_scores(da.from_array(x, chunks=70))
    assert isinstance(lazy, da.Array)
    for scores in (found.outlier_scores(x), lazy.compute()):
        np.testing.assert_allclose(scores, 1 - np.minimum(ratio, 1), atol=1e-12)


def test_poor_mixing_is_detected_and_warned_of(monkeypatch):
    good = np.random.default_rng(0).normal(size=(4, 500, 1))
    assert not mixing(good).poor
    assert mixing(good + np.arange(4)[:, None, None]).poor
    assert mixing(np.repeat(good[:, ::20], 20, axis=1)).poor
    monkeypatch.setattr("mmd_scale.posterior.draws.mixing", lambda _: mixing(good.cumsum(axis=1)))
    with pytest.warns(ms.MMDWarning, match="R-hat"):
        ms.sample(newcomb(), draws=20)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"alpha": -1}, "alpha must be positive"),
        ({"alpha": "n"}, "alpha must be a number"),
        ({"method": "nuts"}, "unknown method"),
        ({"chains": 0}, "chains must be at least 1"),
        ({"draws": 10**12}, "limit"),
        ({"prior": {"mu": stats.norm()}}, "prior names 'mu'"),
        ({"prior": {"loc": stats.norm}}, "frozen"),
        ({"prior": {"scale": stats.uniform(-2, 1)}}, "no mass"),
        ({"method": "bootstrap", "alpha": 3}, "neither prior nor alpha"),
        ({"method": "vi", "model": "binom"}, "n is an integer"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        ms.sample(newcomb(), **options)
