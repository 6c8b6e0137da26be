"""Censored and truncated rows, zeros, links and further formulas, against maximum likelihood."""

import json
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import vector
from scipy import optimize, special, stats

import mmd_scale as ms
from mmd_scale.files.source import opened
from mmd_scale.jobs.config import DataJob

N = 1500
X = np.random.default_rng(0).normal(size=N)


@pytest.fixture
def rng():
    return np.random.default_rng(2)


def assert_like_the_likelihood(fit, log_likelihoods, start):
    """The errors are within 1.3 times its own, and the estimates as near as that makes likely."""
    best = optimize.minimize(
        lambda v: -log_likelihoods(v).mean(), start, method="Nelder-Mead", tol=1e-7
    ).x
    scores = [
        log_likelihoods(best + h) - log_likelihoods(best - h) for h in 1e-5 * np.eye(len(best))
    ]
    least = np.diag(np.linalg.inv(np.inner(scores, scores) / 4e-10)) ** 0.5
    assert (np.abs(vector(fit.params) - best) < 1.5 * least).all()
    assert (np.abs(np.log(vector(fit.stderr) / least)) < np.log(1.3)).all()


def lifetimes(rng):
    life, end = np.exp(2 + 0.5 * X) * rng.weibull(1.5, N), rng.exponential(6, N)
    return pd.DataFrame({"x": X, "y": np.minimum(life, end), "alive": life > end})


def test_right_censoring(rng):
    table = lifetimes(rng)

    def logs(v):
        law = stats.weibull_min(v[2], scale=np.exp(v[0] + v[1] * X))
        return np.where(table["alive"], law.logsf(table["y"]), law.logpdf(table["y"]))

    fit = ms.fit(table, "weibull_min", formula="y ~ .", censored="alive")
    assert fit.columns == ("x",) and table["alive"].mean() > 0.55
    assert_like_the_likelihood(fit, logs, [2, 0.5, 1.5])


def test_a_limit_of_detection_is_cured_by_censoring_and_named_without(rng):
    y = np.maximum(rng.lognormal(0.8 * X, 0.7), 0.8)

    def logs(v):
        law = stats.lognorm(v[2], scale=np.exp(v[0] + v[1] * X))
        return np.where(y == 0.8, law.logcdf(y), law.logpdf(y))

    fit = ms.fit(y, "lognorm", covariates=X, censored=np.where(y == 0.8, "left", "none"))
    assert_like_the_likelihood(fit, logs, [0, 0.8, 0.7])
    assert any("censored=" in each for each in ms.fit(y, "lognorm", covariates=X).notes)


def test_claims_with_deductibles_and_a_limit(rng):
    deductible = rng.choice([0.0, 2, 5], N)
    law = stats.gamma(2, scale=np.exp(2 + 0.5 * X) / 2)
    y = np.minimum(law.isf(rng.random(N) * law.sf(deductible)), 25)

    def logs(v):
        law = stats.gamma(v[2], scale=np.exp(v[0] + v[1] * X) / v[2])
        return np.where(y == 25, law.logsf(y), law.logpdf(y)) - law.logsf(deductible)

    fit = ms.fit(y, "gamma", covariates=X, truncated=(deductible, None), censored=y == 25)
    assert_like_the_likelihood(fit, logs, [2, 0.5, 2])


def test_scipys_censored_data_of_every_kind(rng):
    y = 3 * rng.weibull(1.5, 1200)
    data = stats.CensoredData(
        y[:400][(y[:400] > 1) & (y[:400] < 5)],
        left=np.ones((y[:400] <= 1).sum()),
        right=np.full((y[:400] >= 5).sum(), 5),
        interval=np.floor(y[400:, None]) + np.array([0, 1]),
    )
    fit, (c, _, scale) = ms.fit(data, "weibull_min"), stats.weibull_min.fit(data, floc=0)
    assert list(fit.params) == ["c", "loc", "scale"] and fit.n == 1200
    assert abs(fit.params["c"] - c) < fit.stderr["c"]
    assert abs(fit.params["scale"] - scale) < fit.stderr["scale"]
    assert fit.quantiles(0.9)["estimate"].item() == pytest.approx(
        stats.weibull_min(**fit.params).ppf(0.9)
    )


@pytest.mark.parametrize("low", [0, 0.5, 1])
def test_counts_without_zeros_and_with_a_top_code(rng, low):
    law = stats.poisson(np.exp(0.5 + 0.5 * X))
    y = np.minimum(law.isf(rng.random(N) * law.sf(0)), 5)

    def logs(v):
        law = stats.poisson(np.exp(v[0] + v[1] * X))
        return np.where(y == 5, law.logsf(4), law.logpmf(y)) - law.logsf(0)

    fit = ms.fit(y, "poisson", covariates=X, truncated=(low, None), censored=y == 5)
    assert_like_the_likelihood(fit, logs, [0.5, 0.5])


@pytest.mark.parametrize("zeros", ["hurdle", "inflated"])
def test_counts_with_zeros_of_their_own(rng, zeros):
    def chances(v, y):
        law, zero = stats.poisson(np.exp(v[0] + v[1] * X)), special.expit(v[2] + v[3] * X)
        own = law.pmf(y) if zeros == "inflated" else law.pmf(y) * (y > 0) / law.sf(0)
        return zero * (y == 0) + (1 - zero) * own

    truth, counts = [1, 0.4, -0.5, 0.8], np.arange(60)[:, None]
    y = (chances(truth, counts).cumsum(axis=0) < rng.random(N)).sum(axis=0)
    table = pd.DataFrame({"x": X, "y": y})
    fit = ms.fit(table, "poisson", formula=["y ~ x", "zero ~ x"], zeros=zeros)
    assert_like_the_likelihood(fit, lambda v: np.log(chances(v, y)), truth)
    fitted = chances(vector(fit.params), counts)
    assert fit.predict(table) == pytest.approx((counts * fitted).sum(axis=0))
    found = fit.predict(table, quantiles=0.6)["estimate"].to_numpy()
    np.testing.assert_array_equal(found, (fitted.cumsum(axis=0) < 0.6).sum(axis=0))


def test_rain_with_dry_days_and_codes(rng):
    y = rng.gamma(0.8, np.exp(1 + 0.3 * X) / 0.8) * (rng.random(N) > 0.6)
    y[::10] = 9999
    fit = ms.fit(y, "gamma", covariates=X, zeros="hurdle", estimate_contamination=True)
    assert (np.abs(vector(fit.params) - [1, 0.3, 0.8, 0.6, 0.1]) < 4 * vector(fit.stderr)).all()
    assert (fit.outlier_scores(y, X)[y == 0] < 0.5).all()
    with pytest.raises(ValueError, match="zeros='hurdle'"):
        ms.fit(y, "gamma", covariates=X)


@pytest.mark.parametrize(
    ("model", "link", "law"),
    [
        ("bernoulli", "probit", lambda eta, v: stats.bernoulli(special.ndtr(eta))),
        ("bernoulli", "cloglog", lambda eta, v: stats.bernoulli(-np.expm1(-np.exp(eta)))),
        ("poisson", "identity", lambda eta, v: stats.poisson(eta)),
        ("normal", "log", lambda eta, v: stats.norm(np.exp(eta), v[2])),
        (
            "betabinom",
            None,
            lambda eta, v: stats.betabinom(
                9, v[2] * special.expit(eta), v[2] * special.expit(-eta)
            ),
        ),
        ("geom", None, lambda eta, v: stats.geom(special.expit(eta))),
    ],
)
def test_links_and_further_discrete_families(rng, model, link, law):
    truth = {"poisson": [6, 1], "normal": [1, 0.5, 1], "betabinom": [0, 0.5, 4]}.get(
        model, [-0.3, 0.5]
    )
    y = law(truth[0] + truth[1] * X, truth).rvs(random_state=rng)
    density = "logpdf" if model == "normal" else "logpmf"
    fit = ms.fit(y, model, covariates=X, link=link, trials=9 if model == "betabinom" else None)
    assert_like_the_likelihood(fit, lambda v: getattr(law(v[0] + v[1] * X, v), density)(y), truth)


def test_a_formula_for_the_scale_and_its_quantiles(rng):
    table = pd.DataFrame({"x": X, "z": rng.normal(size=N)})
    table["y"] = rng.normal(1 + 2 * X, np.exp(0.2 + 0.5 * table["z"]))
    fit = ms.fit(table, formula=["y ~ x", "scale ~ z"])
    assert list(fit.to_frame().index) == [
        "intercept",
        "coef[x]",
        "scale_intercept",
        "scale_coef[z]",
    ]

    def law(v, rows):
        return stats.norm(v[0] + v[1] * rows["x"].values, np.exp(v[2] + v[3] * rows["z"].values))

    assert_like_the_likelihood(fit, lambda v: law(v, table).logpdf(table["y"]), [1, 2, 0.2, 0.5])
    found = fit.predict(new := table[:3], quantiles=[0.5, 0.99]).xs(0.99, level="quantile")
    assert found["estimate"].to_numpy() == pytest.approx(law(vector(fit.params), new).ppf(0.99))
    thetas = rng.multivariate_normal(vector(fit.params), fit.covariance, 20_000)
    drawn = law(thetas.T[..., None], new).ppf(0.99)
    gaps = found[["lower", "upper"]].to_numpy().T - np.quantile(drawn, [0.025, 0.975], axis=0)
    assert (np.abs(gaps) < 0.1 * drawn.std(axis=0)).all()
    lazy = fit.predict(dd.from_pandas(new, 2), quantiles=[0.5, 0.99]).compute()
    assert lazy["upper"][lazy["quantile"] == 0.99].tolist() == pytest.approx(
        found["upper"].tolist()
    )
    held = ms.fit(table, formula=["y ~ x", "scale ~ z"], fixed={"scale_coef[z]": 0.5})
    assert held.params["scale_coef"] == [0.5] and held.stderr["scale_coef"] == [0]


@pytest.mark.parametrize(
    "rows", [{}, {"weights": "w"}, {"counts": "k"}, {"clusters": "site"}, {"serial": True}]
)
def test_censoring_and_a_further_formula_work_with_everything(rng, rows):
    table = lifetimes(rng).assign(w=rng.uniform(1, 2, N), k=2, site=rng.integers(80, size=N))
    table.loc[rng.random(N) < 0.1, ["y", "alive"]] = 1e5, False
    options = {
        "formula": ["y ~ x", "c ~ x"],
        "censored": "alive",
        "estimate_contamination": True,
        **rows,
    }
    fit = ms.fit(table, "weibull_min", **options)
    assert (
        np.abs(vector(fit.params) - [2, 0.5, np.log(1.5), 0, 0.1]) < 5 * vector(fit.stderr)
    ).all()
    lazy = ms.fit(dd.from_pandas(table, 3), "weibull_min", **options)
    assert vector(lazy.params) == pytest.approx(vector(fit.params), rel=1e-6)
    groups = ms.fit_groups(table.assign(key=1), "weibull_min", by="key", **options)
    assert groups["c_coef"].sel(c_covariate="x").item() == pytest.approx(fit.params["c_coef"][0])
    again = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict())))
    assert again.predict(table[:5], quantiles=0.5).equals(fit.predict(table[:5], quantiles=0.5))
    assert again.distances(table) == pytest.approx(fit.distances(table))
    for method in ("mcmc", "bootstrap"):
        draws = ms.sample(table, "weibull_min", method=method, draws=250, **options)
        for name, error in fit.stderr.items():
            assert draws.posterior[name].std(("chain", "draw")).values == pytest.approx(
                error, rel=0.2
            )
    assert (ms.posterior_predictive(draws, table[:2]) > 0).all()
    assert ms.plot_fit(fit, table).axes and ms.plot_predictive(draws, table).axes
    tree = ms.sample_groups(table.assign(key=1), "weibull_min", by="key", draws=200, **options)
    assert abs(tree.posterior["c_coef"].mean() - fit.params["c_coef"][0]) < fit.stderr["c_coef"][0]


def test_counts_are_so_many_equal_rows(rng):
    table = lifetimes(rng)[:400].assign(k=rng.integers(1, 4, 400))
    options = {"formula": "y ~ x", "censored": "alive", "serial": False}
    counted = ms.fit(table, "weibull_min", counts="k", **options)
    repeated = ms.fit(table.loc[table.index.repeat(table["k"])], "weibull_min", **options)
    pd.testing.assert_frame_equal(counted.to_frame(), repeated.to_frame(), rtol=1e-4)


def test_a_trend_in_each_cells_maxima(rng):
    year = np.arange(70.0)
    x = stats.genextreme.rvs(-0.1, 30 + 0.1 * year, 5, (60, 70), random_state=rng)
    x[:, ::20] = -9999
    grid = xr.DataArray(x, {"year": year}, ("cell", "year"))
    with warnings.catch_warnings(action="ignore"):
        found = ms.fit_groups(grid, "genextreme", dim="year", covariates="year")
        alone = ms.fit(x[7], "genextreme", covariates=year)
    assert found["coef"][7].values == pytest.approx(alone.params["coef"], rel=1e-5)
    assert abs(found["coef"].mean() - 0.1) < 4 * found["coef"].std() / 60**0.5


def test_flags_cells_and_configurations(cli, tmp_path, rng):
    y = np.round(rng.lognormal(0.8 * X, 0.7), 6)
    table = pd.DataFrame({"x": X, "y": np.clip(y, 0.5, 9)})[y > 0.2]
    table["side"] = np.select([table["y"] == 0.5, table["y"] == 9], ["left", "right"], "none")
    options = {"formula": ["y ~ x", "s ~ x"], "censored": "side", "truncated": (0.2, None)}
    expected = vector(ms.fit(table, "lognorm", **options).params)
    table.to_csv(plain := tmp_path / "a.csv", index=False)
    cells = table["side"].map({"left": "<", "right": "> ", "none": ""}) + table["y"].astype(str)
    table[["x"]].assign(y=cells).to_csv(marked := tmp_path / "b.csv", index=False)
    flags = "--model", "lognorm", "--formula", "y ~ .", "--formula", "s ~ x", "--truncated", "0.2,"
    for file, *more in ((plain, "--censored", "side"), (marked, "--censored-cells")):
        written = "--distances", tmp_path / "d.csv", "--plot", tmp_path / "p.png"
        found = cli("fit", file, *flags, *more, *written, "--json").json
        assert vector(found["params"]) == pytest.approx(expected, rel=1e-6)
        assert len(pd.read_csv(tmp_path / "d.csv")["distance"].dropna()) == len(table)
    assert "--censored-cells" in cli("fit", marked, "--formula", "y ~ x").err
    assert "--censored-cells" in cli("fit", marked, "--column", "y").err
    (config := tmp_path / "c.toml").write_text(
        'model = "lognorm"\nformula = ["y ~ x", "s ~ x"]\ntruncated = [0.2, inf]\ndraws = 200\n'
        '[data]\npath = "b.csv"\ncensored_cells = true\n'
    )
    job = DataJob.load(config)
    with opened(job.data.path, job.request) as source:
        found = job.sampling(1).posterior(source.data, job.settings(0, source)).estimate
    assert vector(found.problem.space.values_at(found.theta)) == pytest.approx(expected, rel=1e-6)


TABLE = pd.DataFrame({"x": X[:60], "y": np.exp(X[60:120]), "side": "none"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"censored": ["dead"] * 60}, "holds 'dead'"),
        ({"censored": [True] * 60}, "every row is censored"),
        ({"censored_to": TABLE["y"] - 1}, "must be the upper end"),
        ({"censored": "side", "bandwidth": 1.0}, "censored needs the metric of normal scores"),
        ({"truncated": (3, 1)}, "lower end first"),
        ({"truncated": (50, None)}, "most responses lie outside truncated"),
        ({"truncated": 3}, "must be a pair"),
        ({"zeros": "hurdle"}, "none is"),
        ({"zeros": "hurdle", "truncated": (0, 9)}, "cannot go with truncated"),
        ({"link": "logit"}, "does not suit the normal model"),
        ({"formula": ["y ~ x", "scal ~ x"]}, "did you mean 'scale'"),
        ({"formula": ["y ~ x", "zero ~ x"]}, "needs zeros="),
        ({"formula": ["y ~ x", "scale ~ x", "scale ~ 1"]}, "two formulas"),
        ({"model": "pareto"}, "information sits at an end"),
        ({"model": "hypergeom"}, "whole number"),
        ({"model": "normal_mixture"}, "one of SciPy's families"),
    ],
)
def test_what_cannot_be_is_refused_by_name(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ms.fit(TABLE, **{"formula": "y ~ x"} | options)


@pytest.mark.parametrize(
    "by_row",
    [{"covariates": TABLE["x"]}, {"se": TABLE["y"]}, {"truncated": (TABLE["y"] - 1, None)}],
)
def test_censored_data_has_no_order_to_match_other_values_by(by_row):
    with pytest.raises(ValueError, match="order"):
        ms.fit(stats.CensoredData(TABLE["y"]), **by_row)


def test_each_event_counts_once_where_the_rows_near_the_limits_are_gathered(rng):
    x, ends = rng.normal(size=60_000), rng.exponential(20, 60_000)
    times = np.exp(1 + 0.3 * x + 0.5 * rng.standard_t(6, 60_000))
    fit = ms.fit(np.minimum(times, ends), "lognorm", covariates=x, event=times < ends)
    assert fit.events == (times < ends).sum()


def test_new_rows_take_event_or_censored_as_a_column_or_as_one_value(rng):
    x, seen = rng.normal(size=200), rng.random(200) < 0.7
    table = pd.DataFrame({"x": x, "days": rng.weibull(2, 200) * np.exp(x), "seen": seen})
    fit = ms.fit(table, "weibull", formula="days ~ x", event="seen")
    all_seen = fit.residuals(table.assign(seen=True))
    np.testing.assert_array_equal(fit.residuals(table, event=1), all_seen)
    np.testing.assert_array_equal(fit.residuals(table, censored=False), all_seen)
    np.testing.assert_array_equal(fit.residuals(table, censored=~seen), fit.residuals(table))


def test_one_inspection_sets_no_scale_and_two_do(rng):
    times = np.exp(1 + 0.7 * X + 0.5 * rng.normal(size=N))

    def inspected(*days):
        ends = np.array([0, *days, np.inf])
        place = np.searchsorted(ends, times)
        return ms.fit(ends[place - 1], "lognorm", covariates=X, censored_to=ends[place])

    with pytest.raises(ValueError, match="sets no scale"):
        inspected(5)
    fit = inspected(2, 5)
    assert abs(fit.params["coef"][0] - 0.7) < 4 * fit.stderr["coef"][0]


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
@pytest.mark.parametrize("bad", [1, 12])
def test_scattered_times_far_past_the_end_of_the_follow_up_are_left_out(rng, bad):
    x = rng.normal(size=120)
    lifetimes, follow_up = 8 * np.exp(x / 2) * rng.weibull(0.9, 120), rng.uniform(1, 4, 120)
    times, censored = np.minimum(lifetimes, follow_up), lifetimes > follow_up
    times[:bad] = rng.uniform(80, 400, bad)
    fit = ms.fit(times, "weibull_min", covariates=x, censored=censored)

    def loss(values):
        law = stats.weibull_min(values[2], scale=np.exp(values[0] + values[1] * x))
        return -np.where(censored, law.logsf(times), law.logpdf(times))[bad:].sum()

    best = optimize.minimize(loss, [2, 0.5, 1], method="Nelder-Mead").x
    assert abs(fit.params["intercept"] - best[0]) < fit.stderr["intercept"] / 2
    assert fit.contamination == pytest.approx(bad / 120)


def test_survivors_long_after_the_last_event_are_kept(rng):
    cured = rng.random(200) < 0.3
    times = np.where(cured, rng.uniform(400, 700, 200), rng.uniform(1, 50, 200))
    with warnings.catch_warnings(action="ignore", category=ms.MMDWarning):
        fit = ms.fit(times, "lognorm", covariates=rng.normal(size=200), censored=cured)
    assert fit.contamination == 0


@pytest.mark.parametrize("ratio,longer", [(30, 30), (300, 300), (100, 30)])
def test_a_level_that_lives_and_is_followed_far_longer_is_kept(rng, ratio, longer):
    treated = np.arange(200) < 60
    lifetimes = ratio**treated * rng.weibull(3, 200)
    follow_up = longer**treated * rng.uniform(0.3, 2, 200)
    times, censored = np.minimum(lifetimes, follow_up), lifetimes > follow_up
    fit = ms.fit(times, "weibull_min", covariates=1.0 * treated, censored=censored, serial=False)
    assert fit.contamination == 0
    assert abs(fit.params["coef"][0] - np.log(ratio)) < 3 * fit.stderr["coef"][0] < np.inf
