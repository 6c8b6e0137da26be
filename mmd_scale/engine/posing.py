"""From the user's data and settings to a Problem."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.convert import as_rows
from mmd_scale.data.rows import Rows
from mmd_scale.data.summary import Grid, summarise
from mmd_scale.data.summary_rule import SummaryRule
from mmd_scale.data.survey import survey
from mmd_scale.engine.bandwidth import efficient
from mmd_scale.engine.problem import Problem, tolerance
from mmd_scale.engine.settings import Settings
from mmd_scale.kernels import Kernel, kernel_named
from mmd_scale.models.base import Frame, Model
from mmd_scale.models.catalogue import as_fixed, resolve
from mmd_scale.objectives.contamination import contamination
from mmd_scale.regression import preparation
from mmd_scale.types import Array

_MOST_PARAMETERS = 2_000  # whose Hessian then takes 32 MB, and seconds to decompose
_ALPHA_TO_A_ROW = 10.0  # the calibrated alpha is seldom more, and then the rows are read again
_ONE_COLUMN_TOLERANCE = 1e-8  # which costs only kilobytes, and serves 10^10 rows


def check_model(model: Model) -> None:
    if not model.space.size:
        raise ValueError(f"every parameter of the {model.name} model is fixed: nothing is left")
    if model.space.size > _MOST_PARAMETERS:
        raise ValueError(
            f"the {model.name} model has {model.space.size:,} free parameters on {model.d:,} "
            f"columns, and the limit is {_MOST_PARAMETERS:,}. Rows come first: is data transposed?"
        )


def pose(data: Any, settings: Settings, alpha: float | None = None) -> Problem:
    """One pass if the bandwidth is known, and otherwise two."""
    if settings.covariates is not None:
        return pose_regression(data, settings, alpha)
    rows, kernel = as_rows(data, "data", settings.nan_policy), kernel_named(settings.kernel)
    model = resolve(settings.model, settings.fixed, rows.d)
    check_model(model)
    gamma = bandwidths.given(settings.bandwidth, rows.d)
    if gamma is None and settings.bandwidth == "robust":
        gamma = model.known_bandwidth()
    rule = SummaryRule.of(settings.summary, kernel, rows.d)

    def grid_for(rows: Rows) -> Grid | None:
        if gamma is None or not rule.wants(rows):
            return None
        n = 10**10 if rows.lengths is None else rows.count
        allowed = tolerance(max(_ALPHA_TO_A_ROW * n, alpha or 0))
        return Grid.within(
            min(allowed, _ONE_COLUMN_TOLERANCE) if rows.d == 1 else allowed, kernel, gamma
        )

    # With one column the tolerance does not depend on n, which may not be known yet.
    early = grid_for(rows) if rows.d == 1 or rows.lengths else None
    rows, found = survey(rows, early)
    rows = model.admitted(rows)
    declared, by_rule = model, gamma is None

    def bound(bandwidth: Any) -> Model:
        return declared.bound(_frame(rows, np.zeros(rows.d) + bandwidth, kernel, settings.seed))

    model = bound(model.bandwidth_by_rule(settings.bandwidth, rows.subsample) if by_rule else gamma)
    if by_rule and settings.bandwidth == "robust":
        model = efficient(model, rows.subsample, bound)
    gamma = model.bandwidth
    if early is None and (grid := grid_for(rows)):
        found = summarise(rows, grid)
    return _problem(model, rows, settings, rule=rule, alpha=alpha).on(rule.outcome(rows, found))


def pose_regression(
    response: Any, settings: Settings, alpha: float | None = None, allow_separation: bool = False
) -> Problem:
    rule, kernel = (
        SummaryRule(settings.summary, "a regression has no summary"),
        kernel_named(settings.kernel),
    )
    rows, model = preparation.declared(
        response, settings.covariates, settings.model, as_fixed(settings.fixed), settings.nan_policy
    )
    check_model(model)
    if settings.estimate_contamination and model.family.demand:
        raise ValueError(
            f"estimate_contamination is impossible for responses that are {model.family.support}: "
            "none is far out"
        )
    rows, model = preparation.prepared(
        rows, model, kernel, settings.bandwidth, settings.seed, allow_separation
    )
    if isinstance(settings.bandwidth, str) and settings.bandwidth == "robust":
        rebuild = functools.partial(preparation.at_bandwidth, model, rows.subsample)
        model = efficient(model, rows.subsample, rebuild)
    notes = tuple(preparation.notes(rows, model))
    problem = _problem(model, rows, settings, rule=rule, alpha=alpha, notes=notes)
    return problem.on(rule.outcome(rows, None))


def _problem(model: Model, rows: Rows, settings: Settings, **details: Any) -> Problem:
    share = contamination(settings.estimate_contamination)
    return Problem(model=model, data=rows, rows=rows, contamination=share, **details)


def _frame(rows: Rows, gamma: Array, kernel: Kernel, seed: int) -> Frame:
    sample = rows.subsample
    low, centre, high = np.quantile(sample, [0.25, 0.5, 0.75], axis=0)
    sigma = np.array([bandwidths.sigma(column) for column in sample[:512].T])
    sigma = np.where(sigma > 0, sigma, gamma)
    return Frame(centre, gamma, sigma / gamma, (high - low) / gamma, kernel, rows.count, seed)
