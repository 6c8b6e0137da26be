"""Stores for zarr that take a location literally, so that no character acts as a pattern."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from zarr.storage import FsspecStore, LocalStore

from mmd_scale.runtime import locations


class _ExactStore(FsspecStore):
    """A store that deletes by exact name. zarr's own would take run[1].zarr for run1.zarr."""

    async def delete(self, key: str) -> None:
        self._check_writable()
        with contextlib.suppress(FileNotFoundError):
            await self.fs._rm_file(f"{self.path}/{key}")

    async def delete_dir(self, prefix: str) -> None:
        self._check_writable()
        for name in await self.fs._find(f"{self.path}/{prefix}".rstrip("/")):
            await self.fs._rm_file(name)


def at(location: str, read_only: bool = True) -> Any:
    """Return the zarr store at a path or a URL."""
    if locations.is_local(location):
        return LocalStore(Path(location), read_only=read_only)
    return _ExactStore.from_url(location, {"use_listings_cache": False}, read_only)
