"""A regression's responses at new covariates: their means, quantiles, intervals and draws."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from mmd_scale.arrays import cuts, times_vector
from mmd_scale.data import assembly
from mmd_scale.data.frames import is_a
from mmd_scale.errors import one_of
from mmd_scale.families.links import IDENTITY
from mmd_scale.families.row_laws import RowLaws
from mmd_scale.models.base import Model
from mmd_scale.notes import note, warn_of
from mmd_scale.posterior.variances import DIMENSIONS
from mmd_scale.problems.inputs import Inputs
from mmd_scale.regression.conditional.model import regression_for
from mmd_scale.regression.effects import covariances
from mmd_scale.regression.model import OFFSET, TRIALS, Regression, Split
from mmd_scale.results import effect_variables
from mmd_scale.results.entries import Entries, critical
from mmd_scale.types import Array

#: The columns of a table of predictions with intervals.
_COLUMNS = ["estimate", "lower", "upper"]
_STEP = 1e-4  # of central differences, in a predictor's standard errors


def regression_of(model: Model, what: str) -> Regression:
    """Return the model if it has covariates. Otherwise raise an error that names ``what``."""
    if not isinstance(model, Regression) or model.plain:
        cause = "is a simulator's" if model.name == "simulator" else "had no covariates"
        raise ValueError(f"{what} is for a regression, and this fit {cause}")
    return model


def without_random_effects(model: Regression) -> Regression:
    """Return the model for predictions in which every random effect is 0."""
    pairs = zip(model.groupings, model.effects, strict=True)
    absorbed = [(grouping, effects) for grouping, effects in pairs if grouping.absorbed]
    groupings = tuple(grouping for grouping, _ in absorbed)
    return model.changed(
        specification=replace(model.specification, groupings=groupings),
        groupings=groupings,
        effects=[effects for _, effects in absorbed],
    )


def class_labels(model: Any) -> list[Any]:
    """Return the labels of an ordinal or a multinomial model's classes, and none for any other."""
    if not model.binary or model.name == "bernoulli":
        return []
    return [model.family.labels[k] for k in model.family.places]


def new_rows(
    model: Model,
    named: Mapping[str, Any],
    covariates: Any,
    given: Mapping[str, Any],
    unseen: str,
    counts: bool,
) -> tuple[Regression, Any]:
    """Return the model in the user's units, and its matrix of new rows, without a response.

    Its laws are those before any censoring or truncation. Without trials a binomial's mean is its
    probability. They are needed for ``counts``.
    """
    model = regression_of(model, "predict")
    one_of("unseen", unseen, ("raise", "nan"))
    specification = model.specification
    lenient = unseen == "nan"
    named = dict.fromkeys(
        name for name in specification.constants if given.get(name) is not None
    ) | dict(named)
    uses_trials = counts or given.get(TRIALS) is not None
    used = (OFFSET, TRIALS) if uses_trials else (OFFSET,)
    tail = tuple(name for name in used if name in named)
    inputs = Inputs.like(model, named, (None, covariates), given, tail)
    designs = (replace(each.design, lenient=lenient) for each in model.predictors if each.design)
    groupings = tuple(each.for_new_rows(lenient) for each in specification.groupings)
    columns = [design.covariates(inputs.covariates) for design in designs]
    columns += [each for grouping in groupings for each in grouping.encoded(inputs.covariates)]
    columns += inputs.some(tail)
    constants = {name: value for name, value in specification.constants.items() if name in used}
    unbound = regression_for(replace(specification, tail=tail, constants=constants), model.given)
    return unbound.changed(effects=model.effects), assembly.side_by_side(columns)[0]


def warn_of_unseen_levels(model: Regression, x: Any) -> None:
    """Say how many of some ``new_rows`` in memory have a random factor's level that is new."""
    if isinstance(x, np.ndarray) and model.groupings:
        x = x[~np.isnan(x).any(axis=1)]
        for grouping, members in zip(model.groupings, split(model, x).members, strict=True):
            count = members.new.sum()
            if count:
                warn_of([note("unseen-levels", count=count, total=len(x), name=grouping.name)])


def split(model: Regression, part: Any) -> Split:
    """Return some ``new_rows`` split into the model's parts, with 0 in place of the response."""
    return model.split(np.column_stack([np.zeros(len(part)), part]).astype(float))


def predicted(
    estimates: Entries,
    named: Mapping[str, Any],
    covariates: Any,
    given: Mapping[str, Any],
    interval: str | None,
    quantiles: Array | None,
    level: float,
    unseen: str,
) -> Any:
    """Return the means, or a table with intervals. Dask input gives a lazy result."""
    one_of("interval", interval, (None, "mean", "response"))
    if interval and quantiles is not None:
        raise ValueError("give interval or quantiles, not both: quantiles come with intervals")
    critical_value = critical(level, estimates.freedoms.min())
    counts = interval == "response" or quantiles is not None
    model, x = new_rows(estimates.model, named, covariates, given, unseen, counts)
    if unseen == "raise":
        warn_of_unseen_levels(model, x)
    values = estimates.space.values_at(estimates.theta)
    labels = class_labels(model)
    if labels:
        if interval or quantiles is not None:
            raise ValueError(
                f"the {model.name} model predicts each class's chance, without interval or "
                "quantiles. For intervals, use means"
            )
        work = functools.partial(_by_tiles, Forecast.chances, model, values, None, (len(labels),))
        return _as_table(work, x, covariates, None, labels)
    if not interval and quantiles is None:
        work = functools.partial(_by_tiles, Forecast.mean, model, values, None, ())
        if isinstance(x, np.ndarray):
            return work(x)
        return x.map_blocks(work, drop_axis=1, meta=np.empty(0), token="predict")
    if quantiles is not None:
        method = functools.partial(
            Forecast.quantiles, levels=quantiles, critical_value=critical_value
        )
    elif interval == "mean":
        method = functools.partial(Forecast.mean_interval, critical_value=critical_value)
    else:
        method = functools.partial(
            Forecast.response_interval, critical_value=critical_value, level=level
        )
    work = functools.partial(_by_tiles, method, model, values, estimates.entry_covariance, (3,))
    return _as_table(work, x, covariates, quantiles)


def survival(
    estimates: Entries,
    named: Mapping[str, Any],
    covariates: Any,
    offset: Any,
    times: Any,
    level: float,
    unseen: str,
) -> Any:
    """Return the chance that each row's response is over each time, with its interval."""
    import pandas as pd

    times = np.atleast_1d(np.asarray(times, float))
    if times.ndim > 1 or not np.isfinite(times).all():
        raise ValueError("times must be a list of numbers, such as [30, 365]")
    if estimates.model.binary:
        raise ValueError(
            "survival is for times or amounts, and the response is one of some classes"
        )
    if covariates is None:
        chances = functools.partial(_survival_of_a_law, estimates.model, times)
        table = estimates.derived(chances, level, False)[:, [0, 2, 3]]
        return pd.DataFrame(table, pd.Index(times, name="time"), _COLUMNS)
    model, x = new_rows(estimates.model, named, covariates, {"offset": offset}, unseen, True)
    if unseen == "raise":
        warn_of_unseen_levels(model, x)
    values = estimates.space.values_at(estimates.theta)
    critical_value = critical(level, estimates.freedoms.min())
    method = functools.partial(Forecast.survival, times=times, critical_value=critical_value)
    work = functools.partial(_by_tiles, method, model, values, estimates.entry_covariance, (3,))
    return _as_table(work, x, covariates, times, name="time")


def _survival_of_a_law(model: Model, times: Array, theta: Array) -> Array:
    """Return the chance of exceeding each time, under a law without covariates at theta."""
    values = model.space.values_at(theta)
    if isinstance(model, Regression) and not model.plain:
        raise ValueError("the fit is a regression: give the covariates of the rows")
    if isinstance(model, Regression):
        return ndtr(-model.law_of(values).score(times))
    if model.law is None or model.d > 1:
        raise ValueError(f"survival needs a law of one column, and the model is {model.name}")
    return np.asarray(model.law.sf(times, **values))


def _as_table(
    work: Callable[[Any], Array],
    x: Any,
    covariates: Any,
    quantiles: Array | None,
    columns: list[Any] = _COLUMNS,
    name: str = "quantile",
) -> Any:
    """Return a line for each row, or for each row and each of the levels that have a ``name``."""
    import pandas as pd

    if isinstance(x, np.ndarray):
        labelled = is_a(covariates, "pandas", "DataFrame", "Series")
        index = covariates.index if labelled else pd.RangeIndex(len(x))
        if quantiles is not None:
            repeated = index.repeat(len(quantiles))
            levels = [repeated.get_level_values(k) for k in range(repeated.nlevels)]
            names = (
                [each or "row" for each in index.names] if repeated.nlevels == 1 else index.names
            )
            index = pd.MultiIndex.from_arrays(
                [*levels, np.tile(quantiles, len(x))], names=[*names, name]
            )
        return pd.DataFrame(work(x), index, columns)
    import dask.dataframe as dd

    lengths = x.chunks[0]
    if quantiles is not None:
        work = functools.partial(_with_levels, work, quantiles)
        columns = [name, *columns]
        lengths = tuple(n * len(quantiles) for n in lengths)
    table = x.map_blocks(work, chunks=(lengths, (len(columns),)), meta=np.empty((0, 0)))
    return dd.from_dask_array(table, columns)


def _with_levels(work: Callable[[Any], Array], quantiles: Array, part: Any) -> Array:
    """Return a block's results, with each line's quantile level or time as a first column."""
    return np.column_stack([np.tile(quantiles, len(part)), work(part)])


def _by_tiles(
    method: Callable[[Forecast], Array],
    model: Regression,
    values: dict[str, Any],
    covariance: Array | None,
    shape: tuple[int, ...],
    part: Any,
) -> Array:
    """Return a ``Forecast`` method's results for a block of rows, worked out a tile at a time.

    ``shape`` is that of one line of the results.
    """
    results = [np.empty((0, *shape))]
    for cut in cuts(len(part), model.d / 4):
        with np.errstate(all="ignore"):
            results.append(method(Forecast(model, values, covariance, split(model, part[cut]))))
    return np.concatenate(results)


@dataclass(frozen=True)
class Forecast:
    """Some new rows under a fit's values. ``covariance`` is that of all its entries."""

    model: Regression
    values: Mapping[str, Any]
    covariance: Array | None
    rows: Split

    @cached_property
    def etas(self) -> Array:
        """Each predictor, of shape (predictors, rows). A row with a gap is NaN in all of them."""
        etas = np.array(
            np.broadcast_arrays(self.rows.y, *self.model.etas_from(self.values, self.rows))[1:]
        )
        return np.where(np.isnan(etas).any(axis=0), np.nan, etas)

    def laws(self, change: Any = 0.0) -> RowLaws:
        """Return the rows' laws, with ``change`` added to their predictors."""
        return self.model.laws_at(list(self.etas + change), self.rows)

    @cached_property
    def eta_covariance(self) -> Array:
        """The covariance of each row's predictors, of shape (rows, predictors, predictors)."""
        assert self.covariance is not None
        return self.model.eta_covariance(self.values, self.covariance, self.rows)

    def _gradient(self, function: Callable[[RowLaws], Array]) -> Array:
        """Return a function's slopes in the predictors, of shape (rows, predictors)."""
        steps = _STEP * np.sqrt(np.abs(np.einsum("rkk->kr", self.eta_covariance)))
        steps = np.minimum(steps, 1e-3 * (1 + np.abs(self.etas)))
        moves = steps * np.eye(len(steps))[..., None]
        differences = np.array([function(self.laws(h)) - function(self.laws(-h)) for h in moves])
        return np.nan_to_num(differences / (2 * steps), posinf=0, neginf=0).T

    def mean(self) -> Array:
        """Return each row's mean response."""
        return self.laws().mean()

    def chances(self) -> Array:
        """Return each class's probability, of shape (rows, classes)."""
        return self.laws().outcomes().T

    def survival(self, times: Array, critical_value: float) -> Array:
        """Return the ``_COLUMNS`` of the chance to outlast each time, symmetric in its score."""
        chances = []
        for time in times[:, None]:
            score = functools.partial(RowLaws.score, y=time)
            slopes = self._gradient(score)
            variances = np.vecdot(slopes, times_vector(self.eta_covariance, slopes))
            margins = np.multiply.outer([0, 1, -1], critical_value * np.sqrt(np.abs(variances)))
            chances.append(ndtr(-(score(self.laws()) + margins)))
        return np.moveaxis(np.array(chances), 2, 0).reshape(-1, 3)

    def mean_interval(self, critical_value: float) -> Array:
        """Return each row's mean and its interval, symmetric on the link's scale, as (rows, 3)."""
        link = self.model.predictors[0].link
        trials = 1 if self.rows.trials is None else self.rows.trials
        link = link if self.model.family.central else IDENTITY
        slopes = self._gradient(lambda laws: link.apply(laws.mean() / trials))
        margin = critical_value * np.sqrt(
            np.abs(np.vecdot(slopes, times_vector(self.eta_covariance, slopes)))
        )
        mean = self.mean()
        linked = link.apply(mean / trials)
        return np.column_stack(
            [mean, *(trials * link.inverse(linked + s * margin) for s in (-1, 1))]
        )

    def response_interval(self, critical_value: float, level: float) -> Array:
        """Return each row's mean and the ends of its prediction interval, of shape (rows, 3).

        The ends are the law's quantiles, moved out on the link's scale as independent errors add.
        """
        score = -ndtri((1 - level) / 2)
        first_predictor = np.eye(len(self.etas))[:, :1]
        law_margin = self.spread() * score
        fit_margin = critical_value * np.sqrt(np.abs(self.eta_covariance[:, 0, 0]))
        move = (
            first_predictor
            * np.nan_to_num(np.hypot(law_margin, fit_margin) - law_margin)
            * self.direction()
        )
        ends = (self.laws(side * move).quantile(np.full(1, side * score)) for side in (-1, 1))
        return np.column_stack([self.mean(), *ends])

    def direction(self) -> Array:
        """Return 1 where the first predictor moves the law up, and -1 where it moves it down."""
        if self.model.family.central:
            return np.ones(1)
        median = self.laws().quantile(np.zeros(1))
        return np.where(self._gradient(lambda laws: laws.score(median))[:, 0] > 0, -1.0, 1.0)

    def spread(self) -> Array:
        """Return the law's deviation, as a change of the first predictor."""
        family = self.model.family
        laws = self.laws()
        step = 1e-6 * (1 + np.abs(self.etas[0]))
        sides = [
            self.laws(np.eye(len(self.etas))[:, :1] * h).nonzero.untruncated for h in (step, -step)
        ]
        rise = sides[0].mean() - sides[1].mean()
        deviation = family.deviation(laws.values, laws.trials)
        if not np.isfinite(deviation).all():
            medians = [each.quantile(np.zeros(1)) for each in (*sides, laws)]
            rise = np.where(np.isfinite(rise), rise, medians[0] - medians[1])
            deviation = np.where(
                np.isfinite(deviation), deviation, laws.quantile(np.ones(1)) - medians[2]
            )
        return deviation * 2 * step / np.maximum(np.abs(rise), 1e-300)

    def quantiles(self, levels: Array, critical_value: float) -> Array:
        """Return the ``_COLUMNS`` for each row and level.

        An interval's ends are the quantiles where the predictors' ellipsoid takes them furthest.
        """
        by_level = []
        for score in ndtri(levels)[:, None]:
            quantile = self.laws().quantile(score)
            slopes = self._gradient(functools.partial(_chance_of_more, quantile))
            move = times_vector(self.eta_covariance, slopes)
            move = critical_value * move.T / np.sqrt(np.abs(np.vecdot(slopes, move)) + 1e-300)
            by_level.append(
                [quantile, *(self.laws(side * move).quantile(score) for side in (-1, 1))]
            )
        return np.moveaxis(np.array(by_level), 2, 0).reshape(-1, 3)


def _chance_of_more(y: Array, laws: RowLaws) -> Array:
    """Return P(Y > y), or for counts P(Y > y) + P(Y >= y), since y may be the greatest count."""
    above = ndtr(-laws.score(y))
    return above + ndtr(-laws.score(y - 1)) if laws.family.discrete else above


def responses(
    model: Regression, values: Mapping[str, Any], rows: Split, rng: np.random.Generator
) -> Array:
    """Return a random response for each row, and NaN for a row with a missing value."""
    etas = Forecast(model, values, None, rows).etas
    factors = zip(model.groupings, rows.members, model.effects, strict=True)
    for k, (grouping, members, effects) in enumerate(factors):
        drawn = values.get(effect_variables.name_of(grouping))
        covariance = effects.covariance
        if drawn is None:  # as for an absorbed factor, or one of very many levels
            drawn = effects.drawn(np.r_[values["intercept"], values["coef"]], rng)
        etas[0] += members.times(drawn.reshape(effects.values.shape) - effects.values)
        if members.new.any() and "sd" in values and not grouping.absorbed:
            spreads = {name: values[name][None] for name in DIMENSIONS if name in values}
            (covariance,) = covariances(model.groupings, spreads)[k]  # type: ignore[misc]
        new_variances = members.variance(np.zeros_like(effects.variances), covariance)
        etas[0] += np.sqrt(np.abs(new_variances)) * rng.standard_normal(len(new_variances))
    laws = model.laws_at(list(np.nan_to_num(etas)), rows)
    return np.where(np.isnan(etas[0]), np.nan, laws.draw(rng, len(rows.y)))
