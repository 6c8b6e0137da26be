"""With a bandwidth that is given, estimates stay those of the released version."""

import json

import numpy as np
import pytest
from golden import cases, results
from reference import ROOT

RECORDED = json.loads((ROOT / "tests/golden.json").read_text())


@pytest.mark.parametrize(("name", "data", "options"), [pytest.param(*c, id=c[0]) for c in cases()])
def test_estimates_stay_within_a_hundredth_of_an_error(name, data, options):
    found, expected = results(data, options), RECORDED[name]["given"]
    gaps = np.abs(np.subtract(found["estimate"], expected["estimate"]))
    assert (gaps <= 0.01 * np.array(expected["stderr"])).all()
