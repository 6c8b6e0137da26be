"""Weights that span decades, as sampling weights and as inverse variances, beside statsmodels."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import mmd_scale as ms

TABLES = 30


def fits_beside_wls(rng, rows, log_spread, inverse_variances):
    """Yield our fit, and weighted least squares with the errors HC3, on each of some tables."""
    for _ in range(TABLES):
        x = rng.normal(size=(rows, 2))
        weights = np.exp(log_spread * rng.normal(size=rows))
        noise = rng.normal(size=rows) / (np.sqrt(weights) if inverse_variances else 1)
        y = 1 + x.sum(axis=1) + noise
        peer = sm.WLS(y, sm.add_constant(x), weights).fit(cov_type="HC3")
        yield ms.fit(y, covariates=x, weights=weights), peer


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
@pytest.mark.parametrize("inverse_variances", [False, True])
@pytest.mark.parametrize(("rows", "log_spread"), [(30, 1), (200, 2)])
def test_clean_rows_give_weighted_least_squares(rng, rows, log_spread, inverse_variances):
    pairs = list(fits_beside_wls(rng, rows, log_spread, inverse_variances))
    assert all(fit.converged for fit, _ in pairs)
    gaps = [np.abs((fit.params["coef"] - p.params[1:]) / p.bse[1:]).max() for fit, p in pairs]
    assert np.sum(np.greater(gaps, 1)) <= 2  # as for the real tables of the benchmark
    ratios = [fit.stderr["coef"] / peer.bse[1:] for fit, peer in pairs]
    assert 0.9 < np.median(ratios) < 1.3  # ours are widened as a t interval is


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
def test_a_few_heavy_rows_leave_the_variance_unbiased(rng):
    variances = [fit.params["scale"] ** 2 for fit, _ in fits_beside_wls(rng, 200, 3, False)]
    error = np.std(variances) / TABLES**0.5
    assert np.mean(variances) == pytest.approx(1, abs=3 * error)


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
@pytest.mark.parametrize("repeats", [1, 3])
def test_a_calibration_line_weighted_by_inverse_squares(rng, repeats):
    x = np.repeat([1.0, 2, 5, 10, 50, 100, 500, 1000], repeats)
    gaps, ratios = [], []
    for _ in range(TABLES):
        y = 2 * x * rng.normal(1, 0.05, len(x))
        fit = ms.fit(y, covariates=x[:, None], weights=x**-2)
        peer = sm.WLS(y, sm.add_constant(x), x**-2).fit(cov_type="HC3")
        gaps.append(abs(fit.params["coef"][0] - peer.params[1]) / peer.bse[1])
        ratios.append(fit.stderr["coef"][0] / peer.bse[1])
    assert np.median(gaps) < 0.01
    assert 0.75 < np.median(ratios) < 2


def precise_and_rough_rows(rng, model, count):
    """Return a table whose weights are inverse variances, with bad rows among the precise ones."""
    x, weights = rng.normal(size=count), np.ceil(np.exp(rng.normal(3, 1.5, count)))
    means = np.exp(2 + 0.3 * x) if model != "normal" else 1 + x
    y, deviations = {
        "normal": (rng.normal(means, weights**-0.5), weights**-0.5),
        "poisson": (
            rng.poisson(np.abs(means) * weights) / weights,
            np.sqrt(np.abs(means) / weights),
        ),
    }[model]
    bad = (rng.random(count) < 0.1) & (weights > 20)
    sites = np.arange(count) % 10
    return pd.DataFrame({"x": x, "y": y + 15 * deviations * bad, "w": weights, "site": sites}), bad


@pytest.mark.parametrize(
    ("model", "count", "options"),
    [
        ("normal", 300, {}),
        ("normal", 40_000, {}),
        ("normal", 300, {"absorb": "site"}),
        ("poisson", 300, {}),
    ],
)
def test_inverse_variances_judge_each_row_by_its_own_noise(rng, model, count, options, tmp_path):
    table, bad = precise_and_rough_rows(rng, model, count)
    fit = ms.fit(table, model, formula="y ~ x", weights="w", **options)
    family = sm.families.Poisson() if model == "poisson" else sm.families.Gaussian()
    formula = "y ~ x + C(site)" if options else "y ~ x"
    peer = sm.GLM.from_formula(formula, table[~bad], family=family, var_weights=table.w[~bad])
    peer = peer.fit(cov_type="HC0")
    assert abs(fit.params["coef"][0] - peer.params["x"]) < 0.1 * peer.bse["x"]
    assert fit.contamination == pytest.approx(bad.mean(), abs=1e-3)

    fit.save(tmp_path / "fit.json")
    saved = ms.open_fit(tmp_path / "fit.json")
    np.testing.assert_array_equal(saved.apart(table), bad)
    np.testing.assert_array_equal(fit.apart(table.drop(columns="w"), weights=table.w), bad)
    assert fit.apart(table[:1].assign(y=9999.0, w=0.0)).all()
    residuals, is_heavy = fit.residuals(table), table.w > 20
    ratio = residuals[is_heavy & ~bad].std() / residuals[~is_heavy].std()
    assert 0.7 < ratio < 1.4  # four errors, from over a hundred rows of each kind


def test_the_command_line_scores_rows_by_their_weights(rng, cli, tmp_path):
    table, bad = precise_and_rough_rows(rng, "normal", 300)
    file, saved, scores, out = (tmp_path / n for n in ("t.csv", "fit.json", "s.csv", "out.csv"))
    table.to_csv(file, index=False)
    written = "--save", saved, "--scores", scores, "--plot", tmp_path / "fit.png"
    assert not cli("fit", file, "--formula", "y ~ x", "--weights", "w", *written).status
    assert not cli("predict", saved, file, "--out", out).status
    for each in (scores, out):
        np.testing.assert_array_equal(pd.read_csv(each)["outlier_score"] > 0.9999, bad)


def line_with_weights(rng, count):
    x = rng.normal(size=count)
    return pd.DataFrame({"x": x, "y": rng.normal(1 + x), "w": rng.uniform(0.5, 1.5, count)})


@pytest.mark.parametrize("count", [200, 3000, 40_000])
@pytest.mark.parametrize(("response", "weight"), [(9999, 9999), (16, 30)])
def test_bad_rows_that_hold_most_of_the_weight_are_left_out_and_told_of(
    rng, count, response, weight
):
    table = line_with_weights(rng, count)
    bad = table.index % 20 == 0
    good = table[~bad]
    peer = sm.WLS(good["y"], sm.add_constant(good["x"]), good["w"]).fit(cov_type="HC3")
    table.loc[bad, ["y", "w"]] = response, weight
    with pytest.warns(ms.MMDWarning, match="of the weight"):
        fit = ms.fit(table, formula="y ~ x", weights="w")
    assert fit.params["coef"][0] == pytest.approx(peer.params["x"], abs=0.2 * peer.bse["x"])
    assert fit.stderr["coef"][0] == pytest.approx(peer.bse["x"], rel=0.1)
    assert fit.contamination == pytest.approx(0.05, abs=1 / 200)


def test_the_share_left_out_counts_rows_beside_effects(rng):
    table = line_with_weights(rng, 200).assign(g=np.arange(200) % 10)
    table.loc[:4, ["y", "w"]] = 999, 20
    assert ms.fit(table, formula="y ~ x + (1 | g)", weights="w").contamination == pytest.approx(
        0.025
    )


def test_one_very_precise_row_does_not_inflate_the_errors(rng):
    table = line_with_weights(rng, 200).assign(w=rng.lognormal(0, 2, 200))
    table.loc[0, "w"] = 10 * table["w"].sum()
    table["y"] = rng.normal(1 + table["x"], table["w"] ** -0.5)
    exact = np.linalg.inv(
        sm.add_constant(table["x"]).T * table["w"].values @ sm.add_constant(table["x"])
    )
    fit = ms.fit(table, formula="y ~ x", weights="w")
    assert 0.6 < fit.stderr["coef"][0] / exact[1, 1] ** 0.5 < 3


@pytest.mark.parametrize("periods", [2, 6])
def test_a_short_panel_with_weights_by_level_has_the_errors_of_its_estimate(rng, periods):
    table = line_with_weights(rng, 200 * periods).assign(g=np.arange(200).repeat(periods))
    table["w"] = rng.lognormal(0, 0.5, 200)[table["g"]]
    within = table["x"] - table.groupby("g")["x"].transform("mean")
    exact = np.linalg.norm(table["w"] * within) / (table["w"] @ within**2)
    absorbed = ms.fit(table, formula="y ~ x", absorb="g", weights="w")
    dummies = ms.fit(table, formula="y ~ x + C(g)", weights="w")
    assert absorbed.stderr["coef"][0] == pytest.approx(exact, rel=3 / 50**0.5)
    slope = dummies.to_frame().loc["coef[x]"]
    assert slope["stderr"] == pytest.approx(absorbed.stderr["coef"][0], rel=0.05)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e3])
def test_rates_in_any_unit_give_the_fit_of_the_good_counts(rng, unit):
    x, exposure = rng.normal(size=300), np.round(rng.lognormal(9, 1, 300))
    counts = rng.poisson(exposure * np.exp(-6 + 0.3 * x))
    peer = sm.GLM(
        counts[15:], sm.add_constant(x[15:]), sm.families.Poisson(), exposure=exposure[15:]
    )
    peer = peer.fit(cov_type="HC0")
    counts[:15] = 100 * (counts[:15] + 1)
    fit = ms.fit(unit * counts / exposure, "poisson", covariates=x, weights=exposure)
    estimates = np.r_[fit.params["intercept"] - np.log(unit), fit.params["coef"]]
    assert (np.abs(estimates - peer.params) < 0.2 * peer.bse).all()
    assert fit.stderr["coef"][0] == pytest.approx(peer.bse[1], rel=0.3)
    assert fit.predict([0.0])[0] == pytest.approx(unit * np.exp(peer.params[0]), rel=0.01)


@pytest.mark.parametrize("decimals", [0, 2])
@pytest.mark.parametrize(("rows", "share"), [(100, 0.2), (2000, 0.03)])
def test_costs_that_are_mostly_zero_give_the_quasi_poisson_fit(rng, rows, share, decimals):
    """One extreme cost among few may stand apart, as in about a tenth of such tables."""
    gaps = []
    for _ in range(10):
        x = rng.normal(size=rows)
        costs = ((rng.random(rows) < share) * rng.lognormal(7 + 0.5 * x)).round(decimals)
        peer = sm.GLM(costs, sm.add_constant(x), sm.families.Poisson()).fit(cov_type="HC0")
        fit = ms.fit(costs, "poisson", covariates=x)
        assert fit.contamination * rows < 3
        estimates = np.r_[fit.params["intercept"], fit.params["coef"]]
        gaps.append(np.max(np.abs(estimates - peer.params) / peer.bse))
    assert np.median(gaps) < 0.01


def test_amounts_are_compared_over_one_interval_whatever_their_unit(rng):
    x = rng.normal(size=400)
    costs = rng.gamma(2 * rng.poisson(np.exp(0.2 * x)), 50 * np.exp(0.2 * x))
    models = {name: {"model": name, "formula": "y ~ x"} for name in ("poisson", "tweedie")}
    ranking = ms.compare(pd.DataFrame({"x": x, "y": costs}), models)
    assert ranking.index[0] == "tweedie"


def test_a_poisson_hurdle_refuses_amounts(rng):
    with pytest.raises(ValueError, match="not whole numbers"):
        ms.fit(rng.poisson(1, 200) / 3.7, "poisson", covariates=rng.random(200), zeros="hurdle")


def test_the_interval_for_a_new_amount_follows_its_unit_and_dispersion(rng):
    x = rng.normal(size=2000)
    amounts = rng.gamma(8 * np.exp(0.5 * x), 30)  # whose variance is 30 times the mean
    euros, cents = (
        ms.fit(unit * amounts, "poisson", covariates=x).predict(x, interval="response")
        for unit in (1, 100)
    )
    np.testing.assert_allclose(cents, 100 * euros, 1e-6)
    covered = np.mean((amounts >= euros["lower"]) & (amounts <= euros["upper"]))
    assert 0.935 < covered < 0.99  # three errors under 0.95; a discrete law's ends cover more


def test_shares_times_their_trials_are_the_counts(rng):
    table = pd.DataFrame({"x": rng.normal(size=100), "m": rng.integers(20, 500, 100)})
    table["k"] = rng.binomial(table["m"], 1 / (1 + np.exp(-table["x"])))
    table["share"] = table["k"] / table["m"]
    fits = [ms.fit(table, "binom", formula=f"{y} ~ x", trials="m") for y in ("k", "I(share * m)")]
    np.testing.assert_allclose(fits[0].to_frame(), fits[1].to_frame(), rtol=1e-6)


@pytest.mark.parametrize(("rows", "codes"), [(300, 1), (300, 20), (100_000, 3)])
def test_a_code_among_the_weights_does_not_take_over(rng, rows, codes):
    x, weights = rng.normal(size=rows), rng.uniform(0.5, 2, rows)
    y = rng.normal(1 + 2 * x)
    usual = sm.WLS(y[codes:], sm.add_constant(x[codes:]), weights[codes:]).fit()
    weights[:codes] = 99_999
    with warnings.catch_warnings(action="ignore"):
        fit = ms.fit(y, covariates=x, weights=weights)
    assert rows > 4096 or "coded-weights" in fit.note_codes
    # The rows with a code still count, and move the slope by about sqrt(codes / rows) errors.
    assert fit.params["coef"] == pytest.approx([usual.params[1]], abs=usual.bse[1])
    assert fit.stderr["coef"] == pytest.approx([usual.bse[1]], rel=0.3)
