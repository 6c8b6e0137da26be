"""A posterior that is ready to be drawn from: any chain, anywhere, from its number alone."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import betaincinv, xlog1py, xlogy

from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference.target import Target
from mmd_scale.notes import Note
from mmd_scale.posterior.variances import Variances, cumulated
from mmd_scale.types import Array, Chains, Sampler

_VISIBLE = 0.02  # standard errors of numerical error, under which no draw would show it
_LEVELS = np.linspace(0, 1, 2001)[1:-1]  # whose quantiles are the grid of the contamination


class GoodRows(NamedTuple):
    """How many of all the rows a likelihood has ``kept``, and any ``prior`` of the others' share.

    The posterior is ``unheld`` if only the default prior keeps some parameter from running away.
    """

    kept: int
    total: int
    prior: Any
    unheld: bool

    def shares_apart(self, chances: Array) -> Array:
        """Return quantiles of the posterior of the contamination."""
        even = betaincinv(1 + self.total - self.kept, 1 + self.kept, _LEVELS)
        grid = even if self.prior is None else np.unique(np.r_[even, self.prior.ppf(_LEVELS)])
        grid = grid[(grid >= 0) & (grid <= 1)]
        logs = xlogy(self.total - self.kept, grid) + xlog1py(self.kept, -grid)
        if self.prior is not None:
            logs += self.prior.logpdf(grid)
        grid, masses = cumulated("contamination", grid, logs)
        return np.interp(chances, masses, grid)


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
    #: Of a posterior on the likelihood, whose sampler leaves out the contamination.
    good_rows: GoodRows | None = None

    def run(self, chains: Sequence[int], draws: int) -> Chains:
        """Thetas, with the model's numerical error added as noise."""
        rngs = {chain: np.random.default_rng([self.seed, 0xC4, chain]) for chain in chains}
        drawn, stats = self.sampler.run(rngs, draws)
        thetas, problem = drawn.reshape(-1, drawn.shape[2]), self.found.problem
        error = self.found.error
        if self.good_rows and problem.contamination.estimated:
            chances = np.concatenate([rng.random(draws) for rng in rngs.values()])
            thetas = problem.contamination.joined(thetas, self.good_rows.shares_apart(chances))
        elif not self.good_rows and self.found.in_errors(np.sqrt(np.diag(error))) > _VISIBLE:
            values, axes = np.linalg.eigh(error)
            noise = np.concatenate([r.standard_normal((draws, len(error))) for r in rngs.values()])
            thetas = thetas + noise @ (axes * np.sqrt(np.abs(values))).T
            if self.target:
                thetas = np.clip(thetas, self.target.prior.lower, self.target.prior.upper)
        thetas = problem.canonical(problem.contamination.clipped(thetas))
        return Chains(thetas.reshape(*drawn.shape[:2], -1), stats)

    def fallen_back(self) -> Posterior | None:
        return replace(self, sampler=self.fallback(), fallback=None) if self.fallback else None


class Method(ABC):
    """A way of drawing from the posterior, which users choose by its name."""

    name: ClassVar[str]
    #: Which of "prior", "alpha" and "approximation" it uses. The others are refused.
    options: ClassVar[tuple[str, ...]] = ("prior", "alpha")
    #: Whether it can draw parameters that are whole numbers.
    integers: ClassVar[bool] = True
    #: Whether it draws from a density, which is then ``gibbs`` among its options.
    takes_a_density: ClassVar[bool] = False

    @abstractmethod
    def prepare(self, estimate: Estimate, seed: int, **options: Any) -> Posterior:
        """``options`` has the user's ``prior`` and ``approximation``. The problem has alpha."""
