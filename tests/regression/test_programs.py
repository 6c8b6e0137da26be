"""NumPyro programs, against the exact normal posterior and the same model as a function."""

import dask.dataframe as dd
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from reference import assert_mean
from scipy import special, stats

import mmd_scale as ms
from mmd_scale.models.program_sites import traced
from mmd_scale.posterior.programs import bound_to
from mmd_scale.results.program_tree import new_responses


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


def test_the_responses_go_only_to_an_argument_that_is_observed():
    def observing(table, offset=None):
        numpyro.sample("obs", dist.Normal(0 if offset is None else offset), obs=table["obs"])

    def unobserved(x, offset=None):
        numpyro.sample("obs", dist.Normal(0 if offset is None else offset))

    def required(x, y):
        numpyro.sample("obs", dist.Normal(0), obs=y)

    y = np.array([3.0, 4.0])
    for program in (observing, unobserved, required):
        site = traced(program, "obs", {}, {"x": np.zeros(2), "obs": y})["obs"]
        assert np.all(site["fn"].loc == 0)
        assert program is unobserved or np.array_equal(site["value"], y)


def test_an_observed_expression_is_seen_beside_an_array_of_covariates(table):
    def program(x, y=None):
        mean = numpyro.sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", dist.Normal(mean, 1), obs=None if y is None else 2 * y)

    with pytest.raises(ValueError, match="observes an expression"):
        ms.fit(table["y"], ms.from_numpyro(program), covariates=table["u"].to_numpy())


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


@pytest.mark.parametrize("form", [dict, lambda columns: dd.from_dict(columns, 2)])
def test_a_whole_run_predicts_rows_of_any_table(form):
    def program(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * x, 1e-6), obs=y)

    posterior = xr.Dataset({"b": (("chain", "draw"), [[2.0]])})
    rows = form({"x": [1.0, 2.0, 3.0]})
    new = new_responses(posterior, ms.from_numpyro(program, "y"), rows, seed=0)
    assert new.ravel() == pytest.approx([2, 4, 6], abs=1e-4)


def test_eight_schools_has_its_exact_posterior():
    def program(se, y=None):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
        with numpyro.plate("schools", 8):
            theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
            numpyro.sample("obs", dist.Normal(theta, se), obs=y)

    y, se = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    model, table = ms.from_numpyro(program, "obs"), pd.DataFrame({"se": se})
    extras = {"log_likelihood": True, "prior_predictive": True}
    draws = ms.sample(y, model, covariates=table, **extras)
    taus = np.linspace(0.025, 40, 800)
    laws = (stats.multivariate_normal(cov=25 + np.diag(se**2 + tau**2)) for tau in taus)
    masses = special.softmax([law.logpdf(y) for law in laws] + stats.halfcauchy(0, 5).logpdf(taus))
    assert_mean(draws.posterior["tau"], masses @ taus)
    expected = stats.norm(draws.posterior["theta"].values, se).logpdf(y)
    np.testing.assert_allclose(draws.log_likelihood["obs"], expected)
    np.testing.assert_allclose(
        draws.log_prior["mu"], stats.norm(0, 5).logpdf(draws.posterior["mu"])
    )
    assert_mean(draws.prior_predictive["obs"][..., 0] > 0, 0.5)
    assert ms.posterior_predictive(draws, table, model=model).shape == (4, 1000, 8)
    assert len(ms.plot_predictive(draws, y, model, table).axes[0].lines) == 30
    with pytest.raises(ValueError, match=r"'z'.*run whole, and such a run takes no weights="):
        ms.sample(y, ms.from_numpyro(_with_a_factor), covariates=table, weights=se)


def _line(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("slope", dist.Normal()) * x, 1), obs=y)


def test_a_whole_run_refuses_rows_in_another_order(table):
    for y, x in [(table["y"], table["u"]), (table[["y"]], pd.DataFrame({"x": table["u"]}))]:
        with pytest.raises(ValueError, match="different indexes"):
            ms.sample(y, ms.from_numpyro(_line), covariates=x[::-1])


@pytest.mark.parametrize(
    "y", [np.ma.masked_equal([1, -9, 0], -9), pd.Series([True, None, False], dtype="boolean"), [1]]
)
def test_a_whole_run_observes_the_responses_that_are_present(y):
    program = bound_to(ms.from_numpyro(_line), y, {"x": np.ones(len(y))}, "omit")
    assert program.observed.tolist() == [1, 0][: len(y)]


def _with_a_factor(table):
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.factor("z", -(mean**2))
    numpyro.sample("y", dist.Normal(mean, table["se"]))


@pytest.mark.parametrize("n", [200, 2500])
def test_an_expression_is_observed_and_rows_off_the_line_are_left_out(rng, n):
    def program(table):
        slope = numpyro.sample("slope", dist.Normal(0, 10 * jnp.std(table["x"])))
        noise = numpyro.sample("noise", dist.HalfNormal(5))
        numpyro.sample("y", dist.Normal(slope * table["x"], noise), obs=jnp.log(table["y"]))

    x, good = rng.uniform(-4, 4, n), np.arange(n) % 10 > 0
    logs = x + rng.normal(0, 0.1, n) + 2 * ~good  # within the responses' own range
    arguments = np.exp(logs), ms.from_numpyro(program)
    draws = ms.sample(*arguments, covariates=pd.DataFrame({"x": x}), chains=2)
    assert draws.attrs["contamination"] == 0.1
    assert_mean(draws.posterior["slope"], x[good] @ logs[good] / (x[good] @ x[good]))
    with pytest.raises(ValueError, match="run whole"):
        ms.fit(*arguments, covariates=pd.DataFrame({"x": x}))


def test_every_draw_of_a_curved_ridge_passes_through_the_data(rng):
    def program(x, y=None):
        top = numpyro.sample("top", dist.LogNormal(5, 1.5))
        half = numpyro.sample("half", dist.LogNormal(0, 1.5))
        numpyro.sample("y", dist.Normal(top * x / (half + x), 2.0), obs=y)

    x = np.repeat(np.linspace(0.05, 0.5, 8), 3)
    y = rng.normal(200 * x / (2 + x), 2)
    draws = ms.sample(y, ms.from_numpyro(program), covariates=pd.DataFrame({"x": x})).posterior
    heights, halves = np.meshgrid(np.linspace(20, 32, 200), np.geomspace(0.1, 500, 300))
    tops = heights * (halves + 0.3) / 0.3
    logs = stats.norm(tops[..., None] * x / (halves[..., None] + x), 2).logpdf(y).sum(axis=2)
    logs -= ((np.log(tops) - 5) ** 2 + np.log(halves) ** 2) / 4.5 + np.log(heights)
    height = draws["top"] * 0.3 / (draws["half"] + 0.3)
    assert_mean(height**2, (special.softmax(logs) * heights**2).sum())


def test_a_global_that_changes_between_fits_is_read_again(table):
    setting = {"unit": 1.0}

    def program(table):
        slope = numpyro.sample("slope", dist.Normal(0, 10))
        numpyro.sample("y", dist.Normal(slope * setting["unit"] * table["v"], 1.5), obs=table["y"])

    first = ms.fit(table.y, ms.from_numpyro(program), covariates=table).params["slope"]
    setting["unit"] = 10.0
    second = ms.fit(table.y, ms.from_numpyro(program), covariates=table).params["slope"]
    assert second == pytest.approx(first / 10, rel=1e-3)


def test_a_store_refuses_a_program_whose_outer_values_have_changed(rng, tmp_path):
    def sampled(power, prior_scale):
        def program(x):
            slope = numpyro.sample("slope", dist.Normal(0, prior_scale))
            numpyro.sample("y", dist.Normal(slope * x**power, 1))

        options = {"by": np.arange(80) % 2, "draws": 20, "out": tmp_path / "s.zarr"}
        return ms.sample_groups(y, ms.from_numpyro(program), covariates=x, **options).posterior

    x = rng.uniform(1, 2, 80)
    y = rng.normal(x)
    assert sampled(1, 5).equals(sampled(1, 5))
    with pytest.raises(ValueError, match=r"own_model\.law"):
        sampled(2, 5)
    with pytest.raises(ValueError, match=r"own_model\.prior"):
        sampled(1, 0.01)
