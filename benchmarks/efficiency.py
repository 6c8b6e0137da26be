"""Errors beside maximum likelihood on the good rows: python benchmarks/efficiency.py [SETS [WORD]]

Each line is one model with one kind of bad rows. WORD chooses the lines whose names hold it.
"""

import sys
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, special, stats
from timing import heading, row

import mmd_scale as ms
from mmd_scale.runtime.execution import serial


class Design(NamedTuple):
    """``law`` takes the linear predictor, the covariate x0 and the other true values."""

    model: str
    law: Callable[..., Any]
    truth: list[float]
    spoilt_by: tuple[str, ...] = ("clean", "codes", "units")
    n: int = 800
    slopes: int = 1
    options: Mapping[str, Any] = {}
    censoring: str = ""


class Hurdle(NamedTuple):
    """A law with a share of extra zeros."""

    law: Any
    zero: float

    def rvs(self, random_state: np.random.Generator) -> np.ndarray:
        y = self.law.rvs(random_state=random_state)
        return y * (random_state.random(len(y)) > self.zero)

    def logpdf(self, y: np.ndarray) -> np.ndarray:
        own = self.law.pmf(y) if hasattr(self.law, "pmf") else self.law.pdf(y) * (y != 0)
        return np.log((1 - self.zero) * own + self.zero * (y == 0))


def _beta(eta: np.ndarray, size: float) -> tuple[np.ndarray, np.ndarray]:
    return size * special.expit(eta), size * special.expit(-eta)


ALL = ("clean", "codes", "units", "covariates", "far cloud", "near cloud")
DESIGNS = {
    "linear": Design("normal", lambda e, x, s: stats.norm(e, s), [20, 2, -1, 0.5, 1], ALL, 1000, 3),
    "linear, 500": Design(
        "normal", lambda e, x, s: stats.norm(e, s), [20, *[1] * 10, 1], ALL[:2], 500, 10
    ),
    "linear, 100": Design(
        "normal", lambda e, x, s: stats.norm(e, s), [20, 2, -1, 0.5, 1], ALL, 100, 3
    ),
    "gamma": Design(
        "gamma", lambda e, x, a: stats.gamma(a, scale=np.exp(e) / a), [3, 1.5, 0.3, 4], ALL, 1000, 2
    ),
    "poisson": Design(
        "poisson", lambda e, x: stats.poisson(np.exp(e)), [3, 1.5, 0.3], ALL, 1000, 2
    ),
    "poisson, rare": Design(
        "poisson", lambda e, x: stats.poisson(np.exp(e)), [-2.3, 0.4], ALL[:2], 2000
    ),
    "nbinom": Design(
        "nbinom",
        lambda e, x, d: stats.nbinom(1 / d, 1 / (1 + d * np.exp(e))),
        [2, 1.2, 0.4],
        ALL[:2],
    ),
    "binom": Design(
        "binom",
        lambda e, x: stats.binom(20, special.expit(e)),
        [-1, 1],
        ALL[:2],
        options={"trials": 20},
    ),
    "logistic": Design(
        "bernoulli",
        lambda e, x: stats.bernoulli(special.expit(e)),
        [-1, 1.5, -1],
        ("clean", "far cloud"),
        1000,
        2,
    ),
    "beta": Design("beta", lambda e, x, s: stats.beta(*_beta(e, s)), [-1, 1, 10], ALL[:2]),
    "t": Design("t", lambda e, x, s, df: stats.t(df, e, s), [20, 2, 1, 3], ALL[:2]),
    "weibull_min": Design(
        "weibull_min", lambda e, x, c: stats.weibull_min(c, scale=np.exp(e)), [3, 0.5, 1.5]
    ),
    "fisk": Design("fisk", lambda e, x, c: stats.fisk(c, scale=np.exp(e)), [3, 0.5, 4]),
    "invgauss": Design(
        "invgauss", lambda e, x, m: stats.invgauss(m, scale=np.exp(e)), [3, 0.5, 0.5]
    ),
    "genextreme": Design(
        "genextreme", lambda e, x, s, c: stats.genextreme(c, e, s), [30, 2, 7, -0.1]
    ),
    "gumbel_r": Design("gumbel_r", lambda e, x, s: stats.gumbel_r(e, s), [30, 2, 5]),
    "genpareto": Design(
        "genpareto", lambda e, x, c: stats.genpareto(c, scale=np.exp(e)), [1, 0.5, 0.2], ALL[:2]
    ),
    "skewnorm": Design("skewnorm", lambda e, x, s, a: stats.skewnorm(a, e, s), [20, 2, 2, 4]),
    "betabinom": Design(
        "betabinom",
        lambda e, x, s: stats.betabinom(20, *_beta(e, s)),
        [-0.5, 0.7, 6],
        ALL[:2],
        options={"trials": 20},
    ),
    "scale ~ x": Design(
        "normal",
        lambda e, x, a, b: stats.norm(e, np.exp(a + b * x)),
        [20, 2, 0, 0.5],
        options={"formula": ["y ~ x0", "scale ~ x0"]},
    ),
    "censored weibull_min": Design(
        "weibull_min",
        lambda e, x, c: stats.weibull_min(c, scale=np.exp(e)),
        [3, 0.5, 1.5],
        censoring="right",
    ),
    "censored lognorm": Design(
        "lognorm",
        lambda e, x, s: stats.lognorm(s, scale=np.exp(e)),
        [0, 0.8, 0.7],
        censoring="left",
    ),
    "truncated normal": Design(
        "normal",
        lambda e, x, s: stats.truncnorm((19.5 - e) / s, np.inf, e, s),
        [20, 0.5, 1],
        options={"truncated": (19.5, None)},
    ),
    "hurdle gamma": Design(
        "gamma",
        lambda e, x, a, p: Hurdle(stats.gamma(a, scale=np.exp(e) / a), p),
        [3, 0.5, 3, 0.4],
        ALL[:2],
        options={"zeros": "hurdle"},
    ),
    "inflated poisson": Design(
        "poisson",
        lambda e, x, p: Hurdle(stats.poisson(np.exp(e)), p),
        [1, 0.5, 0.3],
        ALL[:2],
        options={"zeros": "inflated"},
    ),
}


def law_of(design: Design, theta: np.ndarray, x: np.ndarray) -> Any:
    k = 1 + design.slopes
    return design.law(theta[0] + x @ theta[1:k], x[:, 0], *theta[k:])


def likelihood_estimate(design: Design, x: np.ndarray, y: np.ndarray, side: np.ndarray) -> Any:
    def cost(theta: np.ndarray) -> float:
        law = law_of(design, theta, x)
        logs = law.logpmf(y) if hasattr(law, "logpmf") else law.logpdf(y)
        if design.censoring:
            logs = np.where(
                side == "none", logs, (law.logsf if design.censoring == "right" else law.logcdf)(y)
            )
        return float(np.nan_to_num(-logs.mean(), nan=1e6, posinf=1e6))

    return optimize.minimize(cost, design.truth, method="L-BFGS-B", tol=1e-11).x


def spoil(
    kind: str, design: Design, x: np.ndarray, y: np.ndarray, rng: np.random.Generator
) -> None:
    """Change some rows in place. A cloud's responses are those of the covariates' other side."""
    if kind == "codes":
        y[:] = 9999 if design.truth[0] < 2 else -9999
    elif kind == "units":
        y *= 1000
    elif kind == "covariates":
        x[:, 0] = -999
    elif kind != "clean":
        x[:] = rng.normal(0, 0.5, x.shape)
        x[:, 0] += (shift := 10 if kind == "far cloud" else 5)
        y[:] = law_of(design, np.array(design.truth, float), x * 0 - 0.2 * shift).rvs(
            random_state=rng
        )


def tried(name: str, kind: str, seed: int) -> list[Any]:
    design, rng = DESIGNS[name], np.random.default_rng([seed, 0xEF])
    x, truth = rng.normal(size=(design.n, design.slopes)), np.array(design.truth, float)
    y = law_of(design, truth, x).rvs(random_state=rng).astype(float)
    side, options = np.full(design.n, "none", object), {"formula": "y ~ .", **design.options}
    if design.censoring:  # about 60% of the rows
        limit = rng.exponential(14, design.n) if design.censoring == "right" else 1.3
        hidden = y > limit if design.censoring == "right" else y < limit
        y, side[hidden], options["censored"] = np.where(hidden, limit, y), design.censoring, side
    bad = round(design.n * (0 if kind == "clean" else 0.25 if design.spoilt_by == ALL else 0.1))
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="ignore"), serial():
        warnings.simplefilter("always")
        best = likelihood_estimate(design, x[bad:], y[bad:], side[bad:])
        spoil(kind, design, x[:bad], y[:bad], rng)
        side[:bad] = "none"
        table = pd.DataFrame(x).add_prefix("x").assign(y=y)
        fit = ms.fit(table, design.model, serial=False, **options)
    found = fit.to_frame()
    warned = [each.message.code for each in caught if each.category is ms.MMDWarning]
    covered = (found["lower"] <= truth) & (truth <= found["upper"])
    return [found["estimate"] - truth, best - truth, covered, found["stderr"], warned, fit.rung]


def main(sets: int = 300, word: str = "") -> None:
    heading("model", "bad rows", "errors", "standard errors", "coverage, %", "warned, %", "rungs")
    with ProcessPoolExecutor() as pool:
        for name, kind in ((k, each) for k, d in DESIGNS.items() for each in d.spoilt_by):
            if word not in f"{name}: {kind}":
                continue
            jobs = [name] * int(sets), [kind] * int(sets), range(int(sets))
            own, best, covered, errors, warned, rungs = zip(*pool.map(tried, *jobs), strict=True)
            least = np.sqrt(np.mean(np.square(best), axis=0))
            ratios = np.sqrt(np.mean(np.square(own), axis=0)) / least
            spans = (
                f"{each.min():.{digits}f} to {each.max():.{digits}f}"
                for each, digits in (
                    (ratios, 2),
                    (np.median(errors, axis=0) / least, 2),
                    (100 * np.mean(covered, axis=0), 0),
                )
            )
            codes = " ".join(sorted({code for each in warned for code in each}))
            share = f"{100 * np.mean(list(map(bool, warned))):.0f} {codes}".strip()
            row(name, kind, *spans, share, " ".join(map(str, np.bincount(rungs, minlength=4))))


if __name__ == "__main__":
    main(*sys.argv[1:])
