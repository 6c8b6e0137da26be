"""Every group's posterior in a store, which resumes only on the data that began it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from mmd_scale.data.assembly import side_by_side
from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.design.formulas import formula_text
from mmd_scale.groups import earlier_stores
from mmd_scale.groups.base import Groups, Piece, check_storable, codes_at
from mmd_scale.groups.fitting import Fitter
from mmd_scale.groups.sampling import GroupSampler
from mmd_scale.models.conditional import Conditional
from mmd_scale.models.custom import Simulator, UserModel
from mmd_scale.models.program_sites import SitePrior
from mmd_scale.regression.conditional.function import LawFunction
from mmd_scale.regression.conditional.model import ConditionalRegression
from mmd_scale.regression.conditional.probing import off_the_start
from mmd_scale.regression.model import Regression
from mmd_scale.results import regressions
from mmd_scale.results.state import plain
from mmd_scale.store import grid, lease
from mmd_scale.store.axes import encode_axis
from mmd_scale.store.reading import open_draws
from mmd_scale.types import Array

# The most groups that are written to a store together, which is the work that a kill can lose.
GROUPS_TO_A_BATCH = 16
_NUMBERS_TO_A_BATCH = 2**22  # the most drawn numbers in such a batch, which take 32 MB


def stored_posteriors(
    groups: Groups,
    sampler: GroupSampler,
    attributes: dict[str, Any],
    location: str,
    overwrite: bool,
) -> xr.DataTree:
    """Sample the groups that the store at ``location`` lacks, and return all of its draws."""
    if not groups.axes:
        raise ValueError("out is for several groups, and data has no dimension but dim")
    check_storable(groups)
    if not overwrite and earlier_stores.has_one_bandwidth(location, len(groups.axes)):
        sampler = replace(sampler, one_bandwidth=True)
    encoded = {name: encode_axis(name, axis) for name, axis in groups.axes.items()}
    variables = {k: v._replace(dims=(*encoded, *v.dims)) for k, v in sampler.variables.items()}
    draws_per_group = sampler.sampling.chains * sampler.sampling.draws
    numbers_per_group = draws_per_group * sampler.fitter.layout.space.size
    layout = grid.Layout(
        "groups",
        {name: values for name, (values, _) in encoded.items()},
        sampler.axes,
        min(GROUPS_TO_A_BATCH, max(1, _NUMBERS_TO_A_BATCH // numbers_per_group)),
        variables,
        _settings_to_record(sampler),
        attributes=attributes,
        axis_attributes={name: coding for name, (_, coding) in encoded.items()},
        fingerprint=fingerprint(groups.contents(), _callers_values(groups, sampler.fitter)),
        had_this_data=functools.partial(earlier_stores.had_these_rows, groups, sampler.fitter),
    )
    with lease.writing(location) as store_lease, store_lease.anew(overwrite) as held:
        layout = earlier_stores.on_earlier_axes(groups, layout, held.store)
        store = grid.Grid.prepared(held, layout)
        batches = list(grid.pending(held.store, layout))
        cells = (np.ravel_multi_index((*b.leading, b.last), groups.shape) for b in batches)
        plan = [codes_at(groups.cells, wanted) for wanted in cells]
        sampler.run(groups, plan, functools.partial(_sample_and_write, sampler, store), batches)
    return open_draws(location)


def _callers_values(groups: Groups, fitter: Fitter) -> Array | None:
    """Return the model's matrix of rows if a formula calls the user's functions, and else None.

    Those functions may have changed, so their values join the store's fingerprint. They are in
    single precision, since the last digits of a function differ between machines.
    """
    model = fitter.model
    if not isinstance(model, Regression):
        return None
    variables = (
        each for design in regressions.designs(model) for each in design.variables.values()
    )
    if not any(each.expression.context for each in variables):
        return None
    table, _ = groups.example(fitter.settings)
    return side_by_side(model.columns(table, None))[0].astype(np.float32)


def _sample_and_write(
    sampler: GroupSampler, store: grid.Grid, piece: Piece, seeds: Any, known: Any, batch: grid.Batch
) -> None:
    """Sample a piece's groups, and write their results to the store as one batch."""
    store.write(batch, sampler.of_piece(piece, seeds, known), [""] * batch.cell_count)


def _settings_to_record(sampler: GroupSampler) -> dict[str, Any]:
    """Return, as plain values, the settings that must stay the same for the life of a store."""
    given = vars(sampler.fitter.settings) | vars(sampler.sampling)
    given["prior"] = _priors_to_record(sampler.sampling.prior)
    model = given["model"]
    if isinstance(model, UserModel | Conditional):
        given["definition"] = model.fingerprint()
    if isinstance(model, Simulator):
        given["own_model"] = {"prior": _priors_to_record(model.prior), "budget": model.budget}
    if isinstance(sampler.fitter.model, ConditionalRegression):
        given["own_model"] = _values_to_record(sampler.fitter.model.function)
    given["model"] = sampler.fitter.model.name
    given["formula"] = formula_text(given["formula"])
    return dict(plain({key: value for key, value in given.items() if value is not None}))


def _values_to_record(function: LawFunction) -> dict[str, Any]:
    """Return one row's law and the priors' log densities, near the start and to six digits.

    They show a change in a number that the function takes from outside its own source, unless it
    matters only to other rows.
    """
    values = off_the_start(function.definition)
    priors = function.definition.prior.items()
    densities = {name: _log_density(law, values[name]) for name, law in priors}
    return {
        "law": [f"{argument:.6g}" for argument in function.first_law],
        "prior": {name: f"{density:.6g}" for name, density in densities.items()},
    }


def _log_density(prior: SitePrior, value: Array) -> float:
    """Return a prior's log density at one value."""
    as_a_batch = value[:, None] / value.sum() if prior.simplex else np.array([value])
    return float(prior.logpdf(as_a_batch)[0])


def _priors_to_record(priors: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return ``_prior_to_record`` of each parameter's prior, by its name."""
    return {name: _prior_to_record(law) for name, law in (priors or {}).items()}


def _prior_to_record(law: Any) -> list[Any] | str:
    """Return a prior's family and numbers, without the address that its ``repr`` may hold."""
    if hasattr(law, "dist"):
        return [law.dist.name, law.args, law.kwds]
    if " at 0x" not in repr(law):
        return repr(law)
    numbers = {k: v for k, v in vars(law).items() if np.asarray(v).dtype.kind in "biuf"}
    return [type(law).__name__, numbers]
