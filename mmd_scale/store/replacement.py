"""Replacing a store, so that the old result stays whole until the new one is.

The new store, the draft, is written beside the old, and an empty file then marks it as whole. Only
after that is the old one cleared and the draft moved in. If the writer is killed once the clearing
has begun, readers find the marked draft, and the next writer finishes the move. Before that they
find the old store, and the draft is discarded.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mmd_scale.runtime import locations
from mmd_scale.store import format


def _draft_of(store: str) -> str:
    """Return where a store's replacement is written."""
    return f"{store}.overwrite.partial"


def _mark_of(store: str) -> str:
    """Return the location of the empty file that says that a store's replacement is whole."""
    return f"{store}.overwrite.whole"


def current(store: str) -> str:
    """Return the location to read: the store's own, or its draft's while that is being moved in."""
    name = os.path.realpath(store) if locations.is_local(store) else store
    if format.committed(format.root(store)) or not locations.exists(_mark_of(name)):
        return store
    return _draft_of(name)


@contextlib.contextmanager
def drafting(store: str) -> Iterator[str]:
    """Yield where to write a store's replacement, which takes its place if the block ends well.

    That is the store's own location if there is no committed store to protect. The caller must hold
    the store's lease.
    """
    if not format.committed(format.root(store)):
        yield store
        return
    try:
        yield _draft_of(store)
        locations.overwrite(_mark_of(store), b"")
        format.clear(store)
    finally:
        settle(store)


def settle(store: str) -> None:
    """Move in a draft whose store was being cleared, and remove any other draft or partial file."""
    readable = current(store)
    if readable != store and format.committed(format.root(readable)):
        format.clear(store)
        _move(readable, store)
    locations.remove(_mark_of(store))
    if format.root(_draft_of(store)):
        format.clear(_draft_of(store))
    if locations.is_local(store):
        for leftover in [
            *Path(store).rglob("*.partial"),
            *Path(_draft_of(store)).glob("*.partial"),
        ]:
            leftover.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(_draft_of(store))


def _move(draft: str, store: str) -> None:
    """Move a store to an empty place. On a remote one it counts as unfinished until the end."""
    if locations.is_local(store):
        return os.replace(draft, store)
    system, source = locations.filesystem(draft)
    target = locations.filesystem(store)[1]

    def copy(name: str) -> None:
        system.cp_file(f"{source}/{name}", f"{target}/{name}")

    format.begin(store, format.stamp("replacement"))
    with ThreadPoolExecutor(format.REMOTE_THREADS) as pool:
        list(pool.map(copy, set(locations.contents(draft)) - {"zarr.json"}))
    copy("zarr.json")  # the root comes last, since it marks the store as finished
