"""SciPy's ``curve_fit``, as a ``Conditional`` with normal noise."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from mmd_scale import diagnostics
from mmd_scale.errors import one_of
from mmd_scale.estimation.building import build_problem
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.estimation.solving import estimate
from mmd_scale.matrices import inverse_of_positive
from mmd_scale.models.conditional import Conditional, LawArguments
from mmd_scale.models.custom import RESERVED_NAMES
from mmd_scale.notes import warn_of
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.basis import rate_of
from mmd_scale.regression.conditional.function import quietly
from mmd_scale.regression.conditional.model import ConditionalRegression
from mmd_scale.results.entries import Entries
from mmd_scale.results.rows_apart import apart
from mmd_scale.runtime.process import borrowed_settings
from mmd_scale.types import Array

# The last parameter is the noise, as a multiple of sigma. No argument of f can have this name.
_NOISE = "the noise"
# The noise is at least this share of the responses' size, so that exact points have an answer. It
# stays well above the rounding error at a peak that is a thousand times as high as most points.
_LEAST_NOISE = 1e-10
# The most columns of xdata that the fit sees as covariates. The function itself gets them all.
_MOST_COVARIATES = 8
# A start on a bound is moved inside by this share of its size, since a function may have no value
# there. A bound of 0 has no size, and the range's is taken, or else 1.
_INSIDE = 1e-3
#: These say how SciPy's solvers work, and not what they find.
_SOLVER_OPTIONS = {"maxfev", "max_nfev", "ftol", "xtol", "gtol", "epsfcn", "factor", "diag", "Dfun"}
_SOLVER_OPTIONS |= {"col_deriv", "x_scale", "diff_step", "tr_solver", "tr_options", "jac_sparsity"}
_SOLVER_OPTIONS |= {"verbose", "workers"}


@borrowed_settings()
def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = (-np.inf, np.inf),
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Fit ``f(xdata, *params)`` to ``ydata`` despite outliers, and return ``popt`` and ``pcov``.

    The arguments are those of ``scipy.optimize.curve_fit``. ``p0`` may be rough, since the search
    also starts around it. ``f`` gets all of ``xdata`` in every call. ``method``, ``jac`` and the
    options that steer SciPy's solvers, such as ``maxfev``, are accepted and have no effect. Nor has
    ``check_finite``, since the points are always checked. With ``full_output`` there follow a dict
    of "fvec" and "nfev", a message, and a status, which is 1 if the fit converged and 5 if not.

    Parameters that the data cannot tell apart are named in a warning, and their variances are
    infinite. For intervals, outlier scores and other noise than normal, fit a ``Conditional``.

    Examples
    --------
    >>> x = np.linspace(0, 4, 50)
    >>> y = 2.5 * np.exp(-1.3 * x) + np.random.default_rng(0).normal(0, 0.02, 50)
    >>> y[7] = 100.0
    >>> popt, pcov = curve_fit(lambda x, a, b: a * np.exp(-b * x), x, y)
    >>> popt.round(1)
    array([2.5, 1.3])
    """
    unknown = kwargs.keys() - _SOLVER_OPTIONS
    if unknown:
        raise ValueError(f"curve_fit cannot honour {min(unknown)}: leave it out")
    start, bounds_by_name = _parameters(f, p0, bounds)
    f = _CountedFunction(f)
    start_values = list(start.values())
    if np.ndim(ydata) == 0:
        ydata = np.full(np.shape(f(_as_scipy_takes(xdata), *start_values)), ydata, float)
    x, y, sigma = _points(xdata, ydata, sigma, nan_policy)
    noisy_curve = _NoisyCurve.of(f, x, sigma, start_values)
    if np.ptp(y) == 0:  # f gives residuals, whose sizes at the start say what is small
        at_the_start = np.nan_to_num(f(x, *start_values), posinf=0, neginf=0)
        noisy_curve.origin = np.full(len(y), at_the_start)
    y = y - noisy_curve.origin
    if sigma.ndim == 2:  # an outlier would leak into the points that are decorrelated from it
        first = _estimate(noisy_curve, y, start, bounds_by_name)
        kept = ~apart(first.problem.model, first.theta, np.c_[y, noisy_curve.table])
        noisy_curve = noisy_curve.with_correlation(sigma, kept)
    y = noisy_curve.decorrelated(y)
    sigma = noisy_curve.deviations
    fitted = _estimate(noisy_curve, y, start, bounds_by_name)
    entries = Entries.of(fitted)
    popt = entries.values(fitted.theta[None])[0][:-1]  # without the noise
    pcov = entries.entry_covariance[:-1, :-1]
    if absolute_sigma:
        pcov = _absolute_covariance(fitted, np.c_[y, noisy_curve.table], sigma)
    undetermined = np.flatnonzero(fitted.local.undetermined[:-1])
    pcov[undetermined], pcov[:, undetermined] = np.inf, np.inf
    # Rounding biases the noise, which is not returned.
    warn_of(each for each in diagnostics.notes(fitted) if each.code != "rounded")
    if not full_output:
        return popt, pcov
    residuals = (noisy_curve.curve(popt) - y) / sigma
    message = "The fit converged." if fitted.converged else "The fit did not converge."
    facts = {"fvec": residuals, "nfev": f.calls}
    status = 1 if fitted.converged else 5  # SciPy's codes for success, and for too many calls
    return popt, pcov, facts, message, status


def _estimate(
    curve: _NoisyCurve, y: Array, start: dict[str, float], bounds: dict[str, Any]
) -> Estimate:
    """Return the estimate of the curve's parameters, and after them of the noise.

    A point whose sigma is infinite has no say, as in SciPy.
    """
    used = np.isfinite(curve.deviations)
    in_sigmas = (y / curve.deviations)[used]
    sizes = np.abs(in_sigmas)
    typical_size = float(np.median(sizes) or np.quantile(sizes, 0.75)) or 1.0
    least_noise = _LEAST_NOISE * typical_size
    start = start | {_NOISE: max(float(np.std(in_sigmas)), 2 * least_noise)}
    model = _CurveModel(curve, start=start, bounds=bounds | {_NOISE: (least_noise, None)})
    settings = Settings(model=model, covariates=curve.table[used], serial=False)
    return estimate(build_problem(y[used], settings))


@dataclass
class _CountedFunction:
    """Counts a function's calls, and spares any that repeats the last parameters, as SciPy does.

    ``last`` holds those parameters and their result. Every call must have the same x.
    """

    f: Callable[..., Any]
    calls: int = 0
    last: tuple[Any, Any] = (None, None)

    def __call__(self, x: Any, *values: float) -> Array:
        if values != self.last[0]:
            self.calls += 1
            self.last = values, np.array(self.f(x, *values))
        return self.last[1]


class _CurveModel(Conditional):
    """A ``Conditional`` that returns ``LawArguments``, which spares freezing a SciPy law."""

    def __call__(self, params: dict[str, Any], table: Any) -> LawArguments:
        return self.law(params, table)  # type: ignore[no-any-return]


@dataclass
class _NoisyCurve:
    """The user's curve with normal noise, as a function that gives some rows their law.

    ``deviations`` are the points' sigmas. If their noise is correlated, ``root`` is the Cholesky
    factor of its covariance, and the law is that of the decorrelated points.
    """

    f: Callable[..., Any]
    x: Any
    deviations: Array
    root: Array | None
    #: What is subtracted from both the curve and the points.
    origin: Any = 0.0
    #: The order of the points in the ``root``.
    order: Any = None

    @classmethod
    def of(cls, f: Callable[..., Any], x: Any, sigma: Array, start: list[float]) -> _NoisyCurve:
        """Return the curve with the sizes of ``sigma``'s noise. Refuse an f of the wrong shape."""
        with quietly(), contextlib.suppress(ArithmeticError):
            shape = np.shape(f(x, *start))
            if shape not in ((), (1,), (len(sigma),)):
                raise ValueError(f"f returns the shape {shape}, and ydata has {len(sigma)} points")
        if sigma.ndim == 1:
            return cls(f, x, sigma, None)
        try:
            np.linalg.cholesky(sigma)
        except np.linalg.LinAlgError:
            raise ValueError("sigma must be positive definite, if it is a matrix") from None
        return cls(f, x, np.sqrt(np.diag(sigma)), None)

    def with_correlation(self, covariance: Array, kept: Array) -> _NoisyCurve:
        """Return the curve whose ``kept`` points are decorrelated, so that their sigmas are 1.

        The other points come after them, and so take no part in them.
        """
        order = np.argsort(~kept, kind="stable")
        root = np.linalg.cholesky(covariance[np.ix_(order, order)])
        return replace(self, deviations=np.ones(len(kept)), root=root, order=order)

    @property
    def table(self) -> Array:
        """The fit's covariates: the first few numbers that x has for each point, then its index."""
        n = len(self.deviations)
        return np.c_[_numbers_in(self.x, n)[:_MOST_COVARIATES].T, np.arange(n)]

    def decorrelated(self, values: Array) -> Array:
        """Return values with the noise's correlation taken out, or unchanged if it has none."""
        if self.root is None:
            return values
        result = np.empty(len(values))
        in_order = values[self.order]
        result[self.order] = solve_triangular(self.root, in_order, lower=True, check_finite=False)
        return result

    def curve(self, values: Any) -> Array:
        """Return the decorrelated curve at every point, or NaN if its arithmetic fails."""
        try:
            curve = self.f(self.x, *values) - self.origin
        except ArithmeticError:
            curve = np.nan
        return self.decorrelated(np.full(len(self.deviations), curve))

    def __call__(self, params: dict[str, Any], table: Array) -> LawArguments:
        from scipy import stats

        places = table[:, -1].astype(int)
        *values, noise = params.values()
        if np.ndim(noise):
            raise ValueError("f takes one value of each parameter")
        curve = self.curve(values)[places]
        return LawArguments(stats.norm, {"loc": curve, "scale": noise * self.deviations[places]})


def _numbers_in(x: Any, n: int) -> Array:
    """Return any numbers that x has for each of n points, as (columns, points)."""
    if getattr(x, "ndim", 0) == 1 and x.dtype.kind in "biuf":  # such as a pandas series
        x = np.asarray(x, float)
    return x.reshape(-1, n) if _has_points(x, n) else np.empty((0, n))  # type: ignore[no-any-return]


def _has_points(x: Any, n: int) -> bool:
    """Return whether x is an array with the n points along its last axis."""
    return isinstance(x, np.ndarray) and x.shape[-1:] == (n,)


def _as_scipy_takes(xdata: Any) -> Any:
    """Return a list, a tuple or an array as floats, and anything else as it is."""
    if not isinstance(xdata, list | tuple | np.ndarray):
        return xdata
    return np.ma.filled(np.ma.asarray(xdata, float), np.nan)


def _points(xdata: Any, ydata: Any, sigma: Any, nan_policy: str | None) -> tuple[Any, Array, Array]:
    """Return x, y and sigma, without the points that ``nan_policy`` omits.

    That sigma has a deviation for each point, or is their covariance matrix if one was given.
    """
    one_of("nan_policy", nan_policy, (None, "raise", "omit"))
    y: Array = np.ma.filled(np.ma.asarray(ydata, float), np.nan)
    if y.ndim != 1 or not y.size:
        raise ValueError(f"ydata must have one axis and some points, and has the shape {y.shape}")
    x = _as_scipy_takes(np.ma.asarray(xdata) if nan_policy == "omit" else xdata)
    sigmas = np.asarray(1.0 if sigma is None else sigma, float)
    if sigmas.shape not in ((), (1,), y.shape, 2 * y.shape):
        raise ValueError(
            f"sigma must be a number, have one for each of the {y.size} points, or be their "
            f"covariance matrix, and has the shape {sigmas.shape}"
        )
    if sigmas.ndim < 2:
        sigmas = np.broadcast_to(sigmas, y.shape)
    kept = ~np.isnan(y)
    if nan_policy == "omit" and _has_points(x, y.size):
        kept &= ~np.isnan(x.reshape(-1, y.size)).any(axis=0)
        x, y = x[..., kept], y[kept]
        sigmas = sigmas[kept] if sigmas.ndim == 1 else sigmas[np.ix_(kept, kept)]
    elif nan_policy == "omit" and not kept.all():
        raise ValueError(
            "nan_policy='omit' needs xdata as an array with the points on its last axis"
        )
    for name, values in (("ydata", y), ("xdata", _numbers_in(x, len(y)))):
        if not np.isfinite(values).all():
            raise ValueError(f"{name} holds NaN or infinite values; nan_policy='omit' omits NaN")
    if sigmas.ndim == 2 and not np.isfinite(sigmas).all():
        raise ValueError("sigma must be finite, if it is a matrix")
    if sigmas.ndim == 1 and not ((sigmas > 0).all() and np.isfinite(sigmas).any()):
        raise ValueError("sigma must be positive, and finite at some points")
    return x, y, sigmas


def _parameters(
    f: Callable[..., Any], p0: Any, bounds: Any
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the start and the bounds, by the names of the function's arguments."""
    try:
        parameters = list(inspect.signature(f).parameters.values())[1:]
    except ValueError:  # compiled code may have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    count = len(names) if p0 is None else np.size(p0)
    if not count:
        raise ValueError("the number of parameters does not show in f: give p0")
    names = [f"{name}_" if name in RESERVED_NAMES else name for name in names]
    names = (names + [f"p[{k}]" for k in range(len(names), count)])[:count]
    try:
        ends = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
        low, high = (np.broadcast_to(np.asarray(end, float), count) for end in ends)
    except ValueError:
        raise ValueError(
            f"bounds must be (lower, upper), each a number or {count} of them"
        ) from None
    with quietly():
        width = np.where(np.isfinite(high - low), high - low, 2.0)
        scipys_start = np.select(
            [np.isfinite(low), np.isfinite(high)], [low + width / 2, high - 1], 1.0
        )
        start = scipys_start if p0 is None else np.ravel(np.asarray(p0, float))
        for end, side in ((low, 1), (high, -1)):  # SciPy lets a start lie on a bound
            size = np.minimum(high - low, np.where(end == 0, width, np.abs(end)))
            start = np.where(start == end, end + side * _INSIDE * size, start)
    pairs = zip(low.tolist(), high.tolist(), strict=True)
    return dict(zip(names, start.tolist(), strict=True)), dict(zip(names, pairs, strict=True))


def _absolute_covariance(estimate: Estimate, rows: Array, sigma: Array) -> Array:
    """Return the parameters' covariance if the points' deviations are exactly ``sigma``.

    It is that of least squares on the rows that do not stand apart, divided by the efficiency of
    any kernel that the fit used. ``rows`` have the response and then the covariates.
    """
    model = estimate.problem.model
    assert isinstance(model, ConditionalRegression)
    kept = np.isfinite(sigma)
    kept[kept] = ~apart(model, estimate.theta, rows[kept])
    entries = model.entries(estimate.theta[None])
    slopes = model.function.slopes(entries, model.differences, rows[kept, 1:])[0, 0, :, :-1]
    slopes /= sigma[kept, None]
    rate = rate_of(model.kernel_width)
    # For psi(z) = z exp(-rate z^2 / 2) and a standard normal z, this is E psi^2 / (E psi')^2.
    variance_ratio = (1 + rate) ** 3 / (1 + 2 * rate) ** 1.5
    return inverse_of_positive(slopes.T @ slopes) * variance_ratio
