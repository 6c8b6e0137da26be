"""Tweedie's law for amounts with exact zeros: the sum of a Poisson number of gamma amounts."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from mmd_scale.families.family import Family, Part, PartValues
from mmd_scale.families.links import LOG, natural_link
from mmd_scale.types import Array

# The density and the distribution function are sums over the number of amounts. A sum reaches this
# many standard deviations each way from its largest term, where a normal law has 4e-11 left.
_REACH = 6.5
_FURTHER_UP = 5  # more terms at the upper end, since a small rate's Poisson law is skewed
_MOST_TERMS = 40  # a longer sum takes evenly spaced terms, which bounds its cost
_LARGEST_RATE = 1e12  # the cap on a number of amounts, so that floats still hold it exactly
_LEAST_MASS = 1e-14  # a number of amounts whose chance is under this adds only rounding
# The bisection for a quantile's logarithm starts this far under and over the mean's logarithm.
_UNDER_THE_MEAN, _OVER_THE_MEAN = 60, 10
_HALVINGS = 36  # of that range, which leave the logarithm right to 1e-9
# The cap on log(mean / median) of the positive responses in a start. An exponential law has 0.37.
_LARGEST_SHIFT = 0.35
_FIRST_POWER = 1.5  # at which a fit starts: the middle of its range, whose coordinate is 0


class Tweedie(Family):
    """Tweedie's law, whose variance is dispersion * mean^power.

    The methods are for the law given that the response is positive, and ``zero_logit`` gives the
    chance of a zero.
    """

    name, support, implies_zeros = "tweedie", "0 or positive", True
    parts = Part("mean", LOG), Part("dispersion", LOG), Part("power", natural_link(1.0, 2.0))

    def zero_logit(self, values: PartValues) -> Array:
        rate, _, _ = _compound(values)
        return -rate - np.log(-np.expm1(-rate))

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        """Return the log density, by the series over the number of amounts."""
        rate, shape, scale = _compound(values)
        x = np.where(y > 0, y, np.nan) / scale
        log_factor = np.log(rate) + shape * np.log(x)  # which each further amount contributes
        # The number of amounts with the largest term, by Stirling's formula.
        likeliest = np.exp((log_factor - shape * np.log(shape)) / (1 + shape))
        counts, stride = _counts(likeliest, likeliest / (1 + shape))
        terms = counts * log_factor - special.gammaln(counts + 1) - special.gammaln(counts * shape)
        log_series = special.logsumexp(terms, axis=0) + np.log(stride)
        logs = log_series - x - np.log(y) - rate - np.log(-np.expm1(-rate))
        return np.where(y > 0, logs, -np.inf)

    def cdf(self, y: Array, values: PartValues, trials: Any) -> Array:
        return _mixture_tail(special.gammainc, y, values)

    def sf(self, y: Array, values: PartValues, trials: Any) -> Array:
        return _mixture_tail(special.gammaincc, y, values)

    def quantile(self, scores: Array, values: PartValues, trials: Any) -> Array:
        level = special.ndtr(scores)
        log_mean = np.log(self.mean(values, trials))
        low = log_mean - _UNDER_THE_MEAN + 0 * level  # 0 * level broadcasts, and keeps a NaN
        high = log_mean + _OVER_THE_MEAN + 0 * level
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            too_low = self.cdf(np.exp(middle), values, trials) < level
            low, high = np.where(too_low, middle, low), np.where(too_low, high, middle)
        return np.exp(high)

    def mean(self, values: PartValues, trials: Any) -> Array:
        rate, _, _ = _compound(values)
        return values[0] / -np.expm1(-rate)  # the whole mean, over the chance of a positive value

    def standard_deviation(self, values: PartValues, trials: Any) -> Array:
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
        low, median, high = np.quantile(logs, [0.16, 0.5, 0.84])  # 1 sd apart, if they are normal
        # At _FIRST_POWER an amount is exponential, so a sum has a relative variance of 2 / rate.
        # Without zeros to give the rate, the variance of the logarithms stands for that.
        rate = -np.log(zero_share) if zero_share else 8 / (high - low + 1e-6) ** 2
        # A gamma law of shape a has a log(mean / median) of about 1 / (3 a).
        shift = np.log1p(-zero_share) + min(_LARGEST_SHIFT, 1 / (3 * rate))
        log_dispersion = (2 - _FIRST_POWER) * (median + shift) - np.log(rate * (2 - _FIRST_POWER))
        return [shift, log_dispersion, 0.0]


def _compound(values: PartValues) -> tuple[Array, Array, Array]:
    """Return the Poisson rate of the number of amounts, and each amount's gamma shape and scale."""
    mean, dispersion, power = values
    rate = mean ** (2 - power) / (dispersion * (2 - power))
    return rate, (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1)


def _counts(middle: Array, variance: Array) -> tuple[Array, Array]:
    """Return the numbers of amounts that matter in a sum, on a first axis, and their spacing.

    The terms are about a normal curve in that number, with this ``middle`` and ``variance``.
    """
    middle, variance = (
        np.nan_to_num(np.minimum(each, _LARGEST_RATE)) for each in (middle, variance)
    )
    low = np.maximum(np.floor(middle - _REACH * np.sqrt(variance) - 1), 1)
    span = middle + _REACH * np.sqrt(variance) + _FURTHER_UP - low
    stride = np.ceil(span / _MOST_TERMS)
    steps = np.arange(np.ceil(span / stride).max(initial=1) + 1)
    return low + np.multiply.outer(steps, stride), stride


def _mixture_tail(tail: Any, y: Array, values: PartValues) -> Array:
    """Return a tail of the gamma law, averaged over the positive numbers of amounts.

    ``tail`` is ``gammainc`` for the chance of y or less, and ``gammaincc`` for that of more.
    """
    y, rate, shape, scale = np.broadcast_arrays(y, *_compound(values))
    chances = np.full(y.shape, tail(1.0, 0.0))  # 0 or 1, which is right where y is not positive
    positive = y > 0
    y, rate, shape, scale = (each[positive] for each in (y, rate, shape, scale))
    counts, _ = _counts(rate, rate)
    masses = special.softmax(counts * np.log(rate) - special.gammaln(counts + 1), axis=0)
    tails, used = np.zeros(masses.shape), masses > _LEAST_MASS
    tails[used] = tail((counts * shape)[used], np.broadcast_to(y / scale, used.shape)[used])
    chances[positive] = (masses * tails).sum(axis=0)
    return chances
