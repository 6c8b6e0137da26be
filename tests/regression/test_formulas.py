"""Formulas, offsets, the families with more than a mean, and predictions."""

import json

import dask.dataframe as dd
import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from reference import KERNELS, vector
from scipy import special, stats

import mmd_scale as ms
from mmd_scale.data import assembly
from mmd_scale.design import encoding
from mmd_scale.design.design import Design
from mmd_scale.design.saving import design_state, restore_design
from mmd_scale.estimation.building import build_problem
from mmd_scale.families.catalogue import family_for
from mmd_scale.kernels import kernel_named
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.on_response.terms import Scales, terms


def simulated(n=1000, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=n), "site": rng.choice(["n", "s", "w"], n)})
    table = table.assign(years=rng.uniform(0.5, 2, n), m=rng.integers(1, 30, n), k=np.arange(n) % 4)
    eta = 0.5 + 0.4 * table["x"] + 0.3 * (table["site"] == "s")
    return table.assign(
        normal=rng.normal(eta),
        t=eta + rng.standard_t(3, n),
        lognorm=rng.lognormal(eta, 0.5),
        binom=rng.binomial(table["m"], special.expit(eta)),
        poisson=rng.poisson(np.exp(eta) * table["years"]),
        nbinom=rng.poisson(rng.gamma(2, np.exp(eta) * table["years"] / 2)),
    )


TABLE = simulated()
OPTIONS = {"binom": {"trials": "m"}} | {k: {"offset": "log(years)"} for k in ("poisson", "nbinom")}


@pytest.mark.parametrize(
    "right",
    [
        "x * C(site, Treatment('s')) + C(k)",
        "bs(x, df=5) + poly(years, 2) + scale(m) + np.log(years):site",
        "site + I(x ** 2) + center(x) - 1",
    ],
)
def test_the_design_is_formulaics_for_any_chunking_and_after_json(right):
    expected = formulaic.model_matrix(right, TABLE).drop(columns="Intercept", errors="ignore")
    for table in (TABLE, dd.from_pandas(TABLE.sort_values("site", ignore_index=True), 7)):
        made = Design.of_formula(f"normal ~ {right}", table, [])
        again = restore_design(json.loads(json.dumps(design_state(made))))
        assert made.names == again.names == tuple(expected.columns)
        for each in (made, again):
            found = assembly.side_by_side([each.covariates(TABLE[:3])])[0]
            np.testing.assert_allclose(found, expected[:3].astype(float), atol=1e-12)


@pytest.mark.parametrize("family", ["normal", "t", "lognorm", "binom", "poisson", "nbinom"])
def test_coefficients_agree_with_statsmodels_and_intervals_cover(family):
    fit = ms.fit(TABLE, family, formula=f"{family} ~ site + x", **OPTIONS.get(family, {}))
    left = {"lognorm": "np.log(lognorm)", "binom": "binom + I(m - binom)"}.get(family, family)
    laws = {"binom": sm.families.Binomial(), "poisson": sm.families.Poisson()}
    laws["nbinom"] = sm.families.NegativeBinomial(alpha=0.5)
    offset = np.log(TABLE["years"]) if "offset" in OPTIONS.get(family, {}) else None
    peer = smf.glm(f"{left} ~ site + x", TABLE, family=laws.get(family), offset=offset).fit()
    table = fit.to_frame()
    # Under t errors least squares is the noisier of the two.
    error = np.maximum(table["stderr"].to_numpy()[:4], peer.bse)
    assert (np.abs(table["estimate"].to_numpy()[:4] - peer.params) < 2.5 * error).all()
    for name, value in {
        "t": {"df": 3, "scale": 1},
        "lognorm": {"s": 0.5},
        "nbinom": {"dispersion": 0.5},
    }.get(family, {}).items():
        assert abs(fit.params[name] - value) < 4 * fit.stderr[name]
    new = simulated(4000, 1)
    again = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict())))
    ends = again.predict(new, interval="response")
    pd.testing.assert_frame_equal(ends, fit.predict(new, interval="response"))
    assert 0.925 < new[family].between(ends["lower"], ends["upper"]).mean() < 0.995
    assert ends["estimate"].mean() == pytest.approx(new[family].mean(), rel=0.2)
    np.testing.assert_allclose(
        again.outlier_scores(new[:50]), fit.outlier_scores(new[:50]), atol=1e-5
    )
    assert len(ms.plot_fit(fit, TABLE).axes[0].collections) == 2


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("family", "given", "eta", "extra", "gamma", "y", "law"),
    [
        ("nbinom", {}, 1.0, 0.5, 2.0, 4, stats.nbinom(2, 1 / (1 + 0.5 * np.e))),
        ("nbinom", {}, 4.0, 2.0, 15.0, 9, stats.nbinom(0.5, 1 / (1 + 2 * np.e**4))),
        ("binom", {"trials": np.array([7.0])}, 0.0, 1, 1.0, 2, stats.binom(7, 0.5)),
        (
            "binom",
            {"trials": np.array([2000.0])},
            -1.0,
            1,
            20.0,
            520,
            stats.binom(2000, special.expit(-1)),
        ),
        ("t", {"shapes": [4.0]}, 0.0, 1.0, 1.0, 1.5, stats.t(4)),
        ("weibull_min", {}, 0.5, 1.5, 0.7, 1.0, stats.weibull_min(1.5, scale=np.exp(0.5))),
        ("skewnorm", {"shapes": [np.e**3]}, 0.0, 2.0, 1.0, 0.5, stats.skewnorm(3, scale=2)),
    ],
)
def test_terms_equal_sums_over_the_law(kernel, family, given, eta, extra, gamma, y, law):
    if hasattr(law, "pdf"):
        points = np.sinh(np.linspace(-6, 6, 3001))
        mass = law.pdf(points) * np.gradient(points)
    else:
        mass = law.pmf(points := np.arange(2001.0))
    scales = Scales(kernel_named(kernel), gamma, eta, 1.0)
    others = np.log([[extra, *given.get("shapes", ())]])
    row = np.array([float(y)]), given.get("trials")
    a, g = terms(family_for(family, {}), scales, *row, np.zeros((1, 1)), others, 0)
    k = KERNELS[kernel]
    expected = (
        mass @ k(np.abs(points[:, None] - points) / gamma) @ mass,
        mass @ k(np.abs(points - y) / gamma),
    )
    assert (a[0].item(), g[0].item()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["t", "lognorm", "binom", "nbinom"])
def test_derivatives_equal_finite_differences(family):
    table = TABLE[:60].assign(nbinom=TABLE["nbinom"][:60] * 9)
    own = {"formula": f"{family} ~ x", "estimate_contamination": True, **OPTIONS.get(family, {})}
    problem = build_problem(table, Settings(model=family, metric="response", **own))
    objective, theta = (
        problem.objective(),
        np.r_[problem.model.candidates(problem.rows.subsample)[0], 0.1],
    )
    steps = 1e-3 * np.eye(len(theta))
    (up, slopes_up), (down, slopes_down) = (objective.gradient(theta + s) for s in (steps, -steps))
    at, scores = objective.curvature(theta, steps), objective.scores(theta, problem.rows.subsample)
    assert at.gradient == pytest.approx((up - down) / 2e-3, abs=5e-5)
    assert at.hessian == pytest.approx((slopes_up - slopes_down) / 2e-3, abs=2e-4)
    assert at.score_covariance == pytest.approx(np.cov(scores.T, ddof=0), abs=1e-10)


@pytest.mark.parametrize("ordered", [True, False])
def test_labels_are_compared_in_the_order_that_they_had_at_the_fit(rng, tmp_path, ordered):
    grades = pd.CategoricalDtype(["low", "mid", "high"], ordered=True)
    kinds = (grades, object) if ordered else (object, grades)
    table = pd.DataFrame({"e": ["low", "mid", "high"] * 20}).astype(kinds[0])
    table["y"] = 5.0 * (table.e >= "mid") + rng.normal(0, 0.1, 60)
    fit = ms.fit(table, formula="y ~ I(e >= 'mid')")
    fit.save(tmp_path / "fit.json")
    new = pd.DataFrame({"e": ["low", "mid", "high"]}).astype(kinds[1])
    for each in (fit, ms.open_fit(tmp_path / "fit.json")):
        np.testing.assert_allclose(each.predict(new), [0, 5, 5 * ordered], atol=0.1)
    if ordered:
        unseen = pd.DataFrame({"e": ["top", "mid"]})
        np.testing.assert_allclose(fit.predict(unseen, unseen="nan"), [np.nan, 5], atol=0.1)
        with pytest.raises(ValueError, match="'top', which the fit's order lacks"):
            fit.predict(unseen)


@pytest.mark.parametrize("kind", [int, bool])
def test_logic_takes_0_and_1_and_is_saved(kind):
    table = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": 1}).astype(kind)
    design = Design.of_formula("y ~ I(a & b) + I(a | b)", table, ())
    for each in (design, restore_design(design_state(design))):
        assert each.covariates(table).encode(table).T.tolist() == [[0, 0, 0, 1], [0, 1, 1, 1]]
    with pytest.raises(ValueError, match="or 1 and 0"):
        design.covariates(table).encode(2 * table)


def test_an_offset_may_hold_constants(rng, tmp_path):
    table = pd.DataFrame({"y": rng.poisson(9, 60), "t": rng.uniform(1, 1.2, 60)})
    fit = ms.fit(table, "poisson", formula="y ~ 1", offset="log(100)")
    assert fit.params["intercept"] == pytest.approx(np.log(table.y.mean() / 100), abs=1e-4)
    k, t = -2, 7.0  # noqa: F841 (the formula reads k, and takes t from the table)
    fit = ms.fit(table, "poisson", formula="y ~ offset(log(k^2 * t))")
    rate = table.y.sum() / (4 * table.t.sum())
    assert fit.params["intercept"] == pytest.approx(np.log(rate), abs=1e-4)
    fit.save(tmp_path / "fit.json")
    predicted = ms.open_fit(tmp_path / "fit.json").predict(table)
    np.testing.assert_allclose(predicted, 4 * rate * table.t, rtol=1e-4)


def test_an_intercept_that_the_formula_lacks_cannot_be_freed():
    table = pd.DataFrame({"x": [1.0, 2, 3], "y": [2.0, 3, 7]})
    with pytest.raises(ValueError, match="no intercept for None to free"):
        ms.fit(table, formula="y ~ 0 + x", fixed={"intercept": None})


def test_an_offset_is_a_coefficient_fixed_at_one_and_priors_go_one_by_one():
    table = TABLE.assign(log_years=np.log(TABLE["years"]))
    options = {"model": "poisson", "bandwidth": 1.5}
    fit = ms.fit(
        table["poisson"], covariates=table[["x", "log_years"]], offset="log_years", **options
    )
    held = ms.fit(table, formula="poisson ~ x + log_years", fixed={"coef[log_years]": 1}, **options)
    assert vector(held.params)[:2] == pytest.approx(vector(fit.params), abs=1e-5)
    assert held.stderr["coef"][1] == 0 and list(held.covariance) == ["intercept", "coef[x]"]
    with pytest.raises(ValueError, match="give offset="):
        fit.predict(np.ones((2, 1)))
    draws = ms.sample(TABLE, formula="normal ~ x + site", prior={"coef[x]": stats.uniform(0.5, 1)})
    assert 0.5 < draws.posterior["coef"].sel(covariate="x").min() < 0.51
    made = ms.posterior_predictive(draws, TABLE[:2])
    assert made.shape == (4, 1000, 2) and float(made[..., 0].std()) == pytest.approx(1, abs=0.12)


def test_intervals_of_the_mean_are_lazy_and_equal_least_squares_at_a_huge_bandwidth():
    fit = ms.fit(TABLE, formula="normal ~ x + site", bandwidth=300.0, fixed={"scale": 1})
    peer = smf.ols("normal ~ x + site", TABLE).fit(cov_type="HC1").get_prediction(TABLE)
    lazy = fit.predict(dd.from_pandas(TABLE, 3), interval="mean")
    np.testing.assert_allclose(lazy.compute()[["lower", "upper"]], peer.conf_int(), atol=2e-3)
    new = pd.DataFrame({"x": [0.0, 0.0], "site": ["n", "moon"]})
    with pytest.raises(ValueError, match="'moon', which the fit never saw"):
        fit.predict(new)
    assert np.isnan(fit.predict(new, unseen="nan")).tolist() == [False, True]


@pytest.mark.parametrize("formula", [None, "y ~ x + shop"])
def test_a_packed_factor_gives_the_fit_of_a_dense_one(monkeypatch, formula):
    rng, shop = np.random.default_rng(1), np.arange(6000) % 60
    table = pd.DataFrame({"x": rng.normal(size=6000), "shop": [f"s{k:02}" for k in shop]})
    table["y"] = (
        table["x"]
        + rng.normal(size=60)[shop]
        + rng.normal(size=6000)
        + 99 * (rng.random(6000) < 0.1)
    )
    table.loc[table.index % 7 == 0, ["x", "y"]] = rng.normal([5, -20], 0.5, (858, 2))
    options = {"formula": formula, "bandwidth": 1.0, "estimate_contamination": True, "serial": True}

    def fit_problem(rows):
        return (
            ms.fit(rows, **options)
            if formula
            else ms.fit(rows["y"], covariates=rows[["x", "shop"]], **options)
        )

    packed = fit_problem(dd.from_pandas(table, 3))
    assert packed._model.design.packing
    assert abs(packed.params["coef"][0] - 1) < 4 * packed.stderr["coef"][0]
    monkeypatch.setattr(encoding, "WIDE", 1000)
    dense = ms.fit(table["y"], covariates=table[["x", "shop"]], **options | {"formula": None})
    assert vector(packed.params) == pytest.approx(vector(dense.params), abs=2e-3)
    assert vector(packed.stderr) == pytest.approx(vector(dense.stderr), rel=1e-2)
    np.testing.assert_allclose(
        packed.predict(table, interval="mean"), dense.predict(table, interval="mean"), atol=5e-3
    )


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("normal ~ yeers", "did you mean 'years'"),
        ("normal ~ __import__('os').getpid()", "not allowed"),
        ("normal ~ I(x.__class__)", "not allowed"),
        ("normal ~ np.load('a')", "not allowed"),
        ("normal ~ I(x + 9 ** 9 ** 9)", "not allowed"),
        ("~ x", "response ~ covariates"),
        ("normal ~ factor(x)", "C() makes a factor"),
    ],
)
def test_a_formula_from_a_flag_is_checked(cli, tmp_path, formula, cause):
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    result = cli("fit", tmp_path / "t.csv", "--formula", formula)
    assert result.status == 2 and cause in result.err


@pytest.mark.parametrize("arguments", [("normal ~ x", TABLE), (TABLE, "normal ~ x")])
def test_a_formula_in_the_place_of_the_data_or_the_model_is_pointed_to_its_own(arguments):
    with pytest.raises((TypeError, ValueError), match="as formula="):
        ms.fit(*arguments)


def test_files_take_formulas_and_offsets_and_python_its_own_functions(cli, tmp_path):
    def bend(x):
        return np.tanh(x)

    TABLE.to_csv(tmp_path / "t.csv", index=False)
    expected = ms.fit(TABLE, "poisson", formula="poisson ~ bend(x) + site", offset="log(years)")
    flags = "--model", "poisson", "--formula", "poisson ~ tanh(x) + site", "--offset", "log(years)"
    outputs = "--json", "--scores", tmp_path / "s.csv", "--plot", tmp_path / "p.png"
    found = cli("fit", tmp_path / "t.csv", *flags, *outputs).json
    assert found["params"]["coef"] == pytest.approx(expected.params["coef"], abs=1e-6)
    with pytest.raises(ValueError, match="bend, which is not allowed"):
        ms.Fit.from_dict(expected.to_dict())
