"""fit, sample and mmd. None of them imports Prefect."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from mmd_scale.cli import options as o
from mmd_scale.cli import outputs
from mmd_scale.cli.terminal import note, progress, show
from mmd_scale.notes import Severity, warn_of

_RIDERS = ("weights", "counts", "clusters", "offset", "trials")


@contextlib.contextmanager
def _sources(flags: dict[str, Any], *files: str) -> Iterator[list[Any]]:
    """The files, opened as the flags say, with any cluster joined and checked."""
    from mmd_scale.data.files.columns import Request
    from mmd_scale.data.files.source import opened
    from mmd_scale.runtime.execution import one_blas_thread

    given = {f.name: flags[f.name] for f in dataclasses.fields(Request) if f.name in flags}
    given |= {f"{name}s": flags.get(name) or [] for name in ("column", "covariate", "factor")}
    given["missing"] = flags["missing"] or []
    given["riders"] = {name: flags[name] for name in _RIDERS if flags.get(name) is not None}
    given["keys"] = flags.get("by") or []
    request = Request(**given)
    with contextlib.ExitStack() as stack:
        if flags["scheduler"]:
            from mmd_scale.runtime import cluster

            client = stack.enter_context(cluster.running(flags["scheduler"]))
        stack.enter_context(progress())
        sources = [stack.enter_context(opened(file, request)) for file in files]
        for source in sources:
            for remark in source.remarks:
                note(f"Note: {remark}.")
            if flags["scheduler"]:
                cluster.check(client, source.needs)
        stack.enter_context(one_blas_thread())
        yield sources


def _settings(flags: dict[str, Any]) -> Any:
    from mmd_scale.engine.settings import Settings, taken

    parsed = {"fixed": o.fixed(flags["fixed"]), "bandwidth": o.bandwidth(flags["bandwidth"])}
    return taken(Settings, flags | parsed | {"nan_policy": "omit"})


def _with(source: Any, settings: Any) -> Any:
    return dataclasses.replace(settings, covariates=source.covariates, **source.options)


def _count(file: str, source: Any, rows: Any) -> None:
    names = (
        () if source.data.columns is None or rows.columns is None else tuple(source.data.columns)
    )
    which = ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)
    which = f" ({'columns' if len(names) > 1 else 'column'} {which})" if names else ""
    note(
        f"Used {rows.count:,} rows of {file}{which}; "
        f"left out {rows.left_out:,} with a missing value."
    )


def fit(
    file: o.File,
    column: o.Columns = None,
    covariate: o.Covariates = None,
    factor: o.Factors = None,
    model: o.Model = "normal",
    fixed: o.Fixed = None,
    kernel: o.Kernel = "gaussian",
    bandwidth: o.Bandwidth = "robust",
    estimate_contamination: o.Contamination = False,
    summary: o.Summary = None,
    seed: o.Seed = 0,
    weights: o.Weights = None,
    counts: o.Counts = None,
    clusters: o.Clusters = None,
    serial: o.Serial = None,
    formula: o.Formula = None,
    offset: o.Offset = None,
    trials: o.Trials = None,
    sensitivity: Annotated[
        float | None, Option(metavar="EPSILON", help="Also allow for this share of bad rows.")
    ] = None,
    as_json: o.Json = False,
    plot: o.Plot = None,
    scores: o.Scores = None,
    scheduler: o.Scheduler = None,
    all_columns: o.AllColumns = False,
    delimiter: o.Delimiter = None,
    decimal: o.Decimal = ".",
    thousands: o.Thousands = None,
    encoding: o.Encoding = None,
    header: o.Header = None,
    skip: o.Skip = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
) -> None:
    """Estimate a model's parameters, with standard errors."""
    flags = dict(locals())
    from mmd_scale.engine.posing import pose
    from mmd_scale.results.fit import fitted
    from mmd_scale.results.sensitivity import check_epsilon

    settings = _settings(flags)
    outputs.check(file, plot, scores)
    check_epsilon(sensitivity or 0)
    with _sources(flags, file) as (source,):
        problem = pose(source.data, _with(source, settings))
        _count(file, source, problem.data)
        result = fitted(problem)
        warn_of(result._notes)
        outputs.show_fit(result, source, sensitivity, as_json)
        if scores:
            outputs.write_scores(result, source, scores)
        if plot:
            outputs.draw_fit(result, source, plot)


def sample(
    file: o.File,
    column: o.Columns = None,
    covariate: o.Covariates = None,
    factor: o.Factors = None,
    model: o.Model = "normal",
    fixed: o.Fixed = None,
    kernel: o.Kernel = "gaussian",
    bandwidth: o.Bandwidth = "robust",
    estimate_contamination: o.Contamination = False,
    summary: o.Summary = None,
    seed: o.Seed = 0,
    weights: o.Weights = None,
    counts: o.Counts = None,
    clusters: o.Clusters = None,
    serial: o.Serial = None,
    formula: o.Formula = None,
    offset: o.Offset = None,
    trials: o.Trials = None,
    prior: Annotated[
        list[str] | None, Option(metavar="NAME=LAW", help="Such as 'loc=norm(0,10)'. Repeatable.")
    ] = None,
    alpha: Annotated[float | None, Option(metavar="A", help="By default it is calibrated.")] = None,
    method: Annotated[str, Option(help="mcmc, vi or bootstrap.")] = "mcmc",
    approximation: Annotated[str, Option(help="For vi: full-rank or mean-field.")] = "full-rank",
    chains: Annotated[int, Option(metavar="C", help="The number of chains.")] = 4,
    draws: Annotated[int, Option(metavar="D", help="Draws in each chain.")] = 1000,
    out: Annotated[str | None, Option(metavar="STORE", help="Store the draws in zarr.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
    plot: o.Plot = None,
    scores: o.Scores = None,
    scheduler: o.Scheduler = None,
    all_columns: o.AllColumns = False,
    delimiter: o.Delimiter = None,
    decimal: o.Decimal = ".",
    thousands: o.Thousands = None,
    encoding: o.Encoding = None,
    header: o.Header = None,
    skip: o.Skip = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
) -> None:
    """Draw from the MMD-Bayes posterior."""
    flags = dict(locals())
    from mmd_scale.engine.draws import Draws
    from mmd_scale.engine.sampling import Sampling
    from mmd_scale.engine.settings import taken
    from mmd_scale.results.fit import as_fit
    from mmd_scale.results.tree import as_tree

    settings = _settings(flags)
    sampling = taken(Sampling, flags | {"prior": o.priors(prior)})
    outputs.check(file, plot, scores)
    with outputs.storing(out, overwrite) as store, _sources(flags, file) as (source,):
        settings = _with(source, settings)
        posterior = sampling.posterior(source.data, settings)
        _count(file, source, posterior.found.problem.data)
        drawn = Draws.of(posterior, chains, draws)
        warn_of(drawn.notes)
        for each in drawn.notes:
            if each.severity == Severity.REMARK:
                note(f"Note: {each.text}.")
        tree, result = as_tree(drawn), as_fit(posterior.found)
        if as_json:
            facts = {key: tree.attrs.get(key) for key in ("method", "alpha", "r_hat", "ess_bulk")}
            facts["posterior"] = outputs.posterior_summary(tree["posterior"])
            show(json.dumps(result.to_dict() | {"passes": tree.attrs["passes"]} | facts))
        else:
            show(outputs.posterior_text(tree["posterior"], tree.attrs))
        store(tree)
        if scores:
            outputs.write_scores(result, source, scores)
        if plot:
            outputs.draw_posterior(tree, source, plot)


def mmd(
    file: o.File,
    other: o.File,
    column: o.Columns = None,
    kernel: o.Kernel = "gaussian",
    bandwidth: o.Bandwidth = "median",
    unbiased: Annotated[bool, Option("--unbiased", help="Leave out each row's own pair.")] = False,
    summary: o.Summary = None,
    as_json: o.Json = False,
    scheduler: o.Scheduler = None,
    all_columns: o.AllColumns = False,
    delimiter: o.Delimiter = None,
    decimal: o.Decimal = ".",
    thousands: o.Thousands = None,
    encoding: o.Encoding = None,
    header: o.Header = None,
    skip: o.Skip = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
) -> None:
    """Print the squared MMD between two samples."""
    flags = dict(locals())
    from mmd_scale.data.bandwidth import reported
    from mmd_scale.data.convert import as_rows
    from mmd_scale.engine.distance import Comparison

    width = o.bandwidth(bandwidth)
    with _sources(flags, file, other) as (first, second):
        x, y = (
            as_rows(first.data, file, "omit"),
            as_rows(_matched(first.data, second.data), other, "omit"),
        )
        pair = Comparison.of(x, y, kernel, width, unbiased, summary)
        _count(file, first, pair.x)
        _count(other, second, pair.y)
        value = pair.value()
    gamma = reported(pair.bandwidth)
    facts = {
        "mmd2": value,
        "kernel": kernel,
        "unbiased": unbiased,
        "n": [pair.x.count, pair.y.count],
    }
    facts |= {"bandwidth": gamma if isinstance(gamma, float) else gamma.tolist()}
    facts |= {"left_out": [pair.x.left_out, pair.y.left_out]}
    note(f"Squared MMD, with the {kernel} kernel at bandwidth {facts['bandwidth']}:")
    show(json.dumps(facts) if as_json else repr(value))


def _matched(first: Any, second: Any) -> Any:
    """The second file's columns in the order of the first's, where both name several."""
    from mmd_scale.data.files.columns import folded

    a, b = ([folded(name) for name in each.columns or ()] for each in (first, second))
    if a == b or min(len(a), len(b)) < 2 or "1" in (a[0], b[0]):
        return second
    if sorted(a) != sorted(b):
        raise ValueError(
            f"the files' columns differ: {first.columns} and {second.columns}. Choose with --column"
        )
    return first._replace(values=second.values[:, [b.index(name) for name in a]])
