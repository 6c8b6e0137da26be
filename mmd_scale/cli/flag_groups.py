"""Groups of flags that several commands take. Each is the signature of an empty function."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from mmd_scale.cli import options as o

Command = Callable[..., None]


def one_model(
    model: o.Model = "normal",
    formula: o.Formula = None,
    fixed: o.Fixed = None,
    estimate_contamination: o.Contamination = None,
) -> None:
    """Which model is fitted."""


def fitting(
    covariate: o.Covariates = None,
    factor: o.Factors = None,
    kernel: o.Kernel = "gaussian",
    bandwidth: o.Bandwidth = "robust",
    seed: o.Seed = 0,
    weights: o.Weights = None,
    counts: o.Counts = None,
    clusters: o.Clusters = None,
    serial: o.Serial = None,
    offset: o.Offset = None,
    trials: o.Trials = None,
    link: o.Link = None,
    censored: o.Censored = None,
    censored_to: o.CensoredTo = None,
    censored_cells: o.CensoredCells = False,
    event: o.Event = None,
    se: o.Se = None,
    truncated: o.Truncated = None,
    zeros: o.Zeros = None,
    absorb: o.Absorb = None,
    tails: o.Tails = "keep",
) -> None:
    """How any model is fitted to the rows."""


def data(
    column: o.Columns = None,
    all_columns: o.AllColumns = False,
    scheduler: o.Scheduler = None,
) -> None:
    """Which columns are read, and where the work is done."""


def reading(
    delimiter: o.Delimiter = None,
    decimal: o.Decimal = ".",
    thousands: o.Thousands = None,
    encoding: o.Encoding = None,
    header: o.Header = None,
    skip: o.Skip = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
) -> None:
    """How a text file or a workbook is read."""


def with_flags(*groups: Command) -> Callable[[Command], Command]:
    """Return a decorator that adds the groups' flags to a command, which gets them in ``**``.

    Typer reads a command's flags from its signature and its annotations.
    """

    def decorated(command: Command) -> Command:
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for function in (*groups, command)
            for parameter in inspect.signature(function, eval_str=True).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorated
