"""Draws of the random effects' standard deviations and correlations.

The effects are integrated out, so a variance near 0 leaves no funnel. Each standard deviation has
the likelihood that gives its interval in a fit, and its posterior is tabulated on a fine grid. That
is cut into slices of equal mass. Given a draw of theta, a slice is drawn in proportion to theta's
density under it, so that the two are drawn from their joint posterior.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import softmax

from mmd_scale.arrays import cuts
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference.components import Spread
from mmd_scale.models.base import Model
from mmd_scale.posterior.scale_mixture import ScaleMixture
from mmd_scale.regression.effects import Effects, component_names, spreads_of
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array

#: The two variables of a posterior that describe random effects, each with its dimension.
DIMENSIONS = {"sd": "variance_component", "correlation": "correlated_pair"}
_RANGES = {"sd": (0.0, np.inf), "correlation": (-1.0, 1.0)}
_GRID_POINTS = 4001  # of each grid on which a density is tabulated; more would cost only time
# Each posterior is cut into this many slices of equal mass, which are narrower than the draws'
# noise.
_SLICES = 1024
# The default prior of a standard deviation is half a t law, whose long tail lets the rows overrule
# it. Its scale is a multiple of the spread of the levels' estimates. A correlation's is uniform.
_PRIOR_FREEDOM, _PRIOR_WIDTH = 3, 2.5
# A standard deviation's grid has an evenly spaced part for the likelihood's peak, and a geometric
# part for both tails. The last two are multiples of the spread of the levels' own estimates.
_MISSED_MASS = 1e-9  # of the likelihood, which the even part need not cover
_EVEN_REACH = 10  # beyond which the even part ends in any case, so that it stays fine
_GEOMETRIC_RANGE = (1e-4, 1e3)
_FISHER_REACH = 6  # a correlation's grid ends at tanh(6), which is within 1e-4 of 1


def labels(model: Model) -> Mapping[str, list[str]]:
    """Return the labels of the entries of "sd" and "correlation", for a model that has them."""
    return component_names(model.groupings) if isinstance(model, Regression) else {}


def prior_names(model: Model) -> list[str]:
    """Return the names under which their priors may be given, such as "sd" and "sd[shop]"."""
    return [
        key
        for name, entry_labels in labels(model).items()
        for key in (name, *(f"{name}[{label}]" for label in entry_labels))
    ]


@dataclass(frozen=True)
class Variances:
    """The posteriors of the random effects' standard deviations and correlations.

    For each variable and each of its entries, ``tables`` has a grid and the distribution function
    on it. Each posterior is cut into slices of equal mass. A set of slices has one of each entry,
    paired at random, and the ``mixture`` has theta's law in each set.
    """

    tables: Mapping[str, list[tuple[Array, Array]]]
    #: The prior of each entry.
    laws: Mapping[str, list[Any]] = field(default_factory=dict)
    mixture: ScaleMixture | None = None

    @classmethod
    def of(cls, estimate: Estimate, prior: Mapping[str, Any]) -> Variances:
        """Return the posteriors around an estimate, under any laws that ``prior`` has for them."""
        model = estimate.problem.model
        if not isinstance(model, Regression):
            return cls({})
        tables, priors = {}, {}
        for name, entry_labels in labels(model).items():
            entries = [f"{name}[{label}]" for label in entry_labels]
            given = [prior.get(entry, prior.get(name)) for entry in entries]
            defaults = _default_priors(name, model.effects, len(entries))
            laws = [law or default for law, default in zip(given, defaults, strict=True)]
            if name == "sd":
                densities = map(_deviation_density, spreads_of(model.effects), laws)
            else:
                correlations = np.vstack([each.correlations for each in model.effects])
                densities = map(_correlation_density, correlations, laws)
            tables[name] = [
                (grid, distribution_function(entry, grid, log_density))
                for entry, (grid, log_density) in zip(entries, densities, strict=True)
            ]
            priors[name] = laws
        variances = cls(tables, priors)
        if not estimate.by_variance or estimate.problem.alpha or not estimate.calibration:
            return variances
        if estimate.local.undetermined.any():
            return variances
        middles = variances._at(np.arange(_SLICES), np.full(1, 0.5))
        return cls(tables, priors, ScaleMixture.of(estimate, model.effects, middles["sd"]))

    def _at(self, slices: Array, within: Array) -> dict[str, Array]:
        """Return each variable's values in some sets of slices, with a last axis of entries.

        ``slices`` are the sets' numbers. ``within`` is the place in each slice, from 0 to 1.
        """
        # The seed is fixed, so that every call pairs the entries' slices in the same way.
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
        """Return the log prior density of each variable at some draws.

        It is summed over the variable's entries. A law is not rescaled for being cut to the range.
        """
        return {
            name: np.sum([law.logpdf(values[name][..., k]) for k, law in enumerate(laws)], axis=0)
            for name, laws in self.laws.items()
        }

    def draws_given(self, thetas: Array) -> dict[str, Array]:
        """Return one draw of each variable for each theta, of shape (chains, draws, entries).

        ``thetas`` has the shape (chains, draws, p). A chain's thetas are the seed of its draws, so
        a chain gets the same ones on any worker.
        """
        if not self.tables:
            return {}
        slices, within = np.empty(thetas.shape[:2], int), np.empty(thetas.shape[:2])
        for k, chain in enumerate(thetas):
            rng = np.random.default_rng(list(hashlib.sha256(chain.tobytes()).digest()))
            chances, within[k] = rng.random((2, len(chain)))
            slices[k] = chances * _SLICES
            if self.mixture:  # whose slices are not equally likely, given theta
                for cut in cuts(len(chain), _SLICES):
                    masses = softmax(self.mixture.log_densities(chain[cut]), axis=1).cumsum(axis=1)
                    slices[k, cut] = (masses[:, :-1] < chances[cut, None]).sum(axis=1)
        return self._at(slices, within)


def _default_priors(name: str, effects: Sequence[Effects], count: int) -> list[Any]:
    """Return the default prior of each of the ``count`` entries of "sd" or "correlation"."""
    from scipy import stats

    if name == "correlation":
        return [stats.uniform(-1, 2)] * count
    totals = (spread.estimate + spread.noise for spread in spreads_of(effects))
    return [stats.t(_PRIOR_FREEDOM, scale=_PRIOR_WIDTH * total**0.5) for total in totals]


def _deviation_density(spread: Spread, law: Any) -> tuple[Array, Array]:
    """Return a grid that covers both the likelihood and the prior, and the log density on it."""
    total = (spread.estimate + spread.noise) ** 0.5
    chances = np.linspace(0, 1, _GRID_POINTS)[1:-1]
    low, high = np.minimum(spread.ends(1 - _MISSED_MASS), _EVEN_REACH * total)
    even = np.linspace(low, high, _GRID_POINTS)
    geometric = total * np.geomspace(*_GEOMETRIC_RANGE, _GRID_POINTS)
    grid = np.unique(np.maximum(np.r_[0, even, geometric, law.ppf(chances)], 0))
    log_prior = law.logpdf(np.maximum(grid, 1e-12 * total))  # which may be infinite at 0 itself
    return grid, spread.log_likelihood(grid) + log_prior


def _correlation_density(estimate: Array, law: Any) -> tuple[Array, Array]:
    """Return a grid of correlations, and the log posterior density on it.

    The ``estimate`` is a value, with the standard error of its Fisher transform.
    """
    value, error = estimate
    grid = np.tanh(np.linspace(-_FISHER_REACH, _FISHER_REACH, 10 * _GRID_POINTS))
    log_likelihood = -(((np.arctanh(grid) - fisher_transform(value)) / error) ** 2) / 2
    return grid, log_likelihood + law.logpdf(grid)


def fisher_transform(correlation: float) -> float:
    """Return a correlation's arctanh, which is kept finite at 1 and at -1."""
    return float(np.arctanh(correlation * (1 - 1e-12)))


def distribution_function(label: str, grid: Array, log_density: Array) -> Array:
    """Return the probability up to each point of a grid, from a log density on it.

    The density need not be normalised. ``label`` names the variable, for the message.
    """
    if not np.isfinite(log_density).any():
        raise ValueError(f"the prior of {label} has no mass where that is possible")
    density = np.exp(log_density - log_density[np.isfinite(log_density)].max())
    density = np.nan_to_num(density, posinf=0)
    masses = np.r_[0, np.cumsum(np.sqrt(density[1:] * density[:-1]) * np.diff(grid))]
    return masses / masses[-1]
