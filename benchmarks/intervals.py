"""How often 95% intervals hold the truth: python benchmarks/intervals.py [REPEATS [PROCESSES]]"""

import itertools
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from scipy import stats

from mmd_scale.estimation.building import build_problem
from mmd_scale.estimation.solving import estimate
from mmd_scale.posterior.draws import Draws
from mmd_scale.posterior.methods import METHODS
from mmd_scale.posterior.sampling import Sampling
from mmd_scale.problems.settings import Settings
from mmd_scale.runtime.execution import serial

MODELS = {
    "norm": {"loc": 0.0, "scale": 1.0},
    "gamma": {"a": 3.0, "scale": 2.0},
    "poisson": {"mu": 4.0},
}
DRAWS = 500


def repeat(model: str, n: int, epsilon: float, seed: int) -> list[list[bool]]:
    """Whether each method's interval covers each parameter. The methods share one estimate."""
    rng, truth = np.random.default_rng([seed, n, round(100 * epsilon)]), MODELS[model]
    x = getattr(stats, model).rvs(**truth, size=n, random_state=rng)
    x = x + 1000.0 * (rng.random(n) < epsilon)
    covered = []
    with serial():
        found = estimate(
            build_problem(x, Settings(model=model, estimate_contamination=epsilon > 0, seed=seed))
        )
        for method in METHODS:
            posterior = Sampling(method=method).prepare(found, seed)
            values = Draws.judged(posterior, posterior.run([0], DRAWS)).values()
            ends = {k: np.quantile(values[k], [0.025, 0.975], method="weibull") for k in truth}
            covered.append([ends[k][0] <= value <= ends[k][1] for k, value in truth.items()])
    return covered


def main(repeats: int = 1000, processes: int = 2) -> None:
    print("| model | n | ε | parameter |", " | ".join(METHODS), "|\n" + "|---" * 7 + "|")
    with ProcessPoolExecutor(processes) as pool:
        for model, n, epsilon in itertools.product(MODELS, (200, 10_000), (0, 0.1, 0.2)):
            case = (itertools.repeat(value) for value in (model, n, epsilon))
            hits = list(pool.map(repeat, *case, range(repeats), chunksize=10))
            for name, shares in zip(MODELS[model], 100 * np.mean(hits, axis=0).T, strict=True):
                cells = [f"{s:.1f}" if 93 <= round(s, 1) <= 97 else f"**{s:.1f}**" for s in shares]
                print(f"| {model} | {n:,} | {epsilon} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
