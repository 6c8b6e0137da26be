"""The functions that a formula may call."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from mmd_scale.design import smooths

#: NumPy's elementwise functions, which may be written with or without ``np.``.
ELEMENTWISE = (
    *("log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "square", "abs", "sign"),
    *("sin", "cos", "tan", "tanh", "floor", "ceil", "minimum", "maximum", "clip", "where"),
)
#: These learn a mean, and perhaps a standard deviation.
CENTRING = ("center", "scale", "standardize")
#: The splines without a penalty.
SPLINES = ("bs", "cr", "cc")
#: These learn something of the whole column. All but the smooth are formulaic's.
STATEFUL = (*CENTRING, "poly", *SPLINES, "s")
# The codings of a factor that C() may be given.
CONTRASTS = (
    *("Treatment", "Sum", "Helmert", "Diff", "Poly"),
    *(f"contr.{name}" for name in ("treatment", "sum", "helmert", "diff", "poly")),
)
# Every function that a formula may call.
ALLOWED = ("C", "I", "Q", *STATEFUL, *CONTRASTS, *ELEMENTWISE)
#: The names that may stand without a call.
CONSTANTS = ("np.pi", *CONTRASTS)

_LISTED = {*ALLOWED, *CONSTANTS, *(f"np.{name}" for name in ELEMENTWISE)}
# The names of each function's arguments after the first, in the order of their positions.
_POSITIONAL_OPTIONS = {
    "bs": ("df", "knots", "degree", "include_intercept", "lower_bound", "upper_bound"),
    "cr": ("df", "knots"),
    "cc": ("df", "knots"),
    "poly": ("degree",),
}


def is_listed(name: str) -> bool:
    """Return whether a formula may use a function or a constant of this name."""
    return name in _LISTED


def look_up(name: str) -> Any:
    """Return the function or constant of a listed name."""
    if name.removeprefix("np.") in (*ELEMENTWISE, "pi"):
        return getattr(np, name.removeprefix("np."))
    if name == "s":
        return smooths.columns
    from formulaic.transforms import TRANSFORMS

    root, *attributes = name.split(".")
    return reduce(getattr, attributes, TRANSFORMS[root])


def has_only_inputs(name: str, count: int, keywords: Collection[Any]) -> bool:
    """Return whether an elementwise function gets only inputs, and no array to write into.

    ``count`` is the number of its positional arguments, and ``keywords`` names the others.
    """
    if name == "clip":
        return set(keywords) <= {"a_min", "a_max", "min", "max"} and count + len(keywords) <= 3
    return not keywords and count == (3 if name == "where" else getattr(np, name).nin)


def transform(name: str, state: dict[str, Any], /, *arguments: Any, **options: Any) -> Any:
    """Return a stateful function's value, using the means or knots that are in ``state``.

    An empty ``state`` is filled in place, with what the function learns from these arguments.

    If the state of bs() has "extend", as in a refit, the spline goes on beyond its ends, unless the
    call chooses its own extrapolation.
    """
    if (
        name == "bs"
        and state.get("extend")
        and len(arguments) <= len(_POSITIONAL_OPTIONS["bs"]) + 1
    ):
        options.setdefault("extrapolation", "extend")
    return look_up(name)(*arguments, **options, _state=state)


def least_width(name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> int:
    """Return how many columns a stateful function makes at least, from its later arguments."""
    given = dict(zip(_POSITIONAL_OPTIONS.get(name, ()), arguments, strict=False)) | dict(options)
    sizes: list[Any] = [given.get("df"), given.get("degree"), np.size(given.get("knots", 1))]
    largest = max(size for size in sizes if isinstance(size, int | float | np.number))
    return int(min(largest, sys.maxsize))  # since it may be infinite
