"""The meat of a regression's sandwich covariance, with ``few_rows``' correction for each row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.inference.few_rows import restored_share
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.row_terms import RowTerms
from mmd_scale.regression.scores_metric import Rung
from mmd_scale.types import Array


class Pooled(NamedTuple):
    """What all the rows of each group say together.

    That is their ``information`` in theta, for rows whose mean weight is 1; and for each predictor
    the ``dispersions``, by which the scores vary more than the model says, of shape (predictors,
    groups, 1).
    """

    information: Array
    dispersions: Array

    @classmethod
    def of(cls, equations: Equations, terms: RowTerms, rung: Rung, information: Array) -> Pooled:
        """Return it from some rows' terms. ``information`` is that of all the rows."""
        seen = (terms.lines[:-1] ** 2 * equations.weights).sum(axis=2)
        expected = (_diagonals(_typical(terms, rung)) * equations.weights).sum(axis=2)
        with np.errstate(all="ignore"):
            ratios = np.where(expected > 0, seen / expected, 1.0)
        return cls(information, np.fmax(ratios, 1.0)[..., None])


class Meat(NamedTuple):
    """Sums over rows, which add across blocks.

    ``products`` are those of the scores and the closeness. Each row has a share in the variance of
    each predictor. ``shares`` adds those up, and ``noise`` the squares of their random parts. Both
    have the shape (groups, predictors).
    """

    products: Array
    shares: Array
    noise: Array

    @classmethod
    def of(cls, equations: Equations, terms: RowTerms, rung: Rung, pooled: Pooled | None) -> Meat:
        """Return that of some rows. Without ``pooled``, no row has any leverage."""
        entries = terms.lines[:, None] * terms.lines
        squares = terms.lines[:-1] ** 2
        variances = np.ones(squares.shape)
        if pooled is not None:
            assert terms.information is not None
            variances = equations.variances(pooled.information)
            leverages = variances * _diagonals(terms.information)
            leverages[1:] += leverages[0]  # a residual that is too small shrinks a scale too
            roots = np.sqrt(restored_share(leverages) * pooled.dispersions)
            entries[:-1, :-1] += roots[:, None] * roots * _typical(terms, rung)
        counts = equations.counts
        weighted = np.nan_to_num(variances) * equations.weights
        return cls(
            equations.matrix(entries * (equations.weights**2 / counts)),
            (_diagonals(entries[:-1, :-1]) * weighted).sum(axis=2).T,
            ((squares * weighted) ** 2 / counts).sum(axis=2).T,
        )

    @property
    def freedom(self) -> Array:
        """Satterthwaite's degrees of freedom for each predictor's variance."""
        with np.errstate(all="ignore"):
            return np.nan_to_num(2 * self.shares**2 / self.noise, nan=np.inf, posinf=np.inf)


def _typical(terms: RowTerms, rung: Rung) -> Array:
    """Return what the model expects of each row's products of scores.

    For a likelihood that is its own curvature, which holds however the row was seen.
    """
    assert terms.slopes is not None and terms.information is not None
    return terms.slopes[:-1] if rung.flat else terms.information


def _diagonals(matrices: Array) -> Array:
    return np.einsum("kk...->k...", matrices)
