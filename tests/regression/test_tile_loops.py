"""The compiled Chebyshev series, against NumPy's."""

import numpy as np
import pytest
from numpy.polynomial.chebyshev import chebval3d

from mmd_scale.regression.on_response.tile_loops import evaluate, find_tiles


@pytest.mark.parametrize("terms", [(1, 16, 1), (11, 1, 11), (7, 10, 12)])
@pytest.mark.parametrize(("rows", "run"), [(1, 1), (13, 1), (300, 7), (5000, 4500)])
def test_series_equal_numpys(terms, rows, run):
    rng = np.random.default_rng(0)
    places = rng.normal(size=(3, rows))
    places[0] = np.repeat(places[0], run)[:rows]
    places[1, ::5] = places[1, ::5].round()  # on a tile's edge
    corners, tiles = find_tiles(*places)
    np.testing.assert_array_equal(corners[tiles], np.floor(places.T))
    assert len(np.unique(corners, axis=0)) == len(corners)
    series = rng.normal(size=(len(corners), 3, *terms))
    found = evaluate(series, tiles, *places)
    for tile, own in enumerate(series):
        inside = 2 * (places[:, tiles == tile] - corners[tile, :, None]) - 1
        expected = chebval3d(*inside, np.moveaxis(own, 0, -1))
        np.testing.assert_allclose(found[:, tiles == tile], expected, atol=1e-11)


@pytest.mark.parametrize("place", [np.nan, np.inf, -1e300])
def test_a_place_on_no_tile_is_refused(place):
    with pytest.raises(ValueError, match="not finite"):
        find_tiles(np.zeros(2), np.array([0.0, place]), np.zeros(2))
