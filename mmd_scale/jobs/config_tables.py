"""The tables within the TOML file of a sweep or of a sampling job."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from mmd_scale.families.catalogue import scipy_family
from mmd_scale.files.columns import ReadingOptions, Request

Count = Annotated[int, Field(ge=1)]
_MOST_GRID_POINTS = 301  # a round limit, since the estimators compare every pair of points


class Table(BaseModel):
    """A TOML table that refuses unknown keys, values of the wrong type, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Law(Table):
    """A ``scipy.stats`` family, with its arguments as further keys."""

    model_config = ConfigDict(extra="allow")
    dist: str
    #: Whether ``dist`` may also be "point", the law that always gives its ``loc``.
    may_be_a_point: ClassVar[bool] = False

    def draw(self, size: Any, rng: np.random.Generator) -> Any:
        """Return random values of the shape ``size``. The law "point" gives only its ``loc``."""
        if self.dist == "point":
            return np.zeros(size) + self.arguments["loc"]
        return self.frozen_law().rvs(size=size, random_state=rng).astype(float)

    @property
    def arguments(self) -> dict[str, Any]:
        """Return the family's arguments, which are all the keys but the declared ones."""
        return dict(self.model_extra or {})

    def frozen_law(self) -> Any:
        """Return the frozen ``scipy.stats`` law, or refuse its arguments if they are wrong."""
        family = scipy_family(self.dist, "dist", ("point",) if self.may_be_a_point else ())
        shapes = (family.shapes or "").replace(",", " ").split()
        is_continuous = hasattr(family, "pdf")
        self._check_keys([*shapes, "loc", "scale"] if is_continuous else [*shapes, "loc"])
        absent = [name for name in shapes if name not in self.arguments]
        if absent:
            raise ValueError(f"{self.dist} needs the key {absent[0]!r}")
        law = family(**self.arguments)
        with np.errstate(all="ignore"):
            if np.isnan(law.support()).any():
                raise ValueError(f"{self.arguments} is impossible for {self.dist}")
        return law

    def _check_keys(self, known: list[str]) -> None:
        for key, value in self.arguments.items():
            if key not in known:
                raise ValueError(f"unknown key {key!r}; {self.dist} takes {', '.join(known)}")
            if np.asarray(value).dtype.kind not in "if" or not np.isfinite(value).all():
                raise ValueError(f"{key} must be a finite number, not {value!r}")

    @model_validator(mode="after")
    def _check_possible(self) -> Self:
        if self.dist == "point" and self.may_be_a_point:
            self._check_keys(["loc"])
            if not self.arguments:
                raise ValueError("a point needs the key 'loc'")
        else:
            self.frozen_law()
        return self


class Outliers(Law):
    """The ``outliers`` table: the law of a sweep's outliers, and how they fall among the rows."""

    #: Whether the number of outliers is a binomial draw, or exactly round(epsilon n).
    count: Literal["binomial", "exact"] = "binomial"
    #: The length of the runs of neighbouring rows in which they come. By default they come singly.
    burst: Count | None = None
    #: In a regression they replace the response, which is the default, or the covariates in
    #: ``columns``. With "group" they shift whole groups, whose labels are in ``columns``.
    where: Literal["response", "covariates", "group"] | None = None
    columns: list[str] | None = None
    may_be_a_point = True


class Censoring(Law):
    """The ``censoring`` table: the law of each row's limit, and the side that it hides."""

    side: Literal["right", "left"] = "right"
    may_be_a_point = True


class Factor(Table):
    """A factor in a ``design``: its ``levels``, by number or by name, or each level's ``size``."""

    levels: Count | Annotated[list[str], Field(min_length=1)] | None = None
    size: Count | None = None

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if (self.levels is None) == (self.size is None):
            raise ValueError("a column of the design needs one of dist, levels and size")
        return self


def _kind_of_column(table: Any) -> str:
    """Return "law" for a column of a design that has a ``dist``, and else "factor"."""
    is_law = isinstance(table, Law) or (isinstance(table, dict) and "dist" in table)
    return "law" if is_law else "factor"


DesignColumn = Annotated[
    Annotated[Law, Tag("law")] | Annotated[Factor, Tag("factor")], Discriminator(_kind_of_column)
]


class Data(Table, ReadingOptions):  # type: ignore[misc]  # mypy misses that a Table is frozen
    """The ``data`` table: the path of the data, and how to read it."""

    path: str
    skip: Annotated[int, Field(ge=0)] | None = None
    #: The codes for a missing value. Here, unlike on the command line, they may be numbers.
    missing: list[str | float] = []
    #: The default is None, and not False, so that a store records the key only if it is given.
    censored_cells: bool | None = None

    @property
    def reading(self) -> dict[str, Any]:
        """How the files are read: every key but the path, as JSON has it."""
        return self.model_dump(mode="json", exclude={"path"})

    @property
    def request(self) -> Request:
        """Return the table's reading options as a ``Request``, with missing-value codes as text."""
        # Any float is written exactly in 17 digits.
        codes = [code if isinstance(code, str) else f"{code:.17g}" for code in self.missing]
        return replace(
            Request(**self.model_dump(exclude={"path"}, exclude_none=True)), missing=codes
        )


class Cluster(Table):
    """The ``cluster`` table. Work runs in local processes unless it has a scheduler or slurm.

    ``scheduler`` is the address of a running cluster, and ``workers`` a number of local processes.
    ``slurm`` holds the options of SLURMCluster, which keeps from ``minimum`` to ``maximum`` jobs.
    ``wait`` is the seconds to wait for a scheduler and for the first worker. ``dashboard`` is the
    address at which a new cluster serves Dask's dashboard.
    """

    scheduler: str | None = None
    workers: Count | None = None
    slurm: dict[str, Any] | None = None
    minimum: Count = 1
    maximum: Count = 8
    wait: Annotated[float, Field(gt=0)] | None = None
    dashboard: str | None = None

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if sum(choice is not None for choice in (self.scheduler, self.workers, self.slurm)) > 1:
            raise ValueError("give only one of scheduler, workers and slurm")
        if self.slurm is None and {"minimum", "maximum"} & self.model_fields_set:
            raise ValueError("minimum and maximum count SLURM jobs, and there is no slurm table")
        if self.minimum > self.maximum:
            raise ValueError("minimum exceeds maximum")
        return self


class FiniteGrid(Table):
    """The ``grid`` table: the parameter values among which Yatracos' and the ρ-estimator choose."""

    low: float
    high: float
    points: Annotated[int, Field(ge=2, le=_MOST_GRID_POINTS)] = 101

    @property
    def values(self) -> Any:
        """Return ``points`` evenly spaced values from ``low`` to ``high``."""
        return np.linspace(self.low, self.high, self.points)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be under high")
        return self
