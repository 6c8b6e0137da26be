"""Simulators with randomness of their own."""

import json

import numpy as np
import pytest
from black_boxes import case
from scipy import signal, stats

import mmd_scale as ms
from mmd_scale.runtime import cluster

BOX = {"names": ["loc", "scale"], "bounds": [(-100, 100), (0.01, 50)], "noise": "rng"}


def normal(theta, rng, n):
    return rng.normal(*theta, n)


def data(n=400, outliers=0):
    return np.r_[np.random.default_rng(0).normal(7, 2, n), np.full(outliers, -9999.0)]


def assert_near(found, exact, errors=0.5):
    for name, value in exact.params.items():
        assert found.params[name] == pytest.approx(value, abs=errors * found.stderr[name])


@pytest.mark.parametrize("outliers", [0, 40])
def test_it_agrees_with_the_built_in_family(outliers):
    x, options = data(400, outliers), {"estimate_contamination": outliers > 0}
    found = ms.fit(x, ms.Simulator(normal, **BOX), **options)
    exact = ms.fit(x, bandwidth=found.bandwidth, **options)
    assert_near(found, exact)
    assert found.converged and found.stderr == pytest.approx(exact.stderr, rel=0.15)


def test_a_start_near_data_that_lies_far_from_zero():
    x = 1e7 + data(100)
    given = {"start": [1e7 + 9, 4], "bounds": {"scale": (0, None)}, "budget": 800}
    found = ms.fit(x, ms.Simulator(normal, **BOX | given))
    assert found.converged
    assert found.params["loc"] == pytest.approx(x.mean(), abs=stats.sem(x))


def test_errors_include_the_noise_of_few_simulated_rows():
    x = data(2_000_000)
    found, exact = ms.fit(x, ms.Simulator(normal, budget=600, **BOX)), ms.fit(x)
    assert_near(found, exact, 3.5)
    assert found.stderr["loc"] > 1.5 * exact.stderr["loc"]


def test_a_posterior_from_a_prior_alone():
    x = np.random.default_rng(1).poisson(300, 300)
    model = ms.Simulator(lambda theta, rng, n: rng.poisson(theta[0], n), noise="rng", names=["mu"])
    draws = ms.sample(x, model, prior={"mu": stats.uniform(0, 1e4)}).posterior["mu"]
    exact = ms.fit(x, "poisson")
    assert float(draws.mean()) == pytest.approx(exact.params["mu"], abs=0.5 * exact.stderr["mu"])
    assert float(draws.std()) == pytest.approx(exact.stderr["mu"], rel=0.2)
    with pytest.raises(ValueError, match="bounds, a prior or a start for 'mu'"):
        ms.fit(x, model)


def test_the_errors_follow_the_dependence_of_the_simulator():
    def series(theta, rng, n):
        return theta[0] + signal.lfilter([0.6], [1, -0.8], rng.normal(size=n + 50))[50:]

    x = series([3.0], np.random.default_rng(2), 1000)
    found = ms.fit(x, ms.Simulator(series, noise="rng", names=["mean"], bounds=[(-50, 50)]))
    assert found.stderr["mean"] == pytest.approx(3 / 1000**0.5, rel=0.2)  # (1 + .8) / (1 - .8) = 9
    assert "depend on each other" in found.errors


def test_failures_are_survived_and_reported():
    def fragile(theta, rng, n):
        if theta[0] < -20:
            raise OverflowError("too low")
        return normal(theta, rng, n) * (np.nan if theta[1] > 10 or rng.random() < 0.05 else 1)

    with pytest.warns(ms.MMDWarning, match="calls of the simulator failed"):
        found = ms.fit(data(), ms.Simulator(fragile, budget=1500, **BOX))
    assert_near(found, ms.fit(data()), 0.7)
    with pytest.raises(ValueError, match=r"failed in each.*ZeroDivisionError"):
        ms.fit(data(), ms.Simulator(lambda *_: 1 / 0, **BOX))


@pytest.mark.parametrize("join", [np.add, np.multiply, lambda a, b: a])
def test_parameters_that_the_data_cannot_tell_apart(join):
    model = ms.Simulator(
        lambda theta, rng, n: rng.normal(join(*theta[:2]), theta[2], n),
        noise="rng",
        names=["a", "b", "scale"],
        bounds=[(0.1, 20)] * 3,
    )
    with pytest.warns(ms.MMDWarning, match=r"flat in (a, )?b:"):
        found = ms.fit(data(), model)
    assert found.stderr["b"] == np.inf and found.stderr["scale"] < 0.15


@pytest.mark.filterwarnings("ignore::mmd_scale.errors.MMDWarning")
def test_the_budget_holds_and_a_wrong_model_is_named():
    calls = []
    model = ms.Simulator(lambda *a: calls.append(1) or normal(*a), budget=200, **BOX)
    ms.fit(data(), model)
    assert 100 < len(calls) <= 200
    x = np.random.default_rng(3).exponential(size=2000) ** 2
    assert "simulator-misfit" in ms.fit(x, ms.Simulator(normal, budget=1000, **BOX)).note_codes


def test_any_number_of_workers_gives_one_result():
    model = ms.Simulator(lambda theta, rng, n: rng.normal(*theta, n), budget=600, **BOX)
    with cluster.local(2):
        spread = ms.fit(data(), model)
    assert spread.params == ms.fit(data(), model).params


def test_the_result_serves_as_any_other():
    x, model = data(300, 30), ms.Simulator(normal, budget=800, **BOX)
    found = ms.fit(x, model, estimate_contamination=True)
    back = ms.Fit.from_dict(json.loads(json.dumps(found.to_dict())), model)
    assert back.params == pytest.approx(found.params)
    assert back.outlier_scores([7, -9999]) == pytest.approx([0, 1], abs=1e-6)
    assert found.quantiles(0.5)["estimate"].item() == pytest.approx(found.params["loc"], abs=0.03)
    assert ms.plot_fit(found, x).axes[0].lines
    assert ms.goodness_of_fit(x, model, estimate_contamination=True, replicates=99).pvalue > 0.01


@pytest.mark.parametrize("noise", ["normal", "rng"])
def test_a_parameter_may_be_fixed_at_its_bound(rng, noise):
    def skewed(theta, source, n=None):
        z = source.normal(size=n) if n else source[:, 0]
        return theta[0] + z + theta[1] * z**2

    given = {"names": ["shift", "skew"], "start": [1, 0.5], "bounds": {"skew": (0, 1)}}
    model = ms.Simulator(skewed, noise=noise, **given, budget=400 if noise == "rng" else None)
    rows = rng.normal(2, size=100)
    fit = ms.fit(rows, model, fixed={"skew": 0})
    assert fit.params["shift"] == pytest.approx(rows.mean(), abs=0.15)


def test_a_parameter_at_its_bound_leaves_the_others_their_errors():
    """The noise of this data set runs to 0. Were it taken as known, phi's error would be 0.14."""
    rows, model, truth = case("Ricker", 17)
    with pytest.warns(ms.MMDWarning, match="flat in sigma"):
        fit = ms.fit(rows, model, seed=17)
    assert all(abs(fit.params[k] - truth[k]) < 2 * fit.stderr[k] for k in ("log_r", "phi"))


@pytest.mark.parametrize("stages", [1, 3])
def test_a_whole_number_that_is_all_but_certain_converges(rng, stages):
    def waits(theta, rng, n):
        return rng.gamma(theta[0], theta[1], n)

    bounds = {"stages": (1, 10), "mean": (0.1, 10)}
    model = ms.Simulator(waits, noise="rng", names=list(bounds), bounds=bounds, integer=["stages"])
    fit = ms.fit(waits([stages, 2], rng, 3000), model)
    assert fit.converged and fit.params["stages"] == stages
    assert abs(fit.params["mean"] - 2) < 3.5 * fit.stderr["mean"] < 0.4
