"""What was seen of each response, as a normal score or as an interval of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from mmd_scale.arrays import nan_to_num
from mmd_scale.errors import Refusal
from mmd_scale.families.row_laws import NO_LIMIT, RowLaws
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import CENSORED, CENSORED_TO, HIGH, LOW, SE, TRIALS, Split
from mmd_scale.types import Array

#: Scores are cut off here, where a tail's mass is 1e-198. A row that lies further has no weight.
FURTHEST = 30.0
#: A shorter interval of scores is taken as its lower end, since the masses at its ends would
#: cancel.
SHORTEST_INTERVAL = 1e-4


class Scores(NamedTuple):
    """Each row's score lies between ``low`` and ``high``. ``high`` is None if all are exact."""

    low: Array
    high: Array | None

    @property
    def nearest(self) -> Array:
        """The score in each row's interval that is nearest to 0."""
        return self.low if self.high is None else np.clip(0, self.low, self.high)

    def over(self, divisors: Array | float) -> Scores:
        """Return the scores with both ends divided by some positive numbers."""
        return Scores(self.low / divisors, None if self.high is None else self.high / divisors)


def seen_exactly(rows: Split) -> Array | bool:
    """Return which rows are not censored."""
    exact = np.equal(rows.given.get(CENSORED, 0), 0)
    return exact & (rows.given[CENSORED_TO] <= rows.y) if CENSORED_TO in rows.given else exact


def right_censored(rows: Split) -> Array | bool:
    """Return which rows are known only to lie above their values."""
    open_ended = np.asarray(rows.given.get(CENSORED_TO, 0.0)) >= NO_LIMIT
    return open_ended | np.greater(rows.given.get(CENSORED, 0), 0)


def possible(laws: RowLaws, rows: Split) -> Array:
    """Return which rows lie in the family's support and within any limits, or are censored."""
    y = rows.y
    inside = laws.family.inside(y, rows.trials) | (bool(laws.zeros) & (y == 0))
    if laws.low is not None:
        inside = inside & ((y > laws.low) if laws.family.discrete else (y >= laws.low))
    if laws.high is not None:
        inside = inside & (y <= laws.high)
    return inside | ~np.asarray(seen_exactly(rows))


def _has_one_cut(rows: Split) -> bool:
    """Return whether each row says only on which side of one shared value it lies.

    That is false if offsets differ, since they move the value from row to row.
    """
    sides = np.asarray(rows.given.get(CENSORED, 0))
    lows = np.where(sides < 0, -np.inf, rows.y)
    highs = np.where(sides > 0, np.inf, np.maximum(rows.given.get(CENSORED_TO, rows.y), rows.y))
    inner_ends = np.unique([lows, highs])[1:-1]
    return len(inner_ends) == 1 and not np.ptp(rows.offset)


def check_responses(model: Regression, rows: Split) -> None:
    """Refuse a sample of rows, in the user's units, that contradicts the model or its options."""
    check_given(rows)
    exact = seen_exactly(rows) & np.isfinite(rows.y)
    sides = rows.given.get(CENSORED, 0)
    if np.all(sides) and np.ptp(sides) == 0:
        raise Refusal("every row is censored on one side, so the data sets no bound on the law")
    if model.fits_a_spread and not exact.any() and _has_one_cut(rows):
        raise Refusal(
            "every row is known only to lie above or below the same value, which sets no scale. "
            "Fit 'bernoulli' to the side that each lies on, or fix the scale"
        )
    zero = (rows.y == 0) & exact
    if model.specification.zeros:
        if np.any(rows.given.get(CENSORED, 0) < 0):
            raise Refusal("zeros cannot go with rows censored on the left, which may be 0 or not")
        if not (zero.any() or model.family.implies_zeros):
            raise Refusal("zeros is for responses of which some are exactly 0, and none is")
        nonzero = rows.y[exact & (rows.y != 0)]
        if model.name == "poisson" and 2 * np.count_nonzero(nonzero % 1) > nonzero.size:
            raise Refusal(
                "poisson with zeros is for counts, and most responses are not whole numbers. "
                "Leave out zeros, or fit 'tweedie', or 'gamma' with zeros='hurdle'"
            )
    judged = exact & ~(zero & bool(model.specification.zeros))
    inside = model.family.inside(rows.y, rows.trials)
    mostly_outside = (judged & ~inside).sum(axis=-1) >= np.maximum(judged.sum(axis=-1) / 2, 1)
    if mostly_outside.any():
        many_zeros = zero.mean() > 0.25 and not model.categorical
        advice = ". Many are exactly 0, for which give zeros='hurdle'" if many_zeros else ""
        raise Refusal(
            f"the {model.name} model is for responses that are {model.family.support}, and most "
            f"of data is not{advice}",
            groups=mostly_outside,
        )
    beyond = (rows.y < rows.given.get(LOW, -np.inf)) | (rows.y > rows.given.get(HIGH, np.inf))
    if (beyond & exact).mean() > 0.5:
        raise Refusal("most responses lie outside truncated, which is the range that could be seen")


def check_given(rows: Split) -> None:
    """Refuse standard errors, trials and limits that no row can have."""
    if SE in rows.given and np.any(rows.given[SE] <= 0):
        raise Refusal("se must be positive in every row")
    if TRIALS in rows.given and np.any((rows.trials < 1) | (rows.trials % 1 > 0)):
        raise Refusal("trials must be whole numbers, of at least 1: remove any row without a trial")
    if CENSORED_TO in rows.given:
        upper = rows.given[CENSORED_TO]
        if CENSORED not in rows.given and np.any(upper < -NO_LIMIT):
            raise Refusal(
                "censored_to has a blank, which may mean an exact value or no upper end. For an "
                "exact row repeat its value, and for one that is still alive give inf"
            )
        if np.any((upper < rows.y) & (upper > -NO_LIMIT)):
            raise Refusal("censored_to is under its row's value, and must be the upper end")
    if LOW in rows.given and np.any(rows.given[LOW] > rows.given.get(HIGH, np.inf)):
        raise Refusal("truncated has a row whose lower end is over its upper end")


def normal_scores(laws: RowLaws, rows: Split) -> Scores:
    """Return each row's normal score or interval of them: infinite or NaN if it is impossible.

    A count stands for the whole interval of scores that would give it. A censored count may equal
    its limits.
    """
    y = rows.y
    discrete = laws.family.discrete
    censored = not rows.given.keys().isdisjoint((CENSORED, CENSORED_TO))
    if not (discrete or censored):
        return Scores(laws.score(y), None)
    side = rows.given.get(CENSORED, 0)
    upper = np.maximum(rows.given.get(CENSORED_TO, y), y)
    if discrete:
        low, high = laws.score(np.ceil(y) - 1), laws.score(np.floor(upper))
    else:
        low = laws.score(y)
        high = np.where(upper > y, laws.score(upper), low) if CENSORED_TO in rows.given else low
    if censored:
        low = np.where(side < 0, -np.inf, low)
        high = np.where((side > 0) | (upper >= NO_LIMIT), np.inf, high)
    if discrete:  # no law reaches a fraction
        is_possible = possible(laws, rows)
        low, high = (np.where(is_possible, end, np.inf) for end in (low, high))
    return Scores(low, high)


def however_far(scores: Scores, log_densities: Callable[[], Array]) -> Scores:
    """Return the scores with no NaN, and infinite only for a row that the law cannot give.

    Where a tail's mass underflows, the score's size is taken as the root of -2 log density.
    """
    low = np.where(np.isnan(scores.low), np.inf, scores.low)
    high = low if scores.high is None else np.where(np.isnan(scores.high), np.inf, scores.high)
    low, high = np.broadcast_arrays(low, high)
    underflowed = (low == high) & np.isinf(low)
    if underflowed.any():
        logs = nan_to_num(log_densities(), nan=-np.inf, neginf=-np.inf)
        far = np.sign(low) * np.maximum(np.sqrt(2 * np.abs(logs)), FURTHEST)
        low, high = np.where(underflowed, far, low), np.where(underflowed, far, high)
    return Scores(low, None if scores.high is None else high)


def row_scores(laws: RowLaws, rows: Split) -> Scores:
    """Return the rows' normal scores, with no NaN, under the laws of the nonzero responses."""

    def log_densities() -> Array:
        logs = laws.family.log_density(rows.y, laws.values, rows.trials)
        return np.where(possible(laws, rows), logs, -np.inf)

    return however_far(normal_scores(laws.nonzero, rows), log_densities)


def shares_by_bin(scores: Scores, edges: Array) -> Array:
    """Return the share of each row that lies between each two edges, as (bins, groups, rows)."""
    edges = edges[:, None, None]
    below = 1.0 * (scores.low <= edges)
    if scores.high is not None:
        low, high = cut_off(scores.low), cut_off(scores.high)
        side = np.where(low > 0, -1.0, 1.0)  # the tail whose masses keep their digits
        at_edges = np.where(low > 0, ndtr(-edges), ndtr(edges))
        at_low, at_high = ndtr(side * low), ndtr(side * high)
        with np.errstate(all="ignore"):
            inside = np.clip((at_edges - at_low) / (at_high - at_low), 0, 1)
        below = np.where(high - low > SHORTEST_INTERVAL, inside, below)
    return np.diff(below, axis=0)


def about_zero(laws: RowLaws, rows: Split) -> tuple[RowLaws, Split]:
    """Return laws and rows less any location, lest a small step in it be lost in rounding."""
    if laws.family.moves != "loc":
        return laws, rows
    location, *others = laws.coordinates
    rows = less_location(rows, location)
    centred = [np.zeros(np.shape(location)), *others]
    low, high = rows.given.get(LOW), rows.given.get(HIGH)
    return replace(laws, coordinates=centred, low=low, high=high), rows


def less_location(rows: Split, location: Array) -> Split:
    """Return the rows with a location subtracted from their responses and from their limits."""
    limits = rows.given.keys() & {LOW, HIGH, CENSORED_TO}
    given = rows.given | {name: rows.given[name] - location for name in limits}
    return rows._replace(y=rows.y - location, given=given)


def widening_by_effects(model: Regression, theta: Array, rows: Split, known: bool) -> Array:
    """Return the factor by which doubt about its levels' effects widens each new row's score.

    The variance of a level that is new to the fit always counts. The doubt about the effects of
    the levels that the fit has seen counts only if ``known`` is true.
    """
    variance = sum(
        members.variance(known * effects.variances, effects.covariance)
        for members, effects in zip(rows.members, model.effects, strict=True)
    )
    first, *others = model.etas(theta[None], rows)
    below, central, above = (
        model.laws_at([first + side * np.sqrt(np.abs(variance)), *others], rows).nonzero
        for side in (-1, 0, 1)
    )
    median = central.quantile(np.zeros(1))
    return np.hypot(1, (cut_off(below.score(median)) - cut_off(above.score(median))) / 2).ravel()


def cut_off(scores: Array) -> Array:
    """Return the scores clipped to plus or minus ``FURTHEST``. NaN becomes ``FURTHEST``."""
    return np.fmax(np.fmin(scores, FURTHEST), -FURTHEST)
