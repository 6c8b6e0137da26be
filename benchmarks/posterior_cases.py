"""Small models with proper priors, each as a call of ``sample`` and as a NumPyro program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import mmd_scale as ms


class Case(NamedTuple):
    """``program(x, y)`` has the sites that ``sample`` gives with the ``options``.

    ``covariates(rng)`` draws x. ``truth`` has the values that simulate y, and the prior draws any
    that it lacks. ``spoilt(y)`` is far out, unless no response can be.
    """

    program: Callable
    covariates: Callable[[np.random.Generator], np.ndarray]
    options: dict[str, Any]
    truth: dict[str, Any]
    spoilt: Callable[[np.ndarray], np.ndarray] | None

    def sample(self, x: np.ndarray, y: np.ndarray, **options: Any) -> Any:
        covariates = {"covariates": x} if x.ndim == 1 or x.shape[1] else {}
        return ms.sample(y, serial=False, predictive=False, **covariates, **self.options, **options)


def _normals(rows: int, columns: int) -> Callable:
    return lambda rng: rng.normal(size=(rows, columns))


def _line(x: Any, intercept: float, slopes: Any) -> Any:
    first = numpyro.sample("intercept", dist.Normal(0, intercept))
    return first + x @ numpyro.sample("coef", slopes.expand([x.shape[1]]))


def normal_law(x: Any, y: Any = None) -> None:
    loc, scale = (
        numpyro.sample("loc", dist.Normal(0, 10)),
        numpyro.sample("scale", dist.LogNormal()),
    )
    numpyro.sample("y", dist.Normal(loc, scale).expand([len(x)]), obs=y)


def gamma_law(x: Any, y: Any = None) -> None:
    a, scale = (
        numpyro.sample("a", dist.LogNormal(1, 0.5)),
        numpyro.sample("scale", dist.LogNormal()),
    )
    numpyro.sample("y", dist.Gamma(a, 1 / scale).expand([len(x)]), obs=y)


def linear(slopes: Any) -> Callable:
    def program(x: Any, y: Any = None) -> None:
        noise = numpyro.sample("scale", dist.LogNormal(0, 0.5))
        numpyro.sample("y", dist.Normal(_line(x, 5, slopes), noise), obs=y)

    return program


def poisson(x: Any, y: Any = None) -> None:
    numpyro.sample("y", dist.Poisson(jnp.exp(_line(x, 1, dist.Normal(0, 0.5)))), obs=y)


def logistic(x: Any, y: Any = None) -> None:
    numpyro.sample("y", dist.Bernoulli(logits=_line(x, 2.5, dist.Normal(0, 2.5))), obs=y)


def kinetics(x: Any, y: Any = None) -> None:
    top = numpyro.sample("top", dist.LogNormal(5, 1.5))
    half = numpyro.sample("half", dist.LogNormal(0, 1.5))
    noise = numpyro.sample("noise", dist.LogNormal(0.5, 0.5))
    numpyro.sample("y", dist.Normal(top * x / (half + x), noise), obs=y)


def hierarchical(x: Any, y: Any = None) -> None:
    mean, spread = (
        numpyro.sample("mean", dist.Normal(0, 5)),
        numpyro.sample("spread", dist.HalfNormal(2)),
    )
    effects = numpyro.sample("z", dist.Normal().expand([8]))
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    numpyro.sample("y", dist.Normal(mean + spread * effects[x], noise), obs=y)


def _lognormal(middle: float, spread: float) -> Any:
    return stats.lognorm(spread, scale=np.exp(middle))


def _regression(model: str, intercept: float, slopes: Any) -> dict[str, Any]:
    prior = {"intercept": stats.norm(0, intercept), "coef": slopes}
    if model == "normal":
        prior["scale"] = _lognormal(0, 0.5)
    return {"model": model, "prior": prior}


def _doses(rng: np.random.Generator) -> np.ndarray:
    return np.repeat(np.linspace(0.05, 0.5, 8), 3)


def _shifted(y: np.ndarray) -> np.ndarray:
    return y + 100


_CURVE = ms.Conditional(
    lambda p, x: stats.norm(p["top"] * x / (p["half"] + x), p["noise"]),
    start={"top": 100.0, "half": 1.0, "noise": 1.0},
    bounds=dict.fromkeys(("top", "half", "noise"), (0, None)),
)
_CURVE_PRIOR = {
    "top": _lognormal(5, 1.5),
    "half": _lognormal(0, 1.5),
    "noise": _lognormal(0.5, 0.5),
}
_RIDGE = {"top": 200.0, "half": 2.0, "noise": 2.0}
_NORMAL_LAW = {"prior": {"loc": stats.norm(0, 10), "scale": _lognormal(0, 1)}}
_GAMMA_LAW = {"model": "gamma", "prior": {"a": _lognormal(1, 0.5), "scale": _lognormal(0, 1)}}
_LOGISTIC = _regression("bernoulli", 2.5, stats.norm(0, 2.5))

CASES = {
    "normal law, 10 rows": Case(normal_law, _normals(10, 0), _NORMAL_LAW, {"scale": 1.0}, _shifted),
    "gamma law, 20 rows": Case(gamma_law, _normals(20, 0), _GAMMA_LAW, {}, lambda y: 100 * y.max()),
    "linear, 15 rows": Case(
        linear(dist.Normal(0, 2)),
        _normals(15, 2),
        _regression("normal", 5, stats.norm(0, 2)),
        {},
        _shifted,
    ),
    "Poisson, 30 rows": Case(
        poisson,
        _normals(30, 2),
        _regression("poisson", 1, stats.norm(0, 0.5)),
        {},
        lambda y: y + 500,
    ),
    "logistic, 50 rows": Case(logistic, _normals(50, 2), _LOGISTIC, {}, None),
    "separation, 20 rows": Case(
        logistic, _normals(20, 1), _LOGISTIC, {"coef": np.array([1e3])}, None
    ),
    "a prior against 100 rows": Case(
        linear(dist.Normal(0, 0.1)),
        _normals(100, 1),
        _regression("normal", 5, stats.norm(0, 0.1)),
        {"coef": np.array([2.0]), "scale": 1.0},
        _shifted,
    ),
    "a curved ridge": Case(
        kinetics, _doses, {"model": _CURVE, "prior": _CURVE_PRIOR}, _RIDGE, _shifted
    ),
    "hierarchical program, 80 rows": Case(
        hierarchical,
        lambda rng: np.arange(80) % 8,
        {"model": ms.from_numpyro(hierarchical)},
        {"spread": 2.0, "noise": 0.5},
        lambda y: y + 10,
    ),
}
#: The cases of simulation-based calibration, whose parameters all come from the prior.
CALIBRATED = (
    "normal law, 10 rows",
    "gamma law, 20 rows",
    "linear, 15 rows",
    "Poisson, 30 rows",
    "logistic, 50 rows",
)
