"""Whether inputs hold the same rows in the same order, as far as their labels tell.

Rows are paired by position. Inputs that carry an index or a coordinate must agree in it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
import numpy as np

from mmd_scale.data.fingerprints import SequenceHash, hash_values
from mmd_scale.data.frames import POSITIONAL, is_a

if TYPE_CHECKING:
    import pandas as pd

_TILE = 2**20  # row numbers that are hashed at a time, which take 8 MB


class _Labels(NamedTuple):
    """The hash of an index, and whether it only counts rows, as the default one does."""

    sequence: SequenceHash
    counts_rows: bool

    @classmethod
    def of(cls, index: pd.Index) -> _Labels:
        import pandas as pd

        return cls(SequenceHash.of(hash_values(index)), index.equals(pd.RangeIndex(len(index))))

    @classmethod
    def joined(cls, parts: Sequence[_Labels]) -> _Labels:
        """Return the labels of consecutive partitions, each of which may count its rows from 0."""
        import pandas as pd

        sequence = SequenceHash.joined([part.sequence for part in parts])
        if all(part.counts_rows for part in parts):
            return cls(sequence, True)
        row_numbers = pd.RangeIndex(sequence.length)
        tiles = (row_numbers[start : start + _TILE] for start in range(0, sequence.length, _TILE))
        counting = SequenceHash.joined([cls.of(tile).sequence for tile in tiles])
        return cls(sequence, sequence == counting)

    def agree(self, other: _Labels) -> bool:
        """Return whether rows with these two indexes may be paired by position.

        An index that only counts rows clashes only with its own numbers in another order.
        """
        if self.sequence == other.sequence or (self.counts_rows and other.counts_rows):
            return True
        counted = self.counts_rows or other.counts_rows
        return counted and self.sequence.unordered != other.sequence.unordered


def is_lazy_frame(value: Any) -> bool:
    """Return whether a value is a Dask DataFrame or Series."""
    return is_a(value, "dask.dataframe", "DataFrame", "Series")


def of_one_table(first: Any, second: Any) -> bool:
    """Return whether two Dask dataframes share some tasks, and have equally many partitions.

    Their partitions then hold the same rows, provided that their indexes agree.
    """
    return (
        is_lazy_frame(first)
        and is_lazy_frame(second)
        and first.npartitions == second.npartitions
        and not set(first.dask).isdisjoint(second.dask)
    )


def map_partitions(function: Callable[..., Any], *frames: Any) -> list[Any]:
    """Return lazy results of any type, one for each partition of frames from one table."""
    lazy = frames[0].map_partitions(
        function, *frames[1:], meta=frames[0]._meta, enforce_metadata=False
    )
    return list(lazy.to_delayed())


def row_labels(source: Any) -> pd.Index | None:
    """Return the index of a pandas table or of a DataArray's rows, or None if there is none."""
    if is_a(source, "pandas", "DataFrame", "Series"):
        return None if source.attrs.get(POSITIONAL) else source.index
    if is_a(source, "xarray", "DataArray") and source.ndim:
        return source.indexes.get(source.dims[0])
    return None


def check_lengths(lengths: Mapping[str, int]) -> None:
    """Refuse inputs whose numbers of rows, given by name, are not all equal."""
    if not lengths:
        return
    (first, count), *others = lengths.items()
    for name, length in others:
        if length != count:
            raise ValueError(
                f"mismatched lengths: {first} has {count:,} rows and {name} {length:,}"
            )


def check_rows(sources: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Refuse sources, given by name, whose lengths or labels disagree.

    Return the lengths of each Dask dataframe's partitions, found in the same read as its labels.
    """
    _check_dimensions(sources)
    lazy_frames = {name: source for name, source in sources.items() if is_lazy_frame(source)}
    tasks = {
        name: [dask.delayed(_Labels.of)(part) for part in frame.index.to_delayed()]
        for name, frame in lazy_frames.items()
    }
    (partition_labels,) = dask.compute(tasks) if tasks else ({},)
    lengths = {
        name: tuple(part.sequence.length for part in partitions)
        for name, partitions in partition_labels.items()
    }
    index_or_none = {name: row_labels(source) for name, source in sources.items()}
    indexes = {name: index for name, index in index_or_none.items() if index is not None}
    sizes = {k: len(v) for k, v in indexes.items()} | {k: sum(v) for k, v in lengths.items()}
    check_lengths({name: sizes[name] for name in sources if name in sizes})
    _check_labels(sources, indexes, partition_labels)
    return lengths


def _check_labels(
    sources: Mapping[str, Any],
    indexes: Mapping[str, Any],
    partition_labels: Mapping[str, Sequence[_Labels]],
) -> None:
    """Refuse sources whose ``indexes`` in memory, or whose partitions' labels, disagree.

    pandas tables are compared directly. Only the first is then hashed, to compare with the others.
    """
    tables = [name for name in indexes if not is_a(sources[name], "xarray", "DataArray")]
    for name in tables[1:]:
        if not indexes[name].equals(indexes[tables[0]]):
            raise _disagreement(tables[0], name)
    to_hash = {name: index for name, index in indexes.items() if name not in tables[1:]}
    if len(to_hash) + len(partition_labels) < 2:
        return
    labels = {name: _Labels.of(index) for name, index in to_hash.items()}
    labels |= {name: _Labels.joined(partitions) for name, partitions in partition_labels.items()}
    for first, second in itertools.combinations([name for name in sources if name in labels], 2):
        if not labels[first].agree(labels[second]):
            raise _disagreement(first, second)


def _check_dimensions(sources: Mapping[str, Any]) -> None:
    """Refuse DataArrays if the only dimension of one is a later dimension of another."""
    arrays = {k: v for k, v in sources.items() if is_a(v, "xarray", "DataArray") and v.ndim}
    for (first, one), (name, other) in itertools.permutations(arrays.items(), 2):
        if one.ndim == 1 and one.dims[0] in other.dims[1:]:
            raise ValueError(
                f"{first} has its rows along the coordinate {one.dims[0]!r}, and {name} has the "
                f"dimensions {other.dims}: transpose it, so that the rows come first"
            )


def _disagreement(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} and {second} have different indexes or coordinates: align them, or pass arrays"
    )


def in_column_order(name: str, value: Any, columns: Sequence[str] | None) -> Any:
    """Return values that are labelled by column as an array in the order of the data's columns.

    Anything without labels, and anything for data without names, is left in its own order.
    """
    if is_a(value, "xarray", "DataArray") and value.indexes:
        value = value.to_pandas()
    if not is_a(value, "pandas", "Series", "DataFrame"):
        return value
    values = value.to_numpy()
    if not columns:
        return values
    for axis, index in enumerate(value.axes):
        labels = list(map(str, index))
        if sorted(labels) == sorted(columns):
            values = np.take(values, [labels.index(column) for column in columns], axis)
        elif labels != list(map(str, range(len(labels)))):
            raise ValueError(f"{name} has the labels {labels}, and the columns are {columns}")
    return values
