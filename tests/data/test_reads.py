"""``passes`` against a source that counts how often it is read."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import mmd_scale as ms

PARTS, READS = 4, []


def partition(index, rows):
    READS.append(index)
    rng = np.random.default_rng(index)
    frame = pd.DataFrame(rng.normal(size=(rows, 5)), columns=list("yabcd"))
    return frame.assign(site=rng.choice(["n", "s"], rows), kind=rng.choice(["p", "q"], rows))


CALLS = {
    "one column": lambda t: (t["y"], {}),
    "given bandwidth": lambda t: (t["y"], {"bandwidth": 1.0}),
    "five columns": lambda t: (t[list("yabcd")], {}),
    "regression": lambda t: (t["y"], {"covariates": t[["a", "b"]]}),
    "factors": lambda t: (t["y"], {"covariates": t[["a", "site", "kind"]]}),
}


@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize("rows", [200, 20_000])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_passes_are_the_reads_of_the_source(call, rows, kept, monkeypatch):
    monkeypatch.setattr("mmd_scale.runtime.execution.may_keep_between_passes", lambda _: kept)
    table = dd.from_map(partition, range(PARTS), rows=rows, meta=partition(0, 1))
    data, options = call(table)
    whole, same = call(table.compute().reset_index(drop=True))
    expected = ms.fit(whole, **same)
    READS.clear()
    found = ms.fit(data, **options)
    assert len(READS) == PARTS * found.passes
    assert found.params["scale"] == pytest.approx(expected.params["scale"], rel=1e-6)
