"""Random data sets of known truth. A case depends on its seed alone."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special, stats
from scipy.stats import sampling
from scipy.stats._distr_params import distcont, distdiscrete

REFUSED = ("vonmises", "wrapcauchy", "poisson_binom")
EXAMPLES = {name: shapes for name, shapes in distcont + distdiscrete if name not in REFUSED}
#: The families that people fit most, each with ranges for its shapes. Their MLE is regular.
COMMON = {
    "norm": [],
    "gamma": [(0.05, 100)],
    "lognorm": [(0.05, 2.5)],
    "weibull_min": [(0.4, 10)],
    "expon": [],
    "beta": [(0.3, 30), (0.3, 30)],
    "logistic": [],
    "cauchy": [],
    "gumbel_r": [],
    "fisk": [(0.7, 10)],
}
COUNTS = {"poisson": [(0.01, 1e5)], "geom": [(0.003, 0.9)], "nbinom": [(0.2, 5), (0.003, 0.4)]}
GROUPS = {
    "common": 0.25,
    "counts": 0.1,
    "any SciPy family": 0.35,
    "regression": 0.22,
    "mixture": 0.08,
}
RESPONSES = ("normal", "normal", "bernoulli", "poisson", "gamma", "expon", "beta")


@dataclass
class Case:
    """``outliers`` is their kind. ``law`` is the frozen truth, where it is SciPy's."""

    group: str
    model: str
    x: np.ndarray
    truth: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    law: Any = None
    outliers: str = "none"
    epsilon: float = 0.0
    rounded: bool = False

    @property
    def judged(self) -> bool:
        """Whether the estimate should be the truth: any outliers are far, and allowed for."""
        allowed = self.options.get("estimate_contamination") and self.outliers != "near"
        return self.outliers == "none" or bool(allowed)


def between(rng: np.random.Generator, low: float, high: float) -> float:
    """Uniform in the logarithm."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def drawn(seed: int) -> Case:
    rng = np.random.default_rng([seed, 0x7A57])
    group, n = str(rng.choice(list(GROUPS), p=list(GROUPS.values()))), round(between(rng, 10, 1e5))
    with warnings.catch_warnings(action="ignore"):
        if group == "regression":
            case = _regression(rng, n)
        elif group == "mixture":
            case = _mixture(rng, n)
        else:
            case = _family(rng, n, group)
        _spoil(case, rng)
    return case


def _shapes(rng: np.random.Generator, name: str) -> list[float]:
    """SciPy's own example, each shape moved by up to a factor of 5 towards or from its bound."""
    family = getattr(stats, name)
    while True:
        shapes = []
        for value, info in zip(EXAMPLES[name], family._shape_info(), strict=True):
            (low, high), factor = info.endpoints, between(rng, 0.2, 5)
            if np.isfinite(low) and np.isfinite(high):
                value = low + (high - low) * special.expit(
                    special.logit((value - low) / (high - low)) + np.log(factor)
                )
            else:
                end = low if np.isfinite(low) else 0
                value = end + (value - end) * factor
            shapes.append(round(value) if info.integrality else float(value))
        if not np.isnan(family.support(*shapes)[0]):
            return shapes


def _sampled(law: Any, n: int, rng: np.random.Generator) -> np.ndarray:
    """By SciPy's own means. Where those take a millisecond a row, from a table of its cdf."""
    kind = type(law.dist)
    if law.dist.name in ("ksone", "kstwo", "studentized_range"):
        x = np.geomspace(*law.ppf([1e-5, 1 - 1e-5]) - law.kwds["loc"], 160) + law.kwds["loc"]
        return np.interp(rng.normal(size=n), special.ndtri(law.cdf(x)), x)
    if (
        hasattr(law, "pdf")
        and kind._rvs is stats.rv_continuous._rvs
        and kind._ppf is stats.rv_continuous._ppf
    ):
        unit = law.dist(*(law.kwds[name] for name in _names(law.dist)))
        table = sampling.NumericalInversePolynomial(
            unit, center=float(unit.median()), u_resolution=1e-7
        )
        return law.kwds["loc"] + law.kwds["scale"] * table.ppf(rng.random(n))
    return law.rvs(n, random_state=rng).astype(float)


def _names(family: Any) -> list[str]:
    return (family.shapes or "").replace(",", " ").split()


def _family(rng: np.random.Generator, n: int, group: str) -> Case:
    ranges = {"common": COMMON, "counts": COUNTS}.get(group)
    name = str(rng.choice(list(ranges or EXAMPLES)))
    family = getattr(stats, name)
    shapes = [between(rng, *ends) for ends in ranges[name]] if ranges else _shapes(rng, name)
    truth = dict(zip(_names(family), shapes, strict=True)) | {"loc": 0.0}
    if hasattr(family, "pdf"):
        standard = name in ("beta", "ksone", "kstwo", "loguniform", "reciprocal")
        truth["scale"] = 1.0 if standard else between(rng, 1e-3, 1e3)
        if not standard and np.isinf(family.a) == np.isinf(family.b):
            truth["loc"] = truth["scale"] * rng.normal() * between(rng, 0.1, 1e3)
    law = family(**truth)
    return Case(group, name, _sampled(law, n, rng), truth, law=law)


def _mixture(rng: np.random.Generator, n: int) -> Case:
    k = int(rng.integers(2, 5))
    weights = np.array([between(rng, 0.03, 1) for _ in range(k)])
    scale = between(rng, 1e-3, 1e3) * np.array([between(rng, 0.5, 2) for _ in range(k)])
    loc = np.cumsum([between(rng, 3, 30) * scale[max(j - 1, 0) : j + 1].max() for j in range(k)])
    which = rng.choice(k, n, p=(weights := weights / weights.sum()))
    truth = {"weights": weights, "loc": loc, "scale": scale}
    x = rng.normal(loc[which], scale[which])
    return Case("mixture", "normal_mixture", x, truth, {"fixed": {"k": k}})


def _regression(rng: np.random.Generator, n: int) -> Case:
    name, p = str(rng.choice(RESPONSES)), round(between(rng, 1, 25))
    if name not in ("normal", "bernoulli"):
        p, n = min(p, 8), min(n, 20_000)
    z, coef = rng.normal(size=(n, p := min(p, n // 4))), rng.normal(size=p) / np.sqrt(p) * 0.7
    ends = {"bernoulli": (-4, 1), "poisson": (-3, 6), "beta": (-2, 2)}.get(name, (-7, 7))
    truth, units = {"intercept": rng.uniform(*ends)}, np.exp(rng.uniform(-5, 5, p))
    eta = truth["intercept"] + z @ coef
    if name == "normal":
        truth["scale"] = between(rng, 0.01, 10)
        y = rng.normal(eta, truth["scale"])
    elif name == "bernoulli":
        y = rng.binomial(1, special.expit(eta))
    elif name == "poisson":
        y = rng.poisson(np.exp(eta))
    elif name == "beta":
        truth["precision"] = size = between(rng, 4, 200)
        y = rng.beta(size * special.expit(eta), size * special.expit(-eta))
    else:
        shape = truth.setdefault("a", between(rng, 0.2, 50)) if name == "gamma" else 1.0
        y = rng.gamma(shape, np.exp(eta) / shape)
    truth["coef"] = coef / units
    return Case("regression", name, y.astype(float), truth, {"covariates": z * units})


def _spoil(case: Case, rng: np.random.Generator) -> None:
    """Round the rows, and replace some by outliers."""
    x = case.x
    low, first, middle, third, high = np.quantile(x, [0, 0.25, 0.5, 0.75, 1])
    whole = (x == np.round(x)).all()
    if not whole and rng.random() < 0.15:
        step, case.rounded = (third - first) * between(rng, 0.003, 1), True
        x[:] = step * np.round(x / step)
    if case.model == "bernoulli":
        return
    case.options["estimate_contamination"] = bool(rng.random() < 0.5)
    if rng.random() < 0.45:
        return
    case.options["estimate_contamination"] = bool(rng.random() < 0.8)
    # To a mixture, a cluster of outliers is one more component.
    kinds = ["scattered"] if case.group == "mixture" else ["code", "cluster", "scattered", "near"]
    case.outliers = str(rng.choice(kinds + ["leverage"] * 2 * (case.group == "regression")))
    case.epsilon = rng.uniform(0, 0.4)
    bad = rng.permutation(len(x))[: round(case.epsilon * len(x))]
    far = max(high - low, 1.0 * whole) * between(rng, 100, 1e4)
    if case.outliers == "near":
        x[bad] = middle + (third - first) * rng.uniform(2, 4)
    elif case.outliers == "scattered":
        x[bad] = middle + far * rng.choice([-1, 1], len(bad)) * np.exp(rng.uniform(0, 5, len(bad)))
    elif case.outliers == "leverage":
        z = case.options["covariates"]
        z[bad] += 10 * z.std(axis=0) * (np.arange(z.shape[1]) < rng.integers(1, z.shape[1] + 1))
        x[bad] = middle + (high - low) * (between(rng, 10, 100) + 0.02 * rng.normal(size=len(bad)))
    else:
        spread = 0.01 * (case.outliers == "cluster") * rng.normal(size=len(bad))
        x[bad] = middle + far * (rng.choice([-1, 1]) + spread)
    if whole:
        x[:] = np.round(x)
