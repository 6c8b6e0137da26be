"""The commands sweep, chains and refit, which run a configuration's job, and report."""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from mmd_scale.cli import options, outputs, printing
from mmd_scale.cli.terminal import note, progress, show, table

# The start of a server and of workers, and Prefect's cost for one batch, as multiples of the time
# that importing the flows takes. All three are plain Python, and so scale alike between machines.
_START_IN_IMPORTS, _BATCH_IN_IMPORTS = 13, 0.2
_MINUTE, _HOUR = 60, 3600  # seconds


@contextlib.contextmanager
def _start_flows(out: str, scheduler: str | None, cluster_table: Any) -> Iterator[Any]:
    """Yield the module of flows, with a Prefect API running and progress shown.

    A store or a scheduler that cannot be used is refused before the slow start.
    """
    from mmd_scale.runtime import locations
    from mmd_scale.store import format, lease

    format.root(locations.absolute(out))
    with lease.writing(locations.absolute(out)):
        address = scheduler or cluster_table.scheduler
        if address:
            locations.refuse_secrets(address)
            from mmd_scale.runtime import cluster

            with cluster.running(address, None, cluster_table.wait or 0):
                pass
        # Prefect's log still goes to its server. Here a fault is one message, not a traceback.
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
        note("Starting Prefect.")
        from mmd_scale import flows
        from mmd_scale.flows import server

        with server.api(), progress():
            yield flows


def _needs_flows(scheduler: str | None, cluster_table: Any) -> bool:
    """Return whether a job names a cluster, or the user has a Prefect API that should record it.

    Importing Prefect takes seconds, so it is asked only if it has any settings.
    """
    default_table = type(cluster_table)()
    if scheduler or cluster_table != default_table:
        return True
    files = [
        Path.home() / ".prefect/profiles.toml",
        *map(Path, ("prefect.toml", ".env", "pyproject.toml")),
    ]
    texts = (file.read_bytes().lower() for file in files if file.is_file())
    in_environment = any(name.startswith("PREFECT_") for name in os.environ)
    mentions = (re.search(rb"prefect_api_url|api\.url|api\]", text) for text in texts)
    if not (in_environment or any(mentions)):
        return False
    importlib.import_module("mmd_scale.flows")  # which silences Prefect's telemetry first
    from prefect.settings import get_current_settings

    return bool(get_current_settings().api.url)


def sweep(
    config: options.Config,
    out: options.OptionalOut = None,
    scheduler: options.Scheduler = None,
    overwrite: options.Overwrite = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the cells, the size and the time, and stop.")
    ] = False,
) -> None:
    """Run, resume or grow a contamination sweep."""
    from mmd_scale.jobs.config import Sweep
    from mmd_scale.runtime import locations
    from mmd_scale.store import grid
    from mmd_scale.sweeps.plan import Plan
    from mmd_scale.sweeps.tables import Errors

    plan = Plan.of(Sweep.load(config, out))
    left = total = plan.layout.cell_count
    if out and not overwrite:
        left = grid.remaining(locations.absolute(out), plan.layout)
    if dry_run:
        return show(_forecast(plan, total, left))
    if out is None:
        raise ValueError("give --out STORE, or --dry-run")
    note(f"{left:,} of {total:,} cells to compute.")
    if left:
        with _start_flows(out, scheduler, plan.config.cluster) as flows:
            flows.sweep(locations.absolute(config), locations.absolute(out), scheduler, overwrite)
    note(f"Root-mean-square errors. For the rest: mmd-scale report {out} --out report.html")
    show(table(Errors(out).main_table()))


def _forecast(plan: Any, total: int, left: int) -> str:
    """Return the text of a dry run: the cells, the store's size and the expected time.

    Of the sweep's ``total`` cells, ``left`` are still to compute. A few are run here, to time them.
    """
    from dask.system import CPU_COUNT
    from dask.utils import format_bytes

    from mmd_scale.sweeps.timing import seconds_per_cell

    config = plan.config
    cell_seconds = seconds_per_cell(plan) * left
    began = time.perf_counter()
    importlib.import_module("mmd_scale.flows")
    import_seconds = time.perf_counter() - began
    workers = config.cluster.workers or CPU_COUNT
    batch_count = math.ceil(left / plan.layout.batch_size)
    work = (cell_seconds + _BATCH_IN_IMPORTS * import_seconds * batch_count) / workers
    start = _START_IN_IMPORTS * import_seconds if left else 0
    return (
        f"cells  {total:,} ({len(config.epsilon)} epsilon x {len(config.n)} n x {config.seeds:,} "
        f"seeds), {left:,} to compute\n"
        f"size   {format_bytes(plan.layout.nbytes)} before compression\n"
        f"time   about {_format_duration(start + work)}: {_format_duration(work)} of work on "
        f"{workers} cores like this one, and {_format_duration(start)} to start Prefect and Dask "
        "unless they are running"
    )


def _format_duration(seconds: float) -> str:
    """Return a rough time, in the largest unit of which it has at least two."""
    if seconds < 2 * _MINUTE:
        return f"{seconds:.0f} s"
    if seconds < 2 * _HOUR:
        return f"{seconds / _MINUTE:.0f} min"
    return f"{seconds / _HOUR:,.0f} h"


def report(
    store: Annotated[str, Argument(help="A sweep's store, finished or not, or a history.")],
    out: Annotated[str, Option(metavar="REPORT.html", help="The page to write.")] = "report.html",
) -> None:
    """Write the report of a sweep, or of a history of refits, as one HTML page."""
    from mmd_scale.monitoring.history_report import HistoryReport
    from mmd_scale.runtime import locations
    from mmd_scale.store.reading import open_draws
    from mmd_scale.sweeps.report import Report

    outputs.check_file("--out", out, (".html", ".htm"))
    outputs.check([store], {"--out": out})
    tree = open_draws(store)
    kind = HistoryReport if tree.attrs.get("kind") == "history" else Report
    locations.overwrite(locations.absolute(out), kind(tree).html().encode())
    note(f"Wrote {out}.")


def chains(
    config: options.Config,
    out: options.Out,
    scheduler: options.Scheduler = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Sample one data set with many chains across a cluster."""
    from mmd_scale.jobs import running
    from mmd_scale.jobs.chains import stored_mixing
    from mmd_scale.jobs.config import DataJob
    from mmd_scale.runtime import locations
    from mmd_scale.store.reading import open_draws

    job = DataJob.load(config, out)
    if _needs_flows(scheduler, job.cluster):
        with _start_flows(out, scheduler, job.cluster) as flows:
            flows.chains(locations.absolute(config), locations.absolute(out), scheduler, overwrite)
    else:
        with progress():
            running.chains(running.Runner(), job, out, overwrite)
    tree = open_draws(out)
    posterior, mixing = stored_mixing(tree)
    _tell_row_counts(tree.attrs["n"], tree.attrs["left_out"])
    show(printing.posterior_text(posterior, {**tree.attrs, **mixing}))


def refit(
    config: options.Config,
    out: options.Out,
    scheduler: options.Scheduler = None,
    fail_on_drift: options.FailOnDrift = False,
    accept_drift: Annotated[
        bool, Option("--accept-drift", help="Take in the files that have drifted so far.")
    ] = False,
) -> None:
    """Append the posterior of a data path, as it is now, to a store, and test it for drift."""
    from mmd_scale.jobs import running
    from mmd_scale.jobs.config import RefitJob
    from mmd_scale.monitoring import refits
    from mmd_scale.runtime import locations
    from mmd_scale.store.reading import open_draws

    job = RefitJob.load(config, out)
    if (fail_on_drift or accept_drift) and not job.drift:
        flag = "--fail-on-drift" if fail_on_drift else "--accept-drift"
        raise ValueError(f"{flag} needs drift = true in the configuration")
    if _needs_flows(scheduler, job.cluster):
        with _start_flows(out, scheduler, job.cluster) as flows:
            flows.refit(
                locations.absolute(config),
                locations.absolute(out),
                scheduler,
                accept_drift=accept_drift,
            )
    else:
        with progress():
            refits.refit(running.Runner(), job, out, accept_drift)
    tree = open_draws(out).isel(time=-1)
    facts = _facts_of_entry(tree)
    _show_entry(job, tree, facts)
    if fail_on_drift and facts["drift_in"]:
        raise Exit(options.DRIFTED)


def _facts_of_entry(tree: Any) -> dict[str, Any]:
    """Return the single numbers and texts of one entry of a history, less those that are NaN."""
    statistics = tree["sample_stats"].data_vars
    facts = {str(name): value.values.item() for name, value in statistics.items() if not value.ndim}
    return {name: value for name, value in facts.items() if value == value}


def _show_entry(job: Any, tree: Any, facts: dict[str, Any]) -> None:
    """Print an entry of a history: its rows, its files, its notes, its posterior and any drift."""
    if job.posterior:
        _tell_row_counts(int(facts["n"]), int(facts["left_out"]))
    if "files_read" in facts:
        note(
            "Read {files_read:,.0f} files. Since the last entry {files_new:,.0f} are new, "
            "{files_changed:,.0f} changed and {files_removed:,.0f} gone.".format(**facts)
        )
    for line in facts["notes"].splitlines():
        note(f"Note: {line}.")
    if job.posterior:
        heading = {"n": int(facts["n"]), "model": job.model, "sampler": job.method}
        show(printing.posterior_text(tree["posterior"], facts | heading))
    if "drift_pvalue" in facts:
        show(_drift_text(facts))
    elif facts["drift_in"]:
        show(f"No files are new, and the drift in {facts['drift_in']} still stands.")
    elif job.drift:
        note("No test of drift: it needs both new rows and earlier ones.")


def _drift_text(facts: dict[str, Any]) -> str:
    """Return the lines on an entry's test of drift, with one for each column that drifted."""
    first = "Drift of the {drift_rows:,.0f} new rows: squared MMD {drift_statistic:.3g}, "
    first += "p-value {drift_pvalue:.3g}."
    lines = [
        first.format(**facts),
        f"Drift in {facts['drift_in']}." if facts["drift_in"] else "That is no drift that counts.",
    ]
    moved = [row for row in json.loads(facts["drift_by_column"]) if row["drift"]]
    return "\n".join(
        lines
        + ["  {column}: p = {p_value:.3g}, effect {effect_size:.2g}".format(**row) for row in moved]
    )


def _tell_row_counts(used: int, left_out: int) -> None:
    note(f"Used {used:,} rows; left out {left_out:,} with a missing value.")
