"""A fit as a report, in text and as a notebook's table."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mmd_scale.errors import abridged
from mmd_scale.models.base import Model
from mmd_scale.regression.model import Regression
from mmd_scale.regression.scores_metric import on_the_top_rung
from mmd_scale.results import effect_tables, regressions, rows_apart
from mmd_scale.results.intervals import USUAL_LEVEL

if TYPE_CHECKING:
    from mmd_scale.results.fit import Fit

#: The most columns whose bandwidths a heading lists, so that it stays about a line long.
MOST_WIDTHS = 6
# A value has at least the 6 digits of the format "g", and at most the 17 that tell doubles apart.
_LEAST_DIGITS, _MOST_DIGITS = 6, 17
_ERROR_DIGITS = 3  # a value is shown to about the last of this many digits of its error
_MANY_ROWS = 10**5  # a round number, from which the passes take long enough to be worth a remark


def as_text(fit: Fit) -> str:
    """Return a fit's report for a terminal: its headings, its table and its remarks."""
    return "\n".join([*_headings(fit), *aligned(_rows(fit)), *_remarks(fit)])


def as_html(fit: Fit) -> str:
    """Return the same report as ``as_text``, with an HTML table."""
    rows = []
    for k, row in enumerate(_rows(fit)):
        tag = "td" if k else "th"
        rows.append("".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row))
    above, below = (
        "".join(f"<p>{html.escape(line)}</p>" for line in lines)
        for lines in (_headings(fit), _remarks(fit))
    )
    return f"{above}<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>{below}"


def shown(value: float, error: float) -> str:
    """Return a value as text, with enough significant digits for its error to be seen."""
    ratio = abs(value) / error if 0 < error < np.inf else 1.0
    digits = np.clip(np.log10(max(ratio, 1.0)) + _ERROR_DIGITS, _LEAST_DIGITS, _MOST_DIGITS)
    return f"{value:.{int(digits)}g}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table, with its first column flush left and the others flush right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join(["", name.ljust(first), *map(str.rjust, rest, widths)]).rstrip()
        for name, *rest in rows
    ]


def _p_value_text(value: float) -> str:
    """Return a p-value as a report shows it."""
    if np.isnan(value):
        return ""
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def _rows(fit: Fit) -> list[tuple[str, ...]]:
    """Return the report's table as text, header first, with p-values only if there are any."""
    rows: list[tuple[str, ...]] = [("", "estimate", "std. error", "2.5%", "97.5%", "p-value")]
    entries = fit._entries
    values, errors = entries.flat(fit.params), entries.flat(fit.stderr)
    p_values = entries.p_values(values, errors)
    lower, upper = entries.ends(values, errors, USUAL_LEVEL)
    columns = zip(entries.entries, values, errors, lower, upper, p_values, strict=True)
    for entry, value, error, low, high, p_value in columns:
        if entry.label in entries.in_smooths:
            continue
        if not entry.free:
            rest = "fixed", "", "", ""
        elif error == np.inf:
            rest = "unknown", "", "", ""
        else:
            rest = f"{error:.3g}", shown(low, error), shown(high, error), _p_value_text(p_value)
        rows.append((entry.label, shown(value, error), *rest))
    rows += [(*row, "") for row in effect_tables.report_rows(fit._model)]
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def _headings(fit: Fit) -> list[str]:
    """Return the lines above the table: the model, kernel and convergence, and any formula."""
    model = fit._model
    widths = np.ravel(fit.bandwidth)
    width = abridged((f"{g:.6g}" for g in widths), MOST_WIDTHS)
    kernel = f"{fit.kernel} kernel, bandwidth {width}"
    if on_the_top_rung(model):
        kernel = "the likelihood of the rows that are attached to the bulk"
    elif fit.metric != "response":
        unit = "normal scores" if fit.metric == "scores" else "Mahalanobis distance"
        kernel = f"{fit.kernel} kernel of width {model.kernel_width:.3g} in {unit}"
    verdict = "converged" if fit.converged else "NOT CONVERGED"
    headings = [f"MMD fit of {model.title} to {fit.n:,} rows ({kernel}): {verdict}"]
    if isinstance(model, Regression) and model.design.formula:
        others = () if model.name == "multinomial" else model.specification.others.items()
        further = (f"{name} ~{str(each.formula).partition('~')[2]}" for name, each in others)
        headings.append(f"Formula: {'; '.join([model.design.formula, *further])}")
    if isinstance(fit._named.get("offset"), str):
        headings.append(f"Offset: {fit._named['offset']}")
    return headings


def _remarks_on_classes(model: Model) -> list[str]:
    """Return the sentences that say how a response's labels were taken, if it has any."""
    family = regressions.labelled_classes(model)
    if family is None:
        return []
    labels = [str(family.labels[k]) for k in family.places]
    codes = [str(label) for k, label in enumerate(family.labels) if k not in family.places]
    sentence = {
        "bernoulli": f"The response is 1 for {labels[1]}, and 0 for {labels[0]}.",
        "ordinal": f"The classes are {' < '.join(labels)}, with a cut between each two.",
        "multinomial": f"Each class's coefficients are for its log odds against {labels[0]}.",
    }[family.name]
    return [sentence, *(f"{code} is taken as a code, and no class." for code in codes)]


def _remarks(fit: Fit) -> list[str]:
    """Return the sentences under the table, such as the rows left out and the notes."""
    model, freedom = fit._model, fit.degrees_of_freedom
    remarks = effect_tables.remarks(model) + _remarks_on_classes(model)
    if fit.r_squared is not None and (model.slope_count or regressions.factors(model)):
        remarks.append(f"It explains {fit.r_squared:.1%} of the variation, outliers aside.")
    remarks += rows_apart.in_words(fit.contamination, fit.n, fit.events, on_the_top_rung(model))
    on_intervals = ""
    if freedom < np.inf:
        on_intervals = f", with t intervals on {freedom:,.0f} degrees of freedom"
    remarks.append(f"The errors are for {fit.errors}{on_intervals}.")
    remarks += [f"Note: {note}." for note in fit.notes]
    if fit.metric == "scores" and fit.rung == 0 and model.slope_count:
        remarks.append("Any rows whose covariates lie far from the others' have no say.")
    if fit.summary_bound is not None:
        remarks.append(f"From a summary within {fit.summary_bound:.1e} of the data in MMD.")
    elif fit.n >= _MANY_ROWS:
        passes = "1 pass" if fit.passes == 1 else f"{fit.passes} passes"
        remarks.append(f"From every row, in {passes}: {fit.exact_because}.")
    return remarks
