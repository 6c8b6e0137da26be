"""Equal rows under a model that allows none: a pile at one value, or coarse rounding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mmd_scale.arrays import first_places, pick, sorted_quantiles, times_vector
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.notes import NotesByGroup, note
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.model import Regression
from mmd_scale.regression.observations import seen_exactly
from mmd_scale.types import Array

PILE = 4  # a value that is this many times as common as its neighbours is no part of a density
_DRAWS = 2048  # which give the effect of rounding to a hundredth of its step
_EQUAL_ROWS = 128  # which, in a regression, stand for the covariates of a whole pile
# Rounding adds a twelfth of the step squared to the variance. While the square of the step, in
# widths of the law or the kernel, times the root of n is under this, that is far under an error.
_FINE = 0.46
# A bias matters if it passes both of these.
_BIAS = 0.75  # standard errors, which leave a 95% interval a coverage of 88%
_BIAS_OF_A_ROW = 0.005  # standard errors of one row's estimate, which is a floor for many rows
_REACHED = 0.02  # the closeness from which a pile can pull on the law. Its own rows average 1
_LEAST_PILE = 0.01  # the share of the rows that a pile needs, however many they are
_CLEAR = 2.5  # standard errors, by which the draws must show an effect of rounding


def notes(estimate: Estimate) -> NotesByGroup:
    """Yield a note where a continuous model's rows pile up at one value, or are rounded."""
    problem = estimate.problem
    data = estimate.problem.data
    if not problem.model.continuous:
        return
    responses = data.samples[..., 0] if data.unrepeated is None else data.unrepeated[None]
    unaccounted = _unaccounted(problem)
    if not np.all(unaccounted):  # the other rows get huge, distinct values, so that they never tie
        untied = 1e100 * (1 + np.arange(len(unaccounted)))
        responses = np.where(unaccounted, data.samples[..., 0], untied)
    ordered = np.sort(responses)
    has_three_equal = (ordered[:, 2:] == ordered[:, :-2]).any(axis=1)
    groups = np.flatnonzero(has_three_equal)
    if not len(groups):
        return
    estimate = estimate.take(groups)
    values, counts = _distinct(ordered[groups])
    piled = np.zeros(len(groups), bool)
    for k, pile in _piles(estimate, values, counts):
        piled[k] = True
        yield groups[k], pile
    for k, step in _roundings(estimate, ordered[groups], values, counts, ~piled):
        yield groups[k], note("rounded", step=step)


def _piles(estimate: Estimate, values: Array, counts: Array) -> NotesByGroup:
    """Yield a note for each group in which one of the three commonest values is a pile."""
    n = counts.sum(axis=1)
    unnoted = np.ones(len(counts), bool)
    for place in np.argsort(-counts, axis=1, kind="stable")[:, :3].T:
        value, count = pick(values, place), pick(counts, place)
        places_away = np.abs(np.arange(counts.shape[1]) - place[:, None])
        other_counts = counts * (places_away > 0)
        largest_neighbour = (other_counts * (places_away <= 2)).max(axis=1)
        stands_out = unnoted & (count >= PILE * largest_neighbour)
        # A pile needs 5 to 11 rows. Where other rows tie too, chance alone gives larger ones.
        least = 3 + 2 * np.clip(other_counts.max(axis=1), 1, 4)
        pile = stands_out & (count > n / 2)
        doubtful = stands_out & ~pile & (count >= least)
        if doubtful.any():
            pile[doubtful] = _pile_moves_the_fit(estimate.take(doubtful), value[doubtful])
        for k in np.flatnonzero(pile).tolist():
            what = "exact zeros" if value[k] == 0 else f"equal to {value[k]:.10g}"
            yield k, note("tied-rows", share=count[k] / n[k], what=what)
        unnoted &= ~pile


def _roundings(
    estimate: Estimate, responses: Array, values: Array, counts: Array, wanted: Array
) -> Iterator[tuple[int, float]]:
    """Yield each of the ``wanted`` groups whose rounding matters, with its step."""
    model = estimate.problem.model
    half = responses.shape[1] / 2
    steps = _steps(values, counts)
    # The width is the kernel's, or the spread of a gap between two rows of the law if that is less.
    of_the_law = np.minimum(2**0.5 * model.units.sigma[..., 0], 1)
    widths = model.bandwidth[..., 0] / model.kernel_width * of_the_law
    if model.name == "lognorm" and isinstance(model, Regression):  # its bandwidth is in logs
        widths = widths * np.abs(np.median(responses, axis=1))
    repeated = counts * (counts > 1)
    mostly_tied = (np.count_nonzero(repeated, axis=1) > 1) & (repeated.sum(axis=1) > half)
    visible = mostly_tied & ((steps / widths) ** 2 * estimate.local.n**0.5 > _FINE)
    coarse = counts.max(axis=1) > half
    for k in np.flatnonzero(wanted & (coarse | visible)).tolist():
        commonest = values[k, counts[k].argmax()]
        if coarse[k] or _rounding_matters(estimate.take(k), steps[k], commonest):
            yield k, steps[k]


def _unaccounted(problem: Problem) -> Array:
    """Return a mask of the subsample's rows whose ties the model does not account for.

    It leaves out censored rows, those in an outlying level, and zeros that the model has a part
    for. A law without covariates gets a single True, which stands for every row.
    """
    if not isinstance(problem.model, Regression):
        return np.ones(1, bool)
    rows = problem.model.split(problem.rows.subsample)
    return (
        seen_exactly(rows)
        & problem.model.heeded(rows)
        & ((rows.y != 0) | (not problem.model.specification.zeros))
    )


def _distinct(ordered: Array) -> tuple[Array, Array]:
    """Return each group's distinct values and their counts, from its sorted responses.

    Groups with fewer values than others are padded, with a value of infinity and a count of 0.
    """
    n = ordered.shape[1]
    places, real = first_places(np.diff(ordered, prepend=np.nan) != 0, n)
    values = np.where(real, pick(ordered, places), np.inf)
    counts = np.diff(np.where(real, places, n), append=n)
    return values, counts


def _steps(values: Array, counts: Array) -> Array:
    """Return the usual gap between a value that repeats and its nearer neighbour."""
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    nearer = np.where(counts > 1, np.minimum(gaps[:, :-1], gaps[:, 1:]), np.inf)
    return sorted_quantiles(np.sort(nearer), 0.5, 0, (counts > 1).sum(axis=1))


def _bias_matters(estimate: Estimate, mean_score: Array) -> Array | bool:
    """Return whether a mean score biases the model's parameters enough to matter."""
    local = estimate.local
    of_the_model = ~estimate.problem.contamination.coordinate(mean_score.shape[-1])
    shift = times_vector(local.inverse, mean_score) * of_the_model
    return estimate.in_errors(shift) > max(_BIAS, _BIAS_OF_A_ROW * local.n**0.5)


def _pile_moves_the_fit(estimate: Estimate, value: Array) -> Array:
    """Return whether each group's rows of one value lie within the law's reach, and move it."""
    problem = estimate.problem
    objective = estimate.problem.objective()
    equal = problem.data.samples[..., 0] == value[:, None]
    equal = equal & _unaccounted(problem)
    if not equal.any():
        return equal.any(axis=1)  # their weights are too small
    places, real = first_places(equal, _EQUAL_ROWS)
    terms = objective.row_terms(estimate.theta, pick(problem.sample, places), gradient=True)
    mean_terms = (terms * real[..., None]).sum(axis=2) / real.sum(axis=1, keepdims=True)
    between_draws, to_the_pile = mean_terms[
        ..., 0
    ]  # the kernel's means, whose ratio is a closeness
    near = to_the_pile > _REACHED * between_draws
    share = equal.mean(axis=1)
    # They may have drawn the fit so close that their scores are 0. Their share then shows them.
    many = share > max(3 / estimate.local.n**0.5, _LEAST_PILE)
    mean_score = share[:, None] * objective.loss(estimate.theta, mean_terms)[1]
    return near & (many | _bias_matters(estimate, mean_score))


def _rounding_matters(estimate: Estimate, step: float, commonest: float) -> bool:
    """Return whether rounding to a ``step`` biases one group's estimate.

    Draws from the fitted law are rounded as the rows are, and their scores are compared.
    """
    problem = estimate.problem
    units = estimate.problem.model.units
    sample = np.resize(problem.rows.subsample, (_DRAWS, problem.rows.d))
    model_theta = problem.contamination.without_share(estimate.theta)
    drawn = problem.model.simulated(model_theta, sample, np.random.default_rng(0))
    standard_step = step / units.bandwidth[0]
    origin = (commonest - units.centre[0]) / units.bandwidth[0]
    rounded = drawn.copy()
    rounded[:, 0] = origin + standard_step * np.round((drawn[:, 0] - origin) / standard_step)
    objective = problem.objective()
    change = objective.scores(estimate.theta, rounded) - objective.scores(estimate.theta, drawn)
    mean = change.mean(axis=0)
    error = change.std(axis=0) / _DRAWS**0.5
    return bool((np.abs(mean) > _CLEAR * error).any() and _bias_matters(estimate, mean))
