"""From a SciPy law with SciPy's arguments to the family that serves it, and its parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmd_scale.families.catalogue import family_for
from mmd_scale.families.family import Family
from mmd_scale.families.links import NEARLY_INFINITE

#: For the families whose parameters are not SciPy's: those parameters, from SciPy's arguments.
_BY_MEAN: dict[str, Callable[..., tuple[Any, ...]]] = {
    "gamma": lambda a, scale, **_: (a * scale, a),
    "beta": lambda a, b, **_: (a / (a + b), a + b),
    "betabinom": lambda a, b, **_: (a / (a + b), a + b),
    "nbinom": lambda n, p, **_: (n * (1 - p) / p, 1 / n),
}
# SciPy's values of the two arguments that a law may leave out.
_DEFAULTS = {"loc": 0.0, "scale": 1.0}


def family_of(distribution: Any, arguments: Mapping[str, Any]) -> Family:
    """Return the family of a law, or refuse one that is shifted or scaled where it cannot be."""
    from scipy import stats

    # A frozen law has a copy of its distribution, and the catalogue knows only SciPy's original.
    original = getattr(stats, distribution.name, None)
    is_a_copy = type(original) is type(distribution)
    family = family_for(original if is_a_copy else distribution, arguments)
    may_vary = {part.name for part in family.parts} | {family.moves}
    for name in _DEFAULTS.keys() - may_vary:
        if np.any(np.not_equal(arguments.get(name, _DEFAULTS[name]), _DEFAULTS[name])):
            raise ValueError(
                f"the {name} of a {family.name} law must stay {_DEFAULTS[name]:g}, since it moves "
                "an end of the support, which normal scores cannot follow. Take it out of the data"
            )
    return family


def coordinates_of(family: Family, arguments: Mapping[str, Any]) -> list[Any]:
    """Return each of the family's parameters on its link's scale, or NaN where it is impossible.

    A chance or a mean at an end of its range is taken as just inside.
    """
    given = _DEFAULTS | dict(arguments)
    if family.name in _BY_MEAN:
        values = _BY_MEAN[family.name](**given)
    else:
        values = tuple(given[part.name] for part in family.parts)
    coordinates = [part.link.apply(value) for part, value in zip(family.parts, values, strict=True)]
    if family.discrete:
        coordinates[0] = np.clip(coordinates[0], -NEARLY_INFINITE, NEARLY_INFINITE)
    return coordinates
