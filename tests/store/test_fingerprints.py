"""A store knows its data by everything that matters, and by nothing else."""

import shutil

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from reference import ROOT
from scipy import stats

import mmd_scale as ms
from mmd_scale.data.fingerprints import fingerprint

QUICK = {"method": "bootstrap", "chains": 1, "draws": 20}


def table_of(seed, n=64):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "y": rng.normal(size=n),
            "id": 2**62 + rng.permutation(n),
            "k": rng.choice(["a", "b"], n),
            "day": pd.Timestamp("2024") + pd.to_timedelta(rng.permutation(n), "D"),
        }
    )


@given(st.integers(0, 10**6), st.integers(0, 63), st.integers(1, 63), st.integers(1, 9))
def test_no_change_leaves_the_fingerprint_and_no_chunking_changes_it(seed, i, step, parts):
    table, j = table_of(seed), (i + step) % 64

    def with_cell(column, value):
        changed = table.copy()
        changed.loc[i, column] = value
        return changed

    order = np.arange(64)
    order[[i, j]] = j, i
    tables = [
        table,
        table.iloc[order],
        table.drop(i),
        table.assign(x=-table["x"]),
        table.assign(x=table["x"].to_numpy()[order]),
        table.assign(x=table["y"], y=table["x"]),
        table.rename(columns={"x": "z"}),
        table.astype({"k": pd.CategoricalDtype(["b", "a"])}),
        with_cell("x", np.nextafter(table["x"][i], 9)),
        with_cell("x", np.nan),
        with_cell("id", table["id"][i] + 1),
        with_cell("k", table["k"][i] + " "),
        with_cell("k", None),
        with_cell("day", table["day"][i] + pd.Timedelta(1, "s")),
    ]
    x = table[["x", "y"]].to_numpy()
    grid = xr.DataArray(x, {"row": np.arange(64)}, ("row", "column"))
    arrays = [x, -x, x[order], x[:, ::-1], x.reshape(32, 4), grid, grid.assign_coords(row=order)]
    found = [fingerprint(each) for each in (*tables, *arrays)]
    assert len(set(found)) == len(found)
    assert fingerprint(dd.from_pandas(table, parts)) == found[0]
    assert fingerprint(da.from_array(x, (parts, 1))) == found[len(tables)]


def test_a_store_of_groups_refuses_any_other_data(tmp_path):
    table, out = table_of(0, 200), tmp_path / "table.zarr"
    options = {"by": "k", "formula": "y ~ x", "out": out, **QUICK}
    first = ms.sample_groups(table, **options).load()
    assert ms.sample_groups(dd.from_pandas(table, 3), **options).posterior.equals(first.posterior)
    for other in (table.rename(columns={"x": "y", "y": "x"}), table[::-1]):
        with pytest.raises(ValueError, match="other data"):
            ms.sample_groups(other, **options)
    grid = xr.DataArray(
        table["x"].to_numpy().reshape(2, -1), {"t": np.arange(100.0)}, ("cell", "t")
    )
    options = {"dim": "t", "covariates": "t", "out": tmp_path / "grid.zarr", **QUICK}
    ms.sample_groups(grid, **options)
    for other in (-grid, grid.copy(data=grid.values[:, ::-1]), grid.assign_coords(cell=[5, 6])):
        with pytest.raises(ValueError, match="other data"):
            ms.sample_groups(other, **options)


def test_a_store_notices_that_a_function_of_the_formula_changed(tmp_path):
    def sampled(sign):
        def turned(x):
            return sign * x

        table = table_of(0, 200)
        return ms.sample_groups(table, by="k", formula="y ~ turned(x)", out=tmp_path / "s", **QUICK)

    assert sampled(1).posterior.equals(sampled(1).posterior)
    with pytest.raises(ValueError, match="other data"):
        sampled(-1)


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
def test_a_prior_is_known_by_its_numbers_and_not_its_address(tmp_path):
    table = table_of(0, 200).assign(x=lambda t: t["x"] + 6 * (t["y"] > 0))[["k", "x"]]
    options = {"by": "k", "out": tmp_path / "s.zarr", "chains": 2, "draws": 50}
    laws = [stats.dirichlet(weights) for weights in ([2, 2], [2, 2], [2, 3])]
    for law in laws[:2]:
        ms.sample_groups(table, "normal_mixture", prior={"weights": law}, **options)
    with pytest.raises(ValueError, match="made with prior"):
        ms.sample_groups(table, "normal_mixture", prior={"weights": laws[2]}, **options)


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
@pytest.mark.parametrize("kind", ["table", "grid"])
def test_groups_of_format_2_resume_on_their_own_rows_only(tmp_path, kind):
    rows = pd.read_csv(ROOT / "tests/saved_fits/1/rows.csv")[["site", "normal"]]
    grid = xr.DataArray(
        rows["normal"].to_numpy().reshape(2, -1) + 5, {"cell": [2, 1]}, ("cell", "row")
    )
    data, other = (rows, rows[1:]) if kind == "table" else (grid, -grid)
    out = shutil.copytree(ROOT / f"tests/stores/2/{kind}_groups.zarr", tmp_path / "s.zarr")
    options = {"out": out, "chains": 2, "draws": 50} | (
        {"by": "site"} if data is rows else {"dim": "row"}
    )
    before = ms.open_draws(out).load()
    with pytest.raises(ValueError, match="other data"):
        ms.sample_groups(other, **options)
    assert ms.sample_groups(data, **options).posterior.equals(before.posterior)
