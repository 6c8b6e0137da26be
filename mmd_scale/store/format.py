"""What makes a folder or a URL one of our stores."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Iterator
from typing import Any

from mmd_scale import __version__
from mmd_scale.runtime import locations

FORMAT_VERSION = 1


def stamp(kind: str) -> dict[str, Any]:
    """The root attributes that every store has."""
    return {"format_version": FORMAT_VERSION, "kind": kind, "mmd_scale_version": __version__}


def root(location: str) -> dict[str, Any] | None:
    """The root's metadata, or None where there is nothing yet. Anything foreign is refused."""
    if not locations.exists(location):
        return None
    system, path = locations.filesystem(location)
    if not locations.exists(f"{location}/zarr.json"):
        if system.isdir(path) and all(n.endswith(".partial") for n in system.ls(path, False)):
            return None
        raise ValueError(f"{location} exists and is not a store of mmd-scale")
    try:
        metadata = json.loads(system.cat_file(f"{path}/zarr.json"))
        version, _ = (
            metadata["attributes"][key] for key in ("format_version", "mmd_scale_version")
        )
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{location} exists and is not a store of mmd-scale") from None
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(
            f"{location} has format version {version}, which is newer than this release's "
            f"{FORMAT_VERSION}: upgrade mmd-scale"
        )
    return metadata


def committed(metadata: dict[str, Any] | None) -> bool:
    return metadata is not None and not metadata["attributes"].get("unfinished")


def begin(location: str, attributes: dict[Any, Any]) -> None:
    """Replace any store by an empty one, which ``commit`` finishes."""
    import zarr

    clear(location)
    zarr.create_group(location, attributes=attributes | {"unfinished": True})


def commit(location: str, attributes: dict[Any, Any]) -> None:
    """Show readers the arrays as they are now, in one write of the root."""
    import zarr

    with quiet():
        zarr.consolidate_metadata(location).attrs.put(attributes)


def clear(location: str) -> None:
    """Remove a store. Until its root goes, it is still known as ours, and as unfinished."""
    if (metadata := root(location)) is None:
        return
    import zarr

    system, path = locations.filesystem(location)
    group = zarr.open_group(location, mode="r+", use_consolidated=False)
    group.attrs.put(metadata["attributes"] | {"unfinished": True})
    for name in system.ls(path, detail=False):
        if not name.endswith("/zarr.json"):
            system.rm(name, recursive=True)
    system.rm_file(f"{path}/zarr.json")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        warnings.filterwarnings("ignore", "Object at .*partial is not recognized")
        yield
