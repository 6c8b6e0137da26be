"""One writer for a store, whose death frees it.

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
from dataclasses import dataclass
from typing import Any

import psutil

from mmd_scale.runtime import locations

_RENEWAL, _PATIENCE = 2.0, 20.0  # seconds
_held: ContextVar[Lease | None] = ContextVar("lease", default=None)


@dataclass(frozen=True)
class Lease:
    store: str
    token: str

    @property
    def location(self) -> str:
        return f"{self.store}.lease"

    def check(self) -> None:
        if _facts(_read(self.location)).get("token") != self.token:
            raise PermissionError(f"this run is no longer the writer of {self.store}")

    def _text(self) -> bytes:
        facts = {"token": self.token, "host": _host(), "pid": os.getpid(), "time": time.time()}
        return json.dumps(facts).encode()

    def _take(self, location: str) -> None:
        """Create the file, or replace one whose writer is dead."""
        while not locations.create(location, self._text()):
            if (seen := _read(location)) is None or not self._abandoned(location, seen):
                continue
            # Of several that find it abandoned, only one at a time may replace it.
            self._take(claim := f"{location}.claim")
            try:
                if _read(location) == seen:
                    return locations.overwrite(location, self._text())
            finally:
                locations.remove(claim)

    def _abandoned(self, location: str, seen: bytes) -> bool:
        """False if it was released. A writer that is alive is a refusal."""
        holder, deadline = _facts(seen), time.monotonic() + _PATIENCE
        if holder.get("host") == _host() and not _running(holder["pid"]):
            return True
        while time.monotonic() < deadline:
            time.sleep(0.1)
            if (now := _read(location)) is None:
                return False
            if now != seen:
                holder = _facts(now) or holder
                host = holder.get("host", "").split("/")[0]
                who = f" (process {holder['pid']} on {host})" if holder else ""
                raise PermissionError(f"another writer{who} is using {self.store}")
        return True


@contextlib.contextmanager
def writing(store: str) -> Iterator[Lease]:
    """Be the store's one writer. A caller that already is may ask again."""
    if locations.is_local(store):
        store = os.path.realpath(store)
        os.makedirs(os.path.dirname(store), exist_ok=True)
    if (held := _held.get()) and held.store == store:
        yield held
        return
    lease, stop = Lease(store, uuid.uuid4().hex), threading.Event()
    lease._take(lease.location)

    def renew() -> None:
        while not stop.wait(_RENEWAL):
            with contextlib.suppress(Exception):  # the next write to the store reports a fault
                lease.check()
                locations.overwrite(lease.location, lease._text())

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    token = _held.set(lease)
    try:
        yield lease
    finally:
        _held.reset(token)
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


def _facts(text: bytes | None) -> dict[str, Any]:
    try:
        return dict(json.loads(text or b"{}"))
    except (ValueError, TypeError):  # its writer is between creating and filling it, or died there
        return {}


def _running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def _host() -> str:
    """Equal for two processes only if each can see the other: one user, in one container."""
    scope: tuple[int, ...] = ()
    with contextlib.suppress(OSError):
        scope = os.stat("/proc/self/ns/pid").st_ino, os.getuid(), round(psutil.boot_time() / 60)
    return "/".join(map(str, [socket.gethostname(), *scope]))
