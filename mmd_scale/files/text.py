"""Delimited text, parsed once into a scratch Parquet file of the columns in use."""

from __future__ import annotations

import collections
import contextlib
import glob
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb

from mmd_scale.data.frames import ANSWERS
from mmd_scale.errors import warn
from mmd_scale.files.columns import HEAD_ROWS, SHOWN_CHARACTERS, Column, NotNumbers, Request
from mmd_scale.files.parquet import ParquetTable, Piece
from mmd_scale.files.text_layout import (
    LONGEST_LINE,
    MISSING,
    NEARBY_LINES,
    NUMBER_HINT,
    Layout,
    column_of,
)
from mmd_scale.files.text_stream import compression_of, decoded, lines, tidied
from mmd_scale.runtime import execution, locations

# The layout is taken from ``HEAD_ROWS`` lines, or from fewer if they hold over _HEAD_CHARACTERS.
# To that end, a short line counts as _LEAST_LINE characters.
_HEAD_CHARACTERS = LONGEST_LINE
_LEAST_LINE = _HEAD_CHARACTERS // HEAD_ROWS
_MOST_HEAD_LINES = 20_000  # a round limit, which also counts the comments above the table
_PROGRESS_SECONDS = 0.25  # between two reports, which is often enough for a bar to look smooth
# The cells that count as missing in a column of labels, where "none" is a common level.
_NO_LEVEL = tuple(word for word in MISSING if word != "none")
# A cell that marks a row of totals.
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class TextTable:
    """One file of delimited text, whose layout is taken from its first lines.

    ``label`` is what messages call the file. ``scratch`` is an empty folder of its own.
    """

    def __init__(self, path: str, label: str, request: Request, scratch: Path) -> None:
        self.path, self.label, self.request, self.scratch = path, label, request, scratch
        head = []
        size = 0
        with decoded(path, label, request.encoding) as text:
            rest = lines(text, label)
            for line in rest:
                head.append(line.removeprefix("\ufeff"))
                is_leading_comment = line.startswith("#") and not size
                if not is_leading_comment:
                    size += max(len(line), _LEAST_LINE)
                if size > _HEAD_CHARACTERS or len(head) > _MOST_HEAD_LINES:
                    break
            if any("\0" in line for line in head):
                raise ValueError(
                    f"{label} is binary, or text that needs --encoding, such as utf-16"
                )
            is_whole_file = next(rest, None) is None
            self.layout = Layout.of(head, is_whole_file, request, label)
        self.columns, self.remark = self.layout.columns, self.layout.remark

    def with_heads(self) -> list[Column]:
        """Return the columns, which already have their first numbers."""
        return self.columns

    @contextlib.contextmanager
    def _database(self) -> Iterator[Any]:
        """Yield a DuckDB connection, and put its errors in terms of the user's file."""
        settings: dict[str, Any] = {
            "temp_directory": str(self.scratch),
            "autoinstall_known_extensions": False,
            "memory_limit": "1GB",
        }
        try:
            with duckdb.connect(config=settings) as db:
                db.execute("SET enable_progress_bar = true; SET enable_progress_bar_print = false")
                yield db
        except duckdb.Error as error:
            raise self._explain_error(str(error)) from None

    def _explain_error(self, message: str) -> ValueError:
        """Return an error that puts one of DuckDB's messages in terms of the user's file."""
        line = re.search(r"on Line: (\d+)", message)
        where = f"line {line[1]}" if line else "a line"
        cell_counts = re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message)
        if cell_counts:
            second_table = self._second_table(lambda n, _: n == int(line[1])) if line else None
            if second_table:
                return second_table
            cause = (
                f"is ragged or truncated: {where} has {cell_counts[2]} cells, not {cell_counts[1]}"
            )
        elif "unicode" in message:
            cause = f"is not utf-8 text in {where}: give its --encoding, such as cp1252"
        elif "quote" in message and line:
            cause = f"is truncated, or has a stray quote in {where}"
        elif "line size" in message.lower():
            cause = f"has a line over the limit of {LONGEST_LINE:,} characters"
        else:
            cause = f"cannot be read as a table: {message.splitlines()[0]}"
        return ValueError(f"{self.label} {cause}")

    def _second_table(self, is_faulty: Callable[[int, str], bool]) -> ValueError | None:
        """Return the refusal of a second table, if one starts near the first faulty line."""
        near = collections.deque[tuple[int, str]](maxlen=NEARBY_LINES)
        with decoded(self.path, self.label, self.request.encoding) as text:
            rest = itertools.islice(enumerate(lines(text, self.label), 1), self.layout.skip, None)
            for number, line in rest:
                near.append((number, line))
                if is_faulty(number, line):
                    break
            window = [*near, *itertools.islice(rest, NEARBY_LINES)]
        tidy = ((n, " ".join(line.split()) if self.layout.spaced else line) for n, line in window)
        return self.layout.second_table(tidy, self.label)

    def _body(self) -> str:
        """Return a glob for the file as tidy UTF-8. A file that is so already is not copied."""
        plain = locations.is_local(self.path) and not (
            compression_of(self.path) or self.request.encoding
        )
        if plain and self.layout.skip <= 1 and self._copy(None):
            return glob.escape(self.path)
        with (self.scratch / "body.csv").open("w", encoding="utf-8", newline="") as out:
            out.write("#\n" * self.layout.skip)
            self._copy(out)
        return glob.escape(out.name)

    def _copy(self, out: Any) -> bool:
        """Write the tidy lines to ``out``. If that is None, return whether the file is tidy.

        Once it has read to the end, it warns if the last row looks like a total.
        """
        last_line = ""
        blank = self.layout.delimiter + " \t\n"
        with decoded(self.path, self.label, self.request.encoding) as text:
            for block, changed in tidied(text, self.label, self.layout):
                if out:
                    out.write(block)
                elif changed or text.newlines not in (None, "\n"):
                    return False
                last_line = block.rstrip(blank).rpartition("\n")[2] or last_line
        last_cells = last_line.split(self.layout.delimiter)
        if any(_TOTAL.fullmatch(cell.strip(' "')) for cell in last_cells):
            warn(f"the last row of {self.label} looks like a total, and is read as data")
        return True

    def _rows(self) -> tuple[str, dict[str, Any]]:
        """Return SQL for the table's cells as text, named c0, c1 and so on, and its parameters.

        The user's text is only ever in the parameters, and never in the SQL.
        """
        layout = self.layout
        types = ", ".join(f"c{k}: 'VARCHAR'" for k in range(len(self.columns)))
        rows = (
            f"read_csv($body, auto_detect = false, header = false, columns = {{{types}}}, "
            f"delim = $delimiter, quote = $quote, escape = $escape, skip = {layout.skip}, "
            "compression = 'none', hive_partitioning = false, "
            f"max_line_size = {LONGEST_LINE}, buffer_size = {4 * LONGEST_LINE})"
        )
        values: dict[str, Any] = {"body": self._body(), "codes": self.request.missing_words}
        values |= {name: getattr(layout, name) for name in ("delimiter", "quote", "escape")}
        return rows, values

    def looked_further(self, k: int) -> Column:
        """Return a column that starts empty, as its first values show it wherever they lie."""
        column = self.columns[k]
        if column.kind != "unknown":
            return column
        rows, values = self._rows()
        with self._database() as db:
            query = f"SELECT trim(c{k}) FROM {rows} WHERE NOT {_missing(k)} LIMIT {HEAD_ROWS}"
            cells = [cell for (cell,) in db.execute(query, values).fetchall()]
        return column_of(column.name, cells, self.request, self.label) if cells else column

    def pieces(self, chosen: Sequence[int], as_labels: Sequence[bool]) -> list[Piece]:
        """Return the chosen columns as pieces, after parsing them into a scratch Parquet file.

        ``as_labels`` says which of them are read as labels.
        """
        rows, values = self._rows()
        out = self.scratch / "table.parquet"
        with self._database() as db, _report_progress(db):
            cells = [
                _label(k) if is_label else self._checked_number(db, rows, values, k)
                for k, is_label in zip(chosen, as_labels, strict=True)
            ]
            selection = ", ".join(f"{cell} AS v{i}" for i, cell in enumerate(cells))
            try:
                db.execute(
                    f"COPY (SELECT {selection} FROM {rows}) TO $out "
                    "(FORMAT parquet, COMPRESSION uncompressed)",
                    values | {"out": str(out)},
                )
            except duckdb.Error as error:
                failed = re.search(r"^[\w ]+: no number in c(\d+)\.", str(error))
                if not failed:
                    raise
                raise self._first_text(db, rows, values, int(failed[1])) from None
        (self.scratch / "body.csv").unlink(missing_ok=True)
        table = ParquetTable(str(out), self.label, self.request)
        pieces = table.pieces(range(len(chosen)), as_labels)
        return [piece._replace(parsed=True) for piece in pieces]

    def _checked_number(self, db: Any, rows: str, values: dict[str, Any], k: int) -> str:
        """Return SQL for the number in column k, which is NULL for a gap and fails on any text."""
        number = self._number(k, self._number_type(db, rows, values, k))
        gap = f"CASE WHEN {_missing(k)} THEN NULL ELSE error('no number in c{k}.') END"
        return f"coalesce({number}, {gap})"

    def _number_type(self, db: Any, rows: str, values: dict[str, Any], k: int) -> str:
        """Return the SQL type in which column k's numbers are read.

        It is DOUBLE, unless a ``mixed`` request finds integers that floats would merge.
        """
        if not (self.request.mixed and self.columns[k].starts_large):
            return "DOUBLE"
        values = values | {"fraction": f"[{self.request.decimal}eE]"}
        for integer in ("BIGINT", "UBIGINT"):
            has_fraction = f"regexp_matches(c{k}, $fraction)"
            misfit = f"{has_fraction} OR {self._number(k, integer)} IS NULL"
            query = f"SELECT 1 FROM {rows} WHERE NOT {_missing(k)} AND ({misfit}) LIMIT 1"
            if not db.execute(query, values).fetchall():
                return integer
        return "DOUBLE"

    def _number(self, k: int, sql_type: str = "DOUBLE") -> str:
        """Return SQL for the number in column k, which is NULL where the cell holds none.

        DuckDB would read 1_7 as 17.
        """
        return (
            f"CASE WHEN NOT contains({self._ungrouped(k)}, '_') THEN {self._cast(k, sql_type)} END"
        )

    def _ungrouped(self, k: int) -> str:
        """Return SQL for column k without any thousands marks that stand between groups of 3."""
        request = self.request
        if not request.thousands:
            return f"c{k}"
        with_lookalikes = {" ": r"[ \x{a0}\x{202f}]", "'": "[''’]"}
        mark = with_lookalikes.get(request.thousands, f"[{request.thousands}]")
        pattern = rf"[-+]?\d{{1,3}}({mark}\d{{3}})+([{request.decimal}]\d*)?"
        return (
            f"CASE WHEN regexp_full_match(trim(c{k}), '{pattern}') "
            f"THEN regexp_replace(c{k}, '{mark}', '', 'g') ELSE c{k} END"
        )

    def _cast(self, k: int, sql_type: str) -> str:
        """Return SQL that casts column k to a number, with the request's marks, or to NULL."""
        cell = f"c{k}"
        request = self.request
        if self.columns[k].kind in ("flag", "text"):
            answers = " ".join(f"WHEN '{word}' THEN {value}" for word, value in ANSWERS.items())
            return f"CASE lower(trim({cell})) {answers} ELSE try_cast({cell} AS DOUBLE) END"
        cell = self._ungrouped(k)
        if request.decimal == ",":
            cell = f"translate({cell}, ',.', '.,')"
        trimmed = f"translate(trim({cell}), '−\t\"', '-')"
        return f"coalesce(try_cast({cell} AS {sql_type}), try_cast({trimmed} AS {sql_type}))"

    def _first_text(self, db: Any, rows: str, values: dict[str, str], k: int) -> ValueError:
        """Return the error that names the first cell of column k that is not a number."""
        ((row, cell),) = db.execute(
            f"SELECT place, c{k} FROM (SELECT row_number() OVER () AS place, c{k} FROM {rows}) "
            f"WHERE {self._number(k)} IS NULL AND NOT {_missing(k)} LIMIT 1",
            values,
        ).fetchall()
        second = self._second_table(lambda n, line: n >= row + self.layout.skip and cell in line)
        if second:
            return second
        hint = "Correct it, or if it marks a missing value, give it to --missing"
        if re.match(r"\s*[<>≤≥]", cell):
            hint = "It looks like a limit of detection, and leaving such rows out biases a result. "
            if self.request.censored_cells is None:
                hint += "Write the limit in its place"
            else:
                hint += "--censored-cells reads a response like that as censored"
        elif re.fullmatch(r"[-+\d.,'’\s]+", cell):
            hint = f"{NUMBER_HINT}; for columns parted by spaces, --delimiter space"
        elif self.columns[k].kind in ("text", "date"):
            hint = "Recode the column as numbers, such as 0 and 1; a covariate may be a --factor"
        elif row == 1:
            hint += ". If it is the header or a line of units, give the lines above it with --skip"
        name = self.columns[k].name
        return NotNumbers(
            name,
            f"{self.label}: column {name!r} holds {cell[:SHOWN_CHARACTERS]!r} in row {row} "
            f"(line {row + self.layout.skip} if none is empty), which is not a number. {hint}",
        )


@contextlib.contextmanager
def _report_progress(db: Any) -> Iterator[None]:
    """Report the progress of DuckDB's query while the block runs."""
    report, stop = execution.progress.get(), threading.Event()

    def watch() -> None:
        while report and not stop.wait(_PROGRESS_SECONDS):
            report("parsing, %", max(round(db.query_progress()), 0), 100)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _missing(k: int, words: tuple[str, ...] = MISSING) -> str:
    """Return SQL for whether the cell in column k is missing."""
    cell = f"lower(trim(c{k}))"
    return f"(c{k} IS NULL OR {cell} IN {words} OR list_contains($codes::VARCHAR[], {cell}))"


def _label(k: int) -> str:
    """Return SQL for the trimmed text in column k, which is NULL for a gap."""
    return f"CASE WHEN {_missing(k, _NO_LEVEL)} THEN NULL ELSE trim(c{k}) END"
