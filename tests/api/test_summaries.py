import functools
import json
import operator

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmd_scale as ms


def rows(n=30_000, seed=0):
    rng = np.random.default_rng(seed)
    return rng.permutation(np.r_[rng.gamma(3, 2, n - n // 20), np.full(n // 20, -9999.0)])


X = rows()
OPTIONS = {"estimate_contamination": True}


@functools.cache
def whole():
    return ms.fit(ms.summarize(X), "gamma", **OPTIONS)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.sets(st.integers(1, len(X) - 1), min_size=1, max_size=25), st.integers(0, 99), st.booleans()
)
def test_any_split_summed_in_any_order_gives_the_same_fit(cuts, seed, ordered):
    random = np.random.default_rng(seed)
    parts = [ms.summarize(x) for x in np.split(np.sort(X) if ordered else X, sorted(cuts))]
    while len(parts) > 1:
        random.shuffle(parts)
        parts.append(parts.pop() + parts.pop())
    found = ms.fit(parts[0], "gamma", serial=False, **OPTIONS)
    assert found.n == len(X) and found.bandwidth == pytest.approx(whole().bandwidth, rel=2e-3)
    for name, error in whole().stderr.items():
        assert found.params[name] == pytest.approx(whole().params[name], abs=0.01 * error)


@pytest.mark.parametrize(
    "model, draw",
    [
        ("gamma", lambda rng: X),
        ("normal", lambda rng: 1e-9 * rng.normal(1e4, size=300)),
        ("poisson", lambda rng: rng.poisson(4, 9000)),
        ("poisson", lambda rng: rng.poisson(2e-3, 300_000)),
        ("mvnormal", lambda rng: rng.normal(size=(9000, 2)) @ [[1, 5], [0, 30]]),
    ],
)
def test_a_sum_gives_the_answer_of_the_rows(model, draw):
    x = draw(np.random.default_rng(1))
    total = sum(ms.summarize(part) for part in np.array_split(x, 7))
    found = ms.fit(total, model, estimate_contamination=x is X)
    exact = ms.fit(
        x, model, estimate_contamination=x is X, bandwidth=found.bandwidth, summary=False
    )
    assert found.passes == 0 and found.summary_bound < 1e-4
    for name, error in exact.stderr.items():
        assert np.all(np.abs(found.params[name] - exact.params[name]) <= 0.02 * error)
        assert found.stderr[name] == pytest.approx(error, rel=0.01)
    usual = ms.fit(x, model, estimate_contamination=x is X)
    assert found.bandwidth == pytest.approx(usual.bandwidth, rel=0.1)


@pytest.mark.parametrize("method", ["mcmc", "vi", "bootstrap"])
def test_a_summary_can_be_sampled(method):
    x = np.random.default_rng(2).normal(size=20_000)
    exact = ms.fit(x)
    draws = ms.sample(ms.summarize(da.from_array(x, 5000)), method=method).posterior["loc"]
    assert float(draws.mean()) == pytest.approx(exact.params["loc"], abs=0.2 * exact.stderr["loc"])
    assert float(draws.std()) == pytest.approx(exact.stderr["loc"], rel=0.1)


def test_distances_from_summaries():
    y = rows(9000, 1) * 1.1
    exact = ms.mmd2(X, y, bandwidth=3.0, unbiased=True, summary=False)
    for a, b in ((ms.summarize(X), y), (ms.summarize(X), ms.summarize(y))):
        assert ms.mmd2(a, b, bandwidth=3.0, unbiased=True) == pytest.approx(exact, abs=1e-9)


@pytest.mark.parametrize("n", [5, 200_000])
def test_a_saved_summary_is_small_and_the_same(tmp_path, n):
    made = ms.summarize(pd.DataFrame({"a": np.r_[rows(n), np.nan]}), nan_policy="omit")
    made.save(tmp_path / "s")
    assert (tmp_path / "s/zarr.json").stat().st_size < 64_000
    back = ms.open_summary(tmp_path / "s")
    assert (back.n, back.left_out, back.columns) == (n, 1, ("a",))
    assert ms.mmd2(back, X[:99], bandwidth=2) == ms.mmd2(made, X[:99], bandwidth=2)
    with pytest.raises(FileExistsError):
        made.save(tmp_path / "s")
    (made + back).save(tmp_path / "s", overwrite=True)
    root = json.loads((tmp_path / "s/zarr.json").read_text())
    assert root["attributes"]["n"] == 2 * n
    for change, cause in (({"sample": "AAAA"}, "damaged"), ({"format_version": 99}, "newer")):
        text = json.dumps(root | {"attributes": root["attributes"] | change})
        (tmp_path / "s/zarr.json").write_text(text)
        with pytest.raises(ValueError, match=cause):
            ms.open_summary(tmp_path / "s")


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda s: ms.fit(s, bandwidth=1e-3), "too coarse"),
        (lambda s: ms.mmd2(s, X, bandwidth=1e-3), "too coarse"),
        (lambda s: ms.fit(s + ms.summarize(X[:3000] * 1e4)), "too coarse"),
        (lambda s: ms.fit(s, kernel="laplace"), "laplace"),
        (lambda s: ms.summarize(X, kernel="laplace"), "laplace"),
        (lambda s: ms.summarize(X.reshape(-1, 4)), "at most 3 columns"),
        (lambda s: ms.fit(s, serial=True), "serial"),
        (lambda s: ms.fit(s, weights=X), "weights"),
        (lambda s: ms.fit(s, summary=False), "summary=False"),
        (lambda s: ms.fit_groups(s, by=X), "is a summary"),
        (lambda s: ms.fit(ms.summarize(np.ones(5000))), "constant"),
        (lambda s: s + ms.summarize(X.reshape(-1, 2)), "1 and 2 columns"),
        (lambda s: operator.add(*(ms.summarize(pd.Series(X, name=k)) for k in "ab")), "columns"),
        (lambda s: ms.mmd_test(s, s), "summaries"),
    ],
)
def test_what_a_summary_cannot_serve_is_refused(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call(ms.summarize(X))


def test_a_summary_remembers_ties_and_dependence():
    rng = np.random.default_rng(3)
    for x, code in (
        (rng.normal(size=9000) * (rng.random(9000) < 0.8), "tied-rows"),
        (np.convolve(rng.normal(size=9000), np.ones(20), "valid"), "dependent-summary"),
    ):
        with pytest.warns(ms.MMDWarning):
            assert code in ms.fit(sum(map(ms.summarize, np.array_split(x, 3)))).note_codes
