"""Designs from formulas. formulaic builds the columns, from levels and states fixed once."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data.assembly import Columns
from mmd_scale.data.frames import as_pandas, is_frame
from mmd_scale.data.levels import by_size, ordered_levels
from mmd_scale.data.packing import WIDE, Packing
from mmd_scale.notes import note, warn_of
from mmd_scale.regression import expressions
from mmd_scale.regression.design import (
    COMPLETE,
    Design,
    TableDesign,
    chosen,
    distinct,
    gathered,
    named,
)
from mmd_scale.regression.terms import Terms, explained, parsed
from mmd_scale.types import Array

#: Knots, centres and the like are learnt from every row, up to this many different ones.
MOST_STATE_ROWS = 2**19
#: A standard deviation is set by far rows if it is so many times the range of the middle 80%.
_MOVED = 5.0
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

    ``levels`` are those of each factor, as text. ``texts`` are the factors that held text.
    """

    whole = True

    text: str
    sides: tuple[Any, Any]
    terms: Terms
    levels: dict[str, list[str]]
    texts: Sequence[str] = ()

    @classmethod
    def of(cls, formula: Any, data: Any, others: Sequence[Columns]) -> FormulaDesign:
        text, context = formula if isinstance(formula, Formula) else (formula, {})
        table = _table(data, "data")
        sides, terms = parsed(text, table, context)
        table = table[list(dict.fromkeys([*terms.uses[0], *terms.uses[1]]))]
        found, reads = gathered(table, others, functools.partial(_learnable, terms))
        sample = _sample(found, table, terms)
        if not len(sample):
            raise ValueError("data is empty: every row has a missing value")
        levels = {name: _levels(name, terms, sample, found) for name in terms.factors}
        unused = {k: set(map(str, found[k].dropna())) - set(own) for k, own in levels.items()}
        texts = [k for k in levels if k in sample and all(isinstance(v, str) for v in sample[k])]
        _check_standardised(terms, sample)
        with explained():
            options = {"context": terms.names, "output": "sparse", "na_action": "ignore"}
            made = [side.get_model_matrix(sample, **options) for side in sides]
        if made[0].shape[1] != 1:
            raise ValueError("the left of formula must be one column of numbers")
        specs, matrix = (made[0].model_spec, made[1].model_spec), made[1].tocsc()
        skipped, spans = "Intercept" in specs[1].column_names, []
        for own in specs[1].term_indices.values():
            if len(own) >= WIDE and (matrix[:, own] != 0).sum(axis=1).max() == 1:
                spans.append((own[0] - skipped, own[-1] + 1 - skipped))
        design = cls._made(text, specs, terms, levels, list(specs[1].column_names), spans)
        return replace(design, reads=reads, unused=unused, texts=texts)

    @classmethod
    def _made(
        cls, text: str, sides: Any, terms: Terms, levels: Any, columns: list[str], spans: Any
    ) -> FormulaDesign:
        intercept = columns[:1] == ["Intercept"]
        if not columns:
            raise ValueError("formula has neither a covariate nor an intercept")
        names = tuple(columns[intercept:])
        packing = Packing(len(names), tuple(map(tuple, spans))) if spans else None
        known = {"width": len(names), "names": names, "intercept": intercept, "packing": packing}
        return cls(text=text, sides=sides, terms=terms, levels=levels, **known)  # type: ignore[arg-type]

    def state(self) -> dict[str, Any]:
        return {
            "formula": self.text,
            "uses": self.terms.uses,
            "levels": self.levels,
            "texts": list(self.texts),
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
        sides, terms = parsed(state["formula"], columns, {})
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
        terms = replace(terms, factors=list(state["levels"]))
        design = cls._made(
            state["formula"], specs, terms, state["levels"], state["columns"], state["spans"]
        )
        return replace(design, texts=state["texts"])

    def columns(self, data: Any, covariates: Any) -> list[Columns]:
        if covariates is not None:
            raise ValueError("the fit had a formula: give the table as data, and no covariates")
        left = chosen(_table(data, "data"), self.terms.uses[0], "data")
        label = f"the response {self.text.partition('~')[0].strip()!r}"
        return [
            Columns("data", left, functools.partial(self._side, 0), 1, [label]),
            self.covariates(data),
        ]

    def covariates(self, source: Any) -> Columns:
        frame = chosen(_table(source, "covariates"), self.terms.uses[1], "the table")
        return self._encoded("the formula", frame, functools.partial(self._side, 1))

    def _side(self, k: int, frame: Any) -> Array:
        """Rows with a missing value are NaN."""
        absent = frame.isna().any(axis=1).to_numpy()
        for name, levels in self.levels.items():
            if set(self.terms.computed.get(name, [name])) <= set(frame.columns):
                values = self.terms.values(name, frame)
                codes = self._codes(name, values, levels)
                absent = absent | (codes < 0)
                if name in self.texts:  # which new rows may hold as numbers
                    frame = frame.assign(**{name: np.array(levels, object)[codes]})
        packing = self.packing if k else None
        width = self.width - (packing.saved if packing else 0) if k else 1
        out = np.full((len(frame), width), np.nan)
        if not absent.all():
            spec = self.sides[k].update(output="sparse" if packing else "numpy")
            with explained():
                matrix = spec.get_model_matrix(
                    self.terms.tidy(frame[~absent]), context=self.terms.names
                )
            matrix = matrix.__wrapped__[:, int(self.intercept and k) :]
            out[~absent] = packing.packed(matrix) if packing else matrix
        return out


def _table(data: Any, argument: str) -> Any:
    import pandas as pd

    data = pd.DataFrame(data) if isinstance(data, Mapping) else as_pandas(data)
    if not is_frame(data):
        raise TypeError(f"with a formula, {argument} must be a table, not {type(data).__name__}")
    return named(data, argument)


def _check_standardised(terms: Terms, sample: Any) -> None:
    for name in terms.standardised:
        x = np.asarray(terms.values(name, sample), float)
        if len(x := x[np.isfinite(x)]):
            low, middle, high = np.quantile(x, [0.1, 0.5, 0.9])
            if x.std() > _MOVED * (high - low) > 0:
                warn_of([note("moved-centre", name=name, mean=x.mean(), median=middle)])


def _learnable(terms: Terms, marked: Any) -> Any:
    """A row for every level, and those with the extremes and the least hashes of some columns.

    A hash does not depend on where its row lies, so neither does the choice.
    """
    import pandas as pd

    factors, stateful = terms.factors, terms.stateful
    if _TIMES not in marked:
        marked = marked.assign(**{k: terms.values(k, marked) for k in factors}, **{_TIMES: 1})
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


def _sample(found: Any, table: Any, terms: Terms) -> Any:
    """Complete rows that show every level, and the stateful columns as the whole table has them."""
    import pandas as pd

    found, stateful = found[found[COMPLETE].to_numpy()], terms.stateful
    times = found[_TIMES].to_numpy()
    witnesses = found[times == 0]
    if stateful and len(found):
        # Equal rows are many only where the different ones are few, and can then be thinned.
        times = np.ceil(times * min(1, 4 * MOST_STATE_ROWS / times.sum())).astype(int)
        values = found[stateful].iloc[np.repeat(np.arange(len(found)), times)]
        if (times > 0).sum() >= MOST_STATE_ROWS:
            values = pd.concat([values, witnesses[stateful].agg(["min", "max"])])
        shown = distinct(
            terms.factors + [c for c in table.columns if c not in stateful] or stateful, witnesses
        )
        witnesses = shown.iloc[np.arange(len(values)) % len(shown)]
        witnesses = witnesses.assign(**{name: values[name].to_numpy() for name in stateful})
    sample = witnesses[list(table.columns)]
    for name in table.columns:
        if str(table[name].dtype) == "category":
            own = sample[name].astype(object)
            known = getattr(table[name].cat, "known", True)
            order = [c for c in table[name].cat.categories if c in set(own)] if known else None
            sample = sample.assign(**{name: pd.Categorical(own, order or by_size(own.unique()))})
        elif name in terms.factors and (order := by_size(sample[name].unique())):
            sample = sample.assign(**{name: pd.Categorical(sample[name], order)})
    return terms.tidy(sample)


def _levels(name: str, terms: Terms, sample: Any, found: Any) -> list[str]:
    levels = ordered_levels([map(str, terms.values(name, sample).dropna().unique())], name)
    if set(levels) != set(map(str, found[name][found[COMPLETE].to_numpy()].dropna().unique())):
        raise ValueError(
            f"formula: a row's level in C({name}) depends on the other rows. Make it a column"
        )
    return levels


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
