"""An offset that is arithmetic on columns, such as log(exposure)."""

from __future__ import annotations

import ast
import functools
import numbers
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from mmd_scale.data.assembly import Columns
from mmd_scale.data.frames import with_numbers
from mmd_scale.data.levels import NUMBER
from mmd_scale.design.encoding import Encoder, Part, Product
from mmd_scale.design.expressions import Expression, name_of, names_in, syntax_tree
from mmd_scale.design.functions import ELEMENTWISE, is_listed
from mmd_scale.design.variables import Variable

if TYPE_CHECKING:
    import pandas as pd


def is_expression(text: str) -> bool:
    """Return whether text that is no column's name could be arithmetic on columns."""
    return any(sign in text for sign in "(+-*/^`")


def parse_offset(text: str, columns: Collection[str]) -> Expression:
    """Return an offset's expression, which may learn nothing from the rows."""
    expression = Expression.checked(text, syntax_tree(text, "offset"), "offset", columns, {})
    if expression.learning_calls or expression.factor_call:
        raise ValueError(f"offset may call only {', '.join(ELEMENTWISE)}, and it is {text!r}")
    return expression


def with_constants(text: str, columns: Collection[str], context: Mapping[str, Any]) -> str | float:
    """Return an offset's text with the caller's numbers written out, so that it can be saved.

    An offset that reads no column is returned as its value.
    """
    if text in columns or not (is_expression(text) or text in context or NUMBER.fullmatch(text)):
        return text
    tree = syntax_tree(text, "offset")
    if not columns and not all(map(is_listed, names_in(tree))):  # so it needs a table
        return text
    given = Expression.checked(text, tree, "offset", columns, context)
    if given.context:
        text = ast.unparse(_NumbersWrittenOut(given).visit(tree))
    expression = parse_offset(text, columns)
    return text if expression.columns else float(expression.evaluate(None, {}))


class _NumbersWrittenOut(ast.NodeTransformer):
    """Replaces each name in an expression that stands for a number by that number, in brackets."""

    def __init__(self, expression: Expression) -> None:
        self.expression = expression

    def visit(self, node: Any) -> Any:
        name = name_of(node)
        if name is None:
            return self.generic_visit(node)
        if name in self.expression.columns:
            return node
        value = self.expression.evaluate(None, {}, node)
        return ast.Name(f"({float(value)!r})") if isinstance(value, numbers.Real) else node


def offset_column(expression: Expression, table: pd.DataFrame) -> Columns:
    """Return the offset of a table's rows, which must have the expression's columns."""
    encoder = Encoder({"offset": Variable(expression)}, [Product((Part("offset", 1),))])
    source = with_numbers(table.rename(columns=str)[encoder.columns])
    return Columns("offset", source, functools.partial(encoder.matrix, None, False), 1, ["offset"])
