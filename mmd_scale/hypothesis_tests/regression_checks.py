"""The test of a fitted regression: are its rows' normal scores standard normal, everywhere?

A *pull* is a polynomial of a row's normal score times the kernel's closeness, with mean 0 under the
fitted law. There is one each for the mean, spread, skew and tails. A check tests the mean of a pull
times functions of one covariate. A far row adds nothing to any of them. The effect of fitting theta
is projected out, as in Neyman's C(alpha) test, and the rows themselves give each check's variance.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre
from scipy import special

from mmd_scale.arrays import TINY, cuts
from mmd_scale.data.rows import Block, Rows
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.families.row_laws import normal_mass
from mmd_scale.hypothesis_tests.goodness import STREAM
from mmd_scale.hypothesis_tests.hotelling import hotelling_p_value
from mmd_scale.hypothesis_tests.two_sample_test import Outcome
from mmd_scale.objectives.variance import by_values
from mmd_scale.objectives.witness import Witness
from mmd_scale.problems.problem import Problem
from mmd_scale.regression import basis
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import NARROW, ScoresRegression
from mmd_scale.regression.specification import Split
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

#: The index of each of the kernel's pulls on a row's law, and of the pull on a share of zeros.
_MEAN, _SPREAD, _SKEW, _TAILS, _ZEROS = range(5)
# The next three are round choices, which trade the power of each check against their number.
_MEAN_DEGREE, _SPREAD_DEGREE = 4, 2  # of the polynomials in a covariate
_MOST_TERMS = 60  # the most terms that are checked. Each costs time, and weakens the others
# A direction is tested only if the fit has left this share of its variance.
_LEAST_VARIANCE_SHARE = 0.02
# A direction counts as none, but for rounding, under these shares of a matrix's largest value.
_LEAST_SLOPE = 1e-10  # of the slopes of theta's scores
_LEAST_VARIANCE = 1e-6  # of a check's variances before the fit
# The next two set the allowance in ``_bias_from_the_fit``. With them, the bias that was measured
# for Poisson means of 0.5 to 50, at 3 or 10 rows to a level, is under twice the allowance.
_BIAS_PER_PARAMETER = 0.5  # in standard deviations of one row's pull, for each parameter to a row
_COARSEST = 2.0  # the most normal scores that a count's interval is taken to span
_WITNESS_WIDTH = 0.7  # in normal scores. It smooths the picture, and is no part of the test


class Ranking(NamedTuple):
    """A term's number for each row, by which the rows are ranked.

    It is the sum of some ``columns`` of a ``predictor``, times ``weights``. ``values`` are its
    distinct values in the subsample, and ``ranks`` their mid-ranks, from -1 to 1.
    """

    name: str
    predictor: int
    columns: Array
    weights: Array
    values: Array
    ranks: Array


class Check(NamedTuple):
    """One way in which a fit could fail, which ``size`` functions of a row measure.

    They are a ``pull`` times the polynomials of degrees 1 to ``size`` in a ``ranking``. Without a
    ranking they are ``size`` successive pulls, starting from that one.
    """

    name: str
    pull: int
    ranking: Ranking | None
    size: int


def _weighted_sum(rows: Split, predictor: int, columns: Array, weights: Array) -> Array:
    """Return for each row the weighted sum of some of a predictor's columns."""
    return np.asarray(rows.covariates[predictor][:, columns] @ weights)


def _rankings(model: ScoresRegression, theta: Array, sample: Array) -> Iterator[Ranking]:
    """Yield a ranking of the rows for each term: by its column, or its part of the fitted value."""
    rows = model.split(sample)
    values = model.space.decode(theta[None])
    earlier = set[str]()
    for k, predictor in enumerate(model.predictors):
        design = predictor.design
        if not design:
            continue
        # The first column of a smooth is a straight line, if it has no penalty.
        straight = {s.columns[0] for s in design.smooths if len(s.columns) > len(s.penalised)}
        terms = dict(design.terms)
        if k == 0 and len(terms) > 1 and predictor.coef:
            terms["the fitted value"] = np.arange(design.width)
        for name, term_columns in terms.items():
            if name in earlier:
                continue
            earlier.add(name)
            columns = term_columns
            if name in design.terms and columns[0] in straight:  # a smooth is ranked by its line
                columns = np.array([column for column in term_columns if column in straight])
                weights: Array = np.ones(len(columns))
            elif len(columns) == 1 or not predictor.coef:  # a function's levels go in their order
                weights = 1.0 + np.arange(len(columns))
            else:
                weights = values[predictor.coef][0, columns]
            numbers = _weighted_sum(rows, k, columns, weights)
            distinct, counts = np.unique(numbers, return_counts=True)
            ranks = (2 * counts.cumsum() - counts) / counts.sum() - 1
            yield Ranking(name, k, columns, weights, distinct, ranks)


@dataclass(frozen=True)
class Checks:
    """Computes, for each row, the functions whose means are checked, and its score for theta."""

    model: ScoresRegression
    theta: Array
    rankings: list[Ranking]
    #: The cache that the ``Equations`` of all the blocks share.
    memory: dict[Any, Any]

    @functools.cached_property
    def layout(self) -> list[Check]:
        """The checks, in the order of their functions."""
        has_a_spread = not self.model.categorical
        checks = []
        if has_a_spread:
            checks += [Check("the spread", _SPREAD, None, 1), Check("the tails", _SKEW, None, 2)]
        for each in self.rankings:
            degree = len(each.values) - 1
            checks.append(
                Check(f"the mean along {each.name}", _MEAN, each, min(_MEAN_DEGREE, degree))
            )
            if has_a_spread:
                name = f"the spread along {each.name}"
                checks.append(Check(name, _SPREAD, each, min(_SPREAD_DEGREE, degree)))
            if self._fits_zeros:
                name = f"the share of zeros along {each.name}"
                checks.append(Check(name, _ZEROS, each, min(_MEAN_DEGREE, degree)))
        return [each for each in checks if each.size]

    @property
    def _fits_zeros(self) -> bool:
        """Whether the last predictor is a share of zeros, and is estimated."""
        model = self.model
        return len(model.predictors) > len(model.family.parts) and bool(model.moving[-1].any())

    @property
    def size(self) -> int:
        """The number of functions in all the checks."""
        return sum(each.size for each in self.layout)

    def _values_and_slopes(self, block: Block, with_slopes: bool) -> tuple[Array, Array]:
        """Return each row's functions and scores, (rows, size + p), and their summed slopes.

        The slopes in theta have the shape (size + p, p), and are empty unless ``with_slopes``.
        """
        model, p = self.model, len(self.theta)
        equations = Equations(model, block, self.memory).at(self.theta[None])
        rows = equations.rows
        compared = equations.compared(self.theta[None])
        row_weights = equations.leverage_weights(model.fitted_rung)[0] * model.heeded(rows)
        terms = compared.terms(NARROW, with_slopes)
        # ``by_row`` has theta's p coordinates and then the closeness, which this matrix drops.
        without_closeness = np.eye(p + 1)[None, :p]
        scores = equations.by_row(terms.contributions * row_weights, without_closeness)[0]

        # The first four pulls, as coefficients of the powers 0 to 4 of the normal score.
        polynomials = basis.moments(NARROW).pulls[:4, :5]
        family_pulls, family_slopes = compared.of_polynomials(polynomials, NARROW)
        in_the_family = (rows.y != 0) | (not model.specification.zeros)
        # Any fitted share of zeros is the last predictor, and its score is the fifth pull.
        pulls = np.concatenate([family_pulls * in_the_family, terms.pulls[-1:]]) * row_weights
        if not with_slopes:
            functions, _ = self._by_check(rows, pulls, [])
            return np.hstack([*functions, scores]), np.empty(0)

        assert terms.slopes is not None
        score_slopes = terms.slopes[:-1]  # the last are those of the closeness
        in_predictors = list(family_slopes * in_the_family)
        if self._fits_zeros:
            in_predictors.append(score_slopes[-1])
        in_theta = [  # by the chain rule, with zeros in the place of the closeness
            equations.by_row(np.concatenate([each, np.zeros_like(each[:1])]), without_closeness)[0]
            * (row_weights * block.weights)[:, None]
            for each in in_predictors
        ]
        functions, sums = self._by_check(rows, pulls, in_theta)
        sums.append(equations.matrix(score_slopes * row_weights * block.weights)[0])
        return np.hstack([*functions, scores]), np.vstack(sums)

    def _by_check(
        self, rows: Split, pulls: Array, slopes: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Return the checks' functions, each of shape (rows, its size), and their summed slopes.

        ``pulls`` has the shape (pulls, 1, rows). ``slopes`` has each pull's weighted slopes in
        theta, of shape (rows, p). If it is empty, so are the sums.
        """
        functions, sums = [], []
        for check in self.layout:
            ranking = check.ranking
            if ranking is None:
                chosen = slice(check.pull, check.pull + check.size)
                functions.append(pulls[chosen, 0].T)
                sums += [each.sum(axis=0, keepdims=True) for each in slopes[chosen]]
                continue
            numbers = _weighted_sum(rows, ranking.predictor, ranking.columns, ranking.weights)
            ranks = np.interp(numbers, ranking.values, ranking.ranks)
            polynomials = legendre.legvander(ranks, check.size)[:, 1:]
            functions.append(polynomials * pulls[check.pull, 0, :, None])
            if slopes:
                sums.append(polynomials.T @ slopes[check.pull])
        return functions, sums

    def __call__(self, x: Array) -> Array:
        return self._values_and_slopes(Block(x), with_slopes=False)[0]

    def totals(self, block: Block) -> Array:
        """Return each function's and score's weighted sum and slopes, as (size + p, 1 + p)."""
        totals = np.zeros((self.size + len(self.theta), 1 + len(self.theta)))
        for cut in cuts(len(block.x), (self.size + len(self.theta)) / 4):
            tile = block.cut(cut)
            values, slopes = self._values_and_slopes(tile, with_slopes=True)
            totals += np.c_[tile.weights @ values, slopes]
        return totals


def outcome_and_checks(estimate: Estimate, replicates: int, seed: int) -> tuple[Outcome, Any]:
    """Return the test's outcome, and a table of its checks. It takes two passes."""
    problem = estimate.problem
    rng = np.random.default_rng([seed, STREAM])
    model = problem.model
    theta = problem.contamination.without_share(estimate.theta)
    assert isinstance(model, ScoresRegression)
    # With a draw of the effects in place of their estimates, the scores are as if none was fitted.
    effects = [each._replace(values=each.drawn(each.centre, rng)) for each in model.effects]
    model = model.changed(effects=effects)
    rankings = list(_rankings(model, theta, problem.rows.subsample))
    if len(rankings) > _MOST_TERMS:  # the last is kept, since it is usually the fitted value's
        rankings = [*rankings[: _MOST_TERMS - 1], rankings[-1]]
    checks = Checks(model, theta, rankings, {})
    if not checks.size:
        raise ValueError("goodness_of_fit has nothing to test: a share of 0s and 1s always fits")
    table = _table_of_checks(problem, checks, replicates, rng)
    witness = _witness(model, theta, problem.rows.subsample, rng)
    worst = table.iloc[0].to_dict()
    outcome = Outcome(worst["statistic"], worst["p_value"], witness, replicates, [problem.data], [])
    return outcome, table


def _table_of_checks(
    problem: Problem, checks: Checks, replicates: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return a table of the checks, worst first, with p-values that allow for their number.

    Each is set against the least p-value of all the checks, in draws from their joint normal law,
    as in Westfall and Young's min-p method. The columns are "statistic", "df" and "p_value". A
    check that the fit has left no variance in has no row.
    """
    import pandas as pd

    rows, size = problem.rows, checks.size
    totals = rows.reduce(checks.totals, "checks", packed=True) / rows.total_weight
    check_slopes, score_slopes = totals[:size, 1:], totals[size:, 1:]
    projection = np.c_[np.eye(size), -check_slopes @ np.linalg.pinv(score_slopes, _LEAST_SLOPE)]
    before_the_fit = problem.variance.measured(by_values(checks), rows, np.eye(len(totals)))
    means = projection @ totals[:, 0]
    covariance = projection @ before_the_fit.covariance @ projection.T
    # The checks of the laws' shape, which have no ranking, come first.
    overall = slice(sum(each.size for each in checks.layout if each.ranking is None))
    bias = _bias_from_the_fit(checks, rows)
    covariance[overall, overall] += (
        rows.count * bias**2 * before_the_fit.covariance[overall, overall]
    )
    independent_units = min(before_the_fit.freedom + 1, before_the_fit.rows)
    draws = rng.multivariate_normal(
        np.zeros_like(means), covariance, replicates, method="eigh", check_valid="ignore"
    )
    tests, null_p_values, start = {}, [], 0
    for check in checks.layout:
        places = slice(start, start + check.size)
        start = places.stop
        axes = _testable_directions(
            covariance[places, places], before_the_fit.covariance[places, places]
        )
        axes = axes[: max(int(independent_units) - 2, 1)]  # Hotelling's test needs units to spare
        if not len(axes):
            continue
        statistic = rows.count * ((axes @ means[places]) ** 2).sum()
        p_value = hotelling_p_value(statistic, len(axes), independent_units - 1)
        tests[check.name] = statistic, len(axes), p_value
        null_statistics = ((draws[:, places] @ axes.T) ** 2).sum(axis=1)
        null_p_values.append(special.chdtrc(len(axes), null_statistics))
    if not tests:
        raise ValueError("goodness_of_fit has nothing to test: the model can fit any such rows")
    table = pd.DataFrame(tests.values(), list(tests), ["statistic", "df", "p_value"])
    worst_first = np.argsort(table["p_value"].to_numpy(), kind="stable")
    least_p_values = np.sort(np.min(null_p_values, axis=0))
    as_extreme = np.searchsorted(least_p_values, table["p_value"], "right")
    table["p_value"] = (1 + as_extreme) / (1 + replicates)
    return table.iloc[worst_first].rename_axis("check")


def _bias_from_the_fit(checks: Checks, rows: Rows) -> float:
    """Return the rough bias that fitting gives a check of shape, in one row's standard deviations.

    Each coefficient or absorbed level takes one row's noise. The scale of a continuous law makes up
    for that, but counts then seem too narrow. A draw of the levels' effects makes up for their
    part, except as far as the counts are coarse.
    """
    model = checks.model
    if not model.family.discrete or model.categorical:
        return 0.0
    low, high = Equations(model, Block(rows.subsample)).compared(checks.theta[None]).scores
    assert high is not None
    coarseness = np.minimum(high - low, _COARSEST).mean()
    absorbed = sum(len(each.levels) for each in model.groupings if each.absorbed)
    return float(
        _BIAS_PER_PARAMETER * (model.coefficient_count + coarseness * absorbed) / rows.count
    )


def _testable_directions(covariance: Array, before: Array) -> Array:
    """Return the directions that the fit has left variance in, each scaled to a variance of 1.

    They are the rows of the result. ``covariance`` is that of a check's functions once the fit is
    projected out, and ``before`` is that without the projection.
    """
    variances, axes = np.linalg.eigh(before)
    nonzero = variances > _LEAST_VARIANCE * variances.max(initial=0) + TINY
    whitening = (axes[:, nonzero] / np.sqrt(variances[nonzero])).T
    shares, axes = np.linalg.eigh(whitening @ covariance @ whitening.T)
    testable = shares > _LEAST_VARIANCE_SHARE
    directions = (axes[:, testable] / np.sqrt(shares[testable])).T @ whitening
    return directions[::-1]  # the one with most variance left comes first


def _witness(
    model: ScoresRegression, theta: Array, sample: Array, rng: np.random.Generator
) -> Witness:
    """Return the witness of the subsample's scores against a standard normal law of their mass."""
    equations = Equations(model, Block(sample))
    low, high = equations.compared(theta[None]).scores
    scores = low[0]
    if high is not None:  # an interval's score is drawn within it
        chances = special.ndtr(low) + rng.random(len(sample)) * normal_mass(low, high)
        scores = np.clip(special.ndtri(chances), low, high)[0]
    scores = scores[(equations.rows.y != 0) | (not model.specification.zeros)]
    normal = special.ndtri((rng.permutation(len(scores)) + 0.5) / len(scores))
    mass = min(basis.at_points(scores, NARROW, 0).mean(), 1.0)
    weights = np.repeat([1, -mass], len(scores)) / len(scores)
    signed = Block(np.r_[scores, normal][:, None], weights)
    return Witness.of(
        signed, model.units.kernel, np.full(1, _WITNESS_WIDTH), (scores[:, None], normal[:, None])
    )
