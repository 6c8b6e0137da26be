"""Fits of black boxes from wide bounds and no start, with a tenth of wild readings."""

import numpy as np
from black_boxes import BOXES, case
from printing import heading, row, run

import mmd_scale as ms


def outcome(name: str, seed: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the relative errors, whether each interval covers, and whether the fit converged."""
    rows, model, truth = case(name, seed, outliers=0.1)
    fit = ms.fit(rows, model, estimate_contamination=True, seed=seed)
    frame, true = fit.to_frame().loc[list(truth)], np.array(list(truth.values()))
    covered = (frame["lower"] <= true) & (true <= frame["upper"])
    return (frame["estimate"] / true - 1).to_numpy(), covered.to_numpy(), fit.converged


def coverage(sets: int = 12) -> None:
    heading("simulator", "relative error", "coverage", "converged, %")
    for name in BOXES:
        outcomes = [outcome(name, seed) for seed in range(sets)]
        errors, covered, converged = map(np.array, zip(*outcomes, strict=True))
        error = np.sqrt(np.mean(errors**2))
        row(name, f"{error:.2g}", round(100 * covered.mean()), round(100 * converged.mean()))


if __name__ == "__main__":
    run(coverage)
