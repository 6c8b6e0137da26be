"""compare and check."""

from __future__ import annotations

import dataclasses
import itertools
import json
from typing import Annotated, Any

from typer import Option

from mmd_scale.cli import options as o
from mmd_scale.cli import outputs
from mmd_scale.cli.inputs import settings_of, sources_of, tell_count, with_source
from mmd_scale.cli.terminal import note, show, table
from mmd_scale.notes import warn_of


def _entries(models: list[str], formulas: list[str]) -> dict[str, dict[str, Any]]:
    """Return each model with each formula. Further formulas follow the first after a semicolon."""
    by_label = {}
    for model, formula in itertools.product(models or ["normal"], formulas or [""]):
        name, *held = model.split(":")
        label = ": ".join(
            filter(
                None,
                [model * (len(models) > 1 or len(formulas) < 2), formula * (len(formulas) > 1)],
            )
        )
        by_label[label] = {"model": name, "fixed": o.fixed(held)}
        by_label[label] |= {"formula": formula.split(";")} if formula else {}
    return by_label


def compare(
    file: o.File,
    model: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Such as gamma, or normal_mixture:k=3. Repeatable."),
    ] = None,
    formula: Annotated[
        list[str] | None,
        Option(metavar="'Y ~ X'", help="Such as 'y ~ x' or 'y ~ x; scale ~ x'. Repeatable."),
    ] = None,
    column: o.Columns = None,
    covariate: o.Covariates = None,
    factor: o.Factors = None,
    kernel: o.Kernel = "gaussian",
    bandwidth: o.Bandwidth = "robust",
    estimate_contamination: Annotated[
        bool, Option(help="Fit each model with a share of outliers.")
    ] = True,
    summary: o.Summary = None,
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
    event: o.Event = None,
    se: o.Se = None,
    truncated: o.Truncated = None,
    zeros: o.Zeros = None,
    absorb: o.Absorb = None,
    tails: o.Tails = "keep",
    as_json: o.Json = False,
    scheduler: o.Scheduler = None,
    all_columns: o.AllColumns = False,
    delimiter: o.Delimiter = None,
    decimal: o.Decimal = ".",
    thousands: o.Thousands = None,
    encoding: o.Encoding = None,
    header: o.Header = None,
    skip: o.Skip = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
    censored_cells: o.CensoredCells = False,
) -> None:
    """Rank models and formulas by how well they fit held-out rows."""
    flags = dict(locals()) | {"fixed": None}
    from mmd_scale.results import comparison
    from mmd_scale.results.state import plain

    if not (model or formula):
        raise ValueError("give the candidates with --model, with --formula, or with both")
    models, parts = (
        _entries(model or [], formula or []),
        [p for f in formula or () for p in f.split(";")],
    )
    # The file is read once, for one formula with all the right sides.
    flags["formula"] = (
        parts[:1] + [f"other ~{each.partition('~')[2]}" for each in parts[1:]] or None
    )
    settings = settings_of(flags | {"formula": None})
    with sources_of(flags, file) as (source,):
        settings = dataclasses.replace(with_source(source, settings), formula=None)
        ranking, rows = comparison.ranked(
            source.data, settings, comparison.entries(models, settings)
        )
    tell_count(file, source, rows)
    if as_json:
        return show(
            json.dumps(ranking.attrs | {"models": plain(ranking.reset_index().to_dict("records"))})
        )
    show(table(ranking.drop(columns="note")))
    for label, text in ranking["note"][ranking["note"] != ""].items():
        note(f"Note on {label}: {text}.")
    note("The best is first. A difference under twice its error is too small to tell.")


def check(
    file: o.File,
    column: o.Columns = None,
    covariate: o.Covariates = None,
    factor: o.Factors = None,
    model: o.Model = "normal",
    fixed: o.Fixed = None,
    formula: o.Formula = None,
    kernel: o.Kernel = "gaussian",
    bandwidth: o.Bandwidth = "robust",
    estimate_contamination: o.Contamination = None,
    replicates: Annotated[int, Option(metavar="N", help="The least p-value is 1/(N+1).")] = 499,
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
    event: o.Event = None,
    se: o.Se = None,
    truncated: o.Truncated = None,
    zeros: o.Zeros = None,
    absorb: o.Absorb = None,
    tails: o.Tails = "keep",
    as_json: o.Json = False,
    plot: o.Plot = None,
    scheduler: o.Scheduler = None,
    all_columns: o.AllColumns = False,
    delimiter: o.Delimiter = None,
    decimal: o.Decimal = ".",
    thousands: o.Thousands = None,
    encoding: o.Encoding = None,
    header: o.Header = None,
    skip: o.Skip = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
    censored_cells: o.CensoredCells = False,
) -> None:
    """Test a model's goodness of fit, and say where a regression fails."""
    flags = dict(locals())
    from mmd_scale.api.choices import fit_verdict

    settings = settings_of(flags)
    outputs.check([file], {"--plot": plot})
    with sources_of(flags, file) as (source,):
        verdict = fit_verdict(source.data, with_source(source, settings), replicates)
        warn_of(verdict._notes)
        show(json.dumps(verdict.to_dict()) if as_json else verdict)
        if plot:
            outputs.save_figure(verdict.plot(), plot)
            note(f"Drew {plot}.")
