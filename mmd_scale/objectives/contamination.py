"""The mass w of the fitted law: 1, or one more parameter that leaves room for outliers.

A criterion gives the terms A = E k(Y, Y') and B = E k(x, Y), for draws Y of the law and rows x.
These classes make them a loss, and they alone know where theta keeps the contamination, 1 - w.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mmd_scale.arrays import TINY
from mmd_scale.models.parameters import Parameter, Space
from mmd_scale.types import Array

CONTAMINATION = "contamination"  # the name of the parameter 1 - w
_LEAST_MASS = 0.05  # of a start, which at w = 0 would have no gradient
# A share of outliers is clearly above 0 from this over sqrt(rows). Under a normal law its standard
# error is 0.25 / sqrt(rows), so that is 1.6 standard errors: a one-sided test at about 5%.
_CLEAR_SHARE = 0.4


@dataclass(frozen=True)
class Uncontaminated:
    """The loss L = A - 2B of a law that is to explain every row."""

    #: Whether theta holds the contamination, and whether it is one of the reported parameters.
    estimated = reported = False

    def reported_space(self, model: Space) -> Space:
        """Return the parameters that results show, which come first in theta."""
        return self.space(model) if self.reported else model

    def space(self, model: Space, least: float = 0.0) -> Space:
        """Return the model's parameters and any contamination, uniform from ``least`` to 1."""
        return model

    def without_share(self, thetas: Array) -> Array:
        """Return the model's part of thetas."""
        return thetas

    def joined(self, model_thetas: Array, shares: Array) -> Array:
        """Return thetas, from the model's part and the contamination."""
        return model_thetas

    def share(self, thetas: Array) -> Array:
        """Return the contamination of each theta."""
        return np.zeros(thetas.shape[:-1])

    def best_share(self, a: Array, b: Array) -> Array:
        """Return the contamination, from 0 to 0.95, with the least loss at the terms A and B."""
        return np.zeros(a.shape)

    def clipped(self, thetas: Array) -> Array:
        """Return thetas with the contamination within its bounds."""
        return self.joined(self.without_share(thetas), np.clip(self.share(thetas), 0, 1))

    def coordinate(self, size: int) -> Array:
        """Return a mask of the coordinate of theta that is the contamination."""
        return (np.arange(size) == size - 1) & self.estimated

    def loss(self, thetas: Array, terms: Array) -> Array:
        """Return the losses, and then any gradients, along the last axis.

        An estimated contamination's slope comes last, even if the ``terms`` have no gradients.
        """
        return terms[0] - 2 * terms[1]

    def hessian(self, theta: Array, terms: Array, model_hessian: Array) -> Array:
        """Return the Hessian in all of theta, from that in the model's own parameters."""
        return model_hessian

    def metric(self, thetas: Array, gram: Array) -> Array:
        """Return what the Hessian would be if the rows came from each theta.

        ``gram`` is the result of ``Criterion.gram`` at the model's part of the thetas.
        """
        return 2 * gram[:, 1:, 1:]


class Contaminated(Uncontaminated):
    """L = w^2 A - 2wB. The loss itself lets w pass 1, so that it is smooth at that bound."""

    estimated = reported = True

    def space(self, model: Space, least: float = 0.0) -> Space:
        share = Parameter(CONTAMINATION, uniform_on=(least, 1.0))
        return Space([*model.parameters, share], model.fixed)

    def without_share(self, thetas: Array) -> Array:
        return thetas[..., :-1]

    def joined(self, model_thetas: Array, shares: Array) -> Array:
        return np.concatenate([model_thetas, np.asarray(shares)[..., None]], axis=-1)

    def share(self, thetas: Array) -> Array:
        return thetas[..., -1]

    def best_share(self, a: Array, b: Array) -> Array:
        return 1 - np.clip(b / np.maximum(a, TINY), _LEAST_MASS, 1.0)

    def loss(self, thetas: Array, terms: Array) -> Array:
        a, b = terms
        w = 1 - thetas[..., -1:]
        by_contamination = 2 * (b[..., :1] - w * a[..., :1])
        return np.concatenate([w * w * a - 2 * w * b, by_contamination], axis=-1)

    def hessian(self, theta: Array, terms: Array, model_hessian: Array) -> Array:
        a, b = terms
        w = 1 - theta[..., -1:]
        mixed = 2 * (b[..., None, 1:] - w[..., None] * a[..., None, 1:])
        return np.block([[model_hessian, mixed.mT], [mixed, 2 * a[..., None, :1]]])

    def metric(self, thetas: Array, gram: Array) -> Array:
        # The Gram matrix has the law's embedding first and then its slopes. The embedding is moved
        # last, since minus it is the slope in the contamination. The other slopes are scaled by w.
        factors = np.where(self.coordinate(thetas.shape[1]), -1.0, 1 - thetas[:, -1:])
        return 2 * np.roll(gram, -1, axis=(1, 2)) * factors[:, None] * factors[:, :, None]


class AllowedFor(Contaminated):
    """The default of a law: far outliers are allowed for, and their share is no parameter."""

    reported = False


def least_clear_share(rows: float) -> float:
    """Return the least share of outliers that a number of ``rows`` can tell from none."""
    return _CLEAR_SHARE / rows**0.5


def contamination(asked: bool | None, by_default: bool = False) -> Uncontaminated:
    """Return the form of the loss that the setting ``estimate_contamination`` asks for.

    If it is None and ``by_default`` holds, the share of outliers is estimated but not reported.
    """
    if asked is None and by_default:
        return AllowedFor()
    return Contaminated() if asked else Uncontaminated()
