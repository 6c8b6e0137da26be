"""The levels of a factor, and the names of its indicators."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence

from mmd_scale.notes import note, warn_of

MOST_LEVELS = 500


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


def _shown(level: str) -> str:
    """With escapes, if it would look like its other Unicode form."""
    return repr(level) if unicodedata.is_normalized("NFKC", level) else ascii(level)


def indicator_names(name: str, levels: Sequence[str] | None) -> list[str]:
    return [name] if levels is None else [f"{name}={level}" for level in levels[1:]]
