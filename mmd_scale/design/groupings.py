"""Factors whose levels each have effects of their own: random ones, or absorbed fixed ones.

Such a factor may have millions of levels, so a row holds only its level's number.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
import numpy as np

from mmd_scale.arrays import nan_to_num
from mmd_scale.data import alignment
from mmd_scale.data import levels as level_rules
from mmd_scale.data.assembly import Columns
from mmd_scale.design.design import Design, table_of
from mmd_scale.design.parsing import Bar
from mmd_scale.design.saving import design_state, restore_design
from mmd_scale.errors import nearest
from mmd_scale.runtime import execution
from mmd_scale.types import Array, Frame

if TYPE_CHECKING:
    import pandas as pd

#: The number of a level that the fit never saw.
NEW = -1
_MOST_EFFECTS = 12  # the limit for one level, whose covariance matrix then has 78 parameters


class Side(NamedTuple):
    """What one level's effects multiply: the ``design`` on the left of a bar.

    The effects are ``independent`` of each other if the term has two bars, as (x || g) has.
    """

    design: Design
    independent: bool

    @property
    def names(self) -> list[str]:
        """The names of the effects that this side gives each level."""
        slopes = list(self.design.names or ())
        return ["intercept", *slopes] if self.design.intercept else slopes


@dataclass(frozen=True, eq=False)
class Grouping:
    """A grouping factor, such as g in (1 + x | g), and the effects that each of its levels has.

    ``levels`` is a pandas index of the values of one column, or of the combinations of several.
    An absorbed factor has no ``sides``. If it is ``lenient``, its new levels count as missing. The
    fit left out every row of the levels whose numbers are ``without_rows``. They count as new, or
    for an absorbed factor as missing.
    """

    columns: tuple[str, ...]
    levels: Any
    sides: tuple[Side, ...] = ()
    lenient: bool = False
    without_rows: Any = ()

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    @property
    def absorbed(self) -> bool:
        return not self.sides

    @property
    def terms(self) -> list[str]:
        """The names of one level's effects."""
        return [name for side in self.sides for name in side.names] or ["intercept"]

    @property
    def width(self) -> int:
        """The number of encoded columns: one for the level, and one for each slope."""
        return 1 + sum(side.design.width for side in self.sides)

    @property
    def blocks(self) -> list[Array]:
        """The indices among ``terms`` of each diagonal block of the effects' covariance matrix."""
        blocks, start = list[Array](), 0
        for side in self.sides:
            side_effects = start + np.arange(len(side.names))
            start += len(side.names)
            blocks += list(side_effects[:, None]) if side.independent else [side_effects]
        return blocks

    def encoded(self, table: Frame) -> list[Columns]:
        """Return a table's rows as Columns: the level's number, then the slopes' covariates."""
        table = table_of(table, "the factor's table")
        _check_has_columns(table, self.columns, None)
        label = f"the factor {self.name!r}"
        numbers = Columns(label, table[list(self.columns)], self.numbers, 1, [label])
        return [numbers, *(s.design.covariates(table) for s in self.sides if s.design.width)]

    def numbers(self, table: pd.DataFrame) -> Array:
        """Return each row's level number, of shape (rows, 1), or NaN for a missing label.

        A level that the fit never saw is ``NEW``. For an absorbed factor it is refused, or is NaN
        if the grouping is ``lenient``.
        """
        numbers = np.full(len(table), np.nan)
        present = table.notna().all(axis=1).to_numpy()
        labels = _labels(table if present.all() else table[present])
        matched = _in_type_of(labels, self.levels)
        numbers[present] = self.levels.get_indexer(matched)
        numbers[np.isin(numbers, self.without_rows)] = np.nan if self.absorbed else NEW
        new = numbers == NEW
        if self.absorbed and new.any():
            if not self.lenient:
                raise ValueError(
                    f"the absorbed factor {self.name!r} has the level "
                    f"{str(labels[new[present].argmax()])!r}, which the fit never saw. With "
                    "unseen='nan', predict gives NaN for it"
                )
            numbers[new] = np.nan
        return numbers[:, None]

    def taken_apart(self, columns: Array) -> tuple[Array, Array]:
        """Return each row's level, and what its effects multiply, from its ``encoded`` columns.

        The shapes are (row,) and (row, effect). A missing label has the level ``NEW``, and its
        multipliers are NaN.
        """
        ones = np.ones((len(columns), 1))
        parts: list[Array] = []
        start = 1
        for design, _ in self.sides:
            if design.intercept:
                parts.append(ones)
            parts.append(columns[:, start : start + design.width])
            start += design.width
        levels = nan_to_num(columns[:, 0], nan=NEW).astype(np.intp)
        multipliers = np.hstack(parts or [ones])
        return levels, np.where(np.isnan(columns[:, :1]), np.nan, multipliers)

    def state(self) -> dict[str, Any]:
        """Return the plain values from which ``restored`` makes the grouping again."""
        by_column = [self.levels.get_level_values(k) for k in range(self.levels.nlevels)]
        return {
            "columns": list(self.columns),
            "levels": list(map(_for_json, by_column)),
            "sides": [[design_state(side.design), side.independent] for side in self.sides],
        }

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Grouping:
        """Return the grouping whose ``state`` this is."""
        import pandas as pd

        levels = _labels(pd.DataFrame(dict(zip(state["columns"], state["levels"], strict=True))))
        sides = tuple(
            Side(restore_design(design), independent) for design, independent in state["sides"]
        )
        return cls(tuple(state["columns"]), levels, sides)

    def for_new_rows(self, lenient: bool, without_rows: Array) -> Grouping:
        """Return a copy for new rows. If ``lenient``, it does not refuse an unseen level."""
        sides = (
            Side(replace(design, lenient=lenient), independent)
            for design, independent in self.sides
        )
        return replace(self, sides=tuple(sides), lenient=lenient, without_rows=without_rows)


def learn(
    bars: Sequence[Bar], absorbed: Sequence[str], table: Frame, design_of: Callable[[str], Design]
) -> tuple[Grouping, ...]:
    """Return a grouping for each factor after a bar, then for each ``absorbed`` one, in one pass.

    ``design_of`` gives the design of the text on the left of a bar.
    """
    sides: dict[tuple[str, ...], list[Side]] = {}  # by the factor's columns
    for bar in bars:
        # a:b and b:a are one factor.
        columns = next((key for key in sides if set(key) == set(bar.columns)), bar.columns)
        sides.setdefault(columns, []).append(Side(design_of(bar.left), bar.independent))
    for name in absorbed:
        columns = (name,) if name in table.columns else tuple(name.split(":"))
        if set(columns) in map(set, sides):
            raise ValueError(f"the factor {name!r} is absorbed, and named once more: give it once")
        sides[columns] = []
    for columns, factor_sides in sides.items():
        _check_has_columns(table, columns, "formula" if factor_sides else "absorb")
    factors = list(sides)
    return tuple(
        _checked(Grouping(columns, _in_order(levels), tuple(sides[columns])))
        for columns, levels in zip(factors, _levels_of(factors, table), strict=True)
    )


def _levels_of(factors: Sequence[Sequence[str]], table: Frame) -> list[Any]:
    """Return a pandas index of the levels of each factor, which is given by its columns."""
    table = table[list(dict.fromkeys(name for columns in factors for name in columns))]
    if not dask.is_dask_collection(table):
        return _distinct(factors, table)
    parts = alignment.map_partitions(functools.partial(_distinct, factors), table)
    return execution.map_reduce("levels", list, [(part,) for part in parts], _merged)


def _check_has_columns(table: Frame, names: Sequence[str], argument: str | None) -> None:
    """Refuse a table that lacks a column. ``argument`` named them, and is None for new rows."""
    for name in names:
        if name not in table.columns:
            hint = nearest(name, list(table.columns))
            if argument is None:
                raise ValueError(f"the table lacks the column {name!r}, which the fit had{hint}")
            raise ValueError(f"{argument} names the column {name!r}, which the table lacks{hint}")


def _checked(grouping: Grouping) -> Grouping:
    """Return the grouping, or refuse a single level, a smooth, or repeated or too many effects."""
    terms, name = grouping.terms, grouping.name
    level_rules.check_varies(len(grouping.levels), name)
    if grouping.levels.inferred_type == "string":
        level_rules.warn_of_similar(grouping.levels.tolist(), name)
    if len(set(terms)) < len(terms):
        twice = next(each for each in terms if terms.count(each) > 1)
        raise ValueError(
            f"formula gives {name!r} the random {twice} twice. A further term needs a 0, as in "
            f"(1 | {name}) + (0 + x | {name})"
        )
    if len(terms) > _MOST_EFFECTS:
        raise ValueError(
            f"formula gives each level of {name!r} {len(terms)} effects, and the limit is "
            f"{_MOST_EFFECTS}. For a factor f within it, use (1 | {name}) + (1 | {name}:f)"
        )
    if any(side.design.smooths or side.design.packing for side in grouping.sides):
        raise ValueError(f"formula has a smooth before a bar. Use s(x, by={name})")
    return grouping


def _labels(table: pd.DataFrame) -> pd.Index:
    """Return a table's rows as a pandas Index or MultiIndex, with categories as plain values."""
    import pandas as pd

    indexes = []
    for _, column in table.items():
        index = pd.Index(column)
        indexes.append(index.astype(index.categories.dtype) if index.dtype == "category" else index)
    return indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_arrays(indexes)


def _in_type_of(labels: pd.Index, levels: pd.Index) -> pd.Index:
    """Return labels in a form that ``levels.get_indexer`` can match, as 2 for the text "2".

    Where they need converting, each becomes the level that means the same, or None if none does.
    """
    import pandas as pd

    if levels.nlevels > 1:
        pairs = ((labels.get_level_values(k), values) for k, values in enumerate(levels.levels))
        return pd.MultiIndex.from_arrays([_in_type_of(*pair) for pair in pairs])
    same_type = _type_of(labels) == _type_of(levels)
    has_spellings = isinstance(levels[0], str) and level_rules.has_spellings(levels[0])
    if same_type and not (has_spellings and -1 in levels.get_indexer(labels)):
        return labels
    codes, distinct = pd.factorize(labels)
    places = level_rules.places(_texts(distinct), _texts(levels), of_text=same_type)
    matches = np.array([*levels.tolist(), None], object)[places]  # the place -1 picks the None
    return pd.Index(matches[codes], dtype=object)


def _type_of(labels: pd.Index) -> str:
    """Return a name that is the same for labels that pandas can match with each other."""
    if labels.dtype.kind in "iuf":
        return "single precision" if str(labels.dtype).lower() == "float32" else "number"
    return str(labels.inferred_type if labels.dtype.kind == "O" else labels.dtype)


def _texts(labels: pd.Index) -> list[str]:
    """Return labels as text. A number in single precision gets no more digits than it has."""
    return list(map(str, labels.to_numpy() if labels.dtype.kind == "f" else labels))


def _for_json(labels: pd.Index) -> list[Any]:
    """Return labels as JSON holds them."""
    if labels.dtype.kind == "f":
        return list(map(float, _texts(labels)))
    return labels.tolist() if labels.dtype.kind in "biu" else _texts(labels)  # type: ignore[no-any-return]


def _distinct(factors: Sequence[Sequence[str]], table: pd.DataFrame) -> list[Any]:
    """Return what ``_levels_of`` does, for a pandas table."""
    return [_labels(table[list(columns)].dropna().drop_duplicates()) for columns in factors]


def _merged(parts: Sequence[list[Any]]) -> list[Any]:
    """Return the union of several results of ``_distinct``, factor by factor."""
    return [first.append(rest).unique() for first, *rest in zip(*parts, strict=True)]


def _in_order(levels: pd.Index) -> pd.Index:
    """Return the levels sorted, by their ``repr`` if they cannot be compared."""
    try:
        return levels.sort_values()
    except TypeError:  # labels of several types
        return levels[np.argsort(list(map(repr, levels)))]
