"""Sweeps of regressions. Their baselines are checked against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from reference import ROOT
from scipy import stats
from sweeping import assert_same_results, fill, planned

import mmd_scale as ms
from mmd_scale.baselines.regression import huber, median, restricted_maximum_likelihood
from mmd_scale.jobs.config import Sweep
from mmd_scale.sweeps.cells import compute
from mmd_scale.sweeps.plan import Plan

LINE = {
    "formula": "y ~ x + f",
    "truth": {"intercept": 1.0, "coef": {"x": 2.0, "f[T.b]": -1.0}, "scale": 0.5},
    "fixed": None,
    "design": {"x": {"dist": "norm"}, "f": {"levels": ["a", "b"]}},
    "n": [300],
    "estimators": ["mle", "huber", "median", "mmd", "mmd_bayes"],
    "outliers": {"dist": "norm", "loc": 30.0, "count": "exact"},
}


def one_cell(plan, epsilon, n):
    values, errors = compute(plan, epsilon, n, [0])
    assert errors == [""]
    return plan.population.rows(epsilon, n, 0), {name: own[0] for name, own in values.items()}


def test_the_baselines_of_a_line(tmp_path):
    table, cell = one_cell(planned(tmp_path, **LINE), 0.1, 300)
    assert (table["y"] > 20).sum() == 30
    for k, model in enumerate((smf.ols, smf.rlm, smf.quantreg)):
        expected = model("y ~ x + f", table).fit()
        np.testing.assert_allclose(
            cell["estimates/coef"][k], expected.params[["x", "f[T.b]"]], atol=0.01
        )
    ends = smf.ols("y ~ x + f", table).fit().conf_int().loc["x"]
    np.testing.assert_allclose(cell["intervals/coef"][0, :, 0], ends, atol=0.02)


def test_the_likeliest_counts_and_mixed_model(tmp_path):
    counts = {"model": "poisson", "truth": {"intercept": 1.0, "coef": 0.5}, "estimators": ["mle"]}
    table, cell = one_cell(planned(tmp_path, **LINE | counts), 0.0, 300)
    expected = smf.glm("y ~ x + f", table, family=sm.families.Poisson()).fit()
    assert cell["estimates/coef"][0, 0] == pytest.approx(expected.params["x"], rel=1e-4)
    table, cell = one_cell(Plan.of(Sweep.load(ROOT / "flows/multilevel.toml")), 0.1, 400)
    expected = smf.mixedlm("y ~ x", table, groups="group").fit()
    assert cell["estimates/intercept"][0] == pytest.approx(expected.params["Intercept"], rel=1e-3)
    assert cell["estimates/sd"][0, 0] ** 2 == pytest.approx(expected.cov_re.iloc[0, 0], rel=0.01)


def test_the_likeliest_amounts_with_zeros(tmp_path):
    truth = {"intercept": 0.0, "coef": 0.5, "dispersion": 2.0, "power": 1.5}
    amounts = {"model": "tweedie", "truth": truth, "estimators": ["mle"]}
    table, cell = one_cell(planned(tmp_path, **LINE | amounts), 0.0, 300)
    family = sm.families.Tweedie(var_power=float(cell["estimates/power"][0]))
    expected = smf.glm("y ~ x + f", table, family=family).fit()
    assert (table["y"] == 0).any()
    assert cell["estimates/coef"][0, 0] == pytest.approx(expected.params["x"], rel=1e-3)


def test_the_likeliest_censored_law(tmp_path):
    law = {"model": "weibull_min", "formula": "y ~ 1", "truth": {"intercept": 1.0, "c": 2.0}}
    law |= {
        "design": None,
        "censoring": {"dist": "point", "loc": 3.0},
        "estimators": ["mle", "mmd"],
    }
    table, cell = one_cell(planned(tmp_path, **LINE | law), 0.0, 300)
    data = stats.CensoredData.right_censored(table["y"], table["y"] == 3)
    shape, _, scale = stats.weibull_min.fit(data, floc=0)
    assert cell["estimates/c"][0] == pytest.approx(shape, rel=1e-3)
    assert cell["estimates/intercept"][0] == pytest.approx(np.log(scale), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "key"), [("leverage", "coef"), ("censored", "intercept"), ("multilevel", "sd")]
)
def test_the_shipped_sweeps_move_the_likelihood_alone(name, key):
    plan = Plan.of(Sweep.load(ROOT / f"flows/{name}.toml"))
    _, cell = one_cell(plan, 0.1, 2000)
    true, k = plan.population.values[key], plan.config.estimators.index("mmd")
    assert cell["sample_stats/bandwidth"] > 0
    errors = np.ptp(cell[f"intervals/{key}"][k], axis=0) / 3.92
    assert (np.abs(cell[f"estimates/{key}"][k] - true) < 4 * errors).all()
    assert (np.abs(cell[f"estimates/{key}"][0] - true) > 10 * errors).any()


def test_a_store_resumes_and_has_a_report(tmp_path):
    plan = planned(tmp_path, **LINE)
    tree = ms.open_draws(fill(plan, fill(plan, tmp_path / "a.zarr", 1)))
    assert_same_results(tree, ms.open_draws(fill(plan, tmp_path / "b.zarr")))
    assert tree["posterior/coef"].dims == ("epsilon", "n", "seed", "chain", "draw", "covariate")
    assert "y ~ x + f" in ms.Report(tree).html()


@pytest.mark.parametrize("simulated", [False, True])
def test_a_design_from_a_file(tmp_path, simulated):
    table = planned(tmp_path, **LINE).population.rows(0.0, 1000, 0)
    table.drop(columns=["y"] * simulated).assign(unused=np.nan).to_csv(
        tmp_path / "a.csv", index=False
    )
    own = {"design": None, "data": {"path": "a.csv"}} | ({} if simulated else {"truth": None})
    plan = planned(tmp_path, **LINE | own)
    rows, cell = one_cell(plan, 0.1, 300)
    assert pd.Series(rows["x"].round(9)).isin(table["x"].round(9)).all()
    np.testing.assert_allclose(cell["estimates/coef"][3], [2, -1], atol=0.25)  # four errors
    np.testing.assert_allclose(plan.population.values["coef"], [2, -1], atol=0.13)


def test_a_files_dates_are_days_when_the_responses_are_simulated(tmp_path):
    pd.DataFrame({"day": pd.date_range("1970", periods=300)}).to_csv(
        tmp_path / "a.csv", index=False
    )
    own = {"formula": "y ~ day", "design": None, "data": {"path": "a.csv"}}
    own |= {"truth": {"intercept": 0.0, "coef": 2.0, "scale": 0.01}}
    table = planned(tmp_path, **LINE | own).population.rows(0.0, 300, 0)
    np.testing.assert_allclose(np.sort(table["y"]), 2 * np.arange(300), atol=0.1)


@pytest.mark.parametrize("truth", [None, {"intercept": 0.0, "coef": 1.0, "scale": 1.0}])
def test_outliers_shift_groups_of_a_file_that_the_formula_ignores(tmp_path, rng, truth):
    columns = {"x": rng.normal(size=300), "y": rng.normal(size=300), "site": np.arange(300) % 10}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    own = {"formula": "y ~ x", "design": None, "data": {"path": "a.csv"}, "truth": truth}
    own["outliers"] = LINE["outliers"] | {"where": "group", "columns": ["site"]}
    table = planned(tmp_path, **LINE | own).population.rows(0.1, 300, 0)
    assert sorted((table["y"] > 15).groupby(table["site"]).sum()) == [0] * 9 + [30]


def test_a_second_sweep_reads_a_file_that_has_changed(tmp_path):
    from_file = LINE | {"design": None, "data": {"path": "a.csv"}}
    table = planned(tmp_path, **LINE).population.rows(0.0, 300, 0)
    for shift in (0, 100):
        table.assign(x=table["x"] + shift).to_csv(tmp_path / "a.csv", index=False)
        rows = planned(tmp_path, **from_file).population.rows(0.0, 300, 0)
        assert rows["x"].mean() == pytest.approx(table["x"].mean() + shift)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"truth": {"intercept": 1.0, "coef": [1, 2, 3], "scale": 1}}, r"each of x, f\[T.b\]"),
        ({"truth": {"intercept": 1.0, "coef": 1.0, "scale": -1}}, "truth.scale must be between"),
        ({"model": "poisson", "truth": {"intercept": 1.0, "coef": 1.0}}, "'huber' is impossible"),
        ({"outliers": {"dist": "norm", "where": "group"}}, "have no column here"),
        ({"formula": "log(y) ~ x + f"}, "one column as it stands"),
        ({"model": "ordinal"}, "cannot simulate the classes"),
        ({"formula": "y ~ x + f + offset(x)"}, "'huber' is impossible .* offset"),
        ({"formula": None}, "design needs a formula"),
    ],
)
def test_refusals(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        planned(tmp_path, **LINE | change)


def test_rows_are_simulated_with_the_offset_and_the_true_value_of_a_fixed_scale(tmp_path):
    design = {"x": {"dist": "norm"}, "base": {"dist": "uniform", "scale": 50.0}}
    truth = {"intercept": 1.0, "coef": 2.0, "scale": 3.0}
    changes = {
        "formula": "y ~ x + offset(base)",
        "design": design,
        "truth": truth,
        "estimators": ["mmd"],
    }
    table = planned(tmp_path, **LINE | changes | {"fixed": {"scale": 1.0}}).population.rows(
        0, 300, 0
    )
    noise = (table["y"] - table["base"] - 1 - 2 * table["x"]) / 3
    assert stats.kstest(noise, "norm").pvalue > 0.001


@pytest.mark.parametrize("truth", [None, {"intercept": 0.0, "coef": 1.0}])
def test_a_file_may_have_labels_as_responses_and_names_in_another_case(tmp_path, rng, truth):
    dose = rng.normal(size=600)
    cured = np.where(rng.logistic(dose) > 0, "yes", "no")
    pd.DataFrame({"Dose": dose, "cured": cured}).to_csv(tmp_path / "t.csv", index=False)
    changes = {"model": "bernoulli", "formula": "cured ~ dose", "data": {"path": "t.csv"}}
    changes |= {"design": None, "truth": truth, "estimators": ["mle"]}
    plan = planned(tmp_path, **LINE | changes | {"epsilon": [0.0], "outliers": None})
    assert one_cell(plan, 0.0, 300)[1]["estimates/coef"][0, 0] == pytest.approx(1, abs=0.6)


@pytest.mark.parametrize(("origin", "unit"), [(0.0, 1e9), (0.0, 1e-9), (1.7e9, 1e3)])
def test_the_baselines_ignore_a_covariates_origin_and_unit(rng, origin, unit):
    levels = np.arange(200) % 20
    z = rng.normal(size=200)
    y = rng.normal(z * rng.normal(1, 1, 20)[levels])
    usual, moved = (np.c_[np.ones(200), column] for column in (z, origin + unit * z))
    for fit_line in (huber, median):
        assert fit_line(moved, y)[0][1] * unit == pytest.approx(fit_line(usual, y)[0][1], 1e-4)
    expected = restricted_maximum_likelihood(usual, y, [(levels, z[:, None])])
    found = restricted_maximum_likelihood(moved, y, [(levels, unit * z[:, None])])
    for k in (0, 1, 3):  # the slope, its error, and its deviation between levels
        assert found[k][-1] * unit == pytest.approx(expected[k][-1], 1e-3)


def test_the_reml_baseline_ignores_a_large_mean(rng):
    levels = np.arange(600) % 30
    x = np.c_[np.ones(600), rng.normal(size=600)]
    y = rng.normal(x[:, 1] + rng.normal(size=30)[levels])
    factors = [(levels, np.ones((600, 1)))]
    near, far = (restricted_maximum_likelihood(x, y + mean, factors) for mean in (0, 1e7))
    np.testing.assert_allclose(far[0] - [1e7, 0], near[0], atol=1e-5)
    np.testing.assert_allclose(far[3], near[3], 1e-4)
