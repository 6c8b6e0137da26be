"""The arithmetic in a formula or an offset, as a syntax tree that is checked and then walked.

Nothing here calls ``eval``. ``_Evaluation`` knows a few kinds of node, and looks up every function
in a table, so text from a file or a flag can run nothing but the listed functions.
"""

from __future__ import annotations

import ast
import copy
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from keyword import kwlist
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.data.frames import as_floats, in_days
from mmd_scale.data.levels import is_time, meaning, places
from mmd_scale.design import functions
from mmd_scale.design.functions import ALLOWED, ELEMENTWISE, STATEFUL
from mmd_scale.errors import nearest
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

#: What each call of a ``STATEFUL`` function has learnt from the data, by the call's text.
Learnt = dict[str, dict[str, Any]]

# What to write in place of a function of R's formulas.
_FOR_R_USERS = {"offset": ". An offset has its own option", "factor": ". C() makes a factor"}
# The function of each operator that an expression may use.
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# Python's reserved words that are taken for names, since a column may be called class or yield.
_RESERVED = "|".join(sorted({*kwlist} - {"True", "False", "None", "and", "or", "not"}))
# Matches what must be respelt before Python parses it: a name in backticks, a name beyond ASCII,
# which Python would normalise, a reserved word, and ^. Strings are matched too, so that their
# contents are skipped.
_TO_RESPELL = re.compile(
    r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|`([^`]*)`"""
    rf"|(\b\w*[^\W\x00-\x7f]\w*|\b(?:{_RESERVED})\b)|\^"
)


def syntax_tree(text: str, argument: str) -> ast.expr:
    """Return Python's tree of the text, with ^ as a power and any column's name as a Name."""
    # Names that Python cannot parse are swapped for numbered ones with a prefix that is not in use.
    names: list[str] = []
    prefix = "_name"
    while prefix in text:
        prefix += "_"

    def as_python(piece: re.Match[str]) -> str:
        string, in_backticks, bare_name = piece.groups()
        if string:
            return string
        if piece[0] == "^":
            return "**"
        names.append(bare_name or in_backticks)
        return f" {prefix}{len(names) - 1} "

    try:
        tree = ast.parse(_TO_RESPELL.sub(as_python, text).strip(), mode="eval").body
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id.startswith(prefix):
                node.id = spelt(names[int(node.id.removeprefix(prefix))])
            elif isinstance(node, ast.Attribute) and node.attr.startswith(prefix):
                node.attr = names[int(node.attr.removeprefix(prefix))]
        ast.unparse(tree)  # to raise RecursionError here, and not later, if the tree is too deep
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(
            f"{argument} holds {text!r}, which is not allowed, as it is no expression"
        ) from None
    return tree


def spelt(name: str) -> str:
    """Return a column's name as a formula writes it, in backticks unless it is an identifier."""
    return name if name.isidentifier() else f"`{name}`"


def name_of(node: ast.AST) -> str | None:
    """Return the name that a node spells, as x, `a b`, np.log and Q('a b') do."""
    match node:
        case ast.Name(id=name):
            return name.removeprefix("`").removesuffix("`")
        case ast.Attribute(value=ast.Name() | ast.Attribute() as owner, attr=attribute):
            path = name_of(owner)
            return path and f"{path}.{attribute}"
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=name)], keywords=[]):
            return str(name)
    return None


def names_in(node: ast.AST) -> Iterator[str]:
    """Yield the names that a tree uses as values, from left to right."""
    name = name_of(node)
    if name is not None:
        yield name
        return
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.Call) and child is node.func):
            yield from names_in(child)


def calls_in(node: ast.AST, names: Collection[str]) -> list[ast.Call]:
    """Return the calls of some functions, each before any call that holds it."""
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return [call for call in calls if name_of(call.func) in names][::-1]


def later_arguments(call: ast.Call) -> list[ast.expr]:
    """Return a call's arguments but the first, by position or by name."""
    return [*call.args[1:], *(keyword.value for keyword in call.keywords)]


@dataclass(frozen=True)
class Expression:
    """One factor of a formula, or an offset, with the ``columns`` that it reads.

    ``argument`` is what messages call it. ``context`` holds the Python caller's own functions and
    values that it uses, and is empty for text from anywhere else. ``orders`` has each column
    of labels among its ``ranked_columns``: its ordered categories at the fit, or none for text.
    """

    text: str
    tree: ast.expr
    argument: str
    columns: tuple[str, ...]
    context: Mapping[str, Any] = field(default_factory=dict)
    orders: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    @classmethod
    def of_column(cls, name: str, argument: str) -> Expression:
        """Return the expression that is just the column ``name``."""
        return cls(name, ast.Name(f"`{name}`"), argument, (name,))

    @classmethod
    def checked(
        cls,
        text: str,
        tree: ast.expr,
        argument: str,
        available: Collection[str],
        context: Mapping[str, Any],
    ) -> Expression:
        """Return the expression of a tree, or refuse one that is more than arithmetic.

        ``available`` are the table's columns, and ``context`` the caller's names that it may use.
        """
        check = _Check(argument, available, context)
        check.visit(tree, top=True)
        return cls(text, tree, argument, tuple(check.columns), check.callers_names)

    @cached_property
    def factor_call(self) -> ast.Call | None:
        """The call of C() that makes it a factor, if there is one."""
        is_factor = isinstance(self.tree, ast.Call) and name_of(self.tree.func) == "C"
        return self.tree if is_factor else None  # type: ignore[return-value]

    @cached_property
    def core(self) -> ast.expr:
        """The syntax tree, without any C() around it."""
        return self.factor_call.args[0] if self.factor_call else self.tree

    @cached_property
    def column(self) -> str | None:
        """The column's name if the expression is just a column, perhaps in C(), and else None."""
        name = name_of(self.core)
        return name if name in self.columns else None

    @cached_property
    def learning_calls(self) -> list[ast.Call]:
        """The calls of stateful functions, such as scale(x), with inner calls first."""
        return calls_in(self.tree, STATEFUL)

    @cached_property
    def ranked_columns(self) -> list[str]:
        """The columns that are a side of a comparison by order, as e is in e >= 'mid'."""
        sides: list[str | None] = []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Eq | ast.NotEq):
                sides += map(name_of, [node.left, *node.comparators])
        return [name for name in self.columns if name in sides]

    def in_order(self, table: pd.DataFrame, name: str) -> pd.Series:
        """Return a column of ``orders`` with the order that it had at the fit, whatever its type.

        A label that has no place in that order becomes a gap.
        """
        import pandas as pd

        order = list(self.orders[name])
        if not order:
            return table[name].astype(object)
        distinct_of_row, distinct = pd.factorize(table[name])
        place_of_distinct = places(distinct, list(map(str, order)))
        # pandas gives a gap the index -1, which picks the last entry, and so it stays a gap.
        codes = np.array([*place_of_distinct, -1])[distinct_of_row]
        return pd.Series(pd.Categorical.from_codes(codes, order, ordered=True), table.index)

    def evaluate(self, table: Any, learnt: Learnt, node: ast.expr | None = None) -> Any:
        """Return the value of the expression, or of one ``node``, on rows that have no gaps."""
        if node is None and self.factor_call and self.column:
            return table[self.column]  # so that an id never passes through a float
        try:
            with np.errstate(all="ignore"):
                value = _Evaluation(self, table, learnt).value(node or self.core)
                return value if self.factor_call else in_days(value)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            advice = " If it depends on the other rows, make it a column." if self.context else ""
            raise ValueError(
                f"{self.argument}: {self.text} cannot be computed: {error}.{advice}"
            ) from None

    def options(self, call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        """Return a call's later arguments, which read no column, by position and by name."""
        values = [self.evaluate(None, {}, node) for node in later_arguments(call)]
        count = len(call.args) - 1
        names = [str(keyword.arg) for keyword in call.keywords]
        return values[:count], dict(zip(names, values[count:], strict=True))

    def least_width(self) -> int:
        """Return the fewest columns that the expression can make, from its text alone."""
        widths = [1]
        for call in self.learning_calls:
            widths.append(functions.least_width(str(name_of(call.func)), *self.options(call)))
        return max(widths)


class _Check:
    """Walks a syntax tree, and gathers the ``columns`` and the ``callers_names`` that it uses.

    It refuses what ``_Evaluation`` cannot compute, and what would depend on how rows are chunked.
    """

    def __init__(self, argument: str, available: Collection[str], context: Mapping[str, Any]):
        self.argument, self.available, self.context = argument, available, context
        self.columns: dict[str, None] = {}
        self.callers_names: dict[str, Any] = {}

    def visit(self, node: ast.AST, top: bool = False, may_be_list: bool = False) -> None:
        """Check a node and its children. ``top`` says that it is the root of the tree."""
        name = name_of(node)
        if name is not None:
            return self._name(node, name)
        match node:
            case ast.Call():
                return self._call(node, top)
            case ast.Constant():
                return None
            case ast.List(elts=parts) | ast.Tuple(elts=parts) if may_be_list:
                pass
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                parts, may_be_list = [left, right], False
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                parts, may_be_list = [operand], False
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _OPERATORS:
                parts, may_be_list = [left, right], False
            case _:
                raise self._refusal(node)
        for part in parts:
            self.visit(part, may_be_list=may_be_list)

    def _name(self, node: ast.AST, name: str) -> None:
        """Note a name that is a column or the caller's own. Refuse one that is unknown."""
        if name in self.available:
            self.columns[name] = None
        elif self._borrows(name) or name in functions.CONSTANTS:
            pass
        elif isinstance(node, ast.Attribute):
            raise self._refusal(node)
        else:
            hint = nearest(name, self.available)
            raise ValueError(
                f"{self.argument} names the column {name!r}, which the table lacks{hint}"
            )

    def _borrows(self, name: str) -> bool:
        """Return whether a name is one of the caller's own, and keep its value if so."""
        root = name.partition(".")[0]
        if root not in self.context or functions.is_listed(name):
            return False
        self.callers_names[root] = self.context[root]
        return True

    def _call(self, call: ast.Call, top: bool) -> None:
        """Check a call and its arguments. C() is allowed only at the ``top`` of a tree."""
        name = name_of(call.func) if not isinstance(call.func, ast.Call) else None
        if name is None or not (functions.is_listed(name) or self._borrows(name)):
            raise ValueError(
                f"{self.argument} calls {ast.unparse(call.func)}, which is not allowed. It may "
                f"call {', '.join(ALLOWED)}{_FOR_R_USERS.get(name or '', '')}"
            )
        keywords = [keyword.arg for keyword in call.keywords]
        bare_name = name.removeprefix("np.")
        if None in keywords or name == "Q" or (name == "C" and not top):
            raise self._refusal(call)
        if bare_name in ELEMENTWISE and not functions.has_only_inputs(
            bare_name, len(call.args), keywords
        ):
            raise self._refusal(call)
        if name in ("C", *STATEFUL):
            self._check_learning_call(call, name, keywords)
        takes_lists = bare_name not in (*ELEMENTWISE, "I")
        for k, argument in enumerate([*call.args, *(each.value for each in call.keywords)]):
            is_data = k == 0 and name in ("C", *STATEFUL)
            self.visit(argument, may_be_list=takes_lists and not is_data)

    def _check_learning_call(self, call: ast.Call, name: str, keywords: list[Any]) -> None:
        """Check a call of C() or a stateful function: only its first argument may be data."""
        if not call.args or any(keyword.startswith("_") for keyword in keywords):
            raise self._refusal(call)
        inner = calls_in(call, STATEFUL) if name == "C" else []
        if inner:
            raise ValueError(
                f"{self.argument}: C() cannot hold {name_of(inner[0].func)}(). Make it a column"
            )
        for option in later_arguments(call):
            if any(each in self.available for each in names_in(option)):
                raise ValueError(
                    f"{self.argument}: in {ast.unparse(call)}, only the first argument may read "
                    "a column, or a row's value would depend on the other rows"
                )

    def _refusal(self, node: ast.AST) -> ValueError:
        return ValueError(
            f"{self.argument} holds {ast.unparse(node)!r}, which is not allowed there"
        )


@dataclass
class _Evaluation:
    """Computes an expression on a table's rows, by walking its syntax tree."""

    expression: Expression
    table: Any
    learnt: Learnt

    def value(self, node: ast.AST) -> Any:
        """Return a node's value: a column of the rows, a constant, or a list of those."""
        name = name_of(node)
        if name is not None:
            return self._column(name) if name in self.expression.columns else self._lookup(name)
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.List(elts=parts) | ast.Tuple(elts=parts):
                return [self.value(part) for part in parts]
            case ast.BinOp(left=left, op=op, right=right):
                return _arithmetic(op, *self._operands(op, left, right))
            case ast.UnaryOp(op=op, operand=operand):
                return _arithmetic(op, self.number(operand))
            case ast.Compare(left=left, ops=[op], comparators=[right]):
                return _OPERATORS[type(op)](*self._comparable(left, right))
            case ast.Call():
                return self._call(node)
        raise TypeError(f"{ast.unparse(node)} is not allowed")

    def number(self, node: ast.AST) -> Any:
        """Return a value with any dates and durations in days."""
        return in_days(self.value(node))

    def _operands(self, op: ast.operator, left: ast.AST, right: ast.AST) -> list[Any]:
        """Return the two sides of an operation, with dates and durations in days.

        In C(), a sum or difference of two times stays a time, so that its labels are times.
        """
        values = [self.value(left), self.value(right)]
        numbers = [in_days(value) for value in values]
        # ``in_days`` returns the very same object for anything but a date or a duration.
        both_are_times = all(map(operator.is_not, numbers, values))
        if both_are_times and self.expression.factor_call and isinstance(op, ast.Add | ast.Sub):
            return values
        return numbers

    def _comparable(self, left: ast.AST, right: ast.AST) -> tuple[Any, Any]:
        """Return the two sides of a comparison, with dates and durations in days.

        A constant takes the other side's precision. A text such as '2020-01-31' is read as a date,
        in the other side's time zone, if that side holds dates or floats.
        """
        import pandas as pd

        first, second = self._at_precision_of(left, right), self._at_precision_of(right, left)
        if isinstance(first, str) == isinstance(second, str):
            return in_days(first), in_days(second)
        text, other = (first, second) if isinstance(first, str) else (second, first)
        if not np.size(other):  # a saved fit is laid out on no rows, whose type is not known
            return other, other
        if is_time(text) and getattr(in_days(other), "dtype", None) == np.float64:
            time = pd.Series([meaning(text)])
            if isinstance(other.dtype, pd.DatetimeTZDtype) and time.dt.tz is None:
                time = time.dt.tz_localize(other.dt.tz)
            text, other = in_days(time).item(), in_days(other)
        return (text, other) if isinstance(first, str) else (other, text)

    def _at_precision_of(self, node: ast.AST, other: ast.AST) -> Any:
        """Return a node's value. A float is rounded to float32 if ``other`` is such a column."""
        value, name = self.value(node), name_of(other)
        if isinstance(value, float) and name in self.expression.columns:
            dtype = self.table[name].dtype
            if dtype.kind == "f" and dtype.itemsize == 4:
                return float(np.float32(value))
        return value

    def _column(self, name: str) -> pd.Series:
        """Return a column of the table, with integers as floats, since they overflow silently."""
        if name in self.expression.orders:
            return self.expression.in_order(self.table, name)
        column = self.table[name]
        if column.dtype.kind in "biuf":
            return column.astype(bool if column.dtype.kind == "b" else float)
        return column.astype(object) if "str" in str(column.dtype) else column

    def _lookup(self, name: str) -> Any:
        """Return the listed function or constant of this name, or else the caller's own."""
        if functions.is_listed(name):
            return functions.look_up(name)
        root, *attributes = name.split(".")
        return reduce(getattr, attributes, self.expression.context[root])

    def _call(self, call: ast.Call) -> Any:
        name = str(name_of(call.func))
        evaluate = self.number if functions.is_listed(name) else self.value
        arguments = [evaluate(each) for each in call.args]
        options = {str(each.arg): self.value(each.value) for each in call.keywords}
        if name in STATEFUL:
            state = copy.deepcopy(self.learnt[ast.unparse(call)])
            return functions.transform(name, state, *arguments, **options)
        return self._lookup(name)(*arguments, **options)


def _as_truths(value: Array | pd.Series) -> Array:
    """Return an operand of logic as true and false, which it may hold as 1 and 0."""
    numbers = as_floats(value, "a side of & or |") if np.ndim(value) else np.float64(value)
    if not np.isin(numbers, (0, 1)).all():
        raise ValueError("& and | take true and false, or 1 and 0. Write a comparison, as in x > 0")
    return numbers == 1


def _arithmetic(op: ast.AST, *operands: Any) -> Any:
    """Return an operator applied to its operands. Refuse what would mislead or never end."""
    function = _OPERATORS[type(op)]
    if isinstance(op, ast.BitAnd | ast.BitOr | ast.Invert):
        return function(*map(_as_truths, operands))
    # Each is the letter of NumPy's kind (b for flags; O, U, S or T for text), or a Python type.
    operand_types = {each.dtype.kind if hasattr(each, "dtype") else type(each) for each in operands}
    if operand_types <= {"b", bool} and isinstance(op, ast.Add | ast.Sub | ast.USub):
        raise ValueError(
            "Python takes arithmetic on true and false for logic. Make numbers of them first, as "
            "in 1 * (x > 0)"
        )
    if operand_types & {"O", "U", "S", "T", str, bytes, list} and not isinstance(op, ast.Add):
        raise ValueError("arithmetic on text is not allowed")
    if not operand_types <= {int, float}:
        return function(*operands)
    # These are constants. They are tried as floats first, since 9 ** 9 ** 9 in integers never ends.
    as_float = function(*map(np.float64, operands))
    if not np.isfinite(as_float):
        raise ValueError("a constant that is not finite is not allowed")
    if 0 < abs(as_float) < 1:  # no integer, so there is no type to keep, as for 2 ** -(10 ** 2)
        return float(as_float)
    return function(*operands)  # in which integers stay integers, as df=2 + 3 needs
