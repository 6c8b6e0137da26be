"""The files of Stata and SPSS, which pandas reads whole. They then serve as Parquet does."""

from __future__ import annotations

import struct
from pathlib import Path

import pandas as pd
import pyreadstat

from mmd_scale.files.columns import Request
from mmd_scale.files.parquet import ParquetTable
from mmd_scale.runtime import locations


def package_table(
    path: str, label: str, request: Request, scratch: Path, stata: bool
) -> ParquetTable:
    """Return the table of a file of Stata if ``stata``, and else of SPSS.

    A column with labels for its values keeps its numbers.
    """
    system, inner = locations.filesystem(path)
    local = str(scratch / "original")
    system.get_file(inner, local)
    read, package = (pd.read_stata, "Stata") if stata else (pd.read_spss, "SPSS")
    try:
        table = read(local, convert_categoricals=False)
    except (ValueError, struct.error, pyreadstat.ReadstatError) as error:
        raise ValueError(f"{label} cannot be read as a file of {package}: {error}") from None
    table = table.mask(table.eq(""))  # their missing text is empty
    table.attrs = {}
    copy = scratch / "table.parquet"
    table.to_parquet(copy, index=False)
    return ParquetTable(str(copy), label, request)
