"""Holds signals back during a trace, since an exception at the wrong moment aborts the process.

torch's C++ calls into Python for symbolic sizes, also from places that cannot throw.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ._errors import is_library


class _Held(threading.local):
    is_active = False
    has_interrupt = False


_held = _Held()


def allow_interrupt() -> None:
    """Marks a place where it is safe to end the trace on Ctrl-C."""
    if _held.has_interrupt:
        raise KeyboardInterrupt


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Postpones each signal's Python handler until the block ends, when tensors are real again."""
    if _held.is_active or threading.current_thread() is not threading.main_thread():
        yield
        return
    usual: dict[int, Any] = {
        number: handler
        for number in signal.valid_signals()
        if callable(handler := signal.getsignal(number))
    }
    arrived: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if usual[number] is not signal.default_int_handler:
            arrived.append(number)
            return
        _held.has_interrupt = True
        if frame and not is_library(frame.f_globals.get("__name__", "builtins")):
            allow_interrupt()

    try:
        _held.is_active = True
        for number in usual:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
        was_interrupted, _held.has_interrupt, _held.is_active = _held.has_interrupt, False, False
        with contextlib.ExitStack() as handlers:  # Each runs, even if another raises.
            for number in reversed(arrived):
                handlers.callback(usual[number], number, sys._getframe())
        if was_interrupted and not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt
