"""Yatracos' skeleton estimate and the rho-estimator, on a finite grid of one parameter."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import sparse

from mmd_scale.arrays import cuts
from mmd_scale.data.rows import Block, Rows
from mmd_scale.models.base import Model
from mmd_scale.types import Array

# The line is cut into about this many bins, at quantiles of all the laws. The ends of Yatracos'
# sets are rounded to the bins' edges, so a bin must hold very little of any law's mass.
_BINS = 8192
_LEAST_BINS = 16  # quantiles taken from each law, however many laws there are
_TIE = 1e-7  # losses this close count as equal, since the masses are kept in single precision


class Skeleton:
    """The model's laws at each value on a grid of its one free parameter."""

    def __init__(self, model: Model, values: Array) -> None:
        ((parameter, _),) = model.space.free
        self.name = parameter.name
        self.values = np.unique(np.round(values)) if parameter.integer else values
        family = model.law
        self.laws = family(**model.fixed, **{self.name: self.values[:, None]})
        self.discrete = not hasattr(family, "pdf")
        with np.errstate(all="ignore"):
            if np.isnan(self.laws.support()).any():
                raise ValueError(f"grid holds values of {self.name} that the model does not allow")

    def _log_densities(self, x: Any) -> Array:
        """Return each law's log density at each x, of shape (laws, points), without infinities."""
        with np.errstate(all="ignore"):
            logs = self.laws.logpmf(x) if self.discrete else self.laws.logpdf(x)
        return np.clip(logs, -1e300, 1e300)

    @functools.cached_property
    def _yatracos_sets(self) -> tuple[Array, Any, Array]:
        """The sets {x: p_i(x) > p_j(x)} for all pairs of densities, as (edges, signs, masses).

        Each set is a union of the bins between the edges. The signs are a sparse matrix that turns
        a distribution function at the edges into each set's mass. The masses are those under each
        law, of shape (sets, laws).
        """
        bins_per_law = max(_BINS // len(self.values), _LEAST_BINS)
        even_levels = (np.arange(bins_per_law) + 0.5) / bins_per_law
        # The further probabilities let a set end far out in a tail.
        levels = np.r_[1e-9, 1e-6, 1e-4, even_levels, 1 - 1e-4, 1 - 1e-6, 1 - 1e-9]
        quantiles = self.laws.ppf(levels).ravel()
        edges = np.unique(np.r_[quantiles - 0.5, quantiles + 0.5] if self.discrete else quantiles)
        midpoints = np.r_[edges[0] - 1, (edges[1:] + edges[:-1]) / 2, edges[-1] + 1]
        logs = self._log_densities(np.round(midpoints) if self.discrete else midpoints)
        signs = sparse.vstack(
            [
                sparse.csr_array(-np.diff((law_logs > logs).astype(np.int8), append=0))
                for law_logs in logs
            ]
        )
        signs = signs.tocsr().astype(float)
        distribution_functions = np.column_stack([self.laws.cdf(edges), np.ones(len(logs))])
        return edges, signs, (signs @ distribution_functions.T).astype(np.float32)

    def yatracos(self, rows: Rows) -> float:
        """Return the grid's value whose law best matches the rows on all the sets {p_i > p_j}.

        The match is the largest gap between a set's mass and its share of the rows.
        """
        edges, signs, masses = self._yatracos_sets

        def counts(block: Block) -> Array:
            return np.bincount(np.searchsorted(edges, block.x[:, 0]), minlength=len(edges) + 1)

        shares = signs @ np.cumsum(rows.reduce(counts, "yatracos")) / rows.count
        return self._best_value(np.abs(masses - shares[:, None].astype(np.float32)).max(axis=0))

    def rho(self, rows: Rows) -> float:
        """Return the grid's value whose law loses least in its worst test against another law.

        This is the rho-estimator. The test of law i against law j is the sum over the rows of
        psi(sqrt(p_j / p_i)), where p is a density.
        """
        law_count = len(self.values)

        def tests(block: Block) -> Array:
            total = np.zeros((law_count, law_count))
            for cut in cuts(len(block.x), 4 * law_count):  # a few temporary arrays of (laws, rows)
                # psi(u) = (u - 1) / (u + 1) = tanh(log(u) / 2), and the root halves that again.
                logs = self._log_densities(block.x[cut, 0]) / 4
                for i in range(law_count - 1):
                    total[i, i + 1 :] += np.tanh(logs[i + 1 :] - logs[i]).sum(axis=1)
            return total - total.T

        return self._best_value(rows.reduce(tests, "rho").max(axis=1))

    def _best_value(self, losses: Array) -> float:
        """Return the grid's value of least loss, or the middle one of any that tie."""
        tied = np.flatnonzero(losses <= losses.min() + _TIE)
        return float(self.values[tied[len(tied) // 2]])
