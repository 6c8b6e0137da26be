"""Every group's posterior in a store, which resumes only on the data that began it."""

from __future__ import annotations

import functools
import json
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from mmd_scale.data.assembly import side_by_side
from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.design.formulas import formula_text
from mmd_scale.groups.base import Groups, Piece, check_storable
from mmd_scale.groups.dataset import tabulated
from mmd_scale.groups.fitting import Fitter
from mmd_scale.groups.sampling import GroupSampler
from mmd_scale.models.conditional import Conditional
from mmd_scale.models.custom import UserModel
from mmd_scale.regression.model import Regression
from mmd_scale.results.state import plain
from mmd_scale.store import format, grid, lease, migrations
from mmd_scale.store.axes import encode_axis
from mmd_scale.store.losses import DONE
from mmd_scale.store.reading import open_draws

# The most groups that are written to a store together.
_GROUPS_TO_A_BATCH = 16


def stored_posteriors(
    groups: Groups, sampler: GroupSampler, facts: dict[str, Any], location: str, overwrite: bool
) -> xr.DataTree:
    """Sample the groups that the store at ``location`` lacks, and return all of its draws."""
    if not groups.axes:
        raise ValueError("out is for several groups, and data has no dimension but dim")
    check_storable(groups)
    if not overwrite and _has_one_bandwidth(location, len(groups.axes)):
        sampler = replace(sampler, one_bandwidth=True)
    encoded = {name: encode_axis(name, axis) for name, axis in groups.axes.items()}
    variables = {k: v._replace(dims=(*encoded, *v.dims)) for k, v in sampler.variables.items()}
    draws_per_group = sampler.sampling.chains * sampler.sampling.draws
    numbers_per_group = draws_per_group * sampler.fitter.layout.space.size
    layout = grid.Layout(
        "groups",
        {name: values for name, (values, _) in encoded.items()},
        sampler.axes,
        min(_GROUPS_TO_A_BATCH, max(1, 2**22 // numbers_per_group)),
        variables,
        _recorded(sampler),
        attributes=facts,
        axis_attributes={name: attributes for name, (_, attributes) in encoded.items()},
        fingerprint=fingerprint(groups.contents(), _callers_values(groups, sampler.fitter)),
        had_this_data=functools.partial(_had_these_rows, groups, sampler.fitter),
    )
    with lease.writing(location) as earlier, earlier.anew(overwrite) as held:
        layout = _on_earlier_axes(groups, layout, held.store)
        store = grid.Grid.prepared(held, layout)
        batches = list(grid.pending(held.store, layout))
        cells = (np.ravel_multi_index((*b.leading, b.last), groups.shape) for b in batches)
        plan = list(map(groups.codes_at, cells))
        sampler.run(groups, plan, functools.partial(_written, sampler, store), batches)
    return open_draws(location)


def _has_one_bandwidth(location: str, keys: int) -> bool:
    """Return whether there is a store of groups with so many keys, and one bandwidth for each."""
    metadata = format.root(location)
    if not (metadata and format.committed(metadata) and metadata["attributes"]["kind"] == "groups"):
        return False
    return bool(format.group(location)["sample_stats/bandwidth"].ndim == keys)


def _callers_values(groups: Groups, fitter: Fitter) -> Any:
    """Return the design, if a formula uses the caller's own functions, which may have changed.

    It is in single precision, since the last digits of a function differ between machines.
    """
    model = fitter.model
    if not isinstance(model, Regression):
        return None
    variables = (
        v for each in model.predictors if each.design for v in each.design.variables.values()
    )
    if not any(each.expression.context for each in variables):
        return None
    table = groups.example(fitter.settings)[0]
    return side_by_side(model.columns(table, None))[0].astype(np.float32)


def _on_earlier_axes(groups: Groups, layout: grid.Layout, location: str) -> grid.Layout:
    """Return the layout with keys as text, where a store of format 2 has them so."""
    metadata = format.root(location)
    if not format.committed(metadata) or not metadata:
        return layout
    if metadata["attributes"]["kind"] != "groups" or "fingerprint" in metadata["attributes"]:
        return layout
    axes = {
        name: axis.to_numpy() if axis.dtype.kind in "iuf" else np.array(list(map(str, axis)))
        for name, axis in groups.axes.items()
    }
    return replace(layout, axes=axes, axis_attributes={})


def _had_these_rows(groups: Groups, fitter: Fitter, location: str, attributes: Any) -> bool:
    """Return whether a store of format 2 was made from these rows.

    Its digest saw no order, signs or names, so each group's estimate must lie among its draws too.
    """
    if migrations.stored_digest(attributes) != groups.earlier_digest():
        return False
    prior = json.loads(attributes["configuration"]).get("prior")  # which may pull draws away
    stored = format.group(location)
    table = tabulated(groups, fitter, np.arange(len(groups.sizes)))
    done = stored[DONE][...].ravel()[groups.cells] & (table.texts[:, 1] == "")
    for k, (_, parameter, place) in enumerate(fitter.entries):
        if f"posterior/{parameter.name}" not in stored or parameter.uniform_on:
            continue
        for code in np.flatnonzero(done)[:_GROUPS_TO_A_BATCH]:
            cell = np.unravel_index(groups.cells[code], groups.shape)
            draws = stored[f"posterior/{parameter.name}"][(*cell, slice(None), slice(None), *place)]
            lower, upper = table.estimates[code, k, 2:]
            if not prior and (draws.max() < lower or draws.min() > upper):
                return False
    return True


def _written(
    sampler: GroupSampler, store: grid.Grid, piece: Piece, seeds: Any, known: Any, batch: grid.Batch
) -> None:
    """Sample a piece's groups, and write their results to the store as one batch."""
    store.write(batch, sampler.of_piece(piece, seeds, known), [""] * len(batch.last))


def _recorded(sampler: GroupSampler) -> dict[str, Any]:
    """Return, as plain values, the settings that must stay the same for the life of a store."""
    given = vars(sampler.fitter.settings) | vars(sampler.sampling)
    laws = (sampler.sampling.prior or {}).items()
    given["prior"] = {name: _described(law) for name, law in laws}
    if isinstance(given["model"], UserModel | Conditional):
        given["definition"] = given["model"].fingerprint()
    given["model"] = sampler.fitter.model.name
    given["formula"] = formula_text(given["formula"])
    return dict(plain({key: value for key, value in given.items() if value is not None}))


def _described(law: Any) -> Any:
    """Return a prior's family and numbers, without the address that its ``repr`` may hold."""
    if hasattr(law, "dist"):
        return [law.dist.name, law.args, law.kwds]
    if " at 0x" not in repr(law):
        return repr(law)
    numbers = {k: v for k, v in vars(law).items() if np.asarray(v).dtype.kind in "biuf"}
    return [type(law).__name__, numbers]
