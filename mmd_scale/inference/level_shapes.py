"""Quadrature for a level's effect where its rows say little, so that its posterior is not normal.

A posterior is held as its mean, its variance and its *shape*: masses on fixed nodes, whose mean is
0 and whose variance is 1. A normal prior moves only the mean and the variance, so the shape
follows from the rows' likelihood alone.
"""

from __future__ import annotations

import numpy as np
from scipy.special import roots_hermitenorm, softmax

from mmd_scale.arrays import outer
from mmd_scale.types import Array

# The most Newton steps that standardise a shape, and the error in its moments at which they stop.
_MOST_STEPS, _CLOSE = 30, 1e-6


def normal_nodes(count: int) -> tuple[Array, Array]:
    """Return Gauss and Hermite's nodes for a standard normal law, and their masses."""
    nodes, masses = roots_hermitenorm(count)
    return nodes, masses / masses.sum()


#: Three nodes are exact for normal rows. Nine serve a skewed posterior to about a thousandth.
FEW_NODES, MANY_NODES = normal_nodes(3), normal_nodes(9)


def shapes_from(log_likelihoods: Array) -> Array:
    """Return each level's masses on ``MANY_NODES``, from its rows' log likelihood at each.

    They are the likelihood's times that normal law which makes the mean 0 and the variance 1.
    """
    nodes, masses = MANY_NODES
    powers = np.c_[nodes, nodes**2 - 1]
    middle = len(nodes) // 2
    logs = log_likelihoods - log_likelihoods[:, [middle]]
    # The start takes out the parabola through the three middle nodes.
    below, above, gap = logs[:, middle - 1], logs[:, middle + 1], nodes[middle + 1]
    tilts = -np.c_[(above - below) / (2 * gap), (above + below) / (2 * gap**2)]
    for _ in range(_MOST_STEPS):
        shapes = softmax(np.log(masses) + logs + tilts @ powers.T, axis=1)
        means = shapes @ powers
        if np.abs(means).max() < _CLOSE:
            break
        deviations = powers - means[:, None]
        covariances = (deviations.mT * shapes[:, None]) @ deviations + _CLOSE * np.eye(2)
        steps = np.linalg.solve(covariances, means[..., None])[..., 0]
        tilts -= steps / np.maximum(np.abs(steps) @ [1.0, 3.0], 1)[:, None]
    settled = np.abs(means).max(axis=1, keepdims=True) < _CLOSE**0.5
    return np.where(settled, shapes, masses)


def curved_covariances(values: Array, shapes: Array) -> Array:
    """Return each level's covariance of some functions, less their part linear in the effect.

    ``values`` holds the functions at the nodes, and has the shape (levels, functions, nodes).
    """
    weighted = values * shapes[:, None]
    means, slopes = weighted.sum(axis=2), weighted @ MANY_NODES[0]
    return weighted @ values.mT - outer(means, means) - outer(slopes, slopes)
