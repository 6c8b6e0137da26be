"""What the user says of a regression, and the parts into which its rows are taken apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mmd_scale.design.design import Design
from mmd_scale.design.groupings import Grouping
from mmd_scale.families.family import Family, Part
from mmd_scale.families.links import LOGIT, Link
from mmd_scale.regression.effects import Membership
from mmd_scale.types import Array

#: The names of the options that give each row a value: about its law, or how its response was seen.
OFFSET, TRIALS, LOW, HIGH = "offset", "trials", "truncated_below", "truncated_above"
CENSORED, CENSORED_TO = "censored", "censored_to"
SE = "se"
GIVEN = (OFFSET, TRIALS, LOW, HIGH, CENSORED, CENSORED_TO, SE)
#: This option says the opposite of ``censored``, whose column it becomes.
EVENT = "event"
GIVEN_OPTIONS = (*GIVEN, EVENT)
#: The further parameter of a hurdle or a zero-inflated law: the share of its exact zeros.
ZERO = Part("zero", LOGIT)


@dataclass(frozen=True)
class Specification:
    """What the user says of a regression.

    ``design`` is that of the family's first parameter, which takes the ``link``. It is None for a
    plain law. ``others`` are the designs of any further parameters, by name. A row ends with the
    columns of the ``groupings``, whose levels have effects on the first parameter, and with those
    named in ``row_options``. ``constants`` are those that are the same in every row.

    ``zeros`` is None, "hurdle" if every exact zero has a share of its own, or "inflated" if that
    share is added to the zeros that the family gives. The names in ``row_options`` and in
    ``constants`` are among ``GIVEN``.
    """

    family: Family
    design: Design | None
    others: Mapping[str, Design] = field(default_factory=dict)
    link: Link | None = None
    zeros: str | None = None
    row_options: tuple[str, ...] = ()
    constants: Mapping[str, float] = field(default_factory=dict)
    groupings: tuple[Grouping, ...] = ()
    #: A user's function that gives the predictors from the design's columns, in place of lines.
    function: Any = None

    @property
    def censored(self) -> bool:
        return not {CENSORED, CENSORED_TO}.isdisjoint(self.row_options)

    @property
    def truncated(self) -> bool:
        return not {LOW, HIGH}.isdisjoint([*self.row_options, *self.constants])

    @property
    def multilevel_terms(self) -> list[str]:
        """A name for each term that is a random effect, an absorbed factor or a smooth."""
        designs = (each for each in (self.design, *self.others.values()) if each)
        kinds = ["absorb" if each.absorbed else "random effects" for each in self.groupings]
        return kinds + ["a smooth"] * any(each.smooths for each in designs)

    @property
    def parts(self) -> tuple[Part, ...]:
        """The family's parameters, and then the share of exact zeros if that has its own."""
        if self.zeros and not self.family.implies_zeros:
            return (*self.family.parts, ZERO)
        return tuple(self.family.parts)


class Predictor(NamedTuple):
    """One of a law's parameters on its link's scale: a constant, or linear in a row's columns.

    ``intercept`` and ``coef`` name its entries. A constant has no ``design``, and its
    ``intercept`` is the parameter itself.
    """

    link: Link
    intercept: str
    coef: str
    design: Design | None
    columns: slice

    @property
    def labels(self) -> list[str]:
        """The label of each coefficient, such as ``coef[age]``. A constant has none."""
        names = self.design and (self.design.names or range(self.design.width))
        return [f"{self.coef}[{name}]" for name in names or ()]


class Split(NamedTuple):
    """Standardised rows taken apart, with each predictor's covariates. The first may be sparse.

    ``y`` holds the responses. ``given`` maps names in ``GIVEN`` to a value for each row, or one for
    all. Its "censored" is 0 for a row that is not censored on one side, positive where the true
    response is at least y, and negative where it is at most y. ``members`` has the rows' levels of
    each grouping.
    """

    y: Array
    covariates: list[Any]
    given: dict[str, Any]
    members: Sequence[Membership] = ()

    @property
    def x(self) -> Any:
        """The covariates of the first predictor."""
        return self.covariates[0]

    @property
    def offset(self) -> Array | float:
        return self.given.get(OFFSET, 0.0)

    @property
    def trials(self) -> Any:
        """Each row's trials or its known standard error, if the family takes either."""
        return self.given.get(TRIALS, self.given.get(SE))
