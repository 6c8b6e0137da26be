"""Which rows a fit leaves out because they stand apart, and their share."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from mmd_scale.data.rows import Block
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.models.base import Model
from mmd_scale.regression.effects import OUTLYING
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.model import Regression
from mmd_scale.regression.scores_metric import ScoresRegression, on_the_top_rung
from mmd_scale.regression.tails import NEAREST
from mmd_scale.results import by_row
from mmd_scale.types import Array

# Where the fit cut no rows from a tail, it set no limit there. A new row then stands apart if its
# normal score is over this many times the furthest fitted row's, a gap too wide for any tail's
# shape.
_WIDE_GAP = 4.0


def apart(
    model: Model, theta: Array, x: Array, weights: Array | None = None, *, share: float = 1.0
) -> Array:
    """Return a mask of the standardised rows that the fit leaves out.

    On the top rung they are the rows that are not attached, and under a kernel those of next to no
    weight. So are all the rows of a factor's level that is itself an outlier.

    A law's own long tail has next to no weight too. So the law must make a row rare, or at least
    rarer than the ``share`` of outliers that the fit has found.
    """
    if not isinstance(model, ScoresRegression):
        is_apart = by_row.outlier_scores(model, theta, x, weights) > OUTLYING
        if by_row.has_a_distribution(model):
            cutoff = np.minimum(by_row.distance_cutoff(model), -ndtri(share / 2))
            is_apart &= ~(by_row.distances(model, theta, x, weights) <= cutoff)
        return is_apart
    equations = Equations(model, Block(x, weights)).at(theta[None])
    if on_the_top_rung(model):
        assert model.attachment
        compared = equations.compared(theta[None])
        reach = _WIDE_GAP * np.maximum(model.attachment.furthest, NEAREST * model.attachment.spread)
        past_a_gap = np.abs(compared.plain_scores.nearest[0]) > reach
        kept = equations.attached(compared)[0] & (model.categorical | ~past_a_gap)
    else:
        kept = equations.leverage_weights(model.fitted_rung)[0] == 1
        kept &= model.categorical | (by_row.outlier_scores(model, theta, x, weights) <= OUTLYING)
    return ~(kept & model.heeded(equations.rows))


def share_apart(estimate: Estimate) -> float:
    """Return the share of the rows that one group's estimate leaves out.

    The top rung's share and a reported contamination are returned as they are. Any other estimate
    comes from the kernel, and has a standard error of about 1 / (4 sqrt(n)). Counting the rows that
    stand apart in the subsample is plainer, so that share is used if it is within four such errors.
    """
    problem, contamination = estimate.problem, estimate.problem.contamination
    unexplained = (
        contamination.share(estimate.theta) if contamination.estimated else 1 - estimate.explained
    )
    share = float(np.clip(unexplained, 0, 1))
    if on_the_top_rung(problem.model) or contamination.reported:
        return round(share, 12)  # without the rounding error of the subtraction from 1
    theta = contamination.without_share(estimate.theta)
    with np.errstate(all="ignore"):
        is_apart = apart(problem.model, theta, problem.rows.subsample, share=share)
    counted = float(is_apart.mean())
    return counted if abs(counted - share) < problem.data.count**-0.5 else share


def events(estimate: Estimate) -> int | None:
    """Return how many of one group's rows are events, or None if the model has no censoring."""
    model = estimate.problem.model
    if not isinstance(model, Regression) or not model.specification.censored:
        return None
    assert estimate.findings is not None
    return int(estimate.findings.item().events)


def in_words(share: float, count: int, events: int | None, exact: bool) -> list[str]:
    """Return what a report says of the rows left out, and of any events.

    A ``share`` of the ``count`` rows stands apart. Unless it is ``exact``, the report says "About".
    """
    sentences = []
    if events is not None:
        sentences.append(f"The rows hold {events:,} events, and {count - events:,} are censored.")
    if np.isnan(share):  # which the saved fits of versions 1 and 2 do not hold
        return sentences
    count_apart = round(share * count)
    if not count_apart:
        return [*sentences, "No rows stand apart."]
    number = f"{count_apart:,}" if exact else f"About {count_apart:,}"
    percent = float(f"{100 * share:.2g}")
    verbs = "stands apart, and is" if count_apart == 1 else "stand apart, and are"
    return [*sentences, f"{number} of the rows ({percent:g}%) {verbs} left out."]
