"""fit beside regmmd, which needs Python 3.12: make bench PYTHON=python3.12 VENV=.venv312"""

import sys

import numpy as np
from timing import best, heading, row, timed

import mmd_scale as ms

STEPS, TIMED_STEPS = 1500, 5


def main() -> None:
    from regmmd import MMDEstimator

    def theirs(x, model, start, held, burnin=500, steps=1000):
        solver = {"burnin": burnin, "n_step": steps, "stepsize": 1.0, "epsilon": 1e-4}
        return MMDEstimator(model, start, held, "Gaussian", 2**0.5, solver).fit(x)

    x = np.random.default_rng(0).normal(size=10**6)
    x[::20] += 50
    heading("fit", "n", "seconds", "regmmd, s", "ratio")
    own = best(lambda: ms.fit(x, fixed={"scale": 1}, bandwidth=2**0.5))[0]
    theirs(x[:100], "gaussian-loc", None, 1.0)
    other = timed(lambda: theirs(x, "gaussian-loc", None, 1.0))[0]
    row("location", "10⁶", own, other, other / own)

    x = x[: 10**4]
    own = best(lambda: ms.fit(x, bandwidth=2**0.5))[0]
    few, more = best(
        *(lambda k=k: theirs(x, "gaussian", None, None, 1, k) for k in (1, 1 + TIMED_STEPS)),
        repeats=1,
    )
    other = (more - few) / TIMED_STEPS * STEPS
    row(
        f"location and scale ({TIMED_STEPS} of regmmd's {STEPS:,} steps timed)",
        "10⁴",
        own,
        other,
        other / own,
    )


if __name__ == "__main__":
    main() if sys.version_info >= (3, 12) else print(__doc__)
