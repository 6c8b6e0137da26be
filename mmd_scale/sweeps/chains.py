"""A store of one data set's posterior, as many chains in batches."""

from __future__ import annotations

import functools
import json
from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.engine.posterior.base import Posterior
from mmd_scale.engine.posterior.draws import Draws
from mmd_scale.engine.posterior.sampling import MOST_DRAWS
from mmd_scale.files.source import Source
from mmd_scale.inference.diagnostics import Mixing, mixing
from mmd_scale.notes import note, warn_of
from mmd_scale.results.tree import attributes, own_axes
from mmd_scale.runtime import execution
from mmd_scale.runtime.process import borrowed_settings
from mmd_scale.store import format
from mmd_scale.store.grid import Batch, Grid, Layout, Variable
from mmd_scale.sweeps.config import DataJob
from mmd_scale.types import Array

_CHAINS_TO_A_BATCH = 16


def pilot(job: DataJob, source: Source) -> Draws:
    """A few chains, which settle the sampler. Any worker can then run any other chain."""
    with borrowed_settings(), execution.streaming():
        posterior = job.sampling(4).posterior(source.data, job.settings(job.seed, source))
        return Draws.of(posterior, 4, min(job.draws, 500))


def _earlier(location: str) -> dict[str, Any] | None:
    """The attributes of a store of chains that an earlier revision began."""
    metadata = format.root(location)
    facts = metadata["attributes"] if metadata and format.committed(metadata) else {}
    old = facts.get("kind") == "chains" and facts.get("revision", 1) < format.REVISION
    return facts if old else None


def resumed(job: DataJob, location: str) -> DataJob:
    """All the chains of a store have one bandwidth, even where the rule for it has changed."""
    facts = _earlier(location)
    return job.model_copy(update={"bandwidth": facts["bandwidth"]}) if facts else job


def portable(posterior: Posterior) -> Posterior:
    """Without the rows in the user's units. The sampler holds the points that it needs."""
    found, problem = posterior.found, posterior.found.problem
    light = replace(problem, data=replace(problem.data, parts=[], pilot=None, runs=None))
    return replace(posterior, found=replace(found, problem=light))


def parameter_variables(
    drawn: Draws, leading: tuple[str, ...]
) -> tuple[dict[str, Variable], dict[str, Array]]:
    problem = drawn.posterior.found.problem
    variables = {
        f"posterior/{p.name}": Variable((*leading, "chain", "draw", *p.dims))
        for p, _ in problem.space.free
    }
    return variables, own_axes(problem.space, problem.data.columns)


def stored_settings(job: DataJob, drawn: Draws) -> dict[str, Any]:
    settings = job.recorded()
    settings["data"] = {"columns": drawn.posterior.found.problem.data.columns}
    return settings


def chains_layout(job: DataJob, drawn: Draws, source: Source) -> Layout:
    variables, others = parameter_variables(drawn, ())
    variables |= {
        f"sample_stats/{name}": Variable(("chain", "draw")) for name in drawn.chains.stats
    }
    problem, settings = drawn.posterior.found.problem, stored_settings(job, drawn)
    settings["data"]["rows"] = problem.data.count
    skipped = ("r_hat", "ess_bulk", "notes", "note_codes", "passes")
    facts = {key: value for key, value in attributes(drawn).items() if key not in skipped}
    run = min(_CHAINS_TO_A_BATCH, max(1, 2**22 // (job.draws * problem.space.size)))
    axes, others["draw"] = {"chain": np.arange(job.chains)}, np.arange(job.draws)
    return Layout(
        *("chains", axes, others, run, variables, settings, {"chain": "chains"}, facts),
        fingerprint=fingerprint(source.data, source.covariates, source.options),
        had_this_data=functools.partial(_had_this_estimate, drawn),
    )


def _had_this_estimate(drawn: Draws, location: str, attributes: dict[str, Any]) -> bool:
    """Return whether a store from before fingerprints has the estimate of these rows."""
    found, stored = drawn.posterior.found, json.loads(attributes["estimate"])
    model = found.problem.model
    now = np.r_[found.theta, model.units.centre, model.units.bandwidth]
    allowed = 1e-9 * (1 + np.abs(now))
    if _earlier(location):  # its numerics differ a little, and a regression's units too
        allowed[: len(found.theta)] += 0.25 * np.sqrt(np.diag(found.covariance))
        allowed[: len(found.theta)] += np.abs(found.theta) * bool(model.coefficients)
    return len(stored) == len(now) and bool((np.abs(stored - now) <= allowed).all())


def run_chains(posterior: Posterior, draws: int, grid: Grid, batch: Batch) -> int:
    with execution.serial():
        chains = posterior.run(batch.last_values, draws)
    values = Draws(posterior, chains, Mixing(np.nan, np.nan, 0)).values()
    named = {f"posterior/{name}": value for name, value in values.items()}
    named |= {f"sample_stats/{name}": value for name, value in chains.stats.items()}
    grid.write(batch, named, [""] * len(batch.last))
    return 0


def stored_mixing(tree: Any) -> tuple[Any, dict[str, float]]:
    """As many of the stored chains as fit in memory, and how well they mix. Warns if poorly."""
    posterior = tree["posterior"].to_dataset()
    each = sum(variable[0].size for variable in posterior.values())
    posterior = posterior.isel(chain=slice(max(MOST_DRAWS // 10 // each, 4))).compute()
    if "acceptance_rate" not in tree.get("sample_stats", ()):
        return posterior, {}
    found = mixing(np.dstack([v.values.reshape(*v.shape[:2], -1) for v in posterior.values()]))
    if found.poor:
        warn_of([note("poor-mixing", r_hat=found.r_hat, ess=found.ess_bulk)])
    return posterior, {"r_hat": found.r_hat, "ess_bulk": found.ess_bulk}
