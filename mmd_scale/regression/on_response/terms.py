"""Each row's terms a = E k(Y, Y') and g = E k(y, Y) under a kernel on the response.

Derivatives are in t, the linear predictor eta in standard units, and in phi, the law's second
parameter on its link's scale.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.arrays import TINY
from mmd_scale.families import by_mean
from mmd_scale.families.family import Family
from mmd_scale.families.links import LOG
from mmd_scale.kernels import Kernel
from mmd_scale.kernels.smoothing import LARGEST_GAP, normal_terms
from mmd_scale.regression.on_response import tiles
from mmd_scale.regression.on_response.quadrature import (
    LONG_STEP,
    Integrals,
    differences,
    term_count,
)
from mmd_scale.regression.on_response.tiles import DERIVATIVES
from mmd_scale.types import Array

#: The terms a = E k(Y, Y') and g = E k(y, Y) of some rows. Each lists the value and its
#: derivatives in t and phi, as far as is asked, in the sequence of ``DERIVATIVES``.
Terms = tuple[list[Any], list[Any]]
# Beyond these, a law is all but a point at an end of its support, or no longer changes.
# Under a log link, eta's limits are counted from the logarithm of the bandwidth.
_ETA_LIMITS = -20.0, 20.0
_PHI_LIMITS = -12.0, 20.0


class Scales(NamedTuple):
    """The kernel and its bandwidth. The linear predictor is eta = shift + unit * t.

    ``tabulated`` says whether the terms are interpolated from ``tiles``, which pays for many rows.
    """

    kernel: Kernel
    bandwidth: Any
    shift: Any
    unit: Any
    tabulated: bool = False


def in_bandwidths(family: Family) -> bool:
    """Return whether t and the second parameter are measured in bandwidths.

    That is so for a location and its scale. A log-normal law's kernel is on the logarithm.
    """
    return family.moves == "loc" or isinstance(family, by_mean.LogNormal)


def has_a_closed_form(family: Family) -> bool:
    """Return whether the family's terms need no quadrature, as for a normal or log-normal law."""
    return isinstance(family, by_mean.Normal | by_mean.LogNormal)


def terms(
    family: Family, scales: Scales, y: Array, trials: Any, t: Array, others: Array, order: int
) -> Terms:
    """Return the terms a and g, with their derivatives up to an ``order`` of 0, 1 or 2.

    ``t`` has the shape (thetas, rows). ``others`` has a row for each theta, with the family's
    further coordinates: phi, and then any more shapes.
    """
    phi = others[:, :1] if others.size else np.zeros((len(t), 1))
    if isinstance(family, by_mean.LogNormal):  # a response without a logarithm is far from all
        y = np.where(y > 0, np.log(np.maximum(y, TINY)) - scales.shift, -LARGEST_GAP)
    if has_a_closed_form(family):
        return normal_terms(scales.kernel, y / scales.bandwidth - t, np.exp(2 * phi), order)
    if trials is not None and np.any((trials < 1) | (trials % 1 > 0)):
        raise ValueError("trials must be whole numbers, of at least 1")

    bandwidth, shift, unit = scales.bandwidth, scales.shift, scales.unit
    if family.moves == "loc":
        y, bandwidth, shift, unit = y / bandwidth, 1.0, 0.0, 1.0
    elif family.moves == "scale":  # so that one table serves every bandwidth
        y, bandwidth, shift = y / bandwidth, 1.0, shift - math.log(bandwidth)
    y, eta, phi, row_trials = np.broadcast_arrays(
        y, shift + unit * t, phi, trials if trials is not None else 0
    )
    out = np.empty((2, term_count(order), *eta.shape))
    shapes, owners = np.unique(others[:, 1:], axis=0, return_inverse=True)
    for k, shape in enumerate(shapes):
        for trial_count in np.unique(row_trials[0]):
            chosen = (owners.reshape(-1, 1) == k) & (row_trials == trial_count)
            integrals = Integrals(
                family, scales.kernel, bandwidth, tuple(shape), trial_count or None
            )
            tabulated = scales.tabulated and not shape.size and np.ndim(trials) == 0
            out[:, :, chosen] = _integrated(
                integrals, y[chosen], eta[chosen], phi[chosen], order, tabulated, shift
            )
    in_t = [unit**by_eta for by_eta, _ in DERIVATIVES]
    a, g = ([part * factor for part, factor in zip(each, in_t, strict=False)] for each in out)
    return a, g


def _integrated(
    integrals: Integrals,
    y: Array,
    eta: Array,
    phi: Array,
    order: int,
    tabulated: bool,
    typical_eta: float,
) -> Array:
    """Return a and g with their derivatives in eta and phi, which are 0 beyond the limits."""
    clipped_phi = np.clip(phi, *_PHI_LIMITS)
    if integrals.family.moves == "loc":  # whose location only moves the response
        y, eta = np.clip(y - eta, -LARGEST_GAP, LARGEST_GAP), 0 * eta
    middle = math.log(integrals.bandwidth) if integrals.family.parts[0].link == LOG else 0.0
    clipped_eta = np.clip(eta, middle + _ETA_LIMITS[0], middle + _ETA_LIMITS[1])
    if integrals.family.moves == "loc":
        a = _self_similarity_of_a_location(integrals, clipped_phi, order)
        g = integrals.cross(y, eta, clipped_phi, order)
    else:
        cross = functools.partial(tiles.cross, integrals) if tabulated else integrals.cross
        a = tiles.self_similarity(integrals, clipped_eta, clipped_phi, order, typical_eta)
        g = cross(y, clipped_eta, clipped_phi, order)
    out = np.array([a, g])
    for k, (by_eta, by_phi) in enumerate(DERIVATIVES[: len(a)]):
        out[:, k, (by_eta * (clipped_eta != eta) + by_phi * (clipped_phi != phi)) > 0] = 0.0
    return out


def _self_similarity_of_a_location(integrals: Integrals, phi: Array, order: int) -> Array:
    """Return a and its derivatives for a family with a location, on which a does not depend."""
    distinct, places = np.unique(phi, return_inverse=True)

    @functools.cache
    def at(by_phi: int) -> Array:
        return integrals.self_similarity(0 * distinct, distinct + by_phi * LONG_STEP)

    return differences(lambda _, by_phi: at(by_phi), 1.0, LONG_STEP, order)[:, places]
