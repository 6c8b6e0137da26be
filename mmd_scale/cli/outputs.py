"""The files that commands write, and the checks of their names before the work."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmd_scale.cli.inputs import with_column_names
from mmd_scale.cli.terminal import note

_DOTS_PER_INCH = 130  # at which a figure 9 inches wide fills about 1,200 pixels of a screen
#: The suffixes that a file may have, by the flag that names it.
_SUFFIXES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("--plot", "--plot-terms", "--plot-averages"), (".png", ".svg", ".pdf")),
    **dict.fromkeys(("--scores", "--distances"), (".csv", ".parquet")),
    "--save": (".json",),
}


def check(inputs: Sequence[str], outputs: Mapping[str, str | None]) -> None:
    """Refuse a destination that cannot be written, or that overlaps an input, before the work.

    ``outputs`` maps each flag to the name that it was given, or to None if it was not given.
    """
    from mmd_scale.files.overlap import check_apart

    for flag, suffixes in _SUFFIXES.items():
        name = outputs.get(flag)
        if name is not None:
            check_file(flag, name, suffixes)
    check_apart(outputs, inputs)


def check_file(flag: str, name: str, suffixes: tuple[str, ...]) -> None:
    """Refuse a name that cannot be a local file of one of some kinds."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{flag} must end in {' or '.join(suffixes)}, not {name!r}")
    if not path.absolute().parent.is_dir():
        raise FileNotFoundError(f"{flag}: the folder of {name} does not exist")
    if path.is_dir():
        raise IsADirectoryError(f"{flag}: {name} is a folder")


def save_figure(figure: Any, name: str) -> None:
    """Write a figure to a file, whole or not at all, in the format of the file's suffix."""
    from mmd_scale.runtime import locations

    with locations.replacing(name) as draft:
        figure.savefig(draft, dpi=_DOTS_PER_INCH, format=Path(name).suffix[1:].lower())


def predictive_name(plot: str | None) -> str | None:
    """Return the name of the second picture that ``sample --plot`` draws."""
    return plot and "-predictive".join(os.path.splitext(plot))


@contextlib.contextmanager
def storing(
    out: str | None, overwrite: bool, what: str = "draws"
) -> Iterator[Callable[[Any], None]]:
    """Claim the store ``out`` now, and yield a function that writes a tree to it.

    Without a store that function does nothing. ``what`` names the contents in the closing remark.
    """
    if out is None:
        yield lambda tree: None
        return
    from mmd_scale.runtime import locations
    from mmd_scale.store import lease, single

    single.check_free(locations.absolute(out), overwrite)
    with lease.writing(locations.absolute(out)) as held:
        yield lambda tree: single.write(tree, held.store)
    note(f"Stored the {what} in {out}.")


def save_fit(fit: Any, source: Any, name: str) -> None:
    """Save a fit with the names of the columns that it was given as values."""
    columns = source.data.columns
    needs_its_name = source.covariates is not None or fit.columns is None
    response = columns[0] if needs_its_name and columns is not None and len(columns) == 1 else None
    replace(with_column_names(fit, source), _response=response).save(name)
    note(f"Saved the fit in {name}.")


def write_by_row(fit: Any, source: Any, scores: str | None, distances: str | None) -> None:
    """Write each row's outlier score and distance to the files of those names, if they are given.

    A row that was left out for a missing value has no value in them.
    """
    if not (scores or distances):
        return
    from mmd_scale.cli.tables import write_column
    from mmd_scale.data.rows import WEIGHT
    from mmd_scale.regression.specification import GIVEN_OPTIONS

    arguments = source.data, source.covariates
    options = {k: v for k, v in source.row_options.items() if k in (*GIVEN_OPTIONS, WEIGHT)}
    if scores:
        write_column(fit.outlier_scores(*arguments, **options), "outlier_score", scores)
        note(f"Wrote the outlier scores to {scores}.")
    if distances:
        write_column(fit.distances(*arguments, **options), "distance", distances)
        cutoff = f"{fit.distance_cutoff:.3g}"
        note(f"Wrote the distances to {distances}. The law's own rows are seldom over {cutoff}.")


def draw_fit(fit: Any, source: Any, name: str, terms: bool = False) -> None:
    """Save a picture of a fit beside its data, or with ``terms`` of each of its terms."""
    from mmd_scale.results import plots, term_plots

    plot = term_plots.plot_terms if terms else plots.plot_fit
    figure = plot(fit, source.data, source.covariates, **source.row_options)
    save_figure(figure, name)
    note(f"Drew {name}.")


def draw_posterior(tree: Any, source: Any, name: str) -> None:
    """Save a picture of the draws, and a second one of their predictions beside the data."""
    from mmd_scale.results.posterior_plots import plot_posterior, plot_predictive

    second, options = str(predictive_name(name)), source.row_options
    save_figure(plot_posterior(tree), name)
    figure = plot_predictive(tree, source.data, covariates=source.covariates, **options)
    save_figure(figure, second)
    note(f"Drew {name} and {second}.")


def draw_averages(averages: Any, name: str) -> None:
    """Save a picture of a table of adjusted means or average effects."""
    from mmd_scale.results.estimates_plot import plot_estimates

    save_figure(plot_estimates(averages), name)
    note(f"Drew {name}.")
