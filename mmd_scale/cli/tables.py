"""Tables that are written to CSV or Parquet part by part, and whole or not at all."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from mmd_scale.runtime import locations

_RISKY = re.compile(r"(?!-\d+(\.\d+)?\Z)(\s*[=+@-]|[\t\r])")


def write(parts: Iterable[pd.DataFrame], name: str) -> None:
    """Write one or more tables of the same columns, one after another."""
    with locations.replacing(name) as draft:
        (_write_csv if name.lower().endswith(".csv") else _write_parquet)(iter(parts), draft)


def _write_parquet(parts: Any, path: Any) -> None:
    tables = (pa.Table.from_pandas(each, preserve_index=False) for each in parts)
    first = next(tables)
    # A column of text may start without any.
    fields = [f.with_type(pa.string()) if f.type == pa.null() else f for f in first.schema]
    schema = pa.schema(fields, first.schema.metadata)
    texts = [f.name for f in fields if not pa.types.is_floating(f.type)]
    with parquet.ParquetWriter(str(path), schema, use_dictionary=texts) as writer:
        for each in itertools.chain([first], tables):
            writer.write_table(each.cast(schema))


def _write_csv(parts: Any, path: Any) -> None:
    for k, frame in enumerate(parts):
        texts = frame.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"])
        cells = texts.astype(object).map(_inert, na_action="ignore")
        # Python's csv module leaves a lone carriage return unquoted, where it ends a row.
        returns = any("\r" in str(cell) for cell in [*frame.columns, *cells.to_numpy().flat])
        frame.assign(**cells).rename(columns=_inert).to_csv(
            path,
            mode="a" if k else "w",
            header=not k,
            index=False,
            encoding="utf-8",
            quoting=csv.QUOTE_NONNUMERIC if returns else csv.QUOTE_MINIMAL,
        )


def _inert(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    return f"'{cell}" if isinstance(cell, str) and _RISKY.match(cell) else cell
