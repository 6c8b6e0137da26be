"""A summary of each of a folder's files, kept beside a history.

A summary's name is a digest of its file's name, size and times, and of how it was read. That only
says whether to read the file again: whether its rows have changed is for their fingerprint to say.
Sums are never stored, so no kill can count a file twice, and losing the shelf costs only time.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.convert import as_rows
from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.data.summarised import Summarised
from mmd_scale.data.survey import Empty
from mmd_scale.files import listing
from mmd_scale.files.columns import NoRows
from mmd_scale.files.source import opened
from mmd_scale.kernels import kernel_named
from mmd_scale.runtime import execution, locations
from mmd_scale.store import summaries
from mmd_scale.sweeps.config import RefitJob
from mmd_scale.types import Array

_OURS = re.compile(r"[0-9a-f]{24}\.json|.*\.partial")

#: A history of format 2 knew its files by these keys, so they stay as they were then.
_KEY_VERSION = 2


@dataclass
class FileSummaries:
    """``keys`` are by file, in order. ``read`` are the files that this refit has had to read.

    A file with no rows has, in place of a summary, the number that it left out.
    """

    job: RefitJob
    folder: str
    keys: dict[str, str]
    held: dict[str, Summarised | int] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)
    fingerprints: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, job: RefitJob, store: str) -> FileSummaries:
        path = job.data.path
        if path.lower().endswith(".npy") or locations.exists(f"{path}/zarr.json"):
            raise ValueError("incremental needs CSV, Parquet or .xlsx files, not one array")
        files = listing.files(path, path)[-(job.window or 0) :]
        file_summaries = cls(job, f"{store}.summaries", {file: _key(file, job) for file in files})
        locations.make_folder(file_summaries.folder)
        report = execution.progress.get()
        for done, file in enumerate(files, 1):
            with contextlib.suppress(
                OSError, ValueError, KeyError, TypeError
            ):  # an absent or damaged one is made again
                file_summaries.held[file] = file_summaries._stored(file)
            if file not in file_summaries.held:
                file_summaries._summarise(file, None)
            if report:
                report("files", done, len(files))
        return file_summaries

    def _place(self, file: str) -> str:
        return f"{self.folder}/{self.keys[file]}.json"

    def _stored(self, file: str) -> Summarised | int:
        system, path = locations.filesystem(self._place(file))
        facts = json.loads(system.cat_file(path))
        self.fingerprints[file], kept = facts["fingerprint"], facts["summary"]
        return kept if isinstance(kept, int) else summaries.decoded(kept, Summarised, file)

    def _summarise(self, file: str, finest: Array | None) -> None:
        found: Summarised | int = 0
        system, path = locations.filesystem(file)
        self.fingerprints[file] = fingerprint()
        try:
            if system.size(path):
                with opened(file, self.job.request) as source:
                    self.fingerprints[file] = fingerprint(source.data)
                    rows = as_rows(source.data, file, "omit")
                    if finest is None:
                        finest = bandwidths.given(self.job.bandwidth, rows.d)
                    found = Summarised.of(rows, kernel_named(self.job.kernel), finest)
        except NoRows:
            pass
        except Empty as error:
            found = error.left_out
        kept = found if isinstance(found, int) else json.loads(summaries.encoded(found))
        content = json.dumps({"fingerprint": self.fingerprints[file], "summary": kept})
        locations.overwrite(self._place(file), content.encode())
        self.held[file] = found
        self.read.add(file)

    def changes(self, before: Mapping[str, str]) -> tuple[list[str], int, int]:
        """Return the files with new rows, how many of those were rewritten, and how many are gone.

        ``before`` has the last entry's files. One that was touched or renamed has not changed.
        """
        gone = [known for file, known in before.items() if file not in self.keys]
        fresh = []
        for file, key in self.keys.items():
            if file not in before and self.fingerprints[file] in gone:
                gone.remove(self.fingerprints[file])
            elif before.get(file) not in (self.fingerprints[file], key):
                fresh.append(file)
        return fresh, sum(file in before for file in fresh), len(gone)

    def total(self, files: list[str] | None = None) -> Summarised | None:
        """None where the files have no rows."""
        own = [self.held[file] for file in (self.keys if files is None else files)]
        if not (parts := [each for each in own if not isinstance(each, int)]):
            return None
        total = Summarised.total(parts)
        return replace(total, left_out=total.left_out + sum(n for n in own if isinstance(n, int)))

    def refine(self, bandwidth: Array) -> bool:
        """Read again the files whose cells are too wide for a bandwidth. Whether there were any."""
        finest, any_read = bandwidth / 2, False
        for file, own in list(self.held.items()):
            if not isinstance(own, int) and own.coarser_than(finest):
                self._summarise(file, finest)
                any_read = True
        return any_read

    def tidy(self) -> None:
        """Remove the summaries of files that are gone, rewritten or out of the window."""
        wanted = {f"{key}.json" for key in self.keys.values()}
        for name in set(locations.contents(self.folder)) - wanted:
            if _OURS.fullmatch(name):
                locations.remove(f"{self.folder}/{name}")


def _key(file: str, job: RefitJob) -> str:
    system, path = locations.filesystem(file)
    how = job.data.model_dump(exclude={"path"}), job.kernel, job.bandwidth, _KEY_VERSION
    return hashlib.sha256(repr((file, system.ukey(path), how)).encode()).hexdigest()[:24]
