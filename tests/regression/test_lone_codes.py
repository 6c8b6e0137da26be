"""A single code is left out even where the model is flexible enough to pass through it."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import mmd_scale as ms

pytestmark = pytest.mark.filterwarnings("ignore::mmd_scale.errors.MMDWarning")  # of few rows


def assert_as_without(table, row, column, code, model, **options):
    spoilt = table.astype({column: float})
    spoilt.loc[row, column] = code
    ours, without = (ms.fit(each, model, **options) for each in (spoilt, table.drop(row)))
    usual = without.predict(table.drop(row), interval="mean")
    error = (usual.upper - usual.lower) / 4
    assert np.flatnonzero(ours.apart(spoilt)).tolist() == [row]
    assert (abs(ours.predict(table.drop(row)) - usual.estimate) < 0.5 * error).all()


def test_a_code_in_any_cell_of_a_table_of_counts(rng):
    cells = pd.MultiIndex.from_product(list(map(list, ["abc", "def", "gh"])), names=["a", "b", "c"])
    table = cells.to_frame(index=False).assign(y=rng.poisson(rng.uniform(8, 50, 9).repeat(2)))
    for row in table.index:
        assert_as_without(table, row, "y", 999, "poisson", formula="y ~ a * b + c")


@pytest.mark.parametrize("column", ["y", "x"])
def test_a_code_under_smooths_of_few_rows(rng, column):
    table = pd.DataFrame({"x": np.linspace(8, 20, 28), "z": rng.uniform(60, 90, 28)})
    table["y"] = rng.gamma(100, table.x**2 * table.z / 40000)
    for row in (2, 17):
        assert_as_without(table, row, column, 999, "gamma", formula="y ~ s(x) + s(z)")


def test_a_code_among_the_censored_times_of_a_level_with_few_events(rng):
    is_hardy = np.arange(300) < 150
    life = np.where(is_hardy, 330, 140) * rng.weibull(4, 300)
    life[:2] = 40, 75
    table = pd.DataFrame({"hardy": is_hardy, "time": np.minimum(life, 104), "seen": life < 104})
    row = int(np.flatnonzero(is_hardy & ~table.seen)[0])
    assert_as_without(table, row, "time", 9999, "weibull", formula="time ~ hardy", event="seen")


@pytest.mark.parametrize("model", ["normal", "poisson", "gamma"])
@pytest.mark.parametrize("size", [1, 3])
def test_a_small_level_far_above_the_others_is_no_code(rng, model, size):
    table = pd.DataFrame({"g": list("abc") * 10 + ["d"] * size})
    table["y"] = rng.poisson(np.where(table.g == "d", 20000, 20))
    predicted = ms.fit(table, model, formula="y ~ g").predict(table)
    assert predicted[-1] == pytest.approx(table.y[30:].mean(), rel=1e-3)


@pytest.mark.parametrize("code", [999, 24000])
def test_a_code_in_x_does_not_set_where_a_curve_levels_off(rng, code):
    def weight(days, final, loss, half_life):
        return final + loss * 2 ** (-days / half_life)

    days = np.linspace(0, 246, 52)
    y = rng.normal(weight(days, 81, 103, 142), 0.9)
    good = np.arange(52) != 46
    usual, covariance = optimize.curve_fit(weight, days[good], y[good], [90, 95, 120])
    ours, _ = ms.curve_fit(weight, np.where(good, days, code), y, [90, 95, 120])
    assert (np.abs(ours - usual) < 0.01 * np.sqrt(np.diag(covariance))).all()


def test_the_errors_of_a_level_that_is_half_codes_do_not_grow_with_the_code(rng):
    table = pd.DataFrame({"g": np.repeat(list("abcdefghijkl"), 4), "y": rng.normal(5, 1, 48)})
    errors = [
        ms.fit(table.assign(y=table.y.mask(table.index.isin([4, 5]), code)), formula="y ~ g").stderr
        for code in (-99, 9999)
    ]
    assert errors[0]["coef"] == pytest.approx(errors[1]["coef"], rel=1e-3)
