"""Dask clusters that someone else runs, SLURM, and an object store."""

import os
import shutil
import subprocess

import fsspec
import httpx
import numpy as np
import psutil
import pytest
import zarr
from processes import BIN, COMMAND, dask_cluster, free_port, run, started, until
from reference import ROOT, contaminated
from sweeping import ONE_WORKER, assert_same_results, configure, fill, planned

import mmd_scale as ms
from mmd_scale.runtime import cluster

pytestmark = pytest.mark.servers


def test_a_worker_killed_during_a_fit_changes_nothing(cli, tmp_path):
    zarr.create_array(
        tmp_path / "x.zarr", data=contaminated(3_000_000, 0.1, d=6), chunks=(100_000, 6)
    )
    command = "fit", tmp_path / "x.zarr", "--json"
    with dask_cluster(os.environ) as (address, victim), cluster.running(address) as client:
        client.wait_for_workers(2)
        (name,) = (worker for worker, pid in client.run(os.getpid).items() if pid == victim.pid)
        with started(
            *COMMAND, *command, "--scheduler", address, stdout=subprocess.PIPE, text=True
        ) as fit:
            until(
                lambda: any(str(key).startswith("curvature") for key in client.processing()[name])
            )
            victim.kill()
            assert fit.communicate(timeout=200)[0] == cli(*command).out != ""


def test_workers_are_checked_before_the_work(cli, tmp_path):
    with (
        dask_cluster(os.environ, workers=1) as (address, _),
        cluster.running(address, wait=120) as client,
    ):
        with pytest.raises(ConnectionError, match=r"cannot reach .*absent: share it"):
            cluster.check(client, {"share it": [str(tmp_path / "absent")]})
        with pytest.raises(ConnectionError, match="set PREFECT_API_URL"):
            cluster.check(client, {}, cluster.Api(f"http://127.0.0.1:{free_port()}/api"))
        client.run(lambda: setattr(__import__("mmd_scale"), "__version__", "0.0.1"))
        result = cli("fit", ROOT / "examples/newcomb.csv", "--scheduler", address)
        assert result.status == 2 and "version 0.0.1" in result.err


def test_a_wrong_address_is_a_clear_error(cli, tmp_path):
    result = cli(
        "sweep",
        configure(tmp_path),
        "--out",
        tmp_path / "s.zarr",
        "--scheduler",
        f"127.0.0.1:{free_port()}",
    )
    assert result.status == 2 and "cannot reach a Dask scheduler" in result.err


@pytest.mark.xdist_group("prefect")
def test_a_sweep_on_a_cluster_that_demands_tls(tmp_path, prefect_api):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-days",
        "1",
    ]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    prefix = "DASK_DISTRIBUTED__COMM__"
    tls = {f"{prefix}REQUIRE_ENCRYPTION": "True", f"{prefix}TLS__CA_FILE": str(certificate)}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        tls |= {
            f"{prefix}TLS__{role}__KEY": str(key),
            f"{prefix}TLS__{role}__CERT": str(certificate),
        }
    with dask_cluster(os.environ | tls, "tls", workers=1) as (address, _):
        config = configure(tmp_path, cluster={"scheduler": address})
        command = "sweep", config, "--out", tmp_path / "s.zarr"
        refused = run(*command, env=prefect_api)
        assert refused.returncode == 2 and "Traceback" not in refused.stderr
        result = run(*command, env=prefect_api | tls)
        assert result.returncode == 0, result.stderr
    assert_same_results(
        ms.open_draws(tmp_path / "s.zarr"),
        ms.open_draws(fill(planned(tmp_path), tmp_path / "p.zarr")),
    )


def test_slurm_runs_the_sbatch_example_from_a_read_only_install(tmp_path):
    isolated = ["unshare", "--net", "--uts", "--mount-proc", "--pid", "--kill-child"]
    if not shutil.which("slurmctld") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs SLURM's daemons, and root to give them namespaces")
    result = subprocess.run(
        [*isolated, "bash", ROOT / "tests/slurm_node.sh", ROOT, tmp_path],
        env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "NUMBA_OPT": "1"},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stderr + "".join(
        p.read_text() for p in tmp_path.glob("flow.log")
    )
    assert ms.open_draws(tmp_path / "s.zarr")["status/done"].all()
    assert "Name=mmd-scale " in (tmp_path / "jobs.log").read_text()


@pytest.mark.xdist_group("prefect")
def test_s3_fit_sweep_kill_and_resume(cli, tmp_path, prefect_api, s3_keys):
    environment, store = prefect_api | s3_keys, "s3://bucket/s.zarr"
    s3 = fsspec.filesystem("s3", use_listings_cache=False)
    s3.put(str(ROOT / "examples/newcomb.csv"), "bucket/data/x.csv")
    zarr.save_array("s3://bucket/x.zarr", np.loadtxt(ROOT / "examples/newcomb.csv", skiprows=1))
    for path in ("data/x.csv", "data/*.csv", "data", "x.zarr"):
        assert "27.5959" in cli("fit", f"s3://bucket/{path}").out

    cells = {"epsilon": [0.1], "seeds": 40}
    command = "sweep", configure(tmp_path, **cells, **ONE_WORKER), "--out", store
    with started(*COMMAND, *command, env=environment) as flow:
        until(lambda: s3.exists("bucket/s.zarr.lease"), pause=0.25)
        assert "another writer" in cli(*command).err
        until(lambda: s3.glob("bucket/s.zarr/status/done/c*"), pause=0.25)
        flow.kill()
    assert not ms.open_draws(store)["status/done"].all()
    configure(tmp_path, **cells, cluster={"workers": 2})
    result = run(*command, env=environment)
    assert result.returncode == 0, result.stderr
    plain = fill(planned(tmp_path, **cells), tmp_path / "p.zarr")
    assert_same_results(ms.open_draws(store), ms.open_draws(plain))

    secret = s3_keys["AWS_SECRET_ACCESS_KEY"]
    records = [
        httpx.post(f"{prefect_api['PREFECT_API_URL']}/{what}/filter").text
        for what in ("flow_runs", "logs")
    ]
    assert store in records[0] and secret not in "".join([*records, result.stdout, result.stderr])
    assert not any(secret.encode() in content for content in s3.cat(s3.find("bucket")).values())


def test_a_worker_that_is_slow_to_exit_is_ended_without_a_word():
    script = """
import atexit, logging, time
logging.basicConfig()
logging.root.handlers[0].setLevel(logging.WARNING)
from mmd_scale.runtime import cluster
with cluster.local(1) as client:
    client.run(lambda: atexit.register(time.sleep, 60) and None)
"""
    done = subprocess.run([BIN / "python", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_local_cluster_listens_on_loopback_only():
    with cluster.local(1) as client:
        processes = map(psutil.Process, [os.getpid(), *client.run(os.getpid).values()])
        sockets = [each for process in processes for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
