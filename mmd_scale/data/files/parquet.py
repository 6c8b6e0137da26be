"""Parquet files, as pieces that any worker can read."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mmd_scale.data.convert import CHUNK_BYTES
from mmd_scale.data.files.columns import Column, check_width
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
    """Some row groups of some fields."""

    path: str
    groups: list[int]
    fields: list[str]
    length: int

    def read(self, which: Sequence[int]) -> list[Any]:
        names = [self.fields[k] for k in which]
        with _file(self.path, self.path) as file:
            table = file.read_row_groups(self.groups, names, use_threads=False)
        return [table[name] for name in names]

    def levels(self, k: int) -> set[str]:
        return set(self.read([k])[0].cast(pa.string()).unique().drop_null().to_pylist())

    def matrix(self, levels: Sequence[Sequence[str] | None]) -> Array:
        """Numbers as they are; a factor as indicators of each level but the first."""
        columns = []
        for values, own in zip(self.read(range(len(levels))), levels, strict=True):
            if own is None:
                columns.append(_floats(values)[:, None])
            else:
                import pyarrow.compute as pc

                codes = _floats(pc.index_in(values.cast(pa.string()), pa.array(own)))[:, None]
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

    def __init__(self, path: str, label: str) -> None:
        self.path, self.label = path, label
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
            if self.columns[k].kind in ("text", "date") and not factor:
                name, kind = self.schema[k].name, self.schema[k].type
                raise ValueError(f"{self.label}: column {name!r} holds {kind}, not numbers")
        fields, runs = [self.columns[k].name for k in chosen], np.cumsum([0, *self.lengths[:-1]])
        runs = runs * 8 * len(chosen) // CHUNK_BYTES
        groups = np.split(np.arange(len(self.lengths)), np.flatnonzero(np.diff(runs)) + 1)
        pieces = [
            Piece(self.path, some.tolist(), fields, sum(self.lengths[i] for i in some))
            for some in groups
        ]
        return [piece for piece in pieces if piece.length]
