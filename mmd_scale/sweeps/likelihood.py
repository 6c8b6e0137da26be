"""Maximum likelihood, moments and the ordinary posterior: the estimators that outliers move.

Each takes a model bound to the data, and rows in the user's units, and returns values by name.
They are NaN where the estimate does not exist.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize, special, stats

from mmd_scale.data.rows import Block, Rows
from mmd_scale.models.base import Model
from mmd_scale.models.families import Continuous, Dirac
from mmd_scale.models.gaussian import GaussianModel, MultivariateNormal, NormalMixture
from mmd_scale.models.parameters import Values
from mmd_scale.types import Array


def has_density(model: Model) -> bool:
    return isinstance(model, GaussianModel) or hasattr(model, "law")


def log_density(model: Any, values: Values, x: Array) -> Array:
    with np.errstate(all="ignore"):
        if isinstance(model, GaussianModel):
            count = len(values.get("weights", [1]))
            loc, scale = values["loc"].reshape(count, -1), values["scale"].reshape(count, 1)
            each = stats.norm.logpdf(x[:, None], loc, scale).sum(axis=2)
            return special.logsumexp(each, axis=1, b=values.get("weights"))
        log = model.law.logpdf if isinstance(model, Continuous) else model.law.logpmf
        return log(x[:, 0], **values)


def values_at(model: Model, theta: Array) -> Values:
    return {name: value[0] for name, value in model.space.with_held(theta[None]).items()}


def undefined(model: Model) -> Values:
    return {p.name: np.full(p.shape, np.nan) for p, _ in model.space.free}


def searched(model: Model, rows: Rows, cost: Callable[[Values], float], *more: Values) -> Values:
    """The values of least cost, from the best of the model's own starts and any more."""
    frame, space = model.frame, model.space
    starts = list(model.candidates((rows.subsample[:1024] - frame.centre) / frame.bandwidth))
    starts += [
        space.encode({p.name: p.from_user(v[p.name]) for p, _ in space.free})[0] for v in more
    ]

    def at(theta: Array) -> float:
        value = cost(values_at(model, theta)) if np.isfinite(theta).all() else np.inf
        return np.inf if np.isnan(value) else value

    with np.errstate(all="ignore"):
        costs = [at(theta) for theta in starts]
        if min(costs, default=np.inf) == np.inf:
            return undefined(model)
        theta = starts[int(np.argmin(costs))]
        steps = np.diag(np.where(space.integer, 1.0, 0.2))
        for _ in range(2):  # a simplex can collapse early
            options = {"initial_simplex": np.vstack([theta, theta + steps]), "xatol": 1e-7}
            options |= {"fatol": 1e-12, "maxfev": 600 * len(theta), "adaptive": len(theta) > 2}
            theta = optimize.minimize(at, theta, method="Nelder-Mead", options=options).x
    return values_at(model, theta)


def _mean(rows: Rows, function: Callable[[Array], Array]) -> Any:
    return rows.reduce(lambda block: function(block.x).sum(axis=0), "likelihood") / rows.n


def _normal(model: Model, rows: Rows) -> Values:
    name, centre = model.space.parameters[0].name, model.frame.centre
    held = model.fixed.get(name)
    mean = centre + _mean(rows, lambda x: x - centre) if held is None else np.zeros(rows.d) + held
    values = {name: mean.reshape(model.space.parameters[0].shape)}
    if isinstance(model, MultivariateNormal):
        values["cov"] = rows.reduce(functools.partial(_scatter, mean), "likelihood") / rows.n
    elif "scale" in model.space.labels:
        values["scale"] = np.sqrt(_mean(rows, lambda x: (x - mean) ** 2).mean())
    return values


def _scatter(mean: Array, block: Block) -> Array:
    return (block.x - mean).T @ (block.x - mean)


def _extremes(group: Any) -> Array:
    x = group.x if isinstance(group, Block) else np.array(group)
    return np.array([x.min(initial=np.inf), x.max(initial=-np.inf)])


def mle(model: Any, rows: Rows) -> Values:
    if isinstance(model, GaussianModel) and not isinstance(model, NormalMixture):
        return _normal(model, rows)
    ends, more = rows.reduce(_extremes, "likelihood", _extremes), []
    if model.name == "randint":
        return {
            "low": ends[0] - model.fixed.get("loc", 0),
            "high": ends[1] + 1 - model.fixed.get("loc", 0),
        }
    if model.name == "uniform":
        if "scale" in model.fixed:  # the likelihood is flat around the midrange, or 0 everywhere
            return {"loc": ends.mean() - model.fixed["scale"] / 2}
        loc = model.fixed.get("loc", ends[0])
        return {"loc": loc, "scale": ends[1] - loc} if loc <= ends[0] else undefined(model)
    if isinstance(model, Continuous):
        held = {f"f{name}": value for name, value in model.fixed.items()}
        some = np.r_[rows.subsample[:, 0], ends if rows.n > len(rows.subsample) else []]
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            try:
                found = model.law.fit(some, **held)
            except (ValueError, RuntimeError):  # rows lie outside every support
                return undefined(model)
        more = [dict(zip([*model.shapes, "loc", "scale"], map(np.asarray, found), strict=True))]
    elif model.name == "binom" and "n" not in model.fixed:
        size = np.asarray(ends[1] + 1)
        more = [{"n": size, "p": np.asarray(0.5), "loc": np.asarray(0.0)}]

    def cost(values: Values) -> float:
        return -float(_mean(rows, lambda x: log_density(model, values, x)))

    return searched(model, rows, cost, *more)


def moments(model: Any, rows: Rows) -> Values:
    """As many of the mean, standard deviation, skewness and kurtosis as there are parameters."""
    if isinstance(model, GaussianModel | Dirac):
        return _normal(model, rows)
    mean = _mean(rows, lambda x: x[:, 0])
    second, third, fourth = _mean(rows, lambda x: (x - mean) ** np.arange(2, 5))
    sd = np.sqrt(second)
    seen = np.array([mean / sd, 1.0, third / sd**3, fourth / sd**4 - 3])

    def cost(values: Values) -> float:
        m, v, s, k = model.law.stats(**values, moments="mvsk")
        gaps = np.array([m / sd, np.sqrt(v) / sd, s, k]) - seen
        return float((gaps[: model.space.size] ** 2).sum())

    values = searched(model, rows, cost)
    solved = model.space.integer.any() or (
        not np.isnan(next(iter(values.values()))) and cost(values) < 1e-6
    )
    return values if solved else undefined(model)


def bayes(model: Model, rows: Rows, prior: Any, shape: tuple[int, int], seed: int) -> Values:
    """Exact draws for a normal mean, under a flat or normal prior; a free scale has 1 / scale."""
    rng, n, found = np.random.default_rng([seed, 0xBA]), rows.n, _normal(model, rows)
    if "scale" in found:
        scale = found["scale"] * np.sqrt(n * rows.d / rng.chisquare((n - 1) * rows.d, shape))
    else:
        scale = np.full(shape, float(model.fixed["scale"]))
    mean, precision = found["loc"], n / scale.reshape(shape + (1,) * found["loc"].ndim) ** 2
    if prior is not None:
        weighted = precision * mean + prior.mean() / prior.var()
        precision = precision + 1 / prior.var()
        mean = weighted / precision
    loc = mean + rng.standard_normal(shape + found["loc"].shape) / np.sqrt(precision)
    return {"loc": loc} | ({"scale": scale} if "scale" in found else {})
