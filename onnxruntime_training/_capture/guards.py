"""Decides whether a trace is valid for a new call, and finds that call's tensors and objects."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _C
from .._device_types import autocast_type
from .._torch_kernels import enabled_attention
from .arguments import Arguments
from .snapshot import Snapshot
from .trace import Trace, plain_strides
from .watches import Sentinel

_REMEMBERED_SHAPES = 4096


def call_key(arguments: Arguments, allows_functions: bool) -> object:
    """The part of the cache key that is outside the module: the arguments and torch's modes."""
    return (
        arguments.key,
        torch.is_grad_enabled(),
        autocast_type(),
        enabled_attention(),
        torch.get_default_dtype(),
        allows_functions,
    )


class StateGuard:
    """Checks that the module's state equals the traced state, even if objects were replaced."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._sentinel = Sentinel(snapshot.watches)

    def is_untouched(self) -> bool:
        return self._sentinel.is_quiet()

    def holds(self) -> bool:
        if self._sentinel.is_quiet():
            return True
        current = self.snapshot.retaken()
        if current.tokens != self.snapshot.tokens:
            return False
        self.snapshot, self._sentinel = current, Sentinel(current.watches)
        return True


class TraceGuard:
    """Checks what a trace assumed about tensors, once the call key and the state have matched."""

    def __init__(self, trace: Trace, arguments: Arguments, state: Snapshot) -> None:
        given = len(arguments.tensors)
        # Indices into the call's tensors followed by the state's, and likewise for objects.
        tensors = _positions([*arguments.tensors, *state.tensors])
        objects = _positions([*arguments.objects, *state.objects])
        self.input_positions = {
            i: tensors[id(t)] for i, t in enumerate(trace.inputs) if id(t) in trace.used
        }
        self._objects = [objects[id(value)] for value in trace.objects]
        self._held = [state.index[id(t)] for t in trace.inputs[given:] if id(t) in trace.used]
        self._descriptions = self._describe(state)
        self._shared = _shared(arguments, state)
        self._shapes_fit: Callable[[Sequence[Any]], bool] = trace.precedents.fakes.compile_guards(
            trace.placeholders[:given]
        )
        self._verdicts: dict[object, bool] = {}

    def admits(self, arguments: Arguments, state: Snapshot) -> bool:
        if self._describe(state) != self._descriptions or _shared(arguments, state) != self._shared:
            return False
        layouts = tuple([(t.shape, t.stride()) for t in arguments.tensors])
        verdict = self._verdicts.get(layouts)
        if verdict is None:
            if len(self._verdicts) >= _REMEMBERED_SHAPES:
                self._verdicts.clear()
            verdict = self._verdicts[layouts] = self._admits_layouts(arguments.tensors)
        return verdict

    def objects(self, arguments: Arguments, state: Snapshot) -> list[object]:
        given = len(arguments.objects)
        return [
            arguments.objects[i] if i < given else state.objects[i - given] for i in self._objects
        ]

    def _describe(self, state: Snapshot) -> object:
        described, others = _C.describe_tensors(list(map(state.tensors.__getitem__, self._held)))
        return described, list(map(_kind_of, others))

    def _admits_layouts(self, tensors: list[torch.Tensor]) -> bool:
        examples = [torch.empty_strided(t.shape, plain_strides(t), device="meta") for t in tensors]
        try:
            return self._shapes_fit(examples)
        except (IndexError, ArithmeticError, ValueError):
            return False


def _kind_of(tensor: torch.Tensor) -> object:
    """For a tensor that the runtime cannot read, and of which a trace may still use the shape."""
    return tensor.layout, tensor.dtype, tensor.device, tensor.is_nested or tensor.shape


def _shared(arguments: Arguments, state: Snapshot) -> list[int | None]:
    """For each argument, its index among the module's own tensors, or None."""
    return list(map(state.index.get, map(id, arguments.tensors)))


def _positions(values: list[Any]) -> dict[int, int]:
    return {id(value): position for position, value in reversed(list(enumerate(values)))}
