"""Whether counts vary more than their family allows, where the kernel is on the response."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.data.rows import Block
from mmd_scale.diagnostics.adequacy import design_effect
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.models.base import LossModel
from mmd_scale.notes import Note, NotesByGroup, note
from mmd_scale.types import Array

_DRAWS = 8192  # from the fitted law, which give a mean square to about 1.5%
_OUTLYING = 6.0  # standard deviations, beyond which a count is an outlier and is left out
_CAPPED = 3.0  # standard deviations, at which a residual is capped so that a few cannot decide
_OVERDISPERSED = 1.2  # the least ratio of the rows' mean squared residual to the law's, for a note
_CLEAR = 4.5  # standard errors that this excess needs, which chance gives to under 1 fit in 100,000
_HINTED = 1.5  # standard errors, by which the counts' lower side must show an excess too
_ROOM = 2.0  # a variance of counts, under which the lower side has only one or two values


def notes(estimate: Estimate) -> NotesByGroup:
    """Yield a note where the counts' residuals are larger than those of counts from their law."""
    model = estimate.problem.loss_model
    sample = estimate.problem.sample
    theta = estimate.problem.contamination.without_share(estimate.theta)
    moments = model.count_moments(theta, sample)
    if moments is None:
        return
    law = None if model.slope_count else model.quadrature_points(theta, sample)
    if law is None:  # a regression on the response, whose groups of counts come one at a time
        many = np.resize(sample, (_DRAWS, sample.shape[2]))
        law = Block(model.simulated(theta[0], many, np.random.default_rng(0))[None])
    both = Block(sample), law
    effect = design_effect(estimate)
    observed, expected = (_Squares.of(model, theta, rows, lower_side=False) for rows in both)
    large = observed.mean > _OVERDISPERSED * expected.mean
    wider = large & (observed.excess_over(expected, effect) > _CLEAR)
    # Outliers lie over the counts. A larger spread shows under them too, if they have room there.
    observed, expected = (_Squares.of(model, theta, rows, lower_side=True) for rows in both)
    wider_below = observed.excess_over(expected, effect) > _HINTED
    _, standard_deviations = moments
    deviations = standard_deviations * model.units.bandwidth[..., :1]  # in counts
    no_room_below = np.median(deviations, axis=-1) ** 2 < _ROOM
    for k in np.flatnonzero(wider & (wider_below | no_room_below)).tolist():
        yield k, overdispersed(model.name)


class _Squares(NamedTuple):
    """The mean and the deviation of each group's capped squared residuals.

    ``weight`` is the total weight of the rows that they are over.
    """

    mean: Array
    deviation: Array
    weight: Array

    @classmethod
    def of(cls, model: LossModel, theta: Array, rows: Block, lower_side: bool) -> _Squares:
        """Return those of some rows. The ``lower_side`` ends one deviation over the means."""
        moments = model.count_moments(theta, rows.x)
        assert moments
        means, deviations = moments
        # One count squared is added to the variance, so that a rare event is not far out.
        variances = deviations**2 + model.units.bandwidth[..., :1] ** -2.0
        residuals = (rows.x[..., 0] - means) / np.sqrt(variances)
        weights = rows.weights * (np.abs(residuals) < _OUTLYING)
        if lower_side:
            weights = weights * (residuals < 1)
        capped = np.fmin(residuals**2, _CAPPED**2)
        weight = weights.sum(axis=1)
        mean, mean_square = (np.vecdot(weights, capped**k) / weight for k in (1, 2))
        return cls(mean, np.sqrt(np.abs(mean_square - mean**2)), weight)

    def excess_over(self, expected: _Squares, effect: float) -> Array:
        """Return by how many standard errors the mean passes the ``expected`` one.

        ``effect`` is the design effect, which multiplies the variance of the rows' mean.
        """
        error = expected.deviation * np.sqrt(effect / self.weight + 1 / _DRAWS)
        return (self.mean - expected.mean) / error


def overdispersed(family: str) -> Note:
    """Return the note on counts that vary too much, with the family that allows for that."""
    wider = "betabinom" if family in ("binom", "bernoulli") else "nbinom"
    advice = "a family with a longer tail" if family in ("nbinom", "betabinom") else wider
    return note("overdispersed", model=family, advice=advice)
