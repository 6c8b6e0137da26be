"""Plain NumPy and SciPy versions of the mathematics, which share no code with the package."""

from pathlib import Path

import numpy as np
import pandas as pd

ROOT = Path(__file__).parent.parent
KERNELS = {
    "gaussian": lambda u: np.exp(-(u**2)),
    "laplace": lambda u: np.exp(-u),
    "cauchy": lambda u: 1 / (1 + u**2),
}

#: So few rows of a Gram matrix stay in the processor's cache while they are computed.
ROWS_AT_ONCE = 16

#: The talk's own estimator, which makes no room for outliers.
PLAIN = {"estimate_contamination": False}


def gram(x, y, kernel="gaussian", bandwidth=1.0):
    x, y = (np.asarray(a, float).reshape(len(a), -1) for a in (x, y))
    bandwidths = np.broadcast_to(bandwidth, x.shape[1])
    values = np.empty((len(x), len(y)))
    for start in range(0, len(x), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        columns = zip(x[rows].T, y.T, bandwidths, strict=True)
        squares = sum((np.subtract.outer(a, b) / width) ** 2 for a, b, width in columns)
        values[rows] = KERNELS[kernel](np.sqrt(squares))
    return values


def dense_mmd2(x, y, kernel="gaussian", bandwidth=1.0, unbiased=False):
    def own(a):
        n = len(a)
        return (gram(a, a, kernel, bandwidth).sum() - unbiased * n) / (n * (n - unbiased))

    return own(x) + own(y) - 2 * gram(x, y, kernel, bandwidth).mean()


def normal_loss(x, loc, scale, bandwidth):
    """L for N(loc, scale^2 I) and the Gaussian kernel, row by row."""
    x = np.asarray(x, float).reshape(len(x), -1)
    d, g2, s2 = x.shape[1], bandwidth**2, scale**2
    near = np.exp(-((x - loc) ** 2).sum(axis=1) / (g2 + 2 * s2))
    return (g2 / (g2 + 4 * s2)) ** (d / 2) - 2 * (g2 / (g2 + 2 * s2)) ** (d / 2) * near


def contaminated(n, epsilon, seed=0, d=None, at=50.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n if d is None else (n, d))
    x[: round(epsilon * n)] += at
    return x


def newcomb():
    return np.loadtxt(ROOT / "examples/newcomb.csv", skiprows=1)


def grid_posterior(x, locs, scales, bandwidth, alpha, log_prior):
    """The normal model's posterior masses on an even grid, of shape (locs, scales)."""
    loss = [[normal_loss(x, loc, scale, bandwidth).mean() for scale in scales] for loc in locs]
    logs = log_prior(*np.meshgrid(locs, scales, indexing="ij")) - alpha * np.array(loss)
    masses = np.exp(logs - logs.max())
    return masses / masses.sum()


def assert_mean(draws, expected):
    """Within 4.5 Monte Carlo errors, for draws of shape (chain, draw)."""
    from arviz_stats.base import array_stats

    draws = np.asarray(draws, float)
    error = draws.std() / np.sqrt(array_stats.ess(draws, method="mean"))
    assert abs(draws.mean() - expected) < 4.5 * error, (draws.mean(), expected, error)


def assert_moments(draws, points, masses):
    mean = masses @ points
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, masses @ (points - mean) ** 2)


def vector(values):
    return np.concatenate([np.ravel(value) for value in values.values()])


def asymptotic_errors(family, truth, bandwidth, n):
    """The sandwich errors under the model itself, from its masses on a fine grid."""
    discrete, values = hasattr(family, "pmf"), np.array(list(truth.values()), float)
    low, high = family.ppf([1e-7, 1 - 1e-7], **truth)
    y = np.arange(high + 1) if discrete else np.linspace(low, high, 1500)

    def masses(at):
        heights = (family.pmf if discrete else family.pdf)(y, **dict(zip(truth, at, strict=True)))
        return heights / heights.sum()

    steps = 1e-5 * np.eye(len(values))
    slopes = np.array([masses(values + h) - masses(values - h) for h in steps]) / 2e-5
    fields = slopes @ gram(y, y, bandwidth=bandwidth)
    influence = np.linalg.solve(fields @ slopes.T, fields)
    return np.sqrt(np.diag(np.atleast_2d(np.cov(influence, aweights=masses(values), ddof=0))) / n)


def mixed_table(rng, n):
    """Independent columns of numbers, numbers with gaps, text, flags, dates and unique ids."""
    return pd.DataFrame(
        {
            "size": rng.normal(size=n),
            "price": np.where(rng.random(n) < 0.05, np.nan, rng.lognormal(size=n)),
            "city": rng.choice(["Lima", "Oslo", "Pune", "Rome"], n),
            "paid": rng.random(n) < 0.5,
            "day": pd.Timestamp("2024") + pd.to_timedelta(rng.integers(100, size=n), "D"),
            "code": [f"k{each}" for each in rng.integers(10**9, size=n)],
        }
    )
