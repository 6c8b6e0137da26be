import gzip
import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
import zarr
from pyarrow import parquet

from mmd_scale import MMDWarning
from mmd_scale.files import arrays
from mmd_scale.files.columns import Request
from mmd_scale.files.source import opened

X = np.round(np.random.default_rng(0).normal(1500, 900, 40), 2)


def read(path, **request):
    with opened(path, Request(**request)) as source:
        values = np.asarray(source.data.values)
    return values[~np.isnan(values).any(axis=1)].squeeze()


def lines(head, row, tail=""):
    return head + "".join(row.format(x=x, i=i) for i, x in enumerate(X)) + tail


def swapped(content):
    return content.translate(str.maketrans(",.", ".,"))


SAME = {
    "plain": lines("x\n", "{x}\n"),
    "no final newline": lines("x\n", "{x}\n").strip(),
    "tabs": lines("x\tname\n", "{x}\tn{i}\n"),
    "semicolons": lines("name;x\n", "n{i};{x}\n"),
    "crlf and a mark": "\ufeff" + lines("x,name\r\n", "{x},a\r\n"),
    "a mark and no header": "\ufeff" + lines("", "{x}\n"),
    "old mac": lines("x\r", "{x}\r"),
    "quoted": lines('"x","name"\n', '"{x}","a, ""b"""\n'),
    "a line break in a cell": lines("name,x\n", '"a\nb",{x}\n'),
    "spaces": lines(" name , x \n", " a ,  {x} \n"),
    "spaces and quotes": lines("name, x\n", '"a", "{x}"\n'),
    "no header": lines("", "{x}\n"),
    "no header, and text": lines("", "a,{x}\n"),
    "title": lines("Results, 2024\n\nname;x\n", "a;{x}\n"),
    "padded title": lines("Results,,\n,,\nname,x,day\n", "a,{x},2024-01-02\n"),
    "title over one column": lines("My results\nx\n", "{x}\n"),
    "separator line over one column": lines("sep=,\nx\n", "{x}\n"),
    "separator line": lines("sep=;\nname;x\n", "a;{x}\n"),
    "empty rows": lines("\nname,x,day\n\n", "a,{x},b\n\n", ",,\n,\n \n"),
    "trailing separators": lines("x,,\n", "{x},,\n"),
    "trailing separators in the rows": lines("name,x\n", "a,{x},,\n"),
    "trailing separator in the header": lines("name,x,\n", "a,{x}\n"),
    "missing": lines("name,x\nb,NA\n", "a,{x}\n", "b,\nb,N/A\nb,null\nb, na \n"),
    "dates": lines("day,x,time\n", "01.02.2024,{x},12:30\n"),
    "unnamed index": lines(",x\n", "{i},{x}\n"),
    "pandas' default names": lines(",0\n", "{i},{x}\n"),
    "an index read and written again": lines("Unnamed: 0,x\n", "{i},{x}\n"),
    "a hash in a cell": lines("name,x\n", "#{i},{x}\n"),
    "exponents": lines("x\n", "{x:+.8E}\n"),
}


@pytest.mark.parametrize("name", SAME)
def test_untidy_text_gives_the_same_numbers(tmp_path, name):
    (path := tmp_path / "a [1] b.CSV").write_bytes(SAME[name].encode())
    np.testing.assert_array_equal(read(path), X)


@pytest.mark.parametrize(
    ("rows", "marks", "expected"),
    [
        ('2020,"1,250"\n2021,987\n2022,15\n', {"thousands": ","}, [1250, 987, 15]),
        ('1,500\n2,"1,250"\n3,987\n', {"thousands": ","}, [500, 1250, 987]),
        ("1,2.5\n2,30\n3,987\n", {"thousands": ","}, [2.5, 30, 987]),
        ('1,2\n2,"2,5"\n3,4\n', {"decimal": ","}, [2, 2.5, 4]),
    ],
)
def test_commas_may_part_the_cells_and_stand_within_numbers(tmp_path, rows, marks, expected):
    (path := tmp_path / "a.csv").write_text("year,sales\n" + rows * 2)
    assert read(path, columns=["sales"], **marks).tolist() == expected * 2


@pytest.mark.parametrize(
    ("content", "flag", "request_"),
    [
        (swapped(lines("x\n", "{x}\n")), "--decimal", {"decimal": ","}),
        (swapped(lines("", "{x}\n")), "--decimal", {"decimal": ","}),
        ("size, kg\n" + swapped(lines("", "{x}\n")), "--decimal", {"decimal": ","}),
        (swapped(lines("name;x\n", "a;{x}\n")), "--decimal", {"decimal": ","}),
        ("size, kg;name\n" + swapped(lines("", "{x};a\n")), "--decimal", {"decimal": ","}),
        (
            "name,x\n" + "".join(f'a,"{swapped(str(x))}"\n' for x in X),
            "--decimal",
            {"decimal": ","},
        ),
        (lines("x\n", "{x:,}\n"), "--thousands", {"thousands": ","}),
        (lines("name,x\n", 'a,"{x:,}"\n'), "--thousands", {"thousands": ","}),
        (lines("x\n", "{x:,}\n").replace(",", "\xa0"), "--thousands", {"thousands": " "}),
        (
            swapped(lines("name;x\n", "a;{x:,}\n")),
            "--thousands",
            {"thousands": ".", "decimal": ","},
        ),
        (lines("name  x\n", " a   {x}\n"), "--delimiter space", {"delimiter": "space"}),
        (lines("0\n", "{x}\n"), "--header", {"header": True}),
        (lines("Results\nx\n", "{x}\n"), "--skip", {"skip": 1}),
        (lines("größe\n", "{x}\n").encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
        (lines("x\n", "{x}\n").encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        (lines("id,x\n", "{i},{x}\n"), "--column", {"columns": ["x"]}),
        (lines("year,x\n", "2024,{x}\n"), "--column", {"columns": ["x"]}),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_ambiguous_text_names_the_flag_that_settles_it(tmp_path, content, flag, request_):
    (path := tmp_path / "a.csv").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    with pytest.raises(ValueError, match=flag):
        read(path)
    np.testing.assert_array_equal(read(path, **request_), X)


LONG = "x,y\n" + "1.5,2.5\n" * 3000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "x\n1.5\noops\n2.5\n3\n", "'oops' in row 2"),
        ("a.csv", LONG + "3.5,oops\n", "'y' holds 'oops' in row 3001"),
        ("a.csv", "x,y\n1.5,12%\n2.5,13%\n", "--column|'12%'"),
        ("a.csv", "x,y\n1.5,2.5\n1.5\n1.5,2.5\n", "ragged.*line 3"),
        ("a.csv", LONG + "1,2,3\n1.5,2.5\n", "ragged.*line 3002"),
        ("a.csv", LONG + "1.", "truncated"),
        ("a.csv", LONG + '1.5,"2.', "truncated"),
        ("a.csv.gz", gzip.compress(LONG.encode(), mtime=0)[:-12], "truncated"),
        ("a.csv", "x\n1.250\n987\n12.001\n", "--thousands"),
        ("a.csv", "id,name\n1,a\n2,b\n3,c\n", "'id' looks like an id"),
        ("a.csv", "", "empty"),
        ("a.csv", "x\n", "no rows"),
        ("a.csv", "name\na\nb\n", "no column of numbers"),
        ("a.csv", ",".join(["1.5"] * 20_001) + "\n", "limit is 20,000"),
        ("a.parquet", "PAR1 and no more", "truncated"),
        ("a.xlsx", "PK", "truncated"),
        ("a.npy", "text", "no .npy"),
        ("a.pkl", pickle.dumps([1.0]), "not read"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_refusals(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    with pytest.raises(ValueError, match=message):
        read(path)


def test_a_total_row_is_pointed_out(tmp_path):
    (path := tmp_path / "a.csv").write_text(lines("name,x\n", "a,{x}\n", "Total,1.5\n\n"))
    with pytest.warns(MMDWarning, match="looks like a total"):
        read(path)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_none_is_a_level_and_a_date_stays_a_date(tmp_path, kind):
    frame = pd.DataFrame(
        {"y": X, "dose": ["None", "high"] * 20, "day": pd.date_range("2024", periods=40)}
    )
    getattr(frame, f"to_{kind}")(path := tmp_path / f"a.{kind}")
    with opened(path, Request(["y"], ["dose"])) as source:
        assert source.covariates["dose"].tolist() == ["None", "high"] * 20
    with opened(path, Request(["y"], ["day"])) as source:
        assert source.covariates["day"].tolist() == frame["day"].tolist()


def test_an_endless_line_is_refused_in_little_memory(tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1" * 10**8, 1))
    tracemalloc.start()
    with pytest.raises(ValueError, match="line over the limit"):
        read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e7


def test_names_match_loosely_and_stay_text(tmp_path):
    hostile = "a'); DROP TABLE t; --"
    (path := tmp_path / "it's.csv").write_text(
        lines(f'"{hostile}", Durée  Vol\n', "{x},{x}\n"), "utf-8"
    )
    for name in (hostile, "duree_vol", "DURÉE VOL"):
        np.testing.assert_array_equal(read(path, columns=[name]), X)
    with pytest.raises(ValueError, match=r"no column 'z'.*Durée"):
        read(path, columns=["z"])


def test_a_late_float_in_a_large_file_that_is_read_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "IN_MEMORY", 10)
    content = "\ufeffx,b\n" + "1,a\n" * 50_000 + "2.5,a\n"
    (path := tmp_path / "a[1].csv").write_text(content, "utf-8")
    np.testing.assert_array_equal(read(path), np.r_[np.ones(50_000), 2.5])


def test_dates_in_the_names_of_folders_are_dates(tmp_path):
    days = pd.to_datetime(["2024-03-01", "2024-03-05"])
    for day in days:
        (folder := tmp_path / f"day={day.date()}").mkdir()
        pd.DataFrame({"y": [1.5]}).to_parquet(folder / "part.parquet")
    with opened(tmp_path, Request(formula="y ~ day")) as source:
        assert source.data["day"].tolist() == days.tolist()


def test_gzip_globs_and_folders(tmp_path):
    frame = pd.DataFrame({"x": X, "name": "a"})
    for kind, write in (("csv.GZ", "to_csv"), ("parquet", "to_parquet")):
        (folder := tmp_path / f"{kind} [a]").mkdir()
        (folder / "_SUCCESS").touch()
        for i, part in ((2, frame[:25]), (10, frame[25:][["name", "x"]])):
            getattr(part, write)(folder / f"part{i}.{kind}")
        for path in (folder, folder / "part*"):
            np.testing.assert_array_equal(read(path), X)
        getattr(frame.rename(columns={"x": "y"}), write)(folder / f"part11.{kind}")
        with pytest.raises(ValueError, match="columns differ"):
            read(folder)


@pytest.mark.parametrize("lazy", [False, True])
def test_typed_formats(tmp_path, monkeypatch, lazy):
    if lazy:
        monkeypatch.setattr(arrays, "IN_MEMORY", 10)
        monkeypatch.setattr(arrays, "CHUNK_BYTES", 100)
    decimals = pa.array([None, *(Decimal(str(x)) for x in X)])
    parquet.write_table(pa.table({"x": decimals}), tmp_path / "a.parquet", row_group_size=7)
    pd.DataFrame({"x": pd.array([*X, None], "Float64")}, index=np.arange(41) ** 2).to_parquet(
        tmp_path / "b.PARQUET"
    )
    np.save(tmp_path / "c.npy", X.astype(">f8"))
    zarr.save_array(tmp_path / "d.zarr", X)
    packed = {"x": {"dtype": "int32", "_FillValue": -1, "scale_factor": 0.01}}
    dataset = xr.Dataset({"x": ("row", np.r_[X, np.nan])}, {"row": np.arange(41)})
    dataset.to_zarr(tmp_path / "e.zarr", encoding=packed, consolidated=False)
    for name in ("a.parquet", "b.PARQUET", "c.npy", "d.zarr", "e.zarr", "e.zarr/x"):
        np.testing.assert_allclose(read(tmp_path / name), X, rtol=1e-15)
    for order in "CF":
        np.save(tmp_path / "f.npy", np.array(np.c_[X, -X], order=order))
        np.testing.assert_array_equal(read(tmp_path / "f.npy"), np.c_[X, -X])
        np.testing.assert_array_equal(read(tmp_path / "f.npy", columns=["2"]), -X)


def test_npy_is_never_unpickled_nor_read_short(tmp_path):
    np.save(path := tmp_path / "a.npy", np.array([1.0, None]))
    with pytest.raises(ValueError, match="pickle"):
        read(path)
    np.save(path, X)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match="truncated"):
        read(path)


def test_workbooks(tmp_path):
    frame = pd.DataFrame({"day": pd.Timestamp("2024-01-02"), "x": X})
    with pd.ExcelWriter(path := tmp_path / "a.XLSX", engine="openpyxl") as book:
        frame.to_excel(book, sheet_name="first", startrow=2)
        book.sheets["first"]["A1"] = "A title"
    np.testing.assert_array_equal(read(path), X)
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        frame.assign(x=-X).to_excel(book, sheet_name="first", index=False)
        frame.to_excel(book, sheet_name="second", index=False)
    with pytest.raises(ValueError, match=r"--sheet.*'first', 'second'"):
        read(path)
    np.testing.assert_array_equal(read(path, sheet="second"), X)


def test_a_url_with_a_secret_is_refused_without_echoing_it():
    with pytest.raises(ValueError, match="password") as caught:
        read("memory://user:hunter2@host/a.csv")
    assert "hunter2" not in str(caught.value)


def test_a_damaged_page_of_parquet_is_refused_by_its_file(tmp_path):
    pd.DataFrame({"x": X}).to_parquet(path := tmp_path / "damaged.parquet")
    content = path.read_bytes()
    path.write_bytes(content[:4] + b"\xff" * 36 + content[40:])
    with pytest.raises(ValueError, match=r"damaged\.parquet.*cannot be read as Parquet"):
        read(path)
