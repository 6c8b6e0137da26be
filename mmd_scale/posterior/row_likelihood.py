"""The likelihood of some rows in memory, as a loss that samplers can take."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr

from mmd_scale import differences
from mmd_scale.arrays import cuts
from mmd_scale.data.rows import Block
from mmd_scale.models.base import Model
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.likelihood import log_likelihoods
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.regression.specification import Split
from mmd_scale.types import Array

# The step of central differences. It is near the cube root of a double's precision, 6e-6, at which
# a smooth function loses as much to rounding as to curvature.
_STEP = 1e-5
# A batch of thetas is this many times smaller than memory allows, to stay in the cache.
_BATCH_SHRINKAGE = 16


@dataclass(frozen=True)
class RowLikelihood:
    """Minus the mean log likelihood of a law of one column, for rows in the user's units.

    Standard units would round away a large count's last digit, or a value next to 0. It is a
    ``SampledLoss``. The subclasses below serve regressions, and take rows in standard units.
    """

    model: Model
    block: Block

    cheap = True
    roughness = 0.0

    @staticmethod
    def of(model: Model, block: Block) -> RowLikelihood:
        """Return the likelihood of the kind that a model needs."""
        if not isinstance(model, ScoresRegression):
            return RowLikelihood(model, block)
        if model.specification.function:
            return _RegressionLikelihood(model, block)
        return _LinearLikelihood(model, block)

    @cached_property
    def n(self) -> int:
        """The number of rows of data."""
        return round(self.block.counts.sum())

    @cached_property
    def shares(self) -> Array:
        """The rows' weights, which add up to 1."""
        return self.block.weights / self.block.weights.sum()

    def by_row(self, thetas: Array) -> Array:
        """Return each row's log likelihood, of shape (thetas, rows)."""
        law, y = self._law(thetas)
        return law.logpdf(y) if self.model.continuous else law.logpmf(y)

    def tail_chances(self, thetas: Array) -> Array:
        """Return P(Y <= y) and P(Y >= y) for each row's response y, of shape (2, thetas, rows)."""
        law, y = self._law(thetas)
        at_least = law.sf(y) if self.model.continuous else law.sf(y - 1)
        return np.array([law.cdf(y), at_least])

    def _law(self, thetas: Array) -> tuple[Any, Array]:
        """Return the laws at some thetas and the responses, both on the user's scale.

        For a continuous law with a location, both are measured from the standard units' centre.
        """
        values, units = self.model.space.with_held(thetas), self.model.units
        y = self.block.x[:, 0]
        if not self.model.continuous:  # arithmetic may have left a count with a rounding error
            y = np.where(np.abs(y - y.round()) < 1e-9, y.round(), y)
        elif "loc" in self.model.space.labels:  # a large centre would swamp its differences
            y = y - units.centre
            values["loc"] = units.bandwidth * self.model.space.decode(thetas)["loc"]
        law = _UnfrozenLaw(self.model.law, {name: value[:, None] for name, value in values.items()})
        return law, y

    def value(self, thetas: Array) -> Array:
        """Return the loss at each theta, which is infinite where some row is impossible."""
        batches = cuts(len(thetas), _BATCH_SHRINKAGE * len(self.shares))
        with np.errstate(all="ignore"):
            losses = np.concatenate([-self.by_row(thetas[cut]) @ self.shares for cut in batches])
        return np.where(np.isfinite(losses), losses, np.inf)

    def gradient(self, thetas: Array) -> tuple[Array, Array]:
        """Return the losses and their gradients."""
        stencil = differences.stencil(thetas, _STEP)
        losses = self.value(stencil.reshape(-1, thetas.shape[1])).reshape(len(stencil), -1)
        with np.errstate(invalid="ignore"):
            return losses[0], _finite_or_zero(differences.slopes(losses[1:], _STEP).T)

    def row_gradients(self, theta: Array) -> Array:
        """Return the gradient of each row's log likelihood, of shape (rows, p)."""
        with np.errstate(all="ignore"):
            after_steps = self.by_row(differences.stencil(theta, _STEP)[1:])
            return _finite_or_zero(differences.slopes(after_steps, _STEP).T)


@dataclass(frozen=True)
class _UnfrozenLaw:
    """A SciPy family with its arguments. Freezing it would take a millisecond."""

    family: Any
    arguments: dict[str, Array]

    def __getattr__(self, method: str) -> Any:
        return lambda y: getattr(self.family, method)(y, **self.arguments)


@dataclass(frozen=True)
class _RegressionLikelihood(RowLikelihood):
    """The likelihood of a model in which each row has a law of its own."""

    model: ScoresRegression

    @cached_property
    def _rows(self) -> Split:
        return self.model.split(self.block.x)

    def _log_likelihoods(self, etas: list[Array]) -> Array:
        """Return each row's log likelihood, given its linear predictors ``etas``."""
        return log_likelihoods(self.model.laws_at(etas, self._rows), self._rows)

    def by_row(self, thetas: Array) -> Array:
        logs = self._log_likelihoods(self.model.etas(thetas, self._rows))
        return np.broadcast_to(logs, (len(thetas), len(self.shares)))

    def tail_chances(self, thetas: Array) -> Array:
        low, high = Equations(self.model, self.block).compared(thetas).plain_scores
        # A count or a censored row spans an interval of normal scores. Others have no ``high``.
        return ndtr(np.array([low if high is None else high, -low]))


@dataclass(frozen=True)
class _LinearLikelihood(_RegressionLikelihood):
    """A regression's likelihood whose predictors are linear in theta.

    A gradient then costs a finite difference for each predictor, and not for each coefficient.
    """

    @cached_property
    def _slopes(self) -> list[Array]:
        """Each predictor's derivatives in theta, of shape (p, rows or 1)."""
        size = self.model.space.size
        etas = self.model.etas(np.eye(size + 1, size), self._rows)  # at each unit vector, and at 0
        return [eta[:-1] - eta[-1] for eta in etas]

    def _by_predictor(self, etas: list[Array]) -> list[tuple[Array, Array]]:
        """Return the two factors of the chain rule, for each predictor that depends on theta.

        They are the derivatives of the rows' log likelihoods in it, and its own ``_slopes``.
        """
        pairs = []
        for k, slopes in enumerate(self._slopes):
            if slopes.any():
                step = _STEP * self.model.predictor_units[0, k]
                up, down = ([*etas[:k], etas[k] + h, *etas[k + 1 :]] for h in (step, -step))
                rises = self._log_likelihoods(up) - self._log_likelihoods(down)
                pairs.append((_finite_or_zero(rises / (2 * step)), slopes))
        return pairs

    def gradient(self, thetas: Array) -> tuple[Array, Array]:
        gradients = np.zeros(thetas.shape)
        for cut in cuts(len(thetas), _BATCH_SHRINKAGE * len(self.shares)):
            with np.errstate(all="ignore"):
                pairs = self._by_predictor(self.model.etas(thetas[cut], self._rows))
            for derivatives, slopes in pairs:
                weighted = derivatives * self.shares
                if slopes.shape[1] == 1:  # the predictor is the same for every row
                    weighted = weighted.sum(axis=1, keepdims=True)
                gradients[cut] -= weighted @ slopes.T
        return self.value(thetas), gradients

    def row_gradients(self, theta: Array) -> Array:
        with np.errstate(all="ignore"):
            pairs = self._by_predictor(self.model.etas(theta[None], self._rows))
        return np.sum([derivatives * slopes for derivatives, slopes in pairs], axis=0).T


def _finite_or_zero(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0.0)
