"""Tables that are written to CSV or Parquet part by part, and whole or not at all."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet
from pyarrow.csv import CSVWriter

from mmd_scale.runtime import locations

# The start of a text that a spreadsheet would run as a formula. A negative number is safe.
_LIKE_A_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)(\s*[=+@-]|[\t\r])")


def write(parts: Iterable[pd.DataFrame], name: str) -> None:
    """Write one or more tables of the same columns, one after another."""
    write_parts = _write_csv if name.lower().endswith(".csv") else _write_parquet
    with locations.replacing(name) as draft:
        write_parts(iter(parts), draft)


def write_column(values: Any, heading: str, name: str) -> None:
    """Write a NumPy or Dask array of floats, with each one's row number from 1.

    There is no text to escape, so Arrow can write the CSV too, which is quicker than pandas.
    """
    blocks = [values] if isinstance(values, np.ndarray) else (b.compute() for b in values.blocks)
    schema = pa.schema({"row": pa.int64(), heading: pa.float64()})
    first_row = 1
    open_writer = CSVWriter if name.lower().endswith(".csv") else parquet.ParquetWriter
    with locations.replacing(name) as draft, open_writer(str(draft), schema) as writer:
        for block in blocks:
            row_numbers = np.arange(first_row, first_row + len(block))
            with_nulls = pa.array(block, from_pandas=True)
            writer.write_table(pa.table([row_numbers, with_nulls], schema=schema))
            first_row += len(block)


def _write_parquet(parts: Any, path: Any) -> None:
    tables = (pa.Table.from_pandas(each, preserve_index=False) for each in parts)
    first = next(tables)
    # A column of text has no type yet if the first part has only gaps in it.
    fields = [f.with_type(pa.string()) if f.type == pa.null() else f for f in first.schema]
    schema = pa.schema(fields, first.schema.metadata)
    non_floats = [f.name for f in fields if not pa.types.is_floating(f.type)]
    with parquet.ParquetWriter(str(path), schema, use_dictionary=non_floats) as writer:
        for each in itertools.chain([first], tables):
            writer.write_table(each.cast(schema))


def _write_csv(parts: Any, path: Any) -> None:
    for k, frame in enumerate(parts):
        texts = frame.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"])
        cells = texts.astype(object).map(_escape_formula, na_action="ignore")
        # Python's csv module leaves a lone carriage return unquoted, where it ends a row.
        has_carriage_return = any(
            "\r" in str(cell) for cell in [*frame.columns, *cells.to_numpy().flat]
        )
        frame.assign(**cells).rename(columns=_escape_formula).to_csv(
            path,
            mode="a" if k else "w",
            header=not k,
            index=False,
            encoding="utf-8",
            quoting=csv.QUOTE_NONNUMERIC if has_carriage_return else csv.QUOTE_MINIMAL,
        )


def _escape_formula(cell: Any) -> Any:
    """Return a cell, after an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{cell}" if isinstance(cell, str) and _LIKE_A_FORMULA.match(cell) else cell
