"""fit --by: a table with a line for each group."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mmd_scale.cli import outputs, tables
from mmd_scale.cli.inputs import sources_of, with_source
from mmd_scale.cli.terminal import json_key, note, show, table
from mmd_scale.data.levels import sorted_levels
from mmd_scale.groups import dataset
from mmd_scale.groups.base import check_storable
from mmd_scale.groups.tables import TableGroups
from mmd_scale.results.state import plain
from mmd_scale.store.axes import encode_axis
from mmd_scale.store.format import stamp

_SHOWN = 30  # groups, about a screen of them, where the whole table goes to a file
_MOST_REASONS = 3  # for groups without an estimate, which tend to share theirs
_LEVEL = 0.95  # of the intervals
#: The flags that cannot go with --by.
_FOR_ONE_FIT = (
    *("plot", "scores", "distances", "sensitivity"),
    *("save", "test_terms", "contrast", "plot_terms"),
)


def fit(flags: dict[str, Any], settings: Any, probabilities: Any) -> None:
    """Fit each group, and print or write their table, with the quantiles at any probabilities."""
    for name in _FOR_ONE_FIT:
        if flags[name] is not None and flags[name] is not False:
            raise ValueError(f"--{name.replace('_', '-')} is for one fit, and cannot go with --by")
    out, overwrite = flags["out"], flags["overwrite"]
    store = out if out and out.rstrip("/").lower().endswith(".zarr") else None
    if out and not store:
        outputs.check_file("--out", out, (".csv", ".parquet", ".zarr"))
    outputs.check([flags["file"]], {"--out": out})
    with outputs.storing(store, overwrite, "estimates") as write:
        with sources_of(flags, flags["file"]) as (source,):
            settings = with_source(source, settings)
            groups = TableGroups(source.data, source.keys, settings)
            fitter = dataset.fitter_for(groups, settings, probabilities, _LEVEL)
            dataset.check_names(groups, fitter)
            if store:
                check_storable(groups)
            results = dataset.by_group(groups, fitter)
        if store:
            write(xr.DataTree(_storable(groups, dataset.as_dataset(groups, fitter, results))))
    ordered = [getattr(dtype, "ordered", False) for dtype in source.keys.dtypes]
    frame = _as_table(groups, results, dataset.own_coordinates(fitter), ordered)
    used = frame["n"].sum()
    with_gaps = f", and {groups.sizes.sum() - used:,} with a missing value"
    note(
        f"Fitted {len(frame):,} groups, with {used:,} rows of {flags['file']}; left out "
        f"{groups.unlabelled:,} with a missing key{'' if flags['counts'] else with_gaps}."
    )
    for reason in frame["note"][~frame["converged"]].unique()[:_MOST_REASONS]:
        note(f"Note on some groups: {reason}.")
    if out and not store:
        tables.write([frame.reset_index()], out)
        note(f"Wrote {out}.")
    if flags["as_json"]:
        return show(json.dumps(plain(frame.reset_index().to_dict("records")), default=json_key))
    brief = _for_the_terminal(frame)
    show(table(brief[:_SHOWN] if out else brief))
    if out and len(frame) > _SHOWN:
        note(f"{len(frame) - _SHOWN:,} more groups are in {out}.")


def _for_the_terminal(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the table without intervals, notes and held parameters, whose errors are all 0."""
    hidden = ["note", "remark"]
    for name in frame.columns:
        parameter, bracket, label = name.partition("[")
        error, lower, upper = (
            f"{parameter}_{kind}{bracket}{label}" for kind in ("stderr", "lower", "upper")
        )
        if error in frame:
            hidden += [lower, upper] if frame[error].any() else [name, error, lower, upper]
    return frame.drop(columns=hidden)


def _storable(groups: TableGroups, results: xr.Dataset) -> xr.Dataset:
    """Return the results with their keys in types that zarr holds, and the format's stamp."""
    axes = {name: (name, *encode_axis(name, axis)) for name, axis in groups.axes.items()}
    return results.assign_coords(axes).assign_attrs(stamp("estimates"))


def _as_table(
    groups: TableGroups, variables: dataset.Variables, coords: dict[str, Any], ordered: list[bool]
) -> pd.DataFrame:
    """Return a line for each group, and a column for each number, such as coef[age].

    ``coords`` label the variables' own dimensions. ``ordered`` says of each key whether it is an
    ordered category, whose lines then follow the order of its levels.
    """
    columns = {}
    for name, (dims, values) in variables.items():
        for index in np.ndindex(values.shape[1:]):
            places = zip(dims, index, strict=True)
            labels = ", ".join(str(coords[d][i] if d in coords else i) for d, i in places)
            columns[f"{name}[{labels}]" if dims else name] = values[:, *index]
    axes = zip(groups.labels(), groups.axes.values(), ordered, strict=True)
    keys = [
        pd.Categorical(labels, levels, ordered=True) if is_ordered else labels
        for labels, levels, is_ordered in axes
    ]
    frame = pd.DataFrame(columns, pd.MultiIndex.from_arrays(keys, names=list(groups.axes)))
    return frame.sort_index(key=_sort_keys)


def _sort_keys(keys: pd.Index) -> pd.Index:
    """Return keys to sort by. Those of a text file are text, even if they are all numbers."""
    if not all(isinstance(key, str) for key in keys) or keys.dtype == "category":
        return keys
    return pd.CategoricalIndex(keys, sorted_levels(keys.unique().tolist()), ordered=True)
