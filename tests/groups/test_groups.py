import json
import warnings

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import mmd_scale as ms
from mmd_scale.groups import dataset, sampling, storing

LAWS = {
    "normal": stats.norm(5, 2),
    "lognorm": stats.lognorm(0.7, scale=3),
    "gamma": stats.gamma(3, scale=2),
    "weibull_min": stats.weibull_min(1.5),
    "genextreme": stats.genextreme(-0.1, 30, 5),
    "genpareto": stats.genpareto(0.1),
    "poisson": stats.poisson(6),
    "t": stats.t(4),
}
quietly = pytest.mark.filterwarnings("ignore::mmd_scale.errors.MMDWarning")


def table(sizes, law=LAWS["normal"], seed=0, epsilon=0.05):
    rng = np.random.default_rng(seed)
    keys = rng.permutation(np.repeat([f"g{k}" for k in range(len(sizes))], sizes))
    x = law.rvs(len(keys), random_state=rng) + 1e4 * (rng.random(len(keys)) < epsilon)
    return pd.DataFrame({"key": keys, "x": x})


def same_as_alone(found, fit):
    for name, value in fit.params.items():
        error = np.asarray(fit.stderr[name])
        assert (np.abs(found[name].values - value) <= 1e-4 * error + 1e-12).all(), name
        assert found[f"{name}_stderr"].values == pytest.approx(error, rel=1e-3)
    assert (found["n"], found["converged"]) == (fit.n, fit.converged)
    assert found["bandwidth"].values == pytest.approx(fit.bandwidth, rel=1e-9)
    said = "; ".join(filter(None, [found["note"].item(), found["remark"].item()]))
    assert said == "; ".join(fit.notes)


@quietly
@pytest.mark.parametrize("contaminated", [False, True])
@pytest.mark.parametrize("model", LAWS)
def test_each_group_gets_its_own_fit_and_quantiles(model, contaminated):
    frame = table([100, 100, 40, 300], LAWS[model], epsilon=0.03)
    options = {"estimate_contamination": contaminated}
    found = ms.fit_groups(frame, model, by="key", quantiles=[0.5, 0.99], **options)
    for key, rows in frame.groupby("key"):
        fit, own = ms.fit(rows["x"], model, **options), found.sel(key=key)
        same_as_alone(own, fit)
        ends = [own[f"quantiles{suffix}"] for suffix in ("", "_stderr", "_lower", "_upper")]
        assert np.column_stack(ends) == pytest.approx(fit.quantiles([0.5, 0.99]).values, rel=2e-3)
        name = next(iter(fit.params))
        assert own[f"{name}_upper"] == pytest.approx(fit.to_frame()["upper"][name], rel=1e-3)


@quietly
@pytest.mark.parametrize("model", LAWS)
def test_groups_with_codes_equal_their_own_fits_at_any_length(model):
    frame = table([9, 10, 1024, 1025, 1999, 2000], LAWS[model], epsilon=0)
    frame.loc[frame.index % 20 == 0, "x"] = -9999
    found = ms.fit_groups(frame, model, by="key", estimate_contamination=True)
    for key, rows in frame.groupby("key"):
        fit = ms.fit(rows["x"], model, estimate_contamination=True)
        if fit.converged:
            same_as_alone(found.sel(key=key), fit)
        else:  # the steps along a flat loss end anywhere
            assert not found["converged"].sel(key=key)


@quietly
@pytest.mark.parametrize("columns", [7, 8, 12])
def test_regressions_with_codes_equal_their_own_fits_at_any_size(columns):
    rng, sizes = np.random.default_rng(0), [60, 60, 200, 200]
    frame = pd.DataFrame(rng.normal(size=(520, columns))).add_prefix("x")
    y = np.where(rng.random(520) < 0.05, -9999, rng.normal(frame.sum(axis=1)))
    options = {"covariates": list(frame), "estimate_contamination": True}
    frame = frame.assign(y=y, key=np.repeat(range(4), sizes))
    found = ms.fit_groups(frame, by="key", **options)
    for key, rows in frame.groupby("key"):
        same_as_alone(found.sel(key=key), ms.fit(rows.drop(columns="key"), **options))


@quietly
@pytest.mark.parametrize("model", ["poisson", "nbinom", "bernoulli"])
def test_regressions_of_counts_and_events_equal_their_own_fits(rng, model):
    x = rng.normal(size=(16, 60))
    y = 1.0 * rng.poisson(rng.gamma(1, np.exp(x / 2) * np.geomspace(0.5, 8, 16)[:, None]))
    if model == "bernoulli":
        y = 1.0 * (y > np.median(y, axis=1, keepdims=True))
    y[[2] if model == "bernoulli" else [2, 5, 8], :4] = 999
    if model == "poisson":
        y[5] /= 7  # amounts, which take a unit of their own
    y[1] = x[1] == x[1].max()  # separated
    found = ms.fit_groups(y.ravel(), model, by=np.arange(16).repeat(60), covariates=x.ravel())
    assert "separation" in found["note"][1].item()
    assert ("other than 0 or 1" in found["note"][2].item()) == (model == "bernoulli")
    for k in np.setdiff1d(range(16), [1, 2] if model == "bernoulli" else [1]):
        same_as_alone(found.isel(group=k), ms.fit(y[k], model, covariates=x[k]))


@quietly
@pytest.mark.parametrize("model", list(LAWS)[:-1])
def test_the_intervals_of_groups_with_codes_cover(model):
    x = xr.DataArray(LAWS[model].rvs((400, 200), random_state=1), dims=("cell", "time"))
    x[:, ::20] = -9999
    options = {"quantiles": 0.9, "estimate_contamination": True}
    found, truth = ms.fit_groups(x, model, dim="time", **options).squeeze(), LAWS[model].ppf(0.9)
    held = (found["quantiles_lower"] <= truth) & (truth <= found["quantiles_upper"])
    assert held.mean() > 0.95 - 3.5 * (0.95 * 0.05 / 400) ** 0.5


@quietly
@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.integers(8, 200), min_size=1, max_size=5), st.integers(1, 4), st.integers(0, 99))
def test_any_order_and_chunking(sizes, parts, seed):
    frame = table(sizes, seed=seed)
    found = ms.fit_groups(dd.from_pandas(frame, parts), by="key")
    xr.testing.assert_identical(found, ms.fit_groups(pl.from_pandas(frame), by="key"))
    for key, rows in frame.groupby("key"):
        same_as_alone(found.sel(key=key), ms.fit(rows["x"]))


@quietly
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"formula": "y ~ x"},
        {"formula": "y ~ x + C(kind)", "weights": "w"},
        {"covariates": ["x", "w"], "estimate_contamination": True},
        {"formula": "y ~ x", "serial": True},
    ],
)
def test_regressions_and_riders(options, lazy):
    rng, frame = np.random.default_rng(1), table([150, 150, 400], epsilon=0)
    frame = frame.assign(y=frame["x"] + rng.normal(size=700), w=rng.random(700) + 0.5)
    frame = frame.assign(kind=rng.choice(["a", "b"], 700)) if "formula" in options else frame
    found = ms.fit_groups(dd.from_pandas(frame, 3) if lazy else frame, by="key", **options)
    for key, rows in frame.groupby("key"):
        same_as_alone(found.sel(key=key), ms.fit(rows.drop(columns="key"), **options))


def test_a_batch_warns_of_remote_rows_as_a_single_fit_does():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"key": np.repeat(range(12), 300), "x": rng.normal(size=3600)})
    frame["y"] = rng.normal(-0.3 * frame["x"])
    cloud = (frame.index % 300 < 12) & (frame["key"] < 8)
    frame.loc[cloud, ["x", "y"]] = rng.normal([10, 1.5], 0.3, (cloud.sum(), 2))
    with warnings.catch_warnings(action="ignore"):
        found = ms.fit_groups(frame, formula="y ~ x", by="key", serial=False, metric="response")
        for key, rows in frame.groupby("key"):
            same_as_alone(
                found.sel(key=key), ms.fit(rows, formula="y ~ x", serial=False, metric="response")
            )
    assert found["note"].str.contains("far out in the covariates").any()


def test_bad_groups_get_a_reason_and_one_warning():
    bad = {"constant": [3.0] * 40, "tiny": [1.0, 2.0], "missing": [np.nan] * 30, "one": [1.0]}
    rows = [(key, x) for key, values in bad.items() for x in values]
    frame = pd.concat([table([80]), pd.DataFrame(rows, columns=["key", "x"])], ignore_index=True)
    frame["key"] = pd.Categorical(frame["key"], ["g0", *bad, "unused"])
    with pytest.warns(ms.MMDWarning, match="5 of 6 groups.*2 tiny, 2 empty, 1 constant") as caught:
        found = ms.fit_groups(frame, by="key")
    assert len(caught) == 1
    assert found["loc"].isnull().values.tolist() == [False] + [True] * 5
    assert (found["note"] != "").values.tolist() == (~found["converged"]).values.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "kye"}, "did you mean 'key'"),
        ({}, "either by"),
        ({"dim": "x"}, "dim is for a DataArray"),
        ({"by": "key", "fixed": {"lok": 1}}, "unknown parameter 'lok'"),
        ({"by": "key", "bandwith": 1}, "did you mean 'bandwidth'"),
        ({"by": "key", "bandwidth": -1}, "positive number"),
        ({"by": "key", "weights": np.ones(3)}, "mismatched lengths"),
    ],
)
def test_a_fault_of_the_call_is_raised(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ms.fit_groups(table([30, 30]), **options)


@quietly
def test_several_keys_arrays_and_a_huge_group(monkeypatch):
    frame = table([3000, 60, 60]).assign(half=lambda f: f.index % 2)
    whole = ms.fit_groups(frame, by=["key", "half"])
    assert whole["loc"].dims == ("key", "half")
    monkeypatch.setattr(dataset, "HUGE", 1000)
    lazy = da.from_array(frame["x"].to_numpy(), 700)
    for data, by in (
        (dd.from_pandas(frame, 4), ["key", "half"]),
        (lazy, [frame["key"], frame["half"]]),
    ):
        found = ms.fit_groups(data, by=by)
        assert found["loc"].values == pytest.approx(whole["loc"].values, rel=1e-6)
    shared = ms.fit_groups(frame, by=["key", "half"], bandwidth="shared")
    assert shared["bandwidth"].values == pytest.approx(float(whole["bandwidth"].median()))


@quietly
@pytest.mark.parametrize("lazy", [False, True])
def test_a_key_may_be_the_index_that_the_weights_share(rng, lazy):
    frame = table([40, 40]).assign(w=rng.uniform(1, 2, 80)).set_index("key")
    frame = frame.sort_index(kind="stable")
    given = dd.from_pandas(frame, 2) if lazy else frame
    found = ms.fit_groups(given["x"], by="key", weights=given["w"])
    same_as_alone(found.sel(key="g1"), ms.fit(frame["x"]["g1"], weights=frame["w"]["g1"]))


@quietly
@pytest.mark.parametrize("form", [list, np.array])
def test_labels_may_be_lists_or_arrays_of_text(rng, form):
    x, by = rng.normal(size=120), np.repeat(["a", "b"], 60)
    sides, clusters = rng.choice(["none", "none", "right"], 120), rng.choice(list("pqrstu"), 120)
    found = ms.fit_groups(x, by=by, censored=form(sides), clusters=form(clusters))
    same_as_alone(found.sel(group="a"), ms.fit(x[:60], censored=sides[:60], clusters=clusters[:60]))
    found = ms.fit_groups(form(sides), "bernoulli", by=by, covariates=x)
    same_as_alone(found.sel(group="a"), ms.fit(sides[:60], "bernoulli", covariates=x[:60]))


@quietly
def test_a_table_may_be_a_dict_and_lazy_rows_may_have_a_list_of_labels():
    columns = table([30, 40]).to_dict("list")
    assert ms.fit_groups(columns, by="key", formula="x ~ 1")["n"].values.tolist() == [30, 40]
    lazy = da.from_array(np.array(columns["x"]), 35)
    assert ms.fit_groups(lazy, by=columns["key"])["n"].values.tolist() == [30, 40]


@quietly
@pytest.mark.parametrize("model", ["ordinal", "multinomial"])
def test_a_grid_has_the_classes_that_its_first_cell_lacks(rng, model):
    grades, x = rng.integers(1, 5, (2, 60)).astype(float), rng.normal(size=60)
    grades[0] = np.minimum(grades[0], 3)
    found = ms.fit_groups(xr.DataArray(grades, dims=("s", "t")), model, dim="t", covariates=x)
    same_as_alone(found.isel(s=1), ms.fit(grades[1], model, covariates=x))


@quietly
def test_a_grid_has_the_levels_of_its_covariates_though_its_first_cell_is_empty(rng):
    y = xr.DataArray([np.full(60, np.nan), rng.normal(size=60)], dims=("s", "t"))
    options = {"covariates": pd.DataFrame({"season": list("abc") * 20}), "nan_policy": "omit"}
    same_as_alone(ms.fit_groups(y, dim="t", **options).isel(s=1), ms.fit(y.values[1], **options))


@quietly
def test_a_grid_keeps_its_coordinates_and_stays_lazy():
    rng = np.random.default_rng(2)
    coords = {"time": np.arange(60.0), "lat": [5, 6, 7], "height": ("lon", [0.1, 0.2])}
    x = xr.DataArray(rng.normal(size=(3, 60, 2)), coords, ("lat", "time", "lon"))
    x[0, :, 0], x[1, :5, 1] = np.nan, np.nan
    for options in ({}, {"covariates": "time"}, {"weights": 1 + x.time}):
        found = ms.fit_groups(x, dim="time", nan_policy="omit", **options)
        lazy = ms.fit_groups(x.chunk(lat=2, time=25), dim="time", nan_policy="omit", **options)
        assert lazy["scale"].chunks and set(found["scale"].coords) == {"lat", "height"}
        xr.testing.assert_allclose(lazy.compute(), found)
        assert found["n"].values.tolist() == [[0, 60], [60, 55], [60, 60]]
    same_as_alone(found.isel(lat=2, lon=0), ms.fit(x[2, :, 0], weights=1 + x.time.values))


@quietly
@pytest.mark.parametrize(
    "options",
    [
        {"covariates": "time"},
        {"covariates": ["x", "f"]},
        {"covariates": "x", "absorb": ["f", "h"]},
    ],
)
def test_coordinates_of_dates_and_text_serve_as_a_tables_columns_do(rng, options):
    rows = pd.DataFrame({"time": pd.date_range("2024-01-01", periods=60), "x": rng.normal(size=60)})
    rows = rows.assign(f=list("abc") * 20, h=np.arange(60) % 4)
    coords = {name: ("time", column.to_numpy()) for name, column in rows.items()}
    y = xr.DataArray(rng.normal(size=(2, 60)), coords, ("site", "time"))
    found = ms.fit_groups(y, dim="time", **options)
    alone = ms.fit(y.values[1], **{role: rows[names] for role, names in options.items()})
    same_as_alone(found.isel(site=1), alone)


@quietly
def test_draws_depend_on_a_groups_own_labels_and_a_store_resumes(tmp_path, monkeypatch):
    frame, options = table([50] * 4 + [1]), {"by": "key", "chains": 2, "draws": 100}
    tree = ms.sample_groups(frame, **options)
    rows = frame[frame["key"] == "g2"]
    alone = ms.sample(rows["x"], chains=2, draws=100, seed=int(tree.sample_stats["seed"][2]))
    assert (tree.posterior["loc"].sel(key="g2").values == alone.posterior["loc"].values).all()
    assert (ms.sample_groups(rows, **options).posterior["loc"] == alone.posterior["loc"]).all()

    monkeypatch.setattr(storing, "GROUPS_TO_A_BATCH", 2)
    one, calls = sampling.GroupSampler.one, []

    def counted(*arguments):
        if len(calls) == limit:
            raise KeyboardInterrupt
        calls.append(1)
        return one(*arguments)

    monkeypatch.setattr(sampling.GroupSampler, "one", counted)
    options["out"], limit = tmp_path / "s.zarr", 3
    with pytest.raises(KeyboardInterrupt), dataset.serial():
        ms.sample_groups(frame, **options)
    limit = None
    stored = ms.sample_groups(frame, **options)
    assert len(calls) == 3 + 3
    np.testing.assert_array_equal(stored.posterior["loc"], tree.posterior["loc"])
    with pytest.raises(ValueError, match="was made with other data"):
        ms.sample_groups(frame.assign(x=frame["x"] + 1), **options)


@quietly
def test_a_store_refuses_a_simulator_that_has_changed(tmp_path):
    def sampled(shift):
        model = ms.Simulator(lambda t, z: shift + t[0] + z[:, 0], names=["m"], start=[0.0])
        return ms.sample_groups(table([40, 40]), model, by="key", draws=50, out=tmp_path / "s.zarr")

    assert sampled(0).posterior.equals(sampled(0).posterior)
    with pytest.raises(ValueError, match="was made with definition"):
        sampled(5)


def test_the_command_counts_the_rows_that_it_leaves_out(cli, tmp_path):
    frame = table([60, 60, 50], epsilon=0).replace({"g2": "NA"})
    frame.loc[frame.index[frame["key"] == "g0"][:7], "x"] = -9999
    frame.to_csv(tmp_path / "a.csv", index=False)
    told = cli("fit", tmp_path / "a.csv", "--by", "key", "--missing=-9999").err
    assert "50 with a missing key, and 7 with a missing value" in " ".join(told.split())


def test_the_command(cli, tmp_path):
    frame = table([60, 60, 60], epsilon=0).replace({"g0": "=1+1", "g1": "007"})
    frame.to_csv(file := tmp_path / "a.csv", index=False)
    expected = ms.fit_groups(frame, by="key")["loc"].values
    for name in ("b.csv", "b.parquet", "b.zarr"):
        result = cli("fit", file, "--by", "key", "--quantile", "0.9", "--out", tmp_path / name)
        assert result.status == 0 and "quantiles[0.9]" in result.out, result.err
    written = pd.read_csv(tmp_path / "b.csv", dtype={"key": str})
    assert written["key"].tolist() == ["007", "'=1+1", "g2"]
    for own in (
        written,
        pd.read_parquet(tmp_path / "b.parquet"),
        ms.open_draws(tmp_path / "b.zarr"),
    ):
        assert own["loc"].values == pytest.approx(expected)
    assert json.loads(cli("fit", file, "--by", "key", "--json").out)[1]["key"] == "=1+1"
    assert "cannot go with --by" in cli("fit", file, "--by", "key", "--plot", "a.png").err


def test_a_groups_posterior_predicts_and_has_a_bandwidth_for_each_column(rng, tmp_path):
    t = pd.DataFrame({"x": rng.normal(size=400), "g": np.arange(400) % 2, "o": 10.0})
    t["y"] = 10 + 5 * t.g * t.x + rng.normal(size=400)
    for out in (None, tmp_path / "s.zarr"):
        tree = ms.sample_groups(t, by="g", formula="y ~ scale(x)", offset="o", draws=100, out=out)
        new = ms.posterior_predictive(tree.sel(g=1), pd.DataFrame({"x": [2.0], "o": 0.0}))
        assert new.mean() == pytest.approx(10, abs=0.6)
    t["y"] = rng.normal(size=400)
    tree = ms.sample_groups(t[["x", "y", "g"]], by="g", bandwidth=[1.0, 7.0], draws=200)
    assert tree["sample_stats/bandwidth"].values.tolist() == [[1, 7]] * 2


def test_a_groups_posterior_is_plotted_by_its_formula(rng):
    t = pd.DataFrame({"x": rng.normal(size=60), "y": rng.normal(size=60), "g": "a"})
    tree = ms.sample_groups(t, by="g", formula="y ~ x", draws=20, chains=1)
    assert len(ms.plot_predictive(tree.sel(g="a"), t).axes[0].lines) == 30


def test_a_store_of_a_square_grid_notices_swapped_names(rng, tmp_path):
    values, options = rng.normal(size=(2, 2, 40)), {"dim": "t", "out": tmp_path / "s", "draws": 200}
    ms.sample_groups(xr.DataArray(values, dims=["a", "b", "t"]), **options)
    with pytest.raises(ValueError, match="has the dimensions"):
        ms.sample_groups(xr.DataArray(values, dims=["b", "a", "t"]), **options)


def test_a_store_takes_two_keys_of_text_and_warns_of_an_empty_group(rng, tmp_path):
    keys = {"a": np.repeat(["p", "q", "r"], 40), "b": np.repeat(["u", "v", "v"], 40)}
    frame = pd.DataFrame(keys).assign(y=np.r_[rng.normal(size=80), np.full(40, np.nan)])
    trees = []
    for out in (None, tmp_path / "s.zarr"):
        with pytest.warns(ms.MMDWarning, match="1 of 3 groups"):
            trees.append(ms.sample_groups(frame, by=["a", "b"], nan_policy="omit", out=out))
    np.testing.assert_array_equal(*(tree.posterior["loc"] for tree in trees))


def test_absorbed_factors_may_be_a_list_of_columns(rng):
    frame = pd.DataFrame({"x": rng.normal(size=200), "k": np.arange(200) % 2})
    frame["y"] = rng.normal(frame["x"])
    firm, week = pd.Series(rng.choice(list("abc"), 200)), pd.Series(np.arange(200) % 7)
    options = {"formula": "y ~ x", "by": "k"}
    named = ms.fit_groups(frame.assign(f=firm, w=week), absorb=["f", "w"], **options)
    for factors in ([firm, week], [firm.to_numpy(), week.tolist()]):
        given = ms.fit_groups(frame, absorb=factors, **options)
        assert given["coef"].values == pytest.approx(named["coef"].values)
    with pytest.raises(ValueError, match="different indexes"):
        ms.fit_groups(frame, absorb=[firm[::-1], week[::-1]], **options)


def test_a_store_refuses_a_simulator_whose_prior_or_budget_has_changed(rng, tmp_path):
    def draw(theta, rng, size):
        return rng.normal(theta[0], size=size)

    def sampled(scale, budget):
        prior = {"a": stats.norm(0, scale)}
        model = ms.Simulator(draw, names=["a"], noise="rng", prior=prior, budget=budget)
        return ms.sample_groups(y, model, by=by, out=tmp_path / "s.zarr", draws=20, chains=1)

    y, by = rng.normal(size=60), np.arange(60) // 30
    first = sampled(5, 200).posterior["a"].values
    np.testing.assert_array_equal(sampled(5, 200).posterior["a"], first)
    with pytest.raises(ValueError, match=r"own_model\.prior"):
        sampled(0.01, 200)
    with pytest.raises(ValueError, match=r"own_model\.budget"):
        sampled(5, 300)
