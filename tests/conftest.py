import contextlib
import gc
import io
import json
import os
import runpy
from pathlib import Path
from typing import NamedTuple

import certifi
import fsspec
import httpx
import numpy as np
import pytest
from hypothesis import settings
from processes import BIN, free_port, listening, started, until

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

# Tests talk only to servers that they start, whatever the developer's own settings are.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_", "DASK_"))]:
    del os.environ[name]
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "MPLBACKEND": "agg"}
# pytest's workers fill the cores already, so their threads for linear algebra would only spin.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# JAX's programs here are small, and take far longer to optimise than to run.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"

# The garbage collector is spared here, and in every process that a test starts.
STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(STARTUP)]))
collect_ignore = [STARTUP]


def pytest_collection_finish():
    """Spare the garbage collector the imported libraries, whose objects live to the end."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def prefect_home(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))


@pytest.fixture(scope="session", autouse=True)
def one_certificate(tmp_path_factory):
    """Each new HTTP client would load every public authority, though none vouches for loopback."""
    end = "-----END CERTIFICATE-----"
    file = tmp_path_factory.mktemp("trust") / "one.pem"
    file.write_text(certifi.contents().partition(end)[0] + end, "ascii")
    os.environ["SSL_CERT_FILE"] = os.environ["PREFECT_API_SSL_CERT_FILE"] = str(file)


@pytest.fixture(scope="module")
def client():
    from mmd_scale.runtime import cluster

    with cluster.local(2) as connected:
        yield connected


@pytest.fixture(scope="session")
def prefect_api(prefect_home):
    """The environment of a command that is to use the session's Prefect server."""
    from mmd_scale.flows import server

    with server.api():
        yield {**os.environ, "PREFECT_API_URL": server.get_current_settings().api.url}


@pytest.fixture(scope="session")
def s3_endpoint():
    """The URL of the session's S3 server."""
    port = free_port()
    with started(BIN / "moto_server", "-H", "127.0.0.1", "-p", port):
        until(lambda: listening(port))
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def s3_keys(s3_endpoint, monkeypatch):
    """The variables that lead to an empty s3://bucket, which are also set in this process."""
    keys = {
        "AWS_ENDPOINT_URL": s3_endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "a-secret-that-must-stay-put",
    }
    for name, value in keys.items():
        monkeypatch.setenv(name, value)
    httpx.post(f"{s3_endpoint}/moto-api/reset", timeout=60, trust_env=False).raise_for_status()
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    fsspec.filesystem("s3").mkdir("bucket")
    yield keys
    fsspec.get_filesystem_class("s3").clear_instance_cache()


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli():
    """The command line, in this process."""
    from mmd_scale.cli import main

    def run(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as ended,
        ):
            main(list(map(str, arguments)))
        return Result(ended.value.code or 0, out.getvalue(), err.getvalue())

    return run


@pytest.fixture
def rng():
    return np.random.default_rng(0)
