"""One round of calls, in mirrored pairs, and the slopes of the mean features that it measures.

The pairs lie on an ellipsoid around the centre, whose ``axes`` follow the estimate's own errors.
Coordinates in which it is a sphere are called z.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mmd_scale.arrays import TINY, thinning
from mmd_scale.kernels.landmarks import Landmarks
from mmd_scale.models.parameters import Rounded
from mmd_scale.simulation.calls import Calls
from mmd_scale.types import Array

_RADIUS = 1.25  # of the ellipsoid, in errors of an estimate from one call's rows
_GROWTH = 2.5  # the largest factor by which an axis changes in a round
# A direction is undetermined in either of two cases.
_LEAST_SIGNAL = 0.3  # under this share of its squared slope is signal, and the rest is noise
_LARGEST_ERROR = 2.5  # its standard error is more than this many of the ellipsoid's axes
_MASS_RANGE = 0.3, 1.5  # the law's mass is clipped to this, or a far centre would give a wild step
_RIDGE = 1e-8  # of the slopes' square, which keeps a step finite along a flat direction
_FLAT = 1e-7  # of the largest squared slope: a direction with less counts as having none
_MOMENT_ROWS = 512  # of a call, from which the products of features are averaged
_LEAST_CENTRAL_CALLS = 3  # that must succeed, to show the noise of a call
_LEAST_PAIRS_PART = 8  # each half of the slopes needs one in this many of the pairs to succeed
_LEAST_INTEGER_STEP = 0.3  # of a whole number, by which half of the pairs then differ
# The weight of a pair that differs in a whole number. So long a step is not straight, and says
# nothing of the other slopes.
_STEPPED_WEIGHT = 1e-2


@dataclass(frozen=True)
class Round:
    """One round of calls on an ellipsoid, and the linear fit of the mean features that they give.

    A place z is the theta ``centre + axes @ z``.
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
        """The mean features at the centre."""
        return self.calls.mean(axis=0)

    @cached_property
    def slopes(self) -> Array:
        """The mean features' slopes in z, of shape (feature, p)."""
        return self.halves.mean(axis=0)

    @cached_property
    def mass(self) -> float:
        """The mass of the model's law that best fits the data; 1 unless contaminated."""
        best_scale = self.mean @ self.data_features / (self.mean @ self.mean + TINY)
        return float(np.clip(best_scale, *_MASS_RANGE)) if self.contaminated else 1.0

    @cached_property
    def _projected_halves(self) -> Array:
        """The halves, less what a change of the mass could do as well."""
        if not self.contaminated:
            return self.halves
        unit = self.mean / (np.linalg.norm(self.mean) + TINY)
        return self.halves - unit[:, None] * (unit @ self.halves)[:, None]

    @cached_property
    def least_squares(self) -> Array:
        """The least-squares map from features to z, of shape (p, feature).

        The slopes' noise adds to their square, which damps it.
        """
        slopes = self._projected_halves.mean(axis=0)
        square = slopes.T @ slopes
        ridge = _RIDGE * np.trace(square) + 1e-30
        return np.linalg.solve(square + ridge * np.eye(len(square)), slopes.T)

    @property
    def residual(self) -> Array:
        """The data's mean features over the mass, less the model's."""
        return self.data_features / self.mass - self.mean

    @cached_property
    def step(self) -> Array:
        """The Gauss-Newton step in z."""
        return self.least_squares @ self.residual

    @cached_property
    def covariance(self) -> Array:
        """The covariance of an estimate of z from one call's rows."""
        return np.atleast_2d(np.cov(self.least_squares @ self.calls.T))

    def independent_covariance(self, length: int) -> Array:
        """Return what ``covariance`` would be if a call's ``length`` rows were independent."""
        return (
            self.least_squares
            @ (self.moments - np.outer(self.mean, self.mean))
            @ self.least_squares.T
            / length
        )

    def next_axes(self, widest: Array, length: int) -> Array:
        """Return the next ellipsoid's axes, which follow the estimate's errors up to ``widest``.

        ``widest`` has a limit for each coordinate of theta, and a call has ``length`` rows.
        """
        # The covariance that outliers add, by taking the place of a share of the rows.
        from_outliers = (
            max(1 - self.mass, 0)
            * self.least_squares
            @ self.moments
            @ self.least_squares.T
            / length
        )
        values, vectors = np.linalg.eigh(self.covariance + from_outliers)
        flat = np.linalg.norm(self.slopes @ vectors, axis=0) < 1e-9  # no slope, but for rounding
        sizes = np.where(flat, _GROWTH, _RADIUS * np.sqrt(np.abs(values)))
        return within(self.axes @ (vectors * np.clip(sizes, 1 / _GROWTH, _GROWTH)), widest)

    @property
    def relative_bend(self) -> float:
        """The size of the bend, in units of one call's noise."""
        noise = np.sqrt(self.calls.var(axis=0).sum())
        return float(np.linalg.norm(self.bend) / (noise + TINY))

    def undetermined(self) -> Array:
        """Return the directions in z, as columns, that the simulations leave undetermined."""
        first, second = self._projected_halves
        squares, vectors = np.linalg.eigh((first + second).T @ (first + second) / 4)
        # The two halves' noise is independent, so their product holds the signal alone.
        signal = np.vecdot((first @ vectors).T, (second @ vectors).T)
        errors = np.sqrt(np.abs(np.vecdot(vectors.T @ self.covariance, vectors.T)))
        flat = squares <= _FLAT * squares.max() + 1e-25
        return vectors[:, flat | (signal < _LEAST_SIGNAL * squares) | (errors > _LARGEST_ERROR)]


def within(axes: Array, widest: Array) -> Array:
    """Return an ellipsoid's axes, shrunk where they pass the coordinates' limits ``widest``."""
    vectors, sizes, _ = np.linalg.svd(axes / widest[:, None])
    return widest[:, None] * vectors * np.clip(sizes, 1e-9, 1)


def _mean_and_moments(landmarks: Landmarks, rows: Array) -> tuple[Array, Array]:
    """Return the rows' mean features, and the mean products of the features of some of them."""
    features = landmarks.of(rows[thinning(len(rows), _MOMENT_ROWS)])
    return landmarks.mean(rows), features.T @ features / len(features)


@dataclass(frozen=True)
class Experiment:
    """What stays the same from round to round, from which ``around`` makes each ``Round``.

    ``data_features`` are the data's mean features.
    """

    calls: Calls
    landmarks: Landmarks
    data_features: Array
    contaminated: bool
    rng: np.random.Generator

    @property
    def _integer_places(self) -> list[int]:
        """The coordinates of theta that are whole numbers."""
        return [k for k, (p, _) in enumerate(self.calls.model.space.free) if isinstance(p, Rounded)]

    def _across_integer_steps(self, centre: Array, axes: Array) -> tuple[Array, Array]:
        """Return a centre and axes that make the calls differ in each whole number."""
        centre = centre.copy()
        for k in self._integer_places:
            parameter = self.calls.model.space.free[k][0]
            centre[k] = np.clip(centre[k], *parameter.encode(np.array(parameter.range(())))[:, 0])
            slope = parameter.slope(centre[None, [k]]).item()
            length = np.linalg.norm(axes[k])
            wanted = min(_LEAST_INTEGER_STEP / max(slope, TINY), 1.0)
            along = np.outer(axes[k], axes[k]) / length**2
            axes = axes @ (np.eye(len(axes)) + max(wanted / length - 1, 0) * along)
        return centre, axes

    def _dither(self, count: int, size: int) -> Array:
        """Return what is added before rounding down, of shape (count, p), so that it has no bias.

        That is a uniform number for each whole-number coordinate, and 0 for the others.
        """
        dither = np.zeros((count, size))
        dither[:, self._integer_places] = self.rng.random((count, len(self._integer_places)))
        return dither

    def _rounded(self, thetas: Array, axes: Array, dither: Array) -> Array:
        """Return thetas whose whole numbers are rounded down after adding ``dither``.

        The other coordinates follow along the ellipsoid, so that a call stays in the loss's valley.
        """
        free, places = self.calls.model.space.free, self._integer_places
        if not places:
            return thetas
        gaps = []
        for k in places:
            p = free[k][0]
            integers = np.clip(np.floor(p.decode(thetas[:, k]) + dither[:, k]), *p.range(()))
            gaps.append(p.encode(integers)[:, 0] - thetas[:, k])
        covariance = axes @ axes.T
        regression = np.linalg.solve(covariance[np.ix_(places, places)], covariance[places])
        return thetas + np.array(gaps).T @ regression

    def _mirrored_pairs(self, centre: Array, axes: Array, count: int) -> Array:
        """Return about ``count`` thetas on the ellipsoid, with each beside its mirror image."""
        p = len(centre)
        # Each half of the round takes whole random rotations, each of which gives p pairs of calls.
        rotations_per_half = max(count // (4 * p), 1)
        rotations = np.linalg.qr(self.rng.standard_normal((2 * rotations_per_half, p, p)))[0]
        z = rotations.reshape(-1, p) * p**0.5  # so that each coordinate has a mean square of 1
        thetas = centre + np.stack([z, -z], axis=1).reshape(-1, p) @ axes.T
        return self._rounded(thetas, axes, self._dither(len(z), p).repeat(2, axis=0))

    def _at_the_centre(self, centre: Array, axes: Array, count: int) -> tuple[Array, list[Any]]:
        """Return the thetas of the central calls that succeed, and their ``_mean_and_moments``."""
        to_the_nearest = np.full((1, len(centre)), 0.5)
        thetas = self._rounded(np.tile(centre, (count, 1)), axes, to_the_nearest)
        results = self.calls(thetas, functools.partial(_mean_and_moments, self.landmarks))
        succeeded = [k for k, result in enumerate(results) if result is not None]
        return thetas[succeeded], [results[k] for k in succeeded]

    def around(self, centre: Array, axes: Array, allowed: int, central: float) -> Round | None:
        """Return a round of about ``allowed`` calls, or None if too many fail.

        A share ``central`` of them is at the centre, and the rest are mirrored pairs on the
        ellipsoid.
        """
        centre, axes = self._across_integer_steps(centre, axes)
        thetas = self._mirrored_pairs(centre, axes, int(allowed * (1 - central)))
        results = self.calls(thetas, self.landmarks.mean, paired=True)
        central_count = max(allowed - len(thetas), _LEAST_CENTRAL_CALLS)
        central_thetas, central_results = self._at_the_centre(centre, axes, central_count)

        succeeded = np.array([result is not None for result in results])
        firsts = 2 * np.flatnonzero(succeeded[::2] & succeeded[1::2])  # of the pairs that succeeded
        least_pairs = max(len(centre), len(thetas) // 2 // _LEAST_PAIRS_PART)
        if len(central_results) < _LEAST_CENTRAL_CALLS or len(firsts) // 2 < least_pairs:
            return None

        def in_z(moves: Array) -> Array:
            return np.linalg.solve(axes, moves.T).T

        up, down = (np.array([results[k] for k in calls]) for calls in (firsts, firsts + 1))
        gaps = thetas[firsts] - thetas[firsts + 1]
        stepped = (np.abs(gaps)[:, self._integer_places] > 1e-9).any(axis=1)
        weights = np.where(stepped, _STEPPED_WEIGHT, 1.0)[:, None]
        halves = _slopes_by_half(in_z(gaps / 2) * weights, weights * (up - down) / 2)
        slopes = halves.mean(axis=0)

        # Rounding moves calls off the centre, and the slopes take their results back to it.
        central_means, central_moments = map(np.array, zip(*central_results, strict=True))
        central_means -= in_z(central_thetas - centre) @ slopes.T
        midpoints = (thetas[firsts] + thetas[firsts + 1]) / 2
        pair_means = (up + down) / 2 - in_z(midpoints - centre) @ slopes.T
        on_the_ellipsoid = np.average(pair_means, axis=0, weights=weights[:, 0])
        return Round(
            centre=centre,
            axes=axes,
            halves=halves,
            calls=central_means,
            moments=central_moments.mean(axis=0),
            bend=on_the_ellipsoid - central_means.mean(axis=0),
            data_features=self.data_features,
            contaminated=self.contaminated,
        )


def _slopes_by_half(moves: Array, changes: Array) -> Array:
    """Return the least-squares slopes from each half of the pairs, of shape (2, feature, p)."""
    halves = zip(np.array_split(moves, 2), np.array_split(changes, 2), strict=True)
    return np.array([np.linalg.lstsq(x, y)[0].T for x, y in halves])
