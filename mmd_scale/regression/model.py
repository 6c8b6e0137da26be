"""Regression: each row is a response and its covariates, and has a law of its own."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.models.base import Frame, Model, matching
from mmd_scale.models.parameters import Parameter, Values
from mmd_scale.regression.design import Design
from mmd_scale.regression.families import family_named
from mmd_scale.regression.families.base import Scales
from mmd_scale.types import Array


class Regression(Model):
    """The linear predictor is ``shift + unit * (theta's intercept + standardised x . coef)``.

    The frame standardises the covariates and only shifts the response. ``scales`` holds the rest.
    """

    tries = 4
    starts: Array

    def __init__(self, family: Any, fixed: Mapping[str, Any], design: Design, width: int) -> None:
        self.family, self.design = family_named(family), design
        self.name, self.scales = self.family.name, Scales(Frame.plain(1).kernel, 1.0, 0.0, 1.0)
        super().__init__(fixed, 1 + width)
        self.coefficients = int(self.free[:-1].sum())

    @property
    def title(self) -> str:
        return f"{self.name} regression"

    @property
    def bandwidth(self) -> Array:
        return np.array([self.scales.bandwidth])

    def parameters(self, frame: Frame) -> list[Parameter]:
        centre, spread, unit = frame.centre[1:], frame.bandwidth[1:], self.scales.unit
        intercept = Parameter("intercept", shift=self.scales.shift, unit=unit)
        parameters = [
            replace(intercept, centring=centre / spread) if centre.any() else intercept,
            Parameter("coef", (self.d - 1,), unit=unit / spread, dims=("covariate",)),
        ]
        if extra := self.family.extra:
            own = self.family.extra_unit(self.scales.bandwidth)
            parameters.append(Parameter(extra, lower=0.0, unit=own))
        return parameters

    def labels(self, columns: tuple[str, ...] | None) -> list[str]:
        names = iter(columns or range(self.d - 1))
        return [f"coef[{next(names)}]" if each == "coef" else each for each in self.space.labels]

    @property
    def free(self) -> Array:
        """Which of (intercept, coefficients, log of the extra parameter) theta holds."""
        flags = [p.held is None for p in self.space.parameters] + [False]
        return np.repeat(flags[:3], [1, self.d - 1, 1])

    def whole(self, thetas: Array) -> Array:
        """Thetas with the held values filled in, in that order."""
        values, extra = self.space.decode(thetas), self.family.extra
        last = np.log(values[extra]) if extra else np.zeros(len(thetas))
        return np.column_stack([values["intercept"], values["coef"], last])

    def subsets(self, rows: Array) -> list[Array]:
        return [rows]

    def candidates(self, rows: Array) -> Array:
        return self.starts[:, self.free]

    def closeness(self, sample: Array) -> float:
        """Rows with other covariates say nothing of it."""
        return 0.0

    def matrix(self, data: Any, covariates: Any, columns: tuple[str, ...] | None) -> Any:
        if covariates is None:
            raise ValueError("give covariates if the fit was a regression, and only then")
        both = self.design.beside(data, covariates)[0]
        return matching(both, "covariates", self.d - 1, columns, ahead=1)

    def predict(self, values: Values, covariates: Any, columns: tuple[str, ...] | None) -> Any:
        x = matching(self.design.matrix(covariates), "covariates", self.d - 1, columns)
        mean = functools.partial(self.mean, values)
        if isinstance(x, np.ndarray):
            return mean(x)
        return x.map_blocks(mean, drop_axis=1, meta=np.empty(0), token="predict")

    def mean(self, values: Values, covariates: Any) -> Any:
        return self.family.link.inverse(values["intercept"] + covariates @ values["coef"])

    def responses(self, values: Values, covariates: Array, rng: np.random.Generator) -> Array:
        """One for each row of covariates."""
        extra = values.get(self.family.extra or "")
        return self.family.draw(rng, self.mean(values, covariates), extra)

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        raise TypeError("a regression's rows cannot be drawn without its covariates")
