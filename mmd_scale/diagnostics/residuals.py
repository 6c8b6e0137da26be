"""Whether the normal scores of the rows that a fit keeps are like a standard normal law's.

No model is exactly right, so a misfit is a warning only where it is large as well as clear.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import chdtri, ndtr

from mmd_scale.arrays import TINY
from mmd_scale.data.rows import Block
from mmd_scale.diagnostics.adequacy import CHANCE, design_effect
from mmd_scale.diagnostics.dispersion import overdispersed
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.notes import Note, NotesByGroup, Severity, note
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.observations import seen_exactly, shares_by_bin
from mmd_scale.regression.row_terms import Comparison
from mmd_scale.regression.scores_metric import NARROW, ScoresRegression
from mmd_scale.types import Array

# The bins' edges. The inner ones are a standard normal law's quantiles at 2.5%, 10%, 30% and 50%,
# and their mirror images. Rows beyond the outer ones are outliers, and say nothing of the law.
_EDGES = np.array([-4, -1.96, -1.28, -0.52, 0, 0.52, 1.28, 1.96, 4])
# The share of a standard normal law in each bin, within the outer edges.
_EXPECTED = np.diff(ndtr(_EDGES)) / (1 - 2 * ndtr(-4))
# The share of kept rows outside their 95% intervals that is too large. It leaves a margin over the
# 9% of a t(3) noise, which a kernel fits well.
_LONG_TAILS = 0.115
# A misfit is measured by the share of the rows that would have to change bins, which is the total
# variation distance. These limits are judgements of what a user would see in a histogram.
_VISIBLE = 0.05  # a larger distance earns a remark
_LARGE = 0.11  # a larger distance earns a warning
# Where counts have 1.4 times their law's variance, their ``_shoulder_ratio`` is this times its own.
_OVERDISPERSED = 1.35
# Fewer zeros than this share of the rows, beyond the law's own, hardly change a mean.
_EXCESS = 0.03
_CLEAR = 4.5  # standard errors, which chance gives to under one fit in 100,000
_PULLING = 0.05  # a row of less closeness has under a twentieth of a good row's say in the fit


def notes(estimate: Estimate) -> NotesByGroup:
    """Yield notes on excess zeros, overdispersion, long tails or another misfit of the scores."""
    model = estimate.problem.scores_model
    assert model.fixed_point
    saturated = model.coefficient_count >= estimate.problem.rows.count  # and so without residuals
    if model.categorical or (model.family.discrete and saturated):
        return
    equations = Equations(model, Block(estimate.problem.rows.subsample))
    compared = equations.compared(model.fixed_point.theta)
    if model.effects:
        compared = _with_the_effects_noise(compared, model, estimate.problem.rows.count)
    variance_inflation = design_effect(estimate)
    plain_counts = model.family.discrete and not model.specification.zeros
    if plain_counts and np.all(seen_exactly(equations.rows)):
        yield from _excess_zeros(compared, variance_inflation)
    has_usual_covariates = equations.leverage_weights(model.fitted_rung) == 1
    in_a_kept_level = model.heeded(equations.rows)
    used = has_usual_covariates & in_a_kept_level
    if model.specification.zeros:
        used = used & (equations.rows.y != 0)
    counts = (shares_by_bin(compared.scores, _EDGES) * used).sum(axis=2).T  # (groups, bins)
    expected = np.maximum(counts.sum(axis=1, keepdims=True), TINY) * _EXPECTED
    chi_squared = ((counts - expected) ** 2 / expected).sum(axis=1)
    critical_value = variance_inflation * chdtri(len(_EXPECTED) - 1, CHANCE)
    for k in np.flatnonzero(chi_squared > critical_value).tolist():
        yield from ((k, each) for each in _misfit(model, counts[k], used[k].sum()))


def _misfit(model: ScoresRegression, counts: Array, rows: int) -> Iterator[Note]:
    """Yield the note, if any, on ``counts`` by bin that clearly misfit, out of all the ``rows``."""
    shares = counts / counts.sum()
    too_wide = _shoulder_ratio(shares) > _OVERDISPERSED * _shoulder_ratio(_EXPECTED)
    if model.mean_sets_the_spread and too_wide:
        yield overdispersed(model.name)
        return
    long_tails = shares[[0, -1]].sum() > _LONG_TAILS
    total_variation = np.abs(shares - _EXPECTED).sum() / 2
    if long_tails:
        covered = counts[1:-1].sum() / rows
        cause = note(
            "long-tails", model=model.name, share=covered, advice=_advice_on_long_tails(model)
        )
    elif total_variation > _VISIBLE:
        area_between_densities = 2 * total_variation
        cause = note("misfit", model=model.name, size=area_between_densities)
    else:
        return
    grave = (long_tails or total_variation > _LARGE) and not _has_a_fixed_shape(model)
    yield cause if grave else cause._replace(severity=Severity.REMARK)


def _advice_on_long_tails(model: ScoresRegression) -> str:
    """Return what could give the model longer tails."""
    longer = {"normal": "t", "gamma": "lognorm", "expon": "gamma", "lognorm": "fisk"}
    family = f"Try {longer.get(model.name, 'a family with longer tails')}"
    if model.plain or model.specification.function or not model.fits_a_spread:
        return family
    return f"{family}, or give the spread a formula, such as '{model.family.parts[1].name} ~ x'"


def _excess_zeros(compared: Comparison, variance_inflation: float) -> NotesByGroup:
    """Yield a note on more zeros than the laws give, which warns if they move the fit.

    ``variance_inflation`` is the factor by which weights or clusters widen a mean's variance.
    """
    zero = np.atleast_2d(compared.rows.y == 0)
    chances = np.nan_to_num(ndtr(compared.laws.score(np.zeros(1))))
    shares, expected = zero.mean(axis=1), chances.mean(axis=1)
    least = np.maximum(_EXCESS, _CLEAR * np.sqrt(variance_inflation * shares / zero.shape[1]))
    groups = np.flatnonzero(shares - expected > least)
    if not len(groups):
        return
    pulling = compared.terms(NARROW, derivatives=False).closeness > _PULLING
    move_the_fit = ((zero - chances) * pulling).mean(axis=1) > least
    for k in groups.tolist():
        excess = note(
            "excess-zeros", share=shares[k], expected=expected[k], model=compared.model.name
        )
        yield k, excess if move_the_fit[k] else excess._replace(severity=Severity.REMARK)


def _has_a_fixed_shape(model: ScoresRegression) -> bool:
    """Return whether the user has fixed a parameter other than the first.

    Such a value is an assumption of the user's, and may well be meant as a rough one.
    """
    # Each predictor has a mask of its free entries, and the first of those is its intercept.
    return not all(is_free[0] for is_free in model.moving[1:])


def _shoulder_ratio(shares: Array) -> float:
    """Return the share of the scores between 1.28 and 1.96 in size, over that under 1.28."""
    return float(shares[[1, -2]].sum() / max(shares[2:-2].sum(), TINY))


def _with_the_effects_noise(
    compared: Comparison, model: ScoresRegression, count: int
) -> Comparison:
    """Return the comparison with the noise put back that fitting the effects took from the scores.

    ``count`` is the number of rows in the fit.
    """
    variances = np.zeros(len(compared.rows.y))
    absorbed_levels = 0
    factors = zip(model.groupings, compared.rows.members, model.effects, strict=True)
    for grouping, members, effects in factors:
        if grouping.absorbed:
            absorbed_levels += len(grouping.levels) - 1
        else:
            variances += np.abs(members.variance(effects.variances))
    jitter = np.sqrt(variances) * np.random.default_rng(0).standard_normal(len(variances))
    # Fitted coefficients shrink the residuals too. At most half of the variance is put back.
    stretch = (1 - min((model.coefficient_count - 1 + absorbed_levels) / count, 0.5)) ** -0.5
    return replace(compared, etas=[compared.etas[0] + jitter, *compared.etas[1:]], stretch=stretch)
