"""From the ladder on a pilot to the fixed point on all the rows, usually in one pass."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.arrays import diagonal, spread_evenly, times_vector
from mmd_scale.data.rows import Block
from mmd_scale.engine.estimation import ladder
from mmd_scale.engine.estimation.ladder import Climb, Solution
from mmd_scale.engine.problem import Problem
from mmd_scale.inference.fixed_point import Limits, Slopes, solve
from mmd_scale.regression.equations import Equations, Sums
from mmd_scale.regression.scores_metric import Rung, ScoresRegression
from mmd_scale.types import Array

_TILE = 2**15  # rows: few enough for a cache, and so many that threads seldom wait for the GIL
_MOST_PASSES = 8  # one is usual, and more are for levels that the pilot lacks
# A pass has finished if it moves each coordinate by under so many normal scores. The pilot's
# account of that move is then right to about its cube.
_SHORT = 0.1
_NO_LEVERAGE = 1e-3  # of a row, whose score would then grow by a thousandth
# Where no row has leverage, the matrices come from so many of the rows, or this share if that is
# more. They are then right to half a per cent, and the estimate to a twentieth of its error.
_FOR_MATRICES, _LEAST_SHARE = 2**19, 1 / 8


class _Totals(NamedTuple):
    """What a pass adds up.

    ``scores`` are those of each rung, and ``outside`` counts the rows outside the support. The
    rest is from the rows that give the matrices, on the last rung: its ``sums``, the products of
    its lines, the weights, and their squares.
    """

    scores: Array
    outside: float
    sums: Sums
    products: Array
    weight: float
    squares: float


def on_every_row(
    problem: Problem, pilot: Equations, found: Climb, rungs: Sequence[Rung], k: int, bounds: Limits
) -> tuple[int, Solution, int]:
    """Return the rung that all the rows take, its solution, and the count outside the support.

    All the rows may show that a rung differs from a lower one where the pilot could not. So the
    pass on the pilot's rung also adds up the scores of the narrowest kernel. Only if those
    disagree are the rungs between looked at.
    """
    theta, weight = found.solutions[k].theta, problem.rows.total_weight
    run = functools.partial(_pass, problem, pilot)
    for places in dict.fromkeys([(*range(min(k, 2)), k), tuple(range(k + 1))]):
        totals = run(found.solutions[k], theta, [rungs[j] for j in places])
        thetas = _stepped(
            pilot, found, rungs, theta, dict(zip(places, totals.scores / weight, strict=True))
        )
        if (again := _chosen(problem, pilot, found, thetas)) == k:
            break
    if again != k:
        k, theta = again, thetas[again]
        totals = run(found.solutions[k], theta, [rungs[k]])
    for _ in range(_MOST_PASSES):
        scale = weight / totals.weight
        sums = Sums(totals.scores[-1], *(scale * each for each in totals.sums[1:]))
        full, precise = ladder.slopes_of(sums, weight), 100 * problem.rows.count
        function = _corrected(pilot, rungs[k], theta, full)
        moved, converged = solve(function, theta, bounds, precise)
        far = (
            np.abs(moved - theta) * (bounds.separate + np.sqrt(diagonal(full.information))) > _SHORT
        )
        if not (converged[0] and far.any()):
            break
        theta, totals = moved, run(found.solutions[k], moved, [rungs[k]])
    products, converged = scale * totals.products, converged & ~far.any()
    if converged[0]:  # the pilot says how the sandwich changes over the last move
        sums.jacobian[:, :-1] = weight * function(moved, np.zeros(1, int)).jacobian
        before, after = (_products(pilot, at, rungs[k]) for at in (theta, moved))
        products[:, :-1, :-1] += (after - before) * scale * totals.squares
    solution = ladder.solution_at(theta, converged, sums, products, np.array([weight]), bounds)
    mean = totals.sums.scores[:, -1] / totals.weight
    solution.products[:, -1, -1] -= mean**2 * scale * totals.squares / weight**2
    return k, solution._replace(theta=moved), round(totals.outside)


def _products(pilot: Equations, theta: Array, rung: Rung) -> Array:
    """Return the mean product of the pilot's scores."""
    pilot = pilot.at(theta)
    lines = pilot.terms(pilot.compared(theta), rung, False).lines
    return pilot.products(lines, lines)[:, :-1, :-1] / (pilot.weights**2).sum()


def _stepped(
    pilot: Equations, found: Climb, rungs: Sequence[Rung], theta: Array, scores: dict[int, Array]
) -> dict[int, Array]:
    """Return each rung's estimate after one step, from all the rows' mean scores at a theta."""
    own = _scores(pilot, theta, [rungs[k] for k in scores]) / pilot.weights.sum()
    return {
        k: found.solutions[k].theta
        + times_vector(found.solutions[k].influence, full - part)[:, :-1]
        for (k, full), part in zip(scores.items(), own, strict=True)
    }


def _chosen(problem: Problem, pilot: Equations, found: Climb, thetas: dict[int, Array]) -> int:
    """Return the rung that the test takes, among those that have an estimate from all the rows."""
    size, count = pilot.weights.shape[1], problem.rows.count
    solutions = [
        each._replace(converged=each.converged & (k in thetas))
        for k, each in enumerate(found.solutions[: max(thetas) + 1])
    ]
    # The pilot's Jacobians are noisy, which leaves an error in those estimates.
    slack = ladder.SLACK + 0.3 * solutions[0].theta.shape[1] * count / size**2
    estimates = [thetas.get(k, each.theta) for k, each in enumerate(solutions)]
    chosen = ladder.chosen_rungs(
        found._replace(solutions=solutions), estimates, size, size / count, slack
    )
    return int(chosen[0]) if chosen[0] in thetas else max(thetas)


def _corrected(pilot: Equations, rung: Rung, origin: Array, full: Slopes) -> ladder.SlopesFunction:
    """Return the pilot's equations, with the value and the slopes of all the rows at an origin."""
    function = ladder.slopes_function(pilot, rung)
    own = function(origin, np.zeros(1, int))
    tilt = full.jacobian - own.jacobian

    def corrected(theta: Array, groups: Array) -> Slopes:
        at = own if (theta == origin).all() else function(theta, groups)
        score = at.score + full.score - own.score - times_vector(tilt, theta - origin)
        return Slopes(score, at.jacobian + tilt, full.information, at.lost, at.bending)

    return corrected


def _pass(
    problem: Problem, pilot: Equations, found: Solution, theta: Array, rungs: Sequence[Rung]
) -> _Totals:
    """Return the sums over every row. Leverages are skipped where even the pilot's are slight."""
    count, pilot = problem.rows.count, pilot.at(theta)
    information, terms = found.information * count, pilot.terms(pilot.compared(theta), rungs[-1])
    if found.held.any() or pilot.leverages(terms, information).max() > _NO_LEVERAGE:
        look = _Look(pilot.model, theta, rungs, information, 1.0)
    else:
        share = 1.0 if problem.rows.totals else max(_FOR_MATRICES / count, _LEAST_SHARE)
        look = _Look(pilot.model, theta, rungs, None, share)
    return problem.rows.reduce(look, "equations", _added, packed=True)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Look:
    """Gives a block's totals. The matrices come from a ``share`` of its rows."""

    model: ScoresRegression
    theta: Array
    rungs: Sequence[Rung]
    information: Array | None
    share: float
    memory: dict[Any, Any] = field(default_factory=dict)

    def __call__(self, block: Block) -> _Totals | None:
        if not len(block.x):
            return None
        scores, outside = np.zeros(1), 0.0
        for own in self._tiles(block):
            scores = scores + _scores(own, self.theta, self.rungs)
            outside += own.block.counts[own.impossible()[0]].sum()
        if self.share < 1:
            numbers = spread_evenly(block.start, len(block.x))
            block = block.cut(np.flatnonzero(numbers < self.share))
        size = self.theta.shape[1]
        none = Sums(
            np.zeros((1, size + 1)), np.zeros((1, size + 1, size)), np.zeros((1, size, size))
        )
        first = _Totals(scores, outside, none, np.zeros((1, size + 1, size + 1)), 0.0, 0.0)
        return _added([first, *map(self._matrices, self._tiles(block))])

    def _tiles(self, block: Block) -> Iterator[Equations]:
        firsts = range(0, len(block.x), _TILE)
        return (Equations(self.model, block.cut(slice(k, k + _TILE)), self.memory) for k in firsts)

    def _matrices(self, own: Equations) -> _Totals:
        own = own.at(self.theta)
        terms = own.terms(own.compared(self.theta), self.rungs[-1])
        lines, floors = (
            (terms.lines, ())
            if self.information is None
            else own.corrected(terms, self.information)
        )
        weights = own.weights.sum(), (own.weights**2 / own.block.counts).sum()
        return _Totals(np.zeros(1), 0.0, own.sums(terms), own.covariance(lines, floors), *weights)


def _scores(equations: Equations, theta: Array, rungs: Sequence[Rung]) -> Array:
    """Return the sums of the scores and the closeness on some rungs, at one theta."""
    equations = equations.at(theta)
    compared, found = equations.compared(theta), []
    by_width = {
        width: compared.terms(width, False).lines for width in {rung.width for rung in rungs}
    }
    for rung in rungs:
        lines = by_width[rung.width]
        if ((say := equations.say(rung)) < 1).any():
            lines = np.concatenate([lines[:-1] * say, lines[-1:]])
        found.append(equations.total(lines))
    return np.array(found)


def _added(totals: Sequence[_Totals | None]) -> _Totals | None:
    if not (parts := [each for each in totals if each]):
        return None
    scores, outside, sums, *rest = zip(*parts, strict=True)
    added = Sums(*map(sum, zip(*sums, strict=True)))  # type: ignore[arg-type]
    return _Totals(sum(scores), sum(outside), added, *map(sum, rest))  # type: ignore[arg-type]
