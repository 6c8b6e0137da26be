"""A table that pandas wrote reads back as itself, and untidy ones give their rows or the cause."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import mmd_scale as ms
from mmd_scale.files import arrays
from mmd_scale.files.columns import Request
from mmd_scale.files.source import opened

RNG = np.random.default_rng(0)
X = RNG.normal(20, 5, 120).round(2)
PIECES = [
    "'",
    "''",
    '"',
    ",",
    ";",
    "|",
    "\t",
    "\\",
    '\\"',
    "\n",
    "#",
    " ",
    "=",
    "é",
    "1",
    "a",
    "b c",
]
# Spaces around a cell are dropped, and a line that starts with # and a space is a comment.
TEXT = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
TEXT = TEXT.filter(lambda text: text == text.strip())


@settings(max_examples=60)
@given(
    names=st.lists(TEXT, min_size=2, max_size=6, unique=True),
    cuts=st.lists(st.integers(1, 59), max_size=3, unique=True),
    order=st.permutations(["name", "id", "x"]),
    kind=st.sampled_from(["csv", "tsv", "parquet"]),
    lazy=st.booleans(),
    seed=st.integers(0, 100),
)
def test_any_split_of_an_awkward_table_reads_back(
    tmp_path_factory, names, cuts, order, kind, lazy, seed
):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("table")
    table = pd.DataFrame(
        {"name": rng.choice(names, 60), "id": rng.integers(3, size=60), "x": X[:60]}
    )
    table.loc[rng.integers(60), "x"] = np.nan
    gap = int(rng.integers(60))
    for k, rows in enumerate(np.split(np.arange(60), sorted(cuts))):
        part = table.iloc[rows][order]
        if gap in rows:  # which makes floats of this file's ids
            part = part.assign(id=part["id"].where(rows != gap))
        if kind == "parquet":
            part.to_parquet(folder / f"{k}.parquet", index=False, row_group_size=7)
        else:
            part.to_csv(folder / f"{k}.{kind}", index=False, sep="," if kind == "csv" else "\t")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "IN_MEMORY", 10 if lazy else arrays.IN_MEMORY)
        with opened(folder, Request(["x"], keys=["name", "id"])) as source:
            x, keys = (each.compute() if lazy else each for each in (source.data, source.keys))
    np.testing.assert_array_equal(x["x"], table["x"])
    assert keys["name"].tolist() == table["name"].tolist()
    ids = keys["id"].reset_index(drop=True)
    assert (
        ids.nunique() == table["id"].drop(gap).nunique() and ids.isna().tolist().index(True) == gap
    )
    assert ids.drop(gap).astype(float).tolist() == table["id"].drop(gap).tolist()


def test_an_apostrophe_joins_no_rows(cli, tmp_path):
    names = ["'t Hart", *(f"n{k}" for k in range(118)), "Jones'"]
    pd.DataFrame({"name": names, "x": X}).to_csv(tmp_path / "a.csv", index=False)
    assert cli("fit", tmp_path / "a.csv", "--json").json["n"] == 120


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("gaps", [20, 1500])
def test_a_columns_kind_is_that_of_all_the_files(cli, tmp_path, kind, gaps):
    rows = pd.DataFrame({"x": X.round(), "site": ["a", "b", "1"] * 40})
    rows["y"] = rows["x"] + RNG.normal(size=120)
    empty = pd.DataFrame({"x": None, "site": None, "y": np.ones(gaps)})
    parts = empty, rows[rows["site"] == "1"], rows[rows["site"] != "1"]
    (tmp_path / "d").mkdir()
    for k, part in enumerate(parts):
        getattr(part, f"to_{kind}")(tmp_path / f"d/{k}.{kind}", index=False)
    getattr(pd.concat(parts), f"to_{kind}")(tmp_path / f"all.{kind}", index=False)
    for path in ("d", f"all.{kind}"):
        fit = cli("fit", tmp_path / path, "--formula", "y ~ x + site", "--json").json
        assert fit["columns"] == ["x", "site[T.a]", "site[T.b]"] and fit["n"] == 120


@pytest.mark.parametrize("lazy", [False, True])
def test_an_ordered_factor_keeps_its_order_over_files(cli, tmp_path, monkeypatch, lazy):
    monkeypatch.setattr(arrays, "IN_MEMORY", 10 if lazy else arrays.IN_MEMORY)
    for k, levels in enumerate([["mid", "high"], ["low", "mid"]]):
        dose = pd.Categorical(levels * 60, levels, ordered=True)
        pd.DataFrame({"dose": dose, "y": X + k}).to_parquet(tmp_path / f"{k}.parquet")
    found = cli("fit", tmp_path, "--formula", "y ~ dose", "--json").json
    assert found["columns"] == ["dose[T.mid]", "dose[T.high]"]
    found = cli("fit", tmp_path, "--column", "y", "--by", "dose", "--json").json
    assert [group["dose"] for group in found] == ["low", "mid", "high"]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_categorical_of_pandas_keeps_its_first_level(cli, tmp_path, monkeypatch, lazy):
    monkeypatch.setattr(arrays, "IN_MEMORY", 10 if lazy else arrays.IN_MEMORY)
    arm = pd.Categorical(["drug", "placebo", "diet"] * 40, ["placebo", "unused", "drug", "diet"])
    table = pd.DataFrame({"arm": arm, "y": X})
    table.to_parquet(tmp_path / "trial.parquet", row_group_size=50)
    fit = cli("fit", tmp_path / "trial.parquet", "--formula", "y ~ arm", "--json").json
    assert fit["columns"] == ["arm[T.drug]", "arm[T.diet]"]
    assert fit["columns"] == list(ms.fit(table, formula="y ~ arm").columns)


def test_zeros_of_a_plain_zarr_array_are_counts(cli, tmp_path):
    counts = RNG.poisson(1, 1000)
    array = zarr.create_array(tmp_path / "a.zarr", data=counts, zarr_format=2)
    array.attrs["_ARRAY_DIMENSIONS"] = ["row"]
    assert cli("fit", tmp_path / "a.zarr", "--model", "poisson", "--json").json["n"] == 1000
    assert ms.fit(array, "poisson").params == ms.fit(counts, "poisson").params


def test_zeros_that_xarray_masks_are_pointed_out(cli, tmp_path):
    counts, path = xr.Dataset({"x": ("row", np.arange(100) % 10)}), tmp_path / "a.zarr"
    counts.to_zarr(path, zarr_format=2, encoding={"x": {"_FillValue": 0}})
    for name in (path, path / "x"):
        result = cli("fit", name, "--column", "x", "--json")
        assert result.json["n"] == 90 and "fill value of 'x' is 0" in result.err


def test_chunks_that_were_never_written_are_no_data(cli, tmp_path):
    options = {"shape": (200,), "chunks": (20,), "dtype": float, "fill_value": -9999}
    zarr.create_array(tmp_path / "a.zarr", **options)[:120] = X
    result = cli("fit", tmp_path / "a.zarr", "--json")
    assert result.json["n"] == 120 and "never written" in result.err


@pytest.mark.parametrize(("unit", "calendar"), [("days", "noleap"), ("months", "standard")])
def test_a_calendar_stops_no_fit_and_is_no_data(cli, tmp_path, unit, calendar):
    times = "time", np.arange(120), {"units": f"{unit} since 2000-01-01", "calendar": calendar}
    xr.Dataset({"x": ("time", X), "seen": times}, {"time": times}).to_zarr(
        tmp_path / "a.zarr", consolidated=False
    )
    assert cli("fit", tmp_path / "a.zarr", "--json").json["columns"] == ["x"]
    assert "holds dates" in cli("fit", tmp_path / "a.zarr", "--column", "seen").err


@pytest.mark.parametrize("name", ["t", "t/data", "t/data/*/*/*.parquet", "t/data/0110/day=1"])
def test_an_iceberg_table_is_refused_by_name(cli, tmp_path, name):
    for folder in ("t/data/0110/day=1", "t/metadata"):
        (tmp_path / folder).mkdir(parents=True)
    pd.DataFrame({"x": X}).to_parquet(tmp_path / "t/data/0110/day=1/0.parquet")
    (tmp_path / "t/metadata/00000-a.metadata.json").write_text(json.dumps({"format-version": 2}))
    assert "Iceberg" in cli("fit", tmp_path / name, "--column", "x").err


def test_a_station_file_with_titles_units_and_remarks(cli, tmp_path):
    lines = ["Sometown", "Height 40m, opened 1990", "  yyyy  mm  af  rain", "        days    mm"]
    lines += [
        f"  {2000 + k // 12}  {k % 12}  ---  {x}" + "  Provisional" * (k > 110)
        for k, x in enumerate(X)
    ]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    result = cli("fit", tmp_path / "a.txt", "--delimiter", "space", "--column", "rain", "--json")
    assert result.json["params"] == pytest.approx(ms.fit(X).params) and "units" in result.err


@pytest.mark.parametrize("units", [",mm", "site,(mm/day)", ",1/s"])
def test_a_line_of_units_is_passed_over_and_said(cli, tmp_path, units):
    (tmp_path / "a.csv").write_text("\n".join(["name,x", units, *(f"a,{x}" for x in X)]))
    result = cli("fit", tmp_path / "a.csv", "--json")
    assert (result.json["n"], result.json["left_out"]) == (120, 0) and "units" in result.err


@pytest.mark.parametrize("copies", [1, 20])
@pytest.mark.parametrize(
    "between",
    ["k,x", ",\n By year ,\nk,x", "\nyear,total", "\nyear,low,high\n1,2,3", "\nTotals\nk,x"],
)
def test_a_second_table_is_named_and_no_advice_pools_the_two(cli, tmp_path, between, copies):
    rows = [f"{k},{x}" for k, x in enumerate(X)]
    (tmp_path / "a.csv").write_text("\n".join(["k,x", *rows * copies, between, *rows[:20]]))
    result = cli("fit", tmp_path / "a.csv", "--column", "x")
    assert result.status == 2 and "second table" in result.err and "--missing" not in result.err


def test_a_limit_of_detection_is_not_called_missing(cli, tmp_path):
    (tmp_path / "a.csv").write_text("\n".join(["k,x", "a,<0.5", *(f"b,{x}" for x in X)]))
    result = cli("fit", tmp_path / "a.csv")
    assert result.status == 2 and "detection" in result.err and "--missing" not in result.err


@pytest.mark.parametrize("layout", [{"chunks": (200,)}, {"chunks": (20,), "shards": (200,)}])
def test_cells_that_were_never_written_are_no_data_in_any_layout(cli, tmp_path, layout):
    path = tmp_path / "a.zarr"
    zarr.create_array(path, shape=(200,), dtype=float, fill_value=-1, **layout)[:120] = X
    assert cli("fit", path, "--json").json["n"] == 120


def test_an_array_takes_one_number_as_an_option(cli, tmp_path, rng):
    counts, x = rng.binomial(10, 0.3, 200), rng.normal(size=200)
    xr.Dataset({"k": ("row", counts), "x": ("row", x)}).to_zarr(
        tmp_path / "a.zarr", consolidated=False
    )
    np.save(tmp_path / "a.npy", np.c_[counts, x])
    pd.DataFrame({"k": counts, "x": x}).to_csv(tmp_path / "a.csv", index=False)
    intercepts = []
    for file, k, x, trials in [("csv", "k", "x", 10), ("zarr", "k", "x", 10), ("npy", 1, 2, 10.0)]:
        options = "--column", k, "--covariate", x, "--model", "binom", "--trials", trials, "--json"
        intercepts.append(cli("fit", tmp_path / f"a.{file}", *options).json["params"]["intercept"])
    assert intercepts == pytest.approx([intercepts[0]] * 3)


def test_cells_that_were_never_written_are_found_before_any_scaling(cli, tmp_path):
    options = {
        "dimension_names": ["row"],
        "attributes": {"scale_factor": 0.01},
        "fill_value": -9999,
    }
    group = zarr.open_group(tmp_path / "a.zarr")
    group.create_array("x", shape=(200,), dtype="i2", **options)[:120] = np.round(100 * X)
    assert cli("fit", tmp_path / "a.zarr", "--column", "x", "--json").json["n"] == 120
