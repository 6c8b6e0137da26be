"""Parquet files, as pieces that any worker can read."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mmd_scale.data.convert import CHUNK_BYTES
from mmd_scale.data.files.columns import Column, Request, check_width, masked
from mmd_scale.runtime import locations
from mmd_scale.types import Array


@contextlib.contextmanager
def _file(path: str, label: str) -> Iterator[Any]:
    system, inner = locations.filesystem(path)
    try:
        with pa.OSFile(path) if locations.is_local(path) else system.open(inner) as stream:
            yield pq.ParquetFile(stream)
    except pa.ArrowException as error:
        raise ValueError(f"{label} is truncated, or cannot be read as Parquet: {error}") from None


class Piece(NamedTuple):
    """Some row groups of some fields. ``constants`` are the fields that the file does not hold."""

    path: str
    groups: list[int]
    fields: list[str]
    length: int
    request: Request
    constants: Mapping[str, str | None] = {}  # never modified

    def read(self, which: Sequence[int]) -> list[Any]:
        names = [self.fields[k] for k in which]
        with _file(self.path, self.path) as file:
            stored = [name for name in names if name not in self.constants]
            table = file.read_row_groups(self.groups, stored, use_threads=False)
        return [
            pa.repeat(pa.scalar(self.constants[name], pa.string()), self.length)
            if name in self.constants
            else table[name]
            for name in names
        ]

    def numbers(self, values: Any) -> Array:
        return masked(_floats(values), self.request.missing_numbers)

    def labels(self, values: Any) -> Any:
        """As text, and null where a value is NaN or a code for a missing one."""
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        text = values.cast(pa.string())
        if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
            return pc.if_else(np.isnan(self.numbers(values)), None, text)
        if words := self.request.missing_words:
            coded = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(text)), pa.array(words))
            return pc.if_else(coded, None, text)
        return text

    def frame(self, names: Sequence[str], texts: Sequence[bool]) -> Any:
        """A pandas table of numbers and text."""
        import pandas as pd

        columns = self.read(range(len(names)))
        return pd.DataFrame(
            {
                name: self.labels(values).to_pandas().astype(object)
                if text
                else self.numbers(values)
                for name, values, text in zip(names, columns, texts, strict=True)
            }
        )

    def levels(self, factors: Sequence[bool]) -> list[set[str]]:
        """Each factor's values, among the rows that have no missing value."""
        columns = [
            self.labels(values) if factor else pa.array(self.numbers(values), from_pandas=True)
            for values, factor in zip(self.read(range(len(factors))), factors, strict=True)
        ]
        whole = functools.reduce(pc.and_, (column.is_valid() for column in columns))
        return [
            set(column.filter(whole).unique().to_pylist()) if factor else set()
            for column, factor in zip(columns, factors, strict=True)
        ]

    def matrix(self, levels: Sequence[Sequence[str] | None]) -> Array:
        """Numbers as they are; a factor as indicators of each level but the first."""
        columns = []
        for values, own in zip(self.read(range(len(levels))), levels, strict=True):
            if own is None:
                columns.append(self.numbers(values)[:, None])
            else:
                codes = _floats(pc.index_in(self.labels(values), pa.array(own)))[:, None]
                columns.append((codes == np.arange(1, len(own))) + 0 * codes)
        return np.hstack(columns) if len(columns) > 1 else columns[0]


def _floats(values: Any) -> Array:
    if pa.types.is_decimal(values.type):  # through text, which rounds correctly
        values = values.cast(pa.string())
    if values.type != pa.float64():
        values = values.cast(pa.float64(), safe=False)
    return values.to_numpy(zero_copy_only=False)


class ParquetTable:
    remark = None

    def __init__(self, path: str, label: str, request: Request) -> None:
        self.path, self.label, self.request = path, label, request
        with _file(path, label) as file:
            self.schema, facts = file.schema_arrow, file.metadata
            check_width(len(self.schema), label)
            self.lengths = [facts.row_group(i).num_rows for i in range(facts.num_row_groups)]
        written = json.loads((self.schema.metadata or {}).get(b"pandas", "{}"))
        self.index = written.get("index_columns", [])
        self.columns = [Column(field.name, self._kind(field)) for field in self.schema]

    def _kind(self, field: Any) -> Any:
        numeric = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
        if pa.types.is_temporal(field.type):
            return "date"
        if not any(test(field.type) for test in numeric):
            return "flag" if pa.types.is_boolean(field.type) else "text"
        return "index" if field.name in self.index or field.name == "Unnamed: 0" else "number"

    def with_heads(self) -> list[Column]:
        """The columns, with their first numbers."""
        names = [column.name for column in self.columns if column.kind == "number"]
        with _file(self.path, self.label) as file:
            batch = next(file.iter_batches(1000, columns=names), None)
        heads = {name: _floats(batch[name]) for name in names} if batch else {}
        return [
            c._replace(head=heads[c.name][~np.isnan(heads[c.name])]) if c.name in heads else c
            for c in self.columns
        ]

    def pieces(self, chosen: Sequence[int], factors: Sequence[bool]) -> list[Piece]:
        for k, factor in zip(chosen, factors, strict=True):
            if self.columns[k].kind in ("text", "date") and not (
                factor or self.schema[k].type == pa.null()
            ):
                name, kind = self.schema[k].name, self.schema[k].type
                raise ValueError(f"{self.label}: column {name!r} holds {kind}, not numbers")
        fields, runs = [self.columns[k].name for k in chosen], np.cumsum([0, *self.lengths[:-1]])
        runs = runs * 8 * len(chosen) // CHUNK_BYTES
        groups = np.split(np.arange(len(self.lengths)), np.flatnonzero(np.diff(runs)) + 1)
        pieces = [
            Piece(
                self.path, some.tolist(), fields, sum(self.lengths[i] for i in some), self.request
            )
            for some in groups
        ]
        return [piece for piece in pieces if piece.length]
