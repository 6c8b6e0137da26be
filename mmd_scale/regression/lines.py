"""Robust linear fits of the responses on their link's scale, from which every regression starts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mmd_scale.arrays import nan_to_num, pick
from mmd_scale.data.rows import Rows
from mmd_scale.regression import captured_levels, exact_fits
from mmd_scale.regression.level_starts import DenseSearch, SparseFit, by_levels
from mmd_scale.regression.model import Regression
from mmd_scale.regression.observations import seen_exactly
from mmd_scale.regression.specification import Split
from mmd_scale.regression.starts import FAR, STREAM, high_breakdown, least_squares_fits
from mmd_scale.regression.ties import Ties
from mmd_scale.types import Array, SparseArray

# A fit on normal scores makes only this share of the usual search for a start, since its first rung
# leaves out the leverage points anyway.
_EFFORT_ON_SCORES = 0.3
# An exact fit's spread starts at this many rounding errors. The solver shrinks a spread by at most
# about this factor, so that it never comes down to where those errors would keep it moving.
_ROOM_TO_SHRINK = 1e3
_HIGH_LEVERAGE = 0.49  # just under that of a row in a level of two
_SPARE_ROWS = 2  # beyond the coefficients, which a robust line needs to show any noise


class Known(NamedTuple):
    """A line that is already fitted: its standardised ``coefficients``, and any ``effects``.

    ``effects`` gives some rows' sums of effects.
    """

    coefficients: Array
    effects: Callable[[Split], Array]


@dataclass(frozen=True)
class Lines:
    """Some fits to the ``rows`` that were used, best guess first.

    ``coefficients`` are those of the standardised design, of shape (..., fits, columns). ``shift``
    is each group's centre of the linked responses, which is added to every fit's intercept.
    ``etas`` are the fitted values on the link's scale, with the shift and any offset. They and the
    ``residuals`` have the shape (..., rows, fits). ``linked`` are the responses on that scale, and
    a residual is 0 if it is within its group's ``rounding_error``.
    """

    rows: Split
    shift: Any
    coefficients: Array
    etas: Array
    residuals: Array
    linked: Array
    rounding_error: Array

    @cached_property
    def ties(self) -> Ties:
        """The ties among each group's responses, with every row counted once."""
        return Ties.of(np.atleast_2d(self.rows.y))

    @cached_property
    def _best_residuals(self) -> Array:
        """The best line's residuals, as (groups, rows)."""
        return np.atleast_2d(self.residuals[..., 0])

    @cached_property
    def least_spread(self) -> Array:
        """Each group's least spread of residuals, which ties and rounding cannot take to 0."""
        distances = np.abs(self._best_residuals)
        nearest = self.ties.nearest_others(distances, distances > 0)
        return np.where(self.exact, _ROOM_TO_SHRINK * self.rounding_error, nearest)

    @cached_property
    def exact(self) -> Array:
        """Which groups have no noise: most rows lie on the best line, and the rest are outliers."""
        y, linked, heap = np.atleast_2d(self.rows.y), np.atleast_2d(self.linked), self.ties.heap
        coefficient_count = self.coefficients.shape[-1]
        on_a_line = exact_fits.is_exact(self._best_residuals, linked, heap, coefficient_count)
        return on_a_line | exact_fits.is_constant(self._best_residuals, y, heap)


def robust_lines(
    model: Regression, rows: Rows, centre: Callable[[Array], Any], known: Known | None = None
) -> Lines:
    """Return the fits to a sample of surveyed rows. ``centre`` gives the shift of the responses.

    A model with penalties has one line: that which is ``known``, or else a flat one.
    """
    packed = rows.pilot if model.design.packing else None
    sample = packed.x if packed else model.units.standardise(rows.subsample)
    used = model.split(_replace_unusable_rows(model, sample))
    linked = linked_responses(model, used)
    ones = np.ones((*used.y.shape, 1))
    design = sparse.hstack([ones, used.x], "csr") if packed else np.concatenate([ones, used.x], -1)
    intercept_is_free = model.moving[0][0]
    shift = np.expand_dims(centre(linked - used.offset) if intercept_is_free else 0.0, -1)
    coefficients = _linear_starts(model, design, linked - used.offset - shift)
    offset = used.offset
    if known:
        shift = np.full(1, known.coefficients[0] * intercept_is_free)
        coefficients[0, 1:], offset = known.coefficients[1:], offset + known.effects(used)
    etas = np.expand_dims(shift + offset, -1) + design @ coefficients.mT
    residuals = linked[..., None] - etas
    error = exact_fits.rounding_error(linked, shift)
    residuals[np.abs(residuals) <= error[..., None, None]] = 0.0
    return Lines(used, shift[..., 0], coefficients, etas, residuals, linked, error)


def linked_responses(model: Regression, rows: Split) -> Array:
    """Return the responses on the scale of the first predictor."""
    with np.errstate(all="ignore"):
        linked = model.family.linked(rows.y, rows.trials)
        link = model.specification.link
        if link:
            return link.apply(model.family.response_link.inverse(linked))
    return linked


def on_the_link(model: Regression, rows: Split) -> Array:
    """Return which rows have a value on the first predictor's scale."""
    usable = model.family.inside(rows.y, rows.trials) & np.isfinite(linked_responses(model, rows))
    return usable & (rows.y != 0) if model.specification.zeros else usable


class Usable(NamedTuple):
    """Each group's limits on the rows that a starting line is fitted to.

    A usable response has a value on the link, and is no exact zero with a share of its own. It lies
    from ``lowest`` to ``highest``, beyond which values look like codes. Censored rows are usable
    only in a group without ``enough_exact`` rows, which is more than two for each parameter.
    """

    lowest: Array
    highest: Array
    enough_exact: Array

    @classmethod
    def of(cls, model: Regression, sample: Split) -> Usable:
        """Return the limits that a sample gives."""
        y = np.atleast_2d(sample.y)
        ties = Ties.of(y, lone_codes=True)
        far = (y < ties.lowest[:, None]) | (y > ties.highest[:, None])
        # Repeated values out there are always left out, and lone ones only if need be.
        if far.any():
            ties = Ties.of(y, lone_codes=_are_better_left_out(model, sample, far))
        exact = cls(ties.lowest, ties.highest, np.ones(len(y), bool))
        return exact._replace(
            enough_exact=exact.rows(model, sample).sum(axis=1) > 2 * model.space.size
        )

    def rows(self, model: Regression, rows: Split) -> Array:
        """Return which rows are usable, as (groups, rows)."""
        uncoded = (rows.y >= self.lowest[:, None]) & (rows.y <= self.highest[:, None])
        uncensored = seen_exactly(rows) | ~self.enough_exact[:, None]
        return on_the_link(model, rows) & uncoded & uncensored


def _are_better_left_out(model: Regression, sample: Split, rows: Array) -> Array:
    """Return for each group whether a line can be fitted without some ``rows``, and needs to be.

    It needs to be if one has the leverage to draw the line to itself. Otherwise a robust line
    ignores them anyway, and is steadier without copies of other rows in their place.
    """
    if sparse.issparse(sample.x):  # whose rank would take too long
        return np.zeros(len(rows), bool)
    x = np.clip(sample.x.reshape(*rows.shape, -1), -FAR, FAR)
    every_column = np.dstack([np.ones(rows.shape), x])
    leverages = np.vecdot(every_column, np.linalg.pinv(every_column).mT)
    could_draw = (rows & (leverages > _HIGH_LEVERAGE)).any(axis=1)
    design = every_column[..., np.r_[True, model.unpenalised[0][1:]]]  # never without a column
    ranks = np.linalg.matrix_rank([design, design * ~rows[..., None]])
    levels_have_others = all(
        np.isin(each.levels[rows[0]], each.levels[~rows[0]]).all() for each in sample.members
    )
    show_noise = (~rows).sum(axis=1) >= ranks[0] + _SPARE_ROWS
    return could_draw & (ranks[0] == ranks[1]) & levels_have_others & show_noise


def _replace_unusable_rows(model: Regression, sample: Array) -> Array:
    """Return the sample with copies of other rows in place of those that are not ``Usable``."""
    rows = model.split(sample)
    usable = Usable.of(model, rows).rows(model, rows)
    if usable.all():
        return sample
    groups = sample.reshape(-1, *sample.shape[-2:])
    # The usable rows are sorted to the front, and then repeated in turn to fill the sample.
    places = np.arange(usable.shape[1]) % np.maximum(usable.sum(axis=1, keepdims=True), 1)
    return pick(groups, pick(np.argsort(~usable, kind="stable"), places)).reshape(sample.shape)


def _linear_starts(model: Regression, design: Array | SparseArray, linked: Array) -> Array:
    """Return robust coefficients of the standardised design, of shape (..., starts, columns)."""
    free = model.moving[0]
    first = model.predictors[0]
    held = np.zeros((*linked.shape[:-1], 1, len(free)))
    if first.intercept in model.fixed:
        value = float(model.fixed[first.intercept])
        held[..., 0] = value if first.design else first.link.apply(value)
    coef = nan_to_num(model.fixed.get("coef", model.known.get("coef", 0.0)))
    held[..., 0, 1:] = coef * model.units.bandwidth[..., model.covariate_columns]
    if not free.any() or not model.family.central or model.specification.multilevel_terms:
        return held
    unexplained = linked - (design @ held.mT)[..., 0]
    if sparse.issparse(design):
        flat = SparseFit.flat(design[:, free], unexplained)
        fit = by_levels(flat, flat.x[:, flat.dense_places].toarray(), dense_search(model))
        free_coefficients = fit.coefficients[None]
    else:
        free_coefficients = _dense_starts(model, design[..., free], unexplained)
    starts = np.repeat(held, free_coefficients.shape[-2], axis=-2)
    starts[..., free] = free_coefficients
    return starts


def _dense_starts(model: Regression, design: Array, linked: Array) -> Array:
    """Return robust coefficients of a dense design's free columns, as (..., starts, columns)."""
    if linked.ndim == 1:
        return _dense_starts(model, design[None], linked[None])[0]
    starts = dense_search(model)(design, linked)
    if model.categorical:
        return starts
    encoder = model.design.encoder
    spans = encoder.spans if encoder else [(k, k + 1) for k in range(model.width)]
    free_before = np.cumsum(model.moving[0])  # the free columns that come before each covariate
    factors = [slice(free_before[first], free_before[end]) for first, end in spans]
    return captured_levels.released(design, linked, starts, factors)


def dense_search(model: Regression) -> DenseSearch:
    """Return the search for the coefficients of a model's dense columns."""
    if model.categorical:  # half of whose rows are equal, and trimmed squares would fit only those
        return least_squares_fits
    rng = np.random.default_rng([model.units.seed, STREAM])
    effort = _EFFORT_ON_SCORES if model.metric == "scores" else 1.0
    return functools.partial(high_breakdown, rng=rng, effort=effort)
