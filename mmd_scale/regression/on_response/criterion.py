"""The per-row criterion of a regression: the kernel is on the response alone.

As in ``objectives/criterion.py``, a row's loss is a - 2 g, where a = E k(Y, Y') and g = E k(y, Y)
under its law. Both terms depend on the coefficients only through t, the row's linear predictor in
standard units, so a row's gradient in them is a number times its covariates. The law's second
parameter, on its link's scale, is called phi.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mmd_scale.arrays import BUDGET, cuts
from mmd_scale.data.rows import Block
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.objectives.criterion import Criterion, Moments, weights_of
from mmd_scale.regression.on_response.model import ResponseRegression
from mmd_scale.regression.on_response.terms import Terms, has_a_closed_form, terms
from mmd_scale.regression.specification import Split
from mmd_scale.types import Array, SparseArray

_TILE = 4096  # rows at a time, so that their terms for several thetas stay in the cache
# The most rows at a time for one theta. On fewer, NumPy's calls are so short that threads mostly
# wait for the GIL.
_LONG_TILE = 2**15
_MANY_ROWS = 1500  # with more, interpolating the terms from a table is quicker than integrating
_MANY_THETAS = 64  # and so it is with more thetas than this
# Thetas within this distance of the model's anchor use the table. Those further off would each need
# tiles of their own.
_NEAR = 1.0
_SHAPE_STEP = 1e-2  # of differences in a family's further shapes, on their links
_QUADRATURE_COST = 2000.0  # nanoseconds for a row
_CLOSED_FORM_COST = 5.0  # nanoseconds for a row and each Gaussian of the kernel


class _Term(NamedTuple):
    """A term of each row, with its derivatives in t and in the family's own parameters.

    The ``first`` derivatives start with that in t. The ``second`` are keyed by two such places.
    """

    value: Any
    first: list[Any]
    second: dict[tuple[int, int], Any]


class RegressionCriterion(Criterion):
    """The loss's two terms for a regression whose kernel is on the response's scale."""

    model: ResponseRegression
    closed = True

    def __init__(self, model: ResponseRegression) -> None:
        self.model = model
        gaussians = len(model.units.kernel.as_gaussians()[0])
        closed_form = has_a_closed_form(model.family)
        self.cost = _CLOSED_FORM_COST * gaussians if closed_form else _QUADRATURE_COST

    def _tabulated(self, thetas: Array) -> Array:
        """Return for which thetas a table pays, which must not depend on the rows' chunks."""
        many = self.model.units.n > _MANY_ROWS or len(thetas) > _MANY_THETAS
        if self.model.anchor is None or not many:
            return np.zeros(len(thetas), bool)
        return np.abs(thetas - self.model.anchor).max(axis=1) < _NEAR

    def _terms(self, coordinates: Array, rows: Split, order: int, tabulated: bool) -> list[_Term]:
        """Return the rows' terms a and g, with their derivatives to an order."""
        model = self.model
        count = len(self.model.predictors)  # t, then phi and any further shapes
        scales = model.scales._replace(tabulated=tabulated)
        t = model.predictor(coordinates, rows)
        others = coordinates[:, 1 + model.width :]
        steps = _SHAPE_STEP * np.eye(count)[:, 1:]

        def at(move: Any, order: int) -> Terms:
            return terms(model.family, scales, rows.y, rows.trials, t, others + move, order)

        # ``terms`` lists the value, the first derivatives in t and phi, and then the second ones.
        pairs = [(0, 0)] if count == 1 else [(0, 0), (0, 1), (1, 1)]
        first = slice(1, min(count, 2) + 1)
        a_and_g = [
            _Term(listed[0], listed[first], dict(zip(pairs, listed[3:], strict=False)))
            for listed in at(0.0, order)
        ]
        if not order:
            return a_and_g
        for k in range(2, count):  # further shapes, by differences
            if not model.moving[k][0]:
                for term in a_and_g:
                    term.first.append(0.0)
                continue
            moved = (at(sign * steps[k], order - 1) for sign in (1, -1))
            for term, up, down in zip(a_and_g, *moved, strict=True):
                value, *slopes = (
                    (a - b) / (2 * _SHAPE_STEP) for a, b in zip(up, down, strict=True)
                )
                term.first.append(value)
                term.second.update({(j, k): slope for j, slope in enumerate(slopes)})
                term.second[k, k] = (up[0] - 2 * term.value + down[0]) / _SHAPE_STEP**2
            if order < 2:
                continue
            for j in range(2, k):
                moved = (at(sign * (steps[j] + steps[k]), 0) for sign in (1, -1))
                for term, (up,), (down,) in zip(a_and_g, *moved, strict=True):
                    # Along the diagonal, the second derivative is f_jj + 2 f_jk + f_kk.
                    along_diagonal = (up - 2 * term.value + down) / _SHAPE_STEP**2
                    if (j, j) in term.second:
                        term.second[j, k] = (
                            along_diagonal - term.second[j, j] - term.second[k, k]
                        ) / 2
        return a_and_g

    @property
    def _places(self) -> list[int]:
        """Where the intercept and the family's other parameters are in ``all_coordinates``."""
        return [0, *range(1 + self.model.width, len(self.model.free))]

    @property
    def _coef_places(self) -> slice:
        """Where the coefficients are in a list of a value and its derivatives."""
        return slice(2, 2 + self.model.width)

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        out = np.empty((2, len(thetas), 1 + thetas.shape[1] * gradient))
        uses_table = self._tabulated(thetas)
        for tabulated in np.unique(uses_table):
            chosen = uses_table == tabulated
            out[:, chosen] = self._sums(
                thetas[chosen], x, weights_of(weights, chosen), gradient, tabulated
            )
        return out

    def _sums(
        self, thetas: Array, x: Array, weights: Array | None, gradient: bool, tabulated: bool
    ) -> Array:
        """Return ``sums`` for thetas that all use the table, or of which none does."""
        coordinates = self.model.all_coordinates(thetas)
        out = np.zeros((2, len(thetas), 1 + coordinates.shape[1] * gradient))
        for tile in _tiles(x, _TILE):
            rows = self.model.split(x[..., tile, :])
            n = rows.y.shape[-1]
            for cut in [slice(None)] if self.model.stacked else cuts(len(thetas), 8 * n):
                w = np.ones(n) if weights is None else weights[..., tile]
                w = w[cut] if w.ndim > 1 else w
                shape = (len(coordinates[cut]), 1, n)
                a_and_g = self._terms(coordinates[cut], rows, gradient, tabulated)
                for total, term in zip(out, a_and_g, strict=True):
                    total[cut, 0] += _total(term.value, w)
                    for place, slope in zip(self._places, term.first, strict=False):
                        total[cut, 1 + place] += _total(slope, w)
                    if gradient and np.ndim(term.first[0]):
                        slopes = np.broadcast_to((term.first[0] * w)[:, None], shape)
                        total[cut, self._coef_places] += _times_covariates(slopes, rows.x)[:, 0]
        return out[..., np.r_[True, self.model.free]] if gradient else out

    def _terms_at(self, thetas: Array, rows: Split, order: int) -> list[_Term]:
        """Return ``_terms`` at one theta for each group. The first decides if a table is used."""
        return self._terms(
            self.model.all_coordinates(thetas), rows, order, self._tabulated(thetas)[0]
        )

    def rows_by_group(self, thetas: Array, x: Array, gradient: bool) -> Array:
        out = np.zeros((2, 1 + len(self.model.free) * gradient, *x.shape[:2]))
        for tile in _tiles(x, _TILE):
            rows = self.model.split(x[slice(None) if self.model.stacked else 0, tile])
            for each, term in zip(
                out[..., tile], self._terms_at(thetas, rows, gradient), strict=True
            ):
                each[0] = term.value
                for place, slope in zip(self._places, term.first, strict=False):
                    each[1 + place] = slope
                if gradient:
                    dense = rows.x if isinstance(rows.x, np.ndarray) else rows.x.toarray()
                    dense = dense.reshape(*each.shape[1:], self.model.width)
                    np.multiply(each[1], np.moveaxis(dense, 2, 0), out=each[self._coef_places])
        return np.moveaxis(out[:, np.r_[True, self.model.free]] if gradient else out, 1, 3)

    def moments_by_group(self, thetas: Array, block: Block, masses: Array) -> Moments:
        """Return each group's moments, from one sweep over the rows.

        A row's gradient in the coefficients is a number times its covariates, so it is never
        stored. ``masses`` are the shares of the rows that the model is to explain.
        """
        free = self.model.free
        coefs = slice(1, 1 + self.model.width)
        groups = len(thetas)
        totals = np.zeros((groups, 2, 1 + len(free)))
        mass = masses[:, None, None]
        hessian, products = (np.zeros((groups, size, size)) for size in len(free) + np.arange(2))
        weights = block.weights.reshape(groups, 1, -1)
        for tile in _tiles(block.x, int(np.clip(BUDGET // block.x.shape[-1], _TILE, _LONG_TILE))):
            rows = self.model.split(block.x[..., tile, :])
            w = weights[..., tile]
            a, g = self._terms_at(thetas, rows, 2)
            places = self._places
            count = len(a.first)
            row_terms = np.empty((groups, 2, 1 + count, w.shape[2]))
            for k, term in enumerate((a, g)):
                for position, values in enumerate((term.value, *term.first)):
                    row_terms[:, k, position] = values
            totals[..., [0, *np.add(places, 1)]] += (row_terms @ w.mT[:, None])[..., 0]
            totals[..., self._coef_places] += _times_covariates(row_terms[:, :, 1] * w, rows.x)
            mass_score = 2 * (row_terms[:, 1, :1] - mass * row_terms[:, 0, :1])
            scores = np.hstack(
                [mass**2 * row_terms[:, 0, 1:] - 2 * mass * row_terms[:, 1, 1:], mass_score]
            )
            weighted = scores * w
            _add_symmetric(
                products,
                [*places, -1],
                coefs,
                rows.x,
                weighted @ scores.mT,
                weighted * scores[:, :1],
            )
            # Each row's second derivatives that involve t, and the Hessian's block of the places.
            second_with_t = np.zeros((groups, count, w.shape[2]))
            corner = np.zeros((groups, count, count))
            for (i, j), second_of_a in a.second.items():
                by_row = (mass[:, 0] ** 2 * second_of_a - 2 * mass[:, 0] * g.second[i, j]) * w[:, 0]
                corner[:, i, j] = corner[:, j, i] = by_row.sum(axis=1)
                if i == 0:
                    second_with_t[:, j] = by_row
            _add_symmetric(hessian, places, coefs, rows.x, corner, second_with_t)
        free_and_mass = np.r_[free, True]
        return Moments(
            totals[..., np.r_[True, free]],
            products[:, free_and_mass][..., free_and_mass],
            hessian[:, free][..., free],
        )


criterion_for.register(ResponseRegression, RegressionCriterion)


def _tiles(x: Array, length: int) -> list[slice]:
    """Return slices that cut the rows into runs of some length."""
    return [slice(i, i + length) for i in range(0, x.shape[-2], length)]


def _times_covariates(by_row: Array, x: Array | SparseArray) -> Array:
    """Return values (thetas, k, rows) times the covariates, which thetas may share."""
    if x.ndim == 3:
        return by_row @ x
    return (by_row.reshape(-1, by_row.shape[2]) @ x).reshape(*by_row.shape[:2], x.shape[1])


def _add_symmetric(
    total: Array,
    places: list[int],
    coefs: slice,
    x: Array | SparseArray,
    corner: Array,
    by_row: Array,
) -> None:
    """Add to ``total`` a symmetric matrix for each group, by the chain rule through t.

    ``corner`` is its block for the ``places``, of which the first is the intercept's. ``by_row``
    (groups, places, rows) hold what each row of data adds to that block's first row. Multiplied by
    the covariates ``x``, they give the blocks of the coefficients.
    """
    total[:, np.c_[places], places] += corner
    mixed = _times_covariates(by_row, x)
    total[:, places, coefs] += mixed
    total[:, coefs, places] += mixed.mT
    inner = (x.mT * by_row[:, :1]) @ x if x.ndim == 3 else (x.T * by_row[0, 0]) @ x
    total[:, coefs, coefs] += inner if isinstance(inner, np.ndarray) else inner.toarray()


def _total(values: Any, weights: Array) -> Array:
    """Return the weighted sum over the rows, of values that may be the same in every row."""
    if np.ndim(values) and values.shape[-1] == weights.shape[-1]:
        return np.vecdot(values, weights)
    return np.ravel(values) * weights.sum(axis=-1)
