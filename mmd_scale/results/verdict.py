"""What ``mmd_test`` and ``goodness_of_fit`` return."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.data.bandwidth import reported
from mmd_scale.data.convert import as_matrix
from mmd_scale.errors import abridged
from mmd_scale.hypothesis_tests.two_sample_test import Outcome
from mmd_scale.notes import Note
from mmd_scale.objectives.witness import Witness
from mmd_scale.results import state
from mmd_scale.results.fit import Fit
from mmd_scale.results.intervals import SIGNIFICANCE
from mmd_scale.results.report import MOST_WIDTHS
from mmd_scale.types import Array

if TYPE_CHECKING:
    from mmd_scale.hypothesis_tests.by_column import TableOutcome

#: What stands for the kernel where each column has its own.
BY_COLUMN = "by column"
#: Drift takes a p-value of at most this, a round default for one false alarm in 100 tests.
DRIFT_LEVEL = 0.01
#: It also takes an effect size of at least this, a round default for a move of 2% of the rows.
MIN_EFFECT = 0.02
_MOST_NAMED = 8  # significant columns or checks that a report lists, so that it stays short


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
        with the strongest evidence. It is NaN for tables that were tested by column.
    kernel
        The kernel's name, or "by column" for tables that were tested by column.
    n
        The number of rows in each sample.
    replicates
        The number of permutations, bootstrap samples or simulations behind the p-value.
    notes, note_codes
        The warnings and remarks; and for each, a short code that names its kind.
    fit
        The fit that ``goodness_of_fit`` tested, or None for two samples.
    by_check
        For a regression, a table of the ways in which it could fail, worst first. The p-values
        allow for their number, and ``statistic`` and ``pvalue`` are those of the first.
    by_column
        For two tables, each column's ``statistic``, its ``p_value``, which allows for their
        number, and its ``effect_size``, clearest first. That is the largest difference between
        the samples in the share of rows in any range of numbers, any set of labels, or the gaps.
    dependence
        For two tables, the two ``columns`` whose correlation changed most clearly, that change as
        ``effect_size``, and the ``p_value`` of any change in dependence.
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
    by_column: Any = field(default=None, kw_only=True)
    dependence: Any = field(default=None, kw_only=True)
    #: For each column of two tables, its bins and both tables' shares of rows in them.
    _binned: Any = field(default=None, kw_only=True)
    _left_out: tuple[int, ...] = field(default=(), kw_only=True)
    _witness: Witness | None = field(kw_only=True)
    _columns: tuple[str, ...] | None = field(kw_only=True)
    _notes: Sequence[Note] = field(kw_only=True)

    @classmethod
    def of(cls, outcome: Outcome, fit: Fit | None = None, by_check: Any = None) -> Verdict:
        """Return the verdict of a test's outcome, with the fit that was tested if there is one."""
        return cls(
            outcome.statistic,
            outcome.pvalue,
            reported(outcome.witness.bandwidth),
            outcome.witness.kernel.name,
            tuple(rows.count for rows in outcome.rows),
            outcome.replicates,
            tuple(note.text for note in outcome.notes),
            tuple(note.code for note in outcome.notes),
            fit,
            by_check=by_check,
            _witness=outcome.witness,
            _columns=outcome.rows[0].columns if by_check is None else ("normal score",),
            _notes=outcome.notes,
            _left_out=tuple(rows.left_out for rows in outcome.rows),
        )

    @classmethod
    def of_tables(cls, outcome: TableOutcome, replicates: int) -> Verdict:
        """Return the verdict on two tables, whose columns each have their own kernel."""
        binned = {name: (cells, outcome.shares[name]) for name, cells in outcome.cells.items()}
        return cls(
            outcome.statistic,
            outcome.pvalue,
            np.nan,
            BY_COLUMN,
            tuple(table.count for table in outcome.tables),
            replicates,
            tuple(note.text for note in outcome.notes),
            tuple(note.code for note in outcome.notes),
            None,
            by_column=outcome.by_column,
            dependence=outcome.dependence,
            _binned=binned,
            _witness=None,
            _columns=tuple(outcome.cells),
            _notes=outcome.notes,
            _left_out=tuple(table.left_out for table in outcome.tables),
        )

    def witness(self, points: Any) -> Array:
        """Return mean k(t, x) - mean k(t, y) at each point t, positive where x has more mass.

        For a fit, x is the data and y the fitted law.
        """
        if self._witness is None:
            raise ValueError(
                "tables that were tested by column have no witness: see by_column and plot, or "
                "test their numbers as arrays"
            )
        d = len(self._witness.bandwidth)
        x = np.asarray(as_matrix(np.atleast_1d(points), "points")[0], float)
        x = x.T if np.ndim(points) == 1 and len(x) == d else x
        if x.shape[1] != d or not np.isfinite(x).all():
            raise ValueError(f"points must be finite, and of shape (m, {d}), not {x.shape}")
        return self._witness(x)

    def plot(self, *, ax: Any = None, names: Sequence[str] | None = None) -> Any:
        """Return a figure of the first four columns, with both laws above and the witness below.

        ``ax`` is one Axes, for the witness alone, or two for each column. Tables that were tested
        by column show the columns that moved, each in one Axes. ``names`` label the two laws.
        """
        if self.kernel == BY_COLUMN:
            from mmd_scale.results.column_plot import plot_columns

            return plot_columns(self.by_column, self._binned, names or ("x", "y"), ax)
        assert self._witness
        from mmd_scale.results.witness_plot import plot_witness

        names = names or (("data", f"fitted {self.fit.model}") if self.fit else ("x", "y"))
        return plot_witness(self._witness, names, self._columns, f"p = {self.pvalue:.3g}", ax)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain lists and numbers, fit for JSON."""
        facts = {name: value for name, value in vars(self).items() if name[0] != "_"}
        del facts["fit"]
        dependence = facts.pop("dependence")
        if dependence:
            facts["dependence"] = dependence._asdict()
        for name in ("by_check", "by_column"):
            table = facts.pop(name)
            if table is not None:
                facts[name] = table.to_dict("index")
        return dict(state.plain(facts)) | ({"fit": self.fit.to_dict()} if self.fit else {})

    def _drifted(self, level: float, min_effect: float) -> list[str]:
        """Return what differs both clearly and by enough to matter.

        That takes a p-value of at most ``level``, and an effect size of at least ``min_effect``. A
        change of correlation must reach twice that, since a shift that moves some share of the rows
        is like a correlation of twice the share. Without columns, the effect size is the MMD.
        """
        if self.by_column is None:
            differ = self.pvalue <= level and self.statistic**0.5 >= min_effect
            return ["the rows"] if differ else []
        table, pair = self.by_column, self.dependence
        differ = (table["p_value"] <= level) & (table["effect_size"] >= min_effect)
        drifted = list(table.index[differ])
        if pair and pair.p_value <= level and pair.effect_size >= 2 * min_effect:
            drifted.append(f"the dependence of {' and '.join(pair.columns)}")
        return drifted

    def _column_lines(self) -> list[str]:
        """Return the lines on the columns that differ."""
        moved = self.by_column[self.by_column["p_value"] <= SIGNIFICANCE]
        pair = self.dependence
        lines = [
            f"  {name} (p = {row.p_value:.3g}, effect {row.effect_size:.2g})"
            for name, row in moved.head(_MOST_NAMED).iterrows()
        ]
        if len(moved) > _MOST_NAMED:
            lines.append(f"  and {len(moved) - _MOST_NAMED} more")
        if pair and pair.p_value <= SIGNIFICANCE:
            lines.append(
                f"  the dependence, most of {' and '.join(pair.columns)} "
                f"(p = {pair.p_value:.3g}, effect {pair.effect_size:.2g})"
            )
        return ["They differ in:", *lines] if lines else ["No column differs clearly."]

    def _check_lines(self) -> list[str]:
        """Return the lines on the checks that a regression fails."""
        failed = self.by_check[self.by_check["p_value"] <= SIGNIFICANCE]
        lines = [f"  {name} (p = {p:.3g})" for name, p in failed["p_value"][:_MOST_NAMED].items()]
        if len(failed) > _MOST_NAMED:
            lines.append(f"  and {len(failed) - _MOST_NAMED} more")
        if not lines:
            return [f"It passes all {len(self.by_check)} checks."]
        return ["It fails in:", *lines]

    def __repr__(self) -> str:
        rows = " against ".join(f"{n:,}" for n in self.n)
        width = abridged((f"{g:.4g}" for g in np.ravel(self.bandwidth)), MOST_WIDTHS)
        kernel = f"{self.kernel} kernel, bandwidth {width}"
        replicate_kind = "permutations"
        details = []
        if self.fit and self.by_check is not None:
            heading = f"Goodness of fit of {self.fit._model.title} to {rows} rows"
            replicate_kind = "simulations"
            details = self._check_lines()
        elif self.fit:
            heading = f"Goodness of fit of {self.fit.model} to {rows} rows ({kernel})"
            replicate_kind = "bootstrap samples"
        elif self.kernel == BY_COLUMN:
            heading = f"MMD test of {rows} rows, in {len(self.by_column)} columns"
            details = self._column_lines()
        else:
            heading = f"MMD test of {rows} rows ({kernel})"
        p_value = f"p-value   {self.pvalue:.3g}, from {self.replicates:,} {replicate_kind}"
        as_extreme = round(self.pvalue * (self.replicates + 1))  # which counts the data itself
        if as_extreme <= 1:
            p_value += ", the least that they can give"
        lines = [heading, f"statistic {self.statistic:.4g}", p_value, *details]
        return "\n".join([*lines, *(f"Note: {text}." for text in self.notes)])
