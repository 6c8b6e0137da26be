"""Where formulaic's grammar differs from R's, a formula is rewritten to mean R's, or refused."""

from __future__ import annotations

import ast
import functools
import itertools
import re
from typing import Any

from mmd_scale.design.expressions import syntax_tree

# A string or a name in backticks, which stays as it is; or one of the logical operators.
_QUOTED_OR_LOGICAL = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`|[&|]""")
_AS_WORDS = {"&": " and ", "|": " or "}


@functools.lru_cache(maxsize=16)
def as_in_r(text: str) -> str:
    """Return a formula that formulaic reads as R would read the text."""
    from formulaic.errors import FormulaicError
    from formulaic.parser.algos.tokenize import tokenize

    try:
        tokens = list(tokenize(text))
    except FormulaicError:  # the parser reports it later
        return text
    tildes = [k for k, each in enumerate(tokens) if _is_operator(each) and "~" in each.token]
    if len(tildes) != 1:
        return text
    left, right = tokens[: tildes[0]], tokens[tildes[0] :]
    _check_numbers(right, text)
    tilde_at = text.index("~", right[0].source_start or 0)
    response, rest = text[:tilde_at], text[tilde_at:]
    for token in reversed(right):
        if _is_operator(token) and token.token == "in":
            start = text.index("%", token.source_start - 1)
            end = text.index("%", start + 1) + 1
            if text[end:].lstrip().startswith("("):
                raise ValueError(f"formula: %in% cannot take a bracket in {text!r}. Use ':'")
            rest = f"{rest[: start - tilde_at]}:{rest[end - tilde_at :]}"  # a %in% b is a:b
    if any(map(_is_operator, left)):  # on the left, R's operators are arithmetic
        response = f"I({response.strip()}) "
    rewritten = response + rest
    for token in tokens:
        if token.kind is token.Kind.PYTHON:
            rewritten = rewritten.replace(token.token, _with_logic_last(token.token))
        elif token.kind is token.Kind.NAME and token.token == "1":
            # formulaic would take a column of this name for the intercept.
            rewritten = rewritten.replace("`1`", "Q('1')")
    return rewritten


def _with_logic_last(expression: str) -> str:
    """Return an expression in which & and | bind more loosely than comparisons, as they do in R.

    So x > 0 & z > 0 becomes (x > 0) & (z > 0).
    """
    in_words = _QUOTED_OR_LOGICAL.sub(lambda each: _AS_WORDS.get(each[0], each[0]), expression)
    if in_words == expression:
        return expression
    as_in_python = ast.unparse(syntax_tree(expression, "formula"))
    bracketed = ast.unparse(_WordsAsOperators().visit(syntax_tree(in_words, "formula")))
    return expression if bracketed == as_in_python else bracketed


class _WordsAsOperators(ast.NodeTransformer):
    """Turns "and" and "or", which bind as loosely as R's & and |, back into those operators."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        operator = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        operands: list[ast.expr] = [self.visit(each) for each in node.values]
        return functools.reduce(lambda left, right: ast.BinOp(left, operator, right), operands)


def signs_and_depths(tokens: list[Any]) -> tuple[list[str], list[int]]:
    """Return each token's text, which is empty for a name, and how many brackets are open there."""
    signs = ["" if each.kind is each.Kind.NAME else each.token for each in tokens]
    return signs, list(itertools.accumulate((sign == "(") - (sign == ")") for sign in signs))


def _is_operator(token: Any) -> bool:
    return bool(token.kind is token.Kind.OPERATOR)


def _check_numbers(tokens: list[Any], text: str) -> None:
    """Refuse a 0 or a 1 that formulaic would silently drop, as in 1 / x or in (x + 0)."""
    signs, depths = signs_and_depths(tokens)
    for k, sign in enumerate(signs):
        if sign not in ("0", "1") or signs[k - 1] in ("^", "**"):
            continue
        neighbours = {signs[k - 1], *signs[k + 1 : k + 2]}
        if neighbours & {"/", "*", ":"}:
            raise ValueError(
                f"formula: a {sign} cannot be multiplied or divided in {text!r}. For arithmetic, "
                "use I(), as in I(1 / x)"
            )
        closing = next((j for j in range(k, len(signs)) if depths[j] < depths[k]), len(signs))
        before_a_bar = depths[k] == 1 and {"|", "||"} & set(signs[k:closing])
        removes_intercept = sign == "0" or signs[k - 1].endswith("-")
        if removes_intercept and depths[k] and not before_a_bar:
            raise ValueError(
                f"formula: remove the intercept outside any brackets, and not as in {text!r}"
            )
