"""The draws of random effects, as variables of a posterior."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.design.groupings import Grouping
from mmd_scale.posterior.draws import Draws
from mmd_scale.posterior.variances import DIMENSIONS
from mmd_scale.results import regressions
from mmd_scale.types import Array

if TYPE_CHECKING:
    import xarray as xr

#: How the name of a posterior's variable of random effects starts.
PREFIX = "effect_"
#: So many numbers take 80 MB. With more chains x draws x effects, the effects are left out.
MOST_NUMBERS = 10**7


def variable_name(grouping: Grouping) -> str:
    """Return the name of a factor's variable. It has no slash, which a DataTree takes as a path."""
    return PREFIX + grouping.name.replace("/", "_")


def _groupings(drawn: Draws) -> list[Grouping]:
    return [grouping for grouping, _ in regressions.factors(drawn.posterior.estimate.problem.model)]


def count_numbers(drawn: Draws) -> int:
    """Return how many numbers the draws of all random effects would be."""
    random = [each for each in _groupings(drawn) if not each.absorbed]
    effects = sum(len(each.levels) * len(each.terms) for each in random)
    return int(effects * drawn.chains.draws[..., 0].size)


def with_effects(posterior: xr.Dataset, drawn: Draws) -> xr.Dataset:
    """Return a posterior's dataset with each random factor's effects, along its levels.

    The dataset is unchanged if the effects' draws would be over ``MOST_NUMBERS`` numbers.
    """
    if not 0 < count_numbers(drawn) <= MOST_NUMBERS:
        return posterior
    for grouping, effects in zip(_groupings(drawn), drawn.effects, strict=True):
        if grouping.absorbed:
            continue
        level_dim = variable_name(grouping).removeprefix(PREFIX)
        if level_dim in posterior.variables:
            level_dim += "_level"
        axes = {level_dim: _labels(grouping)}
        if len(grouping.terms) > 1:
            axes[f"{level_dim}_term"] = np.array(grouping.terms, object)
        values = effects.reshape(*drawn.chains.draws.shape[:2], *map(len, axes.values()))
        posterior = posterior.assign({variable_name(grouping): (("chain", "draw", *axes), values)})
        posterior = posterior.assign_coords(axes)
    return posterior


def _labels(grouping: Grouping) -> Array:
    """Return the levels as numbers or as text, which every store can hold."""
    if grouping.levels.dtype.kind in "iuf":
        return np.asarray(grouping.levels)
    parts = (level if isinstance(level, tuple) else [level] for level in grouping.levels)
    return np.array([":".join(map(str, each)) for each in parts], object)


def without_effects(posterior: Any) -> Any:
    """Return a posterior's dataset without the draws of random effects, or their axes."""
    import xarray as xr

    if DIMENSIONS["sd"] not in posterior.dims:  # no random effects, whatever the variables' names
        return posterior
    names = [name for name in posterior.data_vars if name.startswith(PREFIX)]
    dims = {dim for name in names for dim in posterior[name].dims[2:]}
    return xr.Dataset(dict(posterior.data_vars)).drop_dims(dims) if names else posterior
