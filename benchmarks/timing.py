"""The time and the memory that a call takes."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

import psutil


def best(*functions: Callable[[], object], repeats: int = 3, warm: bool = True) -> list[float]:
    """Return each function's least seconds, in alternating turns, after one turn to ``warm`` up."""
    seconds = [[timed(function)[0] for function in functions] for _ in range(repeats + warm)]
    return [min(column) for column in zip(*seconds[warm:], strict=True)]


def timed(function: Callable[[], object]) -> tuple[float, object]:
    """Return the seconds that a call takes, and its result."""
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def one_core() -> None:
    """Keep this process on one core. Call it before any library starts its threads."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


@contextlib.contextmanager
def peak_megabytes(*pids: int) -> Iterator[list[float]]:
    """Yield a list whose one entry ends up as the largest resident memory of any process."""
    peak, stop = [0.0], threading.Event()

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while not stop.wait(0.05):
                peak[0] = max(peak[0], *(psutil.Process(p).memory_info().rss / 1e6 for p in pids))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peak
    finally:
        stop.set()
        thread.join()
