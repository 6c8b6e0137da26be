"""Wald's test that a term of a regression is absent, for each of its terms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import special

from mmd_scale.design.design import Design
from mmd_scale.hypothesis_tests.hotelling import hotelling_p_value
from mmd_scale.inference.components import Spread
from mmd_scale.matrices import principal_whitening, whitening
from mmd_scale.results import regressions
from mmd_scale.results.entries import Entries
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

# A smooth with edf effective degrees of freedom is tested along 1.25 edf - 0.3 directions, rounded
# up. This rule of thumb gives one to a straight line, and somewhat more than its edf to a curve.
_RANK_PER_EDF, _RANK_OFFSET = 1.25, 0.3


class Test(NamedTuple):
    """A row of the table of tests. ``df`` is the statistic's degrees of freedom."""

    statistic: float
    df: float
    p_value: float


def term_tests(entries: Entries, errors: Array) -> pd.DataFrame:
    """Return a table with a ``Test`` for each term. ``errors`` are those of the entries."""
    import pandas as pd

    model = regressions.required(entries.model, "test_terms")
    if model.specification.function:
        raise ValueError("a function of your own has no terms: test its parameters with contrast")
    tests = dict(_coefficient_tests(entries, errors))
    for grouping, effects in regressions.factors(model):
        for term, spread in zip(grouping.terms, effects.spreads, strict=False):
            name = f"({1 if term == 'intercept' else term} | {grouping.name})"
            tests[name] = _variance_test(Spread(*spread))
    return pd.DataFrame(tests.values(), list(tests), list(Test._fields)).rename_axis("term")


def _coefficient_tests(entries: Entries, errors: Array) -> Iterator[tuple[str, Test]]:
    """Yield the name and Wald's test of each term or smooth that has a free coefficient."""
    places = {entry.label: k for k, entry in enumerate(entries.entries) if entry.free}
    edf_by_name = regressions.smoothness(entries.model)
    for predictor, design in regressions.linear_predictors(entries.model):
        free = {k: places[label] for k, label in enumerate(predictor.labels) if label in places}
        for term, columns in _terms_and_smooths(design):
            name = regressions.term_prefix(predictor) + term
            term_places = [free[k] for k in columns if k in free]
            if not term_places:
                continue
            if np.isfinite(errors[term_places]).all():
                interactions = [free[k] for k in design.columns_of_terms_with(term) if k in free]
                yield name, _wald_test(entries, term_places, interactions, edf_by_name.get(name))
            else:
                yield name, Test(np.nan, len(term_places), np.nan)


def _terms_and_smooths(design: Design) -> list[tuple[str, Array]]:
    """Return the name and the columns of each smooth and of each other term, in their order."""
    smooths = {smooth.name: smooth.columns for smooth in design.smooths}
    in_smooths = {k for columns in smooths.values() for k in columns}
    terms = {name: each for name, each in design.terms.items() if each[0] not in in_smooths}
    return sorted((terms | smooths).items(), key=lambda pair: pair[1][0])


def _wald_test(
    entries: Entries, term_places: list[int], interactions: list[int], edf: float | None
) -> Test:
    """Return the test that some entries are 0, were their ``interactions`` 0: a test of type II.

    ``term_places`` and ``interactions`` are places in the list of entries.

    A smooth, which has an ``edf``, is tested along the directions that its penalty has left free,
    as in Wood (2013).
    """
    slopes = entries.slopes[term_places]
    if interactions:  # keep the part of the term's estimate that is uncorrelated with theirs
        others = entries.slopes[interactions]
        whitened = whitening(others @ entries.covariance @ others.T) @ others
        slopes = slopes - slopes @ entries.covariance @ whitened.T @ whitened
    values = slopes @ entries.theta
    covariance = slopes @ entries.covariance @ slopes.T
    if edf is None:
        # Along principal axes, the degrees of freedom do not depend on the order of the levels.
        axes = principal_whitening(covariance)
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        rank = int(np.clip(np.ceil(_RANK_PER_EDF * edf - _RANK_OFFSET), 1, len(term_places)))
        axes = (eigenvectors / np.sqrt(np.abs(eigenvalues))).T[-rank:]
    statistic = float(((axes @ values) ** 2).sum())
    dimensions = len(axes)
    freedom = entries.freedom_along(axes @ slopes).min()
    if freedom == np.inf:
        p_value = special.chdtrc(dimensions, statistic)
    elif dimensions > freedom:  # too few clusters to say anything
        p_value = np.nan
    elif freedom == entries.freedom:  # the rows or the clusters set it, and not a random factor
        p_value = hotelling_p_value(statistic, dimensions, freedom)
    else:
        p_value = special.fdtrc(dimensions, freedom, statistic / dimensions)
    return Test(statistic, dimensions, float(p_value))


def _variance_test(spread: Spread) -> Test:
    """Return the chi-squared test that a random effect's variance is 0."""
    statistic = spread.freedom * (spread.estimate + spread.noise) / spread.noise
    p_value = special.chdtrc(spread.freedom, statistic) if spread.estimate else 1.0
    return Test(statistic, spread.freedom, float(p_value))
