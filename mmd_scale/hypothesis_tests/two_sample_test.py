"""The permutation test of whether two samples come from one law.

Each sample's rows are dealt into *folds* of equal size, and whole folds are permuted. So the kernel
is summed over the rows only once, between each two folds.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.folds import FoldAssignment, Folds
from mmd_scale.data.order import order_effect
from mmd_scale.data.rows import Block, Rows
from mmd_scale.data.summarised import Summarised, TooCoarse, check_kernel
from mmd_scale.data.summary import Grid, Summary
from mmd_scale.data.summary_rule import SummaryRule
from mmd_scale.data.survey import survey
from mmd_scale.errors import one_of, whole_number
from mmd_scale.hypothesis_tests.two_samples import as_two_samples, pooled
from mmd_scale.inference import permutation
from mmd_scale.kernels import Kernel, kernel_named
from mmd_scale.notes import Note, note
from mmd_scale.objectives.fold_sums import fold_sums
from mmd_scale.objectives.witness import Witness
from mmd_scale.types import Array

_MOST_PERMUTATIONS = 1_000_000  # a round limit on what the user may ask for
# The numbers of folds and of rows are round limits on the time, which grows with the square of the
# folds, and without a summary with the square of the rows.
_FOLDS, _MOST_FOLDS = 32, 96  # of the smaller sample, and of the larger
_FEW_ROWS = 400  # in both samples together, up to which each row is a fold
_SUMMARY_FROM = (3_000, 60_000, 1_000_000)  # rows in both samples, for 1, 2 and 3 columns
# A summary treats all folds alike, so its error cannot change the level, only the statistic.
# These bound that error in MMD, for 1, 2 and 3 columns.
_TOLERANCE = (1e-10, 1e-6, 1e-6)  # at a single bandwidth
_FINEST_TOLERANCE = (1e-6, 1e-3, 1e-3)  # at the narrowest of several
# A serial test has this multiple of the cube root of the rows as folds. The cube root balances the
# bias from a fold's ends against their number. The multiple is not derived.
_SERIAL_FOLDS = 0.7
_LEAST_SERIAL_FOLDS = 6  # in each sample, which can be permuted in 924 ways
# The powers of 2 times the usual bandwidth that are tried, for one column and for several.
_POWERS_FOR_ONE, _POWERS_FOR_SEVERAL = np.arange(-4, 2), np.arange(-2, 2)
_ROWS_FOR_A_SPREAD = 1024  # which give it to a few per cent, far closer than the ladder's steps
# The two samples' shares of rows with missing values earn a note if they differ by both of these.
_UNEQUAL = 0.05  # a difference in shares that is large enough to bias the comparison
_CLEAR_ERRORS = 4  # standard errors, which chance gives to under one test in 10,000
# Neighbouring folds earn a note from this correlation. It is a rule of thumb.
_STILL_CORRELATED = 0.3
# With few folds the limit is instead two standard errors of the correlation, less this allowance.
_ALLOWANCE = 0.2
#: Beside the user's seed, this starts the stream of the permutations. 0 and 1 deal the two samples.
PERMUTATIONS_STREAM = 2


class Outcome(NamedTuple):
    """What a test found. ``rows`` are the samples as they were surveyed.

    ``replicates`` is the number of permutations or simulated samples behind the p-value.
    """

    statistic: float
    pvalue: float
    witness: Witness
    replicates: int
    rows: list[Rows]
    notes: list[Note]


@dataclass(frozen=True)
class TwoSampleTest:
    """The checked options of a test. With no bandwidth, it tries a ladder of them.

    If ``serial`` is True, the folds are runs of neighbouring rows. Otherwise rows are dealt at
    random, and if it is None, a note says where they seem to depend on their neighbours.
    """

    kernel_name: str = "gaussian"
    bandwidth: Any = None
    permutations: int = 999
    serial: bool | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        kernel_named(self.kernel_name)
        one_of("serial", self.serial, (None, True, False))
        whole_number("seed", self.seed, 0)
        if whole_number("permutations", self.permutations, 1) > _MOST_PERMUTATIONS:
            raise ValueError(f"permutations must be at most {_MOST_PERMUTATIONS:,}")

    @property
    def kernel(self) -> Kernel:
        """Return the kernel that ``kernel_name`` names."""
        return kernel_named(self.kernel_name)

    def run(self, x: Any, y: Any, nan_policy: str = "raise") -> Outcome:
        """Return the outcome of testing x against y, of which one may be a summary.

        It takes one pass at a given bandwidth over counted rows, and otherwise two.
        """
        if isinstance(x, Summarised) and isinstance(y, Summarised):
            raise ValueError("a test needs the rows of at least one sample: x and y are summaries")
        # A summary must come second. If it is x, the samples are reversed during the test.
        order = -1 if isinstance(x, Summarised) else 1
        sides = as_two_samples(x, y, nan_policy)[::order]
        summary = next((data for data in (x, y) if isinstance(data, Summarised)), None)
        sides, bandwidth, factors = self._with_bandwidths(sides)
        grid, stored_cells = self._choose_grid(sides, bandwidth, factors, summary)
        if grid:
            factors = self._factors_served_by(grid, bandwidth, factors)

        counts = [rows.count for rows in (sides[:1] if summary else sides)]
        assignments = self.fold_assignments(counts, grid)
        sides, folds = _deal_into_folds(sides, assignments, stored_cells)
        sums = fold_sums(folds, self.kernel, bandwidth, factors)
        sizes = [assignment.sizes for assignment in assignments]
        if summary:  # which is one fold
            sizes.append(np.array([sides[1].count]))
        weights = np.repeat([1 / sides[0].count, -1 / sides[1].count], list(map(len, sizes)))
        rng = np.random.default_rng([self.seed, PERMUTATIONS_STREAM])
        if summary:
            decision = permutation.flipped(sums, np.concatenate(sizes), self.permutations, rng)
        else:
            movable = movable_folds(assignments)
            decision = permutation.permuted(sums, weights, movable, self.permutations, rng)

        notes = self._dependence_notes(sides, assignments, sums[decision.rung])
        sides = sides[::order]
        notes += unequal_gaps([(rows.count, rows.left_out) for rows in sides])
        x_less_y = Block(folds.points, order * folds.weights @ weights)
        subsamples = sides[0].subsample, sides[1].subsample
        chosen_bandwidth = bandwidth * factors[decision.rung]
        witness = Witness.of(x_less_y, self.kernel, chosen_bandwidth, subsamples)
        return Outcome(
            decision.statistic, decision.pvalue, witness, self.permutations, sides, notes
        )

    def _with_bandwidths(self, sides: list[Rows]) -> tuple[list[Rows], Array, Array]:
        """Return the samples, a bandwidth, and the factors of it that are tried.

        The samples are surveyed if the bandwidth comes from their rows, or to count them.
        """
        given = None
        if self.bandwidth is not None:
            given = bandwidths.given(self.bandwidth, sides[0].d, sides[0].columns)
        uncounted = any(rows.lengths is None or rows.cleaner.omit for rows in sides)
        if given is None or uncounted:
            sides = [rows if rows.totals else survey(rows)[0] for rows in sides]
        if given is not None:
            return sides, given, np.ones(1)
        return sides, *self._bandwidth_ladder(sides)

    def _factors_served_by(self, grid: Grid, bandwidth: Array, factors: Array) -> Array:
        """Return the factors of the bandwidth for which a grid is fine enough, or refuse it."""
        tolerance = max(_FINEST_TOLERANCE)
        served = [grid.bound(self.kernel, bandwidth * factor) <= tolerance for factor in factors]
        if not any(served):
            widest = bandwidth * factors[-1]
            raise TooCoarse(widest, grid.bound(self.kernel, widest), tolerance)
        return factors[served]

    def _bandwidth_ladder(self, sides: list[Rows]) -> tuple[Array, Array]:
        """Return a bandwidth and the factors of it that are tried.

        Unless the user names a rule, each column has its own bandwidth, so that no unit matters.
        """
        sample = pooled(sides)
        if self.bandwidth is not None:
            return bandwidths.by_rule(self.bandwidth, sample), np.ones(1)
        d = sample.shape[1]
        columns = sample[:_ROWS_FOR_A_SPREAD].T
        spreads = np.array([bandwidths.sigma(column) or 1.0 for column in columns])
        powers = _POWERS_FOR_ONE if d == 1 else _POWERS_FOR_SEVERAL
        # Two rows of a standard normal law lie about sqrt(2 d) apart.
        return spreads * np.sqrt(2 * d), 2.0**powers

    def _choose_grid(
        self, sides: list[Rows], bandwidth: Array, factors: Array, stored: Summarised | None
    ) -> tuple[Grid | None, Summary | None]:
        """Return the grid on which folds are summarised, and the ``stored`` summary on that grid.

        The grid is None where summaries are impossible or would not pay.
        """
        d = sides[0].d
        if stored:
            check_kernel(self.kernel, d)
        elif SummaryRule.of(None, self.kernel, d).obstacle or (
            sum(rows.count for rows in sides) < _SUMMARY_FROM[d - 1]
        ):
            return None, None
        aim, finest = _TOLERANCE[d - 1], bandwidth
        if len(factors) > 1:
            aim = _FINEST_TOLERANCE[d - 1]
            # In three columns the narrowest bandwidth would take too many cells.
            finest = bandwidth * (factors[1] if d == 3 else factors[0])
        stored_cells = stored.serving(self.kernel, finest, aim, np.inf) if stored else None
        grid = stored_cells.grid if stored_cells else Grid.within(aim, self.kernel, finest)
        return grid, stored_cells

    def fold_assignments(self, counts: list[int], grid: Grid | None) -> list[FoldAssignment]:
        """Return how each sample's rows are dealt into folds.

        ``counts`` has each sample's number of rows. It has only one entry if the other sample is a
        summary, which is not dealt.
        """
        multiple = 2 if len(counts) == 1 else 1  # beside a summary, one sample has all the folds
        if self.serial:
            by_cube_root = _SERIAL_FOLDS * min(counts) ** (1 / 3)
            folds = int(np.clip(by_cube_root, _LEAST_SERIAL_FOLDS, _FOLDS)) * multiple
        else:
            folds = _FEW_ROWS if sum(counts) <= _FEW_ROWS else _FOLDS * multiple
        fold_size = max(min(counts) // folds, 1)
        most_folds = _FEW_ROWS if fold_size == 1 else _MOST_FOLDS
        seeds = [None if self.serial else (self.seed, side) for side in (0, 1)]
        return [
            FoldAssignment(n, fold_size, min(n // fold_size, most_folds), seed, grid)
            for n, seed in zip(counts, seeds, strict=False)
        ]

    def _dependence_notes(
        self, sides: list[Rows], assignments: list[FoldAssignment], sums: Array
    ) -> list[Note]:
        """Return a note if the rows, or in a serial test the folds, depend on their neighbours.

        ``sums`` are the kernel's sums between folds at the chosen bandwidth, as (fold, fold).
        """
        if self.serial is None:
            names = [rows.cleaner.name for rows in sides if order_effect(rows) > 1]
            return [note("dependent-sample", name=" and ".join(names))] if names else []
        if not self.serial:
            return []
        first = 0
        for assignment in assignments:
            whole_folds = slice(first, first + assignment.count)
            first = whole_folds.stop + 1  # past the fold of this sample's remainder
            correlation = permutation.neighbour_correlation(sums[whole_folds, whole_folds])
            two_errors = 2 / assignment.count**0.5
            if correlation > max(_STILL_CORRELATED, two_errors - _ALLOWANCE):
                return [note("dependent-folds", rows=assignment.size)]
        return []


def movable_folds(assignments: list[FoldAssignment]) -> Array:
    """Return which folds may be permuted: all but each sample's last, which holds its remainder."""
    return np.concatenate([np.arange(each.count + 1) < each.count for each in assignments])


def unequal_gaps(counts: list[tuple[int, int]]) -> list[Note]:
    """Return a note if the samples lose clearly unequal shares of rows to missing values.

    ``counts`` has each sample's numbers of rows that were used and that were left out.
    """
    totals = np.sum(counts, axis=1)
    left_out = np.array(counts)[:, 1]
    shares = left_out / totals
    pooled_share = left_out.sum() / totals.sum()
    stderr = (pooled_share * (1 - pooled_share) * (1 / totals).sum()) ** 0.5
    if np.ptp(shares) <= max(_UNEQUAL, _CLEAR_ERRORS * stderr):
        return []
    return [note("unequal-gaps", first=shares[0], second=shares[1])]


def _deal_into_folds(
    sides: list[Rows], assignments: list[FoldAssignment], stored_cells: Summary | None
) -> tuple[list[Rows], Folds]:
    """Return the samples and their folds, in one pass that also surveys any unsurveyed sample.

    ``stored_cells`` is the stored summary, if a sample is one. It becomes the last fold.
    """
    sides = list(sides)
    dealt = []
    for k, assignment in enumerate(assignments):
        if sides[k].subsample.size:
            dealt.append(sides[k].reduce(assignment.summarise, "deal", assignment.merge))
        else:
            sides[k], side_folds = survey(sides[k], assignment)
            dealt.append(side_folds)
    fold_counts = [assignment.count + 1 for assignment in assignments]
    if stored_cells:
        fold_counts.append(1)
    if not assignments[0].grid:
        return sides, Folds.of_rows(dealt, fold_counts)
    folds = Folds.of_summaries(dealt + ([stored_cells] if stored_cells else []), fold_counts)
    if folds:
        return sides, folds
    if stored_cells:
        raise ValueError("the rows are too spread out to be tested against a summary")
    # The summaries would have too many points, so the rows themselves are dealt.
    without_grids = [replace(assignment, grid=None) for assignment in assignments]
    return _deal_into_folds(sides, without_grids, None)
