"""One conformance suite over model x kernel, and what is particular to some models."""

from typing import NamedTuple

import dask.array as da
import numpy as np
import pytest
from reference import KERNELS, assert_mean, gram, vector
from scipy import special, stats

import mmd_scale as ms
from mmd_scale import diagnostics
from mmd_scale.estimation.building import build_problem
from mmd_scale.estimation.solving import estimate
from mmd_scale.notes import doubts
from mmd_scale.problems.settings import Settings
from mmd_scale.results.entries import Entries


def g_and_k(z, a, b, g, k):
    return a + b * (1 + 0.8 * np.tanh(g * z / 2)) * (1 + z * z) ** k * z


def line(theta, z):
    return theta[0] + theta[1] * z


def normal_score(theta, y):
    z = (y - theta[0]) / theta[1]
    return np.c_[z, z * z - 1] / theta[1]


USER = {"names": ["loc", "scale"], "start": [1.0, 1.0], "bounds": {"scale": (0, None)}}
SIMULATOR = ms.Simulator(line, **USER)
PULLED = ms.Simulator(line, pullback=lambda t, z, c: [c.sum(), (c * z).sum()], **USER)
SCORED = ms.ScoreModel(lambda t, n, rng: rng.normal(*t, n), normal_score, **USER)


def evenly(count):
    """The midpoint rule on (0, 1), stretched so that it reaches into both tails."""
    t = (np.arange(count) + 0.5) / count
    return (1 - np.cos(np.pi * t)) / 2, np.sin(np.pi * t) / np.sin(np.pi * t).sum()


class Case(NamedTuple):
    model: object
    truth: dict
    #: Points and weights for P_theta, from the parameters by name.
    nodes: object
    #: The power of the data's unit that each parameter carries.
    powers: dict
    draw: object


def continuous(name, model=None, **truth):
    law, (u, w) = getattr(stats, name), evenly(3000)
    powers = (
        {}
        if name == "beta" or callable(getattr(model, "simulate", None))
        else {"loc": 1, "scale": 1}
    )
    draw = lambda n, rng: law.rvs(**truth, size=n, random_state=rng)  # noqa: E731
    return Case(model or name, truth, lambda **p: (law.ppf(u, **p), w), powers, draw)


def discrete(name, **truth):
    law, k = getattr(stats, name), np.arange(400)
    draw = lambda n, rng: law.rvs(**truth, size=n, random_state=rng).astype(float)  # noqa: E731
    return Case(name, truth, lambda **p: (k, law.pmf(k, **p)), {}, draw)


def plane(mean, cov):
    z = np.linspace(-5.5, 5.5, 64)
    z = np.stack(np.meshgrid(z, z), axis=-1).reshape(-1, 2)
    return mean + z @ np.linalg.cholesky(cov).T, special.softmax(-(z**2).sum(axis=1) / 2)


def mixture(weights, loc, scale):
    u, w = evenly(1500)
    return (loc + np.outer(special.ndtri(u), scale)).ravel(), np.outer(w, weights).ravel()


GK, COV = {"a": 3, "b": 1, "g": 1, "k": 0.5}, np.array([[1, 60], [60, 1e4]])
CASES = {
    "normal": continuous("norm", "normal", loc=3, scale=2),
    "uniform": continuous("uniform", loc=1, scale=4),
    "dgamma": continuous("dgamma", a=0.5, loc=2, scale=1),
    "cauchy": continuous("cauchy", stats.cauchy, loc=1, scale=2),
    "laplace": continuous("laplace", loc=1, scale=2),
    "t": continuous("t", df=3, loc=1, scale=2),
    "expon": continuous("expon", scale=3),
    "gamma": continuous("gamma", a=3, scale=2),
    "beta": continuous("beta", a=2, b=5),
    "lognorm": continuous("lognorm", s=0.7, scale=3),
    "weibull_min": continuous("weibull_min", c=1.5, scale=2),
    "pareto": continuous("pareto", b=2.5, scale=2),
    "poisson": discrete("poisson", mu=4),
    "poisson-0.15": discrete("poisson", mu=0.15),
    "poisson-200": discrete("poisson", mu=200),
    "binom": discrete("binom", n=8, p=0.75),
    "geom": discrete("geom", p=0.2),
    "nbinom": discrete("nbinom", n=4, p=0.3),
    "randint": discrete("randint", low=2, high=14),
    "dirac": Case(
        "dirac",
        {"loc": 3},
        lambda loc: ([loc], np.ones(1)),
        {"loc": 1},
        lambda n, r: r.normal(3, 1, n),
    ),
    "g_and_k": Case(
        "g_and_k",
        GK,
        lambda **p: (g_and_k(special.ndtri(evenly(3000)[0]), **p), evenly(3000)[1]),
        {"a": 1, "b": 1},
        lambda n, rng: g_and_k(rng.normal(size=n), **GK),
    ),
    "mvnormal": Case(
        "mvnormal",
        {"mean": np.array([1, 200]), "cov": COV},
        plane,
        {"mean": 1, "cov": 2},
        lambda n, rng: rng.multivariate_normal([1, 200], COV, n),
    ),
    "mixture": Case(
        "normal_mixture",
        {"weights": np.array([0.6, 0.4]), "loc": np.array([0, 6]), "scale": np.array([1, 0.5])},
        mixture,
        {"loc": 1, "scale": 1},
        lambda n, rng: np.where(rng.random(n) < 0.6, rng.normal(0, 1, n), rng.normal(6, 0.5, n)),
    ),
    "simulator": continuous("norm", SIMULATOR, loc=3, scale=2),
    "pullback": continuous("norm", PULLED, loc=3, scale=2),
    "score": continuous("norm", SCORED, loc=3, scale=2)._replace(powers={}),
}


def drawn(case, n=1500):
    return case.draw(n, np.random.default_rng(0))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
class TestConformance:
    def test_loss_gradient_and_recovery(self, case, kernel):
        x = drawn(case)
        found = estimate(
            build_problem(
                x,
                Settings(
                    model=case.model, kernel=kernel, metric="response", estimate_contamination=False
                ),
            )
        )
        problem, objective = found.problem, found.problem.objective()
        assert not doubts(diagnostics.notes(found))
        entries = Entries.of(found)
        errors = entries.by_name(entries.standard_errors(0.0, found.local.undetermined))
        values = {k: v[0] for k, v in problem.space.with_held(found.theta[None]).items()}
        for name, truth in case.truth.items():
            assert (np.abs(values[name] - truth) <= 4 * errors[name]).all(), name

        smooth = ~problem.space.integer
        theta = found.theta + 0.02 * smooth
        y, w = case.nodes(**{k: v[0] for k, v in problem.space.with_held(theta[None]).items()})
        gamma = problem.model.bandwidth
        own, cross = (gram(a, y, kernel, gamma) @ w for a in (y, x))
        value, gradient = objective.gradient(theta[None])
        # Numerical error must be well under the sampling error, 1 / sqrt(n).
        allowed = 0.002 if objective.exact else 0.02
        assert value[0] == pytest.approx(w @ own - 2 * cross.mean(), abs=allowed / len(x) ** 0.5)

        h = 1e-7 if objective.roughness else 1e-5
        steps = h * np.eye(len(theta))[smooth]
        if smooth.any():
            slopes = (objective.value(theta + steps) - objective.value(theta - steps)) / (2 * h)
            assert gradient[0, smooth] == pytest.approx(slopes, abs=1e-5, rel=1e-4)

    def test_outliers_chunks_and_units(self, case, kernel, monkeypatch):
        x = drawn(case)
        x[:150] += 1e4 * x.std(axis=0).round(0).clip(1)
        found = ms.fit(x, case.model, kernel=kernel)
        nodes = [case.nodes(**values) for values in (found.params, case.truth)]
        y, w = np.concatenate([n[0] for n in nodes]), np.r_[nodes[0][1], -nodes[1][1]]
        step = 3 if len(y) > 5000 else 1  # the bound is coarse, and so may be the rule
        y, w = y[::step], w[::step] * step
        assert w @ gram(y, y, kernel, found.bandwidth) @ w < (2 * 0.1 + 2 / len(x) ** 0.5) ** 2

        monkeypatch.setattr("mmd_scale.data.convert.SMALL", 0)
        factor = 1e6 if case.powers else 1
        lazy = ms.fit(da.from_array(x * factor, chunks=611), case.model, kernel=kernel)
        back = {k: v / factor ** case.powers.get(k, 0) for k, v in lazy.params.items()}
        kinks = kernel == "laplace" and x.ndim == 1 and case.powers
        allowed = (0.05 if kinks else 0.01) * vector(found.stderr)
        assert (abs(vector(back) - vector(found.params)) <= allowed).all()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_posterior_from_a_summary(case):
    x = drawn(case, 3000)
    found, tree = (
        ms.fit(x, case.model, summary=False),
        ms.sample(x, case.model, summary=True, draws=250),
    )
    for name, draws in tree.posterior.items():
        error = found.stderr[name]
        assert (abs(draws.mean(("chain", "draw")) - found.params[name]) <= 0.5 * error + 1e-3).all()
        assert draws.std(("chain", "draw")).values == pytest.approx(
            error, rel=0.25, abs=0.05 * (draws.dtype == int)
        )


def test_the_talks_two_failures_of_the_likelihood():
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(0, 5, 980), rng.normal(10034, 1, 20)]
    assert ms.fit(x, "uniform", fixed={"loc": 0}).params["scale"] == pytest.approx(5, abs=0.25)
    x = stats.dgamma(0.5, loc=3).rvs(1000, random_state=rng)
    found = ms.fit(x, "dgamma", fixed={"a": 0.5, "scale": 1})
    assert abs(found.params["loc"] - 3) < 4 * found.stderr["loc"] < 0.1


def test_rows_outside_the_support_are_outliers():
    x = np.r_[drawn(CASES["gamma"]), [-40.0] * 100]
    found = ms.fit(x, "gamma", estimate_contamination=True)
    assert abs(found.params["a"] - 3) < 4 * found.stderr["a"]


@pytest.mark.parametrize("b", [2e4, 2e7])
def test_a_beta_law_of_very_small_rates(rng, b):
    fit = ms.fit(rng.beta(2, b, 400), "beta")
    assert [fit.params["a"], fit.params["b"]] == pytest.approx([2, b], rel=0.3)


@pytest.mark.parametrize(("name", "shape"), [("lognorm", 3e-4), ("gamma", 1e7)])
def test_a_law_that_is_narrow_beside_its_distance_from_zero(name, shape):
    law = getattr(stats, name)
    x = law.rvs(shape, size=400, random_state=1)
    fit = ms.fit(x, name)
    assert fit.converged
    assert fit.params[law.shapes] == pytest.approx(law.fit(x, floc=0)[0], rel=0.1)


def test_a_held_default_can_be_freed():
    found = ms.fit(drawn(CASES["expon"]) + 7, "expon", fixed={"loc": None})
    assert abs(found.params["loc"] - 7) < 4 * found.stderr["loc"] < 0.3


def test_three_components_come_in_order():
    x = np.random.default_rng(0).normal(np.repeat([20, -7, 0], [300, 500, 700]))
    assert ms.fit(x, "normal_mixture", fixed={"k": 3}).params["loc"] == pytest.approx(
        [-7, 0, 20], abs=0.25
    )
    draws = ms.sample(x, "normal_mixture", fixed={"k": 3}).posterior["loc"]
    assert (draws.diff("component") > 0).all()


def test_an_integers_posterior_against_enumeration():
    x, k, sizes = np.random.default_rng(0).binomial(20, 0.3, 25), np.arange(61), np.arange(10, 40)
    p = stats.binom.pmf(k, sizes[:, None], 0.3)
    loss = ((p @ gram(k, k, bandwidth=3)) * p).sum(axis=1) - 2 * p @ gram(k, x, bandwidth=3).mean(
        axis=1
    )
    prior = {"n": stats.randint(10, 40)}
    tree = ms.sample(x, "binom", fixed={"p": 0.3}, bandwidth=3, alpha=50, prior=prior)
    assert_mean(tree.posterior["n"], special.softmax(-50 * loss) @ sizes)


def test_simulation_error_is_in_the_reported_uncertainty():
    def noisy(theta, u):  # this scrambles quasi-random points into merely random ones
        return theta[0] + special.ndtri(1e6 * u**2 % 1)

    model = ms.Simulator(noisy, names=["loc"], start=[0], noise="uniform")
    x = np.random.default_rng(0).normal(size=10**6)
    exact = ms.fit(x, fixed={"scale": 1}, bandwidth=1.4)
    fits = [ms.fit(x, model, bandwidth=1.4, seed=seed) for seed in range(4)]
    assert all(found.stderr["loc"] > 3 * exact.stderr["loc"] for found in fits)
    assert all(abs(found.params["loc"]) < 4.5 * found.stderr["loc"] for found in fits)


@pytest.mark.parametrize("method", ["vi", "bootstrap"])
def test_simulators_have_every_method(method):
    x = drawn(CASES["normal"], 300)
    draws = ms.sample(x, SIMULATOR, method=method, draws=50).posterior["loc"]
    assert_mean(((draws - ms.fit(x).params["loc"]) / ms.fit(x).stderr["loc"]) ** 2, 1)


def test_a_simulator_from_a_notebook_runs_on_a_cluster(client):
    cell = {"__name__": "__main__"}
    exec("def simulate(theta, z): return theta[0] + z", cell)
    model = ms.Simulator(cell["simulate"], names=["loc"], start=[0], noise_dim=4)
    found = ms.fit(da.random.default_rng(0).normal(2, size=(20_000, 4), chunks=(5000, 4)), model)
    assert abs(found.params["loc"] - 2) < 4 * found.stderr["loc"]


@pytest.mark.parametrize(
    ("simulate", "cause"),
    [
        (lambda t, z: z * np.nan, "NaN"),
        (lambda t, z: np.c_[z, z], "shape"),
        (lambda t, z: t[0] + np.random.default_rng().normal(size=len(z)), "randomness"),
        (lambda t, z: z, "does not depend on 'a'"),
    ],
)
def test_a_faulty_simulator_is_named(simulate, cause):
    with pytest.raises(ValueError, match=cause):
        ms.fit(drawn(CASES["normal"]), ms.Simulator(simulate, names=["a"], start=[0]))


def test_the_score_gradient_is_refused_for_a_moving_support():
    model = ms.ScoreModel(
        lambda t, n, rng: rng.uniform(0, t[0], n),
        lambda t, y: np.full(len(y), -1 / t[0]),
        names=["top"],
        start=[1],
        bounds=[(0, None)],
    )
    with pytest.raises(ValueError, match="support moves"):
        ms.fit(drawn(CASES["uniform"]), model)


def test_one_scale_of_very_many_columns(rng):
    fit = ms.fit(rng.normal(0, 2, (40, 2500)), fixed={"loc": 0})
    assert abs(fit.params["scale"] - 2) < 4 * fit.stderr["scale"] < 0.03
