"""One sheet of an .xlsx workbook, written out as delimited text."""

from __future__ import annotations

import csv
import zipfile
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import openpyxl
import pandas as pd

from mmd_scale.files.columns import Request
from mmd_scale.files.text import TextTable
from mmd_scale.runtime import locations


def sheet_table(path: str, label: str, request: Request, scratch: Path) -> TextTable:
    """Return a sheet as a table, through a CSV file in ``scratch``.

    The request must name the sheet, unless only one has data.
    """
    system, inner = locations.filesystem(path)
    csv_path = scratch / "sheet.csv"
    try:
        with system.open(inner) as stream, csv_path.open("w", newline="", encoding="utf-8") as out:
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            for worksheet in book.worksheets:
                worksheet.reset_dimensions()  # writers often record a wrong size
            sheet = _chosen_sheet(book, request.sheet, label)
            width = max(map(len, sheet.values))
            writer = csv.writer(out)
            for row in sheet.values:
                cells = [_as_written(cell, request.decimal) for cell in row]
                writer.writerow(cells + [None] * (width - len(cells)))
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(f"{label} is truncated, or no .xlsx workbook: {error}") from None
    return TextTable(str(csv_path), label, replace(request, delimiter=",", encoding=None), scratch)


def _as_written(cell: Any, decimal: str) -> int | str | None:
    """Return a cell in the form in which a text file is read: a duration as pandas writes it."""
    if isinstance(cell, timedelta):
        return str(pd.Timedelta(cell))
    if isinstance(cell, datetime):  # as which a workbook holds its dates too
        return str(cell).removesuffix(" 00:00:00")
    return repr(cell).replace(".", decimal) if isinstance(cell, float) else cell


def _chosen_sheet(book: Any, name: str | None, label: str) -> Any:
    """Return the sheet of a name, or without a name the only sheet that has data."""
    filled = [
        sheet.title for sheet in book.worksheets if any(set(row) - {None} for row in sheet.values)
    ]
    if name in filled:
        return book[name]
    if not name and len(filled) == 1:
        return book[filled[0]]
    names = ", ".join(map(repr, filled)) or "none"
    raise ValueError(f"{label}: choose a sheet with --sheet; those with data are {names}")
