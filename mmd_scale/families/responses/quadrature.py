"""The terms of a response family that has no closed form, by quadrature or enumeration.

A row's law may be far wider than the kernel or far narrower, so its panels follow both. No
support moves with theta, so derivatives are covariances with the scores, on the same nodes.
"""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre

from mmd_scale.families.responses import tables
from mmd_scale.families.responses.base import DERIVATIVES, ResponseFamily, Scales, Terms
from mmd_scale.kernels import Kernel
from mmd_scale.types import Array

#: A law's own panels end at these normal scores. The mass beyond the last is 1e-10.
SCORES = np.array([1.4, 2.8, 4.4, 6.5])
_NODES, _WEIGHTS = legendre.leggauss(6)
_NEAR_AN_END = np.array([0.3, 0.03, 5e-4])  # in bandwidths; the link stretches the kernel there
_NUMBERS = 2**15  # in one temporary array, which then stays in the cache


class Density(NamedTuple):
    """Responses, and the log density of s there, each (rows, nodes) and up to a constant.

    ``first`` holds its derivatives in eta and phi, at fixed responses, and ``second`` those in
    (eta, eta), (eta, phi) and (phi, phi). A constant may be left out of each.
    """

    y: Array
    log: Array
    first: tuple[Any, Any]
    second: tuple[Any, Any, Any]


class IntegratedFamily(ResponseFamily):
    """A law that is given in s, the response on the link's scale less eta.

    Every argument has one row for each row of data.
    """

    cost = 2000.0
    #: The upper end of the support. The lower one is 0.
    top = math.inf
    #: Whether exp(eta) is a scale, so that one table serves every bandwidth.
    scale_free = False
    #: So many of the least counts are summed one by one, even where the rest are integrated.
    head = 0
    #: Beyond these a law is all but a point at an end, or no longer changes.
    phi_limits = (-4, 24)

    @abstractmethod
    def spread(self, eta: Array, phi: Array) -> tuple[Array, Array]:
        """About how far under 0, and over it, s has each of the normal ``SCORES``."""

    @abstractmethod
    def density(self, s: Array, eta: Array, phi: Array) -> Density: ...

    @abstractmethod
    def variance(self, mean: Array, extra: Array) -> Array: ...

    def limits(self, bandwidth: float) -> tuple[float, float]:
        """The values of eta beyond which the kernel can tell no change."""
        return math.log(bandwidth) - 26, math.log(bandwidth) + 26

    def enumerated_sizes(self, eta: Array, phi: Array) -> Array:
        """How many values each row's law is summed over one by one; 0 where it is integrated."""
        return np.zeros(len(eta))

    def enumerated(self, eta: Array, phi: Array, size: int) -> Density:
        raise NotImplementedError

    def terms(self, scales: Scales, y: Array, t: Array, phi: Array, order: int) -> Terms:
        if self.scale_free:
            y, shift = y / scales.bandwidth, scales.shift - math.log(scales.bandwidth)
            scales = scales._replace(bandwidth=1.0, shift=shift)
        y, eta, phi = np.broadcast_arrays(y, scales.eta(t), phi)
        return scales.in_t(
            Integrals(self, scales.kernel, scales.bandwidth).terms(y, eta, phi, order, scales)
        )


@dataclass(frozen=True)
class Integrals:
    family: IntegratedFamily
    kernel: Kernel
    gamma: float

    def terms(self, y: Array, eta: Array, phi: Array, order: int, scales: Scales) -> Terms:
        """Beyond the limits of eta and phi nothing changes any more, so derivatives are 0."""
        limits = self.family.limits(self.gamma)
        inner = np.clip(eta, *limits).ravel(), np.clip(phi, *self.family.phi_limits).ravel()
        cross = functools.partial(tables.cross, self) if scales.tabulated else self.cross
        both = tables.own(self, *inner, order, scales.shift), cross(y.ravel(), *inner, order)
        for axis, asked in enumerate((eta, phi) if order else ()):
            if (beyond := inner[axis] != asked.ravel()).any():
                along = [k for k in range(3 * order) if DERIVATIVES[k][axis]]
                for each in both:
                    each[np.ix_(along, beyond)] = 0.0
        a, g = (list(each.reshape(-1, *eta.shape)) for each in both)
        return a, g

    def cross(self, y: Array, eta: Array, phi: Array, order: int) -> Array:
        out = np.empty((max(3 * order, 1), len(y)))
        for rows, law, mass in self._rules(y, eta, phi):
            k = self.kernel(
                np.minimum(((law.y - y[rows, None]) / self.gamma) ** 2, self.kernel.far)
            )
            out[0, rows] = value = np.vecdot(k, mass)
            if order:
                excess = (k - value[:, None]) * mass
                u, v = (s - np.vecdot(s, mass)[:, None] for s in law.first)
                out[1:3, rows] = np.vecdot(excess, u), np.vecdot(excess, v)
            if order > 1:
                pairs = zip((u * u, u * v, v * v), law.second, strict=True)
                out[3:, rows] = [np.vecdot(excess, product + bend) for product, bend in pairs]
        return out

    def own(self, eta: Array, phi: Array) -> Array:
        values = np.empty(len(eta))
        for rows, law, mass in self._rules(0 * eta, eta, phi):
            used = mass.ravel() > 1e-11
            etas, phis = (np.repeat(a[rows], law.y.shape[1])[used] for a in (eta, phi))
            g = np.zeros(len(used))
            g[used] = self.cross(law.y.ravel()[used], etas, phis, 0)[0]
            values[rows] = np.vecdot(g.reshape(law.y.shape), mass)
        return values

    def _rules(self, y: Array, eta: Array, phi: Array) -> Iterator[tuple[Array, Density, Array]]:
        """Some of the rows, their laws on nodes, and the nodes' masses."""
        sizes = self.family.enumerated_sizes(eta, phi)
        for size in np.unique(sizes).astype(int):
            group = np.flatnonzero(sizes == size)
            step = max(_NUMBERS // (size or 128), 1)
            for rows in (group[i : i + step] for i in range(0, len(group), step)):
                own = eta[rows, None], phi[rows, None]
                if size:
                    law, weights = self.family.enumerated(*own, size), np.ones(1)
                else:
                    s, weights = self._panels(y[rows, None], *own)
                    law = self.family.density(s, *own)
                mass = np.exp(np.maximum(law.log - law.log.max(axis=1, keepdims=True), -200))
                mass *= weights
                yield rows, law, mass / mass.sum(axis=1, keepdims=True)

    def _panels(self, y: Array, eta: Array, phi: Array) -> tuple[Array, Array]:
        """Nodes in s, and their weights."""
        top, reaches = self.family.top, np.array(self.kernel.panel_ends)
        ends = np.broadcast_to(min(self.gamma, top) * _NEAR_AN_END, (len(y), 3))
        around = y + self.gamma * np.r_[-reaches, 0, reaches]
        marks = np.hstack([around, ends, *[top - ends] * math.isfinite(top)])
        below, above = self.family.spread(eta, phi)
        marks = self.family.link.apply(np.clip(marks, 1e-300, top))
        marks = np.clip(marks - eta, -below[:, -1:], above[:, -1:])
        # A mark that lies outside the law ends no panel, and is sorted past the last one.
        marks = np.where(marks > -below[:, -1:], marks, above[:, -1:])
        edges = np.sort(np.hstack([-below, 0 * eta, above, marks]), axis=1)
        edges = edges[:, : (edges < above[:, -1:]).sum(axis=1).max() + 1]
        if head := self.family.head:
            steps = np.log(head - 0.5) + np.arange(6) - eta  # a spike's tail is long on this scale
            edges = np.sort(
                np.maximum(np.hstack([edges, np.minimum(steps, above[:, -1:])]), steps[:, :1]),
                axis=1,
            )
        half = np.diff(edges)[..., None] / 2
        s = (edges[:, :-1, None] + half * (_NODES + 1)).reshape(len(y), -1)
        weights = (half * _WEIGHTS).reshape(s.shape)
        if head:
            counts = np.broadcast_to(np.maximum(np.arange(head), 1e-12), (len(y), head))
            return np.hstack([np.log(counts) - eta, s]), np.hstack([1 / counts, weights])
        return s, weights


def log_gamma_spread(shape: Array) -> tuple[Array, Array]:
    """About how far under its mode, and over it, a gamma variable's logarithm has each score."""
    below = SCORES / np.sqrt(shape) + SCORES**2 / (2 * shape)
    return below, np.log1p(below)
