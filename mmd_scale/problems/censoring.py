"""Columns that say how a response was censored or truncated, as finite numbers."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.data import assembly
from mmd_scale.data.assembly import Columns
from mmd_scale.data.frames import is_a, is_frame
from mmd_scale.families.row_laws import NO_LIMIT
from mmd_scale.regression.specification import CENSORED, CENSORED_TO, EVENT, GIVEN_OPTIONS
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

# The side of censoring that each word stands for, in ``censored`` and then in ``event``.
_SIDES = {"left": -1.0, "none": 0.0, "right": 1.0, "true": 1.0, "false": 0.0}
_SIDES |= {"1": 1.0, "0": 0.0, "1.0": 1.0, "0.0": 0.0, "yes": 1.0, "no": 0.0}
_EVENTS = {word: 1 - side for word, side in _SIDES.items() if word not in ("left", "none", "right")}
# The options that have a value for each row, unless they are one number.
_BY_ROW = ("covariates", "formula", "weights", "counts", "clusters", "absorb", *GIVEN_OPTIONS)
_BEYOND = 10 * NO_LIMIT  # the finite number that stands for an infinite limit


def sides(name: str, source: Any) -> Columns:
    """Return each row's side: -1 if the response is at most its value, 1 if at least, else 0."""
    return assembly.labels(name, source)._replace(encode=_side_numbers)


def events(name: str, source: Array | pd.Series) -> Columns:
    """Return the same sides from a column that is true, or 1, where the event was seen."""
    return assembly.labels(name, source)._replace(
        encode=functools.partial(_side_numbers, events=True)
    )


def _side_numbers(piece: Any, events: bool = False) -> Array:
    """Return the sides that some labels stand for, of shape (rows, 1), or NaN if missing."""
    import pandas as pd

    if piece.ndim == 2:
        piece = piece.iloc[:, 0] if is_frame(piece) else piece[:, 0]
    codes, distinct = pd.factorize(pd.Series(piece))
    words = [str(label).strip().lower() for label in distinct]
    meanings = _EVENTS if events else _SIDES
    unknown = [label for label, word in zip(distinct, words, strict=True) if word not in meanings]
    if unknown and events:
        raise ValueError(
            f"event holds {str(unknown[0])!r}, and each row must have 1 or True if its event was "
            "seen, and 0 or False if not"
        )
    if unknown:
        raise ValueError(
            f"censored holds {str(unknown[0])!r}, and each row must have 'left', 'right' or "
            "'none', or True for 'right' and False for 'none'"
        )
    side_by_code = np.array([*map(meanings.get, words), np.nan])  # a missing value's code is -1
    return side_by_code[codes, None]


def limits(name: str, source: Array | pd.Series) -> Columns:
    """Return a column of limits, in which a huge number stands for an infinite one.

    A missing value stays NaN, except in ``censored_to``. There it becomes a huge negative number,
    which lies under the response and so gives the row no interval.
    """
    columns = assembly.numbers(name, source, 1)
    for_missing = -_BEYOND if name == CENSORED_TO else np.nan
    return columns._replace(encode=functools.partial(_finite, columns.encode, for_missing))


def _finite(encode: Any, for_missing: float, piece: Array | pd.Series) -> Array:
    """Return the encoded limits, with ``for_missing`` for NaN and a huge number for infinity."""
    values = np.asarray(encode(piece), float)
    return np.nan_to_num(values, nan=for_missing, posinf=_BEYOND, neginf=-_BEYOND)


def taken_apart(data: Any, given: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the responses of SciPy's ``CensoredData`` and the options that go with them.

    The responses come sorted by kind: exact, left-censored, right-censored and then intervals. The
    options are ``censored`` and ``censored_to``. ``given`` has the user's other arguments, which
    are checked for a clash. Any other data is returned as it is, with no options.
    """
    if not is_a(data, "scipy.stats", "CensoredData"):
        return data, {}
    clash = [name for name in _BY_ROW if not isinstance(given.get(name), numbers.Real | None)]
    clash += [name for name in (CENSORED, CENSORED_TO, EVENT) if given.get(name) is not None]
    if clash:
        raise ValueError(
            f"CensoredData does not keep its rows' order, so it cannot go with {clash[0]}: give "
            "the values as data, with censored= and censored_to="
        )
    if given.get("serial"):
        raise ValueError("CensoredData does not keep its rows' order, so it cannot go with serial")
    # SciPy has no public way to the parts.
    parts = data._uncensored, data._left, data._right, data._interval[:, 0]
    side_words = np.repeat(["none", "left", "right", "none"], list(map(len, parts)))
    y = np.hstack(parts)
    upper = np.r_[y[: len(y) - len(data._interval)], data._interval[:, 1]]
    return y, {CENSORED: side_words, CENSORED_TO: upper}
