"""A posterior that is ready to be drawn from, and the interface of the methods that prepare one.

A chain's draws depend only on the seed and the chain's number, so any worker can run any chain.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import betaincinv, xlog1py, xlogy

from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference.target import Target
from mmd_scale.notes import Note
from mmd_scale.posterior import streams
from mmd_scale.posterior.variances import Variances, distribution_function
from mmd_scale.types import Array, Chains, Sampler

# A numerical error of under this many standard errors does not show. The mean of the default 4,000
# draws has a Monte Carlo error of 0.016 of them, even if the draws are independent.
_VISIBLE_ERROR = 0.02
# The probabilities at whose quantiles the contamination's posterior density is tabulated.
# They leave out a mass of 0.05% at each end.
_GRID_LEVELS = np.linspace(0, 1, 2001)[1:-1]


class GoodRows(NamedTuple):
    """How many of the ``total`` rows a likelihood has ``kept``, and what follows for the posterior.

    ``prior`` is the user's law for the contamination, the share of the other rows, or None.
    ``runs_away`` says that only the default prior keeps some parameter from going to infinity.
    """

    kept: int
    total: int
    prior: Any
    runs_away: bool

    def contamination_quantiles(self, chances: Array) -> Array:
        """Return quantiles of the contamination's posterior, given the count of rows left out."""
        # These are the quantiles under a flat prior.
        grid = betaincinv(1 + self.total - self.kept, 1 + self.kept, _GRID_LEVELS)
        if self.prior is not None:
            grid = np.unique(np.r_[grid, self.prior.ppf(_GRID_LEVELS)])
        grid = grid[(grid >= 0) & (grid <= 1)]
        log_density = xlogy(self.total - self.kept, grid) + xlog1py(self.kept, -grid)
        if self.prior is not None:
            log_density += self.prior.logpdf(grid)
        return np.interp(chances, distribution_function("contamination", grid, log_density), grid)


@dataclass(frozen=True, kw_only=True)
class Posterior:
    """A tuned ``sampler``, with the ``estimate`` from which it started.

    ``fallback`` builds a slower sampler, for when the chains of this one mix poorly.
    ``facts`` become attributes of the result, and each of the ``traces`` becomes a group of
    it, with values by iteration. ``target`` is the density that is sampled, if there is one.
    """

    estimate: Estimate
    method: str
    sampler: Sampler
    seed: int
    target: Target | None = None
    fallback: Callable[[], Sampler] | None = None
    notes: Sequence[Note] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)
    variances: Variances = field(default_factory=lambda: Variances({}))
    traces: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)
    #: Only a posterior on the likelihood has these. Its sampler leaves out the contamination.
    good_rows: GoodRows | None = None

    def run(self, chains: Sequence[int], draws: int) -> Chains:
        """Return the chains with these numbers, as thetas of shape (chains, draws, p).

        The sampler's diagnostics come with them. A posterior on the likelihood gets any share of
        outliers drawn here. Any other gets the model's numerical error, such as a simulator's,
        added as noise.
        """
        rngs = {
            chain: np.random.default_rng([self.seed, streams.CHAINS, chain]) for chain in chains
        }
        drawn, stats = self.sampler.run(rngs, draws)
        thetas = drawn.reshape(-1, drawn.shape[2])
        problem = self.estimate.problem
        if not self.good_rows:
            thetas = self._with_numerical_error(thetas, rngs.values(), draws)
        elif problem.contamination.estimated:
            chances = np.concatenate([rng.random(draws) for rng in rngs.values()])
            shares = self.good_rows.contamination_quantiles(chances)
            thetas = problem.contamination.joined(thetas, shares)
        thetas = problem.canonical(problem.contamination.clipped(thetas))
        return Chains(thetas.reshape(*drawn.shape[:2], -1), stats)

    def _with_numerical_error(
        self, thetas: Array, rngs: Iterable[np.random.Generator], draws: int
    ) -> Array:
        """Return the chains' thetas plus normal noise as large as any visible numerical error."""
        error = self.estimate.error
        visible = self.estimate.in_errors(np.sqrt(np.diag(error))) > _VISIBLE_ERROR
        if not visible:
            return thetas
        variances, axes = np.linalg.eigh(error)
        noise = np.concatenate([rng.standard_normal((draws, len(error))) for rng in rngs])
        thetas = thetas + noise @ (axes * np.sqrt(np.abs(variances))).T
        if self.target:
            return np.clip(thetas, self.target.prior.lower, self.target.prior.upper)
        return thetas

    def fallen_back(self) -> Posterior | None:
        """Return the posterior with its slower sampler, or None if it has none."""
        return replace(self, sampler=self.fallback(), fallback=None) if self.fallback else None


class Method(ABC):
    """A way of drawing from the posterior, which users choose by its name."""

    name: ClassVar[str]
    #: Which of "prior", "alpha" and "approximation" it uses. The others are refused.
    options: ClassVar[tuple[str, ...]] = ("prior", "alpha")
    #: Whether it can draw parameters that are whole numbers.
    integers: ClassVar[bool] = True
    #: Whether it draws from a density. ``prepare`` then gets a ``Gibbs``, as the option ``gibbs``.
    takes_a_density: ClassVar[bool] = False

    @abstractmethod
    def prepare(self, estimate: Estimate, seed: int, **options: Any) -> Posterior:
        """Return the posterior with a tuned sampler.

        ``options`` has the user's ``prior`` and ``approximation``. Any alpha is in the problem.
        """
