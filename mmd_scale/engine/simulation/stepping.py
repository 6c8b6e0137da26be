"""Gauss-Newton steps on a simulator's mean features, from mirrored pairs of calls.

The pairs lie on an ellipsoid around the centre, whose ``axes`` follow the estimate's own errors.
Coordinates in which it is a sphere are called z.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmd_scale.engine.simulation.calls import Calls
from mmd_scale.kernels.landmarks import Landmarks
from mmd_scale.types import Array

#: The ellipsoid's size, in errors of an estimate from one call's rows.
RADIUS = 1.25
_GROWTH = 2.5  # the most that an axis changes in a round
# A direction is lost in noise where this share of its slope's square is real, or where its error
# is this many times the largest ellipsoid allowed.
_REAL, _TOO_WIDE = 0.3, 2.5


@dataclass(frozen=True)
class Round:
    """``halves`` are two independent estimates of the slopes in z, (2, feature, p).

    ``calls`` and ``moments`` are as a Plane's. ``bend`` is how far the ellipsoid's mean lies from
    the centre's. ``seen`` is the data's mean.
    """

    centre: Array
    axes: Array
    halves: Array
    calls: Array
    moments: Array
    bend: Array
    seen: Array
    contaminated: bool

    @cached_property
    def mean(self) -> Array:
        return self.calls.mean(axis=0)

    @cached_property
    def slopes(self) -> Array:
        return self.halves.mean(axis=0)

    @cached_property
    def mass(self) -> float:
        own = self.mean @ self.seen / (self.mean @ self.mean + 1e-300)
        return float(np.clip(own, 0.3, 1.5)) if self.contaminated else 1.0

    @cached_property
    def _across(self) -> Array:
        """The halves, less what a change of the mass could do as well."""
        unit = self.contaminated * self.mean / (np.linalg.norm(self.mean) + 1e-300)
        return self.halves - unit[:, None] * (unit @ self.halves)[:, None]

    @cached_property
    def pull(self) -> Array:
        """From features to z. The slopes' noise adds to their square, which damps it."""
        slopes = self._across.mean(axis=0)
        square = slopes.T @ slopes
        return np.linalg.solve(
            square + (1e-8 * np.trace(square) + 1e-30) * np.eye(len(square)), slopes.T
        )

    @property
    def residual(self) -> Array:
        return self.seen / self.mass - self.mean

    @cached_property
    def step(self) -> Array:
        return self.pull @ self.residual

    @cached_property
    def covariance(self) -> Array:
        """Of z from one call's rows."""
        return np.atleast_2d(np.cov(self.pull @ self.calls.T))

    def apart(self, length: int) -> Array:
        """What that would be if the rows were independent."""
        return self.pull @ (self.moments - np.outer(self.mean, self.mean)) @ self.pull.T / length

    def next_axes(self, widest: Array, length: int) -> Array:
        replaced = max(1 - self.mass, 0) * self.pull @ self.moments @ self.pull.T / length
        values, vectors = np.linalg.eigh(self.covariance + replaced)
        dead = np.linalg.norm(self.slopes @ vectors, axis=0) < 1e-9
        sizes = np.where(dead, _GROWTH, RADIUS * np.sqrt(np.abs(values)))
        return within(self.axes @ (vectors * np.clip(sizes, 1 / _GROWTH, _GROWTH)), widest)

    @property
    def bent(self) -> float:
        """The bend, in units of one call's noise."""
        noise = np.sqrt(self.calls.var(axis=0).sum())
        return float(np.linalg.norm(self.bend) / (noise + 1e-300))

    def lost(self) -> Array:
        """Directions in z, as columns, along which the simulations do not tell values apart."""
        first, second = self._across
        squares, vectors = np.linalg.eigh((first + second).T @ (first + second) / 4)
        real = np.vecdot((first @ vectors).T, (second @ vectors).T)
        errors = np.sqrt(np.abs(np.vecdot(vectors.T @ self.covariance, vectors.T)))
        dead = squares <= 1e-7 * squares.max() + 1e-25
        return vectors[:, dead | (real < _REAL * squares) | (errors > _TOO_WIDE)]


def within(axes: Array, widest: Array) -> Array:
    """An ellipsoid, shrunk along those axes that are wider than some limits."""
    vectors, sizes, _ = np.linalg.svd(axes / widest[:, None])
    return widest[:, None] * vectors * np.clip(sizes, 1e-9, 1)


def _with_moments(landmarks: Landmarks, rows: Array) -> tuple[Array, Array]:
    some = landmarks.of(rows[:: -(-len(rows) // 512)])
    return landmarks.mean(rows), some.T @ some / len(some)


@dataclass(frozen=True)
class Surveyor:
    calls: Calls
    landmarks: Landmarks
    seen: Array
    contaminated: bool
    rng: np.random.Generator

    def around(self, centre: Array, axes: Array, allowed: int, central: float) -> Round | None:
        """From at most so many calls, a share of them at the centre. None if too many fail."""
        p = len(centre)
        frames = max(int(allowed * (1 - central)) // (4 * p), 1)
        z = np.linalg.qr(self.rng.standard_normal((2 * frames, p, p)))[0].reshape(-1, p) * p**0.5
        thetas = centre + np.stack([z, -z], axis=1).reshape(-1, p) @ axes.T
        ring = self.calls(thetas, self.landmarks.mean, paired=True)
        middle = np.tile(centre, (max(allowed - len(thetas), 3), 1))
        found = self.calls(middle, functools.partial(_with_moments, self.landmarks))
        found = [each for each in found if each is not None]
        whole = [
            k for k in range(len(z)) if ring[2 * k] is not None and ring[2 * k + 1] is not None
        ]
        parts = np.array_split(np.array(whole, int), 2)
        if len(found) < 3 or len(parts[1]) < max(p, len(z) // 8):
            return None
        up, down = (np.array([ring[2 * k + side] for k in whole]) for side in (0, 1))
        gaps = np.array_split((up - down) / 2, 2)
        halves = np.array([np.linalg.lstsq(z[k], g)[0].T for k, g in zip(parts, gaps, strict=True)])
        means = np.array([mean for mean, _ in found])
        moments = np.mean([own for _, own in found], axis=0)
        bend = (up + down).mean(axis=0) / 2 - means.mean(axis=0)
        return Round(centre, axes, halves, means, moments, bend, self.seen, self.contaminated)
