"""A regression's baselines in a sweep, and its estimates under the labels of the sweep's truth."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mmd_scale.baselines import regression as baselines
from mmd_scale.models.parameters import Values
from mmd_scale.objectives.contamination import contamination
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.model import Regression
from mmd_scale.results.entries import Entries
from mmd_scale.sweeps.regression_rows import levels_and_columns, without_effects
from mmd_scale.types import Array

#: The estimators, other than the MMD's, that can fit a regression.
BASELINES = ("mle", "median", "huber")
_Z = 1.96  # the normal law's 97.5% quantile


def obstacle(name: str, model: Regression) -> str | None:
    """Return why an estimator cannot fit a regression, or None if it can."""
    if name.startswith("mmd") or (name == "mle" and not model.groupings):
        return None
    specification = model.specification
    if name not in BASELINES:
        return "it is for one law, and this is a regression"
    families = ("normal",) if name == "mle" else ("normal", "t", "laplace", "logistic", "lognorm")
    is_plain = not (specification.link or specification.others or specification.row_options)
    if model.name not in families or not is_plain:
        return (
            f"it is for the {' or '.join(families)} model, with one formula and no link, offset "
            "or censoring"
        )
    # A formula without an intercept holds it at 0, which is no value of the user's.
    has_fixed_values = any(key != "intercept" or model.design.intercept for key in model.fixed)
    if has_fixed_values and (name == "mle" or not model.moving[0].all()):
        return "it takes no fixed values"
    return None


def baseline(
    name: str, problem: Problem, table: pd.DataFrame, start: Callable[[], Array]
) -> tuple[Values, Values]:
    """Return the estimate of one of the ``BASELINES``, and its 95% intervals, which only "mle" has.

    ``start`` is a function that returns the theta from which the likelihood is maximised. With
    random effects "mle" is REML, which needs no start.
    """
    model = problem.model
    assert isinstance(model, Regression)
    if name == "mle" and not model.groupings:
        return _maximum_likelihood(problem, model, start())
    _, rows = without_effects(model, table)
    intercepts = int(model.design.intercept)
    covariates = rows.x.toarray() if sparse.issparse(rows.x) else rows.x
    x = np.c_[np.ones((len(table), intercepts)), covariates]

    def named(values: Array) -> Values:
        """Return coefficients, which are on a last axis, as the intercept and the slopes."""
        intercept = values[..., 0] if intercepts else np.zeros(values.shape[:-1])
        return {"intercept": intercept, "coef": values[..., intercepts:]}

    if name != "mle":
        fit_line = getattr(baselines, name)
        inside = model.family.inside(rows.y)
        coefficients, spread = fit_line(x[inside], model.family.linked(rows.y[inside]))
        normal_scale = np.array(spread if model.name == "normal" else np.nan)
        return named(coefficients) | {"scale": normal_scale}, {}
    factors = [levels_and_columns(each, table) for each in model.groupings]
    coefficients, standard_errors, scale, effect_sds = baselines.restricted_maximum_likelihood(
        x, rows.y, factors
    )
    ends = coefficients + np.outer([-_Z, _Z], standard_errors)
    return named(coefficients) | {"scale": np.array(scale), "sd": effect_sds}, named(ends)


def _maximum_likelihood(problem: Problem, model: Regression, start: Array) -> tuple[Values, Values]:
    """Return the estimate of a regression without random effects, and its 95% intervals."""
    x = problem.rows.reduce(lambda block: block.x, "rows", np.concatenate)
    theta, covariance = baselines.maximum_likelihood(model, model.split(x), start)
    entries = Entries(
        model, contamination(asked=False), theta, covariance, covariance, np.inf, None
    )
    values = entries.values(theta[None])[0]
    # Here ``ends`` takes the errors from the covariance. Finite ones only say that they exist.
    ends = entries.ends(values, np.zeros(len(values)), 0.95)
    return entries.by_name(values), entries.by_name(ends)


def aligned(values: Values, cell_model: Any, wanted_model: Any) -> Values:
    """Return a cell's values with the coefficients in the order of ``wanted_model``'s labels.

    A coefficient is NaN if the cell's rows lack its level. A law's values are returned as they are.
    """
    by_name = dict(values)
    for cell_predictor, wanted_predictor in zip(
        getattr(cell_model, "predictors", ()), getattr(wanted_model, "predictors", ()), strict=True
    ):
        if cell_predictor.coef in by_name:
            places = pd.Index(cell_predictor.labels).get_indexer(pd.Index(wanted_predictor.labels))
            given = np.asarray(by_name[cell_predictor.coef])
            # An absent label has the place -1, which picks the added NaN.
            padded = np.concatenate([given, np.full((*given.shape[:-1], 1), np.nan)], -1)
            by_name[cell_predictor.coef] = padded[..., places]
    return by_name
