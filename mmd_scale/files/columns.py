"""What a file's columns hold, and which of them to use."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from mmd_scale.data.convert import Labelled
from mmd_scale.data.rows import CLUSTERS
from mmd_scale.design.formulas import without_offsets
from mmd_scale.errors import abridged, nearest
from mmd_scale.types import EXACT_IN_A_FLOAT, LONG_INTEGER, Array, MaybeLazyArray

#: The options that have a value for each row, and that name their column by themselves.
#: ``clusters`` and ``truncated`` are not among them, since each may name two.
BY_ROW_OPTIONS = ("offset", "trials", "censored", "censored_to", "se", "event", "weights", "counts")
#: A round limit on the width of a file. A wider one is refused.
MOST_COLUMNS = 20_000
#: A column is judged by this many of its first rows. It is a round number that is quick to read.
HEAD_ROWS = 1000
#: The most characters of a faulty cell that a message repeats: one line of a terminal.
SHOWN_CHARACTERS = 80
# The names of columns that look like an id, in the form that ``folded`` gives.
_ID = re.compile(r"(.* )?(id|idx|index|key)|row( ?(number|no|name)s?)?|no\.?|#")


@dataclass(frozen=True)
class ReadingOptions:
    """The options for reading a file that the command line and a configuration share.

    ``columns`` names the data, ``covariates`` a regression's covariates, and ``factors`` further
    covariates that are read as levels. ``all_columns`` takes every numeric column as data, even one
    that looks like an id.

    ``delimiter`` is one character, "tab" or "space". ``decimal`` and ``thousands`` are the marks
    within numbers. ``skip`` is the number of lines above the table, and ``header`` says whether the
    table's first line names the columns. A ``delimiter``, ``skip`` or ``header`` of None is found
    from the file. ``encoding`` is UTF-8 by default, and ``sheet`` names a workbook's sheet.
    """

    columns: Sequence[str] = ()
    covariates: Sequence[str] = ()
    factors: Sequence[str] = ()
    all_columns: bool = False
    delimiter: str | None = None
    decimal: str = "."
    thousands: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip: int | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class Request(ReadingOptions):
    """All that is asked of a file: how to read it, and which columns serve for what."""

    #: The codes for a missing value.
    missing: Sequence[str] = ()
    #: Options with a value for each row, each with its column's name. An offset or trials may be
    #: an expression or a number instead, and an end of truncation a number.
    row_metadata: Mapping[str, str] = field(default_factory=dict)
    formula: str | list[str] | None = None
    #: Whether a response such as <0.5 is censored, or None for a command that has no such option.
    censored_cells: bool | None = False
    #: Further columns of labels, by which the rows are grouped.
    keys: Sequence[str] = ()
    #: Further columns of labels that are read beside a formula's, and that its '.' still includes.
    within: Sequence[str] = ()
    #: Factors whose fixed effects are not listed.
    absorb: Sequence[str] = ()
    #: Whether the ``columns`` may hold text, dates and exact integers, and not only numbers.
    mixed: bool = False
    #: Whether every column but an index is read as data.
    whole_table: bool = False
    #: The columns that a whole table is read without, if it has them.
    ignored: Sequence[str] = ()
    #: In place of the choices above, the columns to read and how: those that are ``wanted`` must
    #: be in the file, and ``optional`` ones are read if they are. Each name has a ``choice.Role``,
    #: or "any" to go by what the column holds, or "censored" for cells such as <0.5.
    wanted: Mapping[str, str] = field(default_factory=dict)
    optional: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.decimal not in (".", ","):
            raise ValueError(f"--decimal must be '.' or ',', not {self.decimal!r}")
        if self.thousands == self.decimal:
            raise ValueError("--thousands and --decimal are the same mark: give both")
        if self.thousands not in (None, *",.' _"):
            raise ValueError(
                f"--thousands must be one of , . ' _ or a space, not {self.thousands!r}"
            )
        if self.delimiter not in (None, "tab", "space") and len(self.delimiter or "") != 1:
            raise ValueError("--delimiter must be one character, 'tab' or 'space'")
        if self.formula and (self.named or self.all_columns):
            raise ValueError(
                "--formula names the columns: give no --column, --covariate or --factor"
            )
        for name in ("censored", "event"):
            if self.censored_cells and name in self.row_metadata:
                raise ValueError(f"give --{name} or --censored-cells, not both")
        self._move_offset_out_of_formula()
        if self.whole_table and (self.columns or self.all_columns):
            raise ValueError("--whole-table takes every column: give no --column or --all-columns")
        if self.all_columns and self.columns:
            raise ValueError("give --column or --all-columns, not both")

    def _move_offset_out_of_formula(self) -> None:
        """Turn any terms offset(...) of the formula into the option ``offset``."""
        formula, offset = without_offsets(self.formula)
        if not offset:
            return
        if "offset" in self.row_metadata:
            raise ValueError("give --offset or offset(...) in the formula, not both")
        object.__setattr__(self, "formula", formula)
        object.__setattr__(self, "row_metadata", {"offset": offset, **self.row_metadata})

    @property
    def missing_numbers(self) -> list[float]:
        """Return the numeric codes for a missing value, also as single precision holds them.

        A whole number is not rounded so, since that would make it another one.
        """
        numbers = []
        for code in self.missing:
            with contextlib.suppress(ValueError), np.errstate(over="ignore"):
                mark = self.thousands or "_"
                is_grouped = re.match(rf"[-+]?\d{{1,3}}([{mark}]\d{{3}})+(?!\d)", code)
                digits = code.replace(mark, "") if is_grouped else code
                value = float(digits.replace(self.decimal, "."))
                is_integer = value.is_integer() and abs(value) < EXACT_IN_A_FLOAT
                numbers += [value] if is_integer else [value, float(np.float32(value))]
        return numbers

    @property
    def missing_words(self) -> list[str]:
        """Return the codes for a missing value as text, trimmed and in lower case."""
        return [code.strip().lower() for code in self.missing]

    @property
    def aside(self) -> list[str]:
        """Return the names of the columns that a choice of data by default must pass over.

        They are those of by-row options, of groups' keys, of absorbed factors, and the ``wanted``
        and ``optional`` ones.
        """
        return [*self.row_metadata.values(), *self.keys, *self.absorb, *self.wanted, *self.optional]

    @property
    def named(self) -> list[str]:
        """Return the names that were given as data, as covariates or as factors."""
        return [*self.columns, *self.covariates, *self.factors]


class Column(NamedTuple):
    """A column of a file, as its first rows show it.

    A "flag" holds true and false. An "index" labels the rows and is no data by default, as pandas'
    index, a coordinate or a number in a folder's name. An "unknown" column has no value among the
    first rows, and an "empty" one has none at all. ``head`` holds the first numbers. ``cells``
    counts the filled cells that were seen, and ``words`` those of them that were text.
    """

    name: str
    kind: Literal["number", "flag", "text", "date", "duration", "index", "unknown", "empty"]
    head: Array = np.empty(0)
    cells: float = 0
    words: float = 0
    #: Whether it is a key in the names of the file's folders.
    in_folder: bool = False

    @property
    def starts_large(self) -> bool:
        """Whether any of its first numbers is so large that floats may merge its neighbours."""
        return bool((np.abs(self.head) >= LONG_INTEGER).any())

    @classmethod
    def pooled(cls, each_file: Sequence[Column]) -> Column:
        """Return the column of several files, of the kind that one file of all their rows has."""
        informative = [column for column in each_file if column.kind not in ("unknown", "empty")]
        unknown = [column for column in each_file if column.kind == "unknown"]
        first = (informative or unknown or each_file)[0]
        kinds = {column.kind for column in informative}
        kind = first.kind
        if len(kinds) > 1:
            words = sum(c.words for c in informative)
            cells = sum(c.cells for c in informative)
            is_text = 2 * words >= cells > 0 or kinds <= {"text", "date", "duration", "flag"}
            kind = "text" if is_text else "number"
        return first._replace(name=each_file[0].name, kind=kind)


class NotNumbers(ValueError):
    """A ``column`` that was to be read as numbers holds text."""

    def __init__(self, column: str, message: str) -> None:
        super().__init__(column, message)
        self.column = column

    def __str__(self) -> str:
        return str(self.args[1])


class NoRows(ValueError):
    """A file holds no data. Among other files, it is passed over."""


def masked(values: Any, codes: Sequence[float]) -> MaybeLazyArray:
    """Return a NumPy or Dask array with NaN in place of the codes for a missing value."""
    return np.where(np.isin(values, codes), np.nan, values) if codes else values


def folded(name: str) -> str:
    """Return a name in a form for matching, which ignores case, accents and kinds of spacing."""
    letters = (c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return " ".join("".join(letters).replace("_", " ").casefold().split())


def listed(columns: Sequence[Column]) -> str:
    """Return the names of the first columns, quoted, for a message."""
    return abridged((repr(column.name) for column in columns), most=40)


def check_width(count: int, path: str) -> None:
    """Refuse a file of more than ``MOST_COLUMNS`` columns."""
    if count > MOST_COLUMNS:
        raise ValueError(f"{path} has {count:,} columns, and the limit is {MOST_COLUMNS:,}")


def matching(name: str, names: Sequence[str]) -> list[str]:
    """Return the names that match one exactly, or if there are none, those that match loosely."""
    exact = [each for each in names if each == name]
    return exact or [each for each in names if folded(each) == folded(name)]


def is_reordered(names: Sequence[str] | None, wanted: Sequence[str] | None) -> bool:
    """Return whether some names are the ``wanted`` ones in another order."""
    first, second = (list(map(folded, each or ())) for each in (names, wanted))
    return first != second and sorted(first) == sorted(second)


def in_order(data: Any, wanted: Sequence[str] | None) -> Any:
    """Return a matrix with its columns in the ``wanted`` order, and any other data as it is."""
    if not (isinstance(data, Labelled) and is_reordered(data.columns, wanted)):
        return data
    names = data.columns or ()
    order = [names.index(matching(name, names)[0]) for name in wanted or ()]
    return Labelled(data.values[:, order], tuple(wanted or ()))


def find(name: str, columns: Sequence[Column], path: str) -> int:
    """Return the index of the one column of this name. An exact match goes before a loose one."""
    names = [column.name for column in columns]
    matches = matching(name, names)
    if not matches:
        hint = nearest(name, names)
        raise ValueError(f"{path} has no column {name!r}; it has {listed(columns)}{hint}")
    if len(matches) > 1:
        raise ValueError(f"{path} has {len(matches)} columns named {name!r}: rename them")
    return names.index(matches[0])


def by_default(columns: Sequence[Column], request: Request, path: str) -> list[int]:
    """Return the indices of the numeric columns that the request gives no other use.

    A doubtful choice, such as a column that looks like an id, is refused.
    """
    excluded = {find(name, columns, path) for name in [*request.named, *request.aside]}
    unused = [
        i for i, c in enumerate(columns) if c.kind in ("number", "unknown") and i not in excluded
    ]
    candidates = [columns[i] for i in unused]
    if not candidates:
        raise ValueError(
            f"{path} has no column of numbers; it has {listed(columns)}. If spaces part the "
            "columns, give --delimiter space"
        )
    is_the_only_choice = len(columns) == 1 + len(set(request.aside))
    if request.all_columns or is_the_only_choice:
        return unused
    # One column with decimal commas reads as two columns of whole numbers.
    may_be_decimals = len(columns) == 2 and all(
        len(c.head) and (c.head % 1 == 0).all() for c in columns
    )
    for column in candidates:
        doubt = _doubt(column, len(candidates) > 1)
        if doubt:
            hint = ". For decimal commas give --decimal ," if may_be_decimals else ""
            raise ValueError(
                f"{path}: column {column.name!r} {doubt}. Choose from {listed(candidates)} with "
                f"--column, or give --all-columns{hint}"
            )
    return unused


def _doubt(column: Column, among_others: bool) -> str | None:
    """Return why a column may not be data, or None if there is no reason to doubt it."""
    head = column.head
    words = re.sub(r"(?<=[a-z])(?=I[dD]$)", " ", column.name)  # userId becomes user Id
    counts_up = len(head) > 2 and (np.diff(head) == 1).all()
    if _ID.fullmatch(folded(words)) or counts_up:
        return "looks like an id"
    if among_others and not len(head):
        return "starts empty"
    if among_others and (head == np.round(head)).all():
        return "holds whole numbers, as an id or a code would"
    return None


def row_metadata_of(options: Mapping[str, Any]) -> dict[str, str]:
    """Return ``Request.row_metadata`` from a command's flags or from a configuration's keys.

    ``clusters`` is one name or a list of up to two, and ``truncated`` is a pair of ends.
    """
    metadata = {
        name: str(options[name]) for name in BY_ROW_OPTIONS if options.get(name) is not None
    }
    clusters = options.get("clusters") or []
    clusters = [clusters] if isinstance(clusters, str) else clusters
    if len(clusters) > len(CLUSTERS):
        raise ValueError(f"clusters takes one factor or two, and not {', '.join(clusters)}")
    metadata.update(zip(CLUSTERS, clusters, strict=False))
    ends = map(str, options.get("truncated") or ())
    for name, end in zip(("truncated_below", "truncated_above"), ends, strict=False):
        is_open = end.lower().lstrip("+-") in ("", "none", "inf")
        if not is_open:
            metadata[name] = end
    return metadata
