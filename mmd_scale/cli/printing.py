"""A fit and a posterior as the commands print them, in text or in JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from mmd_scale.cli.inputs import with_column_names
from mmd_scale.cli.terminal import json_key, show, table

_STATISTICS = ("mean", "sd", "2.5%", "97.5%")
#: The heading of each kind of average, by the name of its flag and of its method of ``Fit``.
_AVERAGES = {"means": "Adjusted means", "average_effects": "Average effects"}


def show_fit(fit: Any, source: Any, flags: Mapping[str, Any], probabilities: Any) -> list[Any]:
    """Print a fit as text or JSON, with any further tables that the flags ask for.

    ``probabilities`` are those of the quantiles to give. Return the tables of averages.
    """
    from mmd_scale.results.state import plain

    facts = fit.to_dict() | {"intervals": plain(fit.to_frame().to_dict("index"))}
    lines = [repr(fit)]
    epsilon = flags["sensitivity"]
    if epsilon is not None:
        widened = fit.sensitivity(
            source.data, epsilon, covariates=source.covariates, **source.row_options
        )
        facts["sensitivity"] = {"epsilon": epsilon, "intervals": plain(widened.to_dict("index"))}
        lines += _sensitivity_lines(widened, epsilon)
    if len(probabilities):
        quantiles = fit.quantiles(probabilities)
        facts["quantiles"] = plain(quantiles.reset_index().to_dict("records"))
        lines += _quantile_lines(quantiles)
    tests = {"term": fit.test_terms()} if flags["test_terms"] else {}
    if flags["contrast"]:
        tests["contrast"] = fit.contrast(flags["contrast"])
    for kind, frame in tests.items():
        facts[f"{kind}s"] = plain(frame.to_dict("index"))
        lines += [f"Tests of the {kind}s:", table(frame.rename_axis(kind))]
    averages = []
    for kind, name, frame in _averages(fit, source, flags):
        facts.setdefault(kind, {})[name] = plain(frame.reset_index().to_dict("records"))
        lines += [f"{_AVERAGES[kind]} of {name}, with 95% intervals:", _averages_text(frame)]
        averages.append(frame)
    show(json.dumps(facts, default=json_key) if flags["as_json"] else "\n".join(lines))
    return averages


def _sensitivity_lines(widened: Any, epsilon: float) -> list[str]:
    """Return the lines of the widened intervals, less those of parameters that are held."""
    from mmd_scale.results.report import aligned, shown

    rows = [
        (str(row.Index), shown(row.lower, row.stderr), shown(row.upper, row.stderr))
        for row in widened.itertuples()
        if row.stderr
    ]
    heading = f"95% intervals that allow for {100 * epsilon:g}% of bad rows, wherever they lie:"
    return [heading, *aligned([("", "lower", "upper"), *rows])]


def _quantile_lines(quantiles: Any) -> list[str]:
    """Return the lines of a table of quantiles, with the digits that their errors warrant."""
    from mmd_scale.results.report import aligned, shown

    rows = [
        (f"{row.Index:g}", *(shown(value, row.stderr) for value in row[1:]))
        for row in quantiles.itertuples()
    ]
    heading = "Quantiles of the fitted law, with 95% intervals:"
    return [heading, *aligned([("", *quantiles.columns), *rows])]


def _averages_text(frame: Any) -> str:
    """Return a table of averages as text, with the levels of its index joined in one column."""
    labels = [", ".join(map(str, levels)) for levels in frame.index.to_frame().to_numpy()]
    return table(frame.set_axis(labels).rename_axis(", ".join(frame.index.names)))


def _averages(fit: Any, source: Any, flags: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield the key in ``_AVERAGES``, the covariate and the table of each average asked for."""
    from mmd_scale.files.columns import matching

    columns = list(source.data.columns) if flags["formula"] else []
    for key in _AVERAGES:
        for spelling in flags[key] or ():
            if source.covariates is not None:
                raise ValueError(f"--{key.replace('_', '-')} needs a --formula")
            name, *_ = matching(spelling, columns) or [spelling]
            named = with_column_names(fit, source)
            yield key, name, getattr(named, key)(source.data, name, by=flags["within"])


def show_posterior(tree: Any, fit: Any, as_json: bool) -> None:
    """Print a posterior's table, or as JSON its summary and the ``fit`` that it started from."""
    if not as_json:
        return show(posterior_text(tree["posterior"], tree.attrs))
    facts = fit.to_dict() | {"passes": tree.attrs["passes"]}
    facts |= {key: tree.attrs.get(key) for key in ("method", "alpha", "r_hat", "ess_bulk")}
    facts["posterior"] = _posterior_summary(tree["posterior"])
    show(json.dumps(facts))


def _posterior_summary(posterior: Any) -> dict[str, dict[str, float]]:
    """Return the mean, the standard deviation and the 95% interval of each entry, by label."""
    import numpy as np

    from mmd_scale.results.tree import named_entries

    summary = {}
    for label, draws in named_entries(posterior):
        numbers = map(float, (draws.mean(), draws.std(), *np.quantile(draws, [0.025, 0.975])))
        summary[label] = dict(zip(_STATISTICS, numbers, strict=True))
    return summary


def posterior_text(posterior: Any, facts: Mapping[Any, Any]) -> str:
    """Return a posterior's table for the terminal. ``facts`` are the attributes of its tree."""
    from mmd_scale.regression.scores_metric import LADDER
    from mmd_scale.results import rows_apart
    from mmd_scale.results.report import aligned, shown

    rows = [("", *_STATISTICS)] + [
        (
            label,
            *(f"{v:.3g}" if key == "sd" else shown(v, summary["sd"]) for key, v in summary.items()),
        )
        for label, summary in _posterior_summary(posterior).items()
    ]
    templates = {"alpha": "alpha {:.4g}", "r_hat": "R-hat {:.3f}", "ess_bulk": "bulk ESS {:,.0f}"}
    details = [template.format(facts[key]) for key, template in templates.items() if key in facts]
    sizes = f"{posterior.sizes['chain']:,} x {posterior.sizes['draw']:,} draws"
    model = facts["model"] + (" regression" if "covariate" in posterior.dims else "")
    remarks = [f"The intervals are for {facts['errors']}."] if "errors" in facts else []
    on_the_likelihood = facts.get("rung") == len(LADDER) or facts.get("loss") == "likelihood"
    share, events = facts.get("contamination", float("nan")), facts.get("events")
    remarks += rows_apart.in_words(share, facts["n"], events, on_the_likelihood)
    heading = f"MMD posterior of {model} from {facts['n']:,} rows ({facts['sampler']})"
    return "\n".join([heading, *aligned(rows), ", ".join([sizes, *details]) + ".", *remarks])
