"""Estimates and Bayesian posteriors that outliers cannot move, on data of any size."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmd_scale.api.choices import compare, goodness_of_fit
    from mmd_scale.api.curves import curve_fit
    from mmd_scale.api.distances import mmd2, mmd2_and_grad, mmd_test
    from mmd_scale.api.estimates import fit, sample
    from mmd_scale.api.groups import fit_groups, sample_groups
    from mmd_scale.api.summaries import open_summary, summarize
    from mmd_scale.errors import MMDWarning
    from mmd_scale.estimators import MMDClassifier as MMDClassifier
    from mmd_scale.estimators import MMDRegressor as MMDRegressor
    from mmd_scale.models.conditional import Conditional
    from mmd_scale.models.custom import ScoreModel, Simulator
    from mmd_scale.models.programs import from_numpyro
    from mmd_scale.results.estimates_plot import plot_estimates
    from mmd_scale.results.fit import Fit, open_fit
    from mmd_scale.results.plots import plot_fit
    from mmd_scale.results.posterior_plots import plot_posterior, plot_predictive
    from mmd_scale.results.predictive import posterior_predictive
    from mmd_scale.results.summary import Summary
    from mmd_scale.results.term_plots import plot_terms
    from mmd_scale.results.verdict import Verdict
    from mmd_scale.store.reading import open_draws
    from mmd_scale.sweeps.report import Report

__version__ = "0.1.0"
# The two estimators are left out, since they need an optional extra.
__all__ = [
    "Conditional",
    "Fit",
    "MMDWarning",
    "Report",
    "ScoreModel",
    "Simulator",
    "Summary",
    "Verdict",
    "compare",
    "curve_fit",
    "fit",
    "fit_groups",
    "from_numpyro",
    "goodness_of_fit",
    "mmd2",
    "mmd2_and_grad",
    "mmd_test",
    "open_draws",
    "open_fit",
    "open_summary",
    "plot_estimates",
    "plot_fit",
    "plot_posterior",
    "plot_predictive",
    "plot_terms",
    "posterior_predictive",
    "sample",
    "sample_groups",
    "summarize",
]

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "Conditional": "models.conditional",
    "Fit": "results.fit",
    "MMDClassifier": "estimators",
    "MMDRegressor": "estimators",
    "MMDWarning": "errors",
    "Report": "sweeps.report",
    "ScoreModel": "models.custom",
    "Simulator": "models.custom",
    "Summary": "results.summary",
    "Verdict": "results.verdict",
    "compare": "api.choices",
    "curve_fit": "api.curves",
    "fit": "api.estimates",
    "fit_groups": "api.groups",
    "from_numpyro": "models.programs",
    "goodness_of_fit": "api.choices",
    "mmd2": "api.distances",
    "mmd2_and_grad": "api.distances",
    "mmd_test": "api.distances",
    "open_draws": "store.reading",
    "open_fit": "results.fit",
    "plot_terms": "results.term_plots",
    "open_summary": "api.summaries",
    "plot_estimates": "results.estimates_plot",
    "plot_fit": "results.plots",
    "plot_posterior": "results.posterior_plots",
    "plot_predictive": "results.posterior_plots",
    "posterior_predictive": "results.predictive",
    "sample": "api.estimates",
    "sample_groups": "api.groups",
    "summarize": "api.summaries",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mmd_scale' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mmd_scale.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
