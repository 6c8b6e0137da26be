"""The DataTree of a NumPyro program that is run whole: in NumPyro's own sampler, not row by row."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import dask
import numpy as np

from mmd_scale.data.frames import as_pandas
from mmd_scale.inference.diagnostics import mixing
from mmd_scale.models import program_sites as sites
from mmd_scale.models.bound_program import BoundProgram
from mmd_scale.models.programs import Program
from mmd_scale.notes import warn_of
from mmd_scale.posterior import streams, whole_program
from mmd_scale.posterior.draws import sampler_notes
from mmd_scale.posterior.programs import bound_to
from mmd_scale.posterior.sampling import Sampling
from mmd_scale.posterior.whole_program import Runner, WholeRun
from mmd_scale.problems.settings import Settings
from mmd_scale.results import pointwise
from mmd_scale.results.pointwise import Extras
from mmd_scale.results.tree import LIBRARY, diagnostic_attributes
from mmd_scale.store.format import stamp
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

# The sampler's name in the attributes, by which the draws of a whole run are known.
_SAMPLER = "NumPyro's NUTS"


def sampled(data: Any, settings: Settings, sampling: Sampling, extras: Extras) -> xr.DataTree:
    """Return the draws of a program, laid out as ArviZ expects."""
    import xarray as xr

    with sites.in_double_precision():
        program = bound_to(settings.model, data, settings.covariates, settings.nan_policy)
        program.check_indices()
        runner = Runner(program, sampling.draws, settings.seed)
        run = whole_program.run(runner, sampling.chains)
        values = _stacked([chain.values for chain in run.chains], sampling.draws)
        values = {name: values[name] for name in program.sites() if name in values}
        stats = _stacked([chain.stats for chain in run.chains], sampling.draws)
        attributes = _attributes(settings, run, values, stats) | {
            "left_out": len(data) - len(run.kept)
        }
        groups = {
            "/": xr.Dataset(attrs=stamp("posterior") | attributes),
            "posterior": _dataset(values).assign_attrs(attributes),
            "sample_stats": _dataset(stats),
        }
        extras = extras.settled(stats["lp"].size * len(run.kept), predictive_by_default=True)
        return xr.DataTree.from_dict(groups | _further_groups(runner, run, values, extras))


def _stacked(chains: list[dict[str, Array]], draws: int) -> dict[str, Array]:
    """Return each variable's first ``draws`` draws in every chain, of shape (chain, draw, ...)."""
    return {name: np.array([chain[name][:draws] for chain in chains]) for name in chains[0]}


def _dataset(values: Mapping[str, Array]) -> xr.Dataset:
    """Return arrays of shape (chain, draw, ...), whose further axes have ArviZ's names."""
    import xarray as xr

    dataset = xr.Dataset()
    for name, array in values.items():
        further = [f"{name}_dim_{k}" for k in range(array.ndim - 2)]
        dataset[name] = ("chain", "draw", *further), np.asarray(array)
        labels = {dim: np.arange(size).astype(str) for dim, size in dataset[name].sizes.items()}
        dataset = dataset.assign_coords({dim: labels[dim].astype(object) for dim in further})
    return dataset.assign_coords({dim: np.arange(dataset.sizes[dim]) for dim in ("chain", "draw")})


def _attributes(
    settings: Settings, run: WholeRun, values: dict[str, Array], stats: dict[str, Array]
) -> dict[str, Any]:
    """Return the result's attributes, and warn of any doubts."""
    numbers = np.dstack([each.reshape(*each.shape[:2], -1) for each in values.values()])
    mixed = mixing(numbers[..., np.ptp(numbers, axis=(0, 1)) > 0])
    notes = sampler_notes(mixed, stats)
    warn_of(notes)
    return {
        **LIBRARY,
        "model": settings.model.label,
        "method": "mcmc",
        "sampler": _SAMPLER,
        "loss": "likelihood",
        "alpha": run.power * int(run.kept.sum()),
        "n": len(run.kept),
        "contamination": round(1 - float(run.kept.mean()), 12),
        "seed": int(settings.seed),
        **diagnostic_attributes(mixed, notes),
    }


def _further_groups(
    runner: Runner, run: WholeRun, values: dict[str, Array], extras: Extras
) -> dict[str, xr.Dataset]:
    """Return the groups that ``extras`` asks for, by name: those by row, and those of the prior."""
    import jax

    program = runner.program
    groups, by_row = {}, {}
    chains = [{name: each[k] for name, each in values.items()} for k in range(len(run.chains))]
    if extras.predictive or extras.log_likelihood:
        by_chain = [runner.by_row(each, k) for k, each in enumerate(chains)]
        log_likelihoods, new, _ = np.stack(by_chain, axis=1)
        if extras.predictive:
            by_row["posterior_predictive"] = new
        if extras.log_likelihood:
            rng = np.random.default_rng([runner.seed, streams.NEW_RESPONSES])
            by_row["log_likelihood"] = pointwise.floored(
                log_likelihoods, program.observed, (~run.kept).sum(), rng
            )
    if extras.log_prior:
        groups["log_prior"] = _dataset(jax.vmap(jax.vmap(program.log_priors))(values))
    if extras.prior_predictive:
        keys = jax.random.split(runner.key(streams.PRIOR), runner.draws)
        drawn, new = jax.vmap(functools.partial(_with_a_response, program, {}))(keys)
        groups["prior"] = _dataset({name: each[None] for name, each in drawn.items()})
        by_row["prior_predictive"] = np.asarray(new)[None]
    if not by_row:
        return groups
    return groups | pointwise.datasets(program.response, program.observed, by_row)


def _with_a_response(program: BoundProgram, values: Any, key: Any) -> tuple[Any, Any]:
    """Return the sites' values and a random response. The prior draws any site not given."""
    import jax

    for_the_sites, for_the_response = jax.random.split(key)
    drawn, law = program.at(values, for_the_sites)
    return drawn, law.sample(for_the_response)


def is_of_a_whole_run(draws: xr.DataTree) -> bool:
    """Return whether some draws are those of a program that was run whole."""
    return bool(draws.attrs.get("sampler") == _SAMPLER)


def observed(model: Any, data: Any, covariates: Any) -> Array:
    """Return what the response's site observes in the complete rows."""
    with sites.in_double_precision():
        return bound_to(model, data, covariates, "omit").observed


def _in_memory(covariates: Any) -> Array | pd.DataFrame:
    """Return new rows as a table or an array in memory, whose length is their number."""
    if covariates is None:
        raise ValueError("give the new rows as covariates, even if the program reads no column")
    (rows,) = dask.compute(as_pandas(covariates))
    return rows


def new_responses(
    posterior: xr.Dataset, model: Any, covariates: Any, seed: int, data: Any = None
) -> Array:
    """Return a draw of the response's site for each draw and each row, as (chain, draw, row).

    With ``data``, incomplete rows are left out. Without it, the rows are the covariates'.
    """
    import jax

    if not isinstance(model, Program):
        raise ValueError("the model is a program of yours, which is code: pass it again as model=")
    with sites.in_double_precision():
        if data is None:
            rows = _in_memory(covariates)
            program = bound_to(model, np.ones(len(rows)), rows)
        else:
            program = bound_to(model, data, covariates, "omit")
        program.check_indices()
        latent = [name for name, site in program.sites().items() if sites.is_latent(site)]
        values = {name: posterior[name].values for name in latent if name != model.response}
        shape = posterior.sizes["chain"], posterior.sizes["draw"]
        keys = jax.random.split(jax.random.key(seed), shape)
        draw = jax.vmap(jax.vmap(functools.partial(_with_a_response, program)))
        return np.asarray(draw(values, keys)[1])
