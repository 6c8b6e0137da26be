"""The posteriors of some groups, as arrays by name."""

from __future__ import annotations

import functools
import hashlib
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmd_scale.errors import REFUSALS
from mmd_scale.groups.base import HUGE, Arguments, Groups, Piece
from mmd_scale.groups.fitting import (
    EMPTY,
    TEXTS,
    Fitter,
    problem_of_one_group,
    refusal,
    texts,
)
from mmd_scale.posterior.draws import Draws
from mmd_scale.posterior.sampling import Sampling
from mmd_scale.posterior.variances import DIMENSIONS
from mmd_scale.regression import Regression
from mmd_scale.results.entries import Entries
from mmd_scale.results.tree import attributes, drawn_layout
from mmd_scale.store import grid
from mmd_scale.types import Array

# The single numbers that ``sample_stats`` keeps of each group's posterior.
_FACTS = ("n", "alpha", "r_hat", "ess_bulk", "seed")

#: The results of one group or of several, by their path in the DataTree, such as "posterior/loc".
Results = dict[str, Any]


@dataclass(frozen=True)
class GroupSampler:
    """Draws from each group's posterior, into arrays of the same shapes for all the groups."""

    fitter: Fitter
    sampling: Sampling
    #: Whether the store has room for only the mean of a group's bandwidths.
    one_bandwidth: bool = False

    @functools.cached_property
    def _layout(self) -> tuple[dict[str, tuple[str, ...]], dict[str, Array]]:
        """The own dimensions of each drawn variable, and the labels along those dimensions."""
        return drawn_layout(self.fitter.layout.space, self.fitter.model, self.fitter.columns)

    @functools.cached_property
    def variables(self) -> dict[str, grid.Variable]:
        """The result's variables by their paths, without the groups' own dimensions."""
        dims, _ = self._layout
        variables = {
            f"posterior/{name}": grid.Variable(("chain", "draw", *further_dims))
            for name, further_dims in dims.items()
        }
        variables |= {f"sample_stats/{name}": grid.Variable(()) for name in _FACTS}
        by_column = ("bandwidth_column",) if self._several_bandwidths else ()
        variables["sample_stats/bandwidth"] = grid.Variable(by_column)
        return variables | {f"sample_stats/{name}": grid.Variable((), str) for name in self._texts}

    @property
    def _several_bandwidths(self) -> bool:
        return self.fitter.several_bandwidths and not self.one_bandwidth

    @property
    def _texts(self) -> tuple[str, ...]:
        """The names of the texts that are kept of each group.

        A group's regression is among them, since it may have its own levels and knots.
        """
        return (*TEXTS, "regression") if isinstance(self.fitter.model, Regression) else TEXTS

    @functools.cached_property
    def axes(self) -> dict[str, Array]:
        """The labels along each dimension of one group's results."""
        axes = {"chain": np.arange(self.sampling.chains), "draw": np.arange(self.sampling.draws)}
        if self._several_bandwidths:
            axes["bandwidth_column"] = np.arange(self.fitter.model.bandwidth.size)
        _, parameter_axes = self._layout
        return axes | parameter_axes

    def blank(self, words: Any) -> Results:
        """Return one group's results with NaN for every number, and ``words`` as its texts."""
        results: Results = {
            name: np.full([len(self.axes[dim]) for dim in variable.dims], np.nan)
            for name, variable in self.variables.items()
        }
        pairs = itertools.zip_longest(self._texts, words, fillvalue="")
        return results | {f"sample_stats/{name}": np.array(text, object) for name, text in pairs}

    def one(self, arguments: Arguments, seed: int) -> Results:
        """Return one group's draws and statistics, or blank results that say why it was refused."""
        try:
            posterior = self.sampling.posterior(*arguments, problem_of_one_group, seed)
            drawn = Draws.of(posterior, self.sampling.chains, self.sampling.draws)
        except REFUSALS as error:
            return self.blank(refusal(error))
        facts = attributes(drawn)
        absent = self.fitter.absence_notes(Entries.of(posterior.estimate))
        results = self.blank(texts([*drawn.notes, *absent]))
        self._write_draws(results, drawn)
        bandwidth = facts["bandwidth"] if self._several_bandwidths else np.mean(facts["bandwidth"])
        results["sample_stats/bandwidth"][...] = bandwidth
        if "regression" in facts:
            results["sample_stats/regression"][...] = facts["regression"]
        return results | {f"sample_stats/{name}": float(facts.get(name, np.nan)) for name in _FACTS}

    def _write_draws(self, results: Results, drawn: Draws) -> None:
        """Write one group's draws in its blank results. Levels that the group lacks stay NaN."""
        problem = drawn.posterior.estimate.problem
        columns = problem.data.columns
        values = drawn.values()
        renamed = self.fitter.shared_cut_names(problem.model)
        dims, coordinates = drawn_layout(problem.reported_space, problem.model, columns)
        for name, further_dims in dims.items():
            places: Any = slice(None)
            by_level = name.endswith("coef") and columns
            if further_dims and (by_level or name in DIMENSIONS):
                all_labels = self.axes[further_dims[0]].tolist()
                places = [all_labels.index(label) for label in coordinates[further_dims[0]]]
            path = f"posterior/{renamed.get(name, name)}"
            # A cut point has no path if its class is taken for an error code among all groups.
            if path in results:
                results[path][..., places] = values[name]

    def of_piece(self, piece: Piece, seeds: list[int], known: dict[int, Results]) -> Results:
        """Return a piece's results, with those that are ``known`` put in at their places.

        ``seeds`` has one for each of the piece's groups. ``known`` has the results of huge groups
        and of places with no group, by their rising places in the arrays that are returned.
        """
        settings = self.fitter.settings
        by_group = [self.one(piece.arguments(k, settings), seed) for k, seed in enumerate(seeds)]
        for place, results in known.items():
            by_group.insert(place, results)
        return {name: np.stack([each[name] for each in by_group]) for name in self.variables}

    def run(self, groups: Groups, plan: list[Array], work: Any, *by_task: Any) -> list[Any]:
        """Return the result of ``work`` for each task. A code of -1 is a place with no group.

        It is called as ``work(piece, seeds, known, *extras)``, with the arguments of ``of_piece``
        and that task's item in each of the lists ``by_task``.

        A huge group is spread over the cluster by itself, before the tasks of the others.
        """
        settings = self.fitter.settings
        seeds = _seeds(groups, settings.seed)

        def by_itself(code: int) -> Results:
            """Return the results of a huge group, or blank ones for a place with no group."""
            if code < 0:
                return self.blank(EMPTY)
            return self.one(groups.alone(code, settings), seeds[code])

        in_piece_by_task = [(codes >= 0) & (groups.sizes[codes] <= HUGE) for codes in plan]
        known = [
            {k: by_itself(codes[k]) for k in np.flatnonzero(~in_piece).tolist()}
            for codes, in_piece in zip(plan, in_piece_by_task, strict=True)
        ]
        plan = [codes[in_piece] for codes, in_piece in zip(plan, in_piece_by_task, strict=True)]
        seeds_by_task = [[seeds[code] for code in codes] for codes in plan]
        return list(groups.run_tasks("sample-groups", work, plan, seeds_by_task, known, *by_task))


def _seeds(groups: Groups, seed: int) -> list[int]:
    """Return a seed for each group from its labels, so its draws do not depend on other groups."""
    axes = groups.labels()
    labels = ([str(axis[k]) for axis in axes] for k in range(len(groups.sizes)))
    keys = (repr([int(seed), group_labels]).encode() for group_labels in labels)
    return [int.from_bytes(hashlib.sha256(key).digest()[:4]) for key in keys]
