"""Finding a table's delimiter, header and columns from the first lines of a text file."""

from __future__ import annotations

import collections
import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from mmd_scale.files.columns import Column, NoRows, Request, check_width, folded

#: A round limit on a line's characters, which bounds the readers' buffers.
LONGEST_LINE = 2**21
# The cells that count as missing, in lower case.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
#: A second table's title and header lie within this many lines of the first fault that they cause.
NEARBY_LINES = 6
# The cells of a column of true and false, in lower case.
FLAGS = ("false", "true")
# The advice for numbers that may be written with other marks.
NUMBER_HINT = "For decimal commas give --decimal , and for grouped digits --thousands"

# Wider than what is read as a number, so that a column of these is refused and not passed over.
_NUMERIC = re.compile(
    r"[($€£]?\s?[-+−]?[$€£]?((\d+|\d{1,3}([,.'’_\s]\d{3})+)([.,]\d*)?|[.,]\d+|inf(inity)?)"
    r"(e[-+]?\d+)?\s?[%$€£)-]?",
    re.IGNORECASE,
)
# Dates as in ISO 8601, since no other form says which is the month; and pandas' durations.
TIMES = {
    "date": re.compile(r"\d{4}-\d\d-\d\d([ T].*)?"),
    "duration": re.compile(r"-?\d+ days( \+?\d+:\d\d:[\d.]+)?"),
}
# R's write.table starts a line with a name in quotes, and parts its cells by spaces.
_FROM_R = re.compile(r'"[^"]*"( ("(\\.|[^"\\])*"|[^\s",;|]+))+\s*')
_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")  # a spreadsheet's error, such as #DIV/0!
_REMARK = re.compile(r"#( |#|$)")  # a start that marks a comment, and not a cell such as #12
# Round numbers of rows: those that show whether a column is numeric, those among which the header
# of a table without numbers is sought, and the fewest in which a first row of whole numbers is odd.
_ROWS_JUDGED, _MOST_ABOVE_HEADER, _LEAST_TO_DOUBT = 50, 10, 9
_QUOTE = '"'
_WHOLE = re.compile(r"\d+")
# Digits whose commas may be a decimal mark, and those whose commas may group thousands.
_COMMA_DECIMAL = re.compile(r"\d,\d+|^\s*[-+]?(,\d+|\d+,)\s*$")
_COMMA_GROUPED = re.compile(r"(?<![\d.])\d{1,3}(,\d{3})+(?!\d)")
_NO_DELIMITER = "\x1f"  # stands for the delimiter of a single column whose numbers hold commas


class _Row(NamedTuple):
    """A row's line number, its cells, and the texts that count as ``absent`` in a cell."""

    line: int
    cells: list[str]
    absent: tuple[str, ...] = MISSING

    def at(self, k: int) -> str:
        """Return the k-th cell, or an empty string where it is missing."""
        return (
            self.cells[k]
            if k < len(self.cells) and self.cells[k].lower() not in self.absent
            else ""
        )

    @property
    def width(self) -> int:
        """The number of cells up to the last one that is not empty."""
        return max(k + 1 for k, cell in enumerate(self.cells) if cell)


@dataclass(frozen=True)
class Layout:
    """How a text file holds its table. ``skip`` counts the header and all other leading lines."""

    delimiter: str
    #: What stands before a quote within a quoted cell: another quote, or a backslash.
    escape: str
    skip: int
    columns: list[Column]
    #: What to tell the user about the header, or None if the file simply starts with it.
    remark: str | None
    #: Whether cells are parted by runs of spaces.
    spaced: bool = False
    quote: ClassVar[str] = _QUOTE

    def tidy(self, line: str) -> str | None:
        """Return a line under the header, tidied. A comment or a short blank row becomes empty.

        In a single column an empty line is a missing value, so there a comment becomes None.
        """
        line = line.removeprefix("\ufeff")
        width = len(self.columns)
        if self.spaced:
            cells = line.split()
            line = " ".join(cells if self.quote in line else _without_remark(cells, width))
        if not line.strip(self.delimiter + " \t"):
            return "" if line.count(self.delimiter) + 1 < width else line
        if _is_comment(line, self.delimiter, width, self.columns[0].kind):
            return "" if width > 1 else None
        return line

    def may_span(self, line: str, quoted: bool) -> bool:
        """Return whether a line's odd quote can open or close a cell, and is no mark for inches.

        ``quoted`` says whether the line starts inside a quoted cell.
        """
        return quoted or line.startswith(self.quote) or self.delimiter + self.quote in line

    @classmethod
    def of(cls, lines: list[str], is_whole_file: bool, request: Request, path: str) -> Layout:
        """Return the layout that a file's first lines show, which may be the whole file."""
        first = request.skip or 0
        if request.delimiter is None and any(map(_FROM_R.fullmatch, lines[first : first + 2])):
            request = replace(request, delimiter="space")
        spaced = request.delimiter == "space"
        if spaced:
            lines = [" ".join(line.split()) + "\n" for line in lines]
        lines, last_comment = _without_comments(lines, first)
        if not "".join(lines[first:]).strip():
            raise NoRows(f"{path} is empty")
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        delimiter = _delimiter(lines[first:], request)
        escape = _escape(lines[first:], delimiter)
        rows = _filled_rows(lines, delimiter, escape, is_whole_file, request)
        if not rows:
            raise NoRows(f"{path} is empty")
        check_width(max(row.width for row in rows), path)

        header, body = _split_header(rows, request, path)
        if last_comment and request.header is None:
            commented = _header_in_comment(*last_comment, delimiter, len(rows[0].cells))
            if commented and (header is None or _is_first_of_texts(commented, rows)):
                header, body = commented, rows
        if header and body and _has_row_names(header, body, lines[body[0].line - 1], delimiter):
            header = header._replace(cells=["", *header.cells])
        units = None
        if header and _are_units(header, body):
            units, *body = body
        if not body and is_whole_file:
            raise NoRows(f"{path} has no rows under its header")
        if spaced and body:
            count = len((header or body[0]).cells)
            body = [row._replace(cells=_without_remark(row.cells, count)) for row in body]

        width = _width(header, body, path)
        if request.delimiter is None and delimiter == "," and body:
            _check_delimiter(body, path)
        columns = [_column(k, header, body, is_whole_file, request, path) for k in range(width)]
        last_above_body = units or header
        skip = last_above_body.line if last_above_body else first
        return cls(delimiter, escape, skip, columns, _remark(header, units, rows[0], path), spaced)

    def second_table(self, lines: Iterable[tuple[int, str]], path: str) -> ValueError | None:
        """Return the refusal of a second table, if one starts among some numbered lines."""
        rows = [
            _Row(number, [cell.strip() for cell in cells])
            for number, line in lines
            for cells in csv.reader([line], delimiter=self.delimiter)
        ]
        return _second_table(
            [r for r in rows if any(r.cells)], [c.name for c in self.columns], path
        )


def _filled_rows(
    lines: list[str], delimiter: str, escape: str, is_whole_file: bool, request: Request
) -> list[_Row]:
    """Return the rows that have any cell filled, from under the lines that the request skips."""
    first = request.skip or 0
    reader = csv.reader(
        lines[first:],
        delimiter=delimiter,
        quotechar=_QUOTE,
        escapechar=None if escape == _QUOTE else escape,
        skipinitialspace=True,
    )
    absent = (*MISSING, *request.missing_words)
    rows = [
        _Row(first + reader.line_num, [cell.strip() for cell in cells], absent) for cells in reader
    ]
    if not is_whole_file and len(rows) > 1:
        rows.pop()  # which may be cut off inside a quoted cell
    return [row for row in rows if any(row.cells)]


def _header_in_comment(line: int, comment: str, delimiter: str, width: int) -> _Row | None:
    """Return a comment as the header if it has a name for each column, and else None."""
    names = [cell.strip() for cell in next(csv.reader([comment], delimiter=delimiter))]
    is_a_sentence = len(names) == 1 and " " in names[0]
    return _Row(line, names) if len(names) == width and any(names) and not is_a_sentence else None


def _is_first_of_texts(comment: _Row, rows: list[_Row]) -> bool:
    """Return whether rows without numbers start with data, by bare names above or a label below."""
    first, *later = rows
    are_names = comment.width > 1 and all(map(str.isidentifier, comment.cells))
    recurs = any(row.at(k) == first.at(k) != "" for row in later for k in range(first.width))
    return (are_names or recurs) and not _numeric_columns(later, first.width)


def _remark(header: _Row | None, units: _Row | None, first_row: _Row, path: str) -> str | None:
    """Return what to tell the user of a layout, or None if it simply starts with its header."""
    if not header:
        return f"{path} has no header, so its columns are numbered from 1"
    if units:
        return f"{path}: line {units.line} is taken for units under the header, and passed over"
    if header.line > first_row.line:
        return f"{path}: the header is line {header.line}, and the lines above are passed over"
    return None


def _has_row_names(header: _Row, body: list[_Row], first_line: str, delimiter: str) -> bool:
    """Return whether each row starts with a name that the header has no cell for, as R writes.

    Decimal commas also make rows too long, so beside commas the names must be in quotes.
    """
    one_more = all(len(row.cells) == len(header.cells) + 1 and row.cells[-1] for row in body)
    distinct = len({row.cells[0] for row in body}) == len(body)
    numbered = all(_WHOLE.fullmatch(row.cells[0]) for row in body) and delimiter in " \t"
    return one_more and distinct and (first_line.startswith('"') or numbered)


def _without_remark(cells: list[str], width: int) -> list[str]:
    """Return cells that spaces part, less any words after a last column of numbers."""
    remark = len(cells) > width and all(map(_is_text, cells[width:]))
    return cells[:width] if remark and not re.search(r"[^\W\d]", cells[width - 1]) else cells


def _are_units(header: _Row, body: list[_Row]) -> bool:
    """Return whether the row under the header has words, and no number, above the numbers.

    With one column, those could as well be a header under a title.
    """
    if len(body) < 2 or header.width < 2:
        return False
    first, *later = body
    numeric = _numeric_columns(body[1:_ROWS_JUDGED], header.width)
    words = [first.at(k) for k in numeric if first.at(k)]
    if not words or not all(map(_may_be_a_unit, words)):
        return False
    if any(words[0] in row.cells for row in later):
        return False
    # One word in a row that is otherwise like the others is a code, such as n.d.
    labels = [k for k in range(header.width) if k not in numeric and first.at(k)]
    shares_a_label = any(first.at(k) == row.at(k) for k in labels for row in later)
    return len(words) > 1 or not shares_a_label


def _may_be_a_unit(cell: str) -> bool:
    """Return whether a cell is text such as kg or 1/s, and no reading such as <5 or 12 kg."""
    return _is_text(cell) and not re.match(r"[<>≤≥]|[-+]?[\d.,]+(?![\d.,/^])", cell)


def _numeric_columns(rows: list[_Row], width: int) -> list[int]:
    """Return the indices of the columns in which some rows hold mostly numbers."""
    return [k for k in range(width) if _is_mostly_numeric([row.at(k) for row in rows])]


def _second_table(rows: list[_Row], names: Sequence[str], path: str) -> ValueError | None:
    """Return the refusal of a row of words that stands between rows of numbers, as a header does.

    It must follow an empty line, repeat a column's name, or have words in several places.
    """
    wordy = [not any(_NUMERIC.fullmatch(cell) for cell in row.cells) for row in rows]
    for i in range(1, len(rows)):
        if wordy[i] and not wordy[i - 1] and not all(wordy[i:]):
            before, row = rows[i - 1], rows[i]
            words = sum(
                _is_text(row.at(k)) and not _is_text(before.at(k)) for k in range(row.width)
            )
            header = rows[wordy.index(False, i) - 1]
            apart = row.line > before.line + 1 and any(map(row.at, range(row.width)))
            if apart or words > 1 or set(names) & set(header.cells):
                return ValueError(
                    f"{path} seems to hold a second table, whose header is line {header.line}. "
                    "Put each table into a file of its own, or remove a header that is repeated"
                )
    return None


def _is_comment(line: str, delimiter: str, width: int, kind: str) -> bool:
    """Return whether a line is a comment, in a table of ``width`` columns.

    A cell may start with # too, as a colour, a ticket or a spreadsheet's error does. ``kind`` is
    that of the table's first column.
    """
    line = line.lstrip()
    if not line.startswith("#") or _ERROR.match(line):
        return False
    whole_row = line.count(delimiter) + 1 >= width
    return not (whole_row and kind in ("text", "unknown") and not _REMARK.match(line))


def _without_comments(lines: list[str], first: int) -> tuple[list[str], tuple[int, str] | None]:
    """Return the lines with comments blanked, and the last comment above the table, or None.

    That comment may name the columns. It comes with its line's number.
    """
    texts = [(i, line.strip()) for i, line in enumerate(lines) if i >= first and line.strip()]
    marked = {i for i, line in texts if line.startswith("#") and not _ERROR.match(line)}
    top = next((i for i, _ in texts if i not in marked), len(lines))
    # Where most rows start with #, that is their first cell.
    mostly_marked = 2 * sum(i > top for i in marked) > sum(i > top for i, _ in texts)
    hash_is_data = mostly_marked or top == len(lines)
    comments = {i for i, line in texts if i in marked and (not hash_is_data or _REMARK.match(line))}
    above = [(i + 1, line) for i, line in texts if i in comments and i < top]
    if above and re.match(r"#[,;|\t]", above[-1][1]):  # a header whose first name is #
        comments.remove(above.pop()[0] - 1)
    last_comment = (
        (above[-1][0], above[-1][1].lstrip("# ")) if above and above[-1][1].strip("# ") else None
    )
    return ["\n" if i in comments else line for i, line in enumerate(lines)], last_comment


def _delimiter(lines: list[str], request: Request) -> str:
    """Return the delimiter under which the most rows have the same number of cells, above 1.

    DuckDB's sniffer is not used: it takes apostrophes for quotes, and fails on quoted quotes.
    """
    if request.delimiter:
        return {"tab": "\t", "space": " "}.get(request.delimiter, request.delimiter)
    commas = "," in (request.decimal, request.thousands)
    if commas:
        number = _COMMA_DECIMAL if request.decimal == "," else _COMMA_GROUPED
        lines = [number.sub("0", line) for line in lines]

    def agreement(delimiter: str) -> tuple[int, int]:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        widths = collections.Counter(len(row) for row in rows if any(map(str.strip, row)))
        count, width = max(((count, width) for width, count in widths.items()), default=(0, 0))
        return (count, width) if width > 1 else (0, 0)

    best = max(",\t;|", key=agreement)
    filled = [line for line in lines if line.strip()]
    if agreement(best)[0] and (not commas or best in filled[-1]):
        return best
    # Neighbouring cells such as 5,987 look like one number, so one row that is parted settles it.
    under_header = filled[min(len(filled) // 2, _MOST_ABOVE_HEADER) :]
    is_one_column = commas and all(len(row) == 1 for row in csv.reader(under_header))
    return _NO_DELIMITER if is_one_column else ","


def _escape(lines: list[str], delimiter: str) -> str:
    """Return what marks a quote within a cell: another quote, unless only a backslash can."""
    if not any('\\"' in line for line in lines):
        return '"'
    try:
        list(csv.reader([*lines, '"'], delimiter=delimiter, strict=True, skipinitialspace=True))
    except csv.Error as error:
        return '"' if "end of data" in str(error) else "\\"
    return '"'


def _is_text(cell: str) -> bool:
    return bool(cell) and not _NUMERIC.fullmatch(cell) and cell.lower() not in FLAGS


def _is_mostly_numeric(cells: Sequence[str]) -> bool:
    """Return whether there are filled cells, and at most half of them are text."""
    return 2 * sum(map(_is_text, cells)) <= sum(map(bool, cells)) > 0


def _split_header(rows: list[_Row], request: Request, path: str) -> tuple[_Row | None, list[_Row]]:
    """Return the header, or None, and the rows under it.

    Unless the request says whether there is one, the header is one of the rows above the first row
    of data. A row with a name that the request asks for is preferred, and then the one with the
    most words above the columns of numbers. A first row that could be either is refused.
    """
    if request.header is not None:
        return (rows[0], rows[1:]) if request.header else (None, rows)
    later = rows[len(rows) // 2 :][:_ROWS_JUDGED]  # which lie under any titles
    width = int(np.median([row.width for row in later]))
    numeric = _numeric_columns(later, width)
    if not numeric:  # the header is then the first row of the full width
        widths = [min(row.width, width) for row in rows[:_MOST_ABOVE_HEADER]]
        top = widths.index(max(widths))
        return rows[top], rows[top + 1 :]

    def is_data(row: _Row) -> bool:
        cells = [row.at(k) for k in numeric]
        return any(cells) and not any(map(_is_text, cells))

    first_data = next((i for i, row in enumerate(rows) if is_data(row)), len(rows))
    leading, rest = rows[:first_data], rows[first_data:]
    asked = set(map(folded, [*request.named, *request.aside]))

    def word_count(row: _Row) -> int:
        return sum(_is_text(row.at(k)) for k in numeric)

    def merit(i: int) -> tuple[bool, int, bool]:
        """Return how well row i suits a header: (has a name asked for, words, is no title)."""
        row = rows[i]
        is_title = i + 1 < len(leading) and _looks_like_a_title(row, rows[i + 1])
        return bool(asked & set(map(folded, row.cells))), word_count(row), not is_title

    candidates = leading if request.skip is None else leading[:1]
    top = max(range(len(candidates)), key=merit, default=0)
    names_few_columns = 2 * word_count(rows[top]) < len(numeric)
    if leading and names_few_columns and len(rest) > 1 and _names_by_number(rest, numeric):
        raise ValueError(
            f"{path}: line {rest[0].line} may be a header of numbers, or data: give "
            f"--skip {rest[0].line - 1} with --header or --no-header"
        )
    if leading and word_count(rows[top]):
        return rows[top], rows[top + 1 :]
    if rows[0].cells == ["", *map(str, range(width - 1))] and width > 1:  # as pandas writes
        return rows[0], rows[1:]
    if len(rows) >= _LEAST_TO_DOUBT and _names_by_number(rows, numeric):
        raise ValueError(
            f"{path}: line {rows[0].line} may be a header of numbers, or data: "
            "give --header or --no-header"
        )
    return None, rows


def _looks_like_a_title(row: _Row, next_row: _Row) -> bool:
    """Return whether a row has an empty line under it, or is one cell with a phrase in it."""
    is_a_phrase = row.width == 1 and bool(re.search("[ =]", row.cells[0]))
    return is_a_phrase or next_row.line > row.line + 1


def _names_by_number(rows: list[_Row], numeric: list[int]) -> bool:
    """Return whether the first row's whole numbers may be the columns' names."""
    if len(numeric) > 2 and rows[0].cells == list(map(str, range(len(numeric)))):
        return True
    is_integer = [
        [bool(_WHOLE.fullmatch(row.at(k).lstrip("-"))) for k in numeric]
        for row in rows[:_ROWS_JUDGED]
    ]
    return all(is_integer[0]) and not np.any(is_integer[1:], axis=0).all()


def _width(header: _Row | None, body: list[_Row], path: str) -> int:
    """Return the table's number of columns, and refuse rows that have another."""
    first = header or body[0]
    width = max(min(row.width, len(first.cells)) for row in [first, *body])
    for row in body:
        if row.width > width or len(row.cells) < width:
            near = [other for other in body if abs(other.line - row.line) <= NEARBY_LINES]
            raise _second_table(near, first.cells if header else (), path) or ValueError(
                f"{path} is ragged or truncated: line {row.line} has {len(row.cells)} cells, and "
                f"line {first.line} has {width}. {NUMBER_HINT}; "
                "--delimiter and --skip may also help"
            )
    return width


def _check_delimiter(body: list[_Row], path: str) -> None:
    """Refuse commas as the delimiter if most rows look parted by another mark."""
    parted = [any(re.search(r"^\d+[;\t|]|[;\t|]-?\d+$", c) for c in row.cells) for row in body]
    if 2 * sum(parted) > len(body):
        raise ValueError(
            f"{path}: the commas of line {body[parted.index(True)].line} may be decimal marks: "
            "give --decimal , if they are, or else --delimiter ,"
        )


def _column(
    k: int, header: _Row | None, body: list[_Row], is_whole_file: bool, request: Request, path: str
) -> Column:
    """Return the k-th column as the ``body`` shows it. One without a name gets its number."""
    name = header.cells[k] if header else ""
    label = name or str(k + 1)
    # pandas writes its index without a name, and calls it "Unnamed: 0" when it reads that again.
    is_unnamed_first = header and k == 0 and re.fullmatch(r"(Unnamed: \d+)?", name)
    if is_unnamed_first or name.startswith("Unnamed: 0"):
        return Column(label, "index")
    cells = list(filter(None, (row.at(k) for row in body)))
    if not cells:
        return Column(label, "empty" if is_whole_file else "unknown")
    return column_of(label, cells, request, path)


def column_of(label: str, cells: list[str], request: Request, path: str) -> Column:
    """Return a column as some of its cells show it, none of which is missing."""
    tally = Column(label, "number", cells=len(cells), words=sum(map(_is_text, cells)))
    if all(cell.lower() in FLAGS for cell in cells):
        return tally._replace(kind="flag")
    if not _is_mostly_numeric(cells):
        kinds = (kind for kind, form in TIMES.items() if all(map(form.fullmatch, cells)))
        return tally._replace(kind=next(kinds, "text"))  # type: ignore[arg-type]
    if request.thousands is None and request.decimal == "." and _dotted_thousands(cells):
        raise ValueError(
            f"{path}: the points in column {label!r} may group thousands. If they do, give "
            "--thousands . --decimal , and if not, give --thousands _"
        )
    plain = (cell.replace(request.thousands or "_", "").replace(",", ".") for cell in cells)
    return tally._replace(head=np.array([float(c) for c in plain if _is_float(c)]))


def _is_float(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", cell))


def _dotted_thousands(cells: list[str]) -> bool:
    """Return whether points seem to group thousands: no decimal format writes 987 and 1.250."""
    return (
        all(re.fullmatch(r"-?(0|[1-9]\d{0,2}(\.\d{3})?)", cell) for cell in cells)
        and any("." not in cell for cell in cells)
        and any("." in cell and cell.endswith("0") for cell in cells)
    )
