"""Any univariate SciPy distribution as a ``Family``, under SciPy's names for its parameters.

Plain laws and regressions both get a distribution's shapes, quantiles and masses from here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special, stats

from mmd_scale.families import inversion
from mmd_scale.families.family import Family, Part, PartValues
from mmd_scale.families.links import IDENTITY, LOG, natural_link
from mmd_scale.families.slow_laws import DISTRIBUTION_FUNCTIONS, LOG_DENSITIES
from mmd_scale.models.parameters import PRIOR_WIDTH, Parameter
from mmd_scale.runtime.process import ignoring_warnings
from mmd_scale.types import Array

# SciPy takes these as whole numbers, but its formulas hold between them, and they are dispersions.
_REAL_SHAPES = {("nbinom", "n")}
# The log density of each of these has a corner or a cusp, or may have one.
_WITH_A_CORNER = ("laplace", "laplace_asymmetric", "loglaplace", "dgamma", "dweibull", "gennorm")
# These have a quantile function of their own, which for some shapes takes very long or fails.
_UNRELIABLE_QUANTILES = ("ncf", "ncx2", "rice", "skewnorm", "invgauss")
_BATCH = 256  # sets of shapes, whose tables for an inversion then take under a megabyte


class ScipyFamily(Family):
    """A family whose parameters are SciPy's, in its order: the ``shapes``, loc, and any scale."""

    def __init__(self, distribution: Any) -> None:
        self.distribution, self.name = distribution, distribution.name
        self.discrete = isinstance(distribution, stats.rv_discrete)
        self.smooth = self.name not in _WITH_A_CORNER
        self.shapes: list[str] = (distribution.shapes or "").replace(",", " ").split()

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:  # type: ignore[override]
        shapes = [
            Part(shape.name, IDENTITY if shape.integer else natural_link(shape.lower, shape.upper))
            for shape in self.shape_parameters()
        ]
        scale = [] if self.discrete else [Part("scale", LOG)]
        return *shapes, Part("loc", IDENTITY), *scale

    def shape_parameters(self, data_spread: Array | float = 1.0) -> list[Parameter]:
        """Return the shapes as parameters with their bounds.

        The default prior of a whole-number shape has a width in proportion to ``data_spread``.
        """
        if not hasattr(self.distribution, "_shape_info"):
            # SciPy takes the shapes of a user's subclass as positive.
            return [Parameter(name, lower=0.0) for name in self.shapes]
        parameters = []
        for name, info in zip(self.shapes, self.distribution._shape_info(), strict=True):
            low, high = map(float, info.endpoints)
            is_integer = info.integrality and (self.name, name) not in _REAL_SHAPES
            width = PRIOR_WIDTH * data_spread if is_integer else None
            # Whether a bound is a value that the family allows is for ``allows`` to say.
            parameters.append(
                Parameter(
                    name, lower=low, upper=high, width=width, integer=is_integer, closed=(low, high)
                )
            )
        return parameters

    def allows(self, shapes: Sequence[Any]) -> bool:
        """Return whether one value for each shape gives a law."""
        return not np.isnan(self.distribution.support(*shapes)[0])

    @property
    def ends(self) -> tuple[float, float]:
        """The ends of the support at loc 0 and scale 1, before any shape narrows it."""
        return float(self.distribution.a), float(self.distribution.b)

    def defines(self, *methods: str) -> bool:
        """Return whether the distribution replaces SciPy's generic form of any of some methods."""
        generic = stats.rv_discrete if self.discrete else stats.rv_continuous
        kind = type(self.distribution)
        return any(getattr(kind, method) is not getattr(generic, method) for method in methods)

    def mean(self, values: PartValues, trials: Any) -> Array:
        given = self.arguments(values, trials)
        loc, scale = given.pop("loc", 0.0), given.pop("scale", 1.0)
        # SciPy may integrate for each row, and most rows share their shapes.
        compact_shapes = {
            name: value if np.ptp(value) else np.ravel(value)[0]
            for name, value in given.items()
            if np.size(value)
        }
        with np.errstate(all="ignore"), ignoring_warnings():
            means = loc + scale * self.distribution.mean(**(given | compact_shapes))
        return means + np.zeros(np.broadcast_shapes(*map(np.shape, values)))

    def sample(self, arguments: Mapping[str, Any], size: int, rng: np.random.Generator) -> Array:
        """Return ``size`` draws from one law, whose arguments are single numbers by name."""
        if self.defines("_rvs") or not self.is_inverted:
            return self.distribution.rvs(**arguments, size=size, random_state=rng)
        shapes = np.array([[arguments[name] for name in self.shapes]], float)
        (standard_draws,) = self.standard_quantiles(shapes, rng.random(size))
        return arguments["loc"] + arguments["scale"] * standard_draws

    # The quantiles of a continuous family.

    @functools.cached_property
    def is_inverted(self) -> bool:
        """Whether the quantiles come from a table, since SciPy's own are slow or unreliable."""
        if self.discrete:
            return False
        is_listed = self.name in (*_UNRELIABLE_QUANTILES, *DISTRIBUTION_FUNCTIONS)
        return is_listed or not self.defines("_ppf")

    def quantile(self, scores: Array, values: PartValues, trials: Any) -> Array:
        """Return the responses that have some normal scores.

        Where SciPy would search for each quantile apart, they are found together.
        """
        if not self.is_inverted:
            return super().quantile(scores, values, trials)
        given = self.arguments(values, trials)
        scores, *shapes = np.broadcast_arrays(scores, *(given[name] for name in self.shapes))
        levels, level_places = np.unique(special.ndtr(scores), return_inverse=True)
        # The column of zeros leaves one distinct row to a family without shapes.
        by_row = np.column_stack([np.zeros(scores.size), *map(np.ravel, shapes)])
        distinct, shape_places = np.unique(by_row, axis=0, return_inverse=True)
        table = self.standard_quantiles(distinct[:, 1:], levels)
        standard = table[shape_places.ravel(), level_places.ravel()].reshape(scores.shape)
        return given.get("loc", 0.0) + given.get("scale", 1.0) * standard

    def standard_quantiles(self, shapes: Array, levels: Array) -> Array:
        """Return the quantiles at loc 0 and scale 1, of shape (sets of shapes, levels).

        They are NaN for a set of shapes that is invalid, or at which SciPy fails.
        """
        method = self._quantiles_by_inversion if self.is_inverted else self._quantiles_by_formula
        at_levels = functools.partial(method, levels)
        by_batch = []
        for first in range(0, len(shapes), _BATCH):
            batch = shapes[first : first + _BATCH]
            columns = list(batch.T[..., None])  # one for each shape, as (sets of shapes, 1)
            by_batch.append(_nan_on_failure(at_levels, columns, len(levels)))
        return np.vstack(by_batch)

    def _quantiles_by_formula(self, levels: Array, *shapes: Array) -> Array:
        """Return SciPy's own quantiles, for columns of shapes.

        Its public method takes several times as long as the formula, to sort out the invalid shapes
        and the ends of the support. So it is called only where there are any.
        """
        distribution = self.distribution
        if not (np.all(distribution._argcheck(*shapes)) and np.all((levels > 0) & (levels < 1))):
            return distribution.ppf(levels, *shapes)
        count = len(shapes[0]) if shapes else 1
        by_node = [np.repeat(shape, len(levels)) for shape in shapes]
        return distribution._ppf(np.tile(levels, count), *by_node).reshape(count, len(levels))

    def _quantiles_by_inversion(self, levels: Array, *shapes: Array) -> Array:
        """Return the quantiles for columns of shapes, by inverting a table of each law."""
        low, high = np.broadcast_arrays(*map(np.ravel, self.distribution.support(*shapes)))
        quantiles = np.full((len(low), len(levels)), np.nan)
        valid = ~np.isnan(low)
        if not valid.any():
            return quantiles
        function, is_density = self._function_to_invert()
        valid_shapes = [shape[valid] for shape in shapes]
        quantiles[valid] = inversion.quantiles(
            lambda z: function(z, *valid_shapes), is_density, low[valid], high[valid], levels
        )
        return quantiles

    def _function_to_invert(self) -> tuple[Any, bool]:
        """Return a log density or a distribution function, and whether it is the former."""
        if self.name in DISTRIBUTION_FUNCTIONS:
            return DISTRIBUTION_FUNCTIONS[self.name], False
        if self.defines("_pdf", "_logpdf"):
            return LOG_DENSITIES.get(self.name, self.distribution.logpdf), True
        return self.distribution.cdf, False

    # The masses of a discrete family. Each parameter has a value for each of a batch of laws.

    def ends_and_moments(self, values: PartValues) -> Array:
        """Return the support's two ends, the mean and the variance, of shape (4, laws)."""

        def by_law(*arguments: Array) -> Array:
            ends = self.distribution.support(*arguments)
            return np.column_stack([*ends, *self.distribution.stats(*arguments)])

        return _nan_on_failure(by_law, list(values), 4).T

    def run_masses(self, edges: Array, values: PartValues) -> Array:
        """Return each law's mass on runs of integers, from one edge to just before the next.

        ``edges`` has the shape (laws, runs + 1), and the result (laws, runs).
        """
        columns = [edges, *(value[:, None] for value in values)]
        return _nan_on_failure(self._run_masses, columns, edges.shape[1] - 1)

    def _run_masses(self, edges: Array, *arguments: Array) -> Array:
        """Return what ``run_masses`` does, but let any error of SciPy's pass to the caller."""
        lengths = np.diff(edges)
        if lengths.max() <= 1:
            return lengths * self.distribution.pmf(edges[:, :-1], *arguments)
        if self.defines("_cdf"):
            return np.diff(self.distribution.cdf(edges - 1, *arguments))
        # SciPy's generic cdf would add up every integer, so the midpoint rule serves.
        middle = edges[:, :-1] + (lengths - 1) / 2
        sides = np.floor(middle), np.ceil(middle)
        return lengths * sum(self.distribution.pmf(side, *arguments) for side in sides) / 2


def _nan_on_failure(function: Callable[..., Array], arguments: list[Array], size: int) -> Array:
    """Return a function of a batch of laws, of shape (laws, size), with NaN where SciPy raises.

    One law's error ends the call for all, so a batch that fails is tried again in halves.
    """
    try:
        with np.errstate(all="ignore"), ignoring_warnings():
            return function(*arguments)
    except (ArithmeticError, RuntimeError, SystemError, ValueError):
        if not arguments or len(arguments[0]) == 1:
            return np.full((1, size), np.nan)
    halves = zip(*(np.array_split(argument, 2) for argument in arguments), strict=True)
    return np.vstack([_nan_on_failure(function, list(half), size) for half in halves])
