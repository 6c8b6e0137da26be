"""The Python in a formula or an offset, checked so that text from anywhere stays harmless."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from mmd_scale.errors import nearest
from mmd_scale.types import Array

#: NumPy's, with or without ``np.``.
ELEMENTWISE = (
    *("log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "square", "abs", "sign"),
    *("sin", "cos", "tan", "tanh", "floor", "ceil", "minimum", "maximum", "clip", "where"),
)
#: formulaic's, which learn something of the whole column.
STATEFUL = ("center", "scale", "standardize", "poly", "bs", "cr", "cc")
CONTRASTS = ("Treatment", "Sum", "Helmert", "Diff", "Poly")
CONTRASTS_BY_PATH = tuple(
    f"contr.{name}" for name in ("treatment", "sum", "helmert", "diff", "poly")
)
ALLOWED = ("C", "I", "Q", *STATEFUL, *CONTRASTS, *CONTRASTS_BY_PATH, *ELEMENTWISE)
_KNOWN = {*ALLOWED, *(f"np.{name}" for name in ELEMENTWISE), "np.pi"}
_PLAIN = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.List, ast.Tuple, ast.keyword, ast.Constant)
_LEAVES = (ast.operator, ast.unaryop, ast.cmpop, ast.expr_context)
_LARGEST_POWER = 100


def namespace() -> dict[str, Any]:
    return {"np": np, **{name: getattr(np, name) for name in ELEMENTWISE}}


def _parsed(text: str, argument: str) -> tuple[ast.Expression, dict[str, str]]:
    """The tree, and the names that stand in it for those between backticks."""
    quoted = {f"_quoted{k}": name for k, name in enumerate(re.findall("`([^`]*)`", text))}
    aliases = iter(quoted)
    try:
        return ast.parse(
            re.sub("`[^`]*`", lambda _: next(aliases), text).strip(), mode="eval"
        ), quoted
    except (SyntaxError, RecursionError):
        raise ValueError(f"{argument} holds {text!r}, which is no expression") from None


def variables(
    text: str, argument: str, columns: Collection[str], own: Collection[str] = ()
) -> list[str]:
    """The columns that an expression uses. It may use the caller's ``own`` names too."""
    (tree, quoted), found = _parsed(text, argument), []

    def column(name: str) -> None:
        if name not in columns:
            hint = nearest(name, columns)
            raise ValueError(f"{argument} names the column {name!r}, which the table lacks{hint}")
        found.append(name)

    def visit(node: ast.AST) -> None:
        path = ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else ""
        if path and (path in columns or path in quoted):
            column(quoted.get(path, path))
        elif path and (path in _KNOWN or path.partition(".")[0] in own):
            pass
        elif isinstance(node, ast.Name):
            column(node.id)
        elif isinstance(node, ast.Call):
            called = ast.unparse(node.func)
            if called not in _KNOWN and called.partition(".")[0] not in own:
                raise ValueError(
                    f"{argument} calls {called}, which is not allowed. It may call "
                    f"{', '.join(ALLOWED)}"
                    + ". An offset has its own option"
                    * (called == "offset")
                )
            if called == "Q" and node.args and isinstance(node.args[0], ast.Constant):
                column(str(node.args[0].value))
            for child in [*node.args, *node.keywords]:
                visit(child)
        elif isinstance(node, _PLAIN) and not _explosive(node):
            for part in ast.iter_child_nodes(node):
                visit(part)
        elif not isinstance(node, _LEAVES):
            raise ValueError(f"{argument} holds {ast.unparse(node)!r}, which is not allowed there")

    visit(tree.body)
    return list(dict.fromkeys(found))


def _explosive(node: ast.AST) -> bool:
    """Whether arithmetic on constants alone could take all the time or the memory there is."""
    if not isinstance(node, ast.BinOp):
        return False
    sides = node.left, node.right
    if any(
        isinstance(s, ast.List | ast.Tuple) or isinstance(getattr(s, "value", 0), str | bytes)
        for s in sides
    ):
        return True
    constant = not any(isinstance(each, ast.Name) for each in ast.walk(node))
    small = all(isinstance(s, ast.Constant) and abs(s.value) <= _LARGEST_POWER for s in sides)  # type: ignore[arg-type]
    return constant and isinstance(node.op, ast.Pow | ast.LShift) and not small


def evaluator(text: str) -> Callable[[Any], Array]:
    """For an expression that ``variables`` has passed: from a table to one column."""
    return functools.partial(_evaluated, text)


def _evaluated(text: str, frame: Any) -> Array:
    tree, quoted = _parsed(text, "offset")
    values = {str(name): frame[name].to_numpy(float, na_value=np.nan) for name in frame.columns}
    values |= {alias: values[name] for alias, name in quoted.items()}
    try:
        with np.errstate(all="ignore"):
            found = eval(
                compile(tree, "offset", "eval"), {"__builtins__": {}}, namespace() | values
            )
    except NameError as error:
        raise ValueError(f"offset may call only {', '.join(ELEMENTWISE)}: {error}") from None
    return np.asarray(found, float).reshape(len(frame), 1)
