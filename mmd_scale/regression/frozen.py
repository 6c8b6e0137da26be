"""The loss of a regression on normal scores, with its metric frozen at the estimate.

The estimating equations are the gradient of no loss. So each row gets a quadratic loss whose
gradient is the row's influence. Reweighting the rows then moves the minimum as it would move the
fixed point, to first order, and the sandwich is that of the equations.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.arrays import cuts, times_vector
from mmd_scale.data.rows import Block
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.objectives.criterion import Criterion
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.types import Array


class FrozenCriterion(Criterion):
    """The frozen loss, whose first term is 1 and whose second is a row's closeness."""

    model: ScoresRegression
    cost = 300.0  # nanoseconds for a row

    def __init__(self, model: ScoresRegression) -> None:
        self.model = model

    def _at_the_estimate(self, x: Array) -> Array:
        """Return each row's second term and its gradient, of shape (groups, rows, 1 + p)."""
        model = self.model
        fixed_point = self.model.fixed_point
        assert fixed_point is not None
        block = Block(x if model.stacked else x.reshape(x.shape[-2:]))
        equations = Equations(model, block).at(fixed_point.theta)
        terms = equations.terms(equations.compared(fixed_point.theta), model.fitted_rung)
        contributions = equations.left_out_contributions(
            terms, fixed_point.information * model.units.n
        )
        influence = fixed_point.influence
        matrices = np.hstack([influence[:, -1:], fixed_point.information @ influence[:, :-1] / 2])
        return equations.by_row(contributions, matrices)

    def _quadratic_at(self, totals: Array, weight: Array | float, thetas: Array) -> Array:
        """Return both terms and their gradients at some thetas, as (2, ..., 1 + p).

        ``totals`` holds the second term and its gradient at the estimate, for rows of a total
        ``weight``.
        """
        fixed_point = self.model.fixed_point
        assert fixed_point is not None
        gap = thetas - fixed_point.theta
        half_slope = times_vector(fixed_point.information, gap) / 2
        if totals.ndim > 2:
            gap, half_slope = gap[:, None], half_slope[:, None]
        shape = np.broadcast_shapes(totals.shape[:-1], gap.shape[:-1])
        terms = np.zeros((2, *shape, totals.shape[-1]))
        terms[0, ..., 0] = weight
        terms[1, ..., 0] = (
            totals[..., 0]
            + np.vecdot(totals[..., 1:], gap)
            - weight * np.vecdot(gap, half_slope) / 2
        )
        terms[1, ..., 1:] = totals[..., 1:] - np.expand_dims(weight, -1) * half_slope
        return terms

    def rows_by_group(self, thetas: Array, x: Array, gradient: bool) -> Array:
        terms = self._quadratic_at(self._at_the_estimate(x), 1.0, thetas)
        return terms if gradient else terms[..., :1]

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        weights = np.ones(x.shape[-2]) if weights is None else weights
        totals = np.zeros((len(thetas), 1 + thetas.shape[1]))
        # Beside its gradient, a row takes some eight numbers in temporary arrays.
        for cut in cuts(x.shape[-2], thetas.shape[1] + 8):
            totals += (weights[..., None, cut] @ self._at_the_estimate(x[..., cut, :]))[:, 0]
        terms = self._quadratic_at(totals, weights.sum(axis=-1), thetas)
        return terms if gradient else terms[..., :1]


criterion_for.register(ScoresRegression, FrozenCriterion)
