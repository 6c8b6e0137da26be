"""The picture of the metric of normal scores: python examples/normal_scores.py FILE.png"""

import sys

import numpy as np
from matplotlib.figure import Figure

import mmd_scale as ms

rng = np.random.default_rng(0)
x, wrong = rng.uniform(0, 4, 500), rng.random(500) < 0.08
y = rng.gamma(12, np.exp(x) / 12) * np.where(wrong, 5, 1)
fit = ms.fit(y, "gamma", covariates=x)
grid = np.linspace(0, 4, 100)
mean, reach = fit.predict(grid), 2 * ms.fit(y, "gamma", covariates=x, metric="response").bandwidth

figure = Figure(figsize=(10, 4), layout="constrained")
left, right = figure.subplots(1, 2)
left.fill_between(grid, mean - reach, mean + reach, color="0.85", label="the kernel's reach")
right.fill_between(grid, -2 * 2**0.5, 2 * 2**0.5, color="0.85")
for axes, values in ((left, y), (right, fit.residuals(y, x))):
    axes.scatter(x[~wrong], values[~wrong], 8, "tab:blue", linewidth=0, label="good rows")
    axes.scatter(x[wrong], values[wrong], 18, "tab:orange", marker="x", label="in a wrong unit")
    axes.spines[["top", "right"]].set_visible(False)
left.set(xlabel="covariate", ylabel="response", ylim=(-6, 80), title="On the response's scale")
right.set(xlabel="covariate", ylabel="normal score", title="On normal scores")
left.legend(frameon=False, loc="upper left")
figure.savefig(sys.argv[1], dpi=110)
