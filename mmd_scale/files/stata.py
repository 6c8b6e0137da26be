"""Stata's files, which pandas reads whole. They then serve as Parquet does."""

from __future__ import annotations

import struct
from pathlib import Path

import pandas as pd

from mmd_scale.files.columns import Request
from mmd_scale.files.parquet import ParquetTable
from mmd_scale.runtime import locations


def stata_table(path: str, label: str, request: Request, scratch: Path) -> ParquetTable:
    """Return a file's table. A column with labels for its values keeps its numbers, as in Stata."""
    system, inner = locations.filesystem(path)
    try:
        with system.open(inner) as file:
            table = pd.read_stata(file, convert_categoricals=False)
    except (ValueError, struct.error) as error:
        raise ValueError(f"{label} cannot be read as a Stata file: {error}") from None
    copy = scratch / "table.parquet"
    table.mask(table.eq("")).to_parquet(copy, index=False)  # Stata's missing text is empty
    return ParquetTable(str(copy), label, request)
