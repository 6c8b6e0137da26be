"""Wald's tests of a regression's terms, and functions of any fit's entries."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from mmd_scale.arrays import principal_whitening, whitening
from mmd_scale.design.expressions import Expression, syntax_tree
from mmd_scale.errors import nearest
from mmd_scale.inference.components import Spread
from mmd_scale.regression.model import Regression
from mmd_scale.results.entries import COLUMNS, Entries, critical, derived
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

#: A test's statistic, its degrees of freedom and its p-value.
Test = tuple[float, float, float]


def term_tests(entries: Entries, errors: Array) -> pd.DataFrame:
    """Return the test that each term is absent. ``errors`` are those of the entries."""
    import pandas as pd

    model = entries.model
    if not isinstance(model, Regression) or model.plain:
        raise ValueError("test_terms is for a regression, and this fit had no covariates")
    if model.specification.function:
        raise ValueError("a function of your own has no terms: test its parameters with contrast")
    tests = dict(_coefficient_tests(entries, errors))
    for grouping, effects in zip(model.groupings, model.effects, strict=True):
        for term, row in zip(grouping.terms, effects.spreads, strict=False):
            tests[f"({term.replace('intercept', '1')} | {grouping.name})"] = _variance_test(
                Spread(*row)
            )
    table = pd.DataFrame(tests.values(), list(tests), ["statistic", "df", "p_value"])
    return table.rename_axis("term")


def _coefficient_tests(entries: Entries, errors: Array) -> Iterator[tuple[str, Test]]:
    """Yield the name and Wald's test of each term or smooth that has a free coefficient."""
    model: Any = entries.model
    places = {entry.label: k for k, entry in enumerate(entries.entries) if entry.free}
    for predictor in (each for each in model.predictors if each.design):
        prefix = predictor.coef.removesuffix("coef").replace("_", ": ")
        labels = predictor.labels
        smooths = {curve.name: curve.columns for curve in predictor.design.smooths}
        smooth_columns = {k for columns in smooths.values() for k in columns}
        terms = {
            name: term_columns
            for name, term_columns in predictor.design.terms.items()
            if term_columns[0] not in smooth_columns
        }
        for name, columns in sorted((terms | smooths).items(), key=lambda pair: pair[1][0]):
            entry_places = [places[labels[k]] for k in columns if labels[k] in places]
            if not entry_places:
                continue
            smoothness = model.smoothness[prefix + name] if name in smooths else None
            known = np.isfinite(errors[entry_places]).all()
            relative_labels = (labels[k] for k in predictor.design.columns_of_terms_with(name))
            relatives = [places[label] for label in relative_labels if label in places]
            test: Test = np.nan, len(entry_places), np.nan
            if known:
                test = _wald(entries, entry_places, relatives, smoothness)
            yield prefix + name, test


def _wald(
    entries: Entries, places: list[int], relatives: list[int], smoothness: float | None
) -> Test:
    """Return the test of some entries, were their ``relatives`` 0. That is a test of type II.

    A smooth is tested along the directions that its penalty has left free, as in Wood (2013).
    """
    slopes = entries.slopes[places]
    if relatives:
        others = entries.slopes[relatives]
        others = whitening(others @ entries.covariance @ others.T) @ others
        slopes = slopes - slopes @ entries.covariance @ others.T @ others
    values, covariance = slopes @ entries.theta, slopes @ entries.covariance @ slopes.T
    if smoothness is None:
        axes = principal_whitening(covariance)  # whose degrees of freedom follow no order of levels
    else:
        eigenvalues, axes = np.linalg.eigh(covariance)
        rank = int(np.clip(np.ceil(1.25 * smoothness - 0.3), 1, len(places)))
        axes = (axes / np.sqrt(np.abs(eigenvalues))).T[-rank:]
    statistic = float(((axes @ values) ** 2).sum())
    count = len(axes)
    freedom = entries.freedom_along(axes @ slopes).min()
    if freedom == np.inf:
        return statistic, count, float(special.chdtrc(count, statistic))
    if count > freedom:  # too few clusters to say anything
        return statistic, count, np.nan
    # Hotelling's, for clusters.
    denominator_df = freedom - (count - 1) if entries.freedom == freedom else freedom
    f_statistic = statistic / count * denominator_df / freedom
    return statistic, count, float(special.fdtrc(count, denominator_df, f_statistic))


def _variance_test(spread: Spread) -> Test:
    """Return the chi-squared test that a random effect's variance is 0."""
    statistic = spread.freedom * (spread.estimate + spread.noise) / spread.noise
    p_value = special.chdtrc(spread.freedom, statistic) if spread.estimate else 1.0
    return statistic, spread.freedom, float(p_value)


def contrasts(entries: Entries, errors: Array, given: Any, level: float, null: float | None) -> Any:
    """Return the numbers of one function of the entries, or a table for a list or a dict."""
    import pandas as pd

    if isinstance(given, list | tuple | Mapping):
        named = given if isinstance(given, Mapping) else {_name(each): each for each in given}
        rows = {name: contrasts(entries, errors, each, level, null) for name, each in named.items()}
        return pd.DataFrame(rows).T
    critical(level, np.inf)  # which refuses a level outside (0, 1)
    function = _of_values(entries, given)

    def of_theta(theta: Array) -> Array:
        return np.array([function(entries.values(theta[None])[0])], float)

    theta, values = entries.theta, entries.values(entries.theta[None])[0]
    estimate = of_theta(theta)[0]
    if not np.isfinite(estimate):
        raise ValueError(f"the contrast {_name(given)!r} is {estimate} at the estimate")
    steps = np.diag(1e-3 * np.sqrt(np.abs(np.diag(entries.covariance))) + 1e-12)
    slopes = np.array([(of_theta(theta + h) - of_theta(theta - h))[0] / h.sum() for h in steps])
    freedom = float(entries.freedom_along(slopes[None])[0])
    ((_, error, *ends),) = derived(
        of_theta, theta, entries.covariance, critical(level, freedom), False
    )
    # If moving the undetermined entries changes the function, it is undetermined too.
    if function(np.where(np.isfinite(errors), values, values + 1)) != estimate:
        error = np.inf
        ends = [-np.inf, np.inf]
    elif not ends[0] <= estimate <= ends[1]:  # it turns or has a pole within the interval
        ends = list(estimate + error * critical(level, freedom) * np.array([-1, 1]))
    null = _null_value(entries, given, function) if null is None else null
    p_value = np.nan
    if error:
        distance = (
            _standard_errors_to(null, of_theta, theta, entries.covariance, slopes)
            if error < np.inf
            else 0
        )
        p_value = 2 * special.stdtr(freedom, -distance)
    return pd.Series([estimate, error, *ends, p_value], [*COLUMNS, "p_value"], name=_name(given))


def _null_value(entries: Entries, given: Any, function: Callable[[Array], float]) -> float:
    """Return a function's value when the coefficients are 0, such as 1 for an odds ratio.

    An equation is tested as it stands, and so is a straight line such as "x - 1".
    """
    if isinstance(given, str) and "=" in given:
        return 0.0
    values = entries.values(entries.theta[None])[0]
    labels = (entry.label.partition("[")[0] for entry in entries.entries)
    coefficients = np.array([label.endswith(("coef", "intercept")) for label in labels])
    with np.errstate(all="ignore"):
        at_zero, halfway, at_estimate = (
            function(np.where(coefficients, k * values, values)) for k in (0, 0.5, 1)
        )
    straight = np.isclose(halfway - at_zero, at_estimate - halfway, rtol=1e-9, atol=0)
    return at_zero if np.isfinite(at_zero) and not straight else 0.0


def _standard_errors_to(
    null: float, function: Callable[[Array], Array], theta: Array, covariance: Array, slopes: Array
) -> float:
    """Return how many standard errors theta must move for a function to reach ``null``.

    Theta moves along the line that gives the interval's ends. If no crossing is found there, the
    result is the delta method's.
    """
    error = np.sqrt(slopes @ covariance @ slopes)
    gap = function(theta)[0] - null
    direction = -np.sign(gap) * covariance @ slopes / error
    linear_distance = abs(gap) / error

    def gap_at(distance: float) -> float:
        return float(function(theta + distance * direction)[0] - null)

    with np.errstate(all="ignore"):
        for end in linear_distance * np.array([1.001, 1.5, 3, 10, 100]):
            if gap_at(end) * gap < 0:
                from scipy import optimize

                return float(optimize.brentq(gap_at, 0, end))
    return float(linear_distance)


def _name(given: Any) -> str:
    return given if isinstance(given, str) else getattr(given, "__name__", repr(given))


def _of_values(entries: Entries, given: Any) -> Callable[[Array], float]:
    """Return a contrast as a function of all the entries' values."""
    import pandas as pd

    if callable(given):
        return lambda values: float(given(entries.by_name(values)))
    if not isinstance(given, str):
        raise TypeError(f"a contrast is text such as '2 * x - z', or a function, and not {given!r}")
    labels = [entry.label for entry in entries.entries]
    covariate_places = {
        label.removeprefix("coef[")[:-1]: k
        for k, label in enumerate(labels)
        if label.startswith("coef[")
    }
    covariate_places = {name: k for name, k in covariate_places.items() if not name.isdecimal()}
    places = covariate_places | {label: k for k, label in enumerate(labels)}
    used = dict[str, int]()

    def placeholder(match: re.Match[str]) -> str:
        name = match[2]
        if name in covariate_places and covariate_places[name] != places[name]:
            raise ValueError(
                f"in a contrast, {name!r} is both a parameter and a covariate. For the covariate, "
                f"write coef[{name}]"
            )
        variable = f"_{places[name]}"
        used[variable] = places[name]
        return variable

    names = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    text = re.sub(rf"(?<![\w.])(`?)({names})\1(?![\w\[(])", placeholder, given)
    unknown = re.search(r"(?<![\w.])(?!_\d|np\.)[^\W\d]\w*\b(?!\s*\()(\[.*?\]+)?", text)
    if unknown:
        raise ValueError(
            f"the contrast names {unknown[0]!r}, which is no "
            f"entry{nearest(unknown[0], list(places))}"
            f". The entries are {', '.join(labels[:30])}"
        )
    sides = re.split("==?", text)
    text = "({}) - ({})".format(*sides) if len(sides) == 2 else text
    expression = Expression.checked(given, syntax_tree(text, "contrast"), "contrast", used, {})
    if expression.learning_calls or expression.factor_call or not used:
        raise ValueError(f"the contrast {given!r} must be arithmetic on the fit's entries")

    def evaluate(values: Array) -> float:
        one_row = pd.DataFrame({variable: values[[k]] for variable, k in used.items()})
        return float(np.ravel(expression.evaluate(one_row, {}))[0])

    return evaluate
