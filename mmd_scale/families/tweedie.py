"""Tweedie's law for amounts with exact zeros: the sum of a Poisson number of gamma amounts."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from mmd_scale.families.family import Family, Part, PartValues
from mmd_scale.families.links import LOG, natural_link
from mmd_scale.types import Array

# A sum over the number of amounts reaches so many deviations each way, where a normal law has 4e-11
# left, and so many amounts further up for a small rate's skew. Past so many terms it takes strides.
_REACH, _FURTHER_UP, _MOST_TERMS = 6.5, 5, 40
_LARGEST_RATE = 1e12  # under which whole numbers of amounts are far from being rounded
_LEAST_MASS = 1e-14  # of a number of amounts, under which its term is rounding
# A quantile's logarithm is looked for from so far under the mean's to so far over it. That range is
# halved so many times, which leaves it right to 1e-9.
_UNDER_THE_MEAN, _OVER_THE_MEAN, _HALVINGS = 60, 10, 36
# A start's largest log(mean / median) of the positive amounts. One exponential amount has 0.37.
_LARGEST_SHIFT = 0.35
_FIRST_POWER = 1.5  # at which a fit starts: the middle of its range, whose coordinate is 0


class Tweedie(Family):
    """Tweedie's law, whose variance is dispersion * mean^power.

    The methods are those of its positive part.
    """

    name, support, implies_zeros = "tweedie", "0 or positive", True
    parts = Part("mean", LOG), Part("dispersion", LOG), Part("power", natural_link(1.0, 2.0))

    def zero_logit(self, values: PartValues) -> Array:
        rate = _compound(values)[0]
        return -rate - np.log(-np.expm1(-rate))

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        rate, shape, scale = _compound(values)
        x = np.where(y > 0, y, np.nan) / scale
        slope = np.log(rate) + shape * np.log(x)
        likeliest = np.exp((slope - shape * np.log(shape)) / (1 + shape))
        counts, stride = _counts(likeliest, likeliest / (1 + shape))
        terms = counts * slope - special.gammaln(counts + 1) - special.gammaln(counts * shape)
        total = special.logsumexp(terms, axis=0) + np.log(stride)
        logs = total - x - np.log(y) - rate - np.log(-np.expm1(-rate))
        return np.where(y > 0, logs, -np.inf)

    def below(self, y: Array, values: PartValues, trials: Any) -> Array:
        return _mixed(special.gammainc, y, values)

    def above(self, y: Array, values: PartValues, trials: Any) -> Array:
        return _mixed(special.gammaincc, y, values)

    def quantile(self, scores: Array, values: PartValues, trials: Any) -> Array:
        level = special.ndtr(scores)
        log_mean = np.log(self.mean(values, trials))
        low = log_mean - _UNDER_THE_MEAN + 0 * level
        high = log_mean + _OVER_THE_MEAN + 0 * level
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            short = self.below(np.exp(middle), values, trials) < level
            low, high = np.where(short, middle, low), np.where(short, high, middle)
        return np.exp(high)

    def mean(self, values: PartValues, trials: Any) -> Array:
        return values[0] / -np.expm1(-_compound(values)[0])

    def deviation(self, values: PartValues, trials: Any) -> Array:
        mean, dispersion, power = values
        positive_mean = self.mean(values, trials)
        second_moment = (dispersion * mean**power + mean**2) * positive_mean / mean
        return np.sqrt(np.abs(second_moment - positive_mean**2))

    def start(self, y: Array) -> list[float]:
        """Return the coordinates of the mean, the dispersion and the power to start from.

        The mean's is to be added to a line through the logarithms of the positive amounts.
        """
        zero_share = np.mean(y == 0)
        logs = np.log(y[y > 0])
        low, middle, high = np.quantile(logs, [0.16, 0.5, 0.84])
        # At the first power an amount is exponential, so a sum has a relative variance of 2 / rate.
        # Without zeros, the variance of the logarithms stands for that.
        rate = -np.log(zero_share) if zero_share else 8 / (high - low + 1e-6) ** 2
        shift = np.log1p(-zero_share) + min(_LARGEST_SHIFT, 1 / (3 * rate))
        log_dispersion = (2 - _FIRST_POWER) * (middle + shift) - np.log(rate * (2 - _FIRST_POWER))
        return [shift, log_dispersion, 0.0]


def _compound(values: PartValues) -> tuple[Array, Array, Array]:
    """Return the mean number of amounts, and the shape and the scale of each."""
    mean, dispersion, power = values
    rate = mean ** (2 - power) / (dispersion * (2 - power))
    return rate, (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1)


def _counts(middle: Array, variance: Array) -> tuple[Array, Array]:
    """Return the numbers of amounts that matter in a sum, on a first axis, and their spacing."""
    middle, variance = (
        np.nan_to_num(np.minimum(each, _LARGEST_RATE)) for each in (middle, variance)
    )
    low = np.maximum(np.floor(middle - _REACH * np.sqrt(variance) - 1), 1)
    span = middle + _REACH * np.sqrt(variance) + _FURTHER_UP - low
    stride = np.ceil(span / _MOST_TERMS)
    steps = np.arange(np.ceil(span / stride).max(initial=1) + 1)
    return low + np.multiply.outer(steps, stride), stride


def _mixed(tail: Any, y: Array, values: PartValues) -> Array:
    """Return a tail of the gamma law, averaged over the positive numbers of amounts.

    ``tail`` is ``gammainc`` for the chance of y or less, and ``gammaincc`` for that of more.
    """
    y, rate, shape, scale = np.broadcast_arrays(y, *_compound(values))
    chances = np.full(y.shape, tail(1.0, 0.0))
    positive = y > 0
    y, rate, shape, scale = (each[positive] for each in (y, rate, shape, scale))
    counts = _counts(rate, rate)[0]
    masses = special.softmax(counts * np.log(rate) - special.gammaln(counts + 1), axis=0)
    tails, used = np.zeros(masses.shape), masses > _LEAST_MASS
    tails[used] = tail((counts * shape)[used], np.broadcast_to(y / scale, used.shape)[used])
    chances[positive] = (masses * tails).sum(axis=0)
    return chances
