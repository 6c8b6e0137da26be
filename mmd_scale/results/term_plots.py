"""The picture of what each term of a regression does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mmd_scale.data.assembly import side_by_side
from mmd_scale.data.convert import as_matrix
from mmd_scale.data.frames import as_pandas, in_days, is_frame, with_numbers
from mmd_scale.design.design import Design, table_of
from mmd_scale.design.groupings import Grouping
from mmd_scale.errors import nearest
from mmd_scale.problems.inputs import column_names
from mmd_scale.regression.effects import OUTLYING
from mmd_scale.regression.lines import linked_responses, on_the_link
from mmd_scale.regression.model import Regression
from mmd_scale.regression.observations import seen_exactly
from mmd_scale.regression.specification import Split
from mmd_scale.results import regressions
from mmd_scale.results.days import as_in_column, holds_times
from mmd_scale.results.figure import (
    ACROSS,
    BLUE,
    GREY,
    MANY_POINTS,
    ORANGE,
    caption,
    escape_dollars,
    wrapped_panels,
)
from mmd_scale.results.fit import Fit
from mmd_scale.results.forecast import Forecast, split
from mmd_scale.results.intervals import critical_t
from mmd_scale.results.residual_plots import scatter, within_view
from mmd_scale.results.shown_rows import Shown, shown_rows, table_rows
from mmd_scale.runtime.process import borrowed_settings
from mmd_scale.types import Array, Frame

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS = 4 * ACROSS  # four rows of them
_MOST_NAMED = 8  # panels that are not drawn, whose names fit in the caption
_MOST_CHARACTERS = 36  # of all the ticks' labels, beyond which they are turned upright to fit
_MOST_TICKS = 24  # levels whose names fit along one panel's axis
_MOST_BARS = 400  # levels that get an interval, since more bars would merge
#: One for each curve of a panel, so that their number is the most curves that it has.
_COLOURS = (BLUE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_CURVE_POINTS = 120  # enough for a curve to look smooth across one panel
_JITTER = 0.3  # how far to either side of its level a row is drawn, which leaves a gap to the next


@borrowed_settings()
def plot_terms(
    fit: Fit,
    data: Any,
    covariates: Any = None,
    *,
    terms: Sequence[str] | None = None,
    level: float = 0.95,
    ax: Any = None,
    **options: Any,
) -> Any:
    """Return a figure of each covariate's curve and partial residuals, and each factor's effects.

    The other covariates are held at their medians or their commonest levels. One that interacts
    gets a curve for each of a few values. ``terms`` chooses the panels by their columns' names.
    The other arguments are those of ``plot_fit``.
    """
    model = regressions.required(fit._model, "plot_terms")
    if model.specification.function:
        raise ValueError("a function of your own has no terms: use plot_fit, or draw fit.predict")
    shown = shown_rows(fit, model, data, covariates, options)
    table = _table(model, data, covariates, shown.places)
    view = _View(fit, model, shown, table, critical_t(level, fit._entries.freedoms.min()))
    drawings = dict(view.drawings())
    wanted = column_names(terms or list(drawings))
    for name in wanted:
        if name not in drawings:
            raise ValueError(
                f"terms names {name!r}{nearest(name, list(drawings))}. The fit has "
                f"{', '.join(drawings)}"
            )
    if not wanted:
        raise ValueError("the fit has no terms but its intercept")
    figure, all_axes = wrapped_panels(
        ax, len(wanted), _MOST_PANELS, size=(4.2, 3.4), margin=(0.6, 0.4)
    )
    remarks = [drawings[name](axes) for name, axes in zip(wanted, all_axes, strict=False)]
    not_drawn = wanted[len(all_axes) :]
    if not_drawn:
        ellipsis = ", ..." if len(not_drawn) > _MOST_NAMED else ""
        remarks.append(f"Not drawn: {', '.join(not_drawn[:_MOST_NAMED])}{ellipsis}.")
    caption(figure, shown.caption, *remarks)
    return figure


def _table(
    model: Regression, data: Array | Frame, covariates: Array | None, places: Array
) -> pd.DataFrame:
    """Return the covariates of the rows that are shown, as the user has them."""
    source = as_pandas(data if model.design.formula or column_names(covariates) else covariates)
    if not (model.design.formula or is_frame(source)):
        rows = np.asarray(as_matrix(source, "covariates")[0][places])
        return pd.DataFrame(rows, columns=list(model.design.terms))
    designs = regressions.designs(model)
    columns = list(dict.fromkeys(name for each in designs for name in _interacting_columns(each)))
    table = table_of(source, "data")
    if set(columns) <= set(table.columns):
        table = table[columns]
    else:
        table = table.set_axis(columns, axis=1)
    return with_numbers(table_rows(table, places))


def _interacting_columns(design: Design) -> dict[str, list[str]]:
    """Return each column of the table that a design reads, and those that it interacts with."""
    if not design.encoder:
        return {name: [] for name in design.terms}
    partners: dict[str, list[str]] = {name: [] for name in design.encoder.columns}
    for product in design.encoder.products:
        columns = [
            c for part in product.parts for c in design.variables[part.variable].expression.columns
        ]
        for name in columns:
            partners[name] += [other for other in columns if other != name]
    return partners


@dataclass(frozen=True)
class _View:
    """Draws the panels of a fit's terms. ``given`` has the covariates of the ``shown`` rows.

    A band is ``critical_value`` standard errors wide on either side.
    """

    fit: Fit
    model: Regression
    shown: Shown
    given: pd.DataFrame
    critical_value: float

    @functools.cached_property
    def _times(self) -> list[str]:
        """The names of the columns of dates or durations that are no factors."""
        times = [name for name in self.given.columns if holds_times(self.given[name])]
        return [name for name in times if not regressions.factor_named(self.model, name)]

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """The shown rows' covariates, with those times in days."""
        return self.given.assign(**{name: in_days(self.given[name]) for name in self._times})

    def drawings(self) -> Iterator[tuple[str, Callable[[Any], str]]]:
        """Yield each panel's name, and a function that draws it in an Axes and returns a remark."""
        for k, each in enumerate(self.model.predictors):
            prefix = regressions.term_prefix(each)
            for name, partners in _interacting_columns(each.design).items() if each.design else ():
                yield prefix + name, functools.partial(self._draw_covariate, k, name, partners[:1])
        for grouping in self.model.groupings:
            for term in grouping.terms:
                name = (f"{term} | " if term != "intercept" else "") + grouping.name
                yield name, functools.partial(self._draw_effects, grouping, term)

    def _levels(self, name: str) -> list[Any] | None:
        """Return a column's values in their order, if it is a factor."""
        factor = regressions.factor_named(self.model, name)
        if factor:
            firsts = self.table[[name]].drop_duplicates()
            return list(firsts[name].iloc[np.argsort(factor.codes(firsts, lenient=True))])
        column = self.table[name]
        return None if column.dtype.kind in "iuf" else sorted(column.unique(), key=str)

    @functools.cached_property
    def _typical(self) -> dict[str, Any]:
        """Each column's commonest level or median, among the shown rows that are no outliers."""
        table = self.table[~self.shown.outlying | self.shown.outlying.all()]
        typical = {}
        for name in table.columns:
            if self._levels(str(name)):
                typical[name] = table[name].mode().iloc[0]
            else:
                typical[name] = table[name].quantile(0.5, "nearest")
        return typical

    def _forecast(self, model: Regression, rows: Split) -> Forecast:
        """Return the fit's forecast for rows in the user's units."""
        return Forecast(model, self.fit.params, self.fit._uncertainty, rows)

    def _predictor(self, k: int, columns: dict[str, Any]) -> tuple[Array, Array]:
        """Return predictor k and its standard error, at the values that ``columns`` gives by name.

        Every other column is at its typical value. The error is NaN where the data leaves it open.
        """
        bare = replace(self.model.specification, row_options=(), constants={}, groupings=())
        model = Regression(bare, self.model.given).lenient()
        rows = pd.DataFrame(self._typical | columns)
        for name in self._times:
            rows[name] = as_in_column(rows[name], self.given[name])
        x = side_by_side([design.covariates(rows) for design in regressions.designs(model)])[0]
        forecast = self._forecast(model, split(model, x))
        errors = np.sqrt(np.abs(forecast.eta_covariance[:, k, k]))
        return forecast.etas[k], np.where(forecast.undetermined, np.nan, errors)

    @functools.cached_property
    def _residuals(self) -> Array:
        """The shown rows' residuals, on the first predictor's scale.

        They are link(y) - predictor where that has a meaning. For any other row, such as a count or
        a censored one, they are its normal score times its law's standard deviation on that scale.
        """
        model, x = self.model, self.shown.x
        rows = model.split(x)
        with np.errstate(all="ignore"):
            user_model = regressions.in_user_units(model, model.specification)
            user_x = model.units.centre + model.units.bandwidth * x
            forecast = self._forecast(user_model, user_model.split(user_x))
            from_scores = self.shown.scores * forecast.spread() * forecast.direction()
            from_link = (
                linked_responses(model, rows) - model.etas(self.fit._theta[None], rows)[0][0]
            )
        has_link_residual = (
            on_the_link(model, rows) & seen_exactly(rows) & model.continuous & model.family.central
        )
        return np.where(has_link_residual, from_link, from_scores)

    def _draw_covariate(self, k: int, name: str, partners: list[str], axes: Axes) -> str:
        """Draw predictor k against one column, and return any remark for the caption.

        ``partners`` has the column that it interacts with, if there is one.
        """
        levels = self._levels(name)
        outlying = self.shown.outlying
        grid: Any
        if levels:
            grid, remark = levels, ""
            codes = pd.Index(levels).get_indexer(self.table[name])
            x = codes + np.random.default_rng(0).uniform(-_JITTER, _JITTER, len(outlying))
            _name_levels(axes, levels)
        else:
            column = self.table[name].to_numpy(float)
            x, remark = within_view(column, outlying)
            in_view = x[(x == column) & (~outlying | outlying.all())]
            grid = np.linspace(in_view.min(), in_view.max(), _CURVE_POINTS)
            if name in self.model.design.dates:
                axes.xaxis_date()  # Matplotlib also counts days since 1970
                axes.tick_params("x", labelrotation=30)
        curves, curve_of_row = self._curves(partners)
        if k == 0:
            y, y_remark = within_view(self._partial_residuals(name, curves, curve_of_row), outlying)
            colours = (
                np.array(_COLOURS)[curve_of_row[~outlying]].tolist() if partners else "#6b7580"
            )
            scatter(axes, x, y, outlying, colours)
            remark = remark or y_remark
        self._draw_curves(axes, k, name, grid, curves, is_factor=bool(levels))
        if partners:
            axes.legend(frameon=False, fontsize=8)
            remark += self._remark_on_omitted_levels(partners[0])
        axes.set_xlabel(name, parse_math=False)
        axes.set_ylabel(self._axis_label(k), parse_math=False)
        return remark

    def _draw_curves(
        self, axes: Any, k: int, name: str, grid: Any, curves: list[dict[str, Any]], is_factor: bool
    ) -> None:
        """Draw predictor k over a grid of one column: with bands, or error bars for a factor."""
        for j, (curve, colour) in enumerate(zip(curves, _COLOURS, strict=False)):
            eta, error = self._predictor(k, {name: grid, **curve})
            margin = self.critical_value * error
            style = {"color": colour, "label": _legend_label(curve)}
            if is_factor:
                shift = 2 * _JITTER * (j + 0.5) / len(curves) - _JITTER
                axes.errorbar(
                    np.arange(len(grid)) + shift, eta, margin, fmt="o", markersize=4, **style
                )
            else:
                axes.plot(grid, eta, linewidth=2, **style)
                axes.fill_between(
                    grid, eta - margin, eta + margin, color=colour, alpha=0.25, linewidth=0
                )

    def _partial_residuals(
        self, name: str, curves: list[dict[str, Any]], curve_of_row: Array
    ) -> Array:
        """Return each row's residual plus its own curve's height, at its value of one column."""
        held = {
            partner: np.array([curve[partner] for curve in curves], object)[curve_of_row].tolist()
            for partner in curves[0]
        }
        heights, _ = self._predictor(0, {name: self.table[name], **held})
        return heights + self._residuals

    def _curves(self, partners: list[str]) -> tuple[list[dict[str, Any]], Array]:
        """Return the curves to draw, and the index of each row's nearest curve.

        A curve is given as {interacting column: its value}, or as {} if no column interacts.
        """
        if not partners:
            return [{}], np.zeros(len(self.table), int)
        name = partners[0]
        column = self.table[name]
        levels = self._levels(name)
        if levels:
            common = set(column.value_counts().index[: len(_COLOURS)])
            values = [each for each in levels if each in common]
            places = np.maximum(pd.Index(values).get_indexer(column), 0)
        else:
            values = sorted(set(column.quantile([0.1, 0.5, 0.9], "nearest").astype(float)))
            places = np.abs(column.to_numpy(float)[:, None] - values).argmin(axis=1)
        return [{name: value} for value in values], places

    def _remark_on_omitted_levels(self, name: str) -> str:
        """Return a remark if an interacting factor has more levels than get a curve."""
        count = len(self._levels(name) or ())
        if count <= len(_COLOURS):
            return ""
        return f" Curves are for {len(_COLOURS)} of the {count} levels of {name}."

    def _axis_label(self, k: int) -> str:
        """Return what a predictor is, such as log(mean)."""
        link, name = self.model.predictors[k].link.name, self.model.specification.parts[k].name
        if k == 0 and self.model.family.moves and self.model.design.formula:
            name = self.model.design.formula.partition("~")[0].strip()
        return name if link == "identity" else f"{link}({name})"

    def _draw_effects(self, grouping: Grouping, term: str, axes: Axes) -> str:
        """Draw a factor's effects on one term by rank, and return any remark for the caption."""
        effects = self.fit.effects(grouping.name)
        effects = effects.xs(term, level="term") if len(grouping.terms) > 1 else effects
        effects = effects.sort_values("estimate")
        ranks = np.arange(len(effects))
        outlying = (effects["outlier_score"] > OUTLYING).to_numpy()
        y, remark = within_view(effects["estimate"].to_numpy(), outlying)
        with_bar = ~outlying & (ranks % math.ceil(len(effects) / _MOST_BARS) == 0)
        margins = self.critical_value * effects["stderr"].to_numpy()
        axes.vlines(ranks[with_bar], (y - margins)[with_bar], (y + margins)[with_bar], color=GREY)
        axes.plot(
            ranks[~outlying],
            y[~outlying],
            ".",
            color=BLUE,
            markersize=4,
            rasterized=len(y) > MANY_POINTS,
        )
        axes.plot(ranks[outlying], y[outlying], "x", color=ORANGE, markersize=5)
        axes.axhline(0, color="black", linewidth=0.7)
        if len(effects) <= _MOST_TICKS:
            axes.set_xticks(ranks, list(map(str, effects.index)), rotation=90, parse_math=False)
        axes.set_xlabel(f"{grouping.name}, by rank", parse_math=False)
        axes.set_ylabel(
            f"effect on the {term}" if term == "intercept" else f"slope in {term}", parse_math=False
        )
        if len(y) > _MOST_BARS:
            remark += f" Intervals are for {with_bar.sum():,} levels of {grouping.name}."
        return remark


def _name_levels(axes: Axes, levels: list[Any]) -> None:
    """Write a factor's levels along the x axis, or evenly spaced ones if they are many."""
    step = math.ceil(len(levels) / _MOST_TICKS)
    labels = list(map(str, levels[::step]))
    rotation = 90 if len("".join(labels)) > _MOST_CHARACTERS else 0
    axes.set_xticks(np.arange(0, len(levels), step), labels, rotation=rotation, parse_math=False)


def _legend_label(curve: dict[str, Any]) -> str | None:
    """Return the label of the curve on which an interacting column has a value, if any has."""
    parts = [
        f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"
        for name, value in curve.items()
    ]
    return escape_dollars(", ".join(parts)) or None
