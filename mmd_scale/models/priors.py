"""Priors, as densities of theta."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from mmd_scale import differences
from mmd_scale.arrays import TINY
from mmd_scale.models.parameters import (
    LOG_PRIOR_WIDTH,
    PRIOR_WIDTH,
    Covariance,
    Parameter,
    Rounded,
    Simplex,
    Space,
)
from mmd_scale.types import Array

#: The draws that show where a prior lies. They give its median to a twelfth of its deviation.
PRIOR_DRAWS = 256
_LEAST_DRAWS = 8  # that must fall within theta's bounds, or their quantiles would say nothing
_ONE_DEVIATION = [0.16, 0.5, 0.84]  # the levels of a normal law's mean, and of a deviation each way
_LEAST_SPREAD = 1e-12  # which keeps a prior whose draws are all equal from a spread of 0
_LEAST_INTEGER_SPREAD = 0.3  # about the deviation of a uniform law between two whole numbers
_WORST_CONDITION = 1e12  # of a covariance, beyond which SciPy's densities may refuse it as singular


def check(given: Any, names: list[str]) -> None:
    """Refuse a bad ``prior`` argument before the fit."""
    if given is not None and not isinstance(given, Mapping):
        raise TypeError("prior must be a dict such as {'loc': scipy.stats.norm(0, 10)}")
    for name, law in (given or {}).items():
        if name not in names:
            raise ValueError(
                f"prior names {name!r}, which is unknown or fixed; "
                f"the free parameters are {', '.join(names[:30])}"
            )
        frozen = hasattr(law, "rvs") and not callable(law)
        if not frozen or not (hasattr(law, "logpdf") or hasattr(law, "logpmf")):
            raise TypeError(
                f"prior[{name!r}] must be a frozen scipy.stats distribution, such as "
                f"scipy.stats.norm(0, 10), not {law!r}"
            )


class Prior:
    """The prior density of theta, known up to a constant.

    It follows the user's laws where they are given, for a parameter or, by its label, a
    coefficient. Other coordinates are normal around ``centre``, or uniform where their parameter
    says so.

    ``normal`` is a mask of the coordinates that have the normal default, ``width`` holds their
    standard deviations, and ``plain`` says whether all have it. ``by_coefficient`` maps the index
    of a coefficient with a law of its own to its scalar parameter and that law. ``lower`` and
    ``upper`` bound theta. ``middle`` and ``spread`` are the median and a robust standard deviation
    of some ``draws``.
    """

    def __init__(
        self, space: Space, laws: Mapping[str, Any], centre: Array, labels: Sequence[str] = ()
    ) -> None:
        self.space, self.laws, self.centre = space, laws, centre
        self.by_coefficient = _coefficient_laws(space, laws, labels)
        self.lower, self.upper = space.box()[:, 0]
        self.width = np.empty(space.size)
        self.normal = np.array(
            [not (p.name in laws or p.uniform_on) for p, _ in space.free for _ in range(p.size)]
        )
        for p, cut in space.free:
            default_width = PRIOR_WIDTH if p.linear else LOG_PRIOR_WIDTH
            width = default_width if p.width is None else p.width
            self.width[cut] = np.resize(width, p.size)
            if p.uniform_on:
                self.lower[cut], self.upper[cut] = p.uniform_on
            if p.name in laws:
                self._narrow_bounds(p, cut, laws[p.name])
        for k, (p, law) in self.by_coefficient.items():
            self.normal[k] = False
            self._narrow_bounds(p, slice(k, k + 1), law)
        self.plain = bool(self.normal.all())
        self.draws = self.draw(PRIOR_DRAWS, np.random.default_rng(0))
        low, self.middle, high = np.quantile(self.draws, _ONE_DEVIATION, axis=0)
        least_spread = np.where(space.integer, _LEAST_INTEGER_SPREAD, _LEAST_SPREAD)
        self.spread = np.maximum((high - low) / 2, least_spread)

    def _narrow_bounds(self, p: Parameter, cut: slice, law: Any) -> None:
        """Narrow the bounds of theta[cut] to a law's support. Refuse a law that does not suit p."""
        label = f"prior[{p.name!r}]"
        if _is_joint(law):
            shape = np.shape(law.rvs(size=2, random_state=0))[1:]
            if shape != p.shape:
                raise ValueError(f"{label} is for shape {shape}, and {p.name} has shape {p.shape}")
            return
        if isinstance(p, Simplex | Covariance):
            family = "dirichlet" if isinstance(p, Simplex) else "invwishart"
            raise ValueError(f"{label} must be a joint law, such as scipy.stats.{family}")
        if not (p.integer or isinstance(p, Rounded) or hasattr(law, "logpdf")):
            raise ValueError(f"{label} is discrete, and {p.name} is not an integer")
        try:
            ends = np.array([np.broadcast_to(end, p.shape) for end in law.support()], float)
        except ValueError:
            raise ValueError(f"{label} does not fit the shape {p.shape} of {p.name}") from None
        if p.centring is not None:  # its support is no box in theta, and the density enforces it
            return
        if isinstance(p, Rounded):  # each whole number stands for the values that round to it
            ends += [-0.5, 0.5]
        low, high = p.encode(np.clip(p.from_user(ends), p.lower, p.upper))
        room = 0.5 if p.integer else 0.0  # a whole number is rounded from its coordinate
        self.lower[cut] = np.maximum(self.lower[cut], low - room)
        self.upper[cut] = np.minimum(self.upper[cut], high + room)
        if not (self.lower[cut] < self.upper[cut]).all():
            raise ValueError(f"{label} is invalid, or has no mass where {p.name} is possible")

    def log_density(self, thetas: Array) -> Array:
        """Return each theta's log density up to a constant, or -inf outside the support."""
        z = (thetas - self.centre)[:, self.normal] / self.width[self.normal]
        total = -0.5 * (z * z).sum(axis=1)
        uncentred = self.space.uncentred(thetas)
        for p, cut in self.space.free:
            law = self.laws.get(p.name)
            if law:
                with np.errstate(all="ignore"):
                    density = _log_density(p, law, p.to_user(p.decode(uncentred[:, cut])))
                    total += density + p.log_jacobian(thetas[:, cut])
        for k, (p, law) in self.by_coefficient.items():
            total += law.logpdf(p.to_user(thetas[:, k]))
        inside = ((thetas >= self.lower) & (thetas <= self.upper)).all(axis=1)
        return np.where(inside & np.isfinite(total), total, -np.inf)

    def by_name(self, thetas: Array) -> dict[str, Array]:
        """Return each parameter's log density at each theta, in the user's units, by name.

        That of a default prior is right up to a constant.
        """
        values = self.space.to_user(thetas)
        logs = {}
        by_coordinate = -0.5 * self.normal * ((thetas - self.centre) / self.width) ** 2
        for k, (p, law) in self.by_coefficient.items():
            by_coordinate[:, k] = law.logpdf(p.to_user(thetas[:, k]))
        for p, cut in self.space.free:
            if p.name in self.laws:
                logs[p.name] = _log_density(p, self.laws[p.name], values[p.name])
            else:
                logs[p.name] = by_coordinate[:, cut].sum(axis=1) - p.log_jacobian(thetas[:, cut])
        return logs

    def gradient(self, thetas: Array, steps: Array) -> Array:
        """Return the gradients of ``log_density``. Those of the user's laws are by differences."""
        uncentred = self.space.uncentred(thetas)
        slopes = np.zeros(thetas.shape)
        with np.errstate(all="ignore"):
            for p, cut in self.space.free:
                law = self.laws.get(p.name)
                if law:
                    slopes[:, cut] = _slopes(p, law, uncentred[:, cut], steps[cut])
            for k, (p, law) in self.by_coefficient.items():
                slopes[:, [k]] = _slopes(p, law, thetas[:, [k]], steps[[k]])
        slopes = np.where(np.isfinite(slopes), slopes, 0.0)
        for centring, cut, coefficients in self.space.centrings:  # which move the intercept too
            slopes[:, coefficients] -= slopes[:, cut] * centring
        return slopes - self.normal * (thetas - self.centre) / self.width**2

    def draw(self, size: int, rng: np.random.Generator) -> Array:
        """Return up to ``size`` thetas from the prior: those outside its bounds are dropped."""
        scores = rng.standard_normal((size, self.space.size))
        # A bounded coordinate's default is a truncated normal law, which is drawn by inversion.
        low, high = ndtr((self.space.box() - self.centre) / self.width)
        scores = np.where(high - low < 1, ndtri(low + (high - low) * ndtr(scores)), scores)
        thetas = self.centre + self.width * scores
        for p, cut in self.space.free:
            law = self.laws.get(p.name)
            if law:
                values = _possible_values(p, law, size, rng)
                thetas[:, cut] = p.encode(p.from_user(values.astype(float)))
            elif p.uniform_on:
                thetas[:, cut] = rng.uniform(*p.uniform_on, (size, 1))
        for k, (p, law) in self.by_coefficient.items():
            thetas[:, k] = p.from_user(law.rvs(size=size, random_state=rng))
        if any(p.centring is not None and p.name in self.laws for p, _ in self.space.free):
            thetas = self.space.uncentred(thetas, -1)
        thetas = thetas[((thetas > self.lower) & (thetas < self.upper)).all(axis=1)]
        if len(thetas) < _LEAST_DRAWS:
            raise ValueError("the prior has almost no mass where its parameters are possible")
        return thetas


def _possible_values(p: Parameter, law: Any, size: int, rng: np.random.Generator) -> Array:
    """Return draws of p. Unless its law is joint, that law is truncated to p's bounds."""
    if _is_joint(law):
        return law.rvs(size=size, random_state=rng)
    values = law.rvs(size=(size, *p.shape), random_state=rng)
    low, high = p.range(())
    outside = (values < low) | (values > high)
    shares = np.zeros(values.shape)
    shares[outside] = rng.random(outside.sum())
    levels = law.cdf(low) + shares * (law.cdf(high) - law.cdf(low))
    return np.where(outside, law.ppf(levels), values)


def _coefficient_laws(
    space: Space, laws: Mapping[str, Any], labels: Sequence[str]
) -> dict[int, Any]:
    """Return a scalar parameter and its law for each coordinate whose label has a law, by index."""
    by_coordinate = {}
    for p, cut in space.free:
        for k, label in list(enumerate(labels))[cut]:
            if label != p.name and label in laws:
                if p.name in laws:
                    raise ValueError(f"prior names both {p.name!r} and {label!r}: give one")
                by_coordinate[k] = _entry(p, k - cut.start, label), laws[label]
    return by_coordinate


def _entry(p: Parameter, place: int, label: str) -> Parameter:
    """Return one of p's coordinates as a parameter, whose ``to_user`` takes that coordinate."""
    if isinstance(p, Simplex):
        raise ValueError(f"prior cannot name {label!r} alone: give {p.name!r} a joint law")
    shifts = np.broadcast_to(p.to_user(p.origin), p.shape)[p.moving]
    units = np.broadcast_to(p.unit * p.spread, p.shape)[p.moving]
    return Parameter(label, shift=shifts[place], unit=units[place])


def _slopes(p: Parameter, law: Any, coordinates: Array, steps: Array) -> Array:
    """Return the derivatives of a law's log density in one parameter's coordinates."""
    if p.linear and type(p) is Parameter and not _is_joint(law):  # all entries can move at once
        return differences.elementwise(
            lambda u: law.logpdf(p.to_user(p.decode(u))).reshape(u.shape), coordinates, steps
        )
    moved = differences.stencil(coordinates, steps)[1:].reshape(-1, len(steps))
    logs = _log_density(p, law, p.to_user(p.decode(moved))) + p.log_jacobian(moved)
    return differences.slopes(logs.reshape(-1, len(coordinates)), steps).T


def _is_joint(law: Any) -> bool:
    """Return whether a law is of a whole array, and not of each entry apart."""
    return not hasattr(law, "support")


def _log_density(p: Parameter, law: Any, values: Array) -> Array:
    """Return a law's log density at each of a batch of one parameter's values."""
    if not _is_joint(law):
        by_entry = law.logpdf(values) if hasattr(law, "logpdf") else law.logpmf(values)
        return by_entry.reshape(len(values), -1).sum(axis=1)
    if isinstance(p, Simplex):
        return np.atleast_1d(law.logpdf(np.maximum(values, TINY).T))
    if isinstance(p, Covariance):
        out = np.full(len(values), -np.inf)
        usable = np.linalg.cond(values / p.unit) < _WORST_CONDITION
        if usable.any():
            out[usable] = law.logpdf(np.moveaxis(values[usable], 0, -1))
        return out
    return np.atleast_1d(law.logpdf(values))
