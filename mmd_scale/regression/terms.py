"""A formula taken apart: which columns it uses, and what it does with each."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmd_scale.regression import expressions
from mmd_scale.regression.design import is_factor

_STANDARDISING = ("center", "scale", "standardize")


@contextlib.contextmanager
def explained() -> Iterator[None]:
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


@dataclass(frozen=True)
class Terms:
    """``uses`` are the columns of each side, and ``context`` the caller's own names.

    ``factors`` are columns, or expressions inside C(). ``computed`` has the columns of each
    such expression, and of those that are ``standardised`` by their mean or spread.
    ``stateful`` are the columns in transforms that learn from all rows.
    """

    context: Mapping[str, Any]
    uses: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    factors: list[str] = field(default_factory=list)
    stateful: list[str] = field(default_factory=list)
    standardised: list[str] = field(default_factory=list)
    computed: dict[str, list[str]] = field(default_factory=dict)

    @property
    def names(self) -> dict[str, Any]:
        return expressions.namespace() | dict(self.context)

    def tidy(self, frame: Any) -> Any:
        """With types that formulaic reads alike, whichever library the table came from.

        Arithmetic is in double precision, since that of integers overflows without a word.
        """
        types: dict[str, Any] = {}
        for name, dtype in frame.dtypes.items():
            plain = getattr(dtype, "numpy_dtype", dtype)
            if is_factor(dtype) and str(dtype) != "category":
                types[name] = object
            elif dtype.kind in "iuf" and name not in self.factors:
                types[name] = float
            elif dtype.kind in "biuf":
                types[name] = np.int64 if dtype.kind in "iu" and plain.itemsize < 8 else plain
        return frame.astype(types).reset_index(drop=True)

    def values(self, name: str, frame: Any) -> Any:
        """Of a column, or of an expression, which is missing wherever one of its columns is."""
        import pandas as pd

        if name not in self.computed:
            return frame[name].array
        own = frame[self.computed[name]]
        whole = own.notna().all(axis=1).to_numpy()
        found = expressions.value(name, "formula", dict(self.tidy(own[whole]).items()), self.names)
        return pd.array(found).take(np.where(whole, whole.cumsum() - 1, -1), allow_fill=True)

    def _learn(self, expression: str, table: Any, used: list[str], intercept: bool) -> None:
        columns = list(table.columns)
        flags = [name for name in columns if table[name].dtype.kind == "b"]
        own = expressions.variables(expression, "formula", columns, self.context, flags)
        _add(used, own)
        calls = expressions.calls(expression)
        if intercept and calls.keys() & {"cr", "cc"} and "constraints" not in expression:
            raise ValueError(
                f"formula: the columns of {expression} add up to the intercept. Give the spline "
                "constraints='center'"
            )
        for function in calls.keys() & {"C", *_STANDARDISING}:
            for argument in calls[function]:
                self._argument(function, argument, columns)
        if not calls and len(own) == 1 and is_factor(table[own[0]].dtype):
            _add(self.factors, own)
        elif calls.keys() & set(expressions.STATEFUL):
            _add(self.stateful, own)
        elif "C" not in calls and (dates := [n for n in own if table[n].dtype.kind in "mM"]):
            raise TypeError(f"formula: column {dates[0]!r} holds dates. Use C(), or recode it")

    def _argument(self, function: str, argument: str, columns: list[str]) -> None:
        if argument not in columns:
            if inner := expressions.calls(argument).keys() & {"C", *expressions.STATEFUL}:
                if function == "C":
                    raise ValueError(f"formula: C() cannot hold {inner.pop()}(). Make it a column")
                return
            own = expressions.variables(argument, "formula", columns, self.context)
            self.computed[argument] = own
        _add(self.factors if function == "C" else self.standardised, [argument])


def _add(names: list[str], more: list[str]) -> None:
    names += [name for name in more if name not in names]


def parsed(text: Any, table: Any, context: Mapping[str, Any]) -> tuple[Any, Terms]:
    """formulaic's formulas of the response and of the covariates, and their terms."""
    import formulaic

    if not isinstance(text, str):
        raise TypeError(f"formula must be text, such as 'y ~ x + C(site)', not {text!r}")
    if re.search(r"[~+]\s*\.\s*($|[-+])", text):
        raise ValueError("formula has a '.' for all other columns: name each of them instead")
    with explained():
        whole: Any = formulaic.Formula(expressions.with_powers(text))
    sides = getattr(whole, "lhs", None), getattr(whole, "rhs", None)
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise ValueError(f"formula must have the form 'response ~ covariates', not {text!r}")
    terms = Terms(context)
    for side, used in zip(sides, terms.uses, strict=True):
        intercept = any(str(term) == "1" for term in side or ())
        for term in side or ():
            for factor in term.factors:
                if (kind := factor.eval_method.value) != "literal":
                    expression = factor.expr if kind == "python" else f"`{factor.expr}`"
                    terms._learn(expression, table, used, intercept and len(term.factors) == 1)
    return sides, terms
