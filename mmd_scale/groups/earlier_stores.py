"""What lets a store of groups that an earlier release began be finished by this one."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.groups.base import Groups
from mmd_scale.groups.dataset import tabulated
from mmd_scale.groups.fitting import NOTE_CODES, Fitter
from mmd_scale.store import format, grid, migrations
from mmd_scale.store.format import DONE

_CHECKED_GROUPS = 16  # a round limit on those whose stored draws are read and checked


def _attributes(location: str) -> dict[str, Any] | None:
    """Return the root attributes of a committed store of groups, or None if there is none."""
    metadata = format.root(location)
    if not (metadata and format.committed(metadata) and metadata["attributes"]["kind"] == "groups"):
        return None
    return metadata["attributes"]


def has_one_bandwidth(location: str, key_count: int) -> bool:
    """Return whether a store holds one bandwidth for each group, and not one for each column.

    The result is False where there is no store of groups.
    """
    if _attributes(location) is None:
        return False
    return bool(format.group(location)["sample_stats/bandwidth"].ndim == key_count)


def on_earlier_axes(groups: Groups, layout: grid.Layout, location: str) -> grid.Layout:
    """Return the layout, with labels other than numbers as text if the store is of format 2."""
    attributes = _attributes(location)
    if attributes is None or "fingerprint" in attributes:  # which came with format 3
        return layout
    axes = {
        name: axis.to_numpy() if axis.dtype.kind in "iuf" else np.array(list(map(str, axis)))
        for name, axis in groups.axes.items()
    }
    return replace(layout, axes=axes, axis_attributes={})


def had_these_rows(groups: Groups, fitter: Fitter, location: str, attributes: Any) -> bool:
    """Return whether a store of format 2 was made from these rows.

    Its digest can miss a change of the rows' order, signs or names, so the groups are also fitted
    again. For the first few that are done and have no warning, each confidence interval must
    overlap the range of the stored draws, unless there was a prior.
    """
    if migrations.stored_digest(attributes) != groups.earlier_digest():
        return False
    prior = json.loads(attributes["configuration"]).get("prior")  # which may pull draws away
    stored = format.group(location)
    table = tabulated(groups, fitter, np.arange(len(groups.sizes)))
    comparable = stored[DONE][...].ravel()[groups.cells] & (table.texts[:, NOTE_CODES] == "")
    for k, (_, parameter, place) in enumerate(fitter.entries):
        if f"posterior/{parameter.name}" not in stored or parameter.uniform_on:
            continue
        for code in np.flatnonzero(comparable)[:_CHECKED_GROUPS]:
            cell = np.unravel_index(groups.cells[code], groups.shape)
            draws = stored[f"posterior/{parameter.name}"][(*cell, slice(None), slice(None), *place)]
            lower, upper = table.estimates[code, k, 2:]
            if not prior and (draws.max() < lower or draws.min() > upper):
                return False
    return True
