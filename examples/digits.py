"""Train a small generative network on 8x8 digits by MMD: python examples/digits.py [PICTURE]

It needs the jax extra. mmd2_and_grad gives the gradient in the generated images, and JAX
carries it back to the weights.
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries import optimizers
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import mmd_scale as ms

SIZES, BATCH, STEPS, BANDWIDTHS = (10, 128, 128, 64), 256, 1500, (1.2, 3.0)
rng = np.random.default_rng(0)
train, held_out = np.split(rng.permutation(load_digits().data) / 16, [1300])
start, update, weights_of = optimizers.adam(lambda step: 3e-3 * (1 - step / STEPS))


@jax.jit
def generate(weights, noise):
    for matrix, bias in weights[:-1]:
        noise = jax.nn.relu(noise @ matrix + bias)
    return jax.nn.sigmoid(noise @ weights[-1][0] + weights[-1][1])


@jax.jit
def descend(step, state, noise, by_image):
    pullback = jax.vjp(lambda weights: generate(weights, noise), weights_of(state))[1]
    return update(step, pullback(by_image)[0], state)


shapes = itertools.pairwise(SIZES)
state = start([(jnp.array(rng.normal(0, m**-0.5, (m, n))), jnp.zeros(n)) for m, n in shapes])
for step in range(STEPS):
    noise, real = rng.normal(size=(BATCH, SIZES[0])), rng.choice(train, BATCH, replace=False)
    fake = np.asarray(generate(weights_of(state), noise))
    by_image = sum(ms.mmd2_and_grad(real, fake, bandwidth=g, unbiased=True)[1] for g in BANDWIDTHS)
    state = descend(step, state, noise, by_image)

samples = {
    "network": np.asarray(generate(weights_of(state), rng.normal(size=(2000, SIZES[0])))),
    "diagonal normal": rng.normal(train.mean(axis=0), train.std(axis=0), (2000, 64)),
}
for name, images in samples.items():
    print(f"held-out MMD², {name}: {ms.mmd2(held_out, images, bandwidth=3.0, unbiased=True):.5f}")

figure = Figure((9, 3.3), layout="constrained")
for axes, (name, images) in zip(
    figure.subplots(1, 3), {"data": held_out, **samples}.items(), strict=True
):
    tiles = np.pad(images[:36].reshape(6, 6, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
    axes.imshow(tiles.swapaxes(1, 2).reshape(60, 60), cmap="gray_r", vmin=0, vmax=1)
    axes.set_title(name)
    axes.set_axis_off()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "digits.png")
