"""Temporary changes to settings of the whole process, made in a way that is safe in threads.

``warnings.catch_warnings`` and threadpoolctl each restore the settings that they found. When
threads overlap, the last to finish may restore another's change, which then stays for good.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from threadpoolctl import ThreadpoolController

_ignored: ContextVar[tuple[str, ...]] = ContextVar("ignored", default=())
_thread_pools = functools.cache(ThreadpoolController)


class _Borrowers:
    """Counts the calls within ``borrowed_settings``, in all threads.

    The first to enter records the warning filters and limits BLAS. The last to leave restores both.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.count = 0  # of the calls that have entered and not yet left

    def enter(self) -> None:
        with self.lock:
            if not self.count:
                self.filters: Any = warnings.filters
                self.entries = list(self.filters)
                self.limits = _thread_pools().limit(limits=1, user_api="blas")
            self.count += 1

    def leave(self) -> None:
        with self.lock:
            self.count -= 1
            if not self.count:
                self.limits.restore_original_limits()
                self.filters[:] = self.entries
                warnings.filters = self.filters


class _IgnoredHere:
    """Stands in for a warning filter's regular expression, and matches only this thread's texts."""

    pattern = "(?!)"  # for libraries that copy the filters as text: it matches nothing

    def match(self, message: str) -> bool:
        return message.startswith(_ignored.get())


_borrowers = _Borrowers()
_FILTER = ("ignore", _IgnoredHere(), Warning, None, 0)


@contextlib.contextmanager
def borrowed_settings() -> Iterator[None]:
    """Work with one BLAS thread, and leave the warning filters as they were.

    Dask supplies the threads, and BLAS's own would only fight them. The filters are restored
    because pandas, SciPy and xarray change them in ways that are not safe in threads.
    """
    _borrowers.enter()
    try:
        yield
    finally:
        _borrowers.leave()


@contextlib.contextmanager
def ignoring_warnings(*beginnings: str) -> Iterator[None]:
    """Drop this thread's warnings that begin with one of some texts, or all if none is given."""
    token = _ignored.set((*_ignored.get(), *(beginnings or [""])))
    try:
        with borrowed_settings():
            filters: Any = warnings.filters
            if filters[:1] != [_FILTER]:
                filters.insert(0, _FILTER)
            yield
    finally:
        _ignored.reset(token)
