"""Adjusted means and average effects: a regression's mean response over a table's rows.

These are also called predictive margins and average marginal effects. Their standard errors are
the delta method's, with the derivatives in theta taken by central differences.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
import numpy as np
from scipy.special import stdtr

from mmd_scale import differences
from mmd_scale.arrays import sums_by_code
from mmd_scale.data import alignment
from mmd_scale.data import levels as level_rules
from mmd_scale.data.frames import as_pandas, as_series, in_days, only_column
from mmd_scale.design.design import table_of
from mmd_scale.errors import nearest
from mmd_scale.families.links import IDENTITY, LOGIT, Link
from mmd_scale.inference.level_shapes import normal_nodes
from mmd_scale.matrices import principal_root
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import OFFSET
from mmd_scale.results import forecast, prediction, regressions
from mmd_scale.results.days import as_in_column
from mmd_scale.results.intervals import COLUMNS, critical_t
from mmd_scale.types import Array, Frame

if TYPE_CHECKING:
    import pandas as pd

    from mmd_scale.results.fit import Fit

# A column of numbers gets a mean at each of its values if it has at most this many. With more, the
# table would be too long to read, and the user must choose some.
_MOST_VALUES = 30
# The step of differences in theta, in standard errors, over which a mean is all but straight.
_THETA_STEP = 1e-3
_LEAST_STEP = 1e-12  # for a coordinate of theta whose error is 0
# A row's slope in a covariate is accepted if halving its step changes it by under this share, apart
# from rounding. That is far below a standard error.
_SLOPE_TOLERANCE = 1e-4
# Otherwise the step is divided by this factor, at most this many times. Together they span 18
# digits, which is more than a double has.
_SHORTENING, _MOST_SHORTENINGS = 30.0, 12
_LEAST_ROUNDING = 1e-13  # a mean's rounding error is taken to be at least this share of its size
# Steps in theta that are so short that a second difference over them is all rounding error.
_PROBE_STEPS = 1e-9, 3e-9, 7e-9
_PROBE_MARGIN = 10.0  # a safety factor, since a few probes may miss the largest rounding error
_LINK_STEP = 1e-6  # of differences of a link's inverse, which is exact enough for so short a step
# Gauss-Hermite nodes, over which random effects are averaged. They are exact to degree 29.
_NODES, _MASSES = normal_nodes(15)
_RESPONSE = "(response)"  # the column that a table gets for responses that are given beside it


#: A function from theta to an array of shape (classes, rows). A response that is a number counts as
#: one class.
ByRow = Callable[[Array], Array]


class AtValue(NamedTuple):
    """A scenario to average: the rows' mean responses, were a column set to a value in each."""

    column: str
    value: Any

    def by_row(self, fit: Fit, table: pd.DataFrame) -> ByRow:
        changed = table.copy(deep=False)
        changed[self.column] = self.value
        return _mean_function(fit, changed)


class Slope(NamedTuple):
    """A scenario to average: the slopes of the rows' mean responses in a column.

    They are central differences, whose first step is a small share of the column's ``spread``. The
    steps stay between ``low`` and ``high``, since a spline has no values beyond its range.
    Dates and durations are in days.
    """

    column: str
    low: float
    high: float
    spread: float

    def by_row(self, fit: Fit, table: pd.DataFrame) -> ByRow:
        return self._central_differences(self._steps(fit, table), fit, table)

    def _central_differences(self, steps: Array, fit: Fit, table: pd.DataFrame) -> ByRow:
        """Return the slopes over a step to each side, whose length is given for each row."""
        x = in_days(table[self.column]).to_numpy(float, na_value=np.nan)
        ends = np.clip([x - steps, x + steps], self.low, self.high)
        values = (as_in_column(each, table[self.column]) for each in ends)
        below, above = (AtValue(self.column, each).by_row(fit, table) for each in values)
        lengths = np.where(ends[1] > ends[0], ends[1] - ends[0], np.nan)
        return lambda theta: (above(theta) - below(theta)) / lengths

    def _steps(self, fit: Fit, table: pd.DataFrame) -> Array:
        """Return a step for each row over which its mean is linear, or refuse a mean that jumps."""
        steps = np.full(len(table), differences.STEP * self.spread)
        mean_at = _mean_function(fit, table)
        sizes = np.abs(mean_at(fit._theta)).max(axis=0)
        rounding = np.maximum(_LEAST_ROUNDING * sizes, _rounding_error(mean_at, fit._theta))
        unsettled = np.flatnonzero(np.isfinite(sizes))
        for _ in range(_MOST_SHORTENINGS):
            by_step, by_half = (
                self._central_differences(steps[unsettled] / parts, fit, table.iloc[unsettled])(
                    fit._theta
                )
                for parts in (1, 2)
            )
            allowed = _SLOPE_TOLERANCE * np.abs(by_half) + (rounding / steps)[unsettled]
            unsettled = unsettled[~(np.abs(by_step - by_half) <= allowed).all(axis=0)]
            if not len(unsettled):
                return steps
            steps[unsettled] /= _SHORTENING
        raise ValueError(
            f"the mean response jumps at some rows' values of {self.column!r}, so it has no slope "
            "there: compare its values with means(at=...)"
        )


def _rounding_error(mean_at: ByRow, theta: Array) -> float:
    """Return a bound on the means' absolute rounding error, measured by second differences.

    Where large terms cancel, it is far more than the means' own size would suggest.
    """
    twice = 2 * mean_at(theta)
    second_differences = np.array(
        [mean_at(theta + h) + mean_at(theta - h) - twice for h in _PROBE_STEPS]
    )
    return _PROBE_MARGIN * np.abs(second_differences).max(
        where=np.isfinite(second_differences), initial=0
    )


def means(
    fit: Fit, table: Frame, column: str, by: Any, at: Any, level: float, response: Any
) -> Any:
    """Return the mean response if every row had each value of a column."""
    rows = _Rows.of(fit, table, column, by, response)
    values = rows.values(column) if at is None else list(np.atleast_1d(at))
    keys, averages = rows.averages([AtValue(column, value) for value in values])
    return rows.table(averages, {column: values}, keys, level, _link_of_means(rows.model))


def average_effects(
    fit: Fit, table: Frame, column: str, by: Any, level: float, response: Any
) -> pd.DataFrame:
    """Return the mean slope in a column of numbers, or each level's mean less the first's."""
    rows = _Rows.of(fit, table, column, by, response)
    if rows.is_a_factor(column):
        first, *others = values = rows.values(column)
        keys, averages = rows.averages([AtValue(column, value) for value in values])
        effects = averages[:, 1:] - averages[:, :1]
        names = [f"{each} - {first}" for each in others]
    else:
        keys, effects = rows.averages([Slope(column, *rows.extent(column))])
        names = ["slope"]
    return rows.table(effects, {column: names}, keys, level, link=None)


def _link_of_means(model: Regression) -> Link:
    """Return the scale on which a mean's interval is symmetric."""
    if model.family.categorical:
        return LOGIT
    return model.family.parts[0].link if model.family.central else IDENTITY


@dataclass(frozen=True)
class _Rows:
    """The ``parts`` of a table, without the rows that stand apart. They may be lazy.

    ``by`` names the columns whose values define the groups, each of which gets its own average.
    """

    fit: Fit
    model: Regression
    parts: Sequence[Any]
    by: list[str]

    @classmethod
    def of(cls, fit: Fit, table: Frame, column: str, by: Any, response: Any) -> _Rows:
        """Return the table's rows for an average over ``column``, or refuse a wrong name."""
        model = regressions.required(fit._model, "an average")
        if OFFSET in fit._named and fit._named[OFFSET] is None:
            raise ValueError(
                "the fit was given offset as values, so the table's rows have none: fit again with "
                "its column's name"
            )
        table = table_of(table, "table")
        if isinstance(by, str):
            by = [by]
        by = [] if by is None else list(by)
        if isinstance(column, list | tuple):
            raise ValueError(f"column is one name, not {column!r}: give the others as by=")
        column_names = list(map(str, table.columns))
        for name in (column, *by):
            if name not in table.columns:
                raise ValueError(
                    f"table lacks the column {name!r}{nearest(str(name), column_names)}"
                )
        covariates = _covariates(model)
        if column not in covariates:
            raise ValueError(f"{column!r} is no covariate of the fit, which has {covariates}")
        if column in by:
            raise ValueError(f"by names {column!r}, which is the column that is varied")
        for grouping in model.groupings:
            if not grouping.absorbed and set(grouping.columns) <= set(by) - set(covariates):
                raise ValueError(
                    f"by names the random factor {grouping.name!r}, but means are averaged over "
                    "its effects: use predict for each level's own, or fit it as a fixed factor"
                )
        parts = _parts(table) if response is None else _parts_with_response(table, response)
        every_row = cls(fit, model, parts, by)
        if not any(every_row._map_parts(lambda part: _has_a_response(model, part).any())):
            return every_row
        keep_rows = functools.partial(_fitted_rows, fit, model)
        return cls(fit, model, [_apply_lazily(keep_rows, part) for part in parts], by)

    def _map_parts(self, function: Callable[[pd.DataFrame], Any]) -> list[Any]:
        """Return a function's computed result for each part of the table."""
        return list(dask.compute(*(_apply_lazily(function, part) for part in self.parts)))

    def _levels(self, column: str) -> Sequence[Any] | None:
        """Return the levels that the fit knows of a column, or None if it is no factor there."""
        factor = regressions.factor_named(self.model, column)
        return factor.levels if factor else None

    def is_a_factor(self, column: str) -> bool:
        """Return whether a column is a factor in the fit, or holds neither numbers nor times."""
        kinds = self._map_parts(lambda part: in_days(part[column]).dtype.kind)
        return self._levels(column) is not None or kinds[0] not in "iuf"

    def values(self, column: str) -> list[Any]:
        """Return a factor's levels, or the few different values of another column."""
        levels = self._levels(column)
        if levels is not None:
            return list(levels)
        distinct_by_part = self._map_parts(
            lambda part: part[column].dropna().unique()[: _MOST_VALUES + 1].tolist()
        )
        values = {value for each in distinct_by_part for value in each}
        if len(values) > _MOST_VALUES:
            remedy = "choose some with at= in Python, or fit a factor"
            raise ValueError(f"{column!r} has over {_MOST_VALUES} values: {remedy}")
        return level_rules.sorted_levels(list(values))

    def extent(self, column: str) -> tuple[float, float, float]:
        """Return a column's least and greatest values, and the range of its middle 80%.

        That range is a mean over the table's parts. If it is 0, the whole range stands in for it.
        """
        probabilities = [0, 0.1, 0.9, 1]
        quantiles = np.array(
            self._map_parts(
                lambda part: in_days(part[column]).astype(float).quantile(probabilities)
            )
        )
        low = np.nanmin(quantiles)
        high = np.nanmax(quantiles)
        if not low < high:
            raise ValueError(f"{column!r} is constant in the table, so it has no slope there")
        return low, high, np.nanmean(quantiles[:, 2] - quantiles[:, 1]) or high - low

    def averages(self, scenarios: Sequence[AtValue | Slope]) -> tuple[Any, Array]:
        """Return the groups' keys, and their means, of shape (groups, scenarios, classes, 1 + p).

        The last axis has the mean and its gradient in theta. The keys are None without ``by``.
        """
        import pandas as pd

        by_part = self._map_parts(functools.partial(_weighted_sums, self.fit, self.by, scenarios))
        if all(each is None for each in by_part):
            raise _no_mean(scenarios[0])
        sums = pd.concat(by_part)
        sums = sums.groupby(level=list(range(sums.index.nlevels)), observed=True).sum()
        sums = sums[sums[0] > 0]  # column 0 has each group's total weight
        if sums.empty:
            raise _no_mean(scenarios[0])
        means = sums.to_numpy()[:, 1:] / sums.to_numpy()[:, :1]
        shape = len(sums), len(scenarios), -1, 1 + self.model.space.size
        return sums.index if self.by else None, means.reshape(shape)

    def table(
        self,
        averages: Array,
        labels: dict[str, Any],
        keys: pd.Index | None,
        level: float,
        link: Link | None,
    ) -> pd.DataFrame:
        """Return the table of some ``averages``, by group, by their ``labels`` and by any class.

        Means have the ``link`` on whose scale their intervals are symmetric. Effects have none,
        and get p-values.
        """
        import pandas as pd

        entries = self.fit._entries
        flat = averages.reshape(-1, averages.shape[-1])
        estimates = flat[:, 0]
        slopes = np.zeros((len(flat), len(entries.theta)))  # 0 in any contamination
        slopes[:, : flat.shape[1] - 1] = flat[:, 1:]
        errors = _standard_errors(self.fit, slopes)
        freedom = entries.freedom_along(slopes)
        margins = np.multiply.outer([-1, 1], critical_t(level, freedom) * errors)
        with np.errstate(all="ignore"):
            ends = _ends_on(link or IDENTITY, estimates, margins)
            columns = dict(zip(COLUMNS, (estimates, errors, *ends), strict=True))
            if link is None:
                columns["p_value"] = 2 * stdtr(freedom, -np.abs(estimates / errors))
        if averages.shape[2] > 1:
            is_taken = "class" in [*labels, *self.by]
            name = "response_class" if is_taken else "class"
            labels = labels | {name: regressions.class_labels(self.model)}
        return pd.DataFrame(columns, _index(keys, labels))


def _apply_lazily(function: Callable[[Any], Any], part: Any) -> Any:
    """Return a function's result for a part of a table, delayed if the part is lazy."""
    return dask.delayed(function)(part) if dask.is_dask_collection(part) else function(part)


def _parts(table: Frame) -> list[Any]:
    """Return a Dask table's delayed partitions, or a table in memory as its only part."""
    return list(table.to_delayed()) if dask.is_dask_collection(table) else [table]


def _parts_with_response(table: Frame, response: Any) -> list[Any]:
    """Return a table's parts, each with a column of the responses that belong to its rows."""
    response = as_pandas(response)
    if getattr(response, "shape", ())[1:] not in ((), (1,)):
        raise ValueError("response must be one column, with a value for each row")
    alignment.check_rows({"table": table, "response": response})
    if alignment.of_one_table(table, response):
        return _parts(_with_response(only_column(response), table))
    (response,) = dask.compute(response, traverse=False)
    values = as_series(only_column(response) if hasattr(response, "ndim") else response).array
    parts = _parts(table)
    ends = np.cumsum([0, *dask.compute(*(_apply_lazily(len, part) for part in parts))])
    alignment.check_lengths({"table": ends[-1], "response": len(values)})
    return [
        _apply_lazily(functools.partial(_with_response, values[start:end]), part)
        for part, (start, end) in zip(parts, itertools.pairwise(ends), strict=True)
    ]


def _with_response(response: Any, table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(**{_RESPONSE: response})


def _covariates(model: Regression) -> list[str]:
    """Return the columns that the linear predictors or a user's function read."""
    designs = regressions.designs(model)
    names = (each.encoder.columns if each.encoder else each.names or () for each in designs)
    return list(dict.fromkeys(name for each in names for name in each))


def _formulas_response(model: Regression, table: pd.DataFrame) -> list[str]:
    """Return the columns of a formula's response if the table has them all, and else none."""
    encoder = model.design.response_encoder
    return list(encoder.columns) if encoder and set(encoder.columns) <= set(table.columns) else []


def _has_a_response(model: Regression, table: pd.DataFrame) -> Array:
    """Return a mask of the rows whose response is in the table."""
    columns = _formulas_response(model, table) or [_RESPONSE]
    return table.reindex(columns=columns).notna().all(axis=1).to_numpy()


def _fitted_rows(fit: Fit, model: Regression, table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that the fit keeps, of a table with responses.

    A row whose response is missing was not fitted, and nothing says that its covariates are sound.
    """
    data = (table,) if _formulas_response(model, table) else (table[_RESPONSE], table)
    return table[_has_a_response(model, table) & ~np.asarray(fit.apart(*data))]


def _row_weights(fit: Fit, table: pd.DataFrame) -> Array:
    """Return each row's weight times its count, from any columns of them that the fit named."""
    weights = np.ones(len(table))
    for name in ("weights", "counts"):
        if name in fit._named and fit._named[name] is None:
            raise ValueError(
                f"the fit was given {name} as values, so the table's rows have none to be averaged "
                "with: fit again with its column's name"
            )
        if fit._named.get(name) in table.columns:
            weights = weights * table[fit._named[name]].to_numpy(float, na_value=np.nan)
    return weights


def _weighted_sums(
    fit: Fit, by: list[str], scenarios: Sequence[AtValue | Slope], table: pd.DataFrame
) -> pd.DataFrame | None:
    """Return a table with a row for each group, whose column 0 has the group's total weight.

    The other columns are weighted sums over its rows: for each scenario and class, of the value and
    of its gradient in theta. A part without rows gives None.
    """
    import pandas as pd

    if table.empty:
        return None
    weights = _row_weights(fit, table)
    groups = table.reset_index(drop=True).groupby(by or np.zeros(len(table)), observed=True)
    codes = groups.ngroup().fillna(-1).to_numpy(int)
    keys = groups.size().index
    theta = fit._theta
    steps = _theta_steps(fit._entries.covariance[: len(theta), : len(theta)])
    columns: list[Array] = []
    for scenario in scenarios:
        mean_at = scenario.by_row(fit, table)
        at_the_estimate = mean_at(theta)
        if not columns:  # the first scenario decides which rows are used in all of them
            predicted = np.isfinite(at_the_estimate[0])
            if not predicted.all():
                _refuse_unseen(fit, table[~predicted])
            used = predicted & np.isfinite(weights) & (codes >= 0)
            total = functools.partial(_group_totals, codes[used], weights[used], used, len(keys))
            columns.append(total(np.ones((1, len(table)))))
        if not np.isfinite(at_the_estimate[:, used]).all():
            raise _no_mean(scenario)
        # The rows' changes are added up, since the difference of two sums would lose digits.
        moved_thetas = theta + np.vstack([steps, -steps])
        changes = np.array([total(mean_at(each) - at_the_estimate) for each in moved_thetas])
        along_steps = differences.slopes(changes, 1.0)
        gradients = np.linalg.solve(steps, along_steps.reshape(len(steps), -1)).reshape(
            along_steps.shape
        )
        columns.append(np.dstack([total(at_the_estimate), *gradients]).reshape(len(keys), -1))
    return pd.DataFrame(np.hstack(columns), keys)


def _theta_steps(covariance: Array) -> Array:
    """Return the steps of differences in theta, as rows. None moves a coordinate by over 1.

    They follow the covariance's axes. Along the coordinates, the slopes' rounding errors would be
    multiplied by the huge errors of nearly collinear columns, such as the powers of a year.
    """
    steps = _LEAST_STEP * np.eye(len(covariance))
    has_an_error = np.diag(covariance) > _LEAST_STEP**2
    varying = np.ix_(has_an_error, has_an_error)
    steps[varying] = _THETA_STEP * principal_root(covariance[varying]).T
    return steps / np.maximum(np.abs(steps).max(axis=1, keepdims=True), 1.0)


def _refuse_unseen(fit: Fit, table: pd.DataFrame) -> None:
    """Refuse rows with a level or a value that the fit cannot predict, but not a missing one."""
    model = regressions.without_random_effects(regressions.required(fit._model, "an average"))
    prediction.new_rows(model, fit._named, table, {}, "raise", needs_trials=False)


def _no_mean(scenario: AtValue | Slope) -> ValueError:
    """Return the error to raise where a scenario leaves the mean response undefined."""
    if isinstance(scenario, Slope):
        return ValueError("every row of the table has a missing value")
    return ValueError(
        f"the fit has no mean where {scenario.column!r} is {str(scenario.value)!r}: it knows no "
        "such level or value, or every row of the table has a missing value"
    )


def _group_totals(codes: Array, weights: Array, used: Array, groups: int, values: Array) -> Array:
    """Return each group's weighted sums of values (classes, rows), as (groups, classes)."""
    return sums_by_code(codes, groups, (weights * each[used] for each in values))


def _mean_function(fit: Fit, table: pd.DataFrame) -> ByRow:
    """Return a function from theta to the rows' mean responses, of shape (classes, rows).

    A row's mean is averaged over the law of the random effects, and keeps its absorbed effects.
    """
    model, x = prediction.new_rows(fit._model, fit._named, table, {}, "nan", needs_trials=False)
    rows = forecast.split(model, x)
    effect_variances = np.zeros(len(table))
    absorbed = []
    for (grouping, effects), members in zip(regressions.factors(model), rows.members, strict=True):
        if grouping.absorbed:
            absorbed.append((members.times(effects.loadings), effects.centre))
        else:
            without_effects = rows.offset - members.times(effects.values)
            rows = rows._replace(given=rows.given | {OFFSET: without_effects})
            covariates = members.covariates
            effect_variances += np.vecdot(covariates @ effects.covariance, covariates)
    nodes = list(zip(_NODES, _MASSES, strict=True)) if effect_variances.any() else [(0, 1)]

    def mean_at(theta: Array) -> Array:
        values = fit._model.space.values_at(theta)
        predicted = forecast.Forecast(model, values, None, rows)
        change = np.zeros(predicted.etas.shape)
        for loadings, centre in absorbed:
            change[0] -= loadings @ (np.r_[values["intercept"], values["coef"]] - centre)
        effect_sds = predicted.in_first_predictor(np.sqrt(effect_variances))
        with np.errstate(all="ignore"):
            means = [
                mass * predicted.laws(change + node * effect_sds).outcomes() for node, mass in nodes
            ]
        return np.sum(means, axis=0) * model.fitted_unit

    return mean_at


def _standard_errors(fit: Fit, slopes: Array) -> Array:
    """Return the errors of functions with these slopes, infinite where theta is undetermined."""
    entries = fit._entries
    errors = np.sqrt(np.abs(np.vecdot(slopes @ entries.covariance, slopes)))
    undetermined = entries.slopes[fit._undetermined].any(axis=0)
    return np.where(np.abs(slopes[:, undetermined]).sum(axis=1) > 0, np.inf, errors)


def _ends_on(link: Link, estimates: Array, margins: Array) -> Array:
    """Return the estimates plus their margins, with the margins added on a link's scale."""
    if link == IDENTITY:
        return estimates + margins
    linked = link.apply(estimates)
    after_steps = link.inverse(np.array([linked + _LINK_STEP, linked - _LINK_STEP]))
    (slopes_of_inverse,) = differences.slopes(after_steps, _LINK_STEP)
    return link.inverse(linked + margins / slopes_of_inverse)


def _index(keys: pd.Index | None, labels: dict[str, Any]) -> pd.Index:
    """Return an index with each combination of the groups' ``keys``, if any, and of some labels."""
    import pandas as pd

    table = pd.MultiIndex.from_product(labels.values(), names=list(labels)).to_frame(index=False)
    if keys is not None:
        table = keys.to_frame(index=False).merge(table, how="cross")
    return pd.MultiIndex.from_frame(table) if table.shape[1] > 1 else pd.Index(table.iloc[:, 0])
