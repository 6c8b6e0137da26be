"""Regression: each row is a response and its covariates, and has a law of its own."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, ndtri

from mmd_scale.arrays import nan_to_num, times_vector
from mmd_scale.data.assembly import Columns
from mmd_scale.design.design import Design, response_column
from mmd_scale.design.groupings import Grouping
from mmd_scale.design.saving import design_state
from mmd_scale.errors import nearest
from mmd_scale.families.catalogue import family_state
from mmd_scale.families.classes import Classes
from mmd_scale.families.links import IDENTITY, LOG
from mmd_scale.families.row_laws import RowLaws
from mmd_scale.models.base import Model
from mmd_scale.models.parameters import Coefficients, Parameter, Values
from mmd_scale.models.units import Standardization
from mmd_scale.regression.effects import OUTLYING, Effects, memberships
from mmd_scale.regression.noise_by_weight import NoiseByWeight
from mmd_scale.regression.specification import (
    CENSORED,
    CENSORED_TO,
    HIGH,
    LOW,
    OFFSET,
    SE,
    Predictor,
    Specification,
    Split,
)
from mmd_scale.types import Array

_ROUNDING = 1e-6  # the relative error of a number that went through single precision
_LINK_STEP = 1e-6  # of central differences, for the slope of a link


class Regression(Model):
    """A model in which each row's law has parameters that depend on the row's covariates.

    Each predictor is ``origin + step * (theta's intercept + standardised x . coef)``.

    ``units`` standardises the covariates, and only shifts the response. ``origins`` and
    ``predictor_units`` have the shape (groups, predictors).
    """

    #: The width of the default prior of a coefficient, in theta, unless that is the usual one.
    prior_width: float | None = None
    origins: Array
    predictor_units: Array
    #: Those of each grouping, once they are fitted. They are then part of every row's offset.
    effects: Sequence[Effects] = ()
    noise_by_weight = NoiseByWeight()

    def __init__(self, specification: Specification, fixed: Mapping[str, Any]) -> None:
        self.specification, self.family = specification, specification.family
        #: Whether it is one law for all rows, with no design.
        self.plain = specification.design is None
        self.design = specification.design or Design(width=0, names=None)
        self.name = self.family.name
        #: The number of the first predictor's covariates.
        self.width = self.design.width
        self.row_options = specification.row_options
        self.predictors = self._predictors()
        self.predictor_units = np.ones((1, len(self.predictors)))
        self.origins = 0 * self.predictor_units
        #: ``known`` has each predictor's fixed coefficients by name, with NaN for a free one.
        self.known, wholly_fixed = self._split_fixed(fixed)
        self.groupings = specification.groupings
        self.grouping_width = sum(each.width for each in self.groupings)
        row_width = self.predictors[-1].columns.stop + self.grouping_width + len(self.row_options)
        super().__init__(wholly_fixed, row_width)
        self.given = dict(fixed)
        self.continuous = not self.family.discrete
        self.stepped = self.family.discrete
        #: For each predictor, which of its intercept and its coefficients theta holds.
        self.moving: list[Any] = self._moving()
        #: Those of them that the rows alone must determine, since they have no penalty.
        self.unpenalised = [moving.copy() for moving in self.moving]
        for predictor, unpenalised in zip(self.predictors, self.unpenalised, strict=True):
            if not predictor.design:
                continue
            for smooth in predictor.design.smooths:
                unpenalised[1 + smooth.penalised] = False
        # A plain law is fitted by maximum likelihood, but the mean of studies by REML.
        by_reml = not self.plain or SE in self.row_options
        #: How many entries of the first predictor each cost the residuals a degree of freedom.
        self.coefficient_count = int(self.unpenalised[0].sum()) if by_reml else 0
        #: The number of the first predictor's free coefficients, without its intercept.
        self.slope_count = int(self.moving[0][1:].sum())
        #: Whether the response is a class, of two or of more.
        self.categorical = self.family.categorical

    def _predictors(self) -> list[Predictor]:
        """Return a predictor for each parameter of the law, with its columns in a row."""
        predictors = list[Predictor]()
        start = 1
        specification = self.specification
        for k, part in enumerate(specification.parts):
            design = specification.others.get(part.name) if k else specification.design
            prefix = f"{part.name}_" if k else ""
            link = part.link if k else specification.link or part.link
            if specification.family.name == "multinomial":  # whose first class is like any other
                prefix = f"{part.name}_"
            names = (f"{prefix}intercept", f"{prefix}coef") if design else (part.name, "")
            columns = slice(start, start + (design.width if design else 0))
            start = columns.stop
            predictors.append(Predictor(link, *names, design, columns))
        return predictors

    def _moving(self) -> list[Array]:
        """Return a mask for each predictor: which of its intercept and coefficients are free."""
        flags = {p.name: p.moving for p in self.space.parameters}
        return [
            np.r_[flags[each.intercept], flags.get(each.coef, [])].astype(bool)
            for each in self.predictors
        ]

    def _split_fixed(self, fixed: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, Any]]:
        """Return the fixed coefficients, and the parameters that are wholly fixed, each by name.

        The first has an array for each predictor's ``coef``, with NaN for a free coefficient.
        """
        names = [p.name for p in self._law_parameters()]
        names += [name for p in self.predictors for name in (p.intercept, p.coef) if name]
        whole_parameters = {key: value for key, value in fixed.items() if key in names}
        single_coefficients = {key: value for key, value in fixed.items() if key not in names}
        known = {p.coef: np.full(len(p.labels), np.nan) for p in self.predictors if p.coef}
        places = {label: (p.coef, k) for p in self.predictors for k, label in enumerate(p.labels)}
        for name in known:
            if isinstance(whole_parameters.get(name), Mapping):
                single_coefficients |= {
                    f"{name}[{key}]": value for key, value in whole_parameters.pop(name).items()
                }
        for key, value in single_coefficients.items():
            place = places.get(key) or places.get(f"coef[{key}]")
            if not place:
                listed = [*dict.fromkeys(names), *places]
                raise ValueError(
                    f"fixed names the unknown parameter {key!r}{nearest(key, listed)}; "
                    f"the {self.name} model has {', '.join(listed[:30])}"
                )
            coef, index = place
            if coef in whole_parameters:
                raise ValueError(f"fixed names both {coef!r} and {key!r}: give one")
            if value is not None:
                known[coef][index] = Parameter(key).hold(value).held
        wholly_fixed = {name: each for name, each in known.items() if not np.isnan(each).any()}
        return known, wholly_fixed | whole_parameters

    @property
    def title(self) -> str:
        specification = self.specification
        given = {*self.row_options, *specification.constants}
        words = {
            "censored": given & {CENSORED, CENSORED_TO},
            "truncated": given & {LOW, HIGH},
            "hurdle": specification.zeros == "hurdle",
            "zero-inflated": specification.zeros == "inflated",
            "multilevel": any(not each.absorbed for each in self.groupings),
            self.name: True,
            "regression": not self.plain,
        }
        title = " ".join(word for word, applies in words.items() if applies)
        if specification.link:
            title += f" with the {specification.link.name} link"
        return f"{title} with known errors" if SE in self.row_options else title

    @property
    def bandwidth(self) -> Array:
        """One number, for the response, which is 1 until a fit has set it."""
        return np.ones(1)

    @property
    def covariate_columns(self) -> slice:
        """The columns of a row that hold the first predictor's covariates."""
        return self.predictors[0].columns

    def _law_parameters(self) -> list[Parameter]:
        """Return a plain law's ``loc`` and ``scale``, where SciPy has them and the family not.

        They stay at their defaults.
        """
        names = {part.name for part in self.family.parts}
        of_scipy = ["loc"] if self.family.discrete else ["loc", "scale"]
        defaults = of_scipy if self.plain else []
        return [Parameter(name) for name in defaults if name not in names]

    def parameters(self, units: Standardization) -> list[Parameter]:
        parameters = self._law_parameters()
        stacked = units.centre.ndim > 1
        groups = slice(None) if stacked else 0
        for k, each in enumerate(self.predictors):
            origin, step = self.origins[groups, k], self.predictor_units[groups, k]
            if each.design:
                parameters += self._linear_parameters(each, units, origin, step)
            elif each.link == LOG:
                parameters.append(Parameter(each.intercept, lower=0.0, unit=np.exp(origin)))
            else:
                width = self.prior_width if self.categorical and each.link == IDENTITY else None
                bounds = each.link.lower, each.link.upper
                constant = Parameter(each.intercept, (), *bounds, origin, step, width=width)
                if k in self.family.cuts:
                    constant = _centred_against(constant, intercept=parameters[0])
                parameters.append(constant)
        order = {"loc": 1, "scale": 2, "zero": 3}  # SciPy's, after the shapes
        return sorted(parameters, key=lambda p: order.get(p.name, 0)) if self.plain else parameters

    def _linear_parameters(
        self,
        predictor: Predictor,
        units: Standardization,
        origin: Array | float,
        step: Array | float,
    ) -> list[Parameter]:
        """Return the intercept and the coefficients of a linear predictor, with their units."""
        centre, spread = (each[..., predictor.columns] for each in (units.centre, units.bandwidth))
        known = self.known[predictor.coef]
        is_first = predictor is self.predictors[0]
        coef = Parameter(
            predictor.coef,
            known.shape,
            unit=np.expand_dims(step, -1) / spread,
            width=self.prior_width,
            dims=(predictor.coef.removesuffix("coef") + "covariate",),
            labels=None if is_first or not predictor.design else predictor.design.names,
        )
        moving = np.isnan(known)
        if moving.any() and not moving.all():
            coef = Coefficients(**vars(coef), known=coef.from_user(known))
        centring = (centre / spread)[..., moving] if centre.any() else None
        intercept = Parameter(predictor.intercept, shift=origin, unit=step, width=self.prior_width)
        return [replace(intercept, centring=centring, centred_by=predictor.coef), coef]

    def labels(self, columns: tuple[str, ...] | None) -> list[str]:
        free = {
            p.coef: itertools.compress(p.labels, np.isnan(self.known[p.coef]))
            for p in self.predictors
            if p.coef
        }
        return [next(free[name]) if name in free else name for name in self.space.labels]

    def columns(self, data: Any, covariates: Any) -> list[Columns]:
        """Return the response and every predictor's covariates, from the arguments of a fit."""
        if not self.plain:
            table = data if self.design.formula else covariates
            others = (each.design.covariates(table) for each in self.predictors[1:] if each.design)
            levels = (columns for each in self.groupings for columns in each.encoded(table))
            return [*self.design.columns(data, covariates, self._class_labels), *others, *levels]
        if covariates is not None:
            raise ValueError("give covariates if the fit was a regression, and only then")
        return [response_column(data, self._class_labels)]

    @property
    def _class_labels(self) -> Sequence[Any]:
        return self.family.labels if isinstance(self.family, Classes) else ()

    @property
    def takes_a_unit(self) -> bool:
        """Whether a count family may rescale the responses, with an offset to make up for it."""
        specification = self.specification
        given = {*self.row_options, *specification.constants} - {OFFSET}
        special = given or specification.link or specification.zeros or specification.function
        return self.family.discrete and self.metric == "scores" and not (special or self.plain)

    @property
    def response_unit(self) -> float:
        """What the responses of standardised rows were divided by."""
        return (
            float(self.units.bandwidth.flat[0])
            if self.family.discrete and self.metric == "scores"
            else 1.0
        )

    @cached_property
    def fitted_unit(self) -> float:
        """The fit's ``response_unit``, which a model for rows in the user's units is given."""
        return self.response_unit

    @property
    def moving_predictors(self) -> list[int]:
        """The indices of the predictors that have any free entry."""
        return [k for k, moving in enumerate(self.moving) if moving.any()]

    @property
    def fits_a_spread(self) -> bool:
        """Whether any of the family's parameters but the first is free."""
        return any(each.any() for each in self.moving[1 : len(self.family.parts)])

    @property
    def mean_sets_the_spread(self) -> bool:
        """Whether the responses are counts whose family has no free parameter but their mean."""
        return self.family.discrete and not (self.categorical or self.fits_a_spread)

    def groupings_for_new_rows(self, lenient: bool) -> tuple[Grouping, ...]:
        """Return the groupings, changed so that a level without any fitted row counts as new."""
        return tuple(
            grouping.for_new_rows(lenient, np.flatnonzero(np.isnan(effects.outlier_scores)))
            for grouping, effects in zip(self.groupings, self.effects, strict=True)
        )

    def lenient(self) -> Self:
        """Return the model for which an unseen level, or a value beyond a spline, is missing."""
        predictors = [
            each._replace(design=each.design and replace(each.design, lenient=True))
            for each in self.predictors
        ]
        groupings = self.groupings_for_new_rows(lenient=True)
        design = replace(self.design, lenient=True)
        return self.changed(predictors=predictors, design=design, groupings=groupings)

    def split(self, x: Array) -> Split:
        """Return rows taken apart into responses, covariates, given values and levels.

        Rows that are still packed come in the user's units, and are standardised here. Any fitted
        effects are added to the offset.
        """
        y = x[..., 0]
        unit = self.response_unit
        if self.family.takes_trials:  # a share times its trials is whole only to rounding
            y = np.where(np.abs(y - np.round(y)) < _ROUNDING * y, np.round(y), y)
        packing = self.design.packing
        centre = self.units.centre
        covariates: list[Any] = [x[..., each.columns] for each in self.predictors]
        if packing and x.shape[-1] < self.d:
            units = [(centre[p.columns], self.units.bandwidth[p.columns]) for p in self.predictors]
            y = (y - centre[0]) / unit
            covariates[0] = packing.sparse(x, *units[0])
            for k, each in enumerate(self.predictors[1:], 1):
                block = x[:, each.columns.start - packing.saved : each.columns.stop - packing.saved]
                covariates[k] = (block - units[k][0]) / units[k][1]
        option_columns = {
            name: x[..., k] for k, name in enumerate(self.row_options, -len(self.row_options))
        }
        given = {**self.specification.constants, **option_columns}
        for name in given.keys() & {LOW, HIGH, CENSORED_TO}:
            given[name] = given[name] - centre[..., :1]
        if unit != 1:
            given[OFFSET] = given.get(OFFSET, 0.0) - np.log(unit)
        if not self.groupings:
            return Split(y, covariates, given)
        end = x.shape[-1] - len(self.row_options)
        grouping_columns = x[..., end - self.grouping_width : end].reshape(-1, self.grouping_width)
        members = memberships(self.groupings, grouping_columns)
        for membership, effects in zip(members, self.effects, strict=False):
            given[OFFSET] = given.get(OFFSET, 0.0) + membership.times(effects.values)
        return Split(y, covariates, given, members)

    def heeded(self, rows: Split) -> Array | bool:
        """Return which rows are in no level that the fit has found to be an outlier."""
        by_factor = [
            ~(effects.outlier_scores[members.levels] > OUTLYING) | members.new
            for members, effects in zip(rows.members, self.effects, strict=False)
        ]
        return np.all(by_factor, axis=0)

    def etas(self, thetas: Array, rows: Split) -> list[Array]:
        """Return each predictor, of shape (thetas, rows or 1), less any shift of the response."""
        values = self.space.decode(thetas)
        etas = []
        for k, (each, x) in enumerate(zip(self.predictors, rows.covariates, strict=True)):
            predictor = values[each.intercept][:, None]
            origin = self.origins[:, k, None]
            if k == 0:
                origin = origin - self.units.centre[..., :1] + rows.offset
            if not each.design:
                predictor = each.link.apply(predictor)
            elif each.design.width:
                coef = values[each.coef]
                predictor = predictor + (times_vector(x, coef) if x.ndim == 3 else coef @ x.T)
            etas.append(origin + self.predictor_units[:, k, None] * predictor)
        return etas

    def etas_from(self, values: Mapping[str, Any], rows: Split) -> list[Array]:
        """Return each predictor from values by name, for rows that are in the user's units."""
        etas = [
            values[each.intercept] + x @ values[each.coef]
            if each.design
            else each.link.apply(values[each.intercept])
            for each, x in zip(self.predictors, rows.covariates, strict=True)
        ]
        return [etas[0] + rows.offset, *etas[1:]]

    def eta_covariance(self, values: Mapping[str, Any], root: Array, rows: Split) -> Array:
        """Return the covariance of each row's k predictors, of shape (rows, k, k).

        ``root`` is a root of the covariance of all the entries. The doubt about any effects is
        added to the first predictor's variance.
        """
        designs = []
        row_count = len(rows.y)
        for each, x in zip(self.predictors, rows.covariates, strict=True):
            design = np.c_[np.ones(row_count), x if isinstance(x, np.ndarray) else x.toarray()]
            if not each.design:  # whose entry is not on the link's scale
                eta = each.link.apply(values[each.intercept])
                rise = each.link.inverse(eta + _LINK_STEP) - each.link.inverse(eta - _LINK_STEP)
                design *= 2 * _LINK_STEP / rise
            designs.append(design)
        effects_variance = np.zeros(row_count)
        for members, effects in zip(rows.members, self.effects, strict=True):
            designs[0] = designs[0] - members.times(effects.loadings)
            effects_variance += members.variance(effects.variances, effects.covariance)
        ends = np.cumsum([0, *(x.shape[1] for x in designs)])
        places = list(map(slice, ends, ends[1:]))
        roots = [x @ nan_to_num(root[place]) for x, place in zip(designs, places, strict=True)]
        covariances = np.array([[np.vecdot(a, b) for b in roots] for a in roots]).T
        covariances[:, 0, 0] += effects_variance
        return covariances

    def laws_at(self, etas: Sequence[Any], rows: Split) -> RowLaws:
        """Return the rows' laws at some values of the predictors."""
        first = etas[0]
        low = rows.given.get(LOW)
        link = self.specification.link
        if link:
            with np.errstate(all="ignore"):
                first = self.family.parts[0].link.apply(link.inverse(first))
        if low is not None and self.family.discrete:
            # A count at the limit can be seen, so the law's own limit lies just under it. A limit
            # of 0 would then say nothing, and so it means that zeros cannot be seen.
            low = np.where(low == 0, 0.0, np.ceil(low) - 1)
        high, zeros = rows.given.get(HIGH), self.specification.zeros
        return RowLaws(self.family, [first, *etas[1:]], rows.trials, low, high, zeros)

    def laws(self, theta: Array, x: Array) -> RowLaws:
        """Return the laws of standardised rows. Their arrays have a first axis of groups."""
        rows = self.split(x if self.stacked else x.reshape(x.shape[-2:]))
        return self.laws_at(self.etas(np.atleast_2d(theta), rows), rows)

    def take(self, which: Any) -> Self:
        if not self.stacked:
            return self
        origins, steps = (
            np.atleast_2d(each[which]) for each in (self.origins, self.predictor_units)
        )
        return super().take(which).changed(origins=origins, predictor_units=steps)

    def simulated(self, theta: Array, sample: Array, rng: np.random.Generator) -> Array:
        """Return the sample with each response drawn from its row's law, and none censored."""
        responses = np.ravel(self.laws(theta, sample).draw(rng, len(sample)))
        drawn = np.column_stack([responses, sample[:, 1:]])
        for k, name in enumerate(self.row_options, -len(self.row_options)):
            uncensored = {CENSORED: 0.0, CENSORED_TO: drawn[:, 0] + self.units.centre[..., 0]}
            drawn[:, k] = uncensored.get(name, drawn[:, k])
        return drawn

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        return self.law_of(values).draw(rng, size)[:, None]

    def law_of(self, values: Mapping[str, Any]) -> RowLaws:
        """Return a plain law in the user's units, as it is before any truncation."""
        if not self.plain:
            raise ValueError(
                "a regression has a law for each row: use predict(rows, quantiles=...)"
            )
        etas = [np.expand_dims(p.link.apply(values[p.intercept]), -1) for p in self.predictors]
        return self.laws_at(etas, Split(np.empty(0), [], {}))

    def quantile(self, theta: Array, levels: Array) -> Array:
        return self.law_of(self.space.values_at(theta)).quantile(ndtri(levels))

    def cumulative(self, values: Values, column: int, x: Array) -> Array | None:
        limits = dict(self.specification.constants)
        laws = self.laws_at(self.law_of(values).coordinates, Split(x, [], limits))
        return ndtr(laws.score(np.floor(x) if self.family.discrete else x))

    def state(self) -> dict[str, Any]:
        specification = self.specification
        return family_state(self.family) | {
            "design": specification.design and design_state(specification.design),
            "others": {name: design_state(design) for name, design in specification.others.items()},
            "link": specification.link and specification.link.name,
            "zeros": specification.zeros,
            "tail": list(specification.row_options),
            "constants": dict(specification.constants),
            "metric": self.metric,
            "unit": self.response_unit,
            "groupings": [each.state() for each in self.groupings],
            "effects": [[array.tolist() for array in each] for each in self.effects],
        }


def _centred_against(cut: Parameter, intercept: Parameter) -> Parameter:
    """Return a cut between classes, which makes up for centred covariates in place of an intercept.

    A fall of all the cuts does what a rise of the intercept would.
    """
    if intercept.centring is None:
        return cut
    centring = -intercept.centring * intercept.unit / cut.unit
    return replace(cut, centring=centring, centred_by=intercept.centred_by)
