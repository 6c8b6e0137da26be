"""Groups of flags that several commands take. Each is the signature of an empty function."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from mmd_scale.cli import options

Command = Callable[..., None]


def one_model(
    model: options.Model = "normal",
    formula: options.Formula = None,
    fixed: options.Fixed = None,
    estimate_contamination: options.Contamination = None,
) -> None:
    """Which model is fitted."""


def fitting(
    covariate: options.Covariates = None,
    factor: options.Factors = None,
    kernel: options.Kernel = "gaussian",
    bandwidth: options.Bandwidth = "robust",
    seed: options.Seed = 0,
    weights: options.Weights = None,
    counts: options.Counts = None,
    clusters: options.Clusters = None,
    serial: options.Serial = None,
    offset: options.Offset = None,
    trials: options.Trials = None,
    link: options.Link = None,
    censored: options.Censored = None,
    censored_to: options.CensoredTo = None,
    censored_cells: options.CensoredCells = False,
    event: options.Event = None,
    se: options.Se = None,
    truncated: options.Truncated = None,
    zeros: options.Zeros = None,
    absorb: options.Absorb = None,
    tails: options.Tails = "keep",
) -> None:
    """How any model is fitted to the rows."""


def estimating(
    summary: options.Summary = None,
    metric: options.Metric = None,
    as_json: options.Json = False,
    plot: options.Plot = None,
    scores: options.Scores = None,
    distances: options.Distances = None,
    overwrite: options.Overwrite = False,
) -> None:
    """What fit and sample alone share: how the estimate is made, and what is written of it."""


def data(
    column: options.Columns = None,
    all_columns: options.AllColumns = False,
    scheduler: options.Scheduler = None,
) -> None:
    """Which columns are read, and where the work is done."""


def _reading(
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = ".",
    thousands: options.Thousands = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    skip: options.Skip = None,
    sheet: options.Sheet = None,
    missing: options.Missing = None,
) -> None:
    """How a text file or a workbook is read."""


def with_flags(*groups: Command) -> Callable[[Command], Command]:
    """Return a decorator that adds flags to a command that reads a file, which gets them in ``**``.

    The help lists the groups' flags, then the command's own, and last those for reading. Typer
    finds them in the command's signature and its annotations.
    """

    def decorated(command: Command) -> Command:
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for function in (*groups, command, _reading)
            for parameter in inspect.signature(function, eval_str=True).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorated
