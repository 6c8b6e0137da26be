"""An estimate's entries as users see them, with their covariance and their intervals."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtr

from mmd_scale.arrays import diagonal, outer
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.matrices import principal_root
from mmd_scale.models.base import Model
from mmd_scale.models.parameters import Boxed, Parameter, Rounded, Space
from mmd_scale.objectives.contamination import Uncontaminated
from mmd_scale.objectives.variance import freedom_of
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.results import intervals, regressions
from mmd_scale.types import Array

# The longest step in theta over which ``standard_errors`` measures an entry's change. It is a round
# limit, under which a positive parameter grows by at most e^3, which is 20-fold.
_LONGEST_SECANT = 3.0
# The range of an entry's shift, in standard units: far above rounding, and small beside its range.
_SHIFTS = 0.01, 0.02


class Entry(NamedTuple):
    """One number of a parameter: its label, and its index in the parameter's array."""

    label: str
    parameter: Parameter
    place: tuple[int, ...]

    @property
    def free(self) -> bool:
        """Whether it is estimated, and not fixed."""
        return bool(self.parameter.moving[self.place])

    @property
    def bounds(self) -> Any:
        """Its least and greatest possible values."""
        return self.parameter.uniform_on or self.parameter.range(self.place)


def entry_name(name: str, index: tuple[int, ...], dims: tuple[Any, ...], columns: Any) -> str:
    """Return an entry's label, such as ``coef[x]``. An axis without names is numbered."""
    labels = [
        columns[i] if columns and dim != "component" else str(i)
        for i, dim in zip(index, dims, strict=True)
    ]
    return f"{name}[{', '.join(labels)}]" if labels else name


@dataclass(frozen=True)
class Entries:
    """An estimate of theta, from which each entry's value, error and interval follow.

    An entry is one number of a parameter, in the user's units. ``theta`` includes any
    contamination, ``inverse`` is the inverse of the loss's Hessian, and ``freedom`` the degrees of
    freedom of t intervals. ``covariance`` is that of theta, and ``columns`` are the names that
    label the entries of a parameter without labels of its own. The arrays may have a first axis of
    groups, and then so has every result.
    """

    model: Model
    contamination: Uncontaminated
    theta: Array
    covariance: Array
    inverse: Array
    freedom: float
    columns: tuple[str, ...] | None

    @classmethod
    def of(cls, estimate: Estimate) -> Entries:
        """Return the entries of an estimate."""
        problem = estimate.problem
        freedom = estimate.score_covariance.freedom if estimate.score_covariance else np.inf
        arrays = estimate.theta, estimate.covariance, estimate.local.inverse
        return cls(problem.model, problem.contamination, *arrays, freedom, problem.data.columns)

    @cached_property
    def space(self) -> Space:
        """The parameters that are reported, which may include the contamination."""
        return self.contamination.reported_space(self.model.space)

    @cached_property
    def entries(self) -> list[Entry]:
        """Every entry, free or fixed, in the order of the rows of a fit's table."""
        return [
            Entry(entry_name(p.name, index, p.dims, p.labels or self.columns), p, index)
            for p in self.space.parameters
            for index in np.ndindex(p.shape)
        ]

    def flat(self, values: dict[str, Any]) -> Array:
        """Return values given by parameter name as one vector, in the order of ``entries``."""
        parts = [np.ravel(values[p.name]) for p in self.space.parameters]
        return np.concatenate(parts).astype(float)

    def values(self, thetas: Array) -> Array:
        """Return every entry's value at each of some thetas, of shape (thetas, entries)."""
        by_name = self.space.with_held(thetas)
        return np.hstack([each.reshape(len(thetas), -1) for each in by_name.values()])

    def by_name(self, flat: Array) -> dict[str, Array]:
        """Return a last axis of entries as an array for each parameter, which undoes ``flat``."""
        ends = np.cumsum([math.prod(p.shape) for p in self.space.parameters])
        parts = zip(self.space.parameters, np.split(flat, ends[:-1], axis=-1), strict=True)
        return {p.name: part.reshape((*flat.shape[:-1], *p.shape)) for p, part in parts}

    @cached_property
    def slopes(self) -> Array:
        """The Jacobian of the entries in theta, of shape (entries, p).

        The entries are in standard units here, since in the user's their squares could underflow.
        """
        thetas = np.atleast_2d(self.theta)
        cut_by_name = {parameter.name: cut for parameter, cut in self.space.free}
        blocks = []
        for parameter in self.space.parameters:
            block = np.zeros((len(thetas), math.prod(parameter.shape), thetas.shape[1]))
            blocks.append(block)
            cut = cut_by_name.get(parameter.name)
            if cut:
                block[..., cut] = parameter.jacobian(thetas[:, cut])
                if parameter.centring is not None:  # an intercept moves with the coefficients
                    slopes = cut_by_name[parameter.centred_by]
                    block[..., slopes] = -block[..., cut] * parameter.centring[..., None, :]
        return np.hstack(blocks).reshape(*self.theta.shape[:-1], -1, thetas.shape[1])

    @cached_property
    def _units(self) -> Array:
        """Each entry's unit: the factor from standard units to the user's."""
        groups = self.theta.shape[:-1]
        by_parameter = (np.broadcast_to(p.unit, (*groups, *p.shape)) for p in self.space.parameters)
        return np.concatenate([unit.reshape(*groups, -1) for unit in by_parameter], axis=-1)

    @property
    def entry_covariance(self) -> Array:
        """The entries' covariance matrix in the user's units, by the delta method."""
        return self.slopes @ self.covariance @ self.slopes.mT * outer(self._units, self._units)

    def entry_root(self, undetermined: Array) -> Array:
        """Return a matrix R for which R R' is ``entry_covariance``, apart from any contamination.

        Predictions' variances come from R, since the covariance loses digits where terms cancel.
        The entries in the mask ``undetermined`` get none, since theirs would swamp the others'.
        """
        of_the_model = slice(self.model.space.size)
        slopes = self.slopes[:, of_the_model]
        covariance = self.covariance[of_the_model, of_the_model]
        if undetermined.any():
            their_part = np.linalg.pinv(slopes)[:, undetermined] @ slopes[undetermined]
            the_rest = np.eye(len(covariance)) - their_part
            covariance = the_rest @ covariance @ the_rest.T
        return self._units[:, None] * slopes @ principal_root(covariance)

    def shifted(self, which: Array) -> Array:
        """Return the entries' values with those in a mask moved, to show what depends on them.

        The shifts are unequal, so that they do not cancel in a difference.
        """
        values = self.values(self.theta[None])[0]
        shifts = self._units * np.random.default_rng(0).uniform(*_SHIFTS, len(values))
        return np.where(which, values + shifts, values)

    @cached_property
    def _delta_errors(self) -> Array:
        """Each entry's standard error in the user's units, by the delta method."""
        variances = np.vecdot(self.slopes @ self.covariance, self.slopes)
        return np.abs(self._units) * np.sqrt(np.abs(variances))

    def standard_errors(self, skew: Array, undetermined: Array) -> Array:
        """Return each entry's standard error in the user's units.

        It is infinite if the entry depends on a coordinate of theta in the mask ``undetermined``.

        A bounded parameter's interval is longer on one side. With a ``skew`` of 0 its error is the
        delta method's. With 1, as for few rows, it is at least the entry's larger change when its
        coordinate moves one standard error up or down. Between those it is interpolated.
        """
        thetas = np.atleast_2d(self.theta)
        all_errors = np.atleast_2d(self._delta_errors).copy()
        coordinate_errors = np.sqrt(np.abs(diagonal(self.covariance))).reshape(thetas.shape)
        steps = np.minimum(coordinate_errors, _LONGEST_SECANT)
        skews = np.reshape(skew, (-1, 1))
        errors_by_name = self.by_name(all_errors)  # views, through which all_errors changes
        for parameter, cut in self.space.free:
            errors = errors_by_name[parameter.name].reshape(len(thetas), -1)
            if not parameter.linear and parameter.size == errors.shape[1]:
                secants = _longer_secants(parameter, thetas[:, cut], steps[:, cut])
                errors += np.where(skews > 0, skews * np.maximum(secants - errors, 0), 0)
            moving = parameter.moving.ravel()
            unknown: Any = np.atleast_2d(undetermined)[:, cut]
            if parameter.size != moving.sum():  # each entry depends on all its coordinates
                unknown = unknown.any(axis=1, keepdims=True)
            errors[:, moving] = np.where(unknown, np.inf, errors[:, moving])
        return all_errors.reshape(self._delta_errors.shape)

    def freedom_along(self, slopes: Array) -> Array:
        """Return the degrees of freedom of linear functions of theta, one for each row of slopes.

        They are Satterthwaite's where a function rests on the variance of a random factor.
        """
        factor_shares = (
            self.model.factor_shares if isinstance(self.model, ScoresRegression) else None
        )
        if factor_shares is None:
            return np.full(len(slopes), self.freedom)
        variances = np.vecdot(slopes @ self.covariance.reshape(slopes.shape[1], -1), slopes)
        freedoms = freedom_of(slopes[:, : factor_shares.shape[1]], variances, factor_shares)
        return np.minimum(freedoms, self.freedom)

    @cached_property
    def freedoms(self) -> Array:
        """The degrees of freedom of each entry's t interval."""
        return self.freedom_along(self.slopes.reshape(-1, *self.slopes.shape[-2:])[0])

    @cached_property
    def in_smooths(self) -> set[str]:
        """The labels of the smooths' coefficients, which mean nothing one by one."""
        return {
            predictor.labels[k]
            for predictor, design in regressions.linear_predictors(self.model)
            for smooth in design.smooths
            for k in smooth.columns
        }

    def ends(self, values: Array, stderr: Array, level: float) -> Array:
        """Return the confidence intervals' lower and upper ends, of shape (2, ..., entries).

        An entry with an infinite error gets its whole range.
        """
        critical_values = intervals.critical_t(level, self.freedoms)
        all_ends = np.empty((2, *values.shape))
        # With few rows ``stderr`` is widened to the interval's longer side. The ends are already
        # asymmetric, so they start from the delta method's errors.
        errors = np.where(np.isfinite(stderr), self._delta_errors, np.inf)
        for k, entry in enumerate(self.entries):
            lower, upper = entry.parameter.range(entry.place)
            closed = isinstance(entry.parameter, Boxed | Rounded)
            ends = intervals.within_bounds(
                values[..., k], errors[..., k], lower, upper, critical_values[k], closed
            )
            if isinstance(entry.parameter, Rounded):
                ends = np.round(ends)
            all_ends[..., k] = np.clip(ends, *entry.bounds)
        return all_ends

    def p_values(self, values: Array, stderr: Array) -> Array:
        """Return the two-sided p-value of each free coefficient's being 0, and NaN elsewhere."""
        predictors = regressions.linear_predictors(self.model)
        names = {name for each, _ in predictors for name in (each.intercept, each.coef)}
        has_a_test = [entry.free and entry.parameter.name in names for entry in self.entries]
        with np.errstate(all="ignore"):
            return np.where(has_a_test, 2 * stdtr(self.freedoms, -np.abs(values / stderr)), np.nan)

    def derived(
        self, function: Callable[[Array], Array], level: float, stepped: bool = False
    ) -> Array:
        """Return the estimate, error and interval of each value of a function of the model's theta.

        They are on a last axis, as in ``intervals.of_functions``.
        """
        theta = self.contamination.without_share(self.theta)
        critical_value = intervals.critical_t(level, self.freedom)
        return intervals.of_functions(function, theta, self.covariance, critical_value, stepped)

    def quantiles(self, probabilities: Array, stderr: Array, level: float) -> Array:
        """Return ``derived`` for the law's quantiles, unbounded if any ``stderr`` is infinite."""
        function = functools.partial(self.model.quantile, levels=probabilities)
        # This first call refuses a model that has no quantiles.
        function(self.contamination.without_share(self.theta))
        table = self.derived(function, level, self.model.stepped)
        table[~np.isfinite(stderr).all(axis=-1), ..., 1:] = np.inf, -np.inf, np.inf
        return table


def _longer_secants(parameter: Parameter, coordinates: Array, steps: Array) -> Array:
    """Return the larger change of each entry, in the user's units, over a step down or up."""
    low, middle, high = (
        parameter.to_user(parameter.decode(at)).reshape(coordinates.shape)
        for at in (coordinates - steps, coordinates, coordinates + steps)
    )
    return np.maximum(high - middle, middle - low)
