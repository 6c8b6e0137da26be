"""Telling kinds of table apart without importing their libraries."""

import sys
import types

import numpy as np

import mmd_scale as ms


def test_a_fit_works_while_another_thread_is_still_importing_a_library(monkeypatch):
    rows = np.random.default_rng(0).normal(size=100)
    expected = ms.fit(rows).params["loc"]
    for name in ("xarray", "distributed", "dask.dataframe", "polars", "pyarrow"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert ms.fit(rows).params["loc"] == expected
