"""What a saved fit says of a table's rows, with the reason for any that it cannot serve."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mmd_scale.data.rows import WEIGHT
from mmd_scale.design import encoding
from mmd_scale.design.design import Design
from mmd_scale.design.expressions import names_in, syntax_tree
from mmd_scale.design.groupings import NEW, Grouping
from mmd_scale.design.offsets import is_expression
from mmd_scale.design.variables import Variable
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import CENSORED, EVENT, GIVEN_OPTIONS, OFFSET, TRIALS
from mmd_scale.results import by_row, regressions
from mmd_scale.results.fit import Fit
from mmd_scale.types import Array

#: How the note starts on a row that is predicted without a random effect.
UNSEEN = "the fit has no such level of"
#: The column that says how each row is censored, where the response's own cells said it.
SIDES = "(censored)"


@dataclass(frozen=True)
class Scorer:
    """Computes a fit's predictions and outlier scores for a table's rows, when called.

    ``responses`` are the columns that were fitted, unless a formula names them. The other fields
    are the arguments of ``Fit.predict``.

    A column's role says how to read it from a file: "number"; "date"; "level", for labels as text;
    "key", for labels of their own type; "censored", for a response whose cells say how it is
    censored; or "any", which goes by what the file holds.
    """

    fit: Fit
    responses: tuple[str, ...]
    interval: str | None
    quantiles: list[float]
    level: float
    effects: bool = True

    @cached_property
    def regression(self) -> Regression | None:
        """The fit's model, less any random effects that are unwanted; None without covariates."""
        model = regressions.with_covariates(self.fit._model)
        return regressions.without_random_effects(model) if model and not self.effects else model

    @property
    def _groupings(self) -> tuple[Grouping, ...]:
        return self.regression.groupings if self.regression else ()

    @cached_property
    def _designs(self) -> list[Design]:
        """The designs of the predictors and of the groupings, which read the table's columns."""
        if not self.regression:
            return []
        sides = [side.design for each in self._groupings for side in each.sides]
        return regressions.designs(self.regression) + sides

    def _option_roles(self, *names: str) -> dict[str, str]:
        """Return the role of each column from which the fit took these options, such as offset."""
        roles = dict[str, str]()
        for name in self.fit._named.keys() & names:
            text = self.fit._named[name]
            if text is None:
                raise ValueError(
                    f"the fit was given {name} as values: fit again with its column's name"
                )
            is_formula = name == OFFSET and is_expression(text)
            columns = names_in(syntax_tree(text, name)) if is_formula else [text]
            roles |= dict.fromkeys(columns, "level" if name in (CENSORED, EVENT) else "number")
        return roles

    @cached_property
    def needed(self) -> dict[str, str]:
        """The role of each column that predictions need, or without covariates, outlier scores."""
        if not self.regression:
            return self.for_scores or dict.fromkeys(self.responses, "number")
        roles = self._option_roles(OFFSET, TRIALS)
        for design in self._designs:
            if design.encoder:
                for variable in design.encoder.variables.values():
                    for name in variable.expression.columns:
                        is_a_date = name in design.dates and variable.levels is None
                        roles.setdefault(name, "date" if is_a_date else _role(variable))
            elif design.names:
                roles |= dict.fromkeys(design.names, "number")
            else:
                raise ValueError("the fit's covariates had no names: fit again with a table")
        return {name: "key" for each in self._groupings for name in each.columns} | roles

    @cached_property
    def for_scores(self) -> dict[str, str]:
        """The role of each further column that outlier scores need. Empty if there are none."""
        if self.regression and not self.effects:  # a row's score needs its own level's effect
            return {}
        encoder = self.regression and self.regression.design.response_encoder
        classes = self.regression and regressions.labelled_classes(self.regression)
        has_labels = classes and not isinstance(classes.labels[0], float)
        responses = encoder.columns if encoder else self.responses
        roles = dict.fromkeys(responses, "key" if has_labels else "number")
        given = set(GIVEN_OPTIONS)
        if by_row.follows_weights(self.fit._model) and self.fit._named[WEIGHT]:
            given.add(WEIGHT)
        if self.fit._named.get(CENSORED) == SIDES and len(roles) == 1:
            roles = dict.fromkeys(roles, "censored")
            given = given - {CENSORED}
        try:
            return roles and roles | self._option_roles(*given)
        except ValueError:
            if self.regression:  # which still has its predictions to give
                return {}
            raise

    def can_score(self, columns: pd.Index) -> bool:
        """Return whether a table with these columns has all that outlier scores need."""
        return bool(self.for_scores) and set(self.for_scores) <= set(columns)

    def __call__(self, table: pd.DataFrame) -> dict[str, Array]:
        """Return the new columns of some rows, by name.

        They are any predictions, an "outlier_score" if the table allows one, and a "note", which is
        None unless the row has no finite result or has a new level of a random factor.
        """
        columns = self._predictions(table) if self.regression else {}
        if "estimate" in columns:  # as where a covariate's logarithm is infinite
            is_infinite = np.isinf(columns["estimate"])
            columns = {name: np.where(is_infinite, np.nan, each) for name, each in columns.items()}
        has_a_gap = np.isnan([*columns.values()]).any(axis=0)
        if self.can_score(table.columns):
            columns["outlier_score"] = self._scores(table)
        main_result = next(iter(columns.values()))
        notes = np.full(len(table), None, object)
        for grouping in self._groupings:
            if not grouping.absorbed:
                new = grouping.numbers(table[list(grouping.columns)])[:, 0] == NEW
                notes[new] = f"{UNSEEN} {grouping.name}, so its effect is 0"
        failed = has_a_gap | ~np.isfinite(main_result)
        if failed.any():
            notes[failed] = self._reasons(table[failed])
        return columns | {"note": notes}

    def _predictions(self, table: pd.DataFrame) -> dict[str, Array]:
        """Return the columns of estimates, intervals, class chances and quantiles, by name."""
        options: dict[str, Any] = {"level": self.level, "unseen": "nan", "effects": self.effects}
        predicted = self.fit.predict(table, interval=self.interval, **options)
        if isinstance(predicted, np.ndarray):
            columns = {"estimate": predicted}
        else:  # an interval, or each class's chance
            prefix = "" if self.interval else "p_"
            columns = {f"{prefix}{k}": v.to_numpy() for k, v in predicted.items()}
        for each in self.quantiles:
            at_the_quantile = self.fit.predict(table, quantiles=[each], **options)
            for name, values in at_the_quantile.items():
                columns[f"q{each:g}_{name}".removesuffix("_estimate")] = values.to_numpy()
        return columns

    def residuals(self, table: pd.DataFrame) -> Array:
        """Return each row's normal score, or NaN if it has a missing value or a new level."""
        return self._scores(table, Fit.residuals)

    def _scores(self, table: pd.DataFrame, method: Any = Fit.outlier_scores) -> Array:
        """Return each row's outlier score, or its result from another such method of ``Fit``."""
        model = self.regression
        if not model:
            given = {
                name: table[text] for name, text in self.fit._named.items() if name in GIVEN_OPTIONS
            }
            return method(self.fit, table[list(self.responses)], **given)
        fit = replace(self.fit, _entries=replace(self.fit._entries, model=model.lenient()))
        data = (table,) if model.design.formula else (table[self.responses[0]], table)
        return method(fit, *data)

    def _reasons(self, table: pd.DataFrame) -> Array:
        """Return, for each of some rows that got no finite result, the first reason why."""
        reasons = np.full(len(table), "", object)
        for name in self.needed:
            reasons[(reasons == "") & table[name].isna().to_numpy()] = f"{name} is missing"
        for design in self._designs:
            if design.encoder:
                reasons = np.where(reasons == "", encoding.faults(design.encoder, table), reasons)
        for each in self._groupings:
            level_numbers = replace(each, lenient=True).numbers(table[list(each.columns)])[:, 0]
            unseen = ~(level_numbers >= NEW)
            reasons[(reasons == "") & unseen] = f"the fit never saw this {each.name}"
        return np.where(reasons == "", "the prediction is not finite", reasons)


def _role(variable: Variable) -> str:
    """Return how to read the columns of a formula's variable: as "key", "number" or "any"."""
    if not variable.expression.column:  # an expression, which may take text or numbers
        return "any"
    has_labels = variable.levels and not isinstance(variable.levels[0], float)
    return "key" if has_labels else "number"
