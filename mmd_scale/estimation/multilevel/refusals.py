"""Terms that the rows cannot determine, each of which is refused by name."""

from __future__ import annotations

import itertools

import numpy as np

from mmd_scale.data.rows import Rows
from mmd_scale.design.groupings import Grouping
from mmd_scale.errors import Refusal
from mmd_scale.estimation.multilevel.system import RIDGE, System
from mmd_scale.matrices import whitening
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.regression.specification import Split
from mmd_scale.types import Array

# A covariate is absorbed if under this share of its information lies within the levels. A real one
# may keep as little as 6e-8, as a trend in calendar years does in a panel of two years.
_LEAST_WITHIN_SHARE = 10 * RIDGE
#: The most numbers that the levels' sums may hold, which take 0.8 GB.
_MOST_SUMS = 10**8
_LEAST_ROWS_PER_LEVEL = 30  # with fewer, absorbed levels bias a nonlinear model by over 3%
_LEAST_REPEATS = 20  # rows after the first of their level, which are not all alike by chance
# A covariate that is 5 million of its deviations from 0 gives a term this condition number. The
# effects' covariances have its square, and so keep only two digits.
_MOST_CONDITION = 1e7


def check_terms(model: ScoresRegression, rows: Rows) -> None:
    """Refuse what the model and the subsample show before any fit."""
    if not model.moving[0].any():
        raise ValueError("effects and smooths need a coefficient of the first formula that is free")
    size = sum(len(each.levels) * len(each.terms) for each in model.groupings) * model.space.size
    if size > _MOST_SUMS:
        raise ValueError(
            f"the effects times the parameters are {size:,}, and the limit is {_MOST_SUMS:,}. Give "
            "any factor with many coefficients as a random effect, or absorb it"
        )
    sample = model.split(rows.subsample)
    for grouping, members in zip(model.groupings, sample.members, strict=True):
        if model.continuous and model.fits_a_spread:
            _check_varying(grouping, members.levels, sample.y)
        if grouping.absorbed and _biased_by_short_levels(model, sample):
            mean_trials = 1 if sample.trials is None else np.mean(sample.trials)
            _check_rows_per_level(grouping, rows.count, mean_trials)


def _check_varying(grouping: Grouping, levels: Array, y: Array) -> None:
    """Refuse a response that is constant within each level of a factor.

    That takes ``_LEAST_REPEATS`` rows beyond the first of each level, since fewer may tie by
    chance.
    """
    level_count = len(np.unique(levels))
    enough_repeats = len(y) - level_count >= _LEAST_REPEATS
    if enough_repeats and len(np.unique(np.c_[levels, y], axis=0)) == level_count:
        raise Refusal(
            f"the response is constant within each level of {grouping.name!r}, so the rows have no "
            "noise to estimate. Keep one row of each level, and leave that term out"
        )


def _biased_by_short_levels(model: ScoresRegression, sample: Split) -> bool:
    """Return whether absorbed levels of few rows would bias the model.

    Exact continuous rows and Poisson counts are unbiased, since their effects can be divided out.
    """
    specification = model.specification
    if specification.censored or specification.truncated:
        return True
    more_than_a_rate = model.fits_a_spread or specification.zeros or sample.trials is not None
    return model.family.discrete and bool(model.categorical or more_than_a_rate)


def _check_rows_per_level(grouping: Grouping, count: int, trials: float) -> None:
    """Refuse an absorbed factor whose levels have too few rows.

    The bias is about one over a level's rows. It passes the standard error where there are more
    levels than rows to a level. ``count`` is the number of rows, and ``trials`` their mean trials.
    """
    levels = len(grouping.levels)
    name = grouping.name
    if trials * count / levels < min(_LEAST_ROWS_PER_LEVEL, levels):
        raise Refusal(
            f"the absorbed levels of {name!r} have {count / levels:.1f} rows on average, which "
            f"would bias a model of such responses. Use the term (1 | {name})"
        )


def check_random_terms(grouping: Grouping, covariates: Array) -> None:
    """Refuse a term whose covariates are collinear or nearly so, or that another one holds."""
    sizes = np.sqrt((covariates**2).mean(axis=0))
    x = covariates / np.where(sizes > 0, sizes, 1.0)
    name = grouping.name
    if any(np.linalg.matrix_rank(x[:, block]) < len(block) for block in grouping.blocks):
        raise Refusal(f"the covariates of the random effects of {name!r} are collinear or 0")
    for block in grouping.blocks:
        if np.linalg.cond(x[:, block]) > _MOST_CONDITION:
            raise Refusal(
                f"a covariate of {_written(grouping, block)} varies too little for its size, so "
                "rounding would swamp the effects' errors. Subtract a typical value from it"
            )
    for inner, outer in itertools.permutations(grouping.blocks, 2):
        if np.linalg.matrix_rank(x[:, np.r_[inner, outer]]) == len(outer):
            terms = _written(grouping, inner), _written(grouping, outer)
            raise Refusal(f"the term {terms[0]} adds nothing to {terms[1]}. Leave it out")


def _written(grouping: Grouping, block: Array) -> str:
    """Return a random term as a formula has it, such as ``(1 + x | g)``."""
    terms = [grouping.terms[k] for k in block]
    left = ["1", *terms[1:]] if terms[0] == "intercept" else ["0", *terms]
    return f"({' + '.join(left)} | {grouping.name})"


def check_absorbed(system: System) -> None:
    """Refuse a covariate that the absorbed factors explain."""
    model = system.point.model
    names = [each.name for each in model.groupings if each.absorbed]
    if not names:
        return
    free = np.flatnonzero(~system.held & (model.owners == 0))
    places = np.ix_(free, free)
    without_levels = (system.tallies.information + np.diag(system.penalty))[places]
    within_levels = system.information.copy()
    for grouping, sums, loadings in zip(
        model.groupings, system.factor_sums, system.loadings, strict=True
    ):
        if grouping.absorbed:  # whose ridge leaves some information that no row gave
            within_levels -= np.tensordot(loadings, sums.prior @ loadings, ([0, 1], [0, 1]))
    white = whitening(without_levels)
    within_shares, axes = np.linalg.eigh(white @ within_levels[places] @ white.T)
    if within_shares[0] < _LEAST_WITHIN_SHARE:
        labels = np.array(model.labels(None))[free]
        parts = axes[:, 0] @ white * np.sqrt(np.diag(without_levels))
        label = labels[np.abs(parts * (labels != "intercept")).argmax()]
        raise Refusal(
            f"the covariate {label.removeprefix('coef[').removesuffix(']')!r} does not vary within "
            f"the levels of {' and '.join(map(repr, names))}, which absorb it. Leave it out, or "
            f"use the term (1 | {names[0]})"
        )
