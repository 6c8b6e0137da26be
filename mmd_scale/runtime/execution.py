"""Where tasks run: inline, on Dask's threads, or on the current Dask client."""

from __future__ import annotations

import contextlib
import math
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import dask
import psutil
from dask.callbacks import Callback
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef

from mmd_scale.errors import warn
from mmd_scale.runtime.process import borrowed_settings, ignoring_warnings

#: How many results one task combines. It fixes the tree's shape, and so the rounding of sums.
#: It is Dask's own default for a bag's reductions.
FAN_IN = 8
# Limits on the rows that a worker keeps between passes, which leave most memory to the work itself.
_KEPT_SHARE = 0.25  # of the worker's memory
_MOST_KEPT_BYTES = 1e9  # however much memory it has, or if it has no limit
_HOUR = 3600  # seconds

#: Called with a label, the tasks finished and the tasks in all. A total of 0 marks a plain remark.
Report = Callable[[str, int, int], None]
#: Where progress is reported, if anywhere.
progress: ContextVar[Report | None] = ContextVar("progress", default=None)
_serial: ContextVar[bool] = ContextVar("serial", default=False)
_streaming: ContextVar[bool] = ContextVar("streaming", default=False)


@contextlib.contextmanager
def serial() -> Iterator[None]:
    """Run the enclosed work in this thread, for a caller that is itself one of many tasks."""
    token = _serial.set(True)
    try:
        with borrowed_settings():
            yield
    finally:
        _serial.reset(token)


@contextlib.contextmanager
def streaming() -> Iterator[None]:
    """Keep no rows between passes, so that what is built here can be sent to any worker."""
    token = _streaming.set(True)
    try:
        yield
    finally:
        _streaming.reset(token)


def client() -> Any:
    """Return the Dask client that work goes to, or None if there is none."""
    if _serial.get() or "distributed" not in sys.modules:
        return None
    scheduler = dask.base.get_scheduler()
    owner = getattr(scheduler, "__self__", None)
    return owner if isinstance(owner, getattr(sys.modules["distributed"], "Client", ())) else None


def threads() -> int:
    """Return the number of threads that work can run on, on the cluster if there is one."""
    cluster = client()
    if cluster:
        return max(1, sum(cluster.nthreads().values()))
    return 1 if _serial.get() else CPU_COUNT


def may_keep_between_passes(nbytes: float) -> bool:
    """Return whether ``nbytes`` of rows may be kept between passes, over all the workers.

    Whatever the memory, none may within ``streaming``, nor within ``serial``, whose caller is one
    of many tasks that share the memory.
    """
    if _streaming.get() or _serial.get():
        return False
    cluster = client()
    if cluster:
        workers = cluster.scheduler_info(n_workers=-1)["workers"].values()
        limits = [worker["memory_limit"] or math.inf for worker in workers]
    else:
        limits = [psutil.virtual_memory().available]
    return bool(nbytes <= sum(min(_KEPT_SHARE * limit, _MOST_KEPT_BYTES) for limit in limits))


def announce(core_seconds: float, work: str, advice: str) -> None:
    """Warn before work that will take over an hour on the threads that are available.

    ``core_seconds`` is its time on one core. The warning names the ``work`` and gives ``advice``.
    """
    if core_seconds <= _HOUR:  # which spares asking a cluster for its threads
        return
    hours = core_seconds / _HOUR / threads()
    if hours > 1:
        warn(f"{work} will take roughly {hours:,.0f} hours on {threads()} threads. {advice}")


def task(label: str, function: Callable[..., Any], *args: Any) -> Delayed:
    """Return a lazy call, whose name on Dask's dashboard starts with ``label``."""
    key = f"{label}-{uuid.uuid4().hex}"
    # Built directly: dask.delayed spends longer searching the arguments than a small task runs.
    node = Task(key, function, *(TaskRef(a.key) if isinstance(a, Delayed) else a for a in args))
    parents = [a for a in args if isinstance(a, Delayed)]
    return Delayed(key, HighLevelGraph.from_collections(key, {key: node}, parents))


def shared(value: Any) -> Delayed:
    """Return a lazy value that many tasks can read, sent once and not searched for Dask objects."""
    return dask.delayed(value, name=f"arguments-{uuid.uuid4().hex}", traverse=False)


def fold(label: str, items: Sequence[Any], combine: Callable[[Any], Any]) -> Any:
    """Combine items as a tree whose shape depends on their count alone, and return its root.

    ``combine`` takes a list of items and returns one. The root is lazy if the items are. A single
    item is returned as it is, without a call of ``combine``.
    """
    lazy = isinstance(items[0], Delayed)
    while len(items) > 1:
        batches = [list(items[i : i + FAN_IN]) for i in range(0, len(items), FAN_IN)]
        if lazy:
            items = [task(f"{label}-combine", _combine_items, combine, *each) for each in batches]
        else:
            items = [combine(each) for each in batches]
    return items[0]


def _combine_items(combine: Callable[[Any], Any], *items: Any) -> Any:
    return combine(list(items))


def concatenated(lists: Sequence[list[Any]]) -> list[Any]:
    """Return the items of several lists as one. It combines the results of ``map_reduce``."""
    return [item for items in lists for item in items]


def map_reduce(
    label: str,
    function: Callable[..., Any],
    arguments: Sequence[tuple[Any, ...]],
    combine: Callable[[Any], Any],
) -> Any:
    """Return the results of ``function`` for each tuple of arguments, combined in a fixed order.

    ``combine`` is as for ``fold``. ``label`` names the work on the dashboard and in its progress.
    """
    lazy = any(isinstance(value, Delayed) for args in arguments for value in args)
    if not lazy and (len(arguments) == 1 or _serial.get()):
        return fold(label, [function(*args) for args in arguments], combine)
    call = shared(_Call(function))
    leaves = [task(label, _Call.run, call, *args) for args in arguments]
    root = fold(label, leaves, combine)
    report, cluster = progress.get(), client()
    # In threads, pandas may leave a filter behind that would hide the caller's next warnings.
    with quiet_about_size(), warnings.catch_warnings():
        if report and cluster:
            return _compute_with_progress(cluster, root, leaves, label, report)
        with _progress_callback(label, leaves, report) if report else contextlib.nullcontext():
            return root.compute(scheduler="synchronous" if _serial.get() else None)


def _compute_with_progress(
    cluster: Any, root: Delayed, leaves: list[Delayed], label: str, report: Report
) -> Any:
    """Return the root's value from a cluster, and meanwhile report how many leaves are done."""
    from distributed import as_completed

    result, *futures = cluster.compute([root, *leaves])
    waiting = as_completed(futures)
    del futures  # so that each partial result is released once it has been combined
    for done, _ in enumerate(waiting, 1):
        report(label, done, len(leaves))
        if result.status == "error":
            break
    return result.result()


def quiet_about_size() -> contextlib.AbstractContextManager[None]:
    """Return a context that drops Dask's warning about large graphs.

    Arrays go to workers inside the graph on purpose, since scattered data dies with a worker.
    """
    return ignoring_warnings("Sending large graph")


class _Call:
    """Hides a function's bound arguments from Dask's search for keys."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def run(self, *args: Any) -> Any:
        return self.function(*args)


def _progress_callback(label: str, leaves: list[Delayed], report: Report) -> Callback:
    """Return a callback for Dask's local schedulers, which reports how many leaves are done."""
    waiting = {leaf.key for leaf in leaves}

    def finished(key: Any, *_: Any) -> None:
        waiting.discard(key)
        report(label, len(leaves) - len(waiting), len(leaves))

    return Callback(posttask=finished)
