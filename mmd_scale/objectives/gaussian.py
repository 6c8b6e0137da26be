"""The closed form for normal components.

For the kernel exp(-s u^2), E k(x, Y) is det(I + 2sV)^(-1/2) exp(-s r'(I + 2sV)^(-1) r), where
r = mean - x. The term E k(Y, Y') follows with r a difference of means and V a sum of covariances.
The Laplace and Cauchy kernels are mixtures of such kernels over s.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.arrays import cuts
from mmd_scale.kernels import GAUSSIAN
from mmd_scale.kernels.kernel import pair_cost
from mmd_scale.kernels.smoothing import smoothed_gaussians
from mmd_scale.models.gaussian import GaussianModel
from mmd_scale.objectives.criterion import NO_THETA, Criterion, term_width, total_weight, weights_of
from mmd_scale.types import Array

#: A value and, if asked for, its gradients in the mean and in the variance.
Smoothed = list[Array]
# Full covariances take roughly this many times as long as round ones, which have a compiled loop.
_FULL_COVARIANCE_COST = 20


class GaussianCriterion(Criterion):
    """The terms of the loss for a mixture of ``k`` normal components.

    Their covariances are ``full`` matrices, or else round: a variance times the identity.
    ``rates`` and ``shares`` give the kernel as a mixture of Gaussian kernels.
    """

    model: GaussianModel

    def __init__(self, model: GaussianModel) -> None:
        self.model = model
        self.rates, self.shares = model.units.kernel.as_gaussians()
        one_group = model.take(0)
        values = one_group.space.decode(np.zeros((1, model.space.size)))
        weight, _, variance = one_group.components(values)
        self.k = weight.shape[1]
        self.full = variance.ndim > 2
        slowness = _FULL_COVARIANCE_COST if self.full else 1
        self.cost = self.k * len(self.rates) * pair_cost(model.d) * slowness

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        numbers_per_pair = (2 + self.model.d) ** (2 if self.full else 1)
        numbers_per_theta = self.k**2 * len(self.rates) * numbers_per_pair
        parts = [
            self._sums(thetas[cut], x, weights_of(weights, cut), gradient)
            for cut in cuts(len(thetas), numbers_per_theta)
        ]
        return np.concatenate(parts, axis=1)

    def _sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        values = self.model.space.decode(thetas)
        weight, mean, variance = self.model.components(values)
        flat = mean.reshape(-1, self.model.d), variance.reshape(-1, *variance.shape[2:])
        # Where each theta has its own weights, a component's owner is the index of its theta.
        owners = None if weights is None or weights.ndim == 1 else np.arange(weight.size) // self.k
        over_rows = self._full_sums if self.full else self._round_sums
        with_rows = [
            a.reshape(*weight.shape, *a.shape[1:])
            for a in over_rows(*flat, x, weights, owners, gradient)
        ]
        between_draws = self._between_draws(weight, mean, variance, gradient)
        terms = self._terms(thetas, values, weight, between_draws, with_rows)
        terms[0] *= total_weight(x, weights)
        return terms

    def rows(self, theta: Array, x: Array, gradient: bool) -> Array:
        values = self.model.space.decode(theta[None])
        weight, mean, variance = self.model.components(values)
        between_draws = self._between_draws(weight, mean, variance, gradient)
        numbers_per_row = self.k * (len(self.rates) + self.model.d ** (2 if self.full else 1))
        parts = []
        for cut in cuts(len(x), numbers_per_row):
            with_rows = self._expected_kernel(mean[0][:, None] - x[cut], variance[0], gradient)
            with_rows = [np.swapaxes(a, 0, 1) for a in with_rows]
            parts.append(self._terms(theta[None], values, weight, between_draws, with_rows))
        return np.concatenate(parts, axis=1)

    def against(self, thetas: Array, other: GaussianModel) -> Array:
        other_components = other.components(other.space.decode(NO_THETA))
        other_weight, other_mean, other_variance = (array[0] for array in other_components)
        weight, mean, variance = self.model.components(self.model.space.decode(thetas))
        gaps = (mean[:, :, None] - other_mean).reshape(-1, 1, self.model.d)
        summed = (variance[:, :, None] + other_variance).reshape(-1, *other_variance.shape[1:])
        (by_pair,) = self._expected_kernel(gaps, summed, gradient=False)
        pairs = by_pair.reshape(len(thetas), self.k, -1)
        return np.einsum("bij,bi,j->b", pairs, weight, other_weight)

    def _between_draws(
        self, weight: Array, mean: Array, variance: Array, gradient: bool
    ) -> Smoothed:
        """Return E k(Y, Y') for Y from each component and Y' from the whole mixture."""
        gaps = (mean[:, :, None] - mean[:, None]).reshape(-1, 1, self.model.d)
        summed = (variance[:, :, None] + variance[:, None]).reshape(-1, *variance.shape[2:])
        return [
            np.einsum("bij...,bj->bi...", a.reshape(-1, self.k, self.k, *a.shape[2:]), weight)
            for a in self._expected_kernel(gaps, summed, gradient)
        ]

    def _terms(
        self,
        thetas: Array,
        values: dict[str, Array],
        weight: Array,
        between_draws: Smoothed,
        with_rows: Smoothed,
    ) -> Array:
        """Return the two terms and any gradients in theta, from those of the components."""
        out = np.empty((2, len(with_rows[0]), term_width(thetas, gradient=len(between_draws) > 1)))
        # Both draws of the first term move with theta, which doubles its gradient.
        for term, (value, *slopes), factor in zip(
            out, (between_draws, with_rows), (2, 1), strict=True
        ):
            term[:, 0] = (weight * value).sum(axis=1)
            if slopes:
                scaled = [a * weight.reshape(weight.shape + (1,) * (a.ndim - 2)) for a in slopes]
                cotangents = self.model.cotangents(values, value, *scaled)
                term[:, 1:] = factor * self.model.space.pullback(thetas, cotangents)
        return out

    def _expected_kernel(self, gaps: Array, variance: Array, gradient: bool) -> Smoothed:
        """Return E k(x, Y) and any gradients, each with first axes of (components, n).

        The ``gaps`` are mean - x, and have the shape (components, n, d).
        """
        if self.full:
            return self._expected_kernel_full(gaps, variance, None, gradient)
        height, rate = self._smoothed_kernel(variance)
        squared_gaps = np.einsum("cnd,cnd->cn", gaps, gaps)
        k = height[:, None] * np.exp(-squared_gaps[..., None] * rate[:, None])
        if not gradient:
            return [k.sum(axis=-1)]
        # The sums over the kernel's Gaussians, weighted by their rates and by their squared rates.
        first, second = (np.einsum("cns,cs->cn", k, rate**power) for power in (1, 2))
        return [
            k.sum(axis=-1),
            -2 * first[..., None] * gaps,
            2 * second * squared_gaps - self.model.d * first,
        ]

    def _smoothed_kernel(self, variance: Array) -> tuple[Array, Array]:
        """Return the heights and rates of the kernel's Gaussians, smoothed by variance * I."""
        return smoothed_gaussians(self.model.units.kernel, variance, self.model.d)

    def _round_sums(
        self,
        mean: Array,
        variance: Array,
        x: Array,
        weights: Array | None,
        owners: Array | None,
        gradient: bool,
    ) -> Smoothed:
        """Return E k(x, Y) and any gradients, summed over the rows, for spherical components."""
        height, rate = self._smoothed_kernel(variance)
        count = len(self.rates)
        owners = None if owners is None else np.repeat(owners, count)
        queries = np.repeat(mean, count, axis=0)
        field = GAUSSIAN.field(
            queries, x, weights, rates=rate.ravel(), owners=owners, gradient=gradient
        )
        field = field.reshape(len(mean), count, -1) * height[..., None]
        # The last axis has the kernel sum, its derivative in the rate, and those in the mean.
        if not gradient:
            return [field[..., 0].sum(axis=1)]
        by_variance = -rate * (self.model.d * field[..., 0] + 2 * rate * field[..., 1])
        return [field[..., 0].sum(axis=1), field[..., 2:].sum(axis=1), by_variance.sum(axis=1)]

    def _full_sums(
        self,
        mean: Array,
        cov: Array,
        x: Array,
        weights: Array | None,
        owners: Array | None,
        gradient: bool,
    ) -> Smoothed:
        """Return E k(x, Y) and any gradients, summed over the rows, for full covariances."""
        weights = np.atleast_2d(np.ones(len(x)) if weights is None else weights)
        owners = np.zeros(len(mean), int) if owners is None else owners
        totals = [np.zeros(len(mean)), np.zeros(mean.shape), np.zeros(cov.shape)]
        # A tile leaves room for four components at once, each with about four copies of its rows.
        for tile in cuts(len(x), 16 * self.model.d):
            for cut in cuts(len(mean), 4 * x[tile].size):
                tile_weights = weights[owners[cut], tile]
                sums = self._expected_kernel_full(
                    mean[cut, None] - x[tile], cov[cut], tile_weights, gradient
                )
                for total, part in zip(totals, sums, strict=False):
                    total[cut] += part
        return totals if gradient else totals[:1]

    def _expected_kernel_full(
        self, gaps: Array, cov: Array, weights: Array | None, gradient: bool
    ) -> Smoothed:
        """Return E k(x, Y) and any gradients at each gap, for full covariances.

        It works in each covariance's eigenbasis. With ``weights``, it sums over the gaps.
        """
        spectrum, basis = np.linalg.eigh(cov)
        r = gaps @ basis
        widening = 1 + 2 * np.maximum(spectrum, 0)[..., None] * self.rates
        rate = self.rates / widening
        height = self.shares * np.exp(-0.5 * np.log(widening).sum(axis=1))
        k = height[:, None] * np.exp(-(r * r) @ rate)
        if weights is not None:
            k *= weights[..., None]
        value = k.sum(axis=-1)
        if not gradient:
            return [value if weights is None else value.sum(axis=1)]
        # The sums over the kernel's Gaussians, weighted by each axis's rate and by their products.
        first = k @ rate.mT
        by_mean = (-2 * first * r) @ basis.mT
        d = self.model.d
        second = k @ (rate[:, :, None] * rate[:, None]).reshape(len(r), d * d, -1).mT
        second = second.reshape(*r.shape, d)
        if weights is None:
            inner = 2 * second * r[..., None] * r[..., None, :] - first[..., None] * np.eye(d)
            return [value, by_mean, basis[:, None] @ inner @ basis.mT[:, None]]
        inner = 2 * np.einsum("cnij,cni,cnj->cij", second, r, r)
        inner -= first.sum(axis=1)[..., None] * np.eye(d)
        return [value.sum(axis=1), by_mean.sum(axis=1), basis @ inner @ basis.mT]
