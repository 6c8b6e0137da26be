"""The command line. Anything slow to import waits until a command needs it."""

from __future__ import annotations

import io
import sys
import warnings
from typing import Annotated, Any

import typer

from mmd_scale import __version__
from mmd_scale.cli import comparison, estimates, jobs, predictions, samples
from mmd_scale.cli.terminal import note
from mmd_scale.errors import CellsFailed, MMDWarning

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables cut long flags short in a terminal of 80 columns
)
for command in (
    estimates.fit,
    estimates.sample,
    predictions.predict,
    samples.mmd,
    samples.test,
    samples.summarize,
    comparison.compare,
    comparison.check,
    jobs.sweep,
    jobs.report,
    jobs.chains,
    jobs.refit,
):
    app.command(no_args_is_help=True)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Estimates and Bayesian posteriors that outliers cannot move, on data of any size."""


def _print_warning(message: Any, *_: Any, **__: Any) -> None:
    note(f"Warning: {message}")


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and exit. A user's mistake has the status 2, and failed cells have 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", MMDWarning)
            warnings.showwarning = _print_warning
            app(arguments, prog_name="mmd-scale")
    except (ValueError, TypeError, OSError, ModuleNotFoundError, CellsFailed) as error:
        note(f"Error: {error}")
        sys.exit(1 if isinstance(error, CellsFailed) else 2)
