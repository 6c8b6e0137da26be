"""Rows of a rare kind of response, which the subsample and the pilot must hold for a fit to start.

The *kinds* are each class, exact zeros, nonzero responses and uncensored events. Without any row of
one of them, a parameter would be infinite there. The added rows affect only the start, since the
estimate solves the equations of all the rows.
"""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from mmd_scale.data import examples
from mmd_scale.data.rows import WEIGHT, Block, Rows
from mmd_scale.families.classes import Classes
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import CENSORED
from mmd_scale.types import Array

#: The rows that are added for each rare kind or level: enough for a start, yet too few to skew it.
RARE_ROWS = 4


def with_every_kind(rows: Rows, model: Regression) -> Rows:
    """Return the rows with some of each kind that their subsample or their pilot lacks.

    That takes a pass only if the pilot lacks a kind.
    """
    if rows.all_sampled or rows.stacked:
        return rows
    pilot = rows.pilot
    in_the_subsample = _kinds(model, rows.subsample).any(axis=0)
    in_the_pilot = in_the_subsample if pilot is None else _kinds(model, pilot.x).any(axis=0)
    if in_the_subsample.all() and in_the_pilot.all():
        return rows
    kinds_of = functools.partial(_kinds, model)
    if pilot is not None and (in_the_pilot.all() or len(pilot.x) == rows.count):
        rare = examples.first_of_each(kinds_of, RARE_ROWS, pilot)
    else:
        rare = examples.among(rows, kinds_of, RARE_ROWS, packed=True)
    kinds = kinds_of(rare.x)
    for_the_subsample = rare.x[kinds[:, ~in_the_subsample].any(axis=1)]
    packing = rows.cleaner.packing
    rows = examples.with_examples(
        rows, packing.dense(for_the_subsample) if packing else for_the_subsample
    )
    if pilot is not None:
        for_the_pilot = rare.cut(np.flatnonzero(kinds[:, ~in_the_pilot].any(axis=1)))
        pilot = Block.joined([pilot, Block(for_the_pilot.x, for_the_pilot.extra.get(WEIGHT))])
    return replace(rows, pilot=pilot)


def _kinds(model: Regression, x: Array) -> Array:
    """Return whether each raw row is of each kind that the model needs, as (rows, kinds)."""
    y = x[:, 0]
    kinds = [np.ones(len(y), bool)]
    if isinstance(model.family, Classes):
        kinds += [y == place for place in model.family.places]
    if model.specification.zeros:
        kinds += [y == 0, y != 0]
    if CENSORED in model.row_options:
        kinds.append(x[:, model.row_options.index(CENSORED) - len(model.row_options)] == 0)
    return np.column_stack(kinds)
