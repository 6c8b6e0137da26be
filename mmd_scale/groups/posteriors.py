"""Every group's posterior, in memory or in a store that resumes."""

from __future__ import annotations

import functools
import hashlib
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from mmd_scale.engine.draws import Draws
from mmd_scale.engine.estimation import estimate
from mmd_scale.engine.sampling import Sampling
from mmd_scale.groups.base import HUGE, Arguments, Groups, Piece
from mmd_scale.groups.dataset import check_names, warn_by_cause
from mmd_scale.groups.fitting import EMPTY, REFUSALS, TEXTS, Fitter, posed, refusal, texts
from mmd_scale.models.custom import UserModel
from mmd_scale.regression.formulas import text_of
from mmd_scale.results.state import plain
from mmd_scale.results.tree import attributes, own_axes
from mmd_scale.runtime import locations
from mmd_scale.store import format, grid, lease
from mmd_scale.store.reading import open_draws
from mmd_scale.types import Array

_FACTS = ("n", "bandwidth", "alpha", "r_hat", "ess_bulk", "seed")
_GROUPS_TO_A_BATCH = 16

#: One group's results, or several's, by "group/name".
Results = dict[str, Any]


@dataclass(frozen=True)
class Sampler:
    fitter: Fitter
    sampling: Sampling

    @functools.cached_property
    def variables(self) -> dict[str, grid.Variable]:
        """Without the groups' own dimensions."""
        free = self.fitter.layout.space.free
        found = {f"posterior/{p.name}": grid.Variable(("chain", "draw", *p.dims)) for p, _ in free}
        found |= {f"sample_stats/{name}": grid.Variable(()) for name in _FACTS}
        return found | {f"sample_stats/{name}": grid.Variable((), str) for name in TEXTS}

    @functools.cached_property
    def axes(self) -> dict[str, Array]:
        own = {"chain": np.arange(self.sampling.chains), "draw": np.arange(self.sampling.draws)}
        return own | own_axes(self.fitter.layout.space, self.fitter.columns)

    def blank(self, words: Any) -> Results:
        found: Results = {
            name: np.full([len(self.axes[dim]) for dim in variable.dims], np.nan)
            for name, variable in self.variables.items()
        }
        return found | {
            f"sample_stats/{k}": np.array(v, object) for k, v in zip(TEXTS, words, strict=True)
        }

    def one(self, arguments: Arguments, seed: int) -> Results:
        try:
            problem = posed(*arguments, self.sampling.alpha)
            posterior = self.sampling.prepare(estimate(problem), seed)
            drawn = Draws.of(posterior, self.sampling.chains, self.sampling.draws)
        except REFUSALS as error:
            return self.blank(refusal(error))
        columns, facts = problem.data.columns, attributes(drawn)
        found = self.blank(texts([*drawn.notes, *self.fitter.absent(columns)]))
        known = self.fitter.columns or ()
        for name, value in drawn.values().items():
            places = (
                [known.index(c) for c in columns] if name == "coef" and columns else slice(None)
            )
            found[f"posterior/{name}"][..., places] = value
        return found | {f"sample_stats/{k}": np.mean(facts.get(k, np.nan)) for k in _FACTS}

    def of_piece(self, piece: Piece, seeds: list[int], known: dict[int, Results]) -> Results:
        """With the groups that are ``known`` already put in at their places."""
        found = [
            self.one(piece.arguments(k, self.fitter.settings), seed) if size else self.blank(EMPTY)
            for k, (size, seed) in enumerate(zip(piece.sizes, seeds, strict=True))
        ]
        for place, results in known.items():
            found.insert(place, results)
        return {name: np.stack([each[name] for each in found]) for name in self.variables}

    def run(self, groups: Groups, plan: list[Array], work: Any, *each: Any) -> list[Any]:
        """A huge group is spread over the cluster by itself, before the tasks of the others."""
        settings, seed = (
            self.fitter.settings,
            functools.partial(_seed, groups, self.fitter.settings.seed),
        )
        known = [
            {
                k: self.one(groups.alone(codes[k], settings), seed(codes[k]))
                for k in np.flatnonzero(groups.sizes[codes] > HUGE).tolist()
            }
            for codes in plan
        ]
        plan = [codes[groups.sizes[codes] <= HUGE] for codes in plan]
        seeds = [list(map(seed, codes)) for codes in plan]
        with warnings.catch_warnings():  # which threads that change the filters would leave changed
            return list(groups.mapped("sample-groups", work, plan, seeds, known, *each))


def _seed(groups: Groups, seed: int, code: int) -> int:
    """From the group's own labels, so that no other group changes its draws."""
    places = np.unravel_index(code, groups.shape)
    labels = [str(axis[k]) for axis, k in zip(groups.axes.values(), places, strict=True)]
    return int.from_bytes(hashlib.sha256(repr([int(seed), labels]).encode()).digest()[:4])


def posteriors(
    groups: Groups, fitter: Fitter, sampling: Sampling, out: Any, overwrite: bool
) -> xr.DataTree:
    sampler, space = Sampler(fitter, sampling), fitter.layout.space
    sampling.check(space, fitter.model.labels(fitter.columns))
    sampling.check_with(fitter.settings)
    check_names(groups, [*sampler.axes, *(name.partition("/")[2] for name in sampler.variables)])
    facts = {
        "model": fitter.model.name,
        "method": sampling.method,
        "kernel": fitter.settings.kernel,
    }
    if out is None:
        if overwrite:
            raise ValueError("overwrite is for a store: give out too")
        sampling.check_size(space.size * len(groups.sizes), "Give out= to write them to a store")
        tree = _in_memory(groups, sampler, facts)
    else:
        tree = _stored(groups, sampler, facts, locations.absolute(out), overwrite)
    warn_by_cause(np.ravel(tree["sample_stats/note_codes"]))
    return tree


def _in_memory(groups: Groups, sampler: Sampler, facts: dict[str, Any]) -> xr.DataTree:
    plan = groups.planned(np.arange(len(groups.sizes)), 64)
    found, order = sampler.run(groups, plan, sampler.of_piece), np.argsort(np.concatenate(plan))
    nodes = {"/": xr.Dataset(attrs=format.stamp("groups") | facts)}
    for path, variable in sampler.variables.items():
        values = np.concatenate([each[path] for each in found])[order]
        node, name = path.split("/")
        coords = {**groups.coords, **{dim: sampler.axes[dim] for dim in variable.dims}}
        shaped = values.reshape((*groups.shape, *values.shape[1:]))
        own = xr.DataArray(shaped, coords, (*groups.axes, *variable.dims))
        nodes[node] = nodes.get(node, xr.Dataset()).assign({name: own})
    return xr.DataTree.from_dict(nodes)


def _stored(
    groups: Groups, sampler: Sampler, facts: dict[str, Any], location: str, overwrite: bool
) -> xr.DataTree:
    if not groups.axes:
        raise ValueError("out is for several groups, and data has no dimension but dim")
    axes = {
        name: axis.to_numpy() if axis.dtype.kind in "iuf" else np.array(list(map(str, axis)))
        for name, axis in groups.axes.items()
    }
    variables = {k: v._replace(dims=(*axes, *v.dims)) for k, v in sampler.variables.items()}
    each = sampler.sampling.chains * sampler.sampling.draws * sampler.fitter.layout.space.size
    run = min(_GROUPS_TO_A_BATCH, max(1, 2**22 // each))
    settings = _recorded(sampler) | {"data": groups.digest()}
    layout = grid.Layout("groups", axes, sampler.axes, run, variables, settings, attributes=facts)
    with lease.writing(location) as held:
        if overwrite:
            format.clear(location)
        store = grid.Grid.prepared(held, layout)
        batches = list(grid.pending(location, layout))
        plan = [np.ravel_multi_index((*b.leading, b.last), groups.shape) for b in batches]
        sampler.run(groups, plan, functools.partial(_written, sampler, store), batches)
    return open_draws(location)


def _written(
    sampler: Sampler, store: grid.Grid, piece: Piece, seeds: Any, known: Any, batch: grid.Batch
) -> None:
    store.write(batch, sampler.of_piece(piece, seeds, known), [""] * len(batch.last))


def _recorded(sampler: Sampler) -> dict[str, Any]:
    """What must stay the same for the life of a store."""
    given = vars(sampler.fitter.settings) | vars(sampler.sampling)
    laws = (sampler.sampling.prior or {}).items()
    given["prior"] = {
        name: [law.dist.name, law.args, law.kwds] if hasattr(law, "dist") else repr(law)
        for name, law in laws
    }
    if isinstance(given["model"], UserModel):
        given["definition"] = given["model"].fingerprint()
    given["model"], given["formula"] = sampler.fitter.model.name, text_of(given["formula"])
    return dict(plain({key: value for key, value in given.items() if value is not None}))
