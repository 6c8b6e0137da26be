import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mmd_scale as ms
from mmd_scale.files.source import opened
from mmd_scale.jobs.config import RefitJob
from mmd_scale.monitoring.file_summaries import FileSummaries
from mmd_scale.monitoring.history import FILES, RefitRecord
from mmd_scale.monitoring.history_report import HistoryReport
from mmd_scale.store import format
from mmd_scale.store import grid as grids
from mmd_scale.store.lease import writing


class Days:
    def __init__(self, folder):
        self.folder, self.rows, self.time = folder, {}, 0
        self.store, self.rng = str(folder / "history.zarr"), np.random.default_rng(0)
        (folder / "days").mkdir()

    def write(self, day, loc=0.0, scale=1.0, n=3000):
        self.rows[day] = self.rng.normal(loc, scale, n)
        pd.DataFrame({"x": self.rows[day]}).to_parquet(self.folder / f"days/{day}.parquet")

    def entry(self, keys=""):
        text = f'incremental = true\ndraws = 400\n{keys}\n[data]\npath = "days"\n'
        (self.folder / "job.toml").write_text(text)
        job = RefitJob.load(self.folder / "job.toml")
        files = FileSummaries.of(job, self.store)
        return RefitRecord(job, None).with_files(self.store, files, False).from_summaries(files)

    def refit(self, keys="", days=None):
        entry, self.time = self.entry(keys), self.time + 86_400 * 10**6
        layout, values = entry.stored(self.time, self.store)
        with writing(self.store) as lease:
            grid = grids.Grid.prepared(lease, layout)
            for batch in grids.pending(self.store, layout):
                grid.write(batch, values, [""])
        last = ms.open_draws(self.store).isel(time=-1)
        x = np.concatenate([self.rows[day] for day in days or self.rows])
        exact = ms.fit(x, bandwidth=float(last["sample_stats"]["bandwidth"][0]), serial=False)
        assert last["sample_stats"]["n"] == len(x)
        gap = float(last["posterior"]["loc"].mean()) - exact.params["loc"]
        assert abs(gap) < 0.2 * exact.stderr["loc"]
        return [entry.facts[key] for key in FILES], entry.facts.get("drift_pvalue")


@pytest.fixture
def days(tmp_path):
    days = Days(tmp_path)
    for day in range(1, 5):
        days.write(day)
    return days


def test_only_new_and_changed_files_are_read(days):
    assert days.refit() == ([4, 4, 0, 0], None)
    assert days.refit("drift = true") == ([0, 0, 0, 0], None)
    days.write(10)
    counts, p = days.refit("drift = true")
    assert counts == [1, 1, 0, 0] and p > 0.01
    days.write(2, loc=0.3)
    days.write(11, n=0)
    (days.folder / "days/1.parquet").unlink(), days.rows.pop(1)
    assert days.refit("drift = true", [3, 4, 10, 11]) == ([2, 1, 1, 1], 0.001)
    assert days.refit("window = 3", [4, 10])[0] == [0, 0, 0, 2]
    assert len(list(Path(days.store + ".summaries").iterdir())) == 3
    report = HistoryReport(ms.open_draws(days.store))
    assert report.entries()["n"].tolist() == [12_000, 12_000, 15_000, 9000, 6000]
    assert "drift: p-value" in report.html()


def test_a_parameter_called_n_does_not_replace_the_count_of_rows():
    groups = {
        "status": {"done": ("time", [True])},
        "posterior": {"n": (("time", "chain", "draw"), [[[3.0, 5.0]]])},
        "sample_stats": {"n": ("time", [300.0])},
    }
    time = {"time": pd.to_datetime(["2024-03-01"])}
    tree = xr.DataTree.from_dict({name: xr.Dataset(each, time) for name, each in groups.items()})
    assert HistoryReport(tree).entries().to_dict("list") == {"n": [300], "n_parameter": [4]}


def test_a_kill_or_a_damaged_summary_loses_nothing(days):
    days.refit()
    days.write(5, loc=0.3)
    days.entry()  # killed once it has read the new file, and before it stores anything
    assert days.refit("drift = true", [1, 2, 3, 4]) == ([0, 1, 0, 0], 0.001)
    next(Path(days.store + ".summaries").iterdir()).write_text('{"attributes": ')
    assert days.refit()[0] == [1, 0, 0, 0]
    shutil.rmtree(days.store + ".summaries")
    assert days.refit()[0] == [5, 0, 0, 0]


def test_a_day_of_wild_readings_is_summarised_again_finely(days):
    days.write(5, scale=1000)
    assert days.refit()[0] == [5, 5, 0, 0]
    assert days.refit()[0] == [0, 0, 0, 0]


def test_drift_against_a_stored_reference(days):
    ms.summarize(days.rng.normal(0.2, size=9000)).save(days.folder / "usual.zarr")
    assert days.refit('drift = true\nreference = "usual.zarr"')[1] == 0.001


@pytest.mark.parametrize("key", ['clusters = "c"', "serial = true", "summary = false"])
def test_what_needs_the_rows_is_refused(days, key):
    with pytest.raises(ValueError, match=f"{key.split()[0]}.* needs the rows"):
        days.entry(key)


def test_a_touched_or_renamed_file_has_no_new_rows(days):
    days.refit()
    (days.folder / "days/1.parquet").chmod(0o600)
    (days.folder / "days/2.parquet").rename(days.folder / "days/20.parquet")
    days.write(5, n=200)
    facts = days.entry("drift = true").facts
    assert [facts[key] for key in FILES] == [3, 1, 0, 0] and facts["drift_rows"] == 200


def regress(folder, formula, levels, day):
    """Append a refit to rows whose levels have means that never change. Return the history's."""
    rng, f = np.random.default_rng(day), pd.Series(list(levels) * 100)
    x = rng.normal(day, size=len(f))
    y = rng.normal(x + f.map({"a": 0, "b": 10, "c": 20, "d": 30}))
    pd.DataFrame({"f": f, "x": x, "y": y}).to_csv(folder / "a.csv", index=False)
    text = f'formula = "{formula}"\nmethod = "vi"\nchains = 1\ndraws = 50\n[data]\npath = "a.csv"\n'
    (folder / "job.toml").write_text(text)
    job, store = RefitJob.load(folder / "job.toml"), str(folder / "h.zarr")
    with opened(job.data.path, job.request) as source:
        layout, values = RefitRecord(job, None).with_posterior(source, store).stored(day, store)
    with writing(store) as lease:
        grid = grids.Grid.prepared(lease, layout)
        for batch in grids.pending(store, layout):
            grid.write(batch, values, [""])
    return ms.open_draws(store).posterior.to_dataset().mean(["chain", "draw"])


def test_coefficients_keep_their_meaning_when_levels_come_and_go(tmp_path):
    for day, levels in enumerate(["bcd", "abc", "bd"]):
        means = regress(tmp_path, "y ~ center(x) + f", levels, day)
    found = means["coef"].sel(covariate=["f[T.a]", "f[T.c]", "f[T.d]"])
    expected = [[np.nan, 10, 20], [-10, 10, np.nan], [np.nan, np.nan, 20]]
    np.testing.assert_allclose(found, expected, atol=0.7)  # four errors
    np.testing.assert_allclose(means["intercept"], 10, atol=0.7)  # at the first day's centre
    with pytest.raises(ValueError, match=r"'b'.*baseline"):
        regress(tmp_path, "y ~ center(x) + f", "acd", 3)


def test_contrasts_whose_meaning_would_change_are_refused(tmp_path):
    regress(tmp_path, "y ~ x + C(f, Sum)", "abc", 0)
    with pytest.raises(ValueError, match="levels of 'f' have changed"):
        regress(tmp_path, "y ~ x + C(f, Sum)", "abcd", 1)


def test_a_refit_of_the_same_files_reads_nothing(tmp_path, cli, rng, monkeypatch):
    def write(name):
        table = pd.DataFrame({"x": rng.normal(size=200), "g": rng.choice(["a", "b"], 200)})
        table.assign(y=table.x + rng.normal(size=200)).to_csv(tmp_path / "days" / name, index=False)

    (tmp_path / "days").mkdir()
    write("1.csv")
    (tmp_path / "job.toml").write_text('formula = "y ~ x + g"\n[data]\npath = "days"\n')
    command = "refit", tmp_path / "job.toml", "--out", tmp_path / "history.zarr"
    first = cli(*command)
    with monkeypatch.context() as patch:
        patch.setattr("mmd_scale.monitoring.refits.opened", None)
        assert cli(*command).out == first.out
    write("2.csv")
    cli(*command)
    history = ms.open_draws(tmp_path / "history.zarr")
    assert history["sample_stats/n"].values.tolist() == [200, 200, 400]
    np.testing.assert_array_equal(*history["posterior/coef"].values[:2])


def test_ordered_classes_may_grow_only_at_the_top(tmp_path, cli, rng):
    (tmp_path / "days").mkdir()
    job = tmp_path / "job.toml"
    job.write_text('model = "ordinal"\nformula = "y ~ x"\ndraws = 50\n[data]\npath = "days"')

    def refit(day, grades):
        table = pd.DataFrame({"x": rng.normal(size=300), "y": rng.choice(grades, 300)})
        table.to_csv(tmp_path / f"days/{day}.csv", index=False)
        return cli("refit", job, "--out", tmp_path / "h.zarr")

    assert refit(1, [2, 3, 4]).status == refit(2, [2, 3, 4, 5]).status == 0
    assert "cuts would change their meaning" in refit(3, [1, 2, 3]).err


def test_summaries_take_the_first_files_order_of_columns(tmp_path, rng):
    table = pd.DataFrame(rng.normal([0, 9], size=(90, 2)), columns=["y", "x"])
    (tmp_path / "days").mkdir()
    (tmp_path / "job.toml").write_text('incremental = true\n[data]\npath = "days"\n')
    job, store = RefitJob.load(tmp_path / "job.toml"), str(tmp_path / "history.zarr")
    table[:30].to_parquet(tmp_path / "days/2.parquet")
    table[30:60][["x", "y"]].to_parquet(tmp_path / "days/3.parquet")
    total = FileSummaries.of(job, store).total()
    assert total.columns == ("y", "x")
    np.testing.assert_allclose(total.sample.mean(axis=0), table[:60].mean())
    assert not FileSummaries.of(job, store).read
    table[60:][["x", "y"]].to_parquet(tmp_path / "days/1.parquet")
    total = FileSummaries.of(job, store).total()
    np.testing.assert_allclose(total.sample.mean(axis=0), table[list(total.columns)].mean())


@pytest.mark.parametrize("keys", ["", "incremental = true", 'drift = true\nreference = "a.zarr"'])
def test_a_history_keeps_its_order_of_columns(tmp_path, rng, keys):
    table = pd.DataFrame(rng.normal([0, 9], size=(40, 2)), columns=["y", "x"])
    ms.summarize(table).save(tmp_path / "a.zarr")
    (tmp_path / "job.toml").write_text(f'{keys}\ndraws = 20\n[data]\npath = "a.parquet"\n')
    table[["x", "y"]].to_parquet(tmp_path / "a.parquet")
    job, store = RefitJob.load(tmp_path / "job.toml"), str(tmp_path / "history.zarr")
    attributes = {"configuration": json.dumps({"data": {"columns": ["y", "x"]}})}
    format.begin(store, format.stamp("history"))
    format.commit(store, format.stamp("history") | attributes)
    entry, files = RefitRecord(job, None), FileSummaries.of(job, store)
    if job.drift:
        assert entry.with_files(store, files, False).facts["drift_pvalue"] > 0.5
        return
    with opened(job.data.path, job.request) as source:
        entry = entry.from_summaries(files) if keys else entry.with_posterior(source, store)
    np.testing.assert_allclose(entry.drawn.values()["loc"].mean(axis=(0, 1)), [0, 9], atol=0.6)


def test_a_header_may_change_its_case(tmp_path, cli, rng):
    (tmp_path / "days").mkdir()
    job = tmp_path / "job.toml"
    job.write_text('window = 1\nincremental = true\n[data]\npath = "days"\ncolumns = ["x"]')
    for day, name in enumerate("xX"):
        pd.DataFrame({name: rng.normal(size=300)}).to_csv(tmp_path / f"days/{day}.csv", index=False)
        result = cli("refit", job, "--out", tmp_path / "h.zarr")
        assert result.status == 0, result.err
