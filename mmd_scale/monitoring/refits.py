"""One refit of a folder, as a plain function."""

from __future__ import annotations

import contextlib
import time

from mmd_scale.files.source import opened
from mmd_scale.jobs.config import RefitJob
from mmd_scale.jobs.running import Runner, leased, warn_of_mixed_revisions
from mmd_scale.monitoring.file_summaries import FileSummaries
from mmd_scale.monitoring.history import RefitRecord
from mmd_scale.store import grid as grids
from mmd_scale.store.grid import Grid


def refit(runner: Runner, job: RefitJob, out: str, accept_drift: bool = False) -> RefitRecord:
    """Append an entry to a history, stamped with the time in UTC, and return it.

    Files that have drifted are left out of the fit, until a run is told to ``accept_drift``.
    """
    with contextlib.ExitStack() as stack:
        lease = stack.enter_context(leased(out))
        microseconds = time.time_ns() // 1000
        runner.connect(stack, {})
        entry = RefitRecord(job, None)
        files = None
        if job.drift or job.incremental:
            files = FileSummaries.of(job, lease.store)
            entry = entry.with_files(lease.store, files, accept_drift)
        if job.posterior and job.incremental:
            assert files
            entry = entry.from_summaries(files)
        elif job.posterior:
            only = entry.files_to_fit(files) if files else ()
            entry = entry.with_inputs(only)
            if not entry.repeats(lease.store):
                source = stack.enter_context(opened(job.data.path, job.request, only))
                runner.connect(stack, source.needs)
                entry = entry.with_posterior(source, lease.store)
        runner.log(entry.notes)
        layout, values = entry.stored(microseconds, lease.store)
        grid = Grid.prepared(lease, layout)
        warn_of_mixed_revisions(runner, lease.store, once=True)
        for batch in grids.pending(lease.store, layout):
            grid.write(batch, values, [""])
    return entry
