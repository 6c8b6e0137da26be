"""From a fit to a decision: tests, contrasts, checks, comparisons, pictures and scoring."""

import json
import math
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import mmd_scale as ms

WIDE = {"metric": "scores", "bandwidth": 1000}


def table_of(rng, n=1000, share=0.0):
    t = pd.DataFrame(
        {"x": rng.normal(size=n), "z": rng.normal(size=n), "f": rng.choice([*"abc"], n)}
    )
    y = rng.normal(1 + t.x + 0.5 * (t.f == "b"))
    return t.assign(y=np.where(rng.random(n) < share, -9999, y), g=rng.integers(40, size=n))


def test_a_term_is_tested_by_walds_statistic(rng):
    t = table_of(rng)
    fit = ms.fit(t, formula=["y ~ x + z * f", "scale ~ f"])
    found, values, covariance = fit.test_terms(), fit.to_frame(), fit.covariance
    assert list(found.index) == ["x", "z", "f", "z:f", "scale: f"] and list(found.df) == [
        1,
        1,
        2,
        2,
        2,
    ]

    def wald(labels):
        estimates = values.estimate[labels]
        return estimates @ np.linalg.solve(covariance.loc[labels, labels], estimates)

    # A test of type II is what a term adds to the statistic of the interactions that contain it.
    interaction = ["coef[z:f[T.b]]", "coef[z:f[T.c]]"]
    statistic = wald(["coef[f[T.b]]", "coef[f[T.c]]", *interaction]) - wald(interaction)
    assert found.loc["f"].tolist() == pytest.approx([statistic, 2, stats.chi2(2).sf(statistic)])
    assert found.p_value["x"] == pytest.approx(values.p_value["coef[x]"])
    clustered = ms.fit(t, formula="y ~ z", clusters="g")
    assert clustered.test_terms().p_value["z"] == pytest.approx(
        clustered.to_frame().p_value["coef[z]"]
    )


def test_smooths_and_variances_are_terms_too(rng):
    t = table_of(rng).assign(y=lambda t: t.y + np.cos(2 * t.z) + (t.g % 2), w=rng.random(1000))
    found = ms.fit(t, formula="y ~ x + f + s(z) + s(w) + (1 | g)").test_terms().p_value
    assert max(found["s(z)"], found["(1 | g)"]) < 1e-6 < 0.001 < found["s(w)"]


def test_a_name_with_an_equals_sign_makes_no_contrast_an_equation(rng):
    table = table_of(rng)
    fit = ms.fit(rng.normal(size=len(table)), covariates=table[["x", "f"]])
    ratio, plain = (fit.contrast(text).p_value for text in ("exp(coef[f=b])", "coef[f=b]"))
    assert ratio == pytest.approx(plain, rel=1e-3)


@pytest.mark.parametrize("unit", [1, 1e8, 2e8, 3e8, 5e8])
def test_a_contrasts_null_does_not_follow_the_covariates_unit(rng, unit):
    x = rng.normal(size=200)
    t = pd.DataFrame({"x": unit * x, "y": 0.2 * x + rng.normal(size=200)})
    fit = ms.fit(t, formula="y ~ x")
    expected = fit.to_frame().p_value["coef[x]"]
    for ratio in ("exp(x)", lambda params: math.exp(params["coef"][0])):
        assert fit.contrast(ratio).p_value == pytest.approx(expected, rel=0.01)
    assert fit.contrast("x - 1").p_value < 1e-10


def test_a_contrast_needs_no_value_at_zero(rng):
    x = rng.normal(size=200)
    fit = ms.fit(x + rng.normal(size=200), covariates=x)
    found = fit.contrast(lambda params: math.log(params["coef"][0]))
    assert found.p_value == pytest.approx(fit.contrast("coef[0] = 1").p_value, rel=1e-3)


def test_a_contrast_follows_the_covariance(rng):
    fit = ms.fit(table_of(rng), formula="y ~ x + z + f")
    table, weights = fit.to_frame(), np.array([0, 2, -1, 0, 0, 0])
    found, error = fit.contrast("2 * x - z"), (weights @ fit.covariance @ weights) ** 0.5
    estimate = weights @ table.estimate
    assert found[:4].tolist() == pytest.approx(
        [estimate, error, estimate - 1.959964 * error, estimate + 1.959964 * error]
    )
    ratio = fit.contrast("exp(f[T.b])")
    assert ratio[["lower", "upper"]].tolist() == pytest.approx(
        np.exp(table.loc["coef[f[T.b]]", ["lower", "upper"]]).tolist()
    )
    both = fit.contrast({"text": "coef[x] = scale", "code": lambda p: p["coef"][0] - p["scale"]})
    assert both.loc["text"].tolist() == pytest.approx(both.loc["code"].tolist())
    unnamed = fit.contrast([lambda p: p["coef"][0], lambda p: p["coef"][1]])
    assert unnamed["estimate"].tolist() == pytest.approx(fit.params["coef"][:2])
    for text, cause in (
        ("x + zz", "'zz', which is no entry"),
        ("open(x)", "not allowed"),
        ("x / (z - z)", "is inf"),
    ):
        with pytest.raises(ValueError, match=cause):
            fit.contrast(text)


@pytest.mark.parametrize("family", ["poisson", "nbinom"])
def test_the_share_explained_of_overdispersed_counts_is_that_of_their_residuals(rng, family):
    x = rng.normal(size=2000)
    y = rng.poisson(np.exp(2.5 + 0.4 * x) * rng.gamma(2, 1 / 2, 2000))
    fit = ms.fit(y, family, covariates=x)
    usual = 1 - np.mean((y - fit.predict(x)) ** 2) / y.var()
    assert fit.r_squared == pytest.approx(usual, abs=0.04)  # twice the error of either


def test_the_share_explained_is_that_of_the_good_rows(rng):
    t = table_of(rng, 4000, 0.15)
    good = t[t.y > -9999]
    wanted = np.corrcoef(good.x + 0.5 * (good.f == "b"), good.y)[0, 1] ** 2
    fit = ms.fit(t, formula="y ~ x + f")
    assert fit.r_squared == pytest.approx(wanted, abs=0.015)
    assert f"{fit.r_squared:.1%}" in repr(fit) and "p-value" in fit._repr_html_()


@pytest.mark.parametrize(
    ("change", "where"),
    [
        (lambda t, e: e + 0.4 * t.z**2, "the mean along z"),
        (lambda t, e: e * np.exp(0.3 * t.z), "the spread along z"),
        (lambda t, e: e * (1 + (t.f == "c")), "the spread along f"),
        (lambda t, e: np.sinh(e), "the tails"),
    ],
)
def test_goodness_of_fit_says_where_a_regression_fails(rng, change, where):
    t = table_of(rng, 2000)
    t["y"] = np.where(rng.random(2000) < 0.1, 9999, t.x + change(t, rng.normal(size=2000)))
    verdict = ms.goodness_of_fit(t, formula="y ~ x + z + f")
    assert verdict.pvalue == 0.002 and verdict.by_check.index[0] == where and where in repr(verdict)
    assert json.loads(json.dumps(verdict.to_dict()))["by_check"][where]["p_value"] == 0.002


@pytest.mark.parametrize("kind", ["outliers", "clusters", "censored", "counts"])
def test_a_true_regression_has_uniform_p_values(rng, kind):
    found = []
    for seed in range(25):
        t, options = table_of(rng, 400, 0.1 * (kind == "outliers")), {}
        if kind == "clusters":
            t["y"], options = t.y + rng.normal(size=100)[g := np.arange(400) // 4], {"clusters": g}
        if kind == "censored":
            t["y"], options = np.minimum(t.y, 2), {"censored": t.y > 2}
        if kind == "counts":
            t["y"], options = rng.poisson(np.exp(0.5 * t.x)), {"model": "poisson"}
        with warnings.catch_warnings(action="ignore"):
            found.append(ms.goodness_of_fit(t, formula="y ~ x + f", seed=seed, **options).pvalue)
    assert stats.kstest(found, "uniform").pvalue > 0.002


def test_overdispersed_counts_fail_in_their_spread(rng):
    t = table_of(rng).assign(
        y=lambda t: rng.poisson(np.exp(1 + t.x / 2) * rng.gamma(3, 1 / 3, 1000))
    )
    assert ms.goodness_of_fit(t, "poisson", formula="y ~ x").by_check.p_value["the spread"] == 0.002


def test_compare_measures_the_gap_in_log_likelihood_and_ignores_far_rows(rng):
    t = table_of(rng, 20_000)
    formulas = {"less": {"formula": "y ~ f"}, "true": {"formula": "y ~ x + f"}}
    clean = ms.compare(t, formulas)
    assert list(clean.index) == ["true", "less"] and list(clean.parameters) == [5, 4]
    assert clean.difference["less"] == pytest.approx(
        np.log(2) / 2, abs=4 * clean.difference_stderr["less"]
    )
    assert clean.difference_stderr["less"] == pytest.approx((0.5 / 20_000) ** 0.5, rel=0.1)
    spoilt = ms.compare(dd.from_pandas(t.assign(y=t.y.mask(t.index % 10 == 0, 1e4)), 3), formulas)
    assert spoilt.difference["less"] == pytest.approx(0.9 * clean.difference["less"], rel=0.03)


def test_compare_takes_a_list_of_formulas_as_one_entry(rng):
    x = rng.normal(size=300)
    t = pd.DataFrame({"x": x, "y": x + np.exp(x / 2) * rng.normal(size=300)})
    ranking = ms.compare(t, ["y ~ x", ["y ~ x", "scale ~ x"]])
    assert list(ranking.index) == ["y ~ x; scale ~ x", "y ~ x"]


def test_compare_ranks_families_zeros_and_censored_rows(rng):
    t = table_of(rng, 3000).assign(y=lambda t: rng.gamma(2, np.exp(t.x / 2)))
    found = ms.compare(t, ["normal", "lognorm", "gamma", "bernoulli"], formula="y ~ x")
    assert (
        list(found.index) == ["gamma", "lognorm", "normal", "bernoulli"]
        and "0 or 1" in found.note.iloc[-1]
    )
    capped = ms.compare(
        np.minimum(t.y, 4), ["lognorm", "gamma"], censored=t.y > 4, covariates=t[["x"]]
    )
    assert capped.index[0] == "gamma"
    t["y"] = rng.poisson(np.exp(1 + t.x / 2)) * (rng.random(3000) < 0.7)
    entries = {
        "plain": "poisson",
        "zeros": {"model": "poisson", "zeros": "inflated"},
        "normal": "normal",
    }
    assert ms.compare(t, entries, formula="y ~ x").index[0] == "zeros"


def test_compare_takes_rare_levels_gaps_and_levels_and_keeps_clusters_whole(rng):
    t = table_of(rng).assign(z=lambda t: t.z.mask(t.index < 30))
    t.loc[[40, 41], "f"] = ["0", "d"]
    t["y"] += rng.normal(size=40)[t.g]
    formulas = ["y ~ x + f + (1 | g)", "y ~ x + f + C(g)", "y ~ x + z + f"]
    found = ms.compare(t, formulas, nan_policy="omit")
    assert found.attrs["n"] == 970 and found.loss.notna().all() and found.index[-1] == formulas[2]
    apart = ms.compare(t, formulas[::2], nan_policy="omit", clusters="g")
    assert apart.difference.max() < 0.3 * found.difference.max()
    with pytest.raises(ValueError, match="the same response"):
        ms.compare(t, ["y ~ x", "exp(y) ~ x"])


def crosses(axes):
    return sum(len(each.get_offsets()) for each in axes.collections[1:2])


def test_pictures_keep_every_outlier_and_say_what_they_leave_out(rng):
    t = table_of(rng, 30_000)
    t.loc[[5, 29_000], "y"] = [1e6, -1e6]
    fit = ms.fit(t, formula="y ~ x + s(z) + f + (1 | g)")
    count = int(fit.apart(t).sum())
    residuals, terms = ms.plot_fit(fit, t), ms.plot_terms(fit, dd.from_pandas(t, 3))
    assert [crosses(axes) for axes in [*residuals.axes, *terms.axes[:3]]] == [count] * 6
    assert all(
        f"all {count} outliers, and 4,096 of" in each.get_supxlabel() for each in (residuals, terms)
    )
    assert [axes.get_xlabel() for axes in terms.axes] == ["x", "z", "f", "g, by rank"]
    x, curve = terms.axes[0].lines[0].get_data()
    assert np.diff(curve) / np.diff(x) == pytest.approx(fit.params["coef"][0])
    wide = rng.normal(size=(500, 14))
    figure = ms.plot_terms(ms.fit(y := rng.normal(size=500), covariates=wide), y, wide)
    assert "Not drawn: 12, 13." in figure.get_supxlabel()
    assert (
        "2 rows (0.0%) lie further out, to -1e+06 and 1e+06"
        in ms.plot_fit(ms.fit(t.y), t.y).axes[0].get_xlabel()
    )


def test_a_posterior_has_what_arviz_needs(rng):
    import arviz_stats

    t = table_of(rng, 300).assign(y=lambda t: rng.gamma(3, np.exp(t.x) / 3))
    tree = ms.sample(t, "gamma", formula="y ~ x", draws=300, log_likelihood=True)
    draws = {
        name: tree.posterior[name].values.reshape(1200, 1) for name in ("intercept", "coef", "a")
    }
    law = stats.gamma(
        draws["a"], scale=np.exp(draws["intercept"] + draws["coef"] * t.x.to_numpy()) / draws["a"]
    )
    assert tree.observed_data["y"].values == pytest.approx(t.y)
    assert tree.log_likelihood["y"].values.reshape(1200, -1) == pytest.approx(law.logpdf(t.y))
    chances = law.cdf(tree.posterior_predictive["y"].values.reshape(1200, -1))
    assert stats.kstest(chances.ravel(), "uniform").pvalue > 0.001
    assert arviz_stats.loo(tree).p == pytest.approx(3, abs=1.2)
    capped = ms.sample(np.minimum(t.y, 2), "gamma", censored=t.y > 2, draws=50, log_likelihood=True)
    last = {name: each.values[-1, -1] for name, each in capped.posterior.items()}
    assert capped.log_likelihood["y"][-1, -1, t.y.argmax()] == pytest.approx(
        stats.gamma(**last).logsf(2)
    )
    assert "observed_data" not in ms.sample(t.y, "gamma") and "observed_data" in ms.sample(
        t.y, "gamma", predictive=True
    )


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_saved_fit_scores_a_file_and_names_the_rows_that_it_cannot(rng, cli, tmp_path, suffix):
    t = table_of(rng).assign(years=rng.uniform(1, 3, 1000))
    t["y"] = rng.poisson(t.years * np.exp(1 + t.x / 2))
    t.to_csv(tmp_path / "old.csv", index=False)
    flags = [
        "--model",
        "poisson",
        "--formula",
        "y ~ bs(x, df=4) + f + (1 | g)",
        "--offset",
        "log(years)",
    ]
    saved = cli(
        "fit", tmp_path / "old.csv", *flags, "--save", tmp_path / "fit.json", "--test-terms"
    )
    assert saved.status == 0 and "bs(x, df=4)" in saved.out.partition("Tests of the terms")[2]
    new = t[:6].assign(
        key=["=1+1", "007", "c", "d", "e", "f"], x=[0, 0, 50, np.nan, 0, 0], f=[*"aaaaza"]
    )
    new.loc[5, ["y", "g"]] = 9999, 77
    getattr(new, f"to_{suffix}")(path := tmp_path / f"new.{suffix}", index=False)
    out = tmp_path / f"out.{suffix}"
    result = cli(
        "predict", tmp_path / "fit.json", path, "--out", out, "--id", "key", "--quantile", 0.9
    )
    found = pd.read_parquet(out) if suffix == "parquet" else pd.read_csv(out, dtype={"key": str})
    assert found.key[:2].tolist() == ["'" * (suffix == "csv") + "=1+1", "007"]
    assert found.note[2:5].tolist() == [
        "x is beyond the spline's range",
        "x is missing",
        "the fit never saw this f",
    ]
    assert "The first is key c" in result.err and found.outlier_score[5] > 0.99
    fit = ms.open_fit(tmp_path / "fit.json")
    wanted = fit.predict(new, interval="response", unseen="nan")
    pd.testing.assert_frame_equal(found[[*wanted]], wanted, check_dtype=False)
    with pytest.raises(ValueError, match="row 2 has 50, which is beyond the range of bs"):
        fit.predict(new.dropna())
    new.drop(columns="y").to_csv(tmp_path / "bare.csv", index=False)
    assert (
        "no outlier scores"
        in cli("predict", tmp_path / "fit.json", tmp_path / "bare.csv", "--out", out).err
    )


def test_fits_without_a_formula_are_saved_with_their_columns(rng, cli, tmp_path):
    (t := table_of(rng, 300, 0.1)).to_csv(path := tmp_path / "t.csv", index=False)
    for flags in (["--covariate", "x", "--covariate", "z"], ["--covariate", "f"], []):
        assert cli("fit", path, "--column", "y", *flags, "--save", tmp_path / "f.json").status == 0
        assert cli("predict", tmp_path / "f.json", path, "--out", tmp_path / "o.csv").status == 0
        found = pd.read_csv(tmp_path / "o.csv")
        assert (found.outlier_score[t.y < -99] == 1).all() and found.row.tolist() == [
            *range(1, 301)
        ]
    assert "is no saved fit" in cli("predict", path, path, "--out", tmp_path / "o.csv").err
    assert cli("predict", tmp_path / "f.json", path, "--out", path).status == 2


def test_the_command_line_checks_and_compares_regressions(rng, cli, tmp_path):
    (t := table_of(rng)).to_csv(path := tmp_path / "t.csv", index=False)
    formulas = ["y ~ x + f", "y ~ z + (1 | g); scale ~ x"]
    found = cli("compare", path, "--formula", formulas[0], "--formula", formulas[1], "--json").json
    wanted = ms.compare(t, {each: {"formula": each.split(";")} for each in formulas})
    assert [each["loss"] for each in found["models"]] == pytest.approx(wanted.loss.tolist())
    verdict = cli(
        "check", path, "--formula", formulas[0], "--json", "--plot", tmp_path / "a.png"
    ).json
    assert verdict["pvalue"] == ms.goodness_of_fit(t, formula=formulas[0]).pvalue


def test_r_squared_of_a_small_table_is_that_of_least_squares(rng):
    x = rng.normal(size=(20, 3))
    y = rng.normal(x.sum(axis=1))
    usual = sm.OLS(y[2:], sm.add_constant(x[2:])).fit().rsquared
    y[:2] = 9999
    assert ms.fit(y, covariates=x).r_squared == pytest.approx(usual, abs=1e-3)
