"""The shapes of a SciPy distribution, and calls of it that may fail for some of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mmd_scale.models.parameters import Parameter
from mmd_scale.runtime.process import ignoring_warnings
from mmd_scale.types import Array

# SciPy takes these as whole numbers, but its formulas hold between them, and they are dispersions.
_REAL = {("nbinom", "n")}


def shape_parameters(law: Any, reach: Any) -> list[Parameter]:
    """Return the shapes of a SciPy distribution as parameters, with their bounds.

    ``reach`` is the data's spread, which the prior of a whole number is scaled to.
    """
    names = [name.strip() for name in law.shapes.split(",")] if law.shapes else []
    if not hasattr(law, "_shape_info"):  # a user's subclass, whose shapes SciPy takes as positive
        return [Parameter(name, lower=0.0) for name in names]
    parameters = []
    for name, info in zip(names, law._shape_info(), strict=True):
        low, high = map(float, info.endpoints)
        is_integer = info.integrality and (law.name, name) not in _REAL
        # Whether a bound is a value that the family allows is for its own check to say.
        details = {
            "integer": is_integer,
            "width": 10 * reach if is_integer else None,
            "closed": (low, high),
        }
        parameters.append(Parameter(name, (), low, high, **details))  # type: ignore[arg-type]
    return parameters


def guarded(function: Callable[..., Array], shapes: list[Array], size: int) -> Array:
    """Return a function of columns of shapes, as (batch, size), with NaN where SciPy fails."""
    try:
        with np.errstate(all="ignore"), ignoring_warnings():
            return function(*shapes)
    except (ArithmeticError, RuntimeError, SystemError, ValueError):
        if not shapes or len(shapes[0]) == 1:
            return np.full((1, size), np.nan)
    halves = zip(*(np.array_split(shape, 2) for shape in shapes), strict=True)
    return np.vstack([guarded(function, list(half), size) for half in halves])
