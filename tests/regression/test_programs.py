"""NumPyro programs, against the exact normal posterior and the same model as a function."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats

import mmd_scale as ms


@pytest.fixture
def table(rng):
    found = pd.DataFrame(rng.normal(size=(400, 2)), columns=["u", "v"])
    return found.assign(y=found["u"] - 2 * found["v"] + rng.normal(size=400))


def test_the_posterior_is_the_conjugate_one(table):
    def program(table):
        with numpyro.plate("columns", 2):
            slopes = numpyro.sample("slopes", dist.Normal(0.9, 0.05 * np.array([1, 100])))
        with numpyro.plate("rows", len(table["u"])):
            mean = slopes[0] * table["u"] + slopes[1] * table["v"]
            numpyro.sample("y", dist.Normal(mean, 1), obs=table["y"])

    x, precision = table[["u", "v"]].to_numpy(), np.diag([400, 0.04])
    covariance = np.linalg.inv(x.T @ x + precision)
    mean, errors = (
        covariance @ (x.T @ table["y"] + precision @ [0.9, 0.9]),
        np.diag(covariance) ** 0.5,
    )
    draws = ms.sample(table["y"], ms.from_numpyro(program), covariates=table[["u", "v"]])
    slopes = draws["posterior"]["slopes"].values.reshape(-1, 2)
    assert (np.abs(slopes.mean(axis=0) - mean) < errors / 2).all()
    np.testing.assert_allclose(slopes.std(axis=0), errors, 0.2)


def test_a_program_on_a_dataframe_is_the_same_function(table, rng):
    def program(table):
        shares = numpyro.sample("shares", dist.Dirichlet(np.ones(2)))
        size = numpyro.sample("size", dist.HalfNormal(3))
        numpyro.sample(
            "k", dist.Binomial(20, logits=size * (table[["u", "v"]].to_numpy() @ shares))
        )

    def law(p, table):
        logits = p["size"] * (p["share"] * table["u"] + (1 - p["share"]) * table["v"])
        return stats.binom(20, special.expit(logits))

    y = law({"size": 1.5, "share": 0.3}, table).rvs(random_state=rng)
    models = ms.from_numpyro(program, "k"), ms.Conditional(law, start={"share": 0.5, "size": 1})
    own, other = (ms.fit(y, model, covariates=table) for model in models)
    assert own.params["shares"][0] == pytest.approx(other.params["share"], rel=1e-3)
    assert own.stderr["size"] == pytest.approx(other.stderr["size"], rel=0.01)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (lambda a, t: numpyro.sample("b", dist.Normal(a, 1)), "'b' depends on another site"),
        (lambda a, t: numpyro.sample("b", dist.Bernoulli(0.5)), "'b': it is discrete"),
        (lambda a, t: numpyro.factor("b", -(a**2)), "'b' is a factor"),
        (lambda a, t: numpyro.param("b", 1.0), "'b': it has no prior"),
        (
            lambda a, t: numpyro.sample("b", dist.Normal(0 * t["u"], 1)),
            "'b' has a value for each",
        ),
        (lambda a, t: numpyro.sample("b", dist.LKJ(2)), "'b' has the constraint"),
    ],
)
def test_what_cannot_be_served_is_named(table, more, message):
    def program(table):
        more(a := numpyro.sample("a", dist.Normal(0, 1)), table)
        numpyro.sample("y", dist.Normal(a * table["u"], 1))

    with pytest.raises(ValueError, match=message):
        ms.fit(table["y"], ms.from_numpyro(program), covariates=table)


def test_columns_as_arguments_and_an_index_that_is_too_large(table):
    def program(u, g, y=None):
        heights = numpyro.sample("heights", dist.Normal(0, 10).expand([3]))
        numpyro.sample("y", dist.Normal(heights[g] + u, 1), obs=y)

    table = table.assign(g=np.arange(400) % 3)
    fit = ms.fit(
        table["y"] + 2 * table["v"] + table["g"], ms.from_numpyro(program), covariates=table
    )
    np.testing.assert_allclose(fit.params["heights"], [0, 1, 2], atol=0.35)  # four errors
    with pytest.raises(IndexError, match="cannot take some row"):
        fit.predict(pd.DataFrame({"u": [0.0], "g": [7]}))
