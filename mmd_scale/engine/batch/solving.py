"""The bandwidth and the minimum of each of many sets."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.engine.batch.laws import Law, Sets
from mmd_scale.inference.descent import descend
from mmd_scale.objectives.contamination import Contaminated, Uncontaminated
from mmd_scale.types import Array

#: The lengths that are served. Longer sets cost little more one by one.
LEAST_ROWS, MOST_ROWS = 10, 1024
#: A variance this much above the best is as good. Normal data gets about that from the rule.
NEARLY = 1.3
#: The ratio of two quantiles of the distances that marks a spike. It is 2.4 for a normal law.
SPIKE = 30
_RUNGS = 2.0 ** np.arange(5)
# One start serves while it explains this share of the rows. Under that, the rest may be a rival.
_LEAST_EXPLAINED = 0.7
_GIVEN = 0.5, 16.0  # the bandwidths, over the rule's, for which the nodes lie close enough
_TOLERATED = 0.05  # standard errors of error in the nodes
_STEP, _ITERATIONS = 1e-4, 60


class Near(NamedTuple):
    """The losses at some thetas. ``terms`` are A and B, and ``scores`` are (set, row, p)."""

    value: Array
    gradient: Array
    terms: Array
    scores: Array


@dataclass(frozen=True)
class Losses:
    law: Law
    sets: Sets
    contamination: Uncontaminated

    def cut(self, which: Any) -> Losses:
        return replace(self, sets=self.sets.cut(which))

    def _means(self, thetas: Array) -> tuple[Array, Array, Array]:
        a, g = self.law.terms(self.contamination.own(thetas), self.sets)
        return a, np.vecdot(g, self.sets.weights[:, None]), g

    def both(self, thetas: Array) -> tuple[Array, Array]:
        both = self.contamination.loss(thetas, self._means(thetas)[:2])  # type: ignore[arg-type]
        return np.where(np.isnan(both).any(axis=1), np.inf, both[:, 0]), np.nan_to_num(both[:, 1:])

    def near(self, thetas: Array) -> Near:
        a, b, g = self._means(thetas)
        mean = self.contamination.loss(thetas, (a, b))  # type: ignore[arg-type]
        each = self.contamination.loss(thetas[:, None], (a[:, None], g.mT))  # type: ignore[arg-type]
        return Near(mean[:, 0], mean[:, 1:], np.stack([a[:, 0], b[:, 0]]), each[..., 1:])

    def spread(self, near: Near) -> Array:
        """J, the covariance of the scores."""
        centred = near.scores - near.gradient[:, None]
        return (centred.mT * self.sets.weights[:, None]) @ centred

    def hessian(self, thetas: Array, gradient: Array | None = None) -> Array:
        """By central differences; or by rougher forward ones, from a ``gradient`` at hand."""
        steps = _STEP * np.eye(thetas.shape[1])
        rows = [
            self.both(thetas + h)[1] - gradient
            if gradient is not None
            else (self.both(thetas + h)[1] - self.both(thetas - h)[1]) / 2
            for h in steps
        ]
        hessian = np.stack(rows, axis=1) / _STEP
        return (hessian + hessian.mT) / 2

    def ideal(self, thetas: Array) -> Losses | None:
        """The losses on stand-ins for rows from each law, with its share of them far away."""
        if (law := self.law.quadrature_points(self.contamination.own(thetas), self.sets)) is None:
            return None
        share = np.clip(self.contamination.share(thetas), 0, 1)[:, None]
        x = np.hstack([law.x, np.full(share.shape, 1e100)])
        return replace(self, sets=Sets(x, np.hstack([(1 - share) * law.weights, share]), law.wide))


def inverted(hessians: Array) -> Array:
    """With downward curvature taken as upward, and no direction flat."""
    values, axes = np.linalg.eigh(np.nan_to_num(hessians, posinf=0, neginf=0))
    values = np.maximum(np.abs(values), 1e-10 * np.abs(values).max(axis=1, keepdims=True) + 1e-100)
    return (axes / values[:, None]) @ axes.mT


def diagonal(matrices: Array) -> Array:
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def minimum(losses: Losses, own: Array, tolerance: float) -> tuple[Array, Array]:
    """Thetas from starts for the model's own part; and which descents found a plain minimum."""
    plain = replace(losses, contamination=Uncontaminated())
    inverse = None
    if ideal := plain.ideal(own):
        inverse = inverted(ideal.hessian(own, ideal.both(own)[1]))

    def profiled(thetas: Array, which: Array) -> tuple[Array, Array]:
        """The best contamination for a theta has a closed form."""
        a, b, _ = plain.cut(which)._means(thetas)
        mass = b[:, :1] / a[:, :1] if losses.contamination.estimated else 1.0
        both = mass * (mass * a - 2 * b)
        return np.where(np.isnan(both).any(axis=1), np.inf, both[:, 0]), np.nan_to_num(both[:, 1:])

    found = descend(profiled, own, None, inverse, tolerance, _ITERATIONS)
    a, b, _ = plain._means(found.thetas)
    explained = b[:, 0] / a[:, 0]
    good = found.settled & losses.law.serves(found.thetas) & (explained > _LEAST_EXPLAINED)
    return losses.contamination.joined(found.thetas, 1 - explained), good


class Posed(NamedTuple):
    """Sets in standard units, (x - centre) / unit, with their starts and which are ``served``."""

    sets: Sets
    centre: Array
    unit: Array
    starts: Array
    served: Array

    @property
    def bandwidth(self) -> Array:
        return self.unit * self.sets.wide

    def at(self, bandwidth: float) -> Posed:
        ratio = bandwidth / self.bandwidth
        served = self.served & (ratio >= _GIVEN[0]) & (ratio <= _GIVEN[1])
        return self._replace(sets=self.sets._replace(wide=self.sets.wide * ratio), served=served)


def posed(law: Law, x: Array, origin: float, bandwidth: float | None) -> Posed:
    """Finite rows (set, row) of a law that is held at ``origin``, unless its location is free."""
    ordered = np.sort(x, axis=1)
    rule = bandwidths.of_sets(ordered, not law.model.continuous)
    centre = np.median(ordered, axis=1) if law.centred else np.full(len(x), origin)
    unit = law.unit(rule)
    x, ordered = (
        np.clip((a - centre[:, None]) / unit[:, None], -1e100, 1e100) for a in (x, ordered)
    )
    starts = law.start(ordered)
    served = np.isfinite(starts).all(axis=1) & np.isfinite(rule)
    if not law.model.continuous:
        served &= (x == np.round(x)).all(axis=1)
    sets = Sets(x, np.broadcast_to(1 / x.shape[1], x.shape), rule / unit)
    found = Posed(sets, centre, unit, starts, served)
    if not law.suits_the_rule and len(kept := np.flatnonzero(served)):
        # The first fit allows for contamination, so that far outliers have no say.
        pilot = Losses(law, sets.cut(kept), Contaminated())
        thetas, served[kept] = minimum(pilot, starts[kept], 1e-6)
        starts[kept] = thetas[:, :-1]
        if bandwidth is None and len(kept := np.flatnonzero(served)):
            factors = _efficient(Losses(law, sets.cut(kept), Uncontaminated()), starts[kept])
            sets.wide[kept] *= factors
            served[kept] = np.isfinite(factors)
    return found if bandwidth is None else found.at(bandwidth)


def _efficient(losses: Losses, thetas: Array) -> Array:
    """The least power of two under which each law's variances are nearly the best. NaN for a
    spike, and where the first fit was under too narrow a kernel to be believed.
    """
    law = losses.law.quadrature_points(thetas, losses.sets)
    assert law
    low, centre, high = _quantiles(law.x, law.weights, [0.002, 0.5, 0.998])
    middle, far = _quantiles(np.abs(law.x - centre[:, None]), law.weights, [0.5, 0.9])
    count = np.maximum(np.searchsorted(_RUNGS, (high - low) / 2 / law.wide), 1)
    variances = np.full((len(_RUNGS), *thetas.shape), np.inf)
    variances[0] = 1.0
    for k, factor in enumerate(_RUNGS):
        if len(some := np.flatnonzero(count > max(k, 1))):
            own = replace(losses, sets=law._replace(wide=factor * law.wide)).cut(some)
            near = own.near(thetas[some])
            inverse = inverted(own.hessian(thetas[some], near.gradient))
            variances[k, some] = diagonal(inverse @ own.spread(near) @ inverse)
    ratios = (variances / variances.min(axis=0)).mean(axis=2)
    factors = _RUNGS[(ratios <= NEARLY * ratios.min(axis=0)).argmax(axis=0)]
    spike = far > SPIKE * np.where(middle > 0, middle, math.inf)
    return np.where(spike | (factors > 4), np.nan, factors)


def _quantiles(x: Array, weights: Array, levels: list[float]) -> Array:
    order = np.argsort(x, axis=1)
    totals = np.take_along_axis(weights, order, 1).cumsum(axis=1)
    places = np.minimum((totals[..., None] < levels).sum(axis=1), x.shape[1] - 1)
    return np.take_along_axis(x, np.take_along_axis(order, places, 1), 1).T


class Solved(NamedTuple):
    """``near`` and ``hessian`` are a negligible step from ``thetas``."""

    losses: Losses
    thetas: Array
    near: Near
    hessian: Array
    inverse: Array
    spread: Array
    sound: Array


def solved(losses: Losses, starts: Array) -> Solved:
    thetas, sound = minimum(losses, starts, 1e-12)
    near, hessian = losses.near(thetas), losses.hessian(thetas)
    inverse, spread = inverted(hessian), losses.spread(near)
    errors = np.sqrt(diagonal(inverse @ spread @ inverse) / losses.sets.x.shape[1])
    # Ten times the curvature that the general engine takes for flat.
    sound &= np.linalg.eigvalsh(np.nan_to_num(hessian))[:, 0] > 1e-5 * near.terms[0]
    step = -np.vecdot(inverse, near.gradient[:, None])
    sound &= (np.abs(step) < 1e-3 * errors).all(axis=1)
    if finer := losses.law.finer():
        change = replace(losses, law=finer).both(thetas)[1] - near.gradient
        sound &= (np.abs(np.vecdot(inverse, change[:, None])) < _TOLERATED * errors).all(axis=1)
    return Solved(losses, thetas + step, near, hessian, inverse, spread, sound)
