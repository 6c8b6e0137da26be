"""Named parameters, and their map to the unconstrained vector theta that inference sees.

A value has three forms: theta's coordinates, standard units (the data's robust centre is 0 and
the bandwidth is 1), and the user's units. Every array has a leading batch axis.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import expit, logit, softmax

from mmd_scale.types import Array

#: Parameters' values by name.
Values = dict[str, Array]
#: The default prior's standard deviation, for a coordinate in units of the data's spread and for
#: a logarithm or a logit. Both are conventions: wide beside any posterior, yet narrow enough to put
#: little mass on the plateau, where the law is so far from the rows that the loss is flat.
PRIOR_WIDTH, LOG_PRIOR_WIDTH = 10.0, 2.5
_LARGEST_LOGARITHM = 100.0  # so that neither a value nor its square overflows


@dataclass(frozen=True)
class Parameter:
    """Numbers between two bounds. In the user's units they are ``shift + unit * value``.

    With u for its coordinates in theta, ``origin + spread * u`` is the value, its logarithm or its
    logit. ``spread`` makes a step of 1 in u move the model by about a bandwidth.

    For stacked groups, any array here may have a first axis of groups, one for each theta.
    """

    name: str
    shape: tuple[int, ...] = ()
    lower: float = -math.inf
    upper: float = math.inf
    shift: Any = 0.0
    unit: Any = 1.0
    origin: Any = 0.0
    spread: Any = 1.0
    #: The default prior's standard deviation in u. None stands for ``PRIOR_WIDTH`` if the
    #: parameter is ``linear``, and otherwise for ``LOG_PRIOR_WIDTH``.
    width: Any = None
    integer: bool = False
    #: Its value in standard units, if it is fixed.
    held: Array | None = None
    #: The names of its axes in results.
    dims: tuple[str, ...] = ()
    #: For an intercept or a cut, which theta holds at the covariates' centre. Its coordinate, less
    #: the dot product of this with those of the parameter ``centred_by``, is the one at 0.
    centring: Array | None = None
    centred_by: str = ""
    #: The bounds, even infinite ones, that are values at which it may be fixed.
    closed: tuple[float, ...] = ()
    #: The range of u on which the default prior is uniform, if it is not normal.
    uniform_on: tuple[float, float] | None = None
    #: The names of its entries, where they are not those of the data's columns.
    labels: tuple[str, ...] | None = None

    @property
    def size(self) -> int:
        """The number of its coordinates in theta, which is 0 if it is held."""
        return 0 if self.held is not None else math.prod(self.shape)

    @property
    def moving(self) -> Array:
        """Which of its entries are not held."""
        return np.full(self.shape, self.held is None)

    @property
    def linear(self) -> bool:
        """Whether its coordinates need neither a logarithm nor a logit."""
        return self.integer or (self.lower == -math.inf and self.upper == math.inf)

    def decode(self, u: Array) -> Array:
        """Return values in standard units, (batch, *shape), from coordinates (batch, size)."""
        v = self.origin + self.spread * u.reshape(len(u), *self.shape)
        if self.linear:
            return np.round(v) if self.integer else v
        v = np.minimum(
            np.maximum(v, self.origin - _LARGEST_LOGARITHM), self.origin + _LARGEST_LOGARITHM
        )
        if self.upper == math.inf:
            return self.lower + np.exp(v)
        if self.lower == -math.inf:
            return self.upper - np.exp(-v)
        return self.lower + (self.upper - self.lower) * expit(v)

    def encode(self, value: Array) -> Array:
        """Return the coordinates, (batch, size), of values in standard units."""
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.linear:
                v = value
            elif self.upper == math.inf:
                v = np.log(value - self.lower)
            elif self.lower == -math.inf:
                v = -np.log(self.upper - value)
            else:
                v = logit((value - self.lower) / (self.upper - self.lower))
        return ((v - self.origin) / self.spread).reshape(len(value), -1)

    def slope(self, u: Array) -> Array:
        """Return the derivative of each value in its coordinate."""
        if self.linear:
            return np.broadcast_to(self.spread, (len(u), *self.shape))
        value = self.decode(u)
        above = value - self.lower if self.lower > -math.inf else 1.0
        below = self.upper - value if self.upper < math.inf else 1.0
        span = self.upper - self.lower
        return self.spread * above * below / (span if span < math.inf else 1.0)

    def pullback(self, u: Array, cotangent: Array) -> Array:
        """Return a gradient in the coordinates, from one in the values."""
        return (cotangent * self.slope(u)).reshape(len(cotangent), -1)

    def jacobian(self, u: Array) -> Array:
        """Return each entry's derivative in each coordinate, of shape (thetas, entries, size)."""
        count = math.prod(self.shape)
        if type(self).pullback is Parameter.pullback:
            return self.slope(u).reshape(len(u), count, 1) * np.eye(count)
        by_entry = np.eye(count).reshape(count, *self.shape)
        return np.array([self.pullback(each[None], by_entry) for each in u])

    def take(self, which: Any) -> Parameter:
        """Return the parameter of some of the stacked groups."""
        by_group = {}
        for name, value in vars(self).items():
            axes_of_one_group = max(len(self.shape), 1) if name == "centring" else len(self.shape)
            if isinstance(value, np.ndarray) and value.ndim > axes_of_one_group:
                by_group[name] = value[which]
        return replace(self, **by_group) if by_group else self

    def log_jacobian(self, u: Array) -> Array:
        """Return each theta's log Jacobian, from coordinates to values, up to a constant."""
        with np.errstate(divide="ignore"):
            return np.log(self.slope(u)).reshape(len(u), -1).sum(axis=1)

    def range(self, place: tuple[int, ...]) -> tuple[float, float]:
        """Return the bounds of the entry at the index ``place``, in the user's units.

        They are not converted, since a bound of 0 is the same in any unit. A whole number's are
        given as infinite.
        """
        return (-math.inf, math.inf) if self.linear else (self.lower, self.upper)

    @property
    def box(self) -> tuple[Any, Any]:
        """The bounds of its coordinates, which a logarithm or a logit does without."""
        return -math.inf, math.inf

    def to_user(self, value: Array) -> Array:
        return self.shift + self.unit * value

    def from_user(self, value: Array) -> Array:
        return (value - self.shift) / self.unit

    def hold(self, given: Any) -> Parameter:
        """Return this parameter, fixed at a value in the user's units."""
        label = f"fixed[{self.name!r}]"
        value = np.asarray(given)
        if value.dtype.kind not in "iuf":
            raise TypeError(f"{label} must be a number, not {given!r}")
        try:
            value = np.broadcast_to(value.astype(float), self.shape)
        except ValueError:
            raise ValueError(f"{label} must have shape {self.shape}, not {value.shape}") from None
        fault = self.fault(self.from_user(value))
        if fault:
            raise ValueError(f"{label} must be {fault}, not {given!r}")
        return replace(self, held=self.from_user(value))

    def fault(self, value: Array) -> str | None:
        """Return the requirement that a value breaks, such as "finite", or None."""
        if self.closed and np.isin(value, self.closed).all():
            return None
        if not np.isfinite(value).all():
            return "finite"
        if self.integer and (value != np.round(value)).any():
            return "a whole number"
        if self.integer:
            inside = (value >= self.lower) & (value <= self.upper)
        else:
            inside = (value > self.lower) & (value < self.upper)
        if not inside.all():
            return f"between {self.lower:g} and {self.upper:g}"
        return None


@dataclass(frozen=True)
class Coefficients(Parameter):
    """Real numbers, of which those that are not NaN in ``known`` are held, in standard units."""

    known: Array = field(kw_only=True)

    @property
    def moving(self) -> Array:
        return np.isnan(self.known) & (self.held is None)

    @property
    def size(self) -> int:
        return 0 if self.held is not None else int(self.moving.sum())

    def decode(self, u: Array) -> Array:
        values = np.tile(self.known, (len(u), 1))
        values[:, self.moving] = u
        return values

    def encode(self, value: Array) -> Array:
        return value[:, self.moving]

    def pullback(self, u: Array, cotangent: Array) -> Array:
        return cotangent[:, self.moving]


@dataclass(frozen=True)
class Boxed(Parameter):
    """Numbers that are linear in their coordinates, and may lie at either of two ``ends``."""

    ends: tuple[float, float] = field(kw_only=True)

    def range(self, place: tuple[int, ...]) -> tuple[float, float]:
        return self.ends

    @property
    def box(self) -> tuple[Any, Any]:
        low, high = ((end - self.origin) / self.spread for end in self.ends)
        return low, high

    def fault(self, value: Array) -> str | None:
        inside = ((value >= self.ends[0]) & (value <= self.ends[1])).all()
        return super().fault(value) if inside else "between {:g} and {:g}".format(*self.ends)


@dataclass(frozen=True)
class Rounded(Parameter):
    """A whole number that is estimated as a real one, whose bounds are a half beyond its own."""

    def to_user(self, value: Array) -> Array:
        return np.clip(np.round(value), *self.range(()))

    def range(self, place: tuple[int, ...]) -> tuple[float, float]:
        return self.lower + 0.5, self.upper - 0.5

    def fault(self, value: Array) -> str | None:
        return "a whole number" if value % 1 else super().fault(value)


@dataclass(frozen=True)
class Simplex(Parameter):
    """Positive weights that add up to 1; the coordinates are log ratios to the last."""

    @property
    def size(self) -> int:
        return 0 if self.held is not None else self.shape[0] - 1

    def decode(self, u: Array) -> Array:
        return softmax(np.column_stack([u, np.zeros(len(u))]), axis=1)

    def encode(self, value: Array) -> Array:
        return np.log(value[:, :-1] / value[:, -1:])

    def pullback(self, u: Array, cotangent: Array) -> Array:
        value = self.decode(u)
        return (value * (cotangent - (value * cotangent).sum(axis=1, keepdims=True)))[:, :-1]

    def log_jacobian(self, u: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self.decode(u)).sum(axis=1)

    def range(self, place: tuple[int, ...]) -> tuple[float, float]:
        return 0.0, 1.0

    def fault(self, value: Array) -> str | None:
        good = (value > 0).all() and abs(value.sum() - 1) < 1e-9
        return None if good else "positive and add up to 1"


@dataclass(frozen=True)
class Covariance(Parameter):
    """A covariance matrix; the coordinates are its Cholesky factor, with a log diagonal."""

    @property
    def size(self) -> int:
        return 0 if self.held is not None else self.shape[0] * (self.shape[0] + 1) // 2

    def _factor(self, u: Array) -> Array:
        """Return the lower Cholesky factors, of shape (batch, d, d)."""
        d = self.shape[0]
        factor = np.zeros((len(u), d, d))
        factor[:, *np.tril_indices(d)] = u
        limit = _LARGEST_LOGARITHM / 2  # since a variance is the diagonal's square
        factor[:, range(d), range(d)] = np.exp(
            np.clip(factor[:, range(d), range(d)], -limit, limit)
        )
        return factor * self.spread[:, None]

    def decode(self, u: Array) -> Array:
        factor = self._factor(u)
        return factor @ factor.mT

    def encode(self, value: Array) -> Array:
        d = self.shape[0]
        factor = np.linalg.cholesky(value) / self.spread[:, None]
        factor[:, range(d), range(d)] = np.log(factor[:, range(d), range(d)])
        return factor[:, *np.tril_indices(d)]

    def pullback(self, u: Array, cotangent: Array) -> Array:
        d, factor = self.shape[0], self._factor(u)
        slope = np.where(np.eye(d, dtype=bool), factor, self.spread[:, None])
        return (((cotangent + cotangent.mT) @ factor) * slope)[:, *np.tril_indices(d)]

    def _slopes(self, u: Array) -> tuple[Array, Array, Array, Array]:
        """Return the factor at one u, and each coordinate's row, column and slope in it."""
        (factor,) = self._factor(u[None])
        i, j = np.tril_indices(self.shape[0])
        return factor, i, j, np.where(i == j, factor[i, j], self.spread[i])

    def pulled_squares(self, u: Array, vectors: Array) -> Array:
        """Return the ``pullback`` of the outer product of each vector with itself."""
        factor, i, j, slopes = self._slopes(u)
        return vectors[:, i] * (vectors @ factor)[:, j] * (2 * slopes)

    def steps(self, u: Array, cotangent: Array) -> tuple[Array, Array, Array]:
        """Return vectors l and r for each coordinate, and a Hessian in the coordinates.

        A coordinate moves the matrix by lr' + rl'. The Hessian is that of the matrix's inner
        product with a symmetric cotangent.
        """
        factor, i, j, slopes = self._slopes(u)
        hessian = 2 * cotangent[np.ix_(i, i)] * (j[:, None] == j) * np.outer(slopes, slopes)
        hessian += np.diag(self.pullback(u[None], cotangent[None])[0] * (i == j))
        return np.eye(len(factor))[i] * slopes[:, None], factor.T[j], hessian

    def log_jacobian(self, u: Array) -> Array:
        d = self.shape[0]
        return np.log(np.diagonal(self._factor(u), axis1=1, axis2=2)) @ (d + 1 - np.arange(d))

    def range(self, place: tuple[int, ...]) -> tuple[float, float]:
        return 0.0 if place[0] == place[1] else -math.inf, math.inf

    def fault(self, value: Array) -> str | None:
        good = np.isfinite(value).all() and np.allclose(value, value.T)
        return None if good and np.linalg.eigvalsh(value)[0] > 0 else "symmetric positive definite"


class Space:
    """The parameters of a model, in the order of theta.

    ``free`` pairs each that is not held with its slice of theta. For each coordinate of theta,
    ``integer`` says whether it is a whole number, and ``labels`` has its parameter's name.
    """

    def __init__(
        self, parameters: Sequence[Parameter], fixed: Mapping[str, Any] | None = None
    ) -> None:
        self.fixed = dict(fixed or {})
        self.parameters = [
            p.hold(self.fixed[p.name]) if p.name in self.fixed and p.held is None else p
            for p in parameters
        ]
        ends = np.cumsum([p.size for p in self.parameters]).tolist()
        self.size = ends[-1]
        self.free = [
            (p, slice(end - p.size, end))
            for p, end in zip(self.parameters, ends, strict=True)
            if p.held is None
        ]
        self.integer = np.array([p.integer for p, _ in self.free for _ in range(p.size)], bool)
        self.labels = [p.name for p, _ in self.free for _ in range(p.size)]

    def take(self, which: Any) -> Space:
        """Return the space of some of the stacked groups."""
        other = copy.copy(self)
        other.parameters = [p.take(which) for p in self.parameters]
        moving = (p for p in other.parameters if p.held is None)
        other.free = [(p, cut) for p, (_, cut) in zip(moving, self.free, strict=True)]
        return other

    def decode(self, thetas: Array) -> Values:
        """Return every parameter's values in standard units, by name."""
        values = {p.name: p.decode(thetas[:, cut]) for p, cut in self.free}
        for p in self.parameters:
            if p.held is not None:
                values[p.name] = np.zeros((len(thetas), *p.shape)) + p.held
        return values

    def encode(self, values: Mapping[str, Any]) -> Array:
        """Return thetas from standard values, which broadcast along the batch axis."""
        arrays = [np.asarray(values[p.name], float).reshape(-1, *p.shape) for p, _ in self.free]
        coded = [p.encode(a) for (p, _), a in zip(self.free, arrays, strict=True)]
        count = max(map(len, coded))
        return np.hstack([np.broadcast_to(u, (count, u.shape[1])) for u in coded])

    def encode_by_group(self, values: Mapping[str, Any]) -> Array:
        """Return thetas of shape (groups, thetas, size), from standard values (groups, thetas).

        Each parameter must be a single number. A theta with any impossible value is all NaN.
        """
        arrays = np.broadcast_arrays(*(values[p.name] for p, _ in self.free))
        coded = [p.encode(a.T) for (p, _), a in zip(self.free, arrays, strict=True)]
        thetas = np.stack(coded).T
        return np.where(np.isfinite(thetas).all(axis=2, keepdims=True), thetas, np.nan)

    def pullback(self, thetas: Array, cotangents: Values) -> Array:
        """Return gradients in theta, from those in each parameter's standard values."""
        return np.hstack([p.pullback(thetas[:, cut], cotangents[p.name]) for p, cut in self.free])

    def box(self, groups: int = 1) -> Array:
        """Return the lower and the upper bounds of theta, of shape (2, groups, size)."""
        bounds = np.empty((2, groups, self.size))
        for p, cut in self.free:
            for side, end in enumerate(p.box):
                bounds[side, :, cut] = np.reshape(end, (-1, p.size if np.ndim(end) else 1))
        return bounds

    @property
    def centrings(self) -> list[tuple[Array, slice, slice]]:
        """Each free parameter's ``centring``, if it has one, with its slice and its slopes'."""
        cuts = {p.name: cut for p, cut in self.free}
        return [
            (p.centring, cut, cuts[p.centred_by]) for p, cut in self.free if p.centring is not None
        ]

    def uncentred(self, thetas: Array, sign: int = 1) -> Array:
        """Return thetas whose intercept is at covariates of 0. A sign of -1 undoes that."""
        for centring, cut, slopes in self.centrings:
            thetas = thetas.copy()
            thetas[:, cut.start] -= sign * np.vecdot(thetas[:, slopes], centring)
        return thetas

    def to_user(self, thetas: Array) -> Values:
        """Return the free parameters in the user's units, by name."""
        thetas = self.uncentred(thetas)
        return {p.name: p.to_user(p.decode(thetas[:, cut])) for p, cut in self.free}

    def from_user(self, values: Values) -> Array:
        """Return thetas from values in the user's units: the inverse of ``to_user``."""
        standard = {p.name: p.from_user(values[p.name]) for p, _ in self.free}
        return self.uncentred(self.encode(standard), -1)

    def with_held(self, thetas: Array) -> Values:
        """Return every parameter in the user's units, the held ones exactly as they were given."""
        values = self.to_user(thetas)
        return {
            p.name: values[p.name]
            if p.held is None
            else np.broadcast_to(np.asarray(self.fixed[p.name], float), (len(thetas), *p.shape))
            for p in self.parameters
        }

    def values_at(self, theta: Array) -> Values:
        """Return ``with_held`` for one theta, or for one of each group."""
        if theta.ndim > 1:
            return self.with_held(theta)
        return {name: value[0] for name, value in self.with_held(theta[None]).items()}
