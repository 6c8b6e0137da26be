"""How clearly the rows show that exact Bayes would have the wrong centre or spread, from 0 to 1.

The posterior moves that share of the way to the fit's centre and sandwich, so it has no jump.
"""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from mmd_scale.arrays import TINY
from mmd_scale.types import Array

# Evidence starts where a right model shows as much with this chance, and is whole after so many
# more standard errors. The first is a normal law's tail beyond 2.5. Neither is derived.
_CHANCE, _RISE = 0.006, 1.5
# A kernel's estimate of clean rows lies within about this share of an error of the likelihood's.
# With so few rows it lies twice as far, since it may settle on some that are close by chance.
# Both figures are rough. An estimate with 1.17 times the likelihood's errors has such a gap.
_USUAL_GAP, _WILD_ROWS = 0.6, 20
# A fit under a kernel takes over between these numbers of rows. From the second, a law's rows are
# replaced by their summary.
_FEW_ROWS, MANY_ROWS = 500, 2000


def from_errors(errors: Array) -> float:
    """Return the evidence of the largest of some statistics, which are in standard errors."""
    threshold = -ndtri(_CHANCE / len(errors))
    return float(np.clip((np.nan_to_num(errors).max() - threshold) / _RISE, 0, 1))


def of_the_spread(influences: Array, variances: Array, counts: Array) -> float:
    """Return the evidence that the rows' ``influences`` (rows, p) do not give the ``variances``.

    ``counts`` is how many rows of data each row stands for. Fitting shrinks the influences, so too
    little spread counts as evidence only if it remains once that shrinkage is undone.
    """
    squares = influences**2
    totals = np.maximum(counts @ squares, TINY)
    relative_error = np.sqrt(counts @ (squares / totals) ** 2) + TINY
    ratios = totals / variances
    shrinkage = max(1 - len(variances) / counts.sum(), 1e-3)  # (n - p) / n
    return from_errors(np.maximum(np.log(ratios), 1 - ratios / shrinkage) / relative_error)


def of_the_centre(gaps: Array, variances: Array, count: int) -> float:
    """Return the evidence that a kernel's estimate differs from the likelihood's.

    ``gaps`` are their differences in each coordinate, ``variances`` are the estimates' sampling
    variances, and ``count`` is the number of rows.
    """
    return from_errors(np.abs(gaps) / (_USUAL_GAP * (1 + _WILD_ROWS / count) * np.sqrt(variances)))


def of_many_rows(count: float) -> float:
    """Return how far the number of rows alone moves a posterior to a fit under a kernel.

    It rises from 0 at 500 rows to 1 at 2,000, in proportion to the logarithm of the count.
    """
    return float(np.clip(np.log(count / _FEW_ROWS) / np.log(MANY_ROWS / _FEW_ROWS), 0, 1))
