"""Anderson's acceleration with damping, for steps that zigzag or creep towards a fixed point."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from mmd_scale.arrays import TINY
from mmd_scale.types import Array

P = TypeVar("P")

# The steps that are remembered. On lme4's examples three to five need equally few passes, and six
# need more.
_MEMORY = 4
_RIDGE = 1e-4  # of each change's square, which keeps nearly parallel changes from cancelling
# The earlier steps' absolute weights add up to at most this. Steps that shrink by 3% each would
# lead about that many times as far as the last.
_MOST_EXTRAPOLATION = 30.0
_UNDONE = 0.8  # if a step takes back this share of the last, the share that is taken is halved
_RECOVERY = 1.2  # any other step multiplies that share by this: under 2, so that no cycle lasts
_LEAST_SHARE = 0.1  # of a step that is taken, however often steps turn back
_GROWTH = 2.0  # a step this many times as long as the last shows that earlier ones are no guide


class Step(NamedTuple, Generic[P]):
    """The points at which a plain step starts and ends, and how far it moves each unknown.

    ``moves`` is one vector, with each unknown's change in units of about its standard error.
    """

    start: P
    end: P
    moves: Array


@dataclass(frozen=True)
class History(Generic[P]):
    """The latest ``steps`` on the same equations, and the ``share`` of each that is taken.

    ``positions`` holds each step's start as a vector in the units of ``moves``. It is measured from
    the start of the first step since the history was last begun afresh.
    """

    steps: tuple[Step[P], ...] = ()
    positions: tuple[Array, ...] = ()
    share: float = 1.0

    def with_step(self, step: Step[P], smooth: bool) -> Self:
        """Return the history after another step, which starts at this history's mixture.

        The share falls where a step undoes the last. Earlier steps are forgotten where they no
        longer foretell the next: if the way here was not ``smooth``, or the steps grow.
        """
        afresh = replace(self, steps=(step,), positions=(np.zeros_like(step.moves),))
        if not self.steps:
            return afresh
        moves, last = step.moves, self.steps[-1].moves
        undone = moves @ last < -_UNDONE * (last @ last)
        share = max(self.share / 2, _LEAST_SHARE) if undone else min(self.share * _RECOVERY, 1.0)
        if not smooth or moves @ moves >= _GROWTH**2 * (last @ last):
            return replace(afresh, share=share)
        steps = (*self.steps, step)[-_MEMORY:]
        positions = (*self.positions, self._end_position(self._weights()))[-_MEMORY:]
        return replace(self, steps=steps, positions=positions, share=share)

    def mixture(self) -> tuple[list[P], Array]:
        """Return points and weights that add up to 1, whose mean should be near the fixed point.

        The latest step's end comes last.
        """
        weights = self._weights()
        ends = [step.end for step in self.steps]
        if self.share == 1:
            return ends, weights
        starts = [step.start for step in self.steps]
        return starts + ends, np.outer([1 - self.share, self.share], weights).ravel()

    def _weights(self) -> Array:
        """Return the weights of the mean of the starts that has the shortest step.

        That holds where steps are about linear in their starts. Elsewhere the mean can lead back to
        where steps are short but never end, and then the latest step has all the weight.
        """
        latest = self.steps[-1].moves
        changes = np.array([step.moves - latest for step in self.steps])[:-1]
        products = changes @ changes.T
        products += np.diag(_RIDGE * np.diag(products) + TINY)
        weights = -np.linalg.solve(products, changes @ latest)
        weights /= max(np.abs(weights).sum() / _MOST_EXTRAPOLATION, 1.0)
        weights = np.append(weights, 1 - weights.sum())
        goes_forward = (self._end_position(weights) - self.positions[-1]) @ latest > 0
        return weights if goes_forward else np.eye(len(weights))[-1]

    def _end_position(self, weights: Array) -> Array:
        """Return where the weighted mean of the steps ends, with the share of it that is taken."""
        moves = np.array([step.moves for step in self.steps])
        return weights @ (np.array(self.positions) + self.share * moves)
