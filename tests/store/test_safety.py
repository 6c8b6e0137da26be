"""No store touches another path, has two writers, or loses anything in silence."""

import json
import shutil
import subprocess
import sys

import arviz_stats
import fsspec
import numpy as np
import psutil
import pytest
import xarray as xr
from reference import ROOT
from sweeping import assert_same_results, fill, planned

import mmd_scale as ms
from mmd_scale.runtime import locations
from mmd_scale.store import format, grid, lease

RACER = """
import sys, time
from mmd_scale.store import lease
lease._PATIENCE = 3.0
lease._RENEWAL = 0.3
lease._read(sys.argv[1] + ".lease")
print("ready", flush=True)
sys.stdin.readline()
try:
    with lease.writing(sys.argv[1]):
        print("writer", flush=True)
        sys.stdin.readline()
except PermissionError:
    print("refused", flush=True)
"""


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.servers)])
def place(request, tmp_path):
    if request.param == "local":
        return str(tmp_path)
    request.getfixturevalue("s3_keys")
    return "s3://bucket"


def test_no_name_touches_another_store(cli, tmp_path, place):
    name, plan = "run[1]*.zarr", planned(tmp_path, estimators=["mle"], epsilon=[0.0])
    before = ms.open_draws(fill(plan, f"{place}/run1.zarr")).load()
    fill(plan, f"{place}/{name}")
    command = "sample", ROOT / "examples/newcomb.csv", "--out", f"{place}/{name}", "--overwrite"
    assert cli(*command).status == 0
    assert ms.open_draws(f"{place}/{name}").attrs["kind"] == "posterior"
    xr.testing.assert_identical(ms.open_draws(f"{place}/run1.zarr").load(), before)


@pytest.mark.parametrize("abandoned", [False, True])
def test_of_racing_processes_one_writes(place, abandoned):
    if abandoned:
        with fsspec.open(f"{place}/s.zarr.lease", "w") as file:
            json.dump({"token": "old", "host": "elsewhere", "pid": 1}, file)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", RACER, f"{place}/s.zarr"]
    racers = [subprocess.Popen(command, **pipes) for _ in range(4)]
    assert all(racer.stdout.readline() == "ready\n" for racer in racers)
    for racer in racers:
        print(file=racer.stdin, flush=True)
    said = sorted(racer.stdout.readline().strip() for racer in racers)
    for racer in racers:
        racer.communicate()
    assert said == ["refused"] * 3 + ["writer"]


def test_a_dead_writer_is_succeeded_without_locks_or_sight_of_other_processes(
    tmp_path, monkeypatch
):
    code = "import os, sys; from mmd_scale.store.lease import writing\n"
    code += "with writing(sys.argv[1]): os._exit(0)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "s.zarr"], check=True)
    monkeypatch.setattr("fcntl.flock", lambda *_: 1 / 0)
    monkeypatch.setattr(lease, "_PATIENCE", 0.3)

    def denied(*_):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil, "Process", denied)
    with lease.writing(str(tmp_path / "s.zarr")) as held:
        held.check()
    assert not list(tmp_path.iterdir())


@pytest.mark.servers
@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_an_empty_folder_marker_is_no_store(place):
    fsspec.filesystem("s3").call_s3("put_object", Bucket="bucket", Key="s.zarr/")
    assert format.root("s3://bucket/s.zarr") is None


@pytest.mark.parametrize("released", [False, True])
def test_a_lost_chunk_is_reported_and_computed_again(tmp_path, released):
    plan, store = planned(tmp_path), tmp_path / "s.zarr"
    shutil.copytree(ROOT / "tests/stores/1/sweep.zarr", store) if released else fill(plan, store)
    next(store.glob("posterior/loc/c.1*")).unlink()
    with pytest.warns(ms.MMDWarning, match="3 finished cells have lost a chunk of posterior/loc"):
        assert ms.open_draws(store)["status/done"].sum() == 3
    assert grid.remaining(str(store), plan.layout) == 3
    whole = fill(plan, tmp_path / "whole.zarr")
    assert_same_results(*(ms.open_draws(s).sel(epsilon=[0.1]) for s in (fill(plan, store), whole)))


def test_a_posterior_that_has_lost_draws_is_refused(tmp_path):
    store = shutil.copytree(ROOT / "tests/stores/1/posterior.zarr", tmp_path / "p.zarr")
    shutil.rmtree(store / "posterior/loc/c")
    with pytest.raises(ValueError, match="lost the chunk posterior/loc"):
        ms.open_draws(store)


@pytest.mark.parametrize("kind", ["sweep", "chains", "history", "posterior"])
def test_draws_go_to_netcdf_and_arviz(tmp_path, kind):
    tree = ms.open_draws(ROOT / f"tests/stores/1/{kind}.zarr")
    assert np.isfinite(arviz_stats.summary(tree)["mean"].astype(float)).all()
    tree.to_netcdf(tmp_path / "d.nc")
    with xr.open_datatree(tmp_path / "d.nc") as again:
        np.testing.assert_array_equal(again["posterior/loc"], tree["posterior/loc"])


def test_a_grown_store_records_each_cells_revision(tmp_path):
    store = shutil.copytree(ROOT / "tests/stores/1/sweep.zarr", tmp_path / "s.zarr")
    before = ms.open_draws(store).load()
    after = ms.open_draws(fill(planned(tmp_path, seeds=4), store))
    assert (after["status/revision"] == [1, 1, 1, format.REVISION]).all()
    xr.testing.assert_equal(after["posterior/loc"].isel(seed=slice(3)), before["posterior/loc"])


KILLED = """
import os, sys
import mmd_scale as ms
from mmd_scale.cli import main
from mmd_scale.store import format, grid, replacement

step, command, store = sys.argv[1:4]
owner = {"write": grid.Grid, "commit": format, "_move": replacement}[step]
plain = getattr(owner, step)

def killed(*arguments):
    if step == "_move":
        format.begin(arguments[1], format.stamp("replacement"))
    else:
        plain(*arguments)
    os._exit(9)

setattr(owner, step, killed)
if command == "groups":
    ms.sample_groups([1, 2, 3, 4, 6] * 2, by=[0] * 5 + [1] * 5, out=store, overwrite=True, draws=7)
main(["sample", sys.argv[4], "--out", store, "--overwrite", "--draws", "7"])
"""


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
@pytest.mark.parametrize(
    ("step", "command", "draws"),
    [("commit", "sample", 20), ("write", "groups", 20), ("_move", "groups", 7)],
)
@pytest.mark.servers
def test_a_killed_overwrite_leaves_one_whole_result(cli, place, step, command, draws):
    store, file = f"{place}/s.zarr", ROOT / "examples/newcomb.csv"
    assert cli("sample", file, "--out", store, "--draws", 20).status == 0
    assert (
        subprocess.run([sys.executable, "-c", KILLED, step, command, store, file]).returncode == 9
    )
    left = ms.open_draws(store).load()
    assert left.posterior.sizes["draw"] == draws and left.posterior["loc"].notnull().all()
    with lease.writing(store):
        pass
    xr.testing.assert_identical(ms.open_draws(store).load(), left)
    assert {name.split("/")[0] for name in locations.contents(place)} == {"s.zarr"}


def test_the_draft_of_a_killed_write_goes_with_the_next(tmp_path):
    code = "import os, sys; from mmd_scale.runtime import locations\n"
    code += "with locations.replacing(sys.argv[1]) as draft: draft.touch(); os._exit(9)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.json"])
    assert len(list(tmp_path.iterdir())) == 1
    with locations.replacing(tmp_path / "b.json") as live:
        live.touch()
        locations.overwrite(str(tmp_path / "c.json"), b"")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["b.json", "c.json"]


def test_a_remote_glob_may_have_brackets_in_its_folder(cli, place, rng):
    for name in ("run[1]/a.csv", "run[1]/b.csv", "run1/c.csv"):
        locations.make_folder(f"{place}/{name}"[:-6])
        locations.overwrite(f"{place}/{name}", "\n".join(map(str, rng.normal(size=50))).encode())
    assert cli("fit", f"{place}/run[1]/*.csv", "--json").json["n"] == 100
