"""A column of any type, cut into a few cells. The last cell holds its gaps: the missing values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from mmd_scale.arrays import TINY
from mmd_scale.types import Array

Kind = Literal["numbers", "dates", "labels"]
# The counts here are round choices, which trade a test's power against its time and memory.
# The edges' levels are a quarter of a normal score apart, so that the tails have their own cells.
_LEVELS = ndtr(np.linspace(-3, 3, 25))
_LEAST_ROWS = 5  # that a label needs in the sample for a cell of its own, as in Pearson's test
# The other labels are hashed into this many cells if they were seen twice, and as many more if not.
_SHARED = 8
_FEW_LABELS = 48  # the commonest, whose differences count one by one in an effect size
_ALL_LABELS, _MOST_LABELS = 24_000, 1024  # the most cells in a table and in a column, for memory
_CLEAR = 3.0  # standard errors, from which one cell's difference is no chance
_LAST_DIGITS = 1e-14  # the share of a number that is lost when it is written with 15 digits
#: How a text starts that is a date in the form of ISO 8601.
ISO_DATE = r"\d{4}-\d\d-\d\d([ T]|$)"
_CODINGS = 3  # of a column of labels, in which its dependence on other columns is sought
_LEAST_RANK = 1e-3  # a cell's normal score ends at 3.1, just beyond the last edge
_LEAST_SPREAD = 0.05  # a score's least standard deviation: that of an indicator of 1 row in 400
_UNITS = ("s", "ms", "us", "ns")  # of time, from the coarsest to the finest
#: A column's kind, by the type that pandas infers for it. Any other type is labels.
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("floating", "integer", "mixed-integer-float", "decimal"), "numbers"),
    **dict.fromkeys(("timedelta", "timedelta64"), "numbers"),
    **dict.fromkeys(("date", "datetime", "datetime64", "period"), "dates"),
}


@dataclass(frozen=True)
class Cells:
    """Numbers and dates are cut at ``edges``, each of which ends its cell. ``labels`` are as text.

    Values are first rounded to a ``precision``: a type of float, or a unit of time.
    """

    kind: Kind
    edges: Array
    labels: tuple[str, ...] = ()
    precision: Any = float
    #: The further labels that were seen more than once.
    repeated: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, samples: Sequence[pd.Series], columns: int) -> Cells:
        """Return the cells that some rows of each sample suggest, whichever sample they are of.

        ``name`` is the column's, for messages. ``columns`` is the number of columns in a table,
        which share a limit on the number of labels.
        """
        present = [_decoded(each.dropna()) for each in samples]
        kind = _common_kind(name, present)
        if kind == "labels":
            counts = pd.concat([_texts(each) for each in present]).value_counts().sort_index()
            counts = counts[counts > 1].sort_values(ascending=False, kind="stable")
            most = min((counts >= _LEAST_ROWS).sum(), _ALL_LABELS // columns, _MOST_LABELS)
            labels = tuple(counts.index)
            return cls(kind, np.empty(0), labels[:most], repeated=labels[most:])
        are_times = kind == "dates" or all(_are_durations(each) for each in present if len(each))
        precision = _coarser_unit(present) if are_times else _coarser_float(present)
        cells = cls(kind, np.empty(0), precision=precision)
        values = np.concatenate([cells.numbers(each) for each in present])
        return cls(kind, _edges(values), precision=precision)

    @property
    def size(self) -> int:
        """The number of cells, including the last one, for gaps."""
        if self.kind == "labels":
            return len(self.labels) + 2 * _SHARED + 1
        return len(self.edges) + 2

    def numbers(self, column: pd.Series) -> Array:
        """Return floats, with NaN for a gap. Times are in seconds, and dates count from 1970."""
        column = _decoded(column)
        if self.kind == "dates":
            times = _times(column).dt.floor(self.precision)
            return np.asarray((times - pd.Timestamp(0, tz="UTC").as_unit("s")).dt.total_seconds())
        if self.precision in _UNITS:
            return np.asarray(_durations(column).dt.floor(self.precision).dt.total_seconds())
        if _are_durations(column):  # beside numbers, which are taken for seconds
            column = pd.to_timedelta(column).dt.total_seconds()
        elif column.dtype.kind == "O":  # a stray word, which the sample lacked, counts as a gap
            column = pd.to_numeric(column.astype(object), errors="coerce")
        with np.errstate(over="ignore"):
            return column.to_numpy(float, na_value=np.nan).astype(self.precision).astype(float)

    def codes(self, column: pd.Series) -> Array:
        """Return each row's cell."""
        if self.kind != "labels":
            values = self.numbers(column)
            return np.where(np.isnan(values), self.size - 1, np.searchsorted(self.edges, values))
        places, distinct = pd.factorize(column)
        texts = _texts(pd.Series(distinct))
        label_cells = pd.Index(self.labels, dtype=object).get_indexer(pd.Index(texts))
        others = texts[label_cells < 0]
        shared = pd.util.hash_array(others.to_numpy(object), categorize=False) % _SHARED
        is_rare = ~others.isin(self.repeated).to_numpy()
        label_cells[label_cells < 0] = len(self.labels) + shared + np.where(is_rare, _SHARED, 0)
        return np.r_[label_cells, self.size - 1][places]  # a gap's place is -1

    def features(self, shares: Array) -> list[Array]:
        """Return the feature maps of two kernels on the column, each of shape (cells, features).

        The first follows the order of the cells, as in the test of Anderson and Darling, and labels
        go from common to rare. The second tells each cell from every other, as in Pearson's test.
        """
        masses: Array | float
        if self.kind == "labels":
            # The order is: labels with their own cells, other repeated labels, and then rare ones.
            ends, masses = len(self.labels) - 1 + _SHARED * np.arange(2), 1.0
        else:
            ends, masses = np.arange(self.size - 1), shares[:-1]
        steps = np.arange(self.size)[:, None] <= ends
        below = shares @ steps
        ordered = steps * np.sqrt(masses * _inverse(below * (1 - below)))
        indicators = np.diag(np.sqrt(_inverse(shares)))
        is_a_gap = indicators[:, -1]
        return [np.c_[ordered, is_a_gap], indicators]

    def scores(self, shares: Array, most: int) -> Array:
        """Return a few standardised scores of the cells, of shape (scores, cells).

        A score codes each cell as a number, with mean 0 and variance 1 under the cells' ``shares``
        of the rows. There are at most ``most``, and one that hardly varies is left out.
        """
        present = np.arange(self.size) < self.size - 1
        indicators = np.eye(self.size)
        filled_cells = np.count_nonzero(shares[:-1])
        if self.kind != "labels":
            ranks = (shares.cumsum() - shares / 2) / max(shares[:-1].sum(), TINY)
            normal = ndtri(np.clip(ranks, _LEAST_RANK, 1 - _LEAST_RANK)) * present
            codings = [normal, np.abs(normal)] if filled_cells > 2 else [normal]
        elif filled_cells <= _CODINGS + 1:
            commonest_first = np.argsort(-shares[:-1], kind="stable")
            codings = list(indicators[commonest_first[: max(filled_cells - 1, 1)]])
        else:
            codings = list(np.random.default_rng(0).normal(size=(_CODINGS, self.size)) * present)
        scores = np.array([codings[0], indicators[-1], *codings[1:]])  # the second marks gaps
        scores -= (scores @ shares)[:, None]
        spreads = np.sqrt(scores**2 @ shares)
        varying = spreads > _LEAST_SPREAD
        return (scores[varying] / spreads[varying, None])[:most].astype(np.float32)

    def effect(self, shares: Array, counts: Sequence[int]) -> float:
        """Return the largest difference of two samples' shares in a range or a set of labels.

        Chance alone would make that large among many labels. So the rarer ones count only in pools,
        or where they clearly differ. ``shares`` is (2, cells), and ``counts`` the samples' rows.
        """
        differences = shares[0] - shares[1]
        if self.kind != "labels":
            return float(max(np.ptp(np.r_[0, differences[:-1].cumsum()]), abs(differences[-1])))
        common = min(len(self.labels), _FEW_LABELS)
        pool_starts = np.unique(np.r_[: common + 1, len(self.labels) + _SHARED * np.arange(3)])
        variances = shares.T @ np.reciprocal(counts, dtype=float)
        clear = np.where(differences**2 > _CLEAR**2 * variances, differences, 0.0)
        pooled_distance = np.abs(np.add.reduceat(differences, pool_starts)).sum() / 2
        return float(max(pooled_distance, clear.clip(0).sum(), (-clear).clip(0).sum()))


def _decoded(column: pd.Series) -> pd.Series:
    """Return categories of dates, durations or fractions as their values, and all else unchanged.

    Categories of whole numbers may be codes, and so stay labels.
    """
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column
    categories = pd.Series(column.cat.categories)
    are_whole = categories.dtype.kind in "iuf" and (categories % 1 == 0).all()
    if are_whole or kind_of(categories) == "labels":
        return column
    return column.astype(categories.dtype)


def _common_kind(name: str, present: Sequence[pd.Series]) -> Kind:
    """Return the kind of a column from each sample's values, or refuse kinds that differ."""
    if any(len(each) and pd.api.types.is_list_like(each.iloc[0]) for each in present):
        raise TypeError(f"column {name!r} holds lists, which cannot be compared: leave it out")
    # Where the samples show only gaps, the other rows may hold anything, which labels can take.
    kinds = {kind_of(each) for each in present if len(each)} or {"labels"}
    is_text = [pd.api.types.infer_dtype(each.astype(object)) == "string" for each in present]
    if "labels" in kinds and (all(is_text) or not (any(is_text) or "dates" in kinds)):
        return "labels"  # so flags can be compared with 0 and 1, and categories with their codes
    if len(kinds) > 1:
        raise TypeError(
            f"column {name!r} holds {' in one sample and '.join(sorted(kinds))} in the other"
        )
    return kinds.pop()


def _edges(values: Array) -> Array:
    """Return edges at some values' quantiles. A value that is tied gets a cell to itself.

    Values that differ only in their last digits share a cell, unless all are whole numbers.
    """
    with np.errstate(invalid="ignore"):
        quantiles = np.quantile(values, _LEVELS, method="lower")
        sizes = np.maximum(np.abs(quantiles), np.median(np.abs(quantiles)))
        has_fractions = (values % 1 > 0).any()
        margins = np.nan_to_num(sizes, posinf=0) * _LAST_DIGITS * has_fractions
        joined = quantiles[1:] - margins[1:] <= quantiles[:-1] + margins[:-1]
    first, last = np.r_[True, ~joined], np.r_[~joined, True]  # of each run of tied quantiles
    under_ties = np.nextafter((quantiles - margins)[first & ~last], -np.inf)
    return np.unique(np.r_[(quantiles + margins)[last], under_ties])


def _inverse(values: Array) -> Array:
    """Return 1 / values, with 0 where a value is next to 0."""
    return np.divide(1, values, np.zeros(len(values)), where=values > 1e-15)


def kind_of(present: pd.Series) -> Kind:
    """Return the kind of some values. Text is dates if all of it is in the form of ISO 8601."""
    inferred = pd.api.types.infer_dtype(present)
    if inferred == "string" and present.str.match(ISO_DATE).all():
        return "dates" if _times(present).notna().all() else "labels"
    return _KINDS.get(inferred, "labels")


def _texts(values: pd.Series) -> pd.Series:
    """Return labels as text, in which 1, 1.0 and True are the same."""
    if pd.api.types.infer_dtype(values) == "string":
        return values.astype(object)
    maybe_integers = (bool, np.bool_, float, np.floating)
    plain_values = (
        int(v) if isinstance(v, maybe_integers) and v % 1 == 0 else v for v in values.astype(object)
    )
    return pd.Series(list(map(str, plain_values)), dtype=object)


def _times(column: pd.Series) -> pd.Series:
    """Return a column as times in UTC, with NaT where a value is no date."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    return pd.to_datetime(column, utc=True, format="ISO8601", errors="coerce")


def _are_durations(column: pd.Series) -> bool:
    return column.dtype.kind == "m" or pd.api.types.infer_dtype(column) == "timedelta"


def _durations(column: pd.Series) -> pd.Series:
    """Return a column as durations of NumPy's type, with NaT where a value is no duration."""
    values = column.to_numpy() if column.dtype.kind == "m" else column.to_numpy(object)
    return pd.Series(pd.to_timedelta(values, errors="coerce"))


def _coarser_unit(samples: Sequence[pd.Series]) -> str:
    """Return the coarsest unit of time that a sample of dates or of durations has."""
    times = (_durations(s) if _are_durations(s) else _times(s) for s in samples if len(s))
    return min((each.dt.unit for each in times), key=_UNITS.index)


def _coarser_float(samples: Sequence[pd.Series]) -> type:
    """Return the coarsest type of float that any sample has, or may have had before it was read.

    A sample of floats counts as float32 if that type holds all its values exactly, unless they are
    whole numbers, which it may hold by chance.
    """
    if any(each.dtype == np.float16 for each in samples):
        return np.float16
    return np.float32 if any(map(was_single_precision, samples)) else float


def was_single_precision(sample: pd.Series) -> bool:
    """Return whether a sample counts as float32, by its type or by its values."""
    if not len(sample) or sample.dtype.kind != "f":
        return False
    values = sample.dropna().to_numpy(float)
    with np.errstate(over="ignore"):
        held_exactly = np.array_equal(values.astype(np.float32), values)
    return sample.dtype.itemsize == 4 or (held_exactly and bool((values != values.round()).any()))
