"""The default posterior of a model with a density: the prior times the good rows' likelihood.

The good rows are those that do not stand apart, and a row rejoins them if the posterior's own draws
can explain it. Exact Bayes is right only if the law is. So the likelihood is shifted to the fit's
estimate, and tempered to its sandwich covariance, as far as ``evidence`` shows a need for that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mmd_scale.data.rows import COUNT, Block
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference.calibration import Calibration, calibrate
from mmd_scale.inference.surrogate import Quadratic, Shifted
from mmd_scale.inference.target import Target
from mmd_scale.inference.variational import approximate
from mmd_scale.matrices import inverse_of_positive
from mmd_scale.models.base import Law, Model
from mmd_scale.models.priors import Prior
from mmd_scale.objectives.contamination import CONTAMINATION
from mmd_scale.posterior import evidence, good_rows, streams
from mmd_scale.posterior.base import GoodRows, Posterior
from mmd_scale.posterior.gibbs import Gibbs
from mmd_scale.posterior.row_likelihood import RowLikelihood
from mmd_scale.posterior.surrogate import TOLERATED
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import LADDER, ScoresRegression, on_the_top_rung
from mmd_scale.types import Array

# Beyond this many rows, or rows times parameters, the fit's quadratic stands for the likelihood.
# These are round limits on the time, since each draw visits every row.
_MOST_ROWS, _MOST_NUMBERS = 2**15, 2**21
_ROUNDS = 4  # the most rounds in which rows may rejoin. One is usual
_TRIAL_DRAWS = 400  # over which a row's tail probability is averaged, to judge whether it rejoins
# Good rows that are this share of all rows are twice as many as any rival cluster.
_MAJORITY = 2 / 3
# The draws at which the likelihood is compared with its quadratic. Each costs a pass over the rows.
_CHECKED_DRAWS = 64
# The relative error in any standard deviation that calibrating by alpha alone may leave. A 95%
# interval that is so much too narrow covers 94.3%.
_TEMPERING_TOLERANCE = 0.03
# Two rules of thumb for a parameter that only the default prior holds. Both are in standard
# deviations of that prior, which is far wider than the posterior of a well-determined parameter.
_WIDEST_HELD = 0.05  # the largest posterior standard deviation of a coefficient that is held
_FURTHEST_HELD = 3  # the largest distance of the posterior's mean from the prior's centre
# A search starts at least so far inside any bound, in the units of ``Target.z``. On the bound
# itself z is infinite.
_INSIDE_BOUNDS = 0.3
# The step of finite differences, in units of 1 / sqrt(n), which is roughly a standard error.
_SHORT_STEP = 0.01
# A start's covariance is narrowed if the log density falls by more than this at one standard
# deviation, where a normal law's falls by 1/2.
_DEEPEST_FALL = 2.0
_MOST_HALVINGS = 30  # of such a standard deviation, which can narrow it by a factor of 1e9
#: A mean and a covariance, in a target's unbounded coordinates.
Normal = tuple[Array, Array]


def applies_to(estimate: Estimate) -> bool:
    """Return whether an estimate's posterior is drawn from the likelihood of its rows."""
    problem, model = estimate.problem, estimate.problem.model
    if estimate.by_prior:
        return True
    if not has_a_likelihood(problem):
        return False
    if isinstance(model, ScoresRegression):
        size = problem.data.size
        return size <= _MOST_ROWS and size * model.space.size <= _MOST_NUMBERS
    if problem.rule.rows_gone or (problem.summary and model.continuous):
        return False
    return _informative_rows(estimate) < evidence.MANY_ROWS


def _informative_rows(estimate: Estimate) -> float:
    """Return the number of rows, or a smaller number for counts that mostly have one value.

    That is twice the expected number of the other rows, such as rare events, which hold nearly all
    the information.
    """
    problem = estimate.problem
    if problem.model.continuous or not isinstance(problem.model, Law):
        return problem.data.count
    theta = problem.contamination.without_share(estimate.theta)
    median = Block(np.quantile(problem.data.subsample, [0.5], axis=0, method="lower"))
    chance_of_median = np.exp(RowLikelihood(problem.model, median).by_row(theta[None])).item()
    if not np.isfinite(chance_of_median):
        return problem.data.count
    return problem.data.count * min(2 * (1 - chance_of_median), 1.0)


def has_a_likelihood(problem: Problem) -> bool:
    """Return whether the model has a regular likelihood, and no option asks for the loss itself."""
    model = problem.model
    if problem.alpha or problem.wants_the_loss:
        return False
    if isinstance(model, ScoresRegression):
        return not model.specification.multilevel_terms
    return isinstance(model, Law) and model.has_a_regular_likelihood


def posterior_on_good_rows(
    estimate: Estimate, laws: Mapping[str, Any], prepare: Callable[[Gibbs], Posterior]
) -> Posterior | None:
    """Return the posterior, after any rows have rejoined that its own draws can explain.

    ``laws`` are the user's priors by name, and ``prepare`` tunes a sampler for a density. The
    result is None if the rows that are left out might as well be the good ones, since only the
    loss's posterior has a mode for each such set.
    """
    problem, units = estimate.problem, estimate.problem.model.units
    rows = problem.data
    if isinstance(problem.model, ScoresRegression):
        rows = rows.standardised(units.centre, units.bandwidth)
    are_counts = isinstance(problem.model, Law) and not problem.model.continuous
    block = rows.reduce(_tallied if are_counts else _itself, "rows", Block.joined)
    apart, may_rejoin = _initially_apart(estimate, block)
    model_laws = dict(laws)
    # A share of wrong labels has the same name, but is the model's own parameter, and stays.
    share_law = model_laws.pop(CONTAMINATION, None) if problem.contamination.estimated else None
    for _ in range(_ROUNDS):
        likelihood = RowLikelihood.of(problem.model, block.cut(~apart))
        bayes = _Bayes(estimate, likelihood, {**problem.model.prior, **model_laws})
        posterior = prepare(bayes.gibbs())
        good = GoodRows(likelihood.n, problem.data.count, share_law, bayes.runs_away)
        joining = _explained(posterior, block, apart & may_rejoin)
        if not joining.any():
            break
        apart = apart & ~joining
    calibration = estimate.calibration
    contested = good.kept < _MAJORITY * good.total
    if contested and calibration and len(estimate.close_rivals(calibration.alpha).values):
        return None
    facts = {**posterior.facts, "loss": "likelihood", "share_of_the_fit": bayes.share}
    if estimate.by_prior:
        estimate = bayes.as_estimate()
    return replace(posterior, estimate=estimate, good_rows=good, facts=facts)


def _itself(block: Block) -> Block:
    return block


def _tallied(block: Block) -> Block:
    """Return a block of one column with each distinct value once, with its weight and count."""
    values, which = np.unique(block.x[:, 0], return_inverse=True)
    weights, counts = (np.bincount(which, each) for each in (block.weights, block.counts))
    return Block(values[:, None], weights, {COUNT: counts})


def _initially_apart(estimate: Estimate, block: Block) -> tuple[Array, Array]:
    """Return two masks: the rows that stand apart from the fit, and those that may rejoin.

    A row may rejoin if only its response is in doubt, and not its covariates.
    """
    model = estimate.problem.model
    theta = estimate.problem.contamination.without_share(estimate.theta)
    regression = model if isinstance(model, ScoresRegression) else None
    if regression and on_the_top_rung(regression) and not estimate.by_prior:
        equations, limits = Equations(regression, block).at(theta[None]), regression.attachment
        assert limits
        attached = equations.attached(equations.compared(theta[None]))[0]
        return ~attached, equations.within(limits.squared_radius, limits.lowest, limits.highest)[0]
    likelihood = RowLikelihood.of(model, block)
    with np.errstate(all="ignore"):
        possible = np.isfinite(likelihood.by_row(theta[None])[0])
        chances = likelihood.tail_chances(theta[None])
    if estimate.by_prior:
        return ~possible | good_rows.far_from_the_rest(block.x[:, 0], block.counts), possible
    low_leverage = np.ones(len(block.x), bool)
    if regression:  # a row has low leverage if it keeps over half of its weight
        weights = Equations(regression, block).leverage_weights(regression.fitted_rung)[0]
        low_leverage = weights > 0.5
    elif model.continuous:  # a value on the support's lower end may have been rounded to it
        chances[0] = np.where(chances[0] == 0, _chances_if_rounded(model, block, theta), chances[0])
    far = good_rows.in_either_tail(chances, block.counts, block.counts.sum())
    return far | ~possible | ~low_leverage, low_leverage & possible


def _chances_if_rounded(model: Model, block: Block, theta: Array) -> Array:
    """Return each row's chance of a response that rounds to its own or less, of shape (1, rows).

    The step of rounding is the least gap between two responses.
    """
    gaps = np.diff(np.unique(block.x))
    step = gaps.min() if len(gaps) else 0.0
    upper_ends = block._replace(x=block.x + step / 2)
    with np.errstate(all="ignore"):
        return RowLikelihood(model, upper_ends).tail_chances(theta[None])[0]


def _explained(posterior: Posterior, block: Block, suspects: Array) -> Array:
    """Return the ``suspects`` that are not improbable under the posterior predictive law."""
    explained = np.zeros(len(suspects), bool)
    if suspects.any():
        rngs = {0: np.random.default_rng([posterior.seed, streams.REJOINING])}
        thetas = posterior.sampler.run(rngs, _TRIAL_DRAWS).draws[0]
        likelihood = RowLikelihood.of(posterior.estimate.problem.model, block.cut(suspects))
        with np.errstate(all="ignore"):
            chances = likelihood.tail_chances(thetas)
        counts = block.counts
        explained[suspects] = ~good_rows.in_either_tail(chances, counts[suspects], counts.sum())
    return explained


@dataclass(frozen=True)
class _Bayes:
    """The posterior of one set of good rows, under the user's prior ``laws``.

    ``fitted`` is the estimate from all the rows. The thetas here have no contamination.
    """

    fitted: Estimate
    likelihood: RowLikelihood
    laws: Mapping[str, Any]

    @cached_property
    def _theta(self) -> Array:
        """The estimate from all the rows."""
        return self.fitted.problem.contamination.without_share(self.fitted.theta)

    def _prior(self, laws: Mapping[str, Any]) -> Prior:
        """Return the prior with some laws by name, and the default for every other parameter."""
        space = self.fitted.problem.model.space
        return Prior(space, laws, self._theta, list(self.fitted.labels))

    @cached_property
    def _quadratic(self) -> Quadratic:
        """The likelihood's quadratic about the estimate."""
        steps = np.full(len(self._theta), _SHORT_STEP / self.likelihood.n**0.5)
        return Quadratic.of(self.likelihood, self._theta, steps)

    def _target_and_normal(
        self, laws: Mapping[str, Any], calibration: Calibration, centre: Array, shift: Array
    ) -> tuple[Target, Normal]:
        """Return a target, and the normal law that is nearest to it by a variational fit.

        The likelihood is moved by ``shift``, and is replaced by its quadratic if the two agree. A
        normal law at the peak would not serve: with many coefficients the scale there is near 0.
        """
        prior, hessian = self._prior(laws), self._quadratic.at.hessian
        on_the_quadratic = Target.around(
            Shifted(self._quadratic, shift), prior, calibration, centre, hessian
        )
        on_the_rows = replace(on_the_quadratic, loss=Shifted(self.likelihood, shift))
        mean = on_the_quadratic.z(centre[None], _INSIDE_BOUNDS)[0]
        covariance = on_the_quadratic.covariance_for(hessian)
        if self.fitted.converged and not self.fitted.by_prior:
            newton_step = np.linalg.lstsq(hessian, self._quadratic.at.gradient)[0]
            normal = on_the_quadratic.normal_near(self._theta - newton_step + shift, hessian)
            if _agree(on_the_quadratic, on_the_rows, normal):
                return on_the_quadratic, normal
        covariance = _narrowed(on_the_rows, mean, covariance)
        nearest = approximate(
            on_the_rows, mean, covariance, full_rank=True, rng=np.random.default_rng(0)
        )
        return on_the_rows, (nearest.mean, nearest.factor @ nearest.factor.T)

    def _exact_bayes(self, laws: Mapping[str, Any]) -> tuple[Target, Normal]:
        """Return the target of exact Bayes under some prior laws, and its nearest normal law."""
        no_shift = np.zeros_like(self._theta)
        return self._target_and_normal(laws, Calibration(self.likelihood.n), self._theta, no_shift)

    @cached_property
    def _under_default_prior(self) -> tuple[Target, Normal]:
        """Exact Bayes under the default prior, which is centred where the likelihood is."""
        return self._exact_bayes({})

    @cached_property
    def _likelihood_normal(self) -> Normal:
        """The likelihood's own centre and covariance in theta. On the top rung that is the fit."""
        if on_the_top_rung(self.fitted.problem.model):
            information = self.likelihood.n * self._quadratic.at.hessian
            return self._theta, inverse_of_positive(information)
        target, (mean, covariance) = self._under_default_prior
        return target.theta(mean[None])[0][0], covariance

    @cached_property
    def _has_errors(self) -> Array:
        """A mask of the coordinates of theta for which the fit has standard errors."""
        contamination = self.fitted.problem.contamination
        undetermined = contamination.without_share(self.fitted.local.undetermined)
        return ~(undetermined | self.fitted.by_prior)

    @cached_property
    def _fit_covariance(self) -> Array:
        """The covariance of the fit, as a calibrated posterior should have it."""
        size = len(self._theta)  # any contamination comes after these coordinates
        return self.fitted.calibrated_covariance[:size, :size]

    @cached_property
    def share(self) -> float:
        """How far the posterior is moved to the fit's centre and sandwich, from 0 to 1."""
        model, used = self.fitted.problem.model, self._has_errors
        if not used.any():
            return 0.0
        asked_for_a_kernel = isinstance(model, ScoresRegression) and (
            not model.keeps_tails or model.ladder != LADDER
        )
        are_rates = isinstance(model, ScoresRegression) and model.response_unit != 1
        weighted_or_dependent = self.fitted.score_covariance is not None
        if weighted_or_dependent or asked_for_a_kernel or are_rates:  # no true likelihood
            return 1.0
        if not (self.fitted.converged and used.all()):
            return 0.0
        theta, covariance = self._likelihood_normal
        variances, counts = np.diag(covariance), self.likelihood.block.counts
        influences = self.likelihood.row_gradients(theta) @ covariance
        shares = [evidence.of_the_spread(influences[:, used], variances[used], counts)]
        if not on_the_top_rung(model):
            widest = np.maximum(variances, np.diag(self._fit_covariance))
            gaps = (self._theta - theta)[used]
            shares.append(evidence.of_the_centre(gaps, widest[used], self.likelihood.n))
            shares.append(evidence.of_many_rows(_informative_rows(self.fitted)))
        return max(shares)

    def _calibration(self) -> Calibration:
        """Return the calibration that moves the covariance by ``share`` towards the fit's."""
        n = self.likelihood.n
        _, exact = self._likelihood_normal
        covariance = exact + self.share * (self._fit_covariance - exact)
        hessian = inverse_of_positive(exact) / n
        calibration = calibrate(hessian, covariance, self._has_errors) or Calibration(n)
        tempered = np.diag(exact) * n / calibration.alpha
        log_variance_ratios = np.log(tempered / np.diag(covariance))[self._has_errors]
        if np.abs(log_variance_ratios).max() < 2 * _TEMPERING_TOLERANCE:
            return Calibration(calibration.alpha)  # a linear map would bend a ridge
        return calibration

    @cached_property
    def _posterior(self) -> tuple[Target, Normal]:
        """The target under the user's prior, moved by ``share``, and its nearest normal law."""
        if not (self.laws or self.share):
            return self._under_default_prior
        if not self.share:
            return self._exact_bayes(self.laws)
        centre, _ = self._likelihood_normal
        shift = self.share * (self._theta - centre) * self._has_errors
        return self._target_and_normal(self.laws, self._calibration(), centre + shift, shift)

    def gibbs(self) -> Gibbs:
        """Return the posterior's density, and the normal law nearest to it."""
        target, normal = self._posterior
        assert isinstance(target.prior, Prior)
        prior_draws = target.z(target.prior.draws)
        return Gibbs(target, [normal], masses=np.ones(1), prior_draws=prior_draws, notes=[])

    @cached_property
    def runs_away(self) -> bool:
        """Whether only the default prior keeps some parameter from going to infinity."""
        target, (mean, covariance) = self._posterior
        prior = target.prior
        assert isinstance(prior, Prior)
        linear = [p.linear for p, _ in prior.space.free for _ in range(p.size)]
        loose = linear & (np.sqrt(np.diag(covariance)) > _WIDEST_HELD * prior.width)
        far = np.abs(mean - prior.centre) > _FURTHEST_HELD * prior.width
        has_the_default = prior.normal
        return bool((has_the_default & (loose | far)).any())

    def as_estimate(self) -> Estimate:
        """Return the posterior's centre in place of an estimate that the rows alone do not give."""
        target, (mean, covariance) = self._posterior
        size = len(mean)  # any contamination comes after these coordinates, and stays as it is
        theta = self.fitted.theta.copy()
        sandwich = self.fitted.sandwich.copy()
        theta[:size] = target.theta(mean[None])[0][0]
        sandwich[:size, :size] = covariance
        return replace(self.fitted, theta=theta, sandwich=sandwich)


def _agree(first: Target, second: Target, normal: Normal) -> bool:
    """Return whether two targets' log densities differ by nearly a constant, over a normal law."""
    z = np.random.default_rng(0).multivariate_normal(*normal, _CHECKED_DRAWS, method="cholesky")
    with np.errstate(invalid="ignore"):
        return bool((first.log_density(z) - second.log_density(z)).std() <= TOLERATED)


def _narrowed(target: Target, mean: Array, covariance: Array) -> Array:
    """Return the covariance, narrowed until the log density falls by under 2 at one deviation.

    A curvature says little where the posterior is a curved ridge, or ends at a wall.
    """
    factor = np.linalg.cholesky(covariance)
    at_the_mean = target.log_density(mean[None])
    for _ in range(_MOST_HALVINGS):
        densities = target.log_density(np.vstack([mean + factor.T, mean - factor.T]))
        falls = at_the_mean - densities.reshape(2, -1).mean(axis=0)
        too_far = ~(falls < _DEEPEST_FALL)  # as is a fall of NaN
        if not too_far.any():
            break
        factor[:, too_far] /= 2
    return factor @ factor.T
