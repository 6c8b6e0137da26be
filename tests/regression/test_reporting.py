"""Adjusted means, average effects, survival, known errors and amounts with zeros."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import mmd_scale as ms
from mmd_scale.families.tweedie import Tweedie


@pytest.fixture
def tariff(rng):
    table = pd.DataFrame({"age": rng.uniform(20, 70, 3000), "zone": rng.choice(list("abc"), 3000)})
    table["years"] = rng.uniform(0.2, 1, 3000)
    table["rate"] = np.exp(1 - 0.02 * table.age + 0.4 * (table.zone == "c"))
    table["claims"] = rng.poisson(table.years * table.rate)
    return table.assign(cost=rng.gamma(2 * table.claims, 500))


def test_means_and_effects_are_those_of_the_delta_method(tariff):
    fit = ms.fit(tariff, "poisson", formula="claims ~ age + zone + offset(log(years))")
    beta, covariance = np.r_[fit.params["intercept"], fit.params["coef"]], fit.covariance.to_numpy()

    def mean_and_slopes(table):
        x = np.c_[np.ones(len(table)), table.age, table.zone == "b", table.zone == "c"]
        means = table.years.to_numpy() * np.exp(x @ beta)
        return np.r_[means.mean(), means @ x / len(x)]

    def assert_row(row, both):
        expected = both[0], (both[1:] @ covariance @ both[1:]) ** 0.5
        assert (row["estimate"], row["stderr"]) == pytest.approx(expected, rel=1e-3)

    a, c = (mean_and_slopes(tariff.assign(zone=zone)) for zone in "ac")
    assert_row(fit.means(tariff, "zone").loc["c"], c)
    assert_row(fit.average_effects(tariff, "zone").loc["c - a"], c - a)
    up, down = (
        mean_and_slopes(tariff.query("zone == 'b'").eval(f"age = age + {h}")) for h in (0.01, -0.01)
    )
    for table in (tariff, dd.from_pandas(tariff, 3)):
        assert_row(
            fit.average_effects(table, "age", by="zone").loc["b", "slope"], (up - down) / 0.02
        )
    assert_row(fit.means(tariff, "age", at=[30]).iloc[0], mean_and_slopes(tariff.assign(age=30)))
    with pytest.raises(ValueError, match="choose some with at="):
        fit.means(tariff, "age")
    assert len(ms.plot_estimates(fit.means(tariff, "zone")).axes[0].get_yticks()) == 3


def test_rows_that_stand_apart_are_in_no_average(rng):
    table = pd.DataFrame({"x": rng.normal(size=500), "arm": np.arange(500) % 2 == 0})
    table["y"] = table.x + 2 * table.arm + rng.normal(size=500)
    coded = table.assign(x=table.x.mask(table.index < 50, 9999))
    found, good = (ms.fit(t, formula="y ~ x + arm").means(t, "arm") for t in (coded, table[50:]))
    np.testing.assert_allclose(found, good, atol=0.01)


def test_a_trials_means_are_those_of_its_patients_means(rng):
    """In a balanced trial, an arm's mean has the error of a pooled t test on the patients."""
    patient = np.arange(160) // 4
    table = pd.DataFrame({"patient": patient, "arm": np.where(patient % 2, "drug", "placebo")})
    table["y"] = 20 + rng.normal(0, 5, 40)[patient] + rng.normal(size=160)
    fit = ms.fit(table, formula="y ~ arm + (1 | patient)")
    by_patient = table.groupby(["arm", "patient"])["y"].mean().groupby("arm")
    error = (by_patient.var().mean() / 20) ** 0.5
    means = fit.means(table, "arm")
    np.testing.assert_allclose(means["estimate"], by_patient.mean(), 1e-4)
    np.testing.assert_allclose(
        means["upper"] - means["estimate"], stats.t(38).ppf(0.975) * error, 0.03
    )
    plain = fit.predict(pd.DataFrame({"arm": ["drug"]}), effects=False, interval="mean")
    np.testing.assert_allclose(plain.iloc[0], means.loc["drug", list(plain)], 1e-3)


def test_a_level_without_a_good_row_has_no_bounds_on_its_predictions(rng):
    t = pd.DataFrame({"x": rng.normal(size=300), "g": np.tile(["a", "b", "c"], 100)})
    t["y"] = np.where(t.g == "c", -9999, rng.gamma(3, size=300))
    with pytest.warns(ms.MMDWarning):
        fit = ms.fit(t, "gamma", formula="y ~ x + g")
    clean = ms.fit(t[t.g != "c"], "gamma", formula="y ~ x + g")
    saved = ms.Fit.from_dict(fit.to_dict())
    for options in ({"interval": "mean"}, {"interval": "response"}, {"quantiles": [0.9]}):
        found = saved.predict(t[:3], **options).to_numpy()
        assert found[:2] == pytest.approx(clean.predict(t[:2], **options).to_numpy(), rel=0.02)
        assert found[2, 1:].tolist() == [-np.inf, np.inf]
    assert fit.survival(t[2:3], [2]).iloc[0, 1:].tolist() == [0, 1]


def test_columns_that_only_bad_rows_tell_apart_leave_their_difference_open(rng):
    x = rng.normal(size=300)
    t = pd.DataFrame({"x": x, "z": x, "y": x + rng.normal(size=300)})
    t.loc[:9, "z"], t.loc[:9, "y"] = rng.normal(size=10), 9999
    with pytest.warns(ms.MMDWarning):
        fit = ms.fit(t, formula="y ~ x + z")
    assert fit.contrast("x = z")[["stderr", "p_value"]].tolist() == [np.inf, 1]
    found = fit.predict(pd.DataFrame({"x": [0, 1], "z": [0, -1]}), interval="mean")
    assert np.isfinite(found.upper - found.lower).tolist() == [True, False]


def test_absorbed_effects_give_the_means_of_their_dummies(rng):
    table = pd.DataFrame({"g": np.arange(600) % 12, "x": rng.normal(size=600)})
    table["y"] = rng.poisson(np.exp(1 + table.g / 10 + 0.3 * table.x))
    dummies = ms.fit(table, "poisson", formula="y ~ x + C(g)")
    absorbed = ms.fit(table, "poisson", formula="y ~ x", absorb="g")
    np.testing.assert_allclose(*(f.means(table, "x", at=[0, 1]) for f in (absorbed, dummies)), 0.05)


def test_event_is_the_opposite_of_censored_and_gives_survival(rng):
    table = pd.DataFrame({"x": rng.normal(size=500)})
    life = np.exp(5 + 0.5 * table.x) * rng.weibull(1.5, 500)
    table = table.assign(days=np.minimum(life, 200), died=1 * (life < 200))
    fit = ms.fit(table, "weibull", formula="days ~ x", event="died")
    same = ms.fit(table, "weibull_min", formula="days ~ x", censored=table.died == 0)
    assert fit.to_frame().equals(same.to_frame()) and fit.events == table.died.sum()
    again = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict())))
    assert again.residuals(table) == pytest.approx(same.residuals(table, censored=table.died == 0))
    found = again.survival(pd.DataFrame({"x": [0.0, 1.0]}), times=[100, 365])
    scale = np.exp(fit.params["intercept"] + fit.params["coef"][0])
    assert found["estimate"][1, 365] == pytest.approx(np.exp(-((365 / scale) ** fit.params["c"])))
    assert found.eval("lower < estimate < upper").all()
    law = ms.fit(table.days, "expon", event=table.died)
    expected = np.exp(-100 * table.died.sum() / table.days.sum())
    assert law.survival(times=[100])["estimate"].item() == pytest.approx(expected, rel=1e-3)
    with pytest.raises(ValueError, match="event holds '2'"):
        ms.fit(table, "weibull", formula="days ~ x", event=table.died + 1)


@pytest.mark.parametrize(("spread", "far"), [(0.3, 0), (0.3, 3), (0.0, 0)])
@pytest.mark.parametrize("unit", [1.0, 1e4])
def test_known_errors_give_the_meta_analysis_by_reml(rng, spread, far, unit):
    se = unit * rng.uniform(0.05, 0.5, 30)
    y = rng.normal(unit, np.hypot(se, unit * spread))

    def pooled(tau):
        weights = 1 / (se**2 + tau**2)
        mean = weights @ y / weights.sum()
        return (
            weights @ (y - mean) ** 2 - np.log(weights).sum() + np.log(weights.sum()),
            mean,
            weights.sum() ** -0.5,
        )

    tau = optimize.minimize_scalar(lambda tau: pooled(tau)[0], bounds=(0, unit)).x
    fit = ms.fit(np.r_[y, [99 * unit] * far], se=np.r_[se, se[:far]])
    _, mean, error = pooled(tau)
    assert fit.params["loc"] == pytest.approx(mean, abs=0.1 * error)
    assert fit.params["scale"] == pytest.approx(tau, abs=0.02 * unit)
    assert fit.stderr["loc"] == pytest.approx(error, rel=0.35)


@pytest.mark.parametrize("values", [(300.0, 200.0, 1.4), (5.0, 0.02, 1.7), (1.0, 1.0, 1.15)])
def test_tweedies_law_is_a_sum_of_gamma_amounts(values):
    mean, dispersion, power = values
    counts = np.arange(1, 2000)[:, None]
    masses = stats.poisson(mean ** (2 - power) / dispersion / (2 - power)).pmf(counts)
    law = stats.gamma(
        counts * (2 - power) / (power - 1), scale=dispersion * (power - 1) * mean ** (power - 1)
    )
    family, scores = Tweedie(), np.array([-2.0, 0.0, 3.0])
    y = family.quantile(scores, values, None)
    assert (masses * law.cdf(y)).sum(axis=0) / masses.sum() == pytest.approx(
        special.ndtr(scores), 1e-5
    )
    expected = np.log((masses * law.pdf(y)).sum(axis=0) / masses.sum())
    assert family.log_density(y, values, None) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("coded", [False, True])
@pytest.mark.parametrize("model", ["tweedie", "poisson"])
def test_amounts_with_zeros_solve_the_equations_of_their_mean(tariff, model, coded):
    good = tariff[300:] if coded else tariff
    table = tariff.assign(cost=tariff.cost.mask(coded & (tariff.index < 300), 999_999))
    fit = ms.fit(table, model, formula="cost ~ age + offset(log(years))")
    x, power = np.c_[np.ones(len(good)), good.age], fit.params.get("power", 1.0)

    def equations(beta):
        means = good.years * np.exp(x @ beta)
        return ((good.cost - means) * means ** (1 - power)) @ x

    frame = fit.to_frame()[:2]
    gaps = frame["estimate"] - optimize.root(equations, [8.0, -0.02]).x
    np.testing.assert_array_less(gaps.abs(), 0.2 * frame["stderr"])
    assert fit.predict(good).sum() == pytest.approx(good.cost.sum(), rel=0.01)


def test_usual_names_work_or_lead_to_the_right_one(rng):
    y = rng.weibull(2, 100)
    assert [ms.fit(y, name).model for name in ("Weibull", "gaussian")] == ["weibull_min", "normal"]
    with pytest.raises(ValueError, match="'bernoulli' with link='probit'"):
        ms.fit(y, "probit")
    with pytest.raises(ValueError, match="needs covariates"):
        ms.fit(y, "ordinal")


def test_averages_within_a_column_that_the_formula_lacks(tariff, cli, tmp_path):
    tariff.to_csv(tmp_path / "tariff.csv", index=False)
    asked = "--average-effects", "age", "--within", "zone", "--json"
    model = "--model", "poisson", "--formula", "claims ~ age"
    effects = cli("fit", tmp_path / "tariff.csv", *model, *asked).json["average_effects"]["age"]
    fit = ms.fit(tariff, "poisson", formula="claims ~ age")
    expected = fit.average_effects(tariff, "age", by="zone")["estimate"]
    assert [row["estimate"] for row in effects] == pytest.approx(list(expected))


def test_the_command_line_gives_the_tables_for_a_report(tariff, cli, tmp_path):
    file, saved, out = (tmp_path / name for name in ("tariff.csv", "fit.json", "out.csv"))
    tariff.assign(
        size=np.array(["none", "one", "more"])[np.minimum(tariff.claims, 2)], seen=tariff.claims > 0
    ).to_csv(file, index=False)
    formula = "claims ~ age + zone + offset(log(years))"
    asked = "--means", "zone", "--average-effects", "age", "--plot-averages", tmp_path / "means.png"
    facts = json.loads(
        cli("fit", file, "--model", "poisson", "--formula", formula, *asked, "--json").out
    )
    expected = ms.fit(tariff, "poisson", formula=formula).means(tariff, "zone")["estimate"]
    assert [row["estimate"] for row in facts["means"]["zone"]] == pytest.approx(list(expected))
    ordinal = "C(size, levels=['none', 'one', 'more']) ~ age + zone"
    text = cli(
        "fit",
        file,
        "--model",
        "ordinal",
        "--formula",
        ordinal,
        "--save",
        saved,
        *asked[2:4],
        "--within",
        "zone",
    ).out
    assert "c, slope, more" in text
    cli("predict", saved, file, "--out", out)
    assert pd.read_csv(out)[["p_none", "p_one", "p_more"]].sum(axis=1).to_numpy() == pytest.approx(
        1
    )
    cli(
        "fit",
        file,
        "--model",
        "weibull",
        "--formula",
        "years ~ age + (1 | zone)",
        "--event",
        "seen",
        "--save",
        saved,
    )
    tariff[["age"]].to_csv(file, index=False)
    cli("predict", saved, file, "--out", out, "--no-effects")
    expected = ms.open_fit(saved).predict(tariff[["age"]], effects=False)
    assert pd.read_csv(out)["estimate"].to_numpy() == pytest.approx(expected)


@pytest.mark.parametrize("levels", [["a", "B"], ["B", "a"]])
def test_a_mean_at_an_unknown_level_is_refused(tariff, levels):
    fit = ms.fit(tariff, "poisson", formula="claims ~ age + zone + offset(log(years))")
    assert "Offset: log(years)" in str(fit)
    with pytest.raises(ValueError, match="no mean where 'zone' is 'B'"):
        fit.means(tariff, "zone", at=levels)
    with pytest.raises(ValueError, match="give the others as by="):
        fit.means(tariff, ["zone", "age"])


@pytest.mark.filterwarnings("ignore:the loss is flat in dispersion")
@pytest.mark.parametrize("seed", range(6))
def test_nbinom_on_few_large_poisson_counts_has_no_overdispersion(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({name: np.resize(list("abcd"), 40) for name in "uvw"}).apply(
        rng.permutation
    )
    table["holders"] = np.exp(rng.uniform(4, 8, 40))
    table["claims"] = rng.poisson(0.15 * table.holders)
    fit = ms.fit(table, "nbinom", formula="claims ~ u + v + w + offset(log(holders))")
    assert fit.params["dispersion"] < 0.02


def test_two_offsets_are_refused_in_the_shell(cli, tmp_path, tariff):
    tariff.to_csv(tmp_path / "tariff.csv", index=False)
    flags = "--formula", "claims ~ age + offset(log(years))", "--offset", "years"
    result = cli("fit", tmp_path / "tariff.csv", "--model", "poisson", *flags)
    assert result.status == 2 and "not both" in result.err


def test_a_saved_law_scores_a_file_or_says_what_it_lacks(cli, tmp_path, rng):
    table = pd.DataFrame({"y": rng.gamma(2, size=100), "seen": rng.random(100) < 0.8})
    table.to_csv(tmp_path / "t.csv", index=False)
    command = "predict", tmp_path / "fit.json", tmp_path / "t.csv", "--out", tmp_path / "out.csv"
    fit = ms.fit(table["y"])
    fit.save(tmp_path / "fit.json")
    assert cli(*command, "--no-effects").status == 0
    scores = pd.read_csv(tmp_path / "out.csv")["outlier_score"]
    assert scores.to_numpy() == pytest.approx(fit.outlier_scores(table["y"]))
    ms.fit(table["y"], "weibull_min", event=table["seen"].to_numpy()).save(tmp_path / "fit.json")
    refused = cli(*command, "--column", "y")
    assert refused.status == 2 and "fit again with its column's name" in refused.err


def test_means_refuse_weights_that_no_column_holds(rng):
    table = pd.DataFrame(rng.normal(size=(100, 2)), columns=["x", "y"])
    fit = ms.fit(table, formula="y ~ x", weights=np.exp(table["x"]).to_numpy())
    with pytest.raises(ValueError, match="weights as values"):
        fit.means(table, "x", at=[0])


def test_means_refuse_an_offset_that_no_column_holds(rng):
    t = pd.DataFrame({"g": ["a", "b"] * 50, "y": rng.poisson(3, 100)})
    fit = ms.fit(t, "poisson", formula="y ~ g", offset=rng.random(100) / 10)
    with pytest.raises(ValueError, match="fit again with its column's name"):
        fit.means(t, "g")


def test_a_class_keeps_its_name_in_the_tests_of_terms(rng):
    table = pd.DataFrame({"x": rng.normal(size=300), "c": rng.choice(["a_1", "b_2", "c_3"], 300)})
    assert "b_2: x" in ms.fit(table, "multinomial", formula="c ~ x").test_terms().index


def test_an_average_slope_is_exact_for_a_logarithm_and_refused_at_a_jump(rng):
    table = pd.DataFrame({"income": rng.lognormal(0, 2.5, 300), "k": rng.integers(12, size=300)})
    table["y"] = rng.normal(np.log(table.income) + 3 * (table.k > 5))
    fit = ms.fit(table, formula="y ~ log(income) + I(k > 5)")
    exact = np.mean(fit.params["coef"][0] / table.income)
    assert fit.average_effects(table, "income").estimate.item() == pytest.approx(exact, rel=1e-3)
    with pytest.raises(ValueError, match="jumps at some rows' values of 'k'"):
        fit.average_effects(table, "k")


@pytest.fixture(params=[pd.Timestamp("2020-01-01", tz="Europe/Paris"), pd.Timedelta(0)])
def timed(request, rng):
    days = rng.integers(400, size=200)
    times = request.param + pd.to_timedelta(days, "D")
    return pd.DataFrame({"time": times, "y": 0.01 * days + rng.normal(size=200)})


def test_an_average_slope_in_a_date_or_a_duration_is_per_day(timed):
    fit = ms.fit(timed, formula="y ~ time")
    found = fit.average_effects(timed, "time").loc["slope"]
    assert found.to_numpy() == pytest.approx(fit.to_frame().loc["coef[time]"].to_numpy(), rel=1e-5)


def test_a_function_of_a_date_gets_dates_for_a_slope_and_a_picture(timed):
    def since_the_start(times):
        return (times - timed.time.min()).dt.total_seconds() / 86_400

    fit = ms.fit(timed, formula="y ~ since_the_start(time)")
    (slope,) = fit.params["coef"]
    assert fit.average_effects(timed, "time").estimate.item() == pytest.approx(slope)
    days, heights = ms.plot_terms(fit, timed).axes[0].lines[0].get_data()
    assert np.diff(heights) == pytest.approx(slope * np.diff(days))


def test_a_date_or_a_duration_is_drawn_as_a_line(timed):
    fit = ms.fit(timed, formula="y ~ time")
    days, heights = ms.plot_terms(fit, timed).axes[0].lines[0].get_data()
    assert heights == pytest.approx(fit.params["intercept"] + fit.params["coef"][0] * days)


def test_an_average_slope_is_exact_beside_values_at_and_near_0(rng):
    table = pd.DataFrame({"tiny": rng.gamma(0.1, 1, 300)})
    table["paid"] = rng.lognormal(8, 1, 300) * (rng.random(300) < 0.5)
    table["y"] = rng.normal(1000 + 2 * table.tiny + np.log1p(table.paid))
    fit = ms.fit(table, formula="y ~ tiny + log1p(paid)")
    for k, (name, factor) in enumerate({"tiny": 1, "paid": np.mean(1 / (1 + table.paid))}.items()):
        exact = factor * fit.to_frame()[["estimate", "stderr"]].iloc[1 + k].to_numpy()
        assert fit.average_effects(table, name).iloc[0, :2].tolist() == pytest.approx(exact, 1e-2)


def test_an_average_drops_only_rows_that_have_a_gap_or_stand_apart(rng):
    table = pd.DataFrame({"x": rng.normal(size=300), "self": rng.choice(["u", "v"], 300)})
    table["h"] = rng.choice(["a", "b"], 300)
    y = table.x + rng.normal(size=300)
    fit = ms.fit(y, covariates=table)
    first = table.index < 30
    expected = fit.means(table[~first], "self")
    coded = table.assign(x=table.x.mask(first, 9999))
    pd.testing.assert_frame_equal(fit.means(coded, "self", response=y), expected)
    pd.testing.assert_frame_equal(fit.means(table.assign(h=table.h.mask(first)), "self"), expected)
    with pytest.raises(ValueError, match="'B'"):
        fit.means(table.assign(h=table.h.mask(first, "B")), "self")
    with pytest.raises(ValueError, match="'B'"):
        fit.means(dd.from_pandas(table.assign(h=table.h.mask(first, "B")), 10), "self")
    with pytest.raises(ValueError, match="index"):
        fit.means(coded.set_index(table.index + 1000), "self", response=y)


@pytest.mark.parametrize("form", [np.array, list, pd.Series, lambda y: dd.from_pandas(y, 3)])
def test_the_responses_of_a_dask_table_are_paired_by_position(rng, form):
    table = pd.DataFrame({"x": rng.normal(size=200), "g": rng.choice(["u", "v"], 200)})
    y = table.x + rng.normal(size=200)
    fit = ms.fit(y, covariates=table)
    bad = table.index % 7 == 0
    lazy = dd.from_pandas(table.assign(x=table.x.mask(bad, 9999)), 2)
    found = fit.means(lazy, "g", response=form(y))
    pd.testing.assert_frame_equal(found, fit.means(table[~bad], "g"))
    with pytest.raises(ValueError, match="table has 200 rows and response 199"):
        fit.means(lazy, "g", response=form(y[:-1]))
    with pytest.raises(ValueError, match="one column"):
        fit.means(lazy, "g", response=table)


@pytest.mark.parametrize("rows", [300, 100_000])
def test_a_fit_that_kept_every_row_still_knows_a_code_among_new_ones(rng, rows):
    table = pd.DataFrame({"x": rng.normal(size=rows), "y": rng.lognormal(0, 0.7, rows)})
    fit = ms.fit(table, formula="y ~ x")
    assert fit.apart(table).sum() == round(fit.contamination * rows)
    reopened = ms.Fit.from_dict(fit.to_dict())
    assert reopened.apart(table[:3].assign(y=[-9999, 1, 9999])).tolist() == [True, False, True]


def test_averages_of_classes_take_any_name_of_a_column(rng):
    table = pd.DataFrame(rng.choice(["a", "b", "c"], (300, 3)), columns=["y", "class", "h"])
    fit = ms.fit(table["y"], "multinomial", covariates=table[["class"]])
    means = fit.means(table.set_index("h", drop=False), "class", by="h")
    assert means.index.names == ["h", "class", "response_class"]
    assert means.estimate.sum() == pytest.approx(9)


def test_a_row_without_its_trials_has_no_quantile(rng):
    table = pd.DataFrame({"x": rng.normal(size=200), "n": 5.0, "s": rng.binomial(5, 0.4, 200)})
    fit = ms.fit(table, "binom", formula="s ~ x", trials="n")
    medians = fit.predict(table[:2].assign(n=[5, np.nan]), quantiles=[0.5]).to_numpy()
    assert medians[0, 0] == 2 and np.isnan(medians[1]).all()
