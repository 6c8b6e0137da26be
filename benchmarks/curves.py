"""Users' own functions: python benchmarks/curves.py [FOLDER]

The folder holds the .dat files of NIST's Statistical Reference Datasets for nonlinear regression.
"""

import re
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, stats
from timing import heading, row

import mmd_scale as ms
from mmd_scale.inference.diagnostics import mixing

CURVES, ROWS = 1000, 10**5
TRUTH = {"bottom": 5.0, "top": 100.0, "half": 1.0, "hill": 1.2}


def logistic(dose, bottom, top, half, hill):
    return bottom + (top - bottom) / (1 + (half / dose) ** hill)


def law(params, table):
    return stats.norm(logistic(table["dose"], *(params[name] for name in TRUTH)), params["noise"])


def dose_response():
    """Curves of 48 points with a noise of 4, of which 5 are spoilt."""
    heading("spoilt by", "error over least squares'", "coverage %", "seconds", "soft_l1's")
    dose, true = np.repeat(np.logspace(-2, 2, 12), 4), np.array(list(TRUTH.values()))
    start = {"bottom": 0, "top": 80, "half": 3, "hill": 1}
    bounds = {"half": (0, None), "noise": (0, None)}
    model = ms.Conditional(law, start=start | {"noise": 1}, bounds=bounds)
    for shift in (0, 24, 80):
        rng = np.random.default_rng(1)
        bad = np.argsort(rng.random((CURVES, 48))) < 5 * bool(shift)
        ys = logistic(dose, *true) + rng.normal(0, 4, bad.shape) + shift * bad
        pairs = zip(ys, ~bad, strict=True)
        best = np.array([optimize.curve_fit(logistic, dose[k], y[k], true)[0] for y, k in pairs])
        began = time.perf_counter()
        for y in ys:
            p0 = list(start.values())
            optimize.curve_fit(logistic, dose, y, p0, method="trf", loss="soft_l1", maxfev=9999)
        theirs, began = time.perf_counter() - began, time.perf_counter()
        table = pd.DataFrame({"curve": np.arange(CURVES).repeat(48), "y": ys.ravel()})
        table["dose"] = np.tile(dose, CURVES)
        found = ms.fit_groups(table["y"], model, by=table["curve"], covariates=table[["dose"]])
        seconds = time.perf_counter() - began
        own, low, high = (
            np.array([found[name + end] for name in TRUTH]).T for end in ("", "_lower", "_upper")
        )
        ratios = np.sqrt(((own - true) ** 2).mean(axis=0) / ((best - true) ** 2).mean(axis=0))
        covered = 100 * ((low < true) & (true < high)).mean(axis=0)
        row(shift, str(ratios.round(2)), str(covered.round(1)), seconds, theirs)


def decaying_counts():
    """Counts whose mean falls from 200 to about 0, so that their noise is far from even."""

    def decay(x, height, rate):
        return height * np.exp(-rate * x)

    heading("points", "error over least squares'", "coverage %", "least squares'")
    true = np.array([200, 0.6])
    for size in (30, 100):
        x, rng = np.linspace(0, 10, size), np.random.default_rng(size)
        ys = rng.poisson(decay(x, *true), (200, size))
        errors, covered = [], []
        for fit in (ms.curve_fit, optimize.curve_fit):
            popts, pcovs = map(
                np.array, zip(*(fit(decay, x, y, [100, 1]) for y in ys), strict=True)
            )
            errors.append(np.sqrt(((popts - true) ** 2).mean(axis=0)))
            inside = np.abs(popts - true) < 1.96 * np.sqrt(np.diagonal(pcovs, axis1=1, axis2=2))
            covered.append(str((100 * inside.mean(axis=0)).round(1)))
        row(size, str((errors[0] / errors[1]).round(2)), *covered)


def beside_nuts():
    """Both times hold JAX's compilation. NUTS has one chain of 1,000 draws after 500."""
    import jax
    import numpyro
    import numpyro.distributions as dist

    def program(table):
        intercept = numpyro.sample("intercept", dist.Normal(0, 10))
        slopes = numpyro.sample("slopes", dist.Normal(0, 5).expand([5]))
        noise = numpyro.sample("noise", dist.HalfNormal(2))
        mean = intercept + sum(slopes[k] * table[f"x{k}"] for k in range(5))
        numpyro.sample("y", dist.Normal(mean, noise), obs=table["y"])

    def summary(draws, began):
        seconds = time.perf_counter() - began
        flat = np.dstack([np.atleast_3d(draws[name]) for name in ("intercept", "slopes", "noise")])
        return flat.mean(axis=(0, 1)), flat.std(axis=(0, 1)), mixing(flat).ess_bulk / seconds

    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROWS, 5))).add_prefix("x")
    table["y"] = 1 + table.to_numpy() @ np.arange(5) + rng.normal(size=ROWS)
    spoilt, ours = table["y"] + 50 * (rng.random(ROWS) < 0.1), []
    for y in (table["y"], spoilt):
        began = time.perf_counter()
        ours.append(
            summary(ms.sample(y, ms.from_numpyro(program), covariates=table).posterior, began)
        )
    began = time.perf_counter()
    nuts = numpyro.infer.MCMC(
        numpyro.infer.NUTS(program), num_warmup=500, num_samples=1000, progress_bar=False
    )
    nuts.run(jax.random.key(0), {name: own.to_numpy() for name, own in table.items()})
    means, spreads, speed = summary(jax.device_get(nuts.get_samples(True)), began)
    heading("rows", "largest gap from NUTS, in deviations", "effective draws a second", "NUTS's")
    for name, (own, _, rate) in zip(("clean", "10% outliers"), ours, strict=True):
        row(name, float(np.abs((own - means) / spreads).max()), rate, speed)


def certified(folder):
    """The largest gap from a certified value, in its certified errors, from the far start."""
    heading("problem", "rows", "SciPy", "ours", "ours with 10% spoilt")
    for path in sorted(Path(folder).glob("*.dat")):
        text = path.read_text()
        table = np.array(re.findall(r"b\d+ *= *(\S+) +(\S+) +(\S+) +(\S+)\s*\n", text), float)
        y, *x = np.loadtxt(text.splitlines()[60:]).T
        left, right = re.search(r"\n\s*(y|log\[y\])\s*=(.*?)\+\s*e\s*\n", text, re.S).groups()
        right = " ".join(right.split()).translate(str.maketrans("[]", "()"))
        names = ", ".join(f"b{k + 1}" for k in range(len(table)))
        right = right.replace("x1", "x[0]").replace("x2", "x[1]")
        f, x = eval(f"lambda x, {names}: {right}", dict(vars(np))), np.squeeze(x)
        y, rng = np.log(y) if left != "y" else y, np.random.default_rng(0)
        bad = rng.permutation(len(y)) < len(y) // 10
        spoilt = y + bad * rng.choice([-1, 1], len(y)) * rng.uniform(0.5, 2, len(y)) * np.ptp(y)
        gaps = []
        for fit, own in [(optimize.curve_fit, y), (ms.curve_fit, y), (ms.curve_fit, spoilt)]:
            try:
                gaps.append(
                    np.abs((fit(f, x, own, table[:, 0])[0] - table[:, 2]) / table[:, 3]).max()
                )
            except RuntimeError:
                gaps.append("fails")
        row(path.stem, len(y), *gaps[:2], gaps[2] if len(y) >= 30 else "")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dose_response()
    decaying_counts()
    beside_nuts()
    for each in sys.argv[1:]:
        certified(each)
