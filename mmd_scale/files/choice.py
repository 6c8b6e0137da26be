"""Which of a table's columns a request needs, and the part that each plays."""

from __future__ import annotations

import ast
import collections
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from mmd_scale.data.rows import CLUSTERS
from mmd_scale.design import formulas
from mmd_scale.design.expressions import calls_in, later_arguments, name_of, names_in, syntax_tree
from mmd_scale.design.offsets import is_expression, parse_offset
from mmd_scale.files.columns import Column, Request, by_default, find, folded

#: A column is read as numbers, as levels in text, as keys of their own type, or as times.
Role = Literal["number", "level", "key", "date", "duration"]
# How the column of a by-row option is read, for the options that are not numbers.
_ROLES: dict[str, Role] = {"censored": "level", "event": "level", **dict.fromkeys(CLUSTERS, "key")}

# How a ``mixed`` request reads each kind of column that does not hold numbers.
_MIXED: dict[str, Role] = {"text": "level", "date": "key", "duration": "duration", "empty": "level"}


@dataclass(frozen=True)
class Choice:
    """The columns to read from a table, and what each is used for.

    ``roles`` says how to read each column. ``options`` holds the text of each option that has a
    value for each row, and ``by`` names the columns that group the rows.
    """

    roles: dict[str, Role]
    fitted: list[str]
    covariates: list[str]
    options: dict[str, str]
    by: list[str]
    #: The request's formulas, with the columns in place of any '.'.
    spelt_out: list[str] | None
    #: The response, if it is read as text for the signs of censoring before its numbers.
    censored: str

    @classmethod
    def of(
        cls,
        columns: list[Column],
        with_heads: Callable[[], list[Column]],
        label: str,
        request: Request,
    ) -> Choice:
        """Return the choice that a request makes among a file's columns.

        ``with_heads`` gives the columns with their first numbers, for a choice by default.
        """

        def column(name: str) -> Column:
            return columns[find(name, columns, label)]

        if request.wanted or request.optional:
            present = {folded(each.name) for each in columns}
            asked = {n: role for n, role in request.optional.items() if folded(n) in present}
            wanted_roles: Any = {
                name: _role_of(column(name), role)
                for name, role in (asked | dict(request.wanted)).items()
            }
            censored = next((name for name, role in wanted_roles.items() if role == "censored"), "")
            if censored:
                wanted_roles[censored] = "level"
            if request.mixed:
                mixed_columns = [
                    each for each in columns if each.kind != "index" and request.whole_table
                ]
                mixed_columns += map(column, request.columns)
                wanted_roles = {
                    each.name: _MIXED.get(each.kind, "number") for each in mixed_columns
                } | wanted_roles
            return cls(
                wanted_roles or {columns[0].name: "key"},
                list(wanted_roles),
                [],
                {},
                [],
                None,
                censored,
            )
        option_columns = _named_columns(request, columns)
        only_levels: set[str] = set()
        known = {each.name for each in columns}
        grouping_columns = [
            p for name in request.absorb for p in ([name] if name in known else name.split(":"))
        ]
        spelt_out = None
        response = ""
        if request.formula:
            spelt_out, parsed = _formulas(
                request, columns, [*option_columns.values(), *grouping_columns], label
            )
            grouping_columns += [
                name for each in parsed for bar in each.bars for name in bar.columns
            ]
            by_spelling = _columns_by_spelling(
                [n for each in parsed for n in each.names], columns, label
            )
            terms = (term for each in parsed for term in each.expressions(by_spelling, {}).values())
            fitted = [
                by_spelling[name] for name in dict.fromkeys(n for t in terms for n in t.columns)
            ]
            only_levels = _only_levels(tree for each in parsed for tree in each.trees.values())
            response = str(name_of(parsed[0].trees[parsed[0].response[0].factors[0]]) or "")
        elif request.whole_table:
            fitted = [each for each in columns if each.kind != "index"]
        elif request.columns:
            fitted = list(map(column, request.columns))
        else:
            plain = replace(request, row_metadata=option_columns)
            fitted = [columns[k] for k in by_default(with_heads(), plain, label)]
        covariates, factors, by = (
            list(map(column, names))
            for names in (request.covariates, request.factors, request.keys)
        )
        used = [c.name for c in [*fitted, *covariates, *factors]]
        if len(set(used)) < len(used):
            raise ValueError(f"a column is named twice among {', '.join(map(repr, used))}")
        only_levels |= {c.name for c in fitted if request.formula and c.kind == "text"}
        only_levels |= {c.name for c in covariates if c.kind == "text"} | {c.name for c in factors}
        roles: dict[str, Role] = {n: "level" if n in only_levels else "number" for n in used}
        roles |= {c.name: _role_of(c, roles[c.name]) for c in [*fitted, *covariates]}
        if request.mixed:
            roles |= {c.name: _MIXED[c.kind] for c in fitted if c.kind in _MIXED}
        if request.censored_cells:
            if not request.formula and len(fitted) == 1:
                response = fitted[0].name
            if not response:
                raise ValueError(
                    "--censored-cells needs a response that is one column as it stands"
                )
            roles[response] = "level"
        options = dict(request.row_metadata) | {
            key: column(name).name for key, name in option_columns.items()
        }
        for key, text in options.items():
            if key in option_columns:
                roles.setdefault(text, _role_of(column(text), _ROLES.get(key, "number")))
            elif not _is_number(text):
                by_spelling = _columns_by_spelling(names_in(syntax_tree(text, key)), columns, label)
                for name in parse_offset(text, by_spelling).columns:
                    roles.setdefault(name, _role_of(by_spelling[name], "any"))
        for name in grouping_columns:
            column(name)  # which says what is near a name that is wrong
            roles.setdefault(name, "key")
        for key_column in by:
            roles.setdefault(key_column.name, "key")
        data = list(roles) if request.formula else [c.name for c in fitted]
        key_names = [c.name for c in by]
        censored = response if request.censored_cells else ""
        return cls(roles, data, used[len(fitted) :], options, key_names, spelt_out, censored)

    def taken_apart(self, frame: Any) -> tuple[Any, Any]:
        """Return the data and the covariates. An expression's columns stay with the covariates."""
        aside = {*self.fitted, *self.covariates, *self.options.values(), *self.by}
        covariates = [*self.covariates, *(name for name in self.roles if name not in aside)]
        return frame[self.fitted], frame[covariates] if self.covariates else None

    def option_values(self, frame: Any) -> dict[str, Any]:
        """Return each by-row option as a column of the frame, a number or an expression's text."""
        values = {}
        for key, text in self.options.items():
            if text in self.roles:
                values[key] = frame[text]
            else:
                values[key] = float(text) if _is_number(text) else text
        return values

    def keys(self, frame: Any) -> Any:
        """Return the frame's columns that group the rows, or None if there are none."""
        return frame[self.by] if self.by else None


def _role_of(column: Column, wanted: str) -> Any:
    """Return how to read a column. "any" goes by what it holds, and times serve as numbers."""
    if wanted in ("any", "number") and column.kind in ("date", "duration"):
        return column.kind
    if wanted == "any":
        return "level" if column.kind == "text" else "number"
    return wanted


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", text))


def _formulas(
    request: Request, columns: list[Column], named: list[str], label: str
) -> tuple[list[str], list[formulas.Parsed]]:
    """Return the formulas' texts with any '.' spelt out, and their parsed forms.

    Further formulas, and the left side of each bar, are parsed with the first one's response.
    """
    aside = [columns[find(name, columns, label)].name for name in (*named, *request.keys)]
    offset = request.row_metadata.get("offset")
    if offset and offset not in named and is_expression(offset):
        aside += names_in(syntax_tree(offset, "offset"))
    names = [column.name for column in columns if column.kind != "index" or column.in_folder]
    first, *further = (each.text for each in formulas.spelt_out(request.formula, names, aside))
    left = first.partition("~")[0]
    with_responses = [first, *(f"{left}~{formulas.parameter_of(text)[1]}" for text in further)]
    with_responses += [
        formulas.with_right_side(first, bar.left)
        for bar in [bar for each in with_responses for bar in formulas.parse(each).bars]
    ]
    return [first, *further], list(map(formulas.parse, with_responses))


def _named_columns(request: Request, columns: list[Column]) -> dict[str, str]:
    """Return the by-row options, less an offset that is an expression and any single number."""
    names = {column.name for column in columns}
    return {
        option: text
        for option, text in request.row_metadata.items()
        if text in names
        or (
            not (option in ("offset", "trials") and is_expression(text))
            and not (option.startswith(("offset", "trials", "truncated")) and _is_number(text))
        )
    }


def _columns_by_spelling(
    names: Iterable[str], columns: list[Column], label: str
) -> dict[str, Column]:
    """Return the columns by name, and again under any other spelling that an expression uses."""
    known = {folded(column.name) for column in columns}
    respelt = (
        columns[find(n, columns, label)]._replace(name=n) for n in names if folded(n) in known
    )
    return {column.name: column for column in [*columns, *respelt]}


def _only_levels(trees: Iterable[ast.expr]) -> set[str]:
    """Return the columns that stand only in C(). As numbers, codes such as 3.1 and 3.10 merge.

    A call that names a level by a number, as C(dose, Treatment(2)) does, needs numbers.
    """
    uses = collections.Counter[str]()
    for tree in trees:
        uses.update(names_in(tree))
        for call in calls_in(tree, ["C"]):
            nodes = (node for option in later_arguments(call) for node in ast.walk(option))
            by_number = any(type(getattr(node, "value", "")) in (int, float) for node in nodes)
            name = name_of(call.args[0]) if call.args else None
            if name and not by_number:
                uses[name] -= 1
    return {name for name, count in uses.items() if not count}
