"""Fits of a user's curve to the rows, by Levenberg-Marquardt descents of Cauchy's robust loss.

Many starts of many groups descend together in a batch, and ``groups`` gives the group of each. A
row's *middle* is the curve's value there, on the scale of the residuals.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, ndtri

from mmd_scale.arrays import TINY_ROOT, nan_to_num, pick, put_each, take_each, times_vector
from mmd_scale.inference.levenberg import damped_steps, levenberg_marquardt
from mmd_scale.regression.conditional.model import ConditionalRegression
from mmd_scale.regression.conditional.stencils import Stencil
from mmd_scale.regression.specification import CENSORED, CENSORED_TO, Split
from mmd_scale.types import Array

_CAUCHY = 3.5  # the loss's width in median absolute residuals, at which it is 95% efficient
_FIRST_RADIUS = 1.0  # a first step may move the rows by this many widths, in root mean square
# A descent ends once an undamped step promises to lower the loss by less than this. A unit of the
# loss is about six of log likelihood.
_NEGLIGIBLE_GAIN = 1e-3
# The step of one-sided differences, as a share of an entry's reach: near the root of machine
# epsilon.
_DIFFERENCE_STEP = 1e-7
_PATTERN_LEVEL = 0.07  # of the test for a pattern in the residuals
_LEAST_FOR_A_PATTERN = 30  # with fewer rows, that test would see only a gross pattern
_HUGE = 1e100  # stands for the residual of a row at which the function has no value
_WITHOUT_A_VALUE = 20.0  # the log likelihood that such a row costs: as a residual of six deviations
_ROUNDING = 1e-15  # the floor under the residuals' scale, as a share of the responses' median size
# Outliers are taken as uniform over a range of at least this many standard deviations of the noise.
_LEAST_SPAN = 8.0
# A coordinate's unit follows its effect on the rows. That effect is taken as at least this share of
# the last step's, or the coordinate would leap onto a plateau where its effect fades.
_EFFECT_MEMORY = 0.8
_TO_A_BOUND = 0.9  # a step goes at most this share of the way to a bound, and so stays inside


@dataclass(frozen=True)
class Curves:
    """The rows through which curves are fitted, with a first axis of groups, and ``weights``.

    Only the ``used`` coordinates of theta move. Residuals are on the scale of the response's link,
    and for counts on that of their root.
    """

    model: ConditionalRegression
    rows: Split
    used: Array
    weights: Array
    #: For each group, the least noise that the model allows.
    least_noise: Any = 0.0

    @cached_property
    def _seen(self) -> Array:
        """The lower and upper end of each response, on the residuals' scale: (2, groups, rows).

        They are equal unless the row is censored, and NaN if no law could give it.
        """
        y = self.rows.y
        given = self.rows.given
        family = self.model.family
        ends = np.array([y, np.maximum(given.get(CENSORED_TO, y), y)])
        with np.errstate(all="ignore"):
            ends = _anscombe(ends) if family.discrete else family.linked(ends)
        side = given.get(CENSORED, 0)
        ends[0], ends[1] = np.where(side < 0, -np.inf, ends[0]), np.where(side > 0, np.inf, ends[1])
        return np.where(np.isfinite(ends).any(axis=0), ends, np.nan)

    @cached_property
    def _finite_responses(self) -> Array:
        """A finite end of each response, on the residuals' scale, or 0 if it has none."""
        return nan_to_num(np.where(np.isfinite(self._seen[0]), *self._seen), posinf=0, neginf=0)

    @cached_property
    def _least_scale(self) -> Array:
        """The floor under each group's scale of residuals."""
        if self.model.family.discrete:
            return np.ones(len(self._finite_responses))
        size = np.median(np.abs(self._finite_responses * self.weights), axis=1)
        return _ROUNDING * size + self.least_noise + TINY_ROOT

    @cached_property
    def _outlier_span(self) -> Array:
        """The length of the range over which each group's outliers may lie."""
        low, high = np.quantile(self._finite_responses, [0.05, 0.95], axis=1)
        return 2 * (high - low) + self._least_scale

    def _middle(self, groups: Array, predictors: Array) -> Array:
        """Return a typical response of each law, for counts on Anscombe's scale of roots."""
        family, trials = self.model.family, self.rows.trials
        if not family.discrete:
            return predictors[0]
        values = [
            part.link.inverse(predictor)
            for part, predictor in zip(family.parts, predictors, strict=True)
        ]
        return _anscombe(family.mean(values, None if trials is None else trials[groups]))

    def middles(self, thetas: Array, groups: Array) -> Array:
        """Return each row's typical response at each theta, on the residuals' scale."""
        predictors = self.model.function.predictors(self.model.entries(thetas), self.rows.x[groups])
        with np.errstate(all="ignore"):
            return self._middle(groups, predictors)

    def residuals(self, middles: Array, groups: Array) -> Array:
        """Return the weighted residuals, which are 0 for a row that no law could give."""
        low, high = self._seen[:, groups]
        with np.errstate(all="ignore"):
            nearest_seen = np.minimum(np.maximum(middles, low), high)
            residuals = (nearest_seen - middles) * self.weights[groups]
        residuals[~(np.abs(residuals) < _HUGE)] = _HUGE
        residuals[np.isnan(low)] = 0.0
        return residuals

    @cached_property
    def _half(self) -> int:
        """The rank of the residual that sets the scale.

        It is above the median's, since a curve can pass through a row for each parameter.
        """
        n = self.rows.y.shape[1]
        return min((n + int(self.used.sum())) // 2, n - 1)

    def descend(
        self,
        thetas: Array,
        groups: Array,
        steps: int | Array,
        first_levels: Array | float = 0.5,
        counted: Array | None = None,
    ) -> Array:
        """Return the thetas at which descents from these end, each in its group.

        The loss's width follows a quantile of the absolute residuals: first that at
        ``first_levels``, if above the median, and then the median. Each stage takes at most the
        given ``steps``. At a level of 1 the loss is like least squares, which a narrow peak needs.
        ``counted`` is a mask (thetas, rows) of the rows that count, by default all.
        """
        thetas = thetas.copy()
        n = self.rows.y.shape[1]
        scale_ranks = np.maximum(np.zeros(len(thetas)) + first_levels * (n - 1), self._half).astype(
            int
        )
        row_masks = np.ones((len(thetas), n)) if counted is None else counted
        descents = _Descents(self, thetas, groups, row_masks, scale_ranks)
        active = np.flatnonzero((np.abs(descents.residuals) < _HUGE).mean(axis=1) > 0.5)
        radii = np.full(len(thetas), _FIRST_RADIUS * n**0.5)
        levenberg_marquardt(descents, active, radii, steps)
        active = active[scale_ranks[active] > self._half]
        descents.scale_ranks = np.full(len(thetas), self._half)
        levenberg_marquardt(descents, active, radii, steps)
        return thetas

    def merits(self, thetas: Array, groups: Array) -> Array:
        """Return each theta's log likelihood, under the best split into normal rows and outliers.

        It allows for the curve's parameters as REML does, so a few rows on a curve gain nothing.
        """
        residuals = self.residuals(self.middles(thetas, groups), groups)
        n = residuals.shape[1]
        p = self.used.sum()
        least, span = self._least_scale[groups, None], self._outlier_span[groups, None]
        kept = np.arange(self._half, n) + 1
        sums = np.sort(residuals**2, axis=1).cumsum(axis=1)[:, self._half :]
        variances = np.maximum(sums / np.maximum(kept - p, 1), least**2)
        of_kept = -(kept - p) / 2 * np.log(2 * np.pi * variances) - sums / variances / 2
        of_outliers = -(n - kept) * np.log(np.maximum(span, _LEAST_SPAN * np.sqrt(variances)))
        merits = (of_kept + of_outliers + gammaln(kept + 1) + gammaln(n - kept + 1)).max(axis=1)
        return merits - _WITHOUT_A_VALUE * (residuals == _HUGE).sum(axis=1)

    def patterned(self, thetas: Array) -> Array:
        """Return for each group whether neighbouring residuals, along a covariate, may be alike.

        That is always so for a group with too few rows to tell.
        """
        groups = np.arange(len(thetas))
        residuals = self.residuals(self.middles(thetas, groups), groups)
        # Residuals are clipped at three typical ones, so that outliers do not decide.
        limit = 3 * np.sort(np.abs(residuals), axis=1)[:, [self._half]] + TINY_ROOT
        too_few = residuals.shape[1] < _LEAST_FOR_A_PATTERN
        return alike(np.clip(residuals / limit, -1, 1), self.rows.x) | too_few

    def weighted(self, thetas: Array) -> Curves:
        """Return the curves whose rows count by their laws' scales, where those have a location."""
        if self.model.family.moves != "loc":
            return self
        log_scales = self.model.function.predictors(self.model.entries(thetas), self.rows.x)[1]
        log_scales = np.where(np.isfinite(log_scales).all(axis=1, keepdims=True), log_scales, 0.0)
        log_weights = np.clip(np.median(log_scales, 1, keepdims=True) - log_scales, -30, 30)
        return replace(self, weights=np.exp(log_weights))


def _anscombe(counts: Array) -> Array:
    """Return counts on the scale of Anscombe's transform, on which Poisson noise has variance 1."""
    return 2 * np.sqrt(counts + 3 / 8)


class _Linear(NamedTuple):
    """Some descents' residuals taken as linear in the coordinates.

    It holds their ``scale``, the ``units`` of the coordinates, and the Jacobian in those, plain and
    with Cauchy's weights.
    """

    scale: Array
    units: Array
    jacobian: Array
    weighted: Array


class _Descents:
    """A batch of descents for ``levenberg_marquardt``, which moves ``thetas`` in place.

    The width of each one's loss follows its absolute residual of rank ``scale_ranks``. In each
    method, ``active`` holds the indices of the descents that are meant.
    """

    longest = 1e12
    dampings = 10.0 ** np.arange(-14, 10, 0.5)  # a narrow valley needs the least
    linear: _Linear

    def __init__(
        self, curves: Curves, thetas: Array, groups: Array, row_masks: Array, scale_ranks: Array
    ) -> None:
        self.curves, self.thetas, self.groups, self.row_masks = curves, thetas, groups, row_masks
        self.scale_ranks = scale_ranks
        self.middles = curves.middles(thetas, groups)
        self.residuals = curves.residuals(self.middles, groups) * row_masks
        self.effects = np.zeros(thetas.shape)
        self.stencil = Stencil.of_axes(curves.model.entries(thetas))
        self.box = curves.model.space.box()[:, 0]

    def _jacobian(self, active: Array) -> Array:
        """Return the weighted slopes of some descents' curves, as (descents, rows, p).

        Their stencils are refined on the way.
        """
        curves, model, groups = self.curves, self.curves.model, self.groups[active]
        entries, chain = model.entries(self.thetas[active]), model.entry_slopes(self.thetas[active])
        stencil = take_each(self.stencil, active)
        steps = stencil.steps(entries, model.function.start, _DIFFERENCE_STEP)
        steps *= chain[..., curves.used].any(axis=2, keepdims=True)
        view = partial(curves._middle, groups)
        middles = self.middles[active]
        slopes = model.function.slopes(entries, steps, curves.rows.x[groups], view, middles)
        with np.errstate(all="ignore"):
            extent = np.ptp(middles, axis=1) + 1e-4 * np.abs(middles).max(axis=1)
            refined = stencil.refined(slopes / extent[:, None, None], entries)
        self.stencil = put_each(self.stencil, active, refined)
        within_censoring = (self.residuals[active] == 0) & (
            curves._seen[0, groups] != curves._seen[1, groups]
        )
        weights = curves.weights[groups] * self.row_masks[active] * ~within_censoring
        return np.clip(slopes @ (chain * curves.used) * weights[..., None], -_HUGE, _HUGE)

    def linearised(self, active: Array) -> tuple[Array, Array]:
        """Return the metric and the gradient, in coordinates that each move the rows alike."""
        curves, theta, residuals = self.curves, self.thetas[active], self.residuals[active]
        scale = pick(np.sort(np.abs(residuals), axis=1), self.scale_ranks[active])
        scale = _CAUCHY * np.maximum(scale, curves._least_scale[self.groups[active]])[:, None]
        jacobian = self._jacobian(active) / scale[..., None]
        scores = residuals / scale
        with np.errstate(all="ignore"):
            weighted = jacobian / (1 + scores**2)[..., None]
            effects = np.sqrt(nan_to_num((weighted * jacobian).sum(axis=1)))
            pull = nan_to_num((weighted * scores[..., None]).sum(axis=1))
        room = np.where(pull > 0, self.box[1] - theta, theta - self.box[0])
        self.effects[active] = np.maximum(_EFFECT_MEMORY * self.effects[active], effects * scale)
        # A coordinate is held if it could hardly move the rows before it meets its bound.
        free = (effects > 0) & (np.minimum(room, _HUGE) * effects > 1e-6)
        units = np.where(free, self.effects[active] / scale, np.inf)
        jacobian, weighted = (nan_to_num(each / units[:, None]) for each in (jacobian, weighted))
        self.linear = _Linear(scale, units, jacobian, weighted)
        return weighted.mT @ jacobian, -pull / units

    def still_going(self, active: Array, moves: Array, promised: Array) -> Array:
        """Return which descents still have enough to gain, and keep only their ``linear``."""
        metrics = self.linear.weighted.mT @ self.linear.jacobian
        scores = self.residuals[active] / self.linear.scale
        pull = times_vector(self.linear.weighted.mT, scores)
        undamped = damped_steps(metrics, -pull, np.full(len(active), np.inf), self.dampings[:1])[0]
        going = (np.vecdot(undamped, pull) > _NEGLIGIBLE_GAIN) & (promised > 1e-12)
        self.linear = take_each(self.linear, going)
        return going

    def try_moves(self, active: Array, moves: Array, inverses: Array, least_gain: Array) -> Array:
        """Return each descent's gain, and move those that gain more than ``least_gain``.

        Each move is tried as it is, and with a correction for the curvature that it met.
        """
        scale, units, jacobian, weighted = self.linear
        theta = self.thetas[active]
        scores = self.residuals[active] / scale
        plain = self._inside(theta, moves / units)
        plain_middles, plain_residuals = self._evaluated(active, theta + plain)
        expected = times_vector(jacobian, plain * np.where(np.isinf(units), 0, units))
        miss = plain_residuals / scale - scores + expected
        bent = self._inside(theta, plain + times_vector(inverses @ weighted.mT, miss) / units)
        bent_middles, bent_residuals = self._evaluated(active, theta + bent)
        middles = np.array([plain_middles, bent_middles])
        residuals = np.array([plain_residuals, bent_residuals])
        gains = (np.log1p(scores**2) - np.log1p((residuals / scale) ** 2)).sum(axis=2) / 2
        gains = nan_to_num(gains, nan=-np.inf)
        better = np.flatnonzero(gains.max(axis=0) > least_gain)
        best = gains.argmax(axis=0)[better], better
        self.thetas[active[better]] += np.array([plain, bent])[best]
        self.middles[active[better]], self.residuals[active[better]] = (
            middles[best],
            residuals[best],
        )
        return gains.max(axis=0)

    def _inside(self, theta: Array, step: Array) -> Array:
        """Return a step that stops short of any bound."""
        return np.clip(
            nan_to_num(step, posinf=0, neginf=0),
            *(_TO_A_BOUND * (end - theta) for end in self.box),
        )

    def _evaluated(self, active: Array, thetas: Array) -> tuple[Array, Array]:
        """Return the middles and the residuals at some descents' trial thetas."""
        middles = self.curves.middles(thetas, self.groups[active])
        return middles, self.curves.residuals(middles, self.groups[active]) * self.row_masks[active]


def alike(values: Array, x: Array, chance: float = _PATTERN_LEVEL) -> Array:
    """Return for each group whether its values are autocorrelated along some covariate.

    The values have mean 0. It is a one-sided test at lag 1, whose level over all the covariates is
    ``chance``.
    """
    ordered = pick(values, np.argsort(x.mT, kind="stable"))
    n, d = x.shape[1:]
    products = np.vecdot(ordered[..., 1:], ordered[..., :-1]).max(axis=1, initial=0)
    return products * n**0.5 > -ndtri(chance / max(d, 1)) * np.vecdot(values, values)
