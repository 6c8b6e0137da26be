"""The levels of a factor, and the names of its indicators."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

from mmd_scale.notes import note, warn_of

MOST_LEVELS = 500
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def ordered_levels(found: Iterable[Iterable[str]], name: str) -> list[str]:
    """The distinct values, sorted. The first is the reference."""
    from dask.utils import natural_sort_key

    levels: set[str] = set()
    for some in found:
        levels.update(some)
        if len(levels) > MOST_LEVELS:
            raise ValueError(f"the factor {name!r} has more than the limit of {MOST_LEVELS} levels")
    if len(levels) < 2:
        raise ValueError(
            f"the factor {name!r} is constant, so it cannot be told from the intercept"
        )
    alike: dict[str, list[str]] = {}
    for level in sorted(levels):
        key = "".join(unicodedata.normalize("NFKC", level).casefold().split())
        alike.setdefault(key, []).append(level)
    if groups := [" and ".join(map(_shown, each)) for each in alike.values() if len(each) > 1]:
        warn_of([note("similar-levels", name=name, levels="; ".join(groups[:5]))])
    return sorted(levels, key=lambda level: (natural_sort_key(level), level))


def by_size(values: Iterable[object]) -> list[str] | None:
    """Levels that are all numbers written as text, in the order of those numbers."""
    values = list(values)
    texts = [each for each in values if isinstance(each, str) and _NUMBER.fullmatch(each)]
    return sorted(texts, key=lambda text: (Decimal(text), text)) if texts == values else None


def places(values: Iterable[object], levels: Sequence[str]) -> list[int]:
    """Each value's place among the levels, or -1. The numbers 2 and 2.0 are one level."""
    by_text, by_number = {level: k for k, level in enumerate(levels)}, dict[Decimal, int]()
    for k, level in enumerate(levels):
        if _NUMBER.fullmatch(level):
            by_number[Decimal(level)] = -1 if Decimal(level) in by_number else k

    def place(value: object) -> int:
        text = str(value)
        if isinstance(value, str) or not _NUMBER.fullmatch(text):
            return by_text.get(text, -1)
        return by_number.get(Decimal(text), -1)

    return list(map(place, values))


def _shown(level: str) -> str:
    """With escapes, if it would look like its other Unicode form."""
    return repr(level) if unicodedata.is_normalized("NFKC", level) else ascii(level)


def indicator_names(name: str, levels: Sequence[str] | None) -> list[str]:
    return [name] if levels is None else [f"{name}={level}" for level in levels[1:]]
