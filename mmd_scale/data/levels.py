"""The levels of a factor, and the names of its indicators."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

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
    return sorted(levels, key=lambda level: (natural_sort_key(level), level))


def indicator_names(name: str, levels: Sequence[str] | None) -> list[str]:
    return [name] if levels is None else [f"{name}={level}" for level in levels[1:]]
