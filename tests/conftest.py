import contextlib
import io
import json
import os
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

# Tests talk only to servers that they start, whatever the developer's own settings are.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_", "DASK_"))]:
    del os.environ[name]
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "MPLBACKEND": "agg"}


@pytest.fixture(scope="session", autouse=True)
def prefect_home(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))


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
