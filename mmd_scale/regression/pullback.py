"""The chain rule from the rows' predictors to theta, where each row has slopes of its own.

That is so for a user's function, and for a line whose effects follow theta.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmd_scale.arrays import inverse_of_positive
from mmd_scale.regression.equations import Equations
from mmd_scale.types import Array


@dataclass(frozen=True)
class Pullback(Equations, ABC):
    """Equations whose sums in theta come from each row's ``predictor_slopes``."""

    @abstractmethod
    def predictor_slopes(self) -> Array:
        """Return the moving predictors' slopes in theta, as (predictors, groups, rows, p)."""

    @cached_property
    def _slopes(self) -> Array:
        """The ``predictor_slopes``, with a last line and a last coordinate for the closeness."""
        slopes = np.pad(self.predictor_slopes(), [(0, 1), (0, 0), (0, 0), (0, 1)])
        slopes[-1, ..., -1] = 1.0
        return slopes

    def total(self, lines: Array) -> Array:
        return (self._weighted(lines)[:, :, None] @ self._slopes).sum(axis=0)[:, 0]

    def matrix(self, entries: Sequence[Sequence[Array]] | Array) -> Array:
        left, right = (
            self._slopes if count == len(self._slopes) else self._slopes[:-1, ..., :-1]
            for count in (len(entries), len(entries[0]))
        )
        pulled = np.einsum("abgr,bgrp->agrp", np.asarray(entries), right)
        return (left.mT @ pulled).sum(axis=0)

    def products(self, first: Array, second: Array, other: Equations | None = None) -> Array:
        twice_weighted = self._weighted(self._weighted(first))
        twice_weighted = twice_weighted / self.block.counts if self.block.extra else twice_weighted
        other = other or self
        assert isinstance(other, Pullback)
        return self._scores(twice_weighted).mT @ other._scores(second)

    def _scores(self, lines: Array) -> Array:
        """Return each row's scores in theta and its closeness, as (groups, rows, p + 1)."""
        return np.einsum("kgr,kgrp->grp", lines, self._slopes)

    def by_row(self, lines: Array, matrices: Array) -> Array:
        return self._scores(lines) @ matrices.mT

    def variances(self, information: Array) -> Array:
        slopes = self._slopes[:-1, ..., :-1]
        return np.vecdot(slopes @ inverse_of_positive(information), slopes)
