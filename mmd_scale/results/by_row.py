"""Results with one value for each row, lazy where the rows are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.special import chdtri, ndtr

from mmd_scale.arrays import TINY, cuts
from mmd_scale.data.rows import CLUSTERS, Cleaner
from mmd_scale.families.classes import Mislabelled, Multinomial
from mmd_scale.families.row_laws import normal_mass, score_of
from mmd_scale.models.base import Model
from mmd_scale.models.gaussian import GaussianModel
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.problems.inputs import Inputs
from mmd_scale.regression import basis
from mmd_scale.regression.model import Regression
from mmd_scale.regression.observations import (
    Scores,
    cut_off,
    however_far,
    row_scores,
    seen_exactly,
    widening_by_effects,
)
from mmd_scale.regression.scores_metric import NARROW
from mmd_scale.types import Array, MaybeLazyArray

#: A function of a model, its theta, standardised rows and their weights or None, which returns a
#: number for each row. The weights matter only to a regression whose noise follows them.
ByRow = Callable[[Model, Array, Array, Array | None], Array]
# The share of a law's own rows whose distance is over the cut-off, as ``Fit`` documents it.
_SHARE_BEYOND_CUTOFF = 1e-3


def inputs_as_fitted(
    model: Model | None,
    named: Mapping[str, str | None],
    tables: tuple[Any, Any],
    options: Mapping[str, Any],
) -> Inputs:
    """Return the user's rows as ``Inputs``, with the fit's per-row options other than clusters.

    ``tables`` is the pair of the data and the covariates. ``named`` maps each such option to its
    column's name, or to None if it was given as values, which must then be in ``options``.
    """
    return Inputs.for_new_rows(model, named, tables, options, named.keys() - set(CLUSTERS))


def follows_weights(model: Model) -> bool:
    """Return whether a model judges a row by a noise that depends on the row's weight."""
    return isinstance(model, Regression) and model.noise_by_weight.power > 0


def for_each_row(
    function: ByRow, model: Model, theta: Array, x: MaybeLazyArray, weighted: bool
) -> MaybeLazyArray:
    """Return a function's value for each row in the user's units, or NaN for an incomplete row.

    If the rows are ``weighted``, their last column is the weight.
    """
    work = functools.partial(of_block, function, model, theta, weighted)
    if isinstance(x, np.ndarray):
        return work(x)
    token = function.__name__.replace("_", "-")
    return x.map_blocks(work, drop_axis=1, meta=np.empty(0), token=token)


def of_block(function: ByRow, model: Model, theta: Array, weighted: bool, part: Array) -> Array:
    """Return a function's value at each row of one block, or NaN for an incomplete row.

    Packed rows (see ``data.packing``) hold a large factor compactly, without its indicator columns.
    The model standardises those itself, and any others are standardised here.
    """
    x = np.asarray(part, float)
    complete = np.flatnonzero(~np.isnan(x).any(axis=1))
    x, weights = (x[:, :-1], x[:, -1]) if weighted else (x, None)
    packed = x.shape[1] != model.d
    cleaner = (
        Cleaner() if packed else Cleaner(centre=model.units.centre, scale=model.units.bandwidth)
    )
    values = np.full(len(x), np.nan)
    for cut in cuts(len(complete), 4 * x.shape[1]):  # with room for a few copies of the rows
        places = complete[cut]
        row_weights = None if weights is None else weights[places]
        with np.errstate(all="ignore"):
            values[places] = function(model, theta, cleaner.standardise(x[places]), row_weights)
    return values


def outlier_scores(model: Model, theta: Array, x: Array, weights: Array | None) -> Array:
    """Return 1 less each row's closeness to its law, from 0 to 1, of shape (rows,).

    On normal scores the closeness is under the narrowest kernel, whichever the fit used.
    A multinomial model, or one with wrong labels, gives its family's ``doubt`` of the row's label.
    """
    if isinstance(model, Regression) and isinstance(model.family, Multinomial | Mislabelled):
        return np.ravel(model.family.doubt(x[:, 0], model.laws(theta, x).values))
    if model.metric == "scores":
        low, high = map(cut_off, score_intervals(model, theta, x, weights))
        closeness = basis.over_intervals(low, high, NARROW, 0, derivatives=False).values[0]
    else:
        self_kernel, row_kernel = criterion_for(model).rows(theta, x, gradient=False)[..., 0]
        closeness = row_kernel / np.maximum(self_kernel, TINY)
    return 1 - np.clip(closeness, 0, 1)


def residuals(model: Model, theta: Array, x: Array, weights: Array | None) -> Array:
    """Return each row's normal score. A count or a censored row has its interval's median."""
    low, high = score_intervals(model, theta, x, weights)
    half = normal_mass(low, high) / 2
    middle = score_of(ndtr(low) + half, ndtr(-high) + half)
    return np.where((high > low) & np.isfinite(middle), middle, Scores(low, high).nearest)


def distances(model: Model, theta: Array, x: Array, weights: Array | None) -> Array:
    """Return how many deviations each row lies from its law, or from its nearest component."""
    if not isinstance(model, GaussianModel):
        return np.abs(Scores(*score_intervals(model, theta, x, weights)).nearest)
    _, (means,), (variances,) = model.components(model.space.decode(theta[None]))
    if variances.ndim == 1:
        variances = variances[:, None, None] * np.eye(model.d)
    scores = (x - means[:, None]) @ np.linalg.inv(np.linalg.cholesky(variances)).mT
    return np.linalg.norm(scores, axis=2).min(axis=0)


def distance_cutoff(model: Model) -> float:
    """Return the distance that a share ``_SHARE_BEYOND_CUTOFF`` of the law's own rows exceed."""
    return float(chdtri(model.responses, _SHARE_BEYOND_CUTOFF) ** 0.5)


def has_a_distribution(model: Model) -> bool:
    """Return whether the response is one column, whose distribution function is known."""
    return isinstance(model, Regression) or (model.law is not None and model.d == 1)


def check_distribution(model: Model, what: str) -> None:
    """Refuse ``what`` for a model without such a distribution function."""
    if not has_a_distribution(model):
        raise ValueError(
            f"{what} need the distribution function of one column, which the {model.name} model "
            "lacks here: use outlier_scores"
        )


def score_intervals(
    model: Model, theta: Array, x: Array, weights: Array | None
) -> tuple[Array, Array]:
    """Return the two ends of each row's normal score, which are infinite outside the support."""
    if isinstance(model, Regression):
        low, high = _regression_scores(model, theta, x)
        noise = model.noise_by_weight.at(weights)
        return low / noise, high / noise
    y = model.units.centre + model.units.bandwidth * x[:, 0]
    law = model.law(**model.space.values_at(theta))
    just_below = y if model.continuous else y - 1
    ends = (score_of(law.cdf(at), law.sf(at)) for at in (just_below, y))
    log_density = law.logpdf if model.continuous else law.logpmf
    return _both_ends(however_far(Scores(*ends), lambda: log_density(y)))


def _regression_scores(model: Regression, theta: Array, x: Array) -> tuple[Array, Array]:
    """Return a regression's ``score_intervals``, which allow for new levels and exact zeros."""
    rows = model.split(x)
    laws = model.laws(theta, x)
    low, high = _both_ends(row_scores(laws, rows))
    if any(each.new.any() for each in rows.members):
        widening = widening_by_effects(model, theta, rows, known=False)
        low, high = low / widening, high / widening
    if laws.zeros:  # an exact zero spans the jump of the distribution function
        is_zero = (rows.y == 0) & seen_exactly(rows)
        just_below_zero = np.full(1, -TINY)
        low = np.where(is_zero, laws.score(just_below_zero)[0], low)
        high = np.where(is_zero, laws.score(np.full(1, 0))[0], high)
    return low, high


def _both_ends(scores: Scores) -> tuple[Array, Array]:
    """Return the scores' lower and upper ends as vectors, which are equal for exact rows."""
    return scores.low.ravel(), (scores.low if scores.high is None else scores.high).ravel()
