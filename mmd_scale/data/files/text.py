"""Delimited text, parsed once into a scratch Parquet file of the columns in use."""

from __future__ import annotations

import contextlib
import io
import re
import threading
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
from fsspec.utils import infer_compression

from mmd_scale.data.files.columns import Request
from mmd_scale.data.files.parquet import ParquetTable, Piece
from mmd_scale.data.files.text_layout import LONGEST_LINE, MISSING, NUMBER_HINT, Layout
from mmd_scale.errors import warn
from mmd_scale.runtime import execution, locations

_HEAD_LINES, _HEAD_CHARACTERS = 1000, 2**21
_NO_LEVEL = tuple(word for word in MISSING if word != "none")  # which is a common level
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_IN_PLACE_FROM = 2**26  # bytes; a smaller file is cheap to copy and tidy


class TextTable:
    """``label`` is what messages call the file. ``scratch`` is an empty folder of its own."""

    def __init__(self, path: str, label: str, request: Request, scratch: Path) -> None:
        self.path, self.label, self.request, self.scratch = path, label, request, scratch
        self.compression = infer_compression(path.lower())
        head, size = [], 0
        with self._lines() as lines, self._database() as db:
            for line in lines:
                head.append(line)
                if len(head) > _HEAD_LINES or (size := size + len(line)) > _HEAD_CHARACTERS:
                    break
            if any("\0" in line for line in head):
                raise ValueError(
                    f"{label} is binary, or text that needs --encoding, such as utf-16"
                )
            self.layout = Layout.of(head, next(lines, None) is None, request, label, db, scratch)
        self.columns, self.remark = self.layout.columns, self.layout.remark

    @contextlib.contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        system, path = locations.filesystem(self.path)
        encoding = self.request.encoding or "utf-8"
        try:
            with system.open(path, "rb", compression=self.compression) as stream:
                yield self._checked(io.TextIOWrapper(stream, encoding))
        except UnicodeError:
            raise ValueError(
                f"{self.label} is not {encoding} text: "
                "give its --encoding, such as cp1252 or utf-16"
            ) from None
        except (EOFError, zlib.error) as error:
            raise ValueError(f"{self.label} is truncated or damaged: {error}") from None
        except LookupError as error:
            if isinstance(error, IndexError | KeyError):
                raise
            raise ValueError(f"--encoding {encoding!r} is not a known encoding of text") from None

    def _checked(self, text: io.TextIOWrapper) -> Iterator[str]:
        spaced, line = self.request.delimiter == "space", text.readline(LONGEST_LINE)
        line = line.removeprefix("\ufeff")
        while line:
            if len(line) >= LONGEST_LINE - 1:
                raise ValueError(
                    f"{self.label} has a line over the limit of {LONGEST_LINE:,} characters"
                )
            yield " ".join(line.split()) + "\n" if spaced else line
            line = text.readline(LONGEST_LINE)

    @contextlib.contextmanager
    def _database(self) -> Iterator[Any]:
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
            raise self._explained(str(error)) from None

    def _explained(self, message: str) -> ValueError:
        line = re.search(r"on Line: (\d+)", message)
        where = f"line {line[1]}" if line else "a line"
        if cells := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
            cause = f"is ragged or truncated: {where} has {cells[2]} cells, not {cells[1]}"
        elif "unicode" in message:
            cause = f"is not utf-8 text in {where}: give its --encoding, such as cp1252"
        elif "quote" in message and line:
            cause = f"is truncated, or has a stray quote in {where}"
        elif "line size" in message.lower():
            cause = f"has a line over the limit of {LONGEST_LINE:,} characters"
        else:
            cause = f"cannot be read as a table: {message.splitlines()[0]}"
        return ValueError(f"{self.label} {cause}")

    def _body(self) -> Path:
        """The file as UTF-8, under a name in which DuckDB sees no pattern."""
        body, request = self.scratch / "body.csv", self.request
        plain = not (self.compression or request.encoding or request.delimiter == "space")
        if (
            plain
            and locations.is_local(self.path)
            and Path(self.path).stat().st_size > _IN_PLACE_FROM
        ):
            body.symlink_to(self.path)
            return body
        delimiter, width, last = self.layout.delimiter, len(self.columns), ""
        with self._lines() as lines, body.open("w", encoding="utf-8") as out:
            for number, line in enumerate(lines):
                empty = not line.strip(delimiter + " \t\n") and line.count(delimiter) + 1 < width
                out.write("#\n" if number < self.layout.skip else "\n" if empty else line)
                last = line if line.strip(delimiter + " \t\n") else last
        if any(_TOTAL.fullmatch(cell.strip(' "\n')) for cell in last.split(delimiter)):
            warn(f"the last row of {self.label} looks like a total, and is read as data")
        return body

    def pieces(self, chosen: Sequence[int], factors: Sequence[bool]) -> list[Piece]:
        # Columns go by their positions, so that no text of the user's enters a query.
        layout, out = self.layout, self.scratch / "table.parquet"
        types = ", ".join(f"c{k}: 'VARCHAR'" for k in range(len(self.columns)))
        rows = (
            f"read_csv($body, auto_detect = false, header = false, columns = {{{types}}}, "
            f"delim = $delimiter, quote = $quote, escape = $escape, skip = {layout.skip}, "
            f"max_line_size = {LONGEST_LINE}, buffer_size = {4 * LONGEST_LINE})"
        )
        values = {"body": str(self._body())}
        values |= {name: getattr(layout, name) for name in ("delimiter", "quote", "escape")}
        cells = [
            f"CASE WHEN {_missing(k, _NO_LEVEL)} THEN NULL ELSE trim(c{k}) END AS v{i}"
            if factor
            else f"coalesce({self._number(k)}, CASE WHEN {_missing(k)} THEN NULL "
            f"ELSE error('no number in c{k}.') END) AS v{i}"
            for i, (k, factor) in enumerate(zip(chosen, factors, strict=True))
        ]
        with self._database() as db, _watched(db):
            try:
                db.execute(
                    f"COPY (SELECT {', '.join(cells)} FROM {rows}) TO $out "
                    "(FORMAT parquet, COMPRESSION uncompressed)",
                    values | {"out": str(out)},
                )
            except duckdb.Error as error:
                if not (failed := re.search(r"^[\w ]+: no number in c(\d+)\.", str(error))):
                    raise
                raise self._first_text(db, rows, values, int(failed[1])) from None
        (self.scratch / "body.csv").unlink()
        return ParquetTable(str(out), self.label).pieces(range(len(chosen)), factors)

    def _number(self, k: int) -> str:
        """SQL for a cell's number, or NULL."""
        cell, marks = f"c{k}", self.request
        if self.columns[k].kind == "flag":
            return f"try_cast(trim({cell}) AS BOOLEAN)::DOUBLE"
        if marks.thousands:
            mark = {" ": r"[ \x{a0}\x{202f}]", "'": "[''’]"}.get(
                marks.thousands, f"[{marks.thousands}]"
            )
            pattern = rf"[-+]?\d{{1,3}}({mark}\d{{3}})+([{marks.decimal}]\d*)?"
            cell = (
                f"CASE WHEN regexp_full_match(trim({cell}), '{pattern}') "
                f"THEN regexp_replace({cell}, '{mark}', '', 'g') ELSE {cell} END"
            )
        if marks.decimal == ",":
            cell = f"translate({cell}, ',.', '.,')"
        tidied = f"translate(trim({cell}), '−\t\"', '-')"
        return f"coalesce(try_cast({cell} AS DOUBLE), try_cast({tidied} AS DOUBLE))"

    def _first_text(self, db: Any, rows: str, values: dict[str, str], k: int) -> ValueError:
        ((row, cell),) = db.execute(
            f"SELECT place, c{k} FROM (SELECT row_number() OVER () AS place, c{k} FROM {rows}) "
            f"WHERE {self._number(k)} IS NULL AND NOT {_missing(k)} LIMIT 1",
            values,
        ).fetchall()
        hint = "Correct it, or leave the cell blank"
        if re.fullmatch(r"[-+\d.,'’\s]+", cell):
            hint = f"{NUMBER_HINT}; for columns parted by spaces, --delimiter space"
        elif self.columns[k].kind in ("text", "date"):
            hint = "Recode the column as numbers, such as 0 and 1; a covariate may be a --factor"
        elif row == 1:
            hint += ". If it is the header, give the number of lines above it with --skip"
        return ValueError(
            f"{self.label}: column {self.columns[k].name!r} holds {cell[:80]!r} in row {row} "
            f"(line {row + self.layout.skip} if none is empty), which is not a number. {hint}"
        )


@contextlib.contextmanager
def _watched(db: Any) -> Iterator[None]:
    """Pass DuckDB's progress on."""
    report, stop = execution.progress.get(), threading.Event()

    def watch() -> None:
        while report and not stop.wait(0.25):
            report("parsing, %", max(round(db.query_progress()), 0), 100)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _missing(k: int, words: tuple[str, ...] = MISSING) -> str:
    return f"(c{k} IS NULL OR lower(trim(c{k})) IN {words})"
