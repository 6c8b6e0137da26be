"""The models that ``compare`` is given, and its table.

An entry here is one item of the argument ``models``: a model with any options of its own.
"""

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
from mmd_scale.hypothesis_tests import cross_validation, held_out_laws
from mmd_scale.hypothesis_tests.standings import Standing, Standings
from mmd_scale.models.conditional import Conditional
from mmd_scale.models.custom import ScoreModel, Simulator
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


def settings_by_label(
    models: Any, settings: Settings, shared_model: bool = False
) -> dict[str, Settings]:
    """Return the settings of each model that is to be compared, by its label in the table.

    ``shared_model`` says that the caller gave one model for all the entries, so none may name one.
    """
    if not isinstance(models, Mapping | list | tuple) or not models:
        raise TypeError("models must be a list such as ['gamma', 'lognorm'], or a dict of them")
    by_label: dict[str, Settings] = {}
    pairs = models.items() if isinstance(models, Mapping) else ((None, m) for m in models)
    for label, entry in pairs:
        options = _as_options(entry)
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


def _as_options(entry: Any) -> dict[str, Any]:
    """Return an entry as a dict of options.

    An entry is such a dict already, a pair of a model and its options, a formula, or a model.
    """
    if isinstance(entry, Mapping):
        options = dict(entry)
    elif isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], Mapping):
        options = {"model": entry[0], **entry[1]}
    elif _is_a_formula(entry):
        options = {"formula": entry}
    else:
        options = {"model": entry}
    names_a_model = options.keys() & {"model", "formula", "covariates"}
    if not names_a_model or options.keys() - set(_ENTRY_OPTIONS):
        raise ValueError(
            f"an entry has a model or a formula, and may have {', '.join(_ENTRY_OPTIONS)}; all "
            f"entries share the other options. This one has {', '.join(options) or 'nothing'}"
        )
    return options


def _is_a_formula(entry: Any) -> bool:
    """Return whether an entry is a formula, or a list of formulas for one model's parameters."""
    parts = entry if isinstance(entry, list | tuple) else [entry]
    return all(isinstance(part, str) and "~" in part for part in parts)


def _default_label(options: Mapping[str, Any]) -> str:
    """Return an entry's label: its model and formulas, and any options of its own in brackets."""
    parts = [_model_name(options["model"])] if options.get("model") else []
    if "formula" in options:
        parts.append("; ".join(each.text for each in listed(options["formula"])))
    elif options.get("covariates") is not None:
        parts.append(
            " + ".join(map(str, getattr(options["covariates"], "columns", ["covariates"])))
        )
    label = ": ".join(filter(None, parts))
    details = dict(options.get("fixed") or {})
    for name in _ENTRY_OPTIONS:
        if name not in ("model", "fixed", "formula") and np.isscalar(options.get(name)):
            details[name] = options[name]
    if details:
        label += f"({', '.join(f'{name}={value}' for name, value in details.items())})"
    return label


def _model_name(model: Any) -> str:
    """Return the name of what the user gave as a model. Their own is named by its function."""
    if isinstance(model, str):
        return model
    if isinstance(model, Conditional):
        return model.label
    if isinstance(model, Simulator):
        model = model.simulate
    elif isinstance(model, ScoreModel):
        model = model.sample
    # What is left is not ours: a family of SciPy's has a name, and a function a __name__.
    return str(getattr(model, "name", None) or getattr(model, "__name__", repr(model)))


def ranked(
    data: Any, settings: Settings, by_label: dict[str, Settings]
) -> tuple[pd.DataFrame, Rows]:
    """Return the models' table, by rising cross-validated loss, and the rows as surveyed."""
    by_label = {
        label: _with_room_for_outliers(each).for_a_test("compare", data)
        for label, each in by_label.items()
    }
    if any(each.law_by_row for each in by_label.values()):
        # The rows' order may follow the covariates, and so is not checked for dependence.
        standings = held_out_laws.standings(data, _all_on_scores(by_label))
        return _as_table(standings), standings.rows
    shared = _with_room_for_outliers(replace(settings, metric="response"))
    standings = cross_validation.standings(data, shared, by_label)
    table = _as_table(standings)
    if settings.serial is None and settings.clusters is None:
        variance_inflation = order_effect(standings.rows)
        if variance_inflation > 1:
            warn_of([note("dependent-rows", factor=variance_inflation**0.5)])
    return table, standings.rows


def _with_room_for_outliers(settings: Settings) -> Settings:
    """Return the settings, in which a law without covariates fits a contamination by default."""
    if settings.law_by_row or settings.estimate_contamination is not None:
        return settings
    return replace(settings, estimate_contamination=True)


def _all_on_scores(by_label: dict[str, Settings]) -> dict[str, Settings]:
    """Return the entries, all measured on normal scores if none is a regression.

    A mix of regressions and laws without covariates is refused.
    """
    without_formula = [label for label, each in by_label.items() if not each.regression]
    if not without_formula:
        return by_label
    if len(without_formula) < len(by_label):
        raise ValueError(
            f"the entry {without_formula[0]!r} has no formula. Give it one, such as 'y ~ 1'"
        )
    return {label: replace(each, metric="scores") for label, each in by_label.items()}


def _as_table(standings: Standings) -> pd.DataFrame:
    """Return the standings as a table, best first, and warn if no model could be fitted."""
    by_label = standings.by_label
    table = pd.DataFrame(by_label.values(), list(by_label), list(Standing._fields))
    table = table.rename_axis("model").sort_values("loss", kind="stable")
    table = table.astype({"parameters": "Int64"})
    table.insert(1, "difference", table["loss"] - table["loss"].min())
    if table["loss"].isna().all():
        warn(f"no model could be fitted. For {table.index[0]}: {table['note'].iloc[0]}")
    table.attrs = {"n": standings.rows.count}
    if standings.bandwidth is not None:
        table.attrs["bandwidth"] = np.asarray(reported(standings.bandwidth)).tolist()
    return table
