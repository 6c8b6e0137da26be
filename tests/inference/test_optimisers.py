import numpy as np
import pytest
from known_targets import COVARIANCE, MEAN, KnownLoss, quadratic
from scipy import optimize

from mmd_scale.inference import lattice
from mmd_scale.inference.calibration import calibrate
from mmd_scale.inference.descent import adam, descend, distinct
from mmd_scale.inference.newton import polish

BOTH = np.array([True, True])


def test_bfgs_follows_rosenbrocks_valley():
    starts = np.array([[-1.2, 1.0], [2.0, 2.0], [0.0, -3.0]])
    found = descend(KnownLoss(lambda t: optimize.rosen(t.T) - 1), starts)
    assert found.settled.all()
    np.testing.assert_allclose(found.thetas, 1, atol=1e-4)


def test_a_held_coordinate_gives_the_conditional_minimum():
    found = descend(KnownLoss(quadratic), np.zeros((1, 2)), np.array([True, False]))
    assert found.thetas[0] == pytest.approx([1 + 0.8 / 2 * 2, 0], abs=1e-6)


def test_two_wells_are_both_found_and_ranked():
    def wells(t):
        return -np.exp(-((t[:, 0] - 4) ** 2)) - 2 * np.exp(-((t[:, 0] + 4) ** 2))

    found = distinct(descend(KnownLoss(wells), np.array([[3.0], [5.0], [-3.0], [-4.5]])))
    assert found.thetas.ravel() == pytest.approx([-4, 4], abs=1e-5)
    assert found.values == pytest.approx([-2, -1])


def test_newton_ends_at_the_minimum_with_the_sandwich():
    theta, local, converged = polish(KnownLoss(quadratic), np.array([3.0, 1.0]), BOTH)
    assert converged and theta == pytest.approx(MEAN, abs=1e-6)
    np.testing.assert_allclose(local.covariance, COVARIANCE @ COVARIANCE / 100, rtol=1e-5)


def test_newton_names_the_coordinate_that_the_loss_ignores():
    local = polish(KnownLoss(lambda t: (t[:, 0] - 1) ** 2 - 1), np.zeros(2), BOTH)[1]
    assert local.undetermined.tolist() == [False, True]


def test_adam_averages_out_the_noise():
    rng = np.random.default_rng(0)
    found = adam(lambda theta: theta - MEAN + rng.normal(size=2), np.zeros(2))
    assert np.abs(found - MEAN).max() < 4.5 / np.sqrt(500)


def test_whole_numbers_are_searched_and_their_neighbours_listed():
    loss = KnownLoss(lambda t: (t[:, 0] - 37.3) ** 2 + (t[:, 1] - t[:, 0] / 10) ** 2 - 1)
    integer = np.array([True, False])
    found = lattice.minimise(loss, np.zeros((1, 2)), integer)
    assert found.thetas[0] == pytest.approx([37, 3.7], abs=1e-4)
    near = lattice.flood(loss, found.thetas[0], found.values[0], integer, 3.0)
    assert sorted(near.thetas[:, 0]) == [36, 37, 38, 39]


def test_calibration_gives_the_sandwich():
    hessian, sandwich = COVARIANCE, np.array([[3.0, -1.0], [-1.0, 0.5]]) / 50
    alpha, correction = calibrate(hessian, sandwich, BOTH)
    np.testing.assert_allclose(alpha * correction.T @ hessian @ correction, np.linalg.inv(sandwich))
    assert np.linalg.det(correction) == pytest.approx(1)
    assert calibrate(hessian, np.ones((2, 2)), BOTH) is None
