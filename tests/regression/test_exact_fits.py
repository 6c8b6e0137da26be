"""Rows without noise give their own line or curve, whatever outliers lie beside them."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import mmd_scale as ms


def exact_table(rows, bad_share):
    """Return rows on y = 1 + 2x, of which the first are raised by about 50."""
    rng = np.random.default_rng(0)
    x = rng.permutation(rows) / 2
    bad = np.arange(rows) < bad_share * rows
    y = 1 + 2 * x + bad * rng.normal(50, 5, rows)
    return pd.DataFrame({"x": x, "y": y, "g": np.arange(rows) % 5, "w": rng.uniform(1, 2, rows)})


@pytest.mark.parametrize("rows", [10, 100, 50_000])
@pytest.mark.parametrize("bad_share", [0, 0.1, 0.2, 0.4])
def test_an_exact_line_is_found_and_its_outliers_counted(rows, bad_share):
    table = exact_table(rows, bad_share)
    fit = ms.fit(table, formula="y ~ x")
    assert [fit.params["intercept"], *fit.params["coef"]] == pytest.approx([1, 2], abs=1e-8)
    assert fit.params["scale"] < 1e-8 * table.y.std()
    assert fit.contamination == pytest.approx(bad_share)
    assert fit.converged


@pytest.mark.parametrize(
    "options",
    [{"weights": "w"}, {"absorb": "g"}, {"model": "t"}, {"estimate_contamination": True}],
    ids=str,
)
def test_options_give_the_exact_line_too(options):
    fit = ms.fit(exact_table(100, 0.2), formula="y ~ x", **options)
    assert fit.params["coef"] == pytest.approx([2], abs=1e-8)


@pytest.mark.parametrize("family", ["gamma", "lognorm"])
def test_exact_growth_is_found_on_a_log_link(family):
    table = exact_table(100, 0.2)
    fit = ms.fit(np.exp(table.y / 50), family, covariates=table.x)
    assert fit.params["coef"] == pytest.approx([2 / 50], abs=1e-7)


def test_exact_and_noisy_groups_are_fitted_together():
    table = exact_table(200, 0.1)
    table["y"] += (table.g == 0) * np.random.default_rng(1).normal(size=200)
    slopes = ms.fit_groups(table, formula="y ~ x", by="g")["coef"].values.ravel()
    alone = ms.fit(table[table.g == 0], formula="y ~ x").params["coef"][0]
    assert slopes == pytest.approx([alone, 2, 2, 2, 2], abs=1e-6)


@pytest.mark.parametrize("rows, outliers", [(12, 2), (30, 1), (300, 60)])
def test_an_exact_curve_is_found(rows, outliers):
    x = np.linspace(0, 4, rows)
    y = 2 * x + 1
    y[np.random.default_rng(0).choice(rows, outliers, replace=False)] += 9
    popt, pcov = ms.curve_fit(lambda x, a, b: a * x + b, x, y)
    assert popt == pytest.approx([2, 1], abs=1e-8)
    assert np.abs(pcov).max() < 1e-12


@pytest.mark.filterwarnings("ignore:the rows are rounded")
def test_a_column_that_often_equals_another_keeps_the_rows_that_differ_a_little():
    rng = np.random.default_rng(0)
    usual_drinks = rng.poisson(8, 400)
    most_drinks = usual_drinks + (rng.random(400) < 0.4) * rng.geometric(0.4, 400)
    usual = sm.OLS(most_drinks, sm.add_constant(usual_drinks)).fit()
    fit = ms.fit(most_drinks, covariates=usual_drinks)
    assert fit.params["intercept"] == pytest.approx(usual.params[0], abs=usual.bse[0])


def test_a_few_typed_rows_are_no_exact_fit_for_one_that_is_a_step_off():
    x, y = [1, 2, 3, 4, 5], [1, 2, 3, 4, 6]
    assert ms.fit(y, covariates=x).params["coef"] == pytest.approx(np.polyfit(x, y, 1)[:1], 1e-3)


@pytest.mark.parametrize("formula", ["y ~ x + (1 | g)", ["y ~ x", "scale ~ x"]], ids=str)
def test_models_of_the_noise_refuse_an_exact_fit(formula):
    with pytest.raises(ValueError, match="fit the response exactly"):
        ms.fit(exact_table(100, 0), formula=formula)


@pytest.mark.filterwarnings("ignore:the rows are rounded")
@pytest.mark.parametrize("rows", [50, 500])
def test_outliers_are_left_out_where_rounding_puts_most_rows_on_the_line(rows):
    rng = np.random.default_rng(0)
    x = rng.integers(10, size=rows)
    y = 2 * x + np.round(rng.normal(0, 0.4, rows))
    bad = np.arange(rows) < rows / 5
    usual = sm.OLS(y[~bad], sm.add_constant(x[~bad])).fit()
    fit = ms.fit(y + 200 * bad, covariates=x, serial=False)
    assert fit.params["intercept"] == pytest.approx(usual.params[0], abs=usual.bse[0] / 10)
    assert fit.params["scale"] == pytest.approx(usual.scale**0.5, rel=0.02)


def test_a_price_for_each_level_is_found_beside_a_typing_error():
    table = pd.DataFrame({"product": list("abc") * 5, "price": [5.0, 7.0, 9.0] * 5})
    table.loc[11, "price"] = 90
    assert ms.fit(table, formula="price ~ product").params["coef"] == pytest.approx([2, 4])


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ x"])
@pytest.mark.parametrize("outlier", [-9999, 500])
def test_a_constant_reading_is_found_beside_an_outlier(formula, outlier):
    table = pd.DataFrame({"x": np.arange(100), "y": 5.0})
    table.loc[3, "y"] = outlier
    assert ms.fit(table, formula=formula).params["intercept"] == pytest.approx(5)


def test_a_rare_amount_among_zeros_counts_in_the_mean():
    table = pd.DataFrame({"y": np.r_[500.0, np.zeros(99)]})
    assert ms.fit(table, formula="y ~ 1").params["intercept"] == pytest.approx(5, rel=1e-3)


@pytest.mark.filterwarnings("ignore:4 rows are few")
def test_one_spare_row_is_enough_only_for_an_exact_fit():
    x = np.array([[1, 1], [1, 2], [2, 2], [2, 3]])
    assert ms.MMDRegressor().fit(x, x @ [1, 2] + 3).coef_ == pytest.approx([1, 2])
    with pytest.raises(ValueError, match="too few rows"):
        ms.fit([6, 8, 9, 12], covariates=x)


def test_an_exact_fit_has_no_law_to_check():
    with pytest.raises(ValueError, match="fit the response exactly"):
        ms.goodness_of_fit(exact_table(100, 0.1), formula="y ~ x")


@pytest.mark.parametrize("rows, outliers", [(12, 1), (30, 6)])
def test_an_exact_peak_is_found_wherever_its_outliers_lie(rng, rows, outliers):
    def peak(x, height, centre, width):
        return height * np.exp(-((x - centre) ** 2) / width)

    x = np.linspace(0, 4, rows)
    for _ in range(5):
        y = peak(x, 2, 2, 0.5)
        y[rng.choice(rows, outliers, replace=False)] += 9
        assert ms.curve_fit(peak, x, y, [1, 1.5, 1])[0] == pytest.approx([2, 2, 0.5], abs=1e-6)


@pytest.mark.filterwarnings("ignore::mmd_scale.errors.MMDWarning")
def test_two_rows_with_large_counts_are_no_exact_fit():
    x, y, counts = [0, 1, 2, 3, 4], [0.0, 1.9, -1.6, 2.6, 0.1], [40, 3, 3, 3, 40]
    fit = ms.fit(y, covariates=x, counts=counts)
    assert "at-zero" not in fit.note_codes
    assert fit.contamination < 9 / 89  # the share of the three light rows
