"""Calls of a simulator: numbered, so that no number of workers changes them, and counted."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmd_scale.models.black_box import BlackBox, Failure
from mmd_scale.models.units import FAR
from mmd_scale.runtime import execution
from mmd_scale.types import Array

_BUDGET = 4000  # the most calls in a fit, unless the Simulator sets its own budget
_STREAM = 0xB1AC  # an arbitrary tag that keeps these random numbers apart from the seed's others


@dataclass
class Calls:
    """A runner of the simulator, which counts the calls made and keeps the failures' messages."""

    model: BlackBox
    count: int = 0
    failures: list[str] = field(default_factory=list)

    @property
    def budget(self) -> int:
        """The most calls that the fit may make."""
        return self.model.definition.budget or _BUDGET

    @property
    def left(self) -> int:
        """The number of calls that remain in the budget."""
        return self.budget - self.count

    def __call__(
        self, thetas: Array, reduce: Callable[[Array], Any], paired: bool = False, size: int = 0
    ) -> list[Any]:
        """Return ``reduce`` of the standardised rows simulated at each theta; None for a failure.

        If ``paired``, each two neighbouring thetas get the same random numbers. A call has
        ``size`` rows, or by default the model's usual number.
        """
        # A call's number seeds its generator.
        numbers = self.count + np.arange(len(thetas)) // (2 if paired else 1)
        run = functools.partial(_run_calls, self.model, reduce, size or self.model.length)
        # Threads would only take turns in Python code, and the user's may not be safe in them.
        tasks = min(len(thetas), 2 * execution.threads()) if execution.client() else 1
        jobs = list(zip(*(np.array_split(item, tasks) for item in (thetas, numbers)), strict=True))
        results = execution.map_reduce("simulate", run, jobs, execution.concatenated)
        self.count += len(thetas)
        self.failures += [item.text for item in results if isinstance(item, Failure)]
        report = execution.progress.get()
        if report:
            report("calls of the simulator", self.count, self.budget)
        return [None if isinstance(item, Failure) else item for item in results]


def _run_calls(model: BlackBox, reduce: Any, size: int, thetas: Array, numbers: Array) -> list[Any]:
    """Return each call's reduced rows or its ``Failure``. A call's number seeds its generator."""
    results = []
    units = model.units
    for theta, number in zip(thetas, numbers.tolist(), strict=True):
        rng = np.random.default_rng([units.seed, _STREAM, number])
        values = {name: value[0] for name, value in model.space.decode(theta[None]).items()}
        rows = model.called(values, size, rng)
        if not isinstance(rows, Failure):
            with np.errstate(over="ignore"):
                rows = reduce(np.clip((rows - units.centre) / units.bandwidth, -FAR, FAR))
        results.append(rows)
    return results
