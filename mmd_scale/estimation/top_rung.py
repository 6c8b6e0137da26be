"""The ladder's top rung: the likelihood of the rows that are attached to the bulk.

It is the limit of a kernel that is flat out to the *valley*, the gap in the normal scores before
any rows that stand apart. Its errors are the sandwich, so it is right for a mean under a long tail,
uneven spread or overdispersion. Every array has a first axis of groups.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mmd_scale.arrays import put_each, take_each
from mmd_scale.estimation.lowest_rung import ROUGH_SHARE
from mmd_scale.estimation.roots import Solution, slopes_function
from mmd_scale.inference.fixed_point import Limits, solve
from mmd_scale.matrices import sandwiched
from mmd_scale.regression import agreement, attachment, distortion, remote_covariates
from mmd_scale.regression.effects import Effects
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.row_terms import Comparison
from mmd_scale.regression.scores_metric import TOP, Attachment
from mmd_scale.regression.studentised import Eligibility, Scoring
from mmd_scale.types import Array

_MOST_ROUNDS = 20  # of choosing the attached rows and fitting them; two or three are usual
# After this many rounds, or once a round undoes the last, rows may only join, which ends any cycle.
_FREE_ROUNDS = 6
# Limits that must hold a row lie this factor beyond its normal score, which is more than the last
# steps to the root change that score.
_MARGIN = 1.05
# Where a valley lies is known to about this factor, so the rows just beyond it may be good ones.
_LIMIT_UNCERTAINTY = 1.25
#: From the equations of some rows, the thetas and the groups to fit again, to those groups' thetas
#: and any effects.
Refit = Callable[[Equations, Array, Array], tuple[Array, Sequence[Effects]]]


def dense_refit(bounds: Limits) -> Refit:
    """Return the refit of a regression that has no effects.

    Under a log link, a robust line may give a remote row a mean of 1e30, and each of Newton's steps
    lowers that only by a factor of e. So a group that finds no root starts again from a theta of 0,
    at which a line is flat.
    """

    def refit(equations: Equations, theta: Array, groups: Array) -> tuple[Array, Sequence[Effects]]:
        function = slopes_function(equations.take(groups), TOP)
        limits, rough_count = bounds.take(groups), ROUGH_SHARE * equations.size
        root, converged = solve(function, theta[groups], limits, rough_count)
        flat = np.where(converged[:, None], np.nan, np.zeros(root.shape))
        other_root, other_converged = solve(function, flat, limits, rough_count)
        return np.where(other_converged[:, None], other_root, root), ()

    return refit


def attached(equations: Equations, start: Array, refit: Refit) -> tuple[Equations, Array]:
    """Return the equations of the attached rows, and a theta near their root.

    From a robust ``start``, rows are scored and the attached ones fitted, until they stay the same.
    """
    equations = attachment.with_noise_by_weight(equations, start)
    squared_radius = remote_covariates.limits(equations)
    if equations.model.specification.function:
        squared_radius = _lifted_for_a_design(equations, start, refit, squared_radius)
    return _after_rounds(equations, start, refit, squared_radius, np.arange(len(start)))


def _lifted_for_a_design(
    equations: Equations, start: Array, refit: Refit, squared_radius: Array
) -> Array:
    """Return the radii for a user's function, whose single columns have no limit unless needed.

    A far covariate may be planned, so its rows are left out only for a clear ``distortion``.
    """
    lifted = squared_radius.copy()
    lifted[:, 1:] = np.inf
    far = equations.within_radius(lifted) & ~equations.within_radius(squared_radius)
    groups = np.flatnonzero(far.any(axis=1))
    if not len(groups):
        return lifted
    near_rows, near_theta = _after_rounds(equations, start, refit, squared_radius, groups)
    _, theta = _after_rounds(equations, start, refit, lifted, groups)
    like_codes = distortion.like_codes(equations, far)[groups]
    thetas = near_theta[groups], theta[groups]
    distorted = groups[distortion.is_clear(near_rows.take(groups), *thetas, like_codes)]
    lifted[distorted] = squared_radius[distorted]
    return lifted


def _after_rounds(
    equations: Equations, start: Array, refit: Refit, squared_radius: Array, groups: Array
) -> tuple[Equations, Array]:
    """Return what ``attached`` does for some groups, given the radii of remote covariates."""
    theta = start.copy()
    kept_rows = _KeptRows(equations, theta, squared_radius)
    for round_number in range(_MOST_ROUNDS):
        at = equations.take(groups).at(theta[groups])
        changed = kept_rows.renew(at, theta[groups], groups, round_number)
        groups = groups[changed | (round_number == 0)]
        if not len(groups):
            break
        theta[groups], effects = refit(kept_rows.applied_to(equations), theta, groups)
        if effects:
            equations = replace(equations, model=equations.model.changed(effects=effects))
    return kept_rows.applied_to(equations), theta


class _KeptRows:
    """The rows that each group has ``kept``, and their ``limits``, which change by the round."""

    def __init__(self, equations: Equations, start: Array, squared_radius: Array) -> None:
        self.ties = attachment.ties_of(equations, start)
        self.eligibility = Eligibility(squared_radius, self.ties.lowest, self.ties.highest)
        eligible = self.eligibility.rows(equations)
        self.kept = attachment.first_kept(equations.at(start), start, eligible)
        self.kept_before = self.kept.copy()
        unset = Attachment(*np.zeros((len(Attachment._fields), len(start))))
        self.limits = unset._replace(squared_radius=squared_radius)
        self.only_joining = np.zeros(len(start), bool)

    def renew(self, at: Equations, theta: Array, groups: Array, round_number: int) -> Array:
        """Score some groups' rows again, and return which of those groups now keep other rows.

        ``at`` and ``theta`` are the equations and the fit of those ``groups`` alone.
        """
        kept = self.kept[groups]
        compared = at.compared(theta)
        eligibility, ties = take_each(self.eligibility, groups), take_each(self.ties, groups)
        scoring = Scoring(at, compared, kept, eligibility, ties)
        if round_number:  # the start may have followed the very rows that are in question
            scoring = agreement.with_agreeing_rows(scoring)
        next_kept, limits = attachment.next_kept(scoring)

        undone = (next_kept == self.kept_before[groups]).all(axis=1) & (round_number > 1)
        self.only_joining[groups] |= undone | (round_number >= _FREE_ROUNDS)
        next_kept |= kept & self.only_joining[groups, None]
        if self.only_joining[groups].any():
            limits = _widened_to_hold(limits, compared, next_kept & self.only_joining[groups, None])
        if at.model.effects:  # such a model's passes choose their rows by the limits alone
            next_kept &= at.kept_by(limits, compared)

        self.kept_before[groups] = kept
        self.kept[groups] = next_kept
        self.limits = put_each(self.limits, groups, limits)
        self.eligibility = put_each(self.eligibility, groups, scoring.limits)
        return (next_kept != kept).any(axis=1)

    def applied_to(self, equations: Equations) -> Equations:
        """Return the equations of the kept rows, whose model has their limits."""
        model = equations.model.changed(attachment=self.limits)
        return equations.with_same_rows(model=model, kept=self.kept)


def _widened_to_hold(limits: Attachment, compared: Comparison, rows: Array) -> Attachment:
    """Return the limits, widened where they must be to hold some rows' scores under this fit."""
    scores = _MARGIN * np.where(rows, compared.plain_scores.nearest, 0.0)
    return limits._replace(
        low=np.minimum(limits.low, scores.min(axis=1)),
        high=np.maximum(limits.high, scores.max(axis=1)),
        furthest=np.maximum(limits.furthest, np.abs(scores).max(axis=1)),
    )


def covariance_from_the_limits(equations: Equations, solution: Solution, count: int) -> Array:
    """Return the covariance that theta gains from the rows just beyond the top rung's limits.

    Those rows might as well have been kept. The result has the shape (groups, p, p), and the
    equations' rows stand for ``count`` rows in all.
    """
    limits = equations.model.attachment
    at = equations.at(solution.theta)
    assert limits
    compared = at.compared(solution.theta)
    wider = limits._replace(
        low=_LIMIT_UNCERTAINTY * limits.low, high=_LIMIT_UNCERTAINTY * limits.high
    )
    doubtful = at.kept_by(wider, compared) & ~at.attached(compared)
    if not doubtful.any():
        return np.zeros(solution.information.shape)
    contributions = (
        at.with_same_rows(kept=doubtful).terms(compared, TOP, derivatives=False).contributions
    )
    scale = at.counts.sum(axis=1) / count / at.weights.sum(axis=1) ** 2
    products = at.products(contributions, contributions) * scale[:, None, None]
    return sandwiched(solution.influence, products)[:, :-1, :-1]
