"""A user's function, against SciPy's least squares, certified values and the linear regressions."""

import math
import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import integrate, optimize, stats

import mmd_scale as ms


def decay(x, height, rate):
    return height * np.exp(-rate * x)


def decay_law(params, table):
    height = np.where(table["kind"] == "b", params["other"], params["height"])
    return stats.norm(decay(table["x"], height, params["rate"]), params["noise"])


START = {"height": 1.0, "other": 1.0, "rate": 5.0, "noise": 1.0}
DECAY = ms.Conditional(decay_law, start=START, bounds={"noise": (0, None)})
TRUTH = {"height": 30.0, "other": 20.0, "rate": 0.7, "noise": 0.5}


@pytest.fixture
def table(rng):
    found = pd.DataFrame({"x": rng.uniform(0, 5, 600), "kind": rng.choice(["a", "b"], 600)})
    return found.assign(
        y=decay_law(TRUTH, found).rvs(random_state=rng), label=list(map(str, range(600)))
    )


@pytest.fixture
def points(rng):
    x = np.linspace(0, 5, 60)
    return x, decay(x, 3, 1) + rng.normal(0, 0.05, 60)


def assert_near(fit, truth):
    for name, value in truth.items():
        assert np.all(np.abs(fit.params[name] - value) < 4 * fit.stderr[name]), name


@pytest.mark.parametrize(
    ("family", "law", "draw"),
    [
        ("normal", lambda eta, k: stats.norm(eta, k), lambda rng, eta: rng.normal(eta)),
        (
            "poisson",
            lambda eta, k: stats.poisson(np.exp(eta)),
            lambda rng, eta: rng.poisson(np.exp(eta)),
        ),
        (
            "gamma",
            lambda eta, k: stats.gamma(k, scale=np.exp(eta) / k),
            lambda rng, eta: rng.gamma(4, np.exp(eta)),
        ),
    ],
)
def test_a_line_as_a_function_is_the_regression(family, law, draw, rng):
    x = rng.uniform(-1, 1, 800)
    y = draw(rng, 2 + x) * 1.0
    start = {"a": 0.0, "b": 0.0}
    start |= {} if family == "poisson" else {"k": 1.0}
    model = ms.Conditional(lambda p, x: law(p["a"] + p["b"] * x, p.get("k")), start=start)
    options = {"covariates": x, "metric": "scores", "bandwidth": 2.6}
    own, line = ms.fit(y, model, **options), ms.fit(y, family, **options)
    error = line.stderr["coef"][0]
    assert own.params["b"] == pytest.approx(line.params["coef"][0], abs=0.01 * error)
    assert own.stderr["b"] == pytest.approx(error, rel=0.01)
    np.testing.assert_allclose(*(f.predict(x[:3], interval="mean") for f in (own, line)), 1e-3)


# NIST's Statistical Reference Datasets BoxBOD and Rat42: the far start, certified values, errors.
@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
@pytest.mark.parametrize(
    ("f", "x", "y", "start", "values", "errors"),
    [
        (
            lambda x, a, b: a * (1 - np.exp(-b * x)),
            [1, 2, 3, 5, 7, 10],
            [109, 149, 149, 191, 213, 224],
            [1, 1],
            [213.80940889, 0.54723748542],
            [12.354515176, 0.10455993237],
        ),
        (
            lambda x, a, b, c: a / (1 + np.exp(b - c * x)),
            [9, 14, 21, 28, 42, 57, 63, 70, 79],
            [8.93, 10.8, 18.59, 22.33, 39.35, 56.11, 61.73, 64.62, 67.08],
            [100, 1, 0.1],
            [72.462237576, 2.6180768402, 0.067359200066],
            [1.7340283401, 0.088295217536, 0.0034465663377],
        ),
    ],
)
def test_certified_values(f, x, y, start, values, errors):
    assert (np.abs(ms.curve_fit(f, x, y, start)[0] - values) < errors).all()


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_a_spoilt_curve_is_least_squares_on_the_good_points(points, unit):
    x, y = points
    good = np.arange(60) % 10 != 3
    best, covariance = optimize.curve_fit(decay, x[good], y[good], [3, 1])
    popt, pcov = ms.curve_fit(decay, x, np.where(good, y, 40.0) * unit)
    errors = np.sqrt(np.diag(covariance))
    assert (np.abs(popt / [unit, 1] - best) < errors / 2).all()
    assert np.sqrt(pcov[1, 1]) == pytest.approx(errors[1], rel=0.7)


def test_sigma_and_omitted_points_are_scipys(points, rng):
    x, sigma = points[0], rng.uniform(0.02, 0.5, 60)
    y = np.where(np.arange(60) == 7, np.nan, decay(x, 3, 1) + rng.normal(0, sigma))
    options = {"sigma": 3 * sigma, "absolute_sigma": True, "nan_policy": "omit"}
    (popt, pcov), (best, covariance) = (
        fit(decay, x, y, [3, 1], **options) for fit in (ms.curve_fit, optimize.curve_fit)
    )
    assert (np.abs(popt - best) < np.sqrt(np.diag(covariance)) / 3).all()
    np.testing.assert_allclose(pcov, covariance, 0.1)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_point_with_an_infinite_sigma_has_no_say(points, absolute):
    x, y = points
    masked = np.arange(60) % 3 == 0
    sigma = np.where(masked, np.inf, 0.05)
    options = {"p0": [3, 1], "absolute_sigma": absolute}
    popt, pcov = ms.curve_fit(decay, x, y + 0.1 * masked, sigma=sigma, **options)
    best, covariance = ms.curve_fit(decay, x[~masked], y[~masked], sigma=0.05, **options)
    np.testing.assert_allclose(popt, best, 1e-5)
    np.testing.assert_allclose(pcov, covariance, 1e-3)


def test_exact_points_and_a_large_offset(points):
    x, y = points
    np.testing.assert_allclose(ms.curve_fit(decay, x, decay(x, 3, 1))[0], [3, 1], 1e-8)
    near, far = (
        ms.curve_fit(lambda x, a, b, c=c: c + decay(x, a, b), x, y + c, [1, 1]) for c in (0, 1e7)
    )
    np.testing.assert_allclose(far[0], near[0], 1e-3)
    np.testing.assert_allclose(far[1], near[1], 0.05)


def test_a_parameter_on_its_bound_keeps_an_error(points):
    x, y = points

    def f(x, a, b, c):
        return decay(x, a, b) + c

    popt, pcov = ms.curve_fit(f, x, y - 0.05, bounds=(0, np.inf))
    best, covariance = optimize.curve_fit(f, x, y - 0.05, bounds=(0, np.inf))
    assert (np.abs(popt - best) < np.sqrt(np.diag(covariance))).all() and 0 <= popt[2] < 1e-6
    assert 0 < pcov[2, 2] < np.inf


def test_a_bound_that_holds_the_curve_away_from_the_points_ruins_no_error(rng):
    for _ in range(5):
        x = np.linspace(0.1, 4, 60)
        y = rng.normal(decay(x, 2.5, 1.3), 0.02)
        (a, b), covariance = ms.curve_fit(decay, x, y, bounds=(0, [2.3, 5]))
        slopes = np.c_[decay(x, 1, b), -x * decay(x, a, b)]
        linearised = sm.OLS(y - decay(x, a, b), slopes)
        influence = np.linalg.pinv(slopes) * linearised.endog
        influence /= 1 - linearised.fit().get_influence().hat_matrix_diag
        by_hc3 = np.linalg.norm(influence, axis=1)
        assert np.sqrt(np.diag(covariance)) == pytest.approx(by_hc3, rel=0.3)


def test_functions_that_fail_or_need_every_point(points):
    x, y = points
    expected = ms.curve_fit(decay, x, y)[0]

    def solved(x, height, rate):
        return integrate.odeint(lambda y, _: -rate * y, height, x)[:, 0]

    def overflowing(x, height, rate):
        return np.array([height * math.exp(-rate * each) for each in x])

    np.testing.assert_allclose(ms.curve_fit(solved, x, y)[0], expected, 1e-3)
    np.testing.assert_allclose(ms.curve_fit(overflowing, x, y, [1, -200])[0], expected, 1e-3)


def test_the_search_finds_a_frequency_and_keeps_the_order_of_terms(rng):
    x = np.linspace(0, 5, 80)
    y = 2 * np.sin(4.3 * x) + rng.normal(0, 0.2, 80)
    np.testing.assert_allclose(
        ms.curve_fit(lambda x, a, w: a * np.sin(w * x), x, y)[0], [2, 4.3], 0.05
    )
    y = decay(x, 1, 0.5) + decay(x, 2, 4) + rng.normal(0, 1e-3, 80)
    found = ms.curve_fit(lambda x, a, b, c, d: decay(x, a, b) + decay(x, c, d), x, y, [5, 9, 5, 1])
    np.testing.assert_allclose(found[0], [2, 4, 1, 0.5], 0.05)


def test_parameters_that_cannot_be_told_apart_are_named(points):
    with pytest.warns(ms.MMDWarning, match="flat in a, b:"):
        popt, pcov = ms.curve_fit(lambda x, a, b, rate: decay(x, a * b, rate), *points)
    expected, covariance = ms.curve_fit(decay, *points)
    np.testing.assert_allclose([popt[0] * popt[1], popt[2]], expected, 1e-3)
    assert np.isinf(pcov[:2]).all() and pcov[2, 2] == pytest.approx(covariance[1, 1], rel=0.05)


def test_options_of_scipys_solvers_change_nothing_and_a_loss_is_refused(points):
    popt, pcov = ms.curve_fit(decay, *points)
    options = {"method": "trf", "jac": "3-point", "maxfev": 9, "full_output": True}
    same, _, facts, _, status = ms.curve_fit(decay, *points, **options)
    assert (same == popt).all() and status == 1 and np.isfinite(pcov).all()
    assert facts["fvec"] == pytest.approx(decay(points[0], *popt) - points[1])
    with pytest.raises(ValueError, match="cannot honour loss"):
        ms.curve_fit(decay, *points, loss="huber")


def test_a_curve_gets_all_of_a_series_and_correlated_noise(rng):
    def shifted(x, height, rate):
        return height * np.exp(-rate * (x.values - x.min()))

    x, places = pd.Series(np.linspace(10, 14, 51)), np.arange(51)
    sigma = 0.02**2 * 0.6 ** np.abs(places - places[:, None])
    y = rng.multivariate_normal(shifted(x, 2.5, 1.3), sigma)
    ours, theirs = (
        fit(shifted, x, y, [2, 1], sigma, absolute_sigma=True)
        for fit in (ms.curve_fit, optimize.curve_fit)
    )
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5)
    assert ours[1] == pytest.approx(theirs[1], rel=1e-3)


def test_a_law_that_reads_other_rows_is_refused_on_a_sorted_table(rng):
    def law(params, rows):
        return stats.norm(params["a"] + params["b"] * (rows["x"] - rows["x"].mean()))

    rows = pd.DataFrame({"x": np.repeat([0.0, 1, 2, 5], 100)})
    with pytest.raises(ValueError, match="other rows"):
        ms.fit(rng.normal(rows.x), ms.Conditional(law, start={"a": 1.0, "b": 1.0}), covariates=rows)


def test_censoring_contamination_and_clusters(table):
    y = table["y"].where(table.index % 10 > 0, 500.0)
    sides = np.where(y < 2, "left", "none")
    options = {"censored": sides, "clusters": table.index // 3, "estimate_contamination": True}
    fit = ms.fit(y.clip(lower=2), DECAY, covariates=table, **options)
    assert_near(fit, TRUTH | {"contamination": 0.1})


def test_groups_and_dask_give_what_a_fit_gives(table):
    by = table.index % 6
    groups = ms.fit_groups(table["y"], DECAY, by=pd.Series(by), covariates=table[["x", "kind"]])
    alone = ms.fit(table["y"][by == 2], DECAY, covariates=table[by == 2])
    assert groups["rate"].values[2] == pytest.approx(alone.params["rate"], rel=1e-5)
    assert groups["rate_stderr"].values[2] == pytest.approx(alone.stderr["rate"], rel=1e-3)
    lazy = dd.from_pandas(table, 3)
    found, whole = (ms.fit(each["y"], DECAY, covariates=each) for each in (lazy, table))
    assert found.params == pytest.approx(whole.params, rel=1e-6)


def test_more_rows_than_the_pilot(rng):
    x = rng.uniform(0, 5, 50_000)
    y = decay(x, 3, 1) + rng.normal(0, 0.5, len(x))
    (popt, pcov), (best, covariance) = (
        fit(decay, x, y) for fit in (ms.curve_fit, optimize.curve_fit)
    )
    assert (np.abs(popt - best) < np.sqrt(np.diag(covariance)) / 2).all()
    np.testing.assert_allclose(pcov, covariance, 0.1)


def test_a_saved_fit_needs_its_own_function(table, tmp_path):
    fit = ms.fit(table["y"], DECAY, covariates=table)
    fit.save(path := tmp_path / "fit.json")
    saved, new = ms.open_fit(path, model=DECAY), table[["kind", "x"]].head(4)
    pd.testing.assert_frame_equal(*(f.predict(new, interval="response") for f in (saved, fit)))
    np.testing.assert_allclose(fit.predict(new), decay_law(fit.params, new).mean())
    other = ms.Conditional(lambda p, t: decay_law(p, t.assign(x=2 * t["x"])), start=START)
    for model, message in ((None, "pass it again"), (other, "another law")):
        with pytest.raises(ValueError, match=message):
            ms.open_fit(path, model=model)


def test_a_saved_function_may_look_its_covariates_up(rng, tmp_path):
    def by_year(params, year):
        return stats.poisson(params["rates"][year - 2020])

    year = np.resize([2020, 2021], 60)
    model = ms.Conditional(by_year, start={"rates": [5.0, 5.0]})
    counts = rng.poisson(4 + year % 2)
    ms.fit(counts, model, covariates=year).save(path := tmp_path / "fit.json")
    predicted = ms.open_fit(path, model=model).predict(year[:2])
    np.testing.assert_allclose(predicted, [counts[::2].mean(), counts[1::2].mean()], rtol=1e-3)


def test_the_posterior_the_check_and_the_comparison(table):
    given = {"covariates": table[["x", "kind"]]}
    fit, draws = ms.fit(table["y"], DECAY, **given), ms.sample(table["y"], DECAY, **given)
    assert float(draws["posterior"]["rate"].std()) == pytest.approx(fit.stderr["rate"], rel=0.1)
    some = draws.isel(draw=slice(400))  # of 1,600 responses, 0.05 is four errors of the mean
    new = ms.posterior_predictive(some, table.head(2), model=DECAY).mean(("chain", "draw"))
    np.testing.assert_allclose(new, fit.predict(table.head(2)), atol=0.05)

    def hyperbola(params, table):
        return stats.norm(params["height"] / (1 + params["rate"] * table["x"]), params["noise"])

    wrong = ms.Conditional(hyperbola, start={"height": 1, "rate": 1, "noise": 1})
    assert list(ms.compare(table["y"], [wrong, DECAY], **given).index) == ["decay_law", "hyperbola"]
    assert ms.goodness_of_fit(table["y"], DECAY, **given).pvalue > 0.01


@pytest.mark.parametrize(
    ("law", "options", "message"),
    [
        (lambda p, x: stats.norm(p["a"] * (x - x.mean())), {}, "changes with the other rows"),
        (lambda p, x: stats.norm(p["a"] * np.ones(60 + 1)), {}, "has the shape"),
        (lambda p, x: p["a"] * x, {}, "frozen scipy.stats law"),
        (lambda p, x: stats.gamma(2, p["a"] * x), {}, "loc of a gamma law must stay 0"),
        (lambda p, x: stats.uniform(0, p["a"] * x), {}, "uniform model does not suit"),
        (lambda p, x: stats.norm(p["a"] * np.log(x - 1)), {}, "no possible loc at the covariates"),
        (lambda p, x: stats.norm(p["a"] * x), {"offset": 1.0}, "offset cannot go with"),
        (lambda p, x: stats.norm(p["a"] * x), {"bandwidth": 1.0}, "your own function needs"),
        (lambda p, x: stats.norm(p["a"] * x), {"covariates": None}, "needs covariates"),
    ],
)
def test_refusals(points, law, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ms.fit(
            points[1], ms.Conditional(law, start={"a": 1.0}), **{"covariates": points[0]} | options
        )


def test_bounds_for_each_entry_are_refused_by_name():
    with pytest.raises(ValueError, match="bounds for 'b' must be two numbers"):
        ms.Conditional(decay_law, start={"b": [1, 1]}, bounds={"b": ([0, 0], [2, 5])})


def test_importing_the_package_does_not_import_jax():
    code = "import sys, mmd_scale as ms; ms.from_numpyro, ms.fit; assert 'jax' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_simulator_with_covariates_and_a_whole_number(rng):
    def survivors(theta, rng, n, table):
        assert theta[1] == round(theta[1])
        return rng.binomial(30, stats.poisson.cdf(theta[1] - 1, theta[0] * table["dose"]))

    table = pd.DataFrame({"dose": rng.uniform(0, 6, 300)})
    y, bounds = survivors([1.2, 3], rng, 300, table), [(0.1, 5), (1, 8)]
    model = ms.Simulator(
        survivors, names=["rate", "hits"], bounds=bounds, noise="rng", integer=["hits"]
    )
    fit = ms.fit(y, model, covariates=table)
    assert_near(fit, {"rate": 1.2})
    assert fit.params["hits"] == 3
    with pytest.raises(ValueError, match="weights cannot go with"):
        ms.fit(y, model, covariates=table, weights=np.ones(300))


@pytest.mark.parametrize("background", [0.2, 20.0])
def test_noise_that_grows_with_the_signal(background, rng):
    def peak(x, height, centre, width, rest):
        return height * np.exp(-((x - centre) ** 2) / 2 / width**2) + rest

    x, truth = np.linspace(400, 700, 200), [1000, 532, 6, background]
    y = rng.poisson(peak(x, *truth))
    best = optimize.curve_fit(peak, x, y, truth)[0]
    errors = np.sqrt(
        np.diag(optimize.curve_fit(peak, x, y, truth, peak(x, *truth) ** 0.5, True)[1])
    )
    popt = ms.curve_fit(peak, x, np.where(np.arange(200) % 20 == 3, 3000, y), truth)[0]
    assert (np.abs(popt - best)[:3] < 2 * errors[:3]).all()


def test_rounded_replicates_and_a_far_origin(rng):
    def line(x, slope, intercept):
        return slope * x + intercept

    rounded = np.repeat([0, 1, 2.0], 5), [0, 0, 0, 0, 1, 2, 2, 2, 2, 1, 4, 4, 4, 4, 3]
    own, theirs = (
        fit(line, *rounded)[1][0, 0] ** 0.5 for fit in (ms.curve_fit, optimize.curve_fit)
    )
    assert theirs / 2 < own < 2 * theirs
    for y in 2 * np.arange(30) + rng.normal(size=(5, 30)):
        near, far = (ms.curve_fit(line, origin + np.arange(30), y) for origin in (0, 246e4))
        assert far[0][0] == pytest.approx(near[0][0], abs=1e-3 * near[1][0, 0] ** 0.5)
        assert far[1][0, 0] == pytest.approx(near[1][0, 0], rel=1e-3)


def test_predictions_of_parameters_that_trade_against_each_other(rng):
    model = ms.Conditional(
        lambda p, x: stats.norm(p["a"] + p["b"] * x, p["s"]), start={"a": 1, "b": 1, "s": 1}
    )
    x, kernel = np.arange(100.0), {"metric": "scores", "bandwidth": 4.5}
    y = 2 * x + rng.normal(size=100)
    near, far = (
        ms.fit(y, model, covariates=origin + x, **kernel).predict(origin + x[::33], interval="mean")
        for origin in (0, 1e6)
    )
    np.testing.assert_allclose(*(each["upper"] - each["lower"] for each in (far, near)), 0.05)


def test_other_forms_of_covariates(points):
    x, y = points
    expected = ms.curve_fit(decay, x, y)[0]
    found = ms.curve_fit(lambda t, a, b: decay(t["x"], a, b), pd.DataFrame({"x": x}), y)[0]
    np.testing.assert_allclose(found, expected, 1e-4)
    model = ms.Conditional(
        lambda p, x: stats.norm(decay(x, p["a"], p["b"]), p["sd"]), start={"a": 1, "b": 2, "sd": 1}
    )
    assert ms.fit(y, model, covariates=pd.Series(x, name="x")).params["b"] == pytest.approx(
        expected[1], rel=0.01
    )
    draws = ms.sample_groups(
        pd.Series(y), model, covariates=pd.Series(x), by=pd.Series(np.arange(60) % 2), draws=300
    )
    np.testing.assert_allclose(draws["posterior"]["b"].mean(["chain", "draw"]), 1, atol=0.1)


def line(x, intercept, slope):
    return intercept + slope * x


@pytest.mark.parametrize(
    ("unit", "code", "bad"), [(1, 9.9e37, [50]), (1e-9, -9999, [50]), (1e-9, -9999, np.s_[1::3])]
)
def test_a_code_of_any_size_leaves_the_curve_of_the_other_points(rng, unit, code, bad):
    x = np.linspace(0, 4, 100)
    y = unit * rng.normal(decay(x, 2.5, 1.3), 0.05)
    y[bad] = code
    good = y != code
    expected, covariance = optimize.curve_fit(decay, x[good], y[good] / unit, [2, 1])
    popt, pcov = ms.curve_fit(decay, x, y, [2 * unit, 1])
    errors = np.sqrt(np.diag(covariance))
    assert (np.abs(popt / [unit, 1] - expected) < errors).all()
    assert np.sqrt(pcov[1, 1]) < 2 * errors[1]


@pytest.mark.parametrize(("place", "value"), [(30, -9999), (3, 20)])
def test_an_outlier_does_not_leak_through_correlated_noise(rng, place, value):
    x = np.linspace(0, 4, 100)
    sigma = 0.05**2 * np.eye(100) + 0.2**2
    y = rng.multivariate_normal(line(x, 1, 2), sigma)
    y[place] = value
    good = np.arange(100) != place
    expected, covariance = optimize.curve_fit(
        line, x[good], y[good], sigma=sigma[np.ix_(good, good)], absolute_sigma=True
    )
    popt, pcov = ms.curve_fit(line, x, y, sigma=sigma, absolute_sigma=True)
    assert (np.abs(popt - expected) < 0.5 * np.sqrt(np.diag(covariance))).all()
    np.testing.assert_allclose(np.diag(pcov), np.diag(covariance), rtol=0.1)


def test_a_start_on_a_small_bound_keeps_its_size(rng):
    x = np.linspace(0, 4e9, 100)
    y = rng.normal(decay(x, 2.5, 1.3e-9), 0.05)
    popt, pcov = ms.curve_fit(decay, x, y, [2, 1e-10], bounds=([0, 1e-10], np.inf))
    assert popt[1] == pytest.approx(1.3e-9, abs=4 * np.sqrt(pcov[1, 1]), rel=0)
    assert np.sqrt(pcov[1, 1]) < 1e-10


GRADES = ["low", "mid", "high"]
DAYS = pd.date_range("2020-01-01", periods=300, tz="Europe/Oslo")


@pytest.mark.parametrize(
    ("column", "term"),
    [
        (pd.Categorical(np.repeat(GRADES, 100), GRADES, ordered=True), lambda c: c >= "mid"),
        (pd.Categorical(np.repeat(GRADES, 100), ["none", *GRADES]), lambda c: c.cat.codes),
        (pd.Categorical(np.repeat([3, 1, 2], 100), [3, 1, 2]), lambda c: c.cat.codes),
        (DAYS, lambda c: (c - DAYS[0]) / pd.Timedelta(days=100)),
        (DAYS, lambda c: c.dt.day),
        (DAYS - DAYS[0], lambda c: c.dt.total_seconds() / 1e7),
    ],
)
def test_a_function_gets_its_columns_in_their_own_types(rng, column, term, tmp_path):
    table = pd.DataFrame({"c": column})
    numbers = term(table["c"]).to_numpy(float)
    y = rng.normal(1 + numbers, 0.1)

    def law(params, rows):
        return stats.norm(params["a"] + params["b"] * term(rows["c"]), params["noise"])

    model = ms.Conditional(law, start={"a": 0.5, "b": 0.5, "noise": 1}, bounds={"noise": (0, None)})
    fit = ms.fit(y, model, covariates=table)
    peer = sm.OLS(y, sm.add_constant(numbers)).fit()
    assert (np.abs([fit.params["a"], fit.params["b"]] - peer.params) < peer.bse).all()
    fit.save(tmp_path / "fit.json")
    opened = ms.open_fit(tmp_path / "fit.json", model=model)
    np.testing.assert_allclose(opened.predict(table), fit.predict(table))


def test_a_function_may_take_categories_as_labels_and_dates_as_days(rng):
    table = pd.DataFrame({"g": pd.Categorical(np.tile(["a", "b"], 150)), "day": DAYS})
    y = rng.normal(2.0 * (table["g"] == "b") + np.arange(300) / 100, 0.1)

    def law(params, rows):
        steps = params["step"] * rows["g"].map({"a": 0, "b": 1})
        return stats.norm(steps + params["trend"] * (rows["day"] - 18262), 0.1)

    fit = ms.fit(y, ms.Conditional(law, start={"step": 1, "trend": 0.1}), covariates=table)
    assert fit.params["trend"] == pytest.approx(0.01, abs=4 * fit.stderr["trend"])


@pytest.mark.parametrize("origin", [pd.Series.min, pd.Series.max, lambda column: column.iloc[0]])
def test_an_origin_from_the_table_is_refused_though_the_first_rows_are_alike(rng, origin):
    table = pd.DataFrame({"year": np.repeat([2000.0, 2001, 2002], 100)})

    def law(params, rows):
        return stats.norm(params["a"] + params["b"] * (rows["year"] - origin(rows["year"])), 1)

    with pytest.raises(ValueError, match="changes with the other rows"):
        ms.fit(rng.normal(size=300), ms.Conditional(law, start={"a": 1, "b": 1}), covariates=table)


def simulated_line(theta, generator, size, table):
    return generator.normal(line(table["x"].to_numpy(), *theta[:2]), theta[2], size)


def test_a_simulator_heeds_neither_a_run_of_codes_nor_unused_columns(rng):
    table = pd.DataFrame(rng.normal(size=(400, 3)), columns=list("uvw"))
    table["x"], table.loc[::5, "u"] = np.linspace(0, 5, 400), np.nan
    y = rng.normal(line(table["x"], 1, 2), 0.5)
    y[-40:] = -9999
    bounds = [(-10, 10), (-10, 10), (0, 5)]
    model = ms.Simulator(simulated_line, names=["a", "b", "s"], bounds=bounds, noise="rng")
    fit = ms.fit(y, model, covariates=table)
    for name, truth in {"a": 1, "b": 2, "s": 0.5}.items():
        assert fit.params[name] == pytest.approx(truth, abs=3.5 * fit.stderr[name])
        assert fit.stderr[name] < 0.1


def test_a_simulator_takes_columns_in_different_units(rng):
    model = ms.Simulator(
        lambda theta, noise: noise * theta,
        names=["wide", "narrow"],
        start=[50, 0.5],
        bounds=[(0, None)] * 2,
        noise_dim=2,
    )
    fit = ms.fit(rng.normal(size=(1000, 2)) * [100, 0.1], model)
    assert fit.params["narrow"] == pytest.approx(0.1, abs=4 * 0.1 / 2000**0.5 * 1.3)


@pytest.mark.parametrize(
    ("far", "is_code"), [(9999, True), (-99.9, True), (1440, False), (370, True)]
)
def test_a_code_in_x_is_left_out_and_a_planned_far_point_is_kept(rng, far, is_code):
    def rise(x, top, middle, width):
        return top / (1 + np.exp((middle - x) / width))

    x = np.linspace(1, 6, 40)
    x[[20, 25, 30]] = x[[20, 25, 30]] if is_code else far
    y = rng.normal(rise(x, 10, 5, 1), 0.2)
    x[[20, 25, 30]] = far
    good = (x != far) | (not is_code)
    usual, covariance = optimize.curve_fit(rise, x[good], y[good], [10, 5, 1])
    ours, _ = ms.curve_fit(rise, x, y, [8, 4, 2])
    assert (np.abs(ours - usual) < 0.01 * np.sqrt(np.diag(covariance))).all()


@pytest.mark.parametrize("wrong", [[7], [3, 14, 22]])
def test_a_far_x_that_would_flatten_the_curve_is_left_out(rng, wrong):
    def power(x, a, b):
        return a * x**b

    x = np.linspace(1, 10, 30)
    y = rng.normal(power(x, 6, 0.8), 3)
    good = ~np.isin(np.arange(30), wrong)
    usual, covariance = optimize.curve_fit(power, x[good], y[good])
    ours, _ = ms.curve_fit(power, np.where(good, x, 100 * x), y)
    assert (np.abs(ours - usual) < 0.01 * np.sqrt(np.diag(covariance))).all()


@pytest.mark.parametrize(("highest", "repeats"), [(48, 3), (500, 30)])
def test_a_planned_far_dose_is_kept_under_a_roughly_right_curve(rng, highest, repeats):
    def saturating(dose, top, half):
        return top * dose / (half + dose)

    dose = np.repeat([0.25, 0.5, 1, 2, 3, 4, 6, 8, highest], repeats)
    y = rng.normal(100 / (1 + (10 / dose) ** 0.8), 2)
    usual, covariance = optimize.curve_fit(saturating, dose, y, [100, 10])
    ours, _ = ms.curve_fit(saturating, dose, y, [100, 10])
    assert (np.abs(ours - usual) < 0.01 * np.sqrt(np.diag(covariance))).all()


def test_noise_in_proportion_to_the_curve_seldom_costs_a_point(rng):
    def saturating(dose, top, half):
        return top * dose / (half + dose)

    dose = np.repeat([0.25, 0.5, 1, 2, 3, 4, 6, 8, 48], 3)
    curves = saturating(dose, 100, 30) * rng.normal(1, 0.1, (16, len(dose)))
    fits = [
        [fit(saturating, dose, y, [100, 30])[0] for y in curves]
        for fit in (ms.curve_fit, optimize.curve_fit)
    ]
    differ = ~np.isclose(*fits, rtol=0.01).all(axis=1)
    assert differ.sum() <= stats.binom(16, 0.03).isf(0.01)
