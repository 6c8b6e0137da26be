"""Intervals that allow for a share of bad rows, wherever they lie."""

from __future__ import annotations

import functools
import numbers
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.data.rows import Rows
from mmd_scale.data.survey import survey
from mmd_scale.estimation import sensitivity
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.objectives.objective import Objective
from mmd_scale.results.entries import Entries
from mmd_scale.results.intervals import critical_t

if TYPE_CHECKING:
    import pandas as pd


def check_epsilon(epsilon: Any) -> None:
    """Refuse a share of bad rows that is not a number from 0 to under 0.5."""
    if (
        isinstance(epsilon, bool)
        or not isinstance(epsilon, numbers.Real)
        or not 0 <= float(epsilon) < 0.5
    ):
        raise ValueError(f"epsilon is a share of the rows, from 0 to under 0.5, not {epsilon!r}")


def widened(
    entries: Entries, frame: pd.DataFrame, rows: Rows, epsilon: float, level: float
) -> pd.DataFrame:
    """Return a fit's table with intervals and p-values that allow for a share of bad rows.

    ``frame`` comes from ``Fit.to_frame``. Each end of an interval moves as far as the estimate can
    be moved by dropping a share ``epsilon`` of the rows.
    """
    model = entries.model
    critical_value = critical_t(level, entries.freedom)
    rows, _ = survey(rows, pilot_size=functools.partial(min, sensitivity.ROWS))
    if rows.count != model.units.n:
        raise ValueError(
            f"data has {rows.count:,} rows, and the fit had {model.units.n:,}: give its own"
        )
    cleaner = replace(rows.cleaner, centre=model.units.centre, scale=model.units.bandwidth)
    assert rows.pilot
    objective = Objective(criterion_for(model), rows, entries.contamination)
    free = np.flatnonzero([entry.free and not entry.parameter.integer for entry in entries.entries])
    shift_down, shift_up, shift_error = sensitivity.shifts(
        objective,
        cleaner(rows.pilot),
        entries.theta,
        entries.inverse,
        lambda thetas: entries.values(thetas)[:, free],
        epsilon,
    )
    values, errors, *ends, p_values = frame.to_numpy().T.copy()
    # Each end moves by its shift, and its margin grows by that shift's own sampling error.
    root_of_share = (1 - epsilon) ** 0.5  # errors are divided by it, since fewer rows remain
    for end, shift, sign in zip(ends, (shift_down, shift_up), (-1, 1), strict=True):
        margin = np.hypot((end[free] - values[free]) / root_of_share, critical_value * shift_error)
        end[free] = values[free] + shift + sign * margin
    least, greatest = np.transpose([entry.bounds for entry in entries.entries])
    lower, upper = np.clip(ends, least, greatest)
    # The p-value is that of the value nearest to 0 which the bad rows could account for.
    values[free] = np.clip(0, values[free] + shift_down, values[free] + shift_up)
    errors[free] = np.hypot(errors[free] / root_of_share, shift_error)
    p_values = np.fmax(p_values, entries.p_values(values, errors))
    return frame.assign(lower=lower, upper=upper, p_value=p_values)
