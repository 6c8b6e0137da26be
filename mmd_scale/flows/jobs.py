"""The Prefect flows. Their parameters are paths and addresses, and never a secret."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any

from prefect import Flow
from prefect.artifacts import create_table_artifact

from mmd_scale.errors import CellsFailed
from mmd_scale.flows import batches
from mmd_scale.jobs import running
from mmd_scale.jobs.config import DataJob, RefitJob, Sweep
from mmd_scale.monitoring import refits
from mmd_scale.monitoring.history import DRIFT, FILES
from mmd_scale.runtime import locations
from mmd_scale.store import grid as grids
from mmd_scale.sweeps import cells
from mmd_scale.sweeps.plan import Plan

_MOST_ARTIFACT_ROWS = 1000  # a round limit, which keeps a table small for Prefect's database


class _CheckedFlow(Flow[..., str]):
    """Refuses a secret in an address before Prefect's server gets it as a parameter."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, str):
                locations.refuse_secrets(value)
        return super().__call__(*args, **kwargs)


def _flow(function: Callable[..., str]) -> _CheckedFlow:
    return _CheckedFlow(function, name=f"mmd-scale-{function.__name__}", persist_result=False)


@_flow
def sweep(config: str, out: str, scheduler: str | None = None, overwrite: bool = False) -> str:
    """Run, resume or grow the sweep of a TOML file, and return the store's location."""
    plan = Plan.of(Sweep.load(config, out))
    with running.leased(out, overwrite) as lease:
        layout = plan.layout
        grid = grids.Grid.prepared(lease, layout)
        missing_cells = grids.remaining(lease.store, layout)
        if missing_cells:
            runner = batches.OnACluster(plan.config.cluster, scheduler)
            running.warn_of_mixed_revisions(runner, lease.store)
            data = plan.config.data
            # A pattern such as *.csv does not exist as a path, so workers cannot be checked for it.
            paths = [data.path] if data and locations.exists(data.path) else []
            needs = {"put the data where every worker can read it": paths}
            work = functools.partial(cells.run_batch, plan, grid)
            with contextlib.ExitStack() as stack:
                runner.connect(stack, needs)
                runner.run(work, grid, grids.pending(lease.store, layout), missing_cells, needs)
        failed_cells = grids.remaining(lease.store, layout)
    _conclude(locations.absolute(out), failed_cells)
    return locations.absolute(out)


def _conclude(store: str, failed_cells: int) -> None:
    """Publish the table of root-mean-square errors to Prefect, and raise if any cells failed."""
    from mmd_scale.sweeps.tables import Errors

    tables = Errors(store)
    main = tables.main_table().reset_index().head(_MOST_ARTIFACT_ROWS).astype(object)
    rows = main.where(main.notna(), None).to_dict("records")
    create_table_artifact(rows, "mmd-scale-rmse", "Root-mean-square error of each estimator")
    if failed_cells:
        message = f"{failed_cells:,} cells failed, and the rest are stored."
        first_failure = tables.failures().reset_index().head(1)  # empty if none has a reason
        for epsilon, n, seed, reason in first_failure.itertuples(index=False):
            message += f" At epsilon {epsilon}, n {n}, seed {seed}: {reason}"
        raise CellsFailed(message)


@_flow
def chains(config: str, out: str, scheduler: str | None = None, overwrite: bool = False) -> str:
    """Sample one data set with many chains, a batch to a task. It resumes, and can add chains."""
    job = DataJob.load(config, out)
    return running.chains(batches.OnACluster(job.cluster, scheduler), job, out, overwrite)


@_flow
def refit(
    config: str,
    out: str,
    scheduler: str | None = None,
    fail_on_drift: bool = False,
    accept_drift: bool = False,
) -> str:
    """Append the posterior of the data as it is now to a store, stamped with the time in UTC.

    With ``fail_on_drift``, drift fails the flow once the entry is stored. ``accept_drift`` takes
    in the files that have drifted so far.
    """
    job = RefitJob.load(config, out)
    if (fail_on_drift or accept_drift) and not job.drift:
        raise ValueError("fail_on_drift and accept_drift need drift = true in the configuration")
    runner = batches.OnACluster(job.cluster, scheduler, optional=True)
    facts = refits.refit(runner, job, out, accept_drift).facts
    if "drift_statistic" in facts:
        row = {key: facts[key] for key in (*DRIFT, "drift_in", *FILES)}
        create_table_artifact([row], "mmd-scale-drift", "The new rows against the reference")
    rows = json.loads(facts.get("drift_by_column", "[]"))
    if rows:
        create_table_artifact(rows, "mmd-scale-drift-by-column", "Each column, clearest first")
    if fail_on_drift and facts.get("drift_in"):
        raise RuntimeError(f"drift in {facts['drift_in']}")
    return locations.absolute(out)
