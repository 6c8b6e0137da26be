"""What the commands print. Text goes out as text, never as markup or control codes."""

from __future__ import annotations

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

_PATIENCE = 1.5  # seconds of work before a bar appears


def _escape_controls(text: str) -> str:
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], text)


def show(text: Any) -> None:
    """Write a result to standard output, with its control codes escaped."""
    print(_escape_controls(str(text)))


def note(text: str) -> None:
    """Write a remark to standard error, with its control codes escaped."""
    print(_escape_controls(text), file=sys.stderr)


@contextlib.contextmanager
def progress() -> Iterator[None]:
    """Show progress within the context: a bar on a terminal, or a line now and then in a log.

    A report whose total is 0 is printed as a plain remark.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from mmd_scale.runtime import execution

    console, due = Console(stderr=True), time.monotonic() + _PATIENCE
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("")

    def report(label: str, done: int, total: int) -> None:
        nonlocal due
        if not total:
            note(label)
        elif time.monotonic() > due and console.is_terminal:
            bar.start()
            if done < bar.tasks[0].completed:
                bar.reset(task)
            bar.update(task, description=label, completed=done, total=total)
        elif time.monotonic() > due:
            note(f"{label}: {done:,} of {total:,}")
            due = time.monotonic() + 10

    token = execution.progress.set(report)
    try:
        yield
    finally:
        execution.progress.reset(token)
        if bar.live.is_started:
            bar.stop()


def table(frame: Any) -> str:
    """Return a data frame as text, with four significant digits and "-" for a missing value."""
    return str(frame.reset_index().to_string(index=False, na_rep="-", float_format="{:.4g}".format))
