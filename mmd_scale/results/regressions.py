"""Whether a fitted model is a regression, and the parts that only a regression has.

A function here that takes any ``Model`` gives None, or nothing, for a model without that part.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmd_scale.design.design import Design
from mmd_scale.design.groupings import Grouping
from mmd_scale.design.variables import Variable
from mmd_scale.families.classes import Classes
from mmd_scale.models.base import Model
from mmd_scale.regression.conditional.model import regression_for
from mmd_scale.regression.effects import Effects
from mmd_scale.regression.model import Regression
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.regression.specification import Predictor, Specification


def with_covariates(model: Model) -> Regression | None:
    """Return the model if it is a regression on covariates, and else None.

    A censored or truncated law is a ``Regression`` too, but a ``plain`` one, with no covariates.
    """
    return model if isinstance(model, Regression) and not model.plain else None


def required(model: Model, what: str) -> Regression:
    """Return the model if it has covariates. Otherwise raise an error that names ``what``."""
    regression = with_covariates(model)
    if regression is None:
        cause = "is a simulator's" if model.name == "simulator" else "had no covariates"
        raise ValueError(f"{what} is for a regression, and this fit {cause}")
    return regression


def factors(model: Model) -> list[tuple[Grouping, Effects]]:
    """Return each random or absorbed factor's grouping, paired with its fitted effects."""
    if not isinstance(model, Regression):
        return []
    return list(zip(model.groupings, model.effects, strict=True))


def linear_predictors(model: Model) -> list[tuple[Predictor, Design]]:
    """Return each predictor that has covariates, paired with its design."""
    if not isinstance(model, Regression):
        return []
    return [(each, each.design) for each in model.predictors if each.design]


def designs(model: Model) -> list[Design]:
    """Return the design of each predictor that has covariates."""
    return [design for _, design in linear_predictors(model)]


def smoothness(model: Model) -> Mapping[str, float]:
    """Return the effective degrees of freedom of each smooth, by its name."""
    return model.smoothness if isinstance(model, ScoresRegression) else {}


def labelled_classes(model: Model) -> Classes | None:
    """Return the family if the response is one of some labels, and else None."""
    if isinstance(model, Regression) and isinstance(model.family, Classes) and model.family.labels:
        return model.family
    return None


def class_labels(model: Regression) -> list[Any]:
    """Return the labels of an ordinal or a multinomial model's classes, and none for any other.

    A label that the family takes for a code, such as 99 among grades, is no class and is left out.
    """
    family = labelled_classes(model)
    if family is None or model.name == "bernoulli":
        return []
    return [family.labels[k] for k in family.places]


def factor_named(model: Regression, column: str) -> Variable | None:
    """Return the variable that takes a table's column as a factor, or None if none does."""
    for design in designs(model):
        for variable in design.variables.values():
            if variable.levels and variable.expression.column == column:
                return variable
    return None


def term_prefix(predictor: Predictor) -> str:
    """Return what starts the names of a predictor's terms: "scale: ", or "" for the first's."""
    return "" if predictor.coef == "coef" else predictor.coef.removesuffix("_coef") + ": "


def in_user_units(model: Regression, specification: Specification) -> Regression:
    """Return a model with a fit's effects and this specification, for rows in the user's units."""
    unbound = regression_for(specification, model.given)
    return unbound.changed(effects=model.effects, fitted_unit=model.fitted_unit)


def without_random_effects(model: Regression) -> Regression:
    """Return the model for predictions in which every random effect is 0."""
    absorbed = [(grouping, effects) for grouping, effects in factors(model) if grouping.absorbed]
    groupings = tuple(grouping for grouping, _ in absorbed)
    return model.changed(
        specification=replace(model.specification, groupings=groupings),
        groupings=groupings,
        effects=[effects for _, effects in absorbed],
    )
