import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from reference import PLAIN, ROOT, contaminated, newcomb, normal_loss, vector
from scipy import optimize, stats

import mmd_scale as ms


def test_newcomb():
    assert vector(ms.fit(newcomb(), bandwidth=5, **PLAIN).params) == pytest.approx(
        [27.45551, 4.92968], abs=1e-5
    )
    found = ms.fit(newcomb(), **PLAIN)
    assert found.bandwidth == pytest.approx(9.41503, abs=1e-5)
    assert vector(found.params) == pytest.approx([27.59592, 5.15528], abs=1e-5)
    assert found.converged
    assert "27.5959" in repr(found)


@pytest.mark.parametrize("summary", [True, False])
def test_flights(summary):
    delays = pd.read_csv(ROOT / "examples/flights_jfk_lax.csv")["arr_delay"]
    found = ms.fit(delays, bandwidth=20, nan_policy="omit", summary=summary, serial=False, **PLAIN)
    assert (found.n, found.left_out) == (11159, len(delays) - 11159)
    assert vector(found.params) == pytest.approx([-10.11695, 22.01203], abs=1e-5)


@pytest.mark.parametrize("d", [1, 3, 12])
def test_estimate_and_sandwich_match_a_direct_computation(d):
    x, gamma = contaminated(300, 0.1, d=d), np.sqrt(2 * d)
    found = ms.fit(x, bandwidth=gamma, **PLAIN)
    theta, h = vector(found.params), 1e-4

    def slopes(function, at):
        return np.array([function(at + e) - function(at - e) for e in h * np.eye(d + 1)]) / (2 * h)

    def by_row(at):
        return slopes(lambda t: normal_loss(x, t[:d], t[d], gamma), at)

    inverse = np.linalg.inv(slopes(lambda t: by_row(t).mean(axis=1), theta))
    assert np.abs(inverse @ by_row(theta).mean(axis=1)).max() < 1e-6
    errors = np.sqrt(np.diag(inverse @ np.cov(by_row(theta), bias=True) @ inverse) / len(x))
    assert vector(found.stderr) == pytest.approx(errors, rel=1e-3)


@pytest.mark.parametrize("held", ["loc", "scale"])
def test_either_parameter_can_be_fixed(held):
    x, fixed = contaminated(200, 0.1), {held: 0.8}
    free = "scale" if held == "loc" else "loc"
    direct = optimize.minimize_scalar(
        lambda v: normal_loss(x, bandwidth=1.5, **fixed, **{free: v}).mean(),
        bounds=(0.05 if free == "scale" else -2, 3),
        options={"xatol": 1e-9},
    )
    found = ms.fit(x, fixed=fixed, bandwidth=1.5, **PLAIN)
    assert found.params == pytest.approx({free: direct.x, **fixed}, abs=1e-6)
    assert found.stderr[held] == 0


def test_a_fixed_scale_sets_the_bandwidth():
    assert ms.fit(contaminated(50, 0, d=3), fixed={"scale": 2}).bandwidth == pytest.approx(24**0.5)


@pytest.mark.parametrize("n", [200, 5000])
@pytest.mark.parametrize(("factor", "offset"), [(1e-9, 0), (1e9, 0), (1, 1.7e9), (1e-200, 0)])
def test_units_change_nothing(n, factor, offset):
    x = (contaminated(n, 0.1) + offset) - offset
    plain, moved = ms.fit(x), ms.fit(x * factor + offset)
    back = (vector(moved.params) - [offset, 0]) / factor
    assert back == pytest.approx(vector(plain.params), abs=1e-6)
    assert vector(moved.stderr) / factor == pytest.approx(vector(plain.stderr), rel=1e-4)


@pytest.mark.parametrize("at", [50, 1e8, 1e300])
@pytest.mark.parametrize("d", [None, 10])
def test_forty_percent_of_far_outliers_leave_the_location_and_the_scale(at, d):
    found = ms.fit(x := contaminated(1000, 0.4, d=d, at=at))
    assert abs(found.params["scale"] - 1) < 4 * found.stderr["scale"]
    assert set(found.params) == {"loc", "scale"} and found.contamination == pytest.approx(0.4)
    assert "About 400 of the rows (40%) stand apart" in repr(found) and found.apart(x).sum() == 400
    assert (np.abs(found.params["loc"]) < 4 * found.stderr["loc"]).all()
    assert found.converged
    assert "unexplained" in ms.fit(x, **PLAIN).note_codes


def test_ties():
    x = np.r_[np.full(800, 7.0), np.random.default_rng(0).normal(7, size=200)]
    with pytest.warns(ms.MMDWarning, match="80% of the rows are equal to 7"):
        found = ms.fit(x, **PLAIN)
    direct = optimize.minimize(
        lambda t: normal_loss(x, *t, found.bandwidth).mean(), [7, 1], method="Nelder-Mead", tol=1e-9
    )
    assert vector(found.params) == pytest.approx(np.abs(direct.x), abs=1e-5)


def test_one_different_row_among_many_is_not_constant():
    x = np.zeros(200_000)
    x[12345] = 1
    assert ms.fit(x, "dirac").params["loc"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "float16", "float32"])
def test_small_types(dtype):
    x = np.random.default_rng(0).integers(0, 127, 300)
    assert ms.fit(x.astype(dtype)).params == ms.fit(x.astype(float)).params


CONTAINERS = {
    "series": pd.Series,
    "frame": lambda x: pd.DataFrame({"a": x}),
    "xarray": xr.DataArray,
    "zarr": lambda x: zarr.array(x, chunks=9000),
    "dask": lambda x: da.from_array(x, chunks=((10, 0, 60_000, 9990),)),
}


@pytest.mark.parametrize("summary", [None, False])
@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_and_read_only_input(container, summary):
    x = contaminated(70_000, 0.1)
    x.flags.writeable = False
    found = ms.fit(CONTAINERS[container](x), summary=summary)
    assert found.params == pytest.approx(ms.fit(x).params, abs=1e-7)


def test_a_dask_dataframe_with_missing_rows():
    import dask.dataframe as dd

    x = contaminated(90_000, 0.1, d=2)
    x[::7, 1] = np.nan
    found = ms.fit(dd.from_pandas(pd.DataFrame(x, columns=["a", "b"]), 7), nan_policy="omit")
    expected = ms.fit(x[~np.isnan(x[:, 1])])
    assert vector(found.params) == pytest.approx(vector(expected.params), abs=1e-7)
    assert "loc[b]" in repr(found)


X = contaminated(50, 0)


@pytest.mark.parametrize("function", [ms.fit, ms.sample])
@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (np.r_[X, np.nan], {}, "NaN in row 50"),
        (np.r_[X, np.inf], {"nan_policy": "omit"}, "infinite"),
        ([np.nan] * 3, {"nan_policy": "omit"}, "missing"),
        (np.ones(9), {}, "constant"),
        (np.ones(9000), {"bandwidth": 1}, "constant"),
        ([], {}, "empty"),
        (np.ones((3, 3, 3)), {}, "shape"),
        (X[None], {}, "one row"),
        (["a", "b"], {}, "real numbers"),
        (X + 1j, {}, "real numbers"),
        (X, {"model": "gama"}, "did you mean 'gamma'"),
        (X, {"model": "weibul"}, "did you mean 'weibull'"),
        (X, {"model": stats.norm(0, 1)}, "family itself"),
        (X, {"kernel": "rbf"}, "unknown kernel"),
        (X, {"fixed": {"sigma": 1}}, "unknown parameter 'sigma'"),
        (X, {"fixed": {"scale": -1}}, "between 0"),
        (X, {"fixed": {"scale": 1, "loc": 0}}, "nothing is left"),
        (X, {"bandwidth": 0}, "positive"),
        (X, {"bandwidth": [1, 2]}, "bandwidth"),
        (X, {"kernel": "laplace", "summary": True}, "not smooth"),
        (X, {"seed": -1}, "seed"),
        (X, {"model": "mvnormal"}, "at least 2 columns"),
        (np.c_[X, X], {"model": "gamma"}, "one column"),
        (np.c_[X, 0 * X], {"model": "mvnormal"}, "column 1 of data is constant"),
    ],
)
def test_bad_input_names_its_cause(function, data, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        function(data, **options)


def test_a_plateau_is_not_convergence():
    with pytest.warns(ms.MMDWarning, match="plateau"):
        found = ms.fit(X, fixed={"loc": 1e6}, bandwidth=1)
    assert not found.converged


def test_a_bound_is_not_convergence():
    x = np.random.default_rng(0).uniform(size=2000)
    with pytest.warns(ms.MMDWarning, match="df.* bound"):
        found = ms.fit(x, "t")
    assert not found.converged


def test_names_stay_text_in_a_notebook():
    frame = pd.DataFrame(contaminated(50, 0, d=2), columns=["<script>", "b"])
    assert "&lt;script&gt;" in ms.fit(frame)._repr_html_()


def test_durations_that_are_objects_are_days(rng):
    days = rng.integers(10, 40, 100)
    durations = days.astype("timedelta64[D]").tolist()
    for data in (durations, pd.Series(durations, dtype=object)):
        assert ms.fit(data).params == ms.fit(days).params


@pytest.mark.parametrize("dtype", [int, object, "timedelta64[D]"])
def test_masked_values_of_any_type_are_missing(rng, dtype):
    days = rng.integers(10, 40, 100)
    masked = np.ma.array(days.astype(dtype), mask=days > 30)
    assert ms.fit(masked, nan_policy="omit").params == ms.fit(days[days <= 30]).params
