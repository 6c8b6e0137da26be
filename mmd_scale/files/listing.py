"""Which files a folder or a glob stands for, and what their names say."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

from dask.utils import natural_sort_key

from mmd_scale.errors import abridged, warn
from mmd_scale.runtime import locations

# The suffixes of Parquet files, of delimited text, and of compression.
PARQUET = (".parquet", ".parq", ".pq")
TEXT = (".csv", ".tsv", ".txt", ".dat")
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".zip", ".snappy", ".lz4", ".br")
# Such a table's folder still holds the files of rows that were removed or rewritten.
_LOGGED_TABLES = {"_delta_log": "Delta", ".hoodie": "Hudi"}
# The names of the files that mark an Iceberg table.
_ICEBERG = re.compile(r"\.metadata\.json(\.gz)?$|version-hint\.text$")


def suffix(path: str) -> str:
    """Return a file's suffix in lower case, ignoring any for compression: .csv for a.csv.gz."""
    name, last = os.path.splitext(path.lower())
    return os.path.splitext(name)[1] if last in _COMPRESSED else last


def files(path: str, label: str) -> list[str]:
    """Return the files that a path, a folder or a glob stands for, in natural order.

    Each file is listed once, however many links lead to it.
    """
    if not locations.exists(path):
        paths = [
            name
            for match in matches(path)
            for name in (_table_files(match) if _is_folder(match) else [match])
        ]
    elif _is_folder(path):
        paths = _table_files(path)
        if not paths:
            raise ValueError(f"the folder {label} holds no Parquet or CSV file")
        if len({suffix(name) in PARQUET for name in paths}) > 1:
            raise ValueError(f"the folder {label} holds both Parquet and text files: give a glob")
    else:
        return [path]
    if not paths:
        raise FileNotFoundError(f"{label}: no such file")
    _refuse_logged_tables(paths)
    distinct: dict[str, str] = {}
    for name in sorted(paths, key=natural_sort_key):
        distinct.setdefault(os.path.realpath(name) if locations.is_local(name) else name, name)
    return list(distinct.values())


def partition_keys(path: str) -> dict[str, str | None]:
    """Return the values, by column, that Hive's layout keeps in the folder names above a file."""
    pairs = (part.partition("=") for part in path.replace(os.sep, "/").split("/")[:-1])
    return {
        unquote(key): None if value in ("__HIVE_DEFAULT_PARTITION__", "") else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def _is_folder(path: str) -> bool:
    system, inner = locations.filesystem(path)
    return bool(system.isdir(inner))


def _is_hidden(relative: str) -> bool:
    """Return whether any part of a path starts with . or _, as Spark's markers and drafts do.

    A partition's folder, which has = in its name, is never hidden.
    """
    parts = relative.replace(os.sep, "/").split("/")
    return any(part.startswith((".", "_")) and "=" not in part for part in parts)


def is_store(path: str) -> bool:
    """Return whether a location is a zarr array or group."""
    return any(locations.exists(f"{path}/{mark}") for mark in ("zarr.json", ".zarray", ".zgroup"))


def split_glob(pattern: str) -> tuple[str, str]:
    """Return a glob's deepest folder that exists, whose name may hold brackets, and the rest."""
    system, inner = locations.filesystem(pattern)
    root = inner
    while not system.isdir(root) and "/" in root.split("://")[-1].rstrip("/"):
        root = os.path.dirname(root)
    folder = root if locations.is_local(pattern) else system.unstrip_protocol(root)
    return folder, inner[len(root) :].lstrip("/" + os.sep)


def matches(pattern: str) -> list[str]:
    """Return the files and folders that a glob matches, less hidden ones that it does not name."""
    if not glob.has_magic(pattern):
        return []
    folder, rest = split_glob(pattern)
    if locations.is_local(pattern):
        names = glob.glob(rest, root_dir=folder, recursive=True)
    else:
        system, root = locations.filesystem(folder)
        names = [
            name[len(root) :].lstrip("/") for name in system.glob(f"{glob.escape(root)}/{rest}")
        ]
    return [
        f"{folder.rstrip('/')}/{name}" for name in names if _is_hidden(rest) or not _is_hidden(name)
    ]


def _table_files(folder: str) -> list[str]:
    """Return the Parquet and text files under a folder, and warn of other files beside them."""
    names = walk(folder) if locations.is_local(folder) else locations.contents(folder)
    visible = [name for name in names if not _is_hidden(name)]
    if any(map(_ICEBERG.search, visible)):
        raise _logged_table_error(folder, "Iceberg")
    readable = [name for name in visible if suffix(name) in (*PARQUET, *TEXT)]
    others = [name for name in visible if suffix(name) not in (*PARQUET, *TEXT, ".md", ".crc")]
    if readable and others:
        shown = abridged(sorted(others), most=3)
        warn(f"{folder} also holds files that are not read: {shown}. A glob chooses the files")
    return [f"{folder}/{name}" for name in readable]


def walk(folder: str, prefix: str = "", visited: set[str] | None = None) -> Iterator[str]:
    """Yield the files under a local folder, through links but not round a circle of them.

    Each path is relative to the folder. A hidden folder is yielded by its name, and is not entered.
    ``prefix`` and ``visited`` serve the recursion.
    """
    visited = set() if visited is None else visited
    real = os.path.realpath(folder)
    if real not in visited:
        visited.add(real)
        for entry in sorted(os.scandir(folder), key=lambda each: each.name):
            if entry.is_dir() and not _is_hidden(entry.name):
                yield from walk(entry.path, f"{prefix}{entry.name}/", visited)
            else:
                yield prefix + entry.name


def _refuse_logged_tables(paths: list[str]) -> None:
    """Refuse Parquet files of a Delta, Hudi or Iceberg table, known by a log in any parent."""
    roots: set[str] = set()
    for folder in {os.path.dirname(name) for name in paths if suffix(name) in PARQUET}:
        while folder not in roots:
            roots.add(folder)
            if "/" not in folder.split("://")[-1]:  # a bucket
                break
            folder = os.path.dirname(folder)
    for root in sorted(roots):
        with contextlib.suppress(OSError):  # a folder above the data may be closed to the user
            for mark, kind in _LOGGED_TABLES.items():
                if locations.exists(f"{root}/{mark}"):
                    raise _logged_table_error(root, kind)
            logged = f"{root}/data" in roots and locations.exists(f"{root}/metadata")
            if logged and any(map(_ICEBERG.search, locations.contents(f"{root}/metadata"))):
                raise _logged_table_error(root, "Iceberg")


def _logged_table_error(folder: str, kind: str) -> ValueError:
    return ValueError(
        f"{folder} is a table in the {kind} format, whose files may hold removed rows. Read the "
        f"{kind} table with its own library and pass the dataframe, or export it as plain Parquet"
    )
