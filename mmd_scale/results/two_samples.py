"""From two samples to a ``Verdict``, by a kernel on whole rows, or column by column."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.data.convert import Labelled, as_rows
from mmd_scale.data.frames import as_pandas, is_frame, with_numbers
from mmd_scale.data.summarised import Summarised
from mmd_scale.errors import one_of
from mmd_scale.hypothesis_tests.two_sample_test import TwoSampleTest
from mmd_scale.results.verdict import Verdict

#: Up to so many columns of numbers, summaries make the kernel on whole rows as fast.
_FEW_COLUMNS = 3


def verdict_on(
    test: TwoSampleTest, x: Any, y: Any, nan_policy: str, names: tuple[str, str] = ("x", "y")
) -> Verdict:
    """Return the verdict on two samples, which messages call by their ``names``."""
    one_of("nan_policy", nan_policy, ("raise", "omit", "keep"))
    samples = [
        sample if isinstance(sample, Summarised | Labelled) else as_pandas(sample)
        for sample in (x, y)
    ]
    samples = _about_one_origin(samples)
    mixed = nan_policy == "keep" or not all(map(_holds_numbers, samples))
    kernel_options = ["a summary"] * any(isinstance(sample, Summarised) for sample in samples)
    kernel_options += ["bandwidth"] if test.bandwidth is not None else []
    kernel_options += [f"kernel={test.kernel_name!r}"] if test.kernel_name != "gaussian" else []
    if mixed and kernel_options:
        what = "nan_policy='keep'" if nan_policy == "keep" else "columns that are not numbers"
        raise ValueError(
            f"{kernel_options[0]} cannot go with {what}, for which each column has its own kernel"
        )
    width = min(
        len(sample.columns or ()) if isinstance(sample, Labelled) else _width(sample)
        for sample in samples
    )
    if not mixed and width < 2:
        return _on_whole_rows(test, _rounded_alike(samples), nan_policy, names)

    from mmd_scale.hypothesis_tests import by_column, tables

    if not mixed and (kernel_options or width <= _FEW_COLUMNS):
        verdict = _on_whole_rows(test, _rounded_alike(samples), nan_policy, names)
        first, second = map(tables.as_table, samples)
        if width > tables.MOST_COLUMNS or first.columns.has_duplicates:
            return verdict
        second = second.rename(columns=dict(zip(second.columns, first.columns, strict=True)))
        return verdict.with_columns(by_column.compared(test, first, second, nan_policy))
    first, second = tables.matched(*map(tables.as_table, samples))
    outcome = by_column.compared(test, first, second, nan_policy)
    verdict = Verdict.of_tables(outcome, test.permutations)
    if mixed:
        return verdict
    x, y = (sample.replace([-np.inf, np.inf], np.nan).head(1024) for sample in outcome.samples)
    witness = replace(test, permutations=19).run(x, y, "omit").witness
    return replace(verdict, bandwidth=witness.bandwidth, _witness=witness)


def _about_one_origin(samples: list[Any]) -> list[Any]:
    """Return the samples less a common origin, where their integers are too large for floats."""
    if all(map(_width, samples)):
        for name in samples[0].columns.intersection(samples[1].columns).drop_duplicates():
            columns = [each[name] for each in samples]
            moved = _about_one_origin(columns) if columns[0].ndim == 1 else columns
            if moved is not columns:
                samples = [each.copy() for each in samples]
                samples[0][name], samples[1][name] = moved
        return samples
    arrays: list[Any] = [np.asarray(each) if isinstance(each, list) else each for each in samples]
    types = [getattr(each, "dtype", np.dtype(float)) for each in arrays]
    if not all(each.kind in "iu" and each.itemsize == 8 for each in types):
        return samples
    head = arrays[0].dropna().head(1024) if is_frame(arrays[0]) else arrays[0][:1024]
    head = np.sort(np.asarray(head.tolist() if is_frame(head) else head), axis=0)
    if not len(head):
        return samples
    origin = head[len(head) // 2]
    if np.abs(origin.astype(float)).max() < 2**52:
        return samples
    # The two halves of each number are exact as floats, and so is a small difference.
    high, low = (part.astype(float) for part in np.divmod(origin, 2**32))
    return [
        ((each // 2**32).astype(float) - high) * 2**32 + ((each % 2**32).astype(float) - low)
        for each in arrays
    ]


def _width(sample: Any) -> int:
    """Return a data frame's number of columns, and 0 for anything else."""
    return len(sample.columns) if is_frame(sample) and sample.ndim == 2 else 0


def _holds_numbers(sample: Any) -> bool:
    """Return whether a sample holds only numbers. Anything without a dtype is taken to."""
    if not is_frame(sample):
        return getattr(getattr(sample, "dtype", None), "kind", "f") not in "USMm"
    table = with_numbers((sample.to_frame() if sample.ndim == 1 else sample).rename(columns=str))
    return all(dtype.kind in "biufc" for dtype in table.dtypes)


def _on_whole_rows(
    test: TwoSampleTest, samples: list[Any], nan_policy: str, names: tuple[str, str]
) -> Verdict:
    """Return the verdict of the test with one kernel on all the columns together."""
    x, y = (
        sample
        if isinstance(sample, Summarised) or name in ("x", "y")
        else as_rows(sample, name, nan_policy)
        for sample, name in zip(samples, names, strict=True)
    )
    return Verdict.of(test.run(x, y, nan_policy))


def _rounded_alike(samples: list[Any]) -> list[Any]:
    """Return the samples with each column in the coarser of its two types of float."""
    types = [_types(sample) for sample in samples]
    if len(types[0]) != len(types[1]) or types[0] == types[1] or not types[0]:
        return samples
    coarse = [min(pair, key=lambda dtype: dtype.itemsize) for pair in zip(*types, strict=True)]
    return [
        sample if own_types == coarse else _cast(sample, coarse)
        for sample, own_types in zip(samples, types, strict=True)
    ]


def _types(sample: Any) -> list[Any]:
    """Return each column's type of float. A file's reader has widened it, so its values say."""
    if isinstance(sample, Labelled):
        head = np.asarray(sample.values[:1024], float)
        with np.errstate(over="ignore"):
            single = ((head.astype(np.float32) == head) | np.isnan(head)).all(axis=0)
        return [
            np.dtype("f4" if is_single else "f8")
            for is_single in single & (head % 1 > 0).any(axis=0)
        ]
    if _width(sample):
        dtypes = list(sample.dtypes)
    else:
        dtypes = (
            [sample.dtype] * (sample.shape[1] if sample.ndim > 1 else 1)
            if hasattr(sample, "dtype")
            else []
        )
    return [np.dtype(f"f{each.itemsize}" if each.kind == "f" else "f8") for each in dtypes]


def _cast(sample: Any, types: list[Any]) -> Any:
    """Return a sample with its columns rounded to the given types of float, where it can be."""
    if isinstance(sample, Labelled):
        single = np.array([dtype.itemsize < 8 for dtype in types])
        values = sample.values
        return sample._replace(values=np.where(single, values.astype(np.float32), values))
    if _width(sample):
        pairs = zip(sample.columns, types, strict=True)
        return sample.astype({name: dtype for name, dtype in pairs if dtype.itemsize < 8})
    return sample.astype(types[0]) if len(set(types)) == 1 else sample
