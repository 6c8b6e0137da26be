"""Regression: each row is a response and its covariates, and has a law of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit, logit

from mmd_scale.models.base import Frame, Model
from mmd_scale.models.parameters import Parameter, Values
from mmd_scale.types import Array


@dataclass(frozen=True)
class Family:
    """``extra`` names the positive parameter beside the mean. ``support`` is for messages."""

    name: str
    link: str
    extra: str | None
    support: str
    inside: Callable[[Array], Array]
    draw: Callable[[np.random.Generator, Array, Any], Array]

    def mean(self, eta: Any) -> Any:
        if self.link == "identity":
            return eta
        return np.exp(np.minimum(eta, 700.0)) if self.link == "log" else expit(eta)

    def linked(self, y: Array) -> Array:
        """Responses on the scale of the linear predictor, for a start."""
        if self.name == "bernoulli":
            return 4 * y - 2
        if self.link == "log":
            return np.log(y + 0.5 * (self.name == "poisson"))
        return logit(y) if self.link == "logit" else y


FAMILIES = {
    family.name: family
    for family in (
        Family("normal", "identity", "scale", "real", np.isfinite, lambda r, m, s: r.normal(m, s)),
        Family(
            "bernoulli",
            "logit",
            None,
            "0 or 1",
            lambda y: (y == 0) | (y == 1),
            lambda r, m, _: r.binomial(1, m),
        ),
        Family(
            "poisson",
            "log",
            None,
            "counts",
            lambda y: (y >= 0) & (y == np.round(y)),
            lambda r, m, _: r.poisson(np.minimum(m, 1e18)),
        ),
        Family("gamma", "log", "a", "positive", lambda y: y > 0, lambda r, m, a: r.gamma(a, m / a)),
        Family("expon", "log", None, "positive", lambda y: y > 0, lambda r, m, _: r.exponential(m)),
        Family(
            "beta",
            "logit",
            "precision",
            "strictly between 0 and 1",
            lambda y: (y > 0) & (y < 1),
            lambda r, m, p: r.beta(m * p + 1e-300, (1 - m) * p + 1e-300),
        ),
    )
}


class Regression(Model):
    """The linear predictor is ``shift + unit * (theta's intercept + standardised x . coef)``.

    The frame standardises the covariates and only shifts the response; ``gamma`` is the bandwidth.
    """

    shift, unit, gamma = 0.0, 1.0, 1.0
    tries = 4
    starts: Array

    def __init__(self, family: Any, fixed: Mapping[str, Any], covariates: int) -> None:
        name = family if isinstance(family, str) else getattr(family, "name", type(family).__name__)
        self.name = "normal" if name == "norm" else name
        if self.name not in FAMILIES:
            raise ValueError(
                f"with covariates, model must be one of {', '.join(FAMILIES)}, not {name!r}"
            )
        super().__init__(fixed, 1 + covariates)

    @property
    def family(self) -> Family:
        return FAMILIES[self.name]

    @property
    def bandwidth(self) -> Array:
        return np.array([self.gamma])

    def parameters(self, frame: Frame) -> list[Parameter]:
        centre, spread = frame.centre[1:], frame.bandwidth[1:]
        intercept = Parameter("intercept", shift=self.shift, unit=self.unit)
        parameters = [
            replace(intercept, lean=centre / spread) if centre.any() else intercept,
            Parameter("coef", (self.d - 1,), unit=self.unit / spread, dims=("covariate",)),
        ]
        if extra := self.family.extra:
            parameters.append(
                Parameter(extra, lower=0.0, unit=self.gamma if extra == "scale" else 1)
            )
        return parameters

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

    def views(self, rows: Array) -> list[Array]:
        return [rows]

    def candidates(self, rows: Array) -> Array:
        return self.starts[:, self.free]

    def mean(self, values: Values, covariates: Any) -> Any:
        return self.family.mean(values["intercept"] + covariates @ values["coef"])

    def responses(self, values: Values, covariates: Array, rng: np.random.Generator) -> Array:
        """One for each row of covariates."""
        return self.family.draw(
            rng, self.mean(values, covariates), values.get(self.family.extra or "")
        )

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        raise TypeError("a regression's rows cannot be drawn without its covariates")
