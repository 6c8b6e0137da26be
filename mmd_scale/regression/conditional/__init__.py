"""Regressions whose predictors come from a user's function, and are not linear in the columns."""

from mmd_scale.regression.conditional import tangent

__all__ = ["tangent"]  # which registers their chain rule
