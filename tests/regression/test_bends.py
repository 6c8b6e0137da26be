"""A straight line through a bent relation is the usual one, and bad rows at its end stay out."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import mmd_scale as ms


def levelling_off(rng):
    x = np.r_[rng.uniform(0, 1, 140), rng.uniform(1, 6, 60)]
    return x, np.minimum(x, 1) + 0.1 * x + rng.normal(0, 0.02, 200)


def turning_back(rng):
    x = rng.uniform(0, 1.5, 200)
    return x, np.where(x < 1, x, 2 - x) + rng.normal(0, 0.02, 200)


def second_hump(rng):
    is_far = np.arange(400) < 120
    x = rng.normal(6 * is_far, 1 - 0.3 * is_far)
    return x, 0.4 * x + 2 * is_far + rng.normal(0, 0.4, 400)


def gap_in_errors(table, good):
    usual = smf.ols("y ~ x", table[good]).fit(cov_type="HC0")
    ours = ms.fit(table, formula="y ~ x", serial=False).params["coef"][0]
    return abs(ours - usual.params["x"]) / usual.bse["x"]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("relation", [levelling_off, turning_back, second_hump])
def test_a_bent_relation_has_the_slope_of_least_squares(rng, relation, sign):
    x, y = relation(rng)
    assert gap_in_errors(pd.DataFrame({"x": x, "y": sign * y}), np.ones(len(x), bool)) < 0.01


@pytest.mark.parametrize("centre", [(4.5, 5), (8, 6), (8, 0), (-8, -7), (10, 10)])
def test_a_cloud_at_the_end_of_a_line_is_no_bend(rng, centre):
    table = pd.DataFrame({"x": rng.normal(size=500)}).assign(y=lambda t: rng.normal(2 * t.x))
    table[:50] = rng.normal(centre, 0.3, (50, 2))
    assert gap_in_errors(table, table.index >= 50) < 1


@pytest.mark.parametrize("factor", [-1, 3])
def test_wrong_covariates_are_no_bend(rng, factor):
    table = pd.DataFrame({"x": rng.normal(10, 1, 500)}).assign(y=lambda t: rng.normal(2 * t.x))
    table.loc[:39, "x"] *= factor
    assert gap_in_errors(table, table.index >= 40) < 1


@pytest.mark.parametrize(("factor", "shift"), [(1, -15), (1, -8), (0.5, 0), (-0.1, 0)])
def test_a_step_at_the_end_of_a_trend_is_no_bend(rng, factor, shift):
    table = pd.DataFrame({"x": np.linspace(10, 50, 300)})
    table["y"] = rng.normal(20 + 2 * table["x"])
    table.loc[240:, "y"] = factor * table["y"][240:] + shift
    assert gap_in_errors(table, table.index < 240) < 0.01


@pytest.mark.parametrize("factors", [(0.1, 0.001), (2.54, 2.2), (25.4, 2.2)])
def test_rows_whose_every_column_has_a_wrong_unit_are_no_bend(rng, factors):
    table = pd.DataFrame({"x": rng.normal(200, 14, 340)})
    table["y"] = rng.normal(50 * table["x"] - 5800, 400)
    table[:30] *= np.array(factors)
    assert gap_in_errors(table, table.index >= 30) < 0.01


def test_a_large_cluster_that_continues_the_trend_needs_only_a_weak_rise(rng):
    """As among iris flowers, of which a third have short petals of nearly one length."""
    x = np.r_[np.linspace(1.1, 1.8, 50), rng.normal(4.9, 0.8, 100)]
    noise = rng.normal(0, 0.33, 150)
    noise[:50] -= np.polyval(np.polyfit(x[:50], noise[:50], 1), x[:50])
    y = np.where(np.arange(150) < 50, 4.3 + 0.45 * x, 2.3 + 0.8 * x) + noise
    assert gap_in_errors(pd.DataFrame({"x": x, "y": y}), np.ones(150, bool)) < 0.01


@pytest.mark.parametrize("at_the_last", [20, 30, 40])
def test_a_step_is_no_bend_where_covariates_are_tied(rng, at_the_last):
    x = np.repeat(np.arange(12.0), [20] * 10 + [60 - at_the_last, at_the_last])
    table = pd.DataFrame({"x": x, "y": rng.normal(5 * x) - 20 * (x >= 10)})
    assert gap_in_errors(table, x < 10) < 0.01


def test_a_large_cloud_that_rises_only_by_chance_is_no_bend(rng):
    x = rng.normal(size=500)
    y = rng.normal(2 * x)
    x[:120] = rng.normal(6, 0.5, 120)
    noise = rng.normal(0, 0.3, 120)
    noise -= np.polyval(np.polyfit(x[:120], noise, 1), x[:120])
    y[:120] = 8 + 0.1 * (x[:120] - 6) + noise  # a slope of about 1.8 standard errors
    assert gap_in_errors(pd.DataFrame({"x": x, "y": y}), np.arange(500) >= 120) < 1


def experiment(rng, doses):
    x = np.repeat(doses, 12)
    return pd.DataFrame({"x": x, "y": np.sqrt(x / x.max()) + rng.normal(0, 0.04, len(x))})


@pytest.mark.parametrize("doses", [(0.5, 1, 2), (0, 1, 10), (0, 1, 2, 4, 8)])
def test_the_highest_dose_stays_where_the_response_levels_off(rng, doses):
    table = experiment(rng, doses)
    assert gap_in_errors(table, table.y.notna()) < 0.01
    table.loc[len(table) - 1, "y"] = 9999
    assert gap_in_errors(table, table.y < 9999) < 0.01


def test_a_code_that_is_as_common_as_each_dose_is_no_dose(rng):
    table = experiment(rng, (0.5, 1, 1.5, 2))
    table.loc[::5, "x"] = 9
    assert gap_in_errors(table, table.x < 9) < 0.01


@pytest.mark.parametrize("rows", [60, 50_000])
@pytest.mark.parametrize("fault", [lambda y: 99, lambda y: y + 40])
def test_a_highest_dose_whose_responses_leap_is_left_out_at_any_size(rng, rows, fault):
    x = np.arange(rows) % 5 + 1.0
    y = rng.normal(10 + 15 * x, 2)
    table = pd.DataFrame({"x": x, "y": np.where(x == 5, fault(y), y)})
    with warnings.catch_warnings(action="ignore", category=ms.MMDWarning):
        assert ms.fit(table, formula="y ~ x").apart(table)[x == 5].all()
