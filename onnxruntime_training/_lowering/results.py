"""How the graph's outputs become forward's results, and its changes to its inputs."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._capture.tape import signature_of
from .._element_types import CARRIERS, ONNX_TYPES, restored
from .._errors import CaptureError
from .graph import Value
from .host import map_values
from .memory import Storage, ViewStep, unusual_order

# Makes one result from the graph's inputs and outputs.
Recipe = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], Any]


@dataclasses.dataclass(frozen=True)
class WriteBack:
    input: int
    output: int
    is_seen_by_autograd: bool


@dataclasses.dataclass(frozen=True)
class _Number:
    output: int


class Results:
    """Results that share memory in eager, with an input or with each other, are made as views."""

    def __init__(self, leaves: Sequence[Any], inputs: Sequence[Storage], read: set[str]) -> None:
        if any(s.is_changed and s.example.dtype in CARRIERS for s in inputs):
            raise CaptureError("forward changes a complex input in place")
        self._read = set(read)
        self._values: list[Value] = []
        self._wholes: dict[Storage, int] = {}
        self.orders: dict[int, list[int]] = {}  # The axis order of outputs that are not row-major.
        self.on_cpu: set[int] = set()  # The outputs that eager has there.
        self.held: set[int] = set()  # The outputs that a host call keeps its own copy of.
        self.write_backs = [
            WriteBack(
                index,
                self._add(s.value if s.is_changed_for_autograd else s.value.detach()),
                s.is_changed_for_autograd,
            )
            for index, s in enumerate(inputs)
            if s.is_changed
        ]
        references = dict.fromkeys(
            leaf.reference for leaf in leaves if isinstance(leaf, Value) and leaf.reference
        )
        users = collections.Counter(reference.storage for reference in references)
        self.recipes = [self._recipe(leaf, users) for leaf in leaves]

    def take_values(self) -> list[Value]:
        """The graph's outputs. They hold the whole trace alive, so they are not kept."""
        values, self._values, self._wholes, self._read = self._values, [], {}, set()
        return values

    def _add(self, value: Value, example: torch.Tensor | None = None) -> int:
        output = len(self._values)
        self._values.append(value)
        if example is not None:
            if example.is_cpu:
                self.on_cpu.add(output)
            if example.dtype in ONNX_TYPES and (order := unusual_order(example)):
                self.orders[output] = order
        return output

    def _recipe(self, leaf: Any, users: collections.Counter[Storage]) -> Recipe:
        if not isinstance(leaf, Value):
            return lambda *_: leaf
        if leaf.reference is None:
            number = self._add(leaf)
            return lambda _, outputs: outputs[number].item()
        storage = leaf.reference.storage
        source = storage.input_index
        if (dtype := leaf.example.dtype) in CARRIERS:
            carrier = self._add(leaf, leaf.example)
            return lambda _, outputs: restored(outputs[carrier], dtype)
        # A hook on a view that feeds another result must see that gradient. A new view would not.
        feeds_others = leaf.reference.view and leaf.requires_grad and leaf.name in self._read
        if source is None and (users[storage] == 1 or feeds_others):
            alone = self._add(leaf, leaf.example)
            self.held |= {alone} if storage.held_by else set()
            return lambda _, outputs: outputs[alone]
        if source is None and storage not in self._wholes:
            self._wholes[storage] = self._add(storage.value, storage.example)
        whole = self._wholes.get(storage, 0)
        views = [self._view(step) for step in leaf.reference.steps()]

        def make(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> torch.Tensor:
            tensor = outputs[whole] if source is None else inputs[source]
            for view in views:
                tensor = view(tensor, outputs)
            return tensor

        return make

    def _view(
        self, step: ViewStep
    ) -> Callable[[torch.Tensor, Sequence[torch.Tensor]], torch.Tensor]:
        op, index, hides_gradient = step.op, step.index, step.hides_gradient
        outline = map_values(step.arguments, lambda value: _Number(self._add(value.detach())))
        is_tensor = [isinstance(a, Value) and a.reference is not None for a in step.arguments]

        def view(tensor: torch.Tensor, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
            pairs = zip(outline, is_tensor, strict=True)
            others = [outputs[a.output] if whole else _numbers(a, outputs) for a, whole in pairs]
            args, kwargs = signature_of(op).split(
                [tensor.detach() if hides_gradient else tensor, *others]
            )
            result = op(*args, **kwargs)
            return result if index is None else result[index]  # type: ignore[no-any-return]

        return view


def _numbers(outline: Any, outputs: Sequence[torch.Tensor]) -> Any:
    if isinstance(outline, list):
        return [_numbers(item, outputs) for item in outline]
    return outputs[outline.output].item() if isinstance(outline, _Number) else outline


def in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """A copy with its axes in that order in memory."""
    blank = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return blank.copy_(tensor)
