"""Random data sets of known truth. A case depends on its seed alone."""

import contextlib
import warnings
from dataclasses import dataclass, field
from typing import Any

import black_boxes
import numpy as np
import trust_curves
import trust_levels
import trust_rows
from scipy import signal, special, stats
from scipy.stats import sampling
from scipy.stats._distr_params import distcont, distdiscrete

import mmd_scale as ms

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
    "common": 0.2,
    "counts": 0.08,
    "any SciPy family": 0.19,
    "regression": 0.2,
    "mixture": 0.06,
    "clusters": 0.08,
    "serial": 0.05,
    "weights": 0.04,
    "sensitivity": 0.04,
    "summary": 0.03,
    "simulator": 0.03,
}
#: Lower seeds, of which the tests keep some, draw only from ``GROUPS``.
EVERY_MODEL_FROM = 300_000
ALL_KINDS_FROM = 100_000
RESPONSES = ("normal", "normal", "bernoulli", "poisson", "gamma", "expon", "beta")
RESPONSES += ("nbinom", "binom", "t", "lognorm")


class Undrawable(Exception):
    """SciPy cannot draw from a law in reasonable time."""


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
    simulator: Any = None

    @property
    def arguments(self) -> tuple[Any, Any]:
        """The data and the model. A summary is the sum of seven, of unequal parts."""
        if self.group != "summary":
            return self.x, self.simulator or self.model
        ends = np.unique(np.ceil(len(self.x) * 0.5 ** np.arange(1, 7)).astype(int))
        return sum(map(ms.summarize, np.split(self.x, ends))), self.model

    @property
    def judged(self) -> bool:
        """Whether the estimate should be the truth: any outliers are far, and allowed for."""
        follows_the_law = "covariates" in self.options or self.group in (
            *trust_rows.GROUPS,
            *trust_levels.GROUPS,
        )
        allowed = follows_the_law or self.options.get("estimate_contamination")
        allowed = allowed and self.outliers != "near"
        return self.outliers == "none" or bool(allowed)


def between(rng: np.random.Generator, low: float, high: float) -> float:
    """Uniform in the logarithm."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def drawn(seed: int) -> Case:
    rng = np.random.default_rng([seed, 0x7A5A])
    if seed >= EVERY_MODEL_FROM and rng.random() < 0.1:
        name, own, y, truth, x, outliers, share = trust_curves.drawn(rng)
        return Case("curves", name, y, truth, {"covariates": x}, None, outliers, share, False, own)
    rng = np.random.default_rng([seed, 0x7A59])
    if seed >= EVERY_MODEL_FROM and rng.random() < 0.2:
        group = str(rng.choice(trust_levels.GROUPS, p=[0.75, 0.25]))
        model, data, truth, options, outliers, share = trust_levels.drawn(rng, group)
        return Case(group, model, data, truth, options, outliers=outliers, epsilon=share)
    rng = np.random.default_rng([seed, 0x7A58])
    if seed >= ALL_KINDS_FROM and rng.random() < 0.35:
        group = str(rng.choice(trust_rows.GROUPS))
        model, data, truth, options, outliers, share = trust_rows.drawn(rng, group)
        return Case(group, model, data, truth, options, outliers=outliers, epsilon=share)
    rng = np.random.default_rng([seed, 0x7A57])
    group, n = str(rng.choice(list(GROUPS), p=list(GROUPS.values()))), round(between(rng, 10, 1e5))
    with warnings.catch_warnings(action="ignore"):
        if group == "simulator":
            case = _black_box(rng, int(np.clip(n, 100, 3000)))
        elif group == "regression":
            case = _regression(rng, n)
        elif group == "mixture":
            case = _mixture(rng, n)
        elif group in ("clusters", "serial", "weights"):
            case = _dependent(rng, group)
        elif group == "sensitivity":
            return _tainted(rng, n)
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
    if law.dist.name == "gausshyper":  # whose table may take hours to set up
        raise Undrawable
    if law.dist.name in ("ksone", "kstwo", "studentized_range"):
        x = np.geomspace(*law.ppf([1e-5, 1 - 1e-5]) - law.kwds["loc"], 160) + law.kwds["loc"]
        return np.interp(rng.normal(size=n), special.ndtri(law.cdf(x)), x)
    if (
        hasattr(law, "pdf")
        and kind._rvs is stats.rv_continuous._rvs
        and kind._ppf is stats.rv_continuous._ppf
    ):
        unit = law.dist(*(law.kwds[name] for name in _names(law.dist)))
        with contextlib.suppress(sampling.UNURANError):
            table = sampling.NumericalInversePolynomial(
                unit, center=float(unit.median()), u_resolution=1e-7
            )
            return law.kwds["loc"] + law.kwds["scale"] * table.ppf(rng.random(n))
        raise Undrawable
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
    try:
        return Case(group, name, _sampled(law, n, rng), truth, law=law)
    except Undrawable:
        return _family(rng, n, group)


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
    ends = {"bernoulli": (-4, 1), "poisson": (-3, 6), "beta": (-2, 2)}
    ends = (ends | {"nbinom": (0, 5), "binom": (-2, 2)}).get(name, (-7, 7))
    truth, units = {"intercept": rng.uniform(*ends)}, np.exp(rng.uniform(-5, 5, p))
    eta, options = truth["intercept"] + z @ coef, {"covariates": z * units}
    if name in ("poisson", "nbinom") and rng.random() < 0.5:
        options["offset"] = rng.uniform(-1, 1, n)
        eta = eta + options["offset"]
    if name == "normal":
        truth["scale"] = between(rng, 0.01, 10)
        y = rng.normal(eta, truth["scale"])
    elif name == "bernoulli":
        y = rng.binomial(1, special.expit(eta))
    elif name == "poisson":
        y = rng.poisson(np.exp(eta))
    elif name == "nbinom":
        truth["dispersion"] = size = between(rng, 0.1, 2)
        y = rng.poisson(rng.gamma(1 / size, np.exp(eta) * size))
    elif name == "binom":
        options["trials"] = rng.integers(1, between(rng, 3, 300), n)
        y = rng.binomial(options["trials"], special.expit(eta))
    elif name == "t":
        truth |= {"scale": between(rng, 0.01, 10), "df": between(rng, 1.5, 6)}
        y = eta + truth["scale"] * rng.standard_t(truth["df"], n)
    elif name == "lognorm":
        y = rng.lognormal(eta, truth.setdefault("s", between(rng, 0.1, 2)))
    elif name == "beta":
        truth["precision"] = size = between(rng, 4, 200)
        y = rng.beta(size * special.expit(eta), size * special.expit(-eta))
    else:
        shape = truth.setdefault("a", between(rng, 0.2, 50)) if name == "gamma" else 1.0
        y = rng.gamma(shape, np.exp(eta) / shape)
    truth["coef"] = coef / units
    return Case("regression", name, y.astype(float), truth, options)


def _dependent(rng: np.random.Generator, group: str) -> Case:
    """A normal series, taken through a law's quantiles or as a regression's noise."""
    n, options = round(between(rng, 300, 3e4)), {}
    if group == "clusters":
        count = round(between(rng, 30, 1000))
        sizes = np.ceil(between(rng, 2, 40) * rng.lognormal(0, rng.choice([0, 0.5, 1.2]), count))
        options["clusters"] = labels = rng.permutation(
            np.repeat(np.arange(count), sizes.astype(int))
        )
        n, share = len(labels), rng.uniform(0, 0.8)

    def series() -> np.ndarray:
        if group == "clusters":
            return rng.normal(share**0.5 * rng.normal(size=count)[labels], (1 - share) ** 0.5)
        noise = rng.normal(size=n + 200)
        return signal.lfilter([(1 - rho**2) ** 0.5], [1, -rho], noise)[200:]

    rho = rng.uniform(0, 0.9) * (group == "serial")
    if group == "serial":
        n, options["serial"] = round(between(rng, 3e3, 3e4)), True
    z = series()
    if group == "weights":  # rows are kept by their own value, which the weights undo
        chance = special.expit(rng.uniform(-1, 1) * z) * rng.uniform(0.3, 1, n) + 0.05
        kept = rng.random(n) < chance / 1.05
        z, options["weights"] = z[kept], 1 / chance[kept]
    name = str(rng.choice(["norm", "gamma", "regression"]))
    if name == "regression":
        x = np.column_stack([series()[: len(z)], rng.normal(size=len(z))])
        truth = {"intercept": 1.0, "coef": np.array([2.0, -1.0]), "scale": 1.0}
        return Case(group, "normal", 1 + x @ truth["coef"] + z, truth, options | {"covariates": x})
    truth = {"a": between(rng, 0.7, 20)} if name == "gamma" else {"loc": rng.normal()}
    truth["scale"] = between(rng, 0.01, 100)
    return Case(group, name, getattr(stats, name).ppf(special.ndtr(z), **truth), truth, options)


def _black_box(rng: np.random.Generator, n: int) -> Case:
    """A queue, an epidemic or a population; or a common family that hides in a wide box."""
    name = str(rng.choice([*black_boxes.BOXES, "norm", "gamma", "lognorm", "weibull_min"]))
    if name in black_boxes.BOXES:
        x, model, truth = black_boxes.case(name, int(rng.integers(2**31)))
        return Case("simulator", name, x, truth, simulator=model)
    truth = {"shape": between(rng, 0.5, 3) * (0.4 if name == "lognorm" else 1)}
    truth["size"] = between(rng, 0.01, 100)
    family = getattr(stats, name)

    def simulate(theta: np.ndarray, rng: np.random.Generator, n: int) -> np.ndarray:
        return theta[1] * family.rvs(theta[0], size=n, random_state=rng)

    bounds = [(v / between(rng, 3, 100), v * between(rng, 3, 100)) for v in truth.values()]
    model = ms.Simulator(simulate, noise="rng", names=list(truth), bounds=bounds)
    return Case("simulator", name, simulate(list(truth.values()), rng, n), truth, simulator=model)


def _tainted(rng: np.random.Generator, n: int) -> Case:
    """Up to 5% of the rows at any distance, which ``sensitivity`` must allow for."""
    truth = {"loc": rng.normal(), "scale": between(rng, 0.01, 100)}
    z, share = rng.normal(size=max(n, 200)), rng.choice([0.05, rng.uniform(0, 0.05)])
    bad = rng.permutation(len(z))[: int(share * len(z))]
    z[bad] = rng.normal(rng.choice([-1, 1]) * between(rng, 0.3, 30), 0.3, len(bad))
    return Case("sensitivity", "norm", truth["loc"] + truth["scale"] * z, truth, epsilon=share)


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
    far, shape = max(high - low, 1.0 * whole) * between(rng, 100, 1e4), x[bad].shape
    if case.outliers == "near":
        x[bad] = middle + (third - first) * rng.uniform(2, 4)
    elif case.outliers == "scattered":
        x[bad] = middle + far * rng.choice([-1, 1], shape) * np.exp(rng.uniform(0, 5, shape))
    elif case.outliers == "leverage":
        z = case.options["covariates"]
        z[bad] += 10 * z.std(axis=0) * (np.arange(z.shape[1]) < rng.integers(1, z.shape[1] + 1))
        x[bad] = middle + (high - low) * (between(rng, 10, 100) + 0.02 * rng.normal(size=len(bad)))
    else:
        spread = 0.01 * (case.outliers == "cluster") * rng.normal(size=shape)
        x[bad] = middle + far * (rng.choice([-1, 1]) + spread)
    if whole:
        x[:] = np.round(x)
