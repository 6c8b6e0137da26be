"""Designs that no regression can fit. Each is found on the subsample, and confirmed on all rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mmd_scale.data import examples
from mmd_scale.data.rows import Rows
from mmd_scale.errors import Refusal
from mmd_scale.models.base import Model
from mmd_scale.regression.model import Regression
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.types import Array

#: From raw rows to the standardised design.
Designer = Callable[[Array], Array]
#: From raw rows to how each coefficient raises their predictions over the responses below theirs,
#: and lowers them under those above: (2, rows, coefficients). It is 0 where there are none such.
Margins = Callable[[Array], Array]
# A fault that the subsample shows may be its own. A pass then seeks *witnesses*, rows that disprove
# the fault, and adds them to the subsample. This bounds the number of such passes.
_ROUNDS = 8
_WITNESSES = 32  # the most that a block gives for each test, which keeps the subsample small
_ROUNDING = 1e-6  # the error that single precision may leave in a design of entries up to 1
_NOT_ZERO = 1e-4  # a size that is clearly more than that


class Redundant(Refusal):
    """A covariate adds nothing to the others. ``column`` is its place, numbered from 0.

    Too few rows for the parameters raise this too, with the last covariate's place.
    """

    lacks_information = True

    def __init__(
        self, message: str, column: int = 0, code: str = "refused", groups: Any = None
    ) -> None:
        super().__init__(message, code, groups)
        self.column = column


class ExactFit(Refusal):
    """The residuals vanish, so there is no scale to estimate."""

    lacks_information = True


class Separated(Refusal):
    """Covariates predict a response so well that the best coefficients are infinite."""

    lacks_information = True


def refuse_exact_fits(model: Regression, noiseless: Array) -> None:
    """Refuse the groups that are ``noiseless``, for a method that needs a spread."""
    if noiseless.any():
        spread = model.specification.parts[1].name
        message = f"the covariates fit the response exactly, so there is no {spread} to estimate"
        raise ExactFit(f"{message}: fix it", groups=noiseless)


def refuse_an_exact_line(model: Model) -> None:
    """Refuse a linear model whose start was an exact fit, for a method that needs its noise."""
    if isinstance(model, ScoresRegression):
        refuse_exact_fits(model, model.noiseless)


def independent(rows: Rows, designer: Designer, names: list[str]) -> Rows:
    """Return rows whose subsample has a design of full rank, or refuse collinear covariates.

    ``names`` are the design's columns.
    """
    for _ in range(_ROUNDS):
        # The triangle of a QR decomposition has the design's singular values, and is small.
        triangle = np.linalg.qr(_bounded(designer(rows.subsample)), "r")
        _, singular_values, axes = np.linalg.svd(triangle)
        negligible = singular_values < _ROUNDING * singular_values[..., :1]
        null = axes[negligible]
        if not len(null):
            return rows
        test = functools.partial(_off_the_plane, designer, null)
        with_witnesses = _with_witnesses(rows, test)
        if with_witnesses is None:
            break
        rows = with_witnesses
    involved = np.flatnonzero(np.abs(null).max(axis=0) > _NOT_ZERO)
    raise Redundant(
        f"the covariates are collinear: one of {', '.join(names[k] for k in involved)} is a linear "
        "function of the others. Leave one out",
        int(involved[-1]) - (names[0] == "the intercept"),
        groups=negligible.any(axis=-1),
    )


def unseparated(rows: Rows, margins: Margins, names: list[str]) -> Rows:
    """Return rows whose subsample shows no separation, or refuse covariates that separate.

    A separating direction widens some of the rows' ``margins``, and narrows none. ``names`` are
    those of the first coefficients. Any others are cuts between classes, which no message names.
    """
    if rows.stacked:
        of_groups = _bounded(margins(rows.subsample)).swapaxes(0, 1)
        separated = np.array([_separating_direction(*each) is not None for each in of_groups])
        if separated.any():
            raise Separated("covariates separate the responses of some groups", groups=separated)
        return rows
    for _ in range(_ROUNDS):
        direction = _separating_direction(*_bounded(margins(rows.subsample)))
        if direction is None:
            return rows
        test = functools.partial(_on_the_wrong_side, margins, direction)
        with_witnesses = _with_witnesses(rows, test)
        if with_witnesses is None:
            involved = [
                name for name, v in zip(names, direction, strict=False) if abs(v) > 10 * _NOT_ZERO
            ]
            verb = "predicts" if len(involved) == 1 else "predict"
            raise Separated(
                f"separation: {', '.join(involved)} {verb} some "
                "responses perfectly, so a coefficient is infinite. "
                "Leave out or merge such covariates"
            )
        rows = with_witnesses
    return rows


def _separating_direction(below: Array, above: Array) -> Array | None:
    """Return coefficients that widen some of one group's margins and narrow none, or None."""
    pinned = below[(below == -above).all(axis=1)]  # rows whose predictions cannot move at all
    if len(pinned) and np.linalg.matrix_rank(pinned) == below.shape[1]:
        return None

    from scipy.optimize import linprog

    limits = -np.vstack([below, above])
    limits = limits[limits.any(axis=1)]
    solution = linprog(limits.sum(axis=0), limits, np.zeros(len(limits)), bounds=(-1, 1))
    return solution.x if solution.success and -solution.fun >= _NOT_ZERO else None


def _bounded(design: Array) -> Array:
    """Return the design with no entry over 1 in size, so that no leverage point hides others.

    Each row is divided by its largest size, if that is over 1.
    """
    return design / np.maximum(np.abs(design).max(axis=-1, keepdims=True), 1.0)


def _off_the_plane(designer: Designer, null: Array, x: Array) -> Array:
    """Return which rows are not orthogonal to each ``null`` direction, as (rows, directions)."""
    return np.abs(_bounded(designer(x)) @ null.T) > _NOT_ZERO


def _on_the_wrong_side(margins: Margins, direction: Array, x: Array) -> Array:
    """Return which rows contradict a separating direction, as (rows, 1)."""
    narrowed = _bounded(margins(x)) @ direction < -_ROUNDING
    return np.any(narrowed, axis=0)[:, None]


def _with_witnesses(rows: Rows, test: Callable[[Array], Array]) -> Rows | None:
    """Return the rows with the first that pass each test added to their subsample.

    It is None if no row passes, or if the subsample already holds every row.
    """
    if rows.all_sampled:
        return None
    witnesses = examples.among(rows, test, _WITNESSES).x
    return examples.with_examples(rows, witnesses) if len(witnesses) else None
