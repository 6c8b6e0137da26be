"""Formulas as the user gives them, and what is done to their text before it is parsed.

A '.' is spelt out, terms offset(...) are taken out, and the names of a Python caller are gathered.
"""

from __future__ import annotations

import ast
import itertools
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mmd_scale.design import functions
from mmd_scale.design.expressions import calls_in, later_arguments, spelt
from mmd_scale.design.parsing import Parsed, parse


class Formula(NamedTuple):
    """A formula from Python, with the caller's own functions and values that it may use."""

    text: str
    context: Mapping[str, Any]


def formula_text(formula: Any) -> Any:
    """Return a formula's text, or a list of texts, without the caller's names."""
    if isinstance(formula, list):
        return list(map(formula_text, formula))
    return formula.text if isinstance(formula, Formula) else formula


def listed(formula: Any) -> list[Formula]:
    """Return one formula or several as a list, each with the caller's names that it may use."""
    several = isinstance(formula, list | tuple) and not isinstance(formula, Formula)
    if several and not formula:
        raise ValueError("formula is an empty list: give one such as 'y ~ x'")
    formulas = [
        each if isinstance(each, Formula) else Formula(each, {})
        for each in (formula if several else [formula])
    ]
    for each in formulas:
        if not isinstance(each.text, str):
            raise TypeError(f"formula must be text, such as 'y ~ x + C(site)', not {each.text!r}")
    return formulas


def _dots(text: str) -> list[int]:
    """Return the places of each '.' that stands for all the other columns."""
    from formulaic.errors import FormulaicError
    from formulaic.parser.algos.tokenize import tokenize

    try:
        return [token.source_start or 0 for token in tokenize(text) if token.token == "."]
    except FormulaicError:  # the parser reports it later
        return []


def has_dot(formula: Any) -> bool:
    """Return whether any formula has a '.' that stands for all the other columns."""
    return formula is not None and any(_dots(each.text) for each in listed(formula))


def with_dot_as(text: str, columns: Sequence[str]) -> str:
    """Return a formula with the sum of some columns in place of each '.'."""
    for place in _dots(text)[::-1]:
        with_backtick = [name for name in columns if "`" in name]
        if with_backtick:
            raise ValueError(
                f"formula: '.' cannot stand for the column {with_backtick[0]!r}. Rename it"
            )
        total = " + ".join(map(spelt, columns)) or "1"
        text = f"{text[:place]}({total}){text[place + 1 :]}"
    return text


def spelt_out(formula: Any, columns: Sequence[str], aside: Collection[str]) -> list[Formula]:
    """Return the formulas with each '.' replaced by a sum of the table's ``columns``.

    The sum leaves out the response, the factors after a bar, and the columns in ``aside``.
    """
    formulas = listed(formula)
    first = parse(with_dot_as(formulas[0].text, []))
    used = {*first.response_names, *aside, *(name for bar in first.bars for name in bar.columns)}
    others = [name for name in columns if name not in used]
    return [Formula(with_dot_as(text, others), context) for text, context in formulas]


def without_offsets(formula: Any) -> tuple[Any, str | None]:
    """Return the formulas without the first one's terms offset(...), and the sum of those.

    The sum is the text of an expression, or None if there is no such term.
    """
    if formula is None or not any("offset" in each.text for each in listed(formula)):
        return formula, None
    first, *further = listed(formula)
    text, offsets = _split_off_offsets(first.text)
    remaining = [Formula(text, first.context), *further]
    if any(re.search(r"(?<![\w.`])offset\s*\(", each.text) for each in remaining):
        raise ValueError(
            "formula: offset(...) must be added to the other terms of the first formula"
        )
    if not offsets:
        return formula, None
    as_given = [each if each.context else each.text for each in remaining]
    total = " + ".join(f"({each})" for each in offsets) if len(offsets) > 1 else offsets[0]
    return (as_given if further else as_given[0]), total


def _split_off_offsets(text: str) -> tuple[str, list[str]]:
    """Return a formula's text without its added terms offset(...), and what each of them holds."""
    match = re.search(r"([+~])\s*offset\s*\(", text)
    if not match:
        return text, []
    before, inside = text[: match.start()].rstrip(), text[match.end() :]
    if match[1] == "~":
        before += " ~ 1"
    depths = itertools.accumulate((char == "(") - (char == ")") for char in inside)
    closing = next((k for k, depth in enumerate(depths) if depth < 0), len(inside))
    after = inside[closing + 1 :]
    if after.strip() and after.strip()[0] not in "+-":  # it is only a factor of a term
        return text, []
    rest, others = _split_off_offsets(before + after)
    return rest, [inside[:closing].strip(), *others]


def parameter_of(text: str) -> tuple[str, str]:
    """Return the parameter that a further formula names on its left, and its right side."""
    name, _, right = text.partition("~")
    if not (right and name.strip().isidentifier()):
        raise ValueError(
            f"a further formula must name a parameter, as 'scale ~ x' does, and not be {text!r}"
        )
    return name.strip(), right


def with_callers_names(formula: Any) -> Any:
    """Return a formula with the functions and values of the Python code that gave it."""
    if isinstance(formula, list | tuple) and not isinstance(formula, Formula):
        return list(map(with_callers_names, formula))
    if not isinstance(formula, str):
        return formula
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("mmd_scale"):
        frame = frame.f_back
    visible = {**frame.f_globals, **frame.f_locals}
    trees = _trees_of(parse(with_dot_as(formula, [])))
    calls = (call for tree in trees for call in calls_in(tree, ("C", *functions.STATEFUL)))
    in_options = _bare_names(option for call in calls for option in later_arguments(call))
    usable = {}
    for name in _bare_names(trees) & (visible.keys() - {*functions.ALLOWED, "contr"}):
        value = visible[name]
        shape = getattr(value, "shape", ())
        # An array would not follow the table's rows into its chunks, so it can only be an option
        # such as knots or levels.
        if not (isinstance(shape, tuple) and shape):
            usable[name] = value
        elif name in in_options and hasattr(value, "tolist"):
            usable[name] = value.tolist()
    return Formula(formula, usable)


def _trees_of(parsed: Parsed) -> list[ast.expr]:
    """Return the syntax tree of every factor of a formula, even on the left of a bar."""
    sides = [parsed, *(parse(f"y ~ {bar.left}") for bar in parsed.bars)]
    return [tree for side in sides for tree in side.trees.values()]


def _bare_names(trees: Iterable[ast.expr]) -> set[str]:
    """Return every bare name in some syntax trees, such as np for np.log."""
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def with_right_side(text: str, right: str) -> str:
    """Return a formula with the same response, and ``right`` as its right side."""
    return f"{text.partition('~')[0]}~ {right}"
