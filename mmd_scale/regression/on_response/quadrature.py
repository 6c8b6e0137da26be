"""The two kernel means of any family's laws: a = E k(Y, Y') and g = E k(y, Y).

The integral is a Gauss-Legendre sum over *panels*, which are intervals of the response. A row's law
may be far wider than the kernel or far narrower, so its panels follow both. No support moves with
the parameters, so derivatives are differences on the same nodes.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre

from mmd_scale.arrays import cuts
from mmd_scale.families.family import Family
from mmd_scale.kernels import Kernel
from mmd_scale.types import Array

# A law's own panels end at these normal scores. The mass beyond the last is 2e-9.
_SCORES = np.array([-5.9, -4.2, -2.8, -1.4, 0, 1.4, 2.8, 4.2, 5.9])
_BELOW, _MEDIAN, _ABOVE = 3, 4, 5  # the places among those of -1.4, 0 and 1.4
_NODES, _WEIGHTS = legendre.leggauss(6)  # the Gauss-Legendre rule of each panel
_COUNT_NODES = legendre.leggauss(8)[0][4:]  # the positive nodes of the rule for a panel of counts
# Panels also end this many bandwidths from an end of the support, where a density may have a spike.
# All the mass that is nearer than the last counts as one point.
_NEAR_AN_END = np.array([0.3, 0.03, 1e-3, 1e-6])
_STEP = 1e-3  # of differences, in a coordinate's unit
#: The step of differences between integrals on different nodes, which have a little noise.
LONG_STEP = 1e-2
_NEGLIGIBLE = 1e-8  # a node with less mass is skipped in the outer integral of a
_NUMBERS_TO_A_ROW = 2048  # a row's temporary numbers, by which a batch is sized to fit the cache


class Rule(NamedTuple):
    """Responses and their weights, each (rows, nodes), and the ``ends`` that they lie between.

    Beyond the ends of a continuous law, its mass is taken to lie at them.
    """

    nodes: Array
    weights: Array
    ends: Array | None

    @property
    def points(self) -> Array:
        """The nodes, followed by any ends."""
        return self.nodes if self.ends is None else np.hstack([self.nodes, self.ends])


@dataclass(frozen=True)
class Integrals:
    """The kernel means of a family's laws, by quadrature.

    The laws' first two parameters, on their links' scales, are eta and phi, and have a value for
    each row. ``shapes`` are any further ones.
    """

    family: Family
    kernel: Kernel
    bandwidth: float
    shapes: tuple[float, ...] = ()
    trials: float | None = None

    @property
    def has_phi(self) -> bool:
        return len(self.family.parts) > 1

    @property
    def top(self) -> float:
        """The upper end of the support of a continuous law."""
        return math.inf if self.family.discrete else self.family.response_link.upper

    def values(self, eta: Array, phi: Array) -> list[Any]:
        """Return the family's own parameters."""
        pairs = zip(self.family.parts, (eta, phi, *self.shapes), strict=False)
        return [part.link.inverse(coordinate) for part, coordinate in pairs]

    def quantiles(self, eta: Array, phi: Array) -> Array:
        """Return each row's quantiles at the ``_SCORES``, as (rows, scores).

        They are computed once for each distinct shape, and then shifted or scaled.
        """
        moves = self.family.moves
        if self.family.discrete and self.family.central:
            eta, phi = self._rounded(eta, phi)
        shared = np.column_stack([eta * (moves is None), phi])
        # Viewed as complex numbers, the pairs sort much faster than as rows.
        distinct, places = np.unique(shared.view(complex), return_inverse=True)
        values = self.values(distinct.real[:, None], distinct.imag[:, None])
        quantiles = self.family.quantile(_SCORES, values, self.trials)[places.ravel()]
        if moves == "loc":
            return quantiles + eta[:, None]
        return quantiles * np.exp(eta[:, None]) if moves else quantiles

    def _rounded(self, eta: Array, phi: Array) -> tuple[Array, Array]:
        """Return eta and phi rounded, so that laws of counts can share their costly quantiles.

        Eta moves by at most a quarter of the law's spread, and phi is rounded to eighths.
        """
        values = self.values(eta, phi)
        spread = self.family.standard_deviation(values, self.trials) / self.family.mean(
            values, self.trials
        )
        step = 2.0 ** np.floor(np.log2(np.clip(np.nan_to_num(spread), 1e-9, 0.5) / 2))
        return np.round(eta / step) * step, np.round(8 * phi) / 8

    def cross(self, y: Array, eta: Array, phi: Array, order: int) -> Array:
        """Return g = E k(y, Y) and its derivatives to an order, along a first axis.

        They come in the sequence of ``tiles.DERIVATIVES``.
        """
        with np.errstate(all="ignore"):
            quantiles = self.quantiles(eta, phi)
            if self.family.smooth or not order:
                return self._in_batches(y, eta, phi, quantiles, order)
        step = LONG_STEP * self._unit(quantiles)[:, 0]

        @functools.cache
        def at(by_eta: int, by_phi: int) -> Array:
            """Return g some steps off, on new nodes, which must move with a density's corner."""
            return self.cross(y, eta + by_eta * step, phi + by_phi * LONG_STEP, 0)[0]

        return differences(at, step, LONG_STEP, order)

    def _in_batches(self, y: Array, eta: Array, phi: Array, quantiles: Array, order: int) -> Array:
        """Return ``cross`` for a batch of rows at a time, with 0 for what is not finite."""
        out = np.zeros((term_count(order), len(y)))
        for cut in cuts(len(y), _NUMBERS_TO_A_ROW):
            columns = (each[cut, None] for each in (y, eta, phi))
            out[:, cut] = self._cross(quantiles[cut], order, *columns)
        return np.nan_to_num(out, posinf=0, neginf=0)

    def _cross(self, quantiles: Array, order: int, y: Array, eta: Array, phi: Array) -> Array:
        """Return ``cross`` for columns of y, eta and phi, by differences on one set of nodes."""
        reaches = self.bandwidth * np.array(self.kernel.panel_ends)
        rule = self._rule(
            quantiles, np.hstack([y + np.r_[-reaches, 0, reaches], self._corner(eta)])
        )
        kernel = self.kernel(np.minimum(((rule.points - y) / self.bandwidth) ** 2, self.kernel.far))
        step = _STEP * self._unit(quantiles)

        @functools.cache
        def at(by_eta: int, by_phi: int) -> Array:
            if by_phi and not self.has_phi:
                return at(by_eta, 0)
            masses = self._masses(rule, eta + by_eta * step, phi + by_phi * _STEP)
            return np.vecdot(kernel, masses)

        return differences(at, step[:, 0], _STEP, order)

    def self_similarity(self, eta: Array, phi: Array) -> Array:
        """Return a = E k(Y, Y') for each row's law."""
        with np.errstate(all="ignore"):
            quantiles = self.quantiles(eta, phi)
            rule = self._rule(quantiles, self._corner(eta[:, None]))
            masses = self._masses(rule, eta[:, None], phi[:, None])
            rows, places = np.nonzero(np.abs(masses) > _NEGLIGIBLE)
            laws = eta[rows], phi[rows], quantiles[rows]
            g = np.zeros(masses.shape)
            g[rows, places] = self._in_batches(rule.points[rows, places], *laws, 0)[0]
        return np.vecdot(g, masses)

    def _corner(self, eta: Array) -> Array:
        """Return a column of where each density has a corner, or no column if it has none."""
        return eta[:, :0] if self.family.smooth else self.family.parts[0].link.inverse(eta)

    def _unit(self, quantiles: Array) -> Array:
        """Return a change of eta that moves each law by about its spread, or less."""
        low, high = np.hsplit(self.family.linked(quantiles[:, [_BELOW, _ABOVE]], self.trials), 2)
        spread = np.abs(high - low) / 2
        if self.family.moves == "loc":
            return spread
        return np.where(self.family.central & (spread > 0), np.minimum(spread, 1.0), 1.0)

    def _masses(self, rule: Rule, eta: Array, phi: Array) -> Array:
        """Return the mass at each of a rule's ``points``."""
        values = self.values(eta, phi)
        masses = rule.weights * np.exp(self.family.log_density(rule.nodes, values, self.trials))
        if rule.ends is not None:
            below = self.family.cdf(rule.ends[:, :1], values, self.trials)
            above = self.family.sf(rule.ends[:, 1:], values, self.trials)
            masses = np.hstack([masses, below, above])
        masses = np.nan_to_num(masses, posinf=0, neginf=0)
        return masses / masses.sum(axis=1, keepdims=True)

    def _rule(self, quantiles: Array, marks: Array) -> Rule:
        """Return the rule whose panels end at some quantiles, and at any marks between them."""
        low, high = quantiles[:, :1], quantiles[:, -1:]
        near = np.tile(min(self.bandwidth, self.top) * _NEAR_AN_END, (len(low), 1))
        if self.family.discrete:
            return _over_counts(
                _edges(np.floor(np.hstack([quantiles, marks, near])), low - 1, high)
            )
        if self.family.moves == "loc":  # on whose scale even a power law's tail is smooth
            middle = quantiles[:, [_MEDIAN]]
            unit = quantiles[:, [_ABOVE]] - middle
            edges = np.arcsinh((_edges(np.hstack([quantiles, marks]), low, high) - middle) / unit)
            s, weights = _gauss_legendre(edges)
            return Rule(middle + unit * np.sinh(s), unit * np.cosh(s) * weights, None)
        link = self.family.response_link
        low, high = (np.clip(end, near[:, -1:], self.top - near[:, -1:]) for end in (low, high))
        marks = np.hstack([quantiles, marks, near, self.top - near])
        s, weights = _gauss_legendre(link.apply(_edges(marks, low, high)))
        nodes = link.inverse(s)
        return Rule(nodes, nodes * (1 - nodes / self.top) * weights, np.hstack([low, high]))


def term_count(order: int) -> int:
    """Return how many entries a value and its derivatives in eta and phi have, up to an order."""
    return max(3 * order, 1)


def differences(at: Any, eta_step: Array | float, phi_step: float, order: int) -> Array:
    """Return a function's value and its central differences, in the sequence of ``DERIVATIVES``.

    ``at(i, j)`` gives the function i steps off in eta and j steps off in phi. The ``order`` 0, 1 or
    2 gives 1, 3 or 6 entries along a first axis.
    """
    terms = [at(0, 0)]
    if order:
        terms += [(at(1, 0) - at(-1, 0)) / (2 * eta_step), (at(0, 1) - at(0, -1)) / (2 * phi_step)]
    if order > 1:
        along_eta, along_diagonal, along_phi = (
            at(i, j) + at(-i, -j) - 2 * at(0, 0) for i, j in ((1, 0), (1, 1), (0, 1))
        )
        mixed = (along_diagonal - along_eta - along_phi) / (2 * eta_step * phi_step)
        terms += [along_eta / eta_step**2, mixed, along_phi / phi_step**2]
    return np.array(terms)


def _edges(marks: Array, low: Array, high: Array) -> Array:
    """Return the rising ends of panels. A mark outside a row's range leaves an empty last one."""
    inside = np.sort(np.where((marks > low) & (marks < high), marks, high), axis=1)
    inside[:, 1:] = np.where(inside[:, 1:] == inside[:, :-1], high, inside[:, 1:])
    inside = np.sort(inside, axis=1)
    return np.hstack([low, inside[:, : (inside < high).sum(axis=1).max()], high])


def _gauss_legendre(edges: Array) -> tuple[Array, Array]:
    """Return the nodes and the weights of the panels between each row's edges."""
    half = np.diff(edges)[..., None] / 2
    nodes = edges[:, :-1, None] + half * (_NODES + 1)
    return nodes.reshape(len(edges), -1), (half * _WEIGHTS).reshape(len(edges), -1)


def _over_counts(edges: Array) -> Rule:
    """Return the rule for a sum over counts. A panel has those above one edge, up to the next.

    If the counts are few, each of them is a node.
    """
    low, high = edges[:, :1] + 1, edges[:, -1:]
    most = (high - low).max()
    if most < 2 * len(_COUNT_NODES) * (edges.shape[1] - 1):
        counts = low + np.arange(most + 1)
        return Rule(counts, 1.0 * (counts <= high), None)
    sizes, places = np.unique(np.nan_to_num(np.diff(edges)), return_inverse=True)
    offsets, weights = (each[places.reshape(len(edges), -1)] for each in _count_rules(sizes))
    middles = (edges[:, 1:] + edges[:, :-1] + 1)[..., None] / 2
    return Rule((middles + offsets).reshape(len(edges), -1), weights.reshape(len(edges), -1), None)


def _count_rules(sizes: Array) -> tuple[Array, Array]:
    """Return nodes and weights, each (sizes, 8), that sum polynomials over runs of counts.

    The nodes are offsets from the run's middle: Gauss's, moved to whole counts. A short run has a
    node for every count.
    """
    count = len(_COUNT_NODES)
    m = np.maximum(sizes, 2 * len(_COUNT_NODES))[:, None]
    last = (m - 1) / 2
    offsets = last - np.round(last - _COUNT_NODES * m / 2)
    offsets = np.minimum(offsets, last - np.arange(count)[::-1])
    # The means of the even powers of the offsets of m counts, in units of m.
    u = m[:, 0] ** -2.0
    powers = [1 + 0 * u, (1 - u) / 12, (1 - u) * (3 - 7 * u) / 240]
    powers.append((1 - u) * (3 - 18 * u + 31 * u**2) / 1344)
    vandermonde = (offsets / m)[:, None] ** (2 * np.arange(count))[:, None]
    weights = np.linalg.solve(vandermonde, np.array(powers).T[..., None])[..., 0] * m / 2
    every = np.arange(2 * count)
    short = sizes[:, None] <= 2 * count
    return (
        np.where(short, every - (sizes[:, None] - 1) / 2, np.hstack([-offsets, offsets])),
        np.where(short, every < sizes[:, None], np.hstack([weights, weights])),
    )
