"""An offset that is arithmetic on columns, such as log(exposure)."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from mmd_scale.data.assembly import Columns
from mmd_scale.data.frames import with_numbers
from mmd_scale.design.encoding import Encoder, Part, Product
from mmd_scale.design.expressions import Expression, syntax_tree
from mmd_scale.design.functions import ELEMENTWISE
from mmd_scale.design.variables import Variable


def is_expression(text: str) -> bool:
    """Return whether text that is no column's name could be arithmetic on columns."""
    return any(sign in text for sign in "(+-*/^`")


def parse_offset(text: str, columns: Collection[str]) -> Expression:
    """Return an offset's expression, which may learn nothing from the rows."""
    expression = Expression.checked(text, syntax_tree(text, "offset"), "offset", columns, {})
    if expression.learning_calls or expression.factor_call:
        raise ValueError(f"offset may call only {', '.join(ELEMENTWISE)}, and it is {text!r}")
    return expression


def offset_column(expression: Expression, table: Any) -> Columns:
    """Return the offset of a table's rows, which must have the expression's columns."""
    encoder = Encoder({"offset": Variable(expression)}, [Product((Part("offset", 1),))])
    source = with_numbers(table.rename(columns=str)[encoder.columns])
    return Columns("offset", source, functools.partial(encoder.matrix, None, False), 1, ["offset"])
