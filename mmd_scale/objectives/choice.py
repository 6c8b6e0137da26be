"""The criterion for a model and a kernel."""

from __future__ import annotations

from mmd_scale.models.base import Model, PointModel
from mmd_scale.models.gaussian import GaussianModel
from mmd_scale.models.regression import Regression
from mmd_scale.objectives.criterion import Criterion
from mmd_scale.objectives.gaussian import GaussianCriterion
from mmd_scale.objectives.points import PointCriterion
from mmd_scale.objectives.regression import RegressionCriterion


def criterion_for(model: Model) -> Criterion:
    """A closed form where the model has one, and otherwise its weighted points."""
    if isinstance(model, Regression):
        return RegressionCriterion(model)
    if isinstance(model, GaussianModel):
        return GaussianCriterion(model, model.frame.kernel)
    if isinstance(model, PointModel):
        return PointCriterion(model, model.frame.kernel)
    raise TypeError(f"the {model.name} model offers neither a closed form nor points")
