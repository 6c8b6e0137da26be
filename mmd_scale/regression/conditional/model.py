"""A regression on normal scores whose predictors are those of a user's function."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mmd_scale.arrays import nan_to_num
from mmd_scale.design.decoding import Decoder
from mmd_scale.design.design import Design
from mmd_scale.families.of_a_law import family_of
from mmd_scale.models.conditional import Conditional
from mmd_scale.models.parameters import Parameter
from mmd_scale.models.units import Standardization
from mmd_scale.regression.conditional.function import LawFunction, quietly
from mmd_scale.regression.conditional.probing import off_the_start
from mmd_scale.regression.conditional.stencils import along_axes
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.regression.specification import TRIALS, Predictor, Specification, Split
from mmd_scale.types import Array


class ConditionalRegression(ScoresRegression):
    """A regression whose predictors come from a user's function, on rows in the user's units.

    A step of 1 in theta moves the laws by about a normal score.

    ``placing`` has each parameter's origin and spread, and ``differences`` (groups, entries,
    entries) the steps of the function's derivatives.
    """

    # Nearly confounded parameters have standard errors of thousands, in theta.
    prior_width = 1e6
    placing: Mapping[str, Any] = {}
    differences: Array
    #: For each coordinate of theta, the first predictor that it moves.
    first_moved: Array

    def __init__(self, specification: Specification, fixed: Mapping[str, Any]) -> None:
        self.function: LawFunction = specification.function
        super().__init__(specification, fixed)
        self.prior = {
            k: v for k, v in self.function.definition.prior.items() if k not in self.fixed
        }
        self.stackable = self.continuous

    def _predictors(self) -> list[Predictor]:
        """Return a predictor for each of the family's parameters. The first has all covariates."""
        end = 1 + self.width
        first, *others = (part.link for part in self.family.parts)
        predictors = [Predictor(first, "", "", self.design, slice(1, end))]
        return predictors + [Predictor(link, "", "", None, slice(end, end)) for link in others]

    def _split_fixed(self, fixed: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, Any]]:
        """Return no single coefficients, since a function's parameters are fixed only whole."""
        return {}, dict(fixed)

    def _moving(self) -> list[Array]:
        """Return masks in which each predictor moves like an intercept that differs by row."""
        return [np.arange(1 + len(each.labels)) == 0 for each in self.predictors]

    def moved_by(self, predictors: Any, coefficients: int) -> Self:
        """Return the model in which only some predictors move.

        ``predictors`` has a flag for each, and ``coefficients`` is the number of theta's
        coordinates that move the first.
        """
        moving = [
            moving_entries & moves
            for moving_entries, moves in zip(self._moving(), predictors, strict=True)
        ]
        return self.changed(
            moving=moving, coefficient_count=coefficients, slope_count=max(coefficients - 1, 0)
        )

    @property
    def predictor_places(self) -> Array:
        """For each coordinate of theta, the place among the moving predictors of its first.

        A coordinate may move several predictors, of which the first speaks for all.
        """
        moving = np.flatnonzero([each.any() for each in self.moving])
        return np.searchsorted(moving, self.first_moved)

    @property
    def title(self) -> str:
        return f"{super().title} by {self.function.definition.label}"

    def parameters(self, units: Standardization) -> list[Parameter]:
        parameters = []
        for p in self.function.definition.parameters():
            origin, spread = map(np.asarray, self.placing.get(p.name, (0.0, 1.0)))
            width = self.prior_width if p.linear else None
            parameters.append(replace(p, origin=origin[()], spread=spread[()], width=width))
        return parameters

    def labels(self, columns: tuple[str, ...] | None) -> list[str]:
        return [
            p.name + (f"[{', '.join(map(str, place))}]" if place else "")
            for p, _ in self.space.free
            for place in list(np.ndindex(p.shape))[: p.size]
        ]

    def entries(self, thetas: Array) -> Array:
        """Return every parameter's values side by side, of shape (thetas, entries)."""
        values = self.space.decode(thetas)
        return np.hstack([values[p.name].reshape(len(thetas), -1) for p in self.space.parameters])

    def entry_slopes(self, thetas: Array) -> Array:
        """Return the derivatives of ``entries``, of shape (thetas, entries, p)."""
        cuts = {p.name: cut for p, cut in self.space.free}
        parts = []
        for p in self.space.parameters:
            slopes = np.zeros((len(thetas), math.prod(p.shape), self.space.size))
            parts.append(slopes)
            cut = cuts.get(p.name)
            if cut:
                slopes[..., cut] = p.jacobian(thetas[:, cut])
        return np.hstack(parts)

    def split(self, x: Array) -> Split:
        rows = super().split(x)
        if self.family.takes_trials:
            rows.given[TRIALS] = self.function.trials(rows.x)
        return rows

    def etas(self, thetas: Array, rows: Split) -> list[Array]:
        """Return each predictor. A later one that is the same in all rows has one column."""
        first, *others = self.function.predictors(self.entries(thetas), rows.x)
        return [
            first,
            *(
                predictor[:, :1] if (predictor == predictor[:, :1]).all() else predictor
                for predictor in others
            ),
        ]

    def etas_from(self, values: Mapping[str, Any], rows: Split) -> list[Array]:
        """Return each predictor from values by name, with NaN for a row that lacks a covariate."""
        etas = self.function.predictors(self._flat(values), nan_to_num(rows.x))[:, 0]
        return list(np.where(np.isnan(rows.x).any(axis=1), np.nan, etas))

    def eta_covariance(self, values: Mapping[str, Any], root: Array, rows: Split) -> Array:
        entries = self._flat(values)
        finite_covariance = nan_to_num(root[: entries.size] @ root[: entries.size].T)
        errors = np.sqrt(np.abs(np.diag(finite_covariance)))
        # A step is small beside its entry's error, yet is not lost in the entry's rounding.
        steps = np.maximum(1e-4 * errors, 1e-9 * np.abs(entries) * (errors > 0))
        by_predictor = self.function.slopes(entries, along_axes(steps), nan_to_num(rows.x))
        slopes = by_predictor[:, 0].swapaxes(0, 1)
        return slopes @ finite_covariance @ slopes.mT

    def _flat(self, values: Mapping[str, Any]) -> Array:
        """Return values by name as one row of entries, of shape (1, entries)."""
        return np.concatenate([np.ravel(values[p.name]) for p in self.space.parameters])[None]

    def take(self, which: Any) -> Self:
        if not self.stacked:
            return self
        other = super().take(which)
        placing = {p.name: (p.origin, p.spread) for p in other.space.parameters}
        return other.changed(placing=placing, differences=self.differences[np.atleast_1d(which)])

    def state(self) -> dict[str, Any]:
        decoder = self.function.decoder
        decoding = {
            "types": dict(decoder.types),
            "flat": decoder.flat,
            "typical_row": list(self.function.typical_row),
            "mark": _fingerprint(self.function),
        }
        return super().state() | {"function": decoding | {"broadcasts": self.function.broadcasts}}

    def arrays(self) -> dict[str, Any]:
        moves = [bool(moving[0]) for moving in self.moving], self.coefficient_count
        arrays = {"placing": self.placing, "differences": self.differences, "moves": moves}
        return super().arrays() | arrays

    def with_arrays(self, state: Mapping[str, Any]) -> Self:
        steps = np.array(state["differences"], float)
        if steps.ndim == 2:  # as in version 2
            steps = along_axes(steps)
        attributes = {"placing": state["placing"], "differences": steps}
        return super().with_arrays(state).moved_by(*state["moves"]).changed(**attributes)


def regression_for(specification: Specification, fixed: Mapping[str, Any]) -> ScoresRegression:
    """Return the regression on normal scores of a specification, in the user's units."""
    model_class = ConditionalRegression if specification.function else ScoresRegression
    return model_class(specification, fixed)


def restored_function(definition: Any, design: Design, state: Mapping[str, Any]) -> LawFunction:
    """Return the function of a saved model, or refuse another ``definition`` than it had."""
    if not isinstance(definition, Conditional):
        raise ValueError("the model is a function of yours, which is code: pass it again as model=")
    decoder = Decoder(design, state["types"], state["flat"])
    typical_row = tuple(state.get("typical_row", ()))
    table = decoder(np.tile(typical_row or np.ones(design.width), (2, 1)))
    definition = definition.for_table(table)
    with quietly():
        family = family_of(*definition(off_the_start(definition), table))
    function = LawFunction(definition, family, decoder, state["broadcasts"], typical_row)
    shapes, entries, expected = state["mark"]
    if _fingerprint(function)[0] != shapes or not np.allclose(
        _at_ones(function, entries), expected, 1e-6
    ):
        raise ValueError("model is not the function that was fitted: it gives another law")
    return function


def _fingerprint(function: LawFunction) -> list[Any]:
    """Return what shows, when a fit is opened, that a function is the one that was fitted.

    That is its family and parameters, some values of them, and the predictors there.
    """
    entries = np.concatenate([np.ravel(v) for v in off_the_start(function.definition).values()])
    shapes = [f"{name}{value.shape}" for name, value in function.definition.start.items()]
    return [[function.family.name, *shapes], entries.tolist(), _at_ones(function, entries)]


def _at_ones(function: LawFunction, entries: Any) -> list[float]:
    """Return the predictors at a row of ones and a row of twos, or [] if a look-up fails."""
    x = np.ones((2, function.decoder.design.width)) * [[1], [2]]
    try:
        predictors = function.predictors(np.array([entries], float), x)
    except LookupError:  # such rows may have codes that the function does not know
        return []
    return nan_to_num(predictors, posinf=0, neginf=0).ravel().tolist()  # type: ignore[no-any-return]
