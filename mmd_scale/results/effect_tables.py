"""The tables of a fit's random and absorbed effects, and of their variances."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mmd_scale.errors import nearest
from mmd_scale.inference.components import Spread
from mmd_scale.models.base import Model
from mmd_scale.posterior.variances import fisher_transform
from mmd_scale.regression.effects import correlated_pairs
from mmd_scale.results import regressions
from mmd_scale.results.intervals import USUAL_LEVEL, check_level, critical_t

if TYPE_CHECKING:
    import pandas as pd


class Component(NamedTuple):
    """A random effect's standard deviation or a correlation, whose ``term`` then names two."""

    factor: str
    term: str
    estimate: float
    lower: float
    upper: float


def deviations(model: Model, level: float) -> list[Component]:
    """Return the standard deviation of each random effect."""
    check_level(level)
    components = []
    for grouping, effects in regressions.factors(model):
        for term, row in zip(grouping.terms, effects.spreads, strict=False):
            spread = Spread(*row)
            low, high = spread.ends(level)
            components.append(Component(grouping.name, term, spread.estimate**0.5, low, high))
    return components


def correlations(model: Model, level: float) -> list[Component]:
    """Return the correlation of each pair of effects that may have one, by Fisher's transform."""
    components = []
    for grouping, effects in regressions.factors(model):
        pairs = zip(correlated_pairs(grouping), effects.correlations, strict=True)
        for (a, b), (value, error) in pairs:
            freedom = min(Spread(*effects.spreads[k]).freedom for k in (a, b))
            margin = critical_t(level, freedom) * error
            low, high = np.tanh(fisher_transform(value) + np.array([-margin, margin]))
            terms = f"{grouping.terms[a]}, {grouping.terms[b]}"
            components.append(
                Component(grouping.name, terms, value, min(low, value), max(high, value))
            )
    return components


def as_frame(components: list[Component], missing: str) -> pd.DataFrame:
    """Return components as a table by factor and term. ``missing`` names them if there are none."""
    import pandas as pd

    if not components:
        raise ValueError(f"the fit has no {missing}")
    return pd.DataFrame(components, columns=list(Component._fields)).set_index(["factor", "term"])


def effects_frame(model: Model, name: str) -> pd.DataFrame:
    """Return one factor's effects by level, and by term too if a level has several."""
    import pandas as pd

    known = {grouping.name: (grouping, effects) for grouping, effects in regressions.factors(model)}
    swapped = {  # so that b:a finds a:b
        ":".join(grouping.columns[::-1]): (grouping, effects)
        for grouping, effects in known.values()
    }
    pair = known.get(name) or swapped.get(name)
    if not pair:
        raise ValueError(
            f"the fit has no effects of {name!r}{nearest(str(name), list(known))}. Its random and "
            f"absorbed factors are: {', '.join(known) or 'none'}"
        )
    grouping, effects = pair
    levels = grouping.levels.set_names(list(grouping.columns))
    terms = grouping.terms
    if len(terms) > 1:
        level_columns = [
            levels.get_level_values(k).repeat(len(terms)) for k in range(levels.nlevels)
        ]
        names = [*grouping.columns, "term"]
        levels = pd.MultiIndex.from_arrays([*level_columns, terms * len(levels)], names=names)
    scores = effects.outlier_scores.repeat(len(terms))
    columns = {"estimate": effects.values.ravel(), "stderr": effects.errors.ravel()}
    return pd.DataFrame(columns | {"outlier_score": scores}, levels)[~np.isnan(scores)]


def report_rows(model: Model) -> list[tuple[str, ...]]:
    """Return the lines that a fit's table has for its random effects."""
    lines: list[tuple[str, ...]] = []
    for statistic, components_of in (("sd", deviations), ("correlation", correlations)):
        for name, term, *numbers in components_of(model, USUAL_LEVEL):
            estimate, low, high = (f"{each:.4g}" for each in numbers)
            label = name if term == "intercept" else f"{term} | {name}"
            lines.append((f"{statistic}[{label}]", estimate, "", low, high))
    return lines


def remarks(model: Model) -> list[str]:
    """Return what a fit's report says of its factors and its smooths."""
    remarks = []
    for absorbed, heading in ((False, "Random effects"), (True, "Absorbed")):
        counts = [
            f"{np.isfinite(effects.outlier_scores).sum():,} levels of {grouping.name}"
            for grouping, effects in regressions.factors(model)
            if grouping.absorbed == absorbed
        ]
        if counts:
            remarks.append(f"{heading}: {', '.join(counts)}.")
    smoothness = regressions.smoothness(model)
    curves = [f"{name} has {freedom:.1f}" for name, freedom in smoothness.items()]
    if curves:
        remarks.append(f"Effective degrees of freedom: {', '.join(curves)}.")
    return remarks
