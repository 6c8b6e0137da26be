"""A formula is data: it runs only the listed functions, learns once, and has a known size."""

import json
import tracemalloc

import dask.dataframe as dd
import formulaic
import numpy as np
import pandas as pd
import pytest

import mmd_scale as ms
from mmd_scale.data import assembly
from mmd_scale.design import evidence
from mmd_scale.design.design import Design
from mmd_scale.design.formulas import with_callers_names

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": np.sort(RNG.uniform(1, 10, 400)), "z": RNG.normal(size=400)})
TABLE = TABLE.assign(y=TABLE["x"] + RNG.normal(size=400), site=RNG.choice(list("abc"), 400))
TABLE = TABLE.assign(**{"a-b": TABLE["x"] ** 2, "a_b": RNG.normal(size=400), "µg": TABLE["z"] ** 2})
X = TABLE["x"].to_numpy()
MARK = "open('marker', 'w').close()"


def matrix(formula, table=TABLE, new=TABLE, others=()):
    design = Design.of_formula(formula, table, others)
    return np.asarray(assembly.side_by_side([design.covariates(new)])[0])


@pytest.mark.parametrize(
    "formula",
    [
        f"y ~ I(x * ('`' != {MARK} != '`' != ''))",
        f"Q({MARK}) ~ x",
        f"center(y, {MARK}) ~ x",
        f"y ~ {{{MARK}}}",
        f"y ~ I(f'{{{MARK}}}')",
        f"y ~ I([{MARK} for _ in x])",
        f"y ~ C(site, (lambda: {MARK})())",
        "y ~ np.save('marker', x)",
        "y ~ I(x.to_csv('marker'))",
        "y ~ Q('x').to_csv('marker')",
        "y ~ log(x, out=z)",
        "y ~ log(x, z)",
        "y ~ center(x, _state=1)",
        "y ~ I(site * 10 ** 9)",
        "y ~ I(x + (1 << 10 ** 12))",
    ],
)
def test_nothing_but_the_listed_functions_runs(cli, tmp_path, monkeypatch, formula):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("t.csv", index=False)
    assert cli("fit", "t.csv", "--formula", formula).status == 2
    offset = formula.partition("~")[2].strip()
    assert (
        offset == "x" or cli("fit", "t.csv", "--formula", "y ~ x", "--offset", offset).status == 2
    )
    saved = ms.fit(TABLE, formula="y ~ x + z + site").to_dict()
    saved["state"]["model"]["design"]["formula"] = formula
    with pytest.raises(ValueError):
        ms.Fit.from_dict(json.loads(json.dumps(saved))).predict(TABLE)
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("I(center(x) * center(x))", [(X - X.mean()) ** 2]),
        ("center(`a-b`) + center(a_b)", [c - c.mean() for c in (TABLE["a-b"], TABLE["a_b"])]),
        ("scale(center(x) ** 2)", [((s := (X - X.mean()) ** 2) - s.mean()) / s.std(ddof=1)]),
        ("center(Q('a-b')) + log(µg)", [X**2 - (X**2).mean(), np.log(TABLE["µg"])]),
        ("center(1 * (site == 'a'))", [(a := 1.0 * (TABLE["site"] == "a")) - a.mean()]),
    ],
)
def test_what_is_learnt_is_the_same_in_every_chunk_and_for_one_row(right, expected):
    for table in (TABLE, dd.from_pandas(TABLE, 7)):
        for new in (table, TABLE[:1]):
            found = matrix(f"y ~ {right}", table, new)
            np.testing.assert_allclose(found, np.transpose(expected)[: len(found)], atol=1e-9)


def test_means_come_from_every_row_however_many_and_count_repeats(monkeypatch):
    monkeypatch.setattr(evidence, "MOST_SAMPLED", 50)
    found = matrix("y ~ scale(x)", dd.from_pandas(TABLE, 3))
    np.testing.assert_allclose(found[:, 0], (X - X.mean()) / X.std(ddof=1))
    counts = assembly.numbers("counts", np.arange(400) % 3)
    found = matrix("y ~ center(x)", others=[counts])
    np.testing.assert_allclose(found[:, 0], X - np.repeat(X, np.arange(400) % 3).mean())


def test_a_callers_numpy_values_serve_as_constants_knots_and_levels():
    middle, size = TABLE["x"].mean(), np.int64(5)
    knots, sites = np.quantile(X, [0.3, 0.6]), TABLE["site"].unique()
    for named, written in {
        "I(x - middle)": f"I(x - {middle})",
        "s(x, k=size)": f"s(x, k={size})",
        "bs(x, knots=knots)": f"bs(x, knots={knots.tolist()})",
        "C(site, levels=sites)": f"C(site, levels={sites.tolist()})",
    }.items():
        found = matrix(with_callers_names(f"y ~ {named}"))
        np.testing.assert_allclose(found, matrix(f"y ~ {written}"))
    with pytest.raises(ValueError, match="'X', which the table lacks"):
        matrix(with_callers_names("y ~ I(x * X)"))


def test_a_saved_fit_says_that_it_lacks_a_callers_value():
    middle = 5
    saved = ms.fit(TABLE, formula="y ~ I(x - middle)").to_dict()
    assert saved["params"]["intercept"] == pytest.approx(middle, abs=0.2)
    with pytest.raises(ValueError, match="'middle', which was no column and is not saved"):
        ms.Fit.from_dict(saved)


def capped(x):
    return x.clip(upper=x.quantile(0.99))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "right",
    ["I(x - np.mean(x))", "capped(x)", "np.cumsum(x)", "np.sort(z)", "scale(x, z)", "I(x @ z)"],
)
def test_a_call_that_depends_on_the_chunk_is_refused(right, lazy):
    with pytest.raises(ValueError, match=r"other rows|not allowed"):
        matrix(with_callers_names(f"y ~ {right}"), dd.from_pandas(TABLE, 4) if lazy else TABLE)


@pytest.mark.parametrize(
    "right",
    [
        "(x + z + site) ** 9",
        "site / x + z:site - 1",
        "0 + site:C(z > 0) + 2:x",
        "bs(x, df=5, include_intercept=True) * site + {z + 1}",
        "C(site, Helmert):poly(x, 2, raw=True) + C(site, levels=['c', 'a', 'b'])",
    ],
)
def test_the_grammar_and_the_columns_are_formulaics(right):
    expected = formulaic.model_matrix(right.replace("9", "3"), TABLE)
    expected = expected.drop(columns="Intercept", errors="ignore")
    assert Design.of_formula(f"y ~ {right}", TABLE, []).names == tuple(expected.columns)
    np.testing.assert_allclose(matrix(f"y ~ {right}"), expected.astype(float), atol=1e-12)


@pytest.mark.parametrize(
    "right",
    [
        f"({' + '.join(f'x{k}' for k in range(20))}) ** 8",
        " * ".join(f"x{k}" for k in range(20)),
        "bs(x0, df=5000)",
        "poly(x0, 10 ** 9)",
        "bs(x0, df=60):cr(x1, df=60)",
        "C(a) * C(b)",
        "C(a):bs(x0, df=50)",
    ],
)
def test_a_huge_design_is_refused_before_it_is_built(right):
    table = pd.DataFrame(RNG.normal(size=(1000, 21))).add_prefix("x")
    table = table.assign(a=np.arange(1000) % 400, b=np.arange(1000) % 399)
    tracemalloc.start()
    with pytest.raises(ValueError, match="limit is 2,000"):
        ms.fit(table, formula=f"x20 ~ {right}")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e7
