"""The entries of ``compare``, and its table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mmd_scale.data.bandwidth import reported
from mmd_scale.data.order import order_effect
from mmd_scale.data.rows import Rows
from mmd_scale.design.formulas import listed, with_callers_names
from mmd_scale.errors import warn
from mmd_scale.families.catalogue import as_fixed
from mmd_scale.hypothesis_tests import held_out_laws
from mmd_scale.hypothesis_tests.cross_validation import CrossValidation
from mmd_scale.models.conditional import Conditional
from mmd_scale.notes import note, warn_of
from mmd_scale.problems.settings import Settings

# The options that may differ between entries.
_ENTRY_OPTIONS = (
    "model",
    "fixed",
    "estimate_contamination",
    "seed",
    "formula",
    "covariates",
    "link",
    "zeros",
    "offset",
    "absorb",
    "tails",
)


def entries(models: Any, settings: Settings, shared_model: bool = False) -> dict[str, Settings]:
    """Return the settings of each model that is to be compared, by its label in the table."""
    if not isinstance(models, Mapping | list | tuple) or not models:
        raise TypeError("models must be a list such as ['gamma', 'lognorm'], or a dict of them")
    by_label: dict[str, Settings] = {}
    pairs = models.items() if isinstance(models, Mapping) else ((None, m) for m in models)
    for label, entry in pairs:
        if isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], Mapping):
            entry = {"model": entry[0], **entry[1]}
        key = "formula" if isinstance(entry, str) and "~" in entry else "model"
        options = dict(entry) if isinstance(entry, Mapping) else {key: entry}
        names_a_model = options.keys() & {"model", "formula", "covariates"}
        if not names_a_model or options.keys() - set(_ENTRY_OPTIONS):
            raise ValueError(
                f"an entry has a model or a formula, and may have {', '.join(_ENTRY_OPTIONS)}; all "
                f"entries share the other options. This one has {', '.join(options) or 'nothing'}"
            )
        if shared_model and "model" in options:
            raise TypeError("compare() takes models, and no model beside entries that have one")
        label = _default_label(options) if label is None else label
        if "formula" in options:
            options["formula"] = with_callers_names(options["formula"])
        options["fixed"] = {**as_fixed(settings.fixed), **as_fixed(options.get("fixed"))}
        if label in by_label:
            label = f"{label} #{len(by_label) + 1}"
        by_label[label] = replace(settings, **options)
    return by_label


def _default_label(options: Mapping[str, Any]) -> str:
    """Return an entry's label: its model's name, and any options of its own in brackets."""
    model = options.get("model", "")
    function = getattr(model, "simulate", None) or getattr(model, "sample", None) or model
    name = model if isinstance(model, str) else getattr(model, "name", None)
    name = model.label if isinstance(model, Conditional) else name
    name = name or getattr(model, "__name__", None) or getattr(function, "__name__", repr(function))
    own_options = dict(options.get("fixed") or {})
    own_options |= {
        k: options[k]
        for k in _ENTRY_OPTIONS
        if k in options and k not in ("model", "fixed", "formula") and np.isscalar(options[k])
    }
    formulas = (
        "; ".join(each.text for each in listed(options["formula"])) if "formula" in options else ""
    )
    name = ": ".join(filter(None, [model and name, formulas]))
    return name + (
        f"({', '.join(f'{k}={v}' for k, v in own_options.items())})" if own_options else ""
    )


def ranked(
    data: Any, settings: Settings, by_label: dict[str, Settings]
) -> tuple[pd.DataFrame, Rows]:
    """Return the models' table, by rising cross-validated loss, and the rows as surveyed."""
    settings_by_label = {
        label: each.for_a_test("compare", data) for label, each in by_label.items()
    }
    if any(each.law_by_row for each in settings_by_label.values()):
        without_formula = [
            label for label, each in settings_by_label.items() if not each.regression
        ]
        if without_formula:
            if len(without_formula) < len(settings_by_label):
                raise ValueError(
                    f"the entry {without_formula[0]!r} has no formula. Give it one, such as 'y ~ 1'"
                )
            settings_by_label = {
                label: replace(each, metric="scores") for label, each in settings_by_label.items()
            }
        standings, rows = held_out_laws.standings(data, settings_by_label)
        facts = dict[str, Any]()
    else:
        standings, rows, facts = _of_plain_laws(
            data, replace(settings, metric="response"), settings_by_label
        )
    columns = ["loss", "difference_stderr", "parameters", "note"]
    table = pd.DataFrame(standings.values(), list(standings), columns).rename_axis("model")
    table = table.sort_values("loss", kind="stable").astype({"parameters": "Int64"})
    table.insert(1, "difference", table["loss"] - table["loss"].min())
    if table["loss"].isna().all():
        warn(f"no model could be fitted. For {table.index[0]}: {table['note'].iloc[0]}")
    table.attrs = {"n": rows.count, **facts}
    if any(each.law_by_row for each in settings_by_label.values()):
        # The rows' order may follow the covariates, and so is no sign of dependence.
        return table, rows
    if settings.serial is None and settings.clusters is None:
        effect = order_effect(rows)
        if effect > 1:
            warn_of([note("dependent-rows", factor=effect**0.5)])
    return table, rows


def _of_plain_laws(
    data: Any, settings: Settings, by_label: dict[str, Settings]
) -> tuple[dict[str, Any], Rows, dict[str, Any]]:
    """Return the laws' standings under one kernel, the rows, and that kernel's bandwidth."""
    validation = CrossValidation.of(data, settings, list(by_label.values()))
    standings = {label: validation.standing(entry) for label, entry in by_label.items()}
    fitted = (label for label, each in standings.items() if not np.isnan(each.loss))
    order = sorted(fitted, key=lambda label: standings[label].loss)
    errors = {}
    if order:
        best, *others = (standings[label] for label in order)
        errors = dict(zip(order, [0.0, *validation.errors(best, others)], strict=True))
    table_rows = {}
    for label, each in standings.items():
        parameter_count = each.fits[0].problem.reported_space.size if each.fits else None
        table_rows[label] = each.loss, errors.get(label, np.nan), parameter_count, each.note
    return (
        table_rows,
        validation.rows,
        {"bandwidth": np.asarray(reported(validation.bandwidth)).tolist()},
    )
