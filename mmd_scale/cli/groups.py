"""fit --by: a table with a line for each group."""

from __future__ import annotations

import json
import os
import re
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mmd_scale.cli import outputs
from mmd_scale.cli.inputs import sources_of, with_source
from mmd_scale.cli.terminal import note, show, table
from mmd_scale.groups import dataset
from mmd_scale.groups.tables import TableGroups
from mmd_scale.results.state import plain
from mmd_scale.store.format import stamp

_SHOWN = 30  # groups, where the whole table goes to a file


def fit(flags: dict[str, Any], settings: Any, levels: Any) -> None:
    for name in ("plot", "scores", "sensitivity"):
        if flags[name] is not None:
            raise ValueError(f"--{name} is for one fit, and cannot go with --by")
    out, overwrite = flags["out"], flags["overwrite"]
    store = out if out and out.rstrip("/").lower().endswith(".zarr") else None
    if out and not store:
        outputs.check_file(flags["file"], "--out", out, (".csv", ".parquet", ".zarr"))
    with outputs.storing(store, overwrite, "estimates") as write:
        with sources_of(flags, flags["file"]) as (source,):
            settings = with_source(source, settings)
            groups = TableGroups(source.data, source.keys, settings)
            found = dataset.fits(groups, dataset.fitter_for(groups, settings, levels, 0.95))
        write(xr.DataTree(found.assign_attrs(stamp("estimates"))))
    frame = _flat(found, list(groups.axes))
    frame = _in_order(frame[groups.sizes > 0])
    used = frame["n"].sum()
    note(
        f"Fitted {len(frame):,} groups, with {used:,} rows of {flags['file']}; left out "
        f"{groups.unlabelled:,} with a missing key, and {groups.sizes.sum() - used:,} with a "
        "missing value."
    )
    if out and not store:
        _write(frame.reset_index(), out)
    if flags["as_json"]:
        return show(json.dumps(plain(frame.reset_index().to_dict("records"))))
    held = [c.replace("_stderr", "") for c in frame if "_stderr" in c and not frame[c].any()]
    hidden = [c for c in frame if re.search("_lower|_upper", c) or c.replace("_stderr", "") in held]
    brief = frame.drop(columns=[*hidden, "note", "remark"])
    show(table(brief[:_SHOWN] if out else brief))
    if out and len(frame) > _SHOWN:
        note(f"{len(frame) - _SHOWN:,} more groups are in {out}.")


def _flat(found: xr.Dataset, keys: list[str]) -> pd.DataFrame:
    """A column for each number, such as coef[age]."""
    columns = {}
    for name, variable in found.data_vars.items():
        own = variable.dims[len(keys) :]
        for index in np.ndindex(variable.shape[len(keys) :]):
            labels = ", ".join(str(found[d].values[i]) for d, i in zip(own, index, strict=True))
            columns[f"{name}[{labels}]" if own else name] = variable.values[..., *index].ravel()
    return pd.DataFrame(columns, pd.MultiIndex.from_product([found.indexes[key] for key in keys]))


def _in_order(frame: pd.DataFrame) -> pd.DataFrame:
    """Keys are read as text, and those that are all numbers are listed by size."""

    def size(keys: pd.Index) -> pd.Index:
        numbers = pd.to_numeric(keys, errors="coerce")
        return keys if numbers.isna().any() else numbers

    return frame.sort_index(key=size)


def _write(frame: pd.DataFrame, name: str) -> None:
    if os.path.splitext(name)[1].lower() == ".parquet":
        frame.to_parquet(name, index=False)
    else:
        frame.map(_inert).rename(columns=_inert).to_csv(name, index=False, encoding="utf-8")
    note(f"Wrote {name}.")


def _inert(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    risky = isinstance(cell, str) and re.match(r"(?!-\d+(\.\d+)?\Z)(\s*[=+@-]|[\t\r])", cell)
    return f"'{cell}" if risky else cell
