"""A NumPyro program together with its whole table, as NumPyro itself would run it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmd_scale.models import program_sites as sites
from mmd_scale.types import Array


@dataclass(frozen=True)
class BoundProgram:
    """A NumPyro ``program``, its ``table`` in the form that it takes, and the responses ``y``.

    ``response`` names the site that stands for the data. ``observes`` says whether the program
    itself gives that site the data, or a function of them. Otherwise the site is given ``y``.
    """

    program: Any
    response: str
    table: Any
    y: Array
    observes: bool = False

    @classmethod
    def of(cls, program: Any, response: str, covariates: Any, y: Array) -> BoundProgram:
        """Return the program with the form of its table that it can take, or refuse it."""
        import jax

        bound = cls(program, response, covariates, y)
        if not isinstance(covariates, np.ndarray):
            frame = covariates.reset_index(drop=True).assign(**{response: y})
            bound = replace(bound, table={name: each.to_numpy() for name, each in frame.items()})
            try:
                jax.eval_shape(lambda: bound.sites() and None)
            except Exception:  # whatever the user's code raises; a true fault comes again below
                bound = replace(bound, table=frame)
        sites.check(bound.sites(), response)
        bound = replace(bound, observes=bound._reads_the_data())
        assert bound.observed is not None  # it is found now, outside any compiled code
        return bound

    def sites(self) -> dict[str, Any]:
        """Return the sites of one run as it is written, at values that are possible."""
        return sites.traced(self.program, self.response, {}, self.table, self.y)

    def _reads_the_data(self) -> bool:
        """Return whether what the response's site observes changes with the data."""
        site = self.sites()[self.response]
        if not site["is_observed"]:
            return False
        other_y = self.y[::-1] + 1
        table = self.table
        if not isinstance(table, np.ndarray):
            copies = [name for name in table if np.array_equal(table[name], self.y)]
            changes = dict.fromkeys(copies, other_y)
            table = table | changes if isinstance(table, dict) else table.assign(**changes)
        with np.errstate(all="ignore"):
            changed = replace(self, table=table, y=other_y).sites()[self.response]
        return not np.array_equal(changed["value"], site["value"])

    @functools.cached_property
    def observed(self) -> Array:
        """What the response's site observes, which may be a function of the data."""
        return np.asarray(self.sites()[self.response]["value"]) if self.observes else self.y

    def __call__(self, kept: Any = True, power: Any = 1.0) -> None:
        """Run the program with the likelihood of the ``kept`` rows alone, raised to a power."""
        from numpyro.primitives import Messenger

        bound = self

        class Weighted(Messenger):
            def process_message(self, site: dict[str, Any]) -> None:
                if site["type"] == "sample" and site["name"] == bound.response:
                    site["fn"] = _by_row(site["fn"], bound.observed).mask(kept)
                    site["value"], site["is_observed"] = bound.observed, True
                    site["scale"] = power

        with Weighted():
            sites.call(self.program, self.response, self.table, self.y)

    def at(self, values: Mapping[str, Any], key: Any) -> tuple[dict[str, Any], Any]:
        """Return the values of the latent and deterministic sites by name, and the response's law.

        A latent site that ``values`` lacks is drawn from its prior, with the JAX random ``key``.
        """
        from numpyro import handlers

        model = handlers.substitute(handlers.seed(self, key), dict(values))
        trace = handlers.trace(model).get_trace()
        law = trace.pop(self.response)["fn"]
        shown = {
            name: site["value"]
            for name, site in trace.items()
            if site["type"] == "deterministic" or sites.is_latent(site)
        }
        return shown, law

    def check_indices(self) -> None:
        """Refuse an index that is too large, which JAX would take as the last one."""
        import jax
        from jax.experimental import checkify

        def log_densities(key: Any) -> Any:
            return self.at({}, key)[1].log_prob(self.observed)

        fault, _ = jax.jit(checkify.checkify(log_densities, checkify.index_checks))(
            jax.random.key(0)
        )
        text = fault.get()
        if text:
            raise IndexError(f"the program cannot take some row: {text}")

    def log_priors(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the log prior density of each latent site, given the others."""
        from numpyro import handlers

        trace = handlers.trace(handlers.substitute(self, dict(values))).get_trace()
        latent = {name: site for name, site in trace.items() if sites.is_latent(site)}
        return {name: site["fn"].log_prob(site["value"]) for name, site in latent.items()}


def _by_row(law: Any, observed: Array) -> Any:
    """Return the response's law with one log density for each row."""
    from numpyro.distributions import Independent

    while isinstance(law, Independent):
        law = law.base_dist
    if law.event_shape or law.batch_shape not in ((), (1,), observed.shape):
        raise ValueError(
            f"the response's site must have one number for each of the {len(observed):,} rows, "
            f"and its law has the shape {law.shape()}"
        )
    return law.expand(observed.shape)
