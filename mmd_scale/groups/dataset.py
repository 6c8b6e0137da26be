"""Every group's estimate, as one Dataset."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from mmd_scale.groups.base import HUGE, Groups
from mmd_scale.groups.fitting import BANDWIDTHS, CONVERGED, COUNT, NOTE_CODES, TEXTS, Fitter, Table
from mmd_scale.groups.grids import GridGroups
from mmd_scale.groups.spreading import spread
from mmd_scale.groups.tables import TableGroups
from mmd_scale.notes import note, warn_of
from mmd_scale.problems.settings import Settings
from mmd_scale.results.tree import own_axes
from mmd_scale.runtime.execution import serial
from mmd_scale.types import Array, MaybeLazyArray

#: By name: a variable's own dimensions, and its values after the groups' axes.
Variables = dict[str, tuple[tuple[str, ...], Any]]
# The endings of the names of a parameter's variables: estimate, standard error and interval.
_SUFFIXES = "", "_stderr", "_lower", "_upper"
# Roughly how many times as long a small group takes to fit by itself as together with others.
_UNSTACKED_COST = 32
# A shared bandwidth is the median of at most this many groups' own, and so within a few per cent.
_GROUPS_FOR_A_BANDWIDTH = 256


def grouped(data: Any, by: Any, dim: Any, settings: Settings) -> Groups:
    """Return a table's groups ``by`` some keys, or a DataArray's cells with rows on ``dim``."""
    if (by is None) == (dim is None):
        raise ValueError("give either by, for a table's keys, or dim, for a DataArray's rows")
    return GridGroups(data, dim, settings) if by is None else TableGroups(data, by, settings)


def fitter_for(groups: Groups, settings: Settings, probabilities: Array, level: float) -> Fitter:
    """Return the groups' Fitter. A "shared" bandwidth becomes the median of the groups' own."""
    if not (isinstance(settings.bandwidth, str) and settings.bandwidth == "shared"):
        return Fitter.of(groups, settings, probabilities, level)
    if settings.metric not in (None, "response"):
        raise ValueError(
            f"bandwidth='shared' is in the response's units, and cannot go with "
            f"metric={settings.metric!r}"
        )
    own_bandwidths = replace(settings, bandwidth="robust", metric="response")
    trial_fitter = Fitter.of(groups, own_bandwidths, np.empty(0), level)
    codes = np.flatnonzero(groups.sizes)
    step = math.ceil(len(codes) / _GROUPS_FOR_A_BANDWIDTH)
    widths = tabulated(groups, trial_fitter, codes[::step]).facts[:, BANDWIDTHS]
    widths = widths[~np.isnan(widths).any(axis=1)]
    if not len(widths):
        raise ValueError("bandwidth='shared' found no group that can be fitted: give a number")
    return Fitter.of(
        groups, replace(settings, bandwidth=np.median(widths, 0)), probabilities, level
    )


def tabulated(groups: Groups, fitter: Fitter, codes: Array) -> Table:
    """Fit the groups in ``codes``, and return a Table in which all other groups are blank."""
    table = fitter.blank(len(groups.sizes))
    huge = groups.sizes[codes] > HUGE
    plan = groups.plan_tasks(codes[~huge], 1 if fitter.longest_stacked else _UNSTACKED_COST)
    tables = groups.run_tasks("fit-groups", fitter.table, plan)
    for task_codes, part in zip(plan, tables, strict=True):
        for column, part_column in zip(table, part, strict=True):
            column[task_codes] = part_column
    for code in codes[huge]:
        fitter.write_one(table, code, groups.alone(code, fitter.settings), groups.sizes[code])
    return table


def fits(groups: Groups, fitter: Fitter) -> xr.Dataset:
    """Return every group's estimate over the groups' axes. A chunked grid stays lazy."""
    check_names(groups, fitter)
    if isinstance(groups, GridGroups) and groups.lazy and groups.shape:
        variables = _variables(fitter, groups.shape, *_lazy_table(groups, fitter))
        return _dataset(groups, fitter, variables)
    return as_dataset(groups, fitter, by_group(groups, fitter))


def by_group(groups: Groups, fitter: Fitter) -> Variables:
    """Return the estimates with one first axis, of the groups that exist."""
    table = tabulated(groups, fitter, np.arange(len(groups.sizes)))
    warn_by_cause(groups, table.texts[:, NOTE_CODES])
    return _variables(fitter, groups.sizes.shape, *table)


def as_dataset(groups: Groups, fitter: Fitter, variables: Variables) -> xr.Dataset:
    """Return the variables of ``by_group`` over the groups' axes, blank where there is no group."""
    blank_variables = _variables(fitter, (1,), *fitter.blank(1))
    blanks = {name: values for name, (_, values) in blank_variables.items()}
    on_axes = {
        name: (dims, spread(groups, values, blanks[name]))
        for name, (dims, values) in variables.items()
    }
    return _dataset(groups, fitter, on_axes)


def warn_by_cause(groups: Groups, note_codes: Iterable[str]) -> None:
    """Give one warning for all the groups, from the note codes of each.

    Each of the ``note_codes`` is one group's, joined by spaces. Only its first code is counted.
    A label that no row has counts as an empty group. A mere combination of labels does not.
    """
    causes = collections.Counter(each.partition(" ")[0] for each in note_codes)
    pairs = zip(groups.axes.values(), groups.labels(), strict=True)
    unused_labels = sum(len(set(axis)) - len(set(used)) for axis, used in pairs)
    causes += collections.Counter(empty=unused_labels)
    total = causes.total()
    causes.pop("", 0)  # the groups that have no warning
    if causes:
        counts = ", ".join(f"{count:,} {code}" for code, count in causes.most_common())
        warn_of([note("groups", count=causes.total(), total=total, causes=counts)])


def _lazy_table(groups: GridGroups, fitter: Fitter) -> list[Any]:
    """Return a Table's three arrays over the grid's axes, as Dask arrays that fit on demand."""
    import dask.array as da

    blank = fitter.blank(0)
    axis_count = len(groups.shape)
    core_dims = [
        "(row,column)" if a.ndim > axis_count + 1 else "(row)" for a in groups.arrays.values()
    ]
    entry_count, statistic_count = blank.estimates.shape[1:]
    sizes = {"entry": entry_count, "statistic": statistic_count}
    sizes |= {"fact": blank.facts.shape[1], "text": blank.texts.shape[1]}
    return list(
        da.apply_gufunc(
            functools.partial(_fit_chunk, groups.piece_maker(), fitter, axis_count),
            ",".join(core_dims) + "->(entry,statistic),(fact),(text)",
            *groups.arrays.values(),
            output_dtypes=[a.dtype for a in blank],
            output_sizes=sizes,
            allow_rechunk=True,
        )
    )


def _fit_chunk(
    make_piece: Any, fitter: Fitter, axis_count: int, *arrays: Array
) -> tuple[Array, ...]:
    """Return a Table's arrays for one chunk, whose first ``axis_count`` axes are of cells."""
    shape = arrays[0].shape[:axis_count]
    flat = (a.reshape(-1, *a.shape[axis_count:]) for a in arrays)
    with serial():
        table = fitter.table(make_piece(np.arange(math.prod(shape)), *flat))
    return tuple(a.reshape(*shape, *a.shape[1:]) for a in table)


def variable_name(parameter: str) -> str:
    """Return a parameter's name in the Dataset, where ``n`` is taken by the number of rows."""
    return "n_parameter" if parameter == "n" else parameter


def check_names(groups: Groups, fitter: Fitter, result_names: Iterable[str] = ()) -> None:
    """Refuse a key or a coordinate whose name the result needs.

    By default ``result_names`` are those of the estimates' variables and dimensions.
    """
    needed = result_names or [*_variables(fitter, (1,), *fitter.blank(1)), *own_coordinates(fitter)]
    clashes = sorted({*groups.axes, *groups.coords} & set(needed))
    if clashes:
        raise ValueError(f"the result needs the name {clashes[0]!r}: rename that key or coordinate")


def own_coordinates(fitter: Fitter) -> dict[str, Array]:
    """Return the labels of the estimates' own dimensions."""
    coords = own_axes(fitter.layout.space, fitter.columns)
    return coords | ({"probability": fitter.probabilities} if len(fitter.probabilities) else {})


def _variables(
    fitter: Fitter,
    shape: tuple[int, ...],
    estimates: MaybeLazyArray,
    facts: MaybeLazyArray,
    texts: MaybeLazyArray,
) -> Variables:
    """Return a Table's three arrays as named variables. ``shape`` is that of the groups' axes."""
    reported = [(variable_name(p.name), p.dims, p.shape) for p in fitter.layout.space.parameters]
    if len(fitter.probabilities):
        reported.append(("quantiles", ("probability",), fitter.probabilities.shape))
    variables: Variables = {}
    first = 0
    for name, dims, own_shape in reported:
        for k, suffix in enumerate(_SUFFIXES):
            values = estimates[..., first : first + math.prod(own_shape), k]
            variables[name + suffix] = dims, values.reshape((*shape, *own_shape))
        first += math.prod(own_shape)
    variables["n"] = (), facts[..., COUNT].astype(int)
    variables["converged"] = (), facts[..., CONVERGED] > 0
    bandwidths = facts[..., BANDWIDTHS]
    if fitter.several_bandwidths:
        variables["bandwidth"] = ("column",), bandwidths
    else:
        variables["bandwidth"] = (), bandwidths[..., 0]
    return variables | {name: ((), texts[..., k]) for k, name in enumerate(TEXTS)}


def _dataset(groups: Groups, fitter: Fitter, variables: Variables) -> xr.Dataset:
    """Return variables that already have the groups' axes as a Dataset, with their labels."""
    named = {name: ((*groups.axes, *dims), values) for name, (dims, values) in variables.items()}
    attrs = {"model": fitter.model.name, "kernel": fitter.settings.kernel, "level": fitter.level}
    return xr.Dataset(named, {**groups.coords, **own_coordinates(fitter)}, attrs)
