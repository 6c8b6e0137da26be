"""Comparisons and checks of regressions, whose verdicts must be those on the good rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import mmd_scale as ms


@pytest.fixture
def table(rng):
    rows = pd.DataFrame(rng.normal(size=(1500, 2)), columns=["x", "z"])
    rows["id"] = rng.integers(40, size=1500)
    return rows.assign(y=rng.normal(1 + rows["x"] + rows["z"] / 2))


def assert_alike(spoilt, clean, share):
    """The differences in loss are those of the clean rows, times their share of all the rows."""
    spoilt = spoilt.loc[clean.index]
    gaps = spoilt["difference"] - share * clean["difference"]
    assert (gaps.abs() <= 3 * clean["difference_stderr"]).all()


@pytest.mark.parametrize("column", ["x", "z"])
def test_codes_in_a_covariate_favour_no_formula(table, column):
    formulas = ["y ~ x + z", "y ~ x", "y ~ 1"]
    clean = ms.compare(table[150:], formulas)
    table.loc[:149, column] = -999
    assert_alike(ms.compare(table, formulas), clean, 0.9)


def test_outliers_within_reach_of_a_long_tail_do_not_favour_it(table):
    options = {"models": ["normal", "cauchy"], "formula": "y ~ x + z"}
    clean = ms.compare(table[150:], **options)
    table.loc[:149, "y"] = 30
    assert_alike(ms.compare(table, **options), clean, 0.9)


def test_a_term_that_explains_far_rows_wins(table):
    table["rare"] = 1 * (table["id"] < 4)
    table["y"] += 20 * table["rare"]
    ranking = ms.compare(table, ["y ~ x + z", "y ~ x + z + rare"])
    assert ranking["difference"]["y ~ x + z"] > 5 * ranking["difference_stderr"]["y ~ x + z"]


def test_absorbed_levels_rank_as_their_dummies_do_though_many_have_one_row(table, rng):
    table["id"] = np.where(table.index < 100, table.index + 100, table["id"] % 10)
    table["y"] += 0.7 * rng.normal(size=200)[table["id"]]
    models = {"dummies": "y ~ x + C(id)", "absorbed": {"formula": "y ~ x", "absorb": "id"}}
    ranking = ms.compare(table, models | {"none": "y ~ x"})
    assert ranking.index[-1] == "none"
    assert ranking["difference"].iloc[1] < 0.1 * ranking["difference"]["none"]


def test_an_indicator_of_one_cluster_does_not_fail_a_formula(table):
    table["marked"] = 1 * (table["id"] == 3)
    ranking = ms.compare(table, ["y ~ x + marked", "y ~ z"], clusters="id")
    assert ranking.index[0] == "y ~ x + marked" and ranking["loss"].notna().all()


@pytest.mark.parametrize("count", [8, 10, 12, 16])
def test_laws_are_compared_with_a_dozen_clusters(rng, count):
    ranking = ms.compare(
        rng.normal(size=2000), ["cauchy", "normal"], clusters=np.arange(2000) % count
    )
    assert ranking.index[0] == "normal" and ranking["difference_stderr"].iloc[1] > 0


def test_a_share_of_wrong_labels_is_a_model_of_its_own(table, rng):
    label = rng.random(1500) < special.expit(4 * table["x"])
    table["y"] = 1 * (label ^ (rng.random(1500) < 0.1))
    models = {
        str(each): {"formula": "y ~ x", "estimate_contamination": each} for each in (True, False)
    }
    ranking = ms.compare(table, models, model="bernoulli")
    assert ranking["parameters"].to_dict() == {"True": 3, "False": 2}


def test_grades_from_one_rank_as_those_from_zero(table):
    table["y"] = np.digitize(table["y"], [0, 1, 2])
    options = {"models": ["ordinal", "normal"], "formula": "y ~ x"}
    from_zero = ms.compare(table[:100], **options)
    from_one = ms.compare(table[:100].assign(y=table["y"] + 1), **options)
    pd.testing.assert_frame_equal(from_one, from_zero, rtol=1e-4)


def test_the_command_takes_offsets_and_refuses_two_responses(table, rng, cli, tmp_path):
    table["time"] = rng.uniform(1, 5, 1500)
    table["count"] = rng.poisson(table["time"] * np.exp(table["x"] / 2))
    table.to_csv(tmp_path / "t.csv", index=False)
    formulas = ["count ~ x", "count ~ x + offset(log(time))"]
    command = "compare", tmp_path / "t.csv", "--model", "poisson", "--formula", formulas[0]
    printed = cli(*command, "--formula", formulas[1], "--json").json["models"]
    expected = ms.compare(table, formulas, model="poisson")
    assert printed[1]["difference"] == pytest.approx(expected["difference"].iloc[1])
    assert "same response" in cli(*command, "--formula", "y ~ x").err


@pytest.mark.parametrize("rows_to_a_level", [3, 10])
def test_true_counts_with_absorbed_levels_pass_and_overdispersed_ones_fail(rng, rows_to_a_level):
    table = pd.DataFrame({"x": rng.normal(size=1500), "id": np.arange(1500) // rows_to_a_level})
    means = 20 * np.exp(0.3 * table["x"])

    def p_value(counts):
        rows = table.assign(y=counts)
        return ms.goodness_of_fit(rows, "poisson", formula="y ~ x", absorb="id").pvalue

    assert np.median([p_value(rng.poisson(means)) for _ in range(5)]) > 0.05  # fails 1 in 900
    assert p_value(rng.poisson(means * rng.gamma(3, 1 / 3, 1500))) < 0.01


def test_a_share_of_zeros_that_follows_a_covariate_is_found(table, rng):
    table["y"] = rng.gamma(4, np.exp(table["x"] / 2)) * (
        rng.random(1500) < special.expit(table["z"])
    )
    options = {"model": "gamma", "zeros": "hurdle"}
    wrong = ms.goodness_of_fit(table, formula="y ~ x + z", **options)
    assert wrong.pvalue < 0.01 and wrong.by_check.index[0] == "the share of zeros along z"
    assert ms.goodness_of_fit(table, formula=["y ~ x + z", "zero ~ z"], **options).pvalue > 0.01


def test_a_gap_is_named_by_its_own_column(table):
    table.loc[7, "z"] = np.nan
    with pytest.raises(ValueError, match=r"'z'.* row 7"):
        ms.fit(table, formula="y ~ x + z")
