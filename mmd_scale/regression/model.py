"""Regression: each row is a response and its covariates, and has a law of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtr

from mmd_scale.arrays import take_each, times_vector
from mmd_scale.data.rows import Block
from mmd_scale.design.design import Design
from mmd_scale.design.saving import design_state
from mmd_scale.errors import nearest
from mmd_scale.families.responses.base import ResponseFamily, Scales, Start
from mmd_scale.kernels import Kernel
from mmd_scale.models.base import Model, Standardization
from mmd_scale.models.gaussian import NORMAL_GRID
from mmd_scale.models.parameters import Coefficients, Parameter, Values
from mmd_scale.types import Array

_FIRST_SHAPE = 5.0  # a start for the degrees of freedom of a t law


class Split(NamedTuple):
    """Standardised rows taken apart. ``x`` may be sparse, and the family knows their trials."""

    y: Array
    x: Any
    offset: Any
    family: ResponseFamily


class Regression(Model):
    """The linear predictor is ``shift + unit * (theta's intercept + standardised x . coef)``.

    ``units`` standardises the covariates and only shifts the response. ``scales`` holds the rest.
    A row ends with the columns named in ``tail``: its offset and its trials, unless these are
    among the ``constants``. For stacked groups, the numbers in ``scales`` are columns of one for
    each group.
    """

    tries = 4
    starts_on_clusters = False
    #: What a robust linear fit shows, and several such fits' coefficients, best guess first.
    start: Start
    linear_starts: Array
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
        self.coefficients, self.slopes = int(self.free[:-2].sum()), int(self.free[1:-2].sum())
        self.binary = family.requirement is not None
        self.stackable = family.stackable and not design.packing and self.free[:-2].all()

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
        return np.atleast_1d(self.scales.bandwidth)

    @property
    def covariate_columns(self) -> slice:
        return slice(1, 1 + self.width)

    def parameters(self, units: Standardization) -> list[Parameter]:
        centre, spread = (
            each[..., self.covariate_columns] for each in (units.centre, units.bandwidth)
        )
        bandwidth, shift, unit = (
            np.ravel(each) if np.ndim(each) else each for each in self.scales[1:4]
        )
        moving, intercept = np.isnan(self.known), Parameter("intercept", shift=shift, unit=unit)
        coef = Parameter("coef", (self.width,), unit=self.scales.unit / spread, dims=("covariate",))
        if moving.any() and not moving.all():
            coef = Coefficients(**vars(coef), known=coef.from_user(self.known))
        parameters = [
            replace(intercept, centring=(centre / spread)[..., moving])
            if centre.any()
            else intercept,
            coef,
        ]
        if extra := self.family.extra:
            own = self.family.extra_unit(bandwidth)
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
        y, covariates, packing = x[..., 0], x[..., self.covariate_columns], self.design.packing
        if packing and x.shape[-1] < self.d:
            units = (
                each[self.covariate_columns] for each in (self.units.centre, self.units.bandwidth)
            )
            y, covariates = y - self.units.centre[0], packing.sparse(x, *units)
        given = self.constants | dict(
            zip(self.tail, x[..., x.shape[-1] - len(self.tail) :].T, strict=True)
        )
        return Split(
            y, covariates, given.get("offset", 0.0), self.family.given(trials=given.get("trials"))
        )

    def predictor(self, whole: Array, rows: Split) -> Array:
        """Return t, the linear predictor in standard units, of shape (thetas, rows)."""
        coef = whole[:, self.covariate_columns]
        t = times_vector(rows.x, coef) if rows.x.ndim == 3 else coef @ rows.x.T
        t += whole[:, :1]
        return t + rows.offset / self.scales.unit if np.any(rows.offset) else t

    def laws(self, theta: Array, x: Array) -> tuple[ResponseFamily, Array, Any]:
        """Return, for standardised rows: the family, the inverse link of each eta, and the extra.

        With a theta for each group, the results have a first axis of groups too.
        """
        rows, values = (
            self.split(x if self.stacked else x.reshape(x.shape[-2:])),
            self.space.values_at(theta),
        )
        eta = self.scales.eta(self.predictor(self.whole(np.atleast_2d(theta)), rows))
        if theta.ndim > 1:
            values = {name: value[:, None] for name, value in values.items()}
        family = rows.family.given(shape=values.get(self.family.shape_name or ""))
        means = family.link.inverse(eta if theta.ndim > 1 else eta[0])
        return family, means, values.get(family.extra or "")

    def started(self, start: Start, shift: Any, family: ResponseFamily) -> Self:
        """Return the model in the units that a start suggests. The family knows any trials."""
        scales = Scales(self.units.kernel, start.bandwidth, shift, family.unit(start))
        centre = self.units.centre.copy()
        centre[..., :1] = family.origin(shift)
        return self.changed(scales=scales, start=start).bound(replace(self.units, centre=centre))

    def widened(self, factor: Any) -> Self:
        start = self.start._replace(bandwidth=self.start.bandwidth * float(factor))
        return self.started(start, self.scales.shift, self.family)

    def take(self, which: Any) -> Self:
        if not self.stacked:
            return self
        place = which if np.ndim(which) else (which, 0)
        own = {name: getattr(self.scales, name)[place] for name in ("bandwidth", "shift", "unit")}
        scales, start = self.scales._replace(**own), take_each(self.start, place)
        model = super().take(which)
        return model.changed(scales=scales, start=start, linear_starts=self.linear_starts[which])

    def candidates_by_group(self, samples: Array) -> Array:
        linear = self.linear_starts.reshape(len(samples), -1, 1 + self.width)
        whole = np.full((*linear.shape[:2], len(self.free)), np.log(_FIRST_SHAPE))
        whole[..., :-2] = linear / np.reshape(self.scales.unit, (-1, 1, 1))
        whole[..., 0] -= self.family.median_offset(self.start) / self.scales.unit
        whole[..., -2] = np.log(self.family.extra_start(self.start))
        whole[:, 1:][(linear[:, 1:] == linear[:, :-1]).all(axis=2)] = np.nan
        return whole[..., self.free]

    def tuned(self, thetas: Array, level: int) -> Self:
        return self.changed(anchor=thetas[0]) if level >= 0 and not self.stacked else self

    def with_kernel(self, kernel: Kernel) -> Self:
        scales = self.scales._replace(kernel=kernel)
        return super().with_kernel(kernel).changed(scales=scales, anchor=None)

    def quadrature_points(self, theta: Array, sample: Array) -> Block | None:
        """Each row of the sample gives several. With slopes, only a few outcomes are affordable."""
        sample = sample if self.slopes or self.tail else sample[:, :1]
        family, means, extra = self.laws(theta, sample)
        if not self.stacked and (outcomes := family.outcomes(means[0])):
            values, chances = outcomes[0], outcomes[1][None]
        elif self.slopes:
            return None
        else:
            scores = NORMAL_GRID[:, None]
            values = np.moveaxis(family.law(means, extra).ppf(ndtr(scores)), 0, -1)
            chances = np.broadcast_to(np.exp(-(scores.ravel() ** 2) / 2), values.shape)
        x = np.repeat(sample[:, :, None], chances.shape[2], axis=2)
        x[..., 0] = values - self.units.centre[..., None, :1]
        chances = chances.reshape(len(x), -1)
        return Block(x.reshape(len(x), -1, self.d), chances / chances.sum(axis=1, keepdims=True))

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
