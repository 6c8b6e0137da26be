"""What fit and sample print and write beside the estimate."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmd_scale.cli.terminal import note, show, table

_STATISTICS = ("mean", "sd", "2.5%", "97.5%")
#: The suffixes that a file may have, by the flag that names it.
_SUFFIXES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("--plot", "--plot-terms", "--plot-averages"), (".png", ".svg", ".pdf")),
    **dict.fromkeys(("--scores", "--distances"), (".csv", ".parquet")),
    "--save": (".json",),
}
#: The heading of each kind of average, by the name of its flag and of its method of ``Fit``.
_AVERAGES = {"means": "Adjusted means", "average_effects": "Average effects"}


def check(inputs: Sequence[str], outputs: Mapping[str, str | None]) -> None:
    """Refuse a bad destination before the work, not after it. The outputs are by their flags."""
    from mmd_scale.files.overlap import check_apart

    for flag, suffixes in _SUFFIXES.items():
        name = outputs.get(flag)
        if name is not None:
            check_file(flag, name, suffixes)
    check_apart(outputs, inputs)


def check_file(flag: str, name: str, suffixes: tuple[str, ...]) -> None:
    """Refuse a name that cannot be a local file of one of some kinds."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{flag} must end in {' or '.join(suffixes)}, not {name!r}")
    if not path.absolute().parent.is_dir():
        raise FileNotFoundError(f"{flag}: the folder of {name} does not exist")
    if path.is_dir():
        raise IsADirectoryError(f"{flag}: {name} is a folder")


def save_figure(figure: Any, name: str) -> None:
    """Write a figure to a file, whole or not at all, in the format of the file's suffix."""
    from mmd_scale.runtime import locations

    with locations.replacing(name) as draft:
        figure.savefig(draft, dpi=130, format=Path(name).suffix[1:].lower())


def predictive_name(plot: str | None) -> str | None:
    """Return the name of the second picture that ``sample --plot`` draws."""
    return plot and "-predictive".join(os.path.splitext(plot))


@contextlib.contextmanager
def storing(
    out: str | None, overwrite: bool, what: str = "draws"
) -> Iterator[Callable[[Any], None]]:
    """Claim the store now, and give a function that writes a tree to it."""
    if out is None:
        yield lambda tree: None
        return
    from mmd_scale.runtime import locations
    from mmd_scale.store import lease, single

    single.check_free(locations.absolute(out), overwrite)
    with lease.writing(locations.absolute(out)) as held:
        yield lambda tree: single.write(tree, held.store)
    note(f"Stored the {what} in {out}.")


def _row_options(source: Any, *names: str) -> dict[str, Any]:
    """Return a source's options that have a value for each row: those named, or else all."""
    return {
        k: v
        for k, v in source.options.items()
        if not isinstance(v, float) and k != "formula" and (k in names or not names)
    }


def save_fit(fit: Any, source: Any, name: str) -> None:
    """Save a fit with the names of the columns that it was given as values."""
    columns = source.data.columns
    needs_its_name = source.covariates is not None or fit.columns is None
    response = columns[0] if needs_its_name and columns is not None and len(columns) == 1 else None
    replace(_with_column_names(fit, source), _response=response).save(name)
    note(f"Saved the fit in {name}.")


def show_fit(fit: Any, source: Any, flags: Mapping[str, Any], levels: Any) -> None:
    """Print a fit as text or JSON, with any further tables that the flags ask for.

    ``levels`` are the probabilities of the quantiles to give.
    """
    from mmd_scale.results.report import aligned, shown
    from mmd_scale.results.state import plain

    facts = fit.to_dict() | {"intervals": plain(fit.to_frame().to_dict("index"))}
    text = repr(fit)
    epsilon = flags["sensitivity"]
    if epsilon is not None:
        widened = fit.sensitivity(
            source.data, epsilon, covariates=source.covariates, **_row_options(source)
        )
        facts["sensitivity"] = {"epsilon": epsilon, "intervals": plain(widened.to_dict("index"))}
        rows = [
            (str(row.Index), shown(row.lower, row.stderr), shown(row.upper, row.stderr))
            for row in widened.itertuples()
            if row.stderr
        ]
        heading = f"95% intervals that allow for {100 * epsilon:g}% of bad rows, wherever they lie:"
        text = "\n".join([text, heading, *aligned([("", "lower", "upper"), *rows])])
    if len(levels):
        frame = fit.quantiles(levels)
        facts["quantiles"] = plain(frame.reset_index().to_dict("records"))
        lines = [
            (f"{row[0]:g}", *(shown(v, row.stderr) for v in row[1:])) for row in frame.itertuples()
        ]
        heading = "Quantiles of the fitted law, with 95% intervals:"
        text = "\n".join([text, heading, *aligned([("", *frame.columns), *lines])])
    tests = {"terms": fit.test_terms()} if flags["test_terms"] else {}
    if flags["contrast"]:
        tests["contrasts"] = fit.contrast(flags["contrast"])
    for key, frame in tests.items():
        facts[key] = plain(frame.to_dict("index"))
        text = "\n".join([text, f"Tests of the {key}:", table(frame.rename_axis(key[:-1]))])
    averages = list(_averages(fit, source, flags))
    for key, name, frame in averages:
        facts.setdefault(key, {})[name] = json.loads(
            frame.reset_index().to_json(orient="records", double_precision=15)
        )
        heading = f"{_AVERAGES[key]} of {name}, with 95% intervals:"
        labels = (", ".join(map(str, each)) for each in frame.index.to_frame().to_numpy())
        named = frame.set_axis(list(labels)).rename_axis(", ".join(frame.index.names))
        text = "\n".join([text, heading, table(named)])
    show(json.dumps(facts) if flags["as_json"] else text)
    if flags["plot_averages"]:
        from mmd_scale.results.estimates_plot import plot_estimates

        save_figure(plot_estimates(averages[0][2]), flags["plot_averages"])
        note(f"Drew {flags['plot_averages']}.")


def _averages(fit: Any, source: Any, flags: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield the kind, the covariate and the table of each average that the flags ask for."""
    for key in _AVERAGES:
        for name in flags[key] or ():
            if source.covariates is not None:
                raise ValueError(f"--{key.replace('_', '-')} needs a --formula")
            named = _with_column_names(fit, source)
            yield key, name, getattr(named, key)(source.data, name, by=flags["within"])


def _with_column_names(fit: Any, source: Any) -> Any:
    """Return the fit with the names of the columns that it was given as values."""
    return replace(fit, _named={k: text or source.named.get(k) for k, text in fit._named.items()})


def posterior_summary(posterior: Any) -> dict[str, dict[str, float]]:
    """Return the mean, the standard deviation and the 95% interval of each entry, by label."""
    import numpy as np

    from mmd_scale.results.tree import named_entries

    summary = {}
    for label, draws in named_entries(posterior):
        numbers = map(float, (draws.mean(), draws.std(), *np.quantile(draws, [0.025, 0.975])))
        summary[label] = dict(zip(_STATISTICS, numbers, strict=True))
    return summary


def posterior_text(posterior: Any, facts: Mapping[Any, Any]) -> str:
    """Return a posterior's table for the terminal. ``facts`` are the attributes of its tree."""
    from mmd_scale.regression.scores_metric import LADDER
    from mmd_scale.results import left_out
    from mmd_scale.results.report import aligned, shown

    rows = [("", *_STATISTICS)] + [
        (
            label,
            *(f"{v:.3g}" if key == "sd" else shown(v, summary["sd"]) for key, v in summary.items()),
        )
        for label, summary in posterior_summary(posterior).items()
    ]
    templates = {"alpha": "alpha {:.4g}", "r_hat": "R-hat {:.3f}", "ess_bulk": "bulk ESS {:,.0f}"}
    details = [template.format(facts[key]) for key, template in templates.items() if key in facts]
    sizes = f"{posterior.sizes['chain']:,} x {posterior.sizes['draw']:,} draws"
    model = facts["model"] + (" regression" if "covariate" in posterior.dims else "")
    remarks = [f"The intervals are for {facts['errors']}."] if "errors" in facts else []
    on_the_likelihood = facts.get("rung") == len(LADDER) or facts.get("loss") == "likelihood"
    share, events = facts.get("contamination", float("nan")), facts.get("events")
    remarks += left_out.in_words(share, facts["n"], events, on_the_likelihood)
    heading = f"MMD posterior of {model} from {facts['n']:,} rows ({facts['sampler']})"
    return "\n".join([heading, *aligned(rows), ", ".join([sizes, *details]) + ".", *remarks])


def write_by_row(fit: Any, source: Any, scores: str | None, distances: str | None) -> None:
    """Write the files that are asked for. A row that was left out has no value in them."""
    from mmd_scale.regression.model import GIVEN_OPTIONS

    arguments, options = (source.data, source.covariates), _row_options(source, *GIVEN_OPTIONS)
    if scores:
        _write_column(fit.outlier_scores(*arguments, **options), "outlier_score", scores)
        note(f"Wrote the outlier scores to {scores}.")
    if distances:
        _write_column(fit.distances(*arguments, **options), "distance", distances)
        cutoff = f"{fit.distance_cutoff:.3g}"
        note(f"Wrote the distances to {distances}. The law's own rows are seldom over {cutoff}.")


def _write_column(values: Any, heading: str, name: str) -> None:
    """Write a line for each row of the data, in its order."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    from mmd_scale.runtime import locations

    blocks = [values] if isinstance(values, np.ndarray) else (b.compute() for b in values.blocks)
    schema = pa.schema({"row": pa.int64(), heading: pa.float64()})
    first_row = 1
    open_writer = csv.CSVWriter if name.lower().endswith(".csv") else parquet.ParquetWriter
    with locations.replacing(name) as draft, open_writer(str(draft), schema) as writer:
        for block in blocks:
            columns = (
                np.arange(first_row, first_row + len(block)),
                pa.array(block, from_pandas=True),
            )
            writer.write_table(pa.table(list(columns), schema=schema))
            first_row += len(block)


def draw_fit(fit: Any, source: Any, name: str, terms: bool = False) -> None:
    """Save a picture of a fit beside its data, or with ``terms`` of each of its terms."""
    from mmd_scale.results import plots, term_plots

    plot = term_plots.plot_terms if terms else plots.plot_fit
    figure = plot(fit, source.data, source.covariates, **_row_options(source))
    save_figure(figure, name)
    note(f"Drew {name}.")


def draw_posterior(tree: Any, source: Any, name: str) -> None:
    """Save a picture of the draws, and a second one of their predictions beside the data."""
    from mmd_scale.results.posterior_plots import plot_posterior, plot_predictive

    second, options = str(predictive_name(name)), _row_options(source)
    save_figure(plot_posterior(tree), name)
    figure = plot_predictive(tree, source.data, covariates=source.covariates, **options)
    save_figure(figure, second)
    note(f"Drew {name} and {second}.")
