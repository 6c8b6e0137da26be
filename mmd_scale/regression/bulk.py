"""Which rows have their covariates among those of most rows, and so are no leverage points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri

from mmd_scale.arrays import (
    TINY_ROOT,
    diagonal,
    median,
    outer,
    pick,
    sorted_quantiles,
    times_vector,
)
from mmd_scale.data.codes import are_nines
from mmd_scale.models.scatter import by_trimming, robust_scatter
from mmd_scale.regression.indicators import Indicators
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import OFFSET
from mmd_scale.regression.ties import Ties
from mmd_scale.types import Array

_OUTSIDE = 1e-3  # the share of normal covariates that lies outside the bulk
_EDGE_SCORE = float(chdtri(1, _OUTSIDE)) ** 0.5  # the normal score that is as rare
BULK_ROWS = 1024  # the most rows from which the ellipsoid is estimated, which bounds the time
_ROWS_TO_A_COLUMN = 5  # with fewer, no ellipsoid is estimated
# A column in which one value holds this share of the rows is an indicator, or a product with one.
_TIED = 0.45
# Where no ellipsoid fits, a column's standard deviation is taken as this many interdecile ranges,
# which leaves room for the powers of a skewed column.
_FALLBACK_WIDTH = 10.0
# In a tied column, the furthest value that is no code gets this radius: about two deviations.
_FURTHEST_TIED = 0.6
# A lone far value in a tied column can be a code only if this many rows differ from the median.
# Among fewer, a long tail often ends in a gap.
_MANY_OTHERS = 30
# A column's width comes from this quantile of its distances from the median. Their own median may
# be next to 0, as in a spline's column, which vanishes over half of the rows.
_WIDTH_LEVEL = 0.8
_SETTLED = 0.02  # a change of the ellipsoid, in its own units, that is under its sampling error
_FLAT = 1e-11  # a smaller eigenvalue of the bulk's correlation matrix is only rounding error
# A row outside counts this little, so that a level which lies wholly outside still has an estimate.
_WEIGHT_OUTSIDE = 1e-6
#: From this radius, which is about 55 deviations, a row has no weight under any kernel. A fit
#: can pass through a code such as -9999 with a slope that the other rows cannot tell from theirs.
UNCHECKED = 15.0


class Bulk(NamedTuple):
    """An ellipsoid around the continuous covariates of most rows, for each group.

    A row's gap from the ``centre`` (groups, columns), times the ``whitening`` (groups, columns,
    columns), has length 1 on the ellipsoid. The whitening is 0 for a column of many ties, such as
    an indicator. It is all 0 where no ellipsoid could be estimated, so that every row is inside.

    In a column outside the ellipsoid, the gap times the ``inverse_reach`` (groups, columns) is a
    radius of its own, by which a code is remote there too. A row's *joint* radius is the largest.

    Skewed columns and powers give the joint radii a long tail, which can hide a wild value. So a
    row is judged in several *views*. View 0 is the joint radius, and view k + 1 is column k alone,
    where the radius is the gap times that column's entry in ``inverse_widths`` (groups, columns).

    Each level of a factor has its own intercept, so only the distance from a level's own centre
    gives leverage. A gap is therefore first multiplied by ``within_levels`` (groups, columns,
    columns), which takes the indicators' effects out of the continuous columns.
    """

    centre: Array
    whitening: Array
    inverse_reach: Array
    inverse_widths: Array
    within_levels: Array

    @classmethod
    def of_everything(cls, groups: int, d: int) -> Bulk:
        """Return the bulk in d columns that holds every row."""
        centre, inverse_reach, inverse_widths = np.zeros((3, groups, d))
        identities = np.tile(np.eye(d), (groups, 1, 1))
        return cls(centre, np.zeros((groups, d, d)), inverse_reach, inverse_widths, identities)

    @classmethod
    def restored(cls, state: Sequence[Any]) -> Bulk:
        """Return a bulk from its saved lists. An older fit has only the first two or three."""
        bulk = cls.of_everything(*np.shape(state[0]))
        for array, saved in zip(bulk, state, strict=False):
            array[:] = np.reshape(saved, array.shape)
        return bulk

    @classmethod
    def of(
        cls, covariates: Array, local: Array | bool = False, coded: Array | bool = False
    ) -> Bulk:
        """Return the bulk of a sample of covariates, of shape (groups, rows, columns).

        The mask ``local`` marks the columns of splines and smooths. Those follow their rows only
        locally, so they are kept out of the ellipsoid, as columns of ties are, and only a code is
        remote there. The columns in the mask ``coded`` are known to have one.
        """
        x = covariates[:, :BULK_ROWS]
        groups, _, d = x.shape
        bulk = cls.of_everything(groups, d)
        if not d:
            return bulk
        continuous = _without_many_ties(x) & np.logical_not(local)
        indicators = Indicators.among(x)
        bulk.within_levels[:] -= indicators.effects(continuous)
        without_levels = indicators.medians + indicators.gaps @ bulk.within_levels
        bulk.centre[:] = median(without_levels, axis=1)
        tied = ~continuous
        if tied.any():
            bulk.centre[tied], bulk.inverse_reach[tied] = _centre_and_inverse_reach(
                covariates.mT[tied], (tied & coded)[tied]
            )

        # A column may hardly vary within most levels, so it stays as wide as it is across them.
        within = _deviations(without_levels - bulk.centre[:, None], tied)
        across = np.maximum(_deviations(indicators.gaps, tied) * continuous, within)
        bulk.inverse_widths[:] = _inverse_widths(across)
        np.copyto(bulk.inverse_widths, bulk.inverse_reach, where=local)

        # In a product such as x:f[b], whole levels lie in a plane, which flattens an ellipsoid.
        products = continuous & indicators.constant_within_a_level
        np.copyto(bulk.inverse_reach, bulk.inverse_widths, where=products)
        between = np.sqrt(across**2 - within**2)
        bulk._fit_ellipsoids(without_levels, continuous & ~products, between)
        return bulk

    def _fit_ellipsoids(self, x: Array, used: Array, between: Array) -> None:
        """Set the centre and the whitening of the ``used`` columns, a mask (groups, columns).

        Groups that use the same columns are fitted together. ``between`` is as in ``_ellipsoid``.
        """
        for pattern in np.unique(used, axis=0):
            members = np.flatnonzero((used == pattern).all(axis=1))
            columns = np.flatnonzero(pattern)
            if 0 < len(columns) <= x.shape[1] / _ROWS_TO_A_COLUMN:
                centre, whitening = _ellipsoid(
                    x[members][..., columns], between[members][:, columns]
                )
                self.centre[np.ix_(members, columns)] = centre
                self.whitening[np.ix_(members, columns, columns)] = whitening

    @classmethod
    def of_a_design(cls, covariates: Array) -> Bulk:
        """Return the bulk of a user's function, for covariates (groups, rows, columns).

        A far covariate, such as a high dose, is often planned, and then it alone may show where a
        curve levels off. So nothing but a code has a joint radius, and counts less under a kernel.
        """
        groups, _, d = covariates.shape
        bulk = cls.of_everything(groups, d)
        bulk.centre[:] = median(covariates, axis=1)
        deviations = _deviations(covariates - bulk.centre[:, None], tied=True)
        bulk.inverse_widths[:] = _inverse_widths(deviations)
        ends = np.stack([covariates.min(axis=1), covariates.max(axis=1)], axis=2)
        is_a_code = are_nines(ends)
        for place in zip(*np.nonzero(is_a_code.any(axis=2)), strict=True):
            codes = ends[place][is_a_code[place]]
            column = covariates.mT[place]
            others = column[~np.isin(column, codes)]
            if 2 * len(others) > len(column) and np.ptp(others) > 0:
                bulk.centre[place] = np.median(others)
                bulk.inverse_reach[place] = _FURTHEST_TIED / np.ptp(others)
        return bulk

    def whitened(self, x: Array) -> Array:
        """Return the rows' whitened gaps from the centre, as (groups, columns, rows)."""
        return self._gaps_times(self.within_levels @ self.whitening, x)

    def _gaps_times(self, matrices: Array, x: Array) -> Array:
        """Return the rows' gaps from the centre times some matrices, as (groups, columns, rows)."""
        products = matrices.mT @ x.mT
        products -= (self.centre[:, None] @ matrices).mT
        return products

    def squared_radii(self, x: Array) -> Array:
        """Return each row's squared radius, as (groups, rows). It is at most 1 inside the bulk."""
        whitened = self.whitened(x)
        has_a_reach = self.inverse_reach.any(axis=0)
        to_radii = (self.within_levels * self.inverse_reach[:, None])[..., has_a_reach]
        with np.errstate(over="ignore"):
            in_the_ellipsoid = np.einsum("gcr,gcr->gr", whitened, whitened)
            in_other_columns = (self._gaps_times(to_radii, x) ** 2).max(axis=1, initial=0)
        return np.maximum(in_the_ellipsoid, in_other_columns)

    def signed_column_radii(self, x: Array) -> Array:
        """Return the rows' radii in each column alone, with signs, as (groups, columns, rows)."""
        return self._gaps_times(self.within_levels * self.inverse_widths[:, None], x)

    def squared_radius_bounds(self, x: Array) -> Array:
        """Return a quick upper bound on the rows' squared radii, as (groups, views)."""
        largest = max(x.max(initial=0), -x.min(initial=0))
        with np.errstate(over="ignore"):
            gaps = times_vector(np.abs(self.within_levels).mT, largest + np.abs(self.centre))
            in_the_ellipsoid = (times_vector(np.abs(self.whitening).mT, gaps) ** 2).sum(axis=1)
            in_other_columns = (gaps * self.inverse_reach).max(axis=1, initial=0) ** 2
            jointly = np.maximum(in_the_ellipsoid, in_other_columns)
            return np.column_stack([jointly, (gaps * self.inverse_widths) ** 2])

    @property
    def _edge(self) -> Array:
        """The Mahalanobis distance of a radius of 1, as (groups, views)."""
        column_count = self.whitening.any(axis=2).sum(axis=1)
        jointly = chdtri(np.maximum(column_count, 1), _OUTSIDE) ** 0.5
        return np.column_stack([jointly, np.full(self.centre.shape, _EDGE_SCORE)])

    def scores(self, squared_radii: Array) -> Array:
        """Return distances whose tail is about a normal score's, however many the covariates.

        They and the radii have the shape (groups, views, rows).
        """
        return (np.sqrt(squared_radii) - 1) * self._edge[..., None] + _EDGE_SCORE

    def squared_radii_at(self, scores: Array) -> Array:
        """Return the inverse of ``scores``, for scores of shape (groups, views)."""
        return np.maximum((scores - _EDGE_SCORE) / self._edge + 1, 0) ** 2


def _without_many_ties(x: Array) -> Array:
    """Return the columns in which no value has the share ``_TIED``, as (groups, columns)."""
    ordered = np.sort(x, axis=1)
    run = max(int(_TIED * x.shape[1]), 1)
    return np.all(ordered[:, run:] > ordered[:, : x.shape[1] - run], axis=1)


def _ellipsoid(x: Array, between: Array) -> tuple[Array, Array]:
    """Return a ``Bulk``'s centre and whitening, for continuous columns (groups, rows, columns).

    It is widened by each column's standard deviation ``between`` levels, as (groups, columns).
    """
    d = x.shape[2]
    scatter = robust_scatter(x, by_trimming(d), _SETTLED)
    covariance = scatter.covariance + np.eye(d) * between[:, None] ** 2
    # No ellipsoid holds rows along a curve, as of a column's powers. A wide one along the axes then
    # stands in, so that a code is still remote.
    holds_most = scatter.share[:, None] > 0.5
    low, middle, high = np.quantile(x, [0.1, 0.5, 0.9], axis=1)
    fallback = np.eye(d) / (_FALLBACK_WIDTH * (high - low + between))[:, None]
    whitening = np.where(holds_most[..., None], _whitening(covariance), fallback)
    return np.where(holds_most, scatter.mean, middle), whitening / chdtri(d, _OUTSIDE) ** 0.5


def _inverse_widths(deviations: Array) -> Array:
    """Return what takes a column's gaps to radii, from its deviation. A constant column gets 0."""
    return 1 / np.where(deviations > 0, _EDGE_SCORE * deviations, np.inf)


def _deviations(gaps: Array, tied: Array | bool) -> Array:
    """Return each column's robust standard deviation, from gaps (groups, rows, columns).

    In the ``tied`` columns, gaps of 0 do not count. A constant column gets 0.
    """
    distances = np.sort(np.abs(gaps.mT))
    quantiles = sorted_quantiles(distances, _WIDTH_LEVEL, (distances == 0).sum(axis=2) * tied)
    return quantiles / ndtri((1 + _WIDTH_LEVEL) / 2)


def _centre_and_inverse_reach(columns: Array, coded: Array) -> tuple[Array, Array]:
    """Return those fields of a ``Bulk`` for some columns of many ties, given as (columns, rows).

    The centre is the tied value, even where just under half of the rows have it. ``coded``
    marks the columns that are known to have a code.
    """
    heap = Ties.of(columns).heap
    tied_value = pick(columns, heap.argmax(axis=1))
    centre = np.where(heap.mean(axis=1) >= _TIED, tied_value, median(columns))
    many_others = (columns != centre[:, None]).sum(axis=1) >= _MANY_OTHERS
    ties = Ties.of(columns, lone_codes=many_others | coded)
    uncoded = (columns >= ties.lowest[:, None]) & (columns <= ties.highest[:, None])
    reach = np.abs(columns - centre[:, None]).max(axis=1, where=uncoded, initial=0)
    return centre, _FURTHEST_TIED / np.where(reach > 0, reach, np.inf)


def _whitening(covariance: Array) -> Array:
    """Return the matrices that take a row's gap from the centre, on their left, to its scores.

    Most rows may lie in a plane, as where two columns are mostly equal. The other rows alone then
    tell those columns' coefficients apart, so the way off the plane counts as no distance.
    """
    deviations = np.sqrt(diagonal(covariance)) + TINY_ROOT
    variances, axes = np.linalg.eigh(covariance / outer(deviations, deviations))
    variances = np.where(variances > _FLAT, variances, np.inf)
    return axes / outer(deviations, np.sqrt(variances))


def weights(squared_radii: Array, bulk_only: bool) -> Array:
    """Return 1 for each row that counts, and next to 0 for the others.

    With ``bulk_only``, the rows inside the bulk count. Otherwise all within the radius
    ``UNCHECKED`` do.
    """
    limit = 1.0 if bulk_only else UNCHECKED**2
    return np.where(squared_radii <= limit, 1.0, _WEIGHT_OUTSIDE / np.maximum(squared_radii, 1.0))


def falling_weights(squared_radii: Array) -> Array:
    """Return weights that are 1 inside the bulk, and fall so fast that no far row has leverage."""
    return np.clip(squared_radii, 1, 1e100) ** -2.0


def bulk_columns(model: Regression) -> Array:
    """Return the places in a row of the covariates that are not packed, and of any offset.

    A smooth's are left out, since it follows its rows only locally, but for ``smooths_lines``.
    """
    places: dict[str, int] = {}
    for each in model.predictors:
        if each.design:
            names = each.design.names or list(map(str, range(each.design.width)))
            plain = each.design.packing.plain if each.design.packing else range(len(names))
            plain = np.setdiff1d(
                plain, [k for smooth in each.design.smooths for k in smooth.columns]
            )
            places = {names[k]: each.columns.start + k for k in plain} | places
    start = model.predictors[-1].columns.stop
    for grouping in model.groupings:  # whose columns are its level, and then those of its slopes
        slopes = [name for side in grouping.sides for name in side.design.names or ()]
        places = {name: start + 1 + k for k, name in enumerate(slopes)} | places
        start += grouping.width
    offset = [
        k
        for k, name in enumerate(model.row_options, model.d - len(model.row_options))
        if name == OFFSET
    ]
    return np.array(sorted(places.values()) + offset + smooths_lines(model), int)


def local_columns(model: Regression) -> Array:
    """Return a mask of the ``bulk_columns`` that belong to smooths or to splines."""
    designs = [(each.columns.start, each.design) for each in model.predictors if each.design]
    of_splines = [first + k for first, design in designs for k in design.spline_columns]
    return np.isin(bulk_columns(model), [*of_splines, *smooths_lines(model)])


def coded_columns(model: Regression) -> Array:
    """Return a mask of the ``bulk_columns`` in which a smooth has found codes."""
    return np.isin(bulk_columns(model), smooths_lines(model))


def smooths_lines(model: Regression) -> list[int]:
    """Return the places in a row of the straight lines of unpacked smooths that have codes."""
    places = []
    for each in model.predictors:
        if each.design:
            packing = each.design.packing
            for smooth in (smooth for smooth in each.design.smooths if smooth.has_codes):
                lines = np.setdiff1d(smooth.columns, smooth.penalised)
                lines = np.intersect1d(lines, packing.plain) if packing else lines
                places += (each.columns.start + lines).tolist()
    return places
