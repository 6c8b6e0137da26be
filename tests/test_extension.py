"""A kernel, a family and a method, each added from outside by one line."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from reference import PLAIN, assert_mean, contaminated, gram, vector
from scipy import optimize, stats
from sweeping import planned

import mmd_scale as ms
from mmd_scale.families.catalogue import FAMILIES, FamilyRecord
from mmd_scale.kernels import KERNELS, Kernel
from mmd_scale.posterior.base import Method, Posterior
from mmd_scale.posterior.methods import METHODS
from mmd_scale.sweeps import cells
from mmd_scale.types import Chains


class TwoScales(Kernel):
    name = "two_scales"
    sixteenth_derivative = math.factorial(16) / math.factorial(8) * (1 + 100.0**8) / 2
    panel_ends = (0.12, 0.25, 0.45, 1.2, 2.5, 4.5)

    def __call__(self, squared):
        return (np.exp(-squared) + np.exp(-100 * squared)) / 2

    def as_gaussians(self):
        return np.array([1.0, 100.0]), np.array([0.5, 0.5])


class _RootOfExponential(stats.rv_continuous):
    """Like any SciPy family, it is given by a few of its functions."""

    def _pdf(self, x, power):
        return power * x ** (power - 1) * np.exp(-(x**power))

    def _cdf(self, x, power):
        return -np.expm1(-(x**power))

    def _ppf(self, level, power):
        return (-np.log1p(-level)) ** (1 / power)


ROOT = _RootOfExponential(a=0, name="root")


@dataclass
class NormalDraws:
    mean: np.ndarray
    covariance: np.ndarray
    name, independent = "normal approximation", True

    def run(self, rngs, draws):
        each = [rng.multivariate_normal(self.mean, self.covariance, draws) for rng in rngs.values()]
        return Chains(np.array(each), {})


class Sandwich(Method):
    name, options = "sandwich", ()

    def prepare(self, found, seed, **options):
        sampler = NormalDraws(found.theta, found.covariance)
        return Posterior(estimate=found, method=self.name, sampler=sampler, seed=seed)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(KERNELS, "two_scales", TwoScales())
    monkeypatch.setitem(FAMILIES, "root", FamilyRecord(ROOT))
    monkeypatch.setitem(METHODS, "sandwich", Sandwich())


def two_scales(x, y):
    return (gram(x, y) + gram(x, y, bandwidth=0.1)) / 2


@pytest.mark.parametrize("summary", [False, True])
def test_the_kernel_gives_the_dense_sums_and_its_own_summary(summary):
    x, y = contaminated(2000, 0.1), contaminated(300, 0, seed=1)
    options = {"kernel": "two_scales", "bandwidth": 1, "summary": summary}
    expected = two_scales(x, x).mean() + two_scales(y, y).mean() - 2 * two_scales(x, y).mean()
    assert ms.mmd2(x, y, **options) == pytest.approx(expected, abs=1e-9)

    def loss(v):
        widths = np.array([1, 0.01]) + 2 * v[1] ** 2
        near = [1, 0.1] / widths**0.5 * np.exp(-((x[:, None] - v[0]) ** 2) / widths)
        return np.mean([1, 0.1] / (widths + 2 * v[1] ** 2) ** 0.5) - 2 * near.mean()

    direct = optimize.minimize(loss, [0, 1], method="Nelder-Mead", tol=1e-10).x
    assert vector(ms.fit(x, **options, **PLAIN).params) == pytest.approx(direct, abs=1e-5)


@pytest.mark.parametrize("model", ["root", ROOT], ids=["by name", "itself"])
def test_the_family_works_alone_in_a_regression_and_by_group(model):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"key": np.arange(600) % 2, "x": rng.normal(size=600)})
    table["y"] = ROOT.rvs(2, scale=np.exp(0.1 * table["x"]), size=600, random_state=rng)
    first = table[table["key"] == 0]
    law, known = ms.fit(first["y"], model), ms.fit(first["y"], "weibull_min")
    assert vector(law.params) == pytest.approx(vector(known.params), rel=1e-4)
    groups = ms.fit_groups(table[["key", "y"]], model, by="key")
    assert groups["power"][0] == pytest.approx(law.params["power"], rel=1e-4)
    line = ms.fit(first, model, formula="y ~ x")
    assert (abs(vector(line.params) - [0, 0.1, 2]) < 4 * vector(line.stderr)).all()
    lines = ms.fit_groups(table, model, by="key", formula="y ~ x")
    assert lines["coef"][0].values == pytest.approx(line.params["coef"])
    assert (ms.Fit.from_dict(line.to_dict(), model).predict(first) == line.predict(first)).all()


def test_the_method_works_with_the_kernel_and_with_the_family():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 1))
    y = ROOT.rvs(1, scale=np.exp(0.5 + 0.3 * x[:, 0]), random_state=rng)
    y[:100] = 1e4
    for own in ({"model": "root"}, {"model": "gamma", "kernel": "two_scales"}):
        options = {"covariates": x, "estimate_contamination": True, "serial": False, **own}
        fit = ms.fit(y, **options)
        assert (abs(vector(fit.params) - [0.5, 0.3, 1, 0.1]) < 4 * vector(fit.stderr)).all()
        draws = ms.sample(y, method="sandwich", **options).posterior["intercept"]
        assert_mean(((draws - fit.params["intercept"]) / fit.stderr["intercept"]) ** 2, 1)


def test_sweeps_know_them(tmp_path):
    plan = planned(tmp_path, kernel="two_scales", estimators=["mmd", "mmd_sandwich"])
    values, errors = cells.compute(plan, 0.1, 200, [0])
    assert errors == [""]
    assert_mean(values["posterior/loc"][0], values["estimates/loc"][0, 0])
