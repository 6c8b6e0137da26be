"""Fits of users' own curves, beside least squares on the good points."""

import numpy as np
import pandas as pd
from printing import heading, row, run, span
from scipy import optimize, stats

import mmd_scale as ms

DOSES = np.repeat(np.logspace(-2, 2, 12), 4)
NOISE = 4
TRUTH = {"bottom": 5.0, "top": 100.0, "half": 1.0, "hill": 1.2}
START = {"bottom": 0, "top": 80, "half": 3, "hill": 1}


def logistic(dose: np.ndarray, bottom: float, top: float, half: float, hill: float) -> np.ndarray:
    return bottom + (top - bottom) / (1 + (half / dose) ** hill)


def decay(time: np.ndarray, height: float, rate: float) -> np.ndarray:
    return height * np.exp(-rate * time)


def law(params: dict, table: pd.DataFrame) -> object:
    return stats.norm(logistic(table["dose"], *(params[name] for name in TRUTH)), params["noise"])


def drawn_curves(curves: int, deviations: int) -> tuple[np.ndarray, np.ndarray]:
    """Return responses by curve and dose, and which are bad: five a curve, so far off."""
    rng = np.random.default_rng(1)
    bad = np.argsort(rng.random((curves, len(DOSES)))) < (5 if deviations else 0)
    noise = rng.normal(0, NOISE, bad.shape) + deviations * NOISE * bad
    return logistic(DOSES, **TRUTH) + noise, bad


def fit_curves(responses: np.ndarray) -> object:
    """Return the fits of all the curves, from one call of ``fit_groups``."""
    bounds = {"half": (0, None), "noise": (0, None)}
    model = ms.Conditional(law, start=START | {"noise": 1}, bounds=bounds)
    curve = np.arange(len(responses)).repeat(len(DOSES))
    doses = pd.DataFrame({"dose": np.tile(DOSES, len(responses))})
    return ms.fit_groups(responses.ravel(), model, by=curve, covariates=doses)


def summary(errors: np.ndarray, usual_errors: np.ndarray, covered: np.ndarray) -> tuple[str, str]:
    """Return the parameters' ranges of our error over the usual one, and of the coverage."""
    ratios = np.sqrt((errors**2).mean(axis=0) / (usual_errors**2).mean(axis=0))
    return span(ratios, 2), span(100 * covered.mean(axis=0), 0)


def dose_response(curves: int, deviations: int) -> tuple[str, str]:
    true = np.array(list(TRUTH.values()))
    responses, bad = drawn_curves(curves, deviations)
    pairs = zip(responses, ~bad, strict=True)
    usual = [optimize.curve_fit(logistic, DOSES[good], y[good], true)[0] for y, good in pairs]
    fits = fit_curves(responses)
    ours, lower, upper = (
        np.array([fits[name + end] for name in TRUTH]).T for end in ("", "_lower", "_upper")
    )
    return summary(ours - true, usual - true, (lower < true) & (true < upper))


def decaying_counts(curves: int, points: int) -> tuple[str, str]:
    """The mean falls from 200 to about 0, so that the noise is far from even."""
    true, times = np.array([200, 0.6]), np.linspace(0, 10, points)
    counts = np.random.default_rng(points).poisson(decay(times, *true), (curves, points))
    usual = [optimize.curve_fit(decay, times, y, [100, 1])[0] for y in counts]
    fits = [ms.curve_fit(decay, times, y, [100, 1]) for y in counts]
    errors = np.array([estimate for estimate, _ in fits]) - true
    standard_errors = np.sqrt([np.diag(covariance) for _, covariance in fits])
    return summary(errors, usual - true, np.abs(errors) < 1.96 * standard_errors)


def accuracy(sets: int = 500) -> None:
    heading("curve", "data sets", "error", "coverage")
    for deviations in (0, 6, 20):
        fault = f"five points {deviations} deviations up" if deviations else "clean"
        row(f"logistic, {fault}", sets, *dose_response(sets, deviations))
    fewer = sets // 5  # these are fitted one by one
    row("30 counts that fall to 0", fewer, *decaying_counts(fewer, 30))


if __name__ == "__main__":
    run(accuracy)
