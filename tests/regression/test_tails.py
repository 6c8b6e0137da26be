"""A fit is that of statsmodels or SciPy, less any rows that stand apart."""

import json
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

import mmd_scale as ms
from mmd_scale.regression import neighbours

GLM = {
    "normal": sm.families.Gaussian(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
    "bernoulli": sm.families.Binomial(),
}
#: Honest responses that the family does not describe, from a linear predictor.
MISFITS = {
    "skewed noise": ("normal", lambda rng, eta: eta + rng.lognormal(size=len(eta))),
    "uneven spread": ("normal", lambda rng, eta: rng.normal(eta, np.exp(eta))),
    "three answers": ("normal", lambda rng, eta: np.digitize(rng.logistic(eta), [1.2, 2.8])),
    "a rare 1": ("normal", lambda rng, eta: rng.logistic(eta) > 4.5),
    "mostly zeros": ("normal", lambda rng, eta: rng.gamma(2, 40 * np.exp(eta)) * _some(rng, eta)),
    "Lomax": ("gamma", lambda rng, eta: np.exp(eta) * rng.pareto(2.5, len(eta))),
    "lognormal": ("gamma", lambda rng, eta: rng.lognormal(eta)),
    "overdispersed": ("poisson", lambda rng, eta: rng.poisson(rng.gamma(0.5, 2 * np.exp(eta)))),
    "large counts": ("poisson", lambda rng, eta: rng.poisson(rng.gamma(3, 1e5 * np.exp(eta)))),
    "extra zeros": (
        "poisson",
        lambda rng, eta: rng.poisson(rng.gamma(3, 3, len(eta))) * _some(rng, eta),
    ),
}


def _some(rng, eta):
    return rng.random(len(eta)) < 0.3


def coefficients(fit):
    return np.r_[fit.params["intercept"], fit.params["coef"]]


def usual(family, x, y):
    return sm.GLM(y, sm.add_constant(x), GLM[family]).fit(cov_type="HC0", tol=1e-12)


def gap_in_errors(fit, peer):
    return np.abs((coefficients(fit) - peer.params) / peer.bse).max()


@pytest.mark.parametrize("coded", [False, True])
@pytest.mark.parametrize("kind", MISFITS)
@pytest.mark.filterwarnings("ignore:the rows are rounded")
def test_a_misfit_is_no_contamination(rng, kind, coded):
    (family, draw), x = MISFITS[kind], rng.normal(size=2000)
    y = 1.0 * draw(rng, 1 + 0.5 * x)
    bad = coded & (np.arange(2000) % 10 == 0)
    spoilt = np.where(bad, np.round(30 * y.max()), y)
    fit = ms.fit(spoilt, family, covariates=x)
    peer = usual(family, x[~bad], y[~bad])
    assert fit.converged and gap_in_errors(fit, peer) < 2
    assert fit.apart(spoilt, x)[bad].all() and fit.contamination < bad.mean() + 0.003
    assert fit.stderr["coef"][0] == pytest.approx(peer.bse[1], rel=0.3)


@pytest.mark.parametrize("family", GLM)
def test_clean_rows_give_the_usual_fit_exactly(rng, family):
    x = rng.normal(size=(500, 2))
    eta = 1 + x @ [0.5, -0.3]
    y = {
        "normal": rng.normal(eta),
        "poisson": rng.poisson(np.exp(eta)),
        "gamma": rng.gamma(3, np.exp(eta) / 3),
        "bernoulli": 1.0 * (rng.logistic(eta) > 0),
    }[family]
    fit, peer = ms.fit(y, family, covariates=x), usual(family, x, y)
    assert gap_in_errors(fit, peer) < 1e-4 and (fit.rung, fit.contamination) == (4, 0)
    assert "No rows stand apart." in repr(fit)
    if family == "normal":
        assert fit.params["scale"] == pytest.approx(peer.scale**0.5, rel=1e-5)


def test_trimming_describes_the_bulk(rng):
    x = rng.normal(size=3000)
    y = x + rng.lognormal(size=3000)
    with pytest.warns(ms.MMDWarning):
        bulk = ms.fit(y, covariates=x, tails="trim")
    assert bulk.rung < 4 and bulk.params["intercept"] < np.median(y - x) < np.mean(y - x)
    with pytest.raises(ValueError, match="tails"):
        ms.fit(y, covariates=x, tails="cut")


@pytest.mark.parametrize("kind", ["shift", "noise", "unit", "cloud"])
def test_near_bad_rows_are_still_resisted(rng, kind):
    """Of 200 groups of 100 rows, against least squares on the good rows."""
    x, noise = rng.normal(size=(2, 200, 100))
    y = 20 + 2 * x + noise
    best = np.array([np.polyfit(a[10:], b[10:], 1) for a, b in zip(x, y, strict=True)])
    if kind == "cloud":
        x[:, :10], y[:, :10] = rng.normal([[[4.5]], [[25]]], 0.3, (2, 200, 10))
    else:
        y[:, :10] += {"shift": 5, "noise": 9 * noise[:, :10], "unit": 9 * y[:, :10]}[kind]
    table = pd.DataFrame({"x": x.ravel(), "y": y.ravel(), "key": np.arange(200).repeat(100)})
    fits = ms.fit_groups(table, by="key", formula="y ~ x", serial=False)
    ours = np.c_[fits["coef"], fits["intercept"]]
    assert np.linalg.norm(ours - [2, 20]) < 1.5 * np.linalg.norm(best - [2, 20])


def test_two_long_tails_take_the_more_precise_kernel(rng):
    x = rng.normal(size=3000)
    y = x + rng.standard_t(2.5, 3000)
    fit = ms.fit(y, covariates=x)
    assert fit.rung < 4 and fit.stderr["coef"][0] < 0.85 * usual("normal", x, y).bse[1]


def test_a_skewed_covariate_is_no_leverage_point(rng):
    x = rng.lognormal(0, 1.3, 1000)
    y = rng.poisson(2 + np.sqrt(x))  # which is not the fitted relation
    assert gap_in_errors(ms.fit(y, "poisson", covariates=x), usual("poisson", x, y)) < 1e-3


@pytest.mark.parametrize("shift", [0, 100])
@pytest.mark.parametrize(("n", "p"), [(8, 1), (20, 3), (100, 25)])
@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
def test_few_rows_cover(rng, n, p, shift):
    count, names = round(200 / p**0.5), [f"x{k}" for k in range(p)]
    table = pd.DataFrame(rng.normal(size=(count * n, p)), columns=names)
    table["y"] = rng.normal(table["x0"]) + shift * (table.index % n < max(n // 10, 1))
    table["key"] = table.index // n
    fits = ms.fit_groups(table, by="key", formula="y ~ " + " + ".join(names))
    for name in ("coef", "scale"):
        low, high = (
            fits[f"{name}_{end}"].values.reshape(count, -1)[:, 0] for end in ("lower", "upper")
        )
        assert ((low < 1) & (high > 1)).mean() > 0.95 - 3 * (0.95 * 0.05 / count) ** 0.5


def test_no_kernel_collapses_on_four_rows_to_a_coefficient(rng):
    x = rng.normal(size=(100, 25))
    y = rng.normal(x[:, 0])
    for tails in ("keep", "trim"):
        fit = ms.fit(y, covariates=x, tails=tails)
        assert fit.params["scale"] == pytest.approx(usual("normal", x, y).scale ** 0.5, rel=0.2)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", ["weibull_min", "lognorm"])
def test_one_row_in_a_hundred_is_enough_events(rng, family, side):
    x, law = rng.normal(size=4000), getattr(stats, family)
    life = law(1.5, scale=np.exp(5 + 0.3 * x)).rvs(random_state=rng)
    limit = np.quantile(life, 0.01 if side == "right" else 0.99)
    hidden = life > limit if side == "right" else life < limit
    y = np.where(hidden, limit, life)

    def cost(v):
        fitted = law(np.exp(v[2]), scale=np.exp(v[0] + v[1] * x))
        beyond = fitted.logsf(y) if side == "right" else fitted.logcdf(y)
        return -np.where(hidden, beyond, fitted.logpdf(y)).sum()

    best = optimize.minimize(cost, [5, 0.3, 0.4], method="Nelder-Mead", tol=1e-6).x
    fit = ms.fit(y, family, covariates=x, censored=np.where(hidden, side, "none"))
    errors = np.r_[fit.stderr["intercept"], fit.stderr["coef"]]
    assert (np.abs(coefficients(fit) - best[:2]) < 0.05 * errors).all()
    assert fit.events == 40 and "40 events" in repr(fit) and fit.contamination == 0


def test_a_law_of_few_events_leaves_out_codes_that_it_could_reach(rng):
    life = 365 * rng.weibull(2, 5000)
    y = np.where(np.arange(5000) < 500, 999, np.minimum(life, 73))
    fit = ms.fit(y, "weibull_min", censored=life > 73, serial=False)
    good = stats.CensoredData.right_censored(y[500:], life[500:] > 73)
    assert fit.params["c"] == pytest.approx(stats.weibull_min.fit(good, floc=0)[0], rel=0.002)
    assert "500 of the rows (10%) stand apart" in repr(fit)


def test_all_the_rows_say_where_a_tail_ends_in_one_pass(rng):
    """The pilot holds a tenth of the rows, and so few of the furthest and few of the bad ones."""
    table = pd.DataFrame({"x": rng.normal(size=300_000)})
    table["y"] = np.exp(0.2 * table["x"]) * rng.pareto(2.5, len(table))
    bad = table.index % 50_000 == 7
    table.loc[bad, "y"] = rng.uniform(1e6, 2e6, bad.sum())
    fit = ms.fit(table, "gamma", formula="y ~ x")
    assert (
        gap_in_errors(fit, usual("gamma", table["x"].values[~bad], table["y"].values[~bad])) < 0.05
    )
    assert fit.passes == 2 and (fit.apart(table) == bad).all()
    assert fit.contamination == pytest.approx(bad.mean())
    lazy = ms.fit(dd.from_pandas(table, 7), "gamma", formula="y ~ x")
    assert coefficients(lazy) == pytest.approx(coefficients(fit), rel=1e-7)
    again = ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict())))
    assert repr(again) == repr(fit) and (again.apart(table) == bad).all()


def test_tails_is_a_flag_and_goes_with_groups_and_posteriors(cli, rng, tmp_path):
    table = pd.DataFrame({"x": rng.normal(size=600), "key": np.arange(600) % 2})
    table["y"] = rng.normal(table["x"])
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    for tails, top in (("keep", True), ("trim", False)):
        options = {"formula": "y ~ x", "tails": tails}
        fit = ms.fit(table, **options)
        printed = cli("fit", path, "--formula", "y ~ x", "--tails", tails, "--json").json
        assert (fit.rung == 4) == top and printed["rung"] == fit.rung
        assert ms.sample(table, draws=200, **options).attrs["rung"] == fit.rung
        groups, first = ms.fit_groups(table, by="key", **options), ms.fit(table[::2], **options)
        assert groups["coef"].values[0] == pytest.approx(first.params["coef"], rel=1e-6)


def bell(x, height, centre, width, floor):
    return floor + height * np.exp(-0.5 * ((x - centre) / width) ** 2)


@pytest.mark.parametrize("spoilt", [False, True])
def test_a_peak_that_the_curve_fits_badly_is_no_cluster_of_outliers(rng, spoilt):
    x, start = np.linspace(500, 700, 400), [450, 611.5, 2, 8]
    y = 150 / (1 + ((x - 612) / 2) ** 2) + bell(x, 350, 612, 1.7, 10) + rng.normal(0, 1, 400)
    good = (np.arange(400) % 20 > 0) | (not spoilt)
    best = optimize.curve_fit(bell, x[good], y[good], start)[0]
    assert ms.curve_fit(bell, x, np.where(good, y, 9999), start)[0] == pytest.approx(best, rel=1e-3)


def test_the_loud_end_of_decaying_counts_is_kept(rng):
    def decay(x, height, rate):
        return height * np.exp(-rate * x)

    x = np.linspace(0, 10, 60)
    for y in rng.poisson(decay(x, 200, 0.6), (5, 60)):
        best = optimize.curve_fit(decay, x, y, [100, 1])[0]
        assert ms.curve_fit(decay, x, y, [100, 1])[0] == pytest.approx(best, rel=1e-3)


def test_a_parameter_far_smaller_than_its_start_has_an_error(rng):
    def hill(dose, low, high, half, slope):
        return low + (high - low) / (1 + (dose / half) ** slope)

    dose, truth = np.repeat(np.r_[0, np.geomspace(1e-10, 1e-5, 8)], 3), [5, 100, 3e-8, 1.1]
    y = hill(dose, *truth) + rng.normal(0, 3, 27)
    (popt, pcov), (best, covariance) = (
        ms.curve_fit(hill, dose, y),
        optimize.curve_fit(hill, dose, y, truth),
    )
    assert popt[2] == pytest.approx(best[2], rel=1e-3)
    assert pcov[2, 2] ** 0.5 == pytest.approx(covariance[2, 2] ** 0.5, rel=0.5)


def test_of_two_equal_terms_each_stays_nearest_its_start(rng):
    def cycles(x, level, first, a, b, second, c, d):
        one, two = 2 * np.pi * x / first, 2 * np.pi * x / second
        return level + a * np.cos(one) + b * np.sin(one) + c * np.cos(two) + d * np.sin(two)

    x, truth = np.arange(1.0, 169), [10, 44, -1.6, 0.5, 27, 0.2, 1.5]
    y = cycles(x, *truth) + rng.normal(0, 1, 168)
    popt, pcov = ms.curve_fit(cycles, x, y, [11, 40, -0.7, -1.3, 25, -0.3, 1.4])
    assert (np.abs(popt - truth) < 4 * np.sqrt(np.diag(pcov))).all()


def test_a_law_allows_for_far_outliers_unless_told_not_to(rng):
    x = rng.normal(5, 1, 3000) + 50 * (np.arange(3000) % 10 < 3)
    fit, drawn = ms.fit(x), ms.sample(x, draws=200)
    assert set(fit.params) == set(drawn.posterior) == {"loc", "scale"}
    assert abs(fit.params["scale"] - 1) < 4 * fit.stderr["scale"]
    assert float(drawn.posterior["scale"].mean()) == pytest.approx(fit.params["scale"], abs=0.01)
    assert fit.contamination == drawn.attrs["contamination"] == pytest.approx(0.3)
    assert repr(ms.Fit.from_dict(json.loads(json.dumps(fit.to_dict())))) == repr(fit)
    plain = ms.fit(x, estimate_contamination=False).params["scale"]
    talks = float(ms.sample(x, alpha=3000, draws=200).posterior["scale"].mean())
    assert plain > 1.5 and talks == pytest.approx(plain, abs=0.03)


def test_codes_stay_out_while_the_first_fits_are_far_off(rng):
    """Beside a skewed covariate, the bulk's own fit sends the remote rows' means far too high."""
    x = rng.lognormal(sigma=1.7, size=250)
    y = rng.poisson(rng.gamma(1.0, 8 * x**0.4)) * 1.0
    bad = np.arange(250) % 10 == 0
    fit = ms.fit(np.where(bad, 30 * y.max(), y), "poisson", covariates=x)
    assert fit.contamination >= 0.1
    assert abs(fit.params["intercept"] - usual("poisson", x[~bad], y[~bad]).params[0]) < 0.5


def test_a_few_far_rows_side_by_side_are_no_flank():
    """Outliers 3 to 10 deviations out now and then have neighbours that lie nearly as far."""
    sizes, order, limit = np.ones((1, 300)), np.arange(300)[None], np.array([3.0])
    sizes[0, ::10] = 7.0
    sizes[0, 102:107] = 2.5, 2.5, 5, 6, 10
    assert neighbours.continued_to(sizes, sizes < limit, order, limit) == 0
    sizes[0, 107:110] = 14, 22, 30
    assert neighbours.continued_to(sizes, sizes < limit, order, limit) == 30


@pytest.mark.parametrize("family", ["gamma", "poisson"])
def test_outliers_that_overlap_a_bulk_of_the_models_shape_draw_in_no_others(rng, family):
    """No valley parts them from the good rows, and keeping them raises the mean by over a third."""
    x = rng.normal(size=3000)
    mean = np.exp(1 + 0.5 * x)
    y = rng.gamma(2, mean / 2) if family == "gamma" else 1.0 * rng.poisson(mean)
    y[:300] = 10 * y[:300] if family == "gamma" else y[:300] + 10
    with warnings.catch_warnings(action="ignore", category=ms.MMDWarning):
        fit = ms.fit(y, family, covariates=x, serial=False)
    assert abs(fit.params["intercept"] - usual(family, x[300:], y[300:]).params[0]) < 0.08


def test_rows_that_alone_tell_two_columns_apart_are_kept(rng):
    own_income = rng.normal(50, 10, 200)
    household = own_income + np.where(np.arange(200) % 6, 0, rng.gamma(8, 5, 200))
    x = np.c_[own_income, household]
    y = rng.normal(x @ [0.1, 0.05])
    fit = ms.fit(y, covariates=x)
    assert fit.converged and gap_in_errors(fit, usual("normal", x, y)) < 1e-3


def test_one_far_row_among_eight_leaves_the_scale_alone(rng):
    x = rng.normal(size=(200, 8))
    y = rng.normal(1 + 0.5 * x) + 20 * (np.arange(8) == 0)
    fits = ms.fit_groups(y.ravel(), by=np.arange(1600) // 8, covariates=x.ravel(), serial=False)
    covered = (fits["scale_lower"] < 1) & (fits["scale_upper"] > 1)
    assert covered.mean() > 0.9 - 2 * (0.9 * 0.1 / 200) ** 0.5


@pytest.mark.filterwarnings("ignore::mmd_scale.errors.MMDWarning")
def test_the_rows_called_apart_are_those_left_out_where_rounds_would_cycle(rng):
    """Six years are in a wrong unit, and the years on each side of them are partly so."""
    year = np.arange(24.0)
    for _ in range(12):
        y = 4 + 0.6 * year + 0.022 * year**2 + rng.normal(0, 0.5, 24)
        y[14:20] *= 8
        y[[13, 20]] += 5, 18
        table = pd.DataFrame({"year": year, "y": y})
        fit = ms.fit(table, formula="y ~ year")
        apart = np.asarray(fit.apart(table))
        assert apart[14:20].all() and apart.sum() == round(fit.contamination * 24)


@pytest.mark.parametrize("model", [{"model": "nbinom"}, {"model": "poisson", "zeros": "inflated"}])
def test_counts_without_extra_spread_or_zeros_get_the_poisson_fit(rng, model):
    x = rng.normal(size=(300, 1))
    counts = rng.binomial(10, 0.3 / (1 + np.exp(-x[:, 0] / 3)))
    fit, poisson = ms.fit(counts, covariates=x, **model), ms.fit(counts, "poisson", covariates=x)
    assert fit.converged and "at-zero" in fit.note_codes
    assert fit.params["coef"] == pytest.approx(poisson.params["coef"], abs=1e-3)


def test_overdispersed_counts_of_every_size_are_not_cut_down_to_the_small_ones(rng):
    for _ in range(10):
        x, offset = rng.normal(size=300), np.log(10) * rng.uniform(0, 8, 300)
        y = rng.poisson(np.exp(x / 2 - 2 + offset) * rng.gamma(10, 0.1, 300))
        good = np.arange(300) >= 30
        fit = ms.fit(np.where(good, y, -999), "poisson", covariates=x, offset=offset)
        usual = sm.GLM(y[good], sm.add_constant(x[good]), sm.families.Poisson(), offset[good])
        usual = usual.fit(cov_type="HC0")
        assert abs(fit.params["coef"][0] - usual.params[1]) < usual.bse[1]
        assert fit.stderr["coef"][0] > usual.bse[1] / 2


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("rows", [60, 100])
def test_the_mean_of_a_few_skewed_amounts_is_seldom_far_from_their_average(rows, sign):
    samples = 200
    y = sign * np.random.default_rng(rows).lognormal(size=(samples, rows))
    table = pd.DataFrame({"y": y.ravel(), "g": np.arange(samples).repeat(rows)})
    means = ms.fit_groups(table, formula="y ~ 1", by="g")["intercept"].values
    near = np.abs(means - y.mean(axis=1)) < 2 * y.std(axis=1) / rows**0.5
    # As often as an average misses the true mean by that much: 5%, plus two Monte Carlo errors.
    assert 1 - near.mean() < 0.05 + 2 * (0.05 * 0.95 / samples) ** 0.5


def test_the_rows_reported_apart_are_those_that_the_fit_leaves_out(rng):
    for _ in range(15):
        x = rng.normal(size=400)
        table = pd.DataFrame({"x": x, "y": np.exp(0.5 * x + rng.normal(0, 0.8, 400))})
        table.loc[0, "y"] = 5 * table["y"].max()
        fit = ms.fit(table, formula="y ~ x")
        assert fit.apart(table).sum() == round(400 * fit.contamination)
