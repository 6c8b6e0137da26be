"""A multivariate normal law under the kernel in its own distance."""

import json

import numpy as np
import pytest
from reference import vector

import mmd_scale as ms
from mmd_scale.estimation.building import build_problem
from mmd_scale.problems.settings import Settings


def hidden(d, share, n=1500, distance=10):
    """Return rows with a cluster along the thinnest direction, and the clean rows' axes."""
    rng = np.random.default_rng(d)
    axes = np.linalg.qr(rng.normal(size=(d, d)))[0] * np.geomspace(0.05, 3, d)
    z = rng.normal(size=(n, d))
    z[: round(share * n), 0] += distance
    return rng.permutation(z) @ axes.T, axes


@pytest.mark.parametrize(("d", "share"), [(2, 0), (2, 0.3), (5, 0.15), (20, 0), (20, 0.3)])
def test_hidden_outliers_are_found_and_leave_the_covariance(d, share):
    x, axes = hidden(d, share)
    fit, white = ms.fit(x, "mvnormal", estimate_contamination=True), np.linalg.inv(axes)
    good = (x @ white.T)[:, 0] < 5
    gaps = white @ (fit.params["cov"] - np.cov(x[good].T)) @ white.T
    # An error of 1.25 times the likelihood's leaves a gap of 0.75 times that error.
    assert np.linalg.norm(gaps) < 0.75 * ((d + 2) * (d + 3) / good.sum()) ** 0.5
    assert fit.metric == "mahalanobis"
    assert abs(fit.params["contamination"] - share) < 4 * fit.stderr["contamination"]
    assert ((fit.distances(x) > fit.distance_cutoff) != good).mean() > 0.99


def test_it_is_the_weighted_fixed_point_and_affine_equivariant():
    x, _ = hidden(3, 0.1, 600)
    fit = ms.fit(x, "mvnormal", metric="mahalanobis", bandwidth=2.5)
    gaps, reach = x - fit.params["mean"], 2.5**2 + 2
    squares = np.vecdot(gaps @ np.linalg.inv(fit.params["cov"]), gaps)
    weights = np.exp(-squares / reach)
    cov = np.cov(x.T, aweights=weights, ddof=0) * (reach + 2) / reach
    np.testing.assert_allclose(fit.params["cov"], cov, rtol=1e-3)
    assert fit.distances(x) == pytest.approx(squares**0.5)
    matrix = np.random.default_rng(0).normal(size=(3, 3)) * [1e-6, 1, 1e6]
    moved = ms.fit(x @ matrix, "mvnormal", metric="mahalanobis", bandwidth=2.5)
    assert moved.distances(x @ matrix) == pytest.approx(fit.distances(x), rel=1e-3)
    again = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict())))
    assert again.outlier_scores(x) == pytest.approx(fit.outlier_scores(x))


@pytest.mark.parametrize("fixed", [None, {"mean": [0, 0, 0]}])
def test_derivatives_equal_finite_differences(fixed):
    settings = Settings(model="mvnormal", fixed=fixed, estimate_contamination=True)
    problem = build_problem(hidden(3, 0.1, 200)[0], settings)
    objective = problem.objective()
    theta = np.r_[problem.model.candidates(problem.rows.subsample)[1] + 0.01, 0.2]
    steps = 1e-5 * np.eye(len(theta))
    (up, slopes_up), (down, slopes_down) = (objective.gradient(theta + s) for s in (steps, -steps))
    at, scores = objective.curvature(theta, steps), objective.scores(theta, problem.rows.subsample)
    assert at.gradient == pytest.approx((up - down) / 2e-5, abs=1e-6)
    assert at.hessian == pytest.approx((slopes_up - slopes_down) / 2e-5, rel=1e-5, abs=1e-5)
    assert at.score_covariance == pytest.approx(np.cov(scores.T, ddof=0), abs=1e-9)


def test_the_posterior_has_the_sandwich_spread():
    x, _ = hidden(2, 0.1)
    fit, draws = ms.fit(x, "mvnormal"), ms.sample(x, "mvnormal", draws=300).posterior
    spread = {name: draws[name].std(("chain", "draw")).values for name in fit.stderr}
    assert vector(spread) == pytest.approx(vector(fit.stderr), rel=0.15)


def test_columns_that_are_a_function_of_the_others_are_refused():
    x, _ = hidden(2, 0)
    with pytest.raises(ValueError, match="linear function of the others"):
        ms.fit(np.c_[x, x.sum(axis=1)], "mvnormal")
