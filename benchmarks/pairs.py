"""mmd2 over every pair: one core beside JAX and KeOps, and two Dask workers beside one."""

import functools
import multiprocessing
import os

import numpy as np
from timing import best, heading, one_core, row, timed

import mmd_scale as ms
from mmd_scale.kernels import GAUSSIAN

N = 10_240


def peak_flops() -> float:
    """Six independent chains of 8-lane fused multiply-adds, or twelve if that is faster."""
    import numba

    from mmd_scale.kernels.simd import fma, splat, total

    @numba.njit
    def spin(steps: int, u: float, wide: bool) -> float:
        k = splat(u)
        a, b, c, d, e, f = splat(1.0), splat(2.0), splat(3.0), splat(4.0), splat(5.0), splat(6.0)
        for _ in range(0 if wide else 2 * steps):
            a, b, c, d, e, f = (
                fma(a, k, k),
                fma(b, k, k),
                fma(c, k, k),
                fma(d, k, k),
                fma(e, k, k),
                fma(f, k, k),
            )
        g, h, i, j, m, n = a + k, b + k, c + k, d + k, e + k, f + k
        for _ in range(steps if wide else 0):
            a, b, c, d, e, f = (
                fma(a, k, k),
                fma(b, k, k),
                fma(c, k, k),
                fma(d, k, k),
                fma(e, k, k),
                fma(f, k, k),
            )
            g, h, i, j, m, n = (
                fma(g, k, k),
                fma(h, k, k),
                fma(i, k, k),
                fma(j, k, k),
                fma(m, k, k),
                fma(n, k, k),
            )
        return total(a + b + c + d + e + f + g + h + i + j + m + n)

    steps = 10**7
    return 192 * steps / min(best(lambda: spin(steps, 0.5, False), lambda: spin(steps, 0.5, True)))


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


def beside_peers() -> None:
    one_core()
    os.environ |= {"PYKEOPS_VERBOSE": "0", "KEOPS_VERBOSE": "0", "OMP_NUM_THREADS": "1"}
    peak = peak_flops()
    heading("d", "seconds", "10⁹ pairs/s", f"share of {peak / 1e9:.0f} GFLOP/s", "× JAX", "× KeOps")
    for d in (1, 3, 16, 128):
        (x, y), gamma = np.random.default_rng(0).normal(size=(2, N, d)), (2 * d) ** 0.5
        ours = functools.partial(ms.mmd2, x, y, bandwidth=gamma, summary=False)
        forms = [False] * (d == 3) + [True]  # XLA is very slow at differences of one column
        tunings = [jax_tiles(x, y, gamma, tile, form) for tile in (256, 512) for form in forms]
        jax, other = tunings[np.argmin(best(*tunings, repeats=1))], keops(x, y, gamma)
        keops(x[:9], y[:9], gamma)()  # compiles
        first, theirs = timed(other)
        assert abs(ours() - jax()) < 1e-9 and abs(ours() - theirs) < 1e-9
        own, by_jax = best(ours, jax, repeats=7 if d < 8 else 3)
        by_keops = best(other, repeats=3)[0] if d < 8 else first
        # A pair takes 3 flops a column, or 2 by products, and about 24 for the kernel and the sum.
        rate, flops = 2 * N**2 / own, (2 if d >= 8 else 3) * d + 24
        row(
            d,
            own,
            rate / 1e9,
            f"{rate * flops / peak:.0%}",
            by_jax / own,
            by_keops / own,
        )


def bare_panel(seed: int) -> None:
    x = np.random.default_rng(seed).normal(size=(7_500, 3))
    GAUSSIAN.field(x, x)


def by_workers() -> None:
    """Beside the same number of pairs in bare processes, which is the most the machine gives."""
    import dask.array as da

    from mmd_scale.runtime import cluster

    x, y = da.from_array(np.random.default_rng(0).normal(size=(2, 60_000, 3)), (1, 10_000, 3))
    seconds = []
    for workers in (1, 2):
        with cluster.local(workers), multiprocessing.get_context("spawn").Pool(workers) as pool:
            ours = functools.partial(ms.mmd2, x, y, bandwidth=2.0, summary=False)
            seconds.append(best(ours, functools.partial(pool.map, bare_panel, range(128), 1)))
    heading("60,000 rows of 3 columns", "one worker, s", "two workers, s", "ratio")
    for name, one, two in zip(("mmd2 on Dask", "bare processes"), *seconds, strict=True):
        row(name, one, two, one / two)


if __name__ == "__main__":
    pinned = multiprocessing.get_context("spawn").Process(target=beside_peers)
    pinned.start()
    pinned.join()
    by_workers()
    raise SystemExit(pinned.exitcode)
