"""What the sites of a NumPyro program say: the parameters, their priors, and the response's law."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.errors import nearest
from mmd_scale.models.conditional import with_axes
from mmd_scale.models.parameters import Boxed, Parameter, Simplex
from mmd_scale.types import Array


def _shifted(name: str) -> Callable[[Any], tuple[str, dict[str, Any]]]:
    return lambda law: (name, {"loc": law.loc, "scale": law.scale})


def _exp(value: Any) -> Any:
    return math.e**value


#: By NumPyro's class: SciPy's name of the law, and its arguments.
_LAWS: dict[str, Callable[[Any], tuple[str, dict[str, Any]]]] = {
    "Normal": _shifted("norm"),
    "Laplace": _shifted("laplace"),
    "Cauchy": _shifted("cauchy"),
    "Logistic": _shifted("logistic"),
    "Gumbel": _shifted("gumbel_r"),
    "StudentT": lambda law: ("t", {"df": law.df, "loc": law.loc, "scale": law.scale}),
    "LogNormal": lambda law: ("lognorm", {"s": law.scale, "scale": _exp(law.loc)}),
    "HalfNormal": lambda law: ("halfnorm", {"scale": law.scale}),
    "Exponential": lambda law: ("expon", {"scale": 1 / law.rate}),
    "Gamma": lambda law: ("gamma", {"a": law.concentration, "scale": 1 / law.rate}),
    "InverseGamma": lambda law: ("invgamma", {"a": law.concentration, "scale": law.rate}),
    "Weibull": lambda law: ("weibull_min", {"c": law.concentration, "scale": law.scale}),
    "Beta": lambda law: ("beta", {"a": law.concentration1, "b": law.concentration0}),
    "Poisson": lambda law: ("poisson", {"mu": law.rate}),
    "GammaPoisson": lambda law: (
        "nbinom",
        {"n": law.concentration, "p": law.rate / (1 + law.rate)},
    ),
    "BernoulliProbs": lambda law: ("bernoulli", {"p": law.probs}),
    "BinomialProbs": lambda law: ("binom", {"n": law.total_count, "p": law.probs}),
    "BetaBinomial": lambda law: (
        "betabinom",
        {"n": law.total_count, "a": law.concentration1, "b": law.concentration0},
    ),
}
_ALIASES = {
    "BernoulliLogits": "BernoulliProbs",
    "BinomialLogits": "BinomialProbs",
    "BetaProportion": "Beta",
    **dict.fromkeys(
        ("NegativeBinomial2", "NegativeBinomialProbs", "NegativeBinomialLogits"), "GammaPoisson"
    ),
}


def in_double_precision() -> Any:
    """Return a context for it, which leaves the user's own setting of JAX as it is."""
    import jax

    return jax.enable_x64(True)


def traced(program: Any, response: str, values: Mapping[str, Any], table: Any) -> dict[str, Any]:
    """Return the program's sites. A parameter without a value gets one that is possible."""
    from numpyro import handlers, validation_enabled

    def value_of(site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        if site["name"] in values:
            return values[site["name"]]
        law = site["fn"]
        ones = np.ones(law.shape(site["kwargs"].get("sample_shape", ())))
        return ones if site["name"] == response else law.support.feasible_like(ones)

    # A program such as f(x, y=None) names the columns that it takes.
    wanted = list(inspect.signature(program).parameters) if hasattr(table, "keys") else []
    named = {name: table[name] for name in wanted if wanted[0] in table and name in table}
    named = {name: own.to_numpy() if hasattr(own, "iloc") else own for name, own in named.items()}
    arguments = [] if named else [table]
    with validation_enabled(False):
        own = handlers.substitute(handlers.seed(program, 0), substitute_fn=value_of)
        return dict(handlers.trace(own).get_trace(*arguments, **named))


def scipy_law(site: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return SciPy's name for the law of the response's site, and its arguments."""
    law = site["fn"]
    while type(law).__name__ in ("ExpandedDistribution", "Independent"):
        law = law.base_dist
    kind = _ALIASES.get(name := type(law).__name__, name)
    if kind not in _LAWS:
        raise ValueError(
            f"the site {site['name']!r} has a {name} law, which from_numpyro cannot serve. It "
            f"serves {', '.join(sorted(each.removesuffix('Probs') for each in _LAWS))} and the "
            "negative binomials. For limits, give censored= or truncated= to the fit"
        )
    return _LAWS[kind](law)


@dataclass(frozen=True)
class SitePrior:
    """A site's law, with the methods of a joint law of SciPy's."""

    law: Any
    simplex: bool

    def rvs(self, size: int, random_state: Any) -> Array:
        import jax

        with in_double_precision():
            key = jax.random.key(int(np.random.default_rng(random_state).integers(2**31)))
            return np.asarray(self.law.sample(key, (size,)))

    def logpdf(self, values: Array) -> Array:
        values = values.T if self.simplex else values
        padded = np.resize(values, (4 ** math.ceil(math.log(len(values), 4)), *values.shape[1:]))
        with in_double_precision():
            found = np.asarray(_log_density()(self.law, padded))
        return found[: len(values)].reshape(len(values), -1).sum(axis=1)


@functools.cache
def _log_density() -> Any:
    import jax

    return jax.jit(lambda law, values: law.log_prob(values))


class Latent(NamedTuple):
    """A site that is a parameter. An improper law gives no ``prior``."""

    parameter: Parameter
    start: Array
    prior: SitePrior | None


def read(program: Any, response: str, table: Any, longer: Any) -> tuple[dict[str, Latent], str]:
    """Return the parameters and the name of the response's law, or refuse the program."""
    found, again = (traced(program, response, {}, own) for own in (table, longer))
    samples = {name: site for name, site in found.items() if site["type"] == "sample"}
    if response not in samples:
        raise ValueError(
            f"response names {response!r}{nearest(response, list(samples))}, and the program's "
            f"sample sites are {', '.join(samples) or 'none'}"
        )
    for name, site in found.items():
        if cause := _obstacle(site, again.get(name, site), name == response):
            raise ValueError(f"from_numpyro cannot serve the site {name!r}: {cause}")
    law = scipy_law(samples.pop(response))[0]
    if not samples:
        raise ValueError("the program has no sample site but the response, so nothing to estimate")
    latent = {name: _latent(site) for name, site in samples.items()}
    start = {name: own.start for name, own in latent.items()}
    before = traced(program, response, start, table)
    for parent, value in start.items():
        after = traced(program, response, start | {parent: value * 0.9 + 0.01}, table)
        for name in latent:
            if not _alike(before[name]["fn"], after[name]["fn"]):
                raise ValueError(
                    f"from_numpyro cannot serve the site {name!r}: its prior depends on "
                    f"{parent!r}. For effects that vary by group, use a formula with (1 | group)"
                )
    return latent, law


def _alike(first: Any, second: Any) -> bool:
    import jax

    return all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second)))


def _obstacle(site: Mapping[str, Any], on_more_rows: Mapping[str, Any], is_response: bool) -> str:
    """Return why a site cannot be served, if it cannot."""
    if site["type"] in ("param", "mutable"):
        return "it has no prior. Make it a sample site"
    if site["type"] != "sample":
        return ""
    if site["scale"] is not None:
        return (
            "it is scaled or subsampled. Every row is used; for weights, give weights= to the fit"
        )
    if is_response:
        return "it must have one number for each row" * (len(site["fn"].shape()) > 1)
    if site["is_observed"]:
        return "it is observed or a factor, and only the response may be"
    if site["fn"].support.is_discrete:
        return "it is discrete"
    if np.shape(site["value"]) != np.shape(on_more_rows["value"]):
        return "it has a value for each row. Take such noise into the response's law"
    return ""


def _latent(site: Mapping[str, Any]) -> Latent:
    """It starts at its prior's median, or without one at a value that is possible."""
    from numpyro.distributions import constraints

    name, law, value = site["name"], site["fn"], np.array(site["value"], float)
    support = law.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    simplex = isinstance(support, type(constraints.simplex)) and value.ndim == 1
    ends = [
        np.unique(getattr(support, f"{side}_bound", end))
        for side, end in (("lower", -np.inf), ("upper", np.inf))
    ]
    if name in ("contamination", "chain", "draw"):
        raise ValueError(f"the site {name!r} needs another name, since results use that one")
    if not (simplex or (support.event_dim == 0 and all(len(end) == 1 for end in ends))):
        raise ValueError(
            f"from_numpyro cannot serve the site {name!r}: its constraint is {support}. It serves "
            "real numbers, with bounds that all of a site's entries share, and a simplex"
        )
    prior: SitePrior | None = SitePrior(law, simplex)
    try:
        draws = SitePrior(law, simplex).rvs(256, 0)
        value = draws.mean(axis=0) if simplex else np.asarray(np.median(draws, axis=0))
    except NotImplementedError:
        if "Improper" not in type(getattr(law, "base_dist", law)).__name__:
            raise ValueError(
                f"from_numpyro cannot serve the site {name!r}: its prior has no sampler"
            ) from None
        prior = None
    low, high = (float(end[0]) for end in ends)
    if not simplex:  # a vague prior's median may be far out, or all but on a bound
        plain = np.array(site["value"], float)
        vague = prior is not None and (
            (np.abs(value - plain) < 0.25 * draws.std(axis=0)) | (value - low < 1e-9)
        )
        value = np.where(vague, plain, value)
    own = Simplex(name, value.shape) if simplex else Boxed(name, value.shape, ends=(low, high))
    return Latent(with_axes(own), value, prior)
