"""Losses and priors with known answers, which share no code with the package's models."""

import numpy as np

from mmd_scale.inference.calibration import Calibration
from mmd_scale.inference.target import Target
from mmd_scale.types import Curvature

MEAN, COVARIANCE = np.array([1.0, -2.0]), np.array([[1.0, 0.8], [0.8, 2.0]])


class KnownLoss:
    """A function of a batch of thetas, with derivatives by differences."""

    cheap, roughness, n, stacked = True, 0.0, 100, False

    def __init__(self, value):
        self.value = value

    def take(self, which):
        return self

    def gradient(self, thetas):
        steps = 1e-5 * np.eye(thetas.shape[1])
        slopes = [(self.value(thetas + h) - self.value(thetas - h)) / 2e-5 for h in steps]
        return self.value(thetas), np.column_stack(slopes)

    def curvature(self, theta, steps):
        (value,), (gradient,) = self.gradient(theta[None])
        change = self.gradient(theta + steps)[1] - self.gradient(theta - steps)[1]
        hessian = np.linalg.solve(steps, change / 2)
        return Curvature(theta, value, gradient, hessian, np.eye(len(theta)), np.ones(2))

    def __call__(self, thetas, _):
        return self.gradient(thetas)


class FlatPrior:
    def __init__(self, lower=(-np.inf, -np.inf)):
        self.lower, self.upper = np.array(lower, float), np.full(2, np.inf)
        self.middle, self.spread = np.ones(2), np.full(2, 10.0)
        self.plain = bool(np.isinf(self.lower).all())

    def log_density(self, thetas):
        return np.zeros(len(thetas))

    def gradient(self, thetas, steps):
        return np.zeros(thetas.shape)


def quadratic(thetas):
    gaps = thetas - MEAN
    return 0.5 * ((gaps @ np.linalg.inv(COVARIANCE)) * gaps).sum(axis=1) - 1


def banana(thetas):
    """x is N(0, 1), and y given x is N(x^2 / 2, 1)."""
    x, y = thetas.T
    return 0.5 * x**2 + 0.5 * (y - x**2 / 2) ** 2 - 1


def target(value, mode, prior=None):
    loss, mode = KnownLoss(value), np.array(mode, float)
    hessian = loss.curvature(mode, 1e-3 * np.eye(2)).hessian
    return Target.around(loss, prior or FlatPrior(), Calibration(1.0), mode, hessian), hessian
