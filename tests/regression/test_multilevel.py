"""Random effects, absorbed factors and smooths, against dense algebra and quadrature."""

import itertools
import json
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, sparse, special, stats

import mmd_scale as ms
from mmd_scale.cli import main
from mmd_scale.estimation.multilevel import elimination
from mmd_scale.jobs.config import DataJob

WIDE = {"metric": "scores", "bandwidth": 1000}


def table_of(rng, groups=30, size=8):
    g = np.repeat(np.arange(groups), size)
    h, k, x = rng.integers(9, size=len(g)), np.arange(len(g)) % 2, rng.normal(size=len(g))
    effects = rng.normal(size=(4, 2 * groups))
    eta = 1 + 0.5 * x + effects[0, g] + 0.6 * effects[1, g] * x + 0.7 * effects[2, h]
    y = rng.normal(eta + 0.6 * effects[3, 2 * g + k])
    return pd.DataFrame({"y": y, "x": x, "g": g, "h": h, "k": k})


def dummies(labels):
    return pd.get_dummies(labels).to_numpy(float)


def reml(y, x, covariance, start):
    """Return the variances' parameters, the coefficients and their covariance, by dense algebra."""

    def solved(p):
        inverse = np.linalg.inv(covariance(p))
        information = x.T @ inverse @ x
        return inverse, information, np.linalg.solve(information, x.T @ inverse @ y)

    def deviance(p):
        inverse, information, beta = solved(p)
        logs = np.linalg.slogdet(information)[1] - np.linalg.slogdet(inverse)[1]
        return logs + (y - x @ beta) @ inverse @ (y - x @ beta)

    best = optimize.minimize(deviance, start).x
    inverse, information, beta = solved(best)
    return best, beta, np.linalg.inv(information), inverse


@pytest.mark.parametrize("terms", ["(1 | g)", "(1 | g) + (1 | h)", "(1 | g/k)", "(x || g)"])
def test_a_wide_kernel_gives_reml(rng, terms):
    t = table_of(rng, 20)
    first, x = dummies(t.g), np.c_[np.ones(len(t)), t.x]
    second = {"(1 | g) + (1 | h)": dummies(t.h), "(1 | g/k)": dummies(2 * t.g + t.k)}
    second["(x || g)"] = first * t.x.to_numpy()[:, None]
    parts = [np.eye(len(t)), first, *([second[terms]] if terms in second else [])]

    def covariance(p):
        return sum(s**2 * z @ z.T for s, z in zip(p, parts, strict=True))

    deviations, beta, _, inverse = reml(t.y.to_numpy(), x, covariance, np.ones(len(parts)))
    fit = ms.fit(t, formula=f"y ~ x + {terms}", **WIDE)
    found = [fit.params["scale"], *fit.variance_components().estimate]
    assert found == pytest.approx(np.abs(deviations), rel=3e-3)
    assert fit.to_frame().estimate[:2].to_numpy() == pytest.approx(beta, abs=1e-3)
    shrunken = deviations[1] ** 2 * first.T @ inverse @ (t.y - x @ beta)
    effects = fit.effects("g")
    effects = effects.xs("intercept", level="term") if "||" in terms else effects
    assert effects.estimate.to_numpy() == pytest.approx(shrunken, abs=5e-3)
    projected = inverse - inverse @ x @ np.linalg.solve(x.T @ inverse @ x, x.T @ inverse)
    errors = deviations[1] ** 2 - deviations[1] ** 4 * np.diag(first.T @ projected @ first)
    assert effects.stderr.to_numpy() == pytest.approx(errors**0.5, rel=0.05)


def test_correlated_slopes_give_reml_in_any_units(rng):
    t = table_of(rng, 20)
    x, same = np.c_[np.ones(len(t)), t.x], dummies(t.g) @ dummies(t.g).T

    def effects(p):
        return (factor := np.array([[p[1], 0], [p[2], p[3]]])) @ factor.T

    best, *_ = reml(
        t.y, x, lambda p: p[0] ** 2 * np.eye(len(t)) + same * (x @ effects(p) @ x.T), [1, 1, 0, 1]
    )
    fit, wanted = ms.fit(t, formula="y ~ x + (1 + x | g)", **WIDE), np.diag(effects(best)) ** 0.5
    assert fit.variance_components().estimate.to_numpy() == pytest.approx(wanted, rel=3e-3)
    assert fit.correlations().estimate.item() == pytest.approx(
        effects(best)[0, 1] / wanted.prod(), abs=5e-3
    )
    other = ms.fit(t.assign(x=2000 + t.x, y=1e6 * t.y + 1e9), formula="y ~ x + (x | g)", **WIDE)
    assert other.variance_components().estimate.iloc[1] == pytest.approx(1e6 * wanted[1], rel=3e-3)


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_counts_are_near_the_maximum_likelihood_by_quadrature(rng, family):
    x, g = rng.normal(size=(150, 8)), np.arange(150).repeat(8)
    eta = 0.2 + 0.5 * x + 0.8 * rng.normal(size=(150, 1))
    y = rng.poisson(np.exp(eta)) if family == "poisson" else 1 * (rng.logistic(eta) > 0)
    masses = stats.norm.pdf(nodes := np.linspace(-5, 5, 301))

    def deviance(p):
        own = p[0] + p[1] * x + p[2] * nodes[:, None, None]
        logs = y * own - (np.exp(own) if family == "poisson" else np.logaddexp(0, own))
        return -special.logsumexp(logs.sum(axis=2), 0, masses[:, None]).sum()

    best = optimize.minimize(deviance, [0, 0, 1])
    t = pd.DataFrame({"y": y.ravel(), "x": x.ravel(), "g": g})
    fit = ms.fit(t, family, formula="y ~ x + (1 | g)", **WIDE)
    found = [*fit.to_frame().estimate, fit.variance_components().estimate.item()]
    assert (np.abs(found - best.x) < 0.3 * np.diag(best.hess_inv) ** 0.5).all()


@pytest.mark.parametrize("spoil", [lambda y: y + 20, lambda y: 0 * y - 9999, lambda y: y + 1e12])
@pytest.mark.parametrize("terms", ["(1 | g)", "(x | g) + (1 | h)", "(1 | g/k)"])
def test_bad_rows_and_bad_groups_move_nothing_and_are_scored(rng, terms, spoil):
    t = table_of(rng, 60, 12)
    group, row = t.g < 5, rng.random(len(t)) < 0.08
    spoilt, formula = t.assign(y=t.y.where(~(group | row), spoil(t.y))), f"y ~ x + {terms}"
    with warnings.catch_warnings(action="ignore"):  # some of the formulas lack a term
        fit, good = (ms.fit(each, formula=formula) for each in (spoilt, t[~(group | row)]))
    assert fit.converged
    assert ((fit.to_frame() - good.to_frame()).estimate.abs() < 0.6 * good.to_frame().stderr).all()
    assert fit.variance_components().estimate.to_numpy() == pytest.approx(
        good.variance_components().estimate.to_numpy(), rel=0.08
    )
    scores = fit.effects("g").outlier_score.groupby("g").first()
    assert scores[:5].min() > 0.9 > scores[5:].quantile(0.95)
    assert fit.outlier_scores(spoilt)[row & ~group].min() > 0.99


def test_the_rows_of_a_far_level_that_is_kept_do_not_stand_apart(rng):
    g = np.repeat(np.arange(100), 5)
    effects = np.r_[stats.norm.ppf((np.arange(99) + 0.5) / 99), 4.5]
    t = pd.DataFrame({"g": g, "y": rng.normal(effects[g], 0.3)})
    fit = ms.fit(t, formula="y ~ (1 | g)")
    assert fit.params["intercept"] == pytest.approx(t.y.mean(), abs=1e-3)
    assert not fit.apart(t).any()


def test_a_variance_of_zero_is_zero_and_its_posterior_mixes(rng):
    t = pd.DataFrame({"y": rng.normal(size=200), "g": np.arange(200) % 20})
    t["y"] -= 0.6 * t.groupby("g").y.transform("mean")
    fit = ms.fit(t, formula="y ~ 1 + (1 | g)")
    estimate, lower, upper = fit.variance_components().loc["g", "intercept"]
    assert estimate == lower == 0 < upper < 0.5 and "zero-variance" in fit.note_codes
    draws = ms.sample(t, formula="y ~ 1 + (1 | g)").posterior["sd"].values.ravel()
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.06
    assert np.quantile(draws, 0.025) < 0.02 and np.quantile(draws, 0.95) < upper


def test_the_interval_and_the_posterior_of_a_variance_are_those_of_an_analysis_of_variance(rng):
    g = np.arange(8).repeat(100)
    t = pd.DataFrame({"y": rng.normal(rng.normal(size=8)[g]), "g": g})
    between, noise = t.groupby("g").y.mean().var(), t.groupby("g").y.var().mean() / 100
    fit = ms.fit(t, formula="y ~ (1 | g)", **WIDE)
    ends = (7 * between / stats.chi2(7).ppf([0.975, 0.025]) - noise) ** 0.5
    assert fit.variance_components().to_numpy()[0, 1:] == pytest.approx(ends, rel=0.06)
    margin = fit.to_frame().upper.iloc[0] - fit.params["intercept"]
    assert margin == pytest.approx(stats.t(7).ppf(0.975) * (between / 8) ** 0.5, rel=0.03)
    prior, grid = stats.halfnorm(scale=0.3), np.linspace(0, 3, 3000)
    density = (
        prior.pdf(grid) * (grid**2 + noise) ** -3.5 * np.exp(-3.5 * between / (grid**2 + noise))
    )
    tree = ms.sample(t, formula="y ~ (1 | g)", prior={"sd[g]": prior}, **WIDE)
    assert tree.posterior["sd"].mean() == pytest.approx(grid @ density / density.sum(), rel=0.03)


@pytest.mark.filterwarnings("ignore:1 of the 2 rows have a level")
def test_predictions_serve_new_levels_and_survive_saving(rng):
    t = table_of(rng).assign(g=lambda t: pd.Timestamp("2020-01-01") + pd.to_timedelta(t.g, "D"))
    fit = ms.fit(t, formula="y ~ s(x) + (x | g) + (1 | h)")
    new = pd.DataFrame({"x": 0.0, "g": pd.to_datetime(["2020-01-03", "2030-01-01"]), "h": 2})
    with pytest.warns(ms.MMDWarning, match="1 of the 2 rows have a level of 'g'"):
        found = fit.predict(new, interval="mean")
    effect = fit.effects("g").estimate[new.g[0], "intercept"]
    assert found.estimate[0] - found.estimate[1] == pytest.approx(effect)
    widths = found.upper - found.lower
    assert (
        widths[1] > 3.9 * fit.variance_components().estimate.iloc[0] and widths[1] > 1.3 * widths[0]
    )
    again = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict())))
    assert repr(again) == repr(fit)
    for rows in (new, new.astype({"g": str, "h": str})):
        pd.testing.assert_frame_equal(again.predict(rows, interval="mean"), found)
    assert again.outlier_scores(t) == pytest.approx(fit.outlier_scores(t))
    drawn = ms.posterior_predictive(ms.sample(t, formula="y ~ s(x) + (x | g) + (1 | h)"), new)
    response = fit.predict(new, interval="response")
    assert drawn.std(("chain", "draw")).values == pytest.approx(
        (response.upper - response.lower) / 3.92, rel=0.12
    )


def test_a_dask_table_in_any_order_gives_the_same_fit(rng):
    t = table_of(rng, 200, 60).assign(g=lambda t: 2**60 + t.g, h=lambda t: "h" + t.h.astype(str))
    formula = "y ~ x + (x | g) + (1 | h) + (1 | g:k)"
    first, second = (
        ms.fit(rows, formula=formula)
        for rows in (t, dd.from_pandas(t.sample(frac=1, random_state=0).reset_index(drop=True), 5))
    )
    assert (
        (first.to_frame() - second.to_frame()).estimate.abs() < 0.05 * first.to_frame().stderr
    ).all()
    assert second.effects("g").estimate.to_numpy() == pytest.approx(
        first.effects("g").estimate.to_numpy(), abs=0.01
    )
    assert second.effects("g").index[-1][0] == 2**60 + 199


@pytest.mark.parametrize("most_dense", [2000, 5])
def test_absorbed_factors_give_least_squares_with_dummies(rng, monkeypatch, most_dense):
    monkeypatch.setattr(elimination, "MOST_DENSE", most_dense)
    t = table_of(rng, 60).assign(y=lambda t: t.y + 1e4 * (t.g % 7), x=lambda t: t.x + t.h)
    others = np.c_[dummies(t.g), dummies(t.h)]
    x, y = (v - others @ np.linalg.lstsq(others, v)[0] for v in (t.x.to_numpy(), t.y.to_numpy()))
    residuals = y - (slope := x @ y / (x @ x)) * x
    fit = ms.fit(t, formula="y ~ x", absorb=["g", "h"], clusters="g", **WIDE)
    assert fit.params["coef"][0] == pytest.approx(slope, abs=1e-4)
    assert fit.params["scale"] == pytest.approx(
        (residuals @ residuals / (480 - 69)) ** 0.5, rel=2e-3
    )
    error = np.linalg.norm(np.bincount(t.g, x * residuals)) / (x @ x)
    assert fit.stderr["coef"][0] == pytest.approx(error, rel=0.05)
    by_values = ms.fit(
        t.y.to_numpy(), covariates=t[["x"]].to_numpy(), absorb=t[["g", "h"]].to_numpy(), **WIDE
    )
    assert by_values.params["coef"][0] == pytest.approx(slope, abs=1e-4)


@pytest.mark.parametrize("clusters", [None, "g"])
def test_an_absorbed_factor_leaves_the_intercept_the_error_of_the_random_effects(rng, clusters):
    t = table_of(rng)  # in which k is balanced, so that its mean effect is the intercept of dummies
    absorbed = ms.fit(t, formula="y ~ x + (1 | g)", absorb="k", clusters=clusters)
    listed = ms.fit(t, formula="y ~ x + I(k - 0.5) + (1 | g)", clusters=clusters)
    assert absorbed.stderr["intercept"] == pytest.approx(listed.stderr["intercept"], rel=0.02)
    ours, wanted = (fit.predict(t[:5], interval="mean") for fit in (absorbed, listed))
    assert list(ours.upper - ours.lower) == pytest.approx(
        list(wanted.upper - wanted.lower), rel=0.1
    )


@pytest.mark.parametrize("design", ["crossed", "nested but for a row", "slopes", "absorbed"])
def test_a_factor_that_holds_a_large_crossed_one_keeps_its_variance(rng, monkeypatch, design):
    """The approximation for large factors is set beside the dense elimination of the same rows."""
    t = pd.DataFrame({"a": rng.integers(300, size=2400), "x": rng.normal(size=2400)})
    t["b"] = t.a // 2 if design == "nested but for a row" else rng.integers(200, size=2400)
    t["c"] = t.b // 5
    t.loc[0, "b"] = 77 if design == "nested but for a row" else t.b[0]
    effects = sum(rng.normal(size=300)[t[name]] for name in "abc")
    t["y"] = rng.normal(t.x * (1 + rng.normal(size=200)[t.b] * (design == "slopes")) + effects)
    model = {"formula": f"y ~ x + (1 | a) + ({'x' if design == 'slopes' else 1} | b) + (1 | c)"}
    if design == "absorbed":
        model = {"formula": "y ~ x", "absorb": ["a", "b", "c"]}
    exact = ms.fit(t, **model)
    monkeypatch.setattr(elimination, "MOST_DENSE", 50)
    approximate = ms.fit(t, **model)
    tables = ["to_frame"] if design == "absorbed" else ["to_frame", "variance_components"]
    for table in tables:
        ours, dense = (getattr(fit, table)() for fit in (approximate, exact))
        errors = (dense.upper - dense.lower) / 3.92
        assert (abs(ours.estimate - dense.estimate) < 0.25 * errors).all()


def test_an_absorbed_level_whose_rows_were_all_omitted_has_no_prediction(rng):
    t = table_of(rng, 20).assign(y=lambda t: t.y.mask(t.g == 2))
    fit = ms.fit(t, formula="y ~ x", absorb="g", nan_policy="omit")
    assert (np.isnan(fit.predict(t)) == (t.g == 2)).all()
    assert fit.average_effects(t, "x").estimate.item() == pytest.approx(fit.params["coef"][0])


def test_two_factors_of_clusters_add_their_variances_less_that_of_their_pairs(rng):
    a, b = rng.integers(60, size=(2, 6000))
    x, noise = (
        rng.normal(size=60)[a] + rng.normal(size=60)[b] + rng.normal(size=6000) for _ in "xy"
    )
    t = pd.DataFrame({"x": x, "y": x + noise, "a": a, "b": b})
    one = [
        ms.fit(t, formula="y ~ x", clusters=c, **WIDE).stderr["coef"][0] ** 2
        for c in (a, b, 60 * a + b)
    ]
    for clusters in (["a", "b"], t[["a", "b"]]):
        both = ms.fit(t, formula="y ~ x", clusters=clusters, **WIDE)
        assert both.stderr["coef"][0] ** 2 == pytest.approx(one[0] + one[1] - one[2], rel=0.01)


@pytest.mark.parametrize(("most_dense", "error"), [(2000, 1e-9), (20, 0.06)])
def test_elimination_matches_a_dense_inverse(rng, monkeypatch, most_dense, error):
    monkeypatch.setattr(elimination, "MOST_DENSE", most_dense)
    fine = rng.integers(80, size=1500)
    codes, widths = (
        [fine // 4, fine, rng.integers(50, size=1500), rng.integers(4, size=1500)],
        [2, 1, 2, 1],
    )
    parts = [
        linalg.khatri_rao(dummies(c).T, rng.normal(1, size=(q, 1500))).T
        for c, q in zip(codes, widths, strict=True)
    ]
    matrix = np.hstack(parts).T @ np.hstack(parts) + 3 * np.eye(224)
    places = np.split(np.arange(224), [40, 120, 220])
    by_level = [each.reshape(-1, q) for each, q in zip(places, widths, strict=True)]
    found = elimination.Elimination(
        [matrix[each[:, :, None], each[:, None]] - 3 * np.eye(each.shape[1]) for each in by_level],
        [np.tile(3 * np.eye(each.shape[1]), (len(each), 1, 1)) for each in by_level],
        {
            (a, b): sparse.coo_array(matrix[np.ix_(places[a], places[b])])
            for a, b in itertools.combinations(range(4), 2)
        },
    )
    right = rng.normal(size=(224, 2))
    solved = np.vstack([each.reshape(-1, 2) for each in found.solve([right[k] for k in by_level])])
    assert solved == pytest.approx(np.linalg.solve(matrix, right), abs=1e-7)
    diagonal = np.concatenate([np.einsum("jaa->ja", each).ravel() for each in found.diagonal()])
    assert diagonal[:220] == pytest.approx(
        np.diag(np.linalg.inv(matrix))[:220], rel=max(error, 1e-9) * 4
    )


def test_a_smooth_is_the_spline_that_reml_chooses(rng):
    from scipy.interpolate import CubicSpline

    x = rng.random(200)
    t = pd.DataFrame({"x": x, "y": rng.normal(np.sin(7 * x), 0.4)})
    spline = CubicSpline(np.quantile(x, np.linspace(0, 1, 12)), np.eye(12), bc_type="natural")
    bends = spline(np.linspace(x.min(), x.max(), 20001), 2)
    shape = spline(x) @ np.linalg.pinv(bends.T @ bends / 20001, 1e-10) @ spline(x).T
    line = np.c_[np.ones(200), x]
    best, beta, _, inverse = reml(
        t.y, line, lambda p: np.exp(p[0]) * np.eye(200) + np.exp(p[1]) * shape, [-2, 5]
    )
    fit = ms.fit(t, formula="y ~ s(x, k=12)", **WIDE)
    assert fit.predict(t) == pytest.approx(
        t.y - np.exp(best[0]) * inverse @ (t.y - line @ beta), abs=2e-3
    )
    projected = inverse - inverse @ line @ np.linalg.solve(
        line.T @ inverse @ line, line.T @ inverse
    )
    assert fit.edf["s(x, k=12)"] == pytest.approx(
        199 - np.exp(best[0]) * np.trace(projected), abs=0.05
    )


def test_smooths_by_a_factor_on_a_circle_and_of_the_spread_resist_outliers(rng):
    n = 4000
    t = pd.DataFrame(
        {"x": rng.random(n), "hour": rng.integers(24, size=n), "g": rng.choice([*"ab"], n)}
    )
    mean = np.where(t.g == "a", np.sin(9 * t.x), 2 * t.x) + np.sin(t.hour * np.pi / 12)
    spread = 0.3 * np.exp(np.sin(6 * t.x) / 2)
    t["y"] = np.where(rng.random(n) < 0.1, -9999, rng.normal(mean, spread))
    fit = ms.fit(t, formula=["y ~ s(x, by=g) + s(hour, bs='cc')", "scale ~ s(x)"])
    assert np.std(fit.predict(t) - mean) < 2 * 0.3 * (sum(fit.edf.values()) / n) ** 0.5
    assert fit.edf["s(x):g[a]"] > 6 > 3 > fit.edf["s(x):g[b]"] and fit.edf["scale: s(x)"] > 3
    ends = fit.predict(pd.DataFrame({"x": 0.5, "g": "a", "hour": [0, 24, 23]}))
    assert ends[0] == pytest.approx(ends[1]) and ends[0] - ends[2] == pytest.approx(0.26, abs=0.1)
    quantiles = fit.predict(t, quantiles=[0.5, stats.norm.cdf(1)]).estimate.unstack()
    assert np.std(np.log((quantiles.iloc[:, 1] - quantiles[0.5]) / spread)) < 0.06


def test_counts_are_repeated_rows_and_the_scale_of_weights_does_not_matter(rng):
    t = table_of(rng).assign(n=lambda t: 1 + t.index % 3)
    formula, options = "y ~ x + (x | g)", {"serial": False, **WIDE}
    counted, repeated = (
        ms.fit(t, formula=formula, counts="n", **options),
        ms.fit(t.loc[t.index.repeat(t.n)], formula=formula, **options),
    )
    pd.testing.assert_frame_equal(
        counted.variance_components(), repeated.variance_components(), rtol=5e-3
    )
    first, second = (ms.fit(t, formula=formula, weights=w * t.n) for w in (1, 1e6))
    pd.testing.assert_frame_equal(first.to_frame(), second.to_frame(), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"formula": "y ~ x * (1 | g)"}, "added to the other terms"),
        ({"formula": "y ~ x + 1 | g"}, "stand in brackets"),
        ({"formula": "y ~ (1 | gg)"}, "'gg', which the table lacks"),
        ({"formula": "y ~ (1 | g) + (x | g)"}, "random intercept twice"),
        ({"formula": "y ~ x + (I(x + 1e9) | g)"}, "Subtract a typical value"),
        ({"formula": "y ~ (1 | g:h)", "absorb": "h:g"}, "named once more"),
        ({"formula": "y ~ (1 | log(g))"}, "is no column"),
        ({"formula": ["y ~ x", "scale ~ (1 | g)"]}, "for the first formula"),
        ({"formula": "y ~ s(x, h)"}, "one covariate"),
        ({"formula": "y ~ exp(s(x))"}, "cannot stand inside"),
        ({"formula": "y ~ s(x, m=2)"}, "no argument 'm'"),
        ({"formula": "y ~ s(k)"}, "three different values"),
        ({"formula": "y ~ (1 | g)", "absorb": "g"}, "give it once"),
        ({"formula": "y ~ x + I(g % 3)", "absorb": "g"}, "does not vary within"),
        ({"formula": "y ~ (1 | g)", "metric": "response"}, "random effects needs the metric"),
        ({"formula": "y ~ x", "clusters": ["g", "h"], "serial": True}, "two factors"),
    ],
)
def test_what_cannot_be_fitted_is_refused_by_name(rng, options, cause):
    with pytest.raises(ValueError, match=cause):
        ms.fit(table_of(rng), **options)


def test_groups_flags_and_configurations(rng, tmp_path, capsys):
    t = table_of(rng, 40).assign(part=lambda t: t.g % 2)
    formula = "y ~ s(x, k=5) + (x | g)"
    alone = ms.fit(t[t.part == 1], formula=formula, absorb="h")
    groups = ms.fit_groups(t, by="part", formula=formula, absorb="h")
    assert groups["coef"].sel(part=1).values == pytest.approx(alone.params["coef"])
    tree = ms.sample_groups(t, by="part", formula=formula, draws=100)
    assert tree.posterior["sd"].shape == (2, 4, 100, 2) and (tree.posterior["sd"] > 0).all()
    t.to_csv(path := tmp_path / "t.csv", index=False)
    options = {"absorb": "h", "clusters": ["g", "h"]}
    flags = ["--absorb", "h", "--clusters", "g", "--clusters", "h"]
    with pytest.raises(SystemExit, match="0"):
        main(["fit", str(path), "--formula", formula, "--json", *flags])
    with warnings.catch_warnings(action="ignore"):  # of the few clusters
        wanted = ms.fit(t, formula=formula, **options)
    assert json.loads(capsys.readouterr().out)["stderr"]["coef"] == pytest.approx(
        wanted.stderr["coef"], rel=1e-6
    )
    job = DataJob.model_validate({"data": {"path": str(path)}, "formula": formula, **options})
    assert job.request.absorb == ["h"] and list(job.request.row_metadata.values()) == ["g", "h"]


def test_a_spline_for_each_level_is_packed_and_is_least_squares(rng):
    import statsmodels.formula.api as smf

    t = pd.DataFrame({"g": np.repeat(list("abcdefghijkl"), 150), "z": rng.random(1800)})
    t["y"] = rng.normal(np.sin(3 * t.z + t.index // 150), 0.3)
    fit = ms.fit(t, formula="y ~ g + g:bs(z, df=4)")
    saved = ms.Fit.from_dict(fit.to_dict())
    expected = smf.ols("y ~ g + g:bs(z, df=4)", t).fit().fittedvalues
    assert fit._model.design.packing
    for each in (fit, saved):
        assert np.ravel(each.predict(t)) == pytest.approx(expected, abs=1e-4)


def test_smooths_for_each_level_are_the_same_packed_or_not(rng, monkeypatch):
    t = pd.DataFrame({"g": np.repeat(list("abcdefghi"), 80), "z": rng.random(720)})
    t["y"] = rng.normal(np.sin(5 * t.z + t.index // 80), 0.3)
    packed = ms.fit(t, formula="y ~ g + s(z, by=g, k=8)")
    monkeypatch.setattr("mmd_scale.design.encoding.WIDE", 10**6)
    dense = ms.fit(t, formula="y ~ g + s(z, by=g, k=8)")
    assert packed._model.design.packing and not dense._model.design.packing
    saved = ms.Fit.from_dict(packed.to_dict())
    assert np.ravel(saved.predict(t)) == pytest.approx(np.ravel(dense.predict(t)), abs=3e-3)


def test_a_smooth_takes_values_that_differ_by_rounding_as_one(rng):
    before, change = rng.uniform(1, 5, 300), rng.integers(1, 8, 300) / 10
    table = pd.DataFrame({"before": before, "after": before + change, "change": change})
    table["y"] = rng.normal(3 * np.sin(8 * change))
    rough, exact = (ms.fit(table, formula=f"y ~ s({x})") for x in ("after - before", "change"))
    assert np.ravel(rough.predict(table)) == pytest.approx(np.ravel(exact.predict(table)), abs=1e-4)


@pytest.mark.filterwarnings("ignore:the loss is flat")
@pytest.mark.parametrize("code", [-99, 9999])
def test_a_smooth_leaves_out_a_code_in_its_covariate(rng, code):
    x = rng.normal(size=300)
    table = pd.DataFrame({"x": x, "y": rng.normal(np.sin(2 * x), 0.2)})
    good = table[4:]
    coded = ms.fit(table.assign(x=table.x.mask(table.index < 4, code)), formula="y ~ s(x)")
    expected = ms.fit(good, formula="y ~ s(x)").predict(good)
    np.testing.assert_allclose(coded.predict(good), expected, atol=0.02)  # a tenth of the noise


def test_a_smooth_follows_a_highest_dose_far_from_the_others(rng):
    dose = np.repeat([0, 1, 2, 3, 100.0], 40)
    table = pd.DataFrame({"dose": dose, "y": rng.normal(np.log1p(dose), 0.2)})
    fit = ms.fit(table, formula="y ~ s(dose)")
    assert fit.predict(table)[-1] == pytest.approx(np.log(101), abs=4 * 0.2 / np.sqrt(40))


def test_a_spline_of_the_weights_themselves_is_fitted(rng):
    for _ in range(5):  # most rows of its columns lie on a curve, where their scatter collapses
        table = pd.DataFrame({"w": rng.uniform(1, 2, 400), "y": rng.normal(size=400)})
        assert ms.fit(table, formula="y ~ bs(w, df=4)", weights="w").contamination < 0.01


def test_a_smooth_is_the_same_beside_a_code_of_four_or_nine_digits(rng):
    x = rng.normal(size=300)
    table = pd.DataFrame({"x": x, "y": rng.normal(np.sin(2 * x), 0.2)})
    near, far = (
        ms.fit(table.assign(x=np.r_[[code] * 4, x[4:]]), formula="y ~ s(x)").predict(table[4:])
        for code in (9999, 999_999_999)
    )
    assert far == pytest.approx(near, abs=0.01)


@pytest.mark.parametrize(("period", "start"), [(7, 0), (12, 1), (24, 0.5), (7, 19_723)])
def test_a_cycle_through_many_periods_of_whole_steps(rng, period, start):
    time = start + np.arange(420.0)
    curve = np.sin(2 * np.pi * time / period)
    table = pd.DataFrame({"time": time, "y": rng.normal(curve, 0.3)})
    fit = ms.fit(table, formula=f"y ~ s(time, period={period})")
    assert np.abs(fit.predict(table) - curve).max() < 4 * 0.3 / np.sqrt(420 / period)


@pytest.mark.parametrize(("rows", "smooths"), [(24, 1), (32, 3), (40, 4)])
def test_smooths_with_about_as_many_columns_as_rows_find_the_noise(rng, rows, smooths):
    for _ in range(4):
        t = pd.DataFrame(rng.random((rows, smooths)), columns=list("abcd"[:smooths]))
        formula = "y ~ " + " + ".join(f"s({name})" for name in t)
        fit = ms.fit(t.assign(y=rng.normal(np.sin(6 * t.a), 0.2)), formula=formula)
        freedom = rows - 1 - sum(fit.edf.values())
        assert fit.converged and freedom > rows / 3
        assert abs(np.log(fit.params["scale"] / 0.2)) < 4 / np.sqrt(2 * freedom)
