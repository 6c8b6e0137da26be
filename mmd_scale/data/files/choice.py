"""Which of a table's columns a request needs, and the part that each plays."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass, replace
from typing import Any

from mmd_scale.data.files.columns import Column, Request, by_default, find, folded
from mmd_scale.data.frames import is_expression

_WORD = re.compile(r"`([^`]*)`|Q\(.(.*?).\)|([^\W\d][\w.]*+)(?!\s*(?:\(|=[^=]))")
_NO_NUMBER = r"""(?:'[^']*'|"[^"]*"|[^\d'"()])"""
#: C() of a plain column, unless it names a level by a number, as C(dose, Treatment(2)) does.
_FACTOR = re.compile(
    rf"\bC\(\s*(`[^`]*`|Q\([^)]*\)|[\w.]+)\s*(?:,(?:{_NO_NUMBER}|\({_NO_NUMBER}*\))*)?\)"
)


@dataclass(frozen=True)
class Choice:
    """``names`` are the columns to read, as the file spells them; ``texts``, those read as text."""

    names: list[str]
    texts: list[bool]
    fitted: list[str]
    covariates: list[str]
    riders: dict[str, str]
    by: list[str]

    @classmethod
    def of(cls, table: Any, request: Request) -> Choice:
        def column(name: str) -> Column:
            return table.columns[find(name, table.columns, table.label)]

        if request.formula:
            fitted = _mentioned(request.formula, table.columns)
        elif request.columns:
            fitted = list(map(column, request.columns))
        else:
            plain = replace(request, riders=_columns_only(request, table))
            fitted = [table.columns[k] for k in by_default(table.with_heads(), plain, table.label)]
        covariates, factors, by = (
            list(map(column, each)) for each in (request.covariates, request.factors, request.keys)
        )
        riders = {option: column(name) for option, name in _columns_only(request, table).items()}
        used = [c.name for c in [*fitted, *covariates, *factors]]
        if len(set(used)) < len(used):
            raise ValueError(f"a column is named twice among {', '.join(map(repr, used))}")
        texts = {c.name: bool(request.formula) and c.kind in ("text", "date") for c in fitted}
        texts |= dict.fromkeys(_only_factors(request.formula or "", fitted), True)
        texts |= {c.name: c.kind == "text" for c in covariates} | {c.name: True for c in factors}
        for option, each in [*riders.items(), *(("by", each) for each in by)]:
            texts.setdefault(each.name, option in ("clusters", "by"))
        spelt = dict(request.riders) | {option: each.name for option, each in riders.items()}
        for option in spelt.keys() - riders.keys():  # an expression, or a number
            texts |= {
                c.name: False
                for c in _mentioned(spelt[option], table.columns)
                if c.name not in texts
            }
        named = ([c.name for c in each] for each in (fitted, [*covariates, *factors], by))
        fitted_names, covariate_names, key_names = named
        whole = list(texts) if request.formula else fitted_names
        return cls(list(texts), list(texts.values()), whole, covariate_names, spelt, key_names)

    def taken_apart(self, frame: Any) -> tuple[Any, Any]:
        """The data and the covariates. An expression's columns stay with the covariates."""
        aside = {*self.fitted, *self.covariates, *self.riders.values(), *self.by}
        covariates = [*self.covariates, *(name for name in self.names if name not in aside)]
        return frame[self.fitted], frame[covariates] if self.covariates else None

    def options(self, frame: Any) -> dict[str, Any]:
        return {
            option: frame[text] if text in self.names else float(text) if _is_number(text) else text
            for option, text in self.riders.items()
        }

    def keys(self, frame: Any) -> Any:
        return frame[self.by] if self.by else None


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d*)?", text))


def _columns_only(request: Request, table: Any) -> dict[str, str]:
    """The riders, less an offset that is an expression and trials that are one number."""
    names = {column.name for column in table.columns}
    return {
        option: text
        for option, text in request.riders.items()
        if text in names
        or not (option in ("offset", "trials") and (is_expression(text) or _is_number(text)))
    }


def _words(text: str) -> set[str]:
    return set(map("".join, _WORD.findall(text)))


def _only_factors(formula: str, columns: list[Column]) -> set[str]:
    """The columns that a formula has only in C(). As numbers, codes such as 3.1 and 3.10 merge."""
    inside = _words(" ".join(_FACTOR.findall(formula))) - _words(_FACTOR.sub(" ", formula))
    return inside & {column.name for column in columns}


def _mentioned(text: str, columns: list[Column]) -> list[Column]:
    """The columns that a formula names, as it spells them, and those like a word that is none."""
    words, names = _words(text), [column.name for column in columns]
    spelt = {folded(word): word for word in sorted(words - set(names))}
    close = {
        name
        for word in words - set(names)
        for name in difflib.get_close_matches(word, names, 1, 0.75)
    }
    return [
        c if c.name in words else c._replace(name=spelt.get(folded(c.name), c.name))
        for c in columns
        if c.name in words | close or folded(c.name) in spelt
    ] or columns[:1]
