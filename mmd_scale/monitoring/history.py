"""One entry of a history of refits: a posterior, the files behind it, and any drift.

A file is *fresh* if it is new or rewritten since the last entry. One that has drifted is *marked*,
and is left out of the fit and of the reference until it passes a test or the user accepts it.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mmd_scale import __version__
from mmd_scale.data.summarised import TooCoarse
from mmd_scale.design.saving import restore_design
from mmd_scale.errors import abridged
from mmd_scale.files.columns import folded, in_order
from mmd_scale.files.source import Source
from mmd_scale.jobs.chains import parameter_variables, stored_settings
from mmd_scale.jobs.config import RefitJob
from mmd_scale.monitoring.file_summaries import (
    FileSummaries,
    file_keys,
    is_one_array,
    recorded_columns,
    recorded_data,
    same_file,
)
from mmd_scale.monitoring.reference_rows import location_beside
from mmd_scale.monitoring.watching import accepted, drift_of
from mmd_scale.notes import Note, note
from mmd_scale.posterior.draws import Draws
from mmd_scale.results.tree import attributes
from mmd_scale.results.verdict import Verdict
from mmd_scale.runtime import locations
from mmd_scale.runtime.process import borrowed_settings
from mmd_scale.store import format
from mmd_scale.store.axes import encode_axis
from mmd_scale.store.format import DONE
from mmd_scale.store.grid import Layout, Variable
from mmd_scale.types import Array

#: The names of an entry's statistics on files and on drift. Each is NaN in an entry that lacks it.
FILES = ("files_read", "files_new", "files_changed", "files_removed")
DRIFT = ("drift_statistic", "drift_pvalue", "drift_rows")
#: The statistics that every entry stores: as numbers, and as text.
_NUMBERS = ("n", "left_out", "alpha", "r_hat", "ess_bulk", *FILES, *DRIFT)
_TEXTS_OF_DRIFT = ("drift_in", "drift_by_column", "drifted_files", "drift_notes")
_TEXTS = ("notes", "files", "design", "inputs", *_TEXTS_OF_DRIFT)
# What an entry says of its posterior, which holds again if the same inputs come again.
_OF_THE_POSTERIOR = ("n", "left_out", "alpha", "r_hat", "ess_bulk", "design")
#: The name of the row of "drift_by_column" that tests the dependence between the columns.
DEPENDENCE = "(dependence)"


@dataclass(frozen=True)
class RefitRecord:
    """One refit: its job, any draws, and the further facts and notes that are stored with them.

    ``drawn`` is None if the job has no posterior, or if the last entry's serves again. ``facts``
    are by their names in ``_NUMBERS`` and ``_TEXTS``.
    """

    job: RefitJob
    drawn: Draws | None
    facts: Mapping[str, Any] = field(default_factory=dict)
    drift_notes: tuple[Note, ...] = ()
    #: The files that have drifted, and have not been accepted.
    drifted: tuple[str, ...] = ()

    def with_inputs(self, only: Sequence[str]) -> RefitRecord:
        """Return the entry with a digest of its job and of the files in ``only``, or else of all.

        The digest rests on the files' names, sizes and times, so no file is read. An array or a
        web server's file gets no digest, and so is always fitted again.
        """
        # A web server's file may change without any sign but its content.
        if is_one_array(self.job) or re.search("https?://", self.job.data.path):
            return self
        keys = [key for file, key in file_keys(self.job).items() if not only or file in only]
        inputs = repr((keys, self.job.recorded(), format.REVISION, __version__))
        return replace(
            self, facts={**self.facts, "inputs": hashlib.sha256(inputs.encode()).hexdigest()}
        )

    def repeats(self, store: str) -> bool:
        """Return whether the last entry had the same inputs, so that its posterior serves again."""
        return self.facts.get("inputs") == _last_text(store, "inputs")

    def with_posterior(self, source: Source, store: str | None = None) -> RefitRecord:
        """Return the entry with the posterior of a source's data.

        A regression keeps the last entry's design, so that its coefficients keep their meaning.
        """
        job = self.job
        settings = job.settings(job.seed, source)
        earlier = _last_text(store, "design") if store and settings.regression else ""
        if earlier:
            stored_design = json.loads(earlier)
            designs = {
                name: restore_design(state)
                for name, state in {"": stored_design, **stored_design.get("others", {})}.items()
            }
            settings = replace(settings, _earlier_designs=designs)
        data = in_order(source.data, recorded_columns(store) if store else None)
        with borrowed_settings():
            posterior = job.sampling(job.chains).posterior(data, settings)
            drawn = Draws.of(posterior, job.chains, job.draws)
        state = posterior.estimate.problem.model.state()
        facts = dict(self.facts)
        if state.get("design"):
            facts["design"] = json.dumps(state["design"] | {"others": state["others"]})
        return replace(self, drawn=drawn, facts=facts)

    def from_summaries(self, files: FileSummaries) -> RefitRecord:
        """Return the entry with the posterior of its files' summaries.

        Files whose summaries are too coarse are read again, and unused summaries are removed.
        """

        def sampled() -> RefitRecord:
            total = files.total(self.files_to_fit(files))
            if total is None:
                raise ValueError(f"{self.job.data.path} has no rows: all its files are empty")
            return self.with_posterior(Source(total))

        try:
            entry = sampled()
        except TooCoarse as error:
            if not files.refine(error.bandwidth):
                raise
            entry = sampled()
        files.tidy()
        return replace(entry, facts={**entry.facts, "files_read": len(files.read)})

    def files_to_fit(self, files: FileSummaries) -> list[str]:
        """Return the files that have not drifted, or all if every one has."""
        return [file for file in files.keys if file not in self.drifted] or list(files.keys)

    def with_files(self, store: str, files: FileSummaries, accept_drift: bool) -> RefitRecord:
        """Return the entry with its record of files, and any test of the new ones.

        A file is new if the last finished entry lacks it, even if a killed refit has read it.
        """
        fresh, changed, gone = files.changes(json.loads(_last_text(store, "files") or "{}"))
        facts = {
            "files_read": len(files.keys if self.job.posterior else fresh),
            "files_new": len(fresh) - changed,
            "files_changed": changed,
            "files_removed": gone,
            "files": json.dumps(files.identities),
        }
        entry = replace(self, facts=facts)
        return entry._with_drift(store, files, fresh, accept_drift) if self.job.drift else entry

    def _with_drift(
        self, store: str, files: FileSummaries, fresh: list[str], accept_drift: bool
    ) -> RefitRecord:
        """Return the entry with the test of the ``fresh`` files, and the files that are marked.

        A file that has drifted is tested again if it is fresh, and stays marked unless it passes.
        """
        job, identities, facts = self.job, files.identities, dict(self.facts)
        is_accepted = accept_drift or accepted(job, store)
        drifted_before = json.loads(_last_text(store, "drifted_files") or "{}")
        ends_a_drift = accept_drift and drifted_before
        if ends_a_drift or not _last_text(store, "files"):
            locations.remove(location_beside(store))  # whose rows are of files that no longer count
        marked = [] if is_accepted else _still_marked(identities, drifted_before)
        verdict, drifted = _test_for_drift(job, store, files.digests, fresh, marked)
        # Without a new verdict the last alert stands, so that running again does not clear it.
        if not (is_accepted or verdict) and (marked or not fresh):
            facts["drift_in"] = _last_text(store, "drift_in")
        facts |= _drift_facts(job, verdict)
        facts["drifted_files"] = json.dumps({file: identities[file] for file in drifted})
        notes = list(verdict._notes if verdict else ())
        if job.posterior and 0 < len(drifted) < len(files.keys):
            names = abridged(map(os.path.basename, drifted), most=3)
            notes.append(note("drifted-files", count=len(drifted), names=names))
        return replace(self, facts=facts, drift_notes=tuple(notes), drifted=tuple(drifted))

    @property
    def notes(self) -> list[Note]:
        """Return the posterior's notes, followed by those of the test of drift."""
        return [*(self.drawn.notes if self.drawn else ()), *self.drift_notes]

    def stored(self, microseconds: int, store: str) -> tuple[Layout, dict[str, Array]]:
        """Return the layout and the values that store this entry at a time since the epoch."""
        facts = (attributes(self.drawn) if self.drawn else {}) | dict(self.facts)
        notes = [note.text for note in self.notes]
        if self.job.posterior and not self.drawn:  # the inputs are the same as last time
            layout, values, earlier = _last_posterior(store)
            notes = [*_notes_of_the_last_posterior(store), *notes]
            facts |= earlier
            if "files_read" in facts:
                facts["files_read"] = 0
        else:
            layout, values = self._posterior(store)
        # A run that does not test for drift keeps the marks of the earlier runs.
        facts.setdefault("drifted_files", _last_text(store, "drifted_files"))
        facts["notes"] = "\n".join(notes)
        facts["drift_notes"] = "\n".join(note.text for note in self.drift_notes)
        for name in _NUMBERS:
            layout.variables[f"sample_stats/{name}"] = Variable(("time",), float)
            values[f"sample_stats/{name}"] = np.array([facts.get(name, np.nan)], float)
        for name in _TEXTS:
            layout.variables[f"sample_stats/{name}"] = Variable(("time",), str)
            values[f"sample_stats/{name}"] = np.array([facts.get(name, "")], object)
        time, units = encode_axis("time", np.array([microseconds], "datetime64[us]"))
        return replace(layout, axes={"time": time}, axis_attributes={"time": units}), values

    def _posterior(self, store: str) -> tuple[Layout, dict[str, Array]]:
        """Return the layout, without its times, and the values of the posterior alone."""
        drawn = self.drawn
        if not drawn:
            return _layout({}, {}, self.job.recorded()), {}
        job, bandwidth = self.job, drawn.posterior.estimate.problem.model.reported_bandwidth
        variables, coordinates = parameter_variables(drawn, ("time",))
        values = {f"posterior/{name}": value[None] for name, value in drawn.values().items()}
        variables["sample_stats/bandwidth"] = Variable(("time", "bandwidth_column"))
        values["sample_stats/bandwidth"] = bandwidth[None]
        coordinates["bandwidth_column"] = np.arange(len(bandwidth))
        coordinates |= {"chain": np.arange(job.chains), "draw": np.arange(job.draws)}
        settings = stored_settings(job, drawn)
        recorded = recorded_data(store)
        if "covariate" in coordinates and _last_text(store, "design"):
            _align_coefficients(store, coordinates, values)
            settings["data"] = recorded
        elif _folded_columns(recorded) == _folded_columns(settings["data"]):
            settings["data"] = recorded  # a header may change its case
        return _layout(variables, coordinates, settings), values


def _still_marked(identities: Mapping[str, str], drifted_before: Mapping[str, str]) -> list[str]:
    """Return the files with the path or the content of one that drifted before.

    Both arguments map a file's path to its identity.
    """
    return [
        file
        for file, identity in identities.items()
        if file in drifted_before
        or any(same_file(each, identity) for each in drifted_before.values())
    ]


def _test_for_drift(
    job: RefitJob, store: str, digests: Mapping[str, str], fresh: list[str], marked: list[str]
) -> tuple[Verdict | None, list[str]]:
    """Return the verdict to report on the ``fresh`` files, and all the files that are now marked.

    Fresh files that were marked already get a second test of their own. Its verdict is reported if
    it is the only one, or if it alone finds drift.
    """

    def verdict_on(
        files_to_test: list[str], left_out: list[str]
    ) -> tuple[Verdict | None, list[str]]:
        files = [file for file in digests if file in files_to_test or file not in left_out]
        with borrowed_settings():
            return drift_of(job, store, {file: digests[file] for file in files}, files_to_test)

    unmarked = [file for file in fresh if file not in marked]
    retested = [file for file in fresh if file in marked]
    verdict, newly_drifted = verdict_on(unmarked, marked)
    drifted = marked + newly_drifted
    second_verdict, drifted_again = verdict_on(retested, drifted) if retested else (None, [])
    if second_verdict:
        drifted = [file for file in drifted if file not in retested] + drifted_again
        if not verdict or (drifted_again and not newly_drifted):
            verdict = second_verdict
    return verdict, drifted


def _layout(
    variables: dict[str, Variable], coordinates: dict[str, Array], settings: dict[str, Any]
) -> Layout:
    """Return the layout of a history, in which each entry is a batch. Its times come later."""
    return Layout(
        "history", axes={}, others=coordinates, batch_size=1, variables=variables, settings=settings
    )


def _last_posterior(store: str) -> tuple[Layout, dict[str, Array], dict[str, Any]]:
    """Return the layout, the values and the facts of the last finished entry's posterior."""
    group = format.group(store)
    place = np.flatnonzero(group[DONE][:])[-1]
    last = slice(place, place + 1)
    paths = [f"posterior/{name}" for name in group["posterior"].array_keys()]
    variables, values, coordinates = {}, {}, {}
    for path in [*paths, "sample_stats/bandwidth"]:
        dims = group[path].metadata.dimension_names
        if len(dims) > 1:  # an array of one dimension holds only that dimension's labels
            variables[path], values[path] = Variable(dims), group[path][last]
            for dim in dims[1:]:
                labels = group[f"{path.partition('/')[0]}/{dim}"][:]
                coordinates[dim] = labels if labels.dtype.kind in "iuf" else labels.astype(object)
    facts = {name: group[f"sample_stats/{name}"][last][0] for name in _OF_THE_POSTERIOR}
    settings = json.loads(group.attrs["configuration"])
    return _layout(variables, coordinates, settings), values, facts


def _notes_of_the_last_posterior(store: str) -> list[str]:
    """Return the last finished entry's notes, without those of its test of drift."""
    of_drift = _last_text(store, "drift_notes").splitlines()
    return [line for line in _last_text(store, "notes").splitlines() if line not in of_drift]


def _align_coefficients(store: str, axes: dict[str, Array], values: dict[str, Array]) -> None:
    """Put an entry's coefficients under the store's labels, and any new labels after those.

    ``axes`` and ``values`` are changed in place. A level that the entry lacks is NaN.
    """
    group = format.group(store)
    stored_axes = [
        name for name in axes if name.endswith("covariate") and f"posterior/{name}" in group
    ]
    for axis in stored_axes:
        path = f"posterior/{axis.removesuffix('covariate')}coef"
        entry_labels = axes[axis].tolist()
        labels = list(dict.fromkeys([*group[f"posterior/{axis}"][:].tolist(), *entry_labels]))
        draws = np.full((*values[path].shape[:-1], len(labels)), np.nan)
        draws[..., [labels.index(label) for label in entry_labels]] = values[path]
        axes[axis], values[path] = np.array(labels, object), draws


def _folded_columns(data: Any) -> list[str] | None:
    """Return the names in a record of the columns, in their form for matching."""
    if not isinstance(data, dict):
        return None
    return [folded(name) for name in data.get("columns") or ()]


def _last_text(store: str, name: str) -> str:
    """Return one of the texts of the last finished entry, or "" if there is none."""
    if not format.committed(format.root(store)):
        return ""
    group = format.group(store)
    path = f"sample_stats/{name}"
    if path not in group:
        return ""
    done = np.flatnonzero(group[DONE][:])
    if not len(done):
        return ""
    return str(group[path][done[-1] : done[-1] + 1][0])


def _drift_facts(job: RefitJob, verdict: Verdict | None) -> dict[str, Any]:
    """Return what an entry records of a test, which is nothing if there was none."""
    if verdict is None:
        return {}
    drifted = verdict._drifted(job.drift_level, job.min_effect)
    by_column = (
        [] if verdict.by_column is None else verdict.by_column.reset_index().to_dict("records")
    )
    rows = [row | {"drift": row["column"] in drifted} for row in by_column]
    dependence = verdict.dependence
    if dependence:
        # It has drifted if ``drifted`` names more than the single columns.
        dependence_drifted = len(drifted) > sum(row["drift"] for row in rows)
        test = {"p_value": dependence.p_value, "effect_size": dependence.effect_size}
        rows.append({"column": DEPENDENCE, "statistic": None, **test, "drift": dependence_drifted})
    numbers = dict(zip(DRIFT, (verdict.statistic, verdict.pvalue, verdict.n[1]), strict=True))
    return numbers | {"drift_in": ", ".join(drifted), "drift_by_column": json.dumps(rows)}
