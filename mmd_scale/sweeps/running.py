"""Many chains, and a refit, as plain functions. The flows give them a cluster and a log."""

from __future__ import annotations

import contextlib
import errno
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from mmd_scale.errors import CellsFailed
from mmd_scale.files.source import opened
from mmd_scale.notes import Note, note, warn_of
from mmd_scale.runtime import execution, locations
from mmd_scale.store import format
from mmd_scale.store import grid as grids
from mmd_scale.store.grid import Batch, Grid
from mmd_scale.store.lease import Lease, writing
from mmd_scale.sweeps import chains as posteriors
from mmd_scale.sweeps.config import DataJob, RefitJob
from mmd_scale.sweeps.file_summaries import FileSummaries
from mmd_scale.sweeps.history import Entry

#: The paths that workers must reach, under the advice to give if they cannot.
Needs = Mapping[str, Sequence[str]]


class Runner:
    """Does a job's work in this process."""

    def connect(self, stack: contextlib.ExitStack, needs: Needs) -> None:
        """Reach any workers, for as long as the stack is open. A later call only checks needs."""

    def run(
        self,
        work: Callable[[Batch], int],
        grid: Grid,
        batches: Iterator[Batch],
        cells: int,
        needs: Needs,
    ) -> None:
        """Run ``work``, which computes and stores one batch, on every batch."""
        jobs = [(batch,) for batch in batches]
        if jobs:
            execution.map_reduce("batches", work, jobs, sum)

    def log(self, notes: list[Note]) -> None:
        """Record some doubts in any log."""


@contextlib.contextmanager
def leased(out: str, overwrite: bool = False) -> Iterator[Lease]:
    """Yield the writer's lease on a store, or with ``overwrite`` on the one that replaces it."""
    location = locations.absolute(out)
    format.root(location)
    try:
        with writing(location) as held, held.anew(overwrite) as lease:
            yield lease
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"the disk is full ({error.strerror}) at {out}. Finished cells are safe: make room, "
            "and the same command resumes"
        ) from None


def warn_of_mixed_revisions(runner: Runner, store: str, once: bool = False) -> None:
    """Warn if the store has cells of an earlier revision; with ``once``, only if all are."""
    earlier, current = grids.revisions(store)
    if earlier and not (once and current):
        mixed = [note("mixed-revisions", count=earlier)]
        runner.log(mixed)
        warn_of(mixed)


def chains(runner: Runner, job: DataJob, out: str, overwrite: bool) -> str:
    """Sample the chains that a store lacks, and return its location."""
    with contextlib.ExitStack() as stack:
        lease = stack.enter_context(leased(out, overwrite))
        source = stack.enter_context(opened(job.data.path, job.request))
        runner.connect(stack, source.needs)
        pilot = posteriors.pilot(posteriors.resumed(job, lease.store), source)
        warn_of(pilot.notes)
        layout = posteriors.chains_layout(job, pilot, source)
        count = grids.remaining(lease.store, layout)
        grid = Grid.prepared(lease, layout)
        if count:
            warn_of_mixed_revisions(runner, lease.store)
        posterior = posteriors.portable(pilot.posterior)
        work = functools.partial(posteriors.run_chains, posterior, job.draws, grid)
        runner.run(work, grid, grids.pending(lease.store, layout), count, source.needs)
        left = grids.remaining(lease.store, layout)
    if left:
        raise CellsFailed(f"{left:,} chains failed: see status/error in {out}")
    return locations.absolute(out)


def refit(runner: Runner, job: RefitJob, out: str, accept_drift: bool = False) -> Entry:
    """Append an entry to a history, stamped with the time in UTC, and return it.

    Files that have drifted are left out of the fit, until a run is told to ``accept_drift``.
    """
    with contextlib.ExitStack() as stack:
        lease, now = stack.enter_context(leased(out)), time.time_ns() // 1000
        runner.connect(stack, {})
        entry, files = Entry(job, None), None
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
        layout, values = entry.stored(now, lease.store)
        grid = Grid.prepared(lease, layout)
        warn_of_mixed_revisions(runner, lease.store, once=True)
        for batch in grids.pending(lease.store, layout):
            grid.write(batch, values, [""])
    return entry
