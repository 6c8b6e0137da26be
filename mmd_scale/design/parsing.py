"""The one parser of formulas. formulaic supplies the grammar, and evaluates nothing."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mmd_scale.design import smooths
from mmd_scale.design.expressions import Expression, calls_in, name_of, names_in, syntax_tree
from mmd_scale.design.r_rules import as_in_r, signs_and_depths

#: The limit on a design's free parameters. Their Hessian takes 32 MB, and seconds to decompose.
MOST_PARAMETERS = 2_000
#: The limit on the pairs of terms that one * or : multiplies, which take a few tenths of a second.
_MOST_PRODUCTS = 30_000


class Term(NamedTuple):
    """A product of factors, given by their texts, and of a number. The intercept has no factor.

    A *factor* here is any operand of the product, numeric or not: x:log(z) has two.
    """

    factors: tuple[str, ...]
    multiplier: float = 1.0


class Bar(NamedTuple):
    """A term such as (1 + x | g): the text on its ``left``, and the columns that give the levels.

    With two bars, the effects of one level are ``independent`` of each other.
    """

    left: str
    columns: tuple[str, ...]
    independent: bool


@dataclass(frozen=True)
class Parsed:
    """The terms of a formula's two sides, and the syntax tree of each of their factors."""

    response: tuple[Term, ...]
    terms: tuple[Term, ...]
    trees: Mapping[str, ast.expr]
    bars: tuple[Bar, ...] = ()

    @property
    def names(self) -> list[str]:
        """The names that the formula uses as values, which are columns as a rule."""
        return list(dict.fromkeys(name for tree in self.trees.values() for name in names_in(tree)))

    @property
    def response_names(self) -> list[str]:
        """The names that the formula's left side uses as values."""
        factors = (factor for term in self.response for factor in term.factors)
        return [name for factor in factors for name in names_in(self.trees[factor])]

    def expressions(
        self, columns: Collection[str], context: Mapping[str, Any]
    ) -> dict[str, Expression]:
        """Return each factor by its text, checked against a table's columns."""
        by_text = {
            text: Expression.checked(text, tree, "formula", columns, context)
            for text, tree in self.trees.items()
        }
        for text, expression in by_text.items():
            if not expression.columns:
                raise ValueError(f"formula: {text} reads no column of the table")
            free_spline = calls_in(expression.tree, ("cr", "cc")) and "constraints" not in text
            if free_spline and {Term(()), Term((text,))} <= set(self.terms):
                raise ValueError(
                    f"formula: the columns of {text} add up to the intercept. Give the spline "
                    "constraints='center'"
                )
        return by_text


def too_large(count: str) -> ValueError:
    """Return the error for a design that is too large. ``count`` gives its size in words."""
    return ValueError(
        f"the design would have {count}, and the limit is {MOST_PARAMETERS:,} free parameters"
    )


def parse(text: str) -> Parsed:
    """Return a formula's terms in the order of their columns. Too many are refused at once."""
    return parse_as_stored(as_in_r(text))


@functools.lru_cache(maxsize=16)
def parse_as_stored(text: str) -> Parsed:
    """Return the terms of a design's own formula, to which R's rules were applied already."""
    from formulaic.errors import FormulaicError
    from formulaic.parser.algos.tokens_to_ast import tokens_to_ast
    from formulaic.parser.parser import DefaultOperatorResolver

    trees: dict[str, ast.expr] = {}
    try:
        plain, bars = _without_bars(text)
        root: Any = tokens_to_ast(_tokens(plain, trees), DefaultOperatorResolver())
        if str(getattr(root, "operator", "")) != "~" or len(root.args) != 2:
            raise _wrong_form(text)
        response, terms = (_terms(_expanded(side, text)) for side in root.args)
    except FormulaicError as error:
        without_highlighting = re.sub(r"\x1b[^m]*m|[⧛⧚]", "", str(error))
        raise ValueError(f"formula: {without_highlighting}") from None
    used = (factor for term in (*response, *terms) for factor in term.factors)
    return Parsed(response, terms, {factor: trees[factor] for factor in used}, bars)


def _without_bars(text: str) -> tuple[str, tuple[Bar, ...]]:
    """Return a formula's text without its terms of random effects, and those terms as Bars."""
    from formulaic.parser.algos.tokenize import tokenize

    tokens = list(tokenize(text))
    signs, depths = signs_and_depths(tokens)
    bar = next((k for k, sign in enumerate(signs) if sign in ("|", "||")), None)
    if bar is None:
        return text, ()
    # The indices of the tokens + and ) in "+ (left | right)".
    joiner = max((k for k in range(bar) if not depths[k]), default=0)
    closing = next((k for k in range(bar, len(signs)) if not depths[k]), bar)
    next_sign = signs[closing + 1] if closing + 1 < len(signs) else "+"
    if depths[bar] != 1 or signs[joiner] not in ("+", "~") or next_sign not in ("+", "-"):
        raise ValueError(
            "formula: random effects stand in brackets and are added to the other terms, as in "
            f"'y ~ x + (1 | g)', and not as in {text!r}"
        )
    joiner_at, opening_at, bar_at, closing_at = (
        tokens[k].source_start or 0 for k in (joiner, joiner + 1, bar, closing)
    )
    left, right = text[opening_at + 1 : bar_at].strip(), text[bar_at:closing_at].lstrip("|")
    if not (left and right.strip()):
        term = text[opening_at : closing_at + 1]
        raise ValueError(f"formula: {term} needs both sides, as (1 | g) has")
    bars = _bars_of(left, right, independent=signs[bar] == "||")
    rest, later_bars = _without_bars(
        text[:joiner_at] + ("~ 1" if signs[joiner] == "~" else "") + text[closing_at + 1 :]
    )
    return rest, (*bars, *later_bars)


def _bars_of(left: str, right: str, independent: bool) -> list[Bar]:
    """Return a Bar for each grouping factor of (left | right): a/b gives both a and a:b."""
    parsed = parse_as_stored(f"y ~ 0 + {right}")
    bars = [
        Bar(left, tuple(_column_of(parsed.trees[factor]) for factor in term.factors), independent)
        for term in parsed.terms
    ]
    if parsed.bars or not bars or not all(each.columns for each in bars):
        raise ValueError(f"formula: {right.strip()!r} after a bar must be columns, as g or a/b are")
    return bars


def _column_of(tree: ast.expr) -> str:
    """Return the column that a factor after a bar names, with or without C()."""
    is_factor = isinstance(tree, ast.Call) and name_of(tree.func) == "C" and len(tree.args) == 1
    name = name_of(tree.args[0] if is_factor else tree)  # type: ignore[attr-defined]
    if name is None:
        raise ValueError(f"formula: {ast.unparse(tree)} after a bar is no column. Make it one")
    return name


def _wrong_form(text: str) -> ValueError:
    return ValueError(f"formula must have the form 'response ~ covariates', not {text!r}")


def _tokens(text: str, trees: dict[str, ast.expr]) -> Iterable[Any]:
    """Return the tokens with an intercept on the right, and keep each factor's tree in ``trees``.

    formulaic's own parser is not used, since it evaluates parts of the left side as it reads.
    """
    from formulaic.parser.algos.tokenize import tokenize
    from formulaic.parser.types import Token

    kinds = Token.Kind
    tokens: list[Any] = []

    def factor(tree: ast.expr) -> Any:
        text = name_of(tree) if isinstance(tree, ast.Name) else ast.unparse(tree)
        trees[str(text)] = ast.Name(f"`{text}`") if isinstance(tree, ast.Name) else tree
        return Token(str(text), kind=kinds.PYTHON)

    for token in tokenize(text):
        if token.token == ".":
            raise ValueError("formula has a '.' that stands for no columns")
        if token.kind is kinds.NAME:
            trees.setdefault(token.token, ast.Name(f"`{token.token}`"))
        if token.kind is not kinds.PYTHON:
            tokens.append(token)
            continue
        tree = syntax_tree(token.token, "formula")
        if any(map(smooths.is_smooth, list(ast.walk(tree))[1:])):
            raise ValueError(f"formula: s() is a term, and cannot stand inside {token.token}")
        by = smooths.without_by(tree) if smooths.is_smooth(tree) else None
        if by:  # s(x, by=g) stands for (g + s(x):g)
            plus, colon = (Token(sign, kind=kinds.OPERATOR) for sign in "+:")
            opening, closing = (Token(sign, kind=kinds.CONTEXT) for sign in "()")
            tokens += [opening, factor(by), plus, factor(tree), colon, factor(by), closing]
        else:
            tokens.append(factor(tree))
    return _with_intercept(tokens)


def _with_intercept(tokens: list[Any]) -> Iterable[Any]:
    """Return the tokens with a 1 after the ~, and with -1, which takes it away, for each 0."""
    from formulaic.parser import utils
    from formulaic.parser.types import Token

    kinds = Token.Kind
    one, minus = Token("1", kind=kinds.VALUE), Token("-", kind=kinds.OPERATOR)
    with_one = utils.insert_tokens_after(
        utils.replace_tokens(tokens, "0", [minus, one], kind=kinds.VALUE),
        "~",
        [one],
        kind=kinds.OPERATOR,
        join_operator="+",
        no_join_for_operators={"+", "-"},
    )
    return utils.merge_operator_tokens(with_one, symbols={"+", "-"})


def _terms(side: Any) -> tuple[Term, ...]:
    """Return formulaic's terms of one side as Terms, with those of fewer factors first."""
    terms = []
    for term in side:
        numbers = [f.expr for f in term.factors if f.eval_method.value == "literal"]
        factors = tuple(f.expr for f in term.factors if f.eval_method.value != "literal")
        if not all(re.fullmatch(r"\d+\.?\d*|\.\d+" if factors else "1", each) for each in numbers):
            raise ValueError(f"formula: {term} is no term. For arithmetic, use I(), as in I(2 * x)")
        terms.append(Term(factors, math.prod(map(float, numbers), start=1.0)))
    return tuple(sorted(terms, key=lambda term: len(term.factors)))


def _expanded(side: Any, text: str) -> Any:
    """Return the terms of one side's tree. It is walked without recursion, as it may be deep."""
    nodes = [side]
    for node in nodes:  # the list grows meanwhile, so that each node comes before its children
        nodes += getattr(node, "args", ())
    terms = {}
    for node in reversed(nodes):
        if not hasattr(node, "operator"):
            terms[id(node)] = node.to_terms()
        elif node.operator.structural:
            raise _wrong_form(text)
        else:
            terms[id(node)] = _applied(node.operator, [terms[id(each)] for each in node.args])
    return terms[id(side)]


def _applied(operator: Any, sides: list[Any]) -> Any:
    """Return an operator's terms. They are counted first, so that too many are refused at once."""
    if operator.symbol in ("*", "/", ":") and not all(sides):
        raise ValueError(f"formula: no term is left on one side of a {operator.symbol}")
    if operator.symbol in ("*", ":") and len(sides[0]) * len(sides[1]) > _MOST_PRODUCTS:
        raise too_large(f"up to {len(sides[0]) * len(sides[1]):,} terms")
    terms = _power(*sides) if operator.symbol in ("**", "^") else operator.to_terms(*sides)
    if len(terms) > MOST_PARAMETERS:
        raise too_large(f"{len(terms):,} terms or more")
    return terms


def _power(base: Any, exponent: Any) -> Any:
    """Return the terms of ``base ** exponent``: the products of up to that many of its terms."""
    from formulaic.parser.types import OrderedSet

    text = str(next(iter(exponent), ""))
    if len(exponent) != 1 or not text.isdecimal() or not int(text):
        raise ValueError(f"formula: a power of terms must be a positive whole number, not {text}")
    terms = base
    for _ in range(min(int(text), len(base) + 1) - 1):
        terms = OrderedSet(_limited(left * right for left in terms for right in base))
    return terms


def _limited(terms: Iterable[Any]) -> Iterator[Any]:
    """Yield the terms, and refuse them as soon as too many different ones have come."""
    distinct_terms = set()
    for term in terms:
        distinct_terms.add(term)
        if len(distinct_terms) > MOST_PARAMETERS:
            raise too_large(f"over {MOST_PARAMETERS:,} terms")
        yield term
