"""The data and the options that have a value for each row, which may be named by a column."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmd_scale.data import assembly
from mmd_scale.data.assembly import Columns
from mmd_scale.data.convert import Labelled, as_matrix, as_rows
from mmd_scale.data.frames import as_pandas, is_frame
from mmd_scale.data.rows import CLUSTER, CLUSTERS, COUNT, WEIGHT, Rows
from mmd_scale.design.offsets import is_expression, offset_column, parse_offset
from mmd_scale.errors import nearest
from mmd_scale.models.base import Model
from mmd_scale.problems import censoring
from mmd_scale.problems.settings import truncation_ends
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import (
    CENSORED,
    CENSORED_TO,
    EVENT,
    GIVEN_OPTIONS,
    HIGH,
    LOW,
)

if TYPE_CHECKING:
    import pandas as pd

#: The options with a value for each row that say how it counts, and are no part of its law.
ROW_METADATA = (WEIGHT, COUNT, *CLUSTERS)
_DATA, _COVARIATES = 0, 1  # their places in a list of the two tables
# How each option becomes columns. Any other option is one column of numbers.
_READERS = dict.fromkeys(CLUSTERS, assembly.labels) | {CENSORED: censoring.sides}
_READERS |= {EVENT: censoring.events}
_READERS |= dict.fromkeys((CENSORED_TO, LOW, HIGH), censoring.limits)


@dataclass(frozen=True)
class Inputs:
    """The data, the covariates, and the options that have a value for each row.

    ``options`` has each option's columns by its argument's name, except that ``event`` is turned
    into ``censored``. ``named`` has, by the argument's own name, the column name or expression that
    the option was given as, or None if it was given as values.
    """

    data: Any
    covariates: Any
    options: dict[str, Columns]
    named: dict[str, str | None]

    @classmethod
    def of(
        cls,
        data: Any,
        covariates: Any,
        given: Mapping[str, Any],
        keep_columns: bool = False,
        model_columns: Collection[str] = (),
    ) -> Inputs:
        """Return the inputs, with the options that are read from the arguments ``given``.

        A column that an option names is taken out of its table, unless ``keep_columns``, as with
        a formula. The covariates also keep the columns of absorbed factors, and any
        ``model_columns``, which a fitted model reads.
        """
        tables = [as_pandas(data), as_pandas(covariates)]
        options = {}
        named = {}
        used_columns: list[list[Any]] = [[], []]  # of each of the tables
        covariate_columns = [
            column
            for name in column_names(covariates)
            for column in _look_up("covariates", name, [tables[_DATA]]).columns
        ]
        if covariate_columns:
            tables[_COVARIATES] = tables[_DATA][covariate_columns]
            used_columns[_DATA] += covariate_columns
        for name in (*GIVEN_OPTIONS, *ROW_METADATA):
            value = given.get(name)
            if value is None:
                continue
            if name == CLUSTER and _several_columns(value, tables):
                raise ValueError(f"clusters takes one factor or two, and not the columns {value}")
            named[name] = value if isinstance(value, str) else None
            if isinstance(value, str):
                source = _look_up(name, value, tables)
                used_columns[source.table_index] += source.columns
                value = source.values
            read = _READERS.get(name, _one_column)
            option = value if isinstance(value, Columns) else read(name, value)
            options[CENSORED if name == EVENT else name] = option
        kept = {*model_columns, *columns_of(column_names(given.get("absorb")))}
        used_columns[_COVARIATES] = [c for c in used_columns[_COVARIATES] if str(c) not in kept]
        for k, columns in enumerate(used_columns):
            if columns and not keep_columns:
                tables[k] = tables[k].drop(columns=list(dict.fromkeys(columns)))
        return cls(tables[_DATA], tables[_COVARIATES], options, named)

    @classmethod
    def for_new_rows(
        cls,
        model: Model | None,
        named: Mapping[str, str | None],
        tables: tuple[Any, Any],
        given: Mapping[str, Any],
        needed: Collection[str],
        optional: Collection[str] = (),
    ) -> Inputs:
        """Return the inputs of new rows for a fitted model, with only the ``needed`` options.

        Any ``optional`` ones are read too, if they are at hand.
        ``tables`` are the new data and covariates, and ``given`` the user's other arguments.
        Columns that the fit's options ``named`` are looked up again in those tables.
        """
        if CENSORED in needed or EVENT in needed:  # which are two names of one option
            needed = {*needed, CENSORED, EVENT}
            named = _under_the_given_name(named, given)
        data, covariates = tables
        arguments = {name: value for name, value in given.items() if name != "truncated"}
        arguments |= truncation_ends(given.get("truncated"))
        data, censored = censoring.taken_apart(data, arguments | {"covariates": covariates})
        by_row = _options_by_row(model, named, arguments | censored)
        has_formula = isinstance(model, Regression) and model.design.formula is not None
        data, covariates = as_pandas(data), as_pandas(covariates)
        options = _completed_options(by_row, named, needed, data, covariates)
        inputs = cls.of(data, covariates, options, has_formula, _columns_read_by(model))
        wanted = {*needed, *optional}
        return replace(inputs, options={k: v for k, v in inputs.options.items() if k in wanted})

    def columns(self, model: Model, names: tuple[str, ...] | None) -> list[Columns]:
        """Return the columns that a fitted model reads, checked against it and its ``names``.

        Weights, counts and clusters are not among them.
        """
        if isinstance(model, Regression):
            return [
                *model.columns(self.data, self.covariates),
                *self.option_columns(model.row_options),
            ]
        if self.covariates is not None:
            raise ValueError("give covariates if the fit was a regression, and only then")
        columns = assembly.numbers("data", self.data)
        given_names = as_matrix(self.data, "data")[1]
        if columns.width != model.d:
            raise ValueError(f"data has {columns.width} columns, and the fit had {model.d}")
        if given_names and names and given_names != names and len(given_names) > 1:
            raise ValueError(f"data has the columns {given_names}, and the fit had {names}")
        return [columns]

    def regression_rows(self, model: Regression, nan_policy: str) -> Rows:
        """Return the rows of a regression: its response, covariates and options."""
        design = model.design
        return self.rows_with_metadata(
            self.columns(model, None),
            design.names,
            nan_policy,
            design.reads,
            requirement=model.family.requirement,
            packing=design.packing,
        )

    def rows_for_model(self, model: Model, names: tuple[str, ...] | None) -> Rows:
        """Return the rows for a fitted model, without those that have a missing value."""
        if isinstance(model, Regression):
            return self.regression_rows(model, "omit")
        return self.rows_with_metadata(self.columns(model, names), names, "omit")

    def option_columns(self, names: Sequence[str]) -> list[Columns]:
        """Return the columns of those of the named options that were given."""
        return [self.options[name] for name in names if name in self.options]

    def rows(self, nan_policy: str) -> Rows:
        """Return the rows for a model without covariates."""
        if not self.options:
            return as_rows(self.data, "data", nan_policy)
        names = as_matrix(self.data, "data")[1]
        return self.rows_with_metadata([assembly.numbers("data", self.data)], names, nan_policy)

    def rows_with_metadata(
        self, columns: Sequence[Columns], names: Any, nan_policy: str, reads: int = 0, **more: Any
    ) -> Rows:
        """Return the rows of some columns, followed by any weights, counts and clusters.

        ``names`` are the column names that the rows report, and ``reads`` counts the passes already
        made over the source. ``more`` is passed on to ``as_rows``.
        """
        row_metadata = self.option_columns(ROW_METADATA)
        columns = [*columns, *row_metadata]
        matrix, further_reads = assembly.paired(columns)
        more["labels"] = tuple(label for each in columns for label in each.labels)
        more["row_metadata"] = tuple(each.name for each in row_metadata)
        rows = as_rows(Labelled(matrix, names), "data", nan_policy, reads + further_reads, **more)
        packing = more.get("packing")
        return replace(rows, d=rows.d + packing.saved) if packing else rows


def column_names(value: Any) -> list[str]:
    """Return the column names that an argument gives, or an empty list if it gives values."""
    names = [value] if isinstance(value, str) else value if isinstance(value, list | tuple) else []
    return list(names) if all(isinstance(name, str) for name in names) else []


def named_columns(value: Any) -> list[str]:
    """Return the columns that an option names. Texts that repeat are the rows' own labels."""
    names = column_names(value)
    return names if len(set(names)) == len(names) else []


def columns_of(names: Sequence[str]) -> list[str]:
    """Return the columns that some factors may read, such as a and b for "a:b"."""
    return list(dict.fromkeys(part for name in names for part in (name, *name.split(":"))))


def _columns_read_by(model: Model | None) -> list[str]:
    """Return the names of the columns of a fitted model's covariates and grouping factors."""
    if not isinstance(model, Regression):
        return []
    design, groupings = model.specification.design, model.specification.groupings
    covariates = design.encoder.columns if design and design.encoder else []
    return [*covariates, *(name for each in groupings for name in each.columns)]


def _under_the_given_name(
    named: Mapping[str, str | None], given: Mapping[str, Any]
) -> Mapping[str, str | None]:
    """Return a fit's ``named`` options, with censored for event, or the reverse, if so given."""
    for fitted, other in ((CENSORED, EVENT), (EVENT, CENSORED)):
        if fitted in named and given.get(fitted) is None and given.get(other) is not None:
            return {other if name == fitted else name: text for name, text in named.items()}
    return named


def _options_by_row(
    model: Model | None, named: Mapping[str, str | None], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return those of the ``given`` options for which the fit had a value for each row.

    Any other option is refused, unless it repeats the one number that the fit had for all rows.
    """
    constants = model.specification.constants if isinstance(model, Regression) else {}
    options = {name: value for name, value in given.items() if value is not None}
    for name, value in options.items():
        if name in named:
            continue
        label = {LOW: "lower end of truncated", HIGH: "upper end of truncated"}.get(name, name)
        if name not in constants:
            raise ValueError(f"the fit had no {label} for each row, so leave that out")
        if not (isinstance(value, numbers.Real) and value == constants[name]):
            raise ValueError(
                f"the fit had {constants[name]} as the {label} for all rows, so give that number "
                "or leave it out"
            )
    return {name: value for name, value in options.items() if name in named}


def _completed_options(
    given: Mapping[str, Any],
    named: Mapping[str, str | None],
    needed: Collection[str],
    data: Any,
    covariates: Any,
) -> dict[str, Any]:
    """Return the ``given`` options, and for any others the columns that the fit took them from.

    A single number becomes a column. It is an error if a ``needed`` option has no source.
    """
    options = dict(given)
    frames = [table for table in (data, covariates) if is_frame(table) and table.ndim == 2]
    for name, text in named.items():
        if name not in options:
            is_a_column = any(text == str(column) for frame in frames for column in frame.columns)
            # A needed text that is no column may be an expression. Its look-up says if it is not.
            if is_a_column or (text and frames and name in needed):
                options[name] = text
            elif name in needed:
                raise ValueError(
                    f"the fit had {name} for each row: give {_argument(name)}= here too"
                )
        elif isinstance(options[name], numbers.Real):
            options[name] = _constant(name, options[name], covariates if data is None else data)
    return options


def _argument(name: str) -> str:
    """Return the name of the user's argument that gives an option."""
    return "truncated" if name in (LOW, HIGH) else name


def _several_columns(value: Any, tables: list[Any]) -> bool:
    """Return whether a value is a list of different names, all of the tables' columns."""
    known = {str(c) for t in tables if is_frame(t) and t.ndim == 2 for c in t.columns}
    names = [] if isinstance(value, str) else column_names(value)
    return bool(names) and len(set(names)) == len(names) and known >= set(names)


def _constant(name: str, value: float, table: pd.DataFrame) -> Columns:
    """Return a column that has the same value for every row of a table, read as a column's is."""
    source = table if is_frame(table) else as_matrix(table, name)[0]
    (number,) = _READERS.get(name, _one_column)(name, np.array([value])).encode(np.array([[value]]))
    return Columns(name, source, lambda piece: np.full((len(piece), 1), number), 1, [name])


def _one_column(name: str, value: Any) -> Columns:
    return assembly.numbers(name, value, 1)


class _Found(NamedTuple):
    """The ``values`` that a text stands for, with the table and the ``columns`` that hold them."""

    table_index: int
    columns: list[Any]
    values: Any


def _look_up(name: str, text: str, tables: list[Any]) -> _Found:
    """Return what the ``text`` of the argument ``name`` stands for, in the first table to have it.

    The text is a column's name, or for an offset it may be an expression in several columns.
    """
    known = [{str(c): c for c in t.columns} if is_frame(t) and t.ndim == 2 else {} for t in tables]
    for k, columns in enumerate(known):
        if text in columns:
            return _Found(k, [columns[text]], tables[k][columns[text]])
    if not any(known):
        raise TypeError(
            f"{name}={text!r} names a column, and data is no dataframe: pass the values"
        )
    if name == "offset" and is_expression(text):
        expression = parse_offset(text, [column for each in known for column in each])
        for k, columns in enumerate(known):
            if expression.columns and columns.keys() >= set(expression.columns):
                read_columns = [columns[each] for each in expression.columns]
                return _Found(k, read_columns, offset_column(expression, tables[k][read_columns]))
    hint = nearest(text, [column for each in known for column in each])
    raise ValueError(f"{name} names the column {text!r}, which the table lacks{hint}")
