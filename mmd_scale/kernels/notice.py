"""A message for the user when numba starts to compile, since a first fit would seem to hang."""

from __future__ import annotations

import logging
import multiprocessing

from numba.core import event


class CompileNotice(event.Listener):
    """Logs once when one of this package's loops is compiled. A cached loop raises no event."""

    def __init__(self) -> None:
        self.due = multiprocessing.parent_process() is None  # or every worker would repeat it

    def on_start(self, started: event.Event) -> None:
        """Log the message, if this is the first of the package's loops to be compiled."""
        module = getattr(started.data["dispatcher"].py_func, "__module__", None) or ""
        if self.due and module.startswith("mmd_scale."):
            self.due = False
            logging.getLogger("mmd_scale").warning(
                "mmd_scale is compiling its loops for this machine, which takes some seconds. "
                "Later runs find them in a cache."
            )

    def on_end(self, ended: event.Event) -> None:
        """Do nothing: the result that follows shows that compiling is over."""
