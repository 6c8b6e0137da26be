"""Gauss-Newton steps on a simulator's mean features, from mirrored pairs of calls.

The pairs lie on an ellipsoid around the centre, whose ``axes`` follow the estimate's own errors.
Coordinates in which it is a sphere are called z.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmd_scale.arrays import thinning
from mmd_scale.kernels.landmarks import Landmarks
from mmd_scale.models.parameters import Rounded
from mmd_scale.simulation.calls import Calls
from mmd_scale.types import Array

#: The ellipsoid's size, in errors of an estimate from one call's rows.
RADIUS = 1.25
_GROWTH = 2.5  # the most that an axis changes in a round
# A direction is lost in noise where under this share of its slope's square is real, or where its
# error is this many times the largest ellipsoid allowed.
_REAL, _TOO_WIDE = 0.3, 2.5
_LEAST_STEPS = 0.3  # of a whole number, by which half of the pairs then differ


@dataclass(frozen=True)
class Round:
    """One round of calls on an ellipsoid, and the linear fit of the mean features that they give.

    ``halves`` are two independent estimates of the slopes in z, of shape (2, feature, p). ``calls``
    and ``moments`` are as in ``Linearisation``. ``bend`` is how far the mean features on the
    ellipsoid lie from those at the centre. ``data_features`` are the data's mean features. If the
    data is ``contaminated``, the model's law may explain only a share of it, the ``mass``.
    """

    centre: Array
    axes: Array
    halves: Array
    calls: Array
    moments: Array
    bend: Array
    data_features: Array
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
        best_scale = self.mean @ self.data_features / (self.mean @ self.mean + 1e-300)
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
        return self.data_features / self.mass - self.mean

    @cached_property
    def step(self) -> Array:
        """Return the Gauss-Newton step in z."""
        return self.pull @ self.residual

    @cached_property
    def covariance(self) -> Array:
        """Return the covariance of an estimate of z from one call's rows."""
        return np.atleast_2d(np.cov(self.pull @ self.calls.T))

    def independent_covariance(self, length: int) -> Array:
        """Return what ``covariance`` would be if a call's ``length`` rows were independent."""
        return self.pull @ (self.moments - np.outer(self.mean, self.mean)) @ self.pull.T / length

    def next_axes(self, widest: Array, length: int) -> Array:
        """Return the next ellipsoid's axes, which follow the estimate's errors up to ``widest``."""
        # The covariance that outliers add, by taking the place of a share of the rows.
        replaced = max(1 - self.mass, 0) * self.pull @ self.moments @ self.pull.T / length
        values, vectors = np.linalg.eigh(self.covariance + replaced)
        flat = np.linalg.norm(self.slopes @ vectors, axis=0) < 1e-9
        sizes = np.where(flat, _GROWTH, RADIUS * np.sqrt(np.abs(values)))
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
        flat = squares <= 1e-7 * squares.max() + 1e-25
        return vectors[:, flat | (real < _REAL * squares) | (errors > _TOO_WIDE)]


def within(axes: Array, widest: Array) -> Array:
    """Return an ellipsoid's axes, shrunk where they pass the coordinates' limits ``widest``."""
    vectors, sizes, _ = np.linalg.svd(axes / widest[:, None])
    return widest[:, None] * vectors * np.clip(sizes, 1e-9, 1)


def _mean_and_moments(landmarks: Landmarks, rows: Array) -> tuple[Array, Array]:
    """Return the rows' mean features, and the mean products of features of up to 512 of them."""
    features = landmarks.of(rows[thinning(len(rows), 512)])
    return landmarks.mean(rows), features.T @ features / len(features)


@dataclass(frozen=True)
class Surveyor:
    """Makes each ``Round`` of calls, and holds what stays the same from round to round.

    ``data_features`` are the data's mean features.
    """

    calls: Calls
    landmarks: Landmarks
    data_features: Array
    contaminated: bool
    rng: np.random.Generator

    @property
    def _whole_places(self) -> list[int]:
        """The coordinates of theta that are whole numbers."""
        return [k for k, (p, _) in enumerate(self.calls.model.space.free) if isinstance(p, Rounded)]

    def _across_whole_steps(self, centre: Array, axes: Array) -> tuple[Array, Array]:
        """Return a centre and axes that make the calls differ in each whole number."""
        centre = centre.copy()
        for k in self._whole_places:
            parameter = self.calls.model.space.free[k][0]
            centre[k] = np.clip(centre[k], *parameter.encode(np.array(parameter.range(())))[:, 0])
            slope = parameter.slope(centre[None, [k]]).item()
            length = np.linalg.norm(axes[k])
            wanted = min(_LEAST_STEPS / max(slope, 1e-300), 1.0)
            along = np.outer(axes[k], axes[k]) / length**2
            axes = axes @ (np.eye(len(axes)) + max(wanted / length - 1, 0) * along)
        return centre, axes

    def _chances(self, count: int, size: int) -> Array:
        """Return uniform numbers for the whole numbers, whose rounding is then right on average."""
        chances = np.zeros((count, size))
        chances[:, self._whole_places] = self.rng.random((count, len(self._whole_places)))
        return chances

    def _rounded(self, thetas: Array, axes: Array, chances: Array) -> Array:
        """Return thetas whose whole numbers are rounded down after adding ``chances``.

        The other coordinates follow along the ellipsoid, so that a call stays in the loss's valley.
        """
        free, places = self.calls.model.space.free, self._whole_places
        if not places:
            return thetas
        gaps = []
        spread = axes @ axes.T
        for k in places:
            p = free[k][0]
            integers = np.clip(np.floor(p.decode(thetas[:, k]) + chances[:, k]), *p.range(()))
            gaps.append(p.encode(integers)[:, 0] - thetas[:, k])
        return thetas + np.array(gaps).T @ np.linalg.solve(
            spread[np.ix_(places, places)], spread[places]
        )

    def around(self, centre: Array, axes: Array, allowed: int, central: float) -> Round | None:
        """Return a round of about ``allowed`` calls, or None if too many fail.

        A share ``central`` of them is at the centre, and the rest are mirrored pairs on the
        ellipsoid.
        """
        p = len(centre)
        centre, axes = self._across_whole_steps(centre, axes)
        # Each half of the round takes whole random rotations, each of which gives p pairs of calls.
        rotations_per_half = max(int(allowed * (1 - central)) // (4 * p), 1)
        rotations = np.linalg.qr(self.rng.standard_normal((2 * rotations_per_half, p, p)))[0]
        z = rotations.reshape(-1, p) * p**0.5
        thetas = centre + np.stack([z, -z], axis=1).reshape(-1, p) @ axes.T
        thetas = self._rounded(thetas, axes, self._chances(len(z), p).repeat(2, axis=0))
        ring_means = self.calls(thetas, self.landmarks.mean, paired=True)
        z = np.linalg.solve(axes, (thetas[::2] - thetas[1::2]).T / 2).T
        central_thetas = self._rounded(
            np.tile(centre, (max(allowed - len(thetas), 3), 1)), axes, np.full((1, p), 0.5)
        )
        results = self.calls(central_thetas, functools.partial(_mean_and_moments, self.landmarks))
        central_thetas = central_thetas[[result is not None for result in results]]
        central_results = [result for result in results if result is not None]
        complete_pairs = [
            k
            for k in range(len(z))
            if ring_means[2 * k] is not None and ring_means[2 * k + 1] is not None
        ]
        pair_halves = np.array_split(np.array(complete_pairs, int), 2)
        if len(central_results) < 3 or len(pair_halves[1]) < max(p, len(z) // 8):
            return None
        up, down = (np.array([ring_means[2 * k + side] for k in complete_pairs]) for side in (0, 1))
        # A whole step is too long to be straight, so such pairs say nothing of the other slopes.
        stepped = (np.abs(thetas[::2] - thetas[1::2])[:, self._whole_places] > 1e-9).any(axis=1)
        weights = np.where(stepped, 1e-2, 1.0)[:, None]
        z = z * weights
        gaps = np.array_split(weights[complete_pairs] * (up - down) / 2, 2)
        halves = np.array(
            [
                np.linalg.lstsq(z[pairs], gap)[0].T
                for pairs, gap in zip(pair_halves, gaps, strict=True)
            ]
        )
        means = np.array([mean for mean, _ in central_results])
        means -= np.linalg.solve(axes, (central_thetas - centre).T).T @ halves.mean(axis=0).T
        moments = np.mean([call_moments for _, call_moments in central_results], axis=0)
        off_centre = np.linalg.solve(axes, ((thetas[::2] + thetas[1::2]) / 2 - centre).T).T
        pair_means = (up + down) / 2 - off_centre[complete_pairs] @ halves.mean(axis=0).T
        on_the_ellipsoid = np.average(pair_means, axis=0, weights=weights[complete_pairs, 0])
        bend = on_the_ellipsoid - means.mean(axis=0)
        return Round(
            centre, axes, halves, means, moments, bend, self.data_features, self.contaminated
        )
