"""Linear regression beside its peers: error, time, and the coverage of its intervals."""

import sys
import warnings

import numpy as np
import statsmodels.api as sm
from sklearn.linear_model import HuberRegressor, LinearRegression, RANSACRegressor
from timing import best, heading, row, timed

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


def regmmd(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    from regmmd import MMDRegressor

    solver = {"burnin": 500, "n_step": 1000, "stepsize": 1.0, "epsilon": 1e-4}
    model = MMDRegressor("linear-gaussian", bandwidth_X=0, solver=solver)
    return model.fit(x.copy(), y.copy())["estimator"][: x.shape[1]]


METHODS = {
    "mmd_scale": lambda x, y: ms.fit(y, covariates=x).params["coef"],
    "least squares": lambda x, y: LinearRegression().fit(x, y).coef_,
    "HuberRegressor": lambda x, y: HuberRegressor().fit(x, y).coef_,
    "RANSACRegressor": lambda x, y: RANSACRegressor(random_state=0).fit(x, y).estimator_.coef_,
    "statsmodels' RLM": lambda x, y: sm.RLM(y, sm.add_constant(x)).fit().params[1:],
} | ({"regmmd": regmmd} if sys.version_info >= (3, 12) else {})


def accuracy() -> None:
    heading("RMSE of the slopes", *CASES, "ms a fit")
    for name, method in METHODS.items():
        runs = [
            [timed(lambda f=method, c=case, s=seed: f(*simulated(c, s))) for seed in range(100)]
            for case in CASES
        ]
        errors = (float(np.sqrt(np.mean([(coef - 1) ** 2 for _, coef in run]))) for run in runs)
        row(name, *errors, 1e3 * float(np.median([seconds for seconds, _ in runs[0]])))


def families(n: int = 500, repeats: int = 40) -> None:
    """A tenth of the responses are replaced by far ones, or a tenth of the rows get leverage."""
    log = sm.families.links.Log()
    laws = {
        "poisson": (sm.families.Poisson(), lambda rng, mean: rng.poisson(mean)),
        "nbinom": (
            sm.families.NegativeBinomial(alpha=0.25),
            lambda rng, mean: rng.negative_binomial(4, 4 / (4 + mean)),
        ),
        "gamma": (sm.families.Gamma(log), lambda rng, mean: rng.gamma(4, mean / 4)),
        "lognorm": (None, lambda rng, mean: mean * rng.lognormal(0, 0.5, len(mean))),
    }
    heading("RMSE of the slopes", "method", *CASES)
    for name, (family, draw) in laws.items():
        errors = np.empty((3, len(CASES), repeats, 3))
        for k, seed in np.ndindex(errors.shape[1:3]):
            rng = np.random.default_rng(seed)
            x = rng.normal(size=(n, 3))
            y = draw(rng, np.exp(2 + 0.3 * x.sum(axis=1))).astype(float)
            y[: n // 10] += 1000 * (k == 1)
            x[: n // 10] += 5 * (k == 2)
            design, logs = sm.add_constant(x), np.log(y + 0.5 * (name in ("poisson", "nbinom")))
            errors[:, k, seed] = [
                ms.fit(y, name, covariates=x, estimate_contamination=True).params["coef"],
                sm.GLM(y if family else logs, design, family).fit().params[1:],
                sm.RLM(logs, design).fit().params[1:],
            ]
        for method, own in zip(("mmd_scale", "GLM", "RLM of log y"), errors - 0.3, strict=True):
            row(name, method, *np.sqrt((own**2).mean(axis=(1, 2))))


def coverage(n: int, repeats: int = 500) -> None:
    hits = []
    for seed in range(repeats):
        x, y = simulated("clean", seed, n)
        fit = ms.fit(y, covariates=x)
        # A seed of its own, or every repeat would share the same error in its quantiles.
        draws = ms.sample(y, covariates=x, seed=10**6 + seed, chains=1, draws=500)
        values = np.column_stack([draws.posterior[name].values[0] for name in fit.params])
        low, high = np.quantile(values, [0.025, 0.975], axis=0, method="weibull")
        off = np.hstack([np.abs(fit.params[name] - 1) / fit.stderr[name] for name in fit.params])
        hits.append([off < 1.96, (low < 1) & (high > 1)])
    for name, shares in zip(("`fit`", "`sample`"), 100 * np.mean(hits, axis=0), strict=True):
        row(
            f"{n:,}",
            name,
            shares[0],
            f"{shares[1:-1].min():.1f} to {shares[1:-1].max():.1f}",
            shares[-1],
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    accuracy()
    families()
    x, y = simulated(CASES[1], 0, 10**6, 10)
    own, huber = best(
        *(lambda m=m: METHODS[m](x, y) for m in ("mmd_scale", "HuberRegressor")), repeats=1
    )
    heading("rows", "covariates", "seconds", "HuberRegressor, s", "ratio")
    row("10⁶", 10, own, huber, huber / own)
    heading("n", "95% intervals of", "intercept", "slopes", "scale")
    coverage(200)
    coverage(2000)
