"""goodness_of_fit and compare."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mmd_scale as ms

LAWS = {"gamma": stats.gamma(3), "lognorm": stats.lognorm(0.6), "weibull_min": stats.weibull_min(2)}


def spoilt(x, rng):
    return np.where(rng.random(len(x)) < 0.1, rng.uniform(100, 5000, len(x)), x)


def test_the_statistic_and_the_witness_have_closed_forms():
    x = np.random.default_rng(0).uniform(size=300)
    found = ms.goodness_of_fit(x, bandwidth=0.3, replicates=99)
    loc, scale = found.fit.params.values()

    def embedded(t, variance):
        return np.exp(-((t - loc) ** 2) / (0.09 + 2 * variance)) / np.sqrt(1 + 2 * variance / 0.09)

    seen = np.exp(-(np.subtract.outer(x, x) ** 2) / 0.09).mean(axis=1)
    dense = seen.mean() - 2 * embedded(x, scale**2).mean() + embedded(loc, 2 * scale**2)
    assert found.statistic == pytest.approx(300 * dense, rel=0.01) and found.pvalue == 0.01
    assert found.witness(x) == pytest.approx(seen - embedded(x, scale**2), abs=1e-9)
    assert len(found.plot().axes) == 2


@pytest.mark.parametrize(
    "draw, model, options",
    [
        (lambda r: r.normal(size=50), "normal", {}),
        (lambda r: spoilt(r.poisson(4, 300), r), "poisson", {"estimate_contamination": True}),
        (
            lambda r: r.normal(size=600) + np.repeat(r.normal(size=120), 5),
            "normal",
            {"clusters": np.arange(600) // 5},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::mmd_scale.errors.MMDWarning")
def test_p_values_are_uniform_under_a_true_model(draw, model, options):
    rng = np.random.default_rng(1)
    tests = (
        ms.goodness_of_fit(draw(rng), model, seed=k, replicates=39, **options) for k in range(50)
    )
    assert stats.kstest([each.pvalue for each in tests], "uniform").pvalue > 1e-3


def test_outliers_reject_only_a_model_that_has_no_room_for_them():
    rng = np.random.default_rng(2)
    x = spoilt(rng.normal(size=50_000), rng)
    for data in (x, ms.summarize(x)):
        assert ms.goodness_of_fit(data, replicates=99).pvalue == 0.01
        assert ms.goodness_of_fit(data, replicates=99, estimate_contamination=True).pvalue > 0.01


@pytest.mark.parametrize("name", LAWS)
def test_compare_picks_the_true_family_among_outliers(name):
    rng = np.random.default_rng(3)
    table = ms.compare(spoilt(LAWS[name].rvs(20_000, random_state=rng), rng), list(LAWS))
    assert table.index[0] == name and table["loss"].is_monotonic_increasing
    assert (table["difference"] > 2 * table["difference_stderr"]).tolist() == [False, True, True]


@pytest.mark.parametrize("k", [1, 2, 3])
def test_compare_picks_the_number_of_components(k):
    rng = np.random.default_rng(4)
    x = spoilt(rng.normal(4 * rng.integers(k, size=3000)), rng)
    table = ms.compare(x, {j: ("normal_mixture", {"fixed": {"k": j}}) for j in (1, 2, 3, 4)})
    assert table.index[0] == k


@pytest.mark.filterwarnings("ignore::mmd_scale.errors.MMDWarning")
def test_an_entry_holds_its_own_values_and_the_shared_ones():
    x = np.random.default_rng(0).gamma(3, size=500)
    entries = [("gamma", {"fixed": {"a": 3, "loc": None}})]
    table = ms.compare(x, entries, fixed={"scale": 1}, estimate_contamination=False)
    assert table["parameters"].tolist() == [1]


def test_one_component_is_a_normal_law():
    x = np.random.default_rng(5).normal(size=200)
    found = ms.fit(x, "normal_mixture", fixed={"k": 1})
    assert found.params["loc"] == pytest.approx([ms.fit(x).params["loc"]], abs=1e-6)
    assert ms.sample(x, "normal_mixture", fixed={"k": 1}).posterior["loc"].shape == (4, 1000, 1)


def test_a_difference_and_its_error_are_those_of_the_rows():
    x = np.random.default_rng(6).normal(size=(400_000, 1))
    entries = [("normal", {"fixed": {"loc": loc}}) for loc in (0.0, 0.5)]
    options = {"bandwidth": 1.0, "estimate_contamination": False}
    reads = []
    lazy = da.from_array(x, 50_000).map_blocks(lambda b: reads.append(1) or b, meta=x[:0])
    table = ms.compare(lazy, entries, **options)
    assert len(reads) == 8
    losses = []
    for _, own in entries:
        loc, scale = ms.fit(x, **own, **options).params.values()
        near = np.exp(-((x - loc) ** 2) / (1 + 2 * scale**2)) / np.sqrt(1 + 2 * scale**2)
        losses.append((1 + 4 * scale**2) ** -0.5 - 2 * near)
    gaps = losses[1] - losses[0]
    assert table["difference"].iloc[1] == pytest.approx(gaps.mean(), rel=0.01)
    assert table["difference_stderr"].iloc[1] == pytest.approx(gaps.std() / 400_000**0.5, rel=0.2)


def test_counts_clusters_and_failures():
    rng = np.random.default_rng(7)
    x = rng.negative_binomial(3, 0.3, 1500)
    plain = ms.compare(x, ["poisson", "nbinom", "mvnormal", "gama"])
    assert plain.index.tolist()[:2] == ["nbinom", "poisson"] and plain["loss"][2:].isna().all()
    assert "2 columns" in plain["note"]["mvnormal"] and "'gamma'" in plain["note"]["gama"]
    counted = pd.Series(x, name="x").value_counts().reset_index()
    copies = {"data": np.repeat(x, 4), "clusters": np.arange(6000) // 4}
    for given in ({"data": counted, "counts": "count"}, copies):
        table = ms.compare(models=["poisson", "nbinom"], **given)
        error = plain["difference_stderr"]["poisson"]
        assert table["difference"]["poisson"] == pytest.approx(
            plain["difference"]["poisson"], abs=error
        )
        assert table["difference_stderr"]["poisson"] == pytest.approx(error, rel=0.25)


def test_the_command(cli, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(8).normal([0, 6] * 300))
    models = "--model", "normal", "--model", "normal_mixture:k=2", "--model", "poisson"
    found = cli("compare", tmp_path / "x.npy", *models, "--json").json["models"]
    assert [row["model"] for row in found] == ["normal_mixture:k=2", "normal", "poisson"]
    assert "difference_stderr" in cli("compare", tmp_path / "x.npy", *models).out
