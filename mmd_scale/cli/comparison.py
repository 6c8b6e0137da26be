"""The commands compare and check, which ask how well models fit."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from typing import Annotated, Any

from typer import Option

from mmd_scale.cli import flag_groups, options, outputs, parsers
from mmd_scale.cli.flag_groups import with_flags
from mmd_scale.cli.inputs import settings_of, sources_of, tell_count, with_source
from mmd_scale.cli.terminal import note, show, table
from mmd_scale.notes import warn_of

_OFFSET = re.compile(r"(?<![\w.`])offset\s*\(")


def _candidates(models: list[str], formulas: list[str]) -> dict[str, dict[str, Any]]:
    """Return the options of each model with each formula, by a label that names what varies.

    A model's held parameters follow it after colons, and further formulas after semicolons.
    """
    by_label = {}
    for model, formula in itertools.product(models or ["normal"], formulas or [""]):
        name, *held = model.split(":")
        if len(formulas) < 2:
            label = model
        elif len(models) < 2:
            label = formula
        else:
            label = f"{model}: {formula}"
        by_label[label] = {"model": name, "fixed": parsers.fixed(held)}
        if formula:
            by_label[label]["formula"] = formula.split(";")
    return by_label


def _option_columns(source: Any) -> dict[str, str]:
    """Return the column's name for each option that has one, so that a '.' leaves it out."""
    values = {option: source.options[option] for option in source.named}
    return {option: each.name for option, each in values.items() if hasattr(each, "name")}


@with_flags(flag_groups.fitting, flag_groups.data)
def compare(
    file: options.File,
    model: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Such as gamma, or normal_mixture:k=3. Repeatable."),
    ] = None,
    formula: Annotated[
        list[str] | None,
        Option(metavar="'Y ~ X'", help="Such as 'y ~ x' or 'y ~ x; scale ~ x'. Repeatable."),
    ] = None,
    estimate_contamination: Annotated[
        bool | None,
        Option(
            "--estimate-contamination/--no-estimate-contamination",
            help="Fit each model with a share of outliers. That is the default for a law.",
        ),
    ] = None,
    summary: options.Summary = None,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Rank models and formulas by how well they fit held-out rows."""
    flags = locals() | shared | {"fixed": None}
    from mmd_scale.hypothesis_tests import held_out_laws
    from mmd_scale.results import comparison
    from mmd_scale.results.state import plain

    if not (model or formula):
        raise ValueError("give the candidates with --model, with --formula, or with both")
    models = _candidates(model or [], formula or [])
    # An offset is read as one more term, and each entry takes its own from the table.
    parts = [_OFFSET.sub("I(", part) for text in formula or () for part in text.split(";")]
    responses = {"".join(text.partition("~")[0].split()) for text in formula or ()}
    if len(responses) > 1:
        raise ValueError(held_out_laws.ONE_RESPONSE)
    # The file is read once, for one formula with all the right sides.
    flags["formula"] = (
        parts[:1] + [f"other ~{each.partition('~')[2]}" for each in parts[1:]] or None
    )
    settings = settings_of(flags | {"formula": None})
    with sources_of(flags, file) as (source,):
        settings = dataclasses.replace(with_source(source, settings), formula=None)
        if formula:
            settings = dataclasses.replace(settings, **_option_columns(source))
        ranking, rows = comparison.ranked(
            source.data, settings, comparison.settings_by_label(models, settings)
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


@with_flags(flag_groups.one_model, flag_groups.fitting, flag_groups.data)
def check(
    file: options.File,
    replicates: options.Resamples = 499,
    as_json: options.Json = False,
    plot: options.Plot = None,
    **shared: Any,
) -> None:
    """Test a model's goodness of fit, and say where a regression fails."""
    flags = locals() | shared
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
