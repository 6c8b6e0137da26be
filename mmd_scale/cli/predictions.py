"""predict: a saved fit's predictions and outlier scores for a file."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option

from mmd_scale.cli import options, outputs
from mmd_scale.cli.flag_groups import with_flags
from mmd_scale.cli.inputs import sources_of
from mmd_scale.cli.terminal import note

_MOST_NAMED = 5  # reasons for an empty result that are printed, each with its first row
_MOST_THREADS = 8  # each holds a partition and its results in memory


@with_flags()
def predict(
    fit: Annotated[str, Argument(help="A fit that --save or Fit.save wrote.")],
    file: options.File,
    out: Annotated[str, Option(metavar="FILE", help="The table to write: .csv or .parquet.")],
    id_columns: Annotated[
        list[str] | None, Option("--id", metavar="NAME", help="A column to keep. Repeatable.")
    ] = None,
    interval: Annotated[
        str | None, Option(help="response, mean or none. By default response, or for 0/1 the mean.")
    ] = None,
    level: Annotated[float, Option(help="Of the intervals.")] = 0.95,
    quantile: options.Quantiles = None,
    column: Annotated[
        list[str] | None, Option(metavar="NAME", help="The response, if the fit does not name it.")
    ] = None,
    effects: Annotated[
        bool, Option("--effects/--no-effects", help="Whether to add each row's random effects.")
    ] = True,
    **shared: Any,
) -> None:
    """Predict a file's rows from a saved fit, and score any responses that it has."""
    flags = locals() | shared | {"column": None, "scheduler": None}
    from mmd_scale.cli import tables
    from mmd_scale.results.scoring import SIDES, UNSEEN

    outputs.check_file("--out", out, (".csv", ".parquet"))
    outputs.check([fit, file], {"--out": out})
    ids = id_columns or []
    scorer = _scorer(fit, column or [], interval, quantile or [], level)
    scorer = replace(scorer, effects=effects)
    flags["optional"] = {} if column else scorer.for_scores
    kept = {name: scorer.for_scores.get(name, "key") for name in ids}
    flags["wanted"] = kept | (scorer.for_scores if column else {}) | scorer.needed
    with sources_of(flags, file) as (source,):
        if effects and scorer.regression and not scorer.can_score(source.data.columns):
            lacking = [repr(name) for name in scorer.for_scores if name not in source.data.columns]
            what = " and ".join(lacking) or "the response"
            note(f"Note: there are no outlier scores, since the file lacks {what}.")
        tally, table = _Tally(ids), source.data
        if "censored" in source.options:
            table = table.assign(**{SIDES: source.options["censored"]})
        tables.write(map(tally.numbered, _scored_partitions(table, scorer, ids)), out)
    note(f"Wrote {tally.rows:,} rows to {out}.")
    for reason, count in tally.reasons.most_common(_MOST_NAMED):
        what = f"are empty, since {reason}"
        if reason.startswith(UNSEEN):
            what = f"have an unseen level: {reason}"
        note(f"Note: {count:,} of them {what}. The first is {tally.first_rows[reason]}.")


def _scorer(
    path: str, columns: list[str], interval: str | None, quantiles: Any, level: float
) -> Any:
    """Return the ``Scorer`` of a saved fit, or refuse flags that do not suit that fit."""
    from mmd_scale.errors import one_of
    from mmd_scale.results.fit import open_fit
    from mmd_scale.results.scoring import SIDES, Scorer

    one_of("--interval", interval, (None, "response", "mean", "none"))
    saved = open_fit(path)
    if saved._named.get("censored", "") is None:  # no column said it, so the cells may
        saved = replace(saved, _named={**saved._named, "censored": SIDES})
    regression = Scorer(saved, (), None, [], level).regression
    if regression and regression.design.formula and columns:
        raise ValueError("the fit's formula names the response: give no --column")
    if not regression and (interval or quantiles):
        raise ValueError("--interval and --quantile are for a regression, and this fit is of a law")
    if columns:
        responses = tuple(columns)
    elif saved._response:
        responses = (saved._response,)
    elif regression:
        responses = ()
    elif saved.columns:
        responses = tuple(saved.columns)
    else:
        raise ValueError("the fit does not name its columns: give them with --column")
    for_classes = "none" if saved.model in ("ordinal", "multinomial") else "mean"
    interval = interval or (for_classes if saved._model.categorical else "response")
    return Scorer(saved, responses, None if interval == "none" else interval, quantiles, level)


def _scored_partitions(table: Any, scorer: Callable[[Any], Any], ids: list[str]) -> Iterator[Any]:
    """Yield each partition's results. Only a few are in memory at a time."""
    import pandas as pd

    from mmd_scale.runtime import execution

    def scored(part: Any) -> Any:
        with execution.serial():
            part = part.compute(scheduler="synchronous") if hasattr(part, "dask") else part
            results = scorer(part)
        clash = [name for name in ids if name in results]
        if clash:
            raise ValueError(f"--id {clash[0]} has the name of a result's column: rename it")
        return pd.DataFrame({name: part[name].array for name in ids} | results, copy=False)

    parts = table.to_delayed() if hasattr(table, "dask") else [table]
    waiting = collections.deque[Future[Any]]()
    report = execution.progress.get()
    threads = min(execution.threads(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        # Partition k is submitted as the one ``threads`` places before it is collected.
        for k in range(len(parts) + threads):
            if k < len(parts):
                waiting.append(pool.submit(scored, parts[k]))
            if k >= threads:
                yield waiting.popleft().result()
                if report and len(parts) > 1:
                    report("predict", k + 1 - threads, len(parts))


class _Tally:
    """Counts the rows that are written, and those that have a note, by that note's text.

    A note gives the reason for an empty result, or names a level that the fit never saw. ``ids``
    are the columns that --id keeps.
    """

    def __init__(self, ids: list[str]) -> None:
        self.ids = ids
        self.rows = 0
        self.reasons = collections.Counter[str]()
        #: For each reason, the id or the number of the first row that had it.
        self.first_rows = dict[str, str]()

    def numbered(self, part: Any) -> Any:
        """Count a part of the results, and return it, with row numbers from 1 if it has no ids."""
        import numpy as np

        if not self.ids:
            part.insert(0, "row", np.arange(self.rows + 1, self.rows + len(part) + 1))
        self.rows += len(part)
        noted = part[part["note"].notna()]
        self.reasons.update(noted["note"].value_counts().to_dict())
        first_rows = noted.drop_duplicates("note")
        for reason, label in zip(first_rows["note"], first_rows.iloc[:, 0], strict=True):
            self.first_rows.setdefault(reason, f"{part.columns[0]} {label}")
        return part
