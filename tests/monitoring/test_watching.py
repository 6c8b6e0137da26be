"""A refit that watches whole tables, from the command line and without Prefect."""

import contextlib
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from reference import ROOT, mixed_table

import mmd_scale as ms
from mmd_scale.files import arrays
from mmd_scale.jobs.config import RefitJob
from mmd_scale.monitoring import reference_rows, watched_columns
from mmd_scale.monitoring.history_report import HistoryReport


class Folder:
    def __init__(self, path, cli, rng):
        self.path, self.cli, self.rng, self.day = path, cli, rng, 0
        self.store = path / "history.zarr"
        (path / "days").mkdir()

    def arrive(self, change=lambda table: table, n=3000, suffix="parquet"):
        self.day += 1
        table = mixed_table(self.rng, n).assign(day=pd.Timestamp(2024, 1, self.day))
        table["cost"] = 2 * table["size"] + (table["city"] == "Oslo") + self.rng.normal(size=n)
        getattr(change(table), f"to_{suffix}")(self.path / f"days/{self.day}.{suffix}", index=False)
        return table

    def run(self, keys="posterior = false", data=""):
        (job := self.path / "job.toml").write_text(
            f'drift = true\n{keys}\n[data]\npath = "days"\n{data}'
        )
        return self.cli("refit", job, "--out", self.store, "--fail-on-drift")

    def drifted(self, *texts):
        result = self.run(*texts)
        assert result.status in (0, 3) and "Prefect" not in result.err, result.err
        text = ms.open_draws(self.store)["sample_stats/drift_by_column"].values[-1]
        found = {row["column"] for row in json.loads(text or "[]") if row["drift"]}
        assert result.status == 3 * bool(found)
        return found


@pytest.fixture
def folder(tmp_path, cli, rng, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        monkeypatch.delenv(name)
    return Folder(tmp_path, cli, rng)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_only_new_files_are_read_and_a_spoilt_column_is_named(folder, suffix, monkeypatch):
    monkeypatch.setattr(reference_rows, "MOST_ROWS", 4000)
    for _ in range(2):
        folder.arrive(suffix=suffix)
    assert not folder.drifted()
    read, opened = [], watched_columns.opened
    monkeypatch.setattr(
        watched_columns, "opened", lambda *each: read.extend(each[2]) or opened(*each)
    )
    folder.arrive(suffix=suffix)
    assert not folder.drifted() and [file[-len(suffix) - 2] for file in read] == ["3"]
    folder.arrive(
        lambda t: t.assign(price=t["price"].where(folder.rng.random(3000) > 0.4)), suffix=suffix
    )
    assert folder.drifted() == {"price"}
    reference = pd.read_parquet(f"{folder.store}.reference")
    assert (
        len(reference) == 4000 and reference["price"].isna().mean() < 0.07
    )  # a bad day is not in it
    report = HistoryReport(ms.open_draws(folder.store))
    assert report.drifted()["column"].tolist() == ["price"] and "price" in report.html()


def test_a_lost_reference_large_files_and_changed_columns(folder, monkeypatch):
    monkeypatch.setattr(arrays, "IN_MEMORY", 100)
    folder.arrive()
    assert not folder.drifted()
    folder.store.with_suffix(".zarr.reference").write_text("damaged")
    folder.arrive(lambda t: t.drop(columns="paid").assign(code=1.5, extra=1))
    assert folder.drifted() == {"paid", "code"}


@pytest.mark.parametrize("in_memory", [arrays.IN_MEMORY, 1000])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_long_integers_that_floats_would_merge_can_drift(folder, suffix, in_memory, monkeypatch):
    monkeypatch.setattr(arrays, "IN_MEMORY", in_memory)
    for shift, expected in [(0, set()), (0, set()), (2, {"stamp"})]:
        stamps = 2**60 + shift + folder.rng.integers(5, size=3000)
        folder.arrive(lambda table, stamps=stamps: table.assign(stamp=stamps), suffix=suffix)
        assert folder.drifted() == expected


@pytest.mark.parametrize("keys", ["posterior = false", "", "incremental = true"])
def test_a_watch_with_no_new_file_reads_nothing(folder, keys, monkeypatch):
    for _ in range(2):
        folder.arrive()
        assert not folder.drifted(keys, 'columns = ["size"]')
    for module in ("watching", "watched_columns", "refits", "file_summaries"):
        monkeypatch.setattr(f"mmd_scale.monitoring.{module}.opened", None)
    assert not folder.drifted(keys, 'columns = ["size"]')


def test_a_watch_against_a_table_with_no_new_file_reads_nothing(folder, monkeypatch):
    folder.arrive().to_parquet(folder.path / "usual.parquet")
    keys = 'posterior = false\nreference = "usual.parquet"'
    assert not folder.drifted(keys)
    monkeypatch.setattr(watched_columns, "opened", None)
    assert not folder.drifted(keys)


def test_a_stray_word_does_not_stop_the_watch(folder):
    def stray(table):
        return table.assign(size=table["size"].astype(object).where(table.index != 2500, "K1A"))

    for _ in range(2):
        folder.arrive(stray, suffix="csv")
        assert not folder.drifted()
    folder.arrive(lambda t: stray(t.assign(size=t["size"] + 1)), suffix="csv")
    assert folder.drifted() == {"size"}


@pytest.mark.parametrize(
    ("keys", "data"), [('formula = "y ~ ."', ""), ("", 'columns = ["y"]\ncovariates = ["x"]')]
)
def test_censored_cells_are_watched_at_their_limits(tmp_path, keys, data):
    (tmp_path / "a.csv").write_text("x,y\n1,<0.5\n2,1.5\n3,>9\n4,2.5\n5,3\n")
    text = f'drift = true\n{keys}\n[data]\npath = "a.csv"\ncensored_cells = true\n{data}'
    (tmp_path / "job.toml").write_text(text)
    job = RefitJob.load(tmp_path / "job.toml")
    with contextlib.ExitStack() as stack:
        table = watched_columns.Reader(job).read(stack, job.data.path)
    assert table.to_dict("list") == {"x": [1, 2, 3, 4, 5], "y": [0.5, 1.5, 9, 2.5, 3]}


def test_a_small_effect_is_no_drift_however_clear(folder):
    folder.arrive()
    keys = 'incremental = true\nwatch = "all"\ndraws = 200\nmin_effect = 0.3', 'columns = ["size"]'
    folder.drifted(*keys)
    folder.arrive(lambda t: t.assign(price=t["price"] * 1.5))
    assert not folder.drifted(*keys)
    assert ms.open_draws(folder.store)["sample_stats/drift_pvalue"][-1] <= 0.002


def test_a_saved_regressions_residuals_and_a_reference_table(folder):
    (table := folder.arrive()).to_parquet(folder.path / "usual.parquet")
    ms.fit(table, formula="cost ~ size + city").save(folder.path / "fit.json")
    keys = 'posterior = false\nresiduals = "fit.json"\nwatch = []\nreference = "usual.parquet"'
    assert not folder.drifted(keys)
    folder.arrive(lambda t: t.assign(size=t["size"] + 1, cost=t["cost"] + 2))
    assert not folder.drifted(keys)
    folder.arrive(lambda t: t.assign(cost=t["cost"] + 0.4))
    assert folder.drifted(keys) == {"(residual)"}


@pytest.mark.parametrize("formula", ["cost ~ size + city", "cost ~ size + (1 | city)"])
def test_a_new_level_is_drift_and_does_not_block_a_history(folder, formula):
    keys = f'formula = "{formula}"\ndraws = 200'
    folder.arrive(n=600)
    assert not folder.drifted(keys)
    folder.arrive(lambda t: t.assign(city=t["city"].replace("Lima", "Agra")), n=600)
    assert folder.drifted(keys) == {"city"}
    slopes = ms.open_draws(folder.store)["posterior/coef"].sel(covariate="size")
    np.testing.assert_allclose(slopes.mean(["chain", "draw"]), 2, atol=0.17)  # four errors


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('posterior = false\nmodel = "gamma"', "model is for a fit"),
        ('posterior = false\nignore = ["prize"]', "ignore names 'prize'"),
        ('posterior = false\nwatch = ["prize"]', "'prize'"),
    ],
)
def test_refusals(folder, keys, message):
    folder.arrive()
    assert (result := folder.run(keys)).status == 2 and message in result.err


def test_chains_without_prefect_resume(folder):
    folder.arrive(n=200)
    found = []
    for count in (3, 20):
        text = f'chains = {count}\ndraws = 300\n[data]\npath = "days"\ncolumns = ["size"]'
        (job := folder.path / "job.toml").write_text(text)
        result = folder.cli("chains", job, "--out", folder.store)
        assert result.status == 0 and "Prefect" not in result.err
        found.append(ms.open_draws(folder.store)["posterior/loc"].values)
    assert np.isfinite(found[1]).all() and (found[1][:3] == found[0]).all()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_released_history_grows_and_is_watched(folder, version):
    shutil.copytree(ROOT / f"tests/stores/{version}/history.zarr", folder.store)
    before = ms.open_draws(folder.store).load()
    job = json.loads(before.attrs["configuration"])
    keys = f"incremental = true\nchains = {job['chains']}\ndraws = {job['draws']}"
    for shift, expected in ((0, set()), (1, {"passage_time"})):
        folder.arrive(lambda t, shift=shift: pd.DataFrame({"passage_time": t["size"] + shift}))
        assert folder.drifted(keys) == expected
    after = ms.open_draws(folder.store)
    np.testing.assert_array_equal(after["posterior/loc"][:-2], before["posterior/loc"])
    assert "passage_time" in HistoryReport(after).html()


def test_a_feed_that_breaks_partway_is_drift_and_a_retry_does_not_clear_it(folder):
    folder.arrive()
    assert folder.run().status == 0
    folder.arrive(lambda t: t.assign(cost=t.cost * np.where(t.index < 2400, 1, 100)))
    assert "cost" in folder.drifted()
    again = folder.run()
    assert again.status == 3 and "still stands" in again.out
    os.remove(f"{folder.store}.reference")
    assert folder.run().status == folder.run().status == 0


@pytest.mark.parametrize("keys", ["", "incremental = true"])
def test_a_drifted_file_stays_out_of_the_fit_until_it_is_accepted(folder, keys):
    def rows():
        return ms.open_draws(folder.store)["sample_stats/n"].values[-1]

    settings = f"draws = 100\n{keys}", 'columns = ["cost"]'
    folder.arrive()
    assert not folder.drifted(*settings)
    folder.arrive(lambda table: table.assign(cost=table.cost + 3))
    folder.arrive()
    assert folder.drifted(*settings) == {"cost"} and rows() == 6000
    folder.arrive()
    result = folder.run(*settings)
    assert result.status == 0 and rows() == 9000 and "drifted: 2.parquet" in result.err
    job = folder.path / "job.toml"
    assert folder.cli("refit", job, "--out", folder.store, "--accept-drift").status == 0
    assert rows() == 12000


def test_a_posterior_that_serves_again_comes_with_todays_notes_on_drift(folder):
    settings = "draws = 100", 'columns = ["cost"]'
    folder.arrive()
    assert not folder.drifted(*settings)
    folder.arrive(lambda table: table.assign(cost=table.cost + 3))
    for _ in range(2):
        assert folder.run(*settings).err.count("drifted: 2.parquet") == 1
    notes = ms.open_draws(folder.store)["sample_stats/notes"].values
    assert [each.count("drifted: 2.parquet") for each in notes] == [0, 1, 1]


def test_the_same_files_get_the_same_verdict_wherever_they_are_saved(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(reference_rows, "MOST_ROWS", 300)
    verdicts = []
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
        folder = Folder(tmp_path / name, cli, np.random.default_rng(0))
        for _ in range(2):
            folder.arrive(n=400, suffix="csv")
            folder.drifted()
        verdicts.append(ms.open_draws(folder.store)["sample_stats/drift_by_column"].values[-1])
    assert "p_value" in verdicts[0] and verdicts[0] == verdicts[1]


def test_the_reference_holds_no_label_and_still_shows_a_new_one(folder):
    def named(table):
        return table.assign(name=[f"customer {k}" for k in folder.rng.integers(1e6, size=3000)])

    for _ in range(2):
        folder.arrive(named)
        assert not folder.drifted()
    kept = pd.read_parquet(f"{folder.store}.reference").to_csv()
    assert "customer" not in kept and "Oslo" not in kept
    folder.arrive(lambda table: named(table).replace("Oslo", "Olso"))
    assert folder.drifted() == {"city"}


@pytest.mark.parametrize("order", ["shuffled", "first", "last", "middle", "sorted"])
def test_a_change_is_caught_in_any_order_of_the_rows(folder, order):
    def spoilt(table):
        start = {"first": 0, "last": 2700}.get(order, 1000)
        table.loc[start : start + 299, "cost"] += 6
        if order == "sorted":
            return table.sort_values("cost")
        return table.sample(frac=1, random_state=0) if order == "shuffled" else table

    folder.arrive()
    assert not folder.drifted()
    folder.arrive(spoilt)
    assert "cost" in folder.drifted()


@pytest.mark.parametrize("change", ["times", "settings"])
def test_a_drift_stands_when_every_file_is_read_anew_until_its_file_passes(folder, change):
    def marked():
        text = ms.open_draws(folder.store)["sample_stats/drifted_files"].values[-1]
        return [os.path.basename(file) for file in json.loads(text)]

    folder.arrive(n=400)
    assert not folder.drifted()
    mended = folder.arrive(lambda table: table.assign(cost=table.cost + 9), n=400)
    assert folder.drifted() == {"cost"}
    settings = "posterior = false", 'missing = ["-9999"]' if change == "settings" else ""
    if change == "times":
        for file in (folder.path / "days").iterdir():
            os.utime(file, (1e9, 1e9))
    assert folder.run(*settings).status == 3 and marked() == ["2.parquet"]
    assert len(pd.read_parquet(f"{folder.store}.reference")) == 400
    mended.to_parquet(folder.path / "days/2.parquet", index=False)
    assert not folder.drifted(*settings) and marked() == []


def test_a_header_may_change_its_case(folder):
    folder.arrive(n=400, suffix="csv")
    assert not folder.drifted()
    for shift, expected in [(0, set()), (9, {"cost"})]:
        folder.arrive(
            lambda t, shift=shift: t.assign(cost=t.cost + shift).rename(columns=str.upper),
            n=400,
            suffix="csv",
        )
        assert folder.drifted() == expected


@pytest.mark.parametrize("keys", ["", 'watch = ["flag", "since", "until"]'])
@pytest.mark.parametrize("spoilt_day", [1, 2])
def test_a_stray_cell_among_dates_or_booleans_is_one_gap(folder, keys, spoilt_day):
    dates = ["2024-03-01", "2024-03-02"] * 200
    clean = pd.DataFrame(
        {"x": 0.5, "flag": ["True", "False"] * 200, "since": dates, "until": dates}
    )
    spoilt = clean.copy()
    spoilt.loc[7] = [0.5, "?", "unknown", "0000-00-00"]
    for day in (1, 2):
        table = spoilt if day == spoilt_day else clean
        table.to_csv(folder.path / f"days/{day}.csv", index=False)
        assert not folder.drifted(f"posterior = false\n{keys}")
    reference = pd.read_parquet(f"{folder.store}.reference")
    assert reference[["flag", "since", "until"]].count().tolist() == [799] * 3
    assert reference["flag"].sum() == 400


def test_an_ignored_column_may_hold_lists(folder):
    for shift, expected in [(0, set()), (9, {"cost"})]:
        folder.arrive(lambda t, shift=shift: t.assign(cost=t.cost + shift, Tags=[[1]] * 400), n=400)
        assert folder.drifted('posterior = false\nignore = ["tags"]') == expected


@pytest.mark.parametrize("runs", [["f4", "f8", "f8"], ["f8", "f4", "f8"], ["f8", "f4 f8"]])
def test_files_of_two_precisions_are_compared_at_the_coarser(folder, runs):
    doses = pd.DataFrame({"dose": [0.1, 0.2, 0.3] * 100})
    for dtypes in runs:
        for dtype in dtypes.split():
            folder.arrive(lambda _, dtype=dtype: doses.astype(dtype), n=10)
        assert not folder.drifted()
    folder.arrive(lambda _: doses + 0.001, n=10)
    assert folder.drifted() == {"dose"}


def dearer(table):
    return table.assign(price=table["price"] * 3)


def test_a_mark_outlasts_a_move_of_the_folder_and_a_run_without_a_test(
    folder, cli, tmp_path_factory
):
    keys, data = "draws = 50\nserial = false", 'columns = ["price"]'
    folder.arrive()
    folder.run(keys, data)
    folder.arrive(dearer)
    assert folder.run(keys, data).status == 3
    folder.path = folder.path.rename(tmp_path_factory.mktemp("moved") / "watch")
    folder.store = folder.path / "history.zarr"
    assert folder.run(keys, data).status == 3
    job = folder.path / "job.toml"
    job.write_text(job.read_text().replace("drift = true", ""))
    assert cli("refit", job, "--out", folder.store).status == 0
    assert folder.run(keys, data).status == 3
    first, *_, last = ms.open_draws(folder.store)["sample_stats/n"].values
    assert last == first


def test_touching_the_old_files_hides_no_drift(folder):
    folder.arrive()
    assert not folder.drifted()
    os.utime(folder.path / "days/1.parquet", (0, 0))
    folder.arrive(dearer)
    assert folder.drifted() == {"price"}


def test_a_file_is_tested_though_it_replaces_all_the_earlier_ones(folder):
    folder.arrive()
    assert not folder.drifted("posterior = false\nwindow = 1")
    folder.arrive(dearer)
    assert folder.drifted("posterior = false\nwindow = 1") == {"price"}


def test_a_rewritten_column_is_tested_though_it_is_not_fitted(folder):
    texts = 'incremental = true\nwatch = "all"\ndraws = 50', 'columns = ["size"]'
    folder.arrive()
    table = folder.arrive()
    assert not folder.drifted(*texts)
    dearer(table).to_parquet(folder.path / "days/2.parquet")
    assert folder.drifted(*texts) == {"price"}
    table.to_parquet(folder.path / "days/2.parquet")
    assert not folder.drifted(*texts)


def test_a_new_history_is_not_tested_against_the_reference_of_a_deleted_one(folder):
    folder.arrive()
    assert not folder.drifted()
    shutil.rmtree(folder.store)
    (folder.path / "days/1.parquet").unlink()
    folder.arrive(dearer)
    assert not folder.drifted()
