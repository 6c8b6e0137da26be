"""A regression's responses at new covariates: their means, quantiles and intervals, as tables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from mmd_scale.arrays import cuts
from mmd_scale.data import assembly
from mmd_scale.data.frames import is_a
from mmd_scale.errors import one_of
from mmd_scale.models.base import Model
from mmd_scale.notes import note, warn_of
from mmd_scale.problems.inputs import Inputs
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import OFFSET, TRIALS
from mmd_scale.results import regressions
from mmd_scale.results.entries import Entries
from mmd_scale.results.forecast import Forecast, Uncertainty, split
from mmd_scale.results.intervals import critical_t
from mmd_scale.types import Array

#: The columns of a table of predictions with intervals.
_COLUMNS = ["estimate", "lower", "upper"]
_SHORT_TIME = 1e-6  # a relative step in time, which is well above rounding


def new_rows(
    model: Model,
    named: Mapping[str, Any],
    covariates: Any,
    given: Mapping[str, Any],
    unseen: str,
    needs_trials: bool,
) -> tuple[Regression, Any]:
    """Return the model in the user's units, and its matrix of new rows, without a response.

    ``given`` has any offset and trials of those rows, and ``named`` the columns that the fit took
    them from. The laws are those before any censoring or truncation. Trials are used if they are
    given or if ``needs_trials``, and otherwise a binomial's mean is its probability. ``unseen`` is
    "raise" or "nan", as in ``Fit.predict``.
    """
    model = regressions.required(model, "predict")
    one_of("unseen", unseen, ("raise", "nan"))
    specification = model.specification
    lenient = unseen == "nan"
    # An option that was one number in the fit may now have a value for each row.
    overridden = [name for name in specification.constants if given.get(name) is not None]
    named = dict.fromkeys(overridden) | dict(named)
    uses_trials = needs_trials or given.get(TRIALS) is not None
    used_options = (OFFSET, TRIALS) if uses_trials else (OFFSET,)
    option_columns = tuple(name for name in used_options if name in named)
    inputs = Inputs.for_new_rows(model, named, (None, covariates), given, option_columns)
    designs = (replace(design, lenient=lenient) for design in regressions.designs(model))
    groupings = model.groupings_for_new_rows(lenient)
    columns = [design.covariates(inputs.covariates) for design in designs]
    columns += [each for grouping in groupings for each in grouping.encoded(inputs.covariates)]
    columns += inputs.option_columns(option_columns)
    constants = {
        name: value for name, value in specification.constants.items() if name in used_options
    }
    new_specification = replace(specification, row_options=option_columns, constants=constants)
    new_model = regressions.in_user_units(model, new_specification)
    x = assembly.side_by_side(columns)[0]
    if not lenient and model.groupings and isinstance(x, np.ndarray):
        _warn_of_unseen_levels(new_model, x)
    return new_model, x


def _warn_of_unseen_levels(model: Regression, x: Array) -> None:
    """Say how many of some new rows have a level of a random factor that the fit never saw."""
    x = x[~np.isnan(x).any(axis=1)]
    for grouping, members in zip(model.groupings, split(model, x).members, strict=True):
        count = members.new.sum()
        if count:
            warn_of([note("unseen-levels", count=count, total=len(x), name=grouping.name)])


def predicted(
    entries: Entries,
    uncertainty: Uncertainty | None,
    named: Mapping[str, Any],
    covariates: Any,
    given: Mapping[str, Any],
    interval: str | None,
    quantiles: Array | None,
    level: float,
    unseen: str,
) -> Any:
    """Return the means, or a table of intervals or of classes' chances, lazily for Dask input.

    Only intervals need the ``uncertainty``.
    """
    one_of("interval", interval, (None, "mean", "response"))
    if interval and quantiles is not None:
        raise ValueError("give interval or quantiles, not both: quantiles come with intervals")
    critical_value = critical_t(level, entries.freedoms.min())
    needs_trials = interval == "response" or quantiles is not None
    model, x = new_rows(entries.model, named, covariates, given, unseen, needs_trials)
    values = entries.space.values_at(entries.theta)
    labels = regressions.class_labels(model)
    if labels:
        if interval or quantiles is not None:
            raise ValueError(
                f"the {model.name} model predicts each class's chance, without interval or "
                "quantiles. For intervals, use means"
            )
        work = functools.partial(_by_tiles, Forecast.chances, model, values, None, (len(labels),))
        return _as_table(work, x, covariates, labels)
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
    work = functools.partial(_by_tiles, method, model, values, uncertainty, (3,))
    return _as_table(work, x, covariates, _COLUMNS, quantiles)


def survival(
    entries: Entries,
    undetermined: Array,
    named: Mapping[str, Any],
    covariates: Any,
    offset: Any,
    times: Any,
    level: float,
    unseen: str,
) -> Any:
    """Return the chance that each row's response is over each time, with its interval.

    ``undetermined`` is a mask of the entries that the data leaves open.
    """
    import pandas as pd

    times = np.atleast_1d(np.asarray(times, float))
    if times.ndim > 1 or not np.isfinite(times).all():
        raise ValueError("times must be a list of numbers, such as [30, 365]")
    if entries.model.categorical:
        raise ValueError(
            "survival is for times or amounts, and the response is one of some classes"
        )
    if covariates is None:
        chances = functools.partial(_survival_of_a_law, entries.model, times)
        table = entries.derived(chances, level)[:, [0, 2, 3]]  # without the standard error
        if undetermined.any():
            table[:, 1:] = 0, 1
        return pd.DataFrame(table, pd.Index(times, name="time"), _COLUMNS)
    model, x = new_rows(
        entries.model, named, covariates, {"offset": offset}, unseen, needs_trials=True
    )
    values = entries.space.values_at(entries.theta)
    critical_value = critical_t(level, entries.freedoms.min())
    method = functools.partial(
        Forecast.survival, times=_as_responses(model, times), critical_value=critical_value
    )
    uncertainty = Uncertainty.of(entries, undetermined)
    work = functools.partial(_by_tiles, method, model, values, uncertainty, (3,))
    return _as_table(work, x, covariates, _COLUMNS, times, "time")


def _as_responses(model: Regression, times: Array) -> Array:
    """Return times on the scale of a formula's response, such as that of log(time)."""
    import pandas as pd

    encoder = model.design.response_encoder
    if encoder is None or len(encoder.columns) > 1:  # as in stop - start, which is itself the time
        return times
    (column,) = encoder.columns
    steps = _SHORT_TIME * (np.abs(times) + 1)
    with np.errstate(all="ignore"):
        earlier, responses, later = (
            encoder.matrix(None, True, pd.DataFrame({column: times + side * steps}))[:, 0]
            for side in (-1, 0, 1)
        )
    if not ((later > earlier) | (responses == times)).all():  # the latter as for rounded times
        raise ValueError(f"survival needs a response that rises with {column!r} at those times")
    return responses


def _survival_of_a_law(model: Model, times: Array, theta: Array) -> Array:
    """Return the chance of exceeding each time, under a law without covariates at theta."""
    values = model.space.values_at(theta)
    if isinstance(model, Regression):
        if not model.plain:
            raise ValueError("the fit is a regression: give the covariates of the rows")
        return ndtr(-model.law_of(values).score(times))
    if model.law is None or model.d > 1:
        raise ValueError(f"survival needs a law of one column, and the model is {model.name}")
    return np.asarray(model.law.sf(times, **values))


def _as_table(
    work: Callable[[Any], Array],
    x: Any,
    covariates: Any,
    columns: list[Any],
    points: Array | None = None,
    points_name: str = "quantile",
) -> Any:
    """Return the table of what ``work`` gives for the rows x, which is lazy if they are.

    With ``points``, which are probabilities or times, a row has a line for each of them.
    """
    import pandas as pd

    if isinstance(x, np.ndarray):
        labelled = is_a(covariates, "pandas", "DataFrame", "Series")
        index = covariates.index if labelled else pd.RangeIndex(len(x))
        if points is not None:
            repeated = index.repeat(len(points))
            levels = [repeated.get_level_values(k) for k in range(index.nlevels)]
            names = [index.names[0] or "row"] if index.nlevels == 1 else index.names
            levels.append(np.tile(points, len(x)))
            index = pd.MultiIndex.from_arrays(levels, names=[*names, points_name])
        return pd.DataFrame(work(x), index, columns)
    import dask.dataframe as dd

    lengths = x.chunks[0]
    if points is not None:
        work = functools.partial(_with_points, work, points)
        columns = [points_name, *columns]
        lengths = tuple(n * len(points) for n in lengths)
    table = x.map_blocks(work, chunks=(lengths, (len(columns),)), meta=np.empty((0, 0)))
    return dd.from_dask_array(table, columns)


def _with_points(work: Callable[[Any], Array], points: Array, part: Array) -> Array:
    """Return a block's results, with each line's probability or time as a first column."""
    return np.column_stack([np.tile(points, len(part)), work(part)])


def _by_tiles(
    method: Callable[[Forecast], Array],
    model: Regression,
    values: dict[str, Any],
    uncertainty: Uncertainty | None,
    shape: tuple[int, ...],
    part: Array,
) -> Array:
    """Return a ``Forecast`` method's results for a block of rows, worked out a tile at a time.

    A tile is a run of rows that is small enough for a cache. ``shape`` is that of one line of the
    results, such as (3,) for an interval.
    """
    results = [np.empty((0, *shape))]
    for cut in cuts(len(part), model.d / 4):
        with np.errstate(all="ignore"):
            results.append(method(Forecast(model, values, uncertainty, split(model, part[cut]))))
    return np.concatenate(results)
