"""The law of a sweep's rows, P0 = (1 - epsilon) clean + epsilon outliers, and samples from it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.data.rows import Rows
from mmd_scale.files.source import opened
from mmd_scale.jobs.config import EPSILON_DIGITS, Sweep
from mmd_scale.jobs.config_tables import Data, Outliers
from mmd_scale.models.base import Law
from mmd_scale.models.parameters import Values
from mmd_scale.objectives.criterion import NO_THETA
from mmd_scale.runtime import execution
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

MOST_NUMBERS = 200_000_000  # the most in a file, since every worker holds them all: 1.6 GB
_BLOCK = 2**21  # numbers that are generated at a time, which take 16 MB
# How many points stand for the outliers' law, and for a file's rows, in an MMD from P0. They are
# few enough for the kernel's sum over all pairs to take milliseconds.
_OUTLIER_POINTS, _FILE_POINTS = 512, 2048
#: The streams of a cell's random numbers: for the choice among a file's rows, for a block of rows,
#: for the fit, and for a regression's table. Stores resume with the same numbers, so these stay.
PICKS, BLOCK, FIT, TABLE = range(4)


def cell_key(epsilon: float, n: int, seed: int) -> list[int]:
    """Return the whole numbers from which all of a cell's random streams are seeded."""
    return [seed, n, round(epsilon * 10**EPSILON_DIGITS)]


def file_rows(data: Data) -> tuple[Array, tuple[str, ...] | None]:
    """Return a file's complete rows, and their columns' names."""
    with opened(data.path, data.request) as source, execution.serial():
        values = source.data.values
        if values.size > MOST_NUMBERS:
            raise ValueError(
                f"data.path holds {values.size:,} numbers, and a sweep's limit is {MOST_NUMBERS:,}"
            )
        x = values if isinstance(values, np.ndarray) else values.compute(scheduler="synchronous")
    return np.asarray(x[~np.isnan(x).any(axis=1)], float), source.data.columns


@functools.lru_cache(maxsize=1)
def _cached_rows(data: str, digest: str) -> Array:
    """Return a file's rows, read once in each process, or refuse a file that has changed.

    ``data`` is the ``Data`` table as JSON, and ``digest`` is the fingerprint that the rows had.
    """
    x = file_rows(Data.model_validate_json(data))[0]
    check_unchanged(x, digest)
    return x


def check_unchanged(rows: Array | pd.DataFrame, digest: str) -> None:
    """Refuse a file's rows if their fingerprint is not the one that the sweep began with."""
    if fingerprint(rows) != digest:
        raise OSError("data.path has changed since the sweep began")


def check_enough_rows(config: Sweep, count: int) -> None:
    """Refuse a sweep whose largest n exceeds its file's ``count`` of complete rows."""
    if max(config.n) > count:
        raise ValueError(f"n = {max(config.n):,} exceeds the {count:,} complete rows of data.path")


@dataclass(frozen=True)
class Population:
    """The source of a sweep's rows: clean ones, and a share of ``outliers``.

    ``truth`` is a model with every parameter fixed. The clean rows are drawn from it, or from the
    file in ``data``, whose rows must keep the fingerprint ``digest``. ``autocorrelation`` is the
    coefficient of the AR(1) series behind simulated rows, which starts anew in each block.
    """

    truth: Law
    outliers: Outliers | None
    data: Data | None = None
    digest: str = ""
    autocorrelation: float = 0.0

    @functools.cached_property
    def values(self) -> Values:
        """The true value of each parameter, by name."""
        return self.truth.space.values_at(NO_THETA[0])

    @functools.cached_property
    def _outlier_law(self) -> Any:
        return (
            self.outliers.frozen_law() if self.outliers and self.outliers.dist != "point" else None
        )

    def file(self) -> Array | None:
        """Return the file's rows, or None if the clean rows are simulated."""
        return _cached_rows(self.data.model_dump_json(), self.digest) if self.data else None

    def rows(self, epsilon: float, n: int, seed: int) -> Rows:
        """Return a cell's rows, which are a function of the arguments alone.

        If they take more than one block, they are not held in memory, but made anew by each pass.
        """
        block_rows = max(1, _BLOCK // self.truth.d)
        file = self.file()
        key = cell_key(epsilon, n, seed)
        spans = [(start, min(start + block_rows, n)) for start in range(0, n, block_rows)]
        picks = None
        if file is not None:
            picks = np.random.default_rng([*key, PICKS]).choice(len(file), n, replace=False)
        make_block = functools.partial(self._block, key, epsilon, picks)
        if len(spans) == 1:
            return Rows.of(make_block(0, n))
        parts = [execution.task("generate", functools.partial(make_block, *span)) for span in spans]
        return Rows(parts, self.truth.d, [end - start for start, end in spans])

    def _block(self, key: list[int], epsilon: float, picks: Any, start: int, end: int) -> Array:
        """Return a cell's rows from start to end, with outliers in place of some of them.

        ``key`` is the ``cell_key``. ``picks`` are the places in the file of all the cell's rows, or
        None if they are simulated.
        """
        rng = np.random.default_rng([*key, BLOCK, start])
        size = end - start
        file = self.file()
        x = self._clean(size, rng) if file is None else file[picks[start:end]]
        if self.outliers and epsilon:
            # The rounded counts of all the blocks add up to round(epsilon n).
            exact = round(epsilon * end) - round(epsilon * start)
            count = exact if self.outliers.count == "exact" else rng.binomial(size, epsilon)
            outlying_rows = self._outlying(count, rng)
            x[outlying_places(size, count, self.outliers.burst or 1, rng)] = outlying_rows
        return x

    def _clean(self, size: int, rng: np.random.Generator) -> Array:
        """Return rows of the true law, of shape (size, d).

        With autocorrelation, their normal scores are a stationary AR(1) series.
        """
        rho = self.autocorrelation
        if not rho:
            return self.truth.draw(self.values, size, rng)
        from scipy.signal import lfilter
        from scipy.special import ndtr

        noise = rng.standard_normal((size, self.truth.d))
        noise[1:] *= np.sqrt(1 - rho**2)
        z = lfilter([1.0], [1.0, -rho], noise, axis=0)
        if self.truth.d > 1:  # the plan allows that only for the normal model
            return self.values["loc"] + self.values["scale"] * z
        return self.truth.quantile(NO_THETA[0], ndtr(z[:, 0]))[:, None].astype(float)

    def _outlying(self, count: int, rng: np.random.Generator) -> Array:
        assert self.outliers
        return self.outliers.draw((count, self.truth.d), rng)

    @functools.cached_property
    def outlier_points(self) -> Array:
        """Equally weighted points that stand for the outliers' law."""
        if self.outliers is None:
            return np.zeros((1, self.truth.d))
        if self._outlier_law is not None and self.truth.d == 1:
            return self._outlier_law.ppf(
                (np.arange(_OUTLIER_POINTS)[:, None] + 0.5) / _OUTLIER_POINTS
            )
        return self._outlying(_OUTLIER_POINTS if self._outlier_law else 1, np.random.default_rng(0))

    @functools.cached_property
    def file_points(self) -> Array | None:
        """Equally weighted points that stand for the file's rows, or None without a file."""
        x = self.file()
        if x is None or len(x) <= _FILE_POINTS:
            return x
        if x.shape[1] == 1:
            levels = (np.arange(_FILE_POINTS) + 0.5) / _FILE_POINTS
            return np.quantile(x, levels, axis=0, method="inverted_cdf")
        return np.random.default_rng(0).choice(x, _FILE_POINTS, replace=False)


def outlying_places(size: int, count: int, burst: int, rng: np.random.Generator) -> Array:
    """Return ``count`` indices among ``size`` rows, in runs of ``burst`` that do not overlap."""
    if burst == 1:
        return rng.choice(size, count, replace=False)
    runs = math.ceil(count / burst)
    # Each run is placed as if it were one row, and then moved on by the length of those before it.
    slots = np.sort(rng.choice(size - count + runs, runs, replace=False))
    starts = slots + np.arange(runs) * (burst - 1)
    return (starts[:, None] + np.arange(burst)).ravel()[:count]
