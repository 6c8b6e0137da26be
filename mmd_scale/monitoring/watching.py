"""The test of a refit's new files against its reference."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask
import numpy as np
import pandas as pd

from mmd_scale.data.convert import as_rows
from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.data.frames import in_days
from mmd_scale.data.order import CLEAR_EFFECT
from mmd_scale.data.summarised import Summarised
from mmd_scale.data.survey import Empty
from mmd_scale.errors import nearest
from mmd_scale.files.columns import NoRows, NotNumbers, Request, folded
from mmd_scale.files.source import opened
from mmd_scale.hypothesis_tests.by_column import compared
from mmd_scale.hypothesis_tests.cells import ISO_DATE, kind_of
from mmd_scale.hypothesis_tests.tables import as_table, matched
from mmd_scale.hypothesis_tests.two_sample_test import TwoSampleTest
from mmd_scale.hypothesis_tests.two_samples import about_one_origin
from mmd_scale.jobs.config import RefitJob
from mmd_scale.monitoring.reference_rows import ReferenceRows, location_beside
from mmd_scale.notes import note
from mmd_scale.results.fit import open_fit
from mmd_scale.results.scoring import Scorer
from mmd_scale.results.verdict import Verdict
from mmd_scale.runtime import locations
from mmd_scale.store import summaries

#: The name of the watched column that holds a saved regression's normal scores.
RESIDUAL = "(residual)"


def drift_of(
    job: RefitJob, store: str, keys: Mapping[str, str], fresh: list[str]
) -> tuple[Verdict | None, list[str]]:
    """Return the verdict on the ``fresh`` files, and those of them that have drifted.

    There is no verdict without both new rows and a reference. ``keys`` has the sound files too.
    """
    if job.reference and summaries.is_summary(job.reference):
        return _judged(job, fresh, functools.partial(_against_a_summary, job))
    if job.reference and not fresh:
        return None, []
    with contextlib.ExitStack() as stack:
        reader = _Reader(job)
        reference_rows = None
        tables = {}
        if job.reference:
            reference = reader.read(stack, job.reference)
        else:
            earlier = {file: key for file, key in keys.items() if file not in fresh}
            reference_rows = ReferenceRows.of(store, reader.recipe, earlier)
            reader = replace(reader, hash_key=reference_rows.hash_key)
            _take_in(reference_rows, reader, earlier)
            reference = reference_rows.table if len(reference_rows.rows) else None
        verdict = None
        drifted = list[str]()
        if reference is not None:
            template = _head(reference)
            tables = {file: reader.read(stack, job.data.path, file, template) for file in fresh}
            verdict, drifted = _judged(
                job, fresh, functools.partial(_verdict, job, reference, tables)
            )
        if reference_rows:  # a bad day stays out, or it would make the good ones after it look odd
            for file in (file for file in tables if file not in drifted):
                reference_rows.add(keys[file], tables[file])
            _take_in(
                reference_rows, reader, {file: keys[file] for file in fresh if file not in drifted}
            )
            reference_rows.save()
    return verdict, drifted


def _judged(
    job: RefitJob, fresh: list[str], test: Callable[[list[str]], Verdict | None]
) -> tuple[Verdict | None, list[str]]:
    """Return a test's verdict on all the new files, and those that have drifted.

    If they drift together and none does alone, then all have.
    """

    def drifts(verdict: Verdict | None) -> bool:
        return bool(verdict and verdict._drifted(job.drift_level, job.min_effect))

    verdict = test(fresh)
    if not drifts(verdict):
        return verdict, []
    alone = [file for file in fresh if len(fresh) > 1 and drifts(test([file]))]
    return verdict, alone or fresh


def accepted(job: RefitJob, store: str) -> bool:
    """Return whether the user has accepted all the files so far, by deleting the reference."""
    return not (job.reference or locations.exists(location_beside(store)))


def _take_in(reference_rows: ReferenceRows, reader: _Reader, keys: Mapping[str, str]) -> None:
    """Add the files that the reference lacks, with one of them open at a time."""
    for file, key in keys.items():
        if key not in reference_rows.files:
            with contextlib.ExitStack() as stack:
                template = reference_rows.table if len(reference_rows.rows) else None
                reference_rows.add(key, reader.read(stack, reader.job.data.path, file, template))


def _head(table: Any) -> pd.DataFrame:
    """Return the first rows of a Dask table, or all of one in memory, to judge its columns by."""
    return table.head(1000) if dask.is_dask_collection(table) else table


def _verdict(
    job: RefitJob, reference: Any, tables: Mapping[str, Any], files: list[str]
) -> Verdict | None:
    """Return the verdict on some files' tables, or None if they have no rows.

    Rows are tested as a series if the reference's look dependent, unless ``serial`` is given.

    If only the new rows do, that is itself a change, as where a feed breaks partway.
    """
    new = [tables[file] for file in files if tables[file] is not None]
    if not new:
        return None
    if any(map(dask.is_dask_collection, new)):
        from dask.dataframe import concat
    else:
        concat = pd.concat
    x, y = about_one_origin(matched(reference, concat(new)))
    test = TwoSampleTest(serial=job.serial, seed=job.seed)
    outcome = compared(test, x, y, job.nan_policy)
    only_the_new = note("dependent-sample", name="y")
    if any(each.code == only_the_new.code and each != only_the_new for each in outcome.notes):
        outcome = compared(replace(test, serial=True), x, y, job.nan_policy)
    return Verdict.of_tables(outcome, test.permutations)


def _against_a_summary(job: RefitJob, fresh: list[str]) -> Verdict | None:
    """Return the verdict on the fresh files against a stored summary, or None without rows.

    A summary holds the fitted columns alone, and no gaps.
    """
    asked = sorted({"watch", "ignore", "residuals", "nan_policy"} & job.model_fields_set)
    if asked:
        raise ValueError(f"{asked[0]} needs a table as the reference, and that is a summary")
    reference = summaries.read(job.reference, Summarised)
    if not fresh:
        return None
    with contextlib.suppress(NoRows, Empty), opened(job.data.path, job.data.request, fresh) as new:
        rows = as_rows(new.data, "the new files", "omit")
        serial = job.serial
        if serial is None and reference.order_effect > CLEAR_EFFECT:
            serial = True
        test = TwoSampleTest(job.kernel, serial=serial, seed=job.seed)
        outcome = test.run(reference, rows)
        if any(each.code == "dependent-sample" for each in outcome.notes):
            outcome = replace(test, serial=True).run(reference, rows)
        return Verdict.of(outcome)
    return None


@dataclass(frozen=True)
class _Reader:
    """Reads the columns of a file that a job watches, as numbers or as text.

    With a ``hash_key``, labels are replaced by their keyed hashes.
    """

    job: RefitJob
    hash_key: str = ""

    @cached_property
    def _named(self) -> list[str] | None:
        """The columns to watch, or None for all."""
        job, data = self.job, self.job.data
        if job.watch is not None:
            return None if job.watch == "all" else list(job.watch)
        return [*data.columns, *data.covariates, *data.factors] if data.columns else None

    @cached_property
    def _scorer(self) -> Scorer | None:
        """The saved regression whose residuals are watched, or None."""
        if not self.job.residuals:
            return None
        fit = open_fit(self.job.residuals)
        responses = (fit._response,) if fit._response else tuple(fit.columns or ())[:1]
        scorer = Scorer(fit, responses, None, [], 0.95)
        if not (scorer.regression and scorer.for_scores):
            raise ValueError("residuals needs a saved regression whose columns have names")
        return scorer

    @cached_property
    def _request(self) -> Request:
        """The request that reads the watched columns, and those that the residuals need."""
        wanted = self._scorer.for_scores | self._scorer.needed if self._scorer else {}
        chosen: dict[str, Any] = {"columns": self._named or [], "whole_table": self._named is None}
        unused: dict[str, Any] = {"covariates": [], "factors": [], "all_columns": False}
        return replace(self.job.data.request, mixed=True, wanted=wanted, **chosen, **unused)

    @property
    def recipe(self) -> str:
        """A digest of the settings that the watched rows depend on, beside their files."""
        fit = self._scorer and json.dumps(self._scorer.fit.to_dict())
        return fingerprint([self._named, self.job.ignore, fit])

    def read(
        self, stack: contextlib.ExitStack, path: str, file: str = "", template: Any = None
    ) -> Any:
        """Return a table that is open as long as the stack, or None if it has no rows.

        Given a ``template``, it gets that table's columns, and their kinds.
        """
        system, inner_path = locations.filesystem(file or path)
        if file and not system.size(inner_path):
            return None
        request, table = self._request, None
        while table is None:
            try:
                table = as_table(
                    stack.enter_context(opened(path, request, ([file] if file else []))).data
                )
            except NoRows:
                return None
            except NotNumbers as error:  # a stray word is a gap, and must not stop the watch
                if error.column in request.wanted:
                    raise
                request = replace(request, wanted={**request.wanted, error.column: "level"})
        if template is None:
            absent = set(self.job.ignore) - set(table.columns)
            if absent:
                name = min(absent)
                hint = nearest(name, list(table.columns))
                raise ValueError(f"ignore names {name!r}{hint}, which {file or path} lacks")
        head = _head(table)
        kinds = {
            name: kind_of(column.dropna()) for name, column in head.items() if column.notna().any()
        }
        kinds |= dict.fromkeys(request.wanted.keys() - self._request.wanted.keys(), "numbers")
        named = None if self._named is None else set(map(folded, self._named))
        watched = [name for name in table.columns if named is None or folded(name) in named]
        watched = [name for name in watched if name not in self.job.ignore]
        # New rows always have new dates. So unless they are named, only their gaps are watched.
        dates = [name for name in watched if kinds.get(name) == "dates" and named is None]
        is_text = {
            name: kinds.get(name, "numbers") != "numbers" for name in watched if name not in dates
        }
        is_text |= dict.fromkeys([*dates, *([RESIDUAL] if self._scorer else [])], False)
        if template is not None:
            known = {
                name: column.dtype.kind not in "fiu"
                for name, column in template.items()
                if column.notna().any()
            }
            is_text = {name: known.get(name, is_text.get(name, False)) for name in template.columns}
        if not is_text:
            raise ValueError("watch and ignore leave no column to test")
        tidy = functools.partial(_tidied, is_text, dates, self._scorer, self.hash_key)
        if not dask.is_dask_collection(table):
            return tidy(table)
        types = {
            name: object if text else _number_type(head.get(name)) for name, text in is_text.items()
        }
        return table.map_partitions(tidy, meta=types)


def _number_type(column: Any) -> str:
    """Return the type in which numbers are watched. Integers stay, as floats merge long ones."""
    kind = "f" if column is None else column.dtype.kind
    return {"i": "Int64", "u": "UInt64"}.get(kind, "float64")


def _tidied(
    texts: dict[str, bool],
    dates: list[str],
    scorer: Scorer | None,
    hash_key: str,
    part: pd.DataFrame,
) -> pd.DataFrame:
    """Return each column as text or as numbers. One that is absent, or is no number, is gaps."""
    residuals = {RESIDUAL: scorer.residuals(part)} if scorer else {}
    part = part.assign(**residuals).reindex(columns=list(texts))
    columns = {}
    for name, column in part.items():
        if name in dates:
            columns[name] = pd.Series(np.where(column.isna(), np.nan, 1.0), column.index)
        elif not texts[str(name)]:
            numbers = pd.to_numeric(in_days(column), errors="coerce")
            columns[name] = numbers.astype(pd.api.types.pandas_dtype(_number_type(column)))
        else:
            text = column.map("{:.15g}".format) if column.dtype.kind == "f" else column.astype(str)
            text = _hashed(text, hash_key) if hash_key else text
            columns[name] = text.astype(object).where(column.notna(), None)
    return pd.DataFrame(columns)


def _hashed(texts: pd.Series, key: str) -> pd.Series:
    """Return labels as their keyed hashes. Dates stay, since the test needs their order."""
    places, distinct = pd.factorize(texts.fillna(""))
    labels = pd.Series(distinct, dtype=object)
    hashes = pd.util.hash_array(labels.to_numpy(), hash_key=key, categorize=False)
    shown = np.where(labels.str.match(ISO_DATE), labels, [f"#{each:x}" for each in hashes])
    return pd.Series(shown[places], texts.index, dtype=object)
