"""The test for drift of a refit's new files, which are called *fresh*.

The *reference* that they are tested against is a table or a summary that the job names, or else a
sample of the earlier files' rows.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import dask
import pandas as pd

from mmd_scale.data.convert import as_rows
from mmd_scale.data.order import CLEAR_EFFECT
from mmd_scale.data.summarised import Summarised
from mmd_scale.data.survey import Empty
from mmd_scale.files.columns import NoRows, in_order
from mmd_scale.files.source import opened
from mmd_scale.hypothesis_tests.by_column import compared
from mmd_scale.hypothesis_tests.tables import matched
from mmd_scale.hypothesis_tests.two_sample_test import TwoSampleTest
from mmd_scale.hypothesis_tests.two_samples import about_one_origin
from mmd_scale.jobs.config import RefitJob
from mmd_scale.monitoring.reference_rows import ReferenceRows, location_beside
from mmd_scale.monitoring.watched_columns import Reader, at_coarsest_precision
from mmd_scale.notes import note
from mmd_scale.results.verdict import Verdict
from mmd_scale.runtime import locations
from mmd_scale.store import summaries


def drift_of(
    job: RefitJob, store: str, digests: Mapping[str, str], fresh: list[str]
) -> tuple[Verdict | None, list[str]]:
    """Return the verdict on the ``fresh`` files, and those of them that have drifted.

    There is no verdict without both new rows and a reference. ``digests`` maps a file's path to a
    hash of its content, for the fresh files and the earlier ones that are not marked as drifted.
    """
    if job.reference and summaries.is_summary(job.reference):
        return _find_drifted(job, fresh, functools.partial(_against_a_summary, job))
    if job.reference:
        return _drift_from_a_table(job, job.reference, fresh)
    return _drift_from_earlier_files(job, store, digests, fresh)


def _drift_from_a_table(
    job: RefitJob, path: str, fresh: list[str]
) -> tuple[Verdict | None, list[str]]:
    """Return what ``drift_of`` does, where the reference is the table at a path."""
    if not fresh:
        return None, []
    reader = Reader(job)
    with contextlib.ExitStack() as stack:
        reference = reader.read(stack, path)
        if reference is None:
            return None, []
        tables = reader.read_with_columns_of(stack, reference, fresh)
        return _find_drifted(job, fresh, functools.partial(_verdict, job, reference, tables))


def _drift_from_earlier_files(
    job: RefitJob, store: str, digests: Mapping[str, str], fresh: list[str]
) -> tuple[Verdict | None, list[str]]:
    """Return what ``drift_of`` does, where the reference is a sample of the earlier files.

    The fresh files that have not drifted then join that sample, which is saved beside the store.
    """
    earlier = {file: digest for file, digest in digests.items() if file not in fresh}
    reader = Reader(job, hashes_labels=True)
    sample = ReferenceRows.of(store, reader.recipe, earlier)
    _add_missing_files(sample, reader, earlier)
    if not len(sample.rows):
        _add_missing_files(sample, reader, {file: digests[file] for file in fresh})
        sample.save()
        return None, []
    with contextlib.ExitStack() as stack:
        reference = at_coarsest_precision(sample.table, sample.by_file)
        tables = reader.read_with_columns_of(stack, reference, fresh)
        verdict, drifted = _find_drifted(
            job, fresh, functools.partial(_verdict, job, reference, tables)
        )
        for file in fresh:
            # With a drifted file in the reference, good files would later seem to drift.
            if file not in drifted and digests[file] not in sample.files:
                sample.add(digests[file], tables[file])
    sample.save()
    return verdict, drifted


def _find_drifted(
    job: RefitJob, fresh: list[str], test: Callable[[list[str]], Verdict | None]
) -> tuple[Verdict | None, list[str]]:
    """Return a test's verdict on all the new files, and those that have drifted.

    If the files pass together, none has drifted. Otherwise each is tested alone, and if none fails
    that test, all count as drifted.
    """

    def drifts(verdict: Verdict | None) -> bool:
        return bool(verdict and verdict._drifted(job.drift_level, job.min_effect))

    verdict = test(fresh)
    if not drifts(verdict):
        return verdict, []
    drifted_alone = [file for file in fresh if len(fresh) > 1 and drifts(test([file]))]
    return verdict, drifted_alone or fresh


def accepted(job: RefitJob, store: str) -> bool:
    """Return whether the user has accepted all the files so far, by deleting the reference.

    That is the sample beside the store. A job that names its own ``reference`` always gets False.
    """
    return not (job.reference or locations.exists(location_beside(store)))


def _add_missing_files(
    reference_rows: ReferenceRows, reader: Reader, digests: Mapping[str, str]
) -> None:
    """Add the files that the reference lacks, with one of them open at a time."""
    for file, digest in digests.items():
        if digest not in reference_rows.files:
            with contextlib.ExitStack() as stack:
                template = reference_rows.table if len(reference_rows.rows) else None
                reference_rows.add(digest, reader.read(stack, reader.job.data.path, file, template))


def _verdict(
    job: RefitJob, reference: pd.DataFrame, tables: Mapping[str, Any], files: list[str]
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
    reference = at_coarsest_precision(reference, new)
    x, y = about_one_origin(matched(reference, concat(new)))
    test = TwoSampleTest(serial=job.serial, seed=job.seed)
    outcome = compared(test, x, y, job.nan_policy)
    # Each side that looks dependent gets this note. The new rows are called y.
    on_new_rows = note("dependent-sample", name="y")
    reference_is_dependent = any(
        raised.code == on_new_rows.code and raised != on_new_rows for raised in outcome.notes
    )
    if reference_is_dependent:
        outcome = compared(replace(test, serial=True), x, y, job.nan_policy)
    return Verdict.of_tables(outcome, test.permutations)


def _against_a_summary(job: RefitJob, fresh: list[str]) -> Verdict | None:
    """Return the verdict on the fresh files against a stored summary, or None without rows.

    A summary holds only the fitted columns, and no missing values. Unless ``serial`` is given, the
    rows are tested as a series if the summary's rows looked dependent.
    """
    keys_for_tables = sorted({"watch", "ignore", "residuals", "nan_policy"} & job.model_fields_set)
    if keys_for_tables:
        raise ValueError(
            f"{keys_for_tables[0]} needs a table as the reference, and that is a summary"
        )
    reference = summaries.read(job.reference, Summarised)
    if not fresh:
        return None
    with contextlib.suppress(NoRows, Empty), opened(job.data.path, job.data.request, fresh) as new:
        rows = as_rows(in_order(new.data, reference.columns), "the new files", "omit")
        serial = job.serial
        if serial is None and reference.order_effect > CLEAR_EFFECT:
            serial = True
        test = TwoSampleTest(job.kernel, serial=serial, seed=job.seed)
        return Verdict.of(test.run(reference, rows))
    return None
