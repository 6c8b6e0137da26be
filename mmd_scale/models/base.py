"""What every model offers, and the standard units that it works in."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.rows import Block, Rows
from mmd_scale.data.survey import with_variation
from mmd_scale.kernels import GAUSSIAN, Kernel
from mmd_scale.models.parameters import Parameter, Space, Values
from mmd_scale.types import Array

_QUANTILE_DRAWS = 2**18  # for a model that can only be simulated


@dataclass(frozen=True)
class Standardization:
    """Standard units, (x - centre) / bandwidth, and what a model may know of the data.

    ``sigma`` is each column's robust standard deviation and ``reach`` its interquartile range,
    which also spans a large second cluster. Both are in standard units.
    """

    centre: Array
    bandwidth: Array
    sigma: Array
    reach: Array
    kernel: Kernel
    n: int
    seed: int = 0

    @classmethod
    def plain(cls, d: int, kernel: Kernel | None = None) -> Standardization:
        """The user's own units."""
        return cls(np.zeros(d), np.ones(d), np.ones(d), np.ones(d), kernel or GAUSSIAN, 1)

    @property
    def d(self) -> int:
        return len(self.centre)

    def location(self, name: str = "loc", count: int | None = None) -> Parameter:
        """A point in the data's space, or ``count`` of them."""
        pick = slice(None) if self.d > 1 else 0
        spread = np.maximum(self.sigma, 1.0)
        axes = {"component": count, "column": self.d if self.d > 1 else None}
        sizes = {dim: size for dim, size in axes.items() if size}
        return Parameter(
            name,
            tuple(sizes.values()),
            shift=self.centre[pick],
            unit=self.bandwidth[pick],
            spread=spread[pick],
            width=10 * np.maximum(self.reach / spread, 1.0)[pick],
            dims=tuple(sizes),
        )

    def scale(self, name: str = "scale", count: int | None = None) -> Parameter:
        """A positive length, or ``count`` of them."""
        shape, dims = ((count,), ("component",)) if count else ((), ())
        return Parameter(name, shape, lower=0.0, unit=self.bandwidth[0], dims=dims)


class Numerics(NamedTuple):
    """How a model's law is approximated. ``tuned`` can refine it at so many ``levels``.

    The error of a ``random`` approximation scatters its replicates around the truth. Otherwise
    a replicate is a finer rule, which shows how far off this one is. A law that is computed to
    full precision can be differenced at a ``stride`` under the usual one.
    """

    levels: int
    random: bool = False
    stride: float = 1.0

    @property
    def tolerated(self) -> float:
        """The error that may be left, in standard errors. Simulations cost too much for less."""
        return 0.25 if self.random else 0.02

    def errors(self, results: Array) -> Array:
        """From the results of a model and then of its replicates."""
        return results - (results.mean(axis=0) if self.random else results[0])


class Model(ABC):
    """Named parameters, robust starts, and P_theta in a form that some criterion can score."""

    name: str
    units: Standardization
    space: Space
    #: The ``scipy.stats`` family of one column's law, with these parameters, if there is one.
    law: Any = None
    #: Whether a rule gives each column a bandwidth of its own.
    bandwidth_by_column = False
    #: Whether the first column, given any others, has a density, so that no two rows should tie.
    continuous = False
    #: Values in the user's units, by name, that an earlier fit found. They are starts too.
    hints: tuple[Values, ...] = ()
    #: How many of the candidates from one subset of the rows are followed to a minimum.
    tries = 2
    #: How many of theta's first coordinates are coefficients of a mean that differs by row.
    coefficients = 0
    #: Whether the law takes milliseconds to lay out for one theta.
    is_expensive = False
    #: Frozen laws by name that come with the model, for the parameters that the user gives none.
    prior: Mapping[str, Any] = {}
    #: A closed form needs no refining and has no error.
    numerics = Numerics(0)

    def __init__(self, fixed: Mapping[str, Any], d: int) -> None:
        self.d, self.given = d, dict(fixed)
        self.fixed = {name: value for name, value in fixed.items() if value is not None}
        parameters = self.parameters(Standardization.plain(d))
        names = [p.name for p in parameters]
        if unknown := [name for name in fixed if name not in names]:
            raise ValueError(
                f"fixed names the unknown parameter {unknown[0]!r}; "
                f"the {self.name} model has {', '.join(names)}"
            )
        self.units, self.space = Standardization.plain(d), Space(parameters, self.fixed)

    def bound(self, units: Standardization) -> Self:
        """This model, in the standard units of some data."""
        return self.changed(units=units, space=Space(self.parameters(units), self.fixed))

    def changed(self, **attributes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    @abstractmethod
    def parameters(self, units: Standardization) -> list[Parameter]: ...

    @abstractmethod
    def candidates(self, rows: Array) -> Array:
        """Thetas that may suit some standardised rows, from robust statistics of them."""

    @abstractmethod
    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        """Rows of shape (size, d) from P_theta. The values and the rows are in the user's units."""

    @property
    def bandwidth(self) -> Array:
        return self.units.bandwidth

    @property
    def constrained(self) -> bool:
        """Whether the user has fixed any value."""
        return bool(self.fixed)

    @property
    def title(self) -> str:
        return self.name

    @property
    def stepped(self) -> bool:
        """Whether its quantiles move in steps, as those of counts and of simulations do."""
        return hasattr(self.law, "pmf") or self.numerics.random

    def labels(self, columns: tuple[str, ...] | None) -> list[str]:
        """What messages call each coordinate of theta."""
        return self.space.labels

    @classmethod
    def shaped_like(cls, truth: Mapping[str, Any], fixed: Mapping[str, Any]) -> tuple[int, Any]:
        """The number of columns, and what must be fixed, for some values to be a model's own."""
        shape = np.shape(truth.get("mean", truth.get("loc", 0)))
        return shape[0] if shape else len(truth.get("cov", [0])), fixed

    def admitted(self, rows: Rows) -> Rows:
        """Surveyed rows whose subsample varies as the model needs. Any others are refused."""
        if (rows.subsample == rows.subsample[0]).all():
            rows = with_variation(rows)
        if rows.count == 1:
            raise ValueError(f"data has only one row, of {rows.d} columns: rows come first")
        if (rows.subsample == rows.subsample[0]).all():
            raise ValueError(
                f"data is constant: every row is {rows.subsample[0].squeeze().tolist()}"
            )
        return rows

    def bandwidth_by_rule(self, rule: str, sample: Array) -> Array:
        return bandwidths.by_rule(rule, sample)

    def with_kernel(self, kernel: Kernel) -> Self:
        return self.changed(units=replace(self.units, kernel=kernel))

    def quadrature_points(self, theta: Array, sample: Array) -> Block | None:
        """Standardised points whose weights add up to 1, and stand for rows drawn from P_theta."""
        return None

    def simulated(self, theta: Array, sample: Array, rng: np.random.Generator) -> Array:
        """A standardised row from P_theta for each standardised row of the sample."""
        drawn = self.draw(self.space.values_at(theta), len(sample), rng)
        return np.clip((drawn - self.units.centre) / self.units.bandwidth, -1e100, 1e100)

    def count_moments(self, theta: Array, sample: Array) -> tuple[Array, Array] | None:
        """Each row's standardised mean and deviation, for counts whose mean fixes their spread."""
        return None

    def without_background(self, theta: Array) -> Array:
        """With any part of the law that only describes scattered outliers moved far away."""
        return theta

    def least_share(self, theta: Array) -> float:
        """The least share of the rows that any one parameter rests on."""
        return 1.0

    def closeness(self, sample: Array) -> float:
        """Roughly E k(X, X'), which is what B would be if the model were perfect."""
        some = sample[:128]
        return float(self.units.kernel.field(some, some).sum() - len(some)) / len(some) ** 2

    def quantile(self, theta: Array, levels: Array) -> Array:
        """Of one column's law, in the user's units."""
        if self.d != 1:
            raise ValueError(f"quantiles are for one column, and the fit has {self.d}")
        values = self.space.values_at(theta)
        if self.law is not None:
            return self.law.ppf(levels, **values)
        return np.quantile(self.draw(values, _QUANTILE_DRAWS, np.random.default_rng(0)), levels)

    def cumulative(self, values: Values, column: int, x: Array) -> Array | None:
        """One column's distribution function in the user's units, if it is known."""
        return None

    def state(self) -> dict[str, Any]:
        """Plain values that, with the frame, make it again as it was tuned."""
        return {}

    def restored(self, state: Mapping[str, Any], theta: Array) -> Self:
        return self.tuned(theta[None], state.get("level", 0))

    def approached(self, sample: Array, descend: Callable[..., Array]) -> Self:
        """This model, ready to be scored near some rows. ``descend`` follows a noisy gradient."""
        return self

    def informed(self, prior: Mapping[str, Any] | None) -> Self:
        """This model, knowing the user's prior before it is fitted."""
        return self

    def unexplored(self, thetas: Array) -> float:
        """The share of some thetas at which its approximation has not been tried."""
        return 0.0

    def subsets(self, rows: Array) -> list[Array]:
        """All of some standardised rows, and those around each peak of their density."""
        rows, subsets = rows[:1024], [rows]
        probes = rows[:128]
        # A peak counts from 4% of the highest, and 2% of the rows.
        # Its cluster is what lies within 2.5 bandwidths, where the kernel has fallen to 0.002.
        density = GAUSSIAN.field(probes, rows)[:, 0]
        top = density.max()
        while len(subsets) < 6 and density.max() > max(0.04 * top, 0.02 * len(rows)):
            peak = probes[density.argmax()]
            near = ((rows - peak) ** 2).sum(axis=1) < 6.25
            if near.mean() < 0.9:
                subsets.append(rows[near])
            density[((probes - peak) ** 2).sum(axis=1) < 6.25] = 0
        return subsets

    def promising(self, thetas: Array, losses: Array) -> Array:
        """The places of the candidates that are worth a descent, best first."""
        return np.argsort(losses, kind="stable")[: min(self.tries, np.isfinite(losses).sum())]

    def rearranged(self, theta: Array, rows: Array) -> Array:
        """Further starts that a minimum suggests, and that no descent from it could reach."""
        return np.empty((0, len(theta)))

    def known_bandwidth(self) -> Array | None:
        """The robust bandwidth, where the fixed parameters settle it."""
        return None

    def tuned(self, thetas: Array, level: int) -> Self:
        """This model, with its numerical approximation fitted to the region of some thetas."""
        return self

    def replicates(self) -> list[Self]:
        """Other approximations, whose differences from this one show its error."""
        return []

    def canonical(self, thetas: Array) -> Array:
        """One representative of the thetas that give the same distribution."""
        return thetas


class PointModel(Model):
    """A model that gives P_theta as weighted points."""

    #: The points do not move with theta, so that many thetas share them.
    fixed_points = False
    #: The points jump with theta, so that only the loss itself can be differenced.
    discontinuous = False
    #: The step of central differences in theta. SciPy's functions are too noisy for a shorter one.
    step = 1e-4

    @abstractmethod
    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        """Standardised points (batch, m, d) and weights (batch, m), NaN for an invalid theta.

        Thetas with one anchor get corresponding points, so that they can be differenced.
        """

    def quadrature_points(self, theta: Array, sample: Array) -> Block | None:
        (y,), (weights,) = self.points(theta[None], theta[None])
        # The mass that the points leave out lies far away.
        y, weights = (
            np.vstack([y, np.full(self.d, 1e100)]),
            np.r_[weights, max(1 - weights.sum(), 0)],
        )
        return Block(y, weights).cut(weights > 1e-14)

    def own_embedding(self, y: Array, weights: Array, gradient: bool) -> Array:
        """E k(y, Y) at each of the points."""
        return self.units.kernel.embedding(y, y, weights, gradient)

    def roughness(self) -> float:
        """The width in theta over which the loss's kinks and jumps average out; 0 without any."""
        if self.discontinuous:
            return 0.2
        if self.units.kernel.smooth or self.fixed_points:
            return 0.0
        # A kink wherever a point crosses a row. One point needs a density estimate's width.
        single = self.counts(np.zeros((1, self.space.size)))[0] == 1
        return 0.5 * self.units.n**-0.2 if single else 0.05

    def counts(self, thetas: Array) -> Array:
        """How many points each theta gets."""
        return np.full(len(thetas), self.points(thetas[:1], thetas[:1])[1].shape[1])

    @property
    def steps(self) -> Array:
        return np.where(self.space.integer, 1.0, self.step)

    def around(self, thetas: Array) -> tuple[Array, Array]:
        """Points and weights a step up and down in each coordinate, (2, p, batch, m, ...)."""
        count, p = thetas.shape
        moves = np.stack([np.diag(self.steps), -np.diag(self.steps)])[:, :, None]
        y, w = self.points((thetas + moves).reshape(-1, p), np.tile(thetas, (2 * p, 1)))
        return y.reshape(2, p, count, -1, self.d), w.reshape(2, p, count, -1)

    def pullback(self, thetas: Array, by_point: Array, by_weight: Array) -> Array:
        """Gradients in the points (terms, batch, m, d) and the weights, as gradients in theta."""
        y, w = self.around(thetas)
        moved = np.einsum("pbmd,tbmd->tbp", y[0] - y[1], by_point)
        changed = np.einsum("pbm,tbm->tbp", w[0] - w[1], by_weight)
        return np.nan_to_num(moved + changed) / (2 * self.steps)


def robust_sigma(rows: Array, centre: Array) -> Array:
    """Each column's median absolute deviation as a standard deviation; ties do not make it 0."""
    gaps = np.abs(rows - centre)
    sigma = 1.4826 * np.median(gaps, axis=0)
    for k in np.flatnonzero(sigma == 0):
        moved = gaps[gaps[:, k] > 0, k]
        sigma[k] = np.quantile(moved, 0.25) if len(moved) else 0.1
    return sigma
