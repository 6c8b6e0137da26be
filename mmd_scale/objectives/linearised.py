"""The loss of a black box, whose mean features are taken as linear in theta."""

from __future__ import annotations

import numpy as np

from mmd_scale.models.black_box import BlackBox
from mmd_scale.objectives.criterion import Criterion, term_width, total_weight
from mmd_scale.types import Array


class LinearisedCriterion(Criterion):
    """The terms of the loss as inner products of the rows' features and the linearised law's."""

    model: BlackBox
    cost = 100.0  # about a nanosecond for each of up to 100 landmarks

    def __init__(self, model: BlackBox) -> None:
        self.model, self.plane, self.landmarks = model, model.plane, model.landmarks

    def _law_terms(self, thetas: Array, gradient: bool) -> tuple[Array, Array]:
        """Return the term A, (batch, 1 + p), and the mean features, (batch, 1 + p, feature).

        The second axis holds the value and then, if asked for, the gradient.
        """
        plane = self.plane
        width = term_width(thetas, gradient)
        means = plane.mean + thetas @ plane.slopes.T
        # Simulation noise in the slopes inflates the means' squared length, so it is subtracted.
        noise = thetas @ plane.excess
        a = np.vecdot(means, means) - np.vecdot(noise, thetas)
        slopes = np.broadcast_to(plane.slopes.T, (len(thetas), *plane.slopes.T.shape))
        features = np.concatenate([means[:, None], slopes[:, : width - 1]], axis=1)
        return np.column_stack([a, 2 * (means @ plane.slopes - noise)])[:, :width], features

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        a, features = self._law_terms(thetas, gradient)
        row_features = self.landmarks.total(x, weights)
        return np.stack(
            [a * total_weight(x, weights), np.vecdot(features, row_features[..., None, :])]
        )

    def rows(self, theta: Array, x: Array, gradient: bool) -> Array:
        a, features = self._law_terms(theta[None], gradient)
        g = self.landmarks.of(x) @ features[0].T
        return np.stack([np.broadcast_to(a, g.shape), g])

    def model_score_covariances(
        self, theta: Array, mass: float, kept: float
    ) -> tuple[Array, Array] | None:
        if not self.model.dependent:
            return None
        plane = self.plane
        _, features = self._law_terms(theta[None], gradient=True)
        mean, *slopes = features[0]
        to_scores = 2 * np.vstack([mass * np.array(slopes), -mean])
        # A far row's features are 0, so replacing rows at random adds this to their covariance.
        from_outliers = kept * (1 - kept) * plane.moments
        dependent_covariance = self.model.length * np.atleast_2d(np.cov(plane.calls.T))
        independent_covariance = plane.moments - np.outer(plane.mean, plane.mean)
        dependent, independent = (
            to_scores @ (kept**2 * covariance + from_outliers) @ to_scores.T
            for covariance in (dependent_covariance, independent_covariance)
        )
        return dependent, independent
