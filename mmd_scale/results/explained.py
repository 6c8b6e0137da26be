"""The share of a response's variation that a regression explains, without its outliers."""

from __future__ import annotations

import numpy as np

from mmd_scale.models.base import Model
from mmd_scale.regression.model import Regression
from mmd_scale.regression.observations import seen_exactly
from mmd_scale.results import regressions
from mmd_scale.results.rows_apart import apart
from mmd_scale.types import Array

# The laws' variance is averaged over only this many rows, since each costs two quantiles, which can
# be slow. That mean's standard error is an eighth of the variances' standard deviation.
_TYPICAL_ROWS = 64
# A fitted value is ignored if it is further from their median than this many times the range of the
# middle 80%. Such a value comes from an error code in a covariate, and would swamp the variance.
# The limit is a round one, which is 128 standard deviations of a normal law.
_FAR = 50.0


def r_squared(model: Model, theta: Array, sample: Array) -> float | None:
    """Return R squared: the fitted values' variance, over that plus the variance of the noise.

    It is on the link's scale for a continuous response, and on the response's own for counts.
    ``sample`` holds standardised rows. The result is None without covariates, where the family's
    first parameter is no typical response, with under two rows that are kept, and where the share
    is not finite.
    """
    regression = regressions.with_covariates(model)
    if regression is None or not regression.family.central:
        return None
    with np.errstate(all="ignore"):
        kept = ~apart(regression, theta, sample)
        if kept.sum() < 2:
            return None
        fitted, spreads = _fitted_and_spreads(regression, theta, sample[kept])
        noise_variance = np.mean(spreads**2)
        if regression.continuous and regression.fits_a_spread:
            # A fitted spread allows for the coefficients, and the usual R squared does not.
            kept_count = kept.mean() * regression.units.n
            noise_variance *= max(1 - regression.coefficient_count / kept_count, 0)
        share = fitted.var() / (fitted.var() + noise_variance)
    return float(share) if np.isfinite(share) else None


def _fitted_and_spreads(model: Regression, theta: Array, sample: Array) -> tuple[Array, Array]:
    """Return the fitted values that are not far out, and values whose mean square is the noise.

    Those are the laws' standard deviations. Counts often vary more than their laws allow, so for
    them they are the residuals, unless the row is censored or truncated.
    """
    laws, family = model.laws(theta, sample), model.family
    zeros = np.zeros(len(sample))  # added to broadcast a value to every row
    etas = np.ravel(laws.coordinates[0] + zeros)
    low, middle, high = np.quantile(etas, [0.1, 0.5, 0.9])
    near = np.abs(etas - middle) <= (_FAR * (high - low) or np.inf)
    if family.discrete:
        means = np.ravel(laws.mean() + zeros)
        rows = model.split(sample)
        shows_its_noise = seen_exactly(rows) & (not model.specification.truncated)
        of_the_laws = np.ravel(family.standard_deviation(laws.values, laws.trials))
        deviations = np.where(shows_its_noise, rows.y - means, of_the_laws)
        return means[near], deviations[near]
    typical_laws = model.laws(theta, sample[near][:_TYPICAL_ROWS]).nonzero.untruncated
    one_score_up = family.linked(typical_laws.quantile(np.ones(1)))
    one_score_down = family.linked(typical_laws.quantile(-np.ones(1)))
    return etas[near], (one_score_up - one_score_down) / 2
