"""One normal law with a full covariance under the Gaussian kernel, through one inverse.

The terms a and g are those of ``criterion.py``. With V the covariance, M = I + 2V and r = x - mean,
log g = -log det(M) / 2 - r' M^-1 r. Its Hessian, summed over rows with weights g, depends on them
only through their first two moments. The height of g is its value at the mean.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.arrays import TINY, cuts
from mmd_scale.data.rows import Block
from mmd_scale.kernels.smoothing import LARGEST_EXPONENT, LARGEST_GAP
from mmd_scale.models.gaussian import MultivariateNormal
from mmd_scale.models.mahalanobis import Mahalanobis
from mmd_scale.objectives.criterion import Moments, term_width, total_weight, weights_of
from mmd_scale.objectives.gaussian import GaussianCriterion
from mmd_scale.types import Array

_TILE = 2**12  # rows handled at once, which bounds the temporary arrays
_PLATEAU = 1e12  # a variance so large that both terms are as good as 0


class FullCovarianceCriterion(GaussianCriterion):
    """The terms of the loss and their derivatives in closed form, for a multivariate normal."""

    model: MultivariateNormal
    closed = True

    def __init__(self, model: MultivariateNormal) -> None:
        super().__init__(model)
        self.cost = 10.0 + model.d + model.d**2 / 16  # a row's exp, its gap, and a matrix product

    def _mean_and_covariance(self, theta: Array) -> tuple[Array, Array]:
        values = self.model.space.decode(theta[None])
        return values["mean"][0], values["cov"][0]

    def _height_and_inverse(self, cov: Array, times: float) -> tuple[float, Array]:
        """Return det(I + times V)^(-1/2), and that matrix's inverse."""
        widened = np.eye(self.model.d) + times * cov
        return np.exp(-np.linalg.slogdet(widened).logabsdet / 2), np.linalg.inv(widened)

    def _embedding(self, cov: Array) -> tuple[float, Array]:
        """Return the height of g, and the inverse of M."""
        return self._height_and_inverse(cov, 2)

    def _pull_back(self, theta: Array, by_mean: Array, by_cov: Array) -> Array:
        """Return gradients in the mean and the covariance as gradients in theta."""
        return self.model.space.pullback(theta[None], {"mean": by_mean, "cov": by_cov})

    def _a_with_gradient(self, theta: Array, cov: Array) -> Array:
        """Return a = E k(Y, Y') and its gradient in theta, of shape (1 + p,)."""
        a, inverse = self._height_and_inverse(cov, 4)
        return a * np.r_[1, self._pull_back(theta, np.zeros((1, len(cov))), -2 * inverse[None])[0]]

    def _embed_rows(
        self, mean: Array, height: float, inverse: Array, x: Array
    ) -> tuple[Array, Array]:
        """Return g and u = M^-1 r for each row."""
        r = np.clip(x - mean, -LARGEST_GAP, LARGEST_GAP)
        u = r @ inverse
        return height * np.exp(-np.minimum(np.vecdot(r, u), LARGEST_EXPONENT)), u

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        out = np.zeros((2, len(thetas), term_width(thetas, gradient)))
        for k, theta in enumerate(thetas):
            mean, cov = self._mean_and_covariance(theta)
            if not np.abs(cov).max() < _PLATEAU:
                continue
            height, inverse = self._embedding(cov)
            row_weights = np.ones(len(x)) if weights is None else weights_of(weights, k)
            assert row_weights is not None
            sum_g, sum_u, sum_uu = 0.0, np.zeros(len(mean)), np.zeros(cov.shape)
            for i in range(0, len(x), _TILE):
                g, u = self._embed_rows(mean, height, inverse, x[i : i + _TILE])
                g = g * row_weights[i : i + _TILE]
                sum_g += g.sum()
                if gradient:
                    sum_u, sum_uu = sum_u + g @ u, sum_uu + (u.T * g) @ u
            if gradient:
                a: Array | float = self._a_with_gradient(theta, cov)
            else:
                a, _ = self._height_and_inverse(cov, 4)
            out[0, k], out[1, k, 0] = row_weights.sum() * a, sum_g
            if gradient:
                out[1, k, 1:] = self._pull_back(
                    theta, 2 * sum_u[None], (2 * sum_uu - sum_g * inverse)[None]
                )
        return out

    def _log_slopes(self, theta: Array, inverse: Array, u: Array) -> Array:
        """Return the gradient of log g in theta for each row, of shape (rows, p)."""
        by_parameter = []
        for p, cut in self.model.space.free:
            if p.name == "mean":
                by_parameter.append(p.pullback(theta[None, cut], 2 * u))
            else:
                shared = p.pullback(theta[None, cut], inverse[None])
                by_parameter.append(2 * p.pulled_squares(theta[cut], u) - shared)  # type: ignore[attr-defined]
        return np.hstack(by_parameter)

    def rows(self, theta: Array, x: Array, gradient: bool) -> Array:
        mean, cov = self._mean_and_covariance(theta)
        height, inverse = self._embedding(cov)
        g, u = self._embed_rows(mean, height, inverse, x)
        out = np.empty((2, len(x), term_width(theta, gradient)))
        out[0], out[1, :, 0] = self._a_with_gradient(theta, cov)[: out.shape[2]], g
        if gradient:
            out[1, :, 1:] = g[:, None] * self._log_slopes(theta, inverse, u)
        return out

    def moments(self, theta: Array, block: Block, mass: float) -> Moments:
        mean, cov = self._mean_and_covariance(theta)
        size = len(theta)
        height, inverse = self._embedding(cov)
        a = self._a_with_gradient(theta, cov)
        # With s = (1, the gradient of log g): the weighted sums of g s, of g ss' without the
        # first row and column, and of g^2 ss'.
        cross = np.zeros(1 + size)
        outer = np.zeros((size, size))
        squares = np.zeros((1 + size,) * 2)
        sum_u, sum_uu = np.zeros(len(mean)), np.zeros(cov.shape)
        weight_sum = block.weights.sum()
        for tile in map(block.cut, cuts(len(block.x), size / 2)):
            g, u = self._embed_rows(mean, height, inverse, tile.x)
            slopes = np.c_[np.ones(len(g)), self._log_slopes(theta, inverse, u)]
            weighted_g = tile.weights * g
            cross = cross + weighted_g @ slopes
            sum_u = sum_u + weighted_g @ u
            sum_uu = sum_uu + (u.T * weighted_g) @ u
            outer += _gram(slopes[:, 1:], weighted_g)
            squares += _gram(slopes, weighted_g * g)
        products = _score_products(a, cross, squares, weight_sum, mass)
        hessian_g = outer + self._log_hessian(theta, inverse, 2, cross[0], sum_u, sum_uu)
        hessian_a = np.outer(a[1:], a[1:]) / a[0]
        _, inverse_of_a = self._height_and_inverse(cov, 4)
        hessian_a += self._log_hessian(theta, inverse_of_a, 4, a[0], None, 0 * sum_uu)
        hessian = self._weight_of_a(mass, weight_sum, cross[0]) * hessian_a - 2 * mass * hessian_g
        return Moments(np.array([weight_sum * a, cross]), products, hessian)

    def _weight_of_a(self, mass: float, weight: float, closeness: float) -> float:
        """Return what multiplies the Hessian of a, from the sums of the weights and of g.

        ``weight`` is the sum of the rows' weights, and ``closeness`` their weighted sum of g.
        """
        return mass**2 * weight

    def _log_hessian(
        self,
        theta: Array,
        inverse: Array,
        t: float,
        total: float,
        first: Array | None,
        second: Array,
    ) -> Array:
        """Return the Hessian of a weighted sum of -log det(I + tV) / 2 - r'(I + tV)^-1 r.

        ``inverse`` is that of I + tV, and u is it times r. ``total`` is the sum of the weights, and
        ``first`` and ``second`` are the weighted sums of u and uu'. If ``first`` is None, r is 0.
        """
        space, d = self.model.space, self.model.d
        by_mean = np.zeros((len(theta), d))
        left, right = np.zeros((2, len(theta), d))
        hessian = np.zeros((len(theta),) * 2)
        for p, cut in space.free:
            if p.name == "mean":
                by_mean[cut] = np.diag(p.slope(theta[None, cut])[0])
            else:  # a step in a coordinate changes V by left right' + right left'
                slope = t * (second - total * inverse / 2)
                left[cut], right[cut], hessian[cut, cut] = p.steps(theta[cut], slope)  # type: ignore[attr-defined]

        def traces(one: Array, other: Array) -> Array:
            """Return tr(one dV_i other dV_j) for the changes of V in each two coordinates."""
            ll, lr, rr = left @ one @ left.T, left @ one @ right.T, right @ one @ right.T
            mixed = lr * (right @ other @ left.T)
            return ll * (right @ other @ right.T) + rr * (left @ other @ left.T) + mixed + mixed.T

        hessian += t * t * traces(inverse, total * inverse / 2 - 2 * second)
        if first is not None:
            moved = left * (right @ first)[:, None] + right * (left @ first)[:, None]
            mixed = -2 * t * by_mean @ inverse @ moved.T
            hessian += mixed + mixed.T - 2 * total * by_mean @ inverse @ by_mean.T
        return hessian


class MahalanobisCriterion(FullCovarianceCriterion):
    """A multivariate normal's terms in a frozen metric, with its embedding scaled to length 1.

    The embedding is the function g, and its squared length is the term a, which is then always 1.
    The loss has the same minimum as if the contamination were estimated. So distant rows do not
    widen the law, whether or not it is.
    """

    model: Mahalanobis

    def _height_and_inverse(self, cov: Array, times: float) -> tuple[float, Array]:
        metric = self.model.matrix
        widened = metric + times * cov
        log_ratio = np.linalg.slogdet(metric).logabsdet - np.linalg.slogdet(widened).logabsdet
        return np.exp(log_ratio / 2), np.linalg.inv(widened)

    def _embedding(self, cov: Array) -> tuple[float, Array]:
        """Return the height of g, and the inverse of M.

        The height is such that the mean of g is 1 for rows from the frozen law.
        """
        height, inverse = self._height_and_inverse(cov, 2)
        current, frozen = (self._height_and_inverse(each, 4)[0] for each in (cov, self.model.shape))
        return height / max(np.sqrt(current * frozen), TINY), inverse

    def _a_with_gradient(self, theta: Array, cov: Array) -> Array:
        return np.r_[1, np.zeros(len(theta))]

    def _log_length_gradient(self, theta: Array) -> Array:
        """Return the gradient of the logarithm of the embedding's length."""
        cov = self._mean_and_covariance(theta)[1]
        inverse = self._height_and_inverse(cov, 4)[1]
        return self._pull_back(theta, np.zeros((1, len(cov))), -inverse[None])[0]

    def _log_slopes(self, theta: Array, inverse: Array, u: Array) -> Array:
        return super()._log_slopes(theta, inverse, u) - self._log_length_gradient(theta)

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        out = super().sums(thetas, x, weights, gradient)
        out[0, :, :1] = total_weight(x, weights)
        if gradient:
            for k in np.flatnonzero(out[1, :, 0]):
                out[1, k, 1:] -= out[1, k, 0] * self._log_length_gradient(thetas[k])
        return out

    def _weight_of_a(self, mass: float, weight: float, closeness: float) -> float:
        return mass * closeness


def _score_products(a: Array, cross: Array, squares: Array, weight: float, mass: float) -> Array:
    """Return the weighted sum of the scores' outer products, with the contamination's last.

    A score is a part from ``a`` that all rows share, plus g times a slope.
    """
    size = len(a) - 1
    order = np.r_[1 : 1 + size, 0]
    factors = np.r_[np.full(size, -2 * mass), 2]
    shared = np.r_[mass**2 * a[1:], -2 * mass * a[0]]
    varying = cross[order] * factors
    products = squares[np.ix_(order, order)] * np.outer(factors, factors)
    products += (
        weight * np.outer(shared, shared) + np.outer(shared, varying) + np.outer(varying, shared)
    )
    return products


def _gram(x: Array, weights: Array) -> Array:
    """Return x' diag(weights) x."""
    if (weights < 0).any():  # as a summary's may be
        return (x.T * weights) @ x
    scaled = x * np.sqrt(weights)[:, None]
    return scaled.T @ scaled  # half the work of a general product
