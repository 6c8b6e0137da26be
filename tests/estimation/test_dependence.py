"""Clusters, time order, weights and counts; and the results that report them."""

import json
import warnings

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from reference import PLAIN, ROOT, vector
from scipy import signal, stats
from sweeping import fill, planned

import mmd_scale as ms
from mmd_scale.objectives import variance

PATH = ROOT / "examples/flights_jfk_lax_dated.csv"
FLIGHTS = pd.read_csv(PATH).dropna()
DELAYS = FLIGHTS["arr_delay"].to_numpy()


@pytest.fixture
def rng():
    return np.random.default_rng(2)


def assert_same(first, second, rel=1e-6):
    assert first.n == second.n and first.bandwidth == pytest.approx(second.bandwidth, rel=rel)
    for part in ("params", "stderr"):
        assert vector(getattr(first, part)) == pytest.approx(vector(getattr(second, part)), rel=rel)


def series(rng, rho, n):
    return signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.normal(size=n + 100))[100:]


def test_the_flights_errors_by_date(cli):
    fit = ms.fit(FLIGHTS[["arr_delay", "date"]], clusters="date", bandwidth=20, **PLAIN)
    assert vector(fit.stderr) == pytest.approx([0.6757, 0.4452], abs=2e-4)
    assert "365 clusters" in repr(fit) and "365 clusters" in fit._repr_html_()
    flags = "--column", "arr_delay", "--clusters", "date", "--bandwidth", 20, "--sensitivity", 0.05
    found = cli("fit", PATH, *flags, "--no-estimate-contamination", "--json").json
    assert found["stderr"] == pytest.approx(fit.stderr)
    assert found["sensitivity"]["intervals"]["loc"]["lower"] < found["intervals"]["loc"]["lower"]


def test_labels_of_any_type_order_and_chunking(rng):
    expected = ms.fit(DELAYS, clusters=FLIGHTS["date"].to_numpy(), bandwidth=20, **PLAIN)
    order, dates = rng.permutation(len(DELAYS)), pd.to_datetime(FLIGHTS["date"])
    for labels in (
        dates,
        dates.astype("category"),
        dates.dt.day_of_year.astype("int64") + 2**60,
        dates.map(str).map(tuple),
    ):
        assert_same(
            ms.fit(DELAYS[order], clusters=list(labels.iloc[order]), bandwidth=20, **PLAIN),
            expected,
        )
    lazy = dd.from_pandas(FLIGHTS[["arr_delay", "date"]], 7)
    assert_same(ms.fit(lazy, clusters="date", bandwidth=20, **PLAIN), expected)


def test_many_clusters_are_folded_whatever_the_chunks(rng, monkeypatch):
    monkeypatch.setattr(variance, "MOST_CLUSTERS", 10_000)
    labels = rng.permutation(np.arange(240_000) // 8)
    x = rng.normal(size=30_000)[labels] + rng.normal(size=240_000)
    fit = ms.fit(x, clusters=labels, bandwidth=2.0)
    assert "folds" in fit.errors
    lazy = {"clusters": da.from_array(labels, 9000), "bandwidth": 2.0}
    assert_same(ms.fit(da.from_array(x, 50_000), **lazy), fit)
    monkeypatch.undo()
    exact = ms.fit(x, clusters=labels, bandwidth=2.0)
    assert fit.stderr == pytest.approx(exact.stderr, rel=4 / np.sqrt(2 * 4096))


@pytest.mark.parametrize("option", ["clusters", "weights"])
def test_a_huge_bandwidth_gives_the_errors_of_least_squares(rng, option):
    labels, weights = np.arange(4000) % 200, rng.uniform(0.2, 3, 4000)
    x = rng.normal(size=(4000, 2)) + rng.normal(size=(200, 2))[labels]
    y = x @ [1, -2] + rng.normal(size=200)[labels] + rng.normal(size=4000)
    given = {option: labels if option == "clusters" else weights, "serial": False}
    fit = ms.fit(y, covariates=x, bandwidth=300.0, fixed={"scale": 1.4}, **given)
    if option == "clusters":
        peer = sm.OLS(y, sm.add_constant(x)).fit(cov_type="cluster", cov_kwds={"groups": labels})
        assert fit.degrees_of_freedom == pytest.approx(199)
    else:
        peer = sm.WLS(y, sm.add_constant(x), weights).fit(cov_type="HC1")
    table = fit.to_frame().iloc[:3]
    assert table["estimate"].to_numpy() == pytest.approx(peer.params, abs=1e-4)
    assert table["stderr"].to_numpy() == pytest.approx(peer.bse, rel=2e-3)


@pytest.mark.parametrize("method", ["mcmc", "vi", "bootstrap"])
@pytest.mark.parametrize("option", ["clusters", "serial", "weights", "counts"])
def test_every_method_has_the_width_of_the_fit(rng, method, option):
    values = {"clusters": np.arange(2000) // 20, "serial": True}
    values |= {"weights": rng.uniform(0.1, 3, 2000), "counts": rng.integers(1, 9, 2000)}
    given, x = {"serial": False} | {option: values[option]}, series(rng, 0.7, 2000)
    row = ms.fit(x, **given).to_frame().loc["loc"]
    drawn = ms.sample(x, method=method, draws=400, **given).posterior["loc"]
    assert float(drawn.std()) == pytest.approx((row["upper"] - row["lower"]) / 3.92, rel=0.12)


@pytest.mark.parametrize("most", [3, 400])
def test_counts_give_the_answer_of_the_repeated_rows(rng, most):
    x, counts = rng.normal(size=(600, 2)), rng.integers(0, most, 600)
    y, lazy = np.exp(x[:, 0] + rng.normal(size=600)), da.from_array(counts, 100)
    repeated = {"covariates": np.repeat(x, counts, axis=0), "serial": False}
    with warnings.catch_warnings(action="ignore", category=ms.MMDWarning):  # of the ties
        fit = ms.fit(y, "lognorm", covariates=x, counts=lazy)
        assert_same(fit, ms.fit(np.repeat(y, counts), "lognorm", **repeated), 1e-5)


def test_a_histogram_is_fitted_as_its_rows_and_weights_have_no_scale(rng):
    x = np.sort(rng.poisson(30, 50_000))
    values, counts = np.unique(x, return_counts=True)
    assert_same(ms.fit(values, "poisson", counts=counts), ms.fit(x, "poisson"))
    x, weights = rng.normal(size=500), rng.uniform(size=500)
    assert_same(ms.fit(x, weights=1e-9 * weights), ms.fit(x, weights=weights))
    assert_same(ms.fit(x, weights=np.full(500, 7.0)), ms.fit(x))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"weights": [-1, 1, 1, 1]}, "weights holds a negative value"),
        ({"weights": [np.inf, 1, 1, 1]}, "weights holds an infinite value"),
        ({"counts": [0, 0, 0, 0]}, "counts are all zero"),
        ({"counts": [1.5, 1, 1, 1]}, "counts holds a fraction"),
        ({"clusters": ["a", None, "b", "b"]}, "clusters holds NaN"),
        ({"clusters": [1, 1, 1, 1]}, "single label"),
        ({"weights": [1, 1]}, "data has 4 rows and weights 2"),
        ({"offset": [1, 1, 1, 1]}, "offset is for a regression"),
    ],
)
def test_bad_options_are_refused_by_name(given, cause):
    with pytest.raises(ValueError, match=cause):
        ms.fit([1.0, 2.0, 4.0, 8.0], **given)


def test_dependence_is_warned_of_and_order_alone_is_not(rng):
    for x in (DELAYS, series(rng, 0.6, 10_000)):
        with pytest.warns(ms.MMDWarning, match="serial=True.*clusters="):
            ms.fit(x)
    x = rng.normal(size=10_000)
    for ordered in (np.sort(x), np.r_[x[:2000] + 50, x[2000:]], np.sort(x)[::-1]):
        assert "dependent-rows" not in ms.fit(ordered).note_codes


def test_serial_errors_equal_the_long_run_variance(rng):
    fit = ms.fit(series(rng, 0.8, 200_000), serial=True, bandwidth=300.0, fixed={"scale": 1})
    expected = np.sqrt(1.8 / 0.2 / 200_000)
    assert fit.stderr["loc"] == pytest.approx(expected, rel=4 / np.sqrt(2 * fit.degrees_of_freedom))


def test_few_clusters_and_long_memory_are_named(rng):
    with pytest.warns(ms.MMDWarning, match="equal of 4 clusters"):
        ms.fit(rng.normal(size=400), clusters=np.arange(400) % 4)
    with pytest.warns(ms.MMDWarning, match="lasts longer"):
        ms.fit(np.linspace(0, 3, 20_000) + rng.normal(size=20_000), serial=True)


def test_quantiles_and_covariance_follow_the_delta_method(rng):
    fit = ms.fit(rng.normal(3, 2, 5000))
    slope = np.array([1, stats.norm.ppf(0.99)])
    row = fit.quantiles(0.99).iloc[0]
    assert row["estimate"] == pytest.approx(vector(fit.params) @ slope)
    assert row["stderr"] == pytest.approx(np.sqrt(slope @ fit.covariance @ slope), rel=1e-4)
    assert row["upper"] - row["lower"] == pytest.approx(3.92 * row["stderr"], rel=1e-3)


@pytest.mark.parametrize("model", ["gamma", "poisson", "normal_mixture", "g_and_k"])
def test_a_fit_comes_back_from_json(rng, model):
    x = rng.normal(rng.choice([0, 9], 600)) if model == "normal_mixture" else rng.gamma(9, size=600)
    fit = ms.fit(x := rng.poisson(4, 600) if model == "poisson" else x, model)
    again = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict(), allow_nan=False)))
    assert repr(again) == repr(fit)
    np.testing.assert_array_equal(again.outlier_scores(x), fit.outlier_scores(x))
    row = again.quantiles([0.9]).iloc[0]
    assert row["lower"] <= row["estimate"] <= row["upper"]
    assert np.mean(x <= row["estimate"]) == pytest.approx(0.9, abs=0.07)


def test_sensitivity_holds_the_clean_truth_where_the_plain_interval_does_not(rng):
    x = rng.normal(size=100_000)
    clean = ms.fit(x).sensitivity(x)
    assert (clean.loc["loc", "upper"] - clean.loc["loc", "lower"]) / 2 == pytest.approx(
        0.08, abs=0.015
    )
    x[rng.choice(100_000, 5000, replace=False)] = 1.5
    with pytest.warns(ms.MMDWarning):
        fit = ms.fit(x)
    wide = fit.sensitivity(da.from_array(x, 30_000), 0.05)
    assert fit.to_frame().loc["loc", "lower"] > 0
    assert ((wide["lower"] < [0, 1]) & (wide["upper"] > [0, 1])).all()


def test_a_sweep_of_dependent_rows_shows_both_kinds_of_interval(tmp_path):
    outliers = {"dist": "point", "loc": 50.0, "burst": 5}
    own = {"autocorrelation": 0.9, "estimators": ["mmd", "mmd_serial"], "outliers": outliers}
    tree = ms.open_draws(fill(planned(tmp_path, n=[5000], **own), tmp_path / "s.zarr"))
    widths = tree["intervals/loc"].diff("end").mean(("epsilon", "n", "seed", "end"))
    assert widths.sel(estimator="mmd_serial") > 3 * widths.sel(estimator="mmd")
