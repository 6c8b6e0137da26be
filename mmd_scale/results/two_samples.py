"""From two samples to a ``Verdict``, by a kernel on whole rows, or column by column."""

from __future__ import annotations

from datetime import date
from typing import Any

import dask
import numpy as np

from mmd_scale.data.convert import Labelled, as_rows
from mmd_scale.data.frames import as_pandas, is_frame, with_numbers
from mmd_scale.data.summarised import Summarised
from mmd_scale.errors import one_of
from mmd_scale.hypothesis_tests.two_sample_test import TwoSampleTest
from mmd_scale.hypothesis_tests.two_samples import about_one_origin
from mmd_scale.results.verdict import Verdict

# So many of a file's first rows are read to tell whether a column was written in single precision.
# A double with a fraction is hardly ever exact in single precision, so a few rows would do.
_HEAD_ROWS = 1024


def verdict_on(
    test: TwoSampleTest, x: Any, y: Any, nan_policy: str, names: tuple[str, str] = ("x", "y")
) -> Verdict:
    """Return the verdict on two samples, which messages call by their ``names``.

    Tables are tested by column. Arrays and single columns of numbers have one kernel on whole
    rows, and so has a table of numbers beside a summary, or with a chosen bandwidth or kernel.
    Anything that is not numbers is tested by column, as is everything under nan_policy="keep".
    """
    one_of("nan_policy", nan_policy, ("raise", "omit", "keep"))
    samples = [
        sample if isinstance(sample, Summarised | Labelled) else as_pandas(sample)
        for sample in (x, y)
    ]
    samples = about_one_origin(samples)
    only_numbers = nan_policy != "keep" and all(map(_holds_numbers, samples))
    kernel_option = _option_of_whole_rows(test, samples)
    if kernel_option and not only_numbers:
        what = "nan_policy='keep'" if nan_policy == "keep" else "columns that are not numbers"
        raise ValueError(
            f"{kernel_option} cannot go with {what}, for which each column has its own kernel"
        )
    if kernel_option or (only_numbers and not all(map(_is_table, samples))):
        return _on_whole_rows(test, _rounded_alike(samples), nan_policy, names)

    from mmd_scale.hypothesis_tests import by_column, tables

    first, second = tables.matched(*map(tables.as_table, samples))
    return Verdict.of_tables(by_column.compared(test, first, second, nan_policy), test.permutations)


def _option_of_whole_rows(test: TwoSampleTest, samples: list[Any]) -> str | None:
    """Return what asks for one kernel on whole rows, as a message names it, or None."""
    if any(isinstance(sample, Summarised) for sample in samples):
        return "a summary"
    if test.bandwidth is not None:
        return "bandwidth"
    if test.kernel_name != "gaussian":
        return f"kernel={test.kernel_name!r}"
    return None


def _is_table(sample: Any) -> bool:
    """Return whether a sample has two or more columns with names."""
    if isinstance(sample, Labelled):
        return len(sample.columns or ()) > 1
    return _frame_width(sample) > 1


def _frame_width(sample: Any) -> int:
    """Return a data frame's number of columns, and 0 for anything else."""
    return len(sample.columns) if is_frame(sample) and sample.ndim == 2 else 0


def _holds_numbers(sample: Any) -> bool:
    """Return whether a sample holds only numbers.

    Python objects count as numbers unless some of them are text or dates.
    """
    if isinstance(sample, Summarised | Labelled):
        return True
    if is_frame(sample):
        table = (sample.to_frame() if sample.ndim == 1 else sample).rename(columns=str)
        return all(dtype.kind in "biufc" for dtype in with_numbers(table).dtypes)
    kind = getattr(getattr(sample, "dtype", None), "kind", "f")
    if isinstance(sample, list | tuple) or (kind == "O" and not dask.is_dask_collection(sample)):
        types = set(map(type, np.asarray(sample, object).flat))
        return not any(issubclass(cls, str | bytes | date | np.datetime64) for cls in types)
    return kind not in "OUSTMm"  # objects, three kinds of text, dates and durations


def _on_whole_rows(
    test: TwoSampleTest, samples: list[Any], nan_policy: str, names: tuple[str, str]
) -> Verdict:
    """Return the verdict of the test with one kernel on all the columns together."""
    # ``test.run`` calls the samples x and y, so one with another name is checked here, under that.
    x, y = (
        sample
        if isinstance(sample, Summarised) or name in ("x", "y")
        else as_rows(sample, name, nan_policy)
        for sample, name in zip(samples, names, strict=True)
    )
    return Verdict.of(test.run(x, y, nan_policy))


def _rounded_alike(samples: list[Any]) -> list[Any]:
    """Return the samples with each column in the coarser of its two types of float.

    Otherwise the test could find a difference that is only one of rounding.
    """
    types = [_float_types(sample) for sample in samples]
    x_types, y_types = types
    if len(x_types) != len(y_types) or x_types == y_types or not x_types:
        return samples
    coarse = [min(pair, key=lambda dtype: dtype.itemsize) for pair in zip(*types, strict=True)]
    return [
        sample if sample_types == coarse else _cast(sample, coarse)
        for sample, sample_types in zip(samples, types, strict=True)
    ]


def _float_types(sample: Any) -> list[np.dtype[Any]]:
    """Return each column's type of float, which is a double for a column of any other type.

    A file's reader has made every column a double, so its first values show which were single.
    """
    if isinstance(sample, Labelled):
        head = np.asarray(sample.values[:_HEAD_ROWS], float)
        with np.errstate(over="ignore"):
            single = ((head.astype(np.float32) == head) | np.isnan(head)).all(axis=0)
        single &= (head % 1 > 0).any(axis=0)  # whole numbers show nothing
        return [np.dtype("f4" if is_single else "f8") for is_single in single]
    if _frame_width(sample):
        dtypes = list(sample.dtypes)
    elif hasattr(sample, "dtype"):
        dtypes = [sample.dtype] * (sample.shape[1] if sample.ndim > 1 else 1)
    else:
        dtypes = []
    return [np.dtype(f"f{dtype.itemsize}" if dtype.kind == "f" else "f8") for dtype in dtypes]


def _cast(sample: Any, types: list[np.dtype[Any]]) -> Any:
    """Return a sample with its columns rounded to the given types of float, where it can be."""
    if isinstance(sample, Labelled):
        single = np.array([dtype.itemsize < 8 for dtype in types])
        values = sample.values
        return sample._replace(values=np.where(single, values.astype(np.float32), values))
    if _frame_width(sample):
        pairs = zip(sample.columns, types, strict=True)
        return sample.astype({name: dtype for name, dtype in pairs if dtype.itemsize < 8})
    return sample.astype(types[0]) if len(set(types)) == 1 else sample
