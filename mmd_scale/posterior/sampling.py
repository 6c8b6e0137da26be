"""What the user asked of a posterior, and the way from an estimate to it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mmd_scale.errors import Refusal, one_of, whole_number
from mmd_scale.estimation.building import build_problem
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.estimation.solving import estimate
from mmd_scale.models import priors
from mmd_scale.models.base import Model
from mmd_scale.models.black_box import BlackBox
from mmd_scale.models.parameters import Space
from mmd_scale.models.programs import Program
from mmd_scale.posterior import bayes, from_the_prior, variances
from mmd_scale.posterior.base import Posterior
from mmd_scale.posterior.gibbs import Gibbs
from mmd_scale.posterior.methods import METHODS
from mmd_scale.posterior.methods.vi import APPROXIMATIONS
from mmd_scale.posterior.surrogate import posterior_on
from mmd_scale.problems.problem import Problem
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.identification import refuse_an_exact_line
from mmd_scale.regression.model import Regression
from mmd_scale.types import SampledLoss

#: The most chains x draws x parameters that ``sample`` holds in memory, which take 400 MB.
MOST_DRAWS = 50_000_000


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The arguments that ``sample`` has and ``fit`` has not.

    ``method`` is "mcmc", "vi" or "bootstrap". ``approximation`` is "full-rank" or "mean-field", and
    applies only to "vi". ``draws`` is the number in each chain.
    """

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
        used = METHODS[self.method].options
        if (self.prior and "prior" not in used) or (self.alpha and "alpha" not in used):
            raise ValueError(f"method={self.method!r} uses neither prior nor alpha: leave them out")
        if self.approximation != APPROXIMATIONS[0] and "approximation" not in used:
            raise ValueError("approximation applies only to method='vi'")

    def check_size(self, parameters: int, advice: str = "Take fewer") -> None:
        """Refuse draws of the ``parameters`` if they would exceed ``MOST_DRAWS`` numbers."""
        size = int(self.chains) * int(self.draws) * parameters
        if size > MOST_DRAWS:
            raise ValueError(
                f"chains x draws x parameters is at least {size:,}, and the limit is {MOST_DRAWS:,}"
                f". {advice}"
            )

    def check(self, space: Space, model: Model, columns: tuple[str, ...] | None) -> None:
        """Refuse a method, a prior or a number of draws that does not suit the parameters."""
        labels = [*model.labels(columns), *variances.prior_names(model)]
        penalised_terms = (
            model.specification.multilevel_terms if isinstance(model, Regression) else []
        )
        if penalised_terms and self.method == "bootstrap":
            raise ValueError(
                f"method='bootstrap' cannot go with {penalised_terms[0]}: use 'mcmc' or 'vi'"
            )
        self.check_size(space.size)
        priors.check(self.prior, list(dict.fromkeys([*space.labels, *labels])))
        if space.integer.any() and not METHODS[self.method].integers:
            name = space.labels[space.integer.argmax()]
            raise ValueError(
                f"method={self.method!r} needs continuous parameters, and {name} is an integer"
            )

    def check_with(self, settings: Settings) -> None:
        """Refuse a method that cannot allow for the dependence that the settings name."""
        if settings.second_clusters is not None and self.method == "bootstrap":
            raise ValueError("method='bootstrap' takes one factor of clusters, and not two")
        if settings.serial and settings.clusters is not None and self.method == "bootstrap":
            raise ValueError("method='bootstrap' takes clusters or serial, and not both at once")

    def prepare(self, estimate: Estimate, seed: int) -> Posterior:
        """Return the posterior around an estimate.

        A method that takes a density gets the first of these that applies: the mixture over a
        multilevel model's variances, the likelihood of the good rows, or the loss.
        """
        model, method = estimate.problem.model, METHODS[self.method]
        given = self.prior or {}
        variance_names = variances.prior_names(model)
        prior = {name: law for name, law in given.items() if name not in variance_names}
        options = {"prior": prior, "approximation": self.approximation}

        def prepare_on(gibbs: Gibbs) -> Posterior:
            return method.prepare(estimate, seed, gibbs=gibbs, **options)

        def prepare_on_loss(loss: SampledLoss | None) -> Posterior:
            return prepare_on(Gibbs.of(estimate, prior, loss))

        effect_variances = variances.Variances.of(estimate, given)
        posterior = None
        if not method.takes_a_density:
            posterior = method.prepare(estimate, seed, **options)
        elif effect_variances.mixture:
            posterior = prepare_on_loss(effect_variances.mixture)
        elif bayes.applies_to(estimate):
            posterior = bayes.posterior_on_good_rows(estimate, prior, prepare_on)
        if posterior is None:
            posterior = posterior_on(estimate, prepare_on_loss)
        return replace(posterior, variances=effect_variances)

    def posterior(
        self,
        data: Any,
        settings: Settings,
        build: Callable[[Any, Settings, float | None], Problem] | None = None,
        seed: int | None = None,
    ) -> Posterior:
        """Return the posterior, which starts from the estimate that ``fit`` gives, if it gives one.

        A caller with its own way to ``build`` the problem has checked the options. The
        ``seed`` of the draws is that of the settings by default.
        """
        seed = settings.seed if seed is None else seed
        try:
            problem = (build or self._checked_problem)(data, settings, self.alpha)
            refuse_an_exact_line(problem.model)  # whose spread has no proper posterior
            if isinstance(problem.model, BlackBox):
                problem = replace(problem, model=problem.model.informed(self.prior))
            fitted = estimate(replace(problem, all_minima=True))
        except Refusal as refusal:
            return self._without_an_estimate(data, settings, seed, refusal)
        return self.prepare(fitted, seed)

    def _checked_problem(self, data: Any, settings: Settings, alpha: float | None) -> Problem:
        """Return the problem, or refuse it if it cannot be sampled as was asked."""
        problem = build_problem(data, settings, None if alpha is None else float(alpha))
        self.check(problem.reported_space, problem.model, problem.data.columns)
        self.check_with(settings)
        return problem

    def _without_an_estimate(
        self, data: Any, settings: Settings, seed: int, refusal: Refusal
    ) -> Posterior:
        """Return the posterior of rows that a fit refuses, if a prior makes up for what they lack.

        Otherwise the fit's refusal is raised again, with any advice.
        """
        has_a_prior = self.prior or isinstance(settings.model, Program)
        if self.alpha or not has_a_prior or not refusal.lacks_information:
            raise refusal
        problem = from_the_prior.rough_problem(data, settings)
        if isinstance(problem.model, Regression) and problem.model.specification.multilevel_terms:
            term = problem.model.specification.multilevel_terms[0]
            refusal.add_advice(
                f"A prior does not help here, since with {term} the posterior is built around the "
                "fit's estimate"
            )
        if not bayes.has_a_likelihood(problem):
            raise refusal
        if not problem.variance.plain:
            refusal.add_advice(
                "Without an estimate, a posterior takes no weights, clusters or serial"
            )
            raise refusal
        if problem.data.size * problem.data.d > from_the_prior.MOST_NUMBERS:
            refusal.add_advice(
                f"Without an estimate, a posterior takes at most {from_the_prior.MOST_NUMBERS:,} "
                "rows times columns"
            )
            raise refusal
        self.check(problem.reported_space, problem.model, problem.data.columns)
        posterior = self.prepare(from_the_prior.stand_in(problem), seed)
        if posterior.good_rows and posterior.good_rows.runs_away:
            refusal.add_advice("The prior leaves some of these parameters free: give each a law")
            raise refusal
        return posterior
