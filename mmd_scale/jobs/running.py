"""The ``Runner``, which does a job's work, and the job that samples many chains.

Under Prefect, a subclass in ``flows`` adds a cluster and a log.
"""

from __future__ import annotations

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from mmd_scale.errors import CellsFailed
from mmd_scale.files.source import opened
from mmd_scale.jobs import chains as chain_store
from mmd_scale.jobs.config import DataJob
from mmd_scale.notes import Note, note, warn_of
from mmd_scale.runtime import execution, locations
from mmd_scale.store import format
from mmd_scale.store import grid as grids
from mmd_scale.store.grid import Batch, Grid
from mmd_scale.store.lease import Lease, writing

#: The paths that workers must reach. Each key is the advice to give if they cannot reach its paths.
Needs = Mapping[str, Sequence[str]]


class Runner:
    """Does a job's work in this process."""

    def connect(self, stack: contextlib.ExitStack, needs: Needs) -> None:
        """Connect to any workers until the stack closes, and check that they reach their ``needs``.

        This runner has no workers, and so does nothing.
        """

    def run(
        self,
        work: Callable[[Batch], int],
        grid: Grid,
        batches: Iterator[Batch],
        cells: int,
        needs: Needs,
    ) -> None:
        """Run ``work``, which computes and stores one batch, on every batch.

        ``work`` returns how many of its cells failed, and ``grid`` is the store that it writes to.
        ``cells`` is the total for a progress bar, and ``needs`` is as for ``connect``.
        """
        jobs = [(batch,) for batch in batches]
        if jobs:
            execution.map_reduce("batches", work, jobs, sum)

    def log(self, notes: list[Note]) -> None:
        """Record notes in the log of the run. This runner has no log, and so does nothing."""


@contextlib.contextmanager
def leased(out: str, overwrite: bool = False) -> Iterator[Lease]:
    """Yield the writer's lease on a store, or with ``overwrite`` on the one that replaces it."""
    location = locations.absolute(out)
    format.root(location)  # to refuse a location that is no store before a lease is taken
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
    """Warn if the store has cells that were computed under an earlier ``format.REVISION``.

    With ``once`` there is no warning after the first cell of the current revision is stored.
    """
    earlier, current = grids.revisions(store)
    if earlier and not (once and current):
        mixed = [note("mixed-revisions", count=earlier)]
        runner.log(mixed)
        warn_of(mixed)


def chains(runner: Runner, job: DataJob, out: str, overwrite: bool) -> str:
    """Sample the chains that a store lacks, and return its location.

    Raise ``CellsFailed`` if any are still missing after that.
    """
    with contextlib.ExitStack() as stack:
        lease = stack.enter_context(leased(out, overwrite))
        source = stack.enter_context(opened(job.data.path, job.request))
        runner.connect(stack, source.needs)
        tuning_draws = chain_store.tuning_run(chain_store.resumed(job, lease.store), source)
        warn_of(tuning_draws.notes)
        layout = chain_store.chains_layout(job, tuning_draws, source)
        missing_chains = grids.remaining(lease.store, layout)
        grid = Grid.prepared(lease, layout)
        if missing_chains:
            warn_of_mixed_revisions(runner, lease.store)
        posterior = chain_store.portable(tuning_draws.posterior)
        work = functools.partial(chain_store.run_chains, posterior, job.draws, grid)
        runner.run(work, grid, grids.pending(lease.store, layout), missing_chains, source.needs)
        failed_chains = grids.remaining(lease.store, layout)
    if failed_chains:
        raise CellsFailed(f"{failed_chains:,} chains failed: see status/error in {out}")
    return locations.absolute(out)
