"""Why a call cannot run in the runtime, and where in the user's code that shows."""

import functools
import inspect
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

_LIBRARIES = frozenset({"torch", "numpy", "sympy", "mpmath", __package__, *sys.stdlib_module_names})


class ORTModuleFallbackException(RuntimeError):
    """A call cannot run as one graph. These six classes have onnxruntime-training's names."""


class ORTModuleInitException(ORTModuleFallbackException):
    """Never raised, since nothing has to be built or configured after installing."""


class ORTModuleDeviceException(ORTModuleFallbackException):
    """A tensor is on a device that no provider serves."""


class ORTModuleIOError(ORTModuleFallbackException):
    """An argument is a kind of tensor that the runtime lacks."""


class ORTModuleTorchModelException(ORTModuleFallbackException):
    """The wrapper does not support this method of torch.nn.Module."""


class ORTModuleONNXModelException(ORTModuleFallbackException):
    """Forward cannot be captured."""


class CaptureError(ORTModuleONNXModelException):
    """The module cannot be captured. Under `fallback="warn"` it runs in pieces or eagerly."""

    def __init__(self, cause: str, place: str | None = None) -> None:
        super().__init__(f"{cause} (at {place})" if place else cause)
        self.place = place

    def located(self, place: str | None) -> "CaptureError":
        """The same error, at `place` unless it has one already."""
        return self if self.place else type(self)(str(self), place)


class NeedsPythonError(CaptureError):
    """Some Python must run in each call. What comes before and after it can still be captured."""


class DeviceError(CaptureError, ORTModuleDeviceException):
    pass


class DataError(CaptureError, ORTModuleIOError):
    pass


@functools.cache
def is_library(module_name: object) -> bool:
    """Whether a module is torch's, Python's or ours, and so not code that a user changes."""
    package = str(module_name).partition(".")[0]
    # The standard library has a package named "test", as many projects do.
    return package in _LIBRARIES and package != "test"


def user_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The first of `frames` that is the user's, as "file:line"."""
    for frame, line in frames:
        if not is_library(frame.f_globals.get("__name__", "builtins")):
            return f"{frame.f_code.co_filename}:{line}"
    return None


def current_line() -> str | None:
    return user_line(traceback.walk_stack(sys._getframe()))


def raising_line(error: BaseException) -> str | None:
    return user_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def forward_line(module: Any) -> str | None:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"
