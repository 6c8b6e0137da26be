"""The sweep flow beside the same cells in a bare loop of two processes: sweep.py [SEEDS...]"""

import functools
import itertools
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from timing import heading, peak_megabytes, row, timed

from mmd_scale.jobs.config import Sweep
from mmd_scale.sweeps.cells import compute
from mmd_scale.sweeps.plan import Plan

CONFIG = """
truth = { loc = 0.0 }
fixed = { scale = 1.0 }
epsilon = [0.0, 0.02, 0.04, 0.06, 0.08, 0.1, 0.12, 0.14, 0.16, 0.18]
n = [100, 1000, 10000]
draws = 500
outliers = { dist = "cauchy" }
cluster = { workers = 2 }
seeds = """


def cells(plan: Plan, job: tuple[float, int, int]) -> None:
    compute(plan, job[0], job[1], range(job[2], job[2] + 50))


def bare(plan: Plan) -> float:
    config, work = plan.config, functools.partial(cells, plan)
    jobs = list(itertools.product(config.epsilon, config.n, range(0, config.seeds, 50)))
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(work, jobs[:2]))
        return timed(lambda: list(pool.map(work, jobs)))[0]


def flow(config: Path, store: Path) -> tuple[float, float, float]:
    """Seconds in all and without start-up, and the client's peak memory."""
    began, marks = time.perf_counter(), []
    os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "ERROR"
    from mmd_scale import flows
    from mmd_scale.flows import server
    from mmd_scale.runtime import execution

    execution.progress.set(lambda _, done, __: marks.append((done, time.perf_counter())))
    with peak_megabytes(os.getpid()) as peak, server.api():
        flows.sweep(str(config), str(store))
    # Each worker's first batch pays for its imports, so the pace is that of the rest.
    (first, since), (last, until) = [mark for mark in marks if mark[0]][1], marks[-1]
    return time.perf_counter() - began, (until - since) * last / (last - first), peak[0]


if __name__ == "__main__":
    heading(
        "cells",
        "in all, s",
        "after start-up, s",
        "bare loop, s",
        "ratio",
        "files",
        "client's peak, MB",
    )
    for i, seeds in enumerate(map(int, sys.argv[1:] or (200, 2000))):
        with tempfile.TemporaryDirectory() as folder:
            config, store = Path(folder, "sweep.toml"), Path(folder, "s.zarr")
            config.write_text(CONFIG + str(seeds))
            loop = None if i else bare(Plan.of(Sweep.load(config)))
            whole, working, peak = flow(config, store)
            files = sum(path.is_file() for path in store.rglob("*"))
            row(
                f"{30 * seeds:,}",
                whole,
                working,
                *((loop, working / loop) if loop else ("", "")),
                f"{files:,}",
                peak,
            )
