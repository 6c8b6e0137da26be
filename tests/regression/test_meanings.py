"""Formulas, levels, files and tests mean what their writer meant, or are refused by name."""

import json
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, stats

import mmd_scale as ms
from mmd_scale.families.catalogue import family_for


@pytest.fixture
def table(rng):
    t = pd.DataFrame(rng.normal(size=(400, 3)), columns=["x", "pre", "noise"])
    t = t.assign(k=rng.integers(8, size=400), flag=rng.random(400) < 0.5)
    t["f"] = t.k.map(lambda k: "abc"[k % 3])
    return t.assign(y=5 + 2 * t.x + 2 * rng.normal(size=8)[t.k] + t.noise)


@pytest.mark.parametrize(
    ("formula", "meant"),
    [
        ("y - pre ~ x", "I(y - pre) ~ x"),
        ("y + 2 * pre ~ x", "I(y + 2 * pre) ~ x"),
        ("-y / 2 ~ x", "I(-y / 2) ~ x"),
        ("y ~ x %in% f", "y ~ x:f"),
        ("y ~ flag + x%in%f + pre %in% f", "y ~ flag + x:f + pre:f"),
        ("y ~ flag * x", "y ~ flag * x"),
        ("y ~ 0 + f + flag", "y ~ 0 + f + flag"),
    ],
)
def test_a_formula_fits_what_it_would_in_r(table, formula, meant):
    fit, peer = ms.fit(table, formula=formula), smf.ols(meant, table).fit()
    saved = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict())))
    assert fit.predict(table) == pytest.approx(peer.fittedvalues, abs=1e-4)
    assert saved.residuals(table) == pytest.approx(fit.residuals(table))


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y ~ (x - 1)", "intercept outside"),
        ("y ~ pre + (0 + x)", "intercept outside"),
        ("y ~ 1/x", "use I"),
        ("y ~ flag/x", r"C\(flag\)"),
        ("y ~ I(pre > 0):x", "true or false"),
    ],
)
def test_what_r_would_read_otherwise_is_refused(table, formula, cause):
    with pytest.raises(ValueError, match=cause):
        ms.fit(table, formula=formula)


def test_a_saved_formula_keeps_the_meaning_that_it_had(table):
    fit = ms.fit(table, formula="y ~ x")
    saved = json.loads(json.dumps(fit.to_dict()).replace("y ~ x", "y ~ (x - 1)"))
    assert ms.Fit.from_dict(saved).predict(table) == pytest.approx(fit.predict(table))


DAY = pd.Timestamp("2020-01-01")
KEYS = {
    "date": lambda k: (DAY + pd.to_timedelta(k, "D")).dt.date,
    "zoned time": lambda k: (DAY + pd.to_timedelta(k, "h")).dt.tz_localize("Europe/Paris"),
    "period": lambda k: (DAY + pd.to_timedelta(40 * k, "D")).dt.to_period("M"),
    "duration": lambda k: pd.to_timedelta(k, "D"),
    "decimal": lambda k: k.map(lambda each: Decimal(each) / 10),
    "interval": lambda k: pd.cut(k, np.arange(-1, 8)),
    "boolean": lambda k: k > 3,
    "float32": lambda k: (k / 10).astype("float32"),
    "objects": lambda k: k.map(lambda each: each if each % 2 else f"s{each}"),
}


@pytest.mark.filterwarnings("ignore::mmd_scale.errors.MMDWarning")
@pytest.mark.parametrize("kind", KEYS)
def test_a_level_is_the_same_in_memory_saved_and_from_the_shell(table, kind, cli, tmp_path):
    table = table.assign(k=KEYS[kind](table.k), y=table.y + table.k)[["x", "y", "k"]]
    fit = ms.fit(table, formula="y ~ x + (1 | k)")
    wanted, (saved, rows, out) = (
        fit.predict(table),
        (tmp_path / n for n in ("f.json", "t.csv", "o.csv")),
    )
    fit.save(saved)
    table.to_csv(rows, index=False)
    assert np.std(wanted - fit.params["coef"][0] * table.x) > 0.1
    assert ms.open_fit(saved).predict(table) == pytest.approx(wanted)
    assert cli("predict", saved, rows, "--out", out).status == 0
    assert pd.read_csv(out).estimate.to_numpy() == pytest.approx(wanted)


def test_random_levels_that_look_alike_are_named(table):
    table["g"] = table.k.map(dict(enumerate(["north", "North ", *"abcdef"])))
    with pytest.warns(ms.MMDWarning, match="'North ' and 'north'"):
        ms.fit(table, formula="y ~ x + (1 | g)")


def test_a_ratio_is_tested_against_1_and_a_line_against_0(table):
    fit = ms.fit(table, formula="y ~ x + pre")
    p_value = fit.contrast(["pre", "exp(pre)", "exp(pre) = 1", "x - 2", "x = 2"]).p_value
    assert p_value[:3].tolist() == pytest.approx([fit.to_frame().p_value["coef[pre]"]] * 3)
    assert p_value["x - 2"] == pytest.approx(p_value["x = 2"])
    assert fit.contrast("exp(x)", null=np.exp(2)).p_value == pytest.approx(p_value["x = 2"])


def test_a_main_effect_is_tested_alike_in_any_order_of_the_levels(table):
    orders = (table.assign(f=pd.Categorical(table.f, [*order])) for order in ("abc", "cab"))
    first, second = (ms.fit(each, formula="y ~ x * f").test_terms() for each in orders)
    pd.testing.assert_frame_equal(first, second, rtol=1e-5)


def test_a_blank_upper_end_is_refused(table):
    table["upper"] = table.y.where(table.k > 0)
    with pytest.raises(ValueError, match="repeat its value"):
        ms.fit(table, formula="y ~ x", censored_to="upper")


@pytest.mark.parametrize(("dtype", "rows"), [("int64", 400), ("float32", 300)])
def test_a_missing_code_takes_only_what_the_file_holds_for_it(table, cli, tmp_path, dtype, rows):
    amounts = np.array([0, 3e7, 6e7, 1e8], dtype)[np.arange(400) % 4]
    table.assign(amount=amounts).to_parquet(path := tmp_path / "t.parquet")
    printed = cli("fit", path, "--formula", "y ~ amount", "--missing", "99999999").out
    assert f"to {rows} rows" in printed


def test_a_cell_with_an_underscore_is_no_number(table, cli, tmp_path):
    (path := tmp_path / "t.csv").write_text("\n".join(["y", *map(str, table.y), "1_7"]))
    result = cli("fit", path)
    assert result.status == 2 and "'1_7'" in result.err


def test_an_underscore_may_be_named_as_the_thousands_mark(table, cli, tmp_path):
    amounts = 1000 * table.y + 50_000
    (path := tmp_path / "t.csv").write_text("\n".join(["y", *map("{:_}".format, amounts)]))
    assert f"{ms.fit(amounts).params['loc']:.6g}" in cli("fit", path, "--thousands", "_").out


@pytest.mark.parametrize("term", ["offset(y):x", "offset(y) * x", "x:offset(y)"])
def test_an_offset_is_no_factor_of_a_term(table, term):
    with pytest.raises(ValueError, match="must be added"):
        ms.fit(table, formula=f"y ~ x + {term}")


def test_groups_are_printed_with_a_covariate_that_is_named_like_an_end(table, cli, tmp_path):
    table.assign(bp_upper=table.x, half=table.index % 2).to_csv(path := tmp_path / "t.csv")
    printed = cli("fit", path, "--formula", "y ~ bp_upper", "--by", "half").out
    assert "coef[bp_upper]" in printed and "coef_upper" not in printed


def test_a_stata_file_gives_the_fit_of_its_table(table, cli, tmp_path):
    table[["y", "x", "f"]].to_stata(path := tmp_path / "t.dta", write_index=False)
    printed = json.loads(cli("fit", path, "--formula", "y ~ x + f", "--json").out)
    wanted = ms.fit(table, formula="y ~ x + f").params["coef"]
    assert printed["params"]["coef"] == pytest.approx(wanted)


def test_a_token_in_a_url_is_refused_and_not_shown(cli):
    result = cli("fit", "http://MADEUP@127.0.0.1:1/t.csv")
    assert result.status == 2 and "token" in result.err and "MADEUP" not in result.err + result.out


@pytest.mark.parametrize(
    ("name", "values", "trials", "peer"),
    [
        ("logser", [0.9999], None, stats.logser(0.9999)),
        ("zipf", [1.7], None, stats.zipf(1.7)),
        ("betabinom", [0.3, 2.0], 50_000, stats.betabinom(50_000, 0.6, 1.4)),
        ("betabinom", [0.9, 3.0], 40, stats.betabinom(40, 2.7, 0.3)),
    ],
)
def test_large_counts_have_the_chances_of_a_plain_sum(name, values, trials, peer):
    family, counts = family_for(name, {}), np.arange(trials + 1 if trials else 300_000)
    totals, chances = peer.pmf(counts).cumsum(), np.array([0.01, 0.5, 0.9, 0.999])
    some = np.unique(np.geomspace(1, counts[-1], 60).astype(int))
    assert family.cdf(some, values, trials) == pytest.approx(totals[some], abs=1e-6)
    assert family.sf(some, values, trials) == pytest.approx(1 - totals[some], abs=1e-6)
    quantiles = family.quantile(stats.norm.ppf(chances), values, trials)
    assert quantiles == pytest.approx(np.searchsorted(totals, chances), rel=1e-4)


def test_a_long_tail_of_large_counts_is_kept(rng):
    y = stats.logser(0.99999).rvs(200, random_state=rng)
    fit = ms.fit({"y": y}, "logser", formula="y ~ 1")
    assert (y > 8192).mean() > 0.1 and fit.contamination == 0
    assert abs(fit.params["intercept"] - np.log(99999)) < 3.5 * fit.stderr["intercept"]


def test_counted_rows_have_a_log_likelihood_each(table):
    counts = 1 + table.k % 3
    tree = ms.sample(table, formula="y ~ x", counts=counts, log_likelihood=True, draws=100)
    rows, draw = table.loc[table.index.repeat(counts)], tree.posterior.isel(chain=0, draw=0)
    law = stats.norm(draw["intercept"].item() + draw["coef"].item() * rows.x, draw["scale"].item())
    assert tree.log_likelihood["y"][0, 0].values == pytest.approx(law.logpdf(rows.y))


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
@pytest.mark.parametrize("case", ["three points", "four points", "residuals", "unix time"])
def test_curve_fit_takes_what_scipys_does(rng, case):
    x = np.arange({"three points": 3.0, "four points": 4.0}.get(case, 30.0))
    y, origin = 2 + 3 * x + rng.normal(size=len(x)), 1.7e9 * (case == "unix time")

    def line(x, a, b):
        return a + b * (x - origin) / 3600 - y * (case == "residuals")

    arguments = line, origin + 3600 * x, 0 if case == "residuals" else y
    assert ms.curve_fit(*arguments)[0] == pytest.approx(optimize.curve_fit(*arguments)[0], abs=1e-3)


def test_a_null_value_that_a_function_never_reaches_gets_the_delta_method(rng):
    table = pd.DataFrame(rng.normal(size=(12, 2)), columns=["x", "y"])
    fit = ms.fit(table, formula="y ~ x")
    ratio = fit.contrast("exp(x)", null=0)
    wanted = 2 * stats.norm.sf(ratio.estimate / ratio.stderr)
    assert ratio.p_value == pytest.approx(wanted, rel=0.01)


def test_a_column_named_1_is_not_the_intercept(rng):
    x, y = rng.normal(size=(200, 3)), rng.normal(size=200)
    fit = ms.fit(pd.DataFrame(x).assign(y=y), formula="y ~ .")
    assert fit.params["coef"] == pytest.approx(ms.fit(y, covariates=x).params["coef"], abs=1e-4)


@pytest.mark.parametrize(
    ("condition", "in_pandas"),
    [
        ("x > 0 & flag", lambda t: (t.x > 0) & t.flag),
        ("flag | k == 1 & x < 1", lambda t: t.flag | ((t.k == 1) & (t.x < 1))),
        ("`a&b` == 'u|v' & x > 0", lambda t: (t["a&b"] == "u|v") & (t.x > 0)),
        ("single > 0.1", lambda t: t.single > 0.1),
        ("day >= '2020-01-03'", lambda t: t.day >= "2020-01-03"),
    ],
)
def test_a_condition_marks_the_rows_that_r_and_pandas_would(rng, condition, in_pandas):
    t = pd.DataFrame(rng.normal(size=(200, 2)), columns=["x", "y"])
    t["flag"], t["k"] = rng.random(200) < 0.5, rng.integers(5, size=200)
    t["a&b"], t["single"] = rng.choice(["u|v", "w"], 200), (t.k / 10).astype("float32")
    t["day"] = pd.Timestamp("2020-01-01", tz="Europe/Berlin") + pd.to_timedelta(t.k, "D")
    fit = ms.fit(t, formula=f"y ~ I({condition})")
    expected = ms.fit(t.assign(marked=in_pandas(t)), formula="y ~ marked")
    assert fit.params["coef"] == pytest.approx(expected.params["coef"])
    assert ms.Fit.from_dict(fit.to_dict()).predict(t).tolist() == fit.predict(t).tolist()


@pytest.mark.parametrize(
    "model",
    [
        {"formula": ["y ~ scale(x) + f", "scale ~ z"]},
        {"formula": ["y ~ z", "scale ~ f"]},
        {"formula": "y ~ center(x) + f + (1 | h)"},
        {"formula": "y ~ scale(x) + f", "absorb": "h"},
    ],
)
def test_omitted_rows_teach_no_design_its_levels_or_means(rng, model):
    t = pd.DataFrame(rng.normal(size=(300, 3)), columns=["x", "y", "z"])
    t["f"] = np.where(t.x > 1, "gone", rng.choice(["u", "v"], 300))
    t["z"], t["h"] = t.z.mask(t.x > 1), (t.index % 10).where(t.x <= 1)
    omitted, dropped = ms.fit(t, nan_policy="omit", **model), ms.fit(t.dropna(), **model)
    pd.testing.assert_frame_equal(omitted.to_frame(), dropped.to_frame())


def test_predict_keeps_the_response_as_an_id(table, cli, tmp_path):
    table.to_csv(path := tmp_path / "t.csv", index=False)
    cli("fit", path, "--formula", "y ~ x", "--save", saved := tmp_path / "fit.json")
    assert cli("predict", saved, path, "--out", tmp_path / "p.csv", "--id", "y").status == 0
    assert pd.read_csv(tmp_path / "p.csv")["y"].to_numpy() == pytest.approx(table.y)


def test_means_leave_out_a_row_that_lacks_its_response(table):
    table.loc[0, ["y", "x"]] = np.nan, 9999
    fit = ms.fit(table, formula="y ~ f + x", nan_policy="omit")
    usual = smf.ols("y ~ f + x", table).fit()
    expected = [usual.predict(table[1:].assign(f=level)).mean() for level in "abc"]
    assert fit.means(table, "f")["estimate"].to_numpy() == pytest.approx(expected, abs=1e-4)
    parts = dd.concat([dd.from_pandas(each, 1) for each in (table, table.assign(y=np.nan))])
    assert fit.means(parts, "f")["estimate"].to_numpy() == pytest.approx(expected, abs=1e-4)
    new = table[1:].assign(y=np.nan)
    assert fit.means(new, "f")["estimate"].to_numpy() == pytest.approx(expected, abs=1e-4)


def test_means_by_a_random_factor_are_refused(table):
    with pytest.raises(ValueError, match="random factor 'k'"):
        ms.fit(table, formula="y ~ x + (1 | k)").average_effects(table, "x", by="k")


def test_survival_takes_times_in_the_unit_of_a_logged_response(table):
    table["time"] = np.exp(5 + 0.3 * table.x + table.noise)
    logged, plain = (
        ms.fit(table, model, formula=formula).survival(table[:3], times=[90, 365])
        for model, formula in [("normal", "log(time) ~ x"), ("lognorm", "time ~ x")]
    )
    pd.testing.assert_frame_equal(logged, plain, atol=1e-3)
    with pytest.raises(ValueError, match="rises with 'time'"):
        ms.fit(table, formula="-log(time) ~ x").survival(table[:3], times=[90])


def test_an_infinite_prediction_is_written_as_empty(table, cli, tmp_path):
    ms.fit(table.assign(z=np.exp(table.x)), formula="y ~ log(z)").save(saved := tmp_path / "f.json")
    pd.DataFrame({"z": [0, 1.0]}).to_csv(path := tmp_path / "new.csv", index=False)
    cli("predict", saved, path, "--out", tmp_path / "p.csv")
    is_empty = pd.read_csv(tmp_path / "p.csv")[["estimate", "lower", "upper"]].isna()
    assert is_empty.sum(axis=1).tolist() == [3, 0]


def test_the_long_tail_of_a_laws_own_rows_does_not_stand_apart(rng):
    x = stats.t(0.7).rvs(1000, random_state=rng)
    assert ms.fit(x, "t").apart(x).sum() <= stats.poisson(1).isf(1e-4)


@pytest.mark.filterwarnings("ignore::mmd_scale.errors.MMDWarning")
def test_codes_in_the_long_tail_of_a_law_stand_apart(rng):
    x = np.r_[np.full(30, -99), rng.standard_cauchy(270)]
    assert ms.fit(x, "cauchy").apart(x)[:30].all()
