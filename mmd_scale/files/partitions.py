"""A table with the columns that the names of its folders hold, as in site=north/part-0.parquet."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from mmd_scale.files.columns import Column
from mmd_scale.files.parquet import Piece
from mmd_scale.files.text_layout import TIMES

# The form of a key's values, for each kind of column but text.
_FORMS = {"index": re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?"), **TIMES}


class Partitioned:
    """A file's table, with a constant column for each key in the names of its folders."""

    def __init__(
        self, table: Any, keys: Mapping[str, str | None], kinds: Mapping[str, Any]
    ) -> None:
        """Add a column for each of the folders' ``keys`` that the file itself lacks.

        ``kinds`` are those that ``key_kinds`` gives.
        """
        self.table, self.label, self.remark = table, table.label, table.remark
        stored = {column.name for column in table.columns}
        self.keys = {name: value for name, value in keys.items() if name not in stored}
        self.added = [Column(name, kinds[name], in_folder=True) for name in self.keys]
        self.columns = [*table.columns, *self.added]

    def looked_further(self, k: int) -> Column:
        """Return the file's k-th column, looking past its first rows if those are empty."""
        return self.table.looked_further(k)

    def with_heads(self) -> list[Column]:
        """Return the file's columns with their first numbers, and then the keys' columns."""
        return [*self.table.with_heads(), *self.added]

    def pieces(self, chosen: Sequence[int], as_labels: Sequence[bool]) -> list[Piece]:
        """Return the chosen columns as pieces, which hold the keys as constants."""
        file_width = len(self.table.columns)
        stored = [pair for pair in zip(chosen, as_labels, strict=True) if pair[0] < file_width]
        for k, is_label in zip(chosen, as_labels, strict=True):
            if k >= file_width and self.columns[k].kind == "text" and not is_label:
                raise ValueError(f"{self.label}: column {self.columns[k].name!r} holds text")
        # If only keys are chosen, one column is still read, so that the pieces have their rows.
        file_columns, file_as_labels = zip(*(stored or [(0, True)]), strict=True)
        # The slash keeps a key's field apart from those of a scratch file, such as v0.
        constants = {f"/{name}": value for name, value in self.keys.items()}
        pieces = []
        for piece in self.table.pieces(file_columns, file_as_labels):
            file_fields, file_types = iter(piece.fields), iter(piece.types)
            types = [next(file_types) if k < file_width else pa.string() for k in chosen]
            fields = [
                next(file_fields) if k < file_width else f"/{self.columns[k].name}" for k in chosen
            ]
            pieces.append(piece._replace(fields=fields, types=types, constants=constants))
        return pieces


def key_kinds(folder_keys: Sequence[Mapping[str, str | None]]) -> dict[str, str]:
    """Return the ``Column.kind`` of each key, as its values in all the files show it.

    Numbers are of the kind "index", so that they are not taken for data by default.
    """
    kinds = {}
    for name in {name for keys in folder_keys for name in keys}:
        values = list(filter(None, (keys.get(name) for keys in folder_keys)))
        fitting = (kind for kind, form in _FORMS.items() if all(map(form.fullmatch, values)))
        kinds[name] = next(fitting, "text")
        if kinds[name] == "date" and not _are_dates(values):  # such as 2024-03-01T10-00-00
            kinds[name] = "text"
    return kinds


def _are_dates(texts: list[str]) -> bool:
    import pandas as pd

    return not pd.to_datetime(texts, utc=True, format="ISO8601", errors="coerce").hasnans
