"""From a response and covariates to checked rows, and a model with its starts and bandwidth."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.rows import Rows
from mmd_scale.data.survey import survey, with_variation
from mmd_scale.kernels import Kernel
from mmd_scale.models.base import Frame, robust_sigma
from mmd_scale.notes import Note, note
from mmd_scale.regression import identification, thin_designs
from mmd_scale.regression.design import Design
from mmd_scale.regression.families.base import Scales, Start
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array


def declared(
    response: Any, covariates: Any, family: Any, fixed: Mapping[str, Any], nan_policy: str
) -> tuple[Rows, Regression]:
    """Rows that no pass has checked yet, and the model in the user's units."""
    design = Design.of(covariates, response)
    rows = design.rows(response, covariates, nan_policy)
    model = Regression(family, fixed, design, rows.d - 1)
    return replace(rows, cleaner=replace(rows.cleaner, demand=model.family.demand)), model


def prepared(
    rows: Rows, model: Regression, kernel: Kernel, bandwidth: Any, seed: int, allow_separation: bool
) -> tuple[Rows, Regression]:
    """Surveyed rows whose design can be fitted, and the model in their standard units."""
    given = bandwidths.given(bandwidth, 1)
    rows = _checked(survey(rows)[0], model)
    frame = _frame(rows, model, kernel, seed)
    designer = functools.partial(_design, frame, model.free[:-1])
    names = np.array(["the intercept", *_names(rows)])[model.free[:-1]].tolist()
    if names:
        rows = identification.independent(rows, designer, names)
        if model.family.atoms and not allow_separation:
            rows = identification.unseparated(rows, designer, names, model.family.atoms)
    return rows, _started(model, frame, rows.subsample, bandwidth if given is None else given[0])


def at_bandwidth(model: Regression, sample: Array, bandwidth: float) -> Regression:
    frame = replace(model.frame, centre=np.r_[0.0, model.frame.centre[1:]])
    return _started(model, frame, sample, bandwidth)


def notes(rows: Rows, model: Regression) -> list[Note]:
    found, family = thin_designs.notes(rows, model, _names(rows)), model.family
    if share := 1 - family.inside(rows.subsample[:, 0]).mean():
        found.append(note("outside-support", share=share, support=family.support, model=model.name))
    return found


def _names(rows: Rows) -> list[str]:
    return (
        list(map(repr, rows.columns))
        if rows.columns
        else [f"column {k}" for k in range(rows.d - 1)]
    )


def _checked(rows: Rows, model: Regression) -> Rows:
    if rows.count <= model.space.size:
        raise ValueError(
            f"too few rows: there are {rows.count}, and a regression needs more than its "
            f"{model.space.size} parameters"
        )
    rows = with_variation(rows)
    flat = (rows.subsample == rows.subsample[0]).all(axis=0)
    if flat[0]:
        raise ValueError(f"data is constant: every response is {rows.subsample[0, 0]:g}")
    if model.free[:2].all() and flat.any():
        column = int(flat.argmax()) - 1
        raise identification.Redundant(
            f"the covariate {_names(rows)[column]} is constant, so it cannot be told from the "
            "intercept, which is always added. Leave it out",
            column,
        )
    if model.family.inside(rows.subsample[:, 0]).mean() <= 0.5:
        raise ValueError(
            f"the {model.name} model is for responses that are {model.family.support}, and most "
            "of data is not"
        )
    return rows


def _frame(rows: Rows, model: Regression, kernel: Kernel, seed: int) -> Frame:
    """Covariates are centred only if the intercept and the coefficients can make up for it."""
    x = rows.subsample[:, 1:]
    centre = np.median(x, axis=0) * model.free[:2].all()
    ones = np.ones(rows.d)
    spread = robust_sigma(x, centre)
    return Frame(np.r_[0.0, centre], np.r_[1.0, spread], ones, ones, kernel, rows.count, seed)


def _design(frame: Frame, used: Array, rows: Array) -> Array:
    design = np.clip((rows - frame.centre) / frame.bandwidth, -1e140, 1e140)
    design[:, 0] = 1.0
    return design[:, used]


def _started(model: Regression, frame: Frame, sample: Array, bandwidth: Any) -> Regression:
    """The model in standard units, with its starts and the bandwidth from their residuals."""
    family, free = model.family, model.free[:-1]
    sample = sample[family.inside(sample[:, 0])]
    y, design = sample[:, 0], _design(frame, np.ones(model.d, bool), sample)
    z = family.linked(y)
    shift = family.centre(z) if free[0] else 0.0
    held = np.r_[
        model.fixed.get("intercept", 0.0), model.fixed.get("coef", 0.0) * frame.bandwidth[1:]
    ]
    starts = held[None]
    if free.any():
        rng = np.random.default_rng([frame.seed, 0x175])
        found = family.linear_starts(design[:, free], z - shift - design @ held, rng)
        starts = np.tile(held, (len(found), 1))
        starts[:, free] = found

    etas = shift + design @ starts.T
    eta = etas[:, family.most_trusted(z[:, None] - etas)]
    on_link = _rounded(z - eta, z, z - shift)
    if family.extra and family.extra not in model.fixed and (on_link == 0).mean() > 0.9:
        raise identification.ExactFit(
            f"the covariates fit the response exactly, "
            f"so there is no {family.extra} to estimate: fix it"
        )
    if isinstance(bandwidth, str):
        bandwidth = family.bandwidth(bandwidth, family.residuals(y, eta, on_link), model.fixed)

    typical = float(family.link.inverse(np.median(eta)))
    start = Start(float(bandwidth), bandwidths.sigma(on_link) or 1.0, typical)
    scales = Scales(frame.kernel, start.bandwidth, shift, family.unit(start))
    phi = np.full(len(starts), math.log(family.extra_start(start)))
    model = model.changed(scales=scales, starts=np.column_stack([starts / scales.unit, phi]))
    return model.bound(replace(frame, centre=np.r_[family.origin(shift), frame.centre[1:]]))


def _rounded(residuals: Array, z: Array, centred: Array) -> Array:
    """With 0 for what is only rounding."""
    sizes = np.abs(centred[centred != 0])
    noise = 1e-9 * (np.median(sizes) if len(sizes) else 0.0) + 4e-16 * np.median(np.abs(z))
    return np.where(np.abs(residuals) <= noise, 0.0, residuals)
