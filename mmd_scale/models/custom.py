"""Models that users define by the rows that they make."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmd_scale.errors import one_of, whole_number
from mmd_scale.models import priors
from mmd_scale.types import Array

#: Names that results use, and that a user's parameter therefore cannot have.
RESERVED_NAMES = ("contamination", "chain", "draw")
# Stores keep a model's fingerprint, so a change of these two would make every model look changed.
_PROBE_ROWS = 256  # that a fingerprint simulates
_PROBE_OFFSET = 0.1  # how far its theta lies above the start, as a share of the start's size
_LEAST_CALLS = 100  # that a ``budget`` must allow for each parameter: a rule of thumb


@dataclass(frozen=True, kw_only=True)
class UserModel:
    """The names, bounds and start of a user's parameters.

    After construction they are tuples in the order of the names. A start that was not given is
    None, and an open bound is infinite.
    """

    names: Sequence[str]
    start: Mapping[str, float] | Sequence[float] = field(default_factory=dict)
    bounds: Mapping[str, Any] | Sequence[Any] = field(default_factory=dict)

    @property
    def needs_start(self) -> bool:
        """Whether every parameter must be given a start."""
        return True

    def fingerprint(self) -> list[Any]:
        """Return the names, start and bounds, and statistics of the rows at one theta and seed.

        By these, and by any prior and budget, a store knows that the model has not changed.
        """
        laws = getattr(self, "prior", None) or {}
        theta = []
        entries: Any = zip(self.names, self.start, self.bounds, strict=True)
        for name, start, (low, high) in entries:
            if start is None:
                start = laws[name].median() if name in laws else (low + high) / 2
            # Off the start, which is often 0 or 1 and so hides a term.
            theta.append(start + _PROBE_OFFSET * min(high - start, abs(start) or 1.0))
        try:
            with np.errstate(all="ignore"):
                rows = np.asarray(
                    self._probe_rows(np.array(theta), np.random.default_rng(0)), float
                )
            statistics = [f"{value:.6g}" for value in (rows.mean(), rows.std(), *rows.ravel()[:2])]
        except Exception as error:  # whatever the user's code raises
            statistics = [type(error).__name__]
        return [list(self.names), str(self.start), str(self.bounds), statistics]

    def _probe_rows(self, theta: Array, rng: np.random.Generator) -> Any:
        """Return the rows from which the fingerprint is made."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        names = _checked_names(self.names)
        start = _order_by_names("start", self.start, names)
        given_bounds = _order_by_names("bounds", self.bounds, names)
        bounds = list(map(self._checked_bounds, names, start, given_bounds))
        start = [None if value is None else float(value) for value in start]
        for key, values in (("names", names), ("start", start), ("bounds", bounds)):
            object.__setattr__(self, key, tuple(values))

    def _checked_bounds(self, name: str, start: float | None, ends: Any) -> tuple[float, float]:
        """Return a parameter's bounds as floats. Refuse them if its start is not inside."""
        low, high = (None, None) if ends is None else ends
        low = -math.inf if low is None else low
        high = math.inf if high is None else high
        if np.ndim(low) or np.ndim(high):
            raise ValueError(
                f"bounds for {name!r} must be two numbers, which all its entries share"
            )
        if not low < high:
            raise ValueError(f"bounds for {name!r} must be (low, high), not {ends}")
        room = 0.5 if name in getattr(self, "integer", ()) else 0.0  # an integer may be on a bound
        is_valid = not self.needs_start if start is None else low - room < start < high + room
        if not is_valid:
            raise ValueError(f"start for {name!r} must lie inside ({low}, {high}), not {start}")
        return float(low), float(high)


def _checked_names(given: Any) -> tuple[str, ...]:
    """Return the parameters' names, which must be distinct strings that results do not use."""
    names = tuple(given)
    are_strings = not isinstance(given, str) and all(isinstance(name, str) for name in names)
    if not (are_strings and names and len(set(names)) == len(names)):
        raise ValueError(f"names must be a list of distinct strings, not {given!r}")
    clashes = set(RESERVED_NAMES) & set(names)
    if clashes:
        raise ValueError(f"names cannot hold {clashes.pop()!r}, which results use")
    return names


def _order_by_names(argument: str, values: Any, names: tuple[str, ...]) -> list[Any]:
    """Return a list or dict of values as a list in the order of the names, None where absent."""
    if hasattr(values, "to_dict") and all(isinstance(key, str) for key in values.index):
        values = values.to_dict()
    if not isinstance(values, Mapping):
        if len(values) != len(names):
            raise ValueError(f"{argument} has {len(values)} entries for {len(names)} names")
        return list(values)
    unknown = [key for key in values if key not in names]
    if unknown:
        raise ValueError(f"{argument} names the unknown parameter {unknown[0]!r}")
    return [values.get(name) for name in names]


@dataclass(frozen=True)
class Simulator(UserModel):
    """A model given by a function that makes rows.

    Parameters
    ----------
    simulate
        ``simulate(theta, noise)``, where theta is an array in the order of ``names`` and noise
        has shape (m, noise_dim). It returns m rows and uses no other randomness.
        With ``noise="rng"`` it is ``simulate(theta, rng, n)``, and returns n rows that it draws
        with the NumPy generator in any way. They may depend on each other. With
        ``covariates``, it gets them as a last argument, and returns a response for each row.
    names, start, bounds
        Lists in one order, or dicts by name. A bound is (low, high), and None is open.
        With ``noise="rng"``, bounds or a prior may stand in for the start.
    noise, noise_dim
        "normal" or "uniform", and how many such numbers one row takes; or "rng".
    prior, budget
        For ``noise="rng"``: frozen ``scipy.stats`` laws by name, which say where to search and are
        the default prior of ``sample``; and the most calls that a fit may make, 4,000 by default.
    integer
        The names of the parameters that are whole numbers. Their bounds must be whole numbers
        too, and are inclusive.
    pullback
        ``pullback(theta, noise, cotangent)``: the gradient in theta of
        ``(cotangent * simulate(theta, noise)).sum()``. Without it, finite differences serve.

    Examples
    --------
    >>> import mmd_scale as ms
    >>> shifted = Simulator(lambda theta, z: theta[0] + z[:, 0], names=["shift"], start=[0.0])
    >>> data = np.random.default_rng(0).normal(2.0, size=2000)
    >>> round(ms.fit(data, shifted).params["shift"], 1)
    2.0
    """

    simulate: Callable[..., Any]
    noise: str = field(default="normal", kw_only=True)
    noise_dim: int = field(default=1, kw_only=True)
    pullback: Callable[[Array, Array, Array], Any] | None = field(default=None, kw_only=True)
    prior: Mapping[str, Any] | None = field(default=None, kw_only=True)
    budget: int | None = field(default=None, kw_only=True)
    integer: Sequence[str] = field(default=(), kw_only=True)
    #: Any covariates, as the user has them and as numbers.
    _inputs: tuple[Any, Array] | None = field(default=None, kw_only=True, repr=False)

    @property
    def is_black_box(self) -> bool:
        """Whether it is fitted by its calls alone, with no derivative of any row."""
        return self.noise == "rng" or bool(self.integer) or self._inputs is not None

    def rows(self, theta: Array, rng: np.random.Generator, size: int) -> Any:
        """Return what one call of ``simulate`` gives.

        A whole-number parameter is rounded at random, and the nearer number is the likelier.
        """
        theta = theta.copy()
        table = [self._inputs[0].copy()] if self._inputs else []
        for k in map(self.names.index, self.integer):
            theta[k] = np.clip(np.floor(theta[k] + rng.random()), *self.bounds[k])  # type: ignore[index]
        if self.noise == "rng":
            return self.simulate(theta, rng, size, *table)
        return self.simulate(theta, getattr(rng, self.noise)(size=(size, self.noise_dim)), *table)

    @property
    def needs_start(self) -> bool:
        return self.noise != "rng"

    def _probe_rows(self, theta: Array, rng: np.random.Generator) -> Array:
        return self.rows(theta, rng, _PROBE_ROWS)

    def __post_init__(self) -> None:
        one_of("noise", self.noise, ("normal", "uniform", "rng"))
        super().__post_init__()
        if not callable(self.simulate):
            raise TypeError("simulate must be a function of (theta, noise), or of (theta, rng, n)")
        whole_number("noise_dim", self.noise_dim, 1)
        integer_names = [self.integer] if isinstance(self.integer, str) else self.integer
        object.__setattr__(self, "integer", tuple(integer_names))
        for name in self.integer:
            one_of("integer", name, tuple(self.names))
            if any(end % 1 > 0 for end in self.bounds[self.names.index(name)]):  # type: ignore[index]
                raise ValueError(f"the bounds of {name!r} must be whole numbers, as it is")
        if self.pullback and self.is_black_box and self.noise != "rng":
            raise ValueError("pullback cannot go with whole-number parameters or covariates")
        if self.noise != "rng" and (self.prior is not None or self.budget is not None):
            raise ValueError("prior and budget are for noise='rng'")
        if self.noise == "rng" and (self.noise_dim > 1 or self.pullback):
            raise ValueError("noise='rng' takes neither noise_dim nor pullback")
        priors.check(self.prior, list(self.names))
        if self.budget is not None:
            whole_number("budget", self.budget, _LEAST_CALLS * len(self.names))


@dataclass(frozen=True)
class ScoreModel(UserModel):
    """A model given by a sampler and its score. Its support must not move with theta.

    Parameters
    ----------
    sample
        ``sample(theta, size, rng)`` returns that many rows, drawn with the NumPy generator.
    score
        ``score(theta, rows)`` returns the gradient in theta of each row's log density.
    names, start, bounds
        As for ``Simulator``.

    Examples
    --------
    >>> import mmd_scale as ms
    >>> shifted = ScoreModel(
    ...     lambda theta, size, rng: rng.normal(theta[0], size=size),
    ...     lambda theta, y: y - theta[0],
    ...     names=["shift"],
    ...     start=[0.0],
    ... )
    >>> data = np.random.default_rng(0).normal(2.0, size=2000)
    >>> round(ms.fit(data, shifted).params["shift"], 1)
    2.0
    """

    sample: Callable[[Array, int, np.random.Generator], Any]
    score: Callable[[Array, Array], Any]

    def _probe_rows(self, theta: Array, rng: np.random.Generator) -> Any:
        return self.sample(theta, _PROBE_ROWS, rng)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (callable(self.sample) and callable(self.score)):
            raise TypeError("sample and score must be functions")
