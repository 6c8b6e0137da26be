"""The MMD between a model and P0, the law of a sweep's rows with their outliers."""

from __future__ import annotations

import numpy as np

from mmd_scale.data.rows import Cleaner
from mmd_scale.families.links import LARGEST_EXPONENT
from mmd_scale.models.base import Law
from mmd_scale.models.parameters import Values
from mmd_scale.models.units import Standardization
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.objectives.criterion import NO_THETA
from mmd_scale.sweeps.population import Population
from mmd_scale.types import Array


class DistanceFromP0:
    """The MMD from P0, under one cell's kernel.

    P0 is the true law with the weight ``truth_share``, plus the points ``x`` with ``weights``.
    The points are in standard units, and stand for the outliers and for any file's rows.
    ``squared_norm`` is the kernel's mean between two draws of P0.
    """

    def __init__(self, population: Population, epsilon: float, units: Standardization) -> None:
        self.truth = population.truth.bound(units).tuned(NO_THETA, 0)
        points_and_shares = [(population.outlier_points, epsilon)]
        self.truth_share = 1 - epsilon
        if population.file_points is not None:  # the clean rows are then points too
            points_and_shares.append((population.file_points, 1 - epsilon))
            self.truth_share = 0.0
        cleaner = Cleaner(centre=units.centre, scale=units.bandwidth)
        self.x = cleaner.standardise(np.concatenate([x for x, _ in points_and_shares]))
        self.weights = np.concatenate(
            [np.full(len(x), share / len(x)) for x, share in points_and_shares]
        )
        _, with_points, with_truth = self._products(self.truth, NO_THETA)
        self.squared_norm = float(
            self.weights @ units.kernel.field(self.x, self.x, self.weights)[:, 0]
        )
        self.squared_norm += self.truth_share * float(2 * with_points[0] + with_truth[0])

    def _products(self, model: Law, thetas: Array) -> tuple[Array, Array, Array]:
        """Return the kernel's inner products of P_theta with three measures, for each theta.

        They are P_theta itself, P0's weighted points, and P0's share of the true law.
        """
        criterion = criterion_for(model)
        # Of the loss's two terms, the first does not depend on the rows, so any one row gives it.
        between_draws = criterion.sums(thetas, self.x[:1], None, gradient=False)[0, :, 0]
        with_points = criterion.sums(thetas, self.x, self.weights, gradient=False)[1, :, 0]
        return between_draws, with_points, self.truth_share * criterion.against(thetas, self.truth)

    def of_truth(self) -> float:
        """Return the true model's MMD from P0."""
        return float(self._distances(self.truth, NO_THETA)[0])

    def of_values(self, model: Law, values: Values) -> Array:
        """Return the MMD from P0 of a batch of values in the user's units.

        If any of them is invalid, the result is a single NaN.
        """
        with np.errstate(all="ignore"):
            try:
                thetas = model.space.from_user(values)
            except np.linalg.LinAlgError:  # a singular covariance
                return np.full(1, np.nan)
            if np.isnan(thetas).any():
                return np.full(1, np.nan)
            # A value on its bound, such as a scale of 0, has an infinite theta.
            thetas = np.nan_to_num(thetas, posinf=LARGEST_EXPONENT, neginf=-LARGEST_EXPONENT)
            return self._distances(model.tuned(thetas[:2], 0), thetas)

    def _distances(self, model: Law, thetas: Array) -> Array:
        between_draws, with_points, with_truth = self._products(model, thetas)
        return np.sqrt(
            np.maximum(between_draws - 2 * (with_points + with_truth) + self.squared_norm, 0)
        )
