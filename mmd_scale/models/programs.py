"""A NumPyro program as a ``Conditional``. JAX is imported only once a program is given."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.models import program_sites as sites
from mmd_scale.models.conditional import Conditional, LawArguments
from mmd_scale.models.parameters import Parameter
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

# JAX compiles anew for each length of a table, so tables are padded to a few lengths. The shortest
# is this, and each is 8 times the last.
_LEAST_ROWS = 64
# From this length on they only double, since so much padding would cost more than compiling.
_MANY_ROWS = 2**15


def from_numpyro(program: Callable[[Any], Any], response: str = "y") -> Conditional:
    """Return the model of a NumPyro program, for ``fit``, ``sample`` and all that takes a model.

    Parameters
    ----------
    program
        ``program(table)`` takes some rows of the covariates: a dict of columns, or a DataFrame if
        it asks for more than that, or an array. Its other sample sites are the parameters, with
        their priors. ``sample`` runs it as it is written, and ``fit`` needs priors that are fixed.
    response
        The name of the one site that stands for the data. It needs no ``obs``.
    """
    if not callable(program):
        raise TypeError("program must be a NumPyro model: a function of the table of covariates")
    try:
        import numpyro  # noqa: F401
    except ImportError as error:
        raise ImportError("from_numpyro needs NumPyro: install mmd-scale[numpyro]") from error
    return Program(program, start={}, response=response)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Program(Conditional):
    """A regression whose ``law`` is a NumPyro program, with the data at the site ``response``.

    ``for_table`` fills in the other fields. ``latent`` has the parameters' sites by name, and
    ``distribution`` SciPy's name for the response's law. The program is ``compiled`` if it works
    on JAX's arrays, and else it gets the table as it is. ``version`` is a digest of what a compiled
    program computes.
    """

    response: str = field(kw_only=True)
    latent: Mapping[str, sites.Latent] = field(default_factory=dict, kw_only=True)
    compiled: bool = field(default=True, kw_only=True)
    distribution: str = field(default="", kw_only=True)
    version: str = field(default="", kw_only=True)
    differentiable = True

    def __post_init__(self) -> None:
        """Skip the checks of ``Conditional``: the start and bounds come from checked sites."""

    @property
    def prior(self) -> Mapping[str, Any]:
        return {name: site.prior for name, site in self.latent.items() if site.prior}

    def parameters(self) -> list[Parameter]:
        return [site.parameter for site in self.latent.values()]

    def for_table(self, table: Array | pd.DataFrame) -> Conditional:
        with sites.in_double_precision():
            compiles = sites.can_be_compiled(self._sites, {}, self._as_input(table))
            model = self if compiles else replace(self, compiled=False)
            # The trial inputs are some rows, the same with other responses, and a longer table.
            # The numbers 1, 2 and 3 only make their stand-in responses differ.
            rows = _repeated(table, _LEAST_ROWS)
            first_table, other_responses = model._as_input(rows, 1), model._as_input(rows, 2)
            other_rows = model._as_input(_repeated(table[1:], 8 * _LEAST_ROWS), 3)
            latent, name = sites.read(
                self.law, self.response, first_table, other_responses, other_rows
            )
            start = {key: site.start for key, site in latent.items()}
            version = model._version(start, first_table) if model.compiled else ""
        bounds = {key: site.parameter.range(()) for key, site in latent.items()}
        return replace(
            model, start=start, bounds=bounds, latent=latent, distribution=name, version=version
        )

    def _sites(self, values: Mapping[str, Any], given: sites.Input) -> dict[str, Any]:
        return sites.traced(self.law, self.response, values, *given)

    def _version(self, values: Mapping[str, Any], given: sites.Input) -> str:
        """Return a digest of what the program computes now, with the globals that it reads."""
        import jax

        traced = jax.make_jaxpr(lambda *both: self._sites(*both)[self.response]["fn"])(
            values, given
        )
        constants = b"".join(
            np.asarray(each).tobytes() for each in traced.consts if not _is_key(each)
        )
        return hashlib.sha256(str(traced).encode() + constants).hexdigest()

    def _as_input(self, table: Array | pd.DataFrame, step: int = 0) -> sites.Input:
        """Return the table as the program takes it, with responses that stand in for the data.

        They are 1 and 1 + ``step`` in turn.
        """
        responses = 1.0 + step * (np.arange(len(table)) % 2)
        if isinstance(table, np.ndarray):
            return sites.Input(table, responses)
        table = table.reset_index(drop=True).assign(**{self.response: responses})
        if self.compiled:
            table = {name: column.to_numpy() for name, column in table.items()}
        return sites.Input(table, responses)

    def _run(self, params: dict[str, Any], table: pd.DataFrame, derivatives: bool) -> Any:
        """Return SciPy's arguments for the table's rows, by name.

        With ``derivatives`` it returns a pair, of their derivatives and then the arguments.
        """
        import jax

        n, size = len(table), _LEAST_ROWS
        while size < n:
            size *= 8 if size < _MANY_ROWS else 2
        table = _repeated(table, size)
        function = _evaluator(self.law, self.response, derivatives, self.compiled, self.version)
        with sites.in_double_precision():
            index_error, results = function(
                {name: np.asarray(value) for name, value in params.items()}, self._as_input(table)
            )
        sites.refuse_bad_index(index_error)
        return jax.tree.map(lambda values: np.asarray(values)[:n], results)

    def _law(self, arguments: dict[str, Any]) -> LawArguments:
        from scipy import stats

        return LawArguments(getattr(stats, self.distribution), arguments)

    def __call__(self, params: dict[str, Any], table: pd.DataFrame) -> LawArguments:
        return self._law(self._run(params, table, derivatives=False))

    def linearised(
        self, params: dict[str, Any], table: pd.DataFrame
    ) -> tuple[LawArguments, dict[str, Array]]:
        slopes, arguments = self._run(params, table, derivatives=True)
        return self._law(arguments), {
            key: np.hstack(
                [by_parameter[name].reshape(len(by_parameter[name]), -1) for name in params]
            ).T
            for key, by_parameter in slopes.items()
        }


def _is_key(value: Any) -> bool:
    import jax

    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def _repeated(table: Array | pd.DataFrame, size: int) -> Array | pd.DataFrame:
    """Return a table of ``size`` rows, made by cycling through those given."""
    places = np.arange(size) % len(table)
    return table[places] if isinstance(table, np.ndarray) else table.iloc[places]


@functools.lru_cache(16)
def _evaluator(program: Any, response: str, derivatives: bool, compiled: bool, version: str) -> Any:
    """Return the function from parameters and a table to SciPy's arguments, and any derivatives.

    That function returns a pair, of JAX's record of any index out of range and of those results.
    The ``version`` keeps a program whose globals have changed from meeting its old compiled code.
    """
    import jax
    from jax.experimental import checkify

    def arguments(params: dict[str, Any], given: sites.Input) -> Any:
        _, by_name = sites.scipy_law(sites.traced(program, response, params, *given)[response])
        by_name = {name: jax.numpy.atleast_1d(value) * 1.0 for name, value in by_name.items()}
        return (by_name, by_name) if derivatives else by_name

    function = jax.jacfwd(arguments, has_aux=True) if derivatives else arguments
    # JAX would take an index that is too large as the last one.
    checked = checkify.checkify(function, checkify.index_checks)
    return jax.jit(checked) if compiled else checked
