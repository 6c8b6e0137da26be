"""Multilevel fits and smooths beside REML on the good rows.

Run python benchmarks/multilevel.py [SETS] [WORD].
The reference is the same model under a very wide kernel, which the tests show to be REML.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, ndtri

import mmd_scale as ms

WIDE = {"metric": "scores", "bandwidth": 1000}
TRUTH = {"intercept": 1.0, "coef[x]": 0.5, "coef[w]": -0.4}
FORMULAS = {
    "intercepts": "y ~ x + w + (1 | g)",
    "slopes": "y ~ x + w + (1 + x | g)",
    "nested": "y ~ x + w + (1 | g/h)",
    "crossed": "y ~ x + w + (1 | g) + (1 | h)",
}


def drawn(rng, kind, family, groups, size, spoil, deviation=0.8):
    """Return a table, and which of its rows are bad."""
    g = np.repeat(np.arange(groups), size)
    n = len(g)
    h = np.arange(n) // 4 if kind == "nested" else rng.integers(max(groups // 2, 2), size=n)
    x, w = rng.normal(size=n), rng.normal(size=groups)[g]
    eta = 1 + 0.5 * x - 0.4 * w + deviation * rng.normal(size=groups)[g]
    eta += 0.5 * rng.normal(size=groups)[g] * x * (kind == "slopes")
    eta += 0.6 * rng.normal(size=n)[h] * (kind in ("nested", "crossed"))
    bad = {"rows": rng.random(n) < 0.1, "groups": g < groups // 10}.get(spoil, g < 0)
    if family == "normal":
        y = rng.normal(eta) + 15 * bad
    elif family == "bernoulli":
        y = rng.random(n) < expit(eta)
    else:
        y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.gamma(3, np.exp(eta) / 3)
        y = np.where(bad, 1000 * (y + (family == "poisson")), y)
    return pd.DataFrame({"y": y, "x": x, "w": w, "g": g, "h": h}), bad


def measured(sets, kind, family, groups, size, spoil):
    rng, ours, theirs, covered, warned, passes = np.random.default_rng(0), [], [], [], 0, 0
    for _ in range(sets):
        table, bad = drawn(rng, kind, family, groups, size, spoil)
        with warnings.catch_warnings(record=True, action="always") as caught:
            fit = ms.fit(table, family, formula=FORMULAS[kind])
            warned += bool(caught)
            best = ms.fit(table[~bad], family, formula=FORMULAS[kind], **WIDE)
        for found, own in ((ours, fit), (theirs, best)):
            deviations = [*own.variance_components().estimate, own.params.get("scale", 1.0)]
            found.append([*own.to_frame().estimate[list(TRUTH)], *deviations])
        ends = pd.concat([fit.to_frame().loc[list(TRUTH)], fit.variance_components()[:1]])
        truth, passes = [*TRUTH.values(), 0.8], passes + fit.passes
        covered.append((ends.lower <= truth) & (truth <= ends.upper))
    ours, theirs, covered = np.array(ours), np.array(theirs), 100 * np.mean(covered, axis=0)
    own, best = (
        ((each[:, :3] - list(TRUTH.values())) ** 2).mean(axis=0) for each in (ours, theirs)
    )
    ratios = ", ".join(
        f"{each:.2f}" for each in ours[:, 3:].mean(axis=0) / theirs[:, 3:].mean(axis=0)
    )
    return (
        f"{np.sqrt(own / best).max():.2f} | {covered[:3].mean():.0f} | {ratios} | "
        f"{ours[:, 3].mean() / 0.8:.2f} | {covered[3]:.0f} | {warned} | {passes / sets:.0f}"
    )


def smooth(sets, family, n, share):
    rng, errors, covered = np.random.default_rng(0), [], []
    grid = pd.DataFrame({"x": np.linspace(0.02, 0.98, 97)})
    link = (lambda mean: mean) if family == "normal" else np.log
    for _ in range(sets):
        x, bad = rng.random(n), rng.random(n) < share
        eta, truth = (1.5 + np.sin(10 * at**1.5) for at in (x, grid.x))
        y = (
            rng.normal(eta, 0.5) + 8 * bad
            if family == "normal"
            else rng.poisson(np.exp(eta)) + 99 * bad
        )
        table = pd.DataFrame({"x": x, "y": y})
        with warnings.catch_warnings(action="ignore"):
            fits = [
                ms.fit(rows, family, formula="y ~ s(x)", **options)
                for rows, options in ((table, {}), (table[~bad], WIDE))
            ]
        errors.append([((link(each.predict(grid)) - truth) ** 2).mean() for each in fits])
        band = link(fits[0].predict(grid, interval="mean"))
        covered.append(((band.lower <= truth) & (truth <= band.upper)).mean())
    own, best = np.mean(errors, axis=0)
    return f"{(own / best) ** 0.5:.2f} | {100 * np.mean(covered):.0f}"


def beside_quadrature(size, deviation):
    """Return a slope and a deviation over the likelihood's, on 3,000 levels of 0 or 1."""
    rng, nodes = np.random.default_rng(0), np.linspace(-5, 5, 61)
    x = rng.normal(size=(3000, size))
    y = rng.logistic(-0.5 + x + deviation * rng.normal(size=(3000, 1))) > 0
    table = pd.DataFrame({"y": y.ravel(), "x": x.ravel(), "g": np.arange(3000).repeat(size)})
    with warnings.catch_warnings(action="ignore"):
        fit = ms.fit(table, "bernoulli", formula="y ~ x + (1 | g)")

    def deviance(p):
        eta = p[0] + p[1] * x + p[2] * nodes[:, None, None]
        logs = (y * eta - np.logaddexp(0, eta)).sum(axis=2) - nodes[:, None] ** 2 / 2
        return -logsumexp(logs, axis=0).mean()

    found = np.r_[fit.to_frame().estimate, fit.variance_components().estimate]
    ratios = found / minimize(deviance, found).x
    return f"{ratios[1]:.2f} | {ratios[2]:.2f}"


def short_levels(sets, kind):
    """Return the bias of a slope and of the effects' deviation, and the coverages, in per cent."""
    rng, g, estimates, covered = np.random.default_rng(0), np.arange(300).repeat(5), [], []
    for _ in range(sets):
        x = rng.normal(size=len(g))
        eta, table = x + rng.normal(size=300)[g], pd.DataFrame({"x": x, "g": g})
        family, options = kind, {}
        if kind == "bernoulli":
            table["y"] = rng.logistic(eta) > 0
        elif kind == "poisson":
            table["y"] = rng.poisson(np.exp(eta - 2))
        else:
            y, limit = rng.normal(eta), 3**0.5 * ndtri(1 - kind)
            table["y"], family, options = np.minimum(y, limit), "normal", {"censored": y > limit}
        with warnings.catch_warnings(action="ignore"):
            fit = ms.fit(table, family, formula="y ~ x + (1 | g)", **options)
        both = pd.concat([fit.to_frame().loc[["coef[x]"]], fit.variance_components()])
        estimates.append(both.estimate)
        covered.append((both.lower < 1) & (both.upper > 1))
    figures = [*(np.mean(estimates, axis=0) - 1), *np.mean(covered, axis=0)]
    return " | ".join(f"{100 * each:.1f}" for each in figures)


CASES = [
    *(("intercepts", "normal", *shape) for shape in ((30, 10), (100, 4), (200, 2))),
    *((kind, "normal", 50, 12) for kind in ("slopes", "nested", "crossed")),
    *(("intercepts", family, 60, 8) for family in ("poisson", "gamma")),
]

if __name__ == "__main__":
    sets, word = int((sys.argv[1:] or [100])[0]), (sys.argv[2:] or [""])[0]
    print(
        "| case | error | coverage | deviations | to the truth | its coverage | warned | passes |"
    )
    for case in [
        *((*c, s) for c in CASES for s in ("none", "rows", "groups")),
        ("intercepts", "bernoulli", 100, 10, "none"),
    ]:
        if word in (name := ", ".join(map(str, case))):
            print(f"| {name} | {measured(sets, *case)} |", flush=True)
    for case in [(f, n, s) for f in ("normal", "poisson") for n in (100, 1000) for s in (0, 0.1)]:
        if word in (name := f"smooth, {', '.join(map(str, case))}"):
            print(f"| {name} | {smooth(sets, *case)} |", flush=True)
    for case in [(size, deviation) for size in (2, 4, 10) for deviation in (0.5, 1, 2, 3)]:
        if word in (name := f"quadrature, {', '.join(map(str, case))}"):
            print(f"| {name} | {beside_quadrature(*case)} |", flush=True)
    for kind in ("bernoulli", "poisson", 0.5, 0.8, 0.9):  # a number is the share that is censored
        if word in (name := f"short levels, {kind}"):
            print(f"| {name} | {short_levels(sets, kind)} |", flush=True)
