"""The g-and-k study of Dellaporta et al. (2022, arXiv 2202.04744), over 20 runs."""

import numpy as np
from timing import heading, row

import mmd_scale as ms

TRUTH, N, RUNS = np.array([3, 1, 1, np.log(0.5)]), 2048, 20
PUBLISHED = {0.0: 0.0079, 0.05: 0.0128, 0.1: 0.0594}


def error(epsilon: float, seed: int, estimate_contamination: bool) -> float:
    z, count = np.random.default_rng(seed).normal(size=N), round(epsilon * N)
    x = 3 + (1 + 0.8 * np.tanh(z / 2)) * (1 + z * z) ** 0.5 * z
    x[:count] += np.resize([50, -50], count)
    fit = ms.fit(x, "g_and_k", bandwidth=0.212, estimate_contamination=estimate_contamination)
    a, b, g, k = (fit.params[name] for name in "abgk")
    return np.mean((np.array([a, b, g, np.log(k)]) - TRUTH) ** 2) / TRUTH.mean()


if __name__ == "__main__":
    heading("ε", "published", "`fit`", "with `estimate_contamination`")
    for epsilon, published in PUBLISHED.items():
        runs = ([error(epsilon, seed, flag) for seed in range(RUNS)] for flag in (False, True))
        row(
            epsilon,
            published,
            *(f"{np.mean(e):.4f} ± {np.std(e, ddof=1) / RUNS**0.5:.4f}" for e in runs),
        )
