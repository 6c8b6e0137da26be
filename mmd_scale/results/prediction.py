"""A regression's responses at new covariates: their means, intervals and draws."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from mmd_scale.arrays import cuts
from mmd_scale.data import assembly
from mmd_scale.data.frames import is_a
from mmd_scale.engine.inputs import Inputs
from mmd_scale.errors import one_of
from mmd_scale.models.base import Model, Standardization
from mmd_scale.regression.model import Regression, Split
from mmd_scale.results.entries import Entries, critical
from mmd_scale.types import Array

_COLUMNS = ["estimate", "lower", "upper"]


def new_rows(
    model: Model,
    named: Mapping[str, Any],
    covariates: Any,
    given: Mapping[str, Any],
    unseen: str,
    counts: bool,
) -> tuple[Regression, Any]:
    """The model in the user's units, and a matrix for it that lacks only the response.

    Without trials a binomial's mean is its probability. They are needed for ``counts``.
    """
    if not isinstance(model, Regression):
        raise ValueError("predict is for a regression, and this fit had no covariates")
    one_of("unseen", unseen, ("raise", "nan"))
    named = dict.fromkeys(name for name in model.constants if given.get(name) is not None) | dict(
        named
    )
    counts = counts or given.get("trials") is not None
    tail = tuple(name for name in ("offset", "trials")[: 1 + counts] if name in named)
    inputs = Inputs.like(model, named, (None, covariates), given, tail)
    design = replace(model.design, lenient=unseen == "nan")
    matrix = assembly.side_by_side([design.covariates(inputs.covariates), *inputs.some(tail)])[0]
    constants = {k: v for k, v in model.constants.items() if counts or k != "trials"}
    d = 1 + model.width + len(tail)
    return model.changed(
        tail=tail, constants=constants, d=d, units=Standardization.plain(d)
    ), matrix


def split(model: Regression, part: Any) -> Split:
    return model.split(np.column_stack([np.zeros(len(part)), part]).astype(float))


def predicted(
    estimates: Entries,
    named: Mapping[str, Any],
    covariates: Any,
    given: Mapping[str, Any],
    interval: str | None,
    level: float,
    unseen: str,
) -> Any:
    one_of("interval", interval, (None, "mean", "response"))
    reach = critical(level, estimates.freedom)
    model, x = new_rows(estimates.model, named, covariates, given, unseen, interval == "response")
    values, covariance = estimates.space.values_at(estimates.theta), None
    if interval:
        covariance = estimates.entry_covariance
    work = functools.partial(
        _block, model, values, covariance, reach, level if interval == "response" else None
    )
    if isinstance(x, np.ndarray):
        import pandas as pd

        index = covariates.index if is_a(covariates, "pandas", "DataFrame", "Series") else None
        return pd.DataFrame(work(x), index, _COLUMNS) if interval else work(x)
    if not interval:
        return x.map_blocks(work, drop_axis=1, meta=np.empty(0), token="predict")
    import dask.dataframe as dd

    return dd.from_dask_array(
        x.map_blocks(work, chunks=(x.chunks[0], (3,)), meta=np.empty((0, 0))), _COLUMNS
    )


def _block(
    model: Regression,
    values: dict[str, Any],
    covariance: Array | None,
    reach: float,
    level: float | None,
    part: Any,
) -> Array:
    found = [np.empty((0,) if covariance is None else (0, 3))]
    for cut in cuts(len(part), max(model.width, 1) / 4):
        rows = split(model, part[cut])
        family = rows.family.given(shape=values.get(rows.family.shape_name or ""))
        eta, extra = (
            values["intercept"] + rows.x @ values["coef"] + rows.offset,
            values.get(family.extra or ""),
        )
        mean = family.expected(family.link.inverse(eta), extra)
        if covariance is None:
            found.append(mean)
        elif level is None:
            found.append(
                np.column_stack(
                    [mean, *_of_the_mean(family, rows.x, eta, extra, covariance, reach)]
                )
            )
        else:
            ends = _of_a_response(family, eta, reach * _errors(rows.x, covariance), extra, level)
            found.append(np.column_stack([mean, *ends]))
    return np.concatenate(found)


def _errors(x: Any, covariance: Array, by_extra: float = 0.0) -> Array:
    """Of eta, plus a multiple of the extra parameter."""
    x = x if isinstance(x, np.ndarray) else x.toarray()
    x = np.column_stack([np.ones(len(x)), x, np.full(len(x), by_extra)])[:, : len(covariance)]
    return np.sqrt(np.abs(np.vecdot(x @ covariance[: x.shape[1], : x.shape[1]], x)))


def _of_the_mean(
    family: Any, x: Any, eta: Array, extra: Any, covariance: Array, reach: float
) -> list[Array]:
    by_extra = 0.0
    if extra is not None:  # a lognormal mean moves with it
        moved = [family.link.apply(family.expected(0.5, extra * step)) for step in (0.999, 1.001)]
        by_extra = float(moved[1] - moved[0]) / (0.002 * extra)
    margin = reach * _errors(x, covariance, by_extra)
    return [family.expected(family.link.inverse(eta + sign * margin), extra) for sign in (-1, 1)]


def _of_a_response(family: Any, eta: Array, margin: Array, extra: Any, level: float) -> list[Array]:
    """The law's own quantiles, each moved out as independent errors add, on the link's scale."""
    ends, link = [], family.link
    for sign in (-1, 1):
        chance = (1 + sign * level) / 2
        score, law = sign * -ndtri((1 - level) / 2), family.law(link.inverse(eta), extra)
        own = _spread(family, eta, extra, law) * abs(score)
        ends.append(
            family.law(link.inverse(eta + sign * (np.hypot(own, margin) - own)), extra).ppf(chance)
        )
    return ends


def _spread(family: Any, eta: Array, extra: Any, law: Any) -> Array:
    """The law's deviation, as a change of eta."""
    step = 1e-6 * (1 + np.abs(eta))
    means = [family.expected(family.link.inverse(eta + each), extra) for each in (step, -step)]
    deviation = law.std()
    deviation = np.where(np.isfinite(deviation), deviation, law.ppf(ndtr(1)) - law.median())
    return deviation * 2 * step / np.maximum(means[0] - means[1], 1e-300)


def responses(
    model: Regression, values: Mapping[str, Any], rows: Split, rng: np.random.Generator
) -> Array:
    """One for each row, and NaN for a row with a missing value."""
    family = rows.family.given(shape=values.get(rows.family.shape_name or ""))
    eta = values["intercept"] + rows.x @ values["coef"] + rows.offset
    drawn = family.draw(
        rng, family.link.inverse(np.nan_to_num(eta)), values.get(family.extra or "")
    )
    return np.where(np.isnan(eta), np.nan, drawn)
