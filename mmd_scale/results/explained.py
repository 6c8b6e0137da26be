"""The share of a response's variation that a regression explains, without its outliers."""

from __future__ import annotations

import numpy as np

from mmd_scale.models.base import Model
from mmd_scale.regression.model import Regression
from mmd_scale.results.left_out import apart
from mmd_scale.types import Array

# The laws' spread is averaged over so many rows. Each costs two quantiles, which can be slow.
_TYPICAL_ROWS = 64
# A fitted value is ignored if it is further from their median than so many times the range of the
# middle 80%. Such a value comes from a code in a covariate, and would swamp the variance.
_FAR = 50.0


def r_squared(model: Model, theta: Array, sample: Array) -> float | None:
    """Return the fitted values' variance, over that plus the variance of a row's law.

    It is on the link's scale for a continuous response, and on its own for counts.
    """
    if not isinstance(model, Regression) or model.plain or not model.family.central:
        return None
    with np.errstate(all="ignore"):
        sample = sample[~apart(model, theta, sample)]
        if len(sample) < 2:
            return None
        laws = model.laws(theta, sample)
        family = model.family
        etas = np.ravel(laws.coordinates[0] + np.zeros(len(sample)))
        low, middle, high = np.quantile(etas, [0.1, 0.5, 0.9])
        near = np.abs(etas - middle) <= (_FAR * (high - low) or np.inf)
        if family.discrete:
            moments = (f(laws.values, laws.trials) for f in (family.mean, family.deviation))
            fitted, spreads = (np.ravel(values + np.zeros(len(etas)))[near] for values in moments)
        else:
            typical_laws = model.laws(theta, sample[near][:_TYPICAL_ROWS]).nonzero.untruncated
            ends = (family.linked(typical_laws.quantile(np.full(1, side))) for side in (1.0, -1.0))
            fitted = etas[near]
            spreads = np.subtract(*ends) / 2
        share = fitted.var() / (fitted.var() + np.mean(spreads**2))
    return float(share) if np.isfinite(share) else None
