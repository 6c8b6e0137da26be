"""A NumPyro program together with its whole table, as NumPyro itself would run it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmd_scale.models import program_sites as sites
from mmd_scale.types import Array


@dataclass(frozen=True)
class BoundProgram:
    """A NumPyro ``program``, its ``table`` in the form that it takes, and the responses ``y``.

    ``response`` names the site that stands for the data, and ``observed`` is that site's value.
    It is ``y``, unless the program itself gives the site a function of the data, such as log(y).
    """

    program: Any
    response: str
    table: Any
    y: Array
    observed: Array

    @classmethod
    def of(cls, program: Any, response: str, covariates: Any, y: Array) -> BoundProgram:
        """Return the program bound to its data, or refuse it if its sites cannot be served.

        A table becomes a dict of arrays if the program can take that, and else stays a DataFrame.
        """
        bound = cls(program, response, covariates, y, observed=y)
        if not isinstance(covariates, np.ndarray):
            frame = covariates.reset_index(drop=True).assign(**{response: y})
            bound = replace(bound, table={name: each.to_numpy() for name, each in frame.items()})
            if not sites.can_be_compiled(bound.sites):
                bound = replace(bound, table=frame)
        sites.check(bound.sites(), response)
        if bound._reads_the_data():
            return replace(bound, observed=np.asarray(bound.sites()[response]["value"]))
        return bound

    def sites(self) -> dict[str, Any]:
        """Return the sites of one run by name, with each parameter at a value in its support."""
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
        site_values = {
            name: site["value"]
            for name, site in trace.items()
            if site["type"] == "deterministic" or sites.is_latent(site)
        }
        return site_values, law

    def check_indices(self) -> None:
        """Refuse an index that is too large, which JAX would take as the last one."""
        import jax
        from jax.experimental import checkify

        def log_densities(key: Any) -> Any:
            _, law = self.at({}, key)
            return law.log_prob(self.observed)

        checked = jax.jit(checkify.checkify(log_densities, checkify.index_checks))
        index_error, _ = checked(jax.random.key(0))
        sites.refuse_bad_index(index_error)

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
