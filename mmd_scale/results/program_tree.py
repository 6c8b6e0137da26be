"""The posterior of a NumPyro program that is run whole, from the arguments of ``sample``."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import dask
import numpy as np

from mmd_scale import __version__
from mmd_scale.data.frames import as_pandas, is_frame
from mmd_scale.inference.diagnostics import mixing
from mmd_scale.models import program_sites as sites
from mmd_scale.models.bound_program import BoundProgram
from mmd_scale.notes import warn_of
from mmd_scale.posterior import whole_program
from mmd_scale.posterior.base import Posterior
from mmd_scale.posterior.draws import sampler_notes
from mmd_scale.posterior.evidence import MANY_ROWS
from mmd_scale.posterior.sampling import Sampling
from mmd_scale.posterior.whole_program import MOST_ROWS, Runner, WholeRun
from mmd_scale.problems.settings import Settings
from mmd_scale.results import pointwise
from mmd_scale.results.pointwise import Extras
from mmd_scale.store.format import stamp
from mmd_scale.types import Array

if TYPE_CHECKING:
    import xarray as xr

#: The options that a whole run accepts. Any other must be at its default.
_ACCEPTED_OPTIONS = (
    "model",
    "covariates",
    "seed",
    "nan_policy",
    "chains",
    "draws",
    "approximation",
)


def row_by_row(data: Any, settings: Settings, sampling: Sampling) -> Posterior | None:
    """Return a program's posterior as that of a law for each row, or None if it is to run whole.

    The two are the same posterior, where both can be had. Row by row is quicker for many rows, and
    takes every option.
    """
    obstacle = _obstacle(data, settings, sampling)
    if obstacle is None and (len(data) < MANY_ROWS or _has_deterministic_sites(data, settings)):
        return None
    try:
        posterior = sampling.posterior(data, settings)
    except sites.NeedsAWholeRun as need:
        if obstacle:
            message = f"{need.args[0]}, so the program must be run whole, and such a run {obstacle}"
            raise ValueError(message) from None
        return None
    estimate = posterior.estimate
    determined = estimate.converged and not (estimate.by_prior or estimate.local.undetermined.any())
    return posterior if obstacle or determined else None


def _has_deterministic_sites(data: Any, settings: Settings) -> bool:
    with sites.in_double_precision():
        program = bound_to(settings.model, data, settings.covariates, settings.nan_policy)
        return any(site["type"] == "deterministic" for site in program.sites().values())


def _obstacle(data: Any, settings: Settings, sampling: Sampling) -> str | None:
    """Return why a program cannot be run whole, if it cannot."""
    defaults = vars(Settings()) | vars(Sampling())
    given = vars(settings) | vars(sampling)
    for name, value in given.items():
        unchanged = type(value) is type(defaults[name]) and value == defaults[name]
        if name not in _ACCEPTED_OPTIONS and not unchanged and (name, value) != ("serial", False):
            return f"takes no {name.removesuffix('_below').removesuffix('_above')}="
    if dask.is_dask_collection(data) or dask.is_dask_collection(settings.covariates):
        return f"takes rows in memory, and at most {MOST_ROWS:,}"
    if len(data) > MOST_ROWS:
        return f"takes at most {MOST_ROWS:,} rows, and there are {len(data):,}"
    return None


def bound_to(model: Any, data: Any, covariates: Any, nan_policy: str = "raise") -> BoundProgram:
    """Return a program with its table, less any rows with gaps that are to be left out."""
    import pandas as pd

    y = np.squeeze(np.asarray(as_pandas(data)))
    if y.ndim != 1 or y.dtype.kind not in "biuf":
        raise ValueError("data must be one column of numbers: the response")
    table = pd.DataFrame(index=range(len(y))) if covariates is None else as_pandas(covariates)
    if isinstance(table, Mapping):
        table = pd.DataFrame(table)
    table = table.rename(columns=str) if is_frame(table) and table.ndim == 2 else np.asarray(table)
    if len(table) != len(y):
        raise ValueError(f"data has {len(y):,} rows, and covariates {len(table):,}")
    indexed = isinstance(data, pd.Series) and isinstance(covariates, pd.DataFrame)
    if indexed and not data.index.equals(covariates.index):
        raise ValueError("data and covariates have different indexes: align them first")
    y = y.astype(int) if y.dtype.kind == "b" else y
    gaps = np.isnan(y) | _gaps_that_matter(model, table, y)
    if gaps.any() and nan_policy != "omit":
        raise ValueError(
            f"row {gaps.argmax():,} has a missing value: give nan_policy='omit' to leave such out"
        )
    return BoundProgram.of(model.law, model.response, table[~gaps], y[~gaps])


def _gaps_that_matter(model: Any, table: Any, y: Array) -> Array:
    """Return the rows with a gap in some column without which the program does not run."""
    if isinstance(table, np.ndarray):
        return np.isnan(table.reshape(len(y), -1)).sum(axis=1) > 0
    needed = []
    complete = ~np.isnan(y) & table.notna().all(axis=1).to_numpy()
    rows = complete if complete.any() else ~np.isnan(y)
    for name in table.columns[table.isna().any()]:
        try:
            BoundProgram.of(model.law, model.response, table.drop(columns=name)[rows], y[rows])
        except Exception:  # whatever the user's code raises
            needed.append(name)
    return np.asarray(table[needed].isna().any(axis=1))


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
        facts = _facts(settings, run, values, stats) | {"left_out": len(data) - len(run.kept)}
        groups = {
            "/": xr.Dataset(attrs=stamp("posterior") | facts),
            "posterior": _dataset(values).assign_attrs(facts),
            "sample_stats": _dataset(stats),
        }
        extras = extras.settled(stats["lp"].size * len(run.kept), True)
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


def _facts(
    settings: Settings, run: WholeRun, values: dict[str, Array], stats: dict[str, Array]
) -> dict[str, Any]:
    """Return the result's attributes, and warn of any doubts."""
    numbers = np.dstack([each.reshape(*each.shape[:2], -1) for each in values.values()])
    mixed = mixing(numbers[..., np.ptp(numbers, axis=(0, 1)) > 0])
    notes = sampler_notes(mixed, stats)
    warn_of(notes)
    return {
        "inference_library": "mmd_scale",
        "inference_library_version": __version__,
        "model": settings.model.label,
        "method": "mcmc",
        "sampler": "NumPyro's NUTS",
        "loss": "likelihood",
        "alpha": run.power * int(run.kept.sum()),
        "n": len(run.kept),
        "contamination": round(1 - float(run.kept.mean()), 12),
        "seed": int(settings.seed),
        "r_hat": mixed.r_hat,
        "ess_bulk": mixed.ess_bulk,
        "notes": "\n".join(each.text for each in notes),
        "note_codes": " ".join(each.code for each in notes),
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
        log_likelihoods, new, _ = np.stack(
            [runner.by_row(each, k) for k, each in enumerate(chains)], axis=1
        )
        if extras.predictive:
            by_row["posterior_predictive"] = new
        if extras.log_likelihood:
            rng = np.random.default_rng([runner.seed, 0x99])
            by_row["log_likelihood"] = pointwise.floored(
                log_likelihoods, program.observed, (~run.kept).sum(), rng
            )
    if extras.log_prior:
        groups["log_prior"] = _dataset(jax.vmap(jax.vmap(program.log_priors))(values))
    if extras.prior_predictive:
        keys = jax.random.split(runner.key(0x9B), runner.draws)
        drawn, new = jax.vmap(functools.partial(_with_a_response, program, {}))(keys)
        groups["prior"] = _dataset({name: each[None] for name, each in drawn.items()})
        by_row["prior_predictive"] = np.asarray(new)[None]
    if not by_row:
        return groups
    return groups | pointwise.datasets(program.response, program.observed, by_row)


def _with_a_response(program: BoundProgram, values: Any, key: Any) -> tuple[Any, Any]:
    """Return the sites' values, of which the prior draws any that are not given, and a response."""
    import jax

    for_the_sites, for_the_response = jax.random.split(key)
    drawn, law = program.at(values, for_the_sites)
    return drawn, law.sample(for_the_response)


def is_of_a_whole_run(draws: Any) -> bool:
    """Return whether some draws are those of a program that was run whole."""
    return bool(draws.attrs.get("sampler") == "NumPyro's NUTS")


def observed(model: Any, data: Any, covariates: Any) -> Array:
    """Return what the response's site observes in the rows without gaps."""
    with sites.in_double_precision():
        return bound_to(model, data, covariates, "omit").observed


def new_responses(
    posterior: Any, model: Any, covariates: Any, seed: int, data: Any = None
) -> Array:
    """Return a draw of the response's site for each draw and each row, as (chain, draw, row)."""
    import jax

    if not hasattr(model, "response"):
        raise ValueError("the model is a program of yours, which is code: pass it again as model=")
    with sites.in_double_precision():
        if data is None:
            program = bound_to(model, np.ones(len(covariates)), covariates)
        else:
            program = bound_to(model, data, covariates, "omit")
        program.check_indices()
        latent = [name for name, site in program.sites().items() if sites.is_latent(site)]
        values = {name: posterior[name].values for name in latent if name != model.response}
        shape = posterior.sizes["chain"], posterior.sizes["draw"]
        keys = jax.random.split(jax.random.key(seed), shape)
        draw = jax.vmap(jax.vmap(functools.partial(_with_a_response, program)))
        return np.asarray(draw(values, keys)[1])
