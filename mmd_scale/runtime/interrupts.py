"""Ctrl-C, held until a loop is ready for it.

Python raises KeyboardInterrupt wherever the main thread happens to be. Within a finaliser, such
as that of each of Dask's futures, it is printed and dropped, and the work goes on to its end.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def held() -> Iterator[Callable[[], None]]:
    """Yield a function that raises KeyboardInterrupt if Ctrl-C has been pressed within the block.

    The block's end raises it too, and a second Ctrl-C interrupts at once. A program that has a
    handler of its own keeps it.
    """
    pressed = False

    def hold(*_: object) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def raise_if_pressed() -> None:
        if pressed:
            raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, hold)
            stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
        yield raise_if_pressed
    raise_if_pressed()
