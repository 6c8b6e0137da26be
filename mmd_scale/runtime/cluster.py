"""Starting or joining a Dask cluster, and checking that it can do the work."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import ssl
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import dask
import httpx
from dask.system import CPU_COUNT
from dask.utils import parse_timedelta
from distributed import Client, LocalCluster, WorkerPlugin

from mmd_scale import __version__
from mmd_scale.errors import require
from mmd_scale.privacy import bypass_proxies, silence_telemetry
from mmd_scale.runtime import locations

LOOPBACK = "127.0.0.1"
_ANY_PORT = f"{LOOPBACK}:0"
#: Seconds to wait for a running cluster's first worker, unless the user says otherwise.
WORKER_WAIT = 20
# Seconds for a scheduler and for Prefect's API to answer: few, so a wrong address is soon reported.
_CONNECT_WAIT, _API_WAIT = 5, 10
_PROBED_FILES = 3  # a few files show whether their folder can be reached
# Ctrl-C reaches every process of a terminal, and it is the parent that closes the cluster.
_IGNORE_INTERRUPTS = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n"
# Under Dask's own setting glibc maps every temporary array anew, which triples a batch's time.
# These are the highest values that glibc's own tuning reaches on 64 bits: see mallopt(3).
_MALLOC = {
    f"distributed.nanny.pre-spawn-environ.MALLOC_{name}_THRESHOLD_": size
    for name, size in (("TRIM", 2**26), ("MMAP", 2**25))
}
# Dask gives up a worker that is not back 15 s after its death, and closes it even while it starts.
# On a busy machine the imports take that long, and a cluster could so lose all its workers.
_AWAIT_RESTARTS = {"distributed.deploy.lost-worker-timeout": "1 day"}


class Api(NamedTuple):
    """The URL of Prefect's API. ``trust`` is a file of certificates, or whether to check any."""

    url: str
    trust: str | bool = True

    def probe(self) -> None:
        """Raise an error unless the server answers.

        Any answer will do, since a server may want the credentials that tasks carry.
        """
        bypass_proxies()
        configured = os.environ.get("PREFECT_API_SSL_CERT_FILE")
        file = self.trust if isinstance(self.trust, str) else configured
        verify = self.trust and (ssl.create_default_context(cafile=file) if file else True)
        httpx.get(f"{self.url}/health", timeout=_API_WAIT, verify=verify)


@contextlib.contextmanager
def running(
    address: str, wait: float | None = WORKER_WAIT, patience: float = 0
) -> Iterator[Client]:
    """Yield a client of a cluster that is already running. Dask's configuration supplies any TLS.

    Its scheduler may take ``patience`` seconds to appear, and a worker ``wait`` seconds more.
    If ``wait`` is None, no worker is awaited.
    """
    configured = os.environ.get("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT")
    timeout = max(patience, parse_timedelta(configured or _CONNECT_WAIT))
    try:
        client = Client(address, timeout=timeout)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cause = error.__cause__ or error
        raise ConnectionError(f"cannot reach a Dask scheduler at {address}: {cause}") from None
    with client:
        if wait:
            _await_worker(client, max(wait, timeout), f"Start one with: dask worker {address}")
        yield client


@contextlib.contextmanager
def local(workers: int | None = None, dashboard: str | None = None) -> Iterator[Client]:
    """Yield a client of a new cluster of one-thread processes, which listen on loopback only."""
    with (
        _quiet_about_slow_exits(),
        dask.config.set(_MALLOC | _AWAIT_RESTARTS),
        LocalCluster(
            n_workers=workers or CPU_COUNT,
            threads_per_worker=1,
            host=LOOPBACK,
            dashboard_address=dashboard or _ANY_PORT,
            silence_logs=logging.CRITICAL,
            preload=[_IGNORE_INTERRUPTS],
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextlib.contextmanager
def _quiet_about_slow_exits() -> Iterator[None]:
    """Drop the warning that a closed worker was killed for exiting slowly, which loses nothing.

    ``silence_logs`` misses the warning where Prefect has put a handler on the root logger.
    """

    def matters(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Worker process still alive")

    nanny = logging.getLogger("distributed.nanny")
    nanny.addFilter(matters)
    try:
        yield
    finally:
        nanny.removeFilter(matters)


@contextlib.contextmanager
def slurm(
    options: Mapping[str, Any], minimum: int, maximum: int, wait: float, dashboard: str | None
) -> Iterator[Client]:
    """Yield a client of a Slurm cluster that adapts between ``minimum`` and ``maximum`` jobs.

    ``options`` go to SLURMCluster. The first worker may take ``wait`` seconds to appear.
    """
    options = {"cores": 1, "memory": "2GB", "job_name": "mmd-scale", **options}
    options.setdefault("processes", options["cores"])
    scheduler = {
        "dashboard_address": dashboard or _ANY_PORT,
        **options.pop("scheduler_options", {}),
    }
    # A worker's own plots would cost it a second of imports. It still serves its metrics.
    without_plots = ["--no-dashboard", "--dashboard-address", _ANY_PORT]
    worker_arguments = [*without_plots, *options.pop("worker_extra_args", [])]
    if not ("interface" in options or {"host", "interface"} & set(scheduler)):
        scheduler["host"] = LOOPBACK
        worker_arguments += ["--host", LOOPBACK]
    jobs = require("dask_jobqueue", "slurm").SLURMCluster(
        scheduler_options=scheduler, worker_extra_args=worker_arguments, **options
    )
    with jobs, Client(jobs) as client:
        jobs.adapt(minimum_jobs=minimum, maximum_jobs=maximum)
        advice = "See sbatch's output. With several nodes, set cluster.slurm.interface"
        _await_worker(client, wait, advice)
        yield client


class NoTelemetry(WorkerPlugin):
    """Turns telemetry off on each worker, even a late one, before a task imports Prefect."""

    name = "mmd-scale-no-telemetry"

    def setup(self, worker: Any) -> None:
        """Turn telemetry off in the worker's process, and bypass proxies for loopback."""
        silence_telemetry()
        bypass_proxies()


def _await_worker(client: Client, wait: float, advice: str) -> None:
    try:
        client.wait_for_workers(1, timeout=wait)
    except TimeoutError:
        raise ConnectionError(f"the cluster has no worker after {wait:g} s. {advice}") from None


def check(client: Client, needs: Mapping[str, Sequence[str]], api: Api | None = None) -> None:
    """Refuse workers of another version, or that cannot reach some location or Prefect's API.

    ``needs`` maps the advice to give on failure to the locations that workers must reach.
    """

    def version() -> str:  # local, so that it travels by value to a worker without the package
        try:
            return "version " + importlib.import_module("mmd_scale").__version__
        except ImportError:
            return "no copy"

    for worker, installed in client.run(version).items():
        if installed != f"version {__version__}":
            raise ValueError(
                f"worker {worker} has {installed} of mmd-scale, and this is version {__version__}: "
                "install the same one everywhere"
            )
    for worker, fault in client.run(_unreachable, dict(needs), api).items():
        if fault:
            raise ConnectionError(f"worker {worker} cannot reach {fault}")


def _unreachable(needs: Mapping[str, Sequence[str]], api: Api | None) -> str | None:
    """Return what this worker cannot reach, with advice, or None if it reaches everything."""
    for advice, places in needs.items():
        for place in places[:_PROBED_FILES]:
            try:
                if not locations.exists(place):
                    return f"{place}: {advice}"
            except (OSError, ImportError) as error:
                return f"{place}: {error}"
    try:
        if api:
            api.probe()
    except (OSError, httpx.HTTPError) as error:
        return f"the Prefect API ({error}): set PREFECT_API_URL to a server that it can reach"
    return None
