"""A formula's factor with all that it has learnt, so that any rows get the same numbers."""

from __future__ import annotations

import ast
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmd_scale.data import levels as level_rules
from mmd_scale.data.frames import as_floats, holds_labels
from mmd_scale.design import functions
from mmd_scale.design.evidence import MOST_SAMPLED, TIMES, Evidence, Moments
from mmd_scale.design.expressions import Expression, Learnt, calls_in, name_of
from mmd_scale.errors import nearest
from mmd_scale.notes import note, warn_of
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

#: Far rows have set a standard deviation that is this many times the range of the middle 80%. A
#: normal's is 0.4 times that range, and a lognormal's with s = 2 is 4 times.
_INFLATED = 5.0
_GAP = 10.0  # times the range within it, which a lognormal with s = 2 seldom leaves at its end
# Far values in more than this share of a smooth's rows are taken for real, and not for codes. It is
# over a tenth, and under the share of the highest of eight doses.
_MOST_CODED = 0.11
_MOST_REPEATED = 4 * MOST_SAMPLED  # a round limit on the sample's rows with their repeats
#: Two results of one function are equal within this, which is far above the rounding of floats.
_SAME_WITHIN = {"rtol": 1e-9, "atol": 1e-12}


class Beyond(NamedTuple):
    """A mask of ``rows`` without a value, ``words`` for the first, and the ``reason`` for all."""

    rows: Array
    words: str
    reason: str


@dataclass(frozen=True)
class Variable:
    """An expression whose values are numbers, or a factor's ``levels``.

    ``learnt`` holds the means and knots of its stateful calls. ``unused`` are the texts of the
    levels that only incomplete rows had. They count as missing.
    """

    expression: Expression
    learnt: Learnt = field(default_factory=dict)
    levels: Sequence[Any] | None = None
    unused: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        """The variable's name in messages."""
        return self.expression.column or ast.unparse(self.expression.core)

    def numbers(self, table: pd.DataFrame) -> Array:
        """Return the variable's values on rows that have no gaps, of shape (rows, columns)."""
        from formulaic.utils.cast import as_columns

        value = self.expression.evaluate(table, self.learnt)
        if np.ndim(value) != 1:
            value = as_columns(value)
        if isinstance(value, dict):
            return np.column_stack([np.asarray(each, float) for each in value.values()])
        if np.shape(value) != (len(table),):
            raise ValueError(f"{self.expression.argument}: {self.name} has no value for each row")
        return as_floats(value, f"{self.expression.argument}: {self.name}")[:, None]

    def beyond_range(self, table: pd.DataFrame) -> Beyond | None:
        """Return the rows outside a B-spline's ends, or with a label that an order lacks.

        The result is None if there is no such row. A spline that extrapolates has none.
        """
        for name in self.expression.orders:
            outside = self.expression.in_order(table, name).isna().to_numpy()
            if outside.any():
                label = str(table[name].iloc[outside.argmax()])
                words = f"the column {name!r} has the level {label!r}, which the fit's order lacks"
                return Beyond(outside, words, f"the fit never saw this {name}")
        for call in calls_in(self.expression.tree, ["bs"]) if self.learnt else ():
            text = ast.unparse(call)
            state = self.learnt[text]
            if state.get("extend") or "extrapolation" in text:
                continue
            x = np.asarray(self.expression.evaluate(table, self.learnt, call.args[0]), float)
            low, high = state["lower_bound"], state["upper_bound"]
            outside = (x < low) | (x > high)
            if outside.any():
                first = outside.argmax()
                words = (
                    f"row {table.index[first]} has {x[first]:g}, which is "
                    f"beyond the range of {text}, from {low:g} to {high:g}"
                )
                reason = f"{self.expression.columns[0]} is beyond the spline's range"
                return Beyond(outside, words, reason)
        return None

    def codes(self, table: pd.DataFrame, lenient: bool) -> Array:
        """Return each row's place among the levels, or -1 where it counts as missing.

        A level that the fit never saw counts as missing if ``lenient``, and is otherwise refused.
        """
        import pandas as pd

        labels = list(map(str, self.levels or ()))
        expression = self.expression
        values = table[expression.column] if expression.column else expression.evaluate(table, {})
        distinct_of_row, distinct = pd.factorize(values)
        places = level_rules.places(distinct, labels)
        unknown = (str(value) for value, k in zip(distinct, places, strict=True) if k < 0)
        new = [] if lenient else [text for text in unknown if text not in self.unused]
        if new:
            raise ValueError(
                f"the factor {self.name!r} has the level {new[0]!r}, which the fit never saw"
                f"{nearest(new[0], labels)}. With unseen='nan', predict gives NaN for it"
            )
        return np.array([*places, -1])[distinct_of_row]

    @cached_property
    def factor_options(self) -> dict[str, Any]:
        """The contrasts and the like that C() was given."""
        call = self.expression.factor_call
        if not call:
            return {}
        positional, named = self.expression.options(call)
        if len(positional) > 1 or named.keys() - {"contrasts", "levels", "spans_intercept"}:
            raise ValueError(f"formula: {self.expression.text} has an argument that C() lacks")
        options = dict(zip(["contrasts"], positional, strict=False)) | named
        contrasts: Any = options.get("contrasts")
        if self.levels and hasattr(contrasts, "base") and not isinstance(contrasts, type):
            # The baseline may be spelt otherwise than its level, as a date is in a formula.
            (place,) = level_rules.places([contrasts.base], list(map(str, self.levels)))
            if place >= 0:
                options["contrasts"] = replace(contrasts, base=self.levels[place])
        return options

    def coding(self, reduced: bool) -> Array:
        """Return the columns of each level, of shape (levels, columns).

        A ``reduced`` coding has a column fewer than there are levels, as beside an intercept.
        """
        import pandas as pd
        from formulaic.transforms import encode_contrasts

        levels = list(self.levels or ())
        contrasts = self.factor_options.get("contrasts")
        if contrasts is None:
            return np.eye(len(levels))[:, int(reduced) :]
        coded = encode_contrasts(
            pd.Series(levels), contrasts, levels=levels, reduced_rank=reduced, output="numpy"
        )
        return np.asarray(coded.__wrapped__, float)


def with_orders(expression: Expression, evidence: Evidence) -> Expression:
    """Return an expression that knows the order of each column of labels that it ranks."""
    orders = {
        name: level_rules.merged_order(evidence.orders.get(name, ()), name)
        for name in expression.ranked_columns
        if holds_labels(evidence.examples[name].dtype)
        and not str(evidence.examples[name].dtype).startswith("period")  # which ranks itself
    }
    return replace(expression, orders=orders)


def learn_levels(
    expression: Expression, evidence: Evidence, by_name: bool, earlier: Variable | None
) -> Variable:
    """Return a factor whose levels are those of complete rows, in the order of their columns.

    If C() was given ``levels``, those are the levels, in that order. Otherwise the order is that of
    the factor's categories if it has any, and else levels go by size, or ``by_name`` as a person
    would sort them. The levels of an ``earlier`` fit stay first.
    """
    completeness = evidence.levels[expression.text]
    bare = Variable(expression)
    levels = [value for value, complete in completeness.items() if complete]
    if not expression.factor_call and any(isinstance(each, numbers.Number) for each in levels):
        has_text = any(isinstance(each, str) for each in levels)
        if has_text and expression.text not in evidence.orders:
            raise TypeError(
                f"column {bare.name!r} holds objects, both numbers and text: make it numeric or "
                "categorical"
            )
    level_rules.check_levels(list(map(str, levels)), bare.name)
    given = bare.factor_options.get("levels")
    if given is not None:
        places = level_rules.places(levels, list(map(str, given)))
        if -1 in places:
            raise ValueError(f"formula: {expression.text} lacks {levels[places.index(-1)]!r}")
        levels = list(given)
    elif evidence.orders.get(expression.text):
        orders = evidence.orders[expression.text]
        levels = [v for v in level_rules.merged_order(orders, bare.name) if completeness.get(v)]
    else:
        levels = level_rules.sorted_levels(levels, by_name)
    if earlier and earlier.levels:
        earlier_places = level_rules.places(levels, list(map(str, earlier.levels)))
        # The earlier levels keep their order, and new ones, whose place is -1, follow them.
        ranks = [k if k >= 0 else len(earlier.levels) for k in earlier_places]
        levels = [levels[k] for k in np.argsort(ranks, kind="stable")]
    unused = frozenset(str(v) for v in completeness if not completeness[v])
    return Variable(expression, {}, levels, unused)


def learn_numbers(expression: Expression, evidence: Evidence, earlier: Variable | None) -> Variable:
    """Return a variable with its means and knots, or with those of an ``earlier`` fit."""
    if earlier and earlier.levels is None:  # whose splines now go on beyond their ends
        return Variable(expression, {k: v | {"extend": True} for k, v in earlier.learnt.items()})
    learnt: Learnt = {}
    rows = _repeated(evidence.sample) if expression.learning_calls else None
    for call in expression.learning_calls:
        name, text = str(name_of(call.func)), ast.unparse(call)
        x = expression.evaluate(rows, learnt, call.args[0])
        positional, named = expression.options(call)
        state = learnt[text] = {}
        try:
            if np.ndim(x) == 1:
                x = np.asarray(x, float)
                x = x[np.isfinite(x)]
            places_itself = name in ("bs", "cr", "poly", "s") and len(positional) < 2
            places_itself &= named.keys().isdisjoint(("knots", "lower_bound", "upper_bound"))
            near = _within_the_gaps(x) if places_itself and np.ndim(x) == 1 else x
            if name == "s" and len(near) < (1 - _MOST_CODED) * len(x):
                near = x
            with np.errstate(all="ignore"):
                functions.transform(name, state, near, *positional, **named)
            if name in ("bs", "s") and len(near) < len(x):
                state["extend" if name == "bs" else "has_codes"] = True
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"formula: {text} cannot be computed: {error}") from None
        moments = evidence.moments.get(text)
        if moments and name in functions.CENTRING:
            asked = dict(zip(("center", "scale"), positional, strict=False)) | named
            _set_from_all_rows(state, moments, asked)
            _check_centre(ast.unparse(call.args[0]), x)
        elif moments and "norms2" in state:  # which poly sums over the rows
            state["norms2"] = {k: v * moments.size / len(x) for k, v in state["norms2"].items()}
    return Variable(expression, learnt)


def _within_the_gaps(x: Array) -> Array:
    """Return the values without any at either end that lie beyond a wide gap, as codes do.

    A basis that reached them would bend to them. Outside of it they are remote, and stand apart.
    """
    for _ in ("upper", "lower"):
        lower_quartile, upper_quartile = np.quantile(x, [0.25, 0.75], method="nearest")
        outer = np.unique(x[(x >= upper_quartile) & (x > lower_quartile)])
        before_a_gap = outer[:-1][np.diff(outer) > _GAP * (outer[:-1] - lower_quartile)]
        x = -x[x <= before_a_gap.min(initial=np.inf)]
    return x


def _repeated(sample: pd.DataFrame) -> pd.DataFrame:
    """Return the sample with each row as often as the table has it, or in that proportion."""
    times = sample[TIMES].to_numpy()
    # Equal rows are many only where the different ones are few, and can then be thinned.
    repeats = np.ceil(times * min(1, _MOST_REPEATED / times.sum())).astype(int)
    if np.count_nonzero(times) >= MOST_SAMPLED:
        repeats[times == 0] = 1  # the extremes, which the sample may lack
    return sample.iloc[np.repeat(np.arange(len(sample)), repeats)]


def _set_from_all_rows(state: dict[str, Any], moments: Moments, asked: dict[str, Any]) -> None:
    """Put the mean and scale of all the rows in ``state``, unless the call gave its own."""
    if asked.get("center", True) is True:
        state["center"] = moments.mean
    if state["scale"] is not None and asked.get("scale", asked.get("rescale", True)) is True:
        gap = moments.mean - (state["center"] or 0.0)
        squares = moments.squares + moments.size * gap**2
        state["scale"] = np.sqrt(squares / (moments.size - state["ddof"]))


def _check_centre(name: str, x: Array) -> None:
    """Warn if far rows have inflated the standard deviation of a covariate that is centred."""
    low, middle, high = np.quantile(x, [0.1, 0.5, 0.9])
    if x.std() > _INFLATED * (high - low) > 0:
        warn_of([note("moved-centre", name=name.strip("`"), mean=x.mean(), median=middle)])


def check_row_by_row(expression: Expression, learnt: Learnt, examples: pd.DataFrame) -> None:
    """Refuse an expression whose value for a row changes with the rows that come with it.

    Only a Python caller's own functions can do that. They are tried on some rows together, then
    in reverse, in two halves and one by one.
    """
    count = len(examples)
    parts = [
        np.arange(count)[::-1],
        *np.array_split(np.arange(count), 2),
        *np.arange(count)[:, None],
    ]
    together = _comparable(expression.evaluate(examples, learnt))
    for part in filter(len, parts):
        try:
            of_the_part = _comparable(expression.evaluate(examples.iloc[part], learnt))
        except ValueError:
            of_the_part = np.empty(0)
        if len(together) != count or not _same(together[part], of_the_part):
            raise ValueError(
                f"formula: a row's value of {expression.text} depends on the other rows, so it "
                "would change with the chunks and in predict. Make it a column, or use center() "
                "or scale(), which are learnt once"
            )


def _comparable(value: Any) -> Array:
    """Return an expression's value as a plain array, with the rows along its first axis."""
    if isinstance(value, dict):
        return np.column_stack(list(value.values()))
    return np.atleast_1d(np.asarray(getattr(value, "__wrapped__", value)))


def _same(first: Array, second: Array) -> bool:
    """Return whether two arrays are equal: numbers up to rounding, and all else as text."""
    if first.shape != second.shape:
        return False
    if first.dtype.kind in "biuf" and second.dtype.kind in "biuf":
        return bool(np.allclose(first, second, equal_nan=True, **_SAME_WITHIN))
    return bool((first.astype(str) == second.astype(str)).all())
