"""The sandwich's meat for a regression whose rows are weighted, clustered or in time order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mmd_scale.arrays import sums_by_code
from mmd_scale.data.hashing import hash_numbers
from mmd_scale.data.rows import CLUSTERS, Block, Rows
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.sandwich import Pooled, restored_contributions
from mmd_scale.regression.scores_metric import Rung, ScoresRegression
from mmd_scale.types import Array

_ROUNDING = 1e-12  # hashes between 0 and 1 with a smaller variance than this are taken to be equal


@dataclass(frozen=True)
class RowScores:
    """A function from a block to each row's gradient of the frozen loss, of shape (rows, any).

    That is the matrix ``to_loss_scores`` times the row's terms in the estimating equations, at
    ``theta`` on a ``rung``. ``make_equations`` builds the ``Equations`` of a block.

    The terms are first stretched for their leverage, by ``restored_contributions``. A cluster's sum
    loses nothing to a coefficient that lies within it, so only a ``leverage_share`` counts.
    ``usual_leverage`` is the mean leverage of a row, or 0 where rows are added up in clusters.
    """

    make_equations: Callable[..., Equations]
    model: ScoresRegression
    theta: Array
    rung: Rung
    pooled: Pooled
    leverage_share: float
    usual_leverage: float
    to_loss_scores: Array

    def __call__(self, block: Block) -> Array:
        equations = self.make_equations(self.model, block).at(self.theta)
        terms = equations.terms(equations.compared(self.theta), self.rung)
        contributions = restored_contributions(
            equations, terms, self.rung, self.pooled, self.leverage_share, self.usual_leverage
        )
        return equations.by_row(contributions, self.to_loss_scores)[0]


def within_one_cluster(model: ScoresRegression, rows: Rows) -> list[Array]:
    """Return masks of the columns, and of the levels, whose rows all lie in one cluster.

    The first is of the first formula's columns, whose rows are those where they are not 0. One for
    each factor follows. With several ways of clustering, one cluster of any of them is enough. That
    takes a pass, if there are clusters.
    """
    sizes = [model.width, *(len(each.levels) for each in model.groupings)]
    names = [name for name in CLUSTERS if name in rows.cleaner.row_metadata]
    nested = np.zeros(sum(sizes), bool)
    if names:
        moments_of_block = functools.partial(_moments_of_clusters, model, names)
        sums = rows.reduce(moments_of_block, "clusters", packed=True)
        counts, power_sums = sums[:, :1], sums[:, 1:]
        means, mean_squares = np.split(power_sums / np.maximum(counts, 1), 2, axis=1)
        nested = (mean_squares - means**2 < _ROUNDING).any(axis=1)
    return np.split(nested, np.cumsum(sizes)[:-1])


def _moments_of_clusters(model: ScoresRegression, names: list[str], block: Block) -> Array:
    """Return moments of the clusters' hashes, with a row for each column and then for each level.

    A row has the count of the data's rows there, the sum of their hashes for each of the ways of
    clustering in ``names``, and the sums of squares. Hashes that do not vary show a single cluster.
    """
    hashes = np.column_stack([hash_numbers(block.extra[name]) / 2.0**64 for name in names])
    equations = Equations(model, block)
    moments = np.c_[np.ones(len(hashes)), hashes, hashes**2]
    parts = [equations.nonzero_covariates().T @ moments]
    for grouping, members in zip(model.groupings, equations.rows.members, strict=True):
        parts.append(sums_by_code(members.levels, len(grouping.levels), moments.T))
    return np.vstack(parts)
