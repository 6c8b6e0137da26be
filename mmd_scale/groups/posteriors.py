"""Every group's posterior, in memory or in a store that resumes."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import xarray as xr

from mmd_scale.groups.base import GROUPS_TO_A_TASK, Groups
from mmd_scale.groups.dataset import check_names, warn_by_cause
from mmd_scale.groups.fitting import EMPTY, Fitter
from mmd_scale.groups.sampling import GroupSampler
from mmd_scale.groups.spreading import spread
from mmd_scale.groups.storing import GROUPS_TO_A_BATCH, stored_posteriors
from mmd_scale.posterior.sampling import Sampling
from mmd_scale.results.state import fixed_text
from mmd_scale.runtime import locations
from mmd_scale.store import format
from mmd_scale.types import Array

# The ``cost`` of one group's posterior in ``plan_tasks``, at which a task has at most as many
# groups as are written to a store together.
_SAMPLING_COST = GROUPS_TO_A_TASK // GROUPS_TO_A_BATCH


def posteriors(
    groups: Groups, fitter: Fitter, sampling: Sampling, out: Any, overwrite: bool
) -> xr.DataTree:
    """Return every group's posterior as one DataTree, written to the store ``out`` if given."""
    sampler = GroupSampler(fitter, sampling)
    space = fitter.layout.space
    sampling.check(space, fitter.model, fitter.columns)
    sampling.check_with(fitter.settings)
    variable_names = [path.partition("/")[2] for path in sampler.variables]  # of "node/name"
    check_names(groups, fitter, [*sampler.axes, *variable_names])
    attributes = {
        "model": fitter.model.name,
        "method": sampling.method,
        "kernel": fitter.settings.kernel,
        "fixed": fixed_text(fitter.model),
        "options": json.dumps(fitter.named),
    }
    if out is None:
        if overwrite:
            raise ValueError("overwrite is for a store: give out too")
        sampling.check_size(space.size * len(groups.sizes), "Give out= to write them to a store")
        tree, note_codes = _in_memory(groups, sampler, attributes)
    else:
        location = locations.absolute(out)
        tree = stored_posteriors(groups, sampler, attributes, location, overwrite)
        codes_by_cell = format.group(location)["sample_stats/note_codes"][...].ravel()
        note_codes = codes_by_cell[groups.cells]
    warn_by_cause(groups, note_codes)
    return tree


def _in_memory(
    groups: Groups, sampler: GroupSampler, attributes: dict[str, Any]
) -> tuple[xr.DataTree, Array]:
    """Return the posteriors, and each group's note codes."""
    plan = groups.plan_tasks(np.arange(len(groups.sizes)), _SAMPLING_COST)
    parts = sampler.run(groups, plan, sampler.of_piece)
    order = np.argsort(np.concatenate(plan))
    values = {path: np.concatenate([part[path] for part in parts])[order] for path in parts[0]}
    nodes = {"/": xr.Dataset(attrs=format.stamp("groups") | attributes)}
    blank = sampler.blank(EMPTY)
    for path, variable in sampler.variables.items():
        node, name = path.split("/")
        coords = {**groups.coords, **{dim: sampler.axes[dim] for dim in variable.dims}}
        on_the_grid = spread(groups, values[path], blank[path])
        variable_values = xr.Variable((*groups.axes, *variable.dims), on_the_grid)
        dataset = nodes.get(node, xr.Dataset())
        nodes[node] = dataset.assign({name: variable_values}).assign_coords(coords)
    return xr.DataTree.from_dict(nodes), values["sample_stats/note_codes"]
