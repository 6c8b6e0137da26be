"""From the user's arguments to a model and rows in standard units."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.convert import as_rows
from mmd_scale.data.design import Design
from mmd_scale.data.rows import Rows
from mmd_scale.data.summary import MOST_POINTS, Grid, Summary, obstacle, summarise
from mmd_scale.data.survey import SUBSAMPLE, survey, with_variation
from mmd_scale.errors import one_of, whole_number
from mmd_scale.kernels import Kernel
from mmd_scale.models.base import Frame, Model
from mmd_scale.models.catalogue import resolve
from mmd_scale.models.parameters import Parameter, Space
from mmd_scale.models.priors import CONTAMINATION
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.objectives.objective import Objective

_PAYS_FROM = (2_000, 100_000, 1_000_000)  # rows, by the number of columns
_MOST_PARAMETERS = 2_000


@dataclass(frozen=True)
class Settings:
    """The arguments that ``fit`` and ``sample`` share."""

    model: Any = "normal"
    fixed: Any = None
    covariates: Any = None
    kernel: str = "gaussian"
    bandwidth: Any = "robust"
    estimate_contamination: bool = False
    nan_policy: str = "raise"
    summary: bool | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        Kernel(self.kernel)
        one_of("summary", self.summary, (None, True, False))
        one_of("estimate_contamination", self.estimate_contamination, (True, False))
        whole_number("seed", self.seed, 0)


@dataclass(frozen=True)
class Problem:
    """``data`` is in the user's units. ``rows`` is it, or its summary, in standard units."""

    model: Model
    data: Rows
    rows: Rows
    contaminated: bool
    summary: Summary | None = None
    why_exact: str | None = None
    design: Design | None = None
    cautions: tuple[str, ...] = ()

    @property
    def space(self) -> Space:
        """The model's parameters, and last the contamination if it is estimated."""
        return space_of(self.model, self.contaminated)

    @property
    def closeness(self) -> float:
        """Roughly E k(X, X'), which is what B would be for a perfect model."""
        if self.design:  # each row has a law of its own
            return 0.0
        some = self.rows.subsample[:128]
        total = self.model.frame.kernel.field(some, some).sum()
        return float(total - len(some)) / len(some) ** 2

    def objective(self) -> Objective:
        return Objective(criterion_for(self.model), self.rows, self.contaminated)

    def small_objective(self) -> Objective:
        """The objective if it has few points, and otherwise that of the subsample."""
        if self.rows.size <= SUBSAMPLE and not self.rows.lazy:
            return self.objective()
        rows = Rows([self.rows.subsample], self.rows.d, [len(self.rows.subsample)])
        return replace(self.objective(), rows=rows)

    def good_for(self, alpha: float, demanded: bool | None) -> Problem:
        """This problem, summarised again or exact if its summary is too coarse for alpha."""
        if self.summary is None or self.summary.grid.bound <= _tolerance(alpha):
            return self
        frame = self.model.frame
        grid = Grid.within(_tolerance(2 * alpha), frame.kernel, frame.bandwidth)
        fine = grid.bound <= _tolerance(alpha)
        found = summarise(self.data, grid) if fine else None
        why = _TOO_LARGE if fine else f"rounding keeps a summary too coarse for alpha = {alpha:g}"
        return _assembled(self.model, self.data, self.contaminated, found, why, demanded)


def space_of(model: Model, contaminated: bool) -> Space:
    if not contaminated:
        return model.space
    return Space([*model.space.parameters, Parameter(CONTAMINATION)], model.space.fixed)


_TOO_LARGE = f"a summary would exceed {MOST_POINTS:,} points"


def _tolerance(alpha: float) -> float:
    """An error of this size in MMD moves the posterior by 1% of its standard deviation."""
    return 0.01 / math.sqrt(2 * alpha)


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
        from mmd_scale.api.regression import pose_regression

        return pose_regression(data, settings)
    rows, kernel = as_rows(data, "data", settings.nan_policy), Kernel(settings.kernel)
    model = resolve(settings.model, settings.fixed, rows.d)
    check_model(model)
    gamma = bandwidths.given(settings.bandwidth, rows.d)
    if gamma is None and settings.bandwidth == "robust":
        gamma = model.known_bandwidth()
    why = "summary=False" if settings.summary is False else obstacle(kernel, rows.d)
    if why and settings.summary:
        raise ValueError(f"summary=True is impossible: {why}")

    def grid_for(rows: Rows) -> Grid | None:
        n = 10**10 if rows.lengths is None else rows.n
        if why or gamma is None or not (settings.summary or n >= _PAYS_FROM[rows.d - 1]):
            return None
        tolerance = _tolerance(max(10.0 * n, alpha or 0))
        return Grid.within(min(tolerance, 1e-8) if rows.d == 1 else tolerance, kernel, gamma)

    # With one column the tolerance does not depend on n, which may not be known yet.
    early = grid_for(rows) if rows.d == 1 or rows.lengths else None
    rows, found = survey(rows, early)
    rows = _varying(rows, model)
    if gamma is None:
        gamma = bandwidths.by_rule(
            settings.bandwidth, rows.subsample, model.per_column, model.pair_share
        )
    if (grid := grid_for(rows)) is None:
        found, why = None, why or "there are too few rows for a summary to pay"
    elif early is None:
        found = summarise(rows, grid)
    model = model.bound(_frame(rows, gamma, kernel, settings.seed))
    contaminated = settings.estimate_contamination
    return _assembled(model, rows, contaminated, found, why or _TOO_LARGE, settings.summary)


def _assembled(
    model: Model, data: Rows, contaminated: bool, found: Summary | None, why: str, demanded: Any
) -> Problem:
    if found is None and demanded:
        raise ValueError(f"summary=True is impossible: {why}")
    if found and not demanded and found.size > data.n / 2:
        found, why = None, "a summary would be nearly as large as the data"
    rows = found.standing_for(data) if found else data.kept()
    rows = rows.standardised(model.frame.centre, model.frame.bandwidth)
    return Problem(model, data, rows, contaminated, found, None if found else why)


def _varying(rows: Rows, model: Model) -> Rows:
    flat = (rows.subsample == rows.subsample[0]).all(axis=0)
    if flat.all() or (model.per_column and flat.any()):
        rows = with_variation(rows)
        flat = (rows.subsample == rows.subsample[0]).all(axis=0)
    if rows.n == 1:
        raise ValueError(f"data has only one row, of {rows.d} columns: rows come first")
    if flat.all():
        raise ValueError(f"data is constant: every row is {rows.subsample[0].squeeze().tolist()}")
    if model.per_column and flat.any():
        column = repr(rows.columns[flat.argmax()]) if rows.columns else flat.argmax()
        raise ValueError(f"column {column} of data is constant, so its covariance is singular")
    return rows


def _frame(rows: Rows, gamma: Any, kernel: Kernel, seed: int) -> Frame:
    sample = rows.subsample
    low, centre, high = np.quantile(sample, [0.25, 0.5, 0.75], axis=0)
    sigma = np.array([bandwidths.sigma(column) for column in sample[:512].T])
    sigma = np.where(sigma > 0, sigma, gamma)
    return Frame(centre, gamma, sigma / gamma, (high - low) / gamma, kernel, rows.n, seed)
