import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import ROOT, dense_mmd2, newcomb

import mmd_scale as ms
from mmd_scale.cli import parsers

NEWCOMB, FLIGHTS = ROOT / "examples/newcomb.csv", ROOT / "examples/flights_jfk_lax.csv"


def test_fit_gives_the_published_values_and_counts_the_rows(cli):
    result = cli(
        "fit",
        FLIGHTS,
        "--column",
        "arr_delay",
        "--bandwidth",
        20,
        "--no-estimate-contamination",
        "--json",
    )
    assert result.json["params"] == pytest.approx({"loc": -10.11695, "scale": 22.01203}, abs=1e-4)
    assert (result.json["n"], result.json["left_out"]) == (11_159, 103)
    assert "Used 11,159 rows" in result.err and "left out 103" in result.err


def test_sample_stores_the_draws_of_the_function_and_overwrites_only_if_asked(cli, tmp_path):
    command = "sample", NEWCOMB, "--fixed", "scale=5", "--alpha", 132, "--out", tmp_path / "a.zarr"
    assert "97.5%" in cli(*command).out
    refused = cli(*command, "--seed", 1)
    assert refused.status == 2 and "--overwrite" in refused.err
    expected = ms.sample(newcomb(), fixed={"scale": 5}, alpha=132).posterior["loc"]
    xr.testing.assert_equal(ms.open_draws(tmp_path / "a.zarr").posterior["loc"], expected)
    narrow = cli(*command, "--prior", "loc=norm(20., .01)", "--draws", 200, "--overwrite", "--json")
    assert narrow.json["posterior"]["loc"]["mean"] == pytest.approx(20, abs=0.01)
    assert xr.open_datatree(tmp_path / "a.zarr").posterior.sizes["draw"] == 200


def test_numbers_in_brackets_are_written_as_any_others():
    held = parsers.fixed(["cov=[[2., -.5], [-.5, +1e+1]]"])
    assert held == {"cov": [[2, -0.5], [-0.5, 10]]}
    assert parsers.priors(["coef=norm([0, .5], .1)"])["coef"].args == ([0, 0.5], 0.1)


def test_a_priors_arguments_may_be_named():
    laws = parsers.priors(["loc=norm(loc=-1,scale=10)", "scale=gamma(3, scale=.5)", "df=expon"])
    assert (laws["loc"].mean(), laws["loc"].std()) == (-1, 10)
    assert (laws["scale"].mean(), laws["df"].mean()) == (1.5, 1)
    with pytest.raises(ValueError, match=r"norm takes \(loc, scale\)"):
        parsers.priors(["loc=norm(0,sd=10)"])
    with pytest.raises(ValueError, match="not a list of arguments"):
        parsers.priors(["loc=norm(loc=0,10)"])


def test_mmd_matches_columns_by_name(cli, tmp_path):
    x, y = np.random.default_rng(0).normal([0, 3], size=(2, 30, 2))
    pd.DataFrame(x, columns=["a", "b"]).to_csv(tmp_path / "x.csv")
    pd.DataFrame(y[:, ::-1], columns=["b", "a"]).to_parquet(tmp_path / "y.parquet")
    result = cli("mmd", tmp_path / "x.csv", tmp_path / "y.parquet", "--bandwidth", 2)
    assert float(result.out) == pytest.approx(dense_mmd2(x, y, bandwidth=2), abs=1e-12)


@pytest.mark.parametrize("command", ["fit", "test", "mmd"])
def test_only_a_command_that_has_censored_cells_advises_it(cli, tmp_path, command):
    (path := tmp_path / "a.csv").write_text("y\n1.5\n<0.9\n3.5\n")
    further = {"fit": [], "test": [path, "--whole-table"], "mmd": [path]}[command]
    told = cli(command, path, *further).err
    assert "limit of detection" in told and ("--censored-cells" in told) == (command == "fit")


def test_regression_with_factors_scores_and_plots(cli, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=300), "site": rng.choice(["n", "s", "w"], 300)})
    frame["y"] = frame["x"] + 2 * (frame["site"] == "s") + rng.normal(size=300)
    frame.loc[3, "y"], frame.loc[5, "site"] = 1e4, None
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    flags = "--column", "y", "--covariate", "x", "--covariate", "site"
    found = cli(
        "fit", path, *flags, "--json", "--scores", tmp_path / "s.csv", "--plot", tmp_path / "f.png"
    ).json
    expected = ms.fit(frame["y"], covariates=frame[["x", "site"]], nan_policy="omit")
    assert found["columns"] == ["x", "site=s", "site=w"] and found["left_out"] == 1
    assert found["params"]["coef"] == pytest.approx(expected.params["coef"])
    scores = pd.read_csv(tmp_path / "s.csv")["outlier_score"]
    assert len(scores) == 300 and scores[3] == 1 and np.isnan(scores[5])
    assert "coef[site=s]" in cli("sample", path, *flags, "--plot", tmp_path / "p.png").out
    assert {p.name for p in tmp_path.glob("*.png")} == {"f.png", "p.png", "p-predictive.png"}


def test_adjusted_means_keep_their_digits_in_json(cli, tmp_path, rng):
    frame = pd.DataFrame({"y": rng.normal(5e-13, 1e-13, 60), "site": ["n", "s"] * 30})
    frame.assign(day=pd.Timestamp("2024-03-01")).to_parquet(path := tmp_path / "a.parquet")
    flags = "--formula y~site --means site --within day --json"
    rows = cli("fit", path, *flags.split()).json["means"]["site"]
    expected = frame.groupby("site")["y"].mean()
    np.testing.assert_allclose([row["estimate"] for row in rows], expected, rtol=1e-6)
    assert rows[0]["day"] == "2024-03-01"


def test_averages_match_a_column_in_any_case(cli, tmp_path, rng):
    frame = pd.DataFrame({"y": rng.normal(size=60), "site": ["n", "s"] * 30})
    frame.to_parquet(path := tmp_path / "a.parquet")
    flags = "--formula y~site --means Site --average-effects SITE --json"
    found = cli("fit", path, *flags.split()).json
    north, south = frame.groupby("site")["y"].mean()
    assert found["means"]["site"][0]["estimate"] == pytest.approx(north)
    assert found["average_effects"]["site"][0]["estimate"] == pytest.approx(south - north)


def test_plots_show_both_fits_and_keep_names_as_text(cli, tmp_path):
    data = pd.Series(newcomb(), name=r"$\bad{$ [red]")
    axes = ms.plot_fit(ms.fit(data), data).axes[0]
    modes = {line.get_label(): line.get_ydata().max() for line in axes.lines}
    expected = {"MMD fit": 0.3989 / 5.155, "maximum likelihood": 0.3989 / 10.66}
    assert modes == pytest.approx(expected, rel=0.05)
    pd.DataFrame({data.name: data + 0.5, "\x1b[2J": data[::-1].values / 3}).to_csv(
        tmp_path / "a.csv"
    )
    result = cli("sample", tmp_path / "a.csv", "--model", "mvnormal", "--plot", tmp_path / "a.png")
    assert result.status == 0 and "[red]" in result.out and "\x1b" not in result.out + result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "nowhere.csv"], "no such file"),
        (["fit", FLIGHTS], "--column"),
        (["fit", NEWCOMB, "--model", "normel"], "did you mean 'normal'"),
        (["fit", NEWCOMB, "--fixed", "scale"], "NAME=VALUE"),
        (["fit", NEWCOMB, "--fixed", "scale=-1"], "between 0 and inf"),
        (["fit", NEWCOMB, "--bandwidth", "1x"], "--bandwidth"),
        (["fit", NEWCOMB, "--scores", NEWCOMB], "would overwrite the data"),
        (["fit", NEWCOMB, "--plot", "a.txt"], ".png"),
        (["fit", FLIGHTS, "--covariate", "air_time"], "response with --column"),
        (["sample", NEWCOMB, "--draws", 10**12], "the limit is"),
        (["sample", NEWCOMB, "--out", ROOT / "examples"], "would overwrite"),
        (["report", ROOT / "examples"], "not a store"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(cli, arguments, message):
    result = cli(*arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err and result.err.count("\n") == 1


def test_the_help_shows_long_flags_whole(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = cli("fit", "--help").out
    assert "--no-estimate-contamination" in text and "…" not in text


def imported_by(*arguments, **environment):
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules));"
        "from mmd_scale.cli import main; main()"
    )
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=os.environ | environment)


def test_a_small_regression_imports_no_slow_library(tmp_path, rng):
    np.savetxt(tmp_path / "t.csv", rng.normal(size=(99, 2)), "%f", ",", header="x,y", comments="")
    imported = imported_by("fit", tmp_path / "t.csv", "--formula", "y ~ x").split()
    assert "mmd_scale.regression" in imported
    assert not {"scipy.stats", "numba", "xarray", "distributed"} & set(imported)


def test_commands_import_little_and_compile_once():
    assert not {"numpy", "dask", "prefect"} & set(imported_by("--help").split())
    imported_by("sample", NEWCOMB)
    second = imported_by("sample", NEWCOMB, NUMBA_DEBUG_CACHE="1")
    assert "prefect" not in second.split()
    assert "data loaded" in second and "data saved" not in second
