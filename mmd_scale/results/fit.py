"""What ``fit`` returns."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from mmd_scale.data.bandwidth import reported
from mmd_scale.engine import checks
from mmd_scale.engine.estimation import Estimate, estimate
from mmd_scale.engine.problem import Problem
from mmd_scale.models.base import Model
from mmd_scale.models.parameters import Space
from mmd_scale.notes import Note, Severity
from mmd_scale.results import by_row
from mmd_scale.types import Array


@dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """A minimum-MMD estimate.

    Attributes
    ----------
    params, stderr
        By name. A fixed parameter's error is 0, and that of one the data leaves open is infinite.
    n, left_out
        The rows used, and those left out for a missing value.
    passes
        How often the data was read.
    summary_bound, exact_because
        The summary's distance from the data in MMD is at most this; or why there is no summary.
    notes, note_codes
        The warnings, and remarks on the fit; and for each, a short code that names its kind.
    """

    model: str
    params: dict[str, Any]
    stderr: dict[str, Any]
    n: int
    left_out: int
    columns: tuple[str, ...] | None
    kernel: str
    bandwidth: float | Array
    converged: bool
    passes: int
    summary_bound: float | None
    exact_because: str | None
    notes: tuple[str, ...]
    note_codes: tuple[str, ...] = field(kw_only=True)
    _model: Model = field(kw_only=True)
    _theta: Array = field(kw_only=True)
    _space: Space = field(kw_only=True)
    _notes: Sequence[Note] = field(kw_only=True)

    def predict(self, covariates: Any) -> Any:
        """A regression's mean response for each row. Dask or zarr input gives a lazy Dask array."""
        return self._model.predict(self.params, covariates, self.columns)

    def outlier_scores(self, data: Any, covariates: Any = None) -> Any:
        """For each row, 1 - min(1, E k(x, Y) / E k(Y, Y')): 0 in the bulk, and 1 far from it.

        A row with a missing value scores NaN. Dask or zarr input gives a lazy Dask array.
        """
        x = self._model.matrix(data, covariates, self.columns)
        return by_row.outlier_scores(self._model, self._theta, x)

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain lists and numbers, fit for JSON. An infinite error is None."""
        return {f.name: _plain(getattr(self, f.name)) for f in fields(self) if f.name[0] != "_"}

    def _entries(self) -> Iterator[tuple[str, str, str]]:
        for p in self._space.parameters:
            values, errors = np.asarray(self.params[p.name]), np.asarray(self.stderr[p.name])
            for index in np.ndindex(values.shape):
                label, error = entry_name(p.name, index, p.dims, self.columns), float(errors[index])
                value = shown(float(values[index]), error)
                yield label, value, f"{error:.3g}" if p.held is None else "fixed"

    def _heading(self) -> str:
        width = ", ".join(f"{g:.6g}" for g in np.ravel(self.bandwidth)[:6])
        state = "converged" if self.converged else "NOT CONVERGED"
        return (
            f"MMD fit of {self._model.title} "
            f"to {self.n:,} rows ({self.kernel} kernel, "
            f"bandwidth {width}{', ...' * (np.size(self.bandwidth) > 6)}): {state}"
        )

    def _remarks(self) -> list[str]:
        remarks = [f"Note: {note}." for note in self.notes]
        if self.summary_bound is not None:
            remarks.append(f"From a summary within {self.summary_bound:.1e} of the data in MMD.")
        elif self.n >= 10**5:
            remarks.append(f"From every row, in {self.passes} passes: {self.exact_because}.")
        return remarks

    def __repr__(self) -> str:
        rows = [("", "estimate", "std. error"), *self._entries()]
        return "\n".join([self._heading(), *aligned(rows), *self._remarks()])

    def _repr_html_(self) -> str:
        cells = ("".join(f"<td>{html.escape(c)}</td>" for c in row) for row in self._entries())
        return (
            f"<p>{html.escape(self._heading())}</p><table><tr><th></th><th>estimate</th>"
            f"<th>std. error</th></tr>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
            + "".join(f"<p>{html.escape(remark)}</p>" for remark in self._remarks())
        )


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines of a table whose first column is names, and whose others are numbers."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join(["", name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows
    ]


def entry_name(name: str, index: tuple[int, ...], dims: tuple[Any, ...], columns: Any) -> str:
    labels = [
        columns[i] if columns and dim != "component" else str(i)
        for i, dim in zip(index, dims, strict=True)
    ]
    return f"{name}[{', '.join(labels)}]" if labels else name


def shown(value: float, error: float) -> str:
    """With enough digits for the error to be seen, however large the offset."""
    ratio = abs(value) / error if 0 < error < np.inf else 1.0
    return f"{value:.{int(np.clip(np.log10(max(ratio, 1.0)) + 3, 6, 17))}g}"


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, np.ndarray | list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, float):
        return float(value) if np.isfinite(value) else None
    return value


def fitted(problem: Problem) -> Fit:
    return as_fit(estimate(problem))


def as_fit(found: Estimate) -> Fit:
    notes, found = checks.notes(found), found.bounded
    problem, space = found.problem, found.problem.space
    errors = space.standard_errors(found.theta, found.covariance, found.smallness.strength)
    for p, cut in space.free:
        if (loose := found.local.undetermined[cut]).any():
            each = loose.reshape(p.shape) if loose.size == errors[p.name].size else True
            errors[p.name] = np.where(each, np.inf, errors[p.name])
    values = space.values_at(found.theta)
    whole = {p.name for p in space.parameters if p.integer}

    def simple(array: Array, integer: bool = False) -> Any:
        return np.array(array) if np.ndim(array) else int(array) if integer else float(array)

    frame = problem.model.frame
    return Fit(
        model=problem.model.name,
        params={name: simple(value, name in whole) for name, value in values.items()},
        stderr={name: simple(value) for name, value in errors.items()},
        n=problem.data.count,
        left_out=problem.data.left_out,
        columns=problem.data.columns,
        kernel=frame.kernel.name,
        bandwidth=reported(problem.model.bandwidth),
        converged=all(each.severity < Severity.FAULT for each in notes),
        passes=problem.data.passes.count,
        summary_bound=problem.summary_bound,
        exact_because=problem.why_exact,
        notes=tuple(each.text for each in notes),
        note_codes=tuple(each.code for each in notes),
        _notes=notes,
        _model=problem.model,
        _space=space,
        _theta=problem.contamination.own(found.theta),
    )
