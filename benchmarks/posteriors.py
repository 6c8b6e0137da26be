"""The default posterior beside NumPyro's NUTS: python benchmarks/posteriors.py [PART ...]

The parts are intervals, calibration, many_rows and speed.
"""

import importlib
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import posterior_cases as cases
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from posterior_cases import CALIBRATED, CASES, Case
from scipy import stats
from timing import heading, row

import mmd_scale as ms
from mmd_scale.inference.diagnostics import mixing

jax.config.update("jax_enable_x64", True)
DATA_SETS, CALIBRATION_SETS = 2, 300


def simulated(case: Case, seed: int, truth: dict) -> tuple[np.ndarray, np.ndarray, dict]:
    """Return covariates, responses, and the values of the parameters that gave them."""
    x = case.covariates(np.random.default_rng(seed))
    program = handlers.substitute(handlers.seed(case.program, seed), truth)
    values = {
        k: np.array(v["value"], float) for k, v in handlers.trace(program).get_trace(x).items()
    }
    return x, values.pop("y"), values


def nuts(program: Any, draws: int = 1000, chains: int = 4, **options: Any) -> MCMC:
    sizes = {"num_warmup": 1000, "num_samples": draws, "num_chains": chains}
    return MCMC(
        NUTS(program, **options),
        **sizes,
        chain_method="sequential",
        progress_bar=False,
        jit_model_args=True,
    )


def worst_end(ours: Any, theirs: dict) -> float:
    """Return the largest gap between the ends of 95% intervals, in the widths of NUTS's."""
    gaps = []
    for name, draws in theirs.items():
        ends = np.quantile(np.asarray(draws), [0.025, 0.975], axis=0)
        own = np.quantile(ours[name].values, [0.025, 0.975], axis=(0, 1))
        gaps.append((np.abs(own - ends) / (ends[1] - ends[0])).max())
    return max(gaps)


def intervals() -> None:
    heading("worst end, in widths of NUTS's interval", "clean", "a tenth far out")
    for name, case in CASES.items():
        sampler, cells = nuts(case.program, 8000, 1, target_accept_prob=0.95), []
        gaps: dict[bool, list[float]] = {False: [], True: []}
        for seed in range(DATA_SETS):
            x, y, _ = simulated(case, seed, case.truth)
            sampler.run(jax.random.key(seed), x, y)
            gaps[False].append(worst_end(case.sample(x, y).posterior, sampler.get_samples()))
            if case.spoilt:
                bad = np.random.default_rng(seed).permutation(len(y)) < round(len(y) / 10)
                sampler.run(jax.random.key(seed), x[~bad], y[~bad])
                ours = case.sample(x, np.where(bad, case.spoilt(y), y)).posterior
                gaps[True].append(worst_end(ours, sampler.get_samples()))
        cells = [f"{max(each):.2f}" if each else "none can be" for each in gaps.values()]
        row(name, *cells)


def calibration() -> None:
    heading("model", "95% intervals cover", "least p-value that ranks are uniform")
    for name in CALIBRATED:
        ranks = []
        for seed in range(CALIBRATION_SETS):
            x, y, truth = simulated(CASES[name], seed, {})
            draws = CASES[name].sample(x, y, chains=1, seed=seed).posterior
            below = [(draws[key].values[0] < value).mean(axis=0) for key, value in truth.items()]
            ranks.append(np.hstack(below))
        covered = (np.abs(np.array(ranks) - 0.5) < 0.475).mean()
        p_value = stats.kstest(ranks, "uniform", axis=0).pvalue.min()
        row(name, f"{100 * covered:.1f}%", f"{p_value:.2f}")


def many_rows() -> None:
    heading("20,000 rows", "centre, in errors from the fit's", "spread, over the fit's")
    rng = np.random.default_rng(0)
    x, firm = rng.normal(size=20_000), np.arange(20_000) // 100
    shared, mean = rng.normal(size=200)[firm], np.exp(1 + 0.3 * x)
    tables = {
        "clustered": (x + shared + rng.normal(size=20_000), {"clusters": firm}),
        "uneven spread as normal": (x + mean * rng.normal(size=20_000), {}),
        "t(3) noise as normal": (x + rng.standard_t(3, 20_000), {}),
        "overdispersed as Poisson": (rng.poisson(rng.gamma(2, mean / 2)), {"model": "poisson"}),
        "lognormal as gamma": (mean * rng.lognormal(size=20_000), {"model": "gamma"}),
    }
    for name, (y, options) in tables.items():
        arguments = {"data": pd.DataFrame({"x": x, "y": y}), "formula": "y ~ x", **options}
        fit, draws = ms.fit(**arguments), ms.sample(**arguments).posterior
        gaps = [np.abs(draws[k].values.mean() - fit.params[k]) / fit.stderr[k] for k in fit.stderr]
        ratios = np.hstack([draws[k].values.std() / fit.stderr[k] for k in fit.stderr])
        row(name, f"{np.hstack(gaps).max():.2f}", f"{ratios.min():.2f} to {ratios.max():.2f}")


def timed_once(name: str, rows: int, tool: str) -> None:
    """Print the seconds of one first call, and its least effective sample size.

    Both tools' imports come before the clock starts, and their compiling does not.
    """
    for module in ("mmd_scale.api.estimates", "xarray", "arviz_stats"):
        importlib.import_module(module)
    case = CASES[name]
    if rows:
        case = case._replace(covariates=cases._normals(rows, 9), truth={"coef": np.full(9, 0.3)})
    x, y, _ = simulated(case, 0, case.truth)
    start = time.perf_counter()
    if tool == "ours":
        size = case.sample(x, y).attrs["ess_bulk"]
        seconds = time.perf_counter() - start
    else:
        sampler = nuts(case.program)
        sampler.run(jax.random.key(0), x, y)
        draws = [np.reshape(v, (4, 1000, -1)) for v in sampler.get_samples(True).values()]
        seconds, size = time.perf_counter() - start, mixing(np.dstack(draws)).ess_bulk
    print(seconds, size)


def speed() -> None:
    heading("first call of a process", "seconds", "NUTS's", "effective draws a second, over NUTS's")
    work = {
        "linear, 1,000 rows, 10 coefficients": ("linear, 15 rows", 1000),
        "Poisson, 1,000 rows, 10 coefficients": ("Poisson, 30 rows", 1000),
        "logistic, 1,000 rows, 10 coefficients": ("logistic, 50 rows", 1000),
        "logistic, 100 rows, 10 coefficients": ("logistic, 50 rows", 100),
        "hierarchical program, 80 rows": ("hierarchical program, 80 rows", 0),
    }
    for label, (name, rows) in work.items():
        results = []
        for tool in ("ours", "nuts"):
            code = f"import posteriors; posteriors.timed_once({name!r}, {rows}, {tool!r})"
            output = subprocess.check_output(
                [sys.executable, "-c", code], cwd=Path(__file__).parent
            )
            results.append([float(word) for word in output.split()])
        (seconds, size), (their_seconds, their_size) = results
        rate = (size / seconds) / (their_size / their_seconds)
        row(label, f"{seconds:.1f}", f"{their_seconds:.1f}", f"{rate:.1f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (intervals, calibration, many_rows, speed)}
    with warnings.catch_warnings(action="ignore"):
        for name in sys.argv[1:] or parts:
            parts[name]()
