"""compare."""

from __future__ import annotations

import json
from typing import Annotated, Any

from typer import Option

from mmd_scale.cli import options as o
from mmd_scale.cli.inputs import settings_of, sources_of, tell_count, with_source
from mmd_scale.cli.terminal import note, show, table


def _entry(text: str) -> Any:
    name, *held = text.split(":")
    return {"model": name, "fixed": o.fixed(held)} if held else name


def compare(
    file: o.File,
    model: Annotated[
        list[str],
        Option(metavar="NAME", help="Such as gamma, or normal_mixture:k=3. Repeatable."),
    ],
    column: o.Columns = None,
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
) -> None:
    """Rank models by how well they fit held-out rows."""
    flags = dict(locals()) | {"fixed": None}
    from mmd_scale.results import comparison
    from mmd_scale.results.state import plain

    settings, models = settings_of(flags), {text: _entry(text) for text in model}
    with sources_of(flags, file) as (source,):
        settings = with_source(source, settings)
        found, rows = comparison.ranked(source.data, settings, comparison.entries(models, settings))
    tell_count(file, source, rows)
    if as_json:
        return show(
            json.dumps(found.attrs | {"models": plain(found.reset_index().to_dict("records"))})
        )
    show(table(found.drop(columns="note")))
    for label, text in found["note"][found["note"] != ""].items():
        note(f"Note on {label}: {text}.")
    note("The best is first. A difference under twice its error is too small to tell.")
