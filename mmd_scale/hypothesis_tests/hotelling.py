"""The p-value of Wald's statistic, where its covariance was estimated from few rows or clusters."""

from __future__ import annotations

from scipy.special import fdtrc


def hotelling_p_value(statistic: float, dimensions: int, freedom: float) -> float:
    """Return the p-value of Hotelling's T squared, whose covariance has degrees of ``freedom``.

    Those are one fewer than the independent rows or clusters.
    """
    denominator_df = max(freedom - (dimensions - 1), 1.0)
    f_statistic = statistic / dimensions * denominator_df / max(freedom, 1.0)
    return float(fdtrc(dimensions, denominator_df, f_statistic))
