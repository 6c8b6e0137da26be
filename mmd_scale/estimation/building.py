"""From the user's data and settings to a Problem."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.alignment import in_column_order
from mmd_scale.data.early_summary import EarlySummary, settled
from mmd_scale.data.order import CLEAR_EFFECT
from mmd_scale.data.rows import Rows
from mmd_scale.data.summarised import Summarised, check_kernel
from mmd_scale.data.summary import Grid, summarise
from mmd_scale.data.summary_rule import Outcome, SummaryRule
from mmd_scale.data.survey import SUBSAMPLE, stack_groups, survey
from mmd_scale.design.parsing import MOST_PARAMETERS
from mmd_scale.estimation.bandwidth import select_bandwidth
from mmd_scale.estimation.declaring import declare_regression
from mmd_scale.estimation.solving import estimate
from mmd_scale.families.catalogue import as_fixed, resolve
from mmd_scale.kernels import kernel_named
from mmd_scale.models.base import Law, Model
from mmd_scale.models.gaussian import MultivariateNormal
from mmd_scale.models.mahalanobis import Mahalanobis
from mmd_scale.models.units import Standardization
from mmd_scale.notes import note
from mmd_scale.objectives.contamination import CONTAMINATION, contamination
from mmd_scale.objectives.variance import Variance
from mmd_scale.problems import censoring
from mmd_scale.problems.inputs import ROW_METADATA, Inputs
from mmd_scale.problems.problem import MANY_ROWS, Problem, tolerance
from mmd_scale.problems.settings import Settings
from mmd_scale.regression import Regression, preparation, scores_starts
from mmd_scale.regression.conditional import starts as conditional_starts
from mmd_scale.regression.conditional.model import ConditionalRegression
from mmd_scale.regression.on_response.model import ResponseRegression
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.regression.specification import GIVEN_OPTIONS
from mmd_scale.simulation.with_covariates import as_whole_rows
from mmd_scale.types import Array

# A summary is made for an alpha of this many times the rows. The calibrated alpha is seldom more,
# and then the rows are read again.
_ALPHA_PER_ROW = 10.0
# The most rows of a pilot. From m rows one Newton step leaves an error of about 1 / m, which is
# then far under the standard error of 10^9 rows.
_MOST_PILOT = 2**17
_PILOT_NUMBERS = 2**22  # the most rows times columns of a pilot, which take 32 MB
_ROWS_TO_A_PILOT_ROW = 8  # so that the several steps on a loss's pilot cost about one pass
# The ladder costs about 50 passes over its pilot, which is then a fifth of one pass over all rows.
_ROWS_TO_A_LADDER_PILOT_ROW = 256
# A pilot on normal scores has at least this many rows, which give a Jacobian to about 1.5%. Data of
# up to twice as many are their own pilot. With many columns, ``_PILOT_NUMBERS`` overrules both.
_LEAST_LADDER_PILOT = 2**14
# With summary=False, a pilot's most rows times columns. Their terms take about a gigabyte.
_MOST_IN_MEMORY = 2**23
# The error in MMD of a summary of one column. It costs only kilobytes, and serves 10^10 rows.
ONE_COLUMN_TOLERANCE = 1e-8
# In a regression's start a row counts at most this many times the median one. Bad rows may have bad
# weights too, and under a sixth of the rows then hold under half of the sample.
_HEAVIEST_IN_A_START = 5.0
# A stored summary is coarsened only to the usual error over this. The margin is a judgement: it
# costs few cells, and still serves where the calibrated alpha turns out larger.
_SPARE_PRECISION = 8

L = TypeVar("L", bound=Law)


def check_model(model: Model, estimate_contamination: bool | None = None) -> None:
    """Refuse a model that no rows could fit."""
    if estimate_contamination and model.categorical and CONTAMINATION not in model.space.labels:
        raise ValueError(
            "estimate_contamination is impossible here for responses that are 0 or 1: none is far "
            "out, and only a formula or covariates can show wrong labels"
        )
    if not model.space.size:
        raise ValueError(f"every parameter of the {model.name} model is fixed: nothing is left")
    if model.space.size > MOST_PARAMETERS:
        raise ValueError(
            f"the {model.name} model has {model.space.size:,} free parameters on {model.d:,} "
            f"columns, and the limit is {MOST_PARAMETERS:,}. Rows come first: is data transposed?"
        )


def declare(
    data: Any, settings: Settings, alpha: float | None = None
) -> tuple[Inputs, Rows, Law | Regression]:
    """Return the inputs, the rows (not yet checked), and the model in the user's units."""
    data, settings = as_whole_rows(data, settings)
    if settings.law_by_row:
        return _declared_regression(data, settings, alpha)
    return _declared_law(data, settings)


def _declared_law(data: Any, settings: Settings) -> tuple[Inputs, Rows, Law]:
    """Return what ``declare`` does, for one law that all the rows share."""
    _refuse_stray_options(settings)
    inputs = Inputs.of(data, None, vars(settings))
    rows = inputs.rows(settings.nan_policy)
    model = resolve(settings.model, _by_column(settings.fixed, rows.columns), rows.d)
    check_model(model, settings.estimate_contamination)
    return inputs, rows, model


def _declared_regression(
    data: Any, settings: Settings, alpha: float | None
) -> tuple[Inputs, Rows, Regression]:
    """Return what ``declare`` does, for a model in which each row has a law of its own."""
    _refuse_stray_options(settings)
    inputs, model = declare_regression(data, settings, alpha)
    check_model(model, settings.estimate_contamination)
    return inputs, inputs.regression_rows(model, settings.nan_policy), model


def _refuse_stray_options(settings: Settings) -> None:
    """Refuse the options of a regression, where there is none."""
    if settings.regression:
        return
    for name in ("offset", "trials", "link", "absorb"):
        if getattr(settings, name) is not None:
            raise ValueError(
                f"{name} is for a regression: give covariates, or a formula such as 'y ~ 1'"
            )


def build_problem(data: Any, settings: Settings, alpha: float | None = None) -> Problem:
    """Return the problem in standard units, with its rows surveyed and perhaps summarised.

    The survey reads the rows. A summary takes a further pass, unless the survey's own can make it.
    """
    if isinstance(data, Summarised):
        return _build_from_summary(data, settings, alpha)
    data, settings = as_whole_rows(data, settings)
    data, censored = censoring.taken_apart(data, vars(settings))
    if censored:
        settings = replace(settings, serial=False, **censored)
    if settings.law_by_row:
        return build_regression(data, settings, alpha)
    inputs, rows, model = _declared_law(data, settings)
    rows = replace(rows, lightens_outliers=settings.estimate_contamination is None and not alpha)
    kernel = kernel_named(settings.kernel)
    if _takes_mahalanobis(model, settings, alpha):
        return _build_mahalanobis(inputs, rows, model, settings, alpha)
    bandwidth = known_bandwidth(model, settings, rows.columns)
    rule = SummaryRule.of(settings.summary, kernel, rows.d)

    def grid_for(rows: Rows, bandwidth: Array) -> Grid:
        n = 10**10 if rows.lengths is None else rows.count  # a bound, if they are not yet counted
        return Grid.within(aimed_bound(n, rows.d, alpha), kernel, bandwidth)

    # ``early`` lets the survey's own pass make the summary. That needs the tolerance, which depends
    # on the number of rows unless there is one column. It is a ``Grid`` if the bandwidth is known,
    # and else an ``EarlySummary``, which is ``settled`` once the rows have given the bandwidth.
    early: Grid | EarlySummary | None = None
    if rule.wants(rows) and bandwidth is not None and (rows.d == 1 or rows.lengths):
        early = grid_for(rows, bandwidth)
    elif rule.wants(rows) and rows.d == 1 and len(rows.parts) > 1:
        early = EarlySummary(kernel, ONE_COLUMN_TOLERANCE)
    if rule.wants(rows):
        rows, summary = survey(rows, early)
    else:
        rows, summary = _surveyed_and_kept(rows, _pilot_size(rows.d)), None
    rows = model.admitted(rows)
    model = in_standard_units(model, rows, settings, bandwidth)
    if rule.wants(rows) and not isinstance(early, Grid):
        grid = grid_for(rows, model.bandwidth)
        summary = settled(summary, rows, grid) if early else summarise(rows, grid)
    problem = assemble(model, rows, settings, rule=rule, alpha=alpha, named=inputs.named)
    return problem.standardised_on(rule.outcome(rows, summary))


def _surveyed_and_kept(rows: Rows, pilot_size: Callable[[int], int]) -> Rows:
    """Return the surveyed rows of a problem without a summary, which later passes will visit.

    Lazy rows that are known to fit in memory are kept first, so that their source is read once.
    """
    if rows.lazy and rows.lengths is not None and len(rows.parts) > 1:
        rows = rows.persisted()
    return survey(rows, None, pilot_size)[0]


def _takes_mahalanobis(model: Law, settings: Settings, alpha: float | None) -> bool:
    """Return whether the metric is to be a multivariate normal law's own."""
    if settings.metric != "mahalanobis":
        asked = settings.metric or settings.needing_the_response_metric() or settings.summary
        return isinstance(model, MultivariateNormal) and not asked and alpha is None
    if not isinstance(model, MultivariateNormal):
        raise ValueError(f"metric='mahalanobis' is for the mvnormal model, not for {model.name}")
    if settings.kernel != "gaussian":
        raise ValueError(f"metric='mahalanobis' takes the gaussian kernel, not {settings.kernel!r}")
    return True


def _build_mahalanobis(
    inputs: Inputs, rows: Rows, model: Law, settings: Settings, alpha: float | None
) -> Problem:
    """Return the problem of a multivariate normal law, with its metric frozen on the subsample."""
    rule = SummaryRule(settings.summary, "the Mahalanobis metric has no summary")
    width = settings.bandwidth
    if not isinstance(width, numbers.Real) and not (isinstance(width, str) and width == "robust"):
        raise ValueError(
            f"with metric='mahalanobis', bandwidth is one distance or 'robust', and not {width!r}"
        )
    given = bandwidths.given(width, 1)
    rows = model.admitted(_surveyed_and_kept(rows, _pilot_size(rows.d)))
    mahalanobis = in_standard_units(
        Mahalanobis(model.given, model.d), rows, replace(settings, bandwidth="robust"), None
    )
    mahalanobis = mahalanobis.frozen_on(rows.subsample, None if given is None else float(given[0]))
    problem = assemble(mahalanobis, rows, settings, rule=rule, alpha=alpha, named=inputs.named)
    return problem.standardised_on(rule.outcome(rows, None))


def _build_from_summary(summarised: Summarised, settings: Settings, alpha: float | None) -> Problem:
    """Return the problem of data of which only a summary is left."""
    by_row = "covariates", "formula", *GIVEN_OPTIONS, *ROW_METADATA, "link", "zeros", "absorb"
    needing_rows = [name for name in by_row if getattr(settings, name) is not None]
    if settings.metric not in (None, "response"):
        needing_rows.append(f"metric={settings.metric!r}")
    if settings.serial:
        needing_rows.append("serial=True")
    if settings.summary is False:
        needing_rows.append("summary=False")
    if needing_rows:
        raise ValueError(f"{needing_rows[0]} needs the rows themselves, and data is a summary")
    kernel = kernel_named(settings.kernel)
    check_kernel(kernel, summarised.d)
    model = resolve(settings.model, _by_column(settings.fixed, summarised.columns), summarised.d)
    check_model(model, settings.estimate_contamination)
    rows_for_bandwidth = replace(
        model.admitted(summarised.sampled()), subsample=summarised.for_a_rule()
    )
    bandwidth = known_bandwidth(model, settings, summarised.columns)
    model = in_standard_units(model, rows_for_bandwidth, settings, bandwidth)
    aim = aimed_bound(summarised.n, summarised.d, alpha) / _SPARE_PRECISION
    cells = summarised.serving(kernel, model.bandwidth, aim, tolerance(alpha or summarised.n))
    notes = []
    if settings.serial is None and summarised.order_effect > CLEAR_EFFECT:
        notes.append(note("dependent-summary", factor=summarised.order_effect**0.5))
    rule = SummaryRule(asked=True, obstacle=None, rows_gone=True)
    problem = assemble(
        model, summarised.as_rows(cells), settings, rule=rule, alpha=alpha, notes=tuple(notes)
    )
    return problem.standardised_on(Outcome(cells, None))


def aimed_bound(n: int, d: int, alpha: float | None) -> float:
    """Return the error in MMD that a summary of n rows and d columns should stay under."""
    allowed = tolerance(max(_ALPHA_PER_ROW * n, alpha or 0))
    return min(allowed, ONE_COLUMN_TOLERANCE) if d == 1 else allowed


def _by_column(fixed: Any, columns: Sequence[str] | None) -> dict[str, Any]:
    """Return the fixed values, with any that are labelled put in the columns' order."""
    return {k: in_column_order(f"fixed[{k!r}]", v, columns) for k, v in as_fixed(fixed).items()}


def known_bandwidth(model: Law, settings: Settings, columns: Any) -> Array | None:
    """Return the user's bandwidth or the model's own, or None if the rows must give it."""
    bandwidth = bandwidths.given(settings.bandwidth, model.d, columns)
    if bandwidth is None and settings.bandwidth == "robust":
        return model.known_bandwidth()
    return bandwidth


def in_standard_units(model: L, rows: Rows, settings: Settings, bandwidth: Array | None) -> L:
    """Return the model in standard units, at a known bandwidth or else at the rule's."""
    searched = bandwidth is None and settings.bandwidth == "robust"
    if bandwidth is None:
        bandwidth = model.bandwidth_by_rule(settings.bandwidth, rows.subsample)
    kernel = kernel_named(settings.kernel)
    model = model.bound(Standardization.of(rows, bandwidth, kernel, settings.seed))
    return select_bandwidth(model, rows) if searched else model


def longest_stacked(model: Model, settings: Settings) -> int:
    """Return the most rows that groups may have to be fitted together, which is 0 if none may.

    Stacking only saves time: a group gets the same estimate alone.
    """
    by_row = [getattr(settings, name) for name in (*ROW_METADATA, *GIVEN_OPTIONS)]
    if not model.stackable or settings.serial or any(each is not None for each in by_row):
        return 0
    rule = SummaryRule.of(settings.summary, kernel_named(settings.kernel), 1)
    if settings.summary:
        return 0
    if settings.law_by_row or rule.obstacle:
        return SUBSAMPLE
    return rule.pays_from[0] - 1  # with one more row, a single column would be summarised


def build_stacked(
    x: Array, model: Law | Regression, columns: tuple[str, ...] | None, settings: Settings
) -> Problem:
    """Return the problem of finite rows (groups, rows, columns), under a declared model."""
    rows = stack_groups(x, columns)
    notes = []
    if isinstance(model, Regression):
        notes = preparation.notes(rows, model)
        rows, model = _regression_in_standard_units(rows, model, settings)
    else:
        rows = model.admitted(rows)
        model = in_standard_units(model, rows, settings, known_bandwidth(model, settings, columns))
    problem = assemble(model, rows, settings, rule=SummaryRule(None, None), notes=tuple(notes))
    return problem.standardised_on(Outcome(None, None))


def build_regression(
    data: Any,
    settings: Settings,
    alpha: float | None = None,
    allow_separation: bool = False,
) -> Problem:
    """Return the problem of a model in which each row has a law of its own.

    With ``allow_separation``, covariates that separate the responses, as they may 0 from 1, are not
    refused.
    """
    inputs, rows, model = _declared_regression(data, settings, alpha)
    problem = regression_on(rows, model, settings, alpha, allow_separation)
    return replace(problem, named=inputs.named)


def regression_on(
    rows: Rows, model: Regression, settings: Settings, alpha: float | None, allow_separation: bool
) -> Problem:
    """Return the problem of a declared model, on rows that are not yet surveyed."""
    rule = SummaryRule(settings.summary, "a regression has no summary")
    pilot_size = _pilot_size(rows.d) if model.metric == "response" else _ladder_pilot_size(rows.d)
    if model.design.packing:  # a subsample holds too few rows of each of hundreds of levels
        pilot_size = functools.partial(min, _MOST_PILOT)
    if model.metric == "scores" and settings.summary is False:  # every step is on every row
        pilot_size = functools.partial(min, max(_MOST_IN_MEMORY // rows.d, _MOST_PILOT))
    rows = _surveyed_and_kept(replace(rows, heaviest=_HEAVIEST_IN_A_START), pilot_size)
    rows, model = _regression_in_standard_units(rows, model, settings, allow_separation)
    notes = tuple(preparation.notes(rows, model))
    problem = assemble(model, rows, settings, rule=rule, alpha=alpha, notes=notes)
    if model.groupings or model.design.packing:  # a level's fit ties its rows' scores together
        problem = replace(problem, check_order=False)
    if model.specification.multilevel_terms:  # the multilevel start will set the standard units
        return replace(problem, why_exact=rule.outcome(rows, None).why_exact)
    return problem.standardised_on(rule.outcome(rows, None))


def _regression_in_standard_units(
    rows: Rows, model: Regression, settings: Settings, allow_separation: bool = False
) -> tuple[Rows, Regression]:
    """Return the prepared rows, and the regression with its standard units and its starts."""
    given = bandwidths.given(settings.bandwidth, 1)
    kernel = kernel_named(settings.kernel)
    rows, units = preparation.prepare(rows, model, kernel, settings.seed, allow_separation)
    # The share left out is reported as one of the rows, but as a parameter it is one of the weight.
    if not settings.estimate_contamination:
        model = model.changed(weight_of_a_row=rows.total_weight / rows.count)
    if isinstance(model, ConditionalRegression):
        return rows, conditional_starts.started(model, rows, units)
    plain_fit = functools.partial(_plain_fit, model, settings)
    if isinstance(model, ScoresRegression):
        started = scores_starts.started(model, rows, units, plain_fit)
        if started.response_unit != 1:  # which so far rests on the responses' spread about no line
            units = scores_starts.in_unit_of_dispersion(started, rows)
            started = scores_starts.started(model, rows, units, plain_fit)
        return rows, started
    assert isinstance(model, ResponseRegression)
    model = model.started(rows, units, settings.bandwidth if given is None else given[0], plain_fit)
    searched = given is None and settings.bandwidth == "robust"
    return rows, select_bandwidth(model, rows) if searched else model


def _plain_fit(model: Regression, settings: Settings, y: Array) -> dict[str, Array]:
    """Return the parameters, by name, of one law that is fitted to the first of some responses.

    It reads at most ``SUBSAMPLE`` of them, and allows for contamination.
    """
    fixed = {k: v for k, v in model.fixed.items() if k in dict(model.family.parts)}
    law_settings = Settings(
        model=settings.model, fixed=fixed, estimate_contamination=True, serial=False
    )
    fitted = estimate(build_problem(y[:SUBSAMPLE], law_settings))
    return fitted.problem.space.values_at(fitted.theta)


def _pilot_size(d: int) -> Callable[[int], int]:
    """Return the function from the count of rows to the pilot's, which is 0 for few rows."""
    most = min(_MOST_PILOT, _PILOT_NUMBERS // d)
    return lambda n: min(n // _ROWS_TO_A_PILOT_ROW, most) if n > MANY_ROWS else 0


def _ladder_pilot_size(d: int) -> Callable[[int], int]:
    """Return the function from the count of rows to the pilot's, on normal scores."""
    most = min(_MOST_PILOT, max(_PILOT_NUMBERS // d, SUBSAMPLE))

    def size(n: int) -> int:
        is_own_pilot = n <= 2 * _LEAST_LADDER_PILOT
        wanted = n if is_own_pilot else max(n // _ROWS_TO_A_LADDER_PILOT_ROW, _LEAST_LADDER_PILOT)
        return min(wanted, most)

    return size


def assemble(model: Model, rows: Rows, settings: Settings, **details: Any) -> Problem:
    """Return the problem of a model in standard units, and of rows still in the user's units.

    ``details`` are further fields of the ``Problem``, and must include its ``rule``.
    """
    # The other metrics always allow for far outliers, and an alpha is for the plain loss.
    is_plain_law = model.metric == "response" and isinstance(model, Law)
    allows_for_outliers = is_plain_law and details.get("alpha") is None
    models_wrong_labels = model.categorical and not is_plain_law  # by a parameter of its family
    asked = False if models_wrong_labels else settings.estimate_contamination
    heavy = rows.cleaner.heavy_outliers
    if heavy and heavy.weight_share > 0.5:
        uneven = note("uneven-weights", rows=heavy.row_share, weight=heavy.weight_share)
        details["notes"] = (*details.get("notes", ()), uneven)
    if heavy and heavy.code:
        details["notes"] = (*details.get("notes", ()), note("coded-weights", weight=heavy.code))
    return Problem(
        model=model,
        data=rows,
        rows=rows,
        contamination=contamination(asked, allows_for_outliers),
        variance=Variance.of(rows, bool(settings.serial)),
        wants_the_loss=allows_for_outliers and settings.names_a_loss,
        check_order=settings.serial is None and settings.clusters is None,
        **details,
    )
