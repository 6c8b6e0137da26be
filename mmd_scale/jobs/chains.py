"""A store of one data set's posterior, as many chains in batches."""

from __future__ import annotations

import functools
import json
from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.files.source import Source
from mmd_scale.inference.diagnostics import Mixing, mixing
from mmd_scale.jobs.config import DataJob
from mmd_scale.notes import note, warn_of
from mmd_scale.posterior.base import Posterior
from mmd_scale.posterior.draws import Draws
from mmd_scale.posterior.sampling import MOST_DRAWS
from mmd_scale.results.tree import attributes, drawn_layout
from mmd_scale.runtime import execution
from mmd_scale.runtime.process import borrowed_settings
from mmd_scale.store import format
from mmd_scale.store.grid import Batch, Grid, Layout, Variable
from mmd_scale.types import Array

# The most chains of one task. Larger tasks cost less to schedule, and lose more work to a kill.
_CHAINS_TO_A_BATCH = 16
_NUMBERS_TO_A_BATCH = 2**22  # the most that one task's draws may hold, which take 32 MB
_R_HAT_CHAINS = 4  # the number of chains that R-hat customarily takes
_TUNING_DRAWS = 500  # of each chain of the tuning run: half the default length
# A stored estimate is of the same rows if it is within this relative error, which is rounding.
_ROUNDING = 1e-9
# If an earlier revision made it, it may differ by this many standard errors more: a rule of thumb.
_REVISION_TOLERANCE = 0.25
# The most drawn numbers that are diagnosed. A tenth of the limit leaves room for working copies.
_MOST_DIAGNOSED = MOST_DRAWS // 10


def tuning_run(job: DataJob, source: Source) -> Draws:
    """Return a few short chains that tune the sampler, so that any worker can run any chain."""
    with borrowed_settings(), execution.streaming():
        settings = job.settings(job.seed, source)
        posterior = job.sampling(_R_HAT_CHAINS).posterior(source.data, settings)
        return Draws.of(posterior, _R_HAT_CHAINS, min(job.draws, _TUNING_DRAWS))


def _outdated_attributes(location: str) -> dict[str, Any] | None:
    """Return the attributes of a store of chains that an earlier revision began, or else None."""
    metadata = format.root(location)
    facts = metadata["attributes"] if metadata and format.committed(metadata) else {}
    is_earlier = facts.get("kind") == "chains" and facts.get("revision", 1) < format.REVISION
    return facts if is_earlier else None


def resumed(job: DataJob, location: str) -> DataJob:
    """Return the job, with the defaults of any earlier ``format.REVISION`` that began the store.

    All the chains of a store must be of one posterior, even where the defaults have changed.
    """
    facts = _outdated_attributes(location)
    if not facts:
        return job
    rules = {"estimate_contamination": bool(job.estimate_contamination), "tails": "trim"}
    if facts.get("metric", "response") == "response":  # its chains are of the MMD loss's posterior
        rules["metric"] = "response"
    if facts.get("revision", 1) < 3:  # such a store keeps the bandwidth that it was begun with
        rules["bandwidth"] = facts["bandwidth"]
    return job.model_copy(update=rules)


def portable(posterior: Posterior) -> Posterior:
    """Return the posterior without the rows in the user's units, so that it is cheap to send.

    The sampler holds the points that it needs.
    """
    estimate, problem = posterior.estimate, posterior.estimate.problem
    without_rows = replace(problem, data=replace(problem.data, parts=[], pilot=None, runs=None))
    return replace(posterior, estimate=replace(estimate, problem=without_rows))


def parameter_variables(
    drawn: Draws, leading: tuple[str, ...]
) -> tuple[dict[str, Variable], dict[str, Array]]:
    """Return the store's variable for each free parameter, and the parameters' own coordinates.

    ``leading`` names the dimensions that come before chain and draw.
    """
    problem = drawn.posterior.estimate.problem
    dims, axes = drawn_layout(problem.reported_space, problem.model, problem.data.columns)
    variables = {
        f"posterior/{k}": Variable((*leading, "chain", "draw", *v)) for k, v in dims.items()
    }
    return variables, axes


def stored_settings(job: DataJob, drawn: Draws) -> dict[str, Any]:
    """Return the settings that a store records, with column names in place of the data table."""
    settings = job.recorded()
    settings["data"] = {"columns": drawn.posterior.estimate.problem.data.columns}
    return settings


def chains_layout(job: DataJob, drawn: Draws, source: Source) -> Layout:
    """Return the layout of a store of chains, with the variables of the tuning run ``drawn``."""
    variables, coordinates = parameter_variables(drawn, ())
    variables |= {
        f"sample_stats/{name}": Variable(("chain", "draw")) for name in drawn.chains.stats
    }
    problem, settings = drawn.posterior.estimate.problem, stored_settings(job, drawn)
    settings["data"]["rows"] = problem.data.count
    of_the_tuning_run = ("r_hat", "ess_bulk", "notes", "note_codes", "passes")
    facts = {key: value for key, value in attributes(drawn).items() if key not in of_the_tuning_run}
    chains_that_fit = max(1, _NUMBERS_TO_A_BATCH // (job.draws * problem.space.size))
    batch_size = min(_CHAINS_TO_A_BATCH, chains_that_fit)
    coordinates["draw"] = np.arange(job.draws)
    return Layout(
        kind="chains",
        axes={"chain": np.arange(job.chains)},
        others=coordinates,
        batch_size=batch_size,
        variables=variables,
        settings=settings,
        growing={"chain": "chains"},
        attributes=facts,
        fingerprint=fingerprint(source.data, source.covariates, source.options),
        had_this_data=functools.partial(_had_this_estimate, drawn),
    )


def _had_this_estimate(drawn: Draws, location: str, attributes: dict[str, Any]) -> bool:
    """Return whether a store from before fingerprints has the estimate of these rows."""
    estimate, stored = drawn.posterior.estimate, json.loads(attributes["estimate"])
    model = estimate.problem.model
    current = np.r_[estimate.theta, model.units.centre, model.units.bandwidth]
    tolerance = _ROUNDING * (1 + np.abs(current))
    if _outdated_attributes(location):
        of_theta = slice(len(estimate.theta))
        tolerance[of_theta] += _REVISION_TOLERANCE * np.sqrt(np.diag(estimate.covariance))
        if model.coefficient_count:  # a regression's theta was in other units then
            tolerance[of_theta] += np.abs(estimate.theta)
    return len(stored) == len(current) and bool((np.abs(stored - current) <= tolerance).all())


def run_chains(posterior: Posterior, draws: int, grid: Grid, batch: Batch) -> int:
    """Run one batch of chains and store it. Return the number that failed, which is always 0."""
    with execution.serial():
        chains = posterior.run(batch.last_values, draws)
    not_diagnosed = Mixing(np.nan, np.nan, 0)  # ``stored_mixing`` judges the batches together
    values = Draws(posterior, chains, not_diagnosed).values()
    by_path = {f"posterior/{name}": value for name, value in values.items()}
    by_path |= {f"sample_stats/{name}": value for name, value in chains.stats.items()}
    grid.write(batch, by_path, [""] * batch.cell_count)
    return 0


def stored_mixing(tree: Any) -> tuple[Any, dict[str, float]]:
    """Return as many stored chains as fit in memory, and their worst R-hat and bulk ESS.

    Warn if they mix poorly. Draws that are not Markov chains get an empty dict of diagnostics.
    """
    posterior = tree["posterior"].to_dataset()
    values_per_chain = sum(variable[0].size for variable in posterior.values())
    chain_count = max(_MOST_DIAGNOSED // values_per_chain, _R_HAT_CHAINS)
    posterior = posterior.isel(chain=slice(chain_count)).compute()
    if "acceptance_rate" not in tree.get("sample_stats", ()):
        return posterior, {}
    by_chain_and_draw = [v.values.reshape(*v.shape[:2], -1) for v in posterior.values()]
    diagnostics = mixing(np.dstack(by_chain_and_draw))
    if diagnostics.poor:
        warn_of([note("poor-mixing", r_hat=diagnostics.r_hat, ess=diagnostics.ess_bulk)])
    return posterior, {"r_hat": diagnostics.r_hat, "ess_bulk": diagnostics.ess_bulk}
