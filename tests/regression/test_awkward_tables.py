"""Codes under curved terms, levels that say nothing, and powers of a calendar year."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import mmd_scale as ms


@pytest.fixture
def table(rng):
    rows = pd.DataFrame({"x": rng.normal(size=300), "year": rng.integers(1990, 2021, 300)})
    return rows.assign(g=np.repeat(list("abcd"), [150, 90, 45, 15]), age=rng.uniform(20, 70, 300))


@pytest.mark.parametrize("code", [999, -9999])
@pytest.mark.parametrize("terms", ["age + I(age**2) + I(age**3)", "bs(age, df=5)", "poly(age, 4)"])
def test_a_code_under_a_curved_term_leaves_the_curve_of_the_other_rows(table, rng, terms, code):
    table["y"] = rng.normal(np.sin(table["age"] / 10), 0.3)
    good = table[10:].copy()
    table.loc[:9, "age"] = code
    spoilt, clean = (ms.fit(rows, formula=f"y ~ {terms}") for rows in (table, good))
    np.testing.assert_allclose(spoilt.predict(good), clean.predict(good), atol=0.005)
    assert spoilt.contamination == pytest.approx(10 / 300)


@pytest.mark.parametrize("family", ["lognorm", "weibull_min"])
def test_a_level_that_is_wholly_censored_has_no_significant_effect(table, rng, family):
    table["time"], table["seen"] = rng.lognormal(table["x"]), table["g"] != "d"
    whole, part = (
        ms.fit(rows, family, formula="time ~ g + x", event="seen").to_frame()
        for rows in (table, table[table["seen"]])
    )
    assert whole["p_value"]["coef[g[T.d]]"] > 0.5
    np.testing.assert_allclose(whole["stderr"][part.index], part["stderr"], rtol=0.05)


def test_a_level_of_impossible_counts_is_left_out_and_is_no_separation(table, rng):
    table["y"] = np.where(table["g"] == "d", -9999, rng.poisson(3, 300))
    with pytest.warns(ms.MMDWarning):
        whole = ms.fit(table, "poisson", formula="y ~ g + x").to_frame()
    part = ms.fit(table[table["y"] >= 0], "poisson", formula="y ~ g + x").to_frame()
    assert whole["stderr"]["coef[g[T.d]]"] == np.inf
    columns = ["estimate", "stderr"]
    np.testing.assert_allclose(whole.loc[part.index, columns], part[columns], atol=0.002)


@pytest.mark.parametrize("scattered", [45, 30])
def test_a_level_of_scattered_responses_has_an_interval_that_holds_their_median(
    table, rng, scattered
):
    table["y"] = rng.normal(table["x"])
    clean = ms.fit(table, formula="y ~ g + x").to_frame()
    table.loc[240 : 239 + scattered, "y"] = rng.uniform(1e3, 1e5, scattered)
    with pytest.warns(ms.MMDWarning, match="leaves out"):
        spoilt = ms.fit(table, formula="y ~ g + x").to_frame()
    level = spoilt.loc["coef[g[T.c]]"]
    assert abs(level["estimate"] - table["y"][240:285].median()) < 2 * level["stderr"]
    assert spoilt["stderr"]["coef[x]"] == pytest.approx(clean["stderr"]["coef[x]"], rel=0.2)


def test_columns_that_differ_only_in_bad_rows_leave_the_others_their_errors(table, rng):
    bad = table.index < 10
    table["z"] = table["x"] + bad * rng.normal(size=300)
    table["y"] = np.where(bad, 9999, rng.normal(table["x"]))
    with pytest.warns(ms.MMDWarning, match="flat"):
        fit = ms.fit(table, formula="y ~ x + z")
    good = ms.fit(table[~bad], formula="y ~ x")
    assert np.isinf(fit.stderr["coef"]).all()
    for name in ("intercept", "scale"):
        assert fit.stderr[name] == pytest.approx(good.stderr[name], rel=0.02)


@pytest.mark.parametrize(
    ("family", "link", "unit"), [("normal", "log", 1e-7), ("gamma", "identity", 1e7)]
)
def test_a_fit_with_another_link_is_the_same_in_any_unit(table, rng, family, link, unit):
    y = rng.normal(10 + table["x"], 0.5)
    y[:30] *= 3
    plain, rescaled = (
        ms.fit(y * each, family, covariates=table[["x"]], link=link) for each in (1, unit)
    )
    assert rescaled.contamination == pytest.approx(0.1)
    means = (fit.predict(table[["x"]], interval="mean") for fit in (plain, rescaled))
    np.testing.assert_allclose(unit * next(means), next(means), rtol=1e-4)


def test_a_cubic_in_calendar_years_has_the_averages_of_a_centred_one(table, rng):
    table["t"] = table["year"] - 2005
    table["y"] = rng.normal(table["x"] + table["t"] / 10 + (table["t"] / 10) ** 3)
    fits = {v: ms.fit(table, formula=f"y ~ x + {v} + I({v}**2) + I({v}**3)") for v in ("year", "t")}
    raw, centred = (fit.average_effects(table, name).iloc[0] for name, fit in fits.items())
    assert raw["estimate"] == pytest.approx(centred["estimate"], abs=0.1 * centred["stderr"])
    assert raw["stderr"] == pytest.approx(centred["stderr"], rel=0.25)
    raw, centred = (fit.predict(table[:5], interval="mean") for fit in fits.values())
    np.testing.assert_allclose(raw, centred, atol=0.005)


def test_a_share_of_zeros_that_is_zero_leaves_the_averages_their_errors(table, rng):
    table["y"] = rng.binomial(8, special.expit(-1 + 0.3 * table["x"]))
    plain, inflated = (
        ms.fit(table, "poisson", formula="y ~ x", zeros=zeros).average_effects(table, "x")
        for zeros in (None, "inflated")
    )
    assert inflated["stderr"].iloc[0] == pytest.approx(plain["stderr"].iloc[0], rel=0.1)


@pytest.mark.parametrize("options", [{}, {"model": "poisson", "zeros": "inflated"}])
def test_codes_in_a_minority_of_a_level_leave_it_its_error(table, rng, options):
    table["y"] = rng.poisson(np.exp(2 + 0.1 * table["x"])) * (rng.random(300) < 0.8)
    clean = ms.fit(table[:-6], formula="y ~ x + g", **options)
    table.loc[294:, "y"] = 999
    spoilt = ms.fit(table, formula="y ~ x + g", **options)
    np.testing.assert_allclose(spoilt.stderr["coef"], clean.stderr["coef"], rtol=0.1)


def test_a_t_regression_of_normal_noise_converges(rng):
    x = rng.normal(size=300)
    fit = ms.fit(x + rng.uniform(-1, 1, 300), "t", covariates=x)
    assert fit.converged and "at-zero" in fit.note_codes


def test_the_regressor_predicts_the_mean_of_amounts_with_their_zeros(table, rng):
    y = rng.gamma(2.0 * rng.poisson(0.5 * np.exp(0.3 * table["x"])), 100)
    predicted = ms.MMDRegressor("tweedie").fit(table[["x"]], y).predict(table[["x"]])
    assert predicted.mean() == pytest.approx(y.mean(), rel=0.05)


def test_new_small_amounts_are_forecast_in_their_own_unit(table, rng):
    table["y"] = rng.poisson(np.exp(3 + 0.2 * table["x"])) / 1e4
    ends = ms.fit(table, "poisson", formula="y ~ x").predict(table, interval="response")
    assert table["y"].between(ends["lower"], ends["upper"]).mean() > 0.9
    assert (ends["upper"] < 3 * ends["estimate"]).all()
    draws = ms.sample(table, "poisson", formula="y ~ x", draws=50)
    assert float(ms.posterior_predictive(draws, table).std()) < 2 * table["y"].std()
