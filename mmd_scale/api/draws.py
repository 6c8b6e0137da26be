"""Draws, their diagnostics, and their layout as a DataTree."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale import __version__
from mmd_scale.api.posterior import Posterior
from mmd_scale.api.result import remarks
from mmd_scale.data.bandwidth import reported
from mmd_scale.inference.diagnostics import Mixing, mixing
from mmd_scale.inference.variational import Variational
from mmd_scale.models.parameters import Space
from mmd_scale.store.format import stamp
from mmd_scale.types import Array, Chains

if TYPE_CHECKING:
    import xarray as xr


def own_axes(space: Space, columns: tuple[str, ...] | None) -> dict[str, Array]:
    """The coordinates of the free parameters' own dimensions."""
    return {
        dim: np.array(columns, object) if columns and dim != "component" else np.arange(size)
        for p, _ in space.free
        for dim, size in zip(p.dims, p.shape, strict=True)
    }


def named_entries(posterior: Any) -> Iterator[tuple[str, Array]]:
    """Each number of a posterior dataset, as its label and its draws (chain, draw)."""
    for name, variable in posterior.data_vars.items():
        values, axes = (
            variable.values.astype(float),
            [variable[d].values for d in variable.dims[2:]],
        )
        for index in np.ndindex(variable.shape[2:]):
            labels = ", ".join(str(axis[i]) for axis, i in zip(axes, index, strict=True))
            yield f"{name}[{labels}]" if index else name, values[:, :, *index]


@dataclass(frozen=True)
class Draws:
    posterior: Posterior
    chains: Chains
    mixing: Mixing

    @classmethod
    def of(cls, posterior: Posterior, chains: int, draws: int) -> Draws:
        """Run the chains; where they mix poorly, run gradient-based ones and keep the better."""
        first = cls.judged(posterior, posterior.run(range(chains), draws))
        if first.mixing.poor and (other := posterior.by_gradients()):
            second = cls.judged(other, other.run(range(chains), draws))
            return second if second.mixing.ess_bulk > first.mixing.ess_bulk else first
        return first

    @classmethod
    def judged(cls, posterior: Posterior, chains: Chains) -> Draws:
        if posterior.method != "mcmc":  # independent draws
            size = chains.draws[..., 0].size
            return cls(posterior, chains, Mixing(np.nan, size, size))
        return cls(posterior, chains, mixing(chains.draws))

    @property
    def doubts(self) -> list[str]:
        doubts, stats = list(self.posterior.doubts), self.chains.stats
        stuck = "acceptance_rate" in stats and stats["acceptance_rate"].mean() < 0.01
        if self.mixing.poor or stuck:
            doubts.append(
                f"the chains mix poorly: R-hat is {self.mixing.r_hat:.3f} and the bulk ESS "
                f"{self.mixing.ess_bulk:.0f}. Take more draws, or give a narrower prior"
            )
        if "converged" in stats and (share := 1 - stats["converged"].mean()) > 0.01:
            doubts.append(f"{share:.0%} of the bootstrap's draws did not converge")
        return doubts

    def values(self) -> dict[str, Array]:
        """The free parameters in the user's units, shaped (chain, draw, ...)."""
        shape = self.chains.draws.shape
        values = self.posterior.found.problem.space.to_user(self.chains.draws.reshape(-1, shape[2]))
        return {name: value.reshape(*shape[:2], *value.shape[1:]) for name, value in values.items()}

    def attributes(self) -> dict[str, Any]:
        posterior, problem = self.posterior, self.posterior.found.problem
        frame, fixed = problem.model.frame, problem.model.given
        facts = {
            "inference_library": "mmd_scale",
            "inference_library_version": __version__,
            "model": problem.model.name,
            "fixed": json.dumps(
                {name: np.asarray(value).tolist() for name, value in fixed.items()}
            ),
            "method": posterior.method,
            "sampler": posterior.sampler.name,
            "kernel": frame.kernel.name,
            "bandwidth": np.asarray(reported(problem.model.bandwidth)).tolist(),
            "alpha": posterior.target.calibration.alpha if posterior.target else None,
            "n": problem.data.n,
            "left_out": problem.data.left_out,
            "seed": int(posterior.seed),
            "passes": problem.data.passes.count,
            "summary_bound": problem.summary.grid.bound if problem.summary else None,
            "exact_because": problem.why_exact,
            "r_hat": self.mixing.r_hat,
            "ess_bulk": self.mixing.ess_bulk,
            "notes": "\n".join([*self.doubts, *remarks(posterior.found)]),
        } | posterior.facts
        return {key: value for key, value in facts.items() if value is not None and value == value}

    def tree(self) -> xr.DataTree:
        import xarray as xr

        problem, sampler = self.posterior.found.problem, self.posterior.sampler
        axes, attributes, values = ("chain", "draw"), self.attributes(), self.values()
        coords = dict(zip(axes, map(np.arange, self.chains.draws.shape), strict=False))
        variables = {
            p.name: ((*axes, *p.dims), values[p.name].astype(int) if p.integer else values[p.name])
            for p, _ in problem.space.free
        }
        own = own_axes(problem.space, problem.data.columns)
        groups = {"/": xr.Dataset(attrs=stamp("posterior") | attributes)}
        groups["posterior"] = xr.Dataset(variables, coords | own, attributes)
        if stats := self.chains.stats:
            groups["sample_stats"] = xr.Dataset({k: (axes, v) for k, v in stats.items()}, coords)
        if (target := self.posterior.target) and target.calibration.correction is not None:
            correction = (("theta", "other_theta"), target.calibration.correction)
            labels = {"parameter": ("theta", np.array(problem.space.labels, object))}
            groups["calibration"] = xr.Dataset({"correction": correction}, labels)
        if isinstance(sampler, Variational):
            groups["variational"] = xr.Dataset({"objective": ("iteration", sampler.trace)})
        return xr.DataTree.from_dict(groups)
