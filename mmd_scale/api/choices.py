"""Whether a model fits, and which of several fits best."""

from __future__ import annotations

from typing import Any

import pandas as pd

from mmd_scale.design.formulas import with_callers_names
from mmd_scale.errors import whole_number
from mmd_scale.estimation.building import build_problem
from mmd_scale.estimation.solving import estimate
from mmd_scale.hypothesis_tests import goodness, regression_checks
from mmd_scale.notes import doubts, warn_of
from mmd_scale.problems.settings import Settings, settings_from_options
from mmd_scale.regression.identification import refuse_an_exact_line
from mmd_scale.results import comparison
from mmd_scale.results.fit import as_fit
from mmd_scale.results.verdict import Verdict
from mmd_scale.runtime.process import borrowed_settings

# With fewer replicates no p-value could reach 0.05. The most is a round limit on the time.
_LEAST_REPLICATES, _MOST_REPLICATES = 19, 100_000
#: The warnings of a fit that the test itself answers, or that are only about intervals.
_ANSWERED = (
    "misfit",
    "simulator-misfit",
    "bandwidth-dependent",
    "few-events",
    "not-quadratic",
    "long-tails",
    "overdispersed",
    "excess-zeros",
)


def _with_callers_formula(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options, with a formula that carries the names which its caller can see."""
    return options | {"formula": with_callers_names(options.get("formula"))}


def goodness_of_fit(
    data: Any, model: Any = "normal", *, replicates: int = 499, **options: Any
) -> Verdict:
    """Test whether the rows come from some law of the model.

    With ``estimate_contamination``, rows far from the fitted law do not count against it. They
    never do in a regression, whose verdict says where the model fails, in ``by_check``.

    Parameters
    ----------
    replicates
        The number of bootstrap samples, from 19 to 100,000.
        The p-value is at least 1 / (1 + replicates).
    **options
        Those of ``fit``.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.random.default_rng(0).gamma(2.0, size=1000)
    >>> goodness_of_fit(x, "normal").pvalue, goodness_of_fit(x, "gamma").pvalue > 0.05
    (0.002, True)
    """
    (settings,) = settings_from_options(
        "goodness_of_fit", _with_callers_formula(options) | {"model": model}, Settings
    )
    verdict = fit_verdict(data, settings, replicates)
    warn_of(verdict._notes)
    return verdict


def fit_verdict(data: Any, settings: Settings, replicates: int) -> Verdict:
    """Return the verdict of ``goodness_of_fit``. Its notes are kept, and no warning is issued."""
    settings = settings.for_a_test("goodness_of_fit", data)
    if whole_number("replicates", replicates, _LEAST_REPLICATES) > _MOST_REPLICATES:
        raise ValueError(f"replicates must be at most {_MOST_REPLICATES:,}")
    with borrowed_settings():
        problem = build_problem(data, settings)
        refuse_an_exact_line(problem.model)  # errors of arithmetic have no law to test
        fitted = estimate(problem)
        if settings.law_by_row:
            outcome, checks = regression_checks.outcome_and_checks(
                fitted, replicates, settings.seed
            )
        else:
            outcome, checks = goodness.bootstrap_test(fitted, replicates, settings.seed), None
        fit = as_fit(fitted)
    notes = [each for each in doubts(fit._notes) if each.code not in _ANSWERED]
    return Verdict.of(outcome._replace(notes=notes), fit, by_check=checks)


def compare(data: Any, models: Any, **options: Any) -> pd.DataFrame:
    """Return a table of models, ranked by their loss on held-out rows under one metric, best first.

    ``difference`` is a model's loss less the best one's. Under twice ``difference_stderr``, the
    data does not tell the two apart. A model that fails comes last, with the reason in ``note``.

    Parameters
    ----------
    models
        A list, or a dict by label. An entry is a model, or a pair such as
        ``("normal_mixture", {"fixed": {"k": 3}})``, or options such as ``{"formula": "y ~ s(x)"}``.
    **options
        Those of ``fit``. For laws without covariates ``estimate_contamination`` is True by default,
        since outliers would otherwise favour whichever model has the longest tail.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.r_[np.random.default_rng(0).lognormal(size=5000), [-9999] * 500]
    >>> compare(x, ["gamma", "lognorm"]).index[0]
    'lognorm'
    """
    given = _with_callers_formula(options)
    (settings,) = settings_from_options("compare", given, Settings)
    with borrowed_settings():
        candidates = comparison.settings_by_label(models, settings, "model" in options)
        ranking, _ = comparison.ranked(data, settings, candidates)
    return ranking
