"""Notes have codes, and those on the estimate do not depend on how it is used."""

import warnings

import numpy as np
import pytest
from reference import contaminated
from sweeping import fill, planned

import mmd_scale as ms

CASES = {
    "plateau": (contaminated(200, 0), {"fixed": {"loc": 1e6}, "bandwidth": 1}),
    "few-rows": (contaminated(6, 0), {"estimate_contamination": False}),
}


@pytest.mark.parametrize("code", CASES)
@pytest.mark.parametrize("options", [{}, {"alpha": 50}, {"method": "vi"}, {"method": "bootstrap"}])
def test_no_option_silences_a_note(code, options):
    data, shared = CASES[code]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit, tree = ms.fit(data, **shared), ms.sample(data, draws=20, **shared, **options)
    assert code in fit.note_codes
    assert set(fit.notes) <= set(tree.attrs["notes"].splitlines())
    assert set(fit.note_codes) <= set(tree.attrs["note_codes"].split())
    assert [getattr(each.message, "code", None) for each in caught].count(code) == 2


def test_divergences_are_warned_of(monkeypatch):
    monkeypatch.setattr("mmd_scale.posterior.methods.mcmc._POOR", 2.0)
    monkeypatch.setattr("mmd_scale.inference.hamiltonian._DIVERGENCE", 0.0)
    with pytest.warns(ms.MMDWarning, match="diverged"):
        tree = ms.sample(np.random.default_rng(0).normal(size=200), draws=200)
    assert tree.sample_stats["diverging"].dtype == bool


def test_a_report_counts_warnings_by_code(tmp_path):
    far = {"truth": {"loc": 0.0, "scale": 1.0}, "fixed": {"loc": 1e6}, "bandwidth": 1.0}
    table = ms.Report(fill(planned(tmp_path, estimators=["mmd"], **far), tmp_path / "s")).warnings()
    assert table["cells"].to_dict() == {"mmd: plateau": 6}
