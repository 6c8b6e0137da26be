"""What the sites of a NumPyro program say: the parameters, their priors, and the response's law."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.errors import nearest
from mmd_scale.models.conditional import with_axes
from mmd_scale.models.custom import RESERVED_NAMES
from mmd_scale.models.parameters import Boxed, Parameter, Simplex
from mmd_scale.models.priors import PRIOR_DRAWS
from mmd_scale.types import Array

# A prior is vague if its median lies within this many of its standard deviations of NumPyro's
# ``feasible_like`` value, which is then as central a start. It is a rule of thumb.
_VAGUE = 0.25
_AT_THE_BOUND = 1e-9  # a median that is nearer than this to its lower bound is no usable start


def _location_scale(name: str) -> Callable[[Any], tuple[str, dict[str, Any]]]:
    """Return the entry of ``_LAWS`` for a law with only a location and a scale."""
    return lambda law: (name, {"loc": law.loc, "scale": law.scale})


def _exp(value: Any) -> Any:
    """Return the exponential of a NumPy or a JAX array, without importing JAX."""
    return math.e**value


#: By NumPyro's class: SciPy's name of the law, and its arguments.
_LAWS: dict[str, Callable[[Any], tuple[str, dict[str, Any]]]] = {
    "Normal": _location_scale("norm"),
    "Laplace": _location_scale("laplace"),
    "Cauchy": _location_scale("cauchy"),
    "Logistic": _location_scale("logistic"),
    "Gumbel": _location_scale("gumbel_r"),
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
#: NumPyro's classes that are read as another class in ``_LAWS``.
_ALIASES = {
    "BernoulliLogits": "BernoulliProbs",
    "BinomialLogits": "BinomialProbs",
    "BetaProportion": "Beta",
    **dict.fromkeys(
        ("NegativeBinomial2", "NegativeBinomialProbs", "NegativeBinomialLogits"), "GammaPoisson"
    ),
}


def in_double_precision() -> Any:
    """Return a context in which JAX uses 64 bits, which leaves the user's setting as it is."""
    import jax

    return jax.enable_x64(True)


def can_be_compiled(run: Callable[..., Any], *arguments: Any) -> bool:
    """Return whether JAX can trace ``run(*arguments)``, whose result is ignored."""
    import jax

    def without_result(*traced_arguments: Any) -> None:
        run(*traced_arguments)

    try:
        jax.eval_shape(without_result, *arguments)
    except Exception:  # whatever the user's code raises; a true fault recurs in a plain run
        return False
    return True


def refuse_bad_index(index_error: Any) -> None:
    """Raise an IndexError if the error value of JAX's ``checkify`` holds a message."""
    message = index_error.get()
    if message:
        raise IndexError(f"the program cannot take some row: {message}")


class NeedsAWholeRun(ValueError):
    """A program whose sites are more than parameters with fixed priors, and a law for each row."""

    def __str__(self) -> str:
        return f"{self.args[0]}, so the program must be run whole, which only sample does"


def call(program: Any, response: str, table: Any, y: Any = None) -> None:
    """Run a program on a table of covariates, and on any responses y.

    If its first argument names a column, it gets each column that it names. Otherwise it gets the
    whole table. The responses go to the argument that the site observes, as in f(x, y=None).
    """
    first, *others = inspect.signature(program).parameters.values()
    columns = table if hasattr(table, "keys") else {}
    if y is None and response in columns:
        y = columns[response]
    if first.name in columns:
        positional = []
        named = {p.name: columns[p.name] for p in (first, *others) if p.name in columns}
    else:
        positional, named = [table], {}
    named = {name: _as_array(column) for name, column in named.items()}
    run: Callable[..., Any] = functools.partial(program, *positional, **named)
    unfilled = [p for p in others if p.name not in named]
    if y is not None and response not in named:
        run = _with_responses(run, response, unfilled, _as_array(y))
    run()


def _as_array(column: Any) -> Any:
    return column.to_numpy() if hasattr(column, "iloc") else column


def _with_responses(
    run: Callable[..., Any], response: str, unfilled: list[inspect.Parameter], y: Any
) -> Callable[..., Any]:
    """Return the run with y as one of its ``unfilled`` arguments, or as it is if none is for y.

    That is the argument with the site's name and no value, or else the only one without a value,
    provided that the site is observed with it and not without it.
    """
    if any(p.name == response and (p.default is None or p.default is p.empty) for p in unfilled):
        return functools.partial(run, **{response: y})
    by_name = [p for p in unfilled if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in by_name if p.default is p.empty]
    names = required or [p.name for p in by_name if p.default is None]
    if len(names) != 1:
        return run
    with contextlib.suppress(Exception):  # whatever the user's code raises for want of y
        if _observes(run, response):
            return run
    with_y = functools.partial(run, **{names[0]: y})
    return with_y if _observes(with_y, response) else run


def _observes(run: Callable[[], Any], response: str) -> bool:
    """Return whether a run observes the response's site. No handler around it sees that run."""
    from numpyro import handlers

    with handlers.block():
        trace = _sites_of(run, response, {})
    return response in trace and bool(trace[response]["is_observed"])


def is_latent(site: Mapping[str, Any]) -> bool:
    """Return whether a site is drawn, and not observed."""
    return bool(site["type"] == "sample" and not site["is_observed"])


def traced(
    program: Any, response: str, values: Mapping[str, Any], table: Any, y: Any = None
) -> dict[str, Any]:
    """Return the program's sites by name. A parameter not in ``values`` gets one in its support."""
    return _sites_of(functools.partial(call, program, response, table, y), response, values)


def _sites_of(run: Callable[[], Any], response: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's sites by name, with each site that is not observed set to its ``values``.

    If those lack it, the response's site gets ones, and any other a value in its support.
    """
    from numpyro import handlers, validation_enabled

    def value_of(site: dict[str, Any]) -> Any:
        if not is_latent(site):
            return None
        if site["name"] in values:
            return values[site["name"]]
        law = site["fn"]
        ones = np.ones(law.shape(site["kwargs"].get("sample_shape", ())))
        return ones if site["name"] == response else law.support.feasible_like(ones)

    with validation_enabled(False):
        model = handlers.substitute(handlers.seed(run, 0), substitute_fn=value_of)
        return dict(handlers.trace(model).get_trace())


def scipy_law(site: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return SciPy's name for the law of the response's site, and its arguments."""
    law = site["fn"]
    while type(law).__name__ in ("ExpandedDistribution", "Independent"):
        law = law.base_dist
    name = type(law).__name__
    read_as = _ALIASES.get(name, name)
    if read_as not in _LAWS:
        raise NeedsAWholeRun(f"the site {site['name']!r} has a {name} law, which no family matches")
    return _LAWS[read_as](law)


@dataclass(frozen=True)
class SitePrior:
    """A site's NumPyro ``law``, with the methods of a joint law of SciPy's.

    ``simplex`` says whether its values are weights that add up to 1.
    """

    law: Any
    simplex: bool

    def rvs(self, size: int, random_state: int) -> Array:
        import jax

        with in_double_precision():
            key = jax.random.key(int(np.random.default_rng(random_state).integers(2**31)))
            return np.asarray(self.law.sample(key, (size,)))

    def logpdf(self, values: Array) -> Array:
        """Return the log density of each value, summed over the site's own entries."""
        values = values.T if self.simplex else values  # as for SciPy's Dirichlet, entries first
        # JAX compiles again for each shape, so the length is padded to a power of 4.
        padded_length = 4 ** math.ceil(math.log(len(values), 4))
        padded = np.resize(values, (padded_length, *values.shape[1:]))
        with in_double_precision():
            logs = np.asarray(_log_density()(self.law, padded))
        return logs[: len(values)].reshape(len(values), -1).sum(axis=1)


@functools.cache
def _log_density() -> Any:
    """Return a compiled function from a NumPyro law and values to their log densities."""
    import jax

    return jax.jit(lambda law, values: law.log_prob(values))


class Latent(NamedTuple):
    """A site that is a parameter. An improper law gives no ``prior``."""

    parameter: Parameter
    start: Array
    prior: SitePrior | None


def check(trace: Mapping[str, Any], response: str) -> None:
    """Refuse the sites that no fit and no sampler can serve."""
    samples = [name for name, site in trace.items() if site["type"] == "sample"]
    if response not in samples:
        raise ValueError(
            f"response names {response!r}{nearest(response, samples)}, and the program's "
            f"sample sites are {', '.join(samples) or 'none'}"
        )
    for name, site in trace.items():
        cause = _fault(site, name == response)
        if cause:
            raise ValueError(f"from_numpyro cannot serve the site {name!r}: {cause}")
    if not any(is_latent(site) for name, site in trace.items() if name != response):
        raise ValueError("the program has no sample site but the response, so nothing to estimate")


def _fault(site: Mapping[str, Any], is_response: bool) -> str | None:
    """Return why a site cannot be served, or None if it can."""
    if site["name"] in RESERVED_NAMES and site["type"] != "plate":
        return "it needs another name, since results use that one"
    if site["type"] in ("param", "mutable"):
        return "it has no prior. Make it a sample site"
    if site["type"] != "sample":
        return None
    if site["scale"] is not None:
        return "it is scaled or subsampled. Every row is used; for weights, give weights="
    if is_response:
        return "it must have one number for each row" if len(site["fn"].shape()) > 1 else None
    if site["is_observed"]:
        is_factor = type(getattr(site["fn"], "base_dist", site["fn"])).__name__ == "Unit"
        return None if is_factor else "it is observed, and only the response may be"
    return "it is discrete" if site["fn"].support.is_discrete else None


class Input(NamedTuple):
    """A table in the form that a program takes, and its responses."""

    table: Any
    y: Any


def read(
    program: Any, response: str, first: Input, other_responses: Input, other_rows: Input
) -> tuple[dict[str, Latent], str]:
    """Return the parameters by name, and SciPy's name of the response's law, for a fit row by row.

    That needs priors that stay the same, and a site that observes the data as they are. To check
    this, the program is run on some ``first`` rows, on them with other responses, and on others.
    """
    trace = traced(program, response, {}, *first)
    check(trace, response)
    parameter_sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
    response_site = parameter_sites.pop(response)
    for name, site in parameter_sites.items():
        if site["is_observed"]:
            raise NeedsAWholeRun(f"the site {name!r} is a factor")
    on_other_rows = traced(program, response, {}, *other_rows)
    for name, site in parameter_sites.items():
        if np.shape(site["value"]) != np.shape(on_other_rows[name]["value"]):
            raise NeedsAWholeRun(f"the site {name!r} has a value for each row or level")
    latent = {name: _latent(site) for name, site in parameter_sites.items()}
    # These values only have to differ from those of the first run. They may leave a prior's
    # support, since ``traced`` turns NumPyro's validation off.
    moved = {name: 0.9 * each.start + 0.01 for name, each in latent.items()}
    at_moved = traced(program, response, moved, *other_rows)
    for name, site in parameter_sites.items():
        if not _alike(site["fn"], at_moved[name]["fn"]):
            raise NeedsAWholeRun(f"the prior of {name!r} depends on another site or on the table")
    starts = {name: each.start for name, each in latent.items()}
    law = traced(program, response, starts, *first)[response]["fn"]
    if not _alike(law, traced(program, response, starts, *other_responses)[response]["fn"]):
        raise NeedsAWholeRun(f"the law of {response!r} reads the response")
    if _is_an_expression(response_site["value"], at_moved[response]["value"], first):
        raise NeedsAWholeRun(f"the site {response!r} observes an expression")
    scipy_name, _ = scipy_law(response_site)
    return latent, scipy_name


def _is_an_expression(observed: Array, on_other_rows: Array, given: Input) -> bool:
    """Return whether a site observes something computed from the data, such as log(y).

    That is so if its value changes with the rows, and is neither y nor a column of the table.
    """
    if np.array_equal(observed, on_other_rows):
        return False
    if (np.asarray(observed) == 1).all():  # the value that ``traced`` gives an unobserved site
        return False
    table = given.table
    is_an_array = isinstance(table, np.ndarray)
    columns = np.atleast_2d(table.T) if is_an_array else [table[name] for name in table]
    return not any(np.array_equal(observed, column) for column in (given.y, *columns))


def _alike(first: Any, second: Any) -> bool:
    """Return whether two NumPyro laws hold equal arrays."""
    import jax

    return all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second)))


def _latent(site: Mapping[str, Any]) -> Latent:
    """Return a site's parameter, start and prior.

    It starts at its prior's median (the mean, for a simplex), or at the site's own value, which is
    in the support, where the prior is vague or improper.
    """
    name, law, feasible = site["name"], site["fn"], np.array(site["value"], float)
    simplex, low, high = _support(site)
    shape = feasible.shape
    prior = SitePrior(law, simplex)
    try:
        draws = prior.rvs(PRIOR_DRAWS, 0)
    except NotImplementedError:
        if "Improper" not in type(getattr(law, "base_dist", law)).__name__:
            raise NeedsAWholeRun(f"the prior of {name!r} has no sampler") from None
        return Latent(_parameter(name, shape, simplex, low, high), feasible, None)
    if simplex:
        start = draws.mean(axis=0)
    else:  # a vague prior's median may be far out, or all but on a bound
        median = np.asarray(np.median(draws, axis=0))
        vague = np.abs(median - feasible) < _VAGUE * draws.std(axis=0)
        start = np.where(vague | (median - low < _AT_THE_BOUND), feasible, median)
    return Latent(_parameter(name, start.shape, simplex, low, high), start, prior)


def _support(site: Mapping[str, Any]) -> tuple[bool, float, float]:
    """Return whether a site is a simplex, and the lower and upper bound that its entries share."""
    from numpyro.distributions import constraints

    support = site["fn"].support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    simplex = isinstance(support, type(constraints.simplex)) and np.ndim(site["value"]) == 1
    lows = np.unique(getattr(support, "lower_bound", -np.inf))
    highs = np.unique(getattr(support, "upper_bound", np.inf))
    if not (simplex or (support.event_dim == 0 and len(lows) == len(highs) == 1)):
        raise NeedsAWholeRun(f"the site {site['name']!r} has the constraint {support}")
    return simplex, float(lows[0]), float(highs[0])


def _parameter(name: str, shape: Any, simplex: bool, low: float, high: float) -> Parameter:
    return with_axes(Simplex(name, shape) if simplex else Boxed(name, shape, ends=(low, high)))
