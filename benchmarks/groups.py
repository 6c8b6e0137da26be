"""Many small fits of a law in one call, beside loops of single fits."""

from functools import partial

import numpy as np
from printing import heading, row, run
from scipy import stats
from timing import best

import mmd_scale as ms
from mmd_scale.runtime import execution

ROWS, LOOPED = 100, 20
LAWS = {
    "normal": stats.norm(5, 2),
    "poisson": stats.poisson(6),
    "gamma": stats.gamma(3),
    "genextreme": stats.genextreme(-0.1, 30, 5),
}


def laws(groups: int = 2000) -> None:
    heading("law", "a group in `fit_groups`, ms", "a single `fit`, ms")
    for model, law in LAWS.items():
        samples = law.rvs((groups, ROWS), random_state=0)
        by = np.arange(groups).repeat(ROWS)
        with execution.serial():
            (together,) = best(partial(ms.fit_groups, samples.ravel(), model, by=by), repeats=1)
            singly = best(*(partial(ms.fit, x, model) for x in samples[:LOOPED]), repeats=1)
        row(f"`{model}`", 1000 * together / groups, 1000 * np.median(singly))


if __name__ == "__main__":
    run(laws)
