"""What a user's function is like, from calls on a few rows.

Those rows are called the ``head``: the first rows of the table of covariates.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.design.decoding import Decoder, plainly_typed
from mmd_scale.families.of_a_law import family_of
from mmd_scale.models.conditional import Conditional, LawArguments
from mmd_scale.regression.conditional.function import LawFunction, quietly
from mmd_scale.regression.conditional.stencils import size_or_one
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd


def off_the_start(definition: Conditional, seed: int = 0) -> dict[str, Any]:
    """Return values near the start, which is often 0 or 1 and so hides a term."""
    rng = np.random.default_rng(seed)
    values = {}
    for name, value in definition.start.items():
        room = np.minimum(definition.bounds[name][1] - value, size_or_one(value))
        values[name] = (value + rng.uniform(0.01, 0.1, value.shape) * room)[()]
    return values


def first_call(model: Conditional, head: Array | pd.DataFrame) -> tuple[Conditional, Any]:
    """Return the model once it has seen some rows, and those rows in the form that it takes.

    The rows are tried as they are. A table is then tried with plain labels and numbers, and a table
    of numbers as an array, which is flat for one column. If no form works, the first error is
    raised.
    """
    forms, faults = [head], []
    if not isinstance(head, np.ndarray):
        plain = plainly_typed(head)
        forms.append(plain)
        if all(each.kind in "biuf" for each in plain.dtypes):
            forms.append(plain.to_numpy()[:, 0] if plain.shape[1] == 1 else plain.to_numpy())
    for form in forms:
        try:
            definition = model.for_table(form)
            _arguments(definition, off_the_start(definition), form)
        except Exception as error:  # whatever the user's code raises
            faults.append(error)
        else:
            return definition, form
    raise faults[0]


def used_columns(definition: Conditional, head: pd.DataFrame) -> list[str]:
    """Return the columns of a table without which the function fails or gives another law."""
    params = off_the_start(definition)
    with_every_column = _arguments(definition, params, head)
    used = [
        name
        for name in head.columns
        if not _gives(with_every_column, definition, params, head.drop(columns=name))
    ]
    if used and _gives(with_every_column, definition, params, head[used]):
        return used
    return list(head.columns)


def probed(definition: Conditional, head: Array | pd.DataFrame, decoder: Decoder) -> LawFunction:
    """Return the function, or refuse one whose law for a row depends on the other rows."""
    params, other_params = off_the_start(definition), off_the_start(definition, 1)
    with quietly():
        law = definition(params, head.copy())
    family = family_of(*law)
    on_head = _by_row(law, len(head))
    some_rows = np.arange(len(head))[::-1][: len(head) // 2 + 1]
    same_on_fewer = _gives(on_head[:, some_rows], definition, params, _rows(head, some_rows))
    same_beside_others = (
        _same_beside_others(on_head, definition, params, head, side) for side in (1, -1)
    )
    if not (same_on_fewer and all(same_beside_others)):
        raise ValueError(
            "the law of a row changes with the other rows of the table, or with their order. Rows "
            "come in blocks, so compute any mean, lag or count of levels beforehand"
        )
    at_other = _arguments(definition, other_params, head)
    of_trials = [k for k, name in enumerate(law.arguments) if name == "n" and family.takes_trials]
    if not np.array_equal(on_head[of_trials], at_other[of_trials], equal_nan=True):
        raise ValueError(f"the n of a {family.name} law must be known, and not a parameter")
    # The function broadcasts if it gives each row the law of that row's own parameters.
    odd = np.arange(len(head)) % 2 == 1
    broadcasts = not (definition.differentiable or any(map(np.ndim, params.values())))
    if broadcasts:
        mixed = {name: np.where(odd, other_params[name], params[name]) for name in params}
        broadcasts = len(head) > 1 and _gives(
            np.where(odd, at_other, on_head), definition, mixed, head
        )
    return LawFunction(definition, family, decoder, broadcasts, first_law=tuple(on_head[:, 0]))


def _same_beside_others(
    on_head: Array,
    definition: Conditional,
    params: dict[str, Any],
    head: Array | pd.DataFrame,
    side: int,
) -> bool:
    """Return whether rows keep their laws after rows of larger numbers, or of smaller for side -1.

    The first rows of a sorted table are all alike, and so would hide a mean or a minimum.
    """
    import pandas as pd

    def moved(values: Any) -> Array | pd.Series:
        if values.dtype.kind in "Mm":
            return values + side * np.timedelta64(1, "D")
        if values.dtype.kind not in "iuf":
            return values
        distances = abs(values) // 2 + 1
        return values + distances if side > 0 else values - distances

    with quietly():
        if isinstance(head, np.ndarray):
            longer = np.concatenate([moved(head), head])
        else:
            others = head.assign(**{name: moved(column) for name, column in head.items()})
            longer = pd.concat([others, head], ignore_index=True)
    try:
        on_longer = _arguments(definition, params, longer)[:, len(head) :]
    except Exception:  # the function may have no law for those numbers
        return True
    return _agree(on_longer, on_head)


def _agree(arguments: Array, expected: Array) -> bool:
    """Return whether a law's arguments are as expected, but for single precision's rounding."""
    return np.allclose(arguments, expected, rtol=1e-6, atol=0, equal_nan=True)


def _rows(table: Array | pd.DataFrame, places: Array) -> Array | pd.DataFrame:
    if isinstance(table, np.ndarray):
        return table[places]
    return table.iloc[places].reset_index(drop=True)


def _by_row(law: LawArguments, n: int) -> Array:
    """Return a law's arguments as (arguments, n), or refuse one that does not suit n rows."""
    for name, value in law.arguments.items():
        if np.asarray(value).dtype.kind in "Mm":  # which would be read in ticks of its own unit
            raise TypeError(f"the law's {name} is a date or a duration, and must be a number")
        if np.shape(value) not in ((), (1,), (n,)):
            raise ValueError(
                f"the law's {name} has the shape {np.shape(value)} on {n} rows, and must be a "
                "number or have one for each row. Take the covariates from the function's table"
            )
    return np.array([np.broadcast_to(np.real(value), n) for value in law.arguments.values()], float)


def _arguments(
    definition: Conditional, params: dict[str, Any], table: Array | pd.DataFrame
) -> Array:
    """Return the arguments of the function's law on a table, as (arguments, rows)."""
    with quietly():
        return _by_row(definition(params, table.copy()), len(table))


def _gives(
    expected: Array, definition: Conditional, params: dict[str, Any], table: Array | pd.DataFrame
) -> bool:
    """Return whether the function runs on a table, and gives the ``expected`` arguments."""
    try:
        return _agree(_arguments(definition, params, table), expected)
    except Exception:  # whatever the user's code raises
        return False
