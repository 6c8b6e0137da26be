"""What the commands print. Text goes out as text, never as markup or control codes."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

# Seconds of work before progress is shown, so that a quick command prints none, and seconds
# between the lines of progress in a log. Both are round numbers.
_PATIENCE, _LOG_INTERVAL = 1.5, 10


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
    from mmd_scale.runtime import execution

    due = time.monotonic() + _PATIENCE
    get_bar = functools.cache(_new_bar)  # so that a quick command never imports Rich

    def report(label: str, done: int, total: int) -> None:
        nonlocal due
        if not total:
            note(label)
            return
        if time.monotonic() <= due:
            return
        bar = get_bar()
        if bar.console.is_terminal:
            bar.start()
            (task,) = bar.tasks
            if done < task.completed:
                bar.reset(task.id)
            bar.update(task.id, description=label, completed=done, total=total)
        else:
            note(f"{label}: {done:,} of {total:,}")
            due = time.monotonic() + _LOG_INTERVAL

    token = execution.progress.set(report)
    try:
        yield
    finally:
        execution.progress.reset(token)
        if get_bar.cache_info().currsize and get_bar().live.is_started:
            get_bar().stop()


def _new_bar() -> Any:
    """Return a progress bar on standard error, which has one task and is not yet shown."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("")
    return bar


def table(frame: Any) -> str:
    """Return a data frame as text, with four significant digits and "-" for a missing value.

    The index is not rounded, since it tells the rows apart.
    """
    flat = frame.reset_index()
    keys = flat.iloc[:, : frame.index.nlevels]
    for name in keys.select_dtypes("floating"):
        flat[name] = keys[name].astype(str).str.removesuffix(".0")
    return str(flat.to_string(index=False, na_rep="-", float_format="{:.4g}".format))


def json_key(key: Any) -> str:
    """Return a key that JSON has no type for as text. A date has no time of day."""
    return str(key).removesuffix(" 00:00:00")
