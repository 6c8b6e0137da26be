"""The first pass: count the rows, check them, take samples of them, and summarise if asked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from mmd_scale.data.heavy_outliers import HeavyOutliers
from mmd_scale.data.rows import COUNT, SMALL, TILE, WEIGHT, Block, Cleaner, Rows, Totals
from mmd_scale.errors import Refusal
from mmd_scale.types import Array

#: Rows enough for a bandwidth and starts within a few per cent, and few enough to cost nothing.
SUBSAMPLE = 4096
# Runs of neighbouring rows are kept, in which serial dependence shows.
_MOST_RUNS = 128
_LONGEST_RUN = 64  # rows, so that the runs hold at most twice the rows of the subsample
_SHORTEST_RUN = 4  # rows, so that each run has a variance of its own
# Before a subsample is resampled by its weights, they are capped so that none exceeds their sum
# over some number of rows. That is the larger of these two.
_LEAST_EFFECTIVE_ROWS = 64
_EFFECTIVE_ROWS_TO_A_COLUMN = 8  # so that the half that a start fits has four to a coefficient
_MOST_GATHERED = 2**23  # numbers (64 MB), up to which data of unknown length is brought into memory
_NO_ROOM = -1  # as a limit on a part's numbers, it lets not even an empty part come back
_MOST_COUNTED = 2**50  # rows in all, whose positions are then exact in a float, with bits to spare

#: From the number of rows of the data to that of the pilot. None asks for no pilot.
PilotSize = Callable[[int], int] | None


class Empty(Refusal):
    """No row is left, after ``left_out`` that had a missing value."""

    def __init__(self, message: str, left_out: int = 0) -> None:
        super().__init__(message, "empty")
        self.left_out = left_out


class Summariser(Protocol):
    """Anything that summarises each block, and merges the summaries of consecutive blocks."""

    def summarise(self, block: Block) -> Any: ...
    def merge(self, summaries: Any) -> Any: ...


class _Findings(NamedTuple):
    """What a pass found in some consecutive parts.

    ``lengths`` and ``counts`` are each part's size, in points and in the rows that they stand for.
    ``picked`` holds the rows of the subsample, the runs and the pilot. ``every_block`` holds all
    the rows, or is None if they are too many to bring back.
    """

    lengths: list[int]
    counts: list[int]
    left_out: int
    weight: float
    picked: list[Block]
    every_block: list[Block] | None
    summary: Any


def survey(
    rows: Rows, summariser: Summariser | None = None, pilot_size: PilotSize = None
) -> tuple[Rows, Any]:
    """Return the rows with their true lengths and their samples, and the summariser's result.

    The samples do not depend on the chunking. It takes one pass, or two for much data whose lengths
    were unknown, whose rows have counts, or of which rows were left out.
    """
    can_pick = rows.lengths is not None and COUNT not in rows.cleaner.row_metadata
    expected_places = _places(rows.size, pilot_size) if can_pick else []
    findings = _read(rows, expected_places, {}, _room_for_a_part(rows), summariser)
    _check(rows, findings)
    counted = _counted(rows, findings)
    count = sum(findings.counts)
    places = _places(count, pilot_size)
    if findings.every_block is not None:
        counted, picked = _picked_in_memory(counted, findings.every_block, places)
    elif can_pick and findings.lengths == rows.lengths:
        picked = findings.picked
    else:
        counted, picked = _picked_by_a_second_pass(counted, findings.counts, places)
    sample, runs, pilot = picked
    if WEIGHT in sample.extra and not rows.cleaner.heavy_outliers:
        x = sample.x if rows.lightens_outliers else None
        heavy = HeavyOutliers.of(x, sample.extra[WEIGHT], findings.weight / count)
        if heavy:  # the weights change, so the survey starts again
            cleaner = replace(rows.cleaner, heavy_outliers=heavy)
            return survey(replace(rows, cleaner=cleaner), summariser, pilot_size)
    return _with_samples(counted, count, sample, runs, pilot), findings.summary


def _counted(rows: Rows, findings: _Findings) -> Rows:
    """Return the rows with the lengths, the omitted rows and the totals that a pass found."""
    rows = replace(rows, lengths=findings.lengths, left_out=rows.left_out + findings.left_out)
    if COUNT in rows.cleaner.row_metadata or WEIGHT in rows.cleaner.row_metadata:
        return replace(rows, totals=Totals(sum(findings.counts), findings.weight))
    return rows


def _picked_in_memory(
    rows: Rows, every_block: list[Block], places: list[Array]
) -> tuple[Rows, list[Block]]:
    """Return the rows with clean blocks as their parts, and those at each array of ``places``."""
    block = Block.joined(every_block).placed(0)
    in_memory = Rows.of(block)
    copied = rows.copied or rows.lazy
    gathered = replace(rows, parts=in_memory.parts, lengths=in_memory.lengths, copied=copied)
    return gathered, _picked(block, places, 0)


def _picked_by_a_second_pass(
    rows: Rows, counts: list[int], places: list[Array]
) -> tuple[Rows, list[Block]]:
    """Return the rows with each part's true position, and those at each array of ``places``."""
    before = dict(zip(rows.starts, np.cumsum([0, *counts[:-1]]).tolist(), strict=True))
    picked = _read(rows, places, before, _NO_ROOM, None).picked
    return replace(rows, cleaner=replace(rows.cleaner, counted_before=before)), picked


def _room_for_a_part(rows: Rows) -> int:
    """Return the most numbers with which a part comes back whole from the first pass.

    Data that proves small is then in memory, which spares it every later read.
    """
    if rows.lengths is None:
        return _MOST_GATHERED // len(rows.parts)
    return SMALL if len(rows.parts) == 1 else _NO_ROOM


def _with_samples(rows: Rows, count: int, sample: Block, runs: Block, pilot: Block) -> Rows:
    """Return ``count`` rows with their samples, from the rows that were picked for each."""
    sample, runs = rows.cleaner.unpacked(sample), rows.cleaner.unpacked(runs)
    x, unrepeated = sample.x, None
    if WEIGHT in sample.extra:
        x = sample.x[_systematic_resample(_capped(sample.extra[WEIGHT], rows))]
        unrepeated = sample.x[:, 0].copy()
    has_runs = len(runs.x) and COUNT not in rows.cleaner.row_metadata
    return replace(
        rows,
        subsample=x[shuffled(len(x))],
        unrepeated=unrepeated,
        runs=runs.x.reshape(*_run_shape(count), rows.d) if has_runs else None,
        pilot=Block(pilot.x, pilot.extra.get(WEIGHT)) if len(pilot.x) else None,
    )


def stack_groups(x: Array, columns: tuple[str, ...] | None) -> Rows:
    """Return finite rows of shape (groups, rows, columns), each group as ``survey`` leaves it.

    The groups must be no longer than a subsample.
    """
    n = x.shape[1]
    places = run_places(n)
    runs = x[:, places] if places.size else None
    return replace(Rows.of_block(Block(x)), columns=columns, subsample=x[:, shuffled(n)], runs=runs)


def shuffled(n: int) -> Array:
    """Return the fixed permutation of n rows by which a subsample is shuffled."""
    return np.random.default_rng(0).permutation(n)


def run_places(n: int) -> Array:
    """Return the positions of the runs of neighbouring rows among n rows, of shape (run, row)."""
    count, length = _run_shape(n)
    return (np.arange(count) * (n // max(count, 1)))[:, None] + np.arange(length)


def _check(rows: Rows, findings: _Findings) -> None:
    """Refuse data that has no rows left, or whose weights or counts add up to too much."""
    name = rows.cleaner.name
    weight_names = [r for r in rows.cleaner.row_metadata if r in (WEIGHT, COUNT)]
    if not sum(findings.lengths):
        if weight_names and not findings.left_out:
            raise Refusal(
                f"{' or '.join(weight_names)} are all zero, so {name} has no rows", "empty"
            )
        cause = "every row has a missing value" if findings.left_out else "it has no rows"
        raise Empty(f"{name} is empty: {cause}", findings.left_out)
    if sum(findings.counts) > _MOST_COUNTED or not np.isfinite(findings.weight):
        raise ValueError(f"{' and '.join(weight_names)} add up to more than can be counted")


def _stratified_places(n: int, size: int) -> Array:
    """Return a random position in each of ``size`` equal stretches of n rows.

    This covers a sorted file evenly. If there are no more than ``size`` rows, all are taken.
    """
    if n <= size or not size:
        return np.arange(min(n, size))
    edges = np.arange(size + 1) * (n // size) + np.arange(size + 1) * (n % size) // size
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def _run_shape(n: int) -> tuple[int, int]:
    """Return the number of runs that are taken from n rows, and the length of each."""
    count = min(_MOST_RUNS, n // _SHORTEST_RUN)
    return count, min(n // max(count, 1), _LONGEST_RUN)


def _places(n: int, pilot_size: PilotSize) -> list[Array]:
    """Return the rising positions of the subsample, of the runs and of the pilot, among n rows."""
    pilot_places = _stratified_places(n, pilot_size(n) if pilot_size else 0)
    return [_stratified_places(n, SUBSAMPLE), run_places(n).ravel(), pilot_places]


def _picked(block: Block, places: list[Array], before: int) -> list[Block]:
    """Return the block's rows at each array of ``places``, given that ``before`` rows precede it.

    A row with a count takes up that many positions, and so may be picked several times.
    """
    ends = np.cumsum(block.extra[COUNT]) if COUNT in block.extra and len(block.x) else None
    span = [before, before + (len(block.x) if ends is None else int(ends[-1]))]
    block_places = (each[slice(*np.searchsorted(each, span))] - before for each in places)
    return [
        block.cut(at if ends is None else np.searchsorted(ends, at, "right")) for at in block_places
    ]


def _capped(weights: Array, rows: Rows) -> Array:
    """Return the weights, cut off so that none is a large share of their sum.

    A start fits half of the subsample, and would fit a few heavy rows exactly.
    """
    weights = np.minimum(weights, rows.heaviest * np.median(weights))
    least_rows = min(max(_LEAST_EFFECTIVE_ROWS, _EFFECTIVE_ROWS_TO_A_COLUMN * rows.d), len(weights))
    # If the k largest are cut off, the others' sum stands for least_rows - k such weights.
    sums_of_the_rest = np.cumsum(np.sort(weights))[::-1][:least_rows]
    return np.minimum(weights, (sums_of_the_rest / np.arange(least_rows, 0, -1)).min())


def _systematic_resample(weights: Array) -> Array:
    """Return an index that resamples the rows systematically, in proportion to their weights."""
    levels = (np.arange(len(weights)) + 0.5) / len(weights)
    return np.searchsorted(np.cumsum(weights / weights.sum())[:-1], levels)


def _read(
    rows: Rows,
    places: list[Array],
    before: Mapping[Any, int],
    room: int,
    summariser: Summariser | None,
) -> _Findings:
    """Return what one pass over all the parts finds. ``_survey_part`` describes the arguments."""
    survey_part = functools.partial(_survey_part, rows.cleaner, places, before, room, summariser)
    label = "summarise" if summariser else "subsample"
    return rows.read(survey_part, label, functools.partial(_join, summariser))


def _survey_part(
    cleaner: Cleaner,
    places: list[Array],
    before: Mapping[Any, int],
    room: int,
    summariser: Summariser | None,
    part: Any,
    start: int | None,
) -> _Findings:
    """Return what one part holds: its size, its rows at ``places``, and any summary.

    ``before`` maps a part's start to the number of rows of data that precede it. A block of at most
    ``room`` numbers is also returned whole.
    """
    # A summary has a cost for each block, so it takes the part whole.
    blocks = [cleaner(part, start)] if summariser else cleaner.tiles(part, start, TILE)
    first_place = before.get(start, start or 0)
    size = count = numbers = 0
    weight = 0.0
    picked, kept = [], []
    for block in blocks:
        picked.append(_picked(block, places, first_place + count))
        size += len(block.x)
        count += int(block.extra[COUNT].sum()) if COUNT in block.extra else len(block.x)
        weight += len(block.x) if block.weight is None else float(block.weight.sum())
        numbers += block.x.size
        if numbers <= room:
            kept.append(block)
    left_out = 0
    if not isinstance(part, Block) and size < len(part):
        left_out = int(cleaner.missing(np.asarray(part, float)).any(axis=1).sum())
    return _Findings(
        lengths=[size],
        counts=[count],
        left_out=left_out,
        weight=weight,
        picked=[Block.joined(by_tile) for by_tile in zip(*picked, strict=True)],
        every_block=kept if numbers <= room else None,
        summary=summariser.summarise(block) if summariser else None,
    )


def _join(summariser: Summariser | None, group: list[_Findings]) -> _Findings:
    """Return the findings of consecutive parts as one."""
    complete = all(part.every_block is not None for part in group)
    by_sample = zip(*(part.picked for part in group), strict=True)
    return _Findings(
        lengths=[length for part in group for length in part.lengths],
        counts=[count for part in group for count in part.counts],
        left_out=sum(part.left_out for part in group),
        weight=sum(part.weight for part in group),
        picked=[Block.joined(blocks) for blocks in by_sample],
        every_block=[b for part in group for b in part.every_block or ()] if complete else None,
        summary=summariser.merge([part.summary for part in group]) if summariser else None,
    )
