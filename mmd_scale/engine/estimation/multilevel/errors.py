"""From the fixed point of a regression with effects or smooths to its ``Estimate``.

Theta's covariance has two parts. That of the rows is a sandwich, and that of the effects and the
smooths follows from their variances.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from mmd_scale.data.hashing import hash_numbers
from mmd_scale.data.rows import CLUSTERS, Block, Rows
from mmd_scale.engine.estimation.estimate import Estimate, Findings
from mmd_scale.engine.estimation.freezing import estimate_at, frozen
from mmd_scale.engine.estimation.ladder import Solution
from mmd_scale.engine.estimation.multilevel import findings
from mmd_scale.engine.estimation.multilevel.passes import LevelSums
from mmd_scale.engine.estimation.multilevel.point import Point
from mmd_scale.engine.estimation.multilevel.profile import Profile
from mmd_scale.engine.estimation.multilevel.scoring import State, judgement
from mmd_scale.engine.estimation.multilevel.system import System
from mmd_scale.engine.estimation.multilevel.view import View
from mmd_scale.engine.problem import Problem
from mmd_scale.inference.few_rows import restored_share
from mmd_scale.objectives.variance import ScoreCovariance
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.sandwich import Meat
from mmd_scale.regression.scores_metric import LADDER, TOP
from mmd_scale.types import Array

_MOST_RESTORED = 0.8  # of a row's noise, beyond which its residual is mostly rounding


def estimate_from(
    problem: Problem,
    state: State,
    system: System,
    pilot: Block,
    converged: bool,
    profile: Profile | None,
) -> Estimate:
    """Return the estimate at a state, from the system of the step that led there."""
    point, model, weight = state.point, state.point.model, system.tallies.weight
    assert point.rung
    view = View(point, pilot)
    judgements = {
        k: judgement(system, k) for k, each in enumerate(model.groupings) if not each.absorbed
    }
    extra: Array = np.zeros(system.information.shape)
    if profile:
        k, extra = profile.factor, np.outer(profile.move, profile.move)
        information = profile.share * judgements[k].information
        gradient = profile.share * judgements[k].gradient
        judgements[k] = judgements[k]._replace(information=information, gradient=gradient)
    nested = _nested_in_clusters(point, problem.rows)
    explained, spread = _spread(problem, view, system, nested)
    size, inverse = len(spread.covariance), _inverse(system)
    products = np.pad(spread.covariance, (0, len(inverse) - size)) / problem.rows.count
    whole = inverse @ products @ inverse
    if point.shapes and problem.variance.plain:
        extra += _up_to_the_model(whole[:-1, :-1], system.covariance)
    effects, doubts = findings.effects(point, system, judgements, whole[:-1, :-1] + extra)
    arrays = point.theta, converged, system.held, explained, system.information / weight
    freedom = np.full(len(model.moving), np.inf)
    if problem.variance.plain and not judgements:  # whose levels would say how sure the errors are
        meat = Meat.of(view.plain, view.terms(point.rung), point.rung, None)
        freedom = meat.freedom[0] * problem.rows.count / view.plain.counts.sum()
    solution = Solution(*(np.array([each]) for each in (*arrays, inverse, products, freedom)))
    smoothness = system.curve_freedoms(state.curves)
    model = model.changed(effects=effects, smoothness=smoothness, doubts=doubts)
    chosen = len(model.ladder) > 1 and not model.response_width
    place = (*LADDER, TOP).index(point.rung) if chosen else None
    if point.judged:
        model = model.changed(attachment=point.judged.model.attachment)
    equations = Equations(model, pilot)
    model = frozen(equations, solution, point.rung, place)
    problem = replace(problem, model=model, check_order=problem.check_order and not effects)
    found = estimate_at(problem, solution, extra[None], spread)
    outside, events = equations.census()[0] * problem.rows.count / equations.counts.sum()
    by_group = np.empty(1, object)
    by_group[0] = Findings(
        round(outside), round(events), list(findings.notes(model, system, state.curves))
    )
    return replace(found, findings=by_group, spread=None if problem.variance.plain else spread)


def _up_to_the_model(sandwich: Array, covariance: Array) -> Array:
    """Return what raises each variance of a sandwich to that of the model's own ``covariance``.

    Rows that share a skewed effect vary together more than a sum over single rows shows.
    """
    factors = np.sqrt(np.maximum(np.diag(covariance) / (np.diag(sandwich) + 1e-300), 1.0))
    return sandwich * (np.outer(factors, factors) - 1)


def _inverse(system: System) -> Array:
    """Return the inverse of a row's mean information, with a last coordinate for the closeness."""
    found = np.eye(len(system.held) + 1)
    found[:-1, :-1] = system.covariance * system.tallies.weight
    return found


def _spread(
    problem: Problem, view: View, system: System, nested: Array
) -> tuple[float, ScoreCovariance]:
    """Return the share of the rows that is explained, and J with the priors' part, in one pass."""
    assert view.point.rung
    rows, weight, size = problem.rows, system.tallies.weight, problem.space.size
    terms, weights = view.terms(view.point.rung, slopes=True), view.block.weights * view.trust
    assert terms.slopes is not None and terms.information is not None
    expected, seen = (
        np.einsum("kkgr,r->k", m, weights) for m in (terms.information, terms.slopes[:-1])
    )
    ratios = np.clip(np.nan_to_num(expected / np.maximum(seen, 1e-300), nan=1.0), 0.5, 3.0)
    if view.point.shapes:  # whose information is what was seen
        ratios[:] = 1.0
    squares = np.vecdot(terms.lines[:-1, 0] ** 2, weights)
    left = np.einsum("kkgr,r->k", terms.information, weights * (1 - view.leverages(terms)))
    dispersions = np.maximum(squares / np.maximum(left, 1e-300), 1.0)
    freedoms = np.array([each.sum() for each in system.freedoms])
    share = freedoms[~nested].sum() / max(freedoms.sum(), 1e-300)
    scores = _Scores(
        view.point,
        system.loadings,
        system.covariance,
        ratios,
        dispersions,
        share,
        problem.variance.grouped,
        size,
    )
    spread = problem.variance.measured(scores, rows, _inverse(system)[:size, :size])
    prior = np.zeros((size, size))
    own = prior[: len(system.held), : len(system.held)]
    own += system.prior_variance
    for k in np.flatnonzero(nested):  # a cluster's sum lacks what shrunken effects took from it
        pulled = system.levels[k].prior @ system.loadings[k]
        own += np.tensordot(pulled, system.given_theta[k] @ pulled, ([0, 1], [0, 1]))
    if system.centred is not None and nested[system.centred]:  # whose sums are all 0
        own += np.outer(first := system.information[0], first) / system.information[0, 0]
    prior *= rows.count / weight**2
    explained = system.tallies.scores[-1] * view.point.unit / rows.total_weight
    changes = {"covariance": spread.covariance + prior, "independent": spread.independent + prior}
    return explained, spread._replace(**changes)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Scores:
    """Gives rows' scores for theta with the effects following it, as if they had not been fitted.

    ``ratios`` are each predictor's information over its slope, and its scores vary ``dispersions``
    times as much as the model says. Only a ``share`` of a row's leverage in its effects is made up
    for, since a cluster's sum has the rest.
    """

    point: Point
    loadings: list[Array]
    covariance: Array
    ratios: Array
    dispersions: Array
    share: float
    grouped: bool
    size: int

    def __call__(self, x: Array) -> Array:
        assert self.point.rung
        view, p = View(self.point, Block(x)), len(self.point.theta)
        lines, _, information = terms = view.terms(self.point.rung)
        assert information is not None
        own, unit = np.einsum("kkgr->kgr", information), np.eye(p + 1)[None, :p]
        followed = sum(r.times(g) for r, g in zip(view.members, self.loadings, strict=True))
        design = view.plain.by_row(np.eye(len(lines))[:, :1, None], unit)[0] - followed
        # The model says just how much of a row's noise its random effects take.
        random = self.share * np.minimum(view.random_variance * own[0], 1)
        leverages = np.zeros(own.shape) + np.maximum(
            self.share * view.variance * own[0] - random, 0
        )
        leverages[0] += own[0] * np.vecdot(design @ self.covariance, design) * view.trust
        shares = np.minimum(random + restored_share(leverages), 1)
        if self.grouped:  # where noise that is added to each row would add up in a cluster's sum
            squares = lines[:-1] ** 2 / (1 - np.minimum(shares, _MOST_RESTORED))
        else:
            expected = np.maximum(own, 0)
            expected[1:] *= 1 - view.leverages(terms)
            squares = lines[:-1] ** 2 + shares * expected * self.dispersions[:, None, None]
        lines[:-1] = np.copysign(np.sqrt(squares), lines[:-1]) * self.ratios[:, None, None]
        lines *= view.trust
        found = view.plain.by_row(lines, unit)[0] - followed * lines[0, 0, :, None]
        return np.c_[found, lines[-1, 0]][:, : self.size]


def _nested_in_clusters(point: Point, rows: Rows) -> Array:
    """Return which factors have each level within one cluster. That takes a pass."""
    names = [name for name in CLUSTERS if name in rows.cleaner.row_metadata]
    if not (names and point.factors):
        return np.zeros(len(point.factors), bool)
    look = functools.partial(_cluster_moments, point, names)
    found = []
    for _, sums in rows.reduce(look, "clusters", LevelSums.merged_by_factor, packed=True):
        means, squares = np.split(sums[:, 1:] / sums[:, :1], 2, axis=1)
        found.append((squares - means**2 < 1e-12).all(axis=0).any())
    return np.array(found)


def _cluster_moments(point: Point, names: list[str], block: Block) -> list[LevelSums]:
    keys = np.column_stack([hash_numbers(block.extra[name]) / 2.0**64 for name in names])
    sums = np.c_[np.ones(len(keys)), keys, keys**2]
    members = point.model.split(block.x).members
    return [LevelSums.merged([LevelSums(each.levels, sums)]) for each in members]
