"""Draws of new responses from a regression's posterior."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.design.design import Design
from mmd_scale.errors import whole_number
from mmd_scale.families.catalogue import family_for
from mmd_scale.models.base import Model
from mmd_scale.posterior.sampling import MOST_DRAWS
from mmd_scale.posterior.variances import DIMENSIONS
from mmd_scale.regression.conditional.model import regression_for
from mmd_scale.regression.effects import Effects, covariances
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import Specification, Split
from mmd_scale.results import (
    effect_variables,
    forecast,
    prediction,
    program_tree,
    regressions,
    state,
)
from mmd_scale.results.tree import own_axes
from mmd_scale.runtime.process import borrowed_settings
from mmd_scale.types import Array

if TYPE_CHECKING:
    import xarray as xr

# The dimensions that one posterior may have. Any other is that of a stack of posteriors.
_KNOWN_AXES = {"chain", "draw", "covariate", "column", "other_column", "component"}
_KNOWN_AXES |= set(DIMENSIONS.values())
# It may also have the covariates of a second formula, and the axes of a NumPyro site's array.
_OWN_AXIS = re.compile(r"(_covariate|_dim_\d+)$")


def one_posterior(draws: xr.DataTree) -> xr.Dataset:
    """Return the posterior's dataset with chain and draw first, or refuse a stack of posteriors."""
    posterior = draws["posterior"].to_dataset()
    dims = effect_variables.without_effects(posterior).dims
    extra = [dim for dim in dims if dim not in _KNOWN_AXES and not _OWN_AXIS.search(str(dim))]
    if extra:
        raise ValueError(f"draws holds many posteriors: select one along {extra[0]} first")
    return posterior.transpose("chain", "draw", ...)


def recorded_facts(draws: Any) -> dict[str, Any]:
    """Return a posterior's attributes. That of one group has its regression in ``sample_stats``."""
    facts = dict(draws.attrs)
    if facts.get("kind") == "groups" and "regression" in draws["sample_stats"]:
        facts["regression"] = str(draws["sample_stats"]["regression"].values)
    return facts


def restored_regression(
    draws: xr.DataTree, covariates: Any, model: Any = None
) -> tuple[Regression, dict[str, Any]]:
    """Return the regression that some draws are of, and its options with a value for each row.

    Each such option maps to its column's name, or to None if it was given as values.
    """
    facts = recorded_facts(draws)
    if facts.get("kind") == "groups" and not facts.get("regression"):
        raise ValueError("the draws of this group hold no regression to predict from")
    fixed, named = json.loads(facts["fixed"]), json.loads(facts.get("options", "{}"))
    if "regression" in facts:
        saved = json.loads(facts["regression"])
        if saved.get("too_many_levels"):
            raise ValueError("the draws do not hold the effects of so many levels: use Fit.predict")
        effects = list(map(Effects.restored, saved.get("effects", ())))
        specification = state.specification(model or facts["model"], fixed, saved)
        regression = regression_for(specification, fixed)
        return regression.changed(effects=effects, fitted_unit=saved.get("unit", 1.0)), named
    if "coef" not in draws["posterior"] and "coef" not in fixed:
        raise ValueError("the draws are not of a regression")
    specification = Specification(
        family_for(facts["model"], fixed), Design.of_covariates(covariates)
    )
    return Regression(specification, fixed), named  # draws of format 1 record no regression


def each_draw(
    model: Model, posterior: xr.Dataset, columns: Sequence[str] | None
) -> Iterator[dict[str, Any]]:
    """Yield each draw's values by name, chain after chain, with entries in the model's order."""
    values = model.space.values_at(np.zeros(model.space.size))  # for the fixed parameters
    drawn = {}
    axes = own_axes(model.space, tuple(columns) if columns else None)
    for parameter, _ in model.space.free:
        if parameter.name not in posterior:
            raise ValueError(f"draws lacks the parameter {parameter.name!r}")
        variable = posterior[parameter.name]
        dims = ("chain", "draw", *parameter.dims)
        if set(variable.dims) != set(dims):
            raise ValueError(
                f"{parameter.name} in draws has the dimensions {variable.dims}, and one posterior "
                f"has {dims}"
            )
        for dim in parameter.dims:
            variable = _in_order(variable, dim, axes[dim])
        drawn[parameter.name] = variable.transpose(*dims).values
    further = ["contamination", *DIMENSIONS]
    further += [
        effect_variables.variable_name(grouping) for grouping, _ in regressions.factors(model)
    ]
    drawn |= {name: posterior[name].values for name in further if name in posterior}
    for place in np.ndindex(posterior.sizes["chain"], posterior.sizes["draw"]):
        yield values | {name: each[place] for name, each in drawn.items()}


def _in_order(variable: xr.DataArray, dim: str, wanted: Array) -> xr.DataArray:
    """Return draws with their entries in the model's order. Entries without names stay put."""
    drawn_labels = list(map(str, variable[dim].values))
    model_labels = list(map(str, wanted))
    if set(model_labels) <= set(drawn_labels):
        return variable.isel({dim: [drawn_labels.index(name) for name in model_labels]})
    unnamed = wanted.dtype != object or variable[dim].dtype.kind in "iu"
    if not unnamed or len(drawn_labels) != len(model_labels):
        raise ValueError(
            f"draws has the labels {drawn_labels} along {dim}, and the model has {model_labels}"
        )
    return variable


def draw_responses(
    model: Regression, values: Mapping[str, Any], rows: Split, rng: np.random.Generator
) -> Array:
    """Return a random response for each row under one draw's values, or NaN if incomplete."""
    etas = forecast.Forecast(model, values, None, rows).etas
    factors = zip(model.groupings, rows.members, model.effects, strict=True)
    for k, (grouping, members, effects) in enumerate(factors):
        drawn = values.get(effect_variables.variable_name(grouping))
        covariance = effects.covariance
        if drawn is None:  # as for an absorbed factor, or one of very many levels
            drawn = effects.drawn(np.r_[values["intercept"], values["coef"]], rng)
        # The predictor has the estimated effects, which give way to the drawn ones.
        etas[0] += members.times(drawn.reshape(effects.values.shape) - effects.values)
        has_drawn_variances = "sd" in values and not grouping.absorbed
        if members.new.any() and has_drawn_variances and not effects.has_tied_terms:
            variance_parameters = {
                name: values[name][None] for name in DIMENSIONS if name in values
            }
            (covariance,) = covariances(model.groupings, variance_parameters)[k]  # type: ignore[misc]
        # A row of a level that the fit never saw gets a random effect of its own.
        new_variances = members.variance(np.zeros_like(effects.variances), covariance)
        etas[0] += np.sqrt(np.abs(new_variances)) * rng.standard_normal(len(new_variances))
    etas[0] -= np.log(model.fitted_unit)
    laws = model.laws_at(list(np.nan_to_num(etas)), rows)
    return np.where(np.isnan(etas[0]), np.nan, laws.draw(rng, len(rows.y)) * model.fitted_unit)


@borrowed_settings()
def posterior_predictive(
    draws: Any,
    covariates: Any,
    *,
    offset: Any = None,
    trials: Any = None,
    unseen: str = "raise",
    model: Any = None,
    seed: int = 0,
) -> xr.DataArray:
    """Return a new response for each draw of a regression's posterior and each row of covariates.

    The result is a DataArray over (chain, draw, row). The responses are clean: an estimated
    contamination adds no outliers. A ``Conditional`` is code, which draws do not hold, so give it
    again as ``model``. The other arguments are those of ``Fit.predict``.

    Examples
    --------
    >>> import mmd_scale as ms
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=300)
    >>> draws = ms.sample(rng.normal(2 * x), covariates=x, draws=200)
    >>> round(float(posterior_predictive(draws, [1.0]).mean()))
    2
    """
    import xarray as xr

    posterior = one_posterior(draws)
    given = {"offset": offset, "trials": trials}
    coords = {dim: posterior[dim] for dim in ("chain", "draw")}
    if program_tree.is_of_a_whole_run(draws):
        if offset is not None or trials is not None:
            raise ValueError("offset and trials cannot go with a program, which says the whole law")
        new = program_tree.new_responses(
            posterior, model, covariates, whole_number("seed", seed, 0)
        )
        return xr.DataArray(new, coords, ("chain", "draw", "row"), "response")
    regression, named = restored_regression(draws, covariates, model)
    regression, x = prediction.new_rows(
        regression, named, covariates, given, unseen, needs_trials=True
    )
    shape = posterior.sizes["chain"], posterior.sizes["draw"]
    row_count = len(x) if isinstance(x, np.ndarray) else len(x.compute_chunk_sizes())
    if row_count * np.prod(shape) > MOST_DRAWS:
        raise ValueError(
            f"chains x draws x rows is {row_count * np.prod(shape):,}, "
            f"and the limit is {MOST_DRAWS:,}"
        )
    split = forecast.split(regression, np.asarray(x))
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    responses = [
        draw_responses(regression, values, split, rng)
        for values in each_draw(regression, posterior, regression.design.names)
    ]
    return xr.DataArray(
        np.reshape(responses, (*shape, row_count)), coords, ("chain", "draw", "row"), "response"
    )
