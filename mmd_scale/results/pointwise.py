"""The groups of a posterior that have a value for each row, as ArviZ's checks need them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.arrays import cuts
from mmd_scale.data.rows import Block
from mmd_scale.engine.posterior.draws import Draws
from mmd_scale.engine.posterior.sampling import MOST_DRAWS
from mmd_scale.errors import one_of
from mmd_scale.regression.likelihood import log_likelihoods
from mmd_scale.regression.model import Regression, Split
from mmd_scale.types import Array

if TYPE_CHECKING:
    import xarray as xr

#: So many numbers take 80 MB, and under a second to draw. More are made only on request.
_UNASKED = 10**7


def groups(drawn: Draws, predictive: bool | None, log_likelihood: bool) -> dict[str, xr.Dataset]:
    """Return the observed data, and any draws of new responses and log likelihoods, by group."""
    import xarray as xr

    one_of("predictive", predictive, (None, True, False))
    one_of("log_likelihood", log_likelihood, (True, False))
    problem, thetas = drawn.posterior.found.problem, drawn.chains.draws
    model, size = problem.model, problem.data.count * thetas[..., 0].size
    asked = "predictive" if predictive else "log_likelihood" if log_likelihood else None
    if asked and (
        problem.rule.rows_gone
        or not (isinstance(model, Regression) or (model.law and model.d == 1))
    ):
        raise ValueError(f"{asked} needs the rows of a regression, or of a law of one column")
    if asked and size > MOST_DRAWS:
        raise ValueError(
            f"for {asked}, chains x draws x rows is {size:,}, and the limit is {MOST_DRAWS:,}. "
            "Take fewer draws"
        )
    if predictive is None:
        plain = isinstance(model, Regression) and not problem.data.lazy and size <= _UNASKED
        predictive = plain and _draws_directly(model)
    if not (predictive or log_likelihood):
        return {}
    x = problem.data.reduce(_rows_of, "rows", np.concatenate)
    name = _response_name(model, problem.data.columns)
    own = problem.contamination.own(thetas.reshape(-1, thetas.shape[2]))
    rng, found = np.random.default_rng([drawn.posterior.seed, 0x99]), {}
    parts = list(_by_draws(model, own, x, rng, predictive, log_likelihood))
    coords = dict(zip(("chain", "draw"), map(np.arange, thetas.shape), strict=False))
    for group in parts[0]:
        values = np.concatenate([each[group] for each in parts]).reshape(*thetas.shape[:2], -1)
        found[group] = xr.Dataset({name: ((*coords, "row"), values)}, coords)
    whole = not model.continuous and (x[:, 0] % 1 == 0).all()
    found["observed_data"] = xr.Dataset({name: ("row", x[:, 0].astype(int) if whole else x[:, 0])})
    if whole and predictive:
        found["posterior_predictive"] = found["posterior_predictive"].astype(int)
    return {key: each.assign_coords(row=np.arange(len(x))) for key, each in found.items()}


def _rows_of(block: Block) -> Array:
    """Return each row as often as it counts."""
    return block.x.repeat(block.counts.astype(int), axis=0)


def _draws_directly(model: Any) -> bool:
    """Truncated laws and those with zeros are drawn by their quantiles, which can take minutes."""
    return "truncated" not in model.title and not model.specification.zeros


def _response_name(model: Any, columns: Any) -> str:
    if isinstance(model, Regression):
        name = (model.design.formula or "y").partition("~")[0].strip(" `")
    else:
        name = columns[0] if columns else "y"
    return name if name.isidentifier() and name not in ("chain", "draw", "row") else "y"


def _by_draws(
    model: Any, thetas: Array, x: Array, rng: np.random.Generator, new: bool, logs: bool
) -> Iterator[dict[str, Array]]:
    """Yield the groups' values for some draws at a time, of shape (draws, rows)."""
    rows = model.split(model.units.standardise(x)) if isinstance(model, Regression) else None
    for cut in cuts(len(thetas), len(x)):
        shape, found = (len(thetas[cut]), len(x)), {}
        if rows is None:
            law = model.law(
                **{k: v[:, None] for k, v in model.space.with_held(thetas[cut]).items()}
            )
            if new:
                found["posterior_predictive"] = law.rvs(shape, random_state=rng)
            if logs:
                found["log_likelihood"] = (law.logpdf if model.continuous else law.logpmf)(x[:, 0])
        else:
            with np.errstate(all="ignore"):
                laws = model.laws_at(_etas(model, thetas[cut], rows, rng), rows)
                if new:
                    found["posterior_predictive"] = laws.draw(rng, shape) + model.units.centre[0]
                if logs:
                    found["log_likelihood"] = log_likelihoods(laws, rows) + np.zeros(shape)
        yield found


def _etas(model: Regression, thetas: Array, rows: Split, rng: np.random.Generator) -> list[Array]:
    """Return the predictors, with a draw of any effects for each theta."""
    first, *others = model.etas(thetas, rows)
    values = model.space.with_held(thetas)
    for own, each in zip(rows.members, model.effects, strict=True):
        drawn = (each.drawn(c, rng) for c in np.c_[values["intercept"], values["coef"]])
        first = first + np.array([own.times(one - each.values) for one in drawn])
    return [first, *others]
