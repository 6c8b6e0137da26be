"""Which files a folder or a glob stands for, and what their names say."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator
from urllib.parse import unquote

from dask.utils import natural_sort_key

from mmd_scale.errors import warn
from mmd_scale.runtime import locations

PARQUET = (".parquet", ".parq", ".pq")
TEXT = (".csv", ".tsv", ".txt", ".dat")
_PACKED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".zip", ".snappy", ".lz4", ".br")
# Such a table's folder still holds the files of rows that were removed or rewritten.
_LOGGED_TABLES = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/version-hint.text": "Iceberg"}


def suffix(path: str) -> str:
    """Without that of any compression."""
    name, last = os.path.splitext(path.lower())
    return os.path.splitext(name)[1] if last in _PACKED else last


def files(path: str, label: str) -> list[str]:
    """In natural order, and each once, however many links lead to it."""
    if not locations.exists(path):
        matches = _matches(path)
        found = [
            name for each in matches for name in (_table(each) if _is_folder(each) else [each])
        ]
    elif _is_folder(path):
        found = _table(path)
        if len(kinds := {suffix(name) in PARQUET for name in found}) != 1:
            kind = "both Parquet and text files: give a glob" if kinds else "no Parquet or CSV file"
            raise ValueError(f"the folder {label} holds {kind}")
    else:
        return [path]
    if not found:
        raise FileNotFoundError(f"{label}: no such file")
    _refuse_logged_tables(found)
    distinct: dict[str, str] = {}
    for name in sorted(found, key=natural_sort_key):
        distinct.setdefault(os.path.realpath(name) if locations.is_local(name) else name, name)
    return list(distinct.values())


def partition_keys(path: str) -> dict[str, str | None]:
    """The columns that Hive's layout keeps in the names of the folders above a file."""
    pairs = (part.partition("=") for part in path.replace(os.sep, "/").split("/")[:-1])
    return {
        unquote(key): None if value in ("__HIVE_DEFAULT_PARTITION__", "") else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def _is_folder(path: str) -> bool:
    system, inner = locations.filesystem(path)
    return bool(system.isdir(inner))


def _hidden(relative: str) -> bool:
    """As Spark's checksums, markers and unfinished parts are. A partition may start with _."""
    parts = relative.replace(os.sep, "/").split("/")
    return any(part.startswith((".", "_")) and "=" not in part for part in parts)


def _matches(pattern: str) -> list[str]:
    system, inner = locations.filesystem(pattern)
    root = inner
    while not system.isdir(root) and root != os.path.dirname(root):  # its name may hold brackets
        root = os.path.dirname(root)
    rest = inner[len(root) :].lstrip("/" + os.sep)
    if locations.is_local(pattern):
        found = glob.glob(rest, root_dir=root, recursive=True)
    else:
        found = [name[len(root) :].lstrip("/") for name in system.glob(f"{root}/{rest}")]
    names = [f"{root.rstrip('/')}/{name}" for name in found if _hidden(rest) or not _hidden(name)]
    return names if locations.is_local(pattern) else list(map(system.unstrip_protocol, names))


def _table(folder: str) -> list[str]:
    names = _walk(folder, "", set()) if locations.is_local(folder) else locations.contents(folder)
    visible = [name for name in names if not _hidden(name)]
    if any(name.endswith(".metadata.json") for name in visible):
        raise _logged(folder, "Iceberg")
    found = [name for name in visible if suffix(name) in (*PARQUET, *TEXT)]
    others = [name for name in visible if suffix(name) not in (*PARQUET, *TEXT, ".md", ".crc")]
    if found and others:
        shown = ", ".join(sorted(others)[:3]) + ", ..." * (len(others) > 3)
        warn(f"{folder} also holds files that are not read: {shown}. A glob chooses the files")
    return [f"{folder}/{name}" for name in found]


def _walk(folder: str, prefix: str, seen: set[str]) -> Iterator[str]:
    """Through links to folders, but not round a circle of them."""
    if (real := os.path.realpath(folder)) not in seen:
        seen.add(real)
        for entry in sorted(os.scandir(folder), key=lambda each: each.name):
            if entry.is_dir() and not _hidden(entry.name):
                yield from _walk(entry.path, f"{prefix}{entry.name}/", seen)
            else:
                yield prefix + entry.name


def _refuse_logged_tables(found: list[str]) -> None:
    folders = {os.path.dirname(name) for name in found if suffix(name) in PARQUET}
    roots = set()
    for folder in folders:
        while "=" in os.path.basename(folder):
            folder = os.path.dirname(folder)
        roots |= {folder, os.path.dirname(folder)} if "/" in folder.split("://")[-1] else {folder}
    for root in sorted(roots):
        for mark, kind in _LOGGED_TABLES.items():
            with contextlib.suppress(OSError):  # a folder above the data may be closed to the user
                if locations.exists(f"{root}/{mark}"):
                    raise _logged(root, kind)


def _logged(folder: str, kind: str) -> ValueError:
    return ValueError(
        f"{folder} is a table in the {kind} format, whose files may hold removed rows. Read the "
        f"{kind} table with its own library and pass the dataframe, or export it as plain Parquet"
    )
