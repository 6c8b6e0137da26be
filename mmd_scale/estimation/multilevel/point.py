"""Where a fit with effects stands: theta, each factor's effects, and the rows that are kept.

A *factor* is a column of labels, and each of its *levels* has an effect for each *term*, such as an
intercept and a slope. Random effects are drawn from a normal prior. *Absorbed* ones are fixed
effects, which have no prior. Effects are added to the first predictor, and the *further* predictors
are those of the law's other parameters, such as its scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data.rows import Block
from mmd_scale.inference.level_shapes import Grid
from mmd_scale.matrices import whitening
from mmd_scale.regression.effects import Effects, Membership
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.level_starts import Weighting
from mmd_scale.regression.lines import Usable
from mmd_scale.regression.scores_metric import Rung, ScoresRegression
from mmd_scale.regression.specification import Split
from mmd_scale.types import Array

# The weight of an outlying level's rows. It is too small for them to move theta, since they may be
# error codes, and yet it still determines that level's own effects.
_LEAST_TRUST = 1e-6


class Factor(NamedTuple):
    """One factor's effects as they stand, for covariates made orthonormal by a ``basis``.

    ``basis`` is (terms, terms). ``values``, of shape (levels, terms), are the effects in that
    basis, so ``values @ basis.T`` are those of the original covariates. ``covariance`` is that of
    their prior. ``variances`` hold a matrix V for each level, which adds z' V z to the variance of
    the fitted value of a row whose covariates in the basis are z.

    The last three fields have a number for each level. ``trust`` multiplies its rows' weights, and
    is 1, or nearly 0 if the level stands apart. ``prior_weights`` multiply its prior's precision,
    so that a far level is shrunk less. ``sampling_weights`` are the part of its rows' weights that
    they have in common, which makes the level count more and its rows no more precise.
    """

    basis: Array
    values: Array
    variances: Array
    covariance: Array
    prior_weights: Array
    trust: Array
    sampling_weights: Array

    @property
    def counted(self) -> Array:
        """How many times each level counts."""
        return self.trust * self.sampling_weights

    @property
    def attached(self) -> Array:
        """Which levels do not stand apart."""
        return self.trust == 1

    def keeping(self, attached: Array) -> Factor:
        """Return the factor in which only the ``attached`` levels have a say."""
        trust = np.where(attached, 1.0, _LEAST_TRUST)
        return self._replace(prior_weights=trust**2, trust=trust)


class Shapes(NamedTuple):
    """The posteriors of the levels of one factor, where they are too skewed to be taken as normal.

    ``factor`` is its index. ``masses``, of shape (levels, nodes), are each standardised posterior's
    probabilities at the nodes of the ``grid``.
    """

    factor: int
    grid: Grid
    masses: Array


class Judged(NamedTuple):
    """A fit with its effects and its attachment, by which the top rung's rows are chosen."""

    model: ScoresRegression
    theta: Array

    def kept(self, block: Block) -> Array:
        """Return which rows of a block are attached under this fit."""
        equations = Equations(self.model, block)
        return equations.attached(equations.compared(self.theta[None]))[0]


class LeastSquares(NamedTuple):
    """A fit of the ``usable`` rows on the first link's scale, as the start makes it.

    ``weighting`` gives each row's weight from its absolute residual, in units of the ``scale``.
    """

    usable: Usable
    weighting: Weighting
    scale: float


@dataclass(frozen=True)
class Point:
    """The state at which rows are compared with their laws.

    Until there is a ``rung``, the terms are those of the start's ``least_squares``. The rows'
    weights are divided by ``weight_unit``. ``leverage`` is theta's degrees of freedom over the
    rows, and ``absorbed_leverage`` is the same for the absorbed effects.

    ``judged`` is the fit that chooses the top rung's rows. ``shapes`` are the posteriors of one
    factor's levels, or None while all are taken as normal. ``memory`` is a cache for comparisons.
    """

    model: ScoresRegression
    theta: Array
    factors: Sequence[Factor]
    weight_unit: float
    rung: Rung | None = None
    least_squares: LeastSquares | None = None
    leverage: float = 0.0
    absorbed_leverage: float = 0.0
    judged: Judged | None = None
    shapes: Shapes | None = None
    memory: dict[Any, Any] = field(default_factory=dict)

    @property
    def on_top(self) -> bool:
        return self.rung is not None and self.rung.is_top

    @property
    def random_factors(self) -> list[int]:
        """The indices of the factors whose effects are random, and not absorbed."""
        return [k for k, grouping in enumerate(self.model.groupings) if not grouping.absorbed]

    @property
    def observed_information(self) -> bool:
        """Whether steps use the observed information, in place of the expected.

        They do where the estimate of a further predictor is correlated with the effects.
        Censoring ties the scale to them, and all the cuts between classes move as an effect does.
        A shape beside a scale, as of a skewed law, can all but stand in for a location.
        """
        family = self.model.family
        if len(family.parts) > 2 and not family.categorical:
            return self.rung is not None
        tied = self.model.specification.censored or family.further_parts_shift
        return tied and (self.on_top or self.shapes is not None)

    @cached_property
    def shape_roots(self) -> Array:
        """For each level that has a shape, the matrix that takes the grid's nodes to effects."""
        assert self.shapes
        return np.linalg.inv(whitening(self.factors[self.shapes.factor].variances))

    def with_effects(self) -> ScoresRegression:
        """Return the model as a plain regression, whose offsets are the effects as they stand."""
        effects = [
            Effects.known(
                factor.values @ factor.basis.T, factor.basis @ factor.variances @ factor.basis.T
            )
            for factor in self.factors
        ]
        return self.model.changed(effects=effects)

    def members(self, rows: Split) -> list[Membership]:
        """Return the rows' levels in each factor, with their covariates in its basis."""
        pairs = zip(rows.members, self.factors, strict=True)
        return [
            Membership(members.levels, np.dot(members.covariates, factor.basis))
            for members, factor in pairs
        ]
