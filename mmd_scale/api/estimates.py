"""``fit``, which returns an estimate, and ``sample``, which draws from a posterior."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mmd_scale.design.formulas import with_callers_names
from mmd_scale.estimation.building import build_problem
from mmd_scale.models.programs import Program
from mmd_scale.notes import warn_of
from mmd_scale.posterior import programs
from mmd_scale.posterior.draws import Draws
from mmd_scale.posterior.sampling import Sampling
from mmd_scale.problems.settings import Settings, settings_from
from mmd_scale.results import program_tree
from mmd_scale.results.fit import Fit, fit_problem
from mmd_scale.results.pointwise import Extras
from mmd_scale.results.tree import as_tree
from mmd_scale.runtime.process import borrowed_settings

if TYPE_CHECKING:
    import xarray as xr


def fit(
    data: Any,
    model: Any = "normal",
    *,
    fixed: Any = None,
    covariates: Any = None,
    kernel: str = "gaussian",
    bandwidth: Any = "robust",
    estimate_contamination: bool | None = None,
    nan_policy: str = "raise",
    summary: bool | None = None,
    seed: int = 0,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    serial: bool | None = None,
    formula: str | Sequence[str] | None = None,
    offset: Any = None,
    trials: Any = None,
    metric: str | None = None,
    link: str | None = None,
    censored: Any = None,
    censored_to: Any = None,
    truncated: Any = None,
    zeros: str | None = None,
    absorb: Any = None,
    tails: str = "keep",
    event: Any = None,
    se: Any = None,
) -> Fit:
    """Return a model's fit to the bulk of the rows, with sandwich standard errors.

    A law's parameters minimise MMD(P_theta, data). A regression finds its bulk by the MMD, and by
    default returns the usual fit of the rows that are attached to it.

    Parameters
    ----------
    data
        Rows, of shape (n,) or (n, d): NumPy, pandas, polars, Arrow, xarray, zarr or Dask.
    model
        A built-in name, a ``scipy.stats`` family or its name, a ``Conditional``, a NumPyro program
        through ``from_numpyro``, a ``Simulator`` or a ``ScoreModel``.
    fixed
        Values to hold, by name. None frees a parameter that is held by default.
    covariates
        Rows of predictors, which make this a regression of ``data`` on them.
    kernel
        "gaussian", "laplace" or "cauchy".
    bandwidth
        A number, one for each column, "robust" or "median".
    estimate_contamination
        By default a law is fitted as w P_theta, so that far outliers leave its scale alone. True
        also makes their share, 1 - w, an entry of ``params``. False is the plain estimator.
        For a response of classes, True fits the share of wrong labels.
    nan_policy
        "raise", or "omit" to leave out rows with a missing value.
    summary
        False sums over every row, True demands the one-pass summary, None chooses.
    seed
        For random starts and simulations.
    weights
        Sampling weights, whose scale does not matter. Where data is a dataframe, this and any
        other option with a value for each row may name one of its columns.
    counts
        How many equal rows each row stands for.
    clusters
        A label for each row, or two. Rows that share one may be dependent.
    serial
        True if neighbouring rows may be dependent, and False if not. None warns where they look it.
    formula
        Such as "claims ~ age + C(region)", with ``data`` the table. In a list, each further
        formula is for another parameter, as in ["y ~ x", "scale ~ z"]. The term (1 + x | g) gives
        each level of g a random intercept and slope, and s(x) is a smooth.
    offset
        What is added to a regression's linear predictor.
    trials
        Each row's number of trials, in a "binom" or "betabinom" regression.
    metric
        What the kernel measures distances in: "response", "scores" or "mahalanobis". By default a
        regression takes normal scores, "mvnormal" its own distance, and any other model the
        response. Without a metric, a ``bandwidth`` or another ``kernel`` means the response.
    link
        "identity", "log", "logit", "probit" or "cloglog", for a regression's first parameter.
    censored
        For each row "left" if the response is at most its value, "right" (or True) if it is at
        least that, and "none" (or False) if it is exact.
    censored_to
        The upper end, for each row that is only known to lie between its value and that end.
    truncated
        A pair (low, high), outside which no row could have been seen. Each end is a number, a
        column or None.
    zeros
        "hurdle" or "inflated": the model also has a share ``zero`` of exact zeros.
    absorb
        Factors, by name or as labels, whose fixed effects are fitted and not listed.
    tails
        "keep" fits a regression to all the rows that are attached to its bulk, however long their
        tail. "trim" describes the bulk alone.
    event
        For each row, True or 1 if its event was seen, and False or 0 if it was still to come.
    se
        Each row's known standard error, as in a meta-analysis. ``scale`` is the spread beyond it.

    Examples
    --------
    >>> result = fit([9.8, 10.1, 10.0, 9.9, 10.2, 1000.0], fixed={"scale": 0.2})
    >>> round(result.params["loc"], 3)
    10.0
    """
    formula = with_callers_names(formula)
    settings = settings_from(Settings, locals())
    with borrowed_settings():
        result = fit_problem(build_problem(data, settings))
    warn_of(result._notes)
    return result


def sample(
    data: Any,
    model: Any = "normal",
    *,
    fixed: Any = None,
    covariates: Any = None,
    kernel: str = "gaussian",
    bandwidth: Any = "robust",
    estimate_contamination: bool | None = None,
    nan_policy: str = "raise",
    summary: bool | None = None,
    seed: int = 0,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    serial: bool | None = None,
    formula: str | Sequence[str] | None = None,
    offset: Any = None,
    trials: Any = None,
    metric: str | None = None,
    link: str | None = None,
    censored: Any = None,
    censored_to: Any = None,
    truncated: Any = None,
    zeros: str | None = None,
    absorb: Any = None,
    tails: str = "keep",
    event: Any = None,
    se: Any = None,
    prior: Any = None,
    alpha: float | None = None,
    method: str = "mcmc",
    approximation: str = "full-rank",
    chains: int = 4,
    draws: int = 1000,
    predictive: bool | None = None,
    log_likelihood: bool = False,
    prior_predictive: bool = False,
    log_prior: bool | None = None,
) -> xr.DataTree:
    """Return draws from a posterior that bad rows cannot move, laid out as ArviZ expects.

    By default that is exact Bayes on the good rows where they are few, and it has the fit's centre
    and errors where they are many. The arguments up to ``se`` are those of ``fit``.

    Parameters
    ----------
    prior
        Frozen ``scipy.stats`` laws by name. The default is proper, wide and scaled to the data.
    alpha
        A number gives exactly exp(-alpha L(theta)) prior(theta), where L is the MMD loss.
    method
        "mcmc", "vi" or "bootstrap".
    approximation
        For "vi": a "full-rank" or a "mean-field" Gaussian.
    chains, draws
        The number of chains, and the number of draws in each.
    predictive
        Whether to add the groups ``observed_data`` and ``posterior_predictive``. None adds them
        to a regression with up to 10^7 chains x draws x rows, unless it has truncation or zeros.
    log_likelihood
        Add each row's log likelihood under each draw, as ArviZ's ``loo`` needs.
    prior_predictive
        Add the groups ``prior`` and ``prior_predictive``, with as many draws as one chain has.
    log_prior
        Add each variable's log prior density at each draw. None adds it with ``log_likelihood``.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.r_[np.random.default_rng(0).normal(5.0, size=2000), [1e6] * 20]
    >>> round(float(sample(x).posterior["loc"].mean()))
    5
    """
    formula = with_callers_names(formula)
    arguments = dict(locals())
    settings, sampling = settings_from(Settings, arguments), settings_from(Sampling, arguments)
    extras = Extras(predictive, log_likelihood, prior_predictive, log_prior)
    extras.check()
    with borrowed_settings():
        if isinstance(model, Program):
            posterior = programs.row_by_row(data, settings, sampling)
            if posterior is None:
                return program_tree.sampled(data, settings, sampling, extras)
        else:
            posterior = sampling.posterior(data, settings)
        drawn = Draws.of(posterior, chains, draws)
        warn_of(drawn.notes)
        return as_tree(drawn, extras)
