"""Draws of new responses from a regression's posterior."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmd_scale.engine.sampling import MOST_DRAWS
from mmd_scale.errors import whole_number
from mmd_scale.models.base import Model
from mmd_scale.regression import Regression
from mmd_scale.regression.design import TableDesign
from mmd_scale.regression.families import family_named
from mmd_scale.results import prediction, state


def one_posterior(draws: Any) -> Any:
    posterior = draws["posterior"].to_dataset()
    if extra := {"epsilon", "time"} & set(posterior.dims):
        raise ValueError(f"draws holds many posteriors: select one along {extra.pop()} first")
    return posterior


def regression_of(draws: Any, covariates: Any) -> tuple[Regression, dict[str, Any]]:
    """The model, and its options with a value for each row."""
    facts = draws.attrs
    fixed, named = json.loads(facts["fixed"]), json.loads(facts.get("options", "{}"))
    if "regression" in facts:
        return state.regression(facts["model"], fixed, json.loads(facts["regression"])), named
    if "coef" not in draws["posterior"] and "coef" not in fixed:
        raise ValueError("the draws are not of a regression")
    return Regression(
        family_named(facts["model"]), fixed, TableDesign.of(covariates)
    ), named  # format 1


def each_draw(model: Model, posterior: Any) -> Iterator[dict[str, Any]]:
    """Every parameter's values, chain after chain."""
    held = model.space.values_at(np.zeros(model.space.size))
    drawn = {name: variable.values for name, variable in posterior.data_vars.items()}
    for place in np.ndindex(posterior.sizes["chain"], posterior.sizes["draw"]):
        yield held | {name: values[place] for name, values in drawn.items()}


def posterior_predictive(
    draws: Any,
    covariates: Any,
    *,
    offset: Any = None,
    trials: Any = None,
    unseen: str = "raise",
    seed: int = 0,
) -> Any:
    """A new response for each draw of a regression's posterior and each row of covariates.

    The result is a DataArray over (chain, draw, row). The responses are clean: an estimated
    contamination adds no outliers. The other arguments are those of ``Fit.predict``.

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

    posterior, given = one_posterior(draws), {"offset": offset, "trials": trials}
    model, x = prediction.new_rows(
        *regression_of(draws, covariates), covariates, given, unseen, True
    )
    shape = posterior.sizes["chain"], posterior.sizes["draw"]
    rows = len(x) if isinstance(x, np.ndarray) else len(x.compute_chunk_sizes())
    if rows * np.prod(shape) > MOST_DRAWS:
        raise ValueError(
            f"chains x draws x rows is {rows * np.prod(shape):,}, and the limit is {MOST_DRAWS:,}"
        )
    split, rng = (
        prediction.split(model, np.asarray(x)),
        np.random.default_rng(whole_number("seed", seed, 0)),
    )
    found = [
        prediction.responses(model, values, split, rng) for values in each_draw(model, posterior)
    ]
    coords = {dim: posterior[dim] for dim in ("chain", "draw")}
    return xr.DataArray(
        np.reshape(found, (*shape, rows)), coords, ("chain", "draw", "row"), "response"
    )
