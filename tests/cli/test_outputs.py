"""No output harms an input, and each is written whole or not at all."""

import csv
import os
import subprocess
import sys
import tracemalloc

import fsspec
import numpy as np
import pandas as pd
import pytest

import mmd_scale as ms
from mmd_scale.cli import terminal
from mmd_scale.runtime import locations

ROWS = pd.DataFrame({"k": ["a", "b"] * 50, "x": np.random.default_rng(0).normal(size=100)})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """d/a.csv, with a link to the folder, one to the file, and a folder that holds a link to d."""
    monkeypatch.chdir(tmp_path)
    for name in ("d", "outer"):
        (tmp_path / name).mkdir()
    ROWS.to_csv("d/a.csv", index=False)
    os.symlink("d", "link")
    os.symlink("d/a.csv", "soft.csv")
    os.symlink("../d", "outer/inner")
    os.link("d/a.csv", "hard.csv")
    return tmp_path


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("flags", [["--scores"], ["--by", "k", "--out"]])
@pytest.mark.parametrize(
    ("source", "out"),
    [
        *((name, "d/a.csv") for name in ("d/a.csv", "d", "d/*.csv", "link", "soft.csv", "outer")),
        *(("d/a.csv", name) for name in ("link/a.csv", "soft.csv", "hard.csv", "d/../d/a.csv")),
        *((name, "d/new.csv") for name in ("d", "d/*.csv", "l*k", "**/*.csv", "outer")),
        *((f"{scheme}{{}}/d/a.csv", "d/a.csv") for scheme in ("file://", "local://")),
    ],
)
def test_an_output_never_replaces_an_input_or_lands_in_one(cli, folder, source, out, flags):
    before = snapshot(folder)
    result = cli("fit", source.format(folder), "--column", "x", *flags, out)
    assert result.status == 2 and "the data" in result.err
    assert snapshot(folder) == before


def test_an_output_beside_an_input_is_written(cli, folder):
    assert cli("fit", "d/a*.csv", "--scores", "d/scores.csv").status == 0
    assert len(pd.read_csv("d/scores.csv")) == 100


def test_stores_pictures_and_reports_keep_out_of_their_inputs(cli, folder):
    assert cli("summarize", "d/a.csv", "--out", "s.zarr").status == 0
    assert cli("sample", "d/a.csv", "--draws", 400, "--out", "p.zarr").status == 0
    (folder / "job.toml").write_text('[data]\npath = "d"\n')
    ROWS.to_csv("memory://bucket/d/a.csv", index=False)
    before = snapshot(folder)
    for command in (
        ["sample", "s.zarr", "--out", "s.zarr", "--overwrite"],
        ["sample", "d", "--out", "d/p.zarr"],
        ["sample", "memory://bucket/d", "--out", "memory://bucket/d/p.zarr"],
        ["summarize", "d", "--out", "link/s.zarr"],
        ["test", "d/a.csv", "outer", "--plot", "d/w.png"],
        ["report", "p.zarr", "--out", "p.zarr/r.html"],
        ["chains", "job.toml", "--out", "d/c.zarr"],
        ["refit", "job.toml", "--out", "d/h.zarr"],
    ):
        result = cli(*command)
        assert result.status == 2 and "the data" in result.err, command
    assert snapshot(folder) == before
    fsspec.filesystem("memory").rm("bucket", recursive=True)


KILLED = """
import os, sys
from mmd_scale.cli import main
from pathlib import Path
replace = Path.replace
Path.replace = lambda a, b: os._exit(9) if sys.argv[-1] in (a.name, b.name) else replace(a, b)
main(sys.argv[1:])
"""


@pytest.mark.parametrize("flags", [["--scores"], ["--by", "k", "--out"]])
def test_a_kill_leaves_the_earlier_file(folder, flags):
    (folder / "o.csv").write_text("earlier")
    command = [sys.executable, "-c", KILLED, "fit", "d/a.csv", "--column", "x", *flags, "o.csv"]
    assert subprocess.run(command, capture_output=True).returncode == 9
    assert (folder / "o.csv").read_text() == "earlier"


def test_a_failed_write_leaves_the_earlier_store_and_no_draft(cli, folder, monkeypatch):
    assert cli("sample", "d/a.csv", "--draws", 400, "--out", "p.zarr").status == 0
    before = snapshot(folder)

    def full_disk(*_):
        raise OSError("no space left")

    monkeypatch.setattr("mmd_scale.store.format.commit", full_disk)
    assert cli("sample", "d/a.csv", "--out", "p.zarr", "--overwrite").status == 2
    assert snapshot(folder) == before and ms.open_draws("p.zarr").posterior.sizes["draw"] == 400


def test_a_replaced_file_keeps_its_mode_and_its_link(folder):
    os.chmod("d/a.csv", 0o600)
    locations.overwrite("soft.csv", b"new")
    assert os.path.islink("soft.csv") and (folder / "d/a.csv").read_bytes() == b"new"
    assert os.stat("d/a.csv").st_mode & 0o777 == 0o600


def test_keys_stay_text_in_their_cells(cli, folder):
    keys = ["a\r=1+1", "=A1", "b\nc", 'd"e', "007"]
    ROWS.assign(k=keys * 20).to_parquet("t.parquet")
    assert cli("fit", "t.parquet", "--column", "x", "--by", "k", "--out", "o.csv").status == 0
    with open("o.csv", newline="") as file:
        found = [row[0] for row in csv.reader(file)][1:]
    assert sorted(found) == sorted(["a\r=1+1", "'=A1", "b\nc", 'd"e', "007"])


def test_keys_that_are_floats_are_printed_whole():
    frame = pd.DataFrame({"shop": [120001.0, 120002.5], "loc": 1 / 3}).set_index("shop")
    assert terminal.table(frame).split()[2:] == ["120001", "0.3333", "120002.5", "0.3333"]


def test_a_name_that_no_store_can_hold_is_refused_before_the_work(cli, folder, monkeypatch):
    ROWS.rename(columns={"k": "site/plot"}).to_csv("t.csv", index=False)
    monkeypatch.setattr("mmd_scale.groups.dataset.tabulated", None)
    result = cli("fit", "t.csv", "--column", "x", "--by", "site/plot", "--out", "o.zarr")
    assert result.status == 2 and "'site/plot'" in result.err and not os.path.exists("o.zarr")


def test_nested_keys_cost_memory_by_their_groups(cli, folder):
    ids = np.arange(5000).repeat(2)
    table = pd.DataFrame({"id": ids, "name": 7 * ids, "x": np.random.default_rng(0).normal(ids)})
    table = pd.concat([table[:40]] * 5 + [table.assign(x=np.nan)])
    table.to_parquet("t.parquet")
    tracemalloc.start()
    result = cli("fit", "t.parquet", "--column", "x", "--by", "id", "--by", "name", "--json")
    with pytest.warns(ms.MMDWarning):
        fits = ms.fit_groups(table, by=["id", "name"], nan_policy="omit")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 5000**2 / 2  # half of one variable over every pair of keys
    assert len(result.json) == 5000 and result.json[3]["name"] == 21
    assert float(fits["loc"].sel(id=3, name=21)) == pytest.approx(result.json[3]["loc"])
    assert fits["n"].sel(id=[3, 4], name=[21, 35]).values.tolist() == [[10, 0], [0, 0]]
