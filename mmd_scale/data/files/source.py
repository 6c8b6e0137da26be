"""From a path, a glob, a folder or a URL to a matrix with named columns."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import dask
import numpy as np

from mmd_scale.data.convert import Labelled
from mmd_scale.data.files import arrays, listing
from mmd_scale.data.files.choice import Choice
from mmd_scale.data.files.columns import NoRows, Request, find, folded, listed, masked
from mmd_scale.data.levels import indicator_names, ordered_levels
from mmd_scale.data.packing import WIDE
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
    """``needs`` are the locations that workers read, by the advice for a worker that cannot.

    ``options`` are those with a value for each row. ``keys`` is a table of the groups' labels.
    """

    data: Any
    covariates: Any
    needs: dict[str, list[str]]
    remarks: list[str]
    options: dict[str, Any] = field(default_factory=dict)
    keys: Any = None


@contextlib.contextmanager
def opened(location: Any, request: Request, only: Sequence[str] = ()) -> Iterator[Source]:
    """Missing values are NaN. Lazy data can be read until the block ends.

    ``only`` are some of the files of a folder or a glob.
    """
    label, path = os.fspath(location), locations.absolute(location)
    regression = bool(request.covariates or request.factors)
    if regression and len(request.columns) != 1:
        raise ValueError("with covariates, name the one response with --column")
    with tempfile.TemporaryDirectory(prefix="mmd-scale-") as scratch:
        marks = ("zarr.json", ".zarray", ".zgroup")
        if path.lower().endswith(".npy") and locations.exists(path):
            source = _of_an_array(arrays.from_npy, path, label, request)
        elif any(locations.exists(f"{path}/{mark}") for mark in marks):
            source = _of_an_array(arrays.from_store, path, label, request)
        else:
            source = _of_tables(only or listing.files(path, label), label, request, scratch)
        yield source


def _needs(values: Any, files: list[str], scratch: str = "\0") -> dict[str, list[str]]:
    advice = "put the data where every worker can read it"
    if files and files[0].startswith(scratch):
        advice = "a large text file is parsed into TMPDIR, so set that to a shared folder"
    return {advice: files} if dask.is_dask_collection(values) else {}


def _split(label: str, request: Request, matrix: Any, names: Any, levels: Any = None) -> Source:
    """The matrix ends with a column for each of the request's riders."""
    if not len(matrix):
        raise NoRows(f"{label} has no rows")
    if not isinstance(matrix, np.ndarray) and matrix.size <= arrays.IN_MEMORY:
        matrix = matrix.compute()
    d = matrix.shape[1] - len(request.riders)
    options = {name: matrix[:, k] for k, name in enumerate(request.riders, d)}
    matrix, columns = matrix[:, :d] if options else matrix, tuple(names[:d]) if names else None
    if (request.covariates or request.factors) and columns:
        return Source(
            Labelled(matrix[:, :1], columns[:1]),
            Labelled(matrix[:, 1:], columns[1:], levels),
            {},
            [],
            options,
        )
    return Source(Labelled(matrix, columns), None, {}, [], options)


def _of_an_array(reader: Any, path: str, label: str, request: Request) -> Source:
    if request.factors or request.formula or request.keys:
        flag = "--factor" if request.factors else "--formula" if request.formula else "--by"
        raise ValueError(f"{flag} needs a table: CSV, Parquet or .xlsx")
    if request.riders and not request.columns:
        raise ValueError(
            f"with --{next(iter(request.riders))}, name the data of an array with --column"
        )
    whole = replace(request, covariates=[*request.covariates, *request.riders.values()], riders={})
    matrix, names = reader(path, label, whole)
    source = _split(label, request, masked(matrix, request.missing_numbers), names)
    return replace(source, needs=_needs(source.data.values, [path]))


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
        raise NoRows(f"{label} has no rows: all its files are empty")
    empty = len(files) - len(tables)
    return tables, [f"{empty} of the {len(files)} files hold no rows"] * bool(empty)


def _of_tables(files: Sequence[str], label: str, request: Request, scratch: str) -> Source:
    tables, remarks = _nonempty(files, label, request, scratch)
    remarks += [table.remark for table in tables if table.remark][:3]
    first = tables[0]
    for table in tables[1:]:
        if _signature(table) != _signature(first):
            raise ValueError(
                f"the files' columns differ: {first.label} has {listed(first.columns)}, and "
                f"{table.label} has {listed(table.columns)}"
            )
    choice = Choice.of(first, request)
    pieces = first.pieces(
        [find(name, first.columns, first.label) for name in choice.names], choice.texts
    )
    for table in tables[1:]:
        pieces += table.pieces(
            [find(n, table.columns, table.label) for n in choice.names], choice.texts
        )
    if not pieces:
        raise NoRows(f"{label} has no rows")
    if not (request.formula or request.aside) and (found := _matrix(pieces, choice)):
        source = _split(label, request, *found)
        values = source.data.values
    else:
        values = _frame(pieces, choice)
        source = Source(
            *choice.taken_apart(values), {}, [], choice.options(values), choice.keys(values)
        )
    return replace(
        source, needs=_needs(values, [piece.path for piece in pieces], scratch), remarks=remarks
    )


def _matrix(pieces: Sequence[Any], choice: Choice) -> tuple[Any, list[str], Any] | None:
    """Numbers and indicators in blocks of known length, their names, and the covariates' levels.

    None if a factor has many levels.
    """
    seen = [piece.levels(choice.texts) for piece in pieces] if any(choice.texts) else []
    found = [set().union(*(each[k] for each in seen)) for k in range(len(choice.names))]
    if max(map(len, found)) > WIDE:
        return None
    levels = [
        ordered_levels([own], name) if text else None
        for own, name, text in zip(found, choice.names, choice.texts, strict=True)
    ]
    names = [
        each for pair in zip(choice.names, levels, strict=True) for each in indicator_names(*pair)
    ]
    loaders = [functools.partial(piece.matrix, levels) for piece in pieces]
    matrix = arrays.stacked(loaders, [piece.length for piece in pieces], len(names))
    factors = dict(zip(choice.names[1:], levels[1:], strict=True))
    return matrix, names, factors if any(levels) else None


def _frame(pieces: Sequence[Any], choice: Choice) -> Any:
    import pandas as pd

    load = operator.methodcaller("frame", choice.names, choice.texts)
    if sum(piece.length for piece in pieces) * len(choice.names) <= arrays.IN_MEMORY:
        return pd.concat(map(load, pieces), ignore_index=True)
    import dask.dataframe as dd

    types = zip(choice.names, choice.texts, strict=True)
    meta = pd.DataFrame({name: pd.Series(dtype=object if text else float) for name, text in types})
    return dd.from_map(_loaded, [functools.partial(load, piece) for piece in pieces], meta=meta)


def _loaded(load: Any) -> Any:
    return load()


def _signature(table: Any) -> list[str]:
    return sorted(folded(column.name) for column in table.columns if column.kind != "index")
