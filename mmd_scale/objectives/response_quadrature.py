"""The terms of the Poisson, gamma, exponential and beta regressions, by enumeration or quadrature.

A row's law may be far wider than the kernel or far narrower, so its panels follow both. No
support moves with theta, so derivatives are covariances with the scores, on the same nodes.
The term a depends on no response, and is interpolated from tiles that all rows share.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev, legendre
from scipy.special import expit, gammaln, logit

from mmd_scale.kernels import Kernel
from mmd_scale.types import Array

_NODES, _WEIGHTS = legendre.leggauss(6)
_SCORES = np.array([1.4, 2.8, 4.4, 6.5])  # the law's panels end at these normal scores
_REACHES = {"gaussian": [1.2, 2.5, 4.5], "laplace": [2, 6, 18], "cauchy": [1, 3, 9, 30, 150]}
_NEAR_AN_END = np.array([0.3, 0.03, 5e-4])  # in bandwidths
_ENUMERATED = 8.0  # the logarithm of the largest mean whose counts are summed one by one
_TERMS = 12
_POINTS = chebyshev.chebpts1(_TERMS)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_POINTS, _TERMS - 1))
_DERIVATIVES = ((0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2))
_NUMBERS = 2**15  # in one temporary array, which then stays in the cache


class _Rule(NamedTuple):
    """Nodes, their masses, and the scores up to constants, each (rows, nodes).

    The second derivatives of the log density are ``bend * by_eta``, ``by_eta`` and ``by_phi``.
    """

    y: Array
    mass: Array
    by_eta: Array
    by_phi: Array
    bend: Any


@dataclass(frozen=True)
class Integrals:
    family: str
    kernel: Kernel
    gamma: float

    def terms(self, y: Array, eta: Array, phi: Array, order: int) -> tuple[list[Any], list[Any]]:
        """Beyond the limits of eta and phi nothing changes any more, so derivatives are 0."""
        middle = math.log(self.gamma) if self.family in ("gamma", "expon") else 0.0
        reach = 16 if self.family == "beta" else 26
        inner = np.clip(eta, middle - reach, middle + reach).ravel(), np.clip(phi, -4, 24).ravel()
        both = np.stack([self._own(*inner, order), self._cross(y.ravel(), *inner, order)])
        moving = inner[0] == eta.ravel(), inner[1] == phi.ravel()
        for k, (by_eta, by_phi) in enumerate(_DERIVATIVES[: both.shape[1]]):
            both[:, k] *= (moving[0] | (not by_eta)) & (moving[1] | (not by_phi))
        a, g = both.reshape(2, -1, *eta.shape)
        return list(a), list(g)

    def _cross(self, y: Array, eta: Array, phi: Array, order: int) -> Array:
        out = np.empty((max(3 * order, 1), len(y)))
        for rows, rule in self._rules(y, eta, phi):
            k = self.kernel(np.minimum(((rule.y - y[rows, None]) / self.gamma) ** 2, self._far))
            out[0, rows] = value = np.vecdot(k, rule.mass)
            if order:
                excess = (k - value[:, None]) * rule.mass
                u, v = (s - np.vecdot(s, rule.mass)[:, None] for s in (rule.by_eta, rule.by_phi))
                out[1:3, rows] = du, dv = np.vecdot(excess, u), np.vecdot(excess, v)
            if order > 1:
                out[3, rows] = np.vecdot(excess, u * u) + rule.bend * du
                out[4, rows] = np.vecdot(excess, u * v) + du
                out[5, rows] = np.vecdot(excess, v * v) + dv
        return out

    @property
    def _far(self) -> float:
        """The squared distance beyond which exp would leave its fast path."""
        return {"gaussian": 200.0, "laplace": 4e4, "cauchy": 1e200}[self.kernel.name]

    def _own(self, eta: Array, phi: Array, order: int) -> Array:
        out = np.empty((max(3 * order, 1), len(eta)))
        i, j = np.floor(eta / 2), np.floor(phi / 2)
        keys = i * 1000 + j
        for key in np.unique(keys):
            rows = np.flatnonzero(keys == key)
            tile = _tile(self, int(i[rows[0]]), int(j[rows[0]]))
            u, v = (
                chebyshev.chebvander(x[rows] - 2 * n[rows] - 1, _TERMS - 1)
                for x, n in ((eta, i), (phi, j))
            )
            for k in range(len(out)):
                out[k, rows] = np.vecdot(u @ tile[k], v)
        return out

    def _rules(self, y: Array, eta: Array, phi: Array) -> Iterator[tuple[Array, _Rule]]:
        sizes = np.zeros(len(y))
        if self.family == "poisson":
            low, high = _window(np.exp(eta))
            sizes = np.where(
                eta <= _ENUMERATED, np.ceil(1.25 ** np.ceil(np.log(high - low) / np.log(1.25))), 0
            )
        for size in np.unique(sizes).astype(int):
            group = np.flatnonzero(sizes == size)
            step = max(_NUMBERS // (size or 128), 1)
            for rows in (group[i : i + step] for i in range(0, len(group), step)):
                own = y[rows, None], eta[rows, None], phi[rows, None]
                yield rows, _counts(own[1], size) if size else self._panels(*own)

    def _panels(self, y: Array, eta: Array, phi: Array) -> _Rule:
        """In s, the response on the link's scale less eta, where every density is log-concave."""
        beta, extra = self.family == "beta", np.exp(phi)
        reaches = np.array(_REACHES[self.kernel.name])
        ends = np.broadcast_to(min(self.gamma, 1.0 if beta else np.inf) * _NEAR_AN_END, (len(y), 3))
        marks = np.hstack([y + self.gamma * np.r_[-reaches, 0, reaches], ends, *[1 - ends] * beta])
        if beta:
            p, q = extra * expit(eta), extra * expit(-eta)
            below, above = np.hypot(_down(p), _up(q)), np.hypot(_up(p), _down(q))
            marks = logit(np.clip(marks, 0, 1))
        else:
            shape = np.exp(eta) if self.family == "poisson" else extra
            below, above, marks = _down(shape), _up(shape), np.log(np.maximum(marks, 1e-300))
        marks = np.clip(marks - eta, -below[:, -1:], above[:, -1:])
        edges = np.sort(np.hstack([-below, 0 * eta, above, marks]), axis=1)
        half = np.diff(edges)[..., None] / 2
        s = (edges[:, :-1, None] + half * (_NODES + 1)).reshape(len(y), -1)
        weights = (half * _WEIGHTS).reshape(s.shape)
        if beta:
            x = s + eta
            small = np.exp(-np.minimum(np.abs(x), 200))
            log = p * np.minimum(x, 0) - q * np.maximum(x, 0) - extra * np.log1p(small)
            nodes = np.where(x > 0, 1, small) / (1 + small)
            return _Rule(
                nodes, _mass(log, weights), p * q / extra * s, log, ((q - p) / extra)[:, 0]
            )
        ratio = np.exp(np.maximum(s, -200))
        nodes = np.exp(eta) * ratio
        if self.family == "poisson":
            # Stirling's series, in which nothing large cancels.
            log = -shape * (ratio * s - np.expm1(s)) + s / 2 - 1 / (12 * nodes)
            return _Rule(nodes, _mass(log, weights), nodes, 0 * s, 0.0)
        log = shape * (s + 1 - ratio)
        return _Rule(nodes, _mass(log, weights), shape * ratio, log, -1.0)


def _down(shape: Array) -> Array:
    """About how far under its mode the logarithm of a gamma variable has each normal score."""
    return _SCORES / np.sqrt(shape) + _SCORES**2 / (2 * shape)


def _up(shape: Array) -> Array:
    return np.log1p(_down(shape))


def _mass(log: Array, weights: Any) -> Array:
    mass = np.exp(np.maximum(log - log.max(axis=1, keepdims=True), -200)) * weights
    return mass / mass.sum(axis=1, keepdims=True)


def _window(mean: Array) -> tuple[Array, Array]:
    return np.floor(np.maximum(mean - 6.5 * np.sqrt(mean), 0)), mean + 6.5 * np.sqrt(mean) + 10


_LOG_FACTORIALS = gammaln(np.arange(2 * math.ceil(math.exp(_ENUMERATED))) + 1)


def _counts(eta: Array, size: int) -> _Rule:
    counts = _window(np.exp(eta))[0].astype(int) + np.arange(size)
    y = counts.astype(float)
    return _Rule(y, _mass(y * eta - _LOG_FACTORIALS[counts], 1.0), y, 0 * y, 0.0)


@functools.lru_cache(maxsize=4096)
def _tile(integrals: Integrals, i: int, j: int) -> Array:
    """Chebyshev series of a and its derivatives, for eta in [2i, 2i + 2] and phi likewise."""
    with_phi = integrals.family in ("gamma", "beta")
    phis = 2 * j + 1 + _POINTS if with_phi else np.zeros(1)
    eta, phi = (a.ravel() for a in np.meshgrid(2 * i + 1 + _POINTS, phis, indexing="ij"))
    values = np.empty(len(eta))
    for rows, rule in integrals._rules(0 * eta, eta, phi):
        used = rule.mass.ravel() > 1e-13
        own_eta, own_phi = (np.repeat(a[rows], rule.y.shape[1])[used] for a in (eta, phi))
        g = np.zeros(len(used))
        g[used] = integrals._cross(rule.y.ravel()[used], own_eta, own_phi, 0)[0]
        values[rows] = np.vecdot(g.reshape(rule.y.shape), rule.mass)
    series = (
        _TO_SERIES @ np.broadcast_to(values.reshape(_TERMS, -1), (_TERMS, _TERMS)) @ _TO_SERIES.T
    )
    out = np.zeros((len(_DERIVATIVES), _TERMS, _TERMS))
    for each, (m, n) in zip(out, _DERIVATIVES, strict=True):
        each[: _TERMS - m, : _TERMS - n] = chebyshev.chebder(
            chebyshev.chebder(series, m), n, axis=1
        )
    return out
