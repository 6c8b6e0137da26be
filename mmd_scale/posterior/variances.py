"""Draws of the random effects' standard deviations and correlations.

The effects are integrated out, so a variance near 0 leaves no funnel. Each standard deviation has
the likelihood that gives its interval in a fit, on a fine grid. A draw of theta picks among slices
of that by how likely each makes it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import softmax

from mmd_scale.arrays import cuts
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference.components import Spread
from mmd_scale.models.base import Model
from mmd_scale.posterior.scale_mixture import ScaleMixture
from mmd_scale.regression.effects import component_names, spreads_of
from mmd_scale.types import Array

DIMENSIONS = {"sd": "variance_component", "correlation": "correlated_pair"}
_RANGES = {"sd": (0.0, np.inf), "correlation": (-1.0, 1.0)}
_POINTS = 4001  # of a grid
_SLICES = 1024  # of equal mass, which are then narrower than the draws' own noise
# The default prior of a deviation is half a t law of 3 degrees of freedom, so many times as wide
# as the levels' own estimates. A correlation's is uniform.
_WIDE = 2.5


def labels(model: Model) -> Mapping[str, list[str]]:
    """Return the labels of each of the further variables that a model's posterior has."""
    return component_names(getattr(model, "groupings", ()))


def prior_names(model: Model) -> list[str]:
    """Return the names by which a prior may be given for them, together or one by one."""
    each = labels(model).items()
    return [
        key
        for name, entry_labels in each
        for key in (name, *(f"{name}[{label}]" for label in entry_labels))
    ]


@dataclass(frozen=True)
class Variances:
    """For each variable and each of its entries: a grid, and the posterior's mass up to there.

    Their mass is cut into slices, and the ``mixture`` has theta's law in each set of slices.
    """

    tables: Mapping[str, list[tuple[Array, Array]]]
    #: The prior of each entry.
    laws: Mapping[str, list[Any]] = field(default_factory=dict)
    mixture: ScaleMixture | None = None

    @classmethod
    def of(cls, estimate: Estimate, prior: Mapping[str, Any]) -> Variances:
        model: Any = estimate.problem.model
        tables, priors = {}, {}
        for name, entry_labels in labels(model).items():
            laws = [prior.get(f"{name}[{label}]", prior.get(name)) for label in entry_labels]
            defaults = _default_priors(name, model, len(entry_labels))
            priors[name] = laws = [
                law or default for law, default in zip(laws, defaults, strict=True)
            ]
            if name == "sd":
                densities = map(_deviation, spreads_of(model.effects), laws)
            else:
                densities = map(
                    _correlation, np.vstack([e.correlations for e in model.effects]), laws
                )
            tables[name] = [
                cumulated(f"{name}[{k}]", *pair)
                for k, pair in zip(entry_labels, densities, strict=True)
            ]
        variances = cls(tables, priors)
        if not estimate.by_variance or estimate.problem.alpha or not estimate.calibration:
            return variances
        if estimate.local.undetermined.any():
            return variances
        middles = variances._at(np.arange(_SLICES), np.full(1, 0.5))
        return cls(tables, priors, ScaleMixture.of(estimate, middles["sd"]))

    def _at(self, slices: Array, within: Array) -> dict[str, Array]:
        """Return each variable's values, a share of the way ``within`` some sets of slices."""
        rng, values = np.random.default_rng(0), {}
        for name, tables in self.tables.items():
            chances = [(rng.permutation(_SLICES)[slices] + within) / _SLICES for _ in tables]
            pairs = zip(chances, tables, strict=True)
            columns = [np.interp(chance, masses, grid) for chance, (grid, masses) in pairs]
            values[name] = np.stack(columns, axis=-1)
        return values

    def from_the_prior(self, count: int, rng: np.random.Generator) -> dict[str, Array]:
        """Return draws of shape (count, entries), each from where its law and its range overlap."""
        values = {}
        for name, laws in self.laws.items():
            low, high = _RANGES[name]
            levels = (rng.uniform(law.cdf(low), law.cdf(high), count) for law in laws)
            values[name] = np.column_stack(
                [law.ppf(q) for law, q in zip(laws, levels, strict=True)]
            )
        return values

    def log_priors(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """Return the log prior density of each variable at some draws."""
        return {
            name: np.sum([law.logpdf(values[name][..., k]) for k, law in enumerate(laws)], axis=0)
            for name, laws in self.laws.items()
        }

    def beside(self, thetas: Array) -> dict[str, Array]:
        """Return draws for chains of thetas. A chain's own thetas are the seed of its draws."""
        if not self.tables:
            return {}
        slices, within = np.empty(thetas.shape[:2], int), np.empty(thetas.shape[:2])
        for k, chain in enumerate(thetas):
            rng = np.random.default_rng(list(hashlib.sha256(chain.tobytes()).digest()))
            chances, within[k] = rng.random((2, len(chain)))
            slices[k] = chances * _SLICES
            for cut in cuts(len(chain), _SLICES) if self.mixture else ():
                assert self.mixture
                masses = softmax(self.mixture.log_densities(chain[cut]), axis=1).cumsum(axis=1)
                slices[k, cut] = (masses[:, :-1] < chances[cut, None]).sum(axis=1)
        return self._at(slices, within)


def _default_priors(name: str, model: Any, count: int) -> list[Any]:
    from scipy import stats

    if name == "correlation":
        return [stats.uniform(-1, 2)] * count
    totals = (spread.estimate + spread.noise for spread in spreads_of(model.effects))
    return [stats.t(3, scale=_WIDE * total**0.5) for total in totals]


def _deviation(spread: Spread, law: Any) -> tuple[Array, Array]:
    """Return a grid that covers both the likelihood and the prior, and the log density on it."""
    total = (spread.estimate + spread.noise) ** 0.5
    chances = np.linspace(0, 1, _POINTS)[1:-1]
    low, high = np.minimum(spread.ends(1 - 1e-9), 10 * total)
    grids = np.linspace(low, high, _POINTS), total * np.geomspace(1e-4, 1e3, _POINTS)
    grid = np.unique(np.maximum(np.r_[0, *grids, law.ppf(chances)], 0))
    return grid, spread.log_likelihood(grid) + law.logpdf(np.maximum(grid, 1e-12 * total))


def _correlation(estimate: Array, law: Any) -> tuple[Array, Array]:
    value, error = estimate
    grid = np.tanh(np.linspace(-6, 6, 10 * _POINTS))
    logs = -(((np.arctanh(grid) - np.arctanh(value * (1 - 1e-12))) / error) ** 2) / 2
    return grid, logs + law.logpdf(grid)


def cumulated(label: str, grid: Array, logs: Array) -> tuple[Array, Array]:
    """Return a grid and the mass up to each of its points, from a log density on it."""
    if not np.isfinite(logs).any():
        raise ValueError(f"the prior of {label} has no mass where that is possible")
    density = np.exp(logs - logs[np.isfinite(logs)].max())
    density = np.nan_to_num(density, posinf=0)
    masses = np.r_[0, np.cumsum(np.sqrt(density[1:] * density[:-1]) * np.diff(grid))]
    return grid, masses / masses[-1]
