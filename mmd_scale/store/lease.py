"""The lease that gives a store one writer at a time, and that lapses if the writer dies.

A writer creates a lease beside the store, in a way that fails if there is one, and renews it
while it runs. That needs no file locks, which object stores and many clusters lack. Workers check
the lease before they write, so that the tasks of a killed run cannot disturb its successor.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import psutil

from mmd_scale.runtime import locations
from mmd_scale.store import replacement

_RENEWAL = 2.0  # seconds between the writer's renewals of its lease
# Seconds without a renewal after which a lease counts as abandoned. Ten renewals must be missed,
# so that a busy writer does not lose its lease.
_PATIENCE = 20.0
_POLL = 0.1  # seconds between looks at another's lease, a small part of the time between renewals
#: The lease that the current context holds, so that its holder may ask for it again.
_held: ContextVar[Lease | None] = ContextVar("lease", default=None)


@dataclass(frozen=True)
class Lease:
    """The right to write to a ``store``, for as long as the lease's file holds this ``token``."""

    store: str
    token: str
    #: The location of the lease's file, which is beside the store.
    location: str

    @contextlib.contextmanager
    def anew(self, overwrite: bool = True) -> Iterator[Lease]:
        """Yield this lease, or with ``overwrite`` a copy of it whose ``store`` is a draft.

        The draft replaces the store if the block ends well. If there is no committed store to
        protect, the draft is the store itself.
        """
        if not overwrite:
            yield self
            return
        with replacement.drafting(self.store) as draft:
            yield replace(self, store=draft)

    def check(self) -> None:
        """Raise PermissionError unless this is still the store's lease."""
        if _parse_lease(_read(self.location)).get("token") != self.token:
            raise PermissionError(f"this run is no longer the writer of {self.store}")

    def _text(self) -> bytes:
        """Return the content of the lease's file: its token, its holder and the time now."""
        facts = {"token": self.token, "host": _host(), "pid": os.getpid(), "time": time.time()}
        return json.dumps(facts).encode()

    def _take(self, location: str) -> None:
        """Create a lease's file, or replace one whose writer is dead. Refuse if it is alive."""
        while not locations.create(location, self._text()):
            record = _read(location)
            if record is None or not self._is_abandoned(location, record):
                continue
            # Of several that find it abandoned, only one at a time may replace it.
            claim = f"{location}.claim"
            self._take(claim)
            try:
                if _read(location) == record:
                    return locations.overwrite(location, self._text())
            finally:
                locations.remove(claim)

    def _is_abandoned(self, location: str, record: bytes) -> bool:
        """Wait, and return True if the holder is dead or False if it releases the lease.

        ``record`` is the file's content as last read. If it changes, the holder is alive, and
        PermissionError is raised.
        """
        holder = _parse_lease(record)
        deadline = time.monotonic() + _PATIENCE
        if holder.get("host") == _host() and not _is_running(holder["pid"]):
            return True
        while time.monotonic() < deadline:
            time.sleep(_POLL)
            latest_record = _read(location)
            if latest_record is None:
                return False
            if latest_record != record:
                holder = _parse_lease(latest_record) or holder
                host = holder.get("host", "").split("/")[0]
                who = f" (process {holder['pid']} on {host})" if holder else ""
                raise PermissionError(f"another writer{who} is using {self.store}")
        return True


@contextlib.contextmanager
def writing(store: str) -> Iterator[Lease]:
    """Yield a store's lease, and renew it until the block ends. A nested call gets the same one."""
    if locations.is_local(store):
        store = os.path.realpath(store)
        os.makedirs(os.path.dirname(store), exist_ok=True)
    held = _held.get()
    if held and held.store == store:
        yield held
        return
    lease = Lease(store, uuid.uuid4().hex, f"{store}.lease")
    stop = threading.Event()
    lease._take(lease.location)

    def renew() -> None:
        while not stop.wait(_RENEWAL):
            with contextlib.suppress(Exception):  # the next write to the store reports a fault
                lease.check()
                locations.overwrite(lease.location, lease._text())

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    context_token = _held.set(lease)
    try:
        replacement.settle(store)
        yield lease
    finally:
        _held.reset(context_token)
        stop.set()
        thread.join()
        with contextlib.suppress(OSError):
            lease.check()
            locations.remove(lease.location)


def _read(location: str) -> bytes | None:
    system, path = locations.filesystem(location)
    try:
        return bytes(system.cat_file(path))
    except FileNotFoundError:
        return None


def _parse_lease(text: bytes | None) -> dict[str, Any]:
    """Return the facts in a lease's file, or none if it is absent or not valid JSON."""
    try:
        return dict(json.loads(text or b"{}"))
    except (ValueError, TypeError):  # its writer is between creating and filling it, or died there
        return {}


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def _host() -> str:
    """Return a name for this host that two processes share only if each can look up the other's id.

    That takes the same user, the same container and the same boot of the machine.
    """
    scope: tuple[int, ...] = ()
    with contextlib.suppress(OSError):
        boot_minute = round(psutil.boot_time() / 60)  # its seconds move as the clock is adjusted
        scope = os.stat("/proc/self/ns/pid").st_ino, os.getuid(), boot_minute
    return "/".join(map(str, [socket.gethostname(), *scope]))
