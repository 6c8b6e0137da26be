"""The loss for quadrature nodes on a line, of which those in the far tails are blurred."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from mmd_scale import differences
from mmd_scale.arrays import times_vector
from mmd_scale.models.quadrature import QuantileModel
from mmd_scale.objectives.points import PointCriterion
from mmd_scale.types import Array

# The step, in a node's widths, of the central differences that the Gram matrix is made from.
_NUDGE = 1e-3


class Bumps(NamedTuple):
    """The nodes' kernels, each height * k(rate (x - centre)^2), and which thetas are invalid.

    The first three arrays have the shape (thetas, 1 + p, nodes): values, and then any derivatives
    in theta. ``invalid`` is a mask of the thetas.
    """

    centres: Array
    rates: Array
    heights: Array
    invalid: Array

    def total(self, field: Array) -> Array:
        """Return the height-weighted sum of a ``field`` at the centres, (thetas, 1 + p).

        The field's last axis holds its value and then any derivatives in the rate and the centre.
        """
        total = times_vector(self.heights, field[..., 0])
        if field.shape[2] > 1:
            by_rate, by_centre = (self.heights[:, 0] * field[..., k] for k in (1, 2))
            total[:, 1:] += times_vector(self.rates[:, 1:], by_rate)
            total[:, 1:] += times_vector(self.centres[:, 1:], by_centre)
        return total


class BlurredCriterion(PointCriterion):
    """A node of width w meets a row, or another node, by k(distance / w) / w.

    It is for smooth kernels. Under one with a cusp, no node is blurred.
    """

    model: QuantileModel

    def _bumps(self, thetas: Array, gradient: bool) -> Bumps:
        """Return the nodes' kernels at each theta, with derivatives in theta if asked for."""
        if gradient:
            nodes = self.model.around(thetas)[0][..., 0]
        else:
            nodes = self.model.points(thetas, thetas)[0][None, ..., 0]
        invalid = np.isnan(nodes.sum(axis=2))
        if invalid.any():  # an invalid step stays put
            nodes = np.where(invalid[..., None], np.nan_to_num(nodes[0]), nodes)
        if gradient:
            nodes = differences.with_slopes(nodes, self.model.steps)
        centres = nodes.swapaxes(0, 1)
        narrowing = self.model.narrowing(centres)
        # A rate is the narrowing's square, whose derivatives are twice the product of the two.
        rates = narrowing * (2 * narrowing[:, :1])
        rates[:, 0] /= 2
        heights = narrowing * self.model.rule.weights[..., None, :]
        return Bumps(centres, rates, heights, invalid[0])

    def _sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        bumps = self._bumps(thetas, gradient)
        y, rates = bumps.centres[:, 0], bumps.rates[:, 0]
        if x.ndim == 3:
            field = self.kernel.field(y[..., None], x, weights, rates=rates, gradient=gradient)
        else:
            by_theta = weights is not None and weights.ndim > 1
            owners = np.arange(y.size) // y.shape[1] if by_theta else None
            options: Any = {"rates": rates.ravel(), "owners": owners, "gradient": gradient}
            field = self.kernel.field(y.reshape(-1, 1), x, weights, **options).reshape(*y.shape, -1)
        terms = np.stack([self._between_draws(bumps), bumps.total(field)])
        terms[:, bumps.invalid] = np.nan
        return terms

    def _between_draws(self, bumps: Bumps) -> Array:
        """Return E k(Y, Y') and any derivatives, for which the nodes move as sources too."""
        y, rates, gradient = bumps.centres[:, 0], bumps.rates[:, 0], bumps.centres.shape[1] > 1
        node_weights = self.model.rule.weights
        field = self.kernel.field(
            y[..., None], y[..., None], node_weights, rates=rates, gradient=gradient
        )
        total = bumps.total(field)
        if gradient:
            pulls = field[..., 2]  # by symmetry, unless some node is blurred
            has_blur = (rates != 1).any(axis=1)
            if has_blur.any():
                # The bumps with one derivative, for a shift of all their centres by -1.
                shifted = np.zeros((3, has_blur.sum(), 2, y.shape[1]))
                shifted[:, :, 0], shifted[0, :, 1] = [each[has_blur, 0] for each in bumps[:3]], -1.0
                pulls[has_blur] = self._at(y[has_blur], *shifted)[:, 1]
            total[:, 1:] += times_vector(bumps.centres[:, 1:], node_weights * pulls)
        return total

    def _at(self, x: Array, centres: Array, rates: Array, heights: Array) -> Array:
        """Return the bumps' sum and any derivatives at each theta's x, (thetas, 1 + p, points)."""
        from mmd_scale.kernels.bump_loops import bump_sums

        gaussians = zip(*self.kernel.as_gaussians(), strict=True)
        by_gaussian = (
            bump_sums(x, centres, rate * rates, share * heights) for rate, share in gaussians
        )
        return functools.reduce(np.add, by_gaussian)

    def _gram(self, thetas: Array) -> Array | None:
        bumps = self._bumps(thetas, gradient=True)
        node_weights = self.model.rule.weights[..., None, :]
        y = bumps.centres[:, 0]
        nudges = _NUDGE * bumps.rates[:, 0] ** -0.5
        up, down = np.split(self._at(np.hstack([y + nudges, y - nudges]), *bumps[:3]), 2, axis=2)
        slopes = (up - down) / (2 * nudges[:, None])
        with_embedding = ((up + down) * node_weights).sum(axis=2, keepdims=True) / 2
        products = np.dstack([with_embedding, slopes @ (node_weights * bumps.centres[:, 1:]).mT])
        return (products + products.mT) / 2

    def _rows(self, thetas: Array, x: Array, gradient: bool) -> Array:
        bumps = self._bumps(thetas, gradient)
        both = np.broadcast_arrays(
            self._between_draws(bumps)[..., None], self._at(x[..., 0], *bumps[:3])
        )
        terms = np.stack(both).mT
        terms[:, bumps.invalid] = np.nan
        return terms
