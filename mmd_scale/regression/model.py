"""Regression: each row is a response and its covariates, and has a law of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from mmd_scale.data.rows import Block
from mmd_scale.design.design import Design
from mmd_scale.design.saving import design_state
from mmd_scale.errors import nearest
from mmd_scale.kernels import Kernel
from mmd_scale.models.base import Model, Standardization
from mmd_scale.models.parameters import Coefficients, Parameter, Values
from mmd_scale.regression.families.base import ResponseFamily, Scales
from mmd_scale.types import Array


class Split(NamedTuple):
    """Standardised rows taken apart. ``x`` may be sparse, and the family knows their trials."""

    y: Array
    x: Any
    offset: Any
    family: ResponseFamily


class Regression(Model):
    """The linear predictor is ``shift + unit * (theta's intercept + standardised x . coef)``.

    The frame standardises the covariates and only shifts the response. ``scales`` holds the rest.
    A row ends with the columns named in ``tail``: its offset and its trials, unless these are
    among the ``constants``.
    """

    tries = 4
    starts: Array
    #: The theta near which most of the work will be, once the search has found it.
    anchor: Array | None = None

    def __init__(
        self,
        family: ResponseFamily,
        fixed: Mapping[str, Any],
        design: Design,
        tail: tuple[str, ...] = (),
        constants: Mapping[str, float] | None = None,
    ) -> None:
        self.family, self.design, self.width = family, design, design.width
        self.tail, self.constants = tail, {k: float(v) for k, v in (constants or {}).items()}
        self.name, self.scales = family.name, Scales(Standardization.plain(1).kernel, 1.0, 0.0, 1.0)
        self.known, rest = self._single(fixed)
        super().__init__(rest, 1 + self.width + len(tail))
        self.given, self.continuous = dict(fixed), not family.atoms
        flags = {p.name: p.moving for p in self.space.parameters}
        own = [flags.get(name or "", False) for name in (family.extra, family.shape_name)]
        #: Which of the whole values theta holds.
        self.free = np.r_[flags["intercept"], flags["coef"], own].astype(bool)
        self.coefficients = int(self.free[:-2].sum())

    def _single(self, fixed: Mapping[str, Any]) -> tuple[Array, dict[str, Any]]:
        """The coefficients that are fixed one by one, with NaN for the others; and the rest."""
        names = list(map(str, self.design.names or range(self.width)))
        own = "intercept", "coef", self.family.extra, self.family.shape_name
        rest = {key: value for key, value in fixed.items() if key in own}
        single = {key: value for key, value in fixed.items() if key not in own}
        if isinstance(rest.get("coef"), Mapping):
            single |= {f"coef[{key}]": value for key, value in rest.pop("coef").items()}
        known, labels = np.full(self.width, np.nan), [f"coef[{name}]" for name in names]
        for key, value in single.items():
            if key not in labels and key not in names:
                listed = [*filter(None, own), *labels]
                raise ValueError(
                    f"fixed names the unknown parameter {key!r}{nearest(key, listed)}; "
                    f"the {self.name} model has {', '.join(listed[:30])}"
                )
            if "coef" in rest:
                raise ValueError(f"fixed names both 'coef' and {key!r}: give one")
            if value is not None:
                known[(labels if key in labels else names).index(key)] = (
                    Parameter(key).hold(value).held
                )
        return known, rest if np.isnan(known).any() else rest | {"coef": known}

    @property
    def title(self) -> str:
        return f"{self.name} regression"

    @property
    def bandwidth(self) -> Array:
        return np.array([self.scales.bandwidth])

    @property
    def covariate_columns(self) -> slice:
        return slice(1, 1 + self.width)

    def parameters(self, units: Standardization) -> list[Parameter]:
        centre, spread = (each[self.covariate_columns] for each in (units.centre, units.bandwidth))
        unit, moving = self.scales.unit, np.isnan(self.known)
        intercept = Parameter("intercept", shift=self.scales.shift, unit=unit)
        coef = Parameter("coef", (self.width,), unit=unit / spread, dims=("covariate",))
        if moving.any() and not moving.all():
            coef = Coefficients(**vars(coef), known=coef.from_user(self.known))
        parameters = [
            replace(intercept, centring=(centre / spread)[moving]) if centre.any() else intercept,
            coef,
        ]
        if extra := self.family.extra:
            own = self.family.extra_unit(self.scales.bandwidth)
            parameters.append(Parameter(extra, lower=0.0, unit=own))
        if self.family.shape_name:
            parameters.append(Parameter(self.family.shape_name, lower=0.0))
        return parameters

    def labels(self, columns: tuple[str, ...] | None) -> list[str]:
        names = iter(np.array(columns or range(self.width))[np.isnan(self.known)])
        return [f"coef[{next(names)}]" if each == "coef" else each for each in self.space.labels]

    def whole(self, thetas: Array) -> Array:
        """The intercept, the coefficients, and the logarithms of the extra parameter and shape."""
        values, names = self.space.decode(thetas), (self.family.extra, self.family.shape_name)
        last = (np.log(values[name]) if name else np.zeros(len(thetas)) for name in names)
        return np.column_stack([values["intercept"], values["coef"], *last])

    def split(self, x: Array) -> Split:
        """Rows that are still packed are in the user's units."""
        y, covariates, packing = x[:, 0], x[:, self.covariate_columns], self.design.packing
        if packing and x.shape[1] < self.d:
            units = (
                each[self.covariate_columns] for each in (self.units.centre, self.units.bandwidth)
            )
            y, covariates = y - self.units.centre[0], packing.sparse(x, *units)
        given = self.constants | dict(
            zip(self.tail, x[:, x.shape[1] - len(self.tail) :].T, strict=True)
        )
        return Split(
            y, covariates, given.get("offset", 0.0), self.family.given(trials=given.get("trials"))
        )

    def predictor(self, whole: Array, rows: Split) -> Array:
        """t, (batch, n)."""
        t = whole[:, self.covariate_columns] @ rows.x.T
        t += whole[:, :1]
        return t + rows.offset / self.scales.unit if np.any(rows.offset) else t

    def laws(self, theta: Array, x: Array) -> tuple[ResponseFamily, Array, Any]:
        """For standardised rows: the family, the inverse link of each eta, and the extra."""
        rows, values = self.split(x), self.space.values_at(theta)
        eta = self.scales.eta(self.predictor(self.whole(theta[None]), rows)[0])
        family = rows.family.given(shape=values.get(self.family.shape_name or ""))
        return family, family.link.inverse(eta), values.get(family.extra or "")

    def subsets(self, rows: Array) -> list[Array]:
        return [rows]

    def candidates(self, rows: Array) -> Array:
        return self.starts[:, self.free]

    def tuned(self, thetas: Array, level: int) -> Self:
        return self.changed(anchor=thetas[0]) if level >= 0 else self

    def with_kernel(self, kernel: Kernel) -> Self:
        scales = self.scales._replace(kernel=kernel)
        return super().with_kernel(kernel).changed(scales=scales, anchor=None)

    def quadrature_points(self, theta: Array, sample: Array) -> Block | None:
        family, means, _ = self.laws(theta, sample)
        if (outcomes := family.outcomes(means)) is None:
            return None
        values, chances = outcomes
        x = np.repeat(sample, len(values), axis=0)
        x[:, 0] = np.tile(values, len(sample))
        return Block(x, chances.ravel() / chances.sum())

    def simulated(self, theta: Array, sample: Array, rng: np.random.Generator) -> Array:
        family, means, extra = self.laws(theta, sample)
        return np.column_stack(
            [family.draw(rng, means, extra) - self.units.centre[0], sample[:, 1:]]
        )

    def count_moments(self, theta: Array, sample: Array) -> tuple[Array, Array] | None:
        family, means, _ = self.laws(theta, sample)
        return family.count_moments(means)

    def typical_deviation(self, theta: Array, sample: Array) -> float:
        """Of a response under the fitted law. 0 where the family does not say."""
        family, means, extra = self.laws(theta, sample)
        each = family.deviation(means, extra)
        return 0.0 if each is None else float(np.median(each))

    def closeness(self, sample: Array) -> float:
        """Rows with other covariates say nothing of it."""
        return 0.0

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        raise TypeError("a regression's rows cannot be drawn without its covariates")

    def quantile(self, theta: Array, levels: Array) -> Array:
        raise ValueError("a regression has a law for each row: use predict(interval='response')")

    def state(self) -> dict[str, Any]:
        design = {
            "design": design_state(self.design),
            "tail": list(self.tail),
            "constants": self.constants,
        }
        return design | {"scales": list(map(float, self.scales[1:4]))}
