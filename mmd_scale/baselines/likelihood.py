"""Maximum likelihood, moments and the ordinary posterior: the estimators that outliers move.

``mle`` and ``moments`` take a model that is bound to the data, and return its estimator or None.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special, stats

from mmd_scale.baselines.search import Rule, minimise_cost, undefined
from mmd_scale.data.rows import Block, Rows
from mmd_scale.families.laws.base import FamilyLaw
from mmd_scale.families.laws.continuous import Continuous
from mmd_scale.families.laws.discrete import Discrete
from mmd_scale.families.laws.simple import Dirac
from mmd_scale.models.base import Law, Model
from mmd_scale.models.gaussian import GaussianModel, NormalMixture
from mmd_scale.models.parameters import Values
from mmd_scale.runtime.process import ignoring_warnings
from mmd_scale.types import Array

_MATCHED = 1e-6  # a sum of squared gaps under which moments count as matched: each is within 0.001
_STREAM = 0xBA  # an arbitrary tag that keeps these random numbers apart from the seed's others


def _mean(rows: Rows, function: Callable[[Array], Array]) -> Array:
    """Return the mean over the rows of a function of a block of them, in one pass."""
    return rows.reduce(lambda block: function(block.x).sum(axis=0), "likelihood") / rows.count


def _fit_normal(model: Model, rows: Rows) -> Values:
    """Return the rows' mean, and their covariance or scale if the model leaves that free."""
    name, centre = model.space.parameters[0].name, model.units.centre
    held = model.fixed.get(name)
    mean = centre + _mean(rows, lambda x: x - centre) if held is None else np.zeros(rows.d) + held
    values = {name: mean.reshape(model.space.parameters[0].shape)}
    if "cov" in model.space.labels:
        values["cov"] = rows.reduce(functools.partial(_scatter, mean), "likelihood") / rows.count
    elif "scale" in model.space.labels:
        values["scale"] = np.sqrt(_mean(rows, lambda x: (x - mean) ** 2).mean())
    return values


def _scatter(mean: Array, block: Block) -> Array:
    """Return the sum of the outer products of a block's gaps from the mean."""
    return (block.x - mean).T @ (block.x - mean)


def _extremes(rows: Rows) -> Array:
    """Return the least and the greatest value of the rows, in one pass."""
    return rows.reduce(_extremes_of_part, "likelihood", _extremes_of_part)


def _extremes_of_part(part: Block) -> Array:
    """Return the least and the greatest value of a block, or of a list of such results."""
    x = part.x if isinstance(part, Block) else np.array(part)
    return np.array([x.min(initial=np.inf), x.max(initial=-np.inf)])


def _maximise_likelihood(
    model: Law, rows: Rows, log_density: Callable[[Values, Array], Array], *starts: Values
) -> Values:
    """Return the values with the greatest mean of the rows' log densities."""

    def cost(values: Values) -> float:
        return -float(_mean(rows, functools.partial(log_density, values)))

    return minimise_cost(model, rows, cost, *starts)


def _fit_mixture(model: NormalMixture, rows: Rows) -> Values:
    """Return a normal mixture's MLE: the local maximum that the best start leads to."""

    def log_density(values: Values, x: Array) -> Array:
        loc, scale = values["loc"].reshape(model.k, -1), values["scale"][:, None]
        by_component = stats.norm.logpdf(x[:, None], loc, scale).sum(axis=2)
        return special.logsumexp(by_component, axis=1, b=values["weights"])

    return _maximise_likelihood(model, rows, log_density)


def _fit_uniform(model: Law, rows: Rows) -> Values:
    """Return the uniform law's MLE, which the least and the greatest row settle."""
    ends = _extremes(rows)
    if "scale" in model.fixed:  # the likelihood is flat around the midrange, or 0 everywhere
        return {"loc": ends.mean() - model.fixed["scale"] / 2}
    loc = model.fixed.get("loc", ends[0])
    return {"loc": loc, "scale": ends[1] - loc} if loc <= ends[0] else undefined(model)


def _fit_randint(model: Law, rows: Rows) -> Values:
    """Return the tightest range of integers that holds every row."""
    low, top = _extremes(rows) - model.fixed.get("loc", 0)
    return {"low": low, "high": top + 1}


def _fit_continuous(model: Continuous, rows: Rows) -> Values:
    """Return a continuous family's MLE. SciPy's fit to the subsample gives a further start.

    The extreme rows join the subsample, so that the start's support holds every row.
    """
    ends = _extremes(rows)
    held = {f"f{name}": value for name, value in model.fixed.items()}  # as SciPy's floc and fscale
    sample = np.r_[rows.subsample[:, 0], ends if rows.count > len(rows.subsample) else []]
    with ignoring_warnings(), np.errstate(all="ignore"):
        try:
            estimates = model.law.fit(sample, **held)
        except (ValueError, RuntimeError):  # rows lie outside every support
            return undefined(model)
    start = dict(zip([*model.shapes, "loc", "scale"], map(np.asarray, estimates), strict=True))
    return _fit_family(model, rows, start)


def _fit_family(model: FamilyLaw, rows: Rows, *starts: Values) -> Values:
    """Return a family's MLE, by a search from the model's own starts and any others."""

    def log_density(values: Values, x: Array) -> Array:
        return model.family.log_density(x[:, 0], model.in_order(values), None)

    return _maximise_likelihood(model, rows, log_density, *starts)


def _fit_binom(model: Discrete, rows: Rows) -> Values:
    """Return the binomial's MLE.

    A free n also starts above the largest row, since the likelihood is 0 for an n below that row.
    """
    _, top = _extremes(rows)
    above_the_rows = {"n": np.asarray(top + 1), "p": np.asarray(0.5), "loc": np.asarray(0.0)}
    starts = [] if "n" in model.fixed else [above_the_rows]
    return _fit_family(model, rows, *starts)


#: The families whose likelihood is largest where their support is tightest.
_BOUNDED_SUPPORT_FITS: dict[str, Any] = {
    "uniform": _fit_uniform,
    "randint": _fit_randint,
    "binom": _fit_binom,
}


def _match_moments(model: Any, rows: Rows) -> Values:
    """Return the values that match the rows' moments, or NaN if there are none.

    It matches as many of the mean, standard deviation, skewness and kurtosis as there are
    parameters.
    """
    mean = _mean(rows, lambda x: x[:, 0])
    second, third, fourth = _mean(rows, lambda x: (x - mean) ** np.arange(2, 5))
    sd = np.sqrt(second)
    # The mean and the deviation in units of the rows' deviation, the skewness and excess kurtosis.
    observed = np.array([mean / sd, 1.0, third / sd**3, fourth / sd**4 - 3])

    def cost(values: Values) -> float:
        law_mean, variance, skewness, kurtosis = model.law.stats(**values, moments="mvsk")
        gaps = np.array([law_mean / sd, np.sqrt(variance) / sd, skewness, kurtosis]) - observed
        return float((gaps[: model.space.size] ** 2).sum())

    values = minimise_cost(model, rows, cost)
    if model.space.integer.any():  # a whole number can match only roughly
        return values
    solved = not np.isnan(next(iter(values.values()))) and cost(values) < _MATCHED
    return values if solved else undefined(model)


@functools.singledispatch
def mle(model: Model) -> Rule | None:
    """Return the model's maximum likelihood estimator as a function of rows, or None."""
    return None


mle.register(GaussianModel, lambda model: functools.partial(_fit_normal, model))
mle.register(NormalMixture, lambda model: functools.partial(_fit_mixture, model))


@mle.register
def _(model: FamilyLaw) -> Rule:
    usual_fit = _fit_family if model.family.discrete else _fit_continuous
    return functools.partial(_BOUNDED_SUPPORT_FITS.get(model.name, usual_fit), model)


@functools.singledispatch
def moments(model: Model) -> Rule | None:
    """Return the model's method-of-moments estimator as a function of rows, or None."""
    return None


@moments.register
def _(model: FamilyLaw) -> Rule | None:
    # SciPy gives no more than four moments.
    return functools.partial(_match_moments, model) if model.space.size <= 4 else None


moments.register(GaussianModel, lambda model: functools.partial(_fit_normal, model))
moments.register(Dirac, lambda model: functools.partial(_fit_normal, model))
moments.register(NormalMixture, lambda model: None)


def bayes(model: Model, rows: Rows, prior: Any, shape: tuple[int, int], seed: int) -> Values:
    """Return exact draws from the ordinary posterior of a normal mean, and of a free scale.

    ``prior`` is the mean's, a frozen normal law of SciPy's, or None for a flat one. A free scale
    has the prior 1 / scale, and its draws are exact only with a flat prior on the mean. ``shape``
    is (chains, draws).
    """
    rng = np.random.default_rng([seed, _STREAM])
    n = rows.count
    estimate = _fit_normal(model, rows)
    if "scale" in estimate:
        scale = estimate["scale"] * np.sqrt(n * rows.d / rng.chisquare((n - 1) * rows.d, shape))
    else:
        scale = np.full(shape, float(model.fixed["scale"]))
    mean = estimate["loc"]
    precision = n / scale.reshape(shape + (1,) * mean.ndim) ** 2
    if prior is not None:
        weighted = precision * mean + prior.mean() / prior.var()
        precision = precision + 1 / prior.var()
        mean = weighted / precision
    loc = mean + rng.standard_normal(shape + estimate["loc"].shape) / np.sqrt(precision)
    return {"loc": loc} | ({"scale": scale} if "scale" in estimate else {})
