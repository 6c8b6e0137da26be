"""Batches of cells as Prefect tasks on a Dask cluster."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import dask
from distributed import KilledWorker, wait
from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect_dask import DaskTaskRunner

from mmd_scale.flows import server
from mmd_scale.jobs.config_tables import Cluster
from mmd_scale.jobs.running import Needs, Runner
from mmd_scale.notes import Note, doubts
from mmd_scale.runtime import cluster, execution
from mmd_scale.store.grid import Batch, Grid

# Seconds to wait by default for a running cluster's first worker, and for one from SLURM's queue.
_WORKER_WAIT, _QUEUE_WAIT = 20, 600
_DASK_SETTINGS = {
    # Its sampling thread competes with cells for the GIL.
    "distributed.worker.profile.enabled": False,
    # Dask has glibc return freed memory at once, so each temporary array would be paged in anew.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**27,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
    # Dask keeps recent messages for its developers, and each holds a whole Prefect context.
    "distributed.admin.low-level-log-length": 10,
}


@contextlib.contextmanager
def connected(table: Cluster, scheduler: str | None) -> Iterator[Any]:
    """Yield a client of the given scheduler, of the configured cluster, or the caller's own."""
    address = scheduler or table.scheduler
    current_client = None if address or table.slurm is not None else execution.client()
    if address:
        context = cluster.running(address, table.wait or _WORKER_WAIT, table.wait or 0)
    elif table.slurm is not None:
        jobs = table.minimum, table.maximum
        context = cluster.slurm(table.slurm, *jobs, table.wait or _QUEUE_WAIT, table.dashboard)
    elif current_client and not table.workers:
        context = contextlib.nullcontext(current_client)  # type: ignore[assignment]
    else:
        context = cluster.local(table.workers, table.dashboard)
    with dask.config.set(_DASK_SETTINGS), context as client:
        get_run_logger().info("The Dask dashboard is at %s", client.dashboard_link)
        report = execution.progress.get()
        if report:
            report(f"dashboard: {client.dashboard_link}", 0, 0)
        yield client


@task(name="batch", task_run_name="{label}", cache_policy=NO_CACHE, persist_result=False, retries=2)
def _batch(label: str, work: bytes) -> int:
    # The call travels as bytes, because Prefect would walk through every object in it.
    function, batch = pickle.loads(work)
    return int(pickle.loads(function)(batch))


def run(
    client: Any,
    function: Callable[[Batch], int],
    grid: Grid,
    batches: Iterator[Batch],
    cells: int,
    needs: Mapping[str, Sequence[str]],
) -> None:
    """Run ``function``, which computes and stores one batch, on every batch, a few at a time.

    ``cells`` is the total for the progress bar. ``needs`` has the paths that workers must reach,
    under the advice to give if they cannot. A batch that kills its worker is retried cell by cell,
    and a cell is blamed only if that happens to it twice.
    """
    url = get_current_settings().api.url or str(FlowRunContext.get().client.api_url).rstrip("/")
    shared = {"put the store where every worker can write to it": [grid.lease.location]}
    cluster.check(client, {**needs, **shared}, server.api_at(url))
    client.register_plugin(cluster.NoTelemetry())
    pickled_function = cloudpickle.dumps(function)
    report = execution.progress.get()
    finished = 0
    suspects = set[str]()  # the single cells whose worker has died once
    # By Dask's future: Prefect's future, and the running batch with any that must follow it.
    in_flight: dict[Any, tuple[Any, list[Batch]]] = {}
    runner = DaskTaskRunner(
        address=client.scheduler.address, client_kwargs={"security": client.security}
    )

    def submit(queue: list[Batch]) -> None:
        work = pickle.dumps((pickled_function, queue[0]))
        future = runner.submit(_batch, {"label": _task_name(grid, queue[0]), "work": work})
        in_flight[future.wrapped_future] = future, queue

    # Without a URL in their settings, the workers would each start a server of their own.
    with temporary_settings({PREFECT_API_URL: url}), runner, execution.quiet_about_size():
        while True:
            # A few batches wait for each thread, so none idles, and the scheduler stays small.
            room = 4 * execution.threads() + 4 - len(in_flight)
            for _, batch in zip(range(room), batches, strict=False):
                submit([batch])
            if report:
                report("cells", finished, cells)
            if not in_flight:
                return
            for key in wait(list(in_flight), return_when="FIRST_COMPLETED").done:
                future, (batch, *rest) = in_flight.pop(key)
                try:
                    future.result()  # waiting alone would swallow a failure
                    finished += len(batch.last)
                except KilledWorker:
                    if len(batch.last) > 1:  # one after another, since they share a chunk
                        pairs = zip(batch.last, batch.last_values, strict=True)
                        rest = [batch._replace(last=[i], last_values=[v]) for i, v in pairs]
                    elif _task_name(grid, batch) not in suspects:  # another may have killed it
                        suspects.add(_task_name(grid, batch))
                        rest = [batch, *rest]
                    else:
                        grid.write(batch, {}, ["it killed its worker each time: out of memory?"])
                        finished += 1
                if rest:
                    submit(rest)


def _task_name(grid: Grid, batch: Batch) -> str:
    """Return a batch's name in Prefect, such as "epsilon=0.1 n=100 seeds 0-15"."""
    leading = [
        f"{dim}={value}" for dim, value in zip(grid.dims, batch.leading_values, strict=False)
    ]
    return " ".join([*leading, f"{grid.dims[-1]}s {batch.last_values[0]}-{batch.last_values[-1]}"])


@dataclass
class OnACluster(Runner):
    """Does a job's work on the cluster of its ``table``, within a flow.

    One that is ``optional`` works in this process unless a cluster is named.
    """

    table: Cluster
    scheduler: str | None
    optional: bool = False
    client: Any = None

    def connect(self, stack: contextlib.ExitStack, needs: Needs) -> None:
        if self.scheduler or self.table != Cluster() or not self.optional:
            self.client = self.client or stack.enter_context(connected(self.table, self.scheduler))
            cluster.check(self.client, needs)

    def run(
        self,
        work: Callable[[Batch], int],
        grid: Grid,
        batches: Iterator[Batch],
        cells: int,
        needs: Needs,
    ) -> None:
        run(self.client, work, grid, batches, cells, needs)

    def log(self, notes: list[Note]) -> None:
        for each in doubts(notes):
            get_run_logger().warning("%s", each.text)
