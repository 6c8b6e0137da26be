"""The families whose regressions are for the mean or the median, as in a generalised linear model.

Where ``scipy.stats`` only wraps a function of ``scipy.special``, that is called directly.
``Family`` says what each attribute and method means. ``values`` are in the order of ``parts``.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from mmd_scale.arrays import TINY
from mmd_scale.families.enumeration import Enumerated
from mmd_scale.families.family import Derivatives, Family, Part, PartValues
from mmd_scale.families.links import IDENTITY, LOG, LOGIT
from mmd_scale.types import Array

_ROOT_TWO_PI = (2 * np.pi) ** 0.5
_STIRLING_FROM = 1e3  # the gamma shape from which two terms of Stirling's series are exact to 1e-12
_LARGEST_RATE = 1e18  # NumPy refuses to draw Poisson counts with a mean past about 9e18


class Normal(Family):
    """The normal law, by its mean and its standard deviation."""

    name = "normal"
    parts = Part("loc", IDENTITY), Part("scale", LOG)
    moves = "loc"
    symmetric = True

    @cached_property
    def distribution(self) -> Any:
        from scipy import stats

        return stats.norm

    def score(self, y: Array, values: PartValues, trials: Any) -> Array:
        return (y - values[0]) / self.spread(values, trials)

    def quantile(self, scores: Array, values: PartValues, trials: Any) -> Array:
        return values[0] + self.spread(values, trials) * scores

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        spread = self.spread(values, trials)
        return -(self.score(y, values, trials) ** 2) / 2 - np.log(spread * _ROOT_TWO_PI)

    def derivatives(self, y: Array, values: PartValues, trials: Any) -> Derivatives:
        z = self.score(y, values, trials)
        return Derivatives([z, z * z - 1], [[1.0, 2 * z], [2 * z, 2 * z * z]])


class NormalWithErrors(Normal):
    """The model of a meta-analysis: a row's variance is scale^2 plus its known squared error.

    ``trials`` holds those standard errors. With None, the law is that of the true effects.
    """

    vanishing = "scale"
    # The law is symmetric, but a kernel's standard errors are too rough for so few rows.
    symmetric = False

    def spread(self, values: PartValues, trials: Array | None) -> Any:
        return values[1] if trials is None else np.hypot(values[1], trials)

    def arguments(self, values: PartValues, trials: Any) -> dict[str, Any]:
        return {"loc": values[0], "scale": self.spread(values, trials)}

    def derivatives(self, y: Array, values: PartValues, trials: Any) -> Derivatives:
        """Return the derivatives, with the expected curvature, which is positive near scale 0."""
        z = self.score(y, values, trials)
        share = (values[1] / self.spread(values, trials)) ** 2  # scale's share of the variance
        return Derivatives([z, share * (z * z - 1)], [[1.0, 0.0], [0.0, 2 * share**2]])

    def mean(self, values: PartValues, trials: Any) -> Array:
        return np.asarray(values[0])


class Student(Family):
    """Student's t law, with a location, a scale and degrees of freedom."""

    name = "t"
    parts = *Normal.parts, Part("df", LOG)
    moves = "loc"
    unbounded = "df"

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        loc, scale, df = values
        constant = special.betaln(df / 2, 0.5) + np.log(scale * np.sqrt(df))
        return -(df + 1) / 2 * np.log1p(((y - loc) / scale) ** 2 / df) - constant


class LogNormal(Family):
    """The log-normal law, by its median and the standard deviation of its logarithm."""

    name = "lognorm"
    parts = Part("scale", LOG), Part("s", LOG)
    support = "positive"
    moves = "scale"
    symmetric = True

    def score(self, y: Array, values: PartValues, trials: Any) -> Array:
        median, sigma = values
        return np.log(np.maximum(y, 0) / median) / sigma

    def quantile(self, scores: Array, values: PartValues, trials: Any) -> Array:
        median, sigma = values
        return median * np.exp(sigma * scores)

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        _, sigma = values
        logs = -(self.score(y, values, trials) ** 2) / 2 - np.log(y) - np.log(sigma * _ROOT_TWO_PI)
        return np.where(y > 0, logs, -np.inf)

    def mean(self, values: PartValues, trials: Any) -> Array:
        median, sigma = values
        return median * np.exp(sigma**2 / 2)


class Gamma(Family):
    """The gamma law, by its mean and its shape."""

    name = "gamma"
    parts = Part("mean", LOG), Part("a", LOG)
    support = "positive"
    moves = "scale"

    def arguments(self, values: PartValues, trials: Any) -> dict[str, Any]:
        mean, shape = values
        return {"a": shape, "scale": mean / shape}

    def cdf(self, y: Array, values: PartValues, trials: Any) -> Array:
        mean, shape = values
        return special.gammainc(shape, np.maximum(y, 0) * (shape / mean))

    def sf(self, y: Array, values: PartValues, trials: Any) -> Array:
        mean, shape = values
        return special.gammaincc(shape, y * (shape / mean))

    def quantile(self, scores: Array, values: PartValues, trials: Any) -> Array:
        mean, shape = values
        return special.gammaincinv(shape, special.ndtr(scores)) * (mean / shape)

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        """Return the log density, in which no large terms cancel, however large the shape."""
        mean, shape = values
        constant = np.where(
            shape < _STIRLING_FROM,
            shape * (np.log(shape) - 1) - special.gammaln(shape),
            np.log(shape**0.5 / _ROOT_TWO_PI) - 1 / (12 * shape),
        )
        ratio = y / mean
        return np.where(y > 0, shape * (np.log(ratio) + 1 - ratio) - np.log(y) + constant, -np.inf)

    def standard_deviation(self, values: PartValues, trials: Any) -> Array:
        mean, shape = values
        return mean / np.sqrt(shape)

    def derivatives(self, y: Array, values: PartValues, trials: Any) -> Derivatives:
        mean, shape = values
        ratio = y / mean
        large = shape > _STIRLING_FROM
        digamma_term = np.where(
            large, 0.5 + 1 / (12 * shape), shape * (np.log(shape) - special.digamma(shape))
        )
        trigamma_term = np.where(
            large, 0.5 + 1 / (6 * shape), shape * (shape * special.zeta(2, shape) - 1)
        )
        by_mean = np.where(y > 0, shape * (ratio - 1), np.nan)
        by_shape = shape * np.log(ratio) - by_mean + digamma_term
        return Derivatives(
            [by_mean, by_shape], [[by_mean + shape, -by_mean], [-by_mean, trigamma_term - by_shape]]
        )

    def score_bound(self, y: Array, values: PartValues, trials: Any) -> Array:
        """Return an upper bound on each absolute normal score.

        The score exceeds the deviance residual by about 1 / (3 sqrt(shape)). That holds for large
        shapes, so 1/2 replaces 1/3 as a margin, and a shape up to 0.1 gets an infinite bound.
        """
        mean, shape = values
        ratio = y / mean
        deviance_root = np.sqrt(2 * shape * (ratio - 1 - np.log(ratio)))
        return deviance_root + 0.5 / np.sqrt(np.where(shape > 0.1, shape, 0.0))


class Exponential(Family):
    """The exponential law, whose scale is its mean."""

    name = "expon"
    parts = (Part("scale", LOG),)
    support = "positive"
    moves = "scale"


class Beta(Family):
    """The beta law, by its mean and its precision, which is the sum of the two shapes."""

    name = "beta"
    parts = Part("mean", LOGIT), Part("precision", LOG)
    support = "strictly between 0 and 1"

    def arguments(self, values: PartValues, trials: Array | float | None) -> dict[str, Any]:
        mean, precision = values
        return {"a": mean * precision + TINY, "b": (1 - mean) * precision + TINY}

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        a, b = self.arguments(values, trials).values()
        logs = (a - 1) * np.log(y) + (b - 1) * np.log1p(-y) - special.betaln(a, b)
        return np.where((y > 0) & (y < 1), logs, -np.inf)

    def standard_deviation(self, values: PartValues, trials: Any) -> Array:
        mean, precision = values
        return np.sqrt(mean * (1 - mean) / (1 + precision))


class Poisson(Family):
    """The Poisson law, by its mean."""

    name = "poisson"
    parts: tuple[Part, ...] = (Part("mu", LOG),)
    support = "0 or positive"
    discrete = True
    atoms = (0.0,)
    canonical = True

    def inside(self, y: Array, trials: Any = None) -> Array:
        """Return which responses are 0 or more.

        Amounts that are not whole serve too, since the equation of the mean holds for any.
        """
        return y >= 0

    def unit_of(self, y: Array) -> float:
        """Return 1 for counts. For amounts, such as rates, return their variance over their mean.

        In that unit they vary about as counts do, whatever unit they came in. Whole numbers are
        amounts too if most are 0 and none is 1, since no Poisson law skips from 0 to larger counts.
        """
        positive = y[y > 0]
        mostly_whole = 2 * np.count_nonzero(positive % 1) <= len(positive)
        skips_one = 0 < 2 * len(positive) < len(y) and positive.min() > 1
        if mostly_whole and not skips_one:
            return 1.0
        without_outliers = np.clip(y, 0, np.quantile(positive, 0.75))
        return float(without_outliers.var() / without_outliers.mean()) or 1.0

    def cdf(self, y: Array, values: PartValues, trials: Any) -> Array:
        return np.where(y < 0, 0.0, special.pdtr(y, values[0]))

    def sf(self, y: Array, values: PartValues, trials: Any) -> Array:
        return special.pdtrc(y, values[0])

    def standard_deviation(self, values: PartValues, trials: Any) -> Array:
        return np.sqrt(values[0])

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        return y * np.log(values[0] + TINY) - values[0] - special.gammaln(y + 1)

    def derivatives(self, y: Array, values: PartValues, trials: Any) -> Derivatives:
        return Derivatives([y - values[0]], [[values[0]]])

    def score_bound(self, y: Array, values: PartValues, trials: Any) -> Array:
        """Return the root of each count's deviance, and infinity for a fraction.

        It bounds the score, by Chernoff's bound as Zubkov and Serov sharpened it.
        """
        roots = np.sqrt(2 * (y * np.log(np.maximum(y, 1) / values[0]) - y + values[0]))
        return np.where(y == np.floor(y), roots, np.inf)

    def draw(self, rng: np.random.Generator, values: PartValues, trials: Any) -> Array:
        return np.asarray(rng.poisson(np.minimum(values[0], _LARGEST_RATE)))


class NegativeBinomial(Family):
    """The negative binomial law, whose variance is mean + dispersion * mean^2."""

    name = "nbinom"
    parts = Part("mean", LOG), Part("dispersion", LOG)
    support = "counts"
    discrete = True
    atoms = (0.0,)
    vanishing = "dispersion"

    def arguments(self, values: PartValues, trials: Any) -> dict[str, Any]:
        mean, dispersion = values
        return {"n": 1 / dispersion, "p": 1 / (1 + mean * dispersion)}

    def cdf(self, y: Array, values: PartValues, trials: Any) -> Array:
        mean, dispersion = values
        chance = special.betainc(1 / dispersion, y + 1, 1 / (1 + mean * dispersion))
        return np.where(y < 0, 0.0, chance)

    def sf(self, y: Array, values: PartValues, trials: Any) -> Array:
        mean, dispersion = values
        return special.betainc(y + 1, 1 / dispersion, 1 / (1 + 1 / (mean * dispersion)))

    def standard_deviation(self, values: PartValues, trials: Any) -> Array:
        mean, dispersion = values
        return np.sqrt(mean * (1 + mean * dispersion))

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        mean, dispersion = values
        size, odds = 1 / dispersion, mean * dispersion
        log_combinations = -np.log(y + size) - special.betaln(size, y + 1)
        return log_combinations + y * np.log(odds + TINY) - (y + size) * np.log1p(odds)

    def draw(self, rng: np.random.Generator, values: PartValues, trials: Any) -> Array:
        mean, dispersion = values
        rates = rng.gamma(1 / dispersion, mean * dispersion)
        return rng.poisson(np.minimum(rates, _LARGEST_RATE))


class Binomial(Family):
    """The binomial law, by the chance of a success in each of a row's trials."""

    name = "binom"
    parts: tuple[Part, ...] = (Part("p", LOGIT),)
    support = "counts up to the trials"
    discrete = True
    atoms = (0.0,)
    takes_trials = True

    def arguments(self, values: PartValues, trials: Array | float) -> dict[str, Any]:
        return {"n": np.asarray(trials).astype(int), "p": values[0]}

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        log_combinations = -np.log1p(trials) - special.betaln(y + 1, trials - y + 1)
        return (
            log_combinations + special.xlogy(y, values[0]) + special.xlog1py(trials - y, -values[0])
        )

    def standard_deviation(self, values: PartValues, trials: Any) -> Array:
        return np.sqrt(trials * values[0] * (1 - values[0]))


class BetaBinomial(Enumerated, Binomial):
    """A binomial whose chance has a ``Beta`` law."""

    name, parts = "betabinom", Beta.parts

    def arguments(self, values: PartValues, trials: Array | float) -> dict[str, Any]:
        return {"n": np.asarray(trials).astype(int), **Beta().arguments(values, trials)}

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        return Family.log_density(self, y, values, trials)  # SciPy's, and not the binomial's

    def standard_deviation(self, values: PartValues, trials: Any) -> Array:
        _, precision = values
        overdispersion = (precision + trials) / (precision + 1)
        return super().standard_deviation(values, trials) * np.sqrt(overdispersion)
