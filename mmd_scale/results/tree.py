"""Draws as a DataTree, laid out as ArviZ expects."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale import __version__
from mmd_scale.data.bandwidth import reported
from mmd_scale.engine.posterior import variances
from mmd_scale.engine.posterior.draws import Draws
from mmd_scale.models.base import Model
from mmd_scale.models.parameters import Space
from mmd_scale.results import left_out, pointwise
from mmd_scale.results.state import fixed_text
from mmd_scale.store.format import stamp
from mmd_scale.types import Array

if TYPE_CHECKING:
    import xarray as xr


_MOST_EFFECTS = 10**6  # numbers, which are 20 MB of text


def own_axes(space: Space, columns: tuple[str, ...] | None) -> dict[str, Array]:
    """The coordinates of the free parameters' own dimensions."""
    return {
        dim: np.array(p.labels or columns, object)
        if (p.labels or columns) and dim != "component"
        else np.arange(size)
        for p, _ in space.free
        for dim, size in zip(p.dims, p.shape, strict=True)
    }


def drawn_layout(
    space: Space, model: Model, columns: tuple[str, ...] | None
) -> tuple[dict[str, tuple[str, ...]], dict[str, Array]]:
    """Return the own dimensions of each variable of a posterior, and their coordinates."""
    dims, axes = {p.name: p.dims for p, _ in space.free}, own_axes(space, columns)
    for name, labels in variances.labels(model).items():
        dims[name] = (variances.DIMENSIONS[name],)
        axes[variances.DIMENSIONS[name]] = np.array(labels, object)
    return dims, axes


def _state(model: Model) -> dict[str, Any]:
    """Return a model's state, without the levels where they are too many for an attribute."""
    if sum(each.loadings.size for each in getattr(model, "effects", ())) <= _MOST_EFFECTS:
        return model.state()
    return model.changed(effects=(), groupings=()).state() | {"too_many_levels": True}


def named_entries(posterior: Any) -> Iterator[tuple[str, Array]]:
    """Each number of a posterior dataset, as its label and its draws (chain, draw)."""
    for name, variable in posterior.data_vars.items():
        values, axes = (
            variable.values.astype(float),
            [variable[d].values for d in variable.dims[2:]],
        )
        for index in np.ndindex(variable.shape[2:]):
            labels = ", ".join(str(axis[i]) for axis, i in zip(axes, index, strict=True))
            yield f"{name}[{labels}]" if index else name, values[:, :, *index]


def attributes(drawn: Draws) -> dict[str, Any]:
    posterior, problem = drawn.posterior, drawn.posterior.found.problem
    units, notes, own = problem.model.units, drawn.notes, _state(problem.model)
    facts = {
        "inference_library": "mmd_scale",
        "inference_library_version": __version__,
        "model": problem.model.name,
        "fixed": fixed_text(problem.model),
        "regression": json.dumps(own) if "design" in own else None,
        "options": json.dumps(problem.named) if problem.named else None,
        "errors": posterior.found.kind_of_errors,
        "method": posterior.method,
        "sampler": posterior.sampler.name,
        "kernel": units.kernel.name,
        "metric": problem.model.metric,
        "rung": problem.model.rung,
        "bandwidth": np.asarray(reported(problem.model.reported_bandwidth)).tolist(),
        "alpha": posterior.target.calibration.alpha if posterior.target else None,
        "n": problem.data.count,
        "left_out": problem.data.left_out,
        "contamination": left_out.share_apart(posterior.found),
        "events": left_out.events(posterior.found),
        "seed": int(posterior.seed),
        "passes": problem.data.passes.count,
        "summary_bound": problem.summary_bound,
        "exact_because": problem.why_exact,
        "r_hat": drawn.mixing.r_hat,
        "ess_bulk": drawn.mixing.ess_bulk,
        "notes": "\n".join(each.text for each in notes),
        "note_codes": " ".join(each.code for each in notes),
    } | dict(posterior.facts)
    return {key: value for key, value in facts.items() if value is not None and value == value}


def as_tree(
    drawn: Draws, predictive: bool | None = False, log_likelihood: bool = False
) -> xr.DataTree:
    import xarray as xr

    problem = drawn.posterior.found.problem
    axes, facts, values = ("chain", "draw"), attributes(drawn), drawn.values()
    coords = dict(zip(axes, map(np.arange, drawn.chains.draws.shape), strict=False))
    values |= {p.name: values[p.name].astype(int) for p, _ in problem.space.free if p.integer}
    dims, own = drawn_layout(problem.reported_space, problem.model, problem.data.columns)
    variables = {name: ((*axes, *each), values[name]) for name, each in dims.items()}
    groups = {"/": xr.Dataset(attrs=stamp("posterior") | facts)}
    groups["posterior"] = xr.Dataset(variables, coords | own, facts)
    if stats := drawn.chains.stats:
        groups["sample_stats"] = xr.Dataset({k: (axes, v) for k, v in stats.items()}, coords)
    if (target := drawn.posterior.target) and target.calibration.correction is not None:
        correction = (("theta", "other_theta"), target.calibration.correction)
        labels = {"parameter": ("theta", np.array(problem.space.labels, object))}
        groups["calibration"] = xr.Dataset({"correction": correction}, labels)
    for name, traces in drawn.posterior.traces.items():
        groups[name] = xr.Dataset({key: ("iteration", trace) for key, trace in traces.items()})
    return xr.DataTree.from_dict(groups | pointwise.groups(drawn, predictive, log_likelihood))
