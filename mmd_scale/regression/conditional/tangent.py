"""The chain rule from a function's predictors to theta, which holds at one theta only."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mmd_scale.arrays import nan_to_num, times_vector
from mmd_scale.matrices import inverse_of_positive
from mmd_scale.regression.conditional.model import ConditionalRegression
from mmd_scale.regression.equations import Equations, chain_rule
from mmd_scale.regression.gradients import Gradients
from mmd_scale.regression.observations import less_location
from mmd_scale.regression.row_terms import Comparison, RowTerms, diagonals
from mmd_scale.regression.scores_metric import Rung
from mmd_scale.types import Array

# A row of less closeness is rejected. It adds no information, however steep the function is there.
_REJECTED = 1e-3
# A step is accepted if its true change of the predictors differs from the linearised one by at most
# this share of the latter's norm.
_MISS = 0.3
_CORRECTIONS = 3  # tries of a step at one length, after which it is shortened to a third
_SHORTENINGS = 10  # lengths, of which the last is so short that the step is then given up


@dataclass(frozen=True)
class Tangent(Equations):
    """The equations of a function taken as linear about ``theta``, as by Gauss and Newton."""

    model: ConditionalRegression
    theta: Array = field(kw_only=True)

    @cached_property
    def _moving(self) -> list[int]:
        return self.model.moving_predictors

    @cached_property
    def _etas(self) -> list[Array]:
        return self.model.etas(self.theta, self.rows)

    @cached_property
    def slopes(self) -> Array:
        """The moving predictors' slopes in theta, as (predictors, groups, rows, p)."""
        model = self.model
        entries = self.model.entries(self.theta)
        by_entry = model.function.slopes(entries, model.differences, self.rows.x)
        slopes = by_entry[self._moving] @ model.entry_slopes(self.theta)
        slopes[:, ~np.isfinite(sum(self._etas))] = 0.0
        return slopes

    @cached_property
    def gradients(self) -> list[Gradients]:
        every_coordinate = slice(self.model.space.size)
        return [Gradients(every_coordinate, each.mT) for each in self.slopes]

    def compared(self, theta: Array) -> Comparison:
        """Return the rows beside their laws at a theta.

        A location is taken out of the rows, lest a step in it be lost in rounding.
        """
        rows = self.rows
        etas = self._etas if theta is self.theta else self.model.etas(theta, self.rows)
        origin: Any = 0.0
        if self.model.family.moves == "loc":
            origin = etas[0]
            rows = less_location(rows, origin)
            etas = [np.zeros(origin.shape), *etas[1:]]
        stretch = self.model.stretch
        return Comparison(self.model, rows, etas, stretch, self.memory, origin, self.noise)

    def terms(self, compared: Comparison, rung: Rung, derivatives: bool = True) -> RowTerms:
        """Return the rows' terms, with the information of rejected rows set to 0.

        That of the others is scaled up to stand for all the rows, by at most a factor of 2.
        """
        if rung.is_top:
            return super().terms(compared, rung, derivatives)
        terms = compared.terms(rung.width, derivatives)
        if terms.information is None:
            return terms
        kept = terms.closeness > _REJECTED
        share = np.maximum(kept.mean(axis=1, keepdims=True), 0.5)
        return terms._replace(information=np.where(kept, terms.information, 0.0) / share)

    def curvature_correction(self, terms: RowTerms) -> Callable[[Array, Array], Array]:
        """Return what takes a step to one that moves the rows' laws as the tangent says.

        It follows a curved valley by a few corrections, and shortens a step where they fail.
        """
        assert terms.information is not None
        metric = self._weighted(terms.information) / self.weights.sum(axis=1)[:, None]
        return _Bending(self, diagonals(metric))


@dataclass(frozen=True)
class _Bending:
    """The correction of steps for a function's curvature.

    ``metric`` weighs a change in each moving predictor of each row.
    """

    tangent: Tangent
    metric: Array

    def __call__(self, step: Array, held: Array) -> Array:
        """Return each group's corrected step, or 0 if none serves.

        The corrections leave alone the coordinates that are ``held`` at a bound.
        """
        tangent = self.tangent
        corrected = 0 * step
        groups = np.arange(len(step))
        slopes = tangent.slopes
        # A miss of a hundredth of a standard error is always allowed. This is its square.
        negligible = 1e-4 / self.metric.shape[-1]
        for shortened in range(_SHORTENINGS):
            tried = step[groups] / 3**shortened
            wanted = (slopes[:, groups] @ tried[..., None])[..., 0]
            with np.errstate(all="ignore"):  # as beside a pole of the function
                squared_change = (self.metric[:, groups] * wanted**2).sum(axis=(0, 2))
            allowed = _MISS**2 * squared_change + negligible
            for _ in range(_CORRECTIONS):
                metric = self.metric[:, groups]
                with np.errstate(all="ignore"):
                    miss = np.where(metric > 0, self._change(groups, tried) - wanted, 0.0)
                    near = (metric * miss**2).sum(axis=(0, 2)) <= allowed
                corrected[groups[near]] = tried[near]
                if near.all():
                    return corrected
                groups, tried, allowed = groups[~near], tried[~near], allowed[~near]
                wanted, miss = wanted[:, ~near], np.clip(nan_to_num(miss[:, ~near]), -1e99, 1e99)
                free = slopes[:, groups] * ~held[groups, None]
                weighted = (free * metric[:, ~near, :, None]).mT
                inverse = inverse_of_positive((weighted @ free).sum(axis=0))
                pull = (weighted @ miss[..., None]).sum(axis=0)[..., 0]
                tried = tried - times_vector(inverse, pull)
        return corrected

    def _change(self, groups: Array, step: Array) -> Array:
        """Return the change of the moving predictors by a step, as (predictors, groups, rows)."""
        tangent, x = self.tangent, self.tangent.rows.x
        entries = tangent.model.take(groups).entries(tangent.theta[groups] + step)
        moved = tangent.model.function.predictors(entries, x[groups] if x.ndim > 2 else x)
        return np.array([moved[k] - tangent._etas[k][groups] for k in tangent._moving])


@chain_rule.register
def _(model: ConditionalRegression, equations: Equations, theta: Array) -> Equations:
    return Tangent(model, equations.block, equations.memory, equations.kept, theta=theta)
