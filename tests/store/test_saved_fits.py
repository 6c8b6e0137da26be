"""What a released version saved predicts and scores as it did then."""

import json

import numpy as np
import pandas as pd
import pytest
from reference import ROOT
from scipy import stats

import mmd_scale as ms

ROWS = pd.read_csv(ROOT / "tests/saved_fits/1/rows.csv")[:8]
#: The models that are code, and so must be given again.
DEFINITIONS = {
    "simulator": ms.Simulator(lambda theta, z: theta[0] + z[:, 0], names=["shift"], start=[0.0]),
    "curve": ms.Conditional(
        lambda p, table: stats.norm(p["a"] * np.exp(p["b"] * table["x"]), p["s"]),
        start={"a": 1.0, "b": 0.1, "s": 1.0},
        bounds={"s": (0, None)},
    ),
}


@pytest.mark.parametrize(
    "path",
    sorted((ROOT / "tests/saved_fits").glob("*/*.json")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_saved_fit_gives_the_numbers_that_it_gave(path):
    saved, expected = json.loads(path.read_text()).values()
    assert saved["state"]["version"] == int(path.parent.name)
    model = DEFINITIONS.get(path.stem)
    first = ms.Fit.from_dict(saved, model)
    data = ROWS if expected["data"] is None else ROWS[expected["data"]]
    covariates = expected["covariates"] and ROWS[expected["covariates"]]
    for fit in (first, ms.Fit.from_dict(json.loads(json.dumps(first.to_dict())), model)):
        found = {
            "table": fit.to_frame()[["estimate", "lower", "upper"]],
            "scores": fit.outlier_scores(data, covariates),
        }
        for interval in expected.keys() & {"mean", "response"}:
            found[interval] = fit.predict(
                data if covariates is None else covariates, interval=interval
            )
        if "quantiles" in expected:
            found["quantiles"] = fit.quantiles([0.5, 0.9])
        for name, values in found.items():
            # Version 1 summed a t law's kernel means with an error of up to 1e-5.
            error = 1e-5 if (fit.model, fit.metric, name) == ("t", "response", "scores") else 1e-6
            np.testing.assert_allclose(values, expected[name], rtol=1e-6, atol=error, err_msg=name)


def test_a_released_posterior_of_a_regression_still_predicts():
    draws = ms.open_draws(ROOT / "tests/stores/2/regression.zarr").load()
    rows = pd.read_csv(ROOT / "tests/saved_fits/1/rows.csv")
    means, new = (
        draws.posterior.to_dataset().mean(["chain", "draw"]),
        pd.DataFrame({"x": [3.0] * 400}),
    )
    found = ms.posterior_predictive(draws, new.assign(site="s")).mean()
    expected = means["intercept"] + means["coef"].values @ [3 - rows["x"].mean(), 1, 0]
    assert float(found) == pytest.approx(float(expected), abs=4 * 1.03 / 200)  # four errors
