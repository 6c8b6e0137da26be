"""The default bandwidth, widened where a first fit shows that the rule sees only a spike.

The fitted law holds no outliers, so its own efficiency can be asked for. The first fit always
allows for contamination, and no bandwidth reaches past the bulk, so far outliers have no say.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mmd_scale.data.bandwidth import bulk_distances
from mmd_scale.data.rows import Rows
from mmd_scale.data.summary_rule import Outcome, SummaryRule
from mmd_scale.engine.batch.solving import NEARLY, SPIKE
from mmd_scale.engine.estimation.search import search
from mmd_scale.engine.problem import Problem
from mmd_scale.kernels import GAUSSIAN
from mmd_scale.kernels.rescaled import Rescaled
from mmd_scale.models.base import Model
from mmd_scale.models.discrete import Discrete
from mmd_scale.models.quadrature import QuantileModel
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.objectives.contamination import Contaminated
from mmd_scale.regression import Regression
from mmd_scale.types import Array

_PILOT_ROWS, _PILOT_ITERATIONS = 1024, 50  # which place the law well within a rung of the ladder
_PILOT_TOLERANCE = 1e-6
_ROUNDS = 3
_RUNGS = 9  # the widest ones, under which efficiency only falls
_TOLERABLE = 3.0  # times the best variance, for a kernel that reaches the tail of a spike

#: From a fitted theta, the standardised sample and a ladder of factors, to one of them.
Advice = Callable[[Array, Array, Array], float]
M = TypeVar("M", bound=Model)


def select_bandwidth(model: M, sample: Array, rebuild: Callable[[float], M]) -> M:
    """The model at a power of two times its bandwidth. ``rebuild`` gives it at any other."""
    if adviser(model) is None:
        return model
    least, sample = float(model.bandwidth[0]), sample[:_PILOT_ROWS]
    distances = bulk_distances(sample[:, 0], least)
    rungs = least * 2.0 ** np.arange(np.log2(max(distances[-1] / least, 1)) + 1e-9)
    # Under a kernel that sees only a spike, even the first fit would take the rest for outliers.
    middle, high, highest = np.quantile(distances, [0.5, 0.9, 0.99])
    reach = highest if high > SPIKE * middle else high
    if first := max(np.searchsorted(rungs, reach / 4) - 1, 0):
        model = rebuild(rungs[first])
    # A dear law is worth a first fit only where the rule may have missed its tails.
    if model.is_expensive and not first:
        return model
    for _ in range(_ROUNDS):
        rows = Rows.of(sample, subsample=sample)
        pilot = Problem(
            model=model,
            data=rows,
            rows=rows,
            contamination=Contaminated(),
            rule=SummaryRule(None, None),
        )
        pilot, minima = search(pilot.on(Outcome(None, None)), _PILOT_ITERATIONS, _PILOT_TOLERANCE)
        theta, current = pilot.contamination.own(minima.thetas[0]), float(model.bandwidth[0])
        advise = adviser(pilot.model)
        assert advise
        factor = advise(theta, pilot.rows.subsample, rungs / current)
        hints = (model.space.to_user(theta[None]),)
        model = (model if factor == 1 else rebuild(current * factor)).changed(hints=hints)
        if 0.25 <= factor <= 4:  # the first fit was then good enough to be believed
            break
    return model


@functools.singledispatch
def adviser(model: Model) -> Advice | None:
    """None where the rule needs no correction."""
    return None


@adviser.register(QuantileModel)
@adviser.register(Discrete)
def _(model: QuantileModel | Discrete) -> Advice | None:
    return None if model.space.integer.any() else functools.partial(_by_variance, model)


@adviser.register(Regression)
def _(model: Regression) -> Advice | None:
    if model.family.deviation(np.full(1, 0.5), 1.0) is None:
        return None

    def nearest(theta: Array, sample: Array, ladder: Array) -> float:
        """As for normal errors, the bandwidth is about the law's standard deviation."""
        wanted = model.typical_deviation(theta, sample) / model.bandwidth[0]
        return float(ladder[max(np.searchsorted(ladder, wanted) - 1, 0)])

    return nearest


def _by_variance(
    model: QuantileModel | Discrete, theta: Array, sample: Array, ladder: Array
) -> float:
    """The least factor under which the parameters' variances are nearly the best."""
    law = model.quadrature_points(theta, sample)
    assert law
    low, centre, high = _quantiles(law.x[:, 0], law.weights, [0.002, 0.5, 0.998])
    # Few rows lie in a spike's tail. Under a narrow kernel each stands alone, as an outlier
    # does, and neither the first fit nor the asymptotic variance shows that.
    middle, far = _quantiles(np.abs(law.x[:, 0] - centre), law.weights, [0.5, 0.9])
    tail = np.quantile(bulk_distances(sample[:, 0], ladder[0]), 0.99) * (far > SPIKE * middle)
    ladder = ladder[: max(np.searchsorted(ladder, max(high - low, 2 * tail) / 2), 1)][-_RUNGS:]
    if len(ladder) == 1:
        return float(ladder[0])
    variances = np.array([_variances(model, theta, factor) for factor in ladder])
    losses = (variances / variances.min(axis=0)).mean(axis=1)
    least = ladder[(losses <= NEARLY * losses.min()).argmax()]
    return float(
        ladder[(ladder < 0.6 * tail) & (losses < _TOLERABLE * losses.min())].max(initial=least)
    )


def _quantiles(x: Array, weights: Array, levels: list[float]) -> Array:
    return np.quantile(x, levels, weights=weights, method="inverted_cdf")


def _variances(model: Model, theta: Array, factor: float) -> Array:
    """Of the estimates from one row of the fitted law. Every kernel is judged as the Gaussian."""
    model = model.with_kernel(Rescaled(GAUSSIAN, factor))
    model = model.changed(units=replace(model.units, n=_PILOT_ROWS)).tuned(theta[None], 0)
    criterion, smooth = criterion_for(model), ~model.space.integer
    law, gram = model.quadrature_points(theta, np.empty(0)), criterion.gram(theta[None])
    assert law and gram is not None
    slopes = criterion.rows(theta, law.x, True)[1, :, 1:][:, smooth]
    metric = gram[0, 1:, 1:][np.ix_(smooth, smooth)]
    # The ridge stands for a direction that no bandwidth determines.
    ridge = 1e-7 * np.diag(np.abs(np.diag(metric))) + 1e-150 * np.eye(len(metric))
    influence = np.linalg.solve(metric + ridge, (slopes - law.weights @ slopes).T)
    return np.clip(np.nan_to_num(influence**2 @ law.weights, nan=1e100), 1e-100, 1e100)
