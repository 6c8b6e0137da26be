"""High-breakdown linear fits on a subsample. The design's first column is any intercept."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmd_scale.types import Array

# As in Rousseeuw and Van Driessen's FAST-LTS: many subsets, screened on few rows.
_SUBSETS, _KEPT, _SCREENING_ROWS = 500, 10, 400
_MOST_DIRECTIONS = 12  # columns, those in which the rows lie most to one side


def without_leverage(x: Array, z: Array) -> Array:
    """Least squares on the central rows, on fewer of them, and on all."""
    x = np.clip(x, -1e8, 1e8)
    weights = np.stack([_central(x), _central(x, 0.5), np.ones(len(x))])
    return _weighted(x, z, weights, np.zeros(x.shape[1]))


def high_breakdown(x: Array, z: Array, rng: np.random.Generator) -> Array:
    """Coefficients, best guess first: one that resists anything, and some that resist less."""
    x = np.clip(x, -1e8, 1e8)
    central = _central(x)
    sizes = np.abs(z[z != 0])
    unit = np.median(sizes) if len(sizes) else 1.0
    z = np.clip(z / unit, -1e8, 1e8)
    absolute = _least_absolute(x, z, np.stack([central, np.ones(len(x))]))
    return unit * np.vstack([_least_trimmed(x, z, absolute, rng), absolute])


def by_levels(x: Any, z: Array) -> Array:
    """For a sparse design of many levels: least absolute deviations, without leverage points."""
    graded = x[:, np.flatnonzero((x != 0).sum(axis=0) > len(z) / 2)].toarray()
    central = np.maximum(_central(np.clip(graded, -1e8, 1e8)), 1e-6)
    weights, target = central, np.clip(z, *np.quantile(z, [0.1, 0.9]))
    for _ in range(15):
        scaled = x.T * weights
        (beta,) = _solved((scaled @ x).toarray()[None], (scaled @ target)[None])
        floor = 0.05 * np.median(gaps := np.abs(z - x @ beta)) + 1e-300
        weights, target = central * floor / np.maximum(gaps, floor), z
    return beta[None]


def _central(x: Array, share: float = 0.75) -> Array:
    """Weights that leave out the rows of most leverage. An indicator gives no row leverage."""
    graded = [k for k in range(x.shape[1]) if len(np.unique(x[:, k])) > 2]
    gaps = x[:, graded] - np.median(x[:, graded], axis=0)
    distance = (gaps**2).sum(axis=1)
    inner = gaps[distance <= np.quantile(distance, share)]
    distance = ((gaps @ np.linalg.pinv(inner.T @ inner, hermitian=True)) * gaps).sum(axis=1)
    return (distance <= np.quantile(distance, share)).astype(float)


def _weighted(x: Array, z: Array, weights: Array, anchor: Array) -> Array:
    """Least squares for each row of weights. What they leave open stays at the anchor."""
    scaled = x.T * weights[:, None]
    return _solved(scaled @ x, (scaled * (z - anchor @ x.T)[..., None, :]).sum(axis=2)) + anchor


def _solved(gram: Array, moment: Array) -> Array:
    ridge = 1e-12 * np.einsum("bii->bi", gram) + 1e-12
    gram = gram + ridge[..., None] * np.eye(gram.shape[1])
    return np.linalg.solve(gram, moment[..., None])[..., 0]


def _least_absolute(x: Array, z: Array, weights: Array) -> Array:
    beta = _weighted(x, np.clip(z, *np.quantile(z, [0.1, 0.9])), weights, np.zeros(x.shape[1]))
    for _ in range(25):
        gaps = np.abs(z - beta @ x.T)
        floor = 0.05 * np.median(gaps, axis=1, keepdims=True) + 1e-300
        beta = _weighted(x, z, weights * floor / np.maximum(gaps, floor), beta)
    return beta


def _least_trimmed(x: Array, z: Array, others: Array, rng: np.random.Generator) -> Array:
    """Exact fits to many small random subsets, each concentrated on its best half of the rows."""
    p, anchor = x.shape[1], others[0]
    count = int(np.clip(_SUBSETS * 400 / p**2, _KEPT, _SUBSETS))
    few = slice(max(_SCREENING_ROWS, 10 * p))
    subsets = rng.random((count, len(z[few]))).argsort(axis=1)[:, :p]
    own = x[subsets]
    beta = anchor + _solved(own.mT @ own, np.einsum("bij,bi->bj", own, (z - x @ anchor)[subsets]))
    beta = np.vstack([beta, _weighted(x[few], z[few], _halves(x[few], z[few]), anchor)])
    beta = _concentrated(x[few], z[few], beta, anchor, 2)[:_KEPT]
    beta = _concentrated(x, z, np.vstack([beta, others]), anchor, 10)
    # A tight cluster of bad rows can win by a little, so a fit that differs from it goes on too.
    residuals = z - beta @ x.T
    apart = np.quantile(np.abs(residuals - residuals[0]), 0.8, axis=1) > 6 * np.median(
        np.abs(residuals[0])
    )
    return beta[[0, *np.flatnonzero(apart)[:1]]]


def _halves(x: Array, z: Array) -> Array:
    """Weights for the lower, the upper and the middle half of the rows, along many directions.

    With many columns hardly any random subset is clean. But bad rows that can capture a fit lie
    together to one side, in some column or along an axis of the rows' directions.
    """
    gaps = np.column_stack([z, x])
    gaps = gaps - np.median(gaps, axis=0)
    gaps = gaps / np.maximum(np.quantile(np.abs(gaps), 0.5, axis=0), 1e-3)
    signs = gaps / np.maximum(np.linalg.norm(gaps, axis=1, keepdims=True), 1e-300)
    axes = np.linalg.eigh(signs.T @ signs)[1][:, -3:]
    lopsided = np.argsort(-np.abs(signs.mean(axis=0)))[:_MOST_DIRECTIONS]
    along = np.hstack([gaps @ axes, gaps[:, lopsided]]).T
    along = np.vstack([along, -along, np.abs(along), np.linalg.norm(gaps, axis=1)])
    return (along <= np.median(along, axis=1, keepdims=True)).astype(float)


def _concentrated(x: Array, z: Array, beta: Array, anchor: Array, steps: int) -> Array:
    """The fits after some steps, best first."""
    half = min((len(z) + x.shape[1] + 1) // 2, len(z))
    for step in range(steps + 1):
        squares = (z - beta @ x.T) ** 2
        kept = np.argpartition(squares, half - 1, axis=1)[:, :half]
        if step < steps:
            own = x[kept]
            beta = anchor + _solved(
                own.mT @ own, (own.mT @ (z - x @ anchor)[kept][..., None])[..., 0]
            )
    return beta[np.argsort(np.take_along_axis(squares, kept, 1).sum(axis=1), kind="stable")]
