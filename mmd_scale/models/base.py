"""What every model offers, and the standard units that it works in."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mmd_scale.kernels import Kernel
from mmd_scale.models.parameters import Parameter, Space, Values
from mmd_scale.types import Array


@dataclass(frozen=True)
class Frame:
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
    def plain(cls, d: int, kernel: Kernel | None = None) -> Frame:
        """The user's own units."""
        return cls(np.zeros(d), np.ones(d), np.ones(d), np.ones(d), kernel or Kernel(), 1)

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


class Model(ABC):
    """Named parameters, robust starts, and P_theta in a form that some criterion can score."""

    name: str
    frame: Frame
    space: Space
    #: Whether a bandwidth rule applies to each column apart.
    per_column = False
    #: The share of all pairs of rows that are taken to come from one cluster.
    pair_share = 1.0
    #: How many times ``tuned`` can refine the model. 0 is a closed form.
    levels = 0
    #: Whether the numerical error is random, so that replicates scatter around the truth.
    random = False
    #: How many of the candidates from one view of the rows are followed to a minimum.
    tries = 2

    def __init__(self, fixed: Mapping[str, Any], d: int) -> None:
        self.d, self.given = d, dict(fixed)
        self.fixed = {name: value for name, value in fixed.items() if value is not None}
        parameters = self.parameters(Frame.plain(d))
        names = [p.name for p in parameters]
        if unknown := [name for name in fixed if name not in names]:
            raise ValueError(
                f"fixed names the unknown parameter {unknown[0]!r}; "
                f"the {self.name} model has {', '.join(names)}"
            )
        self.frame, self.space = Frame.plain(d), Space(parameters, self.fixed)

    def bound(self, frame: Frame) -> Self:
        """This model, in the standard units of some data."""
        return self.changed(frame=frame, space=Space(self.parameters(frame), self.fixed))

    def changed(self, **attributes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    @abstractmethod
    def parameters(self, frame: Frame) -> list[Parameter]: ...

    @abstractmethod
    def candidates(self, rows: Array) -> Array:
        """Thetas that may suit some standardised rows, from robust statistics of them."""

    @abstractmethod
    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        """Rows of shape (size, d) from P_theta. The values and the rows are in the user's units."""

    @property
    def bandwidth(self) -> Array:
        return self.frame.bandwidth

    def views(self, rows: Array) -> list[Array]:
        """All of some standardised rows, and those around each peak of their density."""
        rows, views = rows[:1024], [rows]
        probes = rows[:128]
        density = Kernel().field(probes, rows)[:, 0]
        top = density.max()
        while len(views) < 6 and density.max() > max(0.04 * top, 0.02 * len(rows)):
            peak = probes[density.argmax()]
            near = ((rows - peak) ** 2).sum(axis=1) < 6.25
            if near.mean() < 0.9:
                views.append(rows[near])
            density[((probes - peak) ** 2).sum(axis=1) < 6.25] = 0
        return views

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

    #: The two halves of the points are independent, and A is taken between them.
    paired = False
    #: The points do not move with theta, so that many thetas share them.
    still = False
    #: The points jump with theta, so that only the loss itself can be differenced.
    jumpy = False
    #: The step of central differences in theta.
    step = 1e-6

    @abstractmethod
    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        """Standardised points (batch, m, d) and weights (batch, m), NaN for an invalid theta.

        Thetas with one anchor get corresponding points, so that they can be differenced.
        """

    def counts(self, thetas: Array) -> Array:
        """How many points each theta gets."""
        return np.full(len(thetas), self.points(thetas[:1], thetas[:1])[1].shape[1])

    @property
    def steps(self) -> Array:
        return np.where(self.space.integer, 1.0, self.step)

    def pull(self, thetas: Array, by_point: Array, by_weight: Array) -> Array:
        """Gradients in the points (terms, batch, m, d) and the weights, as gradients in theta."""
        count, p = thetas.shape
        moves = np.stack([np.diag(self.steps), -np.diag(self.steps)])[:, :, None]
        y, w = self.points((thetas + moves).reshape(-1, p), np.tile(thetas, (2 * p, 1)))
        y, w = y.reshape(2, p, count, -1), w.reshape(2, p, count, -1)
        moved = np.einsum("pbm,tbm->tbp", y[0] - y[1], by_point.reshape(len(by_point), count, -1))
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
