"""The steps over which a user's function is differenced. Arrays have a first axis of a batch.

A curve's *extent* is about the range of its values over the rows.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import diagonal, nan_to_num
from mmd_scale.types import Array

# An entry trades against the earlier ones if they can undo all but this share of its effect, as a
# slope and an intercept do where x is a date. Rounding would then swamp what tells them apart.
_TRADES = 1e-3
_RIDGE = 1e-9  # the floor under that share, which keeps the QR decomposition's triangle invertible
# In another entry's step, an entry moves by at most this many times its own step.
_DRAGGED = 1e3


def size_or_one(values: Array) -> Array:
    """Return the absolute values, with 1 for any that is 0, as a unit for steps from them."""
    return np.where(values, np.abs(values), 1.0)


class Stencil(NamedTuple):
    """For each entry, a direction in all the entries, and its ``reach``.

    The direction is the entry's own axis, unless it trades against others: it then lets them undo
    what they can. The reach is how far along it some row moves by the whole extent of the curve.
    """

    directions: Array
    reach: Array

    @classmethod
    def of_axes(cls, entries: Array) -> Stencil:
        """Return the first guess, in which each entry's reach is its own size."""
        size = entries.shape[1]
        return cls(np.tile(np.eye(size), (len(entries), 1, 1)), np.abs(entries))

    def refined(self, slopes: Array, entries: Array) -> Stencil:
        """Return the stencil that suits the ``slopes`` (batch, rows, entries) that this one gave.

        They are in units of the curve's extent. An entry that showed no slope tries another size.
        """
        slopes = np.clip(nan_to_num(slopes), -1e150, 1e150)
        norms = np.linalg.norm(slopes, axis=1)
        identity = np.eye(slopes.shape[2])
        has_a_slope = norms > 0
        norms = np.where(has_a_slope, norms, 1.0)
        ridge = np.broadcast_to(_RIDGE * identity, (len(slopes), *identity.shape))
        triangle = np.linalg.qr(np.hstack([slopes / norms[:, None], ridge])).R
        # The share of each entry's effect that the earlier entries cannot undo.
        own_share = diagonal(triangle)
        directions = np.tile(identity, (len(slopes), 1, 1))
        trades = has_a_slope & (np.abs(own_share) < _TRADES)
        if trades.any():
            undoing = np.linalg.inv(triangle).mT * (own_share * norms)[..., None] / norms[:, None]
            directions = np.where(trades[..., None], np.tril(undoing, -1) + identity, directions)
        with np.errstate(all="ignore"):
            reach = 1 / np.abs(slopes @ directions.mT).max(axis=1)
        retried = np.isinf(reach) & np.isinf(self.reach)
        return Stencil(directions, np.where(retried, np.abs(entries), reach))

    def steps(self, entries: Array, start: Array, share: float) -> Array:
        """Return a step along each direction, of shape (batch, entries, entries).

        It is a ``share`` of the direction's reach, or of its entry's size if that is less.
        """
        sizes = np.maximum(np.abs(entries), size_or_one(start))
        with np.errstate(all="ignore"):
            room = _DRAGGED * (sizes[:, None] / np.abs(self.directions)).min(axis=2)
        lengths = np.fmin(np.where(self.reach > 0, self.reach, np.inf), np.fmin(sizes, room))
        # The floor keeps a step from being lost in the rounding of its entry.
        return np.maximum(share * lengths, 1e-12 * np.abs(entries))[..., None] * self.directions


def along_axes(lengths: Array) -> Array:
    """Return the steps of some ``lengths`` (batch, entries), each along its entry's own axis."""
    return lengths[..., None] * np.eye(lengths.shape[1])
