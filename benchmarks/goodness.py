"""goodness_of_fit: how often it rejects a true model at 5%, and how long it takes."""

import warnings

import numpy as np
from scipy import stats
from timing import best, heading, row

import mmd_scale as ms

CASES = [  # the model, the law, the rows, the share of outliers, and the number of tests
    ("normal", stats.norm(), 50, 0.0, 600),
    ("gamma", stats.gamma(3), 50, 0.0, 300),
    ("gamma", stats.gamma(3), 1000, 0.1, 300),
    ("poisson", stats.poisson(3), 300, 0.1, 400),
    ("lognorm", stats.lognorm(0.6), 100_000, 0.0, 300),
    ("normal", stats.norm(), 100_000, 0.1, 400),
]

if __name__ == "__main__":
    warnings.simplefilter("ignore", ms.MMDWarning)
    rng = np.random.default_rng(0)
    x = rng.gamma(3, size=1000)
    print(f"A gamma, 1,000 rows: {best(lambda: ms.goodness_of_fit(x, 'gamma'))[0]:.2f} s")
    heading("model", "rows", "outliers", "tests", "rejected %")
    for model, law, n, outliers, count in CASES:
        options, p = {"estimate_contamination": outliers > 0, "replicates": 99}, []
        for seed in range(count):
            x = np.where(rng.random(n) < outliers, 9999, law.rvs(n, random_state=rng))
            p.append(ms.goodness_of_fit(x, model, seed=seed, **options).pvalue)
        row(model, n, outliers, count, 100 * np.mean(np.array(p) <= 0.05))
