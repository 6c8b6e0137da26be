"""What the uncertainty of a random factor's variance adds to theta's covariance.

For normal rows it adds nothing. For counts and censored rows the coefficients grow with the
variance, so the fit is repeated at a variance one error larger, as a profile likelihood is.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmd_scale.data.rows import Rows
from mmd_scale.estimation.multilevel.judging import judgement
from mmd_scale.estimation.multilevel.scoring import State, solved
from mmd_scale.estimation.multilevel.system import System
from mmd_scale.inference.acceleration import History
from mmd_scale.inference.components import Judgement
from mmd_scale.inference.fixed_point import Limits
from mmd_scale.types import Array

_TOLERANCE = 0.05  # a refit ends at a step of under this many standard errors
_MOST_STEPS = 12  # of a refit, where three are usual
_LEAST_SHARE = 0.1  # of the information, under which the profile is too flat to be measured


class Profile(NamedTuple):
    """What a rise in the mean variance that a factor gives a row does to theta.

    ``rise`` holds coefficients of the judgement's ``basis``. It raises that variance by the
    standard error that it would have if theta stood still. As theta follows, only a ``share`` of
    the information is left, so the true error is larger by 1 / sqrt(share). ``move`` is how far
    theta moves for a rise of that true error.
    """

    rise: Array
    move: Array
    share: float

    def with_information_left(self, judged: Judgement) -> Judgement:
        """Return the judgement with the information that is left, and the same next step."""
        pull = judged.information @ self.rise
        lost = (1 - self.share) * np.outer(pull, pull) / (self.rise @ pull)
        information = judged.information - lost
        return judged._replace(information=information, gradient=information @ judged.step)


def variance_profiles(
    state: State, system: System, rows: Rows, bounds: Limits
) -> dict[int, Profile]:
    """Return the profile of each random factor by its index, or none if posteriors are normal."""
    if not state.point.shapes:
        return {}
    return {k: _profile(state, system, rows, bounds, k) for k in state.point.random_factors}


def _profile(state: State, system: System, rows: Rows, bounds: Limits, k: int) -> Profile:
    """Return the profile of the mean variance that factor k gives a row."""
    assert state.point.rung
    before = judgement(system, k)
    # The covariates are orthonormal, so the mean variance of a row's effects is a trace.
    traces = np.trace(before.basis, axis1=1, axis2=2)
    covariances = before.error_covariance @ traces
    error = np.sqrt(traces @ covariances)
    rise = covariances / error
    raised = system.point.factors[k].covariance + np.tensordot(rise, before.basis, 1)
    factors = list(state.point.factors)
    factors[k] = factors[k]._replace(covariance=raised)
    start = replace(
        state, point=replace(state.point, factors=factors), history=History(), held_factor=k
    )
    moved, moved_system = solved(start, rows, bounds, state.point.rung, _TOLERANCE, _MOST_STEPS)
    # If theta did not follow, the variance's next step would lead the whole way back.
    way_back = traces @ (before.step - judgement(moved_system, k).step)
    share = float(np.clip(way_back / error, _LEAST_SHARE, 1.0))
    return Profile(rise, (moved.point.theta - state.point.theta) / share**0.5, share)
