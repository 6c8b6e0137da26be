"""What ``fit`` returns."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale import diagnostics
from mmd_scale.arrays import TINY
from mmd_scale.data.assembly import side_by_side
from mmd_scale.data.bandwidth import reported
from mmd_scale.data.rows import WEIGHT
from mmd_scale.errors import one_of
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.estimation.solving import bounded, estimate
from mmd_scale.models.base import Model
from mmd_scale.models.gaussian import GaussianModel
from mmd_scale.models.parameters import Space
from mmd_scale.notes import Note, Severity
from mmd_scale.problems.inputs import Inputs
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import GIVEN, GIVEN_OPTIONS
from mmd_scale.results import (
    averages,
    by_row,
    effect_tables,
    prediction,
    regressions,
    report,
    rows_apart,
    state,
)
from mmd_scale.results.contrasts import contrasts
from mmd_scale.results.entries import Entries
from mmd_scale.results.explained import r_squared
from mmd_scale.results.forecast import Uncertainty
from mmd_scale.results.intervals import COLUMNS
from mmd_scale.results.sensitivity import check_epsilon, widened
from mmd_scale.results.term_tests import term_tests
from mmd_scale.runtime import locations
from mmd_scale.runtime.process import borrowed_settings
from mmd_scale.types import Array, MaybeLazyArray

if TYPE_CHECKING:
    import pandas as pd

#: The values of the fields that a fit saved by an earlier version may lack.
_ABSENT_IN_EARLIER_VERSIONS: dict[str, Any] = {
    "metric": "response",
    **dict.fromkeys(("rung", "r_squared", "contamination", "events")),
}


@dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """A minimum-MMD estimate.

    Attributes
    ----------
    model, kernel, columns
        The names of the model and of the kernel, and those of the columns, or None if unnamed.
    params, stderr
        The estimates and their standard errors, by parameter name. A fixed parameter's error is 0,
        and that of one the data leaves open is infinite.
    converged
        False if one of the notes says that the estimate may be no minimum.
    n, left_out
        The rows used, and those left out for a missing value.
    contamination, events
        The share of the rows that stand apart, and so are left out of the estimate; and for a
        censored response, how many rows are not censored.
    passes
        How often the data was read.
    summary_bound, exact_because
        The summary's distance from the data in MMD is at most this; or why there is no summary.
    notes, note_codes
        The warnings, and remarks on the fit; and for each, a short code that names its kind.
    metric, rung, bandwidth
        The metric is what the kernel measured distances in: "response", "scores" or "mahalanobis".
        The rung is the kernel's place in its ladder of widths, from 0 to the top rung 4, or None if
        there was no ladder. The bandwidth is that width in the data's units, at a typical row. On
        the top rung it is that of the widest kernel.
    r_squared
        The share of the variation that a regression explains, among the rows that are no outliers.
        It is None for a fit without covariates, and wherever else it is not defined.
    errors, degrees_of_freedom
        The kind of rows that the standard errors assume, such as "independent rows" or "rows in 40
        clusters"; and the degrees of freedom of the t intervals, infinite for normal intervals.
    """

    model: str
    params: dict[str, Any]
    stderr: dict[str, Any]
    n: int
    left_out: int
    columns: tuple[str, ...] | None
    kernel: str
    bandwidth: float | Array
    converged: bool
    passes: int
    summary_bound: float | None
    exact_because: str | None
    notes: tuple[str, ...]
    note_codes: tuple[str, ...] = field(kw_only=True)
    errors: str = field(kw_only=True)
    degrees_of_freedom: float = field(kw_only=True)
    metric: str = field(kw_only=True)
    rung: int | None = field(kw_only=True)
    r_squared: float | None = field(kw_only=True)
    contamination: float = field(kw_only=True)
    events: int | None = field(kw_only=True)
    _entries: Entries = field(kw_only=True)
    #: For each option with a value for each row, its column's name, or None if given as values.
    _named: Mapping[str, str | None] = field(kw_only=True)
    _notes: Sequence[Note] = field(kw_only=True)
    #: The name of the response's column, where a regression without a formula came from a file.
    _response: str | None = field(default=None, kw_only=True)

    @property
    def _model(self) -> Model:
        return self._entries.model

    @property
    def _theta(self) -> Array:
        """The model's own theta, without any contamination."""
        return self._entries.contamination.without_share(self._entries.theta)

    @property
    def _undetermined(self) -> Array:
        """A mask of the entries that the data leaves open.

        In a fit that converged, an entry with an infinite error is at a limit, and counts as held.
        """
        return ~np.isfinite(self._entries.flat(self.stderr)) & (not self.converged)

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        return Uncertainty.of(self._entries, self._undetermined)

    def _intervals(self, level: float) -> dict[str, Array]:
        """Return each parameter's interval by name, with the two ends on a first axis."""
        entries = self._entries
        ends = entries.ends(entries.flat(self.params), entries.flat(self.stderr), level)
        return entries.by_name(ends)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """Return a table with a row for each entry: estimate, stderr, lower, upper and p_value.

        A positive parameter's interval is symmetric in its logarithm. The p-value is for a
        regression coefficient's being 0, and NaN for any other entry.
        """
        import pandas as pd

        entries = self._entries
        values, errors = entries.flat(self.params), entries.flat(self.stderr)
        lower, upper = entries.ends(values, errors, level)
        columns = values, errors, lower, upper, entries.p_values(values, errors)
        labels = [entry.label for entry in entries.entries]
        return pd.DataFrame(np.column_stack(columns), labels, [*COLUMNS, "p_value"])

    @property
    def covariance(self) -> pd.DataFrame:
        """The free entries' covariance matrix, whose diagonal is the square of ``stderr``."""
        import pandas as pd

        entries = self._entries
        free = [k for k, entry in enumerate(entries.entries) if entry.free]
        matrix = entries.entry_covariance[np.ix_(free, free)]
        labels = [entries.entries[k].label for k in free]
        # This is the delta method's, so it is rescaled where ``stderr`` is wider or infinite.
        with np.errstate(all="ignore"):
            errors = entries.flat(self.stderr)[free]
            ratios = errors / np.sqrt(np.abs(np.diag(matrix)) + TINY)
            rescaled = matrix * np.outer(ratios, ratios)
        np.fill_diagonal(rescaled, errors**2)
        return pd.DataFrame(rescaled, labels, labels)

    def test_terms(self) -> pd.DataFrame:
        """Return Wald's test that each term of a regression is absent: statistic, df and p_value.

        A factor is tested as a whole, and so are a smooth and a random effect's variance. Beside
        an interaction, a main effect is tested by type II, so the order of levels does not matter.
        """
        return term_tests(self._entries, self._entries.flat(self.stderr))

    def contrast(self, function: Any, level: float = 0.95, *, null: float | None = None) -> Any:
        """Return the estimate, stderr, lower, upper and p_value of a function of the entries.

        It is text such as "2 * x - z", "exp(x)" or "x = z", in which a covariate's name stands for
        its coefficient; or a Python function of ``params``. A list or a dict of them gives a table.

        The p-value is for its being ``null``. By default that is 0 for an equation or a linear
        function, and otherwise its value when the coefficients are 0, such as 1 for "exp(x)".
        """
        errors = self._entries.flat(self.stderr)
        return contrasts(self._entries, errors, function, level, null)

    def variance_components(self, level: float = 0.95) -> pd.DataFrame:
        """Return the random effects' standard deviations and intervals, by factor and term.

        They are on the scale of the first parameter's link. The rows' own spread is in ``params``.
        """
        return effect_tables.as_frame(
            effect_tables.deviations(self._model, level), "random effects"
        )

    def correlations(self, level: float = 0.95) -> pd.DataFrame:
        """Return the correlation of each two random effects of one level, with its interval."""
        return effect_tables.as_frame(
            effect_tables.correlations(self._model, level), "correlated effects"
        )

    def effects(self, factor: str) -> pd.DataFrame:
        """Return a random or absorbed factor's effects by level: estimate, stderr, outlier_score.

        Random effects are shrunken towards 0, but for those of outlying levels. With random
        slopes there is a row for each level and term.
        """
        return effect_tables.effects_frame(self._model, factor)

    @property
    def edf(self) -> dict[str, float]:
        """The effective degrees of freedom of each smooth, which are 1 for a straight line."""
        return dict(regressions.smoothness(self._model))

    def quantiles(self, probabilities: Any, level: float = 0.95) -> pd.DataFrame:
        """Return quantiles of the fitted law, each with its estimate, stderr, lower and upper.

        For yearly maxima, the quantile at 1 - 1 / T is the level of a return period of T years.
        """
        import pandas as pd

        probabilities = checked_probabilities(probabilities)
        table = self._entries.quantiles(probabilities, self._entries.flat(self.stderr), level)
        return pd.DataFrame(table, pd.Index(probabilities, name="probability"), COLUMNS)

    def sensitivity(
        self,
        data: Any,
        epsilon: float = 0.05,
        level: float = 0.95,
        *,
        covariates: Any = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Return ``to_frame`` with intervals that hold even if a share epsilon of the rows is bad.

        Give the fit's own rows, with any ``weights``, ``counts``, ``offset`` or ``trials``.
        """
        check_epsilon(epsilon)
        if isinstance(self._model, Regression) and self._model.specification.multilevel_terms:
            raise ValueError(
                f"sensitivity cannot go with {self._model.specification.multilevel_terms[0]}"
            )
        inputs = by_row.inputs_as_fitted(self._model, self._named, (data, covariates), options)
        frame = self.to_frame(level)
        with borrowed_settings():
            rows = inputs.rows_for_model(self._model, self.columns)
            return widened(self._entries, frame, rows, epsilon, level)

    @borrowed_settings()
    def predict(
        self,
        covariates: Any,
        *,
        offset: Any = None,
        trials: Any = None,
        interval: str | None = None,
        quantiles: Any = None,
        level: float = 0.95,
        unseen: str = "raise",
        effects: bool = True,
    ) -> Any:
        """Return a regression's mean response for each row, lazily for Dask or zarr input.

        With an ``interval``, of the "mean" or of a new "response", it is a table of estimate,
        lower and upper. With ``quantiles``, such as [0.5, 0.99], it is that table for those
        quantiles of each row's law. The laws are as they are before any censoring or truncation.
        An interval is unbounded if its row depends on an entry that the data leaves open.

        A level that the fit never saw is refused, unless ``unseen`` is "nan". A new level of a
        random factor has an effect of 0, and its intervals allow for the effects' variance.
        A warning counts such rows, unless ``unseen`` is "nan".
        A binomial's mean is its probability, unless there are trials or a response's interval.
        An ordinal or a multinomial model gives a table with each class's chance.

        With ``effects=False`` every random effect is 0, and its columns are not needed.
        """
        one_of("effects", effects, (True, False))
        entries = self._entries
        if not effects:
            model = regressions.required(self._model, "predict")
            entries = replace(entries, model=regressions.without_random_effects(model))
        given = {"offset": offset, "trials": trials}
        probabilities = None if quantiles is None else checked_probabilities(quantiles)
        uncertainty = self._uncertainty if interval or quantiles is not None else None
        return prediction.predicted(
            entries,
            uncertainty,
            self._named,
            covariates,
            given,
            interval,
            probabilities,
            level,
            unseen,
        )

    @borrowed_settings()
    def means(
        self,
        table: Any,
        column: str,
        by: Any = None,
        level: float = 0.95,
        *,
        at: Any = None,
        response: Any = None,
    ) -> pd.DataFrame:
        """Return the mean response if every row had each level of a column, with its interval.

        The mean is over the table's rows, or over those with each value of the columns ``by``, and
        over the law of any random effects. ``at`` chooses the column's values. Rows that stand
        apart are left out if the table has the formula's response, or if ``response`` gives its
        values. The fit's ``weights`` and ``counts`` must have been names of columns. They
        weight the rows if this table has those columns too.
        """
        return averages.means(self, table, column, by, at, level, response)

    @borrowed_settings()
    def average_effects(
        self, table: Any, column: str, by: Any = None, level: float = 0.95, *, response: Any = None
    ) -> pd.DataFrame:
        """Return the mean response's slope in a column, or each level's mean less the first's.

        The table has estimate, stderr, lower, upper and p_value. The rows are as for ``means``.
        """
        return averages.average_effects(self, table, column, by, level, response)

    @borrowed_settings()
    def survival(
        self,
        covariates: Any = None,
        times: Any = None,
        level: float = 0.95,
        *,
        offset: Any = None,
        unseen: str = "raise",
    ) -> Any:
        """Return the chance that the response exceeds each time, by row, with its interval.

        A law without covariates takes only the times, by name: ``survival(times=[30, 365])``.
        """
        return prediction.survival(
            self._entries, self._undetermined, self._named, covariates, offset, times, level, unseen
        )

    def outlier_scores(self, data: Any, covariates: Any = None, **options: Any) -> MaybeLazyArray:
        """Return each row's outlier score, which is 0 in the bulk and 1 far from it.

        The score of a row x is 1 - min(1, E k(x, Y) / E k(Y, Y')), for Y and Y' of the fitted law.
        A row with a missing value scores NaN. Dask or zarr input gives a lazy Dask array.
        ``options`` are any ``offset``, ``trials``, censoring or truncation that the fit had for
        each row, unless they named a column of the table. The same goes for ``weights`` that act
        as inverse variances. Without them, every row is taken to have an average weight.
        """
        return self._for_each_row(by_row.outlier_scores, data, covariates, options)

    def apart(self, data: Any, covariates: Any = None, **options: Any) -> Any:
        """Return whether each row stands apart, so that the fit leaves it out.

        A row in a long tail may have a high outlier score, and yet be kept. A row with a missing
        value gets False. The arguments are those of ``outlier_scores``.
        """
        is_apart = functools.partial(rows_apart.apart, share=self.contamination)
        return self._for_each_row(is_apart, data, covariates, options) == 1

    def distances(self, data: Any, covariates: Any = None, **options: Any) -> Any:
        """Return each row's robust distance from the fitted law, by which outliers can be ranked.

        It is the size of the row's normal score, or its Mahalanobis distance. A row outside the
        support has an infinite one. The law's own rows seldom pass ``distance_cutoff``. The
        arguments are those of ``outlier_scores``.
        """
        if not isinstance(self._model, GaussianModel):
            by_row.check_distribution(self._model, "distances")
        return self._for_each_row(by_row.distances, data, covariates, options)

    @property
    def distance_cutoff(self) -> float:
        """The distance that one in a thousand of the fitted law's own rows exceeds."""
        return by_row.distance_cutoff(self._model)

    def residuals(self, data: Any, covariates: Any = None, **options: Any) -> Any:
        """Return each row's normal score, which is standard normal if the model is right.

        A count or a censored row stands for an interval of scores, and gets its median. The
        arguments are those of ``outlier_scores``.
        """
        by_row.check_distribution(self._model, "residuals")
        return self._for_each_row(by_row.residuals, data, covariates, options)

    @borrowed_settings()
    def _for_each_row(
        self, function: by_row.ByRow, data: Any, covariates: Any, given: Mapping[str, Any]
    ) -> MaybeLazyArray:
        """Return a function's value at each of the user's rows, read as the fit read its own."""
        unknown = given.keys() - {*GIVEN_OPTIONS, "truncated", WEIGHT}
        if unknown:
            raise TypeError(f"{function.__name__}() has no argument {min(unknown)!r}")
        model = self._model
        optional = [WEIGHT] if by_row.follows_weights(model) else []
        inputs = Inputs.for_new_rows(model, self._named, (data, covariates), given, GIVEN, optional)
        weights = inputs.option_columns(optional)
        x = side_by_side([*inputs.columns(model, self.columns), *weights])[0]
        return by_row.for_each_row(function, model, self._theta, x, bool(weights))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain lists and numbers for JSON, with None for NaN or infinity."""
        facts = {f.name: getattr(self, f.name) for f in fields(self) if f.name[0] != "_"}
        extra_state = {
            "options": self._named,
            "severities": [int(each.severity) for each in self._notes],
            "response": self._response,
        }
        return dict(state.plain(facts | {"state": state.saved(self._entries) | extra_state}))

    def save(self, path: Any) -> None:
        """Write ``to_dict`` as JSON to a path or a URL, which ``open_fit`` reads."""
        locations.overwrite(locations.absolute(path), json.dumps(self.to_dict()).encode())

    @classmethod
    def from_dict(cls, facts: Mapping[str, Any], model: Any = None) -> Fit:
        """Return the fit that gave ``to_dict``.

        A model of your own, such as a ``Simulator``, must be given again as ``model``.
        """
        if not isinstance(facts, Mapping) or "state" not in facts:
            raise ValueError("the dictionary has no 'state', which to_dict gives: fit again")
        try:
            entries = state.restored(facts, model)
            saved = facts["state"]
            facts = _ABSENT_IN_EARLIER_VERSIONS | dict(facts)
            public = {f.name: facts[f.name] for f in fields(cls) if f.name[0] != "_"}
        except KeyError as error:
            raise ValueError(f"the dictionary is not one from to_dict: it lacks {error}") from None
        notes = map(Note, facts["note_codes"], map(Severity, saved["severities"]), facts["notes"])
        public |= _fields_in_their_types(facts, entries)
        return cls(
            **public,
            _entries=entries,
            _named=saved["options"],
            _notes=list(notes),
            _response=saved.get("response"),
        )

    def __repr__(self) -> str:
        return report.as_text(self)

    def _repr_html_(self) -> str:
        return report.as_html(self)


def _fields_in_their_types(facts: Mapping[str, Any], entries: Entries) -> dict[str, Any]:
    """Return those fields of a saved fit that JSON does not hold as a ``Fit`` has them."""
    contamination = facts["contamination"]
    if contamination is None:
        contamination = facts["params"].get("contamination", np.nan)
    errors = {  # JSON holds an infinite error as None, which NumPy reads as NaN
        name: np.nan_to_num(np.array(error, float), nan=np.inf)
        for name, error in facts["stderr"].items()
    }
    return {
        "notes": tuple(facts["notes"]),
        "note_codes": tuple(facts["note_codes"]),
        "columns": entries.columns,
        "degrees_of_freedom": entries.freedom,
        "contamination": contamination,
        "bandwidth": reported(entries.model.reported_bandwidth),
        "params": _with_python_scalars(entries.space.values_at(entries.theta), entries.space),
        "stderr": _with_python_scalars(errors),
    }


def open_fit(path: Any, model: Any = None) -> Fit:
    """Return the fit that ``Fit.save`` wrote to a path or a URL. Nothing in it is run as code.

    A model of your own is code, and must be given again as ``model``.
    """
    location = locations.absolute(path)
    system, inner_path = locations.filesystem(location)
    if not locations.exists(location):
        raise FileNotFoundError(f"{path}: no such file")
    try:
        facts = json.loads(system.cat_file(inner_path))
    except ValueError as error:
        raise ValueError(f"{path} is no saved fit, since it is not JSON: {error}") from None
    try:
        return Fit.from_dict(facts, model)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} cannot be opened as a fit: {error}") from None


def checked_probabilities(probabilities: Any) -> Array:
    """Return probabilities as a vector of floats, or refuse any not strictly between 0 and 1."""
    levels = np.atleast_1d(probabilities)
    if levels.dtype.kind != "f" or levels.ndim > 1 or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(
            f"probabilities must lie between 0 and 1, as 0.99 does, not {probabilities!r}"
        )
    return levels.astype(float)


def _with_python_scalars(values: Mapping[str, Array], space: Space | None = None) -> dict[str, Any]:
    """Return the values with each scalar as a float, or as an int for an integer parameter."""
    integers = {p.name for p in space.parameters if p.integer} if space else ()
    converted: dict[str, Any] = {}
    for name, value in values.items():
        if np.ndim(value):
            converted[name] = np.array(value)
        else:
            converted[name] = int(value) if name in integers else float(value)
    return converted


def fit_problem(problem: Problem) -> Fit:
    """Return the ``Fit`` that solves a problem."""
    return as_fit(estimate(problem))


def as_fit(estimate: Estimate) -> Fit:
    """Return the ``Fit`` of an estimate, with its standard errors and its diagnostic notes."""
    estimate = bounded(estimate)
    notes = diagnostics.notes(estimate)
    problem = estimate.problem
    model, space = problem.model, problem.reported_space
    entries = Entries.of(estimate)
    undetermined = diagnostics.without_errors(estimate, [notes])
    errors = entries.standard_errors(estimate.small_sample.strength, undetermined)
    model_theta = problem.contamination.without_share(estimate.theta)
    return Fit(
        model=model.name,
        params=_with_python_scalars(space.values_at(estimate.theta), space),
        stderr=_with_python_scalars(entries.by_name(errors)),
        n=problem.data.count,
        left_out=problem.data.left_out,
        columns=problem.data.columns,
        kernel=model.units.kernel.name,
        bandwidth=reported(model.reported_bandwidth),
        metric=model.metric,
        rung=model.rung,
        r_squared=r_squared(model, model_theta, problem.rows.subsample),
        contamination=rows_apart.share_apart(estimate),
        events=rows_apart.events(estimate),
        converged=all(each.severity < Severity.FAULT for each in notes),
        passes=problem.data.passes.count,
        summary_bound=problem.summary_bound,
        exact_because=problem.why_exact,
        notes=tuple(each.text for each in notes),
        note_codes=tuple(each.code for each in notes),
        _notes=notes,
        errors=estimate.kind_of_errors,
        degrees_of_freedom=float(entries.freedom),
        _named=problem.named,
        _entries=entries,
    )
