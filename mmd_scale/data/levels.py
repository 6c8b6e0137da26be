"""The levels of a factor: their limit, their order, and which values are the same level."""

from __future__ import annotations

import datetime
import functools
import graphlib
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from mmd_scale.notes import note, warn_of

#: A round limit on one factor's levels, and so on the columns that it adds to a design.
MOST_LEVELS = 500
_REMEMBERED = 2**17  # texts whose meaning is cached, since each block of rows meets the same levels
_MOST_NAMED = 5  # sets of similar levels in a warning, which then stays about a line long
# Patterns of the texts that stand for a number, a date and a duration.
NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d.*)?")
_DURATION = re.compile(r"-?\d+ days?,?( \+?\d+:\d\d:[\d.]+)?|\d+:\d\d:\d\d(\.\d+)?")
# A whole number without leading zeros, such as 2 or 2.0, or else true or false in any case.
_WHOLE_OR_FLAG = re.compile(r"-?(0|[1-9]\d*)(\.0)?|true|false", re.IGNORECASE)


def check_levels(levels: Sequence[str], name: str) -> None:
    """Refuse too many levels or a single one, and warn of those that look like one another."""
    if len(levels) > MOST_LEVELS:
        raise ValueError(
            f"the factor {name!r} has more than the limit of {MOST_LEVELS} levels. For any number, "
            f"give absorb={name!r} or the term (1 | {name})"
        )
    check_varies(len(levels), name)
    warn_of_similar(levels, name)


def check_varies(level_count: int, name: str) -> None:
    """Refuse a factor that has a single level."""
    if level_count < 2:
        raise ValueError(
            f"the factor {name!r} is constant, so it cannot be told from the intercept"
        )


def warn_of_similar(levels: Sequence[str], name: str) -> None:
    """Warn of levels that differ only in case, spaces or Unicode form."""
    alike: dict[str, list[str]] = {}
    for level in sorted(levels):
        key = "".join(unicodedata.normalize("NFKC", level).casefold().split())
        alike.setdefault(key, []).append(level)
    groups = [" and ".join(map(_quote_level, names)) for names in alike.values() if len(names) > 1]
    if groups:
        warn_of([note("similar-levels", name=name, levels="; ".join(groups[:_MOST_NAMED]))])


def sorted_levels(levels: Sequence[Any], by_name: bool = False) -> list[Any]:
    """Return levels in rising order. Numbers that are written as text go by their size.

    With ``by_name``, they go as a person would sort their texts, with s2 before s10.
    """
    from dask.utils import natural_sort_key

    if by_name:
        return sorted(levels, key=lambda level: (natural_sort_key(str(level)), str(level)))
    if all(isinstance(level, str) and NUMBER.fullmatch(level) for level in levels):
        return sorted(levels, key=lambda text: (Decimal(text), text))
    try:
        return sorted(levels)
    except TypeError:  # of several types
        return sorted(levels, key=repr)


def merged_order(orders: Iterable[Sequence[Any]], name: str) -> list[Any]:
    """Return an order that agrees with several lists of a factor's levels, or refuse if none does.

    Where the lists leave the order of two levels open, either may come first.
    """
    orders = list(orders)
    if len(orders) == 1:
        return list(orders[0])
    sorter = graphlib.TopologicalSorter[Any]({level: () for order in orders for level in order})
    for order in orders:
        for before, after in itertools.pairwise(order):
            sorter.add(after, before)
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        raise ValueError(
            f"the parts of the data put the levels of {name!r} in different orders: {error.args[1]}"
        ) from None


def places(values: Iterable[Any], levels: Sequence[str], of_text: bool = True) -> list[int]:
    """Return each value's place among levels that are written as text, or -1.

    A text that matches a level to the letter takes that place. Other values go by their
    ``meaning``, so that the numbers 2 and 2.0 are one level, and so are a date and its midnight. A
    meaning that several levels share gives -1. With ``of_text``, a text goes by its meaning only if
    it ``has_spellings``.
    """
    by_text = {level: k for k, level in enumerate(levels)}
    by_meaning: dict[Any, int] = {}
    for k, level_meaning in enumerate(map(meaning, levels)):
        by_meaning[level_meaning] = -1 if level_meaning in by_meaning else k

    def place(value: Any) -> int:
        if isinstance(value, str) and (value in by_text or (of_text and not has_spellings(value))):
            return by_text.get(value, -1)
        return by_meaning.get(meaning(str(value)), -1)

    return [place(value) for value in values]


def is_time(text: str) -> bool:
    """Return whether a text is a date or a duration, which can be written in several ways."""
    return bool(_DATE.fullmatch(text) or _DURATION.fullmatch(text))


def has_spellings(text: str) -> bool:
    """Return whether programs write a text in several ways: a time, a whole number or a flag."""
    return is_time(text) or bool(_WHOLE_OR_FLAG.fullmatch(text))


@functools.lru_cache(maxsize=_REMEMBERED)
def meaning(text: str) -> Any:
    """Return the number or time that a level's text stands for, or else the text in lower case."""
    import pandas as pd

    if NUMBER.fullmatch(text):
        return Decimal(text)
    if text.lower() in ("true", "false"):  # which a file's reader gives as 1 and 0
        return Decimal(text.lower() == "true")
    try:
        if _DURATION.fullmatch(text):
            return pd.Timedelta(text)
        return datetime.datetime.fromisoformat(text) if _DATE.fullmatch(text) else text.lower()
    except ValueError:
        return text


def _quote_level(level: str) -> str:
    """Return a level in quotes, with escapes if it would look like its other Unicode form."""
    return repr(level) if unicodedata.is_normalized("NFKC", level) else ascii(level)
