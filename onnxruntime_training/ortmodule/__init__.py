"""Runs a torch.nn.Module's forward and backward in the runtime."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    _message = "ORTModule needs torch, which `pip install ort-training[torch]` brings"
    raise ModuleNotFoundError(_message, name="torch") from None

from .._errors import (
    ORTModuleDeviceException,
    ORTModuleFallbackException,
    ORTModuleInitException,
    ORTModuleIOError,
    ORTModuleONNXModelException,
    ORTModuleTorchModelException,
)
from . import _fallback
from ._module import ORTModule, profile, report
from ._options import DebugOptions, LogLevel, enable_custom_autograd_support

# A script may assign to this before it wraps a module.
ORTMODULE_FALLBACK_POLICY = _fallback.DEFAULT_POLICY

__all__ = [
    "ORTMODULE_FALLBACK_POLICY",
    "DebugOptions",
    "LogLevel",
    "ORTModule",
    "ORTModuleDeviceException",
    "ORTModuleFallbackException",
    "ORTModuleIOError",
    "ORTModuleInitException",
    "ORTModuleONNXModelException",
    "ORTModuleTorchModelException",
    "enable_custom_autograd_support",
    "profile",
    "report",
]
