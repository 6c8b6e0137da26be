"""What ``summarize`` returns."""

from __future__ import annotations

from typing import Any

from mmd_scale.data.summarised import Summarised
from mmd_scale.runtime import locations
from mmd_scale.store import lease, summaries


class Summary(Summarised):
    """A compact stand-in for rows, which ``fit``, ``sample`` and ``mmd2`` take in their place.

    It usually takes kilobytes for one column, and can take megabytes for two or three.
    ``a + b`` and ``sum(summaries)`` are the summary of all their rows. It holds up to 2,048 of
    the rows themselves and any far outliers, so it is no way to make data anonymous.

    Attributes
    ----------
    n, left_out
        The rows that it stands for, and those left out for a missing value.
    columns
        Their names, if they had any.
    """

    def __add__(self, other: Any) -> Summary:
        return self.total([self, other]) if isinstance(other, Summarised) else NotImplemented

    def __radd__(self, other: Any) -> Summary:
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def save(self, path: Any, overwrite: bool = False) -> None:
        """Write the summary to a path or a URL. An interrupted write leaves an older one whole."""
        with lease.writing(locations.absolute(path)) as held:
            summaries.write(self, held.store, overwrite)

    def __repr__(self) -> str:
        count = "1 column" if self.d == 1 else f"{self.d} columns"
        names = ", ".join(self.columns) if self.columns else count
        points = self.cells.size if self.cells else self.n
        return (
            f"Summary of {self.n:,} rows of {names}, in {points:,} points "
            f"({self.kernel.name} kernel)"
        )
