"""A column keeps its meaning when it serves twice, or when another program spelt its labels."""

import numpy as np
import pandas as pd
import pytest

import mmd_scale as ms
from mmd_scale.estimation.building import build_problem
from mmd_scale.files.source import opened
from mmd_scale.jobs.config import DataJob
from mmd_scale.results.fit import fit_problem


@pytest.fixture
def table(rng):
    rows = pd.DataFrame({"x": rng.normal(size=200), "dose": rng.choice([2.5, 5.0, 10.0], 200)})
    rows["site"] = rng.integers(1, 13, 200)
    rows["flag"] = rng.random(200) < 0.5
    rows["count"] = rng.poisson(rows["dose"] * np.exp(0.3 * rows["x"]))
    return rows.assign(y=rng.normal(rows["x"] + rows["dose"] + rows["site"] + rows["flag"]))


@pytest.fixture
def path(table, tmp_path):
    table.to_csv(tmp_path / "t.csv", index=False)
    return tmp_path / "t.csv"


def assert_same_coefficients(result, fit):
    assert result.json["params"]["coef"] == pytest.approx(fit.params["coef"], rel=1e-6)


def test_an_absorbed_factor_may_give_the_clusters(table, path, cli):
    flags = "--column y --covariate x --absorb site --clusters site --json"
    expected = ms.fit(table, formula="y ~ x", absorb="site", clusters="site")
    assert_same_coefficients(cli("fit", path, *flags.split()), expected)


def test_a_factor_may_give_the_offset(table, path, cli):
    flags = "--model poisson --offset log(dose) --json"
    expected = ms.fit(table, "poisson", formula="count ~ C(dose) + offset(log(dose))")
    result = cli("fit", path, "--formula", "count ~ C(dose)", *flags.split())
    assert_same_coefficients(result, expected)


@pytest.mark.parametrize("flag", ["--weights", "--offset", "--clusters"])
def test_a_dot_in_a_comparison_leaves_out_an_options_column(table, path, cli, flag):
    table[["y", "x", "site"]].rename(columns={"site": "the site"}).to_csv(path, index=False)
    formulas = "--formula", "y ~ .", "--formula", "y ~ x"
    first, second = cli("compare", path, *formulas, flag, "The Site", "--json").json["models"]
    assert first["parameters"] == second["parameters"] == 3
    assert first["loss"] == pytest.approx(second["loss"])


def test_a_jobs_formula_may_hold_the_offset(table, path, tmp_path):
    formula = "count ~ x + offset(log(dose))"
    config = tmp_path / "job.toml"
    config.write_text(f'model = "poisson"\nformula = "{formula}"\n[data]\npath = "t.csv"')
    job = DataJob.load(config)
    with opened(path, job.request) as source:
        fit = fit_problem(build_problem(source.data, job.settings(0, source)))
    expected = ms.fit(table, "poisson", formula=formula)
    assert fit.params["intercept"] == pytest.approx(expected.params["intercept"], rel=1e-6)


def test_a_covariate_in_an_offset_needs_a_formula(path, cli):
    flags = "--column count --covariate x --covariate dose --model poisson --offset log(dose)"
    assert "give a --formula" in cli("fit", path, *flags.split()).err


def test_levels_with_a_decimal_comma_are_in_the_order_of_numbers(table, path, cli):
    table.to_csv(path, sep=";", decimal=",", index=False)
    result = cli("fit", path, "--decimal", ",", "--formula", "y ~ C(dose)", "--json")
    assert_same_coefficients(result, ms.fit(table, formula="y ~ C(dose)"))


def test_flags_that_two_programs_wrote_are_two_levels(table, cli, tmp_path):
    table[:100].to_csv(tmp_path / "a.csv", index=False)
    shouted = table.assign(flag=table["flag"].astype(str).str.upper())
    shouted[100:].to_csv(tmp_path / "b.csv", index=False)
    result = cli("fit", tmp_path / "*.csv", "--formula", "y ~ C(flag)", "--json")
    assert_same_coefficients(result, ms.fit(table, formula="y ~ C(flag)"))


def test_a_missing_code_may_have_a_mark_of_thousands(table, path, cli):
    cells = [f"{value:,.2f}" for value in table["y"][:150]] + ["9,999.00"] * 50
    pd.DataFrame({"y": cells, "x": 1}).to_csv(path, sep=";", index=False)
    flags = "--column y --thousands , --missing 9,999 --json"
    assert cli("fit", path, *flags.split()).json["n"] == 150


def test_sensitivity_takes_events_as_it_takes_censored_rows(table, path, cli):
    table.assign(days=np.exp(table["x"]), running=~table["flag"]).to_csv(path, index=False)
    flags = "--column days --model lognorm --sensitivity 0.05 --json"
    by_events = cli("fit", path, *flags.split(), "--event", "flag")
    by_censoring = cli("fit", path, *flags.split(), "--censored", "running")
    assert by_events.json["sensitivity"] == by_censoring.json["sensitivity"]
