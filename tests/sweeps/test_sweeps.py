"""A sweep's cells, store and report, as plain functions."""

import shutil

import numpy as np
import pandas as pd
import pytest
from reference import ROOT
from scipy import optimize, stats
from sweeping import configure, fill, planned

import mmd_scale as ms
from mmd_scale.baselines import medians
from mmd_scale.estimation.building import build_problem
from mmd_scale.jobs.config import DataJob, RefitJob, Sweep
from mmd_scale.problems.settings import Settings
from mmd_scale.sweeps import cells, population
from mmd_scale.sweeps.plan import Plan

EVERY = [
    "mle",
    "median",
    "moments",
    "bayes",
    "yatracos",
    "rho",
    "mmd",
    "mmd_bayes",
    "mmd_vi",
    "mmd_bootstrap",
]
GRID = {"low": -1.0, "high": 1.0, "points": 21}


def one_cell(plan, epsilon, n):
    """The cell's rows, each parameter's estimates by estimator, and all its variables."""
    values, errors = cells.compute(plan, epsilon, n, [0])
    assert errors == [""]
    rows = plan.population.rows(epsilon, n, 0)
    x = np.concatenate([part.compute() if rows.lazy else part for part in rows.parts])
    estimates = {
        name.split("/")[1]: dict(zip(plan.config.estimators, value[0], strict=True))
        for name, value in values.items()
        if name.startswith("estimates/")
    }
    return x.squeeze(), estimates, {name: value[0] for name, value in values.items()}


def test_every_estimator_sees_the_same_rows(tmp_path):
    plan = planned(tmp_path, estimators=EVERY, grid=GRID, draws=500)
    x, estimates, values = one_cell(plan, 0.1, 200)
    loc, fit, thetas = estimates["loc"], ms.fit(x, fixed={"scale": 1}), np.linspace(-1, 1, 21)
    assert (x == 1000).sum() == 20
    assert [loc[k] for k in ("mle", "moments", "median", "mmd")] == pytest.approx(
        [x.mean(), x.mean(), np.median(x), fit.params["loc"]]
    )
    for name in ("mmd_bayes", "mmd_vi", "mmd_bootstrap"):
        centre = loc["mmd"] if name == "mmd_bootstrap" else x[x < 1000].mean()
        assert abs(loc[name] - centre) < 0.2 * fit.stderr["loc"]
        assert values[f"posterior_{name}/loc"].mean() == pytest.approx(loc[name])
    assert (
        stats.kstest(values["posterior/loc"].ravel(), stats.norm(x.mean(), 200**-0.5).cdf).pvalue
        > 1e-3
    )

    cuts = np.unique((thetas[:, None] + thetas)[np.triu_indices(21, 1)].round(9) / 2)
    gaps = np.abs(stats.norm.cdf(cuts - thetas[:, None]) - (x[:, None] < cuts).mean(axis=0))
    assert loc["yatracos"] == thetas[gaps.max(axis=1).argmin()]
    logs = stats.norm.logpdf(x, thetas[:, None])
    ratio = np.exp(np.clip((logs - logs[:, None]) / 2, -300, 300))
    assert loc["rho"] == thetas[((ratio - 1) / (ratio + 1)).sum(axis=2).max(axis=1).argmin()]


@pytest.mark.parametrize("d", [1, 5])
def test_distance_from_p0_equals_the_closed_form(tmp_path, d):
    outliers = {"dist": "point", "loc": 2.0}
    plan = planned(
        tmp_path, dimension=d, bandwidth=2.0, outliers=outliers, estimators=["mle", "mmd"]
    )
    _, estimates, values = one_cell(plan, 0.2, 100)

    def inner(a, b):
        width = 4 + 2 * (a[1] + b[1])
        return (4 / width) ** (d / 2) * np.exp(-((a[0] - b[0] + np.zeros(d)) ** 2).sum() / width)

    for i, theta in enumerate([*estimates["loc"].values(), 0.0]):
        parts = [(theta, 1, 1), (0, 1, -0.8), (2, 0, -0.2)]
        expected = np.sqrt(sum(a[2] * b[2] * inner(a, b) for a in parts for b in parts))
        found = np.r_[values["sample_stats/distance"], values["sample_stats/truth_distance"]]
        assert found[i] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("model", "truth", "estimators"),
    [
        ("gamma", {"a": 3.0, "scale": 2.0}, ["mle", "median", "moments"]),
        ("poisson", {"mu": 4.0}, ["mle", "median", "moments"]),
        ("uniform", {"loc": 1.0, "scale": 2.0}, ["mle", "median", "moments"]),
        ("t", {"df": 3.0, "loc": 1.0, "scale": 2.0}, ["mle"]),
        ("randint", {"low": 2, "high": 9}, ["mle"]),
        ("mvnormal", {"mean": [1.0, 2.0], "cov": [[2.0, 1.0], [1.0, 3.0]]}, ["mle", "moments"]),
        (
            "Normal_Mixture",
            {"weights": [0.4, 0.6], "loc": [-3.0, 3.0], "scale": [1.0, 0.5]},
            ["mle"],
        ),
        ("g_and_k", {"a": 3.0, "b": 1.0, "g": 1.0, "k": 0.5}, []),
    ],
)
def test_other_models_recover_their_truth(tmp_path, model, truth, estimators):
    plan = planned(tmp_path, model=model, truth=truth, fixed={}, estimators=[*estimators, "mmd"])
    x, estimates, values = one_cell(plan, 0.0, 4000)
    for name, true in truth.items():
        low, high = values[f"intervals/{name}"][-1]
        for estimator in {"mle", "mmd"} & set(estimates[name]):  # the MLE's error is no larger
            assert (np.abs(estimates[name][estimator] - true) <= (high - low) + 1e-9).all()
    if "median" in estimators:
        moments, median = (
            getattr(stats, model)(**{name: estimates[name][estimator] for name in truth})
            for estimator in ("moments", "median")
        )
        assert moments.stats()[: len(truth)] == pytest.approx(
            [x.mean(), x.var()][: len(truth)], rel=1e-4
        )
        levels = [0.25, 0.75] if len(truth) > 1 else [0.5]
        assert median.ppf(levels) == pytest.approx(np.quantile(x, levels), rel=1e-4)
    assert values["sample_stats/distance"][-1] < 2 / np.sqrt(4000)
    assert values["sample_stats/truth_distance"] < 1e-6


@pytest.mark.parametrize(
    ("model", "truth", "fixed"),
    [
        ("t", {"df": 5.0, "loc": 1e6, "scale": 2.0}, {}),
        ("laplace", {"scale": 2.0}, {"loc": 0.0}),
    ],
)
def test_the_median_baseline_settles_a_symmetric_law(model, truth, fixed):
    x = getattr(stats, model)(**truth).ppf(np.linspace(0, 1, 401)[1:-1])
    problem = build_problem(x, Settings(model=model, fixed=fixed))
    found = medians.median(problem.model)(problem.data)
    assert {name: found[name] for name in truth} == pytest.approx(truth, abs=0.3)


def test_mle_equals_scipys_or_is_undefined(tmp_path):
    options = {
        "model": "gamma",
        "truth": {"a": 3.0, "scale": 2.0},
        "fixed": {},
        "estimators": ["mle"],
    }
    x, estimates, _ = one_cell(planned(tmp_path, **options), 0.1, 6000)
    assert estimates["a"]["mle"] == pytest.approx(stats.gamma.fit(x, floc=0)[0], rel=1e-5)
    plan = planned(tmp_path, **options, outliers={"dist": "point", "loc": -5.0})
    assert np.isnan(one_cell(plan, 0.1, 100)[1]["a"]["mle"])


@pytest.mark.parametrize("d", [1, 3])
def test_many_rows_are_lazy_and_their_medians_exact(tmp_path, monkeypatch, d):
    monkeypatch.setattr(population, "_BLOCK", 30_000)
    plan = planned(tmp_path, dimension=d, estimators=["mle", "median", "mmd"])
    assert plan.population.rows(0.1, 100_001, 0).lazy
    x, estimates, _ = one_cell(plan, 0.1, 100_001)
    assert (x == 1000).sum() == 10_000 * d
    expected = np.median(x)
    if d > 1:
        expected = optimize.root(
            lambda c: ((x - c).T / np.linalg.norm(x - c, axis=1)).mean(axis=1),
            x[:9].mean(axis=0) * 0,
        ).x
    assert estimates["loc"]["median"] == pytest.approx(expected, abs=1e-6)
    assert estimates["loc"]["mle"] == pytest.approx(x.mean(axis=0))


def test_a_file_as_the_clean_data(tmp_path):
    shutil.copy(ROOT / "examples/flights_jfk_lax.csv", tmp_path / "a.csv")
    options = {
        "truth": None,
        "fixed": {},
        "bandwidth": 20.0,
        "estimate_contamination": False,
        "data": {"path": "a.csv", "columns": ["arr_delay"]},
    }
    plan = planned(tmp_path, **options)
    assert plan.population.values == pytest.approx({"loc": -10.11695, "scale": 22.01203}, abs=1e-4)
    x = one_cell(plan, 0.1, 500)[0]
    assert np.isin(x, pd.read_csv(tmp_path / "a.csv")["arr_delay"]).sum() == 450
    store = fill(plan, tmp_path / "s.zarr")
    misses = [
        ms.fit(
            plan.population.rows(0.1, 50, seed), bandwidth=20, estimate_contamination=False
        ).params["loc"]
        + 10.11695
        for seed in range(3)
    ]
    report = ms.Report(store)
    rmse = report.errors()["rmse"]["loc", "mmd", 0.1, 50]
    assert rmse == pytest.approx(np.sqrt(np.mean(np.square(misses))), abs=1e-4)
    assert f"<td>{rmse:.4g}</td>" in report.html()
    with (tmp_path / "a.csv").open("a") as file:
        file.write("1,2,3\n")
    with pytest.raises(ValueError, match="other data"):
        fill(planned(tmp_path, **options), store)


def test_a_failing_cell_is_retried_then_recorded_as_text(tmp_path, monkeypatch):
    calls, build_problem = [], cells.build_problem

    def flaky(*arguments):
        calls.append(1)
        if len(calls) in (1, 3, 4):
            raise RuntimeError("<script>bad</script>")
        return build_problem(*arguments)

    monkeypatch.setattr(cells, "build_problem", flaky)
    plan = planned(tmp_path)
    report = ms.Report(store := fill(plan, tmp_path / "s.zarr"))
    assert report.failures()["reason"].to_dict() == {
        (0.0, 50, 1): "RuntimeError: <script>bad</script>"
    }
    assert "&lt;script&gt;bad" in report.html() and "<script>" not in report.html()
    assert ms.Report(fill(plan, store)).diagnostics()["done"].sum() == 6


def test_the_talks_table_and_the_bounds(tmp_path):
    report = ms.Report(
        fill(Plan.of(Sweep.load(ROOT / "flows/talk_table.toml")), tmp_path / "s.zarr")
    )
    errors = report.errors().loc["loc"]
    for cell, expected in {
        ("mle", 0.0): 0.0805,
        ("median", 0.0): 0.0996,
        ("mmd", 0.0): 0.0872,
        ("mle", 0.01): 10.0,
        ("mmd", 0.01): 0.0869,
    }.items():
        assert abs(errors["mae"][*cell, 100] - expected) < 3.5 * errors["mae_error"][*cell, 100]
    assert (np.abs(report.coverage()["coverage"] - 0.95) < 3.5 * np.sqrt(0.95 * 0.05 / 200)).all()
    bounds = report.bounds()
    order = "normal mean: order, up to a constant"
    proven = bounds.drop(order)
    assert (proven["measured"] < proven["bound"]).all() and len(bounds) == 10
    assert bounds["bound"][order].tolist() == pytest.approx([0.01, 0.0101])
    squares = errors["rmse"]["mmd"].to_numpy() ** 2
    assert bounds["measured"][order].tolist() == pytest.approx(squares)
    # On clean rows D^2 is 2A (1 - exp(-error^2 / 6)), with A = 3^-1/2.
    loc = report.tree["estimates/loc"].sel(estimator="mmd", epsilon=0.0).values
    distance = np.sqrt(2 / 3**0.5 * -np.expm1(-(loc**2) / 6)).mean()
    assert bounds["measured"]["Huber: E D", 0.0, 100] == pytest.approx(distance)
    assert bounds["bound"]["Huber: E D"].tolist() == pytest.approx([0.2, 0.22])
    assert bounds["bound"]["normal mean: E squared error", 0.0, 100] == pytest.approx(
        -6 * np.log(1 - 0.04 * 3**0.5)
    )
    lines = report.plot_error().axes[0].lines
    np.testing.assert_allclose(lines[0].get_ydata(), errors["rmse"]["mle"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epsilons": [0.1]}, "unknown key 'epsilons' (did you mean 'epsilon'?)"),
        ({"cluster": {"worker": 2}}, "'cluster.worker' (did you mean 'workers'?)"),
        ({"epsilon": [1.5]}, "epsilon.0: should be less than 1"),
        ({"n": [10, 10]}, "n: a value is repeated"),
        ({"seeds": None}, "'seeds' is missing"),
        ({"seeds": 10**9}, "the limit is 10,000,000"),
        ({"draws": 10**9}, "the limit is 50,000,000"),
        ({"truth": {"scale": 1.0}}, "truth lacks 'loc'"),
        ({"truth": {"loc": 0.0, "scale": -1.0}}, "truth['scale'] must be between"),
        ({"outliers": {"dist": "norm", "scael": 2}}, "outliers: unknown key 'scael'"),
        ({"outliers": {"dist": "norm", "scale": -2}}, "impossible for norm"),
        ({"outliers": None}, "outliers table"),
        ({"estimators": ["mean"]}, "estimators.0: unknown estimator"),
        ({"estimators": ["rho"]}, "grid = "),
        ({"estimators": ["rho"], "grid": {"low": 5.0, "high": 9.0}}, "span the truth"),
        ({"bandwidth": -1}, "bandwidth must be"),
    ],
)
def test_a_bad_configuration_is_named_before_any_work(cli, tmp_path, change, message):
    result = cli("sweep", configure(tmp_path, **change), "--out", tmp_path / "s.zarr")
    assert result.status == 2 and message in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.toml"]


@pytest.mark.parametrize(
    "path", sorted((ROOT / "flows").glob("*.toml")), ids=lambda path: path.stem
)
def test_shipped_configurations_run(path):
    if "seeds" not in path.read_text():
        job = (RefitJob if "refit" in path.stem else DataJob).load(path)
        assert job.data.path.startswith(str(ROOT / "examples"))
        return
    plan = Plan.of(Sweep.load(path))
    assert cells.compute(plan, max(plan.config.epsilon), min(plan.config.n), [0])[1] == [""]


def test_dry_run_writes_nothing(cli, tmp_path):
    result = cli("sweep", configure(tmp_path), "--out", tmp_path / "s.zarr", "--dry-run")
    assert "cells  6 " in result.out and "size" in result.out and "time" in result.out
    assert not (tmp_path / "s.zarr").exists()
