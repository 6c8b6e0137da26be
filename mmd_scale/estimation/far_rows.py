"""The top rung's limits on all the rows, where a pilot has too few far ones to settle them.

The pilot settles all but a zone about the end of each tail. The pass gathers the rows in that
zone, and they show where the tail ends, so no further pass is needed. It is for one group.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from mmd_scale.data.rows import Block, Rows
from mmd_scale.regression import attachment, bulk, tails
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.observations import Scores
from mmd_scale.regression.scores_metric import Attachment, ScoresRegression
from mmd_scale.types import Array

# The pilot's rows in the zone, on each side of a limit. Fewer already show a valley.
_ZONE = 32


@dataclass(frozen=True)
class Zone:
    """Rows within the ``inner`` limits are attached, and those beyond the ``outer`` ones are apart.

    ``beyond`` has about how many rows lie beyond the outer ones, under the fit and over it.
    """

    inner: Attachment
    outer: Attachment
    beyond: Array

    @classmethod
    def of(cls, pilot: Equations, theta: Array, count: int) -> Zone:
        """Return the zone from a pilot on the top rung, which stands for ``count`` rows."""
        limits = pilot.model.attachment
        at = pilot.at(theta)
        assert limits
        compared = at.compared(theta)
        kept = at.attached(compared)[0]
        squared_radii = pilot.squared_radii[0]
        scores = compared.plain_scores.nearest[0]
        eligible = pilot.within(limits.squared_radius, limits.lowest, limits.highest)[0]
        apart = eligible & ~kept & np.isfinite(scores)
        inner, outer, beyond = np.zeros((3, 2, 1))
        for k, sizes in enumerate((-scores, scores)):
            inner[k] = max(-_at_rank(-sizes[kept]), tails.NEAREST * limits.spread[0])
            outer[k] = max(_at_rank(sizes[apart & (sizes > 0)]), inner[k, 0])
            beyond[k] = pilot.counts[0, apart & (sizes >= outer[k])].sum()
        squared_radius = np.minimum(
            limits.squared_radius, max(-_at_rank(-squared_radii[kept]), bulk.UNCHECKED**2)
        )
        return cls(
            limits._replace(low=-inner[0], high=inner[1], squared_radius=squared_radius),
            limits._replace(low=-outer[0], high=outer[1]),
            beyond * count / pilot.counts.sum(),
        )

    def settled(self, model: ScoresRegression, theta: Array, gathered: Block) -> Attachment:
        """Return the limits that the rows in the zone give."""
        equations = Equations(model, gathered).at(theta)
        outer = self.outer
        least = self.inner.squared_radius[0]
        squared_radius = np.clip(
            attachment.covariate_limits(equations, least), least, outer.squared_radius
        )
        masses = equations.counts * (equations.squared_radii <= squared_radius)
        scores = equations.compared(theta).plain_scores
        points = attachment.points_of(scores, outer.spread, masses, np.zeros(masses.shape, bool))
        sides = (
            (points.mirrored(), -self.inner.low, -outer.low),
            (points, self.inner.high, outer.high),
        )
        below, above = (
            self._reach(*side, count) for side, count in zip(sides, self.beyond, strict=True)
        )
        kept = (masses > 0) & (scores.nearest > -below) & (scores.nearest < above)
        furthest = np.maximum(outer.furthest, np.abs(scores.nearest).max(where=kept, initial=0))
        return outer._replace(
            low=-below, high=above, squared_radius=squared_radius, furthest=furthest
        )

    def _reach(self, points: tails.Points, inner: Array, outer: Array, beyond: Array) -> Array:
        """Return one side's limit, as a positive size in the fit's own scores.

        ``points`` are the zone's rows with that side as their upper tail. ``inner`` and ``outer``
        are the sizes of the zone's ends, and ``beyond`` counts the rows past the outer one.
        """
        spread = self.outer.spread
        as_a_heap = np.array(True)
        last = attachment.points_of(Scores(outer[None], None), spread, beyond[None], as_a_heap)
        points = tails.Points(*map(np.hstack, zip(points, last, strict=True)))
        reach = tails.reach(
            points, tails.RESPONSES, self.outer.likeness, float(inner[0] / spread[0])
        )
        return np.minimum(reach * spread, outer)


def limits_of_all(rows: Rows, pilot: Equations, theta: Array) -> Attachment:
    """Return the limits that all the rows give, from a pass that only gathers the zone."""
    zone = Zone.of(pilot, theta, rows.count)
    gather = functools.partial(_in_the_zone, zone, pilot.model, theta)
    gathered = rows.reduce(gather, "far-rows", Block.joined, packed=True)
    return zone.settled(pilot.model, theta, gathered) if len(gathered.x) else zone.outer


def _in_the_zone(zone: Zone, model: ScoresRegression, theta: Array, block: Block) -> Block:
    """Return the rows of a block that the outer limits keep and the inner ones do not."""
    if not len(block.x):
        return block
    equations = Equations(model, block)
    compared = equations.compared(theta)
    inner, outer = (equations.kept_by(each, compared) for each in (zone.inner, zone.outer))
    return block.cut((outer & ~inner)[0])


def _at_rank(values: Array) -> float:
    """Return the value with ``_ZONE`` others under it, or infinity if there are too few."""
    return float(np.partition(values, _ZONE)[_ZONE]) if len(values) > _ZONE else np.inf
