"""Random regressions on rows as they really come, and correlated columns, for ``trust``."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

#: Each family's first parameter's range on its link's scale, and its others' ranges.
FAMILIES = {
    "normal": ((-50, 50), {"scale": (0.05, 5)}),
    "logistic": ((-50, 50), {"scale": (0.05, 5)}),
    "gumbel_r": ((-50, 50), {"scale": (0.05, 5)}),
    "genextreme": ((-50, 50), {"scale": (0.05, 5), "c": (-0.4, 0.3)}),
    "skewnorm": ((-50, 50), {"scale": (0.05, 5), "a": (2, 5)}),
    "gamma": ((-5, 8), {"a": (0.5, 50)}),
    "lognorm": ((-5, 8), {"s": (0.1, 1.2)}),
    "weibull_min": ((-5, 8), {"c": (0.7, 8)}),
    "fisk": ((-5, 8), {"c": (3, 10)}),
    "invgauss": ((-5, 8), {"mu": (0.05, 1.5)}),
    "genpareto": ((-5, 8), {"c": (-0.2, 0.3)}),
    "poisson": ((0, 6), {}),
    "nbinom": ((0.5, 5), {"dispersion": (0.1, 1)}),
    "betabinom": ((-1.5, 1.5), {"precision": (2, 20)}),
}
COUNTS = ("poisson", "nbinom", "betabinom")
GROUPS = ("any family's regression", "censored", "truncated", "zeros", "two formulas", "mvnormal")
_TRIALS = 15

#: The model, the data, the truth, the options, the kind of bad rows and their share.
Drawn = tuple[str, Any, dict[str, Any], dict[str, Any], str, float]


def law_of(name: str, eta: np.ndarray, others: dict[str, Any]) -> Any:
    if name == "gamma":
        return stats.gamma(others["a"], scale=np.exp(eta) / others["a"])
    if name == "nbinom":
        return stats.nbinom(1 / others["dispersion"], 1 / (1 + others["dispersion"] * np.exp(eta)))
    if name == "betabinom":
        return stats.betabinom(
            _TRIALS, *(others["precision"] * special.expit(e) for e in (eta, -eta))
        )
    if name == "poisson":
        return stats.poisson(np.exp(eta))
    family = getattr(stats, name.replace("normal", "norm"))
    return family(loc=eta, **others) if "scale" in others else family(scale=np.exp(eta), **others)


def _value(rng: np.random.Generator, low: float, high: float) -> float:
    return rng.uniform(low, high) if low <= 0 else float(np.exp(rng.uniform(*np.log([low, high]))))


def drawn(rng: np.random.Generator, group: str) -> Drawn:
    n = round(_value(rng, 100, 20_000))
    if group == "mvnormal":
        return _correlated(rng, n)
    names = [k for k, (_, others) in FAMILIES.items() if others or group != "two formulas"]
    names = [k for k in names if k != "betabinom" or group == GROUPS[0]]
    (ends, ranges), p = FAMILIES[name := str(rng.choice(names))], int(rng.integers(1, 5))
    others = {key: _value(rng, *each) for key, each in ranges.items()}
    size = others.get("scale", 0.3) * _value(rng, 0.3, 4) / p**0.5
    x, truth = rng.normal(size=(n, p)), {"intercept": rng.uniform(*ends)}
    truth["coef"] = size * rng.normal(size=p)
    options: dict[str, Any] = {
        "formula": ["y ~ ."],
        "trials": _TRIALS if name == "betabinom" else None,
    }
    truth |= others
    if group == "two formulas":
        part, slope = next(iter(others)), rng.normal(0, 0.05 if name == "genpareto" else 0.25)
        own, linear = truth.pop(part), name == "genpareto"
        truth |= {f"{part}_intercept": own if linear else np.log(own), f"{part}_coef": np.r_[slope]}
        others[part] = own + slope * x[:, 0] if linear else own * np.exp(slope * x[:, 0])
        options["formula"].append(f"{part} ~ x0")
    law = law_of(name, truth["intercept"] + x @ truth["coef"], others)
    y = _seen(rng, group, name, law, truth, options)
    kind, share = _spoil(rng, name, x, y, options)
    return name, pd.DataFrame(x).add_prefix("x").assign(y=y), truth, options, kind, share


def _seen(
    rng: np.random.Generator,
    group: str,
    name: str,
    law: Any,
    truth: dict[str, Any],
    options: dict[str, Any],
) -> np.ndarray:
    """Return responses as they are seen, and add the options that say how."""
    y = law.rvs(random_state=rng).astype(float)
    if group == "truncated":
        options["truncated"] = (low := law.ppf(rng.uniform(0.01, 0.4, len(y))), None)
        below = law.cdf(low - (name in COUNTS) * (low > 0))
        return law.ppf(rng.uniform(below, 1))
    if group == "zeros":
        truth["zero"], options["zeros"] = (
            rng.uniform(0.1, 0.7),
            "inflated" if name in COUNTS else "hurdle",
        )
        return y * (rng.random(len(y)) > truth["zero"])
    if group != "censored":
        return y
    side, share = str(rng.choice(["left", "right", "interval"])), rng.uniform(0.05, 0.6)
    if side == "interval":
        step = np.subtract(*np.quantile(y, [0.6, 0.4]))
        step, hidden = np.ceil(step + 1) if name in COUNTS else step, rng.random(len(y)) < share
        y = np.where(hidden, step * np.floor(y / step), y)
        options["censored_to"] = np.where(hidden, y + step - (name in COUNTS), y)
        return y
    limit = np.quantile(y, share if side == "left" else 1 - share, method="nearest")
    hidden = y <= limit if side == "left" else y >= limit
    options["censored"] = np.where(hidden, side, "none")
    return np.where(hidden, limit, y)


def _spoil(
    rng: np.random.Generator, name: str, x: np.ndarray, y: np.ndarray, options: dict[str, Any]
) -> tuple[str, float]:
    """Change some rows in place. Return how, and their share."""
    options["estimate_contamination"] = bool(rng.random() < 0.5)
    kinds = ["none", "code", "bad covariate", "cloud"] + ["wrong unit"] * (name not in COUNTS)
    if (kind := str(rng.choice(kinds))) == "none":
        return kind, 0.0
    bad = rng.permutation(len(y))[: round((share := rng.uniform(0, 0.25)) * len(y))]
    span = np.ptp(y) + np.abs(y).max() + 1
    if kind == "bad covariate":
        x[bad, 0] = -9999
        return kind, share
    if kind == "cloud":
        x[bad] = rng.normal(0, 0.5, x[bad].shape) + rng.uniform(6, 12) * np.eye(x.shape[1])[0]
    if kind == "wrong unit":
        y[bad] = np.where(y[bad] == 0, span, y[bad]) * 1e6
    else:
        y[bad] = (
            np.round(1e6 * span)
            if kind == "code"
            else np.round(-span * rng.uniform(10, 11, len(bad)))
        )
    if "censored" in options:
        options["censored"][bad] = "none"
    if "censored_to" in options:
        options["censored_to"][bad] = y[bad]
    return kind, share


def _correlated(rng: np.random.Generator, n: int) -> Drawn:
    d, share = round(_value(rng, 2, min(n / 20, 12))), rng.uniform(0, 0.3) * (rng.random() < 0.7)
    axes = np.linalg.qr(rng.normal(size=(d, d)))[0] * np.sort(np.exp(rng.uniform(-3, 3, d)))
    z, mean = rng.normal(size=(n, d)), rng.normal(0, 100, d)
    z[rng.permutation(n)[: round(share * n)], 0] += rng.uniform(9, 30)
    truth, options = (
        {"mean": mean, "cov": axes @ axes.T},
        {"estimate_contamination": bool(rng.random() < 0.5)},
    )
    return "mvnormal", mean + z @ axes.T, truth, options, "hidden" if share else "none", share
