"""A posterior that is ready to be drawn from: any chain, anywhere, from its number alone."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from mmd_scale.engine.estimation.estimate import Estimate
from mmd_scale.engine.posterior.variances import Variances
from mmd_scale.inference.target import Target
from mmd_scale.notes import Note
from mmd_scale.types import Array, Chains, Sampler

_VISIBLE = 0.02  # standard errors of numerical error, under which no draw would show it


@dataclass(frozen=True, kw_only=True)
class Posterior:
    """``fallback`` builds a slower sampler, for when the chains of this one mix poorly.

    ``facts`` become attributes of the result, and ``traces`` groups of it, by iteration.
    """

    found: Estimate
    method: str
    sampler: Sampler
    seed: int
    target: Target | None = None
    fallback: Callable[[], Sampler] | None = None
    notes: Sequence[Note] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)
    variances: Variances = field(default_factory=lambda: Variances({}))
    traces: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)

    def run(self, chains: Sequence[int], draws: int) -> Chains:
        """Thetas, with the model's numerical error added as noise."""
        rngs = {chain: np.random.default_rng([self.seed, 0xC4, chain]) for chain in chains}
        drawn, stats = self.sampler.run(rngs, draws)
        thetas, problem = drawn.reshape(-1, drawn.shape[2]), self.found.problem
        error = self.found.error
        if self.found.in_errors(np.sqrt(np.diag(error))) > _VISIBLE:
            values, axes = np.linalg.eigh(error)
            noise = np.concatenate([r.standard_normal((draws, len(error))) for r in rngs.values()])
            thetas = thetas + noise @ (axes * np.sqrt(np.abs(values))).T
            if self.target:
                thetas = np.clip(thetas, self.target.prior.lower, self.target.prior.upper)
        thetas = problem.canonical(problem.contamination.clipped(thetas))
        return Chains(thetas.reshape(drawn.shape), stats)

    def fallen_back(self) -> Posterior | None:
        return replace(self, sampler=self.fallback(), fallback=None) if self.fallback else None


class Method(ABC):
    """A way of drawing from the posterior, which users choose by its name."""

    name: ClassVar[str]
    #: Which of "prior", "alpha" and "approximation" it uses. The others are refused.
    options: ClassVar[tuple[str, ...]] = ("prior", "alpha")
    #: Whether it can draw parameters that are whole numbers.
    integers: ClassVar[bool] = True
    #: Whether it can work on a ``loss``, among its options, that stands for the one on every row.
    approximable: ClassVar[bool] = False

    @abstractmethod
    def prepare(self, found: Estimate, seed: int, **options: Any) -> Posterior:
        """``options`` has the user's ``prior`` and ``approximation``. The problem has alpha."""
