"""Folders, archives, stores and dataframes as other tools write them."""

import zipfile

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
import zarr
from pyarrow import parquet

import mmd_scale as ms
from mmd_scale.data import assembly
from mmd_scale.design.design import Design
from mmd_scale.files import text_stream
from mmd_scale.files.columns import Request
from mmd_scale.files.source import opened

Y = np.random.default_rng(0).normal(5, 1, 60).round(3)
TABLE = pd.DataFrame({"y": Y, "site": ["north", "south"] * 30})
TEXT = TABLE.to_csv(index=False)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    with fsspec.open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content.to_parquet())
    return name


def read(path, **request):
    """The complete rows, and the covariates' names."""
    with opened(path, Request(**{"columns": ["y"]} | request)) as source:
        columns, names = [assembly.numbers("data", source.data)], None
        if source.covariates is not None:
            design = Design.of_covariates(source.covariates, columns)
            columns, names = [*columns, design.covariates(source.covariates)], design.names
        x = np.asarray(assembly.side_by_side(columns)[0])
        return x[~np.isnan(x).any(axis=1)], names


def assert_reads(path, expected=Y, **request):
    np.testing.assert_array_equal(read(path, **request)[0][:, 0], expected)


@pytest.mark.parametrize("version", [2, 3])
def test_fill_values_of_xarray_are_missing(version):
    masked = xr.Dataset({"y": ("t", np.r_[Y, np.nan])})
    encoding = {"y": {"_FillValue": -9999.0}}
    masked.to_zarr("a.zarr", zarr_format=version, encoding=encoding, consolidated=False)
    assert_reads("a.zarr/y", columns=[])
    assert ms.fit(zarr.open("a.zarr/y"), nan_policy="omit").params == ms.fit(Y).params


@pytest.mark.parametrize("path", ["delta", "delta/*/*.parquet"])
def test_a_delta_table_is_refused(path):
    write("delta/day=1/old.parquet", TABLE)
    write("delta/_delta_log/0.json", "{}")
    with pytest.raises(ValueError, match="Delta"):
        read(path)


def test_linked_folders_are_read_once(tmp_path):
    write("data/a.parquet", TABLE[:20])
    write("elsewhere/b.parquet", TABLE[20:])
    for name, target in (("more", "elsewhere"), ("same", "elsewhere"), ("loop", "data")):
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    assert_reads("data")


def test_archives():
    with pa.CompressedOutputStream("a.csv.zst", "zstd") as stream:
        stream.write(TEXT.encode())
    assert_reads("a.csv.zst")
    assert_reads(write("a.parquet.gzip", TABLE))
    with zipfile.ZipFile("a.csv.zip", "w") as archive:
        archive.writestr("__MACOSX/._a.csv", "x")
        archive.writestr("a.csv", TEXT)
    assert_reads("a.csv.zip")
    with zipfile.ZipFile("a.csv.zip", "a") as archive:
        archive.writestr("b.csv", TEXT)
    with pytest.raises(ValueError, match=r"a\.csv, b\.csv"):
        read("a.csv.zip")
    for packing in ("xz", "gz", "bz2", "zst", "zip"):
        with pytest.raises(ValueError, match="damaged"):
            read(write(f"bad.csv.{packing}", TEXT))


def test_nan_and_the_levels_of_incomplete_rows_are_no_levels():
    dose = np.resize([1.0, 2.0, np.nan, 3.0], 60)
    parquet.write_table(pa.table({"y": np.where(dose == 3, np.nan, Y), "dose": dose}), "a.parquet")
    x, names = read("a.parquet", factors=["dose"])
    assert len(x) == 30 and names == ("dose=2",)


@pytest.mark.parametrize("root", ["hive", "memory://hive"])
def test_partitions_side_files_and_empty_parts(root):
    for site, rows in TABLE.groupby("site"):
        write(f"{root}/year=2024/site={site}/part-0.csv", rows[["y"]].to_csv(index=False))
        for name, content in {
            "_SUCCESS": "",
            ".part.crc": "x",
            "a.csv": "",
            "b.csv": "y\n",
        }.items():
            write(f"{root}/year=2024/site={site}/{name}", content)
    for path in (root, f"{root}/year=202?/site=*/*"):
        x, names = read(path, covariates=["site", "year"])
        assert names == ("site=south", "year")
        expected = np.c_[np.r_[Y[::2], Y[1::2]], np.arange(60) >= 30, np.full(60, 2024)]
        np.testing.assert_array_equal(x, expected)


def test_codes_for_missing_values():
    assert_reads(write("a.csv", TEXT + "***,a\n-9999.0,b\n"), missing=["***", "-9999"])
    single = np.float32([*Y, -999.9])
    assert_reads(write("a.parquet", pd.DataFrame({"y": single})), single[:-1], missing=["-999.9"])
    np.save("a.npy", np.r_[Y, -1])
    assert_reads("a.npy", columns=[], missing=["-1"])


def test_comments():
    rows = [f"  {1800 + i}   {y}\n" for i, y in enumerate(Y)]
    rows.insert(30, "# a new instrument, from here on\n#1830 99\n")
    head = "# Terms, in prose; with marks\n#\n" * 600 + "# year   y\n"
    assert_reads(write("a.txt", head + "".join(rows)), delimiter="space")
    assert_reads(write("b.csv", "#,y\n" + "".join(f"#{i}a,{y}\n" for i, y in enumerate(Y))))


@pytest.mark.parametrize("head", ["y\n", "# read by hand\n"])
def test_a_comment_in_a_single_column_is_no_missing_value(head):
    with opened(write("a.csv", head + "1.5\n# c\n3.5\n\n4.5\n# end"), Request()) as source:
        np.testing.assert_array_equal(source.data.values[:, 0], [1.5, 3.5, np.nan, 4.5])


@pytest.mark.parametrize("fault", ["   \n", "\r\n", ",\n", "# remark\n", ""])
def test_a_late_fault_is_read_as_an_early_one(monkeypatch, fault):
    monkeypatch.setattr(text_stream, "_BLOCK", 4096)
    rows = TEXT.partition("\n")[2]
    assert_reads(write("a.csv", TEXT + rows * 40 + fault + rows), np.tile(Y, 42))


@pytest.mark.parametrize("other", ["NORTH", "nor th", "ｎorth"])
def test_levels_that_look_alike_are_named(other):
    with pytest.warns(ms.MMDWarning, match="'north'"):
        read(write("a.csv", TEXT.replace("north", other, 1)), covariates=["site"])


def test_a_workbook_that_misstates_its_size():
    TABLE.to_excel("a.xlsx", index=False, startrow=2, startcol=1)
    with zipfile.ZipFile("a.xlsx") as old, zipfile.ZipFile("b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'ref="B3:C63"', b'ref="A1"'))
    assert_reads("b.xlsx")


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_other_dataframes_are_read_as_pandas_are(library):
    make = pa.table if library == "pyarrow" else pytest.importorskip("polars").from_pandas
    frame = TABLE.drop(columns="y").assign(a=np.arange(60.0), b=np.sin(np.arange(60)))
    fit, expected = (ms.fit(Y, covariates=x) for x in (make(frame), frame))
    assert fit.to_dict() == expected.to_dict()
    np.testing.assert_array_equal(fit.predict(make(frame.iloc[:, ::-1])), expected.predict(frame))
    with pytest.raises(TypeError, match="'day'"):
        ms.fit(make(pd.DataFrame({"day": pd.date_range("2024", periods=60).date})))


def test_mmd2_can_leave_out_missing_rows():
    holed = np.r_[np.nan, Y[30:]]
    with pytest.raises(ValueError, match="nan_policy"):
        ms.mmd2(Y[:30], holed)
    value, gradient = ms.mmd2_and_grad(Y[:30], holed, nan_policy="omit")
    assert value == pytest.approx(ms.mmd2(Y[:30], Y[30:]))
    np.testing.assert_allclose(gradient, np.r_[0, ms.mmd2_and_grad(Y[:30], Y[30:])[1]])
