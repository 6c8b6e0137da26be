"""The default posterior beside NumPyro's NUTS, its calibration, and its spread with many rows."""

from typing import Any

import jax
import numpy as np
import pandas as pd
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from posterior_cases import CALIBRATED, CASES, Case
from printing import heading, row, run, span
from scipy import stats

import mmd_scale as ms

jax.config.update("jax_enable_x64", True)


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


def intervals(draws: int = 8000, only: str = "") -> None:
    """Bad rows are added to the good ones, so that one run of NUTS serves both columns."""
    heading("worst end, in widths of NUTS's interval", "clean", "with far rows added")
    for name, case in CASES.items():
        if only not in name:
            continue
        x, y, _ = simulated(case, 0, case.truth)
        sampler = nuts(case.program, draws, 1, target_accept_prob=0.95)
        sampler.run(jax.random.key(0), x, y)
        reference = sampler.get_samples()
        clean = f"{worst_end(case.sample(x, y).posterior, reference):.2f}"
        if case.spoilt is None:
            row(name, clean, "none can be")
            continue
        copied = np.random.default_rng(0).permutation(len(y))[: round(len(y) / 10)]
        far = np.broadcast_to(case.spoilt(y), y.shape)[copied]
        posterior = case.sample(np.concatenate([x, x[copied]]), np.r_[y, far]).posterior
        row(name, clean, f"{worst_end(posterior, reference):.2f}")


def calibration(sets: int = 100) -> None:
    heading("model", "coverage", "least p-value that ranks are uniform")
    for name in CALIBRATED:
        ranks = []
        for seed in range(sets):
            x, y, truth = simulated(CASES[name], seed, {})
            draws = CASES[name].sample(x, y, chains=1, seed=seed).posterior
            below = [(draws[key].values[0] < value).mean(axis=0) for key, value in truth.items()]
            ranks.append(np.hstack(below))
        covered = (np.abs(np.array(ranks) - 0.5) < 0.475).mean()
        p_value = stats.kstest(ranks, "uniform", axis=0).pvalue.min()
        row(name, f"{100 * covered:.1f}", f"{p_value:.2f}")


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
        row(name, f"{np.hstack(gaps).max():.2f}", span(ratios, 2))


if __name__ == "__main__":
    run(intervals, calibration, many_rows)
