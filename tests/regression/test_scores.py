"""Regression with the kernel on normal scores, against integrals and maximum likelihood."""

import json
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from reference import vector
from scipy import optimize, special, stats

import mmd_scale as ms
from mmd_scale.regression import basis

SHARE = {"estimate_contamination": True}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def errors_off(fit, truth):
    return np.abs(vector(fit.params) - truth) / vector(fit.stderr)


def closeness(z, width):
    return np.sqrt((width**2 + 4) / (width**2 + 2)) * np.exp(-(z**2) / (width**2 + 2))


@pytest.mark.parametrize(("low", "high"), [(-30, -2), (-1, 0.5), (0.3, 0.31), (3, 30), (9, 9.5)])
@pytest.mark.parametrize("width", [2**0.5, 4.5])
def test_the_basis_over_an_interval_equals_quadrature(low, high, width):
    def means(low, high):
        return basis.over_intervals(np.array([low]), np.array([high]), width, 8)

    z, weights = np.polynomial.legendre.leggauss(400)
    z = low + (high - low) * (z + 1) / 2
    weights = weights * stats.norm.pdf(z) / (weights @ stats.norm.pdf(z))
    expected = (closeness(z, width) * z ** np.arange(9)[:, None]) @ weights
    found = means(float(low), float(high))
    assert found.values.ravel() == pytest.approx(expected, rel=1e-7, abs=1e-11)
    slope = (means(low, high + 1e-5).values - means(low, high - 1e-5).values) / 2e-5
    assert found.by_high == pytest.approx(slope, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("width", [2**0.5, 2.6])
def test_a_law_is_the_minimum_of_the_dense_loss_under_its_own_frozen_map(rng, width):
    y = np.r_[rng.gamma(3, 2, 400), rng.uniform(20, 60, 40)]
    fit = ms.fit(y, "gamma", metric="scores", bandwidth=width, serial=False, **SHARE)
    frozen = stats.gamma(fit.params["a"], scale=fit.params["scale"])
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    weights, tails = weights / weights.sum(), special.ndtr(-np.abs(nodes))

    def scores(at):
        return np.sign(at - frozen.median()) * -special.ndtri(
            np.minimum(frozen.cdf(at), frozen.sf(at))
        )

    def loss(values):
        law = stats.gamma(values[0], scale=values[1])
        own = scores(np.where(nodes < 0, law.ppf(tails), law.isf(tails)))
        a, g = (np.exp(-(((at[:, None] - own) / width) ** 2)) @ weights for at in (own, scores(y)))
        return (1 - values[2]) ** 2 * (weights @ a) - 2 * (1 - values[2]) * g.mean()

    best = optimize.minimize(loss, [3, 2, 0.1], method="Nelder-Mead", tol=1e-8).x
    found = fit.to_frame().drop("loc")
    assert ((found["estimate"] - best).abs() < 0.01 * found["stderr"]).all()


def test_a_logistic_regression_is_that_of_the_likelihood(rng):
    x = np.c_[np.ones(800), rng.normal(size=(800, 2))]
    y = 1.0 * (rng.logistic(x @ [-1, 1, 0.5]) > 0)
    best = optimize.root(lambda b: x.T @ (y - special.expit(x @ b)), np.zeros(3)).x
    assert vector(ms.fit(y, "bernoulli", covariates=x[:, 1:]).params) == pytest.approx(
        best, abs=1e-5
    )


LAWS = {
    "normal": (lambda eta: stats.norm(eta, 0.5), [0.5]),
    "gamma": (lambda eta: stats.gamma(4, scale=np.exp(eta) / 4), [4]),
    "poisson": (lambda eta: stats.poisson(np.exp(eta)), []),
    "nbinom": (lambda eta: stats.nbinom(4, 4 / (4 + np.exp(eta))), [0.25]),
    "weibull_min": (lambda eta: stats.weibull_min(1.5, scale=np.exp(eta)), [1.5]),
    "fisk": (lambda eta: stats.fisk(4, scale=np.exp(eta)), [4]),
    "invgauss": (lambda eta: stats.invgauss(0.5, scale=np.exp(eta)), [0.5]),
    "genpareto": (lambda eta: stats.genpareto(0.1, scale=np.exp(eta)), [0.1]),
    "genextreme": (lambda eta: stats.genextreme(-0.1, eta, 0.5), [0.5, -0.1]),
    "gumbel_r": (lambda eta: stats.gumbel_r(eta, 0.5), [0.5]),
    "skewnorm": (lambda eta: stats.skewnorm(4, eta, 0.5), [0.5, 4]),
    "logistic": (lambda eta: stats.logistic(eta, 0.5), [0.5]),
}


@pytest.mark.parametrize("bad", ["codes", "covariates"])
@pytest.mark.parametrize("family", LAWS)
def test_any_family_resists_a_quarter_of_bad_rows_unwarned(rng, family, bad):
    x, (law, others) = rng.normal(size=1200), LAWS[family]
    y = law(3 + 1.2 * x).rvs(random_state=rng).astype(float)
    clean = ms.fit(y[300:], family, covariates=x[300:])
    (y if bad == "codes" else x)[:300] = -999
    fit = ms.fit(y, family, covariates=x, serial=False, **SHARE)
    assert errors_off(fit, [3, 1.2, *others, 0.25]).max() < 4
    assert fit.stderr["coef"][0] < 1.25 * clean.stderr["coef"][0]
    assert (fit.distances(y, x)[:300] > fit.distance_cutoff)[y[:300] != 0].all()


def test_rows_in_a_wrong_unit_cost_nothing_where_means_span_decades(rng):
    x, bad = rng.normal(size=2000), np.arange(2000) % 12 == 0
    y = rng.gamma(5, np.exp(3 + 1.8 * x) / 5) * np.where(bad, 1000, 1)
    fit, best = ms.fit(y, "gamma", covariates=x), (5 * x[~bad].var() * (~bad).sum()) ** -0.5
    assert abs(fit.params["coef"][0] - 1.8) < 4 * best and fit.stderr["coef"][0] < 1.15 * best
    assert (fit.metric, fit.rung) == ("scores", 4)
    assert fit.bandwidth == pytest.approx(4.5 * np.exp(3) / 5**0.5, rel=0.5)


def test_counts_of_unequal_exposures_have_about_the_likelihoods_error(rng):
    x, size = rng.normal(size=2000), rng.normal(3, 2.5, 2000)
    mean = np.exp(size + 0.2 * x)
    best = np.sum(mean * (x - np.average(x, weights=mean)) ** 2) ** -0.5
    fit = ms.fit(rng.poisson(mean), "poisson", covariates=x, offset=size)
    assert abs(fit.params["coef"][0] - 0.2) < 4 * best and fit.stderr["coef"][0] < 1.5 * best


def test_the_dispersion_of_rare_events_is_that_of_the_likelihood(rng):
    x = rng.normal(size=68_000)
    y = rng.poisson(rng.gamma(2, np.exp(-2.6 + 0.2 * x) / 2))

    def cost(v):
        return -stats.nbinom.logpmf(y, 1 / v[2], 1 / (1 + v[2] * np.exp(v[0] + v[1] * x))).mean()

    best = optimize.minimize(cost, [-2.6, 0.2, 0.5], tol=1e-7).x
    fit = ms.fit(y, "nbinom", covariates=x)
    assert errors_off(fit, best).max() < 1 and fit.stderr["dispersion"] < 0.13


@pytest.mark.parametrize("distance", [5, 10])
def test_a_cloud_of_leverage_points_is_resisted(distance):
    for rng in map(np.random.default_rng, range(8)):
        x = rng.normal(size=(1000, 3))
        y = rng.normal(x @ [2, -1, 0.5])
        x[:250], y[:250] = rng.normal([distance, 0, 0], 0.5, (250, 3)), rng.normal(-1.5, 1, 250)
        fit = ms.fit(y, covariates=x, serial=False, **SHARE)
        assert errors_off(fit, [0, 2, -1, 0.5, 1, 0.25]).max() < 4


def test_outliers_that_only_all_the_rows_show_lower_the_rung(rng):
    x = rng.normal(size=400_000)
    y = rng.normal(x) + 6 * (rng.random(len(x)) < 0.001)
    fit = ms.fit(y, covariates=x, tails="trim")
    assert fit.rung < 3 and errors_off(fit, [0, 1, 1]).max() < 4


@pytest.mark.parametrize("kind", ["unequal noise", "skewed covariate", "small level"])
def test_intervals_cover_where_the_model_is_only_roughly_right(rng, kind):
    count, n = 400, 200
    x = (
        rng.lognormal(size=(count, n))
        if kind == "skewed covariate"
        else rng.normal(size=(count, n))
    )
    x = 1.0 * (np.arange(n) < 12) + 0 * x if kind == "small level" else x
    y = rng.normal(x, np.exp(0.3 * x) if kind == "unequal noise" else 1)
    table = pd.DataFrame({"x": x.ravel(), "y": y.ravel(), "key": np.repeat(range(count), n)})
    with warnings.catch_warnings(action="ignore"):
        found = ms.fit_groups(table, by="key", formula="y ~ x")
    covered = ((found["coef_lower"] < 1) & (found["coef_upper"] > 1)).mean()
    assert abs(covered - 0.95) < 3.5 * (0.95 * 0.05 / count) ** 0.5


@pytest.mark.parametrize("noisy", ["a", "d"])
@pytest.mark.parametrize("levels", [4, 40])
def test_a_noisy_level_is_named_and_gets_a_wide_interval(rng, noisy, levels):
    names = [*"abcd", *(f"z{k}" for k in range(levels - 4))]
    sizes = [40 if name == noisy else 200 for name in names]
    rows = pd.DataFrame({"g": rng.permutation(np.repeat(names, sizes))})
    rows["y"] = rng.normal(0, np.where(rows["g"] == noisy, 5, 1))
    with pytest.warns(ms.MMDWarning, match="baseline" if noisy == "a" else r"level 'g\[T.d"):
        fit = ms.fit(rows, formula="y ~ g", tails="trim")
    assert fit.stderr["coef"][2] > 0.7 * 5 / 40**0.5
    if levels == 4:
        cured = ms.fit(rows, formula=["y ~ g", "scale ~ g"])
        assert not cured.notes and cured.stderr["coef"][2] == pytest.approx(5 / 40**0.5, rel=0.35)


def test_a_region_that_is_left_out_is_named(rng):
    x = rng.uniform(0, 10, 1500)
    y = rng.normal(x, np.where(x > 8, 5, 1))
    with pytest.warns(ms.MMDWarning) as caught:
        ms.fit(pd.DataFrame({"x": x, "y": y}), formula="y ~ x", tails="trim")
    assert any("rows with 'x' from" in str(each.message) for each in caught)


def test_intervals_that_hold_too_few_rows_are_warned_of(rng):
    x = rng.normal(size=3000)
    with pytest.warns(ms.MMDWarning) as caught:
        ms.fit(x + rng.standard_t(1, 3000), covariates=x, tails="trim")
    assert "long-tails" in [each.message.code for each in caught]


def test_counts_warn_of_spread_and_of_zeros_but_not_of_outliers(rng):
    x = rng.normal(size=2000)
    mean = np.exp(1.5 + 0.3 * x)
    with pytest.warns(ms.MMDWarning, match="overdispersed|zeros="):
        fit = ms.fit(rng.poisson(rng.gamma(3, mean / 3)), "poisson", covariates=x, tails="trim")
    assert "overdispersed" in fit.note_codes
    with pytest.warns(ms.MMDWarning) as caught:
        ms.fit(rng.poisson(mean) * (rng.random(2000) > 0.2), "poisson", covariates=x, tails="trim")
    assert "zeros='inflated'" in str(caught[0].message)
    y = rng.poisson(mean) + 15 * (rng.random(2000) < 0.15)
    assert ms.fit(y, "poisson", covariates=x, **SHARE).converged


def test_a_year_and_its_square_need_no_warning(rng):
    table = pd.DataFrame({"year": rng.integers(1990, 2021, 600)})
    table["y"] = rng.normal(0.01 * (table["year"] - 2005) ** 2)
    fit = ms.fit(table, formula="y ~ year + I(year**2)")
    assert abs(fit.params["coef"][1] - 0.01) < 4 * fit.stderr["coef"][1] < 0.004


def test_far_rows_are_ranked_and_impossible_ones_counted(rng):
    x = rng.normal(size=50_000)
    y = rng.gamma(4, np.exp(x) / 4)
    y[[5, 6, 7]], y[[40_000, 41_000]] = np.exp(x[5:8]) * [30, 1e3, 1e6], -1
    fit = ms.fit(y, "gamma", covariates=x)
    assert "not positive" in fit.notes[0] and ": 2 in all" in fit.notes[0]
    distances = fit.distances(y, x)
    assert fit.distance_cutoff < distances[5] < distances[6] < distances[7] < distances[40_000]
    law = stats.gamma(a := fit.params["a"], scale=fit.predict(x) / a)
    assert fit.residuals(y, x)[8:1000] == pytest.approx(special.ndtri(law.cdf(y))[8:1000])


def test_a_fit_that_diverges_has_no_errors(rng):
    x = rng.normal(size=300)
    with warnings.catch_warnings(action="ignore"):
        fit = ms.fit(rng.normal(x), covariates=x, fixed={"scale": 1e-4}, tails="trim")
    assert not fit.converged and np.isinf(fit.stderr["coef"]).all() and "unknown" in repr(fit)


def test_chunks_and_saving_change_nothing(rng):
    table = pd.DataFrame({"x": rng.normal(size=40_000), "w": rng.uniform(1, 2, 40_000)})
    table["y"] = rng.poisson(np.exp(table["x"])) + 99 * (rng.random(40_000) < 0.1)
    options = {"formula": "y ~ x", "weights": "w", **SHARE}
    fit, lazy = (ms.fit(rows, "poisson", **options) for rows in (table, dd.from_pandas(table, 7)))
    assert vector(lazy.params) == pytest.approx(vector(fit.params), rel=1e-7)
    again = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict())))
    assert repr(again) == repr(fit)
    assert again.outlier_scores(table[:50]) == pytest.approx(fit.outlier_scores(table[:50]))
    pd.testing.assert_frame_equal(again.sensitivity(table), fit.sensitivity(table))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "scores", "kernel": "laplace"}, "takes the gaussian kernel"),
        ({"metric": "scores", "bandwidth": "median"}, "a width in normal scores"),
        ({"metric": "mahalanobis"}, "is for the mvnormal model"),
        (
            {"link": "log", "bandwidth": 1.0},
            "link needs the metric.*with bandwidth",
        ),
        ({"metric": "euclid"}, "unknown metric"),
    ],
)
def test_metrics_that_cannot_serve_are_refused(rng, options, message):
    with pytest.raises(ValueError, match=message):
        ms.fit(rng.normal(size=50), covariates=rng.normal(size=50), **options)
