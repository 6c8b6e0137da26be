"""A function's curve through the rows, by descents of a robust loss.

Many starts of many groups descend together. Each is a place in the batch, and has a group.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, ndtri

from mmd_scale.arrays import pick, put_each, take_each, times_vector, without_nan
from mmd_scale.inference.levenberg import damped_steps, levenberg_marquardt
from mmd_scale.regression.conditional.model import ConditionalRegression
from mmd_scale.regression.conditional.stencils import Stencil
from mmd_scale.regression.model import CENSORED, CENSORED_TO, Split
from mmd_scale.types import Array

_CAUCHY = 3.5  # median residuals: the width of the loss, which is then 95% efficient
_FIRST_RADIUS = 1.0  # of a step, in widths of the loss for each row
_LEFT = 1e-3  # of the loss, whose unit is a sixth of a log-likelihood: a smaller gain is none
_CHANCE = 0.07  # of seeing a pattern where there is none
_HUGE = 1e100  # stands for the residual of a row at which the function has no value
_EXACT = 1e-15  # of the responses: the least scale of the residuals
_WITHOUT_A_VALUE = 20.0  # the log likelihood that such a row costs: as a residual of six deviations
_LEAST_SPAN = 8.0  # deviations, over which outliers spread if the responses span less
_LEAST_FOR_A_PATTERN = 30  # rows, under which only a gross one would show
_REMEMBERED = 0.8  # of the largest effect that a coordinate has had, from one step to the next
_TO_A_BOUND = 0.9  # the share of the way that one step may go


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
    least: Any = 0.0

    @cached_property
    def _seen(self) -> Array:
        """The ends of what each row says of its response, or NaN if no law could give it."""
        y = self.rows.y
        given = self.rows.given
        family = self.model.family
        ends = np.array([y, np.maximum(given.get(CENSORED_TO, y), y)])
        with np.errstate(all="ignore"):
            ends = 2 * np.sqrt(ends + 3 / 8) if family.discrete else family.linked(ends)
        side = given.get(CENSORED, 0)
        ends[0], ends[1] = np.where(side < 0, -np.inf, ends[0]), np.where(side > 0, np.inf, ends[1])
        return np.where(np.isfinite(ends).any(axis=0), ends, np.nan)

    @cached_property
    def _sizes(self) -> tuple[Array, Array]:
        """Each group's least scale of residuals, and the range over which outliers may lie."""
        y = without_nan(np.where(np.isfinite(self._seen[0]), *self._seen), posinf=0, neginf=0)
        low, high = np.quantile(y, [0.05, 0.95], axis=1)
        size = np.median(np.abs(y * self.weights), axis=1)
        least = (
            np.ones(len(y)) if self.model.family.discrete else _EXACT * size + self.least + 1e-150
        )
        return least, 2 * (high - low) + least

    def _middle(self, groups: Array, predictors: Array) -> Array:
        """Return a typical response of each law, for counts on Anscombe's scale of roots."""
        family, trials = self.model.family, self.rows.trials
        if not family.discrete:
            return predictors[0]
        values = [
            part.link.inverse(predictor)
            for part, predictor in zip(family.parts, predictors, strict=True)
        ]
        return 2 * np.sqrt(family.mean(values, None if trials is None else trials[groups]) + 3 / 8)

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
        """The place of the residual that sets the scale. A curve can pass through some rows."""
        n = self.rows.y.shape[1]
        return min((n + int(self.used.sum())) // 2, n - 1)

    def descend(
        self,
        thetas: Array,
        groups: Array,
        steps: int | Array,
        shares: Array | float = 0.5,
        rows: Array | None = None,
    ) -> Array:
        """Return where descents of Cauchy's loss lead from some thetas, each in its group.

        The loss's width follows a quantile of the residuals. That is first the one at ``shares``,
        if it is above the median, and then the median. Each stage takes at most so many ``steps``.
        With a share of 1 the loss is like least squares, which a narrow peak needs. ``rows`` is a
        mask (thetas, rows) of those that count, by default all.
        """
        thetas = thetas.copy()
        n = self.rows.y.shape[1]
        places = np.maximum(np.zeros(len(thetas)) + shares * (n - 1), self._half).astype(int)
        row_masks = np.ones((len(thetas), n)) if rows is None else rows
        descents = _Descents(self, thetas, groups, row_masks, places)
        active = np.flatnonzero((np.abs(descents.residuals) < _HUGE).mean(axis=1) > 0.5)
        radii = np.full(len(thetas), _FIRST_RADIUS * n**0.5)
        levenberg_marquardt(descents, active, radii, steps)
        active = active[places[active] > self._half]
        descents.places = np.full(len(thetas), self._half)
        levenberg_marquardt(descents, active, radii, steps)
        return thetas

    def merits(self, thetas: Array, groups: Array) -> Array:
        """Return the log-likelihood of the best division of the rows into normal ones and outliers.

        It allows for the curve's parameters as REML does, so a few rows on a curve gain nothing.
        """
        residuals = self.residuals(self.middles(thetas, groups), groups)
        n = residuals.shape[1]
        p = self.used.sum()
        least, span = (size[groups, None] for size in self._sizes)
        kept = np.arange(self._half, n) + 1
        sums = np.sort(residuals**2, axis=1).cumsum(axis=1)[:, self._half :]
        variances = np.maximum(sums / np.maximum(kept - p, 1), least**2)
        inside = -(kept - p) / 2 * np.log(2 * np.pi * variances) - sums / variances / 2
        outside = -(n - kept) * np.log(np.maximum(span, _LEAST_SPAN * np.sqrt(variances)))
        merits = (inside + outside + gammaln(kept + 1) + gammaln(n - kept + 1)).max(axis=1)
        return merits - _WITHOUT_A_VALUE * (residuals == _HUGE).sum(axis=1)

    def patterned(self, thetas: Array) -> Array:
        """Return for each group whether neighbouring residuals, along a covariate, may be alike.

        That is always so for a group with too few rows to tell.
        """
        groups = np.arange(len(thetas))
        residuals = self.residuals(self.middles(thetas, groups), groups)
        limit = 3 * np.sort(np.abs(residuals), axis=1)[:, [self._half]] + 1e-150
        return alike(np.clip(residuals / limit, -1, 1), self.rows.x) | (
            residuals.shape[1] < _LEAST_FOR_A_PATTERN
        )

    def weighted(self, thetas: Array) -> Curves:
        """Return the curves whose rows count by their laws' scales, where those have a location."""
        if self.model.family.moves != "loc":
            return self
        log_scales = self.model.function.predictors(self.model.entries(thetas), self.rows.x)[1]
        log_scales = np.where(np.isfinite(log_scales).all(axis=1, keepdims=True), log_scales, 0.0)
        log_weights = np.clip(np.median(log_scales, 1, keepdims=True) - log_scales, -30, 30)
        return replace(self, weights=np.exp(log_weights))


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
    """A batch of descents, which moves the ``thetas`` that it is given.

    The residual at each one's place among its sorted residuals sets the width of its loss.
    """

    longest = 1e12
    dampings = 10.0 ** np.arange(-14, 10, 0.5)  # a narrow valley needs the least
    linear: _Linear

    def __init__(
        self, curves: Curves, thetas: Array, groups: Array, rows: Array, places: Array
    ) -> None:
        self.curves, self.thetas, self.groups, self.rows = curves, thetas, groups, rows
        self.places = places
        self.middles = curves.middles(thetas, groups)
        self.residuals = curves.residuals(self.middles, groups) * rows
        self.effects = np.zeros(thetas.shape)
        self.stencil = Stencil.of_axes(curves.model.entries(thetas))
        self.box = curves.model.space.box()[:, 0]

    def _jacobian(self, some: Array) -> Array:
        """Return the weighted slopes of some descents' curves, as (descents, rows, p).

        Their stencils are refined on the way.
        """
        curves, model, groups = self.curves, self.curves.model, self.groups[some]
        entries, chain = model.entries(self.thetas[some]), model.entry_slopes(self.thetas[some])
        stencil = take_each(self.stencil, some)
        steps = stencil.steps(entries, model.function.start, 1e-7)
        steps *= chain[..., curves.used].any(axis=2, keepdims=True)
        view = partial(curves._middle, groups)
        middles = self.middles[some]
        slopes = model.function.slopes(entries, steps, curves.rows.x[groups], view, middles)
        with np.errstate(all="ignore"):
            extent = np.ptp(middles, axis=1) + 1e-4 * np.abs(middles).max(axis=1)
            refined = stencil.refined(slopes / extent[:, None, None], entries)
        self.stencil = put_each(self.stencil, some, refined)
        beyond = (self.residuals[some] == 0) & (curves._seen[0, groups] != curves._seen[1, groups])
        weights = curves.weights[groups] * self.rows[some] * ~beyond
        return np.clip(slopes @ (chain * curves.used) * weights[..., None], -_HUGE, _HUGE)

    def local(self, some: Array) -> tuple[Array, Array]:
        """Return the metric and the gradient, in coordinates that each move the rows alike."""
        curves, theta, residuals = self.curves, self.thetas[some], self.residuals[some]
        scale = pick(np.sort(np.abs(residuals), axis=1), self.places[some])
        scale = _CAUCHY * np.maximum(scale, curves._sizes[0][self.groups[some]])[:, None]
        jacobian = self._jacobian(some) / scale[..., None]
        scores = residuals / scale
        with np.errstate(all="ignore"):
            weighted = jacobian / (1 + scores**2)[..., None]
            effects = np.sqrt(without_nan((weighted * jacobian).sum(axis=1)))
            pull = without_nan((weighted * scores[..., None]).sum(axis=1))
        room = np.where(pull > 0, self.box[1] - theta, theta - self.box[0])
        # A coordinate keeps the largest effect that it has had, or it would leap onto a plateau.
        self.effects[some] = np.maximum(_REMEMBERED * self.effects[some], effects * scale)
        free = (effects > 0) & (np.minimum(room, _HUGE) * effects > 1e-6)
        units = np.where(free, self.effects[some] / scale, np.inf)
        jacobian, weighted = (without_nan(each / units[:, None]) for each in (jacobian, weighted))
        self.linear = _Linear(scale, units, jacobian, weighted)
        return weighted.mT @ jacobian, -pull / units

    def going(self, some: Array, moves: Array, promised: Array) -> Array:
        """Return which descents still have enough to gain, and keep only their ``linear``."""
        metrics = self.linear.weighted.mT @ self.linear.jacobian
        scores = self.residuals[some] / self.linear.scale
        pull = times_vector(self.linear.weighted.mT, scores)
        undamped = damped_steps(metrics, -pull, np.full(len(some), np.inf), self.dampings[:1])[0]
        going = (np.vecdot(undamped, pull) > _LEFT) & (promised > 1e-12)
        self.linear = take_each(self.linear, going)
        return going

    def tried(self, some: Array, moves: Array, inverses: Array, least: Array) -> Array:
        """Return each descent's gain, and move those that gain more than ``least``.

        Each move is tried as it is, and with a correction for the curvature that it met.
        """
        scale, units, jacobian, weighted = self.linear
        theta = self.thetas[some]
        scores = self.residuals[some] / scale
        plain = self._inside(theta, moves / units)
        at_plain = self._tried(some, theta + plain)
        expected = times_vector(jacobian, plain * np.where(np.isinf(units), 0, units))
        miss = at_plain[1] / scale - scores + expected
        bent = self._inside(theta, plain + times_vector(inverses @ weighted.mT, miss) / units)
        at_bent = self._tried(some, theta + bent)
        middles, residuals = (np.array(pair) for pair in zip(at_plain, at_bent, strict=True))
        gains = (np.log1p(scores**2) - np.log1p((residuals / scale) ** 2)).sum(axis=2) / 2
        gains = without_nan(gains, nan=-np.inf)
        better = np.flatnonzero(gains.max(axis=0) > least)
        best = gains.argmax(axis=0)[better], better
        self.thetas[some[better]] += np.array([plain, bent])[best]
        self.middles[some[better]], self.residuals[some[better]] = middles[best], residuals[best]
        return gains.max(axis=0)

    def _inside(self, theta: Array, step: Array) -> Array:
        """Return a step that stops short of any bound."""
        return np.clip(
            without_nan(step, posinf=0, neginf=0),
            *(_TO_A_BOUND * (end - theta) for end in self.box),
        )

    def _tried(self, some: Array, thetas: Array) -> tuple[Array, Array]:
        """Return the middles and the residuals at some descents' trial thetas."""
        middles = self.curves.middles(thetas, self.groups[some])
        return middles, self.curves.residuals(middles, self.groups[some]) * self.rows[some]


def alike(values: Array, x: Array, chance: float = _CHANCE) -> Array:
    """Return for each group whether its values are like their neighbours' along some covariate.

    The values have mean 0. ``chance`` is that of seeing a pattern where there is none.
    """
    ordered = pick(values, np.argsort(x.mT, kind="stable"))
    n, d = x.shape[1:]
    products = np.vecdot(ordered[..., 1:], ordered[..., :-1]).max(axis=1, initial=0)
    return products * n**0.5 > -ndtri(chance / max(d, 1)) * np.vecdot(values, values)
