"""From a path, a glob, a folder or a URL to a matrix with named columns."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dask
import numpy as np

from mmd_scale.data.convert import Labelled
from mmd_scale.design import formulas
from mmd_scale.files import arrays, censored_cells, listing
from mmd_scale.files.choice import Choice, may_be_a_constant
from mmd_scale.files.columns import Column, NoRows, Request, find, folded, listed, masked
from mmd_scale.runtime import locations
from mmd_scale.types import Frame, MaybeLazyArray

if TYPE_CHECKING:
    import pandas as pd

# The suffixes of formats that are not read, and would otherwise be taken for text.
_REFUSED = (
    *(".pkl", ".pickle", ".npz", ".xls", ".ods", ".json", ".jsonl", ".h5", ".nc"),
    *(".feather", ".orc", ".avro", ".arrow", ".tar", ".tgz", ".7z", ".rar"),
)
_MOST_REMARKS = 3  # on the layouts of single files, since a folder's files tend to be alike


@dataclass(frozen=True)
class Source:
    """The data and the covariates that were read from files, with remarks for the user.

    ``data`` and ``covariates`` are each a ``Labelled`` matrix or a table, of pandas or Dask. With a
    formula, ``data`` is the whole table.

    ``needs`` holds the locations that workers must be able to read, keyed by the advice to give if
    they cannot.

    ``options`` are arguments for the fit, by name: each is a column, a number or an expression's
    text, and "formula" is there if a '.' was spelt out. ``keys`` is a table of the groups' labels.
    """

    data: Any
    covariates: Any = None
    needs: dict[str, list[str]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    keys: Any = None
    #: The column or the expression that each of the options came from.
    named: Mapping[str, str] = field(default_factory=dict)
    #: The names of all a table's columns, whether or not they were read.
    header: Sequence[str] = ()

    @property
    def row_options(self) -> dict[str, Any]:
        """The options without any single number or formula, which a fit keeps for itself."""
        return {
            name: value
            for name, value in self.options.items()
            if not isinstance(value, float) and name != "formula"
        }


@contextlib.contextmanager
def opened(location: Any, request: Request, only: Sequence[str] = ()) -> Iterator[Source]:
    """Yield the Source at a path, a glob, a folder or a URL, with NaN for missing values.

    Lazy data can be read until the block ends. ``only`` restricts a folder or a glob to some of its
    files.
    """
    label = os.fspath(location)
    path = locations.absolute(location)
    regression = bool(request.covariates or request.factors)
    if regression and len(request.columns) != 1:
        raise ValueError("with covariates, name the one response with --column")
    with tempfile.TemporaryDirectory(prefix="mmd-scale-") as scratch, locations.reaching(path):
        if path.lower().endswith(".npy") and locations.exists(path):
            source = _read_array(arrays.from_npy, path, label, request)
        elif listing.is_store(path):
            source = _read_array(arrays.from_store, path, label, request)
        else:
            source = _read_tables(only or listing.files(path, label), label, request, scratch)
        yield replace(source, named=request.row_metadata)


def _needs(
    values: Frame | MaybeLazyArray, files: list[str], scratch: str | None = None
) -> dict[str, list[str]]:
    """Return ``Source.needs``: the files that workers must read, or none for data in memory."""
    if not dask.is_dask_collection(values):
        return {}
    if scratch and files[0].startswith(scratch):
        return {"a large text file is parsed into TMPDIR, so set that to a shared folder": files}
    return {"put the data where every worker can read it": files}


def _split_matrix(label: str, request: Request, matrix: MaybeLazyArray, names: Any) -> Source:
    """Return the Source of a matrix, whose last columns are the request's ``row_metadata``."""
    if not len(matrix):
        raise NoRows(f"{label} has no rows")
    if not isinstance(matrix, np.ndarray) and matrix.size <= arrays.IN_MEMORY:
        matrix = matrix.compute()
    data_width = matrix.shape[1] - len(request.row_metadata)
    options = {name: matrix[:, k] for k, name in enumerate(request.row_metadata, data_width)}
    matrix = matrix[:, :data_width] if options else matrix
    columns = tuple(names[:data_width]) if names else None
    if (request.covariates or request.factors) and columns:
        response = Labelled(matrix[:, :1], columns[:1])
        return Source(response, Labelled(matrix[:, 1:], columns[1:]), options=options)
    return Source(Labelled(matrix, columns), options=options)


def _read_array(reader: Any, path: str, label: str, request: Request) -> Source:
    """Return the Source of a .npy file or a zarr store. Refuse options that need a table."""
    flags = {
        "factor": request.factors,
        "formula": request.formula,
        "by": request.keys,
        "absorb": request.absorb,
        "censored-cells": request.censored_cells,
    }
    for flag, given in flags.items():
        if given:
            raise ValueError(f"--{flag} needs a table: CSV, Parquet or .xlsx")
    if request.wanted or request.optional:
        raise ValueError(f"{label} is an array, and this needs a table: CSV, Parquet or .xlsx")
    if request.row_metadata and not request.columns:
        raise ValueError(
            f"with --{next(iter(request.row_metadata))}, name the data of an array with --column"
        )
    constants = _constants_among(
        request, numbered=reader is arrays.from_npy or arrays.is_lone_array(path)
    )
    by_row = {key: text for key, text in request.row_metadata.items() if key not in constants}
    request = replace(request, row_metadata=by_row)
    all_named = replace(
        request, covariates=[*request.covariates, *request.row_metadata.values()], row_metadata={}
    )
    matrix, names = reader(path, label, all_named)
    source = _split_matrix(label, request, masked(matrix, request.missing_numbers), names)
    needs = _needs(source.data.values, [path])
    return replace(source, needs=needs, options={**source.options, **constants})


def _constants_among(request: Request, numbered: bool) -> dict[str, float]:
    """Return the by-row options of an array that are one number for all its rows.

    Where columns are ``numbered``, a whole number from 1 names one, unless that is the data's own.
    """

    def names_a_column(text: str) -> bool:
        return numbered and text.isdigit() and int(text) > 0 and text not in request.columns

    return {
        option: float(text)
        for option, text in request.row_metadata.items()
        if may_be_a_constant(option, text) and not names_a_column(text)
    }


def _open_table(path: str, label: str, request: Request, scratch: Path) -> Any:
    """Return one file as a ParquetTable or a TextTable, by its suffix."""
    suffix = listing.suffix(path)
    if suffix in (*_REFUSED, ".npy"):
        raise ValueError(
            f"{label}: {suffix} files are not read here. Give CSV, Parquet, .xlsx, .dta or .sav "
            "files, one .npy file or a zarr store"
        )
    if suffix in listing.PARQUET:
        from mmd_scale.files.parquet import ParquetTable

        return ParquetTable(path, label, request)
    scratch.mkdir()
    if suffix in (".dta", ".sav", ".zsav"):
        from mmd_scale.files.statistics_packages import package_table

        return package_table(path, label, request, scratch, stata=suffix == ".dta")
    if suffix in (".xlsx", ".xlsm"):
        from mmd_scale.files.workbook import sheet_table

        return sheet_table(path, label, request, scratch)
    from mmd_scale.files.text import TextTable

    return TextTable(path, label, request, scratch)


def _open_tables(
    files: Sequence[str], label: str, request: Request, scratch: str
) -> tuple[list[Any], list[str]]:
    """Return the tables of the files that have rows, and a remark that counts the other files.

    The remark is in a list, which is empty if every file has rows. Each table has the columns that
    its folders name, too, unless ``label`` names the one file itself.
    """
    from mmd_scale.files.partitions import Partitioned, key_kinds

    tables = []
    keys = [listing.partition_keys(path) for path in files]
    kinds = key_kinds(keys)
    for i, (path, file_keys) in enumerate(zip(files, keys, strict=True)):
        system, inner = locations.filesystem(path)
        if len(files) > 1 and not system.size(inner):
            continue
        try:
            table = _open_table(
                path, label if len(files) == 1 else path, request, Path(scratch, str(i))
            )
        except NoRows:
            if len(files) == 1:
                raise
            continue
        named_directly = [locations.absolute(label)] == files
        if file_keys and not named_directly:
            table = Partitioned(table, file_keys, kinds)
        tables.append(table)
    if not tables:
        raise NoRows(f"{label} has no rows: all its files are empty")
    empty_count = len(files) - len(tables)
    remarks = [f"{empty_count} of the {len(files)} files hold no rows"] if empty_count else []
    return tables, remarks


def _read_tables(files: Sequence[str], label: str, request: Request, scratch: str) -> Source:
    """Return the Source of some files of tables, which must all have the same columns."""
    tables, remarks = _open_tables(files, label, request, scratch)
    remarks += [table.remark for table in tables if table.remark][:_MOST_REMARKS]
    _check_same_columns(tables)
    choice = _choose_columns(tables, request)
    as_labels = [role != "number" for role in choice.roles.values()]
    pieces = []
    for table in tables:
        chosen = [find(name, table.columns, table.label) for name in choice.roles]
        pieces += table.pieces(chosen, as_labels)
    if not pieces:
        raise NoRows(f"{label} has no rows")
    if request.mixed:
        choice = _with_long_integers(choice, tables, pieces)
    if request.formula or request.aside or set(choice.roles.values()) != {"number"}:
        values = _frame(pieces, choice)
        source = _split_frame(values, choice, request)
    else:
        lengths = [piece.length for piece in pieces]
        names = list(choice.roles)
        matrix = arrays.stacked([piece.matrix for piece in pieces], lengths, len(names))
        source = _split_matrix(label, request, matrix, names)
        values = source.data.values
    needs = _needs(values, [piece.path for piece in pieces], scratch)
    header = [column.name for column in tables[0].columns]
    return replace(source, needs=needs, remarks=remarks, header=header)


def _check_same_columns(tables: Sequence[Any]) -> None:
    """Refuse tables whose columns differ, other than in their order or in an index."""
    first, *others = tables
    for table in others:
        if _column_names(table) != _column_names(first):
            raise ValueError(
                f"the files' columns differ: {first.label} has {listed(first.columns)}, and "
                f"{table.label} has {listed(table.columns)}"
            )


def _split_frame(frame: Frame, choice: Choice, request: Request) -> Source:
    """Return the Source of a dataframe, whose columns have the uses that the choice gives them."""
    options = choice.option_values(frame)
    if formulas.has_dot(request.formula):
        options["formula"] = choice.spelt_out
    if choice.censored:
        frame, options["censored"] = censored_cells.split_off_sides(frame, choice.censored, request)
    data, covariates = choice.data_and_covariates(frame)
    return Source(data, covariates, options=options, keys=choice.keys(frame))


def _choose_columns(tables: Sequence[Any], request: Request) -> Choice:
    """Return the columns to read. The kind of each is decided over all the files."""
    first = tables[0]
    columns = _pool_columns([table.columns for table in tables])

    def with_heads() -> list[Column]:
        headed = [c._replace(head=s.head) for c, s in zip(columns, first.with_heads(), strict=True)]
        enough = all(len(column.head) or column.kind != "number" for column in headed)
        return headed if enough else _pool_columns([table.with_heads() for table in tables])

    choice = Choice.of(columns, with_heads, first.label, request)
    if not (request.formula or request.covariates or request.wanted or request.mixed):
        return choice
    for k in (find(name, columns, first.label) for name in choice.roles):
        if columns[k].kind == "unknown":  # it starts empty in every file, and may yet be a factor
            places = [find(columns[k].name, table.columns, table.label) for table in tables]
            columns[k] = Column.pooled(
                [t.looked_further(i) for t, i in zip(tables, places, strict=True)]
            )
    return Choice.of(columns, with_heads, first.label, request)


def _with_long_integers(choice: Choice, tables: Sequence[Any], pieces: Sequence[Any]) -> Choice:
    """Return the choice, with any column of integers that floats would merge kept in its type."""
    import pyarrow as pa

    integer_columns = [
        name
        for k, (name, role) in enumerate(choice.roles.items())
        if role == "number" and {piece.types[k] for piece in pieces} <= {pa.int64(), pa.uint64()}
    ]
    if not integer_columns:
        return choice
    roles = dict(choice.roles)
    for table in tables:
        columns = table.with_heads()
        for name in integer_columns:
            if columns[find(name, columns, table.label)].starts_large:
                roles[name] = "key"
    return replace(choice, roles=roles)


def _pool_columns(each_file: Sequence[list[Column]]) -> list[Column]:
    """Return the first file's columns, each pooled with its namesakes in the others."""
    namesakes = [[column] for column in each_file[0]]
    for columns in each_file[1:]:
        by_name = {folded(column.name): column for column in columns}
        by_name |= {column.name: column for column in columns}
        for group in namesakes:
            first = group[0]
            group.append(by_name.get(first.name) or by_name.get(folded(first.name), first))
    return [Column.pooled(group) for group in namesakes]


def _frame(pieces: Sequence[Any], choice: Choice) -> Frame:
    """Return the pieces as one table: of pandas if it is small, and else of Dask."""
    import pandas as pd

    from mmd_scale.files.labels import rule_for

    rules = {
        name: rule_for(role, pieces, k, name) for k, (name, role) in enumerate(choice.roles.items())
    }
    loaders = [functools.partial(piece.frame, rules) for piece in pieces]
    if sum(piece.length for piece in pieces) * len(rules) <= arrays.IN_MEMORY:
        return pd.concat(map(_call_loader, loaders), ignore_index=True)
    import dask.dataframe as dd

    types = {name: rule.dtype if rule else float for name, rule in rules.items()}
    meta = pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in types.items()})
    return dd.from_map(_call_loader, loaders, meta=meta)


def _call_loader(load: Any) -> pd.DataFrame:
    return load()


def _column_names(table: Any) -> list[str]:
    """Return a table's folded column names, sorted and without any index, to compare files by."""
    return sorted(folded(column.name) for column in table.columns if column.kind != "index")
