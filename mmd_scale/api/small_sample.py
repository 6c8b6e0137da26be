"""What the sandwich misses in a regression with few rows to a coefficient."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from mmd_scale.api.problem import Problem
from mmd_scale.data.rows import Block, Rows
from mmd_scale.inference.newton import Local
from mmd_scale.models.regression import Regression
from mmd_scale.types import Array

_FEW = 10  # rows, to a coefficient or in a level
_STEP = 0.05


def widened(problem: Problem, local: Local) -> Local:
    """J with the coefficients' degrees of freedom, and with the square of the scale's bias.

    Fitting the coefficients lowers the loss by tr(H^-1 J) / 2n, over their block. That gain
    depends on the scale and the contamination, and its slope in them is what biases them.
    """
    model, at = problem.model, local.at
    if not isinstance(model, Regression) or local.loose.any():
        return local
    k, small, size = int(model.free[:-1].sum()), problem.small_objective(), len(at.theta)

    def gain(theta: Array) -> float:
        near = small.curvature(theta, np.eye(size))
        inverse = np.linalg.pinv(near.hessian[:k, :k], hermitian=True)
        return float(np.trace(inverse @ near.scatter[:k, :k])) / 2

    slope = np.zeros(size)
    for j, step in enumerate(_STEP * np.eye(size)):
        if k and j >= k:
            slope[j] = (gain(at.theta + step) - gain(at.theta - step)) / (2 * _STEP)
    scatter = at.scatter * local.n / (local.n - k) + np.outer(slope, slope) / local.n
    return replace(local, at=at._replace(scatter=scatter))


def cautions(rows: Rows, model: Regression, names: list[str]) -> tuple[str, ...]:
    """Where no correction makes the intervals right."""
    if rows.n < _FEW * (k := int(model.free[:-1].sum())):
        return (
            f"{rows.n} rows are few for {k} coefficients: intervals may be too narrow"
            + f", and {model.family.extra} shows too little noise" * bool(model.free[-1]),
        )
    sample = rows.subsample
    flags = [j for j in range(1, rows.d) if np.isin(sample[:, j], (0, 1)).all() and model.free[1]]
    design = _indicators(flags, sample)
    gram = design.T @ design
    if _leverages(design, gram).max() > 1 / _FEW and rows.n > len(sample):
        gram = rows.reduce(functools.partial(_gram, flags), "count-levels")
    leverages = _leverages(design, gram)
    if not flags or leverages.max() < 1 / (_FEW - 0.5):
        return ()
    pull = np.abs(np.linalg.pinv(gram) @ design[leverages.argmax()])[1:]
    involved = [names[j - 1] for j, own in zip(flags, pull, strict=True) if own > pull.max() / 2]
    return (
        f"the contrast of {', '.join(involved[:5])} rests on about {1 / leverages.max():.0f} "
        "rows, so its interval is too narrow. Merge rare levels",
    )


def _indicators(flags: list[int], x: Array) -> Array:
    return np.column_stack([np.ones(len(x)), x[:, flags] != 0])


def _gram(flags: list[int], block: Block) -> Array:
    design = _indicators(flags, block.x)
    return design.T @ design


def _leverages(design: Array, gram: Array) -> Array:
    return np.vecdot(design @ np.linalg.pinv(gram), design)
