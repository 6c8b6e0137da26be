"""One writer for a store, whose death frees it.

On a filesystem that is the operating system's lock. An object store has none, so a writer renews
a lease beside the store, and another takes it over once it has stopped changing. Workers check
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
from pathlib import Path
from typing import Any

import filelock
import psutil

from mmd_scale.runtime import locations

_RENEWAL, _PATIENCE = 3.0, 20.0  # seconds
_held: ContextVar[Lease | None] = ContextVar("lease", default=None)


@dataclass(frozen=True)
class Lease:
    store: str
    token: str

    @property
    def location(self) -> str:
        return f"{self.store}.lease"

    def holder(self) -> dict[str, Any]:
        system, path = locations.filesystem(self.location)
        try:
            return dict(json.loads(system.cat_file(path)))
        except (FileNotFoundError, ValueError):
            return {}

    def check(self) -> None:
        if self.holder().get("token") != self.token:
            raise PermissionError(f"this run is no longer the writer of {self.store}")

    def _write(self) -> None:
        system, path = locations.filesystem(self.location)
        facts = {"token": self.token, "host": _host(), "pid": os.getpid(), "time": time.time()}
        system.pipe_file(path, json.dumps(facts).encode())

    def _release(self) -> None:
        system, path = locations.filesystem(self.location)
        with contextlib.suppress(OSError):
            if self.holder().get("token") in (self.token, None):
                system.rm_file(path)

    def _refusal(self) -> PermissionError:
        holder = self.holder()
        who = f" (process {holder['pid']} on {holder['host'].split('/')[0]})" if holder else ""
        return PermissionError(f"another writer{who} is using {self.store}")


@contextlib.contextmanager
def writing(store: str) -> Iterator[Lease]:
    """Be the store's one writer. A caller that already is may ask again."""
    local = locations.is_local(store)
    store = os.path.realpath(store) if local else store
    if (held := _held.get()) and held.store == store:
        yield held
        return
    lease = Lease(store, uuid.uuid4().hex)
    with _locked(lease) if local else _renewed(lease):
        token = _held.set(lease)
        try:
            yield lease
        finally:
            _held.reset(token)


@contextlib.contextmanager
def _locked(lease: Lease) -> Iterator[None]:
    os.makedirs(os.path.dirname(lease.store), exist_ok=True)
    try:
        with filelock.FileLock(f"{lease.store}.lock", timeout=0):
            try:
                lease._write()
                yield
            finally:
                lease._release()
                # Should two successors race for the new file, the lease leaves one of them.
                Path(f"{lease.store}.lock").unlink(missing_ok=True)
    except filelock.Timeout:
        raise lease._refusal() from None


@contextlib.contextmanager
def _renewed(lease: Lease) -> Iterator[None]:
    seen = lease.holder() if locations.exists(lease.location) else {}
    dead = seen.get("host") == _host() and not psutil.pid_exists(seen["pid"])
    deadline = time.monotonic() + _PATIENCE
    while seen and not dead and time.monotonic() < deadline:
        time.sleep(0.5)
        if (now := lease.holder()) and now != seen:
            raise lease._refusal()
        seen = now
    lease._write()
    time.sleep(0.5)  # of two writers that start together, the later write wins
    if lease.holder().get("token") != lease.token:
        raise lease._refusal()
    stop = threading.Event()

    def renew() -> None:
        while not stop.wait(_RENEWAL):
            with contextlib.suppress(Exception):  # the next write to the store reports a fault
                lease.check()
                lease._write()

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        lease._release()


def _host() -> str:
    """With the start of process 1, which tells apart containers that share a name."""
    return (
        f"{socket.gethostname()}/{psutil.Process(1).create_time() if psutil.pid_exists(1) else 0}"
    )
