"""The top rung's limits on all the rows, where a pilot has too few far ones to settle them.

The limits say which rows are attached. The pilot decides that for all rows but those in a *zone*
about the end of each tail. A pass gathers every row in that zone, and they show where the tail
ends, so no further pass is needed. It is for one group.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmd_scale.data.rows import TILE, Block, Rows
from mmd_scale.regression import attachment, bulk, remote_covariates, tails
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.observations import Scores
from mmd_scale.regression.scores_metric import Attachment, ScoresRegression
from mmd_scale.types import Array

# The zone spans this many of the pilot's rows on each side of the pilot's own limit. That must be
# enough to show a valley, which is the gap between a tail and the rows that stand apart.
_ZONE_ROWS = 32


@dataclass(frozen=True)
class Zone:
    """The band between two sets of limits, in which the pilot cannot say whether a row is attached.

    Rows within the ``inner`` limits are attached, and those beyond the ``outer`` ones are apart.
    ``counts_beyond``, of shape (2, 1), estimates how many of all the rows lie beyond the outer
    limits, in the lower tail and in the upper.
    """

    inner: Attachment
    outer: Attachment
    counts_beyond: Array

    @classmethod
    def of(cls, pilot: Equations, theta: Array, count: int) -> Zone:
        """Return the zone from a pilot on the top rung, which stands for ``count`` rows."""
        limits = pilot.model.attachment
        at = pilot.at(theta)
        assert limits
        compared = at.compared(theta)
        kept = at.attached(compared)[0]
        scores = compared.plain_scores.nearest[0]
        eligible = pilot.within(limits.squared_radius, limits.lowest, limits.highest)[0]
        apart = eligible & ~kept & np.isfinite(scores)
        inner, outer, counts_beyond = np.zeros((3, 2, 1))
        for side, distances in enumerate((-scores, scores)):
            inner[side] = max(_nth_largest(distances[kept]), tails.NEAREST * limits.spread[0])
            outer[side] = max(_nth_smallest(distances[apart & (distances > 0)]), inner[side, 0])
            counts_beyond[side] = pilot.counts[0, apart & (distances >= outer[side])].sum()
        last_sure = [_nth_largest(radii[kept]) for radii in pilot.squared_radii_by_view[0]]
        squared_radius = np.minimum(limits.squared_radius, np.maximum(last_sure, bulk.UNCHECKED**2))
        return cls(
            limits._replace(low=-inner[0], high=inner[1], squared_radius=squared_radius),
            limits._replace(low=-outer[0], high=outer[1]),
            counts_beyond * count / pilot.counts.sum(),
        )

    def final_limits(self, model: ScoresRegression, theta: Array, gathered: Block) -> Attachment:
        """Return the top rung's limits, given every row of the zone in the block ``gathered``."""
        equations = Equations(model, gathered).at(theta)
        outer = self.outer
        least_squared_radius = self.inner.squared_radius
        squared_radius = np.clip(
            remote_covariates.limits(equations, least_squared_radius),
            least_squared_radius,
            outer.squared_radius,
        )
        masses = equations.counts * equations.within_radius(squared_radius)
        scores = equations.compared(theta).plain_scores
        points = attachment.points_of(scores, outer.spread, masses, np.zeros(masses.shape, bool))
        under, over = self.counts_beyond
        rules = tails.response_rules(model.family)
        below = self._side_limit(points.mirrored(), rules, -self.inner.low, -outer.low, under)
        above = self._side_limit(points, rules, self.inner.high, outer.high, over)
        kept = (masses > 0) & (scores.nearest > -below) & (scores.nearest < above)
        furthest = np.maximum(outer.furthest, np.abs(scores.nearest).max(where=kept, initial=0))
        return outer._replace(
            low=-below, high=above, squared_radius=squared_radius, furthest=furthest
        )

    def _side_limit(
        self,
        points: tails.Points,
        rules: Sequence[tails.ValleyRule],
        inner: Array,
        outer: Array,
        counts_beyond: Array,
    ) -> Array:
        """Return one tail's limit, as an absolute normal score.

        ``points`` are the zone's rows with that tail as their upper one. ``inner`` and ``outer``
        are the zone's ends as absolute normal scores, and ``counts_beyond`` rows lie past it.
        """
        spread = self.outer.spread
        # Tied rows may lie just past the zone, and the last steps must not carry them over a limit.
        furthest = spread * points.scores.max(where=points.masses > 0, initial=0)
        clear_of_the_end = np.minimum((np.maximum(furthest, inner) + outer) / 2, outer)
        as_a_heap = np.array(True)  # the rows past the zone enter as one point at its outer end
        last = attachment.points_of(
            Scores(outer[None], None), spread, counts_beyond[None], as_a_heap
        )
        points = tails.Points(*map(np.hstack, zip(points, last, strict=True)))
        reach = tails.reach(points, rules, self.outer.likeness, float(inner[0] / spread[0]))
        return np.minimum(reach * spread, clear_of_the_end)


def limits_of_all(rows: Rows, pilot: Equations, theta: Array) -> Attachment:
    """Return the limits that all the rows give, from a pass that only gathers the zone."""
    zone = Zone.of(pilot, theta, rows.count)
    gather = functools.partial(_in_the_zone, zone, pilot.model, theta)
    gathered = rows.reduce(gather, "far-rows", Block.joined, packed=True, tile=TILE)
    return zone.final_limits(pilot.model, theta, gathered) if len(gathered.x) else zone.outer


def _in_the_zone(zone: Zone, model: ScoresRegression, theta: Array, block: Block) -> Block:
    """Return the rows of a block that the outer limits keep and the inner ones do not."""
    if not len(block.x):
        return block
    equations = Equations(model, block)
    compared = equations.compared(theta)
    inner, outer = (equations.kept_by(each, compared) for each in (zone.inner, zone.outer))
    return block.cut((outer & ~inner)[0])


def _nth_smallest(values: Array) -> float:
    """Return the value with ``_ZONE_ROWS`` others under it, or infinity if there are too few."""
    if len(values) <= _ZONE_ROWS:
        return np.inf
    return float(np.partition(values, _ZONE_ROWS)[_ZONE_ROWS])


def _nth_largest(values: Array) -> float:
    """Return the value with ``_ZONE_ROWS`` others over it, or minus infinity if too few."""
    return -_nth_smallest(-values)
