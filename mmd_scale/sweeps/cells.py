"""Runs a batch of a sweep's cells. A cell is one data set, with every estimator's results."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.baselines import BASELINES, likelihood
from mmd_scale.baselines.finite import Skeleton
from mmd_scale.estimation.building import build_problem
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.estimation.solving import estimate
from mmd_scale.models.base import Law
from mmd_scale.models.parameters import Values
from mmd_scale.notes import Note, doubts
from mmd_scale.objectives.variance import Variance
from mmd_scale.posterior.draws import Draws
from mmd_scale.problems.settings import Settings
from mmd_scale.results.fit import as_fit
from mmd_scale.runtime import execution
from mmd_scale.runtime.process import ignoring_warnings
from mmd_scale.store.grid import Batch, Grid
from mmd_scale.sweeps import regression_estimators
from mmd_scale.sweeps.distances import DistanceFromP0
from mmd_scale.sweeps.plan import CELL, Plan, variance_components
from mmd_scale.sweeps.population import FIT, cell_key
from mmd_scale.types import Array

_TRIES = 2  # a failed cell is tried again, since the fault may have been the machine's
_ENDS = np.array([0.025, 0.975])  # the quantiles that end a posterior's 95% interval
# The most draws of a posterior whose MMD from P0 is measured. Few serve, since cells are averaged.
_MEASURED_DRAWS = 32


def run_batch(plan: Plan, grid: Grid, batch: Batch) -> int:
    """Compute and store some seeds of one (epsilon, n), and return how many failed."""
    values, errors = compute(plan, *batch.leading_values, batch.last_values)  # type: ignore[call-arg]
    grid.write(batch, values, errors)
    return sum(map(bool, errors))


def compute(
    plan: Plan, epsilon: float, n: int, seeds: Sequence[int]
) -> tuple[dict[str, Array], list[str]]:
    """Return each variable with the seeds on its first axis, and each cell's reason for failing.

    The variables are by their paths in the store. A cell that succeeded has the reason "".
    """
    plan.population.file()  # so that a lost or changed file stops the run, and fails no cell
    finite_grid = plan.config.grid if {"yatracos", "rho"} & set(plan.config.estimators) else None
    skeleton = Skeleton(plan.model, finite_grid.values) if finite_grid else None
    results, errors = [], []
    with execution.serial(), ignoring_warnings():  # each cell stores its warnings as text
        for seed in seeds:
            for _ in range(_TRIES):
                try:
                    result = _Cell(plan, skeleton, epsilon, n, seed).run()
                    reason = ""
                    break
                except Exception as error:  # whatever it was, the other cells go on
                    result = _blank(plan)
                    reason = f"{type(error).__name__}: {error}"
            results.append(result)
            errors.append(reason)
    return {name: np.stack([each[name] for each in results]) for name in results[0]}, errors


def _blank(plan: Plan) -> dict[str, Array]:
    """Return one cell's variables, filled with NaN or with empty text."""
    blank = {}
    for name, (dims, dtype) in plan.layout.variables.items():
        shape = [len(plan.layout.others[dim]) for dim in dims if dim not in CELL]
        blank[name] = np.full(shape, np.nan) if dtype is float else np.full(shape, "", object)
    return blank


class _Cell:
    """One data set of a sweep, for an (epsilon, n, seed), and every estimator's results on it.

    ``skeleton`` is the grid of laws for "yatracos" and "rho", or None if neither is run. The
    attribute ``seed`` is for the fits, and is derived from the cell's epsilon, n and seed.
    """

    def __init__(self, plan: Plan, skeleton: Any, epsilon: float, n: int, seed: int) -> None:
        self.began = time.perf_counter()
        self.plan, self.config, self.skeleton, self.epsilon = plan, plan.config, skeleton, epsilon
        entropy = np.random.SeedSequence([*cell_key(epsilon, n, seed), FIT])
        self.seed = int(entropy.generate_state(1)[0])
        settings = self._settings()
        self.data = plan.population.rows(epsilon, n, seed)
        self.problem = build_problem(self.data, settings, self.config.alpha)
        self.variables = _blank(plan)
        self.warnings: list[str] = []

    def _settings(self) -> Settings:
        """Return the settings of the cell's fits."""
        config = self.config
        if config.formula:
            return self.plan.population.settings(self.seed)
        settings = replace(config.settings(self.seed), fixed=self.plan.model.given)
        if config.autocorrelation or getattr(config.outliers, "burst", None):
            return settings
        # The rows are independent, so False replaces None, which would test them for dependence.
        return replace(settings, serial=bool(settings.serial))

    @functools.cached_property
    def fitted(self) -> Estimate:
        """The MMD estimate, which the estimator "mmd" and all the MMD posteriors share."""
        return estimate(replace(self.problem, all_minima=True))

    def _set_statistic(self, name: str, value: Any, place: Any = ...) -> None:
        self.variables[f"sample_stats/{name}"][place] = value

    def _record_warnings(self, estimator: str, notes: Sequence[Note]) -> None:
        """Keep the doubtful ones of an estimator's notes, for the cell's warnings."""
        self.warnings += [f"{estimator}: [{each.code}] {each.text}" for each in doubts(notes)]

    def run(self) -> dict[str, Array]:
        """Run every estimator, and return the cell's variables by their paths in the store."""
        variables = self.variables
        estimates, thinned_draws = [], {}
        for i, name in enumerate(self.config.estimators):
            began = time.perf_counter()
            if name in self.plan.posterior_groups:
                values, ends, thinned_draws[i] = self._run_posterior(name)
            else:
                values, ends = map(self._aligned, self._run_point_estimator(name))
            self._set_statistic("estimator_seconds", time.perf_counter() - began, i)
            for key in self.plan.dims:
                variables[f"estimates/{key}"][i] = values.get(key, np.nan)
                variables[f"intervals/{key}"][i] = ends.get(key, np.nan)
            estimates.append(
                {key: variables[f"estimates/{key}"][i : i + 1] for key in self.plan.dims}
            )
        if not self.config.formula:
            self._record_distances(estimates, thinned_draws)
        elif "fitted" in vars(self):  # only if some estimator has needed that fit
            self._set_statistic("bandwidth", self.fitted.problem.model.bandwidth[0])
        self._set_statistic("warnings", "\n".join(self.warnings))
        self._set_statistic("seconds", time.perf_counter() - self.began)
        return variables

    def _run_posterior(self, name: str) -> tuple[Values, Values, Values]:
        """Keep a posterior's draws, and return their means, 95% intervals and a thinned few."""
        means, ends, thinned = {}, {}, {}
        for key, draws in self._aligned(self._draws(name)).items():
            self.variables[f"{self.plan.posterior_groups[name]}/{key}"] = draws.astype(float)
            pooled = draws.reshape(draws.shape[0] * draws.shape[1], *draws.shape[2:])
            means[key] = pooled.mean(axis=0)
            ends[key] = np.quantile(pooled, _ENDS, axis=0, method="weibull")
            thinned[key] = pooled[:: math.ceil(len(pooled) / _MEASURED_DRAWS)]
        return means, ends, thinned

    def _aligned(self, values: Values) -> Values:
        """Return values under the labels of the sweep's coefficients, which a cell may lack."""
        return regression_estimators.aligned(values, self.problem.model, self.plan.model)

    def _record_distances(self, estimates: list[Values], thinned_draws: dict[int, Values]) -> None:
        """Record the bandwidth, and the MMD from P0 of the truth, the estimates and some draws.

        ``estimates`` has each estimator's estimate, and ``thinned_draws`` are by its place there.
        """
        model = self.problem.model
        if model.metric != "response":  # distances compare cells, so they need one kind of kernel
            model = self.plan.model.bound(model.units)
        assert isinstance(model, Law)
        distance = DistanceFromP0(self.plan.population, self.epsilon, model.units)
        for i, point in enumerate(estimates):
            self._set_statistic("distance", distance.of_values(model, point)[0], i)
        for i, draws in thinned_draws.items():
            self._set_statistic("posterior_distance", distance.of_values(model, draws).mean(), i)
        by_column = self.variables["sample_stats/bandwidth"].ndim
        self._set_statistic("bandwidth", model.bandwidth if by_column else model.bandwidth[0])
        self._set_statistic("truth_distance", distance.of_truth())

    def _run_point_estimator(self, name: str) -> tuple[Values, Values]:
        """Return a point estimator's values, and any 95% intervals with their ends on axis 0."""
        model, rows = self.problem.model, self.problem.data
        if name in ("mmd", "mmd_serial"):
            serial_problem = replace(
                self.problem, variance=Variance.of(rows, True), check_order=False
            )
            fit = as_fit(self.fitted if name == "mmd" else estimate(serial_problem))
            self._record_warnings(name, fit._notes)
            components, component_ends = variance_components(fit)
            return {**fit.params, **components}, fit._intervals(0.95) | component_ends
        if self.config.formula:
            return regression_estimators.baseline(name, self.problem, self.data, self._model_theta)
        if name in ("yatracos", "rho"):
            return {self.skeleton.name: getattr(self.skeleton, name)(rows)}, {}
        rule = BASELINES[name](model)
        assert rule  # the plan has checked it
        return rule(rows), {}

    def _model_theta(self) -> Array:
        """Return the MMD estimate of the model's theta, without the contamination."""
        return self.fitted.problem.contamination.without_share(self.fitted.theta)

    def _draws(self, name: str) -> Values:
        """Return a posterior estimator's draws by parameter, each of shape (chain, draw, ...)."""
        config = self.config
        if name == "bayes":
            shape = (config.chains, config.draws)
            prior = config.laws.get("loc")
            return likelihood.bayes(self.problem.model, self.problem.data, prior, shape, self.seed)
        posterior = config.sampling(name).prepare(self.fitted, self.seed)
        drawn = Draws.of(posterior, config.chains, config.draws)
        self._record_warnings(name, drawn.notes)
        if posterior.target:
            self._set_statistic("alpha", posterior.target.calibration.alpha)
        if not posterior.sampler.independent:
            self._set_statistic("r_hat", drawn.mixing.r_hat)
            self._set_statistic("ess_bulk", drawn.mixing.ess_bulk)
        return drawn.values()
