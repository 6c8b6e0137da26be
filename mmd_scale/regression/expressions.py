"""The Python in a formula or an offset, checked so that text from anywhere stays harmless."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Collection, Mapping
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


def with_powers(text: str) -> str:
    """With ** for ^, which is a power to a statistician and a bitwise operation to Python."""
    return re.sub(r"""(`[^`]*`|'[^']*'|"[^"]*")|\^""", lambda found: found[1] or "**", text)


def _parsed(text: str, argument: str) -> tuple[ast.Expression, dict[str, str]]:
    """The tree, and the names that stand in it for those between backticks."""
    quoted = {f"_quoted{k}": name for k, name in enumerate(re.findall("`([^`]*)`", text))}
    aliases = iter(quoted)
    try:
        return ast.parse(
            re.sub("`[^`]*`", lambda _: next(aliases), with_powers(text)).strip(), mode="eval"
        ), quoted
    except (SyntaxError, RecursionError):
        raise ValueError(f"{argument} holds {text!r}, which is no expression") from None


def variables(
    text: str,
    argument: str,
    columns: Collection[str],
    own: Collection[str] = (),
    flags: Collection[str] = (),
) -> list[str]:
    """The columns that an expression uses. It may use the caller's ``own`` names too.

    ``flags`` are the columns that hold true and false.
    """
    (tree, quoted), found = _parsed(text, argument), []

    def logical(node: Any) -> bool:
        if isinstance(node, ast.BinOp):
            keeps = isinstance(node.op, ast.BitAnd | ast.BitOr | ast.Mult)
            return keeps and logical(node.left) and logical(node.right)
        if isinstance(node, ast.UnaryOp):
            return logical(node.operand)
        return isinstance(node, ast.Compare) or _column(node, quoted) in flags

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
        elif _adds(node) and all(map(logical, _operands(node))):
            raise ValueError(
                f"{argument} does arithmetic on true and false in {text!r}, which Python takes "
                "for logic. Make numbers of them first, as in 1 * (x > 0)"
            )
        elif isinstance(node, _PLAIN) and not _explosive(node):
            for part in ast.iter_child_nodes(node):
                visit(part)
        elif not isinstance(node, _LEAVES):
            raise ValueError(f"{argument} holds {ast.unparse(node)!r}, which is not allowed there")

    visit(tree.body)
    return list(dict.fromkeys(found))


def _adds(node: ast.AST) -> bool:
    return isinstance(getattr(node, "op", None), ast.Add | ast.Sub | ast.USub)


def _operands(node: ast.AST) -> list[ast.AST]:
    return [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]


def _column(node: ast.AST, quoted: Mapping[str, str]) -> str:
    """The column that a node names, or else its text."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "Q" and node.args:
        return str(getattr(node.args[0], "value", ""))
    text = ast.unparse(node)
    return quoted.get(text) or re.sub(r"_quoted\d+", lambda alias: f"`{quoted[alias[0]]}`", text)


def calls(text: str) -> dict[str, list[str]]:
    """The functions that an expression calls, each with the first arguments that it is given."""
    (tree, quoted), found = _parsed(text, "formula"), dict[str, list[str]]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (name := ast.unparse(node.func)) != "Q":
            found.setdefault(name, []).extend(_column(each, quoted) for each in node.args[:1])
    return found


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
    columns = {str(name): frame[name].to_numpy(float, na_value=np.nan) for name in frame.columns}
    return np.asarray(value(text, "offset", columns, namespace()), float).reshape(len(frame), 1)


def value(text: str, argument: str, columns: Mapping[str, Any], names: Mapping[str, Any]) -> Any:
    """Of an expression that ``variables`` has passed, and that learns nothing from the rows."""
    tree, quoted = _parsed(text, argument)
    known = {**names, "I": lambda x: x, "Q": columns.get, **columns}
    known |= {alias: columns[name] for alias, name in quoted.items()}
    try:
        with np.errstate(all="ignore"):
            return eval(compile(tree, argument, "eval"), {"__builtins__": {}}, known)
    except NameError as error:
        raise ValueError(f"{argument} may call only {', '.join(ELEMENTWISE)}: {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{argument}: {text!r} cannot be computed. If it depends on the other rows, make it a "
            f"column. The error was: {error}"
        ) from None
