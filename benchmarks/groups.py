"""Many small fits in one call, beside loops of single fits."""

import resource
import time
import warnings

import numpy as np
import pandas as pd
from scipy import stats

import mmd_scale as ms
from mmd_scale.runtime import cluster, execution

ROWS = 100
LAWS = {
    "normal": stats.norm(5, 2),
    "gamma": stats.gamma(3),
    "lognorm": stats.lognorm(0.6),
    "weibull_min": stats.weibull_min(1.8),
    "genextreme": stats.genextreme(-0.1, 30, 5),
    "genpareto": stats.genpareto(0.1),
    "poisson": stats.poisson(6),
}


def table(model, groups):
    x = LAWS[model].rvs(groups * ROWS, random_state=0)
    return pd.DataFrame({"key": np.tile(np.arange(groups), ROWS), "x": x})


def seconds(call, *arguments, **options):
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def one_core():
    for model, law in LAWS.items():
        ms.fit_groups(table(model, 50), model, by="key")
        together = seconds(ms.fit_groups, table(model, 10_000), model, by="key") / 10
        sets = law.rvs((40, ROWS), random_state=1)
        loop = 1e3 * np.median([seconds(ms.fit, x, model) for x in sets])
        line = f"{model}: {together:.3f} ms a group, a single fit {loop:.1f} ms"
        if model == "genextreme":
            line += f", SciPy {1e3 * np.median([seconds(law.dist.fit, x) for x in sets]):.1f} ms"
        print(line)


def with_outliers():
    """Maxima among which 5% are a code, and regressions with a tenth of bad responses."""
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    maxima = table("genextreme", 2000)
    maxima.loc[rng.random(len(maxima)) < 0.05, "x"] = -9999
    together = seconds(ms.fit_groups, maxima, "genextreme", by="key") / 2
    cells = maxima["x"].to_numpy().reshape(ROWS, -1).T[:200]
    loop = 1e3 * np.mean([seconds(stats.genextreme.fit, x) for x in cells])
    print(f"genextreme with codes: {together:.2f} ms a group, SciPy {loop:.1f} ms")
    x = rng.normal(size=(1000, 200, 12))
    y = rng.normal(x.sum(axis=2)) + 30 * (rng.random(x.shape[:2]) < 0.1)
    lines = pd.DataFrame(x.reshape(-1, 12)).add_prefix("x")
    lines = lines.assign(y=y.ravel(), key=np.repeat(np.arange(1000), 200))
    options = {"by": "key", "covariates": list(lines)[:12]}
    ms.fit_groups(lines[:2000], **options)
    together = seconds(ms.fit_groups, lines, **options)
    loop = seconds(
        lambda: [sm.RLM(*pair).fit() for pair in zip(y, map(sm.add_constant, x), strict=True)]
    )
    print(f"regressions: {together:.2f} ms a group, statsmodels' RLM {loop:.2f} ms")


def workers():
    for count, groups in ((1, 10_000), (2, 10_000), (2, 100_000)):
        with cluster.local(count) as client:
            ms.fit_groups(table("gamma", 500), "gamma", by="key")
            took = seconds(ms.fit_groups, table("gamma", groups), "gamma", by="key")
            peaks = client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        peak = max(peaks.values()) / 1024
        print(f"{groups:,} gamma groups, {count} workers: {took:.2f} s, peak {peak:.0f} MB")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with execution.serial():
        one_core()
        with_outliers()
    workers()
