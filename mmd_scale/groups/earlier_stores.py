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


def has_one_bandwidth(location: str, keys: int) -> bool:
    """Return whether there is a store of groups with so many keys, and one bandwidth for each."""
    metadata = format.root(location)
    if not (metadata and format.committed(metadata) and metadata["attributes"]["kind"] == "groups"):
        return False
    return bool(format.group(location)["sample_stats/bandwidth"].ndim == keys)


def on_earlier_axes(groups: Groups, layout: grid.Layout, location: str) -> grid.Layout:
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


def had_these_rows(groups: Groups, fitter: Fitter, location: str, attributes: Any) -> bool:
    """Return whether a store of format 2 was made from these rows.

    Its digest saw no order, signs or names, so the groups are fitted again. For the first few that
    are done and have no doubts, each interval must overlap the range of the stored draws, unless
    there was a prior.
    """
    if migrations.stored_digest(attributes) != groups.earlier_digest():
        return False
    prior = json.loads(attributes["configuration"]).get("prior")  # which may pull draws away
    stored = format.group(location)
    table = tabulated(groups, fitter, np.arange(len(groups.sizes)))
    done = stored[DONE][...].ravel()[groups.cells] & (table.texts[:, NOTE_CODES] == "")
    for k, (_, parameter, place) in enumerate(fitter.entries):
        if f"posterior/{parameter.name}" not in stored or parameter.uniform_on:
            continue
        for code in np.flatnonzero(done)[:_CHECKED_GROUPS]:
            cell = np.unravel_index(groups.cells[code], groups.shape)
            draws = stored[f"posterior/{parameter.name}"][(*cell, slice(None), slice(None), *place)]
            lower, upper = table.estimates[code, k, 2:]
            if not prior and (draws.max() < lower or draws.min() > upper):
                return False
    return True
