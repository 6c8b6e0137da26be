"""Multilevel fits and smooths on simulated tables."""

import numpy as np
import pandas as pd
from printing import heading, row, run
from scipy.special import ndtri

import mmd_scale as ms

#: So wide a kernel gives the likelihood's fit, which the tests show to be REML.
LIKELIHOOD = {"metric": "scores", "bandwidth": 1000}
TRUTH = pd.Series({"intercept": 1.0, "coef[x]": 0.5, "coef[w]": -0.4})
LEVELS, ROWS_A_LEVEL = 50, 10
#: Each design's family, its random terms, and whether single rows or whole levels are bad.
DESIGNS = {
    "intercepts, bad levels": ("normal", "(1 | g)", "levels"),
    "slopes, bad rows": ("normal", "(1 + x | g)", "rows"),
    "crossed factors, bad rows": ("normal", "(1 | g) + (1 | h)", "rows"),
    "gamma, bad levels": ("gamma", "(1 | g)", "levels"),
}
#: Each response's family, and the share of its rows that are censored.
SHORT_LEVELS = {
    "0 or 1": ("bernoulli", 0),
    "small counts": ("poisson", 0),
    "50% censored": ("normal", 0.5),
    "90% censored": ("normal", 0.9),
}


def drawn(
    rng: np.random.Generator, family: str, terms: str, fault: str
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table, and which of its rows are bad. The covariate w is constant in a level."""
    g = np.arange(LEVELS).repeat(ROWS_A_LEVEL)
    h = rng.integers(LEVELS // 2, size=len(g))
    x, w = rng.normal(size=len(g)), rng.normal(size=LEVELS)[g]
    eta = 1 + 0.5 * x - 0.4 * w + 0.8 * rng.normal(size=LEVELS)[g]
    if "x | g" in terms:
        eta += 0.5 * rng.normal(size=LEVELS)[g] * x
    if "| h" in terms:
        eta += 0.6 * rng.normal(size=LEVELS)[h]
    bad = rng.random(len(g)) < 0.1 if fault == "rows" else g < LEVELS // 10
    if family == "normal":
        y = rng.normal(eta) + 15 * bad
    else:
        y = rng.gamma(3, np.exp(eta) / 3) * np.where(bad, 1000, 1)
    return pd.DataFrame({"y": y, "x": x, "w": w, "g": g, "h": h}), bad


def design_errors(rng: np.random.Generator, family: str, terms: str, fault: str) -> list[float]:
    """Return one table's mean squared errors, ours and the likelihood's, and the share covered."""
    table, bad = drawn(rng, family, terms, fault)
    formula = f"y ~ x + w + {terms}"
    ours = ms.fit(table, family, formula=formula).to_frame().loc[TRUTH.index]
    usual = ms.fit(table[~bad], family, formula=formula, **LIKELIHOOD).to_frame().loc[TRUTH.index]
    squares = [((frame["estimate"] - TRUTH) ** 2).mean() for frame in (ours, usual)]
    return [*squares, TRUTH.between(ours["lower"], ours["upper"]).mean()]


def smooth_errors(rng: np.random.Generator) -> list[float]:
    """Return the same three figures for a smooth of 500 rows, over a grid of its covariate."""
    grid = pd.DataFrame({"x": np.linspace(0.02, 0.98, 97)})
    x, bad = rng.random(500), rng.random(500) < 0.1
    mean, truth = np.sin(10 * x**1.5), np.sin(10 * grid["x"] ** 1.5)
    table = pd.DataFrame({"x": x, "y": rng.normal(mean, 0.5) + 8 * bad})
    ours = ms.fit(table, formula="y ~ s(x)")
    usual = ms.fit(table[~bad], formula="y ~ s(x)", **LIKELIHOOD)
    squares = [((fit.predict(grid) - truth) ** 2).mean() for fit in (ours, usual)]
    band = ours.predict(grid, interval="mean")
    return [*squares, truth.between(band["lower"], band["upper"]).mean()]


def designs(sets: int = 20) -> None:
    rng = np.random.default_rng(0)
    results = {
        name: [design_errors(rng, *design) for _ in range(sets)] for name, design in DESIGNS.items()
    }
    results["a smooth, bad rows"] = [smooth_errors(rng) for _ in range(sets)]
    heading("design", "error", "coverage")
    for name, figures in results.items():
        ours, usual, covered = np.mean(figures, axis=0)
        row(name, f"{np.sqrt(ours / usual):.2f}", round(100 * covered))


def short_level_fit(rng: np.random.Generator, family: str, censored_share: float) -> pd.DataFrame:
    """Return the slope and the effects' deviation, both truly 1, from 300 levels of five rows."""
    g = np.arange(300).repeat(5)
    x = rng.normal(size=len(g))
    eta, censored = x + rng.normal(size=300)[g], None
    if family == "bernoulli":
        y = rng.logistic(eta) > 0
    elif family == "poisson":
        y = rng.poisson(np.exp(eta - 2))
    else:
        uncensored, limit = rng.normal(eta), 3**0.5 * ndtri(1 - censored_share)
        y, censored = np.minimum(uncensored, limit), uncensored > limit
    table = pd.DataFrame({"x": x, "g": g, "y": y})
    fit = ms.fit(table, family, formula="y ~ x + (1 | g)", censored=censored)
    return pd.concat([fit.to_frame().loc[["coef[x]"]], fit.variance_components()])


def short_levels(sets: int = 30) -> None:
    heading("responses", "slope's bias, %", "its coverage", "deviation's bias, %", "its coverage")
    for name, response in SHORT_LEVELS.items():
        rng, cells = np.random.default_rng(0), []
        fits = pd.concat(short_level_fit(rng, *response) for _ in range(sets))
        for _, entry in fits.groupby(level=0, sort=False):
            biases = 100 * (entry["estimate"] - 1)
            covered = (entry["lower"] < 1) & (entry["upper"] > 1)
            cells += [f"{biases.mean():.1f} ± {biases.sem():.1f}", round(100 * covered.mean())]
        row(name, *cells)


if __name__ == "__main__":
    run(designs, short_levels)
