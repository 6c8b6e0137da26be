"""Long tails, outliers and few rows beside the usual fit.

The error is the root-mean-square error of the coefficients, over that of statsmodels' GLM on the
good rows alone.
"""

from collections.abc import Callable

import numpy as np
import statsmodels.api as sm
from printing import heading, row, run
from real_data import GLM_FAMILIES

import mmd_scale as ms

#: Each honest response's family, and its draw from a generator and a linear predictor.
RESPONSES: dict[str, tuple[str, Callable]] = {
    "normal": ("normal", lambda rng, eta: rng.normal(eta)),
    "t(3) noise as normal": ("normal", lambda rng, eta: eta + rng.standard_t(3, eta.shape)),
    "skewed noise as normal": (
        "normal",
        lambda rng, eta: eta + rng.lognormal(size=eta.shape) - np.exp(0.5),
    ),
    "gamma of shape 4": ("gamma", lambda rng, eta: rng.gamma(4, np.exp(eta) / 4)),
    "gamma of shape 2": ("gamma", lambda rng, eta: rng.gamma(2, np.exp(eta) / 2)),
    "Lomax as gamma": ("gamma", lambda rng, eta: 1.5 * np.exp(eta) * rng.pareto(2.5, eta.shape)),
    "lognormal as gamma": ("gamma", lambda rng, eta: rng.lognormal(eta - 0.5)),
    "overdispersed as Poisson": (
        "poisson",
        lambda rng, eta: rng.poisson(rng.gamma(0.5, 2 * np.exp(eta))),
    ),
}
#: What becomes of a bad row's response and of its first covariate.
FAULTS: dict[str, Callable] = {
    "none": lambda y, x, eta: (y, x),
    "a code": lambda y, x, eta: (np.full(y.shape, 9999.0), x),
    "5 deviations up": lambda y, x, eta: (y + 5, x),
    "20 deviations up": lambda y, x, eta: (y + 20, x),
    "10 times the noise": lambda y, x, eta: (eta + 10 * (y - eta), x),
    "a leverage cloud": lambda y, x, eta: (1 + (y - eta) / 2, 5 + x / 3),
    "times 10": lambda y, x, eta: (10 * y, x),
    "times 1,000": lambda y, x, eta: (1000 * y, x),
}
#: Laws that are not the model's, and then outliers that are near.
CASES = [
    ("t(3) noise as normal", "none"),
    ("skewed noise as normal", "none"),
    ("skewed noise as normal", "a code"),
    ("Lomax as gamma", "none"),
    ("Lomax as gamma", "times 1,000"),
    ("lognormal as gamma", "none"),
    ("lognormal as gamma", "times 1,000"),
    ("overdispersed as Poisson", "none"),
    ("overdispersed as Poisson", "a code"),
    ("normal", "none"),
    ("normal", "5 deviations up"),
    ("normal", "10 times the noise"),
    ("normal", "a leverage cloud"),
    ("gamma of shape 4", "times 10"),
    ("gamma of shape 2", "times 10"),
]


def study(response: str, fault: str, rows: int, covariates: int, sets: int) -> tuple[float, list]:
    """Return the error, and the coverages of the intercept, of a slope and of a scale of 1."""
    rng, (family, draw) = np.random.default_rng(rows), RESPONSES[response]
    true = np.r_[1, 0.5, np.zeros(covariates - 1)]
    x = rng.normal(size=(sets, rows, covariates))
    eta = true[0] + x @ true[1:]
    y = 1.0 * draw(rng, eta)
    bad = np.arange(rows) < round(rows / 10) * (fault != "none")
    y[:, bad], x[:, bad, 0] = FAULTS[fault](y[:, bad], x[:, bad, 0], eta[:, bad])
    models = (
        sm.GLM(each[~bad], sm.add_constant(design[~bad]), GLM_FAMILIES[family])
        for each, design in zip(y, x, strict=True)
    )
    usual = [model.fit(true, method="bfgs", gtol=1e-8).params for model in models]
    by, stacked = np.arange(sets).repeat(rows), x.reshape(-1, covariates)
    fits = ms.fit_groups(y.ravel(), family, by=by, covariates=stacked, serial=False)
    ours = np.c_[fits["intercept"], fits["coef"]]
    error = np.sqrt(((ours - true) ** 2).mean() / ((usual - true) ** 2).mean())
    coverages = []
    for name, value in {"intercept": 1, "coef": 0.5, "scale": 1}.items():
        if name in fits:
            low, high = (
                fits[name + end].values.reshape(sets, -1)[:, 0] for end in ("_lower", "_upper")
            )
            coverages.append(round(100 * np.mean((low < value) & (value < high))))
    return error, coverages


def long_tails(sets: int = 200) -> None:
    heading("response", "a tenth of the rows", "100 rows", "300 rows", "3,000 rows")
    for case in CASES:
        results = [study(*case, rows, 2, sets) for rows in (100, 300, 3000)]
        row(*case, *(f"{error:.2f}, {covered[0]}%" for error, covered in results))


def few_rows(sets: int = 200) -> None:
    heading("rows", "covariates", "clean", "a tenth 20 deviations up")
    for shape in ((8, 1), (20, 3), (40, 10), (100, 25)):
        results = [study("normal", fault, *shape, sets) for fault in ("none", "20 deviations up")]
        row(*shape, *(f"{error:.2f}, {slope}%, {scale}%" for error, (_, slope, scale) in results))


if __name__ == "__main__":
    run(long_tails, few_rows)
