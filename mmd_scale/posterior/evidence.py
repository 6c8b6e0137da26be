"""How clearly the rows show that exact Bayes would have the wrong centre or spread, from 0 to 1.

The posterior moves that share of the way to the fit's centre and sandwich, so it has no jump.
"""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from mmd_scale.arrays import TINY
from mmd_scale.types import Array

# The evidence is 0 up to the statistic that a right model passes with this chance, which is a
# normal law's tail beyond 2.5. It must be small, so that most right models get exact Bayes.
_FALSE_ALARM = 0.006
_RISE = 1.5  # further standard errors, over which the evidence rises to 1 without a jump
# A kernel's estimate of clean rows lies within about this many standard errors of the likelihood's.
# The figure is rough. An estimate with 1.17 times the likelihood's errors has such a gap.
_USUAL_GAP = 0.6
# With about so few rows that gap is twice as large, since a kernel may settle on some rows that are
# close by chance.
_WILD_ROWS = 20
# A fit under a kernel takes over between these numbers of rows. From the second, a law's rows are
# replaced by their summary.
_FEW_ROWS, MANY_ROWS = 500, 2000


def from_z_statistics(statistics: Array) -> float:
    """Return the evidence of the largest of some z statistics, with Bonferroni's correction."""
    threshold = -ndtri(_FALSE_ALARM / len(statistics))
    return float(np.clip((np.nan_to_num(statistics).max() - threshold) / _RISE, 0, 1))


def of_the_spread(influences: Array, variances: Array, counts: Array) -> float:
    """Return the evidence that the sandwich's variances differ from the model's ``variances``.

    The sandwich's are the sums of squares of the rows' ``influences``, of shape (rows, p).
    ``counts`` is how many rows of data each row stands for. Fitting shrinks the influences, so too
    little spread counts as evidence only if it remains once that shrinkage is undone.
    """
    squares = influences**2
    totals = np.maximum(counts @ squares, TINY)
    relative_error = np.sqrt(counts @ (squares / totals) ** 2) + TINY
    ratios = totals / variances
    shrinkage = max(1 - len(variances) / counts.sum(), 1e-3)  # (n - p) / n
    excess, shortfall = np.log(ratios), 1 - ratios / shrinkage
    return from_z_statistics(np.maximum(excess, shortfall) / relative_error)


def of_the_centre(gaps: Array, variances: Array, count: int) -> float:
    """Return the evidence that a kernel's estimate differs from the likelihood's.

    ``gaps`` are their differences in each coordinate, ``variances`` are the estimates' sampling
    variances, and ``count`` is the number of rows.
    """
    usual_gaps = _USUAL_GAP * (1 + _WILD_ROWS / count) * np.sqrt(variances)
    return from_z_statistics(np.abs(gaps) / usual_gaps)


def of_many_rows(count: float) -> float:
    """Return how far the number of rows alone moves a posterior to a fit under a kernel.

    It rises from 0 at 500 rows to 1 at 2,000, in proportion to the logarithm of the count.
    """
    return float(np.clip(np.log(count / _FEW_ROWS) / np.log(MANY_ROWS / _FEW_ROWS), 0, 1))
