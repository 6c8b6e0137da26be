"""A sweep's configuration, checked against its model, and the layout of its store."""

from __future__ import annotations

import contextlib
import functools
import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.baselines import BASELINES
from mmd_scale.baselines.finite import Skeleton
from mmd_scale.data import bandwidth
from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.data.summary_rule import SummaryRule
from mmd_scale.errors import nearest
from mmd_scale.estimation.building import build_problem, check_model
from mmd_scale.families.catalogue import FAMILIES, FamilyRecord, resolve, usual_name
from mmd_scale.jobs.config import POINT_ESTIMATORS, Sweep, posterior_estimators
from mmd_scale.kernels import kernel_named
from mmd_scale.models import priors
from mmd_scale.models.base import Law, Model
from mmd_scale.models.parameters import Space, Values
from mmd_scale.objectives.contamination import contamination
from mmd_scale.posterior import variances
from mmd_scale.posterior.sampling import Sampling
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.model import Regression
from mmd_scale.results.fit import Fit, fit_problem
from mmd_scale.results.tree import drawn_layout
from mmd_scale.runtime import execution
from mmd_scale.store import migrations
from mmd_scale.store.grid import Layout, Variable
from mmd_scale.sweeps import regression_estimators
from mmd_scale.sweeps.population import Population, check_enough_rows, file_rows
from mmd_scale.sweeps.regression_rows import RegressionRows, declaring_table
from mmd_scale.types import FLOAT_BYTES, Array

if TYPE_CHECKING:
    import pandas as pd

#: The axes of a sweep's grid, on which each cell has one place.
CELL = ("epsilon", "n", "seed")
_CHUNK_BYTES = 2**25  # the limit on a batch's draws, which are one chunk of the store: 32 MiB
_BATCH_NUMBERS = 2 * 10**8  # the limit on the numbers in its data sets, which take seconds to make
_BATCH_SIZES = (10, 20, 25, 50, 100)  # seeds in a batch: these divide the usual round totals
# The largest size is used that leaves at least this many batches to share among the workers.
_LEAST_BATCHES = 48


@dataclass(frozen=True)
class Plan:
    """A sweep that is ready to run: its configuration, its model and the source of its rows.

    ``columns`` are the names of a file's columns or of a regression's covariates, if there are any.
    """

    config: Sweep
    model: Model
    population: Any  # a Population, or for a regression its RegressionRows
    columns: tuple[str, ...] | None = None

    @classmethod
    def of(cls, config: Sweep) -> Plan:
        """Return the plan of a sweep. Whatever can be refused is refused before any cell runs."""
        if config.formula:
            plan = _plan_from_formula(config)
        else:
            plan = _plan_from_file(config) if config.data else _plan_from_truth(config)
        plan._check_options()
        plan._check_estimators()
        return plan

    def _check_options(self) -> None:
        """Refuse a bandwidth, a summary, priors, draws or outliers that do not suit the model."""
        config = self.config
        d = 1 if config.formula else self.model.d
        # These calls are made only for what they refuse.
        bandwidth.given(config.bandwidth, d)
        SummaryRule.of(config.summary, kernel_named(config.kernel), d)
        priors.check(config.laws, [*self.dims, *self.model.labels(self.columns)])
        if self.posterior_groups:
            Sampling(chains=config.chains, draws=config.draws).check_size(self.space.size)
        for key, value in config.outliers.arguments.items() if config.outliers else ():
            if np.shape(value) not in ((), (d,)):
                raise ValueError(f"outliers.{key} must be a number, or one for each of {d} columns")

    def _check_estimators(self) -> None:
        """Refuse an estimator that cannot fit the model, and a grid that misses the truth."""
        config, model = self.config, self.model
        for name in config.estimators:
            if name in posterior_estimators():
                config.sampling(name).check(self.space, model, self.columns)
            why = _obstacle(name, config, model)
            if why:
                raise ValueError(f"estimators: {name!r} is impossible here, as {why}")
        if config.grid and {"yatracos", "rho"} & set(config.estimators):
            true = self.population.values[Skeleton(model, config.grid.values).name]
            if not config.grid.low <= true <= config.grid.high:
                raise ValueError(f"grid must span the truth, {true:g}")

    @property
    def space(self) -> Space:
        """Return the parameter space, which includes the contamination if that is estimated."""
        return contamination(self.config.estimate_contamination).space(self.model.space)

    @functools.cached_property
    def dims(self) -> dict[str, tuple[str, ...]]:
        """Return each estimated parameter's own dimensions by its name, with () for a number."""
        return drawn_layout(self.space, self.model, self.columns)[0]

    @property
    def posterior_groups(self) -> dict[str, str]:
        """Return the name of the zarr group of each posterior estimator's draws, by estimator."""
        names = [name for name in self.config.estimators if name not in POINT_ESTIMATORS]
        return {name: f"posterior_{name}" if i else "posterior" for i, name in enumerate(names)}

    @functools.cached_property
    def layout(self) -> Layout:
        """Return the axes, variables and recorded settings of the sweep's store."""
        config = self.config
        settings = config.recorded()
        if config.data:  # the file may move, but its rows must stay
            settings["data"] = {"columns": self.columns}
        truth = {name: value.tolist() for name, value in self.population.values.items()}
        axes = np.sort(config.epsilon), np.sort(config.n), np.arange(config.seeds)
        return Layout(
            kind="sweep",
            axes=dict(zip(CELL, axes, strict=True)),
            others=self._coordinates(),
            batch_size=self._batch_size(),
            variables=self._variables(),
            settings=settings,
            growing={"epsilon": "epsilon", "n": "n", "seed": "seeds"},
            attributes={
                "truth": json.dumps(truth),
                "dimension": self.model.d,
                "posteriors": self.posterior_groups,
            },
            fingerprint=self.population.digest or None,
            had_this_data=functools.partial(_had_rows, self.population) if config.data else None,
        )

    def _coordinates(self) -> dict[str, Any]:
        """Return the labels of each dimension of the store, other than those of the cells."""
        config = self.config
        coordinates = drawn_layout(self.space, self.model, self.columns)[1] | {
            "estimator": np.array(config.estimators),
            "end": np.array(["lower", "upper"]),
            "column": np.array(self.columns, object) if self.columns else np.arange(self.model.d),
        }
        if self.posterior_groups:
            coordinates |= {"chain": np.arange(config.chains), "draw": np.arange(config.draws)}
        return coordinates

    def _variables(self) -> dict[str, Variable]:
        """Return the store's variables by their paths: estimates, intervals, draws, statistics."""
        per_estimator = ("estimator", *CELL)
        variables = {}
        for name, dims in self.dims.items():
            variables[f"estimates/{name}"] = Variable((*per_estimator, *dims))
            variables[f"intervals/{name}"] = Variable((*per_estimator, "end", *dims))
            for group in self.posterior_groups.values():
                variables[f"{group}/{name}"] = Variable((*CELL, "chain", "draw", *dims))
        for name in ("alpha", "r_hat", "ess_bulk", "seconds", "truth_distance"):
            variables[f"sample_stats/{name}"] = Variable(CELL)
        for name in ("estimator_seconds", "distance", "posterior_distance"):
            variables[f"sample_stats/{name}"] = Variable(per_estimator)
        by_column = self.model.bandwidth_by_column or np.ndim(self.config.bandwidth) > 0
        variables["sample_stats/bandwidth"] = Variable((*CELL, "column") if by_column else CELL)
        variables["sample_stats/warnings"] = Variable(CELL, str)
        return variables

    def _batch_size(self) -> int:
        """Return the seeds in a batch: enough to dwarf a task's cost, yet keep all workers busy."""
        config = self.config
        cells = len(config.epsilon) * len(config.n) * config.seeds
        small_enough = [size for size in _BATCH_SIZES if size <= cells / _LEAST_BATCHES]
        preferred = max(small_enough, default=_BATCH_SIZES[0])
        draw_bytes = (
            FLOAT_BYTES * config.chains * config.draws * self.space.size
            if self.posterior_groups
            else 1
        )
        limit = min(_CHUNK_BYTES // draw_bytes, _BATCH_NUMBERS // (max(config.n) * self.model.d))
        return max(1, min(preferred, limit))


def _had_rows(population: Population, location: str, attributes: dict[str, Any]) -> bool:
    """Return whether a store from before fingerprints was made from this population's rows."""
    return migrations.sweep_had_rows(np.asarray(population.file()), attributes)


def _plan_from_truth(config: Sweep) -> Plan:
    """Return the plan of a sweep that simulates its rows from the configured truth."""
    truth = config.truth or {}
    model_class = FAMILIES.get(usual_name(config.model), FamilyRecord()).model or Law
    d, fixed = model_class.shaped_like(truth, config.held)
    d = config.dimension or d
    model = resolve(config.model, fixed, d)
    check_model(model)
    absent = [p.name for p, _ in model.space.free if p.name not in truth]
    if absent:
        raise ValueError(f"truth lacks {absent[0]!r}, a free parameter of the {model.name} model")
    try:
        true_model = resolve(config.model, model.given | truth, d)
    except (ValueError, TypeError) as error:
        raise ValueError(str(error).replace("fixed", "truth")) from None
    if config.autocorrelation and d > 1 and model.name != "normal":
        raise ValueError("autocorrelation is for one column, or for the normal model")
    return Plan(
        config,
        model,
        Population(true_model, config.outliers, autocorrelation=config.autocorrelation or 0.0),
    )


def _plan_from_file(config: Sweep) -> Plan:
    """Return the plan of a sweep that draws its rows from a file, whose fit is the truth."""
    assert config.data
    x, columns = file_rows(config.data)
    check_enough_rows(config, len(x))
    full_fit = _fit_to_the_file(x, config.settings(0))
    model = resolve(config.model, config.held, x.shape[1])
    truth = {p.name: full_fit.params[p.name] for p, _ in model.space.free}
    true_model = resolve(config.model, model.given | truth, model.d)
    return Plan(
        config, model, Population(true_model, config.outliers, config.data, fingerprint(x)), columns
    )


def _plan_from_formula(config: Sweep) -> Plan:
    """Return the plan of a regression's sweep. If no truth is given, it is the fit to the file."""
    table = declaring_table(config)
    source = RegressionRows.of(config, table)
    if config.truth:
        truth = dict(config.truth)
    else:
        full_fit = _fit_to_the_file(table, source.settings(0))
        truth = {name: value for name, value in full_fit.params.items() if name != "contamination"}
        components, _ = variance_components(full_fit)
        truth |= components
    values = _true_values(truth, source.model, is_simulated=bool(config.truth))
    return Plan(config, source.model, replace(source, values=values), source.model.design.names)


def _fit_to_the_file(rows: Array | pd.DataFrame, settings: Settings) -> Fit:
    """Return the fit to all of a file's rows, as the truth. Refuse one that has not converged."""
    with execution.serial():
        fit = fit_problem(build_problem(rows, settings))
    if not fit.converged:
        raise ValueError(f"the fit to all of data.path cannot be the truth: {fit.notes[0]}")
    return fit


def _true_values(truth: dict[str, Any], model: Regression, is_simulated: bool) -> Values:
    """Return an array for each of a regression's parameters. Refuse a truth that does not suit."""
    dims, axes = drawn_layout(model.space, model, model.design.names)
    unknown = truth.keys() - dims.keys() - model.fixed.keys()
    if unknown:
        name = min(unknown)
        raise ValueError(
            f"truth names {name!r}{nearest(name, list(dims))}; the model has {', '.join(dims)}"
        )
    values = model.space.values_at(np.zeros(model.space.size))
    if is_simulated and "correlation" in dims:
        truth = {"correlation": 0.0} | truth
        if np.any(truth["correlation"]):
            raise ValueError(
                "a sweep's random effects are independent: leave out truth.correlation"
            )
    for name, further_dims in dims.items():
        labels = axes[further_dims[0]].tolist() if further_dims else None
        values[name] = _true_value(name, truth.get(name), labels)
    for name in truth.keys() & (model.fixed.keys() - dims.keys()):
        values[name] = _true_value(name, truth[name], None)
    for p, _ in model.space.free:
        fault = p.fault(values[p.name])
        if fault:
            raise ValueError(f"truth.{p.name} must be {fault}")
    return values


def variance_components(fit: Fit) -> tuple[Values, Values]:
    """Return the "sd" and the "correlation" of any random effects, and their intervals.

    An interval has its lower and upper ends on a first axis.
    """
    table_makers = {"sd": fit.variance_components, "correlation": fit.correlations}
    estimates, ends = {}, {}
    for name in variances.labels(fit._model):
        columns = table_makers[name]()[["estimate", "lower", "upper"]].to_numpy().T
        estimates[name], ends[name] = columns[0], columns[1:]
    return estimates, ends


def _true_value(name: str, given: Any, labels: list[str] | None) -> Array:
    """Return a parameter's true value, from a number, a list in order, or a table by label.

    ``labels`` name the entries of a vector, and are None for a scalar. A vector without entries
    need not be given.
    """
    if isinstance(given, dict) and labels is not None and set(given) == set(labels):
        given = [given[label] for label in labels]
    with contextlib.suppress(ValueError, TypeError):
        if given is not None or labels == []:
            value = np.array(0.0 if given is None else given, float)
            return np.broadcast_to(value, () if labels is None else len(labels))
    entries = f" for each of {', '.join(labels)}" if labels else ""
    raise ValueError(f"truth.{name} must give a number{entries}")


def _obstacle(name: str, config: Sweep, model: Model) -> str | None:
    """Return why an estimator cannot run in this sweep, or None if it can."""
    if isinstance(model, Regression):
        return regression_estimators.obstacle(name, model)
    if name == "huber":
        return "it is for a regression: give a formula, which may be 'y ~ 1'"
    free = model.space.labels
    if name in BASELINES and BASELINES[name](model) is None:
        return f"it has no form for the {model.name} model with these free parameters"
    if name == "bayes":
        if model.name != "normal" or "loc" not in free:
            return "it is for the mean of the normal model"
        conjugate = "scale" not in free and all(law.dist == "norm" for law in config.prior.values())
        if set(config.prior) & set(free) and not conjugate:
            return "it takes only a normal prior on loc, with scale fixed"
    if name in ("yatracos", "rho"):
        if len(free) != 1 or model.d != 1 or model.law is None:
            return "it needs a density, one column and one free parameter"
        if config.grid is None:
            return "it needs a table such as grid = { low = -1.0, high = 1.0, points = 101 }"
    return None
