"""Panels as they come: with calendar years, and with levels that have no event."""

import numpy as np
import pandas as pd
import pytest

import mmd_scale as ms


def panel(rng, units, years):
    table = pd.DataFrame(
        {"g": np.arange(units).repeat(years), "t": np.tile(np.arange(years), units)}
    )
    table["x"], table["effect"] = rng.normal(size=len(table)), rng.normal(size=units)[table["g"]]
    return table.assign(year=2010 + table["t"], treated=table["g"] % 2)


@pytest.mark.parametrize("family", ["normal", "poisson"])
@pytest.mark.parametrize("trend", ["{0} + I({0}**2)", "{0} + {0}:treated"])
def test_a_trend_in_calendar_years_is_that_in_years_from_the_start(rng, family, trend):
    table = panel(rng, 60, 4)
    eta = 1 + 0.3 * table["x"] + table["effect"] / 2
    table["y"] = rng.normal(eta) if family == "normal" else rng.poisson(np.exp(eta))
    raw, shifted = (
        ms.fit(table, family, formula=f"y ~ x + {trend.format(time)}", absorb="g")
        for time in ("year", "t")
    )
    error = shifted.stderr["coef"][-1]
    assert raw.params["coef"][-1] == pytest.approx(shifted.params["coef"][-1], abs=0.1 * error)
    assert raw.stderr["coef"][-1] == pytest.approx(error, rel=0.05)


@pytest.mark.parametrize("way", ["names", "names and labels", "table"])
def test_a_column_may_serve_both_the_model_and_an_option(rng, way):
    table = panel(rng, 30, 5).assign(size=rng.uniform(1, 2, 150))
    table["y"] = rng.normal(table["x"] + table["size"] + table["effect"])
    table = table[["y", "x", "size", "g"]]
    options = {"absorb": "g", "clusters": "g", "weights": "size"}
    expected = ms.fit(table, formula="y ~ x + size", **options)
    data, covariates, changes = {
        "names": (table, ["x", "size"], {}),
        "names and labels": (table, ["x", "size"], {"absorb": table["g"]}),
        "table": (table["y"], table[["x", "size", "g"]], {"weights": table["size"]}),
    }[way]
    fit = ms.fit(data, covariates=covariates, **options | changes)
    assert fit.params["coef"] == pytest.approx(expected.params["coef"])
    assert fit.stderr["coef"] == pytest.approx(expected.stderr["coef"])
    assert np.ravel(fit.predict(table)) == pytest.approx(np.ravel(expected.predict(table)))


@pytest.mark.parametrize("kind", [pd.Series, np.asarray, list])
def test_absorb_takes_a_list_of_columns(rng, kind):
    a, b = rng.integers(4, size=(2, 80))
    x = a - b + rng.normal(size=80)
    y = 2 * x + a + b**2 + rng.uniform(size=80)
    fit = ms.fit(y, covariates=x, absorb=[kind(a), kind(b)])
    least_squares = np.linalg.lstsq(np.c_[x, np.eye(4)[a], np.eye(4)[b]], y)[0]
    np.testing.assert_allclose(fit.params["coef"], least_squares[0], rtol=1e-4)


def test_dummies_make_up_for_a_trend_in_calendar_years(rng):
    table = panel(rng, 100, 3)
    table["y"] = rng.normal(table["x"] + table["effect"], rng.lognormal(0, 0.3, 100)[table["g"]])
    raw, shifted = (
        ms.fit(table, formula=f"y ~ x + {time} + {time}:treated + C(g)")
        .to_frame()
        .loc[f"coef[{time}:treated]"]
        for time in ("year", "t")
    )
    assert raw["estimate"] == pytest.approx(shifted["estimate"], abs=0.1 * shifted["stderr"])


@pytest.mark.parametrize("seed", range(4))
def test_a_variance_that_falls_to_zero_leaves_the_other_its_size(seed):
    """Over ten calendar years an intercept and a slope are nearly one term."""
    rng = np.random.default_rng(seed)
    table = panel(rng, 40, 10)
    table["y"] = rng.normal(2 * table["effect"] + table["t"] / 2)
    both, alone = (ms.fit(table, formula=f"y ~ year + ({terms} g)") for terms in ("year ||", "1 |"))
    deviations = both.variance_components()["estimate"].to_numpy()[:2] * [1, table["year"].mean()]
    expected = alone.variance_components()["estimate"].iloc[0]
    assert np.linalg.norm(deviations) == pytest.approx(expected, rel=0.01)


def test_levels_without_any_event_leave_the_intercept_as_it_is_without_them(rng):
    table = panel(rng, 200, 4)
    table["y"] = rng.poisson(np.exp(-1 + 0.3 * table["x"] + table["effect"]))
    with_events = table[table.groupby("g")["y"].transform("sum") > 0]
    whole, part = (ms.fit(t, "poisson", formula="y ~ x", absorb="g") for t in (table, with_events))
    error = part.stderr["intercept"]
    assert whole.params["intercept"] == pytest.approx(part.params["intercept"], abs=0.1 * error)


def test_dummies_of_a_sorted_panel_do_not_look_like_dependence(rng):
    table = panel(rng, 200, 2)
    table["y"] = rng.normal(table["x"] + table["effect"])
    assert "dependent-rows" not in ms.fit(table, formula="y ~ x + C(g)").note_codes
