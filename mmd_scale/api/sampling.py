"""MMD-Bayes posteriors."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mmd_scale.api.draws import Draws
from mmd_scale.api.estimation import estimate
from mmd_scale.api.posterior import APPROXIMATIONS, METHODS, Posterior, prepare
from mmd_scale.api.problem import Settings, pose
from mmd_scale.data.execution import one_blas_thread
from mmd_scale.errors import one_of, warn, whole_number
from mmd_scale.models import priors

if TYPE_CHECKING:
    import xarray as xr

#: The most chains x draws x parameters that ``sample`` holds in memory.
MOST_DRAWS = 50_000_000


@dataclass(frozen=True)
class Sampling:
    """The arguments that ``sample`` has and ``fit`` has not."""

    prior: Any = None
    alpha: float | None = None
    method: str = "mcmc"
    approximation: str = "full-rank"
    chains: int = 4
    draws: int = 1000

    def __post_init__(self) -> None:
        one_of("method", self.method, METHODS)
        one_of("approximation", self.approximation, APPROXIMATIONS)
        whole_number("chains", self.chains, 1)
        whole_number("draws", self.draws, 1)
        self.check_size(1)
        if self.alpha is not None:
            if isinstance(self.alpha, bool) or not isinstance(self.alpha, numbers.Real):
                raise TypeError(f"alpha must be a number or None, not {self.alpha!r}")
            if not 0 < float(self.alpha) < math.inf:
                raise ValueError(f"alpha must be positive and finite, not {self.alpha}")
        if self.method == "bootstrap" and (self.prior or self.alpha):
            raise ValueError("method='bootstrap' uses neither prior nor alpha: leave them out")
        if self.method != "vi" and self.approximation != APPROXIMATIONS[0]:
            raise ValueError("approximation applies only to method='vi'")

    def check_size(self, parameters: int) -> None:
        if (size := int(self.chains) * int(self.draws) * parameters) > MOST_DRAWS:
            raise ValueError(
                f"chains x draws x parameters is at least {size:,}, and the limit is {MOST_DRAWS:,}"
            )

    def posterior(self, data: Any, settings: Settings) -> Posterior:
        alpha = None if self.alpha is None else float(self.alpha)
        problem = pose(data, settings, alpha)
        space = problem.space
        self.check_size(space.size)
        laws = priors.check(self.prior, [p.name for p, _ in space.free])
        if self.method == "vi" and space.integer.any():
            name = space.labels[space.integer.argmax()]
            raise ValueError(f"method='vi' needs continuous parameters, and {name} is an integer")
        found = estimate(problem, alpha, settings.summary)
        return prepare(found, self.method, settings.seed, laws, alpha, self.approximation)


def sample(
    data: Any,
    model: Any = "normal",
    *,
    fixed: Any = None,
    covariates: Any = None,
    kernel: str = "gaussian",
    bandwidth: Any = "robust",
    estimate_contamination: bool = False,
    nan_policy: str = "raise",
    summary: bool | None = None,
    seed: int = 0,
    prior: Any = None,
    alpha: float | None = None,
    method: str = "mcmc",
    approximation: str = "full-rank",
    chains: int = 4,
    draws: int = 1000,
) -> xr.DataTree:
    """Draws from exp(-alpha L(theta)) prior(theta), laid out as ArviZ expects.

    The arguments up to ``seed`` are those of ``fit``.

    Parameters
    ----------
    prior
        Frozen ``scipy.stats`` laws by name. The default is proper, wide and scaled to the data.
    alpha
        A number gives exactly the posterior above. None calibrates every parameter's interval.
    method
        "mcmc", "vi" or "bootstrap".
    approximation
        For "vi": a "full-rank" or a "mean-field" Gaussian.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.r_[np.random.default_rng(0).normal(5.0, size=2000), [1e6] * 20]
    >>> round(float(sample(x).posterior["loc"].mean()))
    5
    """
    settings = Settings(
        model,
        fixed,
        covariates,
        kernel,
        bandwidth,
        estimate_contamination,
        nan_policy,
        summary,
        seed,
    )
    sampling = Sampling(prior, alpha, method, approximation, chains, draws)
    with one_blas_thread():
        drawn = Draws.of(sampling.posterior(data, settings), chains, draws)
    for doubt in drawn.doubts:
        warn(doubt)
    return drawn.tree()
