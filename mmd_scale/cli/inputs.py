"""From flags to opened files and settings."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from mmd_scale.cli import options as o
from mmd_scale.cli.terminal import note, progress

_BY_ROW_OPTIONS = (
    "weights",
    "counts",
    "offset",
    "trials",
    "censored",
    "censored_to",
    "event",
    "se",
)


@contextlib.contextmanager
def sources_of(flags: dict[str, Any], *files: str) -> Iterator[list[Any]]:
    """The files, opened as the flags say, with any cluster joined and checked."""
    from mmd_scale.data.summarised import Summarised
    from mmd_scale.files.columns import Request, cluster_columns
    from mmd_scale.files.source import opened
    from mmd_scale.runtime.process import borrowed_settings

    given = {f.name: flags[f.name] for f in dataclasses.fields(Request) if f.name in flags}
    given |= {f"{name}s": flags.get(name) or [] for name in ("column", "covariate", "factor")}
    given["missing"] = flags["missing"] or []
    given["row_metadata"] = {
        name: flags[name] for name in _BY_ROW_OPTIONS if flags.get(name) is not None
    }
    given["row_metadata"] |= o.truncated(flags.get("truncated"))
    given["row_metadata"] |= cluster_columns(flags.get("clusters") or [])
    given["absorb"] = flags.get("absorb") or []
    given["keys"] = flags.get("by") or []
    request = Request(**given)
    with contextlib.ExitStack() as stack:
        if flags["scheduler"]:
            from mmd_scale.runtime import cluster

            client = stack.enter_context(cluster.running(flags["scheduler"]))
        stack.enter_context(progress())
        sources = [
            _summary(file, request, len(files)) or stack.enter_context(opened(file, request))
            for file in files
        ]
        for flag in ("by", "scores", "distances", "sensitivity", "plot")[: 4 + (len(files) == 1)]:
            if flags.get(flag) and isinstance(sources[0].data, Summarised):
                raise ValueError(f"--{flag} needs the rows themselves, and {files[0]} is a summary")
        for source in sources:
            for remark in source.remarks:
                note(f"Note: {remark}.")
            if flags["scheduler"]:
                cluster.check(client, source.needs)
        stack.enter_context(borrowed_settings())
        yield sources


def _summary(file: str, request: Any, files: int) -> Any:
    """The source that a stored summary is. Beside another file, the flags are for that one."""
    from mmd_scale.data.summarised import Summarised
    from mmd_scale.files.source import Source
    from mmd_scale.runtime import locations

    if not locations.exists(f"{locations.absolute(file)}/zarr.json"):
        return None
    from mmd_scale.store import summaries

    if not summaries.is_summary(locations.absolute(file)):
        return None
    kept = summaries.read(file, Summarised)
    for each in dataclasses.fields(request) if files == 1 else ():
        value = getattr(request, each.name)
        same = each.name == "columns" and tuple(value) == kept.columns
        if value not in (None, [], {}, each.default) and not same:
            name = (
                next(iter(value))
                if each.name == "row_metadata"
                else each.name.replace("keys", "by")
            )
            raise ValueError(f"{file} is a summary, so {name} cannot be chosen any more")
    return Source(kept, None, {}, [])


def settings_of(flags: dict[str, Any]) -> Any:
    from mmd_scale.problems.settings import Settings, settings_from

    parsed = {"fixed": o.fixed(flags["fixed"]), "bandwidth": o.bandwidth(flags["bandwidth"])}
    return settings_from(
        Settings, flags | parsed | {"nan_policy": "omit", "truncated": None, "clusters": None}
    )


def with_source(source: Any, settings: Any) -> Any:
    return dataclasses.replace(settings, covariates=source.covariates, **source.options)


def tell_count(file: str, source: Any, rows: Any) -> None:
    tell_counts(file, rows.columns and source.data.columns, rows.count, rows.left_out)


def tell_counts(file: str, columns: Any, used: int, left_out: int) -> None:
    names = () if columns is None else tuple(columns)
    which = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    which = f" ({'columns' if len(names) > 1 else 'column'} {which})" if names else ""
    note(f"Used {used:,} rows of {file}{which}; left out {left_out:,} with a missing value.")


def matched(first: Any, second: Any) -> Any:
    """The second file's columns in the order of the first's, where both name several."""
    from mmd_scale.files.columns import folded

    if hasattr(first, "dtypes") or hasattr(second, "dtypes"):  # whose columns go by their names
        return second
    a, b = ([folded(name) for name in each.columns or ()] for each in (first, second))
    if a == b or min(len(a), len(b)) < 2 or "1" in (a[0], b[0]):
        return second
    if sorted(a) != sorted(b):
        raise ValueError(
            f"the files' columns differ: {first.columns} and {second.columns}. Choose with --column"
        )
    if not hasattr(second, "values"):
        raise ValueError(f"the summary has its columns in another order: {second.columns}")
    return second._replace(
        values=second.values[:, [b.index(name) for name in a]], columns=first.columns
    )
