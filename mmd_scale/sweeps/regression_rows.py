"""The tables of a regression's sweep: a design, responses at the truth, censoring and outliers.

A *cell* of a sweep is one number of rows, one seed, and one epsilon, which is the outliers' share.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas as pd

from mmd_scale.data.assembly import side_by_side
from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.design import formulas
from mmd_scale.design.offsets import offset_column, parse_offset
from mmd_scale.errors import nearest
from mmd_scale.estimation.building import declare
from mmd_scale.families.catalogue import usual_name
from mmd_scale.files.columns import Request, matching
from mmd_scale.files.source import opened
from mmd_scale.hypothesis_tests.tables import as_table
from mmd_scale.jobs.config import MOST_TABLE_ROWS, Sweep
from mmd_scale.jobs.config_tables import Censoring, Data, Factor
from mmd_scale.models.parameters import Values
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import Split
from mmd_scale.sweeps.population import (
    TABLE,
    cell_key,
    check_enough_rows,
    check_unchanged,
    outlying_places,
)
from mmd_scale.types import Array

SIDE = "censored on"  # the column that says on which side each row is censored
_WORD = re.compile(r"`([^`]*)`|([\w.]+)")  # a name in a formula, with or without backticks
# The rows that are simulated to declare a model: enough to settle its levels, means and knots.
_DECLARING_ROWS = 2000


@dataclass(frozen=True)
class RegressionRows:
    """The source of a regression's tables in a sweep, whose true parameters are ``values``.

    The ``model`` is declared on the ``declaring_table``. ``digest`` is the fingerprint of any file.
    A file's own responses are used, unless the configuration has a truth to simulate them from.
    """

    config: Sweep
    model: Regression
    values: Values
    digest: str = ""

    @classmethod
    def of(cls, config: Sweep, table: pd.DataFrame) -> RegressionRows:
        """Return the source for the sweep's ``declaring_table``. Its values are still to be set."""
        if config.truth and usual_name(config.model) in ("ordinal", "multinomial"):
            raise ValueError(
                f"a sweep cannot simulate the classes of the {config.model} model: give a data "
                "table that has them, and no truth"
            )
        placeholder = {response_of(config): 1.0} if config.truth else {}  # for simulated responses
        with_a_response = table.assign(**placeholder)
        model = declare(with_a_response, settings_of(config, 0))[2]
        assert isinstance(model, Regression)
        if "a smooth" in model.specification.multilevel_terms:
            raise ValueError("a sweep cannot take a smooth, whose coefficients have no truth")
        source = cls(config, model, {}, fingerprint(table) if config.data else "")
        source._outlier_columns(table)  # which refuses outliers that have no column to go in
        return source

    def file(self) -> pd.DataFrame | None:
        """Return the file's table, or None for a simulated design. Refuse a changed file."""
        return _cached_table(_File.of(self.config), self.digest) if self.config.data else None

    def settings(self, seed: int) -> Settings:
        """Return a cell's settings, in which each coefficient means what it does in the truth."""
        specification = self.model.specification
        return replace(
            settings_of(self.config, seed),
            _earlier_designs={"": specification.design, **specification.others},
        )

    def rows(self, epsilon: float, n: int, seed: int) -> pd.DataFrame:
        """Return a cell's table, which is a function of the arguments alone."""
        config = self.config
        rng = np.random.default_rng([*cell_key(epsilon, n, seed), TABLE])
        file = self.file()
        if file is None:
            table = _simulated(config, n, rng)
        else:
            table = file.iloc[rng.choice(len(file), n, replace=False)].reset_index(drop=True)
        outliers = config.outliers
        response = response_of(config)
        where = (outliers.where or "response") if outliers and epsilon else None
        shifts = self._group_shifts(table, epsilon, rng) if where == "group" else np.zeros(n)
        if config.truth:
            y = self._responses(table, shifts, rng)
        else:
            y = table[response].to_numpy(copy=True)
            if y.dtype.kind in "biuf":
                y = y + shifts
        y, sides = _censored(y, config.censoring, rng)
        if outliers and where in ("response", "covariates"):
            bad = self._outlier_indices(n, epsilon, rng)
            if where == "response":
                y[bad] = outliers.draw(len(bad), rng)
                sides[bad] = "none"
            for name in self._outlier_columns(table):
                table[name] = table[name].astype(float)
                table.loc[bad, name] = outliers.draw(len(bad), rng)
        side_column = {SIDE: sides} if config.censoring else {}
        return table.assign(**{response: y}, **side_column)

    def _group_shifts(self, table: pd.DataFrame, epsilon: float, rng: np.random.Generator) -> Array:
        """Return each row's shift, which is one draw for all rows of an outlying group, or 0."""
        assert self.config.outliers
        codes = table.groupby(self._outlier_columns(table), sort=False).ngroup().to_numpy()
        by_level = np.zeros(codes.max() + 1)
        bad = self._outlier_indices(len(by_level), epsilon, rng)
        by_level[bad] = self.config.outliers.draw(len(bad), rng)
        return by_level[codes]

    def _outlier_indices(self, size: int, epsilon: float, rng: np.random.Generator) -> Array:
        """Return the indices of the outliers among ``size`` rows or levels."""
        outliers = self.config.outliers
        assert outliers
        count = round(epsilon * size) if outliers.count == "exact" else rng.binomial(size, epsilon)
        return outlying_places(size, count, outliers.burst or 1, rng)

    def _outlier_columns(self, table: pd.DataFrame) -> list[str]:
        """Return the covariates that outliers replace, or the columns of their groups.

        The list is empty if there are no outliers, or if they are in the response.
        """
        outliers = self.config.outliers
        if not outliers or outliers.where in (None, "response"):
            if outliers and outliers.columns:
                raise ValueError("outliers.columns needs where = 'covariates' or 'group'")
            return []
        if outliers.where == "group":
            default_columns = [name for each in self.model.groupings[:1] for name in each.columns]
            possible = list(table)
        else:
            default_columns = possible = self._numeric_covariates(table)
        impossible = set(outliers.columns or ()) - set(possible)
        if impossible:
            name = min(impossible)
            raise ValueError(
                f"outliers.columns names {name!r}{nearest(name, possible)}, "
                "which cannot be spoilt so"
            )
        columns = outliers.columns or default_columns
        if not columns:
            raise ValueError(
                f"outliers with where = {outliers.where!r} have no column here: "
                "name one in outliers.columns"
            )
        return columns

    def _numeric_covariates(self, table: pd.DataFrame) -> list[str]:
        """Return the columns of numbers that the covariates read, other than as factors."""
        numeric = (each for each in self.model.design.variables.values() if each.levels is None)
        names = dict.fromkeys(name for each in numeric for name in each.expression.columns)
        response = response_of(self.config)
        return [name for name in names if name != response and table[name].dtype.kind in "fi"]

    def _responses(self, table: pd.DataFrame, shifts: Array, rng: np.random.Generator) -> Array:
        """Return a response for each row, drawn at the truth, with ``shifts`` on the link's scale.

        The effects of a level are normal, and independent of each other.
        """
        model = self.model
        sds = iter(self.values.get("sd", ()))  # one for each term of each grouping, in order
        for grouping in model.groupings:
            codes, columns = levels_and_columns(grouping, table)
            standard_effects = rng.normal(size=(codes.max() + 1, columns.shape[1]))
            term_sds = [next(sds) for _ in grouping.terms]
            shifts = shifts + np.vecdot(standard_effects[codes], columns * term_sds)
        _, offset = formulas.without_offsets(self.config.formula)
        if offset:
            column = offset_column(parse_offset(offset, list(table)), table)
            shifts = shifts + side_by_side([column])[0][:, 0]
        fixed_part, rows = without_effects(model, table.assign(**{response_of(self.config): 1.0}))
        predictor, *further_predictors = fixed_part.etas_from(self.values, rows)
        laws = fixed_part.laws_at([predictor + shifts, *further_predictors], rows)
        return np.array(laws.draw(rng, len(table)), float).ravel()


def declaring_table(config: Sweep) -> pd.DataFrame:
    """Return the table on which a sweep's model is declared: its file's, or a simulated one."""
    if config.data:
        table = _File.of(config).read()
        check_enough_rows(config, len(table))
        return table
    factors = [each for each in (config.design or {}).values() if isinstance(each, Factor)]
    level_counts = [factor.levels for factor in factors if isinstance(factor.levels, int)]
    table = _simulated(config, max([_DECLARING_ROWS, *level_counts]), np.random.default_rng(0))
    return table.assign(**{SIDE: "none"}) if config.censoring else table


def _censored(
    y: Array, censoring: Censoring | None, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the responses as random limits leave them, and the side on which each is censored."""
    sides = np.full(len(y), "none", object)
    if not censoring:
        return y, sides
    limits = censoring.draw(len(y), rng)
    hidden = y > limits if censoring.side == "right" else y < limits
    sides[hidden] = censoring.side
    return np.where(hidden, limits, y), sides


def without_effects(model: Regression, table: pd.DataFrame) -> tuple[Regression, Split]:
    """Return the model in the user's units, without random effects or censoring, and its rows."""
    bare = Regression(replace(model.specification, groupings=(), row_options=()), model.given)
    return bare, bare.split(np.asarray(side_by_side(bare.columns(table, None))[0], float))


def levels_and_columns(grouping: Any, table: pd.DataFrame) -> tuple[Array, Array]:
    """Return each row's level number, and the covariates of its level's effects, (row, effect)."""
    columns = []
    for side in grouping.sides:
        if side.design.intercept:
            columns.append(np.ones((len(table), 1)))
        if side.design.width:
            columns.append(side_by_side([side.design.covariates(table)])[0])
    return table.groupby(list(grouping.columns), sort=False).ngroup().to_numpy(), np.hstack(columns)


def settings_of(config: Sweep, seed: int) -> Settings:
    """Return the settings with which a sweep fits a regression's cell."""
    return replace(
        config.settings(seed),
        serial=bool(config.serial),
        censored=SIDE if config.censoring else None,
    )


def _formulas(config: Sweep) -> tuple[str, ...]:
    return tuple(each.text for each in formulas.listed(config.formula))


def response_of(config: Sweep) -> str:
    """Return the response's column."""
    name = _formulas(config)[0].partition("~")[0].strip()
    if not name.isidentifier() and not (name[:1] == name[-1:] == "`" and name.count("`") == 2):
        raise ValueError(f"in a sweep the response must be one column as it stands, not {name!r}")
    return name.strip("`")


def _simulated(config: Sweep, n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return n rows of the configured design, in which a factor's levels are equally common.

    A factor with a ``size`` has each level in a run of that many rows. Any other factor is
    shuffled.
    """
    columns: dict[str, Any] = {}
    for name, column in (config.design or {}).items():
        if not isinstance(column, Factor):
            columns[name] = column.draw(n, rng)
        elif isinstance(column.levels, list):
            columns[name] = np.array(column.levels)[rng.permutation(n) % len(column.levels)]
        else:
            if column.size:
                codes = np.arange(n) // column.size
            else:
                codes = rng.permutation(n) % (column.levels or 1)
            columns[name] = np.char.add(name, codes.astype(str))  # the factor g has g0, g1, ...
    return pd.DataFrame(columns, pd.RangeIndex(n))


class _File(NamedTuple):
    """All that settles the table of a sweep's file, in a form that can be the key of a cache."""

    data_json: str
    formulas: tuple[str, ...]
    #: Whether the responses are simulated, so that the file needs none.
    simulated: bool
    #: Whether the sweep censors its rows, so that the table needs the column ``SIDE``.
    censored: bool
    #: The columns of the groups that outliers shift, which the formulas need not name.
    groups: tuple[str, ...]

    @classmethod
    def of(cls, config: Sweep) -> _File:
        assert config.data
        data_json = config.data.model_dump_json()
        outliers = config.outliers
        groups = tuple(outliers.columns or ()) if outliers and outliers.where == "group" else ()
        return cls(data_json, _formulas(config), bool(config.truth), bool(config.censoring), groups)

    def read(self) -> pd.DataFrame:
        """Return the complete rows of the columns that the formulas and the outliers use."""
        data = Data.model_validate_json(self.data_json)
        if self.simulated:
            request = _every_column(data)
        else:
            request = replace(data.request, formula=list(self.formulas), within=self.groups)
        words = {word for text in self.formulas for pair in _WORD.findall(text) for word in pair}
        words = (words | set(self.groups)) - {""}
        with opened(data.path, request) as source:
            table = as_table(source.data)
            if len(table) > MOST_TABLE_ROWS:
                raise ValueError(
                    f"data.path has {len(table):,} rows, and a formula's limit is "
                    f"{MOST_TABLE_ROWS:,}"
                )
            if self.simulated:  # a formula's names match loosely, as they do in any file
                spellings = {name: word for word in words for name in matching(word, list(table))}
                table = table.rename(columns=spellings)
            takes_all = not self.simulated or "." in words
            used = [name for name in table.columns if takes_all or name in words]
            (table,) = dask.compute(table[used], scheduler="synchronous")
        table = table.dropna().reset_index(drop=True)
        return table.assign(**{SIDE: "none"}) if self.censored else table


def _every_column(data: Data) -> Request:
    """Return the request for all of a file's columns, each read as a formula would read it.

    A whole table has its dates as labels, so it serves only to find the names.
    """
    every_column = replace(data.request, whole_table=True, mixed=True)
    with opened(data.path, every_column) as source:
        names = [name for name in source.header if name in as_table(source.data).columns]
    return replace(every_column, wanted=dict.fromkeys(names, "any"))


@functools.lru_cache(maxsize=1)
def _cached_table(file: _File, digest: str) -> pd.DataFrame:
    """Return a file's table, read once in each process, or refuse a file that has changed."""
    table = file.read()
    check_unchanged(table, digest)
    return table
