"""The test of whether two tables differ: in any column, or in the dependence of any two.

Each column is cut into ``Cells``. A *score* codes a column's cells as numbers, and the correlations
of scores show dependence. A *fold* is a set of rows that a permutation moves together.

Every kernel here has a short feature map, so each fold needs only sums, and the time is linear in
the rows. All the statistics share one set of permutations, which corrects for multiple testing.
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
from mmd_scale.hypothesis_tests.two_sample_test import (
    PERMUTATIONS_STREAM,
    TwoSampleTest,
    movable_folds,
    unequal_gaps,
)
from mmd_scale.inference import permutation
from mmd_scale.notes import Note, note
from mmd_scale.types import Array

# The sizes and thresholds here are round choices. They trade power against time and memory.
_SAMPLE = 8192  # rows of both tables together, from which the cells are chosen
_LEAST_SAMPLE = 256  # of each table, so that a small one still has a say in the cells
# The columns share this many scores, with at least one each. The cost grows with their square.
_SCORES = 200
_TILE = 2**17  # rows that are tallied at a time, whose scores then take 100 MB
_BUDGETS_AT_ONCE = 16  # the pairs' replicates are held in pieces of this many times arrays.BUDGET
# A score counts as constant in a table where it has under this share of its variance in both.
_CONSTANT = 0.02
_MOVED = 0.01  # the p-value up to which a column has moved, and leaves the test of dependence
# Neighbouring rows with this correlation make a mean's variance half as large again, since that
# grows by (1 + r) / (1 - r).
_LARGE_AUTOCORRELATION = 0.2
_CLEAR_ERRORS = 6  # standard errors of that correlation, which chance gives to none of many scores
# A rare value that by chance comes twice in a row adds much to it. So the limit is raised by this.
_BY_RARE_VALUES = 0.02
_NO_SPREAD = 1e-4  # a pair whose products have a smaller spread counts as constant
# The statistics are two for each column, one for each of its kernels, and then two of dependence.
_OF_COLUMNS, _OF_DEPENDENCE = slice(None, -2), slice(-2, None)


class Dependence(NamedTuple):
    """The two columns whose correlation changed most clearly, and by how much, on their ranks.

    The p-value is that of any change in dependence, and allows for the columns' own tests.
    """

    columns: tuple[str, str]
    p_value: float
    effect_size: float


class TableOutcome(NamedTuple):
    """What the test found.

    ``by_column`` has each column's "statistic", "p_value" and "effect_size", with the clearest
    change first. ``dependence`` is None if no pair of columns could be tested. ``shares`` has each
    table's share of rows in a column's cells, of shape (2, cells).
    """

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

    ``scores`` has a matrix for each column, of shape (scores, cells).
    """

    cells: dict[str, Cells]
    scores: list[Array]

    @classmethod
    def of(cls, tables: list[Table], columns: pd.Index) -> _Tally:
        """Return the tally with the cells and the scores that a sample of both tables suggests."""
        total = sum(table.count for table in tables)
        samples = [
            table.sample(max(_SAMPLE / total, _LEAST_SAMPLE / table.count)) for table in tables
        ]
        cells, scores = {}, []
        for name in columns:
            by_table = [sample[name] for sample in samples]
            cells[name] = Cells.of(name, by_table, len(columns))
            codes = np.concatenate([cells[name].codes(values) for values in by_table])
            shares = np.bincount(codes, minlength=cells[name].size) / len(codes)
            scores.append(cells[name].scores(shares, max(_SCORES // len(columns), 1)))
        return cls(cells, scores)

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
        sizes = [column_cells.size for column_cells in self.cells.values()]
        return np.cumsum([0, *sizes, len(self.pairs[0])])

    def __call__(self, assignment: FoldAssignment, part: pd.DataFrame, start: int) -> Array:
        """Return each fold's totals over a part whose first row has the number ``start``.

        The result has a row for each fold, laid out as ``ends`` says.
        """
        fold_count = assignment.count + 1  # the last holds the rows that are left over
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
            lagged = np.vecdot(centred[:, 1:], centred[:, :-1])
            totals[0, products_end:] += np.r_[lagged, np.vecdot(centred, centred)]
            scores_by_row = scores_by_row.take(np.argsort(folds, kind="stable"), axis=1)
            fold_ends = np.bincount(folds, minlength=fold_count).cumsum()
            scores_by_fold = np.split(scores_by_row, fold_ends[:-1], axis=1)
            for fold, fold_scores in enumerate(scores_by_fold):
                if fold_scores.size:
                    products = fold_scores @ fold_scores.T
                    totals[fold, products_start:products_end] += products[self.pairs]
        return totals


@dataclass(frozen=True)
class _Permuter:
    """Tests the columns, and the dependence of their pairs, under one set of permutations.

    Arrays have a first axis of both tables' folds. ``weights`` times the folds' sums is the first
    table's mean less the second's. ``features`` has those sums for each of a column's two kernels.
    ``movable`` is a mask of the folds that may be permuted.
    """

    test: TwoSampleTest
    weights: Array
    movable: Array
    features: list[Array]

    def decided(self, products: Array) -> tuple[Array, permutation.Decision]:
        """Return the observed ``_statistics`` and the decision, given the pairs' products."""
        rng = np.random.default_rng([self.test.seed, PERMUTATIONS_STREAM])
        statistics_of = functools.partial(_statistics, self.features, products)
        statistics = permutation.replicated(
            statistics_of, self.weights, self.movable, self.test.permutations, rng
        )
        return statistics[:, 0], permutation.decided(statistics)


def compared(
    test: TwoSampleTest, x: pd.DataFrame, y: pd.DataFrame, nan_policy: str
) -> TableOutcome:
    """Return the outcome for two tables with the same columns. It takes three passes."""
    tables = [Table.of(sample, name, nan_policy) for sample, name in ((x, "x"), (y, "y"))]
    counts = [table.count for table in tables]
    tally = _Tally.of(tables, x.columns)
    cells = tally.cells
    assignments = test.fold_assignments(counts, None)
    sums = [
        table.reduce("tally", functools.partial(tally, assignment))
        for table, assignment in zip(tables, assignments, strict=True)
    ]
    *counts_by_column, product_sums, _ = np.split(np.vstack(sums), tally.ends[1:], axis=1)

    weights = np.repeat([1 / counts[0], -1 / counts[1]], list(map(len, sums)))
    features = [
        cell_counts @ feature
        for cell_counts, column_cells in zip(counts_by_column, cells.values(), strict=True)
        for feature in column_cells.features(cell_counts.sum(axis=0) / sum(counts))
    ]
    permuter = _Permuter(test, weights, movable_folds(assignments), features)
    products = _correlations(tally, counts_by_column, product_sums, len(sums[0]))
    fold_sizes = np.concatenate([assignment.sizes for assignment in assignments])
    products -= np.outer(fold_sizes, products.sum(axis=0) / sum(counts))  # the pooled correlations
    standardised = _standardised(products, fold_sizes)
    statistics, decision = permuter.decided(standardised)

    mean_of_each_table = np.maximum([weights, -weights], 0)  # as weights on the folds
    shares = {
        name: mean_of_each_table @ cell_counts
        for name, cell_counts in zip(cells, counts_by_column, strict=True)
    }
    better_kernels = decision.evidence[_OF_COLUMNS].reshape(-1, 2).argmax(axis=1)
    chosen = 2 * np.arange(len(cells)) + better_kernels  # each column's place among the statistics
    p_values = decision.by_rung[chosen]
    effects = [column_cells.effect(shares[name], counts) for name, column_cells in cells.items()]
    ranking = _ranked_columns(list(cells), statistics[chosen], p_values, effects)
    moved = p_values <= _MOVED
    dependence = _dependence(tally, permuter, products, standardised, moved, decision)
    notes = unequal_gaps([(table.count, table.left_out) for table in tables])
    if test.serial is None:
        notes += _autocorrelation_notes(tally, sums, counts)
    return TableOutcome(
        decision.statistic, decision.pvalue, ranking, dependence, cells, shares, tables, notes
    )


def _ranked_columns(
    names: list[str], statistics: Array, p_values: Array, effects: list[float]
) -> pd.DataFrame:
    """Return a table with a row for each column, and the clearest change first."""
    results = {"statistic": statistics, "p_value": p_values, "effect_size": effects}
    table = pd.DataFrame(results, pd.Index(names, name="column"))
    return table.sort_values(["p_value", "effect_size"], ascending=[True, False], kind="stable")


def _standardised(products: Array, fold_sizes: Array) -> Array:
    """Return the folds' centred products over each pair's spread in a row, or 0 if it has none."""
    spreads = np.sqrt((products**2 / np.maximum(fold_sizes, 1)[:, None]).mean(axis=0))
    return np.divide(products, spreads, np.zeros(products.shape), where=spreads > _NO_SPREAD)


def _dependence(
    tally: _Tally,
    permuter: _Permuter,
    products: Array,
    standardised: Array,
    moved: Array,
    decision: permutation.Decision,
) -> Dependence | None:
    """Return the clearest change in the dependence of two columns that have not ``moved``, if any.

    A column that has moved has other scores, and so seems to depend otherwise on the rest. The
    ``decision`` is the one with all the columns. A moved column's pairs are set to 0 in
    ``standardised``.
    """
    first_columns, second_columns = (tally.owners[scores] for scores in tally.pairs)
    standardised[:, moved[first_columns] | moved[second_columns]] = 0.0
    if not standardised.any():
        return None
    if moved[tally.owners].any():
        _, decision = permuter.decided(standardised)
    pair = np.abs(permuter.weights @ standardised).argmax()
    names = list(tally.cells)
    columns = names[first_columns[pair]], names[second_columns[pair]]
    change = float(abs(permuter.weights @ products[:, pair]))
    return Dependence(columns, float(decision.by_rung[_OF_DEPENDENCE].min()), change)


def _correlations(
    tally: _Tally, counts_by_column: list[Array], products: Array, x_folds: int
) -> Array:
    """Return each fold's sums of products of standardised scores, of shape (folds, pairs).

    The scores are standardised within each table, so that a change in a column's own law is none in
    its dependence. A pair gets 0 if one of its scores is all but constant in either table. The
    first ``x_folds`` folds are those of the first table.
    """
    by_column = list(
        zip(counts_by_column, (scores.astype(float) for scores in tally.scores), strict=True)
    )
    sums = np.hstack([counts @ scores.T for counts, scores in by_column])
    squares = np.hstack([counts @ (scores**2).T for counts, scores in by_column])
    a, b = tally.pairs
    sizes = counts_by_column[0].sum(axis=1, keepdims=True)
    correlations = []
    varying = np.ones(sums.shape[1], bool)
    for side in (slice(x_folds), slice(x_folds, None)):
        row_count = sizes[side].sum()
        means = sums[side].sum(axis=0) / row_count
        variances = squares[side].sum(axis=0) / row_count - means**2
        varying &= variances > _CONSTANT
        centred = sums[side] - sizes[side] * means
        centred_products = products[side] - means[a] * centred[:, b] - means[b] * sums[side][:, a]
        spread_products = np.sqrt(np.maximum(variances[a] * variances[b], _CONSTANT**2))
        correlations.append(centred_products / spread_products)
    return np.vstack(correlations) * (varying[a] & varying[b])


def _statistics(features: list[Array], products: Array, weights: Array) -> Array:
    """Return the statistics under each row of the folds' ``weights``, as (statistics, replicates).

    They are each kernel's squared MMD, and then the mean and the largest of the pairs' squared
    differences in correlation.
    """
    total, largest = np.zeros((2, len(weights)))
    for some_pairs in cuts(products.shape[1], len(weights) / _BUDGETS_AT_ONCE):
        squares = (weights @ products[:, some_pairs]) ** 2
        total = total + squares.sum(axis=1)
        largest = np.maximum(largest, squares.max(axis=1, initial=0))
    column_statistics = [((weights @ sums) ** 2).sum(axis=1) for sums in features]
    return np.array([*column_statistics, total / max(products.shape[1], 1), largest])


def _autocorrelation_notes(tally: _Tally, sums: list[Array], counts: list[int]) -> list[Note]:
    """Return a note if a column is autocorrelated. Dates are exempt, being usually in order."""
    dates = np.array([cells.kind == "dates" for cells in tally.cells.values()])[tally.owners]
    names = []
    for name, side_sums, count in zip("xy", sums, counts, strict=True):
        lagged, squares = side_sums[0, tally.ends[-1] :].reshape(2, -1)
        least_correlation = max(_LARGE_AUTOCORRELATION, _CLEAR_ERRORS / count**0.5)
        limits = least_correlation * squares + _BY_RARE_VALUES * count
        if ((lagged > limits) & ~dates).any():
            names.append(name)
    return [note("dependent-sample", name=" and ".join(names))] if names else []
