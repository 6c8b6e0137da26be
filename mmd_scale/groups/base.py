"""What a table's groups and a DataArray's cells have in common, and how tasks share them out.

A group is known by its code, which is its number from 0. A plan is a list with an array of codes
for each task, and a piece is the rows of one task's groups.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.problems.inputs import ROW_METADATA, named_columns
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.specification import GIVEN_OPTIONS
from mmd_scale.runtime import execution
from mmd_scale.store import format
from mmd_scale.types import Array

#: The arguments that may have a value for each row.
BY_ROW = ("covariates", "absorb", *ROW_METADATA, *GIVEN_OPTIONS)
#: A group with more rows is not gathered in one place, but read block by block. One column of
#: this many takes 32 MB.
HUGE = 2**22
_MOST_STORED = 20_000_000  # a round limit on the combinations of keys in a store
# About the most rows in one task: few enough for memory, and enough to dwarf a task's overhead.
_ROWS_TO_A_TASK = 2**20
# The most groups in one task, if they are fitted together. Their work too must dwarf that overhead.
GROUPS_TO_A_TASK = 1024

#: A group's data, and its settings.
Arguments = tuple[Any, Settings]


class Piece(ABC):
    """The rows of some groups, in memory."""

    #: Each group's number among all the ``Groups``, and its number of rows.
    codes: Array
    sizes: Array

    @abstractmethod
    def arguments(self, k: int, settings: Settings) -> Arguments:
        """Return the data and settings of this piece's k-th group, as ``fit`` takes them."""

    @abstractmethod
    def together(self, settings: Settings) -> Arguments:
        """Return the data and any covariates of all the groups here, one group after another."""


class Groups(ABC):
    """Data that is cut into groups, each of which has a place on some labelled axes.

    The groups that have rows are numbered from 0, and those numbers are their ``codes``.
    ``cells`` are their flat places on the ``axes``, in rising order. Where keys are nested, most
    places have no group. ``axes`` has the labels along each axis by its name, and ``sizes`` has
    each group's number of rows.
    """

    axes: dict[str, Any]
    cells: Array
    sizes: Array
    #: The coordinates of the result.
    coords: Mapping[Any, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @abstractmethod
    def example(self, settings: Settings) -> Arguments:
        """Return data and settings that have the columns and the levels of every group."""

    @abstractmethod
    def pieces(self, plan: Sequence[Array]) -> list[tuple[Callable[..., Piece], tuple[Any, ...]]]:
        """Return, for each array of codes, a function that makes its Piece and its arguments.

        The arguments may be lazy.
        """

    @abstractmethod
    def alone(self, code: int, settings: Settings) -> Arguments:
        """Return one group's data and settings, which stay lazy if the data is."""

    @abstractmethod
    def contents(self) -> Any:
        """Return all the rows with their names and labels, as ``fingerprint`` takes them."""

    @abstractmethod
    def earlier_digest(self) -> str:
        """Return the digest by which a store of format 2 knew these rows."""

    def labels(self) -> list[Any]:
        """Return, for each axis, the labels that the groups have on it, in the order of codes."""
        places = np.unravel_index(self.cells, self.shape) if self.shape else ()
        return [
            axis[axis_places] for axis, axis_places in zip(self.axes.values(), places, strict=True)
        ]

    def plan_tasks(self, codes: Array, cost: int) -> list[Array]:
        """Return a plan: the codes split into tasks, each with groups of similar size.

        ``cost`` is the time that a group takes, as a multiple of its time when many are fitted
        together. A task gets that many times fewer groups.
        """
        codes = codes[np.argsort(self.sizes[codes], kind="stable")]
        most_for_cost = max(GROUPS_TO_A_TASK // cost, 1)
        two_tasks_a_thread = math.ceil(len(codes) / (2 * execution.threads()))
        most_groups = max(min(most_for_cost, two_tasks_a_thread), 1)
        # Each group counts as at least this many rows, so ``most_groups`` of them fill a task.
        loads = np.maximum(self.sizes[codes], _ROWS_TO_A_TASK // most_groups)
        tasks = (np.cumsum(loads) - 1) // _ROWS_TO_A_TASK
        return np.split(codes, np.flatnonzero(np.diff(tasks)) + 1) if len(codes) else []

    def run_tasks(
        self, label: str, work: Callable[..., Any], plan: Sequence[Array], *by_task: Any
    ) -> Any:
        """Return a list of ``work(piece, *extras)`` for each task of the plan, in order.

        A task's extras are its item in each of the lists ``by_task``. ``label`` names the tasks.
        """
        calls = [
            (work, make, len(arguments), *arguments, *extras)
            for (make, arguments), *extras in zip(self.pieces(plan), *by_task, strict=True)
        ]
        return (
            execution.map_reduce(label, _work_on_piece, calls, execution.concatenated)
            if calls
            else []
        )


def codes_at(cells: Array, wanted: Array) -> Array:
    """Return the group's code at each ``wanted`` flat place, or -1 if it is not in ``cells``."""
    codes = np.minimum(np.searchsorted(cells, wanted), len(cells) - 1)
    return np.where(cells[codes] == wanted, codes, -1)


def _work_on_piece(
    work: Callable[..., Any], make: Callable[..., Piece], count: int, *rest: Any
) -> list[Any]:
    """Return one task's result, as a list of one item.

    The first ``count`` of ``rest`` go to ``make``, and the others follow its piece into ``work``.
    """
    with execution.serial():
        return [work(make(*rest[:count]), *rest[count:])]


def without_rows(settings: Settings) -> Settings:
    """Return the settings with True in place of each option that has a value for each row.

    They are then small enough to go with every task. Pieces put the rows back.
    """
    by_row = {name: getattr(settings, name) for name in BY_ROW}
    marks: dict[str, Any] = {name: True for name, value in by_row.items() if has_rows(value)}
    return replace(settings, **marks)


def has_rows(value: Any) -> bool:
    """Return whether an argument holds values, and is no column's name or single number."""
    return not (value is None or np.isscalar(value) or named_columns(value))


def check_storable(groups: Groups) -> None:
    """Refuse groups that a store cannot hold. It has room for every combination of the keys."""
    format.check_names([*groups.axes, *groups.coords])
    count = math.prod(groups.shape)
    if count > _MOST_STORED:
        raise ValueError(
            f"the keys {', '.join(groups.axes)} have {count:,} combinations, and a store's limit "
            f"is {_MOST_STORED:,}. If few of them occur, join the keys into one column"
        )
