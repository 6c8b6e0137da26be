"""The loss for a model that gives P_theta as weighted points."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Self

import numpy as np

from mmd_scale import differences
from mmd_scale.arrays import cuts
from mmd_scale.kernels.kernel import pair_cost
from mmd_scale.models.points import PointModel
from mmd_scale.objectives.criterion import (
    NO_THETA,
    Criterion,
    term_width,
    total_weight,
    weights_of,
)
from mmd_scale.types import Array

_SORTED_COST = 0.1  # a nominal cost of a row, since sorted rows serve all points at once


class PointCriterion(Criterion):
    """Sums of the kernel between the law's points, and between them and the rows."""

    model: PointModel

    def __init__(self, model: PointModel) -> None:
        self.model, self.kernel = model, model.units.kernel
        one_group = model.take(0)
        self.roughness = one_group.roughness()
        count = one_group.counts(np.zeros((1, model.space.size)))[0]
        by_sorting = not self.kernel.smooth and model.d == 1  # as the Laplace kernel is summed
        self.cost = _SORTED_COST if by_sorting else count * pair_cost(model.d)

    def against(self, thetas: Array, other: PointModel) -> Array:
        y, weights = other.points(NO_THETA, NO_THETA)
        return self.sums(thetas, y[0], weights[0], gradient=False)[1, :, 0]

    def _like_sizes(self, thetas: Array, width: int) -> Iterator[tuple[Array, Self]]:
        """Yield the indices of thetas with similar numbers of points, and their criterion.

        Thetas with few points then do not pay for those with many. ``width`` is how many numbers
        are held for each coordinate of a point, which limits the size of a batch. A theta with NaN
        only fills a place, and is left out.
        """
        sizes = np.ceil(np.log2(self.model.counts(thetas)))
        sizes[np.isnan(thetas).any(axis=1)] = np.nan
        for size in set(sizes[~np.isnan(sizes)].tolist()):
            alike = np.flatnonzero(sizes == size)
            for cut in cuts(len(alike), 2**size * self.model.d * width):
                some = alike[cut]
                yield some, self if len(some) == len(thetas) else self.take(some)

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        if gradient and self.model.discontinuous:
            stencil = differences.stencil(thetas, self.model.steps)
            return self._differenced(
                [self.sums(at, x, weights, gradient=False)[..., 0] for at in stencil]
            )
        out = np.full((2, len(thetas), term_width(thetas, gradient)), np.nan)
        for some, criterion in self._like_sizes(thetas, out.shape[2]):
            rows = x[some] if x.ndim == 3 else x
            out[:, some] = criterion._sums(thetas[some], rows, weights_of(weights, some), gradient)
        out[0] *= total_weight(x, weights)
        return out

    def rows_by_group(self, thetas: Array, x: Array, gradient: bool) -> Array:
        out = np.full((2, *x.shape[:2], term_width(thetas, gradient)), np.nan)
        for some, criterion in self._like_sizes(thetas, out.shape[3]):
            out[:, some] = criterion._rows(thetas[some], x[some], gradient)
        return out

    def gram(self, thetas: Array) -> Array | None:
        out = np.zeros((len(thetas), *[1 + thetas.shape[1]] * 2))
        for some, criterion in self._like_sizes(thetas, out[0].size):
            products = criterion._gram(thetas[some])
            if products is None:
                return None
            out[some] = products
        return out

    def _sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        """Return ``sums`` for thetas of like sizes, with E k(Y, Y') not yet times the weight."""
        if gradient:
            y, point_weights, pullback = self.model.points_and_pullback(thetas)
        else:
            y, point_weights = self.model.points(thetas, thetas)
        invalid = np.isnan(y).any(axis=(1, 2)) | np.isnan(point_weights).any(axis=1)
        if invalid.any():
            y, point_weights = np.nan_to_num(y), np.nan_to_num(point_weights)
        # These are the law's embedding and then the rows', at each point, with any gradient in the
        # point after the value: (2, thetas, points, 1 or 1 + d).
        fields = np.stack(
            [
                self.model.self_embedding(y, point_weights, gradient),
                self._of_rows(y, x, weights, gradient),
            ]
        )
        terms = (fields[..., 0] * point_weights).sum(axis=-1)[..., None]
        if gradient:
            slopes = pullback(fields[..., 1:] * point_weights[..., None], fields[..., 0])
            slopes[0] *= 2  # theta moves both Y and Y', and the pullback covered only one
            terms = np.concatenate([terms, slopes], axis=-1)
        terms[:, invalid] = np.nan
        return terms

    def _of_rows(self, y: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        """Return the rows' embedding at the points. One that thetas share is computed once."""
        shared = x.ndim == 2 and (weights is None or weights.ndim == 1)
        if shared and self.model.fixed_points and self.model.d == 1:
            distinct, where = np.unique(y, return_inverse=True)
            field = self.kernel.embedding(distinct[None, :, None], x, weights, gradient)
            return field[0, where.reshape(y.shape[:2])]
        return self.kernel.embedding(y, x, weights, gradient)

    def _gram(self, thetas: Array) -> Array | None:
        """Return ``gram`` for thetas of like sizes, or None if the points move or are random."""
        if not self.model.fixed_points or self.model.numerics.random:
            return None
        (y, *_), weights = self.model.around(thetas)
        signed = np.nan_to_num(differences.with_slopes(weights, self.model.steps))
        fields = np.array(
            [self.kernel.embedding(y, y, each, gradient=False)[..., 0] for each in signed]
        )
        return np.einsum("ibm,jbm->bij", signed, fields)

    def _rows(self, thetas: Array, x: Array, gradient: bool) -> Array:
        """Return ``rows_by_group`` for thetas of like sizes."""

        def terms(y: Array, point_weights: Array) -> Array:
            between_draws = np.vecdot(
                self.model.self_embedding(y, point_weights, gradient=False)[..., 0], point_weights
            )
            cross = self.kernel.embedding(x, y, point_weights, gradient=False)[..., 0]
            return np.stack([np.broadcast_to(between_draws[:, None], cross.shape), cross])

        if not gradient:
            return terms(*self.model.points(thetas, thetas))[..., None]
        return self._differenced(list(map(terms, *self.model.around(thetas))))

    def _differenced(self, on_stencil: list[Array]) -> Array:
        """Return terms and their slopes along a new last axis. An invalid step has no slope."""
        terms = differences.with_slopes(np.array(on_stencil), self.model.steps)
        terms[1:] = np.nan_to_num(terms[1:])
        return np.moveaxis(terms, 0, -1)
