"""The format of a store: how one is recognised, begun, committed and cleared.

A store is a zarr group of results, and its root is the file ``zarr.json``. It is committed once
the root no longer says "unfinished". It has two numbers, which rise independently: the format
version says how it is laid out, and the revision says which statistical rules gave its values.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mmd_scale import __version__
from mmd_scale.runtime import locations
from mmd_scale.runtime.process import ignoring_warnings

#: The version of the layout of arrays and attributes. Stores of earlier formats must still open.
FORMAT_VERSION = 3
#: The version of the statistical rules. It rises whenever the same settings and rows give other
#: numbers, as under a new default, even if the layout stays.
REVISION = 4
#: The paths of the arrays that say, for each cell of a grid, whether it is done, why it failed,
#: and under which ``REVISION`` it was computed.
DONE, ERROR, CELL_REVISION = "status/done", "status/error", "status/revision"
#: A round number of requests to have under way at once, since each mostly waits for the network.
REMOTE_THREADS = 16
_LONGEST_NAME = 255  # bytes in the name of a file, on the usual filesystems


def stamp(kind: str) -> dict[str, Any]:
    """Return the root attributes that every store has.

    ``kind`` is "posterior", "chains", "sweep", "groups", "estimates", "history" or "summary". A
    remote store is a "replacement" while another is copied over it.
    """
    return {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "mmd_scale_version": __version__,
        "revision": REVISION,
    }


def root(location: str) -> dict[str, Any] | None:
    """Return a store's root metadata, or None where there is nothing yet.

    Anything that is not a store of mmd-scale, or is of a newer format, is refused.
    """
    if not locations.exists(location):
        return None
    system, path = locations.filesystem(location)
    if not locations.exists(f"{location}/zarr.json"):
        if system.isdir(path) and all(n.endswith(".partial") for n in locations.contents(location)):
            return None
        raise ValueError(f"{location} exists and is not a store of mmd-scale")
    try:
        metadata = json.loads(system.cat_file(f"{path}/zarr.json"))
        version = metadata["attributes"]["format_version"]
        if "mmd_scale_version" not in metadata["attributes"]:
            raise KeyError("mmd_scale_version")
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{location} exists and is not a store of mmd-scale") from None
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(
            f"{location} has format version {version}, which is newer than this release's "
            f"{FORMAT_VERSION}: upgrade mmd-scale"
        )
    return metadata


def committed(metadata: dict[str, Any] | None) -> bool:
    """Return whether root metadata is that of a store which exists and has been committed."""
    return metadata is not None and not metadata["attributes"].get("unfinished")


def store(location: str, read_only: bool = True) -> Any:
    """Return the zarr store at a location."""
    from mmd_scale.runtime import zarr_stores

    return zarr_stores.at(location, read_only)


def group(location: str, mode: str = "r", **options: Any) -> Any:
    """Return the root zarr group at a location. ``options`` go to ``zarr.open_group``."""
    import zarr

    return zarr.open_group(store(location, mode == "r"), mode=mode, **options)


def begin(location: str, attributes: dict[Any, Any]) -> None:
    """Replace any store by an empty one, which ``commit`` finishes."""
    import zarr

    clear(location)
    zarr.create_group(
        store(location, read_only=False), attributes=attributes | {"unfinished": True}
    )


def commit(location: str, attributes: dict[Any, Any]) -> None:
    """Finish a store: consolidate its metadata, and give its root its final attributes."""
    import zarr

    with quiet():
        zarr.consolidate_metadata(store(location, read_only=False)).attrs.put(attributes)


def clear(location: str) -> None:
    """Remove a store. Its root goes last, so a partial removal leaves an unfinished store."""
    metadata = root(location)
    if metadata is None:
        return
    root_group = group(location, "r+", use_consolidated=False)
    root_group.attrs.put(metadata["attributes"] | {"unfinished": True})
    if locations.is_local(location):
        for entry in os.scandir(location):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry)
            elif entry.name != "zarr.json":
                os.unlink(entry)
    else:
        names = set(locations.contents(location)) - {"zarr.json"}
        with ThreadPoolExecutor(REMOTE_THREADS) as pool:
            list(pool.map(locations.remove, (f"{location}/{name}" for name in names)))
    locations.remove(f"{location}/zarr.json")


def quiet() -> contextlib.AbstractContextManager[None]:
    """Return a context that drops zarr's warnings on consolidated metadata and non-zarr files."""
    return ignoring_warnings("Consolidated metadata is currently not part", "Object at ")


def check_names(names: Iterable[Any], reserved_names: Collection[str] = ()) -> None:
    """Refuse a name that a store cannot give to a variable or a dimension."""
    for name in map(str, names):
        reserved = (
            name in (*reserved_names, "zarr.json") or name.startswith("__") or not name.strip(". ")
        )
        if reserved or re.search(r"[/\\\0]", name) or len(name.encode()) > _LONGEST_NAME:
            raise ValueError(f"a store cannot hold the name {name!r}: rename that key or parameter")
