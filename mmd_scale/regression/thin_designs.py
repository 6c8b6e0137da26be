"""Designs with so few rows, in all or in a level, that no correction makes the intervals right."""

from __future__ import annotations

import functools

import numpy as np

from mmd_scale.data.rows import Block, Rows
from mmd_scale.notes import Note, note
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array

_FEW = 10  # rows, to a coefficient or in a level, under which intervals cover less than 93%


def notes(rows: Rows, model: Regression, names: list[str]) -> list[Note]:
    if rows.count < _FEW * (k := model.coefficients):
        more = f", and {model.family.extra} shows too little noise" * bool(model.free[-1])
        return [note("few-rows", count=rows.count, what=f"{k} coefficients", more=more)]
    sample = rows.subsample
    flags = [j for j in range(1, rows.d) if np.isin(sample[:, j], (0, 1)).all() and model.free[1]]
    design = _indicators(flags, sample)
    gram = design.T @ design
    if _leverages(design, gram).max() > 1 / _FEW and rows.count > len(sample):
        gram = rows.reduce(functools.partial(_gram, flags), "count-levels")
    leverages = _leverages(design, gram)
    if not flags or leverages.max() < 1 / (_FEW - 0.5):
        return []
    pull = np.abs(np.linalg.pinv(gram) @ design[leverages.argmax()])[1:]
    involved = [names[j - 1] for j, own in zip(flags, pull, strict=True) if own > pull.max() / 2]
    count = round(1 / leverages.max())
    rows_text = "a single row" if count == 1 else f"about {count} rows"
    return [note("rare-level", names=", ".join(involved[:5]), rows=rows_text)]


def _indicators(flags: list[int], x: Array) -> Array:
    return np.column_stack([np.ones(len(x)), x[:, flags] != 0])


def _gram(flags: list[int], block: Block) -> Array:
    design = _indicators(flags, block.x)
    return design.T @ design


def _leverages(design: Array, gram: Array) -> Array:
    return np.vecdot(design @ np.linalg.pinv(gram), design)
