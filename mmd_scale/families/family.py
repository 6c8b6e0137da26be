"""A family of laws for a response: its parameters, its distribution function and its quantiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from mmd_scale.data.rows import ResponseRequirement
from mmd_scale.families.links import IDENTITY, LOG, Link
from mmd_scale.runtime.process import ignoring_warnings
from mmd_scale.types import Array

#: The values of a family's ``parts``, in their order. Each is a number, or has one for each row.
PartValues = Sequence[Any]
# Above this, the chance of a larger value is computed directly, since 1 - F has lost digits.
_UPPER_TAIL = 0.9999
#: The limit of any search for a count. It is a little under 2^53, past which floats skip integers.
LARGEST_COUNT = 2.0**50
#: A count is a quantile if its distribution function falls short of the level by at most this.
ROUNDING = 1e-12


class Part(NamedTuple):
    """A parameter of a family, and the link that takes its range to the whole line."""

    name: str
    link: Link


class Derivatives(NamedTuple):
    """A log density's gradient in the parameters on their links, and minus its Hessian.

    The derivatives in a location are per ``Family.spread``, and not per unit of the response.
    Each entry is a number, or has one for each row.
    """

    gradient: Sequence[Any]
    curvature: Sequence[Sequence[Any]]


class Family:
    """A family of laws for a response, by default through a SciPy distribution.

    ``parts`` are its parameters, of which the first is the one that a regression's first formula is
    for. A parameter on its link's scale is called a *coordinate*.

    ``trials`` is each row's number of trials or its known standard error, where the family
    takes either, and otherwise None.
    """

    name: str
    parts: tuple[Part, ...]
    #: What the responses are, for messages.
    support = "real"
    discrete = False
    #: "loc" if the first parameter only shifts the law, "scale" if it only scales it, else None.
    moves: Literal["loc", "scale"] | None = None
    #: Whether the first parameter is about a typical response, so that a line through the
    #: responses is a start for its coefficients.
    central = True
    takes_trials = False
    #: Whether the log density has two derivatives in the parameters, as Newton's steps need.
    smooth = True
    #: Whether the law is symmetric on the first link's scale, so that any kernel centres it alike.
    symmetric = False
    #: Whether the log density's curvature does not depend on the response, so that the observed
    #: curvature equals the expected one.
    canonical = False
    #: Whether a response is one of a few classes, so that none is far out.
    categorical = False
    #: Whether its further parameters move the law as the first does, as cuts between classes do.
    further_parts_shift = False
    #: Whether its parameters give a chance of exact zeros. Its methods are then those of the rest.
    implies_zeros = False
    #: A parameter that real data often puts at 0, where it drops out of the model.
    vanishing: str | None = None
    #: A parameter that real data often puts at infinity, where it drops out of the model.
    unbounded: str | None = None
    #: What every response must meet. Without one, a response outside the support is an outlier.
    requirement: ResponseRequirement | None = None
    #: The ends of the support that have mass of their own, so that covariates can separate them.
    atoms: tuple[float, ...] = ()

    @cached_property
    def distribution(self) -> Any:
        """The ``scipy.stats`` distribution, which is loaded only when it is first needed."""
        from scipy import stats

        return getattr(stats, self.name)

    def arguments(self, values: PartValues, trials: Any) -> dict[str, Any]:
        """Return the distribution's own arguments, by name."""
        return {part.name: value for part, value in zip(self.parts, values, strict=True)}

    @property
    def response_link(self) -> Link:
        """The scale on which the responses' errors are about additive."""
        return self.parts[0].link if self.central else IDENTITY

    def spread(self, values: PartValues, trials: Any) -> Any:
        """Return the scale of a location family, in the units of the response."""
        return values[1]

    def zero_logit(self, values: PartValues) -> Array:
        """Return the logit of the chance of a zero, if it ``implies_zeros``."""
        raise NotImplementedError

    def start(self, y: Array) -> list[float]:
        """Return a start for each parameter on its link's scale, given some responses.

        An empty list means that the family has no start of its own, and a general one serves.
        """
        return []

    @property
    def cuts(self) -> list[int]:
        """The places among ``parts`` of any cuts between ordered classes."""
        return []

    def unit_of(self, y: Array) -> float:
        """Return the number by which the responses are divided before a fit. It is usually 1."""
        return 1.0

    def inside(self, y: Array, trials: Array | float | None = None) -> Array:
        """Return which responses lie in the support, for some value of the parameters."""
        if self.discrete:
            return (y >= 0) & (y == np.round(y)) & (y <= (np.inf if trials is None else trials))
        return (y > self.response_link.lower) & (y < self.response_link.upper)

    def linked(self, y: Array, trials: Any = None) -> Array:
        """Return responses on the ``response_link``'s scale. Counts gain 0.5, to avoid log 0."""
        if self.takes_trials:
            return np.log((y + 0.5) / (trials - y + 0.5))
        if self.discrete and self.response_link == LOG:  # a count may be 0
            return LOG.apply(y + 0.5)
        return self.response_link.apply(y)

    def cdf(self, y: Array, values: PartValues, trials: Array | float | None) -> Array:
        """Return the chance of y or less."""
        return self._call("cdf", y, values, trials)

    def sf(self, y: Array, values: PartValues, trials: Any) -> Array:
        """Return the chance of more than y."""
        return self._call("sf", y, values, trials)

    def score(self, y: Array, values: PartValues, trials: Any) -> Array:
        """Return the normal score of the chance of y or less."""
        chance = np.asarray(self.cdf(y, values, trials))
        scores = np.asarray(ndtri(chance))
        in_upper_tail = chance > _UPPER_TAIL
        if in_upper_tail.any():
            y, trials, *tail_values = (_at(each, in_upper_tail) for each in (y, trials, *values))
            scores[in_upper_tail] = -ndtri(self.sf(y, tail_values, trials))
        return scores

    def quantile(self, scores: Array, values: PartValues, trials: Any) -> Array:
        """Return each law's quantile at the level Φ(score), which inverts ``score``."""
        if not self.discrete:
            return self._call("ppf", ndtr(scores), values, trials)
        # SciPy's own search for a count can crash Python, at parameters that a fit may try.
        with np.errstate(all="ignore"):
            guess = self.mean(values, trials) + scores * self.standard_deviation(values, trials)
            finite = np.isfinite(sum(values) + scores)

            def reaches(y: Array) -> Array:
                return ~(self.cdf(y, values, trials) < ndtr(scores) * (1 - ROUNDING))

            guesses = guess + 0 * finite  # one for each result
            return np.where(finite, _least_count(reaches, guesses), np.nan)

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        """Return the logarithm of each response's density, or of a count's mass."""
        return self._call("logpmf" if self.discrete else "logpdf", y, values, trials)

    def derivatives(self, y: Array, values: PartValues, trials: Any) -> Derivatives | None:
        """Return the log density's derivatives, or None if finite differences must serve."""
        return None

    def score_bound(self, y: Array, values: PartValues, trials: Any) -> Array | None:
        """Return a quick upper bound on the size of each response's normal score, or None.

        A count covers an interval of scores, and the bound is for the one that is nearest to 0.
        """
        return None

    def mean(self, values: PartValues, trials: Any) -> Array:
        """Return each law's mean. By default that is the first parameter, times any trials."""
        return np.asarray(values[0] if trials is None else trials * values[0])

    def standard_deviation(self, values: PartValues, trials: Any) -> Array:
        """Return each law's standard deviation."""
        with np.errstate(all="ignore"), ignoring_warnings():
            return self.distribution.std(**self.arguments(values, trials))

    def draw(self, rng: np.random.Generator, values: PartValues, trials: Array | None) -> Array:
        """Return one response from each law, in the shape to which the values broadcast."""
        return self.distribution.rvs(**self.arguments(values, trials), random_state=rng)

    def _call(
        self, method: str, at: Array, values: PartValues, trials: Array | float | None
    ) -> Array:
        """Return a method of the SciPy distribution at some points, without its warnings."""
        with np.errstate(all="ignore"), ignoring_warnings():
            return getattr(self.distribution, method)(at, **self.arguments(values, trials))


def _least_count(reaches: Callable[[Array], Array], guess: Array) -> Array:
    """Return the least whole number at which ``reaches`` is true, for each entry of ``guess``.

    ``reaches`` must be false up to some number, and true from there on.
    """
    high = np.round(
        np.clip(np.nan_to_num(guess, posinf=0, neginf=0), -LARGEST_COUNT, LARGEST_COUNT)
    )
    # The bracket moves by ever longer steps until only its upper end passes, and is then halved.
    low, step = high - 1, 1.0
    while step < LARGEST_COUNT:
        too_high, too_low = reaches(low), ~reaches(high)
        if not (too_high | too_low).any():
            break
        low, high = (
            np.select([too_high, too_low], [low - step, high], low),
            np.select([too_high, too_low], [low, high + step], high),
        )
        step *= 4
    while (high - low > 1).any():
        middle = np.floor((low + high) / 2)
        passed = reaches(middle)
        low, high = np.where(passed, low, middle), np.where(passed & (high - low > 1), middle, high)
    return high + 0.0  # which turns -0.0 into 0.0


def _at(values: Any, mask: Array) -> Any:
    """Return the values at the places of a mask, to which they broadcast. A number stays one."""
    return np.broadcast_to(values, mask.shape)[mask] if np.ndim(values) else values
