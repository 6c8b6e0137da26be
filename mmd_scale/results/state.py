"""A fitted model as plain values, and back. Nothing in them is run as code."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmd_scale.design.saving import restore_design
from mmd_scale.families.catalogue import resolve, response_family
from mmd_scale.families.responses.base import Scales
from mmd_scale.kernels import kernel_named
from mmd_scale.models.base import Model, Standardization
from mmd_scale.objectives.contamination import contamination
from mmd_scale.regression import Regression
from mmd_scale.results.entries import Entries

VERSION = 1
_ARRAYS, _UNITS = ("theta", "covariance", "inverse"), ("centre", "bandwidth", "sigma", "reach")


def plain(value: Any) -> Any:
    """Lists and numbers, fit for JSON. What is not finite is None."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        listed = value.tolist()
        return listed if value.dtype.kind == "f" and np.isfinite(value).all() else plain(listed)
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def fixed_text(model: Model) -> str:
    """As JSON of its own, which may hold an infinite end."""
    return json.dumps(model.given, default=lambda value: np.asarray(value).tolist())


def saved(estimates: Entries) -> dict[str, Any]:
    model, units = estimates.model, estimates.model.units
    return {
        "version": VERSION,
        "fixed": fixed_text(model),
        "frame": {name: getattr(units, name) for name in (*_UNITS, "n", "seed")},
        "model": model.state(),
        **{name: getattr(estimates, name) for name in _ARRAYS},
    }


def regression(model: Any, fixed: Mapping[str, Any], state: Mapping[str, Any]) -> Regression:
    """In the user's units."""
    design = restore_design(state["design"])
    return Regression(
        response_family(model), fixed, design, tuple(state["tail"]), state["constants"]
    )


def restored(facts: Mapping[str, Any], definition: Any) -> Entries:
    """From the dictionary of a Fit. A user's own model needs its ``definition`` again."""
    state = facts["state"]
    if state["version"] > VERSION:
        raise ValueError("the dictionary is from a newer release: upgrade mmd-scale")
    theta, covariance, inverse = (np.array(state[name], float) for name in _ARRAYS)
    saved_units, own = state["frame"], state["model"]
    centre, bandwidth, sigma, reach = (np.array(saved_units[name], float) for name in _UNITS)
    units = Standardization(
        centre,
        bandwidth,
        sigma,
        reach,
        kernel_named(facts["kernel"]),
        saved_units["n"],
        saved_units["seed"],
    )
    share, fixed = contamination("contamination" in facts["params"]), json.loads(state["fixed"])
    if "design" in own:
        model: Model = regression(definition or facts["model"], fixed, own).changed(
            scales=Scales(units.kernel, *own["scales"])
        )
    elif definition is None and facts["model"] in ("simulator", "score model"):
        raise ValueError(
            f"the fit is of a {facts['model']}, which is code: pass it again as model="
        )
    else:
        model = resolve(facts["model"] if definition is None else definition, fixed, units.d)
    model = model.bound(units).restored(own, share.own(theta))
    columns, freedom = facts["columns"] and tuple(facts["columns"]), facts["degrees_of_freedom"]
    return Entries(model, share, theta, covariance, inverse, freedom or np.inf, columns)
