"""Whether rows that were set aside for remote covariates, or as codes, agree with the fit.

Every array has a first axis of groups. The constants were chosen with the benchmark ``real_data``.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from mmd_scale.arrays import nan_to_num, put_each, take_each
from mmd_scale.matrices import chi_squared, inverse_of_positive
from mmd_scale.regression import basis, bulk
from mmd_scale.regression.observations import FURTHEST, cut_off, seen_exactly
from mmd_scale.regression.scores_metric import WIDEST
from mmd_scale.regression.studentised import FAR_BY_ITSELF, Scoring
from mmd_scale.types import Array

# Rows with remote covariates are left out if they differ from the other rows' fit at this level,
_DISAGREEMENT_LEVEL = 0.05
# and by at least this many normal scores in root mean square. No model is exactly right, so with
# enough rows they always differ a little.
_LARGE_DISAGREEMENT = 1.5


def with_agreeing_rows(scoring: Scoring) -> Scoring:
    """Return the scoring with each of its ``limits`` lifted if the rows beyond it fit well.

    Covariates so remote that the other rows could not check them stay out. So do codes among
    censored rows, whose law past the last event is a guess.
    """
    limits = scoring.limits._replace(squared_radius=_with_agreeing_covariates(scoring))
    if np.all(seen_exactly(scoring.equations.rows)):
        for name, unlimited in (("lowest", -np.inf), ("highest", np.inf)):
            wider = limits._replace(**{name: np.full(len(scoring.kept), unlimited)})
            codes = wider.rows(scoring.equations) & ~limits.rows(scoring.equations)
            if codes.any():
                agree = codes.any(axis=1) & ~_disagree_with_the_fit(scoring, codes)
                limits = put_each(limits, agree, take_each(wider, agree))
    unchanged = all(map(np.array_equal, limits, scoring.limits))
    return scoring if unchanged else replace(scoring, limits=limits)


def _with_agreeing_covariates(scoring: Scoring) -> Array:
    """Return the squared radius of each view, lifted where the rows beyond it fit well.

    The single columns are judged first. A wrong value in one of them then does not count against
    the other rows that are remote in all the columns together.
    """
    equations, limits = scoring.equations, scoring.limits
    squared_radius = limits.squared_radius.copy()
    squared_radii = equations.squared_radii_by_view
    # The further the other rows reach, the further they can check.
    largest_kept = squared_radii.max(axis=2, where=scoring.kept[:, None], initial=1.0)
    lifted = np.maximum(squared_radius, bulk.UNCHECKED**2 * largest_kept)
    not_yet_rejected = limits._replace(squared_radius=lifted).rows(equations)
    if equations.model.specification.function:  # whose single columns ``distortion`` has judged
        lifted[:, 1:] = squared_radius[:, 1:]
    limited_views = np.flatnonzero((lifted > squared_radius).any(axis=0))
    for view in reversed(limited_views):  # so that view 0, the joint one, comes last
        remote = not_yet_rejected & (squared_radii[:, view] > squared_radius[:, [view]])
        if not remote.any():
            continue
        disagree = _disagree_with_the_fit(scoring, remote)
        if disagree.any():
            disagree &= ~scoring.trend(scoring.kept).bends_through(remote)
        agree = remote.any(axis=1) & ~disagree
        squared_radius[agree, view] = lifted[agree, view]
        not_yet_rejected &= ~(remote & disagree[:, None])
    return squared_radius


def _disagree_with_the_fit(scoring: Scoring, remote: Array) -> Array:
    """Return for each group whether its ``remote`` rows disagree with the fit.

    That is judged by regressing their scores on their covariates. The disagreement must be both
    large and more than chance.
    """
    equations, model = scoring.equations, scoring.equations.model
    remote = _with_a_say(scoring, remote)
    row_information = scoring.row_information[0, 0]
    # A row's score also varies with its own effects, which the other rows tell only roughly.
    deviation_inflation = np.sqrt(1 + scoring.effects_leverages)
    score_deviations = scoring.spread * deviation_inflation
    # In this test a row counts by its precision, whatever its weight in the fit is.
    precisions = equations.counts / scoring.compared.noise**2
    remote_information = scoring.information(remote, precisions / deviation_inflation**2)

    def statistic(pulls: Array, covariance: Array) -> Array:
        """Return the chi-squared statistic of the remote rows' ``pulls`` on the first predictor."""
        total = np.zeros(remote_information.shape[:2])
        gradients = equations.gradients[0]
        weighted = np.where(remote, pulls, 0) * precisions / deviation_inflation
        total[:, gradients.places] = gradients.total(weighted)
        return chi_squared(total, covariance)

    score_pulls = _mean_scores(scoring, score_deviations) * np.sqrt(row_information)
    squared_shift = statistic(score_pulls, remote_information)
    if model.family.discrete:  # whose normal scores are small even far from the mean
        likelihood_pulls = nan_to_num(scoring.terms.pulls[0]) / score_deviations
        squared_shift = np.fmax(squared_shift, statistic(likelihood_pulls, remote_information))
    count = (equations.counts * remote).sum(axis=1)
    slight = squared_shift < _LARGE_DISAGREEMENT**2 * count
    if slight.all():
        return ~slight

    # The pull varies with the remote rows' own noise, and with the error of the fit.
    unit_weight = equations.weights.sum(axis=1) / precisions.sum(axis=1)
    theta_covariance = inverse_of_positive(scoring.fit_information) * unit_weight[:, None, None]
    covariance = remote_information + remote_information @ theta_covariance @ remote_information
    # Under a large mean a score levels off, so the gap in the predictor may show more.
    gap_pulls = scoring.compared.gaps_in_predictor() * row_information / score_deviations
    largest = np.fmax(statistic(score_pulls, covariance), statistic(gap_pulls, covariance))
    freedom = np.clip(count, 1, max(model.coefficient_count, 1))
    critical_value = chdtri(freedom, _DISAGREEMENT_LEVEL) * scoring.widening[:, 0] ** 2
    return ~(slight | (largest < critical_value))


def _with_a_say(scoring: Scoring, remote: Array) -> Array:
    """Return the ``remote`` rows less any minority of them whose responses are far by themselves.

    Those stand apart anyway, and would make the others seem to disagree.
    """
    counts = scoring.equations.counts
    far = remote & (np.abs(scoring.scores.nearest) > FAR_BY_ITSELF * scoring.studentising_divisors)
    are_a_minority = 2 * np.vecdot(far, counts) <= np.vecdot(remote, counts)
    return remote & ~(far & are_a_minority[:, None])


def _mean_scores(scoring: Scoring, deviations: Array) -> Array:
    """Return each row's mean normal score over its interval, divided by its ``deviations``."""
    low, high = scoring.compared.scores
    noise = scoring.compared.noise
    means = basis.over_intervals(low, high, WIDEST, 1, derivatives=False).values[1]
    means = np.clip(means, low, low if high is None else high)  # far out, they underflow to 0
    nearest = scoring.scores.nearest * noise
    scores = np.where(np.abs(nearest) < FURTHEST, means, nearest) / deviations
    return cut_off(scores / noise) * noise
