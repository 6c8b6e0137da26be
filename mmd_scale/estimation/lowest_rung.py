"""The robust fit under the narrowest kernel, from which every other rung starts.

Every array has a first axis of groups.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.arrays import median, nan_to_num, pick, thinning
from mmd_scale.estimation.roots import SlopesFunction, slopes_function
from mmd_scale.families.row_laws import RowLaws
from mmd_scale.inference.fixed_point import Limits, solve
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import LADDER, NARROW
from mmd_scale.types import Array

# A fit has collapsed if its spread is under this share of a robust start's, which is seldom off by
# a factor of 2.
_COLLAPSED = 0.1
_TYPICAL_ROWS = 64  # the rows whose laws give the median spread, which need only be rough
#: A root that only leads to another is sought as if from this share of the rows, and so to about
#: three times the usual tolerance.
ROUGH_SHARE = 0.1
_MIDDLE_SCORES = (-0.5, 0.5)  # the normal scores between which a law's spread is measured
# Counts take this pair on the link's scale, since both middle quantiles of a rare count are 0.
_WIDE_SCORES = (-2.5, 2.5)


def best_start(equations: Equations, bounds: Limits) -> Array:
    """Return the best of the fixed points that the model's starts lead to on the lowest rung.

    A group with a single start gets that start back, unsolved. For classes with a share of wrong
    labels, it is the fixed point at which that share is held.
    """
    starts = equations.model.starts
    function = slopes_function(equations, equations.model.blurred(LADDER[0]))
    if equations.model.categorical and equations.model.family.vanishing:
        return _with_the_share_held(equations, function, bounds)
    has_rivals = (~np.isnan(starts[:, 1:])).sum(axis=(1, 2)) > 0
    if not has_rivals.any():
        return starts[:, 0]
    roots = starts.copy()
    starts = np.where(has_rivals[:, None, None], starts, np.nan)
    shares, spreads = np.full((2, *starts.shape[:2]), np.nan)
    for k in range(starts.shape[1]):
        theta, converged = solve(function, starts[:, k], bounds, ROUGH_SHARE * equations.size)
        groups = np.flatnonzero(converged)
        if len(groups):
            roots[groups, k] = theta[groups]
            shares[groups, k] = _share_explained(equations.take(groups), theta[groups])
            spreads[groups, k] = typical_spread(equations.take(groups), theta[groups], linked=True)
    return pick(roots, _merits(shares, spreads).argmax(axis=1))


def _share_explained(equations: Equations, theta: Array) -> Array:
    """Return the mean closeness of each group's rows, leverage points aside."""
    closeness = equations.compared(theta).terms(NARROW, derivatives=False).closeness
    weights = equations.weights * equations.leverage_weights(LADDER[0])
    return np.vecdot(closeness, weights) / weights.sum(axis=1)


def _merits(shares: Array, spreads: Array) -> Array:
    """Return a merit for each fit, of shape (groups, fits), by which the best is the largest.

    It is the fit's closeness to the rows, plus 1 if it explains over half of them. All are measured
    in the spread of the narrowest fit that does. A law that explains a share w of the rows, and is
    r times as wide as that, has a closeness of w (width^2 + 4 r^2)^(-1/4).
    """
    explains_most = shares > 0.5
    with np.errstate(all="ignore"):
        unit = np.where(explains_most, spreads, np.inf).min(axis=1, keepdims=True)
        ratios = nan_to_num(spreads / unit, nan=1.0)
        closeness = np.minimum(shares, 1) * (NARROW**2 + 4 * ratios**2) ** -0.25
    return nan_to_num(closeness + explains_most)


def _with_the_share_held(equations: Equations, function: SlopesFunction, bounds: Limits) -> Array:
    """Return the fit of classes whose share of wrong labels stays at its start.

    Classes start without slopes, and the rows then say nothing of that share.
    """
    model = equations.model
    start = model.starts[:, 0]
    is_share = np.array(model.space.labels) == model.family.vanishing
    lower, upper = (np.where(is_share, start[0], end) for end in (bounds.lower, bounds.upper))
    held = bounds._replace(lower=lower, upper=upper)
    return solve(function, start, held, ROUGH_SHARE * equations.size)[0]


def _typical_laws(equations: Equations, theta: Array) -> RowLaws:
    """Return the laws of a few of the rows, without any zeros or truncation."""
    model = equations.model
    x = equations.block.x
    rows = model.split(x[..., thinning(x.shape[-2], _TYPICAL_ROWS), :])
    return model.laws_at(model.etas(theta, rows), rows).nonzero.untruncated


def typical_spread(equations: Equations, theta: Array, linked: bool) -> Array:
    """Return each group's median change of the response over a unit of the normal score.

    With ``linked`` the change is on the scale of the link, and for counts it then spans five units,
    from -2.5 to 2.5. For classes it is 1.
    """
    model = equations.model
    laws = _typical_laws(equations, theta)
    if model.categorical:
        return np.ones(len(theta))
    scores = _WIDE_SCORES if linked and model.family.discrete else _MIDDLE_SCORES
    with np.errstate(all="ignore"):
        ends = [laws.quantile(np.full((1, 1), score)) for score in scores]
        low, high = (model.family.linked(each, laws.trials) if linked else each for each in ends)
        return nan_to_num(median(high - low, axis=1))


def collapsed(equations: Equations, start: Array, theta: Array) -> Array:
    """Return a mask of the groups whose laws have shrunk onto tied responses since the start."""
    if equations.model.categorical:
        return np.zeros(len(theta), bool)
    before, after = (_spread_to_compare(equations, each) for each in (start, theta))
    return after < _COLLAPSED * before


def _spread_to_compare(equations: Equations, theta: Array) -> Array:
    """Return ``typical_spread`` on the link's scale, or for counts their median variance."""
    if equations.model.continuous:
        return typical_spread(equations, theta, linked=True)
    laws = _typical_laws(equations, theta)
    with np.errstate(all="ignore"):
        return (
            nan_to_num(median(laws.family.standard_deviation(laws.values, laws.trials), axis=1))
            ** 2
        )
