"""Batches of cells as Prefect tasks on a Dask cluster."""

from __future__ import annotations

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
import dask
from distributed import KilledWorker
from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect_dask import DaskTaskRunner

from mmd_scale.flows import server
from mmd_scale.jobs.config_tables import Cluster
from mmd_scale.jobs.running import Needs, Runner
from mmd_scale.notes import Note, doubts
from mmd_scale.runtime import cluster, execution, interrupts
from mmd_scale.store.grid import Batch, Grid

_QUEUE_WAIT = 600  # seconds to wait by default for the first worker from SLURM's queue
# A few batches are under way for each thread, so that none idles and the scheduler stays small.
_BATCHES_TO_A_THREAD = 4
_POLL_SECONDS = (
    0.2  # seconds between looks for Ctrl-C, which is about the delay that a user notices
)
_DASK_SETTINGS = {
    # The profiler's thread would compete with the cells for the GIL.
    "distributed.worker.profile.enabled": False,
    # Dask keeps recent messages for its developers, and each holds a whole Prefect context.
    "distributed.admin.low-level-log-length": 10,
}


@contextlib.contextmanager
def _connected(table: Cluster, scheduler: str | None) -> Iterator[Any]:
    """Yield a client of ``scheduler``, or else of the cluster that the table describes.

    If neither names one, it is the caller's own client, or without that a new local cluster's.
    """
    address = scheduler or table.scheduler
    current_client = None if address or table.slurm is not None else execution.client()
    if address:
        context = cluster.running(
            address, wait=table.wait or cluster.WORKER_WAIT, patience=table.wait or 0
        )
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
    """Run the pickled function and batch in ``work``, and return how many of its cells failed."""
    # The call travels as bytes, because Prefect would walk through every object in it.
    pickled_function, batch = pickle.loads(work)
    function = pickle.loads(pickled_function)
    return int(function(batch))


@dataclass
class _Dispatcher:
    """Submits batches to Prefect's ``runner`` a few at a time, and counts the ``finished`` cells.

    A batch that kills its worker is retried cell by cell, and a cell is blamed only if that
    happens to it twice.
    """

    runner: DaskTaskRunner
    grid: Grid
    pickled_function: bytes
    finished: int = 0
    #: The names of the single cells whose worker has died once.
    suspects: set[str] = field(default_factory=set)
    #: By Dask's future: Prefect's future, and the running batch with any that must follow it.
    in_flight: dict[Any, tuple[Any, list[Batch]]] = field(default_factory=dict)
    #: Dask's futures of the batches that have ended and are still to be collected.
    ended: SimpleQueue[Any] = field(default_factory=SimpleQueue)

    def run(self, batches: Iterator[Batch], cells: int) -> None:
        """Run every batch. ``cells`` is the total for the progress bar."""
        report = execution.progress.get()
        with interrupts.held() as raise_if_interrupted:
            while True:
                room = _BATCHES_TO_A_THREAD * (execution.threads() + 1) - len(self.in_flight)
                for batch in itertools.islice(batches, max(room, 0)):
                    raise_if_interrupted()
                    self._submit([batch])
                if report:
                    report("cells", self.finished, cells)
                if not self.in_flight:
                    return
                self._collect(self._next_to_end(raise_if_interrupted))

    def _next_to_end(self, raise_if_interrupted: Callable[[], None]) -> Any:
        """Wait until a batch has ended, and return Dask's future of it."""
        while True:
            raise_if_interrupted()
            with contextlib.suppress(Empty):
                return self.ended.get(timeout=_POLL_SECONDS)

    def _collect(self, dask_future: Any) -> None:
        """Count the cells of a batch that has ended, and submit whatever must follow it."""
        future, (batch, *following) = self.in_flight.pop(dask_future)
        try:
            future.result()  # waiting alone would swallow a failure
            self.finished += batch.cell_count
        except KilledWorker:
            following = self._retries_after_a_kill(batch) + following
        if following:
            self._submit(following)

    def _submit(self, queue: list[Batch]) -> None:
        """Submit the first batch of a queue. ``_collect`` submits the rest when that has ended."""
        work = pickle.dumps((self.pickled_function, queue[0]))
        label = _task_name(self.grid, queue[0])
        future = self.runner.submit(_batch, {"label": label, "work": work})
        self.in_flight[future.wrapped_future] = future, queue
        future.wrapped_future.add_done_callback(self.ended.put)

    def _retries_after_a_kill(self, batch: Batch) -> list[Batch]:
        """Return what to run in place of a batch whose worker died, or else record its failure."""
        if batch.cell_count > 1:  # its cells share a chunk, and so must run one after another
            pairs = zip(batch.last, batch.last_values, strict=True)
            return [batch._replace(last=[i], last_values=[value]) for i, value in pairs]
        name = _task_name(self.grid, batch)
        if name not in self.suspects:  # another task may have killed the worker
            self.suspects.add(name)
            return [batch]
        self.grid.write(batch, {}, ["it killed its worker each time: out of memory?"])
        self.finished += 1
        return []


def _task_name(grid: Grid, batch: Batch) -> str:
    """Return a batch's name in Prefect, such as "epsilon=0.1 n=100 seeds 0-15"."""
    leading = [
        f"{dim}={value}" for dim, value in zip(grid.dims, batch.leading_values, strict=False)
    ]
    return " ".join([*leading, f"{grid.dims[-1]}s {batch.last_values[0]}-{batch.last_values[-1]}"])


@dataclass
class OnACluster(Runner):
    """Does a job's work on the cluster of its ``table``, within a flow.

    The address of a ``scheduler`` overrides the table. An ``optional`` runner connects to no
    cluster unless one is named, and cannot then ``run`` batches. ``connect`` sets the ``client``.
    """

    table: Cluster
    scheduler: str | None
    optional: bool = False
    client: Any = None

    def connect(self, stack: contextlib.ExitStack, needs: Needs) -> None:
        cluster_is_named = self.scheduler or self.table != Cluster()
        if cluster_is_named or not self.optional:
            self.client = self.client or stack.enter_context(_connected(self.table, self.scheduler))
            cluster.check(self.client, needs)

    def run(
        self,
        work: Callable[[Batch], int],
        grid: Grid,
        batches: Iterator[Batch],
        cells: int,
        needs: Needs,
    ) -> None:
        """Run ``work`` on every batch, as Prefect tasks on the cluster that ``connect`` joined."""
        client = self.client
        url = get_current_settings().api.url or str(FlowRunContext.get().client.api_url).rstrip("/")
        store_needs = {"put the store where every worker can write to it": [grid.lease.location]}
        cluster.check(client, {**needs, **store_needs}, server.api_at(url))
        client.register_plugin(cluster.NoTelemetry())
        runner = DaskTaskRunner(
            address=client.scheduler.address, client_kwargs={"security": client.security}
        )
        # Without a URL in their settings, the workers would each start a server of their own.
        with temporary_settings({PREFECT_API_URL: url}), runner, execution.quiet_about_size():
            _Dispatcher(runner, grid, cloudpickle.dumps(work)).run(batches, cells)

    def log(self, notes: list[Note]) -> None:
        for each in doubts(notes):
            get_run_logger().warning("%s", each.text)
