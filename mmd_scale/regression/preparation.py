"""From a response and covariates to checked rows, and a model with its starts and bandwidth."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from mmd_scale.arrays import sorted_quantiles
from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.rows import Rows
from mmd_scale.data.survey import SUBSAMPLE, with_variation
from mmd_scale.errors import Refusal
from mmd_scale.families.responses.base import Start
from mmd_scale.kernels import Kernel
from mmd_scale.models.base import Standardization, robust_sigma
from mmd_scale.notes import Note, note
from mmd_scale.regression import identification, thin_designs
from mmd_scale.regression.model import Regression
from mmd_scale.regression.starts import STREAM, by_levels, high_breakdown, without_leverage
from mmd_scale.types import Array


def prepare(
    rows: Rows, model: Regression, kernel: Kernel, bandwidth: Any, seed: int, allow_separation: bool
) -> tuple[Rows, Regression]:
    """Surveyed rows whose design can be fitted, and the model in their standard units."""
    given = bandwidths.given(bandwidth, 1)
    rows = _checked(_with_every_level(rows), model)
    units = _standardization(rows, model, kernel, seed)
    designer = functools.partial(_design, units, model.free[:-2])
    names = np.array(["the intercept", *_names(rows, model)])[model.free[:-2]].tolist()
    if names:
        rows = identification.independent(rows, designer, names)
        if model.family.atoms and not allow_separation:
            rows = identification.unseparated(rows, designer, names, model.family.atoms)
    return rows, _started(
        model.changed(units=units), rows, bandwidth if given is None else given[0]
    )


def notes(rows: Rows, model: Regression) -> list[Note]:
    """Return what the rows alone show. Stacked groups that have notes of their own are refused."""
    names, family = _names(rows, model), model.split(rows.subsample).family
    share = 1 - family.inside(rows.subsample[..., 0]).mean(axis=-1)
    if found := thin_designs.few_rows(rows, model):
        rare = []
    else:
        rare = thin_designs.rare_levels(rows, model, names)
    if (
        rows.stacked
        and (own := (share > 0) | np.isin(np.arange(len(share)), [k for k, _ in rare])).any()
    ):
        raise Refusal("some groups have rare levels, or rows outside the support", groups=own)
    found += [each for _, each in rare]
    if np.any(share):
        found.append(note("outside-support", share=share, support=family.support, model=model.name))
    return found


def _with_every_level(rows: Rows) -> Rows:
    """A packed factor's rarer levels join the subsample from the pilot, which spares passes."""
    if not (packing := rows.cleaner.packing) or rows.pilot is None or rows.all_sampled:
        return rows
    x = packing.sparse(rows.pilot.x, np.zeros(packing.width), np.ones(packing.width)).tocsc()
    x.eliminate_zeros()
    rare = np.flatnonzero(np.count_nonzero(rows.subsample[:, 1 : 1 + packing.width], axis=0) < 4)
    more = np.unique(
        np.concatenate(
            [x.indices[:0], *(x.indices[x.indptr[k] : x.indptr[k + 1]][:4] for k in rare)]
        )
    )
    return replace(rows, subsample=np.vstack([rows.subsample, packing.dense(rows.pilot.x[more])]))


def _names(rows: Rows, model: Regression) -> list[str]:
    return (
        list(map(repr, rows.columns))
        if rows.columns
        else [f"column {k}" for k in range(model.width)]
    )


def _checked(rows: Rows, model: Regression) -> Rows:
    if rows.count <= model.space.size:
        raise identification.Redundant(
            f"too few rows: there are {rows.count}, and a regression needs more than its "
            f"{model.space.size} parameters",
            model.width - 1,
            "tiny",
            groups=True,
        )
    sample = (rows := with_variation(rows)).samples
    flat = (sample == sample[:, :1]).all(axis=1)
    if flat[:, 0].any():
        value = sample[flat[:, 0].argmax(), 0, 0]
        raise Refusal(f"data is constant: every response is {value:g}", "constant", flat[:, 0])
    if model.free[0] and (flat := flat[:, model.covariate_columns] & model.free[1:-2]).any():
        column = int(flat.any(axis=0).argmax())
        raise identification.Redundant(
            f"the covariate {_names(rows, model)[column]} is constant, so it cannot be told from "
            "the intercept, which is always added. Leave it out",
            column,
            "constant",
            flat.any(axis=1),
        )
    family = model.split(rows.subsample).family
    if family.trials is not None and np.any((family.trials < 1) | (family.trials % 1 > 0)):
        raise ValueError("trials must be whole numbers, of at least 1")
    if (outside := family.inside(rows.subsample[..., 0]).mean(axis=-1) <= 0.5).any():
        raise Refusal(
            f"the {model.name} model is for responses that are {model.family.support}, and most "
            "of data is not",
            groups=outside,
        )
    return rows


def _standardization(rows: Rows, model: Regression, kernel: Kernel, seed: int) -> Standardization:
    """Covariates are centred only if the intercept and the coefficients can make up for it."""
    own = ..., model.covariate_columns
    x, centred = rows.subsample[own], model.free[1:-2] & model.free[0]
    if packing := model.design.packing:  # which keeps its zeros
        centred &= np.isin(np.arange(model.width), packing.plain)
    ones = np.ones((*x.shape[:-2], rows.d))
    centre, spread = 0 * ones, ones.copy()
    centre[own] = np.median(x, axis=-2) * centred
    spread[own] = _widths(x.mT, robust_sigma(x, centre[own]))
    return Standardization(centre, spread, ones, ones, kernel, rows.count, seed)


def _widths(columns: Array, sigma: Array) -> Array:
    """A spline's column is all but 0 in most rows, and its width is that of the others."""
    gaps, count = bandwidths.bulk_distances(columns, np.abs(columns).max(axis=-1) + 1e-300)
    wide = sorted_quantiles(gaps, 0.9, (gaps == 0).sum(axis=-1), count)
    return np.where(wide > 10 * sigma, wide / 2, sigma)


def _design(units: Standardization, used: Array, rows: Array) -> Array:
    design = units.standardise(rows)[..., : len(used)]
    design[..., 0] = 1.0
    return design[..., used]


def _started(model: Regression, rows: Rows, bandwidth: Any) -> Regression:
    """Return the model with its robust linear starts, and the bandwidth from their residuals."""

    def by_group(value: Any) -> Any:
        return np.zeros((len(y), 1)) + np.reshape(value, (-1, 1)) if rows.stacked else float(value)

    packed = rows.pilot if model.design.packing else None
    sample = packed.x if packed else model.units.standardise(rows.subsample)
    inside = model.split(sample).family.inside(sample[..., 0])
    y, x, offset, family = model.split(sample if inside.all() else sample[inside])
    z, ones = family.linked(y), np.ones((*y.shape, 1))
    design = sparse.hstack([ones, x], "csr") if packed else np.concatenate([ones, x], axis=-1)
    shift = by_group(family.centre(z - offset) if model.free[0] else 0.0)
    linear = _linear_starts(model, design, z - offset - shift)
    etas = np.expand_dims(shift + offset, -1) + design @ linear.mT
    eta = etas[..., family.most_trusted(z[..., None] - etas)]
    on_link = _rounded(z - eta, z, z - shift)
    exact = (on_link == 0).mean(axis=-1) > 0.9
    if family.extra and family.extra not in model.fixed and exact.any():
        raise identification.ExactFit(
            f"the covariates fit the response exactly, "
            f"so there is no {family.extra} to estimate: fix it",
            groups=exact,
        )
    if isinstance(bandwidth, str):
        residuals = family.residuals(y, eta, on_link)[..., :: max(y.shape[-1] // SUBSAMPLE, 1)]
        bandwidth = family.bandwidth(bandwidth, residuals, model.fixed)
    typical = np.median(family.expected(family.link.inverse(eta), 0.0), axis=-1)
    sigma = bandwidths.sigma(on_link)
    start = Start(*map(by_group, (bandwidth, np.where(sigma > 0, sigma, 1.0), typical)))
    return model.changed(linear_starts=linear).started(start, shift, family)


def _linear_starts(model: Regression, design: Any, z: Array) -> Array:
    """Return robust coefficients of the standardised design, of shape (..., starts, columns)."""
    free, coef = model.free[:-2], np.nan_to_num(model.fixed.get("coef", model.known))
    held = np.full((*z.shape[:-1], 1, len(free)), float(model.fixed.get("intercept", 0.0)))
    held[..., 0, 1:] = coef * model.units.bandwidth[..., model.covariate_columns]
    if not free.any():
        return held
    rng, rest = np.random.default_rng([model.units.seed, STREAM]), z - (design @ held.mT)[..., 0]
    # Half of a binary response's rows are equal, and trimmed squares would fit only those.
    dense = without_leverage if model.binary else functools.partial(high_breakdown, rng=rng)
    if sparse.issparse(design):
        found = by_levels(design[:, free], rest, dense)
    else:
        found = dense(design[..., free], rest)
    starts = np.repeat(held, found.shape[-2], axis=-2)
    starts[..., free] = found
    return starts


def _rounded(residuals: Array, z: Array, centred: Array) -> Array:
    """Return the residuals, with 0 for what is only rounding."""
    sizes = np.sort(np.abs(centred))
    typical = sorted_quantiles(sizes, 0.5, (sizes == 0).sum(axis=-1))
    noise = 1e-9 * typical + 4e-16 * np.median(np.abs(z), axis=-1)
    return np.where(np.abs(residuals) <= noise[..., None], 0.0, residuals)
