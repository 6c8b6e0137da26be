"""By default a fit with effects is the usual one, less any rows or levels that stand apart."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

import mmd_scale as ms
from mmd_scale.few_rows import t_widening

pytestmark = pytest.mark.filterwarnings("ignore:the rows are rounded")


def panel(rng, levels, rows):
    """The slope, the noise and the effects' deviation are all 1."""
    g, (x, noise) = np.arange(levels).repeat(rows), rng.normal(size=(2, levels * rows))
    table = pd.DataFrame({"g": g, "x": x, "effect": rng.normal(size=levels)[g], "noise": noise})
    return table.assign(visit=table.index % rows, y=x + table.effect + noise)


def slope(fit):
    return fit.to_frame().loc["coef[x]"]


def deviation(fit):
    return fit.variance_components().estimate.iloc[0]


#: Families, and responses that they need not describe.
RESPONSES = {
    "normal": ("normal", lambda t, rng: t.y),
    "skewed": ("normal", lambda t, rng: t.x + t.effect + rng.exponential(size=len(t))),
    "0 or 1": ("normal", lambda t, rng: 1.0 * (t.y > 1.3)),
    "coded": ("normal", lambda t, rng: t.y.mask(t.index % 10 == 0, -999)),
    "counts": ("poisson", lambda t, rng: rng.poisson(np.exp(2 + t.y / 3))),
    "gamma": ("gamma", lambda t, rng: rng.gamma(2, np.exp(t.x + t.effect))),
}


@pytest.mark.parametrize("kind", RESPONSES)
@pytest.mark.filterwarnings("ignore:the clusters' sums say nothing")
@pytest.mark.parametrize("options", [{}, {"clusters": "g"}, {"weights": "w"}])
def test_an_absorbed_factor_is_the_same_model_as_its_dummies(rng, kind, options):
    (family, draw), t = RESPONSES[kind], panel(rng, 20, 30)
    t["y"], t["w"] = draw(t, rng), rng.uniform(0.5, 2, len(t))
    dummies = ms.fit(t, family, formula="y ~ x + C(g)", **options)
    absorbed = ms.fit(t, family, formula="y ~ x", absorb="g", **options)
    assert slope(absorbed).estimate == pytest.approx(slope(dummies).estimate, abs=1e-3)
    assert slope(absorbed).stderr == pytest.approx(slope(dummies).stderr, rel=0.025)
    assert absorbed.contamination == pytest.approx(dummies.contamination)
    assert absorbed.rung == dummies.rung == 4


@pytest.mark.parametrize("terms", [(" + (1 | g)", None), ("", "g"), (" + s(noise)", None)])
def test_a_cloud_of_leverage_points_moves_no_slope(rng, terms):
    t = panel(rng, 10, 100).assign(y=lambda t: 2 * t.x + rng.normal(size=1000))
    t.loc[::10, ["x", "y"]] = rng.normal([4.5, 5], 0.3, (100, 2))
    found = slope(ms.fit(t, formula="y ~ x" + terms[0], absorb=terms[1]))
    assert abs(found.estimate - 2) < 3.5 * found.stderr < 0.15


#: From the bad rows and a generator, to their covariate and their response less its good value.
FAULTS = {
    "shifted": lambda rows, rng: (rows.x, 12),
    "a near cloud": lambda rows, rng: (rng.normal(2.2, 0.2, len(rows)), -10),
    "on another line": lambda rows, rng: (rows.x.abs() + 1, -10 * (rows.x.abs() + 1)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("levels", "deviation"), [(6, 0.3), (120, 0.3), (15, 100)])
def test_three_bad_rows_in_ten_capture_no_spelling_of_a_factor(rng, fault, levels, deviation):
    t = panel(rng, levels, 30).assign(w=lambda t: rng.random(len(t)))
    bad = rng.random(len(t)) < 0.3
    t.loc[bad, "x"], shift = FAULTS[fault](t[bad], rng)
    t["y"] = 2 * t.x + deviation * t.effect + t.noise
    t.loc[bad, "y"] += shift
    usual = smf.ols("y ~ x + C(g)", t[~bad]).fit()
    spellings = ("", "g"), (" + C(g)", None), (" + (1 | g)", None), (" + C(g) + s(w)", None)
    for terms, absorb in spellings:
        fit = ms.fit(t, formula="y ~ x" + terms, absorb=absorb, serial=False)
        assert abs(slope(fit).estimate - usual.params["x"]) < usual.bse["x"], (terms, absorb)


def test_several_far_levels_do_not_hide_each_other(rng):
    """Five of 50 levels lie 8.6 deviations out, which would triple the effects' deviation."""
    for _ in range(12):
        t = panel(rng, 50, 10).assign(w=lambda t: rng.normal(size=50)[t.g])
        mean = np.exp(t.x / 2 - 0.4 * t.w + 0.8 * t.effect)
        t["y"] = rng.gamma(3, mean / 3) * np.where(t.g < 5, 1000, 1)
        fit = ms.fit(t, "gamma", formula="y ~ x + w + (1 | g)")
        assert (fit.effects("g").outlier_score[:5] > 0.99).all()


def test_far_levels_of_counts_with_levels_within_them_settle(rng):
    """The far effect may be put down to either factor, and the dispersion trades against both."""
    t = panel(rng, 150, 6).assign(k=lambda t: t.visit // 2)
    mean = np.exp(1 + t.x / 2 + t.effect / 10)
    t["y"] = rng.poisson(rng.gamma(1.3, mean / 1.3)) * np.where(t.g < 7, 10_000, 1)
    fit, good = (ms.fit(each, "nbinom", formula="y ~ x + (1 | g/k)") for each in (t, t[t.g >= 7]))
    assert fit.converged
    assert abs(slope(fit).estimate - slope(good).estimate) < 0.3 * slope(good).stderr


def test_skewed_noise_and_skewed_effects_give_reml(rng):
    t = panel(rng, 40, 10)
    t["y"] = t.x + np.exp(t.effect / 2) + rng.gamma(2, 0.7, size=400)
    fit = ms.fit(t, formula="y ~ x + (1 | g)")
    peer = smf.mixedlm("y ~ x", t, groups=t.g).fit(method="powell")
    assert fit.to_frame().estimate[:2].to_numpy() == pytest.approx(peer.fe_params, abs=1e-3)
    assert deviation(fit) == pytest.approx(peer.cov_re.iloc[0, 0] ** 0.5, rel=5e-3)
    assert "independent" not in fit.errors and fit.contamination == 0


def test_one_of_six_levels_must_lie_very_far_to_stand_apart(rng):
    t = panel(rng, 6, 9)
    effects = np.array([-0.5, -0.2, 0, 0.2, 0.6, 4])[t.g]
    near, far = (
        ms.fit(t.assign(y=t.noise / 5 + effects + shift * (t.g == 5)), formula="y ~ 1 + (1 | g)")
        for shift in (0, 1000)
    )
    assert near.contamination == 0 and far.contamination == pytest.approx(1 / 6, abs=1e-5)
    means = (t.noise / 5 + effects).groupby(t.g).mean()
    assert near.stderr["intercept"] == pytest.approx(means.sem() * t_widening(53), rel=0.02)


def test_levels_of_one_row_leave_the_scale_alone(rng):
    pairs = panel(rng, 300, 2)
    singles = panel(rng, 1000, 1).assign(g=lambda t: t.g + 300)
    fit = ms.fit(pd.concat([pairs, singles], ignore_index=True), formula="y ~ x", absorb="g")
    peer = smf.ols("y ~ x + C(g)", pairs).fit()
    assert fit.params["scale"] == pytest.approx(peer.scale**0.5, rel=2e-3)


def test_clustered_errors_of_a_panel_are_those_of_least_squares(rng):
    t = panel(rng, 50, 11)
    t["x"] = 1.0 * (t.visit >= rng.integers(2, 20, 50)[t.g])
    t["y"] = t.effect + t.noise.groupby(t.g).cumsum() * np.exp(t.effect / 3)
    fit = ms.fit(t, formula="y ~ x", absorb=["g", "visit"], clusters="g")
    options = {"groups": t.g, "use_correction": False}
    peer = smf.ols("y ~ x + C(g) + C(visit)", t).fit(cov_type="cluster", cov_kwds=options)
    assert slope(fit).estimate == pytest.approx(peer.params["x"], abs=1e-3)
    # The corrections for 50 clusters and for the visits' leverage add about 3%.
    assert slope(fit).stderr == pytest.approx(1.03 * peer.bse["x"], rel=0.03)


@pytest.mark.parametrize("kind", ["bernoulli", "poisson", "censored"])
def test_short_levels_give_the_maximum_likelihood_by_quadrature(rng, kind):
    t, nodes = panel(rng, 300, 5), np.linspace(-5, 5, 121)
    family, options = kind, {}
    if kind == "censored":  # four rows in five
        family, options = "normal", {"censored": "capped"}
        t = t.assign(y=t.y.clip(upper=-1.45), capped=t.y > -1.45)
    elif kind == "poisson":
        t["y"] = rng.poisson(np.exp(t.x + t.effect - 2))
    else:
        t["y"] = 1 * (rng.logistic(t.x + 2 * t.effect) > 0)
    x, y = (t[name].to_numpy().reshape(-1, 5) for name in "xy")

    def deviance(p):
        eta = p[0] + p[1] * x + p[-1] * nodes[:, None, None]
        if kind == "censored":
            z = (y - eta) / p[2]
            logs = np.where(y == y.max(), special.log_ndtr(-z), -(z**2) / 2 - np.log(p[2]))
        else:
            logs = y * eta - (np.exp(eta) if kind == "poisson" else np.logaddexp(0, eta))
        return -special.logsumexp(logs.sum(axis=2) - nodes[:, None] ** 2 / 2, 0).sum()

    fit = ms.fit(t, family, formula="y ~ x + (1 | g)", **options)
    found = np.r_[fit.to_frame().estimate, deviation(fit)]
    best = optimize.minimize(deviance, found).x
    errors = np.diag(np.linalg.inv(approx_hess(best, deviance))) ** 0.5
    # Censored normal rows get REML's correction, which is a tenth of an error here.
    assert (np.abs(found - best) < 0.2 * errors).all()
    assert fit.to_frame().stderr.to_numpy() == pytest.approx(errors[:-1], rel=0.15)


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_random_slopes_of_short_levels_give_the_maximum_likelihood(rng, family):
    """The counts are small, so that every level's posterior is wider than the grid's steps."""
    t = panel(rng, 250, 5).assign(x=lambda t: np.tanh(t.x) * 1.5)
    eta = t.x * (0.5 + rng.normal(0, 0.7, 250)[t.g]) + t.effect
    t["y"] = rng.poisson(np.exp(eta - 2)) if family == "poisson" else 1 * (rng.logistic(eta) > 0)
    x, y = (t[name].to_numpy().reshape(-1, 5) for name in "xy")
    u, v = (each.reshape(-1, 1, 1) for each in np.mgrid[-4.5:4.5:41j, -4.5:4.5:31j])

    def deviance(p):
        eta = p[0] + p[2] * u + (p[1] + p[3] * v) * x
        logs = y * eta - (np.exp(eta) if family == "poisson" else np.logaddexp(0, eta))
        return -special.logsumexp(logs.sum(axis=2) - (u**2 + v**2)[..., 0] / 2, 0).sum()

    fit = ms.fit(t, family, formula="y ~ x + (x || g)")
    ours = np.r_[fit.to_frame().estimate, fit.variance_components().estimate]
    hessian = approx_hess(ours, deviance)
    errors = np.diag(np.linalg.inv(hessian)) ** 0.5
    newton_step = np.linalg.solve(hessian, optimize.approx_fprime(ours, deviance, 1e-6))
    assert (np.abs(newton_step) < 0.2 * errors).all()
    assert fit.to_frame().stderr.to_numpy() == pytest.approx(errors[:2], rel=0.15)


@pytest.mark.parametrize(
    ("terms", "tails"), [("(1 | g) + (1 | h)", "keep"), ("(x | g)", "keep"), ("(1 | g)", "trim")]
)
def test_heavy_censoring_biases_no_slope_beside_short_levels(rng, terms, tails):
    t = panel(rng, 400, 5).assign(h=lambda t: rng.permutation(t.g) // 2)
    t["y"] += ("h" in terms) * rng.normal(size=200)[t.h]
    limit = t.y.quantile(0.2)
    t = t.assign(y=t.y.clip(upper=limit), capped=t.y > limit)
    fit = ms.fit(t, formula=f"y ~ x + {terms}", censored="capped", tails=tails)
    assert fit.converged and abs(slope(fit).estimate - 1) < 3.5 * slope(fit).stderr < 0.3


@pytest.mark.parametrize(("family", "shape"), [("skewnorm", 3), ("exponnorm", 2), ("t", 6)])
def test_a_law_with_a_shape_gets_the_maximum_of_its_integrated_likelihood(rng, family, shape):
    law = getattr(stats, family)
    t = panel(rng, 60, 6)
    t["y"] = t.x + t.effect + law.rvs(shape, size=len(t), random_state=rng)
    y, x = (t[name].to_numpy().reshape(60, 6, 1) for name in "yx")
    effects = np.linspace(-5, 5, 101)

    def loss(theta):
        scale, spread, shape = np.exp(theta[2:])
        by_row = law.logpdf(y - theta[0] - theta[1] * x - spread * effects, shape, scale=scale)
        return -special.logsumexp(by_row.sum(axis=1) - effects**2 / 2, axis=1).sum()

    wanted = optimize.minimize(loss, [0, 1, 0, 0, np.log(shape)]).x
    fit = ms.fit(t, family, formula="y ~ x + (1 | g)")
    assert fit.converged and abs(slope(fit).estimate - wanted[1]) < 0.3 * slope(fit).stderr
    assert abs(fit.params["scale"] - np.exp(wanted[2])) < fit.stderr["scale"]
    assert deviation(fit) == pytest.approx(np.exp(wanted[3]), rel=0.05)


def test_successes_in_differing_trials_are_their_rows_of_0_and_1(rng):
    t = panel(rng, 30, 4).assign(trials=rng.integers(1, 12, 120))
    t["y"] = rng.binomial(t.trials, special.expit(t.x + t.effect))
    single = t.loc[t.index.repeat(t.trials)].reset_index()
    single["y"] = 1 * (single.groupby("index").cumcount() < single.y)
    fit = ms.fit(t, "binom", formula="y ~ x + (1 | g)", trials="trials")
    wanted = ms.fit(single, "bernoulli", formula="y ~ x + (1 | g)")
    assert abs(slope(fit).estimate - slope(wanted).estimate) < 0.05 * slope(wanted).stderr
    assert deviation(fit) == pytest.approx(deviation(wanted), rel=0.01)


@pytest.mark.parametrize("family", ["nbinom", "weibull_min"])
def test_a_random_slope_that_is_not_there_leaves_the_fit_as_it_was(rng, family):
    """Its covariance is then all but singular, while a further parameter is far from its start."""
    for _ in range(4):
        t = panel(rng, 40, 6)
        mean = np.exp(t.x / 2 + 0.8 * t.effect)
        amounts = rng.gamma(3, mean)
        t["y"] = rng.poisson(mean) if family == "nbinom" else np.minimum(amounts, 6)
        censored = None if family == "nbinom" else amounts > 6
        with_slope, without = (
            ms.fit(t, family, formula=f"y ~ x + ({terms} | g)", censored=censored) for terms in "x1"
        )
        assert with_slope.converged
        assert deviation(with_slope) == pytest.approx(deviation(without), rel=0.15)


def test_a_level_without_events_leaves_the_other_coefficients_alone(rng):
    t = panel(rng, 8, 12).assign(y=lambda t: t.y + 9 * (t.g == 3))
    t = t.assign(y=t.y.clip(upper=0.5), capped=t.y > 0.5)
    without = slope(ms.fit(t[t.g != 3], formula="y ~ x + C(g)", censored="capped"))
    for formula, absorb in (("y ~ x + C(g)", None), ("y ~ x", "g")):
        fit = ms.fit(t, formula=formula, absorb=absorb, censored="capped")
        assert fit.converged and abs(slope(fit).estimate - without.estimate) < 0.1 * without.stderr
        assert slope(fit).stderr == pytest.approx(without.stderr, rel=0.15)


def test_weights_between_levels_count_as_copies_of_those_levels(rng):
    t = panel(rng, 200, 4).assign(w=lambda t: 1 + 4 * (t.g % 2))
    copies = pd.concat([t[t.w > k].assign(g=lambda t, k=k: 5 * t.g + k) for k in range(5)])
    weighted = ms.fit(t, formula="y ~ x + (1 | g)", weights="w")
    peer = smf.mixedlm("y ~ x", copies.reset_index(), groups="g").fit()
    assert weighted.params["scale"] == pytest.approx(peer.scale**0.5, rel=0.01)
    assert deviation(weighted) == pytest.approx(peer.cov_re.iloc[0, 0] ** 0.5, rel=0.01)


def test_codes_in_the_covariate_of_a_random_slope_are_left_out(rng):
    t = panel(rng, 100, 20).assign(z=rng.normal(size=2000))
    t["y"], bad = t.x + t.effect * t.z + t.noise, t.index % 20 == 0
    spoilt, good = t.assign(z=t.z.mask(bad, -9999)), t[~bad]
    fit, wanted = (ms.fit(each, formula="y ~ x + (0 + z | g)") for each in (spoilt, good))
    assert deviation(fit) == pytest.approx(deviation(wanted), rel=5e-3)
    assert (fit.apart(spoilt) == bad).all()


def test_a_code_that_the_pilot_lacks_is_left_out(rng):
    t = panel(rng, 20_000, 5)
    t.loc[[5, 77_777], "y"] = 1e7
    fit = ms.fit(dd.from_pandas(t, 3), formula="y ~ x + (1 | g)")
    assert round(fit.contamination * len(t)) == 2
    assert abs(fit.params["scale"] - 1) < 4 * fit.stderr["scale"] < 0.02


def test_effects_may_be_far_larger_than_the_noise(rng):
    t = panel(rng, 100, 20).assign(y=lambda t: t.x + 1e4 * t.effect + t.noise)
    fit, peer = ms.fit(t, formula="y ~ x + (1 | g)"), smf.ols("y ~ x + C(g)", t).fit()
    assert fit.converged and slope(fit).estimate == pytest.approx(peer.params["x"], abs=1e-3)
    assert deviation(fit) == pytest.approx(t.groupby("g").y.mean().std(), rel=2e-3)


def test_a_known_scale_needs_only_one_row_to_a_level(rng):
    t = panel(rng, 30, 1).assign(y=lambda t: 2 * t.effect + t.noise)
    fit = ms.fit(t, formula="y ~ 1 + (1 | g)", fixed={"scale": 1.0})
    assert deviation(fit) == pytest.approx((t.y.var() - 1) ** 0.5, rel=5e-3)
    assert fit.stderr["intercept"] == pytest.approx(t.y.sem(), rel=0.05)


def test_an_effect_for_each_visit_gives_the_errors_of_paired_means(rng):
    t = panel(rng, 100, 3).assign(y=lambda t: t.visit + (t.effect + t.noise) * (1 + t.visit))
    with pytest.warns(ms.MMDWarning, match="no more rows than effects"):
        fit = ms.fit(t, formula="y ~ C(visit) + (0 + C(visit) | g)")
    wide = t.pivot(index="g", columns="visit", values="y")
    changes = wide[[1, 2]].sub(wide[0], axis=0)
    assert fit.params["coef"] == pytest.approx(changes.mean().to_numpy(), abs=1e-3)
    assert fit.stderr["coef"] == pytest.approx(changes.sem().to_numpy(), rel=0.03)


def test_a_model_of_counts_without_covariates_prints(rng):
    t = panel(rng, 20, 10).assign(y=lambda t: rng.poisson(np.exp(1 + t.effect / 2)))
    assert "sd[g]" in str(ms.fit(t, "poisson", formula="y ~ 1 + (1 | g)"))


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("normal", {"formula": "y ~ (1 | g) + (0 + C(visit) | g)"}, r"\(1 \| g\) adds nothing"),
        ("normal", {"formula": "effect ~ x + (1 | g)"}, "constant within each level of 'g'"),
        ("bernoulli", {"formula": "high ~ x", "absorb": "g"}, r"Use the term \(1 \| g\)"),
        ("normal", {"formula": "y ~ x", "absorb": "g", "censored": "high"}, "would bias"),
        ("normal", {"formula": "y ~ x", "absorb": "g", "truncated": (-9, None)}, "would bias"),
    ],
)
def test_a_term_that_the_rows_cannot_carry_is_refused_by_name(rng, family, options, cause):
    with pytest.raises(ValueError, match=cause):
        ms.fit(panel(rng, 100, 4).assign(high=lambda t: t.y > 0), family, **options)


def test_large_counts_of_an_outlying_level_stay_out(rng):
    t = panel(rng, 40, 12)
    mean = np.exp(5 + t.effect / 2 + t.x / 3)
    t["y"] = rng.poisson(mean) * np.where(t.g < 2, 10_000, 1)
    fit, good = (ms.fit(each, "poisson", formula="y ~ x + (x | g)") for each in (t, t[t.g >= 2]))
    assert deviation(fit) == pytest.approx(deviation(good), rel=0.01)


def test_a_line_is_the_same_as_a_formula_and_as_a_function(rng):
    t = panel(rng, 20, 10).assign(y=lambda t: t.y.mask(t.index % 10 == 0, -999))
    line = ms.Conditional(
        lambda params, rows: stats.norm(params["a"] + params["b"] * rows["x"], params["s"]),
        start={"a": 0.0, "b": 0.0, "s": 1.0},
        bounds={"s": (0, None)},
    )
    first, second = (
        ms.fit(t, formula="y ~ x", serial=False),
        ms.fit(t.y, line, covariates=t[["x"]], serial=False),
    )
    assert second.to_frame().to_numpy()[:, :2] == pytest.approx(
        first.to_frame().to_numpy()[:, :2], rel=0.01
    )
    assert (second.contamination, second.note_codes) == (first.contamination, first.note_codes)


def test_two_long_tails_take_a_kernel_with_dummies_and_with_effects(rng):
    t = panel(rng, 10, 200).assign(y=lambda t: t.x + t.effect + rng.standard_t(2, 2000))
    dummies = ms.fit(t, formula="y ~ x + C(g)")
    for fit in ms.fit(t, formula="y ~ x", absorb="g"), ms.fit(t, formula="y ~ x + (1 | g)"):
        assert fit.rung == dummies.rung < 4
        assert abs(slope(fit).estimate - slope(dummies).estimate) < 0.05 * slope(dummies).stderr
        assert slope(fit).stderr == pytest.approx(slope(dummies).stderr, rel=0.025)


def test_codes_do_not_capture_a_level_whose_counts_are_nearly_all_zero(rng):
    """There the codes outnumber the other counts over 0, from which a start with zeros is made."""
    site = np.arange(720) // 30
    empty = site % 4 == 0
    counts = rng.poisson(np.exp(1.5 - 4 * empty + rng.normal(0, 0.4, 24)[site]))
    table = pd.DataFrame({"site": site, "empty": empty, "k": counts * (rng.random(720) < 0.7)})
    coded = np.arange(720) % 8 == 0
    model = {"formula": "k ~ empty + (1 | site)", "zeros": "inflated", "serial": False}
    good = ms.fit(table[~coded], "poisson", **model).to_frame()
    fit = ms.fit(table.assign(k=table.k.mask(coded, 999)), "poisson", **model)
    assert fit.contamination == pytest.approx(coded.mean(), abs=0.005)
    assert ((fit.to_frame().estimate - good.estimate) / good.stderr).abs().max() < 0.2


def test_a_block_whose_weights_are_all_zero_adds_nothing(rng):
    g, x = rng.integers(30, size=70_000), rng.normal(size=70_000)
    weights = rng.uniform(0.5, 2, 70_000) * (np.arange(70_000) < 65_000)
    table = pd.DataFrame({"g": g, "x": x, "y": rng.normal(2 * x + g / 10), "w": weights})
    model = {"formula": "y ~ x", "absorb": "g", "weights": "w"}
    with_zeros, without = ms.fit(table, **model), ms.fit(table[:65_000], **model)
    assert with_zeros.params["coef"] == pytest.approx(without.params["coef"], abs=2e-4)


def test_the_test_of_a_factor_beside_random_effects_follows_no_order_of_its_levels(rng):
    g = np.arange(160) // 20
    labels = np.array(list("pqrs"))[
        np.where(rng.random(160) < 0.7, g % 4, rng.integers(4, size=160))
    ]
    y = rng.normal(rng.normal(size=8)[g] + 0.7 * (labels == "q"))
    tables = (
        pd.DataFrame({"y": y, "g": g, "F": pd.Categorical(labels, list(order))})
        for order in ("pqrs", "psrq")
    )
    first, second = (ms.fit(each, formula="y ~ F + (1 | g)").test_terms() for each in tables)
    assert first.p_value["F"] == pytest.approx(second.p_value["F"], rel=1e-4)


@pytest.mark.parametrize("lazy", [False, True])
def test_labels_to_absorb_replace_no_column_of_their_name(rng, lazy):
    t = panel(rng, 30, 10).assign(age=rng.uniform(20, 80, 300))
    t["y"] = t.x + t.age / 10 + t.noise
    expected = ms.fit(t.assign(decade=t.age // 10), formula="y ~ x + age", absorb="decade")
    t = dd.from_pandas(t, 2) if lazy else t
    by_formula = ms.fit(t, formula="y ~ x + age", absorb=t.age // 10)
    by_table = ms.fit(t.y, covariates=t[["x", "age"]], absorb=t.age // 10)
    for fit in (by_formula, by_table):
        assert fit.params["coef"] == pytest.approx(expected.params["coef"], rel=1e-3)
    for same in (t.g, t.g.astype("category"), t.g.astype(str), t.g.astype("Int64")):
        assert len(ms.fit(t, formula="y ~ x", absorb=same).effects("g")) == 30
