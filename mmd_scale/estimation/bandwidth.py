"""The default bandwidth, widened where a first fit shows that the rule sees only a spike.

The bandwidths on offer form a ladder: rung k is 2^k times the rule's. The fitted law holds no
outliers, so its own efficiency can be asked for. The first fit always allows for contamination,
and no rung reaches past the bulk, so far outliers have no say.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from mmd_scale.arrays import TINY_ROOT, diagonal, pick, sorted_quantiles, thinning
from mmd_scale.data.bandwidth import bulk_distances
from mmd_scale.data.rows import Block, Rows
from mmd_scale.data.summary_rule import Outcome, SummaryRule
from mmd_scale.estimation.search import search
from mmd_scale.families.laws.discrete import Discrete
from mmd_scale.kernels import GAUSSIAN
from mmd_scale.kernels.rescaled import Rescaled
from mmd_scale.models.base import LossModel
from mmd_scale.models.parameters import Values
from mmd_scale.models.quadrature import QuantileModel
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.objectives.contamination import Contaminated
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.on_response.model import ResponseRegression
from mmd_scale.regression.on_response.terms import in_bandwidths
from mmd_scale.types import Array

# The first fit need only place the law well within a rung, which is a factor of 2.
_PILOT_ROWS = 1024  # which give a spread to about 3%
_ROWS_TO_A_PARAMETER = 20  # a model with many parameters takes this many rows for each
_PILOT_ITERATIONS = 50  # of a descent, a quarter of those that the fit itself may take
_PILOT_TOLERANCE = 1e-6  # of the loss, which leaves theta off by about its root
# A first fit is repeated if it advises a move of over _BELIEVED rungs, up to _ROUNDS fits in all.
_BELIEVED, _ROUNDS = 2, 3
_HINTS = 3  # minima of the first fit that become starts: the best, and two rivals
_RUNGS = 9  # this many of the widest rungs are compared, since efficiency only falls under them
_NEARLY = 1.3  # times the best variance is as good. Normal data gets about that from the rule.
_TOLERABLE = 3.0  # times the best variance, for a kernel that reaches the tail of a spike
_TOWARDS_THE_TAIL = 0.6  # such a kernel's width is under this share of the tail's length
# The 90% quantile of the distances from the centre, over their median. A normal law has 2.4.
_SPIKE = 30
# Distances are a clump if their 95% quantile is under this multiple of their 90% quantile, which is
# 1.19 for a normal law and more for a longer tail. It is far from this many times their median.
_TIGHT, _FAR = 1.1, 8.0
_HUGE = 1e100  # stands for an infinite variance, and leaves the ratios of variances finite

M = TypeVar("M", bound=LossModel)


class Ladder(NamedTuple):
    """The bandwidths that are open to each group, as rungs.

    ``rung`` is the present one, and ``top`` the highest that stays within the bulk. ``tail`` is the
    99% quantile of the bulk's distances from its median, in units of rung 0's bandwidth.
    """

    rung: Array
    top: Array
    tail: Array

    def under(self, width: Array) -> Array:
        """Return the highest rung that is narrower than a width, given in present bandwidths."""
        with np.errstate(all="ignore"):
            rungs = np.nan_to_num(np.ceil(np.log2(width)) - 1) + self.rung
        return np.clip(rungs, 0, self.top)


#: From each group's fitted theta, its standardised sample and its ladder, to a rung.
Advice = Callable[[Array, Array, Ladder], Array]


def select_bandwidth(model: M, rows: Rows) -> M:
    """Return the model on the rung that suits its rows, with the first fit's values as hints."""
    if adviser(model) is None:
        return model
    rule_bandwidth = model.bandwidth[..., :1]
    distances, count = bulk_distances(rows.samples[:, :_PILOT_ROWS, 0], rule_bandwidth[..., 0])
    count = _count_before_a_clump(distances, count)
    median, high, tail, end = sorted_quantiles(
        distances / rule_bandwidth, [0.5, 0.9, 0.99, 1], 0, count
    )
    ladder = Ladder(0 * tail, np.floor(np.log2(np.maximum(end, 1)) + 1e-9), tail)
    # Under a kernel that sees only a spike, even the first fit would take the rest for outliers.
    rungs = ladder.under(np.where(high > _SPIKE * median, tail, high) / 4)
    # An expensive law is worth a first fit only where the rule may have missed its tails.
    if model.is_expensive and not rungs.any():
        return model
    groups = np.arange(len(rungs))
    rows = _pilot_rows(rows, model)
    hints: list[Values] = [{} for _ in range(_HINTS)]
    for _ in range(_ROUNDS):
        widened = _on_rung(model, rungs, hints).take(groups)
        problem, thetas = _first_fit(widened, rows.take(groups))
        for hint, theta in zip(hints, thetas, strict=True):
            for name, value in widened.space.to_user(theta).items():
                hint.setdefault(name, value.copy())[groups] = value
        advise = adviser(problem.loss_model)
        before = rungs[groups]
        assert advise
        rungs[groups] = advise(
            thetas[0], problem.sample, Ladder(before, ladder.top[groups], tail[groups])
        )
        groups = groups[np.abs(rungs[groups] - before) > _BELIEVED]
        if not len(groups):
            break
    return _on_rung(model, rungs, hints)


def _count_before_a_clump(distances: Array, count: Array) -> Array:
    """Return how many of the first ``count`` sorted distances lie well short of a far clump.

    Many codes in a long tail leave no void before them, and would pass for that tail. Without such
    a clump, the result is ``count``.
    """
    median, high, higher = sorted_quantiles(distances, [0.5, 0.9, 0.95], 0, count)
    is_clump = (higher < _TIGHT * high) & (high > _FAR * median) & (median > 0)
    return np.where(is_clump, (_FAR * distances < high[:, None]).sum(axis=1), count)


def _on_rung(model: M, rungs: Array, hints: list[Values]) -> M:
    """Return the model with each group's bandwidth times 2^rung, and with any hints."""
    model = model.widened(2.0 ** (rungs if model.stacked else rungs[0]))
    return model.changed(hints=tuple(map(dict, hints))) if hints[0] else model


def _pilot_rows(rows: Rows, model: LossModel) -> Rows:
    """Return the rows of the first fit. A design of many levels keeps them packed."""
    count = max(_PILOT_ROWS, _ROWS_TO_A_PARAMETER * model.space.size)
    if rows.cleaner.packing and rows.pilot:
        some = rows.pilot.cut(thinning(len(rows.pilot.x), count))
        return replace(rows.holding(some), pilot=some, copied=True)
    return Rows.of_block(Block(rows.subsample[..., :count, :]))


def _first_fit(model: LossModel, rows: Rows) -> tuple[Problem, Array]:
    """Return the problem of a rough fit that allows for outliers, and its best minima.

    They are the model's part of theta, of shape (minima, groups, p). NaN fills empty places.
    """
    contamination = Contaminated()
    rule = SummaryRule(None, None)
    problem = Problem(model=model, data=rows, rows=rows, contamination=contamination, rule=rule)
    problem, minima = search(
        problem.standardised_on(Outcome(None, None)), _PILOT_ITERATIONS, _PILOT_TOLERANCE
    )
    thetas = np.full((_HINTS, len(minima.values), model.space.size), np.nan)
    groups, places = np.nonzero(np.isfinite(minima.values[:, :_HINTS]))
    thetas[places, groups] = contamination.without_share(minima.thetas[groups, places])
    return problem, thetas


@functools.singledispatch
def adviser(model: LossModel) -> Advice | None:
    """Return what chooses a rung for a model, or None where the rule needs no correction."""
    return None


@adviser.register(QuantileModel)
@adviser.register(Discrete)
def _(model: QuantileModel | Discrete) -> Advice | None:
    return None if model.space.integer.any() else functools.partial(_by_variance, model)


@adviser.register(ResponseRegression)
def _(model: ResponseRegression) -> Advice | None:
    if in_bandwidths(model.family) or model.family.discrete:  # for which the rule is enough
        return None

    def nearest(theta: Array, sample: Array, ladder: Ladder) -> Array:
        """As for normal errors, the bandwidth is about the law's standard deviation."""
        return ladder.under(model.typical_deviation(theta[0], sample[0]) / model.bandwidth)

    return nearest


def _by_variance(
    model: QuantileModel | Discrete, theta: Array, sample: Array, ladder: Ladder
) -> Array:
    """Return the lowest rung on which the parameters' variances are nearly the best.

    If the law is a spike with a long tail, a higher rung that reaches towards the tail is taken
    instead, as long as its variances are under ``_TOLERABLE`` times the best.
    """
    law = model.quadrature_points(theta, sample)
    assert law
    low, centre, high = _quantiles(law.x[..., 0], law.weights, [0.002, 0.5, 0.998])
    # Few rows lie in a spike's tail. Under a narrow kernel each stands alone, as an outlier
    # does, and neither the first fit nor the asymptotic variance shows that.
    middle, far = _quantiles(np.abs(law.x[..., 0] - centre[:, None]), law.weights, [0.5, 0.9])
    tail = ladder.tail * (far > _SPIKE * middle) / 2**ladder.rung
    widest = ladder.under(np.maximum(high - low, 2 * tail) / 2)
    rungs = widest[:, None] + np.arange(1 - _RUNGS, 1)
    factors = 2 ** (rungs - ladder.rung[:, None])
    tried = (rungs >= 0) & (widest[:, None] > 0)
    variances = np.full((*rungs.shape, theta.shape[1]), 10 * _HUGE)
    for factor in np.unique(factors[tried]):
        groups, places = np.nonzero(tried & (factors == factor))
        variances[groups, places] = _variances(model.take(groups), theta[groups], factor)
    relative_variances = (variances / variances.min(axis=1, keepdims=True)).mean(axis=2)
    relative_variances /= relative_variances.min(axis=1, keepdims=True)
    lowest = np.where(tried & (relative_variances <= _NEARLY), rungs, widest[:, None]).min(axis=1)
    reaching = (
        tried & (factors < _TOWARDS_THE_TAIL * tail[:, None]) & (relative_variances < _TOLERABLE)
    )
    return np.where(reaching, rungs, lowest[:, None]).max(axis=1).clip(lowest)


def _quantiles(x: Array, weights: Array, levels: list[float]) -> Array:
    """Return quantiles of each group's weighted points, with the levels on a first axis."""
    order = np.argsort(x, axis=1)
    totals = pick(weights, order).cumsum(axis=1)
    places = (totals >= np.multiply.outer(levels, totals[:, -1:])).argmax(axis=2)
    return pick(pick(x, order), places.T).T


def _variances(model: LossModel, theta: Array, factor: float) -> Array:
    """Return each estimate's variance from one row of the fitted law, of shape (groups, p).

    The kernel is ``factor`` times as wide as the model's.

    Every kernel is judged as the Gaussian.
    """
    model = model.with_kernel(Rescaled(GAUSSIAN, factor))
    model = model.changed(units=replace(model.units, n=_PILOT_ROWS)).tuned(theta[:, None], 0)
    criterion = criterion_for(model)
    law = model.quadrature_points(theta, np.empty(0))
    gram = criterion.gram(theta)
    assert law and gram is not None
    slopes = criterion.rows_by_group(theta, law.x, gradient=True)[1, ..., 1:]
    weights = law.weights[:, None]
    metric = np.nan_to_num(gram[:, 1:, 1:])
    # The ridge stands for a direction that no bandwidth determines.
    ridge = (1e-7 * np.abs(diagonal(metric)) + TINY_ROOT)[..., None] * np.eye(theta.shape[1])
    influence = np.linalg.solve(metric + ridge, (slopes - weights @ slopes).mT)
    return np.clip(np.nan_to_num(np.vecdot(influence**2, weights), nan=_HUGE), 1 / _HUGE, _HUGE)
