"""A law for each row: a family at its parameters' values, perhaps truncated, perhaps with zeros."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit, log_ndtr, ndtr, ndtri

from mmd_scale.arrays import TINY
from mmd_scale.families.classes import Classes
from mmd_scale.families.family import Family
from mmd_scale.families.links import NEARLY_INFINITE
from mmd_scale.types import Array

#: A truncation limit this large in size stands for no limit, since rows may not hold infinity.
NO_LIMIT = 1e100


@dataclass(frozen=True)
class RowLaws:
    """A family's laws, one for each row.

    ``coordinates`` are the parameters on their natural links, and broadcast against the rows.
    ``trials`` is each row's number of trials or known standard error, as in ``Family``.

    A truncated law is that of the responses over ``low`` and up to ``high``. For counts, ``low``
    is the largest count that cannot be seen, and not the user's limit. Truncation never goes with
    ``zeros``.

    ``zeros`` is None, "hurdle", "inflated" or "implied". A hurdle has one more coordinate, the
    logit of the chance of a zero. Inflation has one too, for the zeros that it adds to the
    family's own. Implied zeros follow from the family's parameters, and have no coordinate.
    """

    family: Family
    coordinates: Sequence[Any]
    trials: Any = None
    low: Any = None
    high: Any = None
    zeros: str | None = None

    @cached_property
    def values(self) -> list[Any]:
        """The family's parameters, off their links, in the order of its ``parts``."""
        pairs = zip(self.family.parts, self.coordinates, strict=False)
        return [part.link.inverse(coordinate) for part, coordinate in pairs]

    def moved(self, k: int, step: Array | float) -> RowLaws:
        """Return the laws with a step added to one coordinate."""
        coordinates = list(self.coordinates)
        coordinates[k] = coordinates[k] + step
        return replace(self, coordinates=coordinates)

    def unit(self, k: int) -> Array | float:
        """Return a change of one coordinate that moves the law by about its spread, or more."""
        is_location = k == 0 and self.family.moves == "loc"
        return self.family.spread(self.values, self.trials) if is_location else 1.0

    @property
    def untruncated(self) -> RowLaws:
        """The same laws without their limits."""
        return replace(self, low=None, high=None)

    @cached_property
    def nonzero(self) -> RowLaws:
        """The laws given that the response is not 0. For counts, that is a truncation at 0."""
        if not self.zeros:
            return self
        low = 0.0 if self.family.discrete else None
        return RowLaws(self.family, self.coordinates[: len(self.family.parts)], self.trials, low)

    @cached_property
    def zero_logit(self) -> Array:
        """The logit of the whole chance of a zero. With inflation it includes the family's own."""
        if self.family.implies_zeros:
            return self.family.zero_logit(self.values)
        logit = np.asarray(self.coordinates[-1])
        if self.zeros == "hurdle" or not self.family.discrete:
            return logit
        # If the family's own chance of a zero is p, the whole odds are (added odds + p) / (1 - p).
        added_odds = np.exp(np.minimum(logit, NEARLY_INFINITE))
        score_at_zero = self._plain_score(np.zeros(1))
        return np.log((added_odds + ndtr(score_at_zero)) / ndtr(-score_at_zero))

    def _plain_score(self, y: Any) -> Array:
        """Return the normal score under the family's law, without truncation or added zeros."""
        return self.family.score(y, self.values, self.trials)

    @cached_property
    def limit_scores(self) -> tuple[Array, Array]:
        """The untruncated law's normal scores at the two limits."""
        return self._limit_score(self.low, -np.inf), self._limit_score(self.high, np.inf)

    def _limit_score(self, limit: Array | float | None, without_one: float) -> Array:
        """Return the normal score at each row's limit, or ``without_one`` where it has none."""
        if limit is None:
            return np.asarray(without_one)
        return np.where(np.abs(limit) < NO_LIMIT, self._plain_score(limit), without_one)

    def score(self, y: Any) -> Array:
        """Return the normal score of the chance of y or less."""
        if self.zeros:
            nonzero_score = self.nonzero.score(y)
            zero_chance = expit(self.zero_logit)
            below = (1 - zero_chance) * ndtr(nonzero_score)
            above = (1 - zero_chance) * ndtr(-nonzero_score)
            return score_of(below + zero_chance * (y >= 0), above + zero_chance * (y < 0))
        scores = self._plain_score(y)
        if self.low is None and self.high is None:
            return scores
        low, high = self.limit_scores
        scores = np.clip(scores, low, high)
        below, above = normal_mass(low, scores), normal_mass(scores, high)
        return score_of(below / (below + above), above / (below + above))

    def quantile(self, scores: Any) -> Array:
        """Return each law's quantile at the level Φ(score), which inverts ``score``."""
        if self.zeros:
            return self._quantile_with_zeros(ndtr(scores))
        if self.low is not None or self.high is not None:
            low, high = self.limit_scores
            mass = normal_mass(low, high)
            scores = score_of(ndtr(low) + mass * ndtr(scores), ndtr(-high) + mass * ndtr(-scores))
        quantiles = self.family.quantile(scores, self.values, self.trials)
        if self.family.discrete and self.low is not None:
            return np.maximum(quantiles, self.low + 1)
        return quantiles

    def _quantile_with_zeros(self, level: Array) -> Array:
        """Return each law's quantile at a level from 0 to 1, where it has a point mass at 0."""
        zero_chance = expit(self.zero_logit)
        negative_chance = (1 - zero_chance) * ndtr(self.nonzero.score(np.zeros(1)))
        is_zero = (level >= negative_chance) & (level <= negative_chance + zero_chance)
        level_less_zeros = np.where(level < negative_chance, level, level - zero_chance)
        nonzero_level = level_less_zeros / (1 - zero_chance)
        nonzero_scores = ndtri(np.where(is_zero, 0.5, nonzero_level))  # any valid level will do
        return np.where(is_zero, 0.0, self.nonzero.quantile(nonzero_scores))

    def mean(self) -> Array:
        """Return the expected response, without any truncation."""
        mean = self.family.mean(self.values, self.trials)
        if not self.zeros:
            return mean
        positive_chance = ndtr(-self._plain_score(np.zeros(1))) if self.family.discrete else 1.0
        return mean * expit(-self.zero_logit) / positive_chance

    def outcomes(self) -> Array:
        """Return the mean, or the chance of each ordinal or multinomial class, on a first axis."""
        if isinstance(self.family, Classes) and self.family.name != "bernoulli":
            return self.family.true_chances(self.values)[self.family.places]
        return np.asarray(self.mean())[None]

    def draw(self, rng: np.random.Generator, size: Any) -> Array:
        """Return random responses of the shape ``size``, which may be just the number of rows."""
        if self.zeros or self.low is not None or self.high is not None:
            return self.quantile(rng.standard_normal(size))
        values = [
            np.broadcast_to(value if np.ndim(size) else np.ravel(value), size)
            for value in self.values
        ]
        # A far covariate may take a positive parameter to 0 by rounding, which SciPy refuses.
        pairs = zip(self.family.parts, values, strict=True)
        values = [
            np.maximum(value, TINY) if part.link.lower == 0 else value for part, value in pairs
        ]
        return np.reshape(self.family.draw(rng, values, self.trials), size).astype(float)


def normal_mass(low: Array, high: Array) -> Array:
    """Return Φ(high) - Φ(low). Above 0 it is taken from the upper tail, so as to keep digits."""
    side = np.where(low > 0, -1.0, 1.0)
    return side * (ndtr(side * high) - ndtr(side * low))


def log_normal_mass(low: Array, high: Array) -> Array:
    """Return the logarithm of ``normal_mass``, which keeps its digits far out in a tail."""
    upper_tail = low > 0
    outer = log_ndtr(np.where(upper_tail, -high, low))
    inner = log_ndtr(np.where(upper_tail, -low, high))
    return inner + np.log1p(-np.exp(outer - inner))


def score_of(below: Array, above: Array) -> Array:
    """Return the normal score that has the chance ``below`` under it and ``above`` over it.

    They add up to 1. The lesser is used, since a chance near 1 has lost digits.
    """
    return np.where(below < above, 1, -1) * ndtri(np.minimum(below, above))
