"""The first pass: count the rows, check them, take a subsample, and summarise if asked."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data.rows import SMALL, WEIGHT, Block, Cleaner, Rows, Totals
from mmd_scale.data.summary import Grid, Summary
from mmd_scale.types import Array

#: Rows enough for a bandwidth and starts within a few per cent, and few enough to cost nothing.
SUBSAMPLE = 4096


class _Seen(NamedTuple):
    lengths: list[int]
    left_out: int
    weight: float
    picked: list[Array]
    whole: list[Block] | None
    summary: Summary | None


def survey(rows: Rows, grid: Grid | None = None) -> tuple[Rows, Summary | None]:
    """Rows with true lengths and a subsample that no chunking changes.

    That takes one pass, or two where the lengths were unknown or rows were left out.
    """
    seen = _read(rows, grid)
    if not sum(seen.lengths):
        cause = "every row has a missing value" if seen.left_out else "it has no rows"
        raise ValueError(f"{rows.cleaner.name} is empty: {cause}")
    settled = seen.lengths == rows.lengths
    rows = replace(rows, lengths=seen.lengths, left_out=rows.left_out + seen.left_out)
    if WEIGHT in rows.cleaner.riders:
        rows = replace(rows, totals=Totals(rows.size, seen.weight))
    if seen.whole is not None:
        block = Block.joined(seen.whole)
        local, copied = Rows.of(block), rows.copied or rows.lazy
        rows = replace(rows, parts=local.parts, lengths=local.lengths, copied=copied)
        picked = block.x[_picks(len(block.x))]
    else:
        picked = np.concatenate((seen if settled else _read(rows, None)).picked)
    order = np.random.default_rng(0).permutation(len(picked))
    return replace(rows, subsample=picked[order]), seen.summary


def with_variation(rows: Rows) -> Rows:
    """Rows whose subsample varies in every column in which the data does."""
    flat = (rows.subsample == rows.subsample[0]).all(axis=0)
    if not flat.any() or rows.count <= SUBSAMPLE:
        return rows
    look = functools.partial(_unusual, rows.subsample[0], flat)
    found = rows.reduce(look, "find-variation", np.concatenate)
    extra = _unusual(rows.subsample[0], flat, Block(found))
    return replace(rows, subsample=np.concatenate([extra, rows.subsample]))


def _unusual(usual: Array, flat: Array, block: Block) -> Array:
    first = [np.flatnonzero(block.x[:, k] != usual[k])[:16] for k in np.flatnonzero(flat)]
    return block.x[np.unique(np.concatenate(first))]


def _picks(n: int) -> Array:
    """One row from each of many equal stretches, since files are often sorted."""
    if n <= SUBSAMPLE:
        return np.arange(n)
    edges = np.arange(SUBSAMPLE + 1) * n // SUBSAMPLE
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def _read(rows: Rows, grid: Grid | None) -> _Seen:
    picks = np.empty(0, int) if rows.lengths is None else _picks(rows.size)
    # Data that proves small comes back whole, which spares it every later pass.
    gather = rows.lengths is None or len(rows.parts) == 1
    keep = SMALL // len(rows.parts) if gather else -1
    look = functools.partial(_look, rows.cleaner, picks, keep, grid)
    return rows.read(look, "summarise" if grid else "subsample", _join)


def _look(
    cleaner: Cleaner, picks: Array, keep: int, grid: Grid | None, part: Any, start: int | None
) -> _Seen:
    block = cleaner(part, start)
    x = block.x
    own = picks - (start or 0)
    picked = x[own[(own >= 0) & (own < len(x))]]
    whole = [block] if x.size <= keep else None
    left_out = 0 if isinstance(part, Block) else len(part) - len(x)
    weight = len(x) if block.weight is None else float(block.weight.sum())
    return _Seen(
        [len(x)], left_out, weight, [picked], whole, grid.summarise(block) if grid else None
    )


def _join(group: list[_Seen]) -> _Seen:
    complete = all(seen.whole is not None for seen in group)
    return _Seen(
        [length for seen in group for length in seen.lengths],
        sum(seen.left_out for seen in group),
        sum(seen.weight for seen in group),
        [np.concatenate([rows for seen in group for rows in seen.picked])],
        [x for seen in group for x in seen.whole or ()] if complete else None,
        Summary.merge([seen.summary for seen in group]),
    )
