"""What the doubt of a random factor's variance adds to theta's.

For normal rows it adds nothing. For counts and censored rows the coefficients grow with the
variance, so the fit is repeated at a variance one error larger, as a profile likelihood is.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmd_scale.data.rows import Rows
from mmd_scale.estimation.multilevel.scoring import State, judgement, solved
from mmd_scale.estimation.multilevel.system import System
from mmd_scale.inference.fixed_point import Limits
from mmd_scale.regression.scores_metric import TOP
from mmd_scale.types import Array

_CLOSE, _MOST_STEPS = 0.02, 12  # standard errors, and steps; four are usual
_LEAST_SHARE = 0.1  # of the information, under which the profile is too flat to be measured


class Profile(NamedTuple):
    """A ``factor``'s place, the ``share`` of its variance's information that is left as theta
    follows it, and theta's ``move`` for one error of that variance.
    """

    factor: int
    share: float
    move: Array


def variance_profile(state: State, system: System, rows: Rows, bounds: Limits) -> Profile | None:
    """Return the profile of the factor whose levels have shapes, if there is one."""
    if not state.point.shapes:
        return None
    k = state.point.shapes.factor
    factors = list(state.point.factors)
    before = judgement(system, k)
    variance_error = np.sqrt(before.error_covariance)
    factors[k] = factors[k]._replace(covariance=system.point.factors[k].covariance + variance_error)
    start = replace(state, point=replace(state.point, factors=factors), held_factor=k)
    moved, system = solved(start, rows, bounds, TOP, _CLOSE, _MOST_STEPS)
    after = judgement(system, k)
    # Each gradient over its information is a step, and the two steps would be the whole way apart.
    steps = [each.gradient.item() / each.information.item() for each in (before, after)]
    share = float(np.clip((steps[0] - steps[1]) / variance_error.item(), _LEAST_SHARE, 1.0))
    return Profile(k, share, (moved.point.theta - state.point.theta) / share**0.5)
