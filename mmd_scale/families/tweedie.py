"""Tweedie's law for amounts with exact zeros: the sum of a Poisson number of gamma amounts."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from mmd_scale.families.family import Family, Part, PartValues
from mmd_scale.families.links import LOG, natural_link
from mmd_scale.types import Array

# A sum over the number of amounts reaches so many deviations each way, in at most so many terms.
_REACH, _MOST_TERMS = 6.5, 40
_HALVINGS = 36  # of the range of a quantile's logarithm, which leaves it right to 1e-9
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
        low, high = log_mean - 60 + 0 * level, log_mean + 10 + 0 * level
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
        rate = -np.log(zero_share) if zero_share else 8 / (high - low + 1e-6) ** 2
        shift = np.log1p(-zero_share) + min(0.35, 1 / (3 * rate))
        log_dispersion = (2 - _FIRST_POWER) * (middle + shift) - np.log(rate * (2 - _FIRST_POWER))
        return [shift, log_dispersion, 0.0]


def _compound(values: PartValues) -> tuple[Array, Array, Array]:
    """Return the mean number of amounts, and the shape and the scale of each."""
    mean, dispersion, power = values
    rate = mean ** (2 - power) / (dispersion * (2 - power))
    return rate, (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1)


def _counts(middle: Array, variance: Array) -> tuple[Array, Array]:
    """Return the numbers of amounts that matter in a sum, on a first axis, and their spacing."""
    middle, variance = (np.nan_to_num(np.minimum(each, 1e12)) for each in (middle, variance))
    low = np.maximum(np.floor(middle - _REACH * np.sqrt(variance) - 1), 1)
    span = middle + _REACH * np.sqrt(variance) + 5 - low
    stride = np.ceil(span / _MOST_TERMS)
    steps = np.arange(np.ceil(span / stride).max(initial=1) + 1)
    return low + np.multiply.outer(steps, stride), stride


def _mixed(tail: Any, y: Array, values: PartValues) -> Array:
    """Return a tail of the gamma law, averaged over the positive numbers of amounts."""
    y, rate, shape, scale = np.broadcast_arrays(y, *_compound(values))
    chances = np.full(y.shape, tail(1.0, 0.0))
    positive = y > 0
    y, rate, shape, scale = (each[positive] for each in (y, rate, shape, scale))
    counts = _counts(rate, rate)[0]
    masses = special.softmax(counts * np.log(rate) - special.gammaln(counts + 1), axis=0)
    tails, used = np.zeros(masses.shape), masses > 1e-14
    tails[used] = tail((counts * shape)[used], np.broadcast_to(y / scale, used.shape)[used])
    chances[positive] = (masses * tails).sum(axis=0)
    return chances
