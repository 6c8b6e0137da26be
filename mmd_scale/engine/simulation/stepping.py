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
from mmd_scale.models.parameters import Rounded
from mmd_scale.types import Array

#: The ellipsoid's size, in errors of an estimate from one call's rows.
RADIUS = 1.25
_GROWTH = 2.5  # the most that an axis changes in a round
# A direction is lost in noise where under this share of its slope's square is real, or where its
# error is this many times the largest ellipsoid allowed.
_REAL, _TOO_WIDE = 0.3, 2.5


@dataclass(frozen=True)
class Round:
    """One round of calls on an ellipsoid, and the linear fit of the mean features that they give.

    ``halves`` are two independent estimates of the slopes in z, of shape (2, feature, p). ``calls``
    and ``moments`` are as in ``Linearisation``. ``bend`` is how far the mean features on the
    ellipsoid lie from those at the centre. ``seen`` are the data's mean features.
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
        """Return the mean features at the centre."""
        return self.calls.mean(axis=0)

    @cached_property
    def slopes(self) -> Array:
        """Return the mean features' slopes in z, of shape (feature, p)."""
        return self.halves.mean(axis=0)

    @cached_property
    def mass(self) -> float:
        """Return the mass of the model's law that best fits the data; 1 unless contaminated."""
        best_scale = self.mean @ self.seen / (self.mean @ self.mean + 1e-300)
        return float(np.clip(best_scale, 0.3, 1.5)) if self.contaminated else 1.0

    @cached_property
    def _projected_halves(self) -> Array:
        """Return the halves, less what a change of the mass could do as well."""
        unit = self.contaminated * self.mean / (np.linalg.norm(self.mean) + 1e-300)
        return self.halves - unit[:, None] * (unit @ self.halves)[:, None]

    @cached_property
    def pull(self) -> Array:
        """Return the least-squares map from features to z, of shape (p, feature).

        The slopes' noise adds to their square, which damps it.
        """
        slopes = self._projected_halves.mean(axis=0)
        square = slopes.T @ slopes
        return np.linalg.solve(
            square + (1e-8 * np.trace(square) + 1e-30) * np.eye(len(square)), slopes.T
        )

    @property
    def residual(self) -> Array:
        """Return the data's mean features over the mass, less the model's."""
        return self.seen / self.mass - self.mean

    @cached_property
    def step(self) -> Array:
        """Return the Gauss-Newton step in z."""
        return self.pull @ self.residual

    @cached_property
    def covariance(self) -> Array:
        """Return the covariance of an estimate of z from one call's rows."""
        return np.atleast_2d(np.cov(self.pull @ self.calls.T))

    def apart(self, length: int) -> Array:
        """Return what ``covariance`` would be if a call's ``length`` rows were independent."""
        return self.pull @ (self.moments - np.outer(self.mean, self.mean)) @ self.pull.T / length

    def next_axes(self, widest: Array, length: int) -> Array:
        """Return the next ellipsoid's axes, which follow the estimate's errors up to ``widest``."""
        replaced = max(1 - self.mass, 0) * self.pull @ self.moments @ self.pull.T / length
        values, vectors = np.linalg.eigh(self.covariance + replaced)
        dead = np.linalg.norm(self.slopes @ vectors, axis=0) < 1e-9
        sizes = np.where(dead, _GROWTH, RADIUS * np.sqrt(np.abs(values)))
        return within(self.axes @ (vectors * np.clip(sizes, 1 / _GROWTH, _GROWTH)), widest)

    @property
    def bent(self) -> float:
        """Return the size of the bend, in units of one call's noise."""
        noise = np.sqrt(self.calls.var(axis=0).sum())
        return float(np.linalg.norm(self.bend) / (noise + 1e-300))

    def lost(self) -> Array:
        """Return the directions in z, as columns, that the simulations leave undetermined."""
        first, second = self._projected_halves
        squares, vectors = np.linalg.eigh((first + second).T @ (first + second) / 4)
        real = np.vecdot((first @ vectors).T, (second @ vectors).T)
        errors = np.sqrt(np.abs(np.vecdot(vectors.T @ self.covariance, vectors.T)))
        dead = squares <= 1e-7 * squares.max() + 1e-25
        return vectors[:, dead | (real < _REAL * squares) | (errors > _TOO_WIDE)]


def within(axes: Array, widest: Array) -> Array:
    """Return an ellipsoid's axes, shrunk where they pass the coordinates' limits ``widest``."""
    vectors, sizes, _ = np.linalg.svd(axes / widest[:, None])
    return widest[:, None] * vectors * np.clip(sizes, 1e-9, 1)


def _mean_and_moments(landmarks: Landmarks, rows: Array) -> tuple[Array, Array]:
    """Return the rows' mean features, and the mean products of features of up to 512 of them."""
    features = landmarks.of(rows[:: -(-len(rows) // 512)])
    return landmarks.mean(rows), features.T @ features / len(features)


@dataclass(frozen=True)
class Surveyor:
    """What stays the same from round to round. ``seen`` are the data's mean features."""

    calls: Calls
    landmarks: Landmarks
    seen: Array
    contaminated: bool
    rng: np.random.Generator

    def _whole(self, thetas: Array, axes: Array, together: int) -> Array:
        """Return thetas whose whole numbers are rounded at random, and which are right on average.

        The other coordinates follow along the ellipsoid, so that a call stays in the loss's valley.
        So many neighbours share their random numbers.
        """
        free = self.calls.model.space.free
        if not (places := [k for k, (p, _) in enumerate(free) if isinstance(p, Rounded)]):
            return thetas
        gaps, spread = [], axes @ axes.T
        for k in places:
            p, chances = free[k][0], self.rng.random(len(thetas) // together).repeat(together)
            whole = np.clip(np.floor(p.decode(thetas[:, k]) + chances), *p.range(()))
            gaps.append(p.encode(whole)[:, 0] - thetas[:, k])
        return thetas + np.array(gaps).T @ np.linalg.solve(
            spread[np.ix_(places, places)], spread[places]
        )

    def around(self, centre: Array, axes: Array, allowed: int, central: float) -> Round | None:
        """Return a round of about ``allowed`` calls, or None if too many fail.

        A share ``central`` of them is at the centre, and the rest are mirrored pairs on the
        ellipsoid.
        """
        p = len(centre)
        frames = max(int(allowed * (1 - central)) // (4 * p), 1)
        z = np.linalg.qr(self.rng.standard_normal((2 * frames, p, p)))[0].reshape(-1, p) * p**0.5
        thetas = centre + np.stack([z, -z], axis=1).reshape(-1, p) @ axes.T
        ring = self.calls(self._whole(thetas, axes, 2), self.landmarks.mean, paired=True)
        middle = np.tile(centre, (max(allowed - len(thetas), 3), 1))
        central_results = self.calls(
            self._whole(middle, axes, 1), functools.partial(_mean_and_moments, self.landmarks)
        )
        central_results = [result for result in central_results if result is not None]
        complete_pairs = [
            k for k in range(len(z)) if ring[2 * k] is not None and ring[2 * k + 1] is not None
        ]
        parts = np.array_split(np.array(complete_pairs, int), 2)
        if len(central_results) < 3 or len(parts[1]) < max(p, len(z) // 8):
            return None
        up, down = (np.array([ring[2 * k + side] for k in complete_pairs]) for side in (0, 1))
        gaps = np.array_split((up - down) / 2, 2)
        halves = np.array([np.linalg.lstsq(z[k], g)[0].T for k, g in zip(parts, gaps, strict=True)])
        means = np.array([mean for mean, _ in central_results])
        moments = np.mean([call_moments for _, call_moments in central_results], axis=0)
        bend = (up + down).mean(axis=0) / 2 - means.mean(axis=0)
        return Round(centre, axes, halves, means, moments, bend, self.seen, self.contaminated)
