"""The quick paths give what the slow ones give, in few reads of the source."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from reference import assert_mean, vector

import mmd_scale as ms
from mmd_scale.estimation.building import build_problem
from mmd_scale.estimation.solving import estimate
from mmd_scale.inference.surrogate import polish_in_few_passes
from mmd_scale.objectives.gaussian import GaussianCriterion
from mmd_scale.posterior import surrogate
from mmd_scale.problems.settings import Settings
from mmd_scale.runtime import execution


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def counting(x, chunks):
    reads = []

    def read(block):
        reads.append(len(block))
        return block

    return da.from_array(x, chunks).map_blocks(read, meta=x[:0]), lambda: sum(reads) / len(x)


@pytest.mark.parametrize("order", ["shuffled", "sorted", "wild chunk"])
def test_one_column_takes_one_pass_at_the_default_bandwidth(rng, order):
    x = rng.normal(size=200_000)
    x = np.sort(x) if order == "sorted" else x
    x[:20_000] *= 1000 if order == "wild chunk" else 1
    lazy, reads = counting(x, 20_000)
    fit = ms.fit(lazy, serial=False)
    assert reads() <= (1 if order == "shuffled" else 1.1) and fit.summary_bound < 1e-8
    exact = ms.fit(x, serial=False, summary=False)
    assert vector(fit.params) == pytest.approx(vector(exact.params), abs=1e-6)


@pytest.mark.parametrize("metric", ["response", "scores"])
@pytest.mark.parametrize("family", ["normal", "bernoulli", "poisson"])
def test_a_large_regression_takes_two_passes_and_at_most_one_more_to_sample(rng, family, metric):
    x = rng.normal(size=(300_000, 3))
    eta = 0.3 + x @ [0.5, -0.2, 0]
    y = {
        "normal": rng.normal(eta),
        "bernoulli": rng.logistic(eta) > 0,
        "poisson": rng.poisson(np.exp(eta)),
    }
    table, reads = counting(np.c_[y[family], x], (60_000, 4))
    with execution.streaming():
        fit = ms.fit(table[:, 0], family, covariates=table[:, 1:], metric=metric)
        assert reads() == fit.passes == 2
        facts = ms.sample(
            table[:, 0], family, covariates=table[:, 1:], draws=200, metric=metric
        ).attrs
    assert reads() - 2 == facts["passes"] == 2 + (metric == "response")
    assert facts.get("surrogate_error", 0) < 0.02
    exact = ms.fit(y[family], family, covariates=x, summary=False, metric=metric)
    assert (np.abs(vector(fit.params) - vector(exact.params)) < 0.03 * vector(exact.stderr)).all()
    assert vector(fit.stderr) == pytest.approx(vector(exact.stderr), rel=2e-3)


@pytest.mark.parametrize("thinning", [10, 100])
def test_a_pilot_that_is_many_errors_off_still_leads_to_the_exact_estimate(rng, thinning):
    """So is the usual pilot with 10^8 rows."""
    x = rng.normal(size=(600_000, 3))
    y = rng.normal(x.sum(axis=1)) + 50 * (rng.random(len(x)) < 0.1)
    exact = estimate(build_problem(y, Settings(covariates=x, summary=False, metric="response")))
    problem, movable = exact.problem, exact.local.movable
    pilot, half = (problem.pilot_objective(slice(None, None, k * thinning)) for k in (1, 2))
    before = problem.data.passes.count
    theta, _, converged = polish_in_few_passes(
        problem.objective(), pilot, half, exact.theta, movable
    )
    assert converged and problem.data.passes.count - before <= 2
    assert exact.local.in_errors(theta - exact.theta) < 0.1


@pytest.mark.parametrize("kind", ["rare level", "heavy tails", "clusters", "sorted", "fallback"])
def test_surrogate_and_exact_posteriors_agree(rng, monkeypatch, kind):
    x, options = rng.normal(size=(12_000, 2)), {"draws": 300, "metric": "response"}
    x[:, 1] = {
        "rare level": np.arange(12_000) % 400 == 0,
        "heavy tails": rng.standard_t(1.5, 12_000),
    }.get(kind, x[:, 1])
    y = rng.normal(x.sum(axis=1))
    order = np.argsort(y) if kind == "sorted" else slice(None)
    options |= {
        "covariates": x[order],
        "clusters": np.arange(12_000) % 150 if kind == "clusters" else None,
    }
    if kind == "fallback":
        monkeypatch.setattr(surrogate, "TOLERATED", 0.0)
    quick, exact = (ms.sample(y[order], summary=summary, **options) for summary in (None, False))
    assert "scoring" not in exact.attrs
    assert quick.attrs["scoring"] == (
        "exact" if quick.attrs["surrogate_error"] > surrogate.TOLERATED else "surrogate"
    )
    for k in range(2):
        first, second = (each.posterior["coef"].values[..., k] for each in (quick, exact))
        if kind == "fallback":
            np.testing.assert_array_equal(first, second)
        else:
            assert_mean(first - second[::-1], 0)
            assert_mean((first - first.mean()) ** 2 - (second[::-1] - second.mean()) ** 2, 0)


@pytest.mark.parametrize("fixed", [None, {"mean": [0, 0, 0]}])
def test_the_full_covariance_has_the_derivatives_of_the_general_form(rng, fixed):
    x = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 3))
    options = {"fixed": fixed, "estimate_contamination": True, "metric": "response"}
    problem = build_problem(x, Settings(model="mvnormal", **options))
    quick = problem.objective()
    general = type(quick)(GaussianCriterion(problem.model), quick.rows, quick.contamination)
    theta = np.r_[problem.model.candidates(problem.rows.subsample)[1] + 0.1, 0.2]
    steps = 1e-4 * np.eye(len(theta))
    for ours, theirs in zip(
        quick.curvature(theta, steps), general.curvature(theta, steps), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-7)
    np.testing.assert_allclose(
        quick.gradient(theta[None])[1], general.gradient(theta[None])[1], atol=1e-12
    )


def test_small_chunks_are_fused(rng):
    x = rng.normal(size=200_000)
    problem = build_problem(da.from_array(x, 200), Settings())
    assert len(problem.data.parts) < 100 and problem.model.bandwidth == ms.fit(x).bandwidth


def test_rows_that_fit_in_memory_are_read_once(rng):
    lazy, reads = counting(rng.normal(size=(40_000, 5)), (10_000, 5))
    posterior = ms.sample(lazy, draws=200)
    assert reads() == posterior.attrs["passes"] == 1


@pytest.mark.parametrize("kernel", ["gaussian", "cauchy"])
@pytest.mark.parametrize("fixed", [{}, {"loc": 0.2}, {"scale": 1.5}])
@pytest.mark.parametrize("columns", [1, 4])
def test_a_normal_laws_closed_curvature_is_that_of_differences(rng, columns, fixed, kernel):
    x = rng.standard_t(3, (300, columns))
    x[:10] = 1e200
    options = {"fixed": fixed, "kernel": kernel, "estimate_contamination": True}
    problem = build_problem(x, Settings(weights=rng.uniform(0.5, 2, 300), **options))
    closed = problem.objective()
    differenced = replace(closed, criterion=GaussianCriterion(problem.model))
    theta = rng.uniform(-0.3, 0.3, problem.space.size)
    steps = 1e-5 * np.eye(len(theta))
    pairs = zip(closed.curvature(theta, steps), differenced.curvature(theta, steps), strict=True)
    assert closed.criterion.closed
    for got, expected in pairs:
        assert got == pytest.approx(expected, abs=1e-8)
    sample = problem.rows.subsample
    assert closed.scores(theta, sample) == pytest.approx(differenced.scores(theta, sample))
