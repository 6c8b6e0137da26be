"""Whether rows have no noise: most lie exactly on a fit, and the others are clear outliers.

Every array has a first axis of groups. ``residuals`` are 0 where they are within the
``rounding_error``. A ``heap`` marks the rows that share the commonest response.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.arrays import median, pick
from mmd_scale.regression.starts import median_nonzero_size
from mmd_scale.regression.ties import usual_step
from mmd_scale.types import Array

# A residual counts as 0 up to the sum of two rounding errors. That of solving for the fit is this
# share of the responses' median distance from their centre,
_ROUNDING_OF_SPREAD = 1e-9
# and that of storing the responses is this share of their median size: two machine epsilons.
_ROUNDING_OF_SIZE = 4e-16
# Rows one step from an exact fit may be only rounded. A share s of the rows are outliers if all are
# further by s times this many steps. It was chosen with the benchmark ``wrong_covariates``.
_STEPS_FOR_A_SHARE = 12
# Where this share of the responses are one number, the rest are outliers if they are this many
# times its size away. Both are judgements, which leave the rare answers on a rating scale alone.
_NEARLY_ALL, _TIMES_A_CONSTANT = 0.9, 10


def rounding_error(responses: Array, centre: Array | None = None) -> Array:
    """Return each group's largest residual that is only an error of floating-point arithmetic.

    The responses' ``centre`` is their median by default.
    """
    if centre is None:
        centre = median(responses, keepdims=True)
    spread = median_nonzero_size(responses - centre)
    return _ROUNDING_OF_SPREAD * spread + _ROUNDING_OF_SIZE * median(np.abs(responses), axis=-1)


def is_exact(residuals: Array, responses: Array, heap: Array, coefficient_count: int) -> Array:
    """Return for each group whether most rows lie on the fit, and all the others well off it.

    Neither the heap counts, nor one row for each coefficient, since a fit can always pass through
    those. For that reason copies of so few rows show nothing either, unless the design has no other
    points, as where each level of a factor has one price. Real tables often have a column that
    equals another in most rows, but some of the rest then differ from it by little more than
    neighbouring responses do.
    """
    on_the_fit = residuals == 0
    surplus = (on_the_fit & ~heap).sum(axis=1) - coefficient_count
    off_count = (~on_the_fit & ~heap).sum(axis=1)
    most = surplus >= np.maximum(off_count, 1)
    if not most.any():
        return most
    error = rounding_error(responses)

    def gaps(values: Array) -> Array:
        """Return the gaps between the sorted values, with 0 for those that are only rounding."""
        differences = np.diff(np.sort(values))
        return np.where(differences > error[:, None], differences, 0)

    fitted = responses - residuals
    one_on_the_fit = pick(fitted, on_the_fit.argmax(axis=1))[:, None]
    points_met = 1 + np.count_nonzero(gaps(np.where(on_the_fit, fitted, one_on_the_fit)), axis=1)
    points = 1 + np.count_nonzero(gaps(fitted), axis=1)
    not_by_copies = (points_met > coefficient_count) | (points_met == points)

    nearest_off = np.abs(residuals).min(axis=1, where=~on_the_fit, initial=np.inf)
    off_share = 1 - on_the_fit.mean(axis=1)
    well_off = nearest_off > (1 + _STEPS_FOR_A_SHARE * off_share) * usual_step(gaps(responses))
    return most & not_by_copies & well_off


def is_constant(residuals: Array, y: Array, heap: Array) -> Array:
    """Return for each group whether nearly all responses are one number, and the others far off.

    That number is never 0, beside which rare amounts of any size are ordinary.
    """
    constant = pick(y, heap.argmax(axis=1))[:, None]
    far = (np.abs(y - constant) > _TIMES_A_CONSTANT * np.abs(constant)) & (constant != 0)
    on_the_fit_or_far = np.where(heap, residuals == 0, far)
    return on_the_fit_or_far.all(axis=1) & (heap.mean(axis=1) >= _NEARLY_ALL)
