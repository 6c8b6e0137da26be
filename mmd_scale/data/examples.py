"""Examples of rare kinds of rows, which a subsample lacks and a fit needs in order to start."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mmd_scale.data.rows import Block, Rows
from mmd_scale.types import Array

#: A function from rows to a mask of shape (rows, kinds). A kind is any property that is sought,
#: such as having a rare level or class.
Kinds = Callable[[Array], Array]
#: So many rows that differ are added to a constant sample: a round number that gives it a scale.
DIFFERING_ROWS = 16


def first_of_each(kinds: Kinds, count: int, block: Block) -> Block:
    """Return a block's first ``count`` rows of each kind, in their order."""
    first = [np.flatnonzero(column)[:count] for column in kinds(block.x).T]
    return block.cut(np.unique(np.concatenate(first)))


def among(rows: Rows, kinds: Kinds, count: int, packed: bool = False) -> Block:
    """Return the first ``count`` rows of each kind in all the data. That takes a pass."""
    first = functools.partial(first_of_each, kinds, count)

    def first_of_several(blocks: Sequence[Block]) -> Block:
        return first(Block.joined(blocks))

    return rows.reduce(first, "examples", first_of_several, packed)  # type: ignore[no-any-return]


def with_examples(rows: Rows, examples: Array) -> Rows:
    """Return the rows with some examples at the front of their subsample."""
    return replace(rows, subsample=np.concatenate([examples, rows.subsample]))


def with_variation(rows: Rows) -> Rows:
    """Return the rows with a subsample that varies in every column in which the data does."""
    if rows.all_sampled:
        return rows
    is_constant = (rows.subsample == rows.subsample[0]).all(axis=0)
    if not is_constant.any():
        return rows
    differs = functools.partial(_differs, rows.subsample[0], is_constant)
    return with_examples(rows, among(rows, differs, DIFFERING_ROWS).x)


def _differs(usual: Array, is_constant: Array, x: Array) -> Array:
    """Return where rows differ from the ``usual`` row, of shape (rows, constant columns)."""
    return x[:, is_constant] != usual[is_constant]  # type: ignore[no-any-return]
