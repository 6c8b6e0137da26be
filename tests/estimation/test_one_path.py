"""Neither the size of the data nor the function that is called changes what is estimated."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import mmd_scale as ms
from mmd_scale.regression.start_loops import solve_packed

FEW = {"chains": 2, "draws": 200}


@pytest.mark.parametrize("levels", [32, 33, 60])
def test_leverage_points_are_resisted_beside_any_number_of_levels(levels):
    rng, n = np.random.default_rng(0), 2000
    x, level = rng.normal(size=(n, 5)), np.arange(n) % levels
    y = rng.normal(1 + 2 * x.sum(axis=1) + 0.5 * rng.normal(size=levels)[level])
    bad = rng.random(n) < 0.3
    x[bad, 0], y[bad] = rng.normal(4, 0.5, bad.sum()), rng.normal(-20, 1, bad.sum())
    table = pd.DataFrame(x).add_prefix("x").assign(level=[f"l{k}" for k in level])
    fit = ms.fit(y, covariates=table, estimate_contamination=True)
    assert (np.abs(fit.params["coef"][:5] - 2) < 4 * fit.stderr["coef"][:5]).all()


def test_a_store_of_a_grid_notices_rows_in_another_order(tmp_path):
    time = np.arange(60.0)
    values = 0.1 * time + np.random.default_rng(0).normal(size=(2, 60))
    x = xr.DataArray(values, {"time": time}, ("cell", "time"))
    options = {"dim": "time", "covariates": "time", "out": tmp_path / "s.zarr", **FEW}
    ms.sample_groups(x, **options)
    with pytest.raises(ValueError, match="other data"):
        ms.sample_groups(x.copy(data=values[:, ::-1]), **options)


def two_groups(x):
    return pd.DataFrame({"key": np.repeat(["a", "b"], len(x) // 2), "x": x})


def test_a_store_resumes_with_a_joint_prior(tmp_path):
    rng = np.random.default_rng(0)
    table = two_groups(rng.normal(rng.choice([0, 6], 400)))
    options = {"by": "key", "out": tmp_path / "s.zarr", **FEW}
    first, second = (
        ms.sample_groups(table, "normal_mixture", prior={"weights": law}, **options)
        for law in [stats.dirichlet([2, 2]), stats.dirichlet([2, 2])]
    )
    assert first.posterior.equals(second.posterior)


def test_a_simulator_learns_the_prior_in_groups_as_it_does_alone():
    model = ms.Simulator(
        lambda theta, rng, n: rng.normal(theta[0], 1, n), names=["m"], noise="rng", budget=400
    )
    table = two_groups(np.random.default_rng(0).normal(3, 1, 400))
    options = {"prior": {"m": stats.norm(0, 10)}, **FEW}
    alone = ms.sample(table["x"][:200], model, **options).posterior["m"]
    group = ms.sample_groups(table, model, by="key", **options).posterior["m"][0]
    assert abs(alone.mean() - group.mean()) < 2 * alone.std()


def test_groups_read_a_formula_as_fit_does():
    rng = np.random.default_rng(0)
    table = two_groups(rng.normal(size=200)).assign(y=lambda t: rng.normal(t["x"]))
    groups = ms.fit_groups(table, by="key", formula="y ~ x + x")
    alone = ms.fit(table[:100], formula="y ~ x + x")
    assert groups["coef"][0].values == pytest.approx(alone.params["coef"], rel=1e-4)


def test_one_more_row_keeps_the_bandwidth():
    x = stats.genpareto(0.4).rvs(1025, random_state=1)
    fewer, more = (ms.fit(rows, "genpareto").bandwidth for rows in (x[:1024], x))
    assert more == pytest.approx(fewer, rel=0.1)


def test_compare_takes_the_bandwidth_of_a_fit():
    x = np.random.default_rng(0).gamma(0.1, 2, 2000)
    assert ms.compare(x, ["gamma"]).attrs["bandwidth"] == pytest.approx(
        ms.fit(x, "gamma").bandwidth
    )


def test_a_law_and_a_regression_on_a_constant_have_one_error():
    y = np.random.default_rng(0).normal(5, 2, 20)
    law = ms.fit(y)
    line = ms.fit(pd.DataFrame({"y": y}), formula="y ~ 1", bandwidth=law.bandwidth)
    assert line.stderr["scale"] == pytest.approx(law.stderr["scale"], rel=0.01)


def test_a_plain_law_of_zeros_and_ones_has_no_contamination():
    with pytest.raises(ValueError, match="only a formula or covariates can show wrong labels"):
        ms.fit(np.arange(100) % 2, "bernoulli", estimate_contamination=True)


def test_two_far_codes_are_not_taken_for_rounding():
    x = np.r_[np.random.default_rng(0).normal(size=200), [-9999] * 8, [9999] * 8]
    assert not ms.fit(x, estimate_contamination=True, serial=False).notes


def test_packed_normal_equations_give_least_squares():
    both = np.random.default_rng(0).normal(size=(7, 20, 4))
    sums = (both.mT @ both)[:, *np.tril_indices(4)].T[None].copy()
    expected = [np.linalg.lstsq(each[:, :3], each[:, 3])[0] for each in both]
    np.testing.assert_allclose(solve_packed(sums, 3, 0.0)[0].T, expected)
