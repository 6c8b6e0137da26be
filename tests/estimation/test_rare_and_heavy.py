"""Laws of rare events, and codes that fill a row's weight as well as its value."""

import numpy as np
import pytest
from scipy import stats

import mmd_scale as ms


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
@pytest.mark.parametrize(
    ("law", "name", "count", "rate", "codes"),
    [("bernoulli", "p", 100_000, 0.01, 2000), ("poisson", "mu", 5000, 0.002, 20)],
)
def test_codes_are_not_taken_for_rare_events(rng, law, name, count, rate, codes):
    events = 1.0 * (rng.random(count) < rate)
    good = events[codes:].mean()
    events[:codes] = 9999
    fit = ms.fit(rng.permutation(events), law)
    assert fit.params[name] == pytest.approx(good, abs=0.5 * (good / count) ** 0.5)


@pytest.mark.parametrize("trials", [10**5, 10**9])
def test_rare_failures_in_many_trials_are_fitted(rng, trials):
    failures = rng.poisson(10, 300)
    fit = ms.fit(trials - failures, "binom", fixed={"n": trials})
    assert trials * (1 - fit.params["p"]) == pytest.approx(failures.mean(), abs=0.2)


@pytest.mark.parametrize(("events", "count", "prior"), [(2, 5000, (20, 2000)), (3, 1900, (1, 1))])
def test_the_posterior_of_rare_events_is_the_conjugate_one(events, count, prior):
    rows = np.random.default_rng(0).permutation(np.arange(count) < events) * 1.0
    draws = ms.sample(rows, "bernoulli", prior={"p": stats.beta(*prior)})["posterior"]["p"].values
    exact = stats.beta(prior[0] + events, prior[1] + count - events)
    error = exact.std() / 1000**0.5  # of a mean of at least 1,000 effective draws
    assert draws.mean() == pytest.approx(exact.mean(), abs=4 * error)
    assert draws.std() == pytest.approx(exact.std(), abs=6 * error)


@pytest.mark.parametrize("law", ["normal", "gamma"])
def test_a_code_in_the_value_and_the_weight_leaves_the_fit_of_the_other_rows(rng, law):
    x, weights = rng.gamma(30, 2, 500), rng.uniform(5, 20, 500)
    clean = ms.fit(x[5:], law, weights=weights[5:]).to_frame().query("stderr > 0")
    x[:5] = weights[:5] = 9999
    with pytest.warns(ms.MMDWarning, match="of the weight"):
        spoilt = ms.fit(x, law, weights=weights).to_frame().loc[clean.index]
    assert ((spoilt["estimate"] - clean["estimate"]).abs() < clean["stderr"]).all()
    np.testing.assert_allclose(spoilt["stderr"], clean["stderr"], rtol=0.25)


@pytest.mark.filterwarnings("ignore::mmd_scale.errors.MMDWarning")  # of the tied rows
@pytest.mark.parametrize(
    ("model", "law", "shape"),
    [("lognorm", stats.lognorm(2), "s"), ("weibull", stats.weibull_min(0.5, scale=3), "c")],
)
@pytest.mark.parametrize("codes", [48, 80])
def test_many_codes_at_the_end_of_a_long_tail_are_not_taken_for_it(rng, model, law, shape, codes):
    x = np.r_[np.full(codes, 999), law.rvs(400 - codes, random_state=rng)]
    fit = ms.fit(x, model)
    assert abs(fit.params[shape] - law.args[0]) < 4 * fit.stderr[shape] < law.args[0] / 2
