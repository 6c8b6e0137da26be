"""What the terms of a formula mean, whatever the types and the source of the table."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from reference import vector

import mmd_scale as ms
from mmd_scale.data import assembly
from mmd_scale.design.design import Design
from mmd_scale.design.formulas import with_callers_names

RNG, N = np.random.default_rng(0), 600
TABLE = pd.DataFrame({"age": RNG.integers(20, 70, N), "x": RNG.normal(size=N)})
TABLE = TABLE.assign(dose=RNG.choice([1, 2, 10], N), site=RNG.choice(list("abc"), N))
TABLE = TABLE.assign(flag=RNG.random(N) < 0.5, y=TABLE["x"] + RNG.normal(size=N))
AGE, X = TABLE["age"].to_numpy(float), TABLE["x"].to_numpy()


def matrix(formula, table, new=None):
    made = Design.of_formula(formula, table, [])
    return np.asarray(assembly.side_by_side([made.covariates(table if new is None else new)])[0])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "Int8", "int64", "float32", "int16[pyarrow]"])
@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(age^2)", AGE**2),
        ("I(2 * age^2 + 1)", 2 * AGE**2 + 1),
        ("I(age ** 12)", AGE**12),
        ("I(age - 45)", AGE - 45),
        ("sqrt(age)", np.sqrt(AGE)),
        ("I(1 * (x > 0) + (age > 45))", 1.0 * (X > 0) + (AGE > 45)),
    ],
)
def test_arithmetic_is_that_of_real_numbers(dtype, term, expected):
    found = matrix(f"y ~ {term}", TABLE.astype({"age": dtype}))
    np.testing.assert_allclose(found[:, 0], expected, rtol=1e-14)


@pytest.mark.parametrize("name", ["yield", "class", "lambda", "net.return", "dose.µg"])
def test_a_column_may_have_a_name_that_python_reserves(name):
    formula = f"y ~ log({name}) + I(`{name}` > 45 & x > 0)"
    found = matrix(formula, TABLE.rename(columns={"age": name}))
    np.testing.assert_allclose(found, np.c_[np.log(AGE), (AGE > 45) & (X > 0)])


def test_an_offset_is_any_arithmetic():
    by_text = ms.fit(TABLE, formula="y ~ x", offset="0.0001 * age^2")
    by_value = ms.fit(TABLE, formula="y ~ x", offset=0.0001 * AGE**2)
    assert vector(by_text.params) == pytest.approx(vector(by_value.params))


def test_options_name_the_columns_of_a_dict_too():
    options = {"formula": "y ~ x", "offset": "log(age)", "weights": "dose"}
    columns = TABLE.to_dict("list")
    fit = ms.fit(columns, **options)
    assert vector(fit.params) == pytest.approx(vector(ms.fit(TABLE, **options).params))
    line = fit.params["intercept"] + fit.params["coef"][0] * X
    assert np.ravel(fit.predict(columns)) == pytest.approx(line + np.log(AGE))
    assert np.ravel(fit.predict({"x": X}, offset=0)) == pytest.approx(line)


@pytest.mark.parametrize(
    ("right", "cause"),
    [
        ("I((x > 0) + (age > 45))", "true and false"),
        ("I(flag + (x > 0) * flag)", "true and false"),
        ("I(-flag)", "true and false"),
        ("cr(x, df=4)", "constraints='center'"),
        ("C(scale(x) > 0)", "Make it a column"),
        ("C(pd.cut(x, 3))", "depends on the other rows"),
        ("C(pd.qcut(x, 3))", "depends on the other rows"),
    ],
)
def test_a_term_that_would_mislead_is_refused(right, cause):
    with pytest.raises(ValueError, match=cause):
        ms.fit(TABLE, formula=f"y ~ {right}")


@pytest.mark.parametrize("lazy", [False, True])
def test_the_levels_of_an_expression_are_its_own_values(lazy):
    table = dd.from_pandas(TABLE.sort_values("x", ignore_index=True), 5) if lazy else TABLE
    new = pd.DataFrame({"x": [-9.0, 9.0, np.nan], "age": [25, 65.5, 30]})
    found = matrix("y ~ C(x > 0) + C(floor(age / 30))", table, new)
    np.testing.assert_array_equal(found, [[0, 0, 0], [1, 0, 1], [np.nan, 0, 0]])
    cut = matrix(
        with_callers_names("y ~ C(pd.cut(x, [-5, 0, 5]))"), table, new.assign(x=[-1, 1, 9])
    )
    np.testing.assert_array_equal(cut[:, 0], [0, 1, np.nan])
    beside = matrix("y ~ C(x > 0) + center(x)", table, new[:2])
    np.testing.assert_allclose(beside, [[0, -9 - X.mean()], [1, 9 - X.mean()]])


def test_arithmetic_on_times_is_in_days_within_a_factor_and_with_the_callers_times():
    start, week = pd.Timestamp("2024-01-04"), pd.Timedelta(days=7)
    days = np.arange(N) % 21
    table = TABLE.assign(day=start + week / 7 * pd.Series(days))
    table["wait"] = table["day"] - start
    for term, expected in {
        "C(wait // 7)": np.eye(3)[days // 7, 1:],
        "C(day % 7)": np.eye(7)[days % 7, 1:],  # the start is a Thursday, as was 1 January 1970
        "I((day - start) / week)": days[:, None] / 7,
        "I(day > start)": days[:, None] > 0,
    }.items():
        np.testing.assert_allclose(matrix(with_callers_names(f"y ~ {term}"), table), expected)


def test_a_date_may_be_the_baseline_of_a_factor():
    table = TABLE.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(TABLE["dose"], "D"))
    fit = ms.fit(table, formula="y ~ C(day, Treatment('2024-01-03'))")
    means = table.groupby("dose")["y"].mean()
    assert fit.params["coef"] == pytest.approx((means[[1, 10]] - means[2]).to_numpy(), abs=1e-4)
    saved = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict())))
    assert np.ravel(saved.predict(table)) == pytest.approx(np.ravel(fit.predict(table)))


@pytest.mark.parametrize("dtype", [int, float, str, "category"])
def test_a_number_is_one_level_in_any_type(dtype):
    new = pd.DataFrame({"dose": [1, 2, 10, None]})
    found = matrix("y ~ C(dose)", TABLE.astype({"dose": dtype}), new)
    np.testing.assert_array_equal(found, [[0, 0], [1, 0], [0, 1], [np.nan] * 2])


@pytest.mark.parametrize(
    "flags",
    [
        ["--formula", "y ~ x + C(dose) + C(age > 40)"],
        ["--formula", "y ~ x + C(dose, Treatment(2)) + C(age > 40)"],
        ["--column", "y", "--covariate", "x", "--factor", "dose"],
    ],
)
def test_a_fit_of_a_file_predicts_from_its_table(cli, tmp_path, flags):
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    saved = ms.Fit.from_dict(json.loads(cli("fit", tmp_path / "t.csv", "--json", *flags).out))
    own = ms.fit(TABLE, formula=flags[1] if len(flags) == 2 else "y ~ x + C(dose)")
    np.testing.assert_allclose(saved.predict(TABLE), own.predict(TABLE), atol=1e-3)


@pytest.mark.parametrize("codes", [["3.1", "3.9", "3.10"], [str(2**62 + k) for k in range(3)]])
def test_codes_in_a_file_stay_apart(cli, tmp_path, codes):
    table = TABLE.assign(code=np.resize(codes, N), y=TABLE["y"] + np.resize([0, 0, 9], N))
    table.to_csv(tmp_path / "t.csv", index=False)
    result = cli("fit", tmp_path / "t.csv", "--json", "--formula", "y ~ x + C(code)")
    coef = ms.Fit.from_dict(json.loads(result.out)).to_frame()["estimate"]
    found = [coef[f"coef[C(code)[T.{code}]]"] for code in codes[1:]]
    assert found == pytest.approx([0, 9], abs=0.45)  # four errors


def test_a_formula_finds_a_files_columns_in_any_case(cli, tmp_path):
    TABLE.rename(columns=str.upper).to_csv(tmp_path / "t.csv", index=False)
    formula = "y ~ x + C(dose) + site"
    found = cli("fit", tmp_path / "t.csv", "--json", "--formula", formula).json["params"]
    assert found["coef"] == pytest.approx(ms.fit(TABLE, formula=formula).params["coef"], abs=1e-5)


def test_a_level_without_weight_is_absent():
    kept = TABLE["site"] != "c"
    weighted = ms.fit(TABLE, formula="y ~ x + site", counts=1 * kept)
    assert weighted.left_out == 0
    without = ms.fit(TABLE[kept], formula="y ~ x + site")
    assert vector(weighted.params) == pytest.approx(vector(without.params), abs=1e-6)


def test_a_list_of_one_factor_of_clusters_is_that_factor():
    listed, bare = (ms.fit(TABLE, formula="y ~ x", clusters=each) for each in (["age"], "age"))
    assert listed.stderr["coef"] == pytest.approx(bare.stderr["coef"])


def test_three_columns_are_no_clusters():
    with pytest.raises(ValueError, match="one factor or two"):
        ms.fit(TABLE, formula="y ~ x", clusters=["site", "age", "x"])


def test_far_rows_that_move_a_centre_are_named():
    spoilt = TABLE.assign(x=np.where(np.arange(N) % 50, X, -9999))
    with pytest.warns(ms.MMDWarning, match="centres or scales 'x'"):
        Design.of_formula("y ~ scale(x)", spoilt, [])


@pytest.mark.parametrize("model", ["poisson", "binom", "gamma", "nbinom", "normal", "bernoulli"])
def test_a_rate_needs_no_covariate(model):
    rng = np.random.default_rng(1)
    mean, trials = np.exp(-2.0) * AGE, TABLE["age"]
    y, options = {
        "poisson": (rng.poisson(mean), {"offset": "log(age)"}),
        "nbinom": (rng.poisson(rng.gamma(3, mean / 3)), {"offset": "log(age)"}),
        "gamma": (rng.gamma(3, mean / 3), {"offset": "log(age)"}),
        "normal": (rng.normal(AGE - 2), {"offset": "age"}),
        "binom": (rng.binomial(trials, 1 / (1 + np.e**2)), {"trials": "age"}),
        "bernoulli": (1 * (rng.logistic(2 * X - 2) > 0), {"offset": "2 * x"}),
    }[model]
    table = TABLE.assign(y=y)
    fit = ms.fit(table, model, formula="y ~ 1", **options)
    assert abs(fit.params["intercept"] + 2) < 4 * fit.stderr["intercept"]
    again = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict())))
    assert again.predict(table, interval="mean").shape == (N, 3)
    assert again.outlier_scores(table).shape == (N,) and "intercept" in str(again)
    draws = ms.sample(table, model, formula="y ~ 1", chains=2, draws=500, **options)
    spread = float(draws.posterior["intercept"].std())
    assert spread == pytest.approx(fit.stderr["intercept"], rel=0.2)
