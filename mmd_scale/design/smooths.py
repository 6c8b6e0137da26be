"""The columns of a penalised smooth, s(x): a cubic spline whose roughness is a sum of squares.

The first column is x itself, unless the smooth is cyclic. The others have no straight part, and
are scaled so that the sum of their squared coefficients is proportional to the integral of the
squared second derivative. A smooth is then a set of random effects with one variance.
"""

from __future__ import annotations

import ast
from typing import Any

import numpy as np

from mmd_scale.types import Array

#: The default size of a basis, which can follow about five waves.
SIZE = 20
_LARGEST_SIZE = 200  # the largest basis that ``k`` may ask for
#: The periods of calendars and dials. Whole numbers that run through one, as the months 1 to 12 do,
#: have a period of 1 more than their range, since the last is not the same point as the first.
_CALENDAR_PERIODS = (7, 12, 24, 52, 53, 60, 360, 365, 366)
# The basis is made orthogonal on a grid of the covariate's quantiles, with this many for each knot.
_GRID_POINTS_PER_KNOT = 50
_PHASE_DIGITS = 8  # a phase is rounded to these, so that it is one value in every cycle
_RESOLUTION = 1e-9  # of a covariate's spread, within which two values differ only by rounding
_OPTIONS = ("k", "bs", "cyclic", "period", "by")  # the keywords that s() takes
_CYCLIC, _OPEN = ("cc", "cp"), ("cr", "tp", "ps", "bs")  # mgcv's names for values of ``bs``


def is_smooth(tree: ast.AST) -> bool:
    """Return whether a factor of a formula is a call of s()."""
    return isinstance(tree, ast.Call) and getattr(tree.func, "id", None) == "s"


def without_by(call: Any) -> ast.expr | None:
    """Check a call of s(), remove its ``by`` argument in place, and return that or None."""
    text = ast.unparse(call)
    if len(call.args) != 1:
        raise ValueError(f"formula: {text} must smooth one covariate, and name its other arguments")
    unknown = [keyword.arg for keyword in call.keywords if keyword.arg not in _OPTIONS]
    if unknown:
        raise ValueError(
            f"formula: s() has no argument {unknown[0]!r}. It takes {', '.join(_OPTIONS)}"
        )
    by = next((keyword.value for keyword in call.keywords if keyword.arg == "by"), None)
    call.keywords = [keyword for keyword in call.keywords if keyword.arg != "by"]
    return by


def columns(x: Any, _state: dict[str, Any], **options: Any) -> dict[int, Array]:
    """Return the smooth's columns at x, by their numbers from 1.

    An empty ``_state`` is filled from these values of x, and from the ``options`` of s().
    """
    x = np.asarray(x, float)
    if not _state:
        _state |= _learn_basis(_different_values(x), **options)
        means = _spline(_state["knots"], _state["coefficients"], _state["cyclic"], x).mean(axis=0)
        _state["coefficients"] -= means  # so that the intercept is the curve's mean over the rows
    basis = _spline(_state["knots"], _state["coefficients"], _state["cyclic"], x)
    return dict(enumerate(basis.T, 1))


def _different_values(x: Array) -> Array:
    """Return the different values, sorted. Those such as 0.3 and 0.1 + 0.2 count as one."""
    low, middle, high = np.quantile(x, [0.1, 0.5, 0.9])
    spread = (high - low) or np.ptp(x) or 1.0
    rounded = np.round((x - middle) / (_RESOLUTION * spread))
    _, places = np.unique(rounded, return_index=True)
    return x[places]


def _spline(knots: Array, values: Array, cyclic: bool, x: Array, order: int = 0) -> Array:
    """Return, at x, the cubic splines that have some ``values`` at the knots, as (point, spline).

    ``order`` is that of the derivative. Beyond the knots a ``cyclic`` spline repeats, and any other
    goes on straight. The derivatives of such a spline are right only between the knots.
    """
    from scipy.interpolate import CubicSpline

    if cyclic:
        return CubicSpline(knots, np.vstack([values, values[:1]]), bc_type="periodic")(x, order)
    spline = CubicSpline(knots, values, bc_type="natural")
    inside = np.clip(x, *knots[[0, -1]])
    heights = spline(inside, order)
    beyond = np.flatnonzero(x != inside)
    heights[beyond] += spline(inside[beyond], 1) * (x - inside)[beyond, None]
    return heights


def _learn_basis(
    x: Array, k: Any = SIZE, bs: Any = "cr", cyclic: Any = False, period: Any = None
) -> dict[str, Any]:
    """Return the knots, at quantiles of the different values, and each column's values there.

    ``x`` holds those values, sorted, and ``k`` is the most knots. The smooth is cyclic if
    ``cyclic`` or ``bs`` says so, or if it has a ``period``, which is in the units of x. The keys of
    the result are "knots", "coefficients" for the values, and "cyclic".
    """
    if not isinstance(k, int | np.integer) or not 3 <= k <= _LARGEST_SIZE:
        raise ValueError(f"k must be a whole number from 3 to {_LARGEST_SIZE}")
    if bs not in (*_CYCLIC, *_OPEN):
        raise ValueError(f"bs must be one of {', '.join((*_OPEN, *_CYCLIC))}")
    if len(x) < 3:
        raise ValueError("a smooth needs three different values or more")
    cyclic = bool(cyclic or bs in _CYCLIC or period is not None)
    if cyclic:
        period = _period(x) if period is None else period
        if not 0 < period < np.inf:
            raise ValueError("period must be a positive number")
        phases = np.round((x - x[0]) / period % 1, _PHASE_DIGITS) % 1
        x = np.r_[np.unique(x[0] + phases * period), x[0] + period]
        if len(x) < 3:
            raise ValueError("every value is at the same point of the period")
    knots = np.quantile(x, np.linspace(0, 1, min(k, len(x))))
    grid = np.quantile(x, np.linspace(0, 1, _GRID_POINTS_PER_KNOT * len(knots)))
    return {"knots": knots, "coefficients": _values_at_knots(knots, grid, cyclic), "cyclic": cyclic}


def _values_at_knots(knots: Array, grid: Array, cyclic: bool) -> Array:
    """Return each column's values at the knots, (knot, column): any line, then ever rougher curves.

    This is Demmler and Reinsch's basis. On the ``grid`` the curves are orthogonal to each other and
    to the line. They are scaled to have equal roughness.
    """
    from scipy import linalg

    identity = np.eye(len(knots) - 1 if cyclic else len(knots))  # a cycle's ends are one knot
    basis = _spline(knots, identity, cyclic, grid)
    gram = basis.T @ basis / len(grid)
    constant_and_line = np.c_[np.ones(len(identity)), knots[: len(identity)] - np.median(grid)]
    straight = constant_and_line[:, :1] if cyclic else constant_and_line
    curved = linalg.null_space((straight / np.abs(straight).max(axis=0)).T @ gram)
    # Cholesky's root of the Gram matrix would lose twice the digits, which a far code cannot spare.
    gram_root = np.linalg.qr(basis @ curved / len(grid) ** 0.5, mode="r")
    orthonormal = curved @ np.linalg.inv(gram_root)

    # The second derivative is straight between knots, so two Gauss points integrate its square.
    gaps = np.diff(knots)
    gauss_nodes = 0.5 + np.array([[-1], [1]]) / 12**0.5  # on an interval from 0 to 1
    points = (knots[:-1] + gaps * gauss_nodes).ravel()
    penalty_root = _spline(knots, identity, cyclic, points, 2) * np.sqrt(np.tile(gaps, 2))[:, None]
    # The singular values, from the largest, are the roots of those integrals, up to a constant.
    _, roughness, axes = np.linalg.svd(penalty_root @ orthonormal, full_matrices=False)
    curves = (orthonormal @ axes.T * (roughness[-1] / roughness))[:, ::-1]
    largest = curves[np.abs(curves).argmax(axis=0), np.arange(curves.shape[1])]
    curves *= np.sign(largest)  # since the SVD leaves the signs open
    return np.c_[straight[:, 1:], curves]


def _period(x: Array) -> float:
    """Return the default period of sorted values: their range, or 1 more for a calendar's."""
    span = x[-1] - x[0]
    is_a_calendar = (x == np.round(x)).all() and span + 1 in _CALENDAR_PERIODS
    return float(span + 1 if is_a_calendar else span)
