"""The commands mmd, test and summarize, which need no model."""

from __future__ import annotations

import json
from typing import Annotated, Any

from typer import Exit, Option

from mmd_scale.cli import flag_groups, options, outputs, parsers
from mmd_scale.cli.flag_groups import with_flags
from mmd_scale.cli.inputs import matched, sources_of, tell_count, tell_counts
from mmd_scale.cli.terminal import note, show
from mmd_scale.notes import warn_of


def _as_named_samples(first: Any, second: Any, *files: str) -> list[Any]:
    """Return both sources as rows that messages call by their files. A summary stays a summary.

    Rows with a missing value are left out, and the second's columns are put in the first's order.
    """
    from mmd_scale.data.convert import as_rows
    from mmd_scale.data.summarised import Summarised

    return [
        data if isinstance(data, Summarised) else as_rows(data, file, "omit")
        for data, file in zip((first.data, matched(first.data, second.data)), files, strict=True)
    ]


@with_flags(flag_groups.data)
def mmd(
    file: options.File,
    other: options.File,
    kernel: options.Kernel = "gaussian",
    bandwidth: options.Bandwidth = "median",
    unbiased: Annotated[bool, Option("--unbiased", help="Leave out each row's own pair.")] = False,
    summary: options.Summary = None,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Print the squared MMD between two samples."""
    flags = locals() | shared
    import numpy as np

    from mmd_scale.data.bandwidth import reported
    from mmd_scale.hypothesis_tests.distance import TwoSampleDistance

    parsed_bandwidth = parsers.bandwidth(bandwidth)
    with sources_of(flags, file, other) as (first, second):
        x, y = _as_named_samples(first, second, file, other)
        distance = TwoSampleDistance.of(x, y, kernel, parsed_bandwidth, unbiased, summary)
        tell_count(file, first, distance.x)
        tell_count(other, second, distance.y)
        value = distance.value()
    facts = {
        "mmd2": value,
        "kernel": kernel,
        "unbiased": unbiased,
        "n": [distance.x.count, distance.y.count],
        "bandwidth": np.asarray(reported(distance.bandwidth)).tolist(),
        "left_out": [distance.x.left_out, distance.y.left_out],
    }
    note(f"Squared MMD, with the {kernel} kernel at bandwidth {facts['bandwidth']}:")
    show(json.dumps(facts) if as_json else repr(value))


@with_flags(flag_groups.data)
def test(
    file: options.File,
    other: options.File,
    kernel: options.Kernel = "gaussian",
    bandwidth: Annotated[
        str | None, Option(metavar="G", help="As for mmd. By default a ladder is tried.")
    ] = None,
    permutations: options.Resamples = 999,
    serial: options.Serial = None,
    whole_table: Annotated[
        bool, Option("--whole-table", help="Test every column, with those of text and dates.")
    ] = False,
    nan_policy: Annotated[
        str, Option(metavar="omit|keep", help="Leave out rows with gaps, or test gaps as values.")
    ] = "omit",
    fail_on_drift: options.FailOnDrift = False,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    plot: options.Plot = None,
    **shared: Any,
) -> None:
    """Test whether two samples come from one law."""
    flags = locals() | shared
    from mmd_scale.errors import one_of
    from mmd_scale.hypothesis_tests.two_sample_test import TwoSampleTest
    from mmd_scale.results.two_samples import verdict_on
    from mmd_scale.results.verdict import DRIFT_LEVEL, MIN_EFFECT

    one_of("--nan-policy", nan_policy, ("omit", "keep"))
    parsed_bandwidth = parsers.bandwidth(bandwidth)
    two_sample_test = TwoSampleTest(kernel, parsed_bandwidth, permutations, serial, seed)
    outputs.check([file, other], {"--plot": plot})
    with sources_of(flags | {"mixed": True}, file, other) as sources:
        samples = sources[0].data, matched(sources[0].data, sources[1].data)
        verdict = verdict_on(two_sample_test, *samples, nan_policy, (file, other))
    for name, source, *counts in zip(
        (file, other), sources, verdict.n, verdict._left_out, strict=True
    ):
        tell_counts(name, source.data.columns, *counts)
    warn_of(verdict._notes)
    left_out = list(verdict._left_out)
    show(json.dumps(verdict.to_dict() | {"left_out": left_out}) if as_json else verdict)
    if plot:
        outputs.save_figure(verdict.plot(names=(file, other)), plot)
        note(f"Drew {plot}.")
    if fail_on_drift and verdict._drifted(DRIFT_LEVEL, MIN_EFFECT):
        raise Exit(options.DRIFTED)


@with_flags(flag_groups.data)
def summarize(
    file: options.File,
    out: options.Out,
    kernel: Annotated[str, Option(help="gaussian or cauchy.")] = "gaussian",
    bandwidth: Annotated[
        str | None, Option(metavar="G", help="The smallest one that the summary must serve.")
    ] = None,
    overwrite: options.Overwrite = False,
    **shared: Any,
) -> None:
    """Store a summary of the rows, which fit, sample, mmd and test read in their place."""
    flags = locals() | shared
    from mmd_scale.api import summaries
    from mmd_scale.runtime import locations
    from mmd_scale.store import single

    parsed_bandwidth = parsers.bandwidth(bandwidth)
    outputs.check([file], {"--out": out})
    single.check_free(locations.absolute(out), overwrite)
    with sources_of(flags, file) as (source,):
        summary = summaries.summarize(
            source.data, kernel=kernel, bandwidth=parsed_bandwidth, nan_policy="omit"
        )
    tell_count(file, source, summary.sampled())
    summary.save(out, overwrite)
    show(summary)
    note(f"Stored the summary in {out}.")
