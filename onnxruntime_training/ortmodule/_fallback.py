"""Which failures to capture allow a fallback. Scripts for onnxruntime-training import from here."""

import enum
import functools
import operator
import sys

from .._errors import (
    CaptureError,
    ORTModuleDeviceException,
    ORTModuleFallbackException,
    ORTModuleInitException,
    ORTModuleIOError,
    ORTModuleONNXModelException,
    ORTModuleTorchModelException,
)
from . import _env_vars as env_vars

__all__ = [
    "ORTModuleDeviceException",
    "ORTModuleFallbackException",
    "ORTModuleIOError",
    "ORTModuleInitException",
    "ORTModuleONNXModelException",
    "ORTModuleTorchModelException",
    "_FallbackPolicy",
]


class _FallbackPolicy(enum.IntFlag):
    FALLBACK_DISABLE = 1
    FALLBACK_FORCE_TORCH_FORWARD = 2
    FALLBACK_FORCE_TORCH_BACKWARD = 4
    FALLBACK_UNSUPPORTED_DEVICE = 8
    FALLBACK_UNSUPPORTED_DATA = 16
    FALLBACK_UNSUPPORTED_TORCH_MODEL = 32
    FALLBACK_UNSUPPORTED_ONNX_MODEL = 64
    FALLBACK_BAD_INITIALIZATION = 128


# The first class that matches an error gives its flag.
_FLAGS = {
    ORTModuleDeviceException: _FallbackPolicy.FALLBACK_UNSUPPORTED_DEVICE,
    ORTModuleIOError: _FallbackPolicy.FALLBACK_UNSUPPORTED_DATA,
    ORTModuleTorchModelException: _FallbackPolicy.FALLBACK_UNSUPPORTED_TORCH_MODEL,
    ORTModuleONNXModelException: _FallbackPolicy.FALLBACK_UNSUPPORTED_ONNX_MODEL,
}
DEFAULT_POLICY: _FallbackPolicy = functools.reduce(operator.or_, _FLAGS.values())


def survives(policy: _FallbackPolicy, kind: type[CaptureError]) -> bool:
    flag = next(flag for base, flag in _FLAGS.items() if issubclass(kind, base))
    anything = policy.FALLBACK_FORCE_TORCH_FORWARD | policy.FALLBACK_FORCE_TORCH_BACKWARD
    return policy.FALLBACK_DISABLE not in policy and bool(policy & (flag | anything))


def policy_for(is_strict: bool) -> _FallbackPolicy:
    """The `fallback` argument overrides the environment, which overrides the package's constant."""
    constant = _FallbackPolicy(sys.modules[__name__.rpartition(".")[0]].ORTMODULE_FALLBACK_POLICY)
    chosen = env_vars.choice("FALLBACK_POLICY", _FallbackPolicy.__members__, constant)
    return _FallbackPolicy.FALLBACK_DISABLE if is_strict else chosen
