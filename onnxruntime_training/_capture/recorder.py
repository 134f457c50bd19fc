"""Records each operator call on a tape as the caller made it, and returns fake results."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import _torch_private as private
from .._device_types import autocast_type
from .._errors import CaptureError
from .precedents import Precedents
from .tape import (
    SYMBOLS,
    Check,
    Signature,
    Slot,
    Step,
    Tape,
    examples_in,
    leaves_of,
    map_leaves,
    signature_of,
    slots_in,
)

_aten = torch.ops.aten
_LIFTS = (_aten.lift_fresh.default, _aten.lift_fresh_copy.default)

# These return a Python bool from inside torch. They are rewritten to read a tensor's value, which
# the trace can assume and check.
_QUESTIONS: dict[Any, Callable[..., bool]] = {
    _aten.is_nonzero.default: lambda x: bool(x.to(torch.bool).item()),
    _aten.equal.default: lambda a, b: bool(a.shape == b.shape and a.eq(b).all()),
    _aten.allclose.default: lambda *args, **kwargs: bool(torch.isclose(*args, **kwargs).all()),
}


class Recorder:
    def __init__(self, precedents: Precedents, inputs: Sequence[torch.Tensor]) -> None:
        self._precedents = precedents
        self._fakes = precedents.fakes
        self._slots: dict[int, Slot] = {}  # By the example's id.
        self._is_in_operator = False
        self._has_met_real = False
        self._really = private.present_dispatch()
        self.tape = Tape([self._new_slot(example) for example in inputs])

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self._fakes.active(self), private.intercept_operators(self._on_operator):
            yield

    def finish(self, outputs: Any) -> Tape:
        self.tape.outputs = map_leaves(outputs, self._slot_of)
        return self.tape

    def decide(self, expression: Any) -> Any:
        raise NotImplementedError(f"{expression} depends on data")

    def on_check(self, condition: Any, message: str) -> None:
        self.tape.entries.append(Check(condition, message, self._is_in_operator))

    def on_arithmetic(self, condition: Any, message: str) -> None:
        """torch's own arithmetic on sizes needs no check."""

    def on_shallow_copy(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """The copy takes the source's place. Any later use of the source is refused."""
        if self._is_in_operator or source.requires_grad or id(source) not in self._slots:
            return
        slot = self._slots[id(copy)] = self._slots.pop(id(source))
        slot.example = copy

    def while_guarding(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _origin(self) -> tuple[bool, str | None, str]:
        """A step's grad mode, place and layer."""
        return torch.is_grad_enabled(), None, ""

    def _on_operator(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if question := _QUESTIONS.get(op):
            with private.intercept_operators(self._on_operator):
                return question(*args, **kwargs)
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        signature = signature_of(op)
        self._has_met_real = False
        arguments = map_leaves(signature.join(args, kwargs), self._slot_of)
        if self._has_met_real and op not in _LIFTS:
            args, kwargs = signature.split(examples_in(arguments))
        autocast = autocast_type()
        key = self._key(op, signature, arguments, autocast)
        new_symbols: list[Any] = []
        if key and (repeated := self._precedents.repeat(key, arguments and arguments[0])):
            results, slots = repeated
            for slot in slots_in(slots):
                self._slots[id(slot.example)] = slot
        else:
            results, slots, key, new_symbols = self._work_out(op, arguments, key, args, kwargs)
        if slots is not None or results is None or signature.written:
            grad_mode, place, layer = self._origin()
            self.tape.entries.append(
                Step(op, arguments, slots, grad_mode, autocast, place, layer, key, new_symbols)
            )
        return results

    def _key(self, op: Any, signature: Signature, arguments: list[Any], autocast: object) -> object:
        if signature.written or not signature.is_aten or self._has_met_real:
            return None
        first = arguments and arguments[0]
        if type(first) is Slot and private.fakes().has_known_contents(first.example):
            return None
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast
        return op, self._precedents.describe(arguments), modes, torch.get_default_dtype()

    def _work_out(
        self, op: Any, arguments: list[Any], key: object, args: Any, kwargs: Any
    ) -> tuple[Any, Any, object, list[Any]]:
        """Runs the operator on fake tensors, after a miss in the cache.

        Returns its results, their slots (None if the tape needs none), the step's cache key, and
        the symbols that it introduced.
        """
        signature = signature_of(op)
        operands = slots_in(arguments)
        # Inference mode does not advance version counters, so writes would go unnoticed.
        if signature.written and torch.is_inference_mode_enabled():
            self._fakes.forget_contents()
        if signature.may_reshape:
            for slot in slots_in([arguments[index] for index in signature.written]):
                self._set_aside(slot)
        versions = [private.version(slot.example) for slot in operands]
        self._is_in_operator = True
        try:
            results, depends_on_data, new_symbols = self._fakes.run(op, args, kwargs)
        finally:
            self._is_in_operator = False
        is_pure = versions == [private.version(slot.example) for slot in operands]
        key = key if is_pure and not depends_on_data else None
        if key and args and results is args[0] and isinstance(results, torch.Tensor):
            self._precedents.note_unchanged(key)
            return results, None, key, []
        is_known = isinstance(results, (bool, int, float, complex, torch.dtype, *SYMBOLS))
        if is_known and not (depends_on_data and isinstance(results, SYMBOLS)):
            return results, None, None, []
        slots = map_leaves(results, lambda x: self._new_slot(x) if torch.is_tensor(x) else x)
        if key:
            self._precedents.note(key, op, arguments, results, slots)
        return results, slots, key, new_symbols

    def _set_aside(self, slot: Slot) -> None:
        """Keeps the current shape for earlier steps, before an operator reshapes in place."""
        live, slot.example = slot.example, slot.example.detach()
        self._new_slot(live)

    def _new_slot(self, example: torch.Tensor) -> Slot:
        slot = self._slots[id(example)] = Slot(example)
        return slot

    def _slot_of(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if slot := self._slots.get(id(value)):
            return slot
        if private.is_fake(value):
            raise CaptureError("forward makes a tensor in a way that no operator shows")
        self._has_met_real = True
        return self._slot_of_real(value)

    def _slot_of_real(self, real: torch.Tensor) -> Slot:
        """A constant slot for a literal in forward, such as `torch.tensor([1, 2])`."""
        if real.requires_grad or real.layout != torch.strided:
            raise CaptureError("forward makes a constant that the runtime cannot hold")
        with self._really():
            contents = real.clone()
        return Slot(self._fakes.fixed(real.shape, real.stride(), real.dtype, real.device), contents)


def record_definition(precedents: Precedents, op: Any, arguments: list[Any]) -> Tape | None:
    """Records torch's decomposition of a composite operator, or returns None if it cannot.

    `arguments` are examples, whose tensors become the tape's inputs.
    """
    if not private.is_composite(op):
        return None
    recorder = Recorder(precedents, [x for x in leaves_of(arguments) if torch.is_tensor(x)])
    args, kwargs = signature_of(op).split(arguments)
    try:
        with recorder.recording(), private.without_modes():
            tape = recorder.finish(op.decompose(*args, **kwargs))
    except (RuntimeError, NotImplementedError):
        return None
    return None if any(step.op is op for step in tape.steps()) else tape
