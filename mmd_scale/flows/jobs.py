"""The flows. Their parameters are paths and addresses, and never a secret."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator

from prefect import flow, get_run_logger
from prefect.artifacts import create_table_artifact

from mmd_scale.errors import CellsFailed
from mmd_scale.files.source import opened
from mmd_scale.flows import batches
from mmd_scale.notes import doubts, note, warn_of
from mmd_scale.runtime import cluster, locations
from mmd_scale.store import format
from mmd_scale.store import grid as grids
from mmd_scale.store.lease import Lease, writing
from mmd_scale.sweeps import cells
from mmd_scale.sweeps import chains as posteriors
from mmd_scale.sweeps.config import Cluster, DataJob, RefitJob, Sweep
from mmd_scale.sweeps.history import DRIFT, FILES, Entry
from mmd_scale.sweeps.plan import Plan


@contextlib.contextmanager
def _lease_store(out: str, overwrite: bool = False) -> Iterator[Lease]:
    """Yield the writer's lease on a store, which is cleared first if ``overwrite`` is set."""
    location = locations.absolute(out)
    format.root(location)
    with batches.explaining_a_full_disk(out), writing(location) as lease:
        if overwrite:
            format.clear(lease.store)
        yield lease


@flow(name="mmd-scale-sweep", persist_result=False)
def sweep(config: str, out: str, scheduler: str | None = None, overwrite: bool = False) -> str:
    """Run, resume or grow the sweep of a TOML file, and return the store's location."""
    plan = Plan.of(Sweep.load(config, out))
    with _lease_store(out, overwrite) as lease:
        grid, layout = grids.Grid.prepared(lease, plan.layout), plan.layout
        if count := grids.remaining(lease.store, layout):
            _warn_of_mixed_revisions(lease.store)
            data = plan.config.data
            paths = [data.path] if data and locations.exists(data.path) else []  # no glob
            needs = {"put the data where every worker can read it": paths}
            with batches.connected(plan.config.cluster, scheduler) as client:
                work = functools.partial(cells.run_batch, plan, grid)
                batches.run(client, work, grid, grids.pending(lease.store, layout), count, needs)
        _conclude(lease.store, grids.remaining(lease.store, layout))
    return lease.store


def _warn_of_mixed_revisions(store: str, once: bool = False) -> None:
    """Warn if the store has cells of an earlier revision; with ``once``, only if all are."""
    earlier, current = grids.revisions(store)
    if earlier and not (once and current):
        mixed = note("mixed-revisions", count=earlier)
        get_run_logger().warning("%s", mixed.text)
        warn_of([mixed])


def _conclude(store: str, left: int) -> None:
    """Publish the table of RMSEs to Prefect, and raise if any cells are ``left`` unfinished."""
    from mmd_scale.sweeps.tables import Errors

    tables = Errors(store)
    main = tables.main_table().reset_index().head(1000).astype(object)
    rows = main.where(main.notna(), None).to_dict("records")
    create_table_artifact(rows, "mmd-scale-rmse", "Root-mean-square error of each estimator")
    if left:
        failures = tables.failures().reset_index().head(1).itertuples(index=False)
        first = "".join(f" At epsilon {e}, n {n}, seed {s}: {why}" for e, n, s, why in failures)
        raise CellsFailed(f"{left:,} cells failed, and the rest are stored.{first}")


@flow(name="mmd-scale-chains", persist_result=False)
def chains(config: str, out: str, scheduler: str | None = None, overwrite: bool = False) -> str:
    """Sample one data set with many chains, a batch to a task. It resumes, and can add chains."""
    job = DataJob.load(config, out)
    with (
        _lease_store(out) as lease,
        opened(job.data.path, job.request) as source,
        batches.connected(job.cluster, scheduler) as client,
    ):
        cluster.check(client, source.needs)
        pilot = posteriors.pilot(job if overwrite else posteriors.resumed(job, lease.store), source)
        warn_of(pilot.notes)
        if overwrite:
            format.clear(lease.store)
        layout = posteriors.chains_layout(job, pilot, source)
        count = grids.remaining(lease.store, layout)
        grid = grids.Grid.prepared(lease, layout)
        if count:
            _warn_of_mixed_revisions(lease.store)
        posterior = posteriors.portable(pilot.posterior)
        work = functools.partial(posteriors.run_chains, posterior, job.draws, grid)
        batches.run(client, work, grid, grids.pending(lease.store, layout), count, source.needs)
        if left := grids.remaining(lease.store, layout):
            raise CellsFailed(f"{left:,} chains failed: see status/error in {out}")
    return lease.store


@flow(name="mmd-scale-refit", persist_result=False)
def refit(config: str, out: str, scheduler: str | None = None) -> str:
    """Append the posterior of the data as it is now to a store, stamped with the time in UTC."""
    job = RefitJob.load(config, out)
    with contextlib.ExitStack() as stack:
        lease, now = stack.enter_context(_lease_store(out)), time.time_ns() // 1000
        source = (
            None if job.incremental else stack.enter_context(opened(job.data.path, job.request))
        )
        if scheduler or job.cluster != Cluster():
            client = stack.enter_context(batches.connected(job.cluster, scheduler))
            cluster.check(client, source.needs if source else {})
        entry = (
            Entry.of(job, source, lease.store) if source else Entry.incremental(job, lease.store)
        )
        for doubt in doubts(entry.notes):
            get_run_logger().warning("%s", doubt.text)
        layout, values = entry.stored(now, lease.store)
        grid = grids.Grid.prepared(lease, layout)
        _warn_of_mixed_revisions(lease.store, once=True)
        for batch in grids.pending(lease.store, layout):
            grid.write(batch, values, [""])
    if DRIFT[0] in entry.facts:
        row = {key: entry.facts[key] for key in (*DRIFT, *FILES)}
        create_table_artifact([row], "mmd-scale-drift", "The new rows against the reference")
    return lease.store
