"""A pass that takes a part a tile at a time sees the same rows as in the whole part."""

import dask.array as da
import numpy as np
import pytest
from dask.sizeof import sizeof

from mmd_scale.data import assembly
from mmd_scale.data.convert import as_rows
from mmd_scale.data.rows import COUNT, TILE, WEIGHT, Block, Cleaner
from mmd_scale.data.survey import survey


def untidy(rng, n):
    """Two columns with some NaNs, and then weights and counts of which some are 0."""
    x = np.c_[rng.normal(size=(n, 2)), rng.integers(0, 3, n) / 2, rng.integers(0, 4, n)]
    x[rng.random(n) < 0.1, 0] = np.nan
    return x


@pytest.mark.parametrize("size", [1, 7, 500])
def test_tiles_join_up_to_the_whole_block(rng, size):
    part = untidy(rng, 100)
    cleaner = Cleaner(
        omit=True,
        centre=np.ones(2),
        scale=np.full(2, 3.0),
        row_metadata=(WEIGHT, COUNT),
        counted_before={40: 1000},
    )
    whole, tiles = cleaner(part, 40), list(cleaner.tiles(part, 40, size))
    joined = Block.joined(tiles)
    np.testing.assert_array_equal(joined.x, whole.x)
    np.testing.assert_array_equal(joined.weights, whole.weights)
    np.testing.assert_array_equal(joined.places, whole.places)
    lengths = [len(tile.x) for tile in tiles]
    assert [tile.start for tile in tiles] == list(40 + np.cumsum([0, *lengths[:-1]]))


def test_a_refusal_names_its_row_in_a_later_tile():
    part = np.ones((30, 2))
    part[:5, 1] = 0  # these rows have no weight, and still count towards a row's number
    part[23, 0] = np.nan
    with pytest.raises(ValueError, match="NaN in row 123"):
        list(Cleaner(row_metadata=(WEIGHT,)).tiles(part, 100, 10))


def test_the_samples_of_long_chunks_are_those_of_short_ones(rng):
    x = untidy(rng, 3 * TILE)
    surveyed = []
    for length in (TILE // 2, 2 * TILE + 1):
        sources = [da.from_array(each, (length, -1)) for each in np.split(x, 2, axis=1)]
        matrix, _ = assembly.paired([assembly.numbers("x", each) for each in sources])
        rows = as_rows(matrix, nan_policy="omit", row_metadata=(WEIGHT, COUNT))
        surveyed.append(survey(rows, pilot_size=lambda count: 5000)[0])
    short, long = surveyed
    assert sizeof(long.parts[0].compute()) >= 2 * TILE * x[0].nbytes
    assert (long.totals, long.left_out) == (short.totals, short.left_out)
    np.testing.assert_array_equal(long.subsample, short.subsample)
    np.testing.assert_array_equal(long.pilot.x, short.pilot.x)
