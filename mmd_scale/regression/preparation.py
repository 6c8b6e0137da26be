"""From a response and covariates to checked rows, and a model with its starts and bandwidth."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.rows import Rows
from mmd_scale.data.survey import with_variation
from mmd_scale.kernels import Kernel
from mmd_scale.models.base import Standardization, robust_sigma
from mmd_scale.notes import Note, note
from mmd_scale.regression import identification, thin_designs
from mmd_scale.regression.families.base import Scales, Start
from mmd_scale.regression.model import Regression
from mmd_scale.regression.starts import STREAM, by_levels
from mmd_scale.types import Array

_SHAPE = 5.0  # a start for the degrees of freedom of a t law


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
    return rows, _started(model, units, rows, bandwidth if given is None else given[0])


def at_bandwidth(model: Regression, rows: Rows, bandwidth: float) -> Regression:
    units = replace(model.units, centre=np.r_[0.0, model.units.centre[1:]])
    return _started(model, units, rows, bandwidth)


def notes(rows: Rows, model: Regression) -> list[Note]:
    found, family = (
        thin_designs.notes(rows, model, _names(rows, model)),
        model.split(rows.subsample).family,
    )
    if share := 1 - family.inside(rows.subsample[:, 0]).mean():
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
        )
    rows = with_variation(rows)
    flat = (rows.subsample == rows.subsample[0]).all(axis=0)
    if flat[0]:
        raise ValueError(f"data is constant: every response is {rows.subsample[0, 0]:g}")
    if model.free[0] and (flat := flat[model.covariate_columns] & model.free[1:-2]).any():
        column = int(flat.argmax())
        raise identification.Redundant(
            f"the covariate {_names(rows, model)[column]} is constant, so it cannot be told from "
            "the intercept, which is always added. Leave it out",
            column,
        )
    family = model.split(rows.subsample).family
    if family.trials is not None and np.any((family.trials < 1) | (family.trials % 1 > 0)):
        raise ValueError("trials must be whole numbers, of at least 1")
    if family.inside(rows.subsample[:, 0]).mean() <= 0.5:
        raise ValueError(
            f"the {model.name} model is for responses that are {model.family.support}, and most "
            "of data is not"
        )
    return rows


def _standardization(rows: Rows, model: Regression, kernel: Kernel, seed: int) -> Standardization:
    """Covariates are centred only if the intercept and the coefficients can make up for it."""
    x, centred = rows.subsample[:, model.covariate_columns], model.free[1:-2] & model.free[0]
    if packing := model.design.packing:  # which keeps its zeros
        centred &= np.isin(np.arange(model.width), packing.plain)
    centre, spread, ones = np.zeros(rows.d), np.ones(rows.d), np.ones(rows.d)
    centre[model.covariate_columns] = middle = np.median(x, axis=0) * centred
    spread[model.covariate_columns] = list(map(_width, x.T, robust_sigma(x, middle)))
    return Standardization(centre, spread, ones, ones, kernel, rows.count, seed)


def _width(column: Array, sigma: float) -> float:
    """A spline's column is all but 0 in most rows, and its width is that of the others."""
    gaps = bandwidths.bulk_distances(column, np.abs(column).max())
    wide = float(np.quantile(gaps[gaps > 0], 0.9)) if gaps.any() else 0.0
    return wide / 2 if wide > 10 * sigma else sigma


def _design(units: Standardization, used: Array, rows: Array) -> Array:
    design = np.clip((rows - units.centre) / units.bandwidth, -1e140, 1e140)[:, : len(used)]
    design[:, 0] = 1.0
    return design[:, used]


def _started(model: Regression, units: Standardization, rows: Rows, bandwidth: Any) -> Regression:
    """The model in standard units, with its starts and the bandwidth from their residuals."""
    free, raw = model.free[:-2], model.changed(units=units)
    if model.design.packing and rows.pilot:
        sample = rows.pilot.x
    else:
        sample = np.clip((rows.subsample - units.centre) / units.bandwidth, -1e140, 1e140)
    y, x, offset, family = raw.split(sample[raw.split(sample).family.inside(sample[:, 0])])
    ones, dense = np.ones((len(y), 1)), isinstance(x, np.ndarray)
    design, z = np.hstack([ones, x]) if dense else sparse.hstack([ones, x], "csr"), family.linked(y)
    shift = family.centre(z - offset) if free[0] else 0.0
    coef = np.nan_to_num(model.fixed.get("coef", model.known))
    held = np.r_[model.fixed.get("intercept", 0.0), coef * units.bandwidth[model.covariate_columns]]
    starts = held[None]
    if free.any():
        rng, rest = np.random.default_rng([units.seed, STREAM]), z - offset - shift - design @ held
        found = (
            family.linear_starts(design[:, free], rest, rng)
            if dense
            else by_levels(design[:, free], rest)
        )
        starts = np.tile(held, (len(found), 1))
        starts[:, free] = found
    etas = shift + np.reshape(offset, (-1, 1)) + design @ starts.T
    eta = etas[:, family.most_trusted(z[:, None] - etas)]
    on_link = _rounded(z - eta, z, z - shift)
    if family.extra and family.extra not in model.fixed and (on_link == 0).mean() > 0.9:
        raise identification.ExactFit(
            f"the covariates fit the response exactly, "
            f"so there is no {family.extra} to estimate: fix it"
        )
    if isinstance(bandwidth, str):
        bandwidth = family.bandwidth(
            bandwidth, family.residuals(y, eta, on_link)[:: max(len(y) // 4096, 1)], model.fixed
        )

    typical = float(np.median(family.expected(family.link.inverse(eta), 0.0)))
    start = Start(float(bandwidth), bandwidths.sigma(on_link) or 1.0, typical)
    scales = Scales(units.kernel, start.bandwidth, shift, family.unit(start))
    phi = np.tile([math.log(family.extra_start(start)), math.log(_SHAPE)], (len(starts), 1))
    model = model.changed(scales=scales, starts=np.column_stack([starts / scales.unit, phi]))
    return model.bound(replace(units, centre=np.r_[family.origin(shift), units.centre[1:]]))


def _rounded(residuals: Array, z: Array, centred: Array) -> Array:
    """With 0 for what is only rounding."""
    sizes = np.abs(centred[centred != 0])
    noise = 1e-9 * (np.median(sizes) if len(sizes) else 0.0) + 4e-16 * np.median(np.abs(z))
    return np.where(np.abs(residuals) <= noise, 0.0, residuals)
