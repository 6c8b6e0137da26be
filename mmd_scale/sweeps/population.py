"""P0 = (1 - epsilon) clean + epsilon outliers: its samples, and a model's distance from it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.data.rows import Cleaner, Rows
from mmd_scale.files.source import opened
from mmd_scale.jobs.config_tables import Data, Outliers
from mmd_scale.models.base import Law
from mmd_scale.models.parameters import Values
from mmd_scale.models.units import Standardization
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.objectives.criterion import NO_THETA
from mmd_scale.runtime import execution
from mmd_scale.types import Array

MOST_NUMBERS = 200_000_000  # the most in a file, since every worker holds them all: 1.6 GB
_BLOCK = 2**21  # numbers that are generated at a time, which take 16 MB
#: How many points stand for the outliers' law, and for a file's rows, in a distance.
_STAND_INS, _FILE_STAND_INS = 512, 2048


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
    """Return a file's rows, read once in each process, or refuse a file that has changed."""
    x = file_rows(Data.model_validate_json(data))[0]
    if fingerprint(x) != digest:
        raise OSError("data.path has changed since the sweep began")
    return x


@dataclass(frozen=True)
class Population:
    """The source of a sweep's rows: clean ones, and a share of ``outliers``.

    ``truth`` is a model with every parameter fixed. The clean rows are drawn from it, or from the
    file in ``data``.
    """

    truth: Law
    outliers: Outliers | None
    data: Data | None = None
    digest: str = ""
    autocorrelation: float = 0.0

    @functools.cached_property
    def values(self) -> Values:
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

        Many rows are lazy, and made anew by each pass.
        """
        step = max(1, _BLOCK // self.truth.d)
        file = self.file()
        key = [seed, n, round(epsilon * 10**12)]
        spans = [(start, min(start + step, n)) for start in range(0, n, step)]
        picks = None
        if file is not None:
            picks = np.random.default_rng([*key, 0]).choice(len(file), n, replace=False)
        make = functools.partial(self._block, key, epsilon, picks)
        if len(spans) == 1:
            return Rows.of(make(0, n))
        parts = [execution.task("generate", functools.partial(make, *span)) for span in spans]
        return Rows(parts, self.truth.d, [end - start for start, end in spans])

    def _block(self, key: list[int], epsilon: float, picks: Any, start: int, end: int) -> Array:
        """Return a cell's rows from start to end, with outliers in place of some of them."""
        rng = np.random.default_rng([*key, 1, start])
        size = end - start
        file = self.file()
        x = self._clean(size, rng) if file is None else file[picks[start:end]]
        if self.outliers and epsilon:
            exact = round(epsilon * end) - round(epsilon * start)
            count = exact if self.outliers.count == "exact" else rng.binomial(size, epsilon)
            outlying_rows = self._outlying(count, rng)
            x[outlying_places(size, count, self.outliers.burst or 1, rng)] = outlying_rows
        return x

    def _clean(self, size: int, rng: np.random.Generator) -> Array:
        """Return rows of the true law. Dependent ones are its quantiles at an AR(1) series."""
        rho = self.autocorrelation
        if not rho:
            return self.truth.draw(self.values, size, rng)
        from scipy.signal import lfilter
        from scipy.special import ndtr

        noise = rng.standard_normal((size, self.truth.d))
        noise[1:] *= np.sqrt(1 - rho**2)
        z = lfilter([1.0], [1.0, -rho], noise, axis=0)
        if self.truth.d > 1:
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
            return self._outlier_law.ppf((np.arange(_STAND_INS)[:, None] + 0.5) / _STAND_INS)
        return self._outlying(_STAND_INS if self._outlier_law else 1, np.random.default_rng(0))

    @functools.cached_property
    def file_points(self) -> Array | None:
        """Equally weighted points that stand for the file's rows, or None without a file."""
        x = self.file()
        if x is None or len(x) <= _FILE_STAND_INS:
            return x
        if x.shape[1] == 1:
            levels = (np.arange(_FILE_STAND_INS) + 0.5) / _FILE_STAND_INS
            return np.quantile(x, levels, axis=0, method="inverted_cdf")
        return np.random.default_rng(0).choice(x, _FILE_STAND_INS, replace=False)


def outlying_places(size: int, count: int, burst: int, rng: np.random.Generator) -> Array:
    """Return ``count`` indices among ``size`` rows, in runs of ``burst`` that do not overlap."""
    if burst == 1:
        return rng.choice(size, count, replace=False)
    runs = math.ceil(count / burst)
    slots = np.sort(rng.choice(size - count + runs, runs, replace=False))
    starts = slots + np.arange(runs) * (burst - 1)
    return (starts[:, None] + np.arange(burst)).ravel()[:count]


class DistanceFromP0:
    """The MMD from P0, under one cell's kernel. P0 is points, plus a share of the truth."""

    def __init__(self, population: Population, epsilon: float, units: Standardization) -> None:
        self.truth = population.truth.bound(units).tuned(NO_THETA, 0)
        parts = [(population.outlier_points, epsilon)]
        self.truth_share = 1 - epsilon
        if population.file_points is not None:  # the clean rows are then points too
            parts.append((population.file_points, 1 - epsilon))
            self.truth_share = 0.0
        cleaner = Cleaner(centre=units.centre, scale=units.bandwidth)
        self.x = cleaner.standardise(np.concatenate([x for x, _ in parts]))
        self.weights = np.concatenate([np.full(len(x), share / len(x)) for x, share in parts])
        _, with_points, with_truth = self._products(self.truth, NO_THETA)
        self.squared_norm = float(
            self.weights @ units.kernel.field(self.x, self.x, self.weights)[:, 0]
        )
        self.squared_norm += self.truth_share * float(2 * with_points[0] + with_truth[0])

    def _products(self, model: Law, thetas: Array) -> tuple[Array, Array, Array]:
        """Return the kernel's inner products of each P_theta with three measures.

        They are itself, P0's points, and P0's share of the truth.
        """
        criterion = criterion_for(model)
        between_draws = criterion.sums(thetas, self.x[:1], None, False)[0, :, 0]
        with_points = criterion.sums(thetas, self.x, self.weights, False)[1, :, 0]
        return between_draws, with_points, self.truth_share * criterion.against(thetas, self.truth)

    def of_truth(self) -> float:
        """Return the true model's MMD from P0."""
        return float(self._distances(self.truth, NO_THETA)[0])

    def of_values(self, model: Law, values: Values) -> Array:
        """Return the MMD from P0 of a batch of values in the user's units, or NaN if invalid."""
        with np.errstate(all="ignore"):
            try:
                thetas = model.space.from_user(values)
            except np.linalg.LinAlgError:  # a singular covariance
                return np.full(1, np.nan)
            if np.isnan(thetas).any():
                return np.full(1, np.nan)
            thetas = np.nan_to_num(thetas, posinf=700.0, neginf=-700.0)  # a value on its bound
            return self._distances(model.tuned(thetas[:2], 0), thetas)

    def _distances(self, model: Law, thetas: Array) -> Array:
        between_draws, with_points, with_truth = self._products(model, thetas)
        return np.sqrt(
            np.maximum(between_draws - 2 * (with_points + with_truth) + self.squared_norm, 0)
        )
