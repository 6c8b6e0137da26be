"""Effective draws a second, beside BlackJAX's NUTS on the same posterior."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from arviz_stats.base import array_stats
from scipy import stats
from timing import best, heading, row, timed

import mmd_scale as ms

jax.config.update("jax_enable_x64", True)
NUTS_DRAWS = 600


def compare(n: int, d: int) -> None:
    x, gamma, alpha = np.random.default_rng(0).normal(size=(n, d)), (2 * d) ** 0.5, 2.0 * n
    x[: n // 20] += 50
    options = {"fixed": {"scale": 1}, "alpha": alpha, "prior": {"loc": stats.norm(0, 10)}}

    def ours() -> np.ndarray:
        return ms.sample(x, **options).posterior["loc"].values.reshape(4, -1, d)

    data, width = jnp.asarray(x), gamma**2 + 2

    def log_density(loc):
        near = jnp.exp(-((data - loc) ** 2).sum(axis=1) / width).mean()
        return 2 * alpha * (gamma**2 / width) ** (d / 2) * near - (loc**2).sum() / 200

    # NUTS gets a start at the mode, and neither its warm-up nor its compilation is timed.
    key, draws = jax.random.key(0), ours()
    warm_up = blackjax.window_adaptation(blackjax.nuts, log_density)
    (state, tuned), _ = warm_up.run(key, jnp.asarray(draws.mean(axis=(0, 1))), 300)
    step = blackjax.nuts(log_density, **tuned).step

    def advance(state, key):
        state = step(key, state)[0]
        return state, state.position

    keys = jax.random.split(key, NUTS_DRAWS)
    chain = jax.jit(lambda state: jax.lax.scan(advance, state, keys)[1]).lower(state).compile()
    seconds, theirs = timed(lambda: np.asarray(chain(state))[None])
    assert np.abs(theirs.mean(axis=(0, 1)) - draws.mean(axis=(0, 1))).max() < 0.4 * draws.std()
    own, nuts = (
        float(array_stats.ess(np.moveaxis(values, 2, 0)).min()) / time
        for values, time in ((draws, best(ours)[0]), (theirs, seconds))
    )
    row(f"{n:,}", d, own, nuts, own / nuts)


if __name__ == "__main__":
    heading("n", "d", "ESS/s, from the raw rows", "NUTS's, after warm-up", "ratio")
    compare(10**6, 1)
    compare(10**5, 10)
