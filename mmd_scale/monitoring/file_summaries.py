"""A summary of each of a folder's files, kept beside a history.

Three hashes describe a file:

- Its *key* hashes its name, size and times, and how it is read. It costs no read. It names the
  file's summary, so a file is read again when its key changes.
- Its *fingerprint* hashes the rows that are fitted, and says whether those have really changed.
- Its *digest* hashes all its bytes, for a test of drift, which may see further columns.

Totals are never stored, so no kill can count a file twice, and a lost summary costs only time.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.convert import as_rows
from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.data.summarised import Summarised
from mmd_scale.data.survey import Empty
from mmd_scale.files import listing
from mmd_scale.files.columns import NoRows, in_order, is_reordered
from mmd_scale.files.source import opened
from mmd_scale.jobs.config import RefitJob
from mmd_scale.kernels import kernel_named
from mmd_scale.monitoring.file_digests import digests_of
from mmd_scale.runtime import execution, locations
from mmd_scale.store import format, summaries
from mmd_scale.types import Array

_KEY_LENGTH = 24  # hexadecimal digits of a file's key: 96 bits, so that no two files share one
# The only names that ``tidy`` may remove: summaries, and unfinished writes.
_OURS = re.compile(rf"[0-9a-f]{{{_KEY_LENGTH}}}\.json|.*\.partial")

#: A history of format 2 knew its files by these keys, so they stay as they were then.
_KEY_VERSION = 2


@dataclass
class FileSummaries:
    """The summaries of a job's files, and the folder in which they are kept.

    Each dict is by the file's path, and ``keys`` is in the files' order. ``held`` has a file's
    summary or, if it has no usable rows, the number of rows left out. ``read`` are the files that
    this refit has had to read. Only summarised files have ``fingerprints``, and only a job that
    tests for drift has ``digests``. For a job that fits no summaries, ``folder`` is "".
    """

    job: RefitJob
    folder: str
    keys: dict[str, str]
    held: dict[str, Summarised | int] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)
    fingerprints: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    #: The order of every summary's columns: the history's, or else that of the first file.
    columns: Sequence[str] | None = None

    @property
    def identities(self) -> dict[str, str]:
        """What each file is known by in the history: any fingerprint and digest, or its key."""
        content_hashes = self.fingerprints, self.digests
        return {
            file: " ".join(each[file] for each in content_hashes if file in each) or key
            for file, key in self.keys.items()
        }

    @classmethod
    def of(cls, job: RefitJob, store: str) -> FileSummaries:
        """Return the summaries of the job's files, reading only the files that have none stored.

        A job that fits no summaries gets none.
        """
        keys = file_keys(job)
        digests = digests_of(job, store, keys) if job.drift else {}
        if not (job.incremental and job.posterior):
            return cls(job, "", keys, digests=digests)
        columns = recorded_columns(store)
        file_summaries = cls(job, f"{store}.summaries", keys, digests=digests, columns=columns)
        locations.make_folder(file_summaries.folder)
        report = execution.progress.get()
        for done, file in enumerate(keys, 1):
            file_summaries._hold(file)
            if report:
                report("files", done, len(keys))
        return file_summaries

    def _hold(self, file: str) -> None:
        """Load a file's summary, or make it if it is absent, damaged or in another order."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            self.held[file] = self._load_summary(file)
        if file not in self.held or is_reordered(self._columns_of(file), self.columns):
            self._summarise(file, None)
        self.columns = self.columns or self._columns_of(file)

    def _columns_of(self, file: str) -> Sequence[str] | None:
        summary = self.held[file]
        return None if isinstance(summary, int) else summary.columns

    def _summary_location(self, file: str) -> str:
        return f"{self.folder}/{self.keys[file]}.json"

    def _load_summary(self, file: str) -> Summarised | int:
        """Return a file's stored summary, and record its fingerprint."""
        system, path = locations.filesystem(self._summary_location(file))
        facts = json.loads(system.cat_file(path))
        self.fingerprints[file], encoded = facts["fingerprint"], facts["summary"]
        return encoded if isinstance(encoded, int) else summaries.decoded(encoded, Summarised, file)

    def _summarise(self, file: str, finest: Array | None) -> None:
        """Read a file and store its summary, which serves bandwidths down to ``finest``.

        With None it serves the job's own bandwidth.
        """
        summary: Summarised | int = 0
        system, path = locations.filesystem(file)
        self.fingerprints[file] = fingerprint()  # that of no rows, in case the file has none
        try:
            if system.size(path):
                with opened(file, self.job.request) as source:
                    self.fingerprints[file] = fingerprint(source.data)
                    rows = as_rows(in_order(source.data, self.columns), file, "omit")
                    if finest is None:
                        finest = bandwidths.given(self.job.bandwidth, rows.d)
                    summary = Summarised.of(rows, kernel_named(self.job.kernel), finest)
        except NoRows:
            pass
        except Empty as error:
            summary = error.left_out
        encoded = summary if isinstance(summary, int) else json.loads(summaries.encoded(summary))
        content = json.dumps({"fingerprint": self.fingerprints[file], "summary": encoded})
        locations.overwrite(self._summary_location(file), content.encode())
        self.held[file] = summary
        self.read.add(file)

    def changes(self, before: Mapping[str, str]) -> tuple[list[str], int, int]:
        """Return the files with new rows, how many of those were rewritten, and how many are gone.

        ``before`` has the ``identities`` of the history's last entry. A file that was only touched
        or renamed has not changed. Elsewhere the files with new rows are called *fresh*.
        """
        gone = [each for file, each in before.items() if file not in self.keys]
        fresh = []
        for file, identity in self.identities.items():
            if file not in before:
                renamed = next(
                    (each for each in gone if same_file(each, identity)),
                    None,
                )
                if renamed:
                    gone.remove(renamed)
                else:
                    fresh.append(file)
            elif before[file] != self.keys[file] and not same_file(before[file], identity):
                fresh.append(file)
        return fresh, sum(file in before for file in fresh), len(gone)

    def total(self, files: list[str] | None = None) -> Summarised | None:
        """Return the summary of some files together, or of all. None if they have no rows."""
        held = [self.held[file] for file in (self.keys if files is None else files)]
        parts = [each for each in held if not isinstance(each, int)]
        if not parts:
            return None
        total = Summarised.total(parts)
        rows_of_unusable_files = sum(each for each in held if isinstance(each, int))
        return replace(total, left_out=total.left_out + rows_of_unusable_files)

    def refine(self, bandwidth: Array) -> bool:
        """Reread the files whose summaries are too coarse for a bandwidth. Return if any were."""
        finest = bandwidth / 2  # so that a slightly smaller one next time needs no further read
        any_read = False
        for file, summary in list(self.held.items()):
            if not isinstance(summary, int) and summary.coarser_than(finest):
                self._summarise(file, finest)
                any_read = True
        return any_read

    def tidy(self) -> None:
        """Remove the summaries of files that are gone, rewritten or out of the window."""
        wanted = {f"{key}.json" for key in self.keys.values()}
        for name in set(locations.contents(self.folder)) - wanted:
            if _OURS.fullmatch(name):
                locations.remove(f"{self.folder}/{name}")


def recorded_data(store: str) -> dict[str, Any] | None:
    """Return the store's record of its first entry's columns, or None for a new store."""
    if not format.committed(format.root(store)):
        return None
    return json.loads(format.group(store).attrs["configuration"]).get("data")  # type: ignore[no-any-return]


def recorded_columns(store: str) -> Sequence[str] | None:
    """Return the names of the columns of the store's first entry, or None if it records none."""
    data = recorded_data(store)
    return data.get("columns") if isinstance(data, dict) else None


def same_file(first: str, second: str) -> bool:
    """Return whether two identities are of the same content.

    A run that does not test for drift records no digest, so one identity may be part of the other.
    """
    return first in second or second in first


def is_one_array(job: RefitJob) -> bool:
    """Return whether a job's data is an array, whose files say nothing of what has changed."""
    path = job.data.path
    return path.lower().endswith(".npy") or listing.is_store(path)


def file_keys(job: RefitJob) -> dict[str, str]:
    """Return the key of each file in the job's window, by its path, in the files' order."""
    path = job.data.path
    if is_one_array(job):
        raise ValueError("incremental and drift need CSV, Parquet or .xlsx files, not one array")
    files = listing.files(path, path)
    if job.window:
        files = files[-job.window :]
    return {file: _file_key(file, job) for file in files}


def _file_key(file: str, job: RefitJob) -> str:
    """Return a hash of a file's name, its metadata, and how the job reads and summarises it."""
    system, path = locations.filesystem(file)
    options = job.data.reading, job.kernel, job.bandwidth, _KEY_VERSION
    description = repr((file, system.ukey(path), options))
    return hashlib.sha256(description.encode()).hexdigest()[:_KEY_LENGTH]
