"""The files under deploy/, the notebooks, and the report in a browser."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest
import yaml
from processes import BIN, free_port, listening, started, until
from reference import ROOT
from sweeping import ONE_WORKER, configure

import mmd_scale as ms
from mmd_scale.jobs.config import RefitJob
from mmd_scale.monitoring.file_summaries import FileSummaries

pytestmark = pytest.mark.servers
# Every line of the notebooks runs, but on fewer seeds and workers, and a coarser map.
SMALLER = {"seeds = 40": r"seeds = 3\ncluster.workers = 1", "0:1:16j, 0:1:24j": "0:1:4j, 0:1:6j"}


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]}")


def test_both_schedules_fire(tmp_path):
    from mmd_scale.privacy import silence_telemetry

    silence_telemetry()
    port = free_port()
    api = f"http://127.0.0.1:{port}/api"
    environment = os.environ | {
        "PREFECT_HOME": str(tmp_path / "home"),
        "PREFECT_API_URL": api,
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "1",
        "MMD_SCALE_CONFIGS": str(tmp_path / "flows"),
        "MMD_SCALE_STORES": str(tmp_path),
    }
    for folder in ("flows", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    earlier = RefitJob.load(tmp_path / "flows/flights_refit.toml")
    FileSummaries.of(
        earlier, str(tmp_path / "history.zarr")
    )  # so the schedule has no file left to read
    configure(tmp_path, **ONE_WORKER).replace(tmp_path / "flows/talk_table.toml")
    deployments = (ROOT / "deploy/prefect.yaml").read_text()
    (tmp_path / "prefect.yaml").write_text(
        re.sub(r'cron: "[^"]*"', 'cron: "* * * * *"', deployments)
    )
    prefect, options = (BIN / "prefect", "--no-prompt"), {"env": environment, "cwd": tmp_path}

    def completed():
        query = {"flow_runs": {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}}}
        runs = httpx.post(f"{api}/flow_runs/filter", json=query, timeout=60).json()
        assert all(run["state_type"] == "COMPLETED" and run["auto_scheduled"] for run in runs), runs
        return len({run["deployment_id"] for run in runs}) == 2

    server = "server", "start", "--host", "127.0.0.1", "--port", port, "--analytics-off", "--no-ui"
    with started(*prefect, *server, **options):
        until(lambda: listening(port))
        for command in ("work-pool create mmd-scale --type process", "deploy --all"):
            done = subprocess.run(
                [*prefect, *command.split()], capture_output=True, text=True, **options
            )
            assert done.returncode == 0, done.stdout + done.stderr
        with started(*prefect, "worker", "start", "--pool", "mmd-scale", **options):
            until(completed, 400, 1.0)
    assert ms.open_draws(tmp_path / "sweep.zarr")["status/done"].all()
    history = ms.open_draws(tmp_path / "history.zarr")
    assert float(history.posterior["loc"].isel(time=0).mean()) == pytest.approx(-10, abs=1.5)
    assert history["sample_stats/files_read"][0] == 0 and history["sample_stats/n"][0] == 11_159


def test_compose_is_valid_and_publishes_only_on_loopback():
    command = [program("docker-compose"), "-f", ROOT / "deploy/compose.yaml", "config"]
    services = yaml.safe_load(subprocess.check_output(command))["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port.split(":")[0] if isinstance(port, str) else port["host_ip"] for port in ports} == {
        "127.0.0.1"
    }


def test_the_image_is_not_root_and_copies_what_exists():
    lines = [line.split() for line in (ROOT / "deploy/Dockerfile").read_text().splitlines() if line]
    assert [words[1] for words in lines if words[0] == "USER"] == ["1000"]
    assert all(
        (ROOT / name).exists() for words in lines if words[0] == "COPY" for name in words[1:-1]
    )


def strict(schema):
    """The operator's schemas let a misspelt key through."""
    for child in [*schema.get("properties", {}).values(), schema.get("items", {})]:
        if child:
            strict(child)
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def test_kubernetes_manifests_fit_their_schemas():
    import jsonschema

    folder = ROOT / "deploy/kubernetes"
    subprocess.run([BIN / "kubernetes-validate", "--strict", folder / "sweep.yaml"], check=True)
    files = importlib.metadata.files("dask-kubernetes")
    for manifest in yaml.safe_load_all((folder / "cluster.yaml").read_text()):
        (definition,) = (f for f in files if f.match(f"crds/{manifest['kind'].lower()}.yaml"))
        version = yaml.safe_load(definition.read_text())["spec"]["versions"][0]
        schema = strict(version["schema"]["openAPIV3Schema"]["properties"]["spec"])
        validator = jsonschema.Draft4Validator(schema)
        validator.validate(manifest["spec"])
        assert not validator.is_valid(manifest["spec"] | {"replica": 1})


@pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)
def test_notebooks_run_and_draw(path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("MMD_SCALE_ROWS", "5000000")
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    monkeypatch.delenv("MPLBACKEND")
    text = path.read_text("utf-8")
    for large, small in SMALLER.items():
        text = text.replace(large, small)
    notebook = nbclient.execute(nbformat.reads(text, 4), cwd=str(path.parent), timeout=400)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_the_report_loads_in_a_browser_from_itself_alone(tmp_path):
    probe = (
        "<script>onload = () => document.title = [[...document.images].filter(i => i.naturalWidth)"
        ".length, performance.getEntriesByType('resource').length,"
        "document.documentElement.scrollWidth > innerWidth]</script>"
    )
    (page := tmp_path / "r.html").write_text(
        ms.Report(ROOT / "tests/stores/1/sweep.zarr").html() + probe, "utf-8"
    )
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.check_output(
        [program("chromium", "chromium-browser"), *flags, page.as_uri()], text=True, timeout=120
    )
    assert "<title>3,0,false</title>" in shown


def test_the_digits_network_beats_a_diagonal_normal(tmp_path):
    """Even after a third of the example's steps."""
    script = tmp_path / "digits.py"
    script.write_text(
        (ROOT / "examples/digits.py").read_text("utf-8").replace("1500", "500"), "utf-8"
    )
    printed = subprocess.check_output([BIN / "python", script, tmp_path / "d.png"], text=True)
    network, normal = map(float, re.findall(r"(-?[\d.]+)$", printed, re.MULTILINE)[-2:])
    assert network < normal and (tmp_path / "d.png").exists()


def test_containers_get_their_sizes_one_build_and_time_to_start():
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    assert sum("build" in service for service in services.values()) == 1
    cluster = next(yaml.safe_load_all((ROOT / "deploy/kubernetes/cluster.yaml").read_text()))
    (worker,) = cluster["spec"]["worker"]["spec"]["containers"]
    limit = worker["args"][worker["args"].index("--memory-limit") + 1]
    assert "--nthreads" in worker["args"] and limit == worker["resources"]["limits"]["memory"] + "B"
    assert "TIMEOUTS__CONNECT" in (ROOT / "deploy/kubernetes/sweep.yaml").read_text()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_the_images_commands_run_as_an_ordinary_user_on_a_read_only_install():
    """With the image's environment, and a home of the user's own."""
    variables = dict(re.findall(r"(\w+)=(\S+)", (ROOT / "deploy/Dockerfile").read_text()))
    user, port = {"user": 54321, "group": 54321, "extra_groups": []}, free_port()
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, 54321, 54321)
        environment = {k: v.replace("/tmp", home) for k, v in variables.items()}
        environment |= {"HOME": home, "USER": "mmd", "PATH": f"{BIN}:/usr/bin:/bin"}
        # This user compiles the loops afresh, which is quicker with less optimisation.
        environment |= {"PYTHONPATH": os.environ["PYTHONPATH"], "NUMBA_OPT": "1"}
        options = {"env": environment, "cwd": home, **user}
        try:
            subprocess.run([BIN / "python", "-c", "import mmd_scale"], check=True, **options)
        except (PermissionError, subprocess.CalledProcessError):
            pytest.skip("the interpreter or the checkout is closed to other users")
        server = "server", "start", "--host", "127.0.0.1", "--port", port, "--analytics-off"
        with started(BIN / "prefect", *server, **options):
            until(lambda: listening(port))
            page = httpx.get(f"http://127.0.0.1:{port}/", follow_redirects=True, timeout=60)
            assert page.status_code == 200 and "<html" in page.text
            environment["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
            config = configure(Path(home), **ONE_WORKER)
            command = BIN / "mmd-scale", "sweep", config, "--out", "s.zarr"
            done = subprocess.run(command, capture_output=True, text=True, **options)
            assert done.returncode == 0, done.stderr
