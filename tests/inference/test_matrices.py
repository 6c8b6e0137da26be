"""Roots and inverses of symmetric matrices."""

import numpy as np
import pytest

from mmd_scale.matrices import inverse_of_positive


def information_by_level(rng, shared):
    """Return that of some shared columns, and 1 to 4 columns for each of 100 levels, shuffled."""
    levels = np.arange(100).repeat(8)
    owners = np.arange(100).repeat(rng.integers(1, 5, 100))
    by_level = rng.normal(size=(800, len(owners))) * (levels[:, None] == owners)
    design = rng.permutation(np.c_[rng.normal(size=(800, shared)), by_level], axis=1)
    return design.T @ design


@pytest.mark.parametrize("shared", [0, 3, 300])
def test_an_inverse_by_blocks_is_the_dense_one_in_any_units(rng, shared):
    information = information_by_level(rng, shared)
    sizes = 10 ** rng.uniform(-8, 8, len(information))
    units = np.outer(sizes, sizes)
    (inverse,) = inverse_of_positive(information[None] * units)
    np.testing.assert_allclose(inverse * units, np.linalg.inv(information), atol=1e-9)


def test_an_intercept_beside_every_level_leaves_their_contrasts_known():
    design = np.c_[np.ones(600), np.eye(300).repeat(2, axis=0)]
    inverse = inverse_of_positive(design.T @ design)
    assert 1e9 < inverse[0, 0] < np.inf
    contrast = np.r_[0, 1, -1, np.zeros(298)]
    assert contrast @ inverse @ contrast == pytest.approx(1, rel=1e-3)
