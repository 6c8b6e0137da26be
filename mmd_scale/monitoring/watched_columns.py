"""Reading the columns that a refit watches, in one form for every file.

Each column is numbers or text throughout, whatever a single file's cells look like.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import dask
import numpy as np
import pandas as pd

from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.data.frames import in_days
from mmd_scale.design import formulas, parsing
from mmd_scale.errors import nearest
from mmd_scale.files.columns import HEAD_ROWS, NoRows, NotNumbers, Request, folded, matching
from mmd_scale.files.source import Source, opened
from mmd_scale.files.text_layout import FLAGS
from mmd_scale.hypothesis_tests.cells import ISO_DATE, Kind, kind_of, was_single_precision
from mmd_scale.hypothesis_tests.tables import as_table
from mmd_scale.jobs.config import RefitJob
from mmd_scale.results.fit import open_fit
from mmd_scale.results.scoring import Scorer
from mmd_scale.runtime import locations
from mmd_scale.types import Frame

#: The name of the watched column that holds a saved regression's normal scores.
RESIDUAL = "(residual)"
# How a column is held. For "gaps of dates" it is numbers: 1 where there is a date, and else NaN.
_Watched = Kind | Literal["gaps of dates"]
_TEXTS = ("labels", "dates")  # the kinds that are held as text


@dataclass(frozen=True)
class Reader:
    """Reads the columns of a file that a job watches, as numbers or as text.

    If it ``hashes_labels``, labels are replaced by their hashes, so that no name is copied.
    """

    job: RefitJob
    hashes_labels: bool = False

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
        scorer = Scorer(fit, responses, interval=None, quantiles=[], level=0.95)
        if not (scorer.regression and scorer.for_scores):
            raise ValueError("residuals needs a saved regression whose columns have names")
        return scorer

    @cached_property
    def _request(self) -> Request:
        """The request that reads the watched columns, and those that the residuals need."""
        wanted = dict.fromkeys(self._censored_response(), "censored")
        if self._scorer:
            wanted |= self._scorer.for_scores | self._scorer.needed
        return replace(
            self.job.data.request,
            mixed=True,
            wanted=wanted,
            columns=self._named or [],
            whole_table=self._named is None,
            ignored=self.job.ignore,
            covariates=[],
            factors=[],
            all_columns=False,
        )

    def _censored_response(self) -> Sequence[str]:
        """Return the response's name in a list if its cells may be such as <0.5, or else none."""
        job = self.job
        if not job.data.censored_cells:
            return []
        if not job.formula:
            return job.data.columns
        first = formulas.listed(job.request.formula)[0]
        return list(parsing.parse(formulas.with_dot_as(first.text, [])).response_names)

    @property
    def recipe(self) -> str:
        """A digest of the settings that the watched rows depend on, beside their files."""
        fit = self._scorer and json.dumps(self._scorer.fit.to_dict())
        columns = [self._named, self.job.ignore]
        return fingerprint(columns, fit, self.job.data.reading, self.hashes_labels)

    def read_with_columns_of(
        self, stack: contextlib.ExitStack, reference: pd.DataFrame, files: list[str]
    ) -> dict[str, Any]:
        """Return the table of each of the job's ``files``, with the columns of a reference."""
        template = _head(reference)
        return {file: self.read(stack, self.job.data.path, file, template) for file in files}

    def read(
        self,
        stack: contextlib.ExitStack,
        path: str,
        file: str = "",
        template: pd.DataFrame | None = None,
    ) -> Any:
        """Return a table that is open as long as the stack, or None if it has no rows.

        It is that of a whole path, or of one ``file`` under it. Given a ``template``, it gets that
        table's columns, and their kinds.
        """
        system, inner_path = locations.filesystem(file or path)
        if file and not system.size(inner_path):
            return None
        try:
            source, with_stray_words = self._open(stack, path, file)
        except NoRows:
            return None
        table = as_table(source.data)
        header = [*source.header, *table.columns]
        absent = [name for name in self.job.ignore if not matching(name, header)]
        if absent and template is None:
            name = min(absent)
            hint = nearest(name, header)
            raise ValueError(f"ignore names {name!r}{hint}, which {file or path} lacks")
        if template is not None:
            spellings = _spellings(list(table.columns), list(template.columns))
            table = table.rename(columns=spellings)
            with_stray_words = [spellings.get(name, name) for name in with_stray_words]
        head = _head(table)
        kinds = self._watched(head, with_stray_words)
        if template is not None:
            kinds = _as_in_template(kinds, template)
        if not kinds:
            raise ValueError("watch and ignore leave no column to test")
        tidy = functools.partial(_tidied, kinds, self._scorer, self.hashes_labels)
        if not dask.is_dask_collection(table):
            return tidy(table)
        types = {
            name: object if kind in _TEXTS else _number_type(head.get(name))
            for name, kind in kinds.items()
        }
        return table.map_partitions(tidy, meta=types)

    def _open(self, stack: contextlib.ExitStack, path: str, file: str) -> tuple[Source, list[str]]:
        """Return a source, and the names of its columns of numbers that hold a stray word.

        Those are read as text, and the word later becomes a gap, since it must not stop the watch.
        """
        request, with_stray_words = self._request, list[str]()
        while True:
            try:
                source = stack.enter_context(opened(path, request, [file] if file else []))
                return source, with_stray_words
            except NotNumbers as error:
                if error.column in request.wanted:
                    raise
                with_stray_words.append(error.column)
                request = replace(request, wanted={**request.wanted, error.column: "level"})

    def _watched(self, head: pd.DataFrame, with_stray_words: list[str]) -> dict[str, _Watched]:
        """Return how each watched column is held.

        New rows always have new dates, so only the gaps of dates are held, unless they are named.
        """
        names = list(head.columns)
        ignored = {match for name in self.job.ignore for match in matching(name, names)}
        watched = [name for name in names if name not in ignored]
        if self._named is not None:
            named = set(map(folded, self._named))
            watched = [name for name in watched if folded(name) in named]
        kinds: dict[str, _Watched] = {
            name: "numbers" if name in with_stray_words else _usual_kind(head[name])
            for name in watched
        }
        if self._named is None:
            kinds |= {name: "gaps of dates" for name in watched if kinds[name] == "dates"}
        if self._scorer:
            kinds[RESIDUAL] = "numbers"
        return kinds


def at_coarsest_precision(reference: pd.DataFrame, tables: Sequence[Any]) -> pd.DataFrame:
    """Return the reference, with float32 for each column that had that precision in any table.

    A test then rounds both its sides alike, though each may join files of both precisions.
    """
    heads = [_head(table) for table in tables]
    floats = [name for name, dtype in reference.dtypes.items() if dtype.kind == "f"]
    single = [name for name in floats if any(was_single_precision(head[name]) for head in heads)]
    with np.errstate(over="ignore"):
        return reference.astype(dict.fromkeys(single, np.float32))


def _usual_kind(column: pd.Series) -> Kind:
    """Return the kind of most of a column's values. An empty column is one of numbers."""
    present = column.dropna()
    kind = kind_of(present) if len(present) else "numbers"
    return "dates" if kind == "labels" and _is_date(present).mean() > 0.5 else kind


def _is_date(column: pd.Series) -> pd.Series:
    """Return whether each value is a date, or the text of one in the form of ISO 8601."""
    if column.dtype.kind == "M":
        return column.notna()
    text = column.astype(str)
    times = pd.to_datetime(
        text.where(text.str.match(ISO_DATE)), utc=True, format="ISO8601", errors="coerce"
    )
    return times.notna()


def _spellings(names: list[str], known: list[str]) -> dict[str, str]:
    """Return a map from a file's ``names`` to the ``known`` names that differ only in spelling."""
    unknown = [name for name in names if name not in known]
    absent = [name for name in known if name not in names]
    return {match: name for name in absent for match in matching(name, unknown)[:1]}


def _as_in_template(kinds: dict[str, _Watched], template: pd.DataFrame) -> dict[str, _Watched]:
    """Return how each of a template's columns is held.

    A file's own ``kinds`` decide for an empty column, and whether numbers are the gaps of dates.
    """

    def kind(name: str, column: pd.Series) -> _Watched:
        in_the_file = kinds.get(name, "numbers")
        if column.isna().all():
            return in_the_file
        if column.dtype.kind in "fiu":
            return in_the_file if in_the_file == "gaps of dates" else "numbers"
        return _usual_kind(column)

    return {str(name): kind(str(name), column) for name, column in template.items()}


def _head(table: Frame) -> pd.DataFrame:
    """Return the first rows of a Dask table, or all of one in memory, to judge its columns by."""
    return table.head(HEAD_ROWS) if dask.is_dask_collection(table) else table


def _number_type(column: pd.Series | None) -> str:
    """Return the dtype for a column of numbers. Integers stay so, since floats round long ones."""
    kind = "f" if column is None else column.dtype.kind
    return {"i": "Int64", "u": "UInt64"}.get(kind, "float64")


def _tidied(
    kinds: dict[str, _Watched], scorer: Scorer | None, hashes_labels: bool, part: pd.DataFrame
) -> pd.DataFrame:
    """Return each column as text or as numbers. An absent column, or a stray word, is gaps.

    A ``scorer`` adds the column of residuals.
    """
    residuals = {RESIDUAL: scorer.residuals(part)} if scorer else {}
    part = part.assign(**residuals).reindex(columns=list(kinds))
    columns = {}
    for name, kind in kinds.items():
        column = part[name]
        if kind == "gaps of dates":
            columns[name] = pd.Series(np.where(_is_date(column), 1.0, np.nan), column.index)
        elif kind == "numbers":
            columns[name] = _numbers(column)
        else:
            is_present = _is_date(column) if kind == "dates" else column.notna()
            text = column.map("{:.15g}".format) if column.dtype.kind == "f" else column.astype(str)
            text = _hashed(text) if hashes_labels else text
            columns[name] = text.astype(object).where(is_present, None)
    return pd.DataFrame(columns)


def _numbers(column: pd.Series) -> pd.Series:
    """Return a column as numbers, in which false is 0, true is 1, and any other word is a gap."""
    numbers = pd.to_numeric(in_days(column), errors="coerce")
    numbers = numbers.astype(pd.api.types.pandas_dtype(_number_type(column)))
    if column.dtype.kind != "O":
        return numbers
    words = column.astype(str).str.lower()
    return numbers.fillna(words.map({word: float(k) for k, word in enumerate(FLAGS)}))


def _hashed(texts: pd.Series) -> pd.Series:
    """Return labels as their hashes. Dates stay, since the test needs their order."""
    places, distinct = pd.factorize(texts.fillna(""))
    labels = pd.Series(distinct, dtype=object)
    hashes = pd.util.hash_array(labels.to_numpy(), categorize=False)
    shown = np.where(labels.str.match(ISO_DATE), labels, [f"#{each:x}" for each in hashes])
    return pd.Series(shown[places], texts.index, dtype=object)
