"""The equations of theta alone in a model with effects, which follow theta as it moves.

They let the sandwich of a plain regression serve such a model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mmd_scale.estimation.multilevel.point import Point
from mmd_scale.estimation.multilevel.view import View
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.gradients import Gradients
from mmd_scale.regression.row_terms import Comparison, RowTerms
from mmd_scale.regression.scores_metric import Rung
from mmd_scale.types import Array


@dataclass(frozen=True)
class Followed(Equations):
    """Theta's equations at a ``point``, where the effects fall by ``loadings`` as theta rises."""

    point: Point = field(kw_only=True)
    loadings: list[Array] = field(kw_only=True)

    @property
    def constructor(self) -> Callable[..., Equations]:
        return functools.partial(Followed, point=self.point, loadings=self.loadings)

    @cached_property
    def _view(self) -> View:
        return View(self.point, self.block, None if self.kept is None else self.kept[0])

    @cached_property
    def gradients(self) -> list[Gradients]:
        """Each predictor's gradients in theta. The first's allow for the effects' response."""
        view = self._view
        if not self.loadings:  # so that sparse gradients stay sparse
            return view.plain_equations.gradients
        first, *others = view.plain_equations.gradients
        size = len(self.point.theta)
        slopes = first.mapped(np.eye(size)[None, :, first.places])
        for members, loadings in zip(view.members, self.loadings, strict=True):
            slopes -= members.times(loadings).T
        return [Gradients(slice(size), slopes), *others]

    def attached(self, compared: Comparison) -> Array:
        return self._view.kept[None]

    def terms(self, compared: Comparison, rung: Rung, derivatives: bool = True) -> RowTerms:
        """Return the rows' terms averaged over the effects, times their levels' trust."""
        view = self._view
        terms = view.averaged(view.terms_by_node(rung, slopes=derivatives), rung)
        terms = self.counting_rows(terms) if rung.is_top else terms
        if not derivatives:
            return RowTerms(terms.contributions * view.trust)
        contributions, slopes, information = terms
        assert slopes is not None and information is not None
        if self.point.shapes or not self.point.observed_information:
            slopes[1:-1, 1:] *= 1 - self.random_leverages(terms)
            information[1:, 1:] *= 1 - view.leverages(terms)
        if self.point.shapes:  # the information is then the observed one, which is the Jacobian
            slopes[:-1] = information
        return RowTerms(contributions * view.trust, slopes * view.trust, information * view.trust)

    def variance(self, k: int, information: Array) -> Array:
        """Return a plain regression's variance, with the effects' added for the first predictor."""
        variance = super().variance(k, information)
        if k > 0:
            return variance
        of_absorbed = self._view.absorbed_variance * self.own_weights / self.point.weight_unit
        return variance + self._view.random_variance + of_absorbed

    def random_leverages(self, terms: RowTerms) -> Array:
        """Return each row's leverage on its own random effects, at most 1."""
        assert terms.information is not None
        return np.minimum(self._view.random_variance * terms.information[0, 0], 1)
