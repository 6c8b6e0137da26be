"""The estimating equations of a regression on normal scores, summed over rows, in theta.

Theta has p coordinates. A vector of length p + 1 has a sum of the rows' closeness after them, from
which comes the share of the rows that the laws explain. Every array has a first axis of groups.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, singledispatch
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mmd_scale.arrays import nan_to_num
from mmd_scale.data.rows import Block
from mmd_scale.families.row_laws import NO_LIMIT
from mmd_scale.matrices import inverse_of_positive
from mmd_scale.regression import bulk
from mmd_scale.regression.directions import Directions
from mmd_scale.regression.gradients import Gradients
from mmd_scale.regression.observations import check_given, possible
from mmd_scale.regression.row_terms import Comparison, RowTerms, diagonals
from mmd_scale.regression.scores_metric import Attachment, Rung, ScoresRegression
from mmd_scale.regression.specification import CENSORED, CENSORED_TO, Split
from mmd_scale.types import Array, SparseArray

# The cap on a leverage h in HC3's 1 / (1 - h). Beyond it, a row's residual is mostly rounding.
_MOST_LEVERAGE = 0.8
# The costly cached properties that depend only on the rows, and so can pass to a copy.
_RADII = ("squared_radii", "squared_radii_by_view")
_CACHED_OF_ROWS = ("rows", "gradients", *_RADII)
_ROUNDING = 1e-9  # in standard units, a covariate this near to the user's 0 is 0


class Sums(NamedTuple):
    """Weighted sums over the rows, in theta's p coordinates.

    ``pulls`` (groups, p + 1) adds up the rows' pulls and, last, their closeness. ``jacobian``
    (groups, p + 1, p) is minus the derivative of that in theta. ``information`` has the shape
    (groups, p, p).
    """

    pulls: Array
    jacobian: Array
    information: Array


@dataclass(frozen=True)
class Equations:
    """The equations of a block of standardised rows, or of stacked groups' rows."""

    model: ScoresRegression
    block: Block
    #: The cache of ``directions``, by the kernel's width and the laws' shapes.
    memory: dict[Any, Directions] = field(default_factory=dict)
    #: A mask (groups, rows) of the rows that the top rung keeps. If it is None, the limits of the
    #: model's attachment say which those are.
    kept: Array | None = None

    @cached_property
    def rows(self) -> Split:
        """The block's rows taken apart, once their trials and limits are checked."""
        rows = self.model.split(self.block.x)
        check_given(rows)
        return rows

    @cached_property
    def weights(self) -> Array:
        """Each row's weight, of shape (groups, rows)."""
        return np.atleast_2d(self.block.weights)

    @property
    def size(self) -> int:
        """The number of rows in each group."""
        return self.weights.shape[1]

    @cached_property
    def counts(self) -> Array:
        """How many rows of data each row stands for, of shape (groups, rows)."""
        return np.atleast_2d(self.block.counts) if self.block.extra else np.ones(self.weights.shape)

    @cached_property
    def own_weights(self) -> Array:
        """The weight of each one of the rows of data that a row stands for: (groups, rows)."""
        return self.weights / self.counts if self.block.extra else self.weights

    @property
    def unequally_weighted(self) -> bool:
        return self.block.weight is not None and bool(np.ptp(self.own_weights) > 0)

    @cached_property
    def noise(self) -> Any:
        """Each row's noise over its law's, as its weight implies. It is usually 1 for all."""
        return self.model.noise_by_weight.at(
            None if self.block.weight is None else self.own_weights
        )

    @cached_property
    def mean_weight(self) -> Array:
        """The mean weight of a row of data, of shape (groups, 1)."""
        return self.weights.sum(axis=1, keepdims=True) / self.counts.sum(axis=1, keepdims=True)

    @property
    def bulk_covariates(self) -> Array:
        """The covariates by which leverage is judged, in standard units, without packed ones."""
        x = self.block.x
        places = self.model.bulk_columns
        units = self.model.units
        packing = self.model.design.packing
        if not packing or x.shape[-1] == self.model.d:
            contiguous = (places == 1 + np.arange(len(places))).all()
            return x[..., 1 : 1 + len(places)] if contiguous else x[..., places]
        # A packed row has the design's plain columns first, and later columns move forward.
        among_plain = 1 + np.searchsorted(packing.plain, places - 1)
        packed = np.where(places <= packing.width, among_plain, places - packing.saved)
        return (x[:, packed] - units.centre[places]) / units.bandwidth[places]

    def nonzero_covariates(self, group: int = 0) -> SparseArray:
        """Return a sparse mask (rows, columns) of the first predictor's nonzero covariates.

        It is for one group, and 0 means 0 in the user's units.
        """
        units, x = self.model.units, self.rows.x
        zero = np.atleast_2d(-units.centre / units.bandwidth)[group, self.model.covariate_columns]
        if sparse.issparse(x):  # a centred column is no indicator, so it counts as nonzero
            everywhere = sparse.csc_array(np.ones((x.shape[0], 1))) @ sparse.csc_array([zero != 0])
            return sparse.csc_array(abs(x) + everywhere) != 0
        return sparse.csc_array(np.abs((x[group] if x.ndim == 3 else x) - zero) > _ROUNDING)

    @cached_property
    def squared_radii(self) -> Array:
        """Each row's squared distance from the bulk of the covariates, at most 1 inside it."""
        return self.model.bulk.squared_radii(self.bulk_covariates)

    @cached_property
    def squared_radii_by_view(self) -> Array:
        """Those radii and then each column's own, as (groups, views, rows). See ``Bulk``."""
        by_column = self.model.bulk.signed_column_radii(self.bulk_covariates)
        with np.errstate(over="ignore"):
            return np.hstack([self.squared_radii[:, None], by_column**2])

    def leverage_weights(self, rung: Rung) -> Array:
        """Return the weight that each row has on a rung for its covariates."""
        if rung.is_top:
            assert self.model.attachment
            return 1.0 * self.within_radius(self.model.attachment.squared_radius)
        return bulk.weights(self.squared_radii, rung.bulk_only)

    def take(self, groups: Array) -> Equations:
        """Return the equations of some of the groups, which are given in rising order."""
        if len(groups) == len(self.weights):
            return self
        kept = None if self.kept is None else self.kept[groups]
        other = Equations(self.model.take(groups), self.block.cut(groups), self.memory, kept)
        for name in _RADII:
            vars(other)[name] = getattr(self, name)[groups]
        return other

    def with_same_rows(self, **changes: Any) -> Equations:
        """Return the equations with some fields changed, and what is known of the rows kept.

        The changes must leave the rows' covariates and offsets as they are.
        """
        other = replace(self, **changes)
        vars(other).update(
            {name: vars(self)[name] for name in _CACHED_OF_ROWS if name in vars(self)}
        )
        return other

    def at(self, theta: Array) -> Equations:
        """Return the equations linearised at a theta. Linear predictors leave them as they are."""
        return chain_rule(self.model, self, theta)

    @property
    def constructor(self) -> Callable[..., Equations]:
        """The constructor of such equations, from a model and other rows."""
        return Equations

    def curvature_correction(self, terms: RowTerms) -> Callable[[Array, Array], Array] | None:
        """Return what corrects a step for the predictors' curvature, or None if they are lines.

        That function takes each group's step in theta and a mask of the coordinates that are held
        at a bound, and returns the corrected steps.
        """
        return None

    def compared(self, theta: Array) -> Comparison:
        """Return the rows beside their laws at a theta."""
        return Comparison(
            self.model,
            self.rows,
            self.model.etas(theta, self.rows),
            self.model.stretch,
            self.memory,
            noise=self.noise,
        )

    def row_counts(self) -> Array:
        """Return how many rows no law of the model could give, and how many are events.

        The shape is (groups, 2). An event was seen exactly, or between two finite ends.
        """
        rows = self.rows
        impossible = ~possible(self.model.laws_at([0.0], rows), rows)
        events = np.equal(rows.given.get(CENSORED, 0), 0)
        events = events & (np.asarray(rows.given.get(CENSORED_TO, 0.0)) < NO_LIMIT)
        return np.column_stack(
            [self.counts.sum(axis=1, where=each) for each in (impossible, events)]
        )

    def within(self, squared_radius: Array, lowest: Array, highest: Array) -> Array:
        """Return which rows lie within each group's limits on the covariates and the response."""
        inside = (self.rows.y >= lowest[:, None]) & (self.rows.y <= highest[:, None])
        return inside & self.within_radius(squared_radius)

    def within_radius(self, squared_radius: Array) -> Array:
        """Return which rows lie within the squared radius of every view, quickly if all do."""
        if "squared_radii_by_view" not in vars(self):
            bounds = self.model.bulk.squared_radius_bounds(self.bulk_covariates)
            if (bounds <= squared_radius).all():
                return np.ones(self.weights.shape, bool)
        return np.logical_and.reduce(self.squared_radii_by_view <= squared_radius[..., None], 1)

    def kept_by(self, limits: Attachment, compared: Comparison) -> Array:
        """Return which rows lie within some limits of the top rung."""
        scores = compared.nearest_scores(unless_under=np.minimum(-limits.low, limits.high))
        near = (scores > limits.low[:, None]) & (scores < limits.high[:, None])
        return near & self.within(limits.squared_radius, limits.lowest, limits.highest)

    def attached(self, compared: Comparison) -> Array:
        """Return which rows the top rung keeps."""
        assert self.model.attachment
        return self.kept_by(self.model.attachment, compared) if self.kept is None else self.kept

    def terms(self, compared: Comparison, rung: Rung, derivatives: bool = True) -> RowTerms:
        """Return the rows' terms on a rung.

        On the top rung they are the likelihood's, and are all 0 for a row that is not attached.
        Under a kernel, a leverage point has next to no weight but keeps its closeness.
        """
        if rung.is_top:
            assert self.model.attachment
            terms = compared.likelihood_terms(self.model.attachment.leverage, derivatives)
            groups, apart = np.nonzero(~self.attached(compared))
            for each in terms:
                if each is not None:
                    each[..., groups, apart] = 0.0
            return self.counting_rows(terms)
        return self.weighted_by_leverage(compared.terms(rung.width, derivatives), rung)

    def counting_rows(self, terms: RowTerms) -> RowTerms:
        """Return the top rung's terms, with the closeness rescaled to undo the sampling weights.

        Its weighted mean is then the share of the rows that are kept, and not of the weight. The
        weights of the rows that are left out may be as wrong as their responses.
        """
        if self.block.weight is not None and self.model.weight_of_a_row:
            terms.contributions[-1] *= self.model.weight_of_a_row / self.own_weights
        return terms

    def weighted_by_leverage(self, terms: RowTerms, rung: Rung) -> RowTerms:
        """Return a kernel's terms, with all but the closeness times the ``leverage_weights``."""
        weights = self.leverage_weights(rung)
        if (weights < 1).any():
            terms.contributions[:-1] *= weights
            if terms.slopes is not None:
                terms.slopes[:-1] *= weights
            if terms.information is not None:
                terms.information[:] *= weights
        return terms

    @cached_property
    def gradients(self) -> list[Gradients]:
        """The gradients of each moving predictor in theta."""
        model = self.model
        return [
            Gradients.of_a_line(
                first, self.rows.covariates[k], model.moving[k], model.predictor_units[:, k]
            )
            for k, first in model.first_coordinates.items()
        ]

    @cached_property
    def _with_closeness(self) -> list[Gradients]:
        """The ``gradients``, and then those of the closeness, which is a coordinate of its own."""
        size = self.model.space.size
        ones = np.ones((1, 1, self.weights.shape[1]))
        return [*self.gradients, Gradients(slice(size, size + 1), ones)]

    def total(self, contributions: Array) -> Array:
        """Return the weighted sum of the rows' pulls and closeness, of shape (groups, p + 1)."""
        total = np.zeros((len(self.weights), self.model.space.size + 1))
        for gradients, of_predictor in zip(
            self._with_closeness, self._weighted(contributions), strict=True
        ):
            total[:, gradients.places] += gradients.total(of_predictor)
        return total

    def _weighted(self, values: Array) -> Array:
        return values if self.block.weight is None else values * self.weights

    def matrix(self, entries: Array, other: Equations | None = None) -> Array:
        """Return the sum of the rows' matrices, taken from the predictors to theta: (groups, p, p).

        ``entries`` has the shape (predictors, predictors, groups, rows). If either of its first
        axes ends with the closeness, so does that axis of the result, which then has length p + 1.
        The columns may use the gradients of the same rows at an ``other`` theta.
        """
        lefts = self._with_closeness[: entries.shape[0]]
        rights = (other or self)._with_closeness[: entries.shape[1]]
        size = self.model.space.size
        shape = [size + (count > len(self.gradients)) for count in entries.shape[:2]]
        matrix = np.zeros((len(self.weights), *shape))
        for left, row in zip(lefts, entries, strict=True):
            for right, entry in zip(rights, row, strict=True):
                matrix[:, left.places, right.places] += left.gram(right, entry)
        return matrix

    def by_level(self, codes: Array, size: int, entries: Array) -> Array:
        """Return the sum over each level's rows of their entries times their gradients: (size, p).

        ``codes`` gives each row's level, from 0 to ``size`` - 1, and ``entries`` has a number for
        each moving predictor and row. It is for one group, without the rows' weights.
        """
        sums = np.zeros((self.model.space.size, size)).T  # stored by column, as the terms are
        for gradients, entry in zip(self.gradients, entries, strict=True):
            sums[:, gradients.places] += gradients.totals_by_code(codes, size, entry)
        return sums

    def sums(self, terms: RowTerms) -> Sums:
        """Return the rows' terms added up in theta, with the rows' weights."""
        assert terms.slopes is not None and terms.information is not None
        matrices = (self.matrix(self._weighted(each)) for each in (terms.slopes, terms.information))
        return Sums(self.total(terms.contributions), *matrices)

    def products(self, first: Array, second: Array, other: Equations | None = None) -> Array:
        """Return the sum of the products of two sets of contributions, each with the rows' weights.

        The second may be those of the same rows at an ``other`` theta.
        """
        twice_weighted = self._weighted(self._weighted(first))
        if self.block.extra:
            twice_weighted = twice_weighted / self.block.counts
        return self.matrix(twice_weighted[:, None] * second, other)

    def by_row(self, contributions: Array, matrices: Array) -> Array:
        """Return matrices (groups, any, p + 1) times each row's pulls, as (groups, rows, any)."""
        pairs = zip(self._with_closeness, contributions, strict=True)
        parts = [
            each.mapped(matrices[..., each.places]) * of_predictor[:, None]
            for each, of_predictor in pairs
        ]
        return sum(parts[1:], parts[0]).mT

    def variance(self, k: int, information: Array) -> Array:
        """Return each row's variance of the k-th moving predictor, times the row's own weight.

        ``information`` is the weighted sum of all the rows' information in theta. Times a row's
        information in that predictor, the result is its leverage.
        """
        gradients = self.gradients[k]
        covariance = inverse_of_positive(information[:, gradients.places, gradients.places])
        return gradients.variances(covariance) * self.own_weights

    def variances(self, information: Array) -> Array:
        """Return the ``variance`` of every moving predictor, as (predictors, groups, rows)."""
        return np.array([self.variance(k, information) for k in range(len(self.gradients))])

    def first_gram(self, used: Array) -> Array:
        """Return the sum of the products of the first predictor's gradients, over the rows used."""
        weights = used * self.weights**2 / self.counts
        return self.gradients[0].gram(self.gradients[0], weights)

    def leverages(self, terms: RowTerms, information: Array) -> Array:
        """Return each row's leverage on each moving predictor, as (predictors, groups, rows).

        ``information`` is the weighted sum of all the rows'.
        """
        assert terms.information is not None
        with np.errstate(all="ignore"):
            shares = diagonals(terms.information) * self.variances(information)
        return np.clip(nan_to_num(shares), 0, 1)

    def random_leverages(self, terms: RowTerms) -> Array:
        """Return each row's leverage on its own random effects, which is 0 without any."""
        return np.zeros(self.weights.shape)

    def left_out_contributions(self, terms: RowTerms, information: Array) -> Array:
        """Return the contributions as they would be had each row not been fitted, as in HC3."""
        contributions = terms.contributions.copy()
        contributions[:-1] /= 1 - np.minimum(self.leverages(terms, information), _MOST_LEVERAGE)
        return contributions


@singledispatch
def chain_rule(model: ScoresRegression, equations: Equations, theta: Array) -> Equations:
    """Return a model's equations at a theta."""
    return equations
