"""Regression: designs, starts, the per-row criterion, and a file for each response family."""

from mmd_scale.regression.criterion import RegressionCriterion
from mmd_scale.regression.model import Regression

__all__ = ["Regression", "RegressionCriterion"]
