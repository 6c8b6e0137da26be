"""Quadrature for a level's effects, whose posterior is not normal where its rows say little.

A posterior is held as its mean, its covariance and its *shape*: masses on fixed nodes, whose mean
is 0 and whose covariance is the identity. A normal prior moves only the mean and the covariance, so
the shape follows from the rows' likelihood alone.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy.special import roots_hermitenorm, softmax

from mmd_scale.arrays import outer
from mmd_scale.types import Array

_MOST_STEPS = 30  # of Newton's method, after which a level keeps the normal shape
_TOLERANCE = 1e-6  # the error in a shape's mean and covariance at which those steps stop
#: The number of nodes along each axis, for 1, 2 or 3 effects to a level. Nine serve a skewed
#: posterior to about a thousandth, and the others keep the nodes to 64. More effects need many rows
#: to a level, which leave their posterior about normal.
NODES_PER_AXIS = {1: 9, 2: 7, 3: 4}
# Nodes of less mass are dropped. Those are the corners of a grid, and a single axis loses none.
_LEAST_MASS = 2e-5


class Grid(NamedTuple):
    """The ``nodes`` of a quadrature, of shape (nodes, axes), and a normal law's ``masses``."""

    nodes: Array
    masses: Array


def normal_nodes(count: int) -> tuple[Array, Array]:
    """Return Gauss and Hermite's nodes for a standard normal law, and their masses."""
    nodes, masses = roots_hermitenorm(count)
    return nodes, masses / masses.sum()


@functools.cache
def normal_grid(per_axis: int, axes: int = 1) -> Grid:
    """Return the product of ``normal_nodes`` along some axes, less the nodes of tiny mass."""
    places = np.array(list(itertools.product(range(per_axis), repeat=axes)))
    axis_nodes, axis_masses = normal_nodes(per_axis)
    nodes, masses = axis_nodes[places], axis_masses[places].prod(axis=1)
    kept = masses > _LEAST_MASS
    return Grid(nodes[kept], masses[kept] / masses[kept].sum())


def shapes_from(log_likelihoods: Array, grid: Grid) -> Array:
    """Return each level's masses on a grid, from its rows' log likelihood at each node.

    The masses are the likelihood times a normal density, which is chosen so that they have the mean
    0 and the identity as covariance. A level for which none is found gets the grid's own masses.
    ``log_likelihoods`` and the result have the shape (levels, nodes).
    """
    powers = _centred_powers(grid.nodes)
    log_masses = np.log(grid.masses) + _without_parabola(log_likelihoods, powers, grid.masses)
    shapes = np.tile(grid.masses, (len(log_masses), 1))
    products = outer(powers, powers).reshape(len(powers), -1)
    size = powers.shape[1]
    levels = np.arange(len(log_masses))
    for _ in range(_MOST_STEPS):
        trial = softmax(log_masses, axis=1)
        means = trial @ powers
        done = np.abs(means).max(axis=1) < _TOLERANCE
        shapes[levels[done]] = trial[done]
        if done.all():
            break
        levels, log_masses = levels[~done], log_masses[~done]
        trial, means = trial[~done], means[~done]
        covariances = (trial @ products).reshape(-1, size, size) - outer(means, means)
        steps = np.linalg.solve(covariances + _TOLERANCE * np.eye(size), means[..., None])[..., 0]
        log_changes = steps @ powers.T
        # A step is shortened until its root mean square under the normal law is at most a half.
        step_sizes = np.sqrt(log_changes**2 @ grid.masses)
        log_masses -= log_changes / np.maximum(2 * step_sizes, 1)[:, None]
    return shapes


def _centred_powers(nodes: Array) -> Array:
    """Return the nodes' coordinates and their products, each less its mean under a normal law."""
    rows, columns = np.tril_indices(nodes.shape[1])
    return np.c_[nodes, nodes[:, rows] * nodes[:, columns] - (rows == columns)]


def _without_parabola(logs: Array, powers: Array, masses: Array) -> Array:
    """Return each level's function on the nodes, less the parabola through its central values."""
    design = np.c_[np.ones(len(powers)), powers]
    weights = masses[:, None] ** 2
    hat_matrix = design @ np.linalg.pinv(design * weights) * weights.T  # of weighted least squares
    return logs - logs @ hat_matrix.T


def nonlinear_covariances(values: Array, shapes: Array, grid: Grid) -> Array:
    """Return each level's covariance of some functions, less their part linear in the effects.

    ``values`` holds the functions at the nodes, and has the shape (levels, functions, nodes).
    """
    weighted = values * shapes[:, None]
    means, slopes = weighted.sum(axis=2), weighted @ grid.nodes
    return weighted @ values.mT - outer(means, means) - slopes @ slopes.mT
