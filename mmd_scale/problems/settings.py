"""What the user asked for, checked once."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmd_scale.data.frames import as_pandas, is_a, is_frame
from mmd_scale.design.formulas import without_offsets
from mmd_scale.errors import nearest, one_of, whole_number
from mmd_scale.families.links import LINKS
from mmd_scale.kernels import kernel_named
from mmd_scale.models.conditional import Conditional

# The options that only the metric of normal scores can serve.
_ON_SCORES_ALONE = (
    "zeros",
    "censored",
    "event",
    "censored_to",
    "truncated_below",
    "truncated_above",
    "se",
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments that ``fit`` and ``sample`` share, which the docstring of ``fit`` describes.

    Three are rewritten on creation. ``truncated`` becomes ``truncated_below`` and
    ``truncated_above``, a pair of ``clusters`` becomes ``clusters`` and ``second_clusters``, and a
    formula's ``offset(...)`` moves to ``offset``.
    """

    model: Any = "normal"
    fixed: Any = None
    covariates: Any = None
    kernel: str = "gaussian"
    bandwidth: Any = "robust"
    estimate_contamination: bool | None = None
    tails: str = "keep"
    nan_policy: str = "raise"
    summary: bool | None = None
    seed: int = 0
    weights: Any = None
    counts: Any = None
    clusters: Any = None
    #: Two factors of clusters are taken apart, as the ends of ``truncated`` are.
    second_clusters: Any = None
    absorb: Any = None
    serial: bool | None = None
    formula: Any = None
    offset: Any = None
    trials: Any = None
    metric: str | None = None
    link: str | None = None
    zeros: str | None = None
    censored: Any = None
    censored_to: Any = None
    event: Any = None
    se: Any = None
    #: The pair is taken apart, so that each end is an option with a value for each row.
    truncated: Any = None
    truncated_below: Any = None
    truncated_above: Any = None
    #: The designs of a history's last entry, whose coefficients must keep their meaning.
    _earlier_designs: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.model, str) and "~" in self.model:
            raise ValueError(f"{self.model!r} names no model: give a formula as formula=")
        kernel_named(self.kernel)
        one_of("summary", self.summary, (None, True, False))
        one_of("estimate_contamination", self.estimate_contamination, (None, True, False))
        one_of("tails", self.tails, ("keep", "trim"))
        one_of("serial", self.serial, (None, True, False))
        whole_number("seed", self.seed, 0)
        one_of("metric", self.metric, (None, "response", "scores", "mahalanobis"))
        one_of("link", self.link, (None, *LINKS))
        one_of("zeros", self.zeros, (None, "hurdle", "inflated"))
        # The class is frozen, so the options that are rewritten here go through ``vars``.
        vars(self).update(truncation_ends(self.truncated), truncated=None)
        if self.event is not None and self.censored is not None:
            raise ValueError("give event or censored, not both: each is the other's opposite")
        formula, offset = without_offsets(self.formula)
        if offset and self.offset is not None:
            raise ValueError("give offset= or offset(...) in the formula, not both")
        vars(self).update(formula=formula, offset=offset or self.offset)
        if isinstance(self.clusters, list | tuple) and len(self.clusters) == 1:
            vars(self).update(clusters=self.clusters[0])
        pair = _two_factors(self.clusters)
        if pair:
            vars(self).update(clusters=pair[0], second_clusters=pair[1])
        if self.serial and self.second_clusters is not None:
            raise ValueError("serial cannot go with two factors of clusters: give one of them")

    @property
    def regression(self) -> bool:
        """Whether covariates or a formula are given."""
        return self.covariates is not None or self.formula is not None

    @property
    def on_scores_alone(self) -> list[str]:
        """The options given that only the metric of normal scores can serve."""
        given = [name for name in _ON_SCORES_ALONE if getattr(self, name) is not None]
        return [name.removesuffix("_below").removesuffix("_above") for name in given]

    @property
    def law_by_row(self) -> bool:
        """Whether each row has a law of its own, as in a regression."""
        asked = self.metric == "scores" or bool(self.on_scores_alone)
        return self.regression or asked or isinstance(self.model, Conditional)

    @property
    def names_a_loss(self) -> bool:
        """Whether the options ask for a particular loss, so that a posterior should be that loss's.

        They do so with ``metric='response'``, ``estimate_contamination=False``, or a kernel or a
        bandwidth other than the default.
        """
        spelt_out = self.metric == "response" or self.estimate_contamination is False
        return spelt_out or bool(self.needing_the_response_metric())

    def for_a_test(self, caller: str, data: Any) -> Settings:
        """Return the settings for a hypothesis test, whose function's name is ``caller``.

        The metric is "scores" if each row has a law of its own, and otherwise "response". Options
        that need another metric are refused.
        """
        by_row = self.law_by_row or is_a(data, "scipy.stats", "CensoredData")
        response_options = [] if self.metric == "scores" else self.needing_the_response_metric()
        if by_row and (response_options or self.metric == "response"):
            raise ValueError(
                f"{caller} takes such a model on normal scores, and so cannot take "
                f"{response_options[0] if response_options else 'metric=' + repr(self.metric)}"
            )
        if self.metric == "mahalanobis":
            raise ValueError(f"{caller} cannot take metric='mahalanobis'")
        # A share of outliers is estimated only on request, since they are evidence against a law.
        allows_outliers = bool(self.estimate_contamination)
        metric = "scores" if by_row else "response"
        return replace(self, metric=metric, estimate_contamination=allows_outliers)

    def needing_the_response_metric(self) -> list[str]:
        """Return the options given that imply a kernel in the response's own units."""
        default_bandwidth = isinstance(self.bandwidth, str) and self.bandwidth == "robust"
        options = [] if default_bandwidth else ["bandwidth"]
        if self.kernel != "gaussian":
            options.append(f"kernel={self.kernel!r}")
        return options


def _two_factors(clusters: Any) -> list[Any]:
    """Return the two names or columns of two-way clusters, and otherwise an empty list."""
    if getattr(clusters, "ndim", 1) == 2 or is_a(clusters, "polars", "DataFrame"):
        table = as_pandas(clusters)
        columns = table.iloc if is_frame(table) else table
        width = len(table.columns) if is_frame(table) else table.shape[1]
        return [columns[:, k] for k in range(width)] if width == 2 else []
    if not isinstance(clusters, list | tuple) or len(clusters) != 2:
        return []
    return list(clusters) if all(isinstance(c, str) or np.ndim(c) == 1 for c in clusters) else []


def truncation_ends(truncated: Any) -> dict[str, Any]:
    """Return the ends of ``truncated`` by their options' names, less any None or infinite one."""
    if truncated is None:
        return {}
    if not isinstance(truncated, tuple | list) or len(truncated) != 2:
        raise TypeError(
            "truncated must be a pair (low, high), of which each is a number, a column or None"
        )
    low, high = truncated
    if isinstance(low, numbers.Real) and isinstance(high, numbers.Real) and not low < high:
        raise ValueError(f"truncated must have its lower end first, not {tuple(truncated)}")
    return {
        name: end
        for name, end in (("truncated_below", low), ("truncated_above", high))
        if end is not None and not (isinstance(end, float) and math.isinf(end))
    }


def settings_from_options(caller: str, options: dict[str, Any], *classes: Any) -> list[Any]:
    """Return an instance of each dataclass in ``classes``, refusing any unknown option."""
    known = [name for each in classes for name in each.__dataclass_fields__ if name[0] != "_"]
    for name in options.keys() - set(known):
        raise TypeError(f"{caller}() has no argument {name!r}{nearest(name, known)}")
    return [settings_from(each, options) for each in classes]


def settings_from(settings_class: Any, arguments: dict[str, Any]) -> Any:
    """Return an instance of a dataclass, from those of the arguments that are its fields."""
    fields = settings_class.__dataclass_fields__
    return settings_class(**{name: value for name, value in arguments.items() if name in fields})
