"""How often the tests reject at 5%: their level where nothing differs, and else their power."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from printing import heading, row, run
from scipy import signal

import mmd_scale as ms

Generator = np.random.Generator


def mixed_table(rng: Generator, rows: int, columns: int) -> pd.DataFrame:
    """Return a table whose columns are of six kinds in turn, and share a factor."""
    common = rng.normal(size=rows)
    kinds = [
        lambda z: z,
        lambda z: np.where(rng.random(rows) < 0.1, np.nan, np.exp(z)),
        lambda z: pd.array(list("abcdefgh")).take(np.clip(2 * z + 4, 0, 7).astype(int)),
        lambda z: z > 1,
        lambda z: rng.poisson(np.exp(z / 2)),
        lambda z: pd.Timestamp("2024") + pd.to_timedelta((30 * z).round(), "D"),
    ]
    latents = (0.6 * common + 0.8 * rng.normal(size=rows) for _ in range(columns))
    return pd.DataFrame({f"c{k}": kinds[k % 6](z) for k, z in enumerate(latents)})


def with_codes(rng: Generator, values: np.ndarray) -> np.ndarray:
    return np.where(rng.random(len(values)) < 0.1, 9999, values)


def normal_samples(sizes: tuple, rng: Generator, seed: int, **options: object) -> float:
    x, y = (rng.normal(size=size) for size in sizes)
    return ms.mmd_test(x, y, seed=seed, serial=False, **options).pvalue


def series(rng: Generator, seed: int) -> float:
    x, y = signal.lfilter([1], [1, -0.8], rng.normal(size=(2, 1050)))[:, 50:]
    return ms.mmd_test(x, y, seed=seed, serial=True).pvalue


def tables(sizes: tuple, shift: float, rng: Generator, seed: int) -> float:
    before, after = (mixed_table(rng, rows, 6) for rows in sizes)
    after["c0"] += shift
    return ms.mmd_test(before, after, nan_policy="keep", seed=seed).pvalue


def normal_law(rng: Generator, seed: int) -> float:
    return ms.goodness_of_fit(rng.normal(size=50), "normal", replicates=99, seed=seed).pvalue


def gamma_law(rng: Generator, seed: int) -> float:
    x = with_codes(rng, rng.gamma(3, size=1000))
    options = {"estimate_contamination": True, "replicates": 99}
    return ms.goodness_of_fit(x, "gamma", seed=seed, **options).pvalue


def needless_factor(rng: Generator, seed: int) -> float:
    table = pd.DataFrame({"x": rng.normal(size=200), "f": rng.choice([*"abcd"], 200)})
    table["y"] = with_codes(rng, rng.normal(table["x"]))
    return ms.fit(table, formula="y ~ x + f", seed=seed).test_terms().p_value["f"]


#: Each setting's p-value from a generator and a seed, and its number of tests. Slow ones get fewer.
SETTINGS: dict[str, tuple[Callable[[Generator, int], float], int]] = {
    "`mmd_test`, 20 rows a side": (partial(normal_samples, (20, 20)), 1000),
    "300 rows against 10⁵": (partial(normal_samples, (300, 10**5), bandwidth=1), 400),
    "five columns": (partial(normal_samples, ((300, 5), (600, 5))), 400),
    "time series, with `serial=True`": (series, 400),
    "tables of mixed types": (partial(tables, (40, 60), 0), 400),
    "such tables of 1,000 rows, a column shifted": (partial(tables, (1000, 1000), 0.2), 50),
    "`goodness_of_fit`, 50 normal rows": (normal_law, 200),
    "1,000 gamma rows, a tenth coded": (gamma_law, 100),
    "`test_terms`, a needless factor, a tenth coded": (needless_factor, 200),
}


def rates(sets: int | None = None) -> None:
    heading("test and data", "tests", "rejected, %")
    for name, (p_value, count) in SETTINGS.items():
        rng, count = np.random.default_rng(0), sets or count
        rate = np.mean([p_value(rng, seed) <= 0.05 for seed in range(count)])
        row(name, count, f"{100 * rate:.1f} ± {100 * np.sqrt(rate * (1 - rate) / count):.1f}")


if __name__ == "__main__":
    run(rates)
