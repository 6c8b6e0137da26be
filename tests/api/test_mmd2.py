import os
import subprocess
import sys
import warnings

import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import KERNELS, dense_mmd2, gram
from scipy.spatial.distance import pdist

import mmd_scale as ms
from mmd_scale.data import convert
from mmd_scale.data.bandwidth_loops import gap_quantiles
from mmd_scale.kernels import kernel_named
from mmd_scale.objectives import two_sample


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Send even small arrays through Dask, in many panels."""
    monkeypatch.setattr(convert, "SMALL", 0)
    monkeypatch.setattr(two_sample, "_LEAST_ROWS", 40)


def samples(d, case, seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(301, d)), rng.normal(0.3, 1.2, size=(167, d))
    if case == "offset":
        x, y = x + 1e9, y + 1e9
    if case == "outliers":
        x[:60] += 1e8
        y[:100] += 1e8
    if case == "duplicates":
        x[100:200], y[:50] = x[:100], x[:50]
    return x, y


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("d", [1, 3, 16, 130])
@pytest.mark.parametrize("case", ["plain", "offset", "outliers", "duplicates"])
def test_equals_the_dense_sum(kernel, d, case):
    x, y = samples(d, case)
    for bandwidth in (1.3 * np.sqrt(d), np.linspace(1, 3, d) * np.sqrt(d)):
        for unbiased in (False, True):
            value = ms.mmd2(x, y, kernel=kernel, bandwidth=bandwidth, unbiased=unbiased)
            assert value == pytest.approx(dense_mmd2(x, y, kernel, bandwidth, unbiased), abs=1e-12)


def test_any_chunking_gives_the_same_bits(tiny_blocks):
    x, y = samples(3, "outliers")
    expected = ms.mmd2_and_grad(x, y)
    assert expected[0] == pytest.approx(dense_mmd2(x, y, bandwidth=_median(x, y)), abs=1e-12)

    @settings(max_examples=10, derandomize=True, deadline=None)
    @given(st.lists(st.integers(0, 167), max_size=6), st.sampled_from([(3,), (1, 2), (1, 1, 1)]))
    def check(cuts, columns):
        def chunked(a):
            return da.from_array(a, (tuple(np.diff([0, *sorted(cuts), len(a)]).tolist()), columns))

        value, gradient = ms.mmd2_and_grad(chunked(x), chunked(y))
        assert value == expected[0]
        np.testing.assert_array_equal(gradient, expected[1])
        assert ms.mmd2(chunked(x), y) == ms.mmd2(x, y)

    check()


def _median(x, y):
    distances = pdist(np.concatenate([x, y]))
    return np.median(distances[distances > 0])


def test_unknown_chunk_sizes(tiny_blocks):
    x, y = samples(1, "plain")
    lazy = da.from_array(x[:, 0], 50)
    value = ms.mmd2(lazy[lazy > 0], y, bandwidth=1.0, summary=False)
    assert value == pytest.approx(dense_mmd2(x[x > 0], y), abs=1e-12)


def test_the_graph_is_bounded_at_1000_chunks_a_side(tiny_blocks):
    x, y = np.random.default_rng(0).normal(size=(2, 2000))
    tasks = []
    with Callback(start=lambda graph: tasks.append(len(graph))):
        value = ms.mmd2(da.from_array(x, 2), da.from_array(y, 2), bandwidth=1.0)
    assert value == pytest.approx(dense_mmd2(x, y), abs=1e-12)
    assert sum(tasks) < 10_000


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize(("d", "bandwidth"), [(1, 0.7), (2, [0.7, 3.0]), (9, 3.0)])
def test_gradient_against_finite_differences(kernel, unbiased, d, bandwidth):
    x, y = (a[:30] for a in samples(d, "plain"))
    _, gradient = ms.mmd2_and_grad(x, y, kernel=kernel, bandwidth=bandwidth, unbiased=unbiased)
    for index in [(0, 0), (7, d - 1), (29, d // 2)]:
        step = np.zeros_like(y)
        step[index] = 1e-6
        up, down = (dense_mmd2(x, y + s, kernel, bandwidth, unbiased) for s in (step, -step))
        assert gradient[index] == pytest.approx((up - down) / 2e-6, abs=1e-8)


@pytest.mark.parametrize("kernel", KERNELS)
def test_identical_samples(kernel):
    x = samples(1, "duplicates")[0][:, 0]
    value, gradient = ms.mmd2_and_grad(x, x, kernel=kernel)
    assert 0 <= value < 1e-14
    assert gradient.shape == x.shape
    np.testing.assert_allclose(gradient, 0, atol=1e-15)


@pytest.mark.parametrize("d", [1, 10])
@pytest.mark.parametrize("factor", [1e-200, 1e-9, 1e9, 1e200])
def test_units_do_not_matter(d, factor):
    x, y = samples(d, "plain")
    assert ms.mmd2(x * factor, y * factor) == pytest.approx(ms.mmd2(x, y), rel=1e-10)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("d", [1, 10])
def test_the_largest_floats_are_just_far_away(kernel, d):
    x, y = samples(d, "plain")
    x[0], y[0] = 1e100, -1e100
    expected = ms.mmd2_and_grad(x, y, kernel=kernel, bandwidth=0.5)
    x[0], y[0] = 1.7e308, -1.7e308
    value, gradient = ms.mmd2_and_grad(x, y, kernel=kernel, bandwidth=0.5)
    assert value == pytest.approx(expected[0], abs=1e-14)
    np.testing.assert_allclose(gradient, expected[1], atol=1e-14)


@pytest.mark.parametrize("kernel", KERNELS)
def test_weighted_sums_and_scale_mixtures(kernel):
    x, y = samples(2, "plain")
    weights = np.random.default_rng(1).normal(size=len(x))
    sums = kernel_named(kernel).field(y, x, weights)[:, 0]
    np.testing.assert_allclose(sums, gram(y, x, kernel) @ weights, atol=1e-12)
    rates, shares = kernel_named(kernel).as_gaussians()
    u = np.r_[0, np.logspace(-9, 6, 300)]
    np.testing.assert_allclose(np.exp(-np.outer(u**2, rates)) @ shares, KERNELS[kernel](u), 0, 1e-8)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(-9, 9) | st.floats(-1e9, 1e9), min_size=2), st.floats(0, 1))
def test_distance_quantile_in_one_column(values, level):
    x = np.array([*values, 0.5], float)
    gaps = np.abs(x[:, None] - x)[np.triu_indices(len(x), 1)]
    if gaps.any():
        expected = np.quantile(gaps[gaps > 0], level)
        assert gap_quantiles(np.sort(x)[None], np.array([level]))[0] == pytest.approx(
            expected, rel=1e-12
        )


def test_quadratic_work_is_announced_before_it_starts():
    x = da.zeros((10**9, 5), chunks=(10**7, 5))
    with warnings.catch_warnings(), pytest.raises(ms.MMDWarning, match="hours"):
        warnings.simplefilter("error")
        ms.mmd2(x, x, bandwidth=1.0)


def test_the_loops_compile_for_a_cpu_without_avx(tmp_path):
    code = "import mmd_scale as ms; print(ms.mmd2([0.0, 3.0], [1.0], bandwidth=2.0))"
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    out = subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings)
    assert float(out) == pytest.approx(dense_mmd2([0.0, 3.0], [1.0], bandwidth=2.0), abs=1e-14)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        ([1.0, np.nan], [1.0], {}, "x holds NaN in row 1"),
        ([1.0], [1.0, np.inf], {"bandwidth": 1}, "y holds an infinite value in row 1"),
        ([], [1.0], {}, "x is empty"),
        (np.ones((3, 2)), np.ones((3, 3)), {}, "2 columns and y has 3"),
        ([1.0, 1.0], [1.0], {}, "constant"),
        ([1.0], [2.0], {"unbiased": True}, "at least 2 rows"),
        ([1.0], [2.0], {"kernel": "rbf"}, "unknown kernel 'rbf'"),
        ([1.0], [2.0], {"bandwidth": -1}, "bandwidth must be a positive"),
        ([1.0], [2.0], {"bandwidth": [1, 2]}, "bandwidth must be a positive"),
        ([1.0], [2.0], {"kernel": "laplace", "summary": True}, "not smooth"),
    ],
)
def test_bad_input(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        ms.mmd2(x, y, **options)
