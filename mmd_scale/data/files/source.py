"""From a path, a glob, a folder or a URL to a matrix with named columns."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmd_scale.data.convert import Labelled
from mmd_scale.data.files import arrays, listing
from mmd_scale.data.files.columns import NoRows, Request, by_default, find, folded, listed, masked
from mmd_scale.data.levels import indicator_names, ordered_levels
from mmd_scale.runtime import locations

_REFUSED: tuple[str, ...] = (
    ".pkl",
    ".pickle",
    ".npz",
    ".xls",
    ".ods",
    ".json",
    ".jsonl",
    ".h5",
    ".nc",
    ".feather",
)
_REFUSED += (".tar", ".tgz", ".7z", ".rar", ".orc", ".avro", ".arrow")


@dataclass(frozen=True)
class Source:
    """``needs`` are the locations that workers read, by the advice for a worker that cannot."""

    data: Labelled
    covariates: Labelled | None
    needs: dict[str, list[str]]
    remarks: list[str]


@contextlib.contextmanager
def opened(location: Any, request: Request) -> Iterator[Source]:
    """Missing values are NaN. Lazy data can be read until the block ends."""
    label, path = os.fspath(location), locations.absolute(location)
    regression = bool(request.covariates or request.factors)
    if regression and len(request.columns) != 1:
        raise ValueError("with covariates, name the one response with --column")
    with tempfile.TemporaryDirectory(prefix="mmd-scale-") as scratch:
        files, remarks = [path], list[str]()
        marks = ("zarr.json", ".zarray", ".zgroup")
        if path.lower().endswith(".npy") and locations.exists(path):
            matrix, names = _without_factors(arrays.from_npy, path, label, request)
        elif any(locations.exists(f"{path}/{mark}") for mark in marks):
            matrix, names = _without_factors(arrays.from_store, path, label, request)
        else:
            matrix, names, files, remarks = _tables(
                listing.files(path, label), label, request, scratch
            )
        if not len(matrix):
            raise ValueError(f"{label} has no rows")
        if not isinstance(matrix, np.ndarray) and matrix.size <= arrays.IN_MEMORY:
            matrix = matrix.compute()
        advice = "put the data where every worker can read it"
        if files and files[0].startswith(scratch):
            advice = "a large text file is parsed into TMPDIR, so set that to a shared folder"
        needs = {} if isinstance(matrix, np.ndarray) else {advice: files}
        columns = tuple(names) if names else None
        if regression and columns:
            parts = Labelled(matrix[:, :1], columns[:1]), Labelled(matrix[:, 1:], columns[1:])
            yield Source(*parts, needs, remarks)
        else:
            yield Source(Labelled(matrix, columns), None, needs, remarks)


def _without_factors(reader: Any, path: str, label: str, request: Request) -> Any:
    if request.factors:
        raise ValueError("--factor needs a table: CSV, Parquet or .xlsx")
    matrix, names = reader(path, label, request)
    return masked(matrix, request.missing_numbers), names


def _table(path: str, label: str, request: Request, scratch: Path) -> Any:
    suffix = listing.suffix(path)
    if suffix in (*_REFUSED, ".npy"):
        raise ValueError(
            f"{label}: {suffix} files are not read here. Give CSV, Parquet or .xlsx files, "
            "one .npy file or a zarr store"
        )
    if suffix in listing.PARQUET:
        from mmd_scale.data.files.parquet import ParquetTable

        return ParquetTable(path, label, request)
    scratch.mkdir()
    if suffix in (".xlsx", ".xlsm"):
        from mmd_scale.data.files.workbook import sheet_table

        return sheet_table(path, label, request, scratch)
    from mmd_scale.data.files.text import TextTable

    return TextTable(path, label, request, scratch)


def _nonempty(
    files: Sequence[str], label: str, request: Request, scratch: str
) -> tuple[list[Any], list[str]]:
    """The files' tables, each with the columns that its folders name; and a remark on the rest."""
    from mmd_scale.data.files.partitions import Partitioned, text_keys

    tables, keys = [], [listing.partition_keys(path) for path in files]
    texts = text_keys(keys)
    for i, (path, own) in enumerate(zip(files, keys, strict=True)):
        system, inner = locations.filesystem(path)
        if len(files) > 1 and not system.size(inner):
            continue
        try:
            table = _table(path, label if len(files) == 1 else path, request, Path(scratch, str(i)))
        except NoRows:
            if len(files) == 1:
                raise
            continue
        named = own and [locations.absolute(label)] != files
        tables.append(Partitioned(table, own, texts) if named else table)
    if not tables:
        raise ValueError(f"{label} has no rows: all its files are empty")
    empty = len(files) - len(tables)
    return tables, [f"{empty} of the {len(files)} files hold no rows"] * bool(empty)


def _tables(
    files: Sequence[str], label: str, request: Request, scratch: str
) -> tuple[Any, list[str], list[str], list[str]]:
    """The matrix, its columns' names, the files that it reads, and remarks."""
    tables, remarks = _nonempty(files, label, request, scratch)
    first = tables[0]
    for table in tables[1:]:
        if _signature(table) != _signature(first):
            raise ValueError(
                f"the files' columns differ: {first.label} has {listed(first.columns)}, and "
                f"{table.label} has {listed(table.columns)}"
            )
    if request.columns:
        chosen = [find(name, first.columns, first.label) for name in request.named]
    else:
        chosen = by_default(first.with_heads(), request, first.label)
    names = [first.columns[k].name for k in chosen]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"a column is named twice among {', '.join(map(repr, names))}")
    fitted = len(request.columns) or len(chosen)
    factors = [
        i >= fitted + len(request.covariates) or (i >= fitted and first.columns[k].kind == "text")
        for i, k in enumerate(chosen)
    ]
    pieces = first.pieces(chosen, factors)
    for table in tables[1:]:
        pieces += table.pieces([find(name, table.columns, table.label) for name in names], factors)
    seen = [piece.levels(factors) for piece in pieces] if any(factors) else []
    levels = [
        ordered_levels((each[k] for each in seen), name) if factor else None
        for k, (name, factor) in enumerate(zip(names, factors, strict=True))
    ]
    names = [each for pair in zip(names, levels, strict=True) for each in indicator_names(*pair)]
    loaders = [functools.partial(piece.matrix, levels) for piece in pieces]
    matrix = arrays.stacked(loaders, [piece.length for piece in pieces], len(names))
    remarks += [table.remark for table in tables if table.remark][:3]
    return matrix, names, [piece.path for piece in pieces], remarks


def _signature(table: Any) -> list[str]:
    return sorted(folded(column.name) for column in table.columns if column.kind != "index")
