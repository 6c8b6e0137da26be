"""The one correction of a sandwich covariance for few rows.

Fitting a row takes some of its noise, in proportion to its leverage. So a share of the variance
that the model expects is added to what the rows show. Under even noise that errs on the safe side
as HC3 does, and it is steadier: a row that fits itself says nothing of its noise, and the model
speaks for it. The errors are then widened as those of a t interval are.
"""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri, stdtrit

from mmd_scale.types import Array

#: The degrees of freedom under which a t law has no variance.
LEAST_FREEDOM = 2


def restored_share(leverages: Array) -> Array:
    """Return the share of the model's own variance that is added to a row's of some leverage."""
    return 1 - (1 - np.clip(np.nan_to_num(leverages), 0, 1)) ** 2


def t_widening(freedom: Array | float) -> Array:
    """Return how much longer a 95% interval is for an error with degrees of ``freedom``."""
    return stdtrit(freedom, 0.975) / ndtri(0.975)
