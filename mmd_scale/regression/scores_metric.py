"""A regression whose kernel is on each row's normal score, so that it follows the row's law."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from mmd_scale.arrays import take_each
from mmd_scale.regression import bulk
from mmd_scale.regression.bulk import Bulk
from mmd_scale.regression.effects import Effects
from mmd_scale.regression.model import Regression
from mmd_scale.regression.noise_by_weight import NoiseByWeight
from mmd_scale.regression.specification import Specification
from mmd_scale.types import Array

#: The narrowest kernel, in normal scores. Outliers are judged under it, whatever the fit's is.
NARROW = 2**0.5
#: A wider kernel is taken as this one, whose weights differ from 1 by under a thousandth.
WIDEST = 1e3


class Rung(NamedTuple):
    """A kernel's width in normal scores, and whether it leaves out the leverage points."""

    width: float
    bulk_only: bool = False

    @property
    def is_top(self) -> bool:
        """Whether it is the top rung, on which every attached row has its full weight."""
        return self.width == math.inf


#: The rungs, narrowest first. On clean normal rows their standard errors are 1.09, 1.09, 1.03 and
#: 1.01 times those of maximum likelihood.
LADDER = Rung(NARROW, bulk_only=True), Rung(NARROW), Rung(2.6), Rung(4.5)
#: The rung above the ladder, which fits the likelihood of the attached rows.
TOP = Rung(math.inf)
# With few rows to a coefficient, a narrow kernel finds some that fit too well, and the scale
# collapses. So for p coefficients and n rows, _BLUR sqrt(p) / (n - p) is added to its width in
# quadrature. A smaller factor does not stop the collapse in the benchmark `tails`.
_BLUR = 31.0


class Attachment(NamedTuple):
    """What the top rung keeps in each group.

    Those are the rows whose scores lie between ``low`` and ``high``, whose covariates lie within a
    ``squared_radius`` (groups, views) in each view of the ``Bulk``, and whose responses lie from
    ``lowest`` to ``highest``. They have a mean ``leverage``, and their scores a ``spread``.
    ``likeness`` is the p-value that they are like the model's own, and ``furthest`` is the largest
    size of their scores.
    """

    low: Array
    high: Array
    squared_radius: Array
    lowest: Array
    highest: Array
    leverage: Array
    spread: Array
    likeness: Array
    furthest: Array

    @classmethod
    def restored(cls, state: Any) -> Attachment:
        """Return an attachment from saved lists, in which None stands for no limit."""
        # Each field's value where it was saved as None, or is missing from an older fit.
        unlimited = -np.inf, np.inf, np.inf, -np.inf, np.inf, 0, 0, 0, np.inf
        arrays = [np.array(each, float) for each in state]
        pairs = itertools.zip_longest(arrays, unlimited, fillvalue=np.nan)
        saved = cls(*(np.where(np.isnan(each), end, each) for each, end in pairs))
        # An older fit has one radius, which serves for every view.
        return saved._replace(squared_radius=saved.squared_radius.reshape(len(saved.low), -1))


class FixedPoint(NamedTuple):
    """What the estimating equations are like at each group's solution.

    ``influence`` takes a row's scores and closeness to its effect on theta and on the share that
    the laws explain. ``bandwidth`` is the kernel's width in the response's units, at a typical row.

    ``information`` is the mean information of a row in theta, and ``explained`` is that share of
    the rows.
    """

    theta: Array
    information: Array
    influence: Array
    explained: Array
    bandwidth: Array


class ScoresRegression(Regression):
    """A regression whose kernel is on normal scores.

    The map to those moves with the fit, so the estimate is a fixed point, and the metric is then
    frozen at that ``fixed_point``. ``starts`` are thetas of shape (groups, starts, p), with NaN for
    one that nearly repeats an earlier one.
    """

    metric = "scores"
    # Nearly collinear columns, such as a year and its square, have coefficients of hundreds.
    prior_width = 1e3
    #: The rungs to choose among. A width that the user gives is the only one.
    ladder: tuple[Rung, ...] = LADDER
    #: Whether the ladder ends with the top rung, which keeps a tail that is attached to the bulk.
    keeps_tails = True
    #: The rung on which the fit was solved, or the lowest one until then. The attribute ``rung``
    #: is only its place on the ladder, or None if there was no choice.
    fitted_rung = LADDER[0]
    attachment: Attachment | None = None
    bulk: Bulk
    starts: Array
    #: Which groups' good rows lie exactly on their fit, so that their spread is only rounding.
    noiseless: Array = np.zeros(1, bool)
    fixed_point: FixedPoint | None = None
    #: The mean sampling weight of all the rows, if the share that the top rung keeps is to be one
    #: of the rows, and not of the weight.
    weight_of_a_row: float | None = None
    #: While rows are judged, the precision that smooths give each coordinate of theta.
    penalty: Array | float = 0.0
    #: The effective degrees of freedom of each smooth, by its name, once it is fitted.
    smoothness: Mapping[str, float] = {}
    #: For each random factor: its share in theta's covariance, over the root of its freedom.
    #: Satterthwaite's degrees of freedom come from these. A saved fit has them under "doubts".
    factor_shares: Array | None = None
    #: The kernel's width in the response's units, where the user gave it so.
    response_width: float | None = None

    def __init__(self, specification: Specification, fixed: Mapping[str, Any]) -> None:
        super().__init__(specification, fixed)
        # A start for several classes, or for wrong labels, comes from all the rows' shares.
        starts_from_shares = self.categorical and len(self.family.parts) > 1
        simple = self.family.central and not (starts_from_shares or self.design.packing)
        self.stackable = simple and self.moving[0].all() and not specification.zeros
        self.stackable &= not specification.multilevel_terms

    @property
    def bandwidth(self) -> Array:
        if self.fixed_point is None:
            return np.ones(1)
        return self.fixed_point.bandwidth[:, None] if self.stacked else self.fixed_point.bandwidth

    @property
    def kernel_width(self) -> float:
        return self.fitted_rung.width

    @property
    def has_a_top_rung(self) -> bool:
        """Whether the user left the kernel to the ladder, and the likelihood is smooth."""
        chosen = self.ladder == LADDER and not self.response_width
        return chosen and self.keeps_tails and self.family.smooth

    def blurred(self, rung: Rung) -> Rung:
        """Return the rung with a wider kernel: the fewer rows to a coefficient, the wider."""
        blur = _BLUR * self.coefficient_count**0.5 / max(self.units.n - self.coefficient_count, 1)
        return rung._replace(width=min(math.hypot(rung.width, blur), WIDEST))

    @property
    def stretch(self) -> float:
        """The factor on exact scores that makes up for the fitted slopes, as REML does."""
        slopes = (
            max(self.coefficient_count - 1, 0)
            if self.specification.multilevel_terms
            else self.slope_count
        )
        return (1 - slopes / max(self.units.n, 2 * slopes, 1)) ** -0.5

    @cached_property
    def bulk_columns(self) -> Array:
        """The places in a row of the covariates that the ``bulk`` is an ellipsoid in.

        A saved fit of version 2 has a bulk without the last ones: random slopes, an offset and
        smooths' lines.
        """
        return bulk.bulk_columns(self)[: self.bulk.centre.shape[1]]

    @cached_property
    def owners(self) -> Array:
        """For each coordinate of theta, the place of its predictor."""
        by_name = {}
        for k, each in enumerate(self.predictors):
            by_name[each.intercept] = by_name[each.coef] = k
        return np.array([by_name[name] for name in self.space.labels])

    @cached_property
    def first_coordinates(self) -> dict[int, int]:
        """For the place of each moving predictor, in order, that of its first coordinate."""
        predictors, firsts = np.unique(self.owners, return_index=True)
        return dict(zip(predictors.tolist(), firsts.tolist(), strict=True))

    @property
    def predictor_places(self) -> Array:
        """For each coordinate of theta, its predictor's place among the moving ones."""
        return np.unique(self.owners, return_inverse=True)[1]

    def take(self, which: Any) -> Self:
        if not self.stacked:
            return self
        groups = which if np.ndim(which) else [which]
        of_the_groups = super().take(which)
        return of_the_groups.changed(
            bulk=take_each(self.bulk, groups),
            starts=self.starts[groups],
            noiseless=np.broadcast_to(self.noiseless, len(self.starts))[groups],
            attachment=self.attachment and take_each(self.attachment, groups),
            fixed_point=self.fixed_point and take_each(self.fixed_point, groups),
        )

    def state(self) -> dict[str, Any]:
        width = None if self.fitted_rung.is_top else self.fitted_rung.width
        return super().state() | {"rung": self.rung, "kernel": [width, self.fitted_rung.bulk_only]}

    def arrays(self) -> dict[str, Any]:
        assert self.fixed_point
        return {
            "origins": self.origins,
            "steps": self.predictor_units,
            "doubts": self.factor_shares,
            "smoothness": self.smoothness,
            "attachment": self.attachment,
            "noise_by_weight": list(self.noise_by_weight),
            "bulk": list(self.bulk),
            "fixed_point": list(self.fixed_point),
        }

    def with_arrays(self, state: Mapping[str, Any]) -> Self:
        """Return the model as it was when it gave its ``state`` and its ``arrays``."""
        return self.changed(
            origins=np.array(state["origins"], float),
            predictor_units=np.array(state["steps"], float),
            bulk=Bulk.restored(state["bulk"]),
            fixed_point=FixedPoint(*(np.array(each, float) for each in state["fixed_point"])),
            rung=state["rung"],
            smoothness=state.get("smoothness", {}),
            factor_shares=None if state.get("doubts") is None else np.array(state["doubts"], float),
            effects=[Effects.restored(each) for each in state.get("effects", ())],
            fitted_rung=Rung(*state["kernel"]) if state["kernel"][0] else TOP,
            attachment=state.get("attachment") and Attachment.restored(state["attachment"]),
            noise_by_weight=NoiseByWeight(*state.get("noise_by_weight", ())),
        )


def on_the_top_rung(model: object) -> bool:
    """Return whether a model was fitted by the likelihood of its attached rows."""
    return isinstance(model, ScoresRegression) and model.fitted_rung.is_top
