"""The default posterior of a model with a density: the prior times the good rows' likelihood.

It is moved and tempered to the fit's centre and sandwich, as far as the rows show a need for it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mmd_scale.arrays import inverse_of_positive
from mmd_scale.data.rows import Block
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference.calibration import Calibration, calibrate
from mmd_scale.inference.surrogate import Quadratic, Shifted
from mmd_scale.inference.target import Target
from mmd_scale.inference.variational import approximate
from mmd_scale.models.priors import Prior
from mmd_scale.objectives.contamination import CONTAMINATION
from mmd_scale.posterior import evidence, good_rows
from mmd_scale.posterior.base import GoodRows, Posterior
from mmd_scale.posterior.gibbs import Gibbs
from mmd_scale.posterior.row_likelihood import RowLikelihood
from mmd_scale.posterior.surrogate import TOLERATED
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import LADDER, ScoresRegression, on_the_top_rung
from mmd_scale.types import Array

# Beyond so many rows, or rows times parameters, the fit's quadratic stands for the likelihood.
_MOST_ROWS, _MOST_NUMBERS = 2**15, 2**21
_ROUNDS, _TRIAL_DRAWS = 4, 400  # of letting rows rejoin; one round is usual
_MAJORITY = 2 / 3  # of the rows, which no other cluster can rival
_CHECKED = 64  # draws, at which the likelihood is compared with its quadratic
_ONE_NUMBER = 0.03  # the error in a deviation that tempering alone may leave
# A default prior that leaves a coefficient this share of its width is all that holds it.
_UNHELD = 0.05
_SHORT_STEP = 0.01  # of differences, in rough errors
_DEEPEST_FALL, _MOST_HALVINGS = 2.0, 30  # of the log density, a deviation from a start
#: A mean and a covariance, in a target's unbounded coordinates.
Normal = tuple[Array, Array]


def suits(estimate: Estimate) -> bool:
    """Return whether an estimate's posterior is drawn from the likelihood of its rows."""
    problem, model = estimate.problem, estimate.problem.model
    if estimate.by_prior:
        return True
    if not has_a_likelihood(problem):
        return False
    if isinstance(model, ScoresRegression):
        size = problem.data.size
        return size <= _MOST_ROWS and size * model.space.size <= _MOST_NUMBERS
    return not problem.summary and problem.data.count < evidence.MANY_ROWS


def has_a_likelihood(problem: Problem) -> bool:
    """Return whether the model has a regular likelihood, and no option asks for the loss itself."""
    model = problem.model
    if problem.alpha or problem.wants_the_loss:
        return False
    if isinstance(model, ScoresRegression):
        return not model.specification.penalties
    return model.has_a_regular_likelihood


def posterior_on_good_rows(
    estimate: Estimate, laws: Mapping[str, Any], prepare: Callable[[Gibbs], Posterior]
) -> Posterior | None:
    """Return the posterior, after any rows have rejoined that its own draws can explain.

    It is None if the rows that are left out might as well be the good ones. Only the loss has a
    mode for each such set.
    """
    problem, units = estimate.problem, estimate.problem.model.units
    rows = problem.data.standardised(units.centre, units.bandwidth)
    block = rows.reduce(_itself, "rows", Block.joined)
    apart, may_rejoin = _first_apart(estimate, block)
    own_laws = {name: law for name, law in laws.items() if name != CONTAMINATION}
    for _ in range(_ROUNDS):
        likelihood = RowLikelihood.of(problem.model, block.cut(~apart))
        bayes = _Bayes(estimate, likelihood, {**problem.model.prior, **own_laws})
        posterior = prepare(bayes.gibbs())
        good = GoodRows(likelihood.n, problem.data.count, laws.get(CONTAMINATION), bayes.unheld)
        joining = _explained(posterior, block, apart & may_rejoin)
        if not joining.any():
            break
        apart = apart & ~joining
    contested = good.kept < _MAJORITY * good.total and estimate.calibration
    if contested and len(estimate.close_rivals(contested.alpha).values):
        return None
    facts = {**posterior.facts, "loss": "likelihood", "share_of_the_fit": bayes.share}
    if estimate.by_prior:
        estimate = bayes.as_estimate()
    return replace(posterior, found=estimate, good_rows=good, facts=facts)


def _itself(block: Block) -> Block:
    return block


def _first_apart(estimate: Estimate, block: Block) -> tuple[Array, Array]:
    """Return the rows that stand apart from the fit, and those that their response may clear."""
    model, theta = (
        estimate.problem.model,
        estimate.problem.contamination.without_share(estimate.theta),
    )
    everywhere = np.ones(len(block.x), bool)
    if on_the_top_rung(model) and not estimate.by_prior:
        assert isinstance(model, ScoresRegression) and model.attachment
        equations, limits = Equations(model, block).at(theta[None]), model.attachment
        attached = equations.attached(equations.compared(theta[None]))[0]
        return ~attached, equations.within(limits.squared_radius, limits.lowest, limits.highest)[0]
    likelihood = RowLikelihood.of(model, block)
    with np.errstate(all="ignore"):
        possible = np.isfinite(likelihood.by_row(theta[None])[0])
        chances = likelihood.tail_chances(theta[None])
    if estimate.by_prior:
        return ~possible | good_rows.far_from_the_rest(block.x[:, 0], block.counts), possible
    if isinstance(model, ScoresRegression):
        everywhere = Equations(model, block).leverage_weights(model.kernel_shape)[0] > 0.5
    far = good_rows.in_either_tail(chances, block.counts, block.counts.sum())
    return far | ~possible | ~everywhere, everywhere & possible


def _explained(posterior: Posterior, block: Block, suspects: Array) -> Array:
    """Return the ``suspects`` that are not improbable under the posterior predictive law."""
    explained = np.zeros(len(suspects), bool)
    if suspects.any():
        rngs = {0: np.random.default_rng([posterior.seed, 0x60])}
        thetas = posterior.sampler.run(rngs, _TRIAL_DRAWS).draws[0]
        likelihood = RowLikelihood.of(posterior.found.problem.model, block.cut(suspects))
        with np.errstate(all="ignore"):
            chances = likelihood.tail_chances(thetas)
        counts = block.counts
        explained[suspects] = ~good_rows.in_either_tail(chances, counts[suspects], counts.sum())
    return explained


@dataclass(frozen=True)
class _Bayes:
    """The posterior of one set of good rows. Its thetas have no contamination."""

    fitted: Estimate
    likelihood: RowLikelihood
    laws: Mapping[str, Any]

    @cached_property
    def _estimate(self) -> Array:
        return self.fitted.problem.contamination.without_share(self.fitted.theta)

    def _prior(self, laws: Mapping[str, Any]) -> Prior:
        space = self.fitted.problem.model.space
        return Prior(space, laws, self._estimate, list(self.fitted.labels))

    @cached_property
    def _quadratic(self) -> Quadratic:
        """The likelihood's quadratic about the estimate."""
        steps = np.full(len(self._estimate), _SHORT_STEP / self.likelihood.n**0.5)
        return Quadratic.of(self.likelihood, self._estimate, steps)

    def _fitted(
        self, laws: Mapping[str, Any], calibration: Calibration, centre: Array, shift: Array
    ) -> tuple[Target, Normal]:
        """Return a target, on the quadratic if that is the same, and the normal law nearest to it.

        A peak would not serve: with many coefficients it lies where the scale is near 0.
        """
        prior, hessian = self._prior(laws), self._quadratic.at.hessian
        quick = Target.around(Shifted(self._quadratic, shift), prior, calibration, centre, hessian)
        on_the_rows = replace(quick, loss=Shifted(self.likelihood, shift))
        mean, covariance = quick.z(centre[None], 0.3)[0], quick.covariance_for(hessian)
        if self.fitted.converged and not self.fitted.by_prior:
            newton = np.linalg.lstsq(hessian, self._quadratic.at.gradient)[0]
            normal = quick.normal_near(self._estimate - newton + shift, hessian)
            if _agree(quick, on_the_rows, normal):
                return quick, normal
        covariance = _within_reach(on_the_rows, mean, covariance)
        nearest = approximate(on_the_rows, mean, covariance, True, np.random.default_rng(0))
        return on_the_rows, (nearest.mean, nearest.factor @ nearest.factor.T)

    @cached_property
    def _plain(self) -> tuple[Target, Normal]:
        """Exact Bayes under the default prior, which is centred where the likelihood is."""
        return self._fitted({}, Calibration(self.likelihood.n), self._estimate, 0 * self._estimate)

    @cached_property
    def _own_law(self) -> Normal:
        """The likelihood's own centre and covariance in theta. On the top rung that is the fit."""
        if on_the_top_rung(self.fitted.problem.model):
            information = self.likelihood.n * self._quadratic.at.hessian
            return self._estimate, inverse_of_positive(information)
        target, (mean, covariance) = self._plain
        return target.theta(mean[None])[0][0], covariance

    @cached_property
    def _used(self) -> Array:
        """The coordinates for which the fit has errors."""
        undetermined = self.fitted.problem.contamination.without_share(
            self.fitted.local.undetermined
        )
        return ~(undetermined | self.fitted.by_prior)

    @cached_property
    def _fit_covariance(self) -> Array:
        size = len(self._estimate)
        return self.fitted.calibrated_covariance[:size, :size]

    @cached_property
    def share(self) -> float:
        """How far the posterior is moved to the fit's centre and sandwich, from 0 to 1."""
        model, used = self.fitted.problem.model, self._used
        if not used.any():
            return 0.0
        asked_for_a_kernel = isinstance(model, ScoresRegression) and (
            not model.keeps_tails or model.ladder != LADDER
        )
        if self.fitted.spread or asked_for_a_kernel:
            return 1.0
        if not (self.fitted.converged and used.all()):
            return 0.0
        theta, covariance = self._own_law
        variances, counts = np.diag(covariance), self.likelihood.block.counts
        influences = self.likelihood.row_gradients(theta) @ covariance
        shares = [evidence.of_the_spread(influences[:, used], variances[used], counts)]
        if not on_the_top_rung(model):
            widest = np.maximum(variances, np.diag(self._fit_covariance))
            gaps = (self._estimate - theta)[used]
            shares.append(evidence.of_the_centre(gaps, widest[used], self.likelihood.n))
            shares.append(evidence.of_many_rows(self.fitted.problem.data.count))
        return max(shares)

    def _calibration(self) -> Calibration:
        """Return what takes the likelihood's covariance its ``share`` of the way to the fit's."""
        exact, n = self._own_law[1], self.likelihood.n
        covariance = exact + self.share * (self._fit_covariance - exact)
        calibration = calibrate(
            inverse_of_positive(exact) / n, covariance, self._used
        ) or Calibration(n)
        tempered = np.diag(exact) * n / calibration.alpha
        if np.abs(np.log(tempered / np.diag(covariance)))[self._used].max() < 2 * _ONE_NUMBER:
            return Calibration(calibration.alpha)  # a linear map would bend a ridge
        return calibration

    @cached_property
    def _posterior(self) -> tuple[Target, Normal]:
        if not (self.laws or self.share):
            return self._plain
        if not self.share:
            exact = Calibration(self.likelihood.n)
            return self._fitted(self.laws, exact, self._estimate, 0 * self._estimate)
        centre = self._own_law[0]
        shift = self.share * (self._estimate - centre) * self._used
        return self._fitted(self.laws, self._calibration(), centre + shift, shift)

    def gibbs(self) -> Gibbs:
        """Return the posterior's density, and the normal law nearest to it."""
        target, normal = self._posterior
        assert isinstance(target.prior, Prior)
        prior_draws = target.z(target.prior.draws)
        return Gibbs(target, [normal], np.ones(1), prior_draws, [])

    @cached_property
    def unheld(self) -> bool:
        """Whether only the default prior keeps some parameter from running away."""
        target, (mean, covariance) = self._posterior
        prior = target.prior
        assert isinstance(prior, Prior)
        linear = [p.linear for p, _ in prior.space.free for _ in range(p.size)]
        loose = linear & (np.sqrt(np.diag(covariance)) > _UNHELD * prior.width)
        far = np.abs(mean - prior.centre) > 3 * prior.width
        return bool((prior.normal & (loose | far)).any())

    def as_estimate(self) -> Estimate:
        """Return the posterior's centre in place of an estimate that the rows alone do not give."""
        target, (mean, covariance) = self._posterior
        size, theta, sandwich = (
            len(mean),
            self.fitted.theta.copy(),
            self.fitted.sandwich.copy(),
        )
        theta[:size] = target.theta(mean[None])[0][0]
        sandwich[:size, :size] = covariance
        return replace(self.fitted, theta=theta, sandwich=sandwich)


def _agree(first: Target, second: Target, normal: Normal) -> bool:
    """Return whether two targets have the same density at some draws of a normal law."""
    z = np.random.default_rng(0).multivariate_normal(*normal, _CHECKED, method="cholesky")
    with np.errstate(invalid="ignore"):
        return bool((first.log_density(z) - second.log_density(z)).std() <= TOLERATED)


def _within_reach(target: Target, mean: Array, covariance: Array) -> Array:
    """Return the covariance, narrowed until the log density falls by about 1/2 along each axis.

    A curvature says little where the posterior is a curved ridge, or ends at a wall.
    """
    factor = np.linalg.cholesky(covariance)
    level = target.log_density(mean[None])
    for _ in range(_MOST_HALVINGS):
        densities = target.log_density(np.vstack([mean + factor.T, mean - factor.T]))
        too_far = ~(level - densities.reshape(2, -1).mean(axis=0) < _DEEPEST_FALL)
        if not too_far.any():
            break
        factor[:, too_far] /= 2
    return factor @ factor.T
