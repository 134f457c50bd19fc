"""Replaces, during a trace, the Python and torch functions that mishandle symbolic values."""

import builtins
import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import nn

from .. import _torch_private as private
from .._errors import is_library
from . import markers, packed, purity
from .messages import UNKNOWN, is_formatting_a_message


class Listener(Protocol):
    def on_name(self, name: str) -> None: ...
    def on_module_attribute(self, value: Any, name: str) -> Any: ...
    def on_numpy_random(self) -> None: ...
    def on_compiled_call(self, frame: FrameType, function: Any) -> None: ...


class _Current(threading.local):
    listener: Listener | None = None


_current = _Current()


class Sealed:
    """A proxy for an object that a Function mutates. Forward may pass it on but not inspect it."""

    def __init__(self, target: object, refuse: Callable[[], NoReturn]) -> None:
        vars(self).update(_ortt_target=target, _ortt_refuse=refuse)

    def _refuse(self, *_: object) -> NoReturn:
        refuse: Callable[[], NoReturn] = vars(self)["_ortt_refuse"]
        refuse()

    __getattr__ = __setattr__ = __getitem__ = __setitem__ = _refuse
    __bool__ = __len__ = __iter__ = __contains__ = __call__ = __iadd__ = _refuse


def unsealed(value: Any) -> Any:
    return vars(value)["_ortt_target"] if type(value) is Sealed else value


def _len(value: Any) -> Any:
    """Keeps a tensor's length symbolic. The built-in's plain int would fix the batch size."""
    is_traced = _current.listener and isinstance(value, torch.Tensor) and value.dim()
    return value.shape[0] if is_traced else len(value)


_EXAMPLES: dict[type, object] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or isinstance(_EXAMPLES.get(type(value), value), kinds)


def _naming(function: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(owner: object, name: str, *default: object) -> Any:
        if _current.listener:
            _current.listener.on_name(name)
        return function(owner, name, *default)

    return stand_in


def _calling(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Reports the compiled function that a built-in will call, which a profile hook cannot see."""

    def stand_in(function: Any, *rest: Any, **options: Any) -> Any:
        if _current.listener and purity.is_compiled(function):
            _current.listener.on_compiled_call(sys._getframe(1), function)
        return usual(function, *rest, **options)

    return stand_in


def _extremum(usual: Callable[..., Any], traced: Callable[..., Any], method: str) -> Any:
    """A symbolic max or min. The built-in would add a guard on which operand is larger."""

    def stand_in(*values: Any, **options: Any) -> Any:
        if options or not _current.listener:
            return usual(*values, **options)
        if len(values) == 1 and _is_integer_vector(values[0]):
            return getattr(values[0], method)()
        listed = list(values[0] if len(values) == 1 else values)
        kinds = set(map(type, listed))
        is_traced = torch.SymInt in kinds and kinds <= {int, torch.SymInt}
        return functools.reduce(traced, listed) if is_traced else usual(listed)

    return stand_in


def _is_integer_vector(value: object) -> bool:
    """Floats are excluded, since the built-in and torch differ on NaNs and on gradients of ties."""
    return isinstance(value, torch.Tensor) and value.dim() == 1 and not value.is_floating_point()


# These go into the globals of the user's code, so they shadow the built-ins only there.
BUILTINS: dict[str, Callable[..., Any]] = {
    "len": _len,
    "isinstance": _isinstance,
    "max": _extremum(builtins.max, torch.sym_max, "max"),
    "min": _extremum(builtins.min, torch.sym_min, "min"),
    "getattr": _naming(builtins.getattr),
    "hasattr": _naming(builtins.hasattr),
    **{usual.__name__: _calling(usual) for usual in (map, filter, iter)},
}


def _read_attribute(module: nn.Module, name: str) -> Any:
    listener = _current.listener
    if listener is None or name == "__dict__":
        return object.__getattribute__(module, name)
    listener.on_name(name)
    return listener.on_module_attribute(object.__getattribute__(module, name), name)


def _showing(original: Callable[[Any], str], plain: type) -> Callable[[Any], str]:
    """Makes user code see a symbolic number's value as text, which specialises the trace on it."""

    def stand_in(number: Any) -> str:
        frame = sys._getframe(1)
        if not _current.listener or is_library(frame.f_globals.get("__name__")):
            return original(number)
        if is_formatting_a_message(frame):
            return UNKNOWN if (hint := private.size_hint(number)) is None else repr(hint)
        return repr(plain(number))

    return stand_in


def _hash_size(size: torch.SymInt, original: Any = torch.SymInt.__hash__) -> Any:
    """Specialises the trace on a size that user code hashes, as for the key of a dict."""
    is_users = _current.listener and not is_library(sys._getframe(1).f_globals.get("__name__"))
    return hash(int(size)) if is_users else original(size)


def _floor_division(usual: Callable[..., Any], *, is_reflected: bool) -> Callable[..., Any]:
    """Divides as Python does: 1 // 0.1 is 9, but torch floors a rounded quotient and gets 10."""

    def stand_in(number: Any, other: Any) -> Any:
        dividend, divisor = (other, number) if is_reflected else (number, other)
        # The two agree if the divisor has so few digits that its multiples are exact.
        is_inexact = isinstance(divisor, torch.SymFloat) or (
            isinstance(divisor, float) and not (math.frexp(divisor)[0] * 2**20).is_integer()
        )
        if _current.listener and is_inexact and not torch.is_tensor(dividend):
            return float(dividend) // float(divisor)
        return usual(number, other)

    return stand_in


def _detect_causal_mask(mask: Any, is_causal: bool | None = None, size: Any = None) -> Any:
    """Skips torch's test of the mask's values. It yields only a hint, which changes no result."""
    return (
        bool(is_causal) if _current.listener else private.detect_causal_mask(mask, is_causal, size)
    )


def _state_size(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the number of packed sequences symbolic, where torch would convert it to an int."""

    def stand_in(layer: nn.Module, x: torch.Tensor, batch_sizes: torch.Tensor | None) -> Any:
        if batch_sizes is None or not _current.listener:
            return usual(layer, x, batch_sizes)
        layers, _, width = usual(layer, x, [0])
        return layers, packed.sequence_count(batch_sizes), width

    return stand_in


def _noticed(name: str, usual: Callable[..., Any]) -> Callable[..., Any]:
    """Reports calls of a NumPy random function, which a profile hook cannot see."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if _current.listener:
            _current.listener.on_numpy_random()
        return usual(*args, **kwargs)

    # Another thread may pickle the function during the trace, and pickle looks it up by name.
    stand_in.__module__, stand_in.__qualname__ = "numpy.random", name
    return stand_in


_NUMPY_RANDOM = {
    name: _noticed(name, value)
    for name, value in vars(np.random).items()
    if name in np.random.__all__ and not isinstance(value, type)
}

_PATCHES = (
    private.SharedPatch(np.random, **_NUMPY_RANDOM),
    *private.patch_cond(lambda: _current.listener is not None, markers.mark_cond),
    private.SharedPatch(nn.Module, __getattribute__=_read_attribute),
    private.SharedPatch(
        torch.SymInt, __repr__=_showing(torch.SymInt.__repr__, int), __hash__=_hash_size
    ),
    private.SharedPatch(torch.SymFloat, __repr__=_showing(torch.SymFloat.__repr__, float)),
    private.SharedPatch(torch.SymBool, __repr__=_showing(torch.SymBool.__repr__, bool)),
    *(
        private.SharedPatch(
            kind,
            __floordiv__=_floor_division(kind.__floordiv__, is_reflected=False),
            __rfloordiv__=_floor_division(kind.__rfloordiv__, is_reflected=True),
        )
        for kind in (torch.SymInt, torch.SymFloat)
    ),
    private.patch_causal_mask_detection(_detect_causal_mask),
    private.SharedPatch(
        nn.RNNBase, get_expected_hidden_size=_state_size(nn.RNNBase.get_expected_hidden_size)
    ),
    private.SharedPatch(
        nn.LSTM, get_expected_cell_size=_state_size(nn.LSTM.get_expected_cell_size)
    ),
)


@contextlib.contextmanager
def installed(listener: Listener) -> Iterator[None]:
    """Installs the replacements. In other threads they behave as the originals do."""
    outer, _current.listener = _current.listener, listener
    try:
        with contextlib.ExitStack() as stack:
            for patch in _PATCHES:
                stack.enter_context(patch)
            yield
    finally:
        _current.listener = outer
