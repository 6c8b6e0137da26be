"""The criterion for a model. Each kind of model registers its own."""

from __future__ import annotations

import functools

from mmd_scale.kernels import GAUSSIAN
from mmd_scale.models.base import Model
from mmd_scale.models.black_box import BlackBox
from mmd_scale.models.gaussian import GaussianModel, MultivariateNormal, Normal, NormalMixture
from mmd_scale.models.mahalanobis import Mahalanobis
from mmd_scale.models.points import PointModel
from mmd_scale.models.quadrature import QuantileModel
from mmd_scale.objectives.blurred import BlurredCriterion
from mmd_scale.objectives.criterion import Criterion
from mmd_scale.objectives.full_covariance import FullCovarianceCriterion, MahalanobisCriterion
from mmd_scale.objectives.gaussian import GaussianCriterion
from mmd_scale.objectives.linearised import LinearisedCriterion
from mmd_scale.objectives.normal import NormalCriterion
from mmd_scale.objectives.points import PointCriterion


@functools.singledispatch
def criterion_for(model: Model) -> Criterion:
    """Return the criterion that computes the terms of the loss for this kind of model."""
    raise TypeError(f"the {model.name} model offers neither a closed form nor points")


@criterion_for.register
def _(model: MultivariateNormal) -> Criterion:
    gaussian = model.units.kernel == GAUSSIAN
    return FullCovarianceCriterion(model) if gaussian else GaussianCriterion(model)


criterion_for.register(Mahalanobis, MahalanobisCriterion)
criterion_for.register(GaussianModel, GaussianCriterion)
criterion_for.register(NormalMixture, GaussianCriterion)
criterion_for.register(BlackBox, LinearisedCriterion)
criterion_for.register(PointModel, PointCriterion)


@criterion_for.register
def _(model: Normal) -> Criterion:
    return NormalCriterion(model) if model.is_round else GaussianCriterion(model)


@criterion_for.register
def _(model: QuantileModel) -> Criterion:
    return BlurredCriterion(model) if model.units.kernel.smooth else PointCriterion(model)
