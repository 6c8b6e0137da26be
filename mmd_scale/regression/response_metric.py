"""A regression whose kernel is on the response's own scale, with one bandwidth for all rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mmd_scale.arrays import take_each, times_vector
from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.rows import Block, Rows
from mmd_scale.data.survey import SUBSAMPLE
from mmd_scale.families.responses.base import ResponseFamily, Scales, Start
from mmd_scale.kernels import Kernel
from mmd_scale.models.base import Standardization
from mmd_scale.models.gaussian import NORMAL_GRID
from mmd_scale.regression.lines import robust_lines
from mmd_scale.regression.model import Regression, Specification, Split
from mmd_scale.types import Array

_FIRST_SHAPE = 5.0  # a start for the degrees of freedom of a t law


class ResponseRegression(Regression):
    """Only the first parameter has covariates, and ``scales`` holds its origin and its step.

    For stacked groups, the numbers in ``scales`` are columns of one for each group.
    """

    tries = 4
    #: What a robust linear fit shows, and several such fits' coefficients, best guess first.
    start: Start
    linear_starts: Array
    #: The theta near which most of the work will be, once the search has found it.
    anchor: Array | None = None

    def __init__(
        self, specification: Specification, fixed: Mapping[str, Any], response: ResponseFamily
    ) -> None:
        super().__init__(specification, fixed)
        self.response, self.scales = response, Scales(self.units.kernel, 1.0, 0.0, 1.0)
        #: Which of the ``whole`` values theta holds.
        self.free = np.concatenate([*self.moving, [False] * (3 - len(self.moving))]).astype(bool)
        self.stackable = response.stackable and not self.design.packing and self.moving[0].all()

    @property
    def bandwidth(self) -> Array:
        return np.atleast_1d(self.scales.bandwidth)

    def scaled(self, scales: Scales) -> Self:
        """Return the model with other scales. It must then be ``bound`` again."""
        extra = np.log(self.response.extra_unit(scales.bandwidth))
        origins, steps = (
            np.column_stack(np.broadcast_arrays(*map(np.ravel, each)))[:, : len(self.predictors)]
            for each in ((scales.shift, extra, 0.0), (scales.unit, 1.0, 1.0))
        )
        return self.changed(scales=scales, origins=origins, steps=steps)

    def whole(self, thetas: Array) -> Array:
        """The intercept, the coefficients, and the logarithms of the extra parameter and shape."""
        values, names = self.space.decode(thetas), (self.response.extra, self.response.shape_name)
        last = (np.log(values[name]) if name else np.zeros(len(thetas)) for name in names)
        return np.column_stack([values["intercept"], values["coef"], *last])

    def predictor(self, whole: Array, rows: Split) -> Array:
        """Return t, the linear predictor in standard units, of shape (thetas, rows)."""
        coef = whole[:, self.covariate_columns]
        t = times_vector(rows.x, coef) if rows.x.ndim == 3 else coef @ rows.x.T
        t += whole[:, :1]
        return t + rows.offset / self.scales.unit if np.any(rows.offset) else t

    def started(self, rows: Rows, units: Standardization, bandwidth: Any) -> Self:
        """Return the model with its robust linear starts, and a bandwidth from their residuals."""

        def by_group(value: Any) -> Any:
            return (
                np.zeros((len(y), 1)) + np.reshape(value, (-1, 1)) if rows.stacked else float(value)
            )

        model, response = self.changed(units=units), self.response
        lines = robust_lines(model, rows, response.centre)
        y, trusted = lines.rows.y, response.most_trusted(lines.residuals)
        on_link = lines.residuals[..., trusted]
        lines.check_inexact(model, on_link)
        typical = response.link.inverse(lines.etas[..., trusted])
        means = self.family.mean([typical, 0.0], lines.rows.trials)
        if isinstance(bandwidth, str):
            residuals = response.residuals(y, means, on_link)[
                ..., :: max(y.shape[-1] // SUBSAMPLE, 1)
            ]
            bandwidth = response.bandwidth(bandwidth, residuals, self.fixed)
        sigma = bandwidths.sigma(on_link)
        facts = bandwidth, np.where(sigma > 0, sigma, 1.0), np.median(means, axis=-1)
        model = model.changed(linear_starts=lines.coefficients)
        return model._at(Start(*map(by_group, facts)), by_group(lines.shift))

    def _at(self, start: Start, shift: Any) -> Self:
        """Return the model in the units that a start suggests."""
        scales = Scales(self.units.kernel, start.bandwidth, shift, self.response.unit(start))
        centre = self.units.centre.copy()
        centre[..., :1] = self.response.origin(shift)
        return self.scaled(scales).changed(start=start).bound(replace(self.units, centre=centre))

    def widened(self, factor: Any) -> Self:
        start = self.start._replace(bandwidth=self.start.bandwidth * float(factor))
        return self._at(start, self.scales.shift)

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
        whole[..., -2] = np.log(self.response.extra_start(self.start))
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
        laws = self.laws(theta, sample)
        means = np.broadcast_to(laws.values[0], sample.shape[:2])
        if not self.stacked and (outcomes := self.response.outcomes(means[0])):
            values, chances = outcomes[0], outcomes[1][None]
        elif self.slopes:
            return None
        else:
            values = np.moveaxis(laws.quantile(NORMAL_GRID.reshape(-1, 1, 1)) + 0 * means, 0, -1)
            chances = np.broadcast_to(np.exp(-(NORMAL_GRID.ravel() ** 2) / 2), values.shape)
        x = np.repeat(sample[:, :, None], chances.shape[2], axis=2)
        x[..., 0] = values
        chances = chances.reshape(len(x), -1)
        return Block(x.reshape(len(x), -1, self.d), chances / chances.sum(axis=1, keepdims=True))

    def count_moments(self, theta: Array, sample: Array) -> tuple[Array, Array] | None:
        laws = self.laws(theta, sample)
        return self.response.given(trials=laws.trials).count_moments(laws.values[0])

    def typical_deviation(self, theta: Array, sample: Array) -> float:
        """Of a response under the fitted law. 0 where the family does not say."""
        mean, *extra = self.laws(theta, sample).values
        each = self.response.deviation(mean, extra[0] if extra else None)
        return 0.0 if each is None else float(np.median(each))

    def state(self) -> dict[str, Any]:
        return super().state() | {"scales": list(map(float, self.scales[1:4]))}
