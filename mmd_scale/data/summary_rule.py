"""The rule that decides whether rows are summarised, and gives the reason when they are not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from mmd_scale.data import summary as summaries
from mmd_scale.data.rows import Rows
from mmd_scale.data.summary import Summary
from mmd_scale.errors import one_of
from mmd_scale.kernels import Kernel

# The number of rows from which a summary is quicker, for one, two and three columns. A fit sums
# over its points hundreds of times. A distance sums over them once, and needs far finer cells.
# These are round numbers: they set the time, and move a result only within the summary's bound.
FOR_A_FIT = (2_000, 100_000, 1_000_000)
FOR_A_DISTANCE = (20_000, 200_000, 5_000_000)


class Outcome(NamedTuple):
    """A summary, or the reason that every row is used."""

    summary: Summary | None
    why_exact: str | None


@dataclass(frozen=True)
class SummaryRule:
    """Decides whether to use a summary in place of the rows.

    ``asked`` is the user's ``summary`` option. An ``obstacle`` is a reason that rules a summary out
    whatever the rows are. ``pays_from`` is the number of rows from which one is quicker, by the
    number of columns. With ``rows_gone``, the summary is all that there is.
    """

    asked: bool | None
    obstacle: str | None
    pays_from: tuple[int, ...] = FOR_A_FIT
    rows_gone: bool = False

    def __post_init__(self) -> None:
        one_of("summary", self.asked, (None, True, False))
        if self.obstacle:
            self._refuse_if_demanded(self.obstacle)

    @classmethod
    def of(
        cls, asked: bool | None, kernel: Kernel, d: int, pays_from: tuple[int, ...] = FOR_A_FIT
    ) -> SummaryRule:
        """Return the rule for a kernel and d columns, with any obstacle that they pose."""
        obstacle = None
        if asked is False:
            obstacle = "summary=False"
        elif not kernel.smooth:
            obstacle = f"the {kernel.name} kernel is not smooth, so a summary has no bound"
        elif d > summaries.MOST_COLUMNS:
            obstacle = (
                f"a summary covers at most {summaries.MOST_COLUMNS} columns, and there are {d}"
            )
        return cls(asked, obstacle, pays_from)

    def wants(self, rows: Rows) -> bool:
        """Return whether to try a summary. Rows that are not counted yet are taken to be many."""
        if self.obstacle:
            return False
        return bool(self.asked) or rows.lengths is None or rows.size >= self.pays_from[rows.d - 1]

    def outcome(self, rows: Rows, summary: Summary | None) -> Outcome:
        """Return the summary to use for counted rows, or the reason for using every row.

        ``summary`` is the summary that was made, or None if it was too large or not wanted.
        """
        if not self.wants(rows):
            return self.exact(self.obstacle or "there are too few rows for a summary to pay")
        if summary is None:
            return self.exact(f"a summary would exceed {summaries.MOST_POINTS:,} points")
        if not self.asked and summary.size > rows.size / 2:
            return self.exact("a summary would be nearly as large as the data")
        return Outcome(summary, None)

    def exact(self, why: str) -> Outcome:
        """Return the outcome that uses every row, or refuse if the user demanded a summary."""
        self._refuse_if_demanded(why)
        return Outcome(None, why)

    def _refuse_if_demanded(self, why: str) -> None:
        if self.asked:
            raise ValueError(f"summary=True is impossible: {why}")
