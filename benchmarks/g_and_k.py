"""The g-and-k study of Dellaporta et al. (2022, arXiv 2202.04744)."""

import numpy as np
from printing import heading, row, run

import mmd_scale as ms

TRUTH, N = np.array([3, 1, 1, np.log(0.5)]), 2048
PUBLISHED = {0.0: 0.0079, 0.05: 0.0128, 0.1: 0.0594}


def error(epsilon: float, seed: int, estimate_contamination: bool) -> float:
    z, count = np.random.default_rng(seed).normal(size=N), round(epsilon * N)
    x = 3 + (1 + 0.8 * np.tanh(z / 2)) * (1 + z * z) ** 0.5 * z
    x[:count] += np.resize([50, -50], count)
    fit = ms.fit(x, "g_and_k", bandwidth=0.212, estimate_contamination=estimate_contamination)
    a, b, g, k = (fit.params[name] for name in "abgk")
    return np.mean((np.array([a, b, g, np.log(k)]) - TRUTH) ** 2) / TRUTH.mean()


def study(sets: int = 20) -> None:
    heading("share of outliers", "published", "the plain loss", "with `estimate_contamination`")
    for epsilon, published in PUBLISHED.items():
        cells = []
        for estimate_contamination in (False, True):
            errors = [error(epsilon, seed, estimate_contamination) for seed in range(sets)]
            cells.append(f"{np.mean(errors):.4f} ± {np.std(errors, ddof=1) / sets**0.5:.4f}")
        row(epsilon, published, *cells)


if __name__ == "__main__":
    run(study)
