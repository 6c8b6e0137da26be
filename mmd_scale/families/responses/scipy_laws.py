"""A regression's response from a SciPy family alone, which needs no formula of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from scipy import stats
from scipy.special import ndtr

from mmd_scale.families.laws.base import shape_parameters
from mmd_scale.families.responses.base import LOG, ResponseFamily, Start
from mmd_scale.families.responses.quadrature import SCORES, Density, IntegratedFamily
from mmd_scale.runtime.process import ignoring_warnings
from mmd_scale.types import Array

_STEP = 1e-4  # of central differences in a log density, which leaves an error of about 1e-8
_NORMAL_IQR = 1.349  # the interquartile range of a standard normal law
_SHAPES = np.exp(np.arange(-2.5, 5, 0.125))  # among which a start is chosen


def from_scipy(law: Any) -> ResponseFamily:
    """Return the response of a family, or refuse one that a single predictor does not suit."""
    shapes, continuous = shape_parameters(law, 1.0), isinstance(law, stats.rv_continuous)
    positive = all((p.lower, p.upper, p.integer) == (0, math.inf, False) for p in shapes)
    if continuous and positive and len(shapes) < 2:
        with ignoring_warnings():
            low, high = law.support(*[_SHAPES] * len(shapes))
        if np.all(low == 0) and np.all(high == math.inf):
            return Scaled(distribution=law)
    raise ValueError(
        "with covariates, model must be one of normal, t, bernoulli, binom, poisson, nbinom and "
        "beta, or a continuous family on the positive numbers with at most one positive shape, "
        f"such as gamma or weibull_min, and not {law.name!r}"
    )


@dataclass(frozen=True, kw_only=True)
class Scaled(IntegratedFamily):
    """A law on the positive numbers whose ``scale`` is exp(eta). Any shape is the extra."""

    distribution: Any
    link, support, scale_free, phi_limits = LOG, "positive", True, (-4, 6)

    @property
    def name(self) -> str:  # type: ignore[override]
        return str(self.distribution.name)

    @property
    def extra(self) -> str | None:  # type: ignore[override]
        return cast("str | None", self.distribution.shapes)

    def _shapes(self, extra: Any) -> list[Any]:
        return [extra] if self.extra else []

    def inside(self, y: Array) -> Array:
        return y > 0

    def law(self, mean: Array, extra: Any) -> Any:
        return self.distribution(*self._shapes(extra), scale=mean)

    def draw(self, rng: np.random.Generator, mean: Array, extra: Any) -> Array:
        return self.law(mean, extra).rvs(np.shape(mean), rng)

    def expected(self, mean: Array, extra: Any) -> Array:
        """A start has no shape yet, and its exp(eta) is the typical response."""
        if extra is not None and not np.any(extra):
            return mean
        return mean * self._by_shape(self.distribution.mean, np.asarray(extra, float))

    def _by_shape(self, function: Any, shapes: Array) -> Array:
        """Return a function of the shape, computed once for each distinct value."""
        distinct, places = np.unique(shapes, return_inverse=True)
        with np.errstate(all="ignore"), ignoring_warnings():
            found = np.atleast_2d(function(*self._shapes(distinct[:, None])))
        found = np.broadcast_to(found, (len(distinct), found.shape[1]))[places.ravel()]
        return found.reshape(shapes.shape) if found.shape[1] == 1 else found

    def _log_quantiles(self, scores: Array, shapes: Array) -> Array:
        """Return them at scale 1, of shape (shapes, scores)."""

        def logs(*shape: Array) -> Array:
            return np.log(self.distribution.ppf(ndtr(scores), *shape))

        return np.clip(self._by_shape(logs, shapes), -200, 200)

    def spread(self, eta: Array, phi: Array) -> tuple[Array, Array]:
        logs = self._log_quantiles(np.r_[-SCORES, SCORES], np.exp(phi))
        return -logs[:, : len(SCORES)], logs[:, len(SCORES) :]

    def variance(self, mean: Array, extra: Array) -> Array:
        """That of a normal law with the same middle, which is finite even for a heavy tail."""
        low, high = np.exp(self._log_quantiles(np.array([-1.0, 1.0]), np.asarray(extra))).T
        return (mean * (high - low).reshape(np.shape(extra)) / 2) ** 2

    def deviation(self, mean: Array, extra: Any) -> Array | None:
        return np.sqrt(self.variance(mean, np.asarray(extra or 1.0)))

    def density(self, s: Array, eta: Array, phi: Array) -> Density:
        return cast(Density, _Differenced(self, s, eta, phi))

    def log_density(self, s: Array, phi: Array) -> Array:
        """Return that of s, the logarithm of the response at scale 1."""
        with np.errstate(all="ignore"), ignoring_warnings():
            log = self.distribution.logpdf(np.exp(s), *self._shapes(np.exp(phi))) + s
        return np.where(np.isfinite(log), log, -1e4)

    def extra_start(self, start: Start) -> float:
        """The shape whose logarithms are as spread out as the start's residuals."""
        low, high = self._log_quantiles(np.array([-0.5, 0.5]) * _NORMAL_IQR, _SHAPES).T
        gaps = np.abs(np.log((high - low + 1e-300) / (_NORMAL_IQR * start.sigma)))
        return float(_SHAPES[np.nanargmin(gaps)])

    def median_offset(self, start: Start) -> float:
        return float(self._log_quantiles(np.zeros(2), np.array([self.extra_start(start)]))[0, 0])


class _Differenced:
    """A ``Density`` whose derivatives are central differences, made only if they are used."""

    def __init__(self, family: Scaled, s: Array, eta: Array, phi: Array) -> None:
        self.family, self.s, self.phi = family, s, phi
        self.y, self.log = np.exp(eta + s), family.log_density(s, phi)

    def _at(self, in_eta: int, in_phi: int) -> Array:
        return self.family.log_density(self.s - in_eta * _STEP, self.phi + in_phi * _STEP)

    @cached_property
    def _sides(self) -> list[tuple[Array, Array]]:
        return [(self._at(1, 0), self._at(-1, 0)), (self._at(0, 1), self._at(0, -1))]

    @property
    def first(self) -> list[Array]:
        return [(up - down) / (2 * _STEP) for up, down in self._sides]

    @property
    def second(self) -> list[Array]:
        in_eta, in_phi = ((up + down - 2 * self.log) / _STEP**2 for up, down in self._sides)
        in_both = (self._at(1, 1) + self._at(-1, -1) - 2 * self.log) / _STEP**2
        return [in_eta, (in_both - in_eta - in_phi) / 2, in_phi]
