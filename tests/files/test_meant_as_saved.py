"""Files of other programs, dates and durations give the fit of the table that they hold."""

import functools
import http.server
import threading

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

import mmd_scale as ms
from mmd_scale.files.columns import Request
from mmd_scale.files.source import opened


@pytest.fixture
def table(rng):
    days = rng.integers(0, 2000, 300)
    t = pd.DataFrame({"x": rng.normal(size=300), "f": rng.choice(["a b", "c"], 300)})
    t["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    t["wait"] = pd.to_timedelta(rng.integers(0, 200, 300), "h")
    return t.assign(y=t.x + days / 100 + 2 * (t.wait / pd.Timedelta("1D")) + rng.normal(size=300))


def coefficients(result):
    return pytest.approx(result.json["params"]["coef"], rel=1e-6)


def test_a_file_of_spss(table, cli, tmp_path):
    pyreadstat.write_sav(table[["y", "x", "f"]], path := tmp_path / "t.sav")
    result = cli("fit", path, "--formula", "y ~ x + f", "--json")
    assert ms.fit(table, formula="y ~ x + f").params["coef"] == coefficients(result)
    path.write_bytes(b"something else")
    assert "SPSS" in cli("fit", path).err


@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
@pytest.mark.parametrize("row_names", [True, False])
def test_a_file_of_write_table(table, cli, tmp_path, delimiter, row_names):
    lines = [['"x"', '"f"', '"y"']]
    for k, row in enumerate(table.itertuples(), 1):
        lines.append([f'"{k}"'] * row_names + [repr(row.x), f'"{row.f}"', repr(row.y)])
    (path := tmp_path / "t.txt").write_text("".join(delimiter.join(each) + "\n" for each in lines))
    result = cli("fit", path, "--formula", "y ~ .", "--json")
    assert ms.fit(table, formula="y ~ x + f").params["coef"] == coefficients(result)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_dates_and_durations_are_numbers_of_days(table, cli, tmp_path, suffix):
    formula, path = "y ~ x + day + wait + I(day > '2022-01-01')", tmp_path / f"t.{suffix}"
    fit = ms.fit(table, formula=formula)
    assert (np.abs(fit.params["coef"] - [1, 0.01, 2, 0]) < 4 * fit.stderr["coef"]).all()
    as_objects = table.assign(day=table.day.dt.date)
    assert ms.fit(as_objects, formula="y ~ scale(day)").predict(table) == pytest.approx(
        ms.fit(table.y, covariates=table[["day"]]).predict(table)
    )
    getattr(table, f"to_{suffix}")(path, index=False)
    saved, out = tmp_path / "fit.json", tmp_path / "out.csv"
    result = cli("fit", path, "--formula", formula, "--json", "--save", saved)
    assert fit.params["coef"] == coefficients(result)
    assert cli("predict", saved, path, "--out", out).status == 0
    assert pd.read_csv(out).estimate.to_numpy() == pytest.approx(fit.predict(table))
    in_days = ms.fit(table.wait / pd.Timedelta("1D")).params
    assert ms.fit(table.wait).params == pytest.approx(in_days)
    assert cli("fit", path, "--column", "wait", "--json").json["params"] == pytest.approx(in_days)


def test_a_dot_takes_in_the_keys_of_folders(table, cli, tmp_path):
    table = table[["y", "x"]].assign(year=table.day.dt.year)
    table.to_parquet(tmp_path / "t", partition_cols=["year"], index=False)
    result = cli("fit", tmp_path / "t", "--formula", "y ~ .", "--json")
    assert ms.fit(table, formula="y ~ x + year").params["coef"] == coefficients(result)


def test_numbered_columns_under_settings_are_not_guessed(rng, cli, tmp_path):
    book, wells = openpyxl.Workbook(), np.arange(1, 13) / 10 + rng.normal(0, 0.005, (8, 12))
    settings = [["Reader"], ["Date:", None, None, "18 May"], [], ["<>", *range(1, 13)]]
    for line in settings + [[name, *row] for name, row in zip("ABCDEFGH", wells, strict=True)]:
        book.active.append(line)
    book.save(path := tmp_path / "plate.xlsx")
    assert "--skip 3 with --header" in cli("fit", path, "--column", 3).err
    result = cli("fit", path, "--column", 3, "--skip", 3, "--header", "--json")
    assert result.json["params"]["loc"] == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("law", [False, True])
def test_a_fit_of_censored_cells_scores_its_own_file(table, cli, tmp_path, law):
    left = table.y < 12
    cells = table.y.map(repr).mask(left, "<12")
    table.assign(y=cells).to_csv(path := tmp_path / "t.csv", index=False)
    saved, out = tmp_path / "fit.json", tmp_path / "out.csv"
    model = ["--column", "y"] if law else ["--formula", "y ~ x + day"]
    assert cli("fit", path, *model, "--censored-cells", "--save", saved).status == 0
    result = cli("predict", saved, path, "--out", out)
    assert result.status == 0, result.err
    seen, sides = table.assign(y=table.y.mask(left, 12)), np.where(left, "left", "none")
    expected = ms.open_fit(saved).outlier_scores(seen[["y"]] if law else seen, censored=sides)
    assert pd.read_csv(out).outlier_score.to_numpy() == pytest.approx(expected)


def test_rows_of_unseen_levels_are_counted(table, cli, tmp_path):
    table = table.assign(g=table.index % 10)
    fit, new = ms.fit(table, formula="y ~ x + (1 | g)"), table.assign(g=table.g + 2)
    with pytest.warns(ms.MMDWarning, match="60 of the 300 rows have a level of 'g'"):
        fit.predict(new)
    fit.save(saved := tmp_path / "fit.json")
    new.to_csv(path := tmp_path / "new.csv")
    assert (
        "60 of them have an unseen" in cli("predict", saved, path, "--out", tmp_path / "o.csv").err
    )


@pytest.mark.parametrize("kind", ["zone", "decimal"])
def test_a_key_of_two_types_in_two_files_is_one_key(table, cli, tmp_path, kind):
    import pyarrow as pa
    import pyarrow.parquet as pq

    keys = pa.array(table.index.to_numpy() % 8)
    types = {"zone": [pa.timestamp("s", "UTC"), pa.timestamp("ms", "Etc/UTC")]}
    for k, each in enumerate(types.get(kind, [pa.decimal128(30, 1), pa.decimal128(30, 3)])):
        first = keys.cast(types["zone"][0]) if kind == "zone" else keys
        pq.write_table(pa.table({"y": table.y, "g": first.cast(each)}), tmp_path / f"{k}.parquet")
    assert "8 levels of g" in cli("fit", tmp_path, "--formula", "y ~ (1 | g)").out


@pytest.mark.parametrize(("status", "words"), [(403, "403"), (500, "500"), (404, "no such file")])
@pytest.mark.parametrize("name", ["t.csv", "*.csv"])
def test_a_web_servers_error_is_a_message(cli, status, words, name):
    pytest.importorskip("aiohttp")

    class Failing(http.server.BaseHTTPRequestHandler):
        do_GET = do_HEAD = functools.partialmethod(
            http.server.BaseHTTPRequestHandler.send_error, status
        )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Failing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            result = cli("fit", f"http://127.0.0.1:{server.server_port}/{name}")
        finally:
            server.shutdown()
    assert result.status == 2 and words in result.err.splitlines()[-1]


def whole_table(path, **options):
    with opened(path, Request(whole_table=True, mixed=True, **options)) as source:
        return source.data


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_numeric_code_is_a_gap_in_a_factor_however_it_is_spelt(tmp_path, suffix):
    table = pd.DataFrame({"y": 0.5, "c": ["1.0", "-99.0", "a", "-9.9e1", "-99.5", "-99"]})
    getattr(table, f"to_{suffix}")(path := tmp_path / f"t.{suffix}", index=False)
    with opened(path, Request(formula="y ~ C(c)", missing=["-99"])) as source:
        assert source.data["c"].dropna().tolist() == ["1.0", "a", "-99.5"]


def test_a_workbooks_durations_are_durations(tmp_path):
    book, waits = openpyxl.Workbook(), pd.to_timedelta([0.5, 3, 24, 51], "h")
    for line in [["y", "wait"], *([0.5, wait] for wait in waits.to_pytimedelta())]:
        book.active.append(line)
    book.save(path := tmp_path / "t.xlsx")
    assert whole_table(path)["wait"].tolist() == waits.tolist()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_blanks_and_times_of_day_are_read_alike_in_any_format(tmp_path, suffix):
    times = ["01:00:00", "02:30:00.500000", "00:00:00", "10:00:00.000001"]
    clock = pd.to_datetime(times, format="mixed").time
    table = pd.DataFrame({"y": 0.5, "g": ["a", "", " ", "b"], "clock": clock})
    getattr(table, f"to_{suffix}")(path := tmp_path / f"t.{suffix}", index=False)
    found = whole_table(path)
    assert found["g"].isna().tolist() == [False, True, True, False]
    assert found["clock"].tolist() == times


@pytest.mark.parametrize(
    ("top", "last", "names"),
    [
        ("#id,g", "b", ["id", "g"]),
        ("# full name,g", "a", ["full name", "g"]),
        ("# made by hand, in May\nid,g", "a", ["id", "g"]),
    ],
)
def test_a_header_behind_a_hash_costs_a_table_of_text_no_row(tmp_path, top, last, names):
    (path := tmp_path / "t.csv").write_text(f"{top}\nk0,a\nk1,{last}\n")
    found = whole_table(path)
    assert list(found) == names and found.to_numpy().tolist() == [["k0", "a"], ["k1", last]]


@pytest.mark.parametrize(
    "model", [("--formula", "y ~ day"), ("--column", "y", "--covariate", "day")]
)
def test_a_spreadsheets_numbers_for_dates_are_not_predicted(cli, tmp_path, rng, model):
    days = pd.date_range("2024-01-01", periods=60)
    fitted, serials, saved, out = (tmp_path / n for n in ("a.csv", "b.csv", "fit.json", "out.csv"))
    pd.DataFrame({"day": days, "y": rng.normal(np.arange(60))}).to_csv(fitted, index=False)
    pd.DataFrame({"day": 45292 + np.arange(60)}).to_csv(serials, index=False)
    assert not cli("fit", fitted, *model, "--save", saved).status
    assert not cli("predict", saved, fitted, "--out", out).status
    assert pd.read_csv(out)["estimate"].to_numpy() == pytest.approx(np.arange(60), abs=1)
    refused = cli("predict", saved, serials, "--out", out)
    assert refused.status == 2 and "holds numbers, and the fit had dates" in refused.err
