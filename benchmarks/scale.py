"""Plain laws on one long column in zarr, beside Dask's mean. It needs 8 GB in TMPDIR."""

import dask.array as da
from on_disk import CHUNK, Measured, beside_mean, contaminated, stored
from printing import heading, power_of_ten, row, run

import mmd_scale as ms


def measured_row(work: str, rows: int, passes: int, measured: Measured) -> None:
    ratio = measured.seconds / measured.seconds_of_mean
    row(work, power_of_ten(rows), passes, measured.seconds, ratio, measured.worker_megabytes)


def long_columns(rows: int = 10**9) -> None:
    heading("work", "rows", "passes", "seconds", "over Dask's mean", "a worker's peak, MB")
    with stored(contaminated(rows)) as (x,):
        measured = beside_mean(ms.sample, x)
    measured_row("normal `sample`", rows, measured.result.attrs["passes"], measured)

    fewer = rows // 10
    labels = da.random.default_rng(1).integers(0, 1000, fewer, chunks=CHUNK)
    with stored(contaminated(fewer), labels) as (x, labels):
        fits = {
            "normal `fit`": beside_mean(ms.fit, x),
            "with 1,000 `clusters`": beside_mean(lambda x, by: ms.fit(x, clusters=by), x, labels),
        }
    for work, measured in fits.items():
        measured_row(work, fewer, measured.result.passes, measured)


if __name__ == "__main__":
    run(long_columns)
