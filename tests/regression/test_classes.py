"""Ordered and unordered classes, and wrong labels, against their likelihoods maximised by SciPy."""

import functools
import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import mmd_scale as ms

GRADES = ["poor", "fair", "good", "great"]


@pytest.fixture
def survey(rng):
    table = pd.DataFrame({"age": rng.normal(45, 12, 1500), "town": rng.choice(["a", "b"], 1500)})
    liking = 0.08 * table.age + 0.7 * (table.town == "b") + rng.logistic(size=1500)
    table["grade"] = pd.cut(liking, [-np.inf, 2.5, 4, 5, np.inf], labels=GRADES)
    utilities = np.c_[0 * table.age, 0.05 * table.age - 2, 1.0 * (table.town == "b")]
    choices = (utilities + rng.gumbel(size=(1500, 3))).argmax(axis=1)
    return table.assign(mode=np.array(["bike", "bus", "car"])[choices])


def design(table):
    return np.c_[table.age, table.town == "b"]


def maximised(chances, labels, start):
    """Return the maximum of a likelihood, and its errors by BFGS's own curvature there."""

    def loss(v):
        return -np.log(np.maximum(chances(v)[np.arange(len(labels)), labels], 1e-300)).sum()

    best = optimize.minimize(loss, start, method="SLSQP", options={"ftol": 1e-10, "maxiter": 500}).x
    hessian = optimize.approx_fprime(best, lambda v: optimize.approx_fprime(v, loss, 1e-5), 1e-5)
    return best, np.sqrt(np.diag(np.linalg.inv(hessian)))


def assert_same(fit, best, errors, within=0.05):
    free = fit.to_frame().query("stderr > 0")
    np.testing.assert_array_less(np.abs(free["estimate"] - best), within * errors)
    np.testing.assert_allclose(free["stderr"], errors, 0.15)


@pytest.mark.parametrize(("link", "inverse"), [(None, special.expit), ("probit", special.ndtr)])
def test_ordinal_is_the_cumulative_model(survey, link, inverse):
    def chances(v):
        return np.diff(inverse(v[2:] - (design(survey) @ v[:2])[:, None]), prepend=0, append=1)

    best, errors = maximised(chances, survey.grade.cat.codes, [0, 0, -1, 0, 1])
    fit = ms.fit(survey, "ordinal", formula="grade ~ age + town", link=link)
    assert_same(fit, best, errors)
    assert "poor < fair < good < great" in repr(fit)
    predicted = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict()))).predict(survey)
    assert list(predicted) == GRADES
    np.testing.assert_allclose(predicted, chances(best), atol=2e-3)


def test_multinomial_is_the_softmax_model(survey):
    def chances(v):
        odds = np.c_[np.ones(1500), design(survey)] @ v.reshape(2, 3).T
        return special.softmax(np.c_[np.zeros(1500), odds], axis=1)

    best, errors = maximised(chances, pd.factorize(survey["mode"], sort=True)[0], np.zeros(6))
    fit = ms.fit(survey, "multinomial", formula="mode ~ age + town")
    assert_same(fit, best, errors)
    assert list(fit.params) == ["bus_intercept", "bus_coef", "car_intercept", "car_coef"]
    np.testing.assert_allclose(fit.predict(survey), chances(best), atol=2e-3)
    classifier = ms.MMDClassifier().fit(design(survey), survey["mode"])
    np.testing.assert_allclose(classifier.predict_proba(design(survey)), chances(best), atol=2e-3)


@pytest.mark.parametrize(("model", "response"), [("ordinal", "grade"), ("multinomial", "mode")])
def test_classes_work_with_everything(survey, model, response, tmp_path):
    formula = f"{response} ~ age + town"
    fit = ms.fit(survey, model, formula=formula)
    expected = fit.to_frame()["estimate"].to_numpy()
    others = (
        ms.fit(dd.from_pandas(survey, 3), model, formula=formula),
        ms.fit(survey[response], model, covariates=survey[["age", "town"]]),
        ms.fit(survey, model, formula=formula, clusters=np.arange(1500) // 3),
    )
    for other in others:
        np.testing.assert_allclose(other.to_frame()["estimate"], expected, 1e-4, 1e-6)
    draws = ms.sample(survey, model, formula=formula, draws=500)
    for name, error in fit.stderr.items():
        if np.any(error):
            np.testing.assert_allclose(draws.posterior[name].std(("chain", "draw")), error, 0.15)
    new = ms.posterior_predictive(draws, survey[:1])
    assert (new == 1).mean() == pytest.approx(fit.predict(survey[:1]).iloc[0, 1], abs=0.04)
    groups = ms.fit_groups(survey.assign(key=1), model, formula=formula, by="key")
    for name, value in fit.params.items():
        np.testing.assert_allclose(np.ravel(groups[name]), value, 1e-4, 1e-6)
    means = fit.means(survey, "town")["estimate"]
    np.testing.assert_allclose(means["b"], fit.predict(survey.assign(town="b")).mean())
    assert len(fit.test_terms()) and len(ms.plot_terms(fit, survey).axes)
    assert (
        len(ms.plot_fit(fit, survey).axes)
        and ms.goodness_of_fit(survey, model, formula=formula).pvalue > 0.001
    )


@pytest.mark.parametrize("coded", ["age", "score"])
def test_codes_leave_an_ordinal_fit_alone(survey, coded):
    table = survey.assign(score=survey.grade.cat.codes + 1.0)
    good = ms.fit(table[table.index % 10 > 0], "ordinal", formula="score ~ age")
    table[coded] = table[coded].mask(table.index % 10 == 0, 999)
    fit = ms.fit(table, "ordinal", formula="score ~ age")
    assert fit.contamination == pytest.approx(0.1, abs=0.002)
    assert fit.params["coef"] == pytest.approx(
        good.params["coef"], abs=0.2 * good.stderr["coef"][0]
    )


@pytest.mark.parametrize("grades", [[3] * 12, [3] * 11 + [-9], [1] * 12, [3, 4] * 6])
def test_a_covariate_that_separates_grades_is_refused(grades):
    table = pd.DataFrame({"x": np.repeat([0, 1], 12), "y": [1, 2, 3] * 4 + grades})
    with pytest.raises(ValueError, match="separation: 'x' predicts"):
        ms.fit(table, "ordinal", formula="y ~ x")


def test_a_level_with_only_a_middle_grade_is_no_separation():
    table = pd.DataFrame({"x": np.repeat([0, 1], 12), "y": [1, 2, 3] * 4 + [2] * 12})
    fit = ms.fit(table, "ordinal", formula="y ~ x")
    assert fit.params["coef"] == pytest.approx([0], abs=1e-3)


@pytest.mark.parametrize(
    "options", [{}, {"weights": 1 + np.arange(300) % 3}, {"clusters": np.arange(300) % 30}]
)
def test_an_ordinal_slope_has_the_same_error_in_calendar_years(rng, options):
    x = rng.normal(size=300)
    grades = np.digitize(x + rng.logistic(size=300), [-1, 0, 1])
    centred, years = (ms.fit(grades, "ordinal", covariates=x + at, **options) for at in (0, 2000))
    assert years.stderr["coef"] == pytest.approx(centred.stderr["coef"], rel=0.03)


def test_grades_that_are_spaced_unevenly_are_no_codes(rng):
    x = rng.normal(size=1000)
    grades = np.digitize(x + rng.logistic(size=1000), [-0.3, 1.2, 2, 3])
    days = np.array([0, 1, 7, 14, 30])[grades]
    plain, uneven = (ms.fit(y, "ordinal", covariates=x) for y in (grades, days))
    assert uneven.params["coef"] == pytest.approx(plain.params["coef"])
    coded = ms.fit(np.where(np.arange(1000) % 10, grades, 99), "ordinal", covariates=x)
    assert "such as 99" in str(coded)


def test_text_needs_an_order_and_two_texts_are_0_and_1(survey):
    text = survey.astype({"grade": str})
    with pytest.raises(ValueError, match="order is not known"):
        ms.fit(text, "ordinal", formula="grade ~ age")
    spelt = ms.fit(text, "ordinal", formula=f"C(grade, levels={GRADES}) ~ age")
    assert spelt.params["cut1"] == pytest.approx(
        ms.fit(survey, "ordinal", formula="grade ~ age").params["cut1"]
    )
    table = survey.assign(
        answer=np.where(survey.grade > "fair", "yes", "no"), one=survey.grade > "fair"
    )
    fit, plain = (ms.fit(table, "logit", formula=f"{y} ~ age") for y in ("answer", "one"))
    assert fit.params["coef"] == pytest.approx(plain.params["coef"])
    assert "1 for yes, and 0 for no" in repr(fit)
    with pytest.raises(ValueError, match="use 'ordinal' or 'multinomial'"):
        ms.fit(survey, "bernoulli", formula="mode ~ age")


@pytest.mark.parametrize("model", ["multinomial", "bernoulli"])
@pytest.mark.parametrize("by_a_gap", [True, False])
def test_a_label_of_omitted_rows_alone_is_no_class(rng, model, by_a_gap):
    labels, x = rng.choice(["aa", "cc"], 80), rng.normal(size=80)
    labels[0], x[0] = "bb", np.nan if by_a_gap else 0.0
    options = {"nan_policy": "omit"} if by_a_gap else {"counts": np.arange(80).clip(max=1)}
    fit = ms.fit(labels, model, covariates=x, **options)
    without = ms.fit(labels[1:], model, covariates=x[1:])
    assert fit.params.keys() == without.params.keys()
    for name, value in without.params.items():
        np.testing.assert_allclose(fit.params[name], value, atol=1e-6)


def test_an_array_of_numerals_with_a_gap_has_an_order(survey):
    grades, age = survey.grade.cat.codes.to_numpy(), survey.age.to_numpy()
    numerals = np.array([None, *map(str, grades[1:])])
    fit = ms.fit(numerals, "ordinal", covariates=age, nan_policy="omit")
    expected = ms.fit(grades[1:], "ordinal", covariates=age[1:])
    assert fit.params["coef"] == pytest.approx(expected.params["coef"])


def test_the_share_of_wrong_labels_is_fitted(rng):
    x, flipped = rng.normal(size=5000), rng.random(5000) < 0.05
    y = 1 * ((rng.logistic(size=5000) < 3 * x) ^ flipped)

    def chances(v):
        seen = v[2] + (1 - 2 * v[2]) * special.expit(v[0] + v[1] * x)
        return np.c_[1 - seen, seen]

    fit = ms.fit(y, "bernoulli", covariates=x, estimate_contamination=True)
    assert_same(fit, *maximised(chances, y, [0, 3, 0.05]))
    scores = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict()))).outlier_scores(y, x)
    assert flipped[scores > 0.9].mean() > 0.9 and scores.mean() == pytest.approx(0.05, abs=0.015)
    assert fit.predict([5.0]) > 0.999


@pytest.mark.parametrize("model", ["ordinal", "multinomial"])
def test_a_rare_class_is_not_taken_for_wrong_labels_alone(rng, model):
    x = rng.normal(size=1500)
    y = np.digitize(4 * x + rng.logistic(size=1500), [-1, -0.95, 2])
    plain = ms.fit(y, model, covariates=x).to_frame().query("stderr > 0")
    fit = ms.fit(y, model, covariates=x, estimate_contamination=True)
    changes = fit.to_frame()["estimate"][plain.index] - plain["estimate"]
    assert fit.converged and (changes.abs() < 2 * plain["stderr"]).all()


@pytest.mark.parametrize(("model", "response"), [("ordinal", "grade"), ("multinomial", "mode")])
def test_right_labels_get_no_share_of_wrong_ones(survey, model, response):
    fit = ms.fit(survey, model, formula=f"{response} ~ age + town", estimate_contamination=True)
    assert fit.to_frame()["lower"]["contamination"] < 0.02


def test_the_predictive_plot_does_not_take_wrong_labels_for_outliers(rng):
    x = rng.normal(size=600)
    table = pd.DataFrame({"x": x, "y": 1 * ((rng.logistic(4 * x) > 0) ^ (rng.random(600) < 0.2))})
    options = {"formula": "y ~ x", "estimate_contamination": True, "chains": 1, "draws": 200}
    (axes,) = ms.plot_predictive(ms.sample(table, "bernoulli", **options), table).axes
    totals = [np.sum(line.get_ydata()) for line in axes.lines]
    assert totals == pytest.approx([1.0] * len(totals)) and totals


def test_a_late_word_among_numerals_is_refused_as_an_early_one_is(rng):
    grades = rng.choice(["1", "2", "10"], 1500).astype(object)
    grades[1200:1230] = "unsure"
    with pytest.raises(ValueError, match="order is not known"):
        ms.fit(pd.Series(grades), "ordinal", covariates=rng.normal(size=1500))


@pytest.mark.parametrize("estimated", [None, True])
def test_a_code_is_named_as_it_was_written(rng, estimated):
    x = rng.normal(size=500)
    grades = 1 + np.digitize(3 * x + rng.logistic(size=500), [-1, 1])
    grades[:10] = 99
    fit = ms.fit(grades, "ordinal", covariates=x, estimate_contamination=estimated)
    assert any("10 in all, such as 99" in note for note in fit.notes)


@pytest.mark.parametrize("codes", [(-9, -8, -7), (96, 97, 98, 99)])
def test_a_run_of_codes_is_not_taken_for_the_grades(rng, codes):
    x = rng.normal(size=1000)
    grades = 1 + np.digitize(x + rng.logistic(size=1000), [-1, 1])
    grades[:30] = np.resize(codes, 30)
    good = ms.fit(grades[30:], "ordinal", covariates=x[30:])
    coded = ms.fit(grades, "ordinal", covariates=x)
    assert coded.params["coef"] == pytest.approx(good.params["coef"], 1e-4)


def test_ordinal_random_effects_ignore_a_covariates_origin(rng):
    x, site = rng.normal(size=300), np.arange(300) % 15
    grades = np.digitize(x + rng.normal(size=15)[site] + rng.logistic(size=300), [-1, 0, 1])
    table = pd.DataFrame({"grade": grades, "x": x, "year": x + 2000, "site": site})
    centred, years = (
        ms.fit(table, "ordinal", formula=f"grade ~ {name} + (1 | site)") for name in ("x", "year")
    )
    slope = centred.params["coef"][0]
    assert years.params["coef"][0] == pytest.approx(slope, 1e-6)
    assert years.stderr["coef"] == pytest.approx(centred.stderr["coef"], 1e-6)
    assert years.params["cut1"] == pytest.approx(centred.params["cut1"] + 2000 * slope, 1e-6)
    np.testing.assert_allclose(years.predict(table), centred.predict(table), 1e-6)


def test_an_ordinal_model_absorbs_a_factor_as_its_dummies_would(survey):
    absorbed = ms.fit(survey, "ordinal", formula="grade ~ age", absorb="town")
    centred = survey.assign(b=(survey.town == "b") - (survey.town == "b").mean())
    expected = ms.fit(centred, "ordinal", formula="grade ~ age + b").to_frame().drop("coef[b]")
    found = absorbed.to_frame()
    np.testing.assert_allclose(found["estimate"], expected["estimate"], rtol=1e-3)
    np.testing.assert_allclose(found["stderr"], expected["stderr"], rtol=0.02)


def test_an_ordinal_model_takes_random_effects(rng):
    judge, x = np.arange(2000) % 50, rng.normal(size=2000)
    liking = x + rng.normal(size=50)[judge] + rng.logistic(size=2000)
    table = pd.DataFrame({"x": x, "judge": judge, "y": np.digitize(liking, [-1, 0.5, 2])})
    fit = ms.fit(table, "ordinal", formula="y ~ x + (1 | judge)")
    assert abs(fit.params["coef"][0] - 1) < 3 * fit.stderr["coef"][0]
    assert fit.variance_components().eval("lower < 1 < upper").all()


@pytest.mark.parametrize("judges", [8, 12, 30])
def test_errors_of_an_ordinal_model_with_short_levels_are_the_likelihoods(rng, judges):
    judge, x = np.repeat(np.arange(judges), 8), np.tile([0.0, 1.0], 4 * judges)
    tastes = 1.5 * special.ndtri((np.arange(judges) + 0.5) / judges)
    y = np.digitize(2.5 * x + tastes[judge] + rng.logistic(size=len(x)), [-1, 1.2, 3.5])
    table = pd.DataFrame({"x": x, "judge": judge, "y": y})
    fit = ms.fit(table, "ordinal", formula="y ~ x + (1 | judge)")
    nodes, masses = special.roots_hermitenorm(40)

    def loss(theta):
        cuts, linear = np.r_[-np.inf, theta[1:4], np.inf], theta[0] * x + theta[4] * nodes[:, None]
        chances = special.expit(cuts[y + 1] - linear) - special.expit(cuts[y] - linear)
        return -np.log(masses @ chances.reshape(40, judges, 8).prod(axis=2)).sum()

    best, steps = optimize.minimize(loss, [2.5, -1, 1.2, 3.5, 1.5]).x, 1e-3 * np.eye(5)
    slope = functools.partial(optimize.approx_fprime, f=loss, epsilon=1e-6)
    hessian = np.array([slope(best + each) - slope(best - each) for each in steps]) / 2e-3
    errors = np.diag(np.linalg.inv(hessian))[:4] ** 0.5
    rows = fit.to_frame().loc[["coef[x]", "cut1", "cut2", "cut3"]]
    assert np.abs(rows["estimate"] - best[:4]).to_numpy() / errors == pytest.approx(0, abs=0.05)
    # The fit's errors are a sandwich, which varies by about a tenth on so few rows.
    assert rows["stderr"].to_numpy() == pytest.approx(errors, rel=0.25)


@pytest.mark.parametrize("model", ["ordinal", "multinomial"])
def test_classes_from_a_file_need_no_formula(cli, tmp_path, survey, model):
    table = survey.assign(code=survey.grade.cat.codes + 1)
    table.to_csv(tmp_path / "survey.csv", index=False)
    flags = "--model", model, "--column", "code", "--covariate", "age", "--json"
    expected = ms.fit(table, model, formula="code ~ age").params
    params = cli("fit", tmp_path / "survey.csv", *flags).json["params"]
    assert params.keys() == expected.keys()
    for name, value in expected.items():
        assert params[name] == pytest.approx(value, rel=1e-3)


def test_a_share_of_wrong_labels_never_swaps_the_classes(rng):
    for _ in range(8):
        x = rng.normal(size=2000)
        y = 1 * ((rng.logistic(3 * x) > 0) ^ (rng.random(2000) < 0.05))
        fit = ms.fit(y, "bernoulli", covariates=x, estimate_contamination=True)
        assert abs(fit.params["coef"][0] - 3) < 4 * fit.stderr["coef"][0]


@pytest.fixture
def graded(rng):
    x = rng.normal(size=400)
    grade = 1 + np.digitize(x + rng.logistic(size=400), [-1, 0, 1])
    return pd.DataFrame({"x": x, "grade": grade, "g": np.repeat(["a", "b"], 200)})


def test_a_group_that_lacks_a_class_says_so_and_keeps_its_cuts_names(graded):
    table = graded[(graded.g == "a") | (graded.grade > 1)]
    alone = ms.fit(table[table.g == "b"], "ordinal", formula="grade ~ x")
    options = {"formula": "grade ~ x", "by": "g"}
    with pytest.warns(ms.MMDWarning, match="1 absent-levels"):
        fits = ms.fit_groups(table, "ordinal", **options).sel(g="b")
    with pytest.warns(ms.MMDWarning, match="1 absent-levels"):
        draws = ms.sample_groups(table, "ordinal", **options).posterior.sel(g="b")
    assert np.isnan(fits["cut1"]) and fits["cut2"] == pytest.approx(alone.params["cut1"])
    assert draws["cut1"].isnull().all()
    assert abs(draws["cut3"].mean() - alone.params["cut2"]) < alone.stderr["cut2"]
    with pytest.warns(ms.MMDWarning, match="1 absent-levels"):
        ms.fit_groups(table, "multinomial", **options)


def test_grades_in_alphabetical_order_are_refused(graded):
    text = graded.assign(grade=graded.grade.map({1: "2", 2: "5", 3: "10", 4: "20"}))
    words = graded.assign(grade=graded.grade.map({1: "low", 2: "mid", 3: "high", 4: "top"}))
    for table, left in ((text.astype({"grade": "category"}), "grade"), (words, "C(grade)")):
        with pytest.raises(ValueError, match="order is not known"):
            ms.fit(table, "ordinal", formula=f"{left} ~ x")
    lazy = dd.from_pandas(text, 2).astype({"grade": "category"})
    slopes = (ms.fit(t, "ordinal", formula="grade ~ x").params["coef"] for t in (lazy, graded))
    assert next(slopes) == pytest.approx(next(slopes))


@pytest.mark.parametrize("model", ["ordinal", "multinomial"])
def test_the_command_predicts_classes_that_are_numbers_or_new(graded, cli, tmp_path, model):
    file, saved, out = (tmp_path / name for name in ("t.csv", "fit.json", "p.csv"))
    graded.to_csv(file, index=False)
    cli("fit", file, "--model", model, "--formula", "grade ~ x", "--save", saved)
    graded.assign(grade=graded.grade.mask(graded.index == 0, 7)).to_csv(file, index=False)
    assert cli("predict", saved, file, "--out", out).status == 0
    written = pd.read_csv(out)
    expected = ms.fit(graded, model, formula="grade ~ x").predict(graded).to_numpy()
    assert written.filter(like="p_").to_numpy() == pytest.approx(expected)
    assert written["outlier_score"].isna().tolist() == [True] + [False] * 399


def test_classes_whose_parameters_would_share_a_name_are_refused(rng):
    table = pd.DataFrame({"x": rng.normal(size=60), "y": ["0", "a/b", "a_b"] * 20})
    with pytest.raises(ValueError, match="both be called 'a_b'"):
        ms.fit(table, "multinomial", formula="y ~ x")
