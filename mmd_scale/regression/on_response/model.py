"""A regression whose kernel is on the response's own scale, with one bandwidth for all rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mmd_scale.arrays import times_vector
from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.rows import Block, Rows
from mmd_scale.data.survey import SUBSAMPLE
from mmd_scale.families.row_laws import RowLaws
from mmd_scale.kernels import Kernel
from mmd_scale.models.base import LossModel
from mmd_scale.models.gaussian import NORMAL_GRID
from mmd_scale.models.units import Standardization
from mmd_scale.regression.identification import refuse_exact_fits
from mmd_scale.regression.lines import Lines
from mmd_scale.regression.model import Regression
from mmd_scale.regression.on_response.terms import Scales, has_a_closed_form, in_bandwidths
from mmd_scale.regression.scores_starts import (
    PlainFit,
    matched_constants,
    starting_lines,
    without_noise,
)
from mmd_scale.regression.specification import Specification, Split
from mmd_scale.types import Array

_FEW_OUTCOMES = 15  # a small-sample correction can afford to sum over this many possible counts
_ALMOST_ALL = 4.0  # the normal score of the largest count in that sum
_LINK_STEP = 1e-3  # of central differences, for the slope of a link


class ResponseRegression(Regression, LossModel):
    """A regression under a kernel on the response. Only the first parameter has covariates.

    ``scales`` holds the bandwidth, and that parameter's origin and step. For stacked groups, each
    of those is a column with a number for each group.
    """

    tries = 4  # starts that a search goes on from: one for each robust line
    starts_on_clusters = False
    #: Some robust fits, best guess first, of shape (groups, fits, intercept + slopes + others).
    #: They are on the links' scales, and the intercept is less the shift.
    linear_starts: Array
    #: How fast a typical row's mean rises with its linear predictor.
    steepness: Any = 1.0
    #: The theta near which most of the work will be, once the search has found it.
    anchor: Array | None = None

    def __init__(self, specification: Specification, fixed: Mapping[str, Any]) -> None:
        super().__init__(specification, fixed)
        self.scales = Scales(self.units.kernel, 1.0, 0.0, 1.0)
        #: Which of ``all_coordinates`` theta holds.
        self.free = np.concatenate(self.moving)
        simple = has_a_closed_form(self.family) and not self.design.packing
        self.stackable = simple and self.moving[0].all()

    @property
    def bandwidth(self) -> Array:
        return np.atleast_1d(self.scales.bandwidth)

    def scaled(self, scales: Scales) -> Self:
        """Return the model with other scales. It must then be ``bound`` again."""
        shape = np.size(scales.bandwidth), len(self.predictors)
        origins, steps = np.zeros(shape), np.ones(shape)
        origins[:, 0], steps[:, 0] = np.ravel(scales.shift), np.ravel(scales.unit)
        if in_bandwidths(self.family):
            origins[:, 1] = np.log(np.ravel(scales.bandwidth))
        return self.changed(scales=scales, origins=origins, predictor_units=steps)

    def all_coordinates(self, thetas: Array) -> Array:
        """Return each theta's intercept, coefficients, and other parameters on their links.

        Fixed ones are among them.
        """
        values = self.space.decode(thetas)
        others = (each.link.apply(values[each.intercept]) for each in self.predictors[1:])
        return np.column_stack([values["intercept"], values["coef"], *others])

    def predictor(self, coordinates: Array, rows: Split) -> Array:
        """Return t, the linear predictor in standard units, of shape (thetas, rows)."""
        coef = coordinates[:, self.covariate_columns]
        t = times_vector(rows.x, coef) if rows.x.ndim == 3 else coef @ rows.x.T
        t += coordinates[:, :1]
        return t + rows.offset / self.scales.unit if np.any(rows.offset) else t

    def started(
        self, rows: Rows, units: Standardization, bandwidth: Any, plain_fit: PlainFit
    ) -> Self:
        """Return the model with its robust linear starts and its bandwidth.

        ``bandwidth`` is a number, or the rule "robust" or "median", which is applied to a line's
        residuals.
        """
        model = self.changed(units=units)
        lines = starting_lines(model, rows)
        # The bandwidth comes from the residuals, so some of them must be other than 0.
        all_on_the_line = ~lines.residuals[..., 0].any(axis=-1)
        refuse_exact_fits(model, without_noise(model, lines) & all_on_the_line)
        group_count = len(rows.samples)
        line_count = lines.coefficients.shape[-2]
        constants = matched_constants(model, lines, units.standardise(rows.subsample), plain_fit)
        coefficients = lines.coefficients.reshape(group_count, line_count, -1)
        starts = np.dstack([coefficients, constants[..., 1:]])
        starts[..., 0] += constants[..., 0]
        # Half of some counts may be equal, and least trimmed squares then fits only those.
        best_line = np.abs(lines.residuals).mean(axis=-2).argmin() if self.family.discrete else 0
        means, steepness = model._typical(lines, best_line)
        if isinstance(bandwidth, str):
            bandwidth = self._bandwidth_by_rule(
                bandwidth, lines.rows.y - means, lines.residuals[..., best_line]
            )

        def by_group(value: Any) -> Any:
            if rows.stacked:
                return np.zeros((group_count, 1)) + np.reshape(value, (-1, 1))
            return float(value)

        model = model.changed(linear_starts=starts, steepness=steepness)
        return model._with_bandwidth(by_group(bandwidth), by_group(lines.shift))

    def _typical(self, lines: Lines, line: int) -> tuple[Array, float]:
        """Return each row's typical response under one of the lines, and the ``steepness``."""
        if not self.family.central:
            return np.median(lines.rows.y, axis=-1, keepdims=True), 0.0
        link = self.family.parts[0].link
        etas = lines.etas[..., line]
        trials = 1.0 if lines.rows.trials is None else lines.rows.trials
        rises = (link.inverse(etas + _LINK_STEP) - link.inverse(etas - _LINK_STEP)) / (
            2 * _LINK_STEP
        )
        return trials * link.inverse(etas), float(np.median(trials * rises))

    def _bandwidth_by_rule(self, rule: str, residuals: Array, on_the_link: Array) -> Array | float:
        """Return each group's bandwidth, from residuals on the response's scale and on the link's.

        The robust rule's width over sqrt(2) is the residuals' sigma, which a fixed scale replaces.
        The bandwidth of counts is at least 1.
        """
        if self.categorical:
            return 1.0
        # Residuals that are 0 on the link's scale are only rounding on the response's.
        residuals = on_the_link if in_bandwidths(self.family) else residuals * (on_the_link != 0)
        residuals = residuals[..., :: max(residuals.shape[-1] // SUBSAMPLE, 1)]
        varied = np.ptp(residuals, axis=-1) > 0
        widths = np.ones(residuals.shape[:-1])
        by_rule = bandwidths.by_rule(
            rule, residuals[varied][..., None], counts=self.family.discrete
        )
        widths[varied] = by_rule[:, 0] / (2**0.5 if rule == "robust" else 1)
        if in_bandwidths(self.family):
            known = self.fixed.get(self.predictors[1].intercept, widths)
            return np.where((rule == "robust") | ~varied, known, widths)
        return np.maximum(widths, 1.0) if self.family.discrete else widths

    def _with_bandwidth(self, bandwidth: Array | float, shift: Array | float) -> Self:
        """Return the model in units in which a step of 1 moves a typical law by a bandwidth."""
        unit = (
            bandwidth if in_bandwidths(self.family) else bandwidth / max(self.steepness, bandwidth)
        )
        centre = self.units.centre.copy()
        centre[..., :1] = shift if self.family.moves == "loc" else 0.0
        scales = Scales(self.units.kernel, bandwidth, shift, unit)
        return self.scaled(scales).bound(replace(self.units, centre=centre))

    def widened(self, factor: Any) -> Self:
        return self._with_bandwidth(self.scales.bandwidth * float(factor), self.scales.shift)

    def take(self, which: Any) -> Self:
        if not self.stacked:
            return self
        place = which if np.ndim(which) else (which, 0)
        scale_values = {
            name: getattr(self.scales, name)[place] for name in ("bandwidth", "shift", "unit")
        }
        starts = self.linear_starts[np.atleast_1d(which)]
        return (
            super()
            .take(which)
            .changed(scales=self.scales._replace(**scale_values), linear_starts=starts)
        )

    def candidates_by_group(self, samples: Array) -> Array:
        coordinates = self.linear_starts.copy()
        linear = self.linear_starts[..., : 1 + self.width]
        coordinates[..., : 1 + self.width] /= self.predictor_units[:, :1, None]
        coordinates[..., 1 + self.width :] -= self.origins[:, None, 1:]
        repeats_the_last = (linear[:, 1:] == linear[:, :-1]).all(axis=2)
        coordinates[:, 1:][repeats_the_last] = np.nan
        return coordinates[..., self.free]

    def tuned(self, thetas: Array, level: int) -> Self:
        return self.changed(anchor=thetas[0]) if level >= 0 and not self.stacked else self

    def with_kernel(self, kernel: Kernel) -> Self:
        scales = self.scales._replace(kernel=kernel)
        return super().with_kernel(kernel).changed(scales=scales, anchor=None)

    def quadrature_points(self, theta: Array, sample: Array) -> Block | None:
        """Return weighted rows that stand for the fitted laws, or None if they cost too much.

        Each row of the sample gives several. With slopes, only a few outcomes are affordable.
        """
        sample = sample if self.slope_count or self.row_options else sample[:, :1]
        laws = self.laws(theta, sample)
        means = np.broadcast_to(laws.values[0], sample.shape[:2])
        outcomes = None if self.stacked else self._outcomes(laws)
        if outcomes is not None:
            values = outcomes
            logs = self.family.log_density(values, [means[0, :, None]], None)
            chances = np.exp(logs)[None]
        elif self.slope_count:
            return None
        else:
            values = np.moveaxis(laws.quantile(NORMAL_GRID.reshape(-1, 1, 1)) + 0 * means, 0, -1)
            chances = np.broadcast_to(np.exp(-(NORMAL_GRID.ravel() ** 2) / 2), values.shape)
        x = np.repeat(sample[:, :, None], chances.shape[2], axis=2)
        x[..., 0] = values
        chances = chances.reshape(len(x), -1)
        return Block(x.reshape(len(x), -1, self.d), chances / chances.sum(axis=1, keepdims=True))

    @property
    def _has_only_a_mean(self) -> bool:
        return self.family.discrete and self.family.central and len(self.family.parts) == 1

    def _outcomes(self, laws: RowLaws) -> Array | None:
        """Return the counts that most rows' laws give, if those are few."""
        if not self._has_only_a_mean or self.family.takes_trials:
            return None
        most = self.family.quantile(np.array(_ALMOST_ALL), [np.quantile(laws.values[0], 0.9)], None)
        return np.arange(max(float(most), 1) + 1) if most < _FEW_OUTCOMES else None

    def count_moments(self, theta: Array, sample: Array) -> tuple[Array, Array] | None:
        if self.categorical or not self._has_only_a_mean:
            return None
        laws = self.laws(theta, sample)
        return laws.mean(), self.family.standard_deviation(laws.values, laws.trials)

    def typical_deviation(self, theta: Array, sample: Array) -> float:
        """Return the median standard deviation of the rows' laws, or 0 if it is not finite."""
        laws = self.laws(theta, sample)
        deviations = self.family.standard_deviation(laws.values, laws.trials)
        return float(np.nan_to_num(np.median(deviations), posinf=0))

    def state(self) -> dict[str, Any]:
        scales = self.scales.bandwidth, self.scales.shift, self.scales.unit
        return super().state() | {"scales": list(map(float, scales))}
