"""Where a tail of scores ends, and rows that stand apart begin.

Let S(z) be the share of the rows beyond a score z. A law with a variance has a tail that falls at
least as fast as 1/z^2. Before a cluster of bad rows S stays level instead, over a *stretch* of z,
and the density of log z has a *valley*. Rows beyond a valley in such a stretch stand apart. Every
array has a first axis of groups, and the constants were chosen with the benchmark ``real_data``.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtr, ndtri, rel_entr, stdtrit

from mmd_scale.arrays import TINY, histogram
from mmd_scale.families.family import Family
from mmd_scale.regression.observations import Scores, shares_by_bin
from mmd_scale.types import Array

#: No row stands apart within this score.
NEAREST = 2.0
# The histogram of log z: the width of a bin, and the edges from z = 0.5 to 1e5.
_BIN = 0.1
_EDGES = np.log(NEAREST) + _BIN * np.arange(-14, 110)
_SMOOTHING = 0.15  # the deviation of the kernel that makes the histogram a density, in log z
# The lengths that are tried, in bins. That of 16 is the least over which a lone row is a surprise.
_STRETCHES = np.array([3, 4, 5, 6, 8, 10, 12, 16, 19, 24])
# A row survives a stretch if it lies beyond its end. The share that does is rounded to this many
# steps, so that the test of a stretch can be looked up in a table.
_SHARES = 1000
_SURPRISE = 3.0  # the binomial log likelihood ratio from which too many rows survive a stretch
_EMPTY = 0.1  # a valley under this share of its lower peak counts, however few rows the peaks have
# Only such a valley may cut off over this share of the rows. So many are more often a second
# population or a bend than a fault, and they leave no doubt about a valley's depth.
_MANY_APART = 0.12
# The edges of the bins in which the bulk's scores are compared with a normal law. They hold 99% of
# it.
_BULK_EDGES = np.linspace(-2.6, 2.6, 14)
# The Kullback-Leibler divergence from a normal law that a bulk may have beyond chance. It is half
# of what Lomax rows show under a gamma law.
_SLIGHT_DIVERGENCE = 0.004
# Skew is by far the commonest departure from a symmetric law, and a few dozen rows hardly show it.
# So its square counts twice. Chance then fails a few more bulks, which need a valley instead.
_SKEW_WEIGHT = 2**0.5
_MATCHED_TAIL = 0.005  # the tail probability at which a t quantile is compared with a normal one


class ValleyRule(NamedTuple):
    """A rule by which the rows beyond some score stand apart. All its conditions must hold."""

    #: The rule applies only if the p-value of ``bulk_likeness`` is at least this.
    least_likeness: float
    #: Around that score, the tail falls clearly more slowly than z to the minus this power.
    power: float
    #: The score is at least this.
    nearest: float
    #: The density there is under this share of the lower of the peaks on its two sides,
    share: float
    #: and more than this many standard errors under that peak.
    depth: float
    #: At most this share of all the rows lies in the valley.
    most_rows: float = 1.0


#: The rule of a valley in a level tail, unless the bulk is far from the model's shape.
VALLEY = ValleyRule(least_likeness=1e-6, power=2.0, nearest=NEAREST, share=0.5, depth=1.5)
#: The rule of a valley in a steeper tail, which is all that a single bad row among a few can show.
STEEP_VALLEY = ValleyRule(least_likeness=0.002, power=4.0, nearest=NEAREST, share=0.5, depth=1.5)
#: The rules for the scores of the responses, of which any one suffices.
RESPONSES = (
    # A bulk of another shape than the model's may have any tail, so the valley must lie far out.
    ValleyRule(least_likeness=0.0, power=2.0, nearest=4.0, share=0.5, depth=1.5),
    VALLEY,
    # Where it has the model's shape, a tail that stays level is contamination even without a
    # valley.
    ValleyRule(least_likeness=0.02, power=2.0, nearest=NEAREST, share=np.inf, depth=-np.inf),
    STEEP_VALLEY,
)
# Far out in a gamma law or one of counts, a score grows only as the root of the response. So an
# empty valley of a factor of 3 in the scores, which is 9 in the responses, parts even a single row.
_EMPTY_VALLEY = ValleyRule(least_likeness=0.0, power=3.0, nearest=4.0, share=0.01, depth=1.5)
#: The model says nothing of the covariates' shape. Beside a bulk with a long tail, as a skewed
#: covariate has, only a gap of about a factor of 4 counts.
_WIDE_GAP = ValleyRule(least_likeness=0.0, power=2.0, nearest=4.0, share=1e-5, depth=0.0)
#: The rules for all the covariates together. A cloud beside a compact bulk needs only a valley.
COVARIATES = (
    _WIDE_GAP,
    ValleyRule(least_likeness=1.0, power=3.0, nearest=2.5, share=0.8, depth=0.5, most_rows=0.06),
)
#: Those for one column alone. Each column has a chance of a false valley, so it must be deeper.
COLUMN = (
    _WIDE_GAP,
    ValleyRule(least_likeness=1.0, power=3.0, nearest=3.0, share=0.2, depth=1.5, most_rows=0.01),
)
#: Real effects are often skewed, and too few to show it, so they always need a real valley.
LEVELS = (ValleyRule(least_likeness=0.0, power=3.0, nearest=3.0, share=0.5, depth=1.5),)


class Points(NamedTuple):
    """Scores of shape (groups, points), and how many rows each stands for.

    The ``spread_masses`` leave out a heap of ties, which says nothing of how far good rows spread.
    """

    scores: Array
    masses: Array
    spread_masses: Array

    def mirrored(self) -> Points:
        """Return the points with their signs changed, so that the lower tail is the upper."""
        return self._replace(scores=-self.scores)


def widening(freedom: Array | float) -> Array:
    """Return a far quantile of the t law with this ``freedom``, over the normal law's."""
    return stdtrit(np.maximum(freedom, 2), _MATCHED_TAIL) / ndtri(_MATCHED_TAIL)


def bulk_likeness(scores: Scores, masses: Array, symmetric: bool = False) -> Array:
    """Return p-values for a normal bulk against one that suggests a long tail: (sides, groups).

    A bulk suggests one if it is wider or more peaked than a normal law, or is skewed towards that
    side. The lower side comes first. ``symmetric`` says that the model's laws allow for no skew.
    """
    counts = np.vecdot(shares_by_bin(scores, _BULK_EDGES), masses).T
    total = np.maximum(counts.sum(axis=1), 1)
    width, skew, peak = (counts @ _shape_contrasts()).T / np.sqrt(total)
    if symmetric:
        skew = _SKEW_WEIGHT * skew
    departures = np.array([[width, -skew, peak], [width, skew, peak]])
    squares = np.maximum(departures, 0) ** 2
    statistic = np.maximum(squares.sum(axis=1) - 2 * _SLIGHT_DIVERGENCE * total, 0)
    return chdtrc(1.5, statistic)  # by chance, half of the three departures are positive


@functools.cache
def _shape_contrasts() -> Array:
    """Return each bin's weights for the bulk's width, skew and peak, as (bins, 3).

    Over a normal bulk they are orthonormal, and blind to a shift. The skew's is a sine, which sees
    the sharp edge of a skewed law far better than a cubic does.
    """
    masses = np.diff(ndtr(_BULK_EDGES))
    roots = np.sqrt(masses / masses.sum())[:, None]
    z = (_BULK_EDGES[1:] + _BULK_EDGES[:-1]) / 2
    functions = np.column_stack([np.ones(len(z)), z, z**2, np.sin(2 * z), z**4])
    contrasts = (np.linalg.qr(functions * roots)[0] / roots)[:, 2:]
    return contrasts * np.sign(contrasts[-1])


def response_rules(family: Family) -> tuple[ValleyRule, ...]:
    """Return the rules for a family's responses. A normal law's scores grow as they do."""
    return RESPONSES if family.name == "normal" else (*RESPONSES, _EMPTY_VALLEY)


def reaches(points: Points, rules: Sequence[ValleyRule], likeness: Array) -> Array:
    """Return the ``reach`` of the responses under the fit and over it, as (sides, groups)."""
    both_sides = Points(*map(np.vstack, zip(points.mirrored(), points, strict=True)))
    return reach(both_sides, rules, likeness.ravel()).reshape(likeness.shape)


def reach(
    points: Points, rules: Sequence[ValleyRule], likeness: Array, nearest: float = 0
) -> Array:
    """Return the score beyond which rows stand apart, or infinity if the upper tail is attached.

    Any of the ``rules`` may show that, given each group's ``likeness``. The rows within ``nearest``
    are attached.
    """
    logs = np.log(np.clip(points.scores, TINY, np.exp(_EDGES[-2])))
    bins = np.maximum((logs - _EDGES[0]) / _BIN + 1, 0).astype(int)
    size = bins.max(initial=0) + 1
    # Bin 0 gathers the scores under the first edge, and is dropped.
    counts = histogram(bins, points.masses, size)[:, 1:]
    totals = points.masses.sum(axis=1, keepdims=True)
    spread_counts = histogram(bins, points.spread_masses, size)[:, 1:]
    first = int(np.searchsorted(_EDGES, np.log(max(nearest, NEAREST)) - 1e-9))
    limits = np.full(len(counts), np.inf)
    groups = np.arange(len(counts))
    # Far rows level the whole tail before them, so it is looked at again without them.
    while len(groups) and counts.shape[1] > first + _STRETCHES[0]:
        valleys = _deepest_valley(
            counts, spread_counts, totals[groups], rules, likeness[groups], first
        )
        has_a_valley = valleys > 0
        groups, valleys = groups[has_a_valley], valleys[has_a_valley]
        limits[groups] = np.exp(_EDGES[valleys])
        inside = np.arange(valleys.max(initial=0)) < valleys[:, None]
        counts = counts[has_a_valley, : inside.shape[1]] * inside
        spread_counts = spread_counts[has_a_valley, : inside.shape[1]] * inside
    return limits


def _deepest_valley(
    counts: Array,
    spread_counts: Array,
    totals: Array,
    rules: Sequence[ValleyRule],
    likeness: Array,
    first: int,
) -> Array:
    """Return the place in ``_EDGES`` of each group's deepest valley with enough evidence.

    It is 0 for a group that has none. ``counts`` and ``spread_counts`` are the histograms of the
    points' two kinds of mass, and ``totals`` has each group's number of rows. No valley lies before
    the place ``first``.
    """
    smoother, broad_smoother = (
        _smoother(k * _SMOOTHING)[: counts.shape[1], : counts.shape[1]] for k in (1, 2)
    )
    density = counts @ smoother
    inner_peak = np.maximum.accumulate(np.maximum(spread_counts @ smoother, 1.0), axis=1)
    outer_peak = np.maximum.accumulate(density[:, ::-1], axis=1)[:, ::-1] + TINY
    lower_peak = np.minimum(inner_peak, outer_peak)
    # The variance of a smoothed count is its mean over the root of 2.
    depth = (lower_peak - density) / np.sqrt((lower_peak + density) / np.sqrt(2))
    is_empty = density < _EMPTY * lower_peak
    depth[is_empty] = np.inf
    beyond = counts[:, ::-1].cumsum(axis=1)[:, ::-1]
    cuts_off_too_many = (beyond > _MANY_APART * totals) & ~is_empty
    rules = [rule for rule in rules if (likeness >= rule.least_likeness).any()]
    too_level = _level_stretches(counts, {rule.power for rule in rules}, first)
    apart = np.zeros(counts.shape, bool)
    for rule in rules:
        valley = (density < rule.share * lower_peak) & (depth > rule.depth)
        valley &= density <= rule.most_rows * totals
        if np.isfinite(rule.share):  # the rule asks for a valley at all
            valley &= ~cuts_off_too_many
        far = _EDGES[: counts.shape[1]] >= np.log(rule.nearest)
        apart |= (likeness[:, None] >= rule.least_likeness) & too_level[rule.power] & valley & far
    # In an empty valley the density is flat, so a broader smoothing finds its middle.
    lowest = np.where(apart, (density + counts @ broad_smoother / 2) / outer_peak, np.inf).argmin(
        axis=1
    )
    return np.where(apart.any(axis=1), lowest, 0)


@functools.cache
def _smoother(width: float) -> Array:
    """Return the weight of each bin in the density at each edge. A row on an edge adds 1."""
    gaps = _EDGES[:, None] + _BIN / 2 - _EDGES
    return np.exp(-((gaps / width) ** 2) / 2)


def _level_stretches(counts: Array, powers: set[float], first: int) -> dict[float, Array]:
    """Return for each power a mask (groups, edges) of the stretches in which the tail is too level.

    Clearly more rows survive such a stretch than a tail of z to the minus that power allows. None
    starts before the edge ``first``.
    """
    size = counts.shape[1]
    # Within this function the edges come first, so that each slice of them is contiguous.
    beyond = np.zeros((size + _STRETCHES[-1], len(counts)))
    beyond[:size] = counts.T[::-1].cumsum(axis=0)[::-1]
    starts = np.arange(first, size, dtype=np.uint8)  # a byte holds any end, and is quickest
    ends = starts + _STRETCHES[:, None].astype(np.uint8)
    entering = beyond[starts]
    shares = beyond[ends]
    shares *= _SHARES / (entering + 1e-100)
    # These index the flattened table, by the stretch's length and the rounded share.
    shares += 0.5 + (_SHARES + 1) * np.arange(len(_STRETCHES))[:, None, None]
    places = shares.astype(int)
    masks = {}
    for power in powers:
        too_level = entering > _least_entering(power).take(places, mode="clip")
        furthest_ends = np.maximum.accumulate((too_level * ends[..., None]).max(axis=0), axis=0)
        masks[power] = np.zeros(counts.shape, bool)
        masks[power][:, first:] = starts <= furthest_ends.T
    return masks


@functools.cache
def _least_entering(power: float) -> Array:
    """Return how many rows must enter a stretch for the share that survives it to be a surprise.

    There is a row for each of the ``_STRETCHES``, and a column for each step of the share.
    """
    allowed = np.exp(-power * _BIN * _STRETCHES)[:, None]
    shares = np.linspace(0, 1, _SHARES + 1)
    divergence = rel_entr(shares, allowed) + rel_entr(1 - shares, 1 - allowed)
    return np.where(shares > allowed, _SURPRISE / (divergence + TINY), np.inf)
