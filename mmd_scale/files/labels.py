"""How a column of labels or times is read, decided once over all the files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmd_scale.data.frames import from_arrow
from mmd_scale.data.levels import merged_order
from mmd_scale.files.parquet import Piece

# Arrow's units of time, from the coarsest to the finest.
_UNITS = ("s", "ms", "us", "ns")
_MOST_DIGITS = 76  # of Arrow's widest decimal type
# The patterns of the ways in which programs write a label that is a number or a flag.
_SPELLINGS = {"1": r"^-?\d+$", "1.0": r"[.,]0$", "1,5": ","}
_SPELLINGS |= {"true": "^[tf]", "True": "^[TF][a-z]", "TRUE": "^.[A-Z]"}


class Labels(NamedTuple):
    """The rule for reading one column of labels.

    Every file's values are cast to one ``common`` type of Arrow, and then to text unless ``typed``.

    Text is respelt by the ``spellings`` that the files have, so that 1.0 is the label 1. ``order``
    lists the levels of a factor whose files give their order, and is None for any other. Such a
    factor is ``ordinal`` if that order also ranks its levels.
    """

    common: Any
    typed: bool = False
    spellings: frozenset[str] = frozenset()
    order: Sequence[str] | None = None
    ordinal: bool = False

    @classmethod
    def of(cls, pieces: Sequence[Piece], k: int, name: str, typed: bool) -> Labels:
        """Return the rule for the k-th column of some pieces."""
        types = {piece.types[k] for piece in pieces} - {pa.null()}
        nested = [kind for kind in types if pa.types.is_nested(kind)]
        if nested:
            raise ValueError(f"column {name!r} holds {nested[0]}, which cannot be labels")
        if any(pa.types.is_dictionary(kind) and kind.ordered for kind in types):
            return cls(pa.string(), order=merged_order(_orders(pieces, k), name), ordinal=True)
        from_pandas = all(piece.fields[k] in piece.categorical for piece in pieces)
        if from_pandas and all(map(pa.types.is_dictionary, types)):
            orders = _orders(pieces, k)
            if len(orders) == 1:  # as in pandas, categories that differ by file have no order
                return cls(pa.string(), order=orders[0])
        if types and all(map(pa.types.is_integer, types)):
            return cls(pa.uint64() if pa.uint64() in types else pa.int64(), typed)
        if types and all(pa.types.is_integer(t) or pa.types.is_floating(t) for t in types):
            has_integers = not all(map(pa.types.is_floating, types))
            if has_integers and all(_all_whole(piece, k) for piece in pieces):
                return cls(pa.int64(), typed)
            return cls(types.pop() if len(types) == 1 else pa.float64(), typed)
        if types == {pa.bool_()} or (types and all(map(pa.types.is_date, types))):
            return cls(types.pop(), typed)
        if all(map(pa.types.is_timestamp, types)) and len({bool(t.tz) for t in types}) == 1:
            finest = max(types, key=lambda t: (_UNITS.index(t.unit), t.tz or ""))
            return cls(finest, typed)
        if len(types) > 1 and all(map(pa.types.is_decimal, types)):
            return cls(pa.decimal256(_MOST_DIGITS, max(each.scale for each in types)))
        untyped = len(types) > 1 or any(piece.parsed or piece.constants for piece in pieces)
        return cls(pa.string(), spellings=_spellings(pieces, k) if untyped else frozenset())

    @property
    def dtype(self) -> Any:
        """Return the type in pandas, which is the same whether or not a piece lacks values."""
        import pandas as pd

        if self.order is not None:
            return pd.CategoricalDtype(self.order, ordered=self.ordinal)
        return from_arrow(pa.nulls(1, self.common)).dtype if self.typed else object

    def read(self, values: Any) -> Any:
        """Return a column of pandas, from one of Arrow whose missing values are null."""
        values = _as_text(values) if self.common == pa.string() else values.cast(self.common)
        if "1,5" in self.spellings:
            values = pc.replace_substring(values, ",", ".")
        if len(self.spellings & {"true", "True", "TRUE"}) > 1:
            values = pc.utf8_lower(values)
        if self.spellings >= {"1", "1.0"}:
            values = pc.replace_substring_regex(values, r"\.0$", "")
        return from_arrow(values if self.typed else values.cast(pa.string())).astype(self.dtype)


class Times(NamedTuple):
    """The rule for reading a column of dates, which are taken in UTC, or of durations."""

    name: str
    dates: bool

    @property
    def dtype(self) -> str:
        return "datetime64[us]" if self.dates else "timedelta64[us]"

    def read(self, values: Any) -> Any:
        """Return a column of pandas, from one of Arrow that holds times or their text."""
        import pandas as pd

        column = from_arrow(values)
        try:
            if not self.dates:
                return pd.to_timedelta(column).astype(self.dtype)
            dates = pd.to_datetime(column, utc=True, format="ISO8601")
        except ValueError as error:
            cause = str(error).partition(". You might")[0]
            raise ValueError(f"column {self.name!r} holds more than times: {cause}") from None
        return dates.dt.tz_localize(None).astype(self.dtype)


def rule_for(role: str, pieces: Sequence[Piece], k: int, name: str) -> Labels | Times | None:
    """Return the rule for the k-th column of some pieces, or None for one of numbers."""
    if role in ("date", "duration"):
        return Times(name, role == "date")
    if role == "censored":  # whose cells are parsed later, as they stand
        return Labels(pa.string())
    return None if role == "number" else Labels.of(pieces, k, name, role == "key")


def _as_text(values: Any) -> Any:
    """Return an Arrow column of any type as text."""
    if isinstance(values.type, pa.BaseExtensionType):  # such as UUIDs
        return pa.array(from_arrow(values), pa.string())
    if pa.types.is_time(values.type):  # as pandas writes a time of day, whatever its unit
        text = values.cast(pa.time64("ns")).cast(pa.string())
        return pc.replace_substring_regex(text, r"(\.0{9}|000)$", "")
    try:
        return values.cast(pa.string())
    except pa.ArrowException:  # bytes that are no text, say
        return pa.array([v if v is None else repr(v) for v in values.to_pylist()], pa.string())


def _orders(pieces: Sequence[Piece], k: int) -> list[tuple[str, ...]]:
    """Return the distinct orders in which the pieces list the k-th column's levels."""
    orders: dict[tuple[str, ...], None] = {}
    for piece in pieces:
        for chunk in piece.read([k])[0].chunks:
            if pa.types.is_dictionary(chunk.type):
                orders[tuple(_as_text(chunk.dictionary).to_pylist())] = None
            else:  # a file that lost the order still adds its levels
                orders |= {
                    (level,): None for level in _as_text(chunk.unique()).drop_null().to_pylist()
                }
    return list(orders)


def _all_whole(piece: Piece, k: int) -> bool:
    """Return whether a piece's k-th numeric column holds only gaps and 64-bit whole numbers."""
    if not pa.types.is_floating(piece.types[k]):
        return True
    values = piece.numbers(piece.read([k])[0], k)
    fits_int64 = (values == np.round(values)) & (np.abs(values) < 2**63)
    return bool(np.all(np.isnan(values) | fits_int64))


def _spellings(pieces: Sequence[Piece], k: int) -> frozenset[str]:
    """Return the ``_SPELLINGS`` that some labels have, or none unless all are numbers or flags.

    pandas writes 1 as 1.0 as soon as a value is missing, and Excel writes True as TRUE.
    """
    spellings = set[str]()
    for piece in pieces:
        distinct = _as_text(piece.with_nulls(piece.read([k])[0])).unique().drop_null()
        number_or_flag = rf"(?i)^(-?\d+([.{piece.request.decimal}]\d+)?|true|false)$"
        if _count_matches(distinct, number_or_flag) < len(distinct):
            return frozenset()
        spellings |= {name for name, form in _SPELLINGS.items() if _count_matches(distinct, form)}
    return frozenset(spellings)


def _count_matches(texts: Any, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(texts, pattern)).as_py() or 0
