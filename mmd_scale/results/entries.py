"""An estimate's entries as users see them, with their covariance and their intervals."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit, stdtr, stdtrit

from mmd_scale.arrays import diagonal, outer
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.models.base import Model
from mmd_scale.models.parameters import Boxed, Parameter, Rounded, Space
from mmd_scale.objectives.contamination import Uncontaminated
from mmd_scale.objectives.variance import freedom_of
from mmd_scale.types import Array

#: The columns of a table of estimates. The last two are the ends of the interval.
COLUMNS = ("estimate", "stderr", "lower", "upper")


class Entry(NamedTuple):
    """One number of a parameter: its label, and its index in the parameter's array."""

    label: str
    parameter: Parameter
    place: tuple[int, ...]

    @property
    def free(self) -> bool:
        return bool(self.parameter.moving[self.place])


def entry_name(name: str, index: tuple[int, ...], dims: tuple[Any, ...], columns: Any) -> str:
    """Return an entry's label, such as ``coef[x]``. An axis without names is numbered."""
    labels = [
        columns[i] if columns and dim != "component" else str(i)
        for i, dim in zip(index, dims, strict=True)
    ]
    return f"{name}[{', '.join(labels)}]" if labels else name


def critical(level: float, freedom: float) -> float:
    """Return Student's two-sided critical value, or refuse a level outside (0, 1)."""
    if isinstance(level, bool) or not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}")
    return float(stdtrit(freedom, (1 + level) / 2))


def interval(
    values: Array,
    errors: Array,
    lower: Any,
    upper: Any,
    critical_value: float,
    closed: bool = False,
) -> Array:
    """Return the ends, on a first axis, of intervals of ``critical_value`` standard errors a side.

    They are symmetric on the scale of a logarithm or a logit, and so stay within the bounds.

    A value may lie at a ``closed`` bound. That scale then takes the bound as two errors away.
    """
    steps = critical_value * np.multiply.outer([-1, 1], errors)
    bounded_below, bounded_above = np.isfinite([lower, upper])
    with np.errstate(all="ignore"):
        if closed:
            two_errors = 2 * np.nan_to_num(errors, posinf=0)
            lower = np.minimum(lower, values - two_errors)
            upper = np.maximum(upper, values + two_errors)
        if bounded_below and bounded_above:
            share = (values - lower) / (upper - lower)
            logit_ends = logit(share) + steps / (share * (1 - share) * (upper - lower))
            ends = lower + (upper - lower) * expit(logit_ends)
        elif bounded_below or bounded_above:
            bound = lower if bounded_below else upper
            ends = bound + (values - bound) * np.exp(steps / (values - bound))
        else:
            ends = values + steps
    return np.where(errors == 0, values, ends)


@dataclass(frozen=True)
class Entries:
    """An estimate of theta, from which each entry's value, error and interval follow.

    An entry is one number of a parameter, in the user's units. ``theta`` includes any
    contamination, ``inverse`` is the inverse of the loss's Hessian, and ``freedom`` the degrees of
    freedom of t intervals. The arrays may have a first axis of groups, and then so has every
    result.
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
        freedom = estimate.spread.freedom if estimate.spread else np.inf
        arrays = estimate.theta, estimate.covariance, estimate.local.inverse
        return cls(problem.model, problem.contamination, *arrays, freedom, problem.data.columns)

    @cached_property
    def space(self) -> Space:
        return self.contamination.reported_space(self.model.space)

    @cached_property
    def entries(self) -> list[Entry]:
        return [
            Entry(entry_name(p.name, index, p.dims, p.labels or self.columns), p, index)
            for p in self.space.parameters
            for index in np.ndindex(p.shape)
        ]

    def flat(self, values: dict[str, Any]) -> Array:
        """Return values given by parameter name as one vector, in the order of ``entries``."""
        return np.concatenate([np.ravel(values[p.name]) for p in self.space.parameters]).astype(
            float
        )

    def values(self, thetas: Array) -> Array:
        """Return every entry's value at each of some thetas, of shape (thetas, entries)."""
        return np.hstack(
            [v.reshape(len(thetas), -1) for v in self.space.with_held(thetas).values()]
        )

    def by_name(self, flat: Array) -> dict[str, Array]:
        """Return a last axis of entries as an array for each parameter, which undoes ``flat``."""
        ends = np.cumsum([math.prod(p.shape) for p in self.space.parameters])
        parts = zip(self.space.parameters, np.split(flat, ends[:-1], axis=-1), strict=True)
        return {p.name: part.reshape((*flat.shape[:-1], *p.shape)) for p, part in parts}

    @cached_property
    def slopes(self) -> Array:
        """Each entry's derivatives in theta, in standard units, whose squares cannot underflow."""
        thetas = np.atleast_2d(self.theta)
        cut_by_name = {parameter.name: c for parameter, c in self.space.free}
        blocks = []
        for parameter in self.space.parameters:
            block = np.zeros((len(thetas), math.prod(parameter.shape), thetas.shape[1]))
            blocks.append(block)
            cut = cut_by_name.get(parameter.name)
            if cut:
                block[..., cut] = parameter.jacobian(thetas[:, cut])
                if parameter.centring is not None:
                    following = slice(cut.stop, cut.stop + parameter.centring.shape[-1])
                    block[..., following] = -block[..., cut] * parameter.centring[..., None, :]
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

    @cached_property
    def _tangent_errors(self) -> Array:
        """Each entry's standard error in the user's units, by the delta method."""
        variances = np.vecdot(self.slopes @ self.covariance, self.slopes)
        return np.abs(self._units) * np.sqrt(np.abs(variances))

    def standard_errors(self, skew: Array, undetermined: Array) -> Array:
        """Return each entry's standard error, infinite if it has an ``undetermined`` coordinate.

        A bounded parameter's interval is longer on one side. As ``skew`` goes from 0 to 1, its
        error goes from the tangent to the longer secant, over one error of its coordinate.
        """
        thetas = np.atleast_2d(self.theta)
        flat = np.atleast_2d(self._tangent_errors).copy()
        steps = np.minimum(np.sqrt(np.abs(diagonal(self.covariance))), 3.0).reshape(thetas.shape)
        errors = self.by_name(flat)  # these are views, so changing them changes flat
        undetermined_by_group = np.atleast_2d(undetermined)
        for parameter, cut in self.space.free:
            parameter_errors = errors[parameter.name].reshape(len(thetas), -1)
            if not parameter.linear and parameter.size == parameter_errors.shape[1]:
                ends = (thetas[:, cut] + side * steps[:, cut] for side in (-1, 0, 1))
                low, middle, high = (
                    parameter.to_user(parameter.decode(u)).reshape(parameter_errors.shape)
                    for u in ends
                )
                secant_excess = np.maximum(
                    np.maximum(high - middle, middle - low) - parameter_errors, 0
                )
                skews = np.reshape(skew, (-1, 1))
                parameter_errors += np.where(skews > 0, skews * secant_excess, 0)
            moving = parameter.moving.ravel()
            unknown = (
                undetermined_by_group[:, cut]
                if parameter.size == moving.sum()
                else undetermined_by_group[:, cut].any(1, keepdims=True)
            )
            parameter_errors[:, moving] = np.where(unknown, np.inf, parameter_errors[:, moving])
        return flat.reshape(self._tangent_errors.shape)

    def freedom_along(self, slopes: Array) -> Array:
        """Return the degrees of freedom of linear functions of theta. Few levels leave few."""
        factor_shares = getattr(self.model, "doubts", None)
        if factor_shares is None:
            return np.full(len(slopes), self.freedom)
        variances = np.vecdot(slopes @ self.covariance.reshape(slopes.shape[1], -1), slopes)
        return np.minimum(
            freedom_of(slopes[:, : factor_shares.shape[1]], variances, factor_shares), self.freedom
        )

    @cached_property
    def freedoms(self) -> Array:
        """The degrees of freedom of each entry's t interval."""
        return self.freedom_along(self.slopes.reshape(-1, *self.slopes.shape[-2:])[0])

    @cached_property
    def in_smooths(self) -> set[str]:
        """The labels of the smooths' coefficients, which mean nothing one by one."""
        linear = (each for each in getattr(self.model, "predictors", ()) if each.design)
        return {p.labels[k] for p in linear for each in p.design.smooths for k in each.columns}

    def ends(self, values: Array, stderr: Array, level: float) -> Array:
        """Return the intervals' ends on a first axis. An infinite error gives the whole range."""
        critical(level, self.freedom)
        critical_values = stdtrit(self.freedoms, (1 + level) / 2)
        all_ends = np.empty((2, *values.shape))
        # A small sample's stderr is that of the longer side, and here each side has its own.
        errors = np.where(np.isfinite(stderr), self._tangent_errors, np.inf)
        for k, (_, parameter, place) in enumerate(self.entries):
            closed = isinstance(parameter, Boxed | Rounded)
            ends = interval(
                values[..., k], errors[..., k], *parameter.range(place), critical_values[k], closed
            )
            ends = np.round(ends) if isinstance(parameter, Rounded) else ends
            all_ends[..., k] = np.clip(ends, *(parameter.uniform_on or parameter.range(place)))
        return all_ends

    def p_values(self, values: Array, stderr: Array) -> Array:
        """Return the two-sided p-value of each free coefficient's being 0, and NaN elsewhere."""
        linear = (each for each in getattr(self.model, "predictors", ()) if each.design)
        names = {name for each in linear for name in (each.intercept, each.coef)}
        has_a_test = [entry.free and entry.parameter.name in names for entry in self.entries]
        with np.errstate(all="ignore"):
            return np.where(has_a_test, 2 * stdtr(self.freedoms, -np.abs(values / stderr)), np.nan)

    def derived(self, function: Callable[[Array], Array], level: float, stepped: bool) -> Array:
        """Return the ``COLUMNS`` of some functions of the model's theta."""
        theta = self.contamination.without_share(self.theta)
        critical_value = critical(level, self.freedom)
        return derived(function, theta, self.covariance, critical_value, stepped)

    def quantiles(self, probabilities: Array, stderr: Array, level: float) -> Array:
        """Return the ``COLUMNS`` of the law's quantiles, which an infinite error leaves open."""
        function = functools.partial(self.model.quantile, levels=probabilities)
        # This first call refuses a model that has no quantiles.
        function(self.contamination.without_share(self.theta))
        table = self.derived(function, level, self.model.stepped)
        table[~np.isfinite(stderr).all(axis=-1), ..., 1:] = np.inf, -np.inf, np.inf
        return table


def derived(
    function: Callable[[Array], Array],
    theta: Array,
    covariance: Array,
    critical_value: float,
    stepped: bool,
) -> Array:
    """Return the ``COLUMNS`` of some functions of theta, on a last axis.

    ``stepped`` functions move in whole steps, so their slopes are taken over the whole interval.

    An interval's ends are their values where theta's own ellipsoid takes them furthest. All may
    have leading axes.
    """
    p = theta.shape[-1]
    width = critical_value if stepped else 0.01
    eigenvalues, axes = np.linalg.eigh(covariance[..., :p, :p])
    axes = axes * np.sqrt(np.abs(eigenvalues))[..., None, :]
    steps = np.moveaxis(width * axes, -1, 0)
    slopes = np.stack([function(theta + a) - function(theta - a) for a in steps], axis=-1)
    slopes = np.nan_to_num(slopes) / (2 * width)
    errors = np.linalg.norm(slopes, axis=-1)
    moves = np.moveaxis(
        critical_value * (slopes / np.maximum(errors, 1e-300)[..., None]) @ axes.mT, -2, 0
    )
    ends = (
        np.stack([function(theta + sign * m)[..., k] for k, m in enumerate(moves)], axis=-1)
        for sign in (-1, 1)
    )
    return np.stack([function(theta), errors, *ends], axis=-1)


def shown(value: float, error: float) -> str:
    """Return a value as text, with enough significant digits for its error to be seen."""
    ratio = abs(value) / error if 0 < error < np.inf else 1.0
    return f"{value:.{int(np.clip(np.log10(max(ratio, 1.0)) + 3, 6, 17))}g}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table, with its first column flush left and the others flush right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join(["", name.ljust(first), *map(str.rjust, rest, widths)]).rstrip()
        for name, *rest in rows
    ]
