import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from reference import KERNELS, ROOT, assert_moments, vector
from scipy import integrate, optimize, stats
from scipy.special import expit

import mmd_scale as ms
from mmd_scale.estimation.building import build_problem
from mmd_scale.families.catalogue import family_for
from mmd_scale.kernels import kernel_named
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.on_response.terms import Scales, terms

LAWS = {
    "normal": lambda eta, extra: stats.norm(eta, extra),
    "bernoulli": lambda eta, _: stats.bernoulli(expit(eta)),
    "poisson": lambda eta, _: stats.poisson(np.exp(eta)),
    "gamma": lambda eta, a: stats.gamma(a, scale=np.exp(eta) / a),
    "expon": lambda eta, _: stats.expon(scale=np.exp(eta)),
    "beta": lambda eta, p: stats.beta(expit(eta) * p, expit(-eta) * p),
}
EXTRA = {"normal": [0.5], "gamma": [4.0], "beta": [12.0]}


def simulated(family, n, seed=0, coef=(0.6, -0.4), intercept=0.5):
    rng = np.random.default_rng(seed)
    x, extra = rng.normal(size=(n, len(coef))), EXTRA.get(family, [])
    y = LAWS[family](intercept + x @ coef, (*extra, None)[0]).rvs(random_state=rng)
    return y.astype(float), x, np.r_[intercept, coef, extra]


def errors_off(fit, truth):
    return np.abs(vector(fit.params) - truth) / vector(fit.stderr)


def linear_loss(y, x, intercept, coef, scale, gamma):
    width = gamma**2 + 2 * scale**2
    near = gamma / np.sqrt(width) * np.exp(-((y - intercept - x @ coef) ** 2) / width)
    return gamma / np.sqrt(gamma**2 + 4 * scale**2) - 2 * near.mean()


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("family", "eta", "extra", "gamma", "y"),
    [
        ("gamma", 1.0, 4.0, 1.0, 2.0),
        ("gamma", 5.0, 0.6, 1.0, 20.0),
        ("gamma", -2.0, 50.0, 3.0, 1.0),
        ("expon", 0.3, 1.0, 0.5, -0.2),
        ("beta", 0.4, 12.0, 0.1, 0.7),
        ("beta", -1.0, 1.5, 0.2, 0.05),
        ("poisson", -1.9, 1.0, 1.0, 1.0),
        ("poisson", 5.3, 1.0, 10.0, 190.0),
        ("poisson", 9.0, 1.0, 90.0, 8000.0),
    ],
)
def test_terms_equal_independent_integrals(kernel, family, eta, extra, gamma, y):
    law = LAWS[family](eta, extra)

    def k(gap):
        return KERNELS[kernel](np.abs(gap) / gamma)

    if family == "poisson":
        counts = np.arange(law.ppf(1e-14), law.ppf(1 - 1e-14) + 1)
        mass = law.pmf(counts)
        expected = mass @ k(counts[:, None] - counts) @ mass, mass @ k(counts - y)
    else:
        # Over the probability levels, with the kink at an end of each piece.
        def near(at):
            cut = law.cdf(at)
            pieces = [
                integrate.tanhsinh(lambda u, at: k(law.ppf(u) - at), *ends, args=(at,), atol=1e-9)
                for ends in ((0, cut), (cut, 1))
            ]
            return sum(np.nan_to_num(piece.integral) for piece in pieces)

        own = integrate.tanhsinh(lambda u: near(law.ppf(u)), 0, 1, atol=1e-7, maxlevel=4).integral
        expected = own, near(np.array(y))
    arguments = np.array([y]), None, np.zeros((1, 1)), np.log([[extra]])
    for tabulated in (False, True):
        scales = Scales(kernel_named(kernel), gamma, eta, 1.0, tabulated)
        a, g = terms(family_for(family, {}), scales, *arguments, 0)
        assert (a[0].item(), g[0].item()) == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("family", LAWS)
def test_derivatives_equal_finite_differences(family, kernel):
    y, x, _ = simulated(family, 60)
    problem = build_problem(
        y, Settings(model=family, covariates=x, kernel=kernel, metric="response")
    )
    objective, theta = problem.objective(), problem.model.candidates(x)[0]
    steps = 1e-3 * np.eye(len(theta))
    (up, slopes_up), (down, slopes_down) = (objective.gradient(theta + s) for s in (steps, -steps))
    at = objective.curvature(theta, steps)
    assert at.gradient == pytest.approx((up - down) / 2e-3, abs=5e-5)
    assert at.gradient == pytest.approx(objective.gradient(theta[None])[1][0], abs=1e-12)
    assert at.hessian == pytest.approx((slopes_up - slopes_down) / 2e-3, abs=2e-4)


def test_linear_fit_minimises_the_closed_form():
    y, x, truth = simulated("normal", 300)
    x, y = x + np.array([50, -3]), y + 20 * (np.arange(300) < 20)
    start = np.r_[truth[0] - truth[1:3] @ [50, -3], truth[1:]]
    expected = optimize.minimize(
        lambda v: linear_loss(y, x, v[0], v[1:3], v[3], 0.6),
        start,
        method="Nelder-Mead",
        options={"xatol": 1e-8, "fatol": 1e-15, "maxiter": 10_000},
    ).x
    assert vector(ms.fit(y, covariates=x, bandwidth=0.6).params) == pytest.approx(
        expected, abs=1e-4
    )


def test_logistic_fit_minimises_the_brier_score():
    y, x, truth = simulated("bernoulli", 400)
    expected = optimize.least_squares(lambda v: y - expit(v[0] + x @ v[1:]), truth, ftol=1e-14).x
    assert vector(ms.fit(y, "bernoulli", covariates=x, bandwidth=1).params) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("family", LAWS)
def test_recovers_the_truth_with_and_without_far_outliers(family):
    y, x, truth = simulated(family, 1500)
    assert errors_off(ms.fit(y, family, covariates=x), truth).max() < 4
    if family != "bernoulli":
        y[:150] = 1000
        fit = ms.fit(y, family, covariates=x, estimate_contamination=True)
        assert errors_off(fit, np.r_[truth, 0.1]).max() < 4
        assert fit.outlier_scores(y, x)[:150].min() > 0.99


@pytest.mark.parametrize("leverage", [False, True])
def test_linear_fit_withstands_a_tenth_of_bad_rows(leverage):
    for seed in range(5):
        y, x, truth = simulated("normal", 200, seed, coef=(1, -2, 0.5, 0, 3))
        x[:20] += 10 * leverage
        y[:20] += -30 if leverage else 100
        assert errors_off(ms.fit(y, covariates=x), truth)[:6].max() < 4


def test_logistic_fit_withstands_mislabelled_leverage_points():
    for seed in range(10):
        y, x, truth = simulated("bernoulli", 1000, seed, coef=(1.5, -1.0))
        x[:50], y[:50] = x[:50] + np.array([10, -10]), 0
        assert errors_off(ms.fit(y, "bernoulli", covariates=x), truth).max() < 4


@pytest.mark.parametrize("family", ["normal", "gamma"])
def test_units_change_nothing(family):
    y, x, _ = simulated(family, 300)
    plain, units = ms.fit(y, family, covariates=x), np.array([1e-7, 1e5])
    moved = x * units + [0, 1.7e9]
    other = ms.fit(1e9 * y, family, covariates=moved)
    factor = 1e9 if family == "normal" else 1
    assert other.params["coef"] * units / factor == pytest.approx(plain.params["coef"], rel=1e-4)
    assert other.stderr["coef"] * units / factor == pytest.approx(plain.stderr["coef"], rel=1e-3)
    assert other.predict(moved) / 1e9 == pytest.approx(plain.predict(x), abs=1e-4, rel=1e-4)


def test_an_offset_in_the_covariates_moves_only_the_intercept_and_its_error():
    y, x, _ = simulated("normal", 2000)
    fit = ms.fit(y, covariates=x + np.array([100, 0]))
    assert fit.stderr["intercept"] == pytest.approx(100 * fit.stderr["coef"][0], rel=0.01)


def test_lazy_rows_give_the_same_fit_in_few_passes():
    y, x, _ = simulated("normal", 60_000)
    y[::7], x[5, 1] = 99.0, np.nan
    plain = ms.fit(y, covariates=x, nan_policy="omit")
    lazy = da.from_array(x, (7001, 1))
    fit = ms.fit(da.from_array(y, 9000), covariates=lazy, nan_policy="omit")
    assert vector(fit.params) == pytest.approx(vector(plain.params), abs=1e-9)
    assert (fit.n, fit.left_out) == (59_999, 1) and fit.passes <= 8
    np.testing.assert_allclose(fit.predict(lazy).compute(), plain.predict(x))
    np.testing.assert_allclose(
        fit.outlier_scores(y, lazy).compute(), plain.outlier_scores(y, x), atol=1e-8
    )


@pytest.mark.parametrize("method", ["mcmc", "vi", "bootstrap"])
@pytest.mark.parametrize("family", ["normal", "bernoulli", "poisson"])
def test_posteriors_have_the_sandwich_spread(family, method):
    y, x, _ = simulated(family, 1000)
    frame = pd.DataFrame(x + 3, columns=["a", "b"])
    fit = ms.fit(y, family, covariates=frame)
    draws = ms.sample(y, family, covariates=frame, method=method, draws=200).posterior
    assert draws["coef"].covariate.values.tolist() == ["a", "b"]
    for name, error in fit.stderr.items():
        assert draws[name].std(("chain", "draw")).values == pytest.approx(error, rel=0.15)
        assert (np.abs(draws[name].mean(("chain", "draw")) - fit.params[name]) < 0.4 * error).all()


def test_a_prior_on_the_intercept_is_for_the_users_intercept():
    y, x, _ = simulated("normal", 80, coef=(0.6,))
    x, y, prior = x + 2, y + 1.2, {"intercept": stats.norm(0, 0.2), "coef": stats.norm(0, 3)}
    a, b = np.meshgrid(np.linspace(-0.8, 1.2, 101), np.linspace(0.1, 1.3, 101), indexing="ij")
    loss = np.vectorize(lambda a, b: linear_loss(y, x, a, [b], 0.5, 0.5))(a, b)
    masses = prior["intercept"].pdf(a) * prior["coef"].pdf(b) * np.exp(-200 * (loss - loss.min()))
    draws = ms.sample(y, covariates=x, fixed={"scale": 0.5}, prior=prior, alpha=200).posterior
    assert_moments(draws["intercept"].values, a[:, 0], masses.sum(axis=1) / masses.sum())
    assert_moments(draws["coef"].values[..., 0], b[0], masses.sum(axis=0) / masses.sum())


def test_fixed_parameters():
    y, x, _ = simulated("normal", 500, intercept=0.0)
    x += 1
    y += 0.2
    fit = ms.fit(y, covariates=x, fixed={"intercept": 0})
    assert fit.params["intercept"] == 0
    assert (np.abs(fit.params["coef"] - [0.6, -0.4]) < 4 * fit.stderr["coef"]).all()
    fit = ms.fit(y, covariates=x, fixed={"coef": [0.6, -0.4]}, bandwidth=0.5)
    plain = ms.fit(y - x @ [0.6, -0.4], bandwidth=0.5)
    assert fit.params["intercept"] == pytest.approx(plain.params["loc"], abs=1e-4)


def test_text_columns_are_factors_and_rare_levels_are_found():
    rng, n = np.random.default_rng(0), 40_000
    frame = pd.DataFrame({"x": rng.normal(size=n), "site": rng.choice(["b", "c"], n)})
    frame.loc[1000:1019, "site"], frame.loc[3000:3019, "site"] = "a", "d"
    effects = frame["site"].map({"a": 0.0, "b": 30.0, "c": 31.0, "d": -50.0})
    fit = ms.fit(frame["x"] + effects + rng.normal(size=n), covariates=frame)
    assert fit.columns == ("x", "site=b", "site=c", "site=d")
    assert errors_off(fit, [0, 1, 30, 31, -50, 1]).max() < 4
    assert fit.predict(pd.DataFrame({"site": ["c"], "x": [1.0]})) == pytest.approx([32], abs=0.1)
    with pytest.raises(ValueError, match="'e', which the fit never saw"):
        fit.predict(pd.DataFrame({"site": ["e"], "x": [1.0]}))


@pytest.mark.parametrize(("n", "rare"), [(300, "b"), (300, "0"), (20_000, "b")])
def test_a_rare_level_borrows_the_others_noise_or_is_named(n, rare):
    y = np.random.default_rng(0).normal(size=n)
    y[-3:] = 0.3, 0.31, 0.32
    levels = pd.DataFrame({"g": ["a"] * (n - 3) + [rare] * 3})
    assert 0.7 < ms.fit(y, covariates=levels).stderr["coef"][0] * 3**0.5 < 1.2
    with pytest.warns(ms.MMDWarning, match="contrast of 'g=.' rests on about 3 rows"):
        assert ms.fit(y, covariates=levels, metric="response").converged


def test_few_rows_to_a_coefficient_warn_and_impossible_responses_are_noted():
    y, x, _ = simulated("gamma", 200)
    with pytest.warns(ms.MMDWarning, match="25 rows are few for 3 coefficients"):
        ms.fit(y[:25], "expon", covariates=x[:25], metric="response")
    with pytest.warns(ms.MMDWarning, match="20 in all, such as 0. If 0 is a state of its own"):
        fit = ms.fit(y * (np.arange(200) >= 20), "gamma", covariates=x)
    assert "10.0% of the responses are not positive" in repr(fit)


@pytest.mark.parametrize(("metric", "widest"), [("response", 1), ("scores", 4.5)])
def test_tied_responses_get_a_bandwidth_in_their_own_units(metric, widest):
    y, x, _ = simulated("expon", 1000, intercept=0.0)
    with pytest.warns(ms.MMDWarning) as caught:
        fit = ms.fit(np.ceil(y), "expon", covariates=x, metric=metric, tails="trim")
    assert "rounded to steps of 1," in str(caught[0].message)
    assert 0.3 < fit.bandwidth < 3 * widest and fit.converged


def test_flights_example_beats_least_squares_on_the_bulk():
    flights = pd.read_csv(ROOT / "examples/flights_jfk_lax.csv").dropna()
    y, x = flights["arr_delay"], flights[["dep_delay", "air_time"]]
    design = np.column_stack([np.ones(len(x)), x])
    squares = design @ np.linalg.lstsq(design, y)[0]
    found = ms.fit(y, covariates=x, serial=False)
    assert (y - found.predict(x)).abs().median() < (y - squares).abs().median()


Y, X, _ = simulated("normal", 50)


@pytest.mark.parametrize(
    ("y", "x", "options", "message"),
    [
        (Y, np.c_[X, X @ [1, 2] + 3], {}, "collinear: one of the intercept, column 0, column 1, c"),
        (Y, pd.DataFrame({"a": X[:, 0], "b": 1.0}), {}, "'b' is constant"),
        (X[:, 0] > 0, X, {"model": "bernoulli"}, "separation"),
        (
            (Y > 0.5) & (X[:, 1] < 1),
            np.c_[X[:, 0], X[:, 1] > 1],
            {"model": "bernoulli"},
            "separation: column 1",
        ),
        (np.round(Y**2) * (X[:, 1] < 1), np.c_[X[:, 1] > 1], {"model": "poisson"}, "separation"),
        (
            np.where(X[:, 1] > 1, 5, np.round(Y**2) % 5),
            np.c_[X[:, 1] > 1],
            {"model": "binom", "trials": 5},
            "separation",
        ),
        (Y[:-1], X, {}, "mismatched lengths"),
        (pd.Series(Y)[::-1], pd.DataFrame(X), {}, "different indexes"),
        (Y[:3], X[:3], {}, "too few rows"),
        (X @ [1, 2], X, {"metric": "response"}, "exactly"),
        (np.round(Y) % 3, X, {"model": "bernoulli"}, "other than 0 or 1"),
        (Y - 5, X, {"model": "poisson"}, "0 or positive"),
        (Y, X, {"model": "uniform"}, "does not suit"),
        (X, X, {}, "one column of responses"),
        (Y, X, {"summary": True}, "no summary"),
        (Y, np.r_[X[:-1], [[0, np.nan]]], {}, "column 1 of covariates holds NaN in row 49"),
    ],
)
def test_bad_designs_are_named(y, x, options, message):
    with pytest.raises(ValueError, match=message):
        ms.fit(y, covariates=x, **options)


@pytest.mark.parametrize("name", ["MMDRegressor", "MMDClassifier"])
def test_scikit_learn_accepts_the_estimators(name):
    from sklearn.utils.estimator_checks import check_estimator

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its data sets are often degenerate
        results = check_estimator(getattr(ms, name)(), on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_estimators_drop_a_redundant_column_with_a_warning():
    with pytest.warns(ms.MMDWarning, match="x2 is set to 0"):
        found = ms.MMDRegressor().fit(np.c_[X, X[:, 0]], Y)
    assert found.coef_ == pytest.approx([*ms.fit(Y, covariates=X).params["coef"], 0])


@pytest.mark.parametrize(("family", "labels"), [("ordinal", [1, 2, 5]), ("bernoulli", [0, 1])])
def test_the_regressor_predicts_the_mean_label_of_classes(family, labels, rng):
    x = np.repeat([0.0, 1.0], 300)
    y = np.take(labels, np.digitize(x + rng.logistic(size=600), np.arange(len(labels) - 1)))
    found = ms.MMDRegressor(family).fit(x[:, None], y).predict([[0.0], [1.0]])
    assert found == pytest.approx(y.reshape(2, -1).mean(axis=1), abs=0.05)
    with pytest.raises(ValueError, match="use MMDClassifier"):
        ms.MMDRegressor("multinomial").fit(x[:, None], y)


def test_a_cloud_of_bad_rows_that_a_tilted_fit_reaches_is_resisted_or_named():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 2))
    y = -0.5 * x[:, 0] + rng.normal(size=1500)
    x[:450, 0] += 10
    y[:450] = rng.normal(6, 0.1, 450)
    with warnings.catch_warnings(action="ignore"):
        fit = ms.fit(y, covariates=x, estimate_contamination=True)
    right = abs(fit.params["coef"][0] + 0.5) < 4 * fit.stderr["coef"][0]
    assert right or "remote-rows" in fit.note_codes
    y[:450] = -0.5 * x[:450, 0] + rng.normal(size=450)  # as remote, but on the line
    assert not ms.fit(y, covariates=x).notes


def test_a_dict_of_columns_is_a_table(rng):
    columns = {"x": rng.normal(size=60), "g": np.resize(["a", "b"], 60)}
    y = pd.Series(rng.normal(columns["x"]), index=np.arange(60) + 100)
    fit, expected = (
        ms.fit(y, covariates=columns),
        ms.fit(y.values, covariates=pd.DataFrame(columns)),
    )
    assert fit.columns == expected.columns
    np.testing.assert_array_equal(fit.predict(columns), expected.predict(pd.DataFrame(columns)))
