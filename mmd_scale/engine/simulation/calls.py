"""Calls of a simulator: numbered, so that no number of workers changes them, and counted."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmd_scale.models.black_box import BlackBox, Failure
from mmd_scale.runtime import execution
from mmd_scale.types import Array

_BUDGET = 4000
_STREAM = 0xB1AC


@dataclass
class Calls:
    model: BlackBox
    made: int = 0
    failures: list[str] = field(default_factory=list)

    @property
    def budget(self) -> int:
        return self.model.definition.budget or _BUDGET

    @property
    def left(self) -> int:
        return self.budget - self.made

    def __call__(
        self, thetas: Array, reduce: Callable[[Array], Any], paired: bool = False, size: int = 0
    ) -> list[Any]:
        """``reduce`` of each call's standardised rows, or None where it failed.

        Neighbours that are ``paired`` get the same random numbers.
        """
        numbers = self.made + np.arange(len(thetas)) // (1 + paired)
        run = functools.partial(_run, self.model, reduce, size or self.model.length)
        # Threads would only take turns in Python code, and the user's may not be safe in them.
        tasks = min(len(thetas), 2 * execution.threads()) if execution.client() else 1
        jobs = list(zip(*(np.array_split(each, tasks) for each in (thetas, numbers)), strict=True))
        found = execution.map_reduce("simulate", run, jobs, _chained)
        self.made += len(thetas)
        self.failures += [each.text for each in found if isinstance(each, Failure)]
        if report := execution.progress.get():
            report("calls of the simulator", self.made, self.budget)
        return [None if isinstance(each, Failure) else each for each in found]


def _chained(lists: list[list[Any]]) -> list[Any]:
    return list(itertools.chain(*lists))


def _run(model: BlackBox, reduce: Any, size: int, thetas: Array, numbers: Array) -> list[Any]:
    found, units = [], model.units
    for theta, number in zip(thetas, numbers.tolist(), strict=True):
        rng = np.random.default_rng([units.seed, _STREAM, number])
        rows = model.called(model.space.values_at(theta), size, rng)
        if not isinstance(rows, Failure):
            with np.errstate(over="ignore"):
                rows = reduce(np.clip((rows - units.centre) / units.bandwidth, -1e100, 1e100))
        found.append(rows)
    return found
