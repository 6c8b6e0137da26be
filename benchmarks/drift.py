"""The test of whole tables: its level, power and time. python benchmarks/drift.py [TESTS]"""

import sys
import warnings

import numpy as np
import pandas as pd
from timing import best, heading, row

import mmd_scale as ms


def mixed(rng, n, d):
    """A table whose columns are of six kinds in turn, and share a factor."""
    common = rng.normal(size=n)
    kinds = [
        lambda z: z,
        lambda z: np.where(rng.random(n) < 0.1, np.nan, np.exp(z)),
        lambda z: pd.array(list("abcdefgh")).take(np.clip(2 * z + 4, 0, 7).astype(int)),
        lambda z: z > 1,
        lambda z: rng.poisson(np.exp(z / 2)),
        lambda z: pd.Timestamp("2024") + pd.to_timedelta((30 * z).round(), "D"),
    ]
    own = (0.6 * common + 0.8 * rng.normal(size=n) for _ in range(d))
    return pd.DataFrame({f"c{k}": kinds[k % 6](z) for k, z in enumerate(own)})


def rejections(tests):
    heading("rows", "columns", "change", "rejected %", "named %", "a false column %")
    changes = {
        "none": lambda t: t,
        "a shift of 0.15": lambda t: t.assign(c0=t["c0"] + 0.15),
        "dependence alone": lambda t: t.assign(c0=t["c0"].to_numpy()[::-1]),
    }
    cases = [((40, 60), 6, "none"), ((1000, 1000), 30, "none"), ((20_000, 300), 12, "none")]
    cases += [((5000, 5000), 50, "a shift of 0.15"), ((1000, 1000), 30, "dependence alone")]
    for sizes, d, change in cases:
        found = []
        for seed in range(tests if change == "none" else tests // 5):
            rng = np.random.default_rng([seed, d])
            x, y = (mixed(rng, n, d) for n in sizes)
            verdict = ms.mmd_test(x, changes[change](y), nan_policy="keep", seed=seed)
            named = set(verdict.by_column.query("p_value <= 0.05").index)
            moved = {"c0"} if "shift" in change else set()
            found.append((verdict.pvalue <= 0.05, bool(named & moved), bool(named - moved)))
        row(sizes, d, change, *100 * np.mean(found, axis=0))


def speed():
    heading("rows a side", "columns", "seconds", "describe's")
    for n, d in ((250_000, 30), (10**6, 30), (10_000, 500)):
        x, y = (mixed(np.random.default_rng(seed), n, d) for seed in (0, 1))
        runs = (
            lambda x=x, y=y: ms.mmd_test(x, y, nan_policy="keep"),
            lambda x=x, y=y: (x.describe(include="all"), y.describe(include="all")),
        )
        row(n, d, *best(*runs, repeats=1))


if __name__ == "__main__":
    warnings.simplefilter("ignore", ms.MMDWarning)
    speed()
    rejections(int(sys.argv[1]) if sys.argv[1:] else 1000)
