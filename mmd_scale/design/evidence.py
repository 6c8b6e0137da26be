"""The one pass over a table from which a design learns its levels, means and knots."""

from __future__ import annotations

import ast
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
import numpy as np

from mmd_scale.data import alignment
from mmd_scale.data.assembly import Columns
from mmd_scale.data.fingerprints import hash_rows
from mmd_scale.data.frames import holds_labels
from mmd_scale.data.levels import MOST_LEVELS
from mmd_scale.data.rows import COUNT, WEIGHT
from mmd_scale.design.expressions import Expression, calls_in
from mmd_scale.design.functions import STATEFUL
from mmd_scale.runtime import execution
from mmd_scale.types import Array, Frame

if TYPE_CHECKING:
    import pandas as pd

#: Knots are learnt from every row, up to this many different ones. Their quantiles are then
#: within a thousandth of the whole column's, and memory stays flat.
MOST_SAMPLED = 2**19
#: The column that says how many rows of the table a row of the sample stands for.
TIMES = "\0times"
# The most values of a factor that are noted, which bounds the memory. It is well over the limit on
# levels, since those of incomplete rows do not count towards that.
_MOST_NOTED = 20 * MOST_LEVELS
_EXAMPLES = 64  # rows, spread over the table, on which a caller's function is tried


class Moments(NamedTuple):
    """How many numbers there are, their mean, and their sum of squares about it."""

    size: float
    mean: float
    squares: float

    @classmethod
    def of(cls, counts: Array, means: Array, squares: Array | float = 0.0) -> Moments:
        """Return the pooled moments of groups, from their counts, means and sums of squares."""
        mean = counts @ means / max(counts.sum(), 1)
        return cls(counts.sum(), mean, np.sum(squares) + counts @ (means - mean) ** 2)


@dataclass
class Evidence:
    """The levels, moments and sample of some rows, from which a design is learnt.

    A row is *complete* if no value of it is missing. A *stateful* call, such as scale(x), is one
    that learns from the whole column.
    """

    #: The number of complete rows, each as often as its count says.
    complete: float
    #: A few complete rows, as a pandas table.
    examples: Any
    #: Rows of the columns that stateful calls read, with the column ``TIMES``.
    sample: Any = None
    #: By each factor's text: its values, and whether each occurs in a complete row.
    levels: dict[str, dict[Any, bool]] = field(default_factory=dict)
    #: By each factor's text or ranked column's name: the lists of categories that it came with.
    orders: dict[str, list[tuple[Any, ...]]] = field(default_factory=dict)
    #: By each stateful call's text: the moments of its first argument over all complete rows.
    moments: dict[str, Moments] = field(default_factory=dict)

    @classmethod
    def merge(cls, parts: Sequence[Evidence]) -> Evidence:
        """Return the evidence of several parts of a table as one."""
        import pandas as pd

        examples = _examples(pd.concat([part.examples for part in parts], ignore_index=True))
        total = cls(sum(part.complete for part in parts), examples)
        samples = [part.sample for part in parts if part.sample is not None]
        if samples:
            total.sample = _thinned(pd.concat(samples, ignore_index=True))
        for part in parts:
            for text, part_levels in part.levels.items():
                known = total.levels.setdefault(text, {})
                known |= {
                    value: is_complete or known.get(value, False)
                    for value, is_complete in part_levels.items()
                }
                total.levels[text] = _few_enough(known)
            for text, orders in part.orders.items():
                total.orders[text] = list(dict.fromkeys([*total.orders.get(text, ()), *orders]))
            for text, part_moments in part.moments.items():
                both = np.array([part_moments, total.moments.get(text, Moments(0, 0, 0))])
                total.moments[text] = Moments.of(*both.T)
        return total


def gather(
    table: Frame, expressions: Sequence[Expression], others: Sequence[Columns]
) -> tuple[Evidence, int]:
    """Return the evidence of a table of pandas or Dask, and how often its source was read.

    The ``others`` are the response, the weights and the like, which can make a row incomplete.
    """
    if not dask.is_dask_collection(table):
        aligned = [other for other in others if not dask.is_dask_collection(other.source)]
        sources = [other.source for other in aligned]
        return _evidence_of(expressions, (), aligned, table, *sources), 0
    aligned = [other for other in others if alignment.of_one_table(table, other.source)]
    # Dask does not know these categories, so each partition has its own, in no chosen order.
    unordered = [
        name
        for name, dtype in table.dtypes.items()
        if dtype == "category" and not table[name].cat.known
    ]
    without_sources = [other._replace(source=None) for other in aligned]
    evidence_of = functools.partial(_evidence_of, expressions, unordered, without_sources)
    parts = alignment.map_partitions(evidence_of, table, *(other.source for other in aligned))
    jobs = [(part,) for part in parts]
    return execution.map_reduce("levels", _unchanged, jobs, Evidence.merge), 1


def _unchanged(evidence: Evidence) -> Evidence:
    return evidence


def _evidence_of(
    expressions: Sequence[Expression],
    unordered: Collection[str],
    others: Sequence[Columns],
    table: pd.DataFrame,
    *pieces: Any,
) -> Evidence:
    """Return the evidence of one pandas table. ``pieces`` are the same rows of the ``others``.

    ``unordered`` names the categorical columns whose categories are in no chosen order.
    """
    counts = _row_counts(table, others, pieces)
    complete = table if counts.all() else table[counts > 0]
    has_callers_names = any(expression.context for expression in expressions)
    evidence = Evidence(counts.sum(), _examples(complete) if has_callers_names else complete[:1])
    for expression in expressions:
        for name in expression.ranked_columns:
            if getattr(table[name].dtype, "ordered", False):
                evidence.orders[name] = [tuple(table[name].dtype.categories)]
        if may_be_factor(expression, table):
            _note_levels(evidence, expression, table, counts > 0, unordered)
    if len(complete):
        _note_numbers(evidence, expressions, complete, counts[counts > 0])
    return evidence


def _row_counts(table: pd.DataFrame, others: Sequence[Columns], pieces: Sequence[Any]) -> Array:
    """Return how many rows each row stands for, which is 0 if it is incomplete or has no weight."""
    counts = table.notna().all(axis=1).to_numpy(float)
    for other, piece in zip(others, pieces, strict=True):
        if len(table) == len(piece) > 0:
            values = other.encode(piece)[:, 0]
            usable = values > 0 if other.name in (WEIGHT, COUNT) else ~np.isnan(values)
            counts = counts * usable
            if other.name == COUNT:
                counts = counts * np.nan_to_num(values, posinf=1)
    return counts


def may_be_factor(expression: Expression, table: Frame) -> bool:
    """Return whether an expression's values can be levels, as far as the columns' types show."""
    if expression.factor_call or expression.learning_calls:
        return bool(expression.factor_call)
    constants = (node for node in ast.walk(expression.tree) if isinstance(node, ast.Constant))
    has_text = any(isinstance(constant.value, str) for constant in constants)
    has_labels = any(holds_labels(table[name].dtype) for name in expression.columns)
    return has_labels or (not expression.column and (has_text or bool(expression.context)))


def _note_levels(
    evidence: Evidence,
    expression: Expression,
    table: pd.DataFrame,
    complete: Array,
    unordered: Collection[str],
) -> None:
    """Record an expression's levels, and any order of them, in the evidence if it is a factor.

    ``complete`` is the mask of the table's complete rows.
    """
    import pandas as pd

    present = table[list(expression.columns)].notna().all(axis=1).to_numpy()
    if not present.any():
        return
    values = expression.evaluate(table if present.all() else table[present], {})
    if np.ndim(values) != 1 or not hasattr(values, "dtype") or len(values) != present.sum():
        return
    if not (expression.factor_call or holds_labels(values.dtype)):
        return
    codes, distinct = pd.factorize(values)
    # A missing value has the code -1, and is counted in a first bin that is dropped.
    in_complete_row = np.bincount(codes[complete[present]] + 1, minlength=len(distinct) + 1)[1:] > 0
    kept = np.argsort(~in_complete_row, kind="stable")[:_MOST_NOTED]
    pairs = zip(distinct[kept].tolist(), in_complete_row[kept].tolist(), strict=True)
    evidence.levels[expression.text] = dict(pairs)
    if values.dtype == "category" and (values.dtype.ordered or expression.column not in unordered):
        evidence.orders[expression.text] = [tuple(values.dtype.categories)]


def _few_enough(levels: dict[Any, bool]) -> dict[Any, bool]:
    """Return at most ``_MOST_NOTED`` levels, with those of complete rows first."""
    return dict(sorted(levels.items(), key=lambda pair: not pair[1])[:_MOST_NOTED])


def _note_numbers(
    evidence: Evidence, expressions: Sequence[Expression], table: pd.DataFrame, times: Array
) -> None:
    """Record the moments of stateful calls' arguments, and a sample of the rows that they read.

    ``table`` has only complete rows, and ``times`` says how many rows each stands for.
    """
    import pandas as pd

    learning = [expression for expression in expressions if expression.learning_calls]
    if not learning:
        return
    columns = list(dict.fromkeys(name for expression in learning for name in expression.columns))
    extreme_rows = []
    for expression in learning:
        for call in expression.learning_calls:
            if calls_in(call.args[0], STATEFUL):  # its value is unknown until that call has learnt
                continue
            x = expression.evaluate(table, {}, call.args[0])
            if np.shape(x) != times.shape:
                continue
            x = np.asarray(x, float)
            finite = np.isfinite(x)
            if finite.any():
                evidence.moments[ast.unparse(call)] = Moments.of(times[finite], x[finite])
                finite_rows = np.flatnonzero(finite)
                extreme_rows += finite_rows[[x[finite].argmin(), x[finite].argmax()]].tolist()
    rows = table[columns]
    extremes = rows.iloc[extreme_rows].assign(**{TIMES: 0.0})
    evidence.sample = _thinned(pd.concat([rows.assign(**{TIMES: times}), extremes]))


def _thinned(rows: pd.DataFrame) -> pd.DataFrame:
    """Return at most ``MOST_SAMPLED`` distinct rows with their total ``TIMES``, and the extremes.

    The rows kept are those of least hash, so the choice does not depend on where a row lies. The
    extremes have a ``TIMES`` of 0: they show a column's range, and count for nothing else.
    """
    import pandas as pd

    is_counted = rows[TIMES].to_numpy() > 0
    extremes, counted = rows[~is_counted].drop_duplicates(), rows[is_counted]
    hashes = hash_rows(counted.drop(columns=TIMES))
    _, first_rows, hash_ranks = np.unique(hashes, return_index=True, return_inverse=True)
    times = np.bincount(hash_ranks, counted[TIMES].to_numpy())[:MOST_SAMPLED]
    sampled = counted.iloc[first_rows[:MOST_SAMPLED]].assign(**{TIMES: times})
    return pd.concat([sampled, extremes], ignore_index=True)


def _examples(rows: pd.DataFrame) -> pd.DataFrame:
    """Return rows spread over a table, and those with the extremes of each numeric column."""
    if len(rows) <= _EXAMPLES:
        return rows
    numbers = rows.select_dtypes("number").to_numpy(float)
    spread = np.linspace(0, len(rows) - 1, _EXAMPLES).astype(int)
    return rows.iloc[np.unique(np.r_[spread, numbers.argmin(axis=0), numbers.argmax(axis=0)])]
