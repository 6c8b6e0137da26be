"""The error of linear regression beside that of other robust tools."""

import numpy as np
import statsmodels.api as sm
from printing import heading, row, run
from sklearn.linear_model import HuberRegressor, LinearRegression, RANSACRegressor

import mmd_scale as ms

CASES = ("clean", "10% outliers in y", "10% bad leverage points")


def simulated(case: str, seed: int, n: int = 200, k: int = 5) -> tuple[np.ndarray, np.ndarray]:
    """Every coefficient is 1, and so are the intercept and the scale."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, k))
    y = 1 + x.sum(axis=1) + rng.normal(size=n)
    y[: n // 10] += 100 * (case == CASES[1])
    x[: n // 10] += 10 * (case == CASES[2])
    return x, y


METHODS = {
    "`fit`": lambda x, y: ms.fit(y, covariates=x).params["coef"],
    "least squares": lambda x, y: LinearRegression().fit(x, y).coef_,
    "`HuberRegressor`": lambda x, y: HuberRegressor().fit(x, y).coef_,
    "`RANSACRegressor`": lambda x, y: RANSACRegressor(random_state=0).fit(x, y).estimator_.coef_,
    "`RLM`": lambda x, y: sm.RLM(y, sm.add_constant(x)).fit().params[1:],
}


def accuracy(sets: int = 50) -> None:
    heading("error of the slopes", "clean", "10% outliers", "10% leverage points")
    for name, method in METHODS.items():
        slopes = [[method(*simulated(case, seed)) for seed in range(sets)] for case in CASES]
        row(name, *np.sqrt(np.mean((np.array(slopes) - 1) ** 2, axis=(1, 2))))


if __name__ == "__main__":
    run(accuracy)
