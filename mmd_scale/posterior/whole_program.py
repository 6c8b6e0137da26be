"""The posterior of a NumPyro program that is run whole, by NumPyro's NUTS on its good rows."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from mmd_scale.models.bound_program import BoundProgram
from mmd_scale.models.program_sites import is_latent
from mmd_scale.posterior import evidence, good_rows, streams
from mmd_scale.regression import tails
from mmd_scale.regression.level_starts import MAD_TO_DEVIATION
from mmd_scale.regression.observations import Scores
from mmd_scale.types import Array

#: A round limit on the time, since every step of a chain visits all the rows.
MOST_ROWS = 100_000
_WARM_UP = 700  # steps of a chain, in which NUTS must tune its step size and mass matrix
_LEAST_DRAWS = 500  # of a chain, since fewer would judge the rows too roughly
_ACCEPTANCE = 0.9  # above NumPyro's 0.8, since hierarchical posteriors have narrow necks
_MOST_DENSE = 20  # the most parameters for a dense mass matrix, which the warm-up must learn
_ROUNDS = 6  # the most trial chains; clean rows take one, and bad rows two or three
# A row whose normal score is beyond this many robust standard deviations is left out of the next
# trial chain, and rejoins if that explains it. Less would cost rounds, and more hide outliers.
_SUSPECT = 3.5
_MOST_NUMBERS = 2**22  # draws times rows by which the rows are judged: 32 MB for each array
_LEAST_JUDGING_DRAWS = 100  # however many the rows are; a mean over them has a tenth of their noise
# A continuous law's scores are taken to spread at least so much, or ties would make all suspect.
_LEAST_SPREAD = 0.1
# A ratio of variances over n draws is allowed a relative error of this over sqrt(n). That is about
# twice the sqrt(2 / n) of one variance over independent draws.
_MONTE_CARLO_NOISE = 3
_LOG_DENSITY_SD = 0.5**0.5  # the standard deviation of a normal variable's log density


class Chain(NamedTuple):
    """The draws of each sample and deterministic site, and the sampler's diagnostics."""

    values: dict[str, Array]
    stats: dict[str, Array]


class WholeRun(NamedTuple):
    """Chains, a mask of the rows that they ``kept``, and the ``power`` of their likelihood."""

    chains: list[Chain]
    kept: Array
    power: float


@dataclass(frozen=True)
class Runner:
    """Runs a program's chains. The kept rows are an argument, so JAX compiles only once."""

    program: BoundProgram
    draws: int
    seed: int

    @functools.cached_property
    def _compiled(self) -> Any:
        """The compiled function from a key, the kept rows and a power to draws and diagnostics."""
        import jax
        from numpyro.infer import NUTS

        latent = [site for site in self.program.sites().values() if is_latent(site)]
        size = sum(
            np.size(site["value"]) for site in latent if site["name"] != self.program.response
        )
        kernel = NUTS(self.program, target_accept_prob=_ACCEPTANCE, dense_mass=size <= _MOST_DENSE)

        def chain(key: Any, *kept_and_power: Any) -> Any:
            def step(state: Any, _: None) -> tuple[Any, Any]:
                state = kernel.sample(state, kept_and_power, {})
                stats = {
                    "lp": -state.potential_energy,
                    "acceptance_rate": state.accept_prob,
                    "diverging": state.diverging,
                    "energy": state.energy,
                    "n_steps": state.num_steps,
                }
                return state, (state.z, stats)

            first = kernel.init(key, _WARM_UP, None, kept_and_power, {})
            _, steps = jax.lax.scan(step, first, length=_WARM_UP + max(self.draws, _LEAST_DRAWS))
            z, stats = jax.tree.map(lambda each: each[_WARM_UP:], steps)
            return jax.vmap(kernel.postprocess_fn(kept_and_power, {}))(z), stats

        return jax.jit(chain)

    def key(self, *numbers: int) -> Any:
        """Return JAX's key for one use of the seed."""
        import jax

        return jax.random.key(np.random.default_rng([self.seed, *numbers]).integers(2**31))

    def chain(self, number: int, kept: Array, power: float = 1.0) -> Chain:
        """Return one chain, on the likelihood of the ``kept`` rows raised to a ``power``.

        Its ``number`` picks its random stream. It has ``draws`` draws, or 500 if that is more.
        """
        import jax

        values, stats = jax.tree.map(np.asarray, self._compiled(self.key(number), kept, power))
        if not np.isfinite(stats["lp"]).all():
            raise ValueError(
                "the program gives the data no density at any values that were tried: look for "
                "gaps in the columns that it reads, and for rows outside its law's support"
            )
        return Chain(values, stats)

    @functools.cached_property
    def _by_row(self) -> Any:
        import jax

        def for_one_draw(values: Any, key: Any) -> tuple[Any, Any, Any]:
            _, law = self.program.at(values, key)
            new = law.sample(key)
            return law.log_prob(self.program.observed), new, law.log_prob(new)

        return jax.jit(jax.vmap(for_one_draw))

    def by_row(self, values: dict[str, Array], number: int) -> list[Array]:
        """Return three arrays of shape (draws, rows), given draws of the sites' ``values``.

        They are the rows' log likelihoods, new responses, and the new responses' log likelihoods.
        """
        import jax

        draw_count = len(next(iter(values.values())))
        keys = jax.random.split(self.key(streams.NEW_RESPONSES, number), draw_count)
        return [np.asarray(each) for each in self._by_row(values, keys)]


def run(runner: Runner, chains: int) -> WholeRun:
    """Return the chains on the good rows, tempered as far as the rows show a need for it.

    Far rows start outside, or they would inflate the noise and hide. Then each trial chain lets
    the rows rejoin that it can explain, and tries the next without any that it makes suspect.
    """
    observed = runner.program.observed
    possible = _possible(runner.program)
    kept = possible & ~good_rows.far_from_the_rest(observed, np.ones(len(observed)))
    once_left_out = ~kept
    for _ in range(_ROUNDS):
        trial = runner.chain(0, kept)
        check = _PredictiveCheck.of(runner, trial, kept)
        suspects = check.suspects & ~once_left_out
        next_kept = possible & ~suspects & (kept | ~check.apart)
        if np.array_equal(next_kept, kept):
            break
        kept, once_left_out = next_kept, once_left_out | suspects
    else:
        trial = runner.chain(0, kept)
    power = check.power()
    first = trial if power == 1 else runner.chain(0, kept, power)
    rest = [runner.chain(number, kept, power) for number in range(1, chains)]
    return WholeRun([first, *rest], kept, power)


def _possible(program: BoundProgram) -> Array:
    """Return which rows lie in the response's support, unless that moves with the parameters."""
    import jax

    def inside_at_a_prior_draw(seed: int) -> Array:
        _, law = program.at({}, jax.random.key(seed))
        return np.asarray(law.support(program.observed))

    inside, inside_again = inside_at_a_prior_draw(0), inside_at_a_prior_draw(1)
    support_moves = (inside != inside_again).any()
    return np.isfinite(program.observed) & (inside | support_moves)


@dataclass(frozen=True)
class _PredictiveCheck:
    """The rows against new responses from a trial chain. Arrays have the shape (draws, rows).

    A row's surprise is how far its log density lies under that of new responses, scaled so that for
    a normal law it is the squared normal score. It needs no distribution function.

    Three arrays have one axis. ``signs`` is -1 for a row under the median of its new responses, and
    otherwise 1. ``kept`` marks the rows of the trial chain. ``log_posteriors`` has each draw's log
    density.
    """

    log_likelihoods: Array
    surprises: Array
    signs: Array
    discrete: bool
    kept: Array
    log_posteriors: Array

    @classmethod
    def of(cls, runner: Runner, trial: Chain, kept: Array) -> _PredictiveCheck:
        """Return how surprising each row is under a trial chain, which was run on the ``kept``."""
        first_draws = slice(max(_MOST_NUMBERS // len(kept), _LEAST_JUDGING_DRAWS))
        values = {name: draws[first_draws] for name, draws in trial.values.items()}
        log_likelihoods, new, new_log_likelihoods = runner.by_row(values, 0)
        # An impossible row gets a finite value, so that means and medians stay defined.
        log_likelihoods = np.nan_to_num(log_likelihoods, nan=-1e100, neginf=-1e100)
        usual = new_log_likelihoods.mean(axis=0)
        spread = np.maximum(new_log_likelihoods.std(axis=0), _LOG_DENSITY_SD)
        surprises = np.maximum(1 + 2 * _LOG_DENSITY_SD * (usual - log_likelihoods) / spread, 0)
        signs = np.where(runner.program.observed < np.median(new, axis=0), -1.0, 1.0)
        discrete = bool((new % 1 == 0).all())
        return cls(
            log_likelihoods, surprises, signs, discrete, kept, trial.stats["lp"][first_draws]
        )

    @functools.cached_property
    def _absolute_scores(self) -> Array:
        """The size of each row's normal score, which is the root of its median surprise."""
        return np.sqrt(np.median(self.surprises, axis=0))

    @functools.cached_property
    def _scores(self) -> Array:
        """Each row's normal score, over the spread of those of the kept rows if that is wider."""
        return self.signs * self._absolute_scores / self._robust_spread(1.0)

    def _robust_spread(self, least: float) -> float:
        """Return the kept rows' standard deviation of scores, from their median, or ``least``.

        Bad rows inflate the fitted noise, so the others' scores may be much under 1.
        """
        return max(MAD_TO_DEVIATION * float(np.median(self._absolute_scores[self.kept])), least)

    @property
    def suspects(self) -> Array:
        """A mask of the kept rows that are far from the others, even if they inflated the noise."""
        all_rows_alike = len(np.unique(self.signs * np.round(self.log_likelihoods[0], 9))) < 2
        if all_rows_alike:
            return np.zeros(len(self.kept), bool)
        spread = self._robust_spread(1.0 if self.discrete else _LEAST_SPREAD)
        return self.kept & (self._absolute_scores > np.maximum(_SUSPECT * spread, tails.NEAREST))

    @property
    def apart(self) -> Array:
        """A mask of the rows that are left out, improbable, and beyond a valley in the scores."""
        chances = chdtrc(1, self.surprises) / 2  # of a response as far out in the same tail
        if self.discrete:  # a count's tail holds at least its own mass
            chances = np.maximum(chances, np.exp(self.log_likelihoods))
        left_out, ones = ~self.kept, np.ones((1, len(self.kept)))
        improbable = np.zeros(len(left_out), bool)
        improbable[left_out] = good_rows.improbable(
            chances[:, left_out], ones[0, left_out], len(left_out)
        )
        likeness = tails.bulk_likeness(Scores(self._scores[None], None), ones)
        points = tails.Points(self._scores[None], ones, ones)
        below, above = tails.reaches(points, tails.RESPONSES, likeness)
        return improbable & ((self._scores < -below) | (self._scores > above))

    def power(self) -> float:
        """Return the likelihood's power: 1, or less if the rows vary more than their law says.

        The variances of the rows' log likelihoods over the draws add up to tr(H^-1 J), as in WAIC.
        Under a right law that is the number of parameters that the rows determine, which is twice
        the covariance of their total with the log posterior. The power undoes the ratio of the two.
        """
        log_likelihoods = self.log_likelihoods[:, self.kept]
        variances = log_likelihoods.var(axis=0)
        determined = 2 * np.cov(log_likelihoods.sum(axis=1), self.log_posteriors)[0, 1]
        if min(determined, variances.sum()) < 1:  # the prior decides
            return 1.0
        ratio = variances.sum() / determined
        error_from_rows = np.linalg.norm(variances) / variances.sum()
        error_from_draws = _MONTE_CARLO_NOISE / len(log_likelihoods) ** 0.5
        z_statistic = np.log(ratio) / np.hypot(error_from_rows, error_from_draws)
        return float(ratio ** -evidence.from_z_statistics(np.array([z_statistic])))
