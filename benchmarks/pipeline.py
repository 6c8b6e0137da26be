"""A local refit beside `sample`, and a regression's sweep on one worker and on two."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from drift import mixed
from sweep import flow
from timing import best, heading, row

JOB = """
incremental = true
drift = true
watch = "all"
data = { path = "days", columns = ["c0"] }
"""


def refit(folder):
    """Both are whole processes, on a new file of 5,000 rows and 12 columns."""
    (days := folder / "days").mkdir()
    (folder / "job.toml").write_text(JOB)
    rng = np.random.default_rng(0)

    def command(*words):
        program = Path(sys.executable).with_name("mmd-scale")
        subprocess.run([program, *words], cwd=folder, check=True, capture_output=True)

    def arrival():
        mixed(rng, 5000, 12).to_parquet(days / f"{len(list(days.iterdir()))}.parquet")
        command("refit", "job.toml", "--out", "history.zarr")

    heading("a refit, s", "sample, s")
    row(*best(arrival, lambda: command("sample", "days/0.parquet", "--column", "c0")))


def sweep(folder):
    """The times are those after start-up."""
    text = (Path(__file__).parents[1] / "flows/leverage.toml").read_text()
    seconds = []
    for workers in (1, 2):
        (config := folder / "sweep.toml").write_text(f"{text}\n[cluster]\nworkers = {workers}\n")
        seconds.append(flow(config, folder / f"{workers}.zarr"))
    heading("workers", "in all, s", "after start-up, s")
    for workers, (whole, working, _) in enumerate(seconds, 1):
        row(workers, whole, working)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        refit(Path(name))
        sweep(Path(name))
