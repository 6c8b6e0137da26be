"""Which of a table's columns a request needs, and the part that each plays."""

from __future__ import annotations

import ast
import collections
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mmd_scale.data.rows import CLUSTERS
from mmd_scale.design import formulas, parsing
from mmd_scale.design.expressions import calls_in, later_arguments, name_of, names_in, syntax_tree
from mmd_scale.design.offsets import is_expression, parse_offset
from mmd_scale.files.columns import Column, Request, by_default, find, folded, matching
from mmd_scale.types import Frame

#: A column is read as numbers, as levels in text, as keys of their own type, as times, or as
#: cells such as <0.5.
Role = Literal["number", "level", "key", "date", "duration", "censored"]
# How the column of a by-row option is read, for the options that are not numbers.
_ROLES: dict[str, Role] = {"censored": "level", "event": "level", **dict.fromkeys(CLUSTERS, "key")}

# How a ``mixed`` request reads each kind of column that does not hold numbers.
_MIXED: dict[str, Role] = {"text": "level", "date": "key", "duration": "duration", "empty": "level"}


@dataclass(frozen=True)
class Choice:
    """The columns to read from a table, and what each is used for.

    ``roles`` says how to read each column, by name. ``fitted`` names the columns that make up the
    data, which with a formula are all of them. ``options`` holds the text of each option that has
    a value for each row, and ``by`` names the columns that group the rows.
    """

    roles: dict[str, Role]
    fitted: list[str]
    covariates: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    by: list[str] = field(default_factory=list)
    #: The request's formulas, with the columns in place of any '.'.
    spelt_out: list[str] | None = None
    #: The response, if it is read as text for the signs of censoring before its numbers.
    censored: str = ""
    #: The columns of absorbed factors, which go with the covariates whatever else they serve.
    absorbed: list[str] = field(default_factory=list)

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
        chooser = _Chooser(columns, label, request)
        if request.wanted or request.optional:
            return chooser.as_wanted()
        return chooser.for_a_fit(with_heads)

    def data_and_covariates(self, frame: Frame) -> tuple[Any, Any]:
        """Return the data, and the covariates or None.

        The covariates include the columns that an option's expression reads, as log(exposure) does.
        """
        aside = {*self.options.values(), *self.by} - set(self.absorbed)
        aside |= {*self.fitted, *self.covariates}
        covariates = [*self.covariates, *(name for name in self.roles if name not in aside)]
        return frame[self.fitted], frame[covariates] if self.covariates else None

    def option_values(self, frame: Frame) -> dict[str, Any]:
        """Return each by-row option as a column of the frame, a number or an expression's text."""
        values = {}
        for key, text in self.options.items():
            if text in self.roles:
                values[key] = frame[text]
            else:
                values[key] = float(text) if is_number(text) else text
        return values

    def keys(self, frame: Frame) -> Frame | None:
        """Return the frame's columns that group the rows, or None if there are none."""
        return frame[self.by] if self.by else None


@dataclass(frozen=True)
class _FormulaUses:
    """What a request's formulas ask of a table. The default is that of a request without any."""

    #: The formulas, with the columns in place of any '.'.
    texts: list[str] | None = None
    #: The columns that the terms read, and the names of those that stand after a bar.
    columns: list[Column] = field(default_factory=list)
    after_bars: list[str] = field(default_factory=list)
    #: The columns that are read as levels: those of text, and those that stand only in C().
    levels: set[str] = field(default_factory=set)
    #: The response's column, or "" if the response is arithmetic on columns.
    response: str = ""


@dataclass(frozen=True)
class _Chooser:
    """Makes a request's ``Choice`` among a file's columns. ``label`` names the file in messages."""

    columns: list[Column]
    label: str
    request: Request

    def column(self, name: str) -> Column:
        """Return the column of a name, or refuse a name that the file lacks."""
        return self.columns[find(name, self.columns, self.label)]

    def as_wanted(self) -> Choice:
        """Return the choice of a request that lists its ``wanted`` and ``optional`` columns."""
        request = self.request
        present = {folded(column.name) for column in self.columns}
        asked = {name: role for name, role in request.optional.items() if folded(name) in present}
        asked.update(request.wanted)
        roles = {name: _role_of(self.column(name), role) for name, role in asked.items()}
        censored = next((name for name, role in roles.items() if role == "censored"), "")
        if request.mixed:
            further = self._whole_table() if request.whole_table else []
            further += map(self.column, request.columns)
            roles = {column.name: _MIXED.get(column.kind, "number") for column in further} | roles
        # If nothing is asked for, one column is still read, so that the table has its rows.
        return Choice(roles or {self.columns[0].name: "key"}, list(roles), censored=censored)

    def for_a_fit(self, with_heads: Callable[[], list[Column]]) -> Choice:
        """Return the choice of data, covariates, options for each row, and keys of groups."""
        request = self.request
        option_columns = self._option_columns()
        absorbed = self._absorbed_names()
        if request.formula:
            formula = self._formula_uses([*option_columns.values(), *absorbed])
            fitted = formula.columns
        else:
            formula = _FormulaUses()
            fitted = self._data_without_formula(with_heads, option_columns)
        covariates = [self.column(name) for name in request.covariates]
        factors = [self.column(name) for name in request.factors]
        by = [self.column(name).name for name in request.keys]

        roles = self._data_roles(fitted, covariates, factors, formula.levels)
        censored = self._censored_response(fitted, formula)
        if censored:
            roles[censored] = "censored"
        options = dict(request.row_metadata)
        options |= {option: self.column(name).name for option, name in option_columns.items()}
        # A column with several uses is read as its first use needs, but C() takes numbers too.
        for name, role in self._option_roles(options, option_columns):
            column = self.column(name)
            if column.name in {each.name for each in covariates} and name not in options.values():
                raise ValueError(f"{name!r} is a covariate and in --offset too: give a --formula")
            if role == column.kind == "number" and name in formula.levels:
                roles[name] = role
            roles.setdefault(name, role)
        for name in [*absorbed, *formula.after_bars, *by, *request.within]:
            self.column(name)  # which refuses a wrong name, with a hint
            roles.setdefault(name, "key")
        return Choice(
            roles,
            fitted=list(roles) if request.formula else [column.name for column in fitted],
            covariates=[column.name for column in [*covariates, *factors]],
            options=options,
            by=by,
            spelt_out=formula.texts,
            censored=censored,
            absorbed=absorbed,
        )

    def _whole_table(self) -> list[Column]:
        """Return the columns that are no index and are not ignored. Refuse to ignore them all."""
        columns = [column for column in self.columns if column.kind != "index"]
        names = [column.name for column in columns]
        ignored = {match for name in self.request.ignored for match in matching(name, names)}
        kept = [column for column in columns if column.name not in ignored]
        if ignored and not kept:
            raise ValueError(f"ignore leaves no column of {self.label} to test")
        return kept

    def _option_columns(self) -> dict[str, str]:
        """Return the column of each by-row option that is no expression and no single number."""
        names = {column.name for column in self.columns}
        by_option = {}
        for option, text in self.request.row_metadata.items():
            is_arithmetic = option in ("offset", "trials") and is_expression(text)
            if text in names or not (is_arithmetic or may_be_a_constant(option, text)):
                by_option[option] = text
        return by_option

    def _absorbed_names(self) -> list[str]:
        """Return the names of the absorbed factors' columns, which are a and b for a:b."""
        known = {column.name for column in self.columns}
        names = []
        for factor in self.request.absorb:
            names += [factor] if factor in known else factor.split(":")
        return names

    def _data_without_formula(
        self, with_heads: Callable[[], list[Column]], option_columns: dict[str, str]
    ) -> list[Column]:
        """Return the data's columns: all, those that are named, or the numeric ones by default."""
        if self.request.whole_table:
            return self._whole_table()
        if self.request.columns:
            return [self.column(name) for name in self.request.columns]
        request = replace(self.request, row_metadata=option_columns)
        return [self.columns[k] for k in by_default(with_heads(), request, self.label)]

    def _formula_uses(self, used_elsewhere: list[str]) -> _FormulaUses:
        """Return what the formulas read. A '.' leaves out the columns ``used_elsewhere``."""
        texts = self._spelt_out(used_elsewhere)
        parsed = _parse_with_response(texts)
        by_spelling = self._by_spelling(name for formula in parsed for name in formula.names)
        names = dict.fromkeys(
            name
            for formula in parsed
            for expression in formula.expressions(by_spelling, {}).values()
            for name in expression.columns
        )
        columns = [by_spelling[name] for name in names]
        after_bars = [name for formula in parsed for bar in formula.bars for name in bar.columns]
        levels = _only_levels(tree for formula in parsed for tree in formula.trees.values())
        levels |= {column.name for column in columns if column.kind == "text"}
        response_tree = parsed[0].trees[parsed[0].response[0].factors[0]]
        return _FormulaUses(texts, columns, after_bars, levels, name_of(response_tree) or "")

    def _spelt_out(self, used_elsewhere: list[str]) -> list[str]:
        """Return the formulas' texts, with the columns that have no other use in place of a '.'."""
        aside = [self.column(name).name for name in (*used_elsewhere, *self.request.keys)]
        offset = self.request.row_metadata.get("offset")
        if offset and offset not in used_elsewhere and is_expression(offset):
            aside += names_in(syntax_tree(offset, "offset"))
        names = [each.name for each in self.columns if each.kind != "index" or each.in_folder]
        return [formula.text for formula in formulas.spelt_out(self.request.formula, names, aside)]

    def _by_spelling(self, spellings: Iterable[str]) -> dict[str, Column]:
        """Return the columns by name, and again under each of the spellings that matches one."""
        known = {folded(column.name) for column in self.columns}
        respelt = [
            self.column(name)._replace(name=name) for name in spellings if folded(name) in known
        ]
        return {column.name: column for column in [*self.columns, *respelt]}

    def _data_roles(
        self,
        fitted: list[Column],
        covariates: list[Column],
        factors: list[Column],
        formula_levels: set[str],
    ) -> dict[str, Role]:
        """Return how to read the data, the covariates and the factors. Refuse a repeated column."""
        names = [column.name for column in [*fitted, *covariates, *factors]]
        if len(set(names)) < len(names):
            raise ValueError(f"a column is named twice among {', '.join(map(repr, names))}")
        levels = formula_levels | {column.name for column in covariates if column.kind == "text"}
        roles: dict[str, Role] = {
            column.name: _role_of(column, "level" if column.name in levels else "number")
            for column in [*fitted, *covariates]
        }
        roles |= {column.name: "level" for column in factors}
        if self.request.mixed:
            roles |= {each.name: _MIXED[each.kind] for each in fitted if each.kind in _MIXED}
        return roles

    def _censored_response(self, fitted: list[Column], formula: _FormulaUses) -> str:
        """Return the column whose cells may be such as <0.5, or "" if that is not asked for."""
        if not self.request.censored_cells:
            return ""
        if formula.response:
            return formula.response
        if self.request.formula or len(fitted) != 1:
            raise ValueError("--censored-cells needs a response that is one column as it stands")
        return fitted[0].name

    def _option_roles(
        self, options: dict[str, str], option_columns: dict[str, str]
    ) -> list[tuple[str, Role]]:
        """Return the name and the role of each column that a by-row option reads."""
        roles = []
        for option, text in options.items():
            if option in option_columns:
                roles.append((text, _role_of(self.column(text), _ROLES.get(option, "number"))))
            elif not is_number(text):
                by_spelling = self._by_spelling(names_in(syntax_tree(text, option)))
                for name in parse_offset(text, by_spelling).columns:
                    roles.append((name, _role_of(by_spelling[name], "any")))
        return roles


def _parse_with_response(texts: list[str]) -> list[parsing.Parsed]:
    """Return each formula parsed, and then the left side of each bar, with the first's response."""
    first, *further = texts
    right_sides = [formulas.parameter_of(text)[1] for text in further]
    texts = [first, *(formulas.with_right_side(first, right) for right in right_sides)]
    parsed = [parsing.parse(text) for text in texts]
    bar_sides = [bar.left for formula in parsed for bar in formula.bars]
    return parsed + [parsing.parse(formulas.with_right_side(first, left)) for left in bar_sides]


def _role_of(column: Column, wanted: str) -> Any:
    """Return the ``Role`` in which to read a column that is ``wanted`` in some way.

    "any" goes by what the column holds. Dates and durations that are wanted as numbers keep their
    own role. Any other wish, even "censored", is returned as it is.
    """
    if wanted == "date" and column.kind == "number":
        raise ValueError(
            f"column {column.name!r} holds numbers, and the fit had dates. Programs count days "
            "from different years, so write the dates as 2024-03-01"
        )
    if wanted in ("any", "number") and column.kind in ("date", "duration"):
        return column.kind
    if wanted == "any":
        return "level" if column.kind == "text" else "number"
    return wanted


def may_be_a_constant(option: str, text: str) -> bool:
    """Return whether a by-row option can be one number for all rows, and its text is a number."""
    return option.startswith(("offset", "trials", "truncated")) and is_number(text)


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", text))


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
