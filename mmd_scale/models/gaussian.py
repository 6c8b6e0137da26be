"""Models made of normal components, whose loss has a closed form.

The constants that shape the starts are rules of thumb: a search scores all starts by the loss.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.examples import with_variation
from mmd_scale.data.rows import Block, Rows
from mmd_scale.errors import whole_number
from mmd_scale.models.base import Law
from mmd_scale.models.clusters import clusters
from mmd_scale.models.parameters import Covariance, Parameter, Simplex, Values
from mmd_scale.models.units import FAR_IN_DEVIATIONS, Standardization, robust_sigma
from mmd_scale.types import Array

#: The points, in standard deviations, that stand for a normal law of one column.
NORMAL_GRID = np.linspace(-5, 5, 41)[:, None]
_DRAWS = 512  # that stand for one of several columns, with two more for each column, and mirrored
_MOST_COLUMNS = 2000  # that have such draws, whose memory grows with the square of the columns

# A mixture's first starts.
_START_ROWS = 512  # that they are made from: enough for each cluster, and few enough to be quick
_RANDOM_STARTS = 24  # with random centres, so that some start is likely to have one in each cluster
# A row's chance to be a centre is its squared distance from the others, as in k-means++. It is
# capped at this, in squared bandwidths, so that far outliers are no likelier than a near cluster.
_SQUARED_DISTANCE_CAP = 4.0
_LEAST_CHANCE = 1e-12  # which lets a centre be drawn even if every row already is one

# Its later starts move a component to the rows that it leaves unexplained. Those lie this many
# deviations beyond the typical distance from each mean, which is sqrt(d) deviations in d columns.
_UNEXPLAINED = 3
_LEAST_UNEXPLAINED = 4  # rows, since fewer say too little of a component's place and width
_CLUSTERED_ROWS = 1024  # of the unexplained rows are searched for clusters, which limits the cost
_MOST_PLACES = 4  # are tried for a component: all those rows together, and their highest clusters

# A component is a background, which only describes scattered outliers, if it is faint and wide.
_FAINT = 0.06  # its height is under this share of the components' weighted mean height
_WIDE = 2  # its scale is over this many times that of the highest component
_OUT_OF_REACH = 1e3  # it is then moved by this many times the largest scale, where it meets no row

# A covariance's start is that of the inner half of the rows, found again this many times, as in the
# minimum covariance determinant.
_CONCENTRATION_STEPS = 5
_RIDGE = 1e-6  # added to each variance of robust z-scores, which keeps that covariance invertible


class GaussianModel(Law):
    """A law that is a mixture of normal ``components``, or a single one."""

    def __init__(self, fixed: Mapping[str, Any], d: int) -> None:
        super().__init__(fixed, d)
        self.continuous = d == 1

    def quadrature_points(self, theta: Array, sample: Array) -> Block | None:
        if self.d > _MOST_COLUMNS:
            return None
        weight, mean, variance = self.components(self.space.decode(theta))
        z, shares = _standard_normal_points(self.d)
        if variance.ndim == 2:
            offsets = np.sqrt(variance)[..., None, None] * z
        else:
            eigenvalues, axes = np.linalg.eigh(variance)
            offsets = z @ ((axes * np.sqrt(np.abs(eigenvalues))[..., None, :]) @ axes.mT)
        points = (mean[:, :, None] + offsets).reshape(len(theta), -1, self.d)
        return Block(points, (weight[..., None] * shares / shares.sum()).reshape(len(theta), -1))

    def cumulative(self, values: Values, column: int, x: Array) -> Array | None:
        from scipy.special import ndtr

        standard_values = {
            p.name: p.from_user(np.asarray(values[p.name]))[None] for p in self.space.parameters
        }
        weight, mean, variance = (a[0] for a in self.components(standard_values))
        deviation = np.sqrt(variance if variance.ndim == 1 else variance[:, column, column])
        z = (x[:, None] - self.units.centre[column]) / self.units.bandwidth[column]
        return ndtr((z - mean[:, column]) / deviation) @ weight

    @abstractmethod
    def components(self, values: Values) -> tuple[Array, Array, Array]:
        """Return weights (batch, k), means (batch, k, d), and variances or covariances.

        Variances have the shape (batch, k), and covariances (batch, k, d, d).
        """

    @abstractmethod
    def cotangents(self, values: Values, weight: Array, mean: Array, variance: Array) -> Values:
        """Return gradients in the parameters by name, by the chain rule at ``values``.

        ``weight``, ``mean`` and ``variance`` hold the gradients in the results of ``components``.
        """


class Normal(GaussianModel):
    """N(loc, scale^2 I)."""

    name = "normal"

    @property
    def stackable(self) -> bool:  # type: ignore[override]
        return self.d == 1

    @property
    def law(self) -> Any:
        from scipy import stats

        return stats.norm

    def parameters(self, units: Standardization) -> list[Parameter]:
        return [units.location(), units.scale()]

    def known_bandwidth(self) -> Array | None:
        if "scale" not in self.fixed:
            return None
        # The root mean square distance between two rows of the law.
        return np.full(self.d, math.sqrt(2 * self.d) * float(np.min(self.fixed["scale"])))

    @property
    def is_round(self) -> bool:
        """Whether its covariance is a multiple of the identity in standard units too."""
        return self._shape is None

    @property
    def _shape(self) -> Array | None:
        """The matrix that scale^2 multiplies if bandwidths differ by column, and else None."""
        ratio = (self.units.bandwidth[..., :1] / self.units.bandwidth) ** 2
        return None if (ratio == 1).all() else np.diag(ratio)

    def candidates_by_group(self, samples: Array) -> Array:
        centre = np.median(samples, axis=1)
        return self.space.encode({"loc": centre, "scale": self._scale(samples, centre)})[:, None]

    def _scale(self, rows: Array, centre: Array) -> Array | float:
        """Return the root mean square of the columns' robust standard deviations."""
        ratio = self.units.bandwidth / self.units.bandwidth[..., :1]
        return np.sqrt(np.mean((robust_sigma(rows, centre) * ratio) ** 2, axis=-1))

    def components(self, values: Values) -> tuple[Array, Array, Array]:
        variance = values["scale"].reshape(len(values["scale"]), -1) ** 2
        weight = values.get("weights", np.ones(variance.shape))
        mean = values["loc"].reshape(*variance.shape, self.d)
        shape = self._shape
        return weight, mean, variance if shape is None else variance[..., None, None] * shape

    def cotangents(self, values: Values, weight: Array, mean: Array, variance: Array) -> Values:
        shape = self._shape
        if shape is not None:
            variance = (variance * shape).sum(axis=(-1, -2))
        return {
            "weights": weight,
            "loc": mean.reshape(-1, *values["loc"].shape[1:]),
            "scale": 2 * values["scale"] * variance.reshape(-1, *values["scale"].shape[1:]),
        }

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        return values["loc"] + values["scale"] * rng.standard_normal((size, self.d))


class NormalMixture(Normal):
    """k normal components, labelled in the order of their first coordinate."""

    name = "normal_mixture"
    law = None
    tries = 8
    stackable = starts_on_clusters = False
    candidates_by_group = Law.candidates_by_group

    def __init__(self, fixed: Mapping[str, Any], d: int) -> None:
        fixed = dict(fixed)
        lengths = [len(fixed[n]) for n in ("weights", "loc", "scale") if np.ndim(fixed.get(n, 0))]
        k = fixed.pop("k", lengths[0] if lengths else 2)
        # A whole float, such as 2.0, counts as an integer. No mixture has 1,000 components.
        self.k = whole_number("fixed['k']", int(k) if k in range(1000) else k, 1)
        if self.k == 1:
            fixed.setdefault("weights", [1.0])
        super().__init__(fixed, d)
        self.given["k"] = self.k

    @classmethod
    def shaped_like(cls, truth: Mapping[str, Any], fixed: Mapping[str, Any]) -> tuple[int, Any]:
        loc = truth.get("loc", 0)
        if not np.ndim(loc):
            return 1, fixed
        centres = np.reshape(loc, (len(loc), -1))
        if fixed.get("k", len(loc)) != len(loc):
            raise ValueError("fixed.k must be the length of truth.loc")
        if (np.diff(centres[:, 0]) < 0).any():
            raise ValueError("truth.loc must list the components in rising order")
        return centres.shape[1], {**fixed, "k": len(loc)}

    def bandwidth_by_rule(self, rule: str, sample: Array) -> Array:
        """Return the rule's bandwidth within a cluster, where at least 1 / k of the pairs lie."""
        return bandwidths.by_rule(rule, sample, 1 / self.k)

    def parameters(self, units: Standardization) -> list[Parameter]:
        weights = Simplex("weights", (self.k,), lower=0.0, dims=("component",))
        return [weights, units.location(count=self.k), units.scale(count=self.k)]

    def candidates(self, rows: Array) -> Array:
        """Return starts with centres at quantiles, and at spread-out random rows.

        Each component takes the scale of the rows nearest to it.
        """
        rng, rows = np.random.default_rng(self.units.seed), rows[:_START_ROWS]
        choices = [np.quantile(rows, (np.arange(self.k) + 0.5) / self.k, axis=0)]
        for _ in range(_RANDOM_STARTS):
            centres = rows[rng.integers(len(rows), size=1)]
            for _ in range(self.k - 1):
                squares = _squared_distances(rows, centres).min(axis=1)
                chance = np.minimum(squares, _SQUARED_DISTANCE_CAP) + _LEAST_CHANCE
                centres = np.vstack([centres, rng.choice(rows, p=chance / chance.sum())])
            choices.append(centres)
        return np.vstack([self._start_around(rows, centres) for centres in choices])

    def _quantile(self, theta: Array, levels: Array) -> Array:
        from scipy.optimize import brentq
        from scipy.special import ndtr, ndtri

        weights, loc, scale = self.space.values_at(theta).values()

        def excess(x: float, level: float) -> float:
            return float(weights @ ndtr((x - loc) / scale) - level)

        # The components' own quantiles bracket the mixture's. A deviation more allows for rounding.
        z = ndtri(levels)[:, None]
        lows, highs = (loc + scale * (z - 1)).min(axis=1), (loc + scale * (z + 1)).max(axis=1)
        tolerance = 1e-12 * scale.min()  # close to the rounding of the narrowest component
        brackets = zip(lows, highs, levels, strict=True)
        return np.array([brentq(excess, a, b, (level,), tolerance) for a, b, level in brackets])

    def without_background(self, theta: Array) -> Array:
        """Return theta with any component that only describes scattered outliers moved away."""
        values = self.space.decode(theta[None])
        (weights,), (scale,) = values["weights"], values["scale"]
        # A component's height is its weight times its mean kernel value at its own centre.
        heights = weights * (1 + 2 * scale**2) ** (-self.d / 2)
        faint = heights < _FAINT * (weights @ heights)
        background = faint & (scale > _WIDE * scale[heights.argmax()])
        if not background.any() or "loc" in self.fixed:
            return theta
        values["loc"] = values["loc"].copy()
        values["loc"][0, background] += _OUT_OF_REACH * scale.max()
        return self.space.encode(values)[0]

    def least_share(self, theta: Array) -> Any:
        return self.space.values_at(theta)["weights"].min(axis=-1)

    def rearranged(self, theta: Array, rows: Array) -> Array:
        """Return starts that merge two neighbours, and put the spare one on unexplained rows."""
        values = {name: value[0] for name, value in self.space.decode(theta[None]).items()}
        loc, scale, weights = values["loc"].reshape(self.k, -1), values["scale"], values["weights"]
        outside = _squared_distances(rows, loc) > (self.d**0.5 + _UNEXPLAINED) ** 2 * scale**2
        unexplained = rows[outside.all(axis=1)]
        if len(unexplained) < _LEAST_UNEXPLAINED or self.k == 1:
            return np.empty((0, len(theta)))
        thetas = []
        leading = unexplained[:_CLUSTERED_ROWS]
        targets = [unexplained, *(leading[near[0]] for near in clusters(leading[None]))]
        for spare in range(self.k):
            gaps = _squared_distances(loc, loc[[spare]])[:, 0]
            gaps[spare] = np.inf
            pair = [spare, int(gaps.argmin())]
            shares = weights[pair] / weights[pair].sum()
            middle = shares @ loc[pair]
            width = np.sqrt(shares @ (scale[pair] ** 2 + ((loc[pair] - middle) ** 2).mean(axis=1)))
            for target_rows in targets[:_MOST_PLACES]:
                centre = np.median(target_rows, axis=0)
                new_loc, new_scale, new_weights = loc.copy(), scale.copy(), weights.copy()
                new_loc[pair] = centre, middle
                new_scale[pair] = self._scale(target_rows, centre), width
                new_weights[pair] = len(target_rows) / len(rows), weights[pair].sum()
                start = {"loc": new_loc, "scale": new_scale, "weights": new_weights}
                thetas.append(self.space.encode(start))
        return np.vstack(thetas)

    def _start_around(self, rows: Array, centres: Array) -> Array:
        """Return the start whose components describe the rows nearest to each of the centres."""
        nearest = _squared_distances(rows, centres).argmin(axis=1)
        members = [np.vstack([rows[nearest == j], centres[j]]) for j in range(self.k)]
        loc = np.array([np.median(x, axis=0) for x in members])
        scale = [self._scale(x, centre) for x, centre in zip(members, loc, strict=True)]
        weights = np.array([len(x) for x in members]) / (len(rows) + self.k)
        return self.space.encode({"weights": weights, "loc": loc, "scale": scale})

    def canonical(self, thetas: Array) -> Array:
        """Return the thetas with their components in order, which leaves each law as it is.

        They stay as they are if a fixed parameter differs between the components.
        """
        held = [p.held for p in self.space.parameters if p.held is not None]
        if any((value != value[0]).any() for value in held):  # the user has labelled them
            return thetas
        values = self.space.decode(thetas)
        order = np.argsort(values["loc"].reshape(len(thetas), self.k, -1)[..., 0], axis=1)
        batch = np.arange(len(thetas))[:, None]
        return self.space.encode({name: value[batch, order] for name, value in values.items()})

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        which = rng.choice(self.k, size, p=values["weights"])
        loc, scale = values["loc"].reshape(self.k, -1)[which], values["scale"][which, None]
        return loc + scale * rng.standard_normal((size, self.d))


class MultivariateNormal(GaussianModel):
    """N(mean, cov), under SciPy's names."""

    name = "mvnormal"
    bandwidth_by_column = True

    def admitted(self, rows: Rows) -> Rows:
        rows = super().admitted(with_variation(rows))
        flat = (rows.subsample == rows.subsample[0]).all(axis=0)
        if flat.any():
            column = repr(rows.columns[flat.argmax()]) if rows.columns else flat.argmax()
            raise ValueError(f"column {column} of data is constant, so its covariance is singular")
        return rows

    def bandwidth_by_rule(self, rule: str, sample: Array) -> Array:
        """Return a bandwidth for each column apart, since their units may differ."""
        each = [bandwidths.by_rule(rule, sample[:, [k]]) for k in range(self.d)]
        return math.sqrt(self.d) * np.concatenate(each)

    def parameters(self, units: Standardization) -> list[Parameter]:
        if self.d < 2:
            raise ValueError("the mvnormal model needs at least 2 columns; use 'normal' for one")
        unit = np.outer(units.bandwidth, units.bandwidth)
        dims = ("column", "other_column")
        cov = Covariance("cov", unit.shape, lower=0.0, unit=unit, spread=units.sigma, dims=dims)
        return [units.location("mean"), cov]

    def candidates(self, rows: Array) -> Array:
        """Return two starts: a diagonal one, and one with the inner half's correlations."""
        mean = np.median(rows, axis=0)
        sigma = robust_sigma(rows, mean)
        z = np.clip((rows - mean) / sigma, -FAR_IN_DEVIATIONS, FAR_IN_DEVIATIONS)
        shape = np.eye(self.d)
        for _ in range(_CONCENTRATION_STEPS):
            distance = np.einsum("ij,ij->i", z @ np.linalg.inv(shape), z)
            inner = z[distance <= np.median(distance)]
            shape = inner.T @ inner / len(inner) + _RIDGE * np.eye(self.d)
        correlation = shape / np.sqrt(np.outer(np.diag(shape), np.diag(shape)))
        covs = np.stack([np.eye(self.d), correlation]) * np.outer(sigma, sigma)
        return self.space.encode({"mean": mean, "cov": covs})

    def components(self, values: Values) -> tuple[Array, Array, Array]:
        mean = values["mean"][:, None]
        return np.ones((len(mean), 1)), mean, values["cov"][:, None]

    def cotangents(self, values: Values, weight: Array, mean: Array, variance: Array) -> Values:
        return {"mean": mean[:, 0], "cov": variance[:, 0]}

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        return rng.multivariate_normal(values["mean"], values["cov"], size, method="cholesky")


def _standard_normal_points(d: int) -> tuple[Array, Array]:
    """Return points that stand for N(0, I), of shape (points, d), and their relative weights."""
    if d == 1:
        return NORMAL_GRID, np.exp(-(NORMAL_GRID[:, 0] ** 2) / 2)
    draws = np.random.default_rng(0).standard_normal((_DRAWS + 2 * d, d))
    # Mirrored and whitened, the draws have the exact mean and covariance.
    whitening = np.linalg.inv(np.linalg.cholesky(draws.T @ draws / len(draws))).T
    points = np.vstack([draws, -draws]) @ whitening
    return points, np.ones(len(points))


def _squared_distances(rows: Array, centres: Array) -> Array:
    """Return the squared distance from each row to each centre, of shape (rows, centres)."""
    return ((rows[:, None] - centres) ** 2).sum(axis=-1)
