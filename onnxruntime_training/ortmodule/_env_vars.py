"""onnxruntime-training's ORTMODULE_ environment variables."""

import os
import warnings
from collections.abc import Mapping
from typing import TypeVar

_T = TypeVar("_T")
_PREFIX = "ORTMODULE_"
_HONOURED = frozenset(
    {"ENABLE_CUSTOM_AUTOGRAD", "FALLBACK_POLICY", "LOG_LEVEL", "MEMORY_OPT_LEVEL", "SAVE_ONNX_PATH"}
)
_warned: set[str] = set()


def text(name: str) -> str:
    assert name in _HONOURED
    return os.environ.get(_PREFIX + name, "").strip()


def choice(name: str, meanings: Mapping[str, _T], default: _T) -> _T:
    value = text(name)
    if value and value not in meanings:
        raise ValueError(f"{_PREFIX}{name} must be one of {', '.join(meanings)}, not {value!r}")
    return meanings.get(value, default)


def warn_of_the_rest() -> None:
    """Warns of each variable that has no effect, at most once in a process."""
    for name in sorted(os.environ.keys() - _warned):
        if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) not in _HONOURED:
            _warned.add(name)
            warnings.warn(f"{name} is set, but has no effect in ort-training", stacklevel=4)
