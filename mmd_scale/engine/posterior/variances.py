"""Draws of the random effects' standard deviations and correlations.

The effects are integrated out, so a variance near 0 leaves no funnel. Each standard deviation has
the likelihood that gives its interval in a fit, and is drawn independently from a fine grid.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmd_scale.inference.components import Spread
from mmd_scale.models.base import Model
from mmd_scale.regression.effects import component_names, spreads_of
from mmd_scale.types import Array

DIMENSIONS = {"sd": "variance_component", "correlation": "correlated_pair"}
_POINTS = 4001  # of a grid
# The default prior of a deviation is half a t law of 3 degrees of freedom, so many times as wide
# as the levels' own estimates. A correlation's is uniform.
_WIDE = 2.5


def labels(model: Model) -> Mapping[str, list[str]]:
    """Return the labels of each of the further variables that a model's posterior has."""
    return component_names(getattr(model, "groupings", ()))


def prior_names(model: Model) -> list[str]:
    """Return the names by which a prior may be given for them, together or one by one."""
    each = labels(model).items()
    return [key for name, own in each for key in (name, *(f"{name}[{label}]" for label in own))]


@dataclass(frozen=True)
class Variances:
    """For each variable and each of its entries: a grid, and the posterior's mass up to there."""

    tables: Mapping[str, list[tuple[Array, Array]]]

    @classmethod
    def of(cls, model: Any, prior: Mapping[str, Any]) -> Variances:
        tables = {}
        for name, own in labels(model).items():
            laws = [prior.get(f"{name}[{label}]", prior.get(name)) for label in own]
            if name == "sd":
                found = map(_deviation, spreads_of(model.effects), laws)
            else:
                found = map(_correlation, np.vstack([e.correlations for e in model.effects]), laws)
            tables[name] = [
                _table(f"{name}[{k}]", *pair) for k, pair in zip(own, found, strict=True)
            ]
        return cls(tables)

    def beside(self, thetas: Array) -> dict[str, Array]:
        """Return draws for chains of thetas. A chain's own thetas are the seed of its draws."""
        seeds = (hashlib.sha256(chain.tobytes()).digest() for chain in thetas if self.tables)
        rngs, found = [np.random.default_rng(list(seed)) for seed in seeds], {}
        for name, tables in self.tables.items():
            chances = np.array([rng.random((len(tables), thetas.shape[1])) for rng in rngs])
            each = (
                np.interp(chances[:, k], masses, grid) for k, (grid, masses) in enumerate(tables)
            )
            found[name] = np.stack(list(each), axis=-1)
        return found


def _deviation(spread: Spread, law: Any) -> tuple[Array, Array]:
    """Return a grid that covers both the likelihood and the prior, and the log density on it."""
    from scipy import stats

    total = (spread.estimate + spread.noise) ** 0.5
    law, chances = law or stats.t(3, scale=_WIDE * total), np.linspace(0, 1, _POINTS)[1:-1]
    low, high = np.minimum(spread.ends(1 - 1e-9), 10 * total)
    own = np.linspace(low, high, _POINTS), total * np.geomspace(1e-4, 1e3, _POINTS)
    grid = np.unique(np.maximum(np.r_[0, *own, law.ppf(chances)], 0))
    return grid, spread.log_likelihood(grid) + law.logpdf(np.maximum(grid, 1e-12 * total))


def _correlation(found: Array, law: Any) -> tuple[Array, Array]:
    value, error = found
    grid = np.tanh(np.linspace(-6, 6, 10 * _POINTS))
    logs = -(((np.arctanh(grid) - np.arctanh(value * (1 - 1e-12))) / error) ** 2) / 2
    return grid, logs + (law.logpdf(grid) if law else 0.0)


def _table(label: str, grid: Array, logs: Array) -> tuple[Array, Array]:
    if not np.isfinite(logs).any():
        raise ValueError(f"the prior of {label} has no mass where that is possible")
    density = np.exp(logs - logs[np.isfinite(logs)].max())
    density = np.nan_to_num(density, posinf=0)
    masses = np.r_[0, np.cumsum(np.sqrt(density[1:] * density[:-1]) * np.diff(grid))]
    return grid, masses / masses[-1]
