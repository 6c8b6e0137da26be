"""A small, even sample of a folder's rows, which is kept beside a history as its reference.

Each row has a fixed number between 0 and 1, and the sample is the rows whose number is under a
``share``. So files can join and leave it, and a lost sample costs only time. Files are known by
the digests of their content, so the same runs on the same files give the same sample.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from mmd_scale.arrays import spread_evenly
from mmd_scale.hypothesis_tests.tables import Table
from mmd_scale.runtime import locations
from mmd_scale.types import Frame

#: The most rows of the sample. A proportion in it is then right to 0.007, which is a third of the
#: least effect that counts as drift.
MOST_ROWS = 20_000
#: The sample's own two columns: the digest of each row's file, and the row's fixed number.
_FILE, _NUMBER = "mmd_scale: file", "mmd_scale: number"
# So many neighbouring rows share a number, so that the sample still shows any serial dependence.
_RUN_LENGTH = 4
# As files leave, a sample is drawn anew once it is down to this share of MOST_ROWS, at which its
# standard errors have doubled. One that holds every row of its files is kept.
_LEAST_LEFT = 0.25


def location_beside(store: str) -> str:
    """Return where the reference rows of a history's store are kept."""
    return f"{store}.reference"


@dataclass
class ReferenceRows:
    """The sampled ``rows`` of some files, against which new files are tested.

    ``files`` are those files' digests, and ``recipe`` is a digest of how they were read.
    """

    location: str
    recipe: str
    rows: pd.DataFrame = field(default_factory=lambda: pd.DataFrame({_FILE: [], _NUMBER: []}))
    files: list[str] = field(default_factory=list)
    share: float = 1.0

    @classmethod
    def of(cls, store: str, recipe: str, digests: Mapping[str, str]) -> ReferenceRows:
        """Return the stored sample, cut down to the files whose ``digests`` are given by path.

        If there are none it stays whole, since new files have nothing else to be tested
        against. The result is empty if none can be read, if it has another recipe, or if too
        little is left.
        """
        empty = cls(location_beside(store), recipe)
        system, path = locations.filesystem(empty.location)
        with contextlib.suppress(OSError, ValueError, KeyError):  # absent, damaged or older
            rows = pd.read_parquet(io.BytesIO(system.cat_file(path)))
            stored_recipe, files, share = json.loads(rows.attrs.pop("mmd_scale"))
            if digests:
                files = sorted(set(files) & set(digests.values()))
            rows = rows[rows[_FILE].isin(files)]
            if stored_recipe == recipe and (share == 1 or len(rows) > _LEAST_LEFT * MOST_ROWS):
                return cls(empty.location, recipe, rows, files, share)
        return empty

    @property
    def table(self) -> pd.DataFrame:
        """The sampled rows, with only the columns that are watched."""
        return self.rows.drop(columns=[_FILE, _NUMBER])

    @property
    def by_file(self) -> list[pd.DataFrame]:
        """The sampled rows of each file."""
        return [rows for _, rows in self.rows.groupby(_FILE)]

    def add(self, digest: str, table: Frame | None) -> None:
        """Take in the ``table`` of the file with this ``digest``, or None if it has no rows."""
        self.files.append(digest)
        if table is None:
            return
        counted = Table.of(table, "a file", "keep")
        self.share = min(self.share, MOST_ROWS / counted.count)
        parts = counted.each("reference", functools.partial(_thinned, digest, self.share))
        rows = pd.concat([self.rows, *parts] if len(self.rows) else parts, ignore_index=True)
        if len(rows) > MOST_ROWS:
            self.share = min(self.share, float(np.sort(rows[_NUMBER])[MOST_ROWS]))
        self.rows = rows[rows[_NUMBER] < self.share]

    def save(self) -> None:
        """Write the sample to its location, as Parquet."""
        rows = self.rows.reset_index(drop=True)
        rows.attrs = {"mmd_scale": json.dumps([self.recipe, self.files, self.share])}
        locations.overwrite(self.location, rows.to_parquet())


def _thinned(digest: str, share: float, part: pd.DataFrame, start: int) -> pd.DataFrame:
    """Return the rows of a part whose fixed number is under ``share``, with file and number.

    ``digest`` is the file's digest, and ``start`` is the place in the file of the part's first row.
    """
    runs = (start + np.arange(len(part))) // _RUN_LENGTH - start // _RUN_LENGTH
    files_first_run = int(digest[:6], 16)  # each file starts elsewhere in the sequence
    first_run = files_first_run + start // _RUN_LENGTH
    most_runs = len(part) // _RUN_LENGTH + 2  # with a broken one at each end
    numbers = spread_evenly(first_run, most_runs)[runs]
    return part.assign(**{_FILE: digest, _NUMBER: numbers})[numbers < share]
