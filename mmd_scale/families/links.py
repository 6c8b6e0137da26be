"""Links: maps from a parameter's range to the whole line, on which a predictor is linear."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from mmd_scale.types import Array

LARGEST_EXPONENT = 700.0  # a float overflows past exp(709)
#: A logarithm or a logit that stands for an infinite one. Its exponential cannot overflow, even
#: when squared, and the chance of such a logit is 1 to the last digit.
NEARLY_INFINITE = 300


class Link(NamedTuple):
    """A link: ``apply`` maps the values between ``lower`` and ``upper`` to the whole line.

    ``inverse`` maps them back.
    """

    name: str
    apply: Callable[[Any], Any]
    inverse: Callable[[Any], Any]
    lower: float = -math.inf
    upper: float = math.inf


def _same(x: Array | float) -> Array | float:
    return x


def _exp(eta: Array | float) -> Array | float:
    """Return the exponential, capped so that it never overflows."""
    return np.exp(np.minimum(eta, LARGEST_EXPONENT))


def _log_of_hazard(chance: Array) -> Array:
    return np.log(-np.log1p(-chance))


def _chance_of_log_hazard(eta: Array | float) -> Array | float:
    return -np.expm1(-_exp(eta))


IDENTITY = Link("identity", _same, _same)
LOG = Link("log", np.log, _exp, 0.0)
LOGIT = Link("logit", logit, expit, 0.0, 1.0)
PROBIT = Link("probit", ndtri, ndtr, 0.0, 1.0)
CLOGLOG = Link("cloglog", _log_of_hazard, _chance_of_log_hazard, 0.0, 1.0)
#: The links that a user may ask for, by name.
LINKS = {link.name: link for link in (IDENTITY, LOG, LOGIT, PROBIT, CLOGLOG)}


def natural_link(lower: float, upper: float) -> Link:
    """Return the usual link of a parameter between two bounds, either of which may be infinite.

    With two finite bounds it is a logit, with one the log of the distance from it, and with none
    the identity. It always rises with the parameter.
    """
    for link in (IDENTITY, LOG, LOGIT):
        if (link.lower, link.upper) == (lower, upper):
            return link
    if math.isfinite(upper - lower):
        base, end, unit = LOGIT, lower, upper - lower
    else:
        base, end, unit = (LOG, lower, 1.0) if math.isfinite(lower) else (LOG, upper, -1.0)
    apply = functools.partial(_stretched, base, end, unit)
    inverse = functools.partial(_unstretched, base, end, unit)
    return Link(base.name, apply, inverse, lower, upper)


def _stretched(base: Link, end: float, unit: float, value: Array | float) -> Array | float:
    """Return a ``base`` link of a value that is measured from an ``end``, in some ``unit``."""
    return np.sign(unit) * base.apply((value - end) / unit)


def _unstretched(base: Link, end: float, unit: float, eta: Array | float) -> Array | float:
    """Return the inverse of ``_stretched``."""
    return end + unit * base.inverse(np.sign(unit) * eta)
