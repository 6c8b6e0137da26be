"""The test of whether two tables differ: in any column, or in the dependence of any two.

Every kernel here has a short feature map, so each fold needs only sums, and the time is linear in
the rows. All the statistics share one set of permutations, and so allow for each other.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmd_scale.arrays import cuts
from mmd_scale.data.folds import FoldAssignment
from mmd_scale.hypothesis_tests.cells import Cells
from mmd_scale.hypothesis_tests.tables import Table
from mmd_scale.hypothesis_tests.two_sample_test import TwoSampleTest, unequal_gaps
from mmd_scale.inference import permutation
from mmd_scale.notes import Note, note
from mmd_scale.types import Array

# The cells are chosen from so many rows of both tables together, and at least so many of each.
_SAMPLE, _LEAST_SAMPLE = 8192, 256
# A score codes a column's cells as numbers, whose correlations show dependence. The columns share
# so many scores, with at least one each. The cost grows with their square.
_SCORES = 200
_TILE = 2**17  # rows that are tallied at a time, whose scores then take 100 MB
# A score counts as constant in a table where it has under this share of its variance in both.
_CONSTANT = 0.02
_MOVED = 0.01  # the p-value up to which a column is left out of the test of dependence
_ALIKE = 0.2  # neighbouring rows with this correlation put the test's level out by half


class Dependence(NamedTuple):
    """The two columns whose correlation changed most clearly, and by how much, on their ranks.

    The p-value is that of any change in dependence, and allows for the columns' own tests.
    """

    columns: tuple[str, str]
    p_value: float
    effect_size: float


class TableOutcome(NamedTuple):
    """What the test found. ``shares`` are those of each column's cells, of shape (2, cells)."""

    statistic: float
    pvalue: float
    by_column: pd.DataFrame
    dependence: Dependence | None
    cells: dict[str, Cells]
    shares: dict[str, Array]
    tables: list[Table]
    notes: list[Note]


@dataclass(frozen=True)
class _Tally:
    """Adds up a table's rows by fold, when it is called on a part of the table.

    A fold's totals are its count in each cell of each column, and its sum of the products of each
    two scores. The first fold also gets each score's products with the row before, and its squares.
    """

    cells: dict[str, Cells]
    scores: list[Array]

    @cached_property
    def owners(self) -> Array:
        """For each score, the index of the column that it belongs to."""
        return np.repeat(np.arange(len(self.scores)), list(map(len, self.scores)))

    @cached_property
    def pairs(self) -> tuple[Array, ...]:
        """The two indices of each pair of scores that belong to different columns."""
        return np.nonzero(self.owners[:, None] < self.owners)

    @cached_property
    def ends(self) -> Array:
        """The boundaries in a fold's totals: of each column's counts, and then of the products."""
        return np.cumsum(
            [0, *(column_cells.size for column_cells in self.cells.values()), len(self.pairs[0])]
        )

    def __call__(self, assignment: FoldAssignment, part: pd.DataFrame, start: int) -> Array:
        fold_count = assignment.count + 1
        *_, products_start, products_end = self.ends
        totals = np.zeros((fold_count, products_end + 2 * len(self.owners)))
        tile_rows = _TILE * _SCORES // max(len(self.owners), _SCORES)
        for tile_start in range(0, len(part), tile_rows):
            tile = part.iloc[tile_start : tile_start + tile_rows]
            folds = assignment.folds(start + tile_start, len(tile)).astype(np.intp)
            scores = []
            for k, (name, cells) in enumerate(self.cells.items()):
                codes = cells.codes(tile[name])
                counts = np.bincount(folds * cells.size + codes, minlength=fold_count * cells.size)
                totals[:, self.ends[k] : self.ends[k + 1]] += counts.reshape(fold_count, -1)
                scores.append(self.scores[k].take(codes, axis=1))
            scores_by_row = np.concatenate(scores)
            centred = scores_by_row - scores_by_row.mean(axis=1, keepdims=True)
            totals[0, products_end:] += np.r_[
                np.vecdot(centred[:, 1:], centred[:, :-1]), np.vecdot(centred, centred)
            ]
            scores_by_row = scores_by_row.take(np.argsort(folds, kind="stable"), axis=1)
            scores_by_fold = np.split(
                scores_by_row, np.bincount(folds, minlength=fold_count).cumsum()[:-1], axis=1
            )
            for fold, fold_scores in enumerate(scores_by_fold):
                if fold_scores.size:
                    products = fold_scores @ fold_scores.T
                    totals[fold, products_start:products_end] += products[self.pairs]
        return totals


def compared(
    test: TwoSampleTest, x: pd.DataFrame, y: pd.DataFrame, nan_policy: str
) -> TableOutcome:
    """Return the outcome for two tables with the same columns. It takes three passes."""
    tables = [Table.of(sample, name, nan_policy) for sample, name in ((x, "x"), (y, "y"))]
    counts = [table.count for table in tables]
    samples = [
        table.sample(max(_SAMPLE / sum(counts), _LEAST_SAMPLE / table.count)) for table in tables
    ]
    cells = {
        name: Cells.of(name, [sample[name] for sample in samples], len(x.columns))
        for name in x.columns
    }
    scores = []
    for name, column_cells in cells.items():
        codes = np.concatenate([column_cells.codes(each[name]) for each in samples])
        shares = np.bincount(codes, minlength=column_cells.size) / len(codes)
        scores.append(column_cells.scores(shares, max(_SCORES // len(cells), 1)))
    tally = _Tally(cells, scores)
    assignments = test.fold_assignments(counts, None)
    pairs = zip(tables, assignments, strict=True)
    sums = [
        table.reduce("tally", functools.partial(tally, assignment)) for table, assignment in pairs
    ]
    *by_cell, products, _ = np.split(np.vstack(sums), tally.ends[1:], axis=1)

    weights = np.repeat([1 / counts[0], -1 / counts[1]], list(map(len, sums)))
    sizes = np.concatenate([assignment.sizes for assignment in assignments])
    movable = np.concatenate(
        [np.arange(assignment.count + 1) < assignment.count for assignment in assignments]
    )
    features = [
        cell_counts @ feature
        for cell_counts, each in zip(by_cell, cells.values(), strict=True)
        for feature in each.features(cell_counts.sum(axis=0) / sum(counts))
    ]
    products = _correlations(tally, by_cell, products, len(sums[0]))
    products -= np.outer(sizes, products.sum(axis=0) / sum(counts))
    spreads = np.sqrt((products**2 / np.maximum(sizes, 1)[:, None]).mean(axis=0))
    standardised_products = np.divide(
        products, spreads, np.zeros(products.shape), where=spreads > 1e-4
    )

    def decided(standardised_products: Array) -> tuple[Array, permutation.Decision]:
        rng = np.random.default_rng([test.seed, 2])
        statistics_of = functools.partial(_statistics, features, standardised_products)
        statistics = permutation.replicated(statistics_of, weights, movable, test.permutations, rng)
        return statistics[:, 0], permutation.decided(statistics)

    statistics, decision = decided(standardised_products)
    by_side = (weights * [[1], [-1]]).clip(0)
    shares_by_name = {
        name: by_side @ cell_counts for name, cell_counts in zip(cells, by_cell, strict=True)
    }
    best_kernels = 2 * np.arange(len(cells)) + decision.evidence[:-2].reshape(-1, 2).argmax(axis=1)
    effects = [
        cells_of_column.effect(shares_by_name[name], counts)
        for name, cells_of_column in cells.items()
    ]
    table = pd.DataFrame(
        {
            "statistic": statistics[best_kernels],
            "p_value": decision.by_rung[best_kernels],
            "effect_size": effects,
        },
        pd.Index(list(cells), name="column"),
    ).sort_values(["p_value", "effect_size"], ascending=[True, False], kind="stable")
    dependence = None
    # A column that has moved has other scores, and so seems to depend otherwise on the rest.
    moved = (decision.by_rung[best_kernels] <= _MOVED)[tally.owners]
    standardised_products[:, moved[tally.pairs[0]] | moved[tally.pairs[1]]] = 0.0
    if standardised_products.any():
        without_moved = decided(standardised_products)[1] if moved.any() else decision
        k = np.abs(weights @ standardised_products).argmax()
        first, second = (list(cells)[tally.owners[each[k]]] for each in tally.pairs)
        change = float(abs(weights @ products[:, k]))
        dependence = Dependence((first, second), float(without_moved.by_rung[-2:].min()), change)
    notes = unequal_gaps([(table.count, table.left_out) for table in tables])
    if test.serial is None:
        notes += _on_order(tally, sums, counts)
    facts = table, dependence, cells, shares_by_name, tables, notes
    return TableOutcome(decision.statistic, decision.pvalue, *facts)


def _correlations(tally: _Tally, by_cell: list[Array], products: Array, first: int) -> Array:
    """Return the folds' products as of scores that are standardised within each table.

    A change in a column's own law is then none in its dependence. A pair counts for nothing if
    one of its scores is all but constant in either table, which has so many ``first`` folds.
    """
    by_column = list(zip(by_cell, (scores.astype(float) for scores in tally.scores), strict=True))
    sums, squares = (
        np.hstack([counts @ (scores**power).T for counts, scores in by_column]) for power in (1, 2)
    )
    a, b = tally.pairs
    sizes = by_cell[0].sum(axis=1, keepdims=True)
    correlations = []
    varying = np.ones(sums.shape[1], bool)
    for side in (slice(first), slice(first, None)):
        means, mean_squares = (
            each[side].sum(axis=0) / sizes[side].sum() for each in (sums, squares)
        )
        variances = mean_squares - means**2
        varying &= variances > _CONSTANT
        centred = sums[side] - sizes[side] * means
        centred_products = products[side] - means[a] * centred[:, b] - means[b] * sums[side][:, a]
        correlations.append(
            centred_products / np.sqrt(np.maximum(variances[a] * variances[b], _CONSTANT**2))
        )
    return np.vstack(correlations) * (varying[a] & varying[b])


def _statistics(features: list[Array], products: Array, weights: Array) -> Array:
    """Return each kernel's squared MMD; then the mean and the largest of those of the pairs."""
    total, largest = np.zeros((2, len(weights)))
    for cut in cuts(products.shape[1], len(weights) / 16):
        squares = (weights @ products[:, cut]) ** 2
        total = total + squares.sum(axis=1)
        largest = np.maximum(largest, squares.max(axis=1, initial=0))
    column_statistics = [((weights @ each) ** 2).sum(axis=1) for each in features]
    return np.array([*column_statistics, total / max(products.shape[1], 1), largest])


def _on_order(tally: _Tally, sums: list[Array], counts: list[int]) -> list[Note]:
    """Return a note if a column is like its row before. Dates are in order as a rule."""
    dates = np.array([cells.kind == "dates" for cells in tally.cells.values()])[tally.owners]
    names = []
    for name, side_sums, count in zip("xy", sums, counts, strict=True):
        lagged, squares = side_sums[0, tally.ends[-1] :].reshape(2, -1)
        # A rare value that happens to come twice in a row shows nothing.
        if ((lagged > max(_ALIKE, 6 / count**0.5) * squares + 0.02 * count) & ~dates).any():
            names.append(name)
    return [note("dependent-sample", name=" and ".join(names))] if names else []
