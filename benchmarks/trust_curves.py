"""Random curves with random noise, from a start that is off by a factor of up to three."""

import functools
from typing import Any

import numpy as np
from scipy import stats

import mmd_scale as ms

#: By name: the curve on x from 0 to 1, and the range of each parameter. The first is a height.
CURVES = {
    "decay": (lambda x, a, b, c: a * (np.exp(-x / b) + c), [(0.08, 0.4), (0.1, 1)]),
    "saturation": (lambda x, a, b: a * x / (b + x), [(0.05, 0.5)]),
    "logistic": (
        lambda x, a, b, c, d: a * (d + 1 / (1 + np.exp((b - x) / c))),
        [(0.3, 0.7), (0.04, 0.1), (0.1, 1)],
    ),
    "peak": (
        lambda x, a, b, c, d: a * (d + np.exp(-(((x - b) / c) ** 2))),
        [(0.3, 0.7), (0.1, 0.2), (0.1, 1)],
    ),
    "power": (lambda x, a, b: a * x**b, [(0.3, 2)]),
    "wave": (lambda x, a, b, c: a * (c + np.sin(b * x)), [(5, 20), (1.5, 3)]),
}
NOISES = {
    "normal": lambda mean, size: stats.norm(mean, size),
    "relative": lambda mean, size: stats.norm(mean, size * mean),
    "gamma": lambda mean, size: stats.gamma(size**-2, scale=mean * size**2),
    "lognorm": lambda mean, size: stats.lognorm(size, scale=mean),
    "poisson": lambda mean, size: stats.poisson(mean),
}


def _law(curve: str, noise: str, unit: float, params: dict[str, Any], x: np.ndarray) -> Any:
    own = (value for name, value in params.items() if name != "noise")
    return NOISES[noise](CURVES[curve][0](x / unit, *own), params.get("noise"))


def drawn(rng: np.random.Generator) -> tuple[str, Any, Any, dict[str, float], Any, str, float]:
    """Return a name, the model, the responses, the truth, the covariates, and the outliers."""
    curve, noise = str(rng.choice(list(CURVES))), str(rng.choice(list(NOISES)))
    n, unit = round(10 ** rng.uniform(1.3, 4)), 10 ** rng.uniform(-3, 3)
    height = 10 ** (rng.uniform(1.5, 4) if noise == "poisson" else rng.uniform(-4, 6))
    values = [height, *(rng.uniform(*ends) for ends in CURVES[curve][1])]
    truth = dict(zip("abcd", values, strict=False))
    if noise != "poisson":
        truth["noise"] = 10 ** rng.uniform(-3, -1) * (height if noise == "normal" else 1.0)
    law, x = functools.partial(_law, curve, noise, unit), unit * rng.uniform(0.02, 1, n)
    y, share = law(truth, x).rvs(random_state=rng).astype(float), rng.uniform(0, 0.25)
    kind = str(rng.choice(["none", "code", "scattered"], p=[0.4, 0.3, 0.3]))
    bad = rng.permutation(n)[: round(share * n) * (kind != "none")]
    far = y.max() * (3 + 10 ** rng.uniform(0, 3, len(bad) if kind == "scattered" else 1))
    y[bad] = np.ceil(far) if noise == "poisson" else far
    start = {name: value * 3 ** rng.uniform(-1, 1) for name, value in truth.items()}
    model = ms.Conditional(law, start=start, bounds=dict.fromkeys(truth, (0, None)))
    return f"{curve}, {noise}", model, y, truth, x, kind, len(bad) / n
