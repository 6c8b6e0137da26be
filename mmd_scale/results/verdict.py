"""What ``mmd_test`` and ``goodness_of_fit`` return."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmd_scale.data.bandwidth import reported
from mmd_scale.data.convert import as_matrix
from mmd_scale.engine.hypothesis.two_sample_test import Outcome
from mmd_scale.notes import Note
from mmd_scale.objectives.witness import Witness
from mmd_scale.results import state
from mmd_scale.results.fit import Fit
from mmd_scale.types import Array

_LEVEL, _MOST_NAMED = 0.05, 8  # of the parts that a report names


@dataclass(frozen=True, repr=False, eq=False)
class Verdict:
    """The result of a test.

    Attributes
    ----------
    statistic
        The squared MMD between two samples; or n times that between the rows and a fitted law.
    pvalue
        The chance of so large a statistic if the two laws were the same.
    bandwidth
        The bandwidth of the statistic and the witness. Where several were tried, it is the one
        with the strongest evidence.
    n
        The number of rows in each sample.
    fit
        The fit that ``goodness_of_fit`` tested.
    by_check
        For a regression, a table of the ways in which it could fail, worst first. The p-values
        allow for their number, and ``statistic`` and ``pvalue`` are those of the first.
    """

    statistic: float
    pvalue: float
    bandwidth: float | Array
    kernel: str
    n: tuple[int, ...]
    replicates: int
    notes: tuple[str, ...]
    note_codes: tuple[str, ...]
    fit: Fit | None
    by_check: Any = field(default=None, kw_only=True)
    _witness: Witness = field(kw_only=True)
    _columns: tuple[str, ...] | None = field(kw_only=True)
    _notes: Sequence[Note] = field(kw_only=True)

    @classmethod
    def of(cls, found: Outcome, fit: Fit | None = None, by_check: Any = None) -> Verdict:
        """Return the verdict of a test's outcome, with the fit that was tested if there is one."""
        return cls(
            found.statistic,
            found.pvalue,
            reported(found.witness.bandwidth),
            found.witness.kernel.name,
            tuple(rows.count for rows in found.rows),
            found.replicates,
            tuple(note.text for note in found.notes),
            tuple(note.code for note in found.notes),
            fit,
            by_check=by_check,
            _witness=found.witness,
            _columns=found.rows[0].columns if by_check is None else ("normal score",),
            _notes=found.notes,
        )

    def witness(self, points: Any) -> Array:
        """Return mean k(t, x) - mean k(t, y) at each point t, positive where x has more mass.

        For a fit, x is the data and y the fitted law.
        """
        d = len(self._witness.bandwidth)
        x = np.asarray(as_matrix(np.atleast_1d(points), "points")[0], float)
        x = x.T if np.ndim(points) == 1 and len(x) == d else x
        if x.shape[1] != d or not np.isfinite(x).all():
            raise ValueError(f"points must be finite, and of shape (m, {d}), not {x.shape}")
        return self._witness(x)

    def plot(self, *, ax: Any = None, names: Sequence[str] | None = None) -> Any:
        """Return a figure of the first four columns, with both laws above and the witness below.

        ``ax`` is one Axes, for the witness alone, or two for each column.
        """
        from mmd_scale.results.witness_plot import plot_witness

        names = names or (("data", f"fitted {self.fit.model}") if self.fit else ("x", "y"))
        return plot_witness(self._witness, names, self._columns, f"p = {self.pvalue:.3g}", ax)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain lists and numbers, fit for JSON."""
        facts = {name: value for name, value in vars(self).items() if name[0] != "_"}
        del facts["fit"]
        for name in ("by_check",):
            if (table := facts.pop(name)) is not None:
                facts[name] = table.to_dict("index")
        return dict(state.plain(facts)) | ({"fit": self.fit.to_dict()} if self.fit else {})

    def __repr__(self) -> str:
        width = ", ".join(f"{g:.4g}" for g in np.ravel(self.bandwidth)[:6])
        rows = " against ".join(f"{n:,}" for n in self.n)
        what = f"Goodness of fit of {self.fit.model} to" if self.fit else "MMD test of"
        least = ", the least that they can give" * (self.pvalue * (self.replicates + 1) < 1.5)
        how = (
            "permutations"
            if not self.fit
            else "bootstrap samples"
            if self.by_check is None
            else "simulations"
        )
        lines = [
            f"{what} {rows} rows ({self.kernel} kernel, bandwidth {width})",
            f"statistic {self.statistic:.4g}",
            f"p-value   {self.pvalue:.3g}, from {self.replicates:,} {how}{least}",
        ]
        if self.by_check is not None:
            assert self.fit
            lines[0] = f"Goodness of fit of {self.fit._model.title} to {rows} rows"
            failed = self.by_check[self.by_check["p_value"] <= _LEVEL]
            places = [
                f"  {name} (p = {p:.3g})" for name, p in failed["p_value"][:_MOST_NAMED].items()
            ]
            places += [f"  and {len(failed) - _MOST_NAMED} more"] * (len(failed) > _MOST_NAMED)
            lines += (
                ["It fails in:", *places]
                if places
                else [f"It passes all {len(self.by_check)} checks."]
            )
        return "\n".join([*lines, *(f"Note: {text}." for text in self.notes)])
