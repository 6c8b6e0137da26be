"""The one-pass summary, and the number of passes."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import KERNELS, assert_mean, contaminated, gram, grid_posterior, vector

import mmd_scale as ms
from mmd_scale.data import summary as summaries
from mmd_scale.data.convert import as_rows
from mmd_scale.data.rows import WEIGHT, Block
from mmd_scale.data.summary import Grid, Summary
from mmd_scale.data.survey import survey
from mmd_scale.kernels import GAUSSIAN, kernel_named

SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size) / 4,
    "cauchy": lambda rng, size: rng.standard_cauchy(size) / 10,
    "ties": lambda rng, size: rng.integers(3, size=size) / 3,
    "far": lambda rng, size: rng.normal(size=size) / 4 + 1e15 * (rng.random((size[0], 1)) < 0.2),
    "sorted": lambda rng, size: np.sort(rng.exponential(size=size) / 4, axis=0),
}
CASES = (st.sampled_from(sorted(SHAPES)), st.integers(1, 3), st.integers(0, 1000))


@given(*CASES, st.sampled_from(["gaussian", "cauchy"]), st.sampled_from([1e-1, 1e-3, 1e-6]))
def test_the_bound_holds(shape, d, seed, kernel, tolerance):
    x = SHAPES[shape](np.random.default_rng(seed), (700, d))
    grid = Grid.within(tolerance, kernel_named(kernel), np.ones(d))
    points, weights = grid.summarise(Block(x)).points()[:2]
    assert (bound := grid.bound(kernel_named(kernel), np.ones(d))) <= tolerance
    both, signed = np.r_[x, points], np.r_[-np.ones(len(x)), weights] / len(x)
    gram = KERNELS[kernel](np.linalg.norm(both[:, None] - both, axis=-1))
    assert signed @ gram @ signed <= bound**2 + 1e-15
    assert np.abs(gram @ signed).max() <= bound


@given(*CASES, st.permutations(range(5)))
def test_summaries_merge_in_any_order(shape, d, seed, order):
    rng = np.random.default_rng(seed)
    x, grid = SHAPES[shape](rng, (3000, d)), Grid.within(1e-2, GAUSSIAN, np.ones(d))
    parts = [
        grid.summarise(Block(part)) for part in np.split(x, np.sort(rng.integers(3000, size=4)))
    ]
    merged = Summary.merge(
        [Summary.merge([parts[i] for i in some]) for some in (order[:2], order[2:])]
    )
    assert_same_points(merged, grid.summarise(Block(x)))


def assert_same_points(first, second):
    for got, expected in zip(first.points()[:2], second.points()[:2], strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-7)


@given(*CASES)
def test_a_summary_keeps_the_weights_of_its_rows(shape, d, seed):
    rng = np.random.default_rng(seed)
    x, weights = SHAPES[shape](rng, (700, d)), rng.exponential(size=700)
    grid = Grid.within(1e-3, GAUSSIAN, np.ones(d))
    rows = as_rows(np.c_[x, weights], row_metadata=(WEIGHT,))
    rows, summary = survey(rows, grid)
    points = summary.standing_for(rows)
    assert (points.count, points.total_weight) == (700, pytest.approx(weights.sum()))
    assert (rows.count, rows.total_weight) == (700, pytest.approx(weights.sum()))
    y, own = summary.points()[:2]
    error = gram(x, y) @ own - gram(x, x) @ weights
    assert np.abs(error).max() <= 1e-3 * weights.sum()


@given(*CASES)
def test_summaries_on_other_grids_merge_on_the_coarser(shape, d, seed):
    x = SHAPES[shape](np.random.default_rng(seed), (6000, d))
    fine, coarse = Grid(np.array([0.125, 0.5, 0.25])[:d]), Grid(np.full(d, 0.5))
    merged = Summary.merge([fine.summarise(Block(x[:4000])), coarse.summarise(Block(x[4000:]))])
    assert merged.count == 6000 and (merged.grid.widths == 0.5).all()
    assert_same_points(merged, coarse.summarise(Block(x)))


def test_grids_that_do_not_nest_are_refused():
    with pytest.raises(ValueError, match="powers of two"):
        Grid(np.array([0.3]))
    with pytest.raises(ValueError, match="1 and 2 columns"):
        Summary.merge([Grid(np.ones(d)).summarise(Block(np.ones((5, d)))) for d in (1, 2)])


@given(*CASES, st.sampled_from(["gaussian", "cauchy"]))
def test_the_summary_and_the_exact_path_agree(shape, d, seed, kernel):
    x = SHAPES[shape](np.random.default_rng(seed), (3000, d))
    short, exact = (
        ms.fit(x, "dirac", kernel=kernel, bandwidth=1, summary=s) for s in (True, False)
    )
    assert short.summary_bound < 0.01 / np.sqrt(3000)
    assert exact.summary_bound is None
    assert (abs(vector(short.params) - vector(exact.params)) < 0.01 * vector(exact.stderr)).all()
    assert vector(short.stderr) == pytest.approx(vector(exact.stderr), rel=0.01)


def test_the_posterior_is_that_of_the_exact_path():
    x = contaminated(20_000, 0.1)
    short, exact = (ms.sample(x, summary=s, draws=100) for s in (True, False))
    assert short.attrs["alpha"] == pytest.approx(exact.attrs["alpha"], rel=1e-4)
    for name, draws in exact.posterior.items():
        assert abs(short.posterior[name] - draws).median() < 0.01 * draws.std()


def test_a_large_alpha_tightens_the_summary_or_ends_it():
    x = contaminated(3000, 0.1)
    assert ms.sample(x, alpha=1e14).attrs["summary_bound"] <= 0.01 / np.sqrt(2e14)
    with pytest.warns(ms.MMDWarning):  # rounding swamps such a posterior's density too
        assert "rounding" in ms.sample(x, alpha=1e22, draws=5).attrs["exact_because"]


def test_the_result_says_why_the_exact_path_ran(monkeypatch):
    x = np.random.default_rng(0).normal(size=5000)
    assert "not smooth" in ms.fit(x, kernel="laplace").exact_because
    monkeypatch.setattr(summaries, "MOST_POINTS", 64)
    assert "would exceed" in ms.fit(x).exact_because
    with pytest.raises(ValueError, match="would exceed"):
        ms.fit(x, summary=True)


def counted(x, reads):
    def read(block):
        reads.append(len(block))
        return block

    return da.from_array(x, chunks=(20_000, *x.shape[1:])).map_blocks(read, meta=x[:0])


@pytest.mark.parametrize("bandwidth", [1.4, "robust"])
@pytest.mark.parametrize("method", ["mcmc", "vi", "bootstrap"])
def test_one_column_takes_one_pass(bandwidth, method):
    reads, x = [], np.random.default_rng(0).permutation(contaminated(100_000, 0.1))
    tree = ms.sample(counted(x, reads), bandwidth=bandwidth, method=method)
    assert (sum(reads), tree.attrs["passes"]) == (100_000, 1)


def test_only_a_chunk_that_is_unlike_the_rest_is_read_again():
    reads = []
    ms.fit(counted(contaminated(100_000, 0.1), reads))  # the outliers are half of the first chunk
    assert sum(reads) == 120_000


@pytest.mark.parametrize("draws", [100, 600])
def test_many_columns_take_a_few_passes_for_any_number_of_draws(draws, monkeypatch):
    monkeypatch.setattr("mmd_scale.runtime.execution.may_keep_between_passes", lambda _: False)
    x, reads = contaminated(60_000, 0.1, d=20), []
    tree, found = ms.sample(counted(x, reads), draws=draws), ms.fit(x)
    assert sum(reads) == tree.attrs["passes"] * 60_000
    assert tree.attrs["passes"] <= 7
    assert tree.attrs["ess_bulk"] > draws
    z = (tree.posterior["loc"] - found.params["loc"]) / found.stderr["loc"]
    assert_mean((z**2).mean("column"), 1)


def test_few_pass_chains_are_exact():
    x, locs = contaminated(70_000, 0.1), np.arange(-0.5, 0.5, 0.005)
    from scipy import stats

    law = stats.norm(0.3, 0.2)
    masses = grid_posterior(x, locs, [1.0], 2**0.5, 300, lambda m, _: law.logpdf(m))[:, 0]
    tree = ms.sample(x, fixed={"scale": 1}, alpha=300, prior={"loc": law}, summary=False)
    assert_mean(tree.posterior["loc"], masses @ locs)


def test_hours_of_work_are_announced_before_they_start():
    x = da.zeros((10**9, 4), chunks=(10**7, 4))
    with pytest.raises(ms.MMDWarning, match="hours"):  # the tests turn warnings into errors
        ms.mmd2(x, x, bandwidth=1)
