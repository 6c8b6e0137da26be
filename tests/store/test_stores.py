"""Stores grow, resume, refuse what is not theirs, and open in every format."""

import datetime
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from reference import ROOT
from sweeping import assert_same_results, fill, planned

import mmd_scale as ms
from mmd_scale.jobs.config import Sweep
from mmd_scale.store import format, grid, single
from mmd_scale.store.axes import encode_axis
from mmd_scale.store.lease import writing
from mmd_scale.sweeps import cells
from mmd_scale.sweeps.plan import Plan


def test_growth_gives_the_results_of_one_run(tmp_path, monkeypatch):
    larger = planned(tmp_path, epsilon=[0.05, 0.1, 0.0], n=[50, 20], seeds=12)
    store = fill(planned(tmp_path), tmp_path / "grown.zarr")
    before = xr.open_datatree(store).load()
    with monkeypatch.context() as patch:  # a kill after the arrays have grown
        patch.setattr(format, "commit", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fill(larger, store)
    xr.testing.assert_identical(xr.open_datatree(store).load(), before)
    assert grid.remaining(str(store), larger.layout) == 72 - 6
    grown = ms.open_draws(fill(larger, store))
    assert_same_results(grown, ms.open_draws(fill(larger, tmp_path / "once.zarr")))
    kept = grown["sample_stats/seconds"].sel(epsilon=[0.0, 0.1], n=[50], seed=[0, 1, 2])
    np.testing.assert_array_equal(kept, before["sample_stats/seconds"])


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"draws": 60}, "draws"),
        ({"truth": {"loc": 1.0}}, r"truth\.loc"),
        ({"outliers": {"dist": "point", "loc": 1000.0}}, r"outliers\.count"),
        ({"seeds": 2}, "seeds"),
        ({"epsilon": [0.0]}, "epsilon"),
    ],
)
def test_another_configuration_is_refused(cli, tmp_path, change, key):
    store = fill(planned(tmp_path), tmp_path / "s.zarr", 0)
    with pytest.raises(ValueError, match=key):
        fill(planned(tmp_path, **change), store)
    assert cli("sweep", tmp_path / "sweep.toml", "--out", store).status == 2


def test_foreign_folders_newer_formats_and_second_writers_are_refused(cli, tmp_path):
    store, config = fill(planned(tmp_path), tmp_path / "s.zarr", 1), tmp_path / "sweep.toml"
    zarr.save_array(tmp_path / "other.zarr", np.ones(3))
    for out in (tmp_path / "other.zarr", tmp_path / "other.zarr/zarr.json"):
        assert "not a store" in cli("sweep", config, "--out", out, "--overwrite").err
    for out in (tmp_path, config):
        assert "would overwrite" in cli("sweep", config, "--out", out, "--overwrite").err
    assert config.exists() and zarr.load(tmp_path / "other.zarr").sum() == 3
    zarr.open_group(store).attrs["format_version"] = 99
    assert "version 99" in cli("sweep", config, "--out", store).err
    with pytest.raises(ValueError, match="upgrade"):
        ms.open_draws(store)


def test_a_deposed_writer_cannot_write(tmp_path):
    plan = planned(tmp_path)
    with writing(str(tmp_path / "s.zarr")) as lease:
        handle = grid.Grid.prepared(lease, plan.layout)
    with writing(lease.store), pytest.raises(PermissionError, match="no longer the writer"):
        cells.run_batch(plan, handle, next(grid.pending(lease.store, plan.layout)))


def test_unfinished_cells_never_look_like_results(tmp_path):
    store = fill(planned(tmp_path), tmp_path / "s.zarr")
    zarr.open_group(store)["status/done"][1] = False  # as after a kill before the last write
    tree = ms.open_draws(store)
    assert tree["posterior/loc"].chunks and tree["posterior/loc"].sel(epsilon=0.1).isnull().all()
    report = ms.Report(store)
    assert report.errors()["cells"].xs(0.1, level="epsilon").eq(0).all()
    assert "3 are unfinished" in report.html()
    assert "6 are unfinished" in ms.Report(fill(planned(tmp_path), tmp_path / "t.zarr", 0)).html()


@pytest.mark.parametrize(
    "store",
    sorted((ROOT / "tests/stores").glob("*/*.zarr")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_stores_of_every_format_open_whole(store):
    tree = ms.open_draws(store).load()
    expected = json.loads(store.with_suffix(".json").read_text())
    assert tree.attrs["format_version"] == int(store.parent.name)
    assert {name: float(tree[name].sum()) for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_released_sweep_still_grows(tmp_path, version):
    store = shutil.copytree(ROOT / f"tests/stores/{version}/sweep.zarr", tmp_path / "s.zarr")
    configuration = json.loads(ms.open_draws(store).attrs["configuration"]) | {"seeds": 4}
    assert (
        ms.open_draws(fill(Plan.of(Sweep.model_validate(configuration)), store))[
            "status/done"
        ].sum()
        == 8
    )


def stored_and_opened(folder, name, labels):
    axis = {name: (name, *encode_axis(name, labels))}
    estimates = xr.Dataset({"loc": (name, np.ones(len(labels)))}, axis, format.stamp("estimates"))
    single.write(xr.DataTree(estimates), str(folder / "a.zarr"))
    return ms.open_draws(folder / "a.zarr").indexes[name]


@pytest.mark.filterwarnings("error:.*does not have a Zarr V3 specification")
def test_a_key_may_be_called_status(tmp_path):
    assert list(stored_and_opened(tmp_path, "status", ["open", "shut"])) == ["open", "shut"]


@pytest.mark.parametrize(
    "labels",
    [
        [datetime.date(1600, 1, 1), datetime.date(9999, 12, 31)],
        pd.to_datetime(["2024-01-01 00:00:00.000000001", "2024-01-01 00:00:00.000000002"]),
        pd.to_timedelta([1, 1500], "ms"),
        pd.date_range("2024", periods=2, tz="Europe/Paris"),
        pd.date_range("2024", periods=2, tz="dateutil/Europe/Paris"),
        pd.date_range("2024", periods=2, tz=datetime.timezone(datetime.timedelta(hours=2), "CEST")),
    ],
)
def test_keys_of_any_year_and_time_zone_come_back(tmp_path, labels):
    assert list(stored_and_opened(tmp_path, "day", labels)) == list(labels)


def test_a_stored_summary_still_gives_the_fit_of_its_rows():
    x = np.random.default_rng(0).normal(5, 2, 3000)
    stored = ms.open_summary(ROOT / "tests/stores/2/normal.summary")
    found, expected = (ms.fit(data, bandwidth=3.0) for data in (stored, x))
    assert found.n == 3000 and found.params == pytest.approx(expected.params, abs=1e-5)
