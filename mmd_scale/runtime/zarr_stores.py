"""A location as zarr should be given it, so that no character of its name has a meaning."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from zarr.storage import FsspecStore, LocalStore

from mmd_scale.runtime import locations


class _ExactStore(FsspecStore):
    """zarr's own store deletes with ``rm``, to which run[1].zarr means run1.zarr."""

    async def delete(self, key: str) -> None:
        self._check_writable()
        with contextlib.suppress(FileNotFoundError):
            await self.fs._rm_file(f"{self.path}/{key}")

    async def delete_dir(self, prefix: str) -> None:
        self._check_writable()
        for name in await self.fs._find(f"{self.path}/{prefix}".rstrip("/")):
            await self.fs._rm_file(name)


def at(location: str, read_only: bool = True) -> Any:
    if locations.is_local(location):
        return LocalStore(Path(location), read_only=read_only)
    return _ExactStore.from_url(location, {"use_listings_cache": False}, read_only)
