"""A matplotlib figure that needs no pyplot, and so no display and no global state."""

from __future__ import annotations

import io

import matplotlib.figure


class Figure(matplotlib.figure.Figure):
    def __init__(self, size: tuple[float, float]) -> None:
        super().__init__(size, layout="constrained")

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=85)
        return buffer.getvalue()
