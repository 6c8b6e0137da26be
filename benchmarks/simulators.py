"""Black boxes from a wide box: coverage, robustness, and pyABC at the same number of calls."""

import logging
import sys
import tempfile
import warnings

import numpy as np
from black_boxes import BOXES, case
from timing import heading, row

import mmd_scale as ms

CASES, ABC_CASES, CALLS = 60, 6, 4000


def ours(name, seed, outliers):
    """The errors, whether each interval covers, and whether the fit converged."""
    rows, model, truth = case(name, seed, outliers)
    found = ms.fit(rows, model, estimate_contamination=outliers > 0, seed=seed)
    frame, true = found.to_frame().loc[list(truth)], np.array(list(truth.values()))
    covered = (frame["lower"] <= true) & (true <= frame["upper"])
    return (frame["estimate"] / true - 1).to_numpy(), covered.to_numpy(), found.converged


def size(errors):
    """The root-mean-square relative error, over the parameters and the cases."""
    return float(np.sqrt(np.mean(np.square(errors))))


def coverage():
    heading("simulator", "outliers", "relative error", "coverage %", "converged %")
    for name in BOXES:
        for outliers in (0.0, 0.1):
            found = [ours(name, seed, outliers) for seed in range(CASES)]
            errors, covered, converged = map(np.array, zip(*found, strict=True))
            shares = ", ".join(f"{100 * each:.0f}" for each in covered.mean(axis=0))
            row(name, outliers, size(errors), shares, 100 * converged.mean())


def by_abc(name, seed, outliers):
    """ABC-SMC's posterior mean, with an adaptive distance on moments and quantiles."""
    import pyabc

    rows, model, truth = case(name, seed, outliers)
    rng = np.random.default_rng(seed)
    np.random.seed(seed)

    def statistics(x):
        x = x.reshape(len(x), -1)
        own = [x.mean(0), x.std(0), *np.quantile(x, [0.1, 0.5, 0.9], axis=0), x[:, 0] @ x[:, -1]]
        return {"s": np.hstack(own)}

    def simulate(theta):
        return statistics(model.simulate(np.array([theta[k] for k in truth]), rng, len(rows)))

    laws = {
        key: pyabc.RV("uniform", low, high - low)
        for key, (low, high) in zip(truth, model.bounds, strict=True)
    }
    sampler, distance = pyabc.SingleCoreSampler(), pyabc.AdaptivePNormDistance()
    abc = pyabc.ABCSMC(simulate, pyabc.Distribution(**laws), distance, 100, sampler=sampler)
    with tempfile.TemporaryDirectory() as folder:
        abc.new(f"sqlite:///{folder}/abc.db", statistics(rows))
        points, weights = abc.run(max_total_nr_simulations=CALLS).get_distribution()
    return weights @ points[list(truth)].to_numpy() / np.array(list(truth.values())) - 1


def beside_abc():
    logging.disable(logging.WARNING)
    heading("simulator", "outliers", "relative error", "pyABC's")
    for name in BOXES:
        for outliers in (0.0, 0.1):
            own = [ours(name, seed, outliers)[0] for seed in range(ABC_CASES)]
            row(
                name,
                outliers,
                size(own),
                size([by_abc(name, k, outliers) for k in range(ABC_CASES)]),
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore", ms.MMDWarning)
    for part in sys.argv[1:] or ("coverage", "beside_abc"):
        globals()[part]()
