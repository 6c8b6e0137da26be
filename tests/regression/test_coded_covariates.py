"""A code in any kind of covariate, or in an offset, leaves the usual fit of the other rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special

import mmd_scale as ms

FAMILIES = {
    "normal": sm.families.Gaussian(),
    "bernoulli": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}
COVARIATES = {
    "indicator": lambda rng, n: 1.0 * (rng.random(n) < 0.4),
    "mostly zero": lambda rng, n: (rng.random(n) < 0.3) * rng.gamma(2, 5, n),
    "rare count": lambda rng, n: 1.0 * rng.poisson(0.4, n),
    "logarithm": lambda rng, n: rng.normal(2, 0.6, n),
    "age": lambda rng, n: rng.normal(45, 10, n),
}


def simulated(rng, family, covariate, n):
    x = COVARIATES[covariate](rng, n)
    effect = 0.5 * (x - x.mean()) / x.std()
    responses = {
        "normal": rng.normal(effect),
        "bernoulli": 1.0 * (rng.random(n) < special.expit(2 * effect)),
        "poisson": rng.poisson(np.exp(0.7 + effect)),
        "gamma": rng.gamma(3, np.exp(effect)),
    }
    return pd.DataFrame({"x": x, "y": responses[family]})


def assert_usual_slope(fit, good, family, **options):
    usual = sm.GLM(good["y"], sm.add_constant(good["x"]), FAMILIES[family], **options).fit()
    assert fit.params["coef"] == pytest.approx([usual.params["x"]], abs=0.5 * usual.bse["x"])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("covariate", "code"),
    [("indicator", 99), ("mostly zero", -999), ("rare count", 99), ("logarithm", np.log(9999))],
)
def test_a_code_in_a_covariate_is_left_out(rng, family, covariate, code):
    table = simulated(rng, family, covariate, 200)
    table.loc[:9, "x"] = code
    assert_usual_slope(ms.fit(table, family, formula="y ~ x"), table[10:], family)


def test_an_age_of_zero_is_left_out_of_a_logistic_regression(rng):
    table = simulated(rng, "bernoulli", "age", 2000)
    table.loc[:99, "x"] = 0
    assert_usual_slope(ms.fit(table, "bernoulli", formula="y ~ x"), table[100:], "bernoulli")


def test_a_code_in_an_offset_is_left_out(rng):
    table = pd.DataFrame({"x": rng.normal(size=2000), "years": rng.uniform(0.2, 1, 2000)})
    table["y"] = rng.poisson(table["years"] * np.exp(0.5 * table["x"] - 2.5))
    table.loc[:99, "years"] = 999
    fit = ms.fit(table, "poisson", formula="y ~ x + offset(log(years))")
    assert_usual_slope(fit, table[100:], "poisson", exposure=table["years"][100:])
    assert fit.apart(table)[:100].all()


def test_a_saved_fit_knows_the_codes_of_a_tied_covariate(rng, tmp_path):
    table = simulated(rng, "normal", "mostly zero", 400)
    table.loc[:19, "x"] = -999
    ms.fit(table, formula="y ~ x").save(tmp_path / "fit.json")
    assert ms.open_fit(tmp_path / "fit.json").apart(table)[:20].all()


def test_a_long_tail_beside_zeros_is_kept(rng):
    x = (rng.random(400) < 0.25) * rng.lognormal(0, 1.5, 400)
    table = pd.DataFrame({"x": x, "y": 1.0 * (rng.random(400) < special.expit(0.1 * x - 0.3))})
    assert_usual_slope(ms.fit(table, "bernoulli", formula="y ~ x"), table, "bernoulli")


@pytest.mark.parametrize("code", [999, 9999])
@pytest.mark.parametrize("chance", [0.15, 0.5])
def test_a_code_among_the_trials_is_left_out(rng, code, chance):
    table = pd.DataFrame({"x": rng.normal(size=50), "trials": rng.integers(5, 30, 50)})
    table["y"] = rng.binomial(
        table["trials"], special.expit(special.logit(chance) + table["x"] / 2)
    )
    good = table[4:].copy()
    table.loc[:3, "trials"] = code
    fit = ms.fit(table, "binom", formula="y ~ x", trials="trials")
    outcomes = np.c_[good["y"], good["trials"] - good["y"]]
    usual = sm.GLM(outcomes, sm.add_constant(good["x"]), sm.families.Binomial()).fit()
    assert fit.params["intercept"] == pytest.approx(usual.params["const"], abs=0.01)


def test_a_smooth_keeps_a_few_good_rows_beyond_a_gap(rng):
    table = pd.DataFrame({"x": np.r_[rng.uniform(20, 50, 20), rng.uniform(1, 3, 380)]})
    table["y"] = rng.normal(2.5 * np.log1p(table["x"]))
    assert ms.fit(table, formula="y ~ s(x)").contamination == 0


def test_counts_far_under_an_extrapolated_mean_are_left_out(rng):
    x = rng.uniform(1, 5, (40, 100))
    y = rng.poisson(np.exp(0.2 + 0.6 * x))
    x[:, :10] *= 10
    fits = ms.fit_groups(y.ravel(), "poisson", by=np.arange(40).repeat(100), covariates=x.ravel())
    error = 0.035  # of the slope from 90 good rows
    np.testing.assert_allclose(fits["coef"], 0.6, atol=4.5 * error)


def wages(rng, n):
    table = pd.DataFrame({"school": rng.normal(12, 2, n), "years": rng.gamma(2, 8, n)})
    table["union"] = 1.0 * (rng.random(n) < 0.3)
    table["wealth"] = rng.lognormal(0, 1.2, n)
    mean = table.eval("0.1 * school + 0.03 * years - 0.0005 * years**2 + 0.5 * union")
    return table.assign(y=rng.normal(mean, 0.4))


@pytest.mark.parametrize("others", ["years + I(years**2)", "years * wealth", "bs(years, df=4)"])
@pytest.mark.parametrize(("column", "code"), [("school", 99), ("school", 999), ("union", 9)])
@pytest.mark.parametrize("count", [1, 3])
def test_other_covariates_long_tails_hide_no_code(rng, others, column, code, count):
    table, formula = wages(rng, 500), f"y ~ school + union + {others}"
    table.loc[: count - 1, column] = code
    fit = ms.fit(table, formula=formula)
    usual = smf.ols(formula, table[count:]).fit()
    assert fit.apart(table)[:count].all()
    ours = fit.to_frame()["estimate"][f"coef[{column}]"]
    assert ours == pytest.approx(usual.params[column], abs=0.2 * usual.bse[column])


@pytest.mark.parametrize("rows", [20_000, 200_000])
def test_a_saved_fit_of_many_rows_knows_a_code_in_one_column(rng, tmp_path, rows):
    table = wages(rng, rows)
    table.loc[::500, "union"] = 9
    ms.fit(table, formula="y ~ school + union + years + I(years**2)").save(tmp_path / "fit.json")
    fit = ms.open_fit(tmp_path / "fit.json")
    assert fit.apart(table)[::500].all()
    assert fit.params["coef"][1] == pytest.approx(0.5, abs=4 * fit.stderr["coef"][1])


def test_a_splines_ends_are_not_remote(rng):
    for _ in range(10):
        table = pd.DataFrame({"x": rng.lognormal(size=80)})
        table["y"] = rng.normal(np.log(table["x"]), 0.5)
        fit, usual = (
            ms.fit(table, formula="y ~ bs(x, df=5)"),
            smf.ols("y ~ bs(x, df=5)", table).fit(),
        )
        last = table["x"].argmax()
        assert fit.predict(table)[last] == pytest.approx(usual.fittedvalues[last], abs=0.1)


def test_a_random_slope_does_not_take_in_a_code(rng):
    table = pd.DataFrame({"day": np.tile(np.arange(10.0), 18), "g": np.arange(18).repeat(10)})
    slopes = rng.normal(10, 6, 18)[table["g"]]
    table["y"] = rng.normal(rng.normal(250, 25, 18)[table["g"]] + slopes * table["day"], 25)
    bad = [3, 50, 100]
    clean = ms.fit(table.drop(bad), formula="y ~ day + (day | g)")
    table.loc[bad, "day"] = 99
    fit = ms.fit(table, formula="y ~ day + (day | g)")
    assert fit.params["coef"] == pytest.approx(clean.params["coef"], rel=0.01)


def test_codes_under_a_spline_of_few_rows_are_left_out(rng):
    table = pd.DataFrame({"x": rng.uniform(10, 100, 45)})
    table["y"] = rng.normal(np.sin(table["x"] / 20), 0.2)
    table.loc[:2, "x"] = 9999
    fit, usual = (
        ms.fit(table, formula="y ~ bs(x, df=5)"),
        smf.ols("y ~ bs(x, df=5)", table[3:]).fit(),
    )
    np.testing.assert_allclose(fit.predict(table[3:]), usual.fittedvalues, atol=0.01)


@pytest.mark.parametrize("shares", [[0.3, 0.7], [0.1, 0.9], [0.2, 0.6, 0.2]])
@pytest.mark.parametrize("spread", [10, 200])
def test_the_zeros_of_an_interaction_are_no_codes(rng, shares, spread):
    for _ in range(4):
        table = pd.DataFrame({"year": rng.normal(2000, spread, 400), "z": rng.normal(size=400)})
        table["f"] = rng.choice(list("abc")[: len(shares)], 400, p=shares)
        slopes = np.where(table["f"] == "b", 0.2, 0.1)
        table["y"] = rng.normal(slopes * (table["year"] - 2000) + table["z"])
        table.loc[0, "year"] = 99_999
        fit, usual = (
            ms.fit(table, formula="y ~ year * f + z"),
            smf.ols("y ~ year * f + z", table[1:]).fit(),
        )
        gaps = fit.predict(table[1:]) - usual.fittedvalues
        assert np.abs(gaps).mean() < 0.04  # a third of a fitted value's standard error


def test_a_level_with_its_own_range_of_a_covariate_is_no_cloud(rng):
    for _ in range(6):
        species = rng.choice(3, 880, p=[0.08, 0.63, 0.29])
        wing, tail = rng.normal(size=(2, 880))
        logits = (
            1.5 + np.array([0, -1, 0.3])[species] * wing + np.array([0.3, 1.5, 0.3])[species] * tail
        )
        table = pd.DataFrame(
            {"species": species, "y": 1 * (rng.random(880) < special.expit(logits))}
        )
        table["wing"] = np.array([244, 384, 185])[species] + 20 * wing
        table["tail"] = np.array([200, 222, 147])[species] + 13 * tail
        assert ms.fit(table, "bernoulli", formula="y ~ wing + tail + C(species)").contamination == 0


@pytest.mark.parametrize("tails", ["keep", "trim"])
@pytest.mark.parametrize("count", [4, 60])
def test_a_code_in_an_amount_that_only_one_level_has(rng, tails, count):
    smokes = 1.0 * (np.arange(400) < 260)
    table = pd.DataFrame({"smokes": smokes, "x": smokes * rng.normal(20, 5, 400)})
    table["y"] = rng.normal(smokes + 0.1 * table["x"])
    table.loc[: count - 1, "x"] = 9999
    fit = ms.fit(table, formula="y ~ x + smokes", tails=tails)
    assert fit.params["coef"][0] == pytest.approx(0.1, abs=0.05)  # 3.5 standard errors


@pytest.mark.parametrize("jitter", [0, 0.01])
@pytest.mark.parametrize("changers", [1, 3])
def test_a_covariate_that_changes_in_few_levels_is_not_remote_there(rng, jitter, changers):
    person, is_late = np.arange(8).repeat(20), np.tile(np.arange(20) >= 10, 8)
    for _ in range(4):
        x = rng.normal(12, 3, 8)[person] + 2 * (is_late & (person < changers))
        table = pd.DataFrame({"x": rng.normal(x, jitter), "person": person})
        table["y"] = rng.normal(0.5 * x + rng.normal(size=8)[person])
        ours = ms.fit(table, formula="y ~ x + C(person)").to_frame()["estimate"]["coef[x]"]
        usual = smf.ols("y ~ x + C(person)", table).fit()
        assert ours == pytest.approx(usual.params["x"], abs=0.5 * usual.bse["x"])
