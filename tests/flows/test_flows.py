"""The flows, on real processes."""

import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys

import httpx
import numpy as np
import pytest
import xarray as xr
from processes import (
    BIN,
    COMMAND,
    dask_cluster,
    free_port,
    gone,
    listening,
    run,
    started,
    until,
    workers_of,
)
from reference import ROOT, mixed_table, newcomb
from sweeping import ONE_WORKER, assert_same_results, configure, fill, planned, write_toml

import mmd_scale as ms
from mmd_scale.runtime import cluster

pytestmark = pytest.mark.xdist_group("prefect")
#: Eight batches, so that a flow which is stopped after two has work left.
LONG = {"seeds": 40, **ONE_WORKER}
JOB = {"data": {"path": str(ROOT / "examples/newcomb.csv")}, "draws": 200, "seed": 3}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return ms.open_draws(fill(planned(folder, **LONG), folder / "s.zarr"))


@pytest.fixture(scope="module")
def on_shared_workers():
    """The option that sends a command to two workers which have done their imports once."""
    with dask_cluster(os.environ) as (address, _):
        with cluster.running(address, wait=None) as client:
            client.wait_for_workers(2, timeout=120)
        yield "--scheduler", address


@pytest.fixture
def flow_cli(cli, prefect_api, monkeypatch):
    """The command line in this process, with the session's Prefect server."""
    # A command sets this for its process, and later tests must not inherit it.
    monkeypatch.setenv("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    return cli


def batches_done(store):
    return len(list(store.glob("status/done/c*")))


def latest(environment, what, **query):
    response = httpx.post(f"{environment['PREFECT_API_URL']}/{what}/filter", json=query)
    return max(response.raise_for_status().json(), key=lambda each: each["created"])


@pytest.mark.servers
def test_a_sweep_is_a_flow_with_an_artifact(tmp_path, prefect_api):
    config = configure(tmp_path, **ONE_WORKER)
    result = run("sweep", config, "--out", tmp_path / "s.zarr", env=prefect_api)
    assert result.returncode == 0 and "mmd_bayes" in result.stdout, result.stderr
    tree = xr.open_datatree(tmp_path / "s.zarr")
    assert tree["estimates/loc"].dims == ("estimator", "epsilon", "n", "seed")
    assert_same_results(tree, ms.open_draws(fill(planned(tmp_path), tmp_path / "plain.zarr")))
    flow = latest(prefect_api, "flow_runs")
    assert flow["state_type"] == "COMPLETED"
    assert latest(prefect_api, "artifacts")["flow_run_id"] == flow["id"]


@pytest.mark.servers
def test_failed_cells_fail_the_flow_after_the_rest_finish(tmp_path, prefect_api, on_shared_workers):
    rare = {"model": "poisson", "truth": {"mu": 0.2}, "fixed": {}, "estimators": ["mle"]}
    config = configure(tmp_path, **rare, epsilon=[0.0], n=[4, 100], seeds=10)
    result = run("sweep", config, "--out", tmp_path / "s.zarr", *on_shared_workers, env=prefect_api)
    assert result.returncode == 1 and "data is constant" in result.stderr
    assert "Traceback" not in result.stderr
    assert latest(prefect_api, "flow_runs")["state_type"] == "FAILED"
    states = ms.Report(tmp_path / "s.zarr").diagnostics()
    assert (
        states["done"][0.0, 100] == 10 and states["failed"][0.0, 4] > 0 == states["waiting"].sum()
    )


@pytest.mark.servers
def test_chains_are_the_same_on_any_number_of_workers_and_resume(
    tmp_path, flow_cli, on_shared_workers
):
    for chains, options in ((20, ()), (100, on_shared_workers)):
        config = write_toml(tmp_path / "c.toml", JOB | ONE_WORKER | {"chains": chains})
        result = flow_cli("chains", config, "--out", tmp_path / "c.zarr", *options)
        assert result.status == 0 and "R-hat" in result.out, result.err
        if chains == 20:
            first = (tmp_path / "c.zarr/posterior/loc/c.0.0").stat().st_mtime_ns
    assert (tmp_path / "c.zarr/posterior/loc/c.0.0").stat().st_mtime_ns == first
    expected = ms.sample(newcomb(), chains=100, draws=200, seed=3).posterior["loc"]
    np.testing.assert_allclose(
        ms.open_draws(tmp_path / "c.zarr").posterior["loc"], expected, rtol=1e-12
    )


@pytest.mark.servers
def test_refits_append(tmp_path, flow_cli):
    config = write_toml(tmp_path / "r.toml", JOB | {"data": {"path": "x.npy"}})
    for shift in (0, 100):
        np.save(tmp_path / "x.npy", newcomb() + shift)
        result = flow_cli("refit", config, "--out", tmp_path / "h.zarr")
        assert result.status == 0, result.err
    means = ms.open_draws(tmp_path / "h.zarr").posterior["loc"].mean(("chain", "draw"))
    assert means.values == pytest.approx([27.6, 127.6], abs=0.2)
    assert abs(np.datetime64("now") - means["time"].values[-1]) < np.timedelta64(10, "m")


@pytest.mark.servers
@pytest.mark.parametrize("how", ["kill", "interrupt"])
def test_a_stopped_flow_leaves_no_process_and_resumes(
    tmp_path, prefect_api, flow_cli, on_shared_workers, uninterrupted, how
):
    store = tmp_path / "s.zarr"
    command = "sweep", configure(tmp_path, **LONG), "--out", store
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    options["env"] = {
        name: value for name, value in prefect_api.items() if name != "PREFECT_API_URL"
    }
    with started(*COMMAND, *command, **options) as flow:  # with its own temporary server
        until(store.with_suffix(".zarr.lease").exists)
        second = flow_cli(*command)
        assert second.status == 2 and f"another writer (process {flow.pid}" in second.err
        until(lambda: batches_done(store) >= 2)
        children = flow.children(recursive=True)
        if how == "kill":
            flow.kill()
        else:
            os.killpg(flow.pid, signal.SIGINT)
        until(lambda: gone([flow, *children]), 60)
        assert flow.wait() != 0
        assert how == "kill" or "Traceback" not in flow.stderr.read()
    seconds = ms.open_draws(store)["sample_stats/seconds"].compute()
    assert 20 <= seconds.count() < seconds.size
    assert flow_cli(*command, *on_shared_workers).status == 0
    resumed = ms.open_draws(store)
    assert_same_results(resumed, uninterrupted)
    xr.testing.assert_equal(resumed["sample_stats/seconds"].where(seconds.notnull()), seconds)


@pytest.mark.servers
def test_a_killed_worker_changes_nothing(tmp_path, prefect_api, uninterrupted):
    store = tmp_path / "s.zarr"
    config = configure(tmp_path, **LONG | {"cluster": {"workers": 2}})
    with started(*COMMAND, "sweep", config, "--out", store, env=prefect_api) as flow:
        until(lambda: batches_done(store) >= 2)
        workers_of(flow)[0].kill()
        assert flow.wait(300) == 0
    assert_same_results(ms.open_draws(store), uninterrupted)


@pytest.mark.servers
def test_a_full_disk_is_a_clear_error_and_resumes(
    tmp_path, prefect_api, flow_cli, on_shared_workers
):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    plain = fill(planned(tmp_path, **ONE_WORKER, seeds=10, draws=5000), tmp_path / "plain.zarr")
    command = "sweep", tmp_path / "sweep.toml", "--out", tmp_path / "s.zarr"
    result = run(*command, env=prefect_api, preexec_fn=limit)
    assert (
        result.returncode and "disk is full" in result.stderr and "Traceback" not in result.stderr
    )
    assert not ms.open_draws(tmp_path / "s.zarr")["estimates/loc"].count()
    assert flow_cli(*command, *on_shared_workers).status == 0
    assert_same_results(ms.open_draws(tmp_path / "s.zarr"), ms.open_draws(plain))


FATAL_CELL = """
import os, sys
from mmd_scale import flows
from mmd_scale.sweeps import cells

def fatal(plan, grid, batch):
    if 1 in batch.last_values:
        os._exit(1)
    grid.write(batch, *cells.compute(plan, *batch.leading_values, batch.last_values))
    return 0

if __name__ == "__main__":
    cells.run_batch = fatal
    flows.sweep(*sys.argv[1:])
"""


@pytest.mark.servers
def test_a_cell_that_kills_its_workers_is_recorded_while_the_rest_finish(tmp_path, prefect_api):
    (tmp_path / "run.py").write_text(FATAL_CELL)
    command = (
        sys.executable,
        tmp_path / "run.py",
        configure(tmp_path, **ONE_WORKER, epsilon=[0.1]),
        tmp_path / "s.zarr",
    )
    environment = prefect_api | {
        "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0",
        # As on a busy machine, the worker takes longer to restart than Dask would wait.
        "DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT": "0s",
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 1 and "seed 1: it killed its worker" in result.stderr
    assert ms.open_draws(tmp_path / "s.zarr")["status/done"].values.ravel().tolist() == [
        True,
        False,
        True,
    ]


@pytest.mark.servers
def test_released_chains_grow_behind_a_proxy_and_say_that_new_ones_differ(tmp_path, prefect_api):
    store = shutil.copytree(ROOT / "tests/stores/1/chains.zarr", tmp_path / "c.zarr")
    config = write_toml(
        tmp_path / "c.toml", JOB | ONE_WORKER | {"chains": 3, "draws": 20, "seed": 0}
    )
    environment = {k: v for k, v in prefect_api.items() if k.lower() != "no_proxy"}
    with socket.socket() as closed:  # bound and not listening, so a request through it fails
        closed.bind(("127.0.0.1", 0))
        environment["http_proxy"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = run("chains", config, "--out", store, env=environment)
    assert result.returncode == 0 and "earlier release" in result.stderr, result.stderr
    assert ms.open_draws(store)["status/revision"].values.tolist() == [1, 1, 4]


@pytest.mark.servers
def test_a_released_history_grows_incrementally(tmp_path, prefect_api, flow_cli):
    store = shutil.copytree(ROOT / "tests/stores/1/history.zarr", tmp_path / "h.zarr")
    before = ms.open_draws(store).load()
    job = json.loads(before.attrs["configuration"]) | {"incremental": True, "drift": True}
    job["reference"], job["data"] = "usual.zarr", {"path": "x.csv"}
    np.savetxt(tmp_path / "x.csv", newcomb(), header="passage_time", comments="")
    ms.summarize(newcomb() + 9).save(tmp_path / "usual.zarr")
    result = flow_cli("refit", write_toml(tmp_path / "r.toml", job), "--out", store)
    assert result.status == 0 and "p-value 0.001" in result.out, result.err
    after = ms.open_draws(store).load()
    xr.testing.assert_equal(after["posterior/loc"][:-1], before["posterior/loc"])
    assert latest(prefect_api, "artifacts")["key"] == "mmd-scale-drift"
    assert np.isnan(after["sample_stats/drift_pvalue"][:-1]).all()
    assert flow_cli("report", store, "--out", tmp_path / "h.html").status == 0


SERVED = """
import sys
from mmd_scale import flows

if __name__ == "__main__":
    parameters = dict(zip(("config", "out"), sys.argv[1:]))
    flows.refit.serve("watch", interval=5, parameters=parameters, limit=1)
"""


@pytest.mark.servers
def test_a_served_schedule_names_a_spoilt_column(tmp_path, cli, rng):
    def arrive(day, table):
        table.to_parquet(tmp_path / "arriving")
        (tmp_path / "arriving").rename(tmp_path / f"days/{day}.parquet")

    def artifacts():
        query = {"artifacts": {"key": {"any_": ["mmd-scale-drift-by-column"]}}}
        return httpx.post(f"{api}/artifacts/filter", json=query, timeout=60).json()

    (tmp_path / "days").mkdir()
    (tmp_path / "serve.py").write_text(SERVED)
    job = {"posterior": False, "drift": True, "data": {"path": "days"}}
    config, store, port = write_toml(tmp_path / "job.toml", job), tmp_path / "h.zarr", free_port()
    api = f"http://127.0.0.1:{port}/api"
    environment = os.environ | {
        "PREFECT_HOME": str(tmp_path / "home"),
        "PREFECT_API_URL": api,
        "PREFECT_RUNNER_POLL_FREQUENCY": "1",
        "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "1",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "DO_NOT_TRACK": "1",
    }
    options = {"env": environment, "cwd": tmp_path}
    server = "server", "start", "--host", "127.0.0.1", "--port", port, "--analytics-off", "--no-ui"
    arrive(1, mixed_table(rng, 2000))
    with started(BIN / "prefect", *server, **options):
        until(lambda: listening(port))
        with started(sys.executable, "serve.py", config, store, **options):
            until(lambda: batches_done(store))
            arrive(2, mixed_table(rng, 2000).assign(city="Oslo"))
            (artifact,) = until(artifacts, pause=0.5)
    assert {row["column"] for row in json.loads(artifact["data"]) if row["drift"]} >= {"city"}
    assert cli("report", store, "--out", page := tmp_path / "h.html").status == 0
    assert ">city<" in page.read_text()


@pytest.mark.servers
def test_a_flow_fails_on_drift_and_no_password_reaches_the_server(tmp_path, prefect_api, rng):
    from mmd_scale import flows

    (tmp_path / "days").mkdir()
    keys = {"drift": True, "posterior": False, "data": {"path": "days"}}
    job, store = str(write_toml(tmp_path / "job.toml", keys)), str(tmp_path / "h.zarr")
    mixed_table(rng, 2000).to_parquet(tmp_path / "days/1.parquet")
    flows.refit(job, store, fail_on_drift=True)
    mixed_table(rng, 2000).assign(size=-5.0).to_parquet(tmp_path / "days/2.parquet")
    with pytest.raises(RuntimeError, match="drift in size"):
        flows.refit(job, store, fail_on_drift=True)
    for arguments in (["s3://me:MADEUP@bucket/h.zarr"], [store, "tcp://me:MADEUP@127.0.0.1:1"]):
        with pytest.raises(ValueError, match="password"):
            flows.refit(job, *arguments)
    last = latest(prefect_api, "flow_runs")
    assert last["state_type"] == "FAILED" and "MADEUP" not in json.dumps(last)
