"""The terms of one side of a formula, laid out as columns."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmd_scale.data.packing import WIDE, Packing
from mmd_scale.design.parsing import MOST_PARAMETERS, Term, too_large
from mmd_scale.design.smooths import is_smooth
from mmd_scale.design.variables import Variable
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

_SPARSEST = 8  # columns to an entry, from which sparse products are quicker than dense ones


class Part(NamedTuple):
    """One variable in a product, with ``width`` columns.

    A factor has a ``coding``, of shape (levels, width). A variable of numbers gives its last
    ``width`` columns, since a spline beside an intercept leaves out its first.
    """

    variable: str
    width: int
    coding: Array | None = None

    @property
    def single(self) -> bool:
        """Whether a row has at most one entry that is not 0."""
        if self.coding is None:
            return self.width == 1
        return bool(np.count_nonzero(self.coding, axis=1).max() <= 1)

    def entries(self, values: Array) -> tuple[Array, Array]:
        """Return the columns and values of each row's entries, from its numbers or its level.

        ``values`` are numbers, (row, column), or each row's place among the levels. Both results
        have the shape (row, entry), but the columns have one row if they are the same for all rows.
        """
        if self.coding is None:
            return np.arange(self.width)[None], values[:, -self.width :]
        if not self.single:
            return np.arange(self.width)[None], self.coding[values]
        columns = np.abs(self.coding).argmax(axis=1)
        return columns[values, None], self.coding.sum(axis=1)[values, None]


class Product(NamedTuple):
    """Neighbouring columns of a design: every product of its parts' columns, the first fastest."""

    parts: tuple[Part, ...]
    multiplier: float = 1.0
    #: The name of the formula's term that it belongs to.
    term: str = ""

    @property
    def width(self) -> int:
        return math.prod(part.width for part in self.parts)

    @property
    def entry_count(self) -> int:
        """The most entries of a row that are not 0."""
        return math.prod(1 if part.single else part.width for part in self.parts)

    def entries(self, values: Mapping[str, Array]) -> tuple[Array, Array]:
        """Return the columns and values of each row's entries, from its variables' ``values``."""
        columns, numbers = self.parts[0].entries(values[self.parts[0].variable])
        width = self.parts[0].width
        for part in self.parts[1:]:
            part_columns, part_numbers = part.entries(values[part.variable])
            columns = _flat(columns[:, None, :] + width * part_columns[:, :, None])
            numbers = _flat(numbers[:, None, :] * part_numbers[:, :, None])
            width *= part.width
        return columns, numbers if self.multiplier == 1 else self.multiplier * numbers


def _flat(pairs: Array) -> Array:
    return pairs.reshape(len(pairs), -1)


@dataclass(frozen=True)
class Encoder:
    """Turns any rows of a table into the same columns."""

    variables: Mapping[str, Variable]
    products: Sequence[Product]

    @cached_property
    def columns(self) -> list[str]:
        """The names of the table's columns that the variables read."""
        by_variable = (variable.expression.columns for variable in self.variables.values())
        return list(dict.fromkeys(itertools.chain(*by_variable)))

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        """Where each product's columns start and end."""
        ends = itertools.accumulate((product.width for product in self.products), initial=0)
        return list(itertools.pairwise(ends))

    @property
    def width(self) -> int:
        return sum(product.width for product in self.products)

    def packing(self) -> Packing | None:
        """Return the packing of the wide products with few entries a row, or None without any."""
        spans = tuple(
            span
            for span, product in zip(self.spans, self.products, strict=True)
            if product.width >= max(WIDE, _SPARSEST * product.entry_count)
            for _ in range(product.entry_count)
        )
        return Packing(self.width, spans) if spans else None

    def matrix(self, packing: Packing | None, lenient: bool, table: pd.DataFrame) -> Array:
        """Return the columns of a pandas table's rows.

        A row with a missing value has NaN in at least one column, and its others mean nothing.

        The rows are packed if there is a ``packing``. A row with a level that the fit never saw, or
        a value beyond a B-spline's ends, is NaN if ``lenient``, and is otherwise refused.
        """
        present = table.notna().all(axis=1).to_numpy()
        usable = self._within_range(table, lenient) if present.all() else present
        shape = len(table), self.width - (packing.saved if packing else 0)
        if not usable.all():
            out = np.full(shape, np.nan)
            out[usable] = self.matrix(packing, lenient, table[usable])
            if not packing:  # so that a refusal names a column that has the gap
                gaps = self._gaps(table)
                out[gaps.any(axis=1, keepdims=True) & ~gaps] = 0.0
            return out
        out = np.zeros(shape)
        if not len(table):
            return out
        values = {}
        unseen_level = np.zeros(len(table), bool)
        for text, variable in self.variables.items():
            if variable.levels is None:
                values[text] = variable.numbers(table)
            else:
                values[text] = variable.codes(table, lenient)
                unseen_level |= values[text] < 0
        for product, (start, _) in zip(self.products, self.spans, strict=True):
            _write(out, packing, start, *product.entries(values))
        out[unseen_level] = np.nan
        return out

    def _gaps(self, table: pd.DataFrame) -> Array:
        """Return a mask (rows, width) of the entries whose terms read a missing value."""
        gaps = np.zeros((len(table), self.width), bool)
        for product, span in zip(self.products, self.spans, strict=True):
            for part in product.parts:
                columns = list(self.variables[part.variable].expression.columns)
                gaps[:, slice(*span)] |= table[columns].isna().to_numpy().any(axis=1, keepdims=True)
        return gaps

    def _within_range(self, table: pd.DataFrame, lenient: bool) -> Array:
        """Return a mask of the rows within every variable's range. Refuse others unless lenient."""
        within = np.ones(len(table), bool)
        for variable in self.variables.values():
            beyond = variable.beyond_range(table)
            if beyond:
                if not lenient:
                    raise ValueError(f"{beyond.words}. With unseen='nan', predict gives NaN for it")
                within &= ~beyond.rows
        return within


def faults(encoder: Encoder, table: pd.DataFrame) -> Array:
    """Return for each row why it cannot be encoded, or an empty text if it can."""
    reasons = np.full(len(table), "", object)
    for name in encoder.columns:
        reasons[table[name].isna().to_numpy() & (reasons == "")] = f"{name} is missing"
    for variable in encoder.variables.values():
        places = np.flatnonzero(reasons == "")
        rows = table.iloc[places]
        beyond = variable.beyond_range(rows)
        if beyond:
            reasons[places[beyond.rows]] = beyond.reason
        elif variable.levels is not None:
            unseen = variable.codes(rows, lenient=True) < 0
            reasons[places[unseen]] = f"the fit never saw this {variable.name}"
        elif len(rows):
            finite = np.isfinite(variable.numbers(rows)).all(axis=1)
            reasons[places[~finite]] = f"{variable.name} is not finite"
    return reasons


class Smooth(NamedTuple):
    """A curve's ``columns`` in its design, and those of them that are ``penalised``.

    It ``has_codes`` if a few values of its covariate lie so far out that they were taken for error
    codes, such as -9999, and did not place the knots.
    """

    name: str
    columns: Array
    penalised: Array
    has_codes: bool


def smooths_of(encoder: Encoder, names: Sequence[str]) -> list[Smooth]:
    """Return a curve for each smooth, and for each column that it is multiplied by."""
    smooths = []
    for product, span in zip(encoder.products, encoder.spans, strict=True):
        variables = [encoder.variables[part.variable] for part in product.parts]
        places = [k for k, each in enumerate(variables) if is_smooth(each.expression.tree)]
        if len(places) > 1:
            raise ValueError("formula multiplies two smooths, and only one may be in a term")
        for k in places:
            grid = np.arange(*span).reshape([part.width for part in product.parts], order="F")
            text = product.parts[k].variable
            # The first column is a straight line, which has no penalty, unless the curve is cyclic.
            state = variables[k].learnt[text]
            has_straight_column = not state["cyclic"]
            for columns in np.moveaxis(grid, k, -1).reshape(-1, grid.shape[k]):
                name = names[columns[0]].replace(f"{text}[1]", text)
                penalised = columns[1:] if has_straight_column else columns
                smooths.append(Smooth(name, columns, penalised, "has_codes" in state))
    return smooths


def _write(out: Array, packing: Packing | None, start: int, columns: Array, values: Array) -> None:
    """Put the entries of a product, whose first column is ``start``, into rows."""
    spans = packing.spans if packing else ()
    slots = np.array([k for k, (first, end) in enumerate(spans) if first <= start < end], int)
    # A packed row ends with each slot's column, and then each slot's value, so these are negative.
    column_places, value_places = slots - 2 * len(spans), slots - len(spans)
    if len(slots) > 1:
        out[:, column_places] = start + columns
        out[:, value_places] = values
        return
    if len(slots) == 1:  # which several products may share, each with some of the rows
        # A row with no entry among these columns gets the first of their span.
        nonzero_column = np.where(values != 0, start + columns, spans[slots[0]][0]).max(axis=1)
        out[:, column_places[0]] = np.maximum(out[:, column_places[0]], nonzero_column)
        out[:, value_places[0]] += values.sum(axis=1)
        return
    packed_before = sum(end - first for first, end in set(spans) if end <= start)
    target = out[:, start - packed_before :]
    if len(columns) == 1:
        target[:, columns[0]] = values
    else:
        np.put_along_axis(target, columns, values, axis=1)


def check_size(
    terms: Sequence[Term], widths: Mapping[str, int], factors: Mapping[str, int]
) -> None:
    """Refuse a design of too many columns, from its variables' widths and its factors' levels.

    ``widths`` has the number of columns of each numeric variable, and ``factors`` the number of
    levels of each factor, both by text. Beside the terms that it contains, a term adds a column for
    each product of its factors' contrasts. Those of every subset of its factors are counted once.
    """
    counts: dict[frozenset[str], int] = {}
    for term in terms:
        term_factors = [text for text in term.factors if text in factors]
        numeric = [text for text in term.factors if text not in factors]
        width = math.prod(widths[text] for text in numeric)
        full_width = width * math.prod(factors[text] for text in term_factors)
        if full_width > MOST_PARAMETERS:
            raise too_large(f"{full_width:,} columns or more")
        for size in range(len(term_factors) + 1):
            for subset in itertools.combinations(term_factors, size):
                contrasts = math.prod(factors[text] - 1 for text in subset)
                counts[frozenset([*numeric, *subset])] = width * contrasts
        if len(counts) > MOST_PARAMETERS:
            break
    total = sum(counts.values())
    if total > MOST_PARAMETERS:
        raise too_large(f"{total:,} columns or more")


def lay_out(
    terms: Sequence[Term], variables: Mapping[str, Variable], examples: pd.DataFrame
) -> tuple[Encoder, list[str]]:
    """Return the encoder of some terms and its columns' names, without any intercept.

    formulaic names the columns, and chooses the contrasts that keep them independent. It is shown
    the variables' values on a few ``examples``, and never their text.
    """
    import pandas as pd
    from formulaic.transforms import C

    values, widths = {}, {}
    for text, variable in variables.items():
        if variable.levels is None:
            widths[text] = variable.numbers(examples).shape[1]
            value = variable.expression.evaluate(examples, variable.learnt)
            values[text] = np.zeros(len(examples)) if np.ndim(value) == 1 else value
        else:
            levels = list(variable.levels)
            options = variable.factor_options | {"levels": levels}
            values[text] = C(pd.Series(levels[:1] * len(examples), dtype=object), **options)
    check_size(terms, widths, {k: len(v.levels) for k, v in variables.items() if v.levels})
    products, names = list[Product](), list[str]()
    for term, structure in zip(terms, _structures(terms, values, len(examples)), strict=True):
        if not term.factors:  # the intercept
            continue
        for scoped in structure.scoped_terms:
            parts = [_part(variables, widths, f.factor.expr, f.reduced) for f in scoped.factors]
            products.append(Product(tuple(parts), term.multiplier, ":".join(term.factors)))
        names += structure.columns
    return Encoder(variables, products), names


def _structures(terms: Sequence[Term], values: dict[str, Any], row_count: int) -> Any:
    """Return formulaic's record of each term's products and columns, from the factors' values."""
    import formulaic
    import pandas as pd
    from formulaic.errors import FormulaicError
    from formulaic.parser import types

    intercept = [types.Factor("1", eval_method="literal")]
    formulaic_terms = [
        types.Term([types.Factor(text, eval_method="lookup") for text in term.factors] or intercept)
        for term in terms
    ]
    no_columns = pd.DataFrame(index=range(row_count))
    try:
        formula = formulaic.SimpleFormula(formulaic_terms)
        matrix = formula.get_model_matrix(no_columns, values, output="numpy", na_action="ignore")
    except (FormulaicError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"formula: {error}") from None
    return matrix.model_spec.structure


def _part(
    variables: Mapping[str, Variable], widths: Mapping[str, int], text: str, reduced: bool
) -> Part:
    """Return a variable's Part. A ``reduced`` one has a column fewer, as beside an intercept."""
    if variables[text].levels is None:
        return Part(text, widths[text] - 1 if reduced else widths[text])
    coding = variables[text].coding(reduced)
    return Part(text, coding.shape[1], coding)
