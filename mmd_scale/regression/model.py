"""Regression: each row is a response and its covariates, and has a law of its own."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mmd_scale.data.rows import Block
from mmd_scale.kernels import Kernel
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
    #: The theta near which most of the work will be, once the search has found it.
    anchor: Array | None = None

    def __init__(self, family: Any, fixed: Mapping[str, Any], design: Design, width: int) -> None:
        self.family, self.design = family_named(family), design
        self.name, self.scales = self.family.name, Scales(Frame.plain(1).kernel, 1.0, 0.0, 1.0)
        super().__init__(fixed, 1 + width)
        self.continuous = not self.family.atoms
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

    def tuned(self, thetas: Array, level: int) -> Self:
        return self.changed(anchor=thetas[0]) if level >= 0 else self

    def with_kernel(self, kernel: Kernel) -> Self:
        return (
            super()
            .with_kernel(kernel)
            .changed(scales=self.scales._replace(kernel=kernel), anchor=None)
        )

    def _means(self, theta: Array, sample: Array) -> Array:
        (whole,) = self.whole(theta[None])
        return self.family.link.inverse(self.scales.eta(whole[0] + sample[:, 1:] @ whole[1:-1]))

    def _extra(self, theta: Array) -> Any:
        return self.space.values_at(theta).get(self.family.extra or "")

    def replica(self, theta: Array, sample: Array) -> Block | None:
        if (outcomes := self.family.outcomes(self._means(theta, sample))) is None:
            return None
        values, chances = outcomes
        x = np.repeat(sample, len(values), axis=0)
        x[:, 0] = np.tile(values, len(sample))
        return Block(x, chances.ravel() / chances.sum())

    def simulated(self, theta: Array, sample: Array, rng: np.random.Generator) -> Array:
        y = self.family.draw(rng, self._means(theta, sample), self._extra(theta))
        return np.column_stack([y - self.frame.centre[0], sample[:, 1:]])

    def count_moments(self, theta: Array, sample: Array) -> tuple[Array, Array] | None:
        means = self._means(theta, sample)
        return (means, np.sqrt(means)) if self.family.equidispersed else None

    def typical_deviation(self, theta: Array, sample: Array) -> float:
        """Of a response under the fitted law. 0 where the family does not say."""
        each = self.family.deviation(self._means(theta, sample), self._extra(theta))
        return 0.0 if each is None else float(np.median(each))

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
