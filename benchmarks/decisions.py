"""The tests, the comparison and the scoring of regressions.

Run python benchmarks/decisions.py [SETS] [levels|power|speeds].
"""

import subprocess
import sys
import tempfile
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit
from timing import best, heading, row

import mmd_scale as ms

FORMULA = "y ~ x + z + f"


def drawn(rng, family, n, share=0.0, more=0.0):
    """Return a table in which z and f have no effect, and w has one of so many errors."""
    table = pd.DataFrame(rng.normal(size=(n, 3)), columns=[*"xzw"])
    table["f"], table["g"] = rng.choice([*"abcd"], n), rng.integers(50, size=n)
    eta = 1 + 0.5 * table.x + more * table.w / n**0.5
    y = {
        "normal": lambda: rng.normal(eta),
        "multilevel": lambda: rng.normal(eta + rng.normal(size=50)[table.g]),
        "gamma": lambda: rng.gamma(2, np.exp(eta) / 2),
        "lognorm": lambda: rng.lognormal(eta, 0.8),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "bernoulli": lambda: rng.random(n) < expit(eta),
    }[family]()
    return table.assign(y=np.where(rng.random(n) < share, 9999, y))


def levels(sets):
    heading("model", "rows", "outliers", "a slope, %", "a factor", "a smooth", "goodness_of_fit")
    families = [
        ("normal", 200),
        ("normal", 1000),
        ("gamma", 500),
        ("poisson", 500),
        ("multilevel", 500),
    ]
    for family, n, share in [*((*f, s) for f in families for s in (0, 0.1)), ("bernoulli", 500, 0)]:
        rng, found, model = np.random.default_rng(0), [], family.replace("multilevel", "normal")
        for seed in range(sets):
            table, formula = (
                drawn(rng, family, n, share),
                FORMULA + " + (1 | g)" * (family != model),
            )
            verdict = ms.goodness_of_fit(table, model, formula=formula, seed=seed)
            smooth = (
                ms.fit(table, model, formula=formula + " + s(w)").test_terms().p_value["s(w)"]
                if family == "normal"
                else np.nan
            )
            found.append([*verdict.fit.test_terms().p_value[["z", "f"]], smooth, verdict.pvalue])
        rates = 100 * np.where(np.isnan(found), np.nan, np.array(found) <= 0.05).mean(axis=0)
        row(family, n, f"{share:.0%}", *(f"{each:.1f}".replace("nan", "") for each in rates))


def power(sets):
    heading("1,000 rows with 10% outliers", "right, %")
    formulas, families = ["y ~ x + w", "y ~ x"], ["gamma", "lognorm"]
    for name, family, more, models, options in (
        ("a missing term of 5 errors", "normal", 5 / 0.9**0.5, formulas, {}),
        ("a needless term", "normal", 0, formulas[::-1], {}),
        ("gamma(2), not lognormal", "gamma", 0, families, {"formula": "y ~ x"}),
        ("lognormal, not gamma", "lognorm", 0, families[::-1], {"formula": "y ~ x"}),
    ):
        rng = np.random.default_rng(0)
        tables = (drawn(rng, family, 1000, 0.1, more) for _ in range(sets // 5))
        row(
            name,
            100 * np.mean([ms.compare(t, models, **options).index[0] == models[0] for t in tables]),
        )


def speeds(_):
    heading("model, 10⁵ rows", "a fit, s", "goodness_of_fit, in fits", "compare of three, in fits")
    for family in ("normal", "gamma", "poisson"):
        table, three = (
            drawn(np.random.default_rng(0), family, 10**5, 0.1),
            ["y ~ x", "y ~ x + z", FORMULA],
        )
        one, *others = best(
            lambda t=table, f=family: ms.fit(t, f, formula=FORMULA),
            lambda t=table, f=family: ms.goodness_of_fit(t, f, formula=FORMULA),
            lambda t=table, f=family, three=three: ms.compare(t, three, model=f),
            repeats=1,
        )
        row(family, one, *(each / one for each in others))
    heading("10⁷ rows from Parquet to Parquet", "predict, s", "Dask's copy, s")
    with tempfile.TemporaryDirectory() as folder:
        table = drawn(np.random.default_rng(0), "normal", 10**7).rename_axis("id").reset_index()
        table.to_parquet(f"{folder}/in.parquet", row_group_size=2**19)
        ms.fit(table[: 10**4], formula=FORMULA).save(f"{folder}/fit.json")
        copy = (
            "import dask.dataframe as d; d.read_parquet('in.parquet', "
            "split_row_groups=1).to_parquet('copy')"
        )
        ours = [
            "-m",
            "mmd_scale",
            "predict",
            "fit.json",
            "in.parquet",
            "--out",
            "out.parquet",
            "--id",
            "id",
        ]
        runs = [
            lambda a=a: subprocess.run([sys.executable, *a], cwd=folder, check=True)
            for a in (ours, ["-c", copy])
        ]
        row("whole processes", *best(*runs, repeats=1, warm=False))


if __name__ == "__main__":
    warnings.simplefilter("ignore", ms.MMDWarning)
    for part in (levels, power, speeds):
        if part.__name__ in (sys.argv[2:] or [part.__name__]):
            part(int((sys.argv[1:] or [1000])[0]))
