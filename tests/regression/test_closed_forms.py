"""The families' closed forms, against SciPy and against differences."""

import numpy as np
import pytest

from mmd_scale.families.catalogue import FAMILIES, ONLY_REGRESSIONS
from mmd_scale.families.family import Family
from mmd_scale.families.row_laws import RowLaws
from mmd_scale.regression import likelihood
from mmd_scale.regression.observations import row_scores
from mmd_scale.regression.specification import Split


def laws_and_rows(name, rng, n=2000):
    """Return laws of many shapes, and responses from laws that are a little off them."""
    family = FAMILIES[name].family
    trials = rng.integers(1, 40, n) * 1.0 if family.takes_trials else None
    coordinates = [rng.uniform(-2, 4, (1, n)) for _ in family.parts]
    laws = RowLaws(family, coordinates, trials)
    y = laws.moved(0, rng.normal(0, 0.5, n)).draw(rng, (1, n))[0]
    y = np.clip(y, 1e-9, 1 - 1e-9) if name == "beta" else y
    return laws, Split(y, [], {} if trials is None else {"trials": trials})


@pytest.mark.parametrize(
    "name",
    [name for name, entry in FAMILIES.items() if entry.family and name not in ONLY_REGRESSIONS],
)
def test_log_densities_are_scipys(rng, name):
    laws, rows = laws_and_rows(name, rng)
    arguments = rows.y, laws.values, laws.trials
    expected = Family.log_density(laws.family, *arguments)
    np.testing.assert_allclose(laws.family.log_density(*arguments), expected, 1e-8, 1e-8)


@pytest.mark.parametrize("name", ["normal", "gamma", "poisson"])
def test_derivatives_are_those_by_differences(rng, name):
    laws, rows = laws_and_rows(name, rng)
    arguments = laws, rows, range(len(laws.coordinates)), True
    pairs = zip(
        likelihood.derivatives(*arguments), likelihood._by_differences(*arguments), strict=True
    )
    for closed, differenced in pairs:
        np.testing.assert_allclose(closed, differenced, 2e-3, 2e-3)


@pytest.mark.parametrize("name", ["gamma", "poisson"])
def test_no_score_passes_its_bound(rng, name):
    laws, rows = laws_and_rows(name, rng, 50_000)
    bounds = laws.family.score_bound(rows.y, laws.values, None)
    assert (np.abs(row_scores(laws, rows).nearest) <= bounds + 1e-9)[bounds < 8].all()
