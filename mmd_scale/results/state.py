"""A fitted model as plain values, and back. Nothing in them is run as code."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmd_scale.design.groupings import Grouping
from mmd_scale.design.saving import restore_design
from mmd_scale.families.catalogue import family_for, resolve, specialised
from mmd_scale.families.family import Family
from mmd_scale.families.links import LINKS
from mmd_scale.kernels import Kernel, kernel_named
from mmd_scale.models.base import Model
from mmd_scale.models.black_box import BlackBox
from mmd_scale.models.mahalanobis import Mahalanobis
from mmd_scale.models.units import Standardization
from mmd_scale.objectives.contamination import contamination
from mmd_scale.regression.conditional.model import regression_for, restored_function
from mmd_scale.regression.on_response.model import ResponseRegression
from mmd_scale.regression.on_response.terms import Scales
from mmd_scale.regression.specification import SE, Specification
from mmd_scale.results.entries import Entries

#: The version of a saved fit's layout. A fit of a later version is refused.
VERSION = 3
#: The arrays of ``Entries`` that are saved.
_ARRAYS = "theta", "covariance", "inverse"
#: The arrays of the model's standard units that are saved, under the key "frame".
_UNITS = "centre", "bandwidth", "sigma", "reach"


def plain(value: Any) -> Any:
    """Return a value as lists and numbers, fit for JSON. What is not finite becomes None."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        listed = value.tolist()
        return listed if value.dtype.kind == "f" and np.isfinite(value).all() else plain(listed)
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def fixed_text(model: Model) -> str:
    """Return the fixed parameters as JSON text, which keeps the infinities that ``plain`` drops."""
    return json.dumps(model.given, default=lambda value: np.asarray(value).tolist())


def saved(entries: Entries) -> dict[str, Any]:
    """Return the state from which ``restored`` rebuilds a fit's entries."""
    model, units = entries.model, entries.model.units
    return {
        "version": VERSION,
        "fixed": fixed_text(model),
        "frame": {name: getattr(units, name) for name in (*_UNITS, "n", "seed")},
        "model": model.state() | model.arrays(),
        **{name: getattr(entries, name) for name in _ARRAYS},
    }


def _family(model: Any, fixed: Mapping[str, Any], state: Mapping[str, Any]) -> Family:
    """Return a regression's family, with any classes and known errors that it was fitted with."""
    family = family_for(model, fixed, plain=not state["design"])
    classes = state.get("classes", {"labels": (), "link": None, "mislabelled": False})
    return specialised(family, **classes, errors=SE in state["tail"])


def specification(model: Any, fixed: Mapping[str, Any], state: Mapping[str, Any]) -> Specification:
    """Return the specification in a regression's saved ``state``.

    ``model`` is the family's name or the user's own model, and ``fixed`` has the fixed parameters.
    """
    design = state["design"] and restore_design(state["design"])
    others = {name: restore_design(each) for name, each in state.get("others", {}).items()}
    function = state.get("function") and restored_function(model, design, state["function"])
    return Specification(
        function.family if function else _family(model, fixed, state),
        design,
        others,
        LINKS.get(state.get("link") or ""),
        state.get("zeros"),
        tuple(state["tail"]),
        state["constants"],
        tuple(map(Grouping.restored, state.get("groupings", ()))),
        function,
    )


def _regression(
    model: Any, fixed: Mapping[str, Any], state: Mapping[str, Any], kernel: Kernel
) -> Model:
    """Return a saved regression, with its kernel on normal scores or on the response."""
    described = specification(model, fixed, state)
    if state.get("metric") == "scores":
        return regression_for(described, fixed).with_arrays(state)
    return ResponseRegression(described, fixed).scaled(Scales(kernel, *state["scales"]))


def _units(saved: Mapping[str, Any], kernel: Kernel) -> Standardization:
    """Return the standard units that a fit saved as its "frame"."""
    centre, bandwidth, sigma, reach = (np.array(saved[name], float) for name in _UNITS)
    return Standardization(centre, bandwidth, sigma, reach, kernel, saved["n"], saved["seed"])


def _model(name: str, definition: Any, state: Mapping[str, Any], units: Standardization) -> Model:
    """Return a saved fit's model, not yet bound to its units. Its state's keys show its class."""
    fixed, model_state = json.loads(state["fixed"]), state["model"]
    if "design" in model_state:
        return _regression(definition or name, fixed, model_state, units.kernel)
    if model_state.get("metric") == "mahalanobis":
        return Mahalanobis(fixed, units.d)
    if definition is None and name in ("simulator", "score model"):
        raise ValueError(f"the fit is of a {name}, which is code: pass it again as model=")
    if "plane" in model_state:
        return BlackBox(definition, fixed, units.d)
    return resolve(name if definition is None else definition, fixed, units.d)


def restored(facts: Mapping[str, Any], definition: Any) -> Entries:
    """Return the ``Entries`` in a Fit's dictionary. A user's own model needs its ``definition``."""
    state = facts["state"]
    if state["version"] > VERSION:
        raise ValueError("the dictionary is from a newer release: upgrade mmd-scale")
    theta, covariance, inverse = (np.array(state[name], float) for name in _ARRAYS)
    units = _units(state["frame"], kernel_named(facts["kernel"]))
    model = _model(facts["model"], definition, state, units)
    reported = "contamination" in facts["params"] and not model.categorical
    mixture = contamination(reported or None, by_default=len(theta) > model.space.size)
    model = model.bound(units).restored(state["model"], mixture.without_share(theta))
    columns = facts["columns"] and tuple(facts["columns"])
    freedom = facts["degrees_of_freedom"] or np.inf  # which JSON holds as None
    return Entries(model, mixture, theta, covariance, inverse, freedom, columns)
