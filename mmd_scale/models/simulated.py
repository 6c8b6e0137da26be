"""Users' models as frozen points, so that the loss is one fixed function of theta.

The constants that give no derivation are rules of thumb. A fit measures the error that its
points leave, by replicates, and adds that to the standard errors.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.special import ndtri, softmax

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.models.base import Numerics
from mmd_scale.models.custom import UserModel
from mmd_scale.models.parameters import LOG_PRIOR_WIDTH, PRIOR_WIDTH, Parameter, Space, Values
from mmd_scale.models.points import PointModel, Pullback
from mmd_scale.models.units import FAR, Standardization
from mmd_scale.types import Array

# Further sets of random numbers. With the model's own, they give its Monte Carlo error to a fifth.
_REPLICATES = 11
_BATCH = 256  # draws, and rows, for one stochastic gradient
_POINTS = 256  # in each of a law's two halves at level 0. Each level doubles them.
# Arbitrary tags that keep these random numbers apart from the seed's others.
_POINTS_STREAM, _DESCENT_STREAM = 0x51, 0x5C

# A coordinate's unit is found by a trial step, which grows until it moves the points.
_FIRST_TRIAL = 1e-9  # times the parameter's size: far too small, so that no value is wild
_TRIAL_GROWTH = 4  # the factor from one trial to the next
_TRIAL_MOVE = 0.02  # bandwidths, on average: enough to measure, and little enough to be linear
_LONGEST_TRIAL = 1e30  # of a linear coordinate, which only ends the search for one with no effect
_LONGEST_LOG_TRIAL = 0.05  # of a logarithm or a logit, which is a change of about 5%
_SIZE_OF_ZERO = 1e-12  # stands for the size of a start of 0, and is under any likely unit
_LEAST_MOVE = 1e-9  # bandwidths, which keeps the unit finite if the points do not move
# The points move by jumps, as counts do, if this share of the trial step moves under half as many.
_SLIGHT_STEP = 1 / 64
_STEP_ACROSS_JUMPS = 0.1  # the step of finite differences in theta then, which spans many jumps
# A search tries the user's start, and this many random thetas at each of these distances from it.
_START_DISTANCES, _START_COUNTS = (0.0, 0.5, 1.5, 4.0), (1, 15, 16, 16)

_CHECKED_DRAWS = 2**14  # whose mean score must be 0. Its standard error is under 1% of its size.
_SCORE_ERRORS = 6  # the standard errors that are allowed, which chance exceeds once in 500 million
_DRAWS_PER_POINT = 256  # of a score model, whose points are order statistics
_PATH_NODES = 4  # of the Gauss-Legendre rule for a log weight, which is exact up to degree 7


class _Frozen(PointModel):
    """A user's model whose random numbers are drawn once, and then serve for every theta."""

    #: Each ``level`` doubles the points, and each ``replicate`` has other random numbers.
    level = replicate = 0
    tries = 4
    stepped = True

    def __init__(self, definition: UserModel, fixed: Mapping[str, Any], d: int) -> None:
        self.definition: Any = definition
        self.spreads = dict.fromkeys(definition.names, 1.0)
        super().__init__(fixed, d)

    def parameters(self, units: Standardization) -> list[Parameter]:
        user, parameters = self.definition, []
        for name, start, ends in zip(user.names, user.start, user.bounds, strict=True):
            low, high = ends
            p = Parameter(name, (), low, high, closed=tuple(filter(np.isfinite, ends)))
            origin, spread = p.encode(np.array([start])).item(), self.spreads[name]
            width = PRIOR_WIDTH if p.linear else LOG_PRIOR_WIDTH / spread
            parameters.append(replace(p, origin=origin, spread=spread, width=width))
        return parameters

    def _rescale_coordinates(self, factors: Array) -> Self:
        """Return a copy with a new unit for each free coordinate.

        A linear coordinate's unit is multiplied by its factor. That of a logarithm or a logit
        becomes its factor, up to 1.
        """
        spreads = self.spreads | {
            name: self.spreads[name] * factor if p.linear else min(factor, 1.0)
            for name, factor, (p, _) in zip(
                self.space.labels, factors, self.space.free, strict=True
            )
        }
        other = self.changed(spreads=spreads)
        return other.changed(space=Space(other.parameters(self.units), self.fixed))

    def self_embedding(self, y: Array, weights: Array, gradient: bool) -> Array:
        """Return E k(y, Y) at each point, with Y from the other of two independent halves.

        No point meets its own half, so the term A has no bias.
        """
        halves = y.reshape(len(y), 2, -1, y.shape[2])
        others = halves[:, ::-1].reshape(2 * len(y), -1, y.shape[2])
        doubled = 2 * weights.reshape(len(y), 2, -1)[:, ::-1].reshape(2 * len(y), -1)
        field = self.units.kernel.embedding(halves.reshape(others.shape), others, doubled, gradient)
        return field.reshape(*weights.shape, -1)

    def _for_the_user(self, thetas: Array) -> Array:
        """Return thetas as the user's functions take them: all parameters, in the user's units."""
        return np.column_stack(list(self.space.with_held(thetas).values()))

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([self.units.seed, self.replicate, _POINTS_STREAM])

    def state(self) -> dict[str, Any]:
        return {"level": self.level}

    def replicates(self) -> list[Self]:
        return [self.changed(replicate=1 + i)._freeze() for i in range(_REPLICATES)]

    def _freeze(self) -> Self:
        """Return a copy with the random numbers of its level and its replicate drawn."""
        raise NotImplementedError

    def _check_output(
        self, source: str, out: Array, user_theta: Array, size: int, strict: bool
    ) -> Array:
        """Return the user's rows as floats. Refuse a bad shape, NaN and, if strict, infinity."""
        rows = np.asarray(out, float)
        if rows.shape != (size, self.d) and (self.d > 1 or rows.shape != (size,)):
            wanted = f"({size}, {self.d})" if self.d > 1 else f"({size},) or ({size}, 1)"
            raise ValueError(f"{source} returned shape {rows.shape}; the data calls for {wanted}")
        if np.isnan(rows).any() or (strict and np.isinf(rows).any()):
            at = dict(zip(self.definition.names, user_theta.tolist(), strict=True))
            raise ValueError(
                f"{source} returned NaN or infinity at {at}; mend it, or set bounds that leave "
                "such values out"
            )
        return rows

    def _standardise(self, rows: Array) -> Array:
        z = (rows.reshape(-1, self.d) - self.units.centre) / self.units.bandwidth
        return np.clip(z, -FAR, FAR)


class Simulated(_Frozen):
    """A ``Simulator``'s model: its output for two independent scrambles of a Sobol sequence."""

    name = "simulator"
    numerics = Numerics(levels=3, random=True)
    bandwidth_by_column = True
    noise: Array

    def bandwidth_by_rule(self, rule: str, sample: Array) -> Array:
        """Return a bandwidth for each column apart, since their units may differ."""
        if self.d == 1:
            return bandwidths.by_rule(rule, sample)
        return bandwidths.by_column(rule, sample)

    def bound(self, units: Standardization) -> Self:
        """Return the model in the data's standard units, after checking the simulator.

        Each coordinate is scaled so that a unit step moves the points by about a bandwidth.
        """
        model = super().bound(units)._freeze()
        start = model._for_the_user(np.zeros((1, model.space.size)))[0]
        first = model._simulate(start, model.noise, strict=True)
        if not np.array_equal(first, model._simulate(start, model.noise)):
            raise ValueError(
                "simulate gave two results for one theta and noise: "
                "it must take all its randomness from noise"
            )
        model._check_rows_are_independent(start, first)
        factors, jumps = np.ones(model.space.size), np.zeros(model.space.size, bool)
        for j in range(model.space.size):
            factors[j], jumps[j] = model._unit_and_jumps(j)
        discontinuous = bool(jumps.any())
        step = _STEP_ACROSS_JUMPS if discontinuous else self.step
        return model._rescale_coordinates(factors).changed(discontinuous=discontinuous, step=step)

    def _unit_and_jumps(self, j: int) -> tuple[float, bool]:
        """Return the step in coordinate j that moves the points a bandwidth, and if they jump."""
        p = self.space.free[j][0]
        size = (abs(p.origin) or _SIZE_OF_ZERO) if p.linear else 1.0
        longest = _LONGEST_TRIAL if p.linear else _LONGEST_LOG_TRIAL
        step = _FIRST_TRIAL * size
        while step < longest and self._distances_moved(j, step).mean() < _TRIAL_MOVE:
            step *= _TRIAL_GROWTH
        moved = self._distances_moved(j, step)
        if not moved.any() and p.linear:
            raise ValueError(f"simulate does not depend on {p.name!r}: fix it or leave it out")
        moved_slightly = self._distances_moved(j, step * _SLIGHT_STEP)
        jumps = np.count_nonzero(moved_slightly) < np.count_nonzero(moved) / 2
        return step / max(moved.mean(), _LEAST_MOVE), bool(jumps)

    def _check_rows_are_independent(self, start: Array, rows: Array) -> None:
        """Refuse a simulator unless shuffling the noise shuffles the rows, and no more."""
        order = self._rng().permutation(len(rows))
        shuffled = self._simulate(start, self.noise[order])
        # Single precision, or another order of a matrix product's terms, changes the last digits.
        if np.allclose(shuffled, rows[order], rtol=1e-5, atol=1e-4 * np.std(rows, axis=0)):
            return
        if np.array_equal(shuffled, rows):
            raise ValueError(
                "simulate ignores its noise, or the order of its rows: its result is the same "
                "when they are shuffled. Make row i from row i of noise, with no generator or sort"
            )
        raise ValueError(
            "simulate mixes its rows: row i must depend on row i of noise alone, as the rows of "
            "the model are independent. To simulate a series, give each row a whole one of its "
            "own through noise_dim"
        )

    def _distances_moved(self, j: int, step: float) -> Array:
        """Return how far a step in coordinate j moves each point, in bandwidths and at most 1."""
        thetas = np.outer([0, step], np.eye(self.space.size)[j])
        before, after = self.points(thetas, thetas)[0]
        return np.minimum(np.linalg.norm(after - before, axis=1), 1.0)

    def _freeze(self) -> Self:
        from scipy.stats import qmc

        rng, user = self._rng(), self.definition
        halves = [
            qmc.Sobol(user.noise_dim, bits=52, seed=rng).random(_POINTS * 2**self.level)
            for _ in range(2)
        ]
        return self.changed(noise=self._noise_from_uniform(np.vstack(halves)))

    def _noise_from_uniform(self, uniform: Array) -> Array:
        """Return the noise that the user asked for, from uniform numbers that may be 0."""
        uniform = np.clip(uniform, 2.0**-53, None)  # the least positive value of NumPy's generator
        return ndtri(uniform) if self.definition.noise == "normal" else uniform

    def tuned(self, thetas: Array, level: int) -> Self:
        return self.changed(level=level)._freeze()

    def _simulate(self, user_theta: Array, noise: Array, strict: bool = False) -> Array:
        """Return the user's rows for some noise, after checking them."""
        out = self.definition.simulate(user_theta.copy(), noise.copy())
        return self._check_output("simulate", out, user_theta, len(noise), strict)

    def counts(self, thetas: Array) -> Array:
        return np.full(len(thetas), len(self.noise))

    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        with np.errstate(over="ignore"):
            y = [
                self._standardise(self._simulate(v, self.noise)) for v in self._for_the_user(thetas)
            ]
        return np.array(y), np.full((len(thetas), len(self.noise)), 1 / len(self.noise))

    def points_and_pullback(self, thetas: Array) -> tuple[Array, Array, Pullback]:
        if self.definition.pullback is None:
            return super().points_and_pullback(thetas)
        return *self.points(thetas, thetas), lambda by_point, _: self._pullback(thetas, by_point)

    def _pullback(self, thetas: Array, by_point: Array) -> Array:
        """Return gradients in theta from those in the points, by the user's own chain rule."""
        user = self.definition
        assert user.pullback
        user_thetas = self._for_the_user(thetas)
        shape = self._simulate(user_thetas[0], self.noise).shape
        terms = []
        for cotangents in by_point / self.units.bandwidth:
            pulled = np.array(
                [
                    user.pullback(v, self.noise, c.reshape(shape))
                    for v, c in zip(user_thetas, cotangents, strict=True)
                ],
                float,
            )
            if pulled.shape != user_thetas.shape or np.isnan(pulled).any():
                raise ValueError(
                    f"pullback must return {len(user.names)} numbers, none of them NaN"
                )
            terms.append(self.space.pullback(thetas, dict(zip(user.names, pulled.T, strict=True))))
        return np.array(terms)

    def candidates(self, rows: Array) -> Array:
        distances = np.repeat(_START_DISTANCES, _START_COUNTS)[:, None]
        return self._rng().standard_normal((len(distances), self.space.size)) * distances

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        user_theta = np.array([values[name] for name in self.definition.names])
        noise = self._noise_from_uniform(rng.random((size, self.definition.noise_dim)))
        return self._simulate(user_theta, noise).reshape(size, self.d)


class Scored(_Frozen):
    """A ``ScoreModel``'s model: draws at one theta, the anchor, reweighted for other thetas.

    This is importance sampling, with likelihood ratios from the score. It serves only near the
    anchor, so stochastic gradient descent first brings the anchor near the estimate.
    """

    name = "score model"
    numerics = Numerics(levels=2, random=True)
    fixed_points = True
    anchor: Array
    drawn: Array

    def bound(self, units: Standardization) -> Self:
        """Return the model in the data's standard units, after checking that the score averages 0.

        Each coordinate is scaled by the spread of its score.
        """
        model = super().bound(units)
        start = np.zeros(model.space.size)
        _, score = model._draws_and_scores(start, _CHECKED_DRAWS, model._rng())
        spread = np.sqrt((score**2).mean(axis=0))
        for name, mean, size in zip(model.space.labels, score.mean(axis=0), spread, strict=True):
            if not abs(mean) < _SCORE_ERRORS * size / _CHECKED_DRAWS**0.5:
                raise ValueError(
                    f"the score for {name!r} does not average 0 over the model's own draws: it is "
                    "wrong, or the support moves with that parameter. "
                    "A Simulator handles the latter"
                )
        return model._rescale_coordinates(1 / spread).tuned(start[None], 0)

    def approached(self, sample: Array, descend: Callable[..., Array]) -> Self:
        rng = np.random.default_rng([self.units.seed, _DESCENT_STREAM])
        anchor = descend(lambda theta: self._score_gradient(sample, theta, rng), self.anchor)
        return self.tuned(anchor[None], 0)

    def _score_gradient(self, rows: Array, theta: Array, rng: np.random.Generator) -> Array:
        """Return a stochastic gradient of the loss, with a leave-one-out baseline.

        It estimates 2 E[(k(Y, Y') - mean k(x, Y)) score(Y)].
        """
        kernel = self.units.kernel
        y, score = self._draws_and_scores(theta, _BATCH, rng)
        x = rows[rng.integers(len(rows), size=_BATCH)]
        witness = (kernel.field(y, y)[:, 0] - 1) / (_BATCH - 1) - kernel.field(y, x)[:, 0] / _BATCH
        return 2 * (witness - witness.mean()) @ score / (_BATCH - 1)

    def _draws_and_scores(
        self, theta: Array, size: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return new standardised draws, and their scores in theta."""
        user_theta = self._for_the_user(theta[None])[0]
        rows = self._sample(user_theta, size, rng)
        by_name = dict(
            zip(self.definition.names, self._score(user_theta, rows, strict=True).T, strict=True)
        )
        return self._standardise(rows), self.space.pullback(theta[None], by_name)

    def _sample(self, user_theta: Array, size: int, rng: np.random.Generator) -> Array:
        """Return the user's draws, after checking them."""
        return self._check_output(
            "sample", self.definition.sample(user_theta, size, rng), user_theta, size, strict=True
        )

    def _score(self, user_theta: Array, rows: Array, strict: bool = False) -> Array:
        """Return the user's scores as (rows, parameters). If ``strict``, they must be finite."""
        score = np.asarray(self.definition.score(user_theta, rows), float)
        wanted = (len(rows), len(user_theta))
        if score.shape != wanted and (len(user_theta) > 1 or score.shape != wanted[:1]):
            raise ValueError(f"score returned shape {score.shape}, not {wanted}")
        if strict and not np.isfinite(score).all():
            raise ValueError(f"score returned NaN or infinity at theta = {user_theta.tolist()}")
        return score.reshape(wanted)

    def tuned(self, thetas: Array, level: int) -> Self:
        return self.changed(anchor=thetas[0], level=level)._freeze()

    def _freeze(self) -> Self:
        """Return a copy whose points are evenly spaced order statistics of many draws.

        Those are far more even than as few plain draws would be.
        """
        rng = self._rng()
        user_theta = self._for_the_user(self.anchor[None])[0]
        halves = []
        for _ in range(2):
            rows = self._sample(user_theta, _POINTS * 2**self.level * _DRAWS_PER_POINT, rng)
            order = np.argsort(rows.reshape(len(rows), -1)[:, 0])
            halves.append(rows[order[rng.integers(_DRAWS_PER_POINT) :: _DRAWS_PER_POINT]])
        return self.changed(drawn=np.concatenate(halves))

    def counts(self, thetas: Array) -> Array:
        return np.full(len(thetas), len(self.drawn))

    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            log_weights = self._log_likelihood_ratios(thetas)
            by_half = softmax(log_weights.reshape(len(thetas), 2, -1), axis=-1)
            weights = by_half.reshape(log_weights.shape) / 2
        y = self._standardise(self.drawn)
        return np.broadcast_to(y, (len(thetas), *y.shape)), weights

    def _log_likelihood_ratios(self, thetas: Array) -> Array:
        """Return each draw's log density at each theta less that at the anchor: (thetas, draws).

        It is the score's integral along the line between the two, by Gauss-Legendre quadrature.
        """
        nodes, shares = np.polynomial.legendre.leggauss(_PATH_NODES)
        free = [self.definition.names.index(name) for name in self.space.labels]
        log_ratios = np.zeros((len(thetas), len(self.drawn)))
        for node, share in zip((nodes + 1) / 2, shares / 2, strict=True):
            path = self.anchor + node * (thetas - self.anchor)
            slopes = np.hstack([p.slope(path[:, cut])[:, None] for p, cut in self.space.free])
            velocities = slopes * (thetas - self.anchor)  # of the user's parameters along the line
            for k, user_theta in enumerate(self._for_the_user(path)):
                scores = self._score(user_theta, self.drawn)[:, free]
                log_ratios[k] += share * scores @ velocities[k]
        return log_ratios

    def candidates(self, rows: Array) -> Array:
        return self.anchor[None]

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        user_theta = np.array([values[name] for name in self.definition.names])
        return self._sample(user_theta, size, rng).reshape(size, self.d)
