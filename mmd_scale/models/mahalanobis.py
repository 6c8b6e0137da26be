"""A multivariate normal law whose kernel measures distances in the law's own metric."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from mmd_scale.errors import Refusal
from mmd_scale.models.gaussian import MultivariateNormal
from mmd_scale.models.scatter import (
    Scatter,
    by_kernel,
    efficient_width,
    narrow_width,
    robust_scatter,
    settled,
)
from mmd_scale.types import Array

_TOLERANCE = 1e-4  # of the fixed point, in deviations: under a hundredth of a subsample's error
_SINGULAR = 1e-11  # the least eigenvalue of a correlation matrix that is more than rounding


class Mahalanobis(MultivariateNormal):
    """The kernel is exp(-r' S^-1 r / width^2), for a gap r and the covariance S of the bulk.

    S is ``shape``, in standard units. It is frozen at the fixed point on the subsample.
    """

    metric = "mahalanobis"
    shape: Array
    width = 1.0

    def frozen_on(self, sample: Array, width: float | None) -> Self:
        """Return the model with the metric of some rows, whose fixed point is its hint."""
        x = self.units.standardise(sample)[None]
        found, width, rung = (
            _ladder(x)
            if width is None
            else (robust_scatter(x, by_kernel(width, self.d), _TOLERANCE), width, None)
        )
        (mean,), (shape,), _ = found
        sizes = np.sqrt(np.diag(shape))
        if np.linalg.eigvalsh(shape / np.outer(sizes, sizes))[0] < _SINGULAR or sizes.min() < 1e-9:
            raise Refusal(
                "the covariance of most rows is singular: a column is nearly always one value, or "
                "a linear function of the others, or the rows are too few. Leave such a column out"
            )
        values = {"mean": mean, "cov": shape}
        hint = {p.name: p.to_user(values[p.name])[None] for p in self.space.parameters}
        held = self.space.parameters[1].held
        return self.changed(
            shape=shape if held is None else held, width=width, rung=rung, hints=(hint,)
        )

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
        """The criterion's terms are relative to the law's own closeness."""
        return 1.0

    def state(self) -> dict[str, Any]:
        return {"metric": self.metric, "width": self.width, "rung": self.rung}

    def arrays(self) -> dict[str, Any]:
        return {"shape": self.shape}

    def restored(self, state: Mapping[str, Any], theta: Array) -> Self:
        shape = np.array(state["shape"], float)
        return self.changed(shape=shape, width=state["width"], rung=state["rung"])


def _ladder(x: Array) -> tuple[Scatter, float, int]:
    """Return the fixed point at the efficient width, unless a narrower one disagrees; the width;
    and the rung.

    The squared distances of clean rows vary by the root of twice the columns. So with many
    columns the efficient width lets in rows that lie clearly apart, and the narrow one does not.
    """
    n, d = x.shape[1:]
    narrow, wide = narrow_width(n, d), efficient_width(d)
    first = robust_scatter(x, by_kernel(narrow, d), 100 * _TOLERANCE)
    if first.share[0] < 0.45:
        return robust_scatter(x, by_kernel(wide, d), _TOLERANCE), wide, 1
    second, white = settled(x, first, by_kernel(wide, d), _TOLERANCE), first.whitening[0]
    growth = np.log(np.linalg.eigvalsh(white.T @ second.covariance[0] @ white)[-1])
    # Each estimate's greatest error is about twice the root of d / n, and they share most of it.
    if growth < 2 * ((d + 4) / n) ** 0.5:
        return second, wide, 1
    return settled(x, first, by_kernel(narrow, d), _TOLERANCE), narrow, 0
