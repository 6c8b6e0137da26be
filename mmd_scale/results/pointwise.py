"""The observed data, predictive draws and pointwise log likelihoods that ArviZ's checks need.

"Group" here means a node of the posterior's DataTree, such as "log_likelihood".
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmd_scale.arrays import cuts
from mmd_scale.data.rows import Block
from mmd_scale.errors import one_of
from mmd_scale.models.base import Model
from mmd_scale.posterior import streams
from mmd_scale.posterior.draws import Draws
from mmd_scale.posterior.priors import PriorDraws
from mmd_scale.posterior.sampling import MOST_DRAWS
from mmd_scale.regression.likelihood import log_likelihoods
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import Split
from mmd_scale.results.by_row import has_a_distribution
from mmd_scale.types import Array

if TYPE_CHECKING:
    import xarray as xr

#: The most predictive draws that are made unasked. They take 80 MB, and under a second to draw.
_MOST_BY_DEFAULT = 10**7


class Extras(NamedTuple):
    """The arguments of ``sample`` that ask for further groups.

    A ``predictive`` of None leaves the choice to ``settled``, which goes by the cost. A
    ``log_prior`` of None follows ``log_likelihood``.
    """

    predictive: bool | None = False
    log_likelihood: bool = False
    prior_predictive: bool = False
    log_prior: bool | None = False

    def check(self) -> None:
        """Refuse a value that is not True, False or, where that is allowed, None."""
        for name in ("predictive", "log_prior"):
            one_of(name, getattr(self, name), (None, True, False))
        for name in ("log_likelihood", "prior_predictive"):
            one_of(name, getattr(self, name), (True, False))

    @property
    def by_row(self) -> list[str]:
        """The names of those that are asked for, and have a value for each row."""
        return [
            name
            for name in ("predictive", "log_likelihood", "prior_predictive")
            if getattr(self, name)
        ]

    def settled(self, size: int, predictive_by_default: bool) -> Extras:
        """Return the options with each None decided, or refuse a ``size`` that is too large.

        ``size`` is chains x draws x rows.
        """
        if self.by_row and size > MOST_DRAWS:
            raise ValueError(
                f"for {self.by_row[0]}, chains x draws x rows is {size:,}, and the limit is "
                f"{MOST_DRAWS:,}. Take fewer draws"
            )
        by_default = predictive_by_default and size <= _MOST_BY_DEFAULT
        return self._replace(
            predictive=by_default if self.predictive is None else self.predictive,
            log_prior=self.log_likelihood if self.log_prior is None else self.log_prior,
        )


def settled(extras: Extras, drawn: Draws) -> Extras:
    """Return the further groups that some draws get, or refuse those that they cannot have."""
    problem = drawn.posterior.estimate.problem
    model = problem.model
    if extras.by_row and (problem.rule.rows_gone or not has_a_distribution(model)):
        raise ValueError(
            f"{extras.by_row[0]} needs the rows of a regression, or of a law of one column"
        )
    if drawn.posterior.target is None:
        if extras.prior_predictive or extras.log_prior:
            raise ValueError(f"method={drawn.posterior.method!r} has no prior to draw or to score")
        extras = extras._replace(log_prior=False)
    by_default = isinstance(model, Regression) and _draws_directly(model) and not problem.data.lazy
    return extras.settled(problem.data.count * drawn.chains.draws[..., 0].size, by_default)


def groups(
    drawn: Draws, extras: Extras, share_apart: float, prior: PriorDraws | None
) -> dict[str, xr.Dataset]:
    """Return the observed data, and any draws of new responses and log likelihoods, by group."""
    if not extras.by_row:
        return {}
    problem, thetas = drawn.posterior.estimate.problem, drawn.chains.draws
    model = problem.model
    x = problem.data.reduce(_rows_of, "rows", np.concatenate)
    rng = np.random.default_rng([drawn.posterior.seed, streams.NEW_RESPONSES])
    by_row = {}
    if extras.predictive or extras.log_likelihood:
        model_thetas = problem.contamination.without_share(thetas.reshape(-1, thetas.shape[2]))
        for group, values in _by_row(model, model_thetas, x, rng, drawn.effects, extras).items():
            by_row[group] = values.reshape(*thetas.shape[:2], -1)
    if extras.log_likelihood:
        count_apart = round(share_apart * len(x))
        by_row["log_likelihood"] = floored(by_row["log_likelihood"], x[:, 0], count_apart, rng)
    if prior:
        new = _by_row(model, prior.thetas, x, rng, prior.effects, Extras(predictive=True))
        by_row["prior_predictive"] = new["posterior_predictive"][None]
    are_counts = not model.continuous and (x[:, 0] % 1 == 0).all()
    observed = x[:, 0].astype(int) if are_counts else x[:, 0]
    return datasets(_response_name(model, problem.data.columns), observed, by_row)


def datasets(name: str, observed: Array, by_row: dict[str, Array]) -> dict[str, xr.Dataset]:
    """Return the observed data and arrays of (chain, draw, row), each as a group of its own."""
    import xarray as xr

    rows = {"row": np.arange(len(observed))}
    by_group = {"observed_data": xr.Dataset({name: ("row", observed)}, rows)}
    for group, values in by_row.items():
        if observed.dtype.kind in "iu" and group.endswith("predictive") and (values % 1 == 0).all():
            values = values.astype(int)
        coords = {"chain": np.arange(len(values)), "draw": np.arange(values.shape[1])} | rows
        by_group[group] = xr.Dataset({name: (tuple(coords), values)}, coords)
    return by_group


def floored(logs: Array, observed: Array, count_apart: int, rng: np.random.Generator) -> Array:
    """Return log likelihoods of shape (chain, draw, row), raised to at least that of an outlier.

    An outlier is taken to be uniform over the responses' range, whatever the model. The share of
    outliers is drawn from a beta law, given that ``count_apart`` rows stand apart. Without this
    floor, a comparison of models would favour the one that spreads widest.
    """
    if not count_apart:
        return logs
    shares = rng.beta(count_apart, 1 + len(observed) - count_apart, (*logs.shape[:2], 1))
    finite = observed[np.isfinite(observed)]
    are_counts = (finite % 1 == 0).all()
    span = np.ptp(finite) + 1 if are_counts else np.ptp(finite)
    return np.fmax(logs, np.log(shares / span))


def _rows_of(block: Block) -> Array:
    """Return each row as often as it counts."""
    return block.x.repeat(block.counts.astype(int), axis=0)


def _draws_directly(model: Regression) -> bool:
    """Return whether responses are quick to draw: the law has no truncation and no zeros.

    Other laws are drawn by their quantiles, which can take minutes.
    """
    return not model.specification.truncated and not model.specification.zeros


def _response_name(model: Model, columns: Any) -> str:
    """Return the name of the response's variable, or "y" if it has none that can be used."""
    if isinstance(model, Regression):
        left = (model.design.formula or "y").partition("~")[0].strip()
        name = left.removeprefix("C(").removesuffix(")").strip(" `")  # classes stand in C()
    else:
        name = columns[0] if columns else "y"
    return name if name.isidentifier() and name not in ("chain", "draw", "row") else "y"


def _by_row(
    model: Model,
    thetas: Array,
    x: Array,
    rng: np.random.Generator,
    effects: list[Array],
    extras: Extras,
) -> dict[str, Array]:
    """Return any new responses and log likelihoods by group, each of shape (draws, rows).

    ``effects`` has each factor's draws, of shape (draws, levels, terms).
    """
    batches = cuts(len(thetas), len(x))
    if isinstance(model, Regression):
        rows = model.split(model.units.standardise(x))
        parts = [
            _of_a_regression(model, thetas[cut], rows, rng, [each[cut] for each in effects], extras)
            for cut in batches
        ]
    else:
        parts = [_of_a_law(model, thetas[cut], x[:, 0], rng, extras) for cut in batches]
    return {group: np.concatenate([part[group] for part in parts]) for group in parts[0]}


def _of_a_law(
    model: Model, thetas: Array, y: Array, rng: np.random.Generator, extras: Extras
) -> dict[str, Array]:
    """Return ``_by_row`` for one batch of thetas, under a law of one column."""
    values = dict(model.space.with_held(thetas))
    # NumPy's samplers refuse a float for a whole number, such as a binomial's trials.
    values |= {p.name: values[p.name].astype(int) for p in model.space.parameters if p.integer}
    law = model.law(**{name: value[:, None] for name, value in values.items()})
    by_group = {}
    if extras.predictive:
        by_group["posterior_predictive"] = law.rvs((len(thetas), len(y)), random_state=rng)
    if extras.log_likelihood:
        by_group["log_likelihood"] = law.logpdf(y) if model.continuous else law.logpmf(y)
    return by_group


def _of_a_regression(
    model: Regression,
    thetas: Array,
    rows: Split,
    rng: np.random.Generator,
    effects: list[Array],
    extras: Extras,
) -> dict[str, Array]:
    """Return ``_by_row`` for one batch of thetas and of effects, under a regression."""
    shape = len(thetas), len(rows.y)
    by_group = {}
    with np.errstate(all="ignore"):
        laws = model.laws_at(_etas(model, thetas, rows, effects), rows)
        if extras.predictive:
            drawn = laws.draw(rng, shape) * model.response_unit
            by_group["posterior_predictive"] = drawn + model.units.centre[0]
        if extras.log_likelihood:
            # The unit is 1, except where a law of counts is fitted to amounts.
            logs = log_likelihoods(laws, rows) - np.log(model.response_unit)
            by_group["log_likelihood"] = logs + np.zeros(shape)
    return by_group


def _etas(model: Regression, thetas: Array, rows: Split, effects: list[Array]) -> list[Array]:
    """Return the predictors, with the draws of any effects in place of their estimates."""
    first, *others = model.etas(thetas, rows)
    for members, fitted, drawn in zip(rows.members, model.effects, effects, strict=False):
        first = first + np.array([members.times(one - fitted.values) for one in drawn])
    return [first, *others]
