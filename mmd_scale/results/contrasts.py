"""A contrast: any function of a fit's entries, with its interval and its p-value."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from mmd_scale import differences
from mmd_scale.design.expressions import Expression, syntax_tree
from mmd_scale.errors import nearest
from mmd_scale.results.entries import Entries
from mmd_scale.results.intervals import COLUMNS, check_level, critical_t, of_functions
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

# The step of differences in a coordinate of theta, in standard errors, over which a contrast is all
# but straight.
_STEP = 1e-3
_LEAST_STEP = 1e-12  # added to that, for a coordinate whose error is 0
# The distance at which a contrast reaches its null value is bracketed by these multiples of the
# delta method's distance, tried in turn. The first suffices for a linear contrast.
_BRACKETS = np.array([1.001, 1.5, 3, 10, 100])
# A contrast is tested for being linear at this multiple of the coefficients. They may be so small
# that rounding hides any bend at the estimate. It is a power of 2, which adds no rounding.
_FAR_OUT = 2.0**40
_MOST_LISTED = 30  # entries that a message names


def contrasts(
    entries: Entries, errors: Array, given: Any, level: float, null: float | None
) -> pd.DataFrame | pd.Series:
    """Return the ``COLUMNS`` and the p-value of a contrast, or a table for a list or a dict.

    ``errors`` are the entries' standard errors.
    """
    import pandas as pd

    if isinstance(given, list | tuple | Mapping):
        named = given if isinstance(given, Mapping) else _by_name(given)
        rows = {name: contrasts(entries, errors, each, level, null) for name, each in named.items()}
        return pd.DataFrame(rows).T
    check_level(level)
    numbers = _one_contrast(entries, errors, given, level, null)
    return pd.Series(numbers, [*COLUMNS, "p_value"], name=_name(given))


def _by_name(given: Iterable[Any]) -> dict[str, Any]:
    """Return some contrasts by their names. A name that is taken gets the contrast's number."""
    named = dict[str, Any]()
    for number, each in enumerate(given, 1):
        name = _name(each)
        named[f"{name} #{number}" if name in named else name] = each
    return named


def _one_contrast(
    entries: Entries, errors: Array, given: Any, level: float, null: float | None
) -> list[float]:
    """Return a contrast's estimate, its error, its interval's two ends and its p-value."""
    of_values = _as_function(entries, given)

    def of_theta(theta: Array) -> Array:
        return np.array([of_values(entries.values(theta[None])[0])], float)

    theta, covariance = entries.theta, entries.covariance
    values = entries.values(theta[None])[0]
    estimate = of_values(values)
    if not np.isfinite(estimate):
        raise ValueError(f"the contrast {_name(given)!r} is {estimate} at the estimate")
    steps = _STEP * np.sqrt(np.abs(np.diag(covariance))) + _LEAST_STEP
    after_steps = np.concatenate(list(map(of_theta, differences.stencil(theta, steps)[1:])))
    slopes = differences.slopes(after_steps, steps)
    freedom = float(entries.freedom_along(slopes[None])[0])
    critical_value = critical_t(level, freedom)
    ((_, error, lower, upper),) = of_functions(of_theta, theta, covariance, critical_value)
    # If the function changes with an entry whose error is infinite, its own error is infinite.
    if of_values(entries.shifted(~np.isfinite(errors))) != estimate:
        error, lower, upper = np.inf, -np.inf, np.inf
    elif not lower <= estimate <= upper:  # it turns or has a pole within the interval
        lower, upper = estimate - error * critical_value, estimate + error * critical_value
    if null is None:
        null = _null_value(entries, given, of_values)
    if not error:
        return [estimate, error, lower, upper, np.nan]
    distance = 0.0
    if error < np.inf:
        distance = _standard_errors_to(null, of_theta, theta, covariance, slopes)
    return [estimate, error, lower, upper, 2 * special.stdtr(freedom, -distance)]


def _null_value(entries: Entries, given: Any, function: Callable[[Array], float]) -> float:
    """Return the default null: the contrast's value at coefficients of 0, as 1 for an odds ratio.

    The result is 0 for an equation, for a linear function such as "x - 1", and for a function that
    is not finite there.
    """
    if isinstance(given, str):
        without_names, _ = _with_placeholders(given, [entry.label for entry in entries.entries])
        if "=" in without_names:  # a name may hold one too, as coef[site=north] does
            return 0.0
    values = entries.values(entries.theta[None])[0]
    labels = (entry.label.partition("[")[0] for entry in entries.entries)
    is_coefficient = np.array([label.endswith(("coef", "intercept")) for label in labels])
    at_zero, halfway, far_out = (
        _value_or_nan(function, np.where(is_coefficient, factor * values, values))
        for factor in (0, _FAR_OUT / 2, _FAR_OUT)
    )
    is_linear = np.isfinite(far_out) and math.isclose(halfway - at_zero, far_out - halfway)
    return at_zero if np.isfinite(at_zero) and not is_linear else 0.0


def _value_or_nan(function: Callable[[Array], float], values: Array) -> float:
    """Return a contrast's value, or NaN where it has none, as ``math.log`` has none at 0."""
    try:
        with np.errstate(all="ignore"):
            return function(values)
    except (ArithmeticError, ValueError):
        return np.nan


def _standard_errors_to(
    null: float, function: Callable[[Array], Array], theta: Array, covariance: Array, slopes: Array
) -> float:
    """Return how many standard errors theta must move for a function to reach ``null``.

    Theta moves along the line that gives the interval's ends. If no crossing is found there, the
    result is the delta method's.
    """
    error = np.sqrt(slopes @ covariance @ slopes)
    gap = function(theta)[0] - null
    direction = -np.sign(gap) * covariance @ slopes / error
    linear_distance = abs(gap) / error

    def gap_at(distance: float) -> float:
        return float(function(theta + distance * direction)[0] - null)

    with np.errstate(all="ignore"):
        for end in linear_distance * _BRACKETS:
            if gap_at(end) * gap < 0:
                from scipy import optimize

                return float(optimize.brentq(gap_at, 0, end))
    return float(linear_distance)


def _name(given: Any) -> str:
    """Return a contrast's text, or its function's name."""
    return given if isinstance(given, str) else getattr(given, "__name__", repr(given))


def _as_function(entries: Entries, given: Any) -> Callable[[Array], float]:
    """Return a contrast as a function of the vector of all the entries' values."""
    import pandas as pd

    if callable(given):
        return lambda values: float(given(entries.by_name(values)))
    if not isinstance(given, str):
        raise TypeError(f"a contrast is text such as '2 * x - z', or a function, and not {given!r}")
    text, used = _with_placeholders(given, [entry.label for entry in entries.entries])
    sides = re.split("==?", text)
    if len(sides) == 2:
        text = f"({sides[0]}) - ({sides[1]})"
    expression = Expression.checked(given, syntax_tree(text, "contrast"), "contrast", used, {})
    if expression.learning_calls or expression.factor_call or not used:
        raise ValueError(f"the contrast {given!r} must be arithmetic on the fit's entries")

    def evaluate(values: Array) -> float:
        one_row = pd.DataFrame({variable: values[[k]] for variable, k in used.items()})
        return float(np.ravel(expression.evaluate(one_row, {}))[0])

    return evaluate


def _with_placeholders(contrast: str, labels: list[str]) -> tuple[str, dict[str, int]]:
    """Return the text with a placeholder such as _3 for each entry, and those entries' indices.

    An entry goes by one of the ``labels``, and a coefficient also by its covariate's name.
    """
    covariate_places = {
        label.removeprefix("coef[")[:-1]: k
        for k, label in enumerate(labels)
        if label.startswith("coef[")
    }
    covariate_places = {name: k for name, k in covariate_places.items() if not name.isdecimal()}
    places = covariate_places | {label: k for k, label in enumerate(labels)}
    place_by_placeholder = dict[str, int]()

    def placeholder(match: re.Match[str]) -> str:
        name = match[2]
        if name in covariate_places and covariate_places[name] != places[name]:
            raise ValueError(
                f"in a contrast, {name!r} is both a parameter and a covariate. For the covariate, "
                f"write coef[{name}]"
            )
        variable = f"_{places[name]}"
        place_by_placeholder[variable] = places[name]
        return variable

    names = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    # A whole name, perhaps in backticks, that is neither indexed nor called.
    text = re.sub(rf"(?<![\w.])(`?)({names})\1(?![\w\[(])", placeholder, contrast)
    # Any other word that is no placeholder and no function.
    unknown = re.search(r"(?<![\w.])(?!_\d|np\.)[^\W\d]\w*\b(?!\s*\()(\[.*?\]+)?", text)
    if unknown:
        hint = nearest(unknown[0], list(places))
        raise ValueError(
            f"the contrast names {unknown[0]!r}, which is no entry{hint}. "
            f"The entries are {', '.join(labels[:_MOST_LISTED])}"
        )
    return text, place_by_placeholder
