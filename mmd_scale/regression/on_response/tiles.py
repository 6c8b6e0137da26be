"""A family's integrals, interpolated from tiles that all rows and all thetas share.

A law's coordinates are eta, its linear predictor, and phi, its second parameter on its link's
scale. A tile is a box of them, on which a Chebyshev series stands for an integral.

The term a depends on eta and phi. The term g also depends on the response, through w: its
distance from the mean in widths of the smoothed law, stretched near the ends of the support.
A tile whose series does not converge is not used, and its rows are integrated one by one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from mmd_scale.regression.on_response.quadrature import Integrals, term_count
from mmd_scale.types import Array

#: How often each entry of a list of terms is differentiated in eta and in phi.
DERIVATIVES = ((0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2))
# A tile of a is 2 units of eta and phi long. This many Chebyshev terms a side are right to 1e-6.
_SELF_TERMS = 11
_FAR_TERMS = 5  # are right to 1e-3, which is enough for a far tile
_NEAR = (
    5  # a tile whose eta is further from the typical one is far: only wild rows or thetas use it
)
_CROSS_TERMS = (7, 10, 12)  # of g's series in phi, eta and w, over one unit of each
_COUNT_TERMS = (7, 16, 1)  # where each count has a tile, since its chance changes faster with eta
# A series has converged if its last terms are under this share of its size. Its error is then about
# a tenth of that.
_TOLERANCE = 2e-5
_TILE_LENGTH = 1.5  # along the response near the mean, in widths of the smoothed law
_LINEAR_WITHIN = 5  # widths from the mean, beyond which w grows like a logarithm
_FURTHEST = 400.0  # widths from the mean, beyond which g no longer changes
_SMOOTH_FROM = 1.5  # the bandwidth from which a sum over whole numbers has no ripple


def self_similarity(
    integrals: Integrals, eta: Array, phi: Array, order: int, typical: float
) -> Array:
    """Return a = E k(Y, Y') and its derivatives to an order, interpolated from tiles.

    Tiles far from the ``typical`` eta, or at an extreme phi, have fewer terms.
    """

    def tile(phi_corner: int, _: int, eta_corner: int) -> Array:
        far = max(abs(2 * eta_corner + 1 - typical), abs(2 * phi_corner + 1) - 2) > _NEAR
        return _self_similarity_tile(integrals, eta_corner, phi_corner, far)

    return _interpolated(tile, order, phi / 2, np.zeros(len(eta)), eta / 2)


def cross(integrals: Integrals, y: Array, eta: Array, phi: Array, order: int) -> Array:
    """Return g = E k(y, Y) and its derivatives to an order, from tiles where those serve."""
    w = _ResponseScale(integrals, eta, phi).of(y)
    out = _interpolated(functools.partial(_cross_tile, integrals), order, phi, eta, w)
    missed = np.isnan(out[0])
    if _by_count(integrals):
        missed |= y != np.round(y)
    if missed.any():
        out[:, missed] = integrals.cross(y[missed], eta[missed], phi[missed], order)
    return out


def _interpolated(tile: Callable[..., Array], order: int, *places: Array) -> Array:
    """Return the series of each row's tile at its three ``places``, as (derivatives, rows)."""
    from mmd_scale.regression.on_response.tile_loops import evaluate, find_tiles

    corners, tiles = find_tiles(*places)
    series = np.array([tile(*corner)[: term_count(order)] for corner in corners.tolist()])
    return evaluate(series, tiles, *places)


def _by_count(integrals: Integrals) -> bool:
    """Return whether each whole number has a tile to itself."""
    return integrals.family.discrete and integrals.bandwidth < _SMOOTH_FROM


class _ResponseScale:
    """The map between responses and w, for some laws."""

    def __init__(self, integrals: Integrals, eta: Array, phi: Array) -> None:
        family = integrals.family
        self.bandwidth = integrals.bandwidth
        self.top = integrals.top
        self.by_count = _by_count(integrals)
        if not self.by_count:
            values = integrals.values(eta, phi)
            mean = np.nan_to_num(family.mean(values, integrals.trials), nan=1.0, posinf=1.0)
            deviation = np.fmin(
                family.standard_deviation(values, integrals.trials), 1e3 * (1 + mean)
            )
            slope = 1 / np.sqrt(self.bandwidth**2 + mean**2)
            if self.top < np.inf:
                slope += 1 / np.sqrt(self.bandwidth**2 + (self.top - mean) ** 2)
            self.centre = self._stretched(mean)
            width = slope * np.sqrt(self.bandwidth**2 + 2 * deviation**2)
            self.width = width / np.sqrt(1 + width**2)

    def _stretched(self, y: Array) -> Array:
        """Return responses on a scale that is logarithmic beyond a bandwidth from 0 and the top."""
        v = np.arcsinh(y / self.bandwidth)
        return v - np.arcsinh((self.top - y) / self.bandwidth) if self.top < np.inf else v

    def of(self, y: Array) -> Array:
        """Return the w of some responses."""
        if self.by_count:
            return np.clip(y, -_FURTHEST, 10 * _FURTHEST) + 0.5
        z = np.clip((self._stretched(y) - self.centre) / self.width, -_FURTHEST, _FURTHEST)
        return _LINEAR_WITHIN / _TILE_LENGTH * np.arcsinh(z / _LINEAR_WITHIN)

    def responses(self, w: Array) -> Array:
        """Return the responses at some values of w."""
        if self.by_count:
            return np.floor(w)
        gaps = self.width * _LINEAR_WITHIN * np.sinh(w * _TILE_LENGTH / _LINEAR_WITHIN)
        v = np.clip(self.centre + gaps, -200, 200)  # lest the responses overflow
        if self.top < np.inf:
            v = v / 2 + np.arcsinh(self.top / (2 * self.bandwidth * np.cosh(v / 2)))
        return self.bandwidth * np.sinh(v)


@functools.cache
def _to_series(terms: int) -> Array:
    """Return the matrix that takes values at Chebyshev's points to a series' coefficients."""
    return np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts1(terms), terms - 1))


def _nodes(corners: tuple[float, ...], terms: tuple[int, ...]) -> list[Array]:
    """Return each coordinate of the grid of Chebyshev's points on the tile at some corner."""
    axes = (c + (chebyshev.chebpts1(n) + 1) / 2 for c, n in zip(corners, terms, strict=True))
    return [each.ravel() for each in np.meshgrid(*axes, indexing="ij")]


def _series(values: Array, terms: tuple[int, ...]) -> Array:
    """Return the Chebyshev series of values at the ``_nodes``, as (outputs, *terms)."""
    series = values.reshape(-1, *terms)
    for count in terms:
        series = np.moveaxis(series, 1, -1) @ _to_series(count).T
    return series


@functools.lru_cache(maxsize=2048)
def _self_similarity_tile(integrals: Integrals, i: int, j: int, far: bool) -> Array:
    """Return the series of a and its derivatives, for eta / 2 from i and phi / 2 from j."""
    count = _FAR_TERMS if far else _SELF_TERMS
    terms = (count if integrals.has_phi else 1, count)
    phi, eta = _nodes((j, i), terms)
    (series,) = _series(integrals.self_similarity(2 * eta, 2 * phi * integrals.has_phi), terms)
    out = np.zeros((len(DERIVATIVES), _SELF_TERMS, 1, _SELF_TERMS))
    for each, (m, n) in zip(out, DERIVATIVES, strict=True):
        derived = chebyshev.chebder(chebyshev.chebder(series, n), m, axis=1)
        each[: len(derived), 0, : derived.shape[1]] = derived
    return out


@functools.lru_cache(maxsize=2048)
def _cross_tile(integrals: Integrals, *corners: int) -> Array:
    """Return the series of g and its derivatives on a tile, or NaN if they would be wrong."""
    has_phi = integrals.has_phi
    varying = has_phi, True, not _by_count(integrals)
    most_terms = _COUNT_TERMS if _by_count(integrals) else _CROSS_TERMS
    terms = tuple(n if varies else 1 for n, varies in zip(most_terms, varying, strict=True))
    phi, eta, w = _nodes(corners, terms)
    y = _ResponseScale(integrals, eta, phi * has_phi).responses(w)
    series = _series(integrals.cross(y, eta, phi * has_phi, 2), terms)
    last_terms = max(np.abs(series[0].take(-1, axis)).max() for axis in np.flatnonzero(varying))
    size = max(abs(series[0, 0, 0, 0]), 0.05)
    return series if last_terms < _TOLERANCE * size else series * np.nan
