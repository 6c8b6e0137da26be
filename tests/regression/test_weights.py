"""Weights that span decades, as sampling weights and as inverse variances, beside statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm

import mmd_scale as ms

TABLES = 30


def fits_beside_wls(rng, rows, log_spread, inverse_variances):
    """Yield our fit, and weighted least squares with the errors HC3, on each of some tables."""
    for _ in range(TABLES):
        x = rng.normal(size=(rows, 2))
        weights = np.exp(log_spread * rng.normal(size=rows))
        noise = rng.normal(size=rows) / (np.sqrt(weights) if inverse_variances else 1)
        y = 1 + x.sum(axis=1) + noise
        peer = sm.WLS(y, sm.add_constant(x), weights).fit(cov_type="HC3")
        yield ms.fit(y, covariates=x, weights=weights), peer


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
@pytest.mark.parametrize("inverse_variances", [False, True])
@pytest.mark.parametrize(("rows", "log_spread"), [(30, 1), (200, 2)])
def test_clean_rows_give_weighted_least_squares(rng, rows, log_spread, inverse_variances):
    pairs = list(fits_beside_wls(rng, rows, log_spread, inverse_variances))
    assert all(fit.converged for fit, _ in pairs)
    gaps = [np.abs((fit.params["coef"] - p.params[1:]) / p.bse[1:]).max() for fit, p in pairs]
    assert np.sum(np.greater(gaps, 1)) <= 2  # as for the real tables of the benchmark
    ratios = [fit.stderr["coef"] / peer.bse[1:] for fit, peer in pairs]
    assert 0.9 < np.median(ratios) < 1.3  # ours are widened as a t interval is


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
def test_a_few_heavy_rows_leave_the_variance_unbiased(rng):
    variances = [fit.params["scale"] ** 2 for fit, _ in fits_beside_wls(rng, 200, 3, False)]
    error = np.std(variances) / TABLES**0.5
    assert np.mean(variances) == pytest.approx(1, abs=3 * error)


@pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
@pytest.mark.parametrize("repeats", [1, 3])
def test_a_calibration_line_weighted_by_inverse_squares(rng, repeats):
    x = np.repeat([1.0, 2, 5, 10, 50, 100, 500, 1000], repeats)
    gaps, ratios = [], []
    for _ in range(TABLES):
        y = 2 * x * rng.normal(1, 0.05, len(x))
        fit = ms.fit(y, covariates=x[:, None], weights=x**-2)
        peer = sm.WLS(y, sm.add_constant(x), x**-2).fit(cov_type="HC3")
        gaps.append(abs(fit.params["coef"][0] - peer.params[1]) / peer.bse[1])
        ratios.append(fit.stderr["coef"][0] / peer.bse[1])
    assert np.median(gaps) < 0.01
    assert 0.75 < np.median(ratios) < 2
