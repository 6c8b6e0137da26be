"""Each row's estimating equations under the kernel on normal scores, in its law's predictors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from mmd_scale.arrays import nan_to_num
from mmd_scale.families.row_laws import RowLaws
from mmd_scale.regression import basis, likelihood
from mmd_scale.regression.directions import Directions, directions
from mmd_scale.regression.model import Regression
from mmd_scale.regression.observations import (
    Scores,
    cut_off,
    normal_scores,
    row_scores,
    seen_exactly,
)
from mmd_scale.regression.specification import OFFSET, Split
from mmd_scale.types import Array

_STEP = 1e-6  # of forward differences, in a coordinate's unit, which leaves an error of about that
# The floor under a law's scale, which a far covariate may take to 0. Its square is still a float.
_NARROWEST = 1e-120
# Beyond this score a tail's mass underflows, so a quick bound is as good as the score itself.
_FAR_BOUND = 40.0
_NEARLY_FLAT = 30.0  # a kernel's width, whose information is the likelihood's to five digits


class RowTerms(NamedTuple):
    """Each row's terms, for each moving predictor and then the closeness, as (..., groups, rows).

    The ``contributions`` to the equations are a row's ``pulls`` and, last, its ``closeness``.
    ``slopes`` are minus their derivatives in each predictor. ``information`` is the expected value
    of the pulls' slopes under the row's law.
    """

    contributions: Array
    slopes: Array | None = None
    information: Array | None = None

    @property
    def pulls(self) -> Array:
        """Each moving predictor's estimating function, which on the top rung is Fisher's score."""
        return self.contributions[:-1]

    @property
    def closeness(self) -> Array:
        """Each row's kernel weight, whose mean is 1 for the law's own rows and 0 for far ones."""
        return self.contributions[-1]


def diagonals(matrices: Array) -> Array:
    """Return the diagonal of each row's matrix in the predictors, as (predictors, groups, rows)."""
    return np.einsum("kk...->k...", matrices)


@dataclass(frozen=True)
class Comparison:
    """Rows beside their laws at some values of the predictors, for a kernel of any width.

    ``etas`` holds each predictor's values, of shape (groups, rows or 1). The exact scores of a
    continuous law are multiplied by ``stretch``. ``memory`` caches ``directions``.
    """

    model: Regression
    rows: Split
    etas: Sequence[Array]
    stretch: float
    memory: dict[Any, Directions]
    #: A location that has been taken out of the rows and of the first predictor.
    origin: Any = 0.0
    #: Each row's noise over its law's, which its weight implies. ``plain_scores`` allow for it.
    noise: Any = 1.0
    #: The screened scores so far, each with the limit that it was screened for.
    _screenings: list[tuple[Array, Array]] = field(default_factory=list, init=False)

    @property
    def fitted(self) -> Array:
        """The first predictor, with its origin."""
        return self.etas[0] + self.origin

    @cached_property
    def laws(self) -> RowLaws:
        return self.model.laws_at(self.etas, self.rows)

    @cached_property
    def _moving(self) -> list[int]:
        return self.model.moving_predictors

    @cached_property
    def _moving_in_family(self) -> list[int]:
        """The moving predictors that are the family's, and not the share of zeros."""
        return [k for k in self._moving if k < len(self.model.family.parts)]

    @cached_property
    def _shape(self) -> tuple[int, int]:
        """The numbers of groups and of rows."""
        return len(self.etas[0]), self.rows.y.shape[-1]

    def _scores_under(self, laws: RowLaws) -> Scores:
        """Return the rows' normal scores under some laws, stretched and cut off."""
        low, high = normal_scores(laws, self.rows)
        if self.stretch != 1 and not laws.family.discrete:
            factor = np.where(seen_exactly(self.rows), self.stretch, 1.0)
            low, high = low * factor, None if high is None else high * factor
        return Scores(cut_off(low), None if high is None else cut_off(high))

    @cached_property
    def scores(self) -> Scores:
        """The rows' normal scores, stretched and cut off, under the laws of nonzero responses."""
        return self._scores_under(self.laws.nonzero)

    @cached_property
    def _score_falls(self) -> list[list[Array]]:
        """Minus the derivatives of the rows' normal scores, indexed by [predictor][end].

        The ends are the lower and any upper one of the rows' intervals. Each of the family's moving
        coordinates is measured in ``RowLaws.unit``.
        """
        laws = self.laws.nonzero
        moved = (
            self._scores_under(laws.moved(k, _STEP * laws.unit(k))) for k in self._moving_in_family
        )
        return [
            [(a - b) / _STEP for a, b in zip(self.scores, each, strict=True) if a is not None]  # type: ignore[operator]
            for each in moved
        ]

    @cached_property
    def _chain_factors(self) -> list[Any]:
        """The derivative of each moving coordinate, in ``RowLaws.unit``, in its predictor."""
        factors = [1 / np.fmax(self.laws.unit(k), _NARROWEST) for k in self._moving]
        if self.model.specification.link and self._moving[0] == 0:
            step = _STEP * (np.abs(self.etas[0]) + self.model.predictor_units[:, :1])
            up, down = (self.model.laws_at([self.etas[0] + h], self.rows) for h in (step, -step))
            slope = (up.coordinates[0] - down.coordinates[0]) / (2 * step)
            factors[0] = factors[0] * nan_to_num(slope, posinf=0, neginf=0)
        return factors

    @cached_property
    def plain_scores(self) -> Scores:
        """The scores, neither stretched nor cut off.

        A class or an exact zero is never far, so its interval is the whole line.
        """
        anywhere = np.full(self._shape, np.inf)
        if self.model.categorical:
            inside = self.model.family.inside(self.rows.y)
            return Scores(np.where(inside, -anywhere, anywhere), anywhere)
        with np.errstate(all="ignore"):
            low, high = row_scores(self.laws, self.rows).over(self.noise)
        if not self.laws.zeros:
            return Scores(low, high)
        zero = (self.rows.y == 0) & seen_exactly(self.rows)
        high = low if high is None else high
        return Scores(np.where(zero, -anywhere, low), np.where(zero, anywhere, high))

    def gaps_in_predictor(self) -> Array:
        """Return about how far the first predictor must move for each response to be the median.

        It is 0 for a class, for a censored row, and where the link of the response is not finite.
        """
        if self.model.categorical or 0 not in self._moving:
            return np.zeros(self._shape)
        laws, linked = self.laws.nonzero, self.model.family.linked
        with np.errstate(all="ignore"):
            medians = laws.quantile(np.zeros(1))
            gaps = linked(self.rows.y, laws.trials) - linked(medians, laws.trials)
            gaps = gaps / (self.laws.unit(0) * self._chain_factors[0])
        return np.where(np.isfinite(gaps) & seen_exactly(self.rows), gaps, 0.0)

    def nearest_scores(self, unless_under: Array) -> Array:
        """Return ``plain_scores.nearest``, as (groups, rows), exact only where that matters.

        Distribution functions are slow, and most rows are far from any limit. So a row whose score
        is surely smaller than its group's ``unless_under`` may get 0, and a very far one a bound.
        """
        for limit, scores in self._screenings:
            if (limit <= unless_under).all():
                return scores
        scores = self._screened_scores(unless_under)
        self._screenings.append((unless_under, scores))
        return scores

    def _screened_scores(self, unless_under: Array) -> Array:
        """Return ``nearest_scores``, computed only for rows that a quick bound leaves in doubt."""
        laws, rows = self.laws, self.rows
        only_offsets = not (laws.zeros or rows.given.keys() - {OFFSET})
        if not only_offsets or self.model.categorical:
            return self.plain_scores.nearest
        with np.errstate(all="ignore"):
            bounds = laws.family.score_bound(rows.y, laws.values, rows.trials)
            if bounds is None:
                return self.plain_scores.nearest
            inside = laws.family.inside(rows.y, rows.trials)
            far = inside & (bounds > _FAR_BOUND) & (bounds < np.inf)
            near = inside & (bounds < unless_under[:, None] * self.noise)
            unsure = np.nonzero(~(far | near))
            y, *coordinates = (
                np.broadcast_to(each, far.shape)[unsure] for each in (rows.y, *laws.coordinates)
            )
            sides = rows.y - laws.family.mean(laws.values, rows.trials)
            scores = np.where(far, np.copysign(bounds, sides), 0.0)
            scores[unsure] = row_scores(RowLaws(laws.family, coordinates), Split(y, [], {})).nearest
        return scores / self.noise

    def terms(self, width: float, derivatives: bool = True, slopes: bool = True) -> RowTerms:
        """Return the rows' terms under a kernel of some width.

        With ``derivatives`` they have the information, and with ``slopes`` as well the slopes.
        """
        return self._completed(
            functools.partial(self._of_the_kernel, width, derivatives, derivatives and slopes),
            derivatives,
        )

    def likelihood_terms(self, leverage: Array, derivatives: bool = True) -> RowTerms:
        """Return the terms of the likelihood, under which every row's closeness is 1.

        Fitting takes a share of each row's noise, which is each group's mean ``leverage``. That is
        made up for as in REML, so a normal law's variance has the usual divisor.
        """
        family_terms = functools.partial(self._of_the_likelihood, leverage, derivatives)
        return self._completed(family_terms, derivatives)

    def _completed(self, family_terms: Callable[[], RowTerms], derivatives: bool) -> RowTerms:
        """Return a family's terms with those of any zeros, and in the predictors' own units."""
        with np.errstate(all="ignore"):
            if self.model.categorical:
                terms = self._of_a_class(derivatives)
            elif self.laws.zeros:
                terms = self._with_zeros(family_terms(), derivatives)
            else:
                terms = family_terms()
            for k, factor in enumerate(self._chain_factors):
                if isinstance(factor, np.ndarray):
                    terms.contributions[k] *= factor
                    for matrix in (each for each in terms[1:] if each is not None):
                        matrix[k] *= factor
                        matrix[:, k] *= factor
        return terms

    def _of_the_likelihood(self, leverage: Array, derivatives: bool) -> RowTerms:
        """Return the likelihood's terms for the family's own parameters, in their units."""
        family_count, moving_count = len(self._moving_in_family), len(self._moving)
        contributions = np.zeros((moving_count + 1, *self._shape))
        contributions[-1] = 1.0
        terms = RowTerms(contributions)
        if derivatives:
            slopes = np.zeros((moving_count + 1, moving_count, *self._shape))
            terms = RowTerms(contributions, slopes, np.zeros_like(slopes[:-1]))
        if not family_count:
            return terms
        laws = self.laws.nonzero
        exact = seen_exactly(self.rows)
        contributions[:family_count], hessians = likelihood.derivatives(
            laws, self.rows, self._moving_in_family, derivatives
        )
        if laws.family.discrete and not derivatives:
            return terms
        if laws.family.canonical and not self.rows.given.keys() - {OFFSET} and laws.low is None:
            assert terms.slopes is not None and terms.information is not None
            # Under a canonical link, the observed information is the expected one.
            terms.slopes[:family_count, :family_count] = hessians
            terms.information[:family_count, :family_count] = hessians
            return terms
        _, expected, log_spread_slopes = directions(
            laws, self._moving_in_family, _NEARLY_FLAT, self._shape[0], self.memory
        )
        # REML's correction adds the leverage to the score of the log spread.
        after_the_first = np.greater(self._moving_in_family, 0)[:, None, None]
        contributions[:family_count] += (
            after_the_first * log_spread_slopes[:, 0] * leverage[:, None] * exact
        )
        if terms.slopes is not None and terms.information is not None:
            assert hessians is not None
            terms.slopes[:family_count, :family_count] = hessians
            # A censored row has a share of an exact one's information.
            if not np.all(exact):
                share = np.clip(nan_to_num(hessians[0, 0] / expected[0, 0]), 0, 1)
                expected = expected * np.where(exact, 1.0, share)
            terms.information[:family_count, :family_count] = expected
        return terms

    def of_polynomials(self, polynomials: Array, width: float) -> tuple[Array, Array]:
        """Return some polynomials of the scores times the closeness, and minus their slopes.

        The shapes are (polynomials, groups, rows) and (polynomials, predictors, groups, rows).
        """
        with np.errstate(all="ignore"):
            values, *ends = basis.over_intervals(*self.scores, width, polynomials.shape[1] - 1)
            slopes = np.zeros((len(polynomials), len(self._moving), *self._shape))
            for end, by_end in enumerate(each for each in ends if each is not None):
                combined = np.tensordot(polynomials, by_end, 1)
                for k, falls in enumerate(self._score_falls):
                    slopes[:, k] += combined * falls[end] * self._chain_factors[k]
        return np.tensordot(polynomials, values, 1), nan_to_num(slopes)

    def _of_the_kernel(self, width: float, derivatives: bool, with_slopes: bool) -> RowTerms:
        """Return the kernel's terms for the family's own parameters, in their units."""
        family_count, moving_count = len(self._moving_in_family), len(self._moving)
        polynomials, expected = np.zeros((0, 1, 1, 1)), np.zeros((0, 0, 1, 1))
        if family_count:
            polynomials, expected, _ = directions(
                self.laws.nonzero, self._moving_in_family, width, self._shape[0], self.memory
            )
        functions = basis.over_intervals(*self.scores, width, polynomials.shape[1] - 1, with_slopes)
        combined = functools.partial(_combined, polynomials, moving_count)
        contributions = combined(functions.values)
        if not derivatives:
            return RowTerms(contributions)
        slopes = np.zeros((moving_count + 1, moving_count, *self._shape)) if with_slopes else None
        information = np.zeros((moving_count, moving_count, *self._shape))
        for end, by_end in enumerate(each for each in functions[1:] if each is not None):
            assert slopes is not None
            at_the_end = combined(by_end)
            for k, falls in enumerate(self._score_falls):
                slopes[:, k] += at_the_end * falls[end]
        np.multiply(expected, contributions[-1], out=information[:family_count, :family_count])
        exact = seen_exactly(self.rows)
        if not np.all(exact):  # a censored row's information is the outer product of its pulls
            pulls = contributions[:-1]
            information = np.where(exact, information, pulls[:, None] * pulls)
        return RowTerms(contributions, slopes, information)

    def _of_a_class(self, derivatives: bool) -> RowTerms:
        """Return the likelihood's terms, under any kernel, since no class is far from another."""
        gradients, information = likelihood.derivatives(
            self.laws, self.rows, self._moving, derivatives
        )
        inside = self.model.family.inside(self.rows.y)
        contributions = np.concatenate([gradients, np.ones((1, *gradients.shape[1:]))]) * inside
        if information is None:
            return RowTerms(contributions)
        information *= inside
        return RowTerms(
            contributions, np.concatenate([information, 0 * information[:1]]), information
        )

    def _with_zeros(self, of_nonzeros: RowTerms, derivatives: bool) -> RowTerms:
        """Return the terms ``of_nonzeros``, plus the likelihood's terms for being 0 or not.

        In those, a nonzero row is weighted by its closeness, so that a far one does not count.
        """
        laws = self.laws
        is_zero = (self.rows.y == 0) & seen_exactly(self.rows)
        logit = laws.zero_logit
        logit_changes = (laws.moved(k, _STEP).zero_logit - logit for k in self._moving)
        logit_gradient = nan_to_num(np.broadcast_arrays(*logit_changes), posinf=0, neginf=0) / _STEP
        of_nonzeros = RowTerms(*(None if each is None else each * ~is_zero for each in of_nonzeros))  # type: ignore[arg-type]
        closeness = of_nonzeros.closeness + is_zero
        zero_chance = nan_to_num(expit(logit))
        contributions = np.concatenate(
            [logit_gradient * (is_zero - zero_chance * closeness), closeness[None]]
        )
        contributions[:-1] += of_nonzeros.pulls
        if not derivatives:
            return RowTerms(contributions)
        information = (
            logit_gradient[:, None] * logit_gradient * (zero_chance * (1 - zero_chance) * closeness)
        )
        slopes = np.concatenate([information, 0 * information[:1]])
        if of_nonzeros.slopes is not None:
            slopes += of_nonzeros.slopes
            slopes[:-1] -= logit_gradient[:, None] * (zero_chance * of_nonzeros.slopes[-1])
        return RowTerms(contributions, slopes, information + of_nonzeros.information)


def _combined(polynomials: Array, size: int, functions: Array) -> Array:
    """Return each polynomial's combination of the basis's functions, as (size + 1, groups, rows).

    Zeros pad the polynomials to ``size``. The basis's first function, which is the closeness, comes
    last.
    """
    out = np.zeros((size + 1, *functions.shape[1:]))
    if polynomials.shape[-1] == 1:
        view = out[: len(polynomials)].swapaxes(0, 1)
        np.matmul(np.moveaxis(polynomials[..., 0], 2, 0), functions.swapaxes(0, 1), out=view)
    else:
        np.einsum("kmgr,mgr->kgr", polynomials, functions, out=out[: len(polynomials)])
    out[-1] = functions[0]
    return out
