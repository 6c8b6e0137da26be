"""From flags to opened files and settings."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from mmd_scale.cli import parsers
from mmd_scale.cli.terminal import note, progress
from mmd_scale.errors import abridged

_MOST_NAMED = 12  # columns that a remark lists, so that it stays about a line long


@contextlib.contextmanager
def sources_of(flags: dict[str, Any], *files: str) -> Iterator[list[Any]]:
    """Yield a ``Source`` for each file, read as the flags say, with any cluster joined."""
    from mmd_scale.data.summarised import Summarised
    from mmd_scale.files.source import opened
    from mmd_scale.runtime.process import borrowed_settings

    request = _request_of(flags)
    with contextlib.ExitStack() as stack:
        if flags["scheduler"]:
            from mmd_scale.runtime import cluster

            client = stack.enter_context(cluster.running(flags["scheduler"]))
        stack.enter_context(progress())
        sources = [
            _stored_summary(file, request, len(files)) or stack.enter_context(opened(file, request))
            for file in files
        ]
        if isinstance(sources[0].data, Summarised):
            _refuse_flags_that_need_rows(flags, files)
        for source in sources:
            for remark in source.remarks:
                note(f"Note: {remark}.")
            if flags["scheduler"]:
                cluster.check(client, source.needs)
        stack.enter_context(borrowed_settings())
        yield sources


def _refuse_flags_that_need_rows(flags: dict[str, Any], files: tuple[str, ...]) -> None:
    """Refuse the flags that the first file, which is a summary, cannot serve."""
    needing_rows = ["by", "scores", "distances", "sensitivity"]
    if len(files) == 1:  # a test of two samples can be drawn from a summary
        needing_rows.append("plot")
    for flag in needing_rows:
        if flags.get(flag):
            raise ValueError(f"--{flag} needs the rows themselves, and {files[0]} is a summary")


def _request_of(flags: dict[str, Any]) -> Any:
    """Return the ``Request`` that says how to read a file, from a command's flags."""
    from mmd_scale.files.columns import Request, row_metadata_of

    given = {f.name: flags[f.name] for f in dataclasses.fields(Request) if f.name in flags}
    given |= {f"{name}s": flags.get(name) or [] for name in ("column", "covariate", "factor")}
    given["censored_cells"] = flags.get("censored_cells")
    given["missing"] = flags["missing"] or []
    truncated = parsers.truncated(flags.get("truncated"))
    given["row_metadata"] = row_metadata_of(flags | {"truncated": truncated})
    given |= {name: flags.get(name) or [] for name in ("absorb", "within")}
    given["keys"] = flags.get("by") or []
    return Request(**given)


def _stored_summary(file: str, request: Any, file_count: int) -> Any:
    """Return the ``Source`` of a stored summary, or None if the file is not one.

    Flags for reading are refused, unless there is another file to which they can apply.
    """
    from mmd_scale.data.summarised import Summarised
    from mmd_scale.files.source import Source
    from mmd_scale.runtime import locations

    if not locations.exists(f"{locations.absolute(file)}/zarr.json"):
        return None
    from mmd_scale.store import summaries

    if not summaries.is_summary(locations.absolute(file)):
        return None
    summary = summaries.read(file, Summarised)
    for option in dataclasses.fields(request) if file_count == 1 else ():
        value = getattr(request, option.name)
        is_default = value in (None, [], {}, option.default)
        if is_default or (option.name == "columns" and tuple(value) == summary.columns):
            continue
        name = next(iter(value)) if option.name == "row_metadata" else option.name
        flag = "by" if name == "keys" else name
        raise ValueError(f"{file} is a summary, so {flag} cannot be chosen any more")
    return Source(summary)


def settings_of(flags: dict[str, Any]) -> Any:
    """Return a fit's ``Settings`` from the flags. ``with_source`` adds what the file holds."""
    from mmd_scale.problems.settings import Settings, settings_from

    parsed = {
        "fixed": parsers.fixed(flags["fixed"]),
        "bandwidth": parsers.bandwidth(flags["bandwidth"]),
    }
    return settings_from(
        Settings, flags | parsed | {"nan_policy": "omit", "truncated": None, "clusters": None}
    )


def with_source(source: Any, settings: Any) -> Any:
    """Return the settings with a source's covariates, and its options for each row."""
    return dataclasses.replace(settings, covariates=source.covariates, **source.options)


def with_column_names(fit: Any, source: Any) -> Any:
    """Return the fit, told which column each option such as ``offset`` was read from.

    The fit was given those columns' values, and needs their names to find them in another table.
    """
    named = {option: text or source.named.get(option) for option, text in fit._named.items()}
    return dataclasses.replace(fit, _named=named)


def tell_count(file: str, source: Any, rows: Any) -> None:
    """Print how many of a source's surveyed ``rows`` were used and left out."""
    tell_counts(file, rows.columns and source.data.columns, rows.count, rows.left_out)


def tell_counts(file: str, columns: Any, used: int, left_out: int) -> None:
    """Print how many of a file's rows were used and left out, and which columns were read."""
    names = () if columns is None else tuple(columns)
    noun = "columns" if len(names) > 1 else "column"
    which = f" ({noun} {abridged(map(repr, names), _MOST_NAMED)})" if names else ""
    note(f"Used {used:,} rows of {file}{which}; left out {left_out:,} with a missing value.")


def matched(first: Any, second: Any) -> Any:
    """Return the second file's data, with its columns in the order of the first's.

    Dataframes only take the first's spelling of their names. Single columns and files without a
    header stay as they are. Otherwise columns that differ are refused, and so is a summary whose
    columns are in another order.
    """
    from mmd_scale.files.columns import folded

    if hasattr(first, "dtypes") and hasattr(second, "dtypes"):
        lone = {folded(name): name for name in first.columns if name not in second.columns}
        others = [name for name in second.columns if name not in first.columns]
        return second.rename(columns={name: lone.get(folded(name), name) for name in others})
    if hasattr(first, "dtypes") or hasattr(second, "dtypes"):  # whose columns go by their names
        return second
    first_names = [folded(name) for name in first.columns or ()]
    second_names = [folded(name) for name in second.columns or ()]
    if first_names == second_names or len(first_names) * len(second_names) < 2:
        return second
    if "1" in (first_names[0], second_names[0]):  # without a header, columns go by their places
        return second
    if sorted(first_names) != sorted(second_names):
        raise ValueError(
            f"the files' columns differ: {first.columns} and {second.columns}. Choose with --column"
        )
    if not hasattr(second, "values"):
        raise ValueError(f"the summary has its columns in another order: {second.columns}")
    order = [second_names.index(name) for name in first_names]
    return second._replace(values=second.values[:, order], columns=first.columns)
