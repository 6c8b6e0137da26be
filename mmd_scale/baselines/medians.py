"""The median as an estimator of a model's parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from scipy import stats

from mmd_scale.baselines.search import Rule, minimise_cost
from mmd_scale.data.rows import Block, Rows
from mmd_scale.families.laws.discrete import Discrete
from mmd_scale.families.laws.simple import Dirac
from mmd_scale.models.base import Law, Model
from mmd_scale.models.gaussian import GaussianModel, NormalMixture
from mmd_scale.models.parameters import Values
from mmd_scale.models.quadrature import QuantileModel
from mmd_scale.runtime import execution
from mmd_scale.types import Array

# The share of the rows that is gathered on each side of a quantile. It is five standard errors of
# a median's level in a subsample of 4,096.
_MARGIN = 0.04
_MOST_STEPS = 500  # of Weiszfeld's iteration, a limit on the time where it converges slowly
# The iteration ends at a step shorter than this many median distances of the rows from their
# centre, which is far below a standard error.
_TOLERANCE = 1e-8
# A row counts as at least this many median distances from the centre, so its weight is finite.
_LEAST_DISTANCE = 1e-6


def quantile(
    rows: Rows, level: float, measure: Callable[[Array], Array] = lambda x: x[:, 0]
) -> float:
    """Return the quantile of ``measure`` over the rows, as NumPy defines it.

    ``measure`` gives one number for each row of a matrix, by default its first column.
    Of lazy rows, only those near the quantile are gathered, unless the subsample misplaces it.
    """
    rank_among_all = level * (rows.count - 1)
    windows = [(-np.inf, np.inf)]
    if rows.lazy:
        levels = np.clip([level - _MARGIN, level + _MARGIN], 0, 1)
        windows.insert(0, tuple(np.quantile(measure(rows.subsample), levels)))
    for low, high in windows:
        by_block = rows.reduce(
            functools.partial(_values_between, measure, low, high),
            "quantile",
            execution.concatenated,
        )
        rank_in_window = rank_among_all - sum(below for below, _ in by_block)
        in_window = np.concatenate([values for _, values in by_block])
        if 0 <= rank_in_window <= len(in_window) - 1:
            break
    level_in_window = rank_in_window / max(len(in_window) - 1, 1)
    return float(np.quantile(in_window, level_in_window, overwrite_input=True))


def _values_between(
    measure: Callable[[Array], Array], low: float, high: float, block: Block
) -> list[tuple[int, Array]]:
    """Return how many of a block's values are below ``low``, and those from there to ``high``.

    The pair is the only item of a list, so that the blocks' results can be concatenated.
    """
    values = measure(block.x)
    count_below = int((values < low).sum())
    return [(count_below, values[(values >= low) & (values <= high)])]


def geometric_median(rows: Rows) -> Array:
    """Return the geometric median, of shape (d,), to well within a standard error.

    Each step of Weiszfeld's iteration takes one pass over the rows.
    """
    if rows.d == 1:
        return np.array([quantile(rows, 0.5)])
    centre = np.median(rows.subsample, axis=0)
    median_distance = np.median(np.linalg.norm(rows.subsample - centre, axis=1)) or 1.0

    def weiszfeld_sums(block: Block) -> Array:
        gaps = block.x - centre
        weights = 1 / np.maximum(np.linalg.norm(gaps, axis=1), _LEAST_DISTANCE * median_distance)
        return np.r_[weights @ gaps, weights.sum()]

    for _ in range(_MOST_STEPS):
        sums = rows.reduce(weiszfeld_sums, "geometric-median")
        step = sums[:-1] / sums[-1]
        centre = centre + step
        if np.linalg.norm(step) < _TOLERANCE * median_distance:
            break
    return centre


def _fit_centre(model: Law, rows: Rows) -> Values:
    """Return the geometric median, and a free scale from the median distance to it.

    A fixed location is kept. A free covariance has no such estimate, and is NaN.
    """
    location = model.space.parameters[0]
    held = model.fixed.get(location.name)
    centre = geometric_median(rows) if held is None else np.zeros(rows.d) + held
    values = {location.name: centre.reshape(location.shape)}
    if "scale" in model.space.labels:
        distance = quantile(rows, 0.5, lambda x: np.linalg.norm(x - centre, axis=1))
        values["scale"] = np.asarray(distance / stats.chi.median(rows.d))
    if "cov" in model.space.labels:
        values["cov"] = np.full((rows.d, rows.d), np.nan)
    return values


def _levels(model: Law) -> Array:
    """Return the levels of the quantiles that settle a model's free parameters.

    One parameter takes the median, and several take as many levels from 1/4 to 3/4. A symmetric
    law's median says nothing of its spread, and two opposite quantiles say one thing. So there each
    parameter but the location takes a pair: the quartiles, then the outer octiles, and so on.
    """
    pairs = sum(label != "loc" for label in model.space.labels)
    if pairs and isinstance(model, QuantileModel) and _is_symmetric(model):
        tails = 0.25 / 2 ** np.arange(pairs)
        return np.r_[tails[::-1], 1 - tails]
    return np.linspace(0.25, 0.75, model.space.size) if model.space.size > 1 else np.array([0.5])


def _is_symmetric(model: QuantileModel) -> bool:
    """Return whether the median lies midway between the quartiles, at arbitrary parameters."""
    values = model.space.values_at(1 / np.arange(2, model.space.size + 2))
    lower, middle, upper = _quantiles(model, values, np.array([0.25, 0.5, 0.75]))
    return bool(np.isclose(upper - middle, middle - lower, atol=0))


def _quantiles(model: QuantileModel, values: Values, levels: Array) -> Array:
    """Return the quantiles of one law, in the user's units."""
    return model.quantiles({name: value[None] for name, value in values.items()}, levels)[0]


def _match_quantiles(gaps: Callable[..., Array], model: Law, rows: Rows) -> Values:
    """Return the values at which the model's quantiles best match the rows'.

    ``gaps`` is ``_level_gaps`` or ``_value_gaps``, and the sum of its squares is minimised.
    """
    levels = _levels(model)
    observed = np.array([quantile(rows, level) for level in levels])

    def sum_of_squares(values: Values) -> float:
        return float((gaps(model, values, levels, observed) ** 2).sum())

    return minimise_cost(model, rows, sum_of_squares)


def _level_gaps(model: Discrete, values: Values, levels: Array, observed: Array) -> Array:
    """Return a discrete law's mid-distribution function at the rows' quantiles, less the levels."""
    return model.law.cdf(observed, **values) - model.law.pmf(observed, **values) / 2 - levels


def _value_gaps(model: QuantileModel, values: Values, levels: Array, observed: Array) -> Array:
    """Return the law's quantiles less the rows', in bandwidths."""
    return (_quantiles(model, values, levels) - observed) / model.units.bandwidth


@functools.singledispatch
def median(model: Model) -> Rule | None:
    """Return the model's median-based estimator as a function of rows, or None."""
    return None


median.register(GaussianModel, lambda model: functools.partial(_fit_centre, model))
median.register(Dirac, lambda model: functools.partial(_fit_centre, model))
median.register(NormalMixture, lambda model: None)
median.register(Discrete, lambda model: functools.partial(_match_quantiles, _level_gaps, model))
median.register(
    QuantileModel, lambda model: functools.partial(_match_quantiles, _value_gaps, model)
)
