"""Awkward data of known truth: the answer is right, or a warning names the cause."""

import warnings

import numpy as np
import pandas as pd
import pytest
import trust
from reference import asymptotic_errors
from scipy import signal, stats

import mmd_scale as ms

SHARE = {"estimate_contamination": True}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def coded(x, share, code):
    return np.where(np.arange(len(x)) < share * len(x), code, x).astype(float)


def assert_near(fit, **truth):
    for name, value in truth.items():
        assert np.all(np.abs(fit.params[name] - value) < 4.5 * fit.stderr[name]), fit


def assert_covers(hits):
    """Within 3.5 Monte Carlo errors of the band from 93 to 97%."""
    error = 3.5 * np.sqrt(0.05 * 0.95 / len(hits))
    assert (np.abs(np.mean(hits, axis=0) - 0.95) < 0.02 + error).all(), np.mean(hits, axis=0)


@pytest.mark.parametrize("regression", [False, True])
def test_moving_far_outliers_further_changes_nothing(rng, regression):
    x = rng.normal(size=(3000, 1))
    y = rng.poisson(np.exp(-3.2 + 0.5 * x[:, 0] * regression))
    near, far = (
        ms.fit(coded(y, 0.1, code), "poisson", covariates=x if regression else None, **SHARE)
        for code in (999, 1e9)
    )
    assert near.bandwidth == pytest.approx(far.bandwidth, rel=1e-3)
    for name, value in near.params.items():
        assert far.params[name] == pytest.approx(value, rel=1e-3)
    truth = {"intercept": -3.2, "coef": 0.5} if regression else {"mu": np.exp(-3.2)}
    assert_near(near, contamination=0.1, **truth)


@pytest.mark.parametrize(
    ("name", "truth"),
    [
        ("gamma", {"a": 0.07, "scale": 5.0}),
        ("lognorm", {"s": 2.0, "scale": 1.0}),
        ("pareto", {"b": 1.2, "scale": 3.0}),
        ("nbinom", {"n": 0.4, "p": 0.005}),
        ("exponnorm", {"K": 1.5, "loc": 1.0, "scale": 2.0}),
        ("poisson", {"mu": 4e-4}),
    ],
)
def test_skewed_laws_and_small_rates(rng, name, truth):
    n = 100_000 if name == "poisson" else 1500
    fit = ms.fit(getattr(stats, name).rvs(**truth, size=n, random_state=rng), name)
    assert fit.converged
    assert_near(fit, **truth)


def test_errors_of_a_long_tail_are_no_less_than_the_likelihood_allows(rng):
    fit = ms.fit(rng.lognormal(0, 2, 4000), "lognorm")
    assert 1 < fit.stderr["s"] / (2 / np.sqrt(2 * 4000)) < 1.8


def test_errors_of_long_counts_equal_the_sandwich_of_the_law(rng):
    truth = {"n": 0.8, "p": 0.05}
    fit = ms.fit(stats.nbinom.rvs(**truth, size=50_000, random_state=rng), "nbinom")
    expected = asymptotic_errors(stats.nbinom, truth, fit.bandwidth, 50_000)
    assert [fit.stderr[name] for name in truth] == pytest.approx(expected, rel=0.08)


def test_intervals_from_ten_rows_cover(rng):
    with warnings.catch_warnings(action="ignore", category=ms.MMDWarning):
        fits = [ms.fit(rng.normal(size=10)) for _ in range(300)]
    truth = {"loc": 0, "scale": 1}
    assert_covers(
        [[abs(f.params[k] - v) < 1.96 * f.stderr[k] for k, v in truth.items()] for f in fits]
    )


def test_a_posterior_of_clean_rows_is_not_cut_by_the_contaminations_bound(rng):
    x = rng.normal(size=5000)
    fit, scale = ms.fit(x, **SHARE), ms.sample(x, **SHARE).posterior["scale"]
    assert float(scale.std()) > 0.9 * fit.stderr["scale"]
    assert abs(float(scale.mean()) - 1) < 3.5 * float(scale.std())


def test_leverage_points_in_many_columns(rng):
    x = rng.normal(size=(2000, 25))
    y = x.sum(axis=1) + rng.normal(size=2000)
    x[:600, 3], y[:600] = rng.normal(10, 0.5, 600), rng.normal(-30, 1, 600)
    assert_near(ms.fit(y, covariates=x, **SHARE), coef=1, contamination=0.3)


def test_a_small_distant_component_is_found(rng):
    x = rng.normal(rng.choice([0, 12, 30], 2000, p=[0.94, 0.04, 0.02]))
    assert_near(ms.fit(x, "normal_mixture", fixed={"k": 3}), loc=np.array([0, 12, 30]))


def test_newer_distribution_objects_and_infinite_ends(rng):
    x = rng.gamma(3, size=1000)
    assert ms.fit(x, stats.make_distribution(stats.gamma)).params == ms.fit(x, "gamma").params
    x = rng.normal(size=500)
    assert ms.fit(x, stats.Normal).params["sigma"] == pytest.approx(ms.fit(x).params["scale"], 1e-3)
    assert_near(ms.fit(abs(x), "truncnorm", fixed={"a": 0, "b": np.inf, "loc": 0}), scale=1)


@pytest.mark.parametrize(
    ("name", "shapes"), [("nct", (5, 1)), ("irwinhall", (40,)), ("genhyperbolic", (1, 2, 0.5))]
)
def test_our_quantiles_of_slow_families_equal_scipys(name, shapes):
    from mmd_scale.families.catalogue import resolve

    model, levels = resolve(name, None, 1), np.array([0.01, 0.3, 0.5, 0.9, 0.999])
    values = dict(zip([*model.shapes, "loc", "scale"], np.c_[[*shapes, 0, 1.0]], strict=True))
    found = getattr(stats, name).cdf(model.quantiles(values, levels)[0], *shapes)
    assert found == pytest.approx(levels, abs=2e-5)


@pytest.mark.parametrize(
    ("code", "call"),
    [
        ("tied-rows", lambda r: ms.fit(coded(r.gamma(3, 2, 2000), 0.3, 0), "gamma", **SHARE)),
        ("rounded", lambda r: ms.fit(r.normal(0, 0.7, 50_000).round())),
        ("rounded", lambda r: ms.fit(r.normal(0, 0.7, 9000).round(), weights=r.random(9000))),
        (
            "tied-rows",
            lambda r: ms.fit(coded(r.normal(1, 2, 2000), 0.3, 0), weights=r.random(2000)),
        ),
        ("overdispersed", lambda r: ms.fit(r.negative_binomial(2, 0.2, 1000), "poisson", **SHARE)),
        ("few-rows", lambda r: ms.fit([9.0, 13.0])),
        ("misfit", lambda r: ms.fit(r.normal(r.choice([-2.5, 2.5], 3000)), bandwidth=1.0)),
        (
            "rare-level",
            lambda r: ms.fit(
                r.normal(size=201),
                covariates=pd.Series(["a", "b"] * 100 + ["c"]),
                metric="response",
            ),
        ),
    ],
)
def test_a_warning_names_the_cause(rng, code, call):
    with pytest.warns(ms.MMDWarning) as caught:
        call(rng)
    assert code in [each.message.code for each in caught]


def test_leverage_that_biases_a_count_regression_is_named(rng):
    x = rng.normal(size=(8000, 1))
    y = rng.poisson(np.exp(0.5 + 0.1 * x[:, 0])).astype(float)
    x[:1200] += 10
    with pytest.warns(ms.MMDWarning, match="unusual covariates"):
        ms.fit(coded(y, 0.15, 500), "poisson", covariates=x, metric="response", **SHARE)
    fit = ms.fit(coded(y, 0.15, 500), "poisson", covariates=x, **SHARE)
    assert_near(fit, coef=0.1, contamination=0.15)


@pytest.mark.parametrize(
    ("cause", "simulate"),
    [
        ("ignores its noise", lambda t, z: np.random.default_rng(1).normal(0, t[0], len(z))),
        ("mixes its rows", lambda t, z: signal.lfilter([1], [1, -0.8], t[0] * z[:, 0])),
    ],
)
def test_simulators_that_break_the_contract_are_refused(rng, cause, simulate):
    model = ms.Simulator(simulate, names=["s"], start=[1.0], bounds={"s": (0, None)})
    with pytest.raises(ValueError, match=cause):
        ms.fit(rng.normal(size=500), model)


@pytest.mark.parametrize("name", ["vonmises", "wrapcauchy", "poisson_binom"])
def test_circles_and_vectors_are_refused(name):
    with pytest.raises(ValueError, match=name):
        ms.fit(np.arange(50.0), name)


def test_a_slice_of_the_trust_benchmark():
    results = pd.DataFrame(map(trust.tried, range(20)))
    assert not results["outcome"].isin(["wrong", "crashed"]).any(), results.to_string()


def test_a_shape_in_a_second_valley_is_found(rng):
    truth = {"lam": 5.5, "loc": 0.0, "scale": 1.0}
    x = stats.tukeylambda.rvs(**truth, size=30_000, random_state=rng)
    assert_near(ms.fit(x, "tukeylambda"), **truth)


def test_a_narrow_peak_far_from_zero_has_honest_errors(rng):
    """Far from 0 the law is Cauchy's, of half the scale, so the two fits share their error."""
    x = stats.cauchy.rvs(110, 0.5, size=2000, random_state=rng)
    own, plain = ms.fit(x, "rel_breitwigner", bandwidth=1.0), ms.fit(x, "cauchy", bandwidth=1.0)
    assert abs(own.params["scale"] / 2 - plain.params["scale"]) < 0.2 * plain.stderr["scale"]
    assert own.stderr["scale"] / 2 == pytest.approx(plain.stderr["scale"], rel=0.1)


@pytest.mark.parametrize(
    ("seed", "code"),
    [
        (42024, "leverage"),
        (60013, "leverage"),
        (60565, "leverage"),
        (61556, "remote-rows"),
        (61921, "remote-rows"),
    ],
)
def test_leverage_points_are_resisted_on_scores_and_warned_of_on_the_response(seed, code):
    case = trust.drawn(seed)
    with warnings.catch_warnings(action="ignore"):
        assert code in ms.fit(*case.arguments, metric="response", **case.options).note_codes
    assert trust.tried(seed)["off"] < trust.WRONG


@pytest.mark.parametrize("seed", [70114, 74173])
def test_a_shape_that_runs_to_its_end_warns(seed):
    assert trust.tried(seed)["outcome"] in ("warned", "right")


def test_a_tiny_shape_that_the_rows_determine_does_not_warn(rng):
    fit = ms.fit(rng.lognormal(0, 1e-3, 500), "lognorm")
    assert_near(fit, s=1e-3)
    assert not fit.notes


@pytest.mark.parametrize(
    ("seed", "method"), [(300875, "fit"), (300456, "fit"), (301318, "fit"), (301020, "sample")]
)
def test_variances_and_scales_that_round_to_nothing(seed, method):
    assert trust.tried(seed, method)["outcome"] == "right"


def test_bad_rows_in_levels_of_large_counts_stay_out():
    assert trust.tried(300662, "fit")["outcome"] == "right"


def test_a_whole_number_is_found_far_from_every_start():
    assert trust.tried(60554)["outcome"] == "right"


def test_a_search_whose_best_loss_is_zero_ends_in_a_warning():
    assert trust.tried(53730)["outcome"] == "warned"


@pytest.mark.parametrize("n", [400, 787, 3000])
def test_a_trend_is_warned_of_at_any_length(rng, n):
    with pytest.warns(ms.MMDWarning, match="Model the trend"):
        ms.fit(np.linspace(0, 100, n) + rng.normal(size=n), serial=True)


@pytest.mark.parametrize("model", ["gamma", "weibull_min", "fisk"])
def test_sound_rows_under_the_support_are_counted_and_name_loc(rng, model):
    x = rng.gamma(4, 10, 500) - 20
    with pytest.warns(ms.MMDWarning, match=f"{(x < 0).sum()} in all.*free loc"):
        ms.fit(x, model, **SHARE)


def test_counts_with_outliers_are_not_taken_for_overdispersed(rng):
    x = np.r_[rng.poisson(30, 900), rng.poisson(60, 100)]
    assert not ms.fit(x, "poisson", serial=False, **SHARE).notes


@pytest.mark.parametrize("seed", [100050, 100679, 100848, 101153, 101619, 102252])
def test_codes_in_a_covariate_and_heavy_censoring_leave_a_regression_right(seed):
    assert trust.tried(seed)["outcome"] == "right"


def test_rounding_is_seen_beside_many_outliers_that_are_not_rounded():
    assert trust.tried(101551)["detail"] == "rounded"
