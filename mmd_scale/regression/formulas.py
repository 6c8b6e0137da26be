"""Designs from formulas. formulaic builds the columns, from levels and states fixed once."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data.assembly import Columns
from mmd_scale.data.frames import as_pandas, is_frame
from mmd_scale.data.levels import ordered_levels
from mmd_scale.data.packing import WIDE, Packing
from mmd_scale.regression import expressions
from mmd_scale.regression.design import (
    COMPLETE,
    Design,
    TableDesign,
    chosen,
    distinct,
    gathered,
    is_factor,
    named,
)
from mmd_scale.types import Array

#: Knots, centres and the like are learnt from every row, up to this many different ones.
MOST_STATE_ROWS = 2**19
_TIMES = "\0times"


class Formula(NamedTuple):
    """A formula from Python, with the caller's own names that it may use."""

    text: str
    context: Mapping[str, Any]


def text_of(formula: Any) -> Any:
    return formula.text if isinstance(formula, Formula) else formula


@dataclass(frozen=True, kw_only=True)
class FormulaDesign(Design):
    """``sides`` are formulaic's specifications of the response and of the covariates.

    ``uses`` are the columns of each side, and ``levels`` those of the columns that are factors.
    """

    whole = True

    text: str
    sides: tuple[Any, Any]
    uses: tuple[list[str], list[str]]
    levels: dict[str, list[str]]
    context: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, formula: Any, data: Any, others: Sequence[Columns]) -> FormulaDesign:
        text, context = formula if isinstance(formula, Formula) else (formula, {})
        table = _table(data, "data")
        sides, uses, factors, stateful = _parsed(text, table, context)
        table = table[list(dict.fromkeys([*uses[0], *uses[1]]))]
        found, reads = gathered(table, others, functools.partial(_learnable, factors, stateful))
        sample = _sample(found, table, stateful)
        if not len(sample):
            raise ValueError("data is empty: every row has a missing value")
        levels = {name: ordered_levels([map(str, sample[name].unique())], name) for name in factors}
        unused = {name: set(map(str, found[name].dropna())) - set(levels[name]) for name in factors}
        with _explained():
            options = {"context": _names(context), "output": "sparse", "na_action": "ignore"}
            made = [side.get_model_matrix(sample, **options) for side in sides]
        if made[0].shape[1] != 1:
            raise ValueError("the left of formula must be one column of numbers")
        specs, matrix = (made[0].model_spec, made[1].model_spec), made[1].tocsc()
        skipped, spans = "Intercept" in specs[1].column_names, []
        for own in specs[1].term_indices.values():
            if len(own) >= WIDE and (matrix[:, own] != 0).sum(axis=1).max() == 1:
                spans.append((own[0] - skipped, own[-1] + 1 - skipped))
        design = cls._made(text, specs, uses, levels, list(specs[1].column_names), spans)
        return replace(design, reads=reads, unused=unused, context=context)

    @classmethod
    def _made(
        cls, text: str, sides: Any, uses: Any, levels: Any, columns: list[str], spans: Any
    ) -> FormulaDesign:
        intercept = columns[:1] == ["Intercept"]
        if not (names := tuple(columns[intercept:])):
            raise ValueError("formula has no covariate: fit the column without a formula")
        packing = Packing(len(names), tuple(map(tuple, spans))) if spans else None
        known = {"width": len(names), "names": names, "intercept": intercept, "packing": packing}
        return cls(text=text, sides=sides, uses=uses, levels=levels, **known)  # type: ignore[arg-type]

    def state(self) -> dict[str, Any]:
        return {
            "formula": self.text,
            "uses": self.uses,
            "levels": self.levels,
            "columns": ["Intercept"] * self.intercept + list(self.names or ()),
            "spans": self.packing.spans if self.packing else [],
            "transforms": [_plain(dict(side.transform_state)) for side in self.sides],
            "factors": [
                {
                    key: [kind.value, _plain(own.get("categories"))]
                    for key, (kind, own) in side.encoder_state.items()
                }
                for side in self.sides
            ],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> FormulaDesign:
        """Nothing of the caller's is at hand, so only the allowed functions may be called."""
        import pandas as pd
        from formulaic import ModelSpec
        from formulaic.parser.types import Factor

        columns = pd.DataFrame(
            columns=list({name for side in state["uses"] for name in side}), dtype=float
        )
        sides, uses = _parsed(state["formula"], columns, {})[:2]
        specs = tuple(
            ModelSpec(
                formula=side,
                output="sparse",
                na_action="ignore",
                transform_state=_restored(transforms),
                encoder_state={
                    key: (Factor.Kind(kind), {} if own is None else {"categories": _restored(own)})
                    for key, (kind, own) in factors.items()
                },
            )
            for side, transforms, factors in zip(
                sides, state["transforms"], state["factors"], strict=True
            )
        )
        return cls._made(
            state["formula"], specs, uses, state["levels"], state["columns"], state["spans"]
        )

    def columns(self, data: Any, covariates: Any) -> list[Columns]:
        if covariates is not None:
            raise ValueError("the fit had a formula: give the table as data, and no covariates")
        left = chosen(_table(data, "data"), self.uses[0], "data")
        label = f"the response {self.text.partition('~')[0].strip()!r}"
        return [
            Columns("data", left, functools.partial(self._side, 0), 1, [label]),
            self.covariates(data),
        ]

    def covariates(self, source: Any) -> Columns:
        frame = chosen(_table(source, "covariates"), self.uses[1], "the table")
        return self._encoded("the formula", frame, functools.partial(self._side, 1))

    def _side(self, k: int, frame: Any) -> Array:
        """Rows with a missing value are NaN."""
        absent = frame.isna().any(axis=1).to_numpy()
        for name in self.levels.keys() & set(frame.columns):
            absent = absent | self._absent(name, frame[name], self.levels[name])[1]
        packing = self.packing if k else None
        width = self.width - (packing.saved if packing else 0) if k else 1
        out = np.full((len(frame), width), np.nan)
        if not absent.all():
            spec = self.sides[k].update(output="sparse" if packing else "numpy")
            with _explained():
                matrix = spec.get_model_matrix(_tidy(frame[~absent]), context=_names(self.context))
            matrix = matrix.__wrapped__[:, int(self.intercept and k) :]
            out[~absent] = packing.packed(matrix) if packing else matrix
        return out


def _table(data: Any, argument: str) -> Any:
    import pandas as pd

    data = pd.DataFrame(data) if isinstance(data, Mapping) else as_pandas(data)
    if not is_frame(data):
        raise TypeError(f"with a formula, {argument} must be a table, not {type(data).__name__}")
    return named(data, argument)


def _names(context: Mapping[str, Any]) -> dict[str, Any]:
    return expressions.namespace() | dict(context)


def _tidy(frame: Any) -> Any:
    """With types that formulaic reads alike, whichever library the table came from."""
    text = [name for name, t in frame.dtypes.items() if is_factor(t) and str(t) != "category"]
    nullable = [
        n for n, t in frame.dtypes.items() if not isinstance(t, np.dtype) and t.kind in "biuf"
    ]
    types = dict.fromkeys(text, object) | {n: frame[n].dtype.numpy_dtype for n in nullable}
    return frame.astype(types).reset_index(drop=True)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    from formulaic.errors import DataMismatchWarning, FormulaicError

    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("error", DataMismatchWarning)
            yield
    except (FormulaicError, DataMismatchWarning) as error:
        raise ValueError(f"formula: {re.sub(chr(27) + '[^m]*m|[⧛⧚]', '', str(error))}") from None
    except SyntaxError as error:
        raise ValueError(
            f"formula: {error.text!r} is not allowed, as it is no expression"
        ) from None


def _parsed(
    text: Any, table: Any, context: Mapping[str, Any]
) -> tuple[Any, Any, list[str], list[str]]:
    """Both sides; their columns; and the columns that are factors, and in stateful transforms."""
    import formulaic

    if not isinstance(text, str):
        raise TypeError(f"formula must be text, such as 'y ~ x + C(site)', not {text!r}")
    with _explained():
        parsed: Any = formulaic.Formula(text)
    sides = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise ValueError(f"formula must have the form 'response ~ covariates', not {text!r}")
    uses: tuple[list[str], list[str]] = [], []
    factors, stateful = [], []
    for side, used in zip(sides, uses, strict=True):
        for factor in (
            f for term in side or () for f in term.factors if f.eval_method.value != "literal"
        ):
            expression = factor.expr if factor.eval_method.value == "python" else f"`{factor.expr}`"
            own = expressions.variables(expression, "formula", list(table.columns), context)
            used += [name for name in own if name not in used]
            calls = set(re.findall(r"(\w+)\(", expression))
            if "C" in calls or (not calls and len(own) == 1 and is_factor(table[own[0]].dtype)):
                factors += own
            elif calls & set(expressions.STATEFUL):
                stateful += own
            elif dates := [name for name in own if table[name].dtype.kind in "mM"]:
                raise TypeError(f"formula: column {dates[0]!r} holds dates. Use C(), or recode it")
    return sides, uses, list(dict.fromkeys(factors)), list(dict.fromkeys(stateful))


def _learnable(factors: list[str], stateful: list[str], marked: Any) -> Any:
    """A row for every level, and those with the extremes and the least hashes of some columns.

    A hash does not depend on where its row lies, so neither does the choice.
    """
    import pandas as pd

    marked = marked if _TIMES in marked else marked.assign(**{_TIMES: 1})
    whole = marked[marked[COMPLETE].to_numpy()]
    witnesses = [whole[:1], *([distinct(factors, marked)] if factors else [])]
    if not (stateful and len(whole)):
        return pd.concat(witnesses).assign(**{_TIMES: 0})
    ends = whole[stateful].to_numpy(float)
    witnesses.append(whole.iloc[np.r_[ends.argmin(axis=0), ends.argmax(axis=0)]])
    hashes = pd.util.hash_pandas_object(whole[stateful].astype(float), index=False).to_numpy()
    first, where = np.unique(hashes, return_index=True, return_inverse=True)[1:]
    times = np.bincount(where, whole[_TIMES].to_numpy()).astype(int)
    least = whole.iloc[first].assign(**{_TIMES: times})[:MOST_STATE_ROWS]
    return pd.concat([least, pd.concat(witnesses).assign(**{_TIMES: 0})])


def _sample(found: Any, table: Any, stateful: list[str]) -> Any:
    """Complete rows that show every level, and the stateful columns as the whole table has them."""
    import pandas as pd

    found = found[found[COMPLETE].to_numpy()]
    times = found[_TIMES].to_numpy()
    witnesses = found[times == 0]
    if stateful:
        # Equal rows are many only where the different ones are few, and can then be thinned.
        times = np.ceil(times * min(1, 4 * MOST_STATE_ROWS / times.sum())).astype(int)
        values = found[stateful].iloc[np.repeat(np.arange(len(found)), times)]
        if (times > 0).sum() >= MOST_STATE_ROWS:
            values = pd.concat([values, witnesses[stateful].agg(["min", "max"])])
        shown = distinct([c for c in table.columns if c not in stateful] or stateful, witnesses)
        witnesses = shown.iloc[np.arange(len(values)) % len(shown)]
        witnesses = witnesses.assign(**{name: values[name].to_numpy() for name in stateful})
    sample = witnesses[list(table.columns)]
    for name in table.columns:
        if str(table[name].dtype) == "category":
            own = sample[name].astype(object)
            known = getattr(table[name].cat, "known", True)
            order = [c for c in table[name].cat.categories if c in set(own)] if known else None
            sample = sample.assign(**{name: pd.Categorical(own, order)})
    return _tidy(sample)


def _plain(value: Any) -> Any:
    """For JSON, which has no arrays and no keys but text."""
    if isinstance(value, dict):
        return {"pairs": [[key, _plain(each)] for key, each in value.items()]}
    if isinstance(value, np.ndarray):
        return {"array": value.tolist()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "isoformat"):
        return {"time": value.isoformat()}
    return value.item() if isinstance(value, np.generic) else value


def _restored(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_restored, value))
    if not isinstance(value, dict):
        return value
    if "pairs" in value:
        return {key: _restored(each) for key, each in value["pairs"]}
    import pandas as pd

    return np.array(value["array"]) if "array" in value else pd.Timestamp(value["time"])


def design_from(state: Mapping[str, Any]) -> Design:
    return (FormulaDesign if "formula" in state else TableDesign).from_state(dict(state))


def of_the_caller(formula: Any) -> Any:
    """A formula with the functions and values of the Python code that gave it."""
    if not isinstance(formula, str):
        return formula
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("mmd_scale"):
        frame = frame.f_back
    visible = {**frame.f_globals, **frame.f_locals}
    words = set(re.findall(r"[^\W\d]\w*", formula)) - {*expressions.ALLOWED, "contr"}
    # An array of the caller's would not follow the table's rows into its chunks.
    usable = {
        k: visible[k]
        for k in words & visible.keys()
        if not hasattr(visible[k], "shape") or callable(visible[k]) or visible[k] is np
    }
    return Formula(formula, usable)
