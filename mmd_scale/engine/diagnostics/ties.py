"""Equal rows under a model that allows none: a pile at one value, or coarse rounding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mmd_scale.engine.estimation.solving import Estimate
from mmd_scale.notes import Note, note
from mmd_scale.types import Array

PILE = 4  # a value that is this many times as common as its neighbours is no part of a density
_DRAWS = 2048  # which give the effect of rounding to a hundredth of its step


def notes(found: Estimate) -> Iterator[Note]:
    problem = found.problem
    if not problem.model.continuous:
        return
    raw = problem.data.subsample[:, 0]
    once = raw if problem.data.unrepeated is None else problem.data.unrepeated
    values, counts = np.unique(once, return_counts=True)
    if counts.max() < 3:
        return
    for k in np.argsort(-counts)[:3]:
        neighbours = np.delete(counts, k)[max(k - 2, 0) : k + 2]
        apart, most = counts[k] >= PILE * neighbours.max(initial=0), counts[k] > len(once) / 2
        # Where rounding makes other rows tie too, chance alone gives larger piles.
        least = 3 + 2 * min(np.delete(counts, k).max(initial=1), 4)
        if apart and (most or (counts[k] >= least and _moves(found, raw == values[k]))):
            yield _pile(values[k], counts[k] / len(once))
            return
    coarse = counts.max() > len(once) / 2
    if coarse or ((counts > 1).sum() > 1 and _rounding_matters(found, values, counts)):
        yield note("rounded", step=_step(values, counts))


def _pile(value: float, share: float) -> Note:
    what = "exact zeros" if value == 0 else f"equal to {value:.10g}"
    return note("tied-rows", share=share, what=what)


def _matters(found: Estimate, mean_score: Array) -> bool:
    """A bias counts from 0.75 errors, which leaves a coverage of 88%, and from 0.5% of a row's."""
    local = found.local
    shift = local.inverse @ mean_score * ~found.problem.contamination.coordinate(len(mean_score))
    return local.in_errors(shift) > max(0.75, 0.005 * local.n**0.5)


def _moves(found: Estimate, which: Array) -> bool:
    """Whether some rows lie within the law's reach, and move the estimate."""
    problem, x = found.problem, found.problem.rows.subsample[which][:128]
    if not len(x):  # their weights are too small
        return False
    objective = problem.objective()
    a, g = objective.criterion.rows(problem.contamination.own(found.theta), x, False)[..., 0]
    near = g.mean() > 0.02 * a.mean()
    # They may have drawn the fit so close that their scores are 0. Their share then shows them.
    many = which.mean() > max(3 / found.local.n**0.5, 0.01)
    return bool(near) and (
        many or _matters(found, which.mean() * objective.scores(found.theta, x).mean(axis=0))
    )


def _step(values: Array, counts: Array) -> float:
    """The usual gap between a value that repeats and its nearer neighbour."""
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    return float(np.median(np.minimum(gaps[:-1], gaps[1:])[counts > 1]))


def _rounding_matters(found: Estimate, values: Array, counts: Array) -> bool:
    """Round draws from the fitted law as the rows are, and see how their scores change."""
    problem, units = found.problem, found.problem.model.units
    sample = problem.rows.subsample
    sample = np.resize(sample, (_DRAWS, sample.shape[1]))
    own = problem.contamination.own(found.theta)
    drawn = problem.model.simulated(own, sample, np.random.default_rng(0))
    step = _step(values, counts) / units.bandwidth[0]
    origin = (values[counts.argmax()] - units.centre[0]) / units.bandwidth[0]
    rounded = drawn.copy()
    rounded[:, 0] = origin + step * np.round((drawn[:, 0] - origin) / step)
    objective = problem.objective()
    change = objective.scores(found.theta, rounded) - objective.scores(found.theta, drawn)
    mean, error = change.mean(axis=0), change.std(axis=0) / _DRAWS**0.5
    return bool((np.abs(mean) > 2.5 * error).any()) and _matters(found, mean)
