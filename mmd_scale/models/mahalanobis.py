"""A multivariate normal law whose kernel measures distances in the law's own metric."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from mmd_scale.errors import Refusal
from mmd_scale.models.gaussian import MultivariateNormal
from mmd_scale.models.scatter import (
    LEAST_SHARE,
    Scatter,
    by_kernel,
    by_trimming,
    efficient_width,
    fixed_point,
    robust_scatter,
)
from mmd_scale.types import Array

_TOLERANCE = 1e-4  # of the fixed point, in deviations: under a hundredth of a subsample's error
_TRIMMING_TOLERANCE = 0.01  # of the trimmed estimate, which is only a start and a yardstick
_NARROW_WIDTH = 2**0.5  # the kernel's width along a direction in which a cluster lies apart
_MOST_NARROW = 3  # directions that may have that width, since each one costs efficiency
_SINGULAR = 1e-11  # the least eigenvalue of a correlation matrix that is more than rounding
_CONSTANT = 1e-9  # a standard deviation, in bandwidths, under which a column counts as constant


class _Kernel(NamedTuple):
    """The mean and covariance at a fixed point, and the kernel there, as in ``Mahalanobis``."""

    mean: Array
    covariance: Array
    matrix: Array
    width: float
    rung: int | None


class Mahalanobis(MultivariateNormal):
    """The kernel is exp(-r' M^-1 r), for a gap r and the ``matrix`` M, in standard units.

    M is the squared ``width`` times ``shape``, which is the covariance at the fixed point on the
    subsample, or the covariance that the user has fixed. On rung 0, M is narrower along a few
    directions, and on rung 1 it is not. The rung is None if the width or the covariance was given.
    """

    metric = "mahalanobis"
    shape: Array
    matrix: Array
    width = 1.0

    def frozen_on(self, sample: Array, width: float | None) -> Self:
        """Return the model with its metric frozen at the fixed point of some rows, as its start.

        The rows are in the user's units. ``width`` is in the law's own standard deviations, and
        with None it is chosen from the rows.
        """
        x = self.units.standardise(sample)[None]
        kernel = _chosen_kernel(x) if width is None else _round_kernel(x, width)
        mean, shape, matrix, width, rung = kernel
        deviations = np.sqrt(np.diag(shape))
        correlation = shape / np.outer(deviations, deviations)
        if np.linalg.eigvalsh(correlation)[0] < _SINGULAR or deviations.min() < _CONSTANT:
            raise Refusal(
                "the covariance of most rows is singular: in half of the rows or more, a column "
                "has one value, as one of 0 and 1 does, or is a linear function of the others. "
                "Leave such a column out, unless the rows are too few"
            )
        values = {"mean": mean, "cov": shape}
        hint = {p.name: p.to_user(values[p.name])[None] for p in self.space.parameters}
        _, cov = self.space.parameters
        if cov.held is not None:
            shape, matrix, rung = cov.held, width**2 * cov.held, None
        return self.changed(shape=shape, matrix=matrix, width=width, rung=rung, hints=(hint,))

    @property
    def starts_at_the_minimum(self) -> bool:
        return not self.fixed

    @property
    def kernel_width(self) -> float:
        return self.width

    @property
    def reported_bandwidth(self) -> Array:
        return self.width * np.sqrt(np.diag(self.shape)) * self.units.bandwidth

    def closeness(self, sample: Array) -> Any:
        """Return 1, since the criterion's terms are relative to the law's own closeness."""
        return 1.0

    def state(self) -> dict[str, Any]:
        return {"metric": self.metric, "width": self.width, "rung": self.rung}

    def arrays(self) -> dict[str, Any]:
        return {"shape": self.shape, "matrix": self.matrix}

    def restored(self, state: Mapping[str, Any], theta: Array) -> Self:
        arrays = {name: np.array(state[name], float) for name in ("shape", "matrix")}
        return self.changed(**arrays, width=state["width"], rung=state["rung"])


def _chosen_kernel(x: Array) -> _Kernel:
    """Return the fixed point at the efficient width, or with a narrow one along a few directions.

    The squared Mahalanobis distances of normal rows have a standard deviation of sqrt(2 d). So with
    many columns a kernel of one width lets in a cluster that lies well apart, and the covariance
    grows towards it. The kernel is narrowed only where that variance exceeds the trimmed one.
    """
    n, d = x.shape[1:]
    widths = np.full(d, efficient_width(d))
    trimmed = robust_scatter(x, by_trimming(d), _TRIMMING_TOLERANCE)
    if trimmed.share[0] < LEAST_SHARE:
        return _round_kernel(x, widths[0])._replace(rung=1)
    wide = fixed_point(x, trimmed, by_kernel(widths), _TOLERANCE)
    whitening = trimmed.whitening[0]
    growth, axes = np.linalg.eigh(whitening.T @ wide.covariance[0] @ whitening)
    # By chance, a covariance's largest eigenvalue is off by a share of about 2 sqrt(d / n). The
    # limit on the log of the growth is that, with a margin.
    chance_growth = 3 * ((d + 4) / n) ** 0.5
    narrow_count = min(int((growth > np.exp(chance_growth)).sum()), _MOST_NARROW)
    if narrow_count:
        rotation = whitening @ axes[:, ::-1]
        rung_widths = np.where(np.arange(d) < narrow_count, _NARROW_WIDTH, widths)
        start = Scatter(trimmed.mean @ rotation, np.eye(d)[None], trimmed.share)
        narrow = fixed_point(x @ rotation, start, by_kernel(rung_widths), _TOLERANCE)
        if narrow.share[0] > LEAST_SHARE:
            unrotation = np.linalg.inv(rotation)
            root = np.linalg.inv(narrow.whitening[0]) @ unrotation  # of the covariance
            matrix = (root.T * rung_widths**2) @ root
            return _Kernel(narrow.mean[0] @ unrotation, root.T @ root, matrix, widths[0], rung=0)
    (mean,), (covariance,), _ = wide
    return _Kernel(mean, covariance, widths[0] ** 2 * covariance, widths[0], rung=1)


def _round_kernel(x: Array, width: float) -> _Kernel:
    """Return the fixed point of a kernel that has the same width in every direction."""
    (mean,), (covariance,), _ = robust_scatter(x, by_kernel(np.full(x.shape[2], width)), _TOLERANCE)
    return _Kernel(mean, covariance, width**2 * covariance, width, None)
