"""mmd-scale fit on a large CSV, beside Dask's read and mean. Both are whole processes."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import heading, peak_megabytes, row, timed

DASK = (
    "import sys, dask.dataframe as dd; dd.read_csv(sys.argv[1], usecols=['x']).x.mean().compute()"
)


def measured(*arguments: object) -> tuple[float, float]:
    process = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    with peak_megabytes(process.pid) as peak:
        seconds, status = timed(process.wait)
    assert status == 0
    return seconds, peak[0]


if __name__ == "__main__":
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500_000, 2)), columns=["x", "y"])
    block = frame.assign(site="north").to_csv(index=False, header=False).encode()
    heading("size, GB", "`fit`, s", "Dask, s", "ratio", "peak, MB", "Dask's peak, MB")
    with tempfile.TemporaryDirectory() as folder:
        for size in (2e8, 2e9):
            with (path := Path(folder, "a.csv")).open("wb") as file:
                file.writelines([b"x,y,site\n", *[block] * round(size / len(block))])
            own = min(measured("-m", "mmd_scale", "fit", path, "--column", "x") for _ in range(2))
            dask = min(measured("-c", DASK, path) for _ in range(2))
            row(size / 1e9, own[0], dask[0], own[0] / dask[0], own[1], dask[1])
