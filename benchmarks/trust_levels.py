"""Random multilevel models, absorbed factors and smooths, for ``trust``."""

from typing import Any

import numpy as np
import pandas as pd
import trust_rows
from scipy import special, stats

GROUPS = ("multilevel", "smooth")
_FAMILIES = (
    "normal",
    "normal",
    "gamma",
    "lognorm",
    "weibull_min",
    "poisson",
    "nbinom",
    "bernoulli",
)
_TERMS = ("(1 | g)", "(1 + x0 | g)", "(x0 || g)", "(1 | g/k)", "(1 | g) + (1 | h)", "absorbed")


def _between(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def drawn(rng: np.random.Generator, group: str) -> trust_rows.Drawn:
    name = str(rng.choice(_FAMILIES))
    ends, ranges = trust_rows.FAMILIES.get(name, ((-1, 1), {}))
    others = {key: _between(rng, *each) for key, each in ranges.items()}
    levels, size = round(_between(rng, 15, 500)), _between(rng, 4, 40)
    g = np.repeat(np.arange(levels), 1 + rng.poisson(size * rng.gamma(3, 1 / 3, levels)))
    n, unit = len(g), others.get("scale", 0.4)
    table = pd.DataFrame({"g": g, "k": rng.integers(3, size=n), "h": rng.integers(25, size=n)})
    table["x0"], table["x1"] = rng.normal(size=n), rng.normal(size=levels)[g]
    truth: dict[str, Any] = {"coef": unit * rng.normal(size=2), **others}
    eta = rng.uniform(*ends) + table[["x0", "x1"]].to_numpy() @ truth["coef"]
    options: dict[str, Any] = {"estimate_contamination": name != "bernoulli" and rng.random() < 0.5}
    if group == "smooth":
        table["t"] = (place := rng.random(n)) ** rng.uniform(0.5, 2) * _between(rng, 1e-3, 1e6)
        eta = eta + 2 * unit * np.sin(rng.uniform(0, 12) * place + rng.uniform(0, 6))
        options["formula"] = "y ~ x0 + x1 + s(t)"
    else:
        spread = unit * _between(rng, 0.1, 5 if name == "normal" else 2.5)
        eta = eta + _effects(rng, table, spread, truth, options)
    law = (
        stats.bernoulli(special.expit(eta))
        if name == "bernoulli"
        else trust_rows.law_of(name, eta, others)
    )
    y = law.rvs(random_state=rng).astype(float)
    kinds = ["none", "rows", *["groups"] * ("|" in options["formula"])]
    kind, share = "none" if name == "bernoulli" else str(rng.choice(kinds)), rng.uniform(0, 0.15)
    bad = {"none": g < 0, "rows": rng.random(n) < share, "groups": g < share * levels - 1}[kind]
    far = y + 50 * np.ptp(y) if name == "normal" else 1e4 * (y + (name in trust_rows.COUNTS))
    table["y"] = np.where(bad, far if rng.random() < 0.5 else -9999, y)
    table = table.sample(frac=1, random_state=0, ignore_index=True)
    return name, table, truth, options, kind, share


def _effects(
    rng: np.random.Generator,
    table: Any,
    spread: float,
    truth: dict[str, Any],
    options: dict[str, Any],
) -> np.ndarray:
    """Return each row's sum of effects, and add the formula that says so."""
    terms, draws = str(rng.choice(_TERMS)), spread * rng.normal(size=(2, 3 * len(table) + 25))
    options["formula"] = f"y ~ x0 + x1 + {terms}"
    if terms == "absorbed":
        options |= {"formula": "y ~ x0", "absorb": ["g", "h"]}
        truth["coef"] = truth["coef"][:1]
    else:
        truth["sd"] = np.array([spread, spread / 2][: 1 + (terms != "(1 | g)")])
    second = draws[1, table.g] * table.x0 if "x0" in terms else draws[1, table.h]
    second = draws[1, 3 * table.g + table.k] if "/" in terms else second * (terms != "(1 | g)")
    return np.asarray(draws[0, table.g] + second / 2)
