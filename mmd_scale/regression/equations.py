"""The estimating equations of a regression on normal scores, summed over rows, in theta.

This is the one place of the chain rule from a row's predictors to their coefficients. Vectors end
with the closeness, after theta's coordinates. Every array has a first axis of groups.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, singledispatch
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mmd_scale.arrays import cuts, inverse_of_positive, outer
from mmd_scale.data.rows import Block
from mmd_scale.families.row_laws import NO_LIMIT
from mmd_scale.regression import bulk
from mmd_scale.regression.directions import Directions
from mmd_scale.regression.model import CENSORED, CENSORED_TO, Split
from mmd_scale.regression.observations import check_given, possible
from mmd_scale.regression.row_terms import Comparison, RowTerms
from mmd_scale.regression.scores_metric import Attachment, Rung, ScoresRegression
from mmd_scale.types import Array

_MOST_LEVERAGE = 0.8  # at which a row's score counts five times, and is mostly rounding


class Sums(NamedTuple):
    """Weighted sums of the scores and the closeness; of minus their slopes; of the information."""

    scores: Array
    jacobian: Array
    information: Array


@dataclass(frozen=True)
class Equations:
    """The equations of a block of standardised rows, or of stacked groups' rows."""

    model: ScoresRegression
    block: Block
    #: The directions of the laws that have been met.
    memory: dict[Any, Directions] = field(default_factory=dict)
    #: The rows of the top rung. Without them, each row's score says whether it is attached.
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

    @cached_property
    def counts(self) -> Array:
        """How many rows of data each row stands for, of shape (groups, rows)."""
        return np.atleast_2d(self.block.counts) if self.block.extra else np.ones(self.weights.shape)

    @cached_property
    def mean_weight(self) -> Array:
        """The mean weight of a row of data, of shape (groups, 1)."""
        return self.weights.sum(axis=1, keepdims=True) / self.counts.sum(axis=1, keepdims=True)

    @property
    def bulk_covariates(self) -> Array:
        """The covariates by which leverage is judged, in standard units. None is a packed one."""
        x = self.block.x
        places = self.model.bulk_columns
        units = self.model.units
        packing = self.model.design.packing
        if not packing or x.shape[-1] == self.model.d:
            contiguous = (places == 1 + np.arange(len(places))).all()
            return x[..., 1 : 1 + len(places)] if contiguous else x[..., places]
        within = 1 + np.searchsorted(packing.plain, places - 1)
        packed = np.where(places <= packing.width, within, places - packing.saved)
        return (x[:, packed] - units.centre[places]) / units.bandwidth[places]

    def nonzero_covariates(self, group: int = 0) -> Any:
        """Return where one group's first covariates are not 0 in the user's units, sparsely."""
        units, x = self.model.units, self.rows.x
        zero = np.atleast_2d(-units.centre / units.bandwidth)[group, self.model.covariate_columns]
        if sparse.issparse(x):  # whose centred columns are no indicators
            everywhere = sparse.csc_array(np.ones((x.shape[0], 1))) @ sparse.csc_array([zero != 0])
            return sparse.csc_array(abs(x) + everywhere) != 0
        return sparse.csc_array(np.abs((x[group] if x.ndim == 3 else x) - zero) > 1e-9)

    @cached_property
    def squared_radii(self) -> Array:
        """Each row's squared distance from the bulk of the covariates, at most 1 inside it."""
        return self.model.bulk.squared_radii(self.bulk_covariates)

    def leverage_weights(self, rung: Rung) -> Array:
        """Return the weight that each row has on a rung for its covariates."""
        if rung.flat:
            assert self.model.attachment
            return 1.0 * (self.squared_radii <= self.model.attachment.squared_radius[:, None])
        return bulk.weights(self.squared_radii, rung.bulk_only)

    def take(self, groups: Array) -> Equations:
        """Return the equations of some of the groups, which are given in rising order."""
        if len(groups) == len(self.weights):
            return self
        kept = None if self.kept is None else self.kept[groups]
        other = Equations(self.model.take(groups), self.block.cut(groups), self.memory, kept)
        vars(other)["squared_radii"] = self.squared_radii[groups]
        return other

    def at(self, theta: Array) -> Equations:
        """Return the equations whose chain rule holds at a theta. A line's holds everywhere."""
        return chain_rule(self.model, self, theta)

    @property
    def kind(self) -> Callable[..., Equations]:
        """The constructor of such equations, from a model and other rows."""
        return Equations

    def bending(self, terms: RowTerms) -> Callable[[Array, Array], Array] | None:
        """Return what corrects a step for the predictors' curvature, if they have any."""
        return None

    def compared(self, theta: Array) -> Comparison:
        """Return the rows beside their laws at a theta."""
        return Comparison(
            self.model,
            self.rows,
            self.model.etas(theta, self.rows),
            self.model.stretch,
            self.memory,
        )

    def census(self) -> Array:
        """Return how many rows no law of the model could give, and how many are events.

        The shape is (groups, 2). An event was seen exactly, or between two finite ends.
        """
        rows = self.rows
        impossible = ~possible(self.model.laws_at([0.0], rows), rows)
        events = np.equal(rows.given.get(CENSORED, 0), 0)
        events = events & (np.asarray(rows.given.get(CENSORED_TO, 0.0)) < NO_LIMIT)
        return np.column_stack([(self.counts * each).sum(axis=1) for each in (impossible, events)])

    def within(self, squared_radius: Array, lowest: Array, highest: Array) -> Array:
        """Return which rows lie within each group's limits on the covariates and the response."""
        inside = (self.rows.y >= lowest[:, None]) & (self.rows.y <= highest[:, None])
        return inside & (self.squared_radii <= squared_radius[:, None])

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
        """Return the rows' terms. Under a kernel, a leverage point still has its closeness."""
        if rung.flat:
            assert self.model.attachment
            terms = compared.likelihood_terms(self.model.attachment.leverage, derivatives)
            apart = ~self.attached(compared)
            for each in terms:
                if each is not None:
                    np.copyto(each, 0.0, where=apart)
            return terms
        terms = compared.terms(rung.width, derivatives)
        weights = self.leverage_weights(rung)
        if (weights < 1).any():
            for each, last in zip(terms, (-1, -1, None), strict=True):
                if each is not None:
                    each[:last] *= weights
        return terms

    def first_lines(self, values: Array) -> Array:
        """Return lines that have some values for the first moving predictor, and 0 elsewhere."""
        lines = np.zeros((1 + sum(each.any() for each in self.model.moving), *values.shape))
        lines[0] = values
        return lines

    @cached_property
    def _designs(self) -> list[Any]:
        """The covariates of each moving predictor, and none for the closeness."""
        pairs = zip(self.rows.covariates, self.model.moving, strict=True)
        designs = [x for x, moving in pairs if moving.any()] + [self.block.x[..., :0]]
        return [x[None] if isinstance(x, np.ndarray) and x.ndim == 2 else x for x in designs]

    @cached_property
    def _chosen(self) -> tuple[Array, Array]:
        """The places of theta and the closeness among the designs' columns, and their steps.

        A step is a predictor's change for a unit of the coordinate. The steps have the shape
        (groups, p + 1).
        """
        owners, places = self.model.layout
        steps = np.c_[self.model.steps[:, owners], np.ones(len(self.model.steps))]
        return np.r_[places, -1], steps

    def total(self, lines: Array) -> Array:
        """Return the weighted sum of the rows' scores and closeness, of shape (groups, p + 1)."""
        places, steps = self._chosen
        parts = map(_total, self._designs, self._weighted(lines))
        return np.hstack(list(parts))[:, places] * steps

    def _weighted(self, values: Array) -> Array:
        return values if self.block.weight is None else values * self.weights

    def matrix(self, entries: Sequence[Sequence[Array]] | Array) -> Array:
        """Return the sum of the rows' matrices in the predictors, as one in theta.

        A side that has an entry for the closeness gets it as its last coordinate.
        """
        places, steps = self._chosen
        pairs = zip(self._designs, entries, strict=False)
        blocks = np.block(
            [
                [_gram(x, *pair) for pair in zip(self._designs, row, strict=False)]
                for x, row in pairs
            ]
        )
        # A side without an entry for the closeness drops the last coordinate.
        left, right = (
            slice(None if count == len(self._designs) else -1)
            for count in (len(entries), len(entries[0]))
        )
        return blocks[:, places[left]][..., places[right]] * outer(steps[:, left], steps[:, right])

    def by_level(self, members: Any, entries: Array) -> Array:
        """Return a sparse matrix (any, rows) times the rows' entries for each predictor, in theta.

        It is for one group, and the rows' weights are left out.
        """
        places, steps = self._chosen
        parts = []
        for x, entry in zip(self._designs, entries, strict=False):
            weighted = members.copy()
            weighted.data *= np.repeat(entry[0], np.diff(weighted.indptr))
            product = weighted @ (x[0] if x.ndim == 3 else x)
            parts += [weighted.sum(axis=1), product if x.ndim == 3 else product.toarray()]
        return np.column_stack(parts)[:, places[:-1]] * steps[0, :-1]

    def sums(self, terms: RowTerms) -> Sums:
        """Return the rows' terms added up in theta, with the rows' weights."""
        assert terms.slopes is not None and terms.information is not None
        matrices = (self.matrix(self._weighted(each)) for each in (terms.slopes, terms.information))
        return Sums(self.total(terms.lines), *matrices)

    def products(self, first: Array, second: Array, other: Equations | None = None) -> Array:
        """Return the sum of the products of two sets of lines, each with the rows' weights.

        The second may be those of the same rows at an ``other`` theta.
        """
        twice_weighted = self._weighted(self._weighted(first))
        if self.block.extra:
            twice_weighted = twice_weighted / self.block.counts
        return self.matrix(twice_weighted[:, None] * second)

    def by_row(self, lines: Array, matrices: Array) -> Array:
        """Return matrices (groups, any, p + 1) times each row's scores, as (groups, rows, any)."""
        places, steps = self._chosen
        ends = np.cumsum([1 + x.shape[-1] for x in self._designs])
        padded = np.zeros((len(matrices), ends[-1], matrices.shape[1]))
        padded[:, places] = matrices.mT * steps[..., None]
        parts = zip(self._designs, lines, np.split(padded, ends[:-1], axis=1), strict=True)
        return sum(_times(x, matrix) * line[..., None] for x, line, matrix in parts)  # type: ignore[return-value]

    def variances(self, information: Array) -> Array:
        """Return the variance of each row's moving predictors, from theta's ``information``."""
        owners = self.model.layout[0]
        variances = []
        for owner, x in zip(np.unique(owners), self._designs, strict=False):
            places = np.flatnonzero(owners == owner)
            moving = np.flatnonzero(self.model.moving[owner])
            inverse = np.zeros((len(information), *[1 + x.shape[-1]] * 2))
            block = information[:, places[:, None], places]
            inverse[:, moving[:, None], moving] = inverse_of_positive(block)
            inverse *= self.model.steps[:, owner, None, None] ** 2
            variances.append(np.broadcast_to(_quadratic(x, inverse), self.weights.shape))
        return np.array(variances)

    def leverages(self, terms: RowTerms, information: Array) -> Array:
        """Return each row's leverage on each moving predictor, as (predictors, groups, rows).

        ``information`` is that of all the rows.
        """
        assert terms.information is not None
        with np.errstate(all="ignore"):
            shares = np.einsum("kk...->k...", terms.information) * self.variances(information)
        return np.clip(np.nan_to_num(shares), 0, 1)

    def random_leverages(self, terms: RowTerms) -> Array:
        """Return each row's leverage on its own random effects, which is 0 without any."""
        return np.zeros(self.weights.shape)

    def left_out_lines(self, terms: RowTerms, information: Array) -> Array:
        """Return the lines as they would be had each row not been fitted, as in HC3."""
        lines = terms.lines.copy()
        lines[:-1] /= 1 - np.minimum(self.leverages(terms, information), _MOST_LEVERAGE)
        return lines


@singledispatch
def chain_rule(model: ScoresRegression, equations: Equations, theta: Array) -> Equations:
    """Return a model's equations at a theta."""
    return equations


def _total(x: Any, line: Array) -> Array:
    """Return the sums of a line (groups, rows) times 1 and times each covariate."""
    by_covariate = (line[:, None] @ x)[:, 0] if x.ndim == 3 else line @ x
    return np.concatenate([line.sum(axis=1, keepdims=True), by_covariate], axis=1)


def _gram(x: Any, z: Any, weights: Array) -> Array:
    """Return the weighted products of two sets of covariates, each after a column of ones."""
    if not z.shape[-1]:
        return _total(x, weights)[..., None]
    top_row = _total(z, weights)[:, None]
    if not x.shape[-1]:
        return top_row
    if x.ndim == z.ndim == 3:
        inner = (x.mT * weights[:, None]) @ z
    else:
        flat_x, flat_z = (each[0] if each.ndim == 3 else each for each in (x, z))
        inner = (flat_x.T * weights[0]) @ flat_z
        inner = (inner if isinstance(inner, np.ndarray) else inner.toarray())[None]
    x_totals = top_row[:, 0] if x is z else _total(x, weights)
    return np.hstack([top_row, np.dstack([x_totals[:, 1:], inner])])


def _times(x: Any, matrices: Array) -> Array:
    """Return the covariates, after a column of ones, times matrices."""
    if not x.shape[-1]:
        return matrices
    return matrices[:, :1] + (x @ matrices[:, 1:] if x.ndim == 3 else x @ matrices[0, 1:])


def _quadratic(x: Any, matrices: Array) -> Array:
    """Return each row's quadratic form, after a column of ones."""
    if not x.shape[-1]:
        return matrices[:, 0]
    if x.ndim == 3:
        products = _times(x, matrices)
        return products[..., 0] + np.vecdot(products[..., 1:], x)
    parts = ((x[cut], _times(x[cut], matrices)[0]) for cut in cuts(*x.shape))
    forms = [product[:, 0] + (some * product[:, 1:]).sum(axis=1) for some, product in parts]
    return np.hstack(forms)[None]
