"""Cases whose results are on record. `python tests/golden.py FILE` records those of a release.

golden.json holds the results of 924ad21.
"""

import json
import sys
import warnings

import numpy as np
import pandas as pd
from scipy import special, stats

import mmd_scale as ms

LAWS = {
    "normal": stats.norm(5, 2),
    "gamma": stats.gamma(3, scale=2),
    "lognorm": stats.lognorm(0.7, scale=3),
    "weibull_min": stats.weibull_min(1.5),
    "genextreme": stats.genextreme(-0.1, 30, 5),
    "genpareto": stats.genpareto(0.2),
    "t": stats.t(4),
    "beta": stats.beta(2, 5),
    "uniform": stats.uniform(1, 3),
    "gumbel_r": stats.gumbel_r(3, 2),
    "poisson": stats.poisson(6),
    "nbinom": stats.nbinom(4, 0.3),
}
RESPONSES = {
    "normal": lambda rng, eta: rng.normal(eta),
    "t": lambda rng, eta: eta + rng.standard_t(3, len(eta)),
    "lognorm": lambda rng, eta: rng.lognormal(eta, 0.5),
    "gamma": lambda rng, eta: rng.gamma(3, np.exp(eta) / 3),
    "expon": lambda rng, eta: rng.exponential(np.exp(eta)),
    "beta": lambda rng, eta: rng.beta(8 * special.expit(eta), 8 * special.expit(-eta)),
    "bernoulli": lambda rng, eta: rng.binomial(1, special.expit(eta)),
    "binom": lambda rng, eta: rng.binomial(12, special.expit(eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "nbinom": lambda rng, eta: rng.poisson(rng.gamma(2, np.exp(eta) / 2)),
}


def spoilt(rng, x):
    return np.where((rng.random(len(x)) < 0.05).reshape(-1, *[1] * (x.ndim - 1)), 999.0, x)


def cases():
    """Yield each case's name, its data and its options, with a bandwidth that is given."""
    rng = np.random.default_rng(0)
    for name, law in LAWS.items():
        for n in (80, 700, 5000):
            options = {"model": name, "bandwidth": round(1.4 * law.std(), 2)}
            options["estimate_contamination"] = n != 700
            yield f"{name} of {n}", spoilt(rng, law.rvs(n, random_state=rng)), options
    x = spoilt(rng, rng.gamma(4, size=400))
    for kernel in ("laplace", "cauchy"):
        for name in ("normal", "gamma"):
            yield f"{name}, {kernel}", x, {"model": name, "kernel": kernel, "bandwidth": 3.0}
    by_row = {"weights": rng.uniform(1, 3, 400), "clusters": np.arange(400) // 10, "serial": True}
    for name, value in by_row.items():
        yield f"gamma with {name}", x, {"model": "gamma", "bandwidth": 3.0, name: value}
    x = rng.normal(np.repeat([0, 6], [300, 200]))
    yield "mixture", rng.permutation(x), {"model": "normal_mixture", "bandwidth": 1.5}
    x = spoilt(rng, rng.multivariate_normal([0, 1, 2], np.eye(3) + 0.5, 500))
    yield "mvnormal", x, {"model": "mvnormal", "bandwidth": 3.0}
    yield "normal in 3 columns", x, {"bandwidth": 3.0}
    for name, response in RESPONSES.items():
        table = pd.DataFrame({"x": rng.normal(size=600), "site": rng.choice(list("abc"), 600)})
        y = response(rng, (0.5 + 0.4 * table["x"] + 0.3 * (table["site"] == "b")).to_numpy())
        options = {"model": name, "formula": "y ~ x + site", "bandwidth": 1.0}
        options |= {"beta": {"bandwidth": 0.2}, "binom": {"trials": 12}}.get(name, {})
        options["estimate_contamination"] = name != "bernoulli"
        table["y"] = y if name == "bernoulli" else spoilt(rng, y)
        yield f"{name} regression", table, options
    table = pd.DataFrame({"x": rng.normal(size=3000), "shop": np.arange(3000) % 50})
    table["y"] = spoilt(rng, rng.normal(table["x"] + rng.normal(size=50)[table["shop"]]))
    yield "many levels", table, {"formula": "y ~ x + C(shop)", "bandwidth": 1.0}


def results(data, options):
    with warnings.catch_warnings(action="ignore"):
        fit = ms.fit(data, **options)
    table = fit.to_frame()
    return {name: table[name].tolist() for name in ("estimate", "stderr")} | {
        "bandwidth": np.ravel(fit.bandwidth).tolist(),
        "notes": list(fit.note_codes),
    }


if __name__ == "__main__":
    found = {
        name: {
            "given": results(data, options),
            "default": results(data, options | {"bandwidth": "robust"}),
        }
        for name, data, options in cases()
    }
    with open(sys.argv[1], "w") as file:
        file.write("{\n" + ",\n".join(json.dumps({k: v})[1:-1] for k, v in found.items()) + "\n}\n")
