"""What ``fit`` returns."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from mmd_scale.api import by_row
from mmd_scale.api.estimation import Estimate
from mmd_scale.data.bandwidth import reported
from mmd_scale.data.design import Design
from mmd_scale.models.base import Model
from mmd_scale.models.regression import Regression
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
    notes
        The warnings, and remarks on the fit.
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
    _model: Model = field(kw_only=True)
    _theta: Array = field(kw_only=True)
    _design: Design | None = field(kw_only=True)

    def predict(self, covariates: Any) -> Any:
        """A regression's mean response for each row. Dask or zarr input gives a lazy Dask array."""
        return by_row.predictions(self._model, self.params, self.columns, self._design, covariates)

    def outlier_scores(self, data: Any, covariates: Any = None) -> Any:
        """For each row, 1 - min(1, E k(x, Y) / E k(Y, Y')): 0 in the bulk, and 1 far from it.

        A row with a missing value scores NaN. Dask or zarr input gives a lazy Dask array.
        """
        return by_row.outlier_scores(
            self._model, self._theta, self.columns, self._design, data, covariates
        )

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain lists and numbers, fit for JSON. An infinite error is None."""
        return {f.name: _plain(getattr(self, f.name)) for f in fields(self) if f.name[0] != "_"}

    def _entries(self) -> Iterator[tuple[str, str, str]]:
        for p in self._model.space.parameters + [None] * ("contamination" in self.params):
            name = p.name if p else "contamination"
            values, errors = np.asarray(self.params[name]), np.asarray(self.stderr[name])
            for index in np.ndindex(values.shape):
                dims = p.dims if p else ()
                label = entry_name(name, index, dims, self.columns)
                held = p is not None and p.held is not None
                error = float(errors[index])
                value = shown(float(values[index]), error)
                yield label, value, "fixed" if held else f"{error:.3g}"

    def _heading(self) -> str:
        width = ", ".join(f"{g:.6g}" for g in np.ravel(self.bandwidth)[:6])
        state = "converged" if self.converged else "NOT CONVERGED"
        return (
            f"MMD fit of {self.model}{' regression' * bool(self._design)} "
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


def remarks(found: Estimate) -> list[str]:
    notes, model = [], found.problem.model
    if isinstance(model, Regression):
        share = 1 - model.family.inside(found.problem.data.subsample[:, 0]).mean()
        if share > 0:
            notes.append(
                f"{share:.1%} of the responses are not {model.family.support}, as the {model.name} "
                "model's are. Any that lie near its support bias the fit"
            )
    if not found.problem.contaminated and 0.05 <= found.explained < 0.95:
        notes.append(
            f"the model leaves at least {1 - found.explained:.0%} of the rows unexplained. "
            "Outliers can inflate a scale or shift a rate, unless the contamination is estimated"
        )
    if found.problem.contaminated and found.theta[-1] == 0:
        notes.append("the contamination is at its bound of 0: the data shows no far outliers")
    if found.calibration and len(found.close_rivals(found.calibration.alpha).values):
        notes.append("another minimum fits almost as well, which the standard errors ignore")
    return notes


def from_estimate(found: Estimate) -> Fit:
    problem, space = found.problem, found.problem.space
    errors = space.standard_errors(found.theta, found.covariance)
    for p, cut in space.free:
        if (loose := found.local.loose[cut]).any():
            each = loose.reshape(p.shape) if loose.size == errors[p.name].size else True
            errors[p.name] = np.where(each, np.inf, errors[p.name])
    values = {name: value[0] for name, value in space.with_held(found.theta[None]).items()}
    whole = {p.name for p in space.parameters if p.integer}

    def simple(array: Array, integer: bool = False) -> Any:
        return np.array(array) if np.ndim(array) else int(array) if integer else float(array)

    frame = problem.model.frame
    return Fit(
        model=problem.model.name,
        params={name: simple(value, name in whole) for name, value in values.items()},
        stderr={name: simple(value) for name, value in errors.items()},
        n=problem.data.n,
        left_out=problem.data.left_out,
        columns=problem.data.columns,
        kernel=frame.kernel.name,
        bandwidth=reported(problem.model.bandwidth),
        converged=not found.faults,
        passes=problem.data.passes.count,
        summary_bound=problem.summary.grid.bound if problem.summary else None,
        exact_because=problem.why_exact,
        notes=(*found.doubts, *remarks(found)),
        _model=problem.model,
        _design=problem.design,
        _theta=found.theta[: problem.model.space.size],
    )
