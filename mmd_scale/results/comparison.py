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
from mmd_scale.engine.hypothesis.cross_validation import CrossValidation
from mmd_scale.engine.settings import Settings
from mmd_scale.errors import warn
from mmd_scale.families.catalogue import as_fixed
from mmd_scale.notes import note, warn_of

# The options that may differ between entries.
_OWN = ("model", "fixed", "estimate_contamination", "seed")


def entries(models: Any, settings: Settings) -> dict[str, Settings]:
    """Return the settings of each model that is to be compared, by its label in the table."""
    if not isinstance(models, Mapping | list | tuple) or not models:
        raise TypeError("models must be a list such as ['gamma', 'lognorm'], or a dict of them")
    by_label: dict[str, Settings] = {}
    pairs = models.items() if isinstance(models, Mapping) else ((None, m) for m in models)
    for label, entry in pairs:
        if isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], Mapping):
            entry = {"model": entry[0], **entry[1]}
        options = dict(entry) if isinstance(entry, Mapping) else {"model": entry}
        if "model" not in options or options.keys() - set(_OWN):
            raise ValueError(
                f"an entry has a model, and may have {', '.join(_OWN[1:])}; all entries share the "
                f"other options. This one has {', '.join(options)}"
            )
        label = _default_label(options) if label is None else label
        options["fixed"] = {**as_fixed(settings.fixed), **as_fixed(options.get("fixed"))}
        by_label[f"{label} #{len(by_label) + 1}" if label in by_label else label] = replace(
            settings, **options
        )
    return by_label


def _default_label(options: Mapping[str, Any]) -> str:
    """Return an entry's label: its model's name, and any options of its own in brackets."""
    model = options["model"]
    function = getattr(model, "simulate", None) or getattr(model, "sample", None) or model
    name = model if isinstance(model, str) else getattr(model, "name", None)
    name = name or getattr(model, "__name__", None) or getattr(function, "__name__", repr(function))
    given = dict(options.get("fixed") or {}) | {k: options[k] for k in _OWN[2:] if k in options}
    return name + f"({', '.join(f'{k}={v}' for k, v in given.items())})" * bool(given)


def ranked(
    data: Any, settings: Settings, by_label: dict[str, Settings]
) -> tuple[pd.DataFrame, Rows]:
    """Return the models' table, by rising cross-validated loss, and the rows as surveyed."""
    validation = CrossValidation.of(data, settings, list(by_label.values()))
    standings = {label: validation.standing(entry) for label, entry in by_label.items()}
    table = pd.DataFrame({"loss": {label: standing.loss for label, standing in standings.items()}})
    table = table.sort_values("loss", kind="stable").rename_axis("model")
    order, errors = [standings[label] for label in table.index], np.full(len(table), np.nan)
    if fitted := int(table["loss"].notna().sum()):
        errors[:fitted] = np.r_[0, validation.errors(order[0], order[1:fitted])]
    else:
        warn(f"no model could be fitted. For {table.index[0]}: {order[0].note}")
    table["difference"], table["difference_stderr"] = table["loss"] - table["loss"].min(), errors
    table["parameters"] = pd.array(
        [e.fits[0].problem.space.size if e.fits else None for e in order]
    )
    table["note"] = [standing.note for standing in order]
    rows = validation.rows
    table.attrs = {
        "n": rows.count,
        "bandwidth": np.asarray(reported(validation.bandwidth)).tolist(),
    }
    if settings.serial is None and settings.clusters is None and (effect := order_effect(rows)) > 1:
        warn_of([note("dependent-rows", factor=effect**0.5)])
    return table, rows
