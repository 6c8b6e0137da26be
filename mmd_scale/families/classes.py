"""The families of a response that is one of a few classes: two, ordered or unordered.

A response is its class's place among the ``labels``, from 0.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import logit, softmax

from mmd_scale import differences
from mmd_scale.arrays import TINY_ROOT
from mmd_scale.data.rows import ResponseRequirement
from mmd_scale.families.family import Derivatives, Family, Part, PartValues
from mmd_scale.families.links import IDENTITY, LOGIT, Link, natural_link
from mmd_scale.types import Array

#: A limit on the classes, since each row's information matrix grows with their number squared.
MOST_CLASSES = 30
_FIRST_SHARE = 0.03  # of wrong labels, at which a fit starts: a guess that is small but not 0
# Were most labels wrong, two classes could swap, and every coefficient change its sign.
_UNDER_A_HALF = natural_link(0.0, 0.5)
_STEP = 1e-5  # of the central difference for a link's slope: about the cube root of rounding
_LEAST_CHANCE = (
    TINY_ROOT  # a floor under a divisor, whose reciprocal can be squared without overflow
)
# An ordinal label is a code for "missing", and not a grade, if its gap from the grades is over both
# _CODE_GAP times their range and _LEAST_CODE_GAP. So 99 and -9 are codes beside grades 1 to 5.
_CODE_GAP, _LEAST_CODE_GAP = 1.5, 5


class Classes(Family):
    """A family of classes, which follows from a subclass's ``chances`` and their ``slopes``."""

    discrete = True
    categorical = True
    central = False
    support = "one of its classes"
    labels: tuple[Any, ...] = ()

    @property
    def places(self) -> range:
        """The places of the labels that are classes. Any others are codes, which stand apart."""
        return range(len(self.labels))

    def chances(self, values: PartValues) -> Array:
        """Return the chance that a row is given each label, with the labels on a first axis."""
        raise NotImplementedError

    def slopes(self, values: PartValues, chances: Array) -> Array:
        """Return the derivatives of the chances in each coordinate: (coordinates, labels, ...)."""
        raise NotImplementedError

    def true_chances(self, values: PartValues) -> Array:
        """Return the chances before any label is mistaken."""
        return self.chances(values)

    def doubt(self, y: Array, values: PartValues) -> Array:
        """Return 1 - P(its label) / P(the likeliest label) for each row: 0 if they are the same."""
        chances = self.chances(values)
        return 1 - _of_the_label(chances, y) / chances.max(axis=0)

    def inside(self, y: Array, trials: Any = None) -> Array:
        return (y >= self.places[0]) & (y <= self.places[-1]) & (y == np.round(y))

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        return np.log(_of_the_label(self.chances(values), y))

    def derivatives(self, y: Array, values: PartValues, trials: Any) -> Derivatives:
        """Return the derivatives, with the expected curvature, which is never negative."""
        chances = self.chances(values)
        slopes = self.slopes(values, chances)
        scores = slopes / np.maximum(chances, _LEAST_CHANCE)  # of the likelihood, for each label
        gradient = [_of_the_label(each, y) for each in scores]
        return Derivatives(gradient, np.einsum("ak...,bk...->ab...", scores, slopes))  # type: ignore[arg-type]

    def cdf(self, y: Array, values: PartValues, trials: Any) -> Array:
        return np.clip(sum(p * (y >= k) for k, p in enumerate(self.chances(values))), 0, 1)

    def sf(self, y: Array, values: PartValues, trials: Any) -> Array:
        return np.clip(sum(p * (y < k) for k, p in enumerate(self.chances(values))), 0, 1)

    def mean(self, values: PartValues, trials: Any) -> Array:
        return np.asarray(sum(k * p for k, p in enumerate(self.true_chances(values))))

    def standard_deviation(self, values: PartValues, trials: Any) -> Array:
        mean = self.mean(values, trials)
        return np.sqrt(sum((k - mean) ** 2 * p for k, p in enumerate(self.true_chances(values))))

    def draw(self, rng: np.random.Generator, values: PartValues, trials: Any) -> Array:
        cumulative = self.chances(values).cumsum(axis=0)[:-1]
        return (rng.random(cumulative.shape[1:]) > cumulative).sum(axis=0)

    def _shares(self, y: Array) -> Array:
        """Return each class's share of some rows, with half a row added to each."""
        counts = np.array([(y == k).sum() + 0.5 for k in self.places])
        return counts / counts.sum()


def _of_the_label(by_label: Array, y: Array) -> Array:
    """Return ``by_label[y]`` for each row, or 0 where y is the place of no label."""
    return np.asarray(sum(np.where(y == k, each, 0.0) for k, each in enumerate(by_label)))


def _is_binary(y: Array) -> Array:
    return (y == 0) | (y == 1)


class Bernoulli(Classes):
    """Two classes, whose parameter is the chance of the second label."""

    name = "bernoulli"
    parts = (Part("p", LOGIT),)
    support = "0 or 1"
    central = True
    atoms = (0.0, 1.0)
    requirement = ResponseRequirement(
        _is_binary, "a response other than 0 or 1", "recode it for bernoulli"
    )

    def __init__(self, labels: Sequence[Any] = ()) -> None:
        if len(labels) not in (0, 2):
            raise ValueError(
                f"the response has {len(labels)} different values, and the bernoulli model takes "
                "two: use 'ordinal' or 'multinomial'"
            )
        self.labels = tuple(labels)

    @property
    def places(self) -> range:
        return range(2)

    def chances(self, values: PartValues) -> Array:
        return np.array([1 - values[0], values[0]])

    def slopes(self, values: PartValues, chances: Array) -> Array:
        return np.multiply.outer([[-1, 1]], chances[0] * chances[1])

    def linked(self, y: Array, trials: Any = None) -> Array:
        """Return the responses on the logit's tangent at one half: -2 for 0, and 2 for 1."""
        return 4 * y - 2

    def log_density(self, y: Array, values: PartValues, trials: Any) -> Array:
        return np.log(1 - y + (2 * y - 1) * values[0])

    def derivatives(self, y: Array, values: PartValues, trials: Any) -> Derivatives:
        return Derivatives([y - values[0]], [[values[0] * (1 - values[0])]])


class Ordinal(Classes):
    """The cumulative link model of ordered classes: link(P(class k or lower)) = cut_k - loc."""

    name = "ordinal"
    further_parts_shift = True

    def __init__(self, labels: Sequence[Any] = (0, 1), link: Link = LOGIT) -> None:
        self.labels, self.link = tuple(labels), link
        self._places = _without_codes(self.labels)
        cuts = (Part(f"cut{k}", IDENTITY) for k in range(1, len(self._places)))
        self.parts = Part("loc", IDENTITY), *cuts

    @property
    def places(self) -> range:
        return self._places

    @property
    def cuts(self) -> list[int]:
        return list(range(1, len(self.parts)))

    def _gaps(self, values: PartValues) -> Array:
        """Return each cut less the predictor, with the cuts on a first axis."""
        return np.array(np.broadcast_arrays(*(cut - values[0] for cut in values[1:])))

    def chances(self, values: PartValues) -> Array:
        cumulative = self.link.inverse(self._gaps(values))
        chances = np.zeros((len(self.labels), *cumulative.shape[1:]))
        chances[self.places] = np.diff(cumulative, axis=0, prepend=0.0, append=1.0)
        return np.where(chances < -1e-12, np.nan, np.maximum(chances, 0))  # cuts must be in order

    def slopes(self, values: PartValues, chances: Array) -> Array:
        densities = differences.elementwise(self.link.inverse, self._gaps(values), _STEP)
        slopes = np.zeros((len(self.parts), *chances.shape))
        for cut, (place, density) in enumerate(zip(self.places, densities, strict=False), 1):
            slopes[cut, place], slopes[cut, place + 1] = density, -density
        slopes[0] = -slopes[1:].sum(axis=0)
        return slopes

    def start(self, y: Array) -> list[float]:
        return [0.0, *self.link.apply(self._shares(y).cumsum()[:-1])]


def _without_codes(labels: Sequence[Any]) -> range:
    """Return the places of the labels that are grades, without codes such as 99 or -9.

    Codes are looked for only among rising numbers whose least step is 1. The grades are the run of
    consecutive ones that includes 1, or else the longest, if they outnumber the other runs and
    those on both sides lie far from them. Otherwise every label is a grade, as on the scale 0, 1,
    7, 14, 30.
    """
    try:
        numbers = np.array(labels, float)
    except (TypeError, ValueError):
        return range(len(labels))
    steps = np.diff(numbers)
    if len(numbers) < 3 or (steps <= 0).any() or steps.min() != 1:
        return range(len(labels))
    runs = np.split(np.arange(len(numbers)), np.flatnonzero(steps > 1) + 1)
    with_one = [run for run in runs if len(run) > 1 and 1 in numbers[run]]
    grades = max(with_one or runs, key=len)
    first, last = grades[0], grades[-1]
    gap_below, gap_above = steps[:first][-1:], steps[last:][:1]  # empty if no label is there
    least_gap = max(_CODE_GAP * (len(grades) - 1), _LEAST_CODE_GAP)
    others_are_far = (np.r_[gap_below, gap_above] > least_gap).all()
    others_are_few = len(runs) - 1 < len(grades)
    return range(first, last + 1) if others_are_far and others_are_few else range(len(labels))


class Multinomial(Classes):
    """Each class but the first has a predictor, which is the log of its odds against the first."""

    name = "multinomial"

    def __init__(self, labels: Sequence[Any] = (0, 1)) -> None:
        self.labels = tuple(labels)
        self.parts = tuple(Part(str(label).replace("/", "_"), IDENTITY) for label in labels[1:])
        repeated = [
            name for name, count in Counter(part.name for part in self.parts).items() if count > 1
        ]
        if repeated:
            raise ValueError(
                f"two classes of the response would both be called {repeated[0]!r} in the "
                "parameters' names: rename one"
            )

    def chances(self, values: PartValues) -> Array:
        return softmax(np.array(np.broadcast_arrays(0.0, *values)), axis=0)

    def slopes(self, values: PartValues, chances: Array) -> Array:
        slopes = -chances[1:, None] * chances
        slopes[range(len(slopes)), range(1, len(chances))] += chances[1:]
        return slopes

    def start(self, y: Array) -> list[float]:
        shares = self._shares(y)
        return list(np.log(shares[1:] / shares[0]))


class Mislabelled(Classes):
    """A family in which a share of the rows has the label of another class, picked at random."""

    vanishing = "contamination"

    def __init__(self, clean: Classes) -> None:
        self.clean, self.name, self.labels = clean, clean.name, clean.labels
        self.parts = *clean.parts, Part("contamination", _UNDER_A_HALF)
        self.requirement, self.support = clean.requirement, clean.support

    @property
    def places(self) -> range:
        return self.clean.places

    @property
    def cuts(self) -> list[int]:
        return self.clean.cuts

    def true_chances(self, values: PartValues) -> Array:
        return self.clean.chances(np.broadcast_arrays(*values)[:-1])

    def _if_wrong(self, true: Array) -> Array:
        """Return the chance of each label for a row whose label is wrong."""
        wrong = np.zeros(true.shape)
        wrong[self.places] = (1 - true[self.places]) / (len(self.places) - 1)
        return wrong

    def chances(self, values: PartValues) -> Array:
        true = self.true_chances(values)
        return true + values[-1] * (self._if_wrong(true) - true)

    def slopes(self, values: PartValues, chances: Array) -> Array:
        true = self.true_chances(values)
        share = values[-1]
        attenuation = 1 - share * len(self.places) / (len(self.places) - 1)
        # The share's derivative in its own coordinate is share * (1 - 2 * share).
        by_share = (self._if_wrong(true) - true) * share * (1 - 2 * share)
        clean_slopes = self.clean.slopes(np.broadcast_arrays(*values)[:-1], true)
        return np.concatenate([attenuation * clean_slopes, by_share[None]])

    def doubt(self, y: Array, values: PartValues) -> Array:
        """Return the chance that each row's label is wrong, which is 1 for a code."""
        wrong = values[-1] * self._if_wrong(self.true_chances(values))
        return np.where(self.inside(y), _of_the_label(wrong / self.chances(values), y), 1.0)

    def start(self, y: Array) -> list[float]:
        """Return a start at which wrong labels make up at most half of the rarest class.

        If they made up all of it, its true chance would be driven to 0, or its cuts to cross.
        """
        shares = self._shares(y)
        clean = self.clean.start(y) or [logit(shares[1])]
        fills_the_rarest = shares.min() * (len(shares) - 1)
        return [*clean, _UNDER_A_HALF.apply(min(_FIRST_SHARE, fills_the_rarest / 2))]
