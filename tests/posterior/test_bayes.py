"""The default posterior of few rows, against exact Bayes by closed forms and by grids."""

import numpy as np
import pandas as pd
import pytest
from reference import assert_mean
from scipy import special, stats

import mmd_scale as ms

WEAK = {"intercept": stats.norm(0, 2.5), "coef": stats.norm(0, 2.5)}
LEVELS = (0.025, 0.5, 0.975)


def assert_quantiles(draws, quantiles):
    for level, quantile in zip(LEVELS, quantiles, strict=True):
        assert_mean(draws.values.reshape(draws.shape[:2]) < quantile, level)


def grid_quantiles(grid, masses):
    return np.interp(LEVELS, (masses.cumsum() - masses / 2) / masses.sum(), grid)


def slope_quantiles(log_likelihood, x):
    """Those of a line's slope under the weak prior."""
    intercepts, slopes = np.linspace(-10, 10, 301), np.linspace(-14, 14, 561)
    etas = intercepts[:, None, None] + slopes[:, None] * x
    logs = log_likelihood(etas).sum(axis=2) - (intercepts[:, None] ** 2 + slopes**2) / 12.5
    return grid_quantiles(slopes, np.exp(logs - logs.max()).sum(axis=0))


@pytest.mark.parametrize("far", [[], [500.0]])
def test_eight_normal_rows_get_students_law(rng, far):
    y = rng.normal(10, 2, 8)
    flat = {"loc": stats.uniform(-100, 200), "scale": stats.loguniform(1e-3, 1e3)}
    draws = ms.sample(np.r_[y, far], prior=flat)
    assert draws.attrs["contamination"] == pytest.approx(len(far) / 9)
    assert_quantiles(draws.posterior["loc"], stats.t(7, y.mean(), stats.sem(y)).ppf(LEVELS))
    assert_quantiles(draws.posterior["scale"], np.sqrt(8 * y.var() / stats.chi2(7).isf(LEVELS)))


def test_large_counts_are_all_kept(rng):
    y = rng.geometric(1e-8, 300)
    draws = ms.sample(y, "geom", prior={"p": stats.loguniform(1e-10, 1e-6)})
    assert draws.attrs["contamination"] == 0
    assert_quantiles(draws.posterior["p"], stats.beta(300, y.sum() - 299).ppf(LEVELS))


def test_rows_next_to_zero_are_all_kept(rng):
    y = rng.permutation(stats.gamma(0.1).ppf((np.arange(300) + 0.5) / 300))
    draws = ms.sample(y, "gamma", fixed={"scale": 1}, prior={"a": stats.uniform(0, 1)})
    assert draws.attrs["contamination"] == 0
    shapes = np.linspace(0.05, 0.2, 600)
    masses = special.softmax(stats.gamma.logpdf(y, shapes[:, None]).sum(axis=1))
    assert_quantiles(draws.posterior["a"], grid_quantiles(shapes, masses))


@pytest.mark.filterwarnings("ignore:.*outside the support", "ignore:.*exact zeros")
def test_zeros_are_kept_if_rounding_gives_them_and_not_if_they_are_a_heap(rng):
    y = rng.permutation(stats.expon(scale=3).ppf((np.arange(100) + 0.5) / 100))
    rounded = ms.sample(y.round(), "expon", prior={"scale": stats.loguniform(0.01, 100)})
    assert rounded.attrs["contamination"] == 0
    exact = stats.invgamma(100, scale=y.round().sum())
    assert float(rounded.posterior["scale"].mean()) == pytest.approx(exact.mean(), rel=0.02)
    heaped = ms.sample(rng.permutation(np.r_[y, np.zeros(25)]), "expon")
    assert heaped.attrs["contamination"] == pytest.approx(0.2, abs=0.02)


def test_a_share_of_far_rows_has_a_beta_law(rng):
    draws = ms.sample(np.r_[rng.normal(size=27), 90, 99, -70], estimate_contamination=True)
    assert_quantiles(draws.posterior["contamination"], stats.beta(4, 28).ppf(LEVELS))


def test_a_share_of_wrong_labels_follows_its_prior(rng):
    x = rng.normal(size=200)
    chances = special.expit(4 * x)
    y = 1 * (rng.random(200) < 0.1 + 0.8 * chances)
    law = stats.beta(20, 60)
    options = {"fixed": {"intercept": 0, "coef": [4]}, "prior": {"contamination": law}}
    draws = ms.sample(y, "bernoulli", covariates=x, estimate_contamination=True, **options)
    shares = np.linspace(0.001, 0.499, 500)
    seen = shares[:, None] + (1 - 2 * shares[:, None]) * chances
    masses = special.softmax(stats.bernoulli.logpmf(y, seen).sum(axis=1) + law.logpdf(shares))
    assert_quantiles(draws.posterior["contamination"], grid_quantiles(shares, masses))


def test_separation_needs_only_a_prior():
    x = np.linspace(-2, 2, 20)
    table = pd.DataFrame({"x": x, "y": 1 * (x > 0)})
    draws = ms.sample(table, "bernoulli", formula="y ~ x", prior=WEAK)
    exact = slope_quantiles(lambda etas: special.log_expit(np.sign(x) * etas), x)
    assert_quantiles(draws.posterior["coef"], exact)
    assert ms.posterior_predictive(draws, pd.DataFrame({"x": [2.0]})).mean() > 0.95
    with pytest.raises(ValueError, match="separation"):
        ms.sample(table, "bernoulli", formula="y ~ x")
    with pytest.raises(ValueError, match=r"separation.*give each a law"):
        ms.sample(table, "bernoulli", formula="y ~ x", prior={"intercept": stats.norm()})


def test_separation_beside_random_effects_says_why_a_prior_does_not_help():
    x = np.linspace(-2, 2, 40)
    table = pd.DataFrame({"x": x, "y": 1 * (x > 0), "g": np.arange(40) % 5})
    with pytest.raises(ValueError, match=r"separation.*prior does not help.*random effects"):
        ms.sample(table, "bernoulli", formula="y ~ x + (1 | g)", prior=WEAK)


@pytest.mark.parametrize("events", [0, 1])
@pytest.mark.parametrize("far", [0, 2])
def test_a_level_with_hardly_any_events(events, far):
    y = np.array([3, 1, 4, 2, 2, 5, 3, 0, 2, 3] + [0] * 9 + [events])
    table = pd.DataFrame({"g": ["a"] * (10 + far) + ["b"] * 10, "y": np.r_[[999] * far, y]})
    draws = ms.sample(table, "poisson", formula="y ~ g", prior=WEAK)
    exact = slope_quantiles(lambda etas: y * etas - np.exp(etas), np.repeat([0, 1], 10))
    assert_quantiles(draws.posterior["coef"], exact)


def test_no_successes():
    draws = ms.sample(np.zeros(20), "bernoulli", prior={"p": stats.beta(1, 1)})
    assert_quantiles(draws.posterior["p"], stats.beta(1, 21).ppf(LEVELS))


def test_the_scale_grows_when_the_prior_holds_the_slope_back(rng):
    x = rng.normal(size=100)
    y = 2 * x + rng.normal(size=100)
    prior = {"coef": stats.norm(0, 0.1), "scale": stats.halfnorm(0, 5)}
    draws = ms.sample(y, covariates=x, fixed={"intercept": 0}, prior=prior)
    scales = np.linspace(1, 4, 200)
    logs = [
        stats.multivariate_normal.logpdf(y, cov=0.01 * np.outer(x, x) + s**2 * np.eye(100))
        for s in scales
    ]
    masses = special.softmax(logs + prior["scale"].logpdf(scales))
    assert_quantiles(draws.posterior["scale"], grid_quantiles(scales, masses))


def test_more_covariates_than_rows(rng):
    x = rng.normal(size=(10, 15))
    y = 3 * x[:, 0] + rng.normal(size=10)
    prior, fixed = {"coef": stats.norm(0, 1)}, {"intercept": 0, "scale": 1}
    draws = ms.sample(y, covariates=x, prior=prior, fixed=fixed)
    covariance = np.linalg.inv(x.T @ x + np.eye(15))
    exact = stats.norm((covariance @ x.T @ y)[0], covariance[0, 0] ** 0.5)
    assert_quantiles(draws.posterior["coef"][..., 0], exact.ppf(LEVELS))


@pytest.mark.parametrize("case", ["clusters", "overdispersed", "long tails"])
@pytest.mark.parametrize("n", [3000, 40_000])
def test_many_rows_of_a_wrong_model_get_the_fits_centre_and_errors(rng, case, n):
    x, firm = rng.normal(size=n), np.arange(n) // 20
    y, options = {
        "clusters": (x + rng.normal(size=n) + rng.normal(size=n)[firm], {"clusters": firm}),
        "overdispersed": (rng.poisson(rng.gamma(1, np.exp(1 + 0.3 * x))), {"model": "poisson"}),
        "long tails": (x + rng.standard_t(3, n), {}),
    }[case]
    fit, draws = ms.fit(y, covariates=x, **options), ms.sample(y, covariates=x, **options)
    for name, error in fit.stderr.items():
        assert abs(draws.posterior[name].values.mean() - fit.params[name]) < 0.2 * error
        assert draws.posterior[name].values.std() == pytest.approx(error, rel=0.1)


@pytest.mark.parametrize("family", ["weibull_min", "laplace"])
def test_alpha_is_the_mmd_posterior_for_any_family(rng, family):
    """One parameter is free, and its density is found from sums over each row's quantiles."""
    x, scaled = rng.uniform(-1, 1, 15), family == "weibull_min"
    noise = (stats.weibull_min(2) if scaled else stats.laplace()).ppf((np.arange(400) + 0.5) / 400)

    def responses(slope, noise):
        return np.exp(slope * x)[:, None] * noise if scaled else (slope * x)[:, None] + noise

    def loss(slope):
        points = responses(slope, noise)
        own = np.exp(-((points[:, ::4, None] - points[:, None, 2::4]) ** 2)).mean()
        return own - 2 * np.exp(-((points - y[:, None]) ** 2)).mean()

    y = responses(0.5, rng.choice(noise, (15, 1)))[:, 0]
    fixed = {"intercept": 0, "c": 2} if scaled else {"intercept": 0, "scale": 1}
    options = {"fixed": fixed, "bandwidth": 1, "prior": {"coef": stats.norm(0, 1)}, "draws": 300}
    draws = ms.sample(y, family, covariates=x, alpha=30, **options)
    slopes = np.linspace(-4, 4, 161)
    masses = special.softmax([-30 * loss(slope) - slope**2 / 2 for slope in slopes])
    assert_quantiles(draws.posterior["coef"], grid_quantiles(slopes, masses))


def test_effects_and_variances_are_drawn_with_the_coefficients(rng):
    """Given a balanced table's variances, its mean and each level's are normal."""
    shop = np.repeat(list("abcdef"), 200)
    table = pd.DataFrame({"shop": shop, "y": np.repeat(rng.normal(size=6), 200)})
    table["y"] += rng.normal(size=1200)
    posterior = ms.sample(table, formula="y ~ 1 + (1 | shop)").posterior
    total = posterior["sd"].sel(variance_component="shop", drop=True) ** 2 + 1 / 200
    gaps = (posterior["intercept"] - table.y.mean()) ** 2 / (total / 6)
    assert_mean(gaps, 1)
    assert_mean(gaps.where(total > total.median(), 1), 1)
    level = posterior["intercept"] + posterior["effect_shop"].sel(shop="c")
    assert level.mean() == pytest.approx(table.y[shop == "c"].mean(), abs=0.02)
    assert level.std() == pytest.approx(200**-0.5, rel=0.1)


def test_a_new_level_with_a_slope_of_the_year_is_as_wide_as_the_fit_says(rng):
    g, x = np.arange(400) % 20, rng.normal(size=400)
    y = rng.normal(x * rng.normal(1, 0.5, 20)[g] + rng.normal(size=20)[g])
    table = pd.DataFrame({"g": g, "year": 2000 + x, "y": y})
    formula, new = "y ~ year + (year | g)", pd.DataFrame({"g": [99], "year": [2000.0]})
    draws = ms.sample(table, formula=formula, chains=1, draws=400)
    spread = float(ms.posterior_predictive(draws, new, unseen="nan").std())
    ends = ms.fit(table, formula=formula).predict(new, interval="response", unseen="nan").iloc[0]
    # 400 draws give a deviation to 3.5%.
    assert spread == pytest.approx((ends["upper"] - ends["lower"]) / (2 * 1.96), rel=0.14)


@pytest.mark.filterwarnings("ignore:.*variance")
@pytest.mark.parametrize(("term", "origin"), [("(x | g)", 0), ("(x | g)", 4e6)])
def test_the_effects_of_a_singular_fit_predict_with_the_rows_noise(term, origin):
    rng = np.random.default_rng(0)
    x = rng.normal(size=160)
    table = pd.DataFrame({"g": np.arange(160) % 20, "x": origin + x, "y": rng.normal(x)})
    draws = ms.sample(table, formula=f"y ~ x + {term}", chains=1, draws=200)
    spreads = draws.posterior_predictive["y"].std(("chain", "draw"))
    assert float(spreads.mean()) == pytest.approx((table.y - x).std(), rel=0.1)


def test_a_term_without_variance_has_no_effects_beside_one_that_has(rng):
    g, x = np.arange(160) % 20, np.repeat(np.linspace(-1, 1, 8), 20)
    noise = np.tile(rng.normal(size=(8, 1)), 20).ravel() + rng.normal(0, 0.1, 20)[g] * x
    table = pd.DataFrame({"g": g, "x": x, "y": x + rng.normal(size=20)[g] + noise})
    effects = (
        ms.fit(table, formula="y ~ x + (x || g)", serial=False).effects("g").estimate.unstack()
    )
    assert effects["intercept"].all() and not effects["x"].any()


def test_the_priors_groups(rng):
    x = rng.normal(size=30)
    prior = WEAK | {"scale": stats.expon()}
    options = {"prior": prior, "prior_predictive": True, "log_prior": True}
    draws = ms.sample(5 + x + rng.normal(size=30), covariates=x + 3, **options)
    assert_quantiles(draws.prior["intercept"], prior["intercept"].ppf(LEVELS))
    variances = 2.5**2 * (1 + (x + 3) ** 2) + 2
    assert_mean(draws.prior_predictive["y"][..., 0] ** 2 / variances[0], 1)
    for name, law in prior.items():
        expected = law.logpdf(draws.posterior[name].values).reshape(4, -1)
        np.testing.assert_allclose(draws.log_prior[name], expected)


def test_bad_rows_do_not_decide_loo(rng):
    from arviz_stats import loo

    table = pd.DataFrame(rng.normal(size=(100, 2)), columns=["x", "noise"])
    table["y"] = (3 * table.x + rng.normal(size=100)).mask(table.index < 5, 200)
    right, noise = (
        loo(ms.sample(table, formula=f"y ~ {name}", log_likelihood=True)).elpd
        for name in ("x", "noise")
    )
    assert right - noise == pytest.approx(95 * np.log(10) / 2, rel=0.3)


@pytest.mark.parametrize("rows", [30, 200])
def test_far_rows_do_not_take_the_largest_good_row_with_them(rows):
    good = stats.norm.ppf((np.arange(rows) + 0.5) / rows)
    spoilt = np.r_[good, np.full(rows // 10, 1000.0)]
    draws = ms.sample(spoilt, fixed={"scale": 1})
    assert draws.attrs["contamination"] == pytest.approx(1 / 11)
