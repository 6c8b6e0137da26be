"""Labels win over positions, ids stay exact, and numbers are numbers in any container."""

import datetime
import uuid
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
import xarray as xr
from reference import vector
from scipy import signal

import mmd_scale as ms

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"k": np.repeat(["a", "b"], 100), "x": RNG.normal(size=200)})
TABLE = TABLE.assign(y=2 * TABLE["x"] + RNG.normal(size=200), w=RNG.uniform(1, 2, 200))
TABLE = TABLE.assign(c=np.arange(200) % 25, z=RNG.normal(size=200))
HOLDERS = {
    "pandas": lambda column: column,
    "xarray": lambda column: column.rename_axis("t").to_xarray(),
    "dask": lambda column: dd.from_pandas(column, 3, sort=False),
}


@pytest.mark.parametrize("first", HOLDERS)
@pytest.mark.parametrize("second", HOLDERS)
@pytest.mark.parametrize(
    ("option", "column"), [("covariates", "x"), ("weights", "w"), ("clusters", "c"), ("by", "k")]
)
def test_rows_in_another_order_are_refused(first, second, option, column):
    def fit_problem(other):
        function = ms.fit_groups if option == "by" else ms.fit
        return function(HOLDERS[first](TABLE["y"]), **{option: HOLDERS[second](other)})

    assert np.sum(fit_problem(TABLE[column]).n) == 200
    with pytest.raises(ValueError, match="different indexes"):
        fit_problem(TABLE[column][::-1])


def test_a_default_index_names_no_rows():
    dated = xr.DataArray(TABLE["y"].to_numpy(), {"t": pd.date_range("2024", periods=200)})
    read = dd.from_map(lambda k: TABLE[["y"]][k : k + 50].reset_index(drop=True), range(0, 200, 50))
    expected = vector(ms.fit(TABLE["y"], covariates=TABLE[["x"]]).params)
    for y in (dated, read):
        assert vector(ms.fit(y, covariates=TABLE[["x"]]).params) == pytest.approx(expected)


def test_a_grid_checks_the_index_of_what_its_cells_share():
    grid = xr.DataArray(RNG.normal(size=(2, 200)), {"t": np.arange(200)}, ("cell", "t"))
    with pytest.raises(ValueError, match="different indexes"):
        ms.fit_groups(grid, dim="t", covariates=TABLE["x"][::-1])


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
def test_values_by_column_go_by_their_labels():
    rows, widths = TABLE[["x", "w"]], pd.Series({"w": 0.5, "x": 2.0})
    assert ms.fit(rows, bandwidth=widths).bandwidth.tolist() == [2.0, 0.5]
    assert ms.fit(rows, fixed={"loc": widths}).params["loc"] == pytest.approx([2.0, 0.5])
    held = ms.fit(TABLE["y"], covariates=rows, fixed={"coef": widths})
    assert held.params["coef"] == pytest.approx([2.0, 0.5])
    with pytest.raises(ValueError, match="has the labels"):
        ms.fit(rows, bandwidth=widths.rename({"w": "v"}))


def test_a_posteriors_coefficients_go_by_their_labels():
    draws = ms.sample(TABLE, formula="y ~ x + z", chains=2)
    expected = ms.posterior_predictive(draws, TABLE[:3])
    turned = draws.sel(covariate=["z", "x"]).map_over_datasets(lambda group: group.transpose())
    turned.attrs = draws.attrs
    xr.testing.assert_identical(ms.posterior_predictive(turned, TABLE[:3]), expected)
    with pytest.raises(ValueError, match="labels"):
        ms.posterior_predictive(draws.sel(covariate=["z"]), TABLE[:3])


IDS = [*(2**60 + k // 20 for k in range(400)), None]
VALUES = RNG.normal(np.r_[RNG.normal(size=20).repeat(20), 0])


@pytest.mark.parametrize(
    "table",
    [
        pl.DataFrame({"id": IDS, "x": VALUES}),
        pl.DataFrame({"id": pl.Series(IDS, dtype=pl.Int128), "x": VALUES}),
        pa.table({"id": IDS, "x": VALUES}),
        pa.table({"id": pa.array([k and Decimal(k) for k in IDS], pa.decimal128(20)), "x": VALUES}),
        pd.DataFrame({"id": pd.Series(IDS, dtype=object), "x": VALUES}),
    ],
    ids=["polars", "int128", "arrow", "decimal", "objects"],
)
def test_ids_beyond_a_floats_precision_stay_apart(table):
    options = {"nan_policy": "omit", "fixed": {"scale": 1}}
    assert ms.fit_groups(table, by="id", **options)["id"].values.tolist() == sorted(set(IDS[:-1]))
    expected = ms.fit(VALUES[:-1], clusters=np.arange(400) // 20, **options).stderr["loc"]
    for found in (ms.fit(table, clusters="id", **options), ms.fit(VALUES, clusters=IDS, **options)):
        assert found.stderr["loc"] == pytest.approx(expected)


def test_groups_take_dask_arrays_of_unknown_length():
    lazy = dd.from_pandas(TABLE, 2)
    fits = ms.fit_groups(lazy["x"].to_dask_array(), by=(lazy["c"] % 2).to_dask_array())
    assert fits["n"].values.tolist() == [104, 96]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("time", [2021, 2020]),
        ("time", pd.to_datetime(["2024-01-02", "2024-01-01"])),
        ("hour", pd.to_datetime(["2024-01-01", "2024-07-01"]).tz_localize("Europe/Paris")),
        ("day", [datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)]),
        ("lag", pd.to_timedelta([1, 2], "D")),
        ("sick", [True, False]),
        ("an id", [2**62, 2**62 + 1]),
        ("dose", pd.Categorical(["low", "high"], ["low", "high"], ordered=True)),
    ],
)
def test_stored_keys_keep_their_type_and_order(tmp_path, name, keys):
    table = pd.DataFrame({name: pd.Series(keys).repeat(100).array, "x": TABLE["x"]})
    options = {"by": name, "method": "bootstrap", "chains": 1, "draws": 20}
    expected = ms.sample_groups(table, **options).posterior["loc"]
    for _ in ("written", "resumed"):
        found = ms.sample_groups(table, out=tmp_path / "s.zarr", **options).posterior["loc"]
        assert list(map(repr, found.indexes[name])) == list(map(repr, expected.indexes[name]))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", ["done", "site/plot", "a\\b", "..", "__x"])
def test_a_key_that_no_store_can_hold_is_refused_up_front(tmp_path, name):
    with pytest.raises(ValueError, match="cannot hold the name"):
        ms.sample_groups(TABLE[["k", "x"]].rename(columns={"k": name}), by=name, out=tmp_path / "s")
    assert not list(tmp_path.iterdir())


def test_the_keys_of_a_parquet_file_keep_their_types(cli, tmp_path):
    keys = {
        "id": pa.array([2**62, 2**62 + 1] * 100),
        "day": pa.array([datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)] * 100),
        "sick": pa.array([True, False] * 100),
        "site": pa.array([uuid.UUID(int=k).bytes for k in (1, 2)] * 100, pa.uuid()),
    }
    pa.parquet.write_table(pa.table(keys | {"x": TABLE["x"]}), tmp_path / "t.parquet")
    flags = [part for name in keys for part in ("--by", name)]
    found = cli("fit", tmp_path / "t.parquet", "--column", "x", *flags, "--json").json
    assert [found[0][name] for name in keys] == [2**62, "2024-01-01", True, str(uuid.UUID(int=1))]


@pytest.mark.parametrize("convert", [float, Decimal])
def test_numbers_held_as_objects_are_numbers(convert):
    held = TABLE.assign(**{k: TABLE[k].map(convert).astype(object) for k in "xy"})
    expected = vector(ms.fit(TABLE, formula="y ~ x").params)
    for fit in (ms.fit(held, formula="y ~ x"), ms.fit(held["y"], covariates=held[["x"]])):
        assert vector(fit.params) == pytest.approx(expected)
    assert ms.fit(held["y"]).params == pytest.approx(ms.fit(TABLE["y"]).params)
    counts = pl.Series(RNG.poisson(5, 100))
    assert ms.fit(counts.cast(pl.Int128), "poisson").params == ms.fit(counts, "poisson").params


@pytest.mark.parametrize("words", [["no", "yes"], ["No", "YES"], [False, True]])
def test_a_yes_or_no_response_is_0_or_1(cli, tmp_path, words):
    ones = 1 * (TABLE["y"] + 2 * TABLE["z"] > 0)
    table = TABLE.assign(y=pd.Series(np.array(words, object)[ones]))
    expected = ms.fit(ones, "bernoulli", covariates=TABLE[["x"]]).params["coef"]
    found = [
        ms.fit(table, "bernoulli", formula="y ~ x").params,
        ms.fit(table["y"], "bernoulli", covariates=TABLE[["x"]]).params,
    ]
    for kind in ("csv", "parquet"):
        getattr(table, f"to_{kind}")(path := tmp_path / f"t.{kind}")
        for flags in (["--formula", "y ~ x"], ["--column", "y", "--covariate", "x"]):
            found.append(cli("fit", path, "--model", "bernoulli", *flags, "--json").json["params"])
    assert [each["coef"][0] for each in found] == pytest.approx([expected[0]] * 6)


@pytest.mark.parametrize("n", [500, 80_000])
@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
def test_counted_rows_in_serial_order_are_the_repeated_rows(n):
    rng = np.random.default_rng(n)
    x, counts = signal.lfilter([1], [1, -0.8], rng.normal(size=n)), rng.geometric(0.3, n)
    counts[: n // 2] = 1  # so that equal stretches of points are unequal stretches of rows
    counted = ms.fit(x, counts=counts, serial=True, bandwidth=2.0)
    repeated = ms.fit(np.repeat(x, counts), serial=True, bandwidth=2.0)
    # They differ only in the few points that straddle two stretches.
    assert counted.stderr["loc"] == pytest.approx(repeated.stderr["loc"], rel=0.05)
