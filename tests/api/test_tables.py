"""The test of two whole tables."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import mixed_table
from scipy import stats

import mmd_scale as ms
from mmd_scale.files.columns import Request
from mmd_scale.files.source import opened


def kept(x, y, **options):
    return ms.mmd_test(x, y, nan_policy="keep", **options)


def named(verdict):
    return set(verdict.by_column.index[verdict.by_column["p_value"] <= 0.01])


def test_the_level(rng):
    found = [kept(mixed_table(rng, 40), mixed_table(rng, 70), permutations=39) for _ in range(100)]
    assert (
        stats.kstest([each.pvalue - rng.random() / 40 for each in found], "uniform").pvalue > 0.001
    )
    assert all(each.by_column["p_value"].min() >= each.pvalue for each in found)


@pytest.mark.parametrize(
    ("name", "change", "effect"),
    [
        ("size", lambda own, rng: own + 0.3, 2 * stats.norm.cdf(0.15) - 1),
        ("price", lambda own, rng: own.where(rng.random(len(own)) > 0.35), 0.35 * 0.95),
        ("city", lambda own, rng: own.where(rng.random(len(own)) > 0.1, "new"), 0.1),
        ("paid", lambda own, rng: own & (rng.random(len(own)) > 0.4), 0.2),
        ("day", lambda own, rng: own + pd.Timedelta(days=20), 0.2),
    ],
)
def test_the_column_that_moved_is_named_with_its_effect(name, change, effect, rng):
    x, y = mixed_table(rng, 4000), mixed_table(rng, 4000)
    verdict = kept(x, y.assign(**{name: change(y[name], rng)}))
    assert named(verdict) == {name} and verdict.pvalue <= 0.002 and name in repr(verdict)
    assert verdict.by_column.loc[name, "effect_size"] == pytest.approx(
        effect, abs=0.045
    )  # 4 errors
    assert verdict.plot().axes[0].get_title().startswith(name)
    assert json.loads(json.dumps(verdict.to_dict()))["by_column"][name]["p_value"] <= 0.01


def test_a_change_in_dependence_alone(rng):
    x, y = mixed_table(rng, 2000), mixed_table(rng, 2000)
    y["paid"] = y["size"] + 2 * rng.normal(size=2000) > 0
    verdict = kept(x, y)
    assert verdict.pvalue <= 0.002 and not named(verdict)
    assert set(verdict.dependence.columns) == {"size", "paid"}


@pytest.mark.parametrize("width", [1, 2, 6])
def test_rounding_to_a_coarser_type_is_no_difference(width, rng):
    x = pd.DataFrame(np.where(rng.random((3000, width)) < 0.9, 0.1, 0.7))
    assert ms.mmd_test(x, x.astype("float32")).pvalue > 0.5
    assert ms.mmd_test(x.to_numpy(), x.to_numpy("float32")).pvalue > 0.5


@pytest.mark.parametrize("form", ["timedelta64[ns]", "duration[ns][pyarrow]", "category", object])
def test_durations_are_compared_in_the_coarser_unit(form, rng):
    x = pd.Series(pd.to_timedelta(rng.uniform(0, 4, 300), "s")).mask(rng.random(300) < 0.1)
    seconds = x.astype("timedelta64[s]")
    assert kept(x.astype(form), seconds).by_column["effect_size"].max() < 1e-12
    assert kept(x.astype(form), seconds + np.timedelta64(1, "s")).pvalue < 0.01


def test_categories_of_fractions_and_of_dates_are_their_values(rng):
    days = pd.Timestamp("2024-03-01") + pd.to_timedelta(rng.integers(5, size=300), "D")
    x = pd.DataFrame({"dose": rng.choice([0.1, 0.7, np.nan], 300), "day": days})
    x["text"] = x["day"].astype(str)
    y = x.assign(dose=x["dose"].astype("float32"), text=x["day"])
    assert kept(x.astype("category"), y).by_column["effect_size"].max() < 1e-12


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_sparse_columns_are_their_values(dtype, rng):
    x, y = (pd.DataFrame(rng.poisson(0.3, (99, 2)) * 1.1).astype(dtype) for _ in "xy")
    sparse = x.astype(pd.SparseDtype(dtype, 0))
    assert ms.mmd_test(sparse, y).statistic == ms.mmd_test(x, y).statistic
    assert ms.mmd_test(sparse[0], y[0]).statistic == ms.mmd_test(x[0], y[0]).statistic
    assert ms.mmd2(sparse, y) == ms.mmd2(x, y)


@pytest.mark.parametrize("form", [list, tuple, pd.Categorical, pd.Index, pd.array, np.array])
def test_text_is_tested_in_any_container(form, rng):
    x, y = (rng.choice(["north", "south", "web"], 99).astype(object) for _ in "xy")
    expected = ms.mmd_test(pd.Series(x), pd.Series(y))
    assert ms.mmd_test(form(x), form(y)).statistic == expected.statistic


def test_round_numbers_are_not_taken_for_a_coarser_type(rng):
    x = pd.DataFrame({"counter": np.full(300, 1e9), "b": rng.normal(size=300)})
    y = x.assign(counter=1e9 + rng.integers(1, 30, 300))
    assert ms.mmd_test(x, y).pvalue < 0.01


def test_columns_that_cannot_be_paired_are_refused(rng):
    x = pd.DataFrame(rng.normal(size=(50, 2)), columns=["a", "b"])
    with pytest.raises(ValueError, match="two columns have the name 'b'"):
        ms.mmd_test(x, x[["a", "b", "b"]])
    with pytest.raises(ValueError, match="another order"):
        ms.mmd2(x, x.set_axis(["b", "c"], axis=1))
    long_integers = 2**60 + rng.integers(99, size=(50, 2))
    with pytest.raises(ValueError, match="x has 2 columns and y has 1"):
        ms.mmd_test(long_integers, long_integers[:, :1])


def test_types_chunks_and_the_order_of_columns_do_not_matter(rng):
    x, y = mixed_table(rng, 900), mixed_table(rng, 700)
    expected = kept(x, y).by_column
    as_read = y.assign(
        day=y["day"].astype(str), paid=y["paid"] * 1, city=y["city"].astype("category")
    )
    for first, second in [(dd.from_pandas(x, 4), y.iloc[:, ::-1]), (pl.from_pandas(x), as_read)]:
        pd.testing.assert_frame_equal(kept(first, second).by_column, expected)


def test_gaps_and_what_is_refused(rng):
    x, y = mixed_table(rng, 1000), mixed_table(rng, 1000)
    y.loc[:400, "price"] = np.nan
    with pytest.warns(ms.MMDWarning, match="nan_policy='keep'"):
        assert ms.mmd_test(x, y, nan_policy="omit").n[1] == y["price"].count()
    with pytest.raises(ValueError, match="'price' of x has missing"):
        ms.mmd_test(x, y)
    with pytest.raises(ValueError, match="bandwidth cannot go with"):
        kept(x, y, bandwidth=1.0)
    with pytest.raises(ValueError, match="only one of the two samples has the columns city"):
        kept(x, y.drop(columns="city"))
    with pytest.raises(TypeError, match="'size' holds labels in one sample and numbers"):
        kept(x, y.assign(size="big"))


def test_words_in_a_few_of_many_rows(rng):
    notes = pd.Series(None, range(30_000), object)
    sizes = pd.Series(rng.normal(size=30_000), dtype=object)
    notes[77], sizes[77] = "checked", "n/a"
    table = pd.DataFrame({"note": notes, "size": sizes})
    verdict = kept(table, table, permutations=19)
    assert verdict.by_column["effect_size"].max() == pytest.approx(0)


def test_the_command_line(tmp_path, cli, rng):
    x, y = mixed_table(rng, 2000), mixed_table(rng, 2000)
    x.to_csv(first := tmp_path / "x.csv", index=False)
    y.assign(city=y["city"].replace("Oslo", "Rome")).to_parquet(second := tmp_path / "y.parquet")
    options = "--whole-table", "--nan-policy", "keep", "--fail-on-drift"
    result = cli("test", first, second, *options, "--json")
    moved = {k for k, v in json.loads(result.out)["by_column"].items() if v["p_value"] <= 0.01}
    assert result.status == 3 and moved == {"city"}
    assert (
        cli("test", first, second, "--column", "size", "--column", "day", *options[1:]).status == 0
    )


@pytest.mark.parametrize("rows", [(4000, 2000), (40_000, 40_000), (2000, 4000)])
@pytest.mark.parametrize("change", ["some rows of each", "all rows of some"])
def test_unseen_labels_among_hundreds_are_found_at_their_size(rng, rows, change):
    old, new = (pd.DataFrame({"town": rng.integers(300, size=n)}) for n in rows)
    renamed = new.town < 45 if change == "all rows of some" else rng.random(len(new)) < 0.15
    new["town"] += 1000 * renamed
    result = ms.mmd_test(old.astype(str), new.astype(str)).by_column.loc["town"]
    assert result.p_value <= 0.01 and 0.13 < result.effect_size < 0.22


def test_a_difference_in_the_last_bit_is_none(rng):
    old = pd.DataFrame(rng.integers(-2, 5, (4000, 4)) / 10, columns=list("abcd"))
    assert ms.mmd_test(old[:2000], (old[2000:] + 0.3) - 0.3).by_column.effect_size.max() < 0.06


@pytest.mark.parametrize(
    "form", [np.array, list, pd.Series, lambda x: pd.DataFrame({"id": x, "a": "a"})]
)
def test_whole_numbers_beyond_the_precision_of_floats_stay_apart(rng, form):
    first, second, third = (2**60 + k + rng.integers(5, size=300) for k in (0, 0, 2))
    assert ms.mmd_test(form(first), form(third)).pvalue <= 0.01
    assert ms.mmd_test(form(first), form(second)).pvalue > 0.01


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("origin", [2**60, -(2**60), 2**63 + 2**60])
@pytest.mark.parametrize("others", [{}, {"size": 0.5}, {"city": "Oslo"}])
def test_long_integers_in_files_give_the_verdict_in_memory(
    tmp_path, cli, rng, suffix, origin, others
):
    tables, files = [], [tmp_path / f"x.{suffix}", tmp_path / f"y.{suffix}"]
    for shift, file in zip((0, 1), files, strict=True):
        stamps = [origin + shift + int(k) for k in rng.integers(5, size=300)]
        tables.append(pd.DataFrame({"stamp": pd.array([*stamps, None]), **others}))
        getattr(tables[-1], f"to_{suffix}")(file, index=False)
    expected = ms.mmd_test(*tables, nan_policy="omit")
    from_files = json.loads(cli("test", *files, "--whole-table", "--json").out)
    assert from_files["pvalue"] == expected.pvalue <= 0.01
    assert from_files["statistic"] == pytest.approx(expected.statistic)


def test_a_fraction_among_long_integers_is_not_rounded(tmp_path):
    (file := tmp_path / "x.csv").write_text(f"stamp\n{2**60}\n0.5\n")
    with opened(file, Request(mixed=True, whole_table=True)) as source:
        assert source.data.values.ravel().tolist() == [2**60, 0.5]


@pytest.mark.parametrize("width", [2, 3, 6])
def test_a_table_of_numbers_has_one_test(rng, width):
    x, y = (pd.DataFrame(rng.normal(size=(300, width))) for _ in range(2))
    assert ms.mmd_test(x, y).pvalue == kept(x, y).pvalue
    with pytest.raises(ValueError, match="as arrays"):
        ms.mmd_test(x, y).witness(x[:1])
    on_whole_rows = ms.mmd_test(x, y, bandwidth=2.0)
    assert on_whole_rows.pvalue == ms.mmd_test(x.to_numpy(), y.to_numpy(), bandwidth=2.0).pvalue
    assert on_whole_rows.by_column is None and on_whole_rows.witness(x[:1]).shape == (1,)


@pytest.mark.parametrize("dtype", ["int64[pyarrow]", "uint64[pyarrow]", "timedelta"])
def test_long_integers_of_arrow_and_durations_as_objects_are_numbers(dtype):
    def table(steps):
        if dtype == "timedelta":
            values = [*pd.to_timedelta(steps, "D").to_pytimedelta(), None]
            return pd.DataFrame({"c": pd.Series(values, dtype=object)})
        return pd.DataFrame({"c": pd.array([*(2**60 + step for step in steps), None], dtype)})

    verdict = kept(table([0, 1] * 50), table([1, 2] * 50))
    assert verdict.by_column["effect_size"]["c"] == pytest.approx(50 / 101)
