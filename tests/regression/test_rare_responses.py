"""Large tables in which a class, a zero or an event is too rare for the subsample to hold one."""

import numpy as np
import pytest
from scipy import optimize
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import mmd_scale as ms


def test_a_rare_grade_has_the_likeliest_cut(rng):
    x = rng.normal(size=(60_000, 1))
    y = np.digitize(x[:, 0] + rng.logistic(size=len(x)), [-1, 1])
    y[rng.choice(len(x), 4)] = 3
    fit = ms.fit(y, "ordinal", covariates=x)
    model = OrderedModel(y, x, distr="logit")
    best = optimize.minimize(lambda values: -model.loglike(values), [1, -1, 0.7, 2]).x
    for k, cut in enumerate(model.transform_threshold_params(best)[1:-1], 1):
        assert abs(fit.params[f"cut{k}"] - cut) < 0.1 * fit.stderr[f"cut{k}"] < 0.1


def test_a_hurdle_finds_a_few_zeros_and_their_share(rng):
    x = rng.normal(size=100_000)
    y = rng.gamma(3, np.exp(0.3 * x))
    y[rng.choice(len(y), 5, replace=False)] = 0
    fit = ms.fit(y, "gamma", covariates=x, zeros="hurdle")
    assert abs(fit.params["zero"] - 5e-5) < 0.1 * fit.stderr["zero"] < 5e-6


@pytest.mark.parametrize(("rows", "longest"), [(20_000, 0.04), (200_000, 0.008)])
def test_rare_events_have_the_errors_of_the_likelihoods_sandwich(rng, rows, longest):
    x, ends = rng.normal(size=rows), rng.uniform(0, longest, rows)
    times = rng.weibull(1.5, rows) * np.exp(0.3 * x)
    y, event = np.minimum(times, ends), times < ends

    def by_row(values):
        z = values[2] * (np.log(y) - values[0] - values[1] * x)
        return event * (np.log(values[2]) + z) - np.exp(z)

    table = ms.fit(y, "weibull", covariates=x, event=event).to_frame()
    estimate = table.estimate.to_numpy()
    hessian = approx_hess(estimate, lambda values: -by_row(values).sum())
    influence = approx_fprime(estimate, by_row, centered=True) @ np.linalg.inv(hessian)
    assert table.stderr.to_numpy() == pytest.approx(np.linalg.norm(influence, axis=0), rel=0.1)


@pytest.mark.parametrize("count", [300, 60_000])
def test_a_middle_class_of_one_row_leaves_the_cuts_as_they_are_without_it(rng, count):
    x = rng.normal(size=count)
    grades = np.array([0, 1, 3])[np.digitize(rng.logistic(x), [-1, 1])]
    without = ms.fit(grades, "ordinal", covariates=x)
    grades[np.flatnonzero(grades == 1)[5]] = 2
    fit = ms.fit(grades, "ordinal", covariates=x)
    assert fit.converged and fit.params["cut2"] < fit.params["cut3"]
    assert fit.params["cut3"] == pytest.approx(without.params["cut2"], abs=0.1 * fit.stderr["cut3"])
    assert fit.stderr["cut3"] == pytest.approx(without.stderr["cut2"], rel=0.1)


@pytest.mark.parametrize("family", ["poisson", "nbinom"])
def test_a_level_with_many_zeros_keeps_its_other_counts(rng, family):
    for _ in range(5):
        in_b = rng.random(400) < 0.7
        y = rng.negative_binomial(3, 3 / 103, 400) * (rng.random(400) > np.where(in_b, 0.5, 0.3))
        fit = ms.fit(y, family, covariates=np.c_[in_b, rng.normal(size=400)])
        usual = np.log(y[in_b].mean() / y[~in_b].mean())
        assert fit.params["coef"][0] == pytest.approx(usual, abs=0.12)  # its standard error
