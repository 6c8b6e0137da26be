"""The loss under Dirichlet weights on the rows, which differ from draw to draw."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np
from scipy.special import gammaincinv

from mmd_scale.arrays import cuts
from mmd_scale.data.hashing import hash_numbers
from mmd_scale.data.rows import COUNT, Block
from mmd_scale.objectives.criterion import Criterion
from mmd_scale.objectives.objective import Objective
from mmd_scale.objectives.variance import Variance
from mmd_scale.runtime import execution
from mmd_scale.types import Array, Function

_STREAM = 0xB007  # an arbitrary tag that keeps these random numbers apart from the seed's others
_MOST_HELD = 2**13  # rows whose weights are held in memory. For a batch of draws they take 32 MB.
# Rough figures for the warning of a long wait.
_WEIGHT_SECONDS = 1e-8  # to draw one row's weight
_USUAL_PASSES = 8  # to minimise one draw's loss
# The steps between two draws' streams: 2^128 over the golden ratio, made odd, as in NumPy's own
# jumps. A power of two would leave the streams correlated.
_JUMP = 0x9E3779B97F4A7C15F39CC0605CEDC835


@dataclass(frozen=True)
class Resampled:
    """The loss of each numbered draw of the posterior bootstrap.

    A row's weight depends on the seed, the draw and the row's number, never on the chunks. The rows
    of a cluster, or of a stretch, share theirs.

    A summary's weights are signed, and cannot be resampled. So ``noisy`` then holds further points,
    whose weights are counts of rows. In each draw such a point weighs a gamma variate less its
    count. That is 0 on average, and adds only the resampling's noise to the summary's loss.
    """

    objective: Objective
    seed: int
    noisy: Block | None = None
    variance: Variance = field(default_factory=Variance)

    @property
    def local(self) -> bool:
        """Whether a batch of draws can hold its weights in memory, and so be one task."""
        rows = self.objective.rows
        return self.noisy is not None or (self.objective.cheap and rows.size <= _MOST_HELD)

    def function(self, draws: Array) -> Function:
        """Return a function from thetas, and their places in ``draws``, to losses and gradients."""
        if not self.local:
            return lambda thetas, index: self._loss_in_one_pass(thetas, draws[index])
        x, weights = self._points_and_weights(draws)
        objective = self.objective

        def function(thetas: Array, index: Array) -> tuple[Array, Array]:
            terms = objective.criterion.sums(
                objective.contamination.without_share(thetas), x, weights[index], gradient=True
            )
            return objective.loss(thetas, terms)

        return function

    def _points_and_weights(self, draws: Array) -> tuple[Array, Array]:
        """Return all the points, and each draw's normalised weights, of shape (draw, point)."""
        all_rows = self.objective.rows.as_one_block()
        x = all_rows.x
        if self.noisy is None:
            weights = _row_weights(self.variance, self.seed, draws, all_rows)
        else:
            points, counts = self.noisy.x, self.noisy.weights
            rngs = (np.random.default_rng([self.seed, _STREAM, draw]) for draw in draws)
            noise = np.array([rng.standard_gamma(counts) for rng in rngs]) - counts
            base = np.broadcast_to(all_rows.weights, (len(draws), len(x)))
            x, weights = np.r_[x, points], np.hstack([base, noise])
        return x, weights / weights.sum(axis=1, keepdims=True)

    def _loss_in_one_pass(self, thetas: Array, draws: Array) -> tuple[Array, Array]:
        """Return each theta's loss and gradient under its draw's weights, made block by block."""
        objective = self.objective
        seconds = len(draws) * (objective.seconds + _WEIGHT_SECONDS * objective.n)
        execution.announce(
            _USUAL_PASSES * seconds, "The bootstrap", "method='mcmc' would be quicker."
        )
        sums = functools.partial(
            _block_sums,
            objective.criterion,
            objective.contamination.without_share(thetas),
            self.variance,
            self.seed,
            draws,
        )
        totals = objective.rows.reduce(sums, "bootstrap", packed=True)
        return objective.loss(thetas, totals[..., :-1] / totals[..., -1:])


def _block_sums(
    criterion: Criterion, thetas: Array, variance: Variance, seed: int, draws: Array, block: Block
) -> Array:
    """Return the terms' weighted sums over a block, with the total weight as one more column."""
    out = np.zeros((2, len(thetas), 2 + thetas.shape[1]))
    if not len(block.x):
        return out
    for cut in cuts(len(draws), len(block.x) / 8):  # 8 times the usual budget, or 32 MB of weights
        weights = _row_weights(variance, seed, draws[cut], block)
        out[:, cut, :-1] = criterion.sums(thetas[cut], block.x, weights, gradient=True)
        out[:, cut, -1] = weights.sum(axis=1)
    return out


def group_weights(seed: int, draws: Array, keys: Array) -> Array:
    """Return exponential weights of shape (draw, key), set by the seed, draw and key alone."""
    streams = hash_numbers(hash_numbers(draws.astype(np.uint64)) ^ np.uint64(seed % 2**64))
    bits = hash_numbers(streams[:, None] ^ hash_numbers(keys)) >> np.uint64(11)  # a float's 53
    return -np.log1p(-bits.astype(float) / 2**53)


def _row_weights(variance: Variance, seed: int, draws: Array, block: Block) -> Array:
    """Return each draw's weights on a block's rows, not normalised, of shape (draw, row)."""
    if variance.grouped:
        keys, where = np.unique(variance.keys(block)[0], return_inverse=True)
        return group_weights(seed, draws, keys)[:, where] * block.weights
    weights = _exponentials(seed, draws, block.start, len(block.x))
    if COUNT in block.extra:  # the mean of that many exponentials
        weights = gammaincinv(block.counts, -np.expm1(-weights)) / block.counts
    return weights if block.weight is None else weights * block.weight


def _exponentials(seed: int, draws: Array, start: int, count: int) -> Array:
    """Return exponential weights of shape (draw, count), for the rows from number ``start`` on.

    They are made by inversion, which takes exactly one step of the generator for each row.
    """
    out = np.empty((len(draws), count))
    generator = np.random.PCG64([seed, _STREAM])
    origin = generator.state
    rng = np.random.Generator(generator)
    for row, draw in zip(out, draws.tolist(), strict=True):
        generator.state = origin
        generator.advance((draw * _JUMP + int(start)) % 2**128)
        rng.random(out=row)
    return -np.log1p(-out)
