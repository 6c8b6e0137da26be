"""From a response and covariates to a Problem."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.api import identification, small_sample
from mmd_scale.api.problem import Problem, Settings, check_model
from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.design import Design, joined
from mmd_scale.data.rows import Rows
from mmd_scale.data.survey import survey, with_variation
from mmd_scale.kernels import Kernel
from mmd_scale.models.base import Frame, robust_sigma
from mmd_scale.models.catalogue import as_fixed
from mmd_scale.models.regression import Regression
from mmd_scale.models.regression_starts import linear_starts
from mmd_scale.types import Array

_NO_SUMMARY = "a regression has no summary"


class ExactFit(ValueError):
    """The residuals vanish, so there is no scale to estimate."""


def pose_regression(response: Any, settings: Settings, allow_separation: bool = False) -> Problem:
    if settings.summary:
        raise ValueError(f"summary=True is impossible: {_NO_SUMMARY}")
    design = Design.of(settings.covariates)
    rows = joined(response, settings.covariates, design, settings.nan_policy)
    model = Regression(settings.model, as_fixed(settings.fixed), rows.d - 1)
    check_model(model)
    given = bandwidths.given(settings.bandwidth, 1)
    if model.name == "bernoulli":
        if settings.estimate_contamination:
            raise ValueError(
                "estimate_contamination is impossible for 0/1 responses: none is far out"
            )
        rows = replace(rows, cleaner=replace(rows.cleaner, binary=True))
    rows = _checked(survey(rows)[0], model)
    frame = _frame(rows, model, Kernel(settings.kernel), settings.seed)
    designer = functools.partial(_design, frame, model.free[:-1])
    names = np.array(["the intercept", *_names(rows)])[model.free[:-1]].tolist()
    if names:
        rows = identification.independent(rows, designer, names)
        if model.name in ("bernoulli", "poisson") and not allow_separation:
            rows = identification.unseparated(rows, designer, names, model.name == "poisson")
    model = _started(
        model, frame, rows.subsample, settings.bandwidth if given is None else given[0]
    )
    standard = rows.kept().standardised(model.frame.centre, model.frame.bandwidth)
    contaminated, cautions = (
        settings.estimate_contamination,
        small_sample.cautions(rows, model, _names(rows)),
    )
    return Problem(model, rows, standard, contaminated, None, _NO_SUMMARY, design, cautions)


def _names(rows: Rows) -> list[str]:
    return (
        list(map(repr, rows.columns))
        if rows.columns
        else [f"column {k}" for k in range(rows.d - 1)]
    )


def _checked(rows: Rows, model: Regression) -> Rows:
    if rows.n <= model.space.size:
        raise ValueError(
            f"too few rows: there are {rows.n}, and a regression needs more than its "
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
    return Frame(np.r_[0.0, centre], np.r_[1.0, spread], ones, ones, kernel, rows.n, seed)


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
    shift = float(np.median(z)) if free[0] and model.name != "bernoulli" else 0.0
    held = np.r_[
        model.fixed.get("intercept", 0.0), model.fixed.get("coef", 0.0) * frame.bandwidth[1:]
    ]
    rng = np.random.default_rng([frame.seed, 0x175])
    found = linear_starts(
        design[:, free], z - shift - design @ held, model.name == "bernoulli", rng
    )
    starts = np.tile(held, (len(found), 1))
    starts[:, free] = found

    eta = shift + design @ starts.T
    best = 0 if model.name != "poisson" else int(np.abs(z[:, None] - eta).mean(axis=0).argmin())
    on_link = _rounded(z - eta[:, best], z, z - shift)
    residuals = (
        on_link if model.name == "normal" else (y - family.mean(eta[:, best])) * (on_link != 0)
    )
    if family.extra and family.extra not in model.fixed and (on_link == 0).mean() > 0.9:
        raise ExactFit(
            f"the covariates fit the response exactly, "
            f"so there is no {family.extra} to estimate: fix it"
        )
    gamma = _bandwidth(model, bandwidth, residuals)

    sigma, typical = bandwidths.sigma(on_link) or 1.0, float(family.mean(np.median(eta[:, best])))
    unit = {"normal": gamma, "poisson": max(typical, 1.0) ** -0.5, "bernoulli": 1.0}
    step = unit.get(model.name, min(sigma, 1.0))
    extra = {"normal": sigma / gamma, "gamma": sigma**-2 + 0.5}.get(model.name, 1.0)
    if model.name == "beta":
        extra = 1 + 1 / (sigma**2 * max(typical * (1 - typical), 1e-9))
    starts = np.column_stack([starts / step, np.full(len(starts), math.log(extra))])
    if model.name == "normal":
        frame = replace(frame, centre=np.r_[shift, frame.centre[1:]])
    return model.changed(shift=shift, unit=step, gamma=gamma, starts=starts).bound(frame)


def _rounded(residuals: Array, z: Array, centred: Array) -> Array:
    """With 0 for what is only rounding."""
    sizes = np.abs(centred[centred != 0])
    noise = 1e-9 * (np.median(sizes) if len(sizes) else 0.0) + 4e-16 * np.median(np.abs(z))
    return np.where(np.abs(residuals) <= noise, 0.0, residuals)


def _bandwidth(model: Regression, bandwidth: Any, residuals: Array) -> float:
    """The robust rule over the square root of 2, which is sigma; at least 1 for whole numbers."""
    if not isinstance(bandwidth, str):
        return float(bandwidth)
    if model.name == "bernoulli":
        return 1.0
    if "scale" in model.fixed and (bandwidth == "robust" or not residuals.any()):
        return float(model.fixed["scale"])
    if np.ptp(residuals) == 0:
        return 1.0
    gamma = float(bandwidths.by_rule(bandwidth, residuals[:, None])[0])
    gamma /= math.sqrt(2) if bandwidth == "robust" else 1.0
    return max(gamma, 1.0) if model.name == "poisson" else gamma
