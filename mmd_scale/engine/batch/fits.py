"""Whole fits of many sets, in the user's units."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.survey import shuffled
from mmd_scale.engine.batch import errors, screens, solving
from mmd_scale.engine.batch.laws import Law, Sets, law_for
from mmd_scale.engine.batch.solving import Losses, Posed, diagonal
from mmd_scale.engine.settings import Settings
from mmd_scale.models.base import Model
from mmd_scale.objectives.contamination import Uncontaminated, contamination
from mmd_scale.regression import starts, thin_designs
from mmd_scale.types import Array

_MOST_COEFFICIENTS = 8  # all of which the checks probe
_NUMBERS = 2**16  # in the rows of one batch, whose arrays then stay in the cache


class Fits(NamedTuple):
    """Of the sets numbered ``served``. ``errors`` are by the delta method, and ``stderr`` as
    ``fit`` reports them. Values are (set, entry), with a regression's coefficients spread out.
    """

    served: Array
    bandwidth: Array
    values: Array
    errors: Array
    stderr: Array
    explained: Array
    thetas: Array
    covariance: Array
    centre: Array
    unit: Array


@dataclass(frozen=True)
class Batcher:
    law: Law
    contamination: Uncontaminated
    origin: float
    bandwidth: float | None
    check_order: bool
    seed: int

    @classmethod
    def of(cls, model: Model, settings: Settings) -> Batcher | None:
        """None for a model or an option that only the general engine has."""
        row_metadata = settings.weights, settings.counts, settings.clusters, settings.offset
        if any(each is not None for each in row_metadata) or settings.serial or settings.summary:
            return None
        if settings.kernel != "gaussian" or not (law := law_for(model)):
            return None
        given = bandwidths.given(settings.bandwidth, 1)
        if (
            given is None and settings.bandwidth != "robust"
        ) or law.coefficients > _MOST_COEFFICIENTS:
            return None
        share, origin = contamination(settings.estimate_contamination), model.fixed.get("loc", 0)
        own = None if given is None else float(given[0])
        return cls(law, share, origin, own, settings.serial is None, settings.seed)

    def most_sets(self, n: int) -> int:
        """In one batch of sets of n rows; 0 for a length that is not served."""
        least = max(solving.LEAST_ROWS, thin_designs.FEW * self.law.coefficients)
        each = max(30 * n if self.law.coefficients else n, 64)  # starts try hundreds of subsets
        return _NUMBERS // each * (least <= n <= solving.MOST_ROWS)

    def fits(self, x: Array) -> Fits | None:
        """Of finite rows (set, row, column), whose first column is the response."""
        with np.errstate(all="ignore"):
            if self.law.coefficients:
                posed, change = self._regressions(x)
            else:
                posed, change = (
                    solving.posed(self.law, x[..., 0], self.origin, self.bandwidth),
                    None,
                )
            if not len(served := np.flatnonzero(posed.served)):
                return None
            losses = Losses(self.law, posed.sets.cut(served), self.contamination)
            found, quiet = self._checked(losses, posed.starts[served])
            thetas, covariance, strength, explained = (each[quiet] for each in found)
            if not len(served := served[quiet]):
                return None
            centre, unit = posed.centre[served], posed.unit[served]
            own = None if change is None else change[served]
            values, errors, stderr = self._entries(thetas, covariance, strength, centre, unit, own)
        bandwidth = posed.bandwidth[served]
        return Fits(
            served, bandwidth, values, errors, stderr, explained, thetas, covariance, centre, unit
        )

    def _checked(self, losses: Losses, own: Array) -> tuple[list[Array], Array]:
        """A negative contamination is set to 0, and keeps the error that it had when free."""
        found = solving.solved(losses, own)
        spread = errors.corrected(found)
        quiet = found.sound & screens.quiet(found, spread, self.check_order)
        a, b = found.near.terms
        out = [found.thetas, spread.covariance, spread.strength, b / a]
        below = np.flatnonzero(found.sound & (losses.contamination.share(found.thetas) < 0))
        if len(below):
            plain = replace(losses, contamination=Uncontaminated()).cut(below)
            held, quiet[below] = self._checked(plain, found.thetas[below, :-1])
            out[0][below] = np.pad(held[0], ((0, 0), (0, 1)))
            out[1][below, -1, :-1] = out[1][below, :-1, -1] = 0
            out[1][below, :-1, :-1], out[2][below] = held[1:3]
        return out, quiet

    def _regressions(self, rows: Array) -> tuple[Posed, Array]:
        """And the matrices from theta's coefficients to the user's."""
        (count, n, k), y, x = rows.shape, rows[..., 0], rows[..., 1:]
        middle, centre = np.median(x, axis=1, keepdims=True), np.median(y, axis=1)
        sigma = 1.4826 * np.median(np.abs(x - middle), axis=1, keepdims=True)
        x = np.clip(np.nan_to_num((x - middle) / sigma), -1e8, 1e8)
        # Indicators and spiky columns have checks and widths of their own.
        plain = starts.graded(x) & (np.quantile(np.abs(x), 0.97, axis=1) < 1e7)
        plain &= (sigma[:, 0] > 0) & (np.quantile(np.abs(x), 0.95, axis=1) < 10)
        design, y = np.dstack([np.ones(y.shape), x]), y - centre[:, None]
        order, rng = shuffled(n), np.random.default_rng([self.seed, starts.STREAM])
        beta = starts.of_sets(design[:, order], y[:, order], rng)[:, 0]
        residuals = np.sort(y - np.vecdot(design, beta[:, None]), axis=1)
        unit = bandwidths.of_sets(residuals, False) / math.sqrt(2)
        served = plain.all(axis=1) & (unit > 1e-6 * np.median(np.abs(rows[..., 0]), axis=1))
        sets = Sets(y / unit[:, None], np.broadcast_to(1 / n, y.shape), np.ones(count), design)
        posed = Posed(sets, centre, unit, np.pad(beta / unit[:, None], ((0, 0), (0, 1))), served)
        change = np.eye(k) / np.dstack([np.ones((count, 1)), sigma])
        change[:, :1, 1:] = -middle / sigma
        return posed if self.bandwidth is None else posed.at(self.bandwidth), change

    def _entries(
        self,
        thetas: Array,
        covariance: Array,
        strength: Array,
        centre: Array,
        unit: Array,
        change: Any,
    ) -> list[Array]:
        """The values, errors and stderr, with a column for each entry."""
        steps, k = np.sqrt(diagonal(covariance)), self.law.coefficients

        def values(at: Array) -> dict[str, Array]:
            if k:
                return {"scale": unit * np.exp(at[:, k])}
            return self.law.in_user_units(self.contamination.own(at), centre, unit)

        columns, middle = [], values(thetas)
        if k:
            beta = np.vecdot(change, thetas[:, None, :k]) * unit[:, None]
            beta[:, 0] += centre
            own = np.sqrt(diagonal(change @ covariance[:, :k, :k] @ change.mT)) * unit[:, None]
            columns = list(zip(beta.T, own.T, own.T, strict=True))
        space = self.law.model.space
        for p in space.parameters[2 if k else 0 :]:
            value, (error, secant) = middle[p.name], np.zeros((2, len(thetas)))
            if p.held is None:
                step = steps[:, space.labels.index(p.name)]
                slope = (unit if p.name == "loc" else 1.0) if p.linear else value
                error = slope * step
                secant = secant if p.linear else value * np.expm1(np.minimum(step, 3.0))
            columns.append((value, error, error + strength * np.maximum(secant - error, 0)))
        if self.contamination.estimated:
            columns.append((thetas[:, -1], steps[:, -1], steps[:, -1]))
        return [np.column_stack(each) for each in zip(*columns, strict=True)]

    def quantiles(self, fits: Fits, levels: Array, thetas: Array) -> Array:
        """Of each set's law at some theta of the model's, (set, level)."""
        values = self.law.in_user_units(thetas, fits.centre, fits.unit)
        return self.law.model.law.ppf(levels, **{k: v[:, None] for k, v in values.items()})
