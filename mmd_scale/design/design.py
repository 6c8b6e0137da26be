"""A regression's design: what is fixed once, so that any rows later give the same columns."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.data import assembly
from mmd_scale.data import levels as level_rules
from mmd_scale.data.assembly import Columns
from mmd_scale.data.convert import as_matrix, column_labels
from mmd_scale.data.frames import as_pandas, holds_labels, is_frame, only_column, with_numbers
from mmd_scale.data.packing import Packing
from mmd_scale.design import evidence, parsing, variables
from mmd_scale.design.encoding import (
    Encoder,
    Part,
    Product,
    Smooth,
    check_size,
    lay_out,
    smooths_of,
)
from mmd_scale.design.expressions import Expression, calls_in
from mmd_scale.design.formulas import Formula
from mmd_scale.design.functions import SPLINES
from mmd_scale.design.parsing import Parsed, Term
from mmd_scale.design.r_rules import as_in_r
from mmd_scale.design.variables import Variable
from mmd_scale.errors import nearest
from mmd_scale.types import Array, Frame, FrameColumn

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class Design:
    """How covariates become a design matrix, which has ``width`` columns beside any intercept.

    Covariates that are an array have no ``encoder``. With a ``formula``, one table holds them and
    the response, which ``response_encoder`` makes. ``packing`` is the layout of rows whose wide
    terms are packed, or None if there are none. ``reads`` is how often the covariates were read to
    learn all that. If the design is ``lenient``, a level that it never saw, or a value beyond a
    B-spline's ends, counts as missing and is not refused.
    """

    width: int
    names: tuple[str, ...] | None
    intercept: bool = True
    encoder: Encoder | None = None
    packing: Packing | None = None
    formula: str | None = None
    response_encoder: Encoder | None = None
    reads: int = 0
    #: The columns that held dates when the design was learnt.
    dates: tuple[str, ...] = ()
    lenient: bool = False
    #: The labels of a response without a formula that only omitted rows had. They count as missing.
    unused_labels: tuple[Any, ...] = ()

    @property
    def learns(self) -> bool:
        """Whether a column rests on statistics of the rows, as a spline's knots do."""
        encoders = filter(None, (self.encoder, self.response_encoder))
        return any(each.learnt for encoder in encoders for each in encoder.variables.values())

    @cached_property
    def terms(self) -> dict[str, Array]:
        """The indices of each term's columns, by the term's name."""
        if not self.encoder:
            return {
                str(name): np.array([k]) for k, name in enumerate(self.names or range(self.width))
            }
        columns_by_term: dict[str, list[int]] = {}
        for product, span in zip(self.encoder.products, self.encoder.spans, strict=True):
            columns_by_term.setdefault(product.term, []).extend(range(*span))
        return {name: np.array(columns) for name, columns in columns_by_term.items() if columns}

    def columns_of_terms_with(self, name: str) -> list[int]:
        """Return the indices of the columns of every interaction that contains a term."""
        factors: dict[str, set[str]] = {}
        for product in self.encoder.products if self.encoder else ():
            factors.setdefault(product.term, set()).update(part.variable for part in product.parts)
        if name not in factors:
            return []
        interactions = (term for term in factors if factors[term] > factors[name])
        return [k for term in interactions for k in self.terms.get(term, ())]

    @cached_property
    def smooths(self) -> list[Smooth]:
        """Each curve that has a smoothness of its own."""
        return smooths_of(self.encoder, self.names or ()) if self.encoder else []

    @property
    def spline_columns(self) -> list[int]:
        """The indices of the columns of every term that has a spline without a penalty."""
        if not self.encoder:
            return []
        splines = {
            name
            for name, variable in self.encoder.variables.items()
            if any(calls_in(variable.expression.tree, SPLINES))
        }
        columns = list[int]()
        for product, span in zip(self.encoder.products, self.encoder.spans, strict=True):
            if any(part.variable in splines for part in product.parts):
                columns.extend(range(*span))
        return columns

    @classmethod
    def of_covariates(
        cls, covariates: Any, others: Sequence[Columns] = (), earlier: Design | None = None
    ) -> Design:
        """Return the design of an array, or of a table whose columns of text are factors.

        ``others`` are the fit's other columns, such as the response and the weights. A level counts
        only if it has a row with no missing value, in those too.
        """
        covariates = as_pandas(covariates)
        if not is_frame(covariates):
            matrix, names = as_matrix(covariates, "covariates")
            return cls(width=matrix.shape[1], names=names)
        table = with_numbers(_with_text_names(covariates, "covariates"))
        expressions = {name: Expression.of_column(name, "covariates") for name in table.columns}
        known = earlier.variables if earlier else {}
        learnt, _, reads = _learn(table, expressions, others, known, by_name=True)
        return replace(cls.of_columns(learnt), reads=reads, dates=_dates_in(table))

    @classmethod
    def of_columns(cls, learnt: Mapping[str, Variable]) -> Design:
        """Return the design with a column for each number, and for each level but the first."""
        parts, names = [], []
        for name, variable in learnt.items():
            if variable.levels is None:
                parts.append(Part(name, 1))
                names.append(name)
            else:
                parts.append(Part(name, len(variable.levels) - 1, variable.coding(reduced=True)))
                names += [f"{name}={level}" for level in variable.levels[1:]]
        encoder = Encoder(learnt, [Product((part,), term=part.variable) for part in parts])
        return cls(width=len(names), names=tuple(names), encoder=encoder, packing=encoder.packing())

    @classmethod
    def of_formula(
        cls,
        formula: Any,
        data: Any,
        others: Sequence[Columns],
        earlier: Design | None = None,
        ordered_response: bool = False,
    ) -> Design:
        """Return a formula's design. An ``earlier`` one's means, knots and first levels stay.

        The levels of an ``ordered_response`` keep their own order, whatever came earlier.
        """
        text, context = formula if isinstance(formula, Formula) else (formula, {})
        parsed = parsing.parse(text)
        table = table_of(data, "data")
        expressions = parsed.expressions(list(table.columns), context)
        check_size(parsed.terms, {k: each.least_width() for k, each in expressions.items()}, {})
        columns = dict.fromkeys(name for each in expressions.values() for name in each.columns)
        table = with_numbers(table[list(columns)])
        left = _factors_of(parsed.response)
        responses = [factor for factor in left if not expressions[factor].factor_call]
        known = dict(earlier.variables) if earlier else {}
        if ordered_response:
            known = {factor: variable for factor, variable in known.items() if factor not in left}
        learnt, examples, reads = _learn(table, expressions, others, known, responses=responses)
        _check_booleans(parsed.terms, learnt, examples)
        design = cls.of_terms(as_in_r(text), parsed, learnt, examples)
        return replace(design, reads=reads, dates=_dates_in(table))

    @classmethod
    def of_terms(
        cls, text: str, parsed: Parsed, learnt: Mapping[str, Variable], examples: pd.DataFrame
    ) -> Design:
        """Return the design of a formula whose variables have learnt all that they need.

        ``text`` is the formula after R's rules, and ``learnt`` has each variable by its text.
        ``examples`` is a pandas table of the columns that they read, which may have no rows.
        """
        response_encoder = _response_encoder(parsed.response, learnt, examples)
        if not parsed.terms:
            raise ValueError("formula has neither a covariate nor an intercept")
        right = {factor: learnt[factor] for factor in _factors_of(parsed.terms)}
        encoder, names = lay_out(parsed.terms, right, examples)
        return cls(
            width=encoder.width,
            names=tuple(names),
            intercept=Term(()) in parsed.terms,
            encoder=encoder,
            packing=encoder.packing(),
            formula=text,
            response_encoder=response_encoder,
        )

    @property
    def labels(self) -> Sequence[Any]:
        """The levels of a formula's response, if that is a factor."""
        variables = self.response_encoder.variables.values() if self.response_encoder else ()
        return next((each.levels for each in variables if each.levels), ())

    @property
    def variables(self) -> dict[str, Variable]:
        """The variables of the response and of the covariates, by their texts."""
        sides = filter(None, (self.response_encoder, self.encoder))
        return {text: variable for side in sides for text, variable in side.variables.items()}

    def columns(self, data: Any, covariates: Any, labels: Sequence[Any] = ()) -> list[Columns]:
        """Return the response and the covariates, from the arguments of a fit.

        ``labels`` are the classes of a response that has no formula, if it is one of classes.
        """
        if self.response_encoder is None:
            if covariates is None:
                raise ValueError("give covariates if the fit was a regression, and only then")
            return [response_column(data, labels, self.unused_labels), self.covariates(covariates)]
        if covariates is not None:
            raise ValueError("the fit had a formula: give the table as data, and no covariates")
        table = _columns_read_by(table_of(data, "data"), self.response_encoder, "data")
        label = f"the response {str(self.formula).partition('~')[0].strip()!r}"
        encode = functools.partial(self.response_encoder.matrix, None, self.lenient)
        return [Columns("data", table, encode, 1, [label]), self.covariates(data)]

    def covariates(self, source: Any) -> Columns:
        """Return the covariates of an array or a table, as Columns that encode and pack them.

        A table's columns are found by their names.
        """
        name = "the formula" if self.formula else "covariates"
        source = table_of(source, "covariates") if self.formula else as_pandas(source)
        labels = [f"column {each!r} of {name}" for each in self.names or range(self.width)]
        if self.encoder and is_frame(source):
            holder = "the table" if self.formula else name
            source = _columns_read_by(_with_text_names(source, name), self.encoder, holder)
            numeric = all(dtype.kind in "biuf" for dtype in source.dtypes)
            if self.formula or not numeric or any(each.levels for each in self.variables.values()):
                if self.packing:  # each span takes two columns: an index and a value
                    labels = [labels[k] for k in self.packing.plain]
                    labels += [f"a factor of {name}"] * 2 * len(self.packing.spans)
                encode = functools.partial(self.encoder.matrix, self.packing, self.lenient)
                return Columns(name, source, encode, len(labels), labels)
        elif is_frame(source) and self.names:
            table = _with_text_names(source, name)
            source = table[list(self.names)] if set(self.names) <= set(table.columns) else source
        return self._unencoded(source)._replace(labels=labels)

    def _unencoded(self, source: Any) -> Columns:
        """Return numeric covariates unencoded, once their width and names are seen to match."""
        columns = assembly.numbers("covariates", source)
        names = column_labels(source)
        if columns.width != self.width:
            raise ValueError(
                f"covariates has {columns.width} columns, and the fit had {self.width}"
            )
        if names and self.names and names != self.names and self.width > 1:
            raise ValueError(f"covariates has the columns {names}, and the fit had {self.names}")
        if self.packing:
            raise TypeError("covariates must be a dataframe, as the fit's was")
        return columns

    def check_same_meaning(self, earlier: Design, ordered_response: bool) -> None:
        """Refuse a design in which a coefficient would keep its name and change its meaning."""
        old, new = (list(each.variables or each.names or ()) for each in (earlier, self))
        if set(old) != set(new):
            raise ValueError(f"the history is of {old}, and this refit of {new}. Use another store")
        for text, variable in self.variables.items():
            before = earlier.variables[text]
            if (variable.levels is None) != (before.levels is None):
                raise ValueError(f"{variable.name!r} has changed between numbers and levels")
        classes = zip(map(str, earlier.labels), map(str, self.labels), strict=False)
        if ordered_response and any(before != now for before, now in classes):
            raise ValueError(
                f"the classes were {list(earlier.labels)} and are now {list(self.labels)}, so the "
                "cuts would change their meaning. Use another store"
            )
        products = self.encoder.products if self.encoder else ()
        for product in products:
            for text, _, coding in product.parts:
                if coding is not None:
                    _check_same_contrasts(self.variables[text], earlier.variables[text], coding)


def _response_encoder(
    terms: Sequence[Term], learnt: Mapping[str, Variable], examples: pd.DataFrame
) -> Encoder:
    """Return the encoder of a formula's left side, which gives a class as its index from 0."""
    left = {factor: learnt[factor] for factor in _factors_of(terms)}
    one_term = len(terms) == 1 and left
    numbers = (each.numbers(examples) for each in left.values() if not each.levels)
    if not one_term or any(each.shape[1] > 1 for each in numbers):
        raise ValueError("the left of formula must be one column of numbers")
    level_codings = {k: np.arange(len(v.levels))[:, None] for k, v in left.items() if v.levels}
    parts = tuple(Part(name, 1, level_codings.get(name)) for name in left)
    return Encoder(left, [Product(parts, terms[0].multiplier)])


def _check_same_contrasts(now: Variable, before: Variable, coding: Array) -> None:
    """Refuse a factor whose levels have changed so that its columns mean something else.

    ``coding`` is its contrast matrix now, of shape (levels, columns). Indicators keep their meaning
    as long as their baseline stays. Other contrasts need every level.
    """
    old_levels = list(map(str, before.levels or ()))
    new_levels = list(map(str, now.levels or ()))
    are_indicators = np.isin(coding, (0, 1)).all() and coding.sum(axis=1).max() == 1
    if not are_indicators and old_levels != new_levels:
        raise ValueError(
            f"the levels of {now.name!r} have changed, and with them the meaning of its contrasts"
        )
    has_a_column = coding.any(axis=1)
    if are_indicators and not has_a_column.all():
        baseline = old_levels[before.coding(reduced=True).any(axis=1).argmin()]
        if baseline != new_levels[has_a_column.argmin()]:
            raise ValueError(
                f"no row has the level {baseline!r} of {now.name!r} any more, which is "
                "the baseline of the other levels' coefficients"
            )


def _dates_in(table: Frame) -> tuple[str, ...]:
    """Return the names of a table's columns of dates."""
    return tuple(name for name, dtype in table.dtypes.items() if dtype.kind == "M")


def _learn(
    table: Frame,
    expressions: Mapping[str, Expression],
    others: Sequence[Columns],
    earlier: Mapping[str, Variable],
    responses: Sequence[str] = (),
    by_name: bool = False,
) -> tuple[dict[str, Variable], Any, int]:
    """Return each expression's variable by its text, at most one example row, and the reads made.

    The ``responses`` are the texts that stay numbers. ``by_name`` is as for ``learn_levels``.
    """
    to_learn = []
    for text, each in expressions.items():
        may_have_levels = text not in responses and evidence.may_be_factor(each, table)
        ranks_labels = any(holds_labels(table[name].dtype) for name in each.ranked_columns)
        if may_have_levels or ranks_labels or each.learning_calls or each.context:
            to_learn.append(each)
    learnt = {text: Variable(each) for text, each in expressions.items()}
    if not to_learn:
        no_rows = getattr(table, "_meta", table)[:0]  # a Dask table's _meta is an empty pandas one
        return learnt, no_rows, 0
    gathered, reads = evidence.gather(table, to_learn, others)
    if not gathered.complete:
        raise ValueError("data is empty: every row has a missing value")
    for each in [variables.with_orders(each, gathered) for each in to_learn]:
        before = earlier.get(each.text)
        learnt[each.text] = variables.learn_numbers(each, gathered, before)
        if each.context:
            variables.check_row_by_row(each, learnt[each.text].learnt, gathered.examples)
        if each.text in gathered.levels and each.text not in responses:
            learnt[each.text] = variables.learn_levels(each, gathered, by_name, before)
    return learnt, gathered.examples[:1], reads


def _check_booleans(
    terms: Sequence[Term], learnt: Mapping[str, Variable], examples: pd.DataFrame
) -> None:
    """Refuse a term in which a boolean would get one column here, and two in R.

    R takes a boolean for a factor. It gives each value a column if the formula lacks the same term
    without the boolean, as y ~ x:flag lacks x, and y ~ 0 + flag lacks the intercept.
    """
    present = {frozenset(term.factors) for term in terms}
    if any(len(term.factors) == 1 and learnt[term.factors[0]].levels for term in terms):
        present.add(frozenset())  # the levels stand for the intercept
    for term in terms:
        for text in term.factors:
            if frozenset(term.factors) - {text} in present or learnt[text].levels:
                continue
            values = learnt[text].expression.evaluate(examples, learnt[text].learnt)
            if getattr(getattr(values, "dtype", None), "kind", "") == "b":
                raise ValueError(
                    f"formula: {text} is true or false, so the term {':'.join(term.factors)} is "
                    f"ambiguous. Write C({text}) for a coefficient for each value, or "
                    f"I(1 * {text}) for one where it is true"
                )


def _factors_of(terms: Sequence[Term]) -> list[str]:
    """Return the texts of the terms' factors, each once, in order of appearance."""
    return list(dict.fromkeys(factor for term in terms for factor in term.factors))


def _places_among(labels: list[str], unused: list[str], piece: Any) -> Array:
    """Return each response's index among the ``labels``, or NaN for a gap or an ``unused`` one."""
    import pandas as pd

    codes, distinct = pd.factorize(only_column(piece))
    places = level_rules.places(distinct, labels + unused)
    if -1 in places:
        unknown = str(distinct[places.index(-1)])
        raise ValueError(f"the response has the class {unknown!r}, which the fit never saw")
    indices = [place if place < len(labels) else np.nan for place in places]
    return np.array([*indices, np.nan])[codes, None]


def response_column(data: Any, labels: Sequence[Any] = (), unused: Sequence[Any] = ()) -> Columns:
    """Return the response of a regression that has no formula. A label becomes its place."""
    if labels:
        encode = functools.partial(_places_among, list(map(str, labels)), list(map(str, unused)))
        return assembly.labels("data", data)._replace(encode=encode)
    columns = assembly.numbers("data", data)
    if columns.width != 1:
        raise ValueError(
            "with covariates or normal scores, data must be one column of responses, not "
            f"{columns.width}"
        )
    return columns


def table_of(data: Any, argument: str) -> Frame:
    """Return a formula's table, with text for its columns' names."""
    data = as_pandas(dict(data) if isinstance(data, Mapping) else data)
    if not is_frame(data):
        raise TypeError(f"with a formula, {argument} must be a table, not {type(data).__name__}")
    return _with_text_names(data, argument)


def _with_text_names(table: Frame | FrameColumn, argument: str) -> Frame:
    """Return a table whose columns' names are text. Refuse two columns of one name."""
    frame = table.to_frame() if table.ndim == 1 else table
    names = list(map(str, frame.columns))
    if len(set(names)) < len(names):
        raise ValueError(f"{argument} has columns of one name: {names}")
    return frame if names == list(frame.columns) else frame.rename(columns=str)


def _columns_read_by(table: Frame, encoder: Encoder, argument: str) -> Frame:
    """Return the columns of a table that an encoder reads. Refuse a table that lacks one."""
    absent = [name for name in encoder.columns if name not in table.columns]
    if absent:
        hint = nearest(absent[0], list(table.columns))
        raise ValueError(f"{argument} lacks the column {absent[0]!r}, which the fit had{hint}")
    return with_numbers(table[encoder.columns])
