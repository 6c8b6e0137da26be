"""The package's exceptions and warning, checks of simple arguments, and parts of messages."""

from __future__ import annotations

import difflib
import importlib
import numbers
import sys
import warnings
from collections.abc import Collection, Iterable
from types import FrameType
from typing import Any

#: What the data can cause in one of many fits. Any other exception is a fault of the call.
REFUSALS = (ValueError, ArithmeticError)


class MMDWarning(UserWarning):
    """A result is doubtful, or the work will take hours. ``code`` names the kind of doubt."""

    code: str | None = None


class Refusal(ValueError):
    """Data that cannot be fitted. ``code`` names the cause, as a note's does.

    Such codes are "empty" for no rows, "tiny" for too few, and "constant" for rows that are alike.
    Where several groups are fitted together, ``groups`` marks those that it is about.
    """

    def __init__(self, message: str, code: str = "refused", groups: Any = None) -> None:
        super().__init__(message)
        self.code, self.groups = code, groups

    @property
    def lacks_information(self) -> bool:
        """Whether the rows are sound, and only say too little, so that a prior could help."""
        return self.code in ("tiny", "constant")

    def add_advice(self, advice: str) -> None:
        """Add a sentence to the message."""
        self.args = (f"{self.args[0]}. {advice}",)


class CellsFailed(RuntimeError):
    """A job stored all that it could, and some of its cells or chains failed."""


def warn(message: str, code: str | None = None) -> None:
    """Warn, pointing at the first caller outside the package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("mmd_scale", "contextlib")):
        frame, level = frame.f_back, level + 1
    warning = MMDWarning(message)
    warning.code = code
    warnings.warn(warning, stacklevel=level)


def require(module: str, extra: str) -> Any:
    """Return a module that an optional extra brings, or say how to install that extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed: run  pip install 'mmd-scale[{extra}]'", name=error.name
        ) from None


def whole_number(name: str, value: Any, least: int) -> int:
    """Return an argument as an int, or refuse one that is not whole or is under ``least``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    """Refuse an argument that is not among the choices. Types count, so 1 is not True."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")


def nearest(name: str, known: Collection[str]) -> str:
    """Return " (did you mean ...?)" with the known name that is closest, or "" if none is close."""
    lower = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), lower, 1)
    return f" (did you mean {lower[close[0]]!r}?)" if close else ""


def abridged(names: Iterable[str], most: int) -> str:
    """Return up to ``most`` names parted by commas, and ", ..." after them if there are more."""
    names = list(names)
    return ", ".join([*names[:most], "..."] if len(names) > most else names)
