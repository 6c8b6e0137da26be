"""The bases of all models. Each adds what one more part of the package asks for.

    Model           results, posteriors and saved fits: parameters, and the fitted law
      LossModel     the search for a loss's minimum: starts, and numerics that can be refined
        Law         the building of a problem without covariates: the rows and their bandwidth

A regression is a ``Model``, and is a ``LossModel`` too where its kernel is on the response.
A ``Law`` gives its loss in closed form (``gaussian.py``), as weighted points (``points.py``), or
through a linearisation (``black_box.py``).
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from mmd_scale.arrays import pick
from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.examples import with_variation
from mmd_scale.data.rows import Block, Rows
from mmd_scale.errors import Refusal
from mmd_scale.kernels import Kernel
from mmd_scale.models.parameters import Parameter, Space, Values
from mmd_scale.models.units import FAR, Standardization
from mmd_scale.types import Array

_QUANTILE_DRAWS = 2**18  # for a model that can only be simulated: a level is then right to 0.001
_PAIRED_ROWS = 128  # whose 8,000 pairs give a mean of the kernel roughly, at little cost
# These have a density that may be infinite at their location, and so no likelihood's maximum.
_SPIKED = ("dgamma", "dweibull")
# The numerical error that a fit may leave, in standard errors. It adds 0.04% to the estimate's mean
# squared error for a rule, and 6% for simulations, which cost too much for less.
_RULE_ERROR, _SIMULATION_ERROR = 0.02, 0.25


class Numerics(NamedTuple):
    """How a model's law is approximated. ``tuned`` can refine it at a number of ``levels``.

    The error of a ``random`` approximation scatters its replicates around the truth. Otherwise
    a replicate is a finer rule, which shows how far off this one is. ``stride`` multiplies the
    steps of the loss's finite differences. It can be under 1 for a law that has full precision.
    """

    levels: int
    random: bool = False
    stride: float = 1.0

    @property
    def tolerated(self) -> float:
        """The error that may be left, in standard errors."""
        return _SIMULATION_ERROR if self.random else _RULE_ERROR

    def errors(self, results: Array) -> Array:
        """Return each result's error, given the model's result and then its replicates'."""
        return results - (results.mean(axis=0) if self.random else results[0])


class Model(ABC):
    """Named parameters in standard units, and the law P_theta that they give."""

    name: str
    units: Standardization
    space: Space
    #: The ``scipy.stats`` family of one column's law, with these parameters, if there is one.
    law: Any = None
    #: Whether a rule gives each column a bandwidth of its own.
    bandwidth_by_column = False
    #: Whether the first column, given any others, has a density, so that no two rows should tie.
    continuous = False
    #: Whether one model can stand for several groups at once, each in units of its own.
    stackable = False
    #: Whether the law gives one of a few classes, so that no row is far out.
    categorical = False
    #: How many of the coefficients belong to covariates.
    slope_count = 0
    #: How many of theta's first coordinates are coefficients of a mean that differs by row.
    coefficient_count = 0
    #: Whether its quantiles move in steps, as those of counts and of simulations do.
    stepped = False
    #: Frozen laws by name that come with the model, for the parameters that the user gives none.
    prior: Mapping[str, Any] = {}
    #: What the kernel measures distances in: "response" is the data's own scale, "scores" the
    #: rows' normal scores under the fitted law, and "mahalanobis" that law's covariance.
    metric = "response"
    #: The index of the kernel's width on its ladder, or None if the fit did not choose one.
    rung: int | None = None
    #: A closed form needs no refining and has no error.
    numerics = Numerics(levels=0)

    def __init__(self, fixed: Mapping[str, Any], d: int) -> None:
        self.d = d
        #: ``fixed`` as it was given, in which None frees a parameter that is held by default.
        self.given = dict(fixed)
        self.fixed = {name: value for name, value in fixed.items() if value is not None}
        parameters = self.parameters(Standardization.plain(d))
        names = [p.name for p in parameters]
        unknown = [name for name in fixed if name not in names]
        if unknown:
            raise ValueError(
                f"fixed names the unknown parameter {unknown[0]!r}; "
                f"the {self.name} model has {', '.join(names)}"
            )
        self.units, self.space = Standardization.plain(d), Space(parameters, self.fixed)

    def bound(self, units: Standardization) -> Self:
        """Return this model in the standard units of some data."""
        return self.changed(units=units, space=Space(self.parameters(units), self.fixed))

    def changed(self, **attributes: Any) -> Self:
        """Return a shallow copy with some attributes replaced."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    @property
    def stacked(self) -> bool:
        """Whether it stands for several groups. Each theta in a batch is then one group's."""
        return self.units.centre.ndim > 1

    def take(self, which: Any) -> Self:
        """Return the model of some of the stacked groups. A single number gives one group's."""
        if not self.stacked:
            return self
        return self.changed(units=self.units.take(which), space=self.space.take(which))

    @abstractmethod
    def parameters(self, units: Standardization) -> list[Parameter]:
        """Return every parameter, fixed or free, in the order of theta and in these units."""

    # What reports and messages say of it.

    @property
    def bandwidth(self) -> Array:
        """The length of one standard unit in each column, in the user's units."""
        return self.units.bandwidth

    @property
    def reported_bandwidth(self) -> Array:
        """The kernel's width in the user's units, at a typical row if it follows the law."""
        return self.bandwidth

    @property
    def kernel_width(self) -> float:
        """The kernel's width in the units of the ``metric``."""
        return 1.0

    @property
    def responses(self) -> int:
        """The number of columns that the kernel acts on."""
        return self.bandwidth.shape[-1]

    @property
    def title(self) -> str:
        """Its name in a report's heading."""
        return self.name

    def labels(self, columns: tuple[str, ...] | None) -> list[str]:
        """Return the name that messages give to each coordinate of theta."""
        return self.space.labels

    # The law at a theta.

    @abstractmethod
    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        """Return rows of shape (size, d) from P_theta. Values and rows are in the user's units."""

    def simulated(self, theta: Array, sample: Array, rng: np.random.Generator) -> Array:
        """Return a standardised row drawn from P_theta for each row of the sample."""
        drawn = self.draw(self.space.values_at(theta), len(sample), rng)
        return np.clip((drawn - self.units.centre) / self.units.bandwidth, -FAR, FAR)

    @abstractmethod
    def quantile(self, theta: Array, levels: Array) -> Array:
        """Return quantiles of one column's law in the user's units, for each group's theta."""

    def cumulative(self, values: Values, column: int, x: Array) -> Array | None:
        """Return one column's distribution function at x, in the user's units, or None."""
        return None

    # Saved fits.

    def state(self) -> dict[str, Any]:
        """Return the plain values from which, with its units, the tuned model can be rebuilt."""
        return {}

    def arrays(self) -> dict[str, Any]:
        """Return what a saved fit needs beside the ``state``, and a posterior's draws do not."""
        return {}

    def restored(self, state: Mapping[str, Any], theta: Array) -> Self:
        """Return the model as it was tuned, from a saved ``state`` and the estimate."""
        return self


class LossModel(Model):
    """A model that is fitted by a search for a loss's minimum, under a kernel that stays put."""

    #: Values in the user's units, by name, that an earlier fit found. They are starts too.
    hints: tuple[Values, ...] = ()
    #: How many of the candidates from one subset of the rows are followed to a minimum.
    tries = 2
    #: Whether the law takes milliseconds to lay out for one theta.
    is_expensive = False

    def take(self, which: Any) -> Self:
        model = super().take(which)
        if not (self.stacked and self.hints):
            return model
        hints = tuple(
            {name: values[which].reshape(-1, *values.shape[1:]) for name, values in hint.items()}
            for hint in self.hints
        )
        return model.changed(hints=hints)

    # The starts.

    @property
    def starts_on_clusters(self) -> bool:
        """Whether each cluster of the rows gives starts too. Simulations cost too much for that."""
        return not self.numerics.random

    @property
    def starts_at_the_minimum(self) -> bool:
        """Whether its first hint is the best minimum on the subsample, which spares a search."""
        return False

    def candidates(self, rows: Array) -> Array:
        """Return thetas that may suit some standardised rows, from robust statistics of them.

        A model gives either this or ``candidates_by_group``.
        """
        (thetas,) = self.candidates_by_group(rows[None])
        return thetas[np.isfinite(thetas).all(axis=1)]

    def candidates_by_group(self, samples: Array) -> Array:
        """Return each group's candidates, of shape (groups, thetas, p). NaN fills empty places."""
        (rows,) = samples
        return self.candidates(rows)[None]

    def promising(self, thetas: Array, losses: Array) -> Array:
        """Return the places of each group's candidates that are worth a descent, or -1."""
        return least_places(losses, self.tries)

    def rearranged(self, theta: Array, rows: Array) -> Array:
        """Return further starts that a minimum suggests, and no descent from it could reach."""
        return np.empty((0, len(theta)))

    def approached(self, sample: Array, descend: Callable[..., Array]) -> Self:
        """Return this model, ready to be scored near some rows.

        ``descend`` follows a noisy gradient from a start, and returns where it ends.
        """
        return self

    # The numerics.

    def tuned(self, thetas: Array, level: int) -> Self:
        """Return the model with its numerical approximation fitted to the region of some thetas.

        They have the shape (thetas, p), or (groups, thetas, p). A higher level is finer.
        """
        return self

    def replicates(self) -> list[Self]:
        """Return other approximations, whose differences from this one show its error."""
        return []

    def restored(self, state: Mapping[str, Any], theta: Array) -> Self:
        return self.tuned(theta[None], state.get("level", 0))

    # What the bandwidth's choice, the errors and the checks of a fit ask for.

    def widened(self, factor: Any) -> Self:
        """Return the model whose bandwidth is ``factor`` times this one."""
        return self.bound(self.units.widened(factor))

    def with_kernel(self, kernel: Kernel) -> Self:
        """Return the model in the same units, under another kernel."""
        return self.changed(units=replace(self.units, kernel=kernel))

    @property
    def constrained(self) -> bool:
        """Whether the user has fixed any parameter that is free by default."""
        return bool(self.fixed)

    def quadrature_points(self, theta: Array, sample: Array) -> Block | None:
        """Return standardised points whose weights add up to 1, and stand for rows from P_theta.

        The thetas, the sample and the result have a first axis of groups. A model that has no
        such points returns None.
        """
        return None

    def count_moments(self, theta: Array, sample: Array) -> tuple[Array, Array] | None:
        """Return each row's standardised mean and standard deviation, or None.

        Only a model of counts whose mean fixes their spread has them.
        """
        return None

    def least_share(self, theta: Array) -> Any:
        """Return the least share of the rows that any one parameter rests on."""
        return 1.0


class Law(LossModel):
    """A model without covariates, in which every row has the same law."""

    @classmethod
    def shaped_like(cls, truth: Mapping[str, Any], fixed: Mapping[str, Any]) -> tuple[int, Any]:
        """Return the number of columns and the fixed values of a model that ``truth`` suits."""
        shape = np.shape(truth.get("mean", truth.get("loc", 0)))
        return shape[0] if shape else len(truth.get("cov", [0])), fixed

    def admitted(self, rows: Rows) -> Rows:
        """Return the surveyed rows, with a subsample that varies. Refuse rows that cannot."""
        if rows.count == 1:
            transposed = f", of {rows.d} columns: rows come first" if rows.d > 1 else ""
            raise Refusal(f"data has only one row{transposed}", "tiny")
        if (rows.subsample == rows.subsample[..., :1, :]).all():
            rows = with_variation(rows)
        constant = (rows.subsample == rows.subsample[..., :1, :]).all(axis=(-2, -1))
        if constant.any():
            value = rows.subsample[constant][0, 0].squeeze().tolist()
            raise Refusal(f"data is constant: every row is {value}", "constant", constant)
        return rows

    def known_bandwidth(self) -> Array | None:
        """Return each column's bandwidth in the user's units if ``fixed`` settles it, or None."""
        return None

    def bandwidth_by_rule(self, rule: str, sample: Array) -> Array:
        """Return the bandwidth of each column that a named rule gives a sample of the rows."""
        return bandwidths.by_rule(rule, sample)

    def mean_kernel_between_rows(self, sample: Array) -> Array:
        """Return roughly E k(X, X') for each group, which a perfect model's E k(X, Y) would be."""
        rows = sample[:, :_PAIRED_ROWS]
        count = rows.shape[1]
        return (self.units.kernel.field(rows, rows).sum(axis=(1, 2)) - count) / count**2

    @property
    def has_a_regular_likelihood(self) -> bool:
        """Whether it is a law of one column whose density is quick, and whose support stays put."""
        if self.law is None or self.d > 1 or self.is_expensive or self.space.integer.any():
            return False
        any_two_thetas = np.outer([0.1, 0.3], np.ones(self.space.size))
        ends = np.broadcast_arrays(*self.law.support(**self.space.with_held(any_two_thetas)))
        return all(end.min() == end.max() for end in ends) and self.name not in _SPIKED

    def quantile(self, theta: Array, levels: Array) -> Array:
        if self.d != 1:
            raise ValueError(f"quantiles are for one column, and the fit has {self.d}")
        if self.law is not None:
            values = self.space.values_at(theta)
            return self.law.ppf(levels, **{k: np.expand_dims(v, -1) for k, v in values.items()})
        return self._quantile(theta.ravel(), levels).reshape(*theta.shape[:-1], -1)

    def _quantile(self, theta: Array, levels: Array) -> Array:
        """Return the quantiles of a law that SciPy lacks. By default they come from many draws."""
        drawn = self.draw(self.space.values_at(theta), _QUANTILE_DRAWS, np.random.default_rng(0))
        return np.quantile(drawn, levels)


def least_places(losses: Array, count: int) -> Array:
    """Return the places of each group's least losses, best first, and -1 for any infinite one."""
    order = np.argsort(losses, axis=1, kind="stable")[:, :count]
    return np.where(np.isfinite(pick(losses, order)), order, -1)
