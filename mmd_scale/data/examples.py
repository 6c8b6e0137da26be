"""Examples of rare kinds of rows, which a subsample lacks and a fit needs in order to start."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mmd_scale.data.rows import Block, Rows
from mmd_scale.types import Array

#: From some raw rows to whether each is of each kind that is sought, as (rows, kinds).
Kinds = Callable[[Array], Array]
#: So many rows that differ are added to a constant sample: a round number that gives it a scale.
DIFFERING_ROWS = 16


def first_of_each(kinds: Kinds, count: int, block: Block) -> Block:
    """Return a block's first ``count`` rows of each kind, in their order."""
    first = [np.flatnonzero(column)[:count] for column in kinds(block.x).T]
    return block.cut(np.unique(np.concatenate(first)))


def among(rows: Rows, kinds: Kinds, count: int, packed: bool = False) -> Block:
    """Return the first ``count`` of all the rows of each kind. That takes a pass."""
    first = functools.partial(first_of_each, kinds, count)

    def first_of_several(blocks: Sequence[Block]) -> Block:
        return first(Block.joined(blocks))

    return rows.reduce(first, "examples", first_of_several, packed)  # type: ignore[no-any-return]


def added(rows: Rows, examples: Array) -> Rows:
    """Return the rows with some examples at the front of their subsample."""
    return replace(rows, subsample=np.concatenate([examples, rows.subsample]))


def with_variation(rows: Rows) -> Rows:
    """Return the rows with a subsample that varies in every column in which the data does."""
    if rows.all_sampled:
        return rows
    flat = (rows.subsample == rows.subsample[0]).all(axis=0)
    if not flat.any():
        return rows
    differs = functools.partial(_differs, rows.subsample[0], flat)
    return added(rows, among(rows, differs, DIFFERING_ROWS).x)


def _differs(usual: Array, flat: Array, x: Array) -> Array:
    """Return whether each row differs from the ``usual`` one in each ``flat`` column."""
    return x[:, flat] != usual[flat]  # type: ignore[no-any-return]
