"""A model that the user gives as a function, from parameters and covariates to each row's law."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from mmd_scale.models.custom import UserModel
from mmd_scale.models.parameters import Boxed, Parameter
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd


class LawArguments(NamedTuple):
    """A SciPy distribution, and its arguments by name. Each is a number or has one for each row."""

    distribution: Any
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Conditional:
    """A regression given by a function that returns each row's law.

    Parameters
    ----------
    law
        ``law(params, table)`` returns a frozen ``scipy.stats`` law, whose arguments are numbers or
        have a value for each row. ``params`` is a dict by name. ``table`` holds some rows of the
        covariates, as a pandas DataFrame if they were a table and else as an array. A row's law
        must not depend on the other rows.
    start
        A rough value for each parameter, by name. An array makes a parameter of its shape.
    bounds
        (low, high) by name, where None is open.

    Examples
    --------
    >>> import mmd_scale as ms
    >>> from scipy import stats
    >>> rng = np.random.default_rng(0)
    >>> time = rng.uniform(0, 10, 500)
    >>> counts = rng.poisson(200 * 2 ** (-time / 3))
    >>> decay = Conditional(
    ...     lambda params, time: stats.poisson(params["rate"] * 2 ** (-time / params["half_life"])),
    ...     start={"rate": 1.0, "half_life": 1.0},
    ... )
    >>> round(ms.fit(counts, decay, covariates=time).params["half_life"], 1)
    3.0
    """

    law: Callable[[dict[str, Any], Any], Any]
    start: Mapping[str, Any] = field(kw_only=True)
    bounds: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    #: Whether ``linearised`` gives exact derivatives. Without them, finite differences serve.
    differentiable: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not callable(self.law):
            raise TypeError("law must be a function of (params, table)")
        for name in ("start", "bounds"):
            given = getattr(self, name)
            if not isinstance(given, Mapping):
                raise TypeError(f"{name} must be a dict by the parameters' names, not {given!r}")
        start = {name: np.array(value, float) for name, value in self.start.items()}
        # A start lies within its bounds if its least and its greatest entry do.
        for extreme in (np.min, np.max):
            ends = {name: extreme(value) for name, value in start.items()}
            checked = UserModel(names=list(start), start=ends, bounds=self.bounds)
        object.__setattr__(self, "start", start)
        object.__setattr__(self, "bounds", dict(zip(start, checked.bounds, strict=True)))

    @property
    def label(self) -> str:
        """The model's name in tables, which is that of its function."""
        return str(getattr(self.law, "__name__", "conditional")).strip("<>")

    @property
    def prior(self) -> Mapping[str, Any]:
        """The priors that come with it."""
        return {}

    def for_table(self, table: Array | pd.DataFrame) -> Conditional:
        """Return the model once it has seen a few rows, from which it may learn its parameters."""
        return self

    def parameters(self) -> list[Parameter]:
        """Return a parameter for each starting value, with its shape and its bounds."""
        return [
            with_axes(Boxed(name, np.shape(value), ends=self.bounds[name]))
            for name, value in self.start.items()
        ]

    def __call__(self, params: dict[str, Any], table: Array | pd.DataFrame) -> LawArguments:
        """Return the law of some rows."""
        from scipy import stats

        frozen = self.law(params, table)
        distribution = getattr(frozen, "dist", None)
        if not isinstance(distribution, stats.rv_continuous | stats.rv_discrete):
            raise TypeError(
                "law must return a frozen scipy.stats law, such as stats.norm(mean, noise), and "
                f"not {type(frozen).__name__}"
            )
        names = [*(distribution.shapes or "").replace(",", " ").split(), "loc", "scale"]
        return LawArguments(distribution, dict(zip(names, frozen.args, strict=False)) | frozen.kwds)

    def linearised(
        self, params: dict[str, Any], table: Any
    ) -> tuple[LawArguments, dict[str, Array]]:
        """Return the law, and the derivatives of each of its arguments, by the argument's name.

        Each has the shape (entries, rows or 1), over the entries of all of ``params`` in order.
        """
        raise NotImplementedError

    def fingerprint(self) -> list[Any]:
        """Return its code and settings, by which a store knows that it has not changed."""
        return [_code_of(self.law), str(self.start), str(self.bounds)]


def with_axes(parameter: Parameter) -> Parameter:
    """Return the parameter with named axes and numbered entries, if it is an array."""
    if not parameter.shape:
        return parameter
    axes = tuple(f"{parameter.name}_dim_{k}" for k in range(len(parameter.shape)))
    return replace(parameter, dims=axes, labels=tuple(map(str, range(max(parameter.shape)))))


def _code_of(function: Any) -> Sequence[Any]:
    """Return the words of a function's source, or else its bytecode, names and constants.

    A callable without code gives the name of its type.
    """
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return [type(function).__name__]
    try:
        return inspect.getsource(code).split()
    except OSError:  # typed at a prompt
        constants = [each for each in code.co_consts if isinstance(each, int | float | str)]
        return [code.co_code.hex(), *code.co_names, *constants]
