"""Draws as a DataTree, laid out as ArviZ expects. "Group" here means a node of that tree.

A variable's own dimensions are those beyond chain and draw, such as a coefficient's "covariate".
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale import __version__
from mmd_scale.data.bandwidth import reported
from mmd_scale.inference.diagnostics import Mixing
from mmd_scale.models.base import Model
from mmd_scale.models.parameters import Space
from mmd_scale.notes import Note, note
from mmd_scale.posterior import priors, variances
from mmd_scale.posterior.base import Posterior
from mmd_scale.posterior.draws import Draws
from mmd_scale.results import effect_variables, pointwise, regressions, rows_apart
from mmd_scale.results.pointwise import Extras
from mmd_scale.results.state import fixed_text
from mmd_scale.store.format import stamp
from mmd_scale.types import Array

if TYPE_CHECKING:
    import xarray as xr


# The most numbers of the levels' effects that a posterior's attributes hold: 20 MB of text.
_MOST_EFFECTS = 10**6
#: The attributes by which ArviZ knows what made some draws.
LIBRARY = {"inference_library": "mmd_scale", "inference_library_version": __version__}


def own_axes(space: Space, columns: tuple[str, ...] | None) -> dict[str, Array]:
    """Return the coordinates of the free parameters' own dimensions, by dimension."""
    axes = {}
    for parameter, _ in space.free:
        names = parameter.labels or columns
        for dim, size in zip(parameter.dims, parameter.shape, strict=True):
            axes[dim] = np.array(names, object) if names and dim != "component" else np.arange(size)
    return axes


def drawn_layout(
    space: Space, model: Model, columns: tuple[str, ...] | None
) -> tuple[dict[str, tuple[str, ...]], dict[str, Array]]:
    """Return the own dimensions of each variable of a posterior, and their coordinates."""
    dims = {p.name: p.dims for p, _ in space.free}
    axes = own_axes(space, columns)
    for name, labels in variances.labels(model).items():
        dims[name] = (variances.DIMENSIONS[name],)
        axes[variances.DIMENSIONS[name]] = np.array(labels, object)
    return dims, axes


def _state(model: Model) -> dict[str, Any]:
    """Return a model's state, without the levels where they are too many for an attribute."""
    if sum(effects.loadings.size for _, effects in regressions.factors(model)) <= _MOST_EFFECTS:
        return model.state()
    return model.changed(effects=(), groupings=()).state() | {"too_many_levels": True}


def named_entries(posterior: Any) -> Iterator[tuple[str, Array]]:
    """Yield each entry of a posterior's dataset, as its label and its draws (chain, draw)."""
    for name, variable in effect_variables.without_effects(posterior).data_vars.items():
        values = variable.values.astype(float)
        axes = [variable[d].values for d in variable.dims[2:]]
        for index in np.ndindex(variable.shape[2:]):
            labels = ", ".join(str(axis[i]) for axis, i in zip(axes, index, strict=True))
            yield f"{name}[{labels}]" if index else name, values[:, :, *index]


def share_apart(posterior: Posterior) -> float:
    """Return the share of the rows that a posterior leaves out."""
    if posterior.good_rows:
        return round(1 - posterior.good_rows.kept / posterior.good_rows.total, 12)
    return rows_apart.share_apart(posterior.estimate)


def diagnostic_attributes(mixing: Mixing, notes: Sequence[Note]) -> dict[str, Any]:
    """Return the attributes that say how well some chains mixed, and what their notes are."""
    return {
        "r_hat": mixing.r_hat,
        "ess_bulk": mixing.ess_bulk,
        "notes": "\n".join(each.text for each in notes),
        "note_codes": " ".join(each.code for each in notes),
    }


def attributes(drawn: Draws, further_notes: Sequence[Note] = ()) -> dict[str, Any]:
    """Return a posterior's attributes, without those that are None or NaN."""
    posterior, problem = drawn.posterior, drawn.posterior.estimate.problem
    units = problem.model.units
    notes = [*drawn.notes, *further_notes]
    model_state = _state(problem.model)
    facts = {
        **LIBRARY,
        "model": problem.model.name,
        "fixed": fixed_text(problem.model),
        "regression": json.dumps(model_state) if "design" in model_state else None,
        "options": json.dumps(problem.named) if problem.named else None,
        "errors": posterior.estimate.kind_of_errors,
        "method": posterior.method,
        "loss": "mmd",
        "sampler": posterior.sampler.name,
        "kernel": units.kernel.name,
        "metric": problem.model.metric,
        "rung": problem.model.rung,
        "bandwidth": np.asarray(reported(problem.model.reported_bandwidth)).tolist(),
        "alpha": posterior.target.calibration.alpha if posterior.target else None,
        "n": problem.data.count,
        "left_out": problem.data.left_out,
        "contamination": share_apart(posterior),
        "events": rows_apart.events(posterior.estimate),
        "seed": int(posterior.seed),
        "passes": problem.data.passes.count,
        "summary_bound": problem.summary_bound,
        "exact_because": problem.why_exact,
        **diagnostic_attributes(drawn.mixing, notes),
        **posterior.facts,
    }
    # Only NaN differs from itself, and this test takes values of any type.
    return {key: value for key, value in facts.items() if value is not None and value == value}


def _dataset(values: dict[str, Array], drawn: Draws) -> xr.Dataset:
    """Return some of a posterior's variables, each of shape (chain, draw, ...), with their axes."""
    import xarray as xr

    problem = drawn.posterior.estimate.problem
    dims, axes = drawn_layout(problem.reported_space, problem.model, problem.data.columns)
    integers = {p.name for p, _ in problem.space.free if p.integer}
    variables = {
        name: (
            ("chain", "draw", *dims[name]),
            values[name].astype(int if name in integers else float),
        )
        for name in dims
        if name in values
    }
    chains, draws = next(iter(values.values())).shape[:2]
    used = {dim for variable_dims, _ in variables.values() for dim in variable_dims}
    coords = {"chain": np.arange(chains), "draw": np.arange(draws)} | axes
    return xr.Dataset(variables, {dim: labels for dim, labels in coords.items() if dim in used})


def _by_draw(values: Mapping[str, Array], drawn: Draws) -> xr.Dataset:
    """Return arrays with one number for each of the draws, as a dataset over (chain, draw)."""
    import xarray as xr

    chains, draws, _ = drawn.chains.draws.shape
    coords = {"chain": np.arange(chains), "draw": np.arange(draws)}
    return xr.Dataset({name: (("chain", "draw"), each) for name, each in values.items()}, coords)


def _of_the_sampler(drawn: Draws) -> dict[str, xr.Dataset]:
    """Return the groups of any statistics by draw, linear correction and traces of the tuning."""
    import xarray as xr

    groups = {}
    if drawn.chains.stats:
        groups["sample_stats"] = _by_draw(drawn.chains.stats, drawn)
    target = drawn.posterior.target
    if target and target.calibration.correction is not None:
        correction = ("theta", "other_theta"), target.calibration.correction
        labels = drawn.posterior.estimate.problem.space.labels[: len(target.centre)]
        coords = {"parameter": ("theta", np.array(labels, object))}
        groups["calibration"] = xr.Dataset({"correction": correction}, coords)
    for name, traces in drawn.posterior.traces.items():
        groups[name] = xr.Dataset({key: ("iteration", trace) for key, trace in traces.items()})
    return groups


def _of_the_prior(
    drawn: Draws, extras: Extras
) -> tuple[dict[str, xr.Dataset], priors.PriorDraws | None]:
    """Return the groups of the prior that are asked for, and any draws from it."""
    groups, draws = {}, None
    if extras.log_prior:
        groups["log_prior"] = _by_draw(priors.log_priors(drawn), drawn)
    if extras.prior_predictive:
        draws = priors.prior_draws(drawn)
        groups["prior"] = _dataset({name: each[None] for name, each in draws.values.items()}, drawn)
    return groups, draws


def as_tree(drawn: Draws, extras: Extras | None = None) -> xr.DataTree:
    """Return the draws, with the further groups that ``extras`` asks for."""
    import xarray as xr

    extras = pointwise.settled(extras or Extras(), drawn)
    remarks = []
    if effect_variables.count_numbers(drawn) > effect_variables.MOST_NUMBERS:
        remarks.append(note("many-effects", most=effect_variables.MOST_NUMBERS))
    facts = attributes(drawn, remarks)
    posterior = effect_variables.with_effects(_dataset(drawn.values(), drawn), drawn)
    groups = {
        "/": xr.Dataset(attrs=stamp("posterior") | facts),
        "posterior": posterior.assign_attrs(facts),
        **_of_the_sampler(drawn),
    }
    of_the_prior, prior_draws = _of_the_prior(drawn, extras)
    by_row = pointwise.groups(drawn, extras, facts.get("contamination", 0.0), prior_draws)
    return xr.DataTree.from_dict(groups | of_the_prior | by_row)
