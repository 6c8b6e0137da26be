"""Small sweeps for the tests."""

import json

import xarray as xr

from mmd_scale.jobs.config import Sweep
from mmd_scale.store import grid
from mmd_scale.store.lease import writing
from mmd_scale.sweeps.cells import run_batch
from mmd_scale.sweeps.plan import Plan

BASE = {
    "model": "normal",
    "truth": {"loc": 0.0, "scale": 1.0},
    "fixed": {"scale": 1.0},
    "epsilon": [0.0, 0.1],
    "n": [50],
    "seeds": 3,
    "estimators": ["mle", "median", "mmd", "mmd_bayes"],
    "chains": 2,
    "draws": 50,
    "outliers": {"dist": "point", "loc": 1000.0, "count": "exact"},
}
#: For a test that is not about workers, each of which spends seconds on its imports.
ONE_WORKER = {"cluster": {"workers": 1}}


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value)


def write_toml(path, table):
    path.write_text("".join(f"{k} = {_toml(v)}\n" for k, v in table.items() if v is not None))
    return path


def configure(folder, **changes):
    return write_toml(folder / "sweep.toml", BASE | changes)


def planned(folder, **changes):
    return Plan.of(Sweep.load(configure(folder, **changes)))


def fill(plan, store, batches=None):
    """The sweep as a plain loop, with no flow."""
    with writing(str(store)) as lease:
        handle = grid.Grid.prepared(lease, plan.layout)
        for batch in list(grid.pending(lease.store, plan.layout))[:batches]:
            run_batch(plan, handle, batch)
    return store


def assert_same_results(first, second):
    for group in ("estimates", "posterior", "intervals", "status"):
        xr.testing.assert_equal(first[group].to_dataset(), second[group].to_dataset())
