"""Watches the Python side of a trace: which names it can read, and what it does besides compute."""

import contextlib
import io
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from .. import _torch_private as private
from .._errors import CaptureError, current_line, is_library, user_line
from .snapshot import Snapshot

_RESEEDING = {f.__code__ for f in (torch.set_rng_state, torch.seed, torch.random.manual_seed)}
_SETATTR = nn.Module.__setattr__.__code__
_ENTER_HOOKS = saved_tensors_hooks.__enter__.__code__
_IMPURE = {print, input, open, time.time, time.perf_counter, time.monotonic, time.time_ns}
_GLOBAL_RANDOM = random.random.__self__  # type: ignore[attr-defined]


class Abandon(BaseException):
    """Ends a trace. It is no Exception, so that the traced code cannot catch it by accident."""


class Sealed:
    """Stands for an object that a Function changes, which forward may pass on but not look into."""

    def __init__(self, target: object, refuse: Callable[[], NoReturn]) -> None:
        vars(self).update(_ortt_target=target, _ortt_refuse=refuse)

    def _refuse(self, *_: object) -> NoReturn:
        refuse: Callable[[], NoReturn] = vars(self)["_ortt_refuse"]
        refuse()

    __getattr__ = __setattr__ = __getitem__ = __setitem__ = _refuse
    __bool__ = __len__ = __iter__ = __contains__ = __call__ = __iadd__ = _refuse


def unsealed(value: Any) -> Any:
    return vars(value)["_ortt_target"] if type(value) is Sealed else value


class _Current(threading.local):
    observer: "Observer | None" = None


_current = _Current()


def _read_attribute(module: nn.Module, name: str) -> Any:
    observer = _current.observer
    if observer is None or name == "__dict__":
        return object.__getattribute__(module, name)
    if name not in observer.state.scope.names:
        with observer.paused():
            observer.state.learn([name])
        observer.refuse_hazards()
    return observer.sealed_if_volatile(object.__getattribute__(module, name), name)


_ATTRIBUTE_PATCH = private.SharedPatch(nn.Module, __getattribute__=_read_attribute)


class Observer:
    def __init__(self, state: Snapshot) -> None:
        self.state = state
        self.failure: Exception | None = None
        self.assigned_at: dict[tuple[int, object], str | None] = {}  # By module and attribute.
        self.sealed: set[int] = set()
        self._shadowed: list[dict[str, Any]] = []  # The globals that have our `len`.
        self._is_users: dict[CodeType, bool] = {}

    def abandon(self, failure: Exception) -> NoReturn:
        self.failure = self.failure or failure
        raise Abandon

    def refuse(self, cause: str) -> NoReturn:
        with self.paused():
            self.abandon(CaptureError(cause, current_line()))

    def refuse_hazards(self) -> None:
        """Stops before forward can use up state that could not be put back."""
        for hazard in self.state.hazards:
            self.refuse(hazard)

    def sealed_if_volatile(self, value: Any, name: str) -> Any:
        if id(value) not in self.state.scope.volatile:
            return value
        self.sealed.add(id(value))
        return Sealed(value, lambda: self.refuse(f"forward uses {name}, which a Function changes"))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        profiler: Any = sys.getprofile()
        outer, _current.observer = _current.observer, self
        try:
            with _ATTRIBUTE_PATCH:
                sys.setprofile(self._on_event)
                yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            _current.observer = outer
            for namespace in self._shadowed:
                del namespace["len"]
            if hasattr(profiler, "enable"):  # cProfile's hook is C, which only it can set.
                profiler.enable()

    def paused(self) -> "_Pause":
        """For torch's own work, which makes far more calls than the user's code does."""
        return _Pause()

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            code = frame.f_code
            if code not in self._is_users:
                self._enter_new_code(frame)
            if code is _SETATTR:
                key = (id(frame.f_locals["self"]), frame.f_locals["name"])
                self.assigned_at[key] = user_line(traceback.walk_stack(frame))
            # torch's own subclasses, as for a checkpoint, give back the values that they took.
            elif code is _ENTER_HOOKS and not is_library(
                frame.f_locals["self"].pack_hook.__module__
            ):
                self.refuse("forward sets hooks for saved tensors")
        elif event == "c_call":
            owner = getattr(argument, "__self__", None)
            if isinstance(owner, random.Random):
                if owner is _GLOBAL_RANDOM or id(owner) in self.state.index:
                    self.refuse("forward draws a Python random number")
            elif self._is_users.get(frame.f_code) and (
                isinstance(owner, io.IOBase) or _is_impure(argument)
            ):
                self.refuse(f"forward calls {argument.__name__}()")

    def _enter_new_code(self, frame: FrameType) -> None:
        code = frame.f_code
        if code in _RESEEDING:
            self.refuse("forward sets torch's random state")
        # The body of a module that is imported during the trace is not part of forward.
        is_users = not is_library(frame.f_globals.get("__name__")) and not _is_importing(frame)
        self._is_users[code] = is_users
        if is_users:
            self.state.learn_code(code, frame.f_globals)
            self.refuse_hazards()
            if "len" in code.co_names and "len" not in frame.f_globals:
                frame.f_globals["len"] = _symbolic_len
                self._shadowed.append(frame.f_globals)


def _symbolic_len(value: Any) -> Any:
    """The built-in must return an int, which would tie a capture to one batch size."""
    is_traced = _current.observer is not None and isinstance(value, torch.Tensor) and value.dim()
    return value.shape[0] if is_traced else len(value)


class _Pause:
    __slots__ = ("_hook",)

    def __enter__(self) -> None:
        self._hook = sys.getprofile()
        sys.setprofile(None)

    def __exit__(self, *_: object) -> None:
        sys.setprofile(self._hook)


def _is_impure(function: object) -> bool:
    return any(function is impure for impure in _IMPURE)


def _is_importing(frame: FrameType) -> bool:
    """Whether the frame runs under an import that the trace began."""
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_code.co_filename.startswith("<frozen importlib"):
            return True
        if (
            caller.f_globals.get("__package__") == __package__
            and caller.f_code.co_name == "forward"
        ):
            break
    return False
