"""One Prefect API for a flow and all its workers: the user's, or a temporary one."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from mmd_scale.runtime.cluster import Api

_START_WAIT = 300  # seconds: ample for a new database's migrations on a busy machine
_ANSWER_WAIT = 2  # seconds for one check of the server's health, which is then tried again
_PAUSE = 0.2  # seconds between those checks, short enough to add little to the start
_FLUSH_WAIT = 5  # seconds for Prefect to send what it has queued, which bounds the delay at exit
_LOG_TAIL = 500  # characters of the server's log in a message, which hold its last error
# This script runs the server, and first prints its port.
# The server ends when its standard input closes, which the death of its parent also does.
_SERVE = """
import os, shutil, sys, threading

def watch():
    os.read(0, 1)  # sys.stdin has a lock, which would abort an interpreter that is exiting
    shutil.rmtree(os.environ["PREFECT_HOME"], ignore_errors=True)
    os._exit(0)

threading.Thread(target=watch, daemon=True).start()
import socket
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
os.dup2(2, 1)
import uvicorn
from prefect.server.api.server import create_app

config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error", lifespan="on")
uvicorn.Server(config).run([listener])
"""


@contextlib.contextmanager
def api() -> Iterator[None]:
    """Provide a Prefect API within the context: the user's, or else a temporary local server."""
    url = get_current_settings().api.url
    if url:
        try:
            api_at(url).probe()
        except (OSError, httpx.HTTPError) as error:
            raise ConnectionError(
                f"cannot reach the Prefect API of PREFECT_API_URL: {error}"
            ) from None
        yield
        return
    with _temporary_server() as temporary_url, temporary_settings({PREFECT_API_URL: temporary_url}):
        try:
            yield
        finally:
            _flush()


@contextlib.contextmanager
def _temporary_server() -> Iterator[str]:
    """Yield the API's URL of a new local Prefect server, which stops when the context ends."""
    home = tempfile.mkdtemp(prefix="mmd-scale-prefect-")
    # The server must not migrate the user's own database, so it is not told of that.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith("PREFECT") and "DATABASE" in name)
    }
    environment |= {"PREFECT_HOME": home, "PREFECT_UI_ENABLED": "false"}
    # The flows use no blocks, whose registration would take a sixth of the start.
    environment["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
    log = Path(home, "server.log")
    with log.open("wb") as errors:
        server = subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment,
            cwd=home,
            start_new_session=True,
        )
    with server:
        assert server.stdout
        port = int(server.stdout.readline() or 0)  # 0 if the server died before it printed one
        url = f"http://127.0.0.1:{port}/api"
        _wait_until_healthy(url, server, log)
        yield url


def api_at(url: str) -> Api:
    """Return the API at a URL, with the certificate checks that Prefect's settings ask for."""
    settings = get_current_settings().api
    if settings.tls_insecure_skip_verify:
        return Api(url, trust=False)
    return Api(url, trust=settings.ssl_cert_file or True)


def _wait_until_healthy(url: str, server: subprocess.Popen[bytes], log: Path) -> None:
    """Wait for the server to answer, or raise ConnectionError if it exits or takes too long."""
    deadline = time.monotonic() + _START_WAIT
    with httpx.Client(timeout=_ANSWER_WAIT, trust_env=False) as client:
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.HTTPError):
                if client.get(f"{url}/health").is_success:
                    return
            time.sleep(_PAUSE)
    log_tail = log.read_text()[-_LOG_TAIL:]
    raise ConnectionError(f"the temporary Prefect server did not start: {log_tail}")


def _flush() -> None:
    """Send what Prefect has queued, or it would wait at exit for a server that is gone."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=_FLUSH_WAIT)
    EventsWorker.drain_all(timeout=_FLUSH_WAIT)
