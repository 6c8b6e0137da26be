"""The time of mmd2 over every pair on one core, beside JAX and KeOps."""

import contextlib
import functools
import os
import sys

import numpy as np
from printing import heading, row, run
from timing import best, one_core

import mmd_scale as ms

N = 10_240


def jax_tiles(x: np.ndarray, y: np.ndarray, gamma: float, tile: int, products: bool):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    @jax.jit
    def mean(a, b):
        def one(p, q):
            if products:
                squared = (p * p).sum(1)[:, None] + (q * q).sum(1) - 2 * p @ q.T
            else:
                squared = ((p[:, None] - q) ** 2).sum(-1)
            return jnp.exp(-squared).sum()

        a, b = (v.reshape(-1, tile, v.shape[1]) / gamma for v in (a, b))
        return jax.lax.map(lambda p: jax.lax.map(lambda q: one(p, q), b).sum(), a).sum() / N**2

    return lambda: float(mean(x, x) + mean(y, y) - 2 * mean(x, y))


def keops(x: np.ndarray, y: np.ndarray, gamma: float):
    from pykeops.numpy import LazyTensor

    def mean(a, b):
        gaps = LazyTensor(a[:, None] / gamma) - LazyTensor(b[None] / gamma)
        return (-(gaps**2).sum(-1)).exp().sum(1, backend="CPU").sum() / N**2

    return lambda: float(mean(x, x) + mean(y, y) - 2 * mean(x, y))


def seconds_of_each(columns: int) -> list[float]:
    """Return the seconds of mmd2, of the fastest of JAX's tilings, and of KeOps."""
    x, y = np.random.default_rng(0).normal(size=(2, N, columns))
    gamma = (2 * columns) ** 0.5
    ours = functools.partial(ms.mmd2, x, y, bandwidth=gamma, summary=False)
    forms = [False, True] if columns == 3 else [True]  # XLA is slow at one column's differences
    tilings = [jax_tiles(x, y, gamma, tile, form) for tile in (256, 512) for form in forms]
    by_jax, by_keops = tilings[np.argmin(best(*tilings, repeats=1))], keops(x, y, gamma)
    values = [tool() for tool in (ours, by_jax, by_keops)]  # these calls also compile
    assert np.ptp(values) < 1e-9, values
    return best(ours, by_jax, by_keops, repeats=2, warm=False)


def every_pair(columns: int | None = None) -> None:
    one_core()
    os.environ |= {"PYKEOPS_VERBOSE": "0", "KEOPS_VERBOSE": "0", "OMP_NUM_THREADS": "1"}
    widths = [columns] if columns else [1, 3, 16]
    with contextlib.redirect_stdout(sys.stderr):  # KeOps prints its messages
        seconds = [seconds_of_each(width) for width in widths]
    heading("columns", "our seconds", "JAX's", "KeOps'")
    for width, times in zip(widths, seconds, strict=True):
        row(width, *times)


if __name__ == "__main__":
    run(every_pair)
