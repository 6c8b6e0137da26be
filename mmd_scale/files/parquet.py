"""Parquet files, as pieces that any worker can read."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mmd_scale.data.frames import as_floats
from mmd_scale.data.zarr_arrays import CHUNK_BYTES
from mmd_scale.files.columns import HEAD_ROWS, Column, Request, check_width, masked
from mmd_scale.runtime import locations
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd


@contextlib.contextmanager
def _open_file(path: str, label: str) -> Iterator[Any]:
    """Yield a ParquetFile, and turn Arrow's errors into a ValueError that names ``label``."""
    system, inner = locations.filesystem(path)
    with pa.OSFile(path) if locations.is_local(path) else system.open(inner) as stream:
        try:
            yield pq.ParquetFile(stream)
        except (pa.ArrowException, OSError) as error:  # a damaged page gives the latter
            message = f"{label} is truncated, or cannot be read as Parquet: {error}"
            raise ValueError(message) from None


class Piece(NamedTuple):
    """Some row groups of one file, ``length`` rows long, with the chosen fields and their types.

    ``constants`` holds the value of each field that comes from a folder's name and not from the
    file. A piece is ``parsed`` if it came from text, whose labels have no type. ``categorical``
    names the fields that pandas wrote from a Categorical, whose levels' order is the user's.
    """

    path: str
    row_groups: list[int]
    fields: list[str]
    types: list[Any]
    length: int
    request: Request
    constants: Mapping[str, str | None] = {}  # never modified
    parsed: bool = False
    categorical: frozenset[str] = frozenset()

    def read(self, which: Sequence[int]) -> list[Any]:
        """Return the fields at the indices ``which``, as Arrow arrays."""
        names = [self.fields[k] for k in which]
        with _open_file(self.path, self.path) as file:
            stored = list(dict.fromkeys(name for name in names if name not in self.constants))
            table = file.read_row_groups(self.row_groups, stored, use_threads=False)
        return [
            pa.chunked_array([pa.repeat(pa.scalar(self.constants[name], pa.string()), self.length)])
            if name in self.constants
            else table[name]
            for name in names
        ]

    def numbers(self, values: Any, k: int) -> Array:
        """Return the k-th field's values as floats, with NaN for a missing one."""
        if self.fields[k] in self.constants or not _is_text(values.type):
            return self._masked(values)
        try:
            return as_floats(self.with_nulls(values).to_pandas(), f"column {self.fields[k]!r}")
        except TypeError as error:
            raise ValueError(f"{self.path}: {error}") from None

    def _masked(self, values: pa.ChunkedArray) -> Array:
        """Return Arrow values as floats, with NaN for the request's codes for a missing value."""
        codes = self.request.missing_numbers
        if pa.types.is_float32(values.type):
            with np.errstate(over="ignore"):
                codes = np.array(codes, np.float32).tolist()
        return masked(_floats(values), codes)  # type: ignore[no-any-return]

    def with_nulls(self, values: Any) -> pa.ChunkedArray:
        """Return values of their own type, and null where one is NaN, blank or a code for a gap."""
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        codes = self.request.missing_numbers
        words = self.request.missing_words
        if codes and (_is_text(values.type) or pa.types.is_decimal(values.type)):
            numbers = _spelt_numbers(values, self.request.decimal)
            values = pc.if_else(np.isin(numbers, codes), None, values)
        if pa.types.is_floating(values.type) or (codes and pa.types.is_integer(values.type)):
            return pc.if_else(np.isnan(self._masked(values)), None, values)
        if _is_text(values.type) or (words and pa.types.is_temporal(values.type)):
            text = pc.utf8_lower(pc.utf8_trim_whitespace(values.cast(pa.string())))
            return pc.if_else(pc.is_in(text, pa.array(["", *words])), None, values)
        return values

    def frame(self, rule_by_column: Mapping[str, Any]) -> pd.DataFrame:
        """Return a table of the fields, which ``rule_by_column`` names in their order.

        Each has a rule for its labels, or None if it is numbers.
        """
        import pandas as pd

        columns = zip(rule_by_column.items(), self.read(range(len(rule_by_column))), strict=True)
        return pd.DataFrame(
            {
                name: rule.read(self.with_nulls(values)) if rule else self.numbers(values, k)
                for k, ((name, rule), values) in enumerate(columns)
            }
        )

    def matrix(self) -> Array:
        """Return all the fields as floats, of shape (rows, fields). A missing value is NaN."""
        columns = self.read(range(len(self.fields)))
        numbers = [self.numbers(values, k)[:, None] for k, values in enumerate(columns)]
        return np.hstack(numbers) if len(numbers) > 1 else numbers[0]


def _is_text(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _spelt_numbers(labels: pa.ChunkedArray, decimal: str) -> Array:
    """Return the number that each label spells, or NaN. ``decimal`` may stand for the point."""
    text = pc.utf8_trim_whitespace(labels.cast(pa.string()))
    text = pc.replace_substring(text, decimal, ".")
    is_number = pc.match_substring_regex(text, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
    return _floats(pc.if_else(is_number, pc.utf8_ltrim(text, "+"), None))


def _floats(values: Any) -> Array:
    """Return a numeric Arrow column as a NumPy array of floats, with NaN for a null."""
    if pa.types.is_decimal(values.type):  # through text, which rounds correctly
        values = values.cast(pa.string())
    if values.type != pa.float64():
        values = values.cast(pa.float64(), safe=False)
    return values.to_numpy(zero_copy_only=False)


class ParquetTable:
    """One Parquet file, whose columns are known from its schema. ``label`` names it in messages.

    It offers ``source`` what a table of text does. A schema leaves nothing to guess, so it has no
    ``remark`` on how it was read.
    """

    remark = None

    def __init__(self, path: str, label: str, request: Request) -> None:
        self.path, self.label, self.request = path, label, request
        with _open_file(path, label) as file:
            self.schema = file.schema_arrow
            metadata = file.metadata
            check_width(len(self.schema), label)
            self.lengths = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        pandas_metadata = json.loads((self.schema.metadata or {}).get(b"pandas", "{}"))
        self.index = pandas_metadata.get("index_columns", [])
        self.categorical = frozenset(
            column["name"]
            for column in pandas_metadata.get("columns", [])
            if column["pandas_type"] == "categorical"
        )
        # Where files are pooled, ``words`` counts a column's cells of text. A type leaves no doubt,
        # so text in any file outweighs all numbers.
        self.columns: list[Column] = []
        for field in self.schema:
            kind = self._kind(field)
            words = np.inf if kind == "text" else 0
            self.columns.append(Column(field.name, kind, words=words, cells=1))

    def _kind(self, field: pa.Field) -> Any:
        """Return the ``Column.kind`` of an Arrow field, from its type and its name."""
        numeric = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
        if pa.types.is_null(field.type):
            return "empty"
        if pa.types.is_duration(field.type):
            return "duration"
        if pa.types.is_date(field.type) or pa.types.is_timestamp(field.type):
            return "date"
        if not any(test(field.type) for test in numeric):
            return "flag" if pa.types.is_boolean(field.type) else "text"
        return "index" if field.name in self.index or field.name == "Unnamed: 0" else "number"

    def looked_further(self, k: int) -> Column:
        """Return the k-th column as it is, since the schema has already settled its kind."""
        return self.columns[k]

    def with_heads(self) -> list[Column]:
        """Return the columns, each numeric one with the numbers in its first rows."""
        names = [column.name for column in self.columns if column.kind == "number"]
        with _open_file(self.path, self.label) as file:
            batch = next(file.iter_batches(HEAD_ROWS, columns=names), None)
        heads = {name: _floats(batch[name]) for name in names} if batch else {}
        return [
            c._replace(head=heads[c.name][~np.isnan(heads[c.name])]) if c.name in heads else c
            for c in self.columns
        ]

    def pieces(self, chosen: Sequence[int], as_labels: Sequence[bool]) -> list[Piece]:
        """Return the chosen columns as pieces of whole row groups, of about ``CHUNK_BYTES`` each.

        ``as_labels`` says which of them are read as labels.
        """
        for k, is_label in zip(chosen, as_labels, strict=True):
            may_be_numbers = self.columns[k].kind not in ("text", "date", "duration")
            if not (is_label or may_be_numbers or _is_text(self.schema[k].type)):
                name, kind = self.schema[k].name, self.schema[k].type
                raise ValueError(f"{self.label}: column {name!r} holds {kind}, not numbers")
        fields = [self.columns[k].name for k in chosen]
        first_rows = np.cumsum([0, *self.lengths[:-1]])
        bytes_per_row = 8 * len(chosen)  # as float64
        piece_numbers = first_rows * bytes_per_row // CHUNK_BYTES
        runs = np.split(np.arange(len(self.lengths)), np.flatnonzero(np.diff(piece_numbers)) + 1)
        types = [self.schema[k].type for k in chosen]
        pieces = [
            Piece(self.path, run, fields, types, sum(self.lengths[i] for i in run), self.request)
            for run in map(np.ndarray.tolist, runs)
        ]
        return [piece._replace(categorical=self.categorical) for piece in pieces if piece.length]
