"""Designs with so few rows, in all or in a level, that a kernel on the response cannot serve."""

from __future__ import annotations

import functools

import numpy as np
from scipy import sparse

from mmd_scale.data.packing import Packing
from mmd_scale.data.rows import Block, Rows
from mmd_scale.notes import Note, note
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array

FEW = 10  # rows, to a coefficient or in a level, under which intervals cover less than 93%
_MOST_NAMED = 5  # columns in a note, so that it stays short


def few_rows(rows: Rows, model: Regression) -> list[Note]:
    """Return a note if there are too few rows to a coefficient."""
    coefficient_count = model.coefficient_count
    if rows.count >= FEW * coefficient_count or not model.slope_count:
        return []
    # The first free parameter after the law's centre, if there is one, is its spread.
    spread = [
        each.intercept
        for each, moving in zip(model.predictors[1:], model.moving[1:], strict=True)
        if moving[0]
    ][:1]
    more = "".join(f", and {name} shows too little noise" for name in spread)
    return [note("few-rows", count=rows.count, what=f"{coefficient_count} coefficients", more=more)]


def rare_levels(rows: Rows, model: Regression, names: list[str]) -> list[tuple[int, Note]]:
    """Return the place and a note of each group in which a contrast rests on a few rows.

    ``names`` are those of the first predictor's covariates.
    """
    x = rows.samples[..., model.covariate_columns]
    indicators = ((x == 0) | (x == 1)).all(axis=1) & model.moving[0][1:]
    return [
        (k, each)
        for k in np.flatnonzero(indicators.any(axis=1)).tolist()
        for each in _rare_level_note(
            rows.take(k), model, names, (1 + np.flatnonzero(indicators[k])).tolist()
        )
    ]


def _rare_level_note(
    rows: Rows, model: Regression, names: list[str], indicator_columns: list[int]
) -> list[Note]:
    """Return a note if one group's ``indicator_columns`` mark too few rows.

    A row in a level of m rows has a leverage of about 1 / m. A level that looks rare in the
    subsample is counted again in the pilot, and then in all the rows.
    """
    design = _indicators(indicator_columns, rows.subsample)
    gram = design.T @ design
    if _leverages(design, gram).max() > 1 / FEW and not rows.all_sampled:
        count_in = functools.partial(_gram, indicator_columns, model.design.packing)
        gram = count_in(rows.pilot) if rows.pilot else gram
        pilot_has_all = rows.pilot is not None and len(rows.pilot.x) == rows.count
        if not pilot_has_all and _leverages(design, gram).max() > 1 / FEW:
            gram = rows.reduce(count_in, "count-levels", packed=True)
    leverages = _leverages(design, gram)
    if leverages.max() < 1 / (FEW - 0.5):  # the level's rows round to FEW or more
        return []
    # The note names the coefficients that the row of the greatest leverage moves most.
    pull = np.abs(np.linalg.pinv(gram) @ design[leverages.argmax()])[1:]
    involved = [
        names[j - 1]
        for j, size in zip(indicator_columns, pull, strict=True)
        if size > pull.max() / 2
    ]
    count = round(1 / leverages.max())
    rows_text = "a single row" if count == 1 else f"about {count} rows"
    return [note("rare-level", names=", ".join(involved[:_MOST_NAMED]), rows=rows_text)]


def _indicators(indicator_columns: list[int], x: Array) -> Array:
    """Return a design of ones, and then of whether each of those columns is nonzero."""
    return np.column_stack([np.ones(len(x)), x[:, indicator_columns] != 0])


def _gram(indicator_columns: list[int], packing: Packing | None, block: Block) -> Array:
    """Return the cross products of a block's ``_indicators``, with the rows' counts as weights."""
    if packing is None:
        design = _indicators(indicator_columns, block.x)
        return (design.T * block.counts) @ design
    x = packing.sparse(block.x, np.zeros(packing.width), np.ones(packing.width))
    design = sparse.hstack(
        [np.ones((len(block.x), 1)), x[:, np.subtract(indicator_columns, 1)] != 0], "csr"
    )
    return ((design.T * block.counts) @ design).toarray()  # type: ignore[attr-defined]


def _leverages(design: Array, gram: Array) -> Array:
    """Return each row's leverage, where ``gram`` holds the cross products of the whole design."""
    return np.vecdot(design @ np.linalg.pinv(gram, hermitian=True), design)
