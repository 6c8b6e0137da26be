import itertools
import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats
from scipy.spatial.distance import cdist

import mmd_scale as ms
from mmd_scale.data.folds import FoldAssignment
from mmd_scale.data.rows import Block

KERNELS = {
    "gaussian": lambda u: np.exp(-u * u),
    "laplace": lambda u: np.exp(-u),
    "cauchy": lambda u: 1 / (1 + u * u),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("n, m, d", [(30, 50, 2), (700, 1900, 5), (1500, 2100, 1), (9, 2500, 1)])
def test_the_statistic_and_the_witness_are_dense_sums(kernel, n, m, d):
    rng = np.random.default_rng(0)
    x, y, t = rng.standard_t(2, (n, d)), rng.normal(0.3, size=(m, d)), rng.normal(size=(9, d))
    found = ms.mmd_test(x, y, kernel=kernel, bandwidth=1.5)

    def mean(a, b):
        return KERNELS[kernel](cdist(a, b) / 1.5).mean(axis=1)

    dense = mean(x, x).mean() + mean(y, y).mean() - 2 * mean(x, y).mean()
    assert found.statistic == pytest.approx(dense, abs=1e-9)
    assert found.witness(t) == pytest.approx(mean(t, x) - mean(t, y), abs=1e-9)


def test_a_small_test_agrees_with_every_permutation():
    z = np.random.default_rng(1).normal(size=11) + (np.arange(11) < 5)
    gram = np.exp(-(np.subtract.outer(z, z) ** 2))
    picks = itertools.combinations(range(11), 5)
    signs = np.array([np.where(np.isin(range(11), pick), 1 / 5, -1 / 6) for pick in picks])
    every = np.vecdot(signs @ gram, signs)
    found = ms.mmd_test(z[:5], z[5:], bandwidth=1, permutations=40_000)
    assert found.pvalue == pytest.approx((every >= every[0]).mean(), abs=4 * 0.5 / 200)


def series(rng, n):
    return signal.lfilter([1], [1, -0.7], rng.normal(size=n + 50))[50:]


@pytest.mark.parametrize(
    "draw, options",
    [
        (lambda r: (r.normal(size=20), r.normal(size=35)), {}),
        (lambda r: (np.sort(r.normal(size=300)), np.sort(r.normal(size=900))), {"bandwidth": 1}),
        (lambda r: (series(r, 600), series(r, 900)), {"serial": True, "bandwidth": 2}),
        (lambda r: (r.normal(size=300), ms.summarize(r.normal(size=2500))), {"bandwidth": 1}),
    ],
)
def test_p_values_are_uniform_where_the_laws_are_equal(draw, options):
    rng, options = np.random.default_rng(2), {"serial": False, "permutations": 199} | options
    with pytest.warns() if options["serial"] else np.errstate():
        p = [ms.mmd_test(*draw(rng), seed=k, **options).pvalue for k in range(150)]
        if options["serial"]:
            ms.mmd_test(*rng.normal(size=(2, 50_000)).cumsum(axis=1), serial=True)
    assert stats.kstest(p, "uniform").pvalue > 1e-3


def test_the_ladder_finds_a_fine_difference_in_any_units():
    rng = np.random.default_rng(3)
    x, y = rng.normal(size=(2, 3000))
    y = np.round(2 * y) / 2 + rng.normal(0, 0.08, 3000)
    assert ms.mmd_test(x, y).pvalue < 0.01 < ms.mmd_test(x, y, bandwidth=3).pvalue
    x, y = rng.normal(size=(2, 300, 3))
    assert ms.mmd_test(x, y).pvalue == ms.mmd_test(x * [1, 1e6, 1e-6], y * [1, 1e6, 1e-6]).pvalue
    assert ms.mmd_test(np.ones(50), np.ones(70)).pvalue == 1


@pytest.mark.parametrize("d", [1, 2])
def test_chunks_and_missing_rows_change_nothing(d):
    x, y = np.random.default_rng(4).normal(size=(2, 70_000, d))
    plain = ms.mmd_test(x, y, bandwidth=2)
    holed = da.from_array(np.insert(x, [5, 40_000], np.nan, axis=0), (9000, d))
    for found in (
        ms.mmd_test(da.from_array(x, (11_111, d)), y, bandwidth=2),
        ms.mmd_test(holed, y, bandwidth=2, nan_policy="omit"),
    ):
        assert (found.pvalue, found.n) == (plain.pvalue, plain.n)
    assert plain.statistic == pytest.approx(ms.mmd2(x, y, bandwidth=2, summary=True), rel=1e-3)


def test_every_row_is_dealt_once_into_folds_of_one_size():
    for seed in (7, None):
        folds = (
            FoldAssignment(2049, 64, 30, seed, None)
            .summarise(Block(np.zeros((2049, 1))))
            .extra["fold"]
        )
        assert np.bincount(folds).tolist() == [64] * 30 + [129]


def test_rows_in_time_order_warn():
    rng = np.random.default_rng(5)
    with pytest.warns(ms.MMDWarning, match="rows of y look dependent"):
        ms.mmd_test(rng.normal(size=2000), series(rng, 2000))


def test_the_commands(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = np.random.default_rng(6).normal([[0], [0.3]], size=(2, 3000))
    np.save("x.npy", x), np.save("y.npy", y)

    def run(line):
        return cli(*line.split())

    found = json.loads(run("test x.npy y.npy --json --plot w.png")[1])
    assert found["statistic"] == pytest.approx(ms.mmd_test(x, y).statistic)
    assert found["pvalue"] == 0.001 and (tmp_path / "w.png").stat().st_size
    assert run("summarize x.npy --out x.zarr")[0] == 0
    assert json.loads(run("test x.zarr y.npy --json")[1])["pvalue"] == 0.001
    found = json.loads(run("fit x.zarr --bandwidth 1 --json")[1])
    assert found["params"] == pytest.approx(ms.fit(x, bandwidth=1).params, abs=1e-6)
    for flag in ("--weights w", "--scores s.csv", "--by k", "--missing 9"):
        code, _, message = run(f"fit x.zarr {flag}")
        assert code == 2 and "is a summary" in message


@pytest.mark.parametrize("columns", [1, 2])
def test_long_integers_are_told_apart_in_a_table_beside_an_array(rng, columns):
    x, y = rng.integers(100, size=(2, 200, columns))
    y += 30
    origin = 17 * 10**17
    table, array = pd.DataFrame(x + origin), y + origin
    assert ms.mmd_test(table, array).pvalue == 0.001
    assert ms.mmd2(table, array, bandwidth=20) == pytest.approx(ms.mmd2(x, y, bandwidth=20))
